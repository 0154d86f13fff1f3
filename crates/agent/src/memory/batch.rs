//! Reads a chat's ended turns from its log, in batches of a bounded size.
//!
//! It knows nothing of memories or of secrets.

use std::collections::HashMap;

use dormouse_base::ChatId;
use dormouse_chat::{Entry, Event};
use dormouse_store::Store;
use serde_json::json;

use crate::error::Result;

/// How many events are read from the store at once.
const PAGE_SIZE: u32 = 256;
/// The size of a batch past which a turn's further output is left out.
const MAX_BYTES: usize = 32 << 20;
/// Room past [`MAX_BYTES`] for the agent's own text, since its answer comes after all that its
/// tools have printed.
const MAX_LATE_TEXT_BYTES: usize = 8 << 20;
const MAX_TURNS: usize = 100;

/// The events of some whole turns, with streamed texts joined and without discarded answers.
pub struct Batch {
    pub entries: Vec<Entry>,
    /// How many events of the last turn were left out for their size.
    pub omitted: usize,
}

/// Reads the batch that follows the event numbered `after`. It is empty if no turn has ended since.
pub async fn read(store: &Store, chat: &ChatId, mut after: i64) -> Result<Batch> {
    let mut entries = Vec::<Entry>::new();
    let mut budget = Budget::default();
    let mut ended_turns = 0;
    let mut entries_of_ended_turns = 0;
    loop {
        let page: Vec<Entry> = store.events(chat, after, PAGE_SIZE).await?;
        if page.is_empty() {
            break;
        }
        for entry in page {
            after = entry.seq;
            if let Event::AnswerDiscarded { first, last } = entry.body {
                // The answer belongs to the turn under way, so the ended turns keep their entries.
                entries.retain(|earlier| !(first..=last).contains(&earlier.seq));
                continue;
            }

            let ends_turn = matches!(entry.body, Event::TurnEnded { .. });
            if budget.admits(&entry.body) {
                entries.push(entry);
            }
            if !ends_turn {
                continue;
            }

            ended_turns += 1;
            entries_of_ended_turns = entries.len();
            if ended_turns == MAX_TURNS || budget.bytes > MAX_BYTES / 2 {
                return Ok(Batch {
                    entries: join_streams(entries),
                    omitted: budget.omitted,
                });
            }
        }
    }

    // Whatever was omitted belongs to the turn under way, which is not returned.
    entries.truncate(entries_of_ended_turns);
    Ok(Batch {
        entries: join_streams(entries),
        omitted: 0,
    })
}

/// Decides which events fit into one batch.
#[derive(Default)]
struct Budget {
    /// The size of all events so far, whether they fitted or not.
    bytes: usize,
    /// The size of the agent's text that has come after [`MAX_BYTES`].
    late_text_bytes: usize,
    /// How many events did not fit.
    omitted: usize,
}

impl Budget {
    /// Counts an event, and returns whether it fits.
    fn admits(&mut self, event: &Event) -> bool {
        let size = json!(event).to_string().len();
        self.bytes += size;
        let fits = match event {
            Event::UserMessage { .. } | Event::TurnStarted { .. } | Event::TurnEnded { .. } => true,
            _ if self.bytes < MAX_BYTES => true,
            Event::AgentText { .. } => {
                self.late_text_bytes += size;
                self.late_text_bytes < MAX_LATE_TEXT_BYTES
            }
            _ => false,
        };
        if !fits {
            self.omitted += 1;
        }
        fits
    }
}

/// Joins the pieces of each streamed text, since a secret may be cut between two of them.
///
/// Other events can come between the pieces: a notice, a queued message, or another call's output.
fn join_streams(entries: Vec<Entry>) -> Vec<Entry> {
    let mut joined = Vec::<Entry>::new();
    let mut streams = OpenStreams::default();
    for entry in entries {
        if let Some(index) = streams.continued_by(&entry.body)
            && append_piece(&mut joined[index].body, &entry.body)
        {
            continue;
        }
        streams.update(&entry.body, joined.len());
        joined.push(entry);
    }
    joined
}

/// Adds the text of `piece` to `stream` if both are of one kind, and returns whether they are.
fn append_piece(stream: &mut Event, piece: &Event) -> bool {
    match (stream, piece) {
        (Event::AgentText { text }, Event::AgentText { text: more })
        | (Event::AgentThought { text }, Event::AgentThought { text: more })
        | (Event::ToolOutput { text, .. }, Event::ToolOutput { text: more, .. }) => {
            text.push_str(more);
            true
        }
        _ => false,
    }
}

/// The indexes of the joined events that may yet get more text.
#[derive(Default)]
struct OpenStreams {
    /// The agent's current text or thought.
    agent: Option<usize>,
    /// The output of each call, by the call's id.
    outputs: HashMap<String, usize>,
}

impl OpenStreams {
    /// The stream of which `event` may be the next piece.
    fn continued_by(&self, event: &Event) -> Option<usize> {
        match event {
            Event::ToolOutput { id, .. } => self.outputs.get(id).copied(),
            _ => self.agent,
        }
    }

    /// Opens and closes streams for an event that is placed at `index`.
    fn update(&mut self, event: &Event, index: usize) {
        match event {
            Event::AgentText { .. } | Event::AgentThought { .. } => self.agent = Some(index),
            Event::ToolOutput { id, .. } => {
                self.outputs.insert(id.clone(), index);
            }
            Event::ToolCall { id, .. } => {
                self.agent = None;
                self.outputs.remove(id);
            }
            Event::TurnStarted { .. } | Event::TurnEnded { .. } => {
                self.agent = None;
                self.outputs.clear();
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn answer(text: &str) -> Event {
        Event::AgentText { text: text.into() }
    }

    fn output(id: &str, text: &str) -> Event {
        Event::ToolOutput {
            id: id.into(),
            text: text.into(),
        }
    }

    fn notice() -> Event {
        Event::Notice {
            text: "meanwhile".into(),
        }
    }

    fn join(events: Vec<Event>) -> Vec<Event> {
        let entries = (1..)
            .zip(events)
            .map(|(seq, body)| Entry { seq, time: 0, body })
            .collect();
        let joined = join_streams(entries);
        joined.into_iter().map(|entry| entry.body).collect()
    }

    fn spent_budget() -> Budget {
        Budget {
            bytes: MAX_BYTES,
            ..Budget::default()
        }
    }

    #[test]
    fn an_answer_is_kept_after_too_much_output() {
        let mut budget = spent_budget();
        assert!(!budget.admits(&output("a", "more")));
        assert!(budget.admits(&answer("Done.")));
        assert_eq!(budget.omitted, 1);
    }

    #[test]
    fn events_that_do_not_fit_are_counted() {
        let mut budget = spent_budget();
        budget.late_text_bytes = MAX_LATE_TEXT_BYTES;
        assert!(!budget.admits(&output("a", "more")));
        assert!(!budget.admits(&answer("Done.")));
        assert_eq!(budget.omitted, 2);
    }

    #[test]
    fn an_answer_is_joined_across_a_notice() {
        let joined = join(vec![answer("sk-"), notice(), answer("live")]);
        assert_eq!(joined, [answer("sk-live"), notice()]);
    }

    #[test]
    fn a_calls_output_is_joined_across_another_calls() {
        let joined = join(vec![
            output("a", "sk-"),
            output("b", "other"),
            output("a", "live"),
        ]);
        assert_eq!(joined, [output("a", "sk-live"), output("b", "other")]);
    }
}
