//! Quotes and variables, in the instructions that no shell reads.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::str::Chars;

use anyhow::{bail, ensure};

const MAX_NESTING: usize = 16;
const MAX_VALUE_BYTES: usize = 1 << 20;

pub type Variables = BTreeMap<String, String>;

/// Text that may have variables in it.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Word(Vec<Part>);

#[derive(Debug, Clone, PartialEq)]
enum Part {
    Text(String),
    Variable(String),
    Conditional(Conditional),
}

/// `${name:-word}` and its like.
#[derive(Debug, Clone, PartialEq)]
struct Conditional {
    name: String,
    /// Whether there is a colon, with which an empty variable counts as unset.
    empty_is_unset: bool,
    operator: Operator,
    word: Word,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Operator {
    /// `-` gives the word if the variable is unset, and else its value.
    Default,
    /// `+` gives the word if the variable is set, and else nothing.
    Alternative,
    /// `?` fails with the word if the variable is unset, and else gives its value.
    Required,
}

/// Whether quotation marks quote. In a here-document or a JSON string they are just text.
#[derive(Clone, Copy, PartialEq)]
pub enum Quotes {
    Special,
    Plain,
}

/// Splits at white space that is neither quoted nor escaped. The words keep their quotes.
pub fn split_words(text: &str, escape: char) -> Vec<&str> {
    let mut words = Vec::new();
    let mut word_start = 0;
    let mut open_quote = None;
    let mut letters = text.char_indices();
    while let Some((offset, letter)) = letters.next() {
        match open_quote {
            Some(quote) if letter == quote => open_quote = None,
            None | Some('"') if letter == escape => {
                letters.next();
            }
            None if matches!(letter, '"' | '\'') => open_quote = Some(letter),
            None if letter.is_whitespace() => {
                words.push(&text[word_start..offset]);
                word_start = offset + letter.len_utf8();
            }
            _ => {}
        }
    }
    words.push(&text[word_start..]);
    words.retain(|word| !word.is_empty());
    words
}

impl Word {
    pub(crate) fn parse(text: &str, escape: char, quotes: Quotes) -> anyhow::Result<Self> {
        let mut parser = Parser {
            letters: text.chars().peekable(),
            escape,
            quotes,
        };
        parser.word_until(None, 0)
    }

    /// Parses text in which variables are expanded, but quotes are not special.
    pub fn unquoted(text: &str) -> anyhow::Result<Self> {
        Self::parse(text, '\\', Quotes::Plain)
    }

    /// A word in which nothing is special.
    pub(crate) fn literal(text: &str) -> Self {
        Self(vec![Part::Text(text.to_owned())])
    }

    fn push(&mut self, letter: char) {
        match self.0.last_mut() {
            Some(Part::Text(text)) => text.push(letter),
            _ => self.0.push(Part::Text(letter.into())),
        }
    }

    /// The text with each variable's value in its place. An unset variable is empty.
    pub fn expand(&self, variables: &Variables) -> anyhow::Result<String> {
        let mut expanded = String::new();
        for part in &self.0 {
            match part {
                Part::Text(text) => expanded.push_str(text),
                Part::Variable(name) => {
                    expanded.push_str(variables.get(name).map_or("", String::as_str));
                }
                Part::Conditional(conditional) => expanded += &conditional.expand(variables)?,
            }
            ensure!(
                expanded.len() <= MAX_VALUE_BYTES,
                "a value grows past 1 MiB"
            );
        }
        Ok(expanded)
    }
}

impl Conditional {
    fn expand(&self, variables: &Variables) -> anyhow::Result<String> {
        let value = match variables.get(&self.name) {
            Some(value) if value.is_empty() && self.empty_is_unset => None,
            value => value,
        };
        match (self.operator, value) {
            (Operator::Default | Operator::Required, Some(value)) => Ok(value.clone()),
            (Operator::Default, None) | (Operator::Alternative, Some(_)) => {
                self.word.expand(variables)
            }
            (Operator::Alternative, None) => Ok(String::new()),
            (Operator::Required, None) => {
                let message = self.word.expand(variables)?;
                bail!("`{}` is not set: {message}", self.name)
            }
        }
    }
}

struct Parser<'a> {
    letters: Peekable<Chars<'a>>,
    escape: char,
    quotes: Quotes,
}

impl Parser<'_> {
    /// Reads up to and with `end`: a closing quote or brace, or with `None` the end of the text.
    fn word_until(&mut self, end: Option<char>, depth: usize) -> anyhow::Result<Word> {
        ensure!(
            depth <= MAX_NESTING,
            "variables are nested over {MAX_NESTING} deep"
        );
        let is_in_quotes = matches!(end, Some('"' | '\''));
        let may_open_quote = self.quotes == Quotes::Special && !is_in_quotes;

        let mut word = Word::default();
        loop {
            let next = self.letters.next();
            if next == end {
                return Ok(word);
            }
            match next {
                None if is_in_quotes => bail!("a quote is not closed"),
                None => bail!("a `${{` is not closed"),
                Some(letter) if end == Some('\'') => word.push(letter),
                Some(letter) if letter == self.escape => word.push(self.escaped(is_in_quotes)),
                Some(quote @ ('"' | '\'')) if may_open_quote => {
                    let quoted = self.word_until(Some(quote), depth + 1)?;
                    word.0.extend(quoted.0);
                }
                Some('$') => word.0.push(self.variable(depth)?),
                Some(letter) => word.push(letter),
            }
        }
    }

    /// Reads what follows an escape. Before a letter that needs none, the escape stands for itself.
    fn escaped(&mut self, is_in_quotes: bool) -> char {
        let escape = self.escape;
        let has_quotes = self.quotes == Quotes::Special;
        let is_escapable = |&next: &char| match next {
            '$' => true,
            '"' => has_quotes,
            _ => next == escape || (has_quotes && !is_in_quotes),
        };
        self.letters.next_if(is_escapable).unwrap_or(escape)
    }

    /// Reads what follows a `$`.
    fn variable(&mut self, depth: usize) -> anyhow::Result<Part> {
        let is_braced = self.letters.next_if_eq(&'{').is_some();
        let name = self.variable_name();
        if is_braced {
            return self.rest_of_braces(name, depth);
        }
        if name.is_empty() {
            return Ok(Part::Text("$".into()));
        }
        Ok(Part::Variable(name))
    }

    fn variable_name(&mut self) -> String {
        let is_in_name = |letter: &char| letter.is_alphanumeric() || *letter == '_';
        let mut name = String::new();
        while let Some(letter) = self.letters.next_if(is_in_name) {
            name.push(letter);
        }
        name
    }

    /// Reads what follows `${name`.
    fn rest_of_braces(&mut self, name: String, depth: usize) -> anyhow::Result<Part> {
        let has_colon = self.letters.next_if_eq(&':').is_some();
        let operator = match self.letters.next() {
            Some('}') if !has_colon => return Ok(Part::Variable(name)),
            Some('-') => Operator::Default,
            Some('+') => Operator::Alternative,
            Some('?') => Operator::Required,
            Some(other) => bail!(
                "`${{{name}{other}` is not supported; \
                 a variable may have only `-`, `+` and `?` forms"
            ),
            None => bail!("a `${{` is not closed"),
        };
        Ok(Part::Conditional(Conditional {
            name,
            empty_is_unset: has_colon,
            operator,
            word: self.word_until(Some('}'), depth + 1)?,
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Expands `text` where `A` is `x y` and `E` is empty.
    fn expand(text: &str) -> String {
        let variables = Variables::from([("A".into(), "x y".into()), ("E".into(), String::new())]);
        let word = Word::parse(text, '\\', Quotes::Special).unwrap();
        word.expand(&variables).unwrap()
    }

    #[test]
    fn variables_expand_as_dockers_do() {
        assert_eq!(expand("$A/${A}$NONE$"), "x y/x y$");
    }

    #[test]
    fn quoting_works_as_dockers_does() {
        assert_eq!(expand(r#"'$A'"$A's"\$A"#), "$Ax y's$A");
        assert_eq!(expand(r#""a\"b\n"\ c"#), r#"a"b\n c"#);
    }

    #[test]
    fn a_colon_makes_an_empty_variable_count_as_unset() {
        assert_eq!(expand("${E:-d}${E-d}${NONE-${A}}${A:+p}${E:+p}"), "dx yp");
    }

    #[test]
    fn a_quoted_or_escaped_space_splits_no_word() {
        assert_eq!(
            split_words(r#"a="b c" d\ e  'f"' "#, '\\'),
            [r#"a="b c""#, r"d\ e", r#"'f"'"#]
        );
    }
}
