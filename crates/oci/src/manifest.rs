//! The JSON that describes an image, and the way from an index down to its files.

use std::io::Read;

use anyhow::{Context, bail, ensure};
use dormouse_arch::Arch;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::layer::Data;
use crate::{Blobs, Image, shown};

const MAX_JSON: u64 = 4 << 20;
const MAX_LAYERS: usize = 256;
const MAX_NESTING: usize = 4;

/// An index, or one image's manifest.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Manifest {
    pub manifests: Option<Vec<Descriptor>>,
    pub config: Option<Descriptor>,
    pub layers: Option<Vec<Descriptor>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Descriptor {
    pub digest: String,
    pub size: u64,
    media_type: String,
    platform: Option<Platform>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Platform {
    os: String,
    architecture: String,
    variant: String,
}

impl Platform {
    fn name(&self) -> String {
        shown(format!("{}/{}", self.os, self.architecture))
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Described {
    #[serde(flatten)]
    platform: Platform,
    config: Option<Config>,
    pub rootfs: Root,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Root {
    pub diff_ids: Option<Vec<String>>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Config {
    /// `NAME=VALUE`.
    pub env: Option<Vec<String>>,
    pub user: Option<String>,
    pub working_dir: Option<String>,
    pub entrypoint: Option<Vec<String>>,
    pub cmd: Option<Vec<String>>,
    pub shell: Option<Vec<String>>,
    pub healthcheck: Option<Health>,
    pub on_build: Option<Vec<String>>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Health {
    /// `NONE`, or `CMD` and its words, or `CMD-SHELL` and its text.
    pub test: Option<Vec<String>>,
}

impl Config {
    pub fn variables(&self) -> std::collections::BTreeMap<String, String> {
        self.env
            .iter()
            .flatten()
            .filter_map(|pair| pair.split_once('='))
            .map(|(name, value)| (name.into(), value.into()))
            .collect()
    }

    pub fn set(&mut self, name: &str, value: &str) -> anyhow::Result<()> {
        let (all, start) = (self.env.get_or_insert_default(), format!("{name}="));
        all.retain(|pair| !pair.starts_with(&start));
        all.push(start + value);
        check_variables(all.iter().map(String::len))
    }
}

/// Takes the size of each. One may hold another twice, so a few lines could else fill any memory.
pub fn check_variables(sizes: impl ExactSizeIterator<Item = usize>) -> anyhow::Result<()> {
    ensure!(
        sizes.len() <= 1000 && sizes.sum::<usize>() <= 128 << 10,
        "there may be 1000 variables, of 128 KiB together"
    );
    Ok(())
}

pub fn read<T: DeserializeOwned>(input: impl Read) -> anyhow::Result<T> {
    let mut bytes = Vec::new();
    input.take(MAX_JSON + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= MAX_JSON,
        "it is over {} MiB",
        MAX_JSON >> 20
    );
    Ok(serde_json::from_slice(&bytes)?)
}

/// A registry, or an archive. Whatever it gives has been checked against the digest.
pub trait Shelf {
    fn manifest(&mut self, which: &Descriptor) -> anyhow::Result<Manifest>;
    fn config(&mut self, which: &Descriptor) -> anyhow::Result<Described>;
    fn layer(&mut self, which: &Descriptor) -> anyhow::Result<Data>;

    /// An archive's index may list images that were not saved with it.
    fn has(&self, _: &Descriptor) -> bool {
        true
    }
}

pub fn assemble(
    shelf: &mut impl Shelf,
    mut manifest: Manifest,
    blobs: &Blobs,
) -> anyhow::Result<Image> {
    let ours = Arch::guest().platform();
    for _ in 0..MAX_NESTING {
        let Some(mut offered) = manifest.manifests.take() else {
            break;
        };
        offered.retain(|one| shelf.has(one));
        // One image may be listed once for each of its tags.
        offered.dedup_by(|a, b| a.digest == b.digest);
        let mut fitting: Vec<_> = offered
            .iter()
            .filter(|one| {
                one.platform
                    .as_ref()
                    .is_none_or(|platform| platform.name() == ours)
            })
            .collect();
        // The plainest runs on any CPU.
        fitting.sort_by_key(|one| {
            one.platform
                .as_ref()
                .map_or("~", |platform| &platform.variant)
        });
        let chosen = match fitting[..] {
            [] => {
                let names = offered
                    .iter()
                    .filter_map(|one| one.platform.as_ref())
                    .map(Platform::name)
                    .filter(|name| name != "unknown/unknown");
                bail!(
                    "it has no {ours} build, only: {}",
                    names.take(20).collect::<Vec<_>>().join(", ")
                )
            }
            [first, _, ..] if first.platform.is_none() => {
                bail!("it holds {} images; save just one", fitting.len())
            }
            [first, ..] => first,
        };
        manifest = shelf
            .manifest(chosen)
            .with_context(|| format!("cannot read the manifest {}", shown(&chosen.digest)))?;
    }
    let config = manifest
        .config
        .context("its manifest is not of an OCI or Docker v2 image")?;
    let described = shelf
        .config(&config)
        .context("cannot read its configuration")?;
    let layers = manifest.layers.unwrap_or_default();
    if let Some(odd) = layers
        .iter()
        .find(|layer| !layer.media_type.contains("tar") || layer.media_type.contains("encrypted"))
    {
        bail!(
            "it has a layer of the type `{}`, which is no plain tar",
            shown(&odd.media_type)
        );
    }
    blobs.limits.check(
        layers
            .iter()
            .fold(0, |sum, layer| layer.size.saturating_add(sum)),
    )?;
    stack(
        described,
        layers.iter().map(|layer| (&*layer.digest, layer)),
        |layer| shelf.layer(layer),
        blobs,
    )
}

/// Each layer comes with its digest.
pub fn stack<'a, L>(
    described: Described,
    layers: impl ExactSizeIterator<Item = (&'a str, L)>,
    mut open: impl FnMut(L) -> anyhow::Result<Data>,
    blobs: &Blobs,
) -> anyhow::Result<Image> {
    let (platform, ours) = (described.platform.name(), Arch::guest().platform());
    ensure!(
        [ours, "/"].contains(&&*platform),
        "it is built for {platform}, and sandboxes are {ours}"
    );
    ensure!(
        layers.len() <= MAX_LAYERS,
        "it has over {MAX_LAYERS} layers"
    );
    let (mut image, mut size) = (
        Image {
            config: described.config.unwrap_or_default(),
            ..Image::default()
        },
        0,
    );
    check_variables(
        image
            .config
            .env
            .as_deref()
            .unwrap_or_default()
            .iter()
            .map(String::len),
    )?;
    for (digest, layer) in layers {
        let applied = open(layer).and_then(|tar| {
            size += tar.size;
            blobs
                .limits
                .check(size)
                .and_then(|()| image.tree.apply(&tar))
        });
        applied.with_context(|| format!("cannot use the layer {}", shown(digest)))?;
        image.advance(digest);
    }
    Ok(image)
}
