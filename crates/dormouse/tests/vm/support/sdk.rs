//! Runs E2B's and MCP's own clients, with nothing but what `dormouse env` prints.

use std::path::{Path, PathBuf};
use std::process::Command;

use super::daemon::tool;
use super::{Host, in_containers};

pub const NEWEST: &str = "sdk/bin/python";
pub const OLDER: &str = "sdk-old/bin/python";
pub const NODE: &str = "node/node";

pub fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../..")
        .join(path)
}

pub fn client(host: &Host, program: &str) -> Command {
    let mut command = Command::new(tool(program));
    command
        .env_clear()
        .env("PYTHONDONTWRITEBYTECODE", "1")
        .env("DORMOUSE_PROGRAM", &host.program);
    for line in host.run(&["env"]).ok().lines() {
        let (name, value) = line
            .strip_prefix("export ")
            .unwrap()
            .split_once('=')
            .unwrap();
        command.env(name, value.trim_matches('\''));
    }
    command.envs(in_containers().then_some(("IN_CONTAINERS", "1")));
    command
}

/// `which` is a module, class or test in `fixtures/sdk`.
pub fn python_tests(host: &Host, program: &str, which: &str) -> Command {
    let mut command = client(host, program);
    command
        .args(["-m", "unittest", "-v", which])
        .current_dir(in_repository("crates/dormouse/tests/vm/fixtures/sdk"));
    command
}

/// Returns what it printed.
#[track_caller]
pub fn passes(command: &mut Command) -> String {
    let ran = command.output().expect("`make test` installs the SDKs");
    let [stdout, stderr] =
        [ran.stdout, ran.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    assert!(
        ran.status.success() && !stderr.contains("Ran 0 tests"),
        "{stdout}{stderr}"
    );
    stderr
        .lines()
        .filter(|line| line.contains("... skipped"))
        .for_each(super::skip);
    stdout
}
