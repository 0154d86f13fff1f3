//! Why one of the server's own requests got no reply.

use std::fmt::Display;

use crate::refusal::Refusal;

/// The most bytes that [`crate::Gateway::send`] reads of a reply.
pub const MAX_REPLY: usize = 8 << 20;

/// Each text is fit to be shown to a user, and holds no part of the request but its host.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum RequestError {
    #[error("the URL has no host")]
    NoHost,
    /// The request's host, method or headers are malformed.
    #[error("{0}")]
    Malformed(String),
    /// The address guard, the operator's map or a sandbox's policy forbids the destination.
    #[error("{0}")]
    Refused(String),
    /// No connection could be made.
    #[error("{0}")]
    Unreachable(String),
    /// The TLS handshake failed.
    #[error("{0}")]
    Tls(String),
    /// The connection failed before the reply's head had come.
    #[error("{0}")]
    Interrupted(String),
    #[error("it gave no answer in time")]
    TimedOut,
    #[error("its answer is cut short, or over {} MiB", MAX_REPLY >> 20)]
    Truncated,
}

impl RequestError {
    /// Whether the server may have received the request, and so may have acted on it.
    pub fn may_have_been_sent(&self) -> bool {
        matches!(
            self,
            Self::Interrupted(_) | Self::TimedOut | Self::Truncated
        )
    }

    pub(crate) fn malformed(cause: impl Display) -> Self {
        Self::Malformed(cause.to_string())
    }

    pub(crate) fn tls(cause: impl Display) -> Self {
        Self::Tls(cause.to_string())
    }

    pub(crate) fn interrupted(cause: impl Display) -> Self {
        Self::Interrupted(cause.to_string())
    }

    pub(crate) fn from_refusal(refusal: Refusal) -> Self {
        if refusal.is_failure() {
            Self::Unreachable(refusal.reason)
        } else {
            Self::Refused(refusal.reason)
        }
    }
}
