//! The account of what forgetting changes, and of what it cannot reach.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{AddAssign, Range};

use dormouse_base::text::one_line;

use crate::text;

const SAMPLE_BYTES: usize = 140;
/// How much of a sample stands before the match.
const SAMPLE_LEAD_BYTES: usize = 40;

/// Whether a walk over what is stored only counts the places, or also changes them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pass {
    DryRun,
    Apply,
}

/// What was found in one thing, such as a note or a chat.
#[derive(Debug, Clone, Default)]
pub struct Found {
    /// How many places hold what is to be forgotten.
    pub places: usize,
    /// The first place as it stood, with the words around it.
    pub sample: Option<String>,
    /// Whether a binary file has the text's bytes, which are left as they are.
    pub is_left_in_binary: bool,
    /// Words that are left although search takes them for the same, such as `marks` for `Mark`.
    pub other_forms: BTreeSet<String>,
}

impl Found {
    /// The result for these matches in `text`.
    pub(crate) fn at(text: &str, matches: &[Range<usize>]) -> Self {
        Self {
            places: matches.len(),
            sample: matches.first().map(|first| sample(text, first.start)),
            ..Self::default()
        }
    }

    /// The result for a thing that is removed whole.
    pub(crate) fn whole() -> Self {
        Self {
            places: 1,
            ..Self::default()
        }
    }
}

fn sample(text: &str, match_start: usize) -> String {
    let line_start = text::line_start(text, match_start);
    let lead_start = text.floor_char_boundary(match_start.saturating_sub(SAMPLE_LEAD_BYTES));
    one_line(&text[lead_start.max(line_start)..], SAMPLE_BYTES)
}

impl AddAssign for Found {
    fn add_assign(&mut self, other: Self) {
        self.places += other.places;
        if self.sample.is_none() {
            self.sample = other.sample;
        }
        self.is_left_in_binary |= other.is_left_in_binary;
        self.other_forms.extend(other.other_forms);
    }
}

#[derive(Debug, Default)]
pub struct Survey {
    /// What was found, by the kind of thing and its name.
    pub changes: BTreeMap<(&'static str, String), Found>,
    /// What forgetting leaves, each as a phrase for the owner.
    pub beyond_reach: BTreeSet<String>,
}

impl Survey {
    pub fn add(&mut self, kind: &'static str, name: &str, found: Found) {
        if found.is_left_in_binary {
            let name = text::printable(name);
            self.beyond_reach.insert(format!(
                "a binary file, which is never altered, may hold it: {name}"
            ));
        }
        for form in &found.other_forms {
            self.beyond_reach.insert(format!(
                "the similar word `{form}`, which goes only if you name it too"
            ));
        }
        if found.places > 0 {
            *self.changes.entry((kind, name.to_owned())).or_default() += found;
        }
    }

    pub fn merge(&mut self, other: Self) {
        for (thing, found) in other.changes {
            *self.changes.entry(thing).or_default() += found;
        }
        self.beyond_reach.extend(other.beyond_reach);
    }

    /// The number of places in all things together.
    pub fn places(&self) -> usize {
        self.changes.values().map(|found| found.places).sum()
    }
}
