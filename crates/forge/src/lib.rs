//! Users' accounts at forges, and the calls that the host makes with them: GitHub and its Enterprise Server, Gitea and
//! Forgejo. Every call goes through the gateway's guarded dialer. This crate knows nothing of sandboxes or chats.

mod account;
mod client;
mod pulls;
mod repositories;

use std::sync::Arc;

use dormouse_gateway::Gateway;
use dormouse_store::{Named, Store, Table};
use secrecy::SecretString;

pub use account::{Account, Identity, Kind};
pub use client::Client;
pub use pulls::{Feedback, NewPull, Pull, PullState};
pub use repositories::Repository;

pub type Forge = Named<Account>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "no forge named `{0}` is connected; connect it in Settings, or with `dormouse forge connect`"
    )]
    NotConnected(String),
    #[error(
        "{0} does not accept the token, which is wrong, expired or revoked; make a new one there, and give it in \
         Settings or to `dormouse forge connect`"
    )]
    BadToken(String),
    /// A repository or a branch.
    #[error("{0}")]
    Missing(String),
    #[error("{0}")]
    Invalid(String),
    #[error("{forge} refuses: {why}")]
    Refused {
        forge: String,
        status: u16,
        why: String,
    },
    #[error("{forge} cannot be reached: {why}")]
    Unreachable { forge: String, why: String },
    #[error(transparent)]
    Store(#[from] dormouse_store::Error),
}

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

    /// Tries the token, and keeps it in the place of any earlier one for that host.
    pub async fn connect(
        &self,
        owner: &str,
        url: &str,
        token: SecretString,
        identity: Identity,
    ) -> Result<Forge, Error> {
        let Client {
            name,
            account,
            token,
            ..
        } = account::sign_in(self.gateway.clone(), url, token, identity).await?;
        self.store
            .set_sealed_value(owner, &token_name(&name), &token)
            .await?;
        self.store
            .upsert(Table::Forges, owner, &name, &account)
            .await?;
        self.get(owner, &name).await
    }

    pub async fn list(&self, owner: &str) -> Result<Vec<Forge>, Error> {
        Ok(self.store.list(Table::Forges, owner).await?)
    }

    pub async fn get(&self, owner: &str, name: &str) -> Result<Forge, Error> {
        self.store
            .get(Table::Forges, owner, name)
            .await?
            .ok_or_else(|| Error::NotConnected(name.into()))
    }

    pub async fn disconnect(&self, owner: &str, name: &str) -> Result<(), Error> {
        self.get(owner, name).await?;
        self.store
            .remove_sealed_value(owner, &token_name(name))
            .await?;
        Ok(self
            .store
            .remove(Table::Forges, owner, name)
            .await
            .map(drop)?)
    }

    pub async fn client(&self, owner: &str, name: &str) -> Result<Client, Error> {
        let Forge {
            name,
            spec: account,
            ..
        } = self.get(owner, name).await?;
        let token = self.store.sealed_value(owner, &token_name(&name)).await?;
        Ok(Client {
            token: token.ok_or_else(|| Error::NotConnected(name.clone()))?,
            gateway: self.gateway.clone(),
            name,
            account,
        })
    }
}

/// A user's or a forge's text, fit for a message.
fn shown(text: &str, limit: usize) -> String {
    text.chars()
        .take(limit)
        .map(|letter| if letter.is_control() { ' ' } else { letter })
        .collect()
}
