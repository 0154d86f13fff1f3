//! The vault. Secrets go in, and no route gives them back.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

// This type is also stored, so its serialized names must not change.
/// The kind of an item in the vault.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ItemKind {
    #[default]
    Login,
    Card,
    Address,
    /// A one-time code, which a link can ask for and which is never stored.
    Code,
}

impl ItemKind {
    /// The kind's name in the API.
    pub fn name(self) -> &'static str {
        match self {
            Self::Login => "login",
            Self::Card => "card",
            Self::Address => "address",
            Self::Code => "code",
        }
    }

    /// The names of the fields that an item of this kind can have.
    pub fn fields(self) -> &'static [&'static str] {
        match self {
            Self::Login => &["username", "password", "totp", "mail_from"],
            Self::Card => &["number", "expiry", "cvc", "holder"],
            Self::Address => &[
                "full_name",
                "company",
                "street",
                "street2",
                "city",
                "region",
                "postal_code",
                "country",
                "phone",
                "email",
            ],
            Self::Code => &["code"],
        }
    }
}

/// An item in the vault, without its secrets.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct VaultItem {
    pub id: String,
    pub kind: ItemKind,
    pub name: String,
    /// The origins at which a login may be filled in.
    pub origins: Vec<String>,
    /// A login's user name, a card's last digits, or an address's city.
    pub summary: String,
    /// The names of the fields that the item has.
    pub fields: Vec<String>,
}

/// A new item for the vault, or a change to one. In a change, what is left out stays as it is, and
/// an empty field is removed.
#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct VaultEntry {
    /// The kind of a new item. The default is `login`.
    pub kind: Option<ItemKind>,
    pub name: Option<String>,
    pub urls: Option<Vec<String>>,
    /// A login has `username`, `password`, `totp` and `mail_from`. A card has `number`, `expiry`,
    /// `cvc` and `holder`. An address has `full_name`, `company`, `street`, `street2`, `city`,
    /// `region`, `postal_code`, `country`, `phone` and `email`. A link for a code takes `code`.
    pub fields: BTreeMap<String, String>,
}

// This type is also stored, so its serialized names must not change.
/// What an agent's link asks the owner to put in the vault.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct VaultRequest {
    pub kind: ItemKind,
    pub origin: Option<String>,
    /// The name of the existing item that the link changes, if any.
    pub changes: Option<String>,
    pub agent: Option<String>,
    /// Why the agent is asking, in the agent's own words.
    pub reason: Option<String>,
}

/// The result of importing a CSV file of logins.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct ImportedLogins {
    pub added: u32,
    pub replaced: u32,
    pub unchanged: u32,
    /// The rows that were left out, in whole or in part.
    pub problems: Vec<RowProblem>,
    /// The columns that hold data which was not stored.
    pub unused_columns: Vec<UnusedColumn>,
    /// Whether the vault now has all that the file holds. Advise deleting the file only if it does.
    pub complete: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct UnusedColumn {
    /// The column's heading or the label of a custom field, or else the column's number, as in
    /// `column 4`.
    pub name: String,
    /// The number of rows in which the column holds data that was not stored.
    pub rows: usize,
    /// The line of the file on which the first such row starts.
    pub first_row: usize,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct RowProblem {
    /// The line of the file on which the row starts.
    pub row: usize,
    pub cause: String,
}
