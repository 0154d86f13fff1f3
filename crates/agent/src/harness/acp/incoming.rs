//! What we read of a harness's responses, notifications and requests for permission.
//!
//! The schema crate's messages are too strict to read harnesses with. They reject an update with
//! no `sessionId`, a block with no `type`, a listed session with no `cwd`, and a stop reason or
//! kind of option that they do not know. They also silently drop plan entries with no `priority`,
//! and the names of unknown kinds of tool. So the structs here mirror the crate's, with only the
//! fields that we use and each of those optional. Ids, statuses, error codes and the names of
//! methods are the crate's own, and the tests in `translate` feed its messages to these structs.

use agent_client_protocol_schema::v1::{
    CLIENT_METHOD_NAMES, ErrorCode, MessageId, PermissionOptionId, SessionId, ToolCallId,
    ToolCallStatus,
};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::extensions::{self, SdkMessage, ToolCallMeta, UpdateMeta};
use super::lenient;

/// The `error` of a JSON-RPC response.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ErrorObject {
    #[serde(deserialize_with = "lenient::scalar")]
    pub code: Option<ErrorCode>,
    #[serde(deserialize_with = "lenient::scalar")]
    pub message: Option<String>,
    pub data: Value,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct InitializeResponse {
    #[serde(deserialize_with = "lenient::scalar")]
    pub protocol_version: Option<u64>,
    #[serde(deserialize_with = "lenient::object")]
    pub agent_capabilities: AgentCapabilities,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AgentCapabilities {
    #[serde(deserialize_with = "lenient::scalar")]
    pub load_session: bool,
    #[serde(deserialize_with = "lenient::object")]
    pub session_capabilities: SessionCapabilities,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct SessionCapabilities {
    #[serde(deserialize_with = "is_offered")]
    pub resume: bool,
    #[serde(deserialize_with = "is_offered")]
    pub list: bool,
}

/// ACP offers a capability with an object. Anything but `null` and `false` counts here.
fn is_offered<'de, D: Deserializer<'de>>(field: D) -> Result<bool, D::Error> {
    let capability = Value::deserialize(field)?;
    Ok(!matches!(capability, Value::Null | Value::Bool(false)))
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ListSessionsResponse {
    #[serde(deserialize_with = "lenient::objects")]
    pub sessions: Vec<SessionInfo>,
    pub next_cursor: Option<Value>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SessionInfo {
    pub session_id: SessionId,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PromptResponse {
    #[serde(deserialize_with = "lenient::scalar")]
    pub stop_reason: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PermissionRequest {
    #[serde(deserialize_with = "lenient::object")]
    pub tool_call: ToolCall,
    #[serde(deserialize_with = "lenient::objects")]
    pub options: Vec<PermissionOption>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PermissionOption {
    pub option_id: PermissionOptionId,
    #[serde(default, deserialize_with = "lenient::scalar")]
    pub name: Option<String>,
    #[serde(default, deserialize_with = "lenient::scalar")]
    pub kind: Option<String>,
}

pub struct Notification {
    /// The session that the notification is about, if it names one.
    pub session_id: Option<SessionId>,
    pub body: NotificationBody,
}

pub enum NotificationBody {
    Update(Update),
    DiscardAnswer,
    MessageFinished(Option<MessageId>),
    ClaudeCode(SdkMessage),
    Unknown,
}

/// The parameters of every notification that we know, apart from `update`.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NotificationParams {
    #[serde(deserialize_with = "lenient::scalar")]
    session_id: Option<SessionId>,
    #[serde(deserialize_with = "lenient::scalar")]
    message_id: Option<MessageId>,
    #[serde(deserialize_with = "lenient::object")]
    message: SdkMessage,
}

impl Notification {
    pub fn read(method: &str, mut params: Value) -> Self {
        let update = params.get_mut("update").map(Value::take);
        let params: NotificationParams = lenient::read(params);
        let body = match method {
            extensions::DISCARD_ANSWER => NotificationBody::DiscardAnswer,
            extensions::MESSAGE_FINISHED => NotificationBody::MessageFinished(params.message_id),
            extensions::SDK_MESSAGE => NotificationBody::ClaudeCode(params.message),
            _ if method == CLIENT_METHOD_NAMES.session_update => {
                NotificationBody::Update(Update::read(update.unwrap_or_default()))
            }
            _ => NotificationBody::Unknown,
        };
        Self {
            session_id: params.session_id,
            body,
        }
    }
}

/// Whether a notification's parameters tell of something said or done, rather than bookkeeping.
pub fn is_conversation(params: &Value) -> bool {
    let Some(update) = params.get("update") else {
        return false;
    };
    let header: UpdateHeader = lenient::read(update);
    matches!(
        header.session_update,
        UpdateKind::UserMessageChunk | UpdateKind::AgentMessageChunk | UpdateKind::ToolCall
    )
}

/// The `update` of a `session/update`.
pub struct Update {
    pub message_id: Option<MessageId>,
    pub meta: UpdateMeta,
    pub body: UpdateBody,
}

pub enum UpdateBody {
    UserMessageChunk(ContentBlock),
    AgentMessageChunk(ContentBlock),
    AgentThoughtChunk(ContentBlock),
    ToolCall(ToolCall),
    ToolCallUpdate(ToolCall),
    Plan(Plan),
    Notice(Notice),
    Unknown,
}

/// The fields that any kind of update may have.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct UpdateHeader {
    #[serde(deserialize_with = "lenient::scalar")]
    session_update: UpdateKind,
    #[serde(deserialize_with = "lenient::scalar")]
    message_id: Option<MessageId>,
    #[serde(rename = "_meta", deserialize_with = "lenient::object")]
    meta: UpdateMeta,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "snake_case")]
enum UpdateKind {
    UserMessageChunk,
    AgentMessageChunk,
    AgentThoughtChunk,
    ToolCall,
    ToolCallUpdate,
    Plan,
    Notice,
    #[default]
    #[serde(other)]
    Unknown,
}

impl Update {
    pub fn read(update: Value) -> Self {
        let header: UpdateHeader = lenient::read(&update);
        let body = match header.session_update {
            UpdateKind::UserMessageChunk => UpdateBody::UserMessageChunk(read_chunk(update)),
            UpdateKind::AgentMessageChunk => UpdateBody::AgentMessageChunk(read_chunk(update)),
            UpdateKind::AgentThoughtChunk => UpdateBody::AgentThoughtChunk(read_chunk(update)),
            UpdateKind::ToolCall => UpdateBody::ToolCall(lenient::read(update)),
            UpdateKind::ToolCallUpdate => UpdateBody::ToolCallUpdate(lenient::read(update)),
            UpdateKind::Plan => UpdateBody::Plan(lenient::read(update)),
            UpdateKind::Notice => UpdateBody::Notice(lenient::read(update)),
            UpdateKind::Unknown => UpdateBody::Unknown,
        };
        Self {
            message_id: header.message_id,
            meta: header.meta,
            body,
        }
    }

    /// The id of the message that the update belongs to, unless that is a subagent's.
    pub fn main_agent_message_id(&self) -> Option<&str> {
        if self.meta.claude_code.parent_tool_use_id.is_some() {
            return None;
        }
        self.message_id.as_ref().map(|id| &*id.0)
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ContentChunk {
    #[serde(deserialize_with = "lenient::object")]
    content: ContentBlock,
}

fn read_chunk(update: Value) -> ContentBlock {
    let chunk: ContentChunk = lenient::read(update);
    chunk.content
}

/// A block of any type: text, a picture, a sound, a link or an embedded file.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContentBlock {
    #[serde(rename = "type", deserialize_with = "lenient::scalar")]
    pub kind: Option<String>,
    #[serde(deserialize_with = "lenient::scalar")]
    pub text: Option<String>,
    #[serde(deserialize_with = "lenient::scalar")]
    pub name: Option<String>,
    #[serde(deserialize_with = "lenient::scalar")]
    pub uri: Option<String>,
    #[serde(deserialize_with = "lenient::scalar")]
    pub mime_type: Option<String>,
    /// A picture or a sound, as base64.
    #[serde(deserialize_with = "lenient::scalar")]
    pub data: Option<String>,
    #[serde(deserialize_with = "lenient::optional_object")]
    pub resource: Option<Box<EmbeddedResource>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct EmbeddedResource {
    #[serde(deserialize_with = "lenient::scalar")]
    pub uri: Option<String>,
    #[serde(deserialize_with = "lenient::scalar")]
    pub mime_type: Option<String>,
    /// The file's content, as base64.
    #[serde(deserialize_with = "lenient::scalar")]
    pub blob: Option<String>,
}

/// A new tool call, or the fields of one that have changed.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ToolCall {
    #[serde(deserialize_with = "lenient::scalar")]
    pub tool_call_id: Option<ToolCallId>,
    #[serde(deserialize_with = "lenient::scalar")]
    pub title: Option<String>,
    #[serde(deserialize_with = "lenient::scalar")]
    pub kind: Option<String>,
    #[serde(deserialize_with = "lenient::scalar")]
    pub status: Option<ToolCallStatus>,
    #[serde(deserialize_with = "lenient::sorted_json")]
    pub raw_input: Value,
    #[serde(deserialize_with = "lenient::objects")]
    pub content: Vec<ToolCallContent>,
    #[serde(rename = "_meta", deserialize_with = "lenient::object")]
    pub meta: ToolCallMeta,
}

/// An item of a tool call's content: a block of its output, or a change to a file.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ToolCallContent {
    #[serde(rename = "type", deserialize_with = "lenient::scalar")]
    pub kind: ToolCallContentKind,
    /// The block is boxed so that a hostile list of empty items takes little memory.
    #[serde(deserialize_with = "lenient::optional_object")]
    pub content: Option<Box<ContentBlock>>,
    #[serde(deserialize_with = "lenient::scalar")]
    pub path: String,
    #[serde(deserialize_with = "lenient::scalar")]
    pub old_text: String,
    #[serde(deserialize_with = "lenient::scalar")]
    pub new_text: String,
}

#[derive(Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ToolCallContentKind {
    Diff,
    #[default]
    #[serde(other)]
    Other,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Plan {
    /// The plan's steps, which go to clients as they are.
    #[serde(deserialize_with = "lenient::sorted_json")]
    pub entries: Value,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Notice {
    #[serde(deserialize_with = "lenient::scalar")]
    pub title: Option<String>,
    #[serde(deserialize_with = "lenient::scalar")]
    pub description: Option<String>,
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_subagents_chunk_is_no_part_of_the_main_agents_message() {
        let mut chunk = json!({"sessionUpdate": "agent_message_chunk", "messageId": "msg_1"});
        let update = Update::read(chunk.clone());
        assert_eq!(update.main_agent_message_id(), Some("msg_1"));

        chunk["_meta"] = json!({"claudeCode": {"parentToolUseId": "call"}});
        assert_eq!(Update::read(chunk).main_agent_message_id(), None);
    }

    #[test]
    fn a_capability_may_be_offered_with_true() {
        let offered: SessionCapabilities = lenient::read(json!({"resume": true, "list": false}));
        assert!(offered.resume);
        assert!(!offered.list);
    }

    #[test]
    fn a_listed_session_needs_only_an_id() {
        let page: ListSessionsResponse =
            lenient::read(json!({"sessions": [7, {}, {"sessionId": "a"}]}));
        assert_eq!(page.sessions.len(), 1);
        assert_eq!(page.sessions[0].session_id, SessionId::new("a"));
    }
}
