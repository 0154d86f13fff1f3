//! Users' accounts at forges, and the calls that the host makes with them.
//!
//! The forges are GitHub and its Enterprise Server, Gitea and Forgejo. Every call goes through the
//! gateway's guarded dialer. This crate knows nothing of sandboxes or chats.

mod account;
mod client;
mod feedback;
mod pulls;
mod repositories;
mod sign_in;
mod text;

use std::sync::Arc;

use dormouse_base::UserId;
use dormouse_gateway::Gateway;
use dormouse_store::{NamedRecord, Store, Table};
use secrecy::SecretString;

pub use account::{Account, Identity, Kind};
pub use client::Client;
pub use feedback::Feedback;
pub use pulls::{NewPull, Pull, PullState};
pub use repositories::Repository;

/// A stored account, under the name of its forge.
pub type Forge = NamedRecord<Account>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "no forge named `{0}` is connected; \
         connect it in Settings, or with `dormouse forge connect`"
    )]
    NotConnected(String),
    #[error(
        "{0} does not accept the token, which is wrong, expired or revoked; \
         make a new one there, and give it in Settings or to `dormouse forge connect`"
    )]
    BadToken(String),
    /// A repository or a branch does not exist.
    #[error("{0}")]
    Missing(String),
    #[error("{0}")]
    Invalid(String),
    #[error("{forge} refuses: {reason}")]
    Refused {
        forge: String,
        status: u16,
        reason: String,
    },
    #[error("{forge} cannot be reached: {reason}")]
    Unreachable { forge: String, reason: String },
    #[error(transparent)]
    Store(#[from] dormouse_store::Error),
}

/// All users' connected forges.
pub struct Forges {
    store: Store,
    gateway: Arc<Gateway>,
}

/// The name of the sealed value that holds a forge's token.
pub fn token_name(forge: &str) -> String {
    format!("token for {forge}")
}

impl Forges {
    pub fn new(store: Store, gateway: Arc<Gateway>) -> Self {
        Self { store, gateway }
    }

    /// Tries the token, and stores it in place of any earlier one for that forge.
    pub async fn connect(
        &self,
        owner: &UserId,
        url: &str,
        token: SecretString,
        identity: Identity,
    ) -> Result<Forge, Error> {
        let client = sign_in::sign_in(self.gateway.clone(), url, token, identity).await?;
        let Client {
            name,
            account,
            token,
            ..
        } = client;
        self.store
            .set_sealed_value(owner, &token_name(&name), &token)
            .await?;
        self.store
            .upsert(Table::Forges, owner, &name, &account)
            .await?;
        tracing::info!(user = %owner, forge = %name, kind = ?account.kind, "forge connected");
        self.get(owner, &name).await
    }

    pub async fn list(&self, owner: &UserId) -> Result<Vec<Forge>, Error> {
        Ok(self.store.list(Table::Forges, owner).await?)
    }

    pub async fn get(&self, owner: &UserId, name: &str) -> Result<Forge, Error> {
        self.store
            .get(Table::Forges, owner, name)
            .await?
            .ok_or_else(|| Error::NotConnected(name.into()))
    }

    pub async fn disconnect(&self, owner: &UserId, name: &str) -> Result<(), Error> {
        self.get(owner, name).await?;
        self.store
            .remove_sealed_value(owner, &token_name(name))
            .await?;
        self.store.remove(Table::Forges, owner, name).await?;
        tracing::info!(user = %owner, forge = name, "forge disconnected");
        Ok(())
    }

    pub async fn client(&self, owner: &UserId, name: &str) -> Result<Client, Error> {
        let forge = self.get(owner, name).await?;
        let Some(token) = self
            .store
            .sealed_value(owner, &token_name(&forge.name))
            .await?
        else {
            return Err(Error::NotConnected(forge.name));
        };
        Ok(Client {
            gateway: self.gateway.clone(),
            name: forge.name,
            account: forge.spec,
            token,
        })
    }
}
