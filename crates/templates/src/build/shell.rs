//! Finds an image's shell and programs, and resolves paths as a shell would. No I/O.

use dormouse_oci::Tree;

/// The `PATH` of an image that sets none.
pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// The best shell that an image has.
pub fn find(tree: &Tree) -> Option<&'static str> {
    ["/bin/bash", "/bin/sh"]
        .into_iter()
        .find(|shell| tree.file(shell).is_some())
}

/// The arguments that run a command in a login shell. With no shell, it is only split into words.
pub fn login_command(tree: &Tree, command: &str) -> Vec<String> {
    match find(tree) {
        Some(shell) => [shell, "-l", "-c", command].map(String::from).into(),
        None => command.split_whitespace().map(String::from).collect(),
    }
}

/// Whether an image has a program in one of the default folders.
pub fn has_program(tree: &Tree, program: &str) -> bool {
    DEFAULT_PATH
        .split(':')
        .any(|folder| tree.file(format!("{folder}/{program}")).is_some())
}

/// Resolves `path` against the folder `from`, without looking at any file.
///
/// The result ends with a slash if `path` ends with one, or with `.` or `..`.
pub fn absolute(path: &str, from: &str) -> String {
    let start = if path.starts_with('/') { "" } else { from };
    let mut parts = Vec::new();
    for part in start.split('/').chain(path.split('/')) {
        match part {
            "" | "." => {}
            ".." => {
                parts.pop();
            }
            _ => parts.push(part),
        }
    }

    let mut resolved = format!("/{}", parts.join("/"));
    let names_folder = matches!(path.rsplit('/').next(), Some("" | "." | ".."));
    if names_folder && !parts.is_empty() {
        resolved.push('/');
    }
    resolved
}

/// Reads a file's mode as `chmod` takes it in octal.
pub fn parse_mode(text: &str) -> Option<u32> {
    let mode = u32::from_str_radix(text, 8).ok()?;
    (mode <= 0o7777).then_some(mode)
}
