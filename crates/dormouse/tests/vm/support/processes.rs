//! Signals and inspects the processes that a test has started.

use std::io::Read;
use std::process::Child;

use rustix::process::{Pid, Signal};

use super::{between, wait_until};

pub fn signal(pid: u32, signal: Signal) {
    let pid = Pid::from_raw(pid.cast_signed()).unwrap();
    rustix::process::kill_process(pid, signal).unwrap();
}

/// Whether a process is alive. A zombie counts as ended, although it is still in `/proc`.
pub fn is_running(pid: u32) -> bool {
    std::fs::read_link(format!("/proc/{pid}/cwd")).is_ok()
}

/// Kills a process, and returns once it has ended.
pub fn kill(pid: u32) {
    signal(pid, Signal::KILL);
    wait_until("a killed process to end", || !is_running(pid));
}

/// The most RAM that a process has had, in MiB.
pub fn peak_mib(pid: u32) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let kib: u64 = between(&status, "VmHWM:", "kB").trim().parse().unwrap();
    kib / 1024
}

/// Blocks until a child has printed `count` bytes, and discards them.
pub fn wait_for_output(child: &mut Child, count: usize) {
    let stdout = child.stdout.as_mut().unwrap();
    stdout.read_exact(&mut vec![0; count]).unwrap();
}
