//! Keeps track of each chat's runner task, of which there is at most one.

use std::collections::HashMap;

use dormouse_base::ChatId;
use parking_lot::Mutex;
use tokio::sync::{oneshot, watch};
use tokio::task::JoinHandle;

/// Changes when something is stored for a chat: a message, a cancel or an answer to an approval.
pub type Signals = watch::Receiver<()>;

struct Runner {
    signal: watch::Sender<()>,
    task: JoinHandle<()>,
}

#[derive(Default)]
pub struct RunnerTable {
    runners: Mutex<HashMap<ChatId, Runner>>,
}

impl RunnerTable {
    /// Signals the chat's runner. If the chat has none, `spawn` starts one.
    pub fn signal_or_spawn(&self, chat: &ChatId, spawn: impl FnOnce(Signals) -> JoinHandle<()>) {
        let mut runners = self.runners.lock();
        if let Some(runner) = runners.get(chat)
            && !runner.task.is_finished()
        {
            runner.signal.send_replace(());
            return;
        }
        let (signal, signals) = watch::channel(());
        let task = spawn(signals);
        runners.insert(chat.clone(), Runner { signal, task });
    }

    /// Removes a runner that has found no work, unless it has been signalled since it looked.
    ///
    /// Returns whether the runner should end.
    pub fn try_retire(&self, chat: &ChatId, signals: &Signals) -> bool {
        let mut runners = self.runners.lock();
        match signals.has_changed() {
            Ok(true) => false,
            Ok(false) => {
                runners.remove(chat);
                true
            }
            Err(_replaced) => true,
        }
    }

    /// Stops the chat's runner, and lets none start until `work` is done.
    ///
    /// Signals that come meanwhile are lost, so signal the chat afterwards if it still exists.
    pub async fn while_stopped<T>(&self, chat: &ChatId, work: impl Future<Output = T>) -> T {
        // An idle task holds the runner's place. It ends when `holder` is dropped, even if this
        // future is dropped halfway.
        let (holder, released) = oneshot::channel::<()>();
        let placeholder = Runner {
            signal: watch::Sender::new(()),
            task: tokio::spawn(async {
                let _ = released.await;
            }),
        };
        let running = self.runners.lock().insert(chat.clone(), placeholder);
        if let Some(runner) = running {
            runner.task.abort();
            let _ = runner.task.await;
        }

        let result = work.await;
        self.runners.lock().remove(chat);
        drop(holder);
        result
    }

    /// Takes every runner's task out of the table.
    pub fn take_all(&self) -> Vec<JoinHandle<()>> {
        let mut runners = self.runners.lock();
        runners.drain().map(|(_, runner)| runner.task).collect()
    }
}
