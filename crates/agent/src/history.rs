//! Reads a chat's earlier turns back from its log.
//!
//! They are told to a harness that has lost its session, and compared with what a harness replays.

use std::collections::HashMap;

use dormouse_base::clip;
use dormouse_chat::Event;

use crate::error::Error;
use crate::turn::Turn;

/// How many events to look back.
const MAX_EVENTS: i64 = 20_000;
/// The most bytes in a summary, and in each message or answer in it.
const MAX_SUMMARY: usize = 48 * 1024;
const MAX_PART: usize = 8 * 1024;
/// The most calls of tools to mention for each turn.
const MAX_TOOLS: usize = 20;

const SUMMARY_LEAD: &str = "Your session was restarted. This is the conversation so far, \
                            for context only; the user's new message follows it.";

/// The start of an agent's answer, gathered from the log without the pieces that were discarded.
#[derive(Debug, Default)]
pub struct AnswerText {
    /// Each piece, with the number of its event.
    pieces: Vec<(i64, String)>,
    bytes: usize,
}

impl AnswerText {
    /// Takes the log's next event. More text is ignored once there are over `limit` bytes.
    pub fn add(&mut self, seq: i64, event: &Event, limit: usize) {
        match event {
            Event::AgentText { text } if self.bytes <= limit => {
                self.bytes += text.len();
                self.pieces.push((seq, text.clone()));
            }
            &Event::AnswerDiscarded { first, last } => {
                self.pieces.retain(|(seq, _)| !(first..=last).contains(seq));
                self.bytes = self.pieces.iter().map(|(_, text)| text.len()).sum();
            }
            _ => {}
        }
    }

    pub fn text(&self) -> String {
        self.pieces.iter().map(|(_, text)| text.as_str()).collect()
    }
}

/// One earlier turn: the user's message and what the agent did about it.
#[derive(Debug, Default)]
pub struct Exchange {
    message: String,
    pub answer: AnswerText,
    /// The titles of the tools that the agent used.
    tools: Vec<String>,
}

impl Exchange {
    pub fn began_with(&self, message: &str) -> bool {
        self.message == clip(message, MAX_PART)
    }

    fn add(&mut self, seq: i64, event: &Event) {
        match event {
            Event::ToolCall { title, .. } if self.tools.len() < MAX_TOOLS => {
                self.tools.push(clip(title, 200))
            }
            _ => self.answer.add(seq, event, MAX_SUMMARY),
        }
    }

    fn as_text(&self) -> String {
        let mut text = format!("User: {}\n", self.message);
        for title in &self.tools {
            text += &format!("(You used a tool: {title})\n");
        }
        text + &format!("You: {}\n\n", clip(&self.answer.text(), MAX_PART))
    }
}

/// The turns before `turn`, oldest first.
pub async fn before(turn: &Turn<'_>) -> Result<Vec<Exchange>, Error> {
    let mut queued_messages = HashMap::new();
    let mut exchanges: Vec<Exchange> = Vec::new();
    let mut after = (turn.chat.last_seq - MAX_EVENTS).max(0);
    loop {
        let page = turn.context.log.read(&turn.chat.id, after).await?;
        let Some(last) = page.last() else {
            return Ok(exchanges);
        };
        after = last.seq;
        for entry in page {
            match entry.body {
                Event::UserMessage { text, .. } => {
                    queued_messages.insert(entry.seq, clip(&text, MAX_PART));
                }
                Event::TurnStarted { turn: seq } if seq == turn.seq => return Ok(exchanges),
                Event::TurnStarted { turn: seq } => exchanges.push(Exchange {
                    message: queued_messages.remove(&seq).unwrap_or_default(),
                    ..Exchange::default()
                }),
                event => {
                    if let Some(exchange) = exchanges.last_mut() {
                        exchange.add(entry.seq, &event);
                    }
                }
            }
        }
    }
}

/// As many of the latest turns as fit, as text to put before a prompt. `None` if there are none.
pub fn summary(exchanges: &[Exchange]) -> Option<String> {
    let mut conversation = String::new();
    for exchange in exchanges.iter().rev() {
        let text = exchange.as_text();
        if conversation.len() + text.len() > MAX_SUMMARY {
            break;
        }
        conversation.insert_str(0, &text);
    }
    if conversation.is_empty() {
        return None;
    }
    Some(format!(
        "{SUMMARY_LEAD}\n\n<conversation>\n{conversation}</conversation>\n\n"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn discarded_text_makes_room_for_what_follows() {
        let text = |text: &str| Event::AgentText { text: text.into() };
        let log = [
            text("Kept. "),
            text("Half of a long"),
            Event::AnswerDiscarded { first: 2, last: 2 },
            text("Whole."),
        ];
        let mut answer = AnswerText::default();
        for (seq, event) in (1..).zip(&log) {
            answer.add(seq, event, 10);
        }
        assert_eq!(answer.text(), "Kept. Whole.");
    }
}
