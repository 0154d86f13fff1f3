//! The ways in which asking a model can fail, and whether asking again may help. No I/O.

use std::time::{Duration, SystemTime};

use dormouse_gateway::RequestError;
use http::{HeaderMap, StatusCode};
use serde_json::Value;

use crate::message::IncompleteAnswer;

/// The most characters of a server's message that are passed on.
const MAX_MESSAGE: usize = 400;
/// How Anthropic, OpenAI, llama.cpp and Ollama say that a conversation does not fit.
const TOO_LONG_PHRASES: [&str; 6] = [
    "prompt is too long",
    "request_too_large",
    "context_length_exceeded",
    "maximum context length",
    "exceed_context_size",
    "longer than the context",
];

/// Why [`crate::Model::complete`] has no answer.
#[derive(Debug, thiserror::Error)]
pub enum CompletionError {
    #[error(transparent)]
    Request(#[from] RequestError),
    /// `kind` is the type of the server's error, and may be empty.
    #[error("it answered {}", describe_status(.status, .kind))]
    Status { status: StatusCode, kind: String },
    #[error("its answer is cut short")]
    Truncated,
    #[error(transparent)]
    Incomplete(#[from] IncompleteAnswer),
}

fn describe_status(status: &StatusCode, kind: &str) -> String {
    format!("{status} {kind}").trim_end().to_owned()
}

/// Why a streamed answer has failed.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    /// Asking again may succeed. `retry_after` is the wait that the server has asked for.
    #[error("{reason}")]
    Transient {
        reason: String,
        retry_after: Option<Duration>,
    },
    /// The conversation does not fit in the model's context.
    #[error("{0}")]
    TooLong(String),
    /// Asking again would fail in the same way.
    #[error("{0}")]
    Permanent(String),
}

impl From<RequestError> for Failure {
    fn from(error: RequestError) -> Self {
        match error {
            RequestError::Refused(reason) => Self::Permanent(reason),
            other => Self::transient(other.to_string()),
        }
    }
}

impl Failure {
    pub(crate) fn transient(reason: impl Into<String>) -> Self {
        Self::Transient {
            reason: reason.into(),
            retry_after: None,
        }
    }

    /// Reads a reply whose status is no success. `key` is kept out of the reason.
    pub(crate) fn from_reply(
        status: StatusCode,
        headers: &HeaderMap,
        body: &str,
        key: Option<&str>,
    ) -> Self {
        let error = ServerError::read(body, key);
        let reason = format!("it answered {}: {}", status.as_u16(), error.message());
        if status == StatusCode::PAYLOAD_TOO_LARGE || error.is_too_long() {
            return Self::TooLong(reason);
        }

        let is_transient = match header(headers, "x-should-retry") {
            Some("true") => true,
            Some("false") => false,
            _ => matches!(status.as_u16(), 408 | 409 | 429 | 500..) && !error.is_out_of_quota(),
        };
        if !is_transient {
            return Self::Permanent(reason);
        }
        Self::Transient {
            reason,
            retry_after: retry_after(headers),
        }
    }

    /// Reads an error that has come as an event of a stream. `key` is kept out of the reason.
    pub(crate) fn from_event(data: &str, key: Option<&str>) -> Self {
        let error = ServerError::read(data, key);
        let reason = format!("it broke off with: {}", error.message());
        if error.is_too_long() {
            Self::TooLong(reason)
        } else if error.is_out_of_quota() || error.json["type"] == "invalid_request_error" {
            Self::Permanent(reason)
        } else {
            Self::transient(reason)
        }
    }
}

/// What a server has said of an error.
struct ServerError {
    text: String,
    /// The JSON's `error` field, or else all of it. It is `null` if the text is not JSON.
    json: Value,
}

impl ServerError {
    fn read(body: &str, key: Option<&str>) -> Self {
        let text = match key {
            Some(key) if !key.is_empty() => body.replace(key, "[key]"),
            _ => body.to_owned(),
        };
        let mut json: Value = serde_json::from_str(&text).unwrap_or_default();
        if let Some(error) = json.get_mut("error") {
            json = error.take();
        }
        Self { text, json }
    }

    fn message(&self) -> String {
        let in_json = self.json["message"].as_str().or(self.json.as_str());
        let message = in_json.unwrap_or(self.text.trim());
        message.chars().take(MAX_MESSAGE).collect()
    }

    fn is_too_long(&self) -> bool {
        TOO_LONG_PHRASES
            .iter()
            .any(|phrase| self.text.contains(phrase))
    }

    fn is_out_of_quota(&self) -> bool {
        self.json["code"] == "insufficient_quota"
    }
}

fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    let value = headers.get(name)?.to_str().ok()?;
    Some(value.trim())
}

/// The wait that the server asks for, in milliseconds, in seconds or until a date.
fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    if let Some(millis) = header(headers, "retry-after-ms")
        && let Some(wait) = parse_duration(millis, 0.001)
    {
        return Some(wait);
    }
    let value = header(headers, "retry-after")?;
    if let Some(wait) = parse_duration(value, 1.0) {
        return Some(wait);
    }
    let date = httpdate::parse_http_date(value).ok()?;
    Some(date.duration_since(SystemTime::now()).unwrap_or_default())
}

fn parse_duration(number: &str, seconds_per_unit: f64) -> Option<Duration> {
    let number: f64 = number.parse().ok()?;
    Duration::try_from_secs_f64(number * seconds_per_unit).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn failure(status: u16, headers: &[(&'static str, &str)], body: &str) -> Failure {
        let mut map = HeaderMap::new();
        for &(name, value) in headers {
            map.insert(name, value.parse().unwrap());
        }
        Failure::from_reply(status.try_into().unwrap(), &map, body, Some("sk-1"))
    }

    #[test]
    fn a_rate_limit_says_when_to_ask_again() {
        for (header, expected) in [
            (("retry-after", "1.5"), Some(Duration::from_millis(1500))),
            (("retry-after-ms", "20"), Some(Duration::from_millis(20))),
            (
                ("retry-after", "Sun, 06 Nov 1994 08:49:37 GMT"),
                Some(Duration::ZERO),
            ),
            (("retry-after", "-1"), None),
        ] {
            let Failure::Transient { retry_after, .. } = failure(429, &[header], "") else {
                panic!("{header:?}");
            };
            assert_eq!(retry_after, expected, "{header:?}");
        }
    }

    #[test]
    fn a_repeated_key_is_left_out_of_the_reason() {
        let found = failure(401, &[], r#"{"error":{"message":"bad key sk-1"}}"#);
        assert_eq!(
            found,
            Failure::Permanent("it answered 401: bad key [key]".into())
        );
    }

    #[test]
    fn a_server_can_say_not_to_ask_again() {
        let found = failure(500, &[("x-should-retry", "false")], "");
        assert!(matches!(found, Failure::Permanent(_)));
    }

    #[test]
    fn a_spent_quota_is_permanent() {
        let found = failure(429, &[], r#"{"error":{"code":"insufficient_quota"}}"#);
        assert!(matches!(found, Failure::Permanent(_)));
    }

    #[test]
    fn a_conversation_that_does_not_fit_is_recognised() {
        let found = failure(
            400,
            &[],
            r#"{"error":{"message":"prompt is too long: 9 > 8"}}"#,
        );
        assert!(matches!(found, Failure::TooLong(_)));
    }
}
