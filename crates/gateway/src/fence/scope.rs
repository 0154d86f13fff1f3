//! What every part of a fence shares: the branches that a chat may use, and the error for whatever
//! lies outside the fence.

use dormouse_base::text::quoted;
use serde_json::{Map, Value};

/// What every branch that a sandbox may push to starts with.
pub const BRANCH_PREFIX: &str = "dormouse/";
const MAX_BRANCH_LENGTH: usize = 255;

/// Names what a request tried to do, in words that complete "this chat's token is not for …".
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct OutOfScope(String);

impl OutOfScope {
    pub fn new(what: impl Into<String>) -> Self {
        Self(what.into())
    }
}

/// Whether `name` is a branch under [`BRANCH_PREFIX`], however git or a file system reads it.
/// Which chat the branch belongs to is for a [`crate::PushGuard`] to say.
pub fn is_chat_branch(name: &str) -> bool {
    let Some(rest) = name.strip_prefix(BRANCH_PREFIX) else {
        return false;
    };
    name.len() <= MAX_BRANCH_LENGTH
        && !name.contains(is_special)
        && rest.split('/').all(is_plain_part)
}

fn is_special(character: char) -> bool {
    character.is_control() || character.is_whitespace() || "~^:?*[\\%".contains(character)
}

fn is_plain_part(part: &str) -> bool {
    !part.is_empty() && !part.starts_with('.') && !part.contains("..")
}

/// Refuses an object that has any key but the `known` ones.
pub fn check_keys(object: &Map<String, Value>, known: &[&str]) -> Result<(), OutOfScope> {
    match object.keys().find(|key| !known.contains(&key.as_str())) {
        Some(unknown) => Err(OutOfScope::new(format!("the field {}", quoted(unknown)))),
        None => Ok(()),
    }
}

/// Reads the branch that a pull request is from. It may have the repository's owner before it.
pub fn source_branch(repository: &str, head: Option<&Value>) -> Result<String, OutOfScope> {
    let head = head.and_then(Value::as_str).unwrap_or_default();
    let owner = repository.split('/').next().unwrap_or_default();
    let branch = match head.split_once(':') {
        Some((named_owner, branch)) if named_owner.eq_ignore_ascii_case(owner) => branch,
        _ => head,
    };
    if !is_chat_branch(branch) {
        return Err(OutOfScope::new(format!(
            "a pull request from {}",
            quoted(head)
        )));
    }
    Ok(branch.to_owned())
}
