//! The commands that start, stop, inspect and maintain the server.
//!
//! Those in `daemon` need the server's own code, so a client-only build lacks them.

mod control;
#[cfg(feature = "server")]
mod daemon;
mod maintenance;
mod status;

use std::path::PathBuf;

use clap::Subcommand;

use crate::client::Client;
use crate::exit::{self, Exit};
use crate::output::Format;

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    #[cfg(feature = "server")]
    #[command(flatten)]
    Daemon(daemon::Command),
    /// Put every sandbox to sleep and stop the server.
    ///
    /// Work in progress gets 10 s to finish. Unfinished turns and queued messages go on at the next
    /// start. The command fails, and names the sandboxes, if any is left running or could not
    /// write out its files. See docs/operating/host-limits.md.
    ///
    /// VMs outlive a server that crashes, and the next `up` adopts them. To end them, run `up` and
    /// then `down`. Without a server, `down` fails and lists them.
    Down,
    /// Have the server read its configuration and its program again, with sandboxes left running.
    ///
    /// See docs/operating/operations.md.
    Reload,
    /// Show the running server.
    ///
    /// With `--json` it prints `{url, pid, driver, accelerated, version, notices, public_url,
    /// https, started_at}`.
    Status(Format),
    /// Print `export` lines that point clients at this server.
    ///
    /// They set `DORMOUSE_URL`, `DORMOUSE_KEY` and the five variables that E2B's SDKs read. See
    /// docs/builder/e2b.md.
    #[command(after_long_help = "Example:\n\n    eval \"$(dormouse env)\"")]
    Env,
    /// Save the whole home while the server runs. Whoever has the file can read every secret.
    ///
    /// See docs/operating/operations.md.
    Backup {
        /// The file to write, or `-` for stdout.
        file: PathBuf,
    },
    /// Remove the disks, snapshots and downloads that nothing uses and that can be made again.
    ///
    /// See docs/operating/operations.md.
    Clean(maintenance::CleanArgs),
}

impl Command {
    /// Whether this is `serve`, which runs the server in this process.
    pub fn is_serve(&self) -> bool {
        #[cfg(feature = "server")]
        if let Self::Daemon(daemon::Command::Serve(_)) = self {
            return true;
        }
        false
    }

    /// Whether this command acts on this machine, and not only through the API.
    pub fn is_local(&self) -> bool {
        #[cfg(feature = "server")]
        if let Self::Daemon(_) = self {
            return true;
        }
        matches!(self, Self::Down | Self::Env)
    }
}

pub async fn run(command: Command, end_user: Option<String>) -> Exit {
    // Some of these commands need no running server, so each finds it for itself.
    let find_client = || Client::find().map(|client| client.acting_for(end_user));
    match command {
        #[cfg(feature = "server")]
        Command::Daemon(command) => return daemon::run(command).await,
        Command::Down => control::down().await?,
        Command::Reload => control::reload(&find_client()?).await?,
        Command::Status(format) => status::show(&find_client()?, format).await?,
        Command::Env => status::print_env(&find_client()?)?,
        Command::Backup { file } => maintenance::backup(&find_client()?, &file).await?,
        Command::Clean(args) => maintenance::clean(&find_client()?, args).await?,
    }
    Ok(exit::SUCCESS)
}

/// A client of the server, which is started first if none is running and this build can be one.
pub async fn find_or_start() -> anyhow::Result<Client> {
    #[cfg(feature = "server")]
    daemon::ensure_running().await?;
    Client::find()
}
