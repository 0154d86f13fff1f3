//! Notifies devices when a chat's turn has finished or failed, or needs its owner.
//!
//! A device that shows the app is notified later, once it no longer does, and only if the event is
//! still unread. The store records a notification as sent only afterwards, so a crash can repeat
//! one but never lose one.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use dormouse_base::{ChatId, DeviceId, UserId};
use dormouse_chat::{Chat, Latest};
use dormouse_store::Device;
use futures_util::future::{join, join_all};
use serde_json::json;
use tokio::sync::broadcast::error::RecvError;
use tokio::task::JoinHandle;

use super::web_push::Subscription;
use crate::Node;

/// The seconds to wait before each attempt, for a push service that is down or busy.
const ATTEMPT_DELAYS: [u64; 5] = [0, 2, 10, 60, 300];

/// The task that notifies devices of one event in a chat.
struct Notifier {
    notifiable_seq: i64,
    task: JoinHandle<()>,
}

/// What a push service made of a message, unless it refused the message for good.
enum Delivery {
    Accepted,
    /// The service is down or busy, and may accept the message later.
    Deferred(anyhow::Error),
}

/// Sends every chat's notifications as they fall due, for as long as the server runs.
pub async fn send_notifications(node: Arc<Node>) {
    let mut due_chats = node.agent.log.subscribe_to_notifications();
    let mut notifiers = HashMap::<ChatId, Notifier>::new();
    let mut due = chats_with_notifications_due(&node).await;
    loop {
        notifiers.retain(|_, notifier| !notifier.task.is_finished());
        for id in due {
            start_notifier(&node, id, &mut notifiers).await;
        }
        due = match due_chats.recv().await {
            Ok(id) => vec![id],
            Err(RecvError::Lagged(_)) => chats_with_notifications_due(&node).await,
            Err(RecvError::Closed) => return,
        };
    }
}

async fn chats_with_notifications_due(node: &Node) -> Vec<ChatId> {
    let chats = node.store.chats_with_notifications_due().await;
    chats.unwrap_or_else(|error| {
        tracing::warn!(%error, "cannot list the chats that have a notification due");
        Vec::new()
    })
}

/// Starts sending a chat's latest notification, and gives up on its older ones.
async fn start_notifier(node: &Arc<Node>, id: ChatId, notifiers: &mut HashMap<ChatId, Notifier>) {
    let chat: Chat = match node.store.chat(&id).await {
        Ok(Some(chat)) => chat,
        Ok(None) => return,
        Err(error) => {
            tracing::warn!(chat = %id, %error, "cannot read a chat that has a notification due");
            return;
        }
    };
    let notifiable_seq = chat.notifiable_seq;
    let was_sent = notifiable_seq <= chat.notified_seq;
    let running = notifiers.get(&id);
    let is_under_way = running.is_some_and(|notifier| notifier.notifiable_seq >= notifiable_seq);
    if was_sent || is_under_way {
        return;
    }

    let task = tokio::spawn(notify_all_devices(node.clone(), chat));
    if let Some(outdated) = notifiers.insert(
        id,
        Notifier {
            notifiable_seq,
            task,
        },
    ) {
        outdated.task.abort();
    }
}

async fn notify_all_devices(node: Arc<Node>, chat: Chat) {
    let devices = subscribed_devices(&node, &chat.owner).await;
    let (visible, hidden): (Vec<_>, Vec<_>) = devices
        .into_iter()
        .partition(|device| node.push.is_visible(&device.id));

    if hidden.is_empty() {
        notify_group(&node, &chat, &visible).await;
    } else if visible.is_empty() {
        notify_group(&node, &chat, &hidden).await;
    } else {
        // Whichever group finishes first records the notification as sent. Otherwise a screen that
        // stays on would have each restart notify the phones again.
        let to_hidden = notify_group(&node, &chat, &hidden);
        let to_visible = notify_group(&node, &chat, &visible);
        join(to_hidden, to_visible).await;
    }
}

/// Notifies each of these devices, and then records the chat's notification as sent.
async fn notify_group(node: &Node, chat: &Chat, devices: &[Device]) {
    let mut notifications = Vec::new();
    for device in devices {
        notifications.push(notify_or_warn(node, chat, &device.id));
    }
    join_all(notifications).await;

    // If this fails, the worst that follows is a repeated notification.
    if let Err(error) = node
        .store
        .mark_chat_notified(&chat.id, chat.notifiable_seq)
        .await
    {
        tracing::warn!(chat = %chat.id, %error, "cannot record that a notification was sent");
    }
}

async fn notify_or_warn(node: &Node, chat: &Chat, device: &DeviceId) {
    if let Err(error) = notify_device(node, chat, device).await {
        let error = format!("{error:#}");
        tracing::warn!(%device, chat = %chat.id, %error, "a device was not told of a chat");
    }
}

async fn notify_device(node: &Node, chat: &Chat, device: &DeviceId) -> anyhow::Result<()> {
    let message = notification_json(chat)?;
    let mut last_failure = anyhow!("it was not tried");
    for delay in ATTEMPT_DELAYS {
        tokio::time::sleep(Duration::from_secs(delay)).await;
        node.push.wait_until_hidden(device).await;

        // While this waited, the event may have been read, or the device signed out.
        let current: Option<Chat> = node.store.chat(&chat.id).await?;
        let is_unread = current.is_some_and(|current| current.read_seq < chat.notifiable_seq);
        if !is_unread {
            return Ok(());
        }
        let devices = node.store.devices(&chat.owner).await?;
        let Some(device) = devices.into_iter().find(|other| other.id == *device) else {
            return Ok(());
        };

        match send(node, &device, &chat.id, &message).await? {
            Delivery::Accepted => return Ok(()),
            Delivery::Deferred(failure) => last_failure = failure,
        }
    }
    Err(last_failure)
}

/// The JSON from which the app's service worker makes a notification.
fn notification_json(chat: &Chat) -> anyhow::Result<String> {
    let Latest { kind, text } = Latest::of(chat).context("it has nothing to notify of")?;
    let mut title = chat.title.as_ref().unwrap_or(&chat.agent).clone();
    if let Some(end_user) = &chat.spec.end_user {
        title = format!("End user {end_user}: {title}");
    }
    let message = json!({
        "chat": chat.id,
        "seq": chat.notifiable_seq,
        "kind": kind,
        "title": title,
        "text": text,
    });
    Ok(message.to_string())
}

/// Tells each of the owner's devices of something that belongs to no chat.
pub async fn send_notice(node: Arc<Node>, owner: UserId, text: String) {
    let message = json!({"kind": "notice", "title": "dormouse", "text": text}).to_string();
    for device in subscribed_devices(&node, &owner).await {
        if let Err(error) = send_once(&node, &device, "notice", &message).await {
            let error = format!("{error:#}");
            tracing::warn!(device = %device.id, %error, "a device was not given a notice");
        }
    }
}

/// Sends a device a message at once, so that its owner can see that notifications work.
pub async fn send_test(node: &Node, device: &Device) -> anyhow::Result<()> {
    let text = "Notifications work on this device.";
    let message = json!({"kind": "test", "title": "dormouse", "text": text}).to_string();
    send_once(node, device, "test", &message).await
}

async fn subscribed_devices(node: &Node, user: &UserId) -> Vec<Device> {
    let mut devices = node.store.devices(user).await.unwrap_or_else(|error| {
        tracing::warn!(%user, %error, "cannot list the devices to notify");
        Vec::new()
    });
    devices.retain(|device| device.push.is_some());
    devices
}

/// Sends a message that is not worth a second attempt.
async fn send_once(node: &Node, device: &Device, topic: &str, message: &str) -> anyhow::Result<()> {
    match send(node, device, topic, message).await? {
        Delivery::Accepted => Ok(()),
        Delivery::Deferred(failure) => Err(failure),
    }
}

/// Hands a message to the device's push service. An error means that trying again would not help.
async fn send(
    node: &Node,
    device: &Device,
    topic: &str,
    message: &str,
) -> anyhow::Result<Delivery> {
    let subscription = device.push.as_deref().context("it has no subscription")?;
    let subscription: Subscription = serde_json::from_str(subscription)?;
    let sender = &node.push.sender;
    let request = sender.request(&subscription, topic, message.as_bytes())?;

    let status = match node.gateway.send(request).await {
        Ok(reply) => reply.status(),
        Err(reason) => {
            let failure = anyhow!("the push service cannot be reached: {reason}");
            return Ok(Delivery::Deferred(failure));
        }
    };
    match status.as_u16() {
        200..300 => Ok(Delivery::Accepted),
        429 | 500.. => {
            let failure = anyhow!("the push service answered {status}");
            Ok(Delivery::Deferred(failure))
        }
        404 | 410 => {
            node.store.set_device_push(&device.id, None).await?;
            bail!("its subscription has ended")
        }
        _ => bail!(
            "the push service answered {status}; \
             Apple's wants `server.push_contact` to be a real address"
        ),
    }
}
