//! The set-ups that scenarios of many groups share.

use super::Host;
use super::chat::{Chat, ChatIds};

/// The fixture of a scenario that needs only a server and one chat.
pub struct OneChat {
    pub host: Host,
    chat: ChatIds,
}

impl OneChat {
    pub fn new(host: Host, agent: &str) -> Self {
        let chat = Chat::new(&host, agent).ids();
        Self { host, chat }
    }

    /// Starts a server, and opens a chat with the agent `shell`.
    pub fn with_shell() -> Self {
        Self::new(Host::start(""), "shell")
    }

    pub fn chat(&self) -> Chat<'_> {
        self.chat.on(&self.host)
    }
}

/// The set-up of a scenario that needs only a server.
pub fn default_server() -> Host {
    Host::start("")
}

/// The set-up of a scenario that needs only the sandbox `box`.
pub fn default_sandbox() -> Host {
    Host::with_sandbox(&[])
}
