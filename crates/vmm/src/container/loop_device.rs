//! Loop devices, each of which frees itself when its last user has gone. The numbers are those of the kernel's `loop.h`.

use std::collections::BTreeMap;
use std::fs::TryLockError;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use fs_err::File;

pub const CONTROL: &str = "/dev/loop-control";
const GET_STATUS: libc::Ioctl = 0x4C05;
const CONFIGURE: libc::Ioctl = 0x4C0A;
const GET_FREE: libc::Ioctl = 0x4C82;
const READ_ONLY: u32 = 1;
const FREES_ITSELF: u32 = 4;
const DIRECT_IO: u32 = 16;
const UNMOUNT_PATIENCE: Duration = Duration::from_secs(120);

/// The last device of each read-only disk, by the disk's device and inode. Containers that mount the same device share
/// its cached pages.
static SHARED: Mutex<BTreeMap<(u64, u64), u32>> = Mutex::new(BTreeMap::new());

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

#[repr(C)]
#[derive(Default)]
struct Config {
    fd: i32,
    _block_size: u32,
    status: Status,
    _reserved: [u64; 8],
}

const _: () = assert!(size_of::<Status>() == 232 && size_of::<Config>() == 304);

pub struct Loop {
    pub number: u32,
    pub device: File,
}

/// Waits until no container has the disk mounted. The lock lasts for as long as anyone holds the open file, as its disk
/// server does, so a disk is never mounted twice.
pub fn open_unmounted(disk: &Path) -> io::Result<File> {
    let (file, started) = (
        File::options().read(true).write(true).open(disk)?,
        Instant::now(),
    );
    loop {
        match file.file().try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::Error(error)) => return Err(error),
            Err(_) if started.elapsed() > UNMOUNT_PATIENCE => {
                return Err(io::Error::other("its disk is still mounted"));
            }
            Err(_) => std::thread::sleep(Duration::from_millis(2)),
        }
    }
}

/// Whether some process holds the disk's lock.
pub fn is_in_use(disk: &Path) -> io::Result<bool> {
    Ok(matches!(
        File::open(disk)?.file().try_lock_shared(),
        Err(TryLockError::WouldBlock)
    ))
}

/// All that has been written to the device with this number.
pub fn written(device: u64) -> u64 {
    let path = format!(
        "/sys/dev/block/{}:{}/stat",
        rustix::fs::major(device),
        rustix::fs::minor(device)
    );
    let counts = std::fs::read_to_string(path).unwrap_or_default();
    counts
        .split_whitespace()
        .nth(6)
        .and_then(|sectors| sectors.parse::<u64>().ok())
        .unwrap_or_default()
        * 512
}

/// `argument` must be what `request` takes.
#[expect(unsafe_code)]
unsafe fn control<T>(file: &File, request: libc::Ioctl, argument: &mut T) -> io::Result<u32> {
    // SAFETY: the caller's promise.
    let answer = unsafe { libc::ioctl(file.as_raw_fd(), request, std::ptr::from_mut(argument)) };
    answer.try_into().map_err(|_| io::Error::last_os_error())
}

impl Loop {
    /// With direct I/O the loop device passes each request on whole, and not a page at a time.
    pub fn writable(disk: &File) -> io::Result<Self> {
        Self::attach(disk, DIRECT_IO)
    }

    #[expect(unsafe_code)]
    pub fn shared(disk: &Path) -> io::Result<Self> {
        let file = File::open(disk)?;
        let identity = file.metadata().map(|about| (about.dev(), about.ino()))?;
        let mut shared = SHARED.lock().unwrap_or_else(PoisonError::into_inner);
        let still_has_it = |earlier: &Self| {
            let mut status = Status::default();
            // SAFETY: the request fills a `loop_info64`, which `Status` is.
            unsafe { control(&earlier.device, GET_STATUS, &mut status) }.is_ok()
                && (status.device, status.inode) == identity
        };
        match shared
            .get(&identity)
            .and_then(|&number| Self::open(number, false).ok())
            .filter(still_has_it)
        {
            Some(earlier) => Ok(earlier),
            None => Self::attach(&file, READ_ONLY)
                .inspect(|new| _ = shared.insert(identity, new.number)),
        }
    }

    fn open(number: u32, writable: bool) -> io::Result<Self> {
        Ok(Self {
            number,
            device: File::options()
                .read(true)
                .write(writable)
                .open(format!("/dev/loop{number}"))?,
        })
    }

    #[expect(unsafe_code)]
    fn attach(disk: &File, flags: u32) -> io::Result<Self> {
        let status = Status {
            flags: flags | FREES_ITSELF,
            ..Status::default()
        };
        let (mut config, all) = (
            Config {
                fd: disk.as_raw_fd(),
                status,
                ..Config::default()
            },
            File::open(CONTROL)?,
        );
        // Someone else may take a free device first.
        for _ in 0..1000 {
            // SAFETY: the request ignores its argument.
            let free = Self::open(
                unsafe { control(&all, GET_FREE, &mut ()) }?,
                flags & READ_ONLY == 0,
            )?;
            // SAFETY: the request reads a `loop_config`, which `Config` is.
            match unsafe { control(&free.device, CONFIGURE, &mut config) } {
                Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
                    std::thread::yield_now()
                }
                done => return done.map(|_| free),
            }
        }
        Err(io::Error::other("no loop device is free"))
    }
}
