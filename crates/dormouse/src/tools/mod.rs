//! The commands for what agents can use outside their sandboxes: tools, browsers, the vault and
//! skills.

mod browser;
mod call;
mod connections;
mod rules;
mod skills;
mod tool;
mod vault;

use clap::Subcommand;

use crate::client::Client;
use crate::exit::{self, Exit};

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Connect MCP servers and mail, say which agent may call what, and see what they have called.
    ///
    /// See docs/owner/tools.md.
    #[command(subcommand)]
    Tool(tool::Command),
    /// Manage the browsers that agents lease: their profiles, and which sites each agent may use.
    ///
    /// See docs/owner/browser.md.
    #[command(subcommand)]
    Browser(browser::Command),
    /// Manage the logins, cards and addresses that are filled into pages for agents, who never see
    /// them.
    ///
    /// See docs/owner/vault.md.
    #[command(subcommand)]
    Vault(vault::Command),
    /// Manage skills: folders with a `SKILL.md`, which new chats get at `/mnt/skills`.
    ///
    /// See docs/owner/tools.md.
    #[command(subcommand)]
    Skill(skills::Command),
}

pub async fn run(command: Command, end_user: Option<String>) -> Exit {
    let client = Client::find()?.acting_for(end_user);
    match command {
        Command::Tool(command) => return tool::run(&client, command).await,
        Command::Browser(command) => browser::run(&client, command).await?,
        Command::Vault(command) => vault::run(&client, command).await?,
        Command::Skill(command) => skills::run(&client, command).await?,
    }
    Ok(exit::SUCCESS)
}
