//! Keeps the server's cookies and keys from guests, and guests from setting them.
//!
//! Cookies ignore ports, so a preview on a port of its own shares them with the app. Every cookie of the server's has a
//! name that starts with `dormouse`.

use axum::http::header::{self, HeaderMap, HeaderName, HeaderValue};
use dormouse_api::process::{PORT_HEADER, SANDBOX_HEADER, TOKEN_HEADER};
use dormouse_sandbox::Sandbox;

use crate::App;
use crate::credentials::Scope;
use crate::error::Result;

pub const TRAFFIC_HEADER: &str = "e2b-traffic-access-token";

pub fn cookies(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    headers
        .get_all(header::COOKIE)
        .into_iter()
        .flat_map(parts)
        .filter(|cookie| !cookie.is_empty())
}

pub fn parts(value: &HeaderValue) -> impl Iterator<Item = &[u8]> {
    value
        .as_bytes()
        .split(|&byte| byte == b';')
        .map(<[u8]>::trim_ascii)
}

/// A cookie with no name is sent back as its bare value, which may then pass for a named one.
pub fn is_ours(cookie: &[u8]) -> bool {
    let name = String::from_utf8_lossy(cookie).to_lowercase();
    let name = name.trim_start_matches(|letter: char| !letter.is_ascii_alphabetic());
    ["dormouse", "host-dormouse", "secure-dormouse"]
        .iter()
        .any(|start| name.starts_with(start))
}

pub fn joined<'a>(parts: impl Iterator<Item = &'a [u8]>) -> Option<HeaderValue> {
    HeaderValue::from_bytes(&parts.collect::<Vec<_>>().join(&b"; "[..]))
        .ok()
        .filter(|value| !value.is_empty())
}

pub fn replace(
    headers: &mut HeaderMap,
    name: HeaderName,
    values: impl IntoIterator<Item = HeaderValue>,
) {
    headers.remove(&name);
    headers.extend(values.into_iter().map(|value| (name.clone(), value)));
}

/// The port's own service may have a use for the same headers, so only those that hold something of ours are taken out.
pub async fn for_guest(app: &App, sandbox: &Sandbox, headers: &mut HeaderMap) -> Result<()> {
    for name in [
        header::AUTHORIZATION,
        HeaderName::from_static("x-api-key"),
        HeaderName::from_static(TOKEN_HEADER),
    ] {
        let mut kept = Vec::new();
        for value in headers.get_all(&name) {
            let text = String::from_utf8_lossy(value.as_bytes());
            let word = text.split_whitespace().last().unwrap_or_default();
            let is_access_token = app
                .credentials
                .check_sandbox_token(word, Scope::Access, &sandbox.id)
                .is_some();
            if !is_access_token && app.store.user_with_key(word).await?.is_none() {
                kept.push(value.clone());
            }
        }
        replace(headers, name, kept);
    }
    for ours in [SANDBOX_HEADER, PORT_HEADER, TRAFFIC_HEADER] {
        headers.remove(ours);
    }
    let theirs = joined(cookies(headers).filter(|cookie| !is_ours(cookie)));
    replace(headers, header::COOKIE, theirs);
    Ok(())
}

/// For an answer on the preview's own origin: it may set nothing that reaches beyond that.
pub fn confine(headers: &mut HeaderMap) {
    let is_domain = |part: &[u8]| {
        part.get(..6)
            .is_some_and(|name| name.eq_ignore_ascii_case(b"domain"))
    };
    let narrowed = |cookie| {
        joined(
            parts(cookie)
                .take(1)
                .chain(parts(cookie).skip(1).filter(|part| !is_domain(part))),
        )
    };
    let theirs = headers
        .get_all(header::SET_COOKIE)
        .into_iter()
        .filter(|cookie| !is_ours(cookie.as_bytes()));
    let theirs: Vec<_> = theirs.filter_map(narrowed).collect();
    replace(headers, header::SET_COOKIE, theirs);
    for name in ["clear-site-data", "strict-transport-security", "alt-svc"] {
        headers.remove(name);
    }
}

/// For an answer that comes from the server's own origin, and must have none of its rights.
pub fn disarm(headers: &mut HeaderMap) {
    confine(headers);
    headers.remove(header::SET_COOKIE);
    headers.append(
        header::CONTENT_SECURITY_POLICY,
        HeaderValue::from_static("sandbox"),
    );
    headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
}
