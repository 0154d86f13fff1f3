//! Runs a step in a sandbox of its own, which then streams out what the step has changed.

use std::collections::VecDeque;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail};
use dormouse_dockerfile::Variables;
use dormouse_link::message::{ByteBuf, Mode, Output, Spawn, Status, Stderr};
use dormouse_oci::{Data, Image};
use dormouse_sandbox::{Lease, Policy, Sandbox, Sizes, Snapshot, Spec};

use super::transport::Chunks;
use super::{Work, finish, log};

const EXPORT_PATIENCE: Duration = Duration::from_secs(300);
/// How long a step's sandbox outlives a server that has crashed.
const IDLE_MS: u64 = 30_000;
const MAX_LINE: usize = 4096;
/// The lines that a failure repeats.
const TAIL: usize = 8;

/// All that the result depends on, beside the files.
#[derive(Debug)]
pub struct Run<'a> {
    pub argv: Vec<String>,
    pub env: Variables,
    pub user: &'a str,
    pub cwd: Option<&'a str>,
    pub offline: bool,
}

impl Work {
    pub(super) fn run(&self, image: &mut Image, run: &Run) -> anyhow::Result<()> {
        let key = image.key_after(&format!("{run:?}"));
        let layer = match (!self.fresh.get()).then(|| self.blobs.get(&key)).flatten() {
            Some(layer) => {
                self.log.printed("cached");
                layer
            }
            None => {
                let scratch = self.builds.sandboxes.scratch()?;
                finish::squash(image, &scratch.join("root"))?;
                self.in_sandbox(scratch.join("root"), run.offline, |lease| {
                    self.wait(self.execute(lease, run))??;
                    self.export(lease, false, &key)
                        .context("cannot keep what it changed")
                })?
            }
        };
        // A step that is run again may do something else, and then nothing after it is cached.
        image.advance(&layer.checksum()?.to_string());
        image.tree.apply(&layer)?;
        self.blobs.limits.check(image.tree.bytes())
    }

    pub(super) fn in_sandbox<T>(
        &self,
        root: PathBuf,
        offline: bool,
        work: impl FnOnce(&Lease) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let (sandboxes, sizes) = (
            &self.builds.sandboxes,
            Sizes {
                idle_ms: Some(IDLE_MS),
                ..self.sizes.clone()
            },
        );
        let policy = if offline {
            Policy::default()
        } else {
            Policy::open()
        };
        let spec = Spec {
            policy,
            ..Spec::new(
                &format!("building-{}", self.name),
                "layer",
                "root",
                &sizes,
                sandboxes.accelerated(),
            )
        };
        self.use_up(
            &*self
                .runtime
                .block_on(sandboxes.create_for_layer(&self.owner, spec, root))?,
            work,
        )
    }

    pub(super) fn in_copy_of<T>(
        &self,
        snapshot: &Snapshot,
        work: impl FnOnce(&Lease) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let (policy, spec) = (Policy::default(), snapshot.spec.spec.clone());
        let spec = Spec {
            policy,
            throwaway: true,
            idle_ms: Some(IDLE_MS),
            lifetime: None,
            public: false,
            ..spec
        };
        self.use_up(
            &*self
                .runtime
                .block_on(self.builds.sandboxes.create_from(snapshot, None, spec))?,
            work,
        )
    }

    fn use_up<T>(
        &self,
        sandbox: &Sandbox,
        work: impl FnOnce(&Lease) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let done = self
            .runtime
            .block_on(sandbox.wake())
            .map_err(Into::into)
            .and_then(|lease| work(&lease));
        let _ = self.runtime.block_on(sandbox.delete()); // Else it goes when it falls idle.
        done
    }

    pub(super) fn export(&self, lease: &Lease, whole: bool, key: &str) -> anyhow::Result<Data> {
        let mut tar = self.runtime.block_on(lease.guest.export(whole))?;
        let next = async || {
            tar.next()
                .await
                .map(|chunk| chunk.map(Into::into))
                .map_err(io::Error::other)
        };
        self.blobs
            .put(Some(key), Chunks::new(self, EXPORT_PATIENCE, next))
    }

    async fn execute(&self, lease: &Lease, run: &Run<'_>) -> anyhow::Result<()> {
        let spawn = Spawn {
            id: dormouse_base::new_id('p'),
            argv: run
                .argv
                .iter()
                .map(|word| ByteBuf::from(word.as_bytes()))
                .collect(),
            env: run.env.clone(),
            user: run.user.into(),
            cwd: run.cwd.map(Into::into),
            stderr: Stderr::Merged,
            mode: Mode::Resident,
            ..Spawn::default()
        };
        let (mut output, mut partial, mut tail) = (
            lease.spawn_attached(spawn).await?,
            Vec::new(),
            VecDeque::new(),
        );
        let mut take = |byte: u8| {
            if !b"\r\n".contains(&byte) {
                return partial.extend((partial.len() < MAX_LINE).then_some(byte));
            }
            let line = log::plain(&String::from_utf8_lossy(&std::mem::take(&mut partial)));
            if !line.trim().is_empty() {
                self.log.printed(&line);
                tail.push_back(line);
                tail.drain(..tail.len().saturating_sub(TAIL));
            }
        };
        let status = loop {
            match output.next().await? {
                Output::Data { bytes, .. } => bytes.iter().copied().for_each(&mut take),
                Output::Gap(_) => {}
                Output::End(exit) => break exit.status,
            }
            output.acknowledge(output.offset).await;
        };
        take(b'\n');
        if status != Status::Code(0) {
            bail!(
                "it ended with {status}{}",
                tail.iter()
                    .map(|line| format!("\n  {line}"))
                    .collect::<String>()
            );
        }
        Ok(())
    }
}
