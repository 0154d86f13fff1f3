//! Builds container images in memory, in the formats that Docker and OCI tools write.

use std::collections::BTreeMap;
use std::io::Write;

use aws_lc_rs::digest::{SHA256, digest};
use serde_json::{Value, json};
use tar::{Builder, EntryType, Header};

use super::daemon::tool;

pub const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
pub const INDEX: &str = "application/vnd.oci.image.index.v1+json";

/// The commands that a busybox layer links to busybox.
const APPLETS: &str = "sh cat cp echo env find grep head httpd id ln ls mkdir pwd rm sleep sort \
                       stat test touch true wget";

/// A digest as images write it, with the prefix `sha256:`.
pub fn sha256(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(digest(&SHA256, bytes)))
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut out = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    out.write_all(bytes).unwrap();
    out.finish().unwrap()
}

/// A static busybox. Debian's releases keep it in different folders.
pub fn busybox() -> Vec<u8> {
    std::fs::read(tool("registry/bin/busybox"))
        .or_else(|_| std::fs::read(tool("registry/usr/bin/busybox")))
        .expect("`make test` installs busybox")
}

/// A tar archive that is being written.
pub struct Layer(Builder<Vec<u8>>);

impl Layer {
    pub fn new() -> Self {
        Self(Builder::new(Vec::new()))
    }

    /// A root like Alpine's: busybox for everything, and no bash.
    pub fn of_busybox() -> Self {
        let mut layer = Self::new().entry(EntryType::Regular, "bin/busybox", 0o755, 0, busybox());
        for name in APPLETS.split(' ') {
            layer = layer.link(EntryType::Symlink, &format!("bin/{name}"), "busybox");
        }
        layer
            .file("etc/passwd", "root:x:0:0::/root:/bin/sh\n")
            .file("etc/group", "root:x:0:\n")
            .folder("root")
    }

    /// Adds an entry. The path is written unchecked, and the content of a link is its target.
    pub fn entry(
        mut self,
        kind: EntryType,
        path: &str,
        mode: u32,
        owner: u64,
        content: impl AsRef<[u8]>,
    ) -> Self {
        let mut content = content.as_ref();
        let mut header = Header::new_ustar();
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        if matches!(kind, EntryType::Link | EntryType::Symlink) {
            header.set_link_name_literal(content).unwrap();
            content = &[];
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

    /// Sets an extended attribute of the next entry.
    pub fn attribute(mut self, name: &str, value: &[u8]) -> Self {
        let key = format!("SCHILY.xattr.{name}");
        self.0
            .append_pax_extensions([(key.as_str(), value)])
            .unwrap();
        self
    }

    pub fn tar(self) -> Vec<u8> {
        self.0.into_inner().unwrap()
    }
}

/// A store of blobs, by their digests.
#[derive(Default)]
pub struct BlobStore(pub BTreeMap<String, Vec<u8>>);

fn configuration(architecture: &str, config: &Value, layers: &[Vec<u8>]) -> String {
    let digests: Vec<_> = layers.iter().map(|tar| sha256(tar)).collect();
    let configuration = json!({
        "architecture": architecture,
        "os": "linux",
        "config": config,
        "rootfs": {"type": "layers", "diff_ids": digests},
    });
    configuration.to_string()
}

impl BlobStore {
    /// Stores a blob of this media type, and returns its descriptor.
    pub fn add(&mut self, kind: &str, bytes: impl Into<Vec<u8>>) -> Value {
        let bytes = bytes.into();
        let descriptor = json!({"mediaType": kind, "digest": sha256(&bytes), "size": bytes.len()});
        self.0.insert(sha256(&bytes), bytes);
        descriptor
    }

    pub fn get(&self, descriptor: &Value) -> &[u8] {
        &self.0[descriptor["digest"].as_str().unwrap()]
    }

    /// Stores an image, and returns its manifest's descriptor. Its layers are compressed with gzip
    /// and zstd by turns.
    pub fn image(&mut self, architecture: &str, config: &Value, layers: &[Vec<u8>]) -> Value {
        let config = configuration(architecture, config, layers);
        let config = self.add("application/vnd.oci.image.config.v1+json", config);

        let mut packed = Vec::new();
        for (index, tar) in layers.iter().enumerate() {
            let (compression, bytes) = match index % 2 {
                0 => ("gzip", gzip(tar)),
                _ => ("zstd", zstd::encode_all(&tar[..], 1).unwrap()),
            };
            let media_type = format!("application/vnd.oci.image.layer.v1.tar+{compression}");
            packed.push(self.add(&media_type, bytes));
        }

        let manifest =
            json!({"schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": packed});
        let mut descriptor = self.add(MANIFEST, manifest.to_string());
        descriptor["platform"] = json!({"os": "linux", "architecture": architecture});
        descriptor
    }

    /// Stores an index of images, and returns its descriptor.
    pub fn index(&mut self, images: &[Value]) -> Value {
        let index = json!({"schemaVersion": 2, "mediaType": INDEX, "manifests": images});
        self.add(INDEX, index.to_string())
    }

    /// Writes every blob into an OCI archive whose one image or index is `top`.
    pub fn oci_archive(&self, top: &Value) -> Vec<u8> {
        let index = json!({"schemaVersion": 2, "manifests": [top]});
        let mut archive = Layer::new()
            .file("oci-layout", r#"{"imageLayoutVersion": "1.0.0"}"#)
            .file("index.json", index.to_string());
        for (digest, bytes) in &self.0 {
            archive = archive.file(&format!("blobs/{}", digest.replace(':', "/")), bytes);
        }
        archive.tar()
    }
}

/// An image as `docker save` wrote it before version 25. Later versions write an OCI archive.
pub fn docker_archive(config: &Value, layers: &[Vec<u8>]) -> Vec<u8> {
    let mut archive = Layer::new();
    let mut names = Vec::new();
    for layer in layers {
        let name = format!("{}/layer.tar", hex::encode(digest(&SHA256, layer)));
        archive = archive.file(&name, layer);
        names.push(name);
    }

    let manifest = json!([{"Config": "config.json", "RepoTags": ["app:1"], "Layers": names}]);
    archive
        .file("config.json", configuration("amd64", config, layers))
        .file("manifest.json", manifest.to_string())
        .tar()
}
