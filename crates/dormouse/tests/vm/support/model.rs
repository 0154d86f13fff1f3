//! A scripted model for real harnesses, in OpenAI's Responses API and Anthropic's Messages API.
//!
//! A cue in the user's message, such as `CUE-write`, chooses what the model does. The scripted
//! model for the loop on the host is in `script.rs`.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::body::Body;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};

use super::origin::ReceivedRequest;

const CUES: [&str; 9] = [
    "CUE-write",
    "CUE-fix",
    "CUE-again",
    "CUE-401",
    "CUE-429",
    "CUE-cut",
    "CUE-overload",
    "CUE-repeat",
    "CUE-think",
];
const OPENAI_PATH: &str = "/v1/responses";
const ANTHROPIC_PATH: &str = "/v1/messages";
const WRITE_NOTE: &str = "echo from-the-agent >/home/user/note.txt";
const FIX_BUG: &str = "sed -i 's/a - b/a + b/' calc.py";
/// The id of every tool call. A request that contains it carries the call's result.
const CALL_ID: &str = "call_write";
const HALF_ANSWER: &str = "Half of an ans";
/// Part of what Claude Code tells the model when it asks for the rest of a message that broke off.
const RESUME: &str = "cut off mid-stream";
/// In both APIs, an answer's text is in the third event.
const EVENTS_THROUGH_TEXT: usize = 3;

enum Reply {
    Say(&'static str),
    Run(&'static str),
    /// Writes the note with Claude Code's file tool.
    Write,
}

/// Answers by the last cue in the request, which holds the earlier messages too.
pub fn answer(request: &ReceivedRequest) -> Response {
    let body: Value = serde_json::from_str(&request.body).unwrap_or_default();
    let cue = last_cue(&request.body);
    if let Some(failure) = scripted_failure(cue, request, &body) {
        return failure;
    }

    let reply = choose_reply(cue, request, &body);
    let Some(events) = events_for(&request.path, &reply, &body) else {
        return StatusCode::NOT_FOUND.into_response();
    };
    if cue == Some("CUE-cut") {
        return broken_stream(&events[..2]);
    }
    whole_stream(&events)
}

/// A model like [`answer`], whose first reply to `CUE-stall` hangs just after the answer's text.
pub fn stalling_once() -> impl Fn(&ReceivedRequest) -> Response + Send + Sync + 'static {
    let has_stalled = AtomicBool::new(false);
    move |request: &ReceivedRequest| {
        let is_for_model = [OPENAI_PATH, ANTHROPIC_PATH].contains(&request.path.as_str());
        let is_cued = is_for_model && request.body.contains("CUE-stall");
        if !is_cued || has_stalled.swap(true, Ordering::SeqCst) {
            return answer(request);
        }

        let body: Value = serde_json::from_str(&request.body).unwrap();
        let events = events_for(&request.path, &Reply::Say(HALF_ANSWER), &body).unwrap();
        hanging_stream(&events[..EVENTS_THROUGH_TEXT])
    }
}

fn last_cue(text: &str) -> Option<&'static str> {
    CUES.into_iter()
        .filter(|cue| text.contains(*cue))
        .max_by_key(|cue| text.rfind(*cue))
}

/// The response to a cue that makes the API fail, or `None` if the model is to reply.
fn scripted_failure(
    cue: Option<&str>,
    request: &ReceivedRequest,
    body: &Value,
) -> Option<Response> {
    let is_anthropic = request.path == ANTHROPIC_PATH;
    let response = match cue? {
        "CUE-overload" if is_anthropic => overloaded_when_streaming(body, "Not streamed."),
        "CUE-repeat" if is_anthropic => {
            overloaded_when_streaming(body, "Half of an answer, and the rest.")
        }
        "CUE-think" if is_anthropic && !request.body.contains(RESUME) => {
            overloaded_after_a_thought(body)
        }
        "CUE-401" => refusal(StatusCode::UNAUTHORIZED),
        "CUE-429" => refusal(StatusCode::TOO_MANY_REQUESTS),
        _ => return None,
    };
    Some(response)
}

fn choose_reply(cue: Option<&str>, request: &ReceivedRequest, body: &Value) -> Reply {
    let has_called = request.body.contains(CALL_ID);
    let uses_file_tool = request.body.contains("with a file tool") && has_tool(body, "Write");
    match cue {
        Some("CUE-write") if has_called => Reply::Say("The note is written."),
        Some("CUE-write") if uses_file_tool => Reply::Write,
        Some("CUE-write") => Reply::Run(WRITE_NOTE),
        Some("CUE-fix") if has_called => Reply::Say("It subtracted. Now it adds."),
        Some("CUE-fix") => Reply::Run(FIX_BUG),
        _ => Reply::Say("Still here."),
    }
}

fn has_tool(request: &Value, name: &str) -> bool {
    let Some(tools) = request["tools"].as_array() else {
        return false;
    };
    tools.iter().any(|tool| tool["name"] == name)
}

fn refusal(status: StatusCode) -> Response {
    let error = json!({"error": {"type": "scripted", "message": "refused by the script"}});
    (status, axum::Json(error)).into_response()
}

/// Fails in the middle of a streamed answer, and gives `whole` to a request without streaming.
fn overloaded_when_streaming(request: &Value, whole: &str) -> Response {
    let mut events = anthropic_events(&Reply::Say(HALF_ANSWER), request);
    if request["stream"] == true {
        events.truncate(EVENTS_THROUGH_TEXT);
        events.push(overloaded());
        return whole_stream(&events);
    }

    let mut message = events[0]["message"].clone();
    message["content"] = json!([{"type": "text", "text": whole}]);
    message["stop_reason"] = json!("end_turn");
    axum::Json(message).into_response()
}

/// Streams a whole thought, and fails in the middle of the text that follows it.
fn overloaded_after_a_thought(request: &Value) -> Response {
    whole_stream(&[
        message_start(request),
        block_start(
            0,
            json!({"type": "thinking", "thinking": "", "signature": ""}),
        ),
        block_delta(
            0,
            json!({"type": "thinking_delta", "thinking": "A thought."}),
        ),
        block_delta(
            0,
            json!({"type": "signature_delta", "signature": "c2lnbmVk"}),
        ),
        json!({"type": "content_block_stop", "index": 0}),
        block_start(1, json!({"type": "text", "text": ""})),
        block_delta(1, json!({"type": "text_delta", "text": HALF_ANSWER})),
        overloaded(),
    ])
}

fn overloaded() -> Value {
    json!({"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}})
}

/// Writes server-sent events that are each named after their `type`.
pub(super) fn named_events(events: &[Value]) -> String {
    let mut text = String::new();
    for event in events {
        let name = event["type"].as_str().unwrap();
        text += &format!("event: {name}\ndata: {event}\n\n");
    }
    text
}

pub(super) fn event_stream_response(body: Body) -> Response {
    ([("content-type", "text/event-stream")], body).into_response()
}

fn whole_stream(events: &[Value]) -> Response {
    let start = stream::iter([Ok::<_, std::io::Error>(named_events(events))]);
    event_stream_response(Body::from_stream(start))
}

/// Sends the events, and then nothing more.
fn hanging_stream(events: &[Value]) -> Response {
    let start = stream::iter([Ok::<_, std::io::Error>(named_events(events))]);
    event_stream_response(Body::from_stream(start.chain(stream::pending())))
}

/// Sends the events, and then breaks the connection.
fn broken_stream(events: &[Value]) -> Response {
    let start = stream::iter([Ok::<_, std::io::Error>(named_events(events))]);
    let failure = stream::once(async {
        // The pause lets the events be sent first.
        tokio::time::sleep(Duration::from_millis(200)).await;
        Err::<String, _>(std::io::Error::other("cut"))
    });
    event_stream_response(Body::from_stream(start.chain(failure)))
}

/// The events of a reply in the API that `path` belongs to, or `None` if it is in neither.
fn events_for(path: &str, reply: &Reply, request: &Value) -> Option<Vec<Value>> {
    match path {
        OPENAI_PATH => Some(openai_events(reply)),
        ANTHROPIC_PATH => Some(anthropic_events(reply, request)),
        _ => None,
    }
}

fn fresh_id() -> String {
    let now = std::time::UNIX_EPOCH.elapsed().unwrap();
    format!("msg_{}", now.as_nanos())
}

fn openai_events(reply: &Reply) -> Vec<Value> {
    let id = fresh_id();
    let mut events = vec![json!({"type": "response.created", "response": {"id": id}})];
    match reply {
        Reply::Say(text) => {
            let mut message =
                json!({"type": "message", "role": "assistant", "id": id, "content": []});
            events.push(output_item("added", &message));
            events.push(json!({
                "type": "response.output_text.delta",
                "item_id": id,
                "output_index": 0,
                "content_index": 0,
                "delta": text,
            }));
            message["content"] = json!([{"type": "output_text", "text": text}]);
            events.push(output_item("done", &message));
        }
        Reply::Run(command) => {
            let arguments = json!({
                "cmd": command,
                "sandbox_permissions": "require_escalated",
                "justification": "Write the file?",
            });
            let call = json!({
                "type": "function_call",
                "call_id": CALL_ID,
                "name": "exec_command",
                "arguments": arguments.to_string(),
            });
            events.push(output_item("done", &call));
        }
        Reply::Write => unreachable!("only Claude Code has that tool"),
    }

    let usage = json!({"input_tokens": 1, "output_tokens": 1, "total_tokens": 2});
    events.push(json!({"type": "response.completed", "response": {"id": id, "usage": usage}}));
    events
}

fn output_item(stage: &str, item: &Value) -> Value {
    json!({"type": format!("response.output_item.{stage}"), "output_index": 0, "item": item})
}

fn anthropic_events(reply: &Reply, request: &Value) -> Vec<Value> {
    let [start, delta] = match reply {
        Reply::Say(text) => [
            block_start(0, json!({"type": "text", "text": ""})),
            block_delta(0, json!({"type": "text_delta", "text": text})),
        ],
        Reply::Run(command) => {
            // Claude Code and opencode spell the name of their shell tool differently.
            let shell = if has_tool(request, "Bash") {
                "Bash"
            } else {
                "bash"
            };
            let input = json!({"command": command, "description": "Write the note"});
            tool_use(shell, &input)
        }
        Reply::Write => {
            let input = json!({"file_path": "/home/user/note.txt", "content": "from-the-agent\n"});
            tool_use("Write", &input)
        }
    };
    let stop_reason = match reply {
        Reply::Say(_) => "end_turn",
        Reply::Run(_) | Reply::Write => "tool_use",
    };
    vec![
        message_start(request),
        start,
        delta,
        json!({"type": "content_block_stop", "index": 0}),
        json!({"type": "message_delta", "delta": {"stop_reason": stop_reason}, "usage": usage()}),
        json!({"type": "message_stop"}),
    ]
}

/// The two events that open a tool call and give its input.
fn tool_use(tool: &str, input: &Value) -> [Value; 2] {
    let block = json!({"type": "tool_use", "id": CALL_ID, "name": tool, "input": {}});
    let delta = json!({"type": "input_json_delta", "partial_json": input.to_string()});
    [block_start(0, block), block_delta(0, delta)]
}

fn usage() -> Value {
    json!({"input_tokens": 1, "output_tokens": 1})
}

fn message_start(request: &Value) -> Value {
    json!({"type": "message_start", "message": {
        "id": fresh_id(),
        "type": "message",
        "role": "assistant",
        "model": request["model"],
        "content": [],
        "usage": usage(),
    }})
}

pub(super) fn block_start(index: u8, block: Value) -> Value {
    json!({"type": "content_block_start", "index": index, "content_block": block})
}

pub(super) fn block_delta(index: u8, delta: Value) -> Value {
    json!({"type": "content_block_delta", "index": index, "delta": delta})
}
