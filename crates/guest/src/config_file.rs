//! Reads and changes small files that belong to the workload, such as those in `/etc`.
//!
//! The workload may have made any of them a pipe, or a device that never ends. So no open here
//! waits, and every read has a bound.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

const MAX_READ: u64 = 4 << 20;

fn open(path: &str) -> io::Result<File> {
    File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)
}

/// The file's text, or the start of it if it is very long.
pub fn read(path: &str) -> io::Result<String> {
    let mut bytes = Vec::new();
    open(path)?.take(MAX_READ).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// Whether the file ends with `text`. Only its end is read.
pub fn ends_with(path: &str, text: &str) -> io::Result<bool> {
    let file = open(path)?;
    let start = file.metadata()?.len().saturating_sub(text.len() as u64);
    let mut end = vec![0; text.len()];
    file.read_exact_at(&mut end, start)?;
    Ok(end == text.as_bytes())
}

/// Replaces the file's text with what `change` makes of it.
///
/// A failure is only printed. A workload that has filled its disk or locked one of these files must
/// still boot, so that it can be mended.
pub fn edit(path: &str, change: impl FnOnce(&str) -> String) {
    let old = read(path).unwrap_or_default();
    let new = change(&old);
    if let Err(error) = write(path, &old, &new) {
        eprintln!("init: cannot write {path}: {error}");
    }
}

fn write(path: &str, old: &str, new: &str) -> io::Result<()> {
    if let Some(file) = open_to_overwrite(path, old) {
        return overwrite(&file, old, new);
    }
    if new != old || !Path::new(path).exists() {
        replace(Path::new(path), new.as_bytes())?;
    }
    Ok(())
}

/// Opens the file for writing, if it is a plain file and `old` is all of it.
///
/// Opening it copies it up to the writable disk. In a template's snapshot, that spares every create
/// the work.
fn open_to_overwrite(path: &str, old: &str) -> Option<File> {
    let file = File::options()
        .write(true)
        .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
        .open(path)
        .ok()?;
    let metadata = file.metadata().ok()?;
    if !metadata.is_file() || metadata.len() != old.len() as u64 {
        return None;
    }
    Some(file)
}

/// Changes the file in place. A create waits for this, and it is much less work than a new file.
/// The workload is not running to see half of it.
fn overwrite(file: &File, old: &str, new: &str) -> io::Result<()> {
    let unchanged = if new.starts_with(old) { old.len() } else { 0 };
    if let Err(error) = file.write_all_at(&new.as_bytes()[unchanged..], unchanged as u64) {
        file.set_len(old.len() as u64)?;
        return Err(error);
    }
    if new.len() < old.len() {
        file.set_len(new.len() as u64)?;
    }
    Ok(())
}

/// Atomically puts a new file at `path`, and returns it.
pub fn replace(path: &Path, content: &[u8]) -> io::Result<File> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder)?;
    let mut file = tempfile::Builder::new()
        .permissions(PermissionsExt::from_mode(0o644))
        .tempfile_in(folder)?;
    file.write_all(content)?;
    Ok(file.persist(path)?)
}
