//! How each password manager lays out its export, and so what each cell of a row means.
//!
//! Most write a header. Keeper writes fixed columns with no header, and Enpass writes each field's
//! label before its value.

use dormouse_base::clip;

use super::addresses;
use super::table::{self, Dialect, Row};

/// How many rows the layout is detected from. A spreadsheet may have a title above its header.
pub const SAMPLE_ROWS: usize = 50;
const DELIMITERS: [u8; 4] = *b",;\t|";
const MAX_CELLS: usize = 500;
const MAX_LABEL_BYTES: usize = 60;

/// Keeper's fixed columns. Pairs of a custom field's label and value follow them.
const KEEPER_COLUMNS: [(&str, Role); 7] = [
    ("Folder", Role::Folder),
    ("Title", Role::Name),
    ("Login", Role::Username),
    ("Password", Role::Password),
    ("Website Address", Role::Url),
    ("Notes", Role::Other),
    ("Shared Folder", Role::Other),
];
const KEEPER_URL: usize = 4;

/// Why a row's cells cannot be told apart.
#[derive(Debug, thiserror::Error)]
pub enum RowError {
    #[error("it has {found} cells, and the header has {expected}; a quote may be missing")]
    WrongLength { found: usize, expected: usize },
    #[error("it has over {} cells", MAX_CELLS)]
    TooManyCells,
}

/// What a cell means.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Name,
    Url,
    Username,
    /// An email address, which stands in for a missing user name.
    Email,
    Password,
    Totp,
    /// Whether the row is a login, a note, a card and so on.
    Kind,
    Archived,
    Folder,
    /// A setting that is written in every row, and holds no data while it is off.
    Flag,
    /// RoboForm's saved form fields, which take this cell and all that follow.
    FormFields,
    Other,
}

/// Puts a label in lower case, with nothing between its words.
pub fn normalized(label: &str) -> String {
    label
        .to_lowercase()
        .replace(|letter: char| !letter.is_alphanumeric(), "")
}

impl Role {
    fn of(label: &str) -> Self {
        // Dashlane's `username2` is another `username`.
        match normalized(label).trim_end_matches(|letter: char| letter.is_ascii_digit()) {
            "name" | "title" | "account" | "label" | "displayname" | "entryname" | "nickname" => {
                Self::Name
            }
            "url" | "urls" | "uri" | "loginuri" | "loginurl" | "loginurls" | "website"
            | "websiteaddress" | "websiteurl" | "webaddress" | "siteurl" | "hostname"
            | "additionalurls" | "matchurl" => Self::Url,
            "username" | "loginusername" | "loginname" | "login" | "user" | "userid" => {
                Self::Username
            }
            "email" | "emailaddress" => Self::Email,
            "password" | "loginpassword" | "pwd" => Self::Password,
            "totp" | "logintotp" | "totpkey" | "otp" | "otpauth" | "otpsecret" | "otpurl"
            | "onetimepassword" | "onetimecode" | "twofasecret" | "tfckeeper" => Self::Totp,
            "type" => Self::Kind,
            "archived" => Self::Archived,
            "folder" | "group" => Self::Folder,
            "favorite" | "fav" | "reprompt" | "icon" => Self::Flag,
            "rffields" | "rffieldsv" => Self::FormFields,
            _ => Self::Other,
        }
    }

    /// The role of a field whose label the user may have chosen, if it is among the `allowed`.
    fn of_field(label: &str, allowed: &[Self]) -> Self {
        let role = Self::of(label);
        if allowed.contains(&role) {
            role
        } else {
            Self::Other
        }
    }
}

/// A cell that is not empty.
pub struct Cell<'a> {
    /// What the report calls the cell's column.
    pub column: String,
    pub role: Role,
    pub value: &'a str,
}

/// Adds the cell unless it is blank. A password's spaces count.
fn push_cell<'a>(cells: &mut Vec<Cell<'a>>, label: &str, index: usize, role: Role, value: &'a str) {
    let value = if role == Role::Password {
        value
    } else {
        value.trim()
    };
    if value.is_empty() {
        return;
    }
    let label = label.replace(char::is_control, " ");
    let column = match label.trim_matches([' ', '"', '*']) {
        "" => format!("column {}", index + 1),
        label => clip(label, MAX_LABEL_BYTES),
    };
    cells.push(Cell {
        column,
        role,
        value,
    });
}

pub struct Header {
    line: usize,
    labels: Vec<String>,
    roles: Vec<Role>,
    /// A row with fewer cells lacks its URL or its password.
    min_cells: usize,
}

impl Header {
    fn read(row: &Row) -> Option<Self> {
        // A login may be called "Website" and have the password "password".
        if row.cells.iter().any(|cell| cell.contains("://")) {
            return None;
        }
        let labels: Vec<String> = row.cells.iter().take(MAX_CELLS).map(String::from).collect();
        let roles: Vec<Role> = labels.iter().map(|label| Role::of(label)).collect();
        let url = roles.iter().position(|role| *role == Role::Url)?;
        let password = roles.iter().position(|role| *role == Role::Password)?;
        Some(Self {
            line: row.line,
            labels,
            roles,
            min_cells: url.max(password) + 1,
        })
    }

    fn is_repeated_by(&self, row: &Row) -> bool {
        let mut labels = self.labels.iter().enumerate();
        let has_same_labels =
            labels.all(|(index, label)| normalized(label) == normalized(row.cell(index)));
        has_same_labels && !row.has_data_from(self.labels.len())
    }

    fn cells<'a>(&self, row: &'a Row) -> Result<Vec<Cell<'a>>, RowError> {
        let form_fields_start = self.roles.iter().position(|role| *role == Role::FormFields);
        let is_roboform = form_fields_start.is_some();
        let is_too_long = !is_roboform && row.has_data_from(self.labels.len());
        if is_too_long || row.cells.len() < self.min_cells {
            return Err(RowError::WrongLength {
                found: row.cells.len(),
                expected: self.labels.len(),
            });
        }

        let mut cells = Vec::new();
        for (index, mut value) in row.cells.iter().enumerate() {
            if let Some(start) = form_fields_start
                && index >= start
            {
                let (role, value) = form_field(value);
                push_cell(&mut cells, &self.labels[start], index, role, value);
            } else if let Some(label) = self.labels.get(index) {
                let role = self.roles[index];
                if is_roboform && matches!(role, Role::Username | Role::Password) {
                    value = roboform_unescaped(value);
                }
                push_cell(&mut cells, label, index, role, value);
            }
        }
        Ok(cells)
    }
}

/// RoboForm puts an apostrophe before a value that starts with `@` or with an apostrophe.
fn roboform_unescaped(value: &str) -> &str {
    match value.strip_prefix('\'') {
        Some(rest) if rest.starts_with(['@', '\'']) => rest,
        _ => value,
    }
}

/// Reads one of RoboForm's saved form fields: `Password$,,,pwd,VALUE`, or in its older versions
/// `Password$:pwd:VALUE`.
fn form_field(cell: &str) -> (Role, &str) {
    let Some((label, rest)) = cell.split_once('$') else {
        return (Role::Other, cell);
    };
    let role = Role::of_field(label, &[Role::Username, Role::Password, Role::Totp]);
    let value = if rest.starts_with(',') {
        rest.splitn(5, ',').nth(4)
    } else {
        rest.splitn(3, ':').nth(2)
    };
    match value {
        Some(value) if role != Role::Other => (role, value),
        _ => (Role::Other, cell),
    }
}

/// Adds the pairs of a label and a value that start at `first`. A last cell with no partner is
/// reported under the name `unpaired`.
fn push_pairs<'a>(
    cells: &mut Vec<Cell<'a>>,
    row: &'a Row,
    first: usize,
    roles: &[Role],
    unpaired: &str,
) {
    for index in (first..row.cells.len()).step_by(2) {
        let (label, value) = (row.cell(index), row.cell(index + 1));
        let role = Role::of_field(label, roles);
        // A spreadsheet pads short rows, so the last cell may seem to have an empty partner.
        if role == Role::Other && value.trim().is_empty() && !row.has_data_from(index + 1) {
            push_cell(cells, unpaired, index, Role::Other, label);
            return;
        }
        push_cell(cells, label, index + 1, role, value);
    }
}

fn keeper_cells(row: &Row) -> Vec<Cell<'_>> {
    let mut cells = Vec::new();
    for (index, (label, role)) in KEEPER_COLUMNS.into_iter().enumerate() {
        push_cell(&mut cells, label, index, role, row.cell(index));
    }
    push_pairs(
        &mut cells,
        row,
        KEEPER_COLUMNS.len(),
        &[Role::Totp],
        "Custom fields",
    );
    cells
}

fn enpass_cells(row: &Row) -> Vec<Cell<'_>> {
    let mut cells = Vec::new();
    push_cell(&mut cells, "Title", 0, Role::Name, row.cell(0));
    push_pairs(
        &mut cells,
        row,
        1,
        &[
            Role::Url,
            Role::Username,
            Role::Email,
            Role::Password,
            Role::Totp,
        ],
        "Note",
    );
    cells
}

/// Whether the row has a password's label, and a URL's label with an address after it.
fn is_enpass_login(row: &Row) -> bool {
    let mut has_password = false;
    let mut has_address = false;
    for index in (1..row.cells.len().min(MAX_CELLS)).step_by(2) {
        let role = Role::of(row.cell(index));
        has_password |= role == Role::Password;
        has_address |= role == Role::Url && addresses::origin(row.cell(index + 1)).is_some();
    }
    has_password && has_address
}

/// Whether the rows are Keeper's. The first row has to fit too, so that a header in unknown words
/// does not pass for a login.
fn is_keeper(sample: &[Row]) -> bool {
    let has_address = |row: &Row| addresses::origin(row.cell(KEEPER_URL)).is_some();
    let first_fits = sample
        .first()
        .is_some_and(|row| row.cell(KEEPER_URL).is_empty() || has_address(row));
    let are_wide_enough = sample
        .iter()
        .all(|row| row.cells.len() >= KEEPER_COLUMNS.len());
    first_fits && are_wide_enough && sample.iter().any(has_address)
}

pub enum Layout {
    Columns(Header),
    Keeper,
    Enpass,
}

impl Layout {
    fn header(&self) -> Option<&Header> {
        match self {
            Self::Columns(header) => Some(header),
            Self::Keeper | Self::Enpass => None,
        }
    }

    /// Whether a space follows each separator. Only the header can tell such a space from one that
    /// starts a password.
    pub fn is_padded(&self) -> bool {
        let Some(header) = self.header() else {
            return false;
        };
        header
            .labels
            .iter()
            .skip(1)
            .all(|label| label.starts_with(' '))
    }

    pub fn is_keepass(&self) -> bool {
        let Some(header) = self.header() else {
            return false;
        };
        header
            .labels
            .iter()
            .any(|label| label.trim() == "Login Name")
    }

    /// Whether the row is the header, which files that were joined have more than once.
    pub fn is_header(&self, row: &Row) -> bool {
        match self {
            Self::Columns(header) => row.line == header.line || header.is_repeated_by(row),
            Self::Enpass => row.cells.iter().take(3).eq(["Title", "Field", "Value"]),
            Self::Keeper => false,
        }
    }

    pub fn is_above_header(&self, row: &Row) -> bool {
        self.header().is_some_and(|header| row.line < header.line)
    }

    /// The row's cells that are not blank, each with its role.
    pub fn cells<'a>(&self, row: &'a Row) -> Result<Vec<Cell<'a>>, RowError> {
        if row.has_data_from(MAX_CELLS) {
            return Err(RowError::TooManyCells);
        }
        match self {
            Self::Columns(header) => header.cells(row),
            Self::Keeper => Ok(keeper_cells(row)),
            Self::Enpass => Ok(enpass_cells(row)),
        }
    }
}

pub struct Format {
    pub delimiter: u8,
    pub layout: Layout,
}

/// The first rows of a file, as they read with one delimiter.
struct Sample {
    delimiter: u8,
    rows: Vec<Row>,
}

impl Sample {
    fn read(text: &str, delimiter: u8) -> Self {
        let dialect = Dialect {
            delimiter,
            escape: None,
        };
        let rows = table::rows(text, dialect).take(SAMPLE_ROWS).collect();
        Self { delimiter, rows }
    }

    fn with_layout(&self, layout: Layout) -> Format {
        Format {
            delimiter: self.delimiter,
            layout,
        }
    }
}

/// Works out a file's delimiter and layout from its first rows.
pub fn detect(text: &str) -> Option<Format> {
    let samples = DELIMITERS.map(|delimiter| Sample::read(text, delimiter));

    // Enpass comes first, since the labels in one of its rows would pass for a header.
    let enpass = samples
        .iter()
        .find(|sample| sample.rows.iter().any(is_enpass_login));
    if let Some(sample) = enpass {
        return Some(sample.with_layout(Layout::Enpass));
    }

    // Under the wrong delimiter, a line of a note may pass for a header. The real one is above it.
    let mut headers = Vec::new();
    for sample in &samples {
        if let Some(header) = sample.rows.iter().find_map(Header::read) {
            headers.push((sample, header));
        }
    }
    let topmost = headers.into_iter().min_by_key(|(_, header)| header.line);
    if let Some((sample, header)) = topmost {
        return Some(sample.with_layout(Layout::Columns(header)));
    }

    let keeper = samples.iter().find(|sample| is_keeper(&sample.rows))?;
    Some(keeper.with_layout(Layout::Keeper))
}
