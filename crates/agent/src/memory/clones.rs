//! Keeps the clone in a sandbox in step with its memory, by running scripts there.

use std::time::Duration;

use dormouse_base::{SandboxId, new_id};
use dormouse_link::message::{ByteBuf, Mode, Output, Spawn, Status, Stderr};
use dormouse_memory::Memory;
use dormouse_sandbox::{Error as SandboxError, Lease, Sandbox};

use super::AgentMemory;
use super::error::MemorySyncError;
use crate::AGENT_LABEL;

/// Commits, pushes and pulls, and prints the clone's commit last.
const SYNC: Script = Script {
    text: include_str!("../../../../recipes/memory/sync.sh"),
    user: DEFAULT_USER,
};
/// Makes `/memory` for the user who runs [`SYNC`].
const PREPARE: Script = Script {
    text: include_str!("../../../../recipes/memory/prepare.sh"),
    user: "root",
};
/// Removes the clone, in two steps.
const EMPTY: Script = Script {
    text: include_str!("../../../../recipes/memory/empty.sh"),
    user: "root",
};
/// Stands for the user that the sandbox's spec names.
const DEFAULT_USER: &str = "";

/// The status of [`SYNC`] when root has yet to make the folder.
const NOT_PREPARED: Status = Status::Code(3);
/// What [`SYNC`] prints if the clone has work on other branches or in stashes, which no save takes.
const SET_ASIDE_LINE: &str = "work is set aside";
/// How much of the end of a script's output is kept.
const MAX_OUTPUT_BYTES: usize = 2000;
/// How many of one sync's conflicts are carried over to the next.
const MAX_CARRIED_CONFLICTS: usize = 20;
/// Past this many clones, all that is known of them is dropped, which only costs each a fetch.
const MAX_KNOWN_CLONES: usize = 10_000;

/// How long a sync after a boot or a wake may take, which may be the first clone of a large memory.
pub const ARRIVAL_TIMEOUT: Duration = Duration::from_secs(1200);

/// Why a clone is synced.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SyncReason {
    /// The clone is about to be used.
    Arriving,
    AfterTurn,
    /// The sandbox is about to stop running.
    Stopping,
}

impl SyncReason {
    fn commit_message(self) -> &'static str {
        match self {
            Self::Arriving => "Save what was left uncommitted",
            Self::AfterTurn => "Save what a turn has written",
            Self::Stopping => "Save before the sandbox stops",
        }
    }

    fn timeout(self) -> Duration {
        match self {
            Self::Arriving => ARRIVAL_TIMEOUT,
            Self::AfterTurn => Duration::from_secs(300),
            Self::Stopping => Duration::from_secs(120),
        }
    }
}

/// The state of a clone after a sync.
#[derive(Clone)]
pub struct CloneState {
    commit: String,
    /// The paths at which the clone's changes met someone else's. Not every such file has conflict
    /// markers in it.
    pub conflicts: Vec<String>,
    /// Whether the clone has work on other branches or in stashes.
    has_set_aside: bool,
}

impl CloneState {
    /// Reads what a successful run of [`SYNC`] has printed.
    fn parse(output: &str) -> Self {
        Self {
            commit: output.lines().next_back().unwrap_or_default().into(),
            conflicts: output.lines().filter_map(conflict_path).collect(),
            has_set_aside: output.lines().any(|line| line == SET_ASIDE_LINE),
        }
    }
}

/// The path in a line by which the host has reported a conflict to git.
fn conflict_path(line: &str) -> Option<String> {
    let report = line.strip_prefix("remote: conflict in ")?;
    let (path, _) = report.rsplit_once(": both")?;
    Some(path.into())
}

impl AgentMemory {
    /// The result of the last sync of a sandbox's clone, if this server knows it.
    pub(super) fn last_sync(
        &self,
        sandbox: &SandboxId,
    ) -> Option<Result<CloneState, MemorySyncError>> {
        self.clones.lock().get(sandbox).cloned()
    }

    /// Syncs the clone, unless it is known to have all that the memory has.
    pub(crate) async fn refresh(&self, lease: &Lease) -> Result<(), MemorySyncError> {
        if self.is_up_to_date(lease) {
            return Ok(());
        }
        self.sync(lease, SyncReason::Arriving).await
    }

    fn is_up_to_date(&self, lease: &Lease) -> bool {
        let Some(memory) = self.memory_of(lease) else {
            return false;
        };
        match self.last_sync(&lease.sandbox.id) {
            Some(Ok(synced)) => synced.commit == memory.head(),
            Some(Err(_)) | None => false,
        }
    }

    pub(crate) async fn save_after_turn(&self, lease: &Lease) -> Result<(), MemorySyncError> {
        self.sync(lease, SyncReason::AfterTurn).await
    }

    /// Saves the clone. Returns false if it also has work on other branches or in stashes.
    pub(super) async fn save_before_stopping(
        &self,
        lease: &Lease,
    ) -> Result<bool, MemorySyncError> {
        let synced = self.sync_and_record(lease, SyncReason::Stopping).await?;
        Ok(synced.is_none_or(|synced| !synced.has_set_aside))
    }

    pub(super) async fn sync(
        &self,
        lease: &Lease,
        reason: SyncReason,
    ) -> Result<(), MemorySyncError> {
        self.sync_and_record(lease, reason).await?;
        Ok(())
    }

    /// Syncs the clone, and records the result. Returns `None` if its memory has been erased.
    async fn sync_and_record(
        &self,
        lease: &Lease,
        reason: SyncReason,
    ) -> Result<Option<CloneState>, MemorySyncError> {
        let Some(memory) = self.memory_of(lease) else {
            return Ok(None);
        };
        let sandbox = &lease.sandbox.id;
        let _lock = self.lock(sandbox).await;
        let mut result = run_sync(lease, &memory, reason).await;
        // The text of a failure is git's, and may quote the names of notes, so it is not logged.
        tracing::debug!(%sandbox, succeeded = result.is_ok(), "memory's clone synced");

        // The agent is told of conflicts before its next message, and that turn's end clears them.
        if reason != SyncReason::AfterTurn
            && let Ok(synced) = &mut result
            && let Some(Ok(earlier)) = self.last_sync(sandbox)
        {
            let carried = earlier.conflicts.into_iter().take(MAX_CARRIED_CONFLICTS);
            synced.conflicts.extend(carried);
        }
        self.record_sync(sandbox, result.clone());
        result.map(Some)
    }

    fn record_sync(&self, sandbox: &SandboxId, result: Result<CloneState, MemorySyncError>) {
        let mut clones = self.clones.lock();
        if clones.len() >= MAX_KNOWN_CLONES {
            clones.clear();
        }
        clones.insert(sandbox.clone(), result);
    }
}

/// Runs [`SYNC`], and has root make the folder if that turns out to be missing.
async fn run_sync(
    lease: &Lease,
    memory: &Memory,
    reason: SyncReason,
) -> Result<CloneState, MemorySyncError> {
    let timeout = reason.timeout();
    let mode = match reason {
        SyncReason::Stopping => "stopping",
        SyncReason::Arriving | SyncReason::AfterTurn => "",
    };
    let author = commit_author(&lease.sandbox);
    let arguments = [memory.id.as_str(), author, reason.commit_message(), mode];

    let mut finished = SYNC.run(lease, &arguments, timeout).await?;
    if finished.status == NOT_PREPARED {
        // The script has printed the ids of the user and the group that are to own the folder.
        let owner_ids = finished.output.as_str();
        let prepared = PREPARE.run(lease, &[owner_ids], timeout).await?;
        prepared.check_git()?;
        finished = SYNC.run(lease, &arguments, timeout).await?;
    }
    finished.check_git()?;
    Ok(CloneState::parse(&finished.output))
}

/// The name in a sandbox's commits: its agent's name, or else its own name, or else its id.
fn commit_author(sandbox: &Sandbox) -> &str {
    let agent = sandbox.spec.labels.get(AGENT_LABEL);
    match agent.or(sandbox.name.as_ref()) {
        Some(name) => name.as_str(),
        None => sandbox.id.as_str(),
    }
}

/// Marks the present time for [`empty`]. Call it before the clone is copied out.
pub async fn mark_time(lease: &Lease) -> Result<(), MemorySyncError> {
    run_emptying_step(lease, "mark").await
}

/// Removes the clone, except for the files that have been written since [`mark_time`].
///
/// The next sync makes a new clone.
pub async fn empty(lease: &Lease) -> Result<(), MemorySyncError> {
    run_emptying_step(lease, "empty").await
}

async fn run_emptying_step(lease: &Lease, step: &str) -> Result<(), MemorySyncError> {
    let timeout = SyncReason::Stopping.timeout();
    let Finished { status, output } = EMPTY.run(lease, &[step], timeout).await?;
    if status != Status::Code(0) {
        return Err(MemorySyncError::Emptying { status, output });
    }
    Ok(())
}

/// A shell script, and the user in the sandbox who runs it.
#[derive(Clone, Copy)]
struct Script {
    text: &'static str,
    user: &'static str,
}

/// How a script ended.
struct Finished {
    status: Status,
    /// The end of what the script printed.
    output: String,
}

impl Script {
    async fn run(
        self,
        lease: &Lease,
        arguments: &[&str],
        timeout: Duration,
    ) -> Result<Finished, MemorySyncError> {
        let mut argv = Vec::from(["/bin/sh", "-c", self.text, "memory"].map(ByteBuf::from));
        argv.extend(arguments.iter().copied().map(ByteBuf::from));
        let spawn = Spawn {
            id: new_id('p'),
            argv,
            user: self.user.into(),
            cwd: Some("/".into()),
            stderr: Stderr::Merged,
            mode: Mode::Detached,
            timeout_ms: timeout.as_millis().try_into().ok(),
            ..Spawn::default()
        };

        match tokio::time::timeout(timeout, run_to_end(lease, spawn)).await {
            Ok(Ok(finished)) => Ok(finished),
            Ok(Err(error)) => Err(MemorySyncError::Sandbox(error)),
            Err(_elapsed) => {
                let seconds = timeout.as_secs();
                Err(MemorySyncError::GitTimeout { seconds })
            }
        }
    }
}

async fn run_to_end(lease: &Lease, spawn: Spawn) -> Result<Finished, SandboxError> {
    let mut process = lease.spawn_attached(spawn).await?;
    let mut printed = Vec::new();
    let status = loop {
        match process.next().await? {
            Output::End(exit) => break exit.status,
            Output::Data { bytes, .. } => printed.extend_from_slice(&bytes),
            Output::Gap(_) => {}
        }
        let excess = printed.len().saturating_sub(MAX_OUTPUT_BYTES);
        printed.drain(..excess);
        process.acknowledge(process.offset).await;
    };
    let output = String::from_utf8_lossy(&printed).trim().to_owned();
    Ok(Finished { status, output })
}

impl Finished {
    /// Fails unless the script succeeded, with git's own words on one line.
    fn check_git(&self) -> Result<(), MemorySyncError> {
        let Self { status, output } = self;
        if *status == Status::Code(0) {
            return Ok(());
        }
        if output.is_empty() {
            return Err(MemorySyncError::GitStatus(*status));
        }
        let lines: Vec<&str> = output
            .split(char::is_control)
            .filter(|line| !line.is_empty())
            .collect();
        Err(MemorySyncError::Git(lines.join("; ")))
    }
}
