//! Puts a model's weights on a read-only disk of their own.

use std::io::Read;

use anyhow::{Context, anyhow, ensure};
use dormouse_api::template::{Recipe, Weights as Source};
use dormouse_oci::{Data, Inode, Kind, Tree};

use super::hub::Wanted;
use super::{Work, given};
use crate::{TemplateSpec, Weights, model};

pub fn of(recipe: &Recipe) -> Option<&Source> {
    recipe.dormouse.as_ref()?.weights.as_ref()
}

pub fn upload_of(recipe: &Recipe) -> Option<&String> {
    match of(recipe)? {
        Source::Upload { files, .. } => Some(files),
        Source::HuggingFace(_) => None,
    }
}

pub fn is_from_hub(recipe: &Recipe) -> bool {
    matches!(of(recipe), Some(Source::HuggingFace(_)))
}

pub fn check(recipe: &Recipe) -> anyhow::Result<()> {
    match of(recipe) {
        Some(Source::HuggingFace(name)) => name.parse::<Wanted>().map(drop),
        _ => Ok(()),
    }
}

/// Whether it asks for nothing but weights, so that `model`'s own disk serves as it is.
pub fn is_all(recipe: &Recipe) -> bool {
    let texts = [
        &recipe.from_image,
        &recipe.from_template,
        &recipe.start_cmd,
        &recipe.ready_cmd,
    ];
    texts.into_iter().all(|text| given(text).is_none())
        && recipe.steps.is_empty()
        && recipe.dormouse.iter().all(|ours| {
            ours.dockerfile.is_none()
                && ours.files.is_none()
                && ours.ready_port.is_none()
                && !ours.systemd
                && ours.services.is_empty()
        })
}

impl Work {
    pub(super) fn weights(&self, source: &Source) -> anyhow::Result<Weights> {
        let files: Vec<(String, Data)> = match source {
            Source::HuggingFace(name) => self
                .take_from_hub(&name.parse()?)
                .with_context(|| format!("cannot get `{name}`"))?,
            Source::Upload { name, files } => {
                vec![(
                    name.clone(),
                    self.upload(files)
                        .context("the weights have not been uploaded, or no longer fit your quota")?
                        .0,
                )]
            }
        };
        let mut tree = Tree::default();
        for (path, data) in files {
            let name = path
                .rsplit('/')
                .next()
                .unwrap_or_default()
                .trim_start_matches('.')
                .replace(char::is_control, "");
            let mut mark = [0; 4];
            let is_gguf = data.clone().read_exact(&mut mark).is_ok() && mark == *b"GGUF";
            ensure!(
                is_gguf,
                "`{name}` is not a GGUF file, which is the format that llama.cpp reads"
            );
            let name = if name.ends_with(".gguf") {
                name
            } else {
                format!("{name}.gguf")
            };
            tree.put(name.as_bytes(), Inode::new(Kind::File(data), 0o644).into())?;
        }
        self.blobs.limits.check(tree.bytes())?;
        self.log.say("writing the weights' disk");
        let squash = |disk: &_| dormouse_image::squash(disk, |pipe| Ok(tree.write(pipe)?));
        self.make_disk(squash)
            .map(|(digest, bytes)| Weights { digest, bytes })
    }

    pub(super) fn add_to_model(&self, weights: Weights) -> anyhow::Result<TemplateSpec> {
        self.log
            .say(format!("adding them to the template {}", model::NAME));
        let root = self
            .wait(self.builds.library.template(&self.owner, model::NAME))??
            .spec;
        ensure!(
            root.image.offline,
            "`model` is a template or alias of your own; remove it to get the built-in one, or name it with `--from`"
        );
        let bytes = root.bytes - root.weights.as_ref().map_or(0, |old| old.bytes);
        let spec = self.describe(TemplateSpec { bytes, ..root }, Some(weights))?;
        self.take_snapshot(&spec)?
            .map(|()| spec)
            .map_err(|why| anyhow!(why))
    }
}
