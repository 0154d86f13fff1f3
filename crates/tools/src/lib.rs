//! Tools that run on the host for an agent: who may call which, the life of a call, and the MCP servers and mail
//! accounts that tools come from.
//!
//! A call is stored before it is made, and made at most once. This crate knows nothing of HTTP routes or
//! memory: tools that need those come in as [`Namespace`]s.

mod calls;
mod command;
mod connecting;
mod connections;
mod help;
mod mail;
mod markdown;
mod mcp;
mod oauth;
mod offers;
mod permissions;
mod rate;
mod record;
mod reveal;

mod rules;
mod schema;
mod speak;
mod standing;
mod tool;
mod web;
mod words;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use dormouse_base::UserId;
use dormouse_chat::Conversations;
use dormouse_store::Store;

use crate::permissions::Permissions;

pub use calls::Request;
pub use command::{Printed, Shown};
pub use connections::Connections;
pub use markdown::of_html as markdown_of;
pub use offers::offers;
pub use rate::Rate;
pub use record::{Call, Status};

pub use rules::{change_rules, check_rules};
pub use speak::Speech;
pub use standing::{Listed, Neighbour, Standing};
pub use tool::{Caller, Effect, Failure, File, Input, Namespace, Output, Role, Tool};
pub use web::Web;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Missing(String),
    #[error("{0}")]
    TooMany(String),
    /// Another server's fault.
    #[error("{0}")]
    Outside(String),
    #[error(transparent)]
    Chat(#[from] dormouse_chat::Error),
    #[error(transparent)]
    Sandbox(#[from] dormouse_sandbox::Error),
    #[error(transparent)]
    Library(#[from] dormouse_templates::Error),
    #[error(transparent)]
    Secrets(#[from] dormouse_secrets::Error),
    #[error(transparent)]
    Store(#[from] dormouse_store::Error),
}

pub struct Tools {
    store: Store,
    conversations: Conversations,
    permissions: Permissions,
    builtin: Vec<Box<dyn Namespace>>,
    pub connections: Arc<Connections>,
    live: calls::Live,
    rate: Rate,
}

impl Tools {
    /// Goes on with the calls that an earlier server left open.
    pub async fn open(
        store: Store,
        conversations: Conversations,
        builtin: Vec<Box<dyn Namespace>>,
        connections: Arc<Connections>,
    ) -> Result<Arc<Self>, Error> {
        let permissions =
            Permissions::new(store.clone(), &conversations, connections.sandboxes.clone());
        let tools = Arc::new(Self {
            store,
            conversations,
            permissions,
            builtin,
            connections,
            live: Default::default(),
            rate: calls::rate(),
        });
        tools.recover().await.map(|()| tools)
    }

    async fn built_in(&self, owner: &UserId, name: &str) -> Result<Option<&dyn Namespace>, Error> {
        let Some(own) = self.builtin.iter().find(|own| own.name() == name) else {
            return Ok(None);
        };
        let is_replaced = own.gives_way()
            && self
                .connections
                .tools(owner)
                .await?
                .iter()
                .any(|(one, _)| one == name);
        Ok((!is_replaced).then_some(&**own))
    }

    /// Refuses a name that a connection cannot have.
    pub fn check_namespace(&self, name: &str) -> Result<(), Error> {
        let fits = (1..=40).contains(&name.len())
            && name.starts_with(|first: char| first.is_ascii_lowercase())
            && name
                .bytes()
                .all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_' | b'-'));
        let kept = self.builtin.iter().filter(|own| !own.gives_way());
        let mut taken = kept
            .map(|own| own.name())
            .chain([crate::tool::ASYNC, "help"]);
        match fits {
            false => Err(Error::Invalid(
                "a connection's name is up to 40 small letters, digits, `-` and `_`, starting with a letter".into(),
            )),
            true if taken.any(|other| other == name) => {
                Err(Error::Invalid(format!("`{name}` is built in; choose another name")))
            }
            true => Ok(()),
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The start of `text`, within `limit` bytes and marked if there was more.
fn clip(text: &str, limit: usize) -> String {
    if text.len() <= limit {
        text.to_owned()
    } else {
        format!("{}…", &text[..text.floor_char_boundary(limit)])
    }
}

/// Of a reply to a request of ours.
async fn read_body(body: hyper::body::Incoming, limit: usize) -> Result<Vec<u8>, String> {
    let read = http_body_util::BodyExt::collect(http_body_util::Limited::new(body, limit)).await;
    read.map(|all| all.to_bytes().into())
        .map_err(|_| format!("its answer is cut short, or over {} MiB", limit >> 20))
}
