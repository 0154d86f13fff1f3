//! The JSON that describes an image, and the way from an index down to its files.

use std::collections::BTreeMap;
use std::io::Read;

use anyhow::{Context, bail, ensure};
use dormouse_arch::Arch;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::blobs::{Blobs, Limits};
use crate::layer::Data;
use crate::{Image, shown};

const MAX_JSON_BYTES: u64 = 4 << 20;
const MAX_LAYERS: usize = 256;
/// How many indexes may lead to a manifest, one through another.
const MAX_NESTING: usize = 4;

/// An index, which has `manifests`, or one image's manifest, which has the other fields.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Manifest {
    pub manifests: Option<Vec<Descriptor>>,
    pub config: Option<Descriptor>,
    pub layers: Option<Vec<Descriptor>>,
}

/// A reference to a manifest, a configuration or a layer.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Descriptor {
    pub digest: String,
    pub size: u64,
    media_type: String,
    platform: Option<Platform>,
}

impl Descriptor {
    /// Whether the image is for the platform named `wanted`, or does not say.
    fn may_run_on(&self, wanted: &str) -> bool {
        let platform = self.platform.as_ref();
        platform.is_none_or(|platform| platform.name() == wanted)
    }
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

    fn is_unstated(&self) -> bool {
        self.os.is_empty() && self.architecture.is_empty()
    }
}

/// An image's configuration file.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ConfigFile {
    #[serde(flatten)]
    platform: Platform,
    config: Option<Config>,
    pub rootfs: RootFs,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct RootFs {
    /// The digest of each layer once it is decompressed.
    pub diff_ids: Option<Vec<String>>,
}

/// How an image's programs are to be run.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Config {
    /// The environment, each variable as `NAME=VALUE`.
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
    /// The check: `NONE`, or `CMD` and its words, or `CMD-SHELL` and its text.
    pub test: Option<Vec<String>>,
}

impl Config {
    fn env(&self) -> &[String] {
        self.env.as_deref().unwrap_or_default()
    }

    pub fn variables(&self) -> BTreeMap<String, String> {
        self.env()
            .iter()
            .filter_map(|pair| pair.split_once('='))
            .map(|(name, value)| (name.to_owned(), value.to_owned()))
            .collect()
    }

    /// Sets a variable of the environment.
    pub fn set(&mut self, name: &str, value: &str) -> anyhow::Result<()> {
        let prefix = format!("{name}=");
        let env = self.env.get_or_insert_default();
        env.retain(|pair| !pair.starts_with(&prefix));
        env.push(prefix + value);
        self.check_env()
    }

    fn check_env(&self) -> anyhow::Result<()> {
        check_variables(self.env().iter().map(String::len))
    }
}

/// Limits a set of variables, given the size of each. One variable may hold another twice, so
/// without a limit a few lines could fill any memory.
pub fn check_variables(sizes: impl ExactSizeIterator<Item = usize>) -> anyhow::Result<()> {
    ensure!(
        sizes.len() <= 1000 && sizes.sum::<usize>() <= 128 << 10,
        "there may be 1000 variables, of 128 KiB together"
    );
    Ok(())
}

/// Reads JSON of a bounded size.
pub fn read<T: DeserializeOwned>(input: impl Read) -> anyhow::Result<T> {
    let mut bytes = Vec::new();
    input.take(MAX_JSON_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= MAX_JSON_BYTES,
        "it is over {} MiB",
        MAX_JSON_BYTES >> 20
    );
    Ok(serde_json::from_slice(&bytes)?)
}

/// Where the parts of an image come from: a registry, or an archive. Whatever it gives has been
/// checked against the descriptor's digest.
pub trait ImageSource {
    fn manifest(&mut self, descriptor: &Descriptor) -> anyhow::Result<Manifest>;
    fn config(&mut self, descriptor: &Descriptor) -> anyhow::Result<ConfigFile>;
    fn layer(&mut self, descriptor: &Descriptor) -> anyhow::Result<Data>;

    /// Whether the part is there. An archive's index may list images that were not saved with it.
    fn has(&self, _: &Descriptor) -> bool {
        true
    }
}

/// Builds the image for the guests' platform that an index or a manifest leads to.
pub fn assemble(
    source: &mut impl ImageSource,
    top: Manifest,
    blobs: &Blobs,
) -> anyhow::Result<Image> {
    let manifest = follow_indexes(source, top)?;
    let config = manifest
        .config
        .context("its manifest is not of an OCI or Docker v2 image")?;
    let described = source
        .config(&config)
        .context("cannot read its configuration")?;
    let layers = manifest.layers.unwrap_or_default();
    check_layers(&layers, blobs.limits)?;

    let mut builder = ImageBuilder::new(described, layers.len(), blobs.limits)?;
    for layer in &layers {
        builder.add_layer(&layer.digest, source.layer(layer))?;
    }
    Ok(builder.finish())
}

fn follow_indexes(
    source: &mut impl ImageSource,
    mut manifest: Manifest,
) -> anyhow::Result<Manifest> {
    for _ in 0..MAX_NESTING {
        let Some(mut offered) = manifest.manifests.take() else {
            break;
        };
        offered.retain(|descriptor| source.has(descriptor));
        // One image may be listed once for each of its tags.
        offered.dedup_by(|a, b| a.digest == b.digest);

        let chosen = choose_platform(&offered)?;
        manifest = source
            .manifest(chosen)
            .with_context(|| format!("cannot read the manifest {}", shown(&chosen.digest)))?;
    }
    Ok(manifest)
}

/// Chooses the image that guests can run, among those that an index offers.
fn choose_platform(offered: &[Descriptor]) -> anyhow::Result<&Descriptor> {
    let ours = Arch::guest().platform();
    let fitting: Vec<&Descriptor> = offered
        .iter()
        .filter(|descriptor| descriptor.may_run_on(ours))
        .collect();

    // The plainest variant runs on any CPU.
    let plainest = fitting
        .iter()
        .filter_map(|&descriptor| Some((&descriptor.platform.as_ref()?.variant, descriptor)))
        .min_by_key(|&(variant, _)| variant);
    if let Some((_, descriptor)) = plainest {
        return Ok(descriptor);
    }
    match fitting[..] {
        [only] => Ok(only),
        [] => bail!("it has no {ours} build, only: {}", list_platforms(offered)),
        _ => bail!("it holds {} images; save just one", fitting.len()),
    }
}

fn list_platforms(offered: &[Descriptor]) -> String {
    let names: Vec<String> = offered
        .iter()
        .filter_map(|descriptor| descriptor.platform.as_ref())
        .map(Platform::name)
        .filter(|name| name != "unknown/unknown")
        .take(20)
        .collect();
    names.join(", ")
}

/// Refuses, before any download, layers that are no plain tars or are too large together.
fn check_layers(layers: &[Descriptor], limits: Limits) -> anyhow::Result<()> {
    let mut total_size: u64 = 0;
    for layer in layers {
        let media_type = &layer.media_type;
        ensure!(
            media_type.contains("tar") && !media_type.contains("encrypted"),
            "it has a layer of the type `{}`, which is no plain tar",
            shown(media_type)
        );
        total_size = total_size.saturating_add(layer.size);
    }
    limits.check(total_size)
}

/// Stacks an image's layers, within the limits.
pub struct ImageBuilder {
    image: Image,
    limits: Limits,
    /// The size of the layers so far, decompressed.
    size: u64,
}

impl ImageBuilder {
    pub fn new(described: ConfigFile, layer_count: usize, limits: Limits) -> anyhow::Result<Self> {
        let platform = described.platform.name();
        let ours = Arch::guest().platform();
        ensure!(
            platform == ours || described.platform.is_unstated(),
            "it is built for {platform}, and sandboxes are {ours}"
        );
        ensure!(layer_count <= MAX_LAYERS, "it has over {MAX_LAYERS} layers");
        let config = described.config.unwrap_or_default();
        config.check_env()?;

        let image = Image {
            config,
            ..Image::default()
        };
        Ok(Self {
            image,
            limits,
            size: 0,
        })
    }

    /// Adds the next layer. It takes the result of opening the layer, so that a failure to open it
    /// names the layer too.
    pub fn add_layer(&mut self, digest: &str, opened: anyhow::Result<Data>) -> anyhow::Result<()> {
        let applied = opened.and_then(|tar| self.apply(&tar));
        applied.with_context(|| format!("cannot use the layer {}", shown(digest)))?;
        self.image.record_change(digest);
        Ok(())
    }

    fn apply(&mut self, tar: &Data) -> anyhow::Result<()> {
        self.size += tar.size;
        self.limits.check(self.size)?;
        self.image.tree.apply(tar)
    }

    pub fn finish(self) -> Image {
        self.image
    }
}
