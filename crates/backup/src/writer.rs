//! Writes a backup as a stream.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use fs_err as fs;
use tar::{EntryType, Header};

use crate::{END_ENTRY, FORMAT_ENTRY, VERSION};

/// The fastest level, since disks are large and are read while their server works.
const COMPRESSION_LEVEL: i32 = 1;
/// How many files with several names are remembered. Each takes a descriptor.
const MAX_LINKED_FILES: usize = 10_000;
/// A file of up to this size is not worth a descriptor, and is stored again under each name.
const MAX_REPEATED_SIZE: u64 = 1 << 20;

/// A file's device and inode numbers.
type FileId = (u64, u64);

/// Writes a backup. What it has written is never taken for one without [`Writer::finish`].
pub struct Writer<W: Write> {
    tar: tar::Builder<zstd::Encoder<'static, W>>,
    linked_files: HashMap<FileId, LinkedFile>,
}

/// A file that is in the backup already, and has other names.
struct LinkedFile {
    first_name: PathBuf,
    /// The file is kept open, so that no other file gets its inode.
    _file: fs::File,
}

/// Whether files may be written to while they are read.
#[derive(Clone, Copy)]
enum Activity {
    Still,
    Changing,
}

impl<W: Write> Writer<W> {
    pub fn new(out: W) -> io::Result<Self> {
        let mut encoder = zstd::Encoder::new(out, COMPRESSION_LEVEL)?;
        encoder.include_checksum(true)?;
        let mut tar = tar::Builder::new(encoder);

        let version = format!("{VERSION}\n");
        let mut header = new_header(EntryType::Regular, version.len() as u64);
        tar.append_data(&mut header, FORMAT_ENTRY, version.as_bytes())?;
        Ok(Self {
            tar,
            linked_files: HashMap::new(),
        })
    }

    /// Adds a file or a folder that nothing writes to, under `name`.
    pub fn add_still(&mut self, name: &Path, path: &Path) -> io::Result<()> {
        self.add_if_present(name, path, Activity::Still)
    }

    /// Adds a file or a folder whose files may grow or go meanwhile, as logs do. Each file is kept
    /// at the length that it had when it was opened.
    pub fn add_changing(&mut self, name: &Path, path: &Path) -> io::Result<()> {
        self.add_if_present(name, path, Activity::Changing)
    }

    pub fn finish(mut self) -> io::Result<()> {
        let mut header = new_header(EntryType::Regular, 0);
        self.tar.append_data(&mut header, END_ENTRY, io::empty())?;
        let encoder = self.tar.into_inner()?;
        encoder.finish()?.flush()
    }

    fn add_if_present(&mut self, name: &Path, path: &Path, activity: Activity) -> io::Result<()> {
        match self.add(name, path, activity) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            result => result,
        }
    }

    /// Adds a file, a link, or all that a folder holds. Sockets, pipes and devices are left out.
    fn add(&mut self, name: &Path, path: &Path, activity: Activity) -> io::Result<()> {
        let kind = fs::symlink_metadata(path)?.file_type();
        if kind.is_file() {
            let file = fs::File::open(path)?;
            match activity {
                Activity::Still => self.add_still_file(name, file)?,
                Activity::Changing => self.add_changing_file(name, file)?,
            }
        } else if kind.is_symlink() {
            let mut header = new_header(EntryType::Symlink, 0);
            let target = fs::read_link(path)?;
            self.tar.append_link(&mut header, name, target)?;
        } else if kind.is_dir() {
            for entry in fs::read_dir(path)? {
                let entry = entry?;
                self.add_if_present(&name.join(entry.file_name()), &entry.path(), activity)?;
            }
        }
        Ok(())
    }

    fn add_still_file(&mut self, name: &Path, mut file: fs::File) -> io::Result<()> {
        let metadata = file.metadata()?;
        let id = (metadata.dev(), metadata.ino());
        if let Some(linked) = self.linked_files.get(&id) {
            let mut header = new_header(EntryType::Link, 0);
            return self.tar.append_link(&mut header, name, &linked.first_name);
        }
        self.tar.append_file(name, file.file_mut())?;

        let is_worth_linking = metadata.nlink() > 1 && metadata.len() > MAX_REPEATED_SIZE;
        if is_worth_linking && self.linked_files.len() < MAX_LINKED_FILES {
            let linked = LinkedFile {
                first_name: name.to_owned(),
                _file: file,
            };
            self.linked_files.insert(id, linked);
        }
        Ok(())
    }

    fn add_changing_file(&mut self, name: &Path, file: fs::File) -> io::Result<()> {
        let metadata = file.metadata()?;
        let mut header = Header::new_gnu();
        header.set_metadata(&metadata);
        // The content must have the header's length, even if the file has shrunk since.
        let content = file.chain(io::repeat(0)).take(metadata.len());
        self.tar.append_data(&mut header, name, content)
    }
}

fn new_header(kind: EntryType, size: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_size(size);
    header.set_mode(0o600);
    header
}
