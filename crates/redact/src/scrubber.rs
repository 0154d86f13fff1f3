//! Takes echoes of secrets out of a stream that arrives in pieces, and holds back only what might be the start of one.

use std::sync::Arc;

use bytes::{BufMut, Bytes};

use super::Echoes;
use super::forms::Form;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fit {
    /// An echo becomes the placeholder.
    Whole,
    /// It becomes as much of the placeholder as has its length, for formats that count their bytes.
    SameLength,
}

pub struct Scrubber {
    forms: Vec<Arc<Form>>,
    fit: Fit,
    held: Vec<u8>,
    /// So many of the held bytes have been let go. They are kept so that the rest of an echo is still known.
    shown: usize,
    has_found: bool,
}

impl Echoes {
    pub fn scrubber(&self, fit: Fit) -> Scrubber {
        Scrubber {
            forms: self.0.clone(),
            fit,
            held: Vec::new(),
            shown: 0,
            has_found: false,
        }
    }
}

impl Scrubber {
    /// What can be passed on now. After the `last` piece nothing is held, and a new stream may start.
    pub fn push(&mut self, piece: Bytes, last: bool) -> Bytes {
        let data = if self.held.is_empty() {
            piece
        } else {
            [&self.held, &piece[..]].concat().into()
        };
        let find = |form: &Form, from: usize| {
            form.find(&data[from..])
                .map(|at| (from + at.start, from + at.end))
        };
        let hold_from = |from: usize| {
            let starts = self
                .forms
                .iter()
                .filter(|_| !last)
                .filter_map(|form| form.might_start(&data[from..]));
            starts.min().map_or(data.len(), |start| from + start)
        };
        let mut found: Vec<_> = self
            .forms
            .iter()
            .filter_map(|form| Some((find(form, 0)?, form)))
            .collect();
        let (mut out, mut done, mut hold) = (Vec::new(), self.shown, hold_from(0));
        while let Some(&((start, end), form)) =
            found.iter().min_by_key(|((start, end), _)| (*start, !end))
            && start < hold
        {
            out.put_slice(&data[done.min(start)..start]);
            let shown = &data[start..done.clamp(start, end)];
            match self.fit {
                Fit::Whole => {
                    out.put_slice(form.stand_in.strip_prefix(shown).unwrap_or(&form.stand_in))
                }
                Fit::SameLength => out.extend(
                    form.stand_in
                        .iter()
                        .cycle()
                        .take(end - start)
                        .skip(shown.len()),
                ),
            }
            (done, self.has_found) = (done.max(end), true);
            hold = if end > hold { hold_from(end) } else { hold };
            found.retain_mut(|(at, form)| {
                at.0 >= end || find(form, end).map(|next| *at = next).is_some()
            });
        }
        (self.held, self.shown) = (data[hold..].to_vec(), done.saturating_sub(hold));
        let rest = data.slice(done.min(hold)..hold);
        if out.is_empty() {
            rest
        } else {
            [&out, &rest[..]].concat().into()
        }
    }

    /// Whether what is held is so little that it tells nothing, and most likely is just text.
    pub fn holds_a_trifle(&self) -> bool {
        self.shown < self.held.len() && !self.forms.iter().any(|form| form.is_begun_in(&self.held))
    }

    pub fn holds_nothing(&self) -> bool {
        self.held.is_empty()
    }

    pub fn has_found_any(&self) -> bool {
        self.has_found
    }

    /// Passes a trifle on, for a stream that has paused.
    pub fn let_go(&mut self) -> Bytes {
        let shown = std::mem::replace(&mut self.shown, self.held.len());
        Bytes::copy_from_slice(&self.held[shown..])
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use base64::Engine;
    use base64::prelude::BASE64_STANDARD;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    const VALUE: &str = "sk-live/9f+8e7d6c5b4a";

    fn scrubber(fit: Fit) -> Scrubber {
        Echoes(super::super::forms::of(VALUE, "stand-in")).scrubber(fit)
    }

    fn whole(text: &str, fit: Fit) -> String {
        String::from_utf8(scrubber(fit).push(text.to_owned().into(), true).into()).unwrap()
    }

    #[test]
    fn every_spelling_becomes_the_placeholder() {
        let escapes =
            r"/+ %2F%2B %2f%2b /%2B %252F%252B \/+ /\u002B \u002f\u002b &#x2F;&#43;".split(' ');
        for (slash, plus) in
            escapes.map(|both| both.split_at(both.rfind(['+', '%', '\\', '&']).unwrap()))
        {
            let echo = format!("sk-live{slash}9f{plus}8e7d6c5b4a");
            assert_eq!(
                whole(&format!("a{echo}{echo}b"), Fit::Whole),
                "astand-instand-inb"
            );
        }
        assert_eq!(whole(VALUE, Fit::SameLength), "stand-instand-instand");
        for before in ["", "u:", "user"] {
            let encoded = BASE64_STANDARD.encode(format!("{before}{VALUE} and more"));
            let decoded = BASE64_STANDARD.decode(whole(&encoded, Fit::Whole)).unwrap();
            let decoded = String::from_utf8_lossy(&decoded);
            assert!(
                decoded.contains("tand-in") && decoded.ends_with(" and more"),
                "{decoded}"
            );
        }
    }

    #[test]
    fn a_value_of_any_letters_is_found_byte_by_byte() {
        for (value, echo) in [
            ("+/=é 12", r"%2b\/&#61;\u00e9+12"),
            ("100%25&amp;", "100%25&amp;"),
            ("!@#$%^", "!@#$%^"),
        ] {
            let mut scrubber =
                Echoes(super::super::forms::of(value, "stand-in")).scrubber(Fit::Whole);
            let pieces = format!("<{echo}>")
                .into_bytes()
                .into_iter()
                .map(|byte| scrubber.push(vec![byte].into(), false));
            assert_eq!(
                pieces.collect::<Vec<_>>().concat(),
                b"<stand-in>",
                "{value}"
            );
        }
    }

    #[test]
    fn what_is_held_back_does_not_tell_a_right_guess_from_a_wrong_one() {
        let passed = |text: &'static str| scrubber(Fit::Whole).push(text.into(), false);
        assert_eq!(passed("data: sk-live\n\n"), "data: sk-live\n\n");
        assert_eq!([passed("a sk-live/9"), passed("a sk-lXXX/0")], ["a ", "a "]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn however_a_stream_is_cut_it_comes_out_the_same(
            parts in prop::collection::vec(0..7usize, 0..8),
            cuts in prop::collection::vec((1..30usize, any::<bool>()), 1..20),
        ) {
            let encoded = BASE64_STANDARD.encode(format!("u:{VALUE}"));
            let text: String = parts.iter().map(|&part| [VALUE, &VALUE[..9], "s", " ", "sk-live%2f9f&#43;8e7d6c5b4a", "sk", &encoded][part]).collect();
            let run = |fit, pauses: bool| {
                let (mut scrubber, mut rest, mut out) = (scrubber(fit), Bytes::from(text.clone()), Vec::new());
                for &(length, pause) in cuts.iter().cycle().take(text.len()) {
                    out.extend(scrubber.push(rest.split_to(length.min(rest.len())), false));
                    if pauses && pause && scrubber.holds_a_trifle() {
                        out.extend(scrubber.let_go());
                    }
                }
                out.extend(scrubber.push(rest, true));
                String::from_utf8(out).unwrap()
            };
            prop_assert_eq!(run(Fit::Whole, false), whole(&text, Fit::Whole));
            prop_assert_eq!(run(Fit::SameLength, false), whole(&text, Fit::SameLength));
            prop_assert_eq!(run(Fit::SameLength, true).len(), text.len());
            prop_assert!(!run(Fit::Whole, true).contains(&VALUE[9..]));
        }
    }
}
