//! A device's cookie, which counts only on requests from the app's own pages.
//!
//! `SameSite` is not enough for that: a preview may be the same site, on another port or a name below ours.

use axum::extract::{Request, State};
use axum::http::header::{HOST, ORIGIN, UPGRADE};
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use dormouse_store::Device;

use crate::App;
use crate::credentials::Credential;
use crate::error::{Error, Result};
use crate::extract::header;
use crate::previews::cookies;

const NAME: &str = "dormouse_device";
/// Over HTTPS. No other host, and no page in the clear, can set a cookie of this name.
const SECURE_NAME: &str = "__Host-dormouse_device";
/// The most that browsers allow. Each start of the app renews it.
const LIFE_SECONDS: u32 = 400 * 24 * 3600;
const SEEN_EVERY_MS: i64 = 3_600_000;
const MAX_COOKIES: usize = 8;
/// The app names the device that queued a message, since all tabs get the new cookie when one of them pairs again.
const QUEUED_BY: &str = "dormouse-queued-by";

/// In the extensions of a request that a device has made.
#[derive(Clone)]
pub struct Paired {
    pub device: Device,
    pub credential: Credential,
    /// A `Set-Cookie` that gives its cookie a new life.
    pub renewal: String,
}

fn cookie(secure: bool, value: &str, seconds: u32) -> String {
    let (name, flag) = if secure {
        (SECURE_NAME, "; Secure")
    } else {
        (NAME, "")
    };
    format!("{name}={value}; Max-Age={seconds}; Path=/; HttpOnly; SameSite=Strict{flag}")
}

fn is_secure(request: &HeaderMap) -> bool {
    header(request, ORIGIN.as_str()).is_some_and(|origin| origin.starts_with("https://"))
}

pub fn set_cookie(request: &HeaderMap, value: &str) -> String {
    cookie(is_secure(request), value, LIFE_SECONDS)
}

pub fn clear_cookie(request: &HeaderMap) -> String {
    cookie(is_secure(request), "", 0)
}

/// `None` if the request does not say where it comes from.
pub fn is_own_origin(app: &App, headers: &HeaderMap) -> Option<bool> {
    let is_ours = |origin: &str| {
        let host = origin.split_once("://").map(|(_, host)| host);
        app.public_url.as_deref() == Some(origin)
            || (host.is_some() && host == header(headers, HOST.as_str()))
    };
    let by_site =
        header(headers, "sec-fetch-site").map(|site| matches!(site, "same-origin" | "none"));
    by_site.or_else(|| header(headers, ORIGIN.as_str()).map(is_ours))
}

async fn find(app: &App, headers: &HeaderMap) -> Result<Option<Paired>> {
    let pairs: Vec<_> = cookies(headers)
        .filter_map(|cookie| str::from_utf8(cookie).ok()?.split_once('='))
        .collect();
    let mut found = Vec::new();
    for secure in [true, false] {
        let values: Vec<_> = pairs
            .iter()
            .filter(|(name, _)| *name == if secure { SECURE_NAME } else { NAME })
            .collect();
        if !found.is_empty() || values.len() > MAX_COOKIES {
            break;
        }
        for (_, value) in values {
            found.extend(
                app.store
                    .device_with_cookie(value)
                    .await?
                    .map(|device| (device, value, secure)),
            );
        }
    }
    // A preview's script can add a cookie of its own, to have the owner act in another's account.
    let Ok([(device, value, secure)]) = <[_; 1]>::try_from(found) else {
        return Ok(None);
    };
    let Some(credential) = app.credentials.get(&device.id) else {
        return Ok(None);
    };
    Ok(Some(Paired {
        device,
        credential,
        renewal: cookie(secure, value, LIFE_SECONDS),
    }))
}

pub async fn recognise(
    State(app): State<App>,
    mut request: Request,
    next: Next,
) -> Result<Response> {
    let is_static =
        !request.uri().path().starts_with("/api/") && crate::app::has(request.uri().path());
    let found = if is_static {
        None
    } else {
        find(&app, request.headers()).await?
    };
    let Some(paired) = found else {
        return Ok(next.run(request).await);
    };
    // Over plain HTTP a browser does not say where a GET comes from, but no other page can read its answer.
    let only_reads = request.method().is_safe() && !request.headers().contains_key(UPGRADE);
    if !is_own_origin(&app, request.headers()).unwrap_or(only_reads) {
        return Err(Error::new(
            StatusCode::FORBIDDEN,
            "a device's cookie counts only on requests from the app's own pages",
        ));
    }
    if header(request.headers(), QUEUED_BY).is_some_and(|device| paired.device.id != device) {
        return Err(Error::new(
            StatusCode::CONFLICT,
            "this was queued before the device was paired again",
        ));
    }
    if dormouse_base::now() - paired.device.seen_at > SEEN_EVERY_MS {
        let _ = app.store.mark_device_seen(&paired.device.id).await; // A full disk must not keep the owner out.
    }
    request.extensions_mut().insert(paired);
    Ok(next.run(request).await)
}
