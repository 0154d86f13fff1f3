//! One task for each chat that has work. It runs the waiting messages' turns in stored order, and ends when none is left.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use dormouse_sandbox::{Lease, Sandbox, State};
use tokio::sync::watch;
use tokio::task::JoinHandle;

use crate::turn::{LOOK_FOR_ROOM_EVERY, Turn};
use crate::{BUILTIN, Chats, Ending, Error, acp, builtin, shell};

const RETRY: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Runners(Mutex<HashMap<String, Runner>>);

struct Runner {
    /// Says that something stored has changed: a message, a cancel or an answer.
    poke: watch::Sender<()>,
    task: JoinHandle<()>,
}

impl Runners {
    fn all(&self) -> MutexGuard<'_, HashMap<String, Runner>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Stops the chat's runner, and lets none start until `work` is done.
    pub async fn without<T>(&self, chat: &str, work: impl Future<Output = T>) -> T {
        // A stand-in that does nothing holds the runner's place, and ends when its sender is dropped.
        let (holding, held) = tokio::sync::oneshot::channel::<()>();
        let stand_in = Runner {
            poke: watch::Sender::new(()),
            task: tokio::spawn(async { drop(held.await) }),
        };
        let running = self.all().insert(chat.to_owned(), stand_in);
        if let Some(runner) = running {
            runner.task.abort();
            let _ = runner.task.await;
        }
        let done = work.await;
        self.all().remove(chat);
        drop(holding);
        done
    }
}

impl Chats {
    pub(crate) fn poke(self: &Arc<Self>, chat: &str) {
        let mut all = self.runners.all();
        match all.get(chat).filter(|runner| !runner.task.is_finished()) {
            Some(runner) => runner.poke.send_replace(()),
            None => {
                let (poke, pokes) = watch::channel(());
                all.insert(
                    chat.to_owned(),
                    Runner {
                        poke,
                        task: tokio::spawn(self.clone().run(chat.to_owned(), pokes)),
                    },
                );
            }
        }
    }

    /// For a shutdown, once the sandboxes are asleep: lets any turn that this cut short say so in its log.
    pub async fn wind_down(&self) {
        let tasks: Vec<_> = self
            .runners
            .all()
            .drain()
            .map(|(_, runner)| runner.task)
            .collect();
        let _ = tokio::time::timeout(RETRY, futures_util::future::join_all(tasks)).await; // The next start sees to the rest.
    }

    async fn run(self: Arc<Self>, chat: String, mut pokes: watch::Receiver<()>) {
        loop {
            pokes.mark_unchanged();
            match self.run_next(&chat, pokes.clone()).await {
                Ok(true) => {}
                Ok(false) => {
                    let mut all = self.runners.all();
                    match pokes.has_changed() {
                        Ok(true) => {}
                        Ok(false) => return drop(all.remove(&chat)),
                        Err(_replaced) => return,
                    }
                }
                Err(Error::Sandbox(dormouse_sandbox::Error::ShuttingDown)) => return,
                // Nothing was acknowledged that was not stored, so trying again takes up from the stored cursor.
                Err(error) => {
                    tracing::warn!("chat {chat} is held up: {}", error.chain());
                    tokio::time::sleep(RETRY).await;
                }
            }
        }
    }

    /// Whether there was a turn to run.
    async fn run_next(
        self: &Arc<Self>,
        chat: &str,
        pokes: watch::Receiver<()>,
    ) -> Result<bool, Error> {
        use dormouse_sandbox::Error::{DiskFull, NoRoom, Quota, Stalled};

        let Some(mut turn) = Turn::next(self, chat, pokes.clone()).await? else {
            return Ok(false);
        };
        let mut lease = None;
        let ending = match self.work(&mut turn, &mut lease, &pokes).await {
            Ok(Some(ending)) => ending,
            Ok(None) => return Ok(true),
            Err(Error::Sandbox(Stalled | DiskFull | NoRoom | Quota(_)))
                if turn.is_cancelled().await? =>
            {
                // The work may have been dropped at any point, so only what it had stored counts.
                let Some(stored) = Turn::next(self, chat, pokes).await? else {
                    return Ok(false);
                };
                turn = stored;
                self.abandon(&mut turn).await?
            }
            Err(error) => return Err(error),
        };
        if turn.chat.spec.checkout.is_some() {
            // A set-up step is still stored only if the cancel could not reach its process.
            if ending.reason == "cancelled" {
                self.abandon_set_up(&mut turn).await?;
            }
            self.look_soon(chat).await?;
        }
        self.report(&mut turn, &ending).await?;
        let chat = turn.chat.clone();
        turn.end(ending).await?;
        self.recall.record(&chat).await;
        Ok(true)
    }

    /// Does all of a turn that needs its sandbox. `None` if that has fallen asleep, and the turn is not over.
    async fn work(
        self: &Arc<Self>,
        turn: &mut Turn<'_>,
        held: &mut Option<Lease>,
        pokes: &watch::Receiver<()>,
    ) -> Result<Option<Ending>, Error> {
        let chat = turn.chat.id.clone();
        let Some(ending) = self
            .unless_cancelled_without_disk(&chat, pokes, self.converse(turn, held))
            .await
        else {
            return Err(dormouse_sandbox::Error::Stalled.into());
        };
        let lease = held.as_ref();
        let synced = self
            .unless_cancelled_without_disk(&chat, pokes, self.save_work(turn, lease))
            .await;
        let synced = synced.unwrap_or_else(|| {
            turn.notice("this turn's work is over, and its last writes reach the disk as soon as the host has room");
            Ok(())
        });
        // Its work is asleep, not lost. The turn is taken up again from its stored cursor, as by a new server.
        if lease.is_some_and(|lease| lease.guest.is_suspended()) {
            return Ok(None);
        }
        let mut ending = match ending {
            Ok(ending) => ending,
            Err(
                error @ (Error::Store(_) | Error::Sandbox(dormouse_sandbox::Error::ShuttingDown)),
            ) => {
                return Err(error);
            }
            Err(error @ Error::Sandbox(dormouse_sandbox::Error::Stalled))
                if turn.cursor.progress.begun =>
            {
                return Err(error);
            }
            Err(
                error @ Error::Sandbox(
                    dormouse_sandbox::Error::NoRoom
                    | dormouse_sandbox::Error::Quota(_)
                    | dormouse_sandbox::Error::DiskFull,
                ),
            ) if turn.is_delivered() || (turn.may_wait() && !turn.is_cancelled().await?) => {
                return Err(error);
            }
            Err(error) => Ending::error(error.chain()),
        };
        // A turn that is reported as ended must survive a VM that is killed the next moment.
        if let Some(Lease { guest, .. }) = lease {
            match (synced, guest.why_stopping()) {
                // The signal that ends a command before a sleep is not that command's answer.
                (_, Some(why)) if ending.exit_code != Some(0) && ending.reason != "cancelled" => {
                    ending = Ending::error(format!("the sandbox stopped during this turn: {why}"));
                    // A harness that was cut short in its sleep would go on with the old prompt.
                    turn.cursor
                        .process
                        .iter_mut()
                        .for_each(|process| process.ready = false);
                }
                (Err(error), _) => {
                    ending = Ending::error(format!("this turn's files may not be on disk: {error}"))
                }
                (Ok(()), _) => {}
            }
        }
        if let Some(lease) = lease {
            lease.sandbox.end_spent_grants().await?;
            if turn.chat.spec.checkout.is_some()
                && lease.guest.why_stopping().is_none()
                && ending.reason != "error"
            {
                self.notice_branch(&turn.chat).await?;
            }
        }
        Ok(Some(ending))
    }

    /// Brings the turn's notes to the host, and its files to the disk.
    async fn save_work(
        &self,
        turn: &mut Turn<'_>,
        lease: Option<&Lease>,
    ) -> Result<(), dormouse_sandbox::Error> {
        let Some(lease) = lease else { return Ok(()) };
        lease.set_waiting(false);
        if turn.chat.spec.memory.is_some()
            && !lease.guest.is_suspended()
            && lease.guest.why_stopping().is_none()
            && let Err(why) = self.recall.save(lease).await
        {
            turn.notice(format!(
                "what is new in /memory is not saved, and stays in the sandbox: {why}"
            ));
        }
        lease.guest.sync().await
    }

    async fn converse(
        self: &Arc<Self>,
        turn: &mut Turn<'_>,
        held: &mut Option<Lease>,
    ) -> Result<Ending, Error> {
        let lost =
            || Ending::error("the sandbox's processes ended during this turn; its files are kept");
        if let Some(ending) = self.prepare_checkout(turn, held).await? {
            return Ok(ending);
        }
        let sandbox = self.sandbox_of(turn).await?;
        if turn.chat.spec.agent.harness == BUILTIN {
            return builtin::run(turn, sandbox, held).await;
        }
        while sandbox.status().state == State::Asleep && turn.awaits_answer().await? {
            tokio::select! {
                () = turn.poked() => {}
                () = sandbox.stirred() => {}
            }
        }
        if turn.is_delivered() && matches!(sandbox.status().state, State::Cold | State::Failed) {
            return Ok(lost());
        }
        // A harness that was started ahead has not seen what anyone has changed in the sandbox since, such as its settings.
        if let Some(process) = &mut turn.cursor.process
            && process.unused_session.is_some()
        {
            process.ready = sandbox.is_untouched_spare();
        }
        let Some(lease) = wake(&sandbox, turn).await? else {
            return Ok(Ending::cancelled());
        };
        let lease = &*held.insert(lease);
        turn.cursor
            .process
            .take_if(|process| process.boot_id != lease.guest.boot_id());
        if turn.is_delivered() && turn.cursor.process.is_none() {
            return Ok(lost());
        }
        if !turn.is_delivered() {
            self.deliver_files(&turn.chat.id, &turn.files, lease)
                .await?;
            if turn.chat.spec.memory.is_some()
                && let Err(why) = self.recall.refresh(lease).await
            {
                turn.notice(format!("/memory is not up to date: {why}"));
            }
        }
        match turn.chat.spec.harness.clone() {
            None => shell::run(turn, lease).await,
            Some(harness) => {
                self.restock_beside(&turn.chat, sandbox);
                acp::run(turn, lease, &harness).await
            }
        }
    }

    async fn sandbox_of(&self, turn: &mut Turn<'_>) -> Result<Arc<Sandbox>, Error> {
        if let Ok(sandbox) = self.sandboxes.get(&turn.chat.sandbox) {
            return Ok(sandbox);
        }
        let spec = self.recipe(&mut turn.chat).await?;
        let sandbox = self.sandboxes.create(&turn.chat.owner, None, spec).await?;
        turn.chat.sandbox.clone_from(&sandbox.id);
        self.store
            .set_chat_sandbox(&turn.chat.id, &sandbox.id, &turn.chat.spec)
            .await?;
        turn.notice("this chat's sandbox had been deleted, so it has a new and empty one");
        turn.commit().await.map(|()| sandbox)
    }
}

/// `None` if the turn is cancelled before the harness has it.
pub(crate) async fn wake(sandbox: &Sandbox, turn: &mut Turn<'_>) -> Result<Option<Lease>, Error> {
    let awake = async {
        loop {
            match sandbox.wake_for_new_work().await {
                Err(dormouse_sandbox::Error::Stalled) => {
                    tokio::time::sleep(LOOK_FOR_ROOM_EVERY).await
                }
                other => return other,
            }
        }
    };
    let mut awake = std::pin::pin!(awake);
    while turn.is_delivered() || !turn.is_cancelled().await? {
        tokio::select! {
            lease = &mut awake => return Ok(Some(lease?)),
            () = turn.poked() => {}
        }
    }
    Ok(None)
}
