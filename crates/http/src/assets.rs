//! Serves the web app's files, and adds security headers to every response of the app's origin.

use axum::body::Bytes;
use axum::extract::State;
use axum::http::header::{
    CACHE_CONTROL, CONTENT_ENCODING, CONTENT_SECURITY_POLICY, CONTENT_TYPE, ETAG, VARY,
};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use dormouse_http_common::extract::header;

pub use crate::embedded::Asset;
use crate::state::App;

/// The content security policy of the app's own files.
///
/// The terminal writes style sheets as it runs, and the desktop's tiles are `data:` images. Inline
/// styles can fetch nothing that the rest of the policy does not allow.
const APP_POLICY: &str = "default-src 'none'; script-src 'self'; \
    style-src 'self' 'unsafe-inline'; img-src 'self' blob: data:; connect-src 'self'; \
    manifest-src 'self'; worker-src 'self'; base-uri 'none'; form-action 'none'; \
    frame-ancestors 'none'";

/// The content security policy of every other response, above all of files that an agent wrote.
const INERT_POLICY: &str = "default-src 'none'; frame-ancestors 'none'; sandbox allow-downloads";

const SECURITY_HEADERS: [(&str, &str); 5] = [
    ("content-security-policy", INERT_POLICY),
    ("cache-control", "no-store"),
    ("x-content-type-options", "nosniff"),
    ("cross-origin-resource-policy", "same-origin"),
    ("referrer-policy", "same-origin"),
];

/// The router's fallback, which answers with one of the app's files or with 404.
pub async fn serve(
    State(app): State<App>,
    method: Method,
    uri: Uri,
    request_headers: HeaderMap,
) -> Response {
    if method != Method::GET && method != Method::HEAD {
        return StatusCode::NOT_FOUND.into_response();
    }
    let Some(asset) = app.assets().find(uri.path()) else {
        return StatusCode::NOT_FOUND.into_response();
    };

    let etag = asset.etag();
    let headers = [
        (CONTENT_TYPE, asset.content_type()),
        (CACHE_CONTROL, asset.cache_control()),
        (ETAG, etag.as_str()),
        (VARY, "accept-encoding"),
        (CONTENT_SECURITY_POLICY, APP_POLICY),
    ];
    if header(&request_headers, "if-none-match") == Some(etag.as_str()) {
        return (StatusCode::NOT_MODIFIED, headers).into_response();
    }

    let accepted_encodings = header(&request_headers, "accept-encoding").unwrap_or_default();
    if accepted_encodings.contains("gzip") {
        let body = Bytes::from_static(asset.gzipped);
        return (headers, [(CONTENT_ENCODING, "gzip")], body).into_response();
    }
    (headers, asset.decompress()).into_response()
}

/// Middleware that adds each security header which the route has not set itself.
pub async fn shield(mut response: Response) -> Response {
    for (name, value) in SECURITY_HEADERS {
        response
            .headers_mut()
            .entry(name)
            .or_insert(HeaderValue::from_static(value));
    }
    response
}
