//! The statuses that the program exits with. Those above 2 follow the shell's conventions.

/// The result of a command: the status to exit with, or an error to print.
pub type Exit = anyhow::Result<i32>;

pub const SUCCESS: i32 = 0;
pub const FAILURE: i32 = 1;
/// The program to run in the sandbox does not exist.
pub const NOT_FOUND: i32 = 127;
/// The user pressed Ctrl-C.
pub const INTERRUPTED: i32 = 130;
/// The reader of stdout has closed its end of the pipe.
pub const BROKEN_PIPE: i32 = 141;

/// The status of a program that was ended by the signal with this number.
pub fn killed_by(signal: i32) -> i32 {
    signal.saturating_add(128)
}
