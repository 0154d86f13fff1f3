//! A harness's files as the tar that its disk is made from: owned by root and readable by everyone, since the
//! harness runs as another user than the one who supplied them.

use std::io::{self, Read, Write};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, ensure};
use tar::{Archive, Builder, EntryType, Header};

/// Far above any harness, and low enough that a mistaken `--dir /` is refused.
const MAX_BYTES: u64 = 4 << 30;

pub fn pack(folder: &Path, out: impl Write) -> io::Result<()> {
    let mut archive = Builder::new(io::BufWriter::new(out));
    archive.follow_symlinks(false);
    archive.sparse(false);
    archive.mode(tar::HeaderMode::Deterministic);
    for entry in fs_err::read_dir(folder)? {
        let entry = entry?;
        match entry.file_type()?.is_dir() {
            true => archive.append_dir_all(entry.file_name(), entry.path())?,
            false => archive.append_path_with_name(entry.path(), entry.file_name())?,
        }
    }
    archive.into_inner()?.flush()
}

/// Copies a user's tar of one folder, leaving out that folder's own name.
pub fn repack(input: impl Read, out: impl Write) -> anyhow::Result<()> {
    let (mut from, mut to) = (Archive::new(input), Builder::new(io::BufWriter::new(out)));
    let (mut bytes, mut count) = (0u64, 0);
    for entry in from.entries()? {
        let mut entry = entry.context("the upload is not a whole tar archive")?;
        let path: PathBuf = entry.path()?.components().skip(1).collect();
        ensure!(
            path.components()
                .all(|part| matches!(part, Component::Normal(_))),
            "`{}` leaves the folder",
            path.display()
        );
        bytes = bytes.saturating_add(entry.size());
        ensure!(
            bytes <= MAX_BYTES,
            "a harness's files may be {} GiB at most",
            MAX_BYTES >> 30
        );

        let kind = entry.header().entry_type();
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(if kind.is_dir() || entry.header().mode()? & 0o100 != 0 {
            0o755
        } else {
            0o644
        });
        header.set_mtime(entry.header().mtime()?);
        header.set_uid(0);
        header.set_gid(0);
        header.set_size(if kind.is_file() { entry.size() } else { 0 });
        match kind {
            _ if path.as_os_str().is_empty() => continue,
            EntryType::Regular => to.append_data(&mut header, path, &mut entry)?,
            EntryType::Directory => to.append_data(&mut header, path, io::empty())?,
            EntryType::Symlink => {
                to.append_link(&mut header, path, entry.link_name()?.unwrap_or_default())?
            }
            _ => anyhow::bail!(
                "`{}` is not a file, a folder or a symbolic link",
                path.display()
            ),
        }
        count += 1;
    }
    io::copy(&mut from.into_inner(), &mut io::sink()).context("the upload was cut short")?;
    ensure!(count > 0, "the folder is empty");
    Ok(to.into_inner()?.flush()?)
}
