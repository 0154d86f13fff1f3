//! The commands for agents and their chats, with what chats work on and what sends them messages.

mod agents;
mod answer;
mod chat;
mod conversation;

mod forges;
mod harnesses;
mod manage;
mod repositories;
mod schedules;
mod webhooks;

use clap::Subcommand;

use crate::client::{Client, encode};
use crate::exit::{self, Exit};

/// How many characters of a schedule's or a webhook's message a table shows.
const MESSAGE_CHARS: usize = 60;

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Manage harnesses, the programs that drive a model.
    ///
    /// See docs/owner/agents.md.
    #[command(subcommand)]
    Harness(harnesses::Command),
    /// Manage agents.
    ///
    /// See docs/owner/agents.md.
    #[command(subcommand)]
    Agent(agents::Command),
    /// Talk to an agent, continuing your latest chat with it.
    ///
    /// With `--end-user`, it continues that end user's latest chat. Ctrl-C cancels the turn that is
    /// under way.
    ///
    /// With `-m`, it prints the answer and returns, and exits with 1 if the turn failed or was
    /// cancelled. A pipe gets the model's text only once that is final: at each tool call, and at
    /// the end of the turn.
    ///
    /// See docs/owner/agents.md for sharing a sandbox, and docs/owner/repositories.md for `--repo`.
    #[command(after_long_help = "Example:\n\n    dormouse chat shell -m 'uname -a'")]
    Chat(chat::ChatArgs),
    /// Manage chats.
    #[command(subcommand)]
    Chats(manage::Command),
    /// Manage accounts at GitHub, Gitea and Forgejo.
    ///
    /// See docs/owner/repositories.md.
    #[command(subcommand)]
    Forge(forges::Command),
    /// List repositories, and set their set-up scripts.
    ///
    /// See docs/owner/repositories.md.
    #[command(subcommand)]
    Repo(repositories::Command),
    /// Send messages to a chat at set times.
    ///
    /// See docs/owner/automation.md.
    #[command(subcommand)]
    Schedule(schedules::Command),
    /// Let signed HTTP requests send messages to a chat.
    ///
    /// See docs/owner/automation.md.
    #[command(subcommand)]
    Webhook(webhooks::Command),
}

pub async fn run(command: Command, end_user: Option<String>) -> Exit {
    let client = Client::find()?.acting_for(end_user);
    match command {
        Command::Harness(command) => harnesses::run(&client, command).await?,
        Command::Agent(command) => agents::run(&client, command).await?,
        Command::Chat(args) => return chat::run(&client, args).await,
        Command::Chats(command) => manage::run(&client, command).await?,
        Command::Forge(command) => forges::run(&client, command).await?,
        Command::Repo(command) => repositories::run(&client, command).await?,
        Command::Schedule(command) => schedules::run(&client, command).await?,
        Command::Webhook(command) => webhooks::run(&client, command).await?,
    }
    Ok(exit::SUCCESS)
}

fn chat_path(id: &str) -> String {
    format!("/api/v1/chats/{}", encode(id))
}

fn agent_path(name: &str) -> String {
    format!("/api/v1/agents/{}", encode(name))
}
