//! Removes secrets from a stream that arrives in pieces.
//!
//! Only what might be the start of a secret is held back. A piece with no secret is not copied.

use std::cmp::Reverse;

use bytes::Bytes;

use crate::form::Form;
use crate::matcher::Matcher;

/// How a replacement is fitted into the place of a secret.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fit {
    /// The whole replacement is written, so the stream's length may change.
    Whole,
    /// The replacement is repeated or cut to the secret's length, for formats that count bytes.
    SameLength,
}

/// Replaces the secrets in one stream after another.
pub struct Scrubber {
    matcher: Matcher,
    fit: Fit,
    /// The end of the stream so far, which might be the start of a secret.
    held: Vec<u8>,
    /// How many of the held bytes have been passed on by [`Scrubber::release`]. They are kept so
    /// that the rest of a secret is still recognised.
    released: usize,
    has_found_secret: bool,
}

/// The next occurrence of one form.
#[derive(Clone, Copy)]
struct Occurrence<'a> {
    form: &'a Form,
    start: usize,
    end: usize,
}

impl<'a> Occurrence<'a> {
    fn find(form: &'a Form, data: &[u8], from: usize) -> Option<Self> {
        let range = form.find(data, from)?;
        Some(Self {
            form,
            start: range.start,
            end: range.end,
        })
    }

    /// Moves on to the form's first occurrence from `offset` on. Returns false if there is none.
    fn advance_to(&mut self, data: &[u8], offset: usize) -> bool {
        if self.start >= offset {
            return true;
        }
        let Some(next) = Self::find(self.form, data, offset) else {
            return false;
        };
        *self = next;
        true
    }

    /// Writes the replacement, allowing for the bytes of the secret that are `already_sent`.
    fn write_replacement(&self, fit: Fit, already_sent: &[u8], out: &mut Vec<u8>) {
        let replacement = &self.form.replacement[..];
        match fit {
            Fit::Whole => {
                let rest = replacement
                    .strip_prefix(already_sent)
                    .unwrap_or(replacement);
                out.extend_from_slice(rest);
            }
            Fit::SameLength => {
                let fitted = replacement.iter().cycle().take(self.end - self.start);
                out.extend(fitted.skip(already_sent.len()));
            }
        }
    }
}

fn leftmost_longest<'a>(occurrences: &[Occurrence<'a>]) -> Option<Occurrence<'a>> {
    occurrences
        .iter()
        .copied()
        .min_by_key(|found| (found.start, Reverse(found.end)))
}

impl Scrubber {
    pub fn new(matcher: &Matcher, fit: Fit) -> Self {
        Self {
            matcher: matcher.clone(),
            fit,
            held: Vec::new(),
            released: 0,
            has_found_secret: false,
        }
    }

    /// Takes the stream's next piece, and returns what can be passed on now.
    pub fn push(&mut self, piece: Bytes) -> Bytes {
        self.scrub(piece, first_possible_start)
    }

    /// Takes the stream's last piece, and returns all that is left. A new stream may then start.
    pub fn finish(&mut self, piece: Bytes) -> Bytes {
        self.scrub(piece, |_, data| data.len())
    }

    /// `safe_length` tells how much of the data that it is given need not be held back.
    fn scrub(&mut self, piece: Bytes, safe_length: impl Fn(&Matcher, &[u8]) -> usize) -> Bytes {
        let data = if self.held.is_empty() {
            piece
        } else {
            Bytes::from([&self.held[..], &piece[..]].concat())
        };
        let forms = self.matcher.forms().iter();
        let mut occurrences: Vec<_> = forms
            .filter_map(|form| Occurrence::find(form, &data, 0))
            .collect();

        let mut out = Vec::new();
        // The data up to this offset is in `out`, or has been passed on before.
        let mut done = self.released;
        let mut hold_from = safe_length(&self.matcher, &data);
        while let Some(found) = leftmost_longest(&occurrences)
            && found.start < hold_from
        {
            let Occurrence { start, end, .. } = found;
            out.extend_from_slice(&data[done.min(start)..start]);
            let already_sent = &data[start..done.clamp(start, end)];
            found.write_replacement(self.fit, already_sent, &mut out);
            done = done.max(end);
            self.has_found_secret = true;

            if end > hold_from {
                hold_from = end + safe_length(&self.matcher, &data[end..]);
            }
            occurrences.retain_mut(|occurrence| occurrence.advance_to(&data, end));
        }

        self.held = data[hold_from..].to_vec();
        self.released = done.saturating_sub(hold_from);
        let rest = data.slice(done.min(hold_from)..hold_from);
        if out.is_empty() {
            return rest;
        }
        out.extend_from_slice(&rest);
        out.into()
    }

    /// Whether bytes are held that are too few to give a secret away, and most likely just text.
    pub fn can_release(&self) -> bool {
        let is_waiting = self.released < self.held.len();
        is_waiting
            && !self
                .matcher
                .forms()
                .iter()
                .any(|form| form.has_head_in(&self.held))
    }

    /// Passes on the held bytes of a stream that has paused. Check [`Scrubber::can_release`] first.
    pub fn release(&mut self) -> Bytes {
        let waiting = Bytes::copy_from_slice(&self.held[self.released..]);
        self.released = self.held.len();
        waiting
    }

    pub fn holds_nothing(&self) -> bool {
        self.held.is_empty()
    }

    pub fn has_found_secret(&self) -> bool {
        self.has_found_secret
    }
}

/// The offset from which the rest of `data` might be an unfinished secret, or else its length.
fn first_possible_start(matcher: &Matcher, data: &[u8]) -> usize {
    let starts = matcher
        .forms()
        .iter()
        .filter_map(|form| form.possible_start(data));
    starts.min().unwrap_or(data.len())
}

#[cfg(test)]
mod tests {
    use base64::Engine;
    use base64::prelude::BASE64_STANDARD;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const SECRET: &str = "sk-live/9f+8e7d6c5b4a";

    fn scrubber(fit: Fit) -> Scrubber {
        Scrubber::new(&Matcher::new(SECRET, "stand-in"), fit)
    }

    fn scrub_whole(text: &str, fit: Fit) -> String {
        let scrubbed = scrubber(fit).finish(text.to_owned().into());
        String::from_utf8(scrubbed.into()).unwrap()
    }

    /// Each cut is the length of a piece, and whether the stream pauses after it.
    fn scrub_in_pieces(text: &str, fit: Fit, cuts: &[(usize, bool)]) -> String {
        let mut scrubber = scrubber(fit);
        let mut rest = Bytes::from(text.to_owned());
        let mut out = Vec::new();
        for &(length, pauses) in cuts.iter().cycle().take(text.len()) {
            let piece = rest.split_to(length.min(rest.len()));
            out.extend(scrubber.push(piece));
            if pauses && scrubber.can_release() {
                out.extend(scrubber.release());
            }
        }
        out.extend(scrubber.finish(rest));
        String::from_utf8(out).unwrap()
    }

    /// Texts that are made of the secret, its starts, its encodings and spaces.
    fn tricky_text() -> impl Strategy<Value = String> {
        let parts = vec![
            SECRET.to_owned(),
            SECRET[..9].to_owned(),
            "s".to_owned(),
            " ".to_owned(),
            "sk-live%2f9f&#43;8e7d6c5b4a".to_owned(),
            "sk".to_owned(),
            BASE64_STANDARD.encode(format!("u:{SECRET}")),
        ];
        prop::collection::vec(prop::sample::select(parts), 0..8).prop_map(|parts| parts.concat())
    }

    #[test]
    fn every_spelling_becomes_the_replacement() {
        for (slash, plus) in [
            ("/", "+"),
            ("%2F", "%2B"),
            ("%2f", "%2b"),
            ("/", "%2B"),
            ("%252F", "%252B"),
            (r"\/", "+"),
            ("/", r"\u002B"),
            (r"\u002f", r"\u002b"),
            ("&#x2F;", "&#43;"),
        ] {
            let echo = format!("sk-live{slash}9f{plus}8e7d6c5b4a");
            let scrubbed = scrub_whole(&format!("a{echo}{echo}b"), Fit::Whole);
            assert_eq!(scrubbed, "astand-instand-inb");
        }
    }

    #[test]
    fn a_replacement_can_keep_the_secrets_length() {
        assert_eq!(
            scrub_whole(SECRET, Fit::SameLength),
            "stand-instand-instand"
        );
    }

    #[test]
    fn base64_still_decodes_after_a_replacement() {
        for before in ["", "u:", "user"] {
            let encoded = BASE64_STANDARD.encode(format!("{before}{SECRET} and more"));
            let decoded = BASE64_STANDARD
                .decode(scrub_whole(&encoded, Fit::Whole))
                .unwrap();
            let decoded = String::from_utf8_lossy(&decoded);
            assert!(decoded.contains("tand-in"), "{decoded}");
            assert!(decoded.ends_with(" and more"), "{decoded}");
        }
    }

    #[test]
    fn a_secret_of_any_characters_is_found_byte_by_byte() {
        for (secret, echo) in [
            ("+/=é 12", r"%2b\/&#61;\u00e9+12"),
            ("100%25&amp;", "100%25&amp;"),
            ("!@#$%^", "!@#$%^"),
        ] {
            let mut scrubber = Scrubber::new(&Matcher::new(secret, "stand-in"), Fit::Whole);
            let mut out: Vec<u8> = Vec::new();
            for byte in format!("<{echo}>").bytes() {
                out.extend(scrubber.push(vec![byte].into()));
            }
            assert_eq!(out, b"<stand-in>", "{secret}");
        }
    }

    #[test]
    fn what_is_held_back_does_not_tell_a_right_guess_from_a_wrong_one() {
        let passed = |text: &'static str| scrubber(Fit::Whole).push(text.into());
        assert_eq!(passed("data: sk-live\n\n"), "data: sk-live\n\n");
        assert_eq!(passed("a sk-live/9"), "a ");
        assert_eq!(passed("a sk-lXXX/0"), "a ");
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 1000,
            rng_seed: RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn however_a_stream_is_cut_it_comes_out_the_same(
            text in tricky_text(),
            cuts in prop::collection::vec((1..30usize, Just(false)), 1..20),
        ) {
            for fit in [Fit::Whole, Fit::SameLength] {
                prop_assert_eq!(scrub_in_pieces(&text, fit, &cuts), scrub_whole(&text, fit));
            }
        }

        #[test]
        fn pauses_keep_a_streams_length(
            text in tricky_text(),
            cuts in prop::collection::vec((1..30usize, any::<bool>()), 1..20),
        ) {
            prop_assert_eq!(scrub_in_pieces(&text, Fit::SameLength, &cuts).len(), text.len());
        }

        #[test]
        fn pauses_give_no_secret_away(
            text in tricky_text(),
            cuts in prop::collection::vec((1..30usize, any::<bool>()), 1..20),
        ) {
            prop_assert!(!scrub_in_pieces(&text, Fit::Whole, &cuts).contains(&SECRET[9..]));
        }
    }
}
