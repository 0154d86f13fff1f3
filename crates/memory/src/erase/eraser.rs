//! Replaces what is to be forgotten in texts, JSON, files and names.
//!
//! It does no I/O, and never alters a binary file.

use std::borrow::Cow;
use std::ops::Range;

use dormouse_redact::merge_overlaps;
use serde_json::Value;
use unicode_normalization::char::is_combining_mark;

use super::matcher::Matcher;
use super::survey::Found;
use crate::{links, note};

/// What stands in the place of a forgotten text.
pub const MARK: &str = "[forgotten]";
/// These stay even between two words of a match, so that tables, links and JSON keep their form.
const STRUCTURE: [char; 11] = ['"', '`', '*', '|', '[', ']', '{', '}', '<', '>', '\\'];
/// The starts of binary formats that need not have a zero byte.
const BINARY_SIGNATURES: [&[u8]; 6] = [
    b"%PDF-",
    b"%!PS",
    b"\xff\xd8\xff",
    b"\x89PNG",
    b"GIF8",
    b"PK\x03\x04",
];
/// The folders of the layout, which the server and agents find by name.
const LAYOUT_FOLDERS: &str = "entities people projects knowledge facts procedures preferences \
    assistant decisions workstreams active completed someday comms chat email meetings timeline \
    raw hourly daily weekly monthly";
/// How far back the start of a link is looked for, in bytes.
const MAX_LINK_BYTES: usize = 400;
/// The length of the longest file extension, with its dot.
const MAX_EXTENSION_BYTES: usize = 7;

/// Erases a fixed set of texts and paths. Each `erase_` method changes its argument in place, and
/// returns what it has found.
pub struct Eraser {
    matcher: Matcher,
    texts: Vec<String>,
    paths: Vec<String>,
    /// Keys the numbers that tell forgotten names apart, so that they say nothing of the names.
    salt: [u8; 32],
}

/// What replaces a match.
#[derive(Clone, Copy)]
enum Replacement {
    /// [`MARK`].
    Mark,
    /// `forgotten-` and a number, with no brackets. Equal names get equal pseudonyms, so that file
    /// names, links and frontmatter go on fitting together.
    Pseudonym,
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

    /// Makes the eraser also erase the mentions of these paths.
    pub(crate) fn with_paths(self, paths: Vec<String>) -> Self {
        Self { paths, ..self }
    }

    /// Makes the eraser also erase this line of a forgotten file, where it is quoted whole.
    pub(crate) fn add_quote(&mut self, line: &str) {
        self.matcher.add_whole(line);
    }

    pub(crate) fn mentions_a_path(&self, text: &[u8]) -> bool {
        let text = decode_keeping_offsets(text);
        self.paths
            .iter()
            .any(|path| !find_mentions(&text, path).is_empty())
    }

    fn find(&self, text: &str) -> Vec<Range<usize>> {
        let mut matches = self.matcher.find(text);
        for path in &self.paths {
            matches.extend(find_mentions(text, path));
        }
        merge_overlaps(matches)
    }

    /// Replaces the matches. `choose` is given the text before each one.
    fn replace(&self, bytes: &mut Vec<u8>, choose: impl Fn(&str) -> Replacement) -> Found {
        let text = decode_keeping_offsets(bytes);
        let matches = self.find(&text);
        if matches.is_empty() {
            return Found::default();
        }

        let mut erased = Vec::with_capacity(bytes.len());
        let mut copied_up_to = 0;
        for part in replaceable_parts(&text, &matches) {
            erased.extend_from_slice(&bytes[copied_up_to..part.start]);
            copied_up_to = part.end;
            match choose(&text[..part.start]) {
                Replacement::Mark => erased.extend_from_slice(MARK.as_bytes()),
                Replacement::Pseudonym => erased.extend(self.pseudonym(&bytes[part]).into_bytes()),
            }
        }
        erased.extend_from_slice(&bytes[copied_up_to..]);

        let found = Found::at(&text, &matches);
        *bytes = erased;
        found
    }

    fn pseudonym(&self, name: &[u8]) -> String {
        let number = blake3::keyed_hash(&self.salt, name).to_hex();
        format!("forgotten-{}", &number[..6])
    }

    /// Erases in bytes that are known to be text, in any encoding.
    pub(crate) fn erase_bytes(&self, bytes: &mut Vec<u8>) -> Found {
        self.replace(bytes, |_| Replacement::Mark)
    }

    /// Erases in a name, where a match gives way to a pseudonym.
    pub(crate) fn erase_name(&self, name: &mut Vec<u8>) -> Found {
        self.replace(name, |_| Replacement::Pseudonym)
    }

    pub fn erase_text(&self, text: &mut String) -> Found {
        self.erase_pieces(std::slice::from_mut(text))
    }

    /// Erases in a text that was streamed in pieces, where a match may run from one into the next.
    pub fn erase_pieces(&self, pieces: &mut [String]) -> Found {
        let text = pieces.concat();
        let matches = self.find(&text);
        if matches.is_empty() {
            return Found::default();
        }

        let mut parts = replaceable_parts(&text, &matches).into_iter().peekable();
        let mut copied_up_to = 0;
        let mut piece_end = 0;
        for piece in pieces {
            piece_end += piece.len();
            piece.clear();
            // A mark goes into the piece in which its match starts.
            while let Some(part) = parts.next_if(|part| part.start < piece_end) {
                piece.push_str(&text[copied_up_to..part.start]);
                piece.push_str(MARK);
                copied_up_to = part.end;
            }
            if copied_up_to < piece_end {
                piece.push_str(&text[copied_up_to..piece_end]);
                copied_up_to = piece_end;
            }
        }
        Found::at(&text, &matches)
    }

    /// Erases in every string, number and key of a value whose form is free.
    pub fn erase_json(&self, value: &mut Value) -> Found {
        let mut found = Found::default();
        match value {
            Value::Null | Value::Bool(_) => {}
            Value::String(text) => found = self.erase_json_string(text),
            Value::Number(number) => {
                let mut digits = number.to_string();
                found = self.erase_text(&mut digits);
                if found.places > 0 {
                    *value = Value::String(digits);
                }
            }
            Value::Array(items) => {
                for item in items {
                    found += self.erase_json(item);
                }
            }
            Value::Object(fields) => {
                for (key, mut field) in std::mem::take(fields) {
                    let mut erased_key = key.clone().into_bytes();
                    found += self.erase_name(&mut erased_key);
                    found += self.erase_json(&mut field);
                    fields.insert(String::from_utf8(erased_key).unwrap_or(key), field);
                }
            }
        }
        found
    }

    /// A string may hold JSON itself, as the arguments of a call do. It then still does afterwards.
    fn erase_json_string(&self, text: &mut String) -> Found {
        if text.starts_with(['{', '['])
            && let Ok(mut inner) = serde_json::from_str::<Value>(text)
        {
            let found = self.erase_json(&mut inner);
            if found.places > 0 {
                *text = inner.to_string();
                return found;
            }
        }
        self.erase_text(text)
    }

    /// Erases in a file's content, unless it is binary. `path` tells a note in an old encoding from
    /// a binary file.
    pub fn erase_file(&self, path: &str, content: &mut Vec<u8>) -> Found {
        if is_binary(content) || (str::from_utf8(content).is_err() && !links::is_text(path)) {
            return Found {
                is_left_in_binary: self.has_text_bytes(content),
                ..Found::default()
            };
        }

        let body_start = note::body_start(&decode_keeping_offsets(content));
        let mut found = self.replace(content, |before| {
            let is_in_frontmatter = before.len() < body_start;
            if is_in_frontmatter || ends_in_open_link(before) {
                Replacement::Pseudonym
            } else {
                Replacement::Mark
            }
        });
        found.other_forms = self.matcher.other_forms(&decode_keeping_offsets(content));
        found
    }

    /// Whether `content` has the bytes of one of the texts, in any case of ASCII letters.
    fn has_text_bytes(&self, content: &[u8]) -> bool {
        let content = content.to_ascii_lowercase();
        self.texts.iter().any(|text| {
            let text = text.to_ascii_lowercase();
            memchr::memmem::find(&content, text.as_bytes()).is_some()
        })
    }

    /// Erases in each name of a path, but not in the folders of the layout.
    pub(crate) fn erase_path(&self, path: &mut Vec<u8>) -> Found {
        let mut names: Vec<Vec<u8>> = path
            .split(|&byte| byte == b'/')
            .map(<[u8]>::to_vec)
            .collect();
        let mut file_name = names.pop().unwrap_or_default();

        let mut found = Found::default();
        for folder in &mut names {
            if !is_layout_folder(folder) {
                found += self.erase_name(folder);
            }
        }
        found += self.erase_file_name(&mut file_name);

        names.push(file_name);
        *path = names.join(&b'/');
        found
    }

    /// Erases in a file's name, and keeps its extension if it can.
    fn erase_file_name(&self, name: &mut Vec<u8>) -> Found {
        let stem_end = match memchr::memrchr(b'.', name) {
            Some(dot) if dot > 0 && name.len() - dot <= MAX_EXTENSION_BYTES => dot,
            _ => name.len(),
        };
        let mut stem = name[..stem_end].to_vec();
        let mut extension = name[stem_end..].to_vec();

        let in_stem = self.erase_name(&mut stem);
        if in_stem.places > 0 {
            *name = [stem, extension].concat();
            return in_stem;
        }
        let is_only_in_extension = self.erase_name(&mut extension).places > 0;
        if is_only_in_extension {
            return Found::default();
        }
        // A text such as `ada@example.com` runs into what looks like an extension, which goes too.
        self.erase_name(name)
    }
}

pub fn is_binary(content: &[u8]) -> bool {
    let has_signature = BINARY_SIGNATURES
        .iter()
        .any(|signature| content.starts_with(signature));
    has_signature || memchr::memchr(0, content).is_some()
}

fn is_layout_folder(name: &[u8]) -> bool {
    let mut folders = LAYOUT_FOLDERS.split(' ');
    folders.any(|folder| folder.as_bytes() == name)
}

/// Decodes UTF-8 with a `?` for each invalid byte, so that every byte keeps its offset.
fn decode_keeping_offsets(bytes: &[u8]) -> Cow<'_, str> {
    if let Ok(text) = str::from_utf8(bytes) {
        return text.into();
    }
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        text.push_str(chunk.valid());
        text.extend(std::iter::repeat_n('?', chunk.invalid().len()));
    }
    text.into()
}

/// The parts of `matches` that each give way to one mark, in order.
fn replaceable_parts(text: &str, matches: &[Range<usize>]) -> Vec<Range<usize>> {
    matches
        .iter()
        .flat_map(|range| split_at_structure(text, range))
        .collect()
}

/// A match is one part, unless it runs over [`STRUCTURE`] or a line break.
fn split_at_structure(text: &str, range: &Range<usize>) -> Vec<Range<usize>> {
    let mut parts: Vec<Range<usize>> = Vec::new();
    let mut is_last_part_open = false;
    let mut previous = ' ';
    for (offset, letter) in text[range.clone()].char_indices() {
        let is_escape = previous == '\\' && matches!(letter, 'n' | 'r' | 't');
        previous = letter;
        if is_escape || letter.is_control() || STRUCTURE.contains(&letter) {
            is_last_part_open = false;
        } else if letter.is_alphanumeric() || is_combining_mark(letter) {
            let start = range.start + offset;
            let end = start + letter.len_utf8();
            match parts.last_mut() {
                Some(last) if is_last_part_open => last.end = end,
                _ => parts.push(start..end),
            }
            is_last_part_open = true;
        }
    }

    // Signs at either end of the match go with it.
    if let Some(first) = parts.first_mut() {
        first.start = range.start;
    }
    if let Some(last) = parts.last_mut() {
        last.end = range.end;
    }
    parts
}

/// Whether what follows `text` is the target of a link.
fn ends_in_open_link(text: &str) -> bool {
    let start = text.ceil_char_boundary(text.len().saturating_sub(MAX_LINK_BYTES));
    let line = text[start..].rsplit('\n').next().unwrap_or_default();
    line.rfind("[[") > line.rfind("]]") || line.rfind("](") > line.rfind(')')
}

/// Where `text` names the file or folder `path`. A mention of a folder reaches to the end of the
/// longer path that it starts.
fn find_mentions(text: &str, path: &str) -> Vec<Range<usize>> {
    let mut mentions = Vec::new();
    for (start, _) in text.match_indices(path) {
        if !may_precede_path(&text[..start]) {
            continue;
        }
        let end = start + path.len();
        let after = &text[end..];
        // A name with neither a dot nor a slash may be an ordinary word.
        let looks_like_path = path.contains(['.', '/']);
        if after.starts_with('/') {
            mentions.push(start..end + after.find(ends_path).unwrap_or(after.len()));
        } else if looks_like_path && !after.starts_with(is_name_letter) {
            mentions.push(start..end);
        }
    }
    mentions
}

/// Whether a path of the memory may start after `before`, and not just the tail of another path.
fn may_precede_path(before: &str) -> bool {
    let is_within_path = before.ends_with(is_name_letter) || before.ends_with(['.', '/']);
    !is_within_path || before.ends_with("/memory/") || before.ends_with("\\n")
}

fn is_name_letter(letter: char) -> bool {
    letter.is_alphanumeric() || matches!(letter, '-' | '_')
}

fn ends_path(letter: char) -> bool {
    letter.is_whitespace() || STRUCTURE.contains(&letter)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn eraser_for(text: &str) -> Eraser {
        Eraser::new(&[text.to_owned()])
    }

    fn erased_file(eraser: &Eraser, path: &str, content: &[u8]) -> Vec<u8> {
        let mut content = content.to_vec();
        eraser.erase_file(path, &mut content);
        content
    }

    fn erased_path(eraser: &Eraser, path: &str) -> String {
        let mut path = path.as_bytes().to_vec();
        eraser.erase_path(&mut path);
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
            let found = eraser_for("Tom").erase_file("file.bin", &mut content);
            assert!(found.is_left_in_binary);
            assert_eq!(content, original);
        }
    }

    #[test]
    fn a_note_in_an_old_encoding_keeps_its_other_bytes() {
        let erased = erased_file(&eraser_for("Tom"), "old.md", b"caf\xe9 with Tom");
        assert_eq!(erased, b"caf\xe9 with [forgotten]");
    }

    #[test]
    fn a_wrapped_text_leaves_the_lines_as_they_were() {
        let eraser = eraser_for("12 Baker Street");
        let erased = erased_file(&eraser, "a.md", b"> At 12 Baker\n> Street, today\n");
        assert_eq!(erased, b"> At [forgotten]\n> [forgotten], today\n");
    }

    #[test]
    fn references_follow_a_renamed_note() {
        let eraser = eraser_for("Tom");
        let path = erased_path(&eraser, "entities/people/tom.md");
        let name = links::name_of(&path);
        assert_eq!(path, format!("entities/people/{name}.md"));

        let erased = erased_file(&eraser, "a.md", b"---\nid: tom\n---\n[[tom]] is Tom");
        assert_eq!(
            String::from_utf8(erased).unwrap(),
            format!("---\nid: {name}\n---\n[[{name}]] is [forgotten]")
        );
    }

    #[test]
    fn the_folders_of_the_layout_keep_their_names() {
        let path = "timeline/raw/a.jpg";
        for text in ["Tim", "timeline", "raw"] {
            assert_eq!(erased_path(&eraser_for(text), path), path);
        }
    }

    #[test]
    fn a_file_keeps_its_extension() {
        let path = "timeline/raw/a.jpg";
        assert_eq!(erased_path(&eraser_for("jpg"), path), path);
    }

    #[test]
    fn json_inside_a_string_stays_json() {
        let mut call = json!({"arguments": r#"{"card": 48151623, "to": "\u0054om"}"#});
        let found = Eraser::new(&["48151623".into(), "Tom".into()]).erase_json(&mut call);

        let arguments: Value = serde_json::from_str(call["arguments"].as_str().unwrap()).unwrap();
        assert_eq!(found.places, 2);
        assert_eq!(arguments, json!({"card": MARK, "to": MARK}));
    }

    #[test]
    fn a_path_is_not_taken_for_a_word_or_another_path() {
        let eraser = Eraser::new(&[]).with_paths(vec!["diary".into(), "a.md".into()]);
        let mut text = "A diary: diary/one.md, /memory/a.md, data.md, other/a.md".to_owned();
        eraser.erase_text(&mut text);
        assert_eq!(
            text,
            "A diary: [forgotten] /memory/[forgotten], data.md, other/a.md"
        );
    }

    proptest! {
        #![proptest_config(crate::repeatable_cases())]

        #[test]
        fn a_text_goes_wherever_the_stream_was_cut(
            around in "[0-9 \n]{0,9}",
            secret in "[p-zé]{3,6}",
            cut in 0usize..40,
        ) {
            let text = format!("{around} {} {around}", secret.to_uppercase());
            let (first, second) = text.split_at(text.floor_char_boundary(cut));
            let mut pieces = [first.to_owned(), second.to_owned()];
            eraser_for(&secret).erase_pieces(&mut pieces);
            prop_assert_eq!(pieces.concat(), format!("{around} [forgotten] {around}"));
        }

        #[test]
        fn a_file_without_the_text_is_unchanged(content: Vec<u8>) {
            prop_assert_eq!(erased_file(&eraser_for("xylophone"), "a.md", &content), content);
        }
    }
}
