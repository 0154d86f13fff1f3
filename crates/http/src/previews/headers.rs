//! Keeps the server's cookies and keys from guests, and keeps guests from setting its cookies.
//!
//! Cookies ignore ports, so a preview on a port of its own shares them with the app. The name of
//! every cookie of the server's starts with `dormouse`, after any `__Host-` or `__Secure-`.

use axum::http::header::{
    AUTHORIZATION, CACHE_CONTROL, CONTENT_SECURITY_POLICY, COOKIE, SET_COOKIE,
};
use axum::http::{HeaderMap, HeaderName, HeaderValue};
use dormouse_api::process::{PORT_HEADER, SANDBOX_HEADER, TOKEN_HEADER};
use dormouse_http_common::error::Result;
use dormouse_node::Node;
use dormouse_node::credentials::Scope;
use dormouse_sandbox::Sandbox;

use crate::cookies;

/// The header that holds a sandbox's traffic token, or a link's token.
pub const TRAFFIC_HEADER: &str = "e2b-traffic-access-token";

/// The response headers whose effect reaches the other ports or subdomains of a host.
const HOST_WIDE_HEADERS: [&str; 3] = ["clear-site-data", "strict-transport-security", "alt-svc"];

/// Whether a cookie, or a `Set-Cookie` value, could pass for one of the server's.
///
/// Leading punctuation is ignored, because a browser sends a cookie with no name back as its bare
/// value, which may then look like a named cookie.
pub fn is_our_cookie(cookie: &[u8]) -> bool {
    let text = String::from_utf8_lossy(cookie).to_lowercase();
    let name = text.trim_start_matches(|character: char| !character.is_ascii_alphabetic());
    ["dormouse", "host-dormouse", "secure-dormouse"]
        .iter()
        .any(|prefix| name.starts_with(prefix))
}

/// Replaces all values of a header.
pub fn replace(
    headers: &mut HeaderMap,
    name: HeaderName,
    values: impl IntoIterator<Item = HeaderValue>,
) {
    headers.remove(&name);
    for value in values {
        headers.append(&name, value);
    }
}

/// Takes the server's keys, tokens and cookies out of a request that is going to a guest.
pub async fn strip_our_secrets(
    node: &Node,
    sandbox: &Sandbox,
    headers: &mut HeaderMap,
) -> Result<()> {
    // The guest's own service may have a use for these headers, so its values stay.
    let shared_headers = [
        AUTHORIZATION,
        HeaderName::from_static("x-api-key"),
        HeaderName::from_static(TOKEN_HEADER),
    ];
    for name in shared_headers {
        let mut kept = Vec::new();
        for value in headers.get_all(&name) {
            if !holds_our_secret(node, sandbox, value).await? {
                kept.push(value.clone());
            }
        }
        replace(headers, name, kept);
    }

    for name in [SANDBOX_HEADER, PORT_HEADER, TRAFFIC_HEADER] {
        headers.remove(name);
    }

    let guest_cookies = cookies::in_request(headers).filter(|cookie| !is_our_cookie(cookie));
    let guest_cookies = cookies::join(guest_cookies);
    replace(headers, COOKIE, guest_cookies);
    Ok(())
}

/// Whether a header's value ends with a user's key, or with an access token of this sandbox.
async fn holds_our_secret(node: &Node, sandbox: &Sandbox, value: &HeaderValue) -> Result<bool> {
    let text = String::from_utf8_lossy(value.as_bytes());
    let secret = text.split_whitespace().last().unwrap_or_default();

    let token_holder = node
        .credentials
        .check_sandbox_token(secret, Scope::Access, &sandbox.id);
    if token_holder.is_some() {
        return Ok(true);
    }
    Ok(node.store.user_with_key(secret).await?.is_some())
}

/// Keeps a response on the preview's own origin from setting anything that reaches beyond it.
pub fn confine_to_origin(headers: &mut HeaderMap) {
    let allowed_cookies: Vec<HeaderValue> = headers
        .get_all(SET_COOKIE)
        .into_iter()
        .filter(|cookie| !is_our_cookie(cookie.as_bytes()))
        .filter_map(without_domain)
        .collect();
    replace(headers, SET_COOKIE, allowed_cookies);

    for name in HOST_WIDE_HEADERS {
        headers.remove(name);
    }
}

/// Takes every right of the server's origin from a guest's response that is served there.
pub fn make_inert(headers: &mut HeaderMap) {
    confine_to_origin(headers);
    headers.remove(SET_COOKIE);
    headers.append(CONTENT_SECURITY_POLICY, HeaderValue::from_static("sandbox"));
    headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
}

/// Drops the `Domain` attribute of a `Set-Cookie` value, so that only its own host gets the cookie.
fn without_domain(set_cookie: &HeaderValue) -> Option<HeaderValue> {
    let mut parts = cookies::split(set_cookie);
    let pair = parts.next()?;
    let attributes = parts.filter(|attribute| !is_domain_attribute(attribute));
    cookies::join(std::iter::once(pair).chain(attributes))
}

fn is_domain_attribute(attribute: &[u8]) -> bool {
    const NAME: &[u8] = b"domain";
    let start = attribute.get(..NAME.len());
    start.is_some_and(|start| start.eq_ignore_ascii_case(NAME))
}
