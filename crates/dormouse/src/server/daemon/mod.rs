//! The commands that run the server or work on its host. Only these may use Linux-only code.

mod bench;
mod doctor;
mod logging;
mod options;
mod readiness;
mod restore;
mod serve;
mod service;
mod up;

use clap::Subcommand;

pub use self::up::ensure_running;
use crate::exit::{self, Exit};
use crate::output::Format;

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Start the server in the background, and print its URL once it is ready.
    ///
    /// On stderr it also prints what `pair` does, for logging in to the app. If the server is
    /// already running, `up` says so and succeeds. With the Debian package, `sudo dormouse up`
    /// starts the systemd service instead. See docs/getting-started/install.md.
    Up(options::ServerOptions),
    /// Run the server in the foreground.
    ///
    /// SIGTERM and Ctrl-C stop it as `down` does.
    Serve(serve::ServeArgs),
    /// Check that this host and its configuration can run sandboxes.
    ///
    /// It exits with 1 if they cannot. Under `sudo`, with the package's service installed, it
    /// checks as the service's user.
    Doctor(Format),
    /// Measure this host beside the bare VMM. It takes about 30 minutes.
    ///
    /// It runs a server of its own, with this home's `[vmm]` settings. The group `kernel` runs only
    /// if you name it, or if the home has the lean kernel. See docs/reference/performance.md.
    Bench(bench::BenchArgs),
    /// Fill an empty home from a backup. No server may be running on it.
    ///
    /// See docs/operating/operations.md.
    Restore(restore::RestoreArgs),
}

pub async fn run(command: Command) -> Exit {
    match command {
        Command::Up(options) => up::run(&options).await?,
        Command::Serve(args) => return serve::run(args).await,
        Command::Doctor(format) => return doctor::run(format),
        Command::Bench(args) => bench::run(args).await?,
        Command::Restore(args) => restore::run(args).await?,
    }
    Ok(exit::SUCCESS)
}
