//! A running VMM, whichever it is.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::console::Output;
use crate::launch::{self, Launched};
use crate::process::Folder;
use crate::ram::{BASE, STREAM};
use crate::{Error, Image, Pipe, Port, SaveRam, Unsealed, Usage, console, firecracker};

/// A VMM that takes longer than these has hung.
const PATIENCE: Duration = Duration::from_secs(60);
const SAVE_PATIENCE: Duration = Duration::from_secs(600);

/// What a machine does once it has been saved.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Afterwards {
    Stops,
    GoesOn,
}

/// What differs from one VMM to the next.
#[async_trait]
pub trait Control: Send + Sync {
    async fn connect(&self, vmm: &Launched, port: Port) -> io::Result<Box<dyn Pipe>>;
    async fn pause(&self) -> io::Result<()>;
    /// From whatever an earlier server left it in the middle of, too.
    async fn resume(&self) -> io::Result<()>;
    /// Pauses it, and writes an image's files into the empty folder `into`.
    async fn save(&self, vmm: &Launched, into: &Path, afterwards: Afterwards) -> io::Result<()>;

    /// Keeps the disk whole and still until it is resumed, unless the guest's own freeze has done that.
    async fn hold_disk(&self, _vmm: &Launched) -> io::Result<()> {
        Ok(())
    }

    /// The whole machine's, given that of its process.
    fn usage(&self, process: Usage) -> Usage {
        process
    }

    fn written(&self, vmm: &Launched) -> u64 {
        let counts =
            std::fs::read_to_string(format!("/proc/{}/io", vmm.process.pid)).unwrap_or_default();
        counts
            .lines()
            .find_map(|line| line.strip_prefix("write_bytes: ")?.parse().ok())
            .unwrap_or_default()
    }

    /// Whether the blocks of files that the guest deletes go back to the host by themselves.
    fn discards(&self) -> bool {
        true
    }

    /// Makes sure that the machine's end does not wait for room on the host's disk.
    fn abandon_disk(&self, _folder: &Folder) {}

    /// Once its process has ended: returns when nothing more of it touches its disk.
    async fn clear_away(&self, _folder: Arc<Folder>) {}
}

/// Dropping it leaves the machine running.
pub struct Machine {
    pub(crate) vmm: Launched,
    control: Box<dyn Control>,
    stalled: watch::Receiver<bool>,
    /// Closes when all of its outputs have.
    recording: watch::Receiver<()>,
}

impl Machine {
    pub(crate) fn new(
        vmm: Launched,
        control: Box<dyn Control>,
        outputs: Vec<Output>,
        stalled: watch::Receiver<bool>,
    ) -> Self {
        let (recorder, recording) = watch::channel(());
        for output in outputs {
            let folder = vmm.folder.clone();
            let recorder = recorder.clone();
            tokio::spawn(async move {
                output.record(&folder.path("")).await;
                drop(recorder);
            });
        }
        Self {
            vmm,
            control,
            stalled,
            recording,
        }
    }

    pub fn pid(&self) -> u32 {
        self.vmm.process.pid
    }

    /// For an adopted one: systemd before 254 can restart a service only once its cgroups' limits are switched off.
    pub fn limit_again(&self, cpus: u32, ram_mib: u64) -> io::Result<()> {
        if let Some(traces) = &self.vmm.record.container {
            return traces
                .cgroup
                .limit_again(crate::Limits::of_container(cpus, ram_mib));
        }
        self.vmm
            .record
            .cgroup
            .iter()
            .try_for_each(|cgroup| crate::Limits::of(cpus, ram_mib).apply(cgroup))
    }

    /// A new pipe. The one before must have been dropped.
    pub async fn connect(&self, port: Port) -> io::Result<Box<dyn Pipe>> {
        self.control.connect(&self.vmm, port).await
    }

    /// True while the machine's writes wait because the host's disk is full. They go on by themselves once there is
    /// room, and the guest's file system sees no failed write.
    pub fn stalled(&self) -> watch::Receiver<bool> {
        self.stalled.clone()
    }

    pub async fn pause(&self) -> io::Result<()> {
        self.within(PATIENCE, self.control.pause()).await
    }

    pub async fn resume(&self) -> io::Result<()> {
        self.within(PATIENCE, self.control.resume()).await
    }

    pub fn is_vm(&self) -> bool {
        self.vmm.record.container.is_none()
    }

    /// False for a container, and for one that was started by a release that saved no RAM.
    pub fn can_save(&self) -> bool {
        self.vmm.record.fingerprint.is_some()
    }

    /// About the most of the host's disk that a save would take.
    pub fn save_size(&self) -> u64 {
        let base = std::fs::metadata(self.vmm.folder.path(BASE))
            .ok()
            .map(|base| base.blocks() * 512);
        let (record, all) = (&self.vmm.record, self.vmm.record.ram_mib << 20);
        match base.filter(|_| record.save == SaveRam::Changed) {
            None if record.driver == firecracker::NAME => all,
            _ => all.min(self.usage().unwrap_or_default().own_ram + base.unwrap_or_default()),
        }
    }

    /// All that it has written to the host's disks.
    pub fn written(&self) -> u64 {
        self.control.written(&self.vmm)
    }

    /// Whether the blocks of files that the guest deletes go back to the host by themselves.
    pub fn discards(&self) -> bool {
        self.control.discards()
    }

    /// For a copy of its disk, after the guest has been asked to freeze. It lasts until [`Machine::resume`].
    pub async fn hold_disk(&self) -> io::Result<()> {
        self.within(SAVE_PATIENCE, self.control.hold_disk(&self.vmm))
            .await
    }

    /// Saves its RAM into the new folder `into`, and leaves it paused, even if that fails. The link's pipe must have
    /// been dropped.
    pub async fn save(&self, into: &Path, afterwards: Afterwards) -> io::Result<Unsealed> {
        fs_err::create_dir(into)?;
        self.within(
            SAVE_PATIENCE,
            self.control.save(&self.vmm, into, afterwards),
        )
        .await?;
        Ok(Unsealed {
            folder: into.to_owned(),
            fingerprint: self.vmm.record.fingerprint(),
        })
    }

    pub(crate) async fn within<T>(
        &self,
        patience: Duration,
        work: impl Future<Output = io::Result<T>>,
    ) -> io::Result<T> {
        let hung = |_| {
            io::Error::other(format!(
                "the VMM did not answer within {} s",
                patience.as_secs()
            ))
        };
        tokio::select! {
            biased;
            done = timeout(patience, work) => done.map_err(hung)?,
            () = self.ended() => Err(io::Error::other("the VMM ended")),
        }
    }

    /// Passes a machine on if `load` works, and otherwise ends it.
    pub(crate) async fn loaded(
        self,
        image: &Image,
        load: impl AsyncFnOnce(&Self) -> io::Result<()>,
    ) -> Result<Self, Error> {
        let patience = if image.has(STREAM) {
            SAVE_PATIENCE
        } else {
            PATIENCE
        };
        let Err(error) = self.within(patience, load(&self)).await else {
            return Ok(self);
        };
        self.kill().await;
        Err(Error::Load(self.explain(error)))
    }

    /// `what`, with the machine's last words if it had any.
    pub fn explain(&self, what: impl std::fmt::Display) -> String {
        match console::last_words(&self.vmm.folder.path("")) {
            words if words.is_empty() => what.to_string(),
            words => format!("{what} ({words})"),
        }
    }

    /// `None` once it has ended.
    pub fn usage(&self) -> Option<Usage> {
        self.vmm
            .process
            .usage()
            .map(|process| self.control.usage(process))
    }

    /// A file in its folder, wherever that has been moved to.
    pub fn file(&self, name: &str) -> io::Result<fs_err::File> {
        fs_err::File::open(self.vmm.folder.path(name))
    }

    /// Returns once the VMM has ended and its console has been saved.
    pub async fn ended(&self) {
        self.vmm.process.ended().await;
        let _ = timeout(Duration::from_secs(1), self.recording.clone().changed()).await;
    }

    pub fn pull_plug(&self) {
        self.control.abandon_disk(&self.vmm.folder);
        self.vmm.process.kill();
    }

    /// Pulls the plug, and waits for the end.
    pub async fn kill(&self) {
        self.pull_plug();
        self.ended().await;
        self.control.clear_away(self.vmm.folder.clone()).await;
        launch::tidy(&self.vmm.folder);
        self.vmm
            .record
            .cgroup
            .iter()
            .for_each(|cgroup| drop(std::fs::remove_dir(cgroup)));
    }
}
