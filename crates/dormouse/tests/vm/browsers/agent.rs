//! Runs `tools` in a chat's sandbox, as an agent that uses the browser would.

use std::process::Child;

use serde_json::Value;

use super::reference;
use crate::support::chat::Chat;
use crate::support::host::Ran;
use crate::support::{Host, wait_until};
use crate::tools::{agent, spawn_tools};

pub const SCHEDULER: &str = "cloud_browser_scheduler";

pub struct Agent<'a> {
    pub chat: Chat<'a>,
}

/// A call for which the user has been asked.
pub struct Asked {
    pub ran: Ran,
    /// The request for approval.
    pub question: Value,
}

impl<'a> Agent<'a> {
    /// Creates an agent that may reach these hosts, and starts a chat with it.
    pub fn create(host: &'a Host, name: &str, allowed_hosts: &[&str]) -> Self {
        let mut options = vec!["--harness", "shell"];
        for &allowed in allowed_hosts {
            options.extend(["--allow", allowed]);
        }
        Self {
            chat: agent(host, name, &options),
        }
    }

    /// Starts a call that waits for its result however long an approval takes.
    pub fn spawn(&self, words: &[&str]) -> Child {
        let words = [words, &["--wait", "600"]].concat();
        spawn_tools(self.chat.host, &self.chat.sandbox, &words)
    }

    pub fn run(&self, words: &[&str]) -> Ran {
        Ran::of(self.spawn(words))
    }

    /// Makes a call that must ask the user one question, and answers that with `option`.
    #[track_caller]
    pub fn run_answering(&self, words: &[&str], option: &str) -> Asked {
        let mut running = self.spawn(words);
        let mut question = Value::Null;
        wait_until("a question", || {
            question = self.chat.describe()["approvals"][0].clone();
            !question.is_null() || running.try_wait().unwrap().is_some()
        });
        if question.is_null() {
            panic!("{words:?} has asked nothing: {:?}", Ran::of(running));
        }

        let (status, body) = self.chat.answer(&question, option);
        assert!((200..300).contains(&status), "{status} {body}");
        Asked {
            ran: Ran::of(running),
            question,
        }
    }

    #[track_caller]
    pub fn json(&self, words: &[&str]) -> Value {
        let printed = self.run(&[words, &["--json"]].concat()).ok();
        serde_json::from_str(&printed).unwrap()
    }

    /// Acquires a lease on a browser, and returns it.
    #[track_caller]
    pub fn acquire(&self, options: &[&str]) -> Value {
        self.json(&[&[SCHEDULER, "acquire"], options].concat())
    }

    /// Calls an action of `cloud_browser`.
    pub fn browse(&self, words: &[&str]) -> Ran {
        self.run(&[&["cloud_browser"], words].concat())
    }

    /// Navigates to a URL, which must succeed, and returns what the action prints.
    #[track_caller]
    pub fn open(&self, url: &str) -> String {
        self.browse(&["navigate", url]).ok()
    }

    #[track_caller]
    pub fn snapshot(&self) -> String {
        self.browse(&["snapshot"]).ok()
    }

    /// The reference of the element with this name, in a fresh snapshot.
    #[track_caller]
    pub fn find(&self, name: &str) -> String {
        reference(&self.snapshot(), name)
    }

    /// Calls `vault fill`.
    pub fn fill(&self, options: &[&str]) -> Ran {
        self.run(&[&["vault", "fill"], options].concat())
    }

    /// Calls an action of `cloud_browser` that saves a file, and returns the file's content.
    pub fn saved_file(&self, words: &[&str]) -> Vec<u8> {
        let Chat { host, sandbox, .. } = &self.chat;
        let result = self.json(&[&["cloud_browser"], words].concat());
        let path = result["files"][0].as_str().unwrap();
        host.run(&["cp", &format!("{sandbox}:{path}"), "saved"])
            .ok();
        std::fs::read(host.folder.join("saved")).unwrap()
    }
}
