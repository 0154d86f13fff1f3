//! Makes a booted guest one particular sandbox: its time, randomness, name and trust in our CA.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use dormouse_link::message::{CA_BUNDLE, CA_FILE, ENVIRONMENT_FILE, Identity};
use rustix::rand::GetRandomFlags;
use rustix::time::{ClockId, Timespec};

use crate::account::read_settings;
use crate::net::NAME_SERVER;

/// Stands over the kernel's boot id, which every copy of a snapshot would share.
pub const BOOT_ID: &str = "/dev/.boot_id";

static CURRENT_BOOT: Mutex<String> = Mutex::new(String::new());

pub fn boot_id() -> String {
    CURRENT_BOOT
        .lock()
        .unwrap_or_else(PoisonError::into_inner)
        .clone()
}

pub fn renew_boot_id() -> io::Result<()> {
    let id = uuid()?;
    let file = File::options()
        .write(true)
        .create(true)
        .truncate(false)
        .custom_flags(libc::O_NONBLOCK)
        .open(BOOT_ID);
    *CURRENT_BOOT.lock().unwrap_or_else(PoisonError::into_inner) = id.clone();
    file?.write_all(format!("{id}\n").as_bytes())
}

fn uuid() -> io::Result<String> {
    let mut bytes = [0; 16];
    rustix::rand::getrandom(&mut bytes, GetRandomFlags::INSECURE)?;
    let hex = format!("{:032x}", u128::from_ne_bytes(bytes));
    Ok(format!(
        "{}-{}-4{}-8{}-{}",
        &hex[..8],
        &hex[8..12],
        &hex[13..16],
        &hex[17..20],
        &hex[20..]
    ))
}

/// Whether the two are the same sandbox's, so that its files need no change.
pub fn is_same(a: &Identity, b: &Identity) -> bool {
    (&a.hostname, &a.machine_id, &a.ca_pem) == (&b.hostname, &b.machine_id, &b.ca_pem)
}

/// Call it from inside the workload.
pub fn write_files(identity: &Identity) {
    let name = &identity.hostname;
    let line = |name: &str| format!("127.0.1.1\t{name}\n");
    let mut former = String::new();
    edit("/etc/hostname", |old| {
        former = line(old.trim());
        format!("{name}\n")
    });
    edit("/etc/resolv.conf", |_| {
        format!("nameserver {NAME_SERVER}\n")
    });
    let hosts = ["127.0.0.1\tlocalhost\n", "::1\tlocalhost\n", &line(name)];
    edit("/etc/hosts", |old| {
        hosts
            .iter()
            .fold(old.replace(&former, hosts[2]), |text, line| {
                with(&text, line)
            })
    });
    edit("/etc/machine-id", |old| match &identity.machine_id {
        Some(id) => {
            if old.trim().len() == 32 && old.trim() != id {
                crate::systemd::move_journal(old.trim(), id);
            }
            format!("{id}\n")
        }
        None if old.trim().len() == 32 => old.to_owned(),
        None => format!("{}\n", uuid().unwrap_or_default().replace('-', "")),
    });
    let ca = &identity.ca_pem;
    edit(CA_FILE, |_| ca.clone());
    // The bundle is too large to read at every create, and a template's snapshot has our CA at its end.
    if !ends_with(CA_BUNDLE, ca).unwrap_or(false) {
        edit(CA_BUNDLE, |old| with(old, ca));
    }
    identity
        .environment
        .iter()
        .for_each(|json| edit(ENVIRONMENT_FILE, |_| json.clone()));
}

#[expect(unsafe_code)]
pub fn set_up_kernel(identity: &Identity) -> io::Result<()> {
    const RNDADDENTROPY: libc::Ioctl = 0x4008_5203;
    const RNDRESEEDCRNG: libc::Ioctl = 0x5207;
    #[repr(C)]
    struct Entropy {
        bits: libc::c_int,
        length: libc::c_int,
        bytes: [u8; 32],
    }

    rustix::system::sethostname(identity.hostname.as_bytes())?;
    // A container has the host's own time and randomness.
    if crate::container::is_one() {
        return Ok(());
    }
    let now =
        Timespec::try_from(Duration::from_nanos(identity.unix_nanos)).map_err(io::Error::other)?;
    rustix::time::clock_settime(ClockId::Realtime, now)?;

    let random = File::open("/dev/urandom")?;
    let fd = std::os::fd::AsRawFd::as_raw_fd(&random);
    let entropy = Entropy {
        bits: 256,
        length: 32,
        bytes: identity.entropy,
    };
    // SAFETY: the first call reads a `rand_pool_info` of the stated length, which `Entropy` is. The second reads nothing.
    if unsafe {
        libc::ioctl(fd, RNDADDENTROPY, &raw const entropy) < 0
            || libc::ioctl(fd, RNDRESEEDCRNG, 0) < 0
    } {
        return Err(io::Error::last_os_error());
    }
    Ok(())
}

fn ends_with(path: &str, text: &str) -> io::Result<bool> {
    let file = File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)?;
    let start = file.metadata()?.len().saturating_sub(text.len() as u64);
    let mut end = vec![0; text.len()];
    file.read_exact_at(&mut end, start)?;
    Ok(end == text.as_bytes())
}

/// `text`, with `lines` at its end unless it has them.
fn with(text: &str, lines: &str) -> String {
    match text {
        _ if text.contains(lines) => text.to_owned(),
        _ if text.is_empty() || text.ends_with('\n') => format!("{text}{lines}"),
        _ => format!("{text}\n{lines}"),
    }
}

/// These files are the workload's. If it has filled its disk or locked one, it must still boot so that it can be mended.
fn edit(path: &str, change: impl FnOnce(&str) -> String) {
    let old = read_settings(path).unwrap_or_default();
    let new = change(&old);
    // Opening it brings it onto the writable disk. In a template's snapshot that spares every create the work.
    let file = File::options()
        .write(true)
        .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
        .open(path)
        .ok();
    let done = match file.filter(|file| {
        file.metadata()
            .is_ok_and(|file| file.is_file() && file.len() == old.len() as u64)
    }) {
        Some(file) => overwrite(&file, &old, &new),
        None if new == old && Path::new(path).exists() => Ok(()),
        None => replace(Path::new(path), new.as_bytes()).map(drop),
    };
    if let Err(error) = done {
        eprintln!("init: cannot write {path}: {error}");
    }
}

/// A create waits for this, and it is much less work than a new file. The workload is not running to see half of it.
fn overwrite(file: &File, old: &str, new: &str) -> io::Result<()> {
    let kept = if new.starts_with(old) { old.len() } else { 0 };
    if let Err(error) = file.write_all_at(&new.as_bytes()[kept..], kept as u64) {
        return file.set_len(old.len() as u64).and(Err(error));
    }
    if new.len() < old.len() {
        file.set_len(new.len() as u64)
    } else {
        Ok(())
    }
}

pub fn replace(path: &Path, content: &[u8]) -> io::Result<File> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder)?;
    let mut file = tempfile::Builder::new()
        .permissions(PermissionsExt::from_mode(0o644))
        .tempfile_in(folder)?;
    file.write_all(content)?;
    Ok(file.persist(path)?)
}
