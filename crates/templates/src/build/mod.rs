//! One build, from its recipe to a disk. It has a thread to itself, and blocks.
//!
//! | Phase | Modules |
//! |---|---|
//! | Check the recipe | `recipe`, `check` |
//! | Get a model's weights, if there are any | `weights`, `hub` |
//! | Start from an image or a template | `base`, `transport` |
//! | Apply the steps to a `draft` of the files | `dockerfile` or `e2b`, with `run` and `accounts` |
//! | Write the disk, and take its snapshot | `finish`, `startup`, `disk` |

mod accounts;
mod base;
mod check;
mod disk;
mod dockerfile;
mod draft;
mod e2b;
mod environment;
mod finish;
mod hub;
mod log;
mod recipe;
mod run;
mod shell;
mod startup;
mod transport;
mod weights;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use dormouse_api::template::{Reason, Recipe};
use dormouse_base::{BuildId, UserId};
use dormouse_oci::{Blobs, Data, LocalFile, Login};
use dormouse_sandbox::Sizes;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

pub use self::check::check;
use self::draft::Draft;
pub use self::environment::Environment;
pub use self::log::Log;
pub use self::recipe::{aliases_of, upload_key, uploads_of};
use crate::spec::TemplateSpec;

/// A build is stopped once it has run for this long.
pub const TIMEOUT: Duration = Duration::from_secs(6 * 3600);

/// What to build, for whom, and how the build is followed and stopped.
pub struct Order<'a> {
    pub id: &'a BuildId,
    pub owner: &'a UserId,
    pub template: &'a str,
    pub sizes: &'a Sizes,
    pub log: Arc<Log>,
    pub stop: CancellationToken,
}

/// One running build.
pub struct BuildJob {
    /// What all builds share.
    builds: Arc<Environment>,
    owner: UserId,
    /// The name of the template that is being built.
    name: String,
    sizes: Sizes,
    /// The user's login for a registry or for Hugging Face.
    login: Option<Login>,
    log: Arc<Log>,
    /// The user's cache of layers.
    blobs: Blobs,
    uploads: Blobs,
    /// The files that a client on this machine has lent, by the hash of the upload that each
    /// stands in for.
    lent_files: RefCell<HashMap<String, LocalFile>>,
    /// The lent file that the next disk is made of, and that must not change until then.
    lent_in_use: Cell<Option<LocalFile>>,
    runtime: Handle,
    /// Whether steps are run even if their results are cached.
    skips_cache: Cell<bool>,
    /// The current step, as E2B's SDKs name it: `base`, a number, or `finalize`.
    step: RefCell<String>,
    stop: CancellationToken,
    /// Whether the build has gone on without something that it could not reach.
    is_degraded: Cell<bool>,
}

/// The content of an upload.
struct Upload {
    data: Data,
    /// A key that no other content has: a digest, or a name that only this build can use.
    key: String,
}

impl BuildJob {
    /// Prepares a build of a recipe that has passed [`check()`].
    pub fn new(environment: Arc<Environment>, order: Order<'_>, recipe: &Recipe) -> Self {
        Self {
            owner: order.owner.clone(),
            name: order.template.into(),
            sizes: order.sizes.clone(),
            login: check::login_of(recipe).unwrap_or_default(),
            blobs: environment.layers(order.owner),
            uploads: environment.uploads(order.owner),
            lent_files: RefCell::new(open_lent_files(&environment, &order, recipe)),
            lent_in_use: Cell::new(None),
            runtime: Handle::current(),
            skips_cache: Cell::new(recipe.force == Some(true)),
            step: RefCell::new("base".into()),
            is_degraded: Cell::new(false),
            log: order.log,
            stop: order.stop,
            builds: environment,
        }
    }

    /// Runs the build to its end.
    pub fn run(&self, recipe: &Recipe) -> Result<TemplateSpec, Reason> {
        let result = self.build(recipe);
        if self.stop.is_cancelled() {
            let hours = TIMEOUT.as_secs() / 3600;
            let stopped = anyhow!("the build was cancelled, or ran for over {hours} hours");
            return Err(self.reason_for(&stopped));
        }
        result.map_err(|error| {
            // That a lent file was being written says more than what was then wrong with it.
            let cause = self.release_lent_file().err().unwrap_or(error);
            self.reason_for(&cause)
        })
    }

    fn reason_for(&self, error: &anyhow::Error) -> Reason {
        let text = format!("{error:#}");
        let lines: Vec<String> = text.lines().map(log::sanitize).collect();
        Reason {
            message: lines.join("\n"),
            step: self.step.take(),
        }
    }

    fn build(&self, recipe: &Recipe) -> anyhow::Result<TemplateSpec> {
        self.runtime
            .block_on(self.builds.sandboxes.check_room(&self.owner, 0))?;

        let mut new_weights = None;
        if let Some(source) = recipe::weights_of(recipe) {
            let weights = self.make_weights_disk(source)?;
            if recipe::wants_only_weights(recipe) {
                return self.add_weights_to_model(weights);
            }
            new_weights = Some(weights);
        }

        let mut draft = self.make_draft(recipe)?;
        draft.weights = new_weights.or(draft.weights);
        self.check_not_stopped()?;

        self.step.replace("finalize".into());
        self.finish(draft, recipe)
    }

    /// Makes the template's files from E2B's steps, a Dockerfile, an archive, or just a base.
    fn make_draft(&self, recipe: &Recipe) -> anyhow::Result<Draft> {
        let Some(extras) = &recipe.dormouse else {
            return self.build_e2b_steps(recipe);
        };
        let mut upload = None;
        if let Some(hash) = &extras.files {
            let missing = "the build's files have not been uploaded, or no longer fit your quota";
            upload = Some(self.take_upload(hash).context(missing)?);
        }

        if let Some(dockerfile) = &extras.dockerfile {
            let context = upload.map(|upload| upload.data);
            return self.build_dockerfile(dockerfile, context, extras);
        }
        let Some(archive) = upload else {
            return self.load_base(recipe);
        };
        let image = dormouse_oci::import(&archive.data, &archive.key, &self.blobs)
            .context("cannot use the archive")?;
        Ok(Draft::new(image))
    }

    /// Takes an upload out of the cache, or takes the lent file that stands in for it.
    fn take_upload(&self, hash: &str) -> Option<Upload> {
        let Some(lent) = self.lent_files.borrow_mut().remove(hash) else {
            let (data, key) = self.uploads.take(&upload_key(hash))?;
            return Some(Upload { data, key });
        };
        let data = lent.data();
        self.lent_in_use.set(Some(lent));
        Some(Upload {
            data,
            key: format!("lent {hash}"),
        })
    }

    /// Lets go of the lent file that is in use, and fails if it has changed meanwhile.
    fn release_lent_file(&self) -> anyhow::Result<()> {
        match self.lent_in_use.take() {
            Some(lent) => lent.check_unchanged(),
            None => Ok(()),
        }
    }

    /// Adds a disk to the library, and returns its digest and its size.
    fn make_disk(
        &self,
        write: impl FnOnce(&Path) -> anyhow::Result<()>,
    ) -> anyhow::Result<(String, u64)> {
        self.builds.library.disks.make(|disk| {
            write(disk)?;
            self.release_lent_file()
        })
    }

    /// Lets the build go on after `error`, and logs the `fallback` that it uses.
    ///
    /// Returns the error instead if the result would replace a version that is not degraded.
    fn degrade(&self, error: anyhow::Error, fallback: &str) -> anyhow::Result<()> {
        let versions = self.wait(self.builds.library.own_versions(&self.owner))??;
        let has_sound_version = versions
            .iter()
            .any(|version| version.name == self.name && !version.spec.is_degraded);
        if has_sound_version {
            return Err(error);
        }

        let text = format!("{error:#}");
        let first_line = text.lines().next().unwrap_or_default();
        self.log.warn(format!("{first_line}; {fallback}"));
        tracing::info!(fallback, "build degraded");
        self.is_degraded.set(true);
        Ok(())
    }

    /// Blocks until `future` is ready. Fails if the build is stopped first.
    fn wait<T>(&self, future: impl Future<Output = T>) -> anyhow::Result<T> {
        let output = self.runtime.block_on(self.stop.run_until_cancelled(future));
        output.context("it was stopped")
    }

    fn check_not_stopped(&self) -> anyhow::Result<()> {
        self.wait(async {})
    }
}

/// Opens the files that are lent to this build. The hash of such a file starts with the build's id.
fn open_lent_files(
    environment: &Environment,
    order: &Order<'_>,
    recipe: &Recipe,
) -> HashMap<String, LocalFile> {
    let prefix = order.id.replace('-', "");
    let mut files = HashMap::new();
    for hash in uploads_of(recipe) {
        if hash.starts_with(&prefix)
            && let Some(file) = environment.lent_file(order.owner, hash)
        {
            files.insert(hash.to_owned(), file);
        }
    }
    files
}
