//! Finds the answers that Claude Code gives up without saying so.
//!
//! Claude Code streams each block of a model's message as chunks, and reports the block again in
//! an `assistant` message once it is whole. Both carry the model API's id for the message. If
//! another id follows the chunks in place of that report, the reply broke off and Claude Code has
//! asked again, with or without streaming.
//!
//! Invariant: no I/O, and no knowledge of how ACP spells chunks and reports.

use dormouse_chat::Event;
use serde::{Deserialize, Serialize};

const MAX_ID: usize = 256;

/// How far the model's current message has got. It is in the turn's cursor, so it is stored.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct MessageProgress {
    /// Whether the harness has reported a whole block in this turn. Other harnesses never do, so
    /// with them a new id does not mean that the last message was given up.
    is_reporting: bool,
    stage: Stage,
}

/// The state of the current message. Each variant's string is that message's id.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Stage {
    /// No block is under way.
    #[default]
    Between,
    /// Chunks have come of a block that is not yet whole.
    Streaming(String),
    /// The message was not streamed, so its chunks follow the report and are final.
    Unstreamed(String),
    /// The message was not streamed, and replaces one that broke off. The adapter's chunks leave
    /// out its start if that equals the text that broke off. We have discarded that text, so we
    /// take the message from the reports instead.
    Replacing(String),
}

/// What to do with a chunk of text or thought.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ChunkAction {
    Append,
    /// The chunk begins a new answer, so the unfinished one must be discarded first.
    ReplaceDraft,
    /// The chunk's text has already been taken from a report.
    Skip,
}

/// What to do with the report of a whole block.
#[derive(Debug, Default, PartialEq)]
pub struct ReportAction {
    /// Whether the unfinished answer must be discarded first.
    pub replaces_draft: bool,
    /// The text and thoughts to emit now. Their chunks will be skipped.
    pub events: Vec<Event>,
}

impl MessageProgress {
    /// Takes a chunk of text or thought. `message_id` is `None` for a subagent's chunk.
    pub fn on_chunk(&mut self, message_id: Option<&str>) -> ChunkAction {
        let Some(id) = message_id.filter(|id| is_from_model(id)) else {
            // The draft now holds text that is not the main agent's, and that must stay.
            self.stage = Stage::Between;
            return ChunkAction::Append;
        };
        let action = match &self.stage {
            Stage::Replacing(current) if current == id => return ChunkAction::Skip,
            Stage::Streaming(current) | Stage::Unstreamed(current) if current == id => {
                return ChunkAction::Append;
            }
            Stage::Streaming(_) if self.is_reporting => ChunkAction::ReplaceDraft,
            _ => ChunkAction::Append,
        };
        self.stage = Stage::Streaming(id.to_owned());
        action
    }

    /// Takes one of the main agent's `assistant` reports, whose text and thoughts are `events`.
    pub fn on_report(&mut self, message_id: Option<&str>, events: Vec<Event>) -> ReportAction {
        self.is_reporting = true;
        let previous = std::mem::take(&mut self.stage);
        let Some(id) = message_id.filter(|id| is_from_model(id)) else {
            return ReportAction::default();
        };
        match previous {
            Stage::Streaming(current) if current == id => ReportAction::default(),
            Stage::Streaming(_) => {
                // A block with no text, such as a hidden thought, may begin a message that goes
                // on to stream.
                if !events.is_empty() {
                    self.stage = Stage::Replacing(id.to_owned());
                }
                ReportAction {
                    replaces_draft: true,
                    events,
                }
            }
            Stage::Replacing(current) if current == id => {
                self.stage = Stage::Replacing(current);
                ReportAction {
                    replaces_draft: false,
                    events,
                }
            }
            _ => {
                if !events.is_empty() {
                    self.stage = Stage::Unstreamed(id.to_owned());
                }
                ReportAction::default()
            }
        }
    }
}

/// Text that Claude Code or its adapter wrote itself, such as an error, has a UUID for its id.
fn is_from_model(message_id: &str) -> bool {
    message_id.starts_with("msg_") && message_id.len() <= MAX_ID
}

#[cfg(test)]
mod tests {
    use super::ChunkAction::{Append, ReplaceDraft, Skip};
    use super::*;

    fn text(text: &str) -> Vec<Event> {
        vec![Event::AgentText { text: text.into() }]
    }

    fn hidden_thought() -> Vec<Event> {
        Vec::new()
    }

    #[test]
    fn an_answer_without_streaming_replaces_the_one_that_broke_off() {
        let mut blocks = MessageProgress::default();
        assert_eq!(blocks.on_chunk(Some("msg_1")), Append);

        let first = blocks.on_report(Some("msg_2"), text("Whole."));
        assert!(first.replaces_draft);
        assert_eq!(first.events, text("Whole."));
        assert_eq!(blocks.on_chunk(Some("msg_2")), Skip);

        let second = blocks.on_report(Some("msg_2"), text("More."));
        assert!(!second.replaces_draft);
        assert_eq!(second.events, text("More."));
        assert_eq!(blocks.on_chunk(Some("msg_2")), Skip);

        assert_eq!(blocks.on_chunk(Some("msg_3")), Append);
    }

    #[test]
    fn a_replacement_that_begins_with_a_hidden_thought_keeps_its_chunks() {
        let mut blocks = MessageProgress::default();
        blocks.on_chunk(Some("msg_1"));

        let action = blocks.on_report(Some("msg_2"), hidden_thought());
        assert!(action.replaces_draft);
        assert!(action.events.is_empty());
        assert_eq!(blocks.on_chunk(Some("msg_2")), Append);
    }

    #[test]
    fn text_that_broke_off_after_a_whole_block_gives_way_to_the_next_message() {
        let mut blocks = MessageProgress::default();
        blocks.on_report(Some("msg_1"), hidden_thought());
        assert_eq!(blocks.on_chunk(Some("msg_1")), Append);
        assert_eq!(blocks.on_chunk(Some("msg_2")), ReplaceDraft);
        assert_eq!(blocks.on_chunk(Some("msg_2")), Append);
    }

    #[test]
    fn whole_messages_stay_whether_or_not_they_were_streamed() {
        let mut blocks = MessageProgress::default();
        blocks.on_chunk(Some("msg_1"));
        let action = blocks.on_report(Some("msg_1"), text("Streamed."));
        assert_eq!(action, ReportAction::default());

        for id in ["msg_2", "msg_3"] {
            let action = blocks.on_report(Some(id), text("Not streamed."));
            assert_eq!(action, ReportAction::default());
            assert_eq!(blocks.on_chunk(Some(id)), Append);
        }
        assert_eq!(blocks.on_chunk(Some("msg_4")), Append);
    }

    #[test]
    fn only_the_models_messages_replace_or_are_replaced() {
        let mut blocks = MessageProgress::default();
        blocks.on_chunk(Some("msg_1"));
        let action = blocks.on_report(Some("a-uuid"), text("API Error"));
        assert_eq!(action, ReportAction::default());
        assert_eq!(blocks.on_chunk(Some("a-uuid")), Append);

        let action = blocks.on_report(Some("msg_2"), text("Whole."));
        assert_eq!(action, ReportAction::default());
    }

    #[test]
    fn a_draft_with_a_subagents_text_is_not_replaced() {
        let mut blocks = MessageProgress::default();
        blocks.on_report(Some("msg_1"), hidden_thought());
        blocks.on_chunk(Some("msg_1"));
        blocks.on_chunk(None);
        assert_eq!(blocks.on_chunk(Some("msg_2")), Append);
    }

    #[test]
    fn a_harness_that_reports_no_blocks_keeps_every_message() {
        let mut blocks = MessageProgress::default();
        blocks.on_chunk(Some("msg_1"));
        assert_eq!(blocks.on_chunk(Some("msg_2")), Append);
    }
}
