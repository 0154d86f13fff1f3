//! Reads query parameters that need not be UTF-8, such as a file's path.

use axum::http::Uri;
use dormouse_http_common::extract::query_values;

/// The first value of a query parameter, percent-decoded.
pub fn query_value(uri: &Uri, name: &str) -> Option<Vec<u8>> {
    query_values(uri.query(), name).next()
}
