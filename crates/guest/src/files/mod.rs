//! Moves files and folders in and out as streams. Everything here blocks, on a thread inside the workload.

mod entries;
mod watch;

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use dormouse_link::Stream;
use dormouse_link::message::{self, ByteBuf, Bytes, Failure, Folder, FolderEntry, Reply, Transfer};
use rustix::thread::{CapabilitiesSecureBits, CapabilitySet, CapabilitySets};
use tokio::runtime::Handle;
use tokio_util::io::SyncIoBridge;

pub use self::entries::operate;
use crate::account::Account;
use crate::bulk;

pub const CHUNK: usize = 248 * 1024;
/// What the name of a file starts with while it is being uploaded.
const PARTIAL: &str = ".dormouse-";
const MAX_IN_PLACE: u64 = 1 << 20;
/// So many of the longest names fit in a message.
const MAX_ENTRIES: usize = 3000;

/// Sends the content; the reply that ends it is left to the caller.
pub fn download(transfer: &Transfer, stream: &mut Stream, runtime: &Handle) -> Reply<ByteBuf> {
    let path = act_for(transfer)?;
    let mut out = BufWriter::with_capacity(CHUNK, Chunks { stream, runtime });
    let sent = if transfer.archive {
        dormouse_archive::pack(&path, &mut out)
    } else {
        // Opening a pipe must not wait for a writer.
        let file = File::options()
            .read(true)
            .custom_flags(libc::O_NONBLOCK)
            .open(&path);
        file.and_then(|mut file| {
            if transfer.offset > 0 {
                file.seek(SeekFrom::Start(transfer.offset))?;
            }
            bulk::read_file(&file, out.get_mut())
        })
    };
    let _unsent = out.into_parts();
    sent.map(|()| ByteBuf::new())
        .map_err(|error| Failure::io(format_args!("read {}", path.display()), &error))
}

pub fn upload(transfer: &Transfer, stream: &mut Stream, runtime: &Handle) -> Reply<ByteBuf> {
    let path = act_for(transfer)?;
    let input = SyncIoBridge::new_with_handle(stream, runtime.clone());
    let written = if transfer.archive {
        dormouse_archive::unpack(io::BufReader::with_capacity(CHUNK, input), &path, None)
    } else {
        let written = match &transfer.notes {
            Some(notes) => write_with_notes(input, &path, notes),
            None => write(input, &path),
        };
        written.map(|()| entries::tidy(&path))
    };
    match written {
        Ok(path) => Ok(path.into_os_string().into_vec().into()),
        Err(error) => Err(Failure::io(
            format_args!("write {}", path.display()),
            &error,
        )),
    }
}

pub fn read_folder(transfer: &Transfer, _: &mut Stream, _: &Handle) -> Reply<Folder> {
    let path = act_for(transfer)?;
    let describe = |entry: fs::DirEntry| {
        let about = fs::metadata(entry.path())
            .or_else(|_| entry.metadata())
            .ok()?;
        let name = entry.file_name().into_vec().into();
        Some(FolderEntry {
            name,
            is_folder: about.is_dir(),
            size: about.len(),
            modified: about.mtime(),
        })
    };
    let read = || {
        let (path, mut inside) = (
            fs::canonicalize(&path)?,
            fs::read_dir(&path)?.flatten().filter_map(describe),
        );
        let entries = inside.by_ref().take(MAX_ENTRIES).collect();
        Ok(Folder {
            path: path.into_os_string().into_vec().into(),
            entries,
            more: inside.next().is_some(),
        })
    };
    read().map_err(|error| Failure::io(format_args!("list {}", path.display()), &error))
}

/// A small file keeps its inode, so that whoever watches it or has it open sees a write. All of it has arrived by then.
fn write_with_notes(
    mut input: impl Read,
    path: &Path,
    notes: &BTreeMap<String, String>,
) -> io::Result<()> {
    let mut start = Vec::new();
    // On a full disk, writing in place would lose the old content.
    let has_room = || {
        rustix::fs::statvfs(path).map_or(true, |disk| {
            disk.f_bavail * disk.f_frsize >= 4 * MAX_IN_PLACE || disk.f_blocks == 0
        })
    };
    if (&mut input).take(MAX_IN_PLACE).read_to_end(&mut start)? as u64 == MAX_IN_PLACE
        || !has_room()
    {
        write(start.chain(input), path)?;
    } else {
        fs::create_dir_all(path.parent().unwrap_or(path))?;
        let is_new = !path.exists();
        let mut file = File::options()
            .write(true)
            .create(true)
            .truncate(true)
            .custom_flags(libc::O_NONBLOCK)
            .open(path)?;
        if is_new {
            file.set_permissions(PermissionsExt::from_mode(0o644))?;
        }
        file.write_all(&start)?;
    }
    entries::replace_notes(path, notes)
}

/// Replaces a file only once all of the new content has arrived.
fn write(mut input: impl Read, path: &Path) -> io::Result<()> {
    let path = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
    let folder = path.parent().unwrap_or(&path);
    fs::create_dir_all(folder)?;
    let old = fs::metadata(&path).ok();
    // Devices, and files under /proc and /sys, can only be written where they are.
    if old
        .as_ref()
        .is_some_and(|old| !old.is_file() || old.blocks() == 0)
    {
        let mut file = File::options()
            .write(true)
            .truncate(true)
            .custom_flags(libc::O_NONBLOCK)
            .open(&path)?;
        return io::copy(&mut input, &mut file).map(drop);
    }
    let file = tempfile::Builder::new()
        .prefix(PARTIAL)
        .tempfile_in(folder)?;
    file.as_file().set_permissions(PermissionsExt::from_mode(
        old.map_or(0o644, |old| old.mode() & 0o777),
    ))?;
    bulk::write_file(input, file.as_file())?;
    Ok(file.persist(&path).map(drop)?)
}

/// What this thread creates from now on is the user's. It may still reach every file, as the caller could by asking
/// for root.
fn act_as(user: &str) -> Reply<Account> {
    let account = Account::find(user)?;
    let assume = || -> io::Result<()> {
        rustix::thread::set_capabilities_secure_bits(CapabilitiesSecureBits::NO_SETUID_FIXUP)?;
        account.assume()?;
        let kept = CapabilitySet::DAC_OVERRIDE | CapabilitySet::FOWNER;
        let sets = CapabilitySets {
            effective: kept,
            permitted: kept,
            inheritable: CapabilitySet::empty(),
        };
        Ok(rustix::thread::set_capabilities(None, sets)?)
    };
    assume().map_err(|error| Failure::io(format_args!("become {}", account.name), &error))?;
    Ok(account)
}

fn act_for(transfer: &Transfer) -> Reply<PathBuf> {
    bulk::wait_for_turns();
    Ok(act_as(&transfer.user)?.resolve(Path::new(OsStr::from_bytes(&transfer.path))))
}

pub struct Chunks<'a> {
    pub stream: &'a mut Stream,
    pub runtime: &'a Handle,
}

impl Write for Chunks<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let chunk = &bytes[..bytes.len().min(CHUNK)];
        if !chunk.is_empty() {
            self.runtime
                .block_on(message::send(self.stream, &Reply::Ok(Bytes::new(chunk))))?;
        }
        Ok(chunk.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
