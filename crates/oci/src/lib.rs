//! Container images as trees of files. A tree says where in which tar each file's bytes are, so nothing is unpacked,
//! and owners, modes and attributes need no privilege. Its memory grows with the number of files, not with their size.
//!
//! Everything here blocks. It knows nothing of sandboxes, nor of how a connection is made.

mod archive;
mod blobs;
mod copy;
mod download;
mod layer;
mod lent;
mod manifest;
mod reference;
mod registry;
mod tree;

pub use archive::import;
pub use blobs::{Blobs, Checked, Limits};
pub use copy::{Ownership, Source};
pub use download::Download;
pub use layer::{Data, Inode, Kind};
pub use lent::Lent;
pub use manifest::{Config, Health, check_variables};
pub use reference::Reference;
pub use registry::{Login, Reply, Transport, Unreachable, fetch, pull, request};
pub use tree::{Tree, join};

#[derive(Clone, Default)]
pub struct Image {
    pub tree: Tree,
    pub config: Config,
    /// The same only for the same files, however they were come by.
    pub key: String,
}

impl Image {
    /// Says that its files have changed in a way that `how` names wholly.
    pub fn advance(&mut self, how: &str) {
        self.key = self.key_after(how);
    }

    pub fn key_after(&self, how: &str) -> String {
        blake3::hash(format!("{} {how}", self.key).as_bytes()).to_string()
    }
}

/// A name from an image, made safe to show.
fn shown(name: impl AsRef<[u8]>) -> String {
    String::from_utf8_lossy(name.as_ref())
        .chars()
        .take(200)
        .map(|letter| if letter.is_control() { '?' } else { letter })
        .collect()
}
