//! Splits and joins cookie headers. It works on bytes, since a guest's cookies need not be UTF-8.

use axum::http::header::COOKIE;
use axum::http::{HeaderMap, HeaderValue};

/// The `name=value` pairs in all of a request's `Cookie` headers.
pub fn in_request(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    headers
        .get_all(COOKIE)
        .into_iter()
        .flat_map(split)
        .filter(|cookie| !cookie.is_empty())
}

/// The values of a request's cookies of one name. A browser may hold several, for different paths
/// or domains.
pub fn values<'a>(headers: &'a HeaderMap, name: &str) -> Vec<&'a str> {
    let mut values = Vec::new();
    for cookie in in_request(headers) {
        if let Ok(cookie) = str::from_utf8(cookie)
            && let Some((cookie_name, value)) = cookie.split_once('=')
            && cookie_name == name
        {
            values.push(value);
        }
    }
    values
}

/// Splits a `Cookie` header into its cookies, or a `Set-Cookie` into its pair and its attributes.
pub fn split(header: &HeaderValue) -> impl Iterator<Item = &[u8]> {
    header
        .as_bytes()
        .split(|&byte| byte == b';')
        .map(<[u8]>::trim_ascii)
}

/// The reverse of [`split`]. Returns `None` if the header would be empty or invalid.
pub fn join<'a>(parts: impl Iterator<Item = &'a [u8]>) -> Option<HeaderValue> {
    let parts: Vec<&[u8]> = parts.collect();
    let joined = parts.join(&b"; "[..]);
    if joined.is_empty() {
        return None;
    }
    HeaderValue::from_bytes(&joined).ok()
}
