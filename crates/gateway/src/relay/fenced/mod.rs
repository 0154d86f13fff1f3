//! Applies a fence to a request. Whatever the fence must see of the body is read and checked
//! before any of it is sent.

mod remote;
mod review;

use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::header::{CONTENT_LENGTH, CONTENT_TYPE, HeaderMap, HeaderValue};
use hyper::http::request::Parts;
use tokio::sync::{AcquireError, OwnedSemaphorePermit};
use tokio::time::timeout;

use self::remote::Remote;
use self::review::ReviewError;
use super::server::GuestBody;
use crate::connection::Connection;
use crate::fence::push::Push;
use crate::fence::{BodyCheck, OutOfScope};
use crate::refusal::Refusal;
use crate::{EgressConfig, Fence, PushGuard, PushRefusal, Secret};

/// The most bytes in a JSON body, and in a push's list of refs.
const MAX_CHECKED: usize = 256 * 1024;
/// The most bytes in a push, which is held in memory while it is checked.
const MAX_PUSH: usize = 128 << 20;
const READ_TIMEOUT: Duration = Duration::from_secs(60);

/// Why a request is not relayed.
pub struct Rejection {
    pub refusal: Refusal,
    /// For a push, the refusal in git's own protocol. Of a 403, git shows only the number.
    pub git_report: Option<Vec<u8>>,
}

impl From<Refusal> for Rejection {
    fn from(refusal: Refusal) -> Self {
        Self {
            refusal,
            git_report: None,
        }
    }
}

#[derive(Debug, thiserror::Error)]
enum CheckError {
    #[error(transparent)]
    OutOfScope(#[from] OutOfScope),
    #[error("this sandbox has no branches of its own")]
    NoGuard,
    #[error("this sandbox has no token for the repository")]
    NoToken,
    #[error(transparent)]
    Refused(#[from] PushRefusal),
    #[error(transparent)]
    Review(#[from] ReviewError),
    #[error(transparent)]
    BadFence(#[from] crate::Error),
    #[error(transparent)]
    Quota(#[from] AcquireError),
}

impl CheckError {
    fn to_refusal(&self, fence: &Fence) -> Refusal {
        match self {
            Self::OutOfScope(what) => Refusal::forbidden(fence.explain(what)),
            other => Refusal::forbidden(other.to_string()),
        }
    }
}

/// The body of a push. Until it is dropped, the sandbox's next push waits.
struct HeldPush {
    body: Vec<u8>,
    _permit: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for HeldPush {
    fn as_ref(&self) -> &[u8] {
        &self.body
    }
}

/// Checks the request's route. Returns the check that its body still needs, if any.
pub fn check_head(
    connection: &Connection,
    fence: &Fence,
    head: &Parts,
) -> Result<Option<BodyCheck>, Refusal> {
    let checked = fence.check_head(&connection.host, connection.port, head);
    checked.map_err(|what| Refusal::forbidden(fence.explain(&what)))
}

/// Reads and checks all of `body`. Returns what is to be sent in its place, and changes `headers`
/// to match.
pub async fn check_body(
    connection: &Connection,
    config: &EgressConfig,
    fence: &Fence,
    check: BodyCheck,
    headers: &mut HeaderMap,
    body: &mut GuestBody,
) -> Result<Bytes, Rejection> {
    let checked = match check {
        BodyCheck::Push => check_push(connection, config, fence, body).await?,
        BodyCheck::PullRequest | BodyCheck::GraphQl => {
            // `Connection` may have named this header, and so had it removed.
            headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
            let checked = check_json(connection, fence, check, body).await;
            checked.map_err(|error| error.to_refusal(fence))?
        }
    };
    body.incoming = None;
    headers.insert(CONTENT_LENGTH, checked.len().into());
    Ok(checked)
}

async fn check_json(
    connection: &Connection,
    fence: &Fence,
    check: BodyCheck,
    body: &mut GuestBody,
) -> Result<Bytes, CheckError> {
    let mut json = Vec::new();
    read_to_end(body, &mut json, MAX_CHECKED).await?;
    let checked = fence.check_json(check, &json)?;
    for branch in &checked.source_branches {
        let guard = push_guard(connection)?;
        guard.check_owns(branch).await?;
    }
    Ok(checked.body.into())
}

async fn check_push(
    connection: &Connection,
    config: &EgressConfig,
    fence: &Fence,
    body: &mut GuestBody,
) -> Result<Bytes, Rejection> {
    let mut buffer = Vec::new();
    let push = read_ref_list(body, &mut buffer).await;
    let push = push.map_err(|what| Refusal::forbidden(fence.explain(&what)))?;

    let sandbox = connection.sandbox.grant.name();
    match review_push(connection, config, fence, &push, buffer, body).await {
        Ok(checked) => {
            tracing::info!(sandbox, refs = push.updates.len(), "push allowed");
            Ok(checked)
        }
        Err(error) => {
            tracing::info!(sandbox, refs = push.updates.len(), "push refused");
            let refusal = error.to_refusal(fence);
            let git_report = push.rejection_report(&refusal.reason);
            Err(Rejection {
                refusal,
                git_report,
            })
        }
    }
}

async fn read_ref_list(body: &mut GuestBody, buffer: &mut Vec<u8>) -> Result<Push, OutOfScope> {
    loop {
        if let Some(push) = Push::read(buffer)? {
            return Ok(push);
        }
        if !read_more(body, buffer, MAX_CHECKED).await? {
            return Err(OutOfScope::new("half a push"));
        }
    }
}

/// `buffer` holds the start of the body. Returns all of the body, if the push is allowed.
async fn review_push(
    connection: &Connection,
    config: &EgressConfig,
    fence: &Fence,
    push: &Push,
    mut buffer: Vec<u8>,
    body: &mut GuestBody,
) -> Result<Bytes, CheckError> {
    push.check()?;
    let permit = connection
        .sandbox
        .quota
        .pushes
        .clone()
        .acquire_owned()
        .await?;
    read_to_end(body, &mut buffer, MAX_PUSH).await?;
    let whole = Bytes::from_owner(HeldPush {
        body: buffer,
        _permit: permit,
    });

    // Before a large push, git sends one that names no ref, to see whether it is authenticated.
    let Some(format) = push.format() else {
        return Ok(whole.slice(..push.list_length));
    };

    let token = token_of(config, fence)?;
    let remote = Remote {
        gateway: &connection.sandbox.gateway,
        url: fence.fetch_url()?,
        token: &token.value,
        format,
    };
    let guard = push_guard(connection)?;
    let pack = whole.slice(push.list_length..);
    review::review(&*guard, &remote, &push.updates, pack).await?;
    Ok(whole)
}

fn push_guard(connection: &Connection) -> Result<Box<dyn PushGuard + '_>, CheckError> {
    connection
        .sandbox
        .grant
        .push_guard()
        .ok_or(CheckError::NoGuard)
}

fn token_of<'a>(config: &'a EgressConfig, fence: &Fence) -> Result<&'a Secret, CheckError> {
    let mut secrets = config.secrets.iter().map(|active| &active.secret);
    secrets
        .find(|secret| secret.fence.as_ref() == Some(fence))
        .ok_or(CheckError::NoToken)
}

async fn read_to_end(
    body: &mut GuestBody,
    buffer: &mut Vec<u8>,
    limit: usize,
) -> Result<(), OutOfScope> {
    while read_more(body, buffer, limit).await? {}
    Ok(())
}

/// Adds the body's next frame to `buffer`. Returns false at the body's end.
async fn read_more(
    body: &mut GuestBody,
    buffer: &mut Vec<u8>,
    limit: usize,
) -> Result<bool, OutOfScope> {
    if buffer.len() > limit {
        let limit = describe_size(limit);
        return Err(OutOfScope::new(format!(
            "a request with over {limit} to check"
        )));
    }
    let Some(incoming) = &mut body.incoming else {
        return Ok(false);
    };
    match timeout(READ_TIMEOUT, incoming.frame()).await {
        Ok(None) => Ok(false),
        Ok(Some(Ok(frame))) => {
            if let Some(data) = frame.data_ref() {
                buffer.extend_from_slice(data);
            }
            Ok(true)
        }
        Ok(Some(Err(_))) | Err(_) => Err(OutOfScope::new("a request that breaks off")),
    }
}

fn describe_size(bytes: usize) -> String {
    if bytes >= 1 << 20 {
        format!("{} MiB", bytes >> 20)
    } else {
        format!("{} KiB", bytes >> 10)
    }
}
