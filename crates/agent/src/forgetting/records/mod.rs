//! Forgets in what the server stores beside a memory: chats with their files, the log of calls, agents'
//! instructions, browser guidance, sandboxes' audit logs, and the responses that are kept for idempotency keys.
//!
//! Only the fields that hold what someone said are touched, so every record can still be read afterwards.

use std::collections::HashMap;
use std::io;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use dormouse_chat::{AgentSpec, Chat, ChatSpec};
use dormouse_memory::{Eraser, Found, MARK, Memory, Pass, Survey};
use dormouse_store::{EventRow, Specs, Table, Whose};
use serde_json::Value;
use tokio::task::block_in_place;

use crate::context::Context;
use crate::error::Result;

const PAGE: u32 = 256;
/// The fields of events, approvals and triggers that hold free text, at any depth.
const EVENT_FIELDS: &[&str] = &[
    "text", "title", "detail", "input", "output", "message", "failure", "name", "path", "patch",
    "content",
];
/// The same for the model's steps and for calls, where a `name` or a `path` is a tool's.
const CALL_FIELDS: &[&str] = &["text", "arguments", "value", "error"];

fn erase_fields(eraser: &Eraser, record: &mut Value, fields: &[&str]) -> Found {
    let mut found = Found::default();
    match record {
        Value::Array(items) => {
            for item in items {
                found += erase_fields(eraser, item, fields);
            }
        }
        Value::Object(object) => {
            for (name, value) in object {
                let is_free_text = fields.contains(&name.as_str());
                found += if is_free_text {
                    eraser.json(value)
                } else {
                    erase_fields(eraser, value, fields)
                };
            }
        }
        _ => {}
    }
    found
}

/// Erases in one turn's events. An answer, a thought or a call's output comes in pieces, which are read as one text.
fn erase_in_turn(eraser: &Eraser, events: &mut [Value]) -> Found {
    let mut found = Found::default();
    let mut streams: HashMap<String, Vec<usize>> = HashMap::new();
    let mut speech = (String::new(), 0);
    for (index, event) in events.iter_mut().enumerate() {
        let kind = event["type"].as_str().unwrap_or_default().to_owned();
        // These few may arrive in the middle of what the agent says. Any other kind starts a new speech.
        let is_aside = ["sandbox_state", "user_message", "tool_output"].contains(&kind.as_str());
        if !is_aside && kind != speech.0 {
            speech = (kind.clone(), index);
        }
        match kind.as_str() {
            "agent_text" | "agent_thought" => streams
                .entry(format!("speech {}", speech.1))
                .or_default()
                .push(index),
            "tool_output" => streams
                .entry(format!("output {}", event["id"]))
                .or_default()
                .push(index),
            _ => found += erase_fields(eraser, event, EVENT_FIELDS),
        }
    }
    for indexes in streams.into_values() {
        let mut pieces: Vec<String> = indexes
            .iter()
            .map(|&index| {
                events[index]["text"]
                    .as_str()
                    .unwrap_or_default()
                    .to_owned()
            })
            .collect();
        found += eraser.pieces(&mut pieces);
        for (index, piece) in indexes.into_iter().zip(pieces) {
            events[index]["text"] = Value::String(piece);
        }
    }
    found
}

/// Erases in a call's record, and in the text files that were passed to it.
fn erase_in_call(eraser: &Eraser, call: &mut Value) -> Found {
    let mut found = Found::default();
    if let Some(Value::Object(files)) = call.pointer_mut("/input/files") {
        for (path, encoded) in files {
            let Ok(mut content) = BASE64_STANDARD.decode(encoded.as_str().unwrap_or_default())
            else {
                continue;
            };
            found += eraser.file(path, &mut content);
            *encoded = Value::String(BASE64_STANDARD.encode(content));
        }
    }
    found += erase_fields(eraser, call, CALL_FIELDS);
    found
}

/// One walk over the records of a memory's owner, or of its end user.
#[derive(Clone, Copy)]
pub struct Records<'a> {
    pub context: &'a Context,
    pub browsers: &'a dormouse_browser::Browsers,
    pub memory: &'a Memory,
    pub eraser: &'a Eraser,
    pub pass: Pass,
}

impl Records<'_> {
    pub async fn erase(self) -> Result<Survey> {
        let mut survey = self.in_calls().await?;
        survey.merge(self.in_agents().await?);
        survey.merge(self.in_guidance().await?);
        survey.merge(self.in_audit_logs().await?);
        survey.add(
            "responses",
            "kept for idempotency keys",
            self.in_responses().await?,
        );
        for chat in self
            .context
            .chats
            .list(&self.memory.owner.as_str().into())
            .await?
        {
            if chat.spec.end_user.as_deref() != self.memory.end_user.as_deref()
                && !self.reaches_instructions()
            {
                continue;
            }
            let seen = Self {
                pass: Pass::DryRun,
                ..self
            }
            .in_chat(&chat.id)
            .await?;
            if self.pass == Pass::DryRun || seen.places() == 0 {
                survey.merge(seen);
                continue;
            }
            match super::rewriting::rewrite(self.context, &chat, self.in_chat(&chat.id)).await {
                Ok(changed) => survey.merge(changed?),
                Err(crate::Error::Chat(dormouse_chat::Error::NoChat(_))) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(survey)
    }

    fn is_to_store(self, found: &Found) -> bool {
        self.pass == Pass::Apply && found.places > 0
    }

    /// Instructions are the owner's words, in end users' chats too, so forgetting for an end user leaves them.
    fn reaches_instructions(self) -> bool {
        self.memory.end_user.is_none()
    }

    fn whose(self) -> Whose {
        Whose {
            owner: self.memory.owner.clone(),
            end_user: self.memory.end_user.clone(),
        }
    }

    fn erase_in_instructions(self, agent: &mut AgentSpec) -> Found {
        match &mut agent.instructions {
            Some(instructions) if self.reaches_instructions() => self.eraser.text(instructions),
            _ => Found::default(),
        }
    }

    async fn in_agents(self) -> Result<Survey> {
        let (store, owner) = (&self.context.store, &self.memory.owner);
        let mut survey = Survey::default();
        // The transaction keeps other writers out between the read and the write.
        let mut tx = store.begin().await?;
        for mut agent in store.list::<AgentSpec>(Table::Agents, owner).await? {
            let found = self.erase_in_instructions(&mut agent.spec);
            if self.is_to_store(&found) {
                tx.update(Table::Agents, owner, &agent.name, &agent.spec)
                    .await?;
            }
            survey.add("instructions", &agent.name, found);
        }
        tx.commit().await?;
        Ok(survey)
    }

    /// Each chat has a copy of the instructions that its agent had when it began.
    async fn in_copied_instructions(self, chat: &Chat) -> Result<Found> {
        let store = &self.context.store;
        let found = self.erase_in_instructions(&mut chat.spec.agent.clone());
        if self.is_to_store(&found) {
            // It is read again in the transaction, so that no other change of the spec is undone.
            let mut tx = store.begin().await?;
            if let Some(mut current) = store.chat::<ChatSpec>(&chat.id).await? {
                self.erase_in_instructions(&mut current.spec.agent);
                tx.set_chat_spec(&chat.id, &current.spec).await?;
            }
            tx.commit().await?;
        }
        Ok(found)
    }

    async fn in_guidance(self) -> Result<Survey> {
        let mut survey = Survey::default();
        let edit = |site: &str, text: &mut String| {
            if self.eraser.text(&mut site.to_owned()).places > 0 {
                let advice = format!(
                    "a site's name, until `dormouse browser guidance --forget {site}` removes it"
                );
                survey.beyond_reach.insert(advice);
            }
            let found = self.eraser.text(text);
            let is_to_store = self.is_to_store(&found);
            survey.add("guidance", site, found);
            is_to_store
        };
        self.browsers.guidance.edit(&self.whose(), edit).await?;
        Ok(survey)
    }

    /// Only the paths of requests are touched, so that a log still shows which hosts were reached.
    async fn in_audit_logs(self) -> Result<Survey> {
        let mut survey = Survey::default();
        for sandbox in self.context.sandboxes.list(&self.memory.owner) {
            if sandbox.spec.end_user() != self.memory.end_user.as_deref() {
                continue;
            }
            sandbox.audit.flush().await;
            let edit = |path: &mut String| {
                let found = self.eraser.text(path);
                // An entry cannot grow, so the mark must be shorter than any text.
                *path = path.replace(MARK, "*");
                let is_to_store = self.is_to_store(&found);
                survey.add("audit_log", &sandbox.id, found);
                is_to_store
            };
            block_in_place(|| sandbox.audit.edit_paths(edit))
                .map_err(dormouse_memory::Error::Io)?;
        }
        Ok(survey)
    }

    /// The records themselves stay, so that a repeated request is still not carried out twice.
    async fn in_responses(self) -> Result<Found> {
        let whose = self.whose();
        let mut found = Found::default();
        for (id, mut record) in self.context.store.idempotency_records(&whose).await? {
            let Some(body) = record.pointer_mut("/response/body") else {
                continue;
            };
            let in_body = self.eraser.json(body);
            if self.is_to_store(&in_body) {
                self.context
                    .store
                    .replace_idempotency_record(&whose, &id, &record)
                    .await?;
            }
            found += in_body;
        }
        // A response may hold a key or a secret, which a sample would show.
        Ok(Found {
            sample: None,
            ..found
        })
    }

    async fn in_chat(self, id: &str) -> Result<Survey> {
        // The timeline's writer must not be left with what it has read of the old log.
        let _no_journal = self.context.memory.lock(&id).await;
        let mut survey = Survey::default();
        let Some(chat) = self.context.store.chat::<ChatSpec>(id).await? else {
            return Ok(survey);
        };
        survey.add(
            "instructions",
            &chat.agent,
            self.in_copied_instructions(&chat).await?,
        );
        if chat.spec.end_user.as_deref() != self.memory.end_user.as_deref() {
            return Ok(survey);
        }
        survey.add("chat", id, self.in_events(id).await?);
        survey.add("chat", id, self.in_summary(&chat).await?);
        survey.add("model_steps", id, self.in_steps(id).await?);
        survey.add("approvals", id, self.in_specs(Specs::Approvals, id).await?);
        survey.add("automation", id, self.in_specs(Specs::Triggers, id).await?);
        survey.merge(block_in_place(|| self.in_files(id)).map_err(dormouse_memory::Error::Io)?);
        if survey.places() > 0 && matches!(chat.spec.harness, dormouse_chat::Harness::Acp(_)) {
            self.note_old_session(&chat, &mut survey).await?;
        }
        Ok(survey)
    }

    async fn note_old_session(self, chat: &Chat, survey: &mut Survey) -> Result<()> {
        let files = format!(
            "the files of the harness's old session in sandbox {}, until it is deleted",
            chat.sandbox.as_deref().unwrap_or_default()
        );
        survey.beyond_reach.insert(files);
        if !self
            .context
            .store
            .waiting_messages(&chat.id)
            .await?
            .is_empty()
        {
            let turn = format!(
                "the turn that is under way in chat {}; forget again once it has ended",
                chat.id
            );
            survey.beyond_reach.insert(turn);
        }
        Ok(())
    }

    /// Retires the session of each harness that has this memory. Its briefing quoted notes and is in no log, so it may
    /// know the text although its chat shows none of it.
    pub async fn retire_sessions(self) -> Result<Survey> {
        let mut survey = Survey::default();
        for chat in self
            .context
            .chats
            .list(&self.memory.owner.as_str().into())
            .await?
        {
            if !matches!(chat.spec.harness, dormouse_chat::Harness::Acp(_))
                || chat.spec.memory.as_deref() != Some(&self.memory.id)
            {
                continue;
            }
            // It may have been deleted since it was listed.
            let Ok(cursor) = self.context.store.cursor::<Value>(&chat.id).await else {
                continue;
            };
            if cursor["session"].is_null() {
                continue;
            }
            if self.pass == Pass::Apply {
                match super::rewriting::retire_session(self.context, &chat).await {
                    Err(crate::Error::Chat(dormouse_chat::Error::NoChat(_))) => continue,
                    retired => retired?,
                }
            }
            survey.add(
                "session",
                &chat.id,
                Found {
                    places: 1,
                    ..Found::default()
                },
            );
            self.note_old_session(&chat, &mut survey).await?;
        }
        Ok(survey)
    }

    async fn in_events(self, chat: &str) -> Result<Found> {
        let mut found = Found::default();
        let mut turn = Vec::new();
        let mut after = 0;
        loop {
            let page: Vec<EventRow<Value>> = self.context.store.events(chat, after, PAGE).await?;
            if page.is_empty() {
                found += self.in_turn(chat, turn).await?;
                return Ok(found);
            }
            for event in page {
                after = event.seq;
                let is_last = event.body["type"] == "turn_ended";
                turn.push(event);
                if is_last {
                    found += self.in_turn(chat, std::mem::take(&mut turn)).await?;
                }
            }
        }
    }

    async fn in_turn(self, chat: &str, events: Vec<EventRow<Value>>) -> Result<Found> {
        let mut bodies: Vec<Value> = events.iter().map(|event| event.body.clone()).collect();
        let found = block_in_place(|| erase_in_turn(self.eraser, &mut bodies));
        if self.is_to_store(&found) {
            let mut tx = self.context.store.begin().await?;
            for (event, body) in events.into_iter().zip(bodies) {
                if body != event.body {
                    tx.replace_event(chat, event.seq, &body).await?;
                }
            }
            tx.commit().await?;
        }
        Ok(found)
    }

    /// The chat's title, and the copies of its last words that lists show.
    async fn in_summary(self, chat: &Chat) -> Result<Found> {
        let store = &self.context.store;
        let mut title = chat.title.clone().unwrap_or_default();
        let mut found = self.eraser.text(&mut title);
        if self.is_to_store(&found) {
            store.set_chat_title(&chat.id, &title).await?;
        }

        let mut latest: Value =
            serde_json::from_str(chat.latest.as_deref().unwrap_or_default()).unwrap_or_default();
        let in_latest = erase_fields(self.eraser, &mut latest, &["text"]);
        let mut cursor: Value = store.cursor(&chat.id).await?;
        let in_cursor = erase_fields(self.eraser, &mut cursor, &["said", "message"]);
        if self.is_to_store(&in_latest) || self.is_to_store(&in_cursor) {
            let mut tx = store.begin().await?;
            if in_latest.places > 0 {
                tx.replace_chat_latest(&chat.id, &latest).await?;
            }
            tx.set_cursor(&chat.id, &cursor).await?;
            tx.commit().await?;
        }
        // The outbox goes by offsets and cannot be edited. Counting it has the chat rewritten, which empties it.
        found += self.eraser.json(&mut cursor["process"]["outbox"].clone());
        found += in_latest;
        found += in_cursor;
        Ok(found)
    }

    /// Thinking is signed and partly sealed, so it cannot be edited. All of it goes if anything else changes.
    async fn in_steps(self, chat: &str) -> Result<Found> {
        let mut steps: Vec<Value> = self.context.store.steps(chat).await?;
        let mut found = Found::default();
        block_in_place(|| {
            for step in &mut steps {
                found += erase_fields(self.eraser, step, &["text", "arguments", "thinking"]);
                if let Some(Value::Array(parts)) = step.get_mut("parts") {
                    parts.retain(|part| part["type"] != "thinking");
                }
            }
        });
        if self.is_to_store(&found) {
            let mut tx = self.context.store.begin().await?;
            tx.clear_steps(chat).await?;
            for step in &steps {
                tx.add_step(chat, step).await?;
            }
            tx.commit().await?;
        }
        Ok(found)
    }

    async fn in_specs(self, table: Specs, scope: &str) -> Result<Found> {
        let store = &self.context.store;
        let mut found = Found::default();
        for id in store.spec_ids(table, &self.memory.owner, scope).await? {
            let Some(mut spec) = store.spec(table, &id).await? else {
                continue;
            };
            let in_spec = block_in_place(|| match table {
                Specs::EndedCalls => erase_in_call(self.eraser, &mut spec),
                Specs::Approvals | Specs::Triggers => {
                    erase_fields(self.eraser, &mut spec, EVENT_FIELDS)
                }
            });
            if self.is_to_store(&in_spec) {
                store.set_spec(table, &id, &spec).await?;
            }
            found += in_spec;
        }
        Ok(found)
    }

    /// The files that were sent in the chat.
    fn in_files(self, chat: &str) -> io::Result<Survey> {
        let mut survey = Survey::default();
        for entry in std::fs::read_dir(self.context.files.folder_of(&chat.into()))
            .into_iter()
            .flatten()
        {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().into_owned();
            if name.starts_with('.') {
                continue; // It is still being uploaded.
            }
            let mut content = fs_err::read(entry.path())?;
            let found = self.eraser.file(&name, &mut content);
            if self.is_to_store(&found) {
                dormouse_base::write_private(&entry.path(), &content)?;
            }
            survey.add("attachment", &format!("{chat}/{name}"), found);
        }
        Ok(survey)
    }

    /// A call that has yet to end is left whole, since it would be made with a mark in place of its arguments.
    async fn in_calls(self) -> Result<Survey> {
        let mut survey = Survey::default();
        for mut call in self.context.store.open_calls::<Value>().await? {
            let is_theirs = call.owner == self.memory.owner
                && call.end_user.as_deref() == self.memory.end_user.as_deref();
            if is_theirs
                && call.ended_at.is_none()
                && erase_in_call(self.eraser, &mut call.spec).places > 0
            {
                survey.beyond_reach.insert(format!(
                    "call {}, which is under way; forget again once it has ended",
                    call.id
                ));
            }
        }
        let end_user = self.memory.end_user.as_deref().unwrap_or_default();
        survey.add(
            "calls",
            "the log of calls",
            self.in_specs(Specs::EndedCalls, end_user).await?,
        );
        Ok(survey)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_streamed_answer_is_read_whole_and_labels_are_left() {
        let mut events = [
            json!({"type": "agent_text", "text": "An err"}),
            json!({"type": "sandbox_state", "state": "awake"}),
            json!({"type": "agent_text", "text": "or, and no error"}),
            json!({"type": "agent_text", "text": "less end"}),
            json!({"type": "turn_ended", "reason": "error", "message": "an error"}),
        ];
        let found = erase_in_turn(&Eraser::new(&["error".into()]), &mut events);
        let texts = [0, 2, 3].map(|index| events[index]["text"].as_str().unwrap());
        assert_eq!(
            (found.places, texts),
            (2, ["An [forgotten]", ", and no error", "less end"])
        );
        assert_eq!(
            events[4],
            json!({"type": "turn_ended", "reason": "error", "message": "an [forgotten]"})
        );
    }
}
