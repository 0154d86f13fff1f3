//! ACP's updates and permission requests as our events. Pure, and bounded whatever the harness says.

use dormouse_api::approval::{Choice, Question};
use serde_json::Value;

use crate::harness::diff;
use dormouse_base::clip;
use dormouse_chat::Event;

const MAX_NAME: usize = 1024;
const MAX_DETAIL: usize = 64 * 1024;
const MAX_OPTIONS: usize = 16;

fn name(value: &Value) -> Option<String> {
    value.as_str().map(|text| clip(text, MAX_NAME))
}

/// Too large a value becomes the start of its text.
fn detail(value: &Value) -> Option<Value> {
    let text = value.to_string();
    (!value.is_null()).then(|| {
        if text.len() > MAX_DETAIL {
            clip(&text, MAX_DETAIL).into()
        } else {
            value.clone()
        }
    })
}

/// Kinds that we do not know give none.
pub fn events(update: &Value) -> Vec<Event> {
    let text = || match (
        &update["content"]["text"],
        update["content"]["type"].as_str(),
    ) {
        (Value::String(text), _) => Some(text.clone()).filter(|text| !text.is_empty()),
        _ if !blobs(update).is_empty() => None,
        (_, Some("resource_link")) => link(&update["content"]),
        (_, kind) => kind.map(|kind| format!("[{}]", clip(kind, 40))),
    };
    match update["sessionUpdate"].as_str().unwrap_or_default() {
        "agent_message_chunk" => text()
            .map(|text| Event::AgentText { text })
            .into_iter()
            .collect(),
        "agent_thought_chunk" => text()
            .map(|text| Event::AgentThought { text })
            .into_iter()
            .collect(),
        "plan" => detail(&update["entries"])
            .map(|entries| Event::Plan { entries })
            .into_iter()
            .collect(),
        "notice" => {
            let parts: Vec<_> = ["title", "description"]
                .iter()
                .filter_map(|key| name(&update[key]))
                .collect();
            (!parts.is_empty())
                .then(|| Event::Notice {
                    text: parts.join(": "),
                })
                .into_iter()
                .collect()
        }
        kind @ ("tool_call" | "tool_call_update") => tool(update, kind == "tool_call"),
        _ => Vec::new(),
    }
}

/// As Markdown, in which the app offers a sandbox's own paths for download.
fn link(block: &Value) -> Option<String> {
    let (uri, label) = (
        name(&block["uri"])?,
        name(&block["name"]).unwrap_or_else(|| "file".into()),
    );
    Some(format!(
        "[{}](<{}>)",
        label.replace(['[', ']', '\n'], " "),
        uri.replace(['<', '>', '\n'], "")
    ))
}

/// The files that an update carries in itself, each as its name and base64.
pub fn blobs(update: &Value) -> Vec<(String, &str)> {
    let blocks = match update["sessionUpdate"].as_str() {
        Some("agent_message_chunk") => vec![&update["content"]],
        Some("tool_call" | "tool_call_update") if update["status"] == "completed" => {
            update["content"]
                .as_array()
                .into_iter()
                .flatten()
                .map(|item| &item["content"])
                .collect()
        }
        _ => Vec::new(),
    };
    let found = blocks.into_iter().filter_map(|block| {
        let (about, data) = if block["resource"].is_object() {
            (&block["resource"], "blob")
        } else {
            (block, "data")
        };
        let by_type = || {
            name(&about["mimeType"])
                .unwrap_or_default()
                .replace('/', ".")
        };
        Some((
            name(&about["uri"]).unwrap_or_else(by_type),
            about[data].as_str()?,
        ))
    });
    found.take(MAX_OPTIONS).collect()
}

fn tool(update: &Value, first: bool) -> Vec<Event> {
    let id = || name(&update["toolCallId"]).unwrap_or_default();
    let (title, input) = (name(&update["title"]), detail(&update["rawInput"]));
    let mut events = Vec::new();
    if first {
        events.push(Event::ToolCall {
            id: id(),
            title: title.unwrap_or_default(),
            kind: name(&update["kind"]),
            input,
        });
    } else if title.is_some() || input.is_some() {
        events.push(Event::ToolUpdate {
            id: id(),
            title,
            input,
        });
    }
    let diffs = diff::of(update);
    if !diffs.is_empty() {
        events.push(Event::ToolDiff { id: id(), diffs });
    }
    // Codex streams a command's output here, and leaves the content empty.
    if let Some(text) = update["_meta"]["terminal_output_delta"]["data"].as_str() {
        events.push(Event::ToolOutput {
            id: id(),
            text: clip(text, MAX_DETAIL),
        });
    }
    if let Some(status @ ("completed" | "failed")) = update["status"].as_str() {
        events.push(Event::ToolResult {
            id: id(),
            failed: status == "failed",
            output: content(update),
        });
    }
    events
}

fn content(call: &Value) -> String {
    let parts = call["content"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(|item| item["content"]["text"].as_str());
    clip(&parts.collect::<Vec<_>>().join("\n"), MAX_DETAIL)
}

pub fn question(request: &Value) -> Question {
    let call = &request["toolCall"];
    let choice = |option: &Value| {
        let id = name(&option["optionId"])?;
        Some(Choice {
            name: name(&option["name"]).unwrap_or_else(|| id.clone()),
            kind: name(&option["kind"]).unwrap_or_default(),
            id,
        })
    };
    // A person approves what will happen, so the command itself comes before the harness's words about it.
    let patches: String = diff::of(call)
        .iter()
        .map(|diff| format!("--- {}\n{}", diff.path.escape_debug(), diff.patch))
        .collect();
    let detail = match &call["rawInput"] {
        input if input["command"].is_string() => input["command"].as_str().map(str::to_owned),
        _ if !patches.is_empty() => Some(patches),
        Value::Null => Some(content(call)).filter(|text| !text.is_empty()),
        input => Some(input.to_string()),
    };
    Question {
        rule: None,
        image: None,
        title: name(&call["title"]).unwrap_or_else(|| "The agent asks for permission".into()),
        detail: detail.map(|text| clip(&text, MAX_DETAIL)),
        options: request["options"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(choice)
            .take(MAX_OPTIONS)
            .collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn updates_become_events() {
        let output = json!([{"type": "content", "content": {"type": "text", "text": "hi"}}]);
        for (update, expected) in [
            (
                json!({"sessionUpdate": "agent_message_chunk", "content": {"text": "é"}}),
                json!([{"type": "agent_text", "text": "é"}]),
            ),
            (
                json!({"sessionUpdate": "tool_call", "toolCallId": "1", "title": "ls", "status": "failed", "content": output}),
                json!([
                    {"type": "tool_call", "id": "1", "title": "ls", "kind": null, "input": null},
                    {"type": "tool_result", "id": "1", "failed": true, "output": "hi"},
                ]),
            ),
            (
                json!({"sessionUpdate": "tool_call_update", "toolCallId": "1", "status": "in_progress"}),
                json!([]),
            ),
            (
                json!({"sessionUpdate": "tool_call_update", "toolCallId": "1",
                    "content": [{"type": "diff", "path": "/a", "oldText": "x\ny\n", "newText": "x\nz\n"}]}),
                json!([{"type": "tool_diff", "id": "1", "diffs": [{"path": "/a", "patch": "@@ -1,2 +1,2 @@\n x\n-y\n+z\n"}]}]),
            ),
            (json!({"sessionUpdate": "from_the_future"}), json!([])),
            (json!(["not", "an", "object"]), json!([])),
        ] {
            assert_eq!(json!(events(&update)), expected);
        }
    }

    #[test]
    fn a_huge_input_is_cut_at_a_character() {
        let update =
            json!({"sessionUpdate": "tool_call", "rawInput": {"text": "é".repeat(MAX_DETAIL)}});
        assert!(json!(events(&update)).to_string().len() < MAX_DETAIL + 200);
    }
}
