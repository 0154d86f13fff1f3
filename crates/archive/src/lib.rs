//! A file or folder as a tar stream: the same code at both ends of `dormouse cp`.
//!
//! The archive may come from a guest, so unpacking trusts none of it. This crate knows nothing of where the stream goes.

use std::ffi::OsStr;
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use fs_err as fs;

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
    if !fs::metadata(&top).map(|about| about.is_dir() || about.is_file())? {
        return Err(io::Error::new(
            io::ErrorKind::InvalidInput,
            "it is neither a file nor a folder",
        ));
    }
    let mut pending = vec![(top, PathBuf::from(top_name(path)))];
    while let Some((path, name)) = pending.pop() {
        let about = fs::symlink_metadata(&path)?;
        if about.is_file() {
            append_file(&mut archive, &path, &name, &about)?;
        } else if about.is_dir() || about.is_symlink() {
            archive.append_path_with_name(&path, &name)?;
        }
        if about.is_dir() {
            for entry in fs::read_dir(&path)? {
                let entry = entry?;
                pending.push((entry.path(), name.join(entry.file_name())));
            }
        }
    }
    archive.into_inner()?.flush()
}

/// An entry must hold exactly as many bytes as its header says, whatever happens to the file meanwhile.
fn append_file(
    archive: &mut tar::Builder<impl Write>,
    path: &Path,
    name: &Path,
    about: &std::fs::Metadata,
) -> io::Result<()> {
    /// Files under /proc and /sys state no true size, so small files are read before they are measured.
    const SMALL: u64 = 64 * 1024;
    let mut file = fs::File::open(path)?;
    let mut header = tar::Header::new_gnu();
    header.set_metadata(about);
    if about.len() <= SMALL {
        let mut content = Vec::new();
        file.take(256 * SMALL).read_to_end(&mut content)?;
        header.set_size(content.len() as u64);
        return archive.append_data(&mut header, name, &*content);
    }
    let mut content = (&mut file).take(about.len());
    archive.append_data(&mut header, name, &mut content)?;
    match content.limit() {
        0 => Ok(()),
        _ => Err(io::Error::other(format!(
            "{} shrank while it was being copied",
            path.display()
        ))),
    }
}

/// Unpacks as `cp -r` would: into `destination` if that is a folder or ends in a slash, else under its name.
///
/// Nothing that exists is touched until the whole archive has arrived. With `expected`, a top entry of another name is
/// refused, so that the sender cannot choose what it overwrites. Returns where the top entry went.
pub fn unpack(
    input: impl Read,
    destination: &Path,
    expected: Option<&OsStr>,
) -> io::Result<PathBuf> {
    let into = destination.is_dir() || destination.as_os_str().as_encoded_bytes().ends_with(b"/");
    let folder = if into {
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
    archive.unpack(staging.path()).map_err(with_causes)?;
    // A stream that was cut between entries looks whole until it is read to its end.
    io::copy(&mut archive.into_inner(), &mut io::sink())?;

    let tops = fs::read_dir(staging.path())?.collect::<io::Result<Vec<_>>>()?;
    let top = match &tops[..] {
        // A link here would redirect the next copy to the same destination.
        [top]
            if expected.is_none_or(|name| top.file_name() == name)
                && !top.file_type()?.is_symlink() =>
        {
            top
        }
        _ => {
            return Err(io::Error::new(
                io::ErrorKind::InvalidInput,
                "the archive does not hold just the one file or folder",
            ));
        }
    };
    let target = if into {
        destination.join(top.file_name())
    } else {
        destination.to_owned()
    };
    merge(&top.path(), &target)?;
    Ok(target)
}

/// Moves `from` over `to`, joining folders. A link at `to` is replaced, never followed.
fn merge(from: &Path, to: &Path) -> io::Result<()> {
    let about = fs::symlink_metadata(from)?;
    if !about.is_dir() {
        return fs::rename(from, to);
    }
    // Moving a folder, or anything out of it, needs leave to write in it.
    fs::set_permissions(from, PermissionsExt::from_mode(0o700))?;
    if fs::symlink_metadata(to).is_ok_and(|about| about.is_dir()) {
        return fs::read_dir(from)?.try_for_each(|entry| {
            let entry = entry?;
            merge(&entry.path(), &to.join(entry.file_name()))
        });
    }
    fs::rename(from, to)?;
    fs::set_permissions(to, about.permissions())
}

/// The `tar` crate keeps the reason for a failure in the error's source.
fn with_causes(error: io::Error) -> io::Error {
    let root = std::iter::successors(Some(&error as &dyn std::error::Error), |error| {
        error.source()
    })
    .last();
    io::Error::new(
        error.kind(),
        root.map_or_else(String::new, ToString::to_string),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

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
        let mode = fs::metadata(root.path().join("top/added"))
            .unwrap()
            .permissions()
            .mode();
        assert_eq!(mode & 0o7777, 0o755, "setuid is dropped");
    }

    #[test]
    fn the_sender_cannot_write_elsewhere() {
        let (root, outside) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let through_link = archive_of(&[("top", Some(outside.path())), ("top/file", None)]);
        assert!(unpack(&*through_link, root.path(), None).is_err());
        assert!(
            unpack(
                &*archive_of(&[("top", Some(outside.path()))]),
                root.path(),
                None
            )
            .is_err()
        );
        assert!(
            unpack(
                &*archive_of(&[(".bashrc", None)]),
                root.path(),
                Some(OsStr::new("report"))
            )
            .is_err()
        );
        assert_eq!(
            fs::read_dir(outside.path()).unwrap().count()
                + fs::read_dir(root.path()).unwrap().count(),
            0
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
