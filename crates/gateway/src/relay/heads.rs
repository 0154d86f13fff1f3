//! Checks the heads of requests, and takes from them and from replies what belongs to one hop only.

use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};
use hyper::http::uri::Authority;
use hyper::http::{request, response};
use hyper::{Method, StatusCode, Uri, Version};

use crate::Host;
use crate::refusal::Refusal;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Upgrade {
    WebSocket,
    Other,
}

/// The items of a header that is a list.
pub fn items<'a>(headers: &'a HeaderMap, name: &'a str) -> impl Iterator<Item = &'a str> {
    let values = headers
        .get_all(name)
        .into_iter()
        .map(|value| value.to_str().unwrap_or("?"));
    values
        .flat_map(|value| value.split(','))
        .map(str::trim)
        .filter(|item| !item.is_empty())
}

pub fn content_type(headers: &HeaderMap) -> &str {
    headers
        .get(header::CONTENT_TYPE)
        .and_then(|value| value.to_str().ok())
        .unwrap_or_default()
}

pub fn is_grpc(headers: &HeaderMap) -> bool {
    content_type(headers)
        .strip_prefix("application/grpc")
        .is_some_and(|rest| !rest.starts_with('-'))
}

/// On a shared server, a request that names another host would go there, and take the secret along. Afterwards the
/// head has one `Host`, and a bare path and query. Returns the methods that a server may take it to have.
pub fn check(head: &mut request::Parts, host: &Host) -> Result<Vec<Method>, Refusal> {
    let methods = methods(head)?;
    if methods
        .iter()
        .any(|method| matches!(*method, Method::TRACE | Method::CONNECT))
    {
        let reason = "TRACE and CONNECT requests are not relayed".into();
        return Err(Refusal::new(StatusCode::METHOD_NOT_ALLOWED, reason));
    }
    let is_ours = |named: &[u8]| {
        let authority = Authority::try_from(named)
            .ok()
            .filter(|_| !named.contains(&b'@') && !named.contains(&b'%'));
        let is_host = |named: &str| {
            named == host.as_str() || named.parse::<Host>().is_ok_and(|named| named == *host)
        };
        authority.is_some_and(|authority| {
            is_host(authority.host())
                && (authority.port_u16().is_some() || authority.host().len() == named.len())
        })
    };
    let (in_headers, in_uri) = (
        head.headers.get_all(header::HOST),
        head.uri.authority().map(Authority::as_str),
    );
    let mut named = in_headers
        .iter()
        .map(HeaderValue::as_bytes)
        .chain(in_uri.map(str::as_bytes));
    if !named.all(is_ours) || in_headers.iter().count() > 1 {
        return Err(Refusal::forbidden(format!(
            "this connection is to {host}, and the request names another host"
        )));
    }
    if !head.headers.contains_key(header::HOST) {
        let value = HeaderValue::try_from(in_uri.map_or_else(|| host.bracketed(), str::to_owned));
        head.headers
            .extend(value.map(|value| (header::HOST, value)));
    }
    if in_uri.is_some() {
        head.uri = head
            .uri
            .path_and_query()
            .cloned()
            .map_or_else(Uri::default, Uri::from);
    }
    Ok(methods)
}

fn methods(head: &request::Parts) -> Result<Vec<Method>, Refusal> {
    let overrides = [
        "x-http-method-override",
        "x-http-method",
        "x-method-override",
    ];
    let others = overrides
        .into_iter()
        .flat_map(|name| items(&head.headers, name));
    let methods: Result<_, _> = others
        .chain([head.method.as_str()])
        .map(|name| name.to_ascii_uppercase().parse())
        .collect();
    methods.map_err(|_| {
        Refusal::forbidden(
            "a header overrides the request's method with something that is none".into(),
        )
    })
}

/// Returns the upgrade that is still asked for. Unless the host `is_free` of rules and secrets, only a WebSocket is
/// left: in any other protocol, requests and echoes would pass unseen.
pub fn prepare_request(head: &mut request::Parts, is_free: bool) -> Option<Upgrade> {
    let headers = &mut head.headers;
    let offer = headers
        .get(header::UPGRADE)
        .filter(|_| head.version == Version::HTTP_11)
        .cloned();
    let upgrade = offer
        .as_ref()
        .and_then(|offer| match &*offer.as_bytes().to_ascii_lowercase() {
            b"websocket" => Some(Upgrade::WebSocket),
            other => {
                (is_free && memchr::memmem::find(other, b"h2").is_none()).then_some(Upgrade::Other)
            }
        });
    let takes_trailers = items(headers, "te").any(|item| item.eq_ignore_ascii_case("trailers"));
    strip_hop(headers);
    // Our own server answers that.
    headers.remove(header::EXPECT);
    if takes_trailers {
        headers.insert(header::TE, HeaderValue::from_static("trailers"));
    }
    if let Some(offer) = offer.filter(|_| upgrade.is_some()) {
        headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
        headers.insert(header::UPGRADE, offer);
    }
    upgrade
}

pub fn prepare_reply(head: &mut response::Parts) {
    strip_hop(&mut head.headers);
    head.version = Version::HTTP_11;
}

fn strip_hop(headers: &mut HeaderMap) {
    let named = items(headers, "connection").filter_map(|name| name.parse::<HeaderName>().ok());
    let named: Vec<_> = named
        .filter(|name| ![header::HOST, header::CONTENT_LENGTH].contains(name))
        .collect();
    named.iter().for_each(|name| drop(headers.remove(name)));
    if headers.remove(header::TRANSFER_ENCODING).is_some() {
        headers.remove(header::CONTENT_LENGTH);
    }
    for name in [
        "connection",
        "keep-alive",
        "proxy-connection",
        "te",
        "upgrade",
    ] {
        headers.remove(name);
    }
}

/// A checked head, as HTTP/1.1 has it.
pub fn for_http1(head: &mut request::Parts, has_body: bool) {
    let headers = &mut head.headers;
    if std::mem::replace(&mut head.version, Version::HTTP_11) == Version::HTTP_2 {
        let crumbs: Vec<_> = headers
            .get_all(header::COOKIE)
            .iter()
            .map(HeaderValue::as_bytes)
            .collect();
        if let (2.., Ok(joined)) = (
            crumbs.len(),
            HeaderValue::from_bytes(&crumbs.join(&b"; "[..])),
        ) {
            headers.insert(header::COOKIE, joined);
        }
    }
    if has_body && !headers.contains_key(header::CONTENT_LENGTH) {
        headers.insert(
            header::TRANSFER_ENCODING,
            HeaderValue::from_static("chunked"),
        );
    }
}

/// A checked head, as HTTP/2 has it.
pub fn for_http2(head: &mut request::Parts, is_tls: bool) -> Result<(), hyper::http::Error> {
    let host = head
        .headers
        .remove(header::HOST)
        .unwrap_or(HeaderValue::from_static(""));
    let path = head.uri.path_and_query().map_or("/", |path| path.as_str());
    let uri = Uri::builder()
        .scheme(if is_tls { "https" } else { "http" })
        .authority(host.as_bytes());
    (head.uri, head.version) = (uri.path_and_query(path).build()?, Version::HTTP_2);
    Ok(())
}
