//! The origins in a row's URL cells. Bitwarden and Proton Pass join several with commas, and NordPass writes JSON.

use crate::site;
use crate::vault::item::MAX_ORIGINS;

#[derive(Default)]
pub struct Addresses {
    pub origins: Vec<String>,
    /// How many are no web addresses, such as those of apps.
    pub unusable: usize,
    /// How many came after the most that a login may have.
    pub surplus: usize,
}

/// With no scheme, only a host with a dot in it is taken for an address. A pattern is none.
pub fn origin(address: &str) -> Option<String> {
    let url = site::web_url(address).ok()?;
    let host = site::host(&url);
    let is_address = address.contains("://")
        || address
            .split('/')
            .next()
            .is_some_and(|start| start.contains('.'));
    (is_address && !host.contains('*')).then(|| site::origin(&url))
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

    /// A comma or a semicolon parts two addresses, unless it belongs to the path of the first.
    fn add_list(&mut self, list: &str) {
        let mut is_in_path = false;
        for part in list.split([',', ';']).filter(|part| !part.is_empty()) {
            if !is_in_path || starts_with_scheme(part) {
                self.add(part);
                is_in_path = has_path(part);
            } else if !part.contains('=')
                && part.contains(char::is_alphabetic)
                && origin(part).is_some()
            {
                // It may be another address or the rest of the path, and a password must not go to a guess.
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
