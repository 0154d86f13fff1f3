//! Describes, lists, makes, moves and removes files.

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use dormouse_link::Stream;
use dormouse_link::files::{Entry, Event, MAX_LISTED, Operation};
use dormouse_link::message::{self, Failure, FailureKind, Reply};
use rustix::fs::XattrFlags;
use serde::Serialize;
use tokio::runtime::Handle;

use super::{act_as, watch};
use crate::account::read_settings;

/// Notes are the extended attributes whose names start so, as at E2B.
const NOTE: &str = "user.e2b.";
/// So many entries fit in a message, even with the longest paths and the most notes.
const BATCH: usize = 64;
const MAX_DEPTH: u32 = 256;

#[derive(Serialize)]
#[serde(untagged)]
pub enum Answer {
    Done,
    One(Box<Entry>),
    Entries(Vec<Entry>),
    Events(Vec<Event>),
}

pub fn operate(
    user: &str,
    operation: Operation,
    stream: &mut Stream,
    runtime: &Handle,
) -> Reply<Answer> {
    let (account, names) = (act_as(user)?, Names::read());
    let place = |path: &str| tidy(&account.resolve(Path::new(path)));
    let failed = |doing: &str, path: &Path, error| {
        Failure::io(format_args!("{doing} {}", path.display()), &error)
    };
    let one = |path: &Path| {
        names
            .describe(path)
            .map(|entry| Answer::One(entry.into()))
            .map_err(|error| failed("find", path, error))
    };
    match operation {
        Operation::Stat { path } => one(&place(&path)),
        Operation::MakeFolder { path } => {
            let path = place(&path);
            if path.is_dir() {
                return Err(Failure::new(
                    FailureKind::Exists,
                    format!("the folder {} exists already", path.display()),
                ));
            }
            fs::create_dir_all(&path).map_err(|error| failed("make the folder", &path, error))?;
            one(&path)
        }
        Operation::Move { from, to } => {
            let (from, to) = (place(&from), place(&to));
            let moved = fs::symlink_metadata(&from)
                .and_then(|_| fs::create_dir_all(to.parent().unwrap_or(&to)));
            moved
                .and_then(|()| fs::rename(&from, &to))
                .map_err(|error| failed("move", &from, error))?;
            one(&to)
        }
        Operation::Remove { path } => {
            let path = place(&path);
            let remove = |about: fs::Metadata| {
                if about.is_dir() {
                    fs::remove_dir_all(&path)
                } else {
                    fs::remove_file(&path)
                }
            };
            match fs::symlink_metadata(&path).and_then(remove) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => {
                    Err(failed("remove", &path, error))
                }
                _ => Ok(Answer::Done),
            }
        }
        Operation::List { path, depth } => {
            let path = place(&path);
            let send = |batch: &[Entry]| runtime.block_on(message::send(stream, &Reply::Ok(batch)));
            list(&names, &path, depth.clamp(1, MAX_DEPTH), send)
                .map_err(|error| failed("list", &path, error))?;
            Ok(Answer::Entries(Vec::new()))
        }
        Operation::Watch {
            id,
            path,
            recursive,
            with_entries,
        } => {
            let path = place(&path);
            watch::begin(id, &path, recursive, with_entries)
                .map(|()| Answer::Done)
                .map_err(|error| failed("watch", &path, error))
        }
        Operation::Events { id, wait } => watch::events(&id, wait, &names).map(Answer::Events),
        Operation::Unwatch { id } => watch::end(&id).map(|()| Answer::Done),
    }
}

/// Without `.` and `..`, and with no look at the disk.
pub fn tidy(path: &Path) -> PathBuf {
    path.components().fold(PathBuf::new(), |mut tidy, part| {
        match part {
            Component::ParentDir => drop(tidy.pop()),
            part => tidy.push(part),
        }
        tidy
    })
}

fn list(
    names: &Names,
    top: &Path,
    depth: u32,
    mut send: impl FnMut(&[Entry]) -> io::Result<()>,
) -> io::Result<()> {
    let inside = |folder: &Path, depth| {
        let mut all: Vec<_> = fs::read_dir(folder)?
            .flatten()
            .take(MAX_LISTED + 1)
            .map(|entry| (entry.path(), depth))
            .collect();
        all.sort_by(|a, b| b.cmp(a));
        io::Result::Ok(all)
    };
    let (mut pending, mut batch, mut count) = (inside(top, 1)?, Vec::new(), 0);
    while let Some((path, level)) = pending.pop() {
        // It may have gone meanwhile.
        let Ok(entry) = names.describe(&path) else {
            continue;
        };
        if level < depth && entry.target.is_none() && entry.mode & libc::S_IFMT == libc::S_IFDIR {
            pending.extend(inside(&path, level + 1).unwrap_or_default());
        }
        count += 1;
        if count + pending.len() > MAX_LISTED {
            return Err(io::Error::new(
                io::ErrorKind::InvalidInput,
                format!("it has over {MAX_LISTED} entries"),
            ));
        }
        batch.push(entry);
        if batch.len() == BATCH {
            send(&std::mem::take(&mut batch))?;
        }
    }
    if batch.is_empty() {
        Ok(())
    } else {
        send(&batch)
    }
}

/// The texts of `/etc/passwd` and `/etc/group`.
pub struct Names([String; 2]);

impl Names {
    fn read() -> Self {
        Self(["/etc/passwd", "/etc/group"].map(|path| read_settings(path).unwrap_or_default()))
    }

    pub fn describe(&self, path: &Path) -> io::Result<Entry> {
        let about = fs::symlink_metadata(path)?;
        let name = |table: &str, id: u32| {
            let id = id.to_string();
            let line = table
                .lines()
                .find(|line| line.split(':').nth(2) == Some(&id));
            line.and_then(|line| line.split(':').next())
                .map_or(id, |name| name.chars().take(64).collect())
        };
        let target = about.is_symlink().then(|| {
            fs::canonicalize(path)
                .or_else(|_| fs::read_link(path))
                .unwrap_or_default()
        });
        Ok(Entry {
            path: path.to_string_lossy().into(),
            mode: target
                .as_ref()
                .and_then(|_| fs::metadata(path).ok())
                .map_or(about.mode(), |target| target.mode()),
            size: about.len(),
            owner: name(&self.0[0], about.uid()),
            group: name(&self.0[1], about.gid()),
            modified_ms: about
                .mtime()
                .saturating_mul(1000)
                .saturating_add(about.mtime_nsec() / 1_000_000),
            target: target.map(|target| target.to_string_lossy().into()),
            notes: notes(path),
        })
    }
}

fn notes(path: &Path) -> BTreeMap<String, String> {
    let (mut names, mut value) = ([0; 4096], [0; 4096]);
    let length = rustix::fs::listxattr(path, &mut names[..]).unwrap_or_default();
    let note = |name: &[u8]| {
        let (key, length) = (
            str::from_utf8(name).ok()?.strip_prefix(NOTE)?,
            rustix::fs::getxattr(path, name, &mut value[..]).ok()?,
        );
        Some((
            key.to_owned(),
            String::from_utf8_lossy(&value[..length]).into_owned(),
        ))
    };
    names[..length]
        .split(|&byte| byte == 0)
        .filter_map(note)
        .collect()
}

pub fn replace_notes(path: &Path, new: &BTreeMap<String, String>) -> io::Result<()> {
    for key in notes(path).keys().filter(|key| !new.contains_key(*key)) {
        rustix::fs::removexattr(path, format!("{NOTE}{key}"))?;
    }
    let set = |(key, value): (&String, &String)| {
        rustix::fs::setxattr(
            path,
            format!("{NOTE}{key}"),
            value.as_bytes(),
            XattrFlags::empty(),
        )
    };
    Ok(new.iter().try_for_each(set)?)
}
