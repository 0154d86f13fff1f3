//! A user's MCP servers and mail accounts: their stored records, and the lock under which each is
//! changed.
//!
//! | Module | Job |
//! |---|---|
//! | `spec` | The stored record |
//! | `setup`, `offers`, `sandbox` | Add, replace and remove a connection |
//! | `credentials`, `sign_in` | Seal and renew keys and tokens, and get tokens by OAuth |
//! | `session` | Opens an MCP server's session |
//! | `connect` | Tries a connection out |
//! | `calls` | Hands a call to the connection's server |

mod calls;
mod connect;
mod credentials;
mod offers;
mod sandbox;
mod session;
mod setup;
mod sign_in;
mod spec;

use std::collections::HashMap;
use std::sync::Arc;

use dormouse_api::tools as api;
use dormouse_base::{ChatId, UserId, clip};
use dormouse_gateway::Gateway;
use dormouse_sandbox::Sandboxes;
use dormouse_store::{Store, Table};
use dormouse_templates::Library;
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

pub use self::offers::offers;
pub(crate) use self::setup::ConnectionRequest;
use self::sign_in::SignIn;
pub use self::sign_in::SignInReply;
use self::spec::Spec;
use crate::error::Error;
use crate::grants::Grants;
use crate::mcp::Session;
use crate::tool::ToolGroup;

/// A connection's lock, which guards its session. It is held while the connection's record or
/// tokens change, and while its session is being opened.
type Slot = Arc<tokio::sync::Mutex<Option<Arc<Session>>>>;

pub struct Connections {
    store: Store,
    gateway: Arc<Gateway>,
    pub(crate) sandboxes: Arc<Sandboxes>,
    library: Arc<Library>,
    /// Each connection's slot, by its owner and name.
    slots: Mutex<HashMap<(UserId, String), Slot>>,
    /// The sign-ins that have begun, by their OAuth state.
    sign_ins: Mutex<HashMap<String, SignIn>>,
}

/// A connection as a caller saw it. It refers to nothing once another server or account has the
/// name.
#[derive(Clone, Copy)]
pub(crate) struct Target<'a> {
    pub owner: &'a UserId,
    pub name: &'a str,
    pub identity: &'a str,
}

/// Says why a call was not made on the connection that it was admitted for.
pub(crate) fn replaced_message(name: &str) -> String {
    format!(
        "`{name}` has been disconnected or replaced since this call began, so the call was not made"
    )
}

/// One connection, under its lock.
struct Locked<'a> {
    connections: &'a Connections,
    owner: &'a UserId,
    name: &'a str,
    spec: Spec,
    session: OwnedMutexGuard<Option<Arc<Session>>>,
}

impl Locked<'_> {
    async fn save(&self) -> Result<(), dormouse_store::Error> {
        let store = &self.connections.store;
        store
            .upsert(Table::Connections, self.owner, self.name, &self.spec)
            .await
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

    pub async fn list(&self, owner: &UserId) -> Result<Vec<api::Connection>, Error> {
        let rows = self.store.list::<Spec>(Table::Connections, owner).await?;
        Ok(rows
            .iter()
            .map(|row| row.spec.describe(&row.name))
            .collect())
    }

    /// Each connection's tools as it last listed them, so that help wakes and dials nothing.
    pub(crate) async fn tools(&self, owner: &UserId) -> Result<Vec<ToolGroup>, Error> {
        let mut groups = Vec::new();
        for row in self.store.list::<Spec>(Table::Connections, owner).await? {
            groups.push(ToolGroup {
                namespace: row.name,
                tools: row.spec.offered_tools(),
            });
        }
        Ok(groups)
    }

    /// The identity of the connection that has this name now.
    pub(crate) async fn identity(
        &self,
        owner: &UserId,
        name: &str,
    ) -> Result<Option<String>, Error> {
        let spec = self.find(owner, name).await?;
        Ok(spec.as_ref().map(Spec::identity))
    }

    /// Stores an "always allow" under the connection's lock, so that it cannot land just after a
    /// revocation.
    pub(crate) async fn allow(
        &self,
        grants: &Grants,
        target: Target<'_>,
        chat: &ChatId,
        pattern: &str,
    ) -> Result<(), Error> {
        let _locked = self.lock_target(target).await?;
        grants.allow(chat, pattern).await
    }

    async fn find(&self, owner: &UserId, name: &str) -> Result<Option<Spec>, Error> {
        let row = self
            .store
            .get::<Spec>(Table::Connections, owner, name)
            .await?;
        Ok(row.map(|row| row.spec))
    }

    async fn get(&self, owner: &UserId, name: &str) -> Result<Spec, Error> {
        let Some(spec) = self.find(owner, name).await? else {
            let message = format!("there is no connection named `{}`", clip(name, 40));
            return Err(Error::Missing(message));
        };
        Ok(spec)
    }

    fn slot(&self, owner: &UserId, name: &str) -> Slot {
        let key = (owner.clone(), name.to_owned());
        self.slots.lock().entry(key).or_default().clone()
    }

    async fn lock<'a>(&'a self, owner: &'a UserId, name: &'a str) -> Result<Locked<'a>, Error> {
        // Slots are never removed, so a name that no connection has must not get one.
        self.get(owner, name).await?;

        let session = self.slot(owner, name).lock_owned().await;
        let spec = self.get(owner, name).await?;
        Ok(Locked {
            connections: self,
            owner,
            name,
            spec,
            session,
        })
    }

    /// Locks a connection, unless another has taken its name.
    async fn lock_target<'a>(&'a self, target: Target<'a>) -> Result<Locked<'a>, Error> {
        let locked = self.lock(target.owner, target.name).await?;
        if locked.spec.identity() != target.identity {
            return Err(Error::Missing(replaced_message(target.name)));
        }
        Ok(locked)
    }
}
