//! Moves files and folders in and out of the workload as streams.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use dormouse_link::Stream;
use dormouse_link::message::{self, ByteBuf, Bytes, Folder, FolderEntry, Reply, Transfer};
use tokio::runtime::Handle;
use tokio_util::io::SyncIoBridge;

use super::paths::{PARTIAL_UPLOAD_PREFIX, failure, normalize};
use super::{act_as, entries};
use crate::bulk;

/// The most bytes of content in one message.
const CHUNK: usize = 248 * 1024;
/// An upload with notes is written in place if it is smaller than this.
const MAX_IN_PLACE: u64 = 1 << 20;
/// This many of the longest names fit in a message.
const MAX_FOLDER_ENTRIES: usize = 3000;
const NEW_FILE_MODE: u32 = 0o644;

/// Readies this thread for the transfer, and returns the transfer's absolute path.
fn begin(transfer: &Transfer) -> Reply<PathBuf> {
    bulk::use_batch_scheduling();
    let account = act_as(&transfer.user)?;
    Ok(account.resolve(Path::new(OsStr::from_bytes(&transfer.path))))
}

fn path_bytes(path: PathBuf) -> ByteBuf {
    path.into_os_string().into_vec().into()
}

/// Sends the content, and returns the empty reply that ends it.
pub fn download(transfer: &Transfer, stream: &mut Stream, runtime: &Handle) -> Reply<ByteBuf> {
    let path = begin(transfer)?;
    let mut out = chunk_writer(stream, runtime);
    let sent = if transfer.archive {
        dormouse_archive::pack(&path, &mut out)
    } else {
        send_file(&path, transfer.offset, out.get_mut())
    };
    // Dropping the writer would send what a failure has left in its buffer.
    let _unsent = out.into_parts();

    sent.map_err(|error| failure("read", &path, error))?;
    Ok(ByteBuf::new())
}

fn send_file(path: &Path, offset: u64, out: &mut impl Write) -> io::Result<()> {
    // Opening a pipe must not wait for a writer.
    let mut file = File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)?;
    if offset > 0 {
        file.seek(SeekFrom::Start(offset))?;
    }
    bulk::read_file(&file, out)
}

/// Stores the rest of the stream, and returns the absolute path that it went to.
pub fn upload(transfer: &Transfer, stream: &mut Stream, runtime: &Handle) -> Reply<ByteBuf> {
    let path = begin(transfer)?;
    let input = SyncIoBridge::new_with_handle(stream, runtime.clone());
    let stored_at =
        store(transfer, input, &path).map_err(|error| failure("write", &path, error))?;
    Ok(path_bytes(stored_at))
}

fn store(transfer: &Transfer, input: impl Read, path: &Path) -> io::Result<PathBuf> {
    if transfer.archive {
        return dormouse_archive::unpack(BufReader::with_capacity(CHUNK, input), path, None);
    }
    match &transfer.notes {
        Some(notes) => write_with_notes(input, path, notes)?,
        None => replace_file(input, path)?,
    }
    Ok(normalize(path))
}

/// Writes a file as E2B does. A small one keeps its inode, so that whoever watches it or has it
/// open sees a write. All of it has arrived by then.
fn write_with_notes(
    mut input: impl Read,
    path: &Path,
    notes: &BTreeMap<String, String>,
) -> io::Result<()> {
    let mut start = Vec::new();
    (&mut input).take(MAX_IN_PLACE).read_to_end(&mut start)?;
    let is_small = (start.len() as u64) < MAX_IN_PLACE;

    if is_small && has_room_to_write_in_place(path) {
        write_in_place(path, &start)?;
    } else {
        replace_file(start.as_slice().chain(input), path)?;
    }
    entries::replace_notes(path, notes)
}

/// On a full disk, writing in place would lose the old content.
fn has_room_to_write_in_place(path: &Path) -> bool {
    let Ok(disk) = rustix::fs::statvfs(path) else {
        return true;
    };
    let has_no_size = disk.f_blocks == 0;
    has_no_size || disk.f_bavail * disk.f_frsize >= 4 * MAX_IN_PLACE
}

fn write_in_place(path: &Path, content: &[u8]) -> io::Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    let is_new = !path.exists();
    let mut file = File::options()
        .write(true)
        .create(true)
        .truncate(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)?;
    if is_new {
        file.set_permissions(PermissionsExt::from_mode(NEW_FILE_MODE))?;
    }
    file.write_all(content)
}

/// Replaces a file only once all of the new content has arrived.
fn replace_file(mut input: impl Read, path: &Path) -> io::Result<()> {
    let path = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
    let folder = path.parent().unwrap_or(&path);
    fs::create_dir_all(folder)?;
    let old = fs::metadata(&path).ok();

    // Devices, and files under /proc and /sys, can only be written where they are.
    if let Some(old) = &old
        && (!old.is_file() || old.blocks() == 0)
    {
        let mut file = File::options()
            .write(true)
            .truncate(true)
            .custom_flags(libc::O_NONBLOCK)
            .open(&path)?;
        io::copy(&mut input, &mut file)?;
        return Ok(());
    }

    let mode = old.map_or(NEW_FILE_MODE, |old| old.mode() & 0o777);
    let partial = tempfile::Builder::new()
        .prefix(PARTIAL_UPLOAD_PREFIX)
        .tempfile_in(folder)?;
    partial
        .as_file()
        .set_permissions(PermissionsExt::from_mode(mode))?;
    bulk::write_file(input, partial.as_file())?;
    partial.persist(&path)?;
    Ok(())
}

pub fn read_folder(transfer: &Transfer) -> Reply<Folder> {
    let path = begin(transfer)?;
    describe_folder(&path).map_err(|error| failure("list", &path, error))
}

fn describe_folder(path: &Path) -> io::Result<Folder> {
    let real_path = fs::canonicalize(path)?;
    let mut children = fs::read_dir(path)?.flatten().filter_map(describe_child);
    let entries = children.by_ref().take(MAX_FOLDER_ENTRIES).collect();
    Ok(Folder {
        path: path_bytes(real_path),
        entries,
        more: children.next().is_some(),
    })
}

/// A link is described by its target, or as itself if it has none.
fn describe_child(entry: fs::DirEntry) -> Option<FolderEntry> {
    let metadata = fs::metadata(entry.path())
        .or_else(|_| entry.metadata())
        .ok()?;
    Some(FolderEntry {
        name: entry.file_name().into_vec().into(),
        is_folder: metadata.is_dir(),
        size: metadata.len(),
        modified: metadata.mtime(),
    })
}

/// A blocking writer that sends its bytes to the host as the replies of a download.
pub fn chunk_writer<'a>(stream: &'a mut Stream, runtime: &'a Handle) -> BufWriter<impl Write + 'a> {
    BufWriter::with_capacity(CHUNK, Chunks { stream, runtime })
}

struct Chunks<'a> {
    stream: &'a mut Stream,
    runtime: &'a Handle,
}

impl Write for Chunks<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        // An empty chunk would end the download.
        if bytes.is_empty() {
            return Ok(0);
        }
        let chunk = &bytes[..bytes.len().min(CHUNK)];
        let reply = Reply::Ok(Bytes::new(chunk));
        self.runtime.block_on(message::send(self.stream, &reply))?;
        Ok(chunk.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
