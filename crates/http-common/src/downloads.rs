//! The headers with which a file from a sandbox, a chat or a memory is sent to a browser.

use axum::http::header::{CONTENT_DISPOSITION, CONTENT_TYPE, HeaderName};
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};

/// Returns headers that make a browser show an image, and save any other file.
///
/// A browser must never take what an agent has written for a page of ours. So the type comes from
/// the file's first bytes, and never from its name.
pub fn saved_as(path: &[u8], first_bytes: &[u8]) -> [(HeaderName, String); 2] {
    let (content_type, disposition) = match dormouse_chat::image_type(first_bytes) {
        Some(image_type) => (image_type, "inline"),
        None => ("application/octet-stream", "attachment"),
    };
    let name = path.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    let name = percent_encode(name, NON_ALPHANUMERIC);

    [
        (CONTENT_TYPE, content_type.into()),
        (
            CONTENT_DISPOSITION,
            format!("{disposition}; filename*=UTF-8''{name}"),
        ),
    ]
}
