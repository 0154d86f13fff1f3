//! Starts one process under the seal. It blocks, on a thread inside the workload.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use dormouse_link::message::{
    Channel, Failure, FailureKind, JAVA_TRUST, Reply, Spawn, Stderr, TerminalSize,
};
use rustix::pipe::PipeFlags;
use rustix::process::Pid;
use rustix::pty::OpenptFlags;
use rustix::termios::Winsize;

use super::exec::Program;
use crate::account::Account;
use crate::java;
use crate::workload::Workload;

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub struct Child {
    pub spawn: Spawn,
    /// The pid as init sees it.
    pub pid: Pid,
    /// The pid as the workload sees it.
    pub inner_pid: u32,
    /// The name of the process's cgroup. In a container it has none.
    pub job: Option<String>,
    pub ends: Ends,
}

/// Init's ends of the process's pipes or terminal.
#[derive(Default)]
pub struct Ends {
    pub input: Option<OwnedFd>,
    pub outputs: Vec<(Channel, OwnedFd)>,
    pub terminal: Option<OwnedFd>,
}

#[expect(unsafe_code)]
pub fn start(workload: &Workload, spawn: Spawn) -> Reply<Child> {
    let Some(name) = spawn.argv.first() else {
        return Err(Failure::new(FailureKind::Invalid, "the command is empty"));
    };
    let name = String::from_utf8_lossy(name).into_owned();
    let account = Account::find(&spawn.user)?;
    let cwd = working_folder(&spawn, &account)?;
    if uses_our_java_trust(&spawn) {
        // If this fails Java uses its own roots, and other programs do not care.
        let _ = java::refresh_trust();
    }

    let cannot_prepare = |error: io::Error| Failure::io(format_args!("prepare `{name}`"), &error);
    let program = program_for(&spawn, &account, &cwd).map_err(cannot_prepare)?;
    let (stdio, ends) = open_stdio(&spawn, &account).map_err(cannot_prepare)?;
    let job = workload.new_job().map_err(cannot_prepare)?;

    let in_child = || {
        workload.seal(job.as_ref())?;
        rustix::process::setsid()?;
        if spawn.terminal.is_some() {
            rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?;
        }
        account.assume()
    };
    // SAFETY: the closure only makes system calls.
    let started = unsafe { program.start(&stdio, &in_child) };

    let job = job.map(|job| job.name);
    match started {
        Ok(started) => Ok(Child {
            spawn,
            pid: started.pid,
            inner_pid: started.inner_pid.as_raw_pid().cast_unsigned(),
            job,
            ends,
        }),
        Err(error) => {
            workload.end_job(job);
            Err(cannot_run(&name, &error))
        }
    }
}

fn cannot_run(name: &str, error: &io::Error) -> Failure {
    if error.kind() == io::ErrorKind::NotFound {
        let message = format!("`{name}`: command not found");
        return Failure::new(FailureKind::NoProgram, message);
    }
    Failure::io(format_args!("run `{name}`"), error)
}

fn working_folder(spawn: &Spawn, account: &Account) -> Reply<PathBuf> {
    let folder = match &spawn.cwd {
        Some(cwd) => account.resolve(Path::new(cwd)),
        None if Path::new(&account.home).is_dir() => account.home.clone().into(),
        None => "/".into(),
    };
    if !folder.is_dir() {
        let message = format!("the working folder {} does not exist", folder.display());
        return Err(Failure::new(FailureKind::Invalid, message));
    }
    Ok(folder)
}

fn uses_our_java_trust(spawn: &Spawn) -> bool {
    let options = spawn.env.get("JAVA_TOOL_OPTIONS");
    options.is_some_and(|options| options.contains(JAVA_TRUST))
}

fn program_for(spawn: &Spawn, account: &Account, cwd: &Path) -> io::Result<Program> {
    let mut env = BTreeMap::from([
        ("PATH", DEFAULT_PATH),
        ("LANG", "C.UTF-8"),
        ("HOME", account.home.as_str()),
        ("SHELL", account.shell.as_str()),
        ("USER", account.name.as_str()),
        ("LOGNAME", account.name.as_str()),
    ]);
    for (name, value) in &spawn.env {
        env.insert(name.as_str(), value.as_str());
    }

    let search = env["PATH"];
    let argv = spawn.argv.iter().map(|word| &word[..]);
    Program::new(argv, env.into_iter(), search, cwd.as_os_str().as_bytes())
}

/// Returns the process's stdin, stdout and stderr, and init's ends of them.
fn open_stdio(spawn: &Spawn, account: &Account) -> io::Result<([OwnedFd; 3], Ends)> {
    match spawn.terminal {
        Some(size) => open_terminal(size, account),
        None => open_pipes(spawn, account),
    }
}

fn open_terminal(size: TerminalSize, account: &Account) -> io::Result<([OwnedFd; 3], Ends)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let ours = rustix::pty::openpt(flags)?;
    rustix::pty::unlockpt(&ours)?;
    resize(&ours, size)?;
    let theirs = rustix::pty::ioctl_tiocgptpeer(&ours, flags)?;
    give_to(account, &theirs)?;

    let ends = Ends {
        outputs: vec![(Channel::Terminal, ours.try_clone()?)],
        input: Some(ours.try_clone()?),
        terminal: Some(ours),
    };
    Ok(([theirs.try_clone()?, theirs.try_clone()?, theirs], ends))
}

fn open_pipes(spawn: &Spawn, account: &Account) -> io::Result<([OwnedFd; 3], Ends)> {
    let mut ends = Ends::default();
    let stdin = if spawn.stdin {
        ends.add_input(account)?
    } else {
        File::open("/dev/null")?.into()
    };
    let stdout = ends.add_output(Channel::Stdout, account)?;
    let stderr = if spawn.stderr == Stderr::Merged {
        stdout.try_clone()?
    } else {
        ends.add_output(Channel::Stderr, account)?
    };
    Ok(([stdin, stdout, stderr], ends))
}

impl Ends {
    /// Makes a pipe to the process, and returns the process's end.
    fn add_input(&mut self, account: &Account) -> io::Result<OwnedFd> {
        let (theirs, ours) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC)?;
        self.input = Some(ours);
        give_to(account, &theirs)?;
        Ok(theirs)
    }

    /// Makes a pipe from the process, and returns the process's end.
    fn add_output(&mut self, channel: Channel, account: &Account) -> io::Result<OwnedFd> {
        let (ours, theirs) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC)?;
        self.outputs.push((channel, ours));
        give_to(account, &theirs)?;
        Ok(theirs)
    }
}

/// The process's ends belong to its user, who may want to open them again as `/dev/stdout`.
fn give_to(account: &Account, end: &OwnedFd) -> io::Result<()> {
    rustix::fs::fchown(end, Some(account.uid), None)?;
    Ok(())
}

pub fn resize(terminal: &OwnedFd, size: TerminalSize) -> io::Result<()> {
    let size = Winsize {
        ws_col: size.cols,
        ws_row: size.rows,
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    Ok(rustix::termios::tcsetwinsize(terminal, size)?)
}
