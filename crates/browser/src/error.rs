//! The errors of this crate. Their texts are written for the agent or the user who will read them.

use crate::prompt::Prompt;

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
    /// The page or the browser has failed.
    #[error("{0}")]
    Page(String),
    /// Chromium has refused one command, often because the page has changed.
    #[error("the browser says: {0}")]
    Refused(String),
    /// A JavaScript dialog blocks the page until it is answered.
    #[error(
        "the page has opened a dialog, {0}; answer it with `cloud_browser dialog --accept` or \
         `--dismiss`"
    )]
    Dialog(String),
    /// The step has done nothing yet, and can be tried again once the user has answered.
    #[error("the page kept changing while the user was asked")]
    NeedsUser(Box<Prompt>),
    #[error(transparent)]
    Sandbox(#[from] dormouse_sandbox::Error),
    #[error(transparent)]
    Library(#[from] dormouse_templates::Error),
    #[error(transparent)]
    Store(#[from] dormouse_store::Error),
}

impl Error {
    /// The error for a request that the user has not approved.
    pub(crate) fn rejected() -> Self {
        Self::Conflict(
            "the user has rejected this, or did not answer; do not try it another way".into(),
        )
    }
}

impl From<Prompt> for Error {
    fn from(prompt: Prompt) -> Self {
        Self::NeedsUser(Box::new(prompt))
    }
}
