//! The workload's cgroups, in a machine. Its limits are set on one above the one that it sees as the root.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, PoisonError};

use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::thread::{CapabilitySet, LinkNameSpaceType, move_into_link_name_space};

use crate::boot::CGROUPS;

/// RAM that the workload can never take from init and the kernel.
const RESERVED_MIB: u64 = 48;

static NEXT_CGROUP: AtomicU64 = AtomicU64::new(1);

pub struct Jobs {
    namespace: File,
    cgroup: OwnedFd,
    tasks_per_job: u64,
    /// Cgroups of ended commands whose children live on.
    leftovers: Mutex<Vec<String>>,
    /// Made ahead, for the first command after a thaw.
    next: Mutex<Option<Job>>,
}

/// A cgroup for one command and all that it starts. Commands then share the CPU evenly however much they fork, and a
/// fork bomb runs into its own limit while others can still start.
pub struct Job {
    pub name: String,
    procs: File,
}

fn ram_mib() -> u64 {
    rustix::system::sysinfo().totalram >> 20
}

/// Returns the path of a new cgroup under the workload's limits.
pub fn make_cgroup() -> io::Result<String> {
    let (sealed, ram_mib) = (format!("{CGROUPS}/sealed"), ram_mib());
    let cgroup = format!("{sealed}/{}", NEXT_CGROUP.fetch_add(1, Ordering::Relaxed));
    fs::create_dir_all(&cgroup)?;
    for parent in [CGROUPS, &sealed] {
        let offered = fs::read_to_string(format!("{parent}/cgroup.controllers"))?;
        let all: String = offered
            .split_whitespace()
            .map(|name| format!("+{name} "))
            .collect();
        fs::write(format!("{parent}/cgroup.subtree_control"), all)?;
    }
    fs::write(
        format!("{sealed}/memory.max"),
        format!("{}M", ram_mib.saturating_sub(RESERVED_MIB + ram_mib / 64)),
    )?;
    fs::write(format!("{sealed}/pids.max"), (4 * ram_mib).to_string())?;
    fs::write(format!("{sealed}/cpu.weight"), "10")?;
    Ok(cgroup)
}

/// A frozen process runs no further instruction of its own.
pub fn set_frozen(frozen: bool) -> io::Result<()> {
    fs::write(
        format!("{CGROUPS}/sealed/cgroup.freeze"),
        if frozen { "1" } else { "0" },
    )
}

impl Jobs {
    /// `namespace` is the cgroup namespace whose root is `cgroup`.
    pub fn open(cgroup: &str, namespace: File) -> io::Result<Self> {
        let (cgroup, tasks_per_job) = (File::open(cgroup)?.into(), ram_mib().max(256));
        Ok(Self {
            namespace,
            cgroup,
            tasks_per_job,
            leftovers: Mutex::default(),
            next: Mutex::default(),
        })
    }

    /// Takes that work out of the time that a wake needs.
    pub fn prepare(&self) {
        let job = self.begin().ok();
        *self.next.lock().unwrap_or_else(PoisonError::into_inner) = job;
    }

    pub fn begin(&self) -> io::Result<Job> {
        if let Some(job) = self
            .next
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .take()
        {
            return Ok(job);
        }
        let name = format!("job-{}", NEXT_CGROUP.fetch_add(1, Ordering::Relaxed));
        rustix::fs::mkdirat(&self.cgroup, &name, Mode::from(0o755))?;
        // An init system in the workload may have turned the controller off; the limit above still holds.
        if let Ok(mut limit) = self.file(&name, "pids.max") {
            limit.write_all(self.tasks_per_job.to_string().as_bytes())?;
        }
        Ok(Job {
            procs: self.file(&name, "cgroup.procs")?,
            name,
        })
    }

    /// For use before an exec: it allocates nothing and takes no lock.
    pub fn join(&self, job: &Job) -> io::Result<()> {
        rustix::io::write(&job.procs, b"0")?;
        move_into_link_name_space(
            self.namespace.as_fd(),
            Some(LinkNameSpaceType::ControlGroup),
        )?;
        drop_capabilities()
    }

    pub fn end(&self, name: String) {
        let mut leftovers = self
            .leftovers
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        leftovers.push(name);
        leftovers.retain(|name| {
            rustix::fs::unlinkat(&self.cgroup, name, AtFlags::REMOVEDIR)
                == Err(rustix::io::Errno::BUSY)
        });
    }

    fn file(&self, job: &str, name: &str) -> io::Result<File> {
        Ok(rustix::fs::openat(
            &self.cgroup,
            format!("{job}/{name}"),
            OFlags::WRONLY | OFlags::CLOEXEC,
            Mode::empty(),
        )?
        .into())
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
