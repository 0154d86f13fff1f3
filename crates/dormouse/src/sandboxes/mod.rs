//! The commands that make sandboxes, run commands in them, and put them to sleep.

pub mod copy;
mod exec;
mod holds;
mod lifecycle;
pub mod options;
pub mod process;
mod session;
mod snapshots;
mod usage;

use clap::Subcommand;

use crate::client::Client;
use crate::exit::{self, Exit};
use crate::output::Format;
use crate::server;

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Run one command in a throwaway sandbox, starting the server if need be.
    ///
    /// Input, output, signals and the exit status pass through, as they do for `exec`.
    #[command(after_long_help = "Example:\n\n    dormouse run -- python3 --version")]
    Run(Box<lifecycle::RunArgs>),
    /// Make a running sandbox, and print its id.
    ///
    /// Without `--allow`, the sandbox may reach any public host. See docs/reference/gateway.md for
    /// the network rules, docs/owner/tools.md for tools, docs/owner/memory.md for `/memory`, and
    /// docs/operating/storage.md for its S3 credentials.
    #[command(after_long_help = "Example:\n\n    dormouse create box --ram 4G --allow github.com")]
    Create(Box<lifecycle::CreateArgs>),
    /// Run a command in a sandbox, waking it if need be.
    ///
    /// Stdin, output and signals pass through, and `exec` exits with the command's status: 127 if
    /// there is no such program, and 128 + N after signal N.
    ///
    /// `exec` returns when the command ends. Children that the command leaves behind keep running,
    /// and their output is dropped. If the server restarts, `exec` waits up to 30 s for it and
    /// goes on with no gap.
    ///
    /// The sandbox keeps 1 MiB of each command's output. When that is full of output that no client
    /// has received, the command blocks. A detached command drops its oldest output instead, and
    /// `attach` says how much.
    #[command(after_long_help = "Example:\n\n    dormouse exec -d --hold 1h box -- make test")]
    Exec(exec::ExecArgs),
    /// Open a login shell in a sandbox.
    Shell(exec::ShellArgs),
    /// Follow a command's output, and exit with its status.
    ///
    /// This also works for a command that has recently ended.
    Attach(exec::AttachArgs),
    /// List the running commands that dormouse has started in a sandbox.
    Ps(exec::PsArgs),
    /// Send a signal to a command that dormouse has started, and to its process group.
    Kill(exec::KillArgs),
    /// Copy a file or folder into or out of a sandbox.
    ///
    /// One side is `SANDBOX:PATH`, where a relative path starts at the user's home. The copy is
    /// placed as `cp -r` would place it. Nothing is replaced until all of it has arrived.
    #[command(after_long_help = "Example:\n\n    dormouse cp ./project box:work")]
    Cp(copy::CopyArgs),
    /// List sandboxes.
    ///
    /// With `--json` it prints `[{id, name, state, template, agent, chat, end_user, vmm_pid,
    /// failure}]`.
    Ls(Format),
    /// Save a sandbox's RAM and end its VM.
    ///
    /// See docs/builder/sleep.md.
    Sleep(lifecycle::SleepArgs),
    /// Wake a sandbox that is asleep, or boot one that is cold.
    Wake {
        /// The sandbox's id or name.
        sandbox: String,
    },
    /// Keep a sandbox awake for a while, and print the hold's id.
    ///
    /// With neither a duration nor `--release`, it lists the sandbox's holds. See
    /// docs/builder/sleep.md.
    Hold(holds::HoldArgs),
    /// Copy a sandbox with its running processes, and print the id of each copy on a line.
    ///
    /// If some copies fail, it keeps the rest and exits with 1. See docs/builder/sleep.md.
    Fork(snapshots::ForkArgs),
    /// Manage named snapshots, which `create -t` can start from.
    #[command(subcommand)]
    Snapshot(snapshots::Command),
    /// Show the CPU, RAM and disk that a sandbox uses, as the host sees them.
    ///
    /// It shows the last 12 samples, or all of them with `--json`. See docs/reference/api.md.
    Usage(usage::UsageArgs),
    /// End sandboxes and delete their disks.
    ///
    /// Work in `/memory` that cannot be saved is kept, and `memory unsaved ls` lists it.
    Rm {
        /// The ids or names of the sandboxes.
        #[arg(required = true, value_name = "SANDBOX")]
        sandboxes: Vec<String>,
    },
    /// Show a sandbox's console.
    ///
    /// It covers the last two boots or wakes at most. The kernel's `PCI: Fatal` line is harmless:
    /// the VM has no PCI bus.
    Logs {
        /// The sandbox's id or name.
        sandbox: String,
    },
}

pub async fn run(command: Command, end_user: Option<String>) -> Exit {
    let client = match command {
        Command::Run(_) => server::find_or_start().await?,
        _ => Client::find()?,
    };
    let client = client.acting_for(end_user);

    match command {
        Command::Run(args) => return lifecycle::run_throwaway(&client, *args).await,
        Command::Create(args) => lifecycle::create(&client, *args).await?,
        Command::Exec(args) => return exec::exec(&client, args).await,
        Command::Shell(args) => return exec::shell(&client, args).await,
        Command::Attach(args) => return exec::attach(&client, args).await,
        Command::Ps(args) => exec::list(&client, args).await?,
        Command::Kill(args) => exec::kill(&client, args).await?,
        Command::Cp(args) => copy::run(&client, args).await?,
        Command::Ls(format) => lifecycle::list(&client, format).await?,
        Command::Sleep(args) => lifecycle::sleep(&client, args).await?,
        Command::Wake { sandbox } => lifecycle::wake(&client, &sandbox).await?,
        Command::Hold(args) => holds::run(&client, args).await?,
        Command::Fork(args) => return snapshots::fork(&client, args).await,
        Command::Snapshot(command) => snapshots::run(&client, command).await?,
        Command::Usage(args) => usage::show(&client, args).await?,
        Command::Rm { sandboxes } => return lifecycle::remove(&client, &sandboxes).await,
        Command::Logs { sandbox } => lifecycle::print_console(&client, &sandbox).await?,
    }
    Ok(exit::SUCCESS)
}
