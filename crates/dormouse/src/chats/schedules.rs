//! `schedule`: sends messages to a chat at set times.

use clap::{Args, Subcommand};
use dormouse_api::automation::{NewSchedule, Schedule};
use jiff::tz::TimeZone;

use super::{MESSAGE_CHARS, chat_path};
use crate::client::{Client, encode};
use crate::output::{self, Format, line, note, notice};

const SCHEDULES: &str = "/api/v1/schedules";

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Add a schedule, and print its id.
    Add(AddArgs),
    /// List schedules.
    Ls(Format),
    /// Resume a schedule that was paused because its device was logged out or its key replaced.
    Resume {
        /// The schedule's id.
        #[arg(required_unless_present = "all")]
        id: Option<String>,
        /// Resume every paused schedule.
        #[arg(long, conflicts_with = "id")]
        all: bool,
    },
    /// Delete a schedule.
    Rm {
        /// The schedule's id.
        id: String,
    },
}

pub async fn run(client: &Client, command: Command) -> anyhow::Result<()> {
    match command {
        Command::Add(args) => add(client, args).await,
        Command::Ls(format) => list(client, format).await,
        Command::Resume { id: Some(id), .. } => resume(client, &id).await,
        Command::Resume { id: None, .. } => resume_all(client).await,
        Command::Rm { id } => client.delete(&schedule_path(&id)).await,
    }
}

fn schedule_path(id: &str) -> String {
    format!("{SCHEDULES}/{}", encode(id))
}

#[derive(Args)]
pub struct AddArgs {
    /// The id of the chat that gets the message.
    chat: String,
    /// When to send it, as five cron fields, such as `'0 9 * * MON-FRI'`.
    cron: String,
    /// The message to send.
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    message: String,
    /// The time zone of the cron fields, such as `Europe/Paris` [default: this machine's]
    #[arg(long, visible_alias = "tz", value_name = "ZONE")]
    time_zone: Option<String>,
}

async fn add(client: &Client, args: AddArgs) -> anyhow::Result<()> {
    let path = format!("{}/schedules", chat_path(&args.chat));
    let request = NewSchedule {
        cron: args.cron,
        time_zone: args.time_zone.or_else(system_time_zone),
        text: args.message,
    };
    let schedule: Schedule = client.post_and_read(&path, &request).await?;
    note(format_args!(
        "{} ({}) Next: {}",
        schedule.description,
        schedule.time_zone,
        schedule.next_at.unwrap_or_default()
    ));
    line(schedule.id);
    Ok(())
}

fn system_time_zone() -> Option<String> {
    TimeZone::system().iana_name().map(str::to_owned)
}

async fn list(client: &Client, format: Format) -> anyhow::Result<()> {
    let schedules: Vec<Schedule> = client.get(SCHEDULES).await?;
    let headings = ["ID", "CHAT", "CRON", "ZONE", "NEXT", "MESSAGE"];
    let end_user = |schedule: &Schedule| schedule.end_user.clone();
    output::list_with_end_users(format, &schedules, headings, cells, end_user);

    for Schedule { id, paused, .. } in &schedules {
        if let Some(reason) = paused {
            notice(format_args!(
                "{id} is paused, because {reason}; next: dormouse schedule resume {id}"
            ));
        }
    }
    Ok(())
}

fn cells(schedule: &Schedule) -> [String; 6] {
    let next = match schedule.paused {
        Some(_) => "paused".to_owned(),
        None => schedule.next_at.clone().unwrap_or_default(),
    };
    [
        schedule.id.clone(),
        schedule.chat.clone(),
        schedule.cron.clone(),
        schedule.time_zone.clone(),
        next,
        output::first_chars(&schedule.text, MESSAGE_CHARS),
    ]
}

async fn resume(client: &Client, id: &str) -> anyhow::Result<()> {
    let path = format!("{}/resume", schedule_path(id));
    client.post(&path, &()).await?;
    Ok(())
}

async fn resume_all(client: &Client) -> anyhow::Result<()> {
    let mut schedules: Vec<Schedule> = client.get(SCHEDULES).await?;
    schedules.retain(|schedule| schedule.paused.is_some());
    for schedule in &schedules {
        resume(client, &schedule.id).await?;
    }
    note(format_args!("schedules resumed: {}", schedules.len()));
    Ok(())
}
