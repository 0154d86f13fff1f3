//! A paired device's cookie, which counts only on requests from the app's own pages.
//!
//! `SameSite` is not enough for that: a preview may be the same site, on another port or under a
//! name below ours.

use axum::extract::{Request, State};
use axum::http::header::{HOST, ORIGIN, UPGRADE};
use axum::http::{HeaderMap, Method, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use dormouse_base::CredentialId;
use dormouse_http_common::auth::PairedDevice;
use dormouse_http_common::error::{Error, Result};
use dormouse_http_common::extract::header;
use dormouse_node::Node;
use dormouse_store::Device;

use crate::cookies;
use crate::state::App;

/// The longest life that browsers allow a cookie. Each start of the app renews it.
const COOKIE_MAX_AGE_SECONDS: u32 = 400 * 24 * 3600;
/// How old a device's time of last use may get before a request updates it.
const SEEN_INTERVAL_MS: i64 = 3_600_000;
/// The most cookies of one name that are looked up in the store for one request.
const MAX_COOKIES: usize = 8;
/// The header in which the app names the device that queued a message. It is needed because all
/// tabs get the new cookie when one of them pairs again.
const QUEUED_BY_HEADER: &str = "dormouse-queued-by";

/// The two forms of a device's cookie.
#[derive(Clone, Copy)]
enum CookieKind {
    /// For HTTPS. No other host, and no page over plain HTTP, can set a cookie of its name.
    Secure,
    Plain,
}

impl CookieKind {
    /// The kind that the page which made a request can keep.
    fn for_request(headers: &HeaderMap) -> Self {
        match header(headers, ORIGIN.as_str()) {
            Some(origin) if origin.starts_with("https://") => Self::Secure,
            _ => Self::Plain,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Secure => "__Host-dormouse_device",
            Self::Plain => "dormouse_device",
        }
    }

    /// Builds the value of a `Set-Cookie` header.
    fn set(self, value: &str, max_age_seconds: u32) -> String {
        let name = self.name();
        let secure = match self {
            Self::Secure => "; Secure",
            Self::Plain => "",
        };
        format!(
            "{name}={value}; Max-Age={max_age_seconds}; Path=/; HttpOnly; SameSite=Strict{secure}"
        )
    }
}

/// The `Set-Cookie` value that signs the requesting browser in.
pub(crate) fn set_cookie(request: &HeaderMap, value: &str) -> String {
    CookieKind::for_request(request).set(value, COOKIE_MAX_AGE_SECONDS)
}

/// The `Set-Cookie` value that deletes the requesting browser's cookie.
pub(crate) fn clear_cookie(request: &HeaderMap) -> String {
    CookieKind::for_request(request).set("", 0)
}

/// Whether a request comes from the app's own pages, or `None` if the request does not say.
pub(crate) fn is_own_origin(node: &Node, headers: &HeaderMap) -> Option<bool> {
    if let Some(site) = header(headers, "sec-fetch-site") {
        return Some(matches!(site, "same-origin" | "none"));
    }
    let origin = header(headers, ORIGIN.as_str())?;
    if node.public_url.as_deref() == Some(origin) {
        return Some(true);
    }
    let Some((_scheme, origin_host)) = origin.split_once("://") else {
        return Some(false);
    };
    Some(header(headers, HOST.as_str()) == Some(origin_host))
}

/// Refuses a request that says it comes from another origin. `action` completes the message "only
/// the app's own pages can …".
pub(crate) fn refuse_other_origins(node: &Node, headers: &HeaderMap, action: &str) -> Result<()> {
    if is_own_origin(node, headers) == Some(false) {
        tracing::info!(action, "request from another origin refused");
        let message = format!("only the app's own pages can {action}");
        return Err(Error::new(StatusCode::FORBIDDEN, message));
    }
    Ok(())
}

/// Middleware that adds a [`PairedDevice`] to the extensions of a request that has a device's
/// cookie.
pub async fn recognise(
    State(app): State<App>,
    mut request: Request,
    next: Next,
) -> Result<Response> {
    if is_asset(&app, request.uri().path()) {
        return Ok(next.run(request).await);
    }
    let paired = find_paired(&app, request.headers()).await?;
    if let Some(paired) = paired {
        check_cookie_use(&app, &paired.device, request.method(), request.headers())?;
        mark_seen(&app, &paired.device).await;
        request.extensions_mut().insert(paired);
    }
    Ok(next.run(request).await)
}

fn is_asset(app: &App, path: &str) -> bool {
    !path.starts_with("/api/") && app.assets().find(path).is_some()
}

/// Finds the one device that the request's cookies name. A secure cookie outranks a plain one.
async fn find_paired(node: &Node, headers: &HeaderMap) -> Result<Option<PairedDevice>> {
    for kind in [CookieKind::Secure, CookieKind::Plain] {
        let values = cookies::values(headers, kind.name());
        if values.len() > MAX_COOKIES {
            return Ok(None);
        }

        let mut known = Vec::new();
        for value in values {
            if let Some(device) = node.store.device_with_cookie(value).await? {
                known.push((device, value));
            }
        }
        // A preview's script can add a cookie of its own, to make the owner act in another's
        // account.
        if known.len() > 1 {
            tracing::debug!("ignoring the cookies of several devices in one request");
            return Ok(None);
        }
        let Some((device, value)) = known.pop() else {
            continue;
        };

        let Some(credential) = node.credentials.get(&CredentialId::from(&device.id)) else {
            return Ok(None);
        };
        return Ok(Some(PairedDevice {
            device,
            credential,
            renewal: kind.set(value, COOKIE_MAX_AGE_SECONDS),
        }));
    }
    Ok(None)
}

/// Refuses a request that has the device's cookie, but was not made by the app as that device.
fn check_cookie_use(
    node: &Node,
    device: &Device,
    method: &Method,
    headers: &HeaderMap,
) -> Result<()> {
    // Over plain HTTP a browser does not say where a GET comes from, but no other page can read
    // the response.
    let only_reads = method.is_safe() && !headers.contains_key(UPGRADE);
    let is_allowed = is_own_origin(node, headers).unwrap_or(only_reads);
    if !is_allowed {
        tracing::info!(device = %device.id, "cookie from another origin refused");
        let message = "a device's cookie counts only on requests from the app's own pages";
        return Err(Error::new(StatusCode::FORBIDDEN, message));
    }

    if let Some(queued_by) = header(headers, QUEUED_BY_HEADER)
        && device.id != queued_by
    {
        let message = "this was queued before the device was paired again";
        return Err(Error::new(StatusCode::CONFLICT, message));
    }
    Ok(())
}

async fn mark_seen(node: &Node, device: &Device) {
    if dormouse_base::now() - device.seen_at <= SEEN_INTERVAL_MS {
        return;
    }
    // A full disk must not lock the owner out.
    if let Err(error) = node.store.mark_device_seen(&device.id).await {
        tracing::warn!(device = %device.id, %error, "the device's last use was not recorded");
    }
}
