//! Threads for work that blocks in namespaces of its own, which the runtime's pool must never be left in.

use std::sync::mpsc::{Sender, channel};
use std::sync::{Mutex, PoisonError};

use dormouse_link::message::{Failure, FailureKind, Reply};
use rustix::thread::UnshareFlags;
use tokio::sync::oneshot;

/// Returns whether its thread should wait for more.
type Task = Box<dyn FnOnce() -> bool + Send>;

/// One thread is kept, since starting another costs a third of what starting a process does.
static WAITING: Mutex<Option<Sender<Task>>> = Mutex::new(None);

pub async fn once<T: Send + 'static>(work: impl FnOnce() -> Reply<T> + Send + 'static) -> Reply<T> {
    run(start()?, false, work).await
}

pub async fn reusing<T: Send + 'static>(
    work: impl FnOnce() -> Reply<T> + Send + 'static,
) -> Reply<T> {
    let waiting = WAITING
        .lock()
        .unwrap_or_else(PoisonError::into_inner)
        .take();
    run(waiting.map_or_else(start, Ok)?, true, work).await
}

fn start() -> Reply<Sender<Task>> {
    let (thread, tasks) = channel::<Task>();
    let started = std::thread::Builder::new().spawn(move || tasks.into_iter().all(|task| task()));
    started
        .map(|_| thread)
        .map_err(|error| Failure::io("start a thread in init", &error))
}

async fn run<T: Send + 'static>(
    thread: Sender<Task>,
    keep: bool,
    work: impl FnOnce() -> Reply<T> + Send + 'static,
) -> Reply<T> {
    let (done, result) = oneshot::channel();
    let _ = thread.send(Box::new(move || done.send(work()).is_ok() && keep));
    let result = result
        .await
        .map_err(|_| Failure::new(FailureKind::Other, "a thread of init panicked"))?;
    if keep {
        *WAITING.lock().unwrap_or_else(PoisonError::into_inner) = Some(thread);
    }
    result
}

/// Namespaces belong to threads, so a change of them must not outlive the work that needs it.
pub fn on_own_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| scope.spawn(work).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

#[expect(unsafe_code)]
pub fn unshare(flags: UnshareFlags) -> std::io::Result<()> {
    assert!(!flags.contains(UnshareFlags::FILES));
    // SAFETY: only unsharing the descriptor table is unsound.
    Ok(unsafe { rustix::thread::unshare_unsafe(flags) }?)
}
