//! Watches folders. Events wait in the kernel until they are asked for, so a watch has no thread,
//! and lasts through sleep.

use std::collections::{HashMap, VecDeque};
use std::ffi::OsStr;
use std::fs;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use dormouse_link::files::{Change, Event};
use dormouse_link::message::{Failure, FailureKind, Reply};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;

use super::entries;
use super::paths::PARTIAL_UPLOAD_PREFIX;
use crate::account::AccountFiles;

/// Past this many watches, the one that has gone longest without being read is ended.
const MAX_WATCHES: usize = 64;
/// Past this many unsent changes, further events are left in the kernel.
const MAX_UNSENT: usize = 100_000;
/// A message has room for this many bytes of names and entries.
const MAX_ANSWER: usize = 512 * 1024;
/// What an event takes in a message, besides its name and entry.
const EVENT_OVERHEAD: usize = 64;
const WAIT_TIMEOUT: Timespec = Timespec {
    tv_sec: 5,
    tv_nsec: 0,
};

/// All watches, with the most recently read one last.
static WATCHES: Mutex<Vec<Arc<Watch>>> = Mutex::new(Vec::new());

pub struct Options {
    pub recursive: bool,
    /// Whether an event comes with a description of its file.
    pub with_entries: bool,
}

struct Watch {
    id: String,
    inotify: OwnedFd,
    top: PathBuf,
    options: Options,
    state: Mutex<State>,
}

/// Its paths are relative to the watch's top folder.
#[derive(Default)]
struct State {
    /// The watched folders, by their watch descriptors.
    folders: HashMap<i32, PathBuf>,
    unsent: VecDeque<(PathBuf, Change)>,
    /// The kernel's cookie for the rename that ended the latest upload.
    upload_cookie: Option<u32>,
}

/// What to do about the files that a folder has when its watch begins.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Existing {
    Ignore,
    /// The folder is new, and they were put there before it could be watched.
    ReportAsCreated,
}

pub fn start(id: String, top: &Path, options: Options) -> io::Result<()> {
    let watch = Watch {
        id,
        inotify: inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?,
        top: top.to_owned(),
        options,
        state: Mutex::default(),
    };
    watch.add_tree(&mut watch.state.lock(), PathBuf::new(), Existing::Ignore)?;

    let mut watches = WATCHES.lock();
    if watches.len() == MAX_WATCHES {
        watches.remove(0);
    }
    watches.push(Arc::new(watch));
    Ok(())
}

pub fn stop(id: &str) -> Reply<()> {
    remove(&mut WATCHES.lock(), id)?;
    Ok(())
}

fn remove(watches: &mut Vec<Arc<Watch>>, id: &str) -> Reply<Arc<Watch>> {
    let Some(index) = watches.iter().position(|watch| watch.id == id) else {
        let message = "there is no such watcher, or it has ended";
        return Err(Failure::new(FailureKind::NotFound, message));
    };
    Ok(watches.remove(index))
}

/// Finds a watch, and marks it as the most recently read.
fn touch(id: &str) -> Reply<Arc<Watch>> {
    let mut watches = WATCHES.lock();
    let watch = remove(&mut watches, id)?;
    watches.push(watch.clone());
    Ok(watch)
}

/// As many of the watch's unsent events as fit in a message. With `wait`, it waits some seconds for
/// one.
pub fn events(id: &str, wait: bool, accounts: &AccountFiles) -> Reply<Vec<Event>> {
    let watch = touch(id)?;
    if wait && watch.state.lock().unsent.is_empty() {
        let mut readable = [PollFd::new(&watch.inotify, PollFlags::IN)];
        // If this fails, reading says why.
        let _ = rustix::event::poll(&mut readable, Some(&WAIT_TIMEOUT));
    }

    let mut state = watch.state.lock();
    watch
        .read_events(&mut state)
        .map_err(|error| Failure::io("watch the folder", &error))?;

    let mut events = Vec::new();
    let mut size = 0;
    while size < MAX_ANSWER
        && let Some((name, change)) = state.unsent.pop_front()
    {
        let is_gone = matches!(change, Change::Remove | Change::Rename);
        let entry = if watch.options.with_entries && !is_gone {
            entries::describe(&watch.top.join(&name), accounts).ok()
        } else {
            None
        };
        // An entry's debug form stands in for its encoding, whose size is not known yet.
        let entry_size = entry.as_ref().map_or(0, |entry| format!("{entry:?}").len());
        size += EVENT_OVERHEAD + name.as_os_str().len() + entry_size;
        events.push(Event {
            name: name.to_string_lossy().into(),
            change,
            entry,
        });
    }
    Ok(events)
}

impl Watch {
    /// Watches the folder `first`, and all below it if the watch is recursive.
    fn add_tree(&self, state: &mut State, first: PathBuf, existing: Existing) -> io::Result<()> {
        let flags = WatchFlags::CREATE
            | WatchFlags::MODIFY
            | WatchFlags::DELETE
            | WatchFlags::MOVE
            | WatchFlags::ATTRIB
            | WatchFlags::ONLYDIR
            | WatchFlags::EXCL_UNLINK;
        let mut pending = vec![first];
        while let Some(folder) = pending.pop() {
            let path = self.top.join(&folder);
            let is_top = folder.as_os_str().is_empty();
            let descriptor = match inotify::add_watch(&self.inotify, &path, flags) {
                Ok(descriptor) => descriptor,
                Err(Errno::NOSPC) => {
                    return Err(io::Error::other(
                        "it has more folders than the kernel can watch",
                    ));
                }
                Err(error) if is_top => return Err(error.into()),
                Err(_gone) => continue,
            };
            state.folders.insert(descriptor, folder.clone());
            if !self.options.recursive {
                continue;
            }

            let Ok(children) = fs::read_dir(path) else {
                continue;
            };
            for child in children.flatten() {
                let Ok(metadata) = child.metadata() else {
                    continue;
                };
                let name = folder.join(child.file_name());
                if existing == Existing::ReportAsCreated {
                    state.unsent.push_back((name.clone(), Change::Create));
                    if metadata.is_file() && metadata.len() > 0 {
                        state.unsent.push_back((name.clone(), Change::Write));
                    }
                }
                if metadata.is_dir() {
                    pending.push(name);
                }
            }
        }
        Ok(())
    }

    /// Moves events from the kernel into `state`, without waiting for any.
    fn read_events(&self, state: &mut State) -> io::Result<()> {
        let mut buffer = [MaybeUninit::uninit(); 16 * 1024];
        let mut reader = inotify::Reader::new(&self.inotify, &mut buffer);
        while state.unsent.len() < MAX_UNSENT || !reader.is_buffer_empty() {
            match reader.next() {
                Ok(event) => self.handle_event(state, &event)?,
                Err(Errno::AGAIN) => break,
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    fn handle_event(&self, state: &mut State, event: &inotify::Event<'_>) -> io::Result<()> {
        let has = |flags: ReadFlags| event.events().intersects(flags);
        if has(ReadFlags::QUEUE_OVERFLOW) {
            return Err(io::Error::other(
                "events came faster than they were read, and some are lost",
            ));
        }
        if has(ReadFlags::IGNORED) {
            state.folders.remove(&event.wd());
        }
        let Some(folder) = state.folders.get(&event.wd()) else {
            return Ok(());
        };
        let Some(file_name) = event.file_name() else {
            return Ok(());
        };

        // An upload's temporary file is hidden, and its rename is reported as a write.
        if file_name
            .to_bytes()
            .starts_with(PARTIAL_UPLOAD_PREFIX.as_bytes())
        {
            if has(ReadFlags::MOVED_FROM) {
                state.upload_cookie = Some(event.cookie());
            }
            return Ok(());
        }
        let ends_upload = has(ReadFlags::MOVED_TO) && state.upload_cookie == Some(event.cookie());

        let name = folder.join(OsStr::from_bytes(file_name.to_bytes()));
        let arrives = has(ReadFlags::CREATE | ReadFlags::MOVED_TO);
        let changes = [
            (Change::Create, arrives),
            (Change::Write, has(ReadFlags::MODIFY) || ends_upload),
            (Change::Remove, has(ReadFlags::DELETE)),
            (Change::Rename, has(ReadFlags::MOVED_FROM)),
            (Change::Chmod, has(ReadFlags::ATTRIB)),
        ];
        for (change, has_happened) in changes {
            if has_happened {
                state.unsent.push_back((name.clone(), change));
            }
        }

        if !self.options.recursive || !has(ReadFlags::ISDIR) {
            return Ok(());
        }
        if has(ReadFlags::MOVED_FROM) {
            state.folders.retain(|_, folder| !folder.starts_with(&name));
        }
        if has(ReadFlags::CREATE) {
            self.add_tree(state, name, Existing::ReportAsCreated)?;
        } else if has(ReadFlags::MOVED_TO) {
            self.add_tree(state, name, Existing::Ignore)?;
        }
        Ok(())
    }
}
