//! The `code` tool, which finds a one-time code or a sign-in link in mail that has just come.

use std::collections::HashSet;
use std::time::Duration;

use async_imap::types::Fetch;
use dormouse_base::now;
use dormouse_base::text::prefix;
use jiff::Timestamp;
use serde_json::json;
use tokio::time::Instant;

use super::folder::INBOX;
use super::imap::Mailbox;
use super::message;
use crate::reply::{ConnectionError, Reply};
use crate::tool::{Input, Output};

const DEFAULT_MINUTES: u64 = 10;
const MAX_MINUTES: u64 = 24 * 60;
const DEFAULT_WAIT_SECONDS: u64 = 45;
const POLL_INTERVAL: Duration = Duration::from_secs(3);
const MESSAGES_PER_POLL: usize = 30;
const DAY_SECONDS: i64 = 86_400;

/// How much of a message's text is searched for a code.
const MAX_TEXT: usize = 32 * 1024;
const MAX_CUES: usize = 100;
/// The most bytes between a code and its cue.
const MAX_DISTANCE: usize = 160;
/// The most bytes between a code that looks like a year and its cue.
const MAX_YEAR_DISTANCE: usize = 20;
/// Most codes have six characters, so any other counts as this much further from its cue.
const ODD_LENGTH_PENALTY: usize = 30;

/// Words that say that a number nearby is a code.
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
/// Words after which a cue names a code that opens no account.
const HARMLESS_PREFIXES: [&str; 4] = ["zip ", "postal ", "promo ", "discount "];
/// Parts of a link that say that it signs in.
const LINK_CUES: [&str; 7] = [
    "verif", "confirm", "magic", "login", "signin", "sign-in", "token=",
];

/// Polls the inbox until a message has a code or a link, for `max_wait` at most.
///
/// The vault also gives arguments that the tool's schema does not have: `after` in Unix seconds,
/// the uids that it has `used`, and `needs_code` if a link will not do.
pub async fn wait(
    mailbox: &mut Mailbox,
    input: &Input,
    max_wait: Duration,
) -> Result<Reply, ConnectionError> {
    let minutes = input.number("minutes").unwrap_or(DEFAULT_MINUTES);
    let minutes = i64::try_from(minutes.min(MAX_MINUTES)).unwrap_or_default();
    let after = input.arguments["after"].as_i64();
    let since = after.unwrap_or(now() / 1000 - 60 * minutes);

    let wait_seconds = input.number("timeout").unwrap_or(DEFAULT_WAIT_SECONDS);
    let deadline = Instant::now() + Duration::from_secs(wait_seconds).min(max_wait);

    // IMAP searches by whole days, and the server's day may be another than ours.
    let day_before = Timestamp::from_second(since - DAY_SECONDS).unwrap_or_default();
    let query = format!("SINCE {}", day_before.strftime("%d-%b-%Y"));

    let used = input.arguments["used"].clone();
    let mut seen: HashSet<u64> = serde_json::from_value(used).unwrap_or_default();
    loop {
        let headers = mailbox
            .search_headers(INBOX, &query, MESSAGES_PER_POLL)
            .await?;
        for header in headers {
            let uid = u64::from(header.uid.unwrap_or_default());
            let is_new = seen.insert(uid);
            if is_new
                && has_come_since(&header, since)
                && let Some(reply) = look_in(mailbox, uid, &header, input).await
            {
                return Ok(reply);
            }
        }

        if Instant::now() + POLL_INTERVAL > deadline {
            let reason = format!("no mail with a code has come in the last {minutes} minutes");
            return Err(ConnectionError::Failed(reason));
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

fn has_come_since(fetched: &Fetch, since: i64) -> bool {
    let arrival = fetched.internal_date();
    arrival.is_some_and(|arrival| arrival.timestamp() >= since)
}

/// The code or link in one message, if that is from the wanted sender and can be fetched.
async fn look_in(mailbox: &mut Mailbox, uid: u64, fetched: &Fetch, input: &Input) -> Option<Reply> {
    let header = message::parse(fetched.header().unwrap_or_default());
    let sender = message::sender(&header);
    if !is_from(&sender, input.text("from")) {
        return None;
    }
    let bytes = mailbox.fetch_message(INBOX, uid).await.ok()?;

    let subject = header.subject();
    let body = message::body(&message::parse(&bytes));
    let text = format!("{}\n{body}", subject.unwrap_or_default());
    let code = code_in(&text);
    let link = link_in(&text);
    let secret = match &code {
        Some(code) => code.as_str(),
        None if input.flag("needs_code") => return None,
        None => link?,
    };

    let value = json!({"code": code, "link": link, "from": sender, "subject": subject, "uid": uid});
    Some(Reply {
        output: Output::new(secret, value),
        secret_message: Some(message::identify(INBOX, uid, &bytes)),
    })
}

/// Whether an address is the wanted one, or is in the wanted domain or below it.
///
/// The name beside an address never counts, since anyone may choose that.
fn is_from(address: &str, wanted: &str) -> bool {
    let address = address.to_lowercase();
    let wanted = wanted.trim().trim_start_matches('@').to_lowercase();
    if wanted.is_empty() || address == wanted {
        return true;
    }
    match address.strip_suffix(&wanted) {
        Some(start) => start.ends_with(['@', '.']) && start.contains('@'),
        None => false,
    }
}

fn link_in(text: &str) -> Option<&str> {
    text.split(|letter: char| letter.is_whitespace() || "<>()\"".contains(letter))
        .filter(|word| word.starts_with("https://"))
        .find(|link| {
            let link = link.to_lowercase();
            LINK_CUES.iter().any(|cue| link.contains(cue))
        })
}

/// The likeliest code in a text, which is the one nearest to a cue.
fn code_in(text: &str) -> Option<String> {
    let text = prefix(text, MAX_TEXT);
    let cues = cue_offsets(text);

    let mut candidates = Vec::new();
    for word in text.split(|letter: char| !letter.is_ascii_alphanumeric()) {
        let start = word.as_ptr().addr() - text.as_ptr().addr();
        let Some(code) = code_at(text, start, word) else {
            continue;
        };
        let distance = cues.iter().map(|cue| cue.abs_diff(start)).min()?;
        if let Some(rank) = rank(&code, distance) {
            candidates.push((rank, code));
        }
    }
    let (_rank, code) = candidates.into_iter().min()?;
    Some(code)
}

fn cue_offsets(text: &str) -> Vec<usize> {
    let text = text.to_ascii_lowercase();
    let mut offsets = Vec::new();
    for cue in CUES {
        for (offset, _) in text.match_indices(cue) {
            let before = &text[..offset];
            let starts_word = !before.ends_with(|letter: char| letter.is_ascii_alphabetic());
            let is_harmless = HARMLESS_PREFIXES.iter().any(|word| before.ends_with(word));
            // "code" also counts at the end of a word, as in "passcode".
            if (starts_word || cue == "code") && !is_harmless {
                offsets.push(offset);
            }
        }
    }
    offsets.truncate(MAX_CUES);
    offsets
}

/// The code that begins with `word` at the offset `start`, if that has the shape of one.
fn code_at(text: &str, start: usize, word: &str) -> Option<String> {
    let before = &text[..start];
    let mut after = &text[start + word.len()..];
    let mut code = word.to_owned();

    // `123 456` and `123-456` are one code.
    if is_three_digits(word)
        && let Some(unseparated) = after.strip_prefix([' ', '-'])
        && let Some((second_half, rest)) = unseparated.split_at_checked(3)
        && is_three_digits(second_half)
    {
        code += second_half;
        after = rest;
    }

    let has_shape = (4..=10).contains(&code.len())
        && code.contains(|letter: char| letter.is_ascii_digit())
        && !code.contains(|letter: char| letter.is_ascii_lowercase());
    if !has_shape || continues_before(before) || continues_after(after) {
        return None;
    }
    Some(code)
}

fn is_three_digits(text: &str) -> bool {
    text.len() == 3 && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// Whether the text before a word makes it part of a price, a reference, a URL or a date.
fn continues_before(before: &str) -> bool {
    if let Some(before_hyphen) = before.strip_suffix('-') {
        return before_hyphen.ends_with(|letter: char| letter.is_ascii_digit());
    }
    before.ends_with(['#', '$', '€', '£', '/', '=', '+', '%', '_', '.'])
}

/// Whether the text after a word makes it part of something longer, such as a date or a time.
fn continues_after(after: &str) -> bool {
    match after.strip_prefix(['-', '.', ',', '/', ':']) {
        Some(rest) => rest.starts_with(|letter: char| letter.is_ascii_digit()),
        None => after.starts_with(|letter: char| letter.is_ascii_alphanumeric()),
    }
}

/// Ranks a code at this distance from its cue. Lower is likelier, and `None` is too far away.
fn rank(code: &str, mut distance: usize) -> Option<usize> {
    let looks_like_year = code.len() == 4 && (code.starts_with("19") || code.starts_with("20"));
    if looks_like_year {
        distance += MAX_DISTANCE - MAX_YEAR_DISTANCE;
    }
    if distance > MAX_DISTANCE {
        return None;
    }
    let penalty = if code.len() == 6 {
        0
    } else {
        ODD_LENGTH_PENALTY
    };
    Some(distance + penalty)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_code_is_told_from_the_numbers_around_it() {
        for (text, code) in [
            (
                "Order #48213 of 2026-12-24. Your verification code is 902114. © 2026",
                "902114",
            ),
            ("G-553901 is your Google verification code", "553901"),
            ("Your code:\n\n**123 456**\n\nCall 555-123-4567", "123456"),
            ("您的验证码是4821,五分钟内有效", "4821"),
            ("Enter the code X7K2P9 within 10 minutes", "X7K2P9"),
        ] {
            assert_eq!(code_in(text).as_deref(), Some(code), "{text}");
        }
    }

    #[test]
    fn an_ordinary_number_is_no_code() {
        assert_eq!(code_in("Shipping to zip code 94107 costs $1200."), None);
        assert_eq!(code_in("Lunch at 1230?"), None);
    }

    #[test]
    fn a_sender_is_matched_by_a_whole_domain() {
        assert!(is_from("no-reply@mail.bank.test", "bank.test"));
        assert!(!is_from("x@evilbank.test", "bank.test"));
        assert!(!is_from("bank.test@evil.test", "bank.test"));
    }
}
