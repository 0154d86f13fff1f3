//! One tagged version of a template, and how its name is written. No I/O.

use dormouse_base::{BuildId, UserId};
use dormouse_sandbox::{Sizes, Spec};

use crate::spec::TemplateSpec;

pub const DEFAULT_TAG: &str = "default";

#[derive(Debug, Clone)]
pub struct Version {
    pub owner: UserId,
    pub name: String,
    pub tag: String,
    pub spec: TemplateSpec,
    pub created_at: i64,
}

impl Version {
    /// Describes a sandbox of this version that may reach nothing and has no secret.
    pub fn machine(&self, wanted: &Sizes, accelerated: bool) -> Spec {
        let mut spec = self.spec.machine(&self.name, wanted, accelerated);
        if self.tag != DEFAULT_TAG {
            spec.origin = Some(tagged_name(&self.name, &self.tag));
        }
        spec
    }

    /// The id of the version's build. A built-in template has no build, so its id is made of its
    /// digest.
    pub fn build_id(&self) -> BuildId {
        if let Some(id) = &self.spec.build {
            return id.clone();
        }
        let hex = self.spec.digest.get(..32).unwrap_or_default();
        format_uuid(u128::from_str_radix(hex, 16).unwrap_or_default()).into()
    }
}

/// Splits `NAME:TAG` into its name and its tag. A `TEAM/` before it, as E2B writes, is dropped.
pub fn split_tag(given: &str) -> (&str, &str) {
    let given = given.split_once('/').map_or(given, |(_team, name)| name);
    given.split_once(':').unwrap_or((given, DEFAULT_TAG))
}

/// Writes `NAME:TAG`, or just `NAME` for the default tag. A version is stored under this name.
pub fn tagged_name(name: &str, tag: &str) -> String {
    if tag == DEFAULT_TAG {
        return name.into();
    }
    format!("{name}:{tag}")
}

/// Writes bits as a version 4 UUID, the form of E2B's build ids.
pub fn format_uuid(bits: u128) -> String {
    let hex = format!("{bits:032x}");
    format!(
        "{}-{}-4{}-8{}-{}",
        &hex[..8],
        &hex[8..12],
        &hex[13..16],
        &hex[17..20],
        &hex[20..]
    )
}
