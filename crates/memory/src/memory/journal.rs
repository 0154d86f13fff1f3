//! Writes what has happened in a chat into the memory: a raw entry for each turn, the chat's thread, and observations.
//!
//! Writing the same turns again changes nothing, so the caller may store its progress afterwards.

use jiff::Timestamp;

use crate::{Author, Memory, Result, text};

const THREADS: &str = "comms/chat";
/// Past this a thread goes on in another note.
const MAX_THREAD: usize = 256 << 10;
const MAX_PART: usize = 16 << 10;

#[derive(Debug, Clone, Default)]
pub struct Turn {
    /// Its message's number in the chat.
    pub number: i64,
    /// In Unix milliseconds.
    pub time: i64,
    /// The owner, or `schedule` and its like.
    pub from: String,
    pub message: String,
    pub tools: Vec<String>,
    pub answer: String,
    /// How it ended, if that was not well.
    pub trouble: Option<String>,
}

pub fn frontmatter(id: &str, kind: &str, aliases: &[String], more: &str) -> String {
    format!(
        "---\nid: {}\ntype: {kind}\naliases: {}\n{more}---\n",
        serde_json::json!(id),
        serde_json::json!(aliases)
    )
}

/// What was said makes no link, and marks no turn.
pub fn inert(text: &str) -> String {
    text.replace('[', "\\[").replace(" ^", " \\^").replace(
        |letter: char| letter.is_control() && !"\n\t".contains(letter),
        "",
    )
}

fn quote(text: &str) -> String {
    inert(&text::clip(text.trim(), MAX_PART))
        .lines()
        .map(|line| format!("> {line}\n"))
        .collect()
}

impl Memory {
    /// `events` are JSON lines. The caller has taken secrets out of all of it.
    pub async fn journal(
        &self,
        chat: &str,
        agent: &str,
        turns: &[Turn],
        events: String,
    ) -> Result<()> {
        let Some(first) = turns.first() else {
            return Ok(());
        };
        let _deriving = self.deriving.lock().await;
        let written = async {
            self.observe(first.time, &format!("{chat}-{}", first.number), events)
                .await?;
            self.write_turns(&chat[..chat.floor_char_boundary(9)], agent, turns)
                .await
        };
        self.note("the timeline is behind", written.await)
    }

    /// Keeps what a long chat is shortened to. Each one replaces the chat's last, which it has been made from.
    pub async fn keep_summary(&self, chat: &str, agent: &str, summary: &str) -> Result<String> {
        let (id, mut changes) = (
            format!("{agent}--summary--{chat}"),
            self.repository.changes()?,
        );
        let path = format!("{THREADS}/{id}.md");
        let _room = self.take_room(summary.len() as u64).await?;
        changes.write(
            &path,
            frontmatter(&id, "thread", &[], &format!("agent: {agent}\n"))
                + &inert(summary.trim())
                + "\n",
        )?;
        self.repository
            .change(
                &self.head(),
                Author::Agent(agent),
                "Summarise a long chat",
                changes,
            )
            .await
            .map(|_| path)
    }

    async fn write_turns(&self, chat: &str, agent: &str, turns: &[Turn]) -> Result<()> {
        let (head, zone, mut changes) = (self.head(), self.zone(), self.repository.changes()?);
        let local = |turn: &Turn| {
            Timestamp::from_millisecond(turn.time)
                .unwrap_or_default()
                .to_zoned_datetime(zone.clone())
        };
        // Its name is looked for and not stored, since forgetting may change it.
        let (mark, date) = (
            format!("{chat}--"),
            local(&turns[0]).strftime("%Y-%m-%d").to_string(),
        );
        let names = self
            .folder(THREADS)
            .await
            .unwrap_or_default()
            .into_iter()
            .filter_map(|entry| Some(entry.name.strip_suffix(".md")?.to_owned()));
        let last = names
            .filter(|name| name.contains(&mark))
            .max_by_key(|name| name.rsplit("--").next().map(str::to_owned));
        let had = match &last {
            Some(name) => self
                .repository
                .read_text(&head, &format!("{THREADS}/{name}.md"))
                .await?
                .unwrap_or_default(),
            None => String::new(),
        };
        let turns: Vec<_> = turns
            .iter()
            .filter(|turn| !had.contains(&format!(" ^turn-{}\n", turn.number)))
            .collect();
        let Some(first) = turns.first() else {
            return Ok(());
        };
        let start = |name: String, lead: String| {
            (
                frontmatter(&name, "thread", &[], &format!("agent: {agent}\n")) + &lead,
                name,
            )
        };
        let (mut thread, name) = match last {
            Some(name) if had.len() < MAX_THREAD => (had, name),
            Some(name) => start(
                format!(
                    "{}--{date}-{:09}",
                    name.rsplit_once("--").map_or("", |(stem, _)| stem),
                    first.number
                ),
                format!("It goes on from [[{name}]].\n"),
            ),
            None => start(
                format!("{agent}--{}-{mark}{date}", text::slug(&first.message, 40))
                    .replace("---", "--"),
                format!("# {}\n", inert(&text::one_line(&first.message, 80))),
            ),
        };
        for turn in &turns {
            let (time, trouble) = (
                local(turn),
                turn.trouble
                    .as_ref()
                    .map(|why| format!(" ({})", inert(&text::one_line(why, 200))))
                    .unwrap_or_default(),
            );
            let (when, tools) = (
                time.strftime("%Y-%m-%d %H:%M"),
                turn.tools
                    .iter()
                    .take(30)
                    .map(|title| format!("- {}\n", inert(&text::one_line(title, 160)))),
            );
            thread += &format!(
                "\n**{}**, {when} ^turn-{}\n\n{}\n**{agent}**{trouble}\n\n{}\n{}",
                turn.from,
                turn.number,
                quote(&turn.message),
                tools.collect::<String>(),
                quote(&turn.answer)
            );
            let id = format!(
                "{}-{chat}-{}",
                time.strftime("%Y-%m-%dT%H%M%S"),
                turn.number
            );
            let [message, answer] =
                [&turn.message, &turn.answer].map(|text| inert(&text::one_line(text, 300)));
            let entry = format!(
                "- {when} {} to {agent}: {message} → {answer}{trouble} [[{name}#^turn-{}]]\n",
                turn.from, turn.number
            );
            changes.write(
                format!("timeline/raw/{id}.md"),
                frontmatter(&id, "timeline", &[], "") + &entry,
            )?;
        }
        let _room = self.take_room(0).await?;
        changes.write(format!("{THREADS}/{name}.md"), thread)?;
        self.repository
            .change(
                &head,
                Author::Server,
                &format!("Record a chat with {agent}"),
                changes,
            )
            .await
            .map(drop)
    }
}
