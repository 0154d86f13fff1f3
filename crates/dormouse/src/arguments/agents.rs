//! The commands for harnesses and agents. The comments here are their help.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Subcommand, ValueEnum};
use dormouse_api::units;

use super::{BuiltinOptions, Format, Machine};

#[derive(Subcommand)]
#[command(defer = true)]
pub enum HarnessCommand {
    /// Install claude-code, codex or opencode from its makers' package
    Install { name: String },
    /// Make a harness of any program that speaks ACP on stdin and stdout
    Add {
        name: String,
        /// Its files. Sandboxes see them at /opt/harness, and words of CMD that name one are changed to match
        #[arg(long)]
        dir: PathBuf,
        /// How long it may take over each step of starting or resuming [default: 30s]
        #[arg(long, value_name = "DURATION", value_parser = units::duration)]
        timeout: Option<Duration>,
        /// Start it and open a session before a chat needs one, so that new chats answer sooner
        #[arg(long)]
        start_ahead: bool,
        #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
        command: Vec<String>,
    },
    /// List harnesses
    Ls(Format),
    /// Delete a harness
    Rm { name: String },
}

#[derive(Subcommand)]
#[command(defer = true)]
pub enum AgentCommand {
    /// Make an agent. It may reach what its harness and secrets need, and what --allow adds
    Create {
        name: String,
        /// An installed harness, `builtin` (the loop on the host) or `shell`
        #[arg(long, required_unless_present = "preset")]
        harness: Option<String>,
        /// `assistant`: builtin, with memory, and acting in its sandbox without asking
        #[arg(long, conflicts_with_all = ["harness", "approve"])]
        preset: Option<String>,
        /// What its model is told before the conversation
        #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
        instructions: Option<String>,
        /// [default: the harness's own]
        #[arg(long)]
        model: Option<String>,
        /// Whether it asks before it acts
        #[arg(long, default_value = "ask")]
        approve: Approve,
        #[command(flatten)]
        machine: Box<Machine>,
        #[command(flatten)]
        builtin: Box<BuiltinOptions>,
    },
    /// List agents
    Ls(Format),
    /// Delete an agent. Its chats stay
    Rm { name: String },
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Approve {
    Ask,
    Auto,
}
