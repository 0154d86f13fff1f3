//! The kinds of map that E2B's bodies share.

use std::collections::BTreeMap;

/// Strings by name, such as metadata or environment variables.
pub type Map = BTreeMap<String, String>;

/// The keys of a body that match none of its fields. The server refuses them by name.
pub type Others = BTreeMap<String, serde_json::Value>;
