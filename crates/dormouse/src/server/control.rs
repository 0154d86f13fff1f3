//! Describes, reloads and stops a server that is running.

use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use dormouse_api::home::Home;
use dormouse_api::host::{Https, ServerStatus};

use crate::arguments::Format;
use crate::client::{Client, refused_with, variable};
use crate::output::{self, line, note};

const PATIENCE: Duration = Duration::from_secs(180);
const GONE_AFTER: Duration = Duration::from_secs(10);

pub async fn wait_until(
    what: &str,
    done: impl AsyncFn() -> anyhow::Result<bool>,
) -> anyhow::Result<()> {
    let started = Instant::now();
    while !done().await? {
        if started.elapsed() > PATIENCE {
            bail!(
                "the server did not {what} within {} s; see its log",
                PATIENCE.as_secs()
            );
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    Ok(())
}

pub async fn down() -> anyhow::Result<()> {
    let home = Home::from_env()?;
    if variable("DORMOUSE_URL").is_none() && !home.is_locked()? {
        #[cfg(feature = "server")]
        check_nothing_runs(&home)?;
        note(format_args!(
            "no server is running on {}",
            home.root.display()
        ));
        return Ok(());
    }
    let client = Client::find()?;
    let is_local = home
        .address()
        .ok()
        .flatten()
        .is_some_and(|address| address.url == client.url());
    let answer = tokio::time::timeout(PATIENCE, client.post("/api/v1/shutdown", &())).await;
    let Ok(answer) = answer else {
        bail!(
            "the server did not stop within {} s; see its log",
            PATIENCE.as_secs()
        );
    };
    // After a 409, which names the sandboxes that have not stopped cleanly, the server stops all the same.
    let is_stopping = match &answer {
        Ok(_) => true,
        Err(error) => refused_with(error, reqwest::StatusCode::CONFLICT),
    };
    if is_stopping && is_local {
        wait_until("stop", async || Ok(!home.is_locked()?)).await?;
    }
    answer.map(drop)
}

/// For a home with no server. Machines outlive one that has crashed, or that has stopped on a full disk.
#[cfg(feature = "server")]
fn check_nothing_runs(home: &Home) -> anyhow::Result<()> {
    let running = dormouse_server::running_sandboxes(home);
    ensure!(
        running.is_empty(),
        "no server is running on {}, but an earlier one has left these sandboxes running: {}; to stop them, free some \
         space if the disk is full, then run `dormouse up` and `dormouse down`",
        home.root.display(),
        running.join(", ")
    );
    Ok(())
}

pub async fn reload(client: &Client) -> anyhow::Result<()> {
    let status = async || Client::find()?.get::<ServerStatus>("/api/v1/status").await;
    let (before, home) = (
        status().await?.started_at,
        Home::from_env()
            .ok()
            .filter(|_| variable("DORMOUSE_URL").is_none()),
    );
    client.post("/api/v1/reload", &()).await?;
    // The home is unlocked for an instant in between.
    let last_locked = std::cell::Cell::new(Instant::now());
    wait_until("come back", async || {
        if home
            .as_ref()
            .is_none_or(|home| home.is_locked().unwrap_or(true))
        {
            last_locked.set(Instant::now());
        }
        ensure!(
            last_locked.get().elapsed() < GONE_AFTER,
            "the server did not start again; its log says why, and its sandboxes still run"
        );
        Ok(status()
            .await
            .is_ok_and(|status| status.started_at != before))
    })
    .await?;
    announce(&settled(&Client::find()?).await?);
    Ok(())
}

/// The status, once a first certificate has been ordered or refused.
pub async fn settled(client: &Client) -> anyhow::Result<ServerStatus> {
    let status = async || client.get::<ServerStatus>("/api/v1/status").await;
    let is_settled = |https: Https| https.expires_at.is_some() || https.problem.is_some();
    wait_until("get a certificate", async || {
        Ok(status().await?.https.is_none_or(is_settled))
    })
    .await?;
    status().await
}

pub fn announce(status: &ServerStatus) {
    let secure = status
        .public_url
        .as_ref()
        .filter(|_| status.https.is_some())
        .map(|url| format!(" and {url}"));
    note(format_args!(
        "dormouse {} is listening on {}{}",
        status.version,
        status.url,
        secure.unwrap_or_default()
    ));
    status
        .notices
        .iter()
        .for_each(|notice| note(format_args!("note: {notice}")));
}

pub async fn status(client: &Client, format: Format) -> anyhow::Result<()> {
    let status: ServerStatus = client.get("/api/v1/status").await?;
    if format.json {
        output::json(&status);
        return Ok(());
    }
    let speed = status.how();
    line(format_args!(
        "dormouse {} at {}, pid {}, driver {} ({speed})",
        status.version, status.url, status.pid, status.driver
    ));
    if let Some(url) = &status.public_url {
        let until = status
            .https
            .and_then(|https| https.expires_at)
            .map(|time| format!(", with a certificate until {time}"));
        line(format_args!(
            "devices reach it at {url}{}",
            until.unwrap_or_default()
        ));
    }
    status
        .notices
        .iter()
        .for_each(|notice| note(format_args!("note: {notice}")));
    Ok(())
}

pub fn env(client: &Client) -> anyhow::Result<()> {
    let url = client.url();
    let (_, authority) = url
        .split_once("://")
        .context("the server's URL has no scheme")?;
    let domain = authority.replace("127.0.0.1", "localhost");
    for (name, value) in [
        ("DORMOUSE_URL", &url),
        ("DORMOUSE_KEY", &client.key),
        ("E2B_API_URL", &url),
        ("E2B_SANDBOX_URL", &url),
        ("E2B_VOLUME_API_URL", &url),
        ("E2B_DOMAIN", &domain),
        ("E2B_API_KEY", &client.key),
    ] {
        let bare = value
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"_-.:/".contains(&byte));
        let word = if bare {
            value.clone()
        } else {
            format!("'{}'", value.replace('\'', r"'\''"))
        };
        line(format_args!("export {name}={word}"));
    }
    Ok(())
}
