//! The processes that the host has started. They belong to no stream and no session: whoever knows an id or a pid may
//! attach, also after a cut, a new server or the process's end.

mod exec;
mod log;
mod running;
mod spawn;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use dormouse_link::message::{self, Failure, FailureKind, Reply, Selector, Spawn};

pub use self::running::Process;
use crate::workload::Workload;

const MAX_RUNNING: usize = 256;
/// Ended processes are remembered up to both of these limits.
const MAX_ENDED: usize = 64;
const MAX_ENDED_BYTES: usize = 16 << 20;

#[derive(Default)]
pub struct Table {
    /// Oldest first.
    processes: Mutex<Vec<Arc<Process>>>,
    /// Ids being started just now, so that a repeated request waits for the first.
    starting: Mutex<Vec<String>>,
    started: tokio::sync::Notify,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Table {
    pub async fn spawn(&self, workload: &Arc<Workload>, spawn: Spawn) -> Reply<Arc<Process>> {
        let id = spawn.id.clone();
        while lock(&self.starting).contains(&id) {
            self.started.notified().await;
        }
        if let Ok(process) = self.find(&Selector::Id(id.clone())) {
            return Ok(process);
        }
        self.make_room()?;

        lock(&self.starting).push(id.clone());
        let child = workload
            .visit(move |workload| spawn::start(workload, spawn))
            .await;
        lock(&self.starting).retain(|other| *other != id);
        self.started.notify_waiters();

        let process = Process::watch(child?, workload.clone())
            .map_err(|error| Failure::io("watch the process", &error))?;
        lock(&self.processes).push(process.clone());
        Ok(process)
    }

    /// Forgets the oldest ended processes, first those whose output has all been received.
    fn make_room(&self) -> Reply<()> {
        let mut processes = lock(&self.processes);
        let mut ended: Vec<_> = processes
            .iter()
            .filter(|process| process.log().exit.is_some())
            .cloned()
            .collect();
        if processes.len() - ended.len() + lock(&self.starting).len() >= MAX_RUNNING {
            let message =
                format!("{MAX_RUNNING} commands are running in this sandbox, which is the limit");
            return Err(Failure::new(FailureKind::Exhausted, message));
        }
        ended.sort_by_key(|process| !process.log().is_received());
        let mut bytes: usize = ended.iter().map(|process| process.log().held()).sum();
        for (index, process) in ended.iter().enumerate() {
            if ended.len() - index < MAX_ENDED && bytes <= MAX_ENDED_BYTES {
                break;
            }
            bytes -= process.log().held();
            processes.retain(|other| !Arc::ptr_eq(other, process));
        }
        Ok(())
    }

    pub fn find(&self, selector: &Selector) -> Reply<Arc<Process>> {
        lock(&self.processes)
            .iter()
            .rev()
            .find(|process| process.matches(selector))
            .cloned()
            .ok_or_else(|| {
                let named = match selector {
                    Selector::Pid(pid) => format!("pid {pid}"),
                    Selector::Id(id) => format!("id {id}"),
                    Selector::Tag(tag) => format!("tag {tag}"),
                };
                Failure::new(
                    FailureKind::NotFound,
                    format!("no command with {named} is known since the sandbox last booted"),
                )
            })
    }

    /// For a copy of a sandbox: whoever was waiting for a command is waiting for the original's.
    pub fn detach_all(&self) {
        lock(&self.processes)
            .iter()
            .for_each(|process| process.detach());
    }

    pub fn list(&self) -> Vec<message::Process> {
        lock(&self.processes)
            .iter()
            .map(|process| process.describe())
            .collect()
    }
}
