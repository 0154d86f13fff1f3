//! Links at which a user enters what the vault lacks: an item, or a one-time code.
//!
//! Each link works once, and only the hash of its token is stored. The store deletes a user's open
//! links when one of their keys or devices is revoked.

use std::collections::HashMap;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use dormouse_api::vault::{ItemKind, VaultEntry, VaultItem, VaultRequest};
use dormouse_base::{ChatId, clip, now, random};
use dormouse_store::{Change, Principal};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use super::Vault;
use super::item::normalize_field;
use crate::client::Client;
use crate::{Error, Result, site};

const KIND: &str = dormouse_store::VAULT_LINK;
const LIFETIME: Duration = Duration::from_secs(15 * 60);
const MAX_OPEN_LINKS: usize = 10;
const MAX_REASON_BYTES: usize = 300;

/// An open link. A stored format: add fields with defaults, and change none.
#[derive(Serialize, Deserialize)]
struct Link {
    request: VaultRequest,
    /// The id of the item that the link changes. A link for a new item has none.
    item: Option<String>,
    /// The chat of the agent that has asked.
    chat: Option<ChatId>,
    expires_at: i64,
}

/// An item that a user has entered at a link.
pub struct EnteredItem {
    pub item: VaultItem,
    /// The chat whose agent is to be told.
    pub chat: Option<ChatId>,
}

/// The steps that wait for a one-time code, by the hash of their link's token.
#[derive(Default)]
pub struct CodeWaiters(Mutex<HashMap<String, oneshot::Sender<String>>>);

impl CodeWaiters {
    fn add(&self, hash: String) -> oneshot::Receiver<String> {
        let (sender, receiver) = oneshot::channel();
        let mut waiters = self.0.lock();
        waiters.retain(|_, waiter| !waiter.is_closed());
        waiters.insert(hash, sender);
        receiver
    }

    fn is_waiting(&self, hash: &str) -> bool {
        self.0
            .lock()
            .get(hash)
            .is_some_and(|waiter| !waiter.is_closed())
    }

    fn deliver(&self, hash: &str, code: String) -> Result<()> {
        let waiter = self.0.lock().remove(hash).ok_or_else(link_gone)?;
        waiter.send(code).map_err(|_| link_gone())
    }
}

impl Vault {
    /// Makes a link for a new item, or for a change to the item that `key` names.
    ///
    /// If the caller is an agent in a chat, the user is sent the link and the agent never sees it.
    /// Any other caller gets the link's path in the app.
    pub async fn request(
        &self,
        client: &dyn Client,
        kind: ItemKind,
        url: Option<&str>,
        key: Option<&str>,
        reason: Option<&str>,
    ) -> Result<Option<String>> {
        let mut request = VaultRequest {
            kind,
            origin: None,
            changes: None,
            agent: client.agent().map(|agent| agent.name.clone()),
            reason: reason.map(|reason| clip(reason, MAX_REASON_BYTES)),
        };
        let mut item_id = None;
        if let Some(key) = key {
            let old = self.find(client.principal(), key).await?;
            request.kind = old.spec.kind;
            request.changes = Some(old.spec.summary());
            if !old.spec.origins.is_empty() {
                request.origin = Some(old.spec.origins.join(", "));
            }
            item_id = Some(old.name);
        } else {
            request.origin = origin_of_new_item(kind, url)?;
        }

        let text = match &request.origin {
            Some(origin) => format!("Enter your {} for {origin}", request.kind.name()),
            None => format!("Enter your {}", request.kind.name()),
        };
        let token = self.create_link(client, request, item_id).await?;
        let path = app_path(&token);
        let has_chat = client.agent().is_some_and(|agent| agent.chat.is_some());
        if !has_chat {
            return Ok(Some(path));
        }
        client.send_link(&text, &path).await?;
        Ok(None)
    }

    /// Sends the user a link for a one-time code, and waits for them to enter it.
    pub(crate) async fn code_from_user(&self, client: &dyn Client, origin: &str) -> Result<String> {
        let request = VaultRequest {
            kind: ItemKind::Code,
            origin: Some(origin.into()),
            changes: None,
            agent: client.agent().map(|agent| agent.name.clone()),
            reason: None,
        };
        let token = self.create_link(client, request, None).await?;
        let code = self.code_waiters.add(hash_of(&token));

        let text = format!("Enter your code for {origin}");
        if let Err(error) = client.send_link(&text, &app_path(&token)).await {
            self.delete_link(client.principal(), &hash_of(&token))
                .await?;
            return Err(error);
        }
        match tokio::time::timeout(LIFETIME, code).await {
            Ok(Ok(code)) => Ok(code),
            _ => Err(Error::Conflict(
                "the user has entered no code in 15 minutes".into(),
            )),
        }
    }

    /// What a link asks for. Looking does not use the link up, so neither does a preview of it.
    pub async fn link_request(&self, token: &str) -> Result<VaultRequest> {
        let (_, link) = self.find_link(&hash_of(token)).await?;
        Ok(link.request)
    }

    /// Takes what the user has entered at a link. Returns `None` if that was a one-time code.
    ///
    /// An entry that is refused leaves the link open.
    pub async fn answer(&self, token: &str, entry: VaultEntry) -> Result<Option<EnteredItem>> {
        let hash = hash_of(token);
        let _writing = self.write_lock.lock().await;
        let (principal, link) = self.find_link(&hash).await?;
        if link.request.kind == ItemKind::Code {
            self.answer_with_code(&principal, &hash, &entry).await?;
            return Ok(None);
        }
        let answered = self
            .answer_with_item(&principal, &hash, link, entry)
            .await?;
        Ok(Some(answered))
    }

    async fn answer_with_code(
        &self,
        principal: &Principal,
        hash: &str,
        entry: &VaultEntry,
    ) -> Result<()> {
        let code = normalize_field("code", field_of(entry, "code"))?;
        if code.is_empty() {
            return Err(Error::Invalid("enter the code".into()));
        }
        self.delete_link(principal, hash).await?;
        self.code_waiters.deliver(hash, code)
    }

    async fn answer_with_item(
        &self,
        principal: &Principal,
        hash: &str,
        link: Link,
        mut entry: VaultEntry,
    ) -> Result<EnteredItem> {
        let mut item_id = link.item;
        entry.kind = Some(link.request.kind);
        entry.urls = None;
        if item_id.is_none()
            && let Some(origin) = link.request.origin
        {
            // A login that the vault has already is changed, and not added a second time.
            let username = field_of(&entry, "username").trim();
            item_id = self.find_login(principal, &origin, username).await?;
            if item_id.is_none() {
                entry.urls = Some(vec![origin]);
            }
        }
        // What the user leaves blank stays as it is.
        entry.fields.retain(|_, value| !value.is_empty());
        entry.name = entry.name.filter(|name| !name.is_empty());

        let use_up_link = vec![Change::remove(KIND, hash)];
        let item = self
            .store_item(principal, item_id.as_deref(), entry, use_up_link)
            .await?;
        Ok(EnteredItem {
            item,
            chat: link.chat,
        })
    }

    /// Returns the id of the login for this origin and user name.
    async fn find_login(
        &self,
        principal: &Principal,
        origin: &str,
        username: &str,
    ) -> Result<Option<String>> {
        let items = self.items(principal).await?;
        let login = items
            .into_iter()
            .find(|item| item.spec.is_for(origin) && item.spec.summary() == username);
        Ok(login.map(|login| login.name))
    }

    /// Stores a new link, deletes the user's expired ones, and returns the new link's token.
    async fn create_link(
        &self,
        client: &dyn Client,
        request: VaultRequest,
        item: Option<String>,
    ) -> Result<String> {
        let principal = client.principal();
        let _writing = self.write_lock.lock().await;

        let mut changes = Vec::new();
        let mut open_links = 0;
        for row in self.store.sealed_records::<Link>(principal, KIND).await? {
            if row.spec.is_expired() {
                changes.push(Change::remove(KIND, &row.name));
            } else {
                open_links += 1;
            }
        }
        if open_links >= MAX_OPEN_LINKS {
            return Err(Error::TooMany(format!(
                "the user has {MAX_OPEN_LINKS} links that they have not answered"
            )));
        }

        let token = BASE64_URL_SAFE_NO_PAD.encode(random::<24>());
        let link = Link {
            request,
            item,
            chat: client.agent().and_then(|agent| agent.chat.clone()),
            expires_at: now() + LIFETIME.as_secs().cast_signed() * 1000,
        };
        changes.push(Change::put(KIND, &hash_of(&token), &link)?);
        self.store.change_sealed_records(principal, changes).await?;
        Ok(token)
    }

    /// Finds a link that can still be answered, and its user.
    async fn find_link(&self, hash: &str) -> Result<(Principal, Link)> {
        let principal = self
            .store
            .holder_of_sealed_record(KIND, hash)
            .await?
            .ok_or_else(link_gone)?;
        let link = self
            .store
            .sealed_record::<Link>(&principal, KIND, hash)
            .await?
            .ok_or_else(link_gone)?;
        let is_abandoned =
            link.request.kind == ItemKind::Code && !self.code_waiters.is_waiting(hash);
        if link.is_expired() || is_abandoned {
            return Err(link_gone());
        }
        Ok((principal, link))
    }

    async fn delete_link(&self, principal: &Principal, hash: &str) -> Result<()> {
        let change = Change::remove(KIND, hash);
        self.store
            .change_sealed_records(principal, [change])
            .await?;
        Ok(())
    }
}

impl Link {
    fn is_expired(&self) -> bool {
        self.expires_at <= now()
    }
}

/// The origin that a new login is for. Cards and addresses have none.
fn origin_of_new_item(kind: ItemKind, url: Option<&str>) -> Result<Option<String>> {
    match (kind, url) {
        (ItemKind::Login, Some(url)) => Ok(Some(site::origin(&site::web_url(url)?))),
        (ItemKind::Card | ItemKind::Address, _) => Ok(None),
        _ => Err(Error::Invalid(
            "give the URL of the page that asks for the login".into(),
        )),
    }
}

fn field_of<'a>(entry: &'a VaultEntry, field: &str) -> &'a str {
    entry.fields.get(field).map_or("", String::as_str)
}

fn app_path(token: &str) -> String {
    format!("vault/{token}")
}

fn hash_of(token: &str) -> String {
    blake3::hash(token.as_bytes()).to_hex().to_string()
}

fn link_gone() -> Error {
    Error::Missing("this link has been used, or has expired; ask your agent for another".into())
}
