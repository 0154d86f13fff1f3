//! Container images, written as their makers write them.

use std::collections::BTreeMap;
use std::io::Write;

use aws_lc_rs::digest::{SHA256, digest};
use serde_json::{Value, json};
use tar::{Builder, EntryType, Header};

use super::daemon::tool;

pub const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
pub const INDEX: &str = "application/vnd.oci.image.index.v1+json";

pub fn sha256(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(digest(&SHA256, bytes)))
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut out = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    out.write_all(bytes).unwrap();
    out.finish().unwrap()
}

pub fn busybox() -> Vec<u8> {
    std::fs::read(tool("registry/bin/busybox"))
        .or_else(|_| std::fs::read(tool("registry/usr/bin/busybox")))
        .expect("`make test` installs busybox")
}

pub struct Layer(Builder<Vec<u8>>);

impl Layer {
    pub fn new() -> Self {
        Self(Builder::new(Vec::new()))
    }

    /// As Alpine is: busybox for everything, and no bash.
    pub fn of_busybox() -> Self {
        let layer = Self::new().entry(EntryType::Regular, "bin/busybox", 0o755, 0, busybox());
        let programs = "sh cat cp echo env find grep head httpd id ln ls mkdir pwd rm sleep sort stat test touch true wget";
        let layer = programs.split(' ').fold(layer, |layer, name| {
            layer.link(EntryType::Symlink, &format!("bin/{name}"), "busybox")
        });
        layer
            .file("etc/passwd", "root:x:0:0::/root:/bin/sh\n")
            .file("etc/group", "root:x:0:\n")
            .folder("root")
    }

    /// The path is written as it is, whatever it holds.
    pub fn entry(
        mut self,
        kind: EntryType,
        path: &str,
        mode: u32,
        owner: u64,
        content: impl AsRef<[u8]>,
    ) -> Self {
        let (mut header, mut content) = (Header::new_ustar(), content.as_ref());
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        if matches!(kind, EntryType::Link | EntryType::Symlink) {
            header
                .set_link_name_literal(std::mem::take(&mut content))
                .unwrap();
        }
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_uid(owner);
        header.set_gid(owner);
        header.set_mtime(1_700_000_000);
        header.set_size(content.len() as u64);
        header.set_cksum();
        self.0.append(&header, content).unwrap();
        self
    }

    pub fn file(self, path: &str, content: impl AsRef<[u8]>) -> Self {
        self.entry(EntryType::Regular, path, 0o644, 0, content)
    }

    pub fn folder(self, path: &str) -> Self {
        self.entry(EntryType::Directory, path, 0o755, 0, "")
    }

    pub fn link(self, kind: EntryType, path: &str, target: &str) -> Self {
        self.entry(kind, path, 0o777, 0, target)
    }

    /// For the next entry.
    pub fn attribute(mut self, name: &str, value: &[u8]) -> Self {
        self.0
            .append_pax_extensions([(&*format!("SCHILY.xattr.{name}"), value)])
            .unwrap();
        self
    }

    pub fn tar(self) -> Vec<u8> {
        self.0.into_inner().unwrap()
    }
}

/// Blobs by their digests.
#[derive(Default)]
pub struct Shelf(pub BTreeMap<String, Vec<u8>>);

fn configuration(architecture: &str, config: &Value, layers: &[Vec<u8>]) -> String {
    let digests: Vec<_> = layers.iter().map(|tar| sha256(tar)).collect();
    json!({"architecture": architecture, "os": "linux", "config": config, "rootfs": {"type": "layers", "diff_ids": digests}}).to_string()
}

impl Shelf {
    /// Returns its descriptor.
    pub fn add(&mut self, kind: &str, bytes: impl Into<Vec<u8>>) -> Value {
        let bytes = bytes.into();
        let descriptor = json!({"mediaType": kind, "digest": sha256(&bytes), "size": bytes.len()});
        self.0.insert(sha256(&bytes), bytes);
        descriptor
    }

    pub fn get(&self, descriptor: &Value) -> &[u8] {
        &self.0[descriptor["digest"].as_str().unwrap()]
    }

    /// Its layers are in gzip and zstd by turns.
    pub fn image(&mut self, architecture: &str, config: &Value, layers: &[Vec<u8>]) -> Value {
        let config = self.add(
            "application/vnd.oci.image.config.v1+json",
            configuration(architecture, config, layers),
        );
        let pack = |(place, tar): (usize, &Vec<u8>)| match place % 2 {
            0 => self.add("application/vnd.oci.image.layer.v1.tar+gzip", gzip(tar)),
            _ => self.add(
                "application/vnd.oci.image.layer.v1.tar+zstd",
                zstd::encode_all(&tar[..], 1).unwrap(),
            ),
        };
        let layers: Vec<_> = layers.iter().enumerate().map(pack).collect();
        let manifest =
            json!({"schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": layers});
        let mut descriptor = self.add(MANIFEST, manifest.to_string());
        descriptor["platform"] = json!({"os": "linux", "architecture": architecture});
        descriptor
    }

    pub fn index(&mut self, images: &[Value]) -> Value {
        self.add(
            INDEX,
            json!({"schemaVersion": 2, "mediaType": INDEX, "manifests": images}).to_string(),
        )
    }

    pub fn oci_archive(&self, top: &Value) -> Vec<u8> {
        let tar = Layer::new().file("oci-layout", r#"{"imageLayoutVersion": "1.0.0"}"#);
        let tar = tar.file(
            "index.json",
            json!({"schemaVersion": 2, "manifests": [top]}).to_string(),
        );
        self.0
            .iter()
            .fold(tar, |tar, (digest, bytes)| {
                tar.file(&format!("blobs/{}", digest.replace(':', "/")), bytes)
            })
            .tar()
    }
}

/// As `docker save` wrote it before version 25. Later ones write an OCI archive.
pub fn docker_archive(config: &Value, layers: &[Vec<u8>]) -> Vec<u8> {
    let names: Vec<_> = layers
        .iter()
        .map(|tar| format!("{}/layer.tar", &sha256(tar)[7..]))
        .collect();
    let tar = names
        .iter()
        .zip(layers)
        .fold(Layer::new(), |tar, (name, layer)| tar.file(name, layer));
    let manifest = json!([{"Config": "config.json", "RepoTags": ["app:1"], "Layers": names}]);
    tar.file("config.json", configuration("amd64", config, layers))
        .file("manifest.json", manifest.to_string())
        .tar()
}
