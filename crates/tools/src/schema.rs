//! Reads a tool's JSON Schema, which may be anyone's: its options, an example, and its complaint about arguments. Pure.

use serde_json::{Value, json};

use crate::tool::IS_FILE;
use crate::{Input, clip};

/// How far references and alternatives are followed, and how many of those at each level.
const MAX_DEPTH: usize = 3;
const MAX_BRANCHES: usize = 6;

pub struct Property<'a> {
    pub name: &'a str,
    pub is_required: bool,
    root: &'a Value,
    schema: &'a Value,
}

/// The required ones first, in the schema's order.
pub fn properties(root: &Value) -> Vec<Property<'_>> {
    let required = root["required"].as_array().map_or(&[][..], Vec::as_slice);
    let place = |name: &str| required.iter().position(|one| one == name);
    let all = root["properties"].as_object().into_iter().flatten();
    let mut all: Vec<_> = all
        .map(|(name, schema)| Property {
            name,
            is_required: place(name).is_some(),
            root,
            schema,
        })
        .collect();
    all.sort_by_cached_key(|property| place(property.name).unwrap_or(usize::MAX));
    all
}

fn forms<'a>(root: &'a Value, schema: &'a Value, depth: usize, found: &mut Vec<&'a Value>) {
    found.push(schema);
    let referred = schema["$ref"]
        .as_str()
        .and_then(|to| root.pointer(to.strip_prefix('#')?));
    let branches = ["anyOf", "oneOf", "allOf"]
        .into_iter()
        .filter_map(|key| schema[key].as_array())
        .flatten();
    for next in referred
        .into_iter()
        .chain(branches)
        .take(if depth < MAX_DEPTH { MAX_BRANCHES } else { 0 })
    {
        forms(root, next, depth + 1, found);
    }
}

impl<'a> Property<'a> {
    fn forms(&self) -> Vec<&'a Value> {
        let mut found = Vec::new();
        forms(self.root, self.schema, 0, &mut found);
        found
    }

    /// The first value of this keyword.
    pub fn keyword(&self, key: &str) -> &'a Value {
        self.forms()
            .into_iter()
            .map(|form| &form[key])
            .find(|value| !value.is_null())
            .unwrap_or(&Value::Null)
    }

    /// Without `null`. None means any.
    pub fn types(&self) -> Vec<&'a str> {
        let of = |form: &'a Value| {
            form["type"]
                .as_array()
                .map_or(std::slice::from_ref(&form["type"]), Vec::as_slice)
        };
        let mut types: Vec<_> = self
            .forms()
            .into_iter()
            .flat_map(of)
            .filter_map(Value::as_str)
            .filter(|kind| *kind != "null")
            .collect();
        types.dedup();
        types
    }

    pub fn is(&self, kind: &str) -> bool {
        self.types() == [kind]
    }

    pub fn items(&self) -> Self {
        Self {
            schema: self.keyword("items"),
            ..*self
        }
    }

    pub fn is_file(&self) -> bool {
        self.schema[IS_FILE] == true || self.schema["items"][IS_FILE] == true
    }

    /// `pageSize` and `page_size` are both `--page-size`.
    pub fn option(&self) -> String {
        let mut option = "--".to_owned();
        for (before, letter) in "-".chars().chain(self.name.chars()).zip(self.name.chars()) {
            option.extend((letter.is_uppercase() && before.is_lowercase()).then_some('-'));
            option.extend(if letter == '_' { '-' } else { letter }.to_lowercase());
        }
        option
    }

    fn example(&self, depth: usize) -> Value {
        let given = [
            &self.keyword("examples")[0],
            &self.keyword("enum")[0],
            self.keyword("const"),
            self.keyword("default"),
        ];
        match (
            given.into_iter().find(|value| !value.is_null()),
            self.types().first().copied(),
        ) {
            (Some(given), _) => given.clone(),
            (_, Some("integer" | "number")) => self
                .keyword("minimum")
                .as_u64()
                .unwrap_or_default()
                .max(1)
                .into(),
            (_, Some("boolean")) => true.into(),
            (_, Some("array")) if depth < MAX_DEPTH => json!([self.items().example(depth + 1)]),
            (_, Some("object")) => {
                let inner = |name: &'a str| {
                    Self {
                        name,
                        schema: &self.keyword("properties")[name],
                        ..*self
                    }
                    .example(depth + 1)
                };
                let names = self
                    .keyword("required")
                    .as_array()
                    .into_iter()
                    .flatten()
                    .filter_map(Value::as_str);
                names
                    .take(if depth < MAX_DEPTH { MAX_BRANCHES } else { 0 })
                    .map(|name| (name, inner(name)))
                    .collect()
            }
            _ if self.is_file() => "report.pdf".into(),
            _ if self.name == "url" => "https://example.com/".into(),
            _ => self.name.to_uppercase().into(),
        }
    }
}

fn quoted(word: &str) -> String {
    let is_plain = !word.is_empty()
        && word
            .chars()
            .all(|letter| letter.is_ascii_alphanumeric() || "_-./:@".contains(letter));
    if is_plain {
        word.into()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

/// A command with the options that are required.
pub fn example(namespace: &str, action: &str, schema: &Value) -> String {
    let word = |property: &Property| {
        let text = match property.example(0) {
            Value::String(text) => text,
            Value::Array(ref items) if let [Value::String(text)] = &items[..] => text.clone(),
            other => other.to_string(),
        };
        format!(
            " {} {}",
            quoted(&property.option()),
            quoted(&clip(&text, 400))
        )
    };
    let words: String = properties(schema)
        .iter()
        .filter(|property| property.is_required)
        .take(20)
        .map(word)
        .collect();
    format!("tools {namespace} {}{words}", quoted(action))
}

/// A schema that cannot be read, or that refers to another document, leaves the check to its server.
pub fn complaint(schema: &Value, arguments: &Value) -> Option<String> {
    const PLACE: &str = "urn:dormouse:tool";
    if !arguments.is_object() {
        return Some("the arguments must be an object".into());
    }
    let (mut compiler, mut schemas) = (boon::Compiler::new(), boon::Schemas::new());
    // Its own loader reads the host's files.
    compiler.use_loader(Box::new(boon::SchemeUrlLoader::new()));
    compiler.add_resource(PLACE, schema.clone()).ok()?;
    let index = compiler.compile(PLACE, &mut schemas).ok()?;
    let error = schemas.validate(arguments, index).err()?.to_string();
    let lines = error.lines().skip(1).take(10).map(|line| {
        line.trim_start_matches([' ', '-'])
            .trim_start_matches("at '': ")
    });
    Some(clip(&lines.collect::<Vec<_>>().join("; "), 2000))
}

/// The paths of the caller's files that the arguments name.
pub fn paths(schema: &Value, input: &Input) -> Vec<String> {
    properties(schema)
        .iter()
        .filter(|property| property.is_file())
        .flat_map(|property| input.list(property.name))
        .map(Into::into)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_complaint_names_the_place_and_no_schema_reads_a_file() {
        let schema = json!({"properties": {"pageSize": {"$ref": "#/$defs/size"}, "loop": {"$ref": "#/properties/loop"}},
            "required": ["pageSize"], "$defs": {"size": {"type": "integer", "maximum": 9}}});
        assert_eq!(example("a", "b", &schema), "tools a b --page-size 1");
        assert_eq!(complaint(&schema, &json!({"pageSize": 1})), None);
        assert!(
            complaint(&schema, &json!({}))
                .unwrap()
                .starts_with("missing properties 'pageSize'")
        );
        assert!(
            complaint(&schema, &json!({"pageSize": 10}))
                .unwrap()
                .contains("/pageSize")
        );
        assert!(properties(&schema)[1].types().is_empty());

        let file =
            std::env::temp_dir().join(format!("dormouse-schema-{}.json", std::process::id()));
        std::fs::write(&file, "false").unwrap();
        let found = complaint(
            &json!({"$ref": format!("file://{}", file.display())}),
            &json!({}),
        );
        std::fs::remove_file(file).unwrap();
        assert_eq!(found, None);
    }
}
