//! One login, card or address, and the checks that it must pass to be stored. No I/O.
//!
//! No error here quotes a secret.

use std::collections::BTreeMap;

use dormouse_api::vault::{ItemKind, VaultEntry, VaultItem};
use dormouse_base::clip;
use serde::{Deserialize, Serialize};

use super::totp::{SeedError, Totp};
use crate::site::{self, UrlError};
use crate::{Error, collapse_whitespace};

const MAX_FIELD_BYTES: usize = 1024;
pub const MAX_NAME_BYTES: usize = 200;
pub const MAX_ORIGINS: usize = 50;

/// A login, a card or an address. A stored format: add fields with defaults, and change none.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(Debug))]
pub struct Item {
    pub kind: ItemKind,
    pub name: String,
    /// The origins at which a login may be typed.
    pub origins: Vec<String>,
    /// The values, such as `password`, by name. None of them is empty.
    pub fields: BTreeMap<String, String>,
}

#[derive(Debug, thiserror::Error)]
pub enum ItemError {
    #[error("the {0} must be one line of at most {max} bytes", max = MAX_FIELD_BYTES)]
    NotOneLine(String),
    #[error(transparent)]
    Seed(#[from] SeedError),
    #[error("that is no card's number; check its digits")]
    CardNumber,
    #[error("write the expiry as MM/YY")]
    Expiry,
    #[error("a security code has 3 or 4 digits")]
    SecurityCode,
    #[error("give the address or the domain that codes are mailed from")]
    MailSender,
    #[error("it is a {kind}, and stays one")]
    KindChanged { kind: &'static str },
    #[error("a {kind} has no field {field:?}; it has {known}")]
    UnknownField {
        kind: &'static str,
        field: String,
        known: String,
    },
    #[error("a {kind} needs its {field}")]
    MissingField {
        kind: &'static str,
        field: &'static str,
    },
    #[error(transparent)]
    Url(#[from] UrlError),
    #[error("a login needs the URL of its site")]
    NoOrigin,
    #[error("a login may have {max} origins", max = MAX_ORIGINS)]
    TooManyOrigins,
    #[error("only a login has URLs")]
    OriginOnOtherKind,
    #[error("a one-time code is not stored")]
    CodeNotStored,
}

impl From<ItemError> for Error {
    fn from(error: ItemError) -> Self {
        Self::Invalid(error.to_string())
    }
}

impl Item {
    /// The value of a field, which is empty if the item lacks it.
    pub fn get(&self, field: &str) -> &str {
        self.fields.get(field).map_or("", String::as_str)
    }

    /// Whether this login may be typed at an origin.
    pub fn is_for(&self, origin: &str) -> bool {
        self.origins
            .iter()
            .any(|saved| site::may_fill(saved, origin))
    }

    /// The host of the first origin, with its port, which is a login's name by default.
    pub fn first_host(&self) -> Option<&str> {
        let (_scheme, host) = self.origins.first()?.split_once("://")?;
        Some(host)
    }

    /// Applies an entry to the item, and checks the result. An empty value removes its field.
    pub fn updated(mut self, entry: VaultEntry) -> Result<Self, ItemError> {
        if entry.kind.is_some_and(|kind| kind != self.kind) {
            return Err(ItemError::KindChanged {
                kind: self.kind.name(),
            });
        }
        for (field, value) in entry.fields {
            self.set_field(field, &value)?;
        }
        self.fields.retain(|_, value| !value.is_empty());
        if let Some(urls) = &entry.urls {
            self.origins = origins_of(urls)?;
        }
        self.check_origins()?;
        self.check_required_fields()?;
        self.name = self.clean_name(entry.name.as_deref().unwrap_or(&self.name));
        Ok(self)
    }

    fn set_field(&mut self, field: String, value: &str) -> Result<(), ItemError> {
        let known = self.kind.fields();
        if !known.contains(&field.as_str()) {
            return Err(ItemError::UnknownField {
                kind: self.kind.name(),
                field: clip(&field, 40),
                known: known.join(", "),
            });
        }
        let value = normalize_field(&field, value)?;
        self.fields.insert(field, value);
        Ok(())
    }

    fn check_origins(&self) -> Result<(), ItemError> {
        if self.origins.len() > MAX_ORIGINS {
            return Err(ItemError::TooManyOrigins);
        }
        let is_login = self.kind == ItemKind::Login;
        if is_login && self.origins.is_empty() {
            return Err(ItemError::NoOrigin);
        }
        if !is_login && !self.origins.is_empty() {
            return Err(ItemError::OriginOnOtherKind);
        }
        Ok(())
    }

    fn check_required_fields(&self) -> Result<(), ItemError> {
        let required: &[&'static str] = match self.kind {
            // Some sites mail a code in place of a password.
            ItemKind::Login if self.fields.contains_key("username") => &[],
            ItemKind::Login => &["password"],
            ItemKind::Card => &["number", "expiry"],
            ItemKind::Address => &["street"],
            ItemKind::Code => return Err(ItemError::CodeNotStored),
        };
        for &field in required {
            if !self.fields.contains_key(field) {
                let kind = self.kind.name();
                return Err(ItemError::MissingField { kind, field });
            }
        }
        Ok(())
    }

    /// Makes one short line of a name. A blank name becomes the item's host, or else its kind.
    fn clean_name(&self, name: &str) -> String {
        let name = collapse_whitespace(name);
        if name.is_empty() {
            return self.first_host().unwrap_or(self.kind.name()).into();
        }
        clip(&name.replace(char::is_control, ""), MAX_NAME_BYTES)
    }

    /// A few words that tell the item from others of its kind, and hold no secret.
    pub fn summary(&self) -> String {
        match self.kind {
            ItemKind::Card => {
                let number = self.get("number");
                let last_four = &number[number.len().saturating_sub(4)..];
                format!("ending in {last_four}")
            }
            ItemKind::Address => self.get("city").into(),
            ItemKind::Login | ItemKind::Code => self.get("username").into(),
        }
    }

    /// What the API shows of the item: the names of its fields, but not their values.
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

/// The distinct origins of the URLs. Only enough URLs are read to tell that there are too many.
fn origins_of(urls: &[String]) -> Result<Vec<String>, UrlError> {
    let mut origins = Vec::new();
    for url in urls.iter().take(MAX_ORIGINS + 1) {
        let origin = site::origin(&site::web_url(url)?);
        if !origins.contains(&origin) {
            origins.push(origin);
        }
    }
    Ok(origins)
}

/// Checks a field's value, and returns it in the form in which it is stored.
pub fn normalize_field(field: &str, value: &str) -> Result<String, ItemError> {
    // The spaces around a password are part of it.
    let value = if field == "password" {
        value
    } else {
        value.trim()
    };
    if value.len() > MAX_FIELD_BYTES || value.contains(['\n', '\r', '\0']) {
        return Err(ItemError::NotOneLine(field.into()));
    }
    if value.is_empty() {
        return Ok(String::new());
    }

    let ungrouped = value.replace([' ', '-'], "");
    match field {
        "totp" => {
            Totp::parse(value)?;
            Ok(value.into())
        }
        "number" if is_card_number(&ungrouped) => Ok(ungrouped),
        "number" => Err(ItemError::CardNumber),
        "expiry" => normalize_expiry(value).ok_or(ItemError::Expiry),
        "cvc" if !is_security_code(value) => Err(ItemError::SecurityCode),
        "mail_from" if !value.contains('.') => Err(ItemError::MailSender),
        "code" if is_digits(&ungrouped) => Ok(ungrouped),
        _ => Ok(value.into()),
    }
}

fn is_digits(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_digit())
}

fn is_security_code(text: &str) -> bool {
    (3..=4).contains(&text.len()) && is_digits(text)
}

fn is_card_number(text: &str) -> bool {
    (12..=19).contains(&text.len()) && is_digits(text) && passes_luhn(text)
}

/// The Luhn check: every second digit from the right is doubled, and all digits are summed.
fn passes_luhn(number: &str) -> bool {
    let digits = number.chars().rev().filter_map(|digit| digit.to_digit(10));
    let mut sum = 0u32;
    for (position, digit) in digits.enumerate() {
        let value = if position % 2 == 1 { digit * 2 } else { digit };
        sum += value / 10 + value % 10;
    }
    sum.is_multiple_of(10)
}

/// Reads an expiry in any of the ways that people write one, and returns it as `MM/YY`.
fn normalize_expiry(text: &str) -> Option<String> {
    let (first, second) = text
        .split_once(['/', '-', '.', ' '])
        .or_else(|| text.split_at_checked(2))?;
    let is_year_first = first.len() == 4;
    let (month, year) = if is_year_first {
        (second, first)
    } else {
        (first, second)
    };

    let month: u16 = month.trim_matches(['/', ' ']).parse().ok()?;
    let year: u16 = year.trim_matches(['/', ' ']).parse().ok()?;
    if !(1..=12).contains(&month) || !matches!(year, 10..100 | 2000..2100) {
        return None;
    }
    Some(format!("{month:02}/{:02}", year % 100))
}

#[cfg(test)]
mod tests {
    use super::normalize_field;

    #[test]
    fn a_card_number_may_be_grouped() {
        let number = normalize_field("number", " 5555 5555-5555 4444").unwrap();
        assert_eq!(number, "5555555555554444");
    }

    #[test]
    fn a_mistyped_card_number_is_refused() {
        assert!(normalize_field("number", "5555555555554445").is_err());
    }

    #[test]
    fn a_short_security_code_is_refused() {
        assert!(normalize_field("cvc", "12").is_err());
    }

    #[test]
    fn an_expiry_is_taken_as_people_write_it() {
        for text in ["3/29", "03/2029", "0329", "2029-03", "03 / 29"] {
            assert_eq!(normalize_field("expiry", text).unwrap(), "03/29", "{text}");
        }
    }

    #[test]
    fn an_impossible_expiry_is_refused() {
        for text in ["13/29", "aé"] {
            assert!(normalize_field("expiry", text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_password_keeps_its_spaces() {
        let password = " spaces count ";
        assert_eq!(normalize_field("password", password).unwrap(), password);
    }
}
