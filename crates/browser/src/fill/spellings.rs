//! The ways of writing an item's parts, since forms differ in what they accept. No I/O.

use super::targets::Target;
use crate::page::Node;
use crate::vault::Item;

/// For each target, the spellings of its part of the item, the likeliest first.
///
/// A target has none if the item lacks that part.
pub fn for_targets(item: &Item, targets: &[Target<'_>]) -> Vec<Vec<String>> {
    targets
        .iter()
        .map(|target| spellings(item, target.purpose, target.field.node))
        .collect()
}

fn spellings(item: &Item, purpose: &str, field: &Node) -> Vec<String> {
    let (month, year) = item.get("expiry").split_once('/').unwrap_or_default();
    let full_name = item.get("full_name");
    let (first_name, last_name) = full_name.rsplit_once(' ').unwrap_or((full_name, ""));

    let mut spellings = match purpose {
        "expiry" if field.attribute("type") == Some("month") => vec![format!("20{year}-{month}")],
        "expiry" if wants_century(field) => vec![format!("{month}/20{year}")],
        "expiry" => vec![format!("{month}/{year}"), format!("{month}{year}")],
        "exp_month" => vec![month.into(), month.trim_start_matches('0').into()],
        "exp_year" => vec![format!("20{year}"), year.into()],
        "first_name" => vec![first_name.into()],
        "last_name" => vec![last_name.into()],
        purpose => vec![item.get(purpose).into()],
    };
    spellings.retain(|spelling| !spelling.is_empty());
    spellings
}

fn wants_century(field: &Node) -> bool {
    let placeholder = field.attribute("placeholder").unwrap_or_default();
    placeholder.to_lowercase().contains("yyyy")
}
