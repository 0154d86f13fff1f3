//! Holds that keep a sandbox awake, and what it takes of the host.

use std::time::Duration;

use dormouse_api::usage::{Hold, NewHold, Sample};
use indicatif::HumanBytes;

use crate::arguments::{Format, Process};
use crate::client::{Client, Inside};
use crate::output::{self, line};
use crate::sandboxes::path;
use crate::{Exit, process};

fn holds(sandbox: &str) -> String {
    format!("/api/v1{}/holds", path(sandbox))
}

async fn add(
    client: &Client,
    sandbox: &str,
    time: Duration,
    pid: Option<u32>,
) -> anyhow::Result<Hold> {
    Ok(client
        .post(
            &holds(sandbox),
            &NewHold {
                seconds: time.as_secs(),
                pid,
            },
        )
        .await?
        .json()
        .await?)
}

/// Starts a detached command and prints its pid.
pub async fn detach(inside: &Inside, command: Process, hold: Option<Duration>) -> Exit {
    let Some(pid) = process::detach(inside, command).await? else {
        return Ok(process::NOT_FOUND);
    };
    line(pid);
    if let Some(time) = hold {
        let held = add(&inside.client, &inside.id, time, Some(pid)).await;
        held.map_err(|error| error.context("the command has started, but has no hold"))?;
    }
    Ok(0)
}

pub async fn hold(
    client: &Client,
    sandbox: &str,
    time: Option<Duration>,
    release: bool,
    format: Format,
) -> anyhow::Result<()> {
    if let Some(time) = time {
        let hold = add(client, sandbox, time, None).await?;
        line(if format.json {
            serde_json::to_string(&hold)?
        } else {
            hold.id
        });
        return Ok(());
    }
    let all: Vec<Hold> = client.get(&holds(sandbox)).await?;
    if !release {
        output::list(format, &all, ["ID", "EXPIRES"], |hold| {
            [hold.id.clone(), hold.expires_at.clone()]
        });
    }
    for hold in all.iter().filter(|_| release) {
        client
            .delete(&format!("{}/{}", holds(sandbox), hold.id))
            .await?;
    }
    Ok(())
}

pub async fn show(client: &Client, sandbox: &str, format: Format) -> anyhow::Result<()> {
    const SHOWN: usize = 12;
    let all: Vec<Sample> = client.get(&format!("{}/metrics", path(sandbox))).await?;
    let shown = if format.json {
        &all[..]
    } else {
        &all[all.len().saturating_sub(SHOWN)..]
    };
    output::list(
        format,
        shown,
        ["TIME", "CPU", "OWN RAM", "SHARED RAM", "DISK"],
        |sample| {
            let [own, shared, disk] = [sample.mem_used, sample.mem_cache, sample.disk_used]
                .map(|bytes| HumanBytes(bytes).to_string());
            [
                sample.timestamp.clone(),
                format!("{:.0}%", sample.cpu_used_pct),
                own,
                shared,
                disk,
            ]
        },
    );
    Ok(())
}
