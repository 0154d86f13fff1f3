//! One file of an image, without its name.

use std::time::UNIX_EPOCH;

use tar::EntryType;

use crate::layer::Data;

/// About what an attribute takes in memory, besides its name and its value.
const ATTRIBUTE_OVERHEAD: usize = 48;

/// What a file is. The `Debug` form of each kind but `File` is hashed into the cache keys of
/// builds, so the variants keep their names and shapes.
#[derive(Clone, Debug)]
pub enum Kind {
    File(Data),
    Folder,
    /// A symbolic link, with its target.
    Symlink(Vec<u8>),
    /// A device or a pipe, with its major and minor numbers.
    Special(EntryType, u32, u32),
}

/// A file. Names that share one `Arc` of it are hard links.
#[derive(Clone, Debug)]
pub struct Inode {
    pub kind: Kind,
    pub mode: u32,
    /// The ids of the user and the group.
    pub owner: (u32, u32),
    /// When the file was last modified, in Unix seconds.
    pub modified: u64,
    /// The extended attributes, each a name and a value.
    pub attributes: Vec<(String, Vec<u8>)>,
}

impl Inode {
    /// A file that belongs to root and was modified just now.
    pub fn new(kind: Kind, mode: u32) -> Self {
        Self {
            kind,
            mode,
            owner: (0, 0),
            modified: UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
            attributes: Vec::new(),
        }
    }

    pub fn is_folder(&self) -> bool {
        matches!(self.kind, Kind::Folder)
    }

    /// The content, if this is a plain file.
    pub(crate) fn data(&self) -> Option<&Data> {
        match &self.kind {
            Kind::File(data) => Some(data),
            _ => None,
        }
    }

    pub(crate) fn link_target(&self) -> Option<&[u8]> {
        match &self.kind {
            Kind::Symlink(target) => Some(target),
            _ => None,
        }
    }

    /// How much memory the link's target and the attributes take.
    pub(crate) fn metadata_bytes(&self) -> usize {
        let mut bytes = self.link_target().map_or(0, <[u8]>::len);
        for (name, value) in &self.attributes {
            bytes += ATTRIBUTE_OVERHEAD + name.len() + value.len();
        }
        bytes
    }
}
