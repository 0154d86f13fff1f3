//! `user`: adds and lists users, and replaces their keys.

use anyhow::Context;
use clap::Subcommand;
use dormouse_api::host::{NewUser, User};

use super::{devices, quota};
use crate::client::{Client, encode};
use crate::output::{self, Format, line};

const USERS: &str = "/api/v1/users";

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Add a user and print their key, which cannot be shown again.
    Add {
        /// A name for the user.
        name: String,
    },
    /// Replace a user's key and print the new one, which cannot be shown again.
    ///
    /// The old key is revoked, with the devices, tokens, links and webhooks that were obtained with
    /// it. The user's schedules are paused. See docs/owner/app.md.
    Rekey {
        /// The user's name.
        name: String,
    },
    /// List users, with what they use of their quotas.
    Ls(Format),
    /// Give a user limits of their own.
    ///
    /// `none` means no limit. A limit that you leave out stays as it is. See
    /// docs/operating/operations.md.
    Quota(quota::QuotaArgs),
}

pub async fn run(client: &Client, command: Command) -> anyhow::Result<()> {
    match command {
        Command::Add { name } => {
            let user = client.post_and_read(USERS, &NewUser { name }).await?;
            print_new_key(user)
        }
        Command::Rekey { name } => {
            let path = format!("{USERS}/{}/key", encode(name));
            let user = client.post_and_read(&path, &()).await?;
            print_new_key(user)
        }
        Command::Ls(format) => list(client, format).await,
        Command::Quota(args) => quota::set(client, args).await,
    }
}

fn print_new_key(user: User) -> anyhow::Result<()> {
    line(user.key.context("the server gave no key")?);
    if let Some(revoked) = user.revoked {
        devices::report_revoked(revoked);
    }
    Ok(())
}

async fn list(client: &Client, format: Format) -> anyhow::Result<()> {
    let users: Vec<User> = client.get(USERS).await?;
    let headings = ["NAME", "ID", "CREATED", "AWAKE", "RAM", "DISK"];
    output::list(format, &users, headings, |user| {
        let [awake, ram, disk] = quota::cells(&user.quota);
        [
            user.name.clone(),
            user.id.clone(),
            user.created_at.clone(),
            awake,
            ram,
            disk,
        ]
    });
    Ok(())
}
