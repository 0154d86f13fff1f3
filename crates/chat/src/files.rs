//! Files that are sent in a chat, in either direction. They are kept on the host, so showing one wakes nothing.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use dormouse_link::message::Transfer;
use dormouse_sandbox::Lease;
use serde::{Deserialize, Serialize};

use crate::{Chats, Error, clip};

pub const MAX_FILE: usize = 25 << 20;
pub const MAX_FILES_IN_MESSAGE: usize = 10;
const MAX_IN_CHAT: u64 = 1 << 30;
/// Each file takes a whole number of these on the host's disk.
const BLOCK: u64 = 4096;
const UPLOADS: &str = "/home/user/uploads";

/// A stored format, and part of the API.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct File {
    /// Made from its content, so storing it again changes nothing.
    pub id: String,
    pub name: String,
    pub size: u64,
    /// Whether it is a picture that is safe to show.
    pub image: bool,
}

/// By content, never by name. SVG is left out, since it can hold a script.
pub fn image_type(start: &[u8]) -> Option<&'static str> {
    match start {
        [0x89, b'P', b'N', b'G', ..] => Some("image/png"),
        [0xff, 0xd8, 0xff, ..] => Some("image/jpeg"),
        [b'G', b'I', b'F', b'8', ..] => Some("image/gif"),
        [
            b'R',
            b'I',
            b'F',
            b'F',
            _,
            _,
            _,
            _,
            b'W',
            b'E',
            b'B',
            b'P',
            ..,
        ] => Some("image/webp"),
        _ => None,
    }
}

impl File {
    /// Where the agent finds it.
    pub fn path(&self) -> String {
        format!("{UPLOADS}/{}/{}", &self.id[..8], self.name)
    }
}

/// One part of a path, whatever it was called where it came from.
fn safe_name(name: &str) -> String {
    let name = name
        .rsplit(['/', '\\'])
        .next()
        .unwrap_or_default()
        .replace(char::is_control, "");
    if name.trim_matches(['.', ' ']).is_empty() {
        "file".into()
    } else {
        clip(name.trim(), 200)
    }
}

fn write(folder: &Path, id: &str, content: &[u8]) -> Result<(), Error> {
    std::fs::create_dir_all(folder)?;
    if folder.join(id).exists() {
        return Ok(());
    }
    let used: u64 = std::fs::read_dir(folder)?
        .flatten()
        .filter_map(|file| Some(file.metadata().ok()?.len()))
        .sum();
    if used + content.len() as u64 > MAX_IN_CHAT {
        return Err(Error::TooLarge(format!(
            "a chat may have {} GiB of files",
            MAX_IN_CHAT >> 30
        )));
    }
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(content)
        .and_then(|()| file.as_file().sync_all())?;
    file.persist(folder.join(id)).map_err(io::Error::from)?;
    Ok(folder
        .ancestors()
        .take(3)
        .try_for_each(|folder| std::fs::File::open(folder)?.sync_all())?)
}

impl Chats {
    /// It is durable when this returns.
    pub async fn add_file(&self, chat: &str, name: &str, content: Vec<u8>) -> Result<File, Error> {
        if content.len() > MAX_FILE {
            return Err(Error::TooLarge(format!(
                "a file in a chat may be {} MiB at most",
                MAX_FILE >> 20
            )));
        }
        let owner = self
            .store
            .chat::<serde::de::IgnoredAny>(chat)
            .await?
            .ok_or_else(|| Error::NoChat(chat.into()))?
            .owner;
        let _room = self
            .sandboxes
            .take_room(&owner, (content.len() as u64).next_multiple_of(BLOCK))
            .await?;
        let (folder, name) = (self.files.join(chat), safe_name(name));
        let store = move || {
            let id = blake3::hash(&content).to_hex()[..32].to_owned();
            write(&folder, &id, &content)?;
            Ok(File {
                id,
                name,
                size: content.len() as u64,
                image: image_type(&content).is_some(),
            })
        };
        tokio::task::spawn_blocking(store)
            .await
            .map_err(io::Error::from)?
    }

    /// What the files of the owner's chats take of the host's disk.
    pub async fn bytes_of_files(&self, owner: &str) -> Result<u64, Error> {
        let folders: Vec<_> = self
            .store
            .chat_ids(owner)
            .await?
            .iter()
            .map(|chat| self.files.join(chat))
            .collect();
        let measure = move || {
            let files = folders
                .iter()
                .flat_map(std::fs::read_dir)
                .flatten()
                .flatten();
            files
                .flat_map(|file| file.metadata())
                .map(|about| about.len().next_multiple_of(BLOCK))
                .sum()
        };
        Ok(tokio::task::spawn_blocking(measure)
            .await
            .map_err(io::Error::from)?)
    }

    pub async fn open_file(&self, chat: &str, id: &str) -> Result<tokio::fs::File, Error> {
        let missing = || Error::NoFile(clip(id, 40));
        let path = self.file_path(chat, id).ok_or_else(missing)?;
        tokio::fs::File::open(path).await.map_err(|error| {
            if error.kind() == io::ErrorKind::NotFound {
                missing()
            } else {
                error.into()
            }
        })
    }

    fn file_path(&self, chat: &str, id: &str) -> Option<PathBuf> {
        (id.len() == 32 && id.bytes().all(|byte| byte.is_ascii_hexdigit()))
            .then(|| self.files.join(chat).join(id))
    }

    /// One that has been added, under the name that a message gives it.
    pub async fn file(&self, chat: &str, id: &str, name: &str) -> Result<File, Error> {
        let (mut file, mut start) = (self.open_file(chat, id).await?, [0; 12]);
        let read = tokio::io::AsyncReadExt::read(&mut file, &mut start).await?;
        let (size, image) = (
            file.metadata().await?.len(),
            image_type(&start[..read]).is_some(),
        );
        Ok(File {
            id: id.to_owned(),
            name: safe_name(name),
            size,
            image,
        })
    }

    pub(crate) async fn deliver_files(
        &self,
        chat: &str,
        files: &[File],
        lease: &Lease,
    ) -> Result<(), Error> {
        for file in files {
            let transfer = Transfer {
                path: file.path().into_bytes().into(),
                user: lease.sandbox.spec.user.clone(),
                ..Transfer::default()
            };
            lease
                .guest
                .upload(transfer, self.open_file(chat, &file.id).await?)
                .await?;
        }
        Ok(())
    }

    pub(crate) async fn remove_files(&self, chat: &str) -> io::Result<()> {
        let removed = tokio::fs::remove_dir_all(self.files.join(chat)).await;
        removed.or_else(|error| {
            if error.kind() == io::ErrorKind::NotFound {
                Ok(())
            } else {
                Err(error)
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_one_part_of_a_path() {
        let names = [
            "../../.ssh/id",
            "C:\\Photos\\été 1.jpg",
            "..",
            "a\nb\u{1b}",
            "",
        ]
        .map(safe_name);
        assert_eq!(names, ["id", "été 1.jpg", "file", "ab", "file"]);
    }
}
