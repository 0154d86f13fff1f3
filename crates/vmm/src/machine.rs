//! A running machine, whichever driver has started it.

use std::fmt::Display;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::cgroup::Limits;
use crate::console::{self, Output};
use crate::folder::Folder;
use crate::launch::LaunchedProcess;
use crate::process::Usage;
use crate::ram::{BASE, Image, STREAM, Unsealed};
use crate::spec::{Port, SaveRam};
use crate::{Error, Pipe};

/// A VMM that takes longer than this over a command has hung.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(60);
/// The timeout for work that may write or read all of a machine's RAM.
const SAVE_TIMEOUT: Duration = Duration::from_secs(600);
/// How long to wait for the rest of a machine's output once its process has ended.
const OUTPUT_TIMEOUT: Duration = Duration::from_secs(1);

/// What a machine does once it has been saved.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum AfterSave {
    Stops,
    GoesOn,
}

/// The part of controlling a machine that differs from one driver to the next.
#[async_trait]
pub trait Control: Send + Sync {
    async fn connect(&self, vmm: &LaunchedProcess, port: Port) -> io::Result<Box<dyn Pipe>>;

    async fn pause(&self) -> io::Result<()>;

    /// Lets the machine run, even if an earlier server has left it in the middle of something.
    async fn resume(&self) -> io::Result<()>;

    /// Pauses the machine, and writes an image's files into the empty folder `into`.
    async fn save(
        &self,
        vmm: &LaunchedProcess,
        into: &Path,
        afterwards: AfterSave,
    ) -> io::Result<()>;

    /// Keeps the disk whole and still until the machine is resumed, unless the guest's own freeze
    /// has done that.
    async fn hold_disk(&self, _vmm: &LaunchedProcess) -> io::Result<()> {
        Ok(())
    }

    /// The whole machine's usage, given that of its process.
    fn usage(&self, process: Usage) -> Usage {
        process
    }

    /// The bytes that the machine has written to the host's disks.
    fn written(&self, vmm: &LaunchedProcess) -> u64 {
        vmm.process.bytes_written().unwrap_or_default()
    }

    /// Whether the blocks of files that the guest deletes go back to the host by themselves.
    fn discards(&self) -> bool {
        true
    }

    /// Makes sure that the machine's end does not wait for room on the host's disk.
    fn abandon_disk(&self, _folder: &Folder) {}

    /// Cleans up after the machine's process has ended, and returns when nothing more of the
    /// machine touches its disk.
    async fn clean_up(&self, _folder: Arc<Folder>) {}
}

/// A handle on a running machine. Dropping it leaves the machine running.
pub struct Machine {
    pub(crate) vmm: LaunchedProcess,
    control: Box<dyn Control>,
    stalled: watch::Receiver<bool>,
    /// A channel that closes once all of the machine's outputs have been recorded to their ends.
    recording: watch::Receiver<()>,
}

impl Machine {
    /// Starts recording `outputs` into the machine's folder.
    pub(crate) fn new(
        vmm: LaunchedProcess,
        control: Box<dyn Control>,
        outputs: Vec<Output>,
        stalled: watch::Receiver<bool>,
    ) -> Self {
        let (recorder, recording) = watch::channel(());
        for output in outputs {
            let folder = vmm.folder.clone();
            let recorder = recorder.clone();
            tokio::spawn(async move {
                output.record(&folder.own_path()).await;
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

    /// Sets the limits of an adopted machine again. systemd before 254 can restart a service only
    /// once its cgroups' limits are switched off.
    pub fn reapply_limits(&self, cpus: u32, ram_mib: u64) -> io::Result<()> {
        let record = &self.vmm.record;
        if let Some(container) = &record.container {
            return container
                .cgroup
                .reapply_limits(Limits::of_container(cpus, ram_mib));
        }
        if let Some(cgroup) = &record.cgroup {
            Limits::of(cpus, ram_mib).apply(cgroup)?;
        }
        Ok(())
    }

    /// Opens a new pipe to the guest. The one before must have been dropped.
    pub async fn connect(&self, port: Port) -> io::Result<Box<dyn Pipe>> {
        self.control.connect(&self.vmm, port).await
    }

    /// True while the machine's writes wait because the host's disk is full. They go on by
    /// themselves once there is room, and the guest's file system sees no failed write.
    pub fn stalled(&self) -> watch::Receiver<bool> {
        self.stalled.clone()
    }

    pub async fn pause(&self) -> io::Result<()> {
        self.with_timeout(COMMAND_TIMEOUT, self.control.pause())
            .await
    }

    pub async fn resume(&self) -> io::Result<()> {
        self.with_timeout(COMMAND_TIMEOUT, self.control.resume())
            .await
    }

    pub fn is_vm(&self) -> bool {
        self.vmm.record.container.is_none()
    }

    /// Whether the machine's RAM can be saved. That of a container cannot, nor that of an adopted
    /// VM that has no record.
    pub fn can_save(&self) -> bool {
        self.vmm.record.fingerprint.is_some()
    }

    /// About the most of the host's disk that a save would take.
    pub fn save_size(&self) -> u64 {
        let record = &self.vmm.record;
        let all_ram = record.ram_mib << 20;
        let base_metadata = std::fs::metadata(self.vmm.folder.path(BASE)).ok();
        let base_bytes = base_metadata.map(|base| base.blocks() * 512);

        let saves_changes = base_bytes.is_some() && record.save == SaveRam::Changed;
        if record.is_firecracker() && !saves_changes {
            // Firecracker's full snapshot writes every page, zeros included.
            return all_ram;
        }
        let own_ram = self.usage().unwrap_or_default().own_ram;
        all_ram.min(own_ram + base_bytes.unwrap_or_default())
    }

    /// The bytes that the machine has written to the host's disks.
    pub fn written(&self) -> u64 {
        self.control.written(&self.vmm)
    }

    /// Whether the blocks of files that the guest deletes go back to the host by themselves.
    pub fn discards(&self) -> bool {
        self.control.discards()
    }

    /// Keeps the disk still for a copy, until [`Machine::resume`]. Call it after the guest has been
    /// asked to freeze.
    pub async fn hold_disk(&self) -> io::Result<()> {
        self.with_timeout(SAVE_TIMEOUT, self.control.hold_disk(&self.vmm))
            .await
    }

    /// Saves the machine's RAM into the new folder `into`, and leaves the machine paused, even if
    /// that fails. The link's pipe must have been dropped.
    pub async fn save(&self, into: &Path, afterwards: AfterSave) -> io::Result<Unsealed> {
        fs_err::create_dir(into)?;
        let save = self.control.save(&self.vmm, into, afterwards);
        self.with_timeout(SAVE_TIMEOUT, save).await?;
        Ok(Unsealed {
            folder: into.to_owned(),
            fingerprint: self.vmm.record.fingerprint(),
        })
    }

    /// Waits for `work`, and fails if that takes longer than `limit` or the VMM ends first.
    pub(crate) async fn with_timeout<T>(
        &self,
        limit: Duration,
        work: impl Future<Output = io::Result<T>>,
    ) -> io::Result<T> {
        let finished = tokio::select! {
            biased;
            finished = timeout(limit, work) => finished,
            () = self.ended() => return Err(io::Error::other("the VMM ended")),
        };
        finished.unwrap_or_else(|_elapsed| {
            let message = format!("the VMM did not answer within {} s", limit.as_secs());
            Err(io::Error::other(message))
        })
    }

    /// Waits for `load` to load `image` into this machine, and kills the machine if that fails.
    pub(crate) async fn load_or_kill(
        &self,
        image: &Image,
        load: impl Future<Output = io::Result<()>>,
    ) -> Result<(), Error> {
        let limit = if image.has(STREAM) {
            SAVE_TIMEOUT
        } else {
            COMMAND_TIMEOUT
        };
        if let Err(error) = self.with_timeout(limit, load).await {
            self.kill().await;
            return Err(Error::Load(self.explain(error)));
        }
        Ok(())
    }

    /// The text of `problem`, followed by what the machine's logs say about it, if anything.
    pub fn explain(&self, problem: impl Display) -> String {
        let summary = console::failure_summary(&self.vmm.folder.own_path());
        if summary.is_empty() {
            return problem.to_string();
        }
        format!("{problem} ({summary})")
    }

    /// What the machine takes of the host, or `None` once it has ended.
    pub fn usage(&self) -> Option<Usage> {
        let of_process = self.vmm.process.usage()?;
        Some(self.control.usage(of_process))
    }

    /// Opens a file in the machine's folder, wherever that has been moved to.
    pub fn file(&self, name: &str) -> io::Result<fs_err::File> {
        fs_err::File::open(self.vmm.folder.path(name))
    }

    /// Returns once the VMM has ended and its console has been saved.
    pub async fn ended(&self) {
        self.vmm.process.ended().await;
        let _ = timeout(OUTPUT_TIMEOUT, self.recording.clone().changed()).await;
    }

    /// Ends the machine as a power cut would, without waiting for it or cleaning up.
    pub fn start_kill(&self) {
        self.control.abandon_disk(&self.vmm.folder);
        self.vmm.process.kill();
    }

    /// Ends the machine as a power cut would, waits for it, and cleans up.
    pub async fn kill(&self) {
        self.start_kill();
        self.ended().await;
        self.control.clean_up(self.vmm.folder.clone()).await;
        self.vmm.folder.remove_runtime_files();
        if let Some(cgroup) = &self.vmm.record.cgroup {
            let _ = std::fs::remove_dir(cgroup); // The next server removes any that is left.
        }
    }
}
