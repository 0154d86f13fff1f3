//! Ranked search, with snippets.

use std::collections::HashSet;

use crate::note::{self, Note};
use crate::{Error, Memory, Result, links, text};

const MAX_TERMS: usize = 64;
const MAX_HITS: u32 = 200;
const SNIPPET: usize = 200;
/// A word in a note's name, title or aliases counts for this many in its text.
const QUERY: &str = "SELECT path, note, text, score FROM
    (SELECT rowid, -bm25(words, 8.0, 1.0) AS score FROM words WHERE words MATCH $1 ORDER BY score DESC LIMIT $2) AS best
    JOIN files ON id = best.rowid JOIN texts ON file = id ORDER BY score DESC, path";

#[derive(Debug, Clone)]
pub struct Hit {
    pub id: String,
    pub path: String,
    pub score: f64,
    pub snippet: String,
    pub(crate) text: String,
}

/// What is in quotes, or has no space in it, is a phrase. None holds anything that the index would take for syntax.
fn phrases(query: &str) -> Vec<String> {
    let parts = query.split(['"', '“', '”']).enumerate();
    let pieces = parts.flat_map(|(place, part)| {
        if place % 2 == 1 {
            vec![part]
        } else {
            part.split_whitespace().collect()
        }
    });
    let mut seen = HashSet::new();
    pieces
        .map(text::words)
        .filter(|phrase| !phrase.is_empty() && seen.insert(phrase.clone()))
        .take(MAX_TERMS)
        .collect()
}

/// A long run of Chinese or Japanese is a sentence, which is better looked for two letters at a time.
fn loosened(phrases: &[String]) -> Vec<String> {
    let parts = |phrase: &String| match phrase.split(' ').collect::<Vec<_>>() {
        words if words.len() > 2 => words.windows(2).map(|pair| pair.join(" ")).collect(),
        _ => vec![phrase.clone()],
    };
    phrases.iter().flat_map(parts).take(MAX_TERMS).collect()
}

/// Around the place where most of the words stand together.
fn snippet(whole: &str, phrases: &[String]) -> String {
    let body = &whole[note::split(whole).1..];
    // The index matches other endings of a word too.
    let stems: Vec<_> = phrases
        .iter()
        .flat_map(|phrase| phrase.split(' '))
        .map(|word| &word[..word.ceil_char_boundary(word.len().saturating_sub(3).max(4))])
        .collect();
    let stem_of = |word: String| {
        stems.iter().position(|stem| {
            if stem.len() < 3 {
                word == *stem
            } else {
                word.starts_with(stem)
            }
        })
    };
    let found: Vec<_> = text::word_places(body)
        .filter_map(|place| Some((place.start, stem_of(text::plain_word(&body[place]))?)))
        .take(300)
        .collect();
    let variety = |start: usize| {
        found
            .iter()
            .filter(|(at, _)| (start..start + SNIPPET / 2).contains(at))
            .map(|(_, stem)| stem)
            .collect::<HashSet<_>>()
            .len()
    };
    let best = found
        .iter()
        .map(|&(at, _)| at)
        .rev()
        .max_by_key(|&at| variety(at))
        .unwrap_or_default();
    let line = body[..best].rfind('\n').map_or(0, |at| at + 1);
    let start = line.max(body.floor_char_boundary(best.saturating_sub(SNIPPET / 3)));
    format!(
        "{}{}",
        if start > line { "…" } else { "" },
        text::one_line(&body[start..], SNIPPET)
    )
}

impl Memory {
    /// Best first: the notes that have every word, or if none has, those that have some.
    pub async fn search(&self, query: &str, limit: u32) -> Result<Vec<Hit>> {
        let phrases = phrases(query);
        if phrases.is_empty() || query.len() > 4096 || !(1..=MAX_HITS).contains(&limit) {
            return Err(Error::Invalid(format!(
                "a search needs a word, within 4096 bytes, and gives from 1 to {MAX_HITS} notes"
            )));
        }
        // The last word may not have been typed to its end.
        let mut hits = self.find(&phrases, " AND ", "", limit).await?;
        for (phrases, joint, end) in [(&phrases, " AND ", " *"), (&loosened(&phrases), " OR ", "")]
        {
            if hits.is_empty() && !query.contains('"') {
                hits = self.find(phrases, joint, end, limit).await?;
            }
        }
        Ok(hits)
    }

    pub(crate) async fn related(&self, message: &str, limit: u32) -> Result<Vec<Hit>> {
        let phrases = loosened(&phrases(&text::clip(message, 4096).replace('"', " ")));
        if phrases.is_empty() {
            Ok(Vec::new())
        } else {
            self.find(&phrases, " OR ", "", limit).await
        }
    }

    async fn find(
        &self,
        phrases: &[String],
        joint: &str,
        end: &str,
        limit: u32,
    ) -> Result<Vec<Hit>> {
        let query = &(phrases
            .iter()
            .map(|phrase| format!("\"{phrase}\""))
            .collect::<Vec<_>>()
            .join(joint)
            + end);
        let ask = |mut index| async move {
            Ok(sqlx::query_as(QUERY)
                .bind(query)
                .bind(limit)
                .fetch_all(&mut index)
                .await?)
        };
        let hit = |(path, note, text, score): (String, Option<String>, String, f64)| {
            let note: Note = note
                .and_then(|note| serde_json::from_str(&note).ok())
                .unwrap_or_default();
            Hit {
                id: note.id().unwrap_or(links::name_of(&path)).into(),
                snippet: snippet(&text, phrases),
                path,
                score,
                text,
            }
        };
        let rows: Vec<_> = self.with_index(ask).await?;
        Ok(rows.into_iter().map(hit).collect())
    }
}
