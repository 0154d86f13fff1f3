//! Answers one `open` of a child with a file of our choice, through seccomp's user notifications.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::path::Path;

use rustix::event::{PollFd, PollFlags};

use super::{Filter, OPENS};
use crate::{descriptors, ram};

/// The flag of an answer that lets a call go on as if there were no filter.
const SECCOMP_USER_NOTIF_FLAG_CONTINUE: u32 = 1;

/// Gives a child a read-only file in place of the one that it opens for reading and writing.
///
/// QEMU before 8.2 opens a RAM file with `O_RDWR`, although it maps it privately and never writes
/// to it. So we answer that one call ourselves, and Landlock need not let it write the file. It
/// opens the file before any guest runs.
pub struct Substitution {
    filter: Filter,
    file: File,
    /// The path by which the child opens it, with the zero at its end.
    name: Vec<u8>,
    /// The child sends the filter's listener to the parent over this pair.
    childs_end: UnixStream,
    parents_end: UnixStream,
}

impl Substitution {
    /// Whether this host allows a substitution. It does not where the server may not read its
    /// children's memory, or is under a filter that has a listener already, as some container
    /// engines install.
    pub fn is_possible() -> bool {
        // A filter cannot be removed, so it is tried on a thread that then ends.
        let trial = std::thread::spawn(|| {
            let filter = Filter::on_plain_opens_for_writing();
            filter.enforce_with_listener().is_ok()
        });
        trial.join().unwrap_or(false) && ram::can_access_vmm_memory()
    }

    /// Prepares to substitute the file at `path`. The child must run in the file's folder, and open
    /// it by its bare name.
    pub fn new(path: &Path) -> io::Result<Self> {
        let file = File::from(fs_err::File::open(path)?);
        let bare_name = path.file_name().unwrap_or_default();
        let mut name = bare_name.as_encoded_bytes().to_vec();
        name.push(0);
        let (childs_end, parents_end) = UnixStream::pair()?;
        Ok(Self {
            filter: Filter::on_plain_opens_for_writing(),
            file,
            name,
            childs_end,
            parents_end,
        })
    }

    /// Installs the filter in the child. For use between fork and exec: it allocates nothing and
    /// takes no lock.
    pub fn prepare_child(&self) -> io::Result<()> {
        let listener = self.filter.enforce_with_listener()?;
        descriptors::send(&self.childs_end, &listener)
    }

    /// Answers the child's opens. Call it once the child has started. It blocks until the child
    /// opens its file or ends. Later such opens fail.
    pub fn answer(self) -> io::Result<()> {
        let listener = descriptors::receive(&self.parents_end)?;
        loop {
            let mut waiting = [PollFd::new(&listener, PollFlags::IN)];
            rustix::io::retry_on_intr(|| rustix::event::poll(&mut waiting, None))?;
            if !waiting[0].revents().contains(PollFlags::IN) {
                return Ok(());
            }
            match self.answer_call(&listener) {
                Ok(true) => return Ok(()),
                Ok(false) => {}
                // A signal has interrupted the child's call, which it will make again.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// Answers the waiting call, and returns whether it was for our file. Any other goes on to the
    /// kernel, where Landlock judges it.
    fn answer_call(&self, listener: &OwnedFd) -> io::Result<bool> {
        let call = receive_call(listener)?;
        let mut response = libc::seccomp_notif_resp {
            id: call.id,
            val: 0,
            error: 0,
            flags: 0,
        };
        let is_ours = self.is_named_by(&call);
        if is_ours {
            response.val = add_descriptor(listener, &call, &self.file)?.into();
        } else {
            response.flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE;
        }
        respond(listener, &response)?;
        Ok(is_ours)
    }

    /// Whether `call` opens our file's name.
    fn is_named_by(&self, call: &libc::seccomp_notif) -> bool {
        let number = i64::from(call.data.nr);
        let Some(open) = OPENS.iter().find(|open| open.number == number) else {
            return false;
        };
        let Ok(memory) = File::open(format!("/proc/{}/mem", call.pid)) else {
            return false;
        };
        let path_address = call.data.args[open.flags_argument as usize - 1];
        let mut path = vec![0; self.name.len()];
        memory.read_exact_at(&mut path, path_address).is_ok() && path == self.name
    }
}

#[expect(unsafe_code)]
fn receive_call(listener: &OwnedFd) -> io::Result<libc::seccomp_notif> {
    // SAFETY: the structure has only integers, and the kernel demands that they be zero.
    let mut call: libc::seccomp_notif = unsafe { std::mem::zeroed() };
    let request = libc::SECCOMP_IOCTL_NOTIF_RECV;
    // SAFETY: the request fills a `seccomp_notif`.
    let result = unsafe { libc::ioctl(listener.as_raw_fd(), request, &raw mut call) };
    check(result)?;
    Ok(call)
}

/// Gives `file` to the process that has made `call`, and returns the descriptor under which it has
/// it.
#[expect(unsafe_code)]
fn add_descriptor(listener: &OwnedFd, call: &libc::seccomp_notif, file: &File) -> io::Result<i32> {
    let addition = libc::seccomp_notif_addfd {
        id: call.id,
        flags: 0,
        srcfd: file.as_raw_fd().cast_unsigned(),
        newfd: 0,
        newfd_flags: 0,
    };
    let request = libc::SECCOMP_IOCTL_NOTIF_ADDFD;
    // SAFETY: the request reads a `seccomp_notif_addfd`.
    let result = unsafe { libc::ioctl(listener.as_raw_fd(), request, &raw const addition) };
    check(result)
}

#[expect(unsafe_code)]
fn respond(listener: &OwnedFd, response: &libc::seccomp_notif_resp) -> io::Result<()> {
    let request = libc::SECCOMP_IOCTL_NOTIF_SEND;
    let response = std::ptr::from_ref(response);
    // SAFETY: the request reads a `seccomp_notif_resp`.
    let result = unsafe { libc::ioctl(listener.as_raw_fd(), request, response) };
    check(result)?;
    Ok(())
}

fn check(result: i32) -> io::Result<i32> {
    if result < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(result)
}
