//! Describes and lists files, and keeps their notes.

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use dormouse_link::files::{Entry, MAX_LISTED};
use rustix::fs::XattrFlags;

use crate::account::AccountFiles;

/// Notes are the extended attributes whose names have this prefix, as at E2B.
const NOTE_PREFIX: &str = "user.e2b.";
/// This many entries fit in a message, even with the longest paths and the most notes.
const BATCH: usize = 64;
const MAX_DEPTH: u32 = 256;

pub fn describe(path: &Path, accounts: &AccountFiles) -> io::Result<Entry> {
    let metadata = fs::symlink_metadata(path)?;
    let mut mode = metadata.mode();
    let mut target = None;
    if metadata.is_symlink() {
        let resolved = fs::canonicalize(path).or_else(|_| fs::read_link(path));
        target = Some(resolved.unwrap_or_default().to_string_lossy().into_owned());
        if let Ok(of_target) = fs::metadata(path) {
            mode = of_target.mode();
        }
    }

    let whole_seconds_ms = metadata.mtime().saturating_mul(1000);
    Ok(Entry {
        path: path.to_string_lossy().into(),
        mode,
        size: metadata.len(),
        owner: accounts.user_name(metadata.uid()),
        group: accounts.group_name(metadata.gid()),
        modified_ms: whole_seconds_ms.saturating_add(metadata.mtime_nsec() / 1_000_000),
        target,
        notes: read_notes(path),
    })
}

/// Calls `send` with batches of the entries below `top`, sorted by name, each folder before what it
/// holds.
pub fn list(
    top: &Path,
    max_depth: u32,
    accounts: &AccountFiles,
    mut send: impl FnMut(&[Entry]) -> io::Result<()>,
) -> io::Result<()> {
    let max_depth = max_depth.clamp(1, MAX_DEPTH);
    let mut pending = children_last_first(top, 1)?;
    let mut batch = Vec::new();
    let mut listed = 0;
    while let Some((path, depth)) = pending.pop() {
        // It may have gone meanwhile.
        let Ok(entry) = describe(&path, accounts) else {
            continue;
        };
        let is_folder = entry.target.is_none() && entry.mode & libc::S_IFMT == libc::S_IFDIR;
        if is_folder && depth < max_depth {
            pending.extend(children_last_first(&path, depth + 1).unwrap_or_default());
        }

        listed += 1;
        if listed + pending.len() > MAX_LISTED {
            let message = format!("it has over {MAX_LISTED} entries");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        batch.push(entry);
        if batch.len() == BATCH {
            send(&batch)?;
            batch.clear();
        }
    }

    if !batch.is_empty() {
        send(&batch)?;
    }
    Ok(())
}

/// The paths in `folder`, each with `depth`, in the order for a stack to pop them by name.
fn children_last_first(folder: &Path, depth: u32) -> io::Result<Vec<(PathBuf, u32)>> {
    let entries = fs::read_dir(folder)?.flatten().take(MAX_LISTED + 1);
    let mut children: Vec<_> = entries.map(|entry| (entry.path(), depth)).collect();
    children.sort_by(|a, b| b.cmp(a));
    Ok(children)
}

fn read_notes(path: &Path) -> BTreeMap<String, String> {
    let mut names = [0u8; 4096];
    let mut value = [0u8; 4096];
    let names_length = rustix::fs::listxattr(path, &mut names[..]).unwrap_or_default();

    let mut notes = BTreeMap::new();
    for name in names[..names_length].split(|&byte| byte == 0) {
        if let Ok(name) = str::from_utf8(name)
            && let Some(key) = name.strip_prefix(NOTE_PREFIX)
            && let Ok(length) = rustix::fs::getxattr(path, name, &mut value[..])
        {
            let text = String::from_utf8_lossy(&value[..length]);
            notes.insert(key.to_owned(), text.into_owned());
        }
    }
    notes
}

pub fn replace_notes(path: &Path, notes: &BTreeMap<String, String>) -> io::Result<()> {
    for key in read_notes(path).keys() {
        if !notes.contains_key(key) {
            rustix::fs::removexattr(path, format!("{NOTE_PREFIX}{key}"))?;
        }
    }
    for (key, value) in notes {
        let name = format!("{NOTE_PREFIX}{key}");
        rustix::fs::setxattr(path, name, value.as_bytes(), XattrFlags::empty())?;
    }
    Ok(())
}
