//! Why one of the model's calls did not succeed.

use std::fmt::Display;

use crate::error::Error;

#[derive(Debug)]
pub enum CallError {
    /// The call failed, and this text is its result for the model to read.
    Failed(String),
    /// Something failed on our side, such as the database or the link to the sandbox.
    Host(Error),
}

impl CallError {
    pub fn failed(reason: impl Display) -> Self {
        Self::Failed(reason.to_string())
    }

    /// The result of a call that has begun, and may or may not have had its effect.
    pub fn outcome_unknown(reason: impl Display) -> Self {
        Self::Failed(format!(
            "The outcome is unknown: {reason}. It was not repeated, and may have been carried \
             out; check before you repeat it."
        ))
    }
}

impl<E: Into<Error>> From<E> for CallError {
    fn from(error: E) -> Self {
        Self::Host(error.into())
    }
}
