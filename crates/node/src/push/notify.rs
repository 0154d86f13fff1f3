//! Tells devices that a turn has finished or failed, or needs its owner.
//!
//! A device that shows the app is told later, once it no longer does, and only if the news is still unread. News is
//! marked as told only afterwards, so a server that dies meanwhile leaves it to the next.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{anyhow, bail};
use dormouse_base::{ChatId, UserId};
use dormouse_chat::{Chat, Latest};
use dormouse_store::Device;
use serde_json::json;
use tokio::sync::broadcast::error::RecvError;
use tokio::task::JoinHandle;

use crate::App;

/// The waits before each try, for a service that is down or busy.
const TRIES: [u64; 5] = [0, 2, 10, 60, 300];

pub async fn keep_telling(app: App) {
    let (mut news, mut telling) = (
        app.agent.log.subscribe_to_news(),
        HashMap::<ChatId, (i64, JoinHandle<()>)>::new(),
    );
    let mut chats = app.store.chats_with_untold_news().await.unwrap_or_default();
    loop {
        telling.retain(|_, (_, task)| !task.is_finished());
        for id in chats {
            let Ok(Some::<Chat>(chat)) = app.store.chat(&id).await else {
                continue;
            };
            if chat.news_seq > chat.told_seq
                && telling.get(&id).is_none_or(|(seq, _)| *seq < chat.news_seq)
            {
                let outdated = telling.insert(
                    id,
                    (chat.news_seq, tokio::spawn(tell_all(app.clone(), chat))),
                );
                outdated.into_iter().for_each(|(_, task)| task.abort());
            }
        }
        chats = match news.recv().await {
            Ok(id) => vec![id],
            Err(RecvError::Lagged(_)) => {
                app.store.chats_with_untold_news().await.unwrap_or_default()
            }
            Err(RecvError::Closed) => return,
        };
    }
}

async fn tell_all(app: App, chat: Chat) {
    let devices = app
        .store
        .devices(&chat.owner)
        .await
        .unwrap_or_default()
        .into_iter()
        .filter(|device| device.push.is_some());
    let (visible, hidden): (Vec<_>, Vec<_>) =
        devices.partition(|device| app.devices.is_visible(&device.id));
    let tell_these = async |devices: Vec<Device>| {
        let each = devices.iter().map(|device| async {
            if let Err(error) = tell(&app, &chat, &device.id).await {
                tracing::warn!(
                    "device {} was not told of chat {}: {error:#}",
                    device.id,
                    chat.id
                );
            }
        });
        futures_util::future::join_all(each).await;
        let _ = app.store.mark_chat_told(&chat.id, chat.news_seq).await; // At worst it is told again.
    };
    // A screen that stays on must not have each restart tell the phones again.
    match (hidden.is_empty(), visible.is_empty()) {
        (false, false) => {
            futures_util::future::join(tell_these(hidden), tell_these(visible))
                .await
                .0
        }
        _ => tell_these([hidden, visible].concat()).await,
    }
}

async fn tell(app: &App, chat: &Chat, device: &str) -> anyhow::Result<()> {
    let Latest { kind, text } = Latest::of(chat).ok_or_else(|| anyhow!("it has no news"))?;
    let mut title = chat.title.as_ref().unwrap_or(&chat.agent).clone();
    if let Some(end_user) = &chat.spec.end_user {
        title = format!("End user {end_user}: {title}");
    }
    let message =
        json!({"chat": chat.id, "seq": chat.news_seq, "kind": kind, "title": title, "text": text})
            .to_string();
    let mut trouble = anyhow!("it was not tried");
    for wait in TRIES {
        tokio::time::sleep(Duration::from_secs(wait)).await;
        app.devices.hidden(device).await;
        let now: Option<Chat> = app.store.chat(&chat.id).await?;
        let device = app
            .store
            .devices(&chat.owner)
            .await?
            .into_iter()
            .find(|other| other.id == device);
        let Some(device) = device.filter(|_| now.is_some_and(|now| now.read_seq < chat.news_seq))
        else {
            return Ok(());
        };
        match send(app, &device, &chat.id, &message).await? {
            Ok(()) => return Ok(()),
            Err(passing) => trouble = passing,
        }
    }
    Err(trouble)
}

/// Tells each of the owner's devices of something that belongs to no chat.
pub async fn send_notice(app: App, owner: UserId, text: String) {
    let message = json!({"kind": "notice", "title": "dormouse", "text": text}).to_string();
    for device in app.store.devices(&owner).await.unwrap_or_default() {
        if device.push.is_some()
            && let Err(error) | Ok(Err(error)) = send(&app, &device, "notice", &message).await
        {
            tracing::warn!("device {} was not given a notice: {error:#}", device.id);
        }
    }
}

pub async fn send_test(app: &App, device: &Device) -> anyhow::Result<()> {
    let message =
        json!({"kind": "test", "title": "dormouse", "text": "Notifications work on this device."});
    send(app, device, "test", &message.to_string()).await?
}

/// The inner error is one that may pass.
async fn send(
    app: &App,
    device: &Device,
    topic: &str,
    message: &str,
) -> anyhow::Result<anyhow::Result<()>> {
    let subscription = serde_json::from_str(
        device
            .push
            .as_deref()
            .ok_or_else(|| anyhow!("it has no subscription"))?,
    )?;
    let status = match app
        .gateway
        .send(
            app.devices
                .sender
                .request(&subscription, topic, message.as_bytes())?,
        )
        .await
    {
        Ok(reply) => reply.status(),
        Err(why) => return Ok(Err(anyhow!("the push service cannot be reached: {why}"))),
    };
    match status.as_u16() {
        200..300 => Ok(Ok(())),
        429 | 500.. => Ok(Err(anyhow!("the push service answered {status}"))),
        404 | 410 => {
            app.store.set_device_push(&device.id, None).await?;
            bail!("its subscription has ended")
        }
        _ => bail!(
            "the push service answered {status}; Apple's wants `server.push_contact` to be a real address"
        ),
    }
}
