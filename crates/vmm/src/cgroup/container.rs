//! A container's cgroup. runc makes it and sets its limits; this freezes, measures and removes it.
//!
//! The limits may be in either version of cgroups, but freezing and killing need version 2 to be
//! mounted.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use fs_err as fs;
use serde::{Deserialize, Serialize};

use super::{Limits, MOUNT_POINT};
use crate::process::{Usage, usage_of};

const POLL_INTERVAL: Duration = Duration::from_millis(2);
const MAX_REMOVE_ATTEMPTS: u32 = 1000;

/// A container's cgroup in every hierarchy. It is part of a machine's stored record.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ContainerCgroup {
    pub name: String,
    /// The cgroup's folder in version 2.
    unified: PathBuf,
    /// The cgroup's folder in each hierarchy of version 1.
    legacy: Vec<PathBuf>,
}

impl ContainerCgroup {
    /// Where runc puts a cgroup of this name: beside ours in version 2, and below ours where there
    /// is version 1 too.
    pub fn named(name: &str) -> io::Result<Self> {
        let mount = Path::new(MOUNT_POINT);
        let mut unified = None;
        let mut legacy = Vec::new();
        for line in fs::read_to_string("/proc/self/cgroup")?.lines() {
            let Some((controllers, ours)) = parse_membership(line) else {
                continue;
            };
            let is_version_2 = controllers.is_empty();
            if is_version_2 && mount.join("cgroup.controllers").exists() {
                unified = Some(mount.join(Path::new(ours).with_file_name(name)));
            } else if is_version_2 && mount.join("unified/cgroup.controllers").exists() {
                unified = Some(mount.join("unified").join(ours).join(name));
            } else {
                let hierarchy = controllers.trim_start_matches("name=");
                legacy.push(mount.join(hierarchy).join(ours).join(name));
            }
        }

        // The text completes "the `container` driver needs …".
        let unified =
            unified.ok_or_else(|| io::Error::other("version 2 of cgroups to be mounted"))?;
        Ok(Self {
            name: name.into(),
            unified,
            legacy,
        })
    }

    /// Whether the process with this pid is running, and is in this cgroup.
    pub fn has_running(&self, pid: u32) -> bool {
        if usage_of(pid).is_none() {
            return false;
        }
        let memberships =
            std::fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap_or_default();
        memberships
            .lines()
            .any(|line| Path::new(line).ends_with(&self.name))
    }

    /// Sets the limits as runc has set them. Those in version 1 are never switched off.
    pub fn reapply_limits(&self, limits: Limits) -> io::Result<()> {
        if !self.legacy.is_empty() {
            return Ok(());
        }
        // The kernel may not count swap.
        let _ = fs::write(self.unified.join("memory.swap.max"), "0");
        limits.apply(&self.unified)
    }

    /// Freezes or thaws the container, and returns once the kernel has done so.
    pub async fn set_frozen(&self, frozen: bool) -> io::Result<()> {
        let state = u8::from(frozen);
        fs::write(self.unified.join("cgroup.freeze"), state.to_string())?;

        let events = self.unified.join("cgroup.events");
        let done = format!("frozen {state}");
        while !fs::read_to_string(&events)?.contains(&done) {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        Ok(())
    }

    /// What the container takes of the host. Its threads are left out: the kernel limits them, and
    /// they are the workload's own.
    pub fn usage(&self) -> Usage {
        let memory = self
            .folders()
            .find_map(|folder| std::fs::read_to_string(folder.join("memory.stat")).ok());
        let memory = memory.unwrap_or_default();
        let cpu = std::fs::read_to_string(self.unified.join("cpu.stat")).unwrap_or_default();

        // Version 1 says `rss` for `anon`, and `cache` for `file`.
        let anonymous = count(&memory, "anon") + count(&memory, "rss");
        let files = count(&memory, "file") + count(&memory, "cache");
        let in_tmpfs = count(&memory, "shmem");
        Usage {
            cpu: Duration::from_micros(count(&cpu, "usage_usec")),
            own_ram: anonymous + in_tmpfs,
            shared_ram: files.saturating_sub(in_tmpfs),
            threads: 0,
        }
    }

    /// Kills whatever is left in the cgroup, and removes it. It blocks.
    pub fn remove(&self) {
        // runc may never have made it.
        let _ = std::fs::write(self.unified.join("cgroup.kill"), "1");
        for folder in self.folders() {
            remove_once_empty(folder);
        }
    }

    fn folders(&self) -> impl Iterator<Item = &PathBuf> {
        self.legacy.iter().chain([&self.unified])
    }
}

/// The controllers and the relative path on a line of `/proc/PID/cgroup`, which is
/// `ID:CONTROLLERS:/PATH`.
fn parse_membership(line: &str) -> Option<(&str, &str)> {
    let (_id, rest) = line.split_once(':')?;
    rest.split_once(":/")
}

/// The number with this name in a cgroup's file of statistics, or 0 if there is none.
fn count(statistics: &str, name: &str) -> u64 {
    let mut pairs = statistics.lines().filter_map(|line| line.split_once(' '));
    match pairs.find(|(key, _)| *key == name) {
        Some((_, value)) => value.parse().unwrap_or(0),
        None => 0,
    }
}

fn remove_once_empty(cgroup: &Path) {
    for _ in 0..MAX_REMOVE_ATTEMPTS {
        match std::fs::remove_dir(cgroup) {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
                std::thread::sleep(POLL_INTERVAL)
            }
            _ => return,
        }
    }
    tracing::warn!(cgroup = %cgroup.display(), "a container's cgroup is still in use");
}
