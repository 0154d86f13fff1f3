//! What a sandbox is made with, how a command runs in it, and its snapshots. The comments here are their help.

use std::ffi::OsString;
use std::time::Duration;

use clap::{Args, Subcommand};
use dormouse_api::units;

use super::{Format, Rules, tool_rule, variable};

#[derive(Args)]
pub struct Machine {
    /// A template, or for a sandbox a snapshot too
    #[arg(short, long, default_value = "base")]
    pub template: String,
    /// [default: 2, or 1 when emulated or if the server has one CPU]
    #[arg(long)]
    pub cpus: Option<u32>,
    /// [default: 2GiB]
    #[arg(long, value_name = "SIZE", value_parser = units::mebibytes)]
    pub ram: Option<u64>,
    /// It takes only the room that is used [default: 256GiB]
    #[arg(long, value_name = "SIZE", value_parser = units::mebibytes)]
    pub disk: Option<u64>,
    /// How long it may be idle before it sleeps [default: 5m]
    #[arg(long, value_name = "DURATION", value_parser = units::duration)]
    pub idle: Option<Duration>,
    #[command(flatten)]
    pub rules: Rules,
    /// A secret to give it. The variable of that name holds a placeholder
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pub secret: Vec<String>,
    /// Give it your memory, as /memory
    #[arg(long)]
    pub memory: bool,
    /// The same, with short-lived S3 credentials that read the memory's mirror and add to its observations
    #[arg(long)]
    pub memory_credentials: bool,
    /// Allow, ask about or deny tools, as in `mail.send=allow`, `github=deny` or `task:*=ask`
    #[arg(long, value_name = "PATTERN=VERDICT", value_delimiter = ',', value_parser = tool_rule)]
    pub tool: Vec<(String, dormouse_api::tools::Verdict)>,
}

#[derive(Args, Default)]
pub struct Process {
    /// Who to run as [default: the template's user]
    #[arg(short, long)]
    pub user: Option<String>,
    /// The working folder [default: the user's home]
    #[arg(short = 'w', long, value_name = "DIR")]
    pub cwd: Option<String>,
    /// Set a variable
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = variable)]
    pub env: Vec<(String, String)>,
    /// Give it a terminal
    #[arg(long)]
    pub tty: bool,
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    pub command: Vec<OsString>,
}

#[derive(Subcommand)]
#[command(defer = true)]
pub enum SnapshotCommand {
    /// Keep a sandbox's disk and RAM as they are now, and print the snapshot's id
    Create {
        sandbox: String,
        name: Option<String>,
        /// Keep only the disk
        #[arg(long)]
        cold: bool,
    },
    /// List snapshots
    Ls(Format),
    /// Delete a snapshot. Sandboxes made from it are not affected
    Rm { snapshot: String },
}
