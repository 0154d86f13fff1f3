//! Starts one process under the seal. It blocks, on a thread inside the workload.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use dormouse_link::message::{
    Channel, Failure, FailureKind, JAVA_TRUST, Reply, Spawn, Stderr, TerminalSize,
};
use rustix::pipe::PipeFlags;
use rustix::process::Pid;
use rustix::pty::OpenptFlags;
use rustix::termios::Winsize;

use super::exec::Program;
use crate::account::Account;
use crate::workload::Workload;

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub struct Child {
    pub spawn: Spawn,
    pub pid: Pid,
    pub inner_pid: u32,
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
    let name = spawn
        .argv
        .first()
        .ok_or_else(|| Failure::new(FailureKind::Invalid, "the command is empty"))?;
    let name = String::from_utf8_lossy(name).into_owned();
    let account = Account::find(&spawn.user)?;
    let cwd = match &spawn.cwd {
        Some(cwd) => account.resolve(Path::new(cwd)),
        None if Path::new(&account.home).is_dir() => account.home.clone().into(),
        None => "/".into(),
    };
    if !cwd.is_dir() {
        return Err(Failure::new(
            FailureKind::Invalid,
            format!("the working folder {} does not exist", cwd.display()),
        ));
    }

    if spawn
        .env
        .get("JAVA_TOOL_OPTIONS")
        .is_some_and(|options| options.contains(JAVA_TRUST))
    {
        let _ = crate::java::refresh_trust(); // Java then uses its own roots, and other programs do not care.
    }

    let ours = [
        ("PATH", PATH),
        ("LANG", "C.UTF-8"),
        ("HOME", &account.home),
        ("SHELL", &account.shell),
    ];
    let ours = ours
        .into_iter()
        .chain([("USER", &*account.name), ("LOGNAME", &account.name)]);
    let env: BTreeMap<_, _> = ours
        .chain(spawn.env.iter().map(|(name, value)| (&**name, &**value)))
        .collect();
    let prepare = || {
        let argv = spawn.argv.iter().map(|word| &word[..]);
        let program = Program::new(
            argv,
            env.clone().into_iter(),
            env["PATH"],
            cwd.as_os_str().as_bytes(),
        )?;
        Ok((program, connect(&spawn, &account)?, workload.new_job()?))
    };
    let (program, (stdio, ends), job) =
        prepare().map_err(|error| Failure::io(format_args!("prepare `{name}`"), &error))?;
    let seal = || {
        workload.seal(job.as_ref())?;
        rustix::process::setsid()?;
        if spawn.terminal.is_some() {
            rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?;
        }
        account.assume()
    };
    // SAFETY: the closure only makes system calls.
    match unsafe { program.start(&stdio, &seal) } {
        Ok((pid, inner)) => Ok(Child {
            spawn,
            pid,
            inner_pid: inner.as_raw_pid().cast_unsigned(),
            job: job.map(|job| job.name),
            ends,
        }),
        Err(error) => {
            workload.end_job(job.map(|job| job.name));
            Err(match error.kind() {
                io::ErrorKind::NotFound => Failure::new(
                    FailureKind::NoProgram,
                    format!("`{name}`: command not found"),
                ),
                _ => Failure::io(format_args!("run `{name}`"), &error),
            })
        }
    }
}

/// The process's ends, and init's. The first belong to the user, who may want to open them again as `/dev/stdout`.
fn connect(spawn: &Spawn, account: &Account) -> io::Result<([OwnedFd; 3], Ends)> {
    let give = |fd: OwnedFd| rustix::fs::fchown(&fd, Some(account.uid), None).map(|()| fd);
    if let Some(size) = spawn.terminal {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let near = rustix::pty::openpt(flags)?;
        rustix::pty::unlockpt(&near)?;
        resize(&near, size)?;
        let far = give(rustix::pty::ioctl_tiocgptpeer(&near, flags)?)?;
        let outputs = vec![(Channel::Terminal, near.try_clone()?)];
        let ends = Ends {
            input: Some(near.try_clone()?),
            outputs,
            terminal: Some(near),
        };
        return Ok(([far.try_clone()?, far.try_clone()?, far], ends));
    }

    let mut ends = Ends::default();
    let stdin = if spawn.stdin {
        let (far, near) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC)?;
        ends.input = Some(near);
        give(far)?
    } else {
        File::open("/dev/null")?.into()
    };
    let mut output = |channel| {
        let (near, far) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC)?;
        ends.outputs.push((channel, near));
        give(far)
    };
    let stdout = output(Channel::Stdout)?;
    let stderr = if spawn.stderr == Stderr::Merged {
        stdout.try_clone()?
    } else {
        output(Channel::Stderr)?
    };
    Ok(([stdin, stdout, stderr], ends))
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
