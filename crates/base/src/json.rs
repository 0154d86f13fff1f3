//! JSON in a form that is fit to be hashed.

use serde::Serialize;

/// The JSON text of `value`, with every object's keys in order.
///
/// A [`serde_json::Value`] keeps its keys in the order in which they were added, so use this for
/// anything that is hashed into a stored key.
pub fn canonical_json(value: &impl Serialize) -> String {
    let mut value = serde_json::json!(value);
    value.sort_all_objects();
    value.to_string()
}
