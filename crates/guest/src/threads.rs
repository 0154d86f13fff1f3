//! Runs work that blocks. Work that enters other namespaces gets threads of its own, since the
//! runtime's pool must never be left in those.

use std::ops::ControlFlow;
use std::sync::mpsc::{Receiver, Sender, channel};

use dormouse_link::message::{Failure, FailureKind, Reply};
use parking_lot::Mutex;
use rustix::thread::UnshareFlags;
use tokio::sync::oneshot;

/// A piece of work, which then says whether its thread should wait for more.
type Task = Box<dyn FnOnce() -> ControlFlow<()> + Send>;

/// A thread that runs the tasks that it is sent. It ends when this handle is dropped.
struct Worker(Sender<Task>);

/// What a worker's thread does after a task.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Then {
    Exit,
    Wait,
}

/// One thread is kept, since starting another costs a third of what starting a process does.
static IDLE: Mutex<Option<Worker>> = Mutex::new(None);

/// Runs `work` on the runtime's pool. It must not change its thread's namespaces or credentials.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
) -> Reply<T> {
    let outcome = match tokio::task::spawn_blocking(work).await {
        Ok(outcome) => outcome,
        Err(panic) => Err(panic.into()),
    };
    outcome.map_err(|error| Failure::new(FailureKind::Other, format!("{error:#}")))
}

/// Runs `work` on a thread that ends with it.
pub async fn run_on_new<T: Send + 'static>(
    work: impl FnOnce() -> Reply<T> + Send + 'static,
) -> Reply<T> {
    let worker = Worker::start()?;
    worker.run(work, Then::Exit).await
}

/// Runs `work` on the idle thread, or on a new one if that is busy, and keeps the thread for later
/// work.
pub async fn run_on_shared<T: Send + 'static>(
    work: impl FnOnce() -> Reply<T> + Send + 'static,
) -> Reply<T> {
    let idle = IDLE.lock().take();
    let worker = match idle {
        Some(worker) => worker,
        None => Worker::start()?,
    };
    worker.run(work, Then::Wait).await
}

impl Worker {
    fn start() -> Reply<Self> {
        let (sender, tasks) = channel();
        std::thread::Builder::new()
            .spawn(move || run_tasks(tasks))
            .map_err(|error| Failure::io("start a thread in init", &error))?;
        Ok(Self(sender))
    }

    async fn run<T: Send + 'static>(
        self,
        work: impl FnOnce() -> Reply<T> + Send + 'static,
        then: Then,
    ) -> Reply<T> {
        let (done, outcome) = oneshot::channel();
        let task = move || {
            let is_received = done.send(work()).is_ok();
            if is_received && then == Then::Wait {
                ControlFlow::Continue(())
            } else {
                ControlFlow::Break(())
            }
        };
        // If the thread has gone, the task is dropped and `outcome` says so.
        let _ = self.0.send(Box::new(task));

        let Ok(outcome) = outcome.await else {
            return Err(Failure::new(
                FailureKind::Other,
                "a thread of init panicked",
            ));
        };
        if then == Then::Wait {
            *IDLE.lock() = Some(self);
        }
        outcome
    }
}

fn run_tasks(tasks: Receiver<Task>) {
    for task in tasks {
        if task().is_break() {
            return;
        }
    }
}

/// Runs `work` on a thread that ends with it, and blocks until then. Namespaces belong to threads,
/// so a change of them must not outlive the work that needs it.
pub fn on_own_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    match std::thread::scope(|scope| scope.spawn(work).join()) {
        Ok(result) => result,
        Err(panic) => std::panic::resume_unwind(panic),
    }
}

/// Gives the calling thread its own copy of what `flags` name, which must not be the descriptor
/// table.
#[expect(unsafe_code)]
pub fn unshare(flags: UnshareFlags) -> std::io::Result<()> {
    assert!(!flags.contains(UnshareFlags::FILES));
    // SAFETY: only unsharing the descriptor table is unsound, and that has been ruled out.
    unsafe { rustix::thread::unshare_unsafe(flags) }?;
    Ok(())
}
