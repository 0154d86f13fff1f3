//! The routes that upload a build's files.
//!
//! E2B's SDKs ask for a link, and then send the files to it without their key. So the link is
//! signed. It holds a ticket, `CREDENTIAL.HASH.EXPIRY`, and works until the expiry or until the
//! credential is revoked.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::body::{Body, Bytes};
use axum::extract::{Extension, Path, State};
use axum::http::{HeaderMap, StatusCode, Uri};
use dormouse_api::template::UploadLink;
use dormouse_base::CredentialId;
use dormouse_http_common::auth::{ActingAsSelf, Authenticated};
use dormouse_http_common::cutoff::Cutoff;
use dormouse_http_common::error::{Error, Result};
use dormouse_http_common::extract::{header, query_values};
use dormouse_http_common::routes;
use dormouse_node::credentials::Credential;
use dormouse_node::{Node, uploads};
use futures_util::{TryStreamExt, stream};
use tokio::sync::mpsc;
use tokio_util::io::{StreamReader, SyncIoBridge};
use utoipa_axum::router::OpenApiRouter;

const LINK_LIFETIME_MS: i64 = 24 * 3_600_000;
const READ_AHEAD_CHUNKS: usize = 4;

/// The longest wait for a chunk. A stalled upload holds a thread, and its user's other uploads.
const CHUNK_TIMEOUT: Duration = Duration::from_secs(120);

pub fn routes() -> OpenApiRouter<Arc<Node>> {
    OpenApiRouter::new()
        .routes(routes!(get_upload_link))
        .routes(routes!(put_upload))
}

/// Returns a link for uploading a tar of files, and says whether those files are already there.
///
/// A user's uploads serve all of their templates. The hash is only a name, of letters and digits.
#[utoipa::path(
    get,
    path = "/templates/{name}/files/{hash}",
    params(("name" = String, Path), ("hash" = String, Path)),
    responses((status = 201, body = UploadLink))
)]
async fn get_upload_link(
    ActingAsSelf(user): ActingAsSelf,
    Authenticated(credential): Authenticated,
    State(node): State<Arc<Node>>,
    Path((name, hash)): Path<(String, String)>,
    headers: HeaderMap,
) -> Result<(StatusCode, Json<UploadLink>)> {
    uploads::check_target(&node, &user.id, &name, &hash).await?;

    let url = signed_link(&node, &headers, &credential, &hash);
    let present = uploads::is_present(&node, &user.id, hash).await?;
    Ok((StatusCode::CREATED, Json(UploadLink { present, url })))
}

/// Receives a tar of a build's files. An upload link leads here, and needs no key.
#[utoipa::path(
    put,
    path = "/api/v1/uploads/{upload}",
    params(("upload" = String, Path), ("signature" = String, Query)),
    security(()),
    request_body(content_type = "application/x-tar"),
    responses((status = 200, description = "Kept"))
)]
async fn put_upload(
    State(node): State<Arc<Node>>,
    Path(ticket): Path<String>,
    Extension(cutoff): Extension<Cutoff>,
    uri: Uri,
    body: Body,
) -> Result<()> {
    let Permit { issuer, hash } = verify_link(&node, &ticket, &uri)?;
    cutoff.arm(&issuer.revoked);

    uploads::store(&node, issuer.owner, hash, move || read_ahead(body)).await?;
    Ok(())
}

fn signed_link(node: &Node, headers: &HeaderMap, credential: &Credential, hash: &str) -> String {
    let origin = request_origin(node, headers);
    let expiry = dormouse_base::now() + LINK_LIFETIME_MS;
    let ticket = format!("{}.{hash}.{expiry}", credential.id);
    let signature = node.store.token(&signed_text(&ticket));
    format!("{origin}/api/v1/uploads/{ticket}?signature={signature}")
}

fn signed_text(ticket: &str) -> String {
    format!("upload {ticket}")
}

/// The origin by which the request came, since that one is known to work for the caller.
fn request_origin(node: &Node, headers: &HeaderMap) -> String {
    let Some(host) = header(headers, "host") else {
        return node.url.clone();
    };
    match header(headers, "x-forwarded-proto") {
        Some("https") => format!("https://{host}"),
        _ => format!("http://{host}"),
    }
}

/// What a valid link allows: to store files under `hash` for the owner of `issuer`.
struct Permit {
    issuer: Credential,
    hash: String,
}

fn verify_link(node: &Node, ticket: &str, uri: &Uri) -> Result<Permit> {
    let fields: Vec<&str> = ticket.split('.').collect();
    let [issuer, hash, expiry] = fields[..] else {
        return Err(wrong_link());
    };

    let text = signed_text(ticket);
    let is_signed = query_values(uri.query(), "signature")
        .any(|signature| node.store.is_token(&text, &signature));
    let is_current = expiry
        .parse::<i64>()
        .is_ok_and(|expiry| expiry > dormouse_base::now());
    if !is_signed || !is_current {
        return Err(wrong_link());
    }

    let Some(issuer) = node.credentials.get(&CredentialId::from(issuer)) else {
        return Err(unauthorized(
            "the key or device that made this link has been revoked",
        ));
    };
    Ok(Permit {
        issuer,
        hash: hash.to_owned(),
    })
}

fn wrong_link() -> Error {
    unauthorized("this link is wrong, or has expired")
}

fn unauthorized(reason: &str) -> Error {
    tracing::debug!(%reason, "upload link refused");
    Error::new(StatusCode::UNAUTHORIZED, reason)
}

/// The next chunk of a body, or `None` at the body's end.
type NextChunk = io::Result<Option<Bytes>>;

/// Returns a blocking reader of `body`. The next chunks are received while a thread stores one.
fn read_ahead(body: Body) -> impl io::Read + Send {
    let (sender, receiver) = mpsc::channel(READ_AHEAD_CHUNKS);
    tokio::spawn(forward_chunks(body, sender));

    let chunks = stream::try_unfold(receiver, async |mut receiver| {
        // Only the body's own end reads as the end. A channel that closes before it is an error.
        let next: NextChunk = receiver.recv().await.ok_or(io::ErrorKind::UnexpectedEof)?;
        io::Result::Ok(next?.map(|chunk| (chunk, receiver)))
    });
    SyncIoBridge::new(StreamReader::new(Box::pin(chunks)))
}

async fn forward_chunks(body: Body, sender: mpsc::Sender<NextChunk>) {
    let mut chunks = body.into_data_stream();
    loop {
        let next = match tokio::time::timeout(CHUNK_TIMEOUT, chunks.try_next()).await {
            Ok(received) => received.map_err(io::Error::other),
            Err(elapsed) => Err(io::Error::from(elapsed)),
        };
        let is_last = !matches!(next, Ok(Some(_)));
        if sender.send(next).await.is_err() || is_last {
            break;
        }
    }
}
