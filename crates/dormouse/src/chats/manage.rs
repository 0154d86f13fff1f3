//! `chats`: lists, inspects and changes chats from outside a conversation.

use anyhow::ensure;
use clap::{Args, Subcommand};
use dormouse_api::chat::{Accepted, Answer, Chat, ChatChange};
use dormouse_api::repository::{Diff, NewPull, Pull};

use super::chat_path;
use crate::client::{Client, Lines, encode, event_data};
use crate::output::{self, Format, line, note, notice};

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// List chats, the latest first.
    Ls(Format),
    /// Print a chat's events, one JSON object a line.
    Log {
        /// The chat's id.
        id: String,
    },
    /// Answer an approval, for example from another terminal.
    Answer(AnswerArgs),
    /// Stop a chat's current turn, and its task agents.
    Cancel {
        /// The chat's id.
        id: String,
    },
    /// Show what a chat has changed in its repository.
    Diff {
        /// The chat's id.
        id: String,
        #[command(flatten)]
        format: Format,
    },
    /// Commit and push a chat's changes, open a pull request unless one is open, and print its URL.
    ///
    /// See docs/owner/repositories.md.
    Pr(PullRequestArgs),
    /// Choose whether failed checks and comments on a chat's pull request wake the chat.
    Watch {
        /// The chat's id.
        id: String,
        /// Whether to watch the pull request.
        #[arg(value_parser = ["on", "off"])]
        setting: String,
    },
    /// Give a chat a title.
    Rename {
        /// The chat's id.
        id: String,
        /// The new title.
        title: String,
    },
    /// Delete a chat, and its sandbox unless another chat uses that.
    Rm {
        /// The chat's id.
        id: String,
    },
}

pub async fn run(client: &Client, command: Command) -> anyhow::Result<()> {
    match command {
        Command::Ls(format) => list(client, format).await,
        Command::Log { id } => print_log(client, &id).await,
        Command::Answer(args) => answer(client, args).await,
        Command::Cancel { id } => cancel(client, &id).await,
        Command::Diff { id, format } => print_diff(client, &id, format).await,
        Command::Pr(args) => open_pull_request(client, args).await,
        Command::Watch { id, setting } => {
            let change = ChatChange {
                watch: Some(setting == "on"),
                ..ChatChange::default()
            };
            update(client, &id, &change).await
        }
        Command::Rename { id, title } => {
            let change = ChatChange {
                title: Some(title),
                ..ChatChange::default()
            };
            update(client, &id, &change).await
        }
        Command::Rm { id } => client.delete(&chat_path(&id)).await,
    }
}

async fn list(client: &Client, format: Format) -> anyhow::Result<()> {
    let chats: Vec<Chat> = client.get("/api/v1/chats").await?;
    let headings = ["ID", "AGENT", "SANDBOX", "STATE", "LAST ACTIVE", "TITLE"];
    let cells = |chat: &Chat| {
        [
            chat.id.clone(),
            chat.agent.clone(),
            chat.sandbox.clone(),
            describe_state(chat),
            chat.updated_at.clone(),
            chat.title.clone().unwrap_or_default(),
        ]
    };
    let end_user = |chat: &Chat| chat.end_user.clone();
    output::list_with_end_users(format, &chats, headings, cells, end_user);
    Ok(())
}

fn describe_state(chat: &Chat) -> String {
    let is_working = chat.waiting > 0;
    // A request to reach a host holds up no turn, so it is shown only once the chat is idle.
    if let Some(open) = chat.approvals.first()
        && (open.rule.is_none() || !is_working)
    {
        return format!("asking {}", open.approval);
    }
    if is_working {
        return "working".into();
    }
    match chat.sandbox_state {
        Some(state) => state.to_string(),
        None => String::new(),
    }
}

async fn print_log(client: &Client, id: &str) -> anyhow::Result<()> {
    let path = format!("{}/events?follow=false", chat_path(id));
    let mut lines = Lines::new(client.download(&path).await?);
    while let Some(next) = lines.next().await? {
        if let Some(json) = event_data(&next) {
            output::raw(json);
        }
    }
    Ok(())
}

#[derive(Args)]
pub struct AnswerArgs {
    /// The chat's id.
    id: String,
    /// The approval's id, which `chat` and `chats ls` show.
    approval: String,
    /// `allow`, `reject`, or the id or kind of an option, such as `always`.
    option: String,
}

async fn answer(client: &Client, args: AnswerArgs) -> anyhow::Result<()> {
    let path = format!(
        "{}/approvals/{}",
        chat_path(&args.id),
        encode(args.approval)
    );
    let option = args.option;
    client.post(&path, &Answer { option }).await?;
    Ok(())
}

async fn cancel(client: &Client, id: &str) -> anyhow::Result<()> {
    let path = format!("{}/cancel", chat_path(id));
    let accepted: Accepted = client.post_and_read(&path, &()).await?;
    if accepted.seq.is_none() {
        note("no turn is under way in this chat; any task agents below it are stopped");
    }
    Ok(())
}

async fn update(client: &Client, id: &str, change: &ChatChange) -> anyhow::Result<()> {
    client.patch(&chat_path(id), change).await?;
    Ok(())
}

async fn print_diff(client: &Client, id: &str, format: Format) -> anyhow::Result<()> {
    let diff: Diff = client.get(&format!("{}/changes", chat_path(id))).await?;
    if format.json {
        output::json(&diff);
        return Ok(());
    }

    for file in &diff.files {
        output::guest_text(&format!(
            "{} {} (+{} -{})\n{}",
            file.kind, file.path, file.added, file.removed, file.patch
        ));
    }
    if diff.more || diff.files.iter().any(|file| file.cut) {
        notice("the diff is too long to be shown whole; `git diff` in the sandbox has all of it");
    }
    Ok(())
}

#[derive(Args)]
pub struct PullRequestArgs {
    /// The chat's id.
    id: String,
    /// The pull request's title [default: the chat's title]
    #[arg(long, allow_hyphen_values = true)]
    title: Option<String>,
    /// The pull request's description.
    #[arg(long, default_value = "", allow_hyphen_values = true)]
    body: String,
}

async fn open_pull_request(client: &Client, args: PullRequestArgs) -> anyhow::Result<()> {
    let chat: Chat = client.get(&chat_path(&args.id)).await?;
    let title = args.title.or(chat.title).unwrap_or_default();
    ensure!(
        !title.is_empty(),
        "the chat has no title; give one with `--title`"
    );

    let path = format!("{}/pull", chat_path(&args.id));
    let request = NewPull {
        title,
        body: args.body,
    };
    let pull: Pull = client.post_and_read(&path, &request).await?;
    line(pull.url);
    Ok(())
}
