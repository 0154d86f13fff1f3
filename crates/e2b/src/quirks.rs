//! How a request from one of E2B's SDKs differs from the same request from any other client.
//!
//! Programs written for E2B expect public ports and timeouts, which no other client should get
//! unasked. [`Quirks`] lists every such difference, and no other code looks at who the client is.

use std::convert::Infallible;

use axum::extract::FromRequestParts;
use axum::http::HeaderMap;
use axum::http::request::Parts;
use dormouse_api::sandbox::Others;
use dormouse_http_common::error::{Error, Result};
use dormouse_http_common::extract::header;
use serde_json::Value;

const SDK_USER_AGENTS: [&str; 2] = ["e2b-python-sdk/", "e2b-js-sdk/"];

/// Options of E2B's that dormouse lacks. They are refused whichever client sends them.
const UNSUPPORTED_OPTIONS: [&str; 3] = ["mcp", "volumeMounts", "iam"];

/// What the client expects beyond what its request says. All are true for E2B's SDKs only.
#[derive(Debug, Clone, Copy)]
pub struct Quirks {
    /// A new sandbox or a fork has a timeout, even if the request gives none.
    pub timeout_by_default: bool,
    /// A new sandbox's ports need no token, unless the request says otherwise.
    pub public_by_default: bool,
    /// The client asks for the internet unless it is told not to, so that is only a preference.
    pub always_asks_for_internet: bool,
    /// `allowOut` without `denyOut` lists exceptions, and a host's name there is a mistake.
    pub strict_allow_list: bool,
    /// A pause fails if the driver cannot keep RAM, rather than keeping only the disk.
    pub pause_must_keep_ram: bool,
    /// Pausing a paused sandbox that has a timeout changes nothing, whatever `memory` says.
    pub second_pause_does_nothing: bool,
    /// Sandboxes are listed newest first, unless the request gives an order.
    pub newest_first: bool,
    /// The keys and values of a metadata filter are percent-encoded twice.
    pub filters_encoded_twice: bool,
    /// The sandboxes that run a build's steps are left out of lists.
    pub hides_build_sandboxes: bool,
    /// A snapshot's name serves as its id, and leads to the newest snapshot of that name.
    pub snapshots_go_by_name: bool,
    /// A template's name may start with `TEAM/`.
    names_may_have_team: bool,
    /// Every key of a body is an option that the program relies on.
    refuses_unknown_keys: bool,
}

impl<S: Sync> FromRequestParts<S> for Quirks {
    type Rejection = Infallible;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Infallible> {
        Ok(Self::of(&parts.headers))
    }
}

impl Quirks {
    fn of(headers: &HeaderMap) -> Self {
        let is_sdk = is_sdk(headers);
        Self {
            timeout_by_default: is_sdk,
            public_by_default: is_sdk,
            always_asks_for_internet: is_sdk,
            strict_allow_list: is_sdk,
            pause_must_keep_ram: is_sdk,
            second_pause_does_nothing: is_sdk,
            newest_first: is_sdk,
            filters_encoded_twice: is_sdk,
            hides_build_sandboxes: is_sdk,
            snapshots_go_by_name: is_sdk,
            names_may_have_team: is_sdk,
            refuses_unknown_keys: is_sdk,
        }
    }

    /// Refuses the unknown keys of a body that are options of E2B's, and ignores the rest.
    pub fn check_unknown_keys(self, unknown: &Others) -> Result<()> {
        for (key, value) in unknown {
            let is_option =
                self.refuses_unknown_keys || UNSUPPORTED_OPTIONS.contains(&key.as_str());
            if is_option && asks_for_something(value) {
                return Err(Error::unsupported(key));
            }
        }
        Ok(())
    }

    /// Refuses `TEAM/NAME` from a client that does not mean a team by it.
    ///
    /// At E2B a user has one team, so the team is dropped. Anyone else may mean `a/web` and `b/web`
    /// as two names, and one would replace the other.
    pub fn check_template_name(self, name: &str) -> Result<()> {
        if name.contains('/') && !self.names_may_have_team {
            return Err(Error::invalid("a template's name cannot have a `/`"));
        }
        Ok(())
    }
}

fn is_sdk(headers: &HeaderMap) -> bool {
    let user_agent = header(headers, "user-agent").unwrap_or_default();
    header(headers, "publisher") == Some("e2b")
        || SDK_USER_AGENTS
            .iter()
            .any(|sdk| user_agent.starts_with(sdk))
}

/// Refuses unknown keys from any client. `prefix` is their place in the body, such as `network.`.
pub fn refuse_unknown_keys(prefix: &str, unknown: &Others) -> Result<()> {
    for (key, value) in unknown {
        if asks_for_something(value) {
            return Err(Error::unsupported(&format!("{prefix}{key}")));
        }
    }
    Ok(())
}

fn asks_for_something(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Array(items) => !items.is_empty(),
        _ => true,
    }
}

#[cfg(test)]
mod tests {
    use axum::http::HeaderValue;
    use serde_json::json;

    use super::*;

    fn is_refused(user_agent: &'static str, key: &str, value: Value) -> bool {
        let mut headers = HeaderMap::new();
        headers.insert("user-agent", HeaderValue::from_static(user_agent));
        let unknown = Others::from([(key.to_owned(), value)]);
        Quirks::of(&headers).check_unknown_keys(&unknown).is_err()
    }

    #[test]
    fn an_unknown_key_is_refused_only_from_an_sdk() {
        assert!(is_refused("e2b-js-sdk/2.0", "colour", json!("red")));
        assert!(!is_refused("curl/8.0", "colour", json!("red")));
    }

    #[test]
    fn an_unsupported_option_is_refused_from_any_client() {
        assert!(is_refused("curl/8.0", "mcp", json!({})));
    }

    #[test]
    fn a_null_or_an_empty_list_asks_for_nothing() {
        assert!(!is_refused("e2b-js-sdk/2.0", "mcp", Value::Null));
        assert!(!is_refused("e2b-js-sdk/2.0", "volumeMounts", json!([])));
    }
}
