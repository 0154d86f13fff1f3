//! Leases with their live view, profiles, grants for sites, and guidance. Pages are driven through tools.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::ws::rejection::WebSocketUpgradeRejection;
use axum::extract::ws::{Message, WebSocket, WebSocketUpgrade};
use axum::extract::{Extension, Path, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use dormouse_api::browser::{Lease, NewLease, Profile, Released, SiteGrant};
use dormouse_browser::ViewUpdate;
use futures_util::{SinkExt, StreamExt};
use serde_json::{Value, json};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::App;
use crate::auth::Holder;
use crate::cutoff::Cutoff;
use crate::devices::is_own_origin;
use crate::error::{Error, Result};
use crate::extract::Body;

const MAX_GESTURE: usize = 16 * 1024;
const BEAT: Duration = Duration::from_secs(15);
const SILENCE: Duration = Duration::from_secs(50);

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

#[utoipa::path(get, path = "/api/v1/browser/leases", responses((status = 200, body = [Lease])))]
async fn list_leases(Holder(whose): Holder, State(app): State<App>) -> Json<Vec<Lease>> {
    Json(
        app.browsers
            .leases(&whose, None)
            .iter()
            .map(|lease| lease.describe())
            .collect(),
    )
}

/// One of the caller's own, in which to sign in to sites. The first builds the `browser` template.
#[utoipa::path(post, path = "/api/v1/browser/leases", request_body = NewLease, responses((status = 201, body = Lease)))]
async fn acquire_lease(
    Holder(whose): Holder,
    State(app): State<App>,
    Body(new): Body<NewLease>,
) -> Result<(StatusCode, Json<Lease>)> {
    Ok((
        StatusCode::CREATED,
        Json(app.browsers.acquire(&whose, None, new).await?),
    ))
}

/// Whoever has it. It returns once a writable one's profile is saved.
#[utoipa::path(delete, path = "/api/v1/browser/leases/{lease}", params(("lease" = String, Path)), responses((status = 200, body = Released)))]
async fn release_lease(
    Holder(whose): Holder,
    State(app): State<App>,
    Path(id): Path<String>,
) -> Result<Json<Released>> {
    Ok(Json(app.browsers.release(&whose, None, Some(&id)).await?))
}

/// A WebSocket. Binary messages are JPEGs of the current tab. docs/owner/browser.md lists the JSON that goes each way.
#[utoipa::path(get, path = "/api/v1/browser/leases/{lease}/live", params(("lease" = String, Path)), responses((status = 101, description = "Connected")))]
async fn watch_lease(
    Holder(whose): Holder,
    State(app): State<App>,
    Path(id): Path<String>,
    Extension(cutoff): Extension<Cutoff>,
    headers: HeaderMap,
    upgrade: Result<WebSocketUpgrade, WebSocketUpgradeRejection>,
) -> Result<Response> {
    if is_own_origin(&app, &headers) == Some(false) {
        return Err(Error::new(
            StatusCode::FORBIDDEN,
            "only the app's own pages can watch a browser",
        ));
    }
    let lease = app.browsers.lease(&whose, None, Some(&id))?;
    let upgrade =
        upgrade.map_err(|refused| Error::new(StatusCode::UPGRADE_REQUIRED, refused.body_text()))?;
    let upgrade = upgrade
        .max_message_size(MAX_GESTURE)
        .max_frame_size(MAX_GESTURE);
    Ok(upgrade
        .on_upgrade(async move |socket| cutoff.run(carry(socket, lease)).await.unwrap_or_default()))
}

async fn carry(socket: WebSocket, lease: Arc<dormouse_browser::Lease>) {
    let ((mut to_client, mut from_client), (complain, mut problems)) =
        (socket.split(), tokio::sync::mpsc::channel(1));
    let say = |json: Value| Message::text(json.to_string());
    let outward = async {
        let (mut viewer, mut beats) = (lease.watch(), tokio::time::interval(BEAT));
        loop {
            let next = tokio::select! {
                _ = beats.tick() => to_client.feed(Message::Ping(Default::default())).await.map(|()| say(json!({})))?,
                Some(problem) = problems.recv() => say(json!({"problem": problem})),
                sight = viewer.next() => match sight {
                    ViewUpdate::Picture(jpeg) => Message::binary(jpeg),
                    ViewUpdate::Scene(scene) => say(json!({"scene": scene})),
                    ViewUpdate::Ended(why) => return to_client.send(say(json!({"ended": why}))).await,
                },
            };
            to_client.send(next).await?;
        }
    };
    let inward = async {
        while let Ok(Some(Ok(message))) = tokio::time::timeout(SILENCE, from_client.next()).await {
            let Message::Text(text) = message else {
                continue;
            };
            let obeyed = match serde_json::from_str(&text) {
                Ok(gesture) => lease.apply_gesture(gesture).await.map_err(|error| error.to_string()),
                Err(_) => Err("that message is no gesture".into()),
            };
            obeyed
                .err()
                .into_iter()
                .for_each(|problem: String| drop(complain.try_send(problem)));
        }
    };
    tokio::select! {
        _ = outward => {}
        () = inward => {}
    }
}

#[utoipa::path(get, path = "/api/v1/browser/profiles", responses((status = 200, body = [Profile])))]
async fn list_profiles(
    Holder(whose): Holder,
    State(app): State<App>,
) -> Result<Json<Vec<Profile>>> {
    Ok(Json(app.browsers.profiles(&whose).await?))
}

/// Forgets all its logins. It is refused while the profile has a lease.
#[utoipa::path(delete, path = "/api/v1/browser/profiles/{profile}", params(("profile" = String, Path)), responses((status = 204, description = "Deleted")))]
async fn delete_profile(
    Holder(whose): Holder,
    State(app): State<App>,
    Path(name): Path<String>,
) -> Result<StatusCode> {
    Ok(app
        .browsers
        .delete_profile(&whose, &name)
        .await
        .map(|()| StatusCode::NO_CONTENT)?)
}

#[utoipa::path(get, path = "/api/v1/browser/grants", responses((status = 200, body = [SiteGrant])))]
async fn list_site_grants(
    Holder(whose): Holder,
    State(app): State<App>,
) -> Result<Json<Vec<SiteGrant>>> {
    Ok(Json(app.browsers.grants(&whose).await?))
}

/// It counts from the agent's next step.
#[utoipa::path(put, path = "/api/v1/browser/grants", request_body = SiteGrant, responses((status = 204, description = "Stored")))]
async fn set_site_grant(
    Holder(whose): Holder,
    State(app): State<App>,
    Body(mut grant): Body<SiteGrant>,
) -> Result<StatusCode> {
    if grant.agent != "*"
        && app
            .agent
            .agents
            .get(&whose.owner.as_str().into(), &grant.agent)
            .await
            .is_err()
    {
        match app
            .sandboxes
            .find_for(&whose.owner, whose.end_user.as_deref(), &grant.agent)
        {
            Ok(sandbox) => grant.agent = sandbox.id.to_string(),
            Err(_) if grant.access.is_none() => {}
            Err(_) => {
                return Err(Error::new(
                    StatusCode::NOT_FOUND,
                    "you have no agent and no sandbox of that name",
                ));
            }
        }
    }
    Ok(app
        .browsers
        .set_grant(&whose, grant)
        .await
        .map(|()| StatusCode::NO_CONTENT)?)
}

#[utoipa::path(get, path = "/api/v1/browser/guidance", responses((status = 200, description = "`notes` and `outcomes`, by site")))]
async fn list_guidance(Holder(whose): Holder, State(app): State<App>) -> Result<Json<Value>> {
    Ok(Json(app.browsers.guidance.export(&whose).await?))
}

#[utoipa::path(delete, path = "/api/v1/browser/guidance/{site}", params(("site" = String, Path)), responses((status = 204, description = "Deleted")))]
async fn forget_guidance(
    Holder(whose): Holder,
    State(app): State<App>,
    Path(site): Path<String>,
) -> Result<StatusCode> {
    Ok(app
        .browsers
        .guidance
        .forget(&whose, &site)
        .await
        .map(|()| StatusCode::NO_CONTENT)?)
}
