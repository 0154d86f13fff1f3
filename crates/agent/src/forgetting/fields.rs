//! Erases in stored JSON records. It does no I/O.
//!
//! Only the fields that hold free text are touched, so every record can still be read afterwards.

use std::collections::BTreeMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use dormouse_memory::{Eraser, Found};
use serde_json::Value;

/// The fields of events, approvals and triggers that hold free text.
pub const EVENT_FIELDS: &[&str] = &[
    "text", "title", "detail", "input", "output", "message", "failure", "name", "path", "patch",
    "content", "entries",
];
/// The fields of calls that hold free text. There, a `name` or a `path` is a tool's.
const CALL_FIELDS: &[&str] = &["text", "arguments", "value", "error"];
/// The fields of the model's steps that hold free text.
const STEP_FIELDS: &[&str] = &["text", "arguments", "thinking"];
/// The types of event that may arrive in the middle of an answer or a thought without ending it.
const INTERLEAVED_TYPES: &[&str] = &["sandbox_state", "user_message", "tool_output"];

/// Erases in the fields of `record` that have one of these names, at any depth.
pub fn erase_in_fields(eraser: &Eraser, record: &mut Value, names: &[&str]) -> Found {
    // The sample that the user sees should not depend on the order in which keys were stored.
    record.sort_all_objects();
    erase_below(eraser, record, names)
}

fn erase_below(eraser: &Eraser, value: &mut Value, names: &[&str]) -> Found {
    let mut found = Found::default();
    match value {
        Value::Array(items) => {
            for item in items {
                found += erase_below(eraser, item, names);
            }
        }
        Value::Object(fields) => {
            for (name, field) in fields {
                if names.contains(&name.as_str()) {
                    found += eraser.erase_json(field);
                } else {
                    found += erase_below(eraser, field, names);
                }
            }
        }
        _ => {}
    }
    found
}

/// A text that is stored in pieces, with an event for each.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Stream {
    /// An answer or a thought, by the index of its first event.
    Agent(usize),
    /// A call's output, by the call's id.
    Output(String),
}

/// Erases in one turn's events. The pieces of a streamed text are read as one text.
pub fn erase_in_turn(eraser: &Eraser, events: &mut [Value]) -> Found {
    let mut found = Found::default();
    let mut streams = BTreeMap::<Stream, Vec<usize>>::new();
    // A run is a series of events of one type, with only interleaved types between them.
    let mut run_type = String::new();
    let mut run_start = 0;
    for (index, event) in events.iter_mut().enumerate() {
        let event_type = event["type"].as_str().unwrap_or_default();
        if event_type != run_type && !INTERLEAVED_TYPES.contains(&event_type) {
            run_type = event_type.to_owned();
            run_start = index;
        }
        let stream = match event_type {
            "agent_text" | "agent_thought" => Stream::Agent(run_start),
            "tool_output" => Stream::Output(event["id"].to_string()),
            _ => {
                found += erase_in_fields(eraser, event, EVENT_FIELDS);
                continue;
            }
        };
        streams.entry(stream).or_default().push(index);
    }

    for indexes in streams.values() {
        found += erase_in_stream(eraser, events, indexes);
    }
    found
}

/// Erases in the text whose pieces are the events at `indexes`.
fn erase_in_stream(eraser: &Eraser, events: &mut [Value], indexes: &[usize]) -> Found {
    let mut pieces = Vec::new();
    for &index in indexes {
        let piece = events[index]["text"].as_str().unwrap_or_default();
        pieces.push(piece.to_owned());
    }
    let found = eraser.erase_pieces(&mut pieces);
    for (&index, piece) in indexes.iter().zip(pieces) {
        events[index]["text"] = Value::String(piece);
    }
    found
}

/// Erases in a call's record, and in the text files that were passed to the call.
pub fn erase_in_call(eraser: &Eraser, call: &mut Value) -> Found {
    let mut found = Found::default();
    if let Some(Value::Object(files)) = call.pointer_mut("/input/files") {
        for (path, file) in files {
            let encoded = file.as_str().unwrap_or_default();
            let Ok(mut content) = BASE64_STANDARD.decode(encoded) else {
                continue;
            };
            found += eraser.erase_file(path, &mut content);
            *file = Value::String(BASE64_STANDARD.encode(content));
        }
    }
    found += erase_in_fields(eraser, call, CALL_FIELDS);
    found
}

/// Erases in the messages to and from a chat's model, and removes all of the model's thinking.
///
/// Thinking is signed and partly sealed, so it cannot be edited.
pub fn erase_in_steps(eraser: &Eraser, steps: &mut [Value]) -> Found {
    let mut found = Found::default();
    for step in steps {
        found += erase_in_fields(eraser, step, STEP_FIELDS);
        if let Some(Value::Array(parts)) = step.get_mut("parts") {
            parts.retain(|part| part["type"] != "thinking");
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use dormouse_api::event::Event;
    use serde_json::json;
    use utoipa::{PartialSchema, ToSchema};

    use super::*;

    /// The fields of events that are strings but not free text, and that forgetting leaves: ids,
    /// words that programs match on, and a network rule, which is parsed when it is approved.
    const NOT_FREE_TEXT: &[&str] = &[
        "id", "approval", "option", "image", "key", "kind", "state", "reason", "rule",
    ];

    /// The names of the fields of events, at any depth, that take any string or any JSON.
    fn text_fields_of_events() -> BTreeSet<String> {
        let mut referenced = Vec::new();
        <Event as ToSchema>::schemas(&mut referenced);
        let components = json!(BTreeMap::from_iter(referenced));
        let event = json!(<Event as PartialSchema>::schema());

        let mut names = BTreeSet::new();
        collect_text_fields("", &event, &components, &mut names);
        names
    }

    /// Adds to `names` the fields in `schema` that can hold text. `field` has that schema.
    fn collect_text_fields(
        field: &str,
        schema: &Value,
        components: &Value,
        names: &mut BTreeSet<String>,
    ) {
        let parts = ["oneOf", "anyOf", "allOf"]
            .into_iter()
            .find_map(|keyword| schema[keyword].as_array());

        if let Some(reference) = schema["$ref"].as_str() {
            let name = reference.trim_start_matches("#/components/schemas/");
            let target = components.get(name).expect(reference);
            collect_text_fields(field, target, components, names);
        } else if let Some(parts) = parts {
            for part in parts {
                collect_text_fields(field, part, components, names);
            }
        } else if let Some(properties) = schema["properties"].as_object() {
            for (name, property) in properties {
                collect_text_fields(name, property, components, names);
            }
        } else if let Some(items) = schema.get("items") {
            collect_text_fields(field, items, components, names);
        } else if can_hold_text(schema) {
            names.insert(field.to_owned());
        }
    }

    /// Whether a schema with no parts allows more than numbers, booleans and fixed words.
    fn can_hold_text(schema: &Value) -> bool {
        if schema.get("enum").is_some() {
            return false;
        }
        // A schema with no type allows any JSON.
        let is_open = |kind: &Value| {
            !matches!(
                kind.as_str(),
                Some("integer" | "number" | "boolean" | "null")
            )
        };
        match &schema["type"] {
            Value::Array(kinds) => kinds.iter().any(is_open),
            kind => is_open(kind),
        }
    }

    #[test]
    fn every_text_field_of_an_event_is_classified() {
        let mut unlisted = text_fields_of_events();
        for name in EVENT_FIELDS.iter().chain(NOT_FREE_TEXT) {
            unlisted.remove(*name);
        }
        assert!(
            unlisted.is_empty(),
            "`forget` would keep the text in {unlisted:?}: add each to EVENT_FIELDS, or to \
             NOT_FREE_TEXT if it is an id or a fixed word"
        );
    }

    #[test]
    fn every_exempt_field_is_in_an_event() {
        let fields = text_fields_of_events();
        for name in NOT_FREE_TEXT {
            assert!(fields.contains(*name), "no event has the field `{name}`");
        }
    }

    fn eraser_of_error() -> Eraser {
        Eraser::new(&["error".into()])
    }

    #[test]
    fn a_streamed_answer_is_read_whole() {
        let mut events = [
            json!({"type": "agent_text", "text": "An err"}),
            json!({"type": "sandbox_state", "state": "awake"}),
            json!({"type": "agent_text", "text": "or, and no error"}),
            json!({"type": "agent_text", "text": "less end"}),
        ];
        let found = erase_in_turn(&eraser_of_error(), &mut events);

        let texts = [0, 2, 3].map(|index| events[index]["text"].as_str().unwrap());
        assert_eq!(texts, ["An [forgotten]", ", and no error", "less end"]);
        assert_eq!(found.places, 1);
    }

    #[test]
    fn a_field_that_is_not_free_text_is_left() {
        let mut events = [json!({"type": "turn_ended", "reason": "error", "message": "an error"})];
        let found = erase_in_turn(&eraser_of_error(), &mut events);

        assert_eq!(
            events[0],
            json!({"type": "turn_ended", "reason": "error", "message": "an [forgotten]"})
        );
        assert_eq!(found.places, 1);
    }

    #[test]
    fn a_plan_that_was_clipped_to_a_string_is_erased() {
        let mut events = [json!({"type": "plan", "entries": r#"[{"content":"an error in…"#})];
        erase_in_turn(&eraser_of_error(), &mut events);

        assert_eq!(events[0]["entries"], r#"[{"content":"an [forgotten] in…"#);
    }
}
