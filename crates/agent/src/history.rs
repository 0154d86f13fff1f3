//! A chat's earlier turns, read back from its log: to tell a harness that has forgotten them, and to know them again
//! when one repeats them.

use std::collections::HashMap;

use crate::turn::Turn;
use crate::{Error, Event, clip};

/// How far back to look, and how much to tell.
const MAX_EVENTS: i64 = 20_000;
const MAX_SUMMARY: usize = 48 * 1024;
const MAX_PART: usize = 8 * 1024;

/// The start of an agent's text, gathered from the log without the pieces that were later discarded.
#[derive(Debug, Default)]
pub struct Words {
    /// Each piece with the number of its event.
    pieces: Vec<(i64, String)>,
    bytes: usize,
}

impl Words {
    /// Takes the next event of the log. Further text is ignored once there are more than `limit` bytes.
    pub fn hear(&mut self, seq: i64, event: &Event, limit: usize) {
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

#[derive(Debug, Default)]
pub struct Exchange {
    message: String,
    pub answer: Words,
    tools: Vec<String>,
}

impl Exchange {
    pub fn began_with(&self, message: &str) -> bool {
        self.message == clip(message, MAX_PART)
    }
}

/// The turns before this one, oldest first.
pub async fn before(turn: &Turn<'_>) -> Result<Vec<Exchange>, Error> {
    let (mut queued, mut exchanges) = (HashMap::new(), Vec::<Exchange>::new());
    let mut after = (turn.chat.last_seq - MAX_EVENTS).max(0);
    loop {
        let page = turn.chats.log.read(&turn.chat.id, after).await?;
        let Some(last) = page.last() else {
            return Ok(exchanges);
        };
        after = last.seq;
        for entry in page {
            match (entry.body, exchanges.last_mut()) {
                (Event::UserMessage { text, .. }, _) => {
                    drop(queued.insert(entry.seq, clip(&text, MAX_PART)))
                }
                (Event::TurnStarted { turn: seq }, _) if seq == turn.seq => return Ok(exchanges),
                (Event::TurnStarted { turn }, _) => {
                    exchanges.push(Exchange {
                        message: queued.remove(&turn).unwrap_or_default(),
                        ..Exchange::default()
                    });
                }
                (Event::ToolCall { title, .. }, Some(last)) if last.tools.len() < 20 => {
                    last.tools.push(clip(&title, 200))
                }
                (event, Some(last)) => last.answer.hear(entry.seq, &event, MAX_SUMMARY),
                (_, None) => {}
            }
        }
    }
}

/// The latest turns that fit, as text to go before a prompt. `None` if there were none.
pub fn summary(exchanges: &[Exchange]) -> Option<String> {
    let mut told = String::new();
    for exchange in exchanges.iter().rev() {
        let tools: String = exchange
            .tools
            .iter()
            .map(|title| format!("(You used a tool: {title})\n"))
            .collect();
        let part = format!(
            "User: {}\n{tools}You: {}\n\n",
            exchange.message,
            clip(&exchange.answer.text(), MAX_PART)
        );
        if told.len() + part.len() > MAX_SUMMARY {
            break;
        }
        told.insert_str(0, &part);
    }
    let lead = "Your session was restarted. This is the conversation so far, for context only; the user's new message follows it.";
    (!told.is_empty()).then(|| format!("{lead}\n\n<conversation>\n{told}</conversation>\n\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn discarded_text_is_dropped_and_frees_its_room() {
        let said = |text: &str| Event::AgentText { text: text.into() };
        let log = [
            said("Kept. "),
            said("Half of a long"),
            Event::AnswerDiscarded { first: 2, last: 2 },
            said("Whole."),
        ];
        let mut words = Words::default();
        for (seq, event) in (1..).zip(&log) {
            words.hear(seq, event, 10);
        }
        assert_eq!(words.text(), "Kept. Whole.");
    }
}
