//! The errors of this crate.

use crate::BUILT_IN;
use crate::harnesses::installable;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "there is no template named `{0}`; `dormouse template ls` lists those that are built, and \
         {built_in} are built in",
        built_in = BUILT_IN.join(", ")
    )]
    NoTemplate(String),
    #[error(
        "`{0}` is not built in, so say what to build it from: `--from IMAGE` or `-f DOCKERFILE`"
    )]
    NotBuiltIn(String),
    #[error("`{0}` is the operator's, and only they may change it")]
    NotOwn(String),
    #[error("{0}")]
    Missing(String),
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Conflict(String),
    #[error(transparent)]
    Sandbox(#[from] dormouse_sandbox::Error),
    #[error("no harness named `{name}` is installed; {hint}")]
    NoHarness { name: String, hint: String },
    #[error(
        "`{0}` is not a harness that dormouse can install; it knows {known}, and `harness add` \
         takes any other",
        known = installable().join(", ")
    )]
    NoRecipe(String),
    #[error("cannot build `{name}`")]
    Build { name: String, source: anyhow::Error },
    #[error(transparent)]
    Name(#[from] dormouse_base::InvalidName),
    #[error(transparent)]
    Store(#[from] dormouse_store::Error),
}
