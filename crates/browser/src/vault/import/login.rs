//! Makes a login of one row's cells, and says what it leaves behind.

use std::collections::BTreeMap;

use dormouse_api::vault::VaultEntry;

use super::addresses::Addresses;
use super::layout::{Cell, Role, normalized};
use crate::vault::item::{Item, ItemError, MAX_NAME_BYTES, MAX_ORIGINS, normalize_field};

/// LastPass gives this address to its secure notes, which include its cards and addresses.
const LASTPASS_NOTE: &str = "http://sn";
const LASTPASS_FOLDER: &str = "http://group";
/// KeePassXC exports deleted entries too, in this group.
const RECYCLE_BIN: &str = "Recycle Bin";
/// What a spreadsheet saves in place of a password that it has taken for a formula.
const FORMULA_ERRORS: [&str; 5] = ["#NAME?", "#REF!", "#VALUE!", "#DIV/0!", "#ERROR!"];

/// What had to be guessed in order to read the file.
#[derive(Clone, Copy)]
pub struct Guesses {
    /// The name of the encoding, if the file is not Unicode. Letters outside ASCII may be misread.
    pub encoding: Option<&'static str>,
    /// Whether the file has KeePass's header, and is read without KeePass's escapes.
    pub lacks_keepass_escapes: bool,
}

pub struct ParsedRow {
    pub login: Option<Item>,
    /// Why the row is left out, in whole or in part.
    pub problems: Vec<String>,
    /// The columns in which the row holds data that a login has no place for.
    pub unused_columns: Vec<String>,
}

/// Why a row is not imported at all.
#[derive(Debug, thiserror::Error)]
enum Exclusion {
    #[error("it is {0}, and only logins are imported")]
    NotLogin(&'static str),
    #[error("it is archived")]
    Archived,
    #[error("it is in the recycle bin")]
    Deleted,
    #[error("its name runs over several lines; a quote may be missing")]
    RunawayName,
    #[error("it has no http or https address, so it is no web login")]
    NoAddress,
    #[error(transparent)]
    Invalid(#[from] ItemError),
}

/// What a row's `type` cell says that it is.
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

/// Whether a value is a formula's error, or a long number rounded as in `1.23457E+15`.
fn is_spoiled_by_spreadsheet(value: &str) -> bool {
    let is_rounded = value.contains("E+") && value.replace(',', ".").parse::<f64>().is_ok();
    is_rounded || FORMULA_ERRORS.contains(&value)
}

/// The values that a login is made of. Where several cells have one role, the first counts.
struct LoginValues<'a> {
    name: &'a str,
    username: &'a str,
    password: &'a str,
    totp: &'a str,
}

impl<'a> LoginValues<'a> {
    fn among(cells: &[Cell<'a>]) -> Self {
        let username = first_value(cells, Role::Username).or(first_value(cells, Role::Email));
        Self {
            name: first_value(cells, Role::Name).unwrap_or_default(),
            username: username.unwrap_or_default(),
            password: first_value(cells, Role::Password).unwrap_or_default(),
            totp: first_value(cells, Role::Totp).unwrap_or_default(),
        }
    }

    /// Whether nothing is lost of a cell if only these values are stored.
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
    fn doubt(&self, guesses: Guesses) -> Option<String> {
        let is_ascii = self.username.is_ascii() && self.password.is_ascii();
        if !is_ascii && let Some(encoding) = guesses.encoding {
            let encoding = encoding.replace("windows", "Windows");
            return Some(format!(
                "the file is not Unicode, so its letters were read as {encoding}; save the file \
                 as UTF-8"
            ));
        }
        let looks_escaped = self.password.contains(r"\\") || self.password.contains("\\\"");
        if guesses.lacks_keepass_escapes && looks_escaped {
            return Some(
                "a backslash in it may be one that KeePass has added; import the file as KeePass \
                 wrote it"
                    .into(),
            );
        }
        if is_spoiled_by_spreadsheet(self.username) || is_spoiled_by_spreadsheet(self.password) {
            return Some(
                "a spreadsheet seems to have taken it for a number or a formula; export the file \
                 again"
                    .into(),
            );
        }
        None
    }
}

fn first_value<'a>(cells: &[Cell<'a>], role: Role) -> Option<&'a str> {
    let cell = cells.iter().find(|cell| cell.role == role)?;
    Some(cell.value)
}

/// Why a row with this cell is not imported, if the cell gives a reason.
fn exclusion(cell: &Cell<'_>) -> Option<Exclusion> {
    let value = cell.value;
    match cell.role {
        Role::Kind => match Kind::of(value) {
            Kind::Other(kind) => Some(Exclusion::NotLogin(kind)),
            Kind::Login | Kind::Unknown => None,
        },
        Role::Url if value == LASTPASS_NOTE => Some(Exclusion::NotLogin("a note")),
        Role::Url if value == LASTPASS_FOLDER => Some(Exclusion::NotLogin("a folder")),
        Role::Archived if is_on(value) => Some(Exclusion::Archived),
        Role::Folder if value.split('/').any(|part| part == RECYCLE_BIN) => {
            Some(Exclusion::Deleted)
        }
        // Agents can read a name, and this one may have swallowed the next rows' passwords.
        Role::Name if value.contains('\n') && value.contains([',', ';', '\t', '|']) => {
            Some(Exclusion::RunawayName)
        }
        _ => None,
    }
}

pub fn parse(cells: &[Cell<'_>], guesses: Guesses) -> ParsedRow {
    let values = LoginValues::among(cells);
    let unused_columns = cells
        .iter()
        .filter(|cell| !values.accounts_for(cell))
        .map(|cell| cell.column.clone())
        .collect();
    match build_login(cells, &values, guesses) {
        Ok((login, problems)) => ParsedRow {
            login: Some(login),
            problems,
            unused_columns,
        },
        Err(exclusion) => ParsedRow {
            login: None,
            problems: vec![exclusion.to_string()],
            unused_columns,
        },
    }
}

/// Returns the login, and what of the row it lacks or may have wrong.
fn build_login(
    cells: &[Cell<'_>],
    values: &LoginValues<'_>,
    guesses: Guesses,
) -> Result<(Item, Vec<String>), Exclusion> {
    if let Some(exclusion) = cells.iter().find_map(exclusion) {
        return Err(exclusion);
    }
    let mut addresses = Addresses::default();
    for cell in cells.iter().filter(|cell| cell.role == Role::Url) {
        addresses.add_cell(cell.value);
    }
    if addresses.origins.is_empty() {
        return Err(Exclusion::NoAddress);
    }

    let mut problems = address_problems(&addresses);
    if values.name.len() > MAX_NAME_BYTES {
        problems.push(format!("its name is cut to {MAX_NAME_BYTES} bytes"));
    }
    if let Some(doubt) = values.doubt(guesses) {
        problems.push(format!(
            "it is imported, but its user name or password may be wrong: {doubt}"
        ));
    }
    let seed = match normalize_field("totp", values.totp) {
        Ok(seed) => seed,
        Err(error) => {
            problems.push(format!("its seed is left out: {error}"));
            String::new()
        }
    };

    let entry = VaultEntry {
        kind: None,
        name: Some(values.name.to_owned()),
        urls: Some(addresses.origins),
        fields: BTreeMap::from([
            ("username".to_owned(), values.username.to_owned()),
            ("password".to_owned(), values.password.to_owned()),
            ("totp".to_owned(), seed),
        ]),
    };
    let login = Item::default().updated(entry)?;
    Ok((login, problems))
}

fn address_problems(addresses: &Addresses) -> Vec<String> {
    let mut problems = Vec::new();
    if addresses.unusable > 0 {
        problems.push(format!(
            "it is imported without {} of its URLs, which the vault cannot use",
            addresses.unusable
        ));
    }
    if addresses.surplus > 0 {
        problems.push(format!(
            "it is imported without {} of its URLs, as a login may have {MAX_ORIGINS}",
            addresses.surplus
        ));
    }
    problems
}
