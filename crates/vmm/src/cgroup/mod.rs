//! Limits on a VMM's CPU, RAM and threads, through a version 2 cgroup that has been delegated to the server.

pub mod container;

use std::io;
use std::path::{Path, PathBuf};

use fs_err as fs;

const CONTROLLERS: [&str; 3] = ["cpu", "memory", "pids"];
pub const PREFIX: &str = "vm-";
/// The leaf that the server moves into, since a cgroup that hands controllers down may hold no process.
const SERVER: &str = "server";
const CPU_PERIOD_MICROS: u64 = 100_000;
/// An emulator's translated code, and any VMM's buffers.
const OVERHEAD_MIB: u64 = 512;
const IO_THREADS: u64 = 128;

/// What no healthy VMM needs more than.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    /// One more than the guest has, for its devices.
    pub cpus: u64,
    pub ram_mib: u64,
    pub threads: u64,
}

impl Limits {
    pub fn of(cpus: u32, ram_mib: u64) -> Self {
        Self {
            cpus: u64::from(cpus) + 1,
            ram_mib: ram_mib + OVERHEAD_MIB,
            threads: u64::from(cpus) + IO_THREADS,
        }
    }

    pub(crate) fn of_container(cpus: u32, ram_mib: u64) -> Self {
        Self {
            cpus: cpus.into(),
            ram_mib,
            threads: 4 * ram_mib,
        }
    }

    pub(crate) fn apply(self, cgroup: &Path) -> io::Result<()> {
        fs::write(
            cgroup.join("cpu.max"),
            format!("{} {CPU_PERIOD_MICROS}", self.cpus * CPU_PERIOD_MICROS),
        )?;
        fs::write(cgroup.join("memory.max"), format!("{}M", self.ram_mib))?;
        fs::write(cgroup.join("pids.max"), self.threads.to_string())
    }
}

#[derive(Debug)]
pub struct Cgroups(PathBuf);

impl Cgroups {
    /// Takes over this process's own cgroup. The error says why it may not.
    pub fn claim() -> io::Result<Self> {
        let own = fs::read_to_string("/proc/self/cgroup")?;
        let own = own
            .lines()
            .find_map(|line| line.strip_prefix("0::/"))
            .unwrap_or_default();
        let own = Path::new("/sys/fs/cgroup").join(own);
        let offered = std::fs::read_to_string(own.join("cgroup.controllers")).unwrap_or_default();
        if !CONTROLLERS
            .iter()
            .all(|name| offered.split_whitespace().any(|offered| offered == *name))
        {
            return Err(io::Error::other(
                "its cgroup lacks the version 2 controllers for cpu, memory and pids",
            ));
        }
        // In the leaf, an earlier server's helpers may still be running.
        if !own.ends_with(SERVER)
            && fs::read_to_string(own.join("cgroup.procs"))?.trim()
                != std::process::id().to_string()
        {
            return Err(io::Error::other("it shares its cgroup with other programs"));
        }
        // A service manager that has been told to may start it in the leaf.
        let root = own
            .parent()
            .filter(|_| own.ends_with(SERVER))
            .unwrap_or(&own)
            .to_owned();
        fs::create_dir_all(root.join(SERVER))?;
        fs::write(root.join(SERVER).join("cgroup.procs"), "0")?;
        fs::write(
            root.join("cgroup.subtree_control"),
            CONTROLLERS.map(|name| format!("+{name}")).join(" "),
        )?;
        for entry in fs::read_dir(&root)?.flatten() {
            if entry.file_name().to_string_lossy().starts_with(PREFIX) {
                let _ = fs::remove_dir(entry.path()); // It fails for one whose VMM is still running.
            }
        }
        Ok(Self(root))
    }

    /// Returns its folder.
    pub fn make(&self, name: u64, limits: Limits) -> io::Result<PathBuf> {
        let folder = self.0.join(format!("{PREFIX}{name}"));
        fs::create_dir_all(&folder)?;
        limits.apply(&folder)?;
        Ok(folder)
    }

    /// The RAM that the server and its VMMs may still take, if they have a limit together. File cache counts as free.
    pub fn ram_left(&self) -> Option<u64> {
        let read = |name| std::fs::read_to_string(self.0.join(name)).ok();
        let limit: u64 = read("memory.max")?.trim().parse().ok()?;
        let used: u64 = read("memory.stat")?
            .lines()
            .find_map(|line| line.strip_prefix("anon "))?
            .parse()
            .ok()?;
        Some(limit.saturating_sub(used))
    }
}
