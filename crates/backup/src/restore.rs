//! Unpacks a backup beside a home's files, and puts it in place only once all of it has been read and found whole.

use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, lchown};
use std::path::Path;

use anyhow::{Context, bail, ensure};
use fs_err as fs;

use crate::{END, FORMAT, VERSION};

const UNPACKING: &str = ".unpacking";
/// The same folder, once it is whole and durable.
const UNPACKED: &str = ".unpacked";
const CONFIG: &str = "config.toml";
/// What a home may hold and still count as empty.
const NO_DATA: [&str; 5] = [CONFIG, "server.lock", "server.log", "lost+found", UNPACKING];
const DAMAGED: &str = "the backup is cut short or damaged";

type Entry<'a, R> = tar::Entry<'a, zstd::Decoder<'static, io::BufReader<R>>>;

fn read<R: Read>(
    file: R,
    mut take: impl FnMut(&mut Entry<'_, R>) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let mut archive = tar::Archive::new(zstd::Decoder::new(file)?);
    let mut entries = archive.entries()?;
    let first = entries
        .next()
        .and_then(Result::ok)
        .filter(|first| *first.path_bytes() == *FORMAT.as_bytes());
    let version = first.and_then(|first| {
        io::read_to_string(first.take(20))
            .ok()?
            .trim()
            .parse::<u32>()
            .ok()
    });
    let version = version.context("this is not a backup of dormouse's, or its start is damaged")?;
    ensure!(
        version <= VERSION,
        "the backup has format {version}, and this release reads up to {VERSION}; use a newer dormouse"
    );
    let mut has_ended = false;
    for entry in entries {
        let mut entry = entry.context(DAMAGED)?;
        has_ended = *entry.path_bytes() == *END.as_bytes();
        if !has_ended {
            take(&mut entry)?;
        }
    }
    // The checksum comes last.
    io::copy(&mut archive.into_inner(), &mut io::sink()).context(DAMAGED)?;
    ensure!(has_ended, DAMAGED);
    Ok(())
}

/// Reads all of a backup, and writes nothing.
pub fn check(file: impl Read) -> anyhow::Result<()> {
    read(file, |_| Ok(()))
}

/// No server may be running on `home`. After an error it is as it was.
pub fn restore(file: impl Read, home: &Path) -> anyhow::Result<()> {
    for entry in fs::read_dir(home)? {
        let name = entry?.file_name();
        if !NO_DATA.iter().any(|harmless| name == *harmless) {
            bail!(
                "{} has data ({}), and is never overwritten; restore into an empty DORMOUSE_HOME",
                home.display(),
                name.display()
            );
        }
    }
    let folder = home.join(UNPACKING);
    let _ = fs::remove_dir_all(&folder); // A restore that was killed has left it.
    fs::create_dir(&folder)?;
    let unpack = || {
        read(file, |entry| match entry.unpack_in(&folder) {
            Ok(true) => Ok(()),
            Ok(false) => bail!("the backup has a path that leads out of the home"),
            Err(error) if error.kind() == io::ErrorKind::StorageFull => {
                Err(error).context("the disk is full")
            }
            Err(error) => Err(error).context(DAMAGED),
        })?;
        // Root may restore the home of a service's user.
        let about = fs::metadata(home)?;
        if fs::metadata(&folder)?.uid() != about.uid() && rustix::process::geteuid().is_root() {
            give(&folder, about.uid(), about.gid())?;
        }
        rustix::fs::syncfs(fs::File::open(&folder)?)?;
        Ok(fs::rename(&folder, home.join(UNPACKED))?)
    };
    if let Err(error) = unpack() {
        let _ = fs::remove_dir_all(&folder); // The first error is the one to report.
        return Err(anyhow::Error::context(error, "nothing was restored"));
    }
    Ok(finish_restore(home)?)
}

fn give(path: &Path, user: u32, group: u32) -> io::Result<()> {
    if fs::symlink_metadata(path)?.is_dir() {
        fs::read_dir(path)?.try_for_each(|entry| give(&entry?.path(), user, group))?;
    }
    lchown(path, Some(user), Some(group))
}

/// Puts in place what a restore had found whole, if it was killed before it could. Call it before using a home.
pub fn finish_restore(home: &Path) -> io::Result<()> {
    let folder = home.join(UNPACKED);
    if !folder.exists() {
        return Ok(());
    }
    for entry in fs::read_dir(&folder)? {
        let entry = entry?;
        let place = home.join(entry.file_name());
        fs::rename(
            entry.path(),
            if place.exists() {
                place.with_added_extension("restored")
            } else {
                place
            },
        )?;
    }
    fs::remove_dir(folder)?;
    fs::File::open(home)?.sync_all()
}
