//! Streams a request's body into a sandbox, as one file or as a form of several.

use std::io;
use std::pin::Pin;

use async_compression::tokio::bufread::GzipDecoder;
use axum::body::Body;
use axum::http::{HeaderMap, StatusCode, Uri};
use dormouse_api::sandbox::{Map, WrittenFile};
use dormouse_http_common::error::{Error, Result};
use dormouse_http_common::extract::header;
use dormouse_sandbox::Sandbox;
use futures_util::TryStreamExt;
use tokio::io::{AsyncBufRead, AsyncRead};
use tokio_util::io::StreamReader;

use super::form::write_form;
use super::{parse_transfer, transfer_with_optional_path, write_file};

/// Metadata is kept in extended attributes, for which a file has one block.
const MAX_METADATA_BYTES: usize = 3000;
/// The room that an extended attribute is counted to take, besides its key and value.
const ATTRIBUTE_OVERHEAD_BYTES: usize = 32;
const MAX_KEY_BYTES: usize = 200;

/// Writes the files in a request's body. It reads the body to its end, even after a failure.
pub async fn receive(
    sandbox: &Sandbox,
    uri: &Uri,
    headers: &HeaderMap,
    body: Body,
) -> Result<Vec<WrittenFile>> {
    let mut raw = StreamReader::new(body.into_data_stream().map_err(io::Error::other));
    let written = write_body(sandbox, uri, headers, &mut raw).await;

    // A client that is still sending would see a broken pipe rather than the reason.
    let _ = tokio::io::copy(&mut raw, &mut tokio::io::sink()).await;
    written
}

async fn write_body(
    sandbox: &Sandbox,
    uri: &Uri,
    headers: &HeaderMap,
    raw: impl AsyncBufRead + Send,
) -> Result<Vec<WrittenFile>> {
    let content = decompress(headers, raw)?;
    let metadata = parse_metadata(headers)?;

    let content_type = header(headers, "content-type").unwrap_or_default();
    if content_type.starts_with("multipart/") {
        let mut template = transfer_with_optional_path(sandbox, uri);
        template.notes = Some(metadata);
        return write_form(sandbox, template, content_type, content).await;
    }

    let mut transfer = parse_transfer(sandbox, uri)?;
    transfer.notes = Some(metadata);
    let written = write_file(sandbox, transfer, content).await?;
    Ok(vec![written])
}

/// Undoes the request's `Content-Encoding`.
fn decompress<'a>(
    headers: &HeaderMap,
    raw: impl AsyncBufRead + Send + 'a,
) -> Result<Pin<Box<dyn AsyncRead + Send + 'a>>> {
    match header(headers, "content-encoding") {
        None | Some("identity") => Ok(Box::pin(raw)),
        Some("gzip") => {
            let mut decoder = GzipDecoder::new(raw);
            decoder.multiple_members(true);
            Ok(Box::pin(decoder))
        }
        Some(_) => Err(Error::new(
            StatusCode::UNSUPPORTED_MEDIA_TYPE,
            "the only `Content-Encoding` that it takes is gzip",
        )),
    }
}

/// Collects the request's `X-Metadata-KEY` headers.
fn parse_metadata(headers: &HeaderMap) -> Result<Map> {
    let mut metadata = Map::new();
    for (name, value) in headers {
        if let Some(key) = name.as_str().strip_prefix("x-metadata-") {
            let value = String::from_utf8_lossy(value.as_bytes());
            metadata.insert(key.to_owned(), value.into_owned());
        }
    }

    let keys_fit = metadata
        .keys()
        .all(|key| (1..=MAX_KEY_BYTES).contains(&key.len()));
    let total_bytes: usize = metadata
        .iter()
        .map(|(key, value)| key.len() + value.len() + ATTRIBUTE_OVERHEAD_BYTES)
        .sum();
    if !keys_fit || total_bytes > MAX_METADATA_BYTES {
        return Err(Error::invalid(format!(
            "a file's metadata may be {MAX_METADATA_BYTES} bytes, with keys of 1 to {MAX_KEY_BYTES}"
        )));
    }
    Ok(metadata)
}
