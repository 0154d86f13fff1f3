//! A scripted model for the loop on the host, in the Messages API and in chat completions.
//!
//! A message of `STEPS` and a JSON list has it make those calls in turn, and then repeat their results. It refuses a
//! conversation in which a call has no result, as the real ones do.

use std::collections::HashSet;
use std::sync::Mutex;
use std::time::Duration;

use axum::body::Body;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};

use super::origin::{Origin, Seen};

pub const HOSTS: [&str; 2] = ["api.anthropic.com", "api.openai.com"];

pub fn steps(calls: Value) -> String {
    format!("STEPS {calls}")
}

pub fn commands(all: &[&str]) -> String {
    steps(
        all.iter()
            .map(|command| json!(["run", {"command": command}]))
            .collect(),
    )
}

/// The last message's text, the results since, and whether every call has one.
fn read(body: &Value) -> (String, Vec<String>, bool) {
    let (mut text, mut results, mut open) = (String::new(), Vec::new(), 0);
    for message in body["messages"].as_array().unwrap() {
        let whole = [
            json!({"type": if message["role"] == "tool" { "tool_result" } else { "text" }, "text": message["content"], "content": message["content"]}),
        ];
        open += message["tool_calls"].as_array().map_or(0, Vec::len);
        for block in message["content"]
            .as_array()
            .map_or(&whole[..], Vec::as_slice)
        {
            match block["type"].as_str().unwrap() {
                "tool_use" => open += 1,
                "tool_result" => {
                    open -= 1;
                    results.push(block["content"].as_str().unwrap().to_owned());
                }
                "text" if message["role"] == "user" => {
                    let said = block["text"].as_str().unwrap();
                    (text, results) = (
                        said.rsplit_once("]\n\n")
                            .map_or(said, |(_, rest)| rest)
                            .into(),
                        Vec::new(),
                    );
                }
                _ => {}
            }
        }
    }
    (text, results, open == 0)
}

fn halves(text: &str) -> [&str; 2] {
    text.split_at(text.floor_char_boundary(text.len() / 2))
        .into()
}

fn anthropic(call: Option<(&str, String)>, text: &str, input: usize) -> Vec<Value> {
    let (block, kind, key, whole) = match &call {
        Some((name, arguments)) => (
            json!({"type": "tool_use", "id": "call", "name": name, "input": {}}),
            "input_json_delta",
            "partial_json",
            &**arguments,
        ),
        None => (
            json!({"type": "text", "text": ""}),
            "text_delta",
            "text",
            text,
        ),
    };
    let [first, second] = halves(whole)
        .map(|half| json!({"type": "content_block_delta", "index": 0, "delta": {"type": kind, key: half}}));
    vec![
        json!({"type": "message_start", "message": {"usage": {"input_tokens": input, "cache_read_input_tokens": 100, "output_tokens": 1}}}),
        json!({"type": "content_block_start", "index": 0, "content_block": block}),
        first,
        second,
        json!({"type": "content_block_stop", "index": 0}),
        json!({"type": "message_delta", "delta": {"stop_reason": if call.is_some() { "tool_use" } else { "end_turn" }}, "usage": {"output_tokens": 7}}),
        json!({"type": "message_stop"}),
    ]
}

fn openai(call: Option<(&str, String)>, text: &str, input: usize) -> Vec<Value> {
    let chunk =
        |delta: Value| json!({"choices": [{"index": 0, "delta": delta, "finish_reason": null}]});
    let (start, [first, second]) = match &call {
        Some((name, arguments)) => (
            json!({"tool_calls": [{"index": 0, "id": "call", "type": "function", "function": {"name": name}}]}),
            halves(arguments)
                .map(|half| json!({"tool_calls": [{"index": 0, "function": {"arguments": half}}]})),
        ),
        None => (
            json!({"content": ""}),
            halves(text).map(|half| json!({"content": half})),
        ),
    };
    let end = json!({"choices": [{"index": 0, "delta": {}, "finish_reason": if call.is_some() { "tool_calls" } else { "stop" }}]});
    let usage = json!({"prompt_tokens": input + 100, "completion_tokens": 7, "prompt_tokens_details": {"cached_tokens": 100}});
    vec![
        chunk(json!({"role": "assistant"})),
        chunk(start),
        chunk(first),
        chunk(second),
        end,
        json!({"choices": [], "usage": usage}),
    ]
}

/// How a summary goes wrong, by a cue in the chat that it is of: its text, and its stop reason in each API.
fn spoiled_summary(record: &str, request: &Value) -> Option<(&'static str, [&'static str; 2])> {
    let max_tokens = request["max_tokens"]
        .as_u64()
        .or(request["max_completion_tokens"].as_u64())
        .unwrap();
    let is_spent_on_thinking = record.contains("SUMMARY-THINKS") && max_tokens < 20_000;
    if record.contains("SUMMARY-CUT") || is_spent_on_thinking {
        Some(("It beg", ["max_tokens", "length"]))
    } else if record.contains("SUMMARY-REFUSED") {
        Some(("I cannot help with that.", ["refusal", "content_filter"]))
    } else if record.contains("SUMMARY-EMPTY") {
        Some(("", ["end_turn", "stop"]))
    } else {
        None
    }
}

fn set_stop_reason(events: &mut [Value], reasons: [&str; 2]) {
    for event in events {
        for (path, reason) in ["/delta/stop_reason", "/choices/0/finish_reason"]
            .into_iter()
            .zip(reasons)
        {
            if let Some(given) = event.pointer_mut(path).filter(|given| given.is_string()) {
                *given = reason.into();
            }
        }
    }
}

/// Each of the cues `BUSY`, `CUT`, `HANG` and `FULL` works once for each message.
pub fn start() -> Origin {
    let cued = Mutex::new(HashSet::new());
    Origin::start(move |request: &Seen| -> Response {
        let body: Value = serde_json::from_str(&request.body).unwrap();
        let (text, results, is_whole) = read(&body);
        let is = |cue: &str| text.starts_with(cue) && cued.lock().unwrap().insert(text.clone());
        let refuse = |status: u16, message: &str| {
            (
                StatusCode::from_u16(status).unwrap(),
                [("retry-after", "2")],
                axum::Json(json!({"error": {"message": message}})),
            )
        };
        match () {
            () if !is_whole => return refuse(400, "a call has no result").into_response(),
            () if is("BUSY") => return refuse(429, "slow down").into_response(),
            () if is("FULL") => return refuse(400, "prompt is too long").into_response(),
            () if text.starts_with("WRONG") => {
                return refuse(401, &request.headers).into_response();
            }
            () => {}
        }
        let planned: Option<Vec<Value>> = text
            .strip_prefix("STEPS ")
            .map(|list| serde_json::from_str(list.lines().next().unwrap()).unwrap());
        let next = planned.as_ref().and_then(|all| all.get(results.len()));
        let call = next.map(|step| {
            (
                step[0].as_str().unwrap(),
                step[1]
                    .as_str()
                    .map_or_else(|| step[1].to_string(), Into::into),
            )
        });
        let answer = match () {
            () if text.starts_with("<record>") => format!(
                "It began with: {}",
                text.split("User: ")
                    .nth(2)
                    .unwrap_or_default()
                    .lines()
                    .next()
                    .unwrap_or_default()
            ),
            () if planned.is_some() => results.join("\n"),
            () => format!("Heard: {}", &text[..text.floor_char_boundary(300)]),
        };
        let is_anthropic = request.path.ends_with("/messages");
        let spoiled = if text.starts_with("<record>") {
            spoiled_summary(&text, &body)
        } else {
            None
        };
        let answer = spoiled.map_or(answer.as_str(), |(text, _)| text);
        let mut events =
            if is_anthropic { anthropic } else { openai }(call, answer, request.body.len() / 4);
        if let Some((_, reasons)) = spoiled {
            set_stop_reason(&mut events, reasons);
        }
        let (is_cut, hangs) = (is("CUT"), is("HANG"));
        let lines = events
            .iter()
            .take(if is_cut || hangs { 3 } else { 99 })
            .map(|event| match is_anthropic {
                true => format!(
                    "event: {}\ndata: {event}\n\n",
                    event["type"].as_str().unwrap()
                ),
                false => format!("data: {event}\n\n"),
            });
        let end = stream::once(async move {
            tokio::time::sleep(Duration::from_secs(if hangs { 3600 } else { 0 })).await;
            Ok::<_, std::io::Error>(
                if is_anthropic || is_cut {
                    ""
                } else {
                    "data: [DONE]\n\n"
                }
                .to_owned(),
            )
        });
        (
            [("content-type", "text/event-stream")],
            Body::from_stream(stream::iter([Ok(lines.collect())]).chain(end)),
        )
            .into_response()
    })
}
