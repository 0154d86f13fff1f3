//! Writes what the workload has changed as an OCI layer, from the overlay's upper folder. It blocks.
//!
//! It reads none of the overlay's own attributes, which a container cannot see. So the overlay must have been mounted
//! without redirects.

use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use dormouse_link::container::{DISK, ROOT};
use dormouse_link::message::{CA_BUNDLE, CA_FILE, JAVA_TRUST};
use tar::{Builder, EntryType, Header};

/// Init makes these at every boot.
const OURS: [&str; 7] = [
    "/run/dormouse",
    "/etc/hostname",
    "/etc/hosts",
    "/etc/resolv.conf",
    "/etc/machine-id",
    CA_FILE,
    JAVA_TRUST,
];
const MOUNTED: [&str; 2] = ["var/lib/docker", "var/lib/containerd"];
const MAX_DEPTH: usize = 256;

struct Export<'a, W: Write> {
    tar: Builder<W>,
    top: PathBuf,
    ca_pem: &'a str,
    /// The first name of each file that has several.
    linked: HashMap<(u64, u64), PathBuf>,
}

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
        linked: HashMap::new(),
    };
    export.folder(Path::new(""), 0)?;
    export.tar.into_inner()?.flush()
}

fn empty(kind: EntryType) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_size(0);
    header.set_mode(0);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(0);
    header
}

impl<W: Write> Export<'_, W> {
    /// Returns whether nothing in it comes from the template. That is so of one which was removed and made again.
    fn folder(&mut self, name: &Path, depth: usize) -> io::Result<bool> {
        if depth > MAX_DEPTH {
            return Err(io::Error::other(format!(
                "folders are nested over {MAX_DEPTH} deep"
            )));
        }
        let (mut is_complete, mut own) = (true, 0);
        for entry in fs::read_dir(self.top.join(name))? {
            let entry = entry?;
            let (inner, about) = (name.join(entry.file_name()), entry.metadata()?);
            if about.file_type().is_char_device() && about.rdev() == 0 {
                let mut whiteout = std::ffi::OsString::from(".wh.");
                whiteout.push(entry.file_name());
                self.tar.append_data(
                    &mut empty(EntryType::Regular),
                    name.join(whiteout),
                    io::empty(),
                )?;
                continue;
            }
            own += 1;
            if OURS.iter().any(|ours| inner == ours[1..])
                || MOUNTED.iter().any(|place| inner == **place)
            {
                is_complete = false;
                continue;
            }
            self.add(&inner, &about)?;
            if about.is_dir() {
                is_complete &= self.folder(&inner, depth + 1)?;
            }
        }
        is_complete =
            is_complete && depth > 0 && fs::read_dir(Path::new(ROOT).join(name))?.count() == own;
        if is_complete {
            self.tar.append_data(
                &mut empty(EntryType::Regular),
                name.join(".wh..wh..opq"),
                io::empty(),
            )?;
        }
        Ok(is_complete)
    }

    fn add(&mut self, name: &Path, about: &Metadata) -> io::Result<()> {
        let (path, mut header) = (self.top.join(name), Header::new_gnu());
        header.set_metadata(about);
        header.set_mode(about.mode() & 0o7777);
        header.set_mtime(about.mtime().try_into().unwrap_or_default());
        if about.file_type().is_socket() {
            return Ok(());
        }
        if about.is_file() && about.nlink() > 1 {
            let first = self
                .linked
                .entry((about.dev(), about.ino()))
                .or_insert_with(|| name.to_owned());
            if first != name {
                return self
                    .tar
                    .append_link(&mut empty(EntryType::Link), name, first);
            }
        }
        if about.is_file() && name == &CA_BUNDLE[1..] && about.len() < 4 << 20 {
            let others = String::from_utf8_lossy(&fs::read(path)?).replace(self.ca_pem, "");
            header.set_size(others.len() as u64);
            return if others.is_empty() {
                Ok(())
            } else {
                self.tar.append_data(&mut header, name, others.as_bytes())
            };
        }
        let mut extensions = attributes(&path);
        if about.is_symlink() {
            // `append_link` would tidy the target.
            extensions.push((
                "linkpath".into(),
                fs::read_link(&path)?.into_os_string().into_encoded_bytes(),
            ));
        }
        self.tar
            .append_pax_extensions(extensions.iter().map(|(name, value)| (&**name, &**value)))?;
        header.set_device_major(rustix::fs::major(about.rdev()))?;
        header.set_device_minor(rustix::fs::minor(about.rdev()))?;
        match about.is_file() {
            true => self
                .tar
                .append_data(&mut header, name, File::open(path)?.take(about.len())),
            false => self.tar.append_data(&mut header, name, io::empty()),
        }
    }
}

fn attributes(path: &Path) -> Vec<(String, Vec<u8>)> {
    let (mut names, mut value) = ([0; 4096], [0; 4096]);
    let length = rustix::fs::llistxattr(path, &mut names[..]).unwrap_or_default();
    let read = |name: &[u8]| {
        let name = str::from_utf8(name)
            .ok()
            .filter(|name| name.starts_with("user.") || *name == "security.capability")?;
        let length = rustix::fs::lgetxattr(path, name, &mut value[..]).ok()?;
        Some((format!("SCHILY.xattr.{name}"), value[..length].to_vec()))
    };
    names[..length]
        .split(|&byte| byte == 0)
        .filter_map(read)
        .collect()
}
