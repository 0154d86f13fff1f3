//! Deserializers under which a malformed field reads as absent, and spoils nothing around it.
//!
//! Invariant: the input is a [`Value`] that has been parsed already. These functions swallow
//! errors, which would leave a parser of text stranded in the middle of a value.

use std::fmt;
use std::marker::PhantomData;

use serde::de::value::MapAccessDeserializer;
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

/// Reads a struct from a JSON object. Returns `None` for anything else, or if `T` rejects it.
pub fn try_read<'de, T: Deserialize<'de>>(json: impl Deserializer<'de>) -> Option<T> {
    json.deserialize_map(ObjectVisitor(PhantomData)).ok()
}

/// Reads a struct from a JSON object. Anything else gives the struct's default.
pub fn read<'de, T: Deserialize<'de> + Default>(json: impl Deserializer<'de>) -> T {
    try_read(json).unwrap_or_default()
}

/// Reads a field that holds a string, number or boolean.
pub fn scalar<'de, D, T>(field: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de> + Default,
{
    Ok(T::deserialize(field).unwrap_or_default())
}

/// Reads a field that holds a struct.
pub fn object<'de, D, T>(field: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de> + Default,
{
    Ok(read(field))
}

/// Reads a field that holds a struct whose presence matters.
pub fn optional_object<'de, D, T>(field: D) -> Result<Option<T>, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de>,
{
    Ok(try_read(field))
}

/// Reads a field that holds a list of structs, and skips the items that are malformed.
pub fn objects<'de, D, T>(field: D) -> Result<Vec<T>, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de>,
{
    let items = Vec::<Value>::deserialize(field).unwrap_or_default();
    Ok(items.into_iter().filter_map(try_read).collect())
}

/// Reads free-form JSON with its keys sorted, so that events do not depend on a harness's order.
pub fn sorted_json<'de, D: Deserializer<'de>>(field: D) -> Result<Value, D::Error> {
    let mut value = Value::deserialize(field)?;
    value.sort_all_objects();
    Ok(value)
}

/// Accepts only an object. A derived deserializer would also take an array, field by field.
struct ObjectVisitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for ObjectVisitor<T> {
    type Value = T;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<T, A::Error> {
        T::deserialize(MapAccessDeserializer::new(map))
    }
}
