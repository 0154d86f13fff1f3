//! The Firecracker driver. Every path that Firecracker is given is relative, so a snapshot loads in any folder or jail.

mod api;
mod jail;
mod running;

use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use fs_err as fs;
use rustix::fs::{CWD, Mode};
use serde_json::{Value, json};
use tokio::net::unix::pipe;
use tokio::sync::watch;

pub use self::api::connect_vsock;
use self::jail::Jail;
use self::running::Running;
use crate::image::{BASE, STATE};
use crate::launch::{self, Launched, OUT, Record};
use crate::process::Folder;
use crate::{Driver, Error, Image, KERNEL_ARGUMENTS, Machine, MachineSpec, SaveRam};

pub const NAME: &str = "firecracker";
const API_SOCKET: &str = "api.sock";
const VSOCK_SOCKET: &str = "vsock.sock";
/// Firecracker drops what does not fit this pipe, so a guest never waits for a server that has gone.
const CONSOLE: &str = "console.fifo";
const GUEST_CID: u32 = 3;
const START_PATIENCE: Duration = Duration::from_secs(30);
/// These lose vsock after a restore, or hang new connections after a pause (Firecracker's issue 5969 and PR 6100).
const FAULTY: [&str; 2] = ["1.16.0", "1.16.1"];
/// Changes with the devices, which a snapshot must find as it left them.
const LAYOUT: u32 = 1;

#[derive(Clone)]
pub struct Firecracker {
    program: PathBuf,
    jailer: Option<PathBuf>,
    version: String,
    save: SaveRam,
    /// What it needs to read, or why it cannot be confined.
    own_files: Result<Vec<PathBuf>, String>,
}

impl Firecracker {
    pub const PROGRAM: &str = "firecracker";
    pub const ADVICE: &str = "take `firecracker` and `jailer` from release 1.15.1 at \
        https://github.com/firecracker-microvm/firecracker/releases and put them on PATH; avoid 1.16.0 and 1.16.1, \
        which can lose the link to a guest after a snapshot";

    /// Checks that `program` runs and is not a version to avoid. Root needs `jailer` too, beside it or on `PATH`.
    pub fn find(program: &Path) -> Result<Self, Error> {
        let found = |program: &Path| launch::locate(program).ok_or_else(|| Error::FirecrackerMissing(program.into()));
        let program = found(program)?;
        let said = launch::ask(&program, &["--version"], None)?;
        let version = said.lines().next().unwrap_or_default().to_owned();
        if FAULTY.iter().any(|faulty| version.ends_with(&format!(" v{faulty}"))) {
            let source = io::Error::other(format!("it is {version}; {}", Self::ADVICE));
            return Err(Error::Start { program, source });
        }
        let jailer =
            || launch::locate(&program.with_file_name("jailer")).or_else(|| launch::locate(Path::new("jailer")));
        let jailer = rustix::process::geteuid().is_root().then(|| jailer().ok_or(Error::JailerMissing)).transpose()?;
        let own_files = launch::own_files(&program);
        // The jailer names the jail after the real file.
        Ok(Self { program: fs::canonicalize(program)?, jailer, version, save: SaveRam::default(), own_files })
    }

    pub fn version(&self) -> &str {
        &self.version
    }

    /// `files` are what it must read besides the drives, each with the name that it knows it by.
    fn launch(&self, spec: &MachineSpec, files: [(PathBuf, &str); 2]) -> Result<Launched, Error> {
        let folder = launch::prepare(spec)?;
        let mut record = Record::new(self, spec);
        let (mut command, reach) = match &self.jailer {
            Some(jailer) => {
                let jail = Jail::build(spec, &self.program)?;
                files.iter().try_for_each(|(file, name)| jail.lend(file, name).map(drop))?;
                let command = jail.command(jailer, &self.program, &spec.folder);
                record.jail = Some((jail.root, jail.user));
                (command, None)
            }
            None => {
                let mut reach = launch::reach(spec);
                reach.read.extend(files.iter().map(|(file, _)| file.clone()));
                let reach = self.own_files.clone().ok().map(|own| {
                    reach.read.extend(own);
                    reach
                });
                (Command::new(&self.program), reach)
            }
        };
        for (file, name) in &files {
            let _ = fs::remove_file(folder.path(name));
            match *name {
                BASE | STATE => fs::hard_link(file, folder.path(name))?,
                _ => fs::os::unix::fs::symlink(file, folder.path(name))?,
            }
        }
        let _ = rustix::fs::mkfifoat(CWD, folder.path(CONSOLE), Mode::RUSR | Mode::WUSR); // An earlier machine may have.
        command.stdout(fs::File::options().read(true).write(true).open(folder.path(CONSOLE))?.into_parts().0);
        command.args(["--api-sock", &format!("{OUT}/{API_SOCKET}"), "--level", "Error"]);
        launch::launch(command, spec, folder, record, reach)
    }

    fn boot_calls(&self, spec: &MachineSpec) -> Vec<(String, Value)> {
        // On x86-64 a reset through the keyboard controller is what ends Firecracker. Its console is an 8250 on arm64 too.
        let ours = ["console=ttyS0 reboot=k pci=off swiotlb=noforce", dormouse_link::VSOCK_ARGUMENT];
        let arguments = [KERNEL_ARGUMENTS, &ours].concat().join(" ");
        let machine = json!({
            "vcpu_count": spec.cpus,
            "mem_size_mib": spec.ram_mib,
            "track_dirty_pages": self.save == SaveRam::Changed,
        });
        let source = json!({"kernel_image_path": "vmlinux", "initrd_path": "initramfs", "boot_args": arguments});
        let mut calls = vec![("/machine-config".into(), machine), ("/boot-source".into(), source)];
        for (index, drive) in spec.drives.iter().enumerate() {
            let id = format!("drive{index}");
            // The default type of cache ignores a guest's flush.
            let body = json!({
                "drive_id": id,
                "path_on_host": drive.file,
                "is_root_device": false,
                "is_read_only": !drive.writable,
                "cache_type": if drive.writable { "Writeback" } else { "Unsafe" },
            });
            calls.push((format!("/drives/{id}"), body));
        }
        calls.push(("/vsock".into(), json!({"guest_cid": GUEST_CID, "uds_path": format!("{OUT}/{VSOCK_SOCKET}")})));
        calls.push(("/actions".into(), json!({"action_type": "InstanceStart"})));
        calls
    }
}

#[async_trait]
impl Driver for Firecracker {
    fn name(&self) -> &'static str {
        NAME
    }

    fn accelerated(&self) -> bool {
        true
    }

    fn uses_vsock(&self) -> bool {
        true
    }

    fn fingerprint(&self) -> String {
        let (host, link) = (rustix::system::uname(), dormouse_link::VERSION);
        let (ours, kernel) = (crate::series(&self.version), crate::series(&host.release().to_string_lossy()));
        format!("Firecracker {ours} on {} and Linux {kernel}, layout {LAYOUT}, link {link}", crate::host_cpu())
    }

    fn saves(&self) -> SaveRam {
        self.save
    }

    fn saving(&self, save: SaveRam) -> Arc<dyn Driver> {
        Arc::new(Self { save, ..self.clone() })
    }

    fn unconfined(&self) -> Option<String> {
        self.own_files.clone().err().filter(|_| self.jailer.is_none())
    }

    async fn start(&self, spec: &MachineSpec) -> Result<Machine, Error> {
        let files = [(spec.kernel.clone(), "vmlinux"), (spec.initramfs.clone(), "initramfs")];
        let (machine, running) = attend_with_api(self.launch(spec, files)?)?;
        let boot = async {
            // RAM starts as zeros, which is what the first diff is against.
            fs::File::create(machine.vmm.folder.path(BASE))?.set_len(spec.ram_mib << 20)?;
            running.ready().await;
            for (path, body) in self.boot_calls(spec) {
                running.call("PUT", &path, body).await?;
            }
            Ok(())
        };
        let Err(error) = machine.within(START_PATIENCE, boot).await else { return Ok(machine) };
        machine.kill().await;
        Err(Error::Start { program: self.program.clone(), source: io::Error::other(machine.explain(error)) })
    }

    async fn restore(&self, spec: &MachineSpec, image: &Image) -> Result<Machine, Error> {
        let (machine, running) =
            attend_with_api(self.launch(spec, [BASE, STATE].map(|name| (image.path(name), name)))?)?;
        let snapshot = json!({
            "snapshot_path": STATE,
            "mem_backend": {"backend_type": "File", "backend_path": BASE},
            "track_dirty_pages": self.save == SaveRam::Changed,
            "resume_vm": false,
        });
        let load = async |_: &Machine| {
            running.ready().await;
            running.call("PUT", "/snapshot/load", snapshot).await.map(drop)
        };
        machine.loaded(image, load).await
    }
}

pub(crate) fn attend(vmm: Launched) -> io::Result<Machine> {
    let (machine, running) = attend_with_api(vmm)?;
    running.discard_output();
    Ok(machine)
}

fn attend_with_api(vmm: Launched) -> io::Result<(Machine, Running)> {
    let out = Folder::open_exactly(&vmm.folder.path(vmm.record.workplace().join(OUT)));
    let running = Running(Arc::new(out.inspect_err(|_| vmm.process.kill())?));
    let console = pipe::OpenOptions::new().open_receiver(vmm.folder.path(CONSOLE)).ok();
    Ok((Machine::new(vmm, Box::new(running.clone()), console, watch::channel(false).1), running))
}
