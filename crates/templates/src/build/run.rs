//! Runs a step in a sandbox of its own, which then streams out what the step has changed.

use std::collections::VecDeque;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail};
use dormouse_base::new_id;
use dormouse_dockerfile::Variables;
use dormouse_link::message::{ByteBuf, Mode, Output, Spawn, Status, Stderr};
use dormouse_oci::{Data, Image};
use dormouse_sandbox::{Lease, Policy, Sandbox, Sizes, Snapshot, Spec};

use super::log::{self, Log};
use super::transport::Chunks;
use super::{BuildJob, disk};

/// The limit on each wait for the next chunk of a sandbox's files.
const EXPORT_TIMEOUT: Duration = Duration::from_secs(300);
/// How long a step's sandbox outlives a server that has crashed.
const IDLE_MS: u64 = 30_000;
const MAX_LINE_BYTES: usize = 4096;
/// How many of a step's last lines its failure repeats.
const TAIL_LINES: usize = 8;

/// A command, with everything that its result depends on beside the files.
///
/// The `Debug` form is part of the cache's key, so renaming anything here runs every step again.
#[derive(Debug)]
pub struct Run<'a> {
    pub argv: Vec<String>,
    pub env: Variables,
    pub user: &'a str,
    pub cwd: Option<&'a str>,
    pub offline: bool,
}

/// Which of a sandbox's files are exported.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Export {
    Changes,
    Everything,
}

impl BuildJob {
    /// Runs a command on an image and applies its changes, or applies them from the cache.
    pub(super) fn run_step(&self, image: &mut Image, run: &Run) -> anyhow::Result<()> {
        let key = image.key_after(&format!("{run:?}"));
        let layer = match self.cached_layer(&key) {
            Some(layer) => layer,
            None => self.make_layer(image, run, &key)?,
        };
        // A step that is run again may do something else, and then nothing after it is cached.
        image.record_change(&layer.checksum()?.to_string());
        image.tree.apply(&layer)?;
        self.blobs.limits.check(image.tree.bytes())
    }

    fn cached_layer(&self, key: &str) -> Option<Data> {
        if self.skips_cache.get() {
            return None;
        }
        let layer = self.blobs.get(key)?;
        self.log.step_output("cached");
        tracing::info!("step taken from the cache");
        Some(layer)
    }

    fn make_layer(&self, image: &Image, run: &Run, key: &str) -> anyhow::Result<Data> {
        let scratch = self.builds.sandboxes.scratch()?;
        let root = scratch.join("root");
        disk::write_root(image, &root)?;

        let policy = if run.offline {
            Policy::default()
        } else {
            Policy::open()
        };
        self.in_sandbox(root, policy, |lease| {
            self.wait(self.execute(lease, run))??;
            self.export(lease, Export::Changes, key)
                .context("cannot keep what it changed")
        })
    }

    /// Calls `task` with a throwaway sandbox that boots from the disk `root`.
    pub(super) fn in_sandbox<T>(
        &self,
        root: PathBuf,
        policy: Policy,
        task: impl FnOnce(&Lease) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let sandboxes = &self.builds.sandboxes;
        let sizes = Sizes {
            idle_ms: Some(IDLE_MS),
            ..self.sizes.clone()
        };
        let template = format!("building-{}", self.name);
        let spec = Spec {
            policy,
            ..Spec::new(&template, "layer", "root", &sizes, sandboxes.accelerated())
        };
        let sandbox = self
            .runtime
            .block_on(sandboxes.create_for_layer(&self.owner, spec, root))?;
        self.use_then_delete(&sandbox, task)
    }

    /// Calls `task` with a throwaway copy of a snapshot, which may reach nothing.
    pub(super) fn in_copy_of<T>(
        &self,
        snapshot: &Snapshot,
        task: impl FnOnce(&Lease) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let spec = Spec {
            policy: Policy::default(),
            throwaway: true,
            idle_ms: Some(IDLE_MS),
            lifetime: None,
            public: false,
            ..snapshot.spec.spec.clone()
        };
        let sandbox = self
            .runtime
            .block_on(self.builds.sandboxes.create_from(snapshot, None, spec))?;
        self.use_then_delete(&sandbox, task)
    }

    fn use_then_delete<T>(
        &self,
        sandbox: &Sandbox,
        task: impl FnOnce(&Lease) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let result = match self.runtime.block_on(sandbox.wake()) {
            Ok(lease) => task(&lease),
            Err(error) => Err(error.into()),
        };
        // If this fails, the sandbox deletes itself once it is idle.
        if let Err(error) = self.runtime.block_on(sandbox.delete()) {
            tracing::warn!(sandbox = %sandbox.id, %error, "cannot delete a build's sandbox");
        }
        result
    }

    /// Streams a sandbox's files into the cache of layers, as a tar under `key`.
    pub(super) fn export(&self, lease: &Lease, export: Export, key: &str) -> anyhow::Result<Data> {
        let is_whole = export == Export::Everything;
        let mut tar = self.runtime.block_on(lease.guest.export(is_whole))?;
        let next_chunk = async || {
            let chunk = tar.next().await.map_err(io::Error::other)?;
            io::Result::Ok(chunk.map(Into::into))
        };
        self.blobs
            .put(Some(key), Chunks::new(self, EXPORT_TIMEOUT, next_chunk))
    }

    /// Runs a command to its end, and copies its output to the build's log.
    async fn execute(&self, lease: &Lease, run: &Run<'_>) -> anyhow::Result<()> {
        let mut output = lease.spawn_attached(run.to_spawn()).await?;
        let mut lines = OutputLines::new(&self.log);
        let status = loop {
            match output.next().await? {
                Output::Data { bytes, .. } => lines.extend(&bytes),
                Output::Gap(_) => {}
                Output::End(exit) => break exit.status,
            }
            output.acknowledge(output.offset).await;
        };
        lines.end_line();

        if status != Status::Code(0) {
            bail!("it ended with {status}{}", lines.indented_tail());
        }
        Ok(())
    }
}

impl Run<'_> {
    fn to_spawn(&self) -> Spawn {
        Spawn {
            id: new_id('p'),
            argv: self
                .argv
                .iter()
                .map(|word| ByteBuf::from(word.as_bytes()))
                .collect(),
            env: self.env.clone(),
            user: self.user.into(),
            cwd: self.cwd.map(Into::into),
            stderr: Stderr::Merged,
            mode: Mode::Resident,
            ..Spawn::default()
        }
    }
}

/// Splits a step's output into lines for the log, and keeps the last few.
struct OutputLines<'a> {
    log: &'a Log,
    partial: Vec<u8>,
    tail: VecDeque<String>,
}

impl<'a> OutputLines<'a> {
    fn new(log: &'a Log) -> Self {
        Self {
            log,
            partial: Vec::new(),
            tail: VecDeque::new(),
        }
    }

    fn extend(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            if matches!(byte, b'\r' | b'\n') {
                self.end_line();
            } else if self.partial.len() < MAX_LINE_BYTES {
                self.partial.push(byte);
            }
        }
    }

    fn end_line(&mut self) {
        let line = log::sanitize(&String::from_utf8_lossy(&self.partial));
        self.partial.clear();
        if line.trim().is_empty() {
            return;
        }
        self.log.step_output(&line);
        if self.tail.len() == TAIL_LINES {
            self.tail.pop_front();
        }
        self.tail.push_back(line);
    }

    fn indented_tail(&self) -> String {
        self.tail
            .iter()
            .flat_map(|line| ["\n  ", line.as_str()])
            .collect()
    }
}
