//! The routes for secrets. No route ever returns a secret's value.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use dormouse_api::sandbox::{NewSecret, Secret};
use dormouse_api::units::timestamp;
use dormouse_http_common::auth::ActingAsSelf;
use dormouse_http_common::error::Result;
use dormouse_http_common::extract::Body;
use dormouse_http_common::paging::{Page, Paging};
use dormouse_http_common::routes;
use dormouse_node::{Node, policies, secrets};
use utoipa_axum::router::OpenApiRouter;

pub fn routes() -> OpenApiRouter<Arc<Node>> {
    OpenApiRouter::new()
        .routes(routes!(list_secrets, create_secret))
        .routes(routes!(get_secret, update_secret, delete_secret))
}

fn describe(secret: dormouse_secrets::Secret) -> Secret {
    Secret {
        id: secret.id.into(),
        name: secret.name,
        current_version: secret.version,
        metadata: secret.spec.metadata,
        created_at: timestamp(secret.created_at),
        updated_at: timestamp(secret.updated_at),
        placeholder: secret.placeholder,
        randomized_placeholder: secret.spec.nameless,
        hosts: policies::texts(&secret.spec.hosts),
        query: secret.spec.query,
    }
}

/// Lists the caller's secrets by name, without their values.
#[utoipa::path(get, path = "/secrets", params(Paging), responses((status = 200, body = [Secret])))]
async fn list_secrets(
    ActingAsSelf(user): ActingAsSelf,
    State(node): State<Arc<Node>>,
    Query(paging): Query<Paging>,
) -> Result<Page<Secret>> {
    let secrets = node.secrets.list(&user.id).await?;
    let items = secrets
        .into_iter()
        .map(|secret| (secret.name.clone(), describe(secret)));
    paging.ascending(items)
}

/// Stores a new secret.
#[utoipa::path(
    post,
    path = "/secrets",
    request_body = NewSecret,
    responses((status = 201, body = Secret))
)]
async fn create_secret(
    ActingAsSelf(user): ActingAsSelf,
    State(node): State<Arc<Node>>,
    Body(new): Body<NewSecret>,
) -> Result<(StatusCode, Json<Secret>)> {
    let secret = secrets::create(&node, &user.id, new).await?;
    Ok((StatusCode::CREATED, Json(describe(secret))))
}

/// Describes a secret, without its value.
#[utoipa::path(
    get,
    path = "/secrets/{id}",
    params(("id" = String, Path)),
    responses((status = 200, body = Secret))
)]
async fn get_secret(
    ActingAsSelf(user): ActingAsSelf,
    State(node): State<Arc<Node>>,
    Path(id): Path<String>,
) -> Result<Json<Secret>> {
    let secret = node.secrets.find(&user.id, &id).await?;
    Ok(Json(describe(secret)))
}

/// Gives a secret a new value, which running sandboxes use from their next request.
#[utoipa::path(
    post,
    path = "/secrets/{id}",
    params(("id" = String, Path)),
    request_body = NewSecret,
    responses((status = 200, body = Secret))
)]
async fn update_secret(
    ActingAsSelf(user): ActingAsSelf,
    State(node): State<Arc<Node>>,
    Path(id): Path<String>,
    body: Result<Body<NewSecret>>,
) -> Result<Json<Secret>> {
    // A secret that is not the caller's is not found, whatever is wrong with the body.
    let old = node.secrets.find(&user.id, &id).await?;
    let Body(new) = body?;

    let secret = secrets::update(&node, old, new).await?;
    Ok(Json(describe(secret)))
}

/// Deletes a secret.
#[utoipa::path(
    delete,
    path = "/secrets/{id}",
    params(("id" = String, Path)),
    responses((status = 204, description = "Deleted"))
)]
async fn delete_secret(
    ActingAsSelf(user): ActingAsSelf,
    State(node): State<Arc<Node>>,
    Path(id): Path<String>,
) -> Result<StatusCode> {
    secrets::remove(&node, &user.id, &id).await?;
    Ok(StatusCode::NO_CONTENT)
}
