//! The calls that are in RAM: those that are open, and the latest that have ended. No I/O.
//!
//! The store keeps little of a result, so this is where a caller collects a whole one.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use dormouse_base::{CallId, EndUserId, UserId, now};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::record::{Call, Status};
use crate::error::Error;
use crate::rate::Rate;
use crate::tool::ToolCaller;

const MAX_OPEN_PER_CALLER: usize = 32;
const MAX_PER_CALLER_MINUTE: u32 = 600;

// Ended calls are kept within all three of these limits.
const KEEP_MS: i64 = 3_600_000;
const MAX_KEPT_CALLS: usize = 1000;
const MAX_KEPT_BYTES: usize = 64 << 20;

/// A call as it last stood. It is `None` until the call has been admitted.
pub type Latest = Option<Arc<Call>>;

pub fn has_ended(latest: &Latest) -> bool {
    latest.as_ref().is_some_and(|call| call.ended_at.is_some())
}

/// Callers with the same key share their limits and see each other's calls. The key is the
/// sandbox's id, or else the user's with the end user's.
pub fn caller_key(caller: &ToolCaller) -> String {
    if let Some(sandbox) = &caller.sandbox {
        return sandbox.to_string();
    }
    let end_user = caller.end_user.as_deref().unwrap_or_default();
    format!("{} {end_user}", caller.owner)
}

pub struct LiveCalls {
    entries: Mutex<HashMap<CallId, Entry>>,
    rate: Rate,
}

struct Entry {
    updates: watch::Sender<Latest>,
    caller_key: String,
    /// Whether the caller has seen the call's end.
    is_collected: bool,
}

#[derive(PartialEq, Eq)]
pub enum Reservation {
    New,
    /// A call with this id is here already.
    Repeated,
}

impl Entry {
    fn new(caller_key: String) -> Self {
        Self {
            updates: watch::Sender::new(None),
            caller_key,
            is_collected: false,
        }
    }

    fn latest(&self) -> Latest {
        self.updates.borrow().clone()
    }

    fn is_open(&self) -> bool {
        !has_ended(&self.updates.borrow())
    }
}

impl LiveCalls {
    pub fn new() -> Self {
        Self {
            entries: Mutex::default(),
            rate: Rate::new(MAX_PER_CALLER_MINUTE, Duration::from_secs(60)),
        }
    }

    /// Makes room for a call, unless its caller is over a limit.
    pub fn reserve(&self, id: &CallId, caller: &ToolCaller) -> Result<Reservation, Error> {
        let key = caller_key(caller);
        let mut entries = self.entries.lock();

        let is_new = !entries.contains_key(id);
        let has_too_many_open = is_new && count_open(&entries, &key) >= MAX_OPEN_PER_CALLER;
        if has_too_many_open || !self.rate.admits(&key) {
            return Err(Error::TooMany(format!(
                "you may have {MAX_OPEN_PER_CALLER} calls open, \
                 and make {MAX_PER_CALLER_MINUTE} a minute"
            )));
        }

        if !is_new {
            return Ok(Reservation::Repeated);
        }
        entries.insert(id.clone(), Entry::new(key));
        Ok(Reservation::New)
    }

    /// Makes room for a call that an earlier server has admitted. No limit applies.
    pub fn restore(&self, call: &Call) {
        let entry = Entry::new(caller_key(&call.spec.caller));
        self.entries.lock().insert(call.id.clone(), entry);
    }

    /// Shows a call's new state to those who follow it.
    pub fn publish(&self, call: Call) {
        let is_end = call.ended_at.is_some();
        let mut entries = self.entries.lock();
        if let Some(entry) = entries.get(&call.id) {
            entry.updates.send_replace(Some(Arc::new(call)));
        }
        if is_end {
            evict_old_calls(&mut entries);
        }
    }

    pub fn subscribe(&self, id: &CallId) -> Option<watch::Receiver<Latest>> {
        let entries = self.entries.lock();
        Some(entries.get(id)?.updates.subscribe())
    }

    pub fn latest(&self, id: &CallId) -> Latest {
        self.entries.lock().get(id)?.latest()
    }

    /// Whether someone is waiting for the call right now.
    pub fn is_awaited(&self, id: &CallId) -> bool {
        let entries = self.entries.lock();
        entries
            .get(id)
            .is_some_and(|entry| entry.updates.receiver_count() > 0)
    }

    pub fn mark_collected(&self, id: &CallId) {
        if let Some(entry) = self.entries.lock().get_mut(id) {
            entry.is_collected = true;
        }
    }

    pub fn is_collected(&self, id: &CallId) -> bool {
        let entries = self.entries.lock();
        entries.get(id).is_some_and(|entry| entry.is_collected)
    }

    /// The owner's calls that wait for an approval.
    pub fn asking(&self, owner: &UserId) -> Vec<Arc<Call>> {
        let entries = self.entries.lock();
        entries
            .values()
            .filter_map(Entry::latest)
            .filter(|call| call.owner == *owner && Status::of(call) == Status::Asking)
            .collect()
    }

    pub fn erase_end_user(&self, owner: &UserId, end_user: &EndUserId) {
        let mut entries = self.entries.lock();
        entries.retain(|_, entry| match entry.latest() {
            Some(call) => call.owner != *owner || call.end_user.as_ref() != Some(end_user),
            None => true,
        });
    }
}

fn count_open(entries: &HashMap<CallId, Entry>, caller_key: &str) -> usize {
    entries
        .values()
        .filter(|entry| entry.caller_key == caller_key && entry.is_open())
        .count()
}

fn evict_old_calls(entries: &mut HashMap<CallId, Entry>) {
    let mut ended: Vec<Arc<Call>> = entries
        .values()
        .filter_map(Entry::latest)
        .filter(|call| call.ended_at.is_some())
        .collect();
    ended.sort_unstable_by_key(|call| Reverse(call.ended_at));

    let cutoff = Some(now() - KEEP_MS);
    let mut bytes = 0;
    // The newest call stays, however large it is.
    for (index, call) in ended.iter().enumerate().skip(1) {
        bytes += call.spec.size;
        if index >= MAX_KEPT_CALLS || bytes > MAX_KEPT_BYTES || call.ended_at < cutoff {
            entries.remove(&call.id);
        }
    }
}
