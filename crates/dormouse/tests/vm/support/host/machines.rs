//! Finds the processes of a host's VMs and containers, by the folders in which they work.

use std::fs;
use std::path::PathBuf;

use super::Host;

impl Host {
    /// The processes that work strictly below this folder of the home.
    pub fn machine_pids_in(&self, folder: &str) -> Vec<u32> {
        let folder = self.product_home().join(folder);
        let is_below = |path: PathBuf| path != folder && path.starts_with(&folder);
        all_pids()
            .filter(|&pid| process_folder(pid).is_some_and(is_below))
            .collect()
    }
}

pub fn all_pids() -> impl Iterator<Item = u32> {
    fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// A process's working folder. For a container's init or a jailed Firecracker, which see none of
/// the host's paths, it is the folder that holds the machine's disk.
pub fn process_folder(pid: u32) -> Option<PathBuf> {
    let working_folder = fs::read_link(format!("/proc/{pid}/cwd")).ok()?;
    let command_line = fs::read(format!("/proc/{pid}/cmdline")).ok()?;
    if command_line.starts_with(b"/firecracker\0") {
        // Firecracker's stdout is the console, a file beside the disk.
        return folder_of_open_file(pid, 1);
    }
    if command_line.starts_with(b"/init\0container\0") {
        // Init's stderr is a log beside the disk.
        return folder_of_open_file(pid, 2);
    }
    Some(working_folder)
}

fn folder_of_open_file(pid: u32, descriptor: u32) -> Option<PathBuf> {
    let file = fs::read_link(format!("/proc/{pid}/fd/{descriptor}")).ok()?;
    Some(file.parent()?.to_owned())
}
