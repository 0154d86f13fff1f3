//! Stores a turn's events, approvals, steps and cursor in one transaction.

use dormouse_base::ApprovalId;
use dormouse_chat::{ApprovalTopic, Approvals, Ending, Event, Latest, LatestKind, Log, Outcome};
use dormouse_sandbox::SMALL_WRITE;
use dormouse_store::Transaction;

use super::{DISK_POLL_INTERVAL, Turn};
use crate::cancel::cancel;
use crate::error::Error;

/// A turn that has stored more bytes than this may no longer use the host's disk reserve, or pass
/// its owner's quota.
const LONG_TURN: u64 = 2 << 20;

impl Turn<'_> {
    /// Stores the events so far, and the cursor.
    pub async fn commit(&mut self) -> Result<(), Error> {
        self.commit_progress(None).await
    }

    /// Commits, and cancels the approvals that the harness has open.
    pub async fn cancel_approvals(&mut self) -> Result<(), Error> {
        self.commit_progress(Some(Outcome::Cancelled)).await
    }

    /// Stores the turn's end, and takes its message off the queue. Its open approvals expire.
    pub async fn end(mut self, ending: Ending) -> Result<(), Error> {
        self.cursor.end_turn();
        self.keep_draft();
        let latest = Latest::of_turn(&ending, &self.cursor.last_answer);

        let mut tx = self.context.store.begin().await?;
        self.write_events(&mut tx).await?;
        Approvals::resolve(
            &mut tx,
            &self.chat.id,
            ApprovalTopic::Turn,
            None,
            &Outcome::Expired,
        )
        .await?;
        self.write_steps(&mut tx).await?;
        let event = Event::TurnEnded {
            turn: self.seq,
            ending,
        };
        tx.append_event(&self.chat.id, &event).await?;
        tx.finish_message(&self.chat.id, self.seq).await?;
        self.cursor.bytes_stored = 0;
        self.finish_commit(tx, Some(latest)).await
    }

    async fn commit_progress(&mut self, close_approvals: Option<Outcome>) -> Result<(), Error> {
        let mut tx = self.context.store.begin().await?;
        let question = self.write_events(&mut tx).await?;
        if let Some(outcome) = close_approvals {
            Approvals::resolve(&mut tx, &self.chat.id, ApprovalTopic::Turn, None, &outcome).await?;
        }
        self.write_steps(&mut tx).await?;

        let bytes = tx.bytes_added();
        self.cursor.bytes_stored += bytes;
        self.finish_commit(tx, question).await?;
        self.charge_to_quota(bytes).await
    }

    /// Writes the gathered events. Returns the last question among them that is still open.
    async fn write_events(&mut self, tx: &mut Transaction) -> Result<Option<Latest>, Error> {
        let chat = &self.chat;
        let mut questions = Vec::new();
        let before_draft = std::mem::take(&mut self.before_draft);
        for (index, event) in self.events.drain(..).enumerate() {
            match event {
                Event::ApprovalRequested { approval, question } => {
                    let id = ApprovalId::from(approval);
                    let latest = Latest::new(LatestKind::NeedsYou, &question.title);
                    Approvals::record_question(
                        tx,
                        &chat.owner,
                        &chat.id,
                        ApprovalTopic::Turn,
                        &id,
                        question,
                    )
                    .await?;
                    questions.push((id, latest));
                }
                Event::ApprovalResolved { approval, outcome } => {
                    let id = ApprovalId::from(approval);
                    Approvals::resolve(tx, &chat.id, ApprovalTopic::Turn, Some(&id), &outcome)
                        .await?;
                    questions.retain(|(asked, _)| *asked != id);
                }
                event => {
                    let seq = tx.append_event(&chat.id, &event).await?;
                    if index >= before_draft && event.is_model_text() {
                        self.cursor.draft.add(seq);
                    }
                }
            }
        }
        Ok(questions.pop().map(|(_, latest)| latest))
    }

    async fn write_steps(&mut self, tx: &mut Transaction) -> Result<(), Error> {
        if std::mem::take(&mut self.replaces_steps) {
            tx.clear_steps(&self.chat.id).await?;
        }
        for step in self.new_steps.drain(..) {
            tx.add_step(&self.chat.id, &step).await?;
        }
        Ok(())
    }

    /// Writes the cursor and what the list of chats is to show, and commits.
    async fn finish_commit(
        &self,
        mut tx: Transaction,
        latest: Option<Latest>,
    ) -> Result<(), Error> {
        let chat = &self.chat.id;
        tx.set_cursor(chat, &self.cursor).await?;
        let Some(latest) = latest else {
            return Ok(self.context.log.commit(tx, chat).await?);
        };
        // A task agent's answers are for the agent that started it, so they notify no device.
        if self.chat.spec.task.is_some() && latest.kind != LatestKind::NeedsYou {
            tx.set_chat_latest_quietly(chat, &latest).await?;
        } else {
            Log::set_latest(&mut tx, chat, &latest).await?;
        }
        Ok(self.context.log.commit_and_notify(tx, chat).await?)
    }

    /// Counts stored bytes against the owner's quota, and cancels a turn whose owner has no room.
    ///
    /// A long turn waits here while the host is short of disk. So does its harness, whose output
    /// is not read meanwhile.
    async fn charge_to_quota(&mut self, bytes: u64) -> Result<(), Error> {
        // The ledger lets a small write through where it would refuse a larger one.
        let is_long = self.cursor.bytes_stored > LONG_TURN;
        let bytes = if is_long {
            bytes.max(SMALL_WRITE + 1)
        } else {
            bytes.min(SMALL_WRITE)
        };
        loop {
            let Err(refusal) = self
                .context
                .sandboxes
                .reserve_storage(&self.chat.owner, bytes)
                .await
            else {
                return Ok(());
            };
            if self.is_cancelled().await? {
                return Ok(());
            }
            match refusal {
                dormouse_sandbox::Error::Quota(reason) => {
                    tracing::info!(%reason, "turn stopped by its owner's quota");
                    self.notice(format!("this turn is stopped, since {reason}"));
                    cancel(self.context, &self.chat).await?;
                    return Ok(());
                }
                dormouse_sandbox::Error::DiskFull if is_long => {
                    tokio::time::sleep(DISK_POLL_INTERVAL).await
                }
                _ => return Ok(()),
            }
        }
    }
}
