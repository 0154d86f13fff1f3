//! Picks the requests for a sandbox's port out of those that come to the server's own listeners.

use axum::extract::{Request, State};
use axum::http::header::HOST;
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use dormouse_api::process::{OWN_PORT, PORT_HEADER, SANDBOX_HEADER};
use dormouse_base::SandboxId;
use dormouse_http_common::error::{Error, Result};
use dormouse_http_common::extract::header;

use super::proxy::Proxy;

/// Middleware that sends a request for a sandbox's port to that port, and any other to the routes.
///
/// [`OWN_PORT`] stands for a sandbox's processes and files, which the routes serve.
pub async fn divert(
    State(proxy): State<Proxy>,
    mut request: Request,
    next: Next,
) -> Result<Response> {
    if let Some((sandbox, port)) = named_by_host(request.headers()) {
        if port != OWN_PORT {
            return proxy.serve_on_own_origin(&sandbox, port, request).await;
        }
        confine_to_sandbox_routes(&mut request, &sandbox)?;
        return Ok(next.run(request).await);
    }

    match port_in_header(request.headers())? {
        None | Some(OWN_PORT) => Ok(next.run(request).await),
        Some(port) => proxy.serve_by_header(port, request).await,
    }
}

/// Parses a host of the form `<port>-<sandbox>.<domain>`, under whatever domain leads here.
fn named_by_host(headers: &HeaderMap) -> Option<(SandboxId, u16)> {
    let host = header(headers, HOST.as_str())?;
    let (first_label, _domain) = host.split_once('.')?;
    let (port, id) = first_label.split_once('-')?;
    let port = port.parse().ok()?;

    let id = id.to_ascii_lowercase();
    if !looks_like_sandbox_id(&id) {
        return None;
    }
    Some((SandboxId::from(id), port))
}

fn looks_like_sandbox_id(text: &str) -> bool {
    let Some(digits) = text.strip_prefix('s') else {
        return false;
    };
    digits.len() >= 16 && digits.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Refuses any path but those of a sandbox's processes and files. Those routes look for the
/// sandbox in a header, so it is named there.
fn confine_to_sandbox_routes(request: &mut Request, sandbox: &SandboxId) -> Result<()> {
    let path = request.uri().path();
    let is_sandbox_route = matches!(path, "/health" | "/envs" | "/files")
        || path.starts_with("/process.Process/")
        || path.starts_with("/filesystem.Filesystem/");
    if !is_sandbox_route {
        let message = "this host has only a sandbox's processes and files";
        return Err(Error::new(StatusCode::NOT_FOUND, message));
    }

    let id = HeaderValue::from_str(sandbox.as_str()).map_err(Error::invalid)?;
    request.headers_mut().insert(SANDBOX_HEADER, id);
    Ok(())
}

fn port_in_header(headers: &HeaderMap) -> Result<Option<u16>> {
    let Some(text) = header(headers, PORT_HEADER) else {
        return Ok(None);
    };
    match text.parse::<u16>() {
        Ok(port @ 1..) => Ok(Some(port)),
        _ => Err(Error::invalid(
            "`E2b-Sandbox-Port` must be a number from 1 to 65535",
        )),
    }
}
