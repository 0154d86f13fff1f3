//! Why a connection or a request goes no further, in words for the guest.

use std::fmt::Display;

use hyper::StatusCode;

use crate::Host;
use crate::policy::Denial;

#[derive(Debug, Clone)]
pub struct Refusal {
    pub status: StatusCode,
    pub reason: String,
    /// The rule that would have allowed the connection or request, if any would.
    pub wanted: Option<String>,
}

impl Refusal {
    pub fn new(status: StatusCode, reason: impl Into<String>) -> Self {
        Self {
            status,
            reason: reason.into(),
            wanted: None,
        }
    }

    pub fn forbidden(reason: impl Into<String>) -> Self {
        Self::new(StatusCode::FORBIDDEN, reason)
    }

    pub fn unreachable(host: &Host, cause: impl Display) -> Self {
        Self::new(
            StatusCode::BAD_GATEWAY,
            format!("cannot reach {host}: {cause}"),
        )
    }

    pub fn too_many(limit: u32, what: &str) -> Self {
        let reason = format!("a sandbox may have {limit} {what}");
        Self::new(StatusCode::TOO_MANY_REQUESTS, reason)
    }

    /// Explains `denial`, with the command by which the owner of `sandbox` can lift it.
    pub fn by_policy(denial: &Denial, host: &Host, sandbox: &str) -> Self {
        let command = format!("dormouse policy {sandbox}");
        match denial {
            Denial::NotAllowed(rule) => {
                let verb = if rule.is_for_requests() {
                    "send"
                } else {
                    "reach"
                };
                let rule = rule.to_string();
                let mut refusal = Self::forbidden(format!(
                    "this sandbox may not {verb} {rule}; \
                     its owner can let it with `{command} --allow {}`",
                    shell_word(&rule)
                ));
                refusal.wanted = Some(rule);
                refusal
            }
            Denial::Denied(rule) => Self::forbidden(format!(
                "the rule `{rule}` denies this to {host}; \
                 the sandbox's owner can lift it with `{command} --remove`"
            )),
            Denial::MissingGroup(group) => Self::forbidden(format!(
                "this sandbox's policy denies the group `{group}`, which is gone; \
                 mend it with `{command}`"
            )),
        }
    }

    /// Whether something went wrong, as opposed to being forbidden.
    pub fn is_failure(&self) -> bool {
        self.status.is_server_error()
    }
}

/// Quotes a rule for a shell. A rule that is made from a request has no quote in it.
fn shell_word(rule: &str) -> String {
    if rule.contains([' ', '[']) {
        format!("'{rule}'")
    } else {
        rule.to_owned()
    }
}
