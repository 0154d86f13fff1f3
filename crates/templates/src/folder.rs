//! Packs the files of a harness or a skill into the tar that a disk is made from.
//!
//! The files are owned by root and readable by everyone, since in a sandbox they are used by
//! another user than the one who supplied them.

use std::io::{self, BufWriter, Read, Write};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, bail, ensure};
use tar::{Archive, Builder, EntryType, Header, HeaderMode};

/// Far above any harness, and low enough that a mistaken `--dir /` is refused.
const MAX_BYTES: u64 = 4 << 30;
const OWNER_MAY_EXECUTE: u32 = 0o100;

/// Packs what is in a folder on the host.
pub fn pack(folder: &Path, out: impl Write) -> io::Result<()> {
    let mut builder = Builder::new(BufWriter::new(out));
    builder.follow_symlinks(false);
    builder.sparse(false);
    builder.mode(HeaderMode::Deterministic);
    for entry in fs_err::read_dir(folder)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            builder.append_dir_all(entry.file_name(), entry.path())?;
        } else {
            builder.append_path_with_name(entry.path(), entry.file_name())?;
        }
    }
    builder.into_inner()?.flush()
}

/// Copies a user's tar of one folder, leaving out that folder's own name.
pub fn repack(input: impl Read, out: impl Write) -> anyhow::Result<()> {
    let mut archive = Archive::new(input);
    let mut builder = Builder::new(BufWriter::new(out));
    let mut total_bytes = 0u64;
    let mut is_empty = true;

    for entry in archive.entries()? {
        let mut entry = entry.context("the upload is not a whole tar archive")?;
        let path = path_inside_folder(&entry.path()?)?;
        total_bytes = total_bytes.saturating_add(entry.size());
        ensure!(
            total_bytes <= MAX_BYTES,
            "a harness's files may be {} GiB at most",
            MAX_BYTES >> 30
        );

        let mut header = normalized_header(entry.header(), entry.size())?;
        let is_top_folder = path.as_os_str().is_empty();
        if is_top_folder {
            continue;
        }
        match entry.header().entry_type() {
            EntryType::Regular => builder.append_data(&mut header, path, &mut entry)?,
            EntryType::Directory => builder.append_data(&mut header, path, io::empty())?,
            EntryType::Symlink => {
                let target = entry.link_name()?.unwrap_or_default();
                builder.append_link(&mut header, path, target)?;
            }
            _ => bail!(
                "`{}` is not a file, a folder or a symbolic link",
                path.display()
            ),
        }
        is_empty = false;
    }

    // An upload that was cut between two entries fails only when it is read to its end.
    io::copy(&mut archive.into_inner(), &mut io::sink()).context("the upload was cut short")?;
    ensure!(!is_empty, "the folder is empty");
    builder.into_inner()?.flush()?;
    Ok(())
}

fn path_inside_folder(path: &Path) -> anyhow::Result<PathBuf> {
    let inside: PathBuf = path.components().skip(1).collect();
    let is_plain = inside
        .components()
        .all(|part| matches!(part, Component::Normal(_)));
    ensure!(is_plain, "`{}` leaves the folder", inside.display());
    Ok(inside)
}

/// Keeps only an entry's type, size, time, and whether it may be executed.
fn normalized_header(original: &Header, size: u64) -> io::Result<Header> {
    let kind = original.entry_type();
    let is_executable = kind.is_dir() || original.mode()? & OWNER_MAY_EXECUTE != 0;

    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(if is_executable { 0o755 } else { 0o644 });
    header.set_mtime(original.mtime()?);
    header.set_uid(0);
    header.set_gid(0);
    header.set_size(if kind.is_file() { size } else { 0 });
    Ok(header)
}
