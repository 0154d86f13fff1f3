//! `tool`: the subcommands for connections, for agents' rules, and for calls.

use clap::Subcommand;
use dormouse_api::tools::Verdict;

use super::rules::RuleArgs;
use super::{call, connections, rules};
use crate::client::Client;
use crate::exit::{self, Exit};
use crate::output::Format;

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Connect a remote MCP server, a local one, or a mail account.
    ///
    /// The connection's name becomes a namespace of the `tools` command in sandboxes.
    Add(Box<connections::AddArgs>),
    /// Try a connection again, log in if need be, and list its tools afresh.
    Connect {
        /// The connection's name.
        name: String,
    },
    /// List connections, or the tools of one agent.
    Ls {
        /// List each tool with this agent's rule for it.
        agent: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Delete a connection, with its keys. A local server's disk is kept as a snapshot.
    Rm {
        /// The connection's name.
        name: String,
    },
    /// Let an agent call tools without asking.
    Allow(RuleArgs),
    /// Have an agent ask before it calls tools.
    Ask(RuleArgs),
    /// Forbid an agent to call tools.
    Deny(RuleArgs),
    /// Go back to the default rule, by which tools that send, pay or delete ask first.
    Reset(RuleArgs),
    /// Call a tool yourself. Files that it returns are saved in the current folder.
    #[command(disable_help_flag = true)]
    #[command(after_long_help = "Example:\n\n    dormouse tool call help mail")]
    Call {
        /// The arguments, as the `tools` command in a sandbox takes them.
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        words: Vec<String>,
    },
    /// Show the latest tool calls.
    Log {
        /// How many calls to show.
        #[arg(short = 'n', long, value_name = "N", default_value_t = 50)]
        limit: u32,
        #[command(flatten)]
        format: Format,
    },
}

pub async fn run(client: &Client, command: Command) -> Exit {
    match command {
        Command::Add(args) => connections::add(client, *args).await?,
        Command::Connect { name } => connections::connect(client, &name).await?,
        Command::Ls { agent, format } => match agent {
            Some(agent) => rules::list(client, &agent, format).await?,
            None => connections::list(client, format).await?,
        },
        Command::Rm { name } => connections::remove(client, &name).await?,
        Command::Allow(args) => rules::set(client, args, Some(Verdict::Allow)).await?,
        Command::Ask(args) => rules::set(client, args, Some(Verdict::Ask)).await?,
        Command::Deny(args) => rules::set(client, args, Some(Verdict::Deny)).await?,
        Command::Reset(args) => rules::set(client, args, None).await?,
        Command::Call { words } => return call::run(client, &words).await,
        Command::Log { limit, format } => call::print_log(client, limit, format).await?,
    }
    Ok(exit::SUCCESS)
}
