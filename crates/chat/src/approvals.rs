//! Questions that wait for a person's answer.
//!
//! An approval is a stored record, so it outlives the server and every client, and exactly one
//! outcome counts. Its record and its events in the chat's log change in the same transaction.

use std::time::Duration;

use dormouse_api::approval::{Outcome, Question};
use dormouse_api::event::Event;
use dormouse_base::{ApprovalId, CallId, ChatId, UserId};
use dormouse_store::{ApprovalRow, Store, Transaction};
use tokio::time::{Instant, timeout_at};

use crate::chats::Chats;
use crate::error::Error;
use crate::log::Log;
use crate::queue::Queue;
use crate::records::{Latest, LatestKind};

/// How long a call of a tool waits for its approval. A restart starts the count again.
const CALL_TIMEOUT: Duration = Duration::from_secs(3 * 24 * 3600);

pub type Approval = ApprovalRow<Question, Outcome>;

/// What an approval is about, which decides how long it lives.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ApprovalTopic {
    /// The harness asks before it acts. The approval expires with the turn.
    Turn,
    /// A call of a tool waits. The call may outlast its turn, and so may the approval.
    Call,
    /// A push that changes CI's definition was refused. Nothing waits for the answer.
    Push,
    /// The gateway refused a request. Nothing waits for the answer.
    Network,
}

impl ApprovalTopic {
    const ALL: [Self; 4] = [Self::Turn, Self::Call, Self::Push, Self::Network];

    /// The key under which a chat's approvals on this topic are stored.
    fn subject(self, chat: &ChatId) -> String {
        match self {
            Self::Turn => chat.to_string(),
            Self::Call => format!("{chat}/tools"),
            Self::Push => format!("{chat}/push"),
            Self::Network => format!("{chat}/egress"),
        }
    }
}

#[derive(Clone)]
pub struct Approvals {
    store: Store,
    chats: Chats,
    log: Log,
    queue: Queue,
}

/// Reading.
impl Approvals {
    pub(crate) fn new(store: Store, chats: Chats, log: Log, queue: Queue) -> Self {
        Self {
            store,
            chats,
            log,
            queue,
        }
    }

    pub async fn find(
        &self,
        chat: &ChatId,
        topic: ApprovalTopic,
        id: &ApprovalId,
    ) -> Result<Option<Approval>, Error> {
        Ok(self.store.approval(&topic.subject(chat), id).await?)
    }

    /// Finds an approval on any topic.
    pub async fn get(
        &self,
        chat: &ChatId,
        id: &ApprovalId,
    ) -> Result<(ApprovalTopic, Approval), Error> {
        for topic in ApprovalTopic::ALL {
            if let Some(approval) = self.find(chat, topic, id).await? {
                return Ok((topic, approval));
            }
        }
        Err(Error::NoApproval(id.clone()))
    }

    /// How an approval has ended. `None` while it is open.
    pub async fn outcome(
        &self,
        chat: &ChatId,
        topic: ApprovalTopic,
        id: &ApprovalId,
    ) -> Result<Option<Outcome>, Error> {
        let approval = self.find(chat, topic, id).await?;
        Ok(approval.and_then(|approval| approval.outcome))
    }

    /// The chat's open approvals on one topic, oldest first.
    pub async fn open(&self, chat: &ChatId, topic: ApprovalTopic) -> Result<Vec<Approval>, Error> {
        Ok(self.store.open_approvals(&topic.subject(chat)).await?)
    }

    /// All of the chat's open approvals.
    pub async fn all_open(&self, chat: &ChatId) -> Result<Vec<Approval>, Error> {
        let mut open = Vec::new();
        for topic in ApprovalTopic::ALL {
            open.extend(self.open(chat, topic).await?);
        }
        Ok(open)
    }
}

/// Steps within the caller's transaction, which the caller commits through [`Log`].
impl Approvals {
    /// Stores a question and its event.
    pub async fn record_question(
        tx: &mut Transaction,
        owner: &UserId,
        chat: &ChatId,
        topic: ApprovalTopic,
        id: &ApprovalId,
        question: Question,
    ) -> Result<(), Error> {
        tracing::info!(%chat, approval = %id, ?topic, "approval requested");
        tx.add_approval(id, owner, &topic.subject(chat), &question)
            .await?;
        let approval = id.to_string();
        tx.append_event(chat, &Event::ApprovalRequested { approval, question })
            .await?;
        Ok(())
    }

    /// Stores a question and its event, and marks the chat as needing its owner.
    pub async fn request(
        tx: &mut Transaction,
        owner: &UserId,
        chat: &ChatId,
        topic: ApprovalTopic,
        id: &ApprovalId,
        question: Question,
    ) -> Result<(), Error> {
        let latest = Latest::new(LatestKind::NeedsYou, &question.title);
        Self::record_question(tx, owner, chat, topic, id, question).await?;
        Log::set_latest(tx, chat, &latest).await
    }

    /// Gives `outcome` to the open approvals on a topic, or `only` to one, and stores their events.
    ///
    /// Returns how many were open.
    pub async fn resolve(
        tx: &mut Transaction,
        chat: &ChatId,
        topic: ApprovalTopic,
        only: Option<&ApprovalId>,
        outcome: &Outcome,
    ) -> Result<usize, Error> {
        let resolved = tx
            .resolve_approvals(&topic.subject(chat), only, outcome)
            .await?;
        for id in &resolved {
            tracing::info!(%chat, approval = %id, ?outcome, "approval resolved");
            let event = Event::ApprovalResolved {
                approval: id.to_string(),
                outcome: outcome.clone(),
            };
            tx.append_event(chat, &event).await?;
        }
        Ok(resolved.len())
    }

    /// Stores a person's answer, and returns the id of the option that they chose.
    ///
    /// `option` is an option's id or kind. An approval that has an outcome already is refused.
    pub async fn record_answer(
        &self,
        tx: &mut Transaction,
        chat: &ChatId,
        topic: ApprovalTopic,
        id: &ApprovalId,
        option: &str,
    ) -> Result<String, Error> {
        let approval = self.find(chat, topic, id).await?;
        let approval = approval.ok_or_else(|| Error::NoApproval(id.clone()))?;
        let Some(choice) = approval.question.choose(option) else {
            return Err(no_such_option(&approval.question, option));
        };
        let outcome = Outcome::Selected {
            option: choice.id.clone(),
        };
        if Self::resolve(tx, chat, topic, Some(id), &outcome).await? == 0 {
            return Err(Error::AlreadyResolved(match approval.outcome {
                Some(Outcome::Expired) => "expired",
                Some(Outcome::Cancelled) => "been cancelled",
                _ => "been answered",
            }));
        }
        Ok(choice.id.clone())
    }
}

/// Whole operations, each in a transaction of its own.
impl Approvals {
    /// Stores a person's answer, and wakes whatever waits for it.
    pub async fn answer(
        &self,
        chat: &ChatId,
        topic: ApprovalTopic,
        id: &ApprovalId,
        option: &str,
    ) -> Result<(), Error> {
        let mut tx = self.store.begin().await?;
        self.record_answer(&mut tx, chat, topic, id, option).await?;
        self.log.commit(tx, chat).await?;
        self.queue.signal(chat);
        Ok(())
    }

    /// Closes the open approvals on a topic, or `only` one, without a person's answer.
    pub async fn withdraw(
        &self,
        chat: &ChatId,
        topic: ApprovalTopic,
        only: Option<&ApprovalId>,
        outcome: &Outcome,
    ) -> Result<(), Error> {
        let mut tx = self.store.begin().await?;
        Self::resolve(&mut tx, chat, topic, only, outcome).await?;
        self.log.commit(tx, chat).await
    }

    /// Expires the questions that a call was still asking when it ended.
    ///
    /// The ids of the questions that a call asks while it runs start with the call's own id.
    pub async fn withdraw_questions_of(&self, chat: &ChatId, call: &CallId) -> Result<(), Error> {
        for approval in self.open(chat, ApprovalTopic::Call).await? {
            if approval.id.starts_with(call.as_str()) {
                self.withdraw(
                    chat,
                    ApprovalTopic::Call,
                    Some(&approval.id),
                    &Outcome::Expired,
                )
                .await?;
            }
        }
        Ok(())
    }

    /// Asks about a call of a tool, unless `id` has been asked already, and waits for the answer.
    ///
    /// Returns the id of the chosen option, or `None` if the question is withdrawn or expires.
    pub async fn ask_for_call(
        &self,
        chat: &ChatId,
        id: &ApprovalId,
        question: Question,
    ) -> Result<Option<String>, Error> {
        let mut log_changes = self.log.watch(chat);
        self.ask_once(chat, id, question).await?;

        let deadline = Instant::now() + CALL_TIMEOUT;
        loop {
            let Some(approval) = self.find(chat, ApprovalTopic::Call, id).await? else {
                return Ok(None);
            };
            if let Some(outcome) = approval.outcome {
                return Ok(outcome.selected().map(str::to_owned));
            }
            match timeout_at(deadline, log_changes.changed()).await {
                Ok(Ok(())) => {}
                Ok(Err(_chat_deleted)) => return Ok(None),
                Err(_timed_out) => {
                    self.withdraw(chat, ApprovalTopic::Call, Some(id), &Outcome::Expired)
                        .await?
                }
            }
        }
    }

    async fn ask_once(
        &self,
        chat: &ChatId,
        id: &ApprovalId,
        question: Question,
    ) -> Result<(), Error> {
        let mut tx = self.store.begin().await?;
        let chat = self.chats.by_id(chat).await?;
        if self
            .find(&chat.id, ApprovalTopic::Call, id)
            .await?
            .is_some()
        {
            return Ok(());
        }
        Self::request(
            &mut tx,
            &chat.owner,
            &chat.id,
            ApprovalTopic::Call,
            id,
            question,
        )
        .await?;
        self.log.commit_and_notify(tx, &chat.id).await?;

        // The owner reads the main agent's chat, and might not look in a task agent's.
        if let Some(task) = &chat.spec.task {
            let text = format!(
                "the task agent {} asks for an approval in its own chat, {}",
                task.name, chat.id
            );
            self.log.notice(&task.root, text).await?;
        }
        Ok(())
    }
}

fn no_such_option(question: &Question, given: &str) -> Error {
    let offered: Vec<String> = question
        .options
        .iter()
        .map(|choice| format!("`{}`", choice.id))
        .collect();
    Error::NoSuchOption {
        given: given.to_owned(),
        offered: offered.join(", "),
    }
}
