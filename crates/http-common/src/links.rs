//! Builds the links that the server hands out for others to follow.

use axum::http::HeaderMap;
use dormouse_node::Node;

use crate::extract::header;

/// The origin with which a link starts: the public URL, or else the one that this request used.
pub fn origin_for(node: &Node, request: &HeaderMap) -> String {
    if let Some(public_url) = &node.public_url {
        return public_url.clone();
    }
    if let Some(origin) = header(request, "origin") {
        return origin.to_owned();
    }
    match header(request, "host") {
        Some(host) => format!("http://{host}"),
        None => node.url.clone(),
    }
}
