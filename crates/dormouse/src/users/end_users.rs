//! `end-user`: lists end users, and exports or erases what is held on one.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Context;
use clap::Subcommand;
use dormouse_api::memory::EndUser;
use tempfile::NamedTempFile;

use crate::client::{Client, encode};
use crate::output::{self, Format};

const END_USERS: &str = "/api/v1/end-users";

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// List the end users who have a memory, a sandbox or a chat.
    Ls(Format),
    /// Write a tar of an end user's memory, observations and chats.
    Export {
        /// The end user's id.
        id: String,
        /// The file to write.
        file: PathBuf,
    },
    /// Delete an end user's sandboxes, snapshots, chats and memory, with the memory's mirror and
    /// observations.
    Erase {
        /// The end user's id.
        id: String,
    },
}

pub async fn run(client: &Client, command: Command) -> anyhow::Result<()> {
    match command {
        Command::Ls(format) => list(client, format).await,
        Command::Export { id, file } => export(client, &id, &file).await,
        Command::Erase { id } => client.delete(&format!("{END_USERS}/{}", encode(id))).await,
    }
}

async fn list(client: &Client, format: Format) -> anyhow::Result<()> {
    let end_users: Vec<EndUser> = client.get(END_USERS).await?;
    let headings = ["ID", "MEMORY", "SANDBOXES", "CHATS"];
    output::list(format, &end_users, headings, |end_user| {
        [
            end_user.id.clone(),
            end_user.memory.clone().unwrap_or_default(),
            end_user.sandboxes.to_string(),
            end_user.chats.to_string(),
        ]
    });
    Ok(())
}

/// Writes an export to a file, which appears only once it is whole.
async fn export(client: &Client, id: &str, file: &Path) -> anyhow::Result<()> {
    let path = format!("{END_USERS}/{}/export", encode(id));
    let mut response = client.download(&path).await?;

    let file = std::path::absolute(file)?;
    let mut partial = NamedTempFile::new_in(file.parent().unwrap_or(&file))?;
    while let Some(chunk) = response.chunk().await? {
        partial.write_all(&chunk)?;
    }
    partial
        .persist(&file)
        .with_context(|| format!("cannot write {}", file.display()))?;
    Ok(())
}
