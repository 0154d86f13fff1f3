//! `usage`: shows what a sandbox takes of the host.

use clap::Args;
use dormouse_api::usage::Sample;
use indicatif::HumanBytes;

use crate::client::{Client, sandbox_path};
use crate::output::{self, Format};

/// How many of the newest samples the table shows.
const TABLE_ROWS: usize = 12;

#[derive(Args)]
pub struct UsageArgs {
    /// The sandbox's id or name.
    sandbox: String,
    #[command(flatten)]
    format: Format,
}

pub async fn show(client: &Client, args: UsageArgs) -> anyhow::Result<()> {
    let path = format!("{}/metrics", sandbox_path(&args.sandbox));
    let samples: Vec<Sample> = client.get(&path).await?;
    let first_shown = if args.format.json {
        0
    } else {
        samples.len().saturating_sub(TABLE_ROWS)
    };

    let headings = ["TIME", "CPU", "OWN RAM", "SHARED RAM", "DISK"];
    output::list(args.format, &samples[first_shown..], headings, |sample| {
        [
            sample.timestamp.clone(),
            format!("{:.0}%", sample.cpu_used_pct),
            HumanBytes(sample.mem_used).to_string(),
            HumanBytes(sample.mem_cache).to_string(),
            HumanBytes(sample.disk_used).to_string(),
        ]
    });
    Ok(())
}
