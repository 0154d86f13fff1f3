//! The rules for names that users choose.

use crate::text::quoted;

/// A name that breaks a rule.
#[derive(Debug, thiserror::Error)]
#[error("{shown} cannot be a name; use up to {rule}")]
pub struct InvalidName {
    shown: String,
    rule: &'static str,
}

impl InvalidName {
    fn new(name: &str, rule: &'static str) -> Self {
        let shown = quoted(name);
        Self { shown, rule }
    }
}

/// Checks the name of a sandbox, agent, harness or user.
///
/// Such names stand in paths, in URLs and in `SANDBOX:PATH`.
pub fn check_name(name: &str) -> Result<(), InvalidName> {
    let starts_well = name.starts_with(|first: char| first.is_ascii_alphanumeric());
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    if name.len() <= 63 && starts_well && name.bytes().all(is_allowed) {
        return Ok(());
    }
    let rule = "63 letters, digits, `-`, `_` and `.`, starting with a letter or digit";
    Err(InvalidName::new(name, rule))
}

/// Checks the name of an environment variable, or of a secret that becomes one.
pub fn check_variable(name: &str) -> Result<(), InvalidName> {
    let starts_well = name.starts_with(|first: char| !first.is_ascii_digit());
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'_';
    if name.len() <= 128 && starts_well && name.bytes().all(is_allowed) {
        return Ok(());
    }
    let rule = "128 letters, digits and `_`, not starting with a digit";
    Err(InvalidName::new(name, rule))
}
