pub mod acme;
pub mod browser;
pub mod chat;
pub mod daemon;
pub mod forge;
pub mod host;
pub mod images;
pub mod model;
pub mod origin;
mod ram;
pub mod registry;
pub mod s3;
pub mod scenario;
pub mod script;
pub mod sdk;
mod slots;
pub mod small_disk;

use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use rustix::fs::SeekFrom;

pub use self::host::{Host, in_containers, usual_cpus};
pub use self::ram::found_in_ram;
pub(crate) use self::scenario::scenario;

/// Only there to turn a hang into a failure; no test measures speed.
pub const PATIENCE: Duration = Duration::from_secs(300);

pub static RUNTIME: LazyLock<tokio::runtime::Runtime> =
    LazyLock::new(|| tokio::runtime::Runtime::new().unwrap());

#[track_caller]
pub fn eventually<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    let patience = if host::is_slow() {
        6 * PATIENCE
    } else {
        PATIENCE
    };
    loop {
        let looked = Instant::now();
        if let Some(found) = look() {
            return found;
        }
        assert!(started.elapsed() < patience, "gave up waiting for {what}");
        // A slow host has one CPU, and looking must leave most of it to the work that is waited for.
        let rest = if host::is_slow() {
            (looked.elapsed() * 5).min(Duration::from_secs(3))
        } else {
            Duration::ZERO
        };
        std::thread::sleep(rest + Duration::from_millis(100));
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut is_so: impl FnMut() -> bool) {
    eventually(what, || if is_so() { Some(()) } else { None });
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "expected `{part}` in:\n{text}");
}

pub fn holds(bytes: &[u8], text: &str) -> bool {
    memchr::memmem::find(bytes, text.as_bytes()).is_some()
}

/// Which of `texts` are in the allocated parts of a sparse file.
pub fn found_on_disk<const N: usize>(path: &Path, texts: [&str; N]) -> [bool; N] {
    let mut found = [false; N];
    let (file, mut end) = (std::fs::File::open(path).unwrap(), 0);
    while let Ok(start) = rustix::fs::seek(&file, SeekFrom::Data(end)) {
        end = rustix::fs::seek(&file, SeekFrom::Hole(start)).unwrap();
        let mut bytes = vec![0; (end - start).try_into().unwrap()];
        file.read_exact_at(&mut bytes, start).unwrap();
        found
            .iter_mut()
            .zip(texts)
            .for_each(|(found, text)| *found |= holds(&bytes, text));
    }
    found
}

/// Written past the test runner's capture, to be seen.
pub fn skip(why: &str) {
    std::io::Write::write_all(
        &mut std::io::stderr(),
        format!("SKIPPED: {why}\n").as_bytes(),
    )
    .unwrap();
}

/// The condition of a scenario that is about what only a VM has.
pub fn runs_in_vms() -> bool {
    if in_containers() {
        skip("this scenario needs a VM");
    }
    !in_containers()
}

/// Ends a test that is about what only a VM has, when the suite runs on containers.
macro_rules! only_in_vms {
    ($what:literal) => {
        if $crate::support::host::in_containers() {
            return $crate::support::skip(concat!("containers have no ", $what));
        }
    };
}
pub(crate) use only_in_vms;

/// The state that a sleep ends in.
pub fn at_rest() -> &'static str {
    if in_containers() { "cold" } else { "asleep" }
}

pub fn signal(pid: u32, signal: rustix::process::Signal) {
    rustix::process::kill_process(
        rustix::process::Pid::from_raw(pid.cast_signed()).unwrap(),
        signal,
    )
    .unwrap();
}

/// A process that nobody has reaped has ended all the same.
pub fn is_running(pid: u32) -> bool {
    std::fs::read_link(format!("/proc/{pid}/cwd")).is_ok()
}

pub fn kill(pid: u32) {
    signal(pid, rustix::process::Signal::KILL);
    eventually("a killed process to end", || {
        (!is_running(pid)).then_some(())
    });
}

/// The most RAM that a process has had, in MiB.
pub fn peak_mib(pid: u32) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    status
        .lines()
        .find_map(|line| {
            line.strip_prefix("VmHWM:")?
                .split_whitespace()
                .next()?
                .parse::<u64>()
                .ok()
        })
        .unwrap()
        / 1024
}
