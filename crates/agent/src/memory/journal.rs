//! Reads a chat's ended turns out of its log for its memory, with the owner's secrets taken out.

use std::collections::HashMap;
use std::sync::Arc;

use dormouse_base::UserId;
use dormouse_chat::{Chat, ChatSpec, Entry, Event, StopReason};
use dormouse_memory::{Memory, OUTPUT_OMITTED, Turn};
use dormouse_redact::Redactor;

use dormouse_store::Table;
use secrecy::ExposeSecret;
use serde_json::json;

use super::AgentMemory;
use crate::error::Result;

const PAGE: u32 = 256;
/// Of one batch. Past it, a turn's further output is left out.
const MAX_BYTES: usize = 32 << 20;
/// Room past [`MAX_BYTES`] for the agent's own words, since its answer comes after all that its tools printed.
const MAX_LATE_WORDS: usize = 8 << 20;
const MAX_TURNS: usize = 100;

/// Decides which events fit into one batch.
#[derive(Default)]
struct Budget {
    bytes: usize,
    late_words: usize,
    /// How many events did not fit.
    omitted: usize,
}

impl Budget {
    fn admits(&mut self, event: &Event) -> bool {
        let size = json!(event).to_string().len();
        self.bytes += size;
        let fits = match event {
            Event::UserMessage { .. } | Event::TurnStarted { .. } | Event::TurnEnded { .. } => true,
            _ if self.bytes < MAX_BYTES => true,
            Event::AgentText { .. } => {
                self.late_words += size;
                self.late_words < MAX_LATE_WORDS
            }
            _ => false,
        };
        self.omitted += usize::from(!fits);
        fits
    }
}

/// Joins the pieces of each streamed text, since a secret may be cut between two of them.
///
/// Other events can come between the pieces: a notice, a queued message, or the output of another call.
fn join_streams(entries: Vec<Entry>) -> Vec<Entry> {
    let mut joined = Vec::<Entry>::new();
    // Where in `joined` the agent's current text or thought is, and the output of each call.
    let mut speech = None;
    let mut outputs = HashMap::<String, usize>::new();
    for entry in entries {
        let earlier = match &entry.body {
            Event::ToolOutput { id, .. } => outputs.get(id).copied(),
            _ => speech,
        };
        match (earlier.map(|place| &mut joined[place].body), &entry.body) {
            (Some(Event::AgentText { text }), Event::AgentText { text: more })
            | (Some(Event::AgentThought { text }), Event::AgentThought { text: more })
            | (Some(Event::ToolOutput { text, .. }), Event::ToolOutput { text: more, .. }) => {
                text.push_str(more);
                continue;
            }
            _ => {}
        }
        match &entry.body {
            Event::AgentText { .. } | Event::AgentThought { .. } => speech = Some(joined.len()),
            Event::ToolOutput { id, .. } => {
                outputs.insert(id.clone(), joined.len());
            }
            Event::ToolCall { id, .. } => {
                speech = None;
                outputs.remove(id);
            }
            Event::TurnStarted { .. } | Event::TurnEnded { .. } => {
                speech = None;
                outputs.clear();
            }
            _ => {}
        }
        joined.push(entry);
    }
    joined
}

impl AgentMemory {
    async fn redactor(&self, owner: &UserId) -> Result<Redactor> {
        let mut values = self.secrets.values_to_redact(owner).await?;
        values.extend(
            self.memories
                .storage()
                .bucket
                .iter()
                .flat_map(|bucket| bucket.key.clone())
                .map(|(_, secret)| secret.into()),
        );
        let credentials = self
            .memories
            .all()
            .into_iter()
            .filter(|memory| memory.owner == *owner)
            .flat_map(|memory| memory.issued_secrets());
        values.extend(credentials.map(Into::into));
        Ok(Redactor::new(
            values.iter().map(|value| value.expose_secret()),
        ))
    }

    /// The events after `after`, up to the end of a turn, without discarded answers. Also returns how many events of
    /// the last of those turns were left out for their size.
    async fn ended(&self, chat: &str, mut after: i64) -> Result<(Vec<Entry>, usize)> {
        let (mut events, mut whole, mut turns) = (Vec::new(), 0, 0);
        let mut budget = Budget::default();
        loop {
            let page: Vec<Entry> = self.store.events(chat, after, PAGE).await?;
            let Some(last) = page.last() else { break };
            after = last.seq;
            for entry in page {
                if let Event::AnswerDiscarded { first, last } = entry.body {
                    // A discarded answer is of the turn under way, so `whole` still counts the same events.
                    events.retain(|earlier: &Entry| !(first..=last).contains(&earlier.seq));
                    continue;
                }
                let is_end = matches!(entry.body, Event::TurnEnded { .. });
                if budget.admits(&entry.body) {
                    events.push(entry);
                }
                (whole, turns) = if is_end {
                    (events.len(), turns + 1)
                } else {
                    (whole, turns)
                };
                if is_end && (turns == MAX_TURNS || budget.bytes > MAX_BYTES / 2) {
                    return Ok((events, budget.omitted));
                }
            }
        }
        // Whatever was omitted is of the turn under way, which is not returned.
        events.truncate(whole);
        Ok((events, 0))
    }

    pub(super) async fn write_up(&self, chat: &Chat, memory: &Memory) -> Result<()> {
        let _alone = self.lock(&chat.id).await;
        loop {
            let after = self
                .store
                .get(Table::Journals, &chat.owner, &chat.id)
                .await?
                .map_or(0, |row| row.spec);
            let (events, omitted) = self.ended(&chat.id, after).await?;
            let events = join_streams(events);
            let Some(last) = events.last().map(|entry| entry.seq) else {
                return Ok(());
            };
            let redactor = self.redactor(&chat.owner).await?;
            let (mut lines, mut turns) = (String::new(), Vec::<Turn>::new());
            let clean = |entry: &Entry| {
                let mut value = json!(entry.body);
                redactor.redact_json(&mut value);
                value
            };
            let mut messages = HashMap::new();
            for entry in &events {
                let mut event = clean(entry);
                let text = |key: &str| event[key].as_str().unwrap_or_default();
                match (&entry.body, turns.last_mut()) {
                    (Event::UserMessage { .. }, _) => {
                        drop(messages.insert(entry.seq, event.clone()))
                    }
                    (&Event::TurnStarted { turn: number }, _) => {
                        // It may have waited behind a turn that is recorded already.
                        let message = match messages.remove(&number) {
                            Some(message) => message,
                            None => self
                                .store
                                .events(&chat.id, number - 1, 1)
                                .await?
                                .first()
                                .map(clean)
                                .unwrap_or_default(),
                        };
                        let [from, message] =
                            [("from", "user"), ("text", "")].map(|(key, otherwise)| {
                                message[key].as_str().unwrap_or(otherwise).into()
                            });
                        turns.push(Turn {
                            number,
                            time: entry.time,
                            from,
                            message,
                            ..Turn::default()
                        });
                    }
                    // Whoever has such a link can write to the vault.
                    (Event::Notice { text }, _) if text.contains("/#/vault/") => continue,
                    (Event::AgentText { .. }, Some(turn)) => {
                        turn.answer += &format!("{}\n", text("text"))
                    }
                    (Event::ToolCall { .. }, Some(turn)) => turn.tools.push(text("title").into()),
                    (Event::TurnEnded { ending, .. }, Some(turn))
                        if ending.reason != StopReason::EndTurn =>
                    {
                        turn.trouble = Some(
                            format!("{} {}", ending.reason.as_str(), text("message"))
                                .trim_end()
                                .into(),
                        )
                    }
                    _ => {}
                }
                for (key, value) in [
                    ("chat", json!(chat.id)),
                    ("agent", json!(chat.agent)),
                    ("seq", json!(entry.seq)),
                    ("time", json!(dormouse_api::units::timestamp(entry.time))),
                ] {
                    event[key] = value;
                }
                lines += &format!("{event}\n");
            }
            if omitted > 0 {
                let gap = json!({
                    "type": OUTPUT_OMITTED,
                    "events": omitted,
                    "chat": chat.id,
                    "agent": chat.agent,
                    "seq": last,
                    "time": events.last().map(|entry| dormouse_api::units::timestamp(entry.time)),
                });
                lines += &format!("{gap}\n");
            }
            memory.journal(&chat.id, &chat.agent, &turns, lines).await?;
            self.store
                .upsert(Table::Journals, &chat.owner, &chat.id, &last)
                .await?;
        }
    }

    pub(super) async fn write_summary(
        &self,
        chat: &Chat,
        memory: &Memory,
        summary: &str,
    ) -> Result<String> {
        self.write_up(chat, memory).await?;
        let summary = self.redactor(&chat.owner).await?.redact(summary);
        Ok(memory.keep_summary(&chat.id, &chat.agent, &summary).await?)
    }

    /// Records what an earlier server had not got to.
    pub async fn catch_up(self: Arc<Self>) {
        for user in self.store.users().await.unwrap_or_default() {
            for chat in self
                .store
                .chats::<ChatSpec>(&user.id)
                .await
                .unwrap_or_default()
            {
                self.record(&chat).await;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn join(events: Vec<Event>) -> Vec<Event> {
        let entries = (1..)
            .zip(events)
            .map(|(seq, body)| Entry { seq, time: 0, body })
            .collect();
        join_streams(entries)
            .into_iter()
            .map(|entry| entry.body)
            .collect()
    }

    #[test]
    fn an_answer_is_kept_after_too_much_output_and_the_gap_is_counted() {
        let mut budget = Budget {
            bytes: MAX_BYTES,
            ..Budget::default()
        };
        let answer = Event::AgentText {
            text: "Done.".into(),
        };
        assert!(!budget.admits(&Event::ToolOutput {
            id: "a".into(),
            text: "more".into()
        }));
        assert!(budget.admits(&answer));

        budget.late_words = MAX_LATE_WORDS;
        assert!(!budget.admits(&answer));
        assert_eq!(budget.omitted, 2);
    }

    #[test]
    fn pieces_are_joined_across_the_events_between_them() {
        let said = |text: &str| Event::AgentText { text: text.into() };
        let output = |id: &str, text: &str| Event::ToolOutput {
            id: id.into(),
            text: text.into(),
        };
        let notice = || Event::Notice {
            text: "meanwhile".into(),
        };
        assert_eq!(
            join(vec![said("sk-"), notice(), said("live")]),
            [said("sk-live"), notice()]
        );
        assert_eq!(
            join(vec![
                output("a", "sk-"),
                output("b", "other"),
                output("a", "live")
            ]),
            [output("a", "sk-live"), output("b", "other")]
        );
    }
}
