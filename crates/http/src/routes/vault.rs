//! The vault, and the links at which a user enters what it lacks.

use axum::Json;
use axum::extract::{FromRequest, Path, Query, Request, State};
use axum::http::StatusCode;
use dormouse_api::vault::{ImportedLogins, VaultEntry, VaultItem, VaultRequest};
use dormouse_browser::MAX_IMPORT;
use dormouse_http_common::auth::ActingPrincipal;
use dormouse_http_common::error::{Error, Result};
use dormouse_http_common::extract::{self, Body};
use dormouse_http_common::routes;
use dormouse_node::browsers;
use serde::Deserialize;
use serde_json::Value;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;

use crate::App;

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(list_vault_items, add_vault_item))
        .routes(routes!(change_vault_item, delete_vault_item))
        .routes(routes!(import_logins))
        .routes(routes!(get_vault_link, answer_vault_link))
}

/// Lists the items in the vault, without their secrets.
#[utoipa::path(get, path = "/api/v1/vault/items", responses((status = 200, body = [VaultItem])))]
async fn list_vault_items(
    ActingPrincipal(principal): ActingPrincipal,
    State(app): State<App>,
) -> Result<Json<Vec<VaultItem>>> {
    let items = app.browsers.vault.list(&principal, None, None).await?;
    Ok(Json(items))
}

/// Adds an item to the vault.
#[utoipa::path(
    post,
    path = "/api/v1/vault/items",
    request_body = VaultEntry,
    responses((status = 201, body = VaultItem))
)]
async fn add_vault_item(
    ActingPrincipal(principal): ActingPrincipal,
    State(app): State<App>,
    request: Request,
) -> Result<(StatusCode, Json<VaultItem>)> {
    let entry = read_entry(request).await?;
    let item = app.browsers.vault.put(&principal, None, entry).await?;
    Ok((StatusCode::CREATED, Json(item)))
}

/// Changes an item in the vault.
#[utoipa::path(
    patch,
    path = "/api/v1/vault/items/{item}",
    params(("item" = String, Path, description = "The item's id or name")),
    request_body = VaultEntry,
    responses((status = 200, body = VaultItem))
)]
async fn change_vault_item(
    ActingPrincipal(principal): ActingPrincipal,
    State(app): State<App>,
    Path(id_or_name): Path<String>,
    request: Request,
) -> Result<Json<VaultItem>> {
    let entry = read_entry(request).await?;
    let item = app
        .browsers
        .vault
        .put(&principal, Some(&id_or_name), entry)
        .await?;
    Ok(Json(item))
}

/// Deletes an item from the vault.
#[utoipa::path(
    delete,
    path = "/api/v1/vault/items/{item}",
    params(("item" = String, Path)),
    responses((status = 204, description = "Deleted"))
)]
async fn delete_vault_item(
    ActingPrincipal(principal): ActingPrincipal,
    State(app): State<App>,
    Path(id_or_name): Path<String>,
) -> Result<StatusCode> {
    app.browsers.vault.delete(&principal, &id_or_name).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct ImportQuery {
    /// Whether the file's password replaces another that the vault has for the same login.
    #[serde(default)]
    replace: bool,
}

/// Imports logins from the CSV export of a password manager or a browser.
///
/// The file may have up to 8 MiB and 10,000 rows.
#[utoipa::path(
    post,
    path = "/api/v1/vault/import",
    params(ImportQuery),
    request_body(content = String, content_type = "text/csv"),
    responses((status = 200, body = ImportedLogins))
)]
async fn import_logins(
    ActingPrincipal(principal): ActingPrincipal,
    State(app): State<App>,
    Query(query): Query<ImportQuery>,
    request: Request,
) -> Result<Json<ImportedLogins>> {
    let csv = extract::read(request, MAX_IMPORT).await?;
    let imported = app
        .browsers
        .vault
        .import(&principal, csv.into(), query.replace)
        .await?;
    Ok(Json(imported))
}

/// Returns what a vault link asks for.
///
/// The token is the only proof that is needed. This request does not use it up.
#[utoipa::path(
    get,
    path = "/api/v1/vault/links/{token}",
    security(()),
    params(("token" = String, Path)),
    responses((status = 200, body = VaultRequest))
)]
async fn get_vault_link(
    State(app): State<App>,
    Path(token): Path<String>,
) -> Result<Json<VaultRequest>> {
    let asked = app.browsers.vault.link_request(&token).await?;
    Ok(Json(asked))
}

/// Stores what a vault link asks for, and tells the agent that asked.
///
/// A link works once. The item gets the link's `kind` and `urls`, whatever the body says.
#[utoipa::path(
    post,
    path = "/api/v1/vault/links/{token}",
    security(()),
    params(("token" = String, Path)),
    request_body = VaultEntry,
    responses((status = 204, description = "Stored"))
)]
async fn answer_vault_link(
    State(app): State<App>,
    Path(token): Path<String>,
    request: Request,
) -> Result<StatusCode> {
    // Anybody may call this route, so the token is checked before the body is read.
    app.browsers.vault.link_request(&token).await?;
    let entry = read_entry(request).await?;

    browsers::answer_vault_link(&app, &token, entry).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Reads a body that holds secrets. The parser's own errors could quote one, so they are replaced.
async fn read_entry(request: Request) -> Result<VaultEntry> {
    let Body(json) = extract::promptly(Body::<Value>::from_request(request, &())).await?;
    serde_json::from_value(json).map_err(error_without_values)
}

fn error_without_values(error: serde_json::Error) -> Error {
    let message = error.to_string();
    // This message quotes only the field's name.
    if message.starts_with("unknown field") {
        return Error::invalid(message);
    }
    Error::invalid(
        "the body may have `kind`, `name`, a list of `urls`, and `fields` whose values are strings",
    )
}
