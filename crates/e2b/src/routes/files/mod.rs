//! The routes that download and upload a sandbox's files, as streams in both directions.

mod form;
mod receive;
mod send;

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::http::{HeaderMap, Uri};
use axum::response::Response;
use dormouse_api::sandbox::{Folder, FolderEntry, WrittenFile};
use dormouse_http_common::auth::OwnSandbox;
use dormouse_http_common::error::{Error, Result};
use dormouse_http_common::routes;
use dormouse_link::message::{self, Transfer};
use dormouse_node::Node;
use dormouse_sandbox::Sandbox;
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use tokio::io::AsyncRead;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;

use crate::query::query_value;
use crate::signed::OpenedByTokenOrSignature;

pub fn routes() -> OpenApiRouter<Arc<Node>> {
    OpenApiRouter::new()
        .routes(routes!(download, upload))
        .routes(routes!(get_file, put_file))
        .routes(routes!(get_folder))
}

/// The query of a file route. It is parsed by hand, because a path need not be UTF-8.
#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
struct FileQuery {
    /// The path, which starts at the user's home if it is relative. It may hold any bytes,
    /// percent-encoded.
    #[param(value_type = String)]
    path: Vec<u8>,
    /// The user in the sandbox to act as, who owns what is created.
    username: Option<String>,
    /// Whether the content is a tar of one file or folder, which is placed as `cp -r` would place
    /// it. E2B does not have this parameter.
    archive: Option<bool>,
}

impl FileQuery {
    fn parse(uri: &Uri) -> Self {
        let username = query_value(uri, "username").filter(|name| !name.is_empty());
        Self {
            path: query_value(uri, "path").unwrap_or_default(),
            username: username.map(|name| String::from_utf8_lossy(&name).into_owned()),
            archive: query_value(uri, "archive").map(|flag| flag == b"true"),
        }
    }
}

/// The transfer that the query describes. Its path is empty if the query has none.
fn transfer_with_optional_path(sandbox: &Sandbox, uri: &Uri) -> Transfer {
    let query = FileQuery::parse(uri);
    Transfer {
        path: query.path.into(),
        user: query.username.unwrap_or_else(|| sandbox.spec.user.clone()),
        archive: query.archive.unwrap_or(false),
        ..Transfer::default()
    }
}

/// The transfer that the query describes, which must have a `path`.
fn parse_transfer(sandbox: &Sandbox, uri: &Uri) -> Result<Transfer> {
    if query_value(uri, "path").is_none() {
        return Err(Error::invalid("the query needs a `path`"));
    }
    Ok(transfer_with_optional_path(sandbox, uri))
}

/// Wakes the sandbox and downloads a file.
///
/// A failure after the first bytes breaks the connection, so a part never passes for the whole. A
/// request may have one `Range`. E2B's `signature` and `signature_expiration` can stand in for the
/// token.
#[utoipa::path(
    get,
    path = "/files",
    params(FileQuery),
    security(("sandbox" = [], "token" = [])),
    responses(
        (status = 200, content_type = "application/octet-stream", description = "The content"),
    )
)]
async fn download(
    OpenedByTokenOrSignature(sandbox): OpenedByTokenOrSignature,
    uri: Uri,
    headers: HeaderMap,
) -> Result<Response> {
    let transfer = parse_transfer(&sandbox, &uri)?;
    send::to_program(&sandbox, transfer, &headers).await
}

/// Wakes the sandbox and uploads files.
///
/// The body is one file's bytes, or a form whose parts are named `file` and have paths as their
/// file names. Either may be gzipped. Missing folders are created, and a file is replaced only once
/// all of it has arrived. `X-Metadata-KEY` headers are kept with each file.
#[utoipa::path(
    post,
    path = "/files",
    params(FileQuery),
    security(("sandbox" = [], "token" = [])),
    request_body(content_type = "application/octet-stream"),
    responses((status = 200, body = [WrittenFile]))
)]
async fn upload(
    OpenedByTokenOrSignature(sandbox): OpenedByTokenOrSignature,
    uri: Uri,
    headers: HeaderMap,
    body: Body,
) -> Result<Json<Vec<WrittenFile>>> {
    let written = receive::receive(&sandbox, &uri, &headers, body).await?;
    Ok(Json(written))
}

/// Downloads a file as `GET /files` does, but with the owner's key or cookie.
///
/// A browser shows the file if it is an image, and otherwise saves it.
#[utoipa::path(
    get,
    path = "/api/v1/sandboxes/{id}/file",
    params(("id" = String, Path), FileQuery),
    responses(
        (status = 200, content_type = "application/octet-stream", description = "The content"),
    )
)]
async fn get_file(OwnSandbox(sandbox): OwnSandbox, uri: Uri) -> Result<Response> {
    sandbox.admit_traffic().await?;
    let transfer = parse_transfer(&sandbox, &uri)?;
    send::to_browser(&sandbox, transfer).await
}

/// Uploads files as `POST /files` does, but with the owner's key or cookie.
#[utoipa::path(
    put,
    path = "/api/v1/sandboxes/{id}/file",
    params(("id" = String, Path), FileQuery),
    request_body(content_type = "application/octet-stream"),
    responses((status = 200, body = [WrittenFile]))
)]
async fn put_file(
    OwnSandbox(sandbox): OwnSandbox,
    uri: Uri,
    headers: HeaderMap,
    body: Body,
) -> Result<Json<Vec<WrittenFile>>> {
    sandbox.admit_traffic().await?;
    let written = receive::receive(&sandbox, &uri, &headers, body).await?;
    Ok(Json(written))
}

/// Wakes the sandbox and lists what is in a folder.
#[utoipa::path(
    get,
    path = "/api/v1/sandboxes/{id}/folder",
    params(("id" = String, Path), FileQuery),
    responses((status = 200, body = Folder))
)]
async fn get_folder(OwnSandbox(sandbox): OwnSandbox, uri: Uri) -> Result<Json<Folder>> {
    let transfer = parse_transfer(&sandbox, &uri)?;
    sandbox.admit_traffic().await?;

    let lease = sandbox.wake().await?;
    let folder = lease.guest.read_folder(transfer).await?;
    Ok(Json(describe_folder(folder)))
}

/// Describes a folder, with the folders in it first and then by name.
fn describe_folder(folder: message::Folder) -> Folder {
    let mut entries = folder.entries;
    entries.sort_by_cached_key(|entry| (!entry.is_folder, entry.name.to_ascii_lowercase()));
    Folder {
        path: encode_path(&folder.path),
        entries: entries.into_iter().map(describe_entry).collect(),
        more: folder.more,
    }
}

fn describe_entry(entry: message::FolderEntry) -> FolderEntry {
    FolderEntry {
        name: encode_path(&entry.name),
        folder: entry.is_folder,
        size: entry.size,
        modified: entry.modified,
    }
}

fn encode_path(path: &[u8]) -> String {
    percent_encode(path, NON_ALPHANUMERIC).to_string()
}

/// Wakes the sandbox and writes one file, whether that is a whole body or a part of a form.
async fn write_file(
    sandbox: &Sandbox,
    transfer: Transfer,
    content: impl AsyncRead + Unpin,
) -> Result<WrittenFile> {
    let metadata = transfer.notes.clone().unwrap_or_default();

    let lease = sandbox.wake().await?;
    let path = tokio::select! {
        path = lease.guest.upload(transfer, content) => path?,
        () = sandbox.stalled() => return Err(dormouse_sandbox::Error::DiskFull.into()),
    };

    let path = String::from_utf8_lossy(&path).into_owned();
    Ok(WrittenFile {
        name: path.rsplit('/').next().unwrap_or_default().into(),
        kind: "file".into(),
        path,
        metadata,
    })
}
