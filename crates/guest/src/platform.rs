//! Tells whether init runs in a VM or in a container, and what the host has passed to it at boot.

use std::fs;
use std::io;
use std::sync::OnceLock;

use dormouse_link::container::ROLE;

/// How many tasks each of the workload's users may have in a container. `None` in a VM.
///
/// Init calls this at boot, so later calls allocate nothing and take no lock.
pub fn container_task_limit() -> Option<u64> {
    static LIMIT: OnceLock<Option<u64>> = OnceLock::new();
    *LIMIT.get_or_init(parse_task_limit)
}

/// A container's init is run as `/init container LIMIT`.
fn parse_task_limit() -> Option<u64> {
    let mut arguments = std::env::args().skip(1);
    if arguments.next()? != ROLE {
        return None;
    }
    arguments.next()?.parse().ok()
}

/// Whether this process is a container's init. It goes by the arguments, so it is false in the
/// stub.
pub fn is_container() -> bool {
    container_task_limit().is_some()
}

/// Whether the kernel's command line has this word.
pub fn has_kernel_argument(argument: &str) -> io::Result<bool> {
    let command_line = fs::read_to_string("/proc/cmdline")?;
    Ok(command_line.split_whitespace().any(|word| word == argument))
}
