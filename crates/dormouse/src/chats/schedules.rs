//! Schedules and webhooks.

use dormouse_api::automation::{NewSchedule, NewWebhook, Schedule, Webhook};

use crate::arguments::{ScheduleCommand, WebhookCommand};
use crate::client::{Client, encode};
use crate::output::{self, line, note};

fn start_of(text: &str) -> String {
    text.chars().take(60).collect()
}

async fn resume(client: &Client, id: &str) -> anyhow::Result<()> {
    client
        .post(&format!("/api/v1/schedules/{}/resume", encode(id)), &())
        .await?;
    Ok(())
}

pub async fn schedule(client: &Client, command: ScheduleCommand) -> anyhow::Result<()> {
    match command {
        ScheduleCommand::Add {
            chat,
            cron,
            message: text,
            time_zone,
        } => {
            let time_zone =
                time_zone.or_else(|| jiff::tz::TimeZone::system().iana_name().map(str::to_owned));
            let path = format!("/api/v1/chats/{}/schedules", encode(chat));
            let added: Schedule = client
                .post(
                    &path,
                    &NewSchedule {
                        cron,
                        time_zone,
                        text,
                    },
                )
                .await?
                .json()
                .await?;
            note(format_args!(
                "{} ({}) Next: {}",
                added.description,
                added.time_zone,
                added.next_at.unwrap_or_default()
            ));
            line(added.id);
        }
        ScheduleCommand::Ls(format) => {
            let all: Vec<Schedule> = client.get("/api/v1/schedules").await?;
            let cells = |one: &Schedule| {
                let Schedule {
                    id,
                    chat,
                    cron,
                    time_zone,
                    next_at,
                    paused,
                    text,
                    ..
                } = one.clone();
                let next = if paused.is_some() {
                    "paused".to_owned()
                } else {
                    next_at.unwrap_or_default()
                };
                [id, chat, cron, time_zone, next, start_of(&text)]
            };
            output::list_with_end_users(
                format,
                &all,
                ["ID", "CHAT", "CRON", "ZONE", "NEXT", "MESSAGE"],
                cells,
                |one| one.end_user.clone(),
            );
            for one in &all {
                if let Some(why) = &one.paused {
                    note(format_args!(
                        "note: {0} is paused, because {why}; next: dormouse schedule resume {0}",
                        one.id
                    ));
                }
            }
        }
        ScheduleCommand::Resume { id: Some(id), .. } => resume(client, &id).await?,
        ScheduleCommand::Resume { id: None, .. } => {
            let mut paused: Vec<Schedule> = client.get("/api/v1/schedules").await?;
            paused.retain(|one| one.paused.is_some());
            for one in &paused {
                resume(client, &one.id).await?;
            }
            note(format_args!("schedules resumed: {}", paused.len()));
        }
        ScheduleCommand::Rm { id } => {
            client
                .delete(&format!("/api/v1/schedules/{}", encode(id)))
                .await?
        }
    }
    Ok(())
}

pub async fn webhook(client: &Client, command: WebhookCommand) -> anyhow::Result<()> {
    match command {
        WebhookCommand::Add {
            chat,
            message: text,
            format,
        } => {
            let path = format!("/api/v1/chats/{}/webhooks", encode(chat));
            let added: Webhook = client
                .post(&path, &NewWebhook { text })
                .await?
                .json()
                .await?;
            match format.json {
                true => output::json(&added),
                false => line(format_args!(
                    "{}\n{}",
                    added.url,
                    added.secret.unwrap_or_default()
                )),
            }
        }
        WebhookCommand::Ls(format) => {
            let all: Vec<Webhook> = client.get("/api/v1/webhooks").await?;
            let cells = |one: &Webhook| {
                [
                    one.id.clone(),
                    one.chat.clone(),
                    one.url.clone(),
                    start_of(&one.text),
                ]
            };
            output::list_with_end_users(
                format,
                &all,
                ["ID", "CHAT", "URL", "MESSAGE"],
                cells,
                |one| one.end_user.clone(),
            );
        }
        WebhookCommand::Rm { id } => {
            client
                .delete(&format!("/api/v1/webhooks/{}", encode(id)))
                .await?
        }
    }
    Ok(())
}
