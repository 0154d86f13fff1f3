//! What a profile keeps between leases. It is one sealed record, so a save happens whole or not at all.

use std::collections::BTreeSet;

use dormouse_api::browser::Profile;
use dormouse_api::units::timestamp;
use dormouse_store::{Change, Named, Store, Whose};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Error, Result, site, text};

pub const DEFAULT: &str = "default";
const ABOUT: &str = "profile";
const CONTENT: &str = "profile content";
const MAX_PROFILES: usize = 50;

/// A stored format: add fields with defaults, and change none.
#[derive(Default, Serialize, Deserialize)]
pub struct Content {
    /// As DevTools lists them.
    pub cookies: Vec<Value>,
    /// A gzipped tar of Chromium's folders for local storage and IndexedDB, as base64.
    pub storage: String,
}

/// A stored format, so that a list need not open each profile.
#[derive(Serialize, Deserialize)]
struct About {
    sites: BTreeSet<String>,
    bytes: u64,
}

/// Names are the same whatever their case.
pub fn name(given: Option<&str>) -> Result<String> {
    let name = given.unwrap_or(DEFAULT).trim().to_lowercase();
    let fits = (1..=40).contains(&name.chars().count())
        && name.starts_with(char::is_alphanumeric)
        && name
            .chars()
            .all(|letter| letter.is_alphanumeric() || "-_.".contains(letter));
    let wrong =
        || Error::Invalid("a profile's name is up to 40 letters, digits, `-`, `_` and `.`".into());
    fits.then_some(name).ok_or_else(wrong)
}

pub async fn list(store: &Store, whose: &Whose) -> Result<Vec<Profile>> {
    let describe = |Named {
                        name,
                        spec: About { sites, bytes },
                        created_at,
                    }| Profile {
        name,
        saved_at: timestamp(created_at),
        sites: Vec::from_iter(sites),
        bytes,
    };
    Ok(store
        .privates(whose, ABOUT)
        .await?
        .into_iter()
        .map(describe)
        .collect())
}

pub async fn load(store: &Store, whose: &Whose, name: &str) -> Result<Content> {
    match store.private(whose, CONTENT, name).await? {
        Some(content) => Ok(content),
        None if list(store, whose).await?.len() < MAX_PROFILES => Ok(Content::default()),
        None => Err(Error::TooMany(format!(
            "a user may have {MAX_PROFILES} browser profiles; use one of those"
        ))),
    }
}

pub async fn save(store: &Store, whose: &Whose, name: &str, content: &Content) -> Result<()> {
    let site =
        |cookie: &Value| site::of_host(text(&cookie["domain"]).trim_start_matches('.')).to_owned();
    let about = About {
        sites: content.cookies.iter().map(site).collect(),
        bytes: content.storage.len() as u64 * 3 / 4,
    };
    Ok(store
        .change_privates(
            whose,
            [
                Change::put(ABOUT, name, &about)?,
                Change::put(CONTENT, name, content)?,
            ],
        )
        .await?)
}

pub async fn delete(store: &Store, whose: &Whose, name: &str) -> Result<()> {
    if store.private::<About>(whose, ABOUT, name).await?.is_none() {
        return Err(Error::Missing(format!(
            "there is no browser profile named `{name}`"
        )));
    }
    store
        .change_privates(
            whose,
            [ABOUT, CONTENT].map(|kind| Change::remove(kind, name)),
        )
        .await?;
    Ok(store.flush().await?)
}
