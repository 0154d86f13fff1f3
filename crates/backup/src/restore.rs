//! Unpacks a backup beside a home's files, and puts it in place only once all of it has been read
//! and found whole.

use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, lchown};
use std::path::Path;

use anyhow::{Context, bail, ensure};
use fs_err as fs;

use crate::{END_ENTRY, FORMAT_ENTRY, VERSION};

/// The folder in the home into which a backup is unpacked.
const UNPACKING_FOLDER: &str = ".unpacking";
/// The name that this folder gets once it is whole and durable.
const UNPACKED_FOLDER: &str = ".unpacked";
/// What a home may hold and still count as empty.
const NOT_DATA: [&str; 5] = [
    "config.toml",
    "server.lock",
    "server.log",
    "lost+found",
    UNPACKING_FOLDER,
];
const DAMAGED: &str = "the backup is cut short or damaged";

type Entry<'a, R> = tar::Entry<'a, zstd::Decoder<'static, io::BufReader<R>>>;

/// Reads all of a backup to see that it is whole, and writes nothing.
pub fn check(backup: impl Read) -> anyhow::Result<()> {
    for_each_entry(backup, |_| Ok(()))
}

/// Restores a backup into an empty home, on which no server may be running. After an error the
/// home is as it was.
pub fn restore(backup: impl Read, home: &Path) -> anyhow::Result<()> {
    check_is_empty(home)?;
    let folder = home.join(UNPACKING_FOLDER);
    // Only a restore that was killed leaves this folder.
    let _ = fs::remove_dir_all(&folder);
    fs::create_dir(&folder)?;

    if let Err(error) = unpack(backup, &folder, home) {
        // The first error is the one to report.
        let _ = fs::remove_dir_all(&folder);
        return Err(error.context("nothing was restored"));
    }
    finish_restore(home)?;
    Ok(())
}

/// Puts in place what a restore has found whole. Call it before using a home, since a restore may
/// have been killed before it could.
pub fn finish_restore(home: &Path) -> io::Result<()> {
    let folder = home.join(UNPACKED_FOLDER);
    if !folder.exists() {
        return Ok(());
    }
    for entry in fs::read_dir(&folder)? {
        let entry = entry?;
        let mut destination = home.join(entry.file_name());
        if destination.exists() {
            destination = destination.with_added_extension("restored");
        }
        fs::rename(entry.path(), destination)?;
    }
    fs::remove_dir(folder)?;
    fs::File::open(home)?.sync_all()
}

fn check_is_empty(home: &Path) -> anyhow::Result<()> {
    for entry in fs::read_dir(home)? {
        let name = entry?.file_name();
        ensure!(
            NOT_DATA.iter().any(|harmless| name == *harmless),
            "{} has data ({}), and is never overwritten; restore into an empty DORMOUSE_HOME",
            home.display(),
            name.display()
        );
    }
    Ok(())
}

/// Unpacks into `folder`, makes that durable, and renames it to [`UNPACKED_FOLDER`].
fn unpack(backup: impl Read, folder: &Path, home: &Path) -> anyhow::Result<()> {
    for_each_entry(backup, |entry| unpack_entry(entry, folder))?;

    // Root may restore the home of a service's user.
    let home_metadata = fs::metadata(home)?;
    let has_other_owner = fs::metadata(folder)?.uid() != home_metadata.uid();
    if has_other_owner && rustix::process::geteuid().is_root() {
        chown_tree(folder, home_metadata.uid(), home_metadata.gid())?;
    }

    rustix::fs::syncfs(fs::File::open(folder)?)?;
    fs::rename(folder, home.join(UNPACKED_FOLDER))?;
    Ok(())
}

fn unpack_entry(entry: &mut tar::Entry<'_, impl Read>, folder: &Path) -> anyhow::Result<()> {
    match entry.unpack_in(folder) {
        Ok(true) => Ok(()),
        Ok(false) => bail!("the backup has a path that leads out of the home"),
        Err(error) if error.kind() == io::ErrorKind::StorageFull => {
            Err(error).context("the disk is full")
        }
        Err(error) => Err(error).context(DAMAGED),
    }
}

fn chown_tree(path: &Path, user: u32, group: u32) -> io::Result<()> {
    if fs::symlink_metadata(path)?.is_dir() {
        for entry in fs::read_dir(path)? {
            chown_tree(&entry?.path(), user, group)?;
        }
    }
    lchown(path, Some(user), Some(group))
}

/// Calls `visit` with each file of a backup. Only success at the end shows that they were whole.
fn for_each_entry<R: Read>(
    backup: R,
    mut visit: impl FnMut(&mut Entry<'_, R>) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let mut archive = tar::Archive::new(zstd::Decoder::new(backup)?);
    let mut entries = archive.entries()?;
    let first = entries.next().and_then(Result::ok);
    let version = first
        .and_then(read_version)
        .context("this is not a backup of dormouse's, or its start is damaged")?;
    ensure!(
        version <= VERSION,
        "the backup has format {version}, and this release reads up to {VERSION}; \
         use a newer dormouse"
    );

    let mut has_ended = false;
    for entry in entries {
        let mut entry = entry.context(DAMAGED)?;
        has_ended = is_named(&entry, END_ENTRY);
        if !has_ended {
            visit(&mut entry)?;
        }
    }
    // The checksum comes after the tar, so the rest must be read too.
    io::copy(&mut archive.into_inner(), &mut io::sink()).context(DAMAGED)?;
    ensure!(has_ended, DAMAGED);
    Ok(())
}

fn read_version<R: Read>(first: tar::Entry<'_, R>) -> Option<u32> {
    if !is_named(&first, FORMAT_ENTRY) {
        return None;
    }
    let text = io::read_to_string(first.take(20)).ok()?;
    text.trim().parse().ok()
}

fn is_named(entry: &tar::Entry<'_, impl Read>, name: &str) -> bool {
    *entry.path_bytes() == *name.as_bytes()
}
