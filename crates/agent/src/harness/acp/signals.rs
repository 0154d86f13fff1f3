//! Recognises what harnesses say about retries and failures.
//!
//! Version 1 of ACP has no words for these, so each harness has its own. Invariant: no I/O.

use agent_client_protocol_schema::v1::MessageId;

use super::extensions::{CodexThreadState, ModelMessage, SdkMessage};
use super::incoming::{NotificationBody, Update, UpdateBody};

#[derive(Debug, PartialEq, Eq)]
pub enum Signal<'a> {
    /// The model's reply broke off, and the harness is asking again.
    Retrying,
    /// Claude Code has a whole block of this message, and will not ask for that block again.
    BlockFinished(&'a ModelMessage),
    /// The message with this id is whole. The signal may come before the last of its text does.
    MessageFinished(Option<&'a MessageId>),
    /// The turn has failed, whatever the response to the prompt will say.
    Failed,
    /// The turn is going on, so an earlier failure was not its end.
    Working,
}

pub fn read(notification: &NotificationBody) -> Option<Signal<'_>> {
    match notification {
        NotificationBody::DiscardAnswer => Some(Signal::Retrying),
        NotificationBody::MessageFinished(id) => Some(Signal::MessageFinished(id.as_ref())),
        NotificationBody::ClaudeCode(message) => from_claude_code(message),
        NotificationBody::Update(update) => from_update(update),
        NotificationBody::Unknown => None,
    }
}

fn from_claude_code(message: &SdkMessage) -> Option<Signal<'_>> {
    let is_from_subagent = message.parent_tool_use_id.is_some();
    if is_from_subagent {
        return None;
    }
    // A retry with an HTTP status is of a request that was refused before any of its answer came.
    if message.subtype == "api_retry" && message.error_status.is_none() {
        return Some(Signal::Retrying);
    }
    if message.kind == "assistant" {
        return Some(Signal::BlockFinished(&message.message));
    }
    None
}

fn from_update(update: &Update) -> Option<Signal<'static>> {
    let codex = &update.meta.codex;
    if codex.error.will_retry {
        return Some(Signal::Retrying);
    }
    let is_progress = update.message_id.is_some() || matches!(update.body, UpdateBody::ToolCall(_));
    match codex.thread_status.state {
        CodexThreadState::SystemError => Some(Signal::Failed),
        CodexThreadState::Active => Some(Signal::Working),
        CodexThreadState::Other if is_progress => Some(Signal::Working),
        CodexThreadState::Other => None,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::super::incoming::Notification;
    use super::*;

    #[track_caller]
    fn check_codex(meta: Value, expected: Option<Signal<'_>>) {
        let params = json!({"update": {"_meta": {"codex": meta}}});
        let notification = Notification::read("session/update", params);
        assert_eq!(read(&notification.body), expected);
    }

    #[track_caller]
    fn check_claude_code(message: Value, expected: Option<Signal<'_>>) {
        let notification = Notification::read("_claude/sdkMessage", json!({"message": message}));
        assert_eq!(read(&notification.body), expected);
    }

    #[test]
    fn codex_signals_by_the_metadata_of_its_session() {
        let status = |state: &str| json!({"threadStatus": {"type": state}});
        check_codex(
            json!({"error": {"willRetry": true}}),
            Some(Signal::Retrying),
        );
        check_codex(status("systemError"), Some(Signal::Failed));
        check_codex(status("active"), Some(Signal::Working));
        check_codex(status("idle"), None);
    }

    #[test]
    fn only_a_dropped_connection_makes_claude_code_answer_again() {
        let retry = |status: Value| json!({"subtype": "api_retry", "error_status": status});
        check_claude_code(retry(Value::Null), Some(Signal::Retrying));
        check_claude_code(retry(json!(429)), None);
    }

    #[test]
    fn only_the_main_agents_reports_finish_a_block() {
        let report = |parent: Value| json!({"type": "assistant", "parent_tool_use_id": parent});
        let empty = ModelMessage::default();
        check_claude_code(report(Value::Null), Some(Signal::BlockFinished(&empty)));
        check_claude_code(report(json!("call")), None);
    }
}
