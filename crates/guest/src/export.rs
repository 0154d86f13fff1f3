//! Writes what the workload has changed as an OCI layer, from the overlay's upper folder. It
//! blocks.
//!
//! It reads none of the overlay's own attributes, which a container cannot see. So the overlay must
//! have been mounted without redirects.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::{self, File, Metadata};
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use dormouse_link::container::{DISK, ROOT};
use dormouse_link::message::{CA_BUNDLE, CA_FILE, JAVA_TRUST};
use tar::{Builder, EntryType, Header};

/// Init makes these at every boot, so no layer has them.
const INITS_FILES: [&str; 7] = [
    "/run/dormouse",
    "/etc/hostname",
    "/etc/hosts",
    "/etc/resolv.conf",
    "/etc/machine-id",
    CA_FILE,
    JAVA_TRUST,
];
/// Folders that are bound from the writable disk, and are no part of the overlay.
const MOUNT_POINTS: [&str; 2] = ["/var/lib/docker", "/var/lib/containerd"];
const MAX_DEPTH: usize = 256;
/// A CA bundle of this size or more is exported as it is.
const MAX_CA_BUNDLE: u64 = 4 << 20;

/// In a layer, a file named with this prefix deletes the file that has the rest of its name.
const WHITEOUT_PREFIX: &str = ".wh.";
/// In a layer, a file with this name hides all that lower layers have in its folder.
const OPAQUE_MARKER: &str = ".wh..wh..opq";

struct Export<'a, W: Write> {
    tar: Builder<W>,
    /// The folder that is exported. Every `name` below is relative to it.
    top: PathBuf,
    ca_pem: &'a str,
    /// The first name of each file that has several, by its device and inode.
    hard_links: HashMap<(u64, u64), PathBuf>,
}

/// Writes the layer, with `ca_pem` left out of the CA bundle. With `whole`, the layer has the
/// template's files too.
pub fn write(out: impl Write, whole: bool, ca_pem: &str) -> io::Result<()> {
    let top = if whole {
        ROOT.into()
    } else {
        Path::new(DISK).join("upper")
    };
    let mut export = Export {
        tar: Builder::new(out),
        top,
        ca_pem,
        hard_links: HashMap::new(),
    };
    export.add_children(Path::new(""), 0)?;
    export.tar.into_inner()?.flush()
}

impl<W: Write> Export<'_, W> {
    /// Adds all that a folder holds. Returns whether the folder is opaque, which means that nothing
    /// in it comes from the template. That is so of one which was removed and made again.
    fn add_children(&mut self, folder: &Path, depth: usize) -> io::Result<bool> {
        if depth > MAX_DEPTH {
            return Err(io::Error::other(format!(
                "folders are nested over {MAX_DEPTH} deep"
            )));
        }

        let mut may_be_opaque = depth > 0;
        let mut own_entries = 0;
        for entry in fs::read_dir(self.top.join(folder))? {
            let entry = entry?;
            let name = folder.join(entry.file_name());
            let metadata = entry.metadata()?;
            if is_overlay_whiteout(&metadata) {
                let mut whiteout = OsString::from(WHITEOUT_PREFIX);
                whiteout.push(entry.file_name());
                self.add_marker(&folder.join(whiteout))?;
                continue;
            }

            own_entries += 1;
            if is_left_out(&name) {
                may_be_opaque = false;
                continue;
            }
            self.add(&name, &metadata)?;
            if metadata.is_dir() {
                may_be_opaque &= self.add_children(&name, depth + 1)?;
            }
        }

        if !may_be_opaque {
            return Ok(false);
        }
        let visible_entries = fs::read_dir(Path::new(ROOT).join(folder))?.count();
        if visible_entries != own_entries {
            return Ok(false);
        }
        self.add_marker(&folder.join(OPAQUE_MARKER))?;
        Ok(true)
    }

    fn add_marker(&mut self, name: &Path) -> io::Result<()> {
        let mut header = empty_header(EntryType::Regular);
        self.tar.append_data(&mut header, name, io::empty())
    }

    /// Adds one entry. For a folder, that is without what it holds.
    fn add(&mut self, name: &Path, metadata: &Metadata) -> io::Result<()> {
        if metadata.file_type().is_socket() {
            return Ok(());
        }
        if metadata.is_file() && metadata.nlink() > 1 {
            let inode = (metadata.dev(), metadata.ino());
            if let Some(first_name) = self.hard_links.get(&inode) {
                let mut header = empty_header(EntryType::Link);
                return self.tar.append_link(&mut header, name, first_name);
            }
            self.hard_links.insert(inode, name.to_owned());
        }

        let mut header = Header::new_gnu();
        header.set_metadata(metadata);
        header.set_mode(metadata.mode() & 0o7777);
        header.set_mtime(metadata.mtime().try_into().unwrap_or_default());
        if metadata.is_file() && name == from_root(CA_BUNDLE) && metadata.len() < MAX_CA_BUNDLE {
            return self.add_ca_bundle(name, header);
        }

        let path = self.top.join(name);
        let mut extensions = extended_attributes(&path);
        if metadata.is_symlink() {
            // `append_link` would tidy the target.
            let target = fs::read_link(&path)?.into_os_string();
            extensions.push(("linkpath".into(), target.into_encoded_bytes()));
        }
        let extensions = extensions
            .iter()
            .map(|(key, value)| (key.as_str(), value.as_slice()));
        self.tar.append_pax_extensions(extensions)?;

        header.set_device_major(rustix::fs::major(metadata.rdev()))?;
        header.set_device_minor(rustix::fs::minor(metadata.rdev()))?;
        if !metadata.is_file() {
            return self.tar.append_data(&mut header, name, io::empty());
        }
        let content = File::open(path)?.take(metadata.len());
        self.tar.append_data(&mut header, name, content)
    }

    /// Adds the CA bundle without our own CA, unless nothing is then left of it.
    fn add_ca_bundle(&mut self, name: &Path, mut header: Header) -> io::Result<()> {
        let bundle = fs::read(self.top.join(name))?;
        let others = String::from_utf8_lossy(&bundle).replace(self.ca_pem, "");
        if others.is_empty() {
            return Ok(());
        }
        header.set_size(others.len() as u64);
        self.tar.append_data(&mut header, name, others.as_bytes())
    }
}

/// An overlay marks a deleted file with the character device 0:0.
fn is_overlay_whiteout(metadata: &Metadata) -> bool {
    metadata.file_type().is_char_device() && metadata.rdev() == 0
}

fn is_left_out(name: &Path) -> bool {
    INITS_FILES
        .into_iter()
        .chain(MOUNT_POINTS)
        .any(|path| name == from_root(path))
}

/// An absolute path as a layer names it.
fn from_root(path: &str) -> &Path {
    Path::new(path.trim_start_matches('/'))
}

fn empty_header(kind: EntryType) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_size(0);
    header.set_mode(0);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(0);
    header
}

/// The file's capabilities and its users' attributes, as PAX extensions.
fn extended_attributes(path: &Path) -> Vec<(String, Vec<u8>)> {
    let mut names = [0u8; 4096];
    let mut value = [0u8; 4096];
    let names_length = rustix::fs::llistxattr(path, &mut names[..]).unwrap_or_default();

    let mut extensions = Vec::new();
    for name in names[..names_length].split(|&byte| byte == 0) {
        let Ok(name) = str::from_utf8(name) else {
            continue;
        };
        let is_kept = name.starts_with("user.") || name == "security.capability";
        if is_kept && let Ok(length) = rustix::fs::lgetxattr(path, name, &mut value[..]) {
            extensions.push((format!("SCHILY.xattr.{name}"), value[..length].to_vec()));
        }
    }
    extensions
}
