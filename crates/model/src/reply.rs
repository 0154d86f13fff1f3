//! A streamed answer as it comes in, and the ways in which it can fail.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::time::{Duration, SystemTime};

use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use http::{HeaderMap, StatusCode};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use serde_json::Value;
use sse_stream::{Sse, SseStream};
use tokio::time::{Instant, timeout, timeout_at};

use crate::{Answer, Api, Delta, PATIENCE, Part, Stop, Usage, anthropic, openai};

/// Of the whole stream, whose events are many times the size of their text.
const MAX_STREAM: usize = 64 << 20;
const MAX_REFUSAL: usize = 64 * 1024;
const MAX_CALLS: usize = 64;
/// Anthropic's, OpenAI's, llama.cpp's and Ollama's words for it.
const TOO_LONG: [&str; 6] = [
    "prompt is too long",
    "request_too_large",
    "context_length_exceeded",
    "maximum context length",
    "exceed_context_size",
    "longer than the context",
];

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Failure {
    /// It may go well another time. `wait` is what the server has asked for.
    Passing {
        why: String,
        wait: Option<Duration>,
    },
    /// The conversation does not fit.
    TooLong(String),
    Final(String),
}

impl Failure {
    fn passing(why: impl Into<String>) -> Self {
        Self::Passing {
            why: why.into(),
            wait: None,
        }
    }

    pub(crate) fn unreachable(why: String) -> Self {
        // The guard will say the same again.
        if why.contains("[gateway.hosts]") {
            Self::Final(why)
        } else {
            Self::passing(why)
        }
    }

    /// With no `status` it is an error within a stream.
    fn of(status: Option<StatusCode>, headers: &HeaderMap, body: &str, key: Option<&str>) -> Self {
        let body = key
            .filter(|key| !key.is_empty())
            .map_or_else(|| body.to_owned(), |key| body.replace(key, "[key]"));
        let error = serde_json::from_str::<Value>(&body)
            .map(|mut all| all.get_mut("error").map(Value::take).unwrap_or(all))
            .unwrap_or_default();
        let said: String = error["message"]
            .as_str()
            .or(error.as_str())
            .unwrap_or(body.trim())
            .chars()
            .take(400)
            .collect();
        let why = status.map_or_else(
            || format!("it broke off with: {said}"),
            |status| format!("it answered {}: {said}", status.as_u16()),
        );
        let header = |name| headers.get(name)?.to_str().ok().map(str::trim);
        let may_pass = match (
            header("x-should-retry"),
            status.map(|status| status.as_u16()),
        ) {
            (Some(word @ ("true" | "false")), _) => word == "true",
            _ if error["code"] == "insufficient_quota" => false,
            (_, Some(status)) => matches!(status, 408 | 409 | 429 | 500..),
            (_, None) => error["type"] != "invalid_request_error",
        };
        let seconds = |name, each: f64| {
            Duration::try_from_secs_f64(header(name)?.parse::<f64>().ok()? * each).ok()
        };
        let date = || {
            Some(
                httpdate::parse_http_date(header("retry-after")?)
                    .ok()?
                    .duration_since(SystemTime::now())
                    .unwrap_or_default(),
            )
        };
        match may_pass {
            _ if status == Some(StatusCode::PAYLOAD_TOO_LARGE)
                || TOO_LONG.iter().any(|words| body.contains(words)) =>
            {
                Self::TooLong(why)
            }
            true => Self::Passing {
                why,
                wait: seconds("retry-after-ms", 0.001)
                    .or_else(|| seconds("retry-after", 1.0))
                    .or_else(date),
            },
            false => Self::Final(why),
        }
    }
}

#[derive(Default)]
pub(crate) struct Draft {
    pub parts: BTreeMap<u64, Part>,
    /// The place of the latest call that came with no number of its own.
    pub unnumbered: u64,
    pub stop: Option<Stop>,
    pub usage: Usage,
    pub is_whole: bool,
    pub is_refused: bool,
    deltas: VecDeque<Delta>,
}

impl Draft {
    pub fn say(&mut self, delta: Delta) {
        let (Delta::Text(text) | Delta::Thought(text)) = &delta;
        if !text.is_empty() {
            self.deltas.push_back(delta);
        }
    }

    fn take(&mut self, api: Api, data: &str, key: Option<&str>) -> Result<(), Failure> {
        if data.trim() == "[DONE]" {
            self.is_whole = true;
            return Ok(());
        }
        let event: Value = serde_json::from_str(data)
            .map_err(|_| Failure::passing("a part of its answer is not JSON"))?;
        match api {
            _ if !event["error"].is_null() => {
                return Err(Failure::of(None, &HeaderMap::new(), data, key));
            }
            Api::Anthropic => anthropic::take(self, &event),
            Api::OpenAi => openai::take(self, &event),
        }
        if self.stop == Some(Stop::Interrupted) {
            return Err(Failure::passing("its server stopped the answer midway"));
        }
        (self.parts.len() <= 2 * MAX_CALLS)
            .then_some(())
            .ok_or_else(|| Failure::Final(format!("it made over {MAX_CALLS} calls at once")))
    }

    fn finish(self) -> Answer {
        let mut parts: Vec<_> = self
            .parts
            .into_values()
            .filter(|part| !matches!(part, Part::Text { text } if text.trim().is_empty()))
            .collect();
        let mut seen = HashSet::new();
        for (place, part) in parts.iter_mut().enumerate() {
            if let Part::Call(call) = part
                && (call.id.is_empty() || !seen.insert(call.id.clone()))
            {
                call.id = format!(
                    "call_{place}_{}",
                    SystemTime::UNIX_EPOCH
                        .elapsed()
                        .unwrap_or_default()
                        .as_micros()
                );
            }
        }
        Answer {
            parts,
            stop: self.stop,
            usage: self.usage,
        }
    }
}

pub struct Reply {
    api: Api,
    key: Option<String>,
    events: BoxStream<'static, Result<Sse, sse_stream::Error>>,
    draft: Draft,
    heard: Instant,
}

impl Reply {
    pub(crate) async fn of(
        api: Api,
        key: Option<&str>,
        response: http::Response<Incoming>,
    ) -> Result<Self, Failure> {
        let (head, body) = response.into_parts();
        if !head.status.is_success() {
            let body = timeout(
                Duration::from_secs(10),
                Limited::new(body, MAX_REFUSAL).collect(),
            )
            .await;
            let body = body
                .ok()
                .and_then(Result::ok)
                .unwrap_or_default()
                .to_bytes();
            return Err(Failure::of(
                Some(head.status),
                &head.headers,
                &String::from_utf8_lossy(&body),
                key,
            ));
        }
        if head
            .headers
            .get("content-type")
            .is_some_and(|kind| kind.as_bytes().starts_with(b"text/html"))
        {
            return Err(Failure::Final(
                "it answered with a web page; a model's URL usually ends in `/v1`".into(),
            ));
        }
        let (key, events) = (
            key.map(Into::into),
            SseStream::new(Limited::new(body, MAX_STREAM).map_err(std::io::Error::other)).boxed(),
        );
        Ok(Self {
            api,
            key,
            events,
            draft: Draft::default(),
            heard: Instant::now(),
        })
    }

    /// `None` once the answer is whole. Cancelling it loses nothing.
    pub async fn next(&mut self) -> Result<Option<Delta>, Failure> {
        while self.draft.deltas.is_empty() && !self.draft.is_whole {
            match timeout_at(self.heard + PATIENCE, self.events.next()).await {
                Ok(Some(Ok(event))) => {
                    self.heard = Instant::now();
                    let data = event.data.filter(|data| !data.trim().is_empty());
                    data.map_or(Ok(()), |data| {
                        self.draft.take(self.api, &data, self.key.as_deref())
                    })?;
                }
                // Only the counts can be missing.
                _ if self.draft.stop.is_some() => self.draft.is_whole = true,
                Ok(_) => return Err(Failure::passing("its answer broke off midway")),
                Err(_) => return Err(Failure::passing("its answer stood still for ten minutes")),
            }
        }
        Ok(self.draft.deltas.pop_front())
    }

    pub fn finish(self) -> Answer {
        self.draft.finish()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;
    use crate::Call;

    fn read(api: Api, events: impl IntoIterator<Item = Value>) -> Answer {
        let mut draft = Draft::default();
        events
            .into_iter()
            .for_each(|event| draft.take(api, &event.to_string(), None).unwrap());
        draft.finish()
    }

    fn call(id: &str, arguments: &str) -> Part {
        Part::Call(Call {
            id: id.into(),
            name: "run".into(),
            arguments: arguments.into(),
        })
    }

    fn chunk(piece: Value) -> Value {
        json!({"choices": [{"delta": {"tool_calls": [piece]}}]})
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn calls_are_the_same_however_their_pieces_fall(first: Vec<String>, second: Vec<String>, is_numbered: bool) {
            let (mut theirs, mut others) = (Vec::new(), Vec::new());
            for (index, (id, pieces)) in [("a", &first), ("b", &second)].into_iter().enumerate() {
                let number = if is_numbered { index } else { 0 };
                theirs.push(json!({"type": "content_block_start", "index": index, "content_block": {"type": "tool_use", "id": id, "name": "run"}}));
                others.push(chunk(json!({"index": number, "id": id, "function": {"name": "run"}})));
                for piece in pieces {
                    theirs.push(json!({"type": "content_block_delta", "index": index, "delta": {"partial_json": piece}}));
                    others.push(chunk(json!({"index": number, "function": {"arguments": piece}})));
                }
            }
            let expected = [call("a", &first.concat()), call("b", &second.concat())];
            prop_assert_eq!(&read(Api::Anthropic, theirs).parts, &expected);
            prop_assert_eq!(&read(Api::OpenAi, others).parts, &expected);
        }
    }

    #[test]
    fn thinking_is_kept_whole_and_counts_are_totals() {
        let delta = |delta| json!({"type": "content_block_delta", "index": 0, "delta": delta});
        let answer = read(
            Api::Anthropic,
            [
                json!({"type": "message_start", "message": {"usage": {"input_tokens": 5, "cache_read_input_tokens": 90, "output_tokens": 1}}}),
                json!({"type": "content_block_start", "index": 0, "content_block": {"type": "thinking", "thinking": ""}}),
                delta(json!({"thinking": "Hm"})),
                json!({"type": "ping"}),
                delta(json!({"signature": "s"})),
                json!({"type": "message_delta", "delta": {"stop_reason": "max_tokens"}, "usage": {"output_tokens": 7, "input_tokens": null}}),
            ],
        );
        assert_eq!(
            answer.parts,
            [Part::Thinking {
                block: json!({"type": "thinking", "thinking": "Hm", "signature": "s"})
            }]
        );
        assert_eq!(
            (answer.stop, answer.usage.fresh(), answer.usage.total()),
            (Some(Stop::MaxTokens), 12, 102)
        );
    }

    #[test]
    fn a_refusal_in_chat_completions_is_not_a_normal_end() {
        let events = [
            json!({"choices": [{"delta": {"refusal": "No."}}]}),
            json!({"choices": [{"delta": {}, "finish_reason": "stop"}]}),
        ];
        assert_eq!(read(Api::OpenAi, events).stop, Some(Stop::Refusal));
    }

    #[test]
    fn a_refusal_says_whether_and_when_to_ask_again() {
        let of = |status: u16, header: (&'static str, &str), body: &str| {
            let headers = HeaderMap::from_iter([(
                http::HeaderName::from_static(header.0),
                header.1.parse().unwrap(),
            )]);
            Failure::of(status.try_into().ok(), &headers, body, Some("sk-1"))
        };
        let wait = |header| {
            if let Failure::Passing { wait, .. } = of(429, header, "") {
                wait
            } else {
                panic!()
            }
        };
        assert_eq!(
            wait(("retry-after", "1.5")),
            Some(Duration::from_millis(1500))
        );
        assert_eq!(
            wait(("retry-after-ms", "20")),
            Some(Duration::from_millis(20))
        );
        assert_eq!(
            wait(("retry-after", "Sun, 06 Nov 1994 08:49:37 GMT")),
            Some(Duration::ZERO)
        );
        assert_eq!(wait(("retry-after", "-1")), None);
        let none = ("date", "");
        assert_eq!(
            of(401, none, r#"{"error":{"message":"bad key sk-1"}}"#),
            Failure::Final("it answered 401: bad key [key]".into())
        );
        assert!(matches!(
            of(500, ("x-should-retry", "false"), ""),
            Failure::Final(_)
        ));
        assert!(matches!(
            of(429, none, r#"{"error":{"code":"insufficient_quota"}}"#),
            Failure::Final(_)
        ));
        assert!(matches!(
            of(
                400,
                none,
                r#"{"error":{"message":"prompt is too long: 9 > 8"}}"#
            ),
            Failure::TooLong(_)
        ));
    }
}
