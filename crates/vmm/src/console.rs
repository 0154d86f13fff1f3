//! A machine's console and its VMM's own messages, kept in bounded space however much the guest
//! prints.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt};

use crate::disk_errors::DiskErrors;

const CONSOLE: &str = "console.log";
const OLDER_CONSOLE: &str = "console.log.1";
const VMM_LOG: &str = "vmm.log";
const OLDER_VMM_LOG: &str = "vmm.log.1";
/// The size at which a log becomes the older one.
const ROTATE_AT: u64 = 256 * 1024;
const MAX_SUMMARY_LINES: usize = 3;
const MAX_SUMMARY_CHARS: usize = 600;

/// The error with which Firecracker ends each save of its state alone, when it is given a folder
/// for the RAM. It is expected, so it is never shown.
pub const RAM_FILE_IS_A_FOLDER: &str = "open on the memory backing file: Is a directory";

/// Something that a machine prints, and the files that keep it.
pub struct Output {
    source: Box<dyn AsyncRead + Send + Unpin>,
    log: &'static str,
    older_log: &'static str,
    disk_errors: Option<DiskErrors>,
}

impl Output {
    pub fn console(source: impl AsyncRead + Send + Unpin + 'static) -> Self {
        Self {
            source: Box::new(source),
            log: CONSOLE,
            older_log: OLDER_CONSOLE,
            disk_errors: None,
        }
    }

    /// The VMM's own messages. A guest cannot write these, though it can provoke them.
    pub fn vmm_log(
        source: impl AsyncRead + Send + Unpin + 'static,
        disk_errors: DiskErrors,
    ) -> Self {
        Self {
            source: Box::new(source),
            log: VMM_LOG,
            older_log: OLDER_VMM_LOG,
            disk_errors: Some(disk_errors),
        }
    }

    /// Saves the output in `folder` until it closes. It keeps reading when the disk is full, since
    /// the guest would otherwise block.
    pub async fn record(mut self, folder: &Path) {
        let mut buffer = vec![0; 16 * 1024];
        while let Ok(length @ 1..) = self.read(&mut buffer).await {
            let _ = self.append(folder, &buffer[..length]);
            if let Some(disk_errors) = &mut self.disk_errors {
                disk_errors.scan(&buffer[..length]);
            }
            // A serial port sends a byte at a time; let some gather.
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
        if let Some(disk_errors) = self.disk_errors {
            disk_errors.log_closed();
        }
    }

    /// Reads from the source, and ends a stall if its time runs out meanwhile.
    async fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Some(disk_errors) = &mut self.disk_errors else {
            return self.source.read(buffer).await;
        };
        loop {
            tokio::select! {
                biased;
                read = self.source.read(buffer) => return read,
                () = disk_errors.end_stall() => {}
            }
        }
    }

    fn append(&self, folder: &Path, bytes: &[u8]) -> io::Result<()> {
        let path = folder.join(self.log);
        let mut file = File::options().append(true).create(true).open(&path)?;
        file.write_all(bytes)?;
        if file.metadata()?.len() >= ROTATE_AT {
            fs::rename(path, folder.join(self.older_log))?;
        }
        Ok(())
    }
}

/// Gives a new boot a console log of its own, keeping the last one's.
pub fn rotate(folder: &Path) {
    if fs::metadata(folder.join(CONSOLE)).is_ok_and(|log| log.len() > 0) {
        let _ = fs::rename(folder.join(CONSOLE), folder.join(OLDER_CONSOLE));
    }
}

/// An empty log for a new VMM's stderr, which it shares with [`Output::vmm_log`].
pub fn new_vmm_log(folder: &Path) -> io::Result<File> {
    let log = fs_err::File::options()
        .append(true)
        .create(true)
        .open(folder.join(VMM_LOG))?;
    if log.metadata()?.len() > 0 {
        log.set_len(0)?;
    }
    Ok(log.into())
}

/// All that is kept of the console of the machine in `folder`, followed by its VMM's messages.
pub fn read_console(folder: &Path) -> Vec<u8> {
    let mut all = Vec::new();
    for name in [OLDER_CONSOLE, CONSOLE] {
        all.extend(fs::read(folder.join(name)).unwrap_or_default());
    }
    for message in vmm_messages(folder) {
        all.extend(format!("{message}\n").bytes());
    }
    all
}

fn read_text(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

fn vmm_messages(folder: &Path) -> Vec<String> {
    read_text(&folder.join(VMM_LOG))
        .lines()
        .map(without_timestamp)
        .filter(|message| !message.contains(RAM_FILE_IS_A_FOLDER))
        .map(str::to_owned)
        .collect()
}

/// A line of a VMM's log, without the time and thread that Firecracker puts first.
fn without_timestamp(line: &str) -> &str {
    let is_dated = line.starts_with(|first: char| first.is_ascii_digit());
    match line.split_once("] ") {
        Some((_, message)) if is_dated => message,
        _ => line,
    }
}

/// The few lines most likely to say why a machine ended or never came up, safe to print. Empty if
/// there are none.
pub fn failure_summary(folder: &Path) -> String {
    let mut lines = Vec::new();
    for line in read_text(&folder.join(CONSOLE)).lines() {
        if line.starts_with("init: ") || line.contains("Kernel panic") {
            lines.push(line.to_owned());
        }
    }
    lines.extend(vmm_messages(folder));

    let first = lines.len().saturating_sub(MAX_SUMMARY_LINES);
    let summary = lines[first..].join("; ");
    let printable = summary.chars().filter(|letter| !letter.is_control());
    printable.take(MAX_SUMMARY_CHARS).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Records two megabytes of noise that end in a kernel's panic.
    async fn record_flood() -> tempfile::TempDir {
        let folder = tempfile::tempdir().unwrap();
        let flood = tokio::io::repeat(b'x')
            .take(2_000_000)
            .chain(&b"\n[1.0] Kernel panic - \x1b[2Jno\r\n"[..]);
        Output::console(flood).record(folder.path()).await;
        folder
    }

    #[tokio::test]
    async fn a_flood_takes_bounded_room() {
        let folder = record_flood().await;
        assert!(read_console(folder.path()).len() < 600 * 1024);
    }

    #[tokio::test]
    async fn the_end_of_a_flood_is_kept_in_printable_form() {
        let folder = record_flood().await;
        assert_eq!(failure_summary(folder.path()), "[1.0] Kernel panic - [2Jno");
    }
}
