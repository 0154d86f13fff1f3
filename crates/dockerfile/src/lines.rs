//! Splits a Dockerfile into instructions: directives, comments, continuations and here-documents.

use anyhow::{Context, ensure};

use crate::{at, words};

pub struct Instruction {
    pub line: usize,
    /// In upper case.
    pub keyword: String,
    pub rest: String,
    pub escape: char,
    pub documents: Vec<Document>,
}

pub struct Document {
    /// As in the instruction, such as `<<-"END"`.
    pub opener: String,
    pub name: String,
    pub is_quoted: bool,
    pub content: String,
    /// Its lines as they were written, with the one that ends it.
    pub source: String,
}

fn escape_of(text: &str) -> anyhow::Result<char> {
    let mut escape = '\\';
    let directives = text
        .lines()
        .map_while(|line| line.trim().strip_prefix('#')?.split_once('='));
    for (line, (name, value)) in (1..).zip(directives) {
        match (name.trim().to_lowercase().as_str(), value.trim()) {
            ("escape", "`") => escape = '`',
            ("escape", value) => ensure!(value == "\\", "{}: the escape must be \\ or `", at(line)),
            ("syntax", value) => {
                ensure!(
                    value.contains("docker/dockerfile"),
                    "{}: the syntax `{value}` is not supported",
                    at(line)
                )
            }
            ("check", _) => {}
            _ => break,
        }
    }
    Ok(escape)
}

pub fn split(text: &str) -> anyhow::Result<Vec<Instruction>> {
    let text = text.trim_start_matches('\u{FEFF}');
    let (escape, mut lines, mut all) = (escape_of(text)?, (1..).zip(text.lines()), Vec::new());
    let has_words =
        |(_, line): &(usize, &str)| !matches!(line.trim_start().chars().next(), None | Some('#'));
    while let Some((line, mut part)) = lines.find(has_words) {
        let mut joined = String::new();
        while let Some(continued) = part.trim_end_matches([' ', '\t']).strip_suffix(escape) {
            joined += continued;
            part = lines.find(has_words).map_or("", |(_, part)| part);
        }
        joined += part;
        let (keyword, rest) = joined
            .trim()
            .split_once(char::is_whitespace)
            .unwrap_or((joined.trim(), ""));
        let (keyword, rest) = (keyword.to_uppercase(), rest.trim().to_owned());
        let may_have_documents = ["RUN", "COPY", "ADD"].contains(&&*keyword);
        let mut documents: Vec<_> = words::split(&rest, escape)
            .into_iter()
            .filter(|_| may_have_documents)
            .filter_map(opened)
            .collect();
        for document in &mut documents {
            read(document, &mut lines.by_ref().map(|(_, line)| line)).with_context(|| at(line))?;
        }
        all.push(Instruction {
            line,
            keyword,
            rest,
            escape,
            documents,
        });
    }
    Ok(all)
}

fn opened(word: &str) -> Option<Document> {
    let rest = word
        .trim_start_matches(|letter: char| letter.is_ascii_digit())
        .strip_prefix("<<")?;
    let given = rest.strip_prefix('-').unwrap_or(rest);
    let name = given.replace(['"', '\''], "");
    let is_quoted = name != given;
    (!name.is_empty() && !name.contains(['<', ')'])).then(|| Document {
        opener: word.into(),
        name,
        is_quoted,
        content: String::new(),
        source: String::new(),
    })
}

fn read<'a>(
    document: &mut Document,
    lines: &mut impl Iterator<Item = &'a str>,
) -> anyhow::Result<()> {
    loop {
        let written = lines.next().with_context(|| {
            format!(
                "the here-document has no line `{}` to end it",
                document.name
            )
        })?;
        document.source.extend([written, "\n"]);
        let line = if document.opener.contains("<<-") {
            written.trim_start_matches('\t')
        } else {
            written
        };
        if line == document.name {
            return Ok(());
        }
        document.content.extend([line, "\n"]);
    }
}
