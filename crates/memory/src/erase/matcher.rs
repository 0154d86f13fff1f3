//! Finds where a text stands in another, by the rules of search: whole words in order, whatever
//! their case and accents, and whatever stands between them. It also finds the start of a text that
//! the server has cut.
//!
//! Search passes over English endings too. Here only a text of several words does, since a single
//! name often shares its stem with ordinary words, as `Julie` does with `July`.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use dormouse_redact::merge_overlaps;

use super::stem::stem;
use crate::text;

/// Beside a single word these are part of its meaning: `C++` is not `C`, and `$2026` is not a year.
const SIGNS: [char; 7] = ['+', '#', '%', '$', '€', '£', '¥'];
/// A number with this many digits is found however they are grouped.
const MIN_REGROUPED_DIGITS: usize = 7;
/// The start of a cut text that has fewer letters than this could be that of any text.
const MIN_CUT_START: usize = 4;
/// A start with fewer letters than this may be an ordinary word, as `well` is for `Wellington`.
const MIN_DISTINCTIVE_START: usize = 8;
/// The server cuts no line to fewer bytes than this.
const MIN_CUT_LINE: usize = 40;
/// A word with up to this many letters turns up by chance in base64.
const MAX_CHANCE_WORD: usize = 8;
/// A shorter run of base64's characters is taken for ordinary text.
const MIN_BASE64_RUN: usize = 60;
const ESCAPE: u8 = 0x1b;

/// Looks for a fixed set of texts.
#[derive(Default)]
pub struct Matcher {
    /// The wanted phrases, by the stem of their last word.
    phrases: HashMap<Vec<u8>, Vec<Phrase>>,
    /// The texts whose cut starts are wanted, each as one run of letters.
    cut_texts: Vec<String>,
    /// The long numbers that are wanted in any grouping, each as one run of digits.
    numbers: Vec<String>,
    /// The most words that one match can have.
    max_words: usize,
}

impl Matcher {
    /// Looks for this text, but only where it stands whole.
    pub fn add_whole(&mut self, text: &str) {
        let Some(phrase) = Phrase::new(text) else {
            return;
        };
        let last_stem = phrase.words[phrase.words.len() - 1].stem.clone();
        self.max_words = self.max_words.max(phrase.words.len());
        self.phrases.entry(last_stem).or_default().push(phrase);
    }

    /// Looks for this text, for its start where it has been cut, and for its digits in other
    /// groups.
    pub fn add(&mut self, text: &str) {
        self.add_whole(text);
        let letters = text::plain_words(text).replace(' ', "");
        if letters.len() >= MIN_REGROUPED_DIGITS && is_digits(&letters) {
            self.max_words = self.max_words.max(letters.len());
            self.numbers.push(letters.clone());
        }
        if letters.len() > MIN_CUT_START {
            self.cut_texts.push(letters);
        }
    }

    /// The matches in `text`, in order and without overlaps.
    pub fn find(&self, text: &str) -> Vec<Range<usize>> {
        if self.phrases.is_empty() {
            return Vec::new();
        }
        let mut matches = self.scan(text);
        if let Some(blanked) = blank_out_escapes(text) {
            matches.extend(self.scan(&blanked));
        }
        merge_overlaps(matches)
    }

    /// The words that a search for one of the single words would find too, and that do not match.
    pub fn other_forms(&self, text: &str) -> BTreeSet<String> {
        let mut phrases = self.phrases.values().flatten();
        if !phrases.any(|phrase| phrase.single_word().is_some()) {
            return BTreeSet::new();
        }
        words(text)
            .filter(|word| self.is_other_form(word))
            .map(|word| word.plain)
            .collect()
    }

    fn is_other_form(&self, word: &Word) -> bool {
        let phrases = self.phrases_ending_in(word);
        let wanted: Vec<&Word> = phrases.iter().filter_map(Phrase::single_word).collect();
        !wanted.is_empty() && wanted.iter().all(|wanted| wanted.plain != word.plain)
    }

    fn phrases_ending_in(&self, word: &Word) -> &[Phrase] {
        let phrases = self.phrases.get(&word.stem);
        phrases.map(Vec::as_slice).unwrap_or_default()
    }

    /// Reads `text` word by word, and collects the matches that end at each word.
    fn scan(&self, text: &str) -> Vec<Range<usize>> {
        let mut matches = Vec::new();
        let mut recent: Vec<Word> = Vec::new();
        for word in words(text) {
            let phrases = self.phrases_ending_in(&word);
            let is_number = is_digits(&word.plain);
            let is_cut = starts_with_cut_marker(&text[word.range.end..]);
            if recent.len() > 2 * self.max_words {
                recent.drain(..self.max_words);
            }
            recent.push(word);

            for phrase in phrases {
                matches.extend(phrase.match_at_end(text, &recent));
            }
            if is_number {
                self.find_numbers(&recent, &mut matches);
            }
            if is_cut {
                self.find_cut_starts(text, &recent, &mut matches);
            }
        }
        matches
    }

    fn find_numbers(&self, recent: &[Word], matches: &mut Vec<Range<usize>>) {
        for number in &self.numbers {
            if let Some(start) = longest_start(number, recent)
                && start.letters == number.len()
            {
                matches.push(start.range);
            }
        }
    }

    fn find_cut_starts(&self, text: &str, recent: &[Word], matches: &mut Vec<Range<usize>>) {
        for letters in &self.cut_texts {
            if let Some(start) = longest_start(letters, recent)
                && start.letters >= MIN_CUT_START
                && !is_before_typed_ellipsis(text, &start.range)
            {
                matches.push(start.range);
            }
        }
    }
}

struct Word {
    range: Range<usize>,
    /// The word in lower case, and without accents.
    plain: String,
    stem: Vec<u8>,
}

fn words(text: &str) -> impl Iterator<Item = Word> {
    text::word_ranges(text).map(move |range| {
        let plain = text::plain_word(&text[range.clone()]);
        let stem = stem(&plain);
        Word { range, plain, stem }
    })
}

fn is_digits(word: &str) -> bool {
    word.bytes().all(|byte| byte.is_ascii_digit())
}

/// The range from the first of `words` to the last.
fn span(words: &[Word]) -> Option<Range<usize>> {
    Some(words.first()?.range.start..words.last()?.range.end)
}

/// A wanted text, which has at least one word.
struct Phrase {
    words: Vec<Word>,
    /// What was typed before the first word.
    leading: String,
    /// What was typed after the last word.
    trailing: String,
}

impl Phrase {
    fn new(text: &str) -> Option<Self> {
        let words: Vec<Word> = words(text).collect();
        let range = span(&words)?;
        Some(Self {
            words,
            leading: text[..range.start].to_owned(),
            trailing: text[range.end..].to_owned(),
        })
    }

    fn single_word(&self) -> Option<&Word> {
        match self.words.as_slice() {
            [word] => Some(word),
            _ => None,
        }
    }

    /// Where the phrase stands in `text`, if it ends with the last of the `recent` words.
    fn match_at_end(&self, text: &str, recent: &[Word]) -> Option<Range<usize>> {
        let found = &recent[recent.len().checked_sub(self.words.len())?..];
        let mut pairs = found.iter().zip(&self.words);
        if pairs.any(|(found, wanted)| found.stem != wanted.stem) {
            return None;
        }
        let mut range = span(found)?;
        let has_leading = text[..range.start].ends_with(self.leading.as_str());
        let has_trailing = text[range.end..].starts_with(self.trailing.as_str());

        if let Some(wanted) = self.single_word() {
            let is_other_form = found[0].plain != wanted.plain;
            let lacks_sign = (!has_leading && self.leading.contains(SIGNS))
                || (!has_trailing && self.trailing.contains(SIGNS));
            let is_by_chance = is_in_base64(text, &range) || starts_negation(&text[range.end..]);
            if is_other_form || lacks_sign || is_by_chance {
                return None;
            }
        }

        if has_leading {
            range.start -= self.leading.len();
        }
        if has_trailing {
            range.end += self.trailing.len();
        }
        Some(range)
    }
}

/// Words that together spell the start of a wanted text.
struct SpelledStart {
    range: Range<usize>,
    /// How many bytes of the wanted text's letters the words spell.
    letters: usize,
}

/// The longest run at the end of `recent` that spells the start of `wanted`, which has no spaces.
fn longest_start(wanted: &str, recent: &[Word]) -> Option<SpelledStart> {
    let mut spelled = String::new();
    let mut longest = None;
    for (first, word) in recent.iter().enumerate().rev() {
        spelled.insert_str(0, &word.plain);
        if spelled.len() > wanted.len() {
            break;
        }
        if wanted.starts_with(&spelled) {
            longest = Some(SpelledStart {
                range: span(&recent[first..])?,
                letters: spelled.len(),
            });
        }
    }
    longest
}

fn is_in_base64(text: &str, word: &Range<usize>) -> bool {
    if word.len() > MAX_CHANCE_WORD {
        return false;
    }
    let bytes = text.as_bytes();
    let before = base64_run_length(bytes[..word.start].iter().rev());
    let after = base64_run_length(bytes[word.end..].iter());
    let run = &bytes[word.start - before..word.end + after];

    // A long path is made of the same characters, but has few capitals.
    let capitals = run.iter().filter(|byte| byte.is_ascii_uppercase()).count();
    run.len() >= MIN_BASE64_RUN && capitals * 5 >= run.len()
}

/// How many of the first `bytes` are base64's characters, up to [`MIN_BASE64_RUN`].
fn base64_run_length<'a>(bytes: impl Iterator<Item = &'a u8>) -> usize {
    bytes
        .take(MIN_BASE64_RUN)
        .take_while(|byte| byte.is_ascii_alphanumeric() || b"+/=".contains(*byte))
        .count()
}

/// Whether `rest` turns the word before it into one such as `don't`.
fn starts_negation(rest: &str) -> bool {
    let after = rest
        .strip_prefix(['\'', '’'])
        .and_then(|rest| rest.strip_prefix(['t', 'T']));
    after.is_some_and(|after| !after.starts_with(char::is_alphanumeric))
}

/// Whether `range` is a short word before an ellipsis that its writer typed, and so no start that
/// the server has cut.
fn is_before_typed_ellipsis(text: &str, range: &Range<usize>) -> bool {
    let Some(after) = text[range.end..].strip_prefix('…') else {
        return false;
    };
    let start = &text[range.clone()];
    let has_digit = start.contains(|letter: char| letter.is_ascii_digit());
    if has_digit || start.chars().count() >= MIN_DISTINCTIVE_START {
        return false;
    }

    let after = after.trim_start_matches(' ');
    let sentence_goes_on = after.starts_with(char::is_alphanumeric);
    let line_length = range.end - text::line_start(text, range.start);
    sentence_goes_on || line_length < MIN_CUT_LINE
}

/// Whether the server cut a text where `rest` starts. It marks a cut line with an ellipsis, and in
/// the name of a thread it puts the start of the chat's id after the cut message.
fn starts_with_cut_marker(rest: &str) -> bool {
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

/// The same text with spaces in place of escapes whose letters would join the next word. Returns
/// `None` if there are none.
fn blank_out_escapes(text: &str) -> Option<String> {
    let bytes = text.as_bytes();
    let mut blanked: Option<Vec<u8>> = None;
    for start in memchr::memchr3_iter(b'\\', b'%', ESCAPE, bytes) {
        if let Some(length) = escape_length(&bytes[start..]) {
            let blanked = blanked.get_or_insert_with(|| bytes.to_vec());
            blanked[start..start + length].fill(b' ');
        }
    }
    String::from_utf8(blanked?).ok()
}

/// The length of the escaped line break, URL separator or terminal colour that `bytes` start with.
fn escape_length(bytes: &[u8]) -> Option<usize> {
    match bytes {
        [b'\\', b'n' | b'r' | b't', ..] => Some(2),
        [b'%', high, low, ..] if is_encoded_separator([*high, *low]) => Some(3),
        [ESCAPE, b'[', rest @ ..] => {
            let parameters = rest
                .iter()
                .take_while(|byte| byte.is_ascii_digit() || **byte == b';')
                .count();
            let has_final_letter = rest.get(parameters).is_some_and(u8::is_ascii_alphabetic);
            Some(2 + parameters + usize::from(has_final_letter))
        }
        _ => None,
    }
}

/// Whether these two digits after a `%` in a URL stand for a space or for punctuation.
fn is_encoded_separator(digits: [u8; 2]) -> bool {
    let Ok(digits) = str::from_utf8(&digits) else {
        return false;
    };
    u8::from_str_radix(digits, 16).is_ok_and(|byte| byte == b' ' || byte.is_ascii_punctuation())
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
            .map(|range| &text[range])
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
    fn case_is_passed_over() {
        assert_eq!(found("иван петров", "Это Иван Петров."), ["Иван Петров"]);
    }

    #[test]
    fn accents_are_passed_over() {
        assert_eq!(found("cafe", "Cafe\u{301} CAFÉ"), ["Cafe\u{301}", "CAFÉ"]);
    }

    #[test]
    fn the_endings_of_several_words_are_passed_over() {
        assert_eq!(found("Ivan Petrov", "the Ivan Petrovs"), ["Ivan Petrovs"]);
    }

    #[test]
    fn a_line_break_is_passed_over() {
        assert_eq!(
            found("12 Baker Street", "at 12 Baker\n> Street."),
            ["12 Baker\n> Street"]
        );
    }

    #[test]
    fn a_script_without_spaces_matches_within_a_run() {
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
        let picture = format!("![](data:image/png;base64,{noise}+Tom/{noise})");
        assert!(found("Tom", &picture).is_empty());
    }
}
