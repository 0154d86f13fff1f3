//! QMP, for what QEMU does when the host's disk is full: it pauses the guest and keeps the write. This resumes it.

use std::io;
use std::time::Duration;

use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::watch;

const RETRY: Duration = Duration::from_millis(500);

/// Runs until QEMU ends, keeping `stalled` up to date.
pub async fn ride_out_full_disk(socket: UnixStream, stalled: watch::Sender<bool>) -> io::Result<()> {
    let (reader, mut writer) = socket.into_split();
    let mut lines = BufReader::new(reader).lines();
    let mut execute =
        async |command: &str| writer.write_all(format!("{{\"execute\":\"{command}\"}}\n").as_bytes()).await;
    execute("qmp_capabilities").await?;
    execute("query-status").await?; // An adopted machine may be paused already.
    let set = |value| stalled.send_if_modified(|now| std::mem::replace(now, value) != value);
    loop {
        // Resuming proves nothing; staying up for a while afterwards does.
        let patience = if *stalled.borrow() { RETRY } else { Duration::MAX };
        let Ok(line) = tokio::time::timeout(patience, lines.next_line()).await else {
            execute("query-status").await?;
            continue;
        };
        let Some(line) = line? else { return Ok(()) };
        let message: Value = serde_json::from_str(&line)?;
        match (message["event"].as_str(), message["return"]["status"].as_str()) {
            (Some("STOP"), _) if !*stalled.borrow() => execute("query-status").await?,
            (_, Some("io-error")) => {
                set(true);
                execute("cont").await?;
            }
            (_, Some(_)) => drop(set(false)),
            _ => {}
        }
    }
}
