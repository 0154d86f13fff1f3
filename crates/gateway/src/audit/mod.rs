//! What each sandbox has tried to reach, and what came of it. No header, query or body is ever recorded.

mod busy;
mod log;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Instant, SystemTime};

use serde::{Deserialize, Serialize};

pub use self::log::{Log, Page};
use crate::lock;
use crate::refusal::Refusal;

/// Of any text that a guest has chosen.
const MAX_TEXT: usize = 512;

/// A stored format: add fields with defaults, and change none.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Entry {
    /// When it began, in Unix milliseconds.
    pub time: i64,
    /// `connection`, `request`, or `gap` for entries that were lost.
    pub kind: String,
    pub host: String,
    pub port: u16,
    /// `allowed`, `refused`, `failed`, or `cut` by a change of policy.
    pub verdict: String,
    /// Bytes from the guest and to it: of a request, those of the bodies.
    pub sent: u64,
    pub received: u64,
    pub millis: u64,
    /// It had not ended, and has another entry for when it did.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub open: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub inspected: bool,
    /// `tcp`, `tls`, `http/1.1`, `h2` or `websocket`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub protocol: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub method: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub status: Option<u16>,
    /// The names of those that it carried.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub secrets: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// The rule that would have allowed it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wanted: Option<String>,
}

impl Entry {
    fn new(kind: &str, verdict: &str) -> Self {
        let time = SystemTime::UNIX_EPOCH
            .elapsed()
            .unwrap_or_default()
            .as_millis()
            .try_into()
            .unwrap_or_default();
        Self {
            time,
            kind: kind.into(),
            verdict: verdict.into(),
            ..Self::default()
        }
    }

    /// Stands in the place of entries that are missing.
    fn gap(reason: &str) -> Self {
        Self {
            reason: Some(reason.into()),
            ..Self::new("gap", "failed")
        }
    }
}

pub(crate) fn clip(text: &str) -> String {
    text[..text.floor_char_boundary(MAX_TEXT)].to_owned()
}

/// An entry in the making. It goes into the log when it is dropped, however that comes about.
pub(crate) struct Record {
    log: Arc<Log>,
    started: Instant,
    entry: Mutex<Entry>,
    pub sent: AtomicU64,
    pub received: AtomicU64,
}

impl Record {
    pub fn new(log: &Arc<Log>, kind: &str, host: &str, port: u16) -> Arc<Self> {
        log.begin_record();
        Arc::new(Self {
            log: log.clone(),
            started: Instant::now(),
            entry: Mutex::new(Entry {
                host: clip(host),
                port,
                ..Entry::new(kind, "allowed")
            }),
            sent: AtomicU64::new(0),
            received: AtomicU64::new(0),
        })
    }

    pub fn note(&self, change: impl FnOnce(&mut Entry)) {
        change(&mut lock(&self.entry));
    }

    /// The first reason stands, since later troubles follow from it.
    pub fn end(&self, verdict: &str, reason: &str) {
        let mut entry = lock(&self.entry);
        if entry.reason.is_none() {
            (entry.verdict, entry.reason) = (verdict.into(), Some(clip(reason)));
        }
    }

    pub fn refuse(&self, refusal: &Refusal) {
        self.end(
            if refusal.status.is_server_error() {
                "failed"
            } else {
                "refused"
            },
            &refusal.reason,
        );
        self.note(|entry| entry.wanted.clone_from(&refusal.wanted));
    }

    /// Adds it to the log as it stands.
    pub fn write(&self, open: bool) {
        let mut entry = lock(&self.entry);
        (entry.sent, entry.received) = (
            self.sent.load(Ordering::Relaxed),
            self.received.load(Ordering::Relaxed),
        );
        (entry.open, entry.millis) = (
            open,
            self.started
                .elapsed()
                .as_millis()
                .try_into()
                .unwrap_or_default(),
        );
        self.log.add(&entry);
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        self.write(false);
        self.log.end_record();
    }
}
