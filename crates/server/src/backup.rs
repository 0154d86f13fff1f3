//! Streams a backup of the running server's home.
//!
//! The database is copied at one instant. Each disk is copied afterwards, at an instant of its own, so it is never
//! older than the records that speak of it, and the home needs room for only one copy at a time. The disk of
//! a sandbox at rest is read where it lies.

use std::io::{self, BufWriter};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use axum::body::Body;
use axum::http::StatusCode;
use dormouse_api::home::SCRATCH;
use dormouse_sandbox::{DiskCopy, SnapshotSpec, Spec};
use dormouse_store::{DATABASE, MASTER_KEY, SandboxRow, Store};
use futures_util::{StreamExt, stream};
use tokio::io::DuplexStream;
use tokio_util::io::{ReaderStream, SyncIoBridge};

use crate::App;
use crate::error::{Error, Result};

const CHUNK: usize = 256 * 1024;
/// Folders of files that never change, and that the database names.
const HELD: [&str; 2] = ["files", "disks"];
const MEMORY: &str = "memory";
/// What is taken in another way, can be made again, or belongs to this run of the server.
const NOT_AS_IT_IS: [&str; 9] =
    [MEMORY, "sandboxes", "snapshots", "boot", "shapes", "spares", SCRATCH, "bench", "lost+found"];
const NOT_BY_START: [&str; 5] = [DATABASE, "server.log", "server.lock", "server.json", "."];

type Writer = dormouse_backup::Writer<BufWriter<SyncIoBridge<DuplexStream>>>;

#[derive(Default)]
pub struct Backups {
    running: Arc<tokio::sync::Mutex<()>>,
    failure: Mutex<Option<String>>,
}

impl Backups {
    /// Why the last one failed, if it did. Its stream can only break off.
    pub fn notice(&self) -> Option<String> {
        let failure = self.failure.lock().unwrap_or_else(PoisonError::into_inner);
        failure.as_ref().map(|why| format!("the last backup failed: {why}"))
    }
}

pub fn start(app: App) -> Result<Body> {
    let busy = |_| Error::new(StatusCode::CONFLICT, "another backup is under way");
    let alone = app.backups.running.clone().try_lock_owned().map_err(busy)?;
    let (near, far) = tokio::io::duplex(CHUNK);
    let task = tokio::spawn(async move {
        let failure = write(&app, near).await.err().map(|error| format!("{error:#}"));
        app.backups.failure.lock().unwrap_or_else(PoisonError::into_inner).clone_from(&failure);
        drop(alone);
        failure.map_or(Ok(Default::default()), |why| Err(io::Error::other(why)))
    });
    let end = stream::once(async { task.await? });
    Ok(Body::from_stream(ReaderStream::with_capacity(far, CHUNK).chain(end)))
}

async fn write(app: &App, out: DuplexStream) -> anyhow::Result<()> {
    let (sandboxes, home) = (&app.sandboxes, &app.home.root);
    let held = sandboxes.scratch()?;
    // Once for what is deleted while the database is being copied, and once for what is added.
    let hold = async || futures_util::future::try_join_all(HELD.map(|name| sandboxes.hold_folder(name, &held))).await;
    hold().await?;
    app.store.copy_into(&held).await?;
    hold().await?;
    app.memories.hold(&held.join(MEMORY)).await?;
    fs_err::copy(home.join(MASTER_KEY), held.join(MASTER_KEY))?;

    let out = BufWriter::with_capacity(CHUNK, SyncIoBridge::new(out));
    let writer = tokio::task::spawn_blocking(|| Writer::new(out)).await??;
    let records = Store::open(&held).await?;
    let written = add_machines(app, writer, &records).await;
    records.close().await;
    let mut writer = written?;

    for name in HELD.into_iter().chain([MEMORY, DATABASE]) {
        writer = add(writer, Writer::add_still, name, &held.join(name)).await?;
    }
    writer = add(writer, Writer::add_still, "boot/kernel", &home.join("boot/kernel")).await?;
    sandboxes.flush_audit().await;
    for entry in fs_err::read_dir(home)? {
        let (entry, cache) = (entry?, &app.home.cache);
        let name = entry.file_name().to_string_lossy().into_owned();
        let is_taken = NOT_AS_IT_IS.iter().chain(&HELD).any(|other| name == *other);
        if !is_taken && !NOT_BY_START.iter().any(|start| name.starts_with(start)) && entry.path() != *cache {
            writer = add(writer, Writer::add_changing, entry.file_name(), &entry.path()).await?;
        }
    }
    Ok(tokio::task::spawn_blocking(|| writer.finish()).await??)
}

/// Takes out of `records` whatever has been deleted since they were copied.
async fn add_machines(app: &App, mut writer: Writer, records: &Store) -> anyhow::Result<Writer> {
    for row in records.all_sandboxes::<Spec>().await? {
        let place = Path::new("sandboxes").join(&row.id);
        let Some(first) = copy(app, &row, records, true).await? else { continue };
        writer = add(writer, Writer::add_still, &place, &first.folder).await?;
        // In a tar the later of two entries counts.
        if first.has_changed()
            && let Some(second) = copy(app, &row, records, false).await?
        {
            let disk = DiskCopy::disk_name();
            writer = add(writer, Writer::add_still, place.join(disk), &second.folder.join(disk)).await?;
            second.folder.remove().await;
        }
        first.folder.remove().await;
    }
    for row in records.snapshots::<SnapshotSpec>(None).await? {
        match app.sandboxes.copy_snapshot(&row.id).await? {
            Some(copy) => writer = add(writer, Writer::add_still, Path::new("snapshots").join(&row.id), &copy).await?,
            None => records.remove_snapshot(&row.id).await?,
        }
    }
    Ok(writer)
}

async fn copy(app: &App, row: &SandboxRow<Spec>, records: &Store, may_lend: bool) -> anyhow::Result<Option<DiskCopy>> {
    app.sandboxes.copy_sandbox(row, records, may_lend).await.map_err(|error| {
        let advice = matches!(error, dormouse_sandbox::Error::DiskFull).then_some("; asleep, it needs no room");
        anyhow::anyhow!(
            "cannot copy sandbox {}: {:#}{}",
            row.id,
            anyhow::Error::from(error),
            advice.unwrap_or_default()
        )
    })
}

async fn add(
    mut writer: Writer,
    how: fn(&mut Writer, &Path, &Path) -> io::Result<()>,
    name: impl Into<PathBuf>,
    path: &Path,
) -> io::Result<Writer> {
    let (name, path) = (name.into(), path.to_owned());
    tokio::task::spawn_blocking(move || how(&mut writer, &name, &path).map(|()| writer)).await?
}
