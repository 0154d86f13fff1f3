//! Anthropic's Messages API: a request's body, and the events of its stream. Pure.

use serde_json::{Value, json};

use crate::message::{LEFT_OUT, runs};
use crate::reply::Draft;
use crate::{Answer, Call, Delta, Model, Part, Prompt, Role, Stop};

fn block(part: &Part) -> Option<Value> {
    Some(match part {
        // The API refuses a block with no text.
        Part::Text { text } if text.trim().is_empty() => return None,
        Part::Text { text } => json!({"type": "text", "text": text}),
        Part::Image { content: None, .. } => json!({"type": "text", "text": LEFT_OUT}),
        Part::Image {
            content: Some((kind, data)),
            ..
        } => {
            json!({"type": "image", "source": {"type": "base64", "media_type": kind, "data": data}})
        }
        Part::Thinking { block } => block.clone(),
        Part::Call(call) => {
            json!({"type": "tool_use", "id": call.id, "name": call.name, "input": call.input_or_none()})
        }
        Part::Result { call, failed, text } => {
            json!({"type": "tool_result", "tool_use_id": call, "is_error": failed, "content": text})
        }
    })
}

pub fn request(model: &Model, prompt: &Prompt) -> Value {
    let cache = json!({"type": "ephemeral"});
    let message = |(role, parts): (Role, Vec<&Part>)| json!({"role": role, "content": parts.into_iter().filter_map(block).collect::<Vec<_>>()});
    let mut messages: Vec<_> = runs(prompt.messages).map(message).collect();
    // The last mark writes the cache. The one before reads it, however many blocks have been added since.
    for message in messages
        .iter_mut()
        .rev()
        .filter(|message| message["role"] == "user")
        .take(2)
    {
        if let Some(last) = message["content"]
            .as_array_mut()
            .and_then(|blocks| blocks.last_mut())
        {
            last["cache_control"] = cache.clone();
        }
    }
    let system = json!([{"type": "text", "text": prompt.system, "cache_control": cache}]);
    let mut body = json!({"model": model.name, "stream": true, "max_tokens": prompt.max_tokens, "system": system, "messages": messages});
    if !prompt.tools.is_empty() {
        let tools = prompt
            .tools
            .iter()
            .map(|tool| json!({"name": tool.name, "description": tool.description, "input_schema": tool.schema}));
        body["tools"] = tools.collect();
    }
    body
}

pub fn take(draft: &mut Draft, event: &Value) {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let (index, delta, start) = (
        event["index"].as_u64().unwrap_or_default(),
        &event["delta"],
        &event["content_block"],
    );
    match (
        event["type"].as_str().unwrap_or_default(),
        draft.parts.get_mut(&index),
    ) {
        ("content_block_start", _) => {
            let part = match start["type"].as_str() {
                Some("text") => Part::Text {
                    text: text(&start["text"]),
                },
                Some("thinking" | "redacted_thinking") => Part::Thinking {
                    block: start.clone(),
                },
                Some("tool_use") => Part::Call(Call {
                    id: text(&start["id"]),
                    name: text(&start["name"]),
                    arguments: String::new(),
                }),
                _ => return,
            };
            draft.parts.insert(index, part);
            draft.say(Delta::Text(text(&start["text"])));
        }
        ("content_block_delta", Some(Part::Text { text: all })) => {
            *all += &text(&delta["text"]);
            draft.say(Delta::Text(text(&delta["text"])));
        }
        ("content_block_delta", Some(Part::Call(call))) => {
            call.arguments += &text(&delta["partial_json"])
        }
        ("content_block_delta", Some(Part::Thinking { block })) => {
            for (key, more) in ["thinking", "signature"]
                .into_iter()
                .filter_map(|key| Some((key, delta[key].as_str()?)))
            {
                match &mut block[key] {
                    Value::String(all) => all.push_str(more),
                    none => *none = more.into(),
                }
            }
            draft.say(Delta::Thought(text(&delta["thinking"])));
        }
        ("message_start", _) => count(draft, &event["message"]["usage"]),
        ("message_delta", _) => {
            count(draft, &event["usage"]);
            draft.stop = draft
                .stop
                .or(delta["stop_reason"].as_str().map(Stop::from_reason));
        }
        ("message_stop", _) => draft.is_whole = true,
        _ => {}
    }
}

/// Reads the text of a reply that was not streamed. Such a reply is complete unless it says otherwise.
pub fn answer(body: &Value) -> Answer {
    let blocks = body["content"].as_array().into_iter().flatten();
    let parts = blocks
        .filter_map(|block| block["text"].as_str())
        .map(|text| Part::Text { text: text.into() });
    let stop = body["stop_reason"]
        .as_str()
        .map_or(Stop::Done, Stop::from_reason);
    Answer {
        parts: parts.collect(),
        stop: Some(stop),
        ..Answer::default()
    }
}

/// Each count is the total so far.
fn count(draft: &mut Draft, given: &Value) {
    let usage = &mut draft.usage;
    for (ours, key) in [
        (&mut usage.input_tokens, "input_tokens"),
        (&mut usage.output_tokens, "output_tokens"),
        (&mut usage.cache_read_tokens, "cache_read_input_tokens"),
        (&mut usage.cache_write_tokens, "cache_creation_input_tokens"),
    ] {
        *ours = given[key].as_u64().unwrap_or(*ours);
    }
}
