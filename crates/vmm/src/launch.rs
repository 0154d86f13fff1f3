//! Starts a VMM's process so that it outlives the server, under its limits, and can be found again
//! whenever we crash.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use fs_err as fs;
use rustix::process::{PTracer, Resource};

use crate::cgroup::Limits;
use crate::confine::{AllowedPaths, Rules};
use crate::folder::{Folder, NATIVE, OUT, PID_FILE};
use crate::process::Process;
use crate::record::Record;
use crate::seccomp::Substitution;
use crate::spawn::{InheritedFd, Spawn};
use crate::spec::MachineSpec;
use crate::{Error, console};

/// The limit on open files, as Firecracker's jailer sets it. Firecracker makes room for as many
/// descriptors as it may have when it starts.
const MAX_FILES: u64 = 2048;

/// A VMM's process, or a container's init, that is running.
pub struct LaunchedProcess {
    pub process: Arc<Process>,
    pub folder: Arc<Folder>,
    pub record: Record,
}

/// Readies the folder for a new VM.
pub fn prepare(spec: &MachineSpec) -> io::Result<Arc<Folder>> {
    let folder = Folder::open(&spec.folder)?;
    folder.remove_runtime_files();
    // The host must never mount a disk that a VM has had, so the mark must be gone for good first.
    match fs::remove_file(folder.path(NATIVE)) {
        Ok(()) => fs::File::open(&spec.folder)?.sync_all()?,
        Err(error) if error.kind() == io::ErrorKind::NotFound => {}
        Err(error) => return Err(error),
    }
    console::rotate(&spec.folder);
    fs::create_dir(folder.path(OUT))?;
    Ok(Arc::new(folder))
}

/// The paths that any VMM needs for `spec`.
pub fn allowed_paths(spec: &MachineSpec) -> AllowedPaths {
    let mut allowed = AllowedPaths::default();
    for drive in &spec.drives {
        let path = spec.folder.join(&drive.file);
        if drive.writable {
            allowed.write.push(path);
        } else {
            allowed.read.push(path);
        }
    }
    allowed.read.push(spec.kernel.clone());
    allowed.read.push(spec.initramfs.clone());
    allowed.create_in.push(spec.folder.join(OUT));
    allowed
}

/// Starts a VMM. `inherited` holds its stdout, and any descriptors from 3 on. `allowed` is `None`
/// for a VMM that cannot be confined, or that has a jail.
#[expect(unsafe_code)]
pub fn launch(
    command: &Command,
    mut inherited: Vec<InheritedFd>,
    spec: &MachineSpec,
    folder: Arc<Folder>,
    mut record: Record,
    allowed: Option<AllowedPaths>,
) -> Result<LaunchedProcess, Error> {
    if let Some(cgroups) = &spec.cgroups {
        let inode = fs::metadata(&spec.folder)?.ino();
        record.cgroup = Some(cgroups.make(inode, Limits::of(spec.cpus, spec.ram_mib))?);
    }
    record.store(&folder)?;

    let rules = match &allowed {
        Some(allowed) if spec.confined => Rules::new(allowed)?,
        _ => None,
    };
    let substitution = match allowed.and_then(|allowed| allowed.substitute) {
        Some(path) => Some(Substitution::new(&path)?),
        None => None,
    };
    let pid_file = File::from(fs::File::create(folder.path(PID_FILE))?);
    let stdin = File::open("/dev/null")?;
    let stderr = console::new_vmm_log(&folder.own_path())?;
    inherited.push((stdin.into(), libc::STDIN_FILENO));
    inherited.push((stderr.into(), libc::STDERR_FILENO));

    let spawn = Spawn::new(command, &spec.folder, inherited, record.cgroup.as_deref())?;
    let in_child = || prepare_child(&pid_file, substitution.as_ref(), rules.as_ref());
    // SAFETY: the closure only makes system calls. It takes no lock and allocates nothing.
    let started = unsafe { spawn.start(in_child) };
    let pid = started.map_err(|source| Error::Start {
        program: command.get_program().into(),
        source,
    })?;
    tracing::debug!(pid, driver = %record.driver, landlock = rules.is_some(), "VMM started");

    if let Some(substitution) = substitution {
        tokio::task::spawn_blocking(move || {
            // The VMM's open then fails too, and the VMM says why it has ended.
            if let Err(error) = substitution.answer() {
                tracing::warn!(pid, %error, "cannot give the VMM its RAM file");
            }
        });
    }
    Ok(LaunchedProcess {
        process: Arc::new(Process::open(pid)?),
        folder,
        record,
    })
}

/// Runs between fork and exec, so it must take no lock and allocate nothing.
fn prepare_child(
    mut pid_file: &File,
    substitution: Option<&Substitution>,
    rules: Option<&Rules>,
) -> io::Result<()> {
    // In a session of its own the VMM outlives the server, and Ctrl-C at the server's terminal does
    // not reach it.
    rustix::process::setsid()?;
    // A service manager may have let the server bind low ports.
    rustix::thread::clear_ambient_capability_set()?;
    // Under Yama a later server, which is not the VMM's ancestor, could not copy its pages. Without
    // Yama this fails.
    let _ = rustix::process::set_ptracer(PTracer::Any);

    let mut files = rustix::process::getrlimit(Resource::Nofile);
    files.current = files.current.min(Some(MAX_FILES));
    rustix::process::setrlimit(Resource::Nofile, files)?;

    // The child writes its own pid, so there is no moment at which it runs and a new server would
    // not find it.
    let mut line = io::Cursor::new([b' '; 12]);
    write!(line, "{}", std::process::id())?;
    pid_file.write_all(line.get_ref())?;

    if let Some(substitution) = substitution {
        substitution.prepare_child()?;
    }
    if let Some(rules) = rules {
        rules.enforce()?;
    }
    Ok(())
}

/// The VMM that runs in the folder at `path`, if there is one. What one that has ended has left is
/// removed.
pub fn find(path: &Path, record: Record) -> io::Result<Option<LaunchedProcess>> {
    let Ok(text) = std::fs::read_to_string(path.join(PID_FILE)) else {
        return Ok(None);
    };
    let folder = Folder::open(path)?;
    let working_folder = path.join(record.working_folder());

    if let Ok(pid) = text.trim().parse()
        && let Some(process) = Process::find(pid, &[path, &working_folder])
    {
        return Ok(Some(LaunchedProcess {
            process: Arc::new(process),
            folder: Arc::new(folder),
            record,
        }));
    }
    folder.remove_runtime_files();
    Ok(None)
}
