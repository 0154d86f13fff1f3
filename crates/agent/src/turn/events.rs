//! Gathers a turn's events between commits, and takes back an answer that the model starts again.

use dormouse_base::text::prefix;
use dormouse_chat::{Event, MAX_LATEST};

use super::Turn;
use super::draft::Draft;

/// The most text in one event. It keeps a page of the log small, whatever a harness prints.
const MAX_TEXT: usize = 64 * 1024;
/// How much of an answer the cursor keeps. Runs of white space shrink when it is shown.
const MAX_LAST_ANSWER: usize = 2 * MAX_LATEST;

impl Turn<'_> {
    /// Adds an event for the next commit.
    ///
    /// Consecutive pieces of text are joined, and then cut into events of at most [`MAX_TEXT`].
    pub fn emit(&mut self, event: Event) {
        if event.starts_new_answer() {
            self.keep_draft();
        }
        self.track_last_answer(&event);

        let last_in_draft = self.events[self.before_draft..].last_mut();
        match (last_in_draft, event) {
            (Some(Event::AgentText { text }), Event::AgentText { text: more })
            | (Some(Event::AgentThought { text }), Event::AgentThought { text: more }) => {
                text.push_str(&more)
            }
            (_, event) => self.events.push(event),
        }
        while let Some(rest) = self.events.last_mut().and_then(split_off_excess) {
            self.events.push(rest);
        }
    }

    pub fn notice(&mut self, text: impl Into<String>) {
        self.emit(Event::Notice { text: text.into() });
    }

    pub fn unstored_events(&self) -> &[Event] {
        &self.events
    }

    pub fn has_unstored_events(&self) -> bool {
        !self.events.is_empty()
    }

    fn track_last_answer(&mut self, event: &Event) {
        let cursor = &mut self.cursor;
        match event {
            Event::TurnStarted { .. } => cursor.last_answer.clear(),
            Event::ToolCall { .. } => cursor.is_answer_over = true,
            Event::AgentText { text } => {
                if cursor.is_answer_over {
                    cursor.is_answer_over = false;
                    cursor.last_answer.clear();
                }
                let room = MAX_LAST_ANSWER.saturating_sub(cursor.last_answer.len());
                cursor.last_answer.push_str(prefix(text, room));
            }
            _ => {}
        }
    }

    /// Marks all that the model has said so far as final.
    pub fn keep_draft(&mut self) {
        self.cursor.draft = Draft::default();
        self.before_draft = self.events.len();
    }

    /// Takes back what the model has said since [`Turn::keep_draft`], as it will answer again.
    pub fn discard_draft(&mut self) {
        let finished = &self.cursor.finished_message;
        if finished.is_some() && *finished == self.cursor.draft.message {
            self.keep_draft();
            return;
        }

        let mut unstored = self.events.split_off(self.before_draft);
        unstored.retain(|event| !event.is_model_text());
        self.events.append(&mut unstored);
        for (first, last) in std::mem::take(&mut self.cursor.draft.runs) {
            self.events.push(Event::AnswerDiscarded { first, last });
        }
        self.cursor.last_answer.clear();
        self.keep_draft();
    }

    /// Notes which of the harness's messages the next piece belongs to.
    ///
    /// A message is final once another one follows it.
    pub fn enter_message(&mut self, id: &str, is_text: bool) {
        let current = self.cursor.draft.message.as_deref();
        if current.is_some_and(|current| current != id) {
            self.keep_draft();
        }
        // Thoughts may have an id of their own, and yet be repeated with the text that follows.
        if is_text {
            self.cursor.draft.message = Some(id.to_owned());
        }
    }
}

/// Cuts the model's text in `event` down to [`MAX_TEXT`], and returns the rest as another event.
fn split_off_excess(event: &mut Event) -> Option<Event> {
    match event {
        Event::AgentText { text } => Some(Event::AgentText {
            text: take_excess(text)?,
        }),
        Event::AgentThought { text } => Some(Event::AgentThought {
            text: take_excess(text)?,
        }),
        _ => None,
    }
}

fn take_excess(text: &mut String) -> Option<String> {
    if text.len() <= MAX_TEXT {
        return None;
    }
    let excess = text.split_off(text.floor_char_boundary(MAX_TEXT));
    text.shrink_to_fit();
    Some(excess)
}
