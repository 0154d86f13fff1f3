//! Reads the headers of a tar that anyone may have made.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use tar::EntryType;

use crate::shown;

pub const MAX_ENTRIES: usize = 2_000_000;
/// Of all names, links and attributes together, which are what a tree keeps in memory.
pub const MAX_NAMES: usize = 256 << 20;
pub const MAX_PATH: usize = 4095;
const MAX_NAME: usize = 255;
const MAX_DEPTH: usize = 256;
/// The `tar` crate reads long names and attributes whole, whatever size they claim.
const MAX_HEADER: usize = 1 << 20;
const BLOCK: u64 = 512;

/// Bytes that stay as they are. Reading takes from the front of this copy alone.
#[derive(Clone, Debug)]
pub struct Data {
    place: Place,
    offset: u64,
    pub size: u64,
}

#[derive(Clone, Debug)]
enum Place {
    File(Arc<File>),
    Memory(Arc<[u8]>),
}

impl Data {
    pub(crate) fn in_file(file: impl Into<Arc<File>>, size: u64) -> Self {
        Self {
            place: Place::File(file.into()),
            offset: 0,
            size,
        }
    }

    fn part(&self, offset: u64, size: u64) -> Option<Self> {
        (offset.checked_add(size)? <= self.size).then(|| Self {
            place: self.place.clone(),
            offset: self.offset + offset,
            size,
        })
    }

    /// For a file that is meant to be small.
    pub fn to_vec(&self) -> io::Result<Vec<u8>> {
        if self.size > 16 << 20 {
            return Err(io::Error::other("it is over 16 MiB"));
        }
        let mut bytes = Vec::new();
        self.clone().read_to_end(&mut bytes).map(|_| bytes)
    }

    fn has_at(&self, offset: u64, mark: &[u8]) -> bool {
        self.part(offset, mark.len() as u64)
            .and_then(|part| part.to_vec().ok())
            .is_some_and(|found| found == mark)
    }

    pub fn is_compressed(&self) -> bool {
        [&b"\x1F\x8B"[..], b"\x28\xB5\x2F\xFD", b"\xFD7zXZ\0"]
            .iter()
            .any(|mark| self.has_at(0, mark))
            || (self.has_at(0, b"BZh") && self.has_at(4, b"1AY&SY"))
    }

    pub fn is_tar(&self) -> bool {
        self.has_at(257, b"ustar")
    }

    pub fn checksum(&self) -> io::Result<blake3::Hash> {
        Ok(blake3::Hasher::new()
            .update_reader(self.clone())?
            .finalize())
    }

    /// Hands a large file's pages to the pipe without copying them.
    pub(crate) fn send(&self, out: &mut io::BufWriter<io::PipeWriter>) -> io::Result<()> {
        let mut rest = self.clone();
        if let Place::File(file) = &self.place
            && self.size >= 32 * 1024
        {
            out.flush()?;
            while let Ok(wanted @ 1..) = usize::try_from(rest.size)
                && let Ok(sent @ 1..) = rustix::pipe::splice(
                    file,
                    Some(&mut rest.offset),
                    out.get_ref(),
                    None,
                    wanted,
                    rustix::pipe::SpliceFlags::empty(),
                )
            {
                rest.size -= sent as u64;
            }
        }
        // With no limit, `copy` would zero all of the writer's free buffer for each file.
        let left = rest.size;
        io::copy(&mut rest.take(left), out).map(drop)
    }
}

impl From<Vec<u8>> for Data {
    fn from(bytes: Vec<u8>) -> Self {
        Self {
            size: bytes.len() as u64,
            offset: 0,
            place: Place::Memory(bytes.into()),
        }
    }
}

impl Read for Data {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = buffer.len().min(self.size.try_into().unwrap_or(usize::MAX));
        match &self.place {
            Place::File(file) => file.read_exact_at(&mut buffer[..count], self.offset)?,
            Place::Memory(bytes) => (&bytes[self.offset.try_into().map_err(io::Error::other)?..])
                .read_exact(&mut buffer[..count])?,
        }
        (self.offset, self.size) = (self.offset + count as u64, self.size - count as u64);
        Ok(count)
    }
}

#[derive(Clone, Debug)]
pub enum Kind {
    File(Data),
    Folder,
    Symlink(Vec<u8>),
    /// A device or a pipe, with its major and minor numbers.
    Special(EntryType, u32, u32),
}

/// Names that share one are hard links.
#[derive(Clone, Debug)]
pub struct Inode {
    pub kind: Kind,
    pub mode: u32,
    pub owner: (u32, u32),
    pub modified: u64,
    pub attributes: Vec<(String, Vec<u8>)>,
}

impl Inode {
    /// Root's, and new.
    pub fn new(kind: Kind, mode: u32) -> Self {
        let modified = std::time::UNIX_EPOCH
            .elapsed()
            .unwrap_or_default()
            .as_secs();
        Self {
            kind,
            mode,
            owner: (0, 0),
            modified,
            attributes: Vec::new(),
        }
    }

    pub fn is_folder(&self) -> bool {
        matches!(self.kind, Kind::Folder)
    }

    pub(crate) fn weight(&self) -> usize {
        let link = if let Kind::Symlink(target) = &self.kind {
            target.len()
        } else {
            0
        };
        link + self
            .attributes
            .iter()
            .map(|(name, value)| 48 + name.len() + value.len())
            .sum::<usize>()
    }
}

pub enum Entry {
    New(Arc<Inode>),
    LinkTo(Vec<u8>),
}

/// With no slash at either end, and no `.` or `..`. The root is empty.
pub fn clean(path: &[u8]) -> anyhow::Result<Vec<u8>> {
    let mut parts = Vec::new();
    for part in path.split(|&byte| byte == b'/') {
        match part {
            b"" | b"." => {}
            b".." => drop(
                parts
                    .pop()
                    .with_context(|| format!("`{}` leaves its root", shown(path)))?,
            ),
            _ => parts.push(part),
        }
    }
    let fits = path.len() <= MAX_PATH
        && parts.len() <= MAX_DEPTH
        && parts
            .iter()
            .all(|part| part.len() <= MAX_NAME && !part.contains(&0));
    ensure!(
        fits,
        "`{}` is over {MAX_PATH} bytes or {MAX_DEPTH} folders deep, or has a name that no file can",
        shown(path)
    );
    Ok(parts.join(&b'/'))
}

struct Headers<'a> {
    tar: &'a Data,
    position: u64,
    allowance: &'a Cell<usize>,
}

impl Read for Headers<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Some(mut rest) = self
            .tar
            .part(self.position, self.tar.size.saturating_sub(self.position))
        else {
            return Ok(0);
        };
        let count = rest.read(buffer)?;
        self.position += count as u64;
        self.allowance.set(
            self.allowance
                .get()
                .checked_sub(count)
                .ok_or_else(|| io::Error::other("a header is over 1 MiB"))?,
        );
        Ok(count)
    }
}

impl Seek for Headers<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let SeekFrom::Current(step) = to else {
            return Err(io::ErrorKind::Unsupported.into());
        };
        self.position = self.position.saturating_add_signed(step);
        Ok(self.position)
    }
}

/// Some tools write layers with no mark at their end. Their digests show that they are whole.
pub fn index(tar: &Data, needs_end_mark: bool) -> anyhow::Result<Vec<(Vec<u8>, Entry)>> {
    const BROKEN: &str = "it is not a tar archive, or is cut short";
    let (allowance, mut entries, mut end, mut weight) = (Cell::new(MAX_HEADER), Vec::new(), 0, 0);
    for entry in tar::Archive::new(Headers {
        tar,
        position: 0,
        allowance: &allowance,
    })
    .entries_with_seek()?
    {
        let entry =
            entry.map_err(|error| anyhow::anyhow!("{BROKEN}: {}", shown(error.to_string())))?;
        allowance.set(MAX_HEADER);
        let (given, kind) = (entry.path_bytes().into_owned(), entry.header().entry_type());
        ensure!(
            !kind.is_gnu_sparse(),
            "`{}` is stored as a sparse file; make the tar without `--sparse`",
            shown(&given)
        );
        let data = tar
            .part(entry.raw_file_position(), entry.size())
            .context(BROKEN)?;
        let extended = extended_header(tar, end, entry.raw_header_position())?;
        end = (entry.raw_file_position() + data.size).next_multiple_of(BLOCK);
        if kind.is_pax_global_extensions() {
            continue;
        }
        let records = records(&extended)
            .with_context(|| format!("the attributes of `{}` are damaged", shown(&given)))?;
        let given = records
            .get(&b"path"[..])
            .map_or(given, |path| path.to_vec());
        let found = describe(&entry, &records, data, given.ends_with(b"/"))
            .with_context(|| format!("cannot take `{}`", shown(&given)))?;
        weight += given.len()
            + match &found {
                Entry::New(inode) => inode.weight(),
                Entry::LinkTo(target) => target.len(),
            };
        ensure!(
            entries.len() < MAX_ENTRIES && weight <= MAX_NAMES,
            "it has over {MAX_ENTRIES} files, or {} MiB of names",
            MAX_NAMES >> 20
        );
        entries.push((clean(&given)?, found));
    }
    ensure!(!needs_end_mark || end + BLOCK <= tar.size, BROKEN);
    Ok(entries)
}

type Records<'a> = BTreeMap<&'a [u8], &'a [u8]>;

/// The PAX header between two entries, if there is one.
fn extended_header(tar: &Data, mut from: u64, to: u64) -> io::Result<Vec<u8>> {
    let bytes = |offset, size| {
        tar.part(offset, size)
            .ok_or(io::ErrorKind::UnexpectedEof)?
            .to_vec()
    };
    while from < to {
        let block = bytes(from, BLOCK)?;
        let header = tar::Header::from_byte_slice(&block);
        if header.entry_type().is_pax_local_extensions() {
            return bytes(from + BLOCK, header.entry_size()?);
        }
        from += BLOCK + header.entry_size()?.next_multiple_of(BLOCK);
    }
    Ok(Vec::new())
}

/// Each starts with its length. The `tar` crate splits them at line breaks instead, which a capability may hold.
fn records(mut rest: &[u8]) -> Option<Records<'_>> {
    let mut all = Records::new();
    while rest.first().is_some_and(|&byte| byte != 0) {
        let digits = rest.iter().position(|&byte| byte == b' ')?;
        let (record, after) =
            rest.split_at_checked(str::from_utf8(&rest[..digits]).ok()?.parse().ok()?)?;
        let mut pair = record
            .get(digits + 1..)?
            .strip_suffix(b"\n")?
            .splitn(2, |&byte| byte == b'=');
        all.insert(pair.next()?, pair.next()?);
        rest = after;
    }
    Some(all)
}

fn describe(
    entry: &tar::Entry<impl Read>,
    records: &Records,
    data: Data,
    ends_in_slash: bool,
) -> anyhow::Result<Entry> {
    let (header, record) = (entry.header(), |key: &str| {
        records.get(key.as_bytes()).copied()
    });
    let target = record("linkpath").map_or_else(
        || entry.link_name_bytes().unwrap_or_default().into(),
        Vec::from,
    );
    let kind = match header.entry_type() {
        EntryType::Link => return Ok(Entry::LinkTo(clean(&target)?)),
        EntryType::Directory => Kind::Folder,
        EntryType::Regular if ends_in_slash => Kind::Folder,
        EntryType::Regular | EntryType::Continuous => Kind::File(data),
        EntryType::Symlink if (1..=MAX_PATH).contains(&target.len()) && !target.contains(&0) => {
            Kind::Symlink(target)
        }
        EntryType::Fifo => Kind::Special(EntryType::Fifo, 0, 0),
        kind @ (EntryType::Char | EntryType::Block) => Kind::Special(
            kind,
            header.device_major()?.unwrap_or_default(),
            header.device_minor()?.unwrap_or_default(),
        ),
        _ => bail!("it is no file, folder, link or device that Linux can have"),
    };
    let mut attributes = Vec::new();
    for (key, value) in records {
        let key = str::from_utf8(key).unwrap_or_default();
        ensure!(
            !key.starts_with("GNU.sparse"),
            "it is stored as a sparse file; make the tar without `--sparse`"
        );
        // The overlay's own would let a layer steer the guest's root.
        let is_kept = |name: &&str| {
            *name == "security.capability"
                || (name.starts_with("user.") && !name.starts_with("user.overlay."))
        };
        attributes.extend(
            key.strip_prefix("SCHILY.xattr.")
                .filter(is_kept)
                .map(|name| (name.to_owned(), value.to_vec())),
        );
    }
    // A field that was left blank is zero.
    let id = |key, field: io::Result<u64>| {
        let id = record(key)
            .and_then(|text| str::from_utf8(text).ok()?.parse().ok())
            .or(field.ok());
        u32::try_from(id.unwrap_or_default()).context("its owner's id is too large")
    };
    let (owner, modified) = (
        (id("uid", header.uid())?, id("gid", header.gid())?),
        header.mtime().unwrap_or_default().min(u32::MAX.into()),
    );
    Ok(Entry::New(
        Inode {
            kind,
            mode: header.mode().unwrap_or_default() & 0o7777,
            owner,
            modified,
            attributes,
        }
        .into(),
    ))
}
