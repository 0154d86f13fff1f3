//! Reads a tool's JSON Schema: lists its options, makes an example, and validates arguments. Pure.
//!
//! A schema may come from any MCP server, so every walk through one is bounded.

use dormouse_base::{canonical_json, clip};
use serde_json::{Map, Value, json};

use crate::tool::{FILE_KEYWORD, Input};

/// How deep references, alternatives and nested values are followed.
const MAX_DEPTH: usize = 3;
/// How many references, alternatives or fields are followed at each level.
const MAX_BRANCHES: usize = 6;
const MAX_EXAMPLE_OPTIONS: usize = 20;
const MAX_EXAMPLE_VALUE: usize = 400;
const MAX_REPORTED_ERRORS: usize = 10;
/// The name under which the validator knows a schema.
const SCHEMA_URI: &str = "urn:dormouse:tool";

/// One of a tool's options.
#[derive(Clone, Copy)]
pub struct Property<'a> {
    pub name: &'a str,
    pub is_required: bool,
    /// The tool's whole schema, into which references point.
    root: &'a Value,
    schema: &'a Value,
}

/// A tool's options. The required ones come first, in the order in which the schema requires them.
pub fn properties(root: &Value) -> Vec<Property<'_>> {
    let Some(schemas) = root["properties"].as_object() else {
        return Vec::new();
    };
    let required = elements(&root["required"]);
    let required_index = |name: &str| required.iter().position(|listed| listed == name);

    let mut properties = Vec::new();
    for (name, schema) in schemas {
        properties.push(Property {
            name,
            is_required: required_index(name).is_some(),
            root,
            schema,
        });
    }
    properties.sort_by_cached_key(|property| required_index(property.name).unwrap_or(usize::MAX));
    properties
}

/// The elements of an array. Any other value has none.
fn elements(value: &Value) -> &[Value] {
    match value {
        Value::Array(items) => items.as_slice(),
        _ => &[],
    }
}

impl<'a> Property<'a> {
    /// The property's schema, and those that it refers to or offers as alternatives.
    fn variants(&self) -> Vec<&'a Value> {
        let mut found = Vec::new();
        self.collect_variants(self.schema, 0, &mut found);
        found
    }

    fn collect_variants(&self, schema: &'a Value, depth: usize, found: &mut Vec<&'a Value>) {
        found.push(schema);
        if depth >= MAX_DEPTH {
            return;
        }
        let referred = self.resolve_reference(schema);
        let alternatives = ["anyOf", "oneOf", "allOf"]
            .into_iter()
            .flat_map(move |key| elements(&schema[key]));
        for next in referred.into_iter().chain(alternatives).take(MAX_BRANCHES) {
            self.collect_variants(next, depth + 1, found);
        }
    }

    /// What the schema's `$ref` points to, if that is in the same document.
    fn resolve_reference(&self, schema: &Value) -> Option<&'a Value> {
        let pointer = schema["$ref"].as_str()?.strip_prefix('#')?;
        self.root.pointer(pointer)
    }

    /// The first value that a variant gives this keyword, or else null.
    pub fn keyword(&self, key: &str) -> &'a Value {
        self.variants()
            .into_iter()
            .map(|variant| &variant[key])
            .find(|value| !value.is_null())
            .unwrap_or(&Value::Null)
    }

    /// The property's types other than `null`. An empty list means any type.
    pub fn types(&self) -> Vec<&'a str> {
        let mut types = Vec::new();
        for variant in self.variants() {
            match &variant["type"] {
                Value::String(kind) => types.push(kind.as_str()),
                Value::Array(kinds) => types.extend(kinds.iter().filter_map(Value::as_str)),
                _ => {}
            }
        }
        types.retain(|kind| *kind != "null");
        types.dedup();
        types
    }

    /// Whether `kind` is the property's only type.
    pub fn is(&self, kind: &str) -> bool {
        self.types() == [kind]
    }

    /// The items of an array, as a property of their own.
    pub fn items(&self) -> Self {
        Self {
            schema: self.keyword("items"),
            ..*self
        }
    }

    /// Whether the option takes the paths of files.
    pub fn is_file(&self) -> bool {
        self.schema[FILE_KEYWORD] == true || self.schema["items"][FILE_KEYWORD] == true
    }

    /// The option as it is written. `pageSize` and `page_size` are both `--page-size`.
    pub fn option(&self) -> String {
        let mut option = "--".to_owned();
        let mut follows_lowercase = false;
        for letter in self.name.chars() {
            if follows_lowercase && letter.is_uppercase() {
                option.push('-');
            }
            if letter == '_' {
                option.push('-');
            } else {
                option.extend(letter.to_lowercase());
            }
            follows_lowercase = letter.is_lowercase();
        }
        option
    }

    /// A value for an example: one that the schema suggests, or else one of the right type.
    fn example(&self, depth: usize) -> Value {
        let suggestions = [
            &self.keyword("examples")[0],
            &self.keyword("enum")[0],
            self.keyword("const"),
            self.keyword("default"),
        ];
        if let Some(suggested) = suggestions.into_iter().find(|value| !value.is_null()) {
            return suggested.clone();
        }

        match self.types().first().copied() {
            Some("integer" | "number") => {
                let minimum = self.keyword("minimum").as_u64().unwrap_or_default();
                json!(minimum.max(1))
            }
            Some("boolean") => json!(true),
            Some("array") if depth < MAX_DEPTH => json!([self.items().example(depth + 1)]),
            Some("object") => Value::Object(self.example_fields(depth)),
            _ if self.is_file() => json!("report.pdf"),
            _ if self.name == "url" => json!("https://example.com/"),
            _ => json!(self.name.to_uppercase()),
        }
    }

    /// An example of each required field of an object.
    fn example_fields(&self, depth: usize) -> Map<String, Value> {
        let mut fields = Map::new();
        if depth >= MAX_DEPTH {
            return fields;
        }
        let required = elements(self.keyword("required"));
        for name in required.iter().filter_map(Value::as_str).take(MAX_BRANCHES) {
            let field = Self {
                name,
                schema: &self.keyword("properties")[name],
                ..*self
            };
            fields.insert(name.to_owned(), field.example(depth + 1));
        }
        fields
    }

    /// An example of the option's value, as it would be typed.
    fn example_text(&self) -> String {
        let value = self.example(0);
        if let [Value::String(only_item)] = elements(&value) {
            return only_item.clone();
        }
        match value {
            Value::String(text) => text,
            other => canonical_json(&other),
        }
    }
}

/// A command that calls the tool with its required options.
pub fn example(namespace: &str, action: &str, schema: &Value) -> String {
    let mut command = format!("tools {namespace} {}", shell_quote(action));
    let required = properties(schema)
        .into_iter()
        .filter(|property| property.is_required);
    for property in required.take(MAX_EXAMPLE_OPTIONS) {
        let option = shell_quote(&property.option());
        let value = shell_quote(&clip(&property.example_text(), MAX_EXAMPLE_VALUE));
        command += &format!(" {option} {value}");
    }
    command
}

fn shell_quote(word: &str) -> String {
    let is_safe = |letter: char| letter.is_ascii_alphanumeric() || "_-./:@".contains(letter);
    if !word.is_empty() && word.chars().all(is_safe) {
        return word.to_owned();
    }
    format!("'{}'", word.replace('\'', r"'\''"))
}

/// What is wrong with a call's arguments.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct InvalidArguments(String);

/// Checks arguments against a schema.
///
/// A schema that cannot be compiled, or that refers to another document, accepts any object. The
/// check is then left to the tool's server.
pub fn validate(schema: &Value, arguments: &Value) -> Result<(), InvalidArguments> {
    if !arguments.is_object() {
        return Err(InvalidArguments("the arguments must be an object".into()));
    }
    let mut schemas = boon::Schemas::new();
    let Some(index) = compile(schema, &mut schemas) else {
        return Ok(());
    };
    let report = match schemas.validate(arguments, index) {
        Ok(()) => return Ok(()),
        Err(error) => error.to_string(),
    };

    // The first line only names the schema.
    let mut mistakes = Vec::new();
    for line in report.lines().skip(1).take(MAX_REPORTED_ERRORS) {
        let mistake = line.trim_start_matches([' ', '-']);
        mistakes.push(mistake.trim_start_matches("at '': "));
    }
    Err(InvalidArguments(clip(&mistakes.join("; "), 2000)))
}

fn compile(schema: &Value, schemas: &mut boon::Schemas) -> Option<boon::SchemaIndex> {
    let mut compiler = boon::Compiler::new();
    // The default loader would read the host's files.
    compiler.use_loader(Box::new(boon::SchemeUrlLoader::new()));
    compiler.add_resource(SCHEMA_URI, schema.clone()).ok()?;
    compiler.compile(SCHEMA_URI, schemas).ok()
}

/// The paths of the caller's files that the arguments name.
pub fn file_paths(schema: &Value, input: &Input) -> Vec<String> {
    properties(schema)
        .iter()
        .filter(|property| property.is_file())
        .flat_map(|property| input.list(property.name))
        .map(str::to_owned)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn schema() -> Value {
        json!({
            "properties": {
                "pageSize": {"$ref": "#/$defs/size"},
                "loop": {"$ref": "#/properties/loop"},
            },
            "required": ["pageSize"],
            "$defs": {"size": {"type": "integer", "maximum": 9}},
        })
    }

    fn mistake_in(arguments: Value) -> String {
        validate(&schema(), &arguments).unwrap_err().to_string()
    }

    #[test]
    fn an_example_follows_references() {
        assert_eq!(example("a", "b", &schema()), "tools a b --page-size 1");
    }

    #[test]
    fn valid_arguments_pass() {
        assert!(validate(&schema(), &json!({"pageSize": 1})).is_ok());
    }

    #[test]
    fn a_missing_option_is_named() {
        assert!(mistake_in(json!({})).starts_with("missing properties 'pageSize'"));
    }

    #[test]
    fn a_wrong_value_is_located() {
        assert!(mistake_in(json!({"pageSize": 10})).contains("/pageSize"));
    }

    #[test]
    fn a_circular_reference_has_any_type() {
        let schema = schema();
        assert!(properties(&schema)[1].types().is_empty());
    }

    #[test]
    fn a_schema_cannot_read_a_file() {
        let name = format!("dormouse-schema-{}.json", std::process::id());
        let file = std::env::temp_dir().join(name);
        // As a schema, this would refuse everything.
        std::fs::write(&file, "false").unwrap();

        let schema = json!({"$ref": format!("file://{}", file.display())});
        let result = validate(&schema, &json!({}));
        std::fs::remove_file(file).unwrap();
        assert!(result.is_ok());
    }
}
