//! MCP servers and mail accounts, and signing in to them.

use axum::Json;
use axum::extract::{Path, Query, State};
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use dormouse_api::memory::NOTICE_HEADER;
use dormouse_api::tools::{Connection, NewConnection, Offer};
use dormouse_http_common::auth::{ActingAsSelf, Authenticated};
use dormouse_http_common::error::{Error, Result};
use dormouse_http_common::extract::Body;
use dormouse_http_common::links::origin_for;
use dormouse_http_common::routes;
use dormouse_node::connections::{self, Callback};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;

use crate::App;

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(list_offers))
        .routes(routes!(list_connections))
        .routes(routes!(put_connection, delete_connection))
        .routes(routes!(try_connection))
        .routes(routes!(finish_sign_in))
}

/// Lists the services whose settings dormouse knows, so that they can be connected by name.
#[utoipa::path(get, path = "/api/v1/offers", responses((status = 200, body = [Offer])))]
async fn list_offers(_: ActingAsSelf) -> Json<Vec<Offer>> {
    Json(dormouse_tools::offers())
}

/// Lists the caller's MCP servers and mail accounts.
#[utoipa::path(get, path = "/api/v1/connections", responses((status = 200, body = [Connection])))]
async fn list_connections(
    ActingAsSelf(user): ActingAsSelf,
    State(app): State<App>,
) -> Result<Json<Vec<Connection>>> {
    let all = app.tools.connections.list(&user.id).await?;
    Ok(Json(all))
}

/// Stores a connection, in place of any of that name.
///
/// A local server gets its sandbox now. The connection has no tools until it is connected.
///
/// The permissions and open approvals of a connection that is replaced end. If that was a local
/// server, the header `Dormouse-Notice` says where its files are kept.
#[utoipa::path(
    put,
    path = "/api/v1/connections/{name}",
    params(("name" = String, Path)),
    request_body = NewConnection,
    responses((status = 201, body = Connection))
)]
async fn put_connection(
    ActingAsSelf(user): ActingAsSelf,
    State(app): State<App>,
    Path(name): Path<String>,
    Body(new): Body<NewConnection>,
) -> Result<(StatusCode, HeaderMap, Json<Connection>)> {
    let added = connections::add(&app, &user.id, &name, new).await?;
    let headers = notice_headers(added.notice);
    Ok((StatusCode::CREATED, headers, Json(added.connection)))
}

/// Deletes a connection.
///
/// Its keys, its sandbox, the rules that allow its tools and its open approvals go with it. For a
/// local server, the header `Dormouse-Notice` says where its files are kept.
#[utoipa::path(
    delete,
    path = "/api/v1/connections/{name}",
    params(("name" = String, Path)),
    responses((status = 204, description = "Deleted"))
)]
async fn delete_connection(
    ActingAsSelf(user): ActingAsSelf,
    State(app): State<App>,
    Path(name): Path<String>,
) -> Result<(StatusCode, HeaderMap)> {
    let notice = app.tools.remove_connection(&user.id, &name).await?;
    Ok((StatusCode::NO_CONTENT, notice_headers(notice)))
}

/// Tries a connection, and lists its tools again.
///
/// The response has a `problem` if that failed, and `sign_in` if the owner must sign in.
#[utoipa::path(
    post,
    path = "/api/v1/connections/{name}/connect",
    params(("name" = String, Path)),
    responses((status = 200, body = Connection))
)]
async fn try_connection(
    ActingAsSelf(user): ActingAsSelf,
    Authenticated(credential): Authenticated,
    State(app): State<App>,
    Path(name): Path<String>,
    headers: HeaderMap,
) -> Result<Json<Connection>> {
    let redirect = format!("{}/oauth/callback", origin_for(&app, &headers));
    let connection = app
        .tools
        .connections
        .connect(&user.id, &name, &redirect, &credential.revoked)
        .await?;
    Ok(Json(connection))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct CallbackQuery {
    /// The value that the link for signing in carried.
    #[serde(default)]
    state: String,
    /// The authorization code.
    code: Option<String>,
    /// The service's reason for giving no code.
    error: Option<String>,
    /// The authorization server that has answered.
    iss: Option<String>,
}

/// Finishes signing in to a service, which sends the owner's browser here.
///
/// `state` is the only proof that is needed, and it works once.
#[utoipa::path(
    get,
    path = "/oauth/callback",
    security(()),
    params(CallbackQuery),
    responses((status = 200, content_type = "text/plain", description = "Connected"))
)]
async fn finish_sign_in(
    State(app): State<App>,
    Query(query): Query<CallbackQuery>,
) -> Result<String> {
    let callback = Callback {
        state: query.state,
        issuer: query.iss,
        code: query.code,
        error: query.error,
    };

    let Connection { name, problem, .. } = connections::finish_sign_in(&app, callback).await?;

    if let Some(problem) = problem {
        let message = format!("you have signed in, but {name} does not work: {problem}");
        return Err(Error::new(StatusCode::BAD_GATEWAY, message));
    }
    Ok(format!(
        "{name} is connected. Close this page, and go back to dormouse.\n"
    ))
}

fn notice_headers(notice: Option<String>) -> HeaderMap {
    let mut headers = HeaderMap::new();
    if let Some(notice) = notice
        && let Ok(value) = HeaderValue::from_str(&notice)
    {
        headers.insert(NOTICE_HEADER, value);
    }
    headers
}
