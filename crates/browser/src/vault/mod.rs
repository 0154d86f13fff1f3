//! The vault: a user's logins, cards and addresses.
//!
//! Only [`crate::fill`] ever reads a secret out of it.

mod import;
mod item;
mod links;
mod totp;

use std::collections::BTreeMap;
use std::fmt::Display;

use dormouse_api::vault::{ImportedLogins, ItemKind, VaultEntry, VaultItem};
use dormouse_base::{clip, new_id};
use dormouse_store::{Change, NamedRecord, Principal, Store};
use tokio::sync::Mutex;
use url::Url;

use self::import::OnConflict;
pub(crate) use self::item::Item;
pub use self::links::EnteredItem;
pub(crate) use self::totp::Totp;
use crate::client::{Client, require_approval};
use crate::{Error, Result, prompt, site};

const KIND: &str = "vault item";
const MAX_ITEMS: usize = import::MAX_ROWS;
/// The limit on the size of a file to import, in bytes.
pub const MAX_IMPORT: usize = 8 << 20;

pub struct Vault {
    store: Store,
    /// Held from reading what is to be changed until the change is stored.
    write_lock: Mutex<()>,
    code_waiters: links::CodeWaiters,
}

/// The changes to an item that an agent may ask for.
struct Update<'a> {
    name: Option<&'a str>,
    /// One more origin at which the login may be typed.
    origin: Option<String>,
    mail_from: Option<&'a str>,
}

impl Vault {
    pub(crate) fn new(store: Store) -> Self {
        Self {
            store,
            write_lock: Mutex::default(),
            code_waiters: links::CodeWaiters::default(),
        }
    }

    /// All of a user's items, in the order of their names. A row's `name` is the item's id.
    pub(crate) async fn items(&self, principal: &Principal) -> Result<Vec<NamedRecord<Item>>> {
        let mut items = self.store.sealed_records::<Item>(principal, KIND).await?;
        items.sort_by_cached_key(|item| (item.spec.name.to_lowercase(), item.spec.summary()));
        Ok(items)
    }

    /// Finds an item by its id, or by a name or a user name that only one item has.
    pub(crate) async fn find(&self, principal: &Principal, key: &str) -> Result<NamedRecord<Item>> {
        let mut items = self.items(principal).await?;
        items.retain(|item| {
            item.name == key
                || item.spec.name.eq_ignore_ascii_case(key)
                || item.spec.summary() == key
        });
        if items.len() > 1 {
            let count = items.len();
            return Err(Error::Invalid(format!(
                "{count} items are called {key:?}; give an id"
            )));
        }
        items
            .pop()
            .ok_or_else(|| Error::Missing(format!("the vault has no item {:?}", clip(key, 80))))
    }

    /// Lists items. `search` is a part of a name, or a URL or a host of the wanted site.
    pub async fn list(
        &self,
        principal: &Principal,
        kind: Option<ItemKind>,
        search: Option<&str>,
    ) -> Result<Vec<VaultItem>> {
        let url = search.and_then(|search| site::web_url(search).ok());
        let words = search.unwrap_or_default().to_lowercase();

        let mut listed = Vec::new();
        for row in self.items(principal).await? {
            let item = row.spec.describe(&row.name);
            let is_of_kind = kind.is_none_or(|kind| kind == item.kind);
            let is_of_site = url.as_ref().is_some_and(|url| is_for_site(&item, url));
            if is_of_kind && (is_of_site || mentions(&item, &words)) {
                listed.push(item);
            }
        }
        Ok(listed)
    }

    /// Changes the item that `key` names, or with no key makes a new one.
    pub async fn put(
        &self,
        principal: &Principal,
        key: Option<&str>,
        entry: VaultEntry,
    ) -> Result<VaultItem> {
        let _writing = self.write_lock.lock().await;
        self.store_item(principal, key, entry, Vec::new()).await
    }

    /// Stores an item in one transaction with `changes`. The caller holds the write lock.
    async fn store_item(
        &self,
        principal: &Principal,
        key: Option<&str>,
        entry: VaultEntry,
        mut changes: Vec<Change>,
    ) -> Result<VaultItem> {
        let (id, old) = match key {
            Some(key) => {
                let row = self.find(principal, key).await?;
                (row.name, row.spec)
            }
            None => {
                if self.items(principal).await?.len() >= MAX_ITEMS {
                    return Err(vault_full());
                }
                let blank = Item {
                    kind: entry.kind.unwrap_or_default(),
                    ..Item::default()
                };
                (new_id('v'), blank)
            }
        };

        let item = old.updated(entry)?;
        changes.push(Change::put(KIND, &id, &item)?);
        self.store.change_sealed_records(principal, changes).await?;
        Ok(item.describe(&id))
    }

    /// Renames an item, adds an origin to a login, or sets the sender of a login's mailed codes.
    ///
    /// An agent needs the user's approval for all but the name.
    pub async fn update(
        &self,
        client: &dyn Client,
        key: &str,
        name: Option<&str>,
        url: Option<&str>,
        mail_from: Option<&str>,
    ) -> Result<VaultItem> {
        let principal = client.principal();
        let row = self.find(principal, key).await?;
        let url = url.map(site::web_url).transpose()?;
        let update = Update {
            name,
            origin: url.as_ref().map(site::origin),
            mail_from,
        };
        // The user is not asked about a change that would be refused anyway.
        row.spec.clone().updated(update.entry_for(&row.spec))?;
        if client.agent().is_some() {
            update.get_approval(client, &row.spec).await?;
        }

        // The item may have changed while the user was asked.
        let _writing = self.write_lock.lock().await;
        let current = self.find(principal, &row.name).await?;
        let entry = update.entry_for(&current.spec);
        self.store_item(principal, Some(&row.name), entry, Vec::new())
            .await
    }

    pub async fn delete(&self, principal: &Principal, key: &str) -> Result<VaultItem> {
        let _writing = self.write_lock.lock().await;
        let row = self.find(principal, key).await?;
        let change = Change::remove(KIND, &row.name);
        self.store
            .change_sealed_records(principal, [change])
            .await?;
        self.store.flush().await?;
        Ok(row.spec.describe(&row.name))
    }

    /// Imports the logins in a password manager's CSV.
    ///
    /// A login that the vault has with another password stays as it is, unless `replace` is set.
    pub async fn import(
        &self,
        principal: &Principal,
        csv: Vec<u8>,
        replace: bool,
    ) -> Result<ImportedLogins> {
        let read = move || std::io::Result::Ok(import::read(&csv));
        let joined = dormouse_base::blocking(read).await;
        let export = joined
            .map_err(nothing_imported)?
            .map_err(nothing_imported)?;
        let on_conflict = if replace {
            OnConflict::Replace
        } else {
            OnConflict::Keep
        };

        let _writing = self.write_lock.lock().await;
        let stored = self.items(principal).await?;
        let room = MAX_ITEMS.saturating_sub(stored.len());
        let merged = import::merge(stored, export, on_conflict);
        if merged.report.added as usize > room {
            return Err(vault_full());
        }

        let mut changes = Vec::new();
        for (id, item) in &merged.changes {
            changes.push(Change::put(KIND, id, item)?);
        }
        self.store.change_sealed_records(principal, changes).await?;
        tracing::info!(user = %principal.owner, changed = merged.changes.len(), "logins imported");
        Ok(merged.report)
    }
}

impl Update<'_> {
    fn entry_for(&self, item: &Item) -> VaultEntry {
        let urls = self.origin.as_ref().map(|origin| {
            let mut urls = item.origins.clone();
            urls.push(origin.clone());
            urls
        });
        let mut fields = BTreeMap::new();
        if let Some(sender) = self.mail_from {
            fields.insert("mail_from".to_owned(), sender.to_owned());
        }
        VaultEntry {
            kind: None,
            name: self.name.map(str::to_owned),
            urls,
            fields,
        }
    }

    /// Asks the user if the update changes where a login is typed, or whose codes go with it.
    async fn get_approval(&self, client: &dyn Client, item: &Item) -> Result<()> {
        let mut effects = Vec::new();
        if let Some(origin) = &self.origin {
            effects.push(format!("{origin} would be given its password."));
        }
        if let Some(sender) = self.mail_from {
            effects.push(format!(
                "Codes that {sender:?} mails to you would be typed there."
            ));
        }
        if effects.is_empty() {
            return Ok(());
        }

        let title = format!("Change where the login {} is used?", item.summary());
        let detail = format!(
            "It is for {}.\n{}",
            item.origins.join(", "),
            effects.join("\n")
        );
        let question = prompt::question(title, detail, vec![prompt::allow_once("Change it")]);
        let approval = require_approval(client, question, None).await;
        tracing::info!(
            approved = approval.is_ok(),
            "the user was asked to change a login"
        );
        approval
    }
}

/// Whether an item's name, summary or one of its origins has `words` in it, in lower case.
fn mentions(item: &VaultItem, words: &str) -> bool {
    let mut texts = [&item.name, &item.summary].into_iter().chain(&item.origins);
    texts.any(|text| text.to_lowercase().contains(words))
}

fn is_for_site(item: &VaultItem, url: &Url) -> bool {
    item.origins
        .iter()
        .filter_map(|origin| site::document_url(origin))
        .any(|origin| site::of(&origin) == site::of(url))
}

fn vault_full() -> Error {
    Error::TooMany(format!("a vault may have {MAX_ITEMS} items"))
}

fn nothing_imported(reason: impl Display) -> Error {
    Error::Invalid(format!("nothing is imported: {reason}"))
}
