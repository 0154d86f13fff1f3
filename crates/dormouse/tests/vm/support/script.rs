//! A scripted model for the loop on the host, in the Messages API and in chat completions.
//!
//! The start of the user's last message chooses what the model does:
//!
//! | Start | The model |
//! |---|---|
//! | `STEPS` and a JSON list | Makes those calls in turn, and then repeats their results |
//! | `BUSY` | Answers 429, once for each message |
//! | `FULL` | Says that the prompt is too long, once for each message |
//! | `CUT` | Ends its stream halfway through the answer, once for each message |
//! | `HANG` | Hangs halfway through the answer, once for each message |
//! | `WRONG` | Answers 401, with the request's headers as the error |
//! | `<record>` | Summarises the chat, unless a `SUMMARY-` cue in it spoils that |
//! | Anything else | Repeats the message after `Heard: ` |
//!
//! As the real APIs do, it refuses a conversation in which a call has no result.

use std::collections::HashSet;
use std::time::Duration;

use axum::body::Body;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::model::{block_delta, block_start, event_stream_response, named_events};
use super::origin::{Origin, ReceivedRequest};

/// The hosts of Anthropic's and OpenAI's APIs.
pub const HOSTS: [&str; 2] = ["api.anthropic.com", "api.openai.com"];
/// In both APIs, the first half of an answer is in the third event.
const EVENTS_THROUGH_FIRST_HALF: usize = 3;
const CACHED_TOKENS: usize = 100;
const OUTPUT_TOKENS: usize = 7;

/// A message that has the model make these calls, each a pair of a tool's name and its arguments.
pub fn steps(calls: Value) -> String {
    format!("STEPS {calls}")
}

/// A message that has the model run these shell commands, one call for each.
pub fn commands(all: &[&str]) -> String {
    let calls = all
        .iter()
        .map(|command| json!(["run", {"command": command}]));
    steps(calls.collect())
}

/// Starts the model.
pub fn start() -> Origin {
    let model = Model::default();
    Origin::start(move |request| model.respond(request))
}

#[derive(Default)]
struct Model {
    /// The messages whose cue has had its one effect.
    spent: Mutex<HashSet<String>>,
}

impl Model {
    fn respond(&self, request: &ReceivedRequest) -> Response {
        let body: Value = serde_json::from_str(&request.body).unwrap();
        let conversation = Conversation::read(&body);
        let message = conversation.last_message.as_str();
        if conversation.open_calls != 0 {
            return refusal(StatusCode::BAD_REQUEST, "a call has no result");
        }
        if self.take_cue(message, "BUSY") {
            return refusal(StatusCode::TOO_MANY_REQUESTS, "slow down");
        }
        if self.take_cue(message, "FULL") {
            return refusal(StatusCode::BAD_REQUEST, "prompt is too long");
        }
        if message.starts_with("WRONG") {
            return refusal(StatusCode::UNAUTHORIZED, &request.headers);
        }

        let api = if request.path.ends_with("/messages") {
            Api::Anthropic
        } else {
            Api::OpenAi
        };
        let input_tokens = request.body.len() / 4;
        let events = api.events(&conversation.reply(&body), input_tokens);
        let first_half = &events[..EVENTS_THROUGH_FIRST_HALF];
        if self.take_cue(message, "CUT") {
            return stream_in_two(api.encode(first_half), Duration::ZERO, "");
        }
        if self.take_cue(message, "HANG") {
            let an_hour = Duration::from_secs(3600);
            return stream_in_two(api.encode(first_half), an_hour, api.end_marker());
        }
        stream_in_two(api.encode(&events), Duration::ZERO, api.end_marker())
    }

    /// Whether `message` starts with `cue`, and is seen for the first time.
    fn take_cue(&self, message: &str, cue: &str) -> bool {
        message.starts_with(cue) && self.spent.lock().insert(message.to_owned())
    }
}

fn refusal(status: StatusCode, message: &str) -> Response {
    let error = json!({"error": {"message": message}});
    (status, [("retry-after", "2")], axum::Json(error)).into_response()
}

/// A response that streams `start`, and then `end` after a pause.
fn stream_in_two(start: String, pause: Duration, end: &'static str) -> Response {
    let start = stream::iter([Ok::<_, std::io::Error>(start)]);
    let end = stream::once(async move {
        tokio::time::sleep(pause).await;
        Ok::<_, std::io::Error>(end.to_owned())
    });
    event_stream_response(Body::from_stream(start.chain(end)))
}

/// What the script needs to know of a request's messages.
#[derive(Default)]
struct Conversation {
    /// The user's last message, without the bracketed preamble that the loop puts before it.
    last_message: String,
    /// The results of the calls since that message.
    results: Vec<String>,
    /// How many calls have no result.
    open_calls: usize,
}

impl Conversation {
    fn read(request: &Value) -> Self {
        let mut conversation = Self::default();
        for message in request["messages"].as_array().unwrap() {
            if let Some(calls) = message["tool_calls"].as_array() {
                conversation.open_calls += calls.len();
            }
            for block in blocks_of(message) {
                match block["type"].as_str().unwrap() {
                    "tool_use" => conversation.open_calls += 1,
                    "tool_result" => conversation.add_result(block["content"].as_str().unwrap()),
                    "text" if message["role"] == "user" => {
                        conversation.add_message(block["text"].as_str().unwrap());
                    }
                    _ => {}
                }
            }
        }
        conversation
    }

    fn add_result(&mut self, result: &str) {
        self.open_calls -= 1;
        self.results.push(result.to_owned());
    }

    fn add_message(&mut self, text: &str) {
        let message = match text.rsplit_once("]\n\n") {
            Some((_preamble, message)) => message,
            None => text,
        };
        self.last_message = message.to_owned();
        self.results.clear();
    }

    fn reply(&self, request: &Value) -> Reply {
        let message = &self.last_message;
        if let Some(plan) = message.strip_prefix("STEPS ") {
            return self.next_step(plan.lines().next().unwrap());
        }
        if message.starts_with("<record>") {
            return summary(message, request);
        }
        let start = &message[..message.floor_char_boundary(300)];
        Reply::Text(format!("Heard: {start}"), Stop::Finished)
    }

    /// The first call of the plan that has no result yet, or all the results if there is none.
    fn next_step(&self, plan: &str) -> Reply {
        let plan: Vec<Value> = serde_json::from_str(plan).unwrap();
        let Some(step) = plan.get(self.results.len()) else {
            return Reply::Text(self.results.join("\n"), Stop::Finished);
        };
        // A string is sent as it is, so that a test can send malformed JSON.
        let arguments = match &step[1] {
            Value::String(raw) => raw.clone(),
            arguments => arguments.to_string(),
        };
        Reply::Call {
            tool: step[0].as_str().unwrap().to_owned(),
            arguments,
        }
    }
}

/// A message's content as blocks of the Messages API, whichever API the message is in.
fn blocks_of(message: &Value) -> Vec<Value> {
    let content = &message["content"];
    if let Some(blocks) = content.as_array() {
        return blocks.clone();
    }
    if message["role"] == "tool" {
        return vec![json!({"type": "tool_result", "content": content})];
    }
    vec![json!({"type": "text", "text": content})]
}

/// Summarises a chat by quoting one of its first messages, unless a cue in the chat spoils that.
fn summary(record: &str, request: &Value) -> Reply {
    let max_tokens = request["max_tokens"]
        .as_u64()
        .or(request["max_completion_tokens"].as_u64())
        .unwrap();
    let is_spent_on_thinking = record.contains("SUMMARY-THINKS") && max_tokens < 20_000;
    if record.contains("SUMMARY-CUT") || is_spent_on_thinking {
        return Reply::Text("It beg".into(), Stop::OutOfTokens);
    }
    if record.contains("SUMMARY-REFUSED") {
        return Reply::Text("I cannot help with that.".into(), Stop::Refused);
    }
    if record.contains("SUMMARY-EMPTY") {
        return Reply::Text(String::new(), Stop::Finished);
    }

    let message = record.split("User: ").nth(2).unwrap_or_default();
    let first_line = message.lines().next().unwrap_or_default();
    Reply::Text(format!("It began with: {first_line}"), Stop::Finished)
}

enum Reply {
    Text(String, Stop),
    Call { tool: String, arguments: String },
}

/// Why the model stopped writing a text.
enum Stop {
    Finished,
    OutOfTokens,
    Refused,
}

#[derive(Clone, Copy)]
enum Api {
    Anthropic,
    OpenAi,
}

impl Api {
    fn events(self, reply: &Reply, input_tokens: usize) -> Vec<Value> {
        match self {
            Self::Anthropic => anthropic_events(reply, input_tokens),
            Self::OpenAi => openai_events(reply, input_tokens),
        }
    }

    fn encode(self, events: &[Value]) -> String {
        match self {
            Self::Anthropic => named_events(events),
            Self::OpenAi => events
                .iter()
                .map(|event| format!("data: {event}\n\n"))
                .collect(),
        }
    }

    /// What follows the last event of a stream.
    fn end_marker(self) -> &'static str {
        match self {
            Self::Anthropic => "",
            Self::OpenAi => "data: [DONE]\n\n",
        }
    }
}

/// Cuts a text in two, so that the client has to join the pieces of a stream.
fn halves(text: &str) -> [&str; 2] {
    let middle = text.floor_char_boundary(text.len() / 2);
    text.split_at(middle).into()
}

fn anthropic_events(reply: &Reply, input_tokens: usize) -> Vec<Value> {
    let block = match reply {
        Reply::Text(..) => json!({"type": "text", "text": ""}),
        Reply::Call { tool, .. } => {
            json!({"type": "tool_use", "id": "call", "name": tool, "input": {}})
        }
    };
    let [first_half, second_half] = match reply {
        Reply::Text(text, _) => {
            halves(text).map(|half| json!({"type": "text_delta", "text": half}))
        }
        Reply::Call { arguments, .. } => {
            halves(arguments).map(|half| json!({"type": "input_json_delta", "partial_json": half}))
        }
    };
    let stop_reason = match reply {
        Reply::Text(_, Stop::Finished) => "end_turn",
        Reply::Text(_, Stop::OutOfTokens) => "max_tokens",
        Reply::Text(_, Stop::Refused) => "refusal",
        Reply::Call { .. } => "tool_use",
    };
    let usage = json!({
        "input_tokens": input_tokens,
        "cache_read_input_tokens": CACHED_TOKENS,
        "output_tokens": 1,
    });

    vec![
        json!({"type": "message_start", "message": {"usage": usage}}),
        block_start(0, block),
        block_delta(0, first_half),
        block_delta(0, second_half),
        json!({"type": "content_block_stop", "index": 0}),
        json!({
            "type": "message_delta",
            "delta": {"stop_reason": stop_reason},
            "usage": {"output_tokens": OUTPUT_TOKENS},
        }),
        json!({"type": "message_stop"}),
    ]
}

fn openai_events(reply: &Reply, input_tokens: usize) -> Vec<Value> {
    let start = match reply {
        Reply::Text(..) => json!({"content": ""}),
        Reply::Call { tool, .. } => json!({"tool_calls": [
            {"index": 0, "id": "call", "type": "function", "function": {"name": tool}},
        ]}),
    };
    let [first_half, second_half] = match reply {
        Reply::Text(text, _) => halves(text).map(|half| json!({"content": half})),
        Reply::Call { arguments, .. } => halves(arguments)
            .map(|half| json!({"tool_calls": [{"index": 0, "function": {"arguments": half}}]})),
    };
    let finish_reason = match reply {
        Reply::Text(_, Stop::Finished) => "stop",
        Reply::Text(_, Stop::OutOfTokens) => "length",
        Reply::Text(_, Stop::Refused) => "content_filter",
        Reply::Call { .. } => "tool_calls",
    };
    let usage = json!({
        "prompt_tokens": input_tokens + CACHED_TOKENS,
        "completion_tokens": OUTPUT_TOKENS,
        "prompt_tokens_details": {"cached_tokens": CACHED_TOKENS},
    });

    vec![
        openai_chunk(json!({"role": "assistant"}), None),
        openai_chunk(start, None),
        openai_chunk(first_half, None),
        openai_chunk(second_half, None),
        openai_chunk(json!({}), Some(finish_reason)),
        json!({"choices": [], "usage": usage}),
    ]
}

fn openai_chunk(delta: Value, finish_reason: Option<&str>) -> Value {
    json!({"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]})
}
