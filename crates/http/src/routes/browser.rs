//! Browsers' leases, profiles, grants for sites, and guidance. Pages are driven through tools.

use axum::Json;
use axum::extract::{Extension, Path, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use dormouse_api::browser::{Lease, NewLease, Profile, Released, SiteGrant};
use dormouse_base::LeaseId;
use dormouse_http_common::auth::ActingPrincipal;
use dormouse_http_common::cutoff::Cutoff;
use dormouse_http_common::error::{Error, Result};
use dormouse_http_common::extract::Body;
use dormouse_http_common::routes;
use dormouse_node::browsers;
use serde_json::Value;
use utoipa_axum::router::OpenApiRouter;

use super::live_view;
use crate::App;
use crate::devices::is_own_origin;
use crate::websocket::{self, MaybeUpgrade};

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(list_leases, acquire_lease))
        .routes(routes!(release_lease))
        .routes(routes!(watch_lease))
        .routes(routes!(list_profiles))
        .routes(routes!(delete_profile))
        .routes(routes!(list_site_grants, set_site_grant))
        .routes(routes!(list_guidance))
        .routes(routes!(forget_guidance))
}

/// Lists the browsers that the caller and their agents hold.
#[utoipa::path(get, path = "/api/v1/browser/leases", responses((status = 200, body = [Lease])))]
async fn list_leases(
    ActingPrincipal(principal): ActingPrincipal,
    State(app): State<App>,
) -> Json<Vec<Lease>> {
    let leases = app.browsers.leases(&principal, None);
    Json(leases.iter().map(|lease| lease.describe()).collect())
}

/// Starts a browser for the caller, in which they can sign in to sites.
///
/// The first lease builds the `browser` template.
#[utoipa::path(
    post,
    path = "/api/v1/browser/leases",
    request_body = NewLease,
    responses((status = 201, body = Lease))
)]
async fn acquire_lease(
    ActingPrincipal(principal): ActingPrincipal,
    State(app): State<App>,
    Body(new): Body<NewLease>,
) -> Result<(StatusCode, Json<Lease>)> {
    let lease = app.browsers.acquire(&principal, None, new).await?;
    Ok((StatusCode::CREATED, Json(lease)))
}

/// Ends a lease, whether the caller or one of their agents holds it.
///
/// For a writable lease, the response comes once the profile is saved.
#[utoipa::path(
    delete,
    path = "/api/v1/browser/leases/{lease}",
    params(("lease" = String, Path)),
    responses((status = 200, body = Released))
)]
async fn release_lease(
    ActingPrincipal(principal): ActingPrincipal,
    State(app): State<App>,
    Path(id): Path<LeaseId>,
) -> Result<Json<Released>> {
    let released = app.browsers.release(&principal, None, Some(&id)).await?;
    Ok(Json(released))
}

/// Opens a browser's live view, as a WebSocket.
///
/// Binary messages are JPEGs of the current tab. docs/owner/browser.md lists the JSON that goes
/// each way.
#[utoipa::path(
    get,
    path = "/api/v1/browser/leases/{lease}/live",
    params(("lease" = String, Path)),
    responses((status = 101, description = "Connected"))
)]
async fn watch_lease(
    ActingPrincipal(principal): ActingPrincipal,
    State(app): State<App>,
    Path(id): Path<LeaseId>,
    Extension(cutoff): Extension<Cutoff>,
    headers: HeaderMap,
    upgrade: MaybeUpgrade,
) -> Result<Response> {
    if is_own_origin(&app, &headers) == Some(false) {
        return Err(Error::new(
            StatusCode::FORBIDDEN,
            "only the app's own pages can watch a browser",
        ));
    }
    let lease = app.browsers.lease(&principal, None, Some(&id))?;
    let upgrade = websocket::accept(upgrade, live_view::MAX_MESSAGE_BYTES)?;

    Ok(upgrade.on_upgrade(move |socket| async move {
        cutoff.run(live_view::serve(socket, lease)).await;
    }))
}

/// Lists the caller's browser profiles.
#[utoipa::path(get, path = "/api/v1/browser/profiles", responses((status = 200, body = [Profile])))]
async fn list_profiles(
    ActingPrincipal(principal): ActingPrincipal,
    State(app): State<App>,
) -> Result<Json<Vec<Profile>>> {
    let profiles = app.browsers.profiles(&principal).await?;
    Ok(Json(profiles))
}

/// Deletes a profile with all its logins. This is refused while the profile has a lease.
#[utoipa::path(
    delete,
    path = "/api/v1/browser/profiles/{profile}",
    params(("profile" = String, Path)),
    responses((status = 204, description = "Deleted"))
)]
async fn delete_profile(
    ActingPrincipal(principal): ActingPrincipal,
    State(app): State<App>,
    Path(name): Path<String>,
) -> Result<StatusCode> {
    app.browsers.delete_profile(&principal, &name).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Lists the sites that the caller's agents have been granted.
#[utoipa::path(get, path = "/api/v1/browser/grants", responses((status = 200, body = [SiteGrant])))]
async fn list_site_grants(
    ActingPrincipal(principal): ActingPrincipal,
    State(app): State<App>,
) -> Result<Json<Vec<SiteGrant>>> {
    let grants = app.browsers.grants(&principal).await?;
    Ok(Json(grants))
}

/// Sets what an agent may do at a site. The grant counts from the agent's next step.
#[utoipa::path(
    put,
    path = "/api/v1/browser/grants",
    request_body = SiteGrant,
    responses((status = 204, description = "Stored"))
)]
async fn set_site_grant(
    ActingPrincipal(principal): ActingPrincipal,
    State(app): State<App>,
    Body(grant): Body<SiteGrant>,
) -> Result<StatusCode> {
    browsers::set_site_grant(&app, &principal, grant).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Returns what the caller's agents have recorded about using each site.
#[utoipa::path(
    get,
    path = "/api/v1/browser/guidance",
    responses((status = 200, description = "`notes` and `outcomes`, by site"))
)]
async fn list_guidance(
    ActingPrincipal(principal): ActingPrincipal,
    State(app): State<App>,
) -> Result<Json<Value>> {
    let guidance = app.browsers.guidance.export(&principal).await?;
    Ok(Json(guidance))
}

/// Deletes the guidance for one site.
#[utoipa::path(
    delete,
    path = "/api/v1/browser/guidance/{site}",
    params(("site" = String, Path)),
    responses((status = 204, description = "Deleted"))
)]
async fn forget_guidance(
    ActingPrincipal(principal): ActingPrincipal,
    State(app): State<App>,
    Path(site): Path<String>,
) -> Result<StatusCode> {
    app.browsers.guidance.forget(&principal, &site).await?;
    Ok(StatusCode::NO_CONTENT)
}
