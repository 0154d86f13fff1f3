//! Runs a program in a child that borrows init's memory until it has started, as `posix_spawn`
//! does.
//!
//! `fork` would copy init's page tables and then fault on every page that init writes, which costs
//! a quarter of what a small program does. `posix_spawn` has no way to put the child under the
//! seal.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::io;
use std::os::fd::OwnedFd;
use std::ptr::null;

use rustix::process::{Pid, WaitOptions};

const STACK: usize = 64 * 1024;
const SHELL: &CStr = c"/bin/sh";

pub struct Program {
    /// The paths at which the program may be, in the order in which they are tried.
    paths: Vec<CString>,
    argv: Vec<CString>,
    env: Vec<CString>,
    cwd: CString,
}

/// A child that has become its program.
pub struct Started {
    /// The pid as init sees it.
    pub pid: Pid,
    /// The pid as the workload sees it.
    pub inner_pid: Pid,
}

/// All that the child uses. It is made beforehand, since the child may not allocate.
struct Launch<'a> {
    program: &'a Program,
    /// The shell, a place for a script's path, and the arguments. From the second on it is the
    /// program's own list.
    argv: Vec<*const c_char>,
    env: Vec<*const c_char>,
    stdio: &'a [OwnedFd; 3],
    prepare: &'a dyn Fn() -> io::Result<()>,
    /// The child sets this to its own view of its pid.
    inner_pid: Option<Pid>,
    /// The child sets this if it cannot become the program.
    error: Option<c_int>,
}

impl Program {
    /// `argv` must not be empty. A first word with no slash is looked for in `search`.
    pub fn new<'a>(
        argv: impl Iterator<Item = &'a [u8]>,
        env: impl Iterator<Item = (&'a str, &'a str)>,
        search: &str,
        cwd: &[u8],
    ) -> io::Result<Self> {
        let argv = argv.map(CString::new).collect::<Result<Vec<_>, _>>()?;
        let paths = candidate_paths(&argv[0], search)?;
        let env = env
            .map(|(name, value)| CString::new(format!("{name}={value}")))
            .collect::<Result<_, _>>()?;
        Ok(Self {
            paths,
            argv,
            env,
            cwd: CString::new(cwd)?,
        })
    }

    /// Starts the program with `stdio` as its first three descriptors.
    ///
    /// # Safety
    /// `prepare` runs in the child. It must only make system calls: no lock, no allocation and no
    /// panic.
    #[expect(unsafe_code)]
    pub unsafe fn start(
        &self,
        stdio: &[OwnedFd; 3],
        prepare: &dyn Fn() -> io::Result<()>,
    ) -> io::Result<Started> {
        let mut argv = null_terminated(&self.argv);
        argv.insert(0, SHELL.as_ptr());
        let mut launch = Launch {
            program: self,
            argv,
            env: null_terminated(&self.env),
            stdio,
            prepare,
            inner_pid: None,
            error: None,
        };
        let mut stack = std::mem::MaybeUninit::<[u128; STACK / 16]>::uninit();
        let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD;
        // SAFETY: the stack is aligned and grows down from its end. This thread does not go on
        // until the child has left our memory, so the stack and `launch` outlive their use and
        // nothing else touches them.
        let pid = unsafe {
            libc::clone(
                child,
                stack.as_mut_ptr().add(1).cast(),
                flags,
                (&raw mut launch).cast(),
            )
        };
        let pid = Pid::from_raw(pid.max(0)).ok_or_else(io::Error::last_os_error)?;

        if launch.error.is_none()
            && let Some(inner_pid) = launch.inner_pid
        {
            return Ok(Started { pid, inner_pid });
        }
        rustix::process::waitpid(Some(pid), WaitOptions::empty())?;
        // A child that has left neither a pid nor an error was killed before it ran.
        let code = launch.error.unwrap_or(libc::EINTR);
        Err(io::Error::from_raw_os_error(code))
    }
}

/// Where the program `name` may be, given `search` in the form of `PATH`.
fn candidate_paths(name: &CStr, search: &str) -> io::Result<Vec<CString>> {
    if name.is_empty() || name.to_bytes().contains(&b'/') {
        return Ok(vec![name.to_owned()]);
    }
    let mut paths = Vec::new();
    for folder in search.split(':') {
        let folder = if folder.is_empty() { "." } else { folder };
        let path = [folder.as_bytes(), name.to_bytes()].join(&b'/');
        paths.push(CString::new(path)?);
    }
    Ok(paths)
}

/// A list as `execve` takes it. Its pointers are good for as long as `texts` is.
fn null_terminated(texts: &[CString]) -> Vec<*const c_char> {
    texts
        .iter()
        .map(|text| text.as_ptr())
        .chain([null()])
        .collect()
}

#[expect(unsafe_code)]
extern "C" fn child(launch: *mut c_void) -> c_int {
    // SAFETY: it is the `Launch` that `start` passed, whose thread is waiting.
    let launch = unsafe { &mut *launch.cast::<Launch>() };
    launch.inner_pid = Some(rustix::process::getpid());
    let Err(error) = launch.become_program();
    launch.error = Some(error.raw_os_error().unwrap_or(libc::EINVAL));
    1
}

impl Launch<'_> {
    #[expect(unsafe_code)]
    fn become_program(&mut self) -> io::Result<std::convert::Infallible> {
        // SAFETY: this installs no handler, and the child has a table of them to itself. Rust has
        // init ignore it.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        rustix::stdio::dup2_stdin(&self.stdio[0])?;
        rustix::stdio::dup2_stdout(&self.stdio[1])?;
        rustix::stdio::dup2_stderr(&self.stdio[2])?;
        rustix::process::chdir(&*self.program.cwd)?;
        (self.prepare)()?;

        let env = self.env.as_ptr();
        let exec = |path: &CStr, argv: &[*const c_char]| {
            // SAFETY: both lists are of C strings that are alive, and end in null.
            unsafe { libc::execve(path.as_ptr(), argv.as_ptr(), env) };
            io::Error::last_os_error()
        };
        let mut failure = io::Error::from_raw_os_error(libc::ENOENT);
        for path in &self.program.paths {
            let error = exec(path, &self.argv[1..]);
            match error.raw_os_error() {
                Some(libc::ENOENT | libc::ENOTDIR) => {}
                Some(libc::EACCES) => failure = error,
                // A script with no first line to say what runs it.
                Some(libc::ENOEXEC) => {
                    self.argv[1] = path.as_ptr();
                    return Err(exec(SHELL, &self.argv));
                }
                _ => return Err(error),
            }
        }
        Err(failure)
    }
}
