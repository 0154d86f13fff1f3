//! One login, card or address, and what makes it fit to keep. Pure. No message here quotes a secret.

use std::collections::BTreeMap;

use dormouse_api::vault::{ItemKind, VaultEntry, VaultItem};
use serde::{Deserialize, Serialize};

use super::totp::Totp;
use crate::{clip, site};

const MAX_FIELD: usize = 1024;
pub const MAX_NAME: usize = 200;
pub const MAX_ORIGINS: usize = 50;

/// A stored format: add fields with defaults, and change none.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(Debug))]
pub struct Item {
    pub kind: ItemKind,
    pub name: String,
    pub origins: Vec<String>,
    pub fields: BTreeMap<String, String>,
}

fn passes_luhn(number: &str) -> bool {
    let digits = number
        .chars()
        .rev()
        .filter_map(|digit| digit.to_digit(10))
        .enumerate();
    digits
        .map(|(place, digit)| {
            if place % 2 == 1 {
                digit * 2 % 10 + digit / 5
            } else {
                digit
            }
        })
        .sum::<u32>()
        % 10
        == 0
}

/// As `MM/YY`.
fn expiry(text: &str) -> Option<String> {
    let (first, second) = text
        .split_once(['/', '-', '.', ' '])
        .or_else(|| text.split_at_checked(2))?;
    let number = |text: &str| text.trim_matches(['/', ' ']).parse::<u16>().ok();
    let (month, year) = if first.len() == 4 {
        (number(second)?, number(first)?)
    } else {
        (number(first)?, number(second)?)
    };
    ((1..=12).contains(&month) && matches!(year, 10..100 | 2000..2100))
        .then(|| format!("{month:02}/{:02}", year % 100))
}

/// The value as it is kept.
pub fn checked(field: &str, value: &str) -> Result<String, String> {
    let value = if field == "password" {
        value
    } else {
        value.trim()
    };
    if value.len() > MAX_FIELD || value.contains(['\n', '\r', '\0']) {
        return Err(format!(
            "the {field} must be one line of at most {MAX_FIELD} bytes"
        ));
    }
    let (digits, is_digits) = (value.replace([' ', '-'], ""), |text: &str| {
        text.bytes().all(|byte| byte.is_ascii_digit())
    });
    match field {
        _ if value.is_empty() => Ok(String::new()),
        "totp" => Totp::read(value).map(|_| value.into()),
        "number"
            if (12..=19).contains(&digits.len()) && is_digits(&digits) && passes_luhn(&digits) =>
        {
            Ok(digits)
        }
        "number" => Err("that is no card's number; check its digits".into()),
        "expiry" => expiry(value).ok_or_else(|| "write the expiry as MM/YY".into()),
        "cvc" if !(3..=4).contains(&value.len()) || !is_digits(value) => {
            Err("a security code has 3 or 4 digits".into())
        }
        "mail_from" if !value.contains('.') => {
            Err("give the address or the domain that codes are mailed from".into())
        }
        "code" if is_digits(&digits) => Ok(digits),
        _ => Ok(value.into()),
    }
}

impl Item {
    pub fn get(&self, field: &str) -> &str {
        self.fields.get(field).map_or("", String::as_str)
    }

    pub fn is_for(&self, origin: &str) -> bool {
        self.origins
            .iter()
            .any(|saved| site::may_fill(saved, origin))
    }

    pub fn changed(mut self, entry: VaultEntry) -> Result<Self, String> {
        let kind = self.kind.name();
        if entry.kind.is_some_and(|other| other != self.kind) {
            return Err(format!("it is a {kind}, and stays one"));
        }
        for (field, value) in entry.fields {
            if !self.kind.fields().contains(&&*field) {
                return Err(format!(
                    "a {kind} has no field {:?}; it has {}",
                    clip(&field, 40),
                    self.kind.fields().join(", ")
                ));
            }
            let value = checked(&field, &value)?;
            self.fields.insert(field, value);
        }
        self.fields.retain(|_, value| !value.is_empty());
        if let Some(urls) = entry.urls {
            self.origins.clear();
            for url in urls.iter().take(MAX_ORIGINS + 1) {
                let origin = site::origin(&site::web_url(url).map_err(|error| error.to_string())?);
                self.origins
                    .extend((!self.origins.contains(&origin)).then_some(origin));
            }
        }
        let needed: &[&str] = match self.kind {
            ItemKind::Login if self.origins.is_empty() => {
                return Err("a login needs the URL of its site".into());
            }
            _ if self.origins.len() > MAX_ORIGINS => {
                return Err(format!("a login may have {MAX_ORIGINS} origins"));
            }
            // Some sites mail a code in place of a password.
            ItemKind::Login if self.fields.contains_key("username") => &[],
            ItemKind::Login => &["password"],
            _ if !self.origins.is_empty() => return Err("only a login has URLs".into()),
            ItemKind::Card => &["number", "expiry"],
            ItemKind::Address => &["street"],
            ItemKind::Code => return Err("a one-time code is not stored".into()),
        };
        if let Some(field) = needed
            .iter()
            .find(|field| !self.fields.contains_key(**field))
        {
            return Err(format!("a {kind} needs its {field}"));
        }
        let name = entry
            .name
            .as_ref()
            .unwrap_or(&self.name)
            .split_whitespace()
            .collect::<Vec<_>>()
            .join(" ");
        self.name = match self
            .origins
            .first()
            .and_then(|origin| origin.split_once("://"))
        {
            _ if !name.is_empty() => clip(&name.replace(char::is_control, ""), MAX_NAME),
            Some((_, host)) => host.into(),
            None => kind.into(),
        };
        Ok(self)
    }

    pub fn summary(&self) -> String {
        match self.kind {
            ItemKind::Card => {
                format!(
                    "ending in {}",
                    &self.get("number")[self.get("number").len().saturating_sub(4)..]
                )
            }
            ItemKind::Address => self.get("city").into(),
            _ => self.get("username").into(),
        }
    }

    pub fn describe(&self, id: &str) -> VaultItem {
        VaultItem {
            id: id.into(),
            kind: self.kind,
            name: self.name.clone(),
            origins: self.origins.clone(),
            summary: self.summary(),
            fields: self.fields.keys().cloned().collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_card_is_taken_as_people_write_it() {
        assert_eq!(
            checked("number", " 5555 5555-5555 4444").unwrap(),
            "5555555555554444"
        );
        assert!(checked("number", "5555555555554445").is_err() && checked("cvc", "12").is_err());
        for text in ["3/29", "03/2029", "0329", "2029-03", "03 / 29"] {
            assert_eq!(checked("expiry", text).unwrap(), "03/29", "{text}");
        }
        assert!(checked("expiry", "13/29").is_err() && checked("expiry", "aé").is_err());
        assert_eq!(
            checked("password", " spaces count ").unwrap(),
            " spaces count "
        );
    }
}
