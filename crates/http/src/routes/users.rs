//! Users, their keys and their quotas.

use axum::Json;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use dormouse_api::host::{Allowance, NewUser, Quota, Revoked, User};
use dormouse_api::units::timestamp;
use dormouse_chat::{Schedule, Webhook};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::auth::{Caller, Operator, OperatorKey};
use crate::error::{Error, Result};
use crate::extract::Body;
use crate::{App, quotas};

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(list_users, add_user))
        .routes(routes!(replace_key))
        .routes(routes!(get_quota))
        .routes(routes!(set_quota, reset_quota))
}

async fn describe(app: &App, user: dormouse_store::User, key: Option<String>) -> Result<User> {
    let quota = quotas::describe(app, &user).await?;
    Ok(User {
        id: user.id.into(),
        name: user.name,
        operator: user.operator,
        created_at: timestamp(user.created_at),
        key,
        revoked: None,
        quota,
    })
}

async fn find(app: &App, name: &str) -> Result<dormouse_store::User> {
    let user = app
        .store
        .users()
        .await?
        .into_iter()
        .find(|user| user.name == name);
    user.ok_or_else(|| {
        Error::new(
            StatusCode::NOT_FOUND,
            format!("there is no user named `{name}`"),
        )
    })
}

/// Operator only.
#[utoipa::path(get, path = "/api/v1/users", responses((status = 200, body = [User])))]
async fn list_users(_: Operator, State(app): State<App>) -> Result<Json<Vec<User>>> {
    let mut described = Vec::new();
    for user in app.store.users().await? {
        described.push(describe(&app, user, None).await?);
    }
    Ok(Json(described))
}

/// Answers with the user's key, which cannot be shown again. Operator only, by key.
#[utoipa::path(post, path = "/api/v1/users", request_body = NewUser, responses((status = 201, body = User)))]
async fn add_user(
    _: OperatorKey,
    State(app): State<App>,
    Body(new): Body<NewUser>,
) -> Result<(StatusCode, Json<User>)> {
    dormouse_base::check_name(&new.name)?;
    let (user, key) = match app.credentials.add_user(&new.name).await {
        Err(dormouse_store::Error::Taken) => {
            return Err(Error::new(
                StatusCode::CONFLICT,
                format!("a user named `{}` exists already", new.name),
            ));
        }
        added => added?,
    };
    app.sandboxes.set_quota(&user.id, app.usual_quota);
    Ok((
        StatusCode::CREATED,
        Json(describe(&app, user, Some(key)).await?),
    ))
}

/// Gives a user a new key, and revokes the old one with its devices and all that they obtained. Operator only, by key.
#[utoipa::path(post, path = "/api/v1/users/{name}/key", params(("name" = String, Path)), responses((status = 200, body = User)))]
async fn replace_key(
    _: OperatorKey,
    State(app): State<App>,
    Path(name): Path<String>,
) -> Result<Json<User>> {
    let user = find(&app, &name).await?;
    if user.operator {
        return Err(Error::invalid(
            "to replace the operator's key, delete operator.key in the home and restart the server",
        ));
    }
    // All of a user's devices, webhooks and schedules descend from their one key.
    let devices = app.store.devices(&user.id).await?.len();
    let webhooks = app.store.triggers::<Webhook>(&user.id).await?.len();
    let schedules = app
        .store
        .triggers::<Schedule>(&user.id)
        .await?
        .iter()
        .filter(|row| !row.paused)
        .count();
    let key = app.credentials.replace_key(&user.id).await?;
    let described = describe(&app, user, Some(key)).await?;
    Ok(Json(User {
        revoked: Some(Revoked {
            devices,
            webhooks,
            schedules,
        }),
        ..described
    }))
}

/// The caller's limits, and what they use.
#[utoipa::path(get, path = "/api/v1/quota", responses((status = 200, body = Allowance)))]
async fn get_quota(Caller(user): Caller, State(app): State<App>) -> Result<Json<Allowance>> {
    quotas::describe(&app, &user).await.map(Json)
}

/// Gives a user limits of their own, in the place of the configuration's. Operator only.
#[utoipa::path(put, path = "/api/v1/users/{name}/quota", params(("name" = String, Path)), request_body = Quota, responses((status = 204, description = "Changed")))]
async fn set_quota(
    _: Operator,
    State(app): State<App>,
    Path(name): Path<String>,
    Body(own): Body<Quota>,
) -> Result<StatusCode> {
    quotas::set(&app, &find(&app, &name).await?, Some(own))
        .await
        .map(|()| StatusCode::NO_CONTENT)
}

/// Gives a user the configuration's limits again. Operator only.
#[utoipa::path(delete, path = "/api/v1/users/{name}/quota", params(("name" = String, Path)), responses((status = 204, description = "Changed")))]
async fn reset_quota(
    _: Operator,
    State(app): State<App>,
    Path(name): Path<String>,
) -> Result<StatusCode> {
    quotas::set(&app, &find(&app, &name).await?, None)
        .await
        .map(|()| StatusCode::NO_CONTENT)
}
