//! Turns a build's files into a disk, and takes its snapshot.

use std::path::Path;

use anyhow::{Context, ensure};
use dormouse_api::template::Recipe;
use dormouse_link::message::CA_BUNDLE;
use dormouse_oci::{Image, Inode, Kind, Tree};
use dormouse_sandbox::{Sizes, host_ram_mib};

use super::{Made, PATH, Work, accounts, startup};
use crate::{Builds, TemplateSpec, Weights};

const OTHER_BUNDLES: [&str; 3] = [
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

pub fn shell(tree: &Tree) -> Option<&'static str> {
    ["/bin/bash", "/bin/sh"]
        .into_iter()
        .find(|shell| tree.file(shell).is_some())
}

/// In an image with no shell, the text is just words.
pub fn login_shell(tree: &Tree, text: &str) -> Vec<String> {
    match shell(tree) {
        Some(shell) => [shell, "-l", "-c", text].map(Into::into).into(),
        None => text.split_whitespace().map(Into::into).collect(),
    }
}

/// Adds what a sandbox needs and a container does without.
pub fn squash(image: &Image, disk: &Path) -> anyhow::Result<()> {
    let mut tree = image.tree.clone();
    if tree.get("tmp").is_none() {
        tree.put(b"tmp", Inode::new(Kind::Folder, 0o1777).into())?;
    }
    // Init adds the gateway's root to this file and points programs at it, so alone in it that would be all they trust.
    if tree.file(CA_BUNDLE).is_none() {
        let own = OTHER_BUNDLES
            .iter()
            .map(|path| tree.text(path))
            .find(|text| !text.is_empty());
        own.or_else(|| std::fs::read_to_string(CA_BUNDLE).ok())
            .map(|roots| tree.write_file(CA_BUNDLE, roots, 0o644))
            .transpose()?;
    }
    // The SDKs run commands in a login shell, whose /etc/profile sets a PATH of its own.
    if let Some(path) = image
        .config
        .variables()
        .get("PATH")
        .filter(|path| *path != PATH && tree.file("etc/profile").is_some())
    {
        tree.write_file(
            "etc/profile.d/00-image-path.sh",
            format!("export PATH='{}'\n", path.replace('\'', r"'\''")),
            0o644,
        )?;
    }
    dormouse_image::squash(disk, |pipe| Ok(tree.write(pipe)?))
}

impl Work {
    pub(super) fn finish(&self, mut made: Made, recipe: &Recipe) -> anyhow::Result<TemplateSpec> {
        let (user, workdir) = (
            made.user().to_owned(),
            made.workdir().map(|folder| super::absolute(folder, "/")),
        );
        ensure!(
            accounts::find(&made.image.tree, &user).is_some(),
            "its user is `{user}`, and the image has none of that name"
        );
        workdir
            .iter()
            .try_for_each(|folder| made.image.tree.make_folder(folder.as_bytes(), (0, 0)))?;
        self.blobs.limits.check(made.image.tree.bytes())?;

        let image_of = |is_plain| {
            let (image, is_optional) = startup::settle(&made, recipe, is_plain)?;
            let (env, workdir) = (made.image.config.variables(), workdir.clone());
            anyhow::Ok((
                dormouse_sandbox::Image {
                    env,
                    workdir,
                    ..image
                },
                is_optional,
            ))
        };
        let (image, is_optional) = image_of(false)?;
        self.log.say("writing the disk");
        let (digest, bytes) = self.make_disk(|disk| squash(&made.image, disk))?;
        let mut spec = self.describe(
            TemplateSpec {
                digest,
                bytes,
                user,
                image,
                ..TemplateSpec::default()
            },
            made.weights.clone(),
        )?;
        match self.take_snapshot(&spec)? {
            Err(why) if is_optional && !why.contains("the template's service") => {
                self.log.warn(format!(
                    "sandboxes will start without the Dockerfile's CMD, since {why}"
                ));
                spec.image = image_of(true)?.0;
                self.take_snapshot(&spec)?
            }
            taken => taken,
        }
        .map(|()| spec)
        .map_err(anyhow::Error::msg)
    }

    /// Adds what this build knows, and checks that it fits the quota. `root.bytes` are without any weights.
    pub(super) fn describe(
        &self,
        root: TemplateSpec,
        weights: Option<Weights>,
    ) -> anyhow::Result<TemplateSpec> {
        let Builds {
            library, sandboxes, ..
        } = &*self.builds;
        let extra = weights.as_ref().map_or(0, |weights| weights.bytes);
        // A swap has two models in RAM for a moment.
        let for_weights = || {
            weights.as_ref().map(|_| {
                (2 * (extra >> 20) + 1024)
                    .next_multiple_of(256)
                    .max(2048)
                    .min(host_ram_mib())
            })
        };
        let sizes = Sizes {
            ram_mib: self.sizes.ram_mib.or_else(for_weights),
            ..self.sizes.clone()
        };
        let spec = TemplateSpec {
            bytes: root.bytes + extra,
            sizes,
            weights,
            build: None,
            makeshift: self.is_makeshift.get(),
            ..root
        };
        let counted = self.runtime.block_on(library.disks_of(&self.owner))?;
        let new_disks = spec
            .disks()
            .filter(|(digest, _)| !counted.contains_key(digest));
        self.runtime
            .block_on(sandboxes.check_room(&self.owner, new_disks.map(|(_, bytes)| bytes).sum()))?;
        Ok(spec)
    }

    /// The inner error says why the guest did not get ready.
    pub(super) fn take_snapshot(&self, spec: &TemplateSpec) -> anyhow::Result<Result<(), String>> {
        let sandboxes = &self.builds.sandboxes;
        let machine = spec.machine(&self.name, &Sizes::default(), sandboxes.accelerated());
        machine.check()?;
        if spec.image.start.is_none() {
            return Ok(Ok(()));
        }
        if spec.image.systemd && !sandboxes.has_vms() {
            self.log.warn("containers cannot have systemd, so under this driver its sandboxes start without it");
        }
        self.log
            .say("running the start command, and taking the snapshot");
        // The template's own disks are not counted until it has its name.
        let room = self
            .runtime
            .block_on(sandboxes.disk_room(&self.owner))?
            .map(|room| room.saturating_sub(spec.bytes));
        match self.wait(sandboxes.prepare(&machine, room))? {
            Err(dormouse_sandbox::Error::Boot(why)) => Ok(Err(why)),
            prepared => prepared.map(Ok).context("cannot take its snapshot"),
        }
    }
}
