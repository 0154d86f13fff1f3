//! The events of a chat's log, as far as the terminal shows them.

use dormouse_api::chat::{Approval, File};
use serde::Deserialize;

#[derive(Deserialize)]
pub struct Event {
    /// The event's number in the chat's log.
    pub seq: i64,
    #[serde(flatten)]
    pub kind: EventKind,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum EventKind {
    TurnStarted {
        turn: i64,
    },
    AgentText {
        text: String,
    },
    /// The text of the events from `first` to `last` is void, because the model starts again.
    AnswerDiscarded {
        first: i64,
        last: i64,
    },
    ToolCall {
        title: String,
    },
    AgentFile {
        file: File,
    },
    Notice {
        text: String,
    },
    SandboxState {
        boot_ms: Option<u64>,
        #[serde(default)]
        restored: bool,
    },
    ApprovalRequested(Approval),
    ApprovalResolved {
        approval: String,
        outcome: String,
    },
    TurnEnded(TurnEnd),
    /// Any event that the terminal does not show.
    #[serde(other)]
    Other,
}

#[derive(Deserialize)]
pub struct TurnEnd {
    pub turn: i64,
    /// `end_turn` for a normal end, `error`, `cancelled`, or another reason of the harness's.
    pub reason: String,
    /// The exit status of the command, if the harness is `shell`.
    pub exit_code: Option<i64>,
    /// What went wrong, if the reason is `error`.
    pub message: Option<String>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_of_an_unknown_type_still_gives_its_number() {
        let json = r#"{"seq": 7, "time": "now", "type": "something_new", "detail": [1]}"#;
        let event: Event = serde_json::from_str(json).unwrap();
        assert_eq!(event.seq, 7);
        assert!(matches!(event.kind, EventKind::Other));
    }
}
