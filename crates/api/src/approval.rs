//! Questions that wait for a person, and their answers.
//!
//! These types are stored as well as sent: add fields with defaults, and change none.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// What a person is asked to approve.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Question {
    pub title: String,
    /// What exactly would be done, such as a command or a diff.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
    pub options: Vec<Choice>,
    /// For a network request, which holds up no turn: the rule that would allow it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rule: Option<String>,
    /// The id of a picture among the chat's files that shows what is being asked about.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
}

impl Question {
    pub fn new(title: impl Into<String>, detail: Option<String>, options: Vec<Choice>) -> Self {
        Self {
            title: title.into(),
            detail,
            options,
            rule: None,
            image: None,
        }
    }

    /// Finds the option with this id, or else the first of this kind.
    ///
    /// `allow`, `reject` and `deny` stand for the one-time kinds.
    pub fn choose(&self, wanted: &str) -> Option<&Choice> {
        if let Some(choice) = self.options.iter().find(|choice| choice.id == wanted) {
            return Some(choice);
        }
        let kind = match wanted {
            "allow" => "allow_once",
            "reject" | "deny" => "reject_once",
            kind => kind,
        };
        self.options.iter().find(|choice| choice.kind == kind)
    }
}

/// One possible answer to a question.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[schema(as = ApprovalOption)]
pub struct Choice {
    /// Whoever asks chooses the ids, so they differ from question to question.
    pub id: String,
    /// The label to show.
    pub name: String,
    /// `allow_once`, `allow_always`, `reject_once` or `reject_always`.
    pub kind: String,
}

impl Choice {
    pub fn allow_once(id: &str, name: &str) -> Self {
        Self::new(id, name, "allow_once")
    }

    pub fn allow_always(id: &str, name: &str) -> Self {
        Self::new(id, name, "allow_always")
    }

    pub fn reject_once(id: &str, name: &str) -> Self {
        Self::new(id, name, "reject_once")
    }

    pub fn reject_always(id: &str, name: &str) -> Self {
        Self::new(id, name, "reject_always")
    }

    fn new(id: &str, name: &str, kind: &str) -> Self {
        Self {
            id: id.to_owned(),
            name: name.to_owned(),
            kind: kind.to_owned(),
        }
    }
}

/// How an approval ended.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "outcome", rename_all = "snake_case")]
pub enum Outcome {
    /// The person chose the option with this id.
    Selected { option: String },
    /// The person stopped the work that the approval belonged to.
    Cancelled,
    /// Whatever asked the question no longer waits for an answer.
    Expired,
}

impl Outcome {
    /// The id of the chosen option, if the person chose one.
    pub fn selected(&self) -> Option<&str> {
        match self {
            Self::Selected { option } => Some(option),
            Self::Cancelled | Self::Expired => None,
        }
    }
}
