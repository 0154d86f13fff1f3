//! Erases in everything that is stored of chats, and retires their harnesses' sessions.

use std::{fs, io, mem};

use dormouse_base::{ChatId, write_private};
use dormouse_chat::{Chat, ChatSpec, Error as ChatError, Harness};
use dormouse_memory::{Error as MemoryError, Found, Pass, Survey};
use dormouse_store::{EventRow, SpecTable};
use serde_json::Value;
use tokio::task::block_in_place;

use super::RecordsPass;
use crate::error::{Error, Result};
use crate::forgetting::{fields, rewriting};

/// How many events are read from the store at once.
const PAGE_SIZE: u32 = 256;

/// Whether the chat's harness keeps a session of its own, in its sandbox.
fn has_own_session(chat: &Chat) -> bool {
    matches!(chat.spec.harness, Harness::Acp(_))
}

impl RecordsPass<'_> {
    /// Retires the session of each harness that has this memory.
    ///
    /// A session's briefing quotes notes and is in no log, so the session may know the text even if
    /// its chat shows none of it.
    pub async fn retire_sessions(self) -> Result<Survey> {
        let mut survey = Survey::default();
        for chat in self.context.chats.list(&self.memory.owner).await? {
            if !self.has_briefed_session(&chat).await {
                continue;
            }
            if self.pass == Pass::Apply {
                match rewriting::retire_session(self.context, &chat).await {
                    Ok(()) => {}
                    Err(Error::Chat(ChatError::NoChat(_))) => continue,
                    Err(error) => return Err(error),
                }
            }

            let found = Found {
                places: 1,
                ..Found::default()
            };
            survey.add("session", &chat.id, found);
            self.report_old_session(&chat, &mut survey).await?;
        }
        Ok(survey)
    }

    /// Whether the chat's harness has a session that was briefed from this memory.
    async fn has_briefed_session(self, chat: &Chat) -> bool {
        if !has_own_session(chat) || chat.spec.memory.as_ref() != Some(&self.memory.id) {
            return false;
        }
        match self.context.store.cursor::<Value>(&chat.id).await {
            Ok(cursor) => !cursor["session"].is_null(),
            // The chat may have been deleted since it was listed.
            Err(_) => false,
        }
    }

    /// Reports what a retired session still holds.
    async fn report_old_session(self, chat: &Chat, survey: &mut Survey) -> Result<()> {
        let sandbox = chat.sandbox.as_deref().unwrap_or_default();
        survey.beyond_reach.insert(format!(
            "the files of the harness's old session in sandbox {sandbox}, until it is deleted"
        ));

        let waiting = self.context.store.waiting_messages(&chat.id).await?;
        if !waiting.is_empty() {
            survey.beyond_reach.insert(format!(
                "the turn that is under way in chat {}; forget again once it has ended",
                chat.id
            ));
        }
        Ok(())
    }

    pub(super) async fn erase_in_chats(self) -> Result<Survey> {
        let dry_run = Self {
            pass: Pass::DryRun,
            ..self
        };
        let mut survey = Survey::default();
        for chat in self.context.chats.list(&self.memory.owner).await? {
            if !self.reaches_content_of(&chat) && !self.reaches_instructions() {
                continue;
            }
            // A chat is stopped only if it has something to erase.
            let preview = dry_run.erase_in_chat(&chat.id).await?;
            if self.pass == Pass::DryRun || preview.places() == 0 {
                survey.merge(preview);
                continue;
            }

            match rewriting::rewrite(self.context, &chat, self.erase_in_chat(&chat.id)).await {
                Ok(erased) => survey.merge(erased?),
                // The chat has been deleted since it was listed.
                Err(Error::Chat(ChatError::NoChat(_))) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(survey)
    }

    /// Whether the chat is with the person whose memory this is.
    fn reaches_content_of(self, chat: &Chat) -> bool {
        chat.spec.end_user == self.memory.end_user
    }

    async fn erase_in_chat(self, id: &ChatId) -> Result<Survey> {
        // The journal must not go on to write what it has read of the old log.
        let _journal_lock = self.context.memory.lock(id).await;
        let mut survey = Survey::default();
        let Some(chat) = self.context.store.chat::<ChatSpec>(id).await? else {
            return Ok(survey);
        };

        let in_instructions = self.erase_in_copied_instructions(&chat).await?;
        survey.add("instructions", &chat.agent, in_instructions);
        if !self.reaches_content_of(&chat) {
            return Ok(survey);
        }

        survey.add("chat", id, self.erase_in_events(id).await?);
        survey.add("chat", id, self.erase_in_title(&chat).await?);
        survey.add("chat", id, self.erase_in_last_words(&chat).await?);
        survey.add("model_steps", id, self.erase_in_steps(id).await?);
        let in_approvals = self.erase_in_specs(SpecTable::Approvals, id).await?;
        survey.add("approvals", id, in_approvals);
        let in_triggers = self.erase_in_specs(SpecTable::Triggers, id).await?;
        survey.add("automation", id, in_triggers);
        let in_files = block_in_place(|| self.erase_in_files(id)).map_err(MemoryError::Io)?;
        survey.merge(in_files);

        if survey.places() > 0 && has_own_session(&chat) {
            self.report_old_session(&chat, &mut survey).await?;
        }
        Ok(survey)
    }

    /// Erases in the chat's copy of the instructions that its agent had when the chat began.
    async fn erase_in_copied_instructions(self, chat: &Chat) -> Result<Found> {
        let found = self.edit_instructions(&mut chat.spec.agent.clone());
        if !self.should_store(&found) {
            return Ok(found);
        }

        // The spec is read again under the transaction, so that no other change to it is undone.
        let store = &self.context.store;
        let mut tx = store.begin().await?;
        if let Some(mut current) = store.chat::<ChatSpec>(&chat.id).await? {
            self.edit_instructions(&mut current.spec.agent);
            tx.set_chat_spec(&chat.id, &current.spec).await?;
        }
        tx.commit().await?;
        Ok(found)
    }

    /// Erases in the chat's log, one turn at a time.
    async fn erase_in_events(self, chat: &ChatId) -> Result<Found> {
        let store = &self.context.store;
        let mut found = Found::default();
        let mut turn = Vec::new();
        let mut after = 0;
        loop {
            let page: Vec<EventRow<Value>> = store.events(chat, after, PAGE_SIZE).await?;
            if page.is_empty() {
                break;
            }
            for event in page {
                after = event.seq;
                let ends_turn = event.body["type"] == "turn_ended";
                turn.push(event);
                if ends_turn {
                    found += self.erase_in_turn(chat, mem::take(&mut turn)).await?;
                }
            }
        }
        found += self.erase_in_turn(chat, turn).await?;
        Ok(found)
    }

    async fn erase_in_turn(self, chat: &ChatId, events: Vec<EventRow<Value>>) -> Result<Found> {
        let mut bodies: Vec<Value> = events.iter().map(|event| event.body.clone()).collect();
        let found = block_in_place(|| fields::erase_in_turn(self.eraser, &mut bodies));
        if !self.should_store(&found) {
            return Ok(found);
        }

        let mut tx = self.context.store.begin().await?;
        for (event, body) in events.into_iter().zip(bodies) {
            if body != event.body {
                tx.replace_event(chat, event.seq, &body).await?;
            }
        }
        tx.commit().await?;
        Ok(found)
    }

    async fn erase_in_title(self, chat: &Chat) -> Result<Found> {
        let mut title = chat.title.clone().unwrap_or_default();
        let found = self.eraser.erase_text(&mut title);
        if self.should_store(&found) {
            self.context.store.set_chat_title(&chat.id, &title).await?;
        }
        Ok(found)
    }

    /// Erases in the copies of the chat's last words: the one that lists show, and the cursor's.
    async fn erase_in_last_words(self, chat: &Chat) -> Result<Found> {
        let store = &self.context.store;
        let latest = chat.latest.as_deref().unwrap_or_default();
        let mut latest: Value = serde_json::from_str(latest).unwrap_or_default();
        let in_latest = fields::erase_in_fields(self.eraser, &mut latest, &["text"]);
        let mut cursor: Value = store.cursor(&chat.id).await?;
        let in_cursor = fields::erase_in_fields(self.eraser, &mut cursor, &["said", "message"]);

        if self.should_store(&in_latest) || self.should_store(&in_cursor) {
            let mut tx = store.begin().await?;
            if in_latest.places > 0 {
                tx.replace_chat_latest(&chat.id, &latest).await?;
            }
            tx.set_cursor(&chat.id, &cursor).await?;
            tx.commit().await?;
        }

        // The outbox goes by offsets, so it cannot be edited. Counting what it holds has the chat
        // rewritten, which empties it.
        let mut outbox = cursor["process"]["outbox"].clone();
        let mut found = self.eraser.erase_json(&mut outbox);
        found += in_latest;
        found += in_cursor;
        Ok(found)
    }

    /// Erases in the messages to and from the model. If any changes, all of its thinking goes too.
    async fn erase_in_steps(self, chat: &ChatId) -> Result<Found> {
        let store = &self.context.store;
        let mut steps: Vec<Value> = store.steps(chat).await?;
        let found = block_in_place(|| fields::erase_in_steps(self.eraser, &mut steps));
        if !self.should_store(&found) {
            return Ok(found);
        }

        let mut tx = store.begin().await?;
        tx.clear_steps(chat).await?;
        for step in &steps {
            tx.add_step(chat, step).await?;
        }
        tx.commit().await?;
        Ok(found)
    }

    /// Erases in the files that were sent in the chat. It blocks.
    fn erase_in_files(self, chat: &ChatId) -> io::Result<Survey> {
        let mut survey = Survey::default();
        // A chat that has had no files has no folder.
        let Ok(entries) = fs::read_dir(self.context.files.folder_of(chat)) else {
            return Ok(survey);
        };
        for entry in entries {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().into_owned();
            let is_being_uploaded = name.starts_with('.');
            if is_being_uploaded {
                continue;
            }

            let path = entry.path();
            let mut content = fs_err::read(&path)?;
            let found = self.eraser.erase_file(&name, &mut content);
            if self.should_store(&found) {
                write_private(&path, &content)?;
            }
            survey.add("attachment", &format!("{chat}/{name}"), found);
        }
        Ok(survey)
    }
}
