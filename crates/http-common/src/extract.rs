//! Reads a request's body, headers and query, within limits of size and time.

use std::time::Duration;

use axum::body::{Bytes, HttpBody};
use axum::extract::{FromRequest, Request};
use axum::http::{HeaderMap, StatusCode};
use dormouse_api::process::Envelope;
use dormouse_base::text::quoted;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_ignored::Path;

use crate::error::{Error, Result};

const MAX_BODY: usize = 2 << 20;
const MAX_NAMES_SHOWN: usize = 10;
const BODY_TIMEOUT: Duration = Duration::from_secs(30);
const BYTE_ORDER_MARK: &[u8] = b"\xEF\xBB\xBF";

/// A JSON body, whatever its content type says. An empty body counts as `{}`.
///
/// On our own routes, a field that `T` does not have is refused at any depth. Serde hides the
/// fields of a flattened, untagged or internally tagged type from that check, so such a type must
/// refuse unknown fields itself.
pub struct Body<T>(pub T);

/// The one message in a Connect stream request.
pub struct Enveloped<T>(pub T);

/// Reads a whole body of up to `limit` bytes. A body that declares a greater length is refused
/// before any of it is read.
pub async fn read(request: Request, limit: usize) -> Result<Bytes> {
    let body = request.into_body();
    if body.size_hint().lower() > limit as u64 {
        return Err(too_large(limit));
    }
    axum::body::to_bytes(body, limit)
        .await
        .map_err(|_| too_large(limit))
}

fn too_large(limit: usize) -> Error {
    let message = format!("the body is cut short, or over {} MiB", limit >> 20);
    Error::new(StatusCode::PAYLOAD_TOO_LARGE, message)
}

/// Puts a timeout on reading a body. Without one, a sender who has not been authenticated could
/// hold the connection for ever.
pub async fn promptly<T>(reading: impl Future<Output = Result<T>>) -> Result<T> {
    let Ok(outcome) = tokio::time::timeout(BODY_TIMEOUT, reading).await else {
        let message = format!("the body took over {} s", BODY_TIMEOUT.as_secs());
        return Err(Error::new(StatusCode::REQUEST_TIMEOUT, message));
    };
    outcome
}

fn unreadable(error: serde_json::Error) -> Error {
    Error::invalid(format!("the body is not what this route takes: {error}"))
}

/// Whether a route is one of ours. E2B's routes accept what E2B accepts, and senders of webhooks
/// and OAuth callbacks add what they like.
pub fn is_own_route(path: &str) -> bool {
    path.starts_with("/api/v1/")
}

/// A field's place in a body, such as `files[0].name`.
fn place_of(path: &Path) -> String {
    match path {
        Path::Root => String::new(),
        Path::Seq { parent, index } => format!("{}[{index}]", place_of(parent)),
        Path::Map { parent, key } => match place_of(parent) {
            above if above.is_empty() => key.clone(),
            above => format!("{above}.{key}"),
        },
        Path::Some { parent }
        | Path::NewtypeStruct { parent }
        | Path::NewtypeVariant { parent } => place_of(parent),
    }
}

/// The error for names that a route does not know. `kind` says what they are, such as "field".
pub fn unknown_names(kind: &str, names: &[String]) -> Error {
    let shown = names.iter().take(MAX_NAMES_SHOWN);
    let quoted: Vec<String> = shown.map(|name| quoted(name)).collect();
    let plural = if quoted.len() > 1 { "s" } else { "" };
    let quoted = quoted.join(", ");
    Error::invalid(format!(
        "unknown {kind}{plural} {quoted}; /api/v1/openapi.json says what this route takes"
    ))
}

/// The JSON in a body, without a byte order mark or surrounding white space.
fn json_in(body: &[u8]) -> &[u8] {
    let json = body.strip_prefix(BYTE_ORDER_MARK).unwrap_or(body);
    let json = json.trim_ascii();
    if json.is_empty() { b"{}" } else { json }
}

/// Parses JSON, and refuses the fields that `T` would ignore.
fn parse_strictly<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    let mut unknown = Vec::new();
    let mut parser = serde_json::Deserializer::from_slice(json);
    let parsed: serde_json::Result<T> = serde_ignored::deserialize(&mut parser, |path| {
        if unknown.len() < MAX_NAMES_SHOWN {
            unknown.push(place_of(&path));
        }
    });
    // A misspelt field also leaves a required one missing, and the misspelling says more.
    if !unknown.is_empty() {
        return Err(unknown_names("field", &unknown));
    }
    let value = parsed.map_err(unreadable)?;
    parser.end().map_err(unreadable)?;
    Ok(value)
}

/// Reads the body of a route that takes none. It may be empty, `null` or `{}`.
pub async fn expect_no_fields(body: axum::body::Body) -> Result<()> {
    #[derive(Deserialize)]
    struct NoFields {}

    let bytes = promptly(read(Request::new(body), MAX_BODY)).await?;
    parse_strictly::<Option<NoFields>>(json_in(&bytes))?;
    Ok(())
}

impl<T: DeserializeOwned, S: Sync> FromRequest<S> for Body<T> {
    type Rejection = Error;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        let is_strict = is_own_route(request.uri().path());
        let bytes = read(request, MAX_BODY).await?;
        let json = json_in(&bytes);
        let value = if is_strict {
            parse_strictly(json)?
        } else {
            serde_json::from_slice(json).map_err(unreadable)?
        };
        Ok(Self(value))
    }
}

impl<T: DeserializeOwned, S: Sync> FromRequest<S> for Enveloped<T> {
    type Rejection = Error;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        let mut buffer = read(request, MAX_BODY).await?.into();
        let envelope = Envelope::take(&mut buffer).transpose();
        match envelope.map_err(unreadable)? {
            Some(Envelope::Message(message)) => Ok(Self(message)),
            _ => Err(Error::invalid(
                "the body must be one Connect envelope: a zero byte, a four-byte length and JSON",
            )),
        }
    }
}

/// The first value of a header, unless it is missing or is not UTF-8.
pub fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    str::from_utf8(headers.get(name)?.as_bytes()).ok()
}

/// Each value of `name` in a query, as bytes: a file's name need not be UTF-8.
pub fn query_values<'a>(
    query: Option<&'a str>,
    name: &'a str,
) -> impl Iterator<Item = Vec<u8>> + 'a {
    let pairs = query.unwrap_or_default().split('&');
    let values = pairs.filter_map(move |pair| pair.strip_prefix(name)?.strip_prefix('='));
    values.map(|value| percent_encoding::percent_decode_str(&value.replace('+', " ")).collect())
}

#[cfg(test)]
mod tests {
    use dormouse_api::chat::NewMessage;

    use super::*;

    fn refusal(json: &str) -> String {
        parse_strictly::<Option<NewMessage>>(json.as_bytes())
            .unwrap_err()
            .message
    }

    #[test]
    fn unknown_fields_are_named_with_their_places() {
        let message = refusal(
            r#"{"text": "", "files": [{"id": "f", "name": "a", "mode": 1}], "urgent": null}"#,
        );
        assert!(
            message.starts_with("unknown fields `files[0].mode`, `urgent`;"),
            "{message}"
        );
    }

    #[test]
    fn a_misspelt_field_is_named_rather_than_the_missing_one() {
        assert!(refusal(r#"{"txet": "hello"}"#).starts_with("unknown field `txet`;"));
    }

    #[test]
    fn text_after_the_json_is_refused() {
        assert!(refusal(r#"{"text": ""} {}"#).contains("trailing characters"));
    }
}
