//! Describes a running server (`status` and `env`), and waits for it to change.

use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use dormouse_api::host::ServerStatus;

use crate::client::Client;
use crate::output::{self, Format, line, note, notice};

/// How long the server may take to start, stop, reload or get a certificate.
pub const TIMEOUT: Duration = Duration::from_secs(180);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

pub async fn fetch(client: &Client) -> anyhow::Result<ServerStatus> {
    client.get("/api/v1/status").await
}

/// Polls until `is_done` holds. `action` completes "the server did not …" if that takes too long.
pub async fn wait_until(
    action: &str,
    is_done: impl AsyncFn() -> anyhow::Result<bool>,
) -> anyhow::Result<()> {
    let started = Instant::now();
    while !is_done().await? {
        ensure!(
            started.elapsed() <= TIMEOUT,
            "the server did not {action} within {} s; see its log",
            TIMEOUT.as_secs()
        );
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    Ok(())
}

/// The server's status, once its first certificate has been issued or refused.
pub async fn fetch_when_settled(client: &Client) -> anyhow::Result<ServerStatus> {
    wait_until("get a certificate", async || {
        let Some(https) = fetch(client).await?.https else {
            return Ok(true);
        };
        Ok(https.expires_at.is_some() || https.problem.is_some())
    })
    .await?;
    fetch(client).await
}

/// Says on stderr where the server listens, and passes its notices on.
pub fn announce(status: &ServerStatus) {
    let addresses = match &status.public_url {
        Some(public_url) if status.https.is_some() => format!("{} and {public_url}", status.url),
        _ => status.url.clone(),
    };
    note(format_args!(
        "dormouse {} is listening on {addresses}",
        status.version
    ));
    print_notices(status);
}

fn print_notices(status: &ServerStatus) {
    for text in &status.notices {
        notice(text);
    }
}

pub async fn show(client: &Client, format: Format) -> anyhow::Result<()> {
    let status = fetch(client).await?;
    if format.json {
        output::json(&status);
        return Ok(());
    }

    line(format_args!(
        "dormouse {} at {}, pid {}, driver {} ({})",
        status.version,
        status.url,
        status.pid,
        status.driver,
        status.execution_mode()
    ));
    if let Some(url) = &status.public_url {
        let https = status.https.as_ref();
        match https.and_then(|https| https.expires_at.as_ref()) {
            Some(expiry) => line(format_args!(
                "devices reach it at {url}, with a certificate until {expiry}"
            )),
            None => line(format_args!("devices reach it at {url}")),
        }
    }
    print_notices(&status);
    Ok(())
}

pub fn print_env(client: &Client) -> anyhow::Result<()> {
    let url = client.url();
    let (_scheme, authority) = url
        .split_once("://")
        .context("the server's URL has no scheme")?;
    let domain = authority.replace("127.0.0.1", "localhost");

    let variables = [
        ("DORMOUSE_URL", &url),
        ("DORMOUSE_KEY", &client.key),
        ("E2B_API_URL", &url),
        ("E2B_SANDBOX_URL", &url),
        ("E2B_VOLUME_API_URL", &url),
        ("E2B_DOMAIN", &domain),
        ("E2B_API_KEY", &client.key),
    ];
    for (name, value) in variables {
        line(format_args!("export {name}={}", shell_word(value)));
    }
    Ok(())
}

/// Writes a value as one word for a shell, with quotes only if it needs them.
fn shell_word(value: &str) -> String {
    let is_safe = |byte: u8| byte.is_ascii_alphanumeric() || b"_-.:/".contains(&byte);
    if value.bytes().all(is_safe) {
        return value.to_owned();
    }
    output::shell_quote(value)
}
