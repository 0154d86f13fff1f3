//! MCP servers and mail accounts, and signing in to them.

use axum::Json;
use axum::extract::{Path, Query, State};
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use dormouse_api::memory::NOTICE_HEADER;
use dormouse_api::tools::{Connection, NewConnection, Offer};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::App;
use crate::auth::Caller;
use crate::credentials::Credential;
use crate::error::{Error, Result};
use crate::extract::Body;

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(list_offers))
        .routes(routes!(list_connections))
        .routes(routes!(put_connection, delete_connection))
        .routes(routes!(try_connection))
        .routes(routes!(finish_sign_in))
}

fn notice_headers(notice: Option<String>) -> HeaderMap {
    let mut headers = HeaderMap::new();
    if let Some(value) = notice.and_then(|notice| HeaderValue::from_str(&notice).ok()) {
        headers.insert(NOTICE_HEADER, value);
    }
    headers
}

#[utoipa::path(get, path = "/api/v1/offers", responses((status = 200, body = [Offer])))]
async fn list_offers(_: Caller) -> Json<Vec<Offer>> {
    Json(dormouse_tools::offers())
}

#[utoipa::path(get, path = "/api/v1/connections", responses((status = 200, body = [Connection])))]
async fn list_connections(
    Caller(user): Caller,
    State(app): State<App>,
) -> Result<Json<Vec<Connection>>> {
    Ok(Json(app.tools.connections.list(&user.id).await?))
}

/// Stores it, in place of any of that name, and makes a local server's sandbox. It has no tools until it is connected.
/// The permissions and open approvals of the one that it replaces end. If that was a local server, the header
/// `Dormouse-Notice` says where its files are kept.
#[utoipa::path(put, path = "/api/v1/connections/{name}", params(("name" = String, Path)), request_body = NewConnection, responses((status = 201, body = Connection)))]
async fn put_connection(
    Caller(user): Caller,
    State(app): State<App>,
    Path(name): Path<String>,
    Body(new): Body<NewConnection>,
) -> Result<(StatusCode, HeaderMap, Json<Connection>)> {
    app.tools.check_namespace(&name)?;
    let allow = super::policy::rules(&app, &new.allow)?;
    let (added, notice) = app
        .tools
        .add_connection(&user.id, &name, new, allow)
        .await?;
    Ok((StatusCode::CREATED, notice_headers(notice), Json(added)))
}

/// With its keys, its sandbox, the rules that allow its tools, and its open approvals. For a local server, the header
/// `Dormouse-Notice` says where its files are kept.
#[utoipa::path(delete, path = "/api/v1/connections/{name}", params(("name" = String, Path)), responses((status = 204, description = "Deleted")))]
async fn delete_connection(
    Caller(user): Caller,
    State(app): State<App>,
    Path(name): Path<String>,
) -> Result<(StatusCode, HeaderMap)> {
    let notice = app.tools.remove_connection(&user.id, &name).await?;
    Ok((StatusCode::NO_CONTENT, notice_headers(notice)))
}

/// Tries it, and lists its tools again. The answer has a `problem` if that failed, and `sign_in` if its owner must.
#[utoipa::path(post, path = "/api/v1/connections/{name}/connect", params(("name" = String, Path)), responses((status = 200, body = Connection)))]
async fn try_connection(
    Caller(user): Caller,
    credential: Credential,
    State(app): State<App>,
    Path(name): Path<String>,
    headers: HeaderMap,
) -> Result<Json<Connection>> {
    let redirect = format!("{}/oauth/callback", app.origin_for(&headers));
    Ok(Json(
        app.tools
            .connections
            .connect(&user.id, &name, &redirect, &credential.revoked)
            .await?,
    ))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Answer {
    #[serde(default)]
    state: String,
    code: Option<String>,
    error: Option<String>,
    iss: Option<String>,
}

/// Where a service sends the owner's browser after they have signed in. The state is its proof, and works once.
#[utoipa::path(get, path = "/oauth/callback", security(()), params(Answer), responses((status = 200, content_type = "text/plain", description = "Connected")))]
async fn finish_sign_in(State(app): State<App>, Query(answer): Query<Answer>) -> Result<Response> {
    let finish = async move {
        let code = answer
            .code
            .as_deref()
            .ok_or(answer.error.as_deref().unwrap_or("it gave no code"));
        app.tools
            .finish_sign_in(&answer.state, answer.iss.as_deref(), code)
            .await
    };
    // A code works once, so its tokens must be stored even if the browser goes away.
    let finished = tokio::spawn(finish)
        .await
        .map_err(|error| Error::new(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))?;
    match finished? {
        Connection {
            name,
            problem: Some(why),
            ..
        } => Err(Error::new(
            StatusCode::BAD_GATEWAY,
            format!("you have signed in, but {name} does not work: {why}"),
        )),
        Connection { name, .. } => Ok(format!(
            "{name} is connected. Close this page, and go back to dormouse.\n"
        )
        .into_response()),
    }
}
