//! Files that are sent in a chat, in either direction.
//!
//! They are kept on the host, in a folder for each chat, so showing one wakes no sandbox.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use dormouse_api::event::File;
use dormouse_base::text::safe_file_name;
use dormouse_base::{ChatId, blocking, clip};
use tokio::io::AsyncReadExt;

use crate::error::Error;

/// The most bytes in one file.
pub const MAX_FILE: usize = 25 << 20;
/// The most bytes in all the files of one chat.
const MAX_IN_CHAT: u64 = 1 << 30;
/// Each file takes a whole number of these blocks on the host's disk.
const BLOCK: u64 = 4096;
/// The number of hexadecimal digits in a file's id.
const ID_LENGTH: usize = 32;

#[derive(Clone)]
pub struct Files {
    root: Arc<Path>,
}

impl Files {
    pub(crate) fn new(root: PathBuf) -> Self {
        Self { root: root.into() }
    }

    /// The folder that holds a chat's files, each under its id. It exists once the chat has one.
    pub fn folder_of(&self, chat: &ChatId) -> PathBuf {
        self.root.join(chat)
    }

    /// The disk space that `content` will take. A file that is too large is refused.
    pub fn space_needed(content: &[u8]) -> Result<u64, Error> {
        if content.len() > MAX_FILE {
            return Err(Error::TooLarge(format!(
                "a file in a chat may be {} MiB at most",
                MAX_FILE >> 20
            )));
        }
        Ok((content.len() as u64).next_multiple_of(BLOCK))
    }

    /// Stores a file durably. The caller has reserved [`Files::space_needed`] for it.
    pub async fn add(&self, chat: &ChatId, name: &str, content: Vec<u8>) -> Result<File, Error> {
        let folder = self.folder_of(chat);
        let name = safe_file_name(name);
        blocking(move || {
            let id = blake3::hash(&content).to_hex()[..ID_LENGTH].to_owned();
            write(&folder, &id, &content)?;
            Ok(File {
                id,
                name,
                size: content.len() as u64,
                image: image_type(&content).is_some(),
            })
        })
        .await
    }

    pub async fn open(&self, chat: &ChatId, id: &str) -> Result<tokio::fs::File, Error> {
        let missing = || Error::NoFile(clip(id, 40));
        // The id comes from a client, and becomes part of a path.
        if id.len() != ID_LENGTH || !id.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Err(missing());
        }
        match tokio::fs::File::open(self.folder_of(chat).join(id)).await {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Err(missing()),
            opened => Ok(opened?),
        }
    }

    /// Describes a stored file, under the name that a message gives it.
    pub async fn describe(&self, chat: &ChatId, id: &str, name: &str) -> Result<File, Error> {
        let mut file = self.open(chat, id).await?;
        let mut start = [0; 12];
        let length = file.read(&mut start).await?;
        Ok(File {
            id: id.to_owned(),
            name: safe_file_name(name),
            size: file.metadata().await?.len(),
            image: image_type(&start[..length]).is_some(),
        })
    }

    /// The disk space that the files of these chats take.
    pub async fn space_used(&self, chats: &[ChatId]) -> Result<u64, Error> {
        let folders: Vec<PathBuf> = chats.iter().map(|chat| self.folder_of(chat)).collect();
        blocking(move || {
            let sizes = folders.iter().flat_map(|folder| sizes_in(folder));
            Ok(sizes.map(|size| size.next_multiple_of(BLOCK)).sum())
        })
        .await
    }

    /// Removes one file, which may be gone already.
    pub(crate) async fn remove(&self, chat: &ChatId, id: &str) {
        let _ = tokio::fs::remove_file(self.folder_of(chat).join(id)).await;
    }

    pub async fn remove_all(&self, chat: &ChatId) -> Result<(), Error> {
        match tokio::fs::remove_dir_all(self.folder_of(chat)).await {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => Ok(removed?),
        }
    }
}

/// The media type of a picture that is safe to show, judged by its first bytes.
///
/// SVG is left out, since it can hold a script.
pub fn image_type(start: &[u8]) -> Option<&'static str> {
    if start.starts_with(b"\x89PNG") {
        Some("image/png")
    } else if start.starts_with(b"\xff\xd8\xff") {
        Some("image/jpeg")
    } else if start.starts_with(b"GIF8") {
        Some("image/gif")
    } else if start.starts_with(b"RIFF") && start.get(8..12) == Some(b"WEBP") {
        Some("image/webp")
    } else {
        None
    }
}

/// The sizes of the files in a folder. A missing folder has none.
fn sizes_in(folder: &Path) -> Vec<u64> {
    let Ok(entries) = fs::read_dir(folder) else {
        return Vec::new();
    };
    let metadata = entries.flatten().flat_map(|entry| entry.metadata());
    metadata.map(|file| file.len()).collect()
}

fn write(folder: &Path, id: &str, content: &[u8]) -> Result<(), Error> {
    fs::create_dir_all(folder)?;
    let path = folder.join(id);
    if path.exists() {
        return Ok(());
    }
    let used: u64 = sizes_in(folder).iter().sum();
    if used + content.len() as u64 > MAX_IN_CHAT {
        return Err(Error::TooLarge(format!(
            "a chat may have {} GiB of files",
            MAX_IN_CHAT >> 30
        )));
    }

    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(content)?;
    file.as_file().sync_all()?;
    file.persist(path).map_err(io::Error::from)?;
    // The chat's folder and the one above it may both be new.
    for folder in folder.ancestors().take(3) {
        fs::File::open(folder)?.sync_all()?;
    }
    Ok(())
}
