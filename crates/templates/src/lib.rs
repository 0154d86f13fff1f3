//! Turns recipes, images and Dockerfiles into read-only disks, and keeps them under names: templates, harnesses and
//! skills.
//!
//! A name points at a digest. Building again moves the name, and never changes a sandbox that exists. This crate knows
//! nothing of HTTP routes, nor of how a harness is talked to.

pub mod bootstrap;
mod build;
mod builds;
mod debian;
pub mod desktop;
mod docker;
mod folder;
mod harnesses;
mod interpreter;
pub mod model;
mod library;
mod packages;
mod skills;

use std::sync::Arc;

use dormouse_image::{Cache, Disks};
use dormouse_sandbox::{ExtraDisk, Image, Sizes, Spec};
use dormouse_store::{Named, Store, Table};
use serde::{Deserialize, Serialize};
use tokio::sync::RwLock;

pub use builds::{Build, Builds};
pub use dormouse_oci::Limits;
pub use harnesses::{HARNESS_MOUNT, HarnessSpec, ModelApi, installable, model_api};
pub use library::names::{DEFAULT_TAG, Version, split_tag};
pub use skills::{MAX_SKILL, SKILLS_MOUNT, Skill, Skills};

pub const BASE: &str = "base";
pub const BROWSER: &str = "browser";
const RECIPES: [debian::Recipe; 6] = [
    debian::BASE,
    debian::BROWSER,
    interpreter::RECIPE,
    desktop::RECIPE,
    docker::RECIPE,
    model::RECIPE,
];
pub const BUILT_IN: [&str; 6] = [
    BASE,
    BROWSER,
    interpreter::NAME,
    desktop::NAME,
    docker::RECIPE.name,
    model::NAME,
];

pub type Progress = Arc<dyn Fn(f32, &str) + Send + Sync>;
pub type Harness = Named<HarnessSpec>;

/// A stored format: add fields with defaults, and change none.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct TemplateSpec {
    pub digest: String,
    /// With its weights.
    pub bytes: u64,
    /// Who commands run as unless they say otherwise.
    pub user: String,
    #[serde(default)]
    pub image: Image,
    /// What its sandboxes get unless they say otherwise.
    #[serde(default)]
    pub sizes: Sizes,
    /// A built-in one has none.
    #[serde(default)]
    pub build: Option<String>,
    /// Whether its build went on without something that it could not reach.
    #[serde(default)]
    pub makeshift: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub weights: Option<Weights>,
}

/// A model's files, on a disk of their own. A stored format.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Weights {
    pub digest: String,
    pub bytes: u64,
}

impl TemplateSpec {
    /// The digest and the size of each of its disks.
    fn disks(&self) -> impl Iterator<Item = (String, u64)> + use<> {
        let weights = self
            .weights
            .clone()
            .map(|weights| (weights.digest, weights.bytes));
        let root_bytes = self.bytes - weights.as_ref().map_or(0, |(_, bytes)| *bytes);
        weights
            .into_iter()
            .chain([(self.digest.clone(), root_bytes)])
    }

    /// A sandbox of it that may reach nothing and has no secret.
    pub fn machine(&self, name: &str, wanted: &Sizes, accelerated: bool) -> Spec {
        let sizes = Sizes {
            cpus: wanted.cpus.or(self.sizes.cpus),
            ram_mib: wanted.ram_mib.or(self.sizes.ram_mib),
            ..wanted.clone()
        };
        let weights = self.weights.iter().map(|disk| ExtraDisk {
            digest: disk.digest.clone(),
            mount: model::MOUNT.into(),
        });
        Spec {
            image: self.image.clone(),
            extra_disks: weights.collect(),
            ..Spec::new(name, &self.digest, &self.user, &sizes, accelerated)
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("there is no template named `{0}`; `dormouse template ls` lists those that are built, and {built_in} are built in", built_in = BUILT_IN.join(", "))]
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
    #[error("`{0}` is not a harness that dormouse can install; it knows {known}, and `harness add` takes any other", known = installable().join(", "))]
    NoRecipe(String),
    #[error("cannot build `{name}`")]
    Build { name: String, source: anyhow::Error },
    #[error(transparent)]
    Store(#[from] dormouse_store::Error),
}

pub struct Library {
    store: Store,
    cache: Cache,
    disks: Disks,
    /// Owns what is built in or installed, which every user may use.
    operator: String,
    /// Shared by builds, so that a sweep never takes a disk that is about to get its name.
    building: RwLock<()>,
    /// Has a folder of skills' archives for each user.
    skills_folder: std::path::PathBuf,
    changing_skills: tokio::sync::Mutex<()>,
}

impl Library {
    pub fn new(
        store: Store,
        cache: Cache,
        disks: Disks,
        operator: String,
        skills: std::path::PathBuf,
    ) -> Self {
        Self {
            store,
            cache,
            disks,
            operator,
            building: RwLock::default(),
            skills_folder: skills,
            changing_skills: Default::default(),
        }
    }

    /// The one that a user means by a name, an alias or `NAME:TAG`. A built-in one is built at its first use.
    pub async fn template(&self, user: &str, name: &str) -> Result<Version, Error> {
        if let Some(version) = self.find(user, name).await? {
            return Ok(version);
        }
        self.check_template(user, name).await?;
        self.build_template(
            &self.real_name(user, name).await?,
            false,
            Arc::new(|_, _| {}),
        )
        .await?;
        self.find(user, name)
            .await?
            .ok_or_else(|| Error::NoTemplate(name.into()))
    }

    /// Refuses a name that is neither built nor built in.
    pub async fn check_template(&self, user: &str, name: &str) -> Result<(), Error> {
        let is_built_in = split_tag(name).1 == DEFAULT_TAG
            && BUILT_IN.contains(&&*self.real_name(user, name).await?);
        (is_built_in || self.find(user, name).await?.is_some())
            .then_some(())
            .ok_or_else(|| Error::NoTemplate(name.into()))
    }

    /// Builds a built-in one, which keeps any weights that it has. With `fresh`, the cache's copy is not used, so the packages are today's.
    pub async fn build_template(
        &self,
        name: &str,
        fresh: bool,
        progress: Progress,
    ) -> Result<(), Error> {
        let recipe = RECIPES
            .into_iter()
            .find(|recipe| recipe.name == name)
            .ok_or_else(|| Error::NotBuiltIn(name.into()))?;
        let old = self.find(&self.operator, name).await?;
        // The name may have been in use before it was built in.
        let is_another = |old: &Version| {
            (recipe.image)()
                .services
                .iter()
                .any(|own| old.name != name || !old.spec.image.has_service(&own.name))
        };
        if old.as_ref().is_some_and(is_another) {
            return Err(Error::Conflict(format!(
                "`{name}` is a template or alias of your own; remove it to get the built-in one"
            )));
        }
        let TemplateSpec { weights, sizes, .. } = old
            .map(|old| old.spec)
            .filter(|old| old.weights.is_some())
            .unwrap_or_default();
        self.build(Table::Templates, name, move |cache, disks| {
            let built = recipe.build(cache, fresh, &*progress)?;
            Ok(TemplateSpec {
                bytes: disks.import(&built)? + weights.as_ref().map_or(0, |weights| weights.bytes),
                digest: built.digest,
                user: "user".into(),
                image: (recipe.image)(),
                weights,
                sizes,
                ..TemplateSpec::default()
            })
        })
        .await
    }

    pub async fn harness(&self, name: &str) -> Result<Harness, Error> {
        self.store
            .get(Table::Harnesses, &self.operator, name)
            .await?
            .ok_or_else(|| no_harness(name))
    }

    pub async fn harnesses(&self) -> Result<Vec<Harness>, Error> {
        Ok(self.store.list(Table::Harnesses, &self.operator).await?)
    }

    pub async fn install_harness(&self, name: &str, progress: Progress) -> Result<(), Error> {
        let recipe = harnesses::recipe(name).ok_or_else(|| Error::NoRecipe(name.to_owned()))?;
        self.build(Table::Harnesses, name, move |cache, disks| {
            recipe.install(cache, disks, &*progress)
        })
        .await
    }

    /// Makes a harness of the files in `tar`, which is read on a thread that may block. `spec` says how it is run.
    pub async fn add_harness(
        &self,
        name: &str,
        spec: HarnessSpec,
        mut tar: impl std::io::Read + Send + 'static,
    ) -> Result<(), Error> {
        self.build(Table::Harnesses, name, move |_, disks| {
            let (digest, bytes) = disks
                .make(|disk| dormouse_image::squash(disk, |pipe| folder::repack(&mut tar, pipe)))?;
            Ok(HarnessSpec {
                digest,
                bytes,
                ..spec
            })
        })
        .await
    }

    pub async fn remove_harness(&self, name: &str) -> Result<(), Error> {
        self.remove(Table::Harnesses, name)
            .await?
            .then_some(())
            .ok_or_else(|| no_harness(name))
    }

    async fn build<T: Serialize + Send + 'static>(
        &self,
        table: Table,
        name: &str,
        make: impl FnOnce(&Cache, &Disks) -> anyhow::Result<T> + Send + 'static,
    ) -> Result<(), Error> {
        let building = self.building.read().await;
        let (cache, disks) = (self.cache.clone(), self.disks.clone());
        let made = tokio::task::spawn_blocking(move || make(&cache, &disks))
            .await
            .unwrap_or_else(|panic| Err(panic.into()));
        let spec = made.map_err(|source| Error::Build {
            name: name.to_owned(),
            source,
        })?;
        self.store
            .put(table, &self.operator, name, &spec, true)
            .await?;
        drop(building);
        self.sweep().await.map(drop)
    }

    async fn remove(&self, table: Table, name: &str) -> Result<bool, Error> {
        let removed = self.store.remove(table, &self.operator, name).await?;
        self.sweep().await.map(|_| removed)
    }

    /// Removes disks that have no name, and returns how many. If a build is under way, its own sweep will.
    pub async fn sweep(&self) -> Result<usize, Error> {
        let Ok(_alone) = self.building.try_write() else {
            return Ok(0);
        };
        let mut named: Vec<_> = self
            .harnesses()
            .await?
            .into_iter()
            .map(|harness| harness.spec.digest)
            .collect();
        for user in self.store.users().await? {
            for TemplateSpec {
                digest, weights, ..
            } in self
                .versions_of(&user.id)
                .await?
                .into_iter()
                .map(|one| one.spec)
            {
                named.extend(
                    weights
                        .map(|weights| weights.digest)
                        .into_iter()
                        .chain([digest]),
                );
            }
            named.extend(self.skills(&user.id).await?.digest);
        }
        Ok(self
            .disks
            .keep_only(&named)
            .map_err(dormouse_store::Error::from)?)
    }
}

fn no_harness(name: &str) -> Error {
    let hint = match harnesses::recipe(name) {
        Some(_) => format!("the operator can install it with `dormouse harness install {name}`"),
        None => "`dormouse harness ls` lists those that are".into(),
    };
    Error::NoHarness {
        name: name.to_owned(),
        hint,
    }
}
