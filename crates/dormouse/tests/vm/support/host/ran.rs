//! The outcome of a program that a test has run.

use std::process::{Child, Command};

use crate::support::assert_has;

#[derive(Debug)]
pub struct Ran {
    /// The exit status, or -1 if a signal ended the program.
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    /// Waits for a child to end.
    pub fn of(child: Child) -> Self {
        let output = child.wait_with_output().unwrap();
        Self {
            code: output.status.code().unwrap_or(-1),
            stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
            stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
        }
    }

    /// Runs a command whose output is piped, as that of every command from a `Host` is.
    pub fn of_command(command: &mut Command) -> Self {
        Self::of(command.spawn().unwrap())
    }

    /// Asserts success, and returns stdout without trailing white space.
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, 0, "{self:#?}");
        self.stdout.trim_end().to_owned()
    }

    /// Asserts failure, with `cause` somewhere in stderr.
    #[track_caller]
    pub fn fails(self, cause: &str) {
        assert_ne!(self.code, 0, "{self:#?}");
        assert_has(&self.stderr, cause);
    }
}
