//! Clients that go on working whatever happens to the server, and that record what it has acknowledged.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use serde_json::{Value, json};

use super::Dice;
use crate::support::{Host, RUNTIME};

/// Each chat has at most this many messages that have yet to be answered.
const QUEUED: u64 = 3;
const BETWEEN_REQUESTS: Duration = Duration::from_millis(250);
const BETWEEN_NOTES: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Default)]
pub struct Acknowledged {
    /// By chat, how many messages. They are numbered from 1, as notes are.
    pub messages: BTreeMap<String, u64>,
    pub notes: u64,
    /// The lines that `md5sum` has printed for the files that have been synced in the sandbox `box`.
    pub files: Vec<String>,
    pub life_cycle_requests: u64,
}

pub fn message(chat: &str, number: u64) -> String {
    format!("echo {number} >>turns; echo {number} >>/memory/{chat}.md; sleep 0.1")
}

pub fn note(number: u64) -> String {
    format!("This is note {number}.\n").repeat(200)
}

pub struct Clients<'a> {
    host: &'a Host,
    key: String,
    http: reqwest::Client,
    acknowledged: Mutex<Acknowledged>,
    pub is_over: AtomicBool,
}

impl<'a> Clients<'a> {
    pub fn new(host: &'a Host, chats: &[String]) -> Self {
        let messages = chats.iter().map(|chat| (chat.clone(), 0)).collect();
        Self {
            host,
            key: host.key(),
            http: reqwest::Client::builder()
                .no_proxy()
                .pool_max_idle_per_host(0)
                .build()
                .unwrap(),
            acknowledged: Mutex::new(Acknowledged {
                messages,
                ..Acknowledged::default()
            }),
            is_over: AtomicBool::new(false),
        }
    }

    pub fn acknowledged(&self) -> Acknowledged {
        self.acknowledged.lock().unwrap().clone()
    }

    fn goes_on(&self) -> bool {
        std::thread::sleep(BETWEEN_REQUESTS);
        !self.is_over.load(Ordering::SeqCst)
    }

    /// `None` if no server has answered.
    fn call(
        &self,
        method: &str,
        path: &str,
        key: Option<u64>,
        body: Option<Value>,
    ) -> Option<(u16, Value)> {
        let address: Value =
            serde_json::from_slice(&std::fs::read(self.host.home.join("server.json")).ok()?)
                .ok()?;
        let url = format!("{}/api/v1{path}", address["url"].as_str()?);
        let mut request = self
            .http
            .request(method.parse().unwrap(), url)
            .bearer_auth(&self.key);
        if let Some(key) = key {
            request = request.header("idempotency-key", key);
        }
        if let Some(body) = body {
            request = request.json(&body);
        }
        RUNTIME.block_on(async {
            let response = request.send().await.ok()?;
            Some((response.status().as_u16(), response.json().await.ok()?))
        })
    }

    /// Sends each message until it is acknowledged, and only then the next.
    pub fn send_messages(&self, chat: &str) {
        let mut number = 1;
        while self.goes_on() {
            let about = self.call("GET", &format!("/chats/{chat}"), None, None);
            if about.is_none_or(|(_, about)| {
                about["waiting"]
                    .as_u64()
                    .is_none_or(|waiting| waiting >= QUEUED)
            }) {
                continue;
            }
            let body = json!({"text": message(chat, number)});
            if let Some((202, _)) = self.call(
                "POST",
                &format!("/chats/{chat}/messages"),
                Some(number),
                Some(body),
            ) {
                self.acknowledged
                    .lock()
                    .unwrap()
                    .messages
                    .insert(chat.to_owned(), number);
                number += 1;
            }
        }
    }

    pub fn write_notes(&self) {
        let mut number = 1;
        while self.goes_on() {
            let body = json!({"text": note(number)});
            // A conflict says that an earlier try has stored it.
            if let Some((200 | 409, _)) = self.call(
                "PUT",
                &format!("/memory/note?path=notes/{number}.md"),
                None,
                Some(body),
            ) {
                self.acknowledged.lock().unwrap().notes = number;
                std::thread::sleep(BETWEEN_NOTES);
                number += 1;
            }
        }
    }

    pub fn write_files_and_cycle(&self, mut dice: Dice) {
        const REQUESTS: [&[&str]; 9] = [
            &["sleep", "box"],
            &["sleep", "--cold", "box"],
            &["wake", "box"],
            &["snapshot", "create", "box", "kept", "--cold"],
            &["snapshot", "rm", "kept"],
            &["create", "copy", "-t", "kept"],
            &["rm", "copy"],
            &["create", "new", "--ram", "256M"],
            &["rm", "new"],
        ];
        for number in 1.. {
            if !self.goes_on() {
                return;
            }
            let size = 1 + dice.roll(200_000);
            let script = format!(
                "head -c {size} /dev/urandom >file-{number} && sync file-{number} . && md5sum file-{number}"
            );
            let written = self.host.run(&["exec", "box", "--", "sh", "-c", &script]);
            let requested = self.host.run(REQUESTS[dice.roll(REQUESTS.len())]);

            let mut acknowledged = self.acknowledged.lock().unwrap();
            if written.code == 0 {
                acknowledged.files.push(written.stdout);
            }
            acknowledged.life_cycle_requests += u64::from(requested.code == 0);
        }
    }
}
