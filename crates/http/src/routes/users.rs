//! Users, their keys and their quotas.

use axum::Json;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use dormouse_api::host as api;
use dormouse_api::units::timestamp;
use dormouse_http_common::auth::{ActingAsSelf, Operator, OperatorKey};
use dormouse_http_common::error::Result;
use dormouse_http_common::extract::Body;
use dormouse_http_common::routes;
use dormouse_node::users::{self, IssuedKey};
use dormouse_node::{Node, quotas};
use dormouse_store::User;
use utoipa_axum::router::OpenApiRouter;

use crate::App;

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(list_users, add_user))
        .routes(routes!(replace_key))
        .routes(routes!(get_quota))
        .routes(routes!(set_quota, reset_quota))
}

/// Lists the server's users. Only the operator may do this.
#[utoipa::path(get, path = "/api/v1/users", responses((status = 200, body = [api::User])))]
async fn list_users(_: Operator, State(app): State<App>) -> Result<Json<Vec<api::User>>> {
    let mut described = Vec::new();
    for user in users::list(&app).await? {
        described.push(describe(&app, user).await?);
    }
    Ok(Json(described))
}

/// Adds a user.
///
/// The response has the user's key, which cannot be shown again. This needs the operator's key: a
/// paired device will not do.
#[utoipa::path(
    post,
    path = "/api/v1/users",
    request_body = api::NewUser,
    responses((status = 201, body = api::User))
)]
async fn add_user(
    _: OperatorKey,
    State(app): State<App>,
    Body(new): Body<api::NewUser>,
) -> Result<(StatusCode, Json<api::User>)> {
    let issued = users::add(&app, &new.name).await?;
    let user = describe_with_key(&app, issued).await?;
    Ok((StatusCode::CREATED, Json(user)))
}

/// Gives a user a new key.
///
/// The old key is revoked, with its devices and all that they obtained. This needs the operator's
/// key: a paired device will not do.
#[utoipa::path(
    post,
    path = "/api/v1/users/{name}/key",
    params(("name" = String, Path)),
    responses((status = 200, body = api::User))
)]
async fn replace_key(
    _: OperatorKey,
    State(app): State<App>,
    Path(name): Path<String>,
) -> Result<Json<api::User>> {
    let issued = users::replace_key(&app, &name).await?;
    let user = describe_with_key(&app, issued).await?;
    Ok(Json(user))
}

/// Returns the caller's limits, and how much of each they use.
#[utoipa::path(get, path = "/api/v1/quota", responses((status = 200, body = api::Allowance)))]
async fn get_quota(
    ActingAsSelf(user): ActingAsSelf,
    State(app): State<App>,
) -> Result<Json<api::Allowance>> {
    let allowance = quotas::describe(&app, &user).await?;
    Ok(Json(allowance))
}

/// Gives a user limits of their own, in place of the configuration's.
///
/// Only the operator may do this.
#[utoipa::path(
    put,
    path = "/api/v1/users/{name}/quota",
    params(("name" = String, Path)),
    request_body = api::Quota,
    responses((status = 204, description = "Changed"))
)]
async fn set_quota(
    _: Operator,
    State(app): State<App>,
    Path(name): Path<String>,
    Body(quota): Body<api::Quota>,
) -> Result<StatusCode> {
    let user = users::find(&app, &name).await?;
    quotas::set(&app, &user, Some(quota)).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Gives a user the configuration's limits again. Only the operator may do this.
#[utoipa::path(
    delete,
    path = "/api/v1/users/{name}/quota",
    params(("name" = String, Path)),
    responses((status = 204, description = "Changed"))
)]
async fn reset_quota(
    _: Operator,
    State(app): State<App>,
    Path(name): Path<String>,
) -> Result<StatusCode> {
    let user = users::find(&app, &name).await?;
    quotas::set(&app, &user, None).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn describe(node: &Node, user: User) -> Result<api::User> {
    let quota = quotas::describe(node, &user).await?;
    Ok(api::User {
        id: user.id.into(),
        name: user.name,
        operator: user.operator,
        created_at: timestamp(user.created_at),
        key: None,
        revoked: None,
        quota,
    })
}

async fn describe_with_key(node: &Node, issued: IssuedKey) -> Result<api::User> {
    let user = describe(node, issued.user).await?;
    Ok(api::User {
        key: Some(issued.key),
        revoked: issued.revoked,
        ..user
    })
}
