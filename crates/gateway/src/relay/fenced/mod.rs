//! Reads as much of a request's body as its fence must see, before any of it is sent.

mod remote;
mod review;

use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::Response;
use hyper::header::{CONTENT_LENGTH, CONTENT_TYPE, HeaderMap, HeaderValue};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;

use self::remote::Remote;
use super::body::whole;
use super::server::{Reply, Sent};
use crate::connection::Connection;
use crate::fence::Content;
use crate::fence::push::Push;
use crate::{Fence, PushGuard, Terms};

/// The limit for a JSON body, and for a push's list of refs.
const MAX_CHECKED: usize = 256 * 1024;
/// A push is held in memory while it is checked.
const MAX_PUSH: usize = 128 << 20;
const PATIENCE: Duration = Duration::from_secs(60);

pub struct Stopped {
    pub reason: String,
    /// In the client's own protocol, where that tells more than a 403.
    pub reply: Option<Reply>,
}

impl From<String> for Stopped {
    fn from(reason: String) -> Self {
        Self {
            reason,
            reply: None,
        }
    }
}

/// The body of a push. Until it is dropped, the sandbox's next push waits.
struct HeldPush {
    body: Vec<u8>,
    _turn: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for HeldPush {
    fn as_ref(&self) -> &[u8] {
        &self.body
    }
}

/// Returns what goes upstream ahead of the rest of `sent`.
pub async fn check(
    connection: &Connection,
    terms: &Terms,
    fence: &Fence,
    content: Content,
    headers: &mut HeaderMap,
    sent: &mut Sent,
) -> Result<Bytes, Stopped> {
    let body = match content {
        Content::Any => return Ok(Bytes::new()),
        Content::Push => check_push(connection, terms, fence, sent).await?,
        Content::PullRequest | Content::Query => {
            // `Connection` may have named it, and so had it taken out.
            headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
            check_json(connection, fence, content, sent).await?
        }
    };
    sent.body = None;
    headers.insert(CONTENT_LENGTH, body.len().into());
    Ok(body)
}

fn guard_of(connection: &Connection) -> Result<Box<dyn PushGuard + '_>, String> {
    connection
        .outlet
        .grant
        .push_guard()
        .ok_or_else(|| "this sandbox has no branches of its own".to_owned())
}

async fn check_json(
    connection: &Connection,
    fence: &Fence,
    content: Content,
    sent: &mut Sent,
) -> Result<Bytes, String> {
    let mut read = Vec::new();
    while more(sent, &mut read, MAX_CHECKED)
        .await
        .map_err(|what| fence.refusal(what))?
    {}
    let checked = fence
        .check_json(content, &read)
        .map_err(|what| fence.refusal(what))?;
    for branch in &checked.sources {
        let guard = guard_of(connection)?;
        guard.check_owns(branch).await?;
    }
    Ok(checked.body.into())
}

async fn check_push(
    connection: &Connection,
    terms: &Terms,
    fence: &Fence,
    sent: &mut Sent,
) -> Result<Bytes, Stopped> {
    let mut read = Vec::new();
    let push = loop {
        if let Some(push) = Push::read(&read).map_err(|what| fence.refusal(what))? {
            break push;
        }
        if !more(sent, &mut read, MAX_CHECKED)
            .await
            .map_err(|what| fence.refusal(what))?
        {
            return Err(fence.refusal("half a push").into());
        }
    };
    admit_push(connection, terms, fence, &push, read, sent)
        .await
        .map_err(|reason| rejection(&push, reason))
}

/// `read` is the start of the body. Returns all of it.
async fn admit_push(
    connection: &Connection,
    terms: &Terms,
    fence: &Fence,
    push: &Push,
    mut read: Vec<u8>,
    sent: &mut Sent,
) -> Result<Bytes, String> {
    push.check().map_err(|what| fence.refusal(what))?;
    let turn = connection
        .outlet
        .quota
        .pushes
        .clone()
        .acquire_owned()
        .await
        .map_err(|error| error.to_string())?;
    while more(sent, &mut read, MAX_PUSH)
        .await
        .map_err(|what| fence.refusal(what))?
    {}
    let body = Bytes::from_owner(HeldPush {
        body: read,
        _turn: turn,
    });
    // Before a large push, git sends one that names no ref, to see whether it is signed in.
    let Some(format) = push.format() else {
        return Ok(body.slice(..push.length));
    };

    let key = terms
        .keys
        .iter()
        .find(|key| key.secret.fence.as_ref() == Some(fence));
    let key = key.ok_or_else(|| "this sandbox has no token for the repository".to_owned())?;
    let url = fence.fetch_url().map_err(|error| error.to_string())?;
    let remote = Remote {
        gateway: &connection.outlet.gateway,
        url,
        token: &key.secret.value,
        format,
    };
    let guard = guard_of(connection)?;
    let reviewed = review::review(&*guard, &remote, &push.updates, body.slice(push.length..)).await;
    reviewed.map_err(|error| error.to_string())?;
    Ok(body)
}

fn rejection(push: &Push, reason: String) -> Stopped {
    let reply = push.rejection(&reason).map(|report| {
        let mut reply = Response::new(whole(report.into()));
        reply.headers_mut().insert(
            CONTENT_TYPE,
            HeaderValue::from_static("application/x-git-receive-pack-result"),
        );
        reply
    });
    Stopped { reason, reply }
}

/// Reads on, and returns false at the body's end. The error completes "not for …".
async fn more(sent: &mut Sent, read: &mut Vec<u8>, limit: usize) -> Result<bool, String> {
    if read.len() > limit {
        let limit = if limit >= 1 << 20 {
            format!("{} MiB", limit >> 20)
        } else {
            format!("{} KiB", limit >> 10)
        };
        return Err(format!("a request with over {limit} to check"));
    }
    let Some(body) = &mut sent.body else {
        return Ok(false);
    };
    match timeout(PATIENCE, body.frame()).await {
        Ok(None) => Ok(false),
        Ok(Some(Ok(frame))) => {
            read.extend_from_slice(frame.data_ref().map_or(&[], |data| &data[..]));
            Ok(true)
        }
        Ok(Some(Err(_))) | Err(_) => Err("a request that breaks off".into()),
    }
}
