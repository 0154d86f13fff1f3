//! Clients that go on working whatever happens to the server, and record what it has acknowledged.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};

use super::dice::Dice;
use crate::support::host::http_client;
use crate::support::{Host, RUNTIME, args};

/// Each chat has at most this many messages that have yet to be answered.
const MAX_QUEUED: u64 = 3;
const BETWEEN_REQUESTS: Duration = Duration::from_millis(250);
const BETWEEN_NOTES: Duration = Duration::from_secs(1);
/// The commands that one client picks from. Many fail, depending on what has gone before.
const LIFE_CYCLE_COMMANDS: [&str; 9] = [
    "sleep box",
    "sleep --cold box",
    "wake box",
    "snapshot create box kept --cold",
    "snapshot rm kept",
    "create copy -t kept",
    "rm copy",
    "create new --ram 256M",
    "rm new",
];

/// The work that the server has said is done or stored. Messages and notes are numbered from 1.
#[derive(Debug, Clone, Default)]
pub struct Acknowledged {
    /// How many messages each chat has accepted, by its id.
    pub messages: BTreeMap<String, u64>,
    pub notes: u64,
    /// The line that `md5sum` has printed for each file that has been synced in the sandbox `box`.
    pub files: Vec<String>,
    pub life_cycle_requests: u64,
}

/// The text of a message, which appends its number to a file and to a note.
pub fn message(chat: &str, number: u64) -> String {
    format!("echo {number} >>turns; echo {number} >>/memory/{chat}.md; sleep 0.1")
}

/// The text of a note.
pub fn note(number: u64) -> String {
    format!("This is note {number}.\n").repeat(200)
}

pub struct Clients<'a> {
    host: &'a Host,
    key: String,
    acknowledged: Mutex<Acknowledged>,
    is_stopped: AtomicBool,
}

impl<'a> Clients<'a> {
    pub fn new(host: &'a Host, chats: &[String]) -> Self {
        let acknowledged = Acknowledged {
            messages: chats.iter().map(|chat| (chat.clone(), 0)).collect(),
            ..Acknowledged::default()
        };
        Self {
            host,
            key: host.key(),
            acknowledged: Mutex::new(acknowledged),
            is_stopped: AtomicBool::new(false),
        }
    }

    pub fn acknowledged(&self) -> Acknowledged {
        self.acknowledged.lock().clone()
    }

    /// Tells every client to return after its current request.
    pub fn stop(&self) {
        self.is_stopped.store(true, Ordering::SeqCst);
    }

    /// Pauses between requests, and returns whether to make another.
    fn pause_then_go_on(&self) -> bool {
        std::thread::sleep(BETWEEN_REQUESTS);
        !self.is_stopped.load(Ordering::SeqCst)
    }

    /// A request to a path below `/api/v1`, or `None` if no server has published its address.
    fn request(&self, method: Method, path: &str) -> Option<RequestBuilder> {
        let record = std::fs::read(self.host.home.join("server.json")).ok()?;
        let address: Value = serde_json::from_slice(&record).ok()?;
        let url = format!("{}/api/v1{path}", address["url"].as_str()?);
        Some(http_client().request(method, url).bearer_auth(&self.key))
    }

    /// Sends each message until it is acknowledged, and only then the next.
    pub fn send_messages(&self, chat: &str) {
        let mut number = 1;
        while self.pause_then_go_on() {
            let has_room = self.queued(chat).is_some_and(|queued| queued < MAX_QUEUED);
            if has_room && self.post_message(chat, number) == Some(202) {
                self.acknowledged
                    .lock()
                    .messages
                    .insert(chat.to_owned(), number);
                number += 1;
            }
        }
    }

    /// How many of a chat's messages have yet to be answered, if a server says.
    fn queued(&self, chat: &str) -> Option<u64> {
        let request = self.request(Method::GET, &format!("/chats/{chat}"))?;
        let (_, described) = try_send(request)?;
        described["waiting"].as_u64()
    }

    /// Returns the status, if a server answers.
    fn post_message(&self, chat: &str, number: u64) -> Option<u16> {
        let request = self
            .request(Method::POST, &format!("/chats/{chat}/messages"))?
            .header("idempotency-key", number)
            .json(&json!({"text": message(chat, number)}));
        let (status, _) = try_send(request)?;
        Some(status)
    }

    /// Writes each note until it is acknowledged, and only then the next.
    pub fn write_notes(&self) {
        let mut number = 1;
        while self.pause_then_go_on() {
            // A conflict says that an earlier try has stored the note.
            if matches!(self.put_note(number), Some(200 | 409)) {
                self.acknowledged.lock().notes = number;
                std::thread::sleep(BETWEEN_NOTES);
                number += 1;
            }
        }
    }

    /// Returns the status, if a server answers.
    fn put_note(&self, number: u64) -> Option<u16> {
        let request = self
            .request(Method::PUT, &format!("/memory/note?path=notes/{number}.md"))?
            .json(&json!({"text": note(number)}));
        let (status, _) = try_send(request)?;
        Some(status)
    }

    /// By turns, writes and syncs a file in `box`, and runs a random life-cycle command.
    pub fn write_files_and_cycle(&self, mut dice: Dice) {
        let mut number = 0;
        while self.pause_then_go_on() {
            number += 1;
            let file = format!("file-{number}");
            let size = 1 + dice.roll(200_000);
            let script =
                format!("head -c {size} /dev/urandom >{file} && sync {file} . && md5sum {file}");
            let written = self.host.exec("box", &["sh", "-c", &script]);
            let command = LIFE_CYCLE_COMMANDS[dice.roll(LIFE_CYCLE_COMMANDS.len())];
            let cycled = self.host.run(&args(command));

            let mut acknowledged = self.acknowledged.lock();
            if written.code == 0 {
                acknowledged.files.push(written.stdout);
            }
            if cycled.code == 0 {
                acknowledged.life_cycle_requests += 1;
            }
        }
    }
}

/// The status and the body of a response, or `None` if no server has answered in full.
fn try_send(request: RequestBuilder) -> Option<(u16, Value)> {
    RUNTIME.block_on(async {
        let response = request.send().await.ok()?;
        let status = response.status().as_u16();
        let body: Value = response.json().await.ok()?;
        Some((status, body))
    })
}
