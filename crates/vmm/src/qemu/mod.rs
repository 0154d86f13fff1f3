//! The QEMU driver: the `microvm` or `virt` machine, on KVM or under emulation.

mod arguments;
mod board;
mod monitor;
mod running;
mod sockets;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use async_trait::async_trait;
use dormouse_arch::Arch;
use tokio::net::UnixStream;
use tokio::sync::watch;

use self::arguments::{Arguments, LAYOUT, OpenMode};
use self::board::Board;
use self::monitor::Monitor;
use self::running::Running;
use self::sockets::{CONSOLE, INCOMING_FD, LINK, MONITOR, SPARE};
use crate::confine::AllowedPaths;
use crate::console::Output;
use crate::fingerprint::{self, Fingerprint};
use crate::folder::Folder;
use crate::launch::{self, LaunchedProcess};
use crate::machine::Machine;
use crate::program::{Unconfinable, locate, major_minor, output_of, own_files, series, version_of};
use crate::ram::{BASE, Image};
use crate::record::Record;
use crate::seccomp::Substitution;
use crate::spawn::InheritedFd;
use crate::spec::{MachineSpec, SaveRam};
use crate::{Driver, Error, sparse};

/// From this version on QEMU can map a file privately that it has opened only for reading.
const READ_ONLY_BASE: (u32, u32) = (8, 2);

/// How a guest's CPU is run. The variants' names are part of saved fingerprints.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Acceleration {
    Kvm,
    Emulation,
}

/// How QEMU gets the RAM file that it shares with other machines.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum BaseAccess {
    /// QEMU opens the file for reading only.
    ReadOnly,
    /// QEMU asks to open the file for writing, and is given a descriptor for reading.
    Substituted,
    /// QEMU gets a copy of its own, since the host allows no substitution.
    Copied,
    /// QEMU could open any file of the server's, so there is nothing to guard.
    Unconfined,
}

/// What a new QEMU begins with.
enum Start<'a> {
    Boot,
    Restore {
        image: &'a Image,
        /// The socket from which QEMU reads the saved state.
        incoming: OwnedFd,
    },
}

#[derive(Clone)]
pub struct Qemu {
    program: PathBuf,
    version: String,
    acceleration: Acceleration,
    save: SaveRam,
    base_access: BaseAccess,
    /// The files that QEMU needs to read in order to run.
    own_files: Result<Vec<PathBuf>, Unconfinable>,
}

impl Qemu {
    pub fn program() -> &'static str {
        Board::of_guest().program
    }

    pub(crate) fn package() -> &'static str {
        Board::of_guest().package
    }

    /// Checks that `program` runs. The driver emulates until it is told otherwise.
    pub fn find(program: &Path) -> Result<Self, Error> {
        let program = locate(program).ok_or_else(|| Error::QemuMissing(program.to_owned()))?;
        let version = version_of(&program)?;
        let mut own_files = own_files(&program);
        if let Ok(files) = &mut own_files {
            let firmware_folders = output_of(&program, &["-L", "help"]).unwrap_or_default();
            files.extend(firmware_folders.lines().map(PathBuf::from));
        }

        let base_access = if major_minor(&version).is_some_and(|found| found >= READ_ONLY_BASE) {
            BaseAccess::ReadOnly
        } else if own_files.is_err() {
            BaseAccess::Unconfined
        } else if Substitution::is_possible() {
            BaseAccess::Substituted
        } else {
            BaseAccess::Copied
        };
        tracing::debug!(%version, ?base_access, "QEMU found");

        Ok(Self {
            program,
            version,
            acceleration: Acceleration::Emulation,
            save: SaveRam::default(),
            base_access,
            own_files,
        })
    }

    pub fn version(&self) -> &str {
        &self.version
    }

    /// A copy of the driver that runs its guests in this way.
    pub fn with(&self, acceleration: Acceleration) -> Self {
        Self {
            acceleration,
            ..self.clone()
        }
    }

    /// The arguments that make the machine and boot its kernel, without any device: what a bare
    /// boot shares with ours.
    pub fn machine_arguments(&self, spec: &MachineSpec) -> Vec<OsString> {
        let mut arguments = Arguments::new(spec, self.acceleration);
        arguments.add_kernel();
        arguments.into_words()
    }

    fn launch(&self, spec: &MachineSpec, start: Start<'_>) -> Result<LaunchedProcess, Error> {
        let folder = launch::prepare(spec)?;
        let mut inherited = stdout_and_sockets(spec, &folder)?;
        let mut allowed = launch::allowed_paths(spec);
        let mut arguments = Arguments::new(spec, self.acceleration);
        arguments.add_devices();

        match start {
            Start::Boot => arguments.add_kernel(),
            Start::Restore { image, incoming } => {
                inherited.push((incoming, INCOMING_FD));
                arguments.add_incoming();
                if image.has(BASE) {
                    self.provide_base(&image.path(BASE), &spec.folder.join(BASE), &mut allowed)?;
                    arguments.add_mapped_ram(self.base_open_mode());
                }
            }
        }

        let allowed = match &self.own_files {
            Ok(own_files) => {
                allowed.read.extend_from_slice(own_files);
                Some(allowed)
            }
            Err(_) => None,
        };
        let mut command = Command::new(&self.program);
        command.args(arguments.into_words());
        let record = Record::new(self, spec);
        launch::launch(&command, inherited, spec, folder, record, allowed)
    }

    fn base_open_mode(&self) -> OpenMode {
        match self.base_access {
            BaseAccess::ReadOnly => OpenMode::ReadOnly,
            _ => OpenMode::ReadWrite,
        }
    }

    /// Puts the RAM file `shared` at `own`, in such a way that QEMU cannot change what other
    /// machines map.
    fn provide_base(
        &self,
        shared: &Path,
        own: &Path,
        allowed: &mut AllowedPaths,
    ) -> io::Result<()> {
        match self.base_access {
            BaseAccess::ReadOnly => {
                fs_err::hard_link(shared, own)?;
                allowed.read.push(own.to_owned());
            }
            BaseAccess::Substituted => {
                fs_err::hard_link(shared, own)?;
                allowed.substitute = Some(own.to_owned());
            }
            BaseAccess::Copied => {
                sparse::clone_file(shared, own)?;
                allowed.write.push(own.to_owned());
            }
            BaseAccess::Unconfined => fs_err::hard_link(shared, own)?,
        }
        Ok(())
    }
}

fn stdout_and_sockets(spec: &MachineSpec, folder: &Folder) -> io::Result<Vec<InheritedFd>> {
    let stdout = std::fs::File::options().write(true).open("/dev/null")?;
    let mut inherited = vec![(stdout.into(), libc::STDOUT_FILENO)];
    for socket in [LINK, CONSOLE, MONITOR] {
        inherited.push(socket.bind(folder)?);
    }
    if spec.spare_port {
        inherited.push(SPARE.bind(folder)?);
    }
    Ok(inherited)
}

#[async_trait]
impl Driver for Qemu {
    fn name(&self) -> &'static str {
        "qemu"
    }

    fn accelerated(&self) -> bool {
        self.acceleration == Acceleration::Kvm
    }

    fn uses_vsock(&self) -> bool {
        false
    }

    fn fingerprint(&self) -> Fingerprint {
        let series = series(&self.version);
        let acceleration = self.acceleration;
        let cpu = fingerprint::cpu_model();
        let link = dormouse_link::VERSION;
        let mut name =
            format!("QEMU {series}, {acceleration:?} on {cpu}, layout {LAYOUT}, link {link}");
        if Arch::guest() != Arch::HOST {
            name += ", foreign";
        }

        // An emulated CPU's features are QEMU's own.
        let features = if self.accelerated() {
            fingerprint::kvm_features()
        } else {
            BTreeSet::new()
        };
        Fingerprint { name, features }
    }

    fn saves(&self) -> SaveRam {
        self.save
    }

    fn saving(&self, save: SaveRam) -> Arc<dyn Driver> {
        Arc::new(Self {
            save,
            ..self.clone()
        })
    }

    fn unconfined(&self) -> Option<String> {
        self.own_files.as_ref().err().map(Unconfinable::to_string)
    }

    async fn start(&self, spec: &MachineSpec) -> Result<Machine, Error> {
        let vmm = self.launch(spec, Start::Boot)?;
        let (machine, _) = attach(vmm).await;
        Ok(machine)
    }

    async fn restore(&self, spec: &MachineSpec, image: &Image) -> Result<Machine, Error> {
        let (ours, theirs) = UnixStream::pair()?;
        let incoming = OwnedFd::from(theirs.into_std()?);
        let vmm = self.launch(spec, Start::Restore { image, incoming })?;

        let (machine, running) = attach(vmm).await;
        let load = running.load(&machine.vmm, image, ours);
        machine.load_or_kill(image, load).await?;
        Ok(machine)
    }
}

/// Takes over a QEMU that an earlier server has started.
pub(crate) async fn adopt(vmm: LaunchedProcess) -> Machine {
    let (machine, _) = attach(vmm).await;
    machine
}

/// Connects to a QEMU's console and monitor. A socket that refuses belongs to a QEMU that has
/// ended, which [`Machine::ended`] reports.
async fn attach(vmm: LaunchedProcess) -> (Machine, Running) {
    let mut outputs = Vec::new();
    if let Ok(console) = CONSOLE.connect(&vmm.folder).await {
        outputs.push(Output::console(console));
    }

    let (stall_sender, stalled) = watch::channel(false);
    let socket = MONITOR.connect(&vmm.folder).await.ok();
    let running = Running::new(Monitor::new(socket, stall_sender));

    let machine = Machine::new(vmm, Box::new(running.clone()), outputs, stalled);
    (machine, running)
}
