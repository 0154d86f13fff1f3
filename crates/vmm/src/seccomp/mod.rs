//! Seccomp filters for what Landlock cannot do, or can only on the newest kernels.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::path::Path;

use libc::{BPF_ABS, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter};
use rustix::event::{PollFd, PollFlags};

use crate::descriptors;

/// Offsets in the kernel's `struct seccomp_data`. Both of our architectures are little-endian.
const NUMBER: u32 = 0;
const ARCHITECTURE: u32 = 4;
const ARGUMENTS: u32 = 16;

const AUDIT_ARCH: u32 = if cfg!(target_arch = "x86_64") {
    0xC000_003E
} else {
    0xC000_00B7
};
/// The system calls of x86-64's x32 interface are numbered from here.
const X32: u32 = 0x4000_0000;
const ALLOW: u32 = libc::SECCOMP_RET_ALLOW;
const NO_SUCH_CALL: u32 = libc::SECCOMP_RET_ERRNO | libc::ENOSYS.cast_unsigned();
const DENIED: u32 = libc::SECCOMP_RET_ERRNO | libc::EACCES.cast_unsigned();
/// The bits of a socket's type that are not flags.
const SOCKET_TYPE: i32 = 0xf;
/// A listener's answer that lets a call go on as if there were no filter.
const CONTINUE: u32 = 1;

/// The calls that open a path, each with the place of its flags among the arguments.
const OPENS: &[(libc::c_long, u32)] = &[
    (libc::SYS_openat, 2),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_open, 1),
];

pub struct Filter(Vec<sock_filter>);

impl Filter {
    /// Starts a filter by refusing the ways around one: the system calls of other architectures, and io_uring.
    fn without_detours() -> Self {
        let mut filter = Self(Vec::new());
        filter.load(ARCHITECTURE);
        filter.push(BPF_JMP | BPF_JEQ | BPF_K, AUDIT_ARCH, 1, 0);
        filter.finish(NO_SUCH_CALL);
        filter.load(NUMBER);
        filter.push(BPF_JMP | BPF_JGE | BPF_K, X32, 0, 1);
        filter.finish(NO_SUCH_CALL);
        filter.on_call(libc::SYS_io_uring_setup, NO_SUCH_CALL);
        filter
    }

    /// Lets a process listen on Unix stream sockets, and reach no socket of anyone else's.
    ///
    /// Landlock bars Unix sockets only from version 9 (Linux 7.1), and does not bar UDP.
    pub fn against_connections() -> Self {
        let mut filter = Self::without_detours();
        filter.on_call(libc::SYS_connect, DENIED);
        for call in [libc::SYS_socket, libc::SYS_socketpair] {
            filter.unless_flags(call, 0, !0, libc::AF_UNIX, DENIED);
            // A datagram can be sent to any address without connecting.
            filter.unless_flags(call, 1, SOCKET_TYPE, libc::SOCK_STREAM, DENIED);
        }
        filter.finish(ALLOW);
        filter
    }

    /// Landlock before version 3, as in Debian 12, lets a process truncate any file that it may read. This bars that.
    pub fn against_truncation() -> Self {
        let mut filter = Self::without_detours();
        filter.on_call(libc::SYS_truncate, DENIED);
        // A filter cannot see the flags of this call.
        filter.on_call(libc::SYS_openat2, NO_SUCH_CALL);
        for &(call, flags) in OPENS {
            // Landlock judges an open by its access mode, and mode 3 asks for neither reading nor writing.
            for mode in [libc::O_RDONLY, libc::O_ACCMODE] {
                filter.on_flags(
                    call,
                    flags,
                    libc::O_ACCMODE | libc::O_TRUNC,
                    mode | libc::O_TRUNC,
                    DENIED,
                );
            }
        }
        filter.finish(ALLOW);
        filter
    }

    /// Stops the caller at each open whose flags are just `O_RDWR`, until the filter's listener has answered it.
    fn on_plain_opens_for_writing() -> Self {
        let mut filter = Self(Vec::new());
        for &(call, flags) in OPENS {
            filter.on_flags(call, flags, !0, libc::O_RDWR, libc::SECCOMP_RET_USER_NOTIF);
        }
        filter.finish(ALLOW);
        filter
    }

    fn push(&mut self, code: u32, operand: u32, skip_if_true: u8, skip_if_false: u8) {
        let code = u16::try_from(code).expect("an opcode has 16 bits");
        self.0.push(sock_filter {
            code,
            jt: skip_if_true,
            jf: skip_if_false,
            k: operand,
        });
    }

    fn load(&mut self, offset: u32) {
        self.push(BPF_LD | BPF_W | BPF_ABS, offset, 0, 0);
    }

    fn finish(&mut self, action: u32) {
        self.push(BPF_RET | BPF_K, action, 0, 0);
    }

    fn skip_unless_call(&mut self, call: libc::c_long, instructions: u8) {
        self.load(NUMBER);
        self.push(
            BPF_JMP | BPF_JEQ | BPF_K,
            u32::try_from(call).expect("a call's number is small"),
            0,
            instructions,
        );
    }

    fn on_call(&mut self, call: libc::c_long, action: u32) {
        self.skip_unless_call(call, 1);
        self.finish(action);
    }

    /// Takes `action` on `call` if the bits of `mask` in one of its arguments are `flags`.
    fn on_flags(&mut self, call: libc::c_long, argument: u32, mask: i32, flags: i32, action: u32) {
        self.load_flags(call, argument, mask);
        self.push(BPF_JMP | BPF_JEQ | BPF_K, flags.cast_unsigned(), 0, 1);
        self.finish(action);
    }

    /// Takes `action` on `call` if those bits are anything but `flags`.
    fn unless_flags(
        &mut self,
        call: libc::c_long,
        argument: u32,
        mask: i32,
        flags: i32,
        action: u32,
    ) {
        self.load_flags(call, argument, mask);
        self.push(BPF_JMP | BPF_JEQ | BPF_K, flags.cast_unsigned(), 1, 0);
        self.finish(action);
    }

    /// Any other call than `call` also skips the two instructions that follow.
    fn load_flags(&mut self, call: libc::c_long, argument: u32, mask: i32) {
        self.skip_unless_call(call, 4);
        self.load(ARGUMENTS + 8 * argument);
        self.push(
            libc::BPF_ALU | libc::BPF_AND | BPF_K,
            mask.cast_unsigned(),
            0,
            0,
        );
    }

    /// Applies it to the calling thread. For use between fork and exec: it allocates nothing and takes no lock.
    pub fn enforce(&self) -> io::Result<()> {
        self.install(0).map(drop)
    }

    #[expect(unsafe_code)]
    fn install(&self, flags: libc::c_ulong) -> io::Result<i32> {
        rustix::thread::set_no_new_privs(true)?;
        let len = u16::try_from(self.0.len()).map_err(|_| io::ErrorKind::InvalidInput)?;
        let program = libc::sock_fprog {
            len,
            filter: self.0.as_ptr().cast_mut(),
        };
        // SAFETY: the call only reads the program, which is alive and has the stated length.
        let done = unsafe {
            libc::syscall(
                libc::SYS_seccomp,
                libc::SECCOMP_SET_MODE_FILTER,
                flags,
                &raw const program,
            )
        };
        match i32::try_from(done) {
            Ok(answer @ 0..) => Ok(answer),
            _ => Err(io::Error::last_os_error()),
        }
    }

    #[expect(unsafe_code)]
    fn enforce_with_listener(&self) -> io::Result<OwnedFd> {
        let listener = self.install(libc::SECCOMP_FILTER_FLAG_NEW_LISTENER)?;
        // SAFETY: with that flag the call returns a new descriptor, which nothing else owns.
        Ok(unsafe { OwnedFd::from_raw_fd(listener) })
    }
}

/// Gives a child a read-only file in place of the one that it opens for reading and writing.
///
/// QEMU before 8.2 opens a RAM file with `O_RDWR`, although it maps it privately and never writes to it. So we answer
/// that one call ourselves, and Landlock need not let it write the file. It opens the file before any guest runs.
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
    /// False where the server may not read its children's memory, or is under a filter that has a listener already, as
    /// some container engines install.
    pub fn is_possible() -> bool {
        let on_own_thread = std::thread::spawn(|| {
            Filter::on_plain_opens_for_writing()
                .enforce_with_listener()
                .is_ok()
        });
        on_own_thread.join().unwrap_or(false) && crate::can_reach_children()
    }

    /// The child must run in the file's folder, and open it by its bare name.
    pub fn new(path: &Path) -> io::Result<Self> {
        let file = fs_err::File::open(path)?.into_parts().0;
        let name = [
            path.file_name().unwrap_or_default().as_encoded_bytes(),
            &[0],
        ]
        .concat();
        let (childs_end, parents_end) = UnixStream::pair()?;
        Ok(Self {
            filter: Filter::on_plain_opens_for_writing(),
            file,
            name,
            childs_end,
            parents_end,
        })
    }

    /// For use between fork and exec: it allocates nothing and takes no lock.
    pub fn prepare_child(&self) -> io::Result<()> {
        let listener = self.filter.enforce_with_listener()?;
        descriptors::send(&self.childs_end, &listener)
    }

    /// Call it once the child has started. Blocks until the child opens its file or ends. Later such opens fail.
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

    /// Returns whether the waiting call was for our file. Any other goes on to the kernel, where Landlock judges it.
    #[expect(unsafe_code)]
    fn answer_call(&self, listener: &OwnedFd) -> io::Result<bool> {
        let checked = |answer: i32| {
            if answer < 0 {
                Err(io::Error::last_os_error())
            } else {
                Ok(answer)
            }
        };
        let listener = listener.as_raw_fd();

        // SAFETY: the structure has only integers, and the kernel demands that they be zero.
        let mut call: libc::seccomp_notif = unsafe { std::mem::zeroed() };
        // SAFETY: the request fills a `seccomp_notif`.
        checked(unsafe { libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut call) })?;

        let mut response = libc::seccomp_notif_resp {
            id: call.id,
            val: 0,
            error: 0,
            flags: 0,
        };
        let is_ours = self.is_named_by(&call);
        if is_ours {
            let srcfd = self.file.as_raw_fd().cast_unsigned();
            let gift = libc::seccomp_notif_addfd {
                id: call.id,
                flags: 0,
                srcfd,
                newfd: 0,
                newfd_flags: 0,
            };
            // SAFETY: the request reads a `seccomp_notif_addfd`.
            let number = checked(unsafe {
                libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_ADDFD, &raw const gift)
            })?;
            response.val = number.into();
        } else {
            response.flags = CONTINUE;
        }
        // SAFETY: the request reads a `seccomp_notif_resp`.
        checked(unsafe {
            libc::ioctl(
                listener,
                libc::SECCOMP_IOCTL_NOTIF_SEND,
                &raw const response,
            )
        })?;
        Ok(is_ours)
    }

    fn is_named_by(&self, call: &libc::seccomp_notif) -> bool {
        // The path is the argument before the flags.
        let Some((_, flags)) = OPENS
            .iter()
            .find(|(number, _)| *number == i64::from(call.data.nr))
        else {
            return false;
        };
        let address = call.data.args[*flags as usize - 1];
        let mut path = vec![0; self.name.len()];
        let read = File::open(format!("/proc/{}/mem", call.pid))
            .and_then(|ram| ram.read_exact_at(&mut path, address));
        read.is_ok() && path == self.name
    }
}

#[cfg(test)]
mod tests {
    use std::net::UdpSocket;
    use std::os::unix::net::{UnixDatagram, UnixListener};

    use rustix::fs::{Mode, OFlags};

    use super::*;

    #[test]
    fn a_socket_can_be_listened_on_and_none_can_be_reached() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("socket");
        let filtered = std::thread::spawn(move || {
            Filter::against_connections().enforce().unwrap();
            let _listener = UnixListener::bind(&path).unwrap();
            let refusals = [
                UnixStream::connect(&path).unwrap_err(),
                UnixDatagram::unbound().unwrap_err(),
                UnixDatagram::pair().unwrap_err(),
                UdpSocket::bind("127.0.0.1:0").unwrap_err(),
            ];
            assert_eq!(
                refusals.map(|error| error.kind()),
                [io::ErrorKind::PermissionDenied; 4]
            );
        });
        filtered.join().unwrap();
    }

    #[test]
    #[expect(unsafe_code)]
    fn a_file_cannot_be_truncated_without_being_opened_for_writing() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "shared").unwrap();
        let path = std::ffi::CString::new(file.path().to_str().unwrap()).unwrap();
        let filtered = std::thread::spawn(move || {
            Filter::against_truncation().enforce().unwrap();
            for mode in [OFlags::RDONLY, OFlags::ACCMODE] {
                assert!(rustix::fs::open(&path, mode | OFlags::TRUNC, Mode::empty()).is_err());
            }
            // SAFETY: the call reads a C string.
            assert_eq!(unsafe { libc::truncate(path.as_ptr(), 0) }, -1);
            assert_eq!(std::fs::read(&file).unwrap(), b"shared");
            // This is left to Landlock.
            std::fs::write(&file, "own").unwrap();
        });
        filtered.join().unwrap();
    }
}
