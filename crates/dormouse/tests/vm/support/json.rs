//! Reads JSON, and fails the test if it has another shape than expected.

use serde_json::Value;

#[track_caller]
pub fn parse_json(text: &str) -> Value {
    serde_json::from_str(text).expect(text)
}

#[track_caller]
pub fn string(value: &Value) -> String {
    value.as_str().unwrap().to_owned()
}

#[track_caller]
pub fn items(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

/// The string `field` of each object in a JSON array.
#[track_caller]
pub fn column(rows: &Value, field: &str) -> Vec<String> {
    let rows = rows.as_array().unwrap();
    rows.iter()
        .map(|row| row[field].as_str().unwrap().to_owned())
        .collect()
}
