//! The built-in tools that act on chats, memories, browsers and desktops.
//!
//! To add a tool, implement [`Namespace`] in a file here, or add an action to an existing
//! namespace, and list a new namespace in [`Toolbox::namespaces`].

mod account;
mod browser;
mod chats;
mod desktop;
mod keyboard;
mod memory;
mod vault;
mod visitor;

use std::sync::Arc;

use dormouse_browser::Browsers;
use dormouse_chat::Chat;
use dormouse_sandbox::Sandbox;
use dormouse_tools::{Caller, Connections, Namespace, Role, Speech, Web};

use crate::context::Context;
use crate::error::Error;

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
    pub fn namespaces(self, speech: Speech) -> Vec<Box<dyn Namespace>> {
        let web = Web {
            sandboxes: self.context.sandboxes.clone(),
            gateway: self.context.gateway.clone(),
        };
        let toolbox = Arc::new(self);
        vec![
            Box::new(account::Account(toolbox.clone())),
            Box::new(browser::Guidance(toolbox.clone())),
            Box::new(browser::Pages(toolbox.clone())),
            Box::new(browser::Scheduler(toolbox.clone())),
            Box::new(chats::AgentMessage::new(toolbox.clone())),
            Box::new(chats::Notify::new(toolbox.clone())),
            Box::new(chats::Schedules(toolbox.clone())),
            Box::new(desktop::Desktop(toolbox.clone())),
            Box::new(memory::Notes(toolbox.clone())),
            Box::new(memory::Observations(toolbox.clone())),
            Box::new(speech),
            Box::new(vault::Vault(toolbox)),
            Box::new(web),
        ]
    }

    /// The caller's chat, for a tool that is offered only in one.
    async fn chat(&self, caller: &Caller) -> Result<Chat, Error> {
        let Some(id) = &caller.chat else {
            return Err(Error::Invalid("it is for an agent in a chat".into()));
        };
        Ok(self.context.chats.by_id(id).await?)
    }
}

/// Works out who is calling a tool from inside a sandbox.
///
/// `claimed` is the guest's word on which of the sandbox's chats that is. A false claim gains no
/// tool, since each chat is also held to its neighbours' rules.
pub async fn caller_in(
    context: &Context,
    sandbox: &Sandbox,
    claimed: Option<&str>,
) -> Result<Caller, Error> {
    let mut caller = Caller {
        owner: sandbox.owner.clone(),
        end_user: sandbox.spec.end_user().map(Into::into),
        role: Role::Sandbox,
        sandbox: Some(sandbox.id.clone()),
        chat: None,
        agent: None,
        memory: sandbox.spec.memory.as_ref().map(|grant| grant.id.clone()),
    };
    if let Some(chat) = crate::chats::calling_from(context, &sandbox.id, claimed).await? {
        caller.role = Role::of_chat(&chat);
        caller.chat = Some(chat.id);
        caller.agent = Some(chat.agent);
    }
    Ok(caller)
}
