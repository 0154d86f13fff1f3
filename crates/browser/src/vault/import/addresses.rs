//! Finds the origins in a row's URL cells.
//!
//! Bitwarden and Proton Pass join several URLs with commas, and NordPass writes a JSON array.

use crate::site;
use crate::vault::item::MAX_ORIGINS;

#[derive(Default)]
pub struct Addresses {
    pub origins: Vec<String>,
    /// How many URLs are not web addresses, such as those of apps.
    pub unusable: usize,
    /// How many URLs came after the most that a login may have.
    pub surplus: usize,
}

/// The origin of a web address. A pattern has none, and neither has a bare word with no dot in it.
pub fn origin(address: &str) -> Option<String> {
    let url = site::web_url(address).ok()?;
    let before_path = address.split('/').next().unwrap_or_default();
    let is_address = address.contains("://") || before_path.contains('.');
    let is_pattern = site::host(&url).contains('*');
    if !is_address || is_pattern {
        return None;
    }
    Some(site::origin(&url))
}

/// Whether a piece of a path could also be an address of its own.
fn may_be_address(part: &str) -> bool {
    !part.contains('=') && part.contains(char::is_alphabetic) && origin(part).is_some()
}

fn starts_with_scheme(text: &str) -> bool {
    text.split_once("://")
        .is_some_and(|(scheme, _)| scheme.chars().all(|letter| letter.is_ascii_alphanumeric()))
}

fn has_path(address: &str) -> bool {
    let after_scheme = address.split_once("://").map_or(address, |(_, rest)| rest);
    after_scheme.contains(['/', '?', '#'])
}

impl Addresses {
    pub fn add_cell(&mut self, cell: &str) {
        let lines =
            serde_json::from_str::<Vec<String>>(cell).unwrap_or_else(|_| vec![cell.to_owned()]);
        for word in lines.iter().flat_map(|line| line.split_whitespace()) {
            self.add_list(word);
        }
    }

    /// Adds the addresses in a list. A comma or a semicolon separates two of them, unless it
    /// belongs to the path of the first.
    fn add_list(&mut self, list: &str) {
        let mut is_in_path = false;
        for part in list.split([',', ';']).filter(|part| !part.is_empty()) {
            if !is_in_path || starts_with_scheme(part) {
                self.add(part);
                is_in_path = has_path(part);
            } else if may_be_address(part) {
                // A password must not go to a guess, so this is only reported.
                self.unusable += 1;
            }
        }
    }

    fn add(&mut self, address: &str) {
        match origin(address) {
            None => self.unusable += 1,
            Some(origin) if self.origins.contains(&origin) => {}
            Some(_) if self.origins.len() >= MAX_ORIGINS => self.surplus += 1,
            Some(origin) => self.origins.push(origin),
        }
    }
}
