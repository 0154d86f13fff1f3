//! Parses the kinds of argument that several subjects take.

/// An argument that does not have the expected form. It holds that form, to show the user.
#[derive(Debug, thiserror::Error)]
#[error("write it as {0}")]
pub struct ExpectedForm(pub &'static str);

/// Parses `NAME=VALUE`.
pub fn assignment(text: &str) -> Result<(String, String), ExpectedForm> {
    match text.split_once('=') {
        Some((name, value)) if !name.is_empty() => Ok((name.to_owned(), value.to_owned())),
        _ => Err(ExpectedForm("NAME=VALUE")),
    }
}

/// The values of a repeatable option, or `None` if the option was not given.
pub fn if_given<T>(values: Vec<T>) -> Option<Vec<T>> {
    if values.is_empty() {
        return None;
    }
    Some(values)
}
