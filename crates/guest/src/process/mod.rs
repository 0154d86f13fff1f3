//! The processes that the host has started. They belong to no stream and no session: whoever knows
//! an id or a pid may attach, also after a cut, a new server or the process's end.

mod exec;
mod log;
mod pipes;
mod running;
mod spawn;

use std::sync::Arc;

use dormouse_link::message::{self, Failure, FailureKind, Reply, Selector, Spawn};
use parking_lot::Mutex;

pub use self::running::Process;
use crate::workload::Workload;

const MAX_RUNNING: usize = 256;
/// Ended processes are remembered up to both of these limits.
const MAX_ENDED: usize = 64;
const MAX_ENDED_BYTES: usize = 16 << 20;

#[derive(Default)]
pub struct Table {
    /// The running processes and those that have ended lately, oldest first.
    processes: Mutex<Vec<Arc<Process>>>,
    /// The ids that are being started just now, so that a repeated request waits for the first.
    starting: Mutex<Vec<String>>,
    started: tokio::sync::Notify,
}

impl Table {
    /// Starts a process, or returns the one that has this id already.
    pub async fn spawn(&self, workload: &Arc<Workload>, spawn: Spawn) -> Reply<Arc<Process>> {
        let id = spawn.id.clone();
        while self.is_starting(&id) {
            self.started.notified().await;
        }
        if let Ok(process) = self.find(&Selector::Id(id.clone())) {
            return Ok(process);
        }
        self.make_room()?;

        self.starting.lock().push(id.clone());
        let start = move |workload: &Workload| spawn::start(workload, spawn);
        let child = workload.run_on_shared_thread(start).await;
        self.starting.lock().retain(|other| *other != id);
        self.started.notify_waiters();

        let process = Process::watch(child?, workload.clone())
            .map_err(|error| Failure::io("watch the process", &error))?;
        self.processes.lock().push(process.clone());
        Ok(process)
    }

    fn is_starting(&self, id: &str) -> bool {
        self.starting.lock().iter().any(|other| other == id)
    }

    /// Forgets the oldest ended processes, first those whose output has all been received. It fails
    /// if too many are running.
    fn make_room(&self) -> Reply<()> {
        let mut processes = self.processes.lock();
        let mut ended: Vec<_> = processes
            .iter()
            .filter(|process| process.has_ended())
            .cloned()
            .collect();

        let running = processes.len() - ended.len() + self.starting.lock().len();
        if running >= MAX_RUNNING {
            let message =
                format!("{MAX_RUNNING} commands are running in this sandbox, which is the limit");
            return Err(Failure::new(FailureKind::Exhausted, message));
        }

        ended.sort_by_key(|process| !process.log().is_all_acknowledged());
        let mut count = ended.len();
        let mut bytes: usize = ended.iter().map(|process| process.log().held_bytes()).sum();
        for process in &ended {
            if count < MAX_ENDED && bytes <= MAX_ENDED_BYTES {
                break;
            }
            count -= 1;
            bytes -= process.log().held_bytes();
            processes.retain(|other| !Arc::ptr_eq(other, process));
        }
        Ok(())
    }

    /// The newest process that matches.
    pub fn find(&self, selector: &Selector) -> Reply<Arc<Process>> {
        let processes = self.processes.lock();
        match processes.iter().rfind(|process| process.matches(selector)) {
            Some(process) => Ok(process.clone()),
            None => Err(not_found(selector)),
        }
    }

    /// Detaches every attached process. In a copy of a sandbox, whoever was waiting for a command
    /// is waiting for the original's.
    pub fn detach_all(&self) {
        for process in self.processes.lock().iter() {
            process.detach();
        }
    }

    pub fn list(&self) -> Vec<message::Process> {
        let processes = self.processes.lock();
        processes.iter().map(|process| process.describe()).collect()
    }
}

fn not_found(selector: &Selector) -> Failure {
    let named = match selector {
        Selector::Pid(pid) => format!("pid {pid}"),
        Selector::Id(id) => format!("id {id}"),
        Selector::Tag(tag) => format!("tag {tag}"),
    };
    let message = format!("no command with {named} is known since the sandbox last booted");
    Failure::new(FailureKind::NotFound, message)
}
