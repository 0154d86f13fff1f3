//! A streamed answer as it comes in.

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use http::Response;
use http::header::CONTENT_TYPE;
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use serde_json::Value;
use sse_stream::{Sse, SseStream};
use tokio::time::{Instant, timeout, timeout_at};

use crate::draft::Draft;
use crate::{Answer, Api, Delta, Failure, Stop, anthropic, openai};

/// The longest silence between two events.
const STALL_TIMEOUT: Duration = Duration::from_secs(600);
/// The most bytes in a whole stream, whose events are many times the size of their text.
const MAX_STREAM: usize = 64 << 20;
const ERROR_BODY_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_ERROR_BODY: usize = 64 * 1024;
const MAX_CALLS: usize = 64;

pub struct Reply {
    api: Api,
    /// The API key, which is kept out of the text of errors.
    key: Option<String>,
    events: BoxStream<'static, Result<Sse, sse_stream::Error>>,
    draft: Draft,
    last_event_at: Instant,
}

impl Reply {
    pub(crate) async fn start(
        api: Api,
        key: Option<&str>,
        response: Response<Incoming>,
    ) -> Result<Self, Failure> {
        let (head, body) = response.into_parts();
        if !head.status.is_success() {
            let body = read_error_body(body).await;
            return Err(Failure::from_reply(head.status, &head.headers, &body, key));
        }
        if let Some(content_type) = head.headers.get(CONTENT_TYPE)
            && content_type.as_bytes().starts_with(b"text/html")
        {
            let reason = "it answered with a web page; a model's URL usually ends in `/v1`";
            return Err(Failure::Permanent(reason.into()));
        }

        let body = Limited::new(body, MAX_STREAM).map_err(std::io::Error::other);
        Ok(Self {
            api,
            key: key.map(str::to_owned),
            events: SseStream::new(body).boxed(),
            draft: Draft::default(),
            last_event_at: Instant::now(),
        })
    }

    /// The next piece of text, or `None` once the answer is complete. Cancelling it loses nothing.
    pub async fn next(&mut self) -> Result<Option<Delta>, Failure> {
        while self.draft.deltas.is_empty() && !self.draft.is_complete {
            match timeout_at(self.last_event_at + STALL_TIMEOUT, self.events.next()).await {
                Ok(Some(Ok(event))) => {
                    self.last_event_at = Instant::now();
                    let data = event.data.unwrap_or_default();
                    apply_event(&mut self.draft, self.api, &data, self.key.as_deref())?;
                }
                // After the reason for stopping, only the counts of tokens can be missing.
                _ if self.draft.stop.is_some() => self.draft.is_complete = true,
                Ok(_) => return Err(Failure::transient("its answer broke off midway")),
                Err(_) => return Err(Failure::transient("its answer stood still for ten minutes")),
            }
        }
        Ok(self.draft.deltas.pop_front())
    }

    /// The answer, as far as it has come.
    pub fn finish(self) -> Answer {
        self.draft.finish()
    }
}

/// A body that is too slow or too large counts as empty.
async fn read_error_body(body: Incoming) -> String {
    let reading = Limited::new(body, MAX_ERROR_BODY).collect();
    match timeout(ERROR_BODY_TIMEOUT, reading).await {
        Ok(Ok(body)) => String::from_utf8_lossy(&body.to_bytes()).into_owned(),
        Ok(Err(_)) | Err(_) => String::new(),
    }
}

/// Adds the `data` of one server-sent event to `draft`.
fn apply_event(draft: &mut Draft, api: Api, data: &str, key: Option<&str>) -> Result<(), Failure> {
    if data.trim().is_empty() {
        return Ok(());
    }
    if data.trim() == "[DONE]" {
        draft.is_complete = true;
        return Ok(());
    }
    let Ok(event) = serde_json::from_str::<Value>(data) else {
        return Err(Failure::transient("a part of its answer is not JSON"));
    };
    if !event["error"].is_null() {
        return Err(Failure::from_event(data, key));
    }

    match api {
        Api::Anthropic => anthropic::apply_event(draft, &event),
        Api::OpenAi => openai::apply_chunk(draft, &event),
    }
    if draft.stop == Some(Stop::Interrupted) {
        return Err(Failure::transient("its server stopped the answer midway"));
    }
    // Each call may come with a part of text.
    if draft.parts.len() > 2 * MAX_CALLS {
        return Err(Failure::Permanent(format!(
            "it made over {MAX_CALLS} calls at once"
        )));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;
    use crate::{Call, Part};

    fn read(api: Api, events: impl IntoIterator<Item = Value>) -> Answer {
        let mut draft = Draft::default();
        for event in events {
            apply_event(&mut draft, api, &event.to_string(), None).unwrap();
        }
        draft.finish()
    }

    fn call(id: &str, pieces: &[String]) -> Part {
        Part::Call(Call {
            id: id.into(),
            name: "run".into(),
            arguments: pieces.concat(),
        })
    }

    fn block_start(index: usize, block: Value) -> Value {
        json!({"type": "content_block_start", "index": index, "content_block": block})
    }

    fn block_delta(index: usize, delta: Value) -> Value {
        json!({"type": "content_block_delta", "index": index, "delta": delta})
    }

    fn anthropic_call(index: usize, id: &str, pieces: &[String]) -> Vec<Value> {
        let block = json!({"type": "tool_use", "id": id, "name": "run"});
        let mut events = vec![block_start(index, block)];
        for piece in pieces {
            events.push(block_delta(index, json!({"partial_json": piece})));
        }
        events
    }

    fn openai_call(index: usize, id: &str, pieces: &[String]) -> Vec<Value> {
        let chunk = |call: Value| json!({"choices": [{"delta": {"tool_calls": [call]}}]});
        let mut chunks = vec![chunk(
            json!({"index": index, "id": id, "function": {"name": "run"}}),
        )];
        for piece in pieces {
            chunks.push(chunk(
                json!({"index": index, "function": {"arguments": piece}}),
            ));
        }
        chunks
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn anthropic_calls_are_the_same_however_they_are_cut(a: Vec<String>, b: Vec<String>) {
            let events = [anthropic_call(0, "a", &a), anthropic_call(1, "b", &b)].concat();
            prop_assert_eq!(read(Api::Anthropic, events).parts, [call("a", &a), call("b", &b)]);
        }

        #[test]
        fn openai_calls_are_the_same_however_they_are_cut_or_numbered(
            a: Vec<String>,
            b: Vec<String>,
            is_numbered: bool,
        ) {
            let index_of_b = usize::from(is_numbered);
            let chunks = [openai_call(0, "a", &a), openai_call(index_of_b, "b", &b)].concat();
            prop_assert_eq!(read(Api::OpenAi, chunks).parts, [call("a", &a), call("b", &b)]);
        }
    }

    #[test]
    fn thinking_is_kept_whole() {
        let events = [
            block_start(0, json!({"type": "thinking", "thinking": ""})),
            block_delta(0, json!({"thinking": "Hm"})),
            json!({"type": "ping"}),
            block_delta(0, json!({"signature": "s"})),
        ];
        let block = json!({"type": "thinking", "thinking": "Hm", "signature": "s"});
        assert_eq!(
            read(Api::Anthropic, events).parts,
            [Part::Thinking { block }]
        );
    }

    #[test]
    fn counts_of_tokens_are_totals() {
        let first = json!({"input_tokens": 5, "cache_read_input_tokens": 90, "output_tokens": 1});
        let last = json!({"output_tokens": 7, "input_tokens": null});
        let events = [
            json!({"type": "message_start", "message": {"usage": first}}),
            json!({"type": "message_delta", "usage": last}),
        ];
        let usage = read(Api::Anthropic, events).usage;
        assert_eq!(usage.fresh(), 12);
        assert_eq!(usage.total(), 102);
    }

    #[test]
    fn the_reason_for_stopping_is_kept() {
        let events = [json!({"type": "message_delta", "delta": {"stop_reason": "max_tokens"}})];
        assert_eq!(read(Api::Anthropic, events).stop, Some(Stop::MaxTokens));
    }

    #[test]
    fn a_refusal_in_chat_completions_is_not_a_normal_end() {
        let events = [
            json!({"choices": [{"delta": {"refusal": "No."}}]}),
            json!({"choices": [{"delta": {}, "finish_reason": "stop"}]}),
        ];
        assert_eq!(read(Api::OpenAi, events).stop, Some(Stop::Refusal));
    }
}
