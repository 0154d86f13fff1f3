//! The seal around everything that users run.
//!
//! The workload has PID, mount and cgroup namespaces of its own, so it cannot name init at all. Its limits are set on
//! a cgroup above the one that it sees as the root. This is for robustness; the VM is the security boundary.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use dormouse_link::message::{Failure, Reply};
use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::thread::{CapabilitySet, LinkNameSpaceType, UnshareFlags, move_into_link_name_space};

use crate::boot::CGROUPS;
use crate::{disks, stub, threads};

/// RAM that the workload can never take from init and the kernel.
const RESERVED_MIB: u64 = 48;
/// How long processes have between being asked to end and being killed.
const GRACE: Duration = Duration::from_secs(2);

static NEXT_CGROUP: AtomicU64 = AtomicU64::new(1);

pub struct Workload {
    stub: Mutex<std::process::Child>,
    mounts: File,
    pids: File,
    cgroups: File,
    cgroup: OwnedFd,
    tasks_per_job: u64,
    /// Cgroups of ended commands whose children live on.
    leftovers: Mutex<Vec<String>>,
    /// Made ahead, for the first command after a thaw.
    next_job: Mutex<Option<Job>>,
}

/// A cgroup for one command and all that it starts. Commands then share the CPU evenly however much they fork, and a
/// fork bomb runs into its own limit while others can still start.
pub struct Job {
    pub name: String,
    procs: File,
}

impl Workload {
    /// Blocks. The disks must be assembled.
    pub fn start(extra: Vec<String>) -> anyhow::Result<Arc<Self>> {
        let ram_mib = rustix::system::sysinfo().totalram >> 20;
        let sealed = format!("{CGROUPS}/sealed");
        let cgroup = format!("{sealed}/{}", NEXT_CGROUP.fetch_add(1, Ordering::Relaxed));
        fs::create_dir_all(&cgroup)?;
        for parent in [CGROUPS, &sealed] {
            fs::write(
                format!("{parent}/cgroup.subtree_control"),
                fs::read_to_string(format!("{parent}/cgroup.controllers"))?
                    .split_whitespace()
                    .map(|name| format!("+{name} "))
                    .collect::<String>(),
            )?;
        }
        fs::write(format!("{sealed}/memory.max"), format!("{}M", ram_mib.saturating_sub(RESERVED_MIB + ram_mib / 64)))?;
        fs::write(format!("{sealed}/pids.max"), (4 * ram_mib).to_string())?;
        fs::write(format!("{sealed}/cpu.weight"), "10")?;

        let mut stub = on_own_thread(|| {
            unshare(UnshareFlags::NEWPID)?;
            Command::new("/init").args([stub::ROLE, &cgroup]).stdin(Stdio::null()).stdout(Stdio::piped()).spawn()
        })?;
        let mut said = String::new();
        BufReader::new(stub.stdout.take().context("the stub has no output")?).read_line(&mut said)?;
        ensure!(said.trim() == stub::READY, "cannot start the workload: {}", said.trim());

        let namespace = |kind: &str| File::open(format!("/proc/{}/ns/{kind}", stub.id()));
        let workload = Arc::new(Self {
            mounts: namespace("mnt")?,
            pids: namespace("pid")?,
            cgroups: namespace("cgroup")?,
            cgroup: File::open(&cgroup)?.into(),
            stub: Mutex::new(stub),
            tasks_per_job: ram_mib.max(256),
            leftovers: Mutex::default(),
            next_job: Mutex::default(),
        });
        on_own_thread(|| workload.join().map_err(Into::into).and_then(|()| disks::mount_extra(&extra)))?;
        Ok(workload)
    }

    /// False once the stub has died, which takes the whole workload with it.
    pub fn is_alive(&self) -> bool {
        matches!(self.stub.lock().unwrap_or_else(PoisonError::into_inner).try_wait(), Ok(None))
    }

    /// Runs `work` on a new thread that sees the workload's files, and whose children are the workload's.
    /// It may block for as long as it likes, and change its credentials.
    pub async fn enter<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Reply<T> + Send + 'static,
    ) -> Reply<T> {
        threads::once(self.inside(work)).await
    }

    /// The same for work that leaves its thread as it found it, which can then be one that is waiting already.
    pub async fn visit<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Reply<T> + Send + 'static,
    ) -> Reply<T> {
        threads::reusing(self.inside(work)).await
    }

    fn inside<T, F: FnOnce(&Self) -> Reply<T>>(self: &Arc<Self>, work: F) -> impl FnOnce() -> Reply<T> + use<T, F> {
        let workload = self.clone();
        move || {
            workload.join().map_err(|error| Failure::io("enter the workload", &error)).and_then(|()| work(&workload))
        }
    }

    fn join(&self) -> io::Result<()> {
        unshare(UnshareFlags::FS)?;
        move_into_link_name_space(self.mounts.as_fd(), Some(LinkNameSpaceType::Mount))?;
        Ok(move_into_link_name_space(self.pids.as_fd(), Some(LinkNameSpaceType::ProcessID))?)
    }

    /// Takes that work out of the time that a wake needs.
    pub fn prepare_job(&self) {
        let job = self.new_job().ok();
        *self.next_job.lock().unwrap_or_else(PoisonError::into_inner) = job;
    }

    pub fn new_job(&self) -> io::Result<Job> {
        if let Some(job) = self.next_job.lock().unwrap_or_else(PoisonError::into_inner).take() {
            return Ok(job);
        }
        let name = format!("job-{}", NEXT_CGROUP.fetch_add(1, Ordering::Relaxed));
        rustix::fs::mkdirat(&self.cgroup, &name, Mode::from(0o755))?;
        // An init system in the workload may have turned the controller off; the limit above still holds.
        if let Ok(mut limit) = open(&self.cgroup, &format!("{name}/pids.max"), OFlags::WRONLY) {
            limit.write_all(self.tasks_per_job.to_string().as_bytes())?;
        }
        Ok(Job { procs: open(&self.cgroup, &format!("{name}/cgroup.procs"), OFlags::WRONLY)?, name })
    }

    /// Puts the calling process under the seal. For use before an exec: it allocates nothing and takes no lock.
    pub fn seal(&self, job: &Job) -> io::Result<()> {
        rustix::io::write(&job.procs, b"0")?;
        move_into_link_name_space(self.cgroups.as_fd(), Some(LinkNameSpaceType::ControlGroup))?;
        drop_capabilities()
    }

    pub fn end_job(&self, name: String) {
        let mut leftovers = self.leftovers.lock().unwrap_or_else(PoisonError::into_inner);
        leftovers.push(name);
        leftovers.retain(|name| {
            rustix::fs::unlinkat(&self.cgroup, name, AtFlags::REMOVEDIR) == Err(rustix::io::Errno::BUSY)
        });
    }

    /// A frozen process runs no further instruction of its own.
    pub fn set_frozen(frozen: bool) -> io::Result<()> {
        fs::write(format!("{CGROUPS}/sealed/cgroup.freeze"), if frozen { "1" } else { "0" })
    }

    /// Asks every process to end, and kills those that have not after [`GRACE`]. Blocks.
    pub fn stop(&self) -> io::Result<()> {
        let deadline = Instant::now() + GRACE;
        let mut members = self.members()?;
        for &pid in &members {
            // An interactive shell ignores the first signal and heeds the second.
            let terminal = fs::read_link(format!("/proc/{pid}/fd/0")).is_ok_and(|path| path.starts_with("/dev/pts"));
            let signal = if terminal { rustix::process::Signal::HUP } else { rustix::process::Signal::TERM };
            let _ = rustix::process::kill_process(pid, signal);
        }
        while !members.is_empty() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(10));
            members = self.members()?;
        }
        // The end of its PID 1 ends a whole namespace.
        self.stub.lock().unwrap_or_else(PoisonError::into_inner).kill()
    }

    /// Living processes, but for init, the stub and the kernel's threads, which have no program.
    fn members(&self) -> io::Result<Vec<rustix::process::Pid>> {
        let stub = self.stub.lock().unwrap_or_else(PoisonError::into_inner).id();
        let pids = fs::read_dir("/proc")?.flatten().filter_map(|entry| entry.file_name().to_str()?.parse::<u32>().ok());
        Ok(pids
            .filter(|&pid| pid != 1 && pid != stub && fs::read_link(format!("/proc/{pid}/exe")).is_ok())
            .filter_map(|pid| rustix::process::Pid::from_raw(pid.cast_signed()))
            .collect())
    }
}

/// Takes away the ways of reaching under the kernel: modules, raw memory and ports, and kexec.
pub fn drop_capabilities() -> io::Result<()> {
    for capability in [CapabilitySet::SYS_MODULE, CapabilitySet::SYS_RAWIO, CapabilitySet::SYS_BOOT] {
        rustix::thread::remove_capability_from_bounding_set(capability)?;
    }
    Ok(())
}

fn open(folder: &OwnedFd, path: &str, flags: OFlags) -> io::Result<File> {
    Ok(rustix::fs::openat(folder, path, flags | OFlags::CLOEXEC, Mode::empty())?.into())
}

#[expect(unsafe_code)]
fn unshare(flags: UnshareFlags) -> io::Result<()> {
    assert!(!flags.contains(UnshareFlags::FILES));
    // SAFETY: only unsharing the descriptor table is unsound.
    Ok(unsafe { rustix::thread::unshare_unsafe(flags) }?)
}

/// Namespaces belong to threads, so a change of them must not outlive the work that needs it.
fn on_own_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| scope.spawn(work).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
