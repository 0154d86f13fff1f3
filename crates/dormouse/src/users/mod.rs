//! The commands for who may use the server: users, their quotas and devices, and their end users.

mod accounts;
pub mod devices;
mod end_users;
mod quota;

use clap::Subcommand;

use crate::client::Client;
use crate::exit::{self, Exit};
use crate::output::Format;

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Print a one-time link with which a phone or a browser logs in to the app.
    ///
    /// The link goes to stdout. Its QR code and a short code go to stderr. See docs/owner/app.md.
    Pair(Format),
    /// Manage the devices that are logged in to the app.
    ///
    /// See docs/owner/app.md.
    #[command(subcommand)]
    Device(devices::Command),
    /// Manage users.
    #[command(subcommand)]
    User(accounts::Command),
    /// Show your limits, and how much of them you use.
    ///
    /// See docs/operating/operations.md.
    Quota(Format),
    /// List your end users, and export or erase all that is held on one.
    ///
    /// See docs/builder/end-users.md.
    #[command(subcommand)]
    EndUser(end_users::Command),
}

pub async fn run(command: Command, end_user: Option<String>) -> Exit {
    let client = Client::find()?.acting_for(end_user);
    match command {
        Command::Pair(format) => devices::pair(&client, format).await?,
        Command::Device(command) => devices::run(&client, command).await?,
        Command::User(command) => accounts::run(&client, command).await?,
        Command::Quota(format) => quota::show(&client, format).await?,
        Command::EndUser(command) => end_users::run(&client, command).await?,
    }
    Ok(exit::SUCCESS)
}
