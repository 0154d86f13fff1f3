//! A scripted model, in OpenAI's and Anthropic's protocols.

use std::sync::atomic::{AtomicBool, Ordering};

use axum::body::Body;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};

use super::origin::Seen;

const WRITE: &str = "echo from-the-agent >/home/user/note.txt";
const FIX: &str = "sed -i 's/a - b/a + b/' calc.py";
const HALF: &str = "Half of an ans";
/// Part of what Claude Code tells the model when it asks for the rest of a message that broke off.
const RESUME: &str = "cut off mid-stream";

enum Move {
    Say(&'static str),
    Run(&'static str),
    /// Writes the note with Claude Code's file tool.
    Write,
}

/// Answers by the last cue in the request, which holds the earlier messages too.
pub fn answer(request: &Seen) -> Response {
    let body: Value = serde_json::from_str(&request.body).unwrap_or_default();
    let cues = [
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
    let cue = cues
        .into_iter()
        .filter_map(|cue| Some((request.body.rfind(cue)?, cue)))
        .max()
        .map(|(_, cue)| cue);
    let refuse = |status: StatusCode| {
        (
            status,
            axum::Json(json!({"error": {"type": "scripted", "message": "refused by the script"}})),
        )
    };
    let is_anthropic = request.path == "/v1/messages";
    let next = match cue {
        Some("CUE-overload") if is_anthropic => {
            return overloaded_when_streaming(&body, "Not streamed.");
        }
        Some("CUE-repeat") if is_anthropic => {
            return overloaded_when_streaming(&body, "Half of an answer, and the rest.");
        }
        Some("CUE-think") if is_anthropic && !request.body.contains(RESUME) => {
            return overloaded_after_a_thought(&body);
        }
        Some("CUE-401") => return refuse(StatusCode::UNAUTHORIZED).into_response(),
        Some("CUE-429") => return refuse(StatusCode::TOO_MANY_REQUESTS).into_response(),
        Some("CUE-write") if request.body.contains("call_write") => {
            Move::Say("The note is written.")
        }
        Some("CUE-write")
            if request.body.contains("with a file tool") && has_tool(&body, "Write") =>
        {
            Move::Write
        }
        Some("CUE-write") => Move::Run(WRITE),
        Some("CUE-fix") if request.body.contains("call_write") => {
            Move::Say("It subtracted. Now it adds.")
        }
        Some("CUE-fix") => Move::Run(FIX),
        _ => Move::Say("Still here."),
    };
    let mut events = match &*request.path {
        "/v1/responses" => openai(&next),
        "/v1/messages" => anthropic(&next, &body),
        _ => return StatusCode::NOT_FOUND.into_response(),
    };
    let cut = cue == Some("CUE-cut");
    events.truncate(if cut { 2 } else { events.len() });
    stream_events(&events, cut)
}

/// As [`answer`], but its first reply to `CUE-stall` hangs just after the answer's text.
pub fn stalling_once() -> impl Fn(&Seen) -> Response + Send + Sync + 'static {
    let has_stalled = AtomicBool::new(false);
    move |request: &Seen| {
        let is_openai = request.path == "/v1/responses";
        let is_cued =
            (is_openai || request.path == "/v1/messages") && request.body.contains("CUE-stall");
        if !is_cued || has_stalled.swap(true, Ordering::SeqCst) {
            return answer(request);
        }
        let half = Move::Say(HALF);
        let body: Value = serde_json::from_str(&request.body).unwrap();
        let events = if is_openai {
            openai(&half)
        } else {
            anthropic(&half, &body)
        };
        let start = stream::iter([Ok::<_, std::io::Error>(as_event_stream(&events[..3]))]);
        (
            [("content-type", "text/event-stream")],
            Body::from_stream(start.chain(stream::pending())),
        )
            .into_response()
    }
}

/// Fails in the middle of a streamed answer, and gives `whole` to a request without streaming.
fn overloaded_when_streaming(request: &Value, whole: &str) -> Response {
    let mut events = anthropic(&Move::Say(HALF), request);
    if request["stream"] == true {
        events.truncate(3);
        events.push(overloaded());
        return stream_events(&events, false);
    }
    let mut message = events[0]["message"].clone();
    message["content"] = json!([{"type": "text", "text": whole}]);
    message["stop_reason"] = json!("end_turn");
    axum::Json(message).into_response()
}

/// Streams a whole thought, and fails in the middle of the text that follows it.
fn overloaded_after_a_thought(request: &Value) -> Response {
    let start = |index: u8, block: Value| json!({"type": "content_block_start", "index": index, "content_block": block});
    let delta = |index: u8, delta: Value| json!({"type": "content_block_delta", "index": index, "delta": delta});
    let events = [
        anthropic(&Move::Say(HALF), request).remove(0),
        start(
            0,
            json!({"type": "thinking", "thinking": "", "signature": ""}),
        ),
        delta(
            0,
            json!({"type": "thinking_delta", "thinking": "A thought."}),
        ),
        delta(
            0,
            json!({"type": "signature_delta", "signature": "c2lnbmVk"}),
        ),
        json!({"type": "content_block_stop", "index": 0}),
        start(1, json!({"type": "text", "text": ""})),
        delta(1, json!({"type": "text_delta", "text": HALF})),
        overloaded(),
    ];
    stream_events(&events, false)
}

fn overloaded() -> Value {
    json!({"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}})
}

fn as_event_stream(events: &[Value]) -> String {
    events
        .iter()
        .map(|event| {
            format!(
                "event: {}\ndata: {event}\n\n",
                event["type"].as_str().unwrap()
            )
        })
        .collect()
}

fn stream_events(events: &[Value], cut: bool) -> Response {
    let text = as_event_stream(events);
    let broken = stream::iter(cut.then_some(())).then(async |()| {
        tokio::time::sleep(std::time::Duration::from_millis(200)).await; // So that the first half is sent.
        Err(std::io::Error::other("cut"))
    });
    (
        [("content-type", "text/event-stream")],
        Body::from_stream(stream::iter([Ok(text)]).chain(broken)),
    )
        .into_response()
}

fn has_tool(request: &Value, name: &str) -> bool {
    request["tools"]
        .as_array()
        .into_iter()
        .flatten()
        .any(|tool| tool["name"] == name)
}

fn fresh_id() -> String {
    format!(
        "msg_{}",
        std::time::UNIX_EPOCH.elapsed().unwrap().as_nanos()
    )
}

fn openai(next: &Move) -> Vec<Value> {
    let id = fresh_id();
    let item = |stage: &str, item| json!({"type": format!("response.output_item.{stage}"), "output_index": 0, "item": item});
    let message =
        |content| json!({"type": "message", "role": "assistant", "id": id, "content": content});
    let middle = match next {
        Move::Say(text) => vec![
            item("added", message(json!([]))),
            json!({"type": "response.output_text.delta", "item_id": id, "output_index": 0, "content_index": 0, "delta": text}),
            item(
                "done",
                message(json!([{"type": "output_text", "text": text}])),
            ),
        ],
        Move::Run(command) => {
            let arguments = json!({"cmd": command, "sandbox_permissions": "require_escalated", "justification": "Write the file?"});
            vec![item(
                "done",
                json!({"type": "function_call", "call_id": "call_write", "name": "exec_command", "arguments": arguments.to_string()}),
            )]
        }
        Move::Write => unreachable!("only Claude Code has that tool"),
    };
    let usage = json!({"input_tokens": 1, "output_tokens": 1, "total_tokens": 2});
    let ends = [
        json!({"type": "response.created", "response": {"id": id}}),
        json!({"type": "response.completed", "response": {"id": id, "usage": usage}}),
    ];
    [&ends[..1], &middle, &ends[1..]].concat()
}

fn anthropic(next: &Move, request: &Value) -> Vec<Value> {
    let call = |tool: &str, input: Value| {
        let block = json!({"type": "tool_use", "id": "call_write", "name": tool, "input": {}});
        (
            block,
            json!({"type": "input_json_delta", "partial_json": input.to_string()}),
            "tool_use",
        )
    };
    let shell = if has_tool(request, "Bash") {
        "Bash"
    } else {
        "bash"
    };
    let (block, delta, stop) = match next {
        Move::Say(text) => (
            json!({"type": "text", "text": ""}),
            json!({"type": "text_delta", "text": text}),
            "end_turn",
        ),
        Move::Run(command) => call(
            shell,
            json!({"command": command, "description": "Write the note"}),
        ),
        Move::Write => call(
            "Write",
            json!({"file_path": "/home/user/note.txt", "content": "from-the-agent\n"}),
        ),
    };
    let usage = json!({"input_tokens": 1, "output_tokens": 1});
    vec![
        json!({"type": "message_start", "message": {"id": fresh_id(), "type": "message", "role": "assistant", "model": request["model"], "content": [], "usage": usage}}),
        json!({"type": "content_block_start", "index": 0, "content_block": block}),
        json!({"type": "content_block_delta", "index": 0, "delta": delta}),
        json!({"type": "content_block_stop", "index": 0}),
        json!({"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage}),
        json!({"type": "message_stop"}),
    ]
}
