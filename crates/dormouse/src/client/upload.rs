//! Streams files and archives to the server, in constant memory.

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::path::PathBuf;

use futures_util::{StreamExt, stream};
use reqwest::{Body, RequestBuilder, Response};
use tokio::sync::oneshot;
use tokio_util::io::{ReaderStream, SyncIoBridge};

use super::{ApiError, Client};

/// How much of a stream is buffered and sent at a time.
pub const CHUNK_BYTES: usize = 256 * 1024;

/// A request body that streams a file. It reads straight into the chunks that are sent, where
/// Tokio's file would copy each once more.
pub fn file_body(file: File) -> Body {
    let chunks = stream::try_unfold(file, |file| async move {
        tokio::task::spawn_blocking(move || read_chunk(file)).await?
    });
    Body::wrap_stream(chunks)
}

/// Reads the next chunk and hands the file back with it, or returns `None` at the file's end.
fn read_chunk(file: File) -> io::Result<Option<(Vec<u8>, File)>> {
    let mut chunk = Vec::with_capacity(CHUNK_BYTES);
    (&file).take(CHUNK_BYTES as u64).read_to_end(&mut chunk)?;
    if chunk.is_empty() {
        return Ok(None);
    }
    Ok(Some((chunk, file)))
}

/// Sends a file or folder as a tar, in the body of `request`.
pub async fn send_archive(
    client: &Client,
    request: RequestBuilder,
    path: PathBuf,
) -> anyhow::Result<Response> {
    // A missing file is reported before any request is made.
    fs_err::metadata(&path)?;
    send_written(client, request, move |out| {
        dormouse_archive::pack(&path, out)
    })
    .await
}

/// Sends what `write` writes as the body of `request`. If `write` fails, the request is broken
/// off, so that the server keeps none of it.
pub async fn send_written(
    client: &Client,
    request: RequestBuilder,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()> + Send + 'static,
) -> anyhow::Result<Response> {
    let (write_end, read_end) = tokio::io::duplex(CHUNK_BYTES);
    let (report_complete, complete) = oneshot::channel();

    let mut out = BufWriter::with_capacity(CHUNK_BYTES, SyncIoBridge::new(write_end));
    let writer = tokio::task::spawn_blocking(move || -> io::Result<()> {
        write(&mut out)?;
        out.flush()?;
        // Nobody is listening if the request has already ended.
        let _ = report_complete.send(());
        Ok(())
    });

    // The body ends with an empty chunk if the writer has finished, and with an error if not.
    let ending = stream::once(complete).map(|reported| match reported {
        Ok(()) => Ok(Default::default()),
        Err(error) => Err(io::Error::other(error)),
    });
    let body = ReaderStream::with_capacity(read_end, CHUNK_BYTES).chain(ending);

    let error = match client.send(request.body(Body::wrap_stream(body))).await {
        Ok(response) => return Ok(response),
        Err(error) => error,
    };
    if error.is::<ApiError>() {
        return Err(error);
    }
    // The request broke off. A failure to write is the real cause, unless it only followed.
    match writer.await? {
        Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => Err(cause.into()),
        _ => Err(error),
    }
}
