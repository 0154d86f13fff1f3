//! Writes a backup as a stream.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use fs_err as fs;
use tar::{EntryType, Header};

use crate::{END, FORMAT, VERSION};

/// Disks are large, and are read while their server works.
const LEVEL: i32 = 1;
const MAX_LINKED: usize = 10_000;

/// What is written without [`Writer::finish`] is never taken for a backup.
pub struct Writer<W: Write> {
    tar: tar::Builder<zstd::Encoder<'static, W>>,
    /// The first name of each file that has several. It is kept open, so that no other file gets its inode.
    linked: HashMap<(u64, u64), (PathBuf, fs::File)>,
}

fn header(kind: EntryType, size: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_size(size);
    header.set_mode(0o600);
    header
}

impl<W: Write> Writer<W> {
    pub fn new(out: W) -> io::Result<Self> {
        let mut packed = zstd::Encoder::new(out, LEVEL)?;
        packed.include_checksum(true)?;
        let mut tar = tar::Builder::new(packed);
        let version = format!("{VERSION}\n");
        tar.append_data(
            &mut header(EntryType::Regular, version.len() as u64),
            FORMAT,
            version.as_bytes(),
        )?;
        Ok(Self {
            tar,
            linked: HashMap::new(),
        })
    }

    /// A file or a folder that nothing writes to.
    pub fn add_still(&mut self, name: &Path, path: &Path) -> io::Result<()> {
        self.walk(name, path, &mut |writer, name, mut file| {
            let about = file.metadata()?;
            if let Some((first, _)) = writer.linked.get(&(about.dev(), about.ino())) {
                return writer
                    .tar
                    .append_link(&mut header(EntryType::Link, 0), name, first);
            }
            writer.tar.append_file(name, file.file_mut())?;
            // A small one is not worth a descriptor.
            if about.nlink() > 1 && about.len() > 1 << 20 && writer.linked.len() < MAX_LINKED {
                writer
                    .linked
                    .insert((about.dev(), about.ino()), (name.to_owned(), file));
            }
            Ok(())
        })
    }

    /// A file or a folder whose files may grow or go meanwhile, as logs do. Each is kept at the length that it had.
    pub fn add_changing(&mut self, name: &Path, path: &Path) -> io::Result<()> {
        self.walk(name, path, &mut |writer, name, file| {
            let (about, mut header) = (file.metadata()?, Header::new_gnu());
            header.set_metadata(&about);
            writer.tar.append_data(
                &mut header,
                name,
                file.chain(io::repeat(0)).take(about.len()),
            )
        })
    }

    fn walk(
        &mut self,
        name: &Path,
        path: &Path,
        add: &mut impl FnMut(&mut Self, &Path, fs::File) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut visit = || match fs::symlink_metadata(path)?.file_type() {
            kind if kind.is_file() => add(self, name, fs::File::open(path)?),
            kind if kind.is_symlink() => self.tar.append_link(
                &mut header(EntryType::Symlink, 0),
                name,
                fs::read_link(path)?,
            ),
            kind if kind.is_dir() => fs::read_dir(path)?.try_for_each(|entry| {
                entry.and_then(|entry| self.walk(&name.join(entry.file_name()), &entry.path(), add))
            }),
            _ => Ok(()),
        };
        visit().or_else(|error| {
            if error.kind() == io::ErrorKind::NotFound {
                Ok(())
            } else {
                Err(error)
            }
        })
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.tar
            .append_data(&mut header(EntryType::Regular, 0), END, io::empty())?;
        self.tar.into_inner()?.finish()?.flush()
    }
}
