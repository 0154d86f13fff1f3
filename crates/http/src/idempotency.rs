//! Honours `Idempotency-Key` on the routes that create something: a repeated request gets the first one's response.
//!
//! Invariant: a request is recorded before its handler runs. If the server dies in the handler, the next server finds a
//! record with no response, and does not create the thing a second time.

use aws_lc_rs::digest::{self, SHA256};
use axum::body::{Body, Bytes};
use axum::extract::{FromRequestParts, Request, State};
use axum::http::header::CONTENT_TYPE;
use axum::http::request::Parts;
use axum::http::{HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use dormouse_store::Whose;
use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use utoipa::PartialSchema;
use utoipa::openapi::path::{Operation, ParameterBuilder, ParameterIn};
use utoipa::openapi::{OpenApi, RefOr, Required};

use super::contract::{Documented, operation_of};
use crate::App;
use crate::auth::Acting;
use crate::credentials::Credential;
use crate::error::{Error, Result};
use crate::extract::header;

const KEY_HEADER: &str = "idempotency-key";
const REPLAYED_HEADER: &str = "idempotent-replayed";
const MAX_KEY: usize = 255;
/// How much of a body is compared. That is all of any JSON body; the rest of an upload is streamed and not held.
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

/// Routes whose handlers store the [`Attempt`]'s id with what they create, and so can safely run again after a crash.
const RESUMABLE: &[&str] = &["/api/v1/agents/{name}/chats"];

/// In the extensions of a request that has an idempotency key.
#[derive(Clone)]
pub struct Attempt {
    /// The same for every repeat of the request.
    pub id: String,
    /// Whether an earlier try may have created the thing already.
    pub is_resumed: bool,
}

/// A stored format: add fields with defaults, and change none.
#[derive(Serialize, Deserialize)]
struct Record {
    attempt: String,
    /// A hash of the request's query and body.
    fingerprint: String,
    /// `None` until the handler has succeeded.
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
        if let Some(content_type) = self
            .content_type
            .and_then(|text| HeaderValue::from_str(&text).ok())
        {
            response.headers_mut().insert(CONTENT_TYPE, content_type);
        }
        response
            .headers_mut()
            .insert(REPLAYED_HEADER, HeaderValue::from_static("true"));
        response
    }
}

/// Whether the `POST` of this route is handled here. A new route that answers 201 is, with no further step.
fn is_covered(route: &str, post: &Operation) -> bool {
    let answers_created = post.responses.responses.contains_key("201");
    ALSO_COVERED.contains(&route) || (answers_created && !NOT_COVERED.contains(&route))
}

/// Adds the header to the document's entry for each route that is handled here.
pub fn add_to_document(document: &mut OpenApi) {
    for (route, item) in &mut document.paths.paths {
        let Some(post) = item.post.as_mut().filter(|post| is_covered(route, post)) else {
            continue;
        };
        let parameter = ParameterBuilder::new()
            .name("Idempotency-Key")
            .parameter_in(ParameterIn::Header)
            .required(Required::False)
            .description(Some(
                "For 24 hours, the same request with the same key gets the first one's response.",
            ))
            .schema(Some(String::schema()))
            .build();
        post.parameters
            .get_or_insert_default()
            .push(RefOr::T(parameter));
    }
}

pub async fn honour_key(State(state): State<Documented>, request: Request, next: Next) -> Response {
    let (parts, body) = request.into_parts();
    let has_key = parts.method == Method::POST && parts.headers.contains_key(KEY_HEADER);
    let found = operation_of(&state.document, &parts)
        .filter(|(route, post)| has_key && is_covered(route, post));
    let Some((route, _)) = found else {
        return next.run(Request::from_parts(parts, body)).await;
    };
    let is_resumable = RESUMABLE.contains(&route);
    let app = state.app.clone();
    // The response must be recorded even if the client has gone, since that is just when it will try again.
    super::in_own_task(async move {
        run_once(app, parts, body, next, is_resumable)
            .await
            .into_response()
    })
    .await
}

/// The request's key together with its credential and its path. One key may be used on several routes, and a response,
/// which may hold tokens or a secret, is replayed only to the key or device that it was issued to.
fn scoped_key(request: &Parts, credential: &Credential) -> Result<String> {
    match header(&request.headers, KEY_HEADER) {
        Some(key) if (1..=MAX_KEY).contains(&key.len()) => {
            Ok(format!("{} {} {key}", credential.id, request.uri.path()))
        }
        _ => Err(Error::invalid(format!(
            "`Idempotency-Key` must be from 1 to {MAX_KEY} bytes of UTF-8"
        ))),
    }
}

/// Hashes the query and the start of the body. Returns the hash and the whole body.
async fn fingerprint_of(request: &Parts, body: Body) -> Result<(String, Body)> {
    let mut rest = body.into_data_stream().fuse();
    let mut start = Vec::new();
    while start.len() < COMPARED_BYTES {
        let Some(chunk) = rest.next().await else {
            break;
        };
        start.extend_from_slice(&chunk.map_err(|_| Error::invalid("the body is cut short"))?);
    }
    let mut hash = digest::Context::new(&SHA256);
    hash.update(request.uri.query().unwrap_or_default().as_bytes());
    hash.update(b"\n");
    hash.update(&start[..start.len().min(COMPARED_BYTES)]);
    let whole = stream::iter([Ok::<_, axum::Error>(Bytes::from(start))]).chain(rest);
    Ok((hex::encode(hash.finish()), Body::from_stream(whole)))
}

async fn run_once(
    app: App,
    mut parts: Parts,
    body: Body,
    next: Next,
    is_resumable: bool,
) -> Result<Response> {
    let acting = Acting::from_request_parts(&mut parts, &app).await?;
    let whose = Whose {
        owner: acting.user.id.to_string(),
        end_user: acting.end_user.clone(),
    };
    let credential = Credential::from_request_parts(&mut parts, &app).await?;
    let key = scoped_key(&parts, &credential)?;
    let (fingerprint, body) = fingerprint_of(&parts, body).await?;

    // A concurrent repeat waits here, and then finds the first one's response.
    let _alone = app
        .creating
        .lock(format!("idempotency {whose:?} {key}"))
        .await;
    let earlier: Option<Record> = app.store.idempotency_record(&whose, &key).await?;
    let is_resumed = earlier.is_some();
    let record = match earlier {
        Some(record) if record.fingerprint != fingerprint => return Err(reused_key()),
        Some(Record {
            response: Some(saved),
            ..
        }) => return Ok(saved.replay()),
        Some(record) if is_resumable => record,
        Some(_) => return Err(unknown_outcome()),
        None => {
            let record = Record {
                attempt: dormouse_base::new_id('r'),
                fingerprint,
                response: None,
            };
            app.store
                .save_idempotency_record(&whose, &key, &record)
                .await?;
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
        return save_response(&app, &whose, &key, record, response).await;
    }
    // A failed request frees its key. A resumable one that may have created something keeps it, to find that again.
    let may_have_created = is_resumable && (is_resumed || response.status().is_server_error());
    if !may_have_created && let Err(error) = app.store.remove_idempotency_record(&whose, &key).await
    {
        tracing::warn!(%error, "the idempotency key of a failed request was not freed");
    }
    Ok(response)
}

async fn save_response(
    app: &App,
    whose: &Whose,
    key: &str,
    record: Record,
    response: Response,
) -> Result<Response> {
    let (head, body) = response.into_parts();
    // Every covered route answers with JSON that is in memory already.
    let body = axum::body::to_bytes(body, usize::MAX)
        .await
        .map_err(|error| Error::new(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))?;
    let saved = SavedResponse {
        status: head.status.as_u16(),
        content_type: header(&head.headers, CONTENT_TYPE.as_str()).map(str::to_owned),
        body: String::from_utf8_lossy(&body).into_owned(),
    };
    let record = Record {
        response: Some(saved),
        ..record
    };
    // The thing exists now, so the client must hear of it even if the record cannot be completed.
    if let Err(error) = app.store.save_idempotency_record(whose, key, &record).await {
        tracing::warn!(%error, "the response to a request with an idempotency key was not recorded");
    }
    Ok(Response::from_parts(head, Body::from(body)))
}

fn reused_key() -> Error {
    let message =
        "this `Idempotency-Key` was used for a request with another body or query; send a new key";
    Error::new(StatusCode::UNPROCESSABLE_ENTITY, message)
}

fn unknown_outcome() -> Error {
    let message = "the first request with this `Idempotency-Key` was interrupted, and may have taken effect; \
                   check whether it did, and if not, send it with a new key";
    Error::new(StatusCode::CONFLICT, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_listed_route_exists() {
        let document = crate::openapi();
        for route in [ALSO_COVERED, NOT_COVERED, RESUMABLE].concat() {
            assert!(
                document
                    .paths
                    .paths
                    .get(route)
                    .is_some_and(|item| item.post.is_some()),
                "{route}"
            );
        }
    }
}
