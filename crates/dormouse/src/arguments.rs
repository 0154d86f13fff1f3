//! The top of the command line, which joins the commands of every subject.
//!
//! Throughout this crate, the doc comments on clap's variants and fields are the text of `--help`
//! and of docs/reference/cli.md. Keep to these rules when adding a command:
//!
//! - Describe the command on its enum variant. Give an `Args` struct or a `Subcommand` enum a
//!   plain `//` comment, because clap would let a doc comment there replace the description.
//! - Describe an argument in one paragraph. If the server chooses its default, end with
//!   `[default: …]`.
//! - Mark each enum `#[command(defer = true)]`, so that only the command that is run has its
//!   options built. Building them all would be most of the program's start-up time.

use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::Shell;

use crate::{chats, mcp, memory, network, output, sandboxes, server, templates, tools, users};

/// Gives every AI agent its own computer: a microVM that wakes on a message, works, and sleeps at
/// no cost.
#[derive(Parser)]
#[command(name = "dormouse", version, after_long_help = include_str!("overview.txt"))]
pub struct Arguments {
    /// Act for one of your end users, and see only what is theirs.
    #[arg(long, global = true, value_name = "ID")]
    pub end_user: Option<String>,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    #[command(flatten)]
    Server(server::Command),
    #[command(flatten)]
    Sandboxes(sandboxes::Command),
    #[command(flatten)]
    Network(network::Command),
    #[command(flatten)]
    Templates(templates::Command),
    #[command(flatten)]
    Chats(chats::Command),
    #[command(flatten)]
    Tools(tools::Command),
    /// Read and manage what agents remember: a git repository of Markdown notes.
    ///
    /// See docs/owner/memory.md, and docs/operating/storage.md for the mirror and observations.
    #[command(subcommand)]
    Memory(memory::Command),
    #[command(flatten)]
    Users(users::Command),
    /// Serve sandboxes to an MCP client, on stdin and stdout.
    ///
    /// See docs/builder/mcp.md.
    Mcp(mcp::McpArgs),
    /// Print a completion script for a shell.
    Completions {
        /// The shell to write the script for.
        shell: Shell,
    },
}

impl Command {
    /// Whether this command runs the server in this process, and so needs a thread for each CPU.
    pub fn is_the_server(&self) -> bool {
        matches!(self, Self::Server(command) if command.is_serve())
    }

    /// Whether this command acts on this machine, where `--end-user` means nothing. For any other
    /// command, it is the server that refuses an end user where none fits.
    pub fn is_local(&self) -> bool {
        match self {
            Self::Server(command) => command.is_local(),
            Self::Completions { .. } => true,
            _ => false,
        }
    }
}

pub fn print_completions(shell: Shell) {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "dormouse", &mut script);
    output::raw(&script);
}
