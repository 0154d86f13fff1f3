//! Finds a one-time code in mail that has just come.

use std::collections::HashSet;
use std::time::Duration;

use serde_json::json;
use tokio::time::Instant;

use super::imap::Mailbox;
use super::{Reply, message};
use crate::mcp::Trouble;
use crate::{Input, Output};

const LOOK_EVERY: Duration = Duration::from_secs(3);
const MAX_TEXT: usize = 32 * 1024;
/// In bytes, between a code and the word that says what it is.
const REACH: usize = 160;
const CUES: [&str; 12] = [
    "code",
    "otp",
    "pin",
    "one-time",
    "verif",
    "código",
    "codice",
    "kod",
    "код",
    "验证码",
    "コード",
    "인증",
];
const LINK_CUES: [&str; 7] = [
    "verif", "confirm", "magic", "login", "signin", "sign-in", "token=",
];

/// The likeliest is the one nearest to a word for it. `123 456` and `123-456` are one code.
fn code_in(text: &str) -> Option<String> {
    let text = &text[..text.floor_char_boundary(MAX_TEXT)];
    let lower = text.to_ascii_lowercase();
    let starts_word =
        |at: usize| !lower[..at].ends_with(|letter: char| letter.is_ascii_alphabetic());
    let is_cue = |(at, cue): &(usize, &str)| {
        (*cue == "code" || starts_word(*at))
            && !["zip ", "postal ", "promo ", "discount "]
                .iter()
                .any(|word| lower[..*at].ends_with(word))
    };
    let cues: Vec<_> = CUES
        .iter()
        .flat_map(|cue| lower.match_indices(cue))
        .filter(is_cue)
        .map(|(at, _)| at)
        .take(100)
        .collect();
    let words = text
        .split(|letter: char| !letter.is_ascii_alphanumeric())
        .filter(|word| !word.is_empty());
    let candidate = |word: &str| {
        let start = word.as_ptr().addr() - text.as_ptr().addr();
        let (before, mut after, mut code) =
            (&text[..start], &text[start + word.len()..], word.to_owned());
        let half = after
            .strip_prefix([' ', '-'])
            .and_then(|rest| rest.get(..3).zip(rest.get(3..)));
        if let Some((half, rest)) = half.filter(|(half, _)| {
            word.len() == 3
                && format!("{word}{half}")
                    .bytes()
                    .all(|byte| byte.is_ascii_digit())
        }) {
            (code, after) = (code + half, rest);
        }
        let mut next = after.chars();
        let goes_on = match (next.next(), next.next()) {
            (Some('-' | '.' | ',' | '/' | ':'), Some(more)) => more.is_ascii_digit(),
            (letter, _) => letter.is_some_and(|letter| letter.is_ascii_alphanumeric()),
        };
        let is_part = goes_on
            || before.ends_with(['#', '$', '€', '£', '/', '=', '+', '%', '_', '.'])
            || before
                .strip_suffix('-')
                .is_some_and(|before| before.ends_with(|letter: char| letter.is_ascii_digit()));
        let is_year =
            code.len() == 4 && ["19", "20"].iter().any(|century| code.starts_with(century));
        let fits = (4..=10).contains(&code.len())
            && code.contains(|letter: char| letter.is_ascii_digit())
            && !code.contains(|letter: char| letter.is_ascii_lowercase());
        let distance = cues.iter().map(|cue| cue.abs_diff(start)).min()?
            + if is_year { REACH - 20 } else { 0 };
        (fits && !is_part && distance <= REACH)
            .then_some((distance + if code.len() == 6 { 0 } else { 30 }, code))
    };
    words.filter_map(candidate).min().map(|(_, code)| code)
}

fn link_in(text: &str) -> Option<&str> {
    let links = text
        .split(|letter: char| letter.is_whitespace() || "<>()\"".contains(letter))
        .filter(|word| word.starts_with("https://"));
    links.into_iter().find(|link| {
        LINK_CUES
            .iter()
            .any(|cue| link.to_lowercase().contains(cue))
    })
}

/// By the address, and never by the name beside it, which anyone may choose.
fn is_from(address: &str, wanted: &str) -> bool {
    let (address, wanted) = (
        address.to_lowercase(),
        wanted.trim().trim_start_matches('@').to_lowercase(),
    );
    wanted.is_empty()
        || address == wanted
        || address
            .strip_suffix(&wanted)
            .is_some_and(|rest| rest.ends_with(['@', '.']) && rest.contains('@'))
}

/// `after`, `used` and `needs_code` are arguments that only the vault gives.
pub async fn wait(
    mailbox: &mut Mailbox,
    input: &Input,
    longest: Duration,
) -> Result<Reply, Trouble> {
    let minutes =
        i64::try_from(input.number("minutes").unwrap_or(10).min(1440)).unwrap_or_default();
    let since = input.arguments["after"]
        .as_i64()
        .unwrap_or(dormouse_base::now() / 1000 - 60 * minutes);
    let mut seen: HashSet<u64> =
        serde_json::from_value(input.arguments["used"].clone()).unwrap_or_default();
    let deadline =
        Instant::now() + Duration::from_secs(input.number("timeout").unwrap_or(45)).min(longest);
    // The server's day may be another than ours.
    let query = format!(
        "SINCE {}",
        jiff::Timestamp::from_second(since - 86_400)
            .unwrap_or_default()
            .strftime("%d-%b-%Y")
    );
    loop {
        for found in mailbox.search("INBOX", &query, 30).await? {
            let (uid, header) = (
                u64::from(found.uid.unwrap_or_default()),
                message::parse(found.header().unwrap_or_default()),
            );
            let sender = message::sender(&header);
            if !seen.insert(uid)
                || found
                    .internal_date()
                    .is_none_or(|came| came.timestamp() < since)
                || !is_from(&sender, input.text("from"))
            {
                continue;
            }
            let Ok(bytes) = mailbox.whole("INBOX", uid).await else {
                continue;
            };
            let text = format!(
                "{}\n{}",
                header.subject().unwrap_or_default(),
                message::body(&message::parse(&bytes))
            );
            let (code, link) = (code_in(&text), link_in(&text));
            if let Some(either) = code
                .as_deref()
                .or(link.filter(|_| !input.flag("needs_code")))
            {
                let value = json!({"code": code, "link": link, "from": sender, "subject": header.subject(), "uid": uid});
                let secret_message = Some(message::identify("INBOX", uid, &bytes));
                return Ok(Reply {
                    output: Output::new(either, value),
                    secret_message,
                });
            }
        }
        if Instant::now() + LOOK_EVERY > deadline {
            return Err(Trouble::Failed(format!(
                "no mail with a code has come in the last {minutes} minutes"
            )));
        }
        tokio::time::sleep(LOOK_EVERY).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_code_is_told_from_the_numbers_around_it() {
        for (text, code) in [
            (
                "Order #48213 of 2026-12-24. Your verification code is 902114. © 2026",
                Some("902114"),
            ),
            ("G-553901 is your Google verification code", Some("553901")),
            (
                "Your code:\n\n**123 456**\n\nCall 555-123-4567",
                Some("123456"),
            ),
            ("您的验证码是4821,五分钟内有效", Some("4821")),
            ("Enter the code X7K2P9 within 10 minutes", Some("X7K2P9")),
            ("Shipping to zip code 94107 costs $1200.", None),
            ("Lunch at 1230?", None),
        ] {
            assert_eq!(code_in(text).as_deref(), code, "{text}");
        }
        assert_eq!(
            [
                "no-reply@mail.bank.test",
                "x@evilbank.test",
                "bank.test@evil.test"
            ]
            .map(|from| is_from(from, "bank.test")),
            [true, false, false]
        );
    }
}
