//! The workload's cgroups, in a VM.
//!
//! ```text
//! sealed/           the limits and the freezer, out of the workload's sight
//!   1/              what the workload sees as the root
//!     init.scope/   the stub
//!     job-2/        one command, and all that it starts
//! ```

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::io::Errno;
use rustix::thread::{CapabilitySet, LinkNameSpaceType, move_into_link_name_space};

use crate::mounts::CGROUPS;

/// The cgroup that has the workload's limits.
pub const SEALED: &str = "/sys/fs/cgroup/sealed";
/// RAM that the workload can never take from init and the kernel.
const RESERVED_MIB: u64 = 48;

/// The jobs of one workload.
pub struct Jobs {
    namespace: File,
    cgroup: OwnedFd,
    tasks_per_job: u64,
    /// The names of ended jobs whose children live on.
    leftovers: Mutex<Vec<String>>,
    /// A job that has been made ahead, for the first command after a thaw.
    spare: Mutex<Option<Job>>,
}

/// A cgroup for one command and all that it starts. Commands then share the CPU evenly however much
/// they fork, and a fork bomb runs into its own limit while others can still start.
pub struct Job {
    pub name: String,
    procs: File,
}

fn ram_mib() -> u64 {
    rustix::system::sysinfo().totalram >> 20
}

/// A number that no cgroup has had in its name.
fn next_number() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// Makes the root cgroup of a new workload, under the workload's limits, and returns its path.
pub fn make_workload_cgroup() -> io::Result<String> {
    let ram_mib = ram_mib();
    let cgroup = format!("{SEALED}/{}", next_number());
    fs::create_dir_all(&cgroup)?;
    enable_all_controllers(CGROUPS)?;
    enable_all_controllers(SEALED)?;

    let usable_mib = ram_mib.saturating_sub(RESERVED_MIB + ram_mib / 64);
    fs::write(format!("{SEALED}/memory.max"), format!("{usable_mib}M"))?;
    fs::write(format!("{SEALED}/pids.max"), (4 * ram_mib).to_string())?;
    fs::write(format!("{SEALED}/cpu.weight"), "10")?;
    Ok(cgroup)
}

fn enable_all_controllers(parent: &str) -> io::Result<()> {
    let offered = fs::read_to_string(format!("{parent}/cgroup.controllers"))?;
    let enabled: String = offered
        .split_whitespace()
        .map(|name| format!("+{name} "))
        .collect();
    fs::write(format!("{parent}/cgroup.subtree_control"), enabled)
}

/// Freezes or thaws the workload. A frozen process runs no further instruction of its own.
pub fn set_frozen(frozen: bool) -> io::Result<()> {
    let state = if frozen { "1" } else { "0" };
    fs::write(format!("{SEALED}/cgroup.freeze"), state)
}

impl Jobs {
    /// `namespace` is the cgroup namespace whose root is `cgroup`.
    pub fn open(cgroup: &str, namespace: File) -> io::Result<Self> {
        Ok(Self {
            namespace,
            cgroup: File::open(cgroup)?.into(),
            tasks_per_job: ram_mib().max(256),
            leftovers: Mutex::default(),
            spare: Mutex::default(),
        })
    }

    /// Makes the next job ahead, which takes that work out of the time that a wake needs.
    pub fn prepare_spare(&self) {
        let job = self.begin().ok();
        *self.spare.lock() = job;
    }

    /// An empty job for a new command.
    pub fn begin(&self) -> io::Result<Job> {
        if let Some(job) = self.spare.lock().take() {
            return Ok(job);
        }

        let name = format!("job-{}", next_number());
        rustix::fs::mkdirat(&self.cgroup, &name, Mode::from(0o755))?;
        // An init system in the workload may have turned the controller off; the limit above still
        // holds.
        if let Ok(mut limit) = self.open_control(&name, "pids.max") {
            limit.write_all(self.tasks_per_job.to_string().as_bytes())?;
        }
        let procs = self.open_control(&name, "cgroup.procs")?;
        Ok(Job { name, procs })
    }

    /// Moves the calling process into `job`, and drops the capabilities that no job may have.
    ///
    /// For use before an exec: it allocates nothing and takes no lock.
    pub fn join(&self, job: &Job) -> io::Result<()> {
        rustix::io::write(&job.procs, b"0")?;
        move_into_link_name_space(
            self.namespace.as_fd(),
            Some(LinkNameSpaceType::ControlGroup),
        )?;
        drop_capabilities()
    }

    /// Removes the job's cgroup, and those of earlier jobs, unless they still have processes.
    pub fn end(&self, name: String) {
        let mut leftovers = self.leftovers.lock();
        leftovers.push(name);
        leftovers.retain(|name| {
            let removed = rustix::fs::unlinkat(&self.cgroup, name, AtFlags::REMOVEDIR);
            removed == Err(Errno::BUSY)
        });
    }

    fn open_control(&self, job: &str, file: &str) -> io::Result<File> {
        let flags = OFlags::WRONLY | OFlags::CLOEXEC;
        let fd = rustix::fs::openat(&self.cgroup, format!("{job}/{file}"), flags, Mode::empty())?;
        Ok(fd.into())
    }
}

/// Takes away the ways of reaching under the kernel: modules, raw memory and ports, and kexec.
pub fn drop_capabilities() -> io::Result<()> {
    for capability in [
        CapabilitySet::SYS_MODULE,
        CapabilitySet::SYS_RAWIO,
        CapabilitySet::SYS_BOOT,
    ] {
        rustix::thread::remove_capability_from_bounding_set(capability)?;
    }
    Ok(())
}
