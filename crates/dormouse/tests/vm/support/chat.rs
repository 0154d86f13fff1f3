//! Drives one chat through the API, and reads its events.

use serde_json::{Value, json};

use super::host::send;
use super::{Host, eventually};

pub struct Chat<'a> {
    pub host: &'a Host,
    pub id: String,
    pub sandbox: String,
}

/// A chat without the borrow of its host, so that a fixture can own both.
pub struct ChatIds {
    pub id: String,
    pub sandbox: String,
}

impl ChatIds {
    pub fn on<'a>(&self, host: &'a Host) -> Chat<'a> {
        Chat {
            host,
            id: self.id.clone(),
            sandbox: self.sandbox.clone(),
        }
    }
}

/// The events from the start of a turn to its end.
#[derive(Debug)]
pub struct Turn(pub Vec<Value>);

impl Turn {
    pub fn events_of(&self, kind: &str) -> Vec<&Value> {
        let events = self.0.iter();
        events.filter(|event| event["type"] == kind).collect()
    }

    /// The string `field` of each event of this kind, or "" for one that lacks it.
    pub fn all(&self, kind: &str, field: &str) -> Vec<&str> {
        self.events_of(kind)
            .into_iter()
            .map(|event| event[field].as_str().unwrap_or_default())
            .collect()
    }

    /// The agent's text, without the pieces that were discarded.
    pub fn text(&self) -> String {
        self.events_of("agent_text")
            .into_iter()
            .filter(|piece| !self.is_discarded(piece))
            .map(|piece| piece["text"].as_str().unwrap())
            .collect()
    }

    fn is_discarded(&self, piece: &Value) -> bool {
        let seq = piece["seq"].as_u64();
        self.events_of("answer_discarded").iter().any(|discard| {
            let first = discard["first"].as_u64();
            let last = discard["last"].as_u64();
            (first..=last).contains(&seq)
        })
    }

    /// The turn's notices, one a line.
    pub fn notices(&self) -> String {
        self.all("notice", "text").join("\n")
    }

    /// Why the turn ended.
    pub fn reason(&self) -> &str {
        self.all("turn_ended", "reason")[0]
    }

    /// The tokens that the turn used.
    pub fn usage(&self) -> &Value {
        &self.0.last().unwrap()["usage"]
    }

    /// Asserts that the turn ended normally, and returns the agent's text.
    #[track_caller]
    pub fn answer(&self) -> String {
        assert_eq!(self.reason(), "end_turn", "{self:#?}");
        self.text().trim_end().to_owned()
    }

    /// Asserts that the turn failed, and returns its error message.
    #[track_caller]
    pub fn error(&self) -> &str {
        assert_eq!(self.reason(), "error", "{self:#?}");
        self.all("turn_ended", "message")[0]
    }
}

/// Parses a chat's server-sent events, and checks that the id of each is its `seq`.
pub fn parse_events(stream: &str) -> Vec<Value> {
    stream.split("\n\n").filter_map(parse_event).collect()
}

fn parse_event(block: &str) -> Option<Value> {
    let (id, data) = block.strip_prefix("id: ")?.split_once("\ndata: ")?;
    let event: Value = serde_json::from_str(data).unwrap();
    assert_eq!(event["seq"].to_string(), id);
    Some(event)
}

impl<'a> Chat<'a> {
    /// Starts a chat with an agent.
    pub fn new(host: &'a Host, agent: &str) -> Self {
        let path = format!("/api/v1/agents/{agent}/chats");
        let (status, chat) = host.api("POST", &path, json!({}));
        assert_eq!(status, 201, "{chat}");
        Self {
            host,
            id: chat["id"].as_str().unwrap().into(),
            sandbox: chat["sandbox"].as_str().unwrap().into(),
        }
    }

    /// Starts a chat with an agent, on behalf of an end user.
    pub fn of_end_user(host: &'a Host, agent: &str, end_user: &str) -> Self {
        let path = format!("/api/v1/agents/{agent}/chats");
        let (status, chat) = host.api_for(end_user, "POST", &path, json!({}));
        assert_eq!(status, 201, "{chat}");
        Self::find(host, chat["id"].as_str().unwrap())
    }

    /// The host's latest chat.
    pub fn latest(host: &'a Host) -> Self {
        let chats = host.json(&["chats", "ls"]);
        Self::find(host, chats[0]["id"].as_str().unwrap())
    }

    pub fn find(host: &'a Host, id: &str) -> Self {
        let chat = host.get(&format!("/api/v1/chats/{id}"));
        Self {
            host,
            id: id.into(),
            sandbox: chat["sandbox"].as_str().unwrap().into(),
        }
    }

    pub fn ids(&self) -> ChatIds {
        ChatIds {
            id: self.id.clone(),
            sandbox: self.sandbox.clone(),
        }
    }

    /// The chat as the API describes it now.
    pub fn describe(&self) -> Value {
        self.host.get(&self.path(""))
    }

    fn path(&self, rest: &str) -> String {
        format!("/api/v1/chats/{}{rest}", self.id)
    }

    /// A request with the operator's key, to the chat's path followed by `rest`.
    pub fn request(&self, method: &str, rest: &str) -> reqwest::RequestBuilder {
        self.host
            .request(method, &self.path(rest))
            .header("x-api-key", self.host.key())
    }

    /// Posts to the chat's path followed by `rest`.
    pub fn post(&self, rest: &str, body: Value) -> (u16, Value) {
        self.host.api("POST", &self.path(rest), body)
    }

    /// Sends a message, and returns the number of its turn.
    pub fn send(&self, text: &str) -> u64 {
        let (status, accepted) = self.post("/messages", json!({"text": text}));
        assert_eq!(status, 202, "{accepted}");
        accepted["seq"].as_u64().unwrap()
    }

    /// Sends a message, and waits for the end of its turn.
    pub fn say(&self, text: &str) -> Turn {
        self.finish(self.send(text))
    }

    /// Answers a request for approval with one of its options.
    pub fn answer(&self, asked: &Value, option: &str) -> (u16, Value) {
        let approval = asked["approval"].as_str().unwrap();
        self.post(&format!("/approvals/{approval}"), json!({"option": option}))
    }

    /// The whole log, which must be numbered from 1 with no gap.
    pub fn events(&self) -> Vec<Value> {
        let (_, stream) = send(self.request("GET", "/events?follow=false"));
        let events = parse_events(&stream);
        for (seq, event) in (1..).zip(&events) {
            assert_eq!(event["seq"], seq, "{events:#?}");
        }
        events
    }

    /// The first event of the log that `matches`.
    pub fn find_event(&self, matches: impl Fn(&Value) -> bool) -> Option<Value> {
        self.events().into_iter().find(matches)
    }

    fn events_since(&self, turn: u64) -> Vec<Value> {
        let events = self.events().into_iter();
        events.skip_while(|event| event["turn"] != turn).collect()
    }

    /// The messages from a kind of sender that is not a person, such as `agent` or `tool`.
    pub fn sent_by(&self, sender: &str) -> Vec<Value> {
        let events = self.events().into_iter();
        events.filter(|event| event["from"] == sender).collect()
    }

    /// Waits for the whole turn of a message from `sender`. `index` counts those from 0.
    pub fn woken_by(&self, sender: &str, index: usize) -> Turn {
        let turn = eventually(sender, || self.sent_by(sender).get(index)?["seq"].as_u64());
        self.finish(turn)
    }

    /// Waits for the first event of this kind in a turn. Fails if the turn ends without one.
    #[track_caller]
    pub fn wait_for(&self, turn: u64, kind: &str) -> Value {
        eventually(kind, || {
            let events = self.events_since(turn);
            // A real harness may try hosts of its own accord. Its requests to reach them have a
            // `rule`, and are not what a test waits for.
            let found = events
                .iter()
                .filter(|event| event["rule"].is_null())
                .find(|event| event["type"] == kind || event["type"] == "turn_ended")?;
            assert_eq!(found["type"], kind, "{events:#?}");
            Some(found.clone())
        })
    }

    /// Waits for the end of a turn.
    pub fn finish(&self, turn: u64) -> Turn {
        let end = self.wait_for(turn, "turn_ended")["seq"].as_u64();
        let mut events = self.events_since(turn);
        events.retain(|event| event["seq"].as_u64() <= end);
        Turn(events)
    }

    /// Runs a bash script in the chat's sandbox, which must succeed, and returns its output.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.host.sh_in(&self.sandbox, script)
    }

    /// Stops the chat's sandbox, and discards its RAM.
    pub fn go_cold(&self) {
        self.host.run(&["sleep", "--cold", &self.sandbox]).ok();
    }
}
