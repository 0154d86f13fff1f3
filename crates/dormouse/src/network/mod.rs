//! The commands for a sandbox's network: what it may reach, its secrets, and the ways in.

mod egress;
pub mod policy;
mod ports;
mod secrets;

use clap::Subcommand;

use crate::client::Client;
use crate::exit::{self, Exit};
use crate::output::Format;

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Show or change what a sandbox may reach.
    ///
    /// A change takes effect at once, and the new policy is shown. Rules are added to the old ones,
    /// but `--ports` replaces the old ports. See docs/reference/gateway.md.
    #[command(
        after_long_help = "Example:\n\n    dormouse policy box --remove '*' --allow pypi.org"
    )]
    Policy(policy::PolicyArgs),
    /// List the groups of hosts that a rule can name.
    Groups(Format),
    /// Show a sandbox's audit log: the connections and requests that it has made, with verdicts.
    ///
    /// See docs/reference/gateway.md.
    Egress(egress::EgressArgs),
    /// Print a link to a web server in a sandbox. Following the link wakes the sandbox.
    ///
    /// See docs/builder/ports.md.
    Preview(ports::PreviewArgs),
    /// Forward TCP connections from this machine to ports in a sandbox, until interrupted.
    ///
    /// See docs/builder/ports.md.
    #[command(after_long_help = "Example:\n\n    dormouse forward box 15432:5432")]
    Forward(ports::ForwardArgs),
    /// Manage secrets, of which sandboxes see only placeholders.
    ///
    /// See docs/owner/secrets.md.
    #[command(subcommand)]
    Secret(secrets::Command),
}

pub async fn run(command: Command, end_user: Option<String>) -> Exit {
    let client = Client::find()?.acting_for(end_user);
    match command {
        Command::Policy(args) => policy::run(&client, args).await?,
        Command::Groups(format) => policy::list_groups(&client, format).await?,
        Command::Egress(args) => egress::run(&client, args).await?,
        Command::Preview(args) => ports::preview(&client, args).await?,
        Command::Forward(args) => ports::forward(&client, args).await?,
        Command::Secret(command) => secrets::run(&client, command).await?,
    }
    Ok(exit::SUCCESS)
}
