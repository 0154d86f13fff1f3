//! Translates ACP's updates into chat events, and its requests for permission into questions.
//!
//! Invariant: no I/O, and whatever a harness says is bounded in size.

use agent_client_protocol_schema::v1::ToolCallStatus;
use dormouse_base::clip;
use dormouse_chat::{Choice, Diff, Event, Question};
use serde_json::Value;

use super::extensions::{ModelBlock, ModelMessage};
use super::incoming::{
    ContentBlock, Notice, PermissionOption, PermissionRequest, ToolCall, ToolCallContentKind,
    UpdateBody,
};
use crate::harness::diff;

/// The most bytes in an id, a title or another short text.
const MAX_NAME: usize = 1024;
/// The most bytes in a tool's input or output, or in a plan.
const MAX_DETAIL: usize = 64 * 1024;
const MAX_BLOCK_TYPE: usize = 40;
const MAX_OPTIONS: usize = 16;
/// The most files that one update may carry, or tell of changes to.
const MAX_FILES: usize = 16;

/// A file whose content came inside an update.
pub struct InlineFile<'a> {
    pub name: String,
    pub base64: &'a str,
}

/// The events for an update, apart from those for its [`inline_files`].
pub fn events(update: &UpdateBody) -> Vec<Event> {
    let event = match update {
        UpdateBody::ToolCall(call) => return tool_events(Some(call_started(call)), call),
        UpdateBody::ToolCallUpdate(call) => return tool_events(call_changed(call), call),
        UpdateBody::AgentMessageChunk(block) if is_only_a_file(block) => None,
        UpdateBody::AgentMessageChunk(block) => {
            text_of(block).map(|text| Event::AgentText { text })
        }
        UpdateBody::AgentThoughtChunk(block) => {
            text_of(block).map(|text| Event::AgentThought { text })
        }
        UpdateBody::Plan(plan) => clip_json(&plan.entries).map(|entries| Event::Plan { entries }),
        UpdateBody::Notice(notice) => notice_event(notice),
        UpdateBody::UserMessageChunk(_) | UpdateBody::Unknown => None,
    };
    event.into_iter().collect()
}

/// The text and thoughts in one of Claude Code's reports of a whole block.
pub fn reported_events(message: &ModelMessage) -> Vec<Event> {
    let mut events = Vec::new();
    for block in &message.content {
        match block {
            ModelBlock::Text { text } if !text.is_empty() => {
                events.push(Event::AgentText { text: text.clone() });
            }
            ModelBlock::Thinking { thinking } if !thinking.is_empty() => {
                let text = thinking.clone();
                events.push(Event::AgentThought { text });
            }
            _ => {}
        }
    }
    events
}

/// The files in a chunk of the agent's message, or in the output of a call that has succeeded.
pub fn inline_files(update: &UpdateBody) -> Vec<InlineFile<'_>> {
    match update {
        UpdateBody::AgentMessageChunk(block) => inline_file(block).into_iter().collect(),
        UpdateBody::ToolCall(call) | UpdateBody::ToolCallUpdate(call)
            if call.status == Some(ToolCallStatus::Completed) =>
        {
            let files = output_blocks(call).filter_map(inline_file);
            files.take(MAX_FILES).collect()
        }
        _ => Vec::new(),
    }
}

pub fn question(request: &PermissionRequest) -> Question {
    let call = &request.tool_call;
    let title = clip_name(call.title.as_deref());
    let options = request.options.iter().take(MAX_OPTIONS);
    Question {
        title: title.unwrap_or_else(|| "The agent asks for permission".into()),
        detail: describe_effect(call).map(|text| clip(&text, MAX_DETAIL)),
        options: options.map(choice).collect(),
        rule: None,
        image: None,
    }
}

fn clip_name(name: Option<&str>) -> Option<String> {
    name.map(|name| clip(name, MAX_NAME))
}

/// Returns `None` for `null`. A value that is too large becomes a string: the start of its text.
fn clip_json(value: &Value) -> Option<Value> {
    if value.is_null() {
        return None;
    }
    let text = value.to_string();
    if text.len() > MAX_DETAIL {
        return Some(clip(&text, MAX_DETAIL).into());
    }
    Some(value.clone())
}

fn is_only_a_file(block: &ContentBlock) -> bool {
    block.text.is_none() && inline_file(block).is_some()
}

/// A block's text. A block that cannot be shown gives its type in brackets.
fn text_of(block: &ContentBlock) -> Option<String> {
    match (block.text.as_deref(), block.kind.as_deref()) {
        (Some(""), _) | (None, None) => None,
        (Some(text), _) => Some(text.to_owned()),
        (None, Some("resource_link")) => markdown_link(block),
        (None, Some(kind)) => Some(format!("[{}]", clip(kind, MAX_BLOCK_TYPE))),
    }
}

/// Links are written as Markdown, in which the app offers a sandbox's own paths for download.
fn markdown_link(block: &ContentBlock) -> Option<String> {
    let uri = clip(block.uri.as_deref()?, MAX_NAME).replace(['<', '>', '\n'], "");
    let label = block.name.as_deref().unwrap_or("file");
    let label = clip(label, MAX_NAME).replace(['[', ']', '\n'], " ");
    Some(format!("[{label}](<{uri}>)"))
}

fn inline_file(block: &ContentBlock) -> Option<InlineFile<'_>> {
    let (uri, mime_type, base64) = match &block.resource {
        Some(resource) => (&resource.uri, &resource.mime_type, &resource.blob),
        None => (&block.uri, &block.mime_type, &block.data),
    };
    let base64 = base64.as_deref()?;
    let name = match (uri, mime_type) {
        (Some(uri), _) => clip(uri, MAX_NAME),
        (None, Some(mime_type)) => clip(mime_type, MAX_NAME).replace('/', "."),
        (None, None) => String::new(),
    };
    Some(InlineFile { name, base64 })
}

fn notice_event(notice: &Notice) -> Option<Event> {
    let title = clip_name(notice.title.as_deref());
    let description = clip_name(notice.description.as_deref());
    let text = match (title, description) {
        (Some(title), Some(description)) => format!("{title}: {description}"),
        (title, description) => title.or(description)?,
    };
    Some(Event::Notice { text })
}

fn call_id(call: &ToolCall) -> String {
    match &call.tool_call_id {
        Some(id) => clip(&id.0, MAX_NAME),
        None => String::new(),
    }
}

fn call_started(call: &ToolCall) -> Event {
    Event::ToolCall {
        id: call_id(call),
        title: clip_name(call.title.as_deref()).unwrap_or_default(),
        kind: clip_name(call.kind.as_deref()),
        input: clip_json(&call.raw_input),
    }
}

fn call_changed(call: &ToolCall) -> Option<Event> {
    if call.title.is_none() && call.raw_input.is_null() {
        return None;
    }
    Some(Event::ToolUpdate {
        id: call_id(call),
        title: clip_name(call.title.as_deref()),
        input: clip_json(&call.raw_input),
    })
}

/// `first`, followed by the call's diffs, streamed output and result, as far as it has those.
fn tool_events(first: Option<Event>, call: &ToolCall) -> Vec<Event> {
    let mut events: Vec<Event> = first.into_iter().collect();

    let diffs = diffs_of(call);
    if !diffs.is_empty() {
        let id = call_id(call);
        events.push(Event::ToolDiff { id, diffs });
    }
    if let Some(output) = &call.meta.terminal_output_delta.data {
        events.push(Event::ToolOutput {
            id: call_id(call),
            text: clip(output, MAX_DETAIL),
        });
    }
    if let Some(status @ (ToolCallStatus::Completed | ToolCallStatus::Failed)) = call.status {
        events.push(Event::ToolResult {
            id: call_id(call),
            failed: status == ToolCallStatus::Failed,
            output: output_text(call),
        });
    }
    events
}

fn diffs_of(call: &ToolCall) -> Vec<Diff> {
    let changes: Vec<_> = call
        .content
        .iter()
        .filter(|item| item.kind == ToolCallContentKind::Diff)
        .take(MAX_FILES)
        .collect();

    let mut diffs = Vec::new();
    for change in &changes {
        let limit = diff::MAX_PATCHES / changes.len();
        let diff = diff::between(&change.path, &change.old_text, &change.new_text, limit);
        diffs.push(diff);
    }
    diffs
}

fn output_blocks(call: &ToolCall) -> impl Iterator<Item = &ContentBlock> {
    call.content
        .iter()
        .filter_map(|item| item.content.as_deref())
}

fn output_text(call: &ToolCall) -> String {
    let texts: Vec<_> = output_blocks(call)
        .filter_map(|block| block.text.as_deref())
        .collect();
    clip(&texts.join("\n"), MAX_DETAIL)
}

/// Says what a call would do.
///
/// A person approves what will happen, so the command or the change itself is preferred to the
/// harness's words about it.
fn describe_effect(call: &ToolCall) -> Option<String> {
    if let Some(command) = call.raw_input.get("command").and_then(Value::as_str) {
        return Some(command.to_owned());
    }

    let diffs = diffs_of(call);
    if !diffs.is_empty() {
        let patches = diffs
            .iter()
            .map(|file| diff::with_header(&file.path, &file.patch));
        return Some(patches.collect());
    }

    if !call.raw_input.is_null() {
        return Some(call.raw_input.to_string());
    }
    let text = output_text(call);
    if text.is_empty() { None } else { Some(text) }
}

fn choice(option: &PermissionOption) -> Choice {
    let id = clip(&option.option_id.0, MAX_NAME);
    Choice {
        name: clip_name(option.name.as_deref()).unwrap_or_else(|| id.clone()),
        kind: clip_name(option.kind.as_deref()).unwrap_or_default(),
        id,
    }
}

#[cfg(test)]
mod tests {
    use agent_client_protocol_schema::v1;
    use serde_json::json;

    use super::super::incoming::Update;
    use super::super::lenient;
    use super::*;

    fn translate(update: Value) -> Value {
        json!(events(&Update::read(update).body))
    }

    #[test]
    fn a_chunk_is_text_even_without_a_type() {
        let update = json!({"sessionUpdate": "agent_message_chunk", "content": {"text": "é"}});
        assert_eq!(
            translate(update),
            json!([{"type": "agent_text", "text": "é"}])
        );
    }

    #[test]
    fn a_call_that_has_already_ended_brings_its_result() {
        let update = json!({
            "sessionUpdate": "tool_call", "toolCallId": "1", "title": "ls", "status": "failed",
            "content": [{"type": "content", "content": {"type": "text", "text": "hi"}}],
        });
        let expected = json!([
            {"type": "tool_call", "id": "1", "title": "ls", "kind": null, "input": null},
            {"type": "tool_result", "id": "1", "failed": true, "output": "hi"},
        ]);
        assert_eq!(translate(update), expected);
    }

    #[test]
    fn a_call_that_is_only_in_progress_gives_no_event() {
        let update = json!({
            "sessionUpdate": "tool_call_update", "toolCallId": "1", "status": "in_progress",
        });
        assert_eq!(translate(update), json!([]));
    }

    #[test]
    fn a_change_to_a_file_becomes_a_patch() {
        let change = v1::Diff::new("/a", "x\nz\n").old_text("x\ny\n");
        let mut fields = v1::ToolCallUpdateFields::new();
        fields.content = Some(vec![v1::ToolCallContent::Diff(change)]);
        let update = v1::SessionUpdate::ToolCallUpdate(v1::ToolCallUpdate::new("1", fields));

        let diffs = json!([{"path": "/a", "patch": "@@ -1,2 +1,2 @@\n x\n-y\n+z\n"}]);
        let expected = json!([{"type": "tool_diff", "id": "1", "diffs": diffs}]);
        assert_eq!(translate(json!(update)), expected);
    }

    #[test]
    fn a_picture_becomes_a_file() {
        let picture = v1::ContentBlock::Image(v1::ImageContent::new("AAAA", "image/png"));
        let update = v1::SessionUpdate::AgentMessageChunk(v1::ContentChunk::new(picture));
        let update = Update::read(json!(update));

        let files = inline_files(&update.body);
        assert_eq!(files[0].name, "image.png");
        assert_eq!(files[0].base64, "AAAA");
        assert!(events(&update.body).is_empty());
    }

    #[test]
    fn a_question_shows_the_command_itself() {
        let mut fields = v1::ToolCallUpdateFields::new();
        fields.raw_input = Some(json!({"command": "rm x", "description": "Tidy up"}));
        let call = v1::ToolCallUpdate::new("1", fields);
        let allow = v1::PermissionOption::new("yes", "Yes", v1::PermissionOptionKind::AllowOnce);
        let request = v1::RequestPermissionRequest::new("session", call, vec![allow]);

        let asked = question(&lenient::read(json!(request)));
        assert_eq!(asked.detail.as_deref(), Some("rm x"));
        assert_eq!(asked.choose("allow_once").unwrap().id, "yes");
    }

    #[test]
    fn what_is_no_known_update_gives_no_event() {
        for update in [
            json!({"sessionUpdate": "from_the_future"}),
            json!(["not", "an", "object"]),
            json!({"sessionUpdate": "agent_message_chunk", "content": ["not", "an object"]}),
        ] {
            assert_eq!(translate(update), json!([]));
        }
    }

    #[test]
    fn a_malformed_field_spoils_no_other() {
        let update = json!({
            "sessionUpdate": "tool_call", "toolCallId": 1, "status": "paused", "content": "?",
            "_meta": [], "title": "ls", "kind": "browse",
        });
        let expected = json!([
            {"type": "tool_call", "id": "", "title": "ls", "kind": "browse", "input": null},
        ]);
        assert_eq!(translate(update), expected);
    }

    #[test]
    fn a_plans_entries_have_their_keys_sorted() {
        let update =
            json!({"sessionUpdate": "plan", "entries": [{"status": "pending", "content": "a"}]});
        let entries = translate(update)[0]["entries"].to_string();
        assert_eq!(entries, r#"[{"content":"a","status":"pending"}]"#);
    }

    #[test]
    fn a_huge_input_is_cut_at_a_character() {
        let update =
            json!({"sessionUpdate": "tool_call", "rawInput": {"text": "é".repeat(MAX_DETAIL)}});
        assert!(translate(update).to_string().len() < MAX_DETAIL + 200);
    }
}
