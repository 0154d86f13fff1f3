//! The stored record of which pull request a chat follows, and of when to poll it next.
//!
//! This module never talks to a forge: `polling` does that.

use dormouse_base::{ChatId, TriggerId, now};
use dormouse_chat::{Chat, Checkout, Event};
use dormouse_forge::{Pull, PullState};
use dormouse_gateway::is_chat_branch;
use dormouse_store::{Trigger, TriggerSpec};
use serde::{Deserialize, Serialize};

use super::branches::{self, Ownership};
use super::working_copy::require_checkout;
use crate::context::Context;
use crate::error::Error;

/// A chat's watch on its pull request. This is a stored format: add fields, and change none.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Watch {
    /// Whether failed checks and review comments are sent to the chat as messages.
    pub wakes: bool,
    pub pull: Option<Pull>,
    /// The branch that the pull request is from, or would be from.
    pub branch: String,
    /// The ids of the checks and comments that have been dealt with.
    pub(super) seen: Vec<String>,
    /// How many times checks alone have failed since a person last had a say.
    #[serde(rename = "check_wakes")]
    pub(super) check_failures: u32,
    /// What went wrong at the last poll. The chat has been told of it.
    #[serde(rename = "trouble")]
    pub(super) last_error: Option<String>,
}

impl TriggerSpec for Watch {
    const KIND: &str = "pull";
}

fn trigger_id(chat: &ChatId) -> TriggerId {
    format!("pull-{chat}").into()
}

impl Watch {
    /// The watch of a new chat. It is not due, and does not wake the chat.
    pub(super) fn new_trigger(chat: &Chat, checkout: &Checkout) -> Trigger<Self> {
        Trigger {
            id: trigger_id(&chat.id),
            owner: chat.owner.clone(),
            chat: chat.id.clone(),
            spec: Self {
                branch: checkout.branch.clone(),
                ..Self::default()
            },
            due_at: None,
            paused: false,
            created_at: chat.created_at,
        }
    }

    /// The pull request, if it was open when it was last seen.
    pub(super) fn open_pull(&self) -> Option<&Pull> {
        self.pull
            .as_ref()
            .filter(|pull| pull.state == PullState::Open)
    }

    /// Records the pull request. Returns a notice for the chat if it is new, or in a new state.
    pub(super) fn set_pull(&mut self, pull: Pull) -> Option<String> {
        let number = pull.number;
        let is_known = self
            .pull
            .as_ref()
            .is_some_and(|known| known.number == number && known.state == pull.state);
        let notice = match pull.state {
            PullState::Open => format!("pull request #{number} is open: {}", pull.url),
            PullState::Closed => format!("pull request #{number} has been closed"),
            PullState::Merged => format!("pull request #{number} has been merged"),
        };
        self.pull = Some(pull);
        if is_known { None } else { Some(notice) }
    }
}

/// The chat's watch, if it has a repository.
pub async fn watch(context: &Context, chat: &ChatId) -> Result<Option<Watch>, Error> {
    let trigger = context.store.trigger::<Watch>(&trigger_id(chat)).await?;
    Ok(trigger.map(|trigger| trigger.spec))
}

/// Changes the chat's watch, if it has one. `change` may return a notice for the chat.
pub(super) async fn update(
    context: &Context,
    chat: &ChatId,
    change: impl FnOnce(&mut Trigger<Watch>) -> Option<String>,
) -> Result<(), Error> {
    // The watch is read under the transaction, so that no other change is lost.
    let mut tx = context.store.begin().await?;
    let Some(mut trigger) = context.store.trigger::<Watch>(&trigger_id(chat)).await? else {
        return Ok(());
    };
    if let Some(text) = change(&mut trigger) {
        tx.append_event(chat, &Event::Notice { text }).await?;
    }
    tx.update_trigger(&trigger).await?;
    Ok(context.log.commit(tx, chat).await?)
}

/// Sets whether failed checks and review comments are sent to the chat.
pub async fn set_wakes(context: &Context, chat: &Chat, wakes: bool) -> Result<(), Error> {
    require_checkout(chat)?;
    update(context, &chat.id, |trigger| {
        trigger.spec.wakes = wakes;
        trigger.spec.check_failures = 0;
        trigger.due_at = Some(now());
        None
    })
    .await
}

/// Makes the watch due, since the agent may have opened a pull request or pushed to one.
pub(crate) async fn check_pull_soon(context: &Context, chat: &ChatId) -> Result<(), Error> {
    update(context, chat, |trigger| {
        trigger.due_at = Some(now());
        None
    })
    .await
}

/// Points the watch at the branch that the agent has moved to, unless that is another chat's.
pub(super) async fn follow_branch(
    context: &Context,
    chat: &Chat,
    branch: &str,
) -> Result<(), Error> {
    let (Some(checkout), Some(sandbox)) = (&chat.spec.checkout, &chat.sandbox) else {
        return Ok(());
    };
    if !is_chat_branch(branch) {
        return Ok(());
    }
    let current = watch(context, &chat.id).await?;
    if current.is_none_or(|current| current.branch == branch) {
        return Ok(());
    }
    let ownership = branches::ownership(&context.store, &checkout.fence, sandbox, branch).await?;
    if ownership == Ownership::Taken {
        return Ok(());
    }

    update(context, &chat.id, |trigger| {
        trigger.spec.branch = branch.into();
        trigger.due_at = Some(now());
        None
    })
    .await
}

/// Points the watch at a pull request that the host has opened from `branch`.
pub(super) async fn follow_pull(
    context: &Context,
    chat: &ChatId,
    branch: &str,
    pull: Pull,
) -> Result<(), Error> {
    update(context, chat, |trigger| {
        trigger.spec.branch = branch.into();
        trigger.due_at = Some(now());
        trigger.spec.set_pull(pull)
    })
    .await
}
