//! The QEMU driver: the `microvm` or `virt` machine, on KVM or under emulation.

mod arguments;
mod board;
mod monitor;
mod running;

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use async_trait::async_trait;
use dormouse_arch::Arch;
use tokio::net::UnixStream;
use tokio::sync::watch;

use self::board::Board;
use self::monitor::Monitor;
use self::running::Running;
use crate::confine::Reach;
use crate::console::Output;
use crate::launch::{self, Launched, Record};
use crate::ram::BASE;
use crate::seccomp::Substitution;
use crate::{Driver, Error, Fingerprint, Image, Machine, MachineSpec, SaveRam, fingerprint};

/// The server makes these and QEMU inherits them, so that they can be connected to before it has started.
const LINK: (&str, i32) = ("link.sock", 3);
const CONSOLE: (&str, i32) = ("console.sock", 4);
const MONITOR: (&str, i32) = ("qmp.sock", 5);
const SPARE: (&str, i32) = ("spare.sock", 6);
const INCOMING_FD: i32 = 7;
/// From this version on QEMU can map a file privately that it has opened only for reading.
const READ_ONLY_BASE: (u32, u32) = (8, 2);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Acceleration {
    Kvm,
    Emulation,
}

/// How QEMU gets the RAM file that it shares with other machines.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum BaseAccess {
    /// It opens the file for reading only.
    ReadOnly,
    /// It asks to open the file for writing, and is given a descriptor for reading.
    Substituted,
    /// It gets a copy of its own, since the host allows no substitution.
    Copied,
    /// It could open any file of the server's, so there is nothing to guard.
    Unconfined,
}

#[derive(Clone)]
pub struct Qemu {
    program: PathBuf,
    version: String,
    acceleration: Acceleration,
    save: SaveRam,
    base_access: BaseAccess,
    /// What it needs to read, or why it cannot be confined.
    own_files: Result<Vec<PathBuf>, String>,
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
        let program =
            launch::locate(program).ok_or_else(|| Error::QemuMissing(program.to_owned()))?;
        let version = launch::ask(&program, &["--version"], None)?
            .lines()
            .next()
            .unwrap_or_default()
            .to_owned();
        let own_files = launch::own_files(&program).map(|mut files| {
            let firmware = launch::ask(&program, &["-L", "help"], None).unwrap_or_default();
            files.extend(firmware.lines().map(PathBuf::from));
            files
        });
        let base_access = if crate::major_minor(&version) >= Some(READ_ONLY_BASE) {
            BaseAccess::ReadOnly
        } else if own_files.is_err() {
            BaseAccess::Unconfined
        } else if Substitution::is_possible() {
            BaseAccess::Substituted
        } else {
            BaseAccess::Copied
        };
        let acceleration = Acceleration::Emulation;
        Ok(Self {
            program,
            version,
            acceleration,
            save: SaveRam::default(),
            base_access,
            own_files,
        })
    }

    pub fn version(&self) -> &str {
        &self.version
    }

    pub fn with(&self, acceleration: Acceleration) -> Self {
        Self {
            acceleration,
            ..self.clone()
        }
    }

    /// The arguments that make the machine and boot its kernel, without any device: what a bare boot shares with ours.
    pub fn machine_arguments(&self, spec: &MachineSpec) -> Vec<OsString> {
        [
            arguments::machine(spec, self.acceleration),
            arguments::kernel(spec, self.acceleration),
        ]
        .concat()
    }

    fn launch(
        &self,
        spec: &MachineSpec,
        restoring: Option<(&Image, OwnedFd)>,
    ) -> Result<Launched, Error> {
        let folder = launch::prepare(spec)?;
        let nowhere = std::fs::File::options().write(true).open("/dev/null")?;
        let mut inherited = vec![(nowhere.into(), libc::STDOUT_FILENO)];
        for (name, child_fd) in [LINK, CONSOLE, MONITOR]
            .into_iter()
            .chain(spec.spare_port.then_some(SPARE))
        {
            let _ = std::fs::remove_file(folder.path(name));
            inherited.push((UnixListener::bind(folder.path(name))?.into(), child_fd));
        }
        let mut reach = launch::reach(spec);
        let mut command = Command::new(&self.program);
        command
            .args(arguments::machine(spec, self.acceleration))
            .args(arguments::devices(spec));
        match restoring {
            None => drop(command.args(arguments::kernel(spec, self.acceleration))),
            Some((image, incoming)) => {
                inherited.push((incoming, INCOMING_FD));
                command.args(["-S", "-incoming", &format!("fd:{INCOMING_FD}")]);
                if image.has(BASE) {
                    self.provide_base(&image.path(BASE), &spec.folder.join(BASE), &mut reach)?;
                    command.args(arguments::mapped_ram(
                        spec,
                        self.base_access == BaseAccess::ReadOnly,
                    ));
                }
            }
        }
        let reach = self.own_files.clone().ok().map(|own| {
            reach.read.extend(own);
            reach
        });
        launch::launch(
            &command,
            inherited,
            spec,
            folder,
            Record::new(self, spec),
            reach,
        )
    }

    /// Puts the RAM file `shared` at `own`, in such a way that QEMU cannot change what other machines map.
    fn provide_base(&self, shared: &Path, own: &Path, reach: &mut Reach) -> std::io::Result<()> {
        match self.base_access {
            BaseAccess::ReadOnly => {
                fs_err::hard_link(shared, own)?;
                reach.read.push(own.to_owned());
            }
            BaseAccess::Substituted => {
                fs_err::hard_link(shared, own)?;
                reach.substitute = Some(own.to_owned());
            }
            BaseAccess::Copied => {
                crate::clone_file(shared, own)?;
                reach.write.push(own.to_owned());
            }
            BaseAccess::Unconfined => fs_err::hard_link(shared, own)?,
        }
        Ok(())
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

    fn uses_vsock(&self) -> bool {
        false
    }

    fn fingerprint(&self) -> Fingerprint {
        let name = format!(
            "QEMU {series}, {acceleration:?} on {cpu}, layout {layout}, link {link}{foreign}",
            series = crate::series(&self.version),
            acceleration = self.acceleration,
            cpu = fingerprint::cpu_model(),
            layout = arguments::LAYOUT,
            link = dormouse_link::VERSION,
            foreign = if Arch::guest() == Arch::HOST {
                ""
            } else {
                ", foreign"
            },
        );
        // An emulated CPU's features are QEMU's own.
        let features = if self.accelerated() {
            fingerprint::kvm_features()
        } else {
            Default::default()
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
        self.own_files.clone().err()
    }

    async fn start(&self, spec: &MachineSpec) -> Result<Machine, Error> {
        Ok(attend(self.launch(spec, None)?).await.0)
    }

    async fn restore(&self, spec: &MachineSpec, image: &Image) -> Result<Machine, Error> {
        let (ours, theirs) = UnixStream::pair()?;
        let (machine, running) =
            attend(self.launch(spec, Some((image, theirs.into_std()?.into())))?).await;
        machine
            .loaded(image, async |machine| {
                running.load(&machine.vmm, image, ours).await
            })
            .await
    }
}

/// A socket that refuses belongs to a QEMU that has ended, which [`Machine::ended`] reports.
pub(crate) async fn attend(vmm: Launched) -> (Machine, Running) {
    let (stall, stalled) = watch::channel(false);
    let console = UnixStream::connect(vmm.folder.path(CONSOLE.0))
        .await
        .map(Output::console);
    let running = Running(Monitor::new(
        UnixStream::connect(vmm.folder.path(MONITOR.0)).await.ok(),
        stall,
    ));
    (
        Machine::new(
            vmm,
            Box::new(running.clone()),
            Vec::from_iter(console),
            stalled,
        ),
        running,
    )
}
