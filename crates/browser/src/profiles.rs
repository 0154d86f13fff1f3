//! Stores what a profile keeps between leases.
//!
//! A profile's content is one sealed record, so a save happens whole or not at all.

use std::collections::BTreeSet;

use dormouse_api::browser::Profile;
use dormouse_api::units::timestamp;
use dormouse_store::{Change, NamedRecord, Principal, Store};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Error, Result, site, text};

const DEFAULT_NAME: &str = "default";
const SUMMARY_KIND: &str = "profile";
const CONTENT_KIND: &str = "profile content";
const MAX_PROFILES: usize = 50;
const MAX_NAME_CHARS: usize = 40;

/// A profile's cookies and storage. A stored format: add fields with defaults, and change none.
#[derive(Default, Serialize, Deserialize)]
pub struct ProfileContent {
    /// The cookies, as DevTools lists them.
    pub cookies: Vec<Value>,
    /// A gzipped tar of Chromium's folders for local storage and IndexedDB, as base64.
    pub storage: String,
}

/// What a list shows of a profile, stored apart so that listing need not open the content.
/// A stored format.
#[derive(Serialize, Deserialize)]
struct Summary {
    sites: BTreeSet<String>,
    bytes: u64,
}

/// Checks a profile's name and puts it in lower case. No name means the default profile.
pub fn normalize_name(given: Option<&str>) -> Result<String> {
    let name = given.unwrap_or(DEFAULT_NAME).trim().to_lowercase();
    let is_allowed = |letter: char| letter.is_alphanumeric() || "-_.".contains(letter);
    let is_valid = name.chars().count() <= MAX_NAME_CHARS
        && name.starts_with(char::is_alphanumeric)
        && name.chars().all(is_allowed);
    if !is_valid {
        return Err(Error::Invalid(format!(
            "a profile's name is up to {MAX_NAME_CHARS} letters, digits, `-`, `_` and `.`"
        )));
    }
    Ok(name)
}

pub async fn list(store: &Store, principal: &Principal) -> Result<Vec<Profile>> {
    let rows = store.sealed_records(principal, SUMMARY_KIND).await?;
    Ok(rows.into_iter().map(describe).collect())
}

fn describe(row: NamedRecord<Summary>) -> Profile {
    Profile {
        name: row.name,
        saved_at: timestamp(row.created_at),
        sites: Vec::from_iter(row.spec.sites),
        bytes: row.spec.bytes,
    }
}

/// Loads a profile. One that has never been saved is empty, if the user may have another.
pub async fn load(store: &Store, principal: &Principal, name: &str) -> Result<ProfileContent> {
    if let Some(content) = store.sealed_record(principal, CONTENT_KIND, name).await? {
        return Ok(content);
    }
    if list(store, principal).await?.len() >= MAX_PROFILES {
        return Err(Error::TooMany(format!(
            "a user may have {MAX_PROFILES} browser profiles; use one of those"
        )));
    }
    Ok(ProfileContent::default())
}

pub async fn save(
    store: &Store,
    principal: &Principal,
    name: &str,
    content: &ProfileContent,
) -> Result<()> {
    let summary = Summary {
        sites: content.cookies.iter().map(site_of_cookie).collect(),
        // Base64 takes four letters for three bytes.
        bytes: content.storage.len() as u64 * 3 / 4,
    };
    let changes = [
        Change::put(SUMMARY_KIND, name, &summary)?,
        Change::put(CONTENT_KIND, name, content)?,
    ];
    store.change_sealed_records(principal, changes).await?;
    Ok(())
}

fn site_of_cookie(cookie: &Value) -> String {
    let host = text(&cookie["domain"]).trim_start_matches('.');
    site::of_host(host).to_owned()
}

pub async fn delete(store: &Store, principal: &Principal, name: &str) -> Result<()> {
    let summary = store
        .sealed_record::<Summary>(principal, SUMMARY_KIND, name)
        .await?;
    if summary.is_none() {
        return Err(Error::Missing(format!(
            "there is no browser profile named `{name}`"
        )));
    }
    let changes = [
        Change::remove(SUMMARY_KIND, name),
        Change::remove(CONTENT_KIND, name),
    ];
    store.change_sealed_records(principal, changes).await?;
    store.flush().await?;
    Ok(())
}
