//! The seal around everything that users run.
//!
//! The workload has PID and mount namespaces of its own, so it cannot name init at all. In a VM
//! this is for robustness, since the VM is the security boundary.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use dormouse_link::message::{Failure, FailureKind, Reply};
use parking_lot::Mutex;
use rustix::process::{Pid, Signal};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};

use crate::jobs::{self, Job, Jobs};
use crate::threads::{self, on_own_thread, unshare};
use crate::{container, disks, platform, stub, systemd};

/// How long processes have between being asked to end and being killed.
const GRACE: Duration = Duration::from_secs(2);
/// How long systemd has to stop its units, before [`GRACE`] begins.
const SYSTEMD_GRACE: Duration = Duration::from_secs(30);

pub struct Workload {
    /// The workload's PID 1. In a VM its stdin is open until it has been told to become systemd.
    stub: Mutex<Child>,
    mount_namespace: File,
    pid_namespace: File,
    /// The cgroups of the workload's commands. A container has none.
    jobs: Option<Jobs>,
    /// The path of the workload's root cgroup. A container has none.
    cgroup: Option<String>,
}

impl Workload {
    /// Starts the stub, and mounts the further drives at `extra`. It blocks, and the disks must
    /// have been assembled.
    pub fn start(extra: &[String]) -> anyhow::Result<Arc<Self>> {
        let cgroup = if platform::is_container() {
            None
        } else {
            Some(jobs::make_workload_cgroup()?)
        };
        let mut stub = on_own_thread(|| spawn_stub(cgroup.as_deref()))?;
        wait_until_ready(&mut stub)?;

        let mount_namespace = open_namespace(&stub, "mnt")?;
        let pid_namespace = open_namespace(&stub, "pid")?;
        let jobs = match &cgroup {
            Some(cgroup) => Some(Jobs::open(cgroup, open_namespace(&stub, "cgroup")?)?),
            None => None,
        };
        let workload = Arc::new(Self {
            stub: Mutex::new(stub),
            mount_namespace,
            pid_namespace,
            jobs,
            cgroup,
        });

        on_own_thread(|| disks::mount_extra(extra, || workload.join()))?;
        Ok(workload)
    }

    /// Has the stub become systemd. Asking again does nothing.
    pub async fn start_systemd(self: &Arc<Self>, arguments: &[String]) -> Reply<()> {
        let path = self.run_on_shared_thread(|_| Ok(systemd::find())).await?;
        if path.is_none() {
            return Err(Failure::new(
                FailureKind::NoProgram,
                "systemd is not installed",
            ));
        }

        let Some(mut stdin) = self.stub.lock().stdin.take() else {
            return Ok(());
        };
        let line = format!("{}\n", serde_json::json!(arguments));
        stdin
            .write_all(line.as_bytes())
            .map_err(|error| Failure::io("start systemd", &error))
    }

    fn has_systemd(&self) -> bool {
        self.cgroup.is_some() && self.stub.lock().stdin.is_none()
    }

    /// Has journald, if there is one, notice that the machine has become another sandbox.
    pub fn restart_journald(&self) {
        if let Some(cgroup) = &self.cgroup
            && self.has_systemd()
        {
            systemd::restart_journald(cgroup);
        }
    }

    /// False once the stub has died, which takes the whole workload with it.
    pub fn is_alive(&self) -> bool {
        matches!(self.stub.lock().try_wait(), Ok(None))
    }

    /// Runs `work` on a new thread that sees the workload's files, and whose children are the
    /// workload's. It may block for as long as it likes, and change its credentials.
    pub async fn run_on_new_thread<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Reply<T> + Send + 'static,
    ) -> Reply<T> {
        let workload = self.clone();
        threads::run_on_new(move || workload.run_inside(work)).await
    }

    /// Runs `work` inside the workload as [`Workload::run_on_new_thread`] does, on a thread that
    /// may be waiting already. `work` must leave that thread as it found it.
    pub async fn run_on_shared_thread<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Reply<T> + Send + 'static,
    ) -> Reply<T> {
        let workload = self.clone();
        threads::run_on_shared(move || workload.run_inside(work)).await
    }

    fn run_inside<T>(&self, work: impl FnOnce(&Self) -> Reply<T>) -> Reply<T> {
        self.join()
            .map_err(|error| Failure::io("enter the workload", &error))?;
        work(self)
    }

    /// Moves the calling thread into the workload's mount namespace, and its future children into
    /// the workload's PID namespace.
    fn join(&self) -> io::Result<()> {
        unshare(UnshareFlags::FS)?;
        move_into_link_name_space(self.mount_namespace.as_fd(), Some(LinkNameSpaceType::Mount))?;
        move_into_link_name_space(
            self.pid_namespace.as_fd(),
            Some(LinkNameSpaceType::ProcessID),
        )?;
        Ok(())
    }

    pub fn prepare_spare_job(&self) {
        if let Some(jobs) = &self.jobs {
            jobs.prepare_spare();
        }
    }

    /// A cgroup for a new command, or `None` in a container.
    pub fn new_job(&self) -> io::Result<Option<Job>> {
        self.jobs.as_ref().map(Jobs::begin).transpose()
    }

    /// Puts the calling process under the seal. For use before an exec: it allocates nothing and
    /// takes no lock.
    pub fn seal(&self, job: Option<&Job>) -> io::Result<()> {
        match (&self.jobs, job) {
            (Some(jobs), Some(job)) => jobs.join(job),
            _ => container::seal(platform::container_task_limit().unwrap_or_default()),
        }
    }

    pub fn end_job(&self, name: Option<String>) {
        if let Some(jobs) = &self.jobs
            && let Some(name) = name
        {
            jobs.end(name);
        }
    }

    /// Freezes or thaws the workload of a VM. A container is frozen by the host.
    pub fn set_frozen(frozen: bool) -> io::Result<()> {
        if platform::is_container() {
            return Ok(());
        }
        jobs::set_frozen(frozen)
    }

    /// Asks every process to end, and kills those that have not after [`GRACE`]. It blocks.
    pub fn stop(&self) -> io::Result<()> {
        if self.has_systemd() && self.is_alive() {
            self.power_off_systemd();
        }

        let deadline = Instant::now() + GRACE;
        let mut members = self.members()?;
        for &pid in &members {
            ask_to_end(pid);
        }
        while !members.is_empty() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(10));
            members = self.members()?;
        }
        // The end of its PID 1 ends a whole namespace.
        self.stub.lock().kill()
    }

    fn power_off_systemd(&self) {
        systemd::power_off(self.stub.lock().id());
        let deadline = Instant::now() + SYSTEMD_GRACE;
        while self.is_alive() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(50));
        }
    }

    /// The living processes, but for init, the stub and the kernel's threads.
    fn members(&self) -> io::Result<Vec<Pid>> {
        let stub = self.stub.lock().id();
        let mut members = Vec::new();
        for entry in fs::read_dir("/proc")?.flatten() {
            let Ok(number) = entry.file_name().to_string_lossy().parse::<u32>() else {
                continue;
            };
            if number == 1 || number == stub {
                continue;
            }
            // The kernel's threads have no program.
            let has_program = fs::read_link(format!("/proc/{number}/exe")).is_ok();
            if has_program && let Some(pid) = Pid::from_raw(number.cast_signed()) {
                members.push(pid);
            }
        }
        Ok(members)
    }
}

/// Starts the stub in a new PID namespace. Call it on a thread of its own.
fn spawn_stub(cgroup: Option<&str>) -> io::Result<Child> {
    unshare(UnshareFlags::NEWPID)?;

    let mut command = Command::new("/init");
    command.arg(stub::ROLE).args(cgroup).stdout(Stdio::piped());
    if platform::is_container() {
        // The workload can open the stub's descriptors, and a container's stderr is a file of the
        // host's.
        command.stdin(Stdio::null()).stderr(Stdio::null());
    } else {
        command.stdin(Stdio::piped()).stderr(Stdio::inherit());
    }
    if disks::is_for_layer() {
        command.env(stub::KEEP_RUN, "1");
    }
    command.spawn()
}

fn wait_until_ready(child: &mut Child) -> anyhow::Result<()> {
    let stdout = child.stdout.take().context("the stub has no output")?;
    let mut line = String::new();
    BufReader::new(stdout).read_line(&mut line)?;
    let line = line.trim();
    ensure!(line == stub::READY, "cannot start the workload: {line}");
    Ok(())
}

fn open_namespace(process: &Child, kind: &str) -> io::Result<File> {
    File::open(format!("/proc/{}/ns/{kind}", process.id()))
}

fn ask_to_end(pid: Pid) {
    let stdin = fs::read_link(format!("/proc/{pid}/fd/0"));
    let is_on_terminal = stdin.is_ok_and(|path| path.starts_with("/dev/pts"));
    // An interactive shell ignores SIGTERM, and heeds SIGHUP.
    let signal = if is_on_terminal {
        Signal::HUP
    } else {
        Signal::TERM
    };
    let _ = rustix::process::kill_process(pid, signal);
}
