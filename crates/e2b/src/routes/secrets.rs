//! Secrets, on E2B's routes. No route ever gives a value back.

use axum::Json;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use dormouse_api::sandbox::{NewSecret, Secret};
use dormouse_api::units::timestamp;
use dormouse_base::UserId;
use dormouse_secrets::SecretSpec;
use dormouse_store::SecretRow;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::App;
use crate::auth::Caller;
use crate::e2b::{Page, Paging};
use crate::error::Result;
use crate::extract::Body;

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(list_secrets, create_secret))
        .routes(routes!(get_secret, update_secret, delete_secret))
}

fn describe(row: SecretRow<SecretSpec>) -> Secret {
    Secret {
        id: row.id,
        name: row.name,
        current_version: row.version,
        metadata: row.spec.metadata,
        created_at: timestamp(row.created_at),
        updated_at: timestamp(row.updated_at),
        placeholder: row.placeholder,
        randomized_placeholder: row.spec.nameless,
        hosts: super::policy::texts(&row.spec.hosts),
        query: row.spec.query,
    }
}

fn apply_new_value(app: &App, owner: &UserId) {
    app.sandboxes.secrets_changed(owner);
    dormouse_agent::spares::renew(&app.agent, Some(owner));
}

#[utoipa::path(get, path = "/secrets", params(Paging), responses((status = 200, body = [Secret])))]
async fn list_secrets(
    Caller(user): Caller,
    State(app): State<App>,
    Query(paging): Query<Paging>,
) -> Result<Page<Secret>> {
    paging.page(
        app.secrets
            .list(&user.id)
            .await?
            .into_iter()
            .map(|row| (row.name.clone(), describe(row))),
        false,
    )
}

#[utoipa::path(post, path = "/secrets", request_body = NewSecret, responses((status = 201, body = Secret)))]
async fn create_secret(
    Caller(user): Caller,
    State(app): State<App>,
    Body(new): Body<NewSecret>,
) -> Result<(StatusCode, Json<Secret>)> {
    let secret = app.secrets.create(&user.id, new).await?;
    apply_new_value(&app, &user.id);
    Ok((StatusCode::CREATED, Json(describe(secret))))
}

#[utoipa::path(get, path = "/secrets/{id}", params(("id" = String, Path)), responses((status = 200, body = Secret)))]
async fn get_secret(
    Caller(user): Caller,
    State(app): State<App>,
    Path(id): Path<String>,
) -> Result<Json<Secret>> {
    Ok(Json(describe(app.secrets.find(&user.id, &id).await?)))
}

/// Running sandboxes use the new value from their next request.
#[utoipa::path(post, path = "/secrets/{id}", params(("id" = String, Path)), request_body = NewSecret, responses((status = 200, body = Secret)))]
async fn update_secret(
    Caller(user): Caller,
    State(app): State<App>,
    Path(id): Path<String>,
    new: Result<Body<NewSecret>>,
) -> Result<Json<Secret>> {
    let old = app.secrets.find(&user.id, &id).await?;
    let secret = app.secrets.update(old, new?.0).await?;
    apply_new_value(&app, &user.id);
    Ok(Json(describe(secret)))
}

#[utoipa::path(delete, path = "/secrets/{id}", params(("id" = String, Path)), responses((status = 204, description = "Deleted")))]
async fn delete_secret(
    Caller(user): Caller,
    State(app): State<App>,
    Path(id): Path<String>,
) -> Result<StatusCode> {
    app.secrets
        .remove(&app.secrets.find(&user.id, &id).await?)
        .await?;
    app.sandboxes.secrets_changed(&user.id);
    Ok(StatusCode::NO_CONTENT)
}
