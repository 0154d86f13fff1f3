//! Browsers that agents lease, the profiles that keep a user's logins between leases, and the vault.
//!
//! Each lease is a sandbox of its own with a Chromium in it, which is driven from here. Invariant: what an agent gets
//! back has passed its grants and the lease's [`veil`]. This crate knows nothing of tools, chats, mail or HTTP routes:
//! those come in as a [`Client`].

mod actions;
mod chromium;
mod deny_rules;
mod fill;
mod grants;
mod guidance;
mod lease;
mod live;
mod page;
mod profiles;
mod browsers;
mod queue;
mod site;
mod attempt;
mod vault;
mod veil;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use async_trait::async_trait;
use dormouse_approvals::{Choice, Question};
use dormouse_sandbox::Sandbox;
use serde_json::Value;

pub use actions::{Action, Step};
pub use chromium::CHROMIUM;
pub use dormouse_store::Whose;
pub use guidance::{Guidance, Record};
pub use lease::Lease;
pub use live::{Gesture, Sight, Viewer};
pub use browsers::{Browsers, LEASE_LABEL};
pub use vault::{Answered, MAX_IMPORT, Vault};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Missing(String),
    #[error("{0}")]
    Conflict(String),
    #[error("{0}")]
    TooMany(String),
    /// The page's fault, or the browser's.
    #[error("{0}")]
    Page(String),
    /// Chromium's answer to one command, often because a page has moved on.
    #[error("the browser says: {0}")]
    Refused(String),
    #[error(
        "the page has opened a dialog, {0}; answer it with `cloud_browser dialog --accept` or `--dismiss`"
    )]
    Dialog(String),
    /// Nothing has been done, and the step can be tried again once the user has been asked.
    #[error("the page kept changing while the user was asked")]
    Wants(Box<attempt::Want>),
    #[error(transparent)]
    Sandbox(#[from] dormouse_sandbox::Error),
    #[error(transparent)]
    Library(#[from] dormouse_templates::Error),
    #[error(transparent)]
    Store(#[from] dormouse_store::Error),
}

type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone)]
pub struct Agent {
    /// What grants call it.
    pub name: String,
    pub chat: Option<String>,
    /// Its policy says where it may go, and its leases end with it.
    pub sandbox: Arc<Sandbox>,
}

/// Whoever makes one call.
#[async_trait]
pub trait Client: Send + Sync {
    fn whose(&self) -> &Whose;

    /// `None` is the user, who is asked about nothing.
    fn agent(&self) -> Option<&Agent>;

    /// The id of the option that the user chooses, or `None` if they do not answer. `picture` is a JPEG.
    async fn ask(&self, question: Question, picture: Option<Vec<u8>>) -> Result<Option<String>>;

    /// Shows the user, and not the agent, a link to a place in the app.
    async fn send_link(&self, text: &str, place: &str) -> Result<()>;

    /// Waits for a code in the user's mail, which has come since `after` and is in none of the `used` messages. Returns
    /// it with its message's number, or `None` if they have no mail account.
    async fn mailed_code(
        &self,
        from: &str,
        after: i64,
        used: &[u64],
    ) -> Result<Option<(String, u64)>>;

    fn markdown(&self, html: &str) -> String;
}

#[derive(Default)]
pub struct Outcome {
    pub text: String,
    pub value: Value,
    pub files: Vec<(String, Vec<u8>)>,
}

impl Outcome {
    fn new(text: impl Into<String>, value: Value) -> Self {
        Self {
            text: text.into(),
            value,
            files: Vec::new(),
        }
    }
}

/// Each option is an id, a name and a kind.
fn question(title: String, detail: String, options: &[(&str, &str, &str)]) -> Question {
    let choice = |&(id, name, kind): &(&str, &str, &str)| Choice {
        id: id.into(),
        name: name.into(),
        kind: kind.into(),
    };
    let options = options
        .iter()
        .chain([&("no", "Reject", "reject_once")])
        .map(choice)
        .collect();
    Question {
        title,
        detail: Some(detail),
        options,
        rule: None,
        image: None,
    }
}

fn rejected() -> Error {
    Error::Conflict(
        "the user has rejected this, or did not answer; do not try it another way".into(),
    )
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The start of `text`, within `limit` bytes and marked if there was more.
fn clip(text: &str, limit: usize) -> String {
    if text.len() <= limit {
        text.to_owned()
    } else {
        format!("{}…", &text[..text.floor_char_boundary(limit)])
    }
}

/// Empty for anything but a string.
fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Empty for anything but an array.
fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(10);
    proptest::test_runner::Config {
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}
