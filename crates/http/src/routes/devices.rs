//! Routes for pairing devices and signing them out, and for a device's session and push messages.

use axum::Json;
use axum::extract::{Extension, FromRequest, Path, Request, State};
use axum::http::header::SET_COOKIE;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{AppendHeaders, IntoResponse};
use dormouse_api::device::{
    Device, NewDevice, OfferedHarness, Pairing, Presence, PushSubscription, Session,
};
use dormouse_api::units::timestamp;
use dormouse_base::DeviceId;
use dormouse_http_common::auth::{ActingAsSelf, Authenticated, PairedDevice, ThisDevice};
use dormouse_http_common::error::{Error, Result};
use dormouse_http_common::extract::{Body, promptly};
use dormouse_http_common::links::origin_for;
use dormouse_http_common::routes;
use dormouse_node::push;
use dormouse_node::push::web_push::Subscription;
use dormouse_templates::{Library, ModelApi};
use qrcode::{EcLevel, QrCode};
use utoipa_axum::router::OpenApiRouter;

use crate::devices;
use crate::pairings::Pairings;
use crate::state::App;

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(create_pairing))
        .routes(routes!(list_devices, pair_device))
        .routes(routes!(sign_out))
        .routes(routes!(get_session))
        .routes(routes!(subscribe, unsubscribe, test_push))
        .routes(routes!(set_presence))
}

/// Makes a link and a code with which a device can sign in as the caller.
///
/// Both work for ten minutes. The new device is signed out when the caller's own key or device is
/// revoked.
#[utoipa::path(post, path = "/api/v1/pairings", responses((status = 201, body = Pairing)))]
async fn create_pairing(
    _: ActingAsSelf,
    Authenticated(issuer): Authenticated,
    State(app): State<App>,
    headers: HeaderMap,
) -> Result<(StatusCode, Json<Pairing>)> {
    let issued = app.pairings().issue(&issuer);
    let url = format!("{}/#/pair/{}", origin_for(&app, &headers), issued.token);
    let lifetime_ms = Pairings::LIFETIME.as_secs().cast_signed() * 1000;
    let pairing = Pairing {
        qr: qr_rows(&url)?,
        url,
        code: issued.code,
        expires_at: timestamp(dormouse_base::now() + lifetime_ms),
    };
    Ok((StatusCode::CREATED, Json(pairing)))
}

/// Pairs the calling browser: trades a link's token or a code for a cookie.
#[utoipa::path(
    post,
    path = "/api/v1/devices",
    security(()),
    request_body = NewDevice,
    responses(
        (status = 201, body = Device),
        (status = 429, description = "There have been too many wrong codes"),
    ),
)]
async fn pair_device(
    State(app): State<App>,
    paired: Option<Extension<PairedDevice>>,
    headers: HeaderMap,
    request: Request,
) -> Result<impl IntoResponse> {
    // Another site could otherwise sign the owner's browser in to an account of its own.
    devices::refuse_other_origins(&app, &headers, "pair a browser")?;
    let Body(new) = promptly(Body::<NewDevice>::from_request(request, &())).await?;

    let replaced = paired.map(|Extension(paired)| paired.device);
    let signed_in = app
        .pairings()
        .pair(&app.credentials, &new.token, &new.name, replaced.as_ref())
        .await?;

    let cookie = devices::set_cookie(&headers, &signed_in.cookie);
    let device = describe(signed_in.device);
    Ok((StatusCode::CREATED, [(SET_COOKIE, cookie)], Json(device)))
}

/// Lists the caller's paired devices, oldest first.
#[utoipa::path(get, path = "/api/v1/devices", responses((status = 200, body = [Device])))]
async fn list_devices(
    ActingAsSelf(user): ActingAsSelf,
    State(app): State<App>,
) -> Result<Json<Vec<Device>>> {
    let devices = app.store.devices(&user.id).await?;
    Ok(Json(devices.into_iter().map(describe).collect()))
}

/// Signs a device out.
///
/// This revokes the device's cookie and all that the device obtained: the devices that it paired,
/// and its codes, tokens, links, webhooks and open connections.
#[utoipa::path(
    delete,
    path = "/api/v1/devices/{id}",
    params(("id" = String, Path)),
    responses((status = 204, description = "The device is signed out")),
)]
async fn sign_out(
    ActingAsSelf(user): ActingAsSelf,
    State(app): State<App>,
    Path(id): Path<DeviceId>,
    paired: Option<Extension<PairedDevice>>,
    headers: HeaderMap,
) -> Result<impl IntoResponse> {
    let existed = app.credentials.sign_out(&user.id, &id).await?;
    if !existed {
        let message = format!("there is no device `{id}`");
        return Err(Error::new(StatusCode::NOT_FOUND, message));
    }

    let is_this_device = paired.is_some_and(|paired| paired.device.id == id);
    let clear_cookie = is_this_device.then(|| (SET_COOKIE, devices::clear_cookie(&headers)));
    Ok((StatusCode::NO_CONTENT, AppendHeaders(clear_cookie)))
}

/// Says who the caller is, and which harnesses they can make an agent of.
///
/// A device's cookie is renewed by the response.
#[utoipa::path(get, path = "/api/v1/session", responses((status = 200, body = Session)))]
async fn get_session(
    ActingAsSelf(user): ActingAsSelf,
    State(app): State<App>,
    paired: Option<Extension<PairedDevice>>,
) -> Result<impl IntoResponse> {
    let harnesses = offered_harnesses(&app.library).await?;
    let certificate_problem = match app.https() {
        Some(https) if user.operator => https.status().problem,
        _ => None,
    };
    let session = Session {
        user: user.name,
        operator: user.operator,
        device: paired.as_ref().map(|paired| paired.device.id.to_string()),
        push_key: app.push.sender.public_key(),
        harnesses,
        certificate_problem,
    };

    let renewal = paired.map(|Extension(paired)| (SET_COOKIE, paired.renewal));
    Ok((AppendHeaders(renewal), Json(session)))
}

/// Stores the calling device's subscription to push messages.
#[utoipa::path(
    put,
    path = "/api/v1/session/push",
    security(("cookie" = [])),
    request_body = PushSubscription,
    responses((status = 204, description = "The subscription is stored")),
)]
async fn subscribe(
    ThisDevice(device): ThisDevice,
    State(app): State<App>,
    Body(given): Body<PushSubscription>,
) -> Result<StatusCode> {
    let subscription = Subscription {
        endpoint: given.endpoint,
        p256dh: given.keys.p256dh,
        auth: given.keys.auth,
    };
    push::subscribe(app.node(), &device.id, &subscription).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Removes the calling device's subscription to push messages.
#[utoipa::path(
    delete,
    path = "/api/v1/session/push",
    security(("cookie" = [])),
    responses((status = 204, description = "The subscription is removed")),
)]
async fn unsubscribe(ThisDevice(device): ThisDevice, State(app): State<App>) -> Result<StatusCode> {
    push::unsubscribe(app.node(), &device.id).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Sends the calling device a push message now, to show that push messages work.
#[utoipa::path(
    post,
    path = "/api/v1/session/push",
    security(("cookie" = [])),
    responses((status = 204, description = "The push service has accepted the message")),
)]
async fn test_push(ThisDevice(device): ThisDevice, State(app): State<App>) -> Result<StatusCode> {
    push::send_test(app.node(), &device)
        .await
        .map_err(|error| Error::new(StatusCode::BAD_GATEWAY, error.to_string()))?;
    Ok(StatusCode::NO_CONTENT)
}

/// Reports whether the app is visible on the calling device. Push messages wait until it is not.
#[utoipa::path(
    post,
    path = "/api/v1/session/presence",
    security(("cookie" = [])),
    request_body = Presence,
    responses((status = 204, description = "The report is noted")),
)]
async fn set_presence(
    ThisDevice(device): ThisDevice,
    State(app): State<App>,
    Body(presence): Body<Presence>,
) -> StatusCode {
    app.push
        .set_visible(&device.id, presence.visible, presence.clock);
    StatusCode::NO_CONTENT
}

fn describe(device: dormouse_store::Device) -> Device {
    Device {
        id: device.id.into(),
        name: device.name,
        paired_by: device.issuer.into(),
        push: device.push.is_some(),
        created_at: timestamp(device.created_at),
        seen_at: timestamp(device.seen_at),
    }
}

/// Draws a URL as a QR code, with a string for each row and `#` for each dark module.
fn qr_rows(url: &str) -> Result<Vec<String>> {
    let code = QrCode::with_error_correction_level(url, EcLevel::L).map_err(Error::invalid)?;
    let mut rows = Vec::new();
    for row in code.to_colors().chunks(code.width()) {
        let row: String = row.iter().map(|color| color.select('#', ' ')).collect();
        rows.push(row);
    }
    Ok(rows)
}

/// The harnesses that are installed or can be, sorted by name, and then the shell.
async fn offered_harnesses(library: &Library) -> Result<Vec<OfferedHarness>> {
    let mut offered: Vec<OfferedHarness> = Vec::new();
    for harness in library.harnesses().await? {
        offered.push(installed_harness(harness.name, harness.spec.api));
    }
    for name in dormouse_templates::installable() {
        if offered.iter().any(|harness| harness.name == name) {
            continue;
        }
        offered.push(OfferedHarness {
            installed: false,
            ..installed_harness(name.into(), dormouse_templates::model_api(name))
        });
    }
    offered.sort_by(|a, b| a.name.cmp(&b.name));

    offered.push(installed_harness(dormouse_chat::SHELL_AGENT.into(), None));
    Ok(offered)
}

fn installed_harness(name: String, model_api: Option<ModelApi>) -> OfferedHarness {
    let (host, secret) = model_api.map(|api| (api.host, api.secret)).unzip();
    OfferedHarness {
        name,
        installed: true,
        secret,
        host,
    }
}
