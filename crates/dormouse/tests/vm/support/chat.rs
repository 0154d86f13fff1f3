//! One chat, through the API.

use serde_json::{Value, json};

use super::host::send;
use super::{Host, eventually};

pub struct Chat<'a> {
    pub host: &'a Host,
    pub id: String,
    pub sandbox: String,
}

/// What happened from a message to the end of its turn.
#[derive(Debug)]
pub struct Turn(pub Vec<Value>);

impl Turn {
    pub fn all(&self, kind: &str, field: &str) -> Vec<&str> {
        self.0
            .iter()
            .filter(|event| event["type"] == kind)
            .map(|event| event[field].as_str().unwrap_or_default())
            .collect()
    }

    /// The agent's text, without the pieces that were discarded.
    pub fn text(&self) -> String {
        let is_discarded = |piece: &Value| {
            let mut discards = self
                .0
                .iter()
                .filter(|event| event["type"] == "answer_discarded");
            discards.any(|event| {
                (event["first"].as_u64()..=event["last"].as_u64()).contains(&piece["seq"].as_u64())
            })
        };
        let pieces = self
            .0
            .iter()
            .filter(|event| event["type"] == "agent_text" && !is_discarded(event));
        pieces
            .map(|event| event["text"].as_str().unwrap())
            .collect()
    }

    pub fn notices(&self) -> String {
        self.all("notice", "text").join("\n")
    }

    pub fn reason(&self) -> &str {
        self.all("turn_ended", "reason")[0]
    }

    #[track_caller]
    pub fn answer(&self) -> String {
        assert_eq!(self.reason(), "end_turn", "{self:#?}");
        self.text().trim_end().to_owned()
    }

    #[track_caller]
    pub fn error(&self) -> &str {
        assert_eq!(self.reason(), "error", "{self:#?}");
        self.all("turn_ended", "message")[0]
    }
}

pub fn parse_events(stream: &str) -> Vec<Value> {
    let parse = |block: &str| {
        let (id, data) = block.strip_prefix("id: ")?.split_once("\ndata: ")?;
        let event: Value = serde_json::from_str(data).unwrap();
        assert_eq!(event["seq"].to_string(), id);
        Some(event)
    };
    stream.split("\n\n").filter_map(parse).collect()
}

impl<'a> Chat<'a> {
    pub fn new(host: &'a Host, agent: &str) -> Self {
        let (status, chat) = host.api("POST", &format!("/api/v1/agents/{agent}/chats"), json!({}));
        assert_eq!(status, 201, "{chat}");
        Self {
            host,
            id: chat["id"].as_str().unwrap().into(),
            sandbox: chat["sandbox"].as_str().unwrap().into(),
        }
    }

    pub fn of_end_user(host: &'a Host, agent: &str, end_user: &str) -> Self {
        let (status, chat) = host.api_for(
            end_user,
            "POST",
            &format!("/api/v1/agents/{agent}/chats"),
            json!({}),
        );
        assert_eq!(status, 201, "{chat}");
        Self::find(host, chat["id"].as_str().unwrap())
    }

    /// The latest one.
    pub fn latest(host: &'a Host) -> Self {
        Self::find(host, host.json(&["chats", "ls"])[0]["id"].as_str().unwrap())
    }

    pub fn find(host: &'a Host, id: &str) -> Self {
        let (_, chat) = host.api("GET", &format!("/api/v1/chats/{id}"), Value::Null);
        Self {
            host,
            id: id.into(),
            sandbox: chat["sandbox"].as_str().unwrap().into(),
        }
    }

    /// The messages that no person has sent.
    pub fn sent_by(&self, sender: &str) -> Vec<Value> {
        self.events()
            .into_iter()
            .filter(|event| event["from"] == sender)
            .collect()
    }

    /// The turn of such a message, counting from 0.
    pub fn woken_by(&self, sender: &str, index: usize) -> Turn {
        self.finish(eventually(sender, || {
            self.sent_by(sender).get(index)?["seq"].as_u64()
        }))
    }

    pub fn request(&self, method: &str, rest: &str) -> reqwest::RequestBuilder {
        self.host
            .request(method, &format!("/api/v1/chats/{}{rest}", self.id))
            .header("x-api-key", self.host.key())
    }

    pub fn post(&self, rest: &str, body: Value) -> (u16, Value) {
        self.host
            .api("POST", &format!("/api/v1/chats/{}{rest}", self.id), body)
    }

    /// Returns the turn's number.
    pub fn send(&self, text: &str) -> u64 {
        let (status, accepted) = self.post("/messages", json!({"text": text}));
        assert_eq!(status, 202, "{accepted}");
        accepted["seq"].as_u64().unwrap()
    }

    /// The whole log, which must be numbered from 1 with no gap.
    pub fn events(&self) -> Vec<Value> {
        let events = parse_events(&send(self.request("GET", "/events?follow=false")).1);
        assert!(
            (1..).zip(&events).all(|(seq, event)| event["seq"] == seq),
            "{events:#?}"
        );
        events
    }

    /// The first event of this kind since the turn started. It fails if the turn ends without one.
    #[track_caller]
    pub fn wait_for(&self, turn: u64, kind: &str) -> Value {
        eventually(kind, || {
            let events: Vec<_> = self
                .events()
                .into_iter()
                .skip_while(|event| event["turn"] != turn)
                .collect();
            // A real harness may try hosts of its own accord, and those requests are not what a test waits for.
            let found = events
                .iter()
                .filter(|event| event["rule"].is_null())
                .find(|event| event["type"] == kind || event["type"] == "turn_ended")?;
            assert_eq!(found["type"], kind, "{events:#?}");
            Some(found.clone())
        })
    }

    pub fn finish(&self, turn: u64) -> Turn {
        let end = self.wait_for(turn, "turn_ended")["seq"].as_u64();
        Turn(
            self.events()
                .into_iter()
                .skip_while(|event| event["turn"] != turn)
                .take_while(|event| event["seq"].as_u64() <= end)
                .collect(),
        )
    }

    pub fn say(&self, text: &str) -> Turn {
        self.finish(self.send(text))
    }

    pub fn answer(&self, asked: &Value, option: &str) -> (u16, Value) {
        self.post(
            &format!("/approvals/{}", asked["approval"].as_str().unwrap()),
            json!({"option": option}),
        )
    }

    /// Runs a script in the chat's sandbox.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.host
            .run(&["exec", &self.sandbox, "--", "bash", "-c", script])
            .ok()
    }

    pub fn go_cold(&self) {
        self.host.run(&["sleep", "--cold", &self.sandbox]).ok();
    }
}
