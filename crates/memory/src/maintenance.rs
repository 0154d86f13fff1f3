//! The background work that memories need: mirroring, repacking, indexing and compacting.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use dormouse_base::MemoryId;
use futures_util::StreamExt;
use tokio::sync::Semaphore;
use tokio_util::task::AbortOnDropHandle;

use crate::memories::Memories;
use crate::memory::Memory;

const MIN_POLL_INTERVAL: Duration = Duration::from_secs(1);
/// How many memories have one kind of work done at once.
const CONCURRENCY: usize = 4;

impl Memories {
    /// Brings the storage up to date, for a shutdown. What fails is in the log, and is done after
    /// the next start.
    pub async fn flush(&self) {
        let mut behind = self.all();
        behind.retain(|memory| memory.has_commits() && memory.is_behind());
        futures_util::stream::iter(behind)
            .for_each_concurrent(CONCURRENCY, |memory| async move {
                let _ = memory.flush().await;
            })
            .await;
    }

    /// Runs for as long as the server does. Each failure is logged, is shown in the memory's
    /// status, and is tried again.
    pub async fn run_maintenance(self: Arc<Self>) {
        let interval = MIN_POLL_INTERVAL.max(self.settings.mirror_after / 6);
        let mut compactions = TaskPool::new();
        let mut mirrorings = TaskPool::new();
        loop {
            tokio::time::sleep(interval).await;
            for memory in self.all() {
                if !memory.has_commits() {
                    continue;
                }
                if compactions.is_idle(&memory.id) && memory.poll_compaction_due() {
                    compactions.spawn(&memory.id, compact(memory.clone()));
                }
                if mirrorings.is_idle(&memory.id) && memory.poll_mirror_due() {
                    mirrorings.spawn(&memory.id, mirror(memory.clone()));
                }
            }
        }
    }
}

async fn compact(memory: Arc<Memory>) {
    let _ = memory.compact().await;
}

async fn mirror(memory: Arc<Memory>) {
    let _ = memory.repack_and_index().await;
    let _ = memory.flush().await;
}

/// The tasks of one kind of work, at most one for each memory. A memory that is slow at one kind
/// takes one of a few slots, and holds up no other kind.
struct TaskPool {
    slots: Arc<Semaphore>,
    by_memory: HashMap<MemoryId, AbortOnDropHandle<()>>,
}

impl TaskPool {
    fn new() -> Self {
        Self {
            slots: Arc::new(Semaphore::new(CONCURRENCY)),
            by_memory: HashMap::new(),
        }
    }

    fn is_idle(&self, memory_id: &MemoryId) -> bool {
        let task = self.by_memory.get(memory_id);
        task.is_none_or(AbortOnDropHandle::is_finished)
    }

    fn spawn(&mut self, memory_id: &MemoryId, work: impl Future<Output = ()> + Send + 'static) {
        let slots = self.slots.clone();
        let task = tokio::spawn(async move {
            let _slot = slots.acquire().await;
            work.await;
        });
        self.by_memory
            .insert(memory_id.clone(), AbortOnDropHandle::new(task));
    }
}
