//! The built-in tools that act on chats, memories, browsers and desktops.
//!
//! Each namespace has a file. To add a tool, add an action to a namespace's `tools` and `call`. To
//! add a namespace, copy `account.rs`, and list the new type in [`Toolbox::namespaces`].
//!
//! A namespace checks neither its arguments' types nor who may call it: `dormouse_tools` has done
//! both by the time of `call`.

mod account;
mod agent_message;
mod browser_client;
mod browser_guidance;
mod cloud_browser;
mod cloud_browser_scheduler;
mod desktop;
mod memory;
mod notify;
mod schedule;
mod vault;

use std::sync::Arc;
use std::time::Duration;

use dormouse_browser::Browsers;
use dormouse_chat::Chat;
use dormouse_sandbox::Sandbox;
use dormouse_tools::{
    Connections, DynNamespace, FailureMessage, Role, Speech, Tool, ToolCaller, Web,
};

use crate::chats;
use crate::context::Context;
use crate::error::Error;

/// The period of the tools' rate limits.
const HOUR: Duration = Duration::from_secs(3600);
const NEEDS_CHAT: &str = "it is for an agent in a chat";

/// What the built-in tools act on.
pub struct Toolbox {
    pub context: Arc<Context>,
    pub browsers: Arc<Browsers>,
    pub connections: Arc<Connections>,
    /// The start of the links that agents send to the user.
    pub origin: String,
}

impl Toolbox {
    /// Every built-in namespace of tools.
    pub fn namespaces(self, speech: Speech) -> Vec<Box<dyn DynNamespace>> {
        let web = Web {
            sandboxes: self.context.sandboxes.clone(),
            gateway: self.context.gateway.clone(),
        };
        let toolbox = Arc::new(self);
        vec![
            Box::new(account::Account(toolbox.clone())),
            Box::new(browser_guidance::BrowserGuidance(toolbox.clone())),
            Box::new(cloud_browser::CloudBrowser(toolbox.clone())),
            Box::new(cloud_browser_scheduler::Scheduler(toolbox.clone())),
            Box::new(agent_message::AgentMessages::new(toolbox.clone())),
            Box::new(notify::Notify::new(toolbox.clone())),
            Box::new(schedule::Schedules(toolbox.clone())),
            Box::new(desktop::Desktop(toolbox.clone())),
            Box::new(memory::Notes(toolbox.clone())),
            Box::new(memory::Observations(toolbox.clone())),
            Box::new(speech),
            Box::new(vault::Vault(toolbox)),
            Box::new(web),
        ]
    }

    /// The caller's chat, for a tool that is offered only in one.
    async fn chat(&self, caller: &ToolCaller) -> Result<Chat, Error> {
        let Some(id) = &caller.chat else {
            return Err(Error::Invalid(NEEDS_CHAT.into()));
        };
        Ok(self.context.chats.by_id(id).await?)
    }

    /// The URL of a page of the app.
    fn link_to(&self, app_path: &str) -> String {
        format!("{}/#/{app_path}", self.origin)
    }
}

/// The failure for an action that a namespace's `tools` lists and its `call` does not handle.
fn unknown_action(action: &str) -> FailureMessage {
    format!("there is no action `{action}`").into()
}

/// Marks the tools as unavailable, unless the caller is an agent in a chat.
fn needing_chat(caller: &ToolCaller, tools: impl IntoIterator<Item = Tool>) -> Vec<Tool> {
    let lacks = match caller.chat {
        Some(_) => None,
        None => Some(NEEDS_CHAT),
    };
    tools
        .into_iter()
        .map(|tool| tool.unavailable_if(lacks))
        .collect()
}

/// Works out who is calling a tool from inside a sandbox.
///
/// `claimed` is the guest's word on which of the sandbox's chats that is. A false claim gains no
/// tool, since each chat is also held to its neighbours' rules.
pub async fn caller_in(
    context: &Context,
    sandbox: &Sandbox,
    claimed: Option<&str>,
) -> Result<ToolCaller, Error> {
    let mut caller = ToolCaller {
        owner: sandbox.owner.clone(),
        end_user: sandbox.spec.end_user(),
        role: Role::Sandbox,
        sandbox: Some(sandbox.id.clone()),
        chat: None,
        agent: None,
        memory: sandbox.spec.memory.as_ref().map(|grant| grant.id.clone()),
    };
    if let Some(chat) = chats::calling_from(context, &sandbox.id, claimed).await? {
        caller.role = Role::of_chat(&chat);
        caller.chat = Some(chat.id);
        caller.agent = Some(chat.agent);
    }
    Ok(caller)
}
