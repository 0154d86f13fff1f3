//! Parses a command's options into a tool's arguments. Pure.
//!
//! Whether the arguments are valid is left to the tool's schema.

use dormouse_base::clip;
use serde_json::{Map, Value};

use crate::names::{self, NoSuchName};
use crate::schema::{self, Property};

/// The value by which an option asks for stdin.
pub const STDIN: &str = "-";
/// Those of the command's own options that need no value.
const COMMAND_FLAGS: [&str; 3] = ["json", "help", "async"];
const BYTE_ORDER_MARK: char = '\u{feff}';

#[derive(Debug, thiserror::Error)]
pub enum OptionError {
    #[error("there is no option `--{name}`{hint}")]
    Unknown { name: String, hint: String },
    #[error("`--{0}` needs a value")]
    MissingValue(String),
    #[error("`{0}` is given twice")]
    Repeated(String),
    #[error("`--wait` takes seconds")]
    BadWait,
    #[error("`--args` takes a JSON object: {0}")]
    BadArgs(#[from] serde_json::Error),
    #[error("`{0}` belongs to no option; put a text with spaces in quotes")]
    StrayWord(String),
}

#[derive(Debug, Default, PartialEq)]
pub struct Options {
    /// The values of the tool's options.
    pub arguments: Map<String, Value>,
    pub json: bool,
    pub help: bool,
    /// How many seconds to wait for the call's end.
    pub wait: Option<u64>,
    /// Whether an option is to come from stdin, which was not given.
    pub needs_stdin: bool,
}

impl Options {
    /// Parses the words that follow a tool's name.
    ///
    /// A tool's option beats one of the command's own that has the same name. A bare word is the
    /// value of the next required option that has none.
    pub fn parse(
        schema: &Value,
        words: &[String],
        stdin: Option<&str>,
    ) -> Result<Self, OptionError> {
        let properties = schema::properties(schema);
        let mut options = Self::default();
        let mut bare_words = Vec::new();

        let mut words = words.iter().map(String::as_str).peekable();
        while let Some(word) = words.next() {
            let Some((name, attached_value)) = split_option(word) else {
                bare_words.push(word);
                continue;
            };
            let property = names::find(name, &properties, |property| property.name);
            let is_flag = match &property {
                Ok(property) => property.is("boolean"),
                Err(_) => COMMAND_FLAGS.contains(&name),
            };
            let takes_file = property.as_ref().is_ok_and(|property| property.is_file());

            let mut value = match attached_value {
                Some(value) => Some(value),
                None if is_flag => {
                    let explicit = words.next_if(|next| matches!(*next, "true" | "false"));
                    Some(explicit.unwrap_or("true"))
                }
                None => words.next(),
            };
            if value == Some(STDIN) && attached_value.is_none() && !takes_file {
                if stdin.is_none() {
                    options.needs_stdin = true;
                    continue;
                }
                value = stdin;
            }

            match property {
                Ok(property) => options.set_argument(property, require_value(name, value)?)?,
                Err(unknown) => options.set_command_option(name, value, &unknown)?,
            }
        }

        for word in bare_words {
            options.set_next_required(&properties, word)?;
        }
        Ok(options)
    }

    fn set_argument(&mut self, property: &Property, text: &str) -> Result<(), OptionError> {
        let value = parse_value(property, text);
        if !property.is("array") {
            return match self.arguments.insert(property.name.to_owned(), value) {
                Some(_earlier) => Err(OptionError::Repeated(property.option())),
                None => Ok(()),
            };
        }

        let new_items = match value {
            Value::Array(items) => items,
            _ => vec![parse_value(&property.items(), text)],
        };
        let list = self
            .arguments
            .entry(property.name)
            .or_insert(Value::Array(Vec::new()));
        let Some(items) = list.as_array_mut() else {
            return Err(OptionError::Repeated(property.option()));
        };
        items.extend(new_items);
        Ok(())
    }

    fn set_next_required(
        &mut self,
        properties: &[Property],
        word: &str,
    ) -> Result<(), OptionError> {
        let unset = properties
            .iter()
            .find(|property| property.is_required && !self.arguments.contains_key(property.name));
        match unset {
            Some(property) => self.set_argument(property, word),
            None => Err(OptionError::StrayWord(clip(word, 80))),
        }
    }

    /// Sets an option that the tool does not have. `unknown` suggests the nearest one that it has.
    fn set_command_option(
        &mut self,
        name: &str,
        value: Option<&str>,
        unknown: &NoSuchName,
    ) -> Result<(), OptionError> {
        match name {
            "json" => self.json = true,
            "help" => self.help = true,
            "async" => self.wait = Some(0),
            "wait" => {
                let digits = require_value(name, value)?.trim_end_matches('s');
                let seconds: u64 = digits.parse().map_err(|_| OptionError::BadWait)?;
                self.wait = Some(seconds);
            }
            "args" => {
                let text = require_value(name, value)?.trim_start_matches(BYTE_ORDER_MARK);
                let arguments: Map<String, Value> = serde_json::from_str(text)?;
                self.arguments.extend(arguments);
            }
            _ => {
                return Err(OptionError::Unknown {
                    name: clip(name, 80),
                    hint: unknown.hint(),
                });
            }
        }
        Ok(())
    }
}

/// The name in `--name` or `--name=value`, with the value. `None` if the word is no option.
fn split_option(word: &str) -> Option<(&str, Option<&str>)> {
    if word == "-h" {
        return Some(("help", None));
    }
    let option = word.strip_prefix("--")?;
    match option.split_once('=') {
        Some((name, value)) => Some((name, Some(value))),
        None => Some((option, None)),
    }
}

fn require_value<'a>(name: &str, value: Option<&'a str>) -> Result<&'a str, OptionError> {
    value.ok_or_else(|| OptionError::MissingValue(clip(name, 80)))
}

/// A text that is not JSON of the property's type stays text, for the schema to refuse.
fn parse_value(property: &Property, text: &str) -> Value {
    match serde_json::from_str::<Value>(text.trim_start_matches(BYTE_ORDER_MARK)) {
        Ok(value) if is_meant_as_json(&value, &property.types()) => value,
        _ => Value::String(text.to_owned()),
    }
}

/// Where a text is allowed too, `7` and `true` are taken as texts. No `types` means any type.
fn is_meant_as_json(value: &Value, types: &[&str]) -> bool {
    let allows = |kind: &'static str| types.is_empty() || types.contains(&kind);
    let takes_text = types.contains(&"string");
    match value {
        Value::Null | Value::String(_) => false,
        Value::Bool(_) => !takes_text && allows("boolean"),
        Value::Number(_) => !takes_text && (allows("number") || allows("integer")),
        Value::Array(_) => allows("array"),
        Value::Object(_) => allows("object"),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;

    /// Any text, and those that look like JSON or like an option.
    const TEXTS: &str = r#"(--)?(\PC*|[0-9]+|true|\{\}|"a"|json)"#;

    fn parse(words: &[&str]) -> Result<Options, OptionError> {
        let schema = json!({
            "required": ["text"],
            "properties": {
                "text": {"type": "string"},
                "pageSize": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
                "all": {"type": "boolean"},
                "tags": {"type": "array", "items": {"type": "string"}},
                "filter": {"type": "object"},
            },
        });
        let words: Vec<String> = words.iter().map(|word| word.to_string()).collect();
        Options::parse(&schema, &words, Some("piped"))
    }

    fn arguments(words: &[&str]) -> Value {
        Value::Object(parse(words).unwrap().arguments)
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn text_stays_text(text in TEXTS, size: i32, is_attached: bool) {
            prop_assume!(text != STDIN);
            let attached = format!("--text={text}");
            let size_text = size.to_string();
            let mut words = if is_attached {
                vec![attached.as_str()]
            } else {
                vec!["--text", text.as_str()]
            };
            words.extend(["--page-size", size_text.as_str()]);
            prop_assert_eq!(arguments(&words), json!({"text": text, "pageSize": size}));
        }
    }

    #[test]
    fn a_word_after_a_flag_fills_a_required_option() {
        let words = ["--all", "7"];
        assert_eq!(arguments(&words), json!({"all": true, "text": "7"}));
    }

    #[test]
    fn a_list_grows_by_words_json_or_stdin() {
        let words = ["--tags", "1", "--tags", r#"["b"]"#, "--tags", "-"];
        assert_eq!(arguments(&words), json!({"tags": ["1", "b", "piped"]}));
    }

    #[test]
    fn an_object_is_given_as_json() {
        let words = ["--filter", r#"{"a":1}"#];
        assert_eq!(arguments(&words), json!({"filter": {"a": 1}}));
    }

    #[test]
    fn the_commands_own_options_are_no_arguments() {
        let expected = Options {
            json: true,
            wait: Some(0),
            ..Options::default()
        };
        assert_eq!(parse(&["--json", "--async"]).unwrap(), expected);
    }

    #[test]
    fn a_mistake_is_explained() {
        let cases: [(&[&str], &str); 5] = [
            (&["--txt", "a"], "did you mean `text`"),
            (&["a", "b"], "belongs to no option"),
            (&["--text"], "needs a value"),
            (&["--text=a", "--text=b"], "twice"),
            (&["--args", "[]"], "JSON object"),
        ];
        for (words, explanation) in cases {
            let message = parse(words).unwrap_err().to_string();
            assert!(message.contains(explanation), "{words:?}: {message}");
        }
    }
}
