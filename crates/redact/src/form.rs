//! The search for one form of one secret.

use std::ops::Range;

use memchr::memmem::{self, Finder};

use crate::MIN_SECRET_LENGTH;
use crate::spelling::{Spellings, is_never_escaped};

const MAX_HEAD_LENGTH: usize = 4;

/// How many bytes at the start of `text` a stream's reader may learn by seeing what is held back.
pub fn head_length(text: &str) -> usize {
    (text.len() / 4).clamp(1, MAX_HEAD_LENGTH)
}

/// One form of a secret, and what is shown in its place.
///
/// The search is for the anchor, a part that has only one spelling. The characters on either side
/// of it may each be spelt in several ways, and are compared only where the anchor is found.
pub struct Form {
    before: Vec<Spellings>,
    anchor: Finder<'static>,
    after: Vec<Spellings>,
    pub replacement: Vec<u8>,
    /// The length of the form's longest spelling.
    max_length: usize,
    /// The ways in which the form can start, each cut to its [`head_length`].
    heads: Vec<Vec<u8>>,
    /// For each byte, whether it is a letter or a digit, or can otherwise occur in the form.
    alphabet: [bool; 256],
}

impl Form {
    /// Matches `text`, whichever of its characters are escaped.
    pub fn with_any_escapes(text: &str, replacement: &str, head_length: usize) -> Self {
        let anchor = longest_unescaped_run(text).unwrap_or(0..text.len());
        Self::new(text, anchor, replacement, head_length)
    }

    /// Matches exactly `text`.
    pub fn literal(text: &str, replacement: &str, head_length: usize) -> Self {
        Self::new(text, 0..text.len(), replacement, head_length)
    }

    fn new(text: &str, anchor: Range<usize>, replacement: &str, head_length: usize) -> Self {
        let before: Vec<_> = text[..anchor.start].chars().map(Spellings::of).collect();
        let after: Vec<_> = text[anchor.end..].chars().map(Spellings::of).collect();
        let anchor = &text[anchor];

        let middle = Spellings::only(anchor);
        let parts: Vec<&Spellings> = before.iter().chain([&middle]).chain(&after).collect();
        let max_length = parts.iter().map(|part| part.max_length()).sum();
        let heads = heads_of(&parts, head_length);
        let alphabet = alphabet_of(&parts);

        Self {
            before,
            anchor: Finder::new(anchor).into_owned(),
            after,
            replacement: replacement.into(),
            max_length,
            heads,
            alphabet,
        }
    }

    /// The first occurrence of the form in `data[from..]`, as a range of `data`.
    pub fn find(&self, data: &[u8], from: usize) -> Option<Range<usize>> {
        let data = &data[from..];
        let mut searched = 0;
        loop {
            let anchor_start = searched + self.anchor.find(&data[searched..])?;
            if let Some(found) = self.match_around(data, anchor_start) {
                return Some(from + found.start..from + found.end);
            }
            searched = anchor_start + 1;
        }
    }

    /// The range of the whole form, if the rest of it surrounds the anchor at `anchor_start`.
    fn match_around(&self, data: &[u8], anchor_start: usize) -> Option<Range<usize>> {
        let mut front = &data[..anchor_start];
        for character in self.before.iter().rev() {
            front = character.strip_from_end(front)?;
        }

        let mut back = &data[anchor_start + self.anchor.needle().len()..];
        for character in &self.after {
            back = character.strip_from_start(back)?;
        }
        Some(front.len()..data.len() - back.len())
    }

    /// Whether `text` has the anchor in any case. An anchor that could occur by chance is ignored.
    pub fn has_anchor_in_any_case(&self, text: &str) -> bool {
        let anchor = self.anchor.needle();
        if anchor.len() < MIN_SECRET_LENGTH {
            return false;
        }
        let mut windows = text.as_bytes().windows(anchor.len());
        windows.any(|window| window.eq_ignore_ascii_case(anchor))
    }

    /// Whether `data` has a whole head of the form, which is as much as a reader may learn.
    pub fn has_head_in(&self, data: &[u8]) -> bool {
        self.heads
            .iter()
            .any(|head| memmem::find(data, head).is_some())
    }

    /// The first offset from which the rest of `data` might be an unfinished occurrence.
    ///
    /// Only the form's head is compared. A guest can see what is held back, so with an exact
    /// comparison it could guess the secret byte by byte from any server that repeats its text.
    pub fn possible_start(&self, data: &[u8]) -> Option<usize> {
        let tail = data.iter().rev().take(self.max_length - 1);
        let tail_length = tail
            .take_while(|&&byte| self.alphabet[usize::from(byte)])
            .count();
        let tail_start = data.len() - tail_length;

        let starts = self
            .heads
            .iter()
            .filter_map(|head| find_head(&data[tail_start..], head));
        let start = tail_start + starts.min()?;

        match self.find(data, start) {
            // A whole occurrence waits for nothing, even though other spellings are longer.
            Some(whole) if whole.start == start => {
                let next_start = self.possible_start(&data[whole.end..])?;
                Some(whole.end + next_start)
            }
            _ => Some(start),
        }
    }
}

/// The offset of `head` in `data`, where the end of `data` may cut it short.
fn find_head(data: &[u8], head: &[u8]) -> Option<usize> {
    if let Some(start) = memmem::find(data, head) {
        return Some(start);
    }
    let mut last_offsets = data.len().saturating_sub(MAX_HEAD_LENGTH)..data.len();
    last_offsets.find(|&start| head.starts_with(&data[start..]))
}

fn longest_unescaped_run(text: &str) -> Option<Range<usize>> {
    let runs = text.split(|character| !is_never_escaped(character));
    let longest = runs.max_by_key(|run| run.len())?;
    if longest.is_empty() {
        return None;
    }
    let start = text.find(longest)?;
    Some(start..start + longest.len())
}

/// The first `length` bytes of every spelling of `parts`.
fn heads_of(parts: &[&Spellings], length: usize) -> Vec<Vec<u8>> {
    let mut heads: Vec<Vec<u8>> = vec![Vec::new()];
    for part in parts.iter().take(length) {
        let mut longer_heads = Vec::new();
        for head in &heads {
            for spelling in part.all() {
                let longer: Vec<u8> = head.iter().chain(spelling).copied().take(length).collect();
                longer_heads.push(longer);
            }
        }
        longer_heads.sort();
        longer_heads.dedup();
        heads = longer_heads;
    }
    heads
}

fn alphabet_of(parts: &[&Spellings]) -> [bool; 256] {
    let mut alphabet = [false; 256];
    for byte in 0..=u8::MAX {
        alphabet[usize::from(byte)] = byte.is_ascii_alphanumeric();
    }
    for part in parts {
        for &byte in part.all().flatten() {
            alphabet[usize::from(byte)] = true;
        }
    }
    alphabet
}
