//! The commands for what sandboxes start from: templates, their models, and the kernel.

mod build;
pub mod built_in;
mod kernel;
mod manage;
mod models;
pub mod progress;
mod sources;

use clap::Subcommand;

use crate::client::Client;
use crate::exit::{self, Exit};
use crate::server;

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Manage templates, the root disks that sandboxes start from.
    ///
    /// See docs/builder/templates.md.
    #[command(subcommand)]
    Template(manage::Command),
    /// Use the model in a sandbox of the `model` template.
    ///
    /// See docs/owner/models.md.
    #[command(subcommand)]
    Model(models::Command),
    /// Choose the kernel that sandboxes boot.
    ///
    /// See docs/operating/kernel.md.
    #[command(subcommand)]
    Kernel(kernel::Command),
}

pub async fn run(command: Command, end_user: Option<String>) -> Exit {
    let client = match command {
        Command::Kernel(kernel::Command::Build { .. }) => server::find_or_start().await?,
        _ => Client::find()?,
    };
    let client = client.acting_for(end_user);

    match command {
        Command::Template(command) => manage::run(&client, command).await?,
        Command::Model(command) => models::run(&client, command).await?,
        Command::Kernel(command) => kernel::run(&client, command).await?,
    }
    Ok(exit::SUCCESS)
}
