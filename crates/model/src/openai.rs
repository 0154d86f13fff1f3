//! OpenAI's chat completions, which Ollama and llama.cpp have too: a request's body, and its stream's chunks. Pure.

use serde_json::{Value, json};

use crate::message::{LEFT_OUT, runs};
use crate::reply::Draft;
use crate::{Answer, Call, Delta, Model, Part, Prompt, Role, Stop};

fn messages((role, parts): (Role, Vec<&Part>)) -> Vec<Value> {
    let (mut all, mut content, mut calls) = (Vec::new(), Vec::new(), Vec::new());
    for part in parts {
        match part {
            Part::Text { text } => content.push(json!({"type": "text", "text": text})),
            Part::Image { content: None, .. } => {
                content.push(json!({"type": "text", "text": LEFT_OUT}))
            }
            Part::Image {
                content: Some((kind, data)),
                ..
            } => {
                content.push(json!({"type": "image_url", "image_url": {"url": format!("data:{kind};base64,{data}")}}));
            }
            Part::Thinking { .. } => {}
            Part::Call(call) => {
                let function =
                    json!({"name": call.name, "arguments": call.input_or_none().to_string()});
                calls.push(json!({"id": call.id, "type": "function", "function": function}));
            }
            Part::Result { call, text, .. } => {
                all.push(json!({"role": "tool", "tool_call_id": call, "content": text}))
            }
        }
    }
    if !content.is_empty() || !calls.is_empty() {
        // Not every server takes a list.
        let plain: Option<Vec<_>> = content.iter().map(|block| block["text"].as_str()).collect();
        let mut message = json!({"role": role, "content": plain.map_or_else(|| json!(content), |texts| texts.join("\n\n").into())});
        if !calls.is_empty() {
            message["tool_calls"] = calls.into();
        }
        all.push(message);
    }
    all
}

pub fn request(model: &Model, prompt: &Prompt) -> Value {
    let system = json!({"role": "system", "content": prompt.system});
    let messages: Vec<_> = std::iter::once(system)
        .chain(runs(prompt.messages).flat_map(messages))
        .collect();
    let mut body = json!({"model": model.name, "stream": true, "stream_options": {"include_usage": true}, "messages": messages});
    // OpenAI's newer models refuse the older name, and Ollama knows no other.
    body[if model.url.is_none() {
        "max_completion_tokens"
    } else {
        "max_tokens"
    }] = prompt.max_tokens.into();
    if !prompt.tools.is_empty() {
        let function = |tool: &crate::Tool| json!({"name": tool.name, "description": tool.description, "parameters": tool.schema});
        body["tools"] = prompt
            .tools
            .iter()
            .map(|tool| json!({"type": "function", "function": function(tool)}))
            .collect();
    }
    body
}

/// Changes a request as its refusal asks, and says whether it did. Each change is made once.
pub fn amend(body: &mut Value, refusal: &str) -> bool {
    let Some(body) = body.as_object_mut() else {
        return false;
    };
    if refusal.contains("max_completion_tokens")
        && let Some(limit) = body.remove("max_tokens")
    {
        body.insert("max_completion_tokens".into(), limit);
        return true;
    }
    // Some of OpenAI's models take tools on this route only with their reasoning off.
    (refusal.contains("reasoning_effort")
        && body
            .insert("reasoning_effort".into(), "none".into())
            .is_none())
        || (refusal.contains("stream_options") && body.remove("stream_options").is_some())
}

/// A refusal has a field of its own, and comes with the `finish_reason` of a normal end.
fn is_refusal(message: &Value) -> bool {
    message["refusal"]
        .as_str()
        .is_some_and(|refusal| !refusal.is_empty())
}

/// Reads the text of a reply that was not streamed. Such a reply is complete unless it says otherwise.
pub fn answer(body: &Value) -> Answer {
    let choice = &body["choices"][0];
    let text = choice["message"]["content"]
        .as_str()
        .unwrap_or_default()
        .to_owned();
    let stop = if is_refusal(&choice["message"]) {
        Stop::Refusal
    } else {
        choice["finish_reason"]
            .as_str()
            .map_or(Stop::Done, Stop::from_reason)
    };
    Answer {
        parts: vec![Part::Text { text }],
        stop: Some(stop),
        ..Answer::default()
    }
}

pub fn take(draft: &mut Draft, chunk: &Value) {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let (choice, usage) = (&chunk["choices"][0], &chunk["usage"]);
    let delta = &choice["delta"];
    draft.say(Delta::Thought(text(
        if delta["reasoning_content"].is_string() {
            &delta["reasoning_content"]
        } else {
            &delta["reasoning"]
        },
    )));
    let said = text(&delta["content"]) + &text(&delta["refusal"]);
    if let Part::Text { text } = draft.parts.entry(0).or_insert(Part::Text {
        text: String::new(),
    }) {
        *text += &said;
    }
    draft.say(Delta::Text(said));
    draft.is_refused |= is_refusal(delta);
    for piece in delta["tool_calls"].as_array().into_iter().flatten() {
        let (id, last) = (
            text(&piece["id"]),
            draft.parts.keys().next_back().copied().unwrap_or_default(),
        );
        // Some servers number every call 0, or none, and tell them apart by their ids.
        let place = piece["index"]
            .as_u64()
            .filter(|index| (1..1000).contains(index))
            .map_or(draft.unnumbered.max(1), |index| index + 1);
        let is_other = matches!(draft.parts.get(&place), Some(Part::Call(call)) if !id.is_empty() && call.id != id);
        if is_other {
            draft.unnumbered = last + 1;
        }
        let place = if is_other { last + 1 } else { place };
        if let Part::Call(call) = draft.parts.entry(place).or_insert_with(|| {
            Part::Call(Call {
                id,
                ..Call::default()
            })
        }) {
            if call.name.is_empty() {
                call.name = text(&piece["function"]["name"]);
            }
            call.arguments += &match &piece["function"]["arguments"] {
                whole @ Value::Object(_) => whole.to_string(),
                more => text(more),
            };
        }
    }
    if let Some(reason) = choice["finish_reason"]
        .as_str()
        .filter(|reason| !reason.is_empty())
    {
        draft.stop = Some(if draft.is_refused {
            Stop::Refusal
        } else {
            Stop::from_reason(reason)
        });
    }
    if let Some(input) = usage["prompt_tokens"].as_u64() {
        draft.usage.cache_read_tokens = usage["prompt_tokens_details"]["cached_tokens"]
            .as_u64()
            .unwrap_or_default()
            .min(input);
        draft.usage.input_tokens = input - draft.usage.cache_read_tokens;
        draft.usage.output_tokens = usage["completion_tokens"].as_u64().unwrap_or_default();
    }
}
