//! Keeps a failed write from reaching the file system, on a VMM that cannot pause for a full host
//! disk.
//!
//! The device mapper's multipath target holds I/O back while no path to a disk works. With the disk
//! as the only path, a failed write takes that path down and waits in the queue, and a thread here
//! brings the path up again. The numbers are those of the kernel's `dm-ioctl.h`.

use std::fs::File;
use std::io::{self, Seek};
use std::os::fd::AsRawFd;
use std::time::Duration;

use anyhow::Context;

const CONTROL: &str = "/dev/mapper/control";
const NAME: &str = "disk";
/// The device mapper gives its first device this name.
const DEVICE: &str = "/dev/dm-0";
const RETRY_AFTER: Duration = Duration::from_millis(250);

const DM_DEV_CREATE: libc::Ioctl = 0xC138_FD03;
/// With no flag set, this request resumes the device.
const DM_DEV_SUSPEND: libc::Ioctl = 0xC138_FD06;
const DM_DEV_WAIT: libc::Ioctl = 0xC138_FD08;
const DM_TABLE_LOAD: libc::Ioctl = 0xC138_FD09;
const DM_TARGET_MSG: libc::Ioctl = 0xC138_FD0E;

const SECTOR: u64 = 512;
const HEADER_SIZE: u32 = 312;
const PAYLOAD_SIZE: u32 = 256;

/// The kernel's `struct dm_ioctl`, and the data that follows it.
#[repr(C)]
struct Command {
    version: [u32; 3],
    data_size: u32,
    data_start: u32,
    target_count: u32,
    open_count: i32,
    flags: u32,
    event_number: u32,
    padding: u32,
    device: u64,
    name: [u8; 128],
    uuid_and_padding: [u8; 136],
    payload: [u8; PAYLOAD_SIZE as usize],
}

const _: () = assert!(size_of::<Command>() == (HEADER_SIZE + PAYLOAD_SIZE) as usize);

/// Puts a device that retries its writes over `disk`. Returns that device, which is to be mounted
/// in place of `disk`.
pub fn wrap(disk: &'static str) -> anyhow::Result<&'static str> {
    let control = File::open(CONTROL).context("cannot open the device mapper")?;
    let sectors = File::open(disk)?.seek(io::SeekFrom::End(0))? / SECTOR;

    Command::new(&[])
        .send(&control, DM_DEV_CREATE)
        .context("cannot create the retrying device")?;
    let table = Command {
        target_count: 1,
        ..Command::new(&multipath_target(disk, sectors))
    };
    table
        .send(&control, DM_TABLE_LOAD)
        .context("cannot load the retrying device's table")?;
    let event_number = Command::new(&[])
        .send(&control, DM_DEV_SUSPEND)
        .context("cannot start the retrying device")?;

    std::thread::Builder::new().spawn(move || keep_retrying(&control, disk, event_number))?;
    Ok(DEVICE)
}

/// A `struct dm_target_spec` that covers the whole disk, and its parameters.
fn multipath_target(disk: &str, sectors: u64) -> Vec<u8> {
    let first_sector = 0u64.to_ne_bytes();
    let status_and_next = [0; 8];
    let kind: [u8; 16] = padded(b"multipath");
    let features = "3 queue_if_no_path queue_mode bio";
    let parameters = format!("{features} 0 1 1 round-robin 0 1 1 {disk} 1");
    [
        &first_sector[..],
        &sectors.to_ne_bytes(),
        &status_and_next,
        &kind,
        parameters.as_bytes(),
    ]
    .concat()
}

/// The kernel counts an event when the path goes down, and another when it comes up. Bringing up a
/// path that is up already does nothing, so the loop comes to rest after the last failure.
fn keep_retrying(control: &File, disk: &str, mut event_number: u32) {
    let sector = 0u64.to_ne_bytes();
    let reinstate = [&sector[..], format!("reinstate_path {disk}").as_bytes()].concat();
    loop {
        let wait = Command {
            event_number,
            ..Command::new(&[])
        };
        event_number = wait.send(control, DM_DEV_WAIT).unwrap_or(event_number);
        std::thread::sleep(RETRY_AFTER);
        if let Err(error) = Command::new(&reinstate).send(control, DM_TARGET_MSG) {
            eprintln!("init: cannot retry the disk's writes: {error}");
        }
    }
}

fn padded<const N: usize>(bytes: &[u8]) -> [u8; N] {
    let mut padded = [0; N];
    padded[..bytes.len()].copy_from_slice(bytes);
    padded
}

impl Command {
    fn new(payload: &[u8]) -> Self {
        Self {
            version: [4, 0, 0],
            data_size: HEADER_SIZE + PAYLOAD_SIZE,
            data_start: HEADER_SIZE,
            target_count: 0,
            open_count: 0,
            flags: 0,
            event_number: 0,
            padding: 0,
            device: 0,
            name: padded(NAME.as_bytes()),
            uuid_and_padding: [0; 136],
            payload: padded(payload),
        }
    }

    /// Makes the request, and returns the number of the device's latest event.
    #[expect(unsafe_code)]
    fn send(mut self, control: &File, request: libc::Ioctl) -> io::Result<u32> {
        // SAFETY: every request of the device mapper reads and writes at most `data_size` bytes,
        // which is our size.
        if unsafe { libc::ioctl(control.as_raw_fd(), request, &raw mut self) } < 0 {
            return Err(io::Error::last_os_error());
        }
        Ok(self.event_number)
    }
}
