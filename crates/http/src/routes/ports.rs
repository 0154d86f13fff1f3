//! Routes that lead to a sandbox's ports: links to previews, and plain TCP tunnels.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::{Extension, Path, Query, Request, State};
use axum::http::header::{CONNECTION, HOST, UPGRADE};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode};
use axum::response::IntoResponse;
use dormouse_api::network::{NewPreview, Preview, PreviewLink, TUNNEL};
use dormouse_api::units::timestamp;
use dormouse_base::PreviewLinkId;
use dormouse_http_common::auth::{Authenticated, OwnSandbox};
use dormouse_http_common::cutoff::Cutoff;
use dormouse_http_common::error::{Error, Result};
use dormouse_http_common::extract::{Body, header};
use dormouse_http_common::paging::{Page, Paging, by_time};
use dormouse_http_common::routes;
use dormouse_link::Stream;
use dormouse_sandbox::Visit;
use dormouse_store::PreviewLinkRow;
use hyper_util::rt::TokioIo;
use utoipa_axum::router::OpenApiRouter;

use crate::https::OverOwnTls;
use crate::previews::{self, Origins, PreviewOptions};
use crate::state::App;

const DEFAULT_LINK_SECONDS: u64 = 24 * 3600;
const MAX_LINK_SECONDS: u64 = 365 * 24 * 3600;

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(create_preview, list_preview_links))
        .routes(routes!(withdraw_preview_link))
        .routes(routes!(close_preview))
        .routes(routes!(open_tunnel))
}

/// Makes a link to an HTTP or WebSocket server in the sandbox.
///
/// Following the link wakes the sandbox. Making the link does not.
#[utoipa::path(
    post,
    path = "/api/v1/sandboxes/{id}/previews",
    params(("id" = String, Path)),
    request_body = NewPreview,
    responses((status = 200, body = Preview)),
)]
async fn create_preview(
    OwnSandbox(sandbox): OwnSandbox,
    Authenticated(issuer): Authenticated,
    State(app): State<App>,
    secure: Option<Extension<OverOwnTls>>,
    headers: HeaderMap,
    Body(new): Body<NewPreview>,
) -> Result<Json<Preview>> {
    let options = PreviewOptions {
        port: check_port(new.port)?,
        own_port: new.own_port,
        lifetime: link_lifetime(new.seconds)?,
        origins: Origins {
            preview_domain: app.preview_domain(),
            https: app.https().map(Arc::as_ref),
            server: server_name(&headers)?,
            is_secure: secure.is_some(),
        },
    };
    let listeners = app.previews();
    let links = app.preview_links();
    let preview = previews::create(listeners, links, &issuer, &sandbox, &options).await?;
    Ok(Json(preview))
}

/// Lists the sandbox's preview links that still work, oldest first.
///
/// Their tokens are left out, so that a device cannot obtain a link that outlasts it.
#[utoipa::path(
    get,
    path = "/api/v1/sandboxes/{id}/previews",
    params(("id" = String, Path), Paging),
    responses((status = 200, body = [PreviewLink])),
)]
async fn list_preview_links(
    OwnSandbox(sandbox): OwnSandbox,
    State(app): State<App>,
    Query(paging): Query<Paging>,
) -> Result<Page<PreviewLink>> {
    let links = app.preview_links().of_sandbox(&sandbox.id);
    let items = links.into_iter().map(|link| {
        let position = by_time(link.row.created_at, &link.row.id);
        (position, describe(link.row))
    });
    paging.ascending(items)
}

/// Withdraws one preview link. Its cookies stop working, and its open connections are closed.
#[utoipa::path(
    delete,
    path = "/api/v1/sandboxes/{id}/previews/links/{link}",
    params(("id" = String, Path), ("link" = String, Path)),
    responses((status = 204, description = "The link is withdrawn")),
)]
async fn withdraw_preview_link(
    OwnSandbox(sandbox): OwnSandbox,
    State(app): State<App>,
    Path((_, id)): Path<(String, PreviewLinkId)>,
) -> Result<StatusCode> {
    let links = app.preview_links();
    let existed = links.withdraw(&sandbox.id, |link| link.id == id).await?;
    if !existed {
        let message = format!("this sandbox has no preview link `{id}`");
        return Err(Error::new(StatusCode::NOT_FOUND, message));
    }
    Ok(StatusCode::NO_CONTENT)
}

/// Withdraws every link to a port, and closes the host's port if the preview has one of its own.
#[utoipa::path(
    delete,
    path = "/api/v1/sandboxes/{id}/previews/{port}",
    params(("id" = String, Path), ("port" = u16, Path)),
    responses((status = 204, description = "The preview is closed")),
)]
async fn close_preview(
    OwnSandbox(sandbox): OwnSandbox,
    State(app): State<App>,
    Path((_, port)): Path<(String, String)>,
) -> Result<StatusCode> {
    let port = parse_port(&port)?;
    let had_links = app
        .preview_links()
        .withdraw(&sandbox.id, |link| link.port == port)
        .await?;
    let had_own_port = app.previews().close(&sandbox.id, port).await?;

    if !had_links && !had_own_port {
        let message = format!("port {port} has no link, and no port of its own on the host");
        return Err(Error::new(StatusCode::NOT_FOUND, message));
    }
    Ok(StatusCode::NO_CONTENT)
}

/// Turns this connection into a TCP connection to a port in the sandbox.
///
/// The request needs `Upgrade: tcp`. The tunnel wakes the sandbox, and keeps it awake.
#[utoipa::path(
    get,
    path = "/api/v1/sandboxes/{id}/ports/{port}",
    params(("id" = String, Path), ("port" = u16, Path)),
    responses(
        (status = 101, description = "The tunnel is open"),
        (status = 502, description = "Nothing listens on the port"),
    ),
)]
async fn open_tunnel(
    OwnSandbox(sandbox): OwnSandbox,
    Path((_, port)): Path<(String, String)>,
    Extension(cutoff): Extension<Cutoff>,
    request: Request,
) -> Result<impl IntoResponse> {
    if !asks_for_tunnel(request.headers()) {
        let message = format!("this route needs `Upgrade: {TUNNEL}`");
        return Err(Error::new(StatusCode::UPGRADE_REQUIRED, message));
    }
    let port = parse_port(&port)?;

    let (guest, visit) = sandbox.visit(port).await?;
    tokio::spawn(cutoff.run(relay_tunnel(request, guest, visit)));
    let headers = [(CONNECTION, "upgrade"), (UPGRADE, TUNNEL)];
    Ok((StatusCode::SWITCHING_PROTOCOLS, headers))
}

fn asks_for_tunnel(headers: &HeaderMap) -> bool {
    let protocol = header(headers, UPGRADE.as_str()).unwrap_or_default();
    protocol.eq_ignore_ascii_case(TUNNEL)
}

/// Copies bytes both ways until either side closes. The visit keeps the sandbox awake meanwhile.
async fn relay_tunnel(request: Request, mut guest: Stream, _visit: Visit) {
    let Ok(client) = hyper::upgrade::on(request).await else {
        return;
    };
    let mut client = TokioIo::new(client);
    if let Err(error) = tokio::io::copy_bidirectional(&mut client, &mut guest).await {
        tracing::debug!(%error, "a tunnel broke off");
    }
}

fn parse_port(text: &str) -> Result<u16> {
    let port = text.parse().map_err(|_| invalid_port())?;
    check_port(port)
}

fn check_port(port: u16) -> Result<u16> {
    if port == 0 {
        return Err(invalid_port());
    }
    Ok(port)
}

fn invalid_port() -> Error {
    Error::invalid("a port is a number from 1 to 65535")
}

fn link_lifetime(seconds: Option<u64>) -> Result<Duration> {
    let seconds = seconds.unwrap_or(DEFAULT_LINK_SECONDS);
    if !(1..=MAX_LINK_SECONDS).contains(&seconds) {
        let message = "a preview's token works for a second to a year";
        return Err(Error::invalid(message));
    }
    Ok(Duration::from_secs(seconds))
}

/// The name and port by which the caller has reached the server.
fn server_name(headers: &HeaderMap) -> Result<Authority> {
    header(headers, HOST.as_str())
        .and_then(|host| host.parse::<Authority>().ok())
        .ok_or_else(|| Error::invalid("the request needs a `Host` header"))
}

fn describe(link: PreviewLinkRow) -> PreviewLink {
    PreviewLink {
        id: link.id.into(),
        port: link.port,
        made_by: link.issuer.into(),
        created_at: timestamp(link.created_at),
        expires_at: timestamp(link.expires_at),
    }
}
