//! The app's static files, and the headers that keep every answer of this origin to itself.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Read;

use axum::body::Bytes;
use axum::http::header::{self, HeaderMap, HeaderValue};
use axum::http::{Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use dormouse_web::{ASSETS, Asset};

use crate::extract::header as get;

/// The terminal writes style sheets as it runs, and the desktop's tiles are `data:` pictures. Styles can fetch nothing that this does not allow.
const APP_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' blob: data:; \
    connect-src 'self'; manifest-src 'self'; worker-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";
/// For all else, and above all for files that an agent has written.
const INERT_POLICY: &str = "default-src 'none'; frame-ancestors 'none'; sandbox allow-downloads";

fn find(path: &str) -> Option<&'static Asset> {
    let path = if path == "/" {
        "index.html"
    } else {
        path.strip_prefix('/')?
    };
    ASSETS.iter().find(|asset| asset.path == path)
}

pub fn has(path: &str) -> bool {
    find(path).is_some()
}

pub async fn serve(method: Method, uri: Uri, request: HeaderMap) -> Response {
    let Some(asset) = find(uri.path()).filter(|_| method == Method::GET || method == Method::HEAD)
    else {
        return StatusCode::NOT_FOUND.into_response();
    };
    let kind = match asset.path.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("js") => "text/javascript",
        Some("css") => "text/css",
        Some("svg") => "image/svg+xml",
        Some("png") => "image/png",
        Some("webmanifest") => "application/manifest+json",
        _ => "application/octet-stream",
    };
    // Vite names the files of this folder by their content.
    let cache = if asset.path.starts_with("assets/") {
        "public, max-age=31536000, immutable"
    } else {
        "no-cache"
    };
    let mut hasher = DefaultHasher::new();
    asset.gzipped.hash(&mut hasher);
    let tag = format!("W/\"{:x}\"", hasher.finish());
    let headers = [
        (header::CONTENT_TYPE, kind),
        (header::CACHE_CONTROL, cache),
        (header::ETAG, &tag),
        (header::VARY, "accept-encoding"),
        (header::CONTENT_SECURITY_POLICY, APP_POLICY),
    ];
    if get(&request, "if-none-match") == Some(&tag) {
        return (StatusCode::NOT_MODIFIED, headers).into_response();
    }
    if get(&request, "accept-encoding").is_some_and(|accepted| accepted.contains("gzip")) {
        return (
            headers,
            [(header::CONTENT_ENCODING, "gzip")],
            Bytes::from_static(asset.gzipped),
        )
            .into_response();
    }
    let mut plain = Vec::new();
    flate2::read::GzDecoder::new(asset.gzipped)
        .read_to_end(&mut plain)
        .expect("the build has gzipped it");
    (headers, plain).into_response()
}

pub async fn shield(mut response: Response) -> Response {
    for (name, value) in [
        ("content-security-policy", INERT_POLICY),
        ("cache-control", "no-store"),
        ("x-content-type-options", "nosniff"),
        ("cross-origin-resource-policy", "same-origin"),
        ("referrer-policy", "same-origin"),
    ] {
        response
            .headers_mut()
            .entry(name)
            .or_insert(HeaderValue::from_static(value));
    }
    response
}
