//! A command's options as a tool's arguments. Pure. Whether they are right is the schema's business.

use serde_json::{Map, Value};

use crate::clip;
use crate::rules::pick;
use crate::schema::{Property, properties};

/// As an option's value: stdin.
pub const STDIN: &str = "-";

#[derive(Debug, Default, PartialEq)]
pub struct Options {
    pub arguments: Map<String, Value>,
    pub json: bool,
    pub help: bool,
    /// In seconds.
    pub wait: Option<u64>,
    /// An option is to come from stdin, which was not given.
    pub needs_stdin: bool,
}

/// Text that is not of the property's type stays text, for the schema to complain of.
fn value(property: &Property, text: &str) -> Value {
    let types = property.types();
    let fits = |value: &Value| {
        let kinds: &[&str] = match value {
            Value::Bool(_) => &["boolean"],
            Value::Number(_) => &["number", "integer"],
            Value::Array(_) => &["array"],
            Value::Object(_) => &["object"],
            Value::Null | Value::String(_) => return false,
        };
        let is_text = types.contains(&"string") && !value.is_array() && !value.is_object();
        types.is_empty() || (!is_text && kinds.iter().any(|kind| types.contains(kind)))
    };
    serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .ok()
        .filter(fits)
        .unwrap_or_else(|| text.into())
}

impl Options {
    fn set(&mut self, property: &Property, text: &str) -> Result<(), String> {
        if property.is("array") {
            let more = match value(property, text) {
                Value::Array(all) => all,
                _ => vec![value(&property.items(), text)],
            };
            let list = self
                .arguments
                .entry(property.name)
                .or_insert(Value::Array(Vec::new()));
            list.as_array_mut()
                .ok_or_else(|| format!("`{}` is given twice", property.option()))?
                .extend(more);
            return Ok(());
        }
        let twice = self
            .arguments
            .insert(property.name.into(), value(property, text));
        twice.map_or(Ok(()), |_| {
            Err(format!("`{}` is given twice", property.option()))
        })
    }

    /// A tool's own option beats one of ours that has its name. A bare word is the next required option's value.
    pub fn read(schema: &Value, words: &[String], stdin: Option<&str>) -> Result<Self, String> {
        let (all, mut options, mut words) =
            (properties(schema), Self::default(), words.iter().peekable());
        let (names, mut bare): (Vec<_>, _) = (
            all.iter().map(|property| property.name).collect(),
            Vec::new(),
        );
        while let Some(word) = words.next() {
            let Some(option) = word.strip_prefix("--").or((word == "-h").then_some("help")) else {
                bare.push(word);
                continue;
            };
            let (name, joined) = option
                .split_once('=')
                .map_or((option, None), |(name, text)| (name, Some(text)));
            let property =
                pick(name, &names).map(|name| all.iter().find(|property| property.name == name));
            let is_flag = property
                .clone()
                .map_or(["json", "help", "async"].contains(&name), |found| {
                    found.is_some_and(|found| found.is("boolean"))
                });
            let next = || {
                words
                    .next_if(|next| !is_flag || ["true", "false"].contains(&next.as_str()))
                    .map(String::as_str)
            };
            let mut text = joined.or_else(next).or(is_flag.then_some("true"));
            if text == Some(STDIN)
                && joined.is_none()
                && !matches!(property, Ok(Some(found)) if found.is_file())
            {
                options.needs_stdin |= stdin.is_none();
                let Some(stdin) = stdin else { continue };
                text = Some(stdin);
            }
            let text = text.ok_or_else(|| format!("`--{}` needs a value", clip(name, 80)));
            match (property, name) {
                (Ok(Some(property)), _) => options.set(property, text?)?,
                (_, "json") => options.json = true,
                (_, "help") => options.help = true,
                (_, "async") => options.wait = Some(0),
                (_, "wait") => {
                    options.wait = Some(
                        text?
                            .trim_end_matches('s')
                            .parse()
                            .map_err(|_| "`--wait` takes seconds")?,
                    )
                }
                (_, "args") => {
                    let given =
                        serde_json::from_str::<Map<_, _>>(text?.trim_start_matches('\u{feff}'));
                    options.arguments.extend(
                        given.map_err(|error| format!("`--args` takes a JSON object: {error}"))?,
                    );
                }
                (hint, _) => {
                    return Err(format!(
                        "there is no option `--{}`{}",
                        clip(name, 80),
                        hint.err().unwrap_or_default()
                    ));
                }
            }
        }
        for word in bare {
            let free = all.iter().find(|property| {
                property.is_required && !options.arguments.contains_key(property.name)
            });
            options.set(
                free.ok_or_else(|| {
                    format!(
                        "`{}` belongs to no option; put a text with spaces in quotes",
                        clip(word, 80)
                    )
                })?,
                word,
            )?;
        }
        Ok(options)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;

    fn read(words: &[&str]) -> Result<Options, String> {
        let schema = json!({"required": ["text"], "properties": {
            "text": {"type": "string"}, "pageSize": {"anyOf": [{"type": "integer"}, {"type": "null"}]}, "all": {"type": "boolean"},
            "tags": {"type": "array", "items": {"type": "string"}}, "filter": {"type": "object"}}});
        Options::read(
            &schema,
            &words
                .iter()
                .map(|word| word.to_string())
                .collect::<Vec<_>>(),
            Some("piped"),
        )
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn text_stays_text(text in r#"(--)?(\PC*|[0-9]+|true|\{\}|"a"|json)"#, size: i32, is_joined: bool) {
            prop_assume!(text != STDIN);
            let (joined, size_text) = (format!("--text={text}"), size.to_string());
            let given = if is_joined { vec![&*joined] } else { vec!["--text", &text] };
            let options = read(&[&given[..], &["--page-size", &size_text]].concat()).unwrap();
            prop_assert_eq!(json!(options.arguments), json!({"text": text, "pageSize": size}));
        }
    }

    #[test]
    fn each_type_has_its_spelling() {
        let options = read(&[
            "--all",
            "7",
            "--tags",
            "1",
            "--tags",
            r#"["b"]"#,
            "--tags",
            "-",
            "--filter",
            r#"{"a":1}"#,
            "--json",
            "--async",
        ])
        .unwrap();
        assert_eq!(
            json!(options.arguments),
            json!({"all": true, "text": "7", "tags": ["1", "b", "piped"], "filter": {"a": 1}})
        );
        assert_eq!((options.json, options.wait), (true, Some(0)));
        for (words, cause) in [
            (&["--txt", "a"][..], "did you mean `text`"),
            (&["a", "b"], "belongs to no option"),
            (&["--text"], "needs a value"),
            (&["--text=a", "--text=b"], "twice"),
            (&["--args", "[]"], "JSON object"),
        ] {
            assert!(read(words).unwrap_err().contains(cause), "{words:?}");
        }
    }
}
