//! A sandbox's files, as streams in both directions.

use std::pin::Pin;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use async_compression::tokio::bufread::GzipDecoder;
use axum::Json;
use axum::body::Body;
use axum::http::header::{
    CONTENT_DISPOSITION, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_RANGE, CONTENT_TYPE, HeaderName,
};
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::{IntoResponse, IntoResponseParts, Response};
use dormouse_api::sandbox::{Folder, FolderEntry, Map, WrittenFile};
use dormouse_link::files::{Entry, Operation};
use dormouse_link::message::Transfer;
use dormouse_sandbox::Sandbox;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::io::AsyncRead;
use tokio_util::io::{ReaderStream, StreamReader};
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::App;
use crate::auth::OwnSandbox;
use crate::error::{Error, Result};
use crate::extract::{header, query_values};
use crate::signed::InsideOrSigned;

/// They are kept as extended attributes, for which a file has one block.
const MAX_METADATA: usize = 3000;
const MAX_PARTS: usize = 10_000;
/// How much of a form may have been read and not written, the heads of its parts included.
const MAX_AHEAD: usize = 8 << 20;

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

/// Its path is empty if the query has none.
fn any_transfer(sandbox: &Sandbox, uri: &Uri) -> Transfer {
    let value = |name| query_values(uri.query(), name).next();
    let which = Which {
        path: value("path").unwrap_or_default(),
        username: value("username")
            .filter(|name| !name.is_empty())
            .map(|name| String::from_utf8_lossy(&name).into_owned()),
        archive: value("archive").map(|flag| flag == b"true"),
    };
    let user = which.username.unwrap_or_else(|| sandbox.spec.user.clone());
    Transfer {
        path: which.path.into(),
        user,
        archive: which.archive.unwrap_or(false),
        ..Transfer::default()
    }
}

fn transfer(sandbox: &Sandbox, uri: &Uri) -> Result<Transfer> {
    query_values(uri.query(), "path")
        .next()
        .ok_or_else(|| Error::invalid("the query needs a `path`"))?;
    Ok(any_transfer(sandbox, uri))
}

/// The first and last byte of one range, or `None` for any other kind of `Range`, which is then passed over.
fn range(asked: &str, size: u64) -> Option<(u64, u64)> {
    let last = size.saturating_sub(1);
    match asked.strip_prefix("bytes=")?.split_once('-')? {
        ("", count) => Some((size.saturating_sub(count.parse().ok()?), last)),
        (first, "") => Some((first.parse().ok()?, last)),
        (first, to) => Some((first.parse().ok()?, last.min(to.parse().ok()?))),
    }
}

/// Wakes the sandbox. A failure after the first bytes breaks the connection, so a part never passes for the whole. It
/// takes one `Range`. E2B's `signature` and `signature_expiration` can stand in for the token.
#[utoipa::path(get, path = "/files", params(Which), security(("sandbox" = [], "token" = [])),
    responses((status = 200, content_type = "application/octet-stream", description = "The content")))]
async fn download(
    InsideOrSigned(sandbox): InsideOrSigned,
    uri: Uri,
    headers: HeaderMap,
) -> Result<Response> {
    let transfer = transfer(&sandbox, &uri)?;
    // A signed URL is for other sites' pages to use.
    let plain = |_: &[u8], _: &[u8]| {
        [
            ("content-type", "application/octet-stream"),
            ("cross-origin-resource-policy", "cross-origin"),
        ]
    };
    if let Some(asked) =
        header(&headers, "range").filter(|_| !transfer.archive && !headers.contains_key("if-range"))
        && let Ok(path) = String::from_utf8(transfer.path.to_vec())
    {
        let lease = sandbox.wake().await?;
        let stat = async |path| {
            lease
                .guest
                .operate::<Entry>(&transfer.user, Operation::Stat { path })
                .await
        };
        let entry = match stat(path).await {
            Ok(Entry {
                target: Some(path), ..
            }) => stat(path).await,
            entry => entry,
        };
        // Files under /proc state no size. If there is no answer, the download says why, or gives the whole.
        if let Ok(entry) = entry
            && let Some((first, last)) = range(asked, entry.size).filter(|_| entry.size > 0)
        {
            if first > last {
                let beyond = Error::new(
                    StatusCode::RANGE_NOT_SATISFIABLE,
                    format!("the file has {} bytes", entry.size),
                );
                return Ok(
                    ([(CONTENT_RANGE, format!("bytes */{}", entry.size))], beyond).into_response(),
                );
            }
            let part = [
                (
                    CONTENT_RANGE,
                    format!("bytes {first}-{last}/{}", entry.size),
                ),
                (CONTENT_LENGTH, (last - first + 1).to_string()),
            ];
            let content = send(
                &sandbox,
                Transfer {
                    offset: first,
                    ..transfer
                },
                last - first + 1,
                plain,
            )
            .await?;
            return Ok((StatusCode::PARTIAL_CONTENT, part, content).into_response());
        }
    }
    send(&sandbox, transfer, u64::MAX, plain).await
}

/// `headers` is given the file's path and its first bytes.
async fn send<H: IntoResponseParts>(
    sandbox: &Sandbox,
    transfer: Transfer,
    most: u64,
    headers: impl FnOnce(&[u8], &[u8]) -> H,
) -> Result<Response> {
    let lease = sandbox.wake().await?;
    let mut download = lease.guest.download(transfer.clone()).await?;
    let Some(first) = download.next().await? else {
        return Ok((headers(&transfer.path, &[]), ()).into_response());
    };
    let headers = headers(&transfer.path, &first);
    let chunks = stream::try_unfold(
        (Some(first), download, lease, most),
        async |(first, mut download, lease, left)| {
            let chunk = match first {
                _ if left == 0 => None,
                Some(first) => Some(first),
                None => download.next().await?,
            };
            Ok::<_, dormouse_sandbox::Error>(chunk.map(|mut chunk| {
                chunk.truncate(left.try_into().unwrap_or(usize::MAX));
                let left = left - chunk.len() as u64;
                (chunk, (None, download, lease, left))
            }))
        },
    );
    Ok((headers, Body::from_stream(chunks)).into_response())
}

fn metadata(headers: &HeaderMap) -> Result<Map> {
    let pairs = headers
        .iter()
        .filter_map(|(name, value)| Some((name.as_str().strip_prefix("x-metadata-")?, value)));
    let all: Map = pairs
        .map(|(key, value)| (key.into(), String::from_utf8_lossy(value.as_bytes()).into()))
        .collect();
    if all.keys().any(|key| !(1..=200).contains(&key.len()))
        || all
            .iter()
            .map(|(key, value)| key.len() + value.len() + 32)
            .sum::<usize>()
            > MAX_METADATA
    {
        return Err(Error::invalid(format!(
            "a file's metadata may be {MAX_METADATA} bytes, with keys of 1 to 200"
        )));
    }
    Ok(all)
}

/// Wakes the sandbox. The body is the file's bytes, or a form whose parts are named `file` and have paths as their
/// file names; either may be gzipped. Folders are made as needed, and a file is replaced only once all of it has
/// arrived. `X-Metadata-KEY` headers are kept with it.
#[utoipa::path(post, path = "/files", params(Which), security(("sandbox" = [], "token" = [])),
    request_body(content_type = "application/octet-stream"), responses((status = 200, body = [WrittenFile])))]
async fn upload(
    InsideOrSigned(sandbox): InsideOrSigned,
    uri: Uri,
    headers: HeaderMap,
    body: Body,
) -> Result<Json<Vec<WrittenFile>>> {
    let mut raw = StreamReader::new(body.into_data_stream().map_err(std::io::Error::other));
    let receive = async {
        let content: Pin<Box<dyn AsyncRead + Send>> =
            match header(&headers, CONTENT_ENCODING.as_str()) {
                None | Some("identity") => Box::pin(&mut raw),
                Some("gzip") => {
                    let mut decoder = GzipDecoder::new(&mut raw);
                    decoder.multiple_members(true);
                    Box::pin(decoder)
                }
                Some(_) => {
                    return Err(Error::new(
                        StatusCode::UNSUPPORTED_MEDIA_TYPE,
                        "the only `Content-Encoding` that it takes is gzip",
                    ));
                }
            };
        let notes = Some(metadata(&headers)?);
        match header(&headers, CONTENT_TYPE.as_str()).filter(|kind| kind.starts_with("multipart/"))
        {
            Some(kind) => {
                write_form(
                    &sandbox,
                    Transfer {
                        notes,
                        ..any_transfer(&sandbox, &uri)
                    },
                    kind,
                    content,
                )
                .await
            }
            None => Ok(vec![
                write(
                    &sandbox,
                    Transfer {
                        notes,
                        ..transfer(&sandbox, &uri)?
                    },
                    content,
                )
                .await?,
            ]),
        }
    };
    let written = receive.await;
    // A client that is still sending would see a broken pipe rather than the reason.
    let _ = tokio::io::copy(&mut raw, &mut tokio::io::sink()).await;
    written.map(Json)
}

async fn write(
    sandbox: &Sandbox,
    transfer: Transfer,
    content: impl AsyncRead + Unpin,
) -> Result<WrittenFile> {
    let (lease, metadata) = (
        sandbox.wake().await?,
        transfer.notes.clone().unwrap_or_default(),
    );
    let path = tokio::select! {
        path = lease.guest.upload(transfer, content) => String::from_utf8_lossy(&path?).into_owned(),
        () = sandbox.stalled() => return Err(dormouse_sandbox::Error::DiskFull.into()),
    };
    Ok(WrittenFile {
        name: path.rsplit('/').next().unwrap_or_default().into(),
        kind: "file".into(),
        path,
        metadata,
    })
}

async fn write_form(
    sandbox: &Sandbox,
    to: Transfer,
    kind: &str,
    content: impl AsyncRead + Send,
) -> Result<Vec<WrittenFile>> {
    let unreadable = |error| Error::invalid(format!("the form cannot be read: {error}"));
    // The parser reads all that is ready whenever it is asked for anything, so it is kept waiting while it has enough.
    let ahead = AtomicUsize::new(0);
    let pieces = ReaderStream::with_capacity(content, 64 * 1024).then(async |piece| {
        for _ in 0..8 * MAX_PARTS {
            tokio::task::yield_now().await;
            if ahead.load(Relaxed) < MAX_AHEAD {
                return piece.inspect(|piece| _ = ahead.fetch_add(piece.len(), Relaxed));
            }
        }
        Err(std::io::Error::other(format!(
            "the heads of its parts are over {} MiB",
            MAX_AHEAD >> 20
        )))
    });
    // It also takes a form that ends while it looks for the first boundary for one that has none, so it is handed that.
    let boundary = multer::parse_boundary(kind).map_err(unreadable)?;
    let preamble = stream::iter([Ok(format!(
        "--{boundary}\r\nContent-Type: text/plain\r\n\r\n\r\n"
    )
    .into())]);
    let (mut form, mut written) = (
        multer::Multipart::new(preamble.chain(pieces), boundary),
        Vec::new(),
    );
    while let Some(part) = form.next_field().await.map_err(unreadable)? {
        let (is_file, named) = (
            part.name() == Some("file"),
            part.file_name().map(|name| name.as_bytes().to_vec()),
        );
        let mut content = StreamReader::new(
            part.inspect_ok(|piece| _ = ahead.fetch_sub(piece.len(), Relaxed))
                .map_err(std::io::Error::other),
        );
        if !is_file {
            tokio::io::copy(&mut content, &mut tokio::io::sink())
                .await
                .map_err(Error::invalid)?;
            continue;
        }
        let path = match named {
            _ if written.len() == MAX_PARTS => Err(format!("a form may have {MAX_PARTS} files")),
            _ if !to.path.is_empty() => written
                .is_empty()
                .then(|| to.path.clone())
                .ok_or("with a `path`, a form may have one file".into()),
            named => named
                .map(Into::into)
                .ok_or("a file needs a `path` in the query, or as its part's file name".into()),
        };
        written.push(
            write(
                sandbox,
                Transfer {
                    path: path.map_err(Error::invalid)?,
                    ..to.clone()
                },
                content,
            )
            .await?,
        );
    }
    Ok(written)
}

fn encoded(bytes: &[u8]) -> String {
    percent_encoding::percent_encode(bytes, percent_encoding::NON_ALPHANUMERIC).to_string()
}

/// For a browser, which must never take what an agent has written for a page of ours.
pub fn saved_as(path: &[u8], start: &[u8]) -> [(HeaderName, String); 2] {
    let (name, image) = (
        path.rsplit(|&byte| byte == b'/').next().unwrap_or_default(),
        dormouse_chat::image_type(start),
    );
    let how = format!(
        "{}; filename*=UTF-8''{}",
        if image.is_some() {
            "inline"
        } else {
            "attachment"
        },
        encoded(name)
    );
    [
        (
            CONTENT_TYPE,
            image.unwrap_or("application/octet-stream").into(),
        ),
        (CONTENT_DISPOSITION, how),
    ]
}

/// The same as `GET /files`, for the owner's key or cookie. A picture is shown, and any other file is saved.
#[utoipa::path(get, path = "/api/v1/sandboxes/{id}/file", params(("id" = String, Path), Which),
    responses((status = 200, content_type = "application/octet-stream", description = "The content")))]
async fn get_file(OwnSandbox(sandbox): OwnSandbox, uri: Uri) -> Result<Response> {
    sandbox.admit_traffic().await?;
    send(&sandbox, transfer(&sandbox, &uri)?, u64::MAX, saved_as).await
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
    sandbox.admit_traffic().await?;
    upload(InsideOrSigned(sandbox), uri, headers, body).await
}

/// What is in a folder. It wakes the sandbox.
#[utoipa::path(get, path = "/api/v1/sandboxes/{id}/folder", params(("id" = String, Path), Which), responses((status = 200, body = Folder)))]
async fn get_folder(OwnSandbox(sandbox): OwnSandbox, uri: Uri) -> Result<Json<Folder>> {
    let transfer = transfer(&sandbox, &uri)?;
    sandbox.admit_traffic().await?;
    let mut folder = sandbox.wake().await?.guest.read_folder(transfer).await?;
    folder
        .entries
        .sort_by_cached_key(|entry| (!entry.is_folder, entry.name.to_ascii_lowercase()));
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
