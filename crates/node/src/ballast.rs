//! A file that holds room for the server's own use, so that the way out of a full disk needs none.
//!
//! Starting, reloading, cancelling and deleting each write a little. When that fails for want of room, a slice of the
//! ballast is given up and it is tried again. Guests that wait for room would take a slice within moments, so the
//! database's share goes straight to its write-ahead log. The ballast grows back when there is room.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use axum::body::Body;
use axum::extract::{MatchedPath, Request, State};
use axum::http::{Method, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use dormouse_store::DATABASE;
use rustix::fs::FallocateFlags;

use crate::App;
use crate::error::{Error, Result};

pub const FILE: &str = "server.ballast";
const SIZE: u64 = 32 << 20;
const SLICE: u64 = 256 << 10;
/// What the write-ahead log is given beyond its end: enough for a request, and for the turn that it ends.
const LOG_ROOM: u64 = 1 << 20;
/// The ballast grows back only if this much stays free.
const SPARE: u64 = 8 << 20;
/// What a shutdown leaves of the ballast, for the next start.
const KEPT_AT_SHUTDOWN: u64 = 16 << 20;
const REGROW_EVERY: Duration = Duration::from_secs(5);
/// Each try gives up twice as much as the one before.
const TRIES: u32 = 6;
const MAX_BODY: usize = 1 << 20;

/// With every `DELETE`, the requests that must work on a full disk and past a quota: those that stop something, free
/// room, or take access away.
const WAYS_OUT: &[&str] = &[
    "/api/v1/agents/{name}/tools",
    "/api/v1/browser/grants",
    "/api/v1/chats/{id}/approvals/{approval}",
    "/api/v1/chats/{id}/cancel",
    "/api/v1/clean",
    "/api/v1/devices",
    "/api/v1/memory/compact",
    "/api/v1/memory/forget",
    "/api/v1/reload",
    "/api/v1/sandboxes/{id}/policy",
    "/api/v1/shutdown",
    "/api/v1/templates/{name}/cancel",
    "/api/v1/users/{name}/key",
    "/api/v1/users/{name}/quota",
    "/sandboxes/{id}/network",
    "/sandboxes/{id}/pause",
    "/secrets/{id}",
];
/// These may need more room than the ballast has, and so are not tried again at its cost.
const UNBOUNDED: &[&str] = &[
    "/api/v1/memory/compact",
    "/api/v1/memory/forget",
    "/sandboxes/{id}/pause",
];

pub fn is_way_out(method: &Method, route: &str) -> bool {
    method == Method::DELETE || (!method.is_safe() && WAYS_OUT.contains(&route))
}

pub struct Ballast {
    home: PathBuf,
    /// Held while the file's size changes.
    resizing: Mutex<()>,
}

impl Ballast {
    pub fn new(home: &Path) -> Self {
        Self {
            home: home.to_owned(),
            resizing: Mutex::default(),
        }
    }

    fn free_bytes(&self) -> u64 {
        rustix::fs::statvfs(&self.home).map_or(u64::MAX, |disk| disk.f_bavail * disk.f_frsize)
    }

    fn regrow(&self) -> io::Result<()> {
        let _alone = self.resizing.lock().unwrap_or_else(PoisonError::into_inner);
        let path = self.home.join(FILE);
        let size = path.metadata().map_or(0, |about| about.len());
        let wanted = SIZE.min(size.saturating_add(self.free_bytes().saturating_sub(SPARE)));
        if wanted > size {
            let file = File::options()
                .write(true)
                .create(true)
                .truncate(false)
                .open(path)?;
            rustix::fs::fallocate(file, FallocateFlags::empty(), 0, wanted)?;
        }
        Ok(())
    }

    /// Returns false if none is left.
    fn give_up(&self, bytes: u64) -> bool {
        let _alone = self.resizing.lock().unwrap_or_else(PoisonError::into_inner);
        let shrink = || -> io::Result<bool> {
            let file = File::options().write(true).open(self.home.join(FILE))?;
            let size = file.metadata()?.len();
            file.set_len(size.saturating_sub(bytes))?;
            // A journalling file system hands the blocks out again only once the change is committed.
            file.sync_all()?;
            Ok(size > 0)
        };
        shrink().unwrap_or(false)
    }

    /// Makes sure that the database can commit for a while, whoever takes the rest of the disk.
    pub fn provide_for_database(&self) {
        // SQLite has no lock on this file, which closing our descriptor would drop.
        let Ok(log) = File::options()
            .write(true)
            .open(self.home.join(format!("{DATABASE}-wal")))
        else {
            return;
        };
        let end = log.metadata().map_or(0, |about| about.len());
        while rustix::fs::fallocate(&log, FallocateFlags::KEEP_SIZE, end, LOG_ROOM)
            == Err(rustix::io::Errno::NOSPC)
        {
            if !self.give_up(SLICE) {
                return;
            }
        }
    }

    /// On a full disk, frees room in which sandboxes can write out their files. Even an idle one writes to its journal.
    pub fn provide_for_shutdown(&self) {
        if self.free_bytes() >= SPARE {
            return;
        }
        self.provide_for_database();
        let size = self
            .home
            .join(FILE)
            .metadata()
            .map_or(0, |about| about.len());
        self.give_up(size.saturating_sub(KEPT_AT_SHUTDOWN));
    }

    /// Makes room after a failed try, counting from 0. Returns whether another is worth it.
    fn make_room(&self, failed_try: u32) -> bool {
        if failed_try + 1 >= TRIES || !self.give_up(SLICE << failed_try) {
            return false;
        }
        self.provide_for_database();
        true
    }

    /// Runs a step of the server's start, and again with more room if it fails on a full disk. SQLite reports that in
    /// several ways, so any failure there counts.
    pub async fn with_room<T, E, F: Future<Output = Result<T, E>>>(
        &self,
        step: impl Fn() -> F,
    ) -> Result<T, E> {
        let mut tries = 0..;
        loop {
            match step().await {
                Err(_)
                    if self.free_bytes() < SPARE
                        && self.make_room(tries.next().unwrap_or(TRIES)) => {}
                done => return done,
            }
        }
    }
}

/// Runs for as long as the server does.
pub async fn keep_ballast(app: App) {
    let mut has_warned = false;
    loop {
        let app = app.clone();
        let grown = tokio::task::spawn_blocking(move || app.ballast.regrow()).await;
        if let Ok(Err(error)) = grown
            && !std::mem::replace(&mut has_warned, true)
        {
            tracing::warn!(%error, "cannot set room aside for the server's own use on a full disk");
        }
        tokio::time::sleep(REGROW_EVERY).await;
    }
}

/// Repeats a request that is a way out of a full disk, for as long as it gets 507 and there is ballast left.
pub async fn keep_way_out(
    State(app): State<App>,
    request: Request,
    next: Next,
) -> Result<Response> {
    let route = request
        .extensions()
        .get::<MatchedPath>()
        .map_or("", MatchedPath::as_str);
    if !is_way_out(request.method(), route) || UNBOUNDED.contains(&route) {
        return Ok(next.run(request).await);
    }
    let (parts, body) = request.into_parts();
    let body = axum::body::to_bytes(body, MAX_BODY)
        .await
        .map_err(Error::invalid)?;
    let mut tries = 0..;
    loop {
        let response = next
            .clone()
            .run(Request::from_parts(parts.clone(), Body::from(body.clone())))
            .await;
        let is_short = response.status() == StatusCode::INSUFFICIENT_STORAGE;
        if is_short && app.ballast.make_room(tries.next().unwrap_or(TRIES)) {
            continue;
        }
        // What follows from it must be stored too. A refused request gets nothing, since anyone can send one.
        if response.status().is_success() && app.ballast.free_bytes() < SPARE {
            app.ballast.provide_for_database();
        }
        return Ok(response);
    }
}
