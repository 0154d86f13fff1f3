//! The forms in which a server may repeat a secret, each with what a guest is shown instead.

use std::ops::Range;
use std::sync::Arc;

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD};
use memchr::memmem::{self, Finder};

use super::spelling::{Spellings, is_plain};

/// A shorter value turns up in replies by chance, and changing it there would corrupt them.
const MIN_LENGTH: usize = 6;
const MAX_HEAD: usize = 4;

/// A text to search for, and on either side of it letters that may each be spelt in several ways.
pub struct Form {
    before: Vec<Spellings>,
    anchor: Finder<'static>,
    after: Vec<Spellings>,
    pub stand_in: Vec<u8>,
    longest: usize,
    /// The ways in which it can start, as far as a guest may learn them.
    heads: Vec<Vec<u8>>,
    /// Letters, digits, and whatever else it can have.
    alphabet: [bool; 256],
}

pub fn of(value: &str, placeholder: &str) -> Vec<Arc<Form>> {
    if value.len() < MIN_LENGTH {
        return Vec::new();
    }
    let mut pairs = vec![(value.to_owned(), placeholder.to_owned())];
    if !value.len().is_multiple_of(3) {
        pairs.push((
            BASE64_STANDARD.encode(value),
            BASE64_STANDARD.encode(placeholder),
        ));
    }
    // Inside longer base64 it starts at one of three places in a group. Whole groups can be swapped for others, so the
    // placeholder is filled up to the same place at its end.
    let filled = format!(
        "{placeholder}{}",
        "-".repeat((value.len() + 2 * placeholder.len()) % 3)
    );
    for engine in [BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD] {
        for (before, mixed) in [(0, 0), (1, 2), (2, 3)] {
            let own = |text: &str| {
                engine.encode(" ".repeat(before) + text)[mixed..(before + text.len()) * 4 / 3]
                    .to_owned()
            };
            pairs.push((own(value), own(&filled)));
        }
    }
    pairs.sort_by(|a, b| a.0.cmp(&b.0));
    pairs.dedup_by(|a, b| a.0 == b.0);
    // An escape inside the value itself would be read as one letter.
    let verbatim = value
        .contains(['%', '&', '\\'])
        .then(|| Form::around(value, 0..value.len(), placeholder));
    pairs
        .iter()
        .map(|(text, stand_in)| Form::new(text, stand_in))
        .chain(verbatim)
        .collect()
}

impl Form {
    /// `text`, however it is escaped.
    pub fn new(text: &str, stand_in: &str) -> Arc<Self> {
        let run = text
            .split(|letter| !is_plain(letter))
            .max_by_key(|run| run.len())
            .filter(|run| !run.is_empty());
        let (run, start) = run
            .and_then(|run| Some((run, text.find(run)?)))
            .unwrap_or((text, 0));
        Self::around(text, start..start + run.len(), stand_in)
    }

    fn around(text: &str, anchor: Range<usize>, stand_in: &str) -> Arc<Self> {
        let letters = |text: &str| text.chars().map(Spellings::of).collect::<Vec<_>>();
        let (before, after) = (letters(&text[..anchor.start]), letters(&text[anchor.end..]));
        let anchor = Spellings::only(&text[anchor]);
        let parts = || before.iter().chain([&anchor]).chain(&after);

        let mut alphabet = std::array::from_fn(|byte| {
            u8::try_from(byte).is_ok_and(|byte| byte.is_ascii_alphanumeric())
        });
        parts()
            .flat_map(Spellings::all)
            .flatten()
            .for_each(|&byte| alphabet[usize::from(byte)] = true);
        let (mut heads, length) = (vec![Vec::new()], (text.len() / 4).clamp(1, MAX_HEAD));
        for part in parts().take(length) {
            let longer = |head: &Vec<u8>| {
                part.all()
                    .map(|next| head.iter().chain(next).copied().take(length).collect())
                    .collect::<Vec<_>>()
            };
            heads = heads.iter().flat_map(longer).collect();
            heads.sort();
            heads.dedup();
        }
        let longest = parts()
            .filter_map(|part| part.all().next())
            .map(<[u8]>::len)
            .sum();
        let anchor = Finder::new(anchor.all().next().unwrap_or_default()).into_owned();
        Arc::new(Self {
            before,
            anchor,
            after,
            stand_in: stand_in.into(),
            longest,
            heads,
            alphabet,
        })
    }

    pub fn find(&self, data: &[u8]) -> Option<Range<usize>> {
        let mut from = 0;
        loop {
            let at = from + self.anchor.find(&data[from..])?;
            let (front, back) = (&data[..at], &data[at + self.anchor.needle().len()..]);
            let front = self.before.iter().rev().try_fold(front, |rest, letter| {
                letter.all().find_map(|one| rest.strip_suffix(one))
            });
            let back = self.after.iter().try_fold(back, |rest, letter| {
                letter.all().find_map(|one| rest.strip_prefix(one))
            });
            if let Some((front, back)) = front.zip(back) {
                return Some(front.len()..data.len() - back.len());
            }
            from = at + 1;
        }
    }

    pub fn is_in_any_case(&self, text: &str) -> bool {
        let anchor = self.anchor.needle();
        anchor.len() >= MIN_LENGTH
            && text
                .as_bytes()
                .windows(anchor.len())
                .any(|part| part.eq_ignore_ascii_case(anchor))
    }

    /// Whether `data` has more of its start than a guest may learn.
    pub fn is_begun_in(&self, data: &[u8]) -> bool {
        self.heads
            .iter()
            .any(|head| memmem::find(data, head).is_some())
    }

    /// The first place from which the rest of `data` might be the start of this form.
    ///
    /// Only its head is compared. A guest can see what is held back, and with an exact comparison it could guess the
    /// secret letter by letter from any server that repeats its text.
    pub fn might_start(&self, data: &[u8]) -> Option<usize> {
        let in_alphabet = |byte: &&u8| self.alphabet[usize::from(**byte)];
        let from = data.len()
            - data
                .iter()
                .rev()
                .take(self.longest - 1)
                .take_while(in_alphabet)
                .count();
        let start_of = |head: &Vec<u8>| {
            let cut_short = || {
                (from.max(data.len().saturating_sub(MAX_HEAD))..data.len())
                    .find(|&start| head.starts_with(&data[start..]))
            };
            memmem::find(&data[from..], head)
                .map(|start| from + start)
                .or_else(cut_short)
        };
        let start = self.heads.iter().filter_map(start_of).min()?;
        // One that is whole waits for nothing, though other spellings of it are longer.
        match self.find(&data[start..]).filter(|whole| whole.start == 0) {
            Some(whole) => Some(start + whole.end + self.might_start(&data[start + whole.end..])?),
            None => Some(start),
        }
    }
}
