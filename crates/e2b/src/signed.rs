//! E2B's signed URLs, which let someone who has no token read or write one file.
//!
//! A client signs a URL with its access token. So the URL stops working when the key or device
//! that fetched that token is revoked.

use std::sync::Arc;

use aws_lc_rs::{constant_time, digest};
use axum::extract::{FromRequestParts, Request};
use axum::http::request::Parts;
use axum::http::{Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use dormouse_api::process::SANDBOX_HEADER;
use dormouse_http_common::auth::OpenedByToken;
use dormouse_http_common::auth::bind_to;
use dormouse_http_common::error::{Error, Result};
use dormouse_http_common::extract::header;
use dormouse_node::Node;
use dormouse_node::credentials::{Credential, Scope};
use dormouse_sandbox::Sandbox;

use crate::query::query_value;

const ALLOW_ANY_SITE: [(&str, &str); 3] = [
    ("access-control-allow-origin", "*"),
    ("access-control-allow-headers", "*"),
    ("access-control-allow-methods", "*"),
];

/// The sandbox that the request's signature opens, or its access token if it has no signature.
pub struct OpenedByTokenOrSignature(pub Arc<Sandbox>);

impl FromRequestParts<Arc<Node>> for OpenedByTokenOrSignature {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, node: &Arc<Node>) -> Result<Self> {
        let OpenedByToken(sandbox) = match SignedUrl::parse(parts)? {
            Some(url) => {
                let sandbox = authorize(node, parts, &url)?;
                OpenedByToken::admit(Ok(sandbox)).await?
            }
            None => OpenedByToken::from_request_parts(parts, node).await?,
        };
        Ok(Self(sandbox))
    }
}

/// A signature, and the parts of the request that it covers.
struct SignedUrl {
    path: Vec<u8>,
    action: &'static str,
    user: Vec<u8>,
    /// The time in Unix seconds, as the text that was signed.
    expiry: Option<Vec<u8>>,
    signature: String,
}

impl SignedUrl {
    /// Returns `None` if the request has no signature.
    fn parse(parts: &Parts) -> Result<Option<Self>> {
        let uri = &parts.uri;
        let Some(signature) = query_value(uri, "signature") else {
            return Ok(None);
        };

        // The signed fields are joined with colons, so a colon in the user's name would let the
        // same text be split into other fields.
        let user = query_value(uri, "username").unwrap_or_default();
        if query_value(uri, "archive").is_some() || user.contains(&b':') {
            return Err(unauthorized("a signature is for one file, as one user"));
        }

        let is_upload = parts.method == Method::POST;
        Ok(Some(Self {
            path: query_value(uri, "path").unwrap_or_default(),
            action: if is_upload { "write" } else { "read" },
            user,
            expiry: query_value(uri, "signature_expiration"),
            // A `+` of Base64 that the client did not escape has been decoded as a space.
            signature: String::from_utf8_lossy(&signature).replace(' ', "+"),
        }))
    }

    fn is_signed_with(&self, token: &str) -> bool {
        let mut fields = vec![
            self.path.as_slice(),
            self.action.as_bytes(),
            self.user.as_slice(),
            token.as_bytes(),
        ];
        fields.extend(self.expiry.as_deref());

        let hash = digest::digest(&digest::SHA256, &fields.join(&b':'));
        let expected = format!("v1_{}", STANDARD_NO_PAD.encode(hash));
        constant_time::verify_slices_are_equal(expected.as_bytes(), self.signature.as_bytes())
            .is_ok()
    }

    /// The URL does not say whose token signed it, so each of the owner's credentials is tried.
    fn find_signer(&self, node: &Node, sandbox: &Sandbox) -> Option<Credential> {
        let credentials = &node.credentials;
        let candidates = credentials.of_user(&sandbox.owner);
        candidates.into_iter().find(|credential| {
            let token = credentials.sandbox_token(credential, Scope::Access, &sandbox.id);
            self.is_signed_with(&token)
        })
    }

    /// An expiry that is not a number counts as past.
    fn has_expired(&self) -> bool {
        let Some(expiry) = &self.expiry else {
            return false;
        };
        let seconds: i64 = String::from_utf8_lossy(expiry).parse().unwrap_or_default();
        seconds < dormouse_base::now() / 1000
    }
}

/// Finds the sandbox that a signed URL opens, and makes the request end if its signer is revoked.
fn authorize(node: &Node, parts: &Parts, url: &SignedUrl) -> Result<Arc<Sandbox>> {
    // Under `E2B_SANDBOX_URL` a signed URL names no sandbox, and then every sandbox is tried.
    let named = header(&parts.headers, SANDBOX_HEADER);
    let found = node.sandboxes.search(|sandbox| {
        named.is_none_or(|id| sandbox.id == id) && url.find_signer(node, sandbox).is_some()
    });
    let sandbox = found.ok_or_else(wrong_signature)?;

    let signer = url
        .find_signer(node, &sandbox)
        .ok_or_else(wrong_signature)?;
    bind_to(&signer, parts);

    if url.has_expired() {
        return Err(unauthorized("signature is already expired"));
    }
    Ok(sandbox)
}

fn wrong_signature() -> Error {
    unauthorized(
        "the signature is wrong, its key or device has been revoked, or its sandbox is gone",
    )
}

fn unauthorized(reason: &str) -> Error {
    tracing::debug!(%reason, "signed URL refused");
    Error::new(StatusCode::UNAUTHORIZED, reason)
}

/// Middleware that lets pages of any site use a signed URL.
///
/// A signed URL is made to be handed to such a page, and no cookie counts on its route.
pub async fn allow_signed_urls(request: Request, next: Next) -> Response {
    let uri = request.uri();
    let is_signed = uri.path() == "/files" && query_value(uri, "signature").is_some();
    if !is_signed {
        return next.run(request).await;
    }
    if request.method() == Method::OPTIONS {
        return (StatusCode::NO_CONTENT, ALLOW_ANY_SITE).into_response();
    }
    (ALLOW_ANY_SITE, next.run(request).await).into_response()
}
