//! OpenAI's chat completions, which Ollama and llama.cpp have too: the bodies of requests, and the
//! chunks of a stream. No I/O.

use serde_json::{Value, json};

use crate::draft::Draft;
use crate::message::{IMAGE_LEFT_OUT, Run, runs};
use crate::{Answer, Call, Model, Part, Prompt, Stop, Tool, Usage, string};

/// In a draft, the text comes first and the calls follow it.
const TEXT_POSITION: u64 = 0;
const FIRST_CALL_POSITION: u64 = 1;
/// A call with a higher index is treated as having none.
const MAX_CALL_INDEX: u64 = 999;

pub fn stream_request(model: &Model, prompt: &Prompt) -> Value {
    let mut messages = vec![json!({"role": "system", "content": prompt.system})];
    for run in runs(prompt.messages) {
        messages.extend(encode_messages(run));
    }
    let mut body = json!({
        "model": model.name,
        "stream": true,
        "stream_options": {"include_usage": true},
        "messages": messages,
    });

    // OpenAI's newer models refuse the older name, and Ollama knows no other.
    let limit_field = if model.url.is_none() {
        "max_completion_tokens"
    } else {
        "max_tokens"
    };
    body[limit_field] = prompt.max_tokens.into();
    if !prompt.tools.is_empty() {
        body["tools"] = prompt.tools.iter().map(encode_tool).collect();
    }
    body
}

/// The body of a request for one answer that is not streamed. The model's own limit applies.
pub fn question_request(model: &Model, instructions: &str, question: &str) -> Value {
    json!({
        "model": model.name,
        "messages": [
            {"role": "system", "content": instructions},
            {"role": "user", "content": question},
        ],
    })
}

/// Each result of a call is a message of its own, and one more has all the other parts.
fn encode_messages(run: Run<'_>) -> Vec<Value> {
    let mut messages = Vec::new();
    let mut blocks = Vec::new();
    let mut calls = Vec::new();
    for part in run.parts {
        match part {
            Part::Text { text } => blocks.push(json!({"type": "text", "text": text})),
            Part::Image { content: None, .. } => {
                blocks.push(json!({"type": "text", "text": IMAGE_LEFT_OUT}));
            }
            Part::Image {
                content: Some((media_type, data)),
                ..
            } => {
                let url = format!("data:{media_type};base64,{data}");
                blocks.push(json!({"type": "image_url", "image_url": {"url": url}}));
            }
            Part::Thinking { .. } => {}
            Part::Call(call) => calls.push(encode_call(call)),
            Part::Result { call, text, .. } => {
                messages.push(json!({"role": "tool", "tool_call_id": call, "content": text}));
            }
        }
    }
    if blocks.is_empty() && calls.is_empty() {
        return messages;
    }

    let mut message = json!({"role": run.role, "content": encode_content(blocks)});
    if !calls.is_empty() {
        message["tool_calls"] = calls.into();
    }
    messages.push(message);
    messages
}

/// Blocks that are all text become one string, since not every server takes a list.
fn encode_content(blocks: Vec<Value>) -> Value {
    let texts: Option<Vec<&str>> = blocks.iter().map(|block| block["text"].as_str()).collect();
    if let Some(texts) = texts {
        return texts.join("\n\n").into();
    }
    blocks.into()
}

fn encode_call(call: &Call) -> Value {
    let arguments = call.input_or_empty().to_string();
    json!({
        "id": call.id,
        "type": "function",
        "function": {"name": call.name, "arguments": arguments},
    })
}

fn encode_tool(tool: &Tool) -> Value {
    json!({
        "type": "function",
        "function": {"name": tool.name, "description": tool.description, "parameters": tool.schema},
    })
}

/// Changes a request as its `refusal` asks, and returns whether it did. Each change is made once.
pub fn amend(request: &mut Value, refusal: &str) -> bool {
    let Some(request) = request.as_object_mut() else {
        return false;
    };
    if refusal.contains("max_completion_tokens")
        && let Some(limit) = request.remove("max_tokens")
    {
        request.insert("max_completion_tokens".into(), limit);
        return true;
    }
    // Some of OpenAI's models take tools on this route only with their reasoning off.
    if refusal.contains("reasoning_effort") && !request.contains_key("reasoning_effort") {
        request.insert("reasoning_effort".into(), "none".into());
        return true;
    }
    if refusal.contains("stream_options") {
        return request.remove("stream_options").is_some();
    }
    false
}

/// A refusal has a field of its own, and comes with the `finish_reason` of a normal end.
fn is_refusal(message: &Value) -> bool {
    !string(&message["refusal"]).is_empty()
}

/// Reads the text of a reply that was not streamed. It is complete unless it says otherwise.
pub fn read_answer(body: &Value) -> Answer {
    let choice = &body["choices"][0];
    let text = string(&choice["message"]["content"]).to_owned();
    let stop = if is_refusal(&choice["message"]) {
        Stop::Refusal
    } else {
        Stop::from_reason(string(&choice["finish_reason"]))
    };
    Answer {
        parts: vec![Part::Text { text }],
        stop: Some(stop),
        usage: Usage::default(),
    }
}

/// Adds one chunk of a stream to `draft`.
pub fn apply_chunk(draft: &mut Draft, chunk: &Value) {
    let choice = &chunk["choices"][0];
    let delta = &choice["delta"];

    let thought = delta["reasoning_content"]
        .as_str()
        .or(delta["reasoning"].as_str());
    draft.emit_thought(thought.unwrap_or_default());
    let text = [string(&delta["content"]), string(&delta["refusal"])].concat();
    extend_text(draft, &text);
    draft.has_refusal |= is_refusal(delta);
    for piece in delta["tool_calls"].as_array().into_iter().flatten() {
        extend_call(draft, piece);
    }

    let finish_reason = string(&choice["finish_reason"]);
    if !finish_reason.is_empty() {
        let stop = if draft.has_refusal {
            Stop::Refusal
        } else {
            Stop::from_reason(finish_reason)
        };
        draft.stop = Some(stop);
    }
    update_usage(&mut draft.usage, &chunk["usage"]);
}

fn extend_text(draft: &mut Draft, more: &str) {
    let empty = Part::Text {
        text: String::new(),
    };
    if let Part::Text { text } = draft.parts.entry(TEXT_POSITION).or_insert(empty) {
        text.push_str(more);
    }
    draft.emit_text(more);
}

fn extend_call(draft: &mut Draft, piece: &Value) {
    let position = position_of_call(draft, piece);
    let part = draft.parts.entry(position).or_insert_with(|| {
        let id = string(&piece["id"]).to_owned();
        Part::Call(Call {
            id,
            ..Call::default()
        })
    });
    let Part::Call(call) = part else {
        return;
    };

    if call.name.is_empty() {
        call.name = string(&piece["function"]["name"]).to_owned();
    }
    match &piece["function"]["arguments"] {
        whole @ Value::Object(_) => call.arguments.push_str(&whole.to_string()),
        more => call.arguments.push_str(string(more)),
    }
}

/// Finds the call that `piece` belongs to, or the position for a new one.
///
/// Some servers give every call the index 0, or none, and tell them apart only by their ids.
fn position_of_call(draft: &mut Draft, piece: &Value) -> u64 {
    let position = match piece["index"].as_u64() {
        Some(index @ 1..=MAX_CALL_INDEX) => FIRST_CALL_POSITION + index,
        _ => draft.last_unindexed_call.max(FIRST_CALL_POSITION),
    };
    let Some(Part::Call(call)) = draft.parts.get(&position) else {
        return position;
    };
    let id = string(&piece["id"]);
    if id.is_empty() || id == call.id {
        return position;
    }

    let last_position = draft.parts.keys().next_back().copied().unwrap_or_default();
    draft.last_unindexed_call = last_position + 1;
    draft.last_unindexed_call
}

/// The API counts cached tokens among the prompt's, where [`Usage`] keeps them apart.
fn update_usage(usage: &mut Usage, reported: &Value) {
    let Some(prompt_tokens) = reported["prompt_tokens"].as_u64() else {
        return;
    };
    let cached = reported["prompt_tokens_details"]["cached_tokens"]
        .as_u64()
        .unwrap_or_default();
    usage.cache_read_tokens = cached.min(prompt_tokens);
    usage.input_tokens = prompt_tokens - usage.cache_read_tokens;
    usage.output_tokens = reported["completion_tokens"].as_u64().unwrap_or_default();
}
