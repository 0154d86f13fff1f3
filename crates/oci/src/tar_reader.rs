//! Reads the headers of a tar that anyone may have made. The files' bytes stay where they are.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io::{self, Read, Seek, SeekFrom};
use std::sync::Arc;

use anyhow::{Context, anyhow, bail, ensure};
use tar::{EntryType, Header};

use crate::inode::{Inode, Kind};
use crate::layer::Data;
use crate::path::{MAX_PATH, normalise};
use crate::shown;

pub const MAX_ENTRIES: usize = 2_000_000;
/// The limit for all names, links and attributes together, which are what a tree keeps in memory.
pub const MAX_METADATA_BYTES: usize = 256 << 20;
/// The `tar` crate reads long names and attributes whole, whatever size they claim.
const MAX_HEADER: usize = 1 << 20;
const BLOCK: u64 = 512;
const BROKEN: &str = "it is not a tar archive, or is cut short";

/// Whether a tar must have the empty block that marks its end.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum EndMarker {
    Required,
    /// Some tools write layers without one. A layer's digest shows that it is whole.
    Optional,
}

pub struct Entry {
    /// The entry's path, normalised.
    pub path: Vec<u8>,
    pub content: Content,
}

pub enum Content {
    Inode(Arc<Inode>),
    /// A hard link to this path.
    HardLink(Vec<u8>),
}

impl Content {
    fn metadata_bytes(&self) -> usize {
        match self {
            Self::Inode(inode) => inode.metadata_bytes(),
            Self::HardLink(target) => target.len(),
        }
    }
}

/// The entries of a tar, in order.
pub fn read_entries(tar: &Data, end_marker: EndMarker) -> anyhow::Result<Vec<Entry>> {
    let header_bytes_left = Cell::new(MAX_HEADER);
    let mut archive = tar::Archive::new(HeaderReader {
        tar,
        position: 0,
        bytes_left: &header_bytes_left,
    });

    let mut entries = Vec::new();
    let mut metadata_bytes = 0;
    let mut last_end = 0;
    for entry in archive.entries_with_seek()? {
        let entry = entry.map_err(|error| anyhow!("{BROKEN}: {}", shown(error.to_string())))?;
        header_bytes_left.set(MAX_HEADER);
        let header_path = entry.path_bytes();
        let kind = entry.header().entry_type();
        ensure!(
            !kind.is_gnu_sparse(),
            "`{}` is stored as a sparse file; make the tar without `--sparse`",
            shown(&header_path)
        );

        let data_start = entry.raw_file_position();
        let data = tar.slice(data_start, entry.size()).context(BROKEN)?;
        let pax_header = find_pax_header(tar, last_end, entry.raw_header_position())?;
        last_end = (data_start + data.size).next_multiple_of(BLOCK);
        if kind.is_pax_global_extensions() {
            continue;
        }

        let pax = PaxRecords::parse(&pax_header)
            .with_context(|| format!("the attributes of `{}` are damaged", shown(&header_path)))?;
        let path = pax.get("path").unwrap_or(&header_path);
        let content = read_content(&entry, path, &pax, data)
            .with_context(|| format!("cannot take `{}`", shown(path)))?;

        metadata_bytes += path.len() + content.metadata_bytes();
        ensure!(
            entries.len() < MAX_ENTRIES && metadata_bytes <= MAX_METADATA_BYTES,
            "it has over {MAX_ENTRIES} files, or {} MiB of names",
            MAX_METADATA_BYTES >> 20
        );
        let path = normalise(path)?;
        entries.push(Entry { path, content });
    }

    let has_end_marker = last_end + BLOCK <= tar.size;
    ensure!(has_end_marker || end_marker == EndMarker::Optional, BROKEN);
    Ok(entries)
}

fn read_content(
    entry: &tar::Entry<'_, impl Read>,
    path: &[u8],
    pax: &PaxRecords<'_>,
    data: Data,
) -> anyhow::Result<Content> {
    let header = entry.header();
    let target = match pax.get("linkpath") {
        Some(target) => target.to_vec(),
        None => entry.link_name_bytes().unwrap_or_default().into_owned(),
    };
    let is_valid_target = (1..=MAX_PATH).contains(&target.len()) && !target.contains(&0);

    let kind = match header.entry_type() {
        EntryType::Link => return Ok(Content::HardLink(normalise(&target)?)),
        EntryType::Directory => Kind::Folder,
        EntryType::Regular if path.ends_with(b"/") => Kind::Folder,
        EntryType::Regular | EntryType::Continuous => Kind::File(data),
        EntryType::Symlink if is_valid_target => Kind::Symlink(target),
        EntryType::Fifo => Kind::Special(EntryType::Fifo, 0, 0),
        device @ (EntryType::Char | EntryType::Block) => {
            let major = header.device_major()?.unwrap_or_default();
            let minor = header.device_minor()?.unwrap_or_default();
            Kind::Special(device, major, minor)
        }
        _ => bail!("it is no file, folder, link or device that Linux can have"),
    };

    let attributes = pax.attributes()?;
    let user = owner_id(pax.number("uid"), header.uid())?;
    let group = owner_id(pax.number("gid"), header.gid())?;
    Ok(Content::Inode(Arc::new(Inode {
        kind,
        mode: header.mode().unwrap_or_default() & 0o7777,
        owner: (user, group),
        modified: header.mtime().unwrap_or_default().min(u32::MAX.into()),
        attributes,
    })))
}

/// A PAX record overrides the header's field, and a field that was left blank is zero.
fn owner_id(in_pax: Option<u64>, in_header: io::Result<u64>) -> anyhow::Result<u32> {
    let id = in_pax.or(in_header.ok()).unwrap_or_default();
    u32::try_from(id).context("its owner's id is too large")
}

/// The PAX header that lies between the offsets `from` and `to`. It is empty if there is none.
fn find_pax_header(tar: &Data, mut from: u64, to: u64) -> io::Result<Vec<u8>> {
    while from < to {
        let block = read_range(tar, from, BLOCK)?;
        let header = Header::from_byte_slice(&block);
        let size = header.entry_size()?;
        if header.entry_type().is_pax_local_extensions() {
            return read_range(tar, from + BLOCK, size);
        }
        from += BLOCK + size.next_multiple_of(BLOCK);
    }
    Ok(Vec::new())
}

fn read_range(tar: &Data, offset: u64, size: u64) -> io::Result<Vec<u8>> {
    let range = tar.slice(offset, size);
    range.ok_or(io::ErrorKind::UnexpectedEof)?.to_vec()
}

/// The keys and values of a PAX header.
struct PaxRecords<'a>(BTreeMap<&'a [u8], &'a [u8]>);

impl<'a> PaxRecords<'a> {
    /// Each record is `LENGTH KEY=VALUE\n`. The `tar` crate splits them at line breaks instead of
    /// by their lengths, and a capability may hold a line break.
    fn parse(mut rest: &'a [u8]) -> Option<Self> {
        let mut records = BTreeMap::new();
        while rest.first().is_some_and(|&byte| byte != 0) {
            let space = rest.iter().position(|&byte| byte == b' ')?;
            let length: usize = str::from_utf8(&rest[..space]).ok()?.parse().ok()?;
            let (record, after) = rest.split_at_checked(length)?;

            let pair = record.get(space + 1..)?.strip_suffix(b"\n")?;
            let equals = pair.iter().position(|&byte| byte == b'=')?;
            records.insert(&pair[..equals], &pair[equals + 1..]);
            rest = after;
        }
        Some(Self(records))
    }

    fn get(&self, key: &str) -> Option<&'a [u8]> {
        self.0.get(key.as_bytes()).copied()
    }

    fn number(&self, key: &str) -> Option<u64> {
        str::from_utf8(self.get(key)?).ok()?.parse().ok()
    }

    /// The extended attributes that an image may set. It fails for the records of a sparse file.
    fn attributes(&self) -> anyhow::Result<Vec<(String, Vec<u8>)>> {
        let mut attributes = Vec::new();
        for (key, value) in &self.0 {
            let key = str::from_utf8(key).unwrap_or_default();
            ensure!(
                !key.starts_with("GNU.sparse"),
                "it is stored as a sparse file; make the tar without `--sparse`"
            );
            if let Some(name) = key.strip_prefix("SCHILY.xattr.")
                && is_allowed_attribute(name)
            {
                attributes.push((name.to_owned(), value.to_vec()));
            }
        }
        Ok(attributes)
    }
}

/// The overlay's own attributes would let a layer steer the guest's root.
fn is_allowed_attribute(name: &str) -> bool {
    let is_users = name.starts_with("user.") && !name.starts_with("user.overlay.");
    is_users || name == "security.capability"
}

/// Gives the `tar` crate the headers to read, within a limit, and lets it seek over the rest.
struct HeaderReader<'a> {
    tar: &'a Data,
    position: u64,
    bytes_left: &'a Cell<usize>,
}

impl Read for HeaderReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let size = self.tar.size.saturating_sub(self.position);
        let Some(mut rest) = self.tar.slice(self.position, size) else {
            return Ok(0);
        };
        let count = rest.read(buffer)?;
        self.position += count as u64;

        let Some(left) = self.bytes_left.get().checked_sub(count) else {
            return Err(io::Error::other("a header is over 1 MiB"));
        };
        self.bytes_left.set(left);
        Ok(count)
    }
}

impl Seek for HeaderReader<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let SeekFrom::Current(step) = to else {
            return Err(io::ErrorKind::Unsupported.into());
        };
        self.position = self.position.saturating_add_signed(step);
        Ok(self.position)
    }
}
