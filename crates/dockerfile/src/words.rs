//! Quotes and variables, in the instructions that no shell reads.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::str::Chars;

use anyhow::{bail, ensure};

const MAX_NESTING: usize = 16;
const MAX_VALUE: usize = 1 << 20;

pub type Variables = BTreeMap<String, String>;

/// Text that may have variables in it.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Word(Vec<Part>);

#[derive(Debug, Clone, PartialEq)]
enum Part {
    Text(String),
    Variable(String),
    /// `${name:-word}` and its like. With the colon, an empty variable counts as missing.
    Choice {
        name: String,
        colon: bool,
        sign: char,
        word: Word,
    },
}

/// At white space that is neither quoted nor escaped. The words keep their quotes.
pub fn split(text: &str, escape: char) -> Vec<&str> {
    let (mut quote, mut is_escaped) = (None, false);
    let is_gap = |letter: char| {
        match quote {
            _ if std::mem::take(&mut is_escaped) => {}
            Some(open) if open == letter => quote = None,
            None | Some('"') if letter == escape => is_escaped = true,
            None if letter == '"' || letter == '\'' => quote = Some(letter),
            None => return letter.is_whitespace(),
            Some(_) => {}
        }
        false
    };
    text.split(is_gap).filter(|word| !word.is_empty()).collect()
}

struct Reader<'a> {
    letters: Peekable<Chars<'a>>,
    escape: char,
    /// False in a here-document, where quotes are just text.
    has_quotes: bool,
}

impl Word {
    pub(crate) fn read(text: &str, escape: char, has_quotes: bool) -> anyhow::Result<Self> {
        Reader {
            letters: text.chars().peekable(),
            escape,
            has_quotes,
        }
        .until(None, 0)
    }

    /// Of text in which quotes are not special.
    pub fn unquoted(text: &str) -> anyhow::Result<Self> {
        Self::read(text, '\\', false)
    }

    pub(crate) fn plain(text: &str) -> Self {
        Self(vec![Part::Text(text.into())])
    }

    fn push(&mut self, letter: char) {
        match self.0.last_mut() {
            Some(Part::Text(text)) => text.push(letter),
            _ => self.0.push(Part::Text(letter.into())),
        }
    }

    pub fn expand(&self, variables: &Variables) -> anyhow::Result<String> {
        let mut text = String::new();
        for part in &self.0 {
            match part {
                Part::Text(more) => text += more,
                Part::Variable(name) => text.extend(variables.get(name).cloned()),
                Part::Choice {
                    name,
                    colon,
                    sign,
                    word,
                } => {
                    match (
                        sign,
                        variables
                            .get(name)
                            .filter(|value| !(*colon && value.is_empty())),
                    ) {
                        ('+', None) => {}
                        ('+', Some(_)) | ('-', None) => text += &word.expand(variables)?,
                        (_, Some(value)) => text += value,
                        (_, None) => bail!("`{name}` is not set: {}", word.expand(variables)?),
                    }
                }
            }
            ensure!(text.len() <= MAX_VALUE, "a value grows past 1 MiB");
        }
        Ok(text)
    }
}

impl Reader<'_> {
    fn until(&mut self, end: Option<char>, depth: usize) -> anyhow::Result<Word> {
        ensure!(
            depth <= MAX_NESTING,
            "variables are nested over {MAX_NESTING} deep"
        );
        let (mut word, in_quotes) = (Word::default(), matches!(end, Some('"' | '\'')));
        loop {
            let next = self.letters.next();
            if next == end {
                return Ok(word);
            }
            match next {
                None => bail!(
                    "{} is not closed",
                    if in_quotes { "a quote" } else { "a `${`" }
                ),
                Some(letter) if end == Some('\'') => word.push(letter),
                Some(letter) if letter == self.escape => {
                    let is_special = |next: &char| {
                        *next == '$'
                            || *next == letter
                            || (self.has_quotes && (!in_quotes || *next == '"'))
                    };
                    word.push(self.letters.next_if(is_special).unwrap_or(letter));
                }
                Some(quote @ ('"' | '\'')) if self.has_quotes && !in_quotes => {
                    word.0.extend(self.until(Some(quote), depth + 1)?.0)
                }
                Some('$') => word.0.push(self.variable(depth)?),
                Some(letter) => word.push(letter),
            }
        }
    }

    fn variable(&mut self, depth: usize) -> anyhow::Result<Part> {
        let is_braced = self.letters.next_if_eq(&'{').is_some();
        let name: String = std::iter::from_fn(|| {
            self.letters
                .next_if(|letter| letter.is_alphanumeric() || *letter == '_')
        })
        .collect();
        if !is_braced {
            return Ok(if name.is_empty() {
                Part::Text("$".into())
            } else {
                Part::Variable(name)
            });
        }
        let colon = self.letters.next_if_eq(&':').is_some();
        match self.letters.next() {
            Some('}') if !colon => Ok(Part::Variable(name)),
            Some(sign @ ('-' | '+' | '?')) => Ok(Part::Choice {
                name,
                colon,
                sign,
                word: self.until(Some('}'), depth + 1)?,
            }),
            Some(other) => {
                bail!(
                    "`${{{name}{other}` is not supported; a variable may have only `-`, `+` and `?` forms"
                )
            }
            None => bail!("a `${{` is not closed"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_expand_as_dockers_do() {
        let variables = [("A", "x y"), ("E", "")]
            .map(|(name, value)| (name.to_owned(), value.to_owned()))
            .into();
        for (text, expected) in [
            (r#"$A/${A}$NONE$"#, "x y/x y$"),
            (r#"'$A'"$A's"\$A"#, "$Ax y's$A"),
            (r#""a\"b\n"\ c"#, r#"a"b\n c"#),
            ("${E:-d}${E-d}${NONE-${A}}${A:+p}${E:+p}", "dx yp"),
        ] {
            assert_eq!(
                Word::read(text, '\\', true)
                    .unwrap()
                    .expand(&variables)
                    .unwrap(),
                expected,
                "{text}"
            );
        }
        assert_eq!(
            split(r#"a="b c" d\ e  'f"' "#, '\\'),
            [r#"a="b c""#, r"d\ e", r#"'f"'"#]
        );
    }
}
