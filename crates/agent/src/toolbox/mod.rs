//! Ties tools to sandboxes, chats and memories: who is calling, where questions go, and the namespaces that need those.

mod account;
mod browser;
mod chats;
mod desktop;
mod graphql;
mod keyboard;
mod memory;
mod vault;
mod visitor;

use std::sync::Arc;

use async_trait::async_trait;
use dormouse_api::tools::ToolRules;
use dormouse_approvals::Question;
use dormouse_browser::Browsers;
use dormouse_chat::{AgentSpec, Chat, Chats};
use dormouse_gateway::Gateway;
use dormouse_memory::Memories;
use dormouse_sandbox::{Sandbox, Sandboxes};
use dormouse_store::{Store, Table};
use dormouse_tools::{
    Caller, Connections, Desk, Namespace, Neighbour, Role, Speech, Tools, Web, revoke_rules,
};

pub use self::graphql::Bridge;
use crate::config;

pub struct World {
    pub store: Store,
    pub chats: Arc<Chats>,
    pub sandboxes: Arc<Sandboxes>,
    pub memories: Arc<Memories>,
    pub browsers: Arc<Browsers>,
    pub connections: Arc<Connections>,
    /// The start of links that agents have made for the user.
    pub origin: String,
}

pub async fn wire(
    world: World,
    gateway: Arc<Gateway>,
    speech: config::Speech,
) -> anyhow::Result<(Arc<Tools>, Bridge)> {
    let (store, sandboxes, world) = (
        world.store.clone(),
        world.sandboxes.clone(),
        Arc::new(world),
    );
    let config::Speech {
        url,
        model,
        voice,
        secret,
    } = speech;
    let (model, voice) = (
        model.unwrap_or("gpt-4o-mini-tts".into()),
        voice.unwrap_or("alloy".into()),
    );
    let builtin: Vec<Box<dyn Namespace>> = vec![
        Box::new(account::Account(world.clone())),
        Box::new(browser::Guidance(world.clone())),
        Box::new(browser::Pages(world.clone())),
        Box::new(browser::Scheduler(world.clone())),
        Box::new(chats::AgentMessage::new(world.clone())),
        Box::new(chats::Notify::new(world.clone())),
        Box::new(chats::Schedules(world.clone())),
        Box::new(desktop::Desktop(world.clone())),
        Box::new(memory::Notes(world.clone())),
        Box::new(memory::Observations(world.clone())),
        Box::new(Speech {
            url,
            model,
            voice,
            secret,
            store: store.clone(),
            gateway: gateway.clone(),
        }),
        Box::new(vault::Vault(world.clone())),
        Box::new(Web {
            sandboxes: sandboxes.clone(),
            gateway: gateway.clone(),
        }),
    ];
    let tools = Tools::open(store, world.clone(), builtin, world.connections.clone()).await?;
    let bridge = Bridge::new(tools.clone(), world);
    sandboxes.set_bridge(Arc::new(bridge.clone()));
    Ok((tools, bridge))
}

fn role_of(chat: &Chat) -> Role {
    if chat.spec.task.is_some() {
        Role::Task
    } else {
        Role::Main
    }
}

impl World {
    /// `claimed` is the guest's word on which of the sandbox's chats is calling. A false one gains no tool, since each
    /// chat is also held to its neighbours' rules.
    async fn caller(
        &self,
        sandbox: &Sandbox,
        claimed: Option<String>,
    ) -> Result<Caller, dormouse_chat::Error> {
        let chat = self
            .chats
            .speaking_from(&sandbox.id, claimed.as_deref())
            .await?;
        let role = chat.as_ref().map_or(Role::Sandbox, role_of);
        let (chat, agent) = chat.map(|chat| (chat.id, chat.agent)).unzip();
        let (end_user, memory) = (
            sandbox.spec.end_user().map(Into::into),
            sandbox.spec.memory.as_ref().map(|grant| grant.id.clone()),
        );
        Ok(Caller {
            owner: sandbox.owner.clone(),
            end_user,
            role,
            sandbox: Some(sandbox.id.clone()),
            chat,
            agent,
            memory,
        })
    }

    async fn chat(&self, caller: &Caller) -> Result<Chat, dormouse_chat::Error> {
        self.chats
            .by_id(caller.chat.as_deref().unwrap_or_default())
            .await
    }

    /// A sandbox's rules never change, and its forks copy them. So later revocations are applied as they are read.
    async fn sandbox_rules(&self, id: &str) -> Result<ToolRules, String> {
        let sandbox = self.sandboxes.get(id).map_err(text)?;
        let mut rules = sandbox.spec.tools.clone();
        let revoked = self
            .store
            .revoked_since(&sandbox.owner, sandbox.spec.tools_granted_at)
            .await
            .map_err(text)?;
        for namespace in revoked {
            revoke_rules(&mut rules, &namespace);
        }
        Ok(rules)
    }
}

fn text(error: impl ToString) -> String {
    error.to_string()
}

#[async_trait]
impl Desk for World {
    async fn rules(&self, caller: &Caller) -> Result<ToolRules, String> {
        match (&caller.chat, &caller.sandbox) {
            (Some(_), _) => self
                .chats
                .tool_rules(&self.chat(caller).await.map_err(text)?)
                .await
                .map_err(text),
            (None, Some(sandbox)) => self.sandbox_rules(sandbox).await,
            (None, None) => Ok(ToolRules::new()),
        }
    }

    async fn neighbours(&self, caller: &Caller) -> Result<Vec<Neighbour>, String> {
        let (Some(own), Some(sandbox)) = (&caller.chat, &caller.sandbox) else {
            return Ok(Vec::new());
        };
        let chats = self.chats.in_sandbox(sandbox).await.map_err(text)?;
        let mut neighbours = Vec::new();
        for chat in chats {
            if chat.id == *own {
                continue;
            }
            let rules = self.chats.tool_rules(&chat).await.map_err(text)?;
            let neighbour = Neighbour {
                role: role_of(&chat),
                agent: chat.agent,
                rules,
            };
            if !neighbours.contains(&neighbour) {
                neighbours.push(neighbour);
            }
        }
        Ok(neighbours)
    }

    async fn ask(
        &self,
        chat: &str,
        approval: &str,
        question: Question,
    ) -> Result<Option<String>, String> {
        self.chats
            .ask_for_call(chat, approval, question)
            .await
            .map_err(text)
    }

    async fn withdraw(&self, chat: &str, prefix: &str) {
        let _ = self.chats.withdraw_questions_of(chat, prefix).await; // An answer to one that is left does nothing.
    }

    async fn allow(&self, chat: &str, pattern: &str) -> Result<(), String> {
        self.chats.allow_tool(chat, pattern).await.map_err(text)
    }

    async fn revoke(&self, owner: &str, namespace: &str) -> dormouse_store::Result<()> {
        let changes = |rules: &mut ToolRules| {
            let before = rules.len();
            revoke_rules(rules, namespace);
            rules.len() != before
        };
        // The records are read while the transaction holds the only writer, so no other change to them is lost.
        let mut tx = self.store.begin().await?;
        let agents = self.store.list::<AgentSpec>(Table::Agents, owner).await?;
        for mut agent in agents {
            if changes(&mut agent.spec.tools) {
                tx.update(Table::Agents, owner, &agent.name, &agent.spec)
                    .await?;
            }
        }
        // A chat follows its own copy of the rules once its agent has been removed.
        let chats: Vec<Chat> = self.store.chats(owner).await?;
        for mut chat in chats {
            if changes(&mut chat.spec.agent.tools) {
                tx.set_chat_spec(&chat.id, &chat.spec).await?;
            }
        }
        tx.record_revocation(owner, namespace).await?;
        tx.commit().await
    }

    async fn notice(&self, chat: &str, text: String) {
        let _ = self.chats.notice(chat, text).await; // The chat may have been deleted.
    }

    async fn wake(&self, chat: &str, key: &str, text: String) {
        let _ = self.chats.tell_of_call(chat, key, text).await;
    }
}
