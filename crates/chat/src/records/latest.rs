//! What was last said or asked in a chat, for lists and push notifications.

pub use dormouse_api::chat::LatestKind;
use dormouse_api::event::{Ending, StopReason};
use dormouse_base::text::one_line;
use serde::{Deserialize, Serialize};

use super::chat::Chat;

/// The most bytes of text that a [`Latest`] keeps.
pub const MAX_LATEST: usize = 300;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Latest {
    pub kind: LatestKind,
    pub text: String,
}

impl Latest {
    pub fn new(kind: LatestKind, text: &str) -> Self {
        let text = one_line(text, MAX_LATEST);
        Self { kind, text }
    }

    /// Describes a turn's end. `answer` is the start of the agent's last answer in that turn.
    pub fn of_turn(ending: &Ending, answer: &str) -> Self {
        match (&ending.reason, ending.exit_code) {
            (StopReason::Cancelled, _) => Self::new(LatestKind::Stopped, answer),
            (StopReason::EndTurn, None | Some(0)) => Self::new(LatestKind::Finished, answer),
            (StopReason::EndTurn, Some(code)) => {
                Self::new(LatestKind::Failed, &format!("exit status {code} {answer}"))
            }
            _ => Self::new(LatestKind::Failed, ending.explanation()),
        }
    }

    /// Reads what is stored with a chat.
    pub fn of(chat: &Chat) -> Option<Self> {
        serde_json::from_str(chat.latest.as_deref()?).ok()
    }
}
