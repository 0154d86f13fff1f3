//! The commands for tools and skills, and the options of the `builtin` harness. The comments here are their help.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand};
use dormouse_api::tools::Verdict;
use dormouse_api::units;

use super::{Format, variable};

pub fn tool_rule(text: &str) -> Result<(String, Verdict), &'static str> {
    let rule = text.rsplit_once('=').and_then(|(pattern, verdict)| {
        Some((
            pattern.trim().into(),
            serde_json::from_value(verdict.trim().into()).ok()?,
        ))
    });
    rule.ok_or("write it as PATTERN=allow, PATTERN=ask or PATTERN=deny")
}

#[derive(Args)]
#[command(next_help_heading = "For the builtin harness")]
pub struct BuiltinOptions {
    /// [default: by the model's name, its URL, or the key that you have]
    #[arg(long, value_name = "API", value_parser = ["anthropic", "openai"])]
    pub model_api: Option<String>,
    /// Up to and with its `/v1` [default: the API's maker's]
    #[arg(long, value_name = "URL")]
    pub model_url: Option<String>,
    /// A sandbox of the `model` template, which needs no key
    #[arg(long, value_name = "SANDBOX", conflicts_with_all = ["model_api", "model_url", "model_secret"])]
    pub model_sandbox: Option<String>,
    /// The secret that holds its key [default: ANTHROPIC_API_KEY or OPENAI_API_KEY]
    #[arg(long, value_name = "NAME")]
    pub model_secret: Option<String>,
    /// The size of the model's context [default: 128000, or 8192 in a sandbox]
    #[arg(long, value_name = "TOKENS")]
    pub context: Option<u64>,
    /// For each turn, but for those read from the cache [default: 500000]
    #[arg(long, value_name = "TOKENS")]
    pub budget: Option<u64>,
    /// Requests to the model in each turn [default: 100]
    #[arg(long, value_name = "N")]
    pub max_steps: Option<u32>,
}

#[derive(Subcommand)]
#[command(defer = true)]
pub enum ToolCommand {
    /// Connect a remote MCP server, a local one, or a mail account. Its name becomes a namespace of `tools`
    Add(Box<NewTool>),
    /// Try a connection again, sign in if need be, and list its tools afresh
    Connect { name: String },
    /// List connections, or with an agent's name how each tool stands with it
    Ls {
        agent: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Delete a connection, with its keys. A local server's disk is kept as a snapshot
    Rm { name: String },
    /// Let an agent call tools without asking
    Allow(ToolPatterns),
    /// Have an agent ask before it calls them
    Ask(ToolPatterns),
    /// Keep them from an agent
    Deny(ToolPatterns),
    /// Go back to the default: sending, paying and deleting ask
    Reset(ToolPatterns),
    /// Call a tool yourself, with the words of the `tools` command. Files that it gives are saved here
    #[command(disable_help_flag = true)]
    Call {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        words: Vec<String>,
    },
    /// Show the latest calls
    Log {
        #[arg(short = 'n', long, value_name = "N", default_value_t = 50)]
        limit: u32,
        #[command(flatten)]
        format: Format,
    },
}

#[derive(Args)]
pub struct ToolPatterns {
    pub agent: String,
    /// `mail.send`, `mail` or `*`, after an optional `main:`, `task:` or, for end users, `user:`
    #[arg(required = true, value_name = "PATTERN")]
    pub patterns: Vec<String>,
}

#[derive(Args)]
pub struct NewTool {
    /// github, notion, slack, stripe and calendar need no URL
    pub name: String,
    /// Of a remote MCP server. With no --key, you sign in by OAuth if it wants that
    #[arg(long, conflicts_with_all = ["address", "command"])]
    pub url: Option<String>,
    /// Read a key or an app password from stdin. For mail and GitHub that is the default
    #[arg(long)]
    pub key: bool,
    /// Send the key as this header, in place of `Authorization: Bearer`
    #[arg(long, value_name = "NAME")]
    pub header: Option<String>,
    /// For each call [default: 5m]
    #[arg(long, value_name = "DURATION", value_parser = units::duration)]
    pub timeout: Option<Duration>,
    /// An OAuth client of your own
    #[arg(long, value_name = "ID", help_heading = "OAuth")]
    pub client_id: Option<String>,
    /// Read its secret from stdin
    #[arg(
        long,
        requires = "client_id",
        conflicts_with = "key",
        help_heading = "OAuth"
    )]
    pub client_secret: bool,
    #[arg(long, help_heading = "OAuth")]
    pub scope: Option<String>,
    #[arg(long, value_name = "URL", help_heading = "OAuth")]
    pub authorization_url: Option<String>,
    #[arg(long, value_name = "URL", help_heading = "OAuth")]
    pub token_url: Option<String>,
    #[arg(long, conflicts_with = "command", help_heading = "Mail")]
    pub address: Option<String>,
    /// To sign in with [default: the address]
    #[arg(long, requires = "address", help_heading = "Mail")]
    pub user: Option<String>,
    /// [default: known for Gmail, iCloud, Fastmail, Outlook and Yahoo]
    #[arg(
        long,
        value_name = "HOST[:PORT]",
        requires = "address",
        help_heading = "Mail"
    )]
    pub imap: Option<String>,
    #[arg(
        long,
        value_name = "HOST[:PORT]",
        requires = "address",
        help_heading = "Mail"
    )]
    pub smtp: Option<String>,
    /// [default: base]
    #[arg(short, long, help_heading = "A local server")]
    pub template: Option<String>,
    /// Its files, which are copied to its sandbox as ~/server
    #[arg(long, requires = "command", help_heading = "A local server")]
    pub dir: Option<PathBuf>,
    /// What it may reach, beside its secrets' hosts
    #[arg(
        long,
        value_name = "RULE",
        value_delimiter = ',',
        help_heading = "A local server"
    )]
    pub allow: Vec<String>,
    /// A secret to give it. The variable of that name holds a placeholder
    #[arg(
        long,
        value_name = "NAME",
        value_delimiter = ',',
        help_heading = "A local server"
    )]
    pub secret: Vec<String>,
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = variable, help_heading = "A local server")]
    pub env: Vec<(String, String)>,
    /// Starts a local MCP server, in a sandbox of its own
    #[arg(last = true, value_name = "CMD")]
    pub command: Vec<String>,
}

#[derive(Subcommand)]
#[command(defer = true)]
pub enum SkillCommand {
    /// Add or replace skills: each is a folder with a SKILL.md, or a folder of those
    Add {
        #[arg(required = true, value_name = "DIR")]
        folders: Vec<PathBuf>,
    },
    /// List skills
    Ls(Format),
    /// Delete a skill. Chats that have it keep their copy
    Rm { name: String },
}
