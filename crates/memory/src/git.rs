//! Runs git on a bare repository, with limits on its time, its memory and its output.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, anyhow};
use dormouse_base::clip;
use rustix::process::{Pid, Resource, Rlimit, prlimit};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, Command};

use crate::error::{Error, Result};

const TIMEOUT: Duration = Duration::from_secs(600);
/// Git builds a whole diff before it prints any, and a few small trees can stand for billions of
/// files.
const MAX_RAM: u64 = 768 << 20;
const MAX_STDOUT: u64 = 128 << 20;
const MAX_STDERR: u64 = 1 << 20;
const CONFIG: [&str; 9] = [
    "core.hooksPath=/dev/null",
    "core.fsync=all",
    "core.quotePath=false",
    "core.attributesFile=/dev/null",
    "protocol.allow=never",
    "gc.auto=0",
    "fastimport.unpackLimit=0",
    "pack.threads=1",
    "pack.windowMemory=64m",
];
const ENVIRONMENT: [(&str, &str); 10] = [
    ("GIT_CONFIG_NOSYSTEM", "1"),
    ("GIT_CONFIG_GLOBAL", "/dev/null"),
    ("GIT_ATTR_NOSYSTEM", "1"),
    ("GIT_LITERAL_PATHSPECS", "1"),
    ("GIT_NO_REPLACE_OBJECTS", "1"),
    ("GIT_ALLOC_LIMIT", "256m"),
    ("GIT_AUTHOR_NAME", "dormouse"),
    ("GIT_AUTHOR_EMAIL", "dormouse@server.invalid"),
    ("GIT_COMMITTER_NAME", "dormouse"),
    ("GIT_COMMITTER_EMAIL", "dormouse@server.invalid"),
];

/// A git command that has not started yet.
pub struct Git {
    command: Command,
    input: Option<Vec<u8>>,
}

/// How a git command ended, and what it printed.
pub struct Output {
    code: Option<i32>,
    pub stdout: Vec<u8>,
    /// The start of git's error messages, on one line.
    pub stderr: String,
}

impl Output {
    pub fn succeeded(&self) -> bool {
        self.code == Some(0)
    }

    fn into_stdout(self) -> Result<Vec<u8>> {
        if !self.succeeded() {
            return Err(anyhow!("git failed: {}", self.stderr).into());
        }
        Ok(self.stdout)
    }

    fn into_text(self) -> Result<String> {
        let stdout = self.into_stdout()?;
        Ok(String::from_utf8_lossy(&stdout).trim_end().to_owned())
    }
}

/// Whether `text` is a whole object id, in lower case.
pub fn is_object_id(text: &str) -> bool {
    let is_digit = |byte: u8| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
    text.len() == 40 && text.bytes().all(is_digit)
}

impl Git {
    pub fn new(repository: &Path, arguments: &[&str]) -> Self {
        let mut command = Command::new("git");
        command.env_clear();
        if let Some(path) = std::env::var_os("PATH") {
            command.env("PATH", path);
        }
        command.env("GIT_DIR", repository).envs(ENVIRONMENT);

        for setting in CONFIG {
            command.args(["-c", setting]);
        }
        command
            .args(arguments)
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true);
        Self {
            command,
            input: None,
        }
    }

    /// Adds arguments after those that the command has.
    pub fn args(mut self, arguments: &[&str]) -> Self {
        self.command.args(arguments);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    /// Gives git these bytes as its input.
    pub fn input(mut self, bytes: impl Into<Vec<u8>>) -> Self {
        self.command.stdin(Stdio::piped());
        self.input = Some(bytes.into());
        self
    }

    /// Gives git `file` as its input, from the file's current position.
    pub fn stdin(mut self, file: File) -> Self {
        self.command.stdin(file);
        self
    }

    /// Sends git's output to `file`.
    pub fn stdout(mut self, file: File) -> Self {
        self.command.stdout(file);
        self
    }

    /// The command for use on a blocking thread. Start it with [`spawn_streaming`].
    pub fn into_std(self) -> std::process::Command {
        self.command.into_std()
    }

    /// Starts git. Its input is written in the background.
    pub fn spawn(mut self) -> Result<Child> {
        let mut child = self
            .command
            .spawn()
            .context("cannot run git, which memory needs; install it")?;
        if let Some(pid) = child.id() {
            set_limit(pid, Resource::Data, MAX_RAM);
        }
        if let Some(mut stdin) = child.stdin.take()
            && let Some(bytes) = self.input
        {
            tokio::spawn(async move { stdin.write_all(&bytes).await });
        }
        Ok(child)
    }

    /// Runs git, and ends it once it has printed `limit` bytes.
    pub async fn output_up_to(self, limit: u64) -> Result<Output> {
        let child = self.spawn()?;
        match tokio::time::timeout(TIMEOUT, wait_for_output(child, limit)).await {
            Ok(output) => Ok(output?),
            Err(_) => Err(anyhow!("git took over {} s", TIMEOUT.as_secs()).into()),
        }
    }

    /// Runs git to its end. The caller judges the exit status.
    pub async fn output(self) -> Result<Output> {
        let output = self.output_up_to(MAX_STDOUT).await?;
        if output.stdout.len() as u64 == MAX_STDOUT {
            let mib = MAX_STDOUT >> 20;
            return Err(Error::TooLarge(format!("it takes over {mib} MiB to list")));
        }
        Ok(output)
    }

    /// Runs git for its effect, and fails if git does.
    pub async fn run(self) -> Result<()> {
        self.bytes().await?;
        Ok(())
    }

    /// Returns what git prints, and fails if git does.
    pub async fn bytes(self) -> Result<Vec<u8>> {
        self.output().await?.into_stdout()
    }

    /// Returns what git prints, without white space at its end, and fails if git does.
    pub async fn text(self) -> Result<String> {
        self.output().await?.into_text()
    }

    /// Like [`Git::text`], but returns `None` for exit status 1, which is how git answers "no".
    pub async fn optional_text(self) -> Result<Option<String>> {
        let output = self.output().await?;
        if output.code == Some(1) {
            return Ok(None);
        }
        Ok(Some(output.into_text()?))
    }
}

/// Starts a command from [`Git::into_std`], whose input or output the caller streams.
///
/// Git waits for the caller much of the time, so only its CPU time counts against the timeout.
pub fn spawn_streaming(command: &mut std::process::Command) -> io::Result<std::process::Child> {
    let child = command.spawn()?;
    set_limit(child.id(), Resource::Data, MAX_RAM);
    set_limit(child.id(), Resource::Cpu, TIMEOUT.as_secs());
    Ok(child)
}

fn set_limit(pid: u32, resource: Resource, most: u64) {
    let Some(pid) = Pid::from_raw(pid.cast_signed()) else {
        return;
    };
    let limit = Rlimit {
        current: Some(most),
        maximum: Some(most),
    };
    // This fails only if git has ended, or has a lower limit already.
    let _ = prlimit(Some(pid), resource, limit);
}

async fn wait_for_output(mut child: Child, limit: u64) -> io::Result<Output> {
    let stdout = read_up_to(child.stdout.take(), limit);
    let stderr = read_up_to(child.stderr.take(), MAX_STDERR);
    let (stdout, stderr) = tokio::try_join!(stdout, stderr)?;
    let stderr = clip(String::from_utf8_lossy(&stderr).trim(), 500).replace('\n', "; ");
    let code = child.wait().await?.code();
    Ok(Output {
        code,
        stdout,
        stderr,
    })
}

async fn read_up_to(pipe: Option<impl AsyncRead + Unpin>, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if let Some(pipe) = pipe {
        pipe.take(limit).read_to_end(&mut bytes).await?;
    }
    Ok(bytes)
}
