//! Loads the kernel's modules: some at boot, and the rest when the kernel asks for them.
//!
//! The kernel asks by running `modprobe`, which is this program. That has no capability, so it
//! passes the name to init, on a socket in the initramfs, which the workload cannot see.

use std::fs;
use std::io::{self, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use anyhow::Context;

pub const MODPROBE: &str = "/sbin/modprobe";
const SOCKET: &str = "/modules.sock";
/// Lists the modules that are loaded on request. Each line is a name, and the files that it takes.
const INDEX: &str = "/optional/index";
const MAX_NAME: u64 = 256;
/// Parts of the names of the modules that only a VM with its link on vsock needs.
const VSOCK_MODULES: [&str; 2] = ["vsock", "balloon"];
/// Parts of the names of the device mapper's modules, and of those that it depends on.
const DEVICE_MAPPER_MODULES: [&str; 2] = ["-dm_", "-scsi_"];

/// The devices that only some VMs need.
#[derive(Clone, Copy)]
pub struct Devices {
    /// Whether the link is on vsock. Such a VM has a balloon too.
    pub vsock: bool,
    /// Whether the VM retries its writes, for which it needs the device mapper.
    pub device_mapper: bool,
}

impl Devices {
    fn need(self, module: &Path) -> bool {
        let name = module.to_string_lossy();
        if VSOCK_MODULES.into_iter().any(|part| name.contains(part)) {
            return self.vsock;
        }
        if DEVICE_MAPPER_MODULES
            .into_iter()
            .any(|part| name.contains(part))
        {
            return self.device_mapper;
        }
        true
    }
}

fn load(path: &Path) -> anyhow::Result<()> {
    match rustix::system::finit_module(fs::File::open(path)?, c"", 0) {
        Err(rustix::io::Errno::EXIST) => Ok(()),
        loaded => loaded.with_context(|| format!("cannot load {}", path.display())),
    }
}

/// Loads the modules that this VM needs, and deletes them all from the initramfs.
pub fn load_at_boot(devices: Devices) -> anyhow::Result<()> {
    let mut modules = Vec::new();
    for entry in fs::read_dir("/modules")? {
        modules.push(entry?.path());
    }
    // The host names the modules so that each sorts after those that it needs.
    modules.sort();

    for path in modules {
        if devices.need(&path) {
            load(&path)?;
        }
        fs::remove_file(path)?;
    }
    Ok(())
}

/// Starts answering [`modprobe`]. That has a thread of its own, since init's other threads may be
/// the ones that are waiting for a module.
pub fn serve_requests() -> io::Result<()> {
    let Ok(index) = fs::read_to_string(INDEX) else {
        return Ok(());
    };
    let listener = UnixListener::bind(SOCKET)?;
    std::thread::Builder::new().spawn(move || {
        for client in listener.incoming().flatten() {
            if let Err(error) = load_requested(&client, &index) {
                eprintln!("init: {error:#}");
            }
        }
    })?;

    fs::create_dir_all("/sbin")?;
    std::os::unix::fs::symlink("/init", MODPROBE)
}

/// Loads the module that `client` names, if the index has it.
fn load_requested(client: &UnixStream, index: &str) -> anyhow::Result<()> {
    let wanted = io::read_to_string(client.take(MAX_NAME))?;
    let mut entries = index.lines().filter_map(|line| line.split_once(' '));
    let Some((_, files)) = entries.find(|(name, _)| *name == wanted) else {
        return Ok(());
    };
    for file in files.split_whitespace() {
        load(&Path::new(INDEX).with_file_name(file))?;
    }
    Ok(())
}

/// Runs as `modprobe -q -- NAME`. The kernel checks for itself whether that has helped.
pub fn modprobe() -> io::Result<()> {
    let name = std::env::args().next_back().unwrap_or_default();
    let mut init = UnixStream::connect(SOCKET)?;
    init.write_all(name.as_bytes())?;
    init.shutdown(std::net::Shutdown::Write)?;
    // Init sends nothing, and closes the connection once it is done.
    io::copy(&mut init, &mut io::sink())?;
    Ok(())
}
