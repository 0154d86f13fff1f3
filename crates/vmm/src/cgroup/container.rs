//! A container's cgroup. runc makes it and sets its limits; this freezes, measures and removes it.
//!
//! The limits may be in either version of cgroups, but freezing and killing need version 2 to be mounted.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use fs_err as fs;
use serde::{Deserialize, Serialize};

use crate::Usage;

const ROOT: &str = "/sys/fs/cgroup";
const LOOK_EVERY: Duration = Duration::from_millis(2);

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Cgroup {
    pub name: String,
    unified: PathBuf,
    /// Its folder in each hierarchy of version 1.
    legacy: Vec<PathBuf>,
}

impl Cgroup {
    /// Where runc puts a cgroup of this name: beside ours in version 2, and below ours where there is version 1 too.
    pub fn named(name: &str) -> io::Result<Self> {
        let own = fs::read_to_string("/proc/self/cgroup")?;
        let (mut unified, mut legacy) = (None, Vec::new());
        for (controllers, path) in own
            .lines()
            .filter_map(|line| line.split_once(':')?.1.split_once(":/"))
        {
            let below = |hierarchy: &str| Path::new(ROOT).join(hierarchy).join(path).join(name);
            match controllers {
                "" if Path::new(ROOT).join("cgroup.controllers").exists() => {
                    unified = Some(Path::new(ROOT).join(Path::new(path).with_file_name(name)));
                }
                "" if Path::new(ROOT).join("unified/cgroup.controllers").exists() => {
                    unified = Some(below("unified"))
                }
                _ => legacy.push(below(controllers.trim_start_matches("name="))),
            }
        }
        let unified =
            unified.ok_or_else(|| io::Error::other("version 2 of cgroups to be mounted"))?;
        Ok(Self {
            name: name.into(),
            unified,
            legacy,
        })
    }

    pub fn holds(&self, pid: u32) -> bool {
        let joined = std::fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap_or_default();
        joined
            .lines()
            .any(|line| Path::new(line).ends_with(&self.name))
    }

    /// Returns once it is so.
    /// As runc has set them. Those in version 1 are never switched off.
    pub fn limit_again(&self, limits: crate::Limits) -> io::Result<()> {
        if !self.legacy.is_empty() {
            return Ok(());
        }
        let _ = fs::write(self.unified.join("memory.swap.max"), "0"); // The kernel may not count swap.
        limits.apply(&self.unified)
    }

    pub async fn set_frozen(&self, frozen: bool) -> io::Result<()> {
        let state = u8::from(frozen);
        fs::write(self.unified.join("cgroup.freeze"), state.to_string())?;
        while !fs::read_to_string(self.unified.join("cgroup.events"))?
            .contains(&format!("frozen {state}"))
        {
            tokio::time::sleep(LOOK_EVERY).await;
        }
        Ok(())
    }

    /// Its threads are left out: the kernel limits them, and they are the workload's own.
    pub fn usage(&self) -> Usage {
        let read = |folder: &PathBuf, name| std::fs::read_to_string(folder.join(name)).ok();
        let ram = self
            .legacy
            .iter()
            .chain([&self.unified])
            .find_map(|folder| read(folder, "memory.stat"));
        let counts = [read(&self.unified, "cpu.stat"), ram]
            .map(Option::unwrap_or_default)
            .concat();
        let sum = |names: &[&str]| -> u64 {
            let pairs = counts.lines().filter_map(|line| line.split_once(' '));
            pairs
                .filter(|(name, _)| names.contains(name))
                .flat_map(|(_, count)| count.parse::<u64>())
                .sum()
        };
        Usage {
            cpu: Duration::from_micros(sum(&["usage_usec"])),
            own_ram: sum(&["anon", "rss", "shmem"]),
            shared_ram: sum(&["file", "cache"]).saturating_sub(sum(&["shmem"])),
            threads: 0,
        }
    }

    /// Kills whatever is left in it. Blocks.
    pub fn remove(&self) {
        let _ = std::fs::write(self.unified.join("cgroup.kill"), "1"); // runc may never have made it.
        for folder in self.legacy.iter().chain([&self.unified]) {
            let is_busy = || {
                std::fs::remove_dir(folder)
                    .is_err_and(|error| error.kind() == io::ErrorKind::ResourceBusy)
            };
            (0..1000)
                .take_while(|_| is_busy())
                .for_each(|_| std::thread::sleep(LOOK_EVERY));
        }
    }
}
