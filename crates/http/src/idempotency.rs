//! Honours `Idempotency-Key` on the routes that create something: a repeated request gets the
//! first one's response.
//!
//! Invariant: a request is recorded before its handler runs. If the server dies in the handler,
//! the next server finds a record with no response, and does not create the thing a second time.

use aws_lc_rs::digest::{self, SHA256};
use axum::body::{Body, Bytes};
use axum::extract::{FromRequestParts, Request, State};
use axum::http::header::CONTENT_TYPE;
use axum::http::request::Parts;
use axum::http::{HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use dormouse_http_common::auth::{ActingPrincipal, Authenticated};
use dormouse_http_common::error::{Error, Result};
use dormouse_http_common::extract::header;
use dormouse_http_common::task::in_own_task;
use dormouse_node::credentials::Credential;
use dormouse_store::{Principal, Store};
use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use utoipa::PartialSchema;
use utoipa::openapi::path::{Operation, ParameterBuilder, ParameterIn};
use utoipa::openapi::{OpenApi, RefOr, Required};

use crate::contract::DocumentedRoutes;
use crate::state::App;

const KEY_HEADER: &str = "idempotency-key";
const REPLAYED_HEADER: &str = "idempotent-replayed";
const MAX_KEY_BYTES: usize = 255;
/// How much of a body is compared. That is all of any JSON body. The rest of an upload is
/// streamed, and never held in memory.
const COMPARED_BYTES: usize = 2 << 20;

/// Routes that create something without answering 201.
const ALSO_COVERED: &[&str] = &[
    "/api/v1/chats/{id}/pull",
    "/api/v1/memory/commits/{commit}/undo",
    "/api/v1/memory/import",
    "/api/v1/memory/promote",
    "/api/v1/sandboxes/{id}/previews",
    "/api/v1/users/{name}/key",
    "/api/v1/vault/import",
    "/secrets/{id}",
    "/v2/templates/{name}/builds/{build}",
    "/v3/templates",
];

/// Routes that answer 201 and need no record here.
const NOT_COVERED: &[&str] = &[
    // A pairing code works only once, and its sender is not yet a user.
    "/api/v1/devices",
    // As at E2B, the key is stored with the sandbox and lasts as long as that does.
    "/sandboxes",
    "/v2/sandboxes",
    // These wake a sandbox and create nothing.
    "/sandboxes/{id}/connect",
    "/v2/sandboxes/{id}/connect",
];

/// Routes whose handlers store the [`Attempt`]'s id with what they create, and so can safely run
/// again after a crash.
const RESUMABLE: &[&str] = &["/api/v1/agents/{name}/chats"];

/// An extension of every request that has an idempotency key.
#[derive(Clone)]
pub struct Attempt {
    /// An id that is the same for every repeat of the request.
    pub id: String,
    /// Whether an earlier try may have created the thing already.
    pub is_resumed: bool,
}

/// What becomes of a repeat whose first request was interrupted before it had a response.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Recovery {
    /// The handler runs again, and finds what the first request created.
    Resume,
    /// The repeat is refused, since nobody knows whether the first request took effect.
    Refuse,
}

/// What is stored of a request. This is a stored format: add fields with defaults, and change none.
#[derive(Serialize, Deserialize)]
struct Record {
    attempt: String,
    /// A hash of the request's query and body.
    fingerprint: String,
    /// The handler's response, once the handler has succeeded.
    response: Option<SavedResponse>,
}

#[derive(Serialize, Deserialize)]
struct SavedResponse {
    status: u16,
    content_type: Option<String>,
    body: String,
}

impl SavedResponse {
    fn replay(self) -> Response {
        let mut response = Response::new(Body::from(self.body));
        *response.status_mut() = StatusCode::from_u16(self.status).unwrap_or(StatusCode::OK);

        let headers = response.headers_mut();
        if let Some(content_type) = self.content_type
            && let Ok(content_type) = HeaderValue::from_str(&content_type)
        {
            headers.insert(CONTENT_TYPE, content_type);
        }
        headers.insert(REPLAYED_HEADER, HeaderValue::from_static("true"));
        response
    }
}

/// The place in the store of one request's [`Record`].
struct RecordSlot<'a> {
    store: &'a Store,
    principal: &'a Principal,
    key: &'a str,
}

impl RecordSlot<'_> {
    async fn load(&self) -> dormouse_store::Result<Option<Record>> {
        self.store
            .idempotency_record(self.principal, self.key)
            .await
    }

    async fn save(&self, record: &Record) -> dormouse_store::Result<()> {
        self.store
            .save_idempotency_record(self.principal, self.key, record)
            .await
    }

    /// Removes the record, so that the key can be used again.
    async fn free(&self) {
        let removal = self
            .store
            .remove_idempotency_record(self.principal, self.key);
        if let Err(error) = removal.await {
            tracing::warn!(%error, "the idempotency key of a failed request was not freed");
        }
    }
}

/// Whether the `POST` of a route honours the key. A new route that answers 201 does so by default.
fn is_covered(route: &str, post: &Operation) -> bool {
    if ALSO_COVERED.contains(&route) {
        return true;
    }
    let answers_created = post.responses.responses.contains_key("201");
    answers_created && !NOT_COVERED.contains(&route)
}

/// Every route that this module names. Some are E2B's, so only the server can test that all exist.
pub fn listed_routes() -> Vec<&'static str> {
    [ALSO_COVERED, NOT_COVERED, RESUMABLE].concat()
}

/// Adds the header to the document's entry for each route that honours it.
pub fn add_to_document(document: &mut OpenApi) {
    for (route, item) in &mut document.paths.paths {
        let Some(post) = &mut item.post else {
            continue;
        };
        if !is_covered(route, post) {
            continue;
        }
        let parameter = ParameterBuilder::new()
            .name("Idempotency-Key")
            .parameter_in(ParameterIn::Header)
            .required(Required::False)
            .description(Some(
                "For 24 hours, the same request with the same key gets the first one's response.",
            ))
            .schema(Some(String::schema()))
            .build();
        let parameters = post.parameters.get_or_insert_default();
        parameters.push(RefOr::T(parameter));
    }
}

/// Middleware that runs a request with an `Idempotency-Key` at most once.
pub async fn honour_key(
    State(state): State<DocumentedRoutes>,
    request: Request,
    next: Next,
) -> Response {
    let (parts, body) = request.into_parts();
    let Some(recovery) = recovery_for(&state, &parts) else {
        return next.run(Request::from_parts(parts, body)).await;
    };

    // The response must be recorded even if the client has gone, since that is just when it will
    // try again.
    let app = state.app;
    in_own_task(async move {
        let outcome = run_once(app, parts, body, next, recovery).await;
        outcome.into_response()
    })
    .await
}

/// Returns `None` for a request that has no key, or whose route does not honour one.
fn recovery_for(state: &DocumentedRoutes, request: &Parts) -> Option<Recovery> {
    if request.method != Method::POST || !request.headers.contains_key(KEY_HEADER) {
        return None;
    }
    let route = state.route_of(request)?;
    if !is_covered(route.pattern, route.operation) {
        return None;
    }
    if RESUMABLE.contains(&route.pattern) {
        Some(Recovery::Resume)
    } else {
        Some(Recovery::Refuse)
    }
}

async fn run_once(
    app: App,
    mut parts: Parts,
    body: Body,
    next: Next,
    recovery: Recovery,
) -> Result<Response> {
    let ActingPrincipal(principal) = ActingPrincipal::from_request_parts(&mut parts, &app).await?;
    let Authenticated(credential) = Authenticated::from_request_parts(&mut parts, &app).await?;
    let key = scoped_key(&parts, &credential)?;
    let (fingerprint, body) = fingerprint_of(&parts, body).await?;

    // A concurrent repeat waits here, and then finds the first one's response.
    let lock_name = format!("idempotency {principal:?} {key}");
    let _lock = app.create_locks.lock(lock_name).await;
    let slot = RecordSlot {
        store: &app.store,
        principal: &principal,
        key: &key,
    };

    let earlier = slot.load().await?;
    let is_resumed = earlier.is_some();
    let record = match earlier {
        Some(record) if record.fingerprint != fingerprint => return Err(reused_key()),
        Some(Record {
            response: Some(saved),
            ..
        }) => {
            tracing::debug!("replaying the response to an earlier request");
            return Ok(saved.replay());
        }
        Some(record) if recovery == Recovery::Resume => {
            tracing::info!(attempt = %record.attempt, "resuming an interrupted request");
            record
        }
        Some(record) => {
            tracing::info!(attempt = %record.attempt, "repeat of an interrupted request refused");
            return Err(unknown_outcome());
        }
        None => {
            let record = Record {
                attempt: dormouse_base::new_id('r'),
                fingerprint,
                response: None,
            };
            slot.save(&record).await?;
            record
        }
    };

    parts.extensions.insert(Attempt {
        id: record.attempt.clone(),
        is_resumed,
    });
    let response = next.run(Request::from_parts(parts, body)).await;
    dormouse_base::fault::step("idempotency.handled").map_err(dormouse_store::Error::from)?;
    if response.status().is_success() {
        return save_response(&slot, record, response).await;
    }

    // A failed request frees its key. A resumable one that may have created something keeps its
    // key, in order to find that thing again.
    let may_have_created = is_resumed || response.status().is_server_error();
    let keeps_key = recovery == Recovery::Resume && may_have_created;
    if !keeps_key {
        slot.free().await;
    }
    Ok(response)
}

/// The request's key together with its credential and its path.
///
/// One key may thus be used on several routes. A response may hold tokens or a secret, so it is
/// replayed only to the key or device that it was issued to.
fn scoped_key(request: &Parts, credential: &Credential) -> Result<String> {
    let key = header(&request.headers, KEY_HEADER).unwrap_or_default();
    if !(1..=MAX_KEY_BYTES).contains(&key.len()) {
        let message = format!("`Idempotency-Key` must be from 1 to {MAX_KEY_BYTES} bytes of UTF-8");
        return Err(Error::invalid(message));
    }
    Ok(format!("{} {} {key}", credential.id, request.uri.path()))
}

/// Hashes the query and the start of the body. Returns the hash and the whole body.
async fn fingerprint_of(request: &Parts, body: Body) -> Result<(String, Body)> {
    let mut rest = body.into_data_stream().fuse();
    let mut start = Vec::new();
    while start.len() < COMPARED_BYTES {
        let Some(chunk) = rest.next().await else {
            break;
        };
        let chunk = chunk.map_err(|_| Error::invalid("the body is cut short"))?;
        start.extend_from_slice(&chunk);
    }

    let mut hash = digest::Context::new(&SHA256);
    hash.update(request.uri.query().unwrap_or_default().as_bytes());
    hash.update(b"\n");
    hash.update(&start[..start.len().min(COMPARED_BYTES)]);

    let whole = stream::iter([Ok::<_, axum::Error>(Bytes::from(start))]).chain(rest);
    Ok((hex::encode(hash.finish()), Body::from_stream(whole)))
}

/// Completes the record with the handler's response, and returns that response.
async fn save_response(
    slot: &RecordSlot<'_>,
    mut record: Record,
    response: Response,
) -> Result<Response> {
    let (head, body) = response.into_parts();
    // Every covered route answers with JSON that is in memory already.
    let body = axum::body::to_bytes(body, usize::MAX)
        .await
        .map_err(|error| Error::new(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))?;
    record.response = Some(SavedResponse {
        status: head.status.as_u16(),
        content_type: header(&head.headers, CONTENT_TYPE.as_str()).map(str::to_owned),
        body: String::from_utf8_lossy(&body).into_owned(),
    });

    // The thing exists now, so the client must hear of it even if the record cannot be completed.
    if let Err(error) = slot.save(&record).await {
        tracing::warn!(
            %error,
            "the response to a request with an idempotency key was not recorded"
        );
    }
    Ok(Response::from_parts(head, Body::from(body)))
}

fn reused_key() -> Error {
    let message =
        "this `Idempotency-Key` was used for a request with another body or query; send a new key";
    Error::new(StatusCode::UNPROCESSABLE_ENTITY, message)
}

fn unknown_outcome() -> Error {
    let message = "the first request with this `Idempotency-Key` was interrupted, and may have \
        taken effect; check whether it did, and if not, send it with a new key";
    Error::new(StatusCode::CONFLICT, message)
}

#[cfg(test)]
mod tests {
    use dormouse_http_common::extract::is_own_route;

    use super::*;

    #[test]
    fn every_listed_route_of_ours_exists() {
        let document = crate::routes::control_routes().into_openapi();
        for route in listed_routes() {
            if is_own_route(route) {
                let item = document.paths.paths.get(route);
                assert!(item.is_some_and(|item| item.post.is_some()), "{route}");
            }
        }
    }
}
