//! What agents have learnt of sites: notes for each site, and outcomes for each profile.

use std::collections::BTreeMap;

use dormouse_api::units::timestamp;
use dormouse_base::now;
use dormouse_store::{Change, Store, Whose};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{Error, Outcome, Result, profiles, site};

const KIND: &str = "guidance";
const MAX_SITES: usize = 2000;
const MAX_TEXT: usize = 2000;
/// Of a site's notes, and of its outcomes for one profile. The oldest go.
const KEPT: usize = 20;
const MAX_PROFILES: usize = 50;
const MAX_FOUND: usize = 10;

pub struct Guidance {
    store: Store,
    writing: tokio::sync::Mutex<()>,
}

/// A stored format: add fields with defaults, and change none.
#[derive(Default, Serialize, Deserialize)]
struct Known {
    notes: Vec<Entry>,
    outcomes: BTreeMap<String, Vec<Entry>>,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    at: String,
    text: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    outcome: Option<String>,
}

#[derive(Deserialize)]
pub struct Record {
    site: String,
    note: Option<String>,
    outcome: Option<String>,
    task: Option<String>,
    profile: Option<String>,
}

fn append(entries: &mut Vec<Entry>, text: &str, outcome: Option<String>) -> Result<()> {
    if text.len() > MAX_TEXT {
        return Err(Error::Invalid(format!(
            "a note or a task may be {MAX_TEXT} bytes"
        )));
    }
    let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
    entries.retain(|entry| outcome.is_some() || entry.text != text);
    entries.push(Entry {
        at: timestamp(now()),
        text,
        outcome,
    });
    entries.drain(..entries.len().saturating_sub(KEPT));
    Ok(())
}

impl Guidance {
    pub(crate) fn new(store: Store) -> Self {
        Self {
            store,
            writing: Default::default(),
        }
    }

    pub async fn record(
        &self,
        whose: &Whose,
        Record {
            site,
            note,
            outcome,
            task,
            profile,
        }: Record,
    ) -> Result<Outcome> {
        let (url, _alone) = (site::web_url(&site)?, self.writing.lock().await);
        let (site, note) = (site::of(&url), note.filter(|note| !note.trim().is_empty()));
        let mut known = match self.store.private::<Known>(whose, KIND, site).await? {
            _ if note.is_none() && outcome.is_none() => {
                return Err(Error::Invalid("give a note or an outcome".into()));
            }
            Some(known) => known,
            None if self.store.privates::<Known>(whose, KIND).await?.len() < MAX_SITES => {
                Known::default()
            }
            None => {
                return Err(Error::TooMany(format!(
                    "a user may have guidance for {MAX_SITES} sites"
                )));
            }
        };
        note.map(|note| append(&mut known.notes, &note, None))
            .transpose()?;
        if outcome.is_some() {
            let outcomes = known
                .outcomes
                .entry(profiles::name(profile.as_deref())?)
                .or_default();
            append(outcomes, &task.unwrap_or_default(), outcome)?;
        }
        if known.outcomes.len() > MAX_PROFILES {
            return Err(Error::TooMany(format!(
                "a site may have outcomes for {MAX_PROFILES} profiles"
            )));
        }
        self.store
            .change_privates(whose, [Change::put(KIND, site, &known)?])
            .await?;
        Ok(Outcome::new(
            format!("Recorded for {site}."),
            json!({"site": site}),
        ))
    }

    /// `query` is a URL, a host, or words that are all in a site's name or entries.
    pub async fn search(
        &self,
        whose: &Whose,
        query: &str,
        profile: Option<&str>,
    ) -> Result<Outcome> {
        let profile = profile.map(|name| profiles::name(Some(name))).transpose()?;
        let (url, query) = (
            site::web_url(query)
                .ok()
                .filter(|url| site::host(url).contains('.')),
            query.to_lowercase(),
        );
        let (mut text, mut found) = (String::new(), Vec::new());
        for mut row in self.store.privates::<Known>(whose, KIND).await? {
            row.spec
                .outcomes
                .retain(|name, _| profile.as_ref().is_none_or(|profile| profile == name));
            let mut lines: Vec<_> = row
                .spec
                .notes
                .iter()
                .map(|note| format!("- {}: {}\n", &note.at[..10], note.text))
                .collect();
            for (profile, outcomes) in &row.spec.outcomes {
                lines.extend(outcomes.iter().map(|Entry { at, text, outcome }| {
                    format!(
                        "- {}, in the profile {profile}: {}: {text}\n",
                        &at[..10],
                        outcome.as_deref().unwrap_or_default()
                    )
                }));
            }
            let whole = format!("{}\n{}", row.name, lines.concat());
            let fits = match &url {
                Some(url) => site::of(url) == row.name,
                None => query
                    .split_whitespace()
                    .all(|word| whole.to_lowercase().contains(word)),
            };
            if fits && !lines.is_empty() && found.len() < MAX_FOUND {
                text += &whole;
                found.push(json!({"site": row.name, "notes": row.spec.notes, "outcomes": row.spec.outcomes}));
            }
        }
        if found.is_empty() {
            text = "Unknown: nothing is recorded. That says neither that it works nor that it does not.".into();
        }
        Ok(Outcome::new(
            text,
            json!({"known": !found.is_empty(), "sites": found}),
        ))
    }

    pub async fn export(&self, whose: &Whose) -> Result<serde_json::Value> {
        Ok(self
            .store
            .privates::<Known>(whose, KIND)
            .await?
            .into_iter()
            .map(|row| (row.name, json!(row.spec)))
            .collect())
    }

    /// Passes each entry's site and text to `edit`, and stores the sites for which it has returned true.
    pub async fn edit(
        &self,
        whose: &Whose,
        mut edit: impl FnMut(&str, &mut String) -> bool,
    ) -> Result<()> {
        let _alone = self.writing.lock().await;
        for mut row in self.store.privates::<Known>(whose, KIND).await? {
            let mut has_changed = false;
            for entry in row
                .spec
                .notes
                .iter_mut()
                .chain(row.spec.outcomes.values_mut().flatten())
            {
                has_changed |= edit(&row.name, &mut entry.text);
            }
            if has_changed {
                self.store
                    .change_privates(whose, [Change::put(KIND, &row.name, &row.spec)?])
                    .await?;
            }
        }
        Ok(())
    }

    /// All that is recorded of a site.
    pub async fn forget(&self, whose: &Whose, site: &str) -> Result<()> {
        let (url, _alone) = (site::web_url(site)?, self.writing.lock().await);
        let missing = || Error::Missing(format!("nothing is recorded of {}", site::of(&url)));
        self.store
            .private::<Known>(whose, KIND, site::of(&url))
            .await?
            .ok_or_else(missing)?;
        Ok(self
            .store
            .change_privates(whose, [Change::remove(KIND, site::of(&url))])
            .await?)
    }
}
