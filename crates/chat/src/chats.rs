//! What a client can do to a chat. Each change is stored, and then the chat's runner is told to look.

use std::path::PathBuf;
use std::sync::Arc;

use dormouse_approvals::Approval;
use dormouse_forge::Forges;
use dormouse_gateway::Gateway;
use dormouse_sandbox::{END_USER, SIGKILL, Sandbox, Sandboxes, Spec, State};
use dormouse_store::{ChatRow, Store};
use dormouse_templates::{HarnessSpec, Library, Skill};
use serde::{Deserialize, Serialize};

use crate::files::MAX_FILES_IN_MESSAGE;
use crate::runner::Runners;
use crate::turn::Cursor;
use crate::{
    AgentSpec, Checkout, Error, Event, File, Latest, LatestKind, Log, Recall, Task, Wanted, calls,
    reach, repository,
};

/// The labels by which a sandbox says whose it is.
pub const CHAT_LABEL: &str = "chat";
pub const AGENT_LABEL: &str = "agent";

pub const MAX_MESSAGE: usize = 256 * 1024;
pub(crate) const HOME: &str = "/home/user";
const MAX_KEY: usize = 255;
const MAX_WAITING: i64 = 1000;

pub type Chat = ChatRow<ChatSpec>;

/// The agent and its harness as they were when the chat's sandbox was made.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ChatSpec {
    pub agent: AgentSpec,
    pub harness: Option<HarnessSpec>,
    #[serde(default)]
    pub checkout: Option<Checkout>,
    /// Which of its owner's end users it is with.
    #[serde(default)]
    pub end_user: Option<String>,
    /// The id of the memory that it is recorded in.
    #[serde(default)]
    pub memory: Option<String>,
    /// Those on its sandbox's disk of skills.
    #[serde(default)]
    pub skills: Vec<Skill>,
    /// If it is a task agent's.
    #[serde(default)]
    pub task: Option<Task>,
    /// Identifies the request that created it, so that a repeat of that request can find it after a crash.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub request_id: Option<String>,
}

impl ChatSpec {
    pub(crate) fn new(agent: AgentSpec, end_user: Option<String>) -> Self {
        Self {
            agent,
            harness: None,
            checkout: None,
            end_user,
            memory: None,
            skills: Vec::new(),
            task: None,
            request_id: None,
        }
    }

    /// Fixed, and on the writable disk: harnesses file their sessions under it.
    pub(crate) fn working_folder(&self) -> &str {
        self.checkout
            .as_ref()
            .map_or(HOME, |checkout| &checkout.folder)
    }
}

/// Where a new chat works.
pub enum Start<'a> {
    /// A new sandbox, which does not run until the first message.
    Empty,
    Sandbox(&'a str),
    /// A new sandbox, which is made at the first message.
    Repository(Wanted),
}

pub(crate) struct Message<'a> {
    pub text: String,
    pub files: Vec<File>,
    pub key: Option<&'a str>,
    /// What sends it, if no person does.
    pub from: Option<&'static str>,
}

/// What chats are built on.
pub struct Wiring {
    pub store: Store,
    pub log: Arc<Log>,
    pub sandboxes: Arc<Sandboxes>,
    pub library: Arc<Library>,
    pub gateway: Arc<Gateway>,
    pub forges: Arc<Forges>,
    pub recall: Arc<dyn Recall>,
    /// Has a folder for each chat that has files.
    pub files: PathBuf,
}

pub struct Chats {
    pub(crate) store: Store,
    pub(crate) log: Arc<Log>,
    pub(crate) sandboxes: Arc<Sandboxes>,
    pub(crate) library: Arc<Library>,
    pub(crate) forges: Arc<Forges>,
    pub(crate) recall: Arc<dyn Recall>,
    pub(crate) setting_up: repository::Locks,
    pub(crate) runners: Runners,
    pub(crate) gateway: Arc<Gateway>,
    pub(crate) files: PathBuf,
    /// By a main agent's chat: locked while a task agent is being added or removed, so that the limits hold.
    pub(crate) branching: repository::Locks,
}

impl Chats {
    /// Goes on with the turns that an earlier server left under way or waiting.
    pub async fn open(
        Wiring {
            store,
            log,
            sandboxes,
            library,
            gateway,
            forges,
            recall,
            files,
        }: Wiring,
    ) -> Result<Arc<Self>, Error> {
        let chats = Arc::new(Self {
            store,
            log,
            sandboxes,
            library,
            forges,
            recall,
            files,
            runners: Runners::default(),
            setting_up: Default::default(),
            gateway,
            branching: Default::default(),
        });
        for id in chats.store.chats_with_work().await? {
            chats.poke(&id);
        }
        Ok(chats)
    }

    pub async fn create(
        &self,
        owner: &str,
        end_user: Option<String>,
        agent: &str,
        start: Start<'_>,
        request_id: Option<String>,
    ) -> Result<Chat, Error> {
        let agent = self.agent(owner, agent).await?;
        let spec = ChatSpec {
            request_id,
            ..ChatSpec::new(agent.spec, end_user)
        };
        self.create_with(owner, agent.name, spec, start).await
    }

    /// The chat that was created with this `request_id`, if there is one.
    pub async fn created_by(&self, owner: &str, request_id: &str) -> Result<Option<Chat>, Error> {
        Ok(self
            .list(owner)
            .await?
            .into_iter()
            .find(|chat| chat.spec.request_id.as_deref() == Some(request_id)))
    }

    pub(crate) async fn create_with(
        &self,
        owner: &str,
        agent: String,
        spec: ChatSpec,
        start: Start<'_>,
    ) -> Result<Chat, Error> {
        let now = dormouse_base::now();
        let mut chat = Chat {
            id: dormouse_base::new_id('c'),
            owner: owner.to_owned(),
            agent,
            sandbox: String::new(),
            spec,
            last_seq: 0,
            title: None,
            latest: None,
            news_seq: 0,
            read_seq: 0,
            told_seq: 0,
            created_at: now,
            updated_at: now,
        };
        let (mut made, mut watch) = (None, None);
        match start {
            Start::Empty => made = Some(self.new_sandbox(&mut chat).await?),
            Start::Sandbox(sandbox) => {
                let sandbox =
                    self.sandboxes
                        .find_for(owner, chat.spec.end_user.as_deref(), sandbox)?;
                self.move_in(&mut chat, &sandbox).await?;
                watch = self.share_checkout(&mut chat).await?;
            }
            Start::Repository(_) if chat.spec.end_user.is_some() => {
                return Err(Error::Invalid(
                    "an end user's chat cannot have a repository, since the forge's token is yours"
                        .into(),
                ));
            }
            Start::Repository(wanted) => watch = Some(self.plan_checkout(&mut chat, wanted).await?),
        }
        made.iter()
            .for_each(|(sandbox, _)| chat.sandbox.clone_from(&sandbox.id));
        let store = async {
            let mut tx = self.store.begin().await?;
            tx.add_chat(&chat).await?;
            repository::reserve_branches(&mut tx, &chat).await?;
            if let Some((_, cursor)) = &made {
                tx.set_cursor(&chat.id, cursor).await?;
            }
            if let Some(watch) = &watch {
                tx.add_trigger(watch).await?;
            }
            tx.commit().await
        };
        if let Err(error) = store.await {
            if let Some((sandbox, _)) = made {
                let _ = sandbox.delete().await; // The first error is the one to report.
            }
            return Err(error.into());
        }
        self.log.touch(&chat.id);
        Ok(chat)
    }

    /// A sandbox's disks are fixed, so it must have the harness already. Its policy and secrets stay as they are.
    async fn move_in(&self, chat: &mut Chat, sandbox: &Sandbox) -> Result<(), Error> {
        chat.sandbox.clone_from(&sandbox.id);
        chat.spec.end_user = sandbox.spec.end_user().map(Into::into);
        chat.spec.memory = sandbox.spec.memory.as_ref().map(|grant| grant.id.clone());
        let wanted = &chat.spec.agent.harness;
        let mut candidates = vec![self.harness_of(&chat.spec.agent).await?];
        for other in self.list(&chat.owner).await? {
            candidates.extend(
                (other.sandbox == sandbox.id && other.spec.agent.harness == *wanted)
                    .then_some(other.spec.harness),
            );
        }
        let is_there = |harness: &HarnessSpec| {
            sandbox
                .spec
                .extra_disks
                .iter()
                .any(|disk| disk.digest == harness.digest)
        };
        let found = candidates
            .into_iter()
            .find(|harness| harness.as_ref().is_none_or(is_there));
        chat.spec.harness = found.ok_or_else(|| {
            Error::Invalid(format!(
                "sandbox {} was not made with the harness `{wanted}`",
                sandbox.id
            ))
        })?;
        Ok(())
    }

    /// A new sandbox's spec, with today's template and harness. Storing the chat is left to the caller.
    pub(crate) async fn recipe(&self, chat: &mut Chat) -> Result<Spec, Error> {
        chat.spec.harness = self.harness_of(&chat.spec.agent).await?;
        let (mut spec, skills) = self
            .sandbox_for(&chat.owner, &chat.spec.agent, chat.spec.harness.as_ref())
            .await?;
        spec.labels = [
            (CHAT_LABEL.into(), chat.id.clone()),
            (AGENT_LABEL.into(), chat.agent.clone()),
        ]
        .into();
        chat.spec.skills = skills;
        chat.spec
            .checkout
            .iter()
            .try_for_each(|checkout| checkout.grant(&mut spec))?;
        spec.metadata
            .extend(chat.spec.end_user.clone().map(|id| (END_USER.into(), id)));
        let AgentSpec {
            memory,
            memory_credentials,
            ..
        } = chat.spec.agent;
        if memory || memory_credentials || chat.spec.memory.is_some() {
            self.recall
                .grant(&chat.owner, memory_credentials, &mut spec)
                .await
                .map_err(Error::Invalid)?;
        }
        chat.spec.memory = spec.memory.as_ref().map(|grant| grant.id.clone());
        Ok(spec)
    }

    /// Another user's is not found.
    pub async fn get(&self, owner: &str, id: &str) -> Result<Chat, Error> {
        self.store
            .chat(id)
            .await?
            .filter(|chat| chat.owner == owner)
            .ok_or_else(|| Error::NoChat(id.to_owned()))
    }

    /// The one with the latest message first.
    pub async fn list(&self, owner: &str) -> Result<Vec<Chat>, Error> {
        Ok(self.store.chats(owner).await?)
    }

    /// How many messages have a turn under way or to come, and what is waiting for an answer.
    pub async fn pending(&self, chat: &Chat) -> Result<(usize, Vec<Approval>), Error> {
        let mut open = dormouse_approvals::open(&self.store, &chat.id).await?;
        open.extend(dormouse_approvals::open(&self.store, &calls::subject(&chat.id)).await?);
        open.extend(
            dormouse_approvals::open(&self.store, &repository::push_subject(&chat.id)).await?,
        );
        open.extend(dormouse_approvals::open(&self.store, &reach::subject(&chat.id)).await?);
        Ok((self.store.waiting_messages(&chat.id).await?.len(), open))
    }

    /// Its task agents go too. A sandbox that was made for a chat goes with the last one that uses it.
    pub async fn delete(self: &Arc<Self>, chat: &Chat) -> Result<(), Error> {
        let _alone = self
            .branching
            .of(crate::tasks::root_of(chat).into())
            .lock_owned()
            .await;
        for chat in self.below(chat).await?.iter().chain([chat]) {
            self.runners
                .without(&chat.id, self.erase(chat))
                .await
                .inspect_err(|_| self.poke(&chat.id))?;
        }
        Ok(())
    }

    async fn erase(&self, chat: &Chat) -> Result<(), Error> {
        // The sandbox goes first, since that makes room on a full disk.
        for sandbox in self.sandboxes.list(&chat.owner) {
            let made_for = sandbox.spec.labels.get(CHAT_LABEL);
            if sandbox.id != chat.sandbox && made_for != Some(&chat.id) {
                continue;
            }
            if made_for.is_some()
                && self
                    .store
                    .chats_of_sandbox(&sandbox.id)
                    .await?
                    .iter()
                    .all(|user| *user == chat.id)
            {
                sandbox.delete().await?;
            } else if let Some(process) = self.store.cursor::<Cursor>(&chat.id).await?.process
                && matches!(sandbox.status().state, State::Awake | State::Asleep)
                && let Ok(lease) = sandbox.wake().await
            {
                let _ = lease.guest.signal(process.selector(), SIGKILL).await; // It may have ended already.
            }
        }
        self.recall.record(chat).await;
        self.remove_files(&chat.id).await?;
        self.store.remove_chat(&chat.id).await?;
        self.recall.close(chat).await;
        self.log.deleted(&chat.id);
        Ok(())
    }

    /// Stores a message and queues its turn. Returns its number, which for a `key` seen before is the earlier one's.
    /// Each of `files` is an id and a name.
    pub async fn send(
        self: &Arc<Self>,
        chat: &Chat,
        text: String,
        files: &[(String, String)],
        key: Option<&str>,
    ) -> Result<i64, Error> {
        check_message(&text, files.len())?;
        let files = futures_util::future::try_join_all(
            files.iter().map(|(id, name)| self.file(&chat.id, id, name)),
        )
        .await?;
        if key.is_some_and(|key| key.is_empty() || key.len() > MAX_KEY) {
            return Err(Error::Invalid(format!(
                "an idempotency key is from 1 to {MAX_KEY} bytes"
            )));
        }
        self.enqueue(
            &chat.id,
            Message {
                text,
                files,
                key,
                from: None,
            },
        )
        .await
    }

    pub(crate) async fn enqueue(
        self: &Arc<Self>,
        chat: &str,
        message: Message<'_>,
    ) -> Result<i64, Error> {
        let Message {
            text,
            files,
            key,
            from,
        } = message;
        let mut tx = self.store.begin().await?;
        if let Some(key) = key
            && let Some(seq) = tx.message_with_key(chat, key).await?
        {
            return Ok(seq);
        }
        if tx.count_waiting_messages(chat).await? >= MAX_WAITING {
            return Err(Error::QueueFull(MAX_WAITING));
        }
        let named = files
            .first()
            .filter(|_| text.trim().is_empty())
            .map(|File { name, .. }| name);
        let latest = Latest::new(LatestKind::Sent, named.unwrap_or(&text));
        let seq = tx
            .append_event(
                chat,
                &Event::UserMessage {
                    text,
                    files,
                    key: key.map(str::to_owned),
                    from: from.map(str::to_owned),
                },
            )
            .await?;
        // Storing it would mark the chat as read, and nobody has been looking.
        if from.is_none() {
            latest.store(&mut tx, chat).await?;
        }
        tx.queue_message(chat, seq, key).await?;
        tx.commit().await?;
        self.log.grew(chat);
        self.poke(chat);
        Ok(seq)
    }

    /// Stops the current turn, the task agents below it and the calls that wait for an approval, and returns the
    /// turn's number. The owner's messages behind it still get theirs.
    pub async fn cancel(self: &Arc<Self>, chat: &Chat) -> Result<Option<i64>, Error> {
        let turn = self.store.cancel_message(&chat.id).await?;
        self.poke(&chat.id);
        self.halt_tasks(chat).await?;
        self.withdraw_calls(&chat.id, None, dormouse_approvals::Outcome::Cancelled)
            .await
            .map(|()| turn)
    }

    /// Whether the chat's current turn has been cancelled.
    pub(crate) async fn is_cancelled(&self, chat: &str) -> Result<bool, Error> {
        Ok(self
            .store
            .waiting_messages(chat)
            .await?
            .first()
            .is_some_and(|message| message.cancelled))
    }

    pub async fn answer(
        self: &Arc<Self>,
        chat: &Chat,
        approval: &str,
        option: &str,
    ) -> Result<(), Error> {
        match dormouse_approvals::find(&self.store, &reach::subject(&chat.id), approval).await? {
            Some(asked) => self
                .answer_reach(chat, asked, option)
                .await
                .map(|()| self.log.grew(&chat.id))?,
            None => self.answer_harness(chat, approval, option).await?,
        }
        // No device need be told of it any more.
        self.mark_read(chat, chat.last_seq).await
    }

    async fn answer_harness(
        self: &Arc<Self>,
        chat: &Chat,
        approval: &str,
        option: &str,
    ) -> Result<(), Error> {
        let mut tx = self.store.begin().await?;
        let mut subject = chat.id.clone();
        for other in [calls::subject(&chat.id), repository::push_subject(&chat.id)] {
            if dormouse_approvals::find(&self.store, &other, approval)
                .await?
                .is_some()
            {
                subject = other;
            }
        }
        let outcome =
            dormouse_approvals::answer(&self.store, &mut tx, &subject, approval, option).await?;
        tx.append_event(
            &chat.id,
            &Event::ApprovalResolved {
                approval: approval.to_owned(),
                outcome,
            },
        )
        .await?;
        tx.commit().await?;
        self.log.grew(&chat.id);
        self.poke(&chat.id);
        Ok(())
    }
}

pub(crate) fn check_message(text: &str, files: usize) -> Result<(), Error> {
    if text.len() > MAX_MESSAGE || files > MAX_FILES_IN_MESSAGE {
        let kib = MAX_MESSAGE / 1024;
        return Err(Error::TooLarge(format!(
            "a message may have at most {kib} KiB of text and {MAX_FILES_IN_MESSAGE} files"
        )));
    }
    if text.trim().is_empty() && files == 0 {
        return Err(Error::Invalid(
            "a message must have some text, or a file".into(),
        ));
    }
    Ok(())
}
