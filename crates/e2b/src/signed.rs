//! E2B's signed URLs, which let someone who has no token read or write one file.
//!
//! A client signs one with its access token, so the URL ends with the key or device that fetched that token.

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
use dormouse_sandbox::Sandbox;

use crate::App;
use crate::auth::Inside;
use crate::credentials::Scope;
use crate::cutoff::Cutoff;
use crate::error::{Error, Result};
use crate::extract::{header, query_values};

/// The sandbox that the request's signature opens, or with none its access token.
pub struct InsideOrSigned(pub Arc<Sandbox>);

impl FromRequestParts<App> for InsideOrSigned {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self> {
        let value = |name| query_values(parts.uri.query(), name).next();
        let Some(signature) = value("signature") else {
            return Inside::from_request_parts(parts, app)
                .await
                .map(|inside| Self(inside.0));
        };
        let refused = |why| Error::new(StatusCode::UNAUTHORIZED, why);
        let (path, user, expiry) = (
            value("path").unwrap_or_default(),
            value("username").unwrap_or_default(),
            value("signature_expiration"),
        );
        // A colon would let the parts of what is signed be cut another way.
        if value("archive").is_some() || user.contains(&b':') {
            return Err(refused("a signature is for one file, as one user"));
        }
        let given = String::from_utf8_lossy(&signature).replace(' ', "+");
        let action: &[u8] = if parts.method == Method::POST {
            b"write"
        } else {
            b"read"
        };
        let named = header(&parts.headers, SANDBOX_HEADER);
        let is_signed_with = |token: String| {
            let signed: Vec<_> = [&path, action, &user, token.as_bytes()]
                .into_iter()
                .chain(expiry.as_deref())
                .collect();
            let right =
                STANDARD_NO_PAD.encode(digest::digest(&digest::SHA256, &signed.join(&b':')));
            constant_time::verify_slices_are_equal(
                format!("v1_{right}").as_bytes(),
                given.as_bytes(),
            )
            .is_ok()
        };
        // The URL does not say whose token signed it, so each of the owner's credentials is tried.
        let signer_for = |sandbox: &Sandbox| {
            let mut credentials = app.credentials.of_user(&sandbox.owner).into_iter();
            credentials.find(|one| {
                is_signed_with(
                    app.credentials
                        .sandbox_token(one, Scope::Access, &sandbox.id),
                )
            })
        };
        let wrong = || {
            refused(
                "the signature is wrong, its key or device has been revoked, or its sandbox is gone",
            )
        };
        // Under `E2B_SANDBOX_URL` such a URL names no sandbox.
        let found = app.sandboxes.search(|sandbox| {
            named.is_none_or(|id| sandbox.id == id) && signer_for(sandbox).is_some()
        });
        let sandbox = found.ok_or_else(wrong)?;
        let signer = signer_for(sandbox.as_ref()).ok_or_else(wrong)?;
        Cutoff::of(&parts.extensions).arm(&signer.revoked);
        let seconds = |text: Vec<u8>| {
            String::from_utf8_lossy(&text)
                .parse::<i64>()
                .unwrap_or_default()
        };
        if expiry
            .map(seconds)
            .is_some_and(|expiry| expiry < dormouse_base::now() / 1000)
        {
            return Err(refused("signature is already expired"));
        }
        Inside::admit(Ok(sandbox))
            .await
            .map(|inside| Self(inside.0))
    }
}

/// A signed URL is made to be handed to a page of another site, and no cookie counts there.
pub async fn allow_pages(request: Request, next: Next) -> Response {
    if request.uri().path() != "/files"
        || query_values(request.uri().query(), "signature")
            .next()
            .is_none()
    {
        return next.run(request).await;
    }
    let allowed =
        ["origin", "headers", "methods"].map(|what| (format!("access-control-allow-{what}"), "*"));
    match *request.method() {
        Method::OPTIONS => (StatusCode::NO_CONTENT, allowed).into_response(),
        _ => (allowed, next.run(request).await).into_response(),
    }
}
