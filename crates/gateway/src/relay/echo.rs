//! Keeps a host's replies from showing its secrets to the guest.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Body as _, Frame, Incoming};
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::http::response::Parts;
use hyper::{StatusCode, ext};
use tokio::time::{Instant, timeout, timeout_at};

use super::body::{Body, Failure, whole};
use super::grpc::Messages;
use super::heads::{content_type, is_grpc, items};
use super::inflate::Inflater;
use crate::secrets::{Echoes, Fit, Scrubber};

/// A body that says it is no longer than this, and comes within [`PROMPT`], is sent on with its length.
const SMALL: usize = 64 * 1024;
const PROMPT: Duration = Duration::from_millis(100);
/// After this much silence, a few held bytes are taken for ordinary text.
const PAUSE: Duration = Duration::from_millis(300);
/// Servers also put labels that change nothing where a coding belongs, such as `UTF-8`.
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
const MAX_UNCLEARED: usize = 256 * 1024;

/// Leaves the server only the kinds of compression that can be looked into. Returns whether the guest takes gzip.
pub fn ask_for_readable(headers: &mut HeaderMap) -> bool {
    let is_gzip = |item: &str| item.split(';').next() == Some("gzip") && !item.ends_with("q=0");
    let gzip =
        items(headers, "accept-encoding").any(is_gzip) && !headers.contains_key(header::RANGE);
    if headers.contains_key(header::ACCEPT_ENCODING) {
        headers.insert(
            header::ACCEPT_ENCODING,
            HeaderValue::from_static(if gzip { "gzip" } else { "identity" }),
        );
    }
    for name in ["grpc-accept-encoding", "connect-accept-encoding"] {
        headers
            .get_mut(name)
            .into_iter()
            .for_each(|value| *value = HeaderValue::from_static("identity"));
    }
    headers.remove(header::SEC_WEBSOCKET_EXTENSIONS);
    gzip
}

pub fn clean_head(head: &mut Parts, echoes: &Echoes) {
    if head
        .extensions
        .get::<ext::ReasonPhrase>()
        .is_some_and(|reason| echoes.are_in(reason.as_bytes()))
    {
        head.extensions.remove::<ext::ReasonPhrase>();
    }
    clean_headers(&mut head.headers, echoes);
}

fn clean_headers(headers: &mut HeaderMap, echoes: &Echoes) {
    let named: Vec<_> = headers
        .keys()
        .filter(|name| echoes.are_in_name(name.as_str()))
        .cloned()
        .collect();
    named.iter().for_each(|name| drop(headers.remove(name)));
    for value in headers
        .values_mut()
        .filter(|value| echoes.are_in(value.as_bytes()))
    {
        let clean = echoes
            .scrubber(Fit::Whole)
            .push(Bytes::copy_from_slice(value.as_bytes()), true);
        *value = HeaderValue::from_maybe_shared(clean).unwrap_or(HeaderValue::from_static(""));
    }
}

/// Mends the head to match. Fails, with the reason, if the body cannot be looked into.
pub async fn clean_body(
    head: &mut Parts,
    body: Incoming,
    echoes: &Echoes,
    takes_gzip: bool,
) -> Result<Body, String> {
    if echoes.is_empty() || body.is_end_stream() {
        return Ok(Body::new(body.map_err(Failure::from)));
    }
    let codings =
        items(&head.headers, "content-encoding").chain(items(&head.headers, "transfer-encoding"));
    let is_real = |coding: &&str| {
        COMPRESSIONS
            .iter()
            .any(|known| coding.eq_ignore_ascii_case(known))
    };
    let coding = codings.filter(is_real).collect::<Vec<_>>().join(",");
    // The reason leaves out the coding's name, which is the server's text.
    let unknown =
        || "its reply is compressed in a way that cannot be checked for secrets".to_owned();
    let inflater = (!coding.is_empty())
        .then(|| Inflater::for_coding(&coding).ok_or_else(unknown))
        .transpose()?;
    let length = body.size_hint().exact();
    let is_small = length.is_some_and(|length| length <= SMALL as u64);
    let fit = fit(head, is_small);
    let messages = is_grpc(&head.headers)
        .then(|| Messages::new(items(&head.headers, "grpc-encoding").collect()));
    let mut stream = Cleaning::new(body, echoes, fit, inflater, messages);

    if is_small
        && stream.messages.is_none()
        && !head.headers.contains_key(header::TRAILER)
        && stream.gather().await
    {
        let plain = match Inflater::for_coding(&coding) {
            Some(inflater) => inflater
                .all(stream.input.clone(), 16 * SMALL)
                .ok()
                .flatten(),
            None => Some(stream.input.clone()),
        };
        match plain {
            Some(plain)
                if !echoes.are_in(&plain)
                    && (coding.is_empty() || !echoes.are_in(&stream.input)) =>
            {
                return Ok(whole(stream.input));
            }
            Some(plain) => {
                let clean = stream.scrubber.push(plain, true);
                head.headers.remove(header::CONTENT_ENCODING);
                head.headers
                    .insert(header::CONTENT_LENGTH, clean.len().into());
                return Ok(whole(clean));
            }
            None => {}
        }
    }
    if stream.inflater.is_some() && !takes_gzip && length.is_some() && !is_small {
        // It is a file that is stored like this, and its client will check the hash of these very bytes.
        stream.uncleared = Some(Vec::new());
    } else if fit == Fit::Whole || stream.inflater.is_some() || stream.messages.is_some() {
        head.headers.remove(header::CONTENT_LENGTH);
        head.headers.remove(header::CONTENT_ENCODING);
    }
    let frames = futures_util::stream::try_unfold(stream, async |mut stream| {
        Ok::<_, Failure>(stream.next().await?.map(|frame| (frame, stream)))
    });
    Ok(Body::new(StreamBody::new(frames)))
}

/// Text can change its length. Other formats count their bytes, and so does a client that shows a download's progress.
fn fit(head: &Parts, is_small: bool) -> Fit {
    let kind = content_type(&head.headers);
    let is_any_of = |words: &[&str]| words.iter().any(|word| kind.contains(word));
    let counts = head.status == StatusCode::PARTIAL_CONTENT
        || is_any_of(&[
            "grpc",
            "proto",
            "connect+",
            "x-git-",
            "msgpack",
            "cbor",
            "eventstream",
        ]);
    let is_download = head.headers.contains_key(header::CONTENT_LENGTH) && !is_small;
    let is_text =
        kind.is_empty() || is_any_of(&["text/", "json", "xml", "javascript", "urlencoded"]);
    if counts || (is_download && !is_text) {
        Fit::SameLength
    } else {
        Fit::Whole
    }
}

struct Cleaning {
    /// `None` once its data has ended.
    source: Option<Incoming>,
    echoes: Echoes,
    scrubber: Scrubber,
    inflater: Option<Inflater>,
    messages: Option<Messages>,
    /// Read, and not yet inflated.
    input: Bytes,
    /// Inflated, and not yet scrubbed.
    plain: Bytes,
    /// If the body is to pass as it is or not at all: what has been inflated, and is not yet known to be clean.
    uncleared: Option<Vec<u8>>,
    /// What ended the data, to be passed on after it.
    ending: Option<Result<HeaderMap, Failure>>,
}

impl Cleaning {
    fn new(
        source: Incoming,
        echoes: &Echoes,
        fit: Fit,
        inflater: Option<Inflater>,
        messages: Option<Messages>,
    ) -> Self {
        let (scrubber, input, plain) = (echoes.scrubber(fit), Bytes::new(), Bytes::new());
        Self {
            source: Some(source),
            echoes: echoes.clone(),
            scrubber,
            inflater,
            messages,
            input,
            plain,
            uncleared: None,
            ending: None,
        }
    }

    /// Cancelling it loses nothing.
    async fn read(&mut self) {
        let Some(source) = &mut self.source else {
            return;
        };
        self.ending = match source
            .frame()
            .await
            .map(|frame| frame.map(Frame::into_data))
        {
            Some(Ok(Ok(data))) => {
                self.input = if self.input.is_empty() {
                    data
                } else {
                    [&self.input[..], &data].concat().into()
                };
                return;
            }
            Some(Ok(Err(other))) => other.into_trailers().ok().map(Ok),
            Some(Err(error)) => Some(Err(error.into())),
            None => None,
        };
        self.source = None;
    }

    /// Whether the whole body has come promptly, with nothing after it.
    async fn gather(&mut self) -> bool {
        let deadline = Instant::now() + PROMPT;
        while self.source.is_some() && timeout_at(deadline, self.read()).await.is_ok() {}
        self.source.is_none() && self.ending.is_none()
    }

    /// Whatever can be made of what has been read, which may be nothing.
    fn step(&mut self) -> io::Result<Bytes> {
        let before = self.input.clone();
        let clean = self.scrub()?;
        self.clear(clean, &before[..before.len() - self.input.len()])
    }

    /// `clean` has been made of `raw`. Returns whichever is to be passed on.
    fn clear(&mut self, clean: Bytes, raw: &[u8]) -> io::Result<Bytes> {
        let Some(uncleared) = &mut self.uncleared else {
            return Ok(clean);
        };
        uncleared.extend_from_slice(raw);
        if self.scrubber.has_found_any() || uncleared.len() > MAX_UNCLEARED {
            return Err(io::Error::other("a compressed file may hold a secret"));
        }
        Ok(if self.scrubber.holds_nothing() {
            std::mem::take(uncleared).into()
        } else {
            Bytes::new()
        })
    }

    fn scrub(&mut self) -> io::Result<Bytes> {
        if self.plain.is_empty() {
            self.plain = match &mut self.inflater {
                Some(inflater) => inflater.step(&mut self.input)?,
                None => std::mem::take(&mut self.input),
            };
        }
        match &mut self.messages {
            Some(messages) => messages.step(&mut self.plain, &mut self.scrubber),
            None => Ok(self.scrubber.push(std::mem::take(&mut self.plain), false)),
        }
    }

    async fn next(&mut self) -> Result<Option<Frame<Bytes>>, Failure> {
        loop {
            let data = if !self.input.is_empty() || !self.plain.is_empty() {
                // One small read may inflate to very many steps.
                tokio::task::coop::consume_budget().await;
                self.step()?
            } else if self.source.is_some()
                && self.uncleared.is_none()
                && self.scrubber.holds_a_trifle()
            {
                timeout(PAUSE, self.read())
                    .await
                    .map_or_else(|_| self.scrubber.let_go(), |()| Bytes::new())
            } else if self.source.is_some() {
                self.read().await;
                continue;
            } else if let Some(Err(failure)) = self.ending.take_if(|ending| ending.is_err()) {
                return Err(failure);
            } else if let Some(mut inflater) = self.inflater.take() {
                self.plain = inflater.finish()?;
                continue;
            } else {
                let rest = self.scrubber.push(Bytes::new(), true);
                let rest = self.clear(rest, &[])?;
                if !rest.is_empty() {
                    return Ok(Some(Frame::data(rest)));
                }
                let mut trailers = self.ending.take().transpose()?;
                trailers
                    .iter_mut()
                    .for_each(|trailers| clean_headers(trailers, &self.echoes));
                return Ok(trailers.map(Frame::trailers));
            };
            if !data.is_empty() {
                return Ok(Some(Frame::data(data)));
            }
        }
    }
}
