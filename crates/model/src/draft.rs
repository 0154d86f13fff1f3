//! An answer while its stream is being read. It does not know either API's events.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::time::SystemTime;

use crate::message::{Answer, Delta, Part, Stop, Usage};

#[derive(Default)]
pub struct Draft {
    /// The answer's parts, by their position in it.
    pub parts: BTreeMap<u64, Part>,
    /// The position of the latest call that came with no index of its own.
    pub last_unindexed_call: u64,
    pub stop: Option<Stop>,
    pub usage: Usage,
    /// Whether the stream has ended properly.
    pub is_complete: bool,
    /// Whether any of the text has come as a refusal.
    pub has_refusal: bool,
    /// New text that the caller has yet to be given.
    pub deltas: VecDeque<Delta>,
}

impl Draft {
    pub fn emit_text(&mut self, text: &str) {
        if !text.is_empty() {
            self.deltas.push_back(Delta::Text(text.to_owned()));
        }
    }

    pub fn emit_thought(&mut self, text: &str) {
        if !text.is_empty() {
            self.deltas.push_back(Delta::Thought(text.to_owned()));
        }
    }

    pub fn finish(self) -> Answer {
        let mut parts: Vec<Part> = self.parts.into_values().collect();
        parts.retain(|part| !is_blank_text(part));
        make_call_ids_unique(&mut parts);
        Answer {
            parts,
            stop: self.stop,
            usage: self.usage,
        }
    }
}

fn is_blank_text(part: &Part) -> bool {
    matches!(part, Part::Text { text } if text.trim().is_empty())
}

/// Gives a new id to each call that has none, or that has an earlier call's.
fn make_call_ids_unique(parts: &mut [Part]) {
    let mut seen = HashSet::new();
    for (position, part) in parts.iter_mut().enumerate() {
        let Part::Call(call) = part else {
            continue;
        };
        if call.id.is_empty() || !seen.insert(call.id.clone()) {
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
            call.id = format!("call_{position}_{}", now.as_micros());
        }
    }
}
