//! Writes the files of a multipart form into a sandbox, holding only a bounded part of it in RAM.

use std::io;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use axum::body::Bytes;
use dormouse_api::sandbox::WrittenFile;
use dormouse_http_common::error::{Error, Result};
use dormouse_link::message::{ByteBuf, Transfer};
use dormouse_sandbox::Sandbox;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::io::AsyncRead;
use tokio_util::io::{ReaderStream, StreamReader};

use super::write_file;

const MAX_FILES: usize = 10_000;
const CHUNK_BYTES: usize = 64 * 1024;

/// How much of a form may have been read and not written, the headers of its parts included.
const MAX_BUFFERED_BYTES: usize = 8 << 20;

/// How many times the parser may ask for a chunk while its buffer stays full. After that the
/// buffer is taken to hold only the headers of parts, which writing files will never free.
const MAX_POLLS_WHILE_FULL: usize = 8 * MAX_FILES;

/// Writes each part that is named `file`. `template` is each file's transfer, except for its path.
pub async fn write_form(
    sandbox: &Sandbox,
    template: Transfer,
    content_type: &str,
    content: impl AsyncRead + Send,
) -> Result<Vec<WrittenFile>> {
    let boundary = multer::parse_boundary(content_type).map_err(unreadable)?;

    let buffered = AtomicUsize::new(0);
    let chunks = ReaderStream::with_capacity(content, CHUNK_BYTES)
        .then(|chunk| wait_for_room(&buffered, chunk));

    // If a form ends while the parser is looking for the first boundary, the parser takes it for a
    // form that has none. So the parser is first handed an empty part.
    let empty_part = format!("--{boundary}\r\nContent-Type: text/plain\r\n\r\n\r\n");
    let preamble = stream::iter([io::Result::Ok(Bytes::from(empty_part))]);
    let mut form = multer::Multipart::new(preamble.chain(chunks), boundary);

    let mut written = Vec::new();
    while let Some(part) = form.next_field().await.map_err(unreadable)? {
        let is_file = part.name() == Some("file");
        let file_name = part.file_name().map(str::to_owned);
        let mut content = StreamReader::new(
            part.inspect_ok(|chunk| {
                buffered.fetch_sub(chunk.len(), Relaxed);
            })
            .map_err(io::Error::other),
        );

        if !is_file {
            let skipped = tokio::io::copy(&mut content, &mut tokio::io::sink()).await;
            skipped.map_err(Error::invalid)?;
            continue;
        }
        let transfer = Transfer {
            path: path_of_file(&template.path, file_name, written.len())?,
            ..template.clone()
        };
        written.push(write_file(sandbox, transfer, content).await?);
    }
    Ok(written)
}

fn unreadable(error: multer::Error) -> Error {
    Error::invalid(format!("the form cannot be read: {error}"))
}

/// Holds a chunk back until the parser's buffer has room, and then counts it in `buffered`.
///
/// The parser reads all that is ready whenever it is asked for anything. Without this, it would
/// buffer a fast client's whole form.
async fn wait_for_room(buffered: &AtomicUsize, chunk: io::Result<Bytes>) -> io::Result<Bytes> {
    for _ in 0..MAX_POLLS_WHILE_FULL {
        tokio::task::yield_now().await;
        if buffered.load(Relaxed) < MAX_BUFFERED_BYTES {
            let chunk = chunk?;
            buffered.fetch_add(chunk.len(), Relaxed);
            return Ok(chunk);
        }
    }
    let mebibytes = MAX_BUFFERED_BYTES >> 20;
    Err(io::Error::other(format!(
        "the heads of its parts are over {mebibytes} MiB"
    )))
}

/// Where a form's next file goes: to the query's path if there is one, or else to its file name.
fn path_of_file(
    query_path: &ByteBuf,
    file_name: Option<String>,
    files_written: usize,
) -> Result<ByteBuf> {
    if files_written == MAX_FILES {
        return Err(Error::invalid(format!("a form may have {MAX_FILES} files")));
    }
    if !query_path.is_empty() {
        if files_written > 0 {
            return Err(Error::invalid("with a `path`, a form may have one file"));
        }
        return Ok(query_path.clone());
    }
    match file_name {
        Some(name) => Ok(ByteBuf::from(name)),
        None => Err(Error::invalid(
            "a file needs a `path` in the query, or as its part's file name",
        )),
    }
}
