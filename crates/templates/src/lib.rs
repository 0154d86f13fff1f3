//! Turns recipes, images and Dockerfiles into read-only disks, and keeps those under names:
//! templates, harnesses and skills.
//!
//! | Module | Job |
//! |---|---|
//! | `builds` | Queues users' builds, and keeps their records and logs |
//! | `build` | Runs one such build, from its recipe to a disk |
//! | `library` | Keeps the names, and removes the disks that have none |
//! | `debian` | Builds a built-in template from Debian's packages |
//! | `desktop`, `docker`, `interpreter`, `model` | The recipes of built-in templates |
//! | `harnesses`, `skills` | Make the disks of harnesses and of skills |
//!
//! A name points at a digest. Building again moves the name, and never changes a sandbox that
//! exists. This crate knows nothing of HTTP routes, nor of how a harness is talked to.

pub mod bootstrap;
mod build;
mod builds;
mod debian;
pub mod desktop;
mod docker;
mod error;
mod folder;
mod harnesses;
mod interpreter;
mod library;
pub mod model;
mod packages;
mod skills;
mod spec;
mod version;

use std::sync::Arc;

pub use builds::{Build, Builds};
pub use dormouse_oci::Limits;
pub use error::Error;
pub use harnesses::{HARNESS_MOUNT, HarnessSpec, ModelApi, installable, model_api};
pub use library::{Harness, Library};
pub use skills::{MAX_SKILL, SKILLS_MOUNT, Skill, Skills};
pub use spec::{TemplateSpec, Weights};
pub use version::{DEFAULT_TAG, Version, split_tag};

/// The name of the template that sandboxes get by default.
pub const BASE: &str = "base";
/// The name of the template that leased browsers run in.
pub const BROWSER: &str = "browser";
/// The names of the templates that are built at their first use.
pub const BUILT_IN: [&str; 6] = [
    BASE,
    BROWSER,
    interpreter::NAME,
    desktop::NAME,
    docker::NAME,
    model::NAME,
];

/// Is told how much of a build is done, from 0 to 1, and what the build is doing.
pub type Progress = Arc<dyn Fn(f32, &str) + Send + Sync>;
