//! Runs the host's programs so that they write only in a scratch folder, and says why when they
//! fail.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::io::{self, BufRead, BufReader, PipeReader};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, bail};

/// The programs that are needed, and the Debian package of each.
pub const PACKAGES: [(&str, &str); 8] = [
    ("mke2fs", "e2fsprogs"),
    ("sqfstar", "squashfs-tools"),
    ("mmdebstrap", "mmdebstrap"),
    ("dpkg-deb", "dpkg"),
    ("fakechroot", "fakechroot"),
    ("fakeroot", "fakeroot"),
    ("npm", "npm"),
    ("pip3", "python3-pip"),
];

/// The starts of the names of the variables by which the operator reaches package registries. These
/// are all that a program gets of our environment.
const INHERITED_PREFIXES: [&str; 9] = [
    "http_proxy",
    "https_proxy",
    "no_proxy",
    "ssl_cert_",
    "node_extra_ca_certs",
    "curl_ca_bundle",
    "npm_config_",
    "pip_",
    "conda_",
];
/// These are searched after `PATH`, since an ordinary user's lacks the `sbin` folders.
const SYSTEM_FOLDERS: [&str; 4] = ["/usr/sbin", "/usr/bin", "/sbin", "/bin"];
/// How many of a failed program's last lines its error has.
const ERROR_LINES: usize = 12;

fn search_path() -> Vec<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let mut folders: Vec<PathBuf> = std::env::split_paths(&path).collect();
    folders.retain(|folder| folder.is_absolute() && folder.is_dir());
    folders.extend(SYSTEM_FOLDERS.map(PathBuf::from));
    folders
}

/// The path of an installed program. The error says how to install it.
pub fn find(program: &str) -> anyhow::Result<PathBuf> {
    for folder in search_path() {
        let path = folder.join(program);
        if is_executable(&path) {
            return Ok(path);
        }
    }
    bail!("`{program}` is not installed; {}", how_to_install(program))
}

fn is_executable(path: &Path) -> bool {
    path.metadata()
        .is_ok_and(|metadata| metadata.is_file() && metadata.permissions().mode() & 0o111 != 0)
}

fn how_to_install(program: &str) -> String {
    if program == "micromamba" {
        return "https://mamba.readthedocs.io says how to put it on PATH".to_owned();
    }
    let known = PACKAGES.into_iter().find(|(name, _)| *name == program);
    let package = known.map_or(program, |(_, package)| package);
    format!("install it with `sudo apt-get install {package}`")
}

/// A command for `program`, whose home, temporary folder and working folder are all `scratch`.
pub fn command(program: &str, scratch: &Path) -> anyhow::Result<Command> {
    let inherited = std::env::vars_os().filter(|(name, _)| is_inherited(name));
    let mut command = Command::new(find(program)?);
    command
        .env_clear()
        .envs(inherited)
        .env("PATH", std::env::join_paths(search_path())?)
        .env("LC_ALL", "C.UTF-8")
        .env("HOME", scratch)
        .env("TMPDIR", scratch)
        .current_dir(scratch)
        .stdin(Stdio::null())
        .stdout(Stdio::null());
    Ok(command)
}

fn is_inherited(variable: &OsStr) -> bool {
    let variable = variable.to_string_lossy().to_lowercase();
    INHERITED_PREFIXES
        .into_iter()
        .any(|prefix| variable.starts_with(prefix))
}

/// Runs a program to its end. If it fails, the error has the last lines of its stderr.
pub fn run(command: &mut Command) -> anyhow::Result<()> {
    run_watching(command, |_| {})
}

/// Runs a program as [`run`] does, and calls `watch` with each line of its stderr.
pub fn run_watching(command: &mut Command, watch: impl FnMut(&str)) -> anyhow::Result<()> {
    let (reader, writer) = io::pipe()?;
    command.stderr(writer);
    run_reading(command, reader, watch)
}

/// Runs a program as [`run`] does, and calls `watch` with each line of its stdout and its stderr.
pub fn run_watching_all(command: &mut Command, watch: impl FnMut(&str)) -> anyhow::Result<()> {
    let (reader, writer) = io::pipe()?;
    command.stdout(writer.try_clone()?).stderr(writer);
    run_reading(command, reader, watch)
}

fn run_reading(
    command: &mut Command,
    output: PipeReader,
    mut watch: impl FnMut(&str),
) -> anyhow::Result<()> {
    let name = program_name(command);
    let mut child = command
        .spawn()
        .with_context(|| format!("cannot run `{name}`"))?;
    // The command holds our copies of the child's pipes, and whoever is at their far end waits for
    // those to close.
    command
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null());

    let mut last_lines = VecDeque::new();
    for line in BufReader::new(output).split(b'\n').map_while(Result::ok) {
        let line = String::from_utf8_lossy(&line).trim().to_owned();
        watch(&line);
        if last_lines.len() == ERROR_LINES {
            last_lines.pop_front();
        }
        last_lines.push_back(line);
    }

    let status = child.wait()?;
    if !status.success() {
        let last_lines = Vec::from(last_lines).join("\n");
        bail!("`{name}` failed ({status}):\n{last_lines}");
    }
    Ok(())
}

fn program_name(command: &Command) -> String {
    let name = Path::new(command.get_program()).file_name();
    name.unwrap_or_default().display().to_string()
}
