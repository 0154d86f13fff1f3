//! One user's layers and uploads, expanded. Each file ends in a checksum, so one that is damaged is just made again.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, bail, ensure};
use aws_lc_rs::digest;

use crate::layer::Data;

/// Small enough to stay in the CPU's cache between reading, hashing and writing.
const CHUNK: usize = 256 << 10;
/// Well under a chunk, so that reads of plain bytes go past the buffer.
const READ_AHEAD: usize = 32 << 10;
const SUM: u64 = blake3::OUT_LEN as u64;
const LOOK_EVERY: u64 = 32 << 20;
/// Even an empty file takes this much of the disk.
const BLOCK: u64 = 4096;

/// In bytes.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    /// Of one layer or upload once it is expanded, and of an image's layers together.
    pub size: u64,
    /// What must stay free on the disk.
    pub reserve: u64,
}

impl Limits {
    pub fn check(&self, size: u64) -> anyhow::Result<()> {
        ensure!(
            size <= self.size,
            "it expands past the limit of {} MiB, which `templates.max_size` or your disk quota sets",
            self.size >> 20
        );
        Ok(())
    }
}

#[derive(Clone)]
pub struct Blobs {
    folder: PathBuf,
    pub limits: Limits,
}

impl Blobs {
    pub fn new(folder: PathBuf, limits: Limits) -> Self {
        Self { folder, limits }
    }

    fn path(&self, key: &str) -> PathBuf {
        self.folder.join(blake3::hash(key.as_bytes()).to_string())
    }

    fn open(&self, key: &str) -> Option<(Data, [u8; blake3::OUT_LEN])> {
        let (file, mut sum) = (File::open(self.path(key)).ok()?, [0; _]);
        let size = file.metadata().ok()?.len().checked_sub(SUM)?;
        file.read_exact_at(&mut sum, size)
            .and_then(|()| file.set_modified(SystemTime::now()))
            .ok()?;
        Some((Data::in_file(file, size), sum))
    }

    /// Also marks it as used.
    pub fn get(&self, key: &str) -> Option<Data> {
        let (data, sum) = self.open(key)?;
        (*data.checksum().ok()?.as_bytes() == sum).then_some(data)
    }

    /// For one that has just been put, and is wanted once. Returns its checksum too.
    pub fn take(&self, key: &str) -> Option<(Data, String)> {
        let (data, sum) = self.open(key)?;
        std::fs::remove_file(self.path(key))
            .ok()
            .map(|()| (data, hex::encode(sum)))
    }

    /// Expands gzip and zstd. It is kept under `key` only once `input` has been read to its end.
    pub fn put(&self, key: Option<&str>, input: impl Read) -> anyhow::Result<Data> {
        let mut input = BufReader::with_capacity(READ_AHEAD, input);
        let mut start = Vec::new();
        (&mut input).take(6).read_to_end(&mut start)?;
        let mut input = start.chain(input);
        let expanded: Box<dyn Read> = match &start[..] {
            [0x1F, 0x8B, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(&mut input)),
            [0x28, 0xB5, 0x2F, 0xFD, ..] => Box::new(zstd::Decoder::with_buffer(&mut input)?),
            [b'B', b'Z', b'h', b'1'..=b'9', b'1', b'A'] | b"\xFD7zXZ\0" => {
                bail!("it is compressed with bzip2 or xz; use gzip, zstd or none")
            }
            _ => Box::new(&mut input),
        };
        let stored = self.store(expanded);
        // What is wrong with the stream itself, such as its digest, says more than that it cannot be expanded.
        if stored
            .as_ref()
            .err()
            .is_none_or(|error| error.is::<io::Error>())
        {
            io::copy(&mut (&mut input).take(self.limits.size), &mut io::sink())?;
            ensure!(input.fill_buf()?.is_empty(), "it goes on past its end");
        }
        let (file, size) = stored?;
        let file = match key {
            Some(key) => file.persist(self.path(key))?,
            None => file.into_file(),
        };
        Ok(Data::in_file(file, size))
    }

    /// Keeps the bytes as they are, for as long as they are in use.
    pub fn hold(&self, input: impl Read) -> anyhow::Result<Data> {
        self.store(input)
            .map(|(file, size)| Data::in_file(file.into_file(), size))
    }

    fn store(&self, mut input: impl Read) -> anyhow::Result<(tempfile::NamedTempFile, u64)> {
        let made = std::fs::DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&self.folder);
        let mut file = made
            .and_then(|()| tempfile::NamedTempFile::new_in(&self.folder))
            .context("cannot use the cache folder (DORMOUSE_CACHE)")?;
        let (mut hasher, mut buffer, mut size, mut next_look) =
            (blake3::Hasher::new(), vec![0; CHUNK], 0, 0);
        while let chunk @ [_, ..] = fill(&mut input, &mut buffer)? {
            size += chunk.len() as u64;
            self.limits.check(size)?;
            if size > next_look {
                let disk = rustix::fs::fstatvfs(&file)?;
                ensure!(
                    disk.f_bavail * disk.f_frsize > self.limits.reserve,
                    "the cache's disk is down to its reserve; free some space"
                );
                next_look = size + LOOK_EVERY;
            }
            hasher.update(chunk);
            file.write_all(chunk)?;
        }
        file.write_all(hasher.finalize().as_bytes())?;
        Ok((file, size))
    }

    /// The room that these take, of those that are here.
    pub fn room_of(&self, keys: &HashSet<String>) -> u64 {
        let present = keys.iter().filter_map(|key| self.path(key).metadata().ok());
        present
            .map(|about| about.len().next_multiple_of(BLOCK))
            .sum()
    }

    /// Keeps the most recently used that fit in `room` bytes, and removes the others. Returns the room that is left.
    /// Those whose keys are `needed` get their room first and are never removed, nor is one that is being written.
    pub fn trim(&self, mut room: u64, needed: &HashSet<String>) -> u64 {
        let needed: HashSet<PathBuf> = needed.iter().map(|key| self.path(key)).collect();
        let all = std::fs::read_dir(&self.folder)
            .into_iter()
            .flatten()
            .flatten();
        let mut all: Vec<_> = all
            .filter_map(|entry| Some((entry.metadata().ok()?, entry.path())))
            .collect();
        all.sort_by_key(|(about, path)| {
            std::cmp::Reverse((needed.contains(path), about.modified().ok()))
        });
        for (about, path) in all {
            let size = about.len().next_multiple_of(BLOCK);
            if size <= room || needed.contains(&path) || is_partial(&path) {
                room = room.saturating_sub(size);
            } else {
                let _ = std::fs::remove_file(path); // A build may have just taken it.
            }
        }
        room
    }

    /// Removes what nobody has used in this long from each folder in `top`, and returns how many. A build that has one
    /// open keeps it.
    pub fn sweep(top: &Path, unused_for: Duration) -> usize {
        let inside = |folder: PathBuf| {
            std::fs::read_dir(folder)
                .into_iter()
                .flatten()
                .flatten()
                .map(|entry| entry.path())
        };
        let is_old = |path: &PathBuf| {
            let kept = if is_partial(path) {
                Duration::from_secs(3600)
            } else {
                unused_for
            };
            path.metadata()
                .and_then(|about| about.modified())
                .is_ok_and(|time| time.elapsed().is_ok_and(|unused| unused >= kept))
        };
        inside(top.into())
            .flat_map(inside)
            .filter(is_old)
            .filter(|path| std::fs::remove_file(path).is_ok())
            .count()
    }
}

fn is_partial(path: &Path) -> bool {
    path.file_name()
        .is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
}

/// Only the last is short, since BLAKE3 is fastest on whole chunks.
fn fill<'a>(input: &mut impl Read, buffer: &'a mut [u8]) -> io::Result<&'a [u8]> {
    let mut filled = 0;
    while filled < buffer.len() {
        match input.read(&mut buffer[filled..]) {
            Ok(0) => break,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            count => filled += count?,
        }
    }
    Ok(&buffer[..filled])
}

/// Fails at its end unless what came has the digest.
pub struct Checked<R> {
    input: R,
    expected: String,
    seen: digest::Context,
}

impl<R> Checked<R> {
    pub fn new(input: R, expected: &str) -> anyhow::Result<Self> {
        let is_hex = |sum: &str| {
            sum.bytes()
                .all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
        };
        let algorithm = match expected.split_once(':') {
            Some(("sha256", sum)) if sum.len() == 64 && is_hex(sum) => &digest::SHA256,
            Some(("sha512", sum)) if sum.len() == 128 && is_hex(sum) => &digest::SHA512,
            _ => bail!(
                "`{}` is not a SHA-256 or SHA-512 digest",
                crate::shown(expected)
            ),
        };
        Ok(Self {
            input,
            expected: expected.into(),
            seen: digest::Context::new(algorithm),
        })
    }
}

impl<R: Read> Read for Checked<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.input.read(buffer)?;
        self.seen.update(&buffer[..count]);
        if count == 0
            && !buffer.is_empty()
            && let seen = hex::encode(self.seen.clone().finish())
            && !self.expected.ends_with(&seen)
        {
            return Err(io::Error::other(format!(
                "its digest should be {}, and is {seen}",
                self.expected
            )));
        }
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn trimming_keeps_what_is_needed_even_without_room() {
        let folder = tempfile::tempdir().unwrap();
        let blobs = Blobs::new(
            folder.path().into(),
            Limits {
                size: u64::MAX,
                reserve: 0,
            },
        );
        for key in ["older", "newer"] {
            blobs.put(Some(key), &b"content"[..]).unwrap();
        }
        for room in [BLOCK, 0] {
            assert_eq!(blobs.trim(room, &["older".into()].into()), 0);
            assert!(blobs.get("older").is_some() && blobs.get("newer").is_none());
        }
        blobs.trim(0, &HashSet::new());
        assert!(blobs.get("older").is_none());
    }
}
