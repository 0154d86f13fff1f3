//! The ways in to a sandbox's ports: links to previews, and plain TCP.

use axum::Json;
use axum::extract::{Extension, Path, Query, Request, State};
use axum::http::header::{CONNECTION, HOST, UPGRADE};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode};
use axum::response::IntoResponse;
use dormouse_api::network::{NewPreview, Preview, PreviewLink, TUNNEL};
use dormouse_api::units::timestamp;
use hyper_util::rt::TokioIo;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::auth::OwnSandbox;
use crate::config::PreviewDomain;
use crate::credentials::Credential;
use crate::cutoff::Cutoff;
use crate::e2b::{Page, Paging, by_time};
use crate::error::{Error, Result};
use crate::extract::{Body, header};
use crate::https::Secure;
use crate::{App, previews};

const DAY: u64 = 24 * 3600;

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(create_preview, list_preview_links))
        .routes(routes!(withdraw_preview_link))
        .routes(routes!(close_preview))
        .routes(routes!(open_tunnel))
}

fn port_in(text: &str) -> Result<u16> {
    text.parse()
        .ok()
        .filter(|&port| port > 0)
        .ok_or_else(|| Error::invalid("a port is a number from 1 to 65535"))
}

/// A link to an HTTP or WebSocket server in the sandbox. Following it wakes the sandbox; asking for it does not.
#[utoipa::path(post, path = "/api/v1/sandboxes/{id}/previews", params(("id" = String, Path)), request_body = NewPreview,
    responses((status = 200, body = Preview)))]
async fn create_preview(
    OwnSandbox(sandbox): OwnSandbox,
    issuer: Credential,
    State(app): State<App>,
    secure: Option<Extension<Secure>>,
    headers: HeaderMap,
    Body(new): Body<NewPreview>,
) -> Result<Json<Preview>> {
    let (id, port) = (&sandbox.id, port_in(&new.port.to_string())?);
    let seconds =
        Some(new.seconds.unwrap_or(DAY)).filter(|seconds| (1..=365 * DAY).contains(seconds));
    let seconds =
        seconds.ok_or_else(|| Error::invalid("a preview's token works for a second to a year"))?;
    // The name by which the caller reaches this server is the one that is known to work for them.
    let server = header(&headers, HOST.as_str()).and_then(|host| host.parse::<Authority>().ok());
    let server = server.ok_or_else(|| Error::invalid("the request needs a `Host` header"))?;
    let same_port = server
        .port()
        .map(|port| format!(":{port}"))
        .unwrap_or_default();
    let named = match &app.preview_domain {
        Some(PreviewDomain {
            scheme: Some(scheme),
            name,
        }) => Some(format!("{scheme}://{port}-{id}.{name}")),
        Some(PreviewDomain { scheme: None, name }) if secure.is_none() => {
            Some(format!("http://{port}-{id}.{name}{same_port}"))
        }
        Some(PreviewDomain { scheme: None, name }) => {
            let may_have_wildcard = app.https.as_ref().is_some_and(|https| !https.is_ordered());
            may_have_wildcard.then(|| format!("https://{port}-{id}.{name}{same_port}"))
        }
        None if secure.is_some() => None,
        None => ["localhost", "127.0.0.1", "[::1]"]
            .contains(&server.host())
            .then(|| format!("http://{port}-{id}.localhost{same_port}")),
    };
    let origin = match (new.own_port, named) {
        (None | Some(false), Some(named)) => named,
        (Some(false), None) => {
            return Err(Error::invalid(
                "this server has no `server.preview_domain` to name previews by",
            ));
        }
        _ => {
            let (scheme, host) = app
                .https
                .as_ref()
                .map_or(("http", server.host()), |https| ("https", &https.domain));
            format!(
                "{scheme}://{host}:{}",
                app.previews.open(&app, &sandbox, port).await?
            )
        }
    };
    if sandbox.spec.public {
        return Ok(Json(Preview {
            id: None,
            url: origin + "/",
            token: None,
            expires_at: None,
        }));
    }
    let (link, token) = app
        .preview_links
        .create(&app, &issuer, &sandbox, port, seconds)
        .await?;
    let url = format!("{origin}/?{}={token}", previews::QUERY);
    Ok(Json(Preview {
        id: Some(link.id),
        url,
        token: Some(token),
        expires_at: Some(timestamp(link.expires_at)),
    }))
}

/// The links that still work, oldest first. Their tokens are left out, or a device could keep a link that outlasts it.
#[utoipa::path(get, path = "/api/v1/sandboxes/{id}/previews", params(("id" = String, Path), Paging),
    responses((status = 200, body = [PreviewLink])))]
async fn list_preview_links(
    OwnSandbox(sandbox): OwnSandbox,
    State(app): State<App>,
    Query(paging): Query<Paging>,
) -> Result<Page<PreviewLink>> {
    let links = app.preview_links.of_sandbox(&sandbox.id);
    paging.page(
        links.into_iter().map(|link| {
            (
                by_time(link.row.created_at, &link.row.id),
                describe(link.row),
            )
        }),
        false,
    )
}

fn describe(link: dormouse_store::PreviewLinkRow) -> PreviewLink {
    PreviewLink {
        id: link.id,
        port: link.port,
        made_by: link.issuer,
        created_at: timestamp(link.created_at),
        expires_at: timestamp(link.expires_at),
    }
}

/// Ends one link, with its cookies and its open connections.
#[utoipa::path(delete, path = "/api/v1/sandboxes/{id}/previews/links/{link}", params(("id" = String, Path), ("link" = String, Path)),
    responses((status = 204, description = "Withdrawn")))]
async fn withdraw_preview_link(
    OwnSandbox(sandbox): OwnSandbox,
    State(app): State<App>,
    Path((_, id)): Path<(String, String)>,
) -> Result<StatusCode> {
    if !app
        .preview_links
        .withdraw(&app, &sandbox.id, |link| link.id == id)
        .await?
    {
        return Err(Error::new(
            StatusCode::NOT_FOUND,
            format!("this sandbox has no preview link `{id}`"),
        ));
    }
    Ok(StatusCode::NO_CONTENT)
}

/// Withdraws every link to a port, and closes the host's port if the preview has one of its own.
#[utoipa::path(delete, path = "/api/v1/sandboxes/{id}/previews/{port}", params(("id" = String, Path), ("port" = u16, Path)),
    responses((status = 204, description = "Closed")))]
async fn close_preview(
    OwnSandbox(sandbox): OwnSandbox,
    State(app): State<App>,
    Path((_, port)): Path<(String, String)>,
) -> Result<StatusCode> {
    let port = port_in(&port)?;
    let had_links = app
        .preview_links
        .withdraw(&app, &sandbox.id, |link| link.port == port)
        .await?;
    let had_own_port = app.previews.close(&app, &sandbox.id, port).await?;
    if !had_links && !had_own_port {
        return Err(Error::new(
            StatusCode::NOT_FOUND,
            format!("port {port} has no link, and no port of its own on the host"),
        ));
    }
    Ok(StatusCode::NO_CONTENT)
}

/// With `Upgrade: tcp`, the connection becomes one to the port. It wakes the sandbox, and keeps it awake.
#[utoipa::path(get, path = "/api/v1/sandboxes/{id}/ports/{port}", params(("id" = String, Path), ("port" = u16, Path)),
    responses((status = 101, description = "Connected"), (status = 502, description = "Nothing listens there")))]
async fn open_tunnel(
    OwnSandbox(sandbox): OwnSandbox,
    Path((_, port)): Path<(String, String)>,
    Extension(cutoff): Extension<Cutoff>,
    request: Request,
) -> Result<impl IntoResponse> {
    if !header(request.headers(), UPGRADE.as_str())
        .is_some_and(|protocol| protocol.eq_ignore_ascii_case(TUNNEL))
    {
        return Err(Error::new(
            StatusCode::UPGRADE_REQUIRED,
            format!("this route needs `Upgrade: {TUNNEL}`"),
        ));
    }
    let (mut inner, visit) = sandbox.visit(port_in(&port)?).await?;
    tokio::spawn(cutoff.run(async move {
        let _visit = visit;
        if let Ok(outer) = hyper::upgrade::on(request).await {
            let _ = tokio::io::copy_bidirectional(&mut TokioIo::new(outer), &mut inner).await; // Either side may end it.
        }
    }));
    Ok((
        StatusCode::SWITCHING_PROTOCOLS,
        [(CONNECTION, "upgrade"), (UPGRADE, TUNNEL)],
    ))
}
