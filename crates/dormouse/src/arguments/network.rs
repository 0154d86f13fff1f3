//! The commands for policy, secrets and ports. The comments here are their help.

use std::time::Duration;

use clap::{Args, Subcommand};
use dormouse_api::units;

use super::Format;

#[derive(Args, Default, PartialEq, Eq)]
pub struct Rules {
    /// What it may reach: a host, `*.example.com`, `*`, a range or a group, as `[METHOD ]TARGET[:PORT][/PATH]`
    #[arg(long, value_name = "RULE", value_delimiter = ',')]
    pub allow: Vec<String>,
    /// What it may not reach, whatever is allowed
    #[arg(long, value_name = "RULE", value_delimiter = ',')]
    pub deny: Vec<String>,
    /// The ports of the rules that allow and name none [default: 443 for an agent, else `*`]
    #[arg(long, value_name = "PORTS", value_delimiter = ',')]
    pub ports: Vec<String>,
    /// A host whose TLS is inspected only if a secret or a rule needs it
    #[arg(long, value_name = "HOST", value_delimiter = ',')]
    pub exempt: Vec<String>,
}

#[derive(Args)]
pub struct PolicyOptions {
    pub sandbox: String,
    #[command(flatten)]
    pub rules: Rules,
    /// Take a rule out of the policy
    #[arg(long, value_name = "RULE", value_delimiter = ',')]
    pub remove: Vec<String>,
    /// Inspect all of its TLS, as an agent's is
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true", require_equals = true)]
    pub inspect: Option<bool>,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Subcommand)]
#[command(defer = true)]
pub enum SecretCommand {
    /// Make a secret or change it. The value comes from stdin
    Set {
        name: String,
        /// The only hosts that are ever sent the value. Leave it out to keep an existing secret's
        #[arg(long, value_name = "HOST", num_args = 1.., value_delimiter = ',')]
        host: Vec<String>,
        /// Swap it in URLs' queries too, which servers tend to log
        #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true", require_equals = true)]
        query: Option<bool>,
    },
    /// List secrets, without their values
    Ls(Format),
    /// Delete a secret
    Rm { name: String },
}

#[derive(Args)]
pub struct PreviewOptions {
    pub sandbox: String,
    #[arg(value_parser = clap::value_parser!(u16).range(1..), required_unless_present_any = ["list", "withdraw"])]
    pub port: Option<u16>,
    /// Serve it on a port of the host's own. That is the default where no name would lead to the server
    #[arg(long)]
    pub own_port: bool,
    /// How long the link works [default: 24h]
    #[arg(long = "for", value_name = "DURATION", value_parser = units::duration)]
    pub life: Option<Duration>,
    /// Withdraw every link to the port, and close its port on the host
    #[arg(long, conflicts_with_all = ["own_port", "life"])]
    pub close: bool,
    /// List the sandbox's links that still work
    #[arg(long, conflicts_with_all = ["port", "own_port", "life", "close"])]
    pub list: bool,
    /// Withdraw one link, by the id that --list shows
    #[arg(long, value_name = "ID", conflicts_with_all = ["port", "own_port", "life", "close", "list"])]
    pub withdraw: Option<String>,
    #[command(flatten)]
    pub format: Format,
}

pub fn port_pair(text: &str) -> Result<(u16, u16), &'static str> {
    let (local, inner) = text.split_once(':').unwrap_or((text, text));
    let pair = local
        .parse()
        .ok()
        .zip(inner.parse().ok().filter(|&port| port > 0));
    pair.ok_or("write it as 5432 or 15432:5432")
}
