//! Replaces what is to be forgotten in texts, JSON, files and names. It does no I/O, and never alters a binary file.

use std::borrow::Cow;
use std::ops::Range;

use serde_json::Value;
use unicode_normalization::char::is_combining_mark;

use crate::matcher::{Matcher, merged};
use crate::survey::Found;
use crate::{index, note};

/// What stands in the place of a forgotten text.
pub const MARK: &str = "[forgotten]";
/// These stay even between two words of a match, so that lines, tables, links and JSON keep their form.
const STRUCTURE: [char; 11] = ['"', '`', '*', '|', '[', ']', '{', '}', '<', '>', '\\'];
/// The starts of binary formats that need not have a zero byte.
const SIGNATURES: [&[u8]; 6] = [
    b"%PDF-",
    b"%!PS",
    b"\xff\xd8\xff",
    b"\x89PNG",
    b"GIF8",
    b"PK\x03\x04",
];
/// The folders of the layout, which the server and agents find by name.
const LAYOUT: &str = "entities people projects knowledge facts procedures preferences assistant decisions workstreams \
    active completed someday comms chat email meetings timeline raw hourly daily weekly monthly";
/// How far back the start of a link is looked for, in bytes.
const LONGEST_LINK: usize = 400;

pub fn is_binary(content: &[u8]) -> bool {
    memchr::memchr(0, content).is_some()
        || SIGNATURES
            .iter()
            .any(|signature| content.starts_with(signature))
}

/// The bytes as a text of the same length, so that a place in one is a place in the other.
fn readable(bytes: &[u8]) -> Cow<'_, str> {
    if let Ok(text) = str::from_utf8(bytes) {
        return text.into();
    }
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        text.push_str(chunk.valid());
        text.extend(chunk.invalid().iter().map(|_| '?'));
    }
    text.into()
}

/// Splits a match into the parts that are replaced: one, unless it runs over [`STRUCTURE`] or a line break.
fn parts(text: &str, place: &Range<usize>) -> Vec<Range<usize>> {
    let mut parts: Vec<Range<usize>> = Vec::new();
    let mut is_open = false;
    let mut previous = ' ';
    for (offset, letter) in text[place.clone()].char_indices() {
        let start = place.start + offset;
        let is_escape = previous == '\\' && matches!(letter, 'n' | 'r' | 't');
        previous = letter;
        if is_escape || letter.is_control() || STRUCTURE.contains(&letter) {
            is_open = false;
        } else if letter.is_alphanumeric() || is_combining_mark(letter) {
            let end = start + letter.len_utf8();
            match parts.last_mut() {
                Some(last) if is_open => last.end = end,
                _ => parts.push(start..end),
            }
            is_open = true;
        }
    }
    if let Some(first) = parts.first_mut() {
        first.start = place.start;
    }
    if let Some(last) = parts.last_mut() {
        last.end = place.end;
    }
    parts
}

/// Whether what follows `before` is the target of a link.
fn is_in_link(before: &str) -> bool {
    let near = &before[before.ceil_char_boundary(before.len().saturating_sub(LONGEST_LINK))..];
    let line = near.rsplit('\n').next().unwrap_or_default();
    line.rfind("[[") > line.rfind("]]") || line.rfind("](") > line.rfind(')')
}

/// The places where `text` names the file or folder `path`, each to the end of the longer path that it starts.
fn mentions(text: &str, path: &str) -> Vec<Range<usize>> {
    let is_in_name = |letter: char| letter.is_alphanumeric() || matches!(letter, '-' | '_');
    let mut places = Vec::new();
    for (start, _) in text.match_indices(path) {
        let before = &text[..start];
        let after = &text[start + path.len()..];
        let is_within_another =
            before.ends_with(|letter: char| is_in_name(letter) || matches!(letter, '.' | '/'));
        if is_within_another && !before.ends_with("/memory/") && !before.ends_with("\\n") {
            continue;
        }
        if after.starts_with('/') {
            let rest =
                after.find(|letter: char| letter.is_whitespace() || STRUCTURE.contains(&letter));
            places.push(start..start + path.len() + rest.unwrap_or(after.len()));
        } else if path.contains(['.', '/']) && !after.starts_with(is_in_name) {
            // A name with neither a dot nor a slash may be an ordinary word.
            places.push(start..start + path.len());
        }
    }
    places
}

pub struct Eraser {
    matcher: Matcher,
    texts: Vec<String>,
    paths: Vec<String>,
    /// Keys the numbers that tell forgotten names apart, so that they say nothing of the names.
    salt: [u8; 32],
}

impl Eraser {
    pub fn new(texts: &[String]) -> Self {
        let mut matcher = Matcher::default();
        for text in texts {
            matcher.add(text);
        }
        Self {
            matcher,
            texts: texts.to_vec(),
            paths: Vec::new(),
            salt: dormouse_base::random(),
        }
    }

    /// It then also erases the mentions of these paths.
    pub(crate) fn with_paths(self, paths: Vec<String>) -> Self {
        Self { paths, ..self }
    }

    /// It then also erases this line of a forgotten file, where it is quoted whole.
    pub(crate) fn add_quote(&mut self, line: &str) {
        self.matcher.add_whole(line);
    }

    pub(crate) fn mentions_a_path(&self, text: &[u8]) -> bool {
        let text = readable(text);
        self.paths
            .iter()
            .any(|path| !mentions(&text, path).is_empty())
    }

    fn find(&self, text: &str) -> Vec<Range<usize>> {
        let mut places = self.matcher.find(text);
        places.extend(self.paths.iter().flat_map(|path| mentions(text, path)));
        merged(places)
    }

    /// Replaces the matches. Where `is_name` holds, given what stands before one, its mark has no brackets and is the
    /// same as in the name of a file, so that links and frontmatter go on working.
    fn replace(&self, bytes: &mut Vec<u8>, is_name: impl Fn(&str) -> bool) -> Found {
        let text = readable(bytes);
        let places = self.find(&text);
        if places.is_empty() {
            return Found::default();
        }
        let mut kept = Vec::with_capacity(bytes.len());
        let mut done = 0;
        for part in places.iter().flat_map(|place| parts(&text, place)) {
            kept.extend_from_slice(&bytes[done..part.start]);
            if is_name(&text[..part.start]) {
                let number = blake3::keyed_hash(&self.salt, &bytes[part.clone()]).to_hex();
                kept.extend_from_slice(format!("forgotten-{}", &number[..6]).as_bytes());
            } else {
                kept.extend_from_slice(MARK.as_bytes());
            }
            done = part.end;
        }
        kept.extend_from_slice(&bytes[done..]);
        let found = Found::at(&text, &places);
        *bytes = kept;
        found
    }

    /// Erases in bytes that are known to be text, in any encoding.
    pub(crate) fn bytes(&self, bytes: &mut Vec<u8>) -> Found {
        self.replace(bytes, |_| false)
    }

    pub(crate) fn name(&self, name: &mut Vec<u8>) -> Found {
        self.replace(name, |_| true)
    }

    pub fn text(&self, text: &mut String) -> Found {
        self.pieces(std::slice::from_mut(text))
    }

    /// Erases in a text that was streamed in pieces, where a match may run from one into the next.
    pub fn pieces(&self, pieces: &mut [String]) -> Found {
        let text = pieces.concat();
        let places = self.find(&text);
        if places.is_empty() {
            return Found::default();
        }
        let mut to_replace = places
            .iter()
            .flat_map(|place| parts(&text, place))
            .peekable();
        let mut done = 0;
        let mut end = 0;
        for piece in pieces {
            end += piece.len();
            piece.clear();
            while let Some(part) = to_replace.next_if(|part| part.start < end) {
                piece.push_str(&text[done..part.start]);
                piece.push_str(MARK);
                done = part.end;
            }
            if done < end {
                piece.push_str(&text[done..end]);
                done = end;
            }
        }
        Found::at(&text, &places)
    }

    /// Erases in every string, number and key of a value whose form is free.
    pub fn json(&self, value: &mut Value) -> Found {
        let mut found = Found::default();
        match value {
            Value::Null | Value::Bool(_) => {}
            Value::String(text) => found = self.string(text),
            Value::Number(number) => {
                let mut digits = number.to_string();
                found = self.text(&mut digits);
                if found.places > 0 {
                    *value = Value::String(digits);
                }
            }
            Value::Array(items) => {
                for item in items {
                    found += self.json(item);
                }
            }
            Value::Object(fields) => {
                for (mut key, mut field) in std::mem::take(fields) {
                    let mut name = key.clone().into_bytes();
                    found += self.name(&mut name);
                    key = String::from_utf8(name).unwrap_or(key);
                    found += self.json(&mut field);
                    fields.insert(key, field);
                }
            }
        }
        found
    }

    /// A string may hold JSON itself, as the arguments of a call do. It then still does afterwards.
    fn string(&self, text: &mut String) -> Found {
        if text.starts_with(['{', '['])
            && let Ok(mut inner) = serde_json::from_str::<Value>(text)
        {
            let found = self.json(&mut inner);
            if found.places > 0 {
                *text = inner.to_string();
                return found;
            }
        }
        self.text(text)
    }

    /// Erases in a file's content, unless it is binary. `path` tells a note in an old encoding from a binary file.
    pub fn file(&self, path: &str, content: &mut Vec<u8>) -> Found {
        if is_binary(content) || (str::from_utf8(content).is_err() && !index::is_text(path)) {
            let lower = content.to_ascii_lowercase();
            let holds = |text: &String| {
                memchr::memmem::find(&lower, text.to_ascii_lowercase().as_bytes()).is_some()
            };
            return Found {
                is_left_in_binary: self.texts.iter().any(holds),
                ..Found::default()
            };
        }
        let body = note::split(&readable(content)).1;
        let found = self.replace(content, |before| before.len() < body || is_in_link(before));
        Found {
            other_forms: self.matcher.other_forms(&readable(content)),
            ..found
        }
    }

    /// Erases in each part of a path, but not in the folders of the layout, nor in the file's ending.
    pub(crate) fn path(&self, path: &mut Vec<u8>) -> Found {
        let mut found = Found::default();
        let mut names: Vec<Vec<u8>> = path
            .split(|&byte| byte == b'/')
            .map(<[u8]>::to_vec)
            .collect();
        let mut file = names.pop().unwrap_or_default();
        for folder in &mut names {
            if !LAYOUT
                .split(' ')
                .any(|ours| ours.as_bytes() == folder.as_slice())
            {
                found += self.name(folder);
            }
        }
        let dot = file
            .iter()
            .rposition(|&byte| byte == b'.')
            .filter(|&dot| dot > 0 && file.len() - dot <= 7);
        let mut whole = file.clone();
        let ending = file.split_off(dot.unwrap_or(file.len()));
        let in_stem = self.name(&mut file);
        file.extend_from_slice(&ending);
        // A text such as `ada@example.com` runs into what looks like an ending, and then that goes too.
        let is_only_ending = self.name(&mut ending.clone()).places > 0;
        if in_stem.places == 0 && !is_only_ending {
            found += self.name(&mut whole);
            file = whole;
        }
        found += in_stem;
        names.push(file);
        *path = names.join(&b'/');
        found
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn eraser(text: &str) -> Eraser {
        Eraser::new(&[text.to_owned()])
    }

    fn in_file(eraser: &Eraser, path: &str, content: &[u8]) -> Vec<u8> {
        let mut content = content.to_vec();
        eraser.file(path, &mut content);
        content
    }

    fn in_path(eraser: &Eraser, path: &str) -> String {
        let mut path = path.as_bytes().to_vec();
        eraser.path(&mut path);
        String::from_utf8(path).unwrap()
    }

    #[test]
    fn a_binary_file_is_left_as_it_is() {
        let files: [&[u8]; 4] = [
            b"\xff\xd8\xff\xe0 Tom ",
            b"%PDF-1.4 (Tom)",
            b"a\0 Tom",
            b"\x80 Tom \xfe",
        ];
        for original in files {
            let mut content = original.to_vec();
            assert!(
                eraser("Tom")
                    .file("file.bin", &mut content)
                    .is_left_in_binary
            );
            assert_eq!(content, original);
        }
    }

    #[test]
    fn a_note_in_an_old_encoding_keeps_its_other_bytes() {
        assert_eq!(
            in_file(&eraser("Tom"), "old.md", b"caf\xe9 with Tom"),
            b"caf\xe9 with [forgotten]"
        );
    }

    #[test]
    fn a_wrapped_text_leaves_the_lines_as_they_were() {
        let kept = in_file(
            &eraser("12 Baker Street"),
            "a.md",
            b"> At 12 Baker\n> Street, today\n",
        );
        assert_eq!(kept, b"> At [forgotten]\n> [forgotten], today\n");
    }

    #[test]
    fn links_and_ids_follow_a_renamed_note() {
        let eraser = eraser("Tom");
        let path = in_path(&eraser, "entities/people/tom.md");
        let name = path
            .strip_prefix("entities/people/")
            .unwrap()
            .strip_suffix(".md")
            .unwrap();
        let kept = in_file(&eraser, "a.md", b"---\nid: tom\n---\n[[tom]] is Tom");
        assert_eq!(
            String::from_utf8(kept).unwrap(),
            format!("---\nid: {name}\n---\n[[{name}]] is [forgotten]")
        );
    }

    #[test]
    fn the_layout_and_endings_keep_their_names() {
        for text in ["Tim", "timeline", "raw", "jpg"] {
            assert_eq!(
                in_path(&eraser(text), "timeline/raw/a.jpg"),
                "timeline/raw/a.jpg"
            );
        }
    }

    #[test]
    fn json_inside_a_string_stays_json() {
        let mut call = json!({"arguments": r#"{"card": 48151623, "to": "\u0054om"}"#});
        let found = Eraser::new(&["48151623".into(), "Tom".into()]).json(&mut call);
        let arguments: Value = serde_json::from_str(call["arguments"].as_str().unwrap()).unwrap();
        assert_eq!(
            (found.places, arguments),
            (2, json!({"card": MARK, "to": MARK}))
        );
    }

    #[test]
    fn a_path_is_not_taken_for_a_word_or_another_path() {
        let mut text = "A diary: diary/one.md, /memory/a.md, data.md, other/a.md".to_owned();
        Eraser::new(&[])
            .with_paths(vec!["diary".into(), "a.md".into()])
            .text(&mut text);
        assert_eq!(
            text,
            "A diary: [forgotten] /memory/[forgotten], data.md, other/a.md"
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(8), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_text_goes_wherever_the_stream_was_cut(around in "[0-9 \n]{0,9}", secret in "[p-zé]{3,6}", cut in 0usize..40) {
            let text = format!("{around} {} {around}", secret.to_uppercase());
            let (first, second) = text.split_at(text.floor_char_boundary(cut));
            let mut pieces = [first.to_owned(), second.to_owned()];
            eraser(&secret).pieces(&mut pieces);
            prop_assert_eq!(pieces.concat(), format!("{around} [forgotten] {around}"));
        }

        #[test]
        fn a_file_without_the_text_is_unchanged(content: Vec<u8>) {
            prop_assert_eq!(in_file(&eraser("xylophone"), "a.md", &content), content);
        }
    }
}
