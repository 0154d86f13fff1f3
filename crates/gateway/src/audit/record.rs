//! The audit entry of a connection or a request that is still under way.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use parking_lot::Mutex;

use super::entry::{Entry, Kind, Verdict, truncate};
use super::log::Log;
use crate::refusal::Refusal;

/// An entry in the making. It goes into the log when it is dropped, however that comes about.
pub struct Record {
    log: Arc<Log>,
    started: Instant,
    entry: Mutex<Entry>,
    sent: AtomicU64,
    received: AtomicU64,
}

impl Record {
    pub fn new(log: &Arc<Log>, kind: Kind, host: &str, port: u16) -> Arc<Self> {
        log.begin_record();
        let entry = Entry {
            host: truncate(host),
            port,
            ..Entry::new(kind, Verdict::Allowed)
        };
        Arc::new(Self {
            log: log.clone(),
            started: Instant::now(),
            entry: Mutex::new(entry),
            sent: AtomicU64::new(0),
            received: AtomicU64::new(0),
        })
    }

    /// Counts bytes from the guest.
    pub fn add_sent(&self, bytes: usize) {
        self.sent.fetch_add(bytes as u64, Ordering::Relaxed);
    }

    /// Counts bytes to the guest.
    pub fn add_received(&self, bytes: usize) {
        self.received.fetch_add(bytes as u64, Ordering::Relaxed);
    }

    pub fn update(&self, change: impl FnOnce(&mut Entry)) {
        change(&mut self.entry.lock());
    }

    /// Records a bad end. The first reason stands, since later troubles follow from it.
    pub fn end(&self, verdict: Verdict, reason: &str) {
        let mut entry = self.entry.lock();
        if entry.reason.is_none() {
            entry.verdict = verdict.as_str().into();
            entry.reason = Some(truncate(reason));
        }
    }

    pub fn refuse(&self, refusal: &Refusal) {
        let verdict = if refusal.is_failure() {
            Verdict::Failed
        } else {
            Verdict::Refused
        };
        self.end(verdict, &refusal.reason);
        self.update(|entry| entry.wanted.clone_from(&refusal.wanted));
    }

    /// Adds the entry to the log as it stands. Another follows when the record is dropped.
    pub fn write_as_open(&self) {
        let mut entry = self.entry.lock();
        entry.open = true;
        self.write(&mut entry);
    }

    fn write(&self, entry: &mut Entry) {
        entry.sent = self.sent.load(Ordering::Relaxed);
        entry.received = self.received.load(Ordering::Relaxed);
        entry.millis = self
            .started
            .elapsed()
            .as_millis()
            .try_into()
            .unwrap_or_default();
        self.log.add(entry);
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        let mut entry = std::mem::take(self.entry.get_mut());
        entry.open = false;
        self.write(&mut entry);
        self.log.end_record();
    }
}
