//! What the end-to-end tests and the benchmarks share: a server to drive, stand-ins for the
//! outside world, and ways to wait and to assert.
//!
//! The benchmarks include this folder alone, so nothing in it may import a test's module.

pub mod acme;
pub mod browser;
pub mod chat;
pub mod daemon;
mod data;
mod files;
pub mod forge;
pub mod host;
pub mod images;
mod json;
pub mod model;
pub mod origin;
mod processes;
pub mod registry;
pub mod s3;
pub mod scenario;
pub mod script;
pub mod sdk;
mod search;
pub mod set_ups;
mod slots;

use std::io::Write;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

pub use self::data::{EVERY_LEAP_DAY, noise, numbered_lines};
pub use self::files::{copy_program, names_in};
pub use self::host::{Host, in_containers, usual_cpus};
pub use self::json::{column, items, parse_json, string};
pub use self::processes::{is_running, kill, peak_mib, signal, wait_for_output};
pub(crate) use self::scenario::scenario;
pub use self::search::{contains_text, files_below, found_in_ram, found_on_disk};

/// The timeout of every wait. It only turns a hang into a failure; no test measures speed.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(300);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// The runtime on which tests run their HTTP clients and servers.
pub static RUNTIME: LazyLock<tokio::runtime::Runtime> =
    LazyLock::new(|| tokio::runtime::Runtime::new().unwrap());

/// Calls `poll` until it returns a value. `what` names that value if the wait times out.
#[track_caller]
pub fn eventually<T>(what: &str, mut poll: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    let timeout = if host::is_slow() {
        6 * WAIT_TIMEOUT
    } else {
        WAIT_TIMEOUT
    };
    loop {
        let poll_started = Instant::now();
        if let Some(found) = poll() {
            return found;
        }
        assert!(started.elapsed() < timeout, "gave up waiting for {what}");

        let mut pause = POLL_INTERVAL;
        if host::is_slow() {
            // A slow host has one CPU, and polling must leave most of it to the awaited work.
            pause += (poll_started.elapsed() * 5).min(Duration::from_secs(3));
        }
        std::thread::sleep(pause);
    }
}

/// Calls `condition` until it returns true. `what` names the condition if the wait times out.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    eventually(what, || if condition() { Some(()) } else { None });
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "expected `{part}` in:\n{text}");
}

#[track_caller]
pub fn assert_lacks(text: &str, part: &str) {
    assert!(!text.contains(part), "expected no `{part}` in:\n{text}");
}

/// Splits a command line in which no argument contains a space.
pub fn args(line: &str) -> Vec<&str> {
    line.split_whitespace().collect()
}

/// The part of `text` between the first `start` and the `end` after it, or the end of the text.
#[track_caller]
pub fn between<'a>(text: &'a str, start: &str, end: &str) -> &'a str {
    let Some((_, rest)) = text.split_once(start) else {
        panic!("expected `{start}` in:\n{text}");
    };
    match rest.split_once(end) {
        Some((inside, _)) => inside,
        None => rest,
    }
}

/// Runs `work` on each input in a thread of its own, and returns the results in order.
pub fn in_parallel<I: Send, O: Send>(
    inputs: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> O + Sync,
) -> Vec<O> {
    let work = &work;
    std::thread::scope(|scope| {
        let threads: Vec<_> = inputs
            .into_iter()
            .map(|input| scope.spawn(move || work(input)))
            .collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .collect()
    })
}

/// Prints a line past the test runner's capture, so that it is seen even if the test passes.
pub fn print_uncaptured(line: &str) {
    let line = format!("{line}\n");
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}

/// Says that a test, or a part of one, cannot run on this host.
pub fn skip(reason: &str) {
    print_uncaptured(&format!("SKIPPED: {reason}"));
}

/// The condition of a scenario that is about what only a VM has.
pub fn runs_in_vms() -> bool {
    if in_containers() {
        skip("this scenario needs a VM");
    }
    !in_containers()
}

/// The condition of a scenario that runs on containers, whichever driver the suite is testing.
pub fn can_run_containers() -> bool {
    if !host::is_root() {
        skip("the `container` driver needs root");
    }
    host::is_root()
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

/// The state in which a sandbox is after `dormouse sleep`. A container cannot keep its RAM.
pub fn resting_state() -> &'static str {
    if in_containers() { "cold" } else { "asleep" }
}

/// What the CLI says when it has brought a resting sandbox back.
pub fn wake_notice() -> &'static str {
    if in_containers() {
        "booted in"
    } else {
        "woke in"
    }
}
