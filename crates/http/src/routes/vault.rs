//! The vault, and the links at which it is given what it lacks.

use axum::Json;
use axum::extract::{FromRequest, Path, Query, Request, State};
use axum::http::StatusCode;
use dormouse_api::vault::{ImportedLogins, VaultEntry, VaultItem, VaultRequest};
use dormouse_browser::{Answered, MAX_IMPORT};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::App;
use crate::auth::Holder;
use crate::error::{Error, Result};
use crate::extract::{self, Body};

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(list_vault_items, add_vault_item))
        .routes(routes!(change_vault_item, delete_vault_item))
        .routes(routes!(import_logins))
        .routes(routes!(get_vault_link, answer_vault_link))
}

/// A parser's own complaint could quote a secret.
async fn entry(request: Request) -> Result<VaultEntry> {
    let Body(json) = extract::promptly(Body::from_request(request, &())).await?;
    let wrong = |error: serde_json::Error| match error.to_string() {
        // This one quotes only the field's name.
        complaint if complaint.starts_with("unknown field") => Error::invalid(complaint),
        _ => Error::invalid(
            "the body may have `kind`, `name`, a list of `urls`, and `fields` whose values are strings",
        ),
    };
    serde_json::from_value(json).map_err(wrong)
}

#[utoipa::path(get, path = "/api/v1/vault/items", responses((status = 200, body = [VaultItem])))]
async fn list_vault_items(
    Holder(whose): Holder,
    State(app): State<App>,
) -> Result<Json<Vec<VaultItem>>> {
    Ok(Json(app.browsers.vault.list(&whose, None, None).await?))
}

#[utoipa::path(post, path = "/api/v1/vault/items", request_body = VaultEntry, responses((status = 201, body = VaultItem)))]
async fn add_vault_item(
    Holder(whose): Holder,
    State(app): State<App>,
    request: Request,
) -> Result<(StatusCode, Json<VaultItem>)> {
    Ok((
        StatusCode::CREATED,
        Json(
            app.browsers
                .vault
                .put(&whose, None, entry(request).await?)
                .await?,
        ),
    ))
}

#[utoipa::path(patch, path = "/api/v1/vault/items/{item}", params(("item" = String, Path, description = "An id, or a name")),
    request_body = VaultEntry, responses((status = 200, body = VaultItem)))]
async fn change_vault_item(
    Holder(whose): Holder,
    State(app): State<App>,
    Path(item): Path<String>,
    request: Request,
) -> Result<Json<VaultItem>> {
    Ok(Json(
        app.browsers
            .vault
            .put(&whose, Some(&item), entry(request).await?)
            .await?,
    ))
}

#[utoipa::path(delete, path = "/api/v1/vault/items/{item}", params(("item" = String, Path)), responses((status = 204, description = "Deleted")))]
async fn delete_vault_item(
    Holder(whose): Holder,
    State(app): State<App>,
    Path(item): Path<String>,
) -> Result<StatusCode> {
    Ok(app
        .browsers
        .vault
        .delete(&whose, &item)
        .await
        .map(|_| StatusCode::NO_CONTENT)?)
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Importing {
    /// Whether the file's password wins over another that the vault has for the same login.
    #[serde(default)]
    replace: bool,
}

/// A CSV export from a password manager or a browser, of up to 8 MiB and 10,000 rows.
#[utoipa::path(post, path = "/api/v1/vault/import", params(Importing), request_body(content = String, content_type = "text/csv"),
    responses((status = 200, body = ImportedLogins)))]
async fn import_logins(
    Holder(whose): Holder,
    State(app): State<App>,
    Query(how): Query<Importing>,
    request: Request,
) -> Result<Json<ImportedLogins>> {
    Ok(Json(
        app.browsers
            .vault
            .import(
                &whose,
                extract::read(request, MAX_IMPORT).await?.into(),
                how.replace,
            )
            .await?,
    ))
}

/// The token is its own proof. Looking does not use it up.
#[utoipa::path(get, path = "/api/v1/vault/links/{token}", security(()), params(("token" = String, Path)), responses((status = 200, body = VaultRequest)))]
async fn get_vault_link(
    State(app): State<App>,
    Path(token): Path<String>,
) -> Result<Json<VaultRequest>> {
    Ok(Json(app.browsers.vault.link_request(&token).await?))
}

/// Works once, and tells the agent that has asked. `kind` and `urls` are the link's, whatever the body says.
#[utoipa::path(post, path = "/api/v1/vault/links/{token}", security(()), params(("token" = String, Path)), request_body = VaultEntry,
    responses((status = 204, description = "Stored")))]
async fn answer_vault_link(
    State(app): State<App>,
    Path(token): Path<String>,
    request: Request,
) -> Result<StatusCode> {
    app.browsers.vault.link_request(&token).await?;
    if let Some(Answered {
        item,
        chat: Some(chat),
    }) = app
        .browsers
        .vault
        .answer(&token, entry(request).await?)
        .await?
    {
        let text = format!(
            "The user has entered the {} that you asked for, as item {}. Go on with `tools vault fill`.",
            item.kind.name(),
            item.id
        );
        // The chat may have been deleted.
        if let Ok(chat) = app.agent.chats.by_id(&chat.into()).await {
            let _ = app
                .agent
                .queue
                .tell_of_call(&chat, &dormouse_base::new_id('v'), text)
                .await;
        }
    }
    Ok(StatusCode::NO_CONTENT)
}
