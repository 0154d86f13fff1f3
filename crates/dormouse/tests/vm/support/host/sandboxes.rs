//! Looks at a host's sandboxes, and runs commands in them.

use std::path::PathBuf;

use serde_json::Value;

use super::{Host, Ran, in_containers};
use crate::support::wait_until;

impl Host {
    /// The row of `dormouse ls` with this id or name, or null if there is none.
    pub fn sandbox(&self, which: &str) -> Value {
        let listed = self.json(&["ls"]);
        let rows = listed.as_array().unwrap();
        rows.iter()
            .find(|row| row["id"] == which || row["name"] == which)
            .cloned()
            .unwrap_or_default()
    }

    /// The folder of the home in which a sandbox's disks and RAM are kept.
    pub fn folder_of(&self, sandbox: &str) -> PathBuf {
        let row = self.sandbox(sandbox);
        self.home
            .join("sandboxes")
            .join(row["id"].as_str().unwrap())
    }

    pub fn vmm_pid(&self, sandbox: &str) -> u32 {
        let pid = self.sandbox(sandbox)["vmm_pid"].as_u64().unwrap();
        pid.try_into().unwrap()
    }

    pub fn wait_for_state(&self, sandbox: &str, state: &str) {
        let what = format!("{sandbox} to be {state}");
        wait_until(&what, || self.sandbox(sandbox)["state"] == state);
    }

    /// Returns once a sandbox is ready for a new chat, with its harness started.
    pub fn wait_for_spare(&self) {
        wait_until("a spare", || self.metric("dormouse_spares") > 0.0);
    }

    /// Runs a program in a sandbox, as the sandbox's usual user.
    pub fn exec(&self, sandbox: &str, command: &[&str]) -> Ran {
        self.run(&[&["exec", sandbox, "--"], command].concat())
    }

    /// Runs a bash script in `box`, which must succeed, and returns its output.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.sh_in("box", script)
    }

    /// Runs a bash script in a sandbox, which must succeed, and returns its output.
    #[track_caller]
    pub fn sh_in(&self, sandbox: &str, script: &str) -> String {
        self.exec(sandbox, &["bash", "-c", script]).ok()
    }

    /// Runs a Bash script as root in the sandbox `box`.
    pub fn sh_as_root(&self, script: &str) -> Ran {
        self.run(&["exec", "-u", "root", "box", "--", "bash", "-c", script])
    }

    /// Starts a script in the background of the sandbox `box`, and returns its process id.
    #[track_caller]
    pub fn start_detached(&self, interpreter: &str, script: &str) -> String {
        let exec = ["exec", "-d", "box", "--", interpreter, "-c", script];
        self.run(&exec).ok()
    }

    /// Forks a sandbox, and returns the fork's id. A container cannot fork, so its copy is made
    /// from a snapshot of its disk.
    pub fn copy_of(&self, sandbox: &str) -> String {
        if in_containers() {
            let snapshot = self.run(&["snapshot", "create", sandbox, "--cold"]).ok();
            return self.run(&["create", "-t", &snapshot]).ok();
        }
        self.run(&["fork", sandbox]).ok()
    }
}
