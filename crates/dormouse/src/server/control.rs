//! Stops and reloads a running server: `down` and `reload`.

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use dormouse_api::home::Home;
use reqwest::StatusCode;

use super::status::{self, TIMEOUT, wait_until};
use crate::client::{Client, env_var, has_status};
use crate::output::note;

/// How long a home may stay unlocked during a reload before its server counts as dead.
const MAX_UNLOCKED: Duration = Duration::from_secs(10);

pub async fn down() -> anyhow::Result<()> {
    let home = Home::from_env()?;
    if env_var("DORMOUSE_URL").is_none() && !home.is_locked()? {
        #[cfg(feature = "server")]
        check_no_sandbox_runs(&home)?;
        note(format_args!(
            "no server is running on {}",
            home.root.display()
        ));
        return Ok(());
    }

    let client = Client::find()?;
    let is_local = matches!(home.address(), Ok(Some(address)) if address.url == client.url());
    let shutdown = client.post("/api/v1/shutdown", &());
    let Ok(answer) = tokio::time::timeout(TIMEOUT, shutdown).await else {
        bail!(
            "the server did not stop within {} s; see its log",
            TIMEOUT.as_secs()
        );
    };

    // A 409 names the sandboxes that have not stopped cleanly. The server stops all the same.
    let is_stopping = match &answer {
        Ok(_) => true,
        Err(error) => has_status(error, StatusCode::CONFLICT),
    };
    if is_stopping && is_local {
        wait_until("stop", async || Ok(!home.is_locked()?)).await?;
    }
    answer?;
    Ok(())
}

/// Fails if a home with no server still has sandboxes running. They outlive a server that has
/// crashed, or that has stopped on a full disk.
#[cfg(feature = "server")]
fn check_no_sandbox_runs(home: &Home) -> anyhow::Result<()> {
    let running = dormouse_server::running_sandboxes(home);
    ensure!(
        running.is_empty(),
        "no server is running on {}, but an earlier one has left these sandboxes running: {}; \
         to stop them, free some space if the disk is full, then run `dormouse up` and \
         `dormouse down`",
        home.root.display(),
        running.join(", ")
    );
    Ok(())
}

pub async fn reload(client: &Client) -> anyhow::Result<()> {
    let old_start = start_time().await?;
    let local_home = match env_var("DORMOUSE_URL") {
        Some(_) => None,
        None => Home::from_env().ok(),
    };
    client.post("/api/v1/reload", &()).await?;

    // The home is unlocked for an instant between the old program and the new one.
    let last_seen_locked = Cell::new(Instant::now());
    wait_until("come back", async || {
        let is_unlocked = local_home
            .as_ref()
            .is_some_and(|home| matches!(home.is_locked(), Ok(false)));
        if !is_unlocked {
            last_seen_locked.set(Instant::now());
        }
        ensure!(
            last_seen_locked.get().elapsed() < MAX_UNLOCKED,
            "the server did not start again; its log says why, and its sandboxes still run"
        );
        Ok(start_time().await.is_ok_and(|start| start != old_start))
    })
    .await?;

    let status = status::fetch_when_settled(&Client::find()?).await?;
    status::announce(&status);
    Ok(())
}

/// When the server started. The server is looked up afresh, since a reload may change its port.
async fn start_time() -> anyhow::Result<i64> {
    let client = Client::find()?;
    Ok(status::fetch(&client).await?.started_at)
}
