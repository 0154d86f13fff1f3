//! Works with a memory's notes: `search`, `show`, `backlinks`, `check` and `promote`.
//!
//! Agents write the notes, so all of their text is sanitized before it is printed.

use clap::Args;
use dormouse_api::memory::{Hit, Note, Promoted, Report};

use super::{MEMORY, perform};
use crate::client::{Client, encode};
use crate::output::{self, Format, line, sanitize};

#[derive(Args)]
pub struct SearchArgs {
    /// The words to look for. Put a phrase in double quotes.
    #[arg(required = true)]
    query: Vec<String>,
    /// The most notes to show.
    #[arg(short = 'n', long, default_value_t = 20)]
    limit: u32,
    #[command(flatten)]
    format: Format,
}

pub async fn search(client: &Client, args: SearchArgs) -> anyhow::Result<()> {
    let query = encode(args.query.join(" "));
    let path = format!("{MEMORY}/search?limit={}&q={query}", args.limit);
    let hits: Vec<Hit> = client.get(&path).await?;
    if args.format.json {
        output::json(&hits);
        return Ok(());
    }
    for hit in &hits {
        line(sanitize(&hit.path));
        line(format_args!("    {}", sanitize(&hit.snippet)));
    }
    Ok(())
}

#[derive(Args)]
pub struct NoteArgs {
    /// The note's id or path.
    note: String,
    #[command(flatten)]
    format: Format,
}

async fn fetch_note(client: &Client, id_or_path: &str) -> anyhow::Result<Note> {
    let path = format!("{MEMORY}/note?path={}", encode(id_or_path));
    client.get(&path).await
}

pub async fn show(client: &Client, args: NoteArgs) -> anyhow::Result<()> {
    let note = fetch_note(client, &args.note).await?;
    if args.format.json {
        output::json(&note);
        return Ok(());
    }
    for text in note.text.lines() {
        line(sanitize(text));
    }
    Ok(())
}

pub async fn backlinks(client: &Client, args: NoteArgs) -> anyhow::Result<()> {
    let note = fetch_note(client, &args.note).await?;
    output::list(args.format, &note.backlinks, ["PATH", "LINE"], |link| {
        [link.path.clone(), link.line.to_string()]
    });
    Ok(())
}

pub async fn check(client: &Client, format: Format) -> anyhow::Result<()> {
    let report: Report = client.get(&format!("{MEMORY}/check")).await?;
    if format.json {
        output::json(&report);
        return Ok(());
    }
    for problem in &report.problems {
        let text = format!("{}:{}: {}", problem.path, problem.line, problem.message);
        line(sanitize(&text));
    }
    output::note(format_args!(
        "notes: {}, links: {}, warnings: {}",
        report.notes,
        report.links,
        report.problems.len()
    ));
    Ok(())
}

pub async fn promote(client: &Client, note: &str) -> anyhow::Result<()> {
    let action = format!("promote?path={}", encode(note));
    let promoted: Promoted = perform(client, &action).await?;
    line(sanitize(&promoted.path));
    Ok(())
}
