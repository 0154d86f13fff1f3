//! Why a connection or a request goes no further, in words for the guest.

use std::fmt::Display;

use hyper::StatusCode;

use crate::policy::Denial;
use crate::{Grant, Host};

#[derive(Debug, Clone)]
pub struct Refusal {
    pub status: StatusCode,
    pub reason: String,
    /// The rule that would allow it, if one would.
    pub wanted: Option<String>,
}

impl Refusal {
    pub fn new(status: StatusCode, reason: String) -> Self {
        Self {
            status,
            reason,
            wanted: None,
        }
    }

    pub fn forbidden(reason: String) -> Self {
        Self::new(StatusCode::FORBIDDEN, reason)
    }

    pub fn unreachable(host: &Host, cause: impl Display) -> Self {
        Self::new(
            StatusCode::BAD_GATEWAY,
            format!("cannot reach {host}: {cause}"),
        )
    }

    pub fn too_many(limit: impl Display, what: &str) -> Self {
        Self::new(
            StatusCode::TOO_MANY_REQUESTS,
            format!("a sandbox may have {limit} {what}"),
        )
    }

    /// Also tells the grant what would have allowed it.
    pub async fn by_policy(denial: Denial, host: &Host, grant: &dyn Grant) -> Self {
        let command = format!("dormouse policy {}", grant.name());
        let wanted = if let Denial::NotAllowed(rule) = &denial {
            Some(rule.to_string())
        } else {
            None
        };
        let reason = match denial {
            Denial::NotAllowed(rule) => {
                let text = rule.to_string();
                let what = if rule.is_for_requests() {
                    "send"
                } else {
                    "reach"
                };
                // A rule that is made from a request has no quote in it.
                let word = if text.contains([' ', '[']) {
                    format!("'{text}'")
                } else {
                    text.clone()
                };
                grant.wants(rule).await;
                format!(
                    "this sandbox may not {what} {text}; its owner can let it with `{command} --allow {word}`"
                )
            }
            Denial::Denied(rule) => {
                format!(
                    "the rule `{rule}` denies this to {host}; the sandbox's owner can lift it with `{command} --remove`"
                )
            }
            Denial::LostGroup(group) => {
                format!(
                    "this sandbox's policy denies the group `{group}`, which is gone; mend it with `{command}`"
                )
            }
        };
        Self {
            wanted,
            ..Self::forbidden(reason)
        }
    }
}
