//! Runs the CLI, and other programs, as the product's user.

use std::ffi::OsStr;
use std::fs;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use serde_json::Value;

use super::{ELSEWHERE, Host, Ran, is_slow, on_kvm};
use crate::support::args;

impl Host {
    /// A command for any program, to be run as the product's user with this home.
    pub fn program(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.as_product_user(program);
        command
            .env("DORMOUSE_HOME", self.product_home())
            .env("DORMOUSE_CACHE", &self.cache)
            .env("DORMOUSE_FAULTS", self.folder.join("faults"))
            .env("HOST_ONLY", "not for guests")
            .env_remove("DORMOUSE_URL")
            .env_remove("DORMOUSE_KEY");
        for name in ["HOME", "TMPDIR", "XDG_CACHE_HOME", "XDG_DATA_HOME"] {
            command.env(name, self.folder.join(ELSEWHERE));
        }
        command
            .current_dir(&self.folder)
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command
    }

    fn as_product_user(&self, program: impl AsRef<OsStr>) -> Command {
        let group = if on_kvm() {
            Some(fs::metadata("/dev/kvm").unwrap().gid())
        } else {
            self.user
        };
        let ids = self.user.zip(group);
        if let Some(disk) = &self.small_disk {
            return disk.command(ids, &self.folder, program);
        }

        let mut command = Command::new(program);
        if let Some((user, group)) = ids {
            command.uid(user).gid(group);
        }
        command
    }

    /// A command for the CLI.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = self.program(&self.program);
        command.args(arguments);
        command
    }

    /// A command for the CLI as on another machine, which knows only the server's URL and a key.
    pub fn remote(&self, key: &str, arguments: &[&str]) -> Command {
        let mut command = self.command(arguments);
        command
            .env("DORMOUSE_URL", self.url())
            .env("DORMOUSE_KEY", key);
        command
    }

    /// Starts the CLI, and does not wait for it.
    pub fn spawn(&self, arguments: &[&str]) -> Child {
        self.command(arguments).spawn().unwrap()
    }

    /// Runs the CLI to its end.
    pub fn run(&self, arguments: &[&str]) -> Ran {
        Ran::of(self.spawn(arguments))
    }

    /// Runs the CLI with a command line whose arguments contain no spaces.
    pub fn cli(&self, line: &str) -> Ran {
        self.run(&args(line))
    }

    /// Runs the CLI on the server's own machine, with another key than the operator's.
    pub fn cli_with_key(&self, key: &str, line: &str) -> Ran {
        Ran::of_command(self.command(&args(line)).env("DORMOUSE_KEY", key))
    }

    /// Runs the CLI with `input` on its stdin.
    pub fn pipe(&self, arguments: &[&str], input: &[u8]) -> Ran {
        let mut command = self.command(arguments);
        let mut child = command.stdin(Stdio::piped()).spawn().unwrap();
        let mut stdin = child.stdin.take().unwrap();
        std::thread::scope(|scope| {
            scope.spawn(move || stdin.write_all(input));
            Ran::of(child)
        })
    }

    /// Runs the CLI with `--json`, which must succeed, and parses its output.
    pub fn json(&self, arguments: &[&str]) -> Value {
        let printed = self.run(&[arguments, &["--json"]].concat()).ok();
        serde_json::from_str(&printed).unwrap()
    }

    /// Stores a secret that may be sent to the host name `recipient`.
    #[track_caller]
    pub fn set_secret(&self, name: &str, recipient: &str, value: &str) {
        let arguments = ["secret", "set", name, "--host", recipient];
        self.pipe(&arguments, value.as_bytes()).ok();
    }

    /// Adds the harness `scripted`, which does what its prompt says.
    pub fn add_scripted_harness(&self) {
        self.add_scripted_harness_with(&[]);
    }

    /// Adds the harness `scripted`, with further options of `harness add`.
    pub fn add_scripted_harness_with(&self, options: &[&str]) {
        self.make_folder("files");
        self.write(
            "files/harness.py",
            include_str!("../../fixtures/harness.py"),
        );
        self.write("files/scenes.py", include_str!("../../fixtures/scenes.py"));

        let timeout = if is_slow() { "5m" } else { "20s" };
        let mut arguments = vec!["harness", "add", "scripted", "--dir", "files"];
        arguments.extend(["--timeout", timeout]);
        arguments.extend_from_slice(options);
        arguments.extend(["--", "python3", "harness.py"]);
        self.run(&arguments).ok();
    }
}
