//! Browsers that agents lease, the profiles that keep a user's logins between leases, and the
//! vault that signs them in.
//!
//! Each lease is a sandbox of its own with a Chromium in it, which this crate drives over the
//! DevTools protocol. An agent's request travels down through these modules:
//!
//! | Module | Job |
//! |---|---|
//! | `browsers` | Starts, finds and ends leases |
//! | `steps` | Runs one request, and asks the user for whatever it turns out to need |
//! | `actions`, `fill` | Click, type, read, navigate, and fill forms from the vault |
//! | `attempt` | Checks grants, and redacts the result |
//! | `page` | Tabs, frames and elements |
//! | `chromium` | The process and its protocol |
//!
//! Invariant: whatever an agent gets back has passed its grants and has had secrets redacted.
//! This crate knows nothing of tools, chats, mail or HTTP routes. Those come in as a [`Client`].

mod actions;
mod attempt;
mod browsers;
mod chromium;
mod client;
mod context;
mod deny_rules;
mod error;
mod fill;
mod grants;
mod guidance;
mod lease;
mod live;
mod page;
mod profile_locks;
mod profiles;
mod prompt;
mod queue;
mod redactor;
mod site;
mod steps;
mod vault;

use serde_json::Value;

pub use actions::{Action, Step};
pub use browsers::{Browsers, LEASE_LABEL};
pub use chromium::CHROMIUM;
pub use client::{Agent, Client, Outcome};
pub use dormouse_store::Principal;
pub use error::Error;
pub use guidance::{Guidance, Record};
pub use lease::Lease;
pub use live::{Gesture, ViewUpdate, Viewer};
pub use vault::{EnteredItem, MAX_IMPORT, Vault};

type Result<T, E = Error> = std::result::Result<T, E>;

/// Reads a JSON string. Any other value reads as empty.
fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Reads a JSON array. Any other value reads as empty.
fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Trims `text`, and turns each run of white space in it into one space.
fn collapse_whitespace(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

/// The settings with which property tests try the same cases on every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(10),
        failure_persistence: None,
        ..Default::default()
    }
}
