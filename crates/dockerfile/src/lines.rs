//! Splits a Dockerfile into instructions: directives, comments, continuations and here-documents.
//!
//! This module does not know what an instruction means.

use std::iter::Enumerate;

use anyhow::{Context, ensure};

use crate::words::{Quotes, Word, split_words};

/// Text that is pasted from a web page often has this in place of a space.
pub const NO_BREAK_SPACE: char = '\u{A0}';
const MAX_FLAGS: usize = 64;

/// The start of an error about a line.
pub fn at_line(line: usize) -> String {
    format!("line {line} of the Dockerfile")
}

pub struct Instruction {
    /// The number of the line where the instruction starts.
    pub line: usize,
    /// The first word, in upper case.
    pub keyword: String,
    /// What follows the keyword, with continued lines joined.
    pub arguments: String,
    /// The file's escape character.
    pub escape: char,
    pub here_documents: Vec<HereDocument>,
}

/// `--name=value` before an instruction's arguments.
pub struct Flag {
    pub name: String,
    pub value: String,
}

pub struct HereDocument {
    /// The word that opens the document, such as `<<-"END"`.
    pub opener: String,
    /// The line that ends the document, such as `END`.
    pub name: String,
    /// Whether the name is in quotes, so that no variable in the content is expanded.
    pub is_quoted: bool,
    pub content: String,
    /// The document's lines as they were written, with the one that ends it.
    pub source: String,
}

pub fn split_instructions(text: &str) -> anyhow::Result<Vec<Instruction>> {
    let text = text.trim_start_matches('\u{FEFF}');
    let escape = read_directives(text)?;
    let mut lines = Lines(text.lines().enumerate());

    let mut instructions = Vec::new();
    while let Some((line, first)) = lines.next_with_words() {
        let joined = lines.join_continued(first, escape);
        let (keyword, arguments) = split_first_word(joined.trim());
        let mut instruction = Instruction {
            line,
            keyword: keyword.to_uppercase(),
            arguments: arguments.to_owned(),
            escape,
            here_documents: Vec::new(),
        };
        instruction
            .read_here_documents(&mut lines)
            .with_context(|| at_line(line))?;
        instructions.push(instruction);
    }
    Ok(instructions)
}

/// Splits at the first white space, and trims what follows.
pub fn split_first_word(text: &str) -> (&str, &str) {
    match text.split_once(char::is_whitespace) {
        Some((first, rest)) => (first, rest.trim()),
        None => (text, ""),
    }
}

/// Checks the `# name=value` lines at the top of a file, and returns its escape character.
fn read_directives(text: &str) -> anyhow::Result<char> {
    let directives = text
        .lines()
        .map_while(|line| line.trim().strip_prefix('#')?.split_once('='));

    let mut escape = '\\';
    for (line, (name, value)) in (1..).zip(directives) {
        let value = value.trim();
        match name.trim().to_lowercase().as_str() {
            "escape" if value == "`" => escape = '`',
            "escape" => ensure!(
                value == "\\",
                "{}: the escape must be \\ or `",
                at_line(line)
            ),
            "syntax" => ensure!(
                value.contains("docker/dockerfile"),
                "{}: the syntax `{value}` is not supported",
                at_line(line)
            ),
            "check" => {}
            // Any other name makes the line a comment, which ends the directives.
            _ => break,
        }
    }
    Ok(escape)
}

/// The lines of a file that have not been read yet.
struct Lines<'a>(Enumerate<std::str::Lines<'a>>);

impl<'a> Lines<'a> {
    fn next_raw(&mut self) -> Option<&'a str> {
        let (_index, line) = self.0.next()?;
        Some(line)
    }

    /// The next line that is neither blank nor a comment, with its number.
    fn next_with_words(&mut self) -> Option<(usize, &'a str)> {
        let (index, line) = self.0.find(|(_, line)| {
            let line = line.trim_start();
            !line.is_empty() && !line.starts_with('#')
        })?;
        Some((index + 1, line))
    }

    /// Joins `first` with the lines that continue it.
    fn join_continued(&mut self, first: &'a str, escape: char) -> String {
        let mut joined = String::new();
        let mut line = first;
        while let Some(start) = without_continuation(line, escape) {
            joined.push_str(start);
            line = self.next_with_words().map_or("", |(_, next)| next);
        }
        joined + line
    }
}

/// The line without the escape at its end, if it has one.
fn without_continuation(line: &str, escape: char) -> Option<&str> {
    line.trim_end_matches([' ', '\t', NO_BREAK_SPACE])
        .strip_suffix(escape)
}

impl Instruction {
    /// The instruction with single spaces between its words.
    pub fn on_one_line(&self) -> String {
        let words: Vec<&str> = self.arguments.split_whitespace().collect();
        format!("{} {}", self.keyword, words.join(" "))
    }

    /// The words of the arguments, still with their quotes and escapes.
    pub fn raw_words(&self) -> Vec<&str> {
        split_words(&self.arguments, self.escape)
    }

    /// Parses the quotes and variables in a part of this instruction.
    pub fn word(&self, text: &str) -> anyhow::Result<Word> {
        Word::parse(text, self.escape, Quotes::Special)
    }

    /// Takes the flags off the front of the arguments. It fails for a flag that is not `known`, and
    /// if no argument is left.
    pub fn take_flags(&mut self, known: &[&str]) -> anyhow::Result<Vec<Flag>> {
        let keyword = &self.keyword;
        let mut flags = Vec::new();
        let mut rest = self.arguments.as_str();
        for word in self.raw_words() {
            let Some(flag) = word.strip_prefix("--") else {
                break;
            };
            let (name, value) = flag.split_once('=').unwrap_or((flag, ""));
            ensure!(
                known.contains(&name),
                "`{keyword} --{name}` is not supported"
            );
            ensure!(flags.len() < MAX_FLAGS, "it has too many flags");
            flags.push(Flag {
                name: name.to_owned(),
                value: value.to_owned(),
            });
            rest = rest[word.len()..].trim_start();
        }
        ensure!(!rest.is_empty(), "{keyword} needs something after it");
        self.arguments = rest.to_owned();
        Ok(flags)
    }

    /// Reads the here-documents that this instruction opens from the lines that follow it.
    fn read_here_documents(&mut self, lines: &mut Lines<'_>) -> anyhow::Result<()> {
        if !matches!(self.keyword.as_str(), "RUN" | "COPY" | "ADD") {
            return Ok(());
        }
        let words = self.raw_words();
        self.here_documents = words.into_iter().filter_map(HereDocument::open).collect();
        for document in &mut self.here_documents {
            document.read(lines)?;
        }
        Ok(())
    }
}

impl HereDocument {
    /// An empty document, if `word` opens one.
    fn open(word: &str) -> Option<Self> {
        // A file descriptor's number may come first.
        let redirection = word.trim_start_matches(|letter: char| letter.is_ascii_digit());
        let after_arrows = redirection.strip_prefix("<<")?;
        let written_name = after_arrows.strip_prefix('-').unwrap_or(after_arrows);
        let name = written_name.replace(['"', '\''], "");
        // `<<<` is a here-string, and `<<2))` is a shift in arithmetic.
        if name.is_empty() || name.contains(['<', ')']) {
            return None;
        }
        Some(Self {
            opener: word.to_owned(),
            is_quoted: name != written_name,
            name,
            content: String::new(),
            source: String::new(),
        })
    }

    fn read(&mut self, lines: &mut Lines<'_>) -> anyhow::Result<()> {
        let strips_tabs = self.opener.contains("<<-");
        loop {
            let mut line = lines.next_raw().with_context(|| {
                format!("the here-document has no line `{}` to end it", self.name)
            })?;
            self.source.extend([line, "\n"]);
            if strips_tabs {
                line = line.trim_start_matches('\t');
            }
            if line == self.name {
                return Ok(());
            }
            self.content.extend([line, "\n"]);
        }
    }
}
