//! The account of what forgetting changes, and of what it cannot reach.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{AddAssign, Range};

use crate::text;

/// How many bytes a sample shows before a match, and in all.
const SAMPLE_LEAD: usize = 40;
const SAMPLE: usize = 140;

/// Whether a walk over what is stored only counts the places, or also changes them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pass {
    Look,
    Change,
}

/// What was found in one thing.
#[derive(Debug, Clone, Default)]
pub struct Found {
    pub places: usize,
    /// The first place as it stood, with the words around it.
    pub sample: Option<String>,
    /// Whether a binary file has the text's bytes, which are left as they are.
    pub is_left_in_binary: bool,
    /// Words that are left although search takes them for the same, such as `marks` for `Mark`.
    pub other_forms: BTreeSet<String>,
}

impl Found {
    pub(crate) fn at(text: &str, places: &[Range<usize>]) -> Self {
        let sample = places.first().map(|first| {
            let line = text[..first.start].rfind('\n').map_or(0, |end| end + 1);
            let start = text.floor_char_boundary(first.start.saturating_sub(SAMPLE_LEAD));
            text::one_line(&text[start.max(line)..], SAMPLE)
        });
        Self {
            places: places.len(),
            sample,
            ..Self::default()
        }
    }

    /// For a thing that goes whole.
    pub(crate) fn whole() -> Self {
        Self {
            places: 1,
            ..Self::default()
        }
    }
}

impl AddAssign for Found {
    fn add_assign(&mut self, other: Self) {
        self.places += other.places;
        self.sample = self.sample.take().or(other.sample);
        self.is_left_in_binary |= other.is_left_in_binary;
        self.other_forms.extend(other.other_forms);
    }
}

#[derive(Debug, Default)]
pub struct Survey {
    /// By the kind of thing, and its name.
    pub changes: BTreeMap<(&'static str, String), Found>,
    /// Each is a phrase for the owner.
    pub beyond_reach: BTreeSet<String>,
}

impl Survey {
    pub fn add(&mut self, kind: &'static str, name: &str, found: Found) {
        if found.is_left_in_binary {
            let name = text::shown(name);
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

    pub fn places(&self) -> usize {
        self.changes.values().map(|found| found.places).sum()
    }
}
