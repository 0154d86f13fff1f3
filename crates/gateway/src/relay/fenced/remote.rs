//! Reads refs and objects from the forge, so that no check rests on what the guest says of them.

use std::collections::BTreeMap;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use http_body_util::{BodyExt, Limited};
use hyper::Request;
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, USER_AGENT};
use secrecy::{ExposeSecret, SecretString};

use crate::fence::fetch::{self, Files};
use crate::fence::objects::{Format, Id};
use crate::{Gateway, RequestError};

const TIMEOUT: Duration = Duration::from_secs(120);
const MAX_REPLY: usize = 64 << 20;

/// No variant quotes the forge's reply, which could repeat the token.
#[derive(Debug, thiserror::Error)]
pub enum RemoteError {
    #[error("the forge cannot be reached: {0}")]
    Unreachable(#[from] RequestError),
    #[error("the forge answered {0}")]
    Status(hyper::StatusCode),
    #[error("the forge's answer is cut short, or over {} MiB", MAX_REPLY >> 20)]
    Truncated,
    #[error("the forge did not send what was asked for, in version 2 of git's protocol")]
    Unanswered,
}

/// One repository at a forge.
pub struct Remote<'a> {
    pub gateway: &'a Gateway,
    /// The repository's `git-upload-pack` endpoint.
    pub url: String,
    pub token: &'a SecretString,
    pub format: Format,
}

impl Remote<'_> {
    /// The commits of the refs whose names start with one of `prefixes`.
    pub async fn refs(&self, prefixes: &[&str]) -> Result<BTreeMap<String, Id>, RemoteError> {
        let reply = self
            .post(fetch::refs_request(self.format, prefixes))
            .await?;
        fetch::read_refs(&reply).ok_or(RemoteError::Unanswered)
    }

    /// Returns a pack that has the `wanted` objects, and the trees below them.
    pub async fn pack(&self, wanted: &[Id]) -> Result<Bytes, RemoteError> {
        match self.request_pack(wanted, Files::OnlyNamed).await {
            // A forge may have filters turned off.
            Err(RemoteError::Unanswered | RemoteError::Status(_)) => {
                self.request_pack(wanted, Files::All).await
            }
            outcome => outcome,
        }
    }

    async fn request_pack(&self, wanted: &[Id], files: Files) -> Result<Bytes, RemoteError> {
        let reply = self
            .post(fetch::objects_request(self.format, wanted, files))
            .await?;
        let pack = fetch::read_pack(&reply).ok_or(RemoteError::Unanswered)?;
        Ok(pack.into())
    }

    async fn post(&self, body: Vec<u8>) -> Result<Bytes, RemoteError> {
        let login = format!("x-access-token:{}", self.token.expose_secret());
        let request = Request::post(self.url.as_str())
            .header(
                AUTHORIZATION,
                format!("Basic {}", BASE64_STANDARD.encode(login)),
            )
            .header(CONTENT_TYPE, "application/x-git-upload-pack-request")
            .header(
                USER_AGENT,
                concat!("git/2 dormouse/", env!("CARGO_PKG_VERSION")),
            )
            .header("git-protocol", "version=2")
            .body(body)
            .map_err(RequestError::malformed)?;
        match tokio::time::timeout(TIMEOUT, self.send(request)).await {
            Ok(outcome) => outcome,
            Err(_) => Err(RequestError::TimedOut.into()),
        }
    }

    async fn send(&self, request: Request<Vec<u8>>) -> Result<Bytes, RemoteError> {
        let reply = self.gateway.open(request).await?;
        if !reply.status().is_success() {
            return Err(RemoteError::Status(reply.status()));
        }
        let body = Limited::new(reply.into_body(), MAX_REPLY).collect().await;
        let body = body.map_err(|_| RemoteError::Truncated)?;
        Ok(body.to_bytes())
    }
}
