//! Lists and searches a folder.
//!
//! Invariant: what an agent is shown does not depend on the withheld parts of any message.
//! Otherwise it could guess a code digit by digit, by searching for each guess.

use async_imap::types::{Fetch, Flag};
use jiff::civil::Date;
use serde_json::{Value, json};

use super::imap::{MAX_MESSAGE_BYTES, Mailbox, quote};
use super::{holds_secret, message, screen};
use crate::reply::{Audience, ConnectionError};
use crate::tool::{Input, Output};

const DEFAULT_LIMIT: u64 = 20;
const MAX_LIMIT: u64 = 200;
/// How much of each message is screened for a list. Text comes before attachments, so this is
/// nearly always all of it.
const SCREENED_BYTES: u32 = 128 * 1024;
/// How many of the newest messages are screened before any search, whether they match or not.
const ALWAYS_SCREENED: usize = 20;
/// The options that search parts of a message which may be withheld.
const CONTENT_OPTIONS: [&str; 3] = ["to", "subject", "text"];

/// Carries out the `list` tool.
pub async fn list(
    mailbox: &mut Mailbox,
    folder: &str,
    input: &Input,
    reader: Audience,
) -> Result<Output, ConnectionError> {
    let query = search_query(input)?;
    let limit = input.number("limit").unwrap_or(DEFAULT_LIMIT);
    let limit = usize::try_from(limit.min(MAX_LIMIT)).unwrap_or_default();

    let entries = match reader {
        Audience::Owner => {
            let headers = mailbox.search_headers(folder, &query, limit).await?;
            headers.iter().map(entry_for_owner).collect()
        }
        Audience::Agent => {
            mailbox.examine(folder).await?;
            screened_entries(mailbox, &query, input, limit).await?
        }
    };
    Ok(Output::list(entries, "No message matches."))
}

fn search_query(input: &Input) -> Result<String, ConnectionError> {
    let scope = if input.flag("unread") {
        "UNSEEN"
    } else {
        "ALL"
    };
    let mut query = scope.to_owned();
    for option in ["from", "to", "subject", "text"] {
        if let Some(text) = input.maybe(option) {
            query += &format!(" {} {}", option.to_uppercase(), quote(text));
        }
    }
    if let Some(text) = input.maybe("since") {
        let Ok(date) = text.trim().parse::<Date>() else {
            return Err(ConnectionError::failed("write `--since` as 2026-12-31"));
        };
        query += &format!(" SINCE {}", date.strftime("%d-%b-%Y"));
    }
    Ok(query)
}

fn uid_of(fetched: &Fetch) -> u64 {
    fetched.uid.unwrap_or_default().into()
}

fn entry_for_owner(fetched: &Fetch) -> Value {
    let header = fetched.header().unwrap_or_default();
    with_unread_flag(message::summary(uid_of(fetched), header), fetched)
}

fn with_unread_flag(mut summary: Value, fetched: &Fetch) -> Value {
    let is_unread = fetched.flags().all(|flag| flag != Flag::Seen);
    summary["unread"] = json!(is_unread);
    summary
}

/// The entries that an agent may see, of the messages in the open folder that match.
async fn screened_entries(
    mailbox: &mut Mailbox,
    query: &str,
    input: &Input,
    limit: usize,
) -> Result<Vec<Value>, ConnectionError> {
    let searches_content = CONTENT_OPTIONS
        .iter()
        .any(|option| input.maybe(option).is_some());
    let mut matches = mailbox.search(query).await?;
    if searches_content {
        // Fetching a message only when it matched would give the match away by the time that the
        // search takes.
        let secret_uids = recent_secrets(mailbox).await?;
        matches.retain(|uid| !secret_uids.contains(uid));
    }

    // Older matches take the place of those that are left out, so the length of the list says
    // nothing either.
    let mut entries = Vec::new();
    let mut remaining = matches.as_slice();
    while entries.len() < limit && !remaining.is_empty() {
        let batch_size = remaining.len().min(limit - entries.len());
        let (batch, rest) = remaining.split_at(batch_size);
        remaining = rest;

        let beginnings = mailbox.fetch_beginnings(batch, SCREENED_BYTES).await?;
        for fetched in beginnings {
            let uid = uid_of(&fetched);
            let bytes = fetched.body().unwrap_or_default();
            let summary = if !is_withheld(mailbox, &fetched, input.maybe("text")).await? {
                message::summary(uid, bytes)
            } else if !searches_content && sender_contains(bytes, input.text("from")) {
                message::withheld_summary(uid, bytes)
            } else {
                continue;
            };
            entries.push(with_unread_flag(summary, &fetched));
        }
    }
    Ok(entries)
}

/// Matches the address alone. The server also matches the sender's name, which is withheld.
fn sender_contains(bytes: &[u8], wanted: &str) -> bool {
    let sender = message::sender(&message::parse(bytes));
    sender.to_lowercase().contains(&wanted.to_lowercase())
}

fn is_cut_short(beginning: &Fetch) -> bool {
    let bytes = beginning.body().unwrap_or_default();
    bytes.len() >= SCREENED_BYTES as usize
}

/// The beginning of a message, in a form that can be parsed even if it is cut short.
fn parsable_bytes(beginning: &Fetch) -> Vec<u8> {
    let bytes = beginning.body().unwrap_or_default();
    if is_cut_short(beginning) {
        message::close_last_part(bytes)
    } else {
        bytes.to_vec()
    }
}

/// The uids of those among the newest messages that hold a secret.
async fn recent_secrets(mailbox: &mut Mailbox) -> Result<Vec<u32>, ConnectionError> {
    let mut recent = mailbox.search("ALL").await?;
    recent.truncate(ALWAYS_SCREENED);
    let beginnings = mailbox.fetch_beginnings(&recent, SCREENED_BYTES).await?;

    let mut uids = Vec::new();
    for fetched in beginnings {
        if holds_secret(&parsable_bytes(&fetched)).await {
            uids.extend(fetched.uid);
        }
    }
    Ok(uids)
}

/// Screens a message by its beginning. If the server has found the text `searched` further on, the
/// whole message is screened.
async fn is_withheld(
    mailbox: &mut Mailbox,
    beginning: &Fetch,
    searched: Option<&str>,
) -> Result<bool, ConnectionError> {
    let bytes = parsable_bytes(beginning);
    if holds_secret(&bytes).await {
        return Ok(true);
    }
    let matched_further_on = is_cut_short(beginning)
        && searched.is_some_and(|text| !screen::mentions(&message::parse(&bytes), text));
    if !matched_further_on {
        return Ok(false);
    }

    let uids = beginning.uid.as_slice();
    let whole = mailbox.fetch_beginnings(uids, MAX_MESSAGE_BYTES).await?;
    match whole.first().and_then(Fetch::body) {
        Some(bytes) => Ok(holds_secret(bytes).await),
        None => Ok(true),
    }
}
