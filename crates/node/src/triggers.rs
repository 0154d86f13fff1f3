//! Schedules and webhooks as a user manages them.
//!
//! Each is tied to the key or device that added it. Revoking that credential pauses a schedule,
//! and ends a webhook.

use dormouse_base::{EndUserId, TriggerId, UserId};
use dormouse_chat::{Chat, Schedule, Webhook};
use dormouse_store::{Trigger, TriggerSpec};

use crate::chats::record_sender;
use crate::credentials::Credential;
use crate::{Error, Node, Result, end_users};

/// A schedule or a webhook, with the end user of its chat.
pub struct TriggerWithEndUser<T> {
    pub trigger: Trigger<T>,
    pub end_user: Option<EndUserId>,
}

/// A new webhook, with the secret that signs its deliveries.
pub struct AddedWebhook {
    pub webhook: TriggerWithEndUser<Webhook>,
    pub secret: String,
}

/// Lists a user's triggers of one kind, or only those of `end_user` if one is given.
pub async fn list<T: TriggerSpec>(
    node: &Node,
    owner: &UserId,
    end_user: Option<&EndUserId>,
) -> Result<Vec<TriggerWithEndUser<T>>> {
    let all = node.agent.triggers.list_with_end_users::<T>(owner).await?;
    let visible = all
        .into_iter()
        .map(|(trigger, end_user)| TriggerWithEndUser { trigger, end_user })
        .filter(|listed| end_users::is_visible(end_user, listed.end_user.as_ref()))
        .collect();
    Ok(visible)
}

/// Removes a user's trigger. If `end_user` is given, the trigger must be that end user's.
pub async fn remove<T: TriggerSpec>(
    node: &Node,
    owner: &UserId,
    end_user: Option<&EndUserId>,
    id: &TriggerId,
) -> Result<()> {
    let triggers = &node.agent.triggers;
    match end_user {
        Some(end_user) => {
            triggers
                .remove_of_end_user::<T>(owner, end_user, id)
                .await?
        }
        None => triggers.remove::<T>(owner, id).await?,
    }
    Ok(())
}

/// Adds a schedule to a chat. The schedule is paused when `issuer` is revoked.
pub async fn add_schedule(
    node: &Node,
    chat: &Chat,
    issuer: &Credential,
    schedule: Schedule,
) -> Result<TriggerWithEndUser<Schedule>> {
    record_sender(node, chat, issuer).await?;
    let trigger = dormouse_agent::triggers::add_schedule(&node.agent, chat, schedule).await?;
    Ok(TriggerWithEndUser {
        trigger,
        end_user: chat.spec.end_user.clone(),
    })
}

/// Resumes a paused schedule, and ties it to `issuer`. One that is not paused is left as it is.
pub async fn resume_schedule(
    node: &Node,
    issuer: &Credential,
    end_user: Option<&EndUserId>,
    id: &TriggerId,
) -> Result<()> {
    let owner = &issuer.owner;
    let schedules = list::<Schedule>(node, owner, end_user).await?;
    let Some(schedule) = schedules.iter().find(|listed| listed.trigger.id == *id) else {
        return Err(Error::Missing(format!("there is no schedule `{id}`")));
    };
    if !schedule.trigger.paused {
        return Ok(());
    }

    let chat = node.agent.chats.get(owner, &schedule.trigger.chat).await?;
    record_sender(node, &chat, issuer).await?;
    node.store.resume_schedule(owner, id, &issuer.id).await?;
    tracing::info!(chat = %chat.id, schedule = %id, "schedule resumed");
    Ok(())
}

/// Adds a webhook to a chat. The webhook ends when `issuer` is revoked.
pub async fn add_webhook(
    node: &Node,
    chat: &Chat,
    issuer: &Credential,
    text: String,
) -> Result<AddedWebhook> {
    record_sender(node, chat, issuer).await?;
    let trigger = node.agent.webhooks.add(chat, text).await?;
    node.store
        .set_webhook_issuer(&issuer.owner, &trigger.id, &issuer.id)
        .await?;

    let secret = node.agent.webhooks.secret(&trigger.id);
    let webhook = TriggerWithEndUser {
        trigger,
        end_user: chat.spec.end_user.clone(),
    };
    Ok(AddedWebhook { webhook, secret })
}
