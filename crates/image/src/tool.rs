//! Runs the host's programs so that they write only in a scratch folder, and says why when they fail.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::io::{BufRead, BufReader, PipeReader};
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

/// How the operator reaches package registries. These are all that a program gets of our environment.
const PASSED_ON: [&str; 9] = [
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

/// An ordinary user's `PATH` lacks the `sbin` folders.
fn search_path() -> Vec<PathBuf> {
    let own =
        std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).collect::<Vec<_>>();
    let usable = own
        .into_iter()
        .filter(|folder| folder.is_absolute() && folder.is_dir());
    usable
        .chain(["/usr/sbin", "/usr/bin", "/sbin", "/bin"].map(PathBuf::from))
        .collect()
}

pub fn find(program: &str) -> anyhow::Result<PathBuf> {
    let runs = |path: &PathBuf| {
        path.metadata()
            .is_ok_and(|about| about.is_file() && about.permissions().mode() & 0o111 != 0)
    };
    search_path().iter().map(|folder| folder.join(program)).find(runs).with_context(|| {
        if program == "micromamba" {
            return "`micromamba` is not installed; https://mamba.readthedocs.io says how to put it on PATH".into();
        }
        let package = PACKAGES.iter().find(|(name, _)| *name == program).map_or(program, |(_, package)| package);
        format!("`{program}` is not installed; install it with `sudo apt-get install {package}`")
    })
}

pub fn command(program: &str, scratch: &Path) -> anyhow::Result<Command> {
    let passed_on = |name: &OsStr| {
        PASSED_ON
            .iter()
            .any(|prefix| name.to_string_lossy().to_lowercase().starts_with(prefix))
    };
    let mut command = Command::new(find(program)?);
    command
        .env_clear()
        .envs(std::env::vars_os().filter(|(name, _)| passed_on(name)));
    command
        .env("PATH", std::env::join_paths(search_path())?)
        .env("LC_ALL", "C.UTF-8");
    command
        .env("HOME", scratch)
        .env("TMPDIR", scratch)
        .current_dir(scratch);
    command.stdin(Stdio::null()).stdout(Stdio::null());
    Ok(command)
}

pub fn run(command: &mut Command) -> anyhow::Result<()> {
    run_watching(command, |_| {})
}

/// Calls `watch` with each line of the program's stderr.
pub fn run_watching(command: &mut Command, watch: impl FnMut(&str)) -> anyhow::Result<()> {
    let (said, pipe) = std::io::pipe()?;
    follow(command.stderr(pipe), said, watch)
}

/// The same with its stdout too.
pub fn run_watching_all(command: &mut Command, watch: impl FnMut(&str)) -> anyhow::Result<()> {
    let (said, pipe) = std::io::pipe()?;
    follow(command.stdout(pipe.try_clone()?).stderr(pipe), said, watch)
}

fn follow(
    command: &mut Command,
    said: PipeReader,
    mut watch: impl FnMut(&str),
) -> anyhow::Result<()> {
    let name = Path::new(command.get_program())
        .file_name()
        .unwrap_or_default()
        .display()
        .to_string();
    let mut child = command
        .spawn()
        .with_context(|| format!("cannot run `{name}`"))?;
    // The command holds our copies of the child's pipes, and whoever is at their far end waits for those to close.
    command
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    let mut tail = VecDeque::new();
    for line in BufReader::new(said).split(b'\n').map_while(Result::ok) {
        let line = String::from_utf8_lossy(&line).trim().to_owned();
        watch(&line);
        tail.push_back(line);
        tail.drain(..tail.len().saturating_sub(12));
    }
    let status = child.wait()?;
    if !status.success() {
        bail!(
            "`{name}` failed ({status}):\n{}",
            Vec::from(tail).join("\n")
        );
    }
    Ok(())
}
