//! What one note says of itself: its frontmatter, its links and its headings. It reads any text.

use std::ops::Range;

use pulldown_cmark::{Event, LinkType, Options, Parser, Tag, TagEnd};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::text;

const MAX_FRONTMATTER: usize = 64 << 10;
const MAX_LINK: usize = 1000;
const MAX_LINKS: usize = 10_000;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Note {
    pub frontmatter: Frontmatter,
    /// Its first heading.
    pub title: Option<String>,
    pub links: Vec<Link>,
    /// Its headings and `^blocks`, as [`anchor`] gives them.
    pub anchors: Vec<String>,
    /// The line where the two sides of a conflict start.
    pub conflict: Option<usize>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub enum Frontmatter {
    #[default]
    Missing,
    Broken(String),
    Read {
        id: Option<Field>,
        kind: Option<Field>,
        status: Option<Field>,
        aliases: Option<Vec<String>>,
    },
}

/// A value and its line.
pub type Field = (String, usize);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Link {
    /// Empty for a place in the same note.
    pub target: String,
    pub anchor: Option<String>,
    pub line: usize,
    #[serde(skip)]
    pub label: String,
    #[serde(skip)]
    pub place: Range<usize>,
}

pub fn anchor(heading: &str) -> String {
    format!(
        "{}{}",
        if heading.starts_with('^') { "^" } else { "" },
        text::words(heading)
    )
}

/// Its frontmatter, if that is closed, and where its body starts.
pub fn split(text: &str) -> (Option<&str>, usize) {
    let start = text.len() - text.trim_start_matches('\u{FEFF}').len();
    let mut lines = text[start..].split_inclusive('\n');
    let Some(first) = lines.next().filter(|line| line.trim_end() == "---") else {
        return (None, start);
    };
    let (from, mut at) = (start + first.len(), start + first.len());
    for line in lines {
        if ["---", "..."].contains(&line.trim_end()) {
            return (Some(&text[from..at]), at + line.len());
        }
        at += line.len();
    }
    (None, start)
}

fn read_frontmatter(yaml: &str) -> Frontmatter {
    let fields = match (yaml.len() <= MAX_FRONTMATTER)
        .then(|| serde_saphyr::from_str::<Value>(yaml))
    {
        None => return Frontmatter::Broken(format!("it is over {} KiB", MAX_FRONTMATTER >> 10)),
        Some(Ok(fields @ (Value::Object(_) | Value::Null))) => fields,
        Some(Ok(_)) => return Frontmatter::Broken("it is not a list of `key: value` lines".into()),
        Some(Err(error)) => {
            return Frontmatter::Broken(text::one_line(
                error.to_string().lines().next().unwrap_or_default(),
                200,
            ));
        }
    };
    let plain = |value: &Value| match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    };
    let field = |key: &str| {
        let line = yaml.lines().position(|line| {
            line.strip_prefix(key)
                .is_some_and(|rest| rest.starts_with(':'))
        });
        // As it is written, since YAML would take `007` or `no` for something else.
        let written = line
            .and_then(|line| yaml.lines().nth(line))
            .map(|line| line[key.len() + 1..].trim().to_owned());
        let value = plain(&fields[key]).map(|value| {
            written
                .filter(|_| !fields[key].is_string())
                .unwrap_or(value)
        });
        value.map(|value| (value, line.map_or(1, |line| line + 2)))
    };
    let aliases = fields
        .get("aliases")
        .or(fields.get("alias"))
        .map(|given| match given {
            Value::Array(all) => all.iter().filter_map(plain).collect(),
            one => plain(one)
                .iter()
                .flat_map(|all| all.split(','))
                .map(|alias| alias.trim().into())
                .collect(),
        });
    Frontmatter::Read {
        id: field("id"),
        kind: field("type"),
        status: field("status"),
        aliases,
    }
}

fn link(destination: &str, label: &str, place: Range<usize>) -> Link {
    // `note#Part#Detail` leads to the last of them.
    let (target, anchor) = (
        destination.split('#').next().unwrap_or_default(),
        destination.rsplit_once('#').map(|(_, last)| last.trim()),
    );
    Link {
        target: target.trim().into(),
        anchor: anchor.filter(|last| !last.is_empty()).map(Into::into),
        line: 0,
        label: label.into(),
        place,
    }
}

/// Those that start outside `code`, which is in order.
fn wiki_links(text: &str, code: &[Range<usize>]) -> Vec<Link> {
    let (mut links, mut done) = (Vec::new(), 0);
    for start in memchr::memmem::find_iter(text.as_bytes(), "[[") {
        // `[[[a]], [[b]]]` is a list in frontmatter.
        let start = start + usize::from(text[start + 2..].starts_with('['));
        let is_code = code
            .get(code.partition_point(|range| range.end <= start))
            .is_some_and(|range| range.start <= start);
        let rest = &text[start + 2..text.floor_char_boundary(start + 2 + MAX_LINK)];
        let inside = rest
            .find(['[', ']', '\n'])
            .filter(|&end| rest[end..].starts_with("]]"))
            .map(|end| &rest[..end]);
        if let Some(inside) = inside.filter(|inside| {
            start >= done && !is_code && !text[..start].ends_with('\\') && !inside.trim().is_empty()
        }) {
            let (destination, label) = inside.split_once('|').unwrap_or((inside, inside));
            done = start + inside.len() + 4;
            links.push(link(
                destination.trim_end_matches('\\'),
                label,
                start - usize::from(text[..start].ends_with('!'))..done,
            ));
        }
    }
    links
}

impl Note {
    pub fn read(text: &str) -> Self {
        let (yaml, body) = split(text);
        let is_open = || {
            text[body..]
                .lines()
                .next()
                .is_some_and(|line| line.trim_end() == "---")
        };
        let frontmatter = match yaml {
            Some(yaml) => read_frontmatter(yaml),
            None if is_open() => Frontmatter::Broken("it has no closing `---`".into()),
            None => Frontmatter::Missing,
        };
        let (mut note, mut code, mut heading) = (
            Self {
                frontmatter,
                ..Self::default()
            },
            Vec::new(),
            None::<String>,
        );
        let options = Options::ENABLE_TABLES | Options::ENABLE_FOOTNOTES | Options::ENABLE_MATH;
        for (event, place) in Parser::new_ext(&text[body..], options).into_offset_iter() {
            let place = body + place.start..body + place.end;
            if let (Some(heading), Event::Text(part) | Event::Code(part)) = (&mut heading, &event) {
                heading.push_str(part);
            }
            match event {
                Event::Code(_) | Event::Start(Tag::CodeBlock(_)) | Event::DisplayMath(_) => {
                    code.push(place)
                }
                Event::Start(Tag::Heading { .. }) => heading = Some(String::new()),
                Event::End(TagEnd::Heading(_)) => {
                    note.anchors.extend(heading.as_deref().map(anchor));
                    note.title = note
                        .title
                        .or(heading.take().map(|title| text::one_line(&title, 200)));
                    heading = None;
                }
                Event::Start(
                    Tag::Link {
                        link_type,
                        dest_url,
                        ..
                    }
                    | Tag::Image {
                        link_type,
                        dest_url,
                        ..
                    },
                ) => {
                    let is_outside = link_type == LinkType::Email
                        || dest_url.starts_with("//")
                        || dest_url
                            .split(['/', '#'])
                            .next()
                            .is_some_and(|first| first.contains(':'));
                    if !is_outside && !dest_url.is_empty() && dest_url.len() <= MAX_LINK {
                        let label = text[place.clone()]
                            .trim_start_matches(['!', '['])
                            .split(']')
                            .next()
                            .unwrap_or_default();
                        note.links.push(link(
                            &percent_encoding::percent_decode_str(&dest_url).decode_utf8_lossy(),
                            label,
                            place,
                        ));
                    }
                }
                _ => {}
            }
        }
        note.links.extend(wiki_links(text, &code));
        note.links.sort_by_key(|link| link.place.start);
        note.links.truncate(MAX_LINKS);
        let breaks: Vec<_> = memchr::memchr_iter(b'\n', text.as_bytes()).collect();
        note.links
            .iter_mut()
            .for_each(|link| link.line = 1 + breaks.partition_point(|&at| at < link.place.start));
        let blocks = text
            .lines()
            .filter_map(|line| line.split_whitespace().next_back())
            .filter(|word| word.starts_with('^'));
        note.anchors.extend(blocks.map(anchor));
        note.conflict = text
            .lines()
            .position(|line| line.starts_with("<<<<<<< "))
            .filter(|_| text.contains("\n>>>>>>> "))
            .map(|line| line + 1);
        note
    }

    pub fn id(&self) -> Option<&str> {
        if let Frontmatter::Read {
            id: Some((id, _)), ..
        } = &self.frontmatter
        {
            Some(id)
        } else {
            None
        }
    }

    pub fn aliases(&self) -> &[String] {
        if let Frontmatter::Read {
            aliases: Some(all), ..
        } = &self.frontmatter
        {
            all
        } else {
            &[]
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const NOTE: &str = "---\nid: 007\naliases: Bond, J\nsee: \"[[quoted]]\"\nalso: [[[a]], [[b]]]\n---\n# The `title`\n\
        [[name.md]] ![[file.png]] [[folder/name#A#B|label]] [[#^block]] \\[[escaped]] `[[code]]` ^here\n\n\
        | x |\n|---|\n| [[cell\\|label]] |\n\n```\n[[fenced]]\n```\n[plain](../my%20note.md#part) [out](https://a.test/b) <a@b.test>\n";

    #[test]
    fn every_form_of_link_is_read_however_the_file_was_saved() {
        for text in [
            NOTE.into(),
            format!("\u{FEFF}{}", NOTE.replace('\n', "\r\n")),
        ] {
            let note = Note::read(&text);
            let links: Vec<_> = note
                .links
                .iter()
                .map(|link| {
                    format!(
                        "{}:{}#{}",
                        link.line,
                        link.target,
                        link.anchor.as_deref().unwrap_or_default()
                    )
                })
                .collect();
            assert_eq!(
                links.join(" "),
                "4:quoted# 5:a# 5:b# 8:name.md# 8:file.png# 8:folder/name#B 8:#^block 12:cell# 17:../my note.md#part"
            );
            assert_eq!(
                (note.id(), note.aliases(), note.title.as_deref()),
                (
                    Some("007"),
                    &["Bond".to_owned(), "J".into()][..],
                    Some("The title")
                )
            );
            assert_eq!(note.anchors, ["the title", "^here"]);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(8), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn any_text_is_read_and_its_links_are_where_it_says(text in r"(---\n|\[\[|\]\]|[\[\]()|#^!`\\:&*\n\r aé東]|id: ){0,60}") {
            for link in Note::read(&text).links {
                prop_assert!(text[link.place.clone()].contains('['));
                prop_assert_eq!(link.line, 1 + text[..link.place.start].matches('\n').count());
            }
        }
    }
}
