//! Pauses, saves and loads a running Firecracker.
//!
//! A restored machine maps its base, so its own pages are copied straight out of its memory and
//! back in.
//!
//! A machine that has booted has no base, and on some hosts no VMM's memory can be reached.
//! Firecracker then writes the RAM itself: the pages that have changed since the last load or
//! snapshot, over a clone of the RAM as it was then.

use std::io;
use std::os::unix::fs::{PermissionsExt, fchown};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use dormouse_base::blocking;
use fs_err as fs;
use serde_json::{Value, json};
use tokio::net::UnixStream;

use super::{API_SOCKET, VSOCK_SOCKET, api};
use crate::console::RAM_FILE_IS_A_FOLDER;
use crate::folder::{Folder, MAPPING, OUT};
use crate::launch::LaunchedProcess;
use crate::machine::{AfterSave, Control};
use crate::ram::{self, BASE, Image, Mapping, PAGES, STATE};
use crate::spec::{Port, SPARE_VSOCK_PORT, SaveRam};
use crate::{Pipe, sparse};

/// A request to connect that reaches a guest before its driver is up is never answered.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Running {
    /// The folder in which Firecracker makes its sockets and files. It is held open, so that
    /// Firecracker cannot swap it for a link to another.
    out: Arc<Folder>,
}

impl Running {
    pub fn open(out: &Path) -> io::Result<Self> {
        let out = Arc::new(Folder::open_no_follow(out)?);
        Ok(Self { out })
    }

    async fn call(&self, method: &str, path: &str, body: Value) -> io::Result<()> {
        let socket = UnixStream::connect(self.out.path(API_SOCKET)).await?;
        api::call(socket, method, path, body).await?;
        Ok(())
    }

    /// Calls the API of a Firecracker that may not be listening yet.
    pub async fn call_when_ready(
        &self,
        method: &str,
        path: &str,
        body: Value,
    ) -> io::Result<Value> {
        let started = Instant::now();
        loop {
            if let Ok(socket) = UnixStream::connect(self.out.path(API_SOCKET)).await {
                return api::call(socket, method, path, body).await;
            }
            // On a slow host, asking often would take the CPU from it.
            tokio::time::sleep(started.elapsed() / 8).await;
        }
    }

    /// Removes what a save that was cut short has left, which may be large.
    pub fn discard_output(&self) {
        for name in [BASE, STATE] {
            let _ = fs::remove_file(self.out.path(name)); // There is seldom any.
        }
    }

    /// Loads `image`, and leaves the machine paused.
    pub async fn load(&self, vmm: &LaunchedProcess, image: &Image) -> io::Result<()> {
        let snapshot = json!({
            "snapshot_path": STATE,
            "mem_backend": {"backend_type": "File", "backend_path": BASE},
            "track_dirty_pages": vmm.record.tracks_dirty_pages(),
            "resume_vm": false,
        });
        self.call_when_ready("PUT", "/snapshot/load", snapshot)
            .await?;
        if !vmm.record.maps_base {
            return Ok(());
        }

        let base = vmm.folder.path(BASE);
        let ram = match Mapping::of_base(vmm.process.pid, &base, vmm.record.ram_mib) {
            Ok(ram) => ram,
            Err(error) if image.has(PAGES) => return Err(error),
            Err(error) => {
                // The machine runs all the same.
                tracing::warn!(%error, "cannot find the guest's RAM; it will be saved in full");
                return Ok(());
            }
        };
        fs::write(vmm.folder.path(MAPPING), serde_json::to_vec(&ram)?)?;

        // Firecracker's devices do not look at their queues in RAM until it is resumed.
        if image.has(PAGES) {
            let pages = image.path(PAGES);
            blocking(move || ram::load(&ram, &pages)).await?;
        }
        Ok(())
    }

    /// Saves a paused machine in the cheapest way that works.
    async fn snapshot(
        &self,
        vmm: &LaunchedProcess,
        into: &Path,
        afterwards: AfterSave,
    ) -> io::Result<()> {
        self.discard_output();
        let Some(ram) = accessible_ram(vmm) else {
            return self.save_whole_file(vmm, into).await;
        };
        if let Err(error) = self.save_state_alone(vmm, into).await {
            tracing::warn!(%error, "cannot save the state alone; saving RAM in full");
            return self.save_whole_file(vmm, into).await;
        }

        let base = vmm.folder.path(BASE);
        let into = into.to_owned();
        // A machine that goes on keeps its old base, and would replace it again at each fork.
        if vmm.record.owns_base && afterwards == AfterSave::Stops {
            blocking(move || ram::save_with_own_base(&ram, &base, &into)).await
        } else {
            blocking(move || ram::save(&ram, Some(&base), &into)).await
        }
    }

    /// Saves the CPUs and devices without the RAM.
    ///
    /// Firecracker has no call for this. But it writes and syncs the state before it opens the file
    /// for the RAM, so it is given a folder for that. A release that works otherwise fails here,
    /// and its RAM is saved in full.
    async fn save_state_alone(&self, vmm: &LaunchedProcess, into: &Path) -> io::Result<()> {
        let Err(error) = self.create_snapshot("Full", OUT).await else {
            return Err(io::Error::other("Firecracker took a folder for its RAM"));
        };
        if !error.to_string().contains(RAM_FILE_IS_A_FOLDER) {
            return Err(error);
        }
        self.take_file(vmm, STATE, into)
    }

    /// Has Firecracker write the RAM itself, as a new base.
    async fn save_whole_file(&self, vmm: &LaunchedProcess, into: &Path) -> io::Result<()> {
        let last_base = vmm.folder.path(BASE);
        let ram_file = format!("{OUT}/{BASE}");
        if vmm.record.tracks_dirty_pages() && last_base.exists() {
            self.provide_clone(vmm, &last_base).await?;
            // A snapshot starts the count of changes afresh. If we fail from here on, the next one
            // must be a full one.
            fs::remove_file(&last_base)?;
            self.create_snapshot("Diff", &ram_file).await?;
        } else {
            self.create_snapshot("Full", &ram_file).await?;
        }
        self.take_file(vmm, BASE, into)?;
        self.take_file(vmm, STATE, into)?;

        let base = into.join(BASE);
        if vmm.record.tracks_dirty_pages() {
            fs::hard_link(&base, last_base)?;
        }
        blocking(move || sparse::dig_holes(&base)).await
    }

    /// Gives Firecracker a clone of `base` to write its changed pages over.
    async fn provide_clone(&self, vmm: &LaunchedProcess, base: &Path) -> io::Result<()> {
        let from = base.to_owned();
        let to = self.out.path(BASE);
        let user = vmm.record.jail_user();
        blocking(move || fchown(sparse::clone_file(&from, &to)?, user, user)).await
    }

    async fn create_snapshot(&self, kind: &str, ram_file: &str) -> io::Result<()> {
        let snapshot = json!({
            "snapshot_type": kind,
            "snapshot_path": format!("{OUT}/{STATE}"),
            "mem_file_path": ram_file,
        });
        self.call("PUT", "/snapshot/create", snapshot).await
    }

    /// Moves a file that Firecracker has written out of its reach.
    fn take_file(&self, vmm: &LaunchedProcess, name: &str, into: &Path) -> io::Result<()> {
        let path = into.join(name);
        fs::rename(self.out.path(name), &path)?;
        if !fs::symlink_metadata(&path)?.is_file() {
            let message = format!("Firecracker's `{name}` is not a plain file");
            return Err(io::Error::other(message));
        }
        if vmm.record.jail.is_some() {
            std::os::unix::fs::chown(&path, Some(0), Some(0))?;
        }
        fs::set_permissions(&path, PermissionsExt::from_mode(0o644))
    }
}

/// The guest's RAM, if its changed pages are to be copied straight out of the VMM, and can be.
fn accessible_ram(vmm: &LaunchedProcess) -> Option<Mapping> {
    if !vmm.record.maps_base || vmm.record.save != SaveRam::Changed {
        return None;
    }
    let text = fs::read(vmm.folder.path(MAPPING)).ok()?;
    let ram: Mapping = serde_json::from_slice(&text).ok()?;
    if !ram.is_accessible() {
        tracing::debug!("the VMM's memory cannot be read; saving RAM in full");
        return None;
    }
    Some(ram)
}

#[async_trait]
impl Control for Running {
    async fn connect(&self, _: &LaunchedProcess, port: Port) -> io::Result<Box<dyn Pipe>> {
        let port = match port {
            Port::Link => dormouse_link::VSOCK_PORT,
            Port::Spare => SPARE_VSOCK_PORT,
        };
        let socket = self.out.path(VSOCK_SOCKET);
        let connect = api::connect_vsock(&socket, port);
        let pipe = tokio::time::timeout(CONNECT_TIMEOUT, connect).await??;
        Ok(Box::new(pipe))
    }

    fn discards(&self) -> bool {
        false
    }

    async fn pause(&self) -> io::Result<()> {
        self.call("PATCH", "/vm", json!({"state": "Paused"})).await
    }

    async fn resume(&self) -> io::Result<()> {
        self.call("PATCH", "/vm", json!({"state": "Resumed"})).await
    }

    async fn save(
        &self,
        vmm: &LaunchedProcess,
        into: &Path,
        afterwards: AfterSave,
    ) -> io::Result<()> {
        self.pause().await?;
        let saved = self.snapshot(vmm, into, afterwards).await;
        if saved.is_err() {
            self.discard_output();
        }
        saved
    }
}
