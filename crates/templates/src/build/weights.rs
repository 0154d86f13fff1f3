//! Puts a model's weights on a read-only disk of their own.

use std::io::Read;

use anyhow::{Context, ensure};
use dormouse_api::template::Weights as Source;
use dormouse_oci::{Data, Inode, Kind, Tree};

use super::hub::HubModel;
use super::{BuildJob, disk};
use crate::model;
use crate::spec::{TemplateSpec, Weights};

impl BuildJob {
    pub(super) fn make_weights_disk(&self, source: &Source) -> anyhow::Result<Weights> {
        let mut tree = Tree::default();
        for (path, data) in self.get_weight_files(source)? {
            let mut name = file_name(&path);
            ensure!(
                is_gguf(&data),
                "`{name}` is not a GGUF file, which is the format that llama.cpp reads"
            );
            if !name.ends_with(".gguf") {
                name.push_str(".gguf");
            }
            tree.put(name.as_bytes(), Inode::new(Kind::File(data), 0o644).into())?;
        }
        self.blobs.limits.check(tree.bytes())?;

        self.log.info("writing the weights' disk");
        let (digest, bytes) = self.make_disk(|path| disk::write_tree(&tree, path))?;
        Ok(Weights { digest, bytes })
    }

    /// Returns the path and the content of each of a model's files.
    fn get_weight_files(&self, source: &Source) -> anyhow::Result<Vec<(String, Data)>> {
        match source {
            Source::HuggingFace(name) => {
                let wanted: HubModel = name.parse()?;
                self.take_from_hub(&wanted)
                    .with_context(|| format!("cannot get `{name}`"))
            }
            Source::Upload { name, files } => {
                let upload = self
                    .take_upload(files)
                    .context("the weights have not been uploaded, or no longer fit your quota")?;
                Ok(vec![(name.clone(), upload.data)])
            }
        }
    }

    /// Makes a template of the built-in `model` template's root disk and these weights.
    pub(super) fn add_weights_to_model(&self, weights: Weights) -> anyhow::Result<TemplateSpec> {
        self.log
            .info(format!("adding them to the template {}", model::NAME));
        let version = self.wait(self.builds.library.template(&self.owner, model::NAME))??;
        let mut root = version.spec;
        // Only the built-in template is marked as offline.
        ensure!(
            root.image.offline,
            "`model` is a template or alias of your own; remove it to get the built-in one, or \
             name it with `--from`"
        );
        root.bytes = root.root_bytes();

        let spec = self.complete_spec(root, Some(weights));
        self.check_quota(&spec)?;
        self.take_snapshot(&spec)?.check()?;
        Ok(spec)
    }
}

/// The last part of a path, without leading dots or control characters.
fn file_name(path: &str) -> String {
    let last = path.rsplit('/').next().unwrap_or_default();
    last.trim_start_matches('.').replace(char::is_control, "")
}

fn is_gguf(data: &Data) -> bool {
    let mut magic = [0; 4];
    data.clone().read_exact(&mut magic).is_ok() && magic == *b"GGUF"
}
