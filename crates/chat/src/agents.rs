//! Stores agents, and the rules that their chats follow.
//!
//! A chat keeps its own copy of its agent's recipe. Only the rules for tools are read from the
//! agent as it is now, for as long as that agent exists.

use dormouse_api::tools::{ToolRules, Verdict};
use dormouse_base::{ChatId, UserId};
use dormouse_gateway::Rule;
use dormouse_store::{Store, Table, Transaction};

use crate::chats::Chats;
use crate::error::Error;
use crate::records::{Agent, AgentSpec, Chat, HarnessName, SHELL_AGENT};

/// The template of the `shell` agent.
const SHELL_TEMPLATE: &str = "base";

#[derive(Clone)]
pub struct Agents {
    store: Store,
    chats: Chats,
}

impl Agents {
    pub(crate) fn new(store: Store, chats: Chats) -> Self {
        Self { store, chats }
    }

    pub async fn get(&self, owner: &UserId, name: &str) -> Result<Agent, Error> {
        let found = self.find(owner, name).await?;
        found.ok_or_else(|| Error::NoAgent(name.to_owned()))
    }

    async fn find(&self, owner: &UserId, name: &str) -> Result<Option<Agent>, Error> {
        let stored = self.store.get(Table::Agents, owner, name).await?;
        if name == SHELL_AGENT {
            return Ok(Some(shell_agent(stored)));
        }
        Ok(stored)
    }

    /// The owner's agents, with `shell` first.
    pub async fn list(&self, owner: &UserId) -> Result<Vec<Agent>, Error> {
        let mut agents: Vec<Agent> = self.store.list(Table::Agents, owner).await?;
        let stored_shell = agents
            .extract_if(.., |agent| agent.name == SHELL_AGENT)
            .next();
        agents.insert(0, shell_agent(stored_shell));
        Ok(agents)
    }

    /// Stores a new agent. The caller has checked its recipe.
    pub async fn insert(&self, owner: &UserId, name: &str, spec: &AgentSpec) -> Result<(), Error> {
        let taken = || Error::Conflict(format!("an agent named `{name}` exists already"));
        if name == SHELL_AGENT {
            return Err(taken());
        }
        match self.store.insert(Table::Agents, owner, name, spec).await {
            Err(dormouse_store::Error::Taken) => Err(taken()),
            stored => Ok(stored?),
        }
    }

    /// Refuses the name of an agent that does not exist, or whose recipe is fixed.
    pub async fn check_changeable(&self, owner: &UserId, name: &str) -> Result<(), Error> {
        if name == SHELL_AGENT {
            let reason = "the `shell` agent is built in, and cannot be changed";
            return Err(Error::Conflict(reason.into()));
        }
        self.get(owner, name).await?;
        Ok(())
    }

    /// Replaces an agent's recipe. The caller has checked it.
    pub async fn update(&self, owner: &UserId, name: &str, spec: &AgentSpec) -> Result<(), Error> {
        let mut tx = self.store.begin().await?;
        tx.update(Table::Agents, owner, name, spec).await?;
        Ok(tx.commit().await?)
    }

    /// Removes an agent. Its chats stay, and keep the rules for tools that it has now.
    pub async fn remove(&self, owner: &UserId, name: &str) -> Result<(), Error> {
        if name == SHELL_AGENT {
            let reason = "the `shell` agent is built in, and cannot be removed";
            return Err(Error::Conflict(reason.into()));
        }
        for chat in self.chats.list(owner).await? {
            if chat.agent == name {
                self.copy_tool_rules_into(&chat.id).await?;
            }
        }
        if !self.store.remove(Table::Agents, owner, name).await? {
            return Err(Error::NoAgent(name.to_owned()));
        }
        Ok(())
    }

    async fn copy_tool_rules_into(&self, chat: &ChatId) -> Result<(), Error> {
        let mut tx = self.store.begin().await?;
        let Some(mut chat) = self.chats.find(chat).await? else {
            return Ok(());
        };
        chat.spec.agent.tools = self.tool_rules(&chat).await?;
        tx.set_chat_spec(&chat.id, &chat.spec).await?;
        Ok(tx.commit().await?)
    }

    /// The agent that a chat was made from, unless it has been removed.
    ///
    /// A newer agent with the same name is a different agent.
    async fn agent_of(&self, chat: &Chat) -> Result<Option<Agent>, Error> {
        let started_at = match &chat.spec.task {
            Some(task) => task.rooted_at,
            None => chat.created_at,
        };
        let agent = self.find(&chat.owner, &chat.agent).await?;
        Ok(agent.filter(|agent| agent.created_at <= started_at))
    }

    /// The rules for tools that apply to a chat now.
    pub async fn tool_rules(&self, chat: &Chat) -> Result<ToolRules, Error> {
        match self.agent_of(chat).await? {
            Some(agent) => Ok(agent.spec.tools),
            None => Ok(chat.spec.agent.tools.clone()),
        }
    }

    /// Edits an agent's rules for tools. Nothing is stored if `change` fails.
    pub async fn change_tool_rules<E: From<Error>>(
        &self,
        owner: &UserId,
        name: &str,
        change: impl FnOnce(&mut ToolRules) -> Result<(), E>,
    ) -> Result<(), E> {
        // The agent is read while the transaction holds the only writer, so no change is lost.
        let mut tx = self.store.begin().await.map_err(Error::from)?;
        let mut agent = self.get(owner, name).await?;
        change(&mut agent.spec.tools)?;
        store_tool_rules(&mut tx, owner, &agent).await?;
        tx.commit().await.map_err(Error::from)?;
        Ok(())
    }

    /// Lets a chat's agent call the tools that match `pattern` without asking from now on.
    pub async fn allow_tool(&self, chat: &ChatId, pattern: &str) -> Result<(), Error> {
        // The records are read while the transaction holds the only writer, so no change is lost.
        let mut tx = self.store.begin().await?;
        let mut chat = self.chats.by_id(chat).await?;
        if chat.spec.end_user.is_some() {
            let reason = "an answer in an end user's chat cannot change the agent's rules";
            return Err(Error::Invalid(reason.into()));
        }
        match self.agent_of(&chat).await? {
            Some(mut agent) => {
                agent.spec.tools.insert(pattern.into(), Verdict::Allow);
                store_tool_rules(&mut tx, &chat.owner, &agent).await?;
            }
            None => {
                chat.spec.agent.tools.insert(pattern.into(), Verdict::Allow);
                tx.set_chat_spec(&chat.id, &chat.spec).await?;
            }
        }
        Ok(tx.commit().await?)
    }

    /// Applies `change` to the rules for tools of all the owner's agents and chats.
    pub async fn change_all_tool_rules(
        &self,
        tx: &mut Transaction,
        owner: &UserId,
        change: impl Fn(&mut ToolRules),
    ) -> Result<(), Error> {
        let apply = |rules: &mut ToolRules| {
            let before = rules.clone();
            change(rules);
            *rules != before
        };
        let agents: Vec<Agent> = self.store.list(Table::Agents, owner).await?;
        for mut agent in agents {
            if apply(&mut agent.spec.tools) {
                tx.update(Table::Agents, owner, &agent.name, &agent.spec)
                    .await?;
            }
        }
        for mut chat in self.chats.list(owner).await? {
            if apply(&mut chat.spec.agent.tools) {
                tx.set_chat_spec(&chat.id, &chat.spec).await?;
            }
        }
        Ok(())
    }

    /// Adds a rule to what the chat's later sandboxes may reach, and to what its agent's may.
    pub async fn always_allow(
        &self,
        tx: &mut Transaction,
        chat: &ChatId,
        rule: &Rule,
    ) -> Result<(), Error> {
        let Some(mut chat) = self.chats.find(chat).await? else {
            return Ok(());
        };
        rule.add_to(&mut chat.spec.agent.allow);
        tx.set_chat_spec(&chat.id, &chat.spec).await?;

        // The agent is shared by the owner and all end users, so an end user cannot change it.
        if chat.spec.end_user.is_some() || chat.agent == SHELL_AGENT {
            return Ok(());
        }
        if let Some(mut agent) = self.find(&chat.owner, &chat.agent).await?
            && agent.created_at <= chat.created_at
        {
            rule.add_to(&mut agent.spec.allow);
            tx.update(Table::Agents, &chat.owner, &agent.name, &agent.spec)
                .await?;
        }
        Ok(())
    }

    /// Adds a rule to what the chat's later sandboxes may not reach.
    pub async fn always_deny(
        &self,
        tx: &mut Transaction,
        chat: &ChatId,
        rule: &Rule,
    ) -> Result<(), Error> {
        let Some(mut chat) = self.chats.find(chat).await? else {
            return Ok(());
        };
        rule.add_to(&mut chat.spec.agent.deny);
        Ok(tx.set_chat_spec(&chat.id, &chat.spec).await?)
    }
}

/// The built-in agent. Its rules for tools are the only part that is stored.
fn shell_agent(stored: Option<Agent>) -> Agent {
    let spec = AgentSpec {
        harness: HarnessName::Shell,
        template: SHELL_TEMPLATE.into(),
        tools: stored.map(|agent| agent.spec.tools).unwrap_or_default(),
        ..AgentSpec::default()
    };
    Agent {
        name: SHELL_AGENT.into(),
        spec,
        created_at: 0,
    }
}

async fn store_tool_rules(
    tx: &mut Transaction,
    owner: &UserId,
    agent: &Agent,
) -> Result<(), Error> {
    // The `shell` agent has no row until its rules first change.
    if agent.name == SHELL_AGENT {
        tx.upsert(Table::Agents, owner, &agent.name, &agent.spec)
            .await?;
    } else {
        tx.update(Table::Agents, owner, &agent.name, &agent.spec)
            .await?;
    }
    Ok(())
}
