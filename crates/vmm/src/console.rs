//! A machine's console and its VMM's own messages, kept in bounded space however much the guest prints.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt};

const CONSOLE: &str = "console.log";
const OLDER_CONSOLE: &str = "console.log.1";
pub const VMM_LOG: &str = "vmm.log";
/// The size at which the log becomes the older one.
const ROTATE_AT: u64 = 256 * 1024;

/// Saves the console until it closes. It keeps reading when the disk is full, since the guest would otherwise block.
pub async fn record(mut console: impl AsyncRead + Unpin, folder: &Path) {
    let mut buffer = vec![0; 16 * 1024];
    while let Ok(length @ 1..) = console.read(&mut buffer).await {
        let _ = append(folder, &buffer[..length]);
        // A serial port sends a byte at a time; let some gather.
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
}

fn append(folder: &Path, bytes: &[u8]) -> io::Result<()> {
    let path = folder.join(CONSOLE);
    let mut file = File::options().append(true).create(true).open(&path)?;
    file.write_all(bytes)?;
    if file.metadata()?.len() >= ROTATE_AT {
        fs::rename(path, folder.join(OLDER_CONSOLE))?;
    }
    Ok(())
}

/// Gives a new boot a log of its own, keeping the last one's.
pub fn begin(folder: &Path) {
    if fs::metadata(folder.join(CONSOLE)).is_ok_and(|log| log.len() > 0) {
        let _ = fs::rename(folder.join(CONSOLE), folder.join(OLDER_CONSOLE));
    }
}

pub fn read_console(folder: &Path) -> Vec<u8> {
    [OLDER_CONSOLE, CONSOLE, VMM_LOG].iter().flat_map(|name| fs::read(folder.join(name)).unwrap_or_default()).collect()
}

/// The few lines most likely to say why a machine ended or never came up, safe to print. Empty if there are none.
pub fn last_words(folder: &Path) -> String {
    let read = |name| String::from_utf8_lossy(&fs::read(folder.join(name)).unwrap_or_default()).into_owned();
    let (console, vmm) = (read(CONSOLE), read(VMM_LOG));
    let telling = console.lines().filter(|line| line.starts_with("init: ") || line.contains("Kernel panic"));
    let lines: Vec<_> = telling.chain(vmm.lines()).collect();
    let words = lines[lines.len().saturating_sub(3)..].join("; ");
    words.chars().filter(|letter| !letter.is_control()).take(600).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_flood_takes_bounded_room_and_its_end_is_kept() {
        let folder = tempfile::tempdir().unwrap();
        let flood = tokio::io::repeat(b'x').take(2_000_000).chain(&b"\n[1.0] Kernel panic - \x1b[2Jno\r\n"[..]);
        record(flood, folder.path()).await;
        assert!(read_console(folder.path()).len() < 600 * 1024);
        assert_eq!(last_words(folder.path()), "[1.0] Kernel panic - [2Jno");
    }
}
