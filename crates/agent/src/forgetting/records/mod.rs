//! Erases in what the server stores beside a memory.
//!
//! That is the log of calls, agents' instructions, browser guidance, sandboxes' audit logs, the
//! responses that are kept for idempotency keys, and chats, which have a file of their own.

mod chats;

use dormouse_browser::Browsers;
use dormouse_chat::AgentSpec;
use dormouse_memory::{Eraser, Error as MemoryError, Found, MARK, Memory, Pass, Survey};
use dormouse_store::{Principal, SpecTable, Table};
use serde_json::Value;
use tokio::task::block_in_place;

use super::fields::{EVENT_FIELDS, erase_in_call, erase_in_fields};
use crate::context::Context;
use crate::error::Result;

/// One pass over the records of a memory's owner, or of its end user if it has one.
///
/// Each `erase_in_…` method reports what it finds, and stores its changes unless this is a dry run.
#[derive(Clone, Copy)]
pub struct RecordsPass<'a> {
    pub context: &'a Context,
    pub browsers: &'a Browsers,
    pub memory: &'a Memory,
    pub eraser: &'a Eraser,
    pub pass: Pass,
}

impl RecordsPass<'_> {
    /// Erases in every kind of record.
    pub async fn erase(self) -> Result<Survey> {
        let mut survey = self.erase_in_calls().await?;
        survey.merge(self.erase_in_agents().await?);
        survey.merge(self.erase_in_guidance().await?);
        survey.merge(self.erase_in_audit_logs().await?);
        survey.merge(self.erase_in_responses().await?);
        survey.merge(self.erase_in_chats().await?);
        Ok(survey)
    }

    /// Whether the record in which this was found should be written back.
    fn should_store(self, found: &Found) -> bool {
        self.pass == Pass::Apply && found.places > 0
    }

    /// Whether agents' instructions are erased in.
    ///
    /// They are the owner's words, even in end users' chats, so an end user's request leaves them.
    fn reaches_instructions(self) -> bool {
        self.memory.end_user.is_none()
    }

    fn principal(self) -> Principal {
        Principal {
            owner: self.memory.owner.clone(),
            end_user: self.memory.end_user.clone(),
        }
    }

    /// Erases in the calls that have ended, and reports those under way that hold the text.
    ///
    /// A call under way is left whole, since it would be made with marks in its arguments.
    async fn erase_in_calls(self) -> Result<Survey> {
        let mut survey = Survey::default();
        for mut call in self.context.store.open_calls::<Value>().await? {
            let is_in_scope =
                call.owner == self.memory.owner && call.end_user == self.memory.end_user;
            if !is_in_scope || call.ended_at.is_some() {
                continue;
            }
            if erase_in_call(self.eraser, &mut call.spec).places > 0 {
                survey.beyond_reach.insert(format!(
                    "call {}, which is under way; forget again once it has ended",
                    call.id
                ));
            }
        }

        let end_user = self.memory.end_user.as_deref().unwrap_or_default();
        let found = self.erase_in_specs(SpecTable::EndedCalls, end_user).await?;
        survey.add("calls", "the log of calls", found);
        Ok(survey)
    }

    /// Erases in a table's rows. `scope` is an end user for calls, and a chat for the others.
    async fn erase_in_specs(self, table: SpecTable, scope: &str) -> Result<Found> {
        let store = &self.context.store;
        let mut total = Found::default();
        for id in store.spec_ids(table, &self.memory.owner, scope).await? {
            let Some(mut spec) = store.spec(table, &id).await? else {
                continue;
            };
            let found = block_in_place(|| match table {
                SpecTable::EndedCalls => erase_in_call(self.eraser, &mut spec),
                SpecTable::Approvals | SpecTable::Triggers => {
                    erase_in_fields(self.eraser, &mut spec, EVENT_FIELDS)
                }
            });
            if self.should_store(&found) {
                store.set_spec(table, &id, &spec).await?;
            }
            total += found;
        }
        Ok(total)
    }

    async fn erase_in_agents(self) -> Result<Survey> {
        let store = &self.context.store;
        let owner = &self.memory.owner;
        let mut survey = Survey::default();
        // The transaction keeps other writers out between the read and the write.
        let mut tx = store.begin().await?;
        for mut agent in store.list::<AgentSpec>(Table::Agents, owner).await? {
            let found = self.edit_instructions(&mut agent.spec);
            if self.should_store(&found) {
                tx.update(Table::Agents, owner, &agent.name, &agent.spec)
                    .await?;
            }
            survey.add("instructions", &agent.name, found);
        }
        tx.commit().await?;
        Ok(survey)
    }

    /// Erases in an agent's instructions, without storing them.
    fn edit_instructions(self, agent: &mut AgentSpec) -> Found {
        match &mut agent.instructions {
            Some(instructions) if self.reaches_instructions() => {
                self.eraser.erase_text(instructions)
            }
            _ => Found::default(),
        }
    }

    async fn erase_in_guidance(self) -> Result<Survey> {
        let mut survey = Survey::default();
        let edit = |site: &str, text: &mut String| {
            let in_site_name = self.eraser.erase_text(&mut site.to_owned());
            if in_site_name.places > 0 {
                survey.beyond_reach.insert(format!(
                    "a site's name, until `dormouse browser guidance --forget {site}` removes it"
                ));
            }

            let found = self.eraser.erase_text(text);
            let should_store = self.should_store(&found);
            survey.add("guidance", site, found);
            should_store
        };
        self.browsers.guidance.edit(&self.principal(), edit).await?;
        Ok(survey)
    }

    /// Erases only in the paths of requests, so that a log still shows which hosts were reached.
    async fn erase_in_audit_logs(self) -> Result<Survey> {
        let mut survey = Survey::default();
        for sandbox in self.context.sandboxes.list(&self.memory.owner) {
            if sandbox.spec.end_user() != self.memory.end_user {
                continue;
            }
            sandbox.audit.flush().await;

            let edit = |path: &mut String| {
                let found = self.eraser.erase_text(path);
                // An entry cannot grow, so the mark must be shorter than any text.
                *path = path.replace(MARK, "*");
                let should_store = self.should_store(&found);
                survey.add("audit_log", &sandbox.id, found);
                should_store
            };
            block_in_place(|| sandbox.audit.edit_paths(edit)).map_err(MemoryError::Io)?;
        }
        Ok(survey)
    }

    /// Erases in the responses that are kept for idempotency keys.
    ///
    /// The records themselves stay, so that a repeated request is still not carried out twice.
    async fn erase_in_responses(self) -> Result<Survey> {
        let store = &self.context.store;
        let principal = self.principal();
        let mut total = Found::default();
        for (id, mut record) in store.idempotency_records(&principal).await? {
            let Some(body) = record.pointer_mut("/response/body") else {
                continue;
            };
            let found = self.eraser.erase_json(body);
            if self.should_store(&found) {
                store
                    .replace_idempotency_record(&principal, &id, &record)
                    .await?;
            }
            total += found;
        }

        // A response may hold a key or a secret, which a sample would show.
        total.sample = None;
        let mut survey = Survey::default();
        survey.add("responses", "kept for idempotency keys", total);
        Ok(survey)
    }
}
