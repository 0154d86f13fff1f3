//! Checks the heads of requests, and removes from requests and replies what is for one hop only.

use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};
use hyper::http::uri::{Authority, PathAndQuery, Scheme};
use hyper::http::{request, response};
use hyper::{Method, StatusCode, Uri, Version};

use crate::Host;
use crate::client::path_and_query;
use crate::refusal::Refusal;

/// Headers by which a request can tell a server to treat it as having another method.
const METHOD_OVERRIDES: [&str; 3] = [
    "x-http-method-override",
    "x-http-method",
    "x-method-override",
];
const HOP_BY_HOP: [&str; 5] = [
    "connection",
    "keep-alive",
    "proxy-connection",
    "te",
    "upgrade",
];

/// The protocol that a request asks to switch to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Upgrade {
    WebSocket,
    Other,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum AllowedUpgrades {
    /// For a host with rules or secrets. In any other protocol, requests and echoes would pass
    /// unseen.
    OnlyWebSocket,
    /// Any protocol but HTTP/2.
    Any,
}

/// The items of a header that is a comma-separated list. A value that is not ASCII counts as `?`.
pub fn list_items<'a>(headers: &'a HeaderMap, name: &'a str) -> impl Iterator<Item = &'a str> {
    headers
        .get_all(name)
        .into_iter()
        .flat_map(|value| value.to_str().unwrap_or("?").split(','))
        .map(str::trim)
        .filter(|item| !item.is_empty())
}

pub fn content_type(headers: &HeaderMap) -> &str {
    match headers.get(header::CONTENT_TYPE) {
        Some(value) => value.to_str().unwrap_or_default(),
        None => "",
    }
}

/// Whether the content is gRPC itself, as opposed to gRPC-Web.
pub fn is_grpc(headers: &HeaderMap) -> bool {
    let content_type = content_type(headers);
    content_type.starts_with("application/grpc") && !content_type.starts_with("application/grpc-")
}

/// Checks a request's method and host. Returns the methods that a server may take it to have.
///
/// Afterwards the head has one `Host` header, and its URI is a bare path and query.
pub fn check(head: &mut request::Parts, host: &Host) -> Result<Vec<Method>, Refusal> {
    let methods = possible_methods(head)?;
    if methods.contains(&Method::TRACE) || methods.contains(&Method::CONNECT) {
        let reason = "TRACE and CONNECT requests are not relayed";
        return Err(Refusal::new(StatusCode::METHOD_NOT_ALLOWED, reason));
    }
    // On a shared server, a request that names another host would go there, with the secret.
    if !names_only(head, host) {
        let reason = format!("this connection is to {host}, and the request names another host");
        return Err(Refusal::forbidden(reason));
    }

    if !head.headers.contains_key(header::HOST) {
        let authority = match head.uri.authority() {
            Some(authority) => authority.to_string(),
            None => host.bracketed(),
        };
        if let Ok(value) = HeaderValue::try_from(authority) {
            head.headers.insert(header::HOST, value);
        }
    }
    if head.uri.authority().is_some() {
        head.uri = path_and_query(&head.uri);
    }
    Ok(methods)
}

/// The methods that the head's overrides name, followed by its own, all in upper case.
fn possible_methods(head: &request::Parts) -> Result<Vec<Method>, Refusal> {
    let overrides = METHOD_OVERRIDES
        .into_iter()
        .flat_map(|name| list_items(&head.headers, name));
    let mut methods = Vec::new();
    for name in overrides.chain([head.method.as_str()]) {
        let Ok(method) = name.to_ascii_uppercase().parse::<Method>() else {
            let reason = "a header overrides the request's method with something that is none";
            return Err(Refusal::forbidden(reason));
        };
        methods.push(method);
    }
    Ok(methods)
}

/// Whether the head has at most one `Host` header, and names no host but `host`.
fn names_only(head: &request::Parts, host: &Host) -> bool {
    if head.headers.get_all(header::HOST).iter().count() > 1 {
        return false;
    }
    let in_header = head.headers.get(header::HOST).map(HeaderValue::as_bytes);
    let in_uri = head
        .uri
        .authority()
        .map(|authority| authority.as_str().as_bytes());
    in_header
        .into_iter()
        .chain(in_uri)
        .all(|named| is_authority_of(named, host))
}

/// Whether `text` is `host` with at most a port after it, however a server reads it.
fn is_authority_of(text: &[u8], host: &Host) -> bool {
    if text.contains(&b'@') || text.contains(&b'%') {
        return false;
    }
    let Ok(authority) = Authority::try_from(text) else {
        return false;
    };
    let name = authority.host();
    let has_bad_port = authority.port_u16().is_none() && name.len() != text.len();
    if has_bad_port {
        return false;
    }
    name == host.as_str() || name.parse::<Host>().is_ok_and(|named| named == *host)
}

/// Readies a request's head for the next hop. Returns the upgrade that it still asks for.
pub fn prepare_request(head: &mut request::Parts, allowed: AllowedUpgrades) -> Option<Upgrade> {
    let headers = &mut head.headers;
    let offer = headers.get(header::UPGRADE).cloned();
    let takes_trailers =
        list_items(headers, "te").any(|item| item.eq_ignore_ascii_case("trailers"));

    remove_hop_by_hop(headers);
    // The gateway's own server answers an `Expect`.
    headers.remove(header::EXPECT);
    if takes_trailers {
        headers.insert(header::TE, HeaderValue::from_static("trailers"));
    }

    if head.version != Version::HTTP_11 {
        return None;
    }
    let offer = offer?;
    let upgrade = allowed_upgrade(&offer, allowed)?;
    headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(header::UPGRADE, offer);
    Some(upgrade)
}

fn allowed_upgrade(offer: &HeaderValue, allowed: AllowedUpgrades) -> Option<Upgrade> {
    let offer = offer.as_bytes().to_ascii_lowercase();
    if offer == b"websocket" {
        return Some(Upgrade::WebSocket);
    }
    let offers_http2 = memchr::memmem::find(&offer, b"h2").is_some();
    if allowed == AllowedUpgrades::OnlyWebSocket || offers_http2 {
        return None;
    }
    Some(Upgrade::Other)
}

/// Readies a reply's head for the guest.
pub fn prepare_reply(head: &mut response::Parts) {
    remove_hop_by_hop(&mut head.headers);
    head.version = Version::HTTP_11;
}

fn remove_hop_by_hop(headers: &mut HeaderMap) {
    let named_in_connection: Vec<HeaderName> = list_items(headers, "connection")
        .filter_map(|name| name.parse().ok())
        .collect();
    for name in named_in_connection {
        if name != header::HOST && name != header::CONTENT_LENGTH {
            headers.remove(name);
        }
    }
    if headers.remove(header::TRANSFER_ENCODING).is_some() {
        headers.remove(header::CONTENT_LENGTH);
    }
    for name in HOP_BY_HOP {
        headers.remove(name);
    }
}

/// Converts a checked head to HTTP/1.1.
pub fn to_http1(head: &mut request::Parts, has_body: bool) {
    if head.version == Version::HTTP_2 {
        join_cookies(&mut head.headers);
    }
    head.version = Version::HTTP_11;
    if has_body && !head.headers.contains_key(header::CONTENT_LENGTH) {
        head.headers.insert(
            header::TRANSFER_ENCODING,
            HeaderValue::from_static("chunked"),
        );
    }
}

/// HTTP/2 may send a header for each cookie, where HTTP/1.1 allows only one.
fn join_cookies(headers: &mut HeaderMap) {
    let cookies: Vec<&[u8]> = headers
        .get_all(header::COOKIE)
        .iter()
        .map(HeaderValue::as_bytes)
        .collect();
    if cookies.len() < 2 {
        return;
    }
    let joined = cookies.join(&b"; "[..]);
    if let Ok(joined) = HeaderValue::from_bytes(&joined) {
        headers.insert(header::COOKIE, joined);
    }
}

/// Converts a checked head to HTTP/2, which has the host in the URI.
pub fn to_http2(head: &mut request::Parts, scheme: Scheme) -> Result<(), hyper::http::Error> {
    let host = head
        .headers
        .remove(header::HOST)
        .unwrap_or(HeaderValue::from_static(""));
    let path = head.uri.path_and_query().map_or("/", PathAndQuery::as_str);
    head.uri = Uri::builder()
        .scheme(scheme)
        .authority(host.as_bytes())
        .path_and_query(path)
        .build()?;
    head.version = Version::HTTP_2;
    Ok(())
}
