//! Merges a file's logins with those that a vault has.
//!
//! Two logins are the same if they share their first origin and their user name.

use std::collections::{BTreeMap, HashMap};

use dormouse_api::vault::{ImportedLogins, RowProblem};
use dormouse_base::new_id;
use dormouse_store::NamedRecord;

use super::Export;
use crate::vault::item::{Item, MAX_ORIGINS};

/// What becomes of a stored login that the file has with another password or seed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OnConflict {
    Keep,
    Replace,
}

pub struct MergeOutcome {
    pub report: ImportedLogins,
    /// The items to store, by id.
    pub changes: BTreeMap<String, Item>,
}

/// A login that is in the vault, or that an earlier row has added.
struct Known {
    id: String,
    item: Item,
    /// The first row of this file that has gone into the login.
    row: Option<usize>,
}

#[derive(PartialEq, Eq, Hash)]
struct Identity {
    first_origin: Option<String>,
    username: String,
}

struct Merger {
    known: HashMap<Identity, Vec<Known>>,
    on_conflict: OnConflict,
    merged: MergeOutcome,
}

/// Merges a file into a vault's items, each of which is named by its id.
pub fn merge(
    stored: Vec<NamedRecord<Item>>,
    mut export: Export,
    on_conflict: OnConflict,
) -> MergeOutcome {
    let mut merger = Merger::new(stored, on_conflict);
    for (row, login) in std::mem::take(&mut export.logins) {
        for problem in merger.add(row, login) {
            export.add_problem(row, problem);
        }
    }

    let mut merged = merger.merged;
    let report = &mut merged.report;
    report.unused_columns = export.unused_columns();
    for (row, problems) in export.problems {
        let cause = problems.join("; ");
        report.problems.push(RowProblem { row, cause });
    }
    let has_logins = report.added + report.replaced + report.unchanged > 0;
    report.complete = has_logins && report.problems.is_empty() && report.unused_columns.is_empty();
    merged
}

impl Identity {
    fn of(item: &Item) -> Self {
        Self {
            first_origin: item.origins.first().cloned(),
            username: item.summary(),
        }
    }
}

impl Merger {
    fn new(stored: Vec<NamedRecord<Item>>, on_conflict: OnConflict) -> Self {
        let mut known: HashMap<Identity, Vec<Known>> = HashMap::new();
        for NamedRecord {
            name: id,
            spec: item,
            ..
        } in stored
        {
            let identity = Identity::of(&item);
            known.entry(identity).or_default().push(Known {
                id,
                item,
                row: None,
            });
        }
        let merged = MergeOutcome {
            report: ImportedLogins::default(),
            changes: BTreeMap::new(),
        };
        Self {
            known,
            on_conflict,
            merged,
        }
    }

    /// Adds one row's login, and returns what is left out of it.
    fn add(&mut self, row: usize, new: Item) -> Vec<String> {
        let identity = Identity::of(&new);
        let nameless = if self.known.contains_key(&identity) {
            None
        } else {
            self.take_nameless(&new)
        };
        let same_logins = self.known.entry(identity).or_default();
        same_logins.extend(nameless);

        let MergeOutcome { report, changes } = &mut self.merged;
        if same_logins.is_empty() {
            let id = new_id('v');
            changes.insert(id.clone(), new.clone());
            same_logins.push(Known {
                id,
                item: new,
                row: Some(row),
            });
            report.added += 1;
            return Vec::new();
        }

        // The user may have added one login twice, with different passwords.
        let closest = same_logins
            .iter()
            .position(|old| !conflicts(&old.item, &new));
        let old = &mut same_logins[closest.unwrap_or_default()];
        if let Some(refusal) = refusal(old, &new, self.on_conflict) {
            return vec![refusal];
        }

        let (item, problems) = combine(old, new);
        old.row = old.row.or(Some(row));
        if item == old.item {
            report.unchanged += 1;
        } else {
            changes.insert(old.id.clone(), item.clone());
            old.item = item;
            report.replaced += 1;
        }
        problems
    }

    /// Takes out the stored login that is `new` without its user name, so that `new` completes that
    /// login and is not added beside it.
    fn take_nameless(&mut self, new: &Item) -> Option<Known> {
        let identity = Identity {
            username: String::new(),
            ..Identity::of(new)
        };
        let nameless = self.known.get_mut(&identity)?;
        let index = nameless
            .iter()
            .position(|old| old.row.is_none() && old.item.get("password") == new.get("password"))?;
        Some(nameless.remove(index))
    }
}

/// Whether the two logins have different values for a field that both have.
fn conflicts(old: &Item, new: &Item) -> bool {
    new.fields.iter().any(|(field, value)| {
        old.fields
            .get(field)
            .is_some_and(|old_value| old_value != value)
    })
}

/// Why `new` must not go into `old`. No row of a file replaces another row's password.
fn refusal(old: &Known, new: &Item, on_conflict: OnConflict) -> Option<String> {
    if !conflicts(&old.item, new) {
        return None;
    }
    if let Some(row) = old.row {
        return Some(format!(
            "row {row} has the same login with another password or seed, and is kept"
        ));
    }
    match on_conflict {
        OnConflict::Replace => None,
        OnConflict::Keep => Some(
            "the vault has this login with another password or seed, which is kept unless you say \
             to replace it"
                .into(),
        ),
    }
}

/// Returns `old` with the fields and the origins of `new`, and what of `new` it has no place for.
fn combine(old: &Known, new: Item) -> (Item, Vec<String>) {
    let mut problems = Vec::new();
    // A row with no name is named after its host, and losing that name is no loss.
    let has_own_name = new.first_host() != Some(new.name.as_str());
    if has_own_name && new.name != old.item.name {
        let holder = match old.row {
            Some(row) => format!("row {row}"),
            None => "the vault".to_owned(),
        };
        problems.push(format!(
            "its name is left out, since {holder} has the same login under another"
        ));
    }

    let mut item = old.item.clone();
    item.fields.extend(new.fields);
    for origin in new.origins {
        if !old.item.origins.contains(&origin) {
            item.origins.push(origin);
        }
    }
    if item.origins.len() > MAX_ORIGINS {
        let surplus = item.origins.len() - MAX_ORIGINS;
        problems.push(format!(
            "it is imported without {surplus} of its URLs, as a login may have {MAX_ORIGINS}"
        ));
        item.origins.truncate(MAX_ORIGINS);
    }
    (item, problems)
}
