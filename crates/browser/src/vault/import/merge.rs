//! Joins a file's logins with those that a vault has. Two are the same login if they share their first origin and
//! their user name.

use std::collections::{BTreeMap, HashMap};

use dormouse_api::vault::{ImportedLogins, RowProblem};
use dormouse_base::new_id;

use super::Export;
use crate::vault::item::{Item, MAX_ORIGINS};

pub struct Merged {
    pub report: ImportedLogins,
    /// The items to store, by id.
    pub changes: BTreeMap<String, Item>,
}

struct Known {
    id: String,
    item: Item,
    /// The first row of this file that has gone into it.
    row: Option<usize>,
}

/// A login's first origin and its user name.
type Identity = (Option<String>, String);

fn identity(item: &Item) -> Identity {
    (item.origins.first().cloned(), item.summary())
}

fn conflicts(old: &Item, new: &Item) -> bool {
    new.fields
        .iter()
        .any(|(field, value)| old.fields.get(field).is_some_and(|had| had != value))
}

/// A row with no name is named after its host.
fn has_own_name(item: &Item) -> bool {
    let host = item
        .origins
        .first()
        .and_then(|origin| origin.split_once("://"))
        .map(|(_, host)| host);
    host != Some(item.name.as_str())
}

/// Returns `old` with the fields and the origins of `new`, and what of `new` it has no place for.
fn combine(old: &Known, new: Item) -> (Item, Vec<String>) {
    let mut causes = Vec::new();
    if new.name != old.item.name && has_own_name(&new) {
        let holder = old
            .row
            .map_or("the vault".to_owned(), |row| format!("row {row}"));
        causes.push(format!(
            "its name is left out, since {holder} has the same login under another"
        ));
    }
    let mut item = old.item.clone();
    item.fields.extend(new.fields);
    item.origins.extend(
        new.origins
            .into_iter()
            .filter(|origin| !old.item.origins.contains(origin)),
    );
    if item.origins.len() > MAX_ORIGINS {
        let surplus = item.origins.len() - MAX_ORIGINS;
        causes.push(format!(
            "it is imported without {surplus} of its URLs, as a login may have {MAX_ORIGINS}"
        ));
        item.origins.truncate(MAX_ORIGINS);
    }
    (item, causes)
}

/// Why `new` must not go into `old`. No row of a file replaces another row's password.
fn refusal(old: &Known, new: &Item, replace: bool) -> Option<String> {
    if !conflicts(&old.item, new) {
        return None;
    }
    match old.row {
        Some(row) => Some(format!("row {row} has the same login with another password or seed, and is kept")),
        None if replace => None,
        None => Some(
            "the vault has this login with another password or seed, which is kept unless you say to replace it".into(),
        ),
    }
}

/// Takes out the stored login that is `new` without its user name, so that `new` completes it and is not added beside it.
fn take_nameless(known: &mut HashMap<Identity, Vec<Known>>, new: &Item) -> Option<Known> {
    let nameless = known.get_mut(&(new.origins.first().cloned(), String::new()))?;
    let is_same =
        |old: &Known| old.row.is_none() && old.item.get("password") == new.get("password");
    let index = nameless.iter().position(is_same)?;
    Some(nameless.remove(index))
}

/// `stored` has the vault's items, each with its id.
pub fn merge(stored: Vec<(String, Item)>, mut export: Export, replace: bool) -> Merged {
    let mut known: HashMap<Identity, Vec<Known>> = HashMap::new();
    for (id, item) in stored {
        known.entry(identity(&item)).or_default().push(Known {
            id,
            item,
            row: None,
        });
    }

    let mut report = ImportedLogins::default();
    let mut changes = BTreeMap::new();
    for (row, new) in std::mem::take(&mut export.logins) {
        let key = identity(&new);
        let nameless = if known.contains_key(&key) {
            None
        } else {
            take_nameless(&mut known, &new)
        };
        let same = known.entry(key).or_default();
        same.extend(nameless);
        if same.is_empty() {
            let id = new_id('v');
            changes.insert(id.clone(), new.clone());
            same.push(Known {
                id,
                item: new,
                row: Some(row),
            });
            report.added += 1;
            continue;
        }
        // The user may have added one login twice, with different passwords.
        let closest = same
            .iter()
            .position(|old| !conflicts(&old.item, &new))
            .unwrap_or_default();
        let old = &mut same[closest];
        if let Some(cause) = refusal(old, &new, replace) {
            export.add_problem(row, cause);
            continue;
        }
        let (item, causes) = combine(old, new);
        for cause in causes {
            export.add_problem(row, cause);
        }
        old.row = old.row.or(Some(row));
        if item == old.item {
            report.unchanged += 1;
            continue;
        }
        changes.insert(old.id.clone(), item.clone());
        old.item = item;
        report.replaced += 1;
    }

    report.unused_columns = export.unused_columns();
    for (row, causes) in export.problems {
        report.problems.push(RowProblem {
            row,
            cause: causes.join("; "),
        });
    }
    let has_logins = report.added + report.replaced + report.unchanged > 0;
    report.complete = has_logins && report.problems.is_empty() && report.unused_columns.is_empty();
    Merged { report, changes }
}
