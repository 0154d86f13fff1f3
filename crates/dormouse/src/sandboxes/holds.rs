//! `hold`: keeps a sandbox awake for a while.

use std::time::Duration;

use clap::Args;
use dormouse_api::units;
use dormouse_api::usage::{Hold, NewHold};

use crate::client::{Client, sandbox_path};
use crate::output::{self, Format, line};

#[derive(Args)]
pub struct HoldArgs {
    /// The sandbox's id or name.
    sandbox: String,
    /// How long to keep the sandbox awake.
    #[arg(value_parser = units::duration)]
    duration: Option<Duration>,
    /// End all of the sandbox's holds.
    #[arg(long, conflicts_with = "duration")]
    release: bool,
    #[command(flatten)]
    format: Format,
}

fn holds_path(sandbox: &str) -> String {
    format!("/api/v1{}/holds", sandbox_path(sandbox))
}

pub async fn run(client: &Client, args: HoldArgs) -> anyhow::Result<()> {
    if let Some(duration) = args.duration {
        let hold = add(client, &args.sandbox, duration, None).await?;
        if args.format.json {
            line(serde_json::to_string(&hold)?);
        } else {
            line(hold.id);
        }
        return Ok(());
    }

    let path = holds_path(&args.sandbox);
    let holds: Vec<Hold> = client.get(&path).await?;
    if args.release {
        for hold in &holds {
            client.delete(&format!("{path}/{}", hold.id)).await?;
        }
    } else {
        output::list(args.format, &holds, ["ID", "EXPIRES"], |hold| {
            [hold.id.clone(), hold.expires_at.clone()]
        });
    }
    Ok(())
}

/// Adds a hold. With a `pid`, the hold ends early if that command does.
pub async fn add(
    client: &Client,
    sandbox: &str,
    duration: Duration,
    pid: Option<u32>,
) -> anyhow::Result<Hold> {
    let request = NewHold {
        seconds: duration.as_secs(),
        pid,
    };
    client.post_and_read(&holds_path(sandbox), &request).await
}
