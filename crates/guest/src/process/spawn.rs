//! Starts one process under the seal. It blocks, on a thread inside the workload.

use std::ffi::OsStr;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;

use dormouse_link::message::{Channel, Failure, FailureKind, Reply, Spawn, Stderr, TerminalSize};
use rustix::pipe::PipeFlags;
use rustix::pty::OpenptFlags;
use rustix::termios::Winsize;

use crate::account::Account;
use crate::workload::{Job, Workload};

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub struct Child {
    pub spawn: Spawn,
    pub handle: std::process::Child,
    pub inner_pid: u32,
    pub job: String,
    pub ends: Ends,
}

/// Init's ends of the process's pipes or terminal.
#[derive(Default)]
pub struct Ends {
    pub input: Option<OwnedFd>,
    pub outputs: Vec<(Channel, OwnedFd)>,
    pub terminal: Option<OwnedFd>,
}

pub fn start(workload: &Arc<Workload>, spawn: Spawn) -> Reply<Child> {
    let mut words = spawn.argv.iter().map(|word| OsStr::from_bytes(word));
    let mut command =
        Command::new(words.next().ok_or_else(|| Failure::new(FailureKind::Invalid, "the command is empty"))?);
    let program = command.get_program().display().to_string();
    let account = Account::find(&spawn.user)?;
    let cwd = match &spawn.cwd {
        Some(cwd) => account.resolve(Path::new(cwd)),
        None if Path::new(&account.home).is_dir() => account.home.clone().into(),
        None => "/".into(),
    };
    if !cwd.is_dir() {
        return Err(Failure::new(FailureKind::Invalid, format!("the working folder {} does not exist", cwd.display())));
    }

    command.args(words).current_dir(cwd).env_clear();
    command.envs([("PATH", PATH), ("LANG", "C.UTF-8"), ("HOME", &account.home), ("SHELL", &account.shell)]);
    command.envs([("USER", &account.name), ("LOGNAME", &account.name)]).envs(&spawn.env);

    let prepared = connect(&mut command, &spawn, &account).and_then(|ends| Ok((ends, workload.new_job()?)));
    let (ends, job) = prepared.map_err(|error| Failure::io(format_args!("prepare `{program}`"), &error))?;
    let name = job.name.clone();
    seal(&mut command, workload.clone(), job, account, spawn.terminal.is_some());
    let started = command.spawn().and_then(|handle| Ok((workload.inner_pid(handle.id())?, handle)));
    match started {
        Ok((inner_pid, handle)) => Ok(Child { spawn, handle, inner_pid, job: name, ends }),
        Err(error) => {
            workload.end_job(name);
            Err(match error.kind() {
                io::ErrorKind::NotFound => {
                    Failure::new(FailureKind::NoProgram, format!("`{program}`: command not found"))
                }
                _ => Failure::io(format_args!("run `{program}`"), &error),
            })
        }
    }
}

#[expect(unsafe_code)]
fn seal(command: &mut Command, workload: Arc<Workload>, job: Job, account: Account, terminal: bool) {
    let enter = move || {
        workload.seal(&job)?;
        rustix::process::setsid()?;
        if terminal {
            rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?;
        }
        account.assume()
    };
    // SAFETY: between fork and exec the closure only makes system calls. It takes no lock and allocates nothing.
    unsafe { command.pre_exec(enter) };
}

/// The far ends belong to the user, who may want to open them again as `/dev/stdout`.
fn connect(command: &mut Command, spawn: &Spawn, account: &Account) -> io::Result<Ends> {
    let give = |fd: OwnedFd| rustix::fs::fchown(&fd, Some(account.uid), None).map(|()| fd);
    if let Some(size) = spawn.terminal {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let near = rustix::pty::openpt(flags)?;
        rustix::pty::unlockpt(&near)?;
        resize(&near, size)?;
        let far = give(rustix::pty::ioctl_tiocgptpeer(&near, flags)?)?;
        command.stdin(far.try_clone()?).stdout(far.try_clone()?).stderr(far);
        let outputs = vec![(Channel::Terminal, near.try_clone()?)];
        return Ok(Ends { input: Some(near.try_clone()?), outputs, terminal: Some(near) });
    }

    let mut ends = Ends::default();
    command.stdin(Stdio::null());
    if spawn.stdin {
        let (far, near) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC)?;
        command.stdin(give(far)?);
        ends.input = Some(near);
    }
    let mut output = |channel| {
        let (near, far) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC)?;
        ends.outputs.push((channel, near));
        give(far)
    };
    let stdout = output(Channel::Stdout)?;
    let stderr = if spawn.stderr == Stderr::Merged { stdout.try_clone()? } else { output(Channel::Stderr)? };
    command.stdout(stdout).stderr(stderr);
    Ok(ends)
}

pub fn resize(terminal: &OwnedFd, size: TerminalSize) -> io::Result<()> {
    let size = Winsize { ws_col: size.cols, ws_row: size.rows, ws_xpixel: 0, ws_ypixel: 0 };
    Ok(rustix::termios::tcsetwinsize(terminal, size)?)
}
