//! Works with a memory's past: its commits, its timeline, and the raw events behind that.

use clap::Args;
use dormouse_api::memory::{Commit, Compacted, MemoryChange};
use reqwest::Method;
use serde_json::Value;

use super::{MEMORY, perform};
use crate::client::{Client, encode};
use crate::output::{self, Format, line, note, sanitize};

/// How many characters of a commit's id the log shows.
const SHORT_ID_CHARS: usize = 10;

#[derive(Args)]
pub struct LogArgs {
    /// Show only the changes to this file or folder.
    path: Option<String>,
    /// The most changes to show.
    #[arg(short = 'n', long, default_value_t = 50)]
    limit: u32,
    #[command(flatten)]
    format: Format,
}

pub async fn log(client: &Client, args: LogArgs) -> anyhow::Result<()> {
    let mut route = format!("{MEMORY}/commits?limit={}", args.limit);
    if let Some(path) = &args.path {
        route += &format!("&path={}", encode(path.trim_end_matches('/')));
    }
    let commits: Vec<Commit> = client.get(&route).await?;

    let headings = ["COMMIT", "TIME", "AUTHOR", "SUBJECT"];
    output::list(args.format, &commits, headings, |commit| {
        [
            output::first_chars(&commit.id, SHORT_ID_CHARS),
            commit.time.clone(),
            commit.author.clone(),
            commit.subject.clone(),
        ]
    });
    Ok(())
}

pub async fn undo(client: &Client, commit: &str) -> anyhow::Result<()> {
    let path = format!("{MEMORY}/commits/{}/undo", encode(commit));
    client.send(client.request(Method::POST, &path)).await?;
    Ok(())
}

pub async fn compact(client: &Client) -> anyhow::Result<()> {
    let compacted: Compacted = perform(client, "compact").await?;
    note(format_args!("coarser notes written: {}", compacted.notes));
    Ok(())
}

pub async fn set_time_zone(client: &Client, name: String) -> anyhow::Result<()> {
    let change = MemoryChange {
        time_zone: Some(name),
    };
    client.patch(MEMORY, &change).await?;
    Ok(())
}

#[derive(Args)]
pub struct ObservationsArgs {
    /// The words to look for. With none, every event matches.
    words: Vec<String>,
    /// The most events to show.
    #[arg(short = 'n', long, default_value_t = 50)]
    limit: u32,
    #[command(flatten)]
    format: Format,
}

pub async fn observations(client: &Client, args: ObservationsArgs) -> anyhow::Result<()> {
    let query = encode(args.words.join(" "));
    let path = format!("{MEMORY}/observations?limit={}&q={query}", args.limit);
    let events: Vec<Value> = client.get(&path).await?;
    if args.format.json {
        output::json(&events);
        return Ok(());
    }
    for event in &events {
        line(sanitize(&event.to_string()));
    }
    Ok(())
}
