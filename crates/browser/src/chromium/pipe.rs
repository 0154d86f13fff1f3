//! Numbers DevTools commands, queues them for Chromium's stdin, and matches replies to them.
//!
//! Each message is JSON, followed by a zero byte.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot};

/// The session of the browser itself, as opposed to that of a tab or a frame.
pub const BROWSER_SESSION: &str = "";
const MAX_QUEUED: usize = 8192;

pub struct Pipe {
    outgoing: mpsc::Sender<String>,
    /// The callers that wait for a reply, by their command's id.
    pending: Mutex<HashMap<u64, oneshot::Sender<Value>>>,
    next_id: AtomicU64,
}

impl Pipe {
    /// Returns the pipe, and the queue of messages that are to be written to Chromium.
    pub fn new() -> (Self, mpsc::Receiver<String>) {
        let (outgoing, queue) = mpsc::channel(MAX_QUEUED);
        let pipe = Self {
            outgoing,
            pending: Mutex::default(),
            next_id: AtomicU64::new(1),
        };
        (pipe, queue)
    }

    /// Queues a command whose reply is of no interest.
    pub fn send(&self, session: &str, method: &str, params: Value) {
        self.enqueue(session, method, params, None);
    }

    /// Queues a command, and returns where its reply will arrive.
    pub fn request(&self, session: &str, method: &str, params: Value) -> oneshot::Receiver<Value> {
        let (caller, reply) = oneshot::channel();
        self.enqueue(session, method, params, Some(caller));
        reply
    }

    /// Hands a reply to the caller that waits for it, if one still does.
    pub fn deliver_reply(&self, id: u64, reply: Value) {
        if let Some(caller) = self.pending.lock().remove(&id) {
            let _ = caller.send(reply);
        }
    }

    /// Drops the command if the queue is full.
    fn enqueue(
        &self,
        session: &str,
        method: &str,
        params: Value,
        caller: Option<oneshot::Sender<Value>>,
    ) {
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        let mut message = json!({"id": id, "method": method, "params": params});
        if session != BROWSER_SESSION {
            message["sessionId"] = session.into();
        }

        // The lock is taken before the command is queued, so its reply cannot overtake the insert.
        let mut pending = self.pending.lock();
        pending.retain(|_, caller| !caller.is_closed());
        let is_queued = self.outgoing.try_send(format!("{message}\0")).is_ok();
        if is_queued && let Some(caller) = caller {
            pending.insert(id, caller);
        }
    }
}
