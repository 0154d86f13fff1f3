//! Turns a finished draft into a template: writes its disk, and takes its snapshot.

use anyhow::{Context, bail, ensure};
use dormouse_api::template::Recipe;
use dormouse_sandbox::{Sizes, host_ram_mib};

use super::draft::Draft;
use super::shell::absolute;
use super::{BuildJob, accounts, disk, startup};
use crate::spec::{TemplateSpec, Weights};

/// The RAM that a model's sandbox needs beside its weights.
const MODEL_OVERHEAD_MIB: u64 = 1024;
const MIN_MODEL_RAM_MIB: u64 = 2048;
const RAM_STEP_MIB: u64 = 256;

/// How the first boot of a template has gone.
pub enum Boot {
    Ready,
    NotReady { reason: String },
}

impl Boot {
    pub fn check(self) -> anyhow::Result<()> {
        match self {
            Self::Ready => Ok(()),
            Self::NotReady { reason } => bail!(reason),
        }
    }
}

impl BuildJob {
    pub(super) fn finish(&self, mut draft: Draft, recipe: &Recipe) -> anyhow::Result<TemplateSpec> {
        let user = draft.user().to_owned();
        ensure!(
            accounts::find(&draft.image.tree, &user).is_some(),
            "its user is `{user}`, and the image has none of that name"
        );
        let workdir = draft.workdir().map(|folder| absolute(folder, "/"));
        if let Some(folder) = &workdir {
            draft
                .image
                .tree
                .make_folder(folder.as_bytes(), accounts::ROOT)?;
        }
        self.blobs.limits.check(draft.image.tree.bytes())?;
        let startup = startup::plan(&draft, recipe, workdir)?;

        self.log.info("writing the disk");
        let (digest, bytes) = self.make_disk(|path| disk::write_root(&draft.image, path))?;
        let root = TemplateSpec {
            digest,
            bytes,
            user,
            image: startup.image,
            ..TemplateSpec::default()
        };
        let mut spec = self.complete_spec(root, draft.weights);
        self.check_quota(&spec)?;

        let mut boot = self.take_snapshot(&spec)?;
        if let Boot::NotReady { reason } = &boot
            && let Some(fallback) = startup.fallback
            && !is_about_service(reason)
        {
            self.log.warn(format!(
                "sandboxes will start without the Dockerfile's CMD, since {reason}"
            ));
            spec.image = fallback;
            boot = self.take_snapshot(&spec)?;
        }
        boot.check()?;
        Ok(spec)
    }

    /// Adds the weights and what this build knows to `root`, whose size is without any weights.
    pub(super) fn complete_spec(
        &self,
        root: TemplateSpec,
        weights: Option<Weights>,
    ) -> TemplateSpec {
        let mut sizes = self.sizes.clone();
        let mut bytes = root.bytes;
        if let Some(weights) = &weights {
            bytes += weights.bytes;
            sizes.ram_mib = sizes.ram_mib.or_else(|| Some(ram_mib_for(weights)));
        }
        TemplateSpec {
            bytes,
            sizes,
            weights,
            build: None,
            is_degraded: self.is_degraded.get(),
            ..root
        }
    }

    /// Checks that the user has room for those of the template's disks that they do not have yet.
    pub(super) fn check_quota(&self, spec: &TemplateSpec) -> anyhow::Result<()> {
        let counted = self
            .runtime
            .block_on(self.builds.library.disks_of(&self.owner))?;
        let mut new_bytes = 0;
        for (digest, bytes) in spec.disks() {
            if !counted.contains_key(&digest) {
                new_bytes += bytes;
            }
        }
        self.runtime
            .block_on(self.builds.sandboxes.check_room(&self.owner, new_bytes))?;
        Ok(())
    }

    /// Boots a template that has something to start, and saves it once it is ready.
    pub(super) fn take_snapshot(&self, spec: &TemplateSpec) -> anyhow::Result<Boot> {
        let sandboxes = &self.builds.sandboxes;
        let machine = spec.machine(&self.name, &Sizes::default(), sandboxes.accelerated());
        machine.check()?;
        if spec.image.start.is_none() {
            return Ok(Boot::Ready);
        }
        if spec.image.systemd && !sandboxes.has_vms() {
            self.log.warn(
                "containers cannot have systemd, so under this driver its sandboxes start without \
                 it",
            );
        }

        self.log
            .info("running the start command, and taking the snapshot");
        let room = self.runtime.block_on(sandboxes.disk_room(&self.owner))?;
        // The template's own disks are not counted against the quota until it has its name.
        let room = room.map(|room| room.saturating_sub(spec.bytes));
        let prepared = self.wait(sandboxes.prepare(&machine, room))?;
        if let Err(dormouse_sandbox::Error::Boot(reason)) = prepared {
            return Ok(Boot::NotReady { reason });
        }
        prepared.context("cannot take its snapshot")?;
        Ok(Boot::Ready)
    }
}

/// Whether a boot has failed because of a service, which leaving out the CMD would not mend.
fn is_about_service(reason: &str) -> bool {
    reason.contains("the template's service")
}

/// The RAM that a model's sandboxes get by default. Swapping models has two in RAM for a moment.
fn ram_mib_for(weights: &Weights) -> u64 {
    let needed = 2 * (weights.bytes >> 20) + MODEL_OVERHEAD_MIB;
    let rounded = needed.next_multiple_of(RAM_STEP_MIB).max(MIN_MODEL_RAM_MIB);
    rounded.min(host_ram_mib())
}
