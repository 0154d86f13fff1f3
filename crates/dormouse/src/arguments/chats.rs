//! The commands for chats, their repositories, and what sends them messages. The comments here are their help.

use std::path::PathBuf;

use clap::{Args, Subcommand};

use super::Format;

#[derive(Args)]
pub struct ChatOptions {
    pub agent: String,
    /// Send this, print the answer and return
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    pub message: Option<String>,
    /// Start a new chat, with a new sandbox
    #[arg(long, conflicts_with = "id")]
    pub new: bool,
    /// Start a new chat in this sandbox, which other chats may be using
    #[arg(long, conflicts_with = "id")]
    pub sandbox: Option<String>,
    /// Start a new chat with a clone of this repository, as `owner/name` or its URL
    #[arg(long, value_name = "REPO", conflicts_with_all = ["id", "sandbox"])]
    pub repo: Option<String>,
    /// The branch to start from [default: the repository's]
    #[arg(long, requires = "repo")]
    pub branch: Option<String>,
    /// Continue this chat
    #[arg(long)]
    pub id: Option<String>,
}

#[derive(Subcommand)]
#[command(defer = true)]
pub enum ChatsCommand {
    /// List chats, the latest first
    Ls(Format),
    /// Print a chat's events, one JSON object a line
    Log { id: String },
    /// Answer an approval
    Answer {
        id: String,
        approval: String,
        /// `allow`, `reject`, or an option's id or kind
        option: String,
    },
    /// Stop a chat's current turn, and its task agents
    Cancel { id: String },
    /// Show what a chat has changed in its repository
    Diff {
        id: String,
        #[command(flatten)]
        format: Format,
    },
    /// Commit and push a chat's changes, open a pull request unless one is open, and print its URL
    Pr {
        id: String,
        /// [default: the chat's]
        #[arg(long, allow_hyphen_values = true)]
        title: Option<String>,
        #[arg(long, default_value = "", allow_hyphen_values = true)]
        body: String,
    },
    /// Say whether failed checks and comments on a chat's pull request wake it
    Watch {
        id: String,
        #[arg(value_parser = ["on", "off"])]
        setting: String,
    },
    /// Give a chat a title
    Rename { id: String, title: String },
    /// Delete a chat, and its sandbox unless another chat uses that
    Rm { id: String },
}

#[derive(Subcommand)]
#[command(defer = true)]
pub enum ForgeCommand {
    /// Connect an account, or replace its token. The token comes from stdin
    Connect {
        #[arg(default_value = "github.com")]
        url: String,
        /// For commits [default: the account's]
        #[arg(long, value_name = "NAME")]
        git_name: Option<String>,
        /// For commits [default: the account's]
        #[arg(long, value_name = "EMAIL")]
        git_email: Option<String>,
    },
    /// List accounts, without their tokens
    Ls(Format),
    /// Forget an account and its token
    Rm { name: String },
}

#[derive(Subcommand)]
#[command(defer = true)]
pub enum RepoCommand {
    /// List the repositories that the connected tokens can see
    Ls(Format),
    /// Print or set the script that runs once in a repository's first clone. Later chats start from the result
    Setup {
        /// As `owner/name` or its URL
        repo: String,
        /// The new script. `-` is stdin, and an empty one is none
        file: Option<PathBuf>,
    },
}

#[derive(Subcommand)]
#[command(defer = true)]
pub enum ScheduleCommand {
    /// Add a schedule and print its id
    Add {
        chat: String,
        /// Five fields, such as '0 9 * * MON-FRI'
        cron: String,
        #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
        message: String,
        /// Such as Europe/Paris [default: this machine's]
        #[arg(long, visible_alias = "tz", value_name = "ZONE")]
        time_zone: Option<String>,
    },
    /// List schedules
    Ls(Format),
    /// Resume a schedule that was paused when its device was signed out or its key replaced
    Resume {
        #[arg(required_unless_present = "all")]
        id: Option<String>,
        /// Resume every paused schedule
        #[arg(long, conflicts_with = "id")]
        all: bool,
    },
    /// Delete a schedule
    Rm { id: String },
}

#[derive(Subcommand)]
#[command(defer = true)]
pub enum WebhookCommand {
    /// Add a webhook, and print its URL and then its secret, which is not shown again
    Add {
        chat: String,
        /// Each request's body goes with it as a file
        #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
        message: String,
        #[command(flatten)]
        format: Format,
    },
    /// List webhooks
    Ls(Format),
    /// Delete a webhook
    Rm { id: String },
}
