//! Starts a program that is inside its cgroup from its first instruction.
//!
//! `std::process` can only move it there afterwards, and a move waits some 15 ms for the kernel's other CPUs.

use std::convert::Infallible;
use std::ffi::{CString, OsStr, c_char};
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Command;

use rustix::process::{Pid, WaitOptions};

/// Above every number that a child is given, so that giving it one closes none that is still needed.
const FIRST_SPARE_FD: RawFd = 16;
const CLONE_INTO_CGROUP: u64 = 1 << 33;

/// A descriptor, and the number under which the child has it.
pub type Inherited = (OwnedFd, RawFd);

/// All that the child uses. It is made beforehand, since the child may not allocate.
pub struct Spawn {
    argv: Vec<CString>,
    env: Vec<CString>,
    folder: OwnedFd,
    inherited: Vec<Inherited>,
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

impl Spawn {
    /// Of `command` it takes the program, which is a path, and the arguments. The environment is only `PATH`.
    pub fn new(
        command: &Command,
        folder: &Path,
        inherited: Vec<Inherited>,
        cgroup: Option<&Path>,
    ) -> io::Result<Self> {
        let text = |word: &OsStr| CString::new(word.as_bytes());
        let words = std::iter::once(command.get_program()).chain(command.get_args());
        let path =
            std::env::var_os("PATH").map(|path| CString::new([b"PATH=", path.as_bytes()].concat()));
        let moved = |(fd, number)| io::Result::Ok((out_of_the_way(fd)?, number));
        Ok(Self {
            argv: words.map(text).collect::<Result<_, _>>()?,
            env: path.into_iter().collect::<Result<_, _>>()?,
            folder: fs_err::File::open(folder)?.into_parts().0.into(),
            inherited: inherited.into_iter().map(moved).collect::<Result<_, _>>()?,
            cgroup: cgroup.map(Cgroup::open).transpose()?,
        })
    }

    /// Returns the child's pid once the program is running.
    ///
    /// # Safety
    /// `prepare` runs in the child. It must only make system calls: no lock, no allocation and no panic.
    #[expect(unsafe_code)]
    pub unsafe fn start(&self, prepare: impl Fn() -> io::Result<()>) -> io::Result<u32> {
        let pointers = |texts: &[CString]| -> Vec<*const c_char> {
            texts
                .iter()
                .map(|text| text.as_ptr())
                .chain([std::ptr::null()])
                .collect()
        };
        let argv = pointers(&self.argv);
        let env = pointers(&self.env);
        // The exec closes this pipe, so anything that comes through it is the number of an error.
        let (mut failure, report) = io::pipe()?;
        let report = std::fs::File::from(out_of_the_way(report.into())?);

        // SAFETY: the child only makes system calls, and then replaces or ends itself.
        let (pid, is_in_cgroup) = unsafe { self.fork() }?;
        let Some(pid) = pid else {
            let Err(error) = self.become_program(is_in_cgroup, prepare, &argv, &env);
            let _ =
                (&report).write_all(&error.raw_os_error().unwrap_or(libc::EINVAL).to_ne_bytes());
            // SAFETY: it ends the child without running anything of the parent's.
            unsafe { libc::_exit(1) }
        };
        drop(report);
        let mut number = [0; 4];
        if failure.read_exact(&mut number).is_err() {
            return Ok(pid.as_raw_pid().cast_unsigned());
        }
        rustix::process::waitpid(Some(pid), WaitOptions::empty())?;
        Err(io::Error::from_raw_os_error(i32::from_ne_bytes(number)))
    }

    /// Returns the child's pid, or `None` in the child, and whether the child has been born in its cgroup.
    ///
    /// # Safety
    /// The child has only this thread, so it may use no lock that another could have held.
    #[expect(unsafe_code)]
    unsafe fn fork(&self) -> io::Result<(Option<Pid>, bool)> {
        if let Some(cgroup) = &self.cgroup {
            let arguments = CloneArgs {
                flags: CLONE_INTO_CGROUP,
                exit_signal: libc::SIGCHLD.cast_unsigned().into(),
                cgroup: cgroup.folder.as_raw_fd().cast_unsigned().into(),
                ..CloneArgs::default()
            };
            // SAFETY: with no stack and no shared memory this is a fork, and it only reads its arguments.
            let pid = unsafe {
                libc::syscall(
                    libc::SYS_clone3,
                    &raw const arguments,
                    size_of::<CloneArgs>(),
                )
            };
            // Linux before 5.7 refuses it, and so do the seccomp filters of container engines.
            if let Ok(pid @ 0..) = i32::try_from(pid) {
                return Ok((Pid::from_raw(pid), true));
            }
        }
        // SAFETY: as the caller has promised.
        match unsafe { libc::fork() } {
            ..0 => Err(io::Error::last_os_error()),
            pid => Ok((Pid::from_raw(pid), false)),
        }
    }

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
            // SAFETY: this may close a descriptor that something of the parent's owns, but none is used again.
            if unsafe { libc::dup2(fd.as_raw_fd(), *number) } < 0 {
                return Err(io::Error::last_os_error());
            }
        }
        // SAFETY: the first call installs no handler; Rust has every program ignore that signal. The lists are of C
        // strings that are alive, and end in null.
        unsafe {
            libc::signal(libc::SIGPIPE, libc::SIG_DFL);
            libc::execve(argv[0], argv.as_ptr(), env.as_ptr());
        }
        Err(io::Error::last_os_error())
    }
}

fn out_of_the_way(fd: OwnedFd) -> io::Result<OwnedFd> {
    Ok(rustix::io::fcntl_dupfd_cloexec(fd, FIRST_SPARE_FD)?)
}

impl Cgroup {
    fn open(path: &Path) -> io::Result<Self> {
        Ok(Self {
            folder: fs_err::File::open(path)?.into_parts().0,
            procs: fs_err::File::options()
                .write(true)
                .open(path.join("cgroup.procs"))?
                .into_parts()
                .0,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[expect(unsafe_code)]
    fn start(command: &Command, folder: &Path, inherited: Vec<Inherited>) -> io::Result<u32> {
        // SAFETY: the closure does nothing.
        unsafe { Spawn::new(command, folder, inherited, None)?.start(|| Ok(())) }
    }

    #[test]
    fn a_child_has_its_folder_and_descriptors_and_none_of_our_environment() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("file"), "").unwrap();
        let (output, pipe) = io::pipe().unwrap();
        let mut command = Command::new("/bin/sh");
        command.args(["-c", "echo * ${CARGO_MANIFEST_DIR-unset} $$ >&3"]);
        let pid = start(&command, folder.path(), vec![(pipe.into(), 3)]).unwrap();
        assert_eq!(
            io::read_to_string(output).unwrap(),
            format!("file unset {pid}\n")
        );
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
