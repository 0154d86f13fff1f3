//! The additions to ACP that Claude Code's adapter, Codex's adapter and our own harnesses use.

use agent_client_protocol_schema::v1::Meta;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;

use super::lenient;

/// Our notification that the model's reply broke off, and that the harness is asking again.
pub const DISCARD_ANSWER: &str = "_dormouse/discard_answer";
/// Our notification that the message with a given `messageId` is whole.
pub const MESSAGE_FINISHED: &str = "_dormouse/message_finished";
/// The notification in which Claude Code's adapter passes on an [`SdkMessage`].
pub const SDK_MESSAGE: &str = "_claude/sdkMessage";

/// The `_meta` for opening a session.
///
/// It asks Claude Code's adapter for the [`SdkMessage`]s that we need. Other harnesses ignore it.
pub fn session_meta() -> Meta {
    let options = json!({
        "emitRawSDKMessages": [{"type": "system", "subtype": "api_retry"}, {"type": "assistant"}],
    });
    Meta::from_iter([("claudeCode".to_owned(), options)])
}

/// The `_meta` of a session's update.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct UpdateMeta {
    #[serde(deserialize_with = "lenient::object")]
    pub claude_code: ClaudeCodeMeta,
    #[serde(deserialize_with = "lenient::object")]
    pub codex: CodexMeta,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClaudeCodeMeta {
    /// Present if the update comes from a subagent.
    pub parent_tool_use_id: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CodexMeta {
    #[serde(deserialize_with = "lenient::object")]
    pub error: CodexError,
    #[serde(deserialize_with = "lenient::object")]
    pub thread_status: CodexThreadStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CodexError {
    #[serde(deserialize_with = "lenient::scalar")]
    pub will_retry: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct CodexThreadStatus {
    #[serde(rename = "type", deserialize_with = "lenient::scalar")]
    pub state: CodexThreadState,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum CodexThreadState {
    Active,
    SystemError,
    #[default]
    Other,
}

/// The `_meta` of a tool call. Codex streams a command's output here, and leaves `content` empty.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ToolCallMeta {
    #[serde(deserialize_with = "lenient::object")]
    pub terminal_output_delta: TerminalOutput,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct TerminalOutput {
    #[serde(deserialize_with = "lenient::scalar")]
    pub data: Option<String>,
}

/// A message of the SDK on which Claude Code's adapter is built.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct SdkMessage {
    #[serde(rename = "type", deserialize_with = "lenient::scalar")]
    pub kind: String,
    #[serde(deserialize_with = "lenient::scalar")]
    pub subtype: String,
    /// Present if the message comes from a subagent.
    pub parent_tool_use_id: Option<IgnoredAny>,
    /// In an `api_retry`, the HTTP status with which the model's API refused the request.
    pub error_status: Option<IgnoredAny>,
    /// In an `assistant` report, the part of the model's message that is now whole.
    #[serde(deserialize_with = "lenient::object")]
    pub message: ModelMessage,
}

/// A message in the form of Anthropic's API.
#[derive(Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct ModelMessage {
    #[serde(deserialize_with = "lenient::scalar")]
    pub id: Option<String>,
    #[serde(deserialize_with = "lenient::objects")]
    pub content: Vec<ModelBlock>,
}

/// A block of a model's message. Other kinds of block are skipped when the message is read.
#[derive(Debug, PartialEq, Eq, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ModelBlock {
    Text { text: String },
    Thinking { thinking: String },
}
