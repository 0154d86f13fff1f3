//! Finds where a text stands in another, by the rules of search: whole words in order, whatever their case and accents,
//! and whatever stands between them. It also finds the start of a text that the server has cut.
//!
//! Search passes over English endings too. Here only a text of several words does, since a single name often shares its
//! stem with ordinary words, as `Julie` does with `July`.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use crate::stem::stem;
use crate::text;

/// Beside a single word these are part of its meaning: `C++` is not `C`, and `$2026` is not a year.
const SIGNS: [char; 7] = ['+', '#', '%', '$', '€', '£', '¥'];
/// A number with this many digits is found however they are grouped.
const LONG_NUMBER: usize = 7;
/// A start with fewer letters than this could be that of any text.
const SHORTEST_START: usize = 4;
/// A start with fewer letters than this may be an ordinary word, as `well` is the start of `Wellington`.
const TELLING_START: usize = 8;
/// The server cuts no line to fewer bytes than this.
const SHORTEST_CUT_LINE: usize = 40;
/// A word with up to this many letters turns up by chance in base64, in a run of at least [`ENCODED_RUN`].
const CHANCE_WORD: usize = 8;
const ENCODED_RUN: usize = 60;

struct Word {
    place: Range<usize>,
    plain: String,
    stem: Vec<u8>,
}

fn words(text: &str) -> impl Iterator<Item = Word> {
    text::word_places(text).map(move |place| {
        let plain = text::plain_word(&text[place.clone()]);
        Word {
            stem: stem(&plain),
            plain,
            place,
        }
    })
}

fn is_digits(word: &str) -> bool {
    word.bytes().all(|byte| byte.is_ascii_digit())
}

/// The place from the first word to the last.
fn span(words: &[Word]) -> Option<Range<usize>> {
    Some(words.first()?.place.start..words.last()?.place.end)
}

struct Phrase {
    words: Vec<Word>,
    /// What was typed before its first word, and after its last.
    lead: String,
    trail: String,
}

impl Phrase {
    fn new(text: &str) -> Option<Self> {
        let words: Vec<Word> = words(text).collect();
        let place = span(&words)?;
        Some(Self {
            words,
            lead: text[..place.start].into(),
            trail: text[place.end..].into(),
        })
    }

    /// Its place in `text`, if it ends with the last of the words that have been `read`.
    fn ending(&self, text: &str, read: &[Word]) -> Option<Range<usize>> {
        let last = &read[read.len().checked_sub(self.words.len())?..];
        if last
            .iter()
            .zip(&self.words)
            .any(|(found, wanted)| found.stem != wanted.stem)
        {
            return None;
        }
        let mut place = span(last)?;
        let is_one_word = self.words.len() == 1;
        if is_one_word && last[0].plain != self.words[0].plain {
            return None;
        }
        if is_one_word && (is_in_base64(text, &place) || is_negated(&text[place.end..])) {
            return None;
        }
        if text[..place.start].ends_with(self.lead.as_str()) {
            place.start -= self.lead.len();
        } else if is_one_word && self.lead.contains(SIGNS) {
            return None;
        }
        if text[place.end..].starts_with(self.trail.as_str()) {
            place.end += self.trail.len();
        } else if is_one_word && self.trail.contains(SIGNS) {
            return None;
        }
        Some(place)
    }
}

/// A text as one run of letters, which is how its cut start and its regrouped digits are compared.
struct Joined(String);

impl Joined {
    /// The place of the longest run of last words that spells its start, and how many bytes of it they spell.
    fn start_in(&self, read: &[Word]) -> Option<(Range<usize>, usize)> {
        let mut spelled = String::new();
        let mut longest = None;
        for (first, word) in read.iter().enumerate().rev() {
            spelled.insert_str(0, &word.plain);
            if spelled.len() > self.0.len() {
                break;
            }
            if self.0.starts_with(&spelled) {
                longest = Some((span(&read[first..])?, spelled.len()));
            }
        }
        longest
    }
}

fn is_in_base64(text: &str, word: &Range<usize>) -> bool {
    let is_encoding = |byte: &&u8| byte.is_ascii_alphanumeric() || b"+/=".contains(*byte);
    let bytes = text.as_bytes();
    let before = bytes[..word.start]
        .iter()
        .rev()
        .take(ENCODED_RUN)
        .take_while(is_encoding)
        .count();
    let after = bytes[word.end..]
        .iter()
        .take(ENCODED_RUN)
        .take_while(is_encoding)
        .count();
    let run = &bytes[word.start - before..word.end + after];
    // A long path is made of the same characters, but has few capitals.
    let capitals = run.iter().filter(|byte| byte.is_ascii_uppercase()).count();
    word.len() <= CHANCE_WORD && run.len() >= ENCODED_RUN && capitals * 5 >= run.len()
}

/// Whether the word before `rest` is only the start of one such as `don't`.
fn is_negated(rest: &str) -> bool {
    let after = rest
        .strip_prefix(['\'', '’'])
        .and_then(|rest| rest.strip_prefix(['t', 'T']));
    after.is_some_and(|after| !after.starts_with(char::is_alphanumeric))
}

/// Whether this is a short word before an ellipsis that its writer typed, and so no start that the server has cut.
fn is_before_a_pause(text: &str, place: &Range<usize>) -> bool {
    let start = &text[place.clone()];
    let Some(after) = text[place.end..].strip_prefix('…') else {
        return false;
    };
    if start.chars().count() >= TELLING_START
        || start.contains(|letter: char| letter.is_ascii_digit())
    {
        return false;
    }
    let line_start = text[..place.start].rfind('\n').map_or(0, |end| end + 1);
    let goes_on = after
        .trim_start_matches(' ')
        .starts_with(char::is_alphanumeric);
    goes_on || place.end - line_start < SHORTEST_CUT_LINE
}

/// Whether the server cut a text where `rest` starts. It marks a cut line with an ellipsis, and in the name of a
/// thread it puts the start of the chat's id after the cut message.
fn follows_a_cut(rest: &str) -> bool {
    let mut punctuation = rest
        .chars()
        .take(4)
        .take_while(|letter| !letter.is_alphanumeric());
    if punctuation.any(|letter| letter == '…') {
        return true;
    }
    match rest.as_bytes().get(..12) {
        Some([b'-', b'c', id @ .., b'-', b'-']) => id.iter().all(u8::is_ascii_hexdigit),
        _ => false,
    }
}

/// Whether these two digits after a `%` in a URL stand for a space or for punctuation.
fn is_encoded_separator(digits: [u8; 2]) -> bool {
    let byte = str::from_utf8(&digits)
        .ok()
        .and_then(|digits| u8::from_str_radix(digits, 16).ok());
    byte.is_some_and(|byte| byte == b' ' || byte.is_ascii_punctuation())
}

/// The same text with spaces in place of escaped line breaks, terminal colours and a URL's escaped separators, whose
/// letters would join the next word. It is `None` if there are none.
fn without_escapes(text: &str) -> Option<String> {
    let mut blanked: Option<Vec<u8>> = None;
    for start in memchr::memchr3_iter(b'\\', b'%', 0x1b, text.as_bytes()) {
        let length = match &text.as_bytes()[start..] {
            [b'\\', b'n' | b'r' | b't', ..] => 2,
            [b'%', high, low, ..] if is_encoded_separator([*high, *low]) => 3,
            [0x1b, b'[', rest @ ..] => {
                let numbers = rest
                    .iter()
                    .take_while(|byte| byte.is_ascii_digit() || **byte == b';')
                    .count();
                2 + numbers + usize::from(rest.get(numbers).is_some_and(u8::is_ascii_alphabetic))
            }
            _ => continue,
        };
        blanked.get_or_insert_with(|| text.as_bytes().to_vec())[start..start + length].fill(b' ');
    }
    String::from_utf8(blanked?).ok()
}

/// Sorts the places, and joins those that overlap.
pub fn merged(mut places: Vec<Range<usize>>) -> Vec<Range<usize>> {
    places.sort_by_key(|place| place.start);
    places.dedup_by(|next, kept| {
        let overlaps = next.start < kept.end;
        if overlaps {
            kept.end = kept.end.max(next.end);
        }
        overlaps
    });
    places
}

#[derive(Default)]
pub struct Matcher {
    /// By the stem of their last word.
    phrases: HashMap<Vec<u8>, Vec<Phrase>>,
    starts: Vec<Joined>,
    numbers: Vec<Joined>,
    /// The most words that one match can have.
    longest: usize,
}

impl Matcher {
    /// Looks for this text, but only where it stands whole.
    pub fn add_whole(&mut self, text: &str) {
        let Some(phrase) = Phrase::new(text) else {
            return;
        };
        let last = phrase
            .words
            .last()
            .map(|word| word.stem.clone())
            .unwrap_or_default();
        self.longest = self.longest.max(phrase.words.len());
        self.phrases.entry(last).or_default().push(phrase);
    }

    /// Looks for this text, for its start where it has been cut, and for its digits in other groups.
    pub fn add(&mut self, text: &str) {
        self.add_whole(text);
        let joined = text::words(text).replace(' ', "");
        if joined.len() >= LONG_NUMBER && is_digits(&joined) {
            self.longest = self.longest.max(joined.len());
            self.numbers.push(Joined(joined.clone()));
        }
        if joined.len() > SHORTEST_START {
            self.starts.push(Joined(joined));
        }
    }

    /// The places of the matches, in order and without overlaps.
    pub fn find(&self, text: &str) -> Vec<Range<usize>> {
        if self.phrases.is_empty() {
            return Vec::new();
        }
        let mut places = self.scan(text);
        if let Some(blanked) = without_escapes(text) {
            places.extend(self.scan(&blanked));
        }
        merged(places)
    }

    /// The words that a search for one of the single words would find too, and that do not match.
    pub fn other_forms(&self, text: &str) -> BTreeSet<String> {
        let mut forms = BTreeSet::new();
        if !self
            .phrases
            .values()
            .flatten()
            .any(|phrase| phrase.words.len() == 1)
        {
            return forms;
        }
        for word in words(text) {
            let Some(phrases) = self.phrases.get(&word.stem) else {
                continue;
            };
            let singles: Vec<&Phrase> = phrases
                .iter()
                .filter(|phrase| phrase.words.len() == 1)
                .collect();
            if !singles.is_empty()
                && singles
                    .iter()
                    .all(|phrase| phrase.words[0].plain != word.plain)
            {
                forms.insert(word.plain);
            }
        }
        forms
    }

    fn scan(&self, text: &str) -> Vec<Range<usize>> {
        let mut places = Vec::new();
        let mut read: Vec<Word> = Vec::new();
        for word in words(text) {
            let phrases = self.phrases.get(&word.stem);
            let is_number = is_digits(&word.plain);
            let is_cut = follows_a_cut(&text[word.place.end..]);
            if read.len() > 2 * self.longest {
                read.drain(..self.longest);
            }
            read.push(word);

            places.extend(
                phrases
                    .into_iter()
                    .flatten()
                    .filter_map(|phrase| phrase.ending(text, &read)),
            );
            if is_number {
                for number in &self.numbers {
                    let whole = number
                        .start_in(&read)
                        .filter(|(_, length)| *length == number.0.len());
                    places.extend(whole.map(|(place, _)| place));
                }
            }
            if is_cut {
                for joined in &self.starts {
                    let start = joined
                        .start_in(&read)
                        .filter(|(_, length)| *length >= SHORTEST_START);
                    places.extend(
                        start
                            .map(|(place, _)| place)
                            .filter(|place| !is_before_a_pause(text, place)),
                    );
                }
            }
        }
        places
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found<'a>(wanted: &str, text: &'a str) -> Vec<&'a str> {
        let mut matcher = Matcher::default();
        matcher.add(wanted);
        matcher
            .find(text)
            .into_iter()
            .map(|place| &text[place])
            .collect()
    }

    #[test]
    fn only_whole_words_match() {
        assert_eq!(found("Tom", "Tom's tomato, an atom, TOM"), ["Tom", "TOM"]);
        assert_eq!(found("Tim", "timeline, time, times, tim"), ["tim"]);
    }

    #[test]
    fn a_name_leaves_the_ordinary_words_that_resemble_it() {
        assert_eq!(found("Mark", "Mark's marked marks, marking"), ["Mark"]);
        assert_eq!(found("Julie", "Julie in July"), ["Julie"]);
        assert_eq!(found("Miles", "Miles ran a mile"), ["Miles"]);
        assert_eq!(found("Don", "Don, don't; DON’T"), ["Don"]);
    }

    #[test]
    fn the_other_forms_of_a_single_word_are_named() {
        let mut matcher = Matcher::default();
        matcher.add("Mark");
        matcher.add("Baker Street");
        let forms: Vec<String> = matcher
            .other_forms("Mark Marked streets, market, marks")
            .into_iter()
            .collect();
        assert_eq!(forms, ["marked", "marks"]);
    }

    #[test]
    fn a_typed_ellipsis_is_not_taken_for_a_cut() {
        let long = "a line that is long enough for the server to have cut it";
        assert!(found("Wellington", "Oh well…").is_empty());
        assert!(found("Wellington", &format!("{long}, well… maybe")).is_empty());
        assert_eq!(
            found("Wellington", &format!("{long} in Welli… → ok")),
            ["Welli"]
        );
    }

    #[test]
    fn case_accents_endings_and_line_breaks_are_passed_over() {
        assert_eq!(found("иван петров", "Это Иван Петров."), ["Иван Петров"]);
        assert_eq!(found("cafe", "Cafe\u{301} CAFÉ"), ["Cafe\u{301}", "CAFÉ"]);
        assert_eq!(found("Ivan Petrov", "the Ivan Petrovs"), ["Ivan Petrovs"]);
        assert_eq!(
            found("12 Baker Street", "at 12 Baker\n> Street."),
            ["12 Baker\n> Street"]
        );
        assert_eq!(found("東京", "来週東京へ"), ["東京"]);
    }

    #[test]
    fn a_sign_beside_a_single_word_must_be_there() {
        assert_eq!(found("C++", "I write C++ and take vitamin C"), ["C++"]);
        assert_eq!(found("$2026", "$2026 in 2026"), ["$2026"]);
    }

    #[test]
    fn a_long_number_is_found_in_any_groups() {
        assert_eq!(
            found("4111 1111 1111 1234", "4111111111111234 or 4111"),
            ["4111111111111234"]
        );
        assert_eq!(
            found("4111111111111234", "no. 4111-1111-1111-1234"),
            ["4111-1111-1111-1234"]
        );
    }

    #[test]
    fn a_start_is_found_only_where_the_server_has_cut() {
        let card = "4111 1111 1111 1234";
        assert_eq!(
            found(card, "is 4111 1111 1111 123… → ok"),
            ["4111 1111 1111 123"]
        );
        assert_eq!(
            found(card, "helper--pay-4111-11-c0123abcd--2026-01-01"),
            ["4111-11"]
        );
        assert!(found(card, "order 4111 1111 shipped").is_empty());
    }

    #[test]
    fn an_escape_does_not_hide_the_next_word() {
        assert_eq!(
            found("Tom", "one\\nTom \u{1b}[31mTom\u{1b}[0m"),
            ["Tom", "Tom"]
        );
        assert_eq!(
            found("ada@example.com", "/find?to=ada%40example.com"),
            ["ada%40example.com"]
        );
    }

    #[test]
    fn an_embedded_picture_is_passed_over() {
        let noise = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAf";
        assert!(
            found(
                "Tom",
                &format!("![](data:image/png;base64,{noise}+Tom/{noise})")
            )
            .is_empty()
        );
    }
}
