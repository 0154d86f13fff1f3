//! A chat's part in calls of tools: their rules, their approvals, and what they tell its owner and its agent.
//!
//! A call may outlast the turn that made it, so its approval does too. No setting but a rule for that tool answers one.

use std::sync::Arc;
use std::time::Duration;

use dormouse_api::tools::{ToolRules, Verdict};
use dormouse_approvals::{self as approvals, Outcome, Question};
use dormouse_store::{Table, Transaction};

use crate::chats::Message;
use crate::turn::Cursor;
use crate::{Agent, Chat, Chats, Error, Event, File, Latest, LatestKind, SHELL};

/// Counted again after a restart.
const PATIENCE: Duration = Duration::from_secs(3 * 24 * 3600);

pub fn subject(chat: &str) -> String {
    format!("{chat}/tools")
}

async fn store_rules(
    tx: &mut Transaction,
    owner: &str,
    agent: &Agent,
) -> dormouse_store::Result<()> {
    match &*agent.name {
        SHELL => tx.put(Table::Agents, owner, SHELL, &agent.spec, true).await,
        name => tx.update(Table::Agents, owner, name, &agent.spec).await,
    }
}

impl Chats {
    /// Whoever's it is.
    pub async fn by_id(&self, id: &str) -> Result<Chat, Error> {
        self.store
            .chat(id)
            .await?
            .ok_or_else(|| Error::NoChat(id.into()))
    }

    /// The chats that share a sandbox: first those with a turn to run, and then the latest.
    pub async fn in_sandbox(&self, sandbox: &str) -> Result<Vec<Chat>, Error> {
        let mut chats = Vec::<Chat>::new();
        for id in self.store.chats_of_sandbox(sandbox).await? {
            chats.extend(self.store.chat(&id).await?);
        }
        Ok(chats)
    }

    /// The chat that a call from a sandbox is made for. `claimed` is the id of a chat or of its harness process, as the
    /// guest gives it. It only chooses among that sandbox's chats, and must not be trusted to grant anything.
    pub async fn speaking_from(
        &self,
        sandbox: &str,
        claimed: Option<&str>,
    ) -> Result<Option<Chat>, Error> {
        let chats = self.in_sandbox(sandbox).await?;
        if let Some(claimed) = claimed
            && chats.len() > 1
        {
            for chat in &chats {
                let process = self.store.cursor::<Cursor>(&chat.id).await?.process;
                if chat.id == claimed || process.is_some_and(|process| process.id == claimed) {
                    return Ok(Some(chat.clone()));
                }
            }
        }
        Ok(chats
            .into_iter()
            .min_by_key(|chat| chat.spec.task.is_none()))
    }

    /// A newer one of the same name is another agent.
    async fn living_agent(&self, chat: &Chat) -> Result<Option<Agent>, Error> {
        let agent = match self.agent(&chat.owner, &chat.agent).await {
            Err(Error::NoAgent(_)) => None,
            found => Some(found?),
        };
        Ok(agent.filter(|agent| {
            agent.created_at
                <= chat
                    .spec
                    .task
                    .as_ref()
                    .map_or(chat.created_at, |task| task.rooted_at)
        }))
    }

    /// Its agent's as they are now, for as long as that exists.
    pub async fn tool_rules(&self, chat: &Chat) -> Result<ToolRules, Error> {
        Ok(self
            .living_agent(chat)
            .await?
            .map_or_else(|| chat.spec.agent.tools.clone(), |agent| agent.spec.tools))
    }

    pub async fn change_tool_rules(
        &self,
        owner: &str,
        agent: &str,
        change: impl FnOnce(&mut ToolRules) -> Result<(), String>,
    ) -> Result<(), Error> {
        let (mut tx, mut agent) = (self.store.begin().await?, self.agent(owner, agent).await?);
        change(&mut agent.spec.tools).map_err(Error::Invalid)?;
        store_rules(&mut tx, owner, &agent).await?;
        Ok(tx.commit().await?)
    }

    pub async fn allow_tool(&self, chat: &str, pattern: &str) -> Result<(), Error> {
        // They are read under the transaction, so no change is lost.
        let (mut tx, mut chat) = (self.store.begin().await?, self.by_id(chat).await?);
        if chat.spec.end_user.is_some() {
            return Err(Error::Invalid(
                "an answer in an end user's chat cannot change the agent's rules".into(),
            ));
        }
        match self.living_agent(&chat).await? {
            Some(mut agent) => {
                agent.spec.tools.insert(pattern.into(), Verdict::Allow);
                store_rules(&mut tx, &chat.owner, &agent).await?;
            }
            None => {
                chat.spec.agent.tools.insert(pattern.into(), Verdict::Allow);
                tx.set_chat_spec(&chat.id, &chat.spec).await?;
            }
        }
        Ok(tx.commit().await?)
    }

    /// Asks unless it has been asked, and returns the option that is chosen.
    pub async fn ask_for_call(
        &self,
        chat: &str,
        approval: &str,
        question: Question,
    ) -> Result<Option<String>, Error> {
        let (subject, mut grown) = (subject(chat), self.log.watch(chat));
        let mut tx = self.store.begin().await?;
        let chat = self.by_id(chat).await?;
        let is_new = approvals::find(&self.store, &subject, approval)
            .await?
            .is_none();
        if is_new {
            let latest = Latest::new(LatestKind::NeedsYou, &question.title);
            approvals::ask(&mut tx, approval, &chat.owner, &subject, &question).await?;
            tx.append_event(
                &chat.id,
                &Event::ApprovalRequested {
                    approval: approval.into(),
                    question,
                },
            )
            .await?;
            latest.store(&mut tx, &chat.id).await?;
        }
        tx.commit().await.map(|()| self.log.announce(&chat.id))?;
        if let Some(task) = chat.spec.task.as_ref().filter(|_| is_new) {
            self.notice(
                &task.root,
                format!(
                    "the task agent {} asks for an approval in its own chat, {}",
                    task.name, chat.id
                ),
            )
            .await?;
        }
        let deadline = tokio::time::Instant::now() + PATIENCE;
        loop {
            match approvals::find(&self.store, &subject, approval)
                .await?
                .map(|found| found.outcome)
            {
                Some(Some(Outcome::Selected { option })) => return Ok(Some(option)),
                Some(None) => {}
                _ => return Ok(None),
            }
            match tokio::time::timeout_at(deadline, grown.changed()).await {
                Ok(Ok(())) => {}
                Ok(Err(_deleted)) => return Ok(None),
                Err(_) => {
                    self.withdraw_calls(&chat.id, Some(approval), Outcome::Expired)
                        .await?
                }
            }
        }
    }

    /// Takes back what a call that has ended was still asking. The ids of such questions start with its own.
    pub async fn withdraw_questions_of(&self, chat: &str, call: &str) -> Result<(), Error> {
        for open in approvals::open(&self.store, &subject(chat))
            .await?
            .iter()
            .filter(|open| open.id.starts_with(call))
        {
            self.withdraw_calls(chat, Some(&open.id), Outcome::Expired)
                .await?;
        }
        Ok(())
    }

    pub(crate) async fn withdraw_calls(
        &self,
        chat: &str,
        only: Option<&str>,
        outcome: Outcome,
    ) -> Result<(), Error> {
        let mut tx = self.store.begin().await?;
        for approval in approvals::settle(&mut tx, &subject(chat), only, &outcome).await? {
            tx.append_event(
                chat,
                &Event::ApprovalResolved {
                    approval,
                    outcome: outcome.clone(),
                },
            )
            .await?;
        }
        Ok(tx.commit().await.map(|()| self.log.grew(chat))?)
    }

    pub async fn notice(&self, chat: &str, text: String) -> Result<(), Error> {
        let mut tx = self.store.begin().await?;
        tx.append_event(chat, &Event::Notice { text }).await?;
        Ok(tx.commit().await.map(|()| self.log.grew(chat))?)
    }

    /// Words and files for the owner, which are news at once.
    pub async fn notify(&self, chat: &str, text: &str, files: Vec<File>) -> Result<(), Error> {
        crate::chats::check_message(text, files.len())?;
        let mut tx = self.store.begin().await?;
        tx.append_event(
            chat,
            &Event::AgentText {
                text: format!("{}\n\n", text.trim_end()),
            },
        )
        .await?;
        for file in files {
            tx.append_event(chat, &Event::AgentFile { file }).await?;
        }
        Latest::new(LatestKind::Notified, text)
            .store(&mut tx, chat)
            .await?;
        Ok(tx.commit().await.map(|()| self.log.announce(chat))?)
    }

    /// A link for the owner, which is news at once. It is a notice, so it is no part of what the agent has said.
    pub async fn send_link(&self, chat: &str, text: &str, url: &str) -> Result<(), Error> {
        let mut tx = self.store.begin().await?;
        tx.append_event(
            chat,
            &Event::Notice {
                text: format!("[{text}]({url})"),
            },
        )
        .await?;
        Latest::new(LatestKind::Notified, text)
            .store(&mut tx, chat)
            .await?;
        Ok(tx.commit().await.map(|()| self.log.announce(chat))?)
    }

    /// Tells its agent that a call has ended. The shell would run the words, so there they are only shown.
    /// The same goes for a task agent that has been stopped, which they would set to work again.
    pub async fn tell_of_call(
        self: &Arc<Self>,
        chat: &str,
        key: &str,
        text: String,
    ) -> Result<(), Error> {
        if self.by_id(chat).await?.spec.agent.harness == SHELL || self.is_halted(chat).await? {
            return self.notice(chat, text).await;
        }
        self.enqueue(
            chat,
            Message {
                text,
                files: Vec::new(),
                key: Some(&format!("call {key}")),
                from: Some("tool"),
            },
        )
        .await
        .map(drop)
    }
}
