//! The Firecracker driver. Every path that Firecracker is given is relative, so a snapshot loads in any folder or jail.

mod api;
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
use fs_err as fs;
use rustix::fs::{CWD, Mode};
use serde_json::{Value, json};
use tokio::net::unix::pipe;

use self::jail::Jail;
use self::running::Running;
use crate::console::Output;
use crate::disk_errors::DiskErrors;
use crate::launch::{self, Launched, OUT, Record};
use crate::process::Folder;
use crate::ram::{self, BASE, PAGES, STATE};
use crate::{
    Driver, Error, Fingerprint, Image, KERNEL_ARGUMENTS, Machine, MachineSpec, SaveRam, blocking,
    fingerprint,
};

pub const NAME: &str = "firecracker";
const KERNEL: &str = "vmlinux";
const INITRAMFS: &str = "initramfs";
const API_SOCKET: &str = "api.sock";
const VSOCK_SOCKET: &str = "vsock.sock";
/// Firecracker drops what does not fit these pipes, so a guest never waits for a server that has gone.
const CONSOLE: &str = "console.fifo";
const LOG: &str = "log.fifo";
const MAX_CPUS: u32 = 32;
const GUEST_CID: u32 = 3;
const START_PATIENCE: Duration = Duration::from_secs(30);
/// Changes when older snapshots can no longer be loaded. Each names its own devices, so a new device needs no change.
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
    pub const RECOMMENDED: &str = version::RECOMMENDED;

    /// Checks that `program` runs and is not a version to avoid. Root needs `jailer` too, beside it or on `PATH`.
    pub fn find(program: &Path) -> Result<Self, Error> {
        let found = |program: &Path| {
            launch::locate(program).ok_or_else(|| Error::FirecrackerMissing(program.into()))
        };
        let program = found(program)?;
        let said = launch::ask(&program, &["--version"], None)?;
        let version = said.lines().next().unwrap_or_default().to_owned();
        if let Some(fault) = version::fault(&version) {
            return Err(Error::FirecrackerFaulty {
                program,
                version,
                fault,
            });
        }
        let jailer = || {
            launch::locate(&program.with_file_name("jailer"))
                .or_else(|| launch::locate(Path::new("jailer")))
        };
        let jailer = rustix::process::geteuid()
            .is_root()
            .then(|| jailer().ok_or(Error::JailerMissing))
            .transpose()?;
        let own_files = launch::own_files(&program);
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
    pub fn check_release(version: &str) -> Result<(), String> {
        version::check_release(version)
    }

    pub fn version(&self) -> &str {
        &self.version
    }

    /// `files` are what it must read besides the drives. They are in its `folder`, under the names that it knows.
    fn launch(
        &self,
        spec: &MachineSpec,
        folder: Arc<Folder>,
        mut record: Record,
        files: [&str; 2],
    ) -> Result<(Machine, Running), Error> {
        for pipe in [CONSOLE, LOG] {
            let _ = rustix::fs::mkfifoat(CWD, folder.path(pipe), Mode::RUSR | Mode::WUSR); // An earlier machine may have.
        }
        let mut reach = None;
        let mut command = match &self.jailer {
            Some(jailer) => {
                let jail = Jail::build(spec, &self.program)?;
                for name in files {
                    jail.lend(&fs::canonicalize(spec.folder.join(name))?, name)?;
                }
                jail.give(&folder.path(LOG), LOG)?;
                let command = jail.command(jailer, &self.program, &spec.folder);
                record.jail = Some((jail.root, jail.user));
                command
            }
            None => {
                if let Ok(own_files) = &self.own_files {
                    let reach = reach.insert(launch::reach(spec));
                    reach.read.extend(
                        own_files
                            .iter()
                            .cloned()
                            .chain(files.map(|name| spec.folder.join(name))),
                    );
                    reach.write.push(spec.folder.join(LOG));
                }
                Command::new(&self.program)
            }
        };
        let console = fs::File::options()
            .read(true)
            .write(true)
            .open(folder.path(CONSOLE))?
            .into_parts()
            .0;
        let inherited = vec![(console.into(), libc::STDOUT_FILENO)];
        command.args([
            "--api-sock",
            &format!("{OUT}/{API_SOCKET}"),
            "--log-path",
            LOG,
            "--level",
            "Error",
        ]);
        Ok(attend_with_api(launch::launch(
            &command, inherited, spec, folder, record, reach,
        )?)?)
    }

    fn boot_calls(&self, spec: &MachineSpec) -> Vec<(String, Value)> {
        // On x86-64 a reset through the keyboard controller is what ends Firecracker. Its console is an 8250 on arm64 too.
        let ours = [
            "console=ttyS0 reboot=k pci=off swiotlb=noforce",
            // This driver would run ACPI's interpreter at every wake to say that there has been one, which init knows.
            "initcall_blacklist=ged_driver_init",
            dormouse_link::VSOCK_ARGUMENT,
            dormouse_link::RETRY_WRITES_ARGUMENT,
        ];
        let arguments = [KERNEL_ARGUMENTS, &ours].concat().join(" ");
        let machine = json!({
            "vcpu_count": spec.cpus,
            "mem_size_mib": spec.ram_mib,
            "track_dirty_pages": self.save == SaveRam::Changed,
        });
        let source =
            json!({"kernel_image_path": KERNEL, "initrd_path": INITRAMFS, "boot_args": arguments});
        let mut calls = vec![
            ("/machine-config".into(), machine),
            ("/boot-source".into(), source),
        ];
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
        calls.push((
            "/vsock".into(),
            json!({"guest_cid": GUEST_CID, "uds_path": format!("{OUT}/{VSOCK_SOCKET}")}),
        ));
        // RAM that the guest frees goes back to the host, and so is not saved. The balloon itself is never inflated.
        let balloon =
            json!({"amount_mib": 0, "deflate_on_oom": false, "free_page_reporting": true});
        calls.push(("/balloon".into(), balloon));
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

    fn max_cpus(&self) -> u32 {
        MAX_CPUS
    }

    fn fingerprint(&self) -> Fingerprint {
        let name = format!(
            "Firecracker {series} on {cpu} and Linux {kernel}, layout {LAYOUT}, link {link}",
            series = crate::series(&self.version),
            cpu = fingerprint::cpu_model(),
            kernel = crate::series(&rustix::system::uname().release().to_string_lossy()),
            link = dormouse_link::VERSION,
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
        self.own_files
            .clone()
            .err()
            .filter(|_| self.jailer.is_none())
    }

    async fn start(&self, spec: &MachineSpec) -> Result<Machine, Error> {
        let folder = launch::prepare(spec)?;
        for (name, file) in [(KERNEL, &spec.kernel), (INITRAMFS, &spec.initramfs)] {
            let _ = fs::remove_file(folder.path(name)); // An earlier boot's.
            fs::os::unix::fs::symlink(file, folder.path(name))?;
        }
        // RAM starts as zeros, which is what the first diff is against.
        fs::File::create(folder.path(BASE))?.set_len(spec.ram_mib << 20)?;
        let (machine, running) =
            self.launch(spec, folder, Record::new(self, spec), [KERNEL, INITRAMFS])?;
        let boot = async {
            for (path, body) in self.boot_calls(spec) {
                running.call_when_ready("PUT", &path, body).await?;
            }
            Ok(())
        };
        let Err(error) = machine.within(START_PATIENCE, boot).await else {
            return Ok(machine);
        };
        machine.kill().await;
        Err(Error::Start {
            program: self.program.clone(),
            source: io::Error::other(machine.explain(error)),
        })
    }

    async fn restore(&self, spec: &MachineSpec, image: &Image) -> Result<Machine, Error> {
        let folder = launch::prepare(spec)?;
        let maps_base = ram::can_reach_children();
        let owns_base = fs::metadata(image.path(BASE))?.nlink() == 1;
        fs::hard_link(image.path(STATE), folder.path(STATE))?;
        if image.has(PAGES) && !maps_base {
            let (base, pages, merged) = (image.path(BASE), image.path(PAGES), folder.path(BASE));
            blocking(move || ram::merge(&base, &pages, &merged)).await?;
        } else {
            fs::hard_link(image.path(BASE), folder.path(BASE))?;
        }
        let record = Record {
            maps_base,
            owns_base,
            ..Record::new(self, spec)
        };
        let (machine, running) = self.launch(spec, folder, record, [BASE, STATE])?;
        machine
            .loaded(image, async |machine| {
                running.load(&machine.vmm, image).await
            })
            .await
    }
}

/// A line of a VMM's log, without the time and thread that Firecracker puts first. `None` for one that tells nothing.
pub(crate) fn message_of(line: &str) -> Option<&str> {
    let is_dated = line.starts_with(|first: char| first.is_ascii_digit());
    let message = match line.split_once("] ") {
        Some((_, message)) if is_dated => message,
        _ => line,
    };
    // Each save of the state alone ends with this refusal.
    (!message.contains(running::STATE_ALONE)).then_some(message)
}

pub(crate) fn attend(vmm: Launched) -> io::Result<Machine> {
    let (machine, running) = attend_with_api(vmm)?;
    running.discard_output();
    Ok(machine)
}

fn attend_with_api(vmm: Launched) -> io::Result<(Machine, Running)> {
    let out = Folder::open_exactly(&vmm.folder.path(vmm.record.workplace().join(OUT)));
    let running = Running(Arc::new(out.inspect_err(|_| vmm.process.kill())?));
    let open = |name| {
        pipe::OpenOptions::new()
            .open_receiver(vmm.folder.path(name))
            .ok()
    };
    let (disk_errors, stalled) = DiskErrors::of(vmm.process.clone());
    let console = open(CONSOLE).map(Output::console);
    let log = open(LOG).map(|log| Output::vmm_log(log, disk_errors));
    let outputs = console.into_iter().chain(log).collect();
    Ok((
        Machine::new(vmm, Box::new(running.clone()), outputs, stalled),
        running,
    ))
}
