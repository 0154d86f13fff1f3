//! `memory unsaved`: recovers the work that sandboxes could not save.

use std::io::{self, IsTerminal};

use clap::Subcommand;
use dormouse_api::memory::{Edited, RestoreUnsaved, Unsaved};
use indicatif::HumanBytes;
use reqwest::Method;

use super::MEMORY;
use crate::client::{Client, encode};
use crate::output::{self, Format, line, notice, sanitize};

const PAGE_SIZE: usize = 1000;

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// List the unsaved work, with its files.
    Ls(Format),
    /// Write one unsaved file to stdout.
    Show {
        /// The id of the unsaved work.
        id: String,
        /// The file's path in the memory.
        path: String,
    },
    /// Merge unsaved files into the memory.
    Restore {
        /// The id of the unsaved work.
        id: String,
        /// The files to merge [default: all of them]
        paths: Vec<String>,
    },
    /// Discard unsaved work for good.
    Rm {
        /// The id of the unsaved work.
        id: String,
    },
}

pub async fn run(client: &Client, command: Command) -> anyhow::Result<()> {
    match command {
        Command::Ls(format) => list(client, format).await,
        Command::Show { id, path } => print_file(client, &id, &path).await,
        Command::Restore { id, paths } => restore(client, &id, paths).await,
        Command::Rm { id } => discard(client, &id).await,
    }
}

fn unsaved_path(id: &str) -> String {
    format!("{MEMORY}/unsaved/{}", encode(id))
}

async fn list(client: &Client, format: Format) -> anyhow::Result<()> {
    let mut all = fetch_all(client).await?;
    all.sort_by(|first, second| first.time.cmp(&second.time));
    if format.json {
        output::json(&all);
        return Ok(());
    }

    for work in &all {
        line(format_args!(
            "{}  {}  sandbox {}: {}",
            work.id,
            work.time,
            work.sandbox,
            sanitize(&work.reason)
        ));
        for file in &work.files {
            let size = HumanBytes(file.size);
            line(format_args!("    {} ({size})", sanitize(&file.path)));
        }
    }
    Ok(())
}

async fn fetch_all(client: &Client) -> anyhow::Result<Vec<Unsaved>> {
    let mut all: Vec<Unsaved> = Vec::new();
    loop {
        let cursor = all.last().map(|work| encode(&work.id)).unwrap_or_default();
        let path = format!("{MEMORY}/unsaved?limit={PAGE_SIZE}&cursor={cursor}");
        let page: Vec<Unsaved> = client.get(&path).await?;
        let is_last_page = page.len() < PAGE_SIZE;
        all.extend(page);
        if is_last_page {
            return Ok(all);
        }
    }
}

async fn print_file(client: &Client, id: &str, path: &str) -> anyhow::Result<()> {
    let route = format!("{}/file?path={}", unsaved_path(id), encode(path));
    let mut response = client.download(&route).await?;
    let is_terminal = io::stdout().is_terminal();
    while let Some(chunk) = response.chunk().await? {
        if is_terminal {
            output::raw(sanitize(&String::from_utf8_lossy(&chunk)).as_bytes());
        } else {
            output::raw(&chunk);
        }
    }
    Ok(())
}

async fn restore(client: &Client, id: &str, paths: Vec<String>) -> anyhow::Result<()> {
    let route = format!("{}/restore", unsaved_path(id));
    let request = RestoreUnsaved { paths };
    let edited: Edited = client.post_and_read(&route, &request).await?;
    for path in edited.conflicts {
        notice(format_args!(
            "{path} has changed since, and both sides are kept"
        ));
    }
    Ok(())
}

async fn discard(client: &Client, id: &str) -> anyhow::Result<()> {
    let request = client.request(Method::DELETE, &unsaved_path(id));
    client.send(request).await?;
    Ok(())
}
