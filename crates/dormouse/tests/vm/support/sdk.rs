//! Runs E2B's and MCP's own clients, configured only by what `dormouse env` prints.

use std::path::{Path, PathBuf};
use std::process::Command;

use super::daemon::tool;
use super::{Host, in_containers, skip};

/// A Python that has the newest SDKs.
pub const NEWEST: &str = "sdk/bin/python";
/// A Python that has an older release of E2B's SDK.
pub const OLDER: &str = "sdk-old/bin/python";
/// A Node.js that is new enough for E2B's JavaScript SDK.
pub const NODE: &str = "node/node";

/// The full path of a file that is named from the repository's root.
pub fn in_repository(path: &str) -> PathBuf {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    root.join(path)
}

/// A command for one of the interpreters above, with the variables that lead an SDK to `host`.
pub fn client(host: &Host, program: &str) -> Command {
    let mut command = Command::new(tool(program));
    command
        .env_clear()
        .env("PYTHONDONTWRITEBYTECODE", "1")
        .env("DORMOUSE_PROGRAM", &host.program);
    for line in host.run(&["env"]).ok().lines() {
        let assignment = line.strip_prefix("export ").unwrap();
        let (name, value) = assignment.split_once('=').unwrap();
        command.env(name, value.trim_matches('\''));
    }
    if in_containers() {
        command.env("IN_CONTAINERS", "1");
    }
    command
}

/// A command that runs `which`: a module, class or test in `fixtures/sdk`.
pub fn python_tests(host: &Host, program: &str, which: &str) -> Command {
    let mut command = client(host, program);
    command
        .args(["-m", "unittest", "-v", which])
        .current_dir(in_repository("crates/dormouse/tests/vm/fixtures/sdk"));
    command
}

/// Runs a command, which must succeed, and returns its stdout. Reports Python tests that it skips.
#[track_caller]
pub fn run_to_success(command: &mut Command) -> String {
    let ran = command.output().expect("`make test` installs the SDKs");
    let stdout = String::from_utf8_lossy(&ran.stdout).into_owned();
    let stderr = String::from_utf8_lossy(&ran.stderr);
    assert!(ran.status.success(), "{stdout}{stderr}");
    assert!(!stderr.contains("Ran 0 tests"), "{stdout}{stderr}");

    for line in stderr.lines() {
        if line.contains("... skipped") {
            skip(line);
        }
    }
    stdout
}
