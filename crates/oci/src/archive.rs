//! Takes an image out of one tar: an OCI layout, what `docker save` writes, or a plain root.

use std::io;

use anyhow::{Context, ensure};
use serde::Deserialize;

use crate::layer::Data;
use crate::manifest::{self, Described, Descriptor, Manifest, Shelf, read};
use crate::{Blobs, Checked, Image, Tree, shown};

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: String,
    layers: Vec<String>,
}

struct Archive<'a> {
    files: Tree,
    blobs: &'a Blobs,
}

/// `key` names the tar's content.
pub fn import(tar: &Data, key: &str, blobs: &Blobs) -> anyhow::Result<Image> {
    let mut archive = Archive {
        files: Tree::of(tar)?,
        blobs,
    };
    if archive.files.file("oci-layout").is_some() {
        let index = read(archive.file("index.json")?).context("cannot read its index.json")?;
        return manifest::assemble(&mut archive, index, blobs);
    }
    // A root may have a file of that name too.
    let Ok(saved) = archive.file("manifest.json").and_then(read::<Vec<Saved>>) else {
        ensure!(archive.files.within(b"").next().is_some(), "it is empty");
        return Ok(Image {
            tree: archive.files,
            key: key.into(),
            ..Image::default()
        });
    };
    let [Saved { config, layers }] = &saved[..] else {
        anyhow::bail!("it holds {} images; save just one", saved.len())
    };
    let mut described: Described =
        read(archive.file(config)?).context("cannot read its configuration")?;
    let digests = described.rootfs.diff_ids.take().unwrap_or_default();
    ensure!(
        digests.len() == layers.len(),
        "its manifest and its configuration list different layers"
    );
    // These digests are of the expanded layers.
    let open = |(digest, name): (&String, &String)| {
        let stored = archive.file(name)?;
        let tar = if stored.is_compressed() {
            blobs.put(None, stored)?
        } else {
            stored
        };
        verify(tar, digest)
    };
    manifest::stack(
        described,
        digests.iter().zip(layers).map(|layer| (&**layer.0, layer)),
        open,
        blobs,
    )
}

fn verify(data: Data, digest: &str) -> anyhow::Result<Data> {
    io::copy(
        &mut io::BufReader::with_capacity(1 << 18, Checked::new(data.clone(), digest)?),
        &mut io::sink(),
    )?;
    Ok(data)
}

impl Archive<'_> {
    fn file(&self, name: &str) -> anyhow::Result<Data> {
        self.files
            .file(name)
            .cloned()
            .with_context(|| format!("the archive has no `{}`", shown(name)))
    }

    fn blob(&self, which: &Descriptor) -> anyhow::Result<Data> {
        self.file(&format!("blobs/{}", which.digest.replace(':', "/")))
    }
}

impl Shelf for Archive<'_> {
    fn manifest(&mut self, which: &Descriptor) -> anyhow::Result<Manifest> {
        read(Checked::new(self.blob(which)?, &which.digest)?)
    }

    fn config(&mut self, which: &Descriptor) -> anyhow::Result<Described> {
        read(Checked::new(self.blob(which)?, &which.digest)?)
    }

    fn layer(&mut self, which: &Descriptor) -> anyhow::Result<Data> {
        match self.blob(which)? {
            stored if stored.is_compressed() => {
                self.blobs.put(None, Checked::new(stored, &which.digest)?)
            }
            stored => verify(stored, &which.digest),
        }
    }

    fn has(&self, which: &Descriptor) -> bool {
        self.blob(which).is_ok()
    }
}
