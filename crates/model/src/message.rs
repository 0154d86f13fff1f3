//! A conversation, in a form that belongs to neither API.
//!
//! Messages are a stored format: add to it, and change nothing.

pub use dormouse_api::event::Usage;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// All that a model is sent for one answer.
pub struct Prompt<'a> {
    pub system: &'a str,
    pub tools: &'a [Tool],
    pub messages: &'a [Message],
    pub max_tokens: u64,
}

pub struct Tool {
    pub name: &'static str,
    pub description: &'static str,
    /// The JSON Schema of the tool's arguments.
    pub schema: Value,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Message {
    pub role: Role,
    pub parts: Vec<Part>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    User,
    Assistant,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Part {
    Text {
        text: String,
    },
    Image {
        /// The caller's own name for the image.
        id: String,
        /// The image's media type and its base64. Without them, the model is told that a picture
        /// is left out.
        #[serde(skip)]
        content: Option<(&'static str, String)>,
    },
    /// A block of thinking, which Anthropic's API wants back as it was.
    Thinking {
        block: Value,
    },
    Call(Call),
    /// What a tool has answered.
    Result {
        /// The id of the call.
        call: String,
        failed: bool,
        text: String,
    },
}

/// A model's call of a tool.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Call {
    pub id: String,
    pub name: String,
    /// The arguments as the model wrote them, which need not be JSON.
    pub arguments: String,
}

/// What is wrong with a call's arguments.
#[derive(Debug, thiserror::Error)]
pub enum BadArguments {
    #[error("they are not an object")]
    NotAnObject,
    #[error(transparent)]
    NotJson(#[from] serde_json::Error),
}

impl Call {
    /// The arguments as a JSON object. No arguments at all count as an empty one.
    pub fn input(&self) -> Result<Value, BadArguments> {
        if self.arguments.trim().is_empty() {
            return Ok(json!({}));
        }
        let input: Value = serde_json::from_str(&self.arguments)?;
        if !input.is_object() {
            return Err(BadArguments::NotAnObject);
        }
        Ok(input)
    }

    /// The arguments to repeat to a server, which would refuse a conversation with malformed ones.
    pub(crate) fn input_or_empty(&self) -> Value {
        self.input().unwrap_or_else(|_| json!({}))
    }
}

pub(crate) const IMAGE_LEFT_OUT: &str = "[A picture is left out here.]";

/// A new piece of an answer that is being streamed.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Delta {
    Text(String),
    Thought(String),
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Answer {
    pub parts: Vec<Part>,
    /// Why the model stopped, or `None` if it has not said.
    pub stop: Option<Stop>,
    pub usage: Usage,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stop {
    /// The model has finished, with or without calls.
    Done,
    MaxTokens,
    Refusal,
    /// The server gave up partway, for a reason of its own.
    Interrupted,
}

impl Stop {
    /// Reads a `stop_reason` or `finish_reason`. Compatible servers have many words for a normal
    /// end, so only the others are listed.
    pub(crate) fn from_reason(reason: &str) -> Self {
        match reason {
            "max_tokens" | "model_context_window_exceeded" | "length" | "model_length" => {
                Self::MaxTokens
            }
            "refusal" | "content_filter" => Self::Refusal,
            "pause_turn" | "error" | "abort" | "insufficient_system_resource" => Self::Interrupted,
            _ => Self::Done,
        }
    }
}

/// Why an answer cannot be kept in place of what it summarises.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum IncompleteAnswer {
    #[error("its answer was cut off at the limit on tokens")]
    OutOfTokens,
    #[error("its answer broke off midway")]
    BrokeOff,
    #[error("it refused to answer")]
    Refused,
    #[error("its answer was empty")]
    Empty,
}

impl Answer {
    /// The answer's text without its thinking, provided that the model finished it.
    pub fn whole_text(&self) -> Result<String, IncompleteAnswer> {
        match self.stop {
            Some(Stop::Done) => {}
            Some(Stop::MaxTokens) => return Err(IncompleteAnswer::OutOfTokens),
            Some(Stop::Refusal) => return Err(IncompleteAnswer::Refused),
            Some(Stop::Interrupted) | None => return Err(IncompleteAnswer::BrokeOff),
        }
        let mut whole = String::new();
        for part in &self.parts {
            if let Part::Text { text } = part {
                whole.push_str(text);
            }
        }
        // Some local servers leave the model's thinking in the text.
        let text = match whole.trim_start().strip_prefix("<think>") {
            Some(rest) => {
                let (_thinking, text) = rest
                    .split_once("</think>")
                    .ok_or(IncompleteAnswer::BrokeOff)?;
                text
            }
            None => whole.as_str(),
        };
        match text.trim() {
            "" => Err(IncompleteAnswer::Empty),
            text => Ok(text.to_owned()),
        }
    }
}

/// The parts of consecutive messages from one side.
pub(crate) struct Run<'a> {
    pub role: Role,
    /// The results of calls come first, as both APIs want.
    pub parts: Vec<&'a Part>,
}

pub(crate) fn runs(messages: &[Message]) -> impl Iterator<Item = Run<'_>> {
    messages.chunk_by(|a, b| a.role == b.role).map(|run| {
        let mut parts: Vec<&Part> = run.iter().flat_map(|message| &message.parts).collect();
        parts.sort_by_key(|part| !matches!(part, Part::Result { .. }));
        Run {
            role: run[0].role,
            parts,
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_finished_answer_with_text_is_whole() {
        for (reason, text, expected) in [
            (Some("end_turn"), " All. ", Ok("All.")),
            (Some("stop"), "<think>Hm.</think>\nAll.", Ok("All.")),
            (Some("stop"), "<think>Hm", Err(IncompleteAnswer::BrokeOff)),
            (Some("stop"), " \n", Err(IncompleteAnswer::Empty)),
            (Some("max_tokens"), "Ha", Err(IncompleteAnswer::OutOfTokens)),
            (Some("length"), "", Err(IncompleteAnswer::OutOfTokens)),
            (Some("refusal"), "No.", Err(IncompleteAnswer::Refused)),
            (Some("content_filter"), "Ha", Err(IncompleteAnswer::Refused)),
            (Some("error"), "Ha", Err(IncompleteAnswer::BrokeOff)),
            (None, "Ha", Err(IncompleteAnswer::BrokeOff)),
        ] {
            let parts = vec![Part::Text { text: text.into() }];
            let answer = Answer {
                parts,
                stop: reason.map(Stop::from_reason),
                usage: Usage::default(),
            };
            assert_eq!(
                answer.whole_text(),
                expected.map(String::from),
                "{reason:?} {text}"
            );
        }
    }
}
