//! The vault. Secrets go in, and no route gives them back.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// A stored format.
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
    pub fn name(self) -> &'static str {
        match self {
            Self::Login => "login",
            Self::Card => "card",
            Self::Address => "address",
            Self::Code => "code",
        }
    }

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

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct VaultItem {
    pub id: String,
    pub kind: ItemKind,
    pub name: String,
    /// Where a login may be filled.
    pub origins: Vec<String>,
    /// A login's user name, a card's last digits, or an address's city.
    pub summary: String,
    /// The names of the fields that it has.
    pub fields: Vec<String>,
}

/// In a change, what is left out stays, and an empty field is removed.
#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct VaultEntry {
    /// Of a new item. The default is `login`.
    pub kind: Option<ItemKind>,
    pub name: Option<String>,
    pub urls: Option<Vec<String>>,
    /// A login has `username`, `password`, `totp` and `mail_from`. A card has `number`, `expiry`, `cvc` and `holder`. An
    /// address has `full_name`, `company`, `street`, `street2`, `city`, `region`, `postal_code`, `country`, `phone` and
    /// `email`. A link for a code takes `code`.
    pub fields: BTreeMap<String, String>,
}

/// What a link asks for. A stored format.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct VaultRequest {
    pub kind: ItemKind,
    pub origin: Option<String>,
    /// The name of the item that it changes.
    pub changes: Option<String>,
    pub agent: Option<String>,
    /// The agent's words.
    pub reason: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct ImportedLogins {
    pub added: u32,
    pub replaced: u32,
    pub unchanged: u32,
    /// Rows that were left out, in whole or in part.
    pub problems: Vec<RowProblem>,
    /// Columns that hold data which was not stored.
    pub unused_columns: Vec<UnusedColumn>,
    /// Whether the vault now has all that the file holds. Advise deleting the file only if it does.
    pub complete: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct UnusedColumn {
    /// Its heading or the label of a custom field, or else its number, as in `column 4`.
    pub name: String,
    /// In how many rows it holds data that was not stored.
    pub rows: usize,
    /// The line of the file on which the first of those starts.
    pub first_row: usize,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct RowProblem {
    /// The line of the file on which it starts.
    pub row: usize,
    pub cause: String,
}
