//! The `dormouse` command: a client of the server's API, which can also be that server.
//!
//! Results go to stdout; progress, notices and errors go to stderr.

mod arguments;
#[path = "chats/schedules.rs"]
mod automation;
#[path = "tools/browser.rs"]
mod browser;
#[path = "chats/conversation.rs"]
mod chat;
mod client;
#[path = "sandboxes/copy.rs"]
mod copy;
#[cfg(feature = "server")]
#[path = "server/daemon/mod.rs"]
mod daemon;
#[path = "users/devices.rs"]
mod devices;
#[path = "network/egress.rs"]
mod egress;
#[path = "chats/harnesses.rs"]
mod library;
#[path = "chats/manage.rs"]
mod manage;
mod mcp;
mod memory;
#[path = "templates/models.rs"]
mod models;
#[path = "server/maintenance.rs"]
mod operations;
mod output;
#[path = "network/ports.rs"]
mod ports;
#[path = "sandboxes/process.rs"]
mod process;
#[path = "chats/repositories.rs"]
mod repositories;
#[path = "server/control.rs"]
mod running;
#[path = "sandboxes/lifecycle.rs"]
mod sandboxes;
#[path = "sandboxes/snapshots.rs"]
mod snapshots;
#[path = "templates/build.rs"]
mod templates;
mod terminal;
#[path = "tools/connections.rs"]
mod tools;
#[path = "sandboxes/holds.rs"]
mod usage;
#[path = "tools/vault.rs"]
mod vault;

use clap::{CommandFactory, Parser};

use crate::arguments::{Arguments, Command};
use crate::client::Client;

/// The status to exit with.
type Exit = anyhow::Result<i32>;

fn main() {
    let Arguments { end_user, command } = Arguments::parse();
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    match command {
        #[cfg(feature = "server")]
        Command::Server(arguments::ServerCommand::Serve { .. }) => {}
        _ => _ = runtime.worker_threads(1),
    }
    let runtime = runtime
        .enable_all()
        .build()
        .expect("the system can start threads");
    let code = runtime
        .block_on(run(command, end_user))
        .unwrap_or_else(|error| {
            output::note(format_args!("error: {error:#}"));
            1
        });
    // Returning would wait for threads that are blocked on stdin.
    std::process::exit(code);
}

/// Whether a command acts on this machine. For the others, the server refuses an end user where none fits.
fn is_local(command: &Command) -> bool {
    match command {
        #[cfg(feature = "server")]
        Command::Server(_) => true,
        Command::Down | Command::Env | Command::Completions { .. } => true,
        _ => false,
    }
}

async fn run(command: Command, end_user: Option<String>) -> Exit {
    anyhow::ensure!(
        end_user.is_none() || !is_local(&command),
        "this command takes no `--end-user`"
    );
    let client = || Client::find().map(|client| client.acting_for(end_user.clone()));
    match command {
        #[cfg(feature = "server")]
        Command::Server(command) => return daemon::run(command).await,
        Command::Down => running::down().await?,
        Command::Reload => running::reload(&client()?).await?,
        Command::Backup { file } => operations::backup(&client()?, &file).await?,
        Command::Clean { unused_for, format } => {
            operations::clean(&client()?, unused_for, format).await?
        }
        Command::Quota(format) => operations::quota(&client()?, format).await?,
        Command::Status(format) => running::status(&client()?, format).await?,
        Command::Env => running::env(&client()?)?,
        Command::Pair(format) => devices::pair(&client()?, format).await?,
        Command::Device(command) => devices::device(&client()?, command).await?,
        #[cfg(not(feature = "server"))]
        Command::Run { machine, process } => {
            return sandboxes::run(&client()?, machine, process).await;
        }
        #[cfg(feature = "server")]
        Command::Run { machine, process } => {
            return sandboxes::run(
                &daemon::ensure().await?.acting_for(end_user.clone()),
                machine,
                process,
            )
            .await;
        }
        Command::Create { name, machine, env } => {
            sandboxes::create(&client()?, name, machine, env).await?
        }
        Command::Exec {
            sandbox,
            detach: true,
            hold,
            process,
        } => {
            return usage::detach(&client()?.enter(&sandbox).await?, process, hold).await;
        }
        Command::Exec {
            sandbox, process, ..
        } => {
            return process::exec(&client()?.enter(&sandbox).await?, process).await;
        }
        Command::Shell { sandbox, user } => {
            return process::shell(&client()?.enter(&sandbox).await?, user).await;
        }
        Command::Attach { sandbox, pid, from } => {
            return process::attach(&client()?.enter(&sandbox).await?, pid, from).await;
        }
        Command::Ps { sandbox, format } => {
            process::list(&client()?.enter(&sandbox).await?, format).await?
        }
        Command::Kill {
            sandbox,
            pid,
            signal,
        } => process::kill(&client()?.enter(&sandbox).await?, pid, &signal).await?,
        Command::Cp {
            source,
            destination,
            user,
        } => copy::copy(&client()?, &source, &destination, user).await?,
        Command::Ls(format) => sandboxes::list(&client()?, format).await?,
        Command::Sleep {
            sandbox,
            force,
            cold,
        } => sandboxes::sleep(&client()?, &sandbox, force, cold).await?,
        Command::Wake { sandbox } => sandboxes::wake(&client()?, &sandbox).await?,
        Command::Hold {
            sandbox,
            duration,
            release,
            format,
        } => usage::hold(&client()?, &sandbox, duration, release, format).await?,
        Command::Fork { count, sandbox } => {
            return snapshots::fork(&client()?, &sandbox, count).await;
        }
        Command::Snapshot(command) => snapshots::snapshot(&client()?, command).await?,
        Command::Usage { sandbox, format } => usage::show(&client()?, &sandbox, format).await?,
        Command::Rm { sandboxes } => return sandboxes::remove(&client()?, &sandboxes).await,
        Command::Logs { sandbox } => sandboxes::logs(&client()?, &sandbox).await?,
        Command::Policy(options) => egress::policy(&client()?, options).await?,
        Command::Groups(format) => egress::groups(&client()?, format).await?,
        Command::Egress {
            sandbox,
            follow,
            refused,
            format,
        } => egress::show(&client()?, &sandbox, follow, refused, format).await?,
        Command::Preview(options) => ports::preview(&client()?, options).await?,
        Command::Forward {
            sandbox,
            ports,
            bind,
        } => ports::forward(&client()?, &sandbox, &ports, bind).await?,
        Command::Secret(command) => manage::secret(&client()?, command).await?,
        Command::Template(command) => templates::template(&client()?, command).await?,
        Command::Model(command) => models::model(&client()?, command).await?,
        #[cfg(feature = "server")]
        Command::Kernel(command @ arguments::KernelCommand::Build { .. }) => {
            library::kernel(
                &daemon::ensure().await?.acting_for(end_user.clone()),
                command,
            )
            .await?
        }
        Command::Kernel(command) => library::kernel(&client()?, command).await?,
        Command::Mcp { dir, all } => mcp::serve(dir, all, end_user.clone()).await?,
        Command::Harness(command) => library::harness(&client()?, command).await?,
        Command::Agent(command) => manage::agent(&client()?, command).await?,
        Command::Tool(command) => return tools::tool(&client()?, command).await,
        Command::Browser(command) => browser::browser(&client()?, command).await?,
        Command::Vault(command) => vault::vault(&client()?, command).await?,
        Command::Skill(command) => tools::skill(&client()?, command).await?,
        Command::Chat(options) => return chat::converse(&client()?, options).await,
        Command::Chats(command) => manage::chats(&client()?, command).await?,
        Command::Memory(command) => memory::memory(client()?, command).await?,
        Command::EndUser(command) => memory::end_user(&client()?, command).await?,
        Command::Forge(command) => repositories::forge(&client()?, command).await?,
        Command::Repo(command) => repositories::repo(&client()?, command).await?,
        Command::Schedule(command) => automation::schedule(&client()?, command).await?,
        Command::Webhook(command) => automation::webhook(&client()?, command).await?,
        Command::User(command) => manage::user(&client()?, command).await?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "dormouse", &mut script);
            output::raw(&script);
        }
    }
    Ok(0)
}
