//! Runs git on a bare repository, with limits on its time, its memory and its output.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, anyhow};
use rustix::process::{Pid, Resource, Rlimit, prlimit};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, Command};

use crate::{Error, Result, text};

const PATIENCE: Duration = Duration::from_secs(600);
const MAX_RAM: u64 = 768 << 20;
const MAX_OUTPUT: u64 = 128 << 20;
const SETTINGS: [&str; 9] = [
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

pub struct Git {
    pub command: Command,
    input: Option<Vec<u8>>,
}

pub struct Ran {
    pub code: Option<i32>,
    pub output: Vec<u8>,
    pub complaint: String,
    /// Whether it had more to say than was wanted.
    pub is_cut: bool,
}

pub fn git(repository: &Path, arguments: &[&str]) -> Git {
    let mut command = Command::new("git");
    command
        .env_clear()
        .envs(std::env::var_os("PATH").map(|path| ("PATH", path)))
        .env("GIT_DIR", repository);
    command.envs(
        [
            "GIT_CONFIG_NOSYSTEM",
            "GIT_ATTR_NOSYSTEM",
            "GIT_LITERAL_PATHSPECS",
            "GIT_NO_REPLACE_OBJECTS",
        ]
        .map(|name| (name, "1")),
    );
    command.envs([
        ("GIT_CONFIG_GLOBAL", "/dev/null"),
        ("GIT_ALLOC_LIMIT", "256m"),
    ]);
    for role in ["AUTHOR", "COMMITTER"] {
        command
            .env(format!("GIT_{role}_NAME"), "dormouse")
            .env(format!("GIT_{role}_EMAIL"), "dormouse@server.invalid");
    }
    command
        .args(SETTINGS.iter().flat_map(|setting| ["-c", setting]))
        .args(arguments);
    command
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true);
    Git {
        command,
        input: None,
    }
}

pub fn is_commit_id(text: &str) -> bool {
    text.len() == 40
        && text
            .bytes()
            .all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

async fn read(from: Option<impl AsyncRead + Unpin>, most: u64) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if let Some(from) = from {
        from.take(most).read_to_end(&mut bytes).await?;
    }
    Ok(bytes)
}

impl Git {
    pub fn input(mut self, bytes: impl Into<Vec<u8>>) -> Self {
        self.command.stdin(Stdio::piped());
        Self {
            input: Some(bytes.into()),
            ..self
        }
    }

    /// From where the file stands.
    pub fn reading(mut self, file: std::fs::File) -> Self {
        self.command.stdin(file);
        self
    }

    pub fn writing(mut self, file: std::fs::File) -> Self {
        self.command.stdout(file);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<std::ffi::OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    /// Its input is written meanwhile.
    pub fn spawn(mut self) -> Result<Child> {
        let mut child = self
            .command
            .spawn()
            .context("cannot run git, which memory needs; install it")?;
        // Git builds a whole diff before it prints any, and a few small trees can stand for billions of files.
        let limit = Rlimit {
            current: Some(MAX_RAM),
            maximum: Some(MAX_RAM),
        };
        if let Some(pid) = child.id().and_then(|pid| Pid::from_raw(pid.cast_signed())) {
            let _ = prlimit(Some(pid), Resource::Data, limit); // It may have ended, or have a lower one.
        }
        if let Some((mut stdin, bytes)) = child.stdin.take().zip(self.input) {
            tokio::spawn(async move { stdin.write_all(&bytes).await });
        }
        Ok(child)
    }

    /// It is ended once it has printed `most` bytes.
    pub async fn up_to(self, most: u64) -> Result<Ran> {
        let mut child = self.spawn()?;
        let (stdout, stderr) = (child.stdout.take(), child.stderr.take());
        let run = async {
            let (output, complaint) = tokio::try_join!(read(stdout, most), read(stderr, 1 << 20))?;
            let complaint =
                text::clip(String::from_utf8_lossy(&complaint).trim(), 500).replace('\n', "; ");
            Ok(Ran {
                code: child.wait().await?.code(),
                is_cut: output.len() as u64 == most,
                output,
                complaint,
            })
        };
        tokio::time::timeout(PATIENCE, run)
            .await
            .map_err(|_| anyhow!("git took over {} s", PATIENCE.as_secs()))?
    }

    pub async fn status(self) -> Result<Ran> {
        match self.up_to(MAX_OUTPUT).await? {
            Ran { is_cut: true, .. } => Err(Error::TooLarge(format!(
                "it takes over {} MiB to list",
                MAX_OUTPUT >> 20
            ))),
            ran => Ok(ran),
        }
    }

    pub async fn bytes(self) -> Result<Vec<u8>> {
        match self.status().await? {
            Ran {
                code: Some(0),
                output,
                ..
            } => Ok(output),
            Ran { complaint, .. } => Err(anyhow!("git failed: {complaint}").into()),
        }
    }

    pub async fn text(self) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.bytes().await?)
            .trim_end()
            .into())
    }

    /// `None` if it says no, with status 1.
    pub async fn maybe(self) -> Result<Option<String>> {
        match self.status().await? {
            Ran {
                code: Some(0),
                output,
                ..
            } => Ok(Some(String::from_utf8_lossy(&output).trim_end().into())),
            Ran { code: Some(1), .. } => Ok(None),
            Ran { complaint, .. } => Err(anyhow!("git failed: {complaint}").into()),
        }
    }
}
