//! Keeps the clone in a sandbox in step with its memory, by running a script there.

use std::time::Duration;

use crate::AGENT_LABEL;
use dormouse_link::message::{ByteBuf, Mode, Output, Spawn, Status, Stderr};
use dormouse_sandbox::Lease;

use super::AgentMemory;

const SYNC: &str = include_str!("../../../../recipes/memory/sync.sh");
const PREPARE: &str = include_str!("../../../../recipes/memory/prepare.sh");
const EMPTY: &str = include_str!("../../../../recipes/memory/empty.sh");
/// The script's status when root has yet to make the folder.
const NOT_PREPARED: Status = Status::Code(3);
/// The script's line for a clone that has work on other branches or in stashes, which no save takes.
const HAS_SET_ASIDE: &str = "work is set aside";
const MAX_SAID: usize = 2000;
/// Past this many, what is known of clones is dropped, which only costs each a fetch.
const MAX_KNOWN: usize = 10_000;

/// How long a sync after a boot or a wake may take, which may be the first clone of a large memory.
pub const ARRIVAL_TIMEOUT: Duration = Duration::from_secs(1200);

/// The message of the commit, and how long it may all take. The first clone of a large memory is the slowest.
pub type Occasion = (&'static str, Duration);
pub const ARRIVING: Occasion = ("Save what was left uncommitted", ARRIVAL_TIMEOUT);
pub const AFTER_A_TURN: Occasion = ("Save what a turn has written", Duration::from_secs(300));
pub const LEAVING: Occasion = ("Save before the sandbox stops", Duration::from_secs(120));

#[derive(Clone)]
pub struct Synced {
    commit: String,
    /// Where what it pushed has met another's change. Not every such file has marks in it.
    pub conflicts: Vec<String>,
    has_set_aside: bool,
}

/// Returns how it ended, and the end of what it said.
async fn run(
    lease: &Lease,
    user: &str,
    script: &str,
    words: &[&str],
    patience: Duration,
) -> Result<(Status, String), String> {
    let spawn = Spawn {
        id: dormouse_base::new_id('p'),
        argv: ["/bin/sh", "-c", script, "memory"]
            .iter()
            .chain(words)
            .map(|word| ByteBuf::from(*word))
            .collect(),
        user: user.into(),
        cwd: Some("/".into()),
        stderr: Stderr::Merged,
        mode: Mode::Detached,
        timeout_ms: patience.as_millis().try_into().ok(),
        ..Spawn::default()
    };
    let follow = async {
        let (mut output, mut said) = (lease.spawn_attached(spawn).await?, Vec::new());
        loop {
            match output.next().await? {
                Output::End(exit) => {
                    return Ok((
                        exit.status,
                        String::from_utf8_lossy(&said).trim().to_owned(),
                    ));
                }
                Output::Data { bytes, .. } => said.extend_from_slice(&bytes),
                Output::Gap(_) => {}
            }
            said.drain(..said.len().saturating_sub(MAX_SAID));
            output.acknowledge(output.offset).await;
        }
    };
    let ran = tokio::time::timeout(patience, follow)
        .await
        .map_err(|_| format!("git took over {} s", patience.as_secs()))?;
    ran.map_err(|error: dormouse_sandbox::Error| error.to_string())
}

async fn run_emptying(lease: &Lease, step: &str) -> Result<(), String> {
    match run(lease, "root", EMPTY, &[step], LEAVING.1).await? {
        (Status::Code(0), _) => Ok(()),
        (status, said) => Err(format!("emptying /memory ended with {status}: {said}")),
    }
}

/// Call it before the clone is copied out.
pub async fn mark_time(lease: &Lease) -> Result<(), String> {
    run_emptying(lease, "mark").await
}

/// Removes the clone, but for the files that have been written since [`mark_time`]. The next sync makes a new one.
pub async fn empty(lease: &Lease) -> Result<(), String> {
    run_emptying(lease, "empty").await
}

impl AgentMemory {
    pub(super) fn last_sync(&self, sandbox: &str) -> Option<Result<Synced, String>> {
        self.clones.lock().get(sandbox).cloned()
    }

    /// Does nothing if the clone is known to have all that the memory has.
    pub(crate) async fn refresh(&self, lease: &Lease) -> Result<(), String> {
        let is_current = self.memory_of(lease).is_some_and(
            |memory| matches!(self.last_sync(&lease.sandbox.id), Some(Ok(synced)) if synced.commit == memory.head()),
        );
        if is_current {
            Ok(())
        } else {
            self.sync(lease, ARRIVING).await
        }
    }

    pub(crate) async fn save_after_turn(&self, lease: &Lease) -> Result<(), String> {
        self.sync(lease, AFTER_A_TURN).await
    }

    pub(super) async fn sync(&self, lease: &Lease, occasion: Occasion) -> Result<(), String> {
        self.run_sync(lease, occasion).await.map(drop)
    }

    /// Returns false if the clone also has work on other branches or in stashes.
    pub(super) async fn save_before_stopping(&self, lease: &Lease) -> Result<bool, String> {
        let synced = self.run_sync(lease, LEAVING).await?;
        Ok(synced.is_none_or(|synced| !synced.has_set_aside))
    }

    /// Returns `None` if its memory has been erased.
    async fn run_sync(
        &self,
        lease: &Lease,
        (message, patience): Occasion,
    ) -> Result<Option<Synced>, String> {
        let (Some(memory), sandbox) = (self.memory_of(lease), &lease.sandbox) else {
            return Ok(None);
        };
        let _alone = self.lock(&sandbox.id).await;
        let author = sandbox
            .spec
            .labels
            .get(AGENT_LABEL)
            .or(sandbox.name.as_ref())
            .map_or(sandbox.id.as_str(), String::as_str);
        let stopping = if message == LEAVING.0 { "stopping" } else { "" };
        let words = [&*memory.id, author, message, stopping];
        let synced = async {
            let mut ran = run(lease, "", SYNC, &words, patience).await?;
            if let (NOT_PREPARED, ids) = &ran {
                ran = match run(lease, "root", PREPARE, &[ids], patience).await? {
                    (Status::Code(0), _) => run(lease, "", SYNC, &words, patience).await?,
                    failed => failed,
                };
            }
            match ran {
                (Status::Code(0), said) => {
                    let met = said.lines().filter_map(|line| {
                        line.strip_prefix("remote: conflict in ")?
                            .rsplit_once(": both")
                    });
                    Ok(Synced {
                        commit: said.lines().last().unwrap_or_default().into(),
                        conflicts: met.map(|(path, _)| path.into()).collect(),
                        has_set_aside: said.lines().any(|line| line == HAS_SET_ASIDE),
                    })
                }
                (status, said) if said.is_empty() => Err(format!("git ended with {status}")),
                (_, said) => Err(said
                    .split(char::is_control)
                    .filter(|line| !line.is_empty())
                    .collect::<Vec<_>>()
                    .join("; ")),
            }
        };
        let mut synced = synced.await;
        // The agent is told of them before its next message, and that turn's end clears them.
        if let (Ok(now), Some(Ok(before))) = (
            &mut synced,
            self.last_sync(&lease.sandbox.id)
                .filter(|_| message != AFTER_A_TURN.0),
        ) {
            now.conflicts.extend(before.conflicts.into_iter().take(20));
        }
        let mut clones = self.clones.lock();
        if clones.len() >= MAX_KNOWN {
            clones.clear();
        }
        clones.insert(sandbox.id.clone(), synced.clone());
        synced.map(Some)
    }
}
