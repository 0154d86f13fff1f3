//! `cp`: a file or folder in or out, as a tar stream in flat memory.

use std::ffi::OsStr;
use std::io::{self, BufReader, BufWriter};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use futures_util::{StreamExt, TryStreamExt, stream};
use reqwest::{Body, Method, RequestBuilder, Response};
use tokio_util::io::{ReaderStream, StreamReader, SyncIoBridge};

use crate::client::{Client, encode};

const CHUNK: usize = 256 * 1024;

/// `SANDBOX:PATH`. A local path with a colon in it needs a slash before that, as in `./a:b`.
fn remote(side: &OsStr) -> Option<(&str, &OsStr)> {
    let (name, path) = side
        .as_bytes()
        .split_at(side.as_bytes().iter().position(|&byte| byte == b':')?);
    Some((
        str::from_utf8(name)
            .ok()
            .filter(|name| !name.is_empty() && !name.contains('/'))?,
        OsStr::from_bytes(&path[1..]),
    ))
}

pub async fn copy(
    client: &Client,
    source: &OsStr,
    destination: &OsStr,
    user: Option<String>,
) -> anyhow::Result<()> {
    let user = user.map_or(String::new(), |user| format!("&username={}", encode(user)));
    let route =
        |path: &OsStr| format!("/files?archive=true&path={}{user}", encode(path.as_bytes()));
    match (remote(source), remote(destination)) {
        (None, Some((sandbox, path))) => {
            let request = client
                .enter(sandbox)
                .await?
                .request(Method::POST, &route(path));
            send_packed(client, request, source.into()).await.map(drop)
        }
        (Some((sandbox, path)), None) => {
            let response = client
                .send(
                    client
                        .enter(sandbox)
                        .await?
                        .request(Method::GET, &route(path)),
                )
                .await?;
            let stream = response
                .bytes_stream()
                .map_err(|_| io::Error::other("the sandbox's side of the copy broke off"));
            let input =
                BufReader::with_capacity(CHUNK, SyncIoBridge::new(StreamReader::new(stream)));
            let (name, destination) = (
                dormouse_archive::top_name(Path::new(path)).to_owned(),
                PathBuf::from(destination),
            );
            let unpack = move || {
                dormouse_archive::unpack(input, &destination, Some(&name))
                    .with_context(|| format!("cannot write {}", destination.display()))
            };
            tokio::task::spawn_blocking(unpack).await?.map(drop)
        }
        _ => bail!(
            "exactly one side must be SANDBOX:PATH; write a local path that has a colon as `./PATH`"
        ),
    }
}

pub async fn send_packed(
    client: &Client,
    request: RequestBuilder,
    path: PathBuf,
) -> anyhow::Result<Response> {
    fs_err::metadata(&path)?;
    send_written(client, request, move |out| {
        dormouse_archive::pack(&path, out)
    })
    .await
}

/// Reads straight into the chunks that are sent, where Tokio's file would copy each once more.
pub fn file_body(file: std::fs::File) -> Body {
    let next = |mut file: std::fs::File| {
        let mut piece = Vec::with_capacity(CHUNK);
        let count =
            io::Read::read_to_end(&mut io::Read::take(&mut file, CHUNK as u64), &mut piece)?;
        io::Result::Ok((count > 0).then_some((piece, file)))
    };
    Body::wrap_stream(stream::try_unfold(file, move |file| async move {
        tokio::task::spawn_blocking(move || next(file)).await?
    }))
}

/// Sends what `write` writes as the request's body. If that fails the request is broken off, so none of it is kept.
pub async fn send_written(
    client: &Client,
    request: RequestBuilder,
    write: impl FnOnce(&mut dyn io::Write) -> io::Result<()> + Send + 'static,
) -> anyhow::Result<Response> {
    let (near, far) = tokio::io::duplex(CHUNK);
    let (whole, was_whole) = tokio::sync::oneshot::channel();
    let mut out = BufWriter::with_capacity(CHUNK, SyncIoBridge::new(near));
    let packing = tokio::task::spawn_blocking(move || {
        write(&mut out)
            .and_then(|()| io::Write::flush(&mut out))
            .map(|()| whole.send(()))
    });
    let end = stream::once(was_whole)
        .map(|whole| whole.map(|()| Default::default()).map_err(io::Error::other));
    let response = client
        .send(request.body(Body::wrap_stream(
            ReaderStream::with_capacity(far, CHUNK).chain(end),
        )))
        .await;
    match response {
        Err(error) if !error.is::<crate::client::Refused>() => match packing.await? {
            Err(ours) if ours.kind() != io::ErrorKind::BrokenPipe => Err(ours.into()),
            _ => Err(error),
        },
        response => response,
    }
}
