//! Writes an image as a root disk, with what a sandbox needs and a container does without.

use std::path::Path;

use dormouse_link::message::CA_BUNDLE;
use dormouse_oci::{Image, Inode, Kind, Tree};

use super::shell::DEFAULT_PATH;

/// Where other distributions keep their root certificates.
const OTHER_CA_BUNDLES: [&str; 3] = [
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

pub fn write_root(image: &Image, disk: &Path) -> anyhow::Result<()> {
    let mut tree = image.tree.clone();
    if tree.get("tmp").is_none() {
        tree.put(b"tmp", Inode::new(Kind::Folder, 0o1777).into())?;
    }
    add_ca_bundle(&mut tree)?;
    if let Some(path) = image.config.variables().get("PATH") {
        keep_path_in_login_shells(&mut tree, path)?;
    }
    write_tree(&tree, disk)
}

pub fn write_tree(tree: &Tree, disk: &Path) -> anyhow::Result<()> {
    dormouse_image::squash(disk, |pipe| Ok(tree.write(pipe)?))
}

/// Gives an image that lacks `CA_BUNDLE` its own roots from elsewhere, or else the host's.
///
/// Init adds the gateway's root to that file and points programs at it. Alone in the file, that
/// root would be all that they trust.
fn add_ca_bundle(tree: &mut Tree) -> anyhow::Result<()> {
    if tree.file(CA_BUNDLE).is_some() {
        return Ok(());
    }
    let own_roots = OTHER_CA_BUNDLES
        .iter()
        .map(|path| tree.text(path))
        .find(|text| !text.is_empty());
    match own_roots.or_else(|| std::fs::read_to_string(CA_BUNDLE).ok()) {
        Some(roots) => tree.write_file(CA_BUNDLE, roots, 0o644),
        None => Ok(()),
    }
}

/// E2B's SDKs run commands in a login shell, whose `/etc/profile` sets a `PATH` of its own.
fn keep_path_in_login_shells(tree: &mut Tree, path: &str) -> anyhow::Result<()> {
    if path == DEFAULT_PATH || tree.file("etc/profile").is_none() {
        return Ok(());
    }
    let script = format!("export PATH='{}'\n", path.replace('\'', r"'\''"));
    tree.write_file("etc/profile.d/00-image-path.sh", script, 0o644)
}
