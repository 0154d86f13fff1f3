//! Links at which a user enters what the vault lacks. Each works once, and only its token's hash is stored.
//! The store deletes a user's open links when one of their keys or devices is revoked.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use dormouse_api::vault::{ItemKind, VaultEntry, VaultItem, VaultRequest};
use dormouse_base::{now, random};
use dormouse_store::{Change, Whose};
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use super::{Vault, item};
use crate::{Client, Error, Result, clip, lock, site};

const KIND: &str = dormouse_store::VAULT_LINK;
const LIFE: Duration = Duration::from_secs(15 * 60);
const MAX_OPEN: usize = 10;

/// Who waits for a code, by link.
pub type Codes = Mutex<HashMap<String, oneshot::Sender<String>>>;

/// A stored format: add fields with defaults, and change none.
#[derive(Serialize, Deserialize)]
struct Link {
    request: VaultRequest,
    item: Option<String>,
    chat: Option<String>,
    expires_at: i64,
}

/// What a link has been given, and the chat whose agent is to hear of it.
pub struct Answered {
    pub item: VaultItem,
    pub chat: Option<String>,
}

fn hash(token: &str) -> String {
    blake3::hash(token.as_bytes()).to_hex().to_string()
}

fn gone() -> Error {
    Error::Missing("this link has been used, or has expired; ask your agent for another".into())
}

impl Vault {
    async fn open_link(
        &self,
        client: &dyn Client,
        request: VaultRequest,
        item: Option<String>,
    ) -> Result<String> {
        let (token, _alone) = (
            BASE64_URL_SAFE_NO_PAD.encode(random::<24>()),
            self.writing.lock().await,
        );
        let all = self.store.privates::<Link>(client.whose(), KIND).await?;
        let (open, expired): (Vec<_>, Vec<_>) =
            all.iter().partition(|link| link.spec.expires_at > now());
        if open.len() >= MAX_OPEN {
            return Err(Error::TooMany(format!(
                "the user has {MAX_OPEN} links that they have not answered"
            )));
        }
        let chat = client.agent().and_then(|agent| agent.chat.clone());
        let link = Link {
            request,
            item,
            chat,
            expires_at: now() + LIFE.as_secs().cast_signed() * 1000,
        };
        let mut changes: Vec<_> = expired
            .iter()
            .map(|link| Change::remove(KIND, &link.name))
            .collect();
        changes.push(Change::put(KIND, &hash(&token), &link)?);
        Ok(self
            .store
            .change_privates(client.whose(), changes)
            .await
            .map(|()| token)?)
    }

    /// Makes a link for a new item, or for a change to `which`. Returns its place in the app, unless the caller is an
    /// agent in a chat: then the user is sent it.
    pub async fn request(
        &self,
        client: &dyn Client,
        kind: ItemKind,
        url: Option<&str>,
        which: Option<&str>,
        reason: Option<&str>,
    ) -> Result<Option<String>> {
        let old = futures_util::future::OptionFuture::from(
            which.map(|which| self.find(client.whose(), which)),
        )
        .await
        .transpose()?;
        let (kind, origin) = match (&old, url) {
            (Some(old), _) => (
                old.spec.kind,
                Some(old.spec.origins.join(", ")).filter(|all| !all.is_empty()),
            ),
            (None, Some(url)) if kind == ItemKind::Login => {
                (kind, Some(site::origin(&site::web_url(url)?)))
            }
            (None, _) if matches!(kind, ItemKind::Card | ItemKind::Address) => (kind, None),
            (None, _) => {
                return Err(Error::Invalid(
                    "give the URL of the page that asks for the login".into(),
                ));
            }
        };
        let text = format!(
            "Enter your {}{}",
            kind.name(),
            origin
                .as_ref()
                .map(|origin| format!(" for {origin}"))
                .unwrap_or_default()
        );
        let request = VaultRequest {
            kind,
            origin,
            changes: old.as_ref().map(|old| old.spec.summary()),
            agent: client.agent().map(|agent| agent.name.clone()),
            reason: reason.map(|reason| clip(reason, 300)),
        };
        let place = format!(
            "vault/{}",
            self.open_link(client, request, old.map(|old| old.name))
                .await?
        );
        match client.agent().and_then(|agent| agent.chat.as_ref()) {
            Some(_) => client.send_link(&text, &place).await.map(|()| None),
            None => Ok(Some(place)),
        }
    }

    pub(crate) async fn code_from_user(&self, client: &dyn Client, origin: &str) -> Result<String> {
        let agent = client.agent().map(|agent| agent.name.clone());
        let request = VaultRequest {
            kind: ItemKind::Code,
            origin: Some(origin.into()),
            changes: None,
            agent,
            reason: None,
        };
        let (token, (give, given)) = (
            self.open_link(client, request, None).await?,
            oneshot::channel(),
        );
        lock(&self.codes).retain(|_, waiting| !waiting.is_closed());
        lock(&self.codes).insert(hash(&token), give);
        if let Err(error) = client
            .send_link(
                &format!("Enter your code for {origin}"),
                &format!("vault/{token}"),
            )
            .await
        {
            self.store
                .change_privates(client.whose(), [Change::remove(KIND, &hash(&token))])
                .await?;
            return Err(error);
        }
        let code = tokio::time::timeout(LIFE, given)
            .await
            .ok()
            .and_then(Result::ok);
        code.ok_or_else(|| Error::Conflict("the user has entered no code in 15 minutes".into()))
    }

    async fn link(&self, name: &str) -> Result<(Whose, Link)> {
        let whose = self
            .store
            .holder_of_private(KIND, name)
            .await?
            .ok_or_else(gone)?;
        let link = self
            .store
            .private::<Link>(&whose, KIND, name)
            .await?
            .filter(|link| link.expires_at > now());
        let is_awaited = || {
            lock(&self.codes)
                .get(name)
                .is_some_and(|waiting| !waiting.is_closed())
        };
        Ok((
            whose,
            link.filter(|link| link.request.kind != ItemKind::Code || is_awaited())
                .ok_or_else(gone)?,
        ))
    }

    /// Looking does not use it up, so neither does a preview.
    pub async fn asked_by(&self, token: &str) -> Result<VaultRequest> {
        Ok(self.link(&hash(token)).await?.1.request)
    }

    /// An entry that is refused leaves the link as it was. A code gives `None`.
    pub async fn answer(&self, token: &str, entry: VaultEntry) -> Result<Option<Answered>> {
        let (name, _alone) = (hash(token), self.writing.lock().await);
        let (
            (
                whose,
                Link {
                    request,
                    item,
                    chat,
                    ..
                },
            ),
            used,
        ) = (self.link(&name).await?, Change::remove(KIND, &name));
        if request.kind == ItemKind::Code {
            let code = item::checked("code", entry.fields.get("code").map_or("", String::as_str))
                .map_err(Error::Invalid)?;
            if code.is_empty() {
                return Err(Error::Invalid("enter the code".into()));
            }
            self.store.change_privates(&whose, [used]).await?;
            return lock(&self.codes)
                .remove(&name)
                .and_then(|waiting| waiting.send(code).ok())
                .map(|()| None)
                .ok_or_else(gone);
        }
        let is_same = |old: &dormouse_store::Named<item::Item>| {
            let user = entry.fields.get("username").map_or("", |user| user.trim());
            request
                .origin
                .as_ref()
                .is_some_and(|origin| old.spec.is_for(origin))
                && old.spec.summary() == user
        };
        let item = item.or(self
            .items(&whose)
            .await?
            .into_iter()
            .find(is_same)
            .map(|old| old.name));
        let urls = request
            .origin
            .filter(|_| item.is_none())
            .map(|origin| vec![origin]);
        let fields = entry
            .fields
            .into_iter()
            .filter(|(_, value)| !value.is_empty())
            .collect();
        let entry = VaultEntry {
            kind: Some(request.kind),
            name: entry.name.filter(|name| !name.is_empty()),
            urls,
            fields,
        };
        Ok(Some(Answered {
            item: self
                .store_item(&whose, item.as_deref(), entry, Some(used))
                .await?,
            chat,
        }))
    }
}
