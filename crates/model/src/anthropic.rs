//! Anthropic's Messages API: the bodies of requests, and the events of a stream. No I/O.

use serde_json::{Value, json};

use crate::draft::Draft;
use crate::message::{IMAGE_LEFT_OUT, Run, runs};
use crate::{AMPLE_TOKENS, Answer, Call, Model, Part, Prompt, Stop, Tool, Usage, string};

pub const VERSION: &str = "2023-06-01";

pub fn stream_request(model: &Model, prompt: &Prompt) -> Value {
    let mut messages: Vec<Value> = runs(prompt.messages).map(encode_message).collect();
    mark_for_cache(&mut messages);
    let system = json!({"type": "text", "text": prompt.system, "cache_control": cache_mark()});
    let mut body = json!({
        "model": model.name,
        "stream": true,
        "max_tokens": prompt.max_tokens,
        "system": [system],
        "messages": messages,
    });
    if !prompt.tools.is_empty() {
        body["tools"] = prompt.tools.iter().map(encode_tool).collect();
    }
    body
}

/// The body of a request for one answer that is not streamed.
pub fn question_request(model: &Model, instructions: &str, question: &str) -> Value {
    json!({
        "model": model.name,
        "max_tokens": AMPLE_TOKENS,
        "system": instructions,
        "messages": [{"role": "user", "content": question}],
    })
}

/// Whether `reply` says that the request's `max_tokens` is more than the model takes.
pub fn refuses_token_limit(reply: &Value) -> bool {
    string(&reply["error"]["message"]).contains("max_tokens")
}

fn encode_message(run: Run<'_>) -> Value {
    let content: Vec<Value> = run.parts.into_iter().filter_map(encode_part).collect();
    json!({"role": run.role, "content": content})
}

fn encode_part(part: &Part) -> Option<Value> {
    let block = match part {
        // The API refuses a block with no text.
        Part::Text { text } if text.trim().is_empty() => return None,
        Part::Text { text } => json!({"type": "text", "text": text}),
        Part::Image { content: None, .. } => json!({"type": "text", "text": IMAGE_LEFT_OUT}),
        Part::Image {
            content: Some((media_type, data)),
            ..
        } => json!({
            "type": "image",
            "source": {"type": "base64", "media_type": media_type, "data": data},
        }),
        Part::Thinking { block } => block.clone(),
        Part::Call(call) => json!({
            "type": "tool_use",
            "id": call.id,
            "name": call.name,
            "input": call.input_or_empty(),
        }),
        Part::Result { call, failed, text } => json!({
            "type": "tool_result",
            "tool_use_id": call,
            "is_error": failed,
            "content": text,
        }),
    };
    Some(block)
}

fn encode_tool(tool: &Tool) -> Value {
    json!({"name": tool.name, "description": tool.description, "input_schema": tool.schema})
}

fn cache_mark() -> Value {
    json!({"type": "ephemeral"})
}

/// Marks the user's last two messages. The last mark writes the cache, and the one before it reads
/// the cache, however many blocks have been added since.
fn mark_for_cache(messages: &mut [Value]) {
    let newest_first = messages.iter_mut().rev();
    for message in newest_first
        .filter(|message| message["role"] == "user")
        .take(2)
    {
        if let Some(blocks) = message["content"].as_array_mut()
            && let Some(last) = blocks.last_mut()
        {
            last["cache_control"] = cache_mark();
        }
    }
}

/// Adds one event of a stream to `draft`.
pub fn apply_event(draft: &mut Draft, event: &Value) {
    let index = event["index"].as_u64().unwrap_or_default();
    match string(&event["type"]) {
        "message_start" => update_usage(&mut draft.usage, &event["message"]["usage"]),
        "content_block_start" => start_block(draft, index, &event["content_block"]),
        "content_block_delta" => extend_block(draft, index, &event["delta"]),
        "message_delta" => {
            update_usage(&mut draft.usage, &event["usage"]);
            if draft.stop.is_none() {
                draft.stop = event["delta"]["stop_reason"]
                    .as_str()
                    .map(Stop::from_reason);
            }
        }
        "message_stop" => draft.is_complete = true,
        _ => {}
    }
}

fn start_block(draft: &mut Draft, index: u64, block: &Value) {
    let text = string(&block["text"]);
    let part = match string(&block["type"]) {
        "text" => Part::Text {
            text: text.to_owned(),
        },
        "thinking" | "redacted_thinking" => Part::Thinking {
            block: block.clone(),
        },
        "tool_use" => Part::Call(Call {
            id: string(&block["id"]).to_owned(),
            name: string(&block["name"]).to_owned(),
            arguments: String::new(),
        }),
        _ => return,
    };
    draft.parts.insert(index, part);
    draft.emit_text(text);
}

fn extend_block(draft: &mut Draft, index: u64, delta: &Value) {
    match draft.parts.get_mut(&index) {
        Some(Part::Text { text }) => {
            let more = string(&delta["text"]);
            text.push_str(more);
            draft.emit_text(more);
        }
        Some(Part::Call(call)) => call.arguments.push_str(string(&delta["partial_json"])),
        Some(Part::Thinking { block }) => {
            for field in ["thinking", "signature"] {
                if let Some(more) = delta[field].as_str() {
                    append(&mut block[field], more);
                }
            }
            draft.emit_thought(string(&delta["thinking"]));
        }
        _ => {}
    }
}

fn append(value: &mut Value, more: &str) {
    match value {
        Value::String(text) => text.push_str(more),
        missing => *missing = more.into(),
    }
}

/// Each count that is `reported` is the total so far.
fn update_usage(usage: &mut Usage, reported: &Value) {
    for (count, field) in [
        (&mut usage.input_tokens, "input_tokens"),
        (&mut usage.output_tokens, "output_tokens"),
        (&mut usage.cache_read_tokens, "cache_read_input_tokens"),
        (&mut usage.cache_write_tokens, "cache_creation_input_tokens"),
    ] {
        if let Some(total) = reported[field].as_u64() {
            *count = total;
        }
    }
}

/// Reads the text of a reply that was not streamed. It is complete unless it says otherwise.
pub fn read_answer(body: &Value) -> Answer {
    let blocks = body["content"].as_array().into_iter().flatten();
    let texts = blocks.filter_map(|block| block["text"].as_str());
    Answer {
        parts: texts.map(|text| Part::Text { text: text.into() }).collect(),
        stop: Some(Stop::from_reason(string(&body["stop_reason"]))),
        usage: Usage::default(),
    }
}
