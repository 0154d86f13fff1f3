//! Streams a backup of the running server's home.
//!
//! The database, the memories, and the disks of the sandboxes that have a chat or a memory are all
//! as of one instant. Any other disk is taken when the stream reaches it. The disk of a sandbox at
//! rest is read where it lies.

use std::collections::HashMap;
use std::io::{self, BufWriter};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use dormouse_api::home::SCRATCH;
use dormouse_base::{SandboxId, blocking};
use dormouse_sandbox::{BackupClaim, DISK, Disks, ScratchFolder, SnapshotSpec, Spec, State};
use dormouse_store::{DATABASE, MASTER_KEY, SandboxRow, Store};
use futures_util::future::try_join_all;
use futures_util::{Stream, StreamExt};
use parking_lot::Mutex;
use tokio::io::DuplexStream;
use tokio_util::io::{ReaderStream, SyncIoBridge};
use tracing::Instrument;

use crate::{Error, Node, Result, ballast};

const CHUNK: usize = 256 * 1024;
/// The folders of files that never change, and that the database names.
const IMMUTABLE_FOLDERS: [&str; 2] = ["files", "disks"];
const MEMORY: &str = "memory";
const KERNEL: &str = "boot/kernel";
/// The entries of a home that are not copied as they are. Each is backed up in another way, can be
/// made again, or belongs to this run of the server.
const SKIPPED_NAMES: [&str; 9] = [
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
/// An entry of a home whose name starts with one of these is not copied as it is either.
const SKIPPED_PREFIXES: [&str; 6] = [
    DATABASE,
    ballast::FILE,
    "server.log",
    "server.lock",
    "server.json",
    ".",
];
/// The longest that all sandboxes and memories are held up for one that is busy. They then go on
/// for as long again, before the next attempt.
const STANDSTILL_TIMEOUT: Duration = Duration::from_secs(5);

type Writer = dormouse_backup::Writer<BufWriter<SyncIoBridge<DuplexStream>>>;

/// The state of a node's backups, of which one runs at a time.
#[derive(Default)]
pub struct Backups {
    running: Arc<tokio::sync::Mutex<()>>,
    last_failure: Mutex<Option<String>>,
}

impl Backups {
    /// Says why the last backup failed, if it did. Its stream could only break off.
    pub fn notice(&self) -> Option<String> {
        let reason = self.last_failure.lock().clone()?;
        Some(format!("the last backup failed: {reason}"))
    }
}

/// Starts a backup, and returns its bytes. If the backup fails, the stream ends with an error.
pub fn stream(
    node: &Arc<Node>,
) -> Result<impl Stream<Item = io::Result<Bytes>> + Send + 'static + use<>> {
    let Ok(running) = node.backups.running.clone().try_lock_owned() else {
        return Err(Error::Conflict("another backup is under way".into()));
    };

    let (write_end, read_end) = tokio::io::duplex(CHUNK);
    let node = node.clone();
    let backup = async move {
        let outcome = run(&node, write_end).await;
        drop(running);
        outcome
    };
    let task = tokio::spawn(backup.in_current_span());

    let content = ReaderStream::with_capacity(read_end, CHUNK);
    let outcome = futures_util::stream::once(async move {
        task.await??;
        io::Result::Ok(Bytes::new())
    });
    Ok(content.chain(outcome))
}

/// Writes a backup, and records how that went.
async fn run(node: &Node, pipe: DuplexStream) -> io::Result<()> {
    tracing::info!("backup started");
    let outcome = write_backup(node, pipe).await;
    let failure = outcome.err().map(|error| format!("{error:#}"));
    node.backups.last_failure.lock().clone_from(&failure);

    if let Some(error) = failure {
        tracing::warn!(%error, "backup failed");
        return Err(io::Error::other(error));
    }
    tracing::info!("backup finished");
    Ok(())
}

async fn write_backup(node: &Node, pipe: DuplexStream) -> anyhow::Result<()> {
    let home = &node.home.root;
    let staging = node.sandboxes.scratch()?;

    // The first pass keeps what is deleted while the database is being copied, and the second
    // picks up what is added.
    link_immutable_folders(node, &staging).await?;
    let claims = capture_instant(node, &staging).await?;
    link_immutable_folders(node, &staging).await?;
    fs_err::copy(home.join(MASTER_KEY), staging.join(MASTER_KEY))?;

    let mut archive = Archive::new(pipe).await?;
    let records = Store::open(&staging).await?;
    let added = add_machines(node, &mut archive, &records, claims).await;
    records.close().await;
    added?;

    let mirrors = folder_of_mirrors(node);
    let mut staged = IMMUTABLE_FOLDERS.to_vec();
    staged.extend([MEMORY, DATABASE]);
    staged.extend(mirrors.as_deref());
    for name in &staged {
        archive.add_still(name, &staging.join(name)).await?;
    }
    archive.add_still(KERNEL, &home.join(KERNEL)).await?;

    node.sandboxes.flush_audit().await;
    add_rest_of_home(node, &mut archive, &staged).await?;
    Ok(archive.finish().await?)
}

async fn link_immutable_folders(node: &Node, staging: &Path) -> anyhow::Result<()> {
    let linking = IMMUTABLE_FOLDERS.map(|name| node.sandboxes.hold_folder(name, staging));
    try_join_all(linking).await?;
    Ok(())
}

/// The name of the home's folder that has the memories' mirrors, if they are in the home.
fn folder_of_mirrors(node: &Node) -> Option<String> {
    let folder = node.memories.storage().folder.as_ref()?;
    let within_home = folder.strip_prefix(&node.home.root).ok()?;
    match within_home.components().next()? {
        Component::Normal(name) => name.to_str().map(str::to_owned),
        _ => None,
    }
}

/// Puts the database and the memories into `staging`, and returns claims on the disks as they were
/// at the same instant.
async fn capture_instant(
    node: &Node,
    staging: &Path,
) -> anyhow::Result<HashMap<SandboxId, BackupClaim>> {
    let (standstill, memories) = loop {
        node.sandboxes.wait_for_steps().await?;
        let stop_everything = async {
            let standstill = node.sandboxes.stand_still().await?;
            let memories = node.memories.hold().await;
            anyhow::Ok((standstill, memories))
        };
        if let Ok(stopped) = tokio::time::timeout(STANDSTILL_TIMEOUT, stop_everything).await {
            break stopped?;
        }
        tracing::info!(
            "the backup waits for a sandbox or a memory that is in the middle of a step"
        );
        tokio::time::sleep(STANDSTILL_TIMEOUT).await;
    };

    let copying_database = node.store.begin_copy(staging).await;
    let claims = standstill.claim_disks().await?;
    // The mirrors belong to the instant too. A restored server would take in whatever a later
    // mirror had.
    if let Some(name) = folder_of_mirrors(node) {
        node.sandboxes.hold_folder(&name, staging).await?;
    }
    memories.link_into(&staging.join(MEMORY)).await?;
    copying_database.await?;
    Ok(claims)
}

/// Adds the sandboxes and the snapshots that `records`, the backup's database, lists. Those that
/// have been deleted since it was copied are taken out of it.
async fn add_machines(
    node: &Node,
    archive: &mut Archive,
    records: &Store,
    mut claims: HashMap<SandboxId, BackupClaim>,
) -> anyhow::Result<()> {
    let mut rows = records.all_sandboxes::<Spec>().await?;
    // A claim may hold a copy of its disk, or cost one at any moment, so claimed disks go first.
    rows.sort_by_key(|row| !claims.contains_key(&row.id));
    for row in rows {
        let claim = claims.remove(&row.id);
        add_sandbox(node, archive, records, &row, claim).await?;
    }

    for row in records.snapshots::<SnapshotSpec>(None).await? {
        let name = Path::new("snapshots").join(&row.id);
        match node.sandboxes.copy_snapshot(&row.id).await? {
            Some(copy) => archive.add_still(name, &copy).await?,
            None => records.remove_snapshot(&row.id).await?,
        }
    }
    Ok(())
}

async fn add_sandbox(
    node: &Node,
    archive: &mut Archive,
    records: &Store,
    row: &SandboxRow<Spec>,
    claim: Option<BackupClaim>,
) -> anyhow::Result<()> {
    let (folder, claim) = match open_disks(node, row, claim).await {
        Ok(opened) => opened,
        Err(dormouse_sandbox::Error::NotFound(_)) => {
            records.remove_sandbox(&row.id).await?;
            return Ok(());
        }
        Err(error) => return Err(cannot_copy(&row.id, error)),
    };
    let name = Path::new("sandboxes").join(&row.id);
    archive.add_still(&name, &folder).await?;
    folder.remove().await;

    let Some(claim) = claim else { return Ok(()) };
    records
        .set_sandbox_phase(&row.id, State::Cold.name(), None)
        .await?;

    // A sandbox that woke while its disk was being read has left a copy of the disk as it was.
    let replacement = claim.replacement().await;
    if let Some(copy) = replacement.map_err(|error| cannot_copy(&row.id, error))? {
        // In a tar, the later of two entries counts.
        archive.add_still(name.join(DISK), &copy.join(DISK)).await?;
        copy.remove().await;
    }
    Ok(())
}

/// Returns a folder with a sandbox's disks, and the claim on its writable disk if that is there.
async fn open_disks(
    node: &Node,
    row: &SandboxRow<Spec>,
    claim: Option<BackupClaim>,
) -> Result<(ScratchFolder, Option<BackupClaim>), dormouse_sandbox::Error> {
    match node.sandboxes.disks_for_backup(row, claim)? {
        Disks::ReadOnly(folder) => Ok((folder, None)),
        Disks::All(claim) => {
            let folder = claim.open().await?;
            Ok((folder, Some(claim)))
        }
    }
}

fn cannot_copy(sandbox: &SandboxId, error: dormouse_sandbox::Error) -> anyhow::Error {
    let advice = match error {
        dormouse_sandbox::Error::DiskFull => "; asleep, it needs no room",
        _ => "",
    };
    let error = anyhow::Error::from(error);
    anyhow::anyhow!("cannot copy sandbox {sandbox}: {error:#}{advice}")
}

/// Adds the entries of the home that no earlier step has covered, such as its configuration.
async fn add_rest_of_home(node: &Node, archive: &mut Archive, staged: &[&str]) -> io::Result<()> {
    for entry in fs_err::read_dir(&node.home.root)? {
        let entry = entry?;
        let path = entry.path();
        let name = entry.file_name().to_string_lossy().into_owned();
        if is_skipped(&name) || staged.contains(&name.as_str()) || path == node.home.cache {
            continue;
        }
        archive.add_changing(entry.file_name(), &path).await?;
    }
    Ok(())
}

fn is_skipped(name: &str) -> bool {
    let mut prefixes = SKIPPED_PREFIXES.iter();
    SKIPPED_NAMES.contains(&name) || prefixes.any(|prefix| name.starts_with(prefix))
}

/// The backup file that is being written.
///
/// Its writer blocks, even as it is dropped, so every use of the writer is on a blocking thread.
struct Archive {
    /// Absent while a blocking thread has the writer, and after a failure.
    writer: Option<Writer>,
}

impl Archive {
    async fn new(pipe: DuplexStream) -> anyhow::Result<Self> {
        let pipe = BufWriter::with_capacity(CHUNK, SyncIoBridge::new(pipe));
        let writer = blocking(move || Writer::new(pipe)).await?;
        Ok(Self {
            writer: Some(writer),
        })
    }

    /// Adds a file or a folder that nothing is writing to.
    async fn add_still(&mut self, name: impl Into<PathBuf>, path: &Path) -> io::Result<()> {
        self.add(Writer::add_still, name.into(), path).await
    }

    /// Adds a file or a folder that may change while it is read.
    async fn add_changing(&mut self, name: impl Into<PathBuf>, path: &Path) -> io::Result<()> {
        self.add(Writer::add_changing, name.into(), path).await
    }

    async fn add(
        &mut self,
        method: fn(&mut Writer, &Path, &Path) -> io::Result<()>,
        name: PathBuf,
        path: &Path,
    ) -> io::Result<()> {
        let mut writer = self.writer.take().ok_or(io::ErrorKind::BrokenPipe)?;
        let path = path.to_owned();
        let add = move || {
            method(&mut writer, &name, &path)?;
            io::Result::Ok(writer)
        };
        self.writer = Some(blocking(add).await?);
        Ok(())
    }

    async fn finish(mut self) -> io::Result<()> {
        let writer = self.writer.take().ok_or(io::ErrorKind::BrokenPipe)?;
        blocking(move || writer.finish()).await
    }
}

impl Drop for Archive {
    fn drop(&mut self) {
        if let Some(writer) = self.writer.take() {
            tokio::task::spawn_blocking(move || drop(writer));
        }
    }
}
