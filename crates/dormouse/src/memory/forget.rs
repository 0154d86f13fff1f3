//! `memory forget`: shows what would change, asks, and says what has changed.

use anyhow::ensure;
use clap::{ArgGroup, Args};
use dormouse_api::memory::{Forget, Forgotten};

use super::MEMORY;
use crate::client::Client;
use crate::output::{self, Format, line, note, sanitize};
use crate::terminal;

#[derive(Args)]
#[command(group(ArgGroup::new("what").required(true).multiple(true)))]
pub struct ForgetArgs {
    /// A file or folder to forget.
    #[arg(long, group = "what")]
    path: Vec<String>,
    /// A text to forget, wherever its words stand together.
    #[arg(long, group = "what", allow_hyphen_values = true)]
    text: Vec<String>,
    /// Do not ask first. On a terminal, the command otherwise shows what would change and asks.
    #[arg(short, long)]
    yes: bool,
    /// Only show what would change.
    #[arg(long, conflicts_with = "yes")]
    dry_run: bool,
    #[command(flatten)]
    format: Format,
}

pub async fn run(client: &Client, args: ForgetArgs) -> anyhow::Result<()> {
    let request = Forget {
        paths: args.path,
        texts: args.text,
        dry_run: args.dry_run,
    };
    if !args.yes && !args.dry_run && terminal::is_interactive() {
        confirm(client, &request).await?;
    }

    let report = send(client, &request).await?;
    if args.format.json {
        output::json(&report);
        return Ok(());
    }
    for text in describe_changes(&report) {
        line(sanitize(&text));
    }
    print_summary(&report);
    if !report.dry_run {
        print_next_steps(&report);
    }
    Ok(())
}

async fn send(client: &Client, request: &Forget) -> anyhow::Result<Forgotten> {
    let path = format!("{MEMORY}/forget");
    client.post_and_read(&path, request).await
}

/// Shows what a request would change, and fails unless the user agrees to that.
async fn confirm(client: &Client, request: &Forget) -> anyhow::Result<()> {
    let dry_run = Forget {
        dry_run: true,
        ..request.clone()
    };
    let preview = send(client, &dry_run).await?;
    for text in describe_changes(&preview) {
        note(text);
    }
    print_summary(&preview);

    note("Forget it? This cannot be undone. [y/N]");
    let answer = terminal::lines().recv().await.unwrap_or_default();
    let has_agreed = matches!(answer.trim().to_lowercase().as_str(), "y" | "yes");
    ensure!(has_agreed, "nothing was forgotten");
    Ok(())
}

/// A line for each thing that changes, with a sample below it if there is one.
fn describe_changes(report: &Forgotten) -> Vec<String> {
    let mut lines = Vec::new();
    for change in &report.changes {
        lines.push(format!(
            "{:>5}  {:<12}  {}",
            change.places, change.kind, change.name
        ));
        if let Some(sample) = &change.sample {
            lines.push(format!("         {sample}"));
        }
    }
    let unlisted = report.things.saturating_sub(report.changes.len());
    if unlisted > 0 {
        lines.push(format!("and {unlisted} more"));
    }
    lines
}

fn print_summary(report: &Forgotten) {
    let count = report.places;
    let noun = if count == 1 { "place" } else { "places" };
    if report.dry_run {
        note(format_args!("{count} {noun} would change"));
    } else {
        note(format_args!("{count} {noun} changed"));
    }
    for place in &report.beyond_reach {
        note(format_args!("beyond reach: {place}"));
    }
}

fn print_next_steps(report: &Forgotten) {
    for problem in &report.memory.problems {
        note(format_args!("warning: {problem}"));
    }
    if report.memory.behind {
        note("it goes from the storage once that can be written");
    }
    note("clone the memory again to go on pushing to it");
}
