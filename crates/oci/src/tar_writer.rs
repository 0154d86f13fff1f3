//! Writes the files of an image as one tar, into a pipe.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io::{self, BufWriter, PipeWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use tar::{EntryType, Header};

use crate::inode::{Inode, Kind};

const PIPE_BYTES: usize = 1 << 20;
const BLOCK: u64 = 512;
const ZEROS: [u8; 512] = [0; 512];

pub struct TarWriter<'a> {
    tar: tar::Builder<BufWriter<PipeWriter>>,
    /// The first name of each file that may have several.
    first_names: HashMap<*const Inode, &'a OsStr>,
}

impl<'a> TarWriter<'a> {
    pub fn new(pipe: PipeWriter) -> Self {
        // A pipe of the usual size is only slower.
        let _ = rustix::pipe::fcntl_setpipe_size(&pipe, PIPE_BYTES);
        Self {
            tar: tar::Builder::new(BufWriter::with_capacity(PIPE_BYTES / 4, pipe)),
            first_names: HashMap::new(),
        }
    }

    /// Appends a file, or a hard link to it if it has been appended under another name.
    pub fn append(&mut self, path: &'a [u8], inode: &Arc<Inode>) -> io::Result<()> {
        let name = OsStr::from_bytes(path);
        let mut header = Header::new_gnu();
        header.set_mode(inode.mode);
        header.set_uid(inode.owner.0.into());
        header.set_gid(inode.owner.1.into());
        header.set_mtime(inode.modified);
        header.set_size(0);

        if let Some(first_name) = self.earlier_name(name, inode) {
            header.set_entry_type(EntryType::Link);
            return self.tar.append_link(&mut header, name, first_name);
        }
        self.append_inode(header, name, inode)
    }

    fn earlier_name(&mut self, name: &'a OsStr, inode: &Arc<Inode>) -> Option<&'a OsStr> {
        let may_be_linked = Arc::strong_count(inode) > 1 && inode.data().is_some();
        if !may_be_linked {
            return None;
        }
        let first_name = *self.first_names.entry(Arc::as_ptr(inode)).or_insert(name);
        if first_name == name {
            return None;
        }
        Some(first_name)
    }

    fn append_inode(&mut self, mut header: Header, name: &OsStr, inode: &Inode) -> io::Result<()> {
        let mut pax: Vec<(String, &[u8])> = Vec::new();
        for (attribute, value) in &inode.attributes {
            pax.push((format!("SCHILY.xattr.{attribute}"), value.as_slice()));
        }
        match &inode.kind {
            Kind::File(data) => header.set_size(data.size),
            Kind::Folder => header.set_entry_type(EntryType::Directory),
            Kind::Symlink(target) => {
                header.set_entry_type(EntryType::Symlink);
                // The crate's own way of writing a long target would tidy it.
                let fits_in_header = header.set_link_name_literal(target).is_ok();
                if !fits_in_header {
                    pax.push(("linkpath".to_owned(), target.as_slice()));
                }
            }
            &Kind::Special(kind, major, minor) => {
                header.set_entry_type(kind);
                header.set_device_major(major)?;
                header.set_device_minor(minor)?;
            }
        }

        let records = pax.iter().map(|(key, value)| (key.as_str(), *value));
        self.tar.append_pax_extensions(records)?;
        // The content goes past the `tar` crate, so that it can be spliced.
        self.tar.append_data(&mut header, name, io::empty())?;
        if let Some(data) = inode.data() {
            let pipe = self.tar.get_mut();
            data.write_to(pipe)?;
            let padding = data.size.next_multiple_of(BLOCK) - data.size;
            let padding = usize::try_from(padding).map_err(io::Error::other)?;
            pipe.write_all(&ZEROS[..padding])?;
        }
        Ok(())
    }

    pub fn finish(self) -> io::Result<()> {
        self.tar.into_inner()?.flush()
    }
}
