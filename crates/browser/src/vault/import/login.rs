//! Makes a login of one row's cells, and says what it leaves behind.

use dormouse_api::vault::VaultEntry;

use super::addresses::Addresses;
use super::layout::{Cell, Role, normalized};
use crate::vault::item::{self, Item, MAX_NAME, MAX_ORIGINS};

/// LastPass gives this address to its secure notes, which include its cards and addresses.
const LASTPASS_NOTE: &str = "http://sn";
const LASTPASS_FOLDER: &str = "http://group";
/// KeePassXC exports deleted entries too, in this group.
const RECYCLE_BIN: &str = "Recycle Bin";
/// What a spreadsheet saves in place of a password that it has taken for a formula.
const FORMULA_ERRORS: [&str; 5] = ["#NAME?", "#REF!", "#VALUE!", "#DIV/0!", "#ERROR!"];

/// What had to be guessed in order to read the file.
#[derive(Clone, Copy)]
pub struct Doubts {
    pub encoding: bool,
    /// The file has KeePass's header, and is read without KeePass's escapes.
    pub backslashes: bool,
}

pub struct Reading {
    pub login: Option<Item>,
    /// Why the row is left out, in whole or in part.
    pub causes: Vec<String>,
    /// The columns in which it holds data that a login has no place for.
    pub unused: Vec<String>,
}

#[derive(PartialEq, Eq)]
enum Kind {
    Login,
    Other(&'static str),
    Unknown,
}

impl Kind {
    fn of(value: &str) -> Self {
        match normalized(value).as_str() {
            "login" | "password" => Self::Login,
            "note" | "securenote" => Self::Other("a note"),
            "card" | "creditcard" => Self::Other("a card"),
            "identity" => Self::Other("an identity"),
            "alias" => Self::Other("a mail alias"),
            "sshkey" => Self::Other("an SSH key"),
            "wifi" => Self::Other("a Wi-Fi network"),
            "folder" => Self::Other("a folder"),
            _ => Self::Unknown,
        }
    }
}

fn is_on(flag: &str) -> bool {
    matches!(flag.to_lowercase().as_str(), "true" | "yes" | "1")
}

fn is_off(flag: &str) -> bool {
    matches!(flag.to_lowercase().as_str(), "false" | "no" | "0")
}

/// Whether it is a formula's error, or a long number that has been rounded as in `1.23457E+15`.
fn is_spoiled_by_spreadsheet(value: &str) -> bool {
    let is_rounded = value.contains("E+") && value.replace(',', ".").parse::<f64>().is_ok();
    is_rounded || FORMULA_ERRORS.contains(&value)
}

/// The values that a login is made of. Where several cells have one role, the first counts.
struct Chosen<'a> {
    name: &'a str,
    username: &'a str,
    password: &'a str,
    totp: &'a str,
}

impl<'a> Chosen<'a> {
    fn among(cells: &[Cell<'a>]) -> Self {
        let first = |role: Role| {
            cells
                .iter()
                .find(|cell| cell.role == role)
                .map(|cell| cell.value)
        };
        Self {
            name: first(Role::Name).unwrap_or_default(),
            username: first(Role::Username)
                .or(first(Role::Email))
                .unwrap_or_default(),
            password: first(Role::Password).unwrap_or_default(),
            totp: first(Role::Totp).unwrap_or_default(),
        }
    }

    fn accounts_for(&self, cell: &Cell<'_>) -> bool {
        match cell.role {
            Role::Name => cell.value == self.name,
            Role::Username | Role::Email => cell.value == self.username,
            Role::Password => cell.value == self.password,
            Role::Totp => cell.value == self.totp,
            // An address that is left out is reported with its row.
            Role::Url => true,
            Role::Kind => Kind::of(cell.value) != Kind::Unknown,
            Role::Archived => is_on(cell.value) || is_off(cell.value),
            Role::Flag => is_off(cell.value),
            Role::Folder | Role::FormFields | Role::Other => false,
        }
    }

    /// Why the user name or the password may differ from the real one.
    fn doubt(&self, doubts: Doubts) -> Option<&'static str> {
        let is_ascii = self.username.is_ascii() && self.password.is_ascii();
        if doubts.encoding && !is_ascii {
            return Some(
                "the file is not Unicode, so its letters were read as Windows-1252; save the file as UTF-8",
            );
        }
        if doubts.backslashes && (self.password.contains(r"\\") || self.password.contains("\\\"")) {
            return Some(
                "a backslash in it may be one that KeePass has added; import the file as KeePass wrote it",
            );
        }
        if is_spoiled_by_spreadsheet(self.username) || is_spoiled_by_spreadsheet(self.password) {
            return Some(
                "a spreadsheet seems to have taken it for a number or a formula; export the file again",
            );
        }
        None
    }
}

/// Why a row with this cell is not imported at all.
fn exclusion(cell: &Cell<'_>) -> Option<String> {
    match cell.role {
        Role::Kind => match Kind::of(cell.value) {
            Kind::Other(kind) => Some(format!("it is {kind}, and only logins are imported")),
            Kind::Login | Kind::Unknown => None,
        },
        Role::Url if cell.value == LASTPASS_NOTE => {
            Some("it is a note, and only logins are imported".into())
        }
        Role::Url if cell.value == LASTPASS_FOLDER => {
            Some("it is a folder, and only logins are imported".into())
        }
        Role::Archived if is_on(cell.value) => Some("it is archived".into()),
        Role::Folder if cell.value.split('/').any(|part| part == RECYCLE_BIN) => {
            Some("it is in the recycle bin".into())
        }
        // Agents can read a name, and this one may have swallowed the next rows with their passwords.
        Role::Name if cell.value.contains('\n') && cell.value.contains([',', ';', '\t', '|']) => {
            Some("its name runs over several lines; a quote may be missing".into())
        }
        _ => None,
    }
}

/// Returns the login with what it lacks, or why there is none.
fn build(
    cells: &[Cell<'_>],
    chosen: &Chosen<'_>,
    doubts: Doubts,
) -> Result<(Item, Vec<String>), String> {
    if let Some(cause) = cells.iter().find_map(exclusion) {
        return Err(cause);
    }
    let mut addresses = Addresses::default();
    for cell in cells.iter().filter(|cell| cell.role == Role::Url) {
        addresses.add_cell(cell.value);
    }
    if addresses.origins.is_empty() {
        return Err("it has no http or https address, so it is no web login".into());
    }

    let mut causes = Vec::new();
    if addresses.unusable > 0 {
        causes.push(format!(
            "it is imported without {} of its URLs, which the vault cannot use",
            addresses.unusable
        ));
    }
    if addresses.surplus > 0 {
        causes.push(format!(
            "it is imported without {} of its URLs, as a login may have {MAX_ORIGINS}",
            addresses.surplus
        ));
    }
    if chosen.name.len() > MAX_NAME {
        causes.push(format!("its name is cut to {MAX_NAME} bytes"));
    }
    if let Some(doubt) = chosen.doubt(doubts) {
        causes.push(format!(
            "it is imported, but its user name or password may be wrong: {doubt}"
        ));
    }
    let seed = match item::checked("totp", chosen.totp) {
        Ok(seed) => seed,
        Err(why) => {
            causes.push(format!("its seed is left out: {why}"));
            String::new()
        }
    };

    let fields = [
        ("username", chosen.username),
        ("password", chosen.password),
        ("totp", seed.as_str()),
    ];
    let entry = VaultEntry {
        kind: None,
        name: Some(chosen.name.to_owned()),
        urls: Some(addresses.origins),
        fields: fields
            .into_iter()
            .map(|(field, value)| (field.to_owned(), value.to_owned()))
            .collect(),
    };
    Ok((Item::default().changed(entry)?, causes))
}

pub fn read(cells: &[Cell<'_>], doubts: Doubts) -> Reading {
    let chosen = Chosen::among(cells);
    let unused = cells
        .iter()
        .filter(|cell| !chosen.accounts_for(cell))
        .map(|cell| cell.column.clone())
        .collect();
    match build(cells, &chosen, doubts) {
        Ok((login, causes)) => Reading {
            login: Some(login),
            causes,
            unused,
        },
        Err(cause) => Reading {
            login: None,
            causes: vec![cause],
            unused,
        },
    }
}
