//! Makes a booted guest one particular sandbox: its time, randomness, name and trust in our CA.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::time::Duration;

use dormouse_link::message::{CA_BUNDLE, CA_FILE, ENVIRONMENT_FILE, Identity};
use rustix::time::{ClockId, Timespec};

use crate::config_file::{self, edit};
use crate::net::NAME_SERVER;
use crate::{platform, random, systemd};

const MACHINE_ID_LENGTH: usize = 32;

/// Whether two identities are the same sandbox's, so that its files need no change.
pub fn is_same(a: &Identity, b: &Identity) -> bool {
    a.hostname == b.hostname && a.machine_id == b.machine_id && a.ca_pem == b.ca_pem
}

/// Sets the kernel's host name and, in a VM, its clock and entropy.
pub fn set_up_kernel(identity: &Identity) -> io::Result<()> {
    rustix::system::sethostname(identity.hostname.as_bytes())?;
    // A container has the host's own time and randomness.
    if platform::is_container() {
        return Ok(());
    }

    let since_1970 = Duration::from_nanos(identity.unix_nanos);
    let now = Timespec::try_from(since_1970).map_err(io::Error::other)?;
    rustix::time::clock_settime(ClockId::Realtime, now)?;
    reseed(identity.entropy)
}

/// Adds `bytes` to the kernel's entropy, and has its generator use them at once.
#[expect(unsafe_code)]
fn reseed(bytes: [u8; 32]) -> io::Result<()> {
    const RNDADDENTROPY: libc::Ioctl = 0x4008_5203;
    const RNDRESEEDCRNG: libc::Ioctl = 0x5207;
    #[repr(C)]
    struct Entropy {
        bits: libc::c_int,
        length: libc::c_int,
        bytes: [u8; 32],
    }

    let device = File::open("/dev/urandom")?;
    let entropy = Entropy {
        bits: 256,
        length: 32,
        bytes,
    };
    // SAFETY: the request reads a `rand_pool_info` of the stated length, which `Entropy` is.
    if unsafe { libc::ioctl(device.as_raw_fd(), RNDADDENTROPY, &raw const entropy) } < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the request reads nothing.
    if unsafe { libc::ioctl(device.as_raw_fd(), RNDRESEEDCRNG, 0) } < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(())
}

/// Writes the identity into the workload's files. Call it from inside the workload.
pub fn write_files(identity: &Identity) {
    write_network_files(&identity.hostname);
    write_machine_id(identity.machine_id.as_deref());
    trust_ca(&identity.ca_pem);
    if let Some(json) = &identity.environment {
        edit(ENVIRONMENT_FILE, |_| json.clone());
    }
}

fn write_network_files(hostname: &str) {
    let mut former_line = String::new();
    edit("/etc/hostname", |old| {
        former_line = hosts_line(old.trim());
        format!("{hostname}\n")
    });

    edit("/etc/resolv.conf", |_| {
        format!("nameserver {NAME_SERVER}\n")
    });

    let own_line = hosts_line(hostname);
    edit("/etc/hosts", |old| {
        let mut hosts = old.replace(&former_line, &own_line);
        for line in [
            "127.0.0.1\tlocalhost\n",
            "::1\tlocalhost\n",
            own_line.as_str(),
        ] {
            hosts = append_if_missing(&hosts, line);
        }
        hosts
    });
}

fn hosts_line(hostname: &str) -> String {
    format!("127.0.1.1\t{hostname}\n")
}

/// With no `wanted` id, a valid one is kept and an invalid one is replaced.
fn write_machine_id(wanted: Option<&str>) {
    edit("/etc/machine-id", |old| {
        let old_id = old.trim();
        let is_valid = old_id.len() == MACHINE_ID_LENGTH;
        match wanted {
            Some(id) => {
                if is_valid && old_id != id {
                    systemd::move_journal(old_id, id);
                }
                format!("{id}\n")
            }
            None if is_valid => old.to_owned(),
            None => format!("{}\n", random::uuid().unwrap_or_default().replace('-', "")),
        }
    });
}

fn trust_ca(pem: &str) {
    edit(CA_FILE, |_| pem.to_owned());
    // The bundle is too large to read at every create, and a template's snapshot has our CA at its
    // end.
    if !config_file::ends_with(CA_BUNDLE, pem).unwrap_or(false) {
        edit(CA_BUNDLE, |old| append_if_missing(old, pem));
    }
}

fn append_if_missing(text: &str, lines: &str) -> String {
    if text.contains(lines) {
        text.to_owned()
    } else if text.is_empty() || text.ends_with('\n') {
        format!("{text}{lines}")
    } else {
        format!("{text}\n{lines}")
    }
}
