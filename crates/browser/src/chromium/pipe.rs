//! The DevTools protocol on a process's stdin and stdout: JSON messages, each ended by a zero byte.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use dormouse_link::message::{Output, Selector, Status};
use dormouse_sandbox::Attachment;
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;

use super::Chromium;
use crate::{Error, Result, clip, lock, text};

const MAX_MESSAGE: usize = 64 << 20;
const MAX_QUEUED: usize = 8192;

pub struct Pipe {
    outgoing: mpsc::Sender<String>,
    waiting: Mutex<HashMap<u64, oneshot::Sender<Value>>>,
    sent: AtomicU64,
}

impl Pipe {
    pub fn new() -> (Self, mpsc::Receiver<String>) {
        let (outgoing, queue) = mpsc::channel(MAX_QUEUED);
        (
            Self {
                outgoing,
                waiting: Mutex::default(),
                sent: AtomicU64::new(1),
            },
            queue,
        )
    }

    fn post(
        &self,
        session: &str,
        method: &str,
        params: Value,
        reply: Option<oneshot::Sender<Value>>,
    ) {
        let id = self.sent.fetch_add(1, Ordering::Relaxed);
        let mut message = json!({"id": id, "method": method, "params": params});
        if !session.is_empty() {
            message["sessionId"] = session.into();
        }
        let mut waiting = lock(&self.waiting);
        waiting.retain(|_, reply| !reply.is_closed());
        if self.outgoing.try_send(format!("{message}\0")).is_ok() {
            waiting.extend(reply.map(|reply| (id, reply)));
        }
    }
}

impl Chromium {
    /// Nothing waits for the answer. Commands arrive in the order in which they are sent.
    pub fn send(&self, session: &str, method: &str, params: Value) {
        self.pipe.post(session, method, params, None);
    }

    /// It has no time limit. An empty `session` is the browser's own.
    pub async fn call(&self, session: &str, method: &str, params: Value) -> Result<Value> {
        let (reply, replied) = oneshot::channel();
        self.pipe.post(session, method, params, Some(reply));
        let mut reply = tokio::select! {
            biased;
            Ok(reply) = replied => reply,
            Err(ended) = self.until(|_| None::<()>) => return Err(ended),
        };
        match reply.get_mut("result") {
            Some(result) => Ok(result.take()),
            None => Err(Error::Refused(clip(text(&reply["error"]["message"]), 500))),
        }
    }

    /// Runs until the process ends, or its sandbox does.
    pub(super) async fn carry(
        self: Arc<Self>,
        mut output: Attachment,
        mut queue: mpsc::Receiver<String>,
    ) {
        let process = Selector::Id(output.process.id.clone());
        let write = async {
            let mut batch = Vec::new();
            while queue.recv_many(&mut batch, 256).await > 0 {
                // Its end shows in its output.
                let _ = self
                    .home
                    .guest
                    .input(process.clone(), None, batch.concat().as_bytes(), false)
                    .await;
                batch.clear();
            }
            std::future::pending().await
        };
        let ending = tokio::select! {
            ending = self.read(&mut output) => ending,
            never = write => never,
        };
        self.change(|state| {
            state.has_exited_well = ending.is_ok();
            state.ended = Some(ending.err().unwrap_or("the browser has closed".into()));
        });
    }

    async fn read(self: &Arc<Self>, output: &mut Attachment) -> Result<(), String> {
        let (mut buffer, mut tasks) = (Vec::new(), JoinSet::new());
        loop {
            let bytes = match output
                .next()
                .await
                .map_err(|error| format!("the browser's sandbox is gone: {error}"))?
            {
                Output::Data { bytes, .. } => bytes,
                Output::End(exit) if exit.status == Status::Code(0) => return Ok(()),
                Output::End(exit) => {
                    return Err(format!("the browser has ended with {}", exit.status));
                }
                Output::Gap(_) => return Err("some of what the browser said is lost".into()),
            };
            output.acknowledge(output.offset).await;
            let mut rest = &bytes[..];
            while let Some(end) = memchr::memchr(0, rest) {
                buffer.extend_from_slice(&rest[..end]);
                rest = &rest[end + 1..];
                let Ok(message) = parse(std::mem::take(&mut buffer)) else {
                    continue;
                };
                while tasks.try_join_next().is_some() {}
                match message["id"].as_u64() {
                    Some(id) => drop(
                        lock(&self.pipe.waiting)
                            .remove(&id)
                            .map(|reply| reply.send(message)),
                    ),
                    None => self.hear(
                        text(&message["sessionId"]),
                        text(&message["method"]),
                        &message["params"],
                        &mut tasks,
                    ),
                }
            }
            buffer.extend_from_slice(rest);
            if buffer.len() > MAX_MESSAGE {
                // It is dropped, and what is left of it is no JSON. A reply starts with its id.
                let start = String::from_utf8_lossy(&buffer[..32]).into_owned();
                let id = start
                    .strip_prefix(r#"{"id":"#)
                    .and_then(|rest| rest.split(',').next()?.parse().ok());
                let large = json!({"error": {"message": format!("the page is too large: over {} MiB", MAX_MESSAGE >> 20)}});
                drop(
                    id.and_then(|id| lock(&self.pipe.waiting).remove(&id))
                        .map(|reply| reply.send(large)),
                );
                buffer = b"!".into();
            }
        }
    }
}

/// A page's text may have half of a surrogate pair, which JSON can spell and a `String` cannot hold.
fn parse(mut json: Vec<u8>) -> serde_json::Result<Value> {
    let unit = |json: &[u8], at: usize| {
        u16::from_str_radix(
            str::from_utf8(json.get(at..at + 6)?.strip_prefix(b"\\u")?).ok()?,
            16,
        )
        .ok()
    };
    let mut from = 0;
    while let Some(at) = json
        .get(from..)
        .and_then(|rest| memchr::memchr(b'\\', rest))
        .map(|found| from + found)
    {
        from = at + 2;
        match (unit(&json, at), unit(&json, at + 6)) {
            (Some(0xd800..0xdc00), Some(0xdc00..0xe000)) => from = at + 12,
            (Some(0xd800..0xe000), _) => json[at + 2..at + 6].copy_from_slice(b"fffd"),
            _ => {}
        }
    }
    serde_json::from_slice(&json)
}

#[cfg(test)]
mod tests {
    #[test]
    fn half_a_surrogate_pair_costs_one_letter() {
        let parsed = super::parse(br#""\ud83d\ude00 \ud83d \\ud83d \ude00""#.into()).unwrap();
        assert_eq!(parsed, "😀 \u{fffd} \\ud83d \u{fffd}");
    }
}
