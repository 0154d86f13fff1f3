//! Tools that run on the host for an agent: who may call which, the life of a call, and the MCP
//! servers and mail accounts that tools come from.
//!
//! To add a tool, implement [`Namespace`], whose documentation has an example.
//!
//! | Module | Job |
//! |---|---|
//! | `tool` | What a tool is, who calls it, and what it takes and returns |
//! | `catalog` | Lists the tools that there are for a caller |
//! | `permission` | Decides whether a caller may use a tool, by the rules that `grants` finds |
//! | `calls` | Takes a call from its admission to its end |
//! | `command` | Parses the `tools` command, and says what it prints |
//! | `connections` | A user's servers and accounts, reached through `mcp`, `mail` and `oauth` |
//! | `web`, `speak` | Two of the built-in namespaces |
//!
//! This crate knows nothing of HTTP routes or memory. Tools that need those are passed to
//! [`Tools::open`] as namespaces.

mod body;
mod calls;
mod catalog;
mod command;
mod connecting;
mod connections;
mod error;
mod grants;
mod help;
mod mail;
mod markdown;
mod mcp;
mod names;
mod oauth;
mod permission;
mod rate;
mod reply;
mod rules;
mod schema;
mod speak;
mod tool;
mod web;

use std::sync::Arc;

use dormouse_base::{EndUserId, UserId};
use dormouse_chat::Conversations;
use dormouse_store::{CallFilter, Store};

use crate::calls::Calls;
use crate::catalog::Catalog;
use crate::grants::Grants;

pub use calls::{Call, Status};
pub use command::{CommandOutput, CommandResponse, Format, Request};
pub use connections::{Connections, SignInReply, offers};
pub use error::Error;
pub use markdown::of_html as markdown_of;
pub use permission::{Neighbour, Permission, ToolWithPermission};
pub use rate::Rate;
pub use rules::{change_rules, check_rules};
pub use speak::Speech;
pub use tool::{
    DynNamespace, Effect, FailureMessage, File, Input, Namespace, Output, Role, Tool, ToolCaller,
};
pub use web::Web;

/// The entry to this crate. Its methods that make calls are in `command`, and those that change
/// connections are in `connecting`.
pub struct Tools {
    pub connections: Arc<Connections>,
    grants: Arc<Grants>,
    catalog: Arc<Catalog>,
    calls: Arc<Calls>,
}

impl Tools {
    /// Starts to serve tools, and resumes the calls that an earlier server left open.
    pub async fn open(
        store: Store,
        conversations: Conversations,
        builtin: Vec<Box<dyn DynNamespace>>,
        connections: Arc<Connections>,
    ) -> Result<Arc<Self>, Error> {
        let sandboxes = connections.sandboxes.clone();
        let grants = Arc::new(Grants::new(store.clone(), &conversations, sandboxes));
        let catalog = Arc::new(Catalog::new(builtin, connections.clone(), grants.clone()));
        let calls = Arc::new(Calls::new(
            store,
            conversations,
            catalog.clone(),
            connections.clone(),
            grants.clone(),
        ));
        calls.recover().await?;

        Ok(Arc::new(Self {
            connections,
            grants,
            catalog,
            calls,
        }))
    }

    /// The tools of one namespace, or of all, each with its permission for the caller.
    pub async fn list(
        &self,
        caller: &ToolCaller,
        namespace: Option<&str>,
    ) -> Result<Vec<ToolWithPermission>, Error> {
        self.catalog.list(caller, namespace).await
    }

    /// Finds one tool. Case, `-` and `_` do not matter in the names.
    pub async fn find(
        &self,
        caller: &ToolCaller,
        namespace: &str,
        action: &str,
    ) -> Result<ToolWithPermission, Error> {
        self.catalog.find(caller, namespace, action).await
    }

    /// Refuses a name that a connection cannot have.
    pub fn check_namespace(&self, name: &str) -> Result<(), Error> {
        self.catalog.check_connection_name(name)
    }

    /// The audit log of the owner's calls, newest first.
    pub async fn calls(
        &self,
        owner: &UserId,
        filter: CallFilter<'_>,
        limit: u32,
    ) -> Result<Vec<Call>, Error> {
        self.calls.list(owner, filter, limit).await
    }

    /// Removes the calls that are too old for the audit log.
    pub async fn sweep(&self) -> Result<(), Error> {
        self.calls.sweep().await
    }

    /// Removes all of an end user's calls, with their results.
    pub async fn erase_end_user(&self, owner: &UserId, end_user: &EndUserId) -> Result<(), Error> {
        self.calls.erase_end_user(owner, end_user).await
    }
}
