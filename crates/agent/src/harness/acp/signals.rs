//! What harnesses say of retries and failures. Version 1 of ACP has no words for these, so each has its own. Pure.

use serde_json::{Value, json};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Signal {
    /// The model's reply broke off, and the harness is asking again.
    Retrying,
    /// Claude Code has a whole block of a message, which the notification holds, and will not ask for it again.
    BlockFinished,
    /// The message with the notification's `messageId` is whole. This may come before the last of its text does.
    MessageFinished,
    /// The turn has failed, whatever the answer to the prompt will say.
    Failed,
    /// The turn is going on, so an earlier failure was not its end.
    Working,
}

/// The `_meta` for opening a session. It asks Claude Code's adapter for the messages that [`read`] needs, and other
/// harnesses ignore it.
pub fn subscription() -> Value {
    json!({"claudeCode": {"emitRawSDKMessages": [{"type": "system", "subtype": "api_retry"}, {"type": "assistant"}]}})
}

pub fn read(method: &str, params: &Value) -> Option<Signal> {
    match method {
        "_dormouse/discard_answer" => Some(Signal::Retrying),
        "_dormouse/message_finished" => Some(Signal::MessageFinished),
        "_claude/sdkMessage" => from_claude_code(&params["message"]),
        "session/update" => from_update(&params["update"]),
        _ => None,
    }
}

fn from_claude_code(message: &Value) -> Option<Signal> {
    let is_from_subagent = !message["parent_tool_use_id"].is_null();
    // A retry with an HTTP status is of a request that was refused before any of its answer came.
    let is_dropped_connection =
        message["subtype"] == "api_retry" && message["error_status"].is_null();
    if is_from_subagent {
        None
    } else if is_dropped_connection {
        Some(Signal::Retrying)
    } else if message["type"] == "assistant" {
        Some(Signal::BlockFinished)
    } else {
        None
    }
}

fn from_update(update: &Value) -> Option<Signal> {
    let codex = &update["_meta"]["codex"];
    if codex["error"]["willRetry"] == true {
        return Some(Signal::Retrying);
    }
    let is_progress = update["messageId"].is_string() || update["sessionUpdate"] == "tool_call";
    match codex["threadStatus"]["type"].as_str() {
        Some("systemError") => Some(Signal::Failed),
        Some("active") => Some(Signal::Working),
        _ => is_progress.then_some(Signal::Working),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn codex_signals_by_the_metadata_of_its_session() {
        let signal = |codex: Value| {
            read(
                "session/update",
                &json!({"update": {"_meta": {"codex": codex}}}),
            )
        };
        assert_eq!(
            signal(json!({"error": {"willRetry": true}})),
            Some(Signal::Retrying)
        );
        assert_eq!(
            signal(json!({"threadStatus": {"type": "systemError"}})),
            Some(Signal::Failed)
        );
        assert_eq!(
            signal(json!({"threadStatus": {"type": "active"}})),
            Some(Signal::Working)
        );
        assert_eq!(signal(json!({"threadStatus": {"type": "idle"}})), None);
    }

    #[test]
    fn only_a_dropped_connection_makes_claude_code_answer_again() {
        let signal = |message: Value| read("_claude/sdkMessage", &json!({"message": message}));
        assert_eq!(
            signal(json!({"subtype": "api_retry", "error_status": null})),
            Some(Signal::Retrying)
        );
        assert_eq!(
            signal(json!({"subtype": "api_retry", "error_status": 429})),
            None
        );
        assert_eq!(
            signal(json!({"type": "assistant", "parent_tool_use_id": null})),
            Some(Signal::BlockFinished)
        );
        assert_eq!(
            signal(json!({"type": "assistant", "parent_tool_use_id": "call"})),
            None
        );
    }
}
