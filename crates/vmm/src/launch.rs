//! Starts a VMM's process so that it outlives the server, under its limits, and can be found again whenever we crash.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use fs_err as fs;
use rustix::process::{PTracer, Resource, Rlimit};
use serde::{Deserialize, Serialize};

use crate::confine::{Reach, Rules};
use crate::process::{Folder, Process};
use crate::seccomp::Substitution;
use crate::spawn::{Inherited, Spawn};
use crate::{Driver, Error, Fingerprint, Limits, MachineSpec, SaveRam, console, ram};

pub const PID_FILE: &str = "vmm.pid";
/// runc writes this and renames it, and refuses to start if one is left from a crash or a full disk.
const RUNCS_PID_FILE: &str = ".vmm.pid";
const RECORD: &str = "vmm.json";
/// For Firecracker: where it has mapped its guest's RAM.
pub const MAPPING: &str = "mapping.json";
/// The one folder that a VMM may make files in.
pub const OUT: &str = "out";
pub const JAIL: &str = "jail";
/// As Firecracker's jailer sets it. Firecracker makes room for as many descriptors as it may have when it starts.
const MAX_FILES: u64 = 2048;

/// What a later server must know of a running machine. One that has no record is a QEMU whose RAM cannot be saved.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    pub driver: String,
    /// The two parts of its [`Fingerprint`].
    pub fingerprint: Option<String>,
    pub features: BTreeSet<String>,
    pub ram_mib: u64,
    pub save: SaveRam,
    /// For Firecracker: whether the base in its folder is the file that it maps, and its own pages are ours to copy.
    pub maps_base: bool,
    /// For Firecracker: whether no other image had that base when it was loaded.
    pub owns_base: bool,
    /// Where it runs, relative to the machine's folder, and as whom, if it is in a jail.
    pub jail: Option<(PathBuf, u32)>,
    pub cgroup: Option<PathBuf>,
    pub container: Option<crate::container::Traces>,
}

impl Record {
    pub fn new(driver: &dyn Driver, spec: &MachineSpec) -> Self {
        let Fingerprint { name, features } = driver.fingerprint();
        Self {
            driver: driver.name().into(),
            fingerprint: Some(name),
            features,
            ram_mib: spec.ram_mib,
            save: driver.saves(),
            ..Self::default()
        }
    }

    pub fn fingerprint(&self) -> Fingerprint {
        Fingerprint {
            name: self.fingerprint.clone().unwrap_or_default(),
            features: self.features.clone(),
        }
    }

    /// For Firecracker: whether it counts the pages that the guest writes, which slows the guest.
    pub fn tracks_dirty_pages(&self) -> bool {
        self.save == SaveRam::Changed && !self.maps_base
    }

    pub fn read(folder: &Path) -> Self {
        std::fs::read(folder.join(RECORD))
            .ok()
            .and_then(|text| serde_json::from_slice(&text).ok())
            .unwrap_or_default()
    }

    pub fn store(&self, folder: &Folder) -> io::Result<()> {
        fs::write(folder.path(RECORD), serde_json::to_vec(self)?)
    }

    pub fn workplace(&self) -> &Path {
        self.jail.as_ref().map_or(Path::new(""), |(root, _)| root)
    }
}

pub struct Launched {
    pub process: Arc<Process>,
    pub folder: Arc<Folder>,
    pub record: Record,
}

/// Removes what a machine that has ended needs no more.
pub fn tidy(folder: &Folder) {
    for name in [
        PID_FILE,
        RUNCS_PID_FILE,
        RECORD,
        MAPPING,
        ram::BASE,
        ram::STATE,
    ] {
        let _ = fs::remove_file(folder.path(name));
    }
    for name in [OUT, JAIL] {
        let _ = fs::remove_dir_all(folder.path(name));
    }
}

/// Readies the folder for a new VM.
pub fn prepare(spec: &MachineSpec) -> io::Result<Arc<Folder>> {
    let folder = Folder::open(&spec.folder)?;
    tidy(&folder);
    match fs::remove_file(folder.path(crate::NATIVE)) {
        Ok(()) => fs::File::open(&spec.folder)?.sync_all()?,
        Err(error) if error.kind() == io::ErrorKind::NotFound => {}
        Err(error) => return Err(error),
    }
    console::begin(&spec.folder);
    fs::create_dir(folder.path(OUT))?;
    Ok(Arc::new(folder))
}

/// What any VMM needs for `spec`.
pub fn reach(spec: &MachineSpec) -> Reach {
    let drives = |writable| {
        spec.drives
            .iter()
            .filter(move |drive| drive.writable == writable)
            .map(|drive| spec.folder.join(&drive.file))
    };
    Reach {
        read: drives(false)
            .chain([spec.kernel.clone(), spec.initramfs.clone()])
            .collect(),
        write: drives(true).collect(),
        fill: vec![spec.folder.join(OUT)],
        substitute: None,
    }
}

/// `inherited` holds its stdout, and any descriptors from 3 on.
#[expect(unsafe_code)]
pub fn launch(
    command: &Command,
    mut inherited: Vec<Inherited>,
    spec: &MachineSpec,
    folder: Arc<Folder>,
    mut record: Record,
    reach: Option<Reach>,
) -> Result<Launched, Error> {
    if let Some(cgroups) = &spec.cgroups {
        let name = fs::metadata(&spec.folder)?.ino();
        record.cgroup = Some(cgroups.make(name, Limits::of(spec.cpus, spec.ram_mib))?);
    }
    record.store(&folder)?;
    let rules = match &reach {
        Some(reach) if spec.confined => Rules::new(reach)?,
        _ => None,
    };
    let substitution = reach
        .and_then(|reach| reach.substitute)
        .as_deref()
        .map(Substitution::new)
        .transpose()?;
    let pid_file = fs::File::create(folder.path(PID_FILE))?.into_parts().0;
    inherited.push((std::fs::File::open("/dev/null")?.into(), libc::STDIN_FILENO));
    inherited.push((
        console::new_vmm_log(&folder.path(""))?.into(),
        libc::STDERR_FILENO,
    ));

    let prepare = || {
        // In a session of its own it outlives the server, and Ctrl-C at the server's terminal does not reach it.
        rustix::process::setsid()?;
        // A service manager may have let the server bind low ports.
        rustix::thread::clear_ambient_capability_set()?;
        // Under Yama a later server, which is not its ancestor, could not copy its pages. Without Yama this fails.
        let _ = rustix::process::set_ptracer(PTracer::Any);
        let files = rustix::process::getrlimit(Resource::Nofile);
        rustix::process::setrlimit(
            Resource::Nofile,
            Rlimit {
                current: files.current.min(Some(MAX_FILES)),
                ..files
            },
        )?;
        // It names itself, so there is no moment at which it runs and a new server would not find it.
        let mut line = io::Cursor::new([b' '; 12]);
        write!(line, "{}", std::process::id())?;
        (&pid_file).write_all(line.get_ref())?;
        substitution
            .iter()
            .try_for_each(Substitution::prepare_child)?;
        rules.iter().try_for_each(Rules::enforce)
    };
    let spawn = Spawn::new(command, &spec.folder, inherited, record.cgroup.as_deref())?;
    // SAFETY: the closure only makes system calls. It takes no lock and allocates nothing.
    let started = unsafe { spawn.start(prepare) };
    let pid = started.map_err(|source| Error::Start {
        program: command.get_program().into(),
        source,
    })?;
    if let Some(substitution) = substitution {
        // If this fails, so does the VMM's open, and the VMM says why it has ended.
        tokio::task::spawn_blocking(|| substitution.answer());
    }
    Ok(Launched {
        process: Arc::new(Process::open(pid)?),
        folder,
        record,
    })
}

pub fn find(path: &Path, record: Record) -> io::Result<Option<Launched>> {
    let Ok(pid) = std::fs::read_to_string(path.join(PID_FILE)) else {
        return Ok(None);
    };
    let folder = Folder::open(path)?;
    let Some(process) = Process::find(&pid, &[path, &path.join(record.workplace())]) else {
        tidy(&folder);
        return Ok(None);
    };
    Ok(Some(Launched {
        process: Arc::new(process),
        folder: Arc::new(folder),
        record,
    }))
}

/// The file that running `program` would run.
pub fn locate(program: &Path) -> Option<PathBuf> {
    let folders = std::env::var_os("PATH")
        .filter(|_| program.components().count() == 1)
        .unwrap_or_default();
    std::env::split_paths(&folders)
        .map(|folder| folder.join(program))
        .find(|path| path.is_file())
}

/// What `program` prints when it is asked something, within `reach` if there is one.
#[expect(unsafe_code)]
pub fn ask(program: &Path, arguments: &[&str], reach: Option<&Reach>) -> Result<String, Error> {
    let mut command = Command::new(program);
    if let Some(rules) = reach.map(Rules::new).transpose()?.flatten() {
        // SAFETY: `enforce` is made for use between fork and exec.
        unsafe { command.pre_exec(move || rules.enforce()) };
    }
    let failed = |source| Error::Start {
        program: program.to_owned(),
        source,
    };
    let output = command.args(arguments).output().map_err(failed)?;
    match output.status.success() {
        true => Ok(String::from_utf8_lossy(&output.stdout).into_owned()),
        false => Err(failed(io::Error::other(
            String::from_utf8_lossy(&output.stderr).trim().to_owned(),
        ))),
    }
}

/// The files that make up `program`, or why it cannot be confined to them.
pub fn own_files(program: &Path) -> Result<Vec<PathBuf>, String> {
    if crate::landlock_version().is_none() {
        return Err("the kernel has no Landlock".into());
    }
    let mut start = [0; 2];
    if fs::File::open(program)
        .and_then(|mut file| io::Read::read_exact(&mut file, &mut start))
        .is_ok()
        && start == *b"#!"
    {
        return Err(format!(
            "{} is a script, which may need any file",
            program.display()
        ));
    }
    let real = fs::canonicalize(program).map_err(|error| error.to_string())?;
    let prefix = real.ancestors().nth(2).unwrap_or(&real);
    let read = vec![prefix.join("lib"), prefix.join("lib64"), real.clone()];
    let reach = Reach {
        read,
        ..Reach::default()
    };
    match ask(program, &["--version"], Some(&reach)) {
        Ok(_) => Ok(reach.read),
        Err(_) => Err(format!(
            "{} needs files outside the usual folders",
            program.display()
        )),
    }
}
