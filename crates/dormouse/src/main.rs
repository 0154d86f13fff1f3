//! The `dormouse` command: a client of the server's API, which can also be that server.
//!
//! Each folder holds one subject: its commands as clap parses them, and the code that runs them.
//! This file only dispatches to the subjects.

// The subjects.
mod chats;
mod mcp;
mod memory;
mod network;
mod sandboxes;
mod server;
mod templates;
mod tools;
mod users;

// The command line as a whole.
mod arguments;
#[cfg(all(test, feature = "server"))]
mod reference;

// What the subjects share.
mod client;
mod exit;
mod input;
mod output;
mod terminal;
mod values;

use anyhow::ensure;
use clap::Parser;

use crate::arguments::{Arguments, Command};
use crate::exit::Exit;

fn main() {
    let arguments = Arguments::parse();

    let mut builder = tokio::runtime::Builder::new_multi_thread();
    if !arguments.command.is_the_server() {
        builder.worker_threads(1);
    }
    let runtime = builder
        .enable_all()
        .build()
        .expect("the system can start threads");

    let status = match runtime.block_on(run(arguments)) {
        Ok(status) => status,
        Err(error) => {
            output::error(&error);
            exit::FAILURE
        }
    };
    // Returning would wait for threads that are blocked on stdin.
    std::process::exit(status);
}

async fn run(arguments: Arguments) -> Exit {
    let Arguments { end_user, command } = arguments;
    ensure!(
        end_user.is_none() || !command.is_local(),
        "this command takes no `--end-user`"
    );

    match command {
        Command::Server(command) => server::run(command, end_user).await,
        Command::Sandboxes(command) => sandboxes::run(command, end_user).await,
        Command::Network(command) => network::run(command, end_user).await,
        Command::Templates(command) => templates::run(command, end_user).await,
        Command::Chats(command) => chats::run(command, end_user).await,
        Command::Tools(command) => tools::run(command, end_user).await,
        Command::Memory(command) => memory::run(command, end_user).await,
        Command::Users(command) => users::run(command, end_user).await,
        Command::Mcp(arguments) => mcp::run(arguments, end_user).await,
        Command::Completions { shell } => {
            arguments::print_completions(shell);
            Ok(exit::SUCCESS)
        }
    }
}
