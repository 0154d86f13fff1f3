//! Who may see a sandbox's port.

use axum::extract::Request;
use axum::http::header::{ACCEPT, CACHE_CONTROL, HOST, LOCATION, ORIGIN, SET_COOKIE};
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use dormouse_sandbox::Sandbox;
use tokio_util::sync::CancellationToken;

use super::headers::{TRAFFIC_HEADER, cookies};
use crate::App;
use crate::auth::access_token_holder;
use crate::credentials::Scope;
use crate::cutoff::Cutoff;
use crate::error::{Error, Result};
use crate::extract::header;

/// The name of the token in a link.
pub const QUERY: &str = "dormouse_token";
/// The code interpreter's. A link to any public port shows the sandbox's id, which must not be enough to run code.
const RUNS_CODE: (u16, &str) = (49999, "/execute");

/// Returns what signals the revocation of the token in the request's headers, if that token opens the port.
fn token_in_headers(
    app: &App,
    sandbox: &str,
    port: u16,
    request: &Request,
) -> Option<CancellationToken> {
    if let Some(token) = header(request.headers(), TRAFFIC_HEADER) {
        if let Some(credential) =
            app.credentials
                .check_sandbox_token(token, Scope::Traffic, sandbox)
        {
            return Some(credential.revoked);
        }
        if let Some(link) = app.preview_links.check(app, token, sandbox, port) {
            return Some(link.ended);
        }
    }
    access_token_holder(app, request.headers(), sandbox).map(|credential| credential.revoked)
}

/// Whether the port is public or a header's token opens it. A request that needed a token ends with that token.
pub fn admit_by_header(app: &App, sandbox: &Sandbox, port: u16, request: &Request) -> bool {
    if sandbox.spec.public && (port, request.uri().path()) != RUNS_CODE {
        return true;
    }
    let Some(revoked) = token_in_headers(app, &sandbox.id, port, request) else {
        return false;
    };
    Cutoff::of(request.extensions()).arm(&revoked);
    true
}

/// Takes the token out of the request's URL. A browser that came by a link is sent back to the same page with a
/// cookie, so that the token stays neither in its address bar nor in what the page can read.
pub fn admit(
    app: &App,
    sandbox: &Sandbox,
    port: u16,
    request: &mut Request,
) -> Result<Option<Response>> {
    let (id, name) = (
        &sandbox.id,
        format!("dormouse_preview_{port}_{}", sandbox.id),
    );
    let pairs = request
        .uri()
        .query()
        .into_iter()
        .flat_map(|query| query.split('&'));
    let (tokens, rest): (Vec<_>, Vec<_>) =
        pairs.partition(|pair| pair.split('=').next() == Some(QUERY));
    let linked = tokens
        .iter()
        .filter_map(|pair| pair.split_once('='))
        .find_map(|(_, token)| {
            let link = app.preview_links.check(app, token, id, port)?;
            let seconds = link.time_left().as_secs() + 1;
            Some((
                link,
                format!("{name}={token}; Max-Age={seconds}; Path=/; HttpOnly; SameSite=Lax"),
            ))
        });
    let clean = format!(
        "{}{}{}",
        request.uri().path(),
        if rest.is_empty() { "" } else { "?" },
        rest.join("&")
    );
    *request.uri_mut() = clean.parse().map_err(Error::invalid)?;

    let headers = request.headers();
    let cutoff = Cutoff::of(request.extensions());
    if let Some((link, cookie)) = linked {
        cutoff.arm(&link.ended);
        let is_page = request.method() == Method::GET
            && header(headers, ACCEPT.as_str())
                .is_some_and(|accepted| accepted.contains("text/html"));
        let secure = if header(headers, "x-forwarded-proto") == Some("https") {
            "; Secure"
        } else {
            ""
        };
        // A path that starts with two slashes would name another host.
        let location = format!("/{}", clean.trim_start_matches(['/', '\\']));
        let headers = [
            (LOCATION, location),
            (SET_COOKIE, cookie + secure),
            (CACHE_CONTROL, "no-store".into()),
        ];
        return Ok(is_page.then(|| (StatusCode::SEE_OTHER, headers).into_response()));
    }
    if admit_by_header(app, sandbox, port, request) {
        return Ok(None);
    }
    let remembered = cookies(headers)
        .filter_map(|cookie| str::from_utf8(cookie).ok()?.split_once('='))
        .filter(|(given, _)| *given == name)
        .find_map(|(_, token)| app.preview_links.check(app, token, id, port));
    let Some(link) = remembered else {
        let why = format!(
            "this preview needs a link that has not expired or been withdrawn; `dormouse preview {id} {port}` prints one"
        );
        return Err(Error::new(StatusCode::FORBIDDEN, why));
    };
    if !is_from_itself(request) {
        return Err(Error::new(
            StatusCode::FORBIDDEN,
            "this preview does not answer pages of other origins",
        ));
    }
    cutoff.arm(&link.ended);
    Ok(None)
}

/// Another sandbox's preview is the same site, so a browser would send the cookie along for its pages too.
fn is_from_itself(request: &Request) -> bool {
    let get = |name: &str| header(request.headers(), name);
    let origin = get(ORIGIN.as_str()).map(|origin| origin.split_once("://").map(|(_, host)| host));
    let is_visit = request.method() == Method::GET && get("sec-fetch-mode") == Some("navigate");
    match get("sec-fetch-site") {
        Some("same-origin" | "none") => true,
        Some(_) => is_visit,
        None => origin.is_none_or(|origin| origin.is_some() && origin == get(HOST.as_str())),
    }
}
