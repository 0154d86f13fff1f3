//! Loop devices, each of which frees itself when its last user has gone. The numbers are those of
//! the kernel's `loop.h`.

use std::collections::BTreeMap;
use std::fs::TryLockError;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use fs_err::File;
use parking_lot::Mutex;

pub const CONTROL: &str = "/dev/loop-control";
const LOOP_GET_STATUS64: libc::Ioctl = 0x4C05;
const LOOP_CONFIGURE: libc::Ioctl = 0x4C0A;
const LOOP_CTL_GET_FREE: libc::Ioctl = 0x4C82;
const LO_FLAGS_READ_ONLY: u32 = 1;
const LO_FLAGS_AUTOCLEAR: u32 = 4;
const LO_FLAGS_DIRECT_IO: u32 = 16;

const UNMOUNT_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_ATTACH_ATTEMPTS: u32 = 1000;

/// The last device of each read-only disk, by the disk's device and inode. Containers that mount
/// the same device share its cached pages.
static SHARED: Mutex<BTreeMap<(u64, u64), u32>> = Mutex::new(BTreeMap::new());

/// The kernel's `struct loop_info64`.
#[repr(C)]
#[derive(Default)]
struct Status {
    device: u64,
    inode: u64,
    _places: [u64; 3],
    _numbers: [u32; 3],
    flags: u32,
    _names: [u64; 22],
}

/// The kernel's `struct loop_config`.
#[repr(C)]
#[derive(Default)]
struct Config {
    fd: i32,
    _block_size: u32,
    status: Status,
    _reserved: [u64; 8],
}

const _: () = assert!(size_of::<Status>() == 232 && size_of::<Config>() == 304);

pub struct LoopDevice {
    pub number: u32,
    pub device: File,
}

/// Opens and locks a disk's file, waiting until no container has it mounted. The lock lasts for as
/// long as anyone holds the open file, as its disk server does, so a disk is never mounted twice.
pub fn lock_disk(disk: &Path) -> io::Result<File> {
    let file = File::options().read(true).write(true).open(disk)?;
    let started = Instant::now();
    loop {
        match file.file().try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::Error(error)) => return Err(error),
            Err(TryLockError::WouldBlock) => {}
        }
        if started.elapsed() > UNMOUNT_TIMEOUT {
            return Err(io::Error::other("its disk is still mounted"));
        }
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// Whether some process holds the disk's lock.
pub fn is_locked(disk: &Path) -> io::Result<bool> {
    let file = File::open(disk)?;
    let attempt = file.file().try_lock_shared();
    Ok(matches!(attempt, Err(TryLockError::WouldBlock)))
}

/// The bytes that have been written to the block device with this number.
pub fn bytes_written(device: u64) -> Option<u64> {
    const SECTORS_WRITTEN: usize = 6;
    let major = rustix::fs::major(device);
    let minor = rustix::fs::minor(device);
    let counts = std::fs::read_to_string(format!("/sys/dev/block/{major}:{minor}/stat")).ok()?;
    let sectors = counts.split_whitespace().nth(SECTORS_WRITTEN)?;
    Some(sectors.parse::<u64>().ok()? * 512)
}

/// # Safety
/// `argument` must be what `request` takes.
#[expect(unsafe_code)]
unsafe fn ioctl<T>(file: &File, request: libc::Ioctl, argument: &mut T) -> io::Result<u32> {
    // SAFETY: the caller has promised that the argument fits the request.
    let answer = unsafe { libc::ioctl(file.as_raw_fd(), request, std::ptr::from_mut(argument)) };
    answer.try_into().map_err(|_| io::Error::last_os_error())
}

impl LoopDevice {
    /// A new device on a writable disk. With direct I/O it passes each request on whole, and not a
    /// page at a time.
    pub fn writable(disk: &File) -> io::Result<Self> {
        Self::attach(disk, LO_FLAGS_DIRECT_IO)
    }

    /// A read-only device on `disk`. It is the one that other containers use, if there still is
    /// one.
    pub fn shared(disk: &Path) -> io::Result<Self> {
        let file = File::open(disk)?;
        let metadata = file.metadata()?;
        let file_id = (metadata.dev(), metadata.ino());

        let mut shared = SHARED.lock();
        if let Some(&number) = shared.get(&file_id)
            && let Ok(earlier) = Self::open(number, LO_FLAGS_READ_ONLY)
            && earlier.backing_file_id() == Some(file_id)
        {
            return Ok(earlier);
        }
        let new = Self::attach(&file, LO_FLAGS_READ_ONLY)?;
        shared.insert(file_id, new.number);
        Ok(new)
    }

    /// The device and inode of the file that this device is on, if it is on any.
    #[expect(unsafe_code)]
    fn backing_file_id(&self) -> Option<(u64, u64)> {
        let mut status = Status::default();
        // SAFETY: the request fills a `loop_info64`, which `Status` is.
        unsafe { ioctl(&self.device, LOOP_GET_STATUS64, &mut status) }.ok()?;
        Some((status.device, status.inode))
    }

    fn open(number: u32, flags: u32) -> io::Result<Self> {
        let is_writable = flags & LO_FLAGS_READ_ONLY == 0;
        let device = File::options()
            .read(true)
            .write(is_writable)
            .open(format!("/dev/loop{number}"))?;
        Ok(Self { number, device })
    }

    #[expect(unsafe_code)]
    fn attach(disk: &File, flags: u32) -> io::Result<Self> {
        let status = Status {
            flags: flags | LO_FLAGS_AUTOCLEAR,
            ..Status::default()
        };
        let mut config = Config {
            fd: disk.as_raw_fd(),
            status,
            ..Config::default()
        };
        let control = File::open(CONTROL)?;

        // Someone else may take a free device first.
        for _ in 0..MAX_ATTACH_ATTEMPTS {
            // SAFETY: the request ignores its argument.
            let number = unsafe { ioctl(&control, LOOP_CTL_GET_FREE, &mut ()) }?;
            let free = Self::open(number, flags)?;
            // SAFETY: the request reads a `loop_config`, which `Config` is.
            match unsafe { ioctl(&free.device, LOOP_CONFIGURE, &mut config) } {
                Ok(_) => return Ok(free),
                Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
                    std::thread::yield_now()
                }
                Err(error) => return Err(error),
            }
        }
        Err(io::Error::other("no loop device is free"))
    }
}
