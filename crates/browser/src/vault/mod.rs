//! The vault: a user's logins, cards and addresses. Only [`crate::fill`] ever reads a secret out of it.

mod import;
mod item;
mod links;
mod totp;

use dormouse_api::vault::{ImportedLogins, ItemKind, VaultEntry, VaultItem};
use dormouse_base::new_id;
use dormouse_store::{Change, Named, Store, Whose};

pub(crate) use self::item::Item;
pub use self::links::Answered;
pub(crate) use self::totp::Totp;
use crate::{Client, Error, Result, clip, question, rejected, site};

const KIND: &str = "vault item";
const MAX_ITEMS: usize = import::MAX_ROWS;
pub const MAX_IMPORT: usize = 8 << 20;

pub struct Vault {
    store: Store,
    /// Held from reading what is to be changed until it is stored.
    writing: tokio::sync::Mutex<()>,
    codes: links::Codes,
}

fn too_many() -> Error {
    Error::TooMany(format!("a vault may have {MAX_ITEMS} items"))
}

impl Vault {
    pub(crate) fn new(store: Store) -> Self {
        Self {
            store,
            writing: Default::default(),
            codes: Default::default(),
        }
    }

    pub(crate) async fn items(&self, whose: &Whose) -> Result<Vec<Named<Item>>> {
        let mut all = self.store.privates::<Item>(whose, KIND).await?;
        all.sort_by_cached_key(|item| (item.spec.name.to_lowercase(), item.spec.summary()));
        Ok(all)
    }

    /// `which` is an id, or a name or a user name that only one item has.
    pub(crate) async fn find(&self, whose: &Whose, which: &str) -> Result<Named<Item>> {
        let mut all = self.items(whose).await?;
        all.retain(|item| {
            item.name == which
                || item.spec.name.eq_ignore_ascii_case(which)
                || item.spec.summary() == which
        });
        match (all.pop(), all.len()) {
            (Some(item), 0) => Ok(item),
            (Some(_), others) => Err(Error::Invalid(format!(
                "{} items are called {which:?}; give an id",
                others + 1
            ))),
            (None, _) => Err(Error::Missing(format!(
                "the vault has no item {:?}",
                clip(which, 80)
            ))),
        }
    }

    /// `search` is a URL or a host, whose site's logins are listed, or a part of a name.
    pub async fn list(
        &self,
        whose: &Whose,
        kind: Option<ItemKind>,
        search: Option<&str>,
    ) -> Result<Vec<VaultItem>> {
        let (url, search) = (
            search.and_then(|url| site::web_url(url).ok()),
            search.unwrap_or_default().to_lowercase(),
        );
        let is_of_site = |origin: &String| {
            site::place(origin)
                .zip(url.as_ref())
                .is_some_and(|(a, b)| site::of(&a) == site::of(b))
        };
        let fits = |item: &VaultItem| {
            let has_words = [&item.name, &item.summary]
                .into_iter()
                .chain(&item.origins)
                .any(|text| text.to_lowercase().contains(&search));
            kind.is_none_or(|kind| kind == item.kind)
                && (has_words || item.origins.iter().any(is_of_site))
        };
        Ok(self
            .items(whose)
            .await?
            .iter()
            .map(|item| item.spec.describe(&item.name))
            .filter(fits)
            .collect())
    }

    /// Makes the item, or changes `which`.
    pub async fn put(
        &self,
        whose: &Whose,
        which: Option<&str>,
        entry: VaultEntry,
    ) -> Result<VaultItem> {
        let _alone = self.writing.lock().await;
        self.store_item(whose, which, entry, None).await
    }

    async fn store_item(
        &self,
        whose: &Whose,
        which: Option<&str>,
        entry: VaultEntry,
        also: Option<Change>,
    ) -> Result<VaultItem> {
        let (id, old) = match which {
            Some(which) => self
                .find(whose, which)
                .await
                .map(|item| (item.name, item.spec))?,
            None if self.items(whose).await?.len() >= MAX_ITEMS => return Err(too_many()),
            None => (
                new_id('v'),
                Item {
                    kind: entry.kind.unwrap_or_default(),
                    ..Item::default()
                },
            ),
        };
        let item = old.changed(entry).map_err(Error::Invalid)?;
        self.store
            .change_privates(
                whose,
                also.into_iter().chain([Change::put(KIND, &id, &item)?]),
            )
            .await?;
        Ok(item.describe(&id))
    }

    /// What an agent may change. Where a login is typed, and whose codes go with it, are for the user to say.
    pub async fn update(
        &self,
        client: &dyn Client,
        which: &str,
        name: Option<&str>,
        url: Option<&str>,
        mail_from: Option<&str>,
    ) -> Result<VaultItem> {
        let Named {
            name: id,
            spec: item,
            ..
        } = self.find(client.whose(), which).await?;
        let origin = url
            .map(site::web_url)
            .transpose()?
            .map(|url| site::origin(&url));
        let entry = |item: &Item| VaultEntry {
            kind: None,
            name: name.map(Into::into),
            urls: origin
                .clone()
                .map(|origin| [item.origins.clone(), vec![origin]].concat()),
            fields: mail_from
                .map(|from| ("mail_from".into(), from.into()))
                .into_iter()
                .collect(),
        };
        item.clone().changed(entry(&item)).map_err(Error::Invalid)?;
        let asked = [
            origin
                .as_ref()
                .map(|origin| format!("{origin} would be given its password.")),
            mail_from.map(|from| format!("Codes that {from:?} mails to you would be typed there.")),
        ];
        if client.agent().is_some() && asked.iter().any(Option::is_some) {
            let detail = asked.into_iter().flatten().fold(
                format!("It is for {}.", item.origins.join(", ")),
                |all, one| all + "\n" + &one,
            );
            let title = format!("Change where the login {} is used?", item.summary());
            let chosen = client
                .ask(
                    question(title, detail, &[("once", "Change it", "allow_once")]),
                    None,
                )
                .await?;
            chosen
                .filter(|chosen| chosen == "once")
                .ok_or_else(rejected)?;
        }
        let _alone = self.writing.lock().await;
        let now = self.find(client.whose(), &id).await?.spec;
        self.store_item(client.whose(), Some(&id), entry(&now), None)
            .await
    }

    pub async fn delete(&self, whose: &Whose, which: &str) -> Result<VaultItem> {
        let _alone = self.writing.lock().await;
        let item = self.find(whose, which).await?;
        self.store
            .change_privates(whose, [Change::remove(KIND, &item.name)])
            .await?;
        Ok(self
            .store
            .flush()
            .await
            .map(|()| item.spec.describe(&item.name))?)
    }

    /// A login that is there already, with another password, stays as it is unless `replace` is set.
    pub async fn import(
        &self,
        whose: &Whose,
        csv: Vec<u8>,
        replace: bool,
    ) -> Result<ImportedLogins> {
        let refusal = |why: String| Error::Invalid(format!("nothing is imported: {why}"));
        let read = tokio::task::spawn_blocking(move || import::read(&csv)).await;
        let export = read
            .map_err(|panic| refusal(panic.to_string()))?
            .map_err(|why| refusal(why.to_string()))?;

        let _alone = self.writing.lock().await;
        let stored: Vec<_> = self
            .items(whose)
            .await?
            .into_iter()
            .map(|item| (item.name, item.spec))
            .collect();
        let room = MAX_ITEMS.saturating_sub(stored.len());
        let merged = import::merge(stored, export, replace);
        if merged.report.added as usize > room {
            return Err(too_many());
        }
        let mut changes = Vec::new();
        for (id, item) in &merged.changes {
            changes.push(Change::put(KIND, id, item)?);
        }
        self.store.change_privates(whose, changes).await?;
        Ok(merged.report)
    }
}
