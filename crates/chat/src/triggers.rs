//! Stores triggers, which are things that send a chat messages: schedules and webhooks.

use std::collections::HashMap;

use dormouse_base::{ChatId, CredentialId, EndUserId, TriggerId, UserId, clip, now};
use dormouse_store::{Store, Trigger, TriggerSpec};

use crate::chats::Chats;
use crate::error::Error;
use crate::records::{Chat, ChatSpec};

/// The most triggers of each kind. A user and each of their end users are counted separately.
const MAX_TRIGGERS: usize = 200;

#[derive(Clone)]
pub struct Triggers {
    store: Store,
    chats: Chats,
}

impl Triggers {
    pub(crate) fn new(store: Store, chats: Chats) -> Self {
        Self { store, chats }
    }

    /// Adds a trigger to a chat.
    ///
    /// `visitor` is the credential that last ran something in the chat's sandbox. That may be
    /// what is adding a schedule, so revoking it pauses the schedule too.
    pub(crate) async fn add<T: TriggerSpec>(
        &self,
        chat: &Chat,
        spec: T,
        due_at: Option<i64>,
        visitor: Option<&CredentialId>,
    ) -> Result<Trigger<T>, Error> {
        // The triggers are counted while the transaction holds the only writer.
        let mut tx = self.store.begin().await?;
        self.check_limit::<T>(chat).await?;
        let trigger = Trigger {
            id: TriggerId::generate(),
            owner: chat.owner.clone(),
            chat: chat.id.clone(),
            spec,
            due_at,
            paused: false,
            created_at: now(),
        };
        tx.add_trigger(&trigger).await?;
        if let Some(visitor) = visitor {
            tx.set_schedule_visitor(&trigger.id, visitor).await?;
        }
        tx.commit().await?;
        tracing::info!(chat = %chat.id, trigger = %trigger.id, kind = T::KIND, "trigger added");
        Ok(trigger)
    }

    async fn check_limit<T: TriggerSpec>(&self, chat: &Chat) -> Result<(), Error> {
        let existing = self.list_with_end_users::<T>(&chat.owner).await?;
        let count = existing
            .iter()
            .filter(|(_, end_user)| *end_user == chat.spec.end_user)
            .count();
        if count < MAX_TRIGGERS {
            return Ok(());
        }
        let who = match chat.spec.end_user {
            Some(_) => "an end user",
            None => "a user",
        };
        Err(Error::Conflict(format!(
            "{who} may have {MAX_TRIGGERS} {}s; remove one",
            T::KIND
        )))
    }

    /// The owner's triggers of one kind, oldest first.
    pub async fn list<T: TriggerSpec>(&self, owner: &UserId) -> Result<Vec<Trigger<T>>, Error> {
        Ok(self.store.triggers(owner).await?)
    }

    /// The owner's triggers of one kind, each with the end user whose chat it belongs to.
    pub async fn list_with_end_users<T: TriggerSpec>(
        &self,
        owner: &UserId,
    ) -> Result<Vec<(Trigger<T>, Option<EndUserId>)>, Error> {
        let chats: Vec<(ChatId, ChatSpec)> = self.store.chats_with_triggers(owner, T::KIND).await?;
        let specs: HashMap<ChatId, ChatSpec> = chats.into_iter().collect();
        let mut labelled = Vec::new();
        for trigger in self.list::<T>(owner).await? {
            // A trigger that was added between the two queries may have no entry, and is left out.
            if let Some(spec) = specs.get(&trigger.chat) {
                labelled.push((trigger, spec.end_user.clone()));
            }
        }
        Ok(labelled)
    }

    pub async fn remove<T: TriggerSpec>(
        &self,
        owner: &UserId,
        id: &TriggerId,
    ) -> Result<(), Error> {
        if !self.store.remove_trigger::<T>(owner, id).await? {
            return Err(no_such_trigger::<T>(id));
        }
        Ok(())
    }

    /// Removes a trigger only if it is in one of that end user's chats. Any other is not found.
    pub async fn remove_of_end_user<T: TriggerSpec>(
        &self,
        owner: &UserId,
        end_user: &EndUserId,
        id: &TriggerId,
    ) -> Result<(), Error> {
        let Some(trigger) = self.store.trigger::<T>(id).await? else {
            return Err(no_such_trigger::<T>(id));
        };
        let chat = self.chats.by_id(&trigger.chat).await?;
        if chat.spec.end_user.as_ref() != Some(end_user) {
            return Err(no_such_trigger::<T>(id));
        }
        self.remove::<T>(owner, id).await
    }
}

fn no_such_trigger<T: TriggerSpec>(id: &TriggerId) -> Error {
    Error::Missing(format!("there is no {} `{}`", T::KIND, clip(id, 40)))
}
