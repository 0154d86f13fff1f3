//! Streams a file, or a range of it, from a sandbox into a response.

use axum::body::Body;
use axum::http::header::{CONTENT_LENGTH, CONTENT_RANGE};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, IntoResponseParts, Response};
use dormouse_http_common::downloads::saved_as;
use dormouse_http_common::error::{Error, Result};
use dormouse_http_common::extract::header;
use dormouse_link::files::{Entry, Operation};
use dormouse_link::message::Transfer;
use dormouse_sandbox::{Download, Guest, Lease, Sandbox};
use futures_util::stream;

const NO_LIMIT: u64 = u64::MAX;

/// Sends a whole file, with headers that tell a browser to show it or to save it.
pub async fn to_browser(sandbox: &Sandbox, transfer: Transfer) -> Result<Response> {
    stream_file(sandbox, transfer, NO_LIMIT, saved_as).await
}

/// Sends a file as plain bytes, or the range of it that the request's headers ask for.
pub async fn to_program(
    sandbox: &Sandbox,
    transfer: Transfer,
    headers: &HeaderMap,
) -> Result<Response> {
    if let Some(range_header) = header(headers, "range")
        && !transfer.archive
        && !headers.contains_key("if-range")
        && let Ok(path) = String::from_utf8(transfer.path.to_vec())
    {
        let lease = sandbox.wake().await?;
        // Without a size, the download below either reports the error or sends the whole file.
        if let Some(size) = file_size(&lease.guest, &transfer.user, path).await
            && let Some(range) = ByteRange::parse(range_header, size)
        {
            return send_range(sandbox, transfer, range, size).await;
        }
    }
    stream_file(sandbox, transfer, NO_LIMIT, plain_headers).await
}

/// A signed URL is for the pages of other sites to use, so any origin may load the response.
fn plain_headers(_path: &[u8], _first_bytes: &[u8]) -> [(&'static str, &'static str); 2] {
    [
        ("content-type", "application/octet-stream"),
        ("cross-origin-resource-policy", "cross-origin"),
    ]
}

/// The size of a file, or of the target of a symbolic link, if the guest can tell it.
async fn file_size(guest: &Guest, user: &str, path: String) -> Option<u64> {
    let mut entry: Entry = guest.operate(user, Operation::Stat { path }).await.ok()?;
    if let Some(path) = entry.target.take() {
        entry = guest.operate(user, Operation::Stat { path }).await.ok()?;
    }
    // Files under /proc report a size of zero, whatever they hold.
    (entry.size > 0).then_some(entry.size)
}

/// The positions of the first and the last byte to send. It is unsatisfiable if `first > last`.
#[derive(Debug, PartialEq, Eq)]
struct ByteRange {
    first: u64,
    last: u64,
}

impl ByteRange {
    /// Parses a `Range` header of one range. Any other gives `None`, and is to be ignored.
    fn parse(header: &str, file_size: u64) -> Option<Self> {
        let last_in_file = file_size.saturating_sub(1);
        match header.strip_prefix("bytes=")?.split_once('-')? {
            ("", count) => Some(Self {
                first: file_size.saturating_sub(count.parse().ok()?),
                last: last_in_file,
            }),
            (first, "") => Some(Self {
                first: first.parse().ok()?,
                last: last_in_file,
            }),
            (first, last) => Some(Self {
                first: first.parse().ok()?,
                last: last_in_file.min(last.parse().ok()?),
            }),
        }
    }
}

async fn send_range(
    sandbox: &Sandbox,
    mut transfer: Transfer,
    range: ByteRange,
    file_size: u64,
) -> Result<Response> {
    let ByteRange { first, last } = range;
    if first > last {
        let headers = [(CONTENT_RANGE, format!("bytes */{file_size}"))];
        let error = Error::new(
            StatusCode::RANGE_NOT_SATISFIABLE,
            format!("the file has {file_size} bytes"),
        );
        return Ok((headers, error).into_response());
    }

    let length = last - first + 1;
    transfer.offset = first;
    let content = stream_file(sandbox, transfer, length, plain_headers).await?;

    let headers = [
        (CONTENT_RANGE, format!("bytes {first}-{last}/{file_size}")),
        (CONTENT_LENGTH, length.to_string()),
    ];
    Ok((StatusCode::PARTIAL_CONTENT, headers, content).into_response())
}

/// Streams up to `max_bytes` of a file. `headers_for` is given the file's path and first bytes.
async fn stream_file<H: IntoResponseParts>(
    sandbox: &Sandbox,
    transfer: Transfer,
    max_bytes: u64,
    headers_for: impl FnOnce(&[u8], &[u8]) -> H,
) -> Result<Response> {
    let lease = sandbox.wake().await?;
    let mut download = lease.guest.download(transfer.clone()).await?;

    // The first chunk is read before answering, so that an early failure still gets its status.
    let Some(first) = download.next().await? else {
        return Ok((headers_for(&transfer.path, &[]), ()).into_response());
    };
    let headers = headers_for(&transfer.path, &first);

    let chunks = Chunks {
        first: Some(first),
        download,
        _lease: lease,
        bytes_left: max_bytes,
    };
    let body = Body::from_stream(stream::try_unfold(chunks, Chunks::advance));
    Ok((headers, body).into_response())
}

/// The rest of a download. It keeps the sandbox awake until it is dropped.
struct Chunks {
    /// The chunk that was read before answering, until it has been sent.
    first: Option<Vec<u8>>,
    download: Download,
    _lease: Lease,
    bytes_left: u64,
}

impl Chunks {
    /// Returns the next chunk and what remains after it, or `None` at the end.
    async fn advance(mut self) -> Result<Option<(Vec<u8>, Self)>, dormouse_sandbox::Error> {
        if self.bytes_left == 0 {
            return Ok(None);
        }
        let next = match self.first.take() {
            Some(first) => Some(first),
            None => self.download.next().await?,
        };
        let Some(mut chunk) = next else {
            return Ok(None);
        };

        chunk.truncate(usize::try_from(self.bytes_left).unwrap_or(usize::MAX));
        self.bytes_left -= chunk.len() as u64;
        Ok(Some((chunk, self)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_ends_with_the_file() {
        let expected = ByteRange { first: 4, last: 9 };
        assert_eq!(ByteRange::parse("bytes=4-99", 10), Some(expected));
    }

    #[test]
    fn a_range_without_a_start_counts_from_the_end() {
        let expected = ByteRange { first: 7, last: 9 };
        assert_eq!(ByteRange::parse("bytes=-3", 10), Some(expected));
    }

    #[test]
    fn several_ranges_are_ignored() {
        assert_eq!(ByteRange::parse("bytes=0-1,4-5", 10), None);
    }
}
