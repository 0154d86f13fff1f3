//! Decides whether a message holds a one-time code, a sign-in link or a password reset. Pure.
//!
//! The verdict is on the whole message, since a secret is often repeated in its subject, preview
//! and links. The text is first reduced to marks: each link, telling phrase and possible code
//! becomes one control character. The rules then ask which marks stand near each other.

mod phrases;
mod text;

use std::sync::LazyLock;

use mail_parser::Message;
use regex::{Captures, Regex};

/// A link with a part that could be a secret.
const TOKEN_LINK: char = '\u{1}';
/// A link with such a part, whose address also says that it signs in.
const SIGN_IN_LINK: char = '\u{2}';
/// A link that ends in a short word which names no usual page, and so may be a token.
const WORD_LINK: char = '\u{8}';
const PLAIN_LINK: char = '\u{3}';
const SECRET_NAME: char = '\u{4}';
const CODE_WORD: char = '\u{5}';
const LINK_PURPOSE: char = '\u{6}';
const SIGN_IN_WORD: char = '\u{7}';
/// A number that is no date, price, telephone number or labelled reference.
const NUMBER: char = '\u{e}';
/// A word of both letters and digits, or one that is laid out like a code.
const MIXED_CODE: char = '\u{f}';
/// A number after a label or a `#`. It counts as a code only where the wording says that it is one.
const REFERENCE: char = '\u{10}';
/// Stands in for a number that is known to be no code. No rule looks for it.
const ORDINARY: char = '~';

// Distances between marks, in characters.
const SAME_PHRASE: usize = 40;
const SAME_PARAGRAPH: usize = 300;
/// The most characters of a message that says little besides its code or its link.
const SHORT_MESSAGE: usize = 600;

const LINKS: &str = r"\b([a-z][a-z0-9+]*://|www\.|([a-z0-9-]+\.)+[a-z]{2,}/)[!-'*-~]+";
const ORDINARY_NUMBERS: &[&str] = &[
    r"[a-z0-9._+-]+@[a-z0-9.-]+",
    r"\b[0-9]{4}[./-][0-9]{1,2}[./-][0-9]{1,2}(\b|T[0-9:]+Z?)",
    r"\b[0-9]{1,2}[./-][0-9]{1,2}[./-][0-9]{4}\b",
    r"\+[0-9]([\x20().-]{0,2}[0-9]){7,14}|\b[0-9]{3}\)?[\x20.-][0-9]{3}[\x20.-][0-9]{4}\b",
    r"([$€£¥₽₹]|\b(usd|eur|gbp|chf|rs\.?))\x20?[0-9][0-9.,]*|\b[0-9]+([.,][0-9]+)+",
    r"\b[0-9]{1,5} ([a-z]+ ){1,3}(street|st|avenue|ave|road|rd|boulevard|blvd|parkway|pkwy)\b",
    r",\x20(?-i:[A-Z]{2})\x20[0-9]{5}\b",
    r"\b[0-9]+\x20?([€₽円元원年년%]|руб|zł|(usd|eur|gbp|chf|kr|am|pm|st|nd|rd|th|mins?|[kmg]b)\b)",
    r"\b(19|20)[0-9]{2}\b",
];
const NUMBERS: &str = concat!(
    r"\b([0-9]{3,4}[\s-]{1,3}[0-9]{3,4}|[0-9]{4,10}",
    r"|[0-9]{2}([\x20-][0-9]{2}){2,3}|[0-9]([\s-][0-9]){3,9})\b"
);
const MIXED_CODES: &[&str] = &[
    r"\b(?-i:[A-Z0-9]{3,5}(-[A-Z0-9]{3,5})+|[A-Z0-9](\s[A-Z0-9]){5,9})\b",
    r"(?m:^)(?-i:[A-Z]{5,10}|[a-z0-9]{3,6}(-[a-z0-9]{3,6})+)(?m:$)",
];
/// What stands between the name of a secret and the secret.
const IS: &str = r"(\s?:|\s(is|ist|lautet|est|es|e)\b\s?:?|\s?[是为は]\s?:?)\s?";
/// The part of a link that a short token would be: its last segment or its fragment, or a briefly
/// named parameter.
const LAST_WORD: &str = r"([/#]|[?&][a-z]{1,2}=)(?P<word>[a-z0-9_-]{4,})/?[.,;:!]*$";
/// What stands right before a token that signs in.
const SIGN_IN_STEP: &str = concat!(
    r"/(reset|recover|magic|verify|activate|log-?in|sign-?in|otp)",
    r"([_-]?(password|link|email|account))?/?$"
);

static PATTERNS: LazyLock<Patterns> = LazyLock::new(Patterns::compile);

struct Patterns {
    links: Regex,
    sign_in_paths: Regex,
    last_word: Regex,
    page_names: Regex,
    sign_in_step: Regex,
    harmless_codes: Regex,
    /// A secret that is announced as one, whatever its shape: "Your passcode is tulip."
    announced: Regex,
    labelled_numbers: Regex,
    /// Applied to marks: a reference that its sentence calls a code.
    named_reference: Regex,
    ordinary_numbers: Regex,
    warnings: Regex,
    commerce: Regex,
    lost_password: Regex,
    words: Regex,
    /// Each pattern with the mark that replaces it, in the order in which they are applied.
    marks: Vec<(Regex, char)>,
}

/// A pattern that matches any of these phrases, as `phrases` describes them.
fn any_of(phrases: &[&str]) -> String {
    let pattern = text::fold(&phrases.join("|")).replace(' ', r"[\x20\n-]");
    // A phrase that skips over words must not swallow the mark of a link.
    format!("({})", pattern.replace(r"\S", r"[^\s\x01-\x03\x08]"))
}

fn compile(pattern: &str) -> Regex {
    let pattern = format!("(?i){}", pattern.replace(r"\b", r"(?-u:\b)"));
    Regex::new(&pattern).expect("the patterns are constants, and the tests compile them")
}

impl Patterns {
    fn compile() -> Self {
        let secret_names = any_of(phrases::SECRET_NAMES);
        let code_words = any_of(phrases::CODE_WORDS);
        let labels = any_of(phrases::NUMBER_LABELS);
        let announced = [
            format!(r"{secret_names}{IS}[!-~]{{4,}}(\.|(?m:$))"),
            format!(r"{code_words}(\x20(for|on)\x20[^.!?\n]{{1,30}})?{IS}#?[0-9]{{4,8}}\b"),
            format!(r"\b[0-9]{{4,8}}\x20is\x20your\x20([a-z]+\x20){{0,3}}{code_words}"),
            format!(r"\bpassword{IS}[!-~]*[0-9]"),
        ];
        let number_word = r"(\s?(number|no|nr|id|n°|番号|번호|号|號)\.?)?";
        let labelled_numbers = format!(
            r"({labels}{number_word}(\sis)?[\s:#]{{0,3}}[a-z-]{{0,4}}|#\x20?)[0-9][a-z0-9-]*"
        );
        let named_reference = [
            format!(r"{SECRET_NAME}[^.!?]{{0,40}}{REFERENCE}"),
            format!(r"{CODE_WORD}({IS}|\x20)?{REFERENCE}"),
            format!(
                r"\b(enter|type|use)\x20{REFERENCE}[^.!?\n]{{0,30}}[{SIGN_IN_WORD}{LINK_PURPOSE}]"
            ),
        ];
        Self {
            links: compile(LINKS),
            sign_in_paths: compile(&any_of(phrases::SIGN_IN_PATHS)),
            last_word: compile(LAST_WORD),
            page_names: compile(&any_of(phrases::PAGE_NAMES)),
            sign_in_step: compile(SIGN_IN_STEP),
            harmless_codes: compile(&any_of(phrases::HARMLESS_CODES)),
            announced: compile(&announced.join("|")),
            labelled_numbers: compile(&labelled_numbers),
            named_reference: compile(&named_reference.join("|")),
            ordinary_numbers: compile(&any_of(ORDINARY_NUMBERS)),
            warnings: compile(&any_of(phrases::WARNINGS)),
            commerce: compile(&any_of(phrases::COMMERCE_WORDS)),
            lost_password: compile(&any_of(phrases::LOST_PASSWORD)),
            words: compile(r"\b[a-z0-9]{5,32}\b"),
            marks: vec![
                (compile(&any_of(phrases::LINK_PURPOSES)), LINK_PURPOSE),
                (compile(&secret_names), SECRET_NAME),
                (compile(&code_words), CODE_WORD),
                (compile(&any_of(phrases::SIGN_IN_WORDS)), SIGN_IN_WORD),
                (compile(NUMBERS), NUMBER),
                (compile(&any_of(MIXED_CODES)), MIXED_CODE),
            ],
        }
    }
}

fn has_letters_and_digits(word: &str) -> bool {
    word.bytes().any(|byte| byte.is_ascii_digit())
        && word.bytes().any(|byte| byte.is_ascii_alphabetic())
}

/// A short number or the end of a card's number cannot be a code, and gets no mark.
fn mark_of_labelled_number(labelled: &str) -> char {
    let number = labelled.trim_start_matches(|letter: char| !letter.is_ascii_digit());
    let is_end_of_card = labelled.to_lowercase().starts_with("ending");
    if number.len() >= 3 && !is_end_of_card {
        REFERENCE
    } else {
        ORDINARY
    }
}

/// Judges a link's path and query by their last word, since a short token in small letters looks
/// like any other word.
fn mark_of_last_word(tail: &str) -> char {
    let Some(found) = PATTERNS.last_word.captures(tail) else {
        return PLAIN_LINK;
    };
    let word = &found["word"];
    if PATTERNS.page_names.is_match(word) {
        return PLAIN_LINK;
    }
    let before = &tail[..tail.len() - found[0].len()];
    if PATTERNS.sign_in_step.is_match(before) {
        SIGN_IN_LINK
    } else {
        WORD_LINK
    }
}

fn mark_of_link(link: &str) -> char {
    let tail = tail_of(link);
    let names_token = ["token=", "code=", "key="]
        .iter()
        .any(|name| tail.contains(name));

    let mut words = tail.split(|letter: char| !letter.is_ascii_alphanumeric());
    if !names_token && !words.any(could_be_secret) {
        return mark_of_last_word(&tail);
    }

    let mut pieces = tail.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '%');
    let has_token = names_token || pieces.any(looks_like_token);
    if has_token && PATTERNS.sign_in_paths.is_match(&tail) {
        SIGN_IN_LINK
    } else {
        TOKEN_LINK
    }
}

/// What follows a link's host, without tracking parameters.
fn tail_of(link: &str) -> String {
    let address = link
        .split_once("://")
        .map_or(link, |(_scheme, address)| address);
    let Some(start) = address.find(['/', '?', '#']) else {
        return String::new();
    };
    let parts: Vec<&str> = address[start..]
        .split(['?', '&'])
        .filter(|part| !part.starts_with("utm_"))
        .collect();
    parts.join("&")
}

fn could_be_secret(word: &str) -> bool {
    let is_random = word.len() >= 6 && word.bytes().skip(1).any(|byte| !byte.is_ascii_lowercase());
    is_random || word.len() >= 16
}

/// A number alone does not count. It is more often the id of an order, to which a sign-in page
/// leads on.
fn looks_like_token(piece: &str) -> bool {
    let capitals = piece.bytes().filter(u8::is_ascii_uppercase).count();
    let is_random = has_letters_and_digits(piece) || capitals >= 4 || piece.len() >= 20;
    piece.len() >= 8 && !piece.contains('%') && is_random
}

/// A text in which all that matters to the verdict has been replaced by marks.
struct Marked {
    text: String,
    announces_secret: bool,
    /// Whether the text has a warning that usually comes with a secret.
    warns: bool,
    /// Whether the text seems to be a shop's or a carrier's.
    is_commerce: bool,
    mentions_lost_password: bool,
}

impl Marked {
    fn new(original: &str) -> Self {
        let patterns = &*PATTERNS;
        let text = text::normalize(original);
        let text = patterns
            .links
            .replace_all(&text, |link: &Captures| mark_of_link(&link[0]).to_string());

        let is_commerce = patterns.commerce.is_match(&text);
        let warns = patterns.warnings.is_match(&text);
        let mentions_lost_password = patterns.lost_password.is_match(&text);

        // A harmless code becomes a label, so that its value is removed with the other references.
        let text = patterns.harmless_codes.replace_all(&text, " ref");
        let announces_secret = patterns.announced.is_match(&text);

        let mark_labelled = |labelled: &Captures| mark_of_labelled_number(&labelled[0]).to_string();
        let text = patterns.labelled_numbers.replace_all(&text, mark_labelled);
        let mut text = patterns
            .ordinary_numbers
            .replace_all(&text, ORDINARY.to_string())
            .into_owned();
        for (pattern, mark) in &patterns.marks {
            text = pattern.replace_all(&text, mark.to_string()).into_owned();
        }

        let mark_if_mixed = |word: &Captures| {
            if has_letters_and_digits(&word[0]) {
                MIXED_CODE.to_string()
            } else {
                word[0].to_owned()
            }
        };
        let text = patterns
            .words
            .replace_all(&text, mark_if_mixed)
            .into_owned();
        Self {
            text,
            announces_secret,
            warns,
            is_commerce,
            mentions_lost_password,
        }
    }

    fn has(&self, marks: &[char]) -> bool {
        self.text.contains(marks)
    }

    /// Whether `mark` stands within `reach` characters of one of `others`, on either side.
    fn has_near(&self, mark: char, others: &[char], reach: usize) -> bool {
        let mut last_mark = None;
        let mut last_other = None;
        for (index, letter) in self.text.chars().enumerate() {
            if letter == mark {
                last_mark = Some(index);
            } else if others.contains(&letter) {
                last_other = Some(index);
            } else {
                continue;
            }
            if let (Some(one), Some(other)) = (last_mark, last_other)
                && one.abs_diff(other) <= reach
            {
                return true;
            }
        }
        false
    }

    fn is_short(&self) -> bool {
        self.text.chars().count() <= SHORT_MESSAGE
    }

    fn holds_code(&self) -> bool {
        let any_code = [NUMBER, MIXED_CODE];
        let is_named = self.has_near(SECRET_NAME, &any_code, SAME_PARAGRAPH);
        let is_beside_word = self.has_near(CODE_WORD, &[NUMBER], SAME_PHRASE)
            || (!self.is_commerce && self.has_near(CODE_WORD, &[MIXED_CODE], SAME_PHRASE));

        let is_about_signing_in = self.warns || (self.has(&[SIGN_IN_WORD]) && !self.is_commerce);
        // A coupon expires too, so in a shop's mail only a number counts.
        let likely_code = if self.is_commerce {
            &[NUMBER][..]
        } else {
            &any_code[..]
        };
        let is_in_context = is_about_signing_in
            && (self.has_near(CODE_WORD, likely_code, SAME_PARAGRAPH)
                || self.has_near(SIGN_IN_WORD, &[NUMBER], SAME_PHRASE));

        let is_for_reset = self.has_near(LINK_PURPOSE, &[NUMBER], SAME_PHRASE);
        // This rule needs no wording, so it also covers languages that have no phrases here.
        let stands_alone = self.is_short()
            && !self.is_commerce
            && self.text.lines().any(|line| line.chars().eq([NUMBER]));

        self.announces_secret
            || is_named
            || is_beside_word
            || is_in_context
            || is_for_reset
            || stands_alone
    }

    fn holds_labelled_code(&self) -> bool {
        let is_in_context = self.warns
            && !self.is_commerce
            && self.has_near(REFERENCE, &[CODE_WORD, SIGN_IN_WORD], SAME_PHRASE);
        is_in_context || PATTERNS.named_reference.is_match(&self.text)
    }

    /// Many an ordinary link ends in an unknown word, so it counts only in a message that is about
    /// little else.
    fn holds_short_token(&self) -> bool {
        let is_explained = self.has_near(WORD_LINK, &[LINK_PURPOSE], SAME_PARAGRAPH);
        let is_labelled =
            !self.is_commerce && self.has_near(WORD_LINK, &[SIGN_IN_WORD], SAME_PHRASE);
        // A footer's "Forgot your password?" comes with a plain link of its own.
        let is_for_reset =
            self.mentions_lost_password && self.has(&[WORD_LINK]) && !self.has(&[PLAIN_LINK]);
        (self.warns || self.is_short()) && (is_explained || is_labelled || is_for_reset)
    }

    fn holds_link(&self) -> bool {
        let is_explained = self.has_near(LINK_PURPOSE, &[TOKEN_LINK], SAME_PARAGRAPH);
        // Receipts and newsletters have "Sign in" links too, but are long and carry no warning.
        let is_only_for_signing_in = self.warns || (self.is_short() && !self.is_commerce);
        let is_labelled =
            is_only_for_signing_in && self.has_near(SIGN_IN_WORD, &[TOKEN_LINK], SAME_PARAGRAPH);
        let is_for_reset =
            self.mentions_lost_password && self.is_short() && self.has(&[TOKEN_LINK]);
        self.has(&[SIGN_IN_LINK]) || is_explained || is_labelled || is_for_reset
    }
}

/// Whether any part of a message holds a sign-in secret.
pub fn holds_secret(message: &Message) -> bool {
    let subject = message.subject().unwrap_or_default();
    let attachments = if message.attachments.is_empty() {
        Attachments::Absent
    } else {
        Attachments::Present
    };
    judge(subject, &text::of_parts(message), attachments)
}

/// Judges a message that another program has taken apart. `body` is plain text or HTML.
pub fn fields_hold_secret(subject: &str, body: &str) -> bool {
    // Plain text may stand beside the HTML, and a link in angle brackets there would be read as a
    // tag.
    if body.contains("</") {
        let text = text::of_html(&body.replace("<http", " http"));
        return judge(subject, &text, Attachments::Absent);
    }
    judge(subject, body, Attachments::Absent)
}

/// Whether a message has attachments, in which a secret could be a picture.
#[derive(PartialEq, Eq)]
enum Attachments {
    Absent,
    Present,
}

fn judge(subject: &str, body: &str, attachments: Attachments) -> bool {
    let whole = Marked::new(&format!("{subject}\n{body}"));
    let subject = Marked::new(subject);
    let announces_link = subject.mentions_lost_password || subject.has(&[LINK_PURPOSE]);
    // When the subject announces a secret, that may be anywhere and have any shape, even that of a
    // picture.
    let may_carry_it = whole.has(&[
        TOKEN_LINK, WORD_LINK, PLAIN_LINK, NUMBER, MIXED_CODE, REFERENCE,
    ]) || attachments == Attachments::Present;
    let is_announced = subject.has(&[SECRET_NAME]) || (announces_link && may_carry_it);
    is_announced
        || whole.holds_code()
        || whole.holds_labelled_code()
        || whole.holds_link()
        || whole.holds_short_token()
}

/// Whether `wanted` is among the words that [`holds_secret`] has judged.
pub fn mentions(message: &Message, wanted: &str) -> bool {
    let words = format!(
        "{}\n{}",
        message.subject().unwrap_or_default(),
        text::of_parts(message)
    );
    words.to_lowercase().contains(&wanted.to_lowercase())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::mail::message::parse;

    fn is_withheld(subject: &str, body: &str) -> bool {
        let kind = if body.starts_with('<') {
            "html"
        } else {
            "plain"
        };
        let message =
            format!("Subject: {subject}\nContent-Type: text/{kind}; charset=utf-8\n\n{body}\n");
        holds_secret(&parse(message.as_bytes()))
    }

    /// Each line of `samples` is `SUBJECT | BODY`, with `\n` for a line break.
    fn misjudged(samples: &str, expected: bool) -> Vec<&str> {
        let is_misjudged = |line: &&str| {
            let (subject, body) = line.split_once(" | ").unwrap();
            is_withheld(subject, &body.replace(r"\n", "\n")) != expected
        };
        samples.lines().filter(is_misjudged).collect()
    }

    #[test]
    fn mail_with_a_sign_in_secret_is_withheld() {
        assert_eq!(
            misjudged(include_str!("samples/secret.txt"), true),
            Vec::<&str>::new()
        );
    }

    #[test]
    fn ordinary_mail_stays_readable() {
        assert_eq!(
            misjudged(include_str!("samples/ordinary.txt"), false),
            Vec::<&str>::new()
        );
    }

    #[test]
    fn a_secret_is_found_in_any_part() {
        for part in [
            "Content-Type: text/html\n\n<p>Your code is <b>902114</b>",
            "Content-Type: application/octet-stream\n\
             Content-Transfer-Encoding: base64\n\nWW91ciBjb2RlIGlzIDkwMjExNA==",
            "Content-Type: message/rfc822\n\nSubject: 902114 is your code\n\nHello",
        ] {
            let message = format!(
                "Subject: Hi\nContent-Type: multipart/mixed; boundary=b\n\n\
                 --b\n\nSee this.\n--b\n{part}\n--b--\n"
            );
            assert!(holds_secret(&parse(message.as_bytes())), "{part}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 64,
            rng_seed: RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn no_surrounding_text_hides_a_code(
            before in "\\PC{0,80}",
            code in "[0-9]{4,8}",
            after in "\\PC{0,80}",
        ) {
            let body = format!("Hello {before}\n\nYour verification code is {code}\n\n{after}");
            prop_assert!(is_withheld("Hello", &body));
        }
    }
}
