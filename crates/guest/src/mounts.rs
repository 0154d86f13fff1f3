//! Mounts file systems, with errors that say which mount has failed.

use std::ffi::CString;
use std::fs;
use std::os::fd::OwnedFd;

use anyhow::Context;
use rustix::fs::CWD;
use rustix::mount::{MountFlags, MoveMountFlags, OpenTreeFlags};

/// Where the cgroup file system is mounted.
pub const CGROUPS: &str = "/sys/fs/cgroup";

/// Makes the folder `target`, and mounts a file system on it with no flags.
pub fn mount(source: &str, target: &str, kind: &str, options: &str) -> anyhow::Result<()> {
    mount_with(source, target, kind, MountFlags::empty(), options)
}

/// Makes the folder `target`, and mounts a file system on it.
pub fn mount_with(
    source: &str,
    target: &str,
    kind: &str,
    flags: MountFlags,
    options: &str,
) -> anyhow::Result<()> {
    fs::create_dir_all(target).with_context(|| format!("cannot make {target}"))?;
    let options = CString::new(options)?;
    rustix::mount::mount(source, target, kind, flags, options.as_c_str())
        .with_context(|| format!("cannot mount {source} as {kind} on {target}"))
}

/// A copy of the mounts at `path` and below it, which is not attached anywhere yet.
pub fn clone_tree(path: &str) -> anyhow::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_RECURSIVE;
    rustix::mount::open_tree(CWD, path, flags)
        .with_context(|| format!("cannot copy the mounts of {path}"))
}

/// Makes the folder `target`, and attaches a detached tree of mounts there.
pub fn attach(tree: OwnedFd, target: &str) -> anyhow::Result<()> {
    fs::create_dir_all(target).with_context(|| format!("cannot make {target}"))?;
    attach_over(tree, target)
}

/// Attaches a detached tree of mounts at `target`, which must exist, and must be a file if the tree
/// is one.
pub fn attach_over(tree: OwnedFd, target: &str) -> anyhow::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
    rustix::mount::move_mount(tree, "", CWD, target, flags)
        .with_context(|| format!("cannot mount {target}"))
}
