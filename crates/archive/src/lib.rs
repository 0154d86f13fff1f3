//! A file or folder as a tar stream: the same code at both ends of `dormouse cp`.
//!
//! The archive may come from a guest, so unpacking trusts none of it. This crate knows nothing of
//! where the stream goes.

use std::ffi::OsStr;
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use fs_err as fs;

/// Files under /proc and /sys state no true size, so a file that claims to be no larger than this
/// is read before it is measured.
const SMALL_FILE: u64 = 64 * 1024;
/// The most that is read of a file that claims to be small.
const MAX_SMALL_FILE_READ: u64 = 256 * SMALL_FILE;

/// The name under which [`pack`] stores `path`.
pub fn top_name(path: &Path) -> &OsStr {
    path.file_name().unwrap_or(OsStr::new("files"))
}

/// Writes `path` as an archive with one top entry. A link is followed only if it is `path` itself.
/// Sockets, pipes and devices inside a folder are left out.
pub fn pack(path: &Path, out: impl Write) -> io::Result<()> {
    let mut archive = tar::Builder::new(out);
    archive.follow_symlinks(false);
    archive.sparse(false);

    let top = fs::canonicalize(path)?;
    let kind = fs::metadata(&top)?.file_type();
    if !kind.is_dir() && !kind.is_file() {
        return Err(invalid_input("it is neither a file nor a folder"));
    }

    let mut pending = vec![(top, PathBuf::from(top_name(path)))];
    while let Some((path, name)) = pending.pop() {
        let metadata = fs::symlink_metadata(&path)?;
        if metadata.is_file() {
            append_file(&mut archive, &path, &name, &metadata)?;
        } else if metadata.is_dir() || metadata.is_symlink() {
            archive.append_path_with_name(&path, &name)?;
        }
        if metadata.is_dir() {
            for entry in fs::read_dir(&path)? {
                let entry = entry?;
                pending.push((entry.path(), name.join(entry.file_name())));
            }
        }
    }
    archive.into_inner()?.flush()
}

/// An entry must hold exactly as many bytes as its header says, whatever happens to the file
/// meanwhile.
fn append_file(
    archive: &mut tar::Builder<impl Write>,
    path: &Path,
    name: &Path,
    metadata: &std::fs::Metadata,
) -> io::Result<()> {
    let mut file = fs::File::open(path)?;
    let mut header = tar::Header::new_gnu();
    header.set_metadata(metadata);

    if metadata.len() <= SMALL_FILE {
        let mut content = Vec::new();
        file.take(MAX_SMALL_FILE_READ).read_to_end(&mut content)?;
        header.set_size(content.len() as u64);
        return archive.append_data(&mut header, name, content.as_slice());
    }

    let mut content = (&mut file).take(metadata.len());
    archive.append_data(&mut header, name, &mut content)?;
    if content.limit() > 0 {
        let message = format!("{} shrank while it was being copied", path.display());
        return Err(io::Error::other(message));
    }
    Ok(())
}

/// Unpacks as `cp -r` would: into `destination` if that is a folder or ends in a slash, else under
/// its name.
///
/// Nothing that exists is touched until the whole archive has arrived. With `expected`, a top entry
/// of another name is refused, so that the sender cannot choose what it overwrites. Returns where
/// the top entry went.
pub fn unpack(
    input: impl Read,
    destination: &Path,
    expected: Option<&OsStr>,
) -> io::Result<PathBuf> {
    let ends_in_slash = destination.as_os_str().as_encoded_bytes().ends_with(b"/");
    let into_folder = destination.is_dir() || ends_in_slash;
    let folder = if into_folder {
        destination
    } else {
        destination.parent().unwrap_or(destination)
    };
    let folder = Path::new(".").join(folder);
    fs::create_dir_all(&folder)?;
    let staging = tempfile::Builder::new()
        .prefix(".dormouse-")
        .tempdir_in(&folder)?;

    let mut archive = tar::Archive::new(input);
    archive.unpack(staging.path()).map_err(root_cause)?;
    // A stream that was cut between entries looks whole until it is read to its end.
    io::copy(&mut archive.into_inner(), &mut io::sink())?;

    let top = only_entry(staging.path(), expected)?;
    let target = if into_folder {
        destination.join(top.file_name())
    } else {
        destination.to_owned()
    };
    merge(&top.path(), &target)?;
    Ok(target)
}

/// The one file or folder in `staging`, which must have the `expected` name if there is one.
fn only_entry(staging: &Path, expected: Option<&OsStr>) -> io::Result<fs::DirEntry> {
    let refusal = || invalid_input("the archive does not hold just the one file or folder");
    let entries = fs::read_dir(staging)?.collect::<io::Result<Vec<_>>>()?;
    let Ok([entry]) = <[fs::DirEntry; 1]>::try_from(entries) else {
        return Err(refusal());
    };
    if expected.is_some_and(|name| entry.file_name() != name) {
        return Err(refusal());
    }
    // A link here would redirect the next copy to the same destination.
    if entry.file_type()?.is_symlink() {
        return Err(refusal());
    }
    Ok(entry)
}

/// Moves `from` over `to`, joining folders. A link at `to` is replaced, never followed.
fn merge(from: &Path, to: &Path) -> io::Result<()> {
    let metadata = fs::symlink_metadata(from)?;
    if !metadata.is_dir() {
        return fs::rename(from, to);
    }

    // Moving a folder, or anything out of it, needs permission to write in it.
    fs::set_permissions(from, PermissionsExt::from_mode(0o700))?;
    if fs::symlink_metadata(to).is_ok_and(|existing| existing.is_dir()) {
        for entry in fs::read_dir(from)? {
            let entry = entry?;
            merge(&entry.path(), &to.join(entry.file_name()))?;
        }
        return Ok(());
    }
    fs::rename(from, to)?;
    fs::set_permissions(to, metadata.permissions())
}

/// The `tar` crate keeps the reason for a failure in the error's source.
fn root_cause(error: io::Error) -> io::Error {
    let mut cause: &dyn std::error::Error = &error;
    while let Some(source) = cause.source() {
        cause = source;
    }
    io::Error::new(error.kind(), cause.to_string())
}

fn invalid_input(message: &'static str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each entry is a name and, for a link, its target. Files are setuid, and hold `new`.
    fn archive_of(entries: &[(&str, Option<&Path>)]) -> Vec<u8> {
        let mut archive = tar::Builder::new(Vec::new());
        for (name, link) in entries {
            let mut header = tar::Header::new_gnu();
            header.set_mode(0o4755);
            header.set_size(if link.is_some() { 0 } else { 3 });
            match link {
                Some(target) => {
                    header.set_entry_type(tar::EntryType::Symlink);
                    archive.append_link(&mut header, name, target).unwrap();
                }
                None => archive.append_data(&mut header, name, &b"new"[..]).unwrap(),
            }
        }
        archive.into_inner().unwrap()
    }

    #[test]
    fn a_folder_joins_the_one_that_is_there() {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir(root.path().join("top")).unwrap();
        fs::write(root.path().join("top/kept"), "old").unwrap();
        unpack(&*archive_of(&[("top/added", None)]), root.path(), None).unwrap();
        assert_eq!(fs::read(root.path().join("top/kept")).unwrap(), b"old");
        assert_eq!(fs::read(root.path().join("top/added")).unwrap(), b"new");
    }

    #[test]
    fn setuid_is_dropped() {
        let root = tempfile::tempdir().unwrap();
        unpack(&*archive_of(&[("top/added", None)]), root.path(), None).unwrap();
        let metadata = fs::metadata(root.path().join("top/added")).unwrap();
        assert_eq!(metadata.permissions().mode() & 0o7777, 0o755);
    }

    fn assert_refused(archive: &[u8], expected: Option<&OsStr>) {
        let root = tempfile::tempdir().unwrap();
        assert!(unpack(archive, root.path(), expected).is_err());
        assert_eq!(fs::read_dir(root.path()).unwrap().count(), 0);
    }

    #[test]
    fn the_sender_cannot_write_through_a_link() {
        let outside = tempfile::tempdir().unwrap();
        let archive = archive_of(&[("top", Some(outside.path())), ("top/file", None)]);
        assert_refused(&archive, None);
        assert_eq!(fs::read_dir(outside.path()).unwrap().count(), 0);
    }

    #[test]
    fn the_top_entry_cannot_be_a_link() {
        let outside = tempfile::tempdir().unwrap();
        assert_refused(&archive_of(&[("top", Some(outside.path()))]), None);
    }

    #[test]
    fn the_sender_cannot_choose_the_name() {
        assert_refused(
            &archive_of(&[(".bashrc", None)]),
            Some(OsStr::new("report")),
        );
    }

    #[test]
    fn a_cut_stream_leaves_the_old_file() {
        let root = tempfile::tempdir().unwrap();
        let file = root.path().join("file");
        fs::write(&file, "old").unwrap();
        assert!(unpack(&archive_of(&[("file", None)])[..513], &file, None).is_err());
        assert_eq!(fs::read(&file).unwrap(), b"old");
    }
}
