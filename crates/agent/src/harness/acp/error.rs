//! What can go wrong while talking to a harness.

use dormouse_link::message::Status;

use crate::error::Error;

/// Why an exchange with the harness went no further.
#[derive(Debug)]
pub enum AcpError {
    /// The harness answered with an error, and may be asked something else.
    Refused(Refusal),
    /// The harness's process cannot be used any more, and must be replaced.
    Broken(Fault),
    /// The user cancelled the turn, and the harness has not confirmed that it stopped.
    Cancelled,
    /// Something failed on our side, such as the database or the link to the sandbox.
    Host(Error),
}

impl<E: Into<Error>> From<E> for AcpError {
    fn from(error: E) -> Self {
        Self::Host(error.into())
    }
}

/// An error that the harness reports. Its text is written to follow the harness's name.
#[derive(Debug, thiserror::Error)]
#[error("reports: {message}")]
pub struct Refusal {
    pub message: String,
    /// Whether the error says that the harness does not know the session.
    pub is_unknown_session: bool,
}

/// How a harness has broken down. Each text is written to follow the harness's name.
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("ended with {status}{}", after_colon(.stderr))]
    Exited { status: Status, stderr: String },
    #[error("ended while the server was down")]
    ExitedUnobserved,
    #[error("did not answer `{method}` within {seconds} s")]
    TimedOut { method: &'static str, seconds: u64 },
    #[error("does not read its input")]
    NotReading,
    #[error("has output that was dropped before it was read")]
    OutputLost,
    #[error("printed over {limit_mib} MiB in one turn, and was ended")]
    TooMuchOutput { limit_mib: u64 },
    #[error("asked for over {limit} approvals at once, and was ended")]
    TooManyApprovals { limit: usize },
    #[error("speaks version {0} of ACP, and dormouse speaks 1")]
    UnsupportedVersion(u64),
    #[error("made a session and gave it no id")]
    NoSessionId,
    #[error("does not know the session that it has just made")]
    ForgotNewSession,
}

fn after_colon(detail: &str) -> String {
    if detail.is_empty() {
        return String::new();
    }
    format!(": {detail}")
}
