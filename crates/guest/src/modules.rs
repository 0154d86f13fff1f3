//! Loads the kernel's modules: some at boot, and the rest when the kernel asks for them.
//!
//! The kernel asks by running `modprobe`, which is this program. That has no capability, so it passes the name to init,
//! on a socket in the initramfs, which the workload cannot see.

use std::fs;
use std::io::{self, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use anyhow::Context;

pub const HELPER: &str = "/sbin/modprobe";
const SOCKET: &str = "/modules.sock";
/// Each line is a name, and the files that it takes.
const INDEX: &str = "/optional/index";
/// The devices that only a machine with its link on vsock has.
const FIRECRACKERS: [&str; 2] = ["vsock", "balloon"];
/// The device mapper and what it depends on, which only a machine that retries its writes needs.
const DEVICE_MAPPER: [&str; 2] = ["-dm_", "-scsi_"];

fn load(path: &Path) -> anyhow::Result<()> {
    match rustix::system::finit_module(fs::File::open(path)?, c"", 0) {
        Err(rustix::io::Errno::EXIST) => Ok(()),
        loaded => loaded.with_context(|| format!("cannot load {}", path.display())),
    }
}

/// The host names the modules so that each sorts after those that it needs.
pub fn load_at_boot(on_vsock: bool, retries_writes: bool) -> anyhow::Result<()> {
    let mut modules = fs::read_dir("/modules")?
        .map(|entry| Ok(entry?.path()))
        .collect::<anyhow::Result<Vec<_>>>()?;
    modules.sort();
    for path in modules {
        let is_among = |names: &[&str]| {
            names
                .iter()
                .any(|name| path.to_string_lossy().contains(name))
        };
        let is_needed = if is_among(&FIRECRACKERS) {
            on_vsock
        } else if is_among(&DEVICE_MAPPER) {
            retries_writes
        } else {
            true
        };
        if is_needed {
            load(&path)?;
        }
        fs::remove_file(path)?;
    }
    Ok(())
}

/// It has a thread of its own, since init's other threads may be the ones that are waiting for a module.
pub fn offer() -> io::Result<()> {
    let Ok(index) = fs::read_to_string(INDEX) else {
        return Ok(());
    };
    let listener = UnixListener::bind(SOCKET)?;
    let answer = move |asker: &UnixStream| {
        let wanted = io::read_to_string(asker.take(256))?;
        let mut lines = index.lines().filter_map(|line| line.split_once(' '));
        let files = lines
            .find(|(name, _)| *name == wanted)
            .unwrap_or_default()
            .1;
        files
            .split_whitespace()
            .try_for_each(|file| load(&Path::new(INDEX).with_file_name(file)))
    };
    std::thread::Builder::new().spawn(move || {
        for asker in listener.incoming().flatten() {
            answer(&asker).unwrap_or_else(|error| eprintln!("init: {error:#}"));
        }
    })?;
    fs::create_dir_all("/sbin").and_then(|()| std::os::unix::fs::symlink("/init", HELPER))
}

/// As `modprobe -q -- NAME`. The kernel looks for itself whether that has helped.
pub fn ask() -> io::Result<()> {
    let mut init = UnixStream::connect(SOCKET)?;
    init.write_all(std::env::args().next_back().unwrap_or_default().as_bytes())?;
    init.shutdown(std::net::Shutdown::Write)?;
    init.read(&mut [0]).map(drop)
}
