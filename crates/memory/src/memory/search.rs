//! Ranked search, with snippets.

use std::collections::HashSet;

use dormouse_base::clip;
use dormouse_base::text::one_line;

use super::Memory;
use crate::error::{Error, Result};
use crate::note::{self, Note};
use crate::{links, text};

const MAX_QUERY_BYTES: usize = 4096;
const MAX_PHRASES: usize = 64;
const MAX_HITS: u32 = 200;
const SNIPPET_BYTES: usize = 200;
/// How many of a note's matching words are looked at to place its snippet.
const MAX_SNIPPET_MATCHES: usize = 300;
/// A word in a note's name, title or aliases counts for eight in its text.
const SELECT_HITS: &str = "SELECT path, note, text, score
    FROM (
        SELECT rowid, -bm25(words, 8.0, 1.0) AS score FROM words
        WHERE words MATCH $1 ORDER BY score DESC LIMIT $2
    ) AS best
    JOIN files ON id = best.rowid
    JOIN texts ON file = id
    ORDER BY score DESC, path";

#[derive(Debug, Clone)]
pub struct Hit {
    pub id: String,
    pub path: String,
    pub score: f64,
    pub snippet: String,
    /// The file's text, as far as the index keeps it.
    pub(crate) text: String,
}

/// Which of a query's phrases a note must have.
#[derive(Clone, Copy)]
enum Require {
    All,
    /// All of them, but the last word may be only the start of a word.
    AllWithLastAsPrefix,
    Any,
}

impl Memory {
    /// Finds the notes that have every word or, if none has, those that have some. Best come first.
    pub async fn search(&self, query: &str, limit: u32) -> Result<Vec<Hit>> {
        let phrases = parse_phrases(query);
        if phrases.is_empty() || query.len() > MAX_QUERY_BYTES || !(1..=MAX_HITS).contains(&limit) {
            return Err(Error::Invalid(format!(
                "a search needs a word, within {MAX_QUERY_BYTES} bytes, \
                 and gives from 1 to {MAX_HITS} notes"
            )));
        }

        let hits = self.find_hits(&phrases, Require::All, limit).await?;
        let is_exact = query.contains('"');
        if is_exact || !hits.is_empty() {
            return Ok(hits);
        }
        // The last word may not have been typed to its end.
        let hits = self
            .find_hits(&phrases, Require::AllWithLastAsPrefix, limit)
            .await?;
        if !hits.is_empty() {
            return Ok(hits);
        }
        self.find_hits(&loosen(&phrases), Require::Any, limit).await
    }

    /// The notes that share the most words with a chat's message.
    pub(super) async fn related(&self, message: &str, limit: u32) -> Result<Vec<Hit>> {
        let query = clip(message, MAX_QUERY_BYTES).replace('"', " ");
        let phrases = loosen(&parse_phrases(&query));
        if phrases.is_empty() {
            return Ok(Vec::new());
        }
        self.find_hits(&phrases, Require::Any, limit).await
    }

    async fn find_hits(
        &self,
        phrases: &[String],
        require: Require,
        limit: u32,
    ) -> Result<Vec<Hit>> {
        let expression = &match_expression(phrases, require);
        let select = |mut index| async move {
            let query = sqlx::query_as(SELECT_HITS).bind(expression).bind(limit);
            Ok(query.fetch_all(&mut index).await?)
        };
        let rows: Vec<(String, Option<String>, String, f64)> = self.with_index(select).await?;

        let mut hits = Vec::new();
        for (path, note_json, text, score) in rows {
            let note = note_json.and_then(|json| serde_json::from_str::<Note>(&json).ok());
            let id = note.as_ref().and_then(Note::id);
            hits.push(Hit {
                id: id.unwrap_or(links::name_of(&path)).to_owned(),
                snippet: snippet(&text, phrases),
                path,
                score,
                text,
            });
        }
        Ok(hits)
    }
}

/// The query in the syntax of SQLite's FTS5.
fn match_expression(phrases: &[String], require: Require) -> String {
    let quoted: Vec<String> = phrases
        .iter()
        .map(|phrase| format!("\"{phrase}\""))
        .collect();
    match require {
        Require::All => quoted.join(" AND "),
        Require::AllWithLastAsPrefix => quoted.join(" AND ") + " *",
        Require::Any => quoted.join(" OR "),
    }
}

/// Splits a query into phrases: what is in quotes, or has no space in it. A phrase has only plain
/// words, and so nothing that the index would take for syntax.
fn parse_phrases(query: &str) -> Vec<String> {
    let mut pieces = Vec::new();
    for (index, part) in query.split(['"', '“', '”']).enumerate() {
        let is_quoted = index % 2 == 1;
        if is_quoted {
            pieces.push(part);
        } else {
            pieces.extend(part.split_whitespace());
        }
    }

    let mut phrases = Vec::new();
    for piece in pieces {
        let phrase = text::plain_words(piece);
        if !phrase.is_empty() && !phrases.contains(&phrase) {
            phrases.push(phrase);
        }
        if phrases.len() == MAX_PHRASES {
            break;
        }
    }
    phrases
}

/// Splits long phrases into pairs of words. A long run of Chinese or Japanese is a sentence, which
/// is better looked for two letters at a time.
fn loosen(phrases: &[String]) -> Vec<String> {
    let mut loose = Vec::new();
    for phrase in phrases {
        let words: Vec<&str> = phrase.split(' ').collect();
        if words.len() > 2 {
            loose.extend(words.windows(2).map(|pair| pair.join(" ")));
        } else {
            loose.push(phrase.clone());
        }
    }
    loose.truncate(MAX_PHRASES);
    loose
}

/// A word of a note that matches a word of the query.
struct WordMatch {
    offset: usize,
    /// The index of the query's word.
    term: usize,
}

/// The text around the place where most of the query's words stand together.
fn snippet(note_text: &str, phrases: &[String]) -> String {
    let body = note::body(note_text);
    let matches = find_words(body, phrases);
    // Of equals, `max_by_key` takes the last, and the first in the note is wanted.
    let offsets = matches.iter().map(|found| found.offset).rev();
    let best = offsets
        .max_by_key(|&offset| distinct_terms_from(&matches, offset))
        .unwrap_or_default();

    let line_start = text::line_start(body, best);
    let start = body.floor_char_boundary(best.saturating_sub(SNIPPET_BYTES / 3));
    if start <= line_start {
        return one_line(&body[line_start..], SNIPPET_BYTES);
    }
    format!("…{}", one_line(&body[start..], SNIPPET_BYTES))
}

fn find_words(body: &str, phrases: &[String]) -> Vec<WordMatch> {
    let words = phrases.iter().flat_map(|phrase| phrase.split(' '));
    let stems: Vec<&str> = words.map(rough_stem).collect();

    let mut matches = Vec::new();
    for range in text::word_ranges(body) {
        let offset = range.start;
        let word = text::plain_word(&body[range]);
        if let Some(term) = stems.iter().position(|stem| has_stem(&word, stem)) {
            matches.push(WordMatch { offset, term });
        }
        if matches.len() == MAX_SNIPPET_MATCHES {
            break;
        }
    }
    matches
}

/// A word without its last few letters, since the index matches other endings of a word too.
fn rough_stem(word: &str) -> &str {
    let length = word.len().saturating_sub(3).max(4);
    &word[..word.ceil_char_boundary(length)]
}

fn has_stem(word: &str, stem: &str) -> bool {
    if stem.len() < 3 {
        return word == stem;
    }
    word.starts_with(stem)
}

/// How many of the query's words stand within half a snippet from `start`.
fn distinct_terms_from(matches: &[WordMatch], start: usize) -> usize {
    let window = start..start + SNIPPET_BYTES / 2;
    let terms: HashSet<usize> = matches
        .iter()
        .filter(|found| window.contains(&found.offset))
        .map(|found| found.term)
        .collect();
    terms.len()
}
