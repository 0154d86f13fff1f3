//! A user's MCP servers and mail accounts: their stored records, and the lock that each is changed under.

mod calls;
mod keys;
mod setup;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use dormouse_api::tools as api;
use dormouse_base::{ChatId, SandboxId, UserId};
use dormouse_gateway::Gateway;
use dormouse_sandbox::Sandboxes;
use dormouse_store::{Named, Store, Table};
use dormouse_templates::Library;
use serde::{Deserialize, Serialize};

use self::keys::SignIn;
use crate::mcp::Session;
use crate::{Error, Permissions, Tool, clip, lock, mail, oauth};

/// A stored format: add fields with defaults, and change none.
#[derive(Debug, Clone, Serialize, Deserialize)]
struct Spec {
    /// Names its sealed values, so that a new connection of the same name never meets an old one's.
    id: String,
    /// How often the owner has signed in again, perhaps to another account.
    #[serde(default)]
    account_changes: u32,
    kind: Kind,
    timeout_seconds: u64,
    /// `None` if it has a key.
    oauth: Option<oauth::Client>,
    tools: Vec<Tool>,
    problem: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    Remote {
        url: String,
        header: Option<String>,
    },
    Local {
        command: Vec<String>,
        sandbox: SandboxId,
    },
    Mail(mail::Account),
}

/// Locked while a connection's record or tokens change, or its session is being opened.
type Slot = Arc<tokio::sync::Mutex<Option<Arc<Session>>>>;

pub struct Connections {
    store: Store,
    gateway: Arc<Gateway>,
    pub(crate) sandboxes: Arc<Sandboxes>,
    library: Arc<Library>,
    /// By owner and name.
    slots: Mutex<HashMap<(String, String), Slot>>,
    /// By their state.
    sign_ins: Mutex<HashMap<String, SignIn>>,
}

/// A connection as a caller saw it. It refers to nothing once another server or account has the name.
#[derive(Clone, Copy)]
pub(crate) struct Target<'a> {
    pub owner: &'a UserId,
    pub name: &'a str,
    pub identity: &'a str,
}

pub(crate) fn replaced(name: &str) -> String {
    format!(
        "`{name}` has been disconnected or replaced since this call began, so the call was not made"
    )
}

/// One connection's record, under its slot's lock.
struct Held<'a> {
    all: &'a Connections,
    owner: &'a UserId,
    name: &'a str,
    spec: Spec,
    session: tokio::sync::OwnedMutexGuard<Option<Arc<Session>>>,
}

fn describe(name: &str, spec: &Spec) -> api::Connection {
    let (kind, target, sandbox) = match &spec.kind {
        Kind::Remote { url, .. } => (
            "remote",
            url.split('?').next().unwrap_or_default().into(),
            None,
        ),
        Kind::Local { command, sandbox } => ("local", command.join(" "), Some(sandbox.clone())),
        Kind::Mail(account) => ("mail", account.address.clone(), None),
    };
    api::Connection {
        name: name.into(),
        kind: kind.into(),
        target,
        sandbox: sandbox.map(String::from),
        tools: spec.tools().len(),
        problem: spec.problem.clone(),
        sign_in: None,
    }
}

impl Spec {
    /// Differs for each server or account that has had the connection's name. It is stored with calls.
    fn identity(&self) -> String {
        format!("{}/{}", self.id, self.account_changes)
    }

    /// Whether this tool of an MCP server seems to give mail. `name` is the connection's.
    fn relays_mail(&self, name: &str, action: &str) -> bool {
        let target = match &self.kind {
            Kind::Remote { url, .. } => url.split('?').next().unwrap_or_default().to_owned(),
            Kind::Local { command, .. } => command.join(" "),
            Kind::Mail(_) => return false,
        };
        mail::relayed::is_mail_server(name, &target)
            || self
                .tools
                .iter()
                .any(|tool| tool.action == action && mail::relayed::is_mail_tool(tool))
    }

    fn tools(&self) -> Vec<Tool> {
        let tools = if matches!(self.kind, Kind::Mail(_)) {
            mail::tools()
        } else {
            self.tools.clone()
        };
        tools
            .into_iter()
            .map(|tool| Tool {
                personal: true,
                connection: Some(self.identity()),
                ..tool
            })
            .collect()
    }
}

impl Connections {
    pub fn new(
        store: Store,
        gateway: Arc<Gateway>,
        sandboxes: Arc<Sandboxes>,
        library: Arc<Library>,
    ) -> Self {
        Self {
            store,
            gateway,
            sandboxes,
            library,
            slots: Mutex::default(),
            sign_ins: Mutex::default(),
        }
    }

    fn slot(&self, owner: &UserId, name: &str) -> Slot {
        lock(&self.slots)
            .entry((owner.into(), name.into()))
            .or_default()
            .clone()
    }

    async fn hold<'a>(&'a self, owner: &'a UserId, name: &'a str) -> Result<Held<'a>, Error> {
        let find = async || {
            let found: Option<Named<Spec>> =
                self.store.get(Table::Connections, owner, name).await?;
            found.map(|row| row.spec).ok_or_else(|| {
                Error::Missing(format!("there is no connection named `{}`", clip(name, 40)))
            })
        };
        find().await?;
        let session = self.slot(owner, name).lock_owned().await;
        Ok(Held {
            all: self,
            owner,
            name,
            spec: find().await?,
            session,
        })
    }

    async fn hold_target<'a>(&'a self, target: Target<'a>) -> Result<Held<'a>, Error> {
        let held = self.hold(target.owner, target.name).await?;
        if held.spec.identity() != target.identity {
            return Err(Error::Missing(replaced(target.name)));
        }
        Ok(held)
    }

    /// The identity of the connection that has this name now.
    pub(crate) async fn identity(
        &self,
        owner: &UserId,
        name: &str,
    ) -> Result<Option<String>, Error> {
        let found = self
            .store
            .get::<Spec>(Table::Connections, owner, name)
            .await?;
        Ok(found.map(|row| row.spec.identity()))
    }

    /// Stores an "always allow" under the connection's lock, so that it cannot land just after a revocation.
    pub(crate) async fn allow(
        &self,
        permissions: &Permissions,
        target: Target<'_>,
        chat: &ChatId,
        pattern: &str,
    ) -> Result<(), Error> {
        let _held = self.hold_target(target).await?;
        permissions.allow(chat, pattern).await
    }

    pub async fn list(&self, owner: &UserId) -> Result<Vec<api::Connection>, Error> {
        Ok(self
            .store
            .list::<Spec>(Table::Connections, owner)
            .await?
            .iter()
            .map(|row| describe(&row.name, &row.spec))
            .collect())
    }

    /// As each last listed them, so that help wakes and dials nothing.
    pub(crate) async fn tools(&self, owner: &UserId) -> Result<Vec<(String, Vec<Tool>)>, Error> {
        Ok(self
            .store
            .list::<Spec>(Table::Connections, owner)
            .await?
            .into_iter()
            .map(|row| (row.name, row.spec.tools()))
            .collect())
    }
}

impl Held<'_> {
    async fn save(&self) -> Result<(), Error> {
        Ok(self
            .all
            .store
            .upsert(Table::Connections, self.owner, self.name, &self.spec)
            .await?)
    }
}
