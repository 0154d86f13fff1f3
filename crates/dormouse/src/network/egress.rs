//! `egress`: shows a sandbox's audit log.

use clap::Args;
use dormouse_api::network::EgressEntry;
use indicatif::BinaryBytes;
use reqwest::Method;

use crate::client::{Client, Lines, event_data, sandbox_path};
use crate::output::{self, Format, line};

#[derive(Args)]
pub struct EgressArgs {
    /// The sandbox's id or name.
    sandbox: String,
    /// Keep showing new entries. With `--json`, each is an object on a line of its own.
    #[arg(short, long)]
    follow: bool,
    /// Show only the entries that were refused or that failed.
    #[arg(long)]
    refused: bool,
    #[command(flatten)]
    format: Format,
}

impl EgressArgs {
    fn shows(&self, entry: &EgressEntry) -> bool {
        !self.refused || entry.verdict != "allowed"
    }
}

pub async fn run(client: &Client, args: EgressArgs) -> anyhow::Result<()> {
    let path = format!("/api/v1{}/egress", sandbox_path(&args.sandbox));
    if args.follow {
        follow(client, &path, &args).await
    } else {
        print_all(client, &path, &args).await
    }
}

async fn print_all(client: &Client, path: &str, args: &EgressArgs) -> anyhow::Result<()> {
    let mut entries = Vec::new();
    let mut after = 0;
    loop {
        let page: Vec<EgressEntry> = client.get(&format!("{path}?after={after}")).await?;
        let Some(last) = page.last() else {
            break;
        };
        after = last.seq;
        entries.extend(page.into_iter().filter(|entry| args.shows(entry)));
    }

    if args.format.json {
        output::json(&entries);
        return Ok(());
    }
    for entry in &entries {
        line(describe(entry));
    }
    Ok(())
}

/// Prints entries as they come, and reconnects whenever the connection breaks.
async fn follow(client: &Client, path: &str, args: &EgressArgs) -> anyhow::Result<()> {
    let mut after = 0;
    loop {
        let request = || client.request(Method::GET, &format!("{path}?follow=true&after={after}"));
        let mut lines = Lines::new(client.send_with_retry(request).await?);

        while let Ok(next) = lines.next().await {
            // The stream ends cleanly only when the sandbox is deleted.
            let Some(next) = next else {
                return Ok(());
            };
            let Some(json) = event_data(&next) else {
                continue;
            };
            let entry: EgressEntry = serde_json::from_slice(json)?;
            after = entry.seq;

            if !args.shows(&entry) {
                continue;
            }
            if args.format.json {
                output::raw(json);
            } else {
                line(describe(&entry));
            }
        }
    }
}

/// Describes an entry on one line.
fn describe(entry: &EgressEntry) -> String {
    let action = entry.method.as_deref().or(entry.protocol.as_deref());
    let mut parts = vec![format!(
        "{}  {:7}  {:8} {}:{}{}",
        entry.time,
        entry.verdict,
        action.unwrap_or("-"),
        entry.host,
        entry.port,
        entry.path.as_deref().unwrap_or_default()
    )];

    if let Some(status) = entry.status {
        parts.push(status.to_string());
    }
    if entry.open {
        parts.push("still open".into());
    } else {
        let sent = BinaryBytes(entry.sent);
        let received = BinaryBytes(entry.received);
        parts.push(format!("{sent} out, {received} in, {} ms", entry.millis));
    }
    if !entry.secrets.is_empty() {
        parts.push(format!("with {}", entry.secrets.join(", ")));
    }
    if let Some(reason) = &entry.reason
        && !reason.is_empty()
    {
        parts.push(reason.clone());
    }
    output::sanitize_line(&parts.join("  "))
}
