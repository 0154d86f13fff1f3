//! Lists and searches a folder.
//!
//! Invariant: what an agent is shown does not depend on the withheld parts of any message. Otherwise it could guess a
//! code digit by digit, by searching for each guess.

use async_imap::types::{Fetch, Flag};
use serde_json::Value;

use super::imap::{MAX_MESSAGE, Mailbox, quoted};
use super::{Reader, message, screen};
use crate::mcp::Trouble;
use crate::{Input, Output};

const USUAL_LIMIT: u64 = 20;
const MAX_LIMIT: u64 = 200;
/// How much of each message is screened for a list. Text comes before attachments, so this is nearly always all of it.
const SCREENED_BYTES: u32 = 128 * 1024;
/// How many of the newest messages are screened before any search, whether they match or not.
const RECENT: usize = 20;

fn query(input: &Input) -> Result<String, Trouble> {
    let mut query = if input.flag("unread") {
        "UNSEEN"
    } else {
        "ALL"
    }
    .to_owned();
    for key in ["from", "to", "subject", "text"] {
        if let Some(text) = input.maybe(key) {
            query += &format!(" {} {}", key.to_uppercase(), quoted(text));
        }
    }
    if let Some(date) = input.maybe("since") {
        let date: jiff::civil::Date = date
            .trim()
            .parse()
            .map_err(|_| Trouble::failed("write `--since` as 2026-12-31"))?;
        query += &format!(" SINCE {}", date.strftime("%d-%b-%Y"));
    }
    Ok(query)
}

fn uid(fetched: &Fetch) -> u64 {
    fetched.uid.unwrap_or_default().into()
}

fn with_flags(mut entry: Value, fetched: &Fetch) -> Value {
    entry["unread"] = fetched.flags().all(|flag| flag != Flag::Seen).into();
    entry
}

pub async fn list(
    mailbox: &mut Mailbox,
    folder: &str,
    input: &Input,
    reader: Reader,
) -> Result<Output, Trouble> {
    let query = query(input)?;
    let limit = usize::try_from(input.number("limit").unwrap_or(USUAL_LIMIT).min(MAX_LIMIT))
        .unwrap_or_default();
    let entries = match reader {
        Reader::Owner => {
            let found = mailbox.search(folder, &query, limit).await?;
            let entry = |one: &Fetch| {
                with_flags(
                    message::heading(uid(one), one.header().unwrap_or_default()),
                    one,
                )
            };
            found.iter().map(entry).collect()
        }
        Reader::Agent => {
            mailbox.examine(folder).await?;
            screened_entries(mailbox, &query, input, limit).await?
        }
    };
    Ok(Output::list(entries, "No message matches."))
}

async fn screened_entries(
    mailbox: &mut Mailbox,
    query: &str,
    input: &Input,
    limit: usize,
) -> Result<Vec<Value>, Trouble> {
    let searches_content = ["to", "subject", "text"]
        .into_iter()
        .any(|key| input.maybe(key).is_some());
    let mut matches = mailbox.newest_first(query).await?;
    if searches_content {
        // Fetching a message only when it matched would give the match away by the time that the search takes.
        let secret = recent_secrets(mailbox).await?;
        matches.retain(|uid| !secret.contains(uid));
    }

    // Older matches take the place of those that are left out, so the length of the list says nothing either.
    let mut entries = Vec::new();
    let mut remaining = matches.as_slice();
    while entries.len() < limit && !remaining.is_empty() {
        let (batch, rest) = remaining.split_at(remaining.len().min(limit - entries.len()));
        remaining = rest;
        let beginnings = mailbox.beginnings(batch, SCREENED_BYTES).await?;
        for fetched in beginnings {
            let bytes = fetched.body().unwrap_or_default();
            if !is_withheld(mailbox, &fetched, input.maybe("text")).await? {
                entries.push(with_flags(message::heading(uid(&fetched), bytes), &fetched));
            } else if !searches_content && has_in_address(bytes, input.text("from")) {
                entries.push(with_flags(
                    message::withheld_heading(uid(&fetched), bytes),
                    &fetched,
                ));
            }
        }
    }
    Ok(entries)
}

/// The server also matches `--from` against the sender's name, which is withheld.
fn has_in_address(bytes: &[u8], wanted: &str) -> bool {
    message::sender(&message::parse(bytes))
        .to_lowercase()
        .contains(&wanted.to_lowercase())
}

fn is_cut(beginning: &Fetch) -> bool {
    beginning
        .body()
        .is_some_and(|bytes| bytes.len() >= SCREENED_BYTES as usize)
}

fn parsable(beginning: &Fetch) -> Vec<u8> {
    let bytes = beginning.body().unwrap_or_default();
    if is_cut(beginning) {
        message::close_last_part(bytes)
    } else {
        bytes.to_vec()
    }
}

async fn recent_secrets(mailbox: &mut Mailbox) -> Result<Vec<u32>, Trouble> {
    let mut recent = mailbox.newest_first("ALL").await?;
    recent.truncate(RECENT);
    let beginnings = mailbox.beginnings(&recent, SCREENED_BYTES).await?;
    let mut secret = Vec::new();
    for fetched in beginnings {
        if super::holds_secret(&parsable(&fetched)).await {
            secret.extend(fetched.uid);
        }
    }
    Ok(secret)
}

/// `beginning` is the start of a message, in which the server has found the text `searched` if that is given.
async fn is_withheld(
    mailbox: &mut Mailbox,
    beginning: &Fetch,
    searched: Option<&str>,
) -> Result<bool, Trouble> {
    let bytes = parsable(beginning);
    if super::holds_secret(&bytes).await {
        return Ok(true);
    }
    let matched_further_on = is_cut(beginning)
        && searched.is_some_and(|text| !screen::mentions(&message::parse(&bytes), text));
    if !matched_further_on {
        return Ok(false);
    }
    let whole = mailbox
        .beginnings(beginning.uid.as_slice(), MAX_MESSAGE)
        .await?;
    match whole.first().and_then(Fetch::body) {
        Some(bytes) => Ok(super::holds_secret(bytes).await),
        None => Ok(true),
    }
}
