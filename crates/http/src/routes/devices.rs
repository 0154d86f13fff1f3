//! Pairing, devices, and their push messages.

use crate::devices::web_push::Subscription;
use axum::Json;
use axum::extract::{Extension, FromRequest, Path, Request, State};
use axum::http::header::SET_COOKIE;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{AppendHeaders, IntoResponse};
use dormouse_api::device::{
    Device, NewDevice, OfferedHarness, Pairing, Presence, PushSubscription, Session,
};
use dormouse_api::units::timestamp;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::App;
use crate::auth::{Caller, ThisDevice};
use crate::credentials::Credential;
use crate::devices::{self, Paired, Pairings};
use crate::error::{Error, Result};
use crate::extract::{Body, promptly};

const MAX_NAME: usize = 80;

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(create_pairing))
        .routes(routes!(list_devices, pair_device))
        .routes(routes!(sign_out))
        .routes(routes!(get_session))
        .routes(routes!(subscribe, unsubscribe, test_push))
        .routes(routes!(set_presence))
}

fn describe(device: dormouse_store::Device) -> Device {
    let (created_at, seen_at) = (timestamp(device.created_at), timestamp(device.seen_at));
    Device {
        id: device.id.into(),
        name: device.name,
        paired_by: device.issuer,
        push: device.push.is_some(),
        created_at,
        seen_at,
    }
}

/// A link and a code with which a device can sign in as the caller, for ten minutes. That device ends with the caller's key or device.
#[utoipa::path(post, path = "/api/v1/pairings", responses((status = 201, body = Pairing)))]
async fn create_pairing(
    _: Caller,
    issuer: Credential,
    State(app): State<App>,
    headers: HeaderMap,
) -> Result<(StatusCode, Json<Pairing>)> {
    let (token, code) = app.devices.pairings.issue(&issuer);
    let url = format!("{}/#/pair/{token}", app.origin_for(&headers));
    let qr = qrcode::QrCode::with_error_correction_level(&url, qrcode::EcLevel::L)
        .map_err(Error::invalid)?;
    let qr = qr
        .to_colors()
        .chunks(qr.width())
        .map(|row| row.iter().map(|dot| dot.select('#', ' ')).collect())
        .collect();
    let expires_at =
        timestamp(dormouse_base::now() + Pairings::LIFE.as_secs().cast_signed() * 1000);
    Ok((
        StatusCode::CREATED,
        Json(Pairing {
            url,
            code,
            qr,
            expires_at,
        }),
    ))
}

/// Trades a link's token or a code for a cookie.
#[utoipa::path(post, path = "/api/v1/devices", security(()), request_body = NewDevice,
    responses((status = 201, body = Device), (status = 429, description = "There have been too many wrong codes")))]
async fn pair_device(
    State(app): State<App>,
    earlier: Option<Extension<Paired>>,
    headers: HeaderMap,
    request: Request,
) -> Result<impl IntoResponse> {
    // Another site could else sign the owner's browser in to an account of its own.
    if devices::is_own_origin(&app, &headers) == Some(false) {
        return Err(Error::new(
            StatusCode::FORBIDDEN,
            "only the app's own pages can pair a browser",
        ));
    }
    let Body(new) = promptly(Body::<NewDevice>::from_request(request, &())).await?;
    let invitation = app.devices.pairings.redeem(&new.token)?;
    let earlier = earlier.map(|Extension(paired)| paired.device);
    // The earlier device is signed out below, which would take the new one with it.
    if earlier
        .as_ref()
        .is_some_and(|earlier| app.credentials.depends_on(&invitation.issuer, &earlier.id))
    {
        return Err(Error::new(
            StatusCode::CONFLICT,
            "this device is signed in already, and that code came from it or from a device that it paired",
        ));
    }
    let name: String = new
        .name
        .chars()
        .filter(|letter| !letter.is_control())
        .take(MAX_NAME)
        .collect();
    let Some((device, credential, cookie)) = app
        .credentials
        .add_device(&invitation.issuer, name.trim())
        .await?
    else {
        return Err(Error::new(
            StatusCode::UNAUTHORIZED,
            "the key or device that made that code has been revoked",
        ));
    };
    app.devices.pairings.note_paired(&invitation, &credential);
    // Its cookie is being replaced, and it would go on getting pushes.
    if let Some(earlier) = earlier {
        app.credentials
            .sign_out(&earlier.owner, &earlier.id)
            .await?;
    }
    Ok((
        StatusCode::CREATED,
        [(SET_COOKIE, devices::set_cookie(&headers, &cookie))],
        Json(describe(device)),
    ))
}

#[utoipa::path(get, path = "/api/v1/devices", responses((status = 200, body = [Device])))]
async fn list_devices(Caller(user): Caller, State(app): State<App>) -> Result<Json<Vec<Device>>> {
    Ok(Json(
        app.store
            .devices(&user.id)
            .await?
            .into_iter()
            .map(describe)
            .collect(),
    ))
}

/// Ends its cookie and all that it obtained: devices that it paired, codes, tokens, links, webhooks and open connections.
#[utoipa::path(delete, path = "/api/v1/devices/{id}", params(("id" = String, Path)), responses((status = 204, description = "Signed out")))]
async fn sign_out(
    Caller(user): Caller,
    State(app): State<App>,
    Path(id): Path<String>,
    paired: Option<Extension<Paired>>,
    headers: HeaderMap,
) -> Result<impl IntoResponse> {
    if !app.credentials.sign_out(&user.id, &id).await? {
        return Err(Error::new(
            StatusCode::NOT_FOUND,
            format!("there is no device `{id}`"),
        ));
    }
    let own = paired
        .filter(|paired| paired.device.id == id)
        .map(|_| (SET_COOKIE, devices::clear_cookie(&headers)));
    Ok((StatusCode::NO_CONTENT, AppendHeaders(own)))
}

/// Who is asking, and what they can make an agent of.
#[utoipa::path(get, path = "/api/v1/session", responses((status = 200, body = Session)))]
async fn get_session(
    Caller(user): Caller,
    State(app): State<App>,
    paired: Option<Extension<Paired>>,
) -> Result<impl IntoResponse> {
    let offer = |name: String, installed, api: Option<dormouse_templates::ModelApi>| {
        let (host, secret) = api.map(|api| (api.host, api.secret)).unzip();
        OfferedHarness {
            name,
            installed,
            secret,
            host,
        }
    };
    let mut harnesses: Vec<_> = app
        .library
        .harnesses()
        .await?
        .into_iter()
        .map(|harness| offer(harness.name, true, harness.spec.api))
        .collect();
    for name in dormouse_templates::installable() {
        if !harnesses.iter().any(|harness| harness.name == name) {
            harnesses.push(offer(
                name.into(),
                false,
                dormouse_templates::model_api(name),
            ));
        }
    }
    harnesses.sort_by(|a, b| a.name.cmp(&b.name));
    harnesses.push(offer(dormouse_chat::SHELL_AGENT.into(), true, None));
    let (device, renewal) = paired
        .map(|Extension(paired)| (paired.device.id, (SET_COOKIE, paired.renewal)))
        .unzip();
    let session = Session {
        user: user.name,
        operator: user.operator,
        device: device.map(String::from),
        push_key: app.devices.sender.public_key(),
        harnesses,
        certificate_problem: app
            .https
            .as_ref()
            .filter(|_| user.operator)
            .and_then(|https| https.status().problem),
    };
    Ok((AppendHeaders(renewal), Json(session)))
}

#[utoipa::path(put, path = "/api/v1/session/push", security(("cookie" = [])), request_body = PushSubscription,
    responses((status = 204, description = "Stored")))]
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
    app.devices
        .sender
        .request(&subscription, "check", b"")
        .map_err(Error::invalid)?;
    app.store
        .set_device_push(
            &device.id,
            Some(&serde_json::json!(subscription).to_string()),
        )
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

#[utoipa::path(delete, path = "/api/v1/session/push", security(("cookie" = [])), responses((status = 204, description = "Removed")))]
async fn unsubscribe(ThisDevice(device): ThisDevice, State(app): State<App>) -> Result<StatusCode> {
    Ok(app
        .store
        .set_device_push(&device.id, None)
        .await
        .map(|()| StatusCode::NO_CONTENT)?)
}

/// Sends this device a message now, to see that pushes work.
#[utoipa::path(post, path = "/api/v1/session/push", security(("cookie" = [])), responses((status = 204, description = "The service has it")))]
async fn test_push(ThisDevice(device): ThisDevice, State(app): State<App>) -> Result<StatusCode> {
    let sent = devices::send_test(&app, &device).await;
    sent.map(|()| StatusCode::NO_CONTENT)
        .map_err(|error| Error::new(StatusCode::BAD_GATEWAY, error.to_string()))
}

#[utoipa::path(post, path = "/api/v1/session/presence", security(("cookie" = [])), request_body = Presence,
    responses((status = 204, description = "Noted")))]
async fn set_presence(
    ThisDevice(device): ThisDevice,
    State(app): State<App>,
    Body(presence): Body<Presence>,
) -> StatusCode {
    app.devices
        .set_visible(&device.id, presence.visible, presence.clock);
    StatusCode::NO_CONTENT
}
