//! Starts a program that is inside its cgroup from its first instruction.
//!
//! `std::process` can only move it there afterwards, and a move waits some 15 ms for the kernel's
//! other CPUs.

use std::convert::Infallible;
use std::ffi::{CString, c_char};
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Command;

use rustix::process::{Pid, WaitOptions};

/// Above every number that a child is given, so that giving it one closes none that is still
/// needed.
const FIRST_SPARE_FD: RawFd = 16;
const CLONE_INTO_CGROUP: u64 = 1 << 33;

/// A descriptor, and the number under which the child has it.
pub type InheritedFd = (OwnedFd, RawFd);

/// All that the child uses. It is made beforehand, since the child may not allocate.
pub struct Spawn {
    argv: Vec<CString>,
    env: Vec<CString>,
    folder: OwnedFd,
    inherited: Vec<InheritedFd>,
    cgroup: Option<Cgroup>,
}

struct Cgroup {
    folder: std::fs::File,
    procs: std::fs::File,
}

/// The kernel's `struct clone_args`.
#[repr(C)]
#[derive(Default)]
struct CloneArgs {
    flags: u64,
    pidfd_and_tids: [u64; 3],
    exit_signal: u64,
    stack_tls_and_set_tid: [u64; 5],
    cgroup: u64,
}

/// Which side of a fork the caller is on.
enum Forked {
    Parent { child: Pid },
    Child { is_in_cgroup: bool },
}

impl Forked {
    /// `pid` is what the system call has returned, and is not negative.
    fn new(pid: i32, is_in_cgroup: bool) -> Self {
        match Pid::from_raw(pid) {
            Some(child) => Self::Parent { child },
            None => Self::Child { is_in_cgroup },
        }
    }
}

impl Spawn {
    /// Prepares to run `command` in `folder`. Only its program, which is a path, and its arguments
    /// are used. The environment is only `PATH`.
    pub fn new(
        command: &Command,
        folder: &Path,
        inherited: Vec<InheritedFd>,
        cgroup: Option<&Path>,
    ) -> io::Result<Self> {
        let mut argv = vec![CString::new(command.get_program().as_bytes())?];
        for argument in command.get_args() {
            argv.push(CString::new(argument.as_bytes())?);
        }
        let mut env = Vec::new();
        if let Some(path) = std::env::var_os("PATH") {
            env.push(CString::new([b"PATH=", path.as_bytes()].concat())?);
        }

        let folder = std::fs::File::from(fs_err::File::open(folder)?);
        let mut moved = Vec::new();
        for (fd, number) in inherited {
            moved.push((move_to_spare_fd(fd)?, number));
        }
        Ok(Self {
            argv,
            env,
            folder: folder.into(),
            inherited: moved,
            cgroup: cgroup.map(Cgroup::open).transpose()?,
        })
    }

    /// Starts the program, and returns its pid once it is running.
    ///
    /// # Safety
    /// `prepare` runs in the child. It must only make system calls: no lock, no allocation and no
    /// panic.
    #[expect(unsafe_code)]
    pub unsafe fn start(&self, prepare: impl Fn() -> io::Result<()>) -> io::Result<u32> {
        let argv = null_terminated(&self.argv);
        let env = null_terminated(&self.env);
        // The exec closes this pipe, so anything that comes through it is the number of an error.
        let (mut error_reader, error_writer) = io::pipe()?;
        let mut error_writer = std::fs::File::from(move_to_spare_fd(error_writer.into())?);

        // SAFETY: the child only makes system calls, and then replaces or ends itself.
        let forked = unsafe { self.fork() }?;
        let child = match forked {
            Forked::Parent { child } => child,
            Forked::Child { is_in_cgroup } => {
                let Err(error) = self.become_program(is_in_cgroup, prepare, &argv, &env);
                let code = error.raw_os_error().unwrap_or(libc::EINVAL);
                let _ = error_writer.write_all(&code.to_ne_bytes());
                // SAFETY: it ends the child without running anything of the parent's.
                unsafe { libc::_exit(1) }
            }
        };

        drop(error_writer);
        let mut code = [0; 4];
        let has_failed = error_reader.read_exact(&mut code).is_ok();
        if has_failed {
            rustix::process::waitpid(Some(child), WaitOptions::empty())?;
            return Err(io::Error::from_raw_os_error(i32::from_ne_bytes(code)));
        }
        Ok(child.as_raw_pid().cast_unsigned())
    }

    /// Forks, straight into the cgroup if the kernel allows that.
    ///
    /// # Safety
    /// The child has only this thread, so it may use no lock that another could have held.
    #[expect(unsafe_code)]
    unsafe fn fork(&self) -> io::Result<Forked> {
        if let Some(cgroup) = &self.cgroup {
            let arguments = CloneArgs {
                flags: CLONE_INTO_CGROUP,
                exit_signal: libc::SIGCHLD.cast_unsigned().into(),
                cgroup: cgroup.folder.as_raw_fd().cast_unsigned().into(),
                ..CloneArgs::default()
            };
            // SAFETY: with no stack and no shared memory this is a fork, and it only reads its
            // arguments.
            let pid = unsafe {
                libc::syscall(
                    libc::SYS_clone3,
                    &raw const arguments,
                    size_of::<CloneArgs>(),
                )
            };
            // Linux before 5.7 refuses it, and so do the seccomp filters of container engines.
            if let Ok(pid @ 0..) = i32::try_from(pid) {
                let is_in_cgroup = true;
                return Ok(Forked::new(pid, is_in_cgroup));
            }
        }
        // SAFETY: as the caller has promised.
        let pid = unsafe { libc::fork() };
        if pid < 0 {
            return Err(io::Error::last_os_error());
        }
        let is_in_cgroup = false;
        Ok(Forked::new(pid, is_in_cgroup))
    }

    /// Runs in the child, and returns only if it fails.
    #[expect(unsafe_code)]
    fn become_program(
        &self,
        is_in_cgroup: bool,
        prepare: impl Fn() -> io::Result<()>,
        argv: &[*const c_char],
        env: &[*const c_char],
    ) -> io::Result<Infallible> {
        if !is_in_cgroup && let Some(cgroup) = &self.cgroup {
            (&cgroup.procs).write_all(b"0")?;
        }
        rustix::process::fchdir(&self.folder)?;
        prepare()?;
        for (fd, number) in &self.inherited {
            // SAFETY: this may close a descriptor that something of the parent's owns, but none is
            // used again.
            if unsafe { libc::dup2(fd.as_raw_fd(), *number) } < 0 {
                return Err(io::Error::last_os_error());
            }
        }
        // SAFETY: the first call installs no handler; Rust has every program ignore that signal.
        // The lists are of C strings that are alive, and end in null.
        unsafe {
            libc::signal(libc::SIGPIPE, libc::SIG_DFL);
            libc::execve(argv[0], argv.as_ptr(), env.as_ptr());
        }
        Err(io::Error::last_os_error())
    }
}

/// A list as `execve` takes it. Its pointers are good for as long as `texts` is.
fn null_terminated(texts: &[CString]) -> Vec<*const c_char> {
    let pointers = texts.iter().map(|text| text.as_ptr());
    pointers.chain([std::ptr::null()]).collect()
}

fn move_to_spare_fd(fd: OwnedFd) -> io::Result<OwnedFd> {
    Ok(rustix::io::fcntl_dupfd_cloexec(fd, FIRST_SPARE_FD)?)
}

impl Cgroup {
    fn open(path: &Path) -> io::Result<Self> {
        let folder = fs_err::File::open(path)?;
        let procs = fs_err::File::options()
            .write(true)
            .open(path.join("cgroup.procs"))?;
        Ok(Self {
            folder: folder.into(),
            procs: procs.into(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[expect(unsafe_code)]
    fn start(command: &Command, folder: &Path, inherited: Vec<InheritedFd>) -> io::Result<u32> {
        // SAFETY: the closure does nothing.
        unsafe { Spawn::new(command, folder, inherited, None)?.start(|| Ok(())) }
    }

    /// Runs `echo WORDS` in `folder`, onto a pipe that it inherits as descriptor 3. Returns the
    /// child's pid and what it has written.
    fn echo(words: &str, folder: &Path) -> (u32, String) {
        let (output, pipe) = io::pipe().unwrap();
        let mut command = Command::new("/bin/sh");
        command.arg("-c").arg(format!("echo {words} >&3"));
        let pid = start(&command, folder, vec![(pipe.into(), 3)]).unwrap();
        (pid, io::read_to_string(output).unwrap())
    }

    #[test]
    fn the_returned_pid_is_the_programs() {
        let (pid, output) = echo("$$", Path::new("/"));
        assert_eq!(output, format!("{pid}\n"));
    }

    #[test]
    fn a_child_runs_in_its_folder() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("file"), "").unwrap();
        let (_, output) = echo("*", folder.path());
        assert_eq!(output, "file\n");
    }

    #[test]
    fn a_child_has_none_of_our_environment() {
        let (_, output) = echo("${CARGO_MANIFEST_DIR-unset}", Path::new("/"));
        assert_eq!(output, "unset\n");
    }

    #[test]
    fn a_program_that_cannot_be_run_is_an_error() {
        let failure = start(
            &Command::new("/no/such/program"),
            Path::new("/"),
            Vec::new(),
        )
        .unwrap_err();
        assert_eq!(failure.kind(), io::ErrorKind::NotFound);
    }
}
