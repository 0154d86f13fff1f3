//! `memory`: reads and manages what agents remember, which is a git repository of notes.

mod clone;
mod forget;
mod history;
mod import;
mod notes;
mod storage;
mod unsaved;

use std::path::PathBuf;

use clap::Subcommand;
use reqwest::Method;
use serde::de::DeserializeOwned;

use crate::client::Client;
use crate::exit::{self, Exit};
use crate::output::Format;

/// The path that all of the memory's routes start with.
const MEMORY: &str = "/api/v1/memory";

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Show the memory's size, its mirror, and whatever is wrong.
    Status(Format),
    /// Add a folder, such as an Obsidian vault, with every file as it is.
    Import {
        /// The folder to add.
        folder: PathBuf,
    },
    /// Clone the memory into a folder, from which `git pull` and `git push` work.
    Clone {
        /// The folder to make.
        folder: PathBuf,
    },
    /// Search the notes.
    ///
    /// With `--json` it prints `[{id, path, score, snippet}]`.
    Search(notes::SearchArgs),
    /// Print a note.
    Show(notes::NoteArgs),
    /// List the notes that link to a note.
    Backlinks(notes::NoteArgs),
    /// Warn of broken links and broken conventions.
    ///
    /// With `--json` it prints `{notes, links, problems: [{path, line, kind, message}]}`.
    Check(Format),
    /// Turn a note into a folder: `id.md` becomes `id/_index.md`.
    Promote {
        /// The note's id or path.
        note: String,
    },
    /// List the changes, newest first.
    Log(history::LogArgs),
    /// Take a change back, with a new commit.
    Undo {
        /// The commit to take back, as `memory log` shows it.
        commit: String,
    },
    /// Remove files or texts from the memory, its history and your chats. This cannot be undone.
    Forget(forget::ForgetArgs),
    /// Recover the work that sandboxes could not save.
    #[command(subcommand)]
    Unsaved(unsaved::Command),
    /// Condense the older parts of the timeline now. The server also does this every hour.
    Compact,
    /// Set the timeline's time zone.
    Zone {
        /// The zone's name, such as `Europe/Paris`.
        name: String,
    },
    /// Search the raw events, and print the newest as JSON lines.
    Observations(history::ObservationsArgs),
    /// Bring the mirror up to date now.
    Mirror,
    /// Rebuild the memory from its mirror. What the server has already is merged with that.
    Restore,
    /// Rebuild the search index.
    Reindex,
    /// Answer git's request for a key, in a clone.
    #[command(hide = true)]
    Credential { action: String },
}

pub async fn run(command: Command, end_user: Option<String>) -> Exit {
    let client = &Client::find()?.acting_for(end_user);
    match command {
        Command::Status(format) => storage::status(client, format).await?,
        Command::Import { folder } => import::run(client, folder).await?,
        Command::Clone { folder } => clone::run(client, &folder).await?,
        Command::Search(args) => notes::search(client, args).await?,
        Command::Show(args) => notes::show(client, args).await?,
        Command::Backlinks(args) => notes::backlinks(client, args).await?,
        Command::Check(format) => notes::check(client, format).await?,
        Command::Promote { note } => notes::promote(client, &note).await?,
        Command::Log(args) => history::log(client, args).await?,
        Command::Undo { commit } => history::undo(client, &commit).await?,
        Command::Forget(args) => forget::run(client, args).await?,
        Command::Unsaved(command) => unsaved::run(client, command).await?,
        Command::Compact => history::compact(client).await?,
        Command::Zone { name } => history::set_time_zone(client, name).await?,
        Command::Observations(args) => history::observations(client, args).await?,
        Command::Mirror => storage::mirror(client).await?,
        Command::Restore => storage::restore(client).await?,
        Command::Reindex => storage::reindex(client).await?,
        Command::Credential { action } => clone::answer_git(client, &action)?,
    }
    Ok(exit::SUCCESS)
}

/// Has the server take an action on the memory, by a POST with no body, and reads the answer.
async fn perform<T: DeserializeOwned>(client: &Client, action: &str) -> anyhow::Result<T> {
    let request = client.request(Method::POST, &format!("{MEMORY}/{action}"));
    client.send_and_read(request).await
}
