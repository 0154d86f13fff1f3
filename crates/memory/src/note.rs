//! What one note says of itself: its frontmatter, its links and its headings. Any text parses.
//!
//! The index stores a [`Note`] as JSON, so its serialised form is part of the index's format.

use std::ops::Range;

use dormouse_base::text::one_line;
use percent_encoding::percent_decode_str;
use pulldown_cmark::{Event, LinkType, Options, Parser, Tag, TagEnd};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::text;

/// What an agent, and whoever opens the repository, is told of its layout.
pub const CONVENTIONS: &str = include_str!("../../../recipes/memory/conventions.md");

const MAX_FRONTMATTER: usize = 64 << 10;
const MAX_LINK_BYTES: usize = 1000;
const MAX_LINKS: usize = 10_000;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Note {
    pub frontmatter: Frontmatter,
    /// The note's first heading.
    pub title: Option<String>,
    pub links: Vec<Link>,
    /// The note's headings and `^blocks`, as [`anchor`] gives them.
    pub anchors: Vec<String>,
    /// The line where the two sides of a conflict start.
    pub conflict: Option<usize>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub enum Frontmatter {
    #[default]
    Missing,
    /// The frontmatter cannot be parsed, for this reason.
    Broken(String),
    #[serde(rename = "Read")]
    Parsed(Fields),
}

/// The fields of the frontmatter that the conventions name.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Fields {
    pub id: Option<Field>,
    /// The field `type`.
    pub kind: Option<Field>,
    pub status: Option<Field>,
    pub aliases: Option<Vec<String>>,
}

/// A value in the frontmatter, and its line in the note.
pub type Field = (String, usize);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Link {
    /// The name or path that the link leads to. It is empty for a link within the same note.
    pub target: String,
    pub anchor: Option<String>,
    pub line: usize,
    #[serde(skip)]
    pub label: String,
    /// Where the whole link stands in the note's text.
    #[serde(skip)]
    pub range: Range<usize>,
}

impl Link {
    fn new(destination: &str, label: &str, range: Range<usize>) -> Self {
        let target = destination.split('#').next().unwrap_or_default();
        // `note#Part#Detail` leads to the last of its anchors.
        let anchor = match destination.rsplit_once('#') {
            Some((_, last)) if !last.trim().is_empty() => Some(last.trim().to_owned()),
            _ => None,
        };
        Self {
            target: target.trim().to_owned(),
            anchor,
            line: 0,
            label: label.to_owned(),
            range,
        }
    }
}

impl Note {
    pub fn parse(text: &str) -> Self {
        let (yaml, body_start) = split_frontmatter(text);
        let frontmatter = match yaml {
            Some(yaml) => parse_frontmatter(yaml),
            None if opens_frontmatter(&text[body_start..]) => {
                Frontmatter::Broken("it has no closing `---`".into())
            }
            None => Frontmatter::Missing,
        };
        let markdown = Markdown::parse(text, body_start);

        let mut links = markdown.links;
        links.extend(wiki_links(text, &markdown.code));
        links.sort_by_key(|link| link.range.start);
        links.truncate(MAX_LINKS);
        set_line_numbers(&mut links, text);

        let first_heading = markdown.headings.first();
        let headings = markdown.headings.iter().map(String::as_str);
        let anchors = headings.chain(block_ids(text)).map(anchor).collect();
        Self {
            frontmatter,
            title: first_heading.map(|heading| one_line(heading, 200)),
            links,
            anchors,
            conflict: conflict_line(text),
        }
    }

    pub fn fields(&self) -> Option<&Fields> {
        match &self.frontmatter {
            Frontmatter::Parsed(fields) => Some(fields),
            Frontmatter::Missing | Frontmatter::Broken(_) => None,
        }
    }

    pub fn id(&self) -> Option<&str> {
        let (id, _line) = self.fields()?.id.as_ref()?;
        Some(id)
    }

    pub fn aliases(&self) -> &[String] {
        let aliases = self.fields().and_then(|fields| fields.aliases.as_deref());
        aliases.unwrap_or_default()
    }
}

/// The form in which a heading or a `^block` is compared with a link's anchor.
pub fn anchor(heading: &str) -> String {
    let words = text::plain_words(heading);
    if heading.starts_with('^') {
        return format!("^{words}");
    }
    words
}

/// The frontmatter of a note that the server writes. `more_lines` are further lines of YAML.
pub fn format_frontmatter(id: &str, kind: &str, aliases: &[String], more_lines: &str) -> String {
    let id = json!(id);
    let aliases = json!(aliases);
    format!("---\nid: {id}\ntype: {kind}\naliases: {aliases}\n{more_lines}---\n")
}

/// The offset at which a note's text goes on after its frontmatter.
pub fn body_start(text: &str) -> usize {
    let (_, start) = split_frontmatter(text);
    start
}

/// A note's text without its frontmatter.
pub fn body(text: &str) -> &str {
    &text[body_start(text)..]
}

fn opens_frontmatter(text: &str) -> bool {
    let first_line = text.lines().next().unwrap_or_default();
    first_line.trim_end() == "---"
}

/// The frontmatter's YAML, if that is closed, and the offset of the body.
fn split_frontmatter(text: &str) -> (Option<&str>, usize) {
    let start = text.len() - text.trim_start_matches('\u{FEFF}').len();
    if !opens_frontmatter(&text[start..]) {
        return (None, start);
    }

    let mut lines = text[start..].split_inclusive('\n');
    let yaml_start = start + lines.next().map_or(0, str::len);
    let mut yaml_end = yaml_start;
    for line in lines {
        if matches!(line.trim_end(), "---" | "...") {
            return (Some(&text[yaml_start..yaml_end]), yaml_end + line.len());
        }
        yaml_end += line.len();
    }
    (None, start)
}

fn parse_frontmatter(yaml: &str) -> Frontmatter {
    if yaml.len() > MAX_FRONTMATTER {
        return Frontmatter::Broken(format!("it is over {} KiB", MAX_FRONTMATTER >> 10));
    }
    let values = match serde_saphyr::from_str::<Value>(yaml) {
        Ok(values @ (Value::Object(_) | Value::Null)) => values,
        Ok(_) => return Frontmatter::Broken("it is not a list of `key: value` lines".into()),
        Err(error) => {
            let message = error.to_string();
            let first_line = message.lines().next().unwrap_or_default();
            return Frontmatter::Broken(one_line(first_line, 200));
        }
    };

    let aliases = values.get("aliases").or(values.get("alias"));
    Frontmatter::Parsed(Fields {
        id: parse_field(yaml, &values, "id"),
        kind: parse_field(yaml, &values, "type"),
        status: parse_field(yaml, &values, "status"),
        aliases: aliases.map(parse_aliases),
    })
}

fn parse_field(yaml: &str, values: &Value, key: &str) -> Option<Field> {
    let value = &values[key];
    let parsed = scalar_text(value)?;
    for (index, line) in yaml.lines().enumerate() {
        let Some(written) = line
            .strip_prefix(key)
            .and_then(|rest| rest.strip_prefix(':'))
        else {
            continue;
        };
        // Lines count from 1, and the note's first is `---`.
        let line_number = index + 2;
        if value.is_string() {
            return Some((parsed, line_number));
        }
        // YAML takes `007` or `no` for something else, so such a value is kept as it is written.
        return Some((written.trim().to_owned(), line_number));
    }
    Some((parsed, 1))
}

/// Aliases are a list, or one value with commas in it.
fn parse_aliases(value: &Value) -> Vec<String> {
    if let Value::Array(items) = value {
        return items.iter().filter_map(scalar_text).collect();
    }
    let Some(list) = scalar_text(value) else {
        return Vec::new();
    };
    list.split(',')
        .map(|alias| alias.trim().to_owned())
        .collect()
}

fn scalar_text(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}

/// What a Markdown parser finds in a note's body. It knows no wiki links.
#[derive(Default)]
struct Markdown {
    headings: Vec<String>,
    /// The links and pictures that lead to other files of the memory.
    links: Vec<Link>,
    /// Where code and formulas stand, in order.
    code: Vec<Range<usize>>,
}

impl Markdown {
    fn parse(text: &str, body_start: usize) -> Self {
        let options = Options::ENABLE_TABLES | Options::ENABLE_FOOTNOTES | Options::ENABLE_MATH;
        let events = Parser::new_ext(&text[body_start..], options).into_offset_iter();

        let mut markdown = Self::default();
        let mut open_heading: Option<String> = None;
        for (event, range) in events {
            let range = body_start + range.start..body_start + range.end;
            if let Some(heading) = &mut open_heading
                && let Event::Text(part) | Event::Code(part) = &event
            {
                heading.push_str(part);
            }
            match event {
                Event::Code(_) | Event::Start(Tag::CodeBlock(_)) | Event::DisplayMath(_) => {
                    markdown.code.push(range);
                }
                Event::Start(Tag::Heading { .. }) => open_heading = Some(String::new()),
                Event::End(TagEnd::Heading(_)) => markdown.headings.extend(open_heading.take()),
                Event::Start(tag) => markdown.links.extend(markdown_link(&tag, text, range)),
                _ => {}
            }
        }
        markdown
    }
}

/// The link that `tag` starts, if it is a link or a picture that leads into the memory.
fn markdown_link(tag: &Tag<'_>, text: &str, range: Range<usize>) -> Option<Link> {
    let (Tag::Link {
        link_type,
        dest_url,
        ..
    }
    | Tag::Image {
        link_type,
        dest_url,
        ..
    }) = tag
    else {
        return None;
    };
    let url: &str = dest_url;
    let first_segment = url.split(['/', '#']).next().unwrap_or_default();
    let has_scheme = first_segment.contains(':');
    let is_external = *link_type == LinkType::Email || has_scheme || url.starts_with("//");
    if is_external || url.is_empty() || url.len() > MAX_LINK_BYTES {
        return None;
    }

    let source = text[range.clone()].trim_start_matches(['!', '[']);
    let label = source.split(']').next().unwrap_or_default();
    let destination = percent_decode_str(url).decode_utf8_lossy();
    Some(Link::new(&destination, label, range))
}

/// The `[[links]]` that start outside `code`, which is in order.
fn wiki_links(text: &str, code: &[Range<usize>]) -> Vec<Link> {
    let mut links = Vec::new();
    let mut last_end = 0;
    for mut start in memchr::memmem::find_iter(text.as_bytes(), "[[") {
        // `[[[a]], [[b]]]` is a list in frontmatter.
        if text[start + 2..].starts_with('[') {
            start += 1;
        }
        let before = &text[..start];
        let is_escaped = before.ends_with('\\');
        if start < last_end || is_escaped || is_within(code, start) {
            continue;
        }
        let Some(inside) = wiki_link_inside(&text[start + 2..]) else {
            continue;
        };

        last_end = start + inside.len() + "[[]]".len();
        if before.ends_with('!') {
            start -= 1;
        }
        let (destination, label) = inside.split_once('|').unwrap_or((inside, inside));
        // In a table, the bar before a label is escaped.
        let destination = destination.trim_end_matches('\\');
        links.push(Link::new(destination, label, start..last_end));
    }
    links
}

/// What stands between a wiki link's brackets, given the text after the opening ones.
fn wiki_link_inside(rest: &str) -> Option<&str> {
    let rest = dormouse_base::text::prefix(rest, MAX_LINK_BYTES);
    let (inside, after) = rest.split_at(rest.find(['[', ']', '\n'])?);
    if !after.starts_with("]]") || inside.trim().is_empty() {
        return None;
    }
    Some(inside)
}

fn is_within(sorted_ranges: &[Range<usize>], position: usize) -> bool {
    let next = sorted_ranges.partition_point(|range| range.end <= position);
    sorted_ranges
        .get(next)
        .is_some_and(|range| range.start <= position)
}

fn set_line_numbers(links: &mut [Link], text: &str) {
    let line_breaks: Vec<usize> = memchr::memchr_iter(b'\n', text.as_bytes()).collect();
    for link in links {
        link.line = 1 + line_breaks.partition_point(|&offset| offset < link.range.start);
    }
}

/// The `^ids` that end lines.
fn block_ids(text: &str) -> impl Iterator<Item = &str> {
    text.lines()
        .filter_map(|line| line.split_whitespace().next_back())
        .filter(|word| word.starts_with('^'))
}

fn conflict_line(text: &str) -> Option<usize> {
    let index = text.lines().position(|line| line.starts_with("<<<<<<< "))?;
    if !text.contains("\n>>>>>>> ") {
        return None;
    }
    Some(index + 1)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const NOTE: &str = r#"---
id: 007
aliases: Bond, J
see: "[[quoted]]"
also: [[[a]], [[b]]]
---
# The `title`
[[name.md]] ![[file.png]] [[folder/name#A#B|label]] [[#^block]] \[[escaped]] `[[code]]` ^here

| x |
|---|
| [[cell\|label]] |

```
[[fenced]]
```
[plain](../my%20note.md#part) [out](https://a.test/b) <a@b.test>
"#;
    const RANDOM_SYNTAX: &str = r"(---\n|\[\[|\]\]|[\[\]()|#^!`\\:&*\n\r aé東]|id: ){0,60}";

    /// The note as an editor on Linux saves it, and as one on Windows does.
    fn saved_notes() -> [Note; 2] {
        let on_windows = format!("\u{FEFF}{}", NOTE.replace('\n', "\r\n"));
        [Note::parse(NOTE), Note::parse(&on_windows)]
    }

    fn describe(link: &Link) -> String {
        let anchor = link.anchor.as_deref().unwrap_or_default();
        format!("{}:{}#{anchor}", link.line, link.target)
    }

    #[test]
    fn every_form_of_link_is_read_however_the_file_was_saved() {
        for note in saved_notes() {
            let links: Vec<String> = note.links.iter().map(describe).collect();
            assert_eq!(
                links.join(" "),
                "4:quoted# 5:a# 5:b# 8:name.md# 8:file.png# 8:folder/name#B 8:#^block 12:cell# \
                 17:../my note.md#part"
            );
        }
    }

    #[test]
    fn the_frontmatter_is_read_as_it_is_written() {
        for note in saved_notes() {
            assert_eq!(note.id(), Some("007"));
            assert_eq!(note.aliases(), ["Bond", "J"]);
        }
    }

    #[test]
    fn the_first_heading_is_the_title() {
        for note in saved_notes() {
            assert_eq!(note.title.as_deref(), Some("The title"));
        }
    }

    #[test]
    fn block_ids_are_anchors_as_headings_are() {
        for note in saved_notes() {
            assert_eq!(note.anchors, ["the title", "^here"]);
        }
    }

    #[test]
    fn frontmatter_keeps_the_form_that_indexes_have_stored() {
        let note = Note::parse("---\nid: a\n---\n");
        assert_eq!(
            json!(note.frontmatter),
            json!({"Read": {"id": ["a", 2], "kind": null, "status": null, "aliases": null}})
        );
    }

    proptest! {
        #![proptest_config(crate::repeatable_cases())]

        #[test]
        fn the_links_of_any_text_are_where_they_say(text in RANDOM_SYNTAX) {
            for link in Note::parse(&text).links {
                prop_assert!(text[link.range.clone()].contains('['));
                prop_assert_eq!(link.line, 1 + text[..link.range.start].matches('\n').count());
            }
        }
    }
}
