//! Watches folders. Events wait in the kernel until they are asked for, so a watch has no thread, and lasts through sleep.

use std::collections::{HashMap, VecDeque};
use std::ffi::OsStr;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use dormouse_link::files::{Change, Event};
use dormouse_link::message::{Failure, FailureKind, Reply};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

use super::PARTIAL;
use super::entries::Names;

/// Past this, the one that has gone longest without being read is ended.
const MAX_WATCHES: usize = 64;
const MAX_WAITING: usize = 100_000;
/// A message has room for so many bytes of names and entries.
const MAX_ANSWER: usize = 512 * 1024;
const WAIT: Timespec = Timespec {
    tv_sec: 5,
    tv_nsec: 0,
};

/// The one that was read last is last.
static WATCHES: Mutex<Vec<(String, Arc<Watch>)>> = Mutex::new(Vec::new());

struct Watch {
    inotify: OwnedFd,
    top: PathBuf,
    recursive: bool,
    with_entries: bool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Relative to the top, by the kernel's number.
    folders: HashMap<i32, PathBuf>,
    waiting: VecDeque<(PathBuf, Change)>,
    /// The kernel's mark on the rename that ends an upload.
    upload: Option<u32>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn begin(id: String, top: &Path, recursive: bool, with_entries: bool) -> io::Result<()> {
    let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
    let watch = Watch {
        inotify,
        top: top.to_owned(),
        recursive,
        with_entries,
        state: Mutex::default(),
    };
    watch.add(&mut lock(&watch.state), PathBuf::new(), false)?;
    let mut all = lock(&WATCHES);
    if all.len() == MAX_WATCHES {
        all.remove(0);
    }
    all.push((id, Arc::new(watch)));
    Ok(())
}

fn take(all: &mut Vec<(String, Arc<Watch>)>, id: &str) -> Reply<(String, Arc<Watch>)> {
    let place = all.iter().position(|(known, _)| known == id);
    Ok(all.remove(place.ok_or_else(|| {
        Failure::new(
            FailureKind::NotFound,
            "there is no such watcher, or it has ended",
        )
    })?))
}

pub fn end(id: &str) -> Reply<()> {
    take(&mut lock(&WATCHES), id).map(drop)
}

pub fn events(id: &str, wait: bool, names: &Names) -> Reply<Vec<Event>> {
    let watch = {
        let mut all = lock(&WATCHES);
        let (id, watch) = take(&mut all, id)?;
        all.push((id, watch.clone()));
        watch
    };
    if wait && lock(&watch.state).waiting.is_empty() {
        let _ = rustix::event::poll(
            &mut [PollFd::new(&watch.inotify, PollFlags::IN)],
            Some(&WAIT),
        ); // Reading will tell.
    }
    let (mut state, mut events, mut size) = (lock(&watch.state), Vec::new(), 0);
    watch
        .read(&mut state)
        .map_err(|error| Failure::io("watch the folder", &error))?;
    while size < MAX_ANSWER
        && let Some((name, change)) = state.waiting.pop_front()
    {
        let is_there = watch.with_entries && !matches!(change, Change::Remove | Change::Rename);
        let entry = is_there
            .then(|| names.describe(&watch.top.join(&name)).ok())
            .flatten();
        size += 64
            + name.as_os_str().len()
            + entry.as_ref().map_or(0, |entry| format!("{entry:?}").len());
        events.push(Event {
            name: name.to_string_lossy().into(),
            change,
            entry,
        });
    }
    Ok(events)
}

impl Watch {
    /// What a new folder holds was put there before it could be watched, so that is reported as `is_new` too.
    fn add(&self, state: &mut State, first: PathBuf, is_new: bool) -> io::Result<()> {
        let wanted = WatchFlags::CREATE
            | WatchFlags::MODIFY
            | WatchFlags::DELETE
            | WatchFlags::MOVE
            | WatchFlags::ATTRIB;
        let mut pending = vec![first];
        while let Some(folder) = pending.pop() {
            let path = self.top.join(&folder);
            match inotify::add_watch(
                &self.inotify,
                &path,
                wanted | WatchFlags::ONLYDIR | WatchFlags::EXCL_UNLINK,
            ) {
                Ok(number) => drop(state.folders.insert(number, folder.clone())),
                Err(rustix::io::Errno::NOSPC) => {
                    return Err(io::Error::other(
                        "it has more folders than the kernel can watch",
                    ));
                }
                Err(error) if folder.as_os_str().is_empty() => return Err(error.into()),
                Err(_gone) => continue,
            }
            for entry in std::fs::read_dir(path)
                .into_iter()
                .filter(|_| self.recursive)
                .flatten()
                .flatten()
            {
                let (name, Ok(about)) = (folder.join(entry.file_name()), entry.metadata()) else {
                    continue;
                };
                let changes = [
                    Some(Change::Create),
                    (about.is_file() && about.len() > 0).then_some(Change::Write),
                ];
                state.waiting.extend(
                    changes
                        .into_iter()
                        .flatten()
                        .filter(|_| is_new)
                        .map(|change| (name.clone(), change)),
                );
                pending.extend(about.is_dir().then_some(name));
            }
        }
        Ok(())
    }

    fn read(&self, state: &mut State) -> io::Result<()> {
        let mut buffer = [MaybeUninit::uninit(); 16 * 1024];
        let mut reader = inotify::Reader::new(&self.inotify, &mut buffer);
        while state.waiting.len() < MAX_WAITING || !reader.is_buffer_empty() {
            let event = match reader.next() {
                Err(rustix::io::Errno::AGAIN) => break,
                event => event?,
            };
            let has = |flag| event.events().intersects(flag);
            if has(ReadFlags::QUEUE_OVERFLOW) {
                return Err(io::Error::other(
                    "events came faster than they were read, and some are lost",
                ));
            }
            if has(ReadFlags::IGNORED) {
                state.folders.remove(&event.wd());
            }
            let (Some(folder), Some(name)) = (state.folders.get(&event.wd()), event.file_name())
            else {
                continue;
            };
            if name.to_bytes().starts_with(PARTIAL.as_bytes()) {
                state.upload = has(ReadFlags::MOVED_FROM)
                    .then_some(event.cookie())
                    .or(state.upload);
                continue;
            }
            let (name, arrives) = (
                folder.join(OsStr::from_bytes(name.to_bytes())),
                has(ReadFlags::CREATE | ReadFlags::MOVED_TO),
            );
            let changes = [
                (arrives, Change::Create),
                (
                    has(ReadFlags::MODIFY)
                        || (has(ReadFlags::MOVED_TO) && state.upload == Some(event.cookie())),
                    Change::Write,
                ),
                (has(ReadFlags::DELETE), Change::Remove),
                (has(ReadFlags::MOVED_FROM), Change::Rename),
                (has(ReadFlags::ATTRIB), Change::Chmod),
            ];
            state.waiting.extend(
                changes
                    .into_iter()
                    .filter(|(is, _)| *is)
                    .map(|(_, change)| (name.clone(), change)),
            );
            if self.recursive && has(ReadFlags::ISDIR) && has(ReadFlags::MOVED_FROM) {
                state.folders.retain(|_, folder| !folder.starts_with(&name));
            }
            if self.recursive && has(ReadFlags::ISDIR) && arrives {
                self.add(state, name, has(ReadFlags::CREATE))?;
            }
        }
        Ok(())
    }
}
