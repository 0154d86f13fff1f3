//! The arguments of `memory` and `end-user`.

use std::path::PathBuf;

use clap::{ArgGroup, Subcommand};

use super::Format;

#[derive(Subcommand)]
#[command(defer = true)]
pub enum MemoryCommand {
    /// Show its size, its mirror, and whatever is wrong
    Status(Format),
    /// Add a folder, such as an Obsidian vault, with every file as it is
    Import { folder: PathBuf },
    /// Clone it into a folder, from which `git pull` and `git push` work
    Clone { folder: PathBuf },
    /// Search the notes. Put a phrase in double quotes
    Search {
        #[arg(required = true)]
        query: Vec<String>,
        #[arg(short = 'n', long, default_value_t = 20)]
        limit: u32,
        #[command(flatten)]
        format: Format,
    },
    /// Print a note, by its id or its path
    Show {
        note: String,
        #[command(flatten)]
        format: Format,
    },
    /// List the notes that link to one
    Backlinks {
        note: String,
        #[command(flatten)]
        format: Format,
    },
    /// Warn of broken links and broken conventions
    Check(Format),
    /// Turn id.md into id/_index.md
    Promote { note: String },
    /// List the changes, newest first
    Log {
        /// Only those of this file or folder
        path: Option<String>,
        #[arg(short = 'n', long, default_value_t = 50)]
        limit: u32,
        #[command(flatten)]
        format: Format,
    },
    /// Take a change back, with a new commit
    Undo { commit: String },
    /// Take files or texts out of the memory, its history and your chats. It cannot be undone
    #[command(group(ArgGroup::new("what").required(true).multiple(true)))]
    Forget {
        /// A file or folder
        #[arg(long, group = "what")]
        path: Vec<String>,
        /// A text, wherever its words stand together
        #[arg(long, group = "what", allow_hyphen_values = true)]
        text: Vec<String>,
        /// Do not show what would change and ask first, as is done on a terminal
        #[arg(short, long)]
        yes: bool,
        /// Only show what would change
        #[arg(long, conflicts_with = "yes")]
        dry_run: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Reach the work that sandboxes could not save
    Unsaved {
        #[command(subcommand)]
        command: UnsavedCommand,
    },
    /// Coarsen the timeline now, as is done every hour
    Compact,
    /// Set the timeline's time zone, such as Europe/Paris
    Zone { name: String },
    /// Search the raw events, and print the newest as JSON lines
    Observations {
        words: Vec<String>,
        #[arg(short = 'n', long, default_value_t = 50)]
        limit: u32,
        #[command(flatten)]
        format: Format,
    },
    /// Bring the mirror up to date now
    Mirror,
    /// Rebuild it from its mirror. What is here already is merged with that
    Restore,
    /// Make the search index again
    Reindex,
    /// Answers git's request for a key, in a clone
    #[command(hide = true)]
    Credential { action: String },
}

#[derive(Subcommand)]
#[command(defer = true)]
pub enum UnsavedCommand {
    /// List it, with its files
    Ls(Format),
    /// Write one of its files to stdout
    Show { id: String, path: String },
    /// Merge its files, or just the named ones, into the memory
    Restore { id: String, paths: Vec<String> },
    /// Discard it for good
    Rm { id: String },
}

#[derive(Subcommand)]
#[command(defer = true)]
pub enum EndUserCommand {
    /// List those who have a memory, a sandbox or a chat
    Ls(Format),
    /// Write a tar of their memory, observations and chats
    Export { id: String, file: PathBuf },
    /// Delete their sandboxes, snapshots, chats and memory, with its mirror and observations
    Erase { id: String },
}
