//! Takes an image out of one tar: an OCI layout, what `docker save` writes, or a plain root.

use std::io::{self, BufReader};

use anyhow::{Context, bail, ensure};
use serde::Deserialize;

use crate::blobs::Blobs;
use crate::digest::Checked;
use crate::layer::Data;
use crate::manifest::{self, ConfigFile, Descriptor, ImageBuilder, ImageSource, Manifest, read};
use crate::tree::Tree;
use crate::{Image, shown};

/// One image in the `manifest.json` that `docker save` writes. Its fields are paths in the archive.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct SavedImage {
    config: String,
    layers: Vec<String>,
}

struct Archive<'a> {
    files: Tree,
    blobs: &'a Blobs,
}

/// Reads the image in `tar`. `key` names the tar's content, and is the key of a plain root.
pub fn import(tar: &Data, key: &str, blobs: &Blobs) -> anyhow::Result<Image> {
    let mut archive = Archive {
        files: Tree::of(tar)?,
        blobs,
    };
    if archive.files.file("oci-layout").is_some() {
        let index: Manifest =
            read(archive.file("index.json")?).context("cannot read its index.json")?;
        return manifest::assemble(&mut archive, index, blobs);
    }
    if let Some(images) = archive.saved_images() {
        let [image] = images.as_slice() else {
            bail!("it holds {} images; save just one", images.len());
        };
        return archive.load_saved(image);
    }

    let has_files = archive.files.descendants(b"").next().is_some();
    ensure!(has_files, "it is empty");
    Ok(Image {
        tree: archive.files,
        key: key.to_owned(),
        ..Image::default()
    })
}

impl Archive<'_> {
    fn file(&self, name: &str) -> anyhow::Result<Data> {
        let data = self.files.file(name).cloned();
        data.with_context(|| format!("the archive has no `{}`", shown(name)))
    }

    fn blob(&self, descriptor: &Descriptor) -> anyhow::Result<Data> {
        self.file(&format!("blobs/{}", descriptor.digest.replace(':', "/")))
    }

    fn checked_blob(&self, descriptor: &Descriptor) -> anyhow::Result<Checked<Data>> {
        Checked::new(self.blob(descriptor)?, &descriptor.digest)
    }

    /// The images that `docker save` has listed. A plain root may have a file of the list's name
    /// too, so one that does not parse is no error.
    fn saved_images(&self) -> Option<Vec<SavedImage>> {
        let list = self.file("manifest.json").ok()?;
        read(list).ok()
    }

    fn load_saved(&self, saved: &SavedImage) -> anyhow::Result<Image> {
        let mut described: ConfigFile =
            read(self.file(&saved.config)?).context("cannot read its configuration")?;
        let digests = described.rootfs.diff_ids.take().unwrap_or_default();
        ensure!(
            digests.len() == saved.layers.len(),
            "its manifest and its configuration list different layers"
        );

        let mut builder = ImageBuilder::new(described, digests.len(), self.blobs.limits)?;
        for (digest, name) in digests.iter().zip(&saved.layers) {
            builder.add_layer(digest, self.open_saved_layer(name, digest))?;
        }
        Ok(builder.finish())
    }

    /// Here, unlike in an OCI layout, `digest` is that of the layer once it is decompressed.
    fn open_saved_layer(&self, name: &str, digest: &str) -> anyhow::Result<Data> {
        let mut layer = self.file(name)?;
        if layer.is_compressed() {
            layer = self.blobs.put(None, layer)?;
        }
        verify(&layer, digest)?;
        Ok(layer)
    }
}

fn verify(data: &Data, digest: &str) -> anyhow::Result<()> {
    let checked = Checked::new(data.clone(), digest)?;
    let mut reader = BufReader::with_capacity(256 << 10, checked);
    io::copy(&mut reader, &mut io::sink())?;
    Ok(())
}

impl ImageSource for Archive<'_> {
    fn manifest(&mut self, descriptor: &Descriptor) -> anyhow::Result<Manifest> {
        read(self.checked_blob(descriptor)?)
    }

    fn config(&mut self, descriptor: &Descriptor) -> anyhow::Result<ConfigFile> {
        read(self.checked_blob(descriptor)?)
    }

    fn layer(&mut self, descriptor: &Descriptor) -> anyhow::Result<Data> {
        let layer = self.blob(descriptor)?;
        if layer.is_compressed() {
            let checked = Checked::new(layer, &descriptor.digest)?;
            return self.blobs.put(None, checked);
        }
        verify(&layer, &descriptor.digest)?;
        Ok(layer)
    }

    fn has(&self, descriptor: &Descriptor) -> bool {
        self.blob(descriptor).is_ok()
    }
}
