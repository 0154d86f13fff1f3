//! Prints the API's enums under the names that they have in JSON.

/// Implements `Display` for enums whose variants have no fields, by printing the serialized name.
macro_rules! display_as_serialized {
    ($($name:ty),+) => {
        $(
            impl std::fmt::Display for $name {
                fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                    serde::Serialize::serialize(self, formatter)
                }
            }
        )+
    };
}

pub(crate) use display_as_serialized;

#[cfg(test)]
mod tests {
    use crate::repository::ForgeKind;

    #[test]
    fn an_enum_prints_its_serialized_name() {
        assert_eq!(ForgeKind::GitHub.to_string(), "github");
    }
}
