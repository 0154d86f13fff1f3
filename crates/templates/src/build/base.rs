//! Loads what a build starts from: an image in a registry, a template, or a snapshot.

use anyhow::{Context, ensure};
use dormouse_api::template::Recipe;
use dormouse_oci::{Config, Data, Image, Reference, Unreachable};
use dormouse_sandbox::{Policy, Sizes, Snapshot, Spec};

use super::BuildJob;
use super::draft::Draft;
use super::recipe::{non_blank, weights_of};
use super::run::Export;
use crate::spec::Weights;
use crate::version::split_tag;
use crate::{BASE, docker, model};

/// The image that E2B's SDKs name when they are given none.
const E2B_DEFAULT_IMAGE: &str = "e2bdev/base";

impl BuildJob {
    pub(super) fn load_base(&self, recipe: &Recipe) -> anyhow::Result<Draft> {
        if let Some(image) = non_blank(&recipe.from_image) {
            return self.load_image(image);
        }
        let default = if weights_of(recipe).is_some() {
            model::NAME
        } else {
            BASE
        };
        self.load_template(non_blank(&recipe.from_template).unwrap_or(default))
    }

    /// Loads what a `FROM` names: a template, or else an image in a registry.
    pub(super) fn load_image(&self, name: &str) -> anyhow::Result<Draft> {
        if self.names_template(name) {
            return self.load_template(name);
        }

        let reference: Reference = name.parse()?;
        self.log.info(format!("pulling {name}"));
        let report = |line: String| self.log.step_output(&line);
        let pulled =
            dormouse_oci::pull(&reference, self.login.as_ref(), self, &self.blobs, &report);
        let error = match pulled {
            Ok(image) => return Ok(Draft::new(image)),
            Err(error) => error,
        };

        let has_fallback = name == E2B_DEFAULT_IMAGE && error.is::<Unreachable>();
        let error = error.context(format!("cannot pull `{name}`"));
        if !has_fallback {
            return Err(error);
        }
        let fallback =
            format!("the `{BASE}` template stands in, which has no Node.js or C compiler");
        self.degrade(error, &fallback)?;
        self.load_template(BASE)
    }

    /// Whether an image's name means a template, as Docker too looks at its own images first.
    fn names_template(&self, name: &str) -> bool {
        let (untagged, _) = split_tag(name);
        // A template that was built on itself would grow with each build.
        if name.contains('/') || untagged == self.name {
            return false;
        }

        let library = &self.builds.library;
        // Dockerfiles mean Docker Hub's image by this name, unless the user has built a template
        // with it. The built-in template is `docker:default`.
        if name == docker::NAME {
            let found = self.runtime.block_on(library.find(&self.owner, name));
            return matches!(found, Ok(Some(version)) if version.spec.build.is_some());
        }
        self.runtime
            .block_on(library.check_template(&self.owner, name))
            .is_ok()
    }

    /// Loads the files and the settings of a snapshot, or else of a template.
    fn load_template(&self, name: &str) -> anyhow::Result<Draft> {
        self.log.info(format!("reading the template {name}"));
        let snapshot_name = name.strip_suffix(":default").unwrap_or(name);
        let snapshot = self.wait(
            self.builds
                .sandboxes
                .find_snapshot(&self.owner, snapshot_name),
        )??;
        if let Some(snapshot) = snapshot {
            return self.load_snapshot(&snapshot);
        }

        let library = &self.builds.library;
        let version = self.runtime.block_on(library.template(&self.owner, name))?;
        let spec = version.machine(&Sizes::default(), false);
        let key = format!("template {}", spec.template_digest);
        let files = match self.blobs.get(&key) {
            Some(files) => files,
            None => {
                let root = library.disks.path(&spec.template_digest);
                self.in_sandbox(root, Policy::default(), |lease| {
                    self.export(lease, Export::Everything, &key)
                })?
            }
        };
        self.draft_from(spec, key, &files)
    }

    fn load_snapshot(&self, snapshot: &Snapshot) -> anyhow::Result<Draft> {
        let spec = snapshot.spec.spec.clone();
        ensure!(
            spec.memory.is_none(),
            "that snapshot holds someone's memory, so no template is made of it"
        );
        let key = format!("snapshot {}", snapshot.id);
        let files = match self.blobs.get(&key) {
            Some(files) => files,
            None => self.in_copy_of(snapshot, |lease| {
                self.export(lease, Export::Everything, &key)
            })?,
        };
        self.draft_from(spec, key, &files)
    }

    /// Makes a draft of a sandbox's settings and files. `key` identifies those files in the cache.
    fn draft_from(&self, spec: Spec, key: String, files: &Data) -> anyhow::Result<Draft> {
        let mut config = Config {
            user: Some(spec.user.clone()),
            working_dir: spec.image.workdir.clone(),
            ..Config::default()
        };
        for (name, value) in &spec.image.env {
            config.set(name, value)?;
        }
        let mut image = Image {
            config,
            key,
            ..Image::default()
        };
        image.tree.apply(files)?;

        Ok(Draft {
            image,
            weights: self.weights_in(&spec)?,
            inherited: spec.image,
            has_own_command: false,
        })
    }

    fn weights_in(&self, spec: &Spec) -> anyhow::Result<Option<Weights>> {
        let Some(disk) = spec
            .extra_disks
            .iter()
            .find(|disk| disk.mount == model::MOUNT)
        else {
            return Ok(None);
        };
        let path = self.builds.library.disks.path(&disk.digest);
        let metadata = std::fs::metadata(path).context("its weights are no template's any more")?;
        Ok(Some(Weights {
            digest: disk.digest.clone(),
            bytes: metadata.len(),
        }))
    }
}
