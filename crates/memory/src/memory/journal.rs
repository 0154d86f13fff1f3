//! Writes what has happened in a chat into the memory: a raw timeline entry for each turn, the
//! chat's thread, and observations.
//!
//! Writing the same turns again changes nothing, so the caller may store its progress afterwards.

use dormouse_base::ChatId;
use dormouse_base::text::{clip, one_line, prefix};
use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;

use super::{Job, Memory};
use crate::error::Result;
use crate::note::format_frontmatter;
use crate::repository::Author;
use crate::text;

const THREADS_FOLDER: &str = "comms/chat";
/// Past this many bytes a thread goes on in another note.
const MAX_THREAD_BYTES: usize = 256 << 10;
const MAX_QUOTE_BYTES: usize = 16 << 10;
const MAX_LISTED_TOOLS: usize = 30;
/// How much of a chat's id stands in the names of its notes.
const SHORT_CHAT_ID: usize = 9;

/// One turn of a chat.
#[derive(Debug, Clone, Default)]
pub struct TurnRecord {
    /// The number of the turn's message in the chat.
    pub number: i64,
    /// When the turn began, in Unix milliseconds.
    pub time: i64,
    /// Who sent the message: the owner, or `schedule` and its like.
    pub from: String,
    pub message: String,
    /// The title of each tool call.
    pub tools: Vec<String>,
    pub answer: String,
    /// How the turn ended, if that was not well.
    pub failure: Option<String>,
}

/// A note that records a chat, or a part of a long one.
struct Thread {
    /// The note's name, without `.md`.
    name: String,
    text: String,
}

impl Thread {
    fn new(name: String, agent: &str, opening: &str) -> Self {
        let frontmatter = format_frontmatter(&name, "thread", &[], &format!("agent: {agent}\n"));
        let text = frontmatter + opening;
        Self { name, text }
    }

    /// The first thread of a chat, which is named after the chat's first message.
    fn first(chat: &ChatId, agent: &str, date: &str, turn: &TurnRecord) -> Self {
        let topic = text::slug(&turn.message, 40);
        let short_id = short_id_of(chat);
        let name = format!("{agent}--{topic}-{short_id}--{date}").replace("---", "--");
        let heading = format!("# {}\n", escaped_line(&turn.message, 80));
        Self::new(name, agent, &heading)
    }

    /// The thread in which this one goes on, from `turn`.
    fn sequel(&self, agent: &str, date: &str, turn: &TurnRecord) -> Self {
        let stem = self.name.rsplit_once("--").map_or("", |(stem, _date)| stem);
        let name = format!("{stem}--{date}-{:09}", turn.number);
        Self::new(
            name,
            agent,
            &format!("It goes on from [[{}]].\n", self.name),
        )
    }

    fn has(&self, turn: &TurnRecord) -> bool {
        self.text.contains(&format!(" ^turn-{}\n", turn.number))
    }

    fn append(&mut self, agent: &str, turn: &TurnRecord, time: DateTime) {
        let TurnRecord { from, number, .. } = turn;
        let when = time.strftime("%Y-%m-%d %H:%M");
        self.text += &format!("\n**{from}**, {when} ^turn-{number}\n\n");
        self.text += &block_quote(&turn.message);

        self.text += &format!("\n**{agent}**{}\n\n", failure_suffix(turn));
        for title in turn.tools.iter().take(MAX_LISTED_TOOLS) {
            self.text += &format!("- {}\n", escaped_line(title, 160));
        }
        self.text.push('\n');
        self.text += &block_quote(&turn.answer);
    }
}

/// The start of a chat's id, which stands for the chat in the names of its notes.
fn short_id_of(chat: &ChatId) -> &str {
    prefix(chat, SHORT_CHAT_ID)
}

fn thread_path(name: &str) -> String {
    format!("{THREADS_FOLDER}/{name}.md")
}

impl Memory {
    /// Records turns of a chat. `events` are JSON lines. The caller has taken secrets out of both.
    pub async fn journal(
        &self,
        chat: &ChatId,
        agent: &str,
        turns: &[TurnRecord],
        events: String,
    ) -> Result<()> {
        let Some(first) = turns.first() else {
            return Ok(());
        };
        let _derive = self.derive_lock.lock().await;
        let batch = format!("{chat}-{}", first.number);
        let mut result = self.queue_observations(first.time, &batch, events).await;
        if result.is_ok() {
            result = self.write_turns(chat, agent, turns).await;
        }
        self.track(Job::Journal, result)
    }

    /// Keeps what a long chat is shortened to, and returns the note's path. Each summary replaces
    /// the chat's last, which it has been made from.
    pub async fn keep_summary(&self, chat: &ChatId, agent: &str, summary: &str) -> Result<String> {
        let name = format!("{agent}--summary--{chat}");
        let path = thread_path(&name);
        let note = Thread::new(name, agent, &format!("{}\n", escape(summary.trim())));

        let mut changes = self.repository.new_changes()?;
        let _reservation = self.reserve(summary.len() as u64).await?;
        changes.write(&path, note.text)?;
        let message = "Summarise a long chat";
        self.repository
            .commit(&self.head(), Author::Agent(agent), message, changes)
            .await?;
        tracing::info!(memory = %self.id, %chat, bytes = summary.len(), "chat summary kept");
        Ok(path)
    }

    /// Commits those of `turns`, which is not empty, that the chat's thread lacks.
    async fn write_turns(&self, chat: &ChatId, agent: &str, turns: &[TurnRecord]) -> Result<()> {
        let head = self.head();
        let zone = self.zone();
        let mut changes = self.repository.new_changes()?;
        let latest = self.latest_thread(&head, chat).await?;

        let mut new_turns: Vec<&TurnRecord> = turns.iter().collect();
        if let Some(thread) = &latest {
            new_turns.retain(|turn| !thread.has(turn));
        }
        let Some(first) = new_turns.first() else {
            return Ok(());
        };
        let date = local_time(&turns[0], &zone)
            .strftime("%Y-%m-%d")
            .to_string();
        let mut thread = match latest {
            Some(thread) if thread.text.len() < MAX_THREAD_BYTES => thread,
            Some(full) => full.sequel(agent, &date, first),
            None => Thread::first(chat, agent, &date, first),
        };

        for turn in &new_turns {
            let time = local_time(turn, &zone);
            thread.append(agent, turn, time);

            let id = format!(
                "{}-{}-{}",
                time.strftime("%Y-%m-%dT%H%M%S"),
                short_id_of(chat),
                turn.number
            );
            let frontmatter = format_frontmatter(&id, "timeline", &[], "");
            let entry = timeline_entry(agent, turn, time, &thread.name);
            changes.write(format!("timeline/raw/{id}.md"), frontmatter + &entry)?;
        }

        let _reservation = self.reserve(0).await?;
        changes.write(thread_path(&thread.name), thread.text)?;
        let message = format!("Record a chat with {agent}");
        self.repository
            .commit(&head, Author::Server, &message, changes)
            .await?;
        tracing::debug!(memory = %self.id, turns = new_turns.len(), "turns recorded");
        Ok(())
    }

    /// The newest thread of a chat. Its name is looked for and not stored, since forgetting may
    /// change it.
    async fn latest_thread(&self, commit: &str, chat: &ChatId) -> Result<Option<Thread>> {
        let entries = self.folder(THREADS_FOLDER).await.unwrap_or_default();
        let marker = format!("{}--", short_id_of(chat));
        let latest = entries
            .iter()
            .filter_map(|entry| entry.name.strip_suffix(".md"))
            .filter(|name| name.contains(&marker))
            .max_by_key(|name| date_in_name(name));
        let Some(name) = latest else {
            return Ok(None);
        };

        let content = self.repository.read(commit, &thread_path(name)).await?;
        Ok(Some(Thread {
            name: name.to_owned(),
            text: String::from_utf8_lossy(&content.unwrap_or_default()).into_owned(),
        }))
    }
}

/// The last part of a thread's name: its date, and in a sequel its first turn too.
fn date_in_name(name: &str) -> &str {
    name.rsplit_once("--").map_or(name, |(_, date)| date)
}

fn local_time(turn: &TurnRecord, zone: &TimeZone) -> DateTime {
    let time = Timestamp::from_millisecond(turn.time).unwrap_or_default();
    time.to_zoned_datetime(zone.clone()).datetime()
}

/// One line for a turn, with a link to it in its thread.
fn timeline_entry(agent: &str, turn: &TurnRecord, time: DateTime, thread: &str) -> String {
    let TurnRecord { from, number, .. } = turn;
    let when = time.strftime("%Y-%m-%d %H:%M");
    let message = escaped_line(&turn.message, 300);
    let answer = escaped_line(&turn.answer, 300);
    let failure = failure_suffix(turn);
    let link = format!("[[{thread}#^turn-{number}]]");
    format!("- {when} {from} to {agent}: {message} → {answer}{failure} {link}\n")
}

fn failure_suffix(turn: &TurnRecord) -> String {
    match &turn.failure {
        Some(reason) => format!(" ({})", escaped_line(reason, 200)),
        None => String::new(),
    }
}

/// Escapes what was said in a chat, so that it makes no link and marks no turn.
fn escape(text: &str) -> String {
    let is_unprintable = |letter: char| letter.is_control() && !matches!(letter, '\n' | '\t');
    text.replace('[', "\\[")
        .replace(" ^", " \\^")
        .replace(is_unprintable, "")
}

fn escaped_line(text: &str, limit: usize) -> String {
    escape(&one_line(text, limit))
}

fn block_quote(text: &str) -> String {
    let text = escape(&clip(text.trim(), MAX_QUOTE_BYTES));
    text.lines().map(|line| format!("> {line}\n")).collect()
}
