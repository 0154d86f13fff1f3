//! Reads a chat's ended turns out of its log for its memory, with the owner's secrets taken out.

use std::collections::HashMap;
use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use dormouse_chat::{Chat, ChatSpec, Entry, Event, Recall};
use dormouse_memory::{Memory, Turn};
use dormouse_sandbox::SecretSpec;
use dormouse_store::Table;
use secrecy::ExposeSecret;
use serde_json::{Value, json};

use super::Clerk;
use crate::error::Result;

const PAGE: u32 = 256;
/// Of one batch. Past it, a turn's further output is left out.
const MAX_BYTES: usize = 32 << 20;
const MAX_TURNS: usize = 100;
/// A shorter one would be found in any text.
const SHORTEST_SECRET: usize = 6;

/// Each form in which a secret may stand.
struct Secrets(Vec<String>);

/// In base64 it looks another way after each count of bytes before it, and its ends depend on their neighbours.
fn forms(value: &str) -> impl Iterator<Item = String> {
    let in_base64 = (0..3)
        .map(|skipped| BASE64_STANDARD_NO_PAD.encode(&value.as_bytes()[skipped..][..(value.len() - skipped) / 3 * 3]));
    let plain = [value.into(), url::form_urlencoded::byte_serialize(value.as_bytes()).collect()];
    plain.into_iter().chain(in_base64.filter(|form| form.len() >= SHORTEST_SECRET))
}

impl Secrets {
    fn scrub(&self, value: &mut Value) {
        match value {
            Value::String(text) => self.0.iter().for_each(|secret| *text = text.replace(secret, "[secret]")),
            Value::Array(all) => all.iter_mut().for_each(|one| self.scrub(one)),
            Value::Object(all) => all.values_mut().for_each(|one| self.scrub(one)),
            _ => {}
        }
    }
}

/// A secret may be cut between two pieces of a stream, so they are joined.
fn add(events: &mut Vec<Entry>, next: Entry) {
    match (events.last_mut().map(|last| &mut last.body), &next.body) {
        (Some(Event::AgentText { text }), Event::AgentText { text: more })
        | (Some(Event::AgentThought { text }), Event::AgentThought { text: more }) => text.push_str(more),
        (Some(Event::ToolOutput { id, text }), Event::ToolOutput { id: same, text: more }) if id == same => {
            text.push_str(more)
        }
        _ => events.push(next),
    }
}

impl Clerk {
    async fn secrets(&self, owner: &str) -> Result<Secrets> {
        let mut values = Vec::new();
        for secret in self.store.secrets::<SecretSpec>(owner).await? {
            values.push(self.store.unseal(&secret)?);
        }
        values.extend(self.store.sealed_values(owner).await?);
        values.extend(
            self.memories
                .storage()
                .bucket
                .iter()
                .flat_map(|bucket| bucket.key.clone())
                .map(|(_, secret)| secret.into()),
        );
        let credentials = self
            .memories
            .all()
            .into_iter()
            .filter(|memory| memory.owner == owner)
            .flat_map(|memory| memory.issued_secrets());
        values.extend(credentials.map(Into::into));
        Ok(Secrets(
            values
                .iter()
                .map(ExposeSecret::expose_secret)
                .filter(|value| value.len() >= SHORTEST_SECRET)
                .flat_map(forms)
                .collect(),
        ))
    }

    /// The events after `after`, up to the end of a turn.
    async fn ended(&self, chat: &str, mut after: i64) -> Result<Vec<Entry>> {
        let (mut events, mut whole, mut bytes, mut turns) = (Vec::new(), 0, 0, 0);
        loop {
            let page: Vec<Entry> = self.store.events(chat, after, PAGE).await?;
            let Some(last) = page.last() else { break };
            after = last.seq;
            for entry in page {
                bytes += json!(entry.body).to_string().len();
                let is_end = matches!(entry.body, Event::TurnEnded { .. });
                if is_end
                    || bytes < MAX_BYTES
                    || matches!(entry.body, Event::UserMessage { .. } | Event::TurnStarted { .. })
                {
                    add(&mut events, entry);
                }
                (whole, turns) = if is_end { (events.len(), turns + 1) } else { (whole, turns) };
                if is_end && (turns == MAX_TURNS || bytes > MAX_BYTES / 2) {
                    return Ok(events);
                }
            }
        }
        events.truncate(whole);
        Ok(events)
    }

    pub(super) async fn write_up(&self, chat: &Chat, memory: &Memory) -> Result<()> {
        let _alone = self.turns.take(chat.id.clone()).await;
        loop {
            let after = self.store.get(Table::Journals, &chat.owner, &chat.id).await?.map_or(0, |row| row.spec);
            let events = self.ended(&chat.id, after).await?;
            let Some(last) = events.last().map(|entry| entry.seq) else { return Ok(()) };
            let (secrets, mut lines, mut turns) = (self.secrets(&chat.owner).await?, String::new(), Vec::<Turn>::new());
            let clean = |entry: &Entry| {
                let mut value = json!(entry.body);
                secrets.scrub(&mut value);
                value
            };
            let mut messages = HashMap::new();
            for entry in &events {
                let mut event = clean(entry);
                let text = |key: &str| event[key].as_str().unwrap_or_default();
                match (&entry.body, turns.last_mut()) {
                    (Event::UserMessage { .. }, _) => drop(messages.insert(entry.seq, event.clone())),
                    (&Event::TurnStarted { turn: number }, _) => {
                        // It may have waited behind a turn that is recorded already.
                        let message = match messages.remove(&number) {
                            Some(message) => message,
                            None => {
                                self.store.events(&chat.id, number - 1, 1).await?.first().map(clean).unwrap_or_default()
                            }
                        };
                        let [from, message] = [("from", "user"), ("text", "")]
                            .map(|(key, otherwise)| message[key].as_str().unwrap_or(otherwise).into());
                        turns.push(Turn { number, time: entry.time, from, message, ..Turn::default() });
                    }
                    // Whoever has such a link can write to the vault.
                    (Event::Notice { text }, _) if text.contains("/#/vault/") => continue,
                    (Event::AgentText { .. }, Some(turn)) => turn.answer += &format!("{}\n", text("text")),
                    (Event::ToolCall { .. }, Some(turn)) => turn.tools.push(text("title").into()),
                    (Event::TurnEnded { ending, .. }, Some(turn)) if ending.reason != "end_turn" => {
                        turn.trouble = Some(format!("{} {}", ending.reason, text("message")).trim_end().into())
                    }
                    _ => {}
                }
                for (key, value) in [
                    ("chat", json!(chat.id)),
                    ("agent", json!(chat.agent)),
                    ("seq", json!(entry.seq)),
                    ("time", json!(dormouse_api::units::timestamp(entry.time))),
                ] {
                    event[key] = value;
                }
                lines += &format!("{event}\n");
            }
            memory.journal(&chat.id, &chat.agent, &turns, lines).await?;
            self.store.put(Table::Journals, &chat.owner, &chat.id, &last, true).await?;
        }
    }

    pub(super) async fn write_summary(&self, chat: &Chat, memory: &Memory, summary: &str) -> Result<String> {
        self.write_up(chat, memory).await?;
        let mut summary = json!(summary);
        self.secrets(&chat.owner).await?.scrub(&mut summary);
        Ok(memory.keep_summary(&chat.id, &chat.agent, summary.as_str().unwrap_or_default()).await?)
    }

    /// Records what an earlier server had not got to.
    pub async fn catch_up(self: Arc<Self>) {
        for user in self.store.users().await.unwrap_or_default() {
            for chat in self.store.chats::<ChatSpec>(&user.id).await.unwrap_or_default() {
                self.record(&chat).await;
            }
        }
    }
}
