//! A sandbox's files, as streams in both directions.

use axum::Json;
use axum::body::Body;
use axum::http::header::{CONTENT_DISPOSITION, CONTENT_ENCODING, CONTENT_TYPE, HeaderName};
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::{IntoResponse, IntoResponseParts, Response};
use dormouse_api::sandbox::{Folder, FolderEntry, WrittenFile};
use dormouse_link::message::Transfer;
use dormouse_sandbox::Sandbox;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio_util::io::StreamReader;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::App;
use crate::auth::{Inside, OwnSandbox};
use crate::error::{Error, Result};
use crate::extract::{header, query_values};

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(download, upload))
        .routes(routes!(get_file, put_file))
        .routes(routes!(get_folder))
}

#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
struct Which {
    /// Relative to the user's home. Any bytes, percent-encoded.
    #[param(value_type = String)]
    path: Vec<u8>,
    /// Owns what is created.
    username: Option<String>,
    /// Ours. The content is a tar of one file or folder, placed as `cp -r` would.
    archive: Option<bool>,
}

fn transfer(sandbox: &Sandbox, uri: &Uri) -> Result<Transfer> {
    let value = |name| query_values(uri.query(), name).next();
    let which = Which {
        path: value("path").ok_or_else(|| Error::invalid("the query needs a `path`"))?,
        username: value("username").map(|name| String::from_utf8_lossy(&name).into_owned()),
        archive: value("archive").map(|flag| flag == b"true"),
    };
    let user = which.username.unwrap_or_else(|| sandbox.spec.user.clone());
    Ok(Transfer { path: which.path.into(), user, archive: which.archive.unwrap_or(false) })
}

/// Wakes the sandbox. A failure after the first bytes breaks the connection, so a part never passes for the whole.
#[utoipa::path(get, path = "/files", params(Which), security(("sandbox" = [], "token" = [])),
    responses((status = 200, content_type = "application/octet-stream", description = "The content")))]
async fn download(Inside(sandbox): Inside, uri: Uri) -> Result<Response> {
    send(&sandbox, &uri, |_, _| [(CONTENT_TYPE, "application/octet-stream")]).await
}

/// `headers` is given the file's path and its first bytes.
async fn send<H: IntoResponseParts>(
    sandbox: &Sandbox,
    uri: &Uri,
    headers: impl FnOnce(&[u8], &[u8]) -> H,
) -> Result<Response> {
    let transfer = transfer(sandbox, uri)?;
    let lease = sandbox.wake().await?;
    let mut download = lease.guest.download(transfer.clone()).await?;
    let first = download.next().await?;
    let headers = headers(&transfer.path, first.as_deref().unwrap_or_default());
    let state = first.is_some().then_some((download, lease));
    let rest = stream::try_unfold(state, async |state| {
        let Some((mut download, lease)) = state else { return Ok(None) };
        download.next().await.map(|chunk| chunk.map(|chunk| (chunk, Some((download, lease)))))
    });
    Ok((headers, Body::from_stream(stream::iter(first.map(Ok)).chain(rest))).into_response())
}

/// Wakes the sandbox. Folders are made as needed, and a file is replaced only once all of it has arrived.
#[utoipa::path(post, path = "/files", params(Which), security(("sandbox" = [], "token" = [])),
    request_body(content_type = "application/octet-stream"), responses((status = 200, body = [WrittenFile])))]
async fn upload(Inside(sandbox): Inside, uri: Uri, headers: HeaderMap, body: Body) -> Result<Json<Vec<WrittenFile>>> {
    let multipart = header(&headers, CONTENT_TYPE.as_str()).is_some_and(|kind| kind.starts_with("multipart/"));
    if multipart || headers.contains_key(CONTENT_ENCODING) {
        return Err(Error::new(
            StatusCode::UNSUPPORTED_MEDIA_TYPE,
            "this release takes only the file's own bytes as the body",
        ));
    }
    let mut content = StreamReader::new(body.into_data_stream().map_err(std::io::Error::other));
    let write = async {
        let transfer = transfer(&sandbox, &uri)?;
        let lease = sandbox.wake().await?;
        tokio::select! {
            path = lease.guest.upload(transfer, &mut content) => Ok(path?),
            () = sandbox.stalled() => Err(Error::from(dormouse_sandbox::Error::DiskFull)),
        }
    };
    let written = write.await;
    // A client that is still sending would see a broken pipe rather than the reason.
    let _ = tokio::io::copy(&mut content, &mut tokio::io::sink()).await;
    let path = String::from_utf8_lossy(&written?).into_owned();
    Ok(Json(vec![WrittenFile { name: path.rsplit('/').next().unwrap_or_default().into(), kind: "file".into(), path }]))
}

fn encoded(bytes: &[u8]) -> String {
    percent_encoding::percent_encode(bytes, percent_encoding::NON_ALPHANUMERIC).to_string()
}

/// For a browser, which must never take what an agent has written for a page of ours.
pub fn saved_as(path: &[u8], start: &[u8]) -> [(HeaderName, String); 2] {
    let (name, image) =
        (path.rsplit(|&byte| byte == b'/').next().unwrap_or_default(), dormouse_chat::image_type(start));
    let how = format!("{}; filename*=UTF-8''{}", if image.is_some() { "inline" } else { "attachment" }, encoded(name));
    [(CONTENT_TYPE, image.unwrap_or("application/octet-stream").into()), (CONTENT_DISPOSITION, how)]
}

/// The same as `GET /files`, for the owner's key or cookie. A picture is shown, and any other file is saved.
#[utoipa::path(get, path = "/api/v1/sandboxes/{id}/file", params(("id" = String, Path), Which),
    responses((status = 200, content_type = "application/octet-stream", description = "The content")))]
async fn get_file(OwnSandbox(sandbox): OwnSandbox, uri: Uri) -> Result<Response> {
    send(&sandbox, &uri, saved_as).await
}

/// The same as `POST /files`, for the owner's key or cookie.
#[utoipa::path(put, path = "/api/v1/sandboxes/{id}/file", params(("id" = String, Path), Which),
    request_body(content_type = "application/octet-stream"), responses((status = 200, body = [WrittenFile])))]
async fn put_file(
    OwnSandbox(sandbox): OwnSandbox,
    uri: Uri,
    headers: HeaderMap,
    body: Body,
) -> Result<Json<Vec<WrittenFile>>> {
    upload(Inside(sandbox), uri, headers, body).await
}

/// What is in a folder. It wakes the sandbox.
#[utoipa::path(get, path = "/api/v1/sandboxes/{id}/folder", params(("id" = String, Path), Which), responses((status = 200, body = Folder)))]
async fn get_folder(OwnSandbox(sandbox): OwnSandbox, uri: Uri) -> Result<Json<Folder>> {
    let transfer = transfer(&sandbox, &uri)?;
    let mut folder = sandbox.wake().await?.guest.read_folder(transfer).await?;
    folder.entries.sort_by_cached_key(|entry| (!entry.is_folder, entry.name.to_ascii_lowercase()));
    let describe = |entry: dormouse_link::message::FolderEntry| FolderEntry {
        name: encoded(&entry.name),
        folder: entry.is_folder,
        size: entry.size,
        modified: entry.modified,
    };
    Ok(Json(Folder {
        path: encoded(&folder.path),
        entries: folder.entries.into_iter().map(describe).collect(),
        more: folder.more,
    }))
}
