//! The Firecracker driver. Every path that Firecracker is given is relative, so a snapshot loads in
//! any folder or jail.

mod api;
mod boot;
mod jail;
mod running;
mod version;

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use dormouse_base::blocking;
use fs_err as fs;
use rustix::fs::{CWD, Mode};
use tokio::net::unix::pipe;

use self::jail::Jail;
use self::running::Running;
pub use self::version::ReleaseError;
use crate::confine::AllowedPaths;
use crate::console::Output;
use crate::disk_errors::DiskErrors;
use crate::fingerprint::{self, Fingerprint};
use crate::folder::{Folder, OUT};
use crate::launch::{self, LaunchedProcess};
use crate::machine::Machine;
use crate::program::{Unconfinable, kernel_release, locate, own_files, series, version_of};
use crate::ram::{self, BASE, Image, PAGES, STATE};
use crate::record::{FIRECRACKER, Record};
use crate::spec::{MachineSpec, SaveRam};
use crate::{Driver, Error};

const KERNEL: &str = "vmlinux";
const INITRAMFS: &str = "initramfs";
const API_SOCKET: &str = "api.sock";
const VSOCK_SOCKET: &str = "vsock.sock";
/// Firecracker drops what does not fit these pipes, so a guest never waits for a server that has
/// gone.
const CONSOLE: &str = "console.fifo";
const LOG: &str = "log.fifo";
const MAX_CPUS: u32 = 32;
const START_TIMEOUT: Duration = Duration::from_secs(30);
/// Part of the fingerprint, which changes when older snapshots can no longer be loaded. Each names
/// its own devices, so a new device needs no change.
const LAYOUT: u32 = 1;

#[derive(Clone)]
pub struct Firecracker {
    program: PathBuf,
    /// The jailer, which a server that runs as root uses in place of Landlock.
    jailer: Option<PathBuf>,
    version: String,
    save: SaveRam,
    /// The files that Firecracker needs to read in order to run.
    own_files: Result<Vec<PathBuf>, Unconfinable>,
}

impl Firecracker {
    pub const PROGRAM: &str = "firecracker";
    pub const RECOMMENDED: &str = version::RECOMMENDED;

    /// Checks that `program` runs and is not a version to avoid. Root needs `jailer` too, beside it
    /// or on `PATH`.
    pub fn find(program: &Path) -> Result<Self, Error> {
        let program = locate(program).ok_or_else(|| Error::FirecrackerMissing(program.into()))?;
        let version = version_of(&program)?;
        if let Some(fault) = version::fault(&version) {
            return Err(Error::FirecrackerFaulty {
                program,
                version,
                fault,
            });
        }

        let jailer = if rustix::process::geteuid().is_root() {
            Some(find_jailer(&program)?)
        } else {
            None
        };
        let own_files = own_files(&program);
        // The jailer names the jail after the real file.
        Ok(Self {
            program: fs::canonicalize(program)?,
            jailer,
            version,
            save: SaveRam::default(),
            own_files,
        })
    }

    /// Refuses a version such as `1.15.0` that is one to avoid, or is no version.
    pub fn check_release(version: &str) -> Result<(), ReleaseError> {
        version::check_release(version)
    }

    pub fn version(&self) -> &str {
        &self.version
    }

    /// Starts Firecracker, with no machine configured yet.
    ///
    /// `inputs` are the files that it must read besides the drives. They are in its `folder`, under
    /// the names that it knows.
    fn launch(
        &self,
        spec: &MachineSpec,
        folder: Arc<Folder>,
        mut record: Record,
        inputs: [&str; 2],
    ) -> Result<(Machine, Running), Error> {
        for name in [CONSOLE, LOG] {
            // An earlier machine may have made it.
            let _ = rustix::fs::mkfifoat(CWD, folder.path(name), Mode::RUSR | Mode::WUSR);
        }

        let mut command = match &self.jailer {
            Some(jailer) => {
                let jail = self.build_jail(spec, &folder, inputs)?;
                let command = jail.command(jailer, &self.program, &spec.folder);
                record.jail = Some((jail.root, jail.user));
                command
            }
            None => Command::new(&self.program),
        };
        command.arg("--api-sock").arg(format!("{OUT}/{API_SOCKET}"));
        command.args(["--log-path", LOG, "--level", "Error"]);

        let console = fs::File::options()
            .read(true)
            .write(true)
            .open(folder.path(CONSOLE))?;
        let inherited = vec![(std::fs::File::from(console).into(), libc::STDOUT_FILENO)];
        let allowed = self.allowed_paths(spec, inputs);
        let vmm = launch::launch(&command, inherited, spec, folder, record, allowed)?;
        Ok(attach(vmm)?)
    }

    fn build_jail(
        &self,
        spec: &MachineSpec,
        folder: &Folder,
        inputs: [&str; 2],
    ) -> io::Result<Jail> {
        let jail = Jail::build(spec, &self.program)?;
        for name in inputs {
            jail.add_read_only(&fs::canonicalize(spec.folder.join(name))?, name)?;
        }
        jail.add_writable(&folder.path(LOG), LOG)?;
        Ok(jail)
    }

    /// The paths that Landlock is to allow. `None` if Firecracker has a jail, or cannot be
    /// confined.
    fn allowed_paths(&self, spec: &MachineSpec, inputs: [&str; 2]) -> Option<AllowedPaths> {
        if self.jailer.is_some() {
            return None;
        }
        let own_files = self.own_files.as_ref().ok()?;
        let mut allowed = launch::allowed_paths(spec);
        allowed.read.extend_from_slice(own_files);
        allowed
            .read
            .extend(inputs.map(|name| spec.folder.join(name)));
        allowed.write.push(spec.folder.join(LOG));
        Some(allowed)
    }

    async fn boot(&self, spec: &MachineSpec, running: &Running) -> io::Result<()> {
        for call in boot::calls(spec, self.save) {
            running
                .call_when_ready("PUT", &call.path, call.body)
                .await?;
        }
        Ok(())
    }
}

fn find_jailer(firecracker: &Path) -> Result<PathBuf, Error> {
    let beside = locate(&firecracker.with_file_name("jailer"));
    let jailer = beside.or_else(|| locate(Path::new("jailer")));
    jailer.ok_or(Error::JailerMissing)
}

#[async_trait]
impl Driver for Firecracker {
    fn name(&self) -> &'static str {
        FIRECRACKER
    }

    fn accelerated(&self) -> bool {
        true
    }

    fn uses_vsock(&self) -> bool {
        true
    }

    fn max_cpus(&self) -> u32 {
        MAX_CPUS
    }

    fn fingerprint(&self) -> Fingerprint {
        let series_of_vmm = series(&self.version);
        let cpu = fingerprint::cpu_model();
        let kernel = series(&kernel_release());
        let link = dormouse_link::VERSION;
        let name = format!(
            "Firecracker {series_of_vmm} on {cpu} and Linux {kernel}, layout {LAYOUT}, link {link}"
        );
        Fingerprint {
            name,
            features: fingerprint::kvm_features(),
        }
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
        if self.jailer.is_some() {
            return None;
        }
        self.own_files.as_ref().err().map(Unconfinable::to_string)
    }

    async fn start(&self, spec: &MachineSpec) -> Result<Machine, Error> {
        let folder = launch::prepare(spec)?;
        for (name, file) in [(KERNEL, &spec.kernel), (INITRAMFS, &spec.initramfs)] {
            let _ = fs::remove_file(folder.path(name)); // An earlier boot may have left it.
            fs::os::unix::fs::symlink(file, folder.path(name))?;
        }
        // RAM starts as zeros, which is what the first diff is against.
        fs::File::create(folder.path(BASE))?.set_len(spec.ram_mib << 20)?;

        let record = Record::new(self, spec);
        let (machine, running) = self.launch(spec, folder, record, [KERNEL, INITRAMFS])?;
        let booted = machine
            .with_timeout(START_TIMEOUT, self.boot(spec, &running))
            .await;
        if let Err(error) = booted {
            machine.kill().await;
            return Err(Error::Start {
                program: self.program.clone(),
                source: io::Error::other(machine.explain(error)),
            });
        }
        Ok(machine)
    }

    async fn restore(&self, spec: &MachineSpec, image: &Image) -> Result<Machine, Error> {
        let folder = launch::prepare(spec)?;
        let maps_base = ram::can_access_vmm_memory();
        let owns_base = fs::metadata(image.path(BASE))?.nlink() == 1;

        fs::hard_link(image.path(STATE), folder.path(STATE))?;
        let base = image.path(BASE);
        let own_base = folder.path(BASE);
        if image.has(PAGES) && !maps_base {
            tracing::debug!("the VMM's memory cannot be written; merging pages into a new base");
            let pages = image.path(PAGES);
            blocking(move || ram::merge(&base, &pages, &own_base)).await?;
        } else {
            fs::hard_link(base, own_base)?;
        }

        let record = Record {
            maps_base,
            owns_base,
            ..Record::new(self, spec)
        };
        let (machine, running) = self.launch(spec, folder, record, [BASE, STATE])?;
        let load = running.load(&machine.vmm, image);
        machine.load_or_kill(image, load).await?;
        Ok(machine)
    }
}

/// Takes over a Firecracker that an earlier server has started.
pub(crate) fn adopt(vmm: LaunchedProcess) -> io::Result<Machine> {
    let (machine, running) = attach(vmm)?;
    running.discard_output();
    Ok(machine)
}

/// Opens a Firecracker's folder and logs.
fn attach(vmm: LaunchedProcess) -> io::Result<(Machine, Running)> {
    let out = vmm.folder.path(vmm.record.working_folder().join(OUT));
    let running = match Running::open(&out) {
        Ok(running) => running,
        Err(error) => {
            // Without its sockets, it could never be controlled.
            vmm.process.kill();
            return Err(error);
        }
    };

    let (disk_errors, stalled) = DiskErrors::new(vmm.process.clone());
    let mut outputs = Vec::new();
    if let Ok(console) = pipe::OpenOptions::new().open_receiver(vmm.folder.path(CONSOLE)) {
        outputs.push(Output::console(console));
    }
    if let Ok(log) = pipe::OpenOptions::new().open_receiver(vmm.folder.path(LOG)) {
        outputs.push(Output::vmm_log(log, disk_errors));
    }
    let machine = Machine::new(vmm, Box::new(running.clone()), outputs, stalled);
    Ok((machine, running))
}
