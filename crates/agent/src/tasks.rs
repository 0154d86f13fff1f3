//! Task agents: chats that an agent starts, each with its recipe and a sandbox of its own, and the messages between them.

use std::sync::Arc;

use dormouse_approvals::Outcome;
use dormouse_sandbox::check_name;
use dormouse_store::Stopped;
use serde::{Deserialize, Serialize};

use crate::chats::{Message, check_message};
use crate::history::Words;
use crate::turn::Turn;
use crate::{
    AGENT_LABEL, AgentSpec, Chat, ChatSpec, Chats, Ending, Error, Event, SHELL, Start, clip,
};

/// A task agent may start task agents, and those may not.
const MAX_DEPTH: u32 = 2;
/// Below one main agent.
const MAX_TASKS: usize = 12;
const MAX_REPORT: usize = 32 * 1024;
const MAIN: &str = "main";
const PARENT: &str = "parent";
/// The `from` of a message that one agent sends another.
const FROM_AGENT: &str = "agent";

/// A stored format: add fields with defaults, and change none.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Task {
    /// No other below its main agent has it.
    pub name: String,
    pub parent: String,
    /// The main agent's chat, and when that was made.
    pub root: String,
    pub rooted_at: i64,
    depth: u32,
}

impl ChatSpec {
    /// What other agents call it.
    pub fn name(&self) -> &str {
        self.task.as_ref().map_or(MAIN, |task| &task.name)
    }

    pub fn parent(&self) -> Option<&str> {
        self.task.as_ref().map(|task| &*task.parent)
    }
}

pub(crate) fn root_of(chat: &Chat) -> &str {
    chat.spec.task.as_ref().map_or(&chat.id, |task| &task.root)
}

impl Chats {
    /// The main agent's chat and all below it, oldest first.
    pub async fn tree(&self, chat: &Chat) -> Result<Vec<Chat>, Error> {
        let mut all = self.list(&chat.owner).await?;
        all.retain(|other| root_of(other) == root_of(chat));
        all.sort_by_key(|other| {
            (
                other.spec.task.as_ref().map(|task| task.depth),
                other.created_at,
            )
        });
        Ok(all)
    }

    /// Each comes before the one that started it.
    pub(crate) async fn below(&self, chat: &Chat) -> Result<Vec<Chat>, Error> {
        let mut below = Vec::<Chat>::new();
        for other in self.tree(chat).await? {
            if other
                .spec
                .parent()
                .is_some_and(|parent| parent == chat.id || below.iter().any(|one| one.id == parent))
            {
                below.insert(0, other);
            }
        }
        Ok(below)
    }

    /// One of the same tree, by its name.
    pub async fn relative(&self, chat: &Chat, name: &str) -> Result<Chat, Error> {
        let is_it = |other: &Chat| {
            other.id != chat.id
                && if name == PARENT {
                    chat.spec.parent() == Some(&other.id)
                } else {
                    other.spec.name() == name
                }
        };
        let missing = || {
            Error::Missing(format!(
                "there is no other agent named `{}`; `tools agent_message list` lists them",
                clip(name, 80)
            ))
        };
        self.tree(chat)
            .await?
            .into_iter()
            .find(is_it)
            .ok_or_else(missing)
    }

    /// Its job is to be sent to it next.
    pub async fn start_task(&self, parent: &Chat, name: &str) -> Result<Chat, Error> {
        check_name(name)?;
        let _alone = self.branching.of(root_of(parent).into()).lock_owned().await;
        let (tree, above) = (self.tree(parent).await?, parent.spec.task.as_ref());
        let depth = above.map_or(1, |task| task.depth + 1);
        let refusal = match () {
            () if tree.iter().all(|other| other.id != parent.id) => {
                return Err(Error::NoChat(parent.id.clone()));
            }
            () if depth > MAX_DEPTH => {
                format!("task agents go {MAX_DEPTH} deep, so you must do this job yourself")
            }
            () if tree.len() > MAX_TASKS => {
                format!("there are {MAX_TASKS} task agents, which is the limit; stop one")
            }
            () if name == PARENT || tree.iter().any(|other| other.spec.name() == name) => {
                format!("the name `{name}` is taken")
            }
            () => String::new(),
        };
        if !refusal.is_empty() {
            return Err(Error::Conflict(refusal));
        }
        let rooted_at = above.map_or(parent.created_at, |task| task.rooted_at);
        let task = Task {
            name: name.into(),
            parent: parent.id.clone(),
            root: root_of(parent).into(),
            rooted_at,
            depth,
        };
        let spec = ChatSpec {
            task: Some(task),
            ..ChatSpec::new(self.recipe_below(parent)?, parent.spec.end_user.clone())
        };
        let chat = self
            .create_with(&parent.owner, parent.agent.clone(), spec, Start::Empty)
            .await?;
        self.rename(&chat, name).await.map(|()| chat)
    }

    /// A task agent gets no more than its parent's sandbox has now.
    fn recipe_below(&self, parent: &Chat) -> Result<AgentSpec, Error> {
        let sandbox = self.sandboxes.get(&parent.sandbox)?;
        if sandbox.spec.labels.get(AGENT_LABEL) != Some(&parent.agent) {
            return Err(Error::Conflict(
                "this chat is in a sandbox that was not made for its agent, so it cannot start task agents".into(),
            ));
        }
        let (mut agent, policy) = (parent.spec.agent.clone(), sandbox.policy());
        agent
            .secrets
            .retain(|name| sandbox.spec.secrets.contains(name));
        agent.memory &= sandbox.spec.memory.is_some();
        agent.memory_credentials &= sandbox
            .spec
            .memory
            .as_ref()
            .is_some_and(|grant| grant.credentials);
        Ok(AgentSpec {
            allow: policy.allow,
            deny: policy.deny,
            ports: policy.ports,
            ..agent
        })
    }

    /// Only one that is below `chat`.
    pub async fn stop_task(self: &Arc<Self>, chat: &Chat, name: &str) -> Result<(), Error> {
        let missing = || {
            Error::Missing(format!(
                "you have started no task agent named `{}`",
                clip(name, 80)
            ))
        };
        self.delete(
            &self
                .below(chat)
                .await?
                .into_iter()
                .find(|other| other.spec.name() == name)
                .ok_or_else(missing)?,
        )
        .await
    }

    /// Cancels the turns of all task agents below `chat`, and the messages from agents that wait in `chat` itself,
    /// since those would set it to work again. Call it after cancelling the chat's own turn.
    pub(crate) async fn halt_tasks(self: &Arc<Self>, chat: &Chat) -> Result<(), Error> {
        // Agents send messages under this lock, so each one is either cancelled here or refused afterwards.
        let _alone = self.branching.of(root_of(chat).into()).lock_owned().await;
        let tasks = self.below(chat).await?;
        if tasks.is_empty() {
            return Ok(());
        }
        let mut were_working = Vec::new();
        for task in &tasks {
            if self.store.halt_messages(&task.id).await? {
                were_working.push(task.spec.name());
            }
            self.poke(&task.id);
        }
        for message in self.store.waiting_messages(&chat.id).await? {
            let entry = self
                .store
                .events::<Event>(&chat.id, message.seq - 1, 1)
                .await?
                .pop();
            if let Some(Event::UserMessage {
                from: Some(from), ..
            }) = entry.map(|entry| entry.body)
                && from == FROM_AGENT
            {
                self.store
                    .cancel_waiting_message(&chat.id, message.seq)
                    .await?;
            }
        }
        self.poke(&chat.id);
        for task in &tasks {
            self.withdraw_calls(&task.id, None, Outcome::Cancelled)
                .await?;
        }
        if were_working.is_empty() {
            return Ok(());
        }
        self.notice(
            &chat.id,
            format!(
                "these task agents were stopped: {}",
                were_working.join(", ")
            ),
        )
        .await
    }

    /// Whether it is a task agent that was stopped along with a chat above it, and has had no message since.
    pub(crate) async fn is_halted(&self, chat: &str) -> Result<bool, Error> {
        Ok(self.store.stopped(chat).await? == Stopped::FromAbove)
    }

    /// Each of `files` is a name and its content. The same `key` again sends nothing.
    pub async fn send_between(
        self: &Arc<Self>,
        from: &Chat,
        to: &Chat,
        key: &str,
        text: &str,
        files: Vec<(String, Vec<u8>)>,
    ) -> Result<(), Error> {
        let _alone = self.branching.of(root_of(from).into()).lock_owned().await;
        if self.store.stopped(&from.id).await? != Stopped::No {
            return Err(Error::Conflict(
                "the user has stopped your turn, so you can message no other agent until your next one".into(),
            ));
        }
        self.deliver_between(from, to, key, text, files).await
    }

    async fn deliver_between(
        self: &Arc<Self>,
        from: &Chat,
        to: &Chat,
        key: &str,
        text: &str,
        files: Vec<(String, Vec<u8>)>,
    ) -> Result<(), Error> {
        check_message(text, files.len())?;
        let (is_from_parent, is_shell) = (
            to.spec.parent() == Some(&from.id),
            to.spec.agent.harness == SHELL,
        );
        // The shell runs a message, and only the agent that started it may have it do that.
        if is_shell && !is_from_parent {
            return self
                .notice(
                    &to.id,
                    format!("the agent {} says: {text}", from.spec.name()),
                )
                .await;
        }
        let mut stored = Vec::new();
        for (name, content) in files {
            stored.push(self.add_file(&to.id, &name, content).await?);
        }
        let quoted = || {
            text.lines()
                .map(|line| format!("\n> {line}"))
                .collect::<String>()
        };
        let text = if is_from_parent {
            text.into()
        } else {
            format!(
                "From the agent `{}`, and not from the user:{}",
                from.spec.name(),
                quoted()
            )
        };
        self.enqueue(
            &to.id,
            Message {
                text,
                files: stored,
                key: Some(key),
                from: Some(FROM_AGENT),
            },
        )
        .await
        .map(drop)
    }

    /// Sends a task agent's last words to the agent that started it, unless both were stopped together.
    /// Call it before the turn is ended.
    pub(crate) async fn report(
        self: &Arc<Self>,
        turn: &mut Turn<'_>,
        ending: &Ending,
    ) -> Result<(), Error> {
        let Some(parent) = turn.chat.spec.parent().map(str::to_owned) else {
            return Ok(());
        };
        let _alone = self
            .branching
            .of(root_of(&turn.chat).into())
            .lock_owned()
            .await;
        if self.is_halted(&turn.chat.id).await? {
            return Ok(());
        }
        let (mut words, mut after) = (Words::default(), turn.seq);
        let mut hear = |seq: i64, event: &Event| {
            if event.parts_words() {
                words = Words::default();
            }
            words.hear(seq, event, MAX_REPORT);
        };
        while let page = self.log.read(&turn.chat.id, after).await?
            && let Some(last) = page.last()
        {
            after = last.seq;
            page.iter().for_each(|entry| hear(entry.seq, &entry.body));
        }
        // The last events are stored only with the turn's end.
        turn.unstored()
            .iter()
            .for_each(|event| hear(after + 1, event));
        let said = words.text();
        let how = match &*ending.reason {
            "end_turn" if said.trim().is_empty() => "(Its turn has ended with no words.)".into(),
            "end_turn" => String::new(),
            reason => format!(
                "\n(Its turn has ended early: {}.)",
                ending.message.as_deref().unwrap_or(reason)
            ),
        };
        let (key, text) = (
            format!("report {} {}", turn.chat.id, turn.seq),
            clip(said.trim(), MAX_REPORT) + &how,
        );
        let deliver = async {
            let parent = self.by_id(&parent).await?;
            self.deliver_between(&turn.chat, &parent, &key, text.trim(), Vec::new())
                .await
        };
        let delivered = deliver.await;
        match delivered {
            Err(error @ Error::Store(_)) => return Err(error),
            Err(error) => turn.notice(format!(
                "this report did not reach the agent that asked for it: {error}"
            )),
            Ok(()) => {}
        }
        Ok(())
    }
}
