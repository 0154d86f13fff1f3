//! Forwards an HTTP request to a port in a sandbox, and makes the guest's response safe to return.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{FromRequestParts, Request};
use axum::http::header::{CONNECTION, HOST};
use axum::http::{HeaderMap, HeaderValue, StatusCode, Version};
use axum::response::{IntoResponse, Response};
use dormouse_api::process::SANDBOX_HEADER;
use dormouse_base::SandboxId;
use dormouse_http_common::auth::OpenedByToken;
use dormouse_http_common::cutoff::Cutoff;
use dormouse_http_common::error::{Error, Result};
use dormouse_http_common::extract::header;
use dormouse_node::Node;
use dormouse_sandbox::{Sandbox, Visit};
use hyper::client::conn::http1;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;

use super::access::{Admission, Guard};
use super::headers;
use super::links::Links;

const MAX_BUFFER_BYTES: usize = 64 * 1024;

/// Admits and forwards the requests for previews. A `Proxy` is cheap to clone.
#[derive(Clone)]
pub struct Proxy {
    node: Arc<Node>,
    links: Arc<Links>,
}

impl Proxy {
    pub(crate) fn new(node: Arc<Node>) -> Self {
        let links = Arc::new(Links::new(node.clone()));
        Self { node, links }
    }

    pub(super) fn node(&self) -> &Node {
        &self.node
    }

    pub(crate) fn links(&self) -> &Links {
        &self.links
    }

    /// Serves a request that came to an origin which is the preview's alone.
    pub(super) async fn serve_on_own_origin(
        &self,
        id: &SandboxId,
        port: u16,
        mut request: Request,
    ) -> Result<Response> {
        let sandbox = self
            .node
            .sandboxes
            .get(id)
            .map_err(|error| Error::new(StatusCode::BAD_GATEWAY, error.to_string()))?;
        let admission = self.guard(&sandbox, port).admit(&mut request)?;
        if let Admission::Redirect(redirect) = admission {
            return Ok(redirect.into_response());
        }

        let mut response = forward(&self.node, &sandbox, port, request).await?;
        headers::confine_to_origin(response.headers_mut());
        if !sandbox.spec.public {
            // Over plain HTTP, nothing in a request shows that another preview's page is loading
            // this response as a script or an image.
            response.headers_mut().insert(
                "cross-origin-resource-policy",
                HeaderValue::from_static("same-origin"),
            );
        }
        Ok(response)
    }

    /// Serves a request whose headers name the sandbox and the port. As at E2B, the request goes
    /// to that port whatever its path.
    pub(super) async fn serve_by_header(&self, port: u16, request: Request) -> Result<Response> {
        let admitted = self.admitted_by_header(port, &request);
        let (mut head, body) = request.into_parts();
        let sandbox = match admitted {
            Some(sandbox) => sandbox,
            // The extractor words the refusal as E2B's clients expect it.
            None => {
                OpenedByToken::from_request_parts(&mut head, &self.node)
                    .await?
                    .0
            }
        };
        forward_as_ours(&self.node, &sandbox, port, Request::from_parts(head, body)).await
    }

    /// Returns the sandbox that the request's header names, if the request may reach its port.
    fn admitted_by_header(&self, port: u16, request: &Request) -> Option<Arc<Sandbox>> {
        let id = SandboxId::from(header(request.headers(), SANDBOX_HEADER)?);
        let sandbox = self.node.sandboxes.get(&id).ok()?;
        if !self.guard(&sandbox, port).admit_by_header(request) {
            return None;
        }
        Some(sandbox)
    }

    fn guard<'a>(&'a self, sandbox: &'a Sandbox, port: u16) -> Guard<'a> {
        Guard {
            node: &self.node,
            links: &self.links,
            sandbox,
            port,
        }
    }
}

/// Forwards a request that came to the server's own origin. The response gets none of that
/// origin's rights.
pub async fn forward_as_ours(
    node: &Node,
    sandbox: &Sandbox,
    port: u16,
    request: Request,
) -> Result<Response> {
    let mut response = forward(node, sandbox, port, request).await?;
    headers::make_inert(response.headers_mut());
    Ok(response)
}

/// Wakes the sandbox, and keeps it awake until the response has ended, or the connection that the
/// request was upgraded to.
async fn forward(node: &Node, sandbox: &Sandbox, port: u16, request: Request) -> Result<Response> {
    let (mut head, body) = request.into_parts();
    sandbox.admit_traffic().await?;
    headers::strip_our_secrets(node, sandbox, &mut head.headers).await?;
    override_host(sandbox, port, &mut head.headers);
    if head.version == Version::HTTP_2 {
        head.version = Version::HTTP_11;
    }
    let mut request = Request::from_parts(head, body);
    let cutoff = Cutoff::of(request.extensions());
    let client_upgrade = hyper::upgrade::on(&mut request);

    let (stream, visit) = sandbox.visit(port).await?;
    let visit = Arc::new(visit);
    let mut client = http1::Builder::new();
    client.max_buf_size(MAX_BUFFER_BYTES);
    let (mut sender, connection) = client
        .handshake(TokioIo::new(stream))
        .await
        .map_err(|error| no_answer(port, &error))?;

    let connection_visit = visit.clone();
    tokio::spawn(async move {
        // A failure shows in the response, or in its body.
        let _ = connection.with_upgrades().await;
        drop(connection_visit);
    });
    let mut response = sender
        .send_request(request)
        .await
        .map_err(|error| no_answer(port, &error))?;

    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        let guest_upgrade = hyper::upgrade::on(&mut response);
        tokio::spawn(cutoff.run(relay_upgraded(client_upgrade, guest_upgrade, visit)));
    } else {
        *response.version_mut() = Version::HTTP_11;
        response.headers_mut().remove(CONNECTION);
    }
    Ok(response.map(Body::new))
}

/// Replaces the request's `Host` with the one that the sandbox's spec asks for, if any. The
/// original goes into `X-Forwarded-Host`.
fn override_host(sandbox: &Sandbox, port: u16, headers: &mut HeaderMap) {
    let Some(template) = &sandbox.spec.request_host else {
        return;
    };
    let host = template.replace("${PORT}", &port.to_string());
    let Ok(host) = HeaderValue::from_str(&host) else {
        return;
    };
    if let Some(original) = headers.insert(HOST, host) {
        headers.append("x-forwarded-host", original);
    }
}

/// Copies bytes both ways until either side closes. The visit keeps the sandbox awake meanwhile.
async fn relay_upgraded(client: OnUpgrade, guest: OnUpgrade, _visit: Arc<Visit>) {
    let Ok(client) = client.await else {
        return;
    };
    let Ok(guest) = guest.await else {
        return;
    };
    let mut client = TokioIo::new(client);
    let mut guest = TokioIo::new(guest);
    if let Err(error) = tokio::io::copy_bidirectional(&mut client, &mut guest).await {
        tracing::debug!(%error, "an upgraded connection to a preview broke off");
    }
}

fn no_answer(port: u16, error: &hyper::Error) -> Error {
    let message = format!("port {port} gave no HTTP answer: {error}");
    Error::new(StatusCode::BAD_GATEWAY, message)
}
