//! Finds the answers that Claude Code gives up without saying so. Pure.
//!
//! Claude Code streams each block of a model's message as chunks, and reports the block again in an `assistant` message
//! once it is whole. Both carry the model API's id for the message. If another id follows the chunks in place of that
//! report, the reply broke off and Claude Code has asked again, with or without streaming.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use dormouse_chat::Event;

const MAX_ID: usize = 256;

/// Part of a turn's cursor, and so a stored format.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Blocks {
    /// Whether the harness has reported a whole block in this turn. Other harnesses never do, so with them a new id
    /// does not mean that the last message was given up.
    is_reporting: bool,
    stage: Stage,
}

/// Each string is the id of a message.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Stage {
    #[default]
    Between,
    /// Chunks have come of a block that is not yet whole.
    Streaming(String),
    /// The message was not streamed, so its chunks follow the report and are final.
    Unstreamed(String),
    /// The message was not streamed, and replaces one that broke off. The adapter's chunks leave out the start of it if
    /// that equals the text that broke off. We have discarded that text, so we take the words from the reports instead.
    Replacing(String),
}

/// What to do with an update.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Chunk {
    Take,
    /// It begins a new answer, so the unfinished one must be discarded first.
    TakeInstead,
    /// Its text has been taken from a report.
    Skip,
}

/// What to do when a block is whole.
#[derive(Debug, Default, PartialEq)]
pub struct Finished {
    /// Whether the unfinished answer must be discarded first.
    pub replaces_draft: bool,
    /// Text and thoughts to take now, whose chunks will be skipped.
    pub words: Vec<Event>,
}

impl Blocks {
    /// Takes the `update` of a `session/update`.
    pub fn stream(&mut self, update: &Value) -> Chunk {
        if !matches!(
            update["sessionUpdate"].as_str(),
            Some("agent_message_chunk" | "agent_thought_chunk")
        ) {
            return Chunk::Take;
        }
        let is_from_subagent = !update["_meta"]["claudeCode"]["parentToolUseId"].is_null();
        let Some(id) = model_message_id(&update["messageId"]).filter(|_| !is_from_subagent) else {
            // The draft now holds text that is not the main agent's, and that must stay.
            self.stage = Stage::Between;
            return Chunk::Take;
        };
        let chunk = match &self.stage {
            Stage::Replacing(current) if current == id => return Chunk::Skip,
            Stage::Streaming(current) | Stage::Unstreamed(current) if current == id => {
                return Chunk::Take;
            }
            Stage::Streaming(_) if self.is_reporting => Chunk::TakeInstead,
            _ => Chunk::Take,
        };
        self.stage = Stage::Streaming(id.to_owned());
        chunk
    }

    /// Takes the model's message from one of the main agent's `assistant` reports.
    pub fn finish(&mut self, message: &Value) -> Finished {
        self.is_reporting = true;
        let before = std::mem::take(&mut self.stage);
        let Some(id) = model_message_id(&message["id"]) else {
            return Finished::default();
        };
        let words = words_of(message);
        match before {
            Stage::Streaming(current) if current == id => Finished::default(),
            Stage::Streaming(_) => {
                // A block without words, such as a hidden thought, may begin a message that goes on to stream.
                if !words.is_empty() {
                    self.stage = Stage::Replacing(id.to_owned());
                }
                Finished {
                    replaces_draft: true,
                    words,
                }
            }
            Stage::Replacing(current) if current == id => {
                self.stage = Stage::Replacing(current);
                Finished {
                    replaces_draft: false,
                    words,
                }
            }
            _ => {
                if !words.is_empty() {
                    self.stage = Stage::Unstreamed(id.to_owned());
                }
                Finished::default()
            }
        }
    }
}

/// Text that Claude Code or its adapter wrote itself, such as an error, has a UUID instead and gives `None`.
fn model_message_id(id: &Value) -> Option<&str> {
    id.as_str()
        .filter(|id| id.starts_with("msg_") && id.len() <= MAX_ID)
}

fn words_of(message: &Value) -> Vec<Event> {
    let event = |block: &Value| {
        let text = |key: &str| {
            block[key]
                .as_str()
                .filter(|text| !text.is_empty())
                .map(str::to_owned)
        };
        match block["type"].as_str() {
            Some("text") => text("text").map(|text| Event::AgentText { text }),
            Some("thinking") => text("thinking").map(|text| Event::AgentThought { text }),
            _ => None,
        }
    };
    message["content"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(event)
        .collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn chunk(id: &str) -> Value {
        json!({"sessionUpdate": "agent_message_chunk", "messageId": id})
    }

    fn report(id: &str, text: &str) -> Value {
        json!({"id": id, "content": [{"type": "text", "text": text}]})
    }

    fn hidden_thought(id: &str) -> Value {
        json!({"id": id, "content": [{"type": "thinking", "thinking": ""}]})
    }

    fn said(text: &str) -> Vec<Event> {
        vec![Event::AgentText { text: text.into() }]
    }

    #[test]
    fn an_answer_without_streaming_replaces_the_one_that_broke_off() {
        let mut blocks = Blocks::default();
        assert_eq!(blocks.stream(&chunk("msg_1")), Chunk::Take);
        assert_eq!(
            blocks.finish(&report("msg_2", "Whole.")),
            Finished {
                replaces_draft: true,
                words: said("Whole.")
            }
        );
        assert_eq!(blocks.stream(&chunk("msg_2")), Chunk::Skip);
        assert_eq!(
            blocks.finish(&report("msg_2", "More.")),
            Finished {
                replaces_draft: false,
                words: said("More.")
            }
        );
        assert_eq!(blocks.stream(&chunk("msg_2")), Chunk::Skip);
        assert_eq!(blocks.stream(&chunk("msg_3")), Chunk::Take);
    }

    #[test]
    fn a_replacement_that_begins_with_a_hidden_thought_keeps_its_chunks() {
        let mut blocks = Blocks::default();
        blocks.stream(&chunk("msg_1"));
        assert_eq!(
            blocks.finish(&hidden_thought("msg_2")),
            Finished {
                replaces_draft: true,
                words: Vec::new()
            }
        );
        assert_eq!(blocks.stream(&chunk("msg_2")), Chunk::Take);
    }

    #[test]
    fn text_that_broke_off_after_a_whole_block_gives_way_to_the_next_message() {
        let mut blocks = Blocks::default();
        blocks.finish(&hidden_thought("msg_1"));
        assert_eq!(blocks.stream(&chunk("msg_1")), Chunk::Take);
        assert_eq!(blocks.stream(&chunk("msg_2")), Chunk::TakeInstead);
        assert_eq!(blocks.stream(&chunk("msg_2")), Chunk::Take);
    }

    #[test]
    fn whole_messages_stay_whether_or_not_they_were_streamed() {
        let mut blocks = Blocks::default();
        blocks.stream(&chunk("msg_1"));
        assert_eq!(
            blocks.finish(&report("msg_1", "Streamed.")),
            Finished::default()
        );
        for id in ["msg_2", "msg_3"] {
            assert_eq!(
                blocks.finish(&report(id, "Not streamed.")),
                Finished::default()
            );
            assert_eq!(blocks.stream(&chunk(id)), Chunk::Take);
        }
        assert_eq!(blocks.stream(&chunk("msg_4")), Chunk::Take);
    }

    #[test]
    fn only_the_models_messages_replace_or_are_replaced() {
        let mut blocks = Blocks::default();
        blocks.stream(&chunk("msg_1"));
        assert_eq!(
            blocks.finish(&report("a-uuid", "API Error")),
            Finished::default()
        );
        assert_eq!(blocks.stream(&chunk("a-uuid")), Chunk::Take);
        assert_eq!(
            blocks.finish(&report("msg_2", "Whole.")),
            Finished::default()
        );

        let mut from_subagent = chunk("msg_3");
        from_subagent["_meta"] = json!({"claudeCode": {"parentToolUseId": "call"}});
        blocks.stream(&from_subagent);
        assert_eq!(blocks.stream(&chunk("msg_4")), Chunk::Take);
    }

    #[test]
    fn a_harness_that_reports_no_blocks_keeps_every_message() {
        let mut blocks = Blocks::default();
        blocks.stream(&chunk("msg_1"));
        assert_eq!(blocks.stream(&chunk("msg_2")), Chunk::Take);
    }
}
