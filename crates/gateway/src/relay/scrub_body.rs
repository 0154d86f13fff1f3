//! Keeps secrets out of the bodies of replies.
//!
//! | Body | What the guest gets |
//! |---|---|
//! | Small, and quick to come | All of it with its length, unchanged unless it holds a secret |
//! | A large file that is compressed unasked | The very same bytes, or an error at a secret |
//! | Any other | A stream that is inflated and scrubbed |

use std::io;
use std::time::Duration;

use bytes::Bytes;
use dormouse_redact::{Fit, Matcher, Scrubber};
use http_body_util::{BodyExt, StreamBody};
use hyper::StatusCode;
use hyper::body::{Body as _, Frame, Incoming};
use hyper::header::{CONTENT_ENCODING, CONTENT_LENGTH, HeaderMap, TRAILER};
use hyper::http::response::Parts;
use tokio::time::{Instant, timeout, timeout_at};

use super::body::{Body, BoxError, full};
use super::grpc::MessageScrubber;
use super::heads::{content_type, is_grpc, list_items};
use super::inflate::Inflater;
use super::scrub_head::scrub_headers;

/// The most bytes in a small body, as it is sent and once it is inflated.
const MAX_SMALL_BODY: u64 = 64 * 1024;
const MAX_SMALL_BODY_INFLATED: usize = 1024 * 1024;
/// A small body that takes longer than this is streamed after all.
const SMALL_BODY_TIMEOUT: Duration = Duration::from_millis(100);
/// After this much silence, a few held bytes are taken for ordinary text.
const RELEASE_AFTER: Duration = Duration::from_millis(300);
/// The most bytes of a compressed file that are held until they are known to be clean.
const MAX_UNVERIFIED: usize = 256 * 1024;

/// The codings that compress. Servers also send labels that change nothing, such as `UTF-8`.
const COMPRESSIONS: [&str; 9] = [
    "gzip",
    "x-gzip",
    "deflate",
    "br",
    "zstd",
    "compress",
    "x-compress",
    "dcb",
    "dcz",
];
/// Parts of the content types of formats that count their bytes.
const LENGTH_PREFIXED_TYPES: [&str; 7] = [
    "grpc",
    "proto",
    "connect+",
    "x-git-",
    "msgpack",
    "cbor",
    "eventstream",
];
const TEXT_TYPES: [&str; 5] = ["text/", "json", "xml", "javascript", "urlencoded"];

/// The message leaves out the coding's name, which is the server's text.
#[derive(Debug, thiserror::Error)]
#[error("its reply is compressed in a way that cannot be checked for secrets")]
pub struct UnknownCompression;

/// Returns `body` without any of the `echoes`, and changes `head` to match it.
pub async fn scrub(
    head: &mut Parts,
    body: Incoming,
    echoes: &Matcher,
    accepts_gzip: bool,
) -> Result<Body, UnknownCompression> {
    if echoes.is_empty() || body.is_end_stream() {
        return Ok(Body::new(body.map_err(BoxError::from)));
    }
    let compression = compression_of(&head.headers);
    let is_compressed = !compression.is_empty();
    let length = body.size_hint().exact();
    let is_small = length.is_some_and(|length| length <= MAX_SMALL_BODY);
    let fit = fit_for(head, is_small);

    let mut stream = ScrubbedStream::new(body, echoes, fit);
    if is_compressed {
        stream.inflater = Some(Inflater::for_coding(&compression).ok_or(UnknownCompression)?);
    }
    let is_grpc = is_grpc(&head.headers);
    if is_grpc {
        let coding = list_items(&head.headers, "grpc-encoding").collect();
        stream.grpc = Some(MessageScrubber::new(coding));
    }

    let may_buffer = is_small && !is_grpc && !head.headers.contains_key(TRAILER);
    if may_buffer
        && stream.read_all_quickly().await
        && let Some(body) = stream.scrub_at_once(&mut head.headers, &compression)
    {
        return Ok(full(body));
    }

    // A file that is stored compressed has a client that will check the hash of these very bytes.
    let is_stored_file = is_compressed && !accepts_gzip && length.is_some() && !is_small;
    if is_stored_file {
        stream.unverified = Some(Vec::new());
    } else if fit == Fit::Whole || is_compressed || is_grpc {
        head.headers.remove(CONTENT_LENGTH);
        head.headers.remove(CONTENT_ENCODING);
    }
    Ok(stream.into_body())
}

/// The compressions that have been applied to the body, with commas between them.
fn compression_of(headers: &HeaderMap) -> String {
    let compressions: Vec<&str> = list_items(headers, "content-encoding")
        .chain(list_items(headers, "transfer-encoding"))
        .filter(|coding| {
            COMPRESSIONS
                .iter()
                .any(|known| coding.eq_ignore_ascii_case(known))
        })
        .collect();
    compressions.join(",")
}

/// Text can change its length. Other formats count their bytes, and so does a client that shows a
/// download's progress.
fn fit_for(head: &Parts, is_small: bool) -> Fit {
    let content_type = content_type(&head.headers);
    let is_any_of = |types: &[&str]| types.iter().any(|part| content_type.contains(part));
    if head.status == StatusCode::PARTIAL_CONTENT || is_any_of(&LENGTH_PREFIXED_TYPES) {
        return Fit::SameLength;
    }

    let is_download = head.headers.contains_key(CONTENT_LENGTH) && !is_small;
    let is_text = content_type.is_empty() || is_any_of(&TEXT_TYPES);
    if is_download && !is_text {
        Fit::SameLength
    } else {
        Fit::Whole
    }
}

/// A body on its way from `source` through `raw` and `inflated` to the scrubber.
struct ScrubbedStream {
    /// The upstream's body, until its data has ended.
    source: Option<Incoming>,
    echoes: Matcher,
    scrubber: Scrubber,
    inflater: Option<Inflater>,
    grpc: Option<MessageScrubber>,
    /// Bytes that have been read, and not yet inflated.
    raw: Bytes,
    /// Bytes that have been inflated, and not yet scrubbed.
    inflated: Bytes,
    /// Set if the body must pass as it is or not at all. It holds the raw bytes that have been
    /// inflated, and are not yet known to be clean.
    unverified: Option<Vec<u8>>,
    /// The trailers or the error that ended the data, to be passed on after it.
    trailers: Option<HeaderMap>,
    error: Option<hyper::Error>,
}

impl ScrubbedStream {
    fn new(source: Incoming, echoes: &Matcher, fit: Fit) -> Self {
        Self {
            source: Some(source),
            echoes: echoes.clone(),
            scrubber: Scrubber::new(echoes, fit),
            inflater: None,
            grpc: None,
            raw: Bytes::new(),
            inflated: Bytes::new(),
            unverified: None,
            trailers: None,
            error: None,
        }
    }

    fn into_body(self) -> Body {
        let frames = futures_util::stream::try_unfold(self, async |mut stream| {
            let frame = stream.next_frame().await?;
            Ok::<_, BoxError>(frame.map(|frame| (frame, stream)))
        });
        Body::new(StreamBody::new(frames))
    }

    /// Reads one frame from the source. Cancelling it loses nothing.
    async fn read(&mut self) {
        let Some(source) = &mut self.source else {
            return;
        };
        match source.frame().await {
            Some(Ok(frame)) => match frame.into_data() {
                Ok(data) => return self.append_raw(data),
                Err(frame) => self.trailers = frame.into_trailers().ok(),
            },
            Some(Err(error)) => self.error = Some(error),
            None => {}
        }
        self.source = None;
    }

    fn append_raw(&mut self, data: Bytes) {
        if self.raw.is_empty() {
            self.raw = data;
        } else {
            self.raw = [&self.raw[..], &data[..]].concat().into();
        }
    }

    /// Returns whether the whole body has come in time, with nothing after it.
    async fn read_all_quickly(&mut self) -> bool {
        let deadline = Instant::now() + SMALL_BODY_TIMEOUT;
        while self.source.is_some() {
            if timeout_at(deadline, self.read()).await.is_err() {
                return false;
            }
        }
        self.trailers.is_none() && self.error.is_none()
    }

    /// Scrubs a body that has been read whole, and changes `headers` to match. Returns `None` if it
    /// cannot be inflated in one go, and so must be streamed.
    fn scrub_at_once(&mut self, headers: &mut HeaderMap, compression: &str) -> Option<Bytes> {
        let raw = self.raw.clone();
        let inflated = match Inflater::for_coding(compression) {
            Some(inflater) => inflater
                .inflate_all(raw.clone(), MAX_SMALL_BODY_INFLATED)
                .ok()??,
            None => raw.clone(),
        };
        // Compressed data may have a secret outside of its content, as in gzip's file name.
        let has_echo = self.echoes.is_match(&inflated)
            || (self.inflater.is_some() && self.echoes.is_match(&raw));
        if !has_echo {
            return Some(raw);
        }

        let scrubbed = self.scrubber.finish(inflated);
        headers.remove(CONTENT_ENCODING);
        headers.insert(CONTENT_LENGTH, scrubbed.len().into());
        Some(scrubbed)
    }

    async fn next_frame(&mut self) -> Result<Option<Frame<Bytes>>, BoxError> {
        loop {
            let data = if !self.raw.is_empty() || !self.inflated.is_empty() {
                // One small read may inflate to very many steps.
                tokio::task::coop::consume_budget().await;
                self.step()?
            } else if self.source.is_some() {
                self.read_or_release().await
            } else if let Some(error) = self.error.take() {
                return Err(error.into());
            } else if let Some(mut inflater) = self.inflater.take() {
                self.inflated = inflater.finish()?;
                continue;
            } else {
                return Ok(self.last_frames()?);
            };
            if !data.is_empty() {
                return Ok(Some(Frame::data(data)));
            }
        }
    }

    /// Reads more. If the source pauses instead, this returns held bytes that give nothing away.
    async fn read_or_release(&mut self) -> Bytes {
        let may_release = self.unverified.is_none() && self.scrubber.can_release();
        if !may_release {
            self.read().await;
            return Bytes::new();
        }
        match timeout(RELEASE_AFTER, self.read()).await {
            Ok(()) => Bytes::new(),
            Err(_paused) => self.scrubber.release(),
        }
    }

    /// Returns one at each call: what the scrubber still holds, then the trailers, then `None`.
    fn last_frames(&mut self) -> io::Result<Option<Frame<Bytes>>> {
        let rest = self.scrubber.finish(Bytes::new());
        let rest = self.choose_output(rest, &[])?;
        if !rest.is_empty() {
            return Ok(Some(Frame::data(rest)));
        }
        let Some(mut trailers) = self.trailers.take() else {
            return Ok(None);
        };
        scrub_headers(&mut trailers, &self.echoes);
        Ok(Some(Frame::trailers(trailers)))
    }

    /// Processes some of what has been read, and returns what can be passed on, if anything.
    fn step(&mut self) -> io::Result<Bytes> {
        let raw_before = self.raw.clone();
        if self.inflated.is_empty() {
            self.inflated = match &mut self.inflater {
                Some(inflater) => inflater.step(&mut self.raw)?,
                None => std::mem::take(&mut self.raw),
            };
        }
        let scrubbed = match &mut self.grpc {
            Some(messages) => messages.step(&mut self.inflated, &mut self.scrubber)?,
            None => self.scrubber.push(std::mem::take(&mut self.inflated)),
        };
        let consumed = raw_before.len() - self.raw.len();
        self.choose_output(scrubbed, &raw_before[..consumed])
    }

    /// Returns `scrubbed`, which was made of `raw`. For a body that must pass as it is, this
    /// instead returns the raw bytes that are now known to be clean.
    fn choose_output(&mut self, scrubbed: Bytes, raw: &[u8]) -> io::Result<Bytes> {
        let Some(unverified) = &mut self.unverified else {
            return Ok(scrubbed);
        };
        unverified.extend_from_slice(raw);
        if self.scrubber.has_found_secret() || unverified.len() > MAX_UNVERIFIED {
            return Err(io::Error::other("a compressed file may hold a secret"));
        }
        if !self.scrubber.holds_nothing() {
            return Ok(Bytes::new());
        }
        Ok(std::mem::take(unverified).into())
    }
}
