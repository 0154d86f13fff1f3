//! One turn's stored progress. Events gather here and are committed together with the cursor that accounts for them.

use std::sync::Arc;
use std::time::Duration;

use dormouse_approvals::{self as approvals, Outcome};
use dormouse_link::message::Selector;
use dormouse_model::Message;
use dormouse_sandbox::SMALL_WRITE;
use dormouse_store::EventRow;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::watch;

use crate::acp::blocks::Blocks;
use crate::builtin::Progress;
use crate::latest::MAX_LATEST;
use crate::repository::Preparation;
use crate::{Chat, Chats, Ending, Error, Event, File, Latest, LatestKind};

const UNATTENDED_PATIENCE_MS: i64 = 3_600_000;

/// Keeps a page of the log small, however much a harness says at once.
const MAX_TEXT: usize = 64 * 1024;
/// Keeps the cursor small. An answer that is scattered over more runs of events than this loses track of the oldest.
const MAX_DRAFT_RUNS: usize = 256;
/// A turn that has stored more bytes than this may no longer take from the host's reserve, or pass its owner's quota.
const LONG_TURN: u64 = 2 << 20;
pub const LOOK_FOR_ROOM_EVERY: Duration = Duration::from_millis(500);

/// A stored format: add fields with defaults, and change none.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Cursor {
    /// The message whose turn has started.
    turn: Option<i64>,
    /// Whether the harness has that message, or will get it from the outbox. It must not be given it again.
    pub delivered: bool,
    pub process: Option<ProcessCursor>,
    /// The harness's own name for the conversation. It outlives processes and boots.
    pub session: Option<String>,
    /// The session is a fresh one, and its first prompt must bring the conversation so far.
    pub needs_history: bool,
    /// The session knows something that has since been forgotten, so the next turn starts a new one.
    pub is_session_stale: bool,
    /// In a repository chat: how far its sandbox has been made ready.
    pub preparation: Option<Preparation>,
    /// How far the loop on the host has got in this turn.
    pub progress: Progress,
    /// The start of the agent's last words in this turn, and whether something else has come since.
    said: String,
    paused: bool,
    draft: Draft,
    /// The harness's id for the last message that it has declared whole, which a retry therefore does not repeat.
    pub finished_message: Option<String>,
    /// Whether Claude Code is in the middle of a block of its answer.
    pub blocks: Blocks,
    /// What the harness has said of a failure of this turn, which it may yet report as a normal end.
    pub failure: Option<String>,
    /// The bytes of events and steps that this turn has stored.
    stored: u64,
}

/// The stored part of the answer that the model is giving now, which must be discarded if the model starts again.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
struct Draft {
    /// The numbers of the first and last event of each unbroken run of its text and thoughts.
    runs: Vec<(i64, i64)>,
    /// The harness's id for the message whose text it holds.
    message: Option<String>,
}

impl Draft {
    fn add(&mut self, seq: i64) {
        match self.runs.last_mut() {
            Some((_, last)) if *last + 1 == seq => *last = seq,
            _ => self.runs.push((seq, seq)),
        }
        if self.runs.len() > MAX_DRAFT_RUNS {
            self.runs.remove(0);
        }
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ProcessCursor {
    pub id: String,
    pub boot_id: String,
    /// The output before this offset has become events.
    pub read: u64,
    /// The process has its input before this offset. `outbox` is what follows; the guest skips what it has had.
    pub written: u64,
    pub outbox: String,
    /// Whether it has a session open. One that has not is replaced.
    pub ready: bool,
    /// The placeholders in its environment. When they are no longer the sandbox's, it is replaced between turns.
    pub placeholders: Vec<String>,
    pub last_request: u64,
    /// Approvals that it waits for, each with the id of its request.
    pub asks: Vec<(String, Value)>,
    /// The session that it opened before the chat existed, until the chat's first turn takes that up.
    pub unused_session: Option<String>,
}

impl ProcessCursor {
    pub fn new(boot_id: &str) -> Self {
        Self {
            id: dormouse_base::new_id('p'),
            boot_id: boot_id.to_owned(),
            ..Self::default()
        }
    }

    pub fn selector(&self) -> Selector {
        Selector::Id(self.id.clone())
    }
}

pub struct Turn<'a> {
    pub chats: &'a Arc<Chats>,
    pub chat: Chat,
    pub seq: i64,
    pub text: String,
    pub files: Vec<File>,
    pub cursor: Cursor,
    waits_until: Option<i64>,
    events: Vec<Event>,
    /// How many of `events` come before the draft.
    before_draft: usize,
    /// For the loop on the host: whether its stored steps are to be dropped, and those to be added.
    pub forgets: bool,
    pub steps: Vec<Message>,
    pokes: watch::Receiver<()>,
}

impl<'a> Turn<'a> {
    /// Starts the oldest waiting message's turn, or takes it up where it was left.
    pub async fn next(
        chats: &'a Arc<Chats>,
        chat: &str,
        pokes: watch::Receiver<()>,
    ) -> Result<Option<Self>, Error> {
        let store = &chats.store;
        let Some(seq) = store
            .waiting_messages(chat)
            .await?
            .first()
            .map(|message| message.seq)
        else {
            return Ok(None);
        };
        let (
            Some(row),
            Some(EventRow {
                time,
                body:
                    Event::UserMessage {
                        text, files, from, ..
                    },
                ..
            }),
        ) = (
            store.chat(chat).await?,
            store.events(chat, seq - 1, 1).await?.pop(),
        )
        else {
            return Ok(None);
        };
        let (cursor, waits_until) = (
            store.cursor(chat).await?,
            from.map(|_| time + UNATTENDED_PATIENCE_MS),
        );
        let mut turn = Self {
            chats,
            chat: row,
            seq,
            text,
            files,
            cursor,
            waits_until,
            events: Vec::new(),
            before_draft: 0,
            forgets: false,
            steps: Vec::new(),
            pokes,
        };
        if turn.cursor.turn.replace(seq) != Some(seq) {
            turn.emit(Event::TurnStarted { turn: seq });
            turn.commit().await?;
        }
        Ok(Some(turn))
    }

    /// Whether it should wait for room rather than fail, since no person is there to send it again.
    pub fn may_wait(&self) -> bool {
        self.waits_until
            .is_some_and(|until| dormouse_base::now() < until)
    }

    pub fn is_delivered(&self) -> bool {
        self.cursor.delivered
    }

    pub async fn is_cancelled(&self) -> Result<bool, Error> {
        self.chats.is_cancelled(&self.chat.id).await
    }

    /// Whether it can go no further until a person has answered an approval.
    pub async fn awaits_answer(&self) -> Result<bool, Error> {
        let asked = self
            .cursor
            .process
            .as_ref()
            .map_or(0, |process| process.asks.len());
        let open = approvals::open(&self.chats.store, &self.chat.id)
            .await?
            .len();
        Ok(self.is_delivered() && asked > 0 && open >= asked && !self.is_cancelled().await?)
    }

    /// Returns when a client may have cancelled or answered. Cancelling it loses nothing.
    pub async fn poked(&mut self) {
        if self.pokes.changed().await.is_err() {
            std::future::pending().await
        }
    }

    /// Pieces of text that arrive between two commits are joined, and cut into events of at most [`MAX_TEXT`].
    pub fn emit(&mut self, event: Event) {
        if event.parts_words() {
            self.keep_draft();
        }
        let Cursor { said, paused, .. } = &mut self.cursor;
        match &event {
            Event::TurnStarted { .. } => said.clear(),
            _ if event.parts_words() => *paused = true,
            Event::AgentText { text } => {
                said.truncate(if std::mem::take(paused) {
                    0
                } else {
                    said.len()
                });
                said.push_str(
                    &text[..text.floor_char_boundary((2 * MAX_LATEST).saturating_sub(said.len()))],
                );
            }
            _ => {}
        }
        match (self.events[self.before_draft..].last_mut(), event) {
            (Some(Event::AgentText { text }), Event::AgentText { text: more })
            | (Some(Event::AgentThought { text }), Event::AgentThought { text: more }) => {
                text.push_str(&more)
            }
            (_, event) => self.events.push(event),
        }
        while let Some(rest) = self
            .events
            .last_mut()
            .and_then(|last| last.split_text(MAX_TEXT))
        {
            self.events.push(rest);
        }
    }

    /// Marks all that the model has said so far as final.
    pub fn keep_draft(&mut self) {
        self.cursor.draft = Draft::default();
        self.before_draft = self.events.len();
    }

    /// Takes back what the model has said since the last [`Turn::keep_draft`], because it is about to answer again.
    pub fn discard_draft(&mut self) {
        if self.cursor.finished_message.is_some()
            && self.cursor.finished_message == self.cursor.draft.message
        {
            self.keep_draft();
            return;
        }
        let unstored = self.events.split_off(self.before_draft);
        self.events
            .extend(unstored.into_iter().filter(|event| !event.is_speech()));
        for (first, last) in std::mem::take(&mut self.cursor.draft.runs) {
            self.events.push(Event::AnswerDiscarded { first, last });
        }
        self.cursor.said.clear();
        self.keep_draft();
    }

    /// Notes which of the harness's messages the next piece belongs to. A message is final once another follows it.
    pub fn enter_message(&mut self, id: &str, is_text: bool) {
        if self
            .cursor
            .draft
            .message
            .as_deref()
            .is_some_and(|current| current != id)
        {
            self.keep_draft();
        }
        // Thoughts may have an id of their own, and yet be repeated along with the text that follows them.
        if is_text {
            self.cursor.draft.message = Some(id.to_owned());
        }
    }

    pub fn notice(&mut self, text: impl Into<String>) {
        self.emit(Event::Notice { text: text.into() });
    }

    pub fn unstored(&self) -> &[Event] {
        &self.events
    }

    pub fn has_events(&self) -> bool {
        !self.events.is_empty()
    }

    pub async fn commit(&mut self) -> Result<(), Error> {
        self.commit_with(None, None).await
    }

    pub async fn cancel_approvals(&mut self) -> Result<(), Error> {
        self.commit_with(Some(Outcome::Cancelled), None).await
    }

    /// Approvals expire with their turn.
    pub async fn end(mut self, ending: Ending) -> Result<(), Error> {
        (self.cursor.turn, self.cursor.delivered) = (None, false);
        self.cursor.failure = None;
        self.cursor.finished_message = None;
        self.cursor.blocks = Blocks::default();
        self.cursor.progress.end_turn();
        self.keep_draft();
        self.commit_with(Some(Outcome::Expired), Some(ending)).await
    }

    async fn commit_with(
        &mut self,
        settle: Option<Outcome>,
        ending: Option<Ending>,
    ) -> Result<(), Error> {
        let chat = &self.chat.id;
        let mut tx = self.chats.store.begin().await?;
        let mut asking = Vec::new();
        let before_draft = std::mem::take(&mut self.before_draft);
        for (place, event) in self.events.drain(..).enumerate() {
            // The approval's record and its event are one fact.
            match &event {
                Event::ApprovalRequested { approval, question } => {
                    approvals::ask(&mut tx, approval, &self.chat.owner, chat, question).await?;
                    asking.push((
                        approval.clone(),
                        Latest::new(LatestKind::NeedsYou, &question.title),
                    ));
                }
                Event::ApprovalResolved { approval, outcome } => {
                    approvals::settle(&mut tx, chat, Some(approval), outcome).await?;
                    asking.retain(|(asked, _)| asked != approval);
                }
                _ => {}
            }
            let seq = tx.append_event(chat, &event).await?;
            if place >= before_draft && event.is_speech() {
                self.cursor.draft.add(seq);
            }
        }
        if let Some(outcome) = settle {
            for approval in approvals::settle(&mut tx, chat, None, &outcome).await? {
                tx.append_event(
                    chat,
                    &Event::ApprovalResolved {
                        approval,
                        outcome: outcome.clone(),
                    },
                )
                .await?;
            }
        }
        let asked = asking.pop().map(|(_, latest)| latest);
        if std::mem::take(&mut self.forgets) {
            tx.clear_steps(chat).await?;
        }
        for step in self.steps.drain(..) {
            tx.add_step(chat, &step).await?;
        }
        let latest = ending
            .as_ref()
            .map(|ending| Latest::of_turn(ending, &self.cursor.said))
            .or(asked);
        let is_ending = ending.is_some();
        if let Some(ending) = ending {
            tx.append_event(
                chat,
                &Event::TurnEnded {
                    turn: self.seq,
                    ending,
                },
            )
            .await?;
            tx.finish_message(chat, self.seq).await?;
        }
        match &latest {
            // A task agent's answers are news only to the agent that started it.
            Some(latest)
                if self.chat.spec.task.is_some() && latest.kind != LatestKind::NeedsYou =>
            {
                tx.set_chat_latest_quietly(chat, latest).await?;
            }
            Some(latest) => latest.store(&mut tx, chat).await?,
            None => {}
        }
        let added = tx.bytes_added();
        self.cursor.stored = if is_ending {
            0
        } else {
            self.cursor.stored + added
        };
        tx.set_cursor(chat, &self.cursor).await?;
        tx.commit().await?;
        if latest.is_some() {
            self.chats.log.announce(chat)
        } else {
            self.chats.log.grew(chat)
        }
        if is_ending {
            Ok(())
        } else {
            self.account_for(added).await
        }
    }

    /// Stops a turn whose owner has no room left. A long one waits while the host is short of room, and so does its
    /// harness, whose output is not read meanwhile.
    async fn account_for(&mut self, bytes: u64) -> Result<(), Error> {
        let is_long = self.cursor.stored > LONG_TURN;
        let bytes = if is_long {
            bytes.max(SMALL_WRITE + 1)
        } else {
            bytes.min(SMALL_WRITE)
        };
        loop {
            let Err(refusal) = self
                .chats
                .sandboxes
                .take_room(&self.chat.owner, bytes)
                .await
            else {
                return Ok(());
            };
            if self.is_cancelled().await? {
                return Ok(());
            }
            match refusal {
                dormouse_sandbox::Error::Quota(why) => {
                    self.notice(format!("this turn is stopped, since {why}"));
                    self.chats.cancel(&self.chat).await?;
                    return Ok(());
                }
                dormouse_sandbox::Error::DiskFull if is_long => {
                    tokio::time::sleep(LOOK_FOR_ROOM_EVERY).await
                }
                _ => return Ok(()),
            }
        }
    }
}
