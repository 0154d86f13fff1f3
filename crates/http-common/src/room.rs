//! How requests fare when a user's quota or the host's disk is full.
//!
//! A request that would store something is refused by [`charge`]. A request that is a *way out*,
//! because it stops something, frees room or takes access away, is never refused for lack of room,
//! and [`keep_way_out`] gives it room from the node's ballast.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{MatchedPath, Request, State};
use axum::http::header::{CONTENT_LENGTH, TRANSFER_ENCODING};
use axum::http::request::Parts;
use axum::http::{Extensions, HeaderMap, Method, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use dormouse_base::UserId;
use dormouse_node::Node;
use dormouse_sandbox::SMALL_WRITE;

use crate::error::{Error, Result};
use crate::extract::header;

/// The most that a request is charged. A route that takes larger bodies reserves their room itself.
const MAX_CHARGE: u64 = 512 << 10;
/// The least that a request is charged, which is what the rows for a tiny body take.
const MIN_CHARGE: u64 = 512;
/// The body of a way out is kept in memory, so that the request can be repeated.
const MAX_REPEATABLE_BODY: usize = 1 << 20;

/// The routes that are ways out, besides every `DELETE`.
const WAYS_OUT: &[&str] = &[
    "/api/v1/agents/{name}/tools",
    "/api/v1/browser/grants",
    "/api/v1/chats/{id}/approvals/{approval}",
    "/api/v1/chats/{id}/cancel",
    "/api/v1/clean",
    "/api/v1/devices",
    "/api/v1/memory/compact",
    "/api/v1/memory/forget",
    "/api/v1/reload",
    "/api/v1/sandboxes/{id}/policy",
    "/api/v1/shutdown",
    "/api/v1/templates/{name}/cancel",
    "/api/v1/users/{name}/key",
    "/api/v1/users/{name}/quota",
    "/sandboxes/{id}/network",
    "/sandboxes/{id}/pause",
    "/secrets/{id}",
];

/// The ways out that may need more room than the ballast has, and so are not repeated at its cost.
const UNBOUNDED: &[&str] = &[
    "/api/v1/memory/compact",
    "/api/v1/memory/forget",
    "/sandboxes/{id}/pause",
];

/// The routes that store next to nothing, or that check for room where they do store. A user who
/// is out of room needs them in order to find and delete things.
const NOT_STORING: &[&str] = &[
    "/api/v1/chats/{id}",
    "/api/v1/graphql",
    "/api/v1/memory.git/{service}",
    "/api/v1/models/{id}/predict",
    "/api/v1/pairings",
    "/api/v1/sandboxes/{id}/file",
    "/api/v1/session/presence",
    "/sandboxes/{id}/connect",
    "/sandboxes/{id}/timeout",
    "/v2/sandboxes/{id}/connect",
];

/// Marks a request that has been charged, since several extractors may authenticate one request.
#[derive(Clone)]
struct Charged;

/// Whether a request must work on a full disk and past a quota. `route` is the matched pattern.
pub fn is_way_out(method: &Method, route: &str) -> bool {
    method == Method::DELETE || (!method.is_safe() && WAYS_OUT.contains(&route))
}

fn may_store(method: &Method, route: &str) -> bool {
    let is_write = [Method::POST, Method::PUT, Method::PATCH].contains(method);
    is_write && !NOT_STORING.contains(&route) && !is_way_out(method, route)
}

fn matched_route(extensions: &Extensions) -> &str {
    extensions
        .get::<MatchedPath>()
        .map_or("", MatchedPath::as_str)
}

/// The bytes that a request with these headers is expected to store.
fn expected_size(headers: &HeaderMap) -> u64 {
    let body_size = match header(headers, CONTENT_LENGTH.as_str()) {
        Some(length) => length.parse().unwrap_or(MAX_CHARGE),
        None if headers.contains_key(TRANSFER_ENCODING) => SMALL_WRITE + 1,
        None => 0,
    };
    body_size.clamp(MIN_CHARGE, MAX_CHARGE)
}

/// Refuses a request that would store something, if its user or the host has no room. A new route
/// is covered unless it is listed in this module as an exception.
pub async fn charge(node: &Node, owner: &UserId, request: &mut Parts) -> Result<()> {
    if !may_store(&request.method, matched_route(&request.extensions)) {
        return Ok(());
    }
    let was_charged = request.extensions.insert(Charged).is_some();
    if was_charged {
        return Ok(());
    }

    let bytes = expected_size(&request.headers);
    let room = node.sandboxes.reserve_storage(owner, bytes).await?;
    drop(room);
    Ok(())
}

/// Middleware that repeats a way out for as long as it gets 507 and there is ballast to give up.
pub async fn keep_way_out(
    State(node): State<Arc<Node>>,
    request: Request,
    next: Next,
) -> Result<Response> {
    let route = matched_route(request.extensions());
    if !is_way_out(request.method(), route) || UNBOUNDED.contains(&route) {
        return Ok(next.run(request).await);
    }

    let (parts, body) = request.into_parts();
    let body = axum::body::to_bytes(body, MAX_REPEATABLE_BODY)
        .await
        .map_err(Error::invalid)?;
    let mut attempt = 0;
    loop {
        let request = Request::from_parts(parts.clone(), Body::from(body.clone()));
        let response = next.clone().run(request).await;

        let lacked_room = response.status() == StatusCode::INSUFFICIENT_STORAGE;
        if lacked_room && node.ballast.make_room(attempt) {
            attempt += 1;
            continue;
        }
        // What follows from the request must be stored too. A refused request gets no room, since
        // anyone can send one.
        if response.status().is_success() && node.ballast.is_disk_full() {
            node.ballast.provide_for_database();
        }
        return Ok(response);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_route_that_is_not_listed_is_charged() {
        assert!(may_store(&Method::POST, "/api/v1/something-new"));
    }

    #[test]
    fn a_way_out_is_not_charged() {
        assert!(!may_store(&Method::POST, "/api/v1/chats/{id}/cancel"));
    }

    #[test]
    fn reading_is_not_a_way_out() {
        assert!(!is_way_out(&Method::GET, "/api/v1/devices"));
    }
}
