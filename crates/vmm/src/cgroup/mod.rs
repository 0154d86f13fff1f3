//! Limits on a VMM's CPU, RAM and threads, through a version 2 cgroup that has been delegated to
//! the server.

mod container;

use std::io;
use std::path::{Path, PathBuf};

use fs_err as fs;

pub use self::container::ContainerCgroup;

const MOUNT_POINT: &str = "/sys/fs/cgroup";
const CONTROLLERS: [&str; 3] = ["cpu", "memory", "pids"];
/// What the name of every machine's cgroup starts with.
pub const PREFIX: &str = "vm-";
/// The leaf that the server moves into, since a cgroup that hands controllers down may hold no
/// process.
const SERVER_LEAF: &str = "server";
pub const CPU_PERIOD_MICROS: u64 = 100_000;
/// The RAM for an emulator's translated code, and for any VMM's buffers.
const OVERHEAD_MIB: u64 = 512;
const IO_THREADS: u64 = 128;

/// A machine's limits. No healthy VMM needs more.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    /// A VMM gets one CPU more than its guest has, for its devices.
    pub cpus: u64,
    pub ram_mib: u64,
    pub threads: u64,
}

impl Limits {
    /// The limits of a VMM whose guest has this size.
    pub fn of(cpus: u32, ram_mib: u64) -> Self {
        Self {
            cpus: u64::from(cpus) + 1,
            ram_mib: ram_mib + OVERHEAD_MIB,
            threads: u64::from(cpus) + IO_THREADS,
        }
    }

    /// The limits of a container, which has no VMM to make room for.
    pub(crate) fn of_container(cpus: u32, ram_mib: u64) -> Self {
        Self {
            cpus: cpus.into(),
            ram_mib,
            threads: 4 * ram_mib,
        }
    }

    pub(crate) fn apply(self, cgroup: &Path) -> io::Result<()> {
        let quota = self.cpus * CPU_PERIOD_MICROS;
        fs::write(
            cgroup.join("cpu.max"),
            format!("{quota} {CPU_PERIOD_MICROS}"),
        )?;
        fs::write(cgroup.join("memory.max"), format!("{}M", self.ram_mib))?;
        fs::write(cgroup.join("pids.max"), self.threads.to_string())
    }
}

/// The server's own cgroup, below which each VMM gets one.
#[derive(Debug)]
pub struct Cgroups {
    root: PathBuf,
}

impl Cgroups {
    /// Takes over this process's own cgroup. The error says why it may not.
    pub fn claim() -> io::Result<Self> {
        let mut root = own_cgroup()?;
        if !has_controllers(&root) {
            return Err(io::Error::other(
                "its cgroup lacks the version 2 controllers for cpu, memory and pids",
            ));
        }
        if root.ends_with(SERVER_LEAF) {
            // A service manager that has been told to may start the server in the leaf. An earlier
            // server's helpers may still be running there.
            root.pop();
        } else if !is_alone_in(&root)? {
            return Err(io::Error::other("it shares its cgroup with other programs"));
        }

        let leaf = root.join(SERVER_LEAF);
        fs::create_dir_all(&leaf)?;
        fs::write(leaf.join("cgroup.procs"), "0")?;
        let enabled = CONTROLLERS.map(|name| format!("+{name}")).join(" ");
        fs::write(root.join("cgroup.subtree_control"), enabled)?;

        remove_unused(&root)?;
        Ok(Self { root })
    }

    /// Makes a VMM's cgroup, and returns its folder.
    pub fn make(&self, name: u64, limits: Limits) -> io::Result<PathBuf> {
        let folder = self.root.join(format!("{PREFIX}{name}"));
        fs::create_dir_all(&folder)?;
        limits.apply(&folder)?;
        Ok(folder)
    }

    /// The RAM that the server and its VMMs may still take, if they have a limit together. File
    /// cache counts as free.
    pub fn ram_left(&self) -> Option<u64> {
        let limit: u64 = self.read("memory.max")?.trim().parse().ok()?;
        let counts = self.read("memory.stat")?;
        let anonymous = counts.lines().find_map(|line| line.strip_prefix("anon "))?;
        let used: u64 = anonymous.parse().ok()?;
        Some(limit.saturating_sub(used))
    }

    fn read(&self, name: &str) -> Option<String> {
        std::fs::read_to_string(self.root.join(name)).ok()
    }
}

fn own_cgroup() -> io::Result<PathBuf> {
    let memberships = fs::read_to_string("/proc/self/cgroup")?;
    let version_2 = memberships
        .lines()
        .find_map(|line| line.strip_prefix("0::/"));
    Ok(Path::new(MOUNT_POINT).join(version_2.unwrap_or_default()))
}

fn has_controllers(cgroup: &Path) -> bool {
    let offered = std::fs::read_to_string(cgroup.join("cgroup.controllers")).unwrap_or_default();
    let offered: Vec<_> = offered.split_whitespace().collect();
    CONTROLLERS.iter().all(|name| offered.contains(name))
}

fn is_alone_in(cgroup: &Path) -> io::Result<bool> {
    let members = fs::read_to_string(cgroup.join("cgroup.procs"))?;
    Ok(members.trim() == std::process::id().to_string())
}

/// Removes the cgroups of an earlier server's VMMs that have ended.
fn remove_unused(root: &Path) -> io::Result<()> {
    for entry in fs::read_dir(root)?.flatten() {
        if entry.file_name().to_string_lossy().starts_with(PREFIX) {
            let _ = fs::remove_dir(entry.path()); // It fails for one whose VMM is still running.
        }
    }
    Ok(())
}
