//! Carries out one [`Operation`]: describes, lists, makes, moves, removes or watches files.

use std::fs;
use std::io;
use std::path::Path;

use dormouse_link::Stream;
use dormouse_link::files::{Entry, Event, Operation};
use dormouse_link::message::{self, Failure, FailureKind, Reply};
use serde::Serialize;
use tokio::runtime::Handle;

use super::paths::{failure, normalize};
use super::{act_as, entries, watch};
use crate::account::AccountFiles;

/// The last reply to an operation. The host knows which kind to expect, so it has no tag.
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
    let account = act_as(user)?;
    let accounts = AccountFiles::read();
    let resolve = |path: &str| normalize(&account.resolve(Path::new(path)));

    match operation {
        Operation::Stat { path } => stat(&resolve(&path), &accounts),
        Operation::MakeFolder { path } => {
            let path = resolve(&path);
            make_folder(&path)?;
            stat(&path, &accounts)
        }
        Operation::Move { from, to } => {
            let from = resolve(&from);
            let to = resolve(&to);
            rename(&from, &to).map_err(|error| failure("move", &from, error))?;
            stat(&to, &accounts)
        }
        Operation::Remove { path } => {
            let path = resolve(&path);
            match remove(&path) {
                Ok(()) => Ok(Answer::Done),
                Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Answer::Done),
                Err(error) => Err(failure("remove", &path, error)),
            }
        }
        Operation::List { path, depth } => {
            let path = resolve(&path);
            let send = |batch: &[Entry]| runtime.block_on(message::send(stream, &Reply::Ok(batch)));
            entries::list(&path, depth, &accounts, send)
                .map_err(|error| failure("list", &path, error))?;
            // An empty batch ends the listing.
            Ok(Answer::Entries(Vec::new()))
        }
        Operation::Watch {
            id,
            path,
            recursive,
            with_entries,
        } => {
            let path = resolve(&path);
            let options = watch::Options {
                recursive,
                with_entries,
            };
            watch::start(id, &path, options).map_err(|error| failure("watch", &path, error))?;
            Ok(Answer::Done)
        }
        Operation::Events { id, wait } => watch::events(&id, wait, &accounts).map(Answer::Events),
        Operation::Unwatch { id } => {
            watch::stop(&id)?;
            Ok(Answer::Done)
        }
    }
}

fn stat(path: &Path, accounts: &AccountFiles) -> Reply<Answer> {
    let entry = entries::describe(path, accounts).map_err(|error| failure("find", path, error))?;
    Ok(Answer::One(Box::new(entry)))
}

fn make_folder(path: &Path) -> Reply<()> {
    if path.is_dir() {
        let message = format!("the folder {} exists already", path.display());
        return Err(Failure::new(FailureKind::Exists, message));
    }
    fs::create_dir_all(path).map_err(|error| failure("make the folder", path, error))
}

fn rename(from: &Path, to: &Path) -> io::Result<()> {
    // No folder is made for a file that does not exist.
    fs::symlink_metadata(from)?;
    fs::create_dir_all(to.parent().unwrap_or(to))?;
    fs::rename(from, to)
}

fn remove(path: &Path) -> io::Result<()> {
    if fs::symlink_metadata(path)?.is_dir() {
        fs::remove_dir_all(path)
    } else {
        fs::remove_file(path)
    }
}
