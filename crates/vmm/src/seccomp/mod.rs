//! Seccomp filters for what Landlock cannot do, or can only on the newest kernels.

mod substitution;

use std::io;
use std::os::fd::{FromRawFd, OwnedFd};

use libc::{BPF_ABS, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter};

pub use self::substitution::Substitution;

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
/// The mask that selects a whole argument.
const ALL_BITS: i32 = !0;

/// A system call that opens a path.
struct OpenCall {
    number: libc::c_long,
    /// The index of the flags among the arguments. The path is the argument before them.
    flags_argument: u32,
}

const OPENS: &[OpenCall] = &[
    OpenCall {
        number: libc::SYS_openat,
        flags_argument: 2,
    },
    #[cfg(target_arch = "x86_64")]
    OpenCall {
        number: libc::SYS_open,
        flags_argument: 1,
    },
];

/// A program in classic BPF.
pub struct Filter(Vec<sock_filter>);

impl Filter {
    /// Starts a filter by refusing the ways around one: the system calls of other architectures,
    /// and io_uring.
    fn without_bypasses() -> Self {
        let mut filter = Self(Vec::new());
        filter.load(ARCHITECTURE);
        filter.push(BPF_JMP | BPF_JEQ | BPF_K, AUDIT_ARCH, 1, 0);
        filter.return_action(NO_SUCH_CALL);
        filter.load(NUMBER);
        filter.push(BPF_JMP | BPF_JGE | BPF_K, X32, 0, 1);
        filter.return_action(NO_SUCH_CALL);
        filter.on_call(libc::SYS_io_uring_setup, NO_SUCH_CALL);
        filter
    }

    /// Lets a process listen on Unix stream sockets, and reach no socket of anyone else's.
    ///
    /// Landlock bars Unix sockets only from version 9 (Linux 7.1), and does not bar UDP.
    pub fn against_connections() -> Self {
        let mut filter = Self::without_bypasses();
        filter.on_call(libc::SYS_connect, DENIED);
        for call in [libc::SYS_socket, libc::SYS_socketpair] {
            filter.unless_flags(call, 0, ALL_BITS, libc::AF_UNIX, DENIED);
            // A datagram can be sent to any address without connecting.
            filter.unless_flags(call, 1, SOCKET_TYPE, libc::SOCK_STREAM, DENIED);
        }
        filter.return_action(ALLOW);
        filter
    }

    /// Landlock before version 3, as in Debian 12, lets a process truncate any file that it may
    /// read. This bars that.
    pub fn against_truncation() -> Self {
        let mut filter = Self::without_bypasses();
        filter.on_call(libc::SYS_truncate, DENIED);
        // A filter cannot see the flags of this call.
        filter.on_call(libc::SYS_openat2, NO_SUCH_CALL);
        for open in OPENS {
            // Landlock judges an open by its access mode, and mode 3 asks for neither reading nor
            // writing.
            for mode in [libc::O_RDONLY, libc::O_ACCMODE] {
                filter.on_flags(
                    open.number,
                    open.flags_argument,
                    libc::O_ACCMODE | libc::O_TRUNC,
                    mode | libc::O_TRUNC,
                    DENIED,
                );
            }
        }
        filter.return_action(ALLOW);
        filter
    }

    /// Stops the caller at each open whose flags are just `O_RDWR`, until the filter's listener has
    /// answered it.
    fn on_plain_opens_for_writing() -> Self {
        let mut filter = Self(Vec::new());
        for open in OPENS {
            filter.on_flags(
                open.number,
                open.flags_argument,
                ALL_BITS,
                libc::O_RDWR,
                libc::SECCOMP_RET_USER_NOTIF,
            );
        }
        filter.return_action(ALLOW);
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

    fn return_action(&mut self, action: u32) {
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

    /// Takes `action` on every `call`.
    fn on_call(&mut self, call: libc::c_long, action: u32) {
        self.skip_unless_call(call, 1);
        self.return_action(action);
    }

    /// Takes `action` on `call` if the bits of `mask` in one of its arguments are `flags`.
    fn on_flags(&mut self, call: libc::c_long, argument: u32, mask: i32, flags: i32, action: u32) {
        self.load_flags(call, argument, mask);
        self.push(BPF_JMP | BPF_JEQ | BPF_K, flags.cast_unsigned(), 0, 1);
        self.return_action(action);
    }

    /// Takes `action` on `call` if the bits of `mask` in one of its arguments are anything but
    /// `flags`.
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
        self.return_action(action);
    }

    /// Loads the bits of `mask` in an argument of `call`. Any other call skips this, and the two
    /// instructions that follow.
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

    /// Applies the filter to the calling thread. For use between fork and exec: it allocates
    /// nothing and takes no lock.
    pub fn enforce(&self) -> io::Result<()> {
        self.install(0)?;
        Ok(())
    }

    /// Returns what the system call returns, which is a descriptor if `flags` ask for a listener.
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

#[cfg(test)]
mod tests {
    use std::net::UdpSocket;
    use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};

    use rustix::fs::{Mode, OFlags};

    use super::*;

    #[test]
    fn sockets_can_only_be_listened_on() {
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
