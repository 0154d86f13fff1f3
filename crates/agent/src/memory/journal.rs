//! Writes a chat's ended turns into its memory, with the owner's secrets taken out.
//!
//! The memory gets each batch twice over: as turns for its timeline, and as a line of JSON for each
//! event. The store keeps the number of the last event that has been written.

use std::collections::HashMap;
use std::sync::Arc;

use dormouse_api::units::timestamp;
use dormouse_base::UserId;
use dormouse_chat::{Chat, ChatSpec, Entry, Event, StopReason};
use dormouse_memory::{Memory, OUTPUT_OMITTED, TurnRecord};
use dormouse_redact::Redactor;
use dormouse_store::{Store, Table};
use secrecy::{ExposeSecret, SecretString};
use serde_json::{Value, json};

use super::{AgentMemory, batch};
use crate::error::Result;

/// What a link to the vault has in it. Whoever has such a link can write to the vault.
const VAULT_LINK: &str = "/#/vault/";

impl AgentMemory {
    /// Writes the turns that an earlier server had not got to, for every chat.
    pub async fn catch_up(self: Arc<Self>) {
        for user in self.store.users().await.unwrap_or_default() {
            let chats = self.store.chats::<ChatSpec>(&user.id).await;
            for chat in chats.unwrap_or_default() {
                self.record(&chat).await;
            }
        }
    }

    /// Writes all of the chat's ended turns that the memory does not have yet.
    pub(super) async fn write_journal(&self, chat: &Chat, memory: &Memory) -> Result<()> {
        let _lock = self.lock(&chat.id).await;
        loop {
            let after = self.last_written(chat).await?;
            let batch = batch::read(&self.store, &chat.id, after).await?;
            let Some(last) = batch.entries.last() else {
                return Ok(());
            };

            let redactor = self.redactor(&chat.owner).await?;
            let mut transcript = Transcript::new(&self.store, chat, redactor);
            for entry in &batch.entries {
                transcript.add(entry).await?;
            }
            if batch.omitted > 0 {
                let gap = json!({"type": OUTPUT_OMITTED, "events": batch.omitted});
                transcript.add_line(gap, last);
            }

            memory
                .journal(&chat.id, &chat.agent, &transcript.turns, transcript.lines)
                .await?;
            self.store
                .upsert(Table::Journals, &chat.owner, &chat.id, &last.seq)
                .await?;
        }
    }

    /// Writes the chat's ended turns and then a summary of it. Returns the summary's path.
    pub(super) async fn write_summary(
        &self,
        chat: &Chat,
        memory: &Memory,
        summary: &str,
    ) -> Result<String> {
        self.write_journal(chat, memory).await?;
        let summary = self.redactor(&chat.owner).await?.redact(summary);
        Ok(memory.keep_summary(&chat.id, &chat.agent, &summary).await?)
    }

    /// The number of the chat's last event that is in its memory, or 0 if none is.
    async fn last_written(&self, chat: &Chat) -> Result<i64> {
        let stored = self
            .store
            .get::<i64>(Table::Journals, &chat.owner, &chat.id)
            .await?;
        Ok(stored.map_or(0, |row| row.spec))
    }

    /// A redactor for the owner's secrets, the bucket's key, and the owner's memories' credentials.
    async fn redactor(&self, owner: &UserId) -> Result<Redactor> {
        let mut secrets = self.secrets.values_to_redact(owner).await?;
        if let Some(bucket) = &self.memories.storage().bucket
            && let Some(key) = &bucket.key
        {
            secrets.push(SecretString::from(key.secret.clone()));
        }
        for memory in self.memories.all() {
            if memory.owner == *owner {
                let issued = memory.issued_secrets();
                secrets.extend(issued.into_iter().map(SecretString::from));
            }
        }
        let values = secrets.iter().map(|secret| secret.expose_secret());
        Ok(Redactor::new(values))
    }
}

/// One batch in the forms that a memory takes. Every text in it has been redacted.
struct Transcript<'a> {
    store: &'a Store,
    chat: &'a Chat,
    redactor: Redactor,
    /// The messages whose turns have not started yet, by their numbers.
    waiting_messages: HashMap<i64, Value>,
    turns: Vec<TurnRecord>,
    /// A line of JSON for each event.
    lines: String,
}

impl<'a> Transcript<'a> {
    fn new(store: &'a Store, chat: &'a Chat, redactor: Redactor) -> Self {
        Self {
            store,
            chat,
            redactor,
            waiting_messages: HashMap::new(),
            turns: Vec::new(),
            lines: String::new(),
        }
    }

    async fn add(&mut self, entry: &Entry) -> Result<()> {
        let redacted = self.redact(&entry.body);
        match &entry.body {
            Event::Notice { text } if text.contains(VAULT_LINK) => return Ok(()),
            Event::UserMessage { .. } => {
                self.waiting_messages.insert(entry.seq, redacted.clone());
            }
            Event::TurnStarted { turn } => self.start_turn(*turn, entry.time).await?,
            event => {
                if let Some(turn) = self.turns.last_mut() {
                    add_to_turn(turn, event, &redacted);
                }
            }
        }
        self.add_line(redacted, entry);
        Ok(())
    }

    /// Adds `event` as a line, with the chat that it is from and the number and time of `entry`.
    fn add_line(&mut self, mut event: Value, entry: &Entry) {
        event["chat"] = json!(self.chat.id);
        event["agent"] = json!(self.chat.agent);
        event["seq"] = json!(entry.seq);
        event["time"] = json!(timestamp(entry.time));
        // The lines are a stored format, in which keys are sorted.
        event.sort_all_objects();
        self.lines += &format!("{event}\n");
    }

    async fn start_turn(&mut self, number: i64, time: i64) -> Result<()> {
        let message = match self.waiting_messages.remove(&number) {
            Some(message) => message,
            // The message has waited behind a turn that is in an earlier batch.
            None => self.read_message(number).await?,
        };
        self.turns.push(TurnRecord {
            number,
            time,
            from: message["from"].as_str().unwrap_or("user").into(),
            message: text_field(&message, "text").into(),
            ..TurnRecord::default()
        });
        Ok(())
    }

    async fn read_message(&self, number: i64) -> Result<Value> {
        let entries: Vec<Entry> = self.store.events(&self.chat.id, number - 1, 1).await?;
        match entries.first() {
            Some(entry) => Ok(self.redact(&entry.body)),
            None => Ok(Value::Null),
        }
    }

    fn redact(&self, event: &Event) -> Value {
        let mut value = json!(event);
        self.redactor.redact_json(&mut value);
        value
    }
}

/// Adds what the timeline shows of an event to its turn. Texts are taken only from `redacted`.
fn add_to_turn(turn: &mut TurnRecord, event: &Event, redacted: &Value) {
    match event {
        Event::AgentText { .. } => {
            turn.answer += text_field(redacted, "text");
            turn.answer += "\n";
        }
        Event::ToolCall { .. } => turn.tools.push(text_field(redacted, "title").into()),
        Event::TurnEnded { ending, .. } if ending.reason != StopReason::EndTurn => {
            let message = text_field(redacted, "message");
            let failure = format!("{} {message}", ending.reason.as_str());
            turn.failure = Some(failure.trim_end().into());
        }
        _ => {}
    }
}

fn text_field<'a>(event: &'a Value, name: &str) -> &'a str {
    event[name].as_str().unwrap_or_default()
}
