//! The QEMU driver: the `microvm` machine, on KVM or under emulation.

mod arguments;
mod monitor;

use std::io;
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use async_trait::async_trait;
use command_fds::{CommandFdExt, FdMapping};
use tokio::net::UnixStream;
use tokio::sync::watch;

use crate::process::{Folder, Process};
use crate::{Driver, Error, Machine, MachineSpec, Pipe, console};

const PID_FILE: &str = "vmm.pid";
/// The server makes these and QEMU inherits them, so that they can be connected to before it has started.
const LINK: (&str, i32) = ("link.sock", 3);
const CONSOLE: (&str, i32) = ("console.sock", 4);
const MONITOR: (&str, i32) = ("qmp.sock", 5);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Acceleration {
    Kvm,
    Emulation,
}

#[derive(Clone)]
pub struct Qemu {
    program: PathBuf,
    version: String,
    acceleration: Acceleration,
}

impl Qemu {
    pub const PROGRAM: &str = "qemu-system-x86_64";

    /// Checks that `program` runs. The driver emulates until it is told otherwise.
    pub fn find(program: &Path) -> Result<Self, Error> {
        let output = Command::new(program).arg("--version").output().map_err(|source| cannot_run(program, source))?;
        if !output.status.success() {
            return Err(cannot_run(
                program,
                io::Error::other(String::from_utf8_lossy(&output.stderr).trim().to_owned()),
            ));
        }
        let version = String::from_utf8_lossy(&output.stdout).lines().next().unwrap_or_default().to_owned();
        Ok(Self { program: program.to_owned(), version, acceleration: Acceleration::Emulation })
    }

    pub fn version(&self) -> &str {
        &self.version
    }

    pub fn with(&self, acceleration: Acceleration) -> Self {
        Self { acceleration, ..self.clone() }
    }

    /// Whether KVM is worth a trial. That the device opens does not mean that a guest boots on it.
    pub fn open_kvm() -> io::Result<()> {
        fs_err::File::options().read(true).write(true).open("/dev/kvm").map(drop)
    }

    /// The arguments that make the machine and boot its kernel, without any device: what a bare boot shares with ours.
    pub fn machine_arguments(&self, spec: &MachineSpec) -> Vec<std::ffi::OsString> {
        arguments::machine(spec, self.acceleration)
    }
}

fn cannot_run(program: &Path, source: io::Error) -> Error {
    // The error's kind cannot tell: one closed folder on `PATH` makes a missing program "permission denied".
    let folders = std::env::var_os("PATH").unwrap_or_default();
    match std::env::split_paths(&folders).any(|folder| folder.join(program).exists()) || program.exists() {
        true => Error::Start { program: program.to_owned(), source },
        false => Error::QemuMissing(program.to_owned()),
    }
}

#[async_trait]
impl Driver for Qemu {
    fn name(&self) -> &'static str {
        "qemu"
    }

    fn accelerated(&self) -> bool {
        self.acceleration == Acceleration::Kvm
    }

    #[expect(unsafe_code)]
    async fn start(&self, spec: &MachineSpec) -> Result<Box<dyn Machine>, Error> {
        let folder = Folder::open(&spec.folder)?;
        let mut sockets = Vec::new();
        for (name, child_fd) in [LINK, CONSOLE, MONITOR] {
            let _ = std::fs::remove_file(folder.socket(name));
            sockets.push(FdMapping { parent_fd: UnixListener::bind(folder.socket(name))?.into(), child_fd });
        }
        console::begin(&spec.folder);

        let mut command = Command::new(&self.program);
        command.args(self.machine_arguments(spec)).args(arguments::devices(spec)).current_dir(&spec.folder);
        command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        command.stdin(Stdio::null()).stdout(Stdio::null());
        command.stderr(fs_err::File::create(spec.folder.join(console::VMM_LOG))?.into_parts().0);
        command.fd_mappings(sockets).map_err(io::Error::other)?;
        // In a session of its own it outlives the server, and Ctrl-C at the server's terminal does not reach it.
        // SAFETY: between fork and exec the closure makes one system call. It takes no lock and allocates nothing.
        unsafe { command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) };
        let pid = command.spawn().map_err(|source| cannot_run(&self.program, source))?.id();
        // QEMU writes this too, but a server that replaces us may look before it has.
        let _ = std::fs::write(spec.folder.join(PID_FILE), format!("{pid}\n"));
        drop(command); // Our copies of the sockets would keep connections open after QEMU's end.

        Ok(Box::new(Running::attend(Process::open(pid)?, folder, &spec.folder).await))
    }

    async fn adopt(&self, path: &Path) -> Result<Option<Box<dyn Machine>>, Error> {
        let Some(process) = Process::find(path, PID_FILE) else { return Ok(None) };
        Ok(Some(Box::new(Running::attend(process, Folder::open(path)?, path).await)))
    }
}

struct Running {
    process: Process,
    folder: Folder,
    stalled: watch::Receiver<bool>,
    /// Closes when the console has.
    recording: watch::Receiver<()>,
}

impl Running {
    /// A socket that refuses belongs to a QEMU that has ended, which [`Machine::ended`] reports.
    async fn attend(process: Process, folder: Folder, path: &Path) -> Self {
        let ((stall, stalled), (recorder, recording)) = (watch::channel(false), watch::channel(()));
        if let Ok(socket) = UnixStream::connect(folder.socket(CONSOLE.0)).await {
            let path = path.to_owned();
            tokio::spawn(async move {
                console::record(socket, &path).await;
                drop(recorder);
            });
        }
        if let Ok(socket) = UnixStream::connect(folder.socket(MONITOR.0)).await {
            tokio::spawn(monitor::ride_out_full_disk(socket, stall));
        }
        Self { process, folder, stalled, recording }
    }
}

#[async_trait]
impl Machine for Running {
    fn pid(&self) -> u32 {
        self.process.pid
    }

    async fn connect(&self) -> io::Result<Box<dyn Pipe>> {
        Ok(Box::new(UnixStream::connect(self.folder.socket(LINK.0)).await?))
    }

    fn stalled(&self) -> watch::Receiver<bool> {
        self.stalled.clone()
    }

    async fn ended(&self) {
        self.process.ended().await;
        let _ = tokio::time::timeout(std::time::Duration::from_secs(1), self.recording.clone().changed()).await;
    }

    async fn kill(&self) {
        self.process.kill();
        self.ended().await;
    }
}
