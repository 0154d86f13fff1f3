//! Streams a backup of the running server's home.
//!
//! The database, the memories, and the disks of the sandboxes that have a chat or a memory are all as of one instant.
//! Any other disk is taken when the stream reaches it. The disk of a sandbox at rest is read where it lies.

use std::collections::HashMap;
use std::io::{self, BufWriter};
use std::path::{Component, Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use axum::body::Body;
use axum::http::StatusCode;
use dormouse_api::home::SCRATCH;
use dormouse_base::SandboxId;
use dormouse_sandbox::{Claim, DISK, Disks, SnapshotSpec, Spec, State};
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
const NOT_AS_IT_IS: [&str; 9] = [
    MEMORY,
    "sandboxes",
    "snapshots",
    "boot",
    "shapes",
    "spares",
    SCRATCH,
    "bench",
    "lost+found",
];
const NOT_BY_START: [&str; 6] = [
    DATABASE,
    crate::ballast::FILE,
    "server.log",
    "server.lock",
    "server.json",
    ".",
];
/// The longest that everyone waits for one sandbox or memory, before they go on and it is tried again.
const PATIENCE: Duration = Duration::from_secs(5);

type Writer = dormouse_backup::Writer<BufWriter<SyncIoBridge<DuplexStream>>>;

/// Holds the writer between its uses. A writer blocks even as it is dropped, so it is only ever on a blocking thread.
struct Output(Option<Writer>);

impl Output {
    async fn add(
        &mut self,
        how: fn(&mut Writer, &Path, &Path) -> io::Result<()>,
        name: impl Into<PathBuf>,
        path: &Path,
    ) -> io::Result<()> {
        let mut writer = self.0.take().ok_or(io::ErrorKind::BrokenPipe)?;
        let (name, path) = (name.into(), path.to_owned());
        let add = move || {
            how(&mut writer, &name, &path)?;
            io::Result::Ok(writer)
        };
        self.0 = Some(tokio::task::spawn_blocking(add).await??);
        Ok(())
    }

    async fn finish(mut self) -> io::Result<()> {
        let writer = self.0.take().ok_or(io::ErrorKind::BrokenPipe)?;
        tokio::task::spawn_blocking(|| writer.finish()).await?
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        if let Some(writer) = self.0.take() {
            tokio::task::spawn_blocking(|| drop(writer));
        }
    }
}

#[derive(Default)]
pub struct Backups {
    running: Arc<tokio::sync::Mutex<()>>,
    failure: Mutex<Option<String>>,
}

impl Backups {
    /// Why the last one failed, if it did. Its stream can only break off.
    pub fn notice(&self) -> Option<String> {
        let failure = self.failure.lock().unwrap_or_else(PoisonError::into_inner);
        failure
            .as_ref()
            .map(|why| format!("the last backup failed: {why}"))
    }
}

pub fn start(app: App) -> Result<Body> {
    let busy = |_| Error::new(StatusCode::CONFLICT, "another backup is under way");
    let alone = app.backups.running.clone().try_lock_owned().map_err(busy)?;
    let (near, far) = tokio::io::duplex(CHUNK);
    let task = tokio::spawn(async move {
        let failure = write(&app, near)
            .await
            .err()
            .map(|error| format!("{error:#}"));
        app.backups
            .failure
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .clone_from(&failure);
        drop(alone);
        failure.map_or(Ok(Default::default()), |why| Err(io::Error::other(why)))
    });
    let end = stream::once(async { task.await? });
    Ok(Body::from_stream(
        ReaderStream::with_capacity(far, CHUNK).chain(end),
    ))
}

async fn write(app: &App, out: DuplexStream) -> anyhow::Result<()> {
    let (sandboxes, home) = (&app.sandboxes, &app.home.root);
    let held = sandboxes.scratch()?;
    // Once for what is deleted while the database is being copied, and once for what is added.
    let hold = async || {
        futures_util::future::try_join_all(HELD.map(|name| sandboxes.hold_folder(name, &held)))
            .await
    };
    hold().await?;
    let claims = take_instant(app, &held).await?;
    hold().await?;
    fs_err::copy(home.join(MASTER_KEY), held.join(MASTER_KEY))?;

    let out = BufWriter::with_capacity(CHUNK, SyncIoBridge::new(out));
    let mut output = Output(Some(
        tokio::task::spawn_blocking(|| Writer::new(out)).await??,
    ));
    let records = Store::open(&held).await?;
    let written = add_machines(app, &mut output, &records, claims).await;
    records.close().await;
    written?;

    let mirrors = folder_of_mirrors(app);
    let taken: Vec<_> = HELD
        .into_iter()
        .chain([MEMORY, DATABASE])
        .chain(mirrors.as_deref())
        .collect();
    for name in &taken {
        output
            .add(Writer::add_still, name, &held.join(name))
            .await?;
    }
    output
        .add(Writer::add_still, "boot/kernel", &home.join("boot/kernel"))
        .await?;
    sandboxes.flush_audit().await;
    for entry in fs_err::read_dir(home)? {
        let (entry, cache) = (entry?, &app.home.cache);
        let name = entry.file_name().to_string_lossy().into_owned();
        let is_taken = NOT_AS_IT_IS
            .iter()
            .chain(&taken)
            .any(|other| name == *other);
        if !is_taken
            && !NOT_BY_START.iter().any(|start| name.starts_with(start))
            && entry.path() != *cache
        {
            output
                .add(Writer::add_changing, entry.file_name(), &entry.path())
                .await?;
        }
    }
    Ok(output.finish().await?)
}

/// The name of the home's folder that has the memories' mirrors, if they are in the home.
fn folder_of_mirrors(app: &App) -> Option<String> {
    let within_home = app
        .memories
        .storage()
        .folder
        .as_ref()?
        .strip_prefix(&app.home.root)
        .ok()?;
    match within_home.components().next()? {
        Component::Normal(name) => name.to_str().map(str::to_owned),
        _ => None,
    }
}

/// Puts the database and the memories into `held`, and returns claims on the disks of the same instant.
async fn take_instant(app: &App, held: &Path) -> anyhow::Result<HashMap<SandboxId, Claim>> {
    let (standstill, memories) = loop {
        app.sandboxes.wait_for_steps().await?;
        let stop_everything = async {
            let standstill = app.sandboxes.stand_still().await?;
            anyhow::Ok((standstill, app.memories.hold().await))
        };
        match tokio::time::timeout(PATIENCE, stop_everything).await {
            Ok(stopped) => break stopped?,
            Err(_) => {
                tracing::info!(
                    "the backup waits for a sandbox or a memory that is in the middle of a step"
                )
            }
        }
        tokio::time::sleep(PATIENCE).await;
    };
    let copying = app.store.begin_copy(held).await;
    let claims = standstill.claim_disks().await?;
    // A restored server would take in whatever a later mirror had.
    if let Some(name) = folder_of_mirrors(app) {
        app.sandboxes.hold_folder(&name, held).await?;
    }
    memories.link_into(&held.join(MEMORY)).await?;
    copying.await?;
    Ok(claims)
}

/// Takes out of `records` whatever has been deleted since they were copied.
async fn add_machines(
    app: &App,
    output: &mut Output,
    records: &Store,
    mut claims: HashMap<SandboxId, Claim>,
) -> anyhow::Result<()> {
    let mut rows = records.all_sandboxes::<Spec>().await?;
    // A claim may hold a copy, or cost one at any moment, so those go first.
    rows.sort_by_key(|row| !claims.contains_key(&row.id));
    for row in rows {
        let claim = claims.remove(&row.id);
        add_sandbox(app, output, records, &row, claim).await?;
    }
    for row in records.snapshots::<SnapshotSpec>(None).await? {
        match app.sandboxes.copy_snapshot(&row.id).await? {
            Some(copy) => {
                output
                    .add(
                        Writer::add_still,
                        Path::new("snapshots").join(&row.id),
                        &copy,
                    )
                    .await?
            }
            None => records.remove_snapshot(&row.id).await?,
        }
    }
    Ok(())
}

async fn add_sandbox(
    app: &App,
    output: &mut Output,
    records: &Store,
    row: &SandboxRow<Spec>,
    claim: Option<Claim>,
) -> anyhow::Result<()> {
    let open = async {
        match app.sandboxes.disks_for_backup(row, claim)? {
            Disks::ReadOnly(folder) => Ok((folder, None)),
            Disks::All(claim) => Ok((claim.open().await?, Some(claim))),
        }
    };
    let (folder, claim) = match open.await {
        Ok(opened) => opened,
        Err(dormouse_sandbox::Error::NotFound(_)) => {
            records.remove_sandbox(&row.id).await?;
            return Ok(());
        }
        Err(error) => return Err(cannot_copy(row, error)),
    };
    let place = Path::new("sandboxes").join(&row.id);
    output.add(Writer::add_still, &place, &folder).await?;
    folder.remove().await;

    let Some(claim) = claim else { return Ok(()) };
    records
        .set_sandbox_phase(&row.id, State::Cold.name(), None)
        .await?;
    match claim.replacement().await {
        Ok(None) => {}
        // In a tar the later of two entries counts.
        Ok(Some(copy)) => {
            output
                .add(Writer::add_still, place.join(DISK), &copy.join(DISK))
                .await?;
            copy.remove().await;
        }
        Err(error) => return Err(cannot_copy(row, error)),
    }
    Ok(())
}

fn cannot_copy(row: &SandboxRow<Spec>, error: dormouse_sandbox::Error) -> anyhow::Error {
    let advice = if matches!(error, dormouse_sandbox::Error::DiskFull) {
        "; asleep, it needs no room"
    } else {
        ""
    };
    anyhow::anyhow!(
        "cannot copy sandbox {}: {:#}{advice}",
        row.id,
        anyhow::Error::from(error)
    )
}
