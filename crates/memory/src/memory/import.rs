//! Takes a folder in, byte for byte, as one commit.

use std::cell::Cell;
use std::io::Read;

use crate::repository::MAX_FILES;
use crate::{Author, Error, Memory, Result, blocking, text};

#[derive(Debug, Default)]
pub struct Imported {
    pub files: usize,
    /// Those that were there with other content, which stays in history.
    pub replaced: Vec<String>,
}

impl Memory {
    /// `tar` is read on a thread that may block. Nothing is imported unless all of it is.
    pub async fn import(&self, by: &str, tar: impl Read + Send + 'static) -> Result<Imported> {
        let (mut changes, limit) = (self.repository.changes()?, self.repository.max_size);
        let (changes, files, bytes) = blocking(move || {
            let unreadable =
                |error| Error::Invalid(format!("it is not a whole tar archive: {error}"));
            // The `tar` crate reads a name whole, whatever size it claims.
            let left = Cell::new(1 << 20);
            let (mut archive, mut files, mut bytes) =
                (tar::Archive::new(Limited(tar, &left)), 0, 0);
            for entry in archive.entries().map_err(unreadable)? {
                let mut entry = entry.map_err(unreadable)?;
                let (name, kind, size) = (
                    entry.path_bytes().into_owned(),
                    entry.header().entry_type(),
                    entry.size(),
                );
                let path = name.strip_prefix(b"./").unwrap_or(&name);
                (files, bytes) = (
                    files + usize::from(!kind.is_dir()),
                    size.saturating_add(bytes),
                );
                if files > MAX_FILES || bytes > limit {
                    return Err(Error::TooLarge(format!(
                        "it is over the limit of {MAX_FILES} files or {} MiB",
                        limit >> 20
                    )));
                }
                left.set(size + (1 << 20));
                match entry.link_name_bytes().map(|target| target.into_owned()) {
                    _ if kind.is_dir() || kind.is_pax_global_extensions() => {}
                    Some(target) if kind.is_symlink() => {
                        changes.copy(path, "120000", target.len() as u64, &target[..])?
                    }
                    _ if kind.is_file() => {
                        let mode = if entry.header().mode().unwrap_or_default() & 0o100 == 0 {
                            "100644"
                        } else {
                            "100755"
                        };
                        changes.copy(path, mode, size, &mut entry)?;
                    }
                    _ => {
                        return Err(Error::Invalid(format!(
                            "`{}` is no file, folder or symbolic link",
                            text::shown(path)
                        )));
                    }
                }
            }
            // A stream that was cut between two files fails here.
            archive
                .into_inner()
                .read_exact(&mut [0; 512])
                .map_err(unreadable)?;
            Ok((changes, files, bytes))
        })
        .await?;
        let _room = self.take_room(bytes).await?;
        let before = self.head();
        self.repository
            .change(
                &before,
                Author::Person(by),
                &format!("Import {files} files"),
                changes,
            )
            .await?;
        let replaced = self.repository.git(&[
            "diff-tree",
            "-r",
            "-z",
            "--name-only",
            "--no-renames",
            "--diff-filter=MTD",
            &before,
            &self.head(),
        ]);
        Ok(Imported {
            files,
            replaced: replaced
                .text()
                .await?
                .split_terminator('\0')
                .map(Into::into)
                .collect(),
        })
    }
}

/// Gives only so many bytes more.
pub struct Limited<'a, R>(pub R, pub &'a Cell<u64>);

impl<R: Read> Read for Limited<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let count = self.0.read(buffer)?;
        self.1.set(
            self.1
                .get()
                .checked_sub(count as u64)
                .ok_or_else(|| std::io::Error::other("a header is over 1 MiB"))?,
        );
        Ok(count)
    }
}
