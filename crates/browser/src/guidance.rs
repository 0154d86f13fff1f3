//! What agents have learnt about sites: notes for each site, and the outcomes of tasks for each
//! site and profile.

use std::collections::BTreeMap;

use dormouse_api::units::timestamp;
use dormouse_base::now;
use dormouse_store::{Change, NamedRecord, Principal, Store};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::Mutex;
use url::Url;

use crate::client::Outcome;
use crate::{Error, Result, collapse_whitespace, profiles, site};

const KIND: &str = "guidance";
const MAX_SITES: usize = 2000;
const MAX_TEXT_BYTES: usize = 2000;
/// The limit on a site's notes, and on its outcomes for one profile. The oldest are dropped.
const MAX_ENTRIES: usize = 20;
const MAX_PROFILES: usize = 50;
const MAX_RESULTS: usize = 10;
const NOTHING_FOUND: &str =
    "Unknown: nothing is recorded. That says neither that it works nor that it does not.";

pub struct Guidance {
    store: Store,
    /// Held from reading a site's guidance until the change to it is stored.
    write_lock: Mutex<()>,
}

/// All that is recorded of one site. A stored format: add fields with defaults, and change none.
#[derive(Default, Serialize, Deserialize)]
struct SiteGuidance {
    notes: Vec<Entry>,
    /// The outcomes of tasks, by profile.
    outcomes: BTreeMap<String, Vec<Entry>>,
}

/// A note, or a task with its outcome.
#[derive(Serialize, Deserialize)]
struct Entry {
    /// When the entry was recorded, in RFC 3339.
    at: String,
    text: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    outcome: Option<String>,
}

/// An agent's request to record a note, an outcome, or both.
#[derive(Deserialize)]
pub struct Record {
    site: String,
    note: Option<String>,
    outcome: Option<String>,
    task: Option<String>,
    profile: Option<String>,
}

enum Query {
    Site(Url),
    /// Words in lower case, all of which must be in a site's name or entries.
    Words(String),
}

impl Guidance {
    pub(crate) fn new(store: Store) -> Self {
        Self {
            store,
            write_lock: Mutex::default(),
        }
    }

    pub async fn record(&self, principal: &Principal, record: Record) -> Result<Outcome> {
        let url = site::web_url(&record.site)?;
        let site = site::of(&url);
        let note = record.note.filter(|note| !note.trim().is_empty());
        if note.is_none() && record.outcome.is_none() {
            return Err(Error::Invalid("give a note or an outcome".into()));
        }

        let _writing = self.write_lock.lock().await;
        let mut guidance = self.load_or_create(principal, site).await?;
        if let Some(note) = note {
            guidance.add_note(&note)?;
        }
        if let Some(outcome) = record.outcome {
            let profile = profiles::normalize_name(record.profile.as_deref())?;
            guidance.add_outcome(profile, &record.task.unwrap_or_default(), outcome)?;
        }
        if guidance.outcomes.len() > MAX_PROFILES {
            return Err(Error::TooMany(format!(
                "a site may have outcomes for {MAX_PROFILES} profiles"
            )));
        }

        self.save(principal, site, &guidance).await?;
        Ok(Outcome::new(
            format!("Recorded for {site}."),
            json!({"site": site}),
        ))
    }

    /// Searches by a URL, a host, or words. With a `profile`, only its outcomes are shown.
    pub async fn search(
        &self,
        principal: &Principal,
        query: &str,
        profile: Option<&str>,
    ) -> Result<Outcome> {
        let profile = profile
            .map(|name| profiles::normalize_name(Some(name)))
            .transpose()?;
        let query = Query::parse(query);

        let mut text = String::new();
        let mut sites = Vec::new();
        for row in self.all(principal).await? {
            let mut guidance = row.spec;
            if let Some(profile) = &profile {
                guidance.outcomes.retain(|name, _| name == profile);
            }
            let entries = guidance.to_text();
            let section = format!("{}\n{entries}", row.name);
            if entries.is_empty() || !query.matches(&row.name, &section) {
                continue;
            }

            text += &section;
            sites.push(json!({
                "site": row.name,
                "notes": guidance.notes,
                "outcomes": guidance.outcomes,
            }));
            if sites.len() == MAX_RESULTS {
                break;
            }
        }

        if sites.is_empty() {
            text = NOTHING_FOUND.into();
        }
        Ok(Outcome::new(
            text,
            json!({"known": !sites.is_empty(), "sites": sites}),
        ))
    }

    /// All of a user's guidance, as a JSON object with a key for each site.
    pub async fn export(&self, principal: &Principal) -> Result<Value> {
        let rows = self.all(principal).await?;
        Ok(rows
            .into_iter()
            .map(|row| (row.name, json!(row.spec)))
            .collect())
    }

    /// Passes each entry's site and text to `edit`, which returns whether it has changed the text.
    pub async fn edit(
        &self,
        principal: &Principal,
        mut edit: impl FnMut(&str, &mut String) -> bool,
    ) -> Result<()> {
        let _writing = self.write_lock.lock().await;
        for mut row in self.all(principal).await? {
            let mut has_changed = false;
            for entry in row.spec.entries_mut() {
                has_changed |= edit(&row.name, &mut entry.text);
            }
            if has_changed {
                self.save(principal, &row.name, &row.spec).await?;
            }
        }
        Ok(())
    }

    /// Deletes all that is recorded of a site.
    pub async fn forget(&self, principal: &Principal, site: &str) -> Result<()> {
        let url = site::web_url(site)?;
        let site = site::of(&url);

        let _writing = self.write_lock.lock().await;
        if self.load(principal, site).await?.is_none() {
            return Err(Error::Missing(format!("nothing is recorded of {site}")));
        }
        let change = Change::remove(KIND, site);
        self.store
            .change_sealed_records(principal, [change])
            .await?;
        Ok(())
    }

    async fn all(&self, principal: &Principal) -> Result<Vec<NamedRecord<SiteGuidance>>> {
        Ok(self.store.sealed_records(principal, KIND).await?)
    }

    async fn load(&self, principal: &Principal, site: &str) -> Result<Option<SiteGuidance>> {
        Ok(self.store.sealed_record(principal, KIND, site).await?)
    }

    async fn load_or_create(&self, principal: &Principal, site: &str) -> Result<SiteGuidance> {
        if let Some(guidance) = self.load(principal, site).await? {
            return Ok(guidance);
        }
        if self.all(principal).await?.len() >= MAX_SITES {
            return Err(Error::TooMany(format!(
                "a user may have guidance for {MAX_SITES} sites"
            )));
        }
        Ok(SiteGuidance::default())
    }

    async fn save(&self, principal: &Principal, site: &str, guidance: &SiteGuidance) -> Result<()> {
        let change = Change::put(KIND, site, guidance)?;
        self.store
            .change_sealed_records(principal, [change])
            .await?;
        Ok(())
    }
}

impl SiteGuidance {
    /// Adds a note. If the site has the same note already, that one is replaced.
    fn add_note(&mut self, text: &str) -> Result<()> {
        let note = Entry::new(text, None)?;
        self.notes.retain(|other| other.text != note.text);
        push_bounded(&mut self.notes, note);
        Ok(())
    }

    fn add_outcome(&mut self, profile: String, task: &str, outcome: String) -> Result<()> {
        let entry = Entry::new(task, Some(outcome))?;
        push_bounded(self.outcomes.entry(profile).or_default(), entry);
        Ok(())
    }

    fn entries_mut(&mut self) -> impl Iterator<Item = &mut Entry> {
        self.notes
            .iter_mut()
            .chain(self.outcomes.values_mut().flatten())
    }

    /// Writes a line for each entry.
    fn to_text(&self) -> String {
        let mut text = String::new();
        for note in &self.notes {
            text += &format!("- {}: {}\n", note.date(), note.text);
        }
        for (profile, entries) in &self.outcomes {
            for entry in entries {
                let date = entry.date();
                let outcome = entry.outcome.as_deref().unwrap_or_default();
                text += &format!(
                    "- {date}, in the profile {profile}: {outcome}: {}\n",
                    entry.text
                );
            }
        }
        text
    }
}

fn push_bounded(entries: &mut Vec<Entry>, entry: Entry) {
    entries.push(entry);
    let surplus = entries.len().saturating_sub(MAX_ENTRIES);
    entries.drain(..surplus);
}

impl Entry {
    fn new(text: &str, outcome: Option<String>) -> Result<Self> {
        if text.len() > MAX_TEXT_BYTES {
            return Err(Error::Invalid(format!(
                "a note or a task may be {MAX_TEXT_BYTES} bytes"
            )));
        }
        Ok(Self {
            at: timestamp(now()),
            text: collapse_whitespace(text),
            outcome,
        })
    }

    fn date(&self) -> &str {
        &self.at[.."YYYY-MM-DD".len()]
    }
}

impl Query {
    fn parse(text: &str) -> Self {
        match site::web_url(text) {
            Ok(url) if site::host(&url).contains('.') => Self::Site(url),
            _ => Self::Words(text.to_lowercase()),
        }
    }

    fn matches(&self, site: &str, section: &str) -> bool {
        match self {
            Self::Site(url) => site::of(url) == site,
            Self::Words(words) => {
                let section = section.to_lowercase();
                words.split_whitespace().all(|word| section.contains(word))
            }
        }
    }
}
