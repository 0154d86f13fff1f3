//! Container images as trees of files.
//!
//! A tree says where in which tar each file's bytes are, so nothing is unpacked, and owners, modes
//! and attributes need no privilege. Its memory grows with the number of files, not with their
//! size.
//!
//! Everything here blocks. This crate knows nothing of sandboxes, nor of how a connection is made.

mod archive;
mod blobs;
mod copy;
mod digest;
mod download;
mod inode;
mod layer;
mod local_file;
mod manifest;
mod network;
mod path;
mod reference;
mod registry;
mod tar_reader;
mod tar_writer;
mod tree;

pub use archive::import;
pub use blobs::{Blobs, Limits};
pub use copy::{Ownership, Source};
pub use digest::Checked;
pub use download::Download;
pub use inode::{Inode, Kind};
pub use layer::Data;
pub use local_file::LocalFile;
pub use manifest::{Config, Health, check_variables};
pub use network::Reply;
pub use path::join;
pub use reference::Reference;
pub use registry::{Login, Transport, Unreachable, fetch, pull, request};
pub use tree::Tree;

#[derive(Clone, Default)]
pub struct Image {
    pub tree: Tree,
    pub config: Config,
    /// A cache key. Two images have the same key only if they have the same files.
    pub key: String,
}

impl Image {
    /// Moves the key on, after a change to the files that `change` describes completely.
    pub fn record_change(&mut self, change: &str) {
        self.key = self.key_after(change);
    }

    /// The key that the image would have after this change.
    pub fn key_after(&self, change: &str) -> String {
        let history = format!("{} {change}", self.key);
        blake3::hash(history.as_bytes()).to_string()
    }
}

/// A name from an image, made short and safe for a terminal.
fn shown(name: impl AsRef<[u8]>) -> String {
    String::from_utf8_lossy(name.as_ref())
        .chars()
        .take(200)
        .map(|letter| if letter.is_control() { '?' } else { letter })
        .collect()
}
