//! The seal around everything that users run.
//!
//! The workload has PID and mount namespaces of its own, so it cannot name init at all. In a machine this is for
//! robustness, since the VM is the security boundary.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use dormouse_link::message::{Failure, FailureKind, Reply};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};

use crate::jobs::{self, Job, Jobs};
use crate::threads::{on_own_thread, unshare};
use crate::{container, disks, stub, systemd, threads};

/// How long processes have between being asked to end and being killed.
const GRACE: Duration = Duration::from_secs(2);
/// And how long systemd has before that, to stop its units.
const SYSTEMD_GRACE: Duration = Duration::from_secs(30);

pub struct Workload {
    stub: Mutex<std::process::Child>,
    mounts: File,
    pids: File,
    /// A container has none.
    jobs: Option<Jobs>,
    cgroup: Option<String>,
}

impl Workload {
    /// Blocks. The disks must be assembled.
    pub fn start(extra: Vec<String>) -> anyhow::Result<Arc<Self>> {
        let cgroup = (!container::is_one()).then(jobs::make_cgroup).transpose()?;
        let mut stub = on_own_thread(|| {
            unshare(UnshareFlags::NEWPID)?;
            // The workload can open the stub's descriptors, and a container's stderr is a file of the host's.
            let (stdin, stderr) = if container::is_one() {
                (Stdio::null(), Stdio::null())
            } else {
                (Stdio::piped(), Stdio::inherit())
            };
            let mut command = Command::new("/init");
            command.envs(
                disks::FOR_LAYER
                    .load(std::sync::atomic::Ordering::Relaxed)
                    .then_some((stub::KEEP_RUN, "1")),
            );
            command
                .arg(stub::ROLE)
                .args(&cgroup)
                .stdin(stdin)
                .stdout(Stdio::piped())
                .stderr(stderr)
                .spawn()
        })?;
        let mut said = String::new();
        BufReader::new(stub.stdout.take().context("the stub has no output")?)
            .read_line(&mut said)?;
        ensure!(
            said.trim() == stub::READY,
            "cannot start the workload: {}",
            said.trim()
        );

        let namespace = |kind: &str| File::open(format!("/proc/{}/ns/{kind}", stub.id()));
        let workload = Arc::new(Self {
            mounts: namespace("mnt")?,
            pids: namespace("pid")?,
            jobs: cgroup
                .as_ref()
                .map(|cgroup| Jobs::open(cgroup, namespace("cgroup")?))
                .transpose()?,
            cgroup,
            stub: Mutex::new(stub),
        });
        on_own_thread(|| disks::mount_extra(&extra, || workload.join()))?;
        Ok(workload)
    }

    fn stub(&self) -> MutexGuard<'_, std::process::Child> {
        self.stub.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Asking again does nothing.
    pub async fn start_systemd(self: &Arc<Self>, arguments: &[String]) -> Reply<()> {
        let missing = || Failure::new(FailureKind::NoProgram, "systemd is not installed");
        self.visit(move |_| systemd::find().ok_or_else(missing))
            .await?;
        let told = self.stub().stdin.take().map(|mut stub| {
            stub.write_all(format!("{}\n", serde_json::json!(arguments)).as_bytes())
        });
        told.unwrap_or(Ok(()))
            .map_err(|error| Failure::io("start systemd", &error))
    }

    fn has_systemd(&self) -> bool {
        self.cgroup.is_some() && self.stub().stdin.is_none()
    }

    /// For when the machine has become another sandbox.
    pub fn restart_journald(&self) {
        self.cgroup
            .iter()
            .filter(|_| self.has_systemd())
            .for_each(|cgroup| systemd::restart_journald(cgroup));
    }

    /// False once the stub has died, which takes the whole workload with it.
    pub fn is_alive(&self) -> bool {
        matches!(self.stub().try_wait(), Ok(None))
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

    fn inside<T, F: FnOnce(&Self) -> Reply<T>>(
        self: &Arc<Self>,
        work: F,
    ) -> impl FnOnce() -> Reply<T> + use<T, F> {
        let workload = self.clone();
        move || {
            workload
                .join()
                .map_err(|error| Failure::io("enter the workload", &error))
                .and_then(|()| work(&workload))
        }
    }

    fn join(&self) -> io::Result<()> {
        unshare(UnshareFlags::FS)?;
        move_into_link_name_space(self.mounts.as_fd(), Some(LinkNameSpaceType::Mount))?;
        Ok(move_into_link_name_space(
            self.pids.as_fd(),
            Some(LinkNameSpaceType::ProcessID),
        )?)
    }

    pub fn prepare_job(&self) {
        self.jobs.iter().for_each(Jobs::prepare);
    }

    pub fn new_job(&self) -> io::Result<Option<Job>> {
        self.jobs.as_ref().map(Jobs::begin).transpose()
    }

    /// Puts the calling process under the seal. For use before an exec: it allocates nothing and takes no lock.
    pub fn seal(&self, job: Option<&Job>) -> io::Result<()> {
        match self.jobs.as_ref().zip(job) {
            Some((jobs, job)) => jobs.join(job),
            None => container::seal(container::tasks().unwrap_or_default()),
        }
    }

    pub fn end_job(&self, name: Option<String>) {
        self.jobs
            .iter()
            .zip(name)
            .for_each(|(jobs, name)| jobs.end(name));
    }

    pub fn set_frozen(frozen: bool) -> io::Result<()> {
        if container::is_one() {
            Ok(())
        } else {
            jobs::set_frozen(frozen)
        }
    }

    /// Asks every process to end, and kills those that have not after [`GRACE`]. Blocks.
    pub fn stop(&self) -> io::Result<()> {
        if self.has_systemd() && self.is_alive() {
            systemd::power_off(self.stub().id());
            let deadline = Instant::now() + SYSTEMD_GRACE;
            while self.is_alive() && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(50));
            }
        }
        let deadline = Instant::now() + GRACE;
        let mut members = self.members()?;
        for &pid in &members {
            // An interactive shell ignores the first signal and heeds the second.
            let terminal = fs::read_link(format!("/proc/{pid}/fd/0"))
                .is_ok_and(|path| path.starts_with("/dev/pts"));
            let signal = if terminal {
                rustix::process::Signal::HUP
            } else {
                rustix::process::Signal::TERM
            };
            let _ = rustix::process::kill_process(pid, signal);
        }
        while !members.is_empty() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(10));
            members = self.members()?;
        }
        // The end of its PID 1 ends a whole namespace.
        self.stub().kill()
    }

    /// Living processes, but for init, the stub and the kernel's threads, which have no program.
    fn members(&self) -> io::Result<Vec<rustix::process::Pid>> {
        let stub = self.stub().id();
        let pids = fs::read_dir("/proc")?
            .flatten()
            .filter_map(|entry| entry.file_name().to_str()?.parse::<u32>().ok());
        Ok(pids
            .filter(|&pid| {
                pid != 1 && pid != stub && fs::read_link(format!("/proc/{pid}/exe")).is_ok()
            })
            .filter_map(|pid| rustix::process::Pid::from_raw(pid.cast_signed()))
            .collect())
    }
}
