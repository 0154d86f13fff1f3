//! Keeps secrets out of the heads of replies, and asks for bodies that can be searched for them.

use bytes::Bytes;
use dormouse_redact::{Fit, Matcher, Scrubber};
use hyper::ext::ReasonPhrase;
use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};
use hyper::http::response::Parts;

use super::heads::list_items;

/// Changes a request's headers so that they allow only compression that the gateway can undo.
/// Returns whether they still ask for gzip.
pub fn ask_for_readable_reply(headers: &mut HeaderMap) -> bool {
    let offers_gzip = list_items(headers, "accept-encoding").any(is_gzip_offer);
    // A range of a compressed body cannot be inflated.
    let accepts_gzip = offers_gzip && !headers.contains_key(header::RANGE);
    if headers.contains_key(header::ACCEPT_ENCODING) {
        let coding = if accepts_gzip { "gzip" } else { "identity" };
        headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static(coding));
    }
    for name in ["grpc-accept-encoding", "connect-accept-encoding"] {
        if let Some(value) = headers.get_mut(name) {
            *value = HeaderValue::from_static("identity");
        }
    }
    headers.remove(header::SEC_WEBSOCKET_EXTENSIONS);
    accepts_gzip
}

fn is_gzip_offer(item: &str) -> bool {
    item.split(';').next() == Some("gzip") && !item.ends_with("q=0")
}

pub fn scrub(head: &mut Parts, echoes: &Matcher) {
    if let Some(reason) = head.extensions.get::<ReasonPhrase>()
        && echoes.is_match(reason.as_bytes())
    {
        head.extensions.remove::<ReasonPhrase>();
    }
    scrub_headers(&mut head.headers, echoes);
}

/// Removes the headers whose names hold a secret, and replaces the secrets in the others' values.
pub fn scrub_headers(headers: &mut HeaderMap, echoes: &Matcher) {
    let telling_names: Vec<HeaderName> = headers
        .keys()
        .filter(|name| echoes.is_match_in_name(name.as_str()))
        .cloned()
        .collect();
    for name in telling_names {
        headers.remove(name);
    }

    for value in headers.values_mut() {
        if echoes.is_match(value.as_bytes()) {
            let original = Bytes::copy_from_slice(value.as_bytes());
            let scrubbed = Scrubber::new(echoes, Fit::Whole).finish(original);
            *value =
                HeaderValue::from_maybe_shared(scrubbed).unwrap_or(HeaderValue::from_static(""));
        }
    }
}
