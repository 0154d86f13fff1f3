//! `memory forget`: shows what would change, asks, and says what has changed.

use anyhow::ensure;
use dormouse_api::memory::{Forget, Forgotten};
use reqwest::Method;

use super::Remote;
use crate::arguments::Format;
use crate::output::{self, line, note, plain};
use crate::terminal;

async fn send(remote: &Remote, request: &Forget) -> anyhow::Result<Forgotten> {
    remote
        .answer(remote.request(Method::POST, "/forget").json(request))
        .await
}

/// A line for each thing that changes, with a sample below it if there is one.
fn listing(report: &Forgotten) -> Vec<String> {
    let mut lines = Vec::new();
    for change in &report.changes {
        lines.push(format!(
            "{:>5}  {:<12}  {}",
            change.places, change.kind, change.name
        ));
        lines.extend(
            change
                .sample
                .iter()
                .map(|sample| format!("         {sample}")),
        );
    }
    if report.things > report.changes.len() {
        lines.push(format!("and {} more", report.things - report.changes.len()));
    }
    lines
}

fn summarise(report: &Forgotten) {
    let verb = if report.dry_run {
        "would change"
    } else {
        "changed"
    };
    let noun = if report.places == 1 {
        "place"
    } else {
        "places"
    };
    note(format_args!("{} {noun} {verb}", report.places));
    for kept in &report.beyond_reach {
        note(format_args!("beyond reach: {kept}"));
    }
}

async fn confirm(remote: &Remote, request: &Forget) -> anyhow::Result<()> {
    let preview = send(
        remote,
        &Forget {
            dry_run: true,
            ..request.clone()
        },
    )
    .await?;
    listing(&preview).into_iter().for_each(note);
    summarise(&preview);
    note("Forget it? This cannot be undone. [y/N]");
    let answer = terminal::lines().recv().await.unwrap_or_default();
    ensure!(
        ["y", "yes"].contains(&answer.trim().to_lowercase().as_str()),
        "nothing was forgotten"
    );
    Ok(())
}

pub(super) async fn run(
    remote: &Remote,
    request: Forget,
    is_confirmed: bool,
    format: Format,
) -> anyhow::Result<()> {
    if !is_confirmed && !request.dry_run && terminal::is_interactive() {
        confirm(remote, &request).await?;
    }
    let report = send(remote, &request).await?;
    if format.json {
        output::json(&report);
        return Ok(());
    }
    for text in listing(&report) {
        line(plain(&text));
    }
    summarise(&report);
    if report.dry_run {
        return Ok(());
    }
    for problem in &report.memory.problems {
        note(format_args!("warning: {problem}"));
    }
    if report.memory.behind {
        note("it goes from the storage once that can be written");
    }
    note("clone the memory again to go on pushing to it");
    Ok(())
}
