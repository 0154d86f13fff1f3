//! One build, from its recipe to a disk. It has a thread to itself, and blocks.

mod accounts;
mod dockerfile;
mod e2b;
mod finish;
mod hub;
mod log;
mod run;
mod startup;
mod transport;
mod weights;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use dormouse_api::template::{Reason, Recipe};
use dormouse_oci::{Blobs, Config, Data, Image, Lent, Login, Reference, Unreachable};
use dormouse_sandbox::{Lease, Sizes};
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

pub use self::log::Log;
use crate::builds::{Record, UnderWay};
use crate::{BASE, Builds, TemplateSpec, Weights, model, split_tag};

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const MAX_STEPS: usize = 1000;
pub const LONGEST: Duration = Duration::from_secs(6 * 3600);

pub struct Work {
    builds: Arc<Builds>,
    owner: String,
    name: String,
    sizes: Sizes,
    login: Option<Login>,
    log: Arc<Log>,
    blobs: Blobs,
    uploads: Blobs,
    /// By the upload that each stands in for.
    lent: RefCell<HashMap<String, Lent>>,
    /// The one that the next disk is made of.
    reading: Cell<Option<Lent>>,
    runtime: Handle,
    /// Whether steps are run even if they are cached.
    fresh: Cell<bool>,
    /// Where it is, as E2B's SDKs count.
    step: RefCell<String>,
    stop: CancellationToken,
    is_makeshift: Cell<bool>,
}

#[derive(Clone, Default)]
struct Made {
    image: Image,
    /// Those of the template which it began as.
    inherited: dormouse_sandbox::Image,
    weights: Option<Weights>,
    /// Whether its `CMD` or `ENTRYPOINT` is the Dockerfile's own.
    has_command: bool,
}

impl Made {
    fn user(&self) -> &str {
        self.image
            .config
            .user
            .as_deref()
            .filter(|user| !user.is_empty())
            .unwrap_or("root")
    }

    fn workdir(&self) -> Option<&str> {
        self.image
            .config
            .working_dir
            .as_deref()
            .filter(|folder| !folder.is_empty())
    }

    fn variables(&self) -> dormouse_dockerfile::Variables {
        [("PATH".into(), PATH.into())]
            .into_iter()
            .chain(self.image.config.variables())
            .collect()
    }

    /// Makes the folder too.
    fn enter(&mut self, path: &str, from: &str) -> anyhow::Result<()> {
        let (path, owner) = (
            absolute(path, from),
            accounts::find(&self.image.tree, self.user()).map(|account| account.ids),
        );
        self.image
            .tree
            .make_folder(path.as_bytes(), owner.unwrap_or_default())?;
        self.image.advance(&format!("folder {path:?} {owner:?}"));
        self.image.config.working_dir = Some(if path.len() > 1 {
            path.trim_end_matches('/').into()
        } else {
            path
        });
        Ok(())
    }
}

/// A slash at its end stays, and `.` at its end becomes one.
fn absolute(path: &str, from: &str) -> String {
    let mut parts = Vec::new();
    for part in (if path.starts_with('/') { "" } else { from })
        .split('/')
        .chain(path.split('/'))
    {
        match part {
            "" | "." => {}
            ".." => drop(parts.pop()),
            _ => parts.push(part),
        }
    }
    let is_folder = !parts.is_empty() && matches!(path.rsplit('/').next(), Some("" | "." | ".."));
    format!("/{}{}", parts.join("/"), if is_folder { "/" } else { "" })
}

pub fn upload_key(hash: &str) -> String {
    format!("upload {hash}")
}

/// The hashes of all the uploads that a recipe names.
pub fn uploads_of(recipe: &Recipe) -> impl Iterator<Item = &String> {
    let context = recipe.dormouse.iter().flat_map(|ours| &ours.files);
    let copied = recipe
        .steps
        .iter()
        .filter_map(|step| step.files_hash.as_ref());
    context.chain(copied).chain(weights::upload_of(recipe))
}

fn given(text: &Option<String>) -> Option<&str> {
    text.as_deref().filter(|text| !text.trim().is_empty())
}

/// Refuses what no build could do.
pub fn check(recipe: &Recipe) -> anyhow::Result<()> {
    let is_uploaded = recipe
        .dormouse
        .as_ref()
        .is_some_and(|ours| ours.dockerfile.is_some() || ours.files.is_some());
    let bases = [
        given(&recipe.from_image).is_some(),
        given(&recipe.from_template).is_some(),
        is_uploaded,
    ];
    ensure!(
        bases.iter().filter(|&&is| is).count() == 1
            || (bases == [false; 3] && weights::of(recipe).is_some()),
        "a build needs just one of `fromImage`, `fromTemplate`, and a Dockerfile or an archive"
    );
    ensure!(
        recipe.steps.len() <= MAX_STEPS,
        "a build may have {MAX_STEPS} steps"
    );
    ensure!(
        recipe.steps.is_empty() || recipe.dormouse.is_none(),
        "give either `steps` or `dormouse`, not both"
    );
    recipe
        .dormouse
        .iter()
        .flat_map(|ours| &ours.dockerfile)
        .try_for_each(|text| dormouse_dockerfile::parse(text).map(drop))?;
    weights::check(recipe)?;
    startup::check(recipe)?;
    login(recipe).map(drop)
}

fn login(recipe: &Recipe) -> anyhow::Result<Option<Login>> {
    let Some(login) = recipe.from_image_registry.clone() else {
        return Ok(None);
    };
    let (username, password) = match &*login.kind {
        "registry" => (login.username, login.password),
        "gcp" => ("_json_key".into(), login.service_account_json),
        "aws" => bail!(
            "dormouse does not support `aws` registry keys; give the user `AWS` and what `aws ecr get-login-password` prints"
        ),
        _ => bail!("a registry's `type` must be `registry` or `gcp`"),
    };
    let host = match login.host {
        Some(host) => host,
        None if weights::is_from_hub(recipe) => {
            ensure!(
                weights::is_all(recipe),
                "say whether the password is for {} or a registry, with `--registry`",
                hub::HOST
            );
            hub::HOST.into()
        }
        None => {
            given(&recipe.from_image)
                .context("say which registry the password is for")?
                .parse::<Reference>()?
                .host
        }
    };
    Ok(Some(Login {
        host,
        username,
        password,
    }))
}

impl Work {
    pub fn new(
        builds: Arc<Builds>,
        owner: &str,
        id: &str,
        record: &Record,
        recipe: &Recipe,
        UnderWay { log, stop, .. }: UnderWay,
    ) -> Self {
        let own = uploads_of(recipe).filter(|hash| hash.starts_with(&id.replace('-', "")));
        Self {
            blobs: builds.blobs(owner),
            uploads: builds.uploads(owner),
            lent: RefCell::new(
                own.filter_map(|hash| Some((hash.clone(), builds.lent(owner, hash)?)))
                    .collect(),
            ),
            reading: Cell::new(None),
            is_makeshift: Cell::new(false),
            stop,
            owner: owner.into(),
            name: record.template.clone(),
            sizes: record.sizes.clone(),
            login: login(recipe).ok().flatten(),
            runtime: Handle::current(),
            fresh: Cell::new(recipe.force == Some(true)),
            step: RefCell::new("base".into()),
            builds,
            log,
        }
    }

    pub fn make(&self, recipe: &Recipe) -> Result<TemplateSpec, Reason> {
        // That a file was being written says more than what was then wrong with it.
        let made = self
            .build(recipe)
            .or_else(|error| self.finish_reading().and(Err(error)));
        let stopped = || {
            anyhow::anyhow!(
                "the build was cancelled, or ran for over {} hours",
                LONGEST.as_secs() / 3600
            )
        };
        let made = if self.stop.is_cancelled() {
            Err(stopped())
        } else {
            made
        };
        made.map_err(|error| Reason {
            message: format!("{error:#}")
                .lines()
                .map(log::plain)
                .collect::<Vec<_>>()
                .join("\n"),
            step: self.step.take(),
        })
    }

    fn build(&self, recipe: &Recipe) -> anyhow::Result<TemplateSpec> {
        self.runtime
            .block_on(self.builds.sandboxes.check_room(&self.owner, 0))?;
        let weights = weights::of(recipe)
            .map(|weights| self.weights(weights))
            .transpose()?;
        if let Some(weights) = weights.clone().filter(|_| weights::is_all(recipe)) {
            return self.add_to_model(weights);
        }
        let mut made = self.files(recipe)?;
        made.weights = weights.or(made.weights);
        self.wait(async {})?;
        self.step.replace("finalize".into());
        self.finish(made, recipe)
    }

    /// Uses it up. With it comes a key that no other content has: its digest, or a name that only this build can use.
    fn upload(&self, hash: &str) -> Option<(Data, String)> {
        let Some(lent) = self.lent.borrow_mut().remove(hash) else {
            return self.uploads.take(&upload_key(hash));
        };
        let data = lent.data();
        self.reading.set(Some(lent));
        Some((data, format!("lent {hash}")))
    }

    fn finish_reading(&self) -> anyhow::Result<()> {
        self.reading
            .take()
            .as_ref()
            .map_or(Ok(()), Lent::check_unchanged)
    }

    /// Returns its digest and size.
    fn make_disk(
        &self,
        write: impl FnOnce(&Path) -> anyhow::Result<()>,
    ) -> anyhow::Result<(String, u64)> {
        self.builds
            .library
            .disks
            .make(|disk| write(disk).and_then(|()| self.finish_reading()))
    }

    fn files(&self, recipe: &Recipe) -> anyhow::Result<Made> {
        let Some(ours) = &recipe.dormouse else {
            return self.follow_steps(recipe);
        };
        let upload = |hash: &String| {
            self.upload(hash)
                .context("the build's files have not been uploaded, or no longer fit your quota")
        };
        match (
            &ours.dockerfile,
            ours.files.as_ref().map(upload).transpose()?,
        ) {
            (Some(text), context) => {
                self.follow_dockerfile(text, context.map(|(tar, _)| tar), ours)
            }
            (None, Some((tar, sum))) => {
                let image = dormouse_oci::import(&tar, &sum, &self.blobs)
                    .context("cannot use the archive")?;
                Ok(Made {
                    image,
                    ..Made::default()
                })
            }
            (None, None) => self.base(recipe),
        }
    }

    fn base(&self, recipe: &Recipe) -> anyhow::Result<Made> {
        match given(&recipe.from_image) {
            Some(image) => self.image(image),
            None => self.template(
                given(&recipe.from_template)
                    .unwrap_or(weights::of(recipe).map_or(BASE, |_| model::NAME)),
            ),
        }
    }

    /// As Docker looks at its own images first, a name with no slash may be a template's. It is never the one that is
    /// being built, which would grow with each build.
    fn image(&self, name: &str) -> anyhow::Result<Made> {
        let library = &self.builds.library;
        let is_template = |name| {
            self.runtime
                .block_on(library.check_template(&self.owner, name))
                .is_ok()
        };
        // Docker Hub has an image of that name too, which Dockerfiles mean by it. Ours is `docker:default`.
        let is_own = || {
            self.runtime
                .block_on(library.find(&self.owner, name))
                .is_ok_and(|found| found.is_some_and(|one| one.spec.build.is_some()))
        };
        if !name.contains('/')
            && split_tag(name).0 != self.name
            && is_template(name)
            && (name != "docker" || is_own())
        {
            return self.template(name);
        }
        let reference: Reference = name.parse()?;
        self.log.say(format!("pulling {name}"));
        match dormouse_oci::pull(
            &reference,
            self.login.as_ref(),
            self,
            &self.blobs,
            &|line| self.log.printed(&line),
        ) {
            Ok(image) => Ok(Made {
                image,
                ..Made::default()
            }),
            // The SDKs name this image when they are given none.
            Err(error) if name == "e2bdev/base" && error.is::<Unreachable>() => {
                let instead =
                    format!("the `{BASE}` template stands in, which has no Node.js or C compiler");
                self.make_do(error.context(format!("cannot pull `{name}`")), &instead)?;
                self.template(BASE)
            }
            Err(error) => Err(error.context(format!("cannot pull `{name}`"))),
        }
    }

    /// Lets the build go on after `error`, unless it would then replace a version that had no such trouble.
    fn make_do(&self, error: anyhow::Error, instead: &str) -> anyhow::Result<()> {
        let versions = self.wait(self.builds.library.versions_of(&self.owner))??;
        if versions
            .iter()
            .any(|version| version.name == self.name && !version.spec.makeshift)
        {
            return Err(error);
        }
        self.log.warn(format!(
            "{}; {instead}",
            format!("{error:#}").lines().next().unwrap_or_default()
        ));
        self.is_makeshift.set(true);
        Ok(())
    }

    /// Blocks until `work` ends, or the build is stopped.
    fn wait<T>(&self, work: impl Future<Output = T>) -> anyhow::Result<T> {
        self.runtime
            .block_on(self.stop.run_until_cancelled(work))
            .context("it was stopped")
    }

    /// The files of a template or a snapshot.
    fn template(&self, name: &str) -> anyhow::Result<Made> {
        self.log.say(format!("reading the template {name}"));
        let (
            Builds {
                library, sandboxes, ..
            },
            bare,
        ) = (&*self.builds, name.strip_suffix(":default").unwrap_or(name));
        let snapshot = self.wait(sandboxes.find_snapshot(&self.owner, bare))??;
        let (spec, key) = match &snapshot {
            Some(snapshot) if snapshot.spec.spec.memory.is_some() => {
                bail!("that snapshot holds someone's memory, so no template is made of it")
            }
            Some(snapshot) => (
                snapshot.spec.spec.clone(),
                format!("snapshot {}", snapshot.id),
            ),
            None => {
                let spec = self
                    .runtime
                    .block_on(library.template(&self.owner, name))?
                    .machine(&Sizes::default(), false);
                let key = format!("template {}", spec.template_digest);
                (spec, key)
            }
        };
        let export = |lease: &Lease| self.export(lease, true, &key);
        let read = || match &snapshot {
            Some(snapshot) => self.in_copy_of(snapshot, export),
            None => self.in_sandbox(library.disks.path(&spec.template_digest), true, export),
        };
        let files: Data = self.blobs.get(&key).map_or_else(read, Ok)?;
        let config = Config {
            user: Some(spec.user),
            working_dir: spec.image.workdir.clone(),
            ..Config::default()
        };
        let mut image = Image {
            config,
            key,
            ..Image::default()
        };
        spec.image
            .env
            .iter()
            .try_for_each(|(name, value)| image.config.set(name, value))?;
        image.tree.apply(&files)?;
        let weights = spec
            .extra_disks
            .into_iter()
            .find(|disk| disk.mount == model::MOUNT)
            .map(|disk| {
                let about = std::fs::metadata(library.disks.path(&disk.digest));
                anyhow::Ok(Weights {
                    bytes: about
                        .context("its weights are no template's any more")?
                        .len(),
                    digest: disk.digest,
                })
            });
        Ok(Made {
            image,
            inherited: spec.image,
            weights: weights.transpose()?,
            has_command: false,
        })
    }
}
