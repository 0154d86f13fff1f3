//! One entry of the audit log.

use serde::{Deserialize, Serialize};

/// The most bytes that are kept of any text that a guest has chosen.
const MAX_TEXT: usize = 512;

/// A connection or a request. This is a stored format: add fields with defaults, and change none.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Entry {
    /// When the connection or request began, in Unix milliseconds.
    pub time: i64,
    /// `connection`, `request`, or `gap` for entries that were lost.
    pub kind: String,
    pub host: String,
    pub port: u16,
    /// `allowed`, `refused`, `failed`, or `cut` by a change of policy.
    pub verdict: String,
    /// Bytes from the guest. For a request, only its body counts.
    pub sent: u64,
    /// Bytes to the guest. For a request, only the reply's body counts.
    pub received: u64,
    /// How long the connection or request lasted.
    pub millis: u64,
    /// Whether the connection was still open. If so, another entry follows when it ends.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub open: bool,
    /// Whether the gateway read the requests, rather than passing bytes through.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub inspected: bool,
    /// `tcp`, `tls`, `http/1.1`, `h2` or `websocket`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub protocol: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub method: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub status: Option<u16>,
    /// The names of the secrets that the request carried.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub secrets: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// The rule that would have allowed what was refused.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wanted: Option<String>,
}

/// The values of [`Entry::kind`].
#[derive(Debug, Clone, Copy)]
pub enum Kind {
    Connection,
    Request,
    Gap,
}

impl Kind {
    fn as_str(self) -> &'static str {
        match self {
            Self::Connection => "connection",
            Self::Request => "request",
            Self::Gap => "gap",
        }
    }
}

/// The values of [`Entry::verdict`].
#[derive(Debug, Clone, Copy)]
pub enum Verdict {
    Allowed,
    Refused,
    Failed,
    Cut,
}

impl Verdict {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Allowed => "allowed",
            Self::Refused => "refused",
            Self::Failed => "failed",
            Self::Cut => "cut",
        }
    }
}

impl Entry {
    pub(super) fn new(kind: Kind, verdict: Verdict) -> Self {
        Self {
            time: dormouse_base::now(),
            kind: kind.as_str().into(),
            verdict: verdict.as_str().into(),
            ..Self::default()
        }
    }

    /// An entry that stands in the place of missing ones.
    pub(super) fn gap(reason: &str) -> Self {
        Self {
            reason: Some(reason.into()),
            ..Self::new(Kind::Gap, Verdict::Failed)
        }
    }
}

/// As much of a guest's `text` as an entry may hold.
pub fn truncate(text: &str) -> String {
    dormouse_base::text::prefix(text, MAX_TEXT).to_owned()
}
