//! Looks after a running server's data: `backup` and `clean`.

use std::io::{self, IsTerminal, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use clap::Args;
use dormouse_api::home::Home;
use dormouse_api::host::Cleaned;
use dormouse_api::units;
use fs_err as fs;
use indicatif::{BinaryBytes, ProgressBar, ProgressStyle};

use super::status;
use crate::client::Client;
use crate::output::{self, Format, line, note};

pub async fn backup(client: &Client, file: &Path) -> anyhow::Result<()> {
    if file != "-" {
        return backup_to_file(client, file).await;
    }
    ensure!(
        !io::stdout().is_terminal(),
        "a backup is not for a terminal; name a file"
    );
    download_backup(client, &mut io::stdout()).await?;
    Ok(())
}

/// Writes a backup to a file. An earlier file of that name is replaced only by a whole backup.
async fn backup_to_file(client: &Client, file: &Path) -> anyhow::Result<()> {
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

    let mut partial = tempfile::Builder::new()
        .prefix(".dormouse-backup-")
        .tempfile_in(&folder)
        .with_context(|| format!("cannot write in {}", folder.display()))?;
    let bytes = tokio::select! {
        downloaded = download_backup(client, &mut partial) => downloaded?,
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

/// Streams a backup into `out`, and returns its size in bytes.
async fn download_backup(client: &Client, out: &mut impl Write) -> anyhow::Result<u64> {
    let mut response = client.download("/api/v1/backup").await?;
    let style = ProgressStyle::with_template("backing up: {binary_bytes} {elapsed}")?;
    let bar = ProgressBar::no_length().with_style(style);
    loop {
        let Ok(next) = response.chunk().await else {
            let reason = last_backup_failure(client).await;
            let reason = reason.unwrap_or_else(|| "the connection to the server was lost".into());
            bail!("the backup broke off: {reason}");
        };
        let Some(chunk) = next else {
            out.flush()?;
            return Ok(bar.position());
        };
        out.write_all(&chunk).context("cannot write the backup")?;
        bar.inc(chunk.len() as u64);
    }
}

/// Why the last backup failed. The server cannot say so in a stream that it has already begun, so
/// it leaves the reason among its notices.
async fn last_backup_failure(client: &Client) -> Option<String> {
    let status = status::fetch(client).await.ok()?;
    let mut newest_first = status.notices.iter().rev();
    let reason = newest_first.find_map(|text| text.strip_prefix("the last backup failed: "))?;
    Some(reason.to_owned())
}

#[derive(Args)]
pub struct CleanArgs {
    /// Remove what has not been used for this long [default: `sandbox.keep_unused`, which is `30d`]
    #[arg(long, value_name = "DURATION", value_parser = units::duration)]
    unused_for: Option<Duration>,
    #[command(flatten)]
    format: Format,
}

pub async fn clean(client: &Client, args: CleanArgs) -> anyhow::Result<()> {
    let path = match args.unused_for {
        Some(time) => format!("/api/v1/clean?unused_seconds={}", time.as_secs()),
        None => "/api/v1/clean".to_owned(),
    };
    let cleaned: Cleaned = client.post_and_read(&path, &()).await?;
    if args.format.json {
        output::json(&cleaned);
        return Ok(());
    }
    line(format_args!(
        "removed: templates' snapshots {}, repositories' snapshots {}, disks {}, cache entries {}",
        cleaned.template_snapshots,
        cleaned.repository_snapshots,
        cleaned.disks,
        cleaned.cache_entries
    ));
    Ok(())
}
