//! Backups, cleaning up, and quotas.

use std::io::Write;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use dormouse_api::home::Home;
use dormouse_api::host::{Allowance, Cleaned, Quota, ServerStatus, User};
use fs_err as fs;
use indicatif::{BinaryBytes, ProgressBar, ProgressStyle};
use reqwest::Method;

use crate::arguments::{Format, Limit, QuotaOptions};
use crate::client::{Client, encode};
use crate::output::{self, line, note};

/// An earlier file of that name is replaced only by a whole backup.
pub async fn backup(client: &Client, file: &Path) -> anyhow::Result<()> {
    if file == "-" {
        ensure!(
            !std::io::IsTerminal::is_terminal(&std::io::stdout()),
            "a backup is not for a terminal; name a file"
        );
        return fetch(client, &mut std::io::stdout()).await.map(drop);
    }
    ensure!(
        !file.exists() || file.is_file(),
        "{} is not a file; name one, or `-` for stdout",
        file.display()
    );
    let file = fs::canonicalize(file).or_else(|_| std::path::absolute(file))?;
    let folder = fs::canonicalize(file.parent().unwrap_or(&file))?;
    let home = Home::from_env().and_then(|home| fs::canonicalize(home.root));
    ensure!(
        !home.is_ok_and(|home| folder.starts_with(home)),
        "a backup in the home would be part of the next; put it elsewhere"
    );
    let partial = tempfile::Builder::new()
        .prefix(".dormouse-backup-")
        .tempfile_in(&folder);
    let mut partial = partial.with_context(|| format!("cannot write in {}", folder.display()))?;
    let bytes = tokio::select! {
        fetched = fetch(client, &mut partial) => fetched?,
        _ = tokio::signal::ctrl_c() => bail!("interrupted; nothing was saved"),
    };
    partial.as_file().sync_all()?;
    partial
        .persist(&file)
        .with_context(|| format!("cannot write {}", file.display()))?;
    fs::File::open(folder)?.sync_all()?;
    note(format_args!(
        "saved {} in {}; it opens every secret, so keep it as you would those",
        BinaryBytes(bytes),
        file.display()
    ));
    Ok(())
}

async fn fetch(client: &Client, out: &mut impl Write) -> anyhow::Result<u64> {
    let mut response = client
        .send(client.request(Method::GET, "/api/v1/backup"))
        .await?;
    let bar = ProgressBar::no_length().with_style(ProgressStyle::with_template(
        "backing up: {binary_bytes} {elapsed}",
    )?);
    loop {
        match response.chunk().await {
            Ok(Some(chunk)) => {
                out.write_all(&chunk).context("cannot write the backup")?;
                bar.inc(chunk.len() as u64);
            }
            Ok(None) => return Ok(out.flush().map(|()| bar.position())?),
            Err(_) => {
                let notices = client
                    .get::<ServerStatus>("/api/v1/status")
                    .await
                    .into_iter()
                    .flat_map(|status| status.notices);
                let said = notices
                    .filter_map(|notice| {
                        Some(notice.strip_prefix("the last backup failed: ")?.to_owned())
                    })
                    .next_back();
                bail!(
                    "the backup broke off: {}",
                    said.as_deref()
                        .unwrap_or("the connection to the server was lost")
                );
            }
        }
    }
}

pub async fn clean(
    client: &Client,
    unused_for: Option<Duration>,
    format: Format,
) -> anyhow::Result<()> {
    let query = unused_for
        .map(|time| format!("?unused_seconds={}", time.as_secs()))
        .unwrap_or_default();
    let cleaned: Cleaned = client
        .post(&format!("/api/v1/clean{query}"), &())
        .await?
        .json()
        .await?;
    let Cleaned {
        template_snapshots,
        repository_snapshots,
        disks,
        cache_entries,
    } = cleaned;
    match format.json {
        true => output::json(&cleaned),
        false => line(format_args!(
            "removed: templates' snapshots {template_snapshots}, repositories' snapshots {repository_snapshots}, disks \
             {disks}, cache entries {cache_entries}"
        )),
    }
    Ok(())
}

/// Awake sandboxes, RAM and disk.
pub fn describe(Allowance { limit, used }: Allowance) -> [String; 3] {
    let cell = |used: Option<u64>, limit: Option<u64>, show: fn(u64) -> String| {
        [used, limit]
            .into_iter()
            .flatten()
            .map(show)
            .collect::<Vec<_>>()
            .join(" of ")
    };
    let size = |mib: u64| BinaryBytes(mib.saturating_mul(1 << 20)).to_string();
    [
        cell(used.awake, limit.awake, |count| count.to_string()),
        cell(used.ram_mib, limit.ram_mib, size),
        cell(used.disk_mib, limit.disk_mib, size),
    ]
}

pub async fn quota(client: &Client, format: Format) -> anyhow::Result<()> {
    let allowance: Allowance = client.get("/api/v1/quota").await?;
    match format.json {
        true => output::json(&allowance),
        false => output::list(
            format,
            &[allowance],
            ["AWAKE", "RAM", "DISK"],
            |&allowance| describe(allowance),
        ),
    }
    Ok(())
}

pub async fn set_quota(client: &Client, options: QuotaOptions) -> anyhow::Result<()> {
    let path = format!("/api/v1/users/{}/quota", encode(&options.name));
    if options.default {
        return client.delete(&path).await;
    }
    let user = client
        .get::<Vec<User>>("/api/v1/users")
        .await?
        .into_iter()
        .find(|user| user.name == options.name);
    let (old, or) = (
        user.map(|user| user.quota.limit).unwrap_or_default(),
        |new: Option<Limit>, old| new.map_or(old, |new| new.0),
    );
    let new = Quota {
        awake: or(options.awake, old.awake),
        ram_mib: or(options.ram, old.ram_mib),
        disk_mib: or(options.disk, old.disk_mib),
    };
    client
        .send(client.request(Method::PUT, &path).json(&new))
        .await
        .map(drop)
}
