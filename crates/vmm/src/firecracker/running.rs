//! Pauses, saves and loads a running Firecracker.
//!
//! A restored machine maps its base, so its own pages are copied straight out of its memory and back in.
//!
//! A machine that has booted has no base, and on some hosts no VMM's memory can be reached. Firecracker then writes the
//! RAM itself: the pages that have changed since the last load or snapshot, over a clone of the RAM as it was then.

use std::io;
use std::os::unix::fs::{PermissionsExt, fchown};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use fs_err as fs;
use serde_json::{Value, json};
use tokio::net::UnixStream;

use super::{API_SOCKET, VSOCK_SOCKET, api};
use crate::launch::{Launched, MAPPING, OUT};
use crate::machine::{Afterwards, Control};
use crate::process::Folder;
use crate::ram::{self, BASE, Mapping, PAGES, STATE};
use crate::{Image, Pipe, Port, SPARE_VSOCK_PORT, SaveRam, blocking, sparse};

/// A request to connect that reaches a guest before its driver is up is never answered.
const CONNECT_PATIENCE: Duration = Duration::from_secs(1);
/// What Firecracker says once it has saved the state, when it is given a folder for the RAM.
pub const STATE_ALONE: &str = "open on the memory backing file: Is a directory";

/// Holds Firecracker's folder for what it makes, open, so that it cannot swap that for a link to another.
#[derive(Clone)]
pub struct Running(pub Arc<Folder>);

impl Running {
    pub async fn call(&self, method: &str, path: &str, body: Value) -> io::Result<Value> {
        api::call(
            UnixStream::connect(self.0.path(API_SOCKET)).await?,
            method,
            path,
            body,
        )
        .await
    }

    /// The same for a Firecracker that may not be listening yet.
    pub async fn call_when_ready(
        &self,
        method: &str,
        path: &str,
        body: Value,
    ) -> io::Result<Value> {
        let started = Instant::now();
        loop {
            if let Ok(socket) = UnixStream::connect(self.0.path(API_SOCKET)).await {
                return api::call(socket, method, path, body).await;
            }
            // On a slow host, asking often would take the CPU from it.
            tokio::time::sleep(started.elapsed() / 8).await;
        }
    }

    /// Removes what a save that was cut short has left, which may be large.
    pub fn discard_output(&self) {
        for name in [BASE, STATE] {
            let _ = fs::remove_file(self.0.path(name)); // There is seldom any.
        }
    }

    /// Leaves the machine paused.
    pub async fn load(&self, vmm: &Launched, image: &Image) -> io::Result<()> {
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
        let ram =
            match Mapping::of_base(vmm.process.pid, &vmm.folder.path(BASE), vmm.record.ram_mib) {
                Ok(ram) => ram,
                Err(error) if image.has(PAGES) => return Err(error),
                // It runs all the same, and its RAM is saved in full.
                Err(_) => return Ok(()),
            };
        fs::write(vmm.folder.path(MAPPING), serde_json::to_vec(&ram)?)?;
        // Firecracker's devices do not look at their queues in RAM until it is resumed.
        if image.has(PAGES) {
            let pages = image.path(PAGES);
            blocking(move || ram::load(&ram, &pages)).await?;
        }
        Ok(())
    }

    async fn snapshot(
        &self,
        vmm: &Launched,
        into: &Path,
        afterwards: Afterwards,
    ) -> io::Result<()> {
        self.discard_output();
        let can_copy_pages = vmm.record.maps_base && vmm.record.save == SaveRam::Changed;
        if can_copy_pages
            && let Ok(ram) = mapping(vmm)
            && ram.is_reachable()
            && self.save_state_alone(vmm, into).await.is_ok()
        {
            let (base, into) = (vmm.folder.path(BASE), into.to_owned());
            // A machine that goes on keeps its old base, and would replace it again at each fork.
            if vmm.record.owns_base && afterwards == Afterwards::Stops {
                return blocking(move || ram::save_with_own_base(&ram, &base, &into)).await;
            }
            return blocking(move || ram::save(&ram, Some(&base), &into)).await;
        }
        self.save_whole_file(vmm, into).await
    }

    /// Firecracker has no call for this. But it writes and syncs the state before it opens the file for the RAM, so it
    /// is given a folder for that. A release that works otherwise fails here, and its RAM is saved in full.
    async fn save_state_alone(&self, vmm: &Launched, into: &Path) -> io::Result<()> {
        match self.create_snapshot("Full", OUT).await {
            Err(error) if error.to_string().contains(STATE_ALONE) => self.take(vmm, STATE, into),
            Err(error) => Err(error),
            Ok(()) => Err(io::Error::other("Firecracker took a folder for its RAM")),
        }
    }

    async fn save_whole_file(&self, vmm: &Launched, into: &Path) -> io::Result<()> {
        let last = vmm.folder.path(BASE);
        let is_diff = vmm.record.tracks_dirty_pages() && last.exists();
        if is_diff {
            let (from, to) = (last.clone(), self.0.path(BASE));
            let user = vmm.record.jail.as_ref().map(|&(_, user)| user);
            blocking(move || fchown(sparse::clone_file(&from, &to)?, user, user)).await?;
            // A snapshot starts the count of changes afresh. If we fail from here on, the next one must be a full one.
            fs::remove_file(&last)?;
        }
        self.create_snapshot(
            if is_diff { "Diff" } else { "Full" },
            &format!("{OUT}/{BASE}"),
        )
        .await?;
        self.take(vmm, BASE, into)?;
        self.take(vmm, STATE, into)?;

        let base = into.join(BASE);
        if vmm.record.tracks_dirty_pages() {
            fs::hard_link(&base, last)?;
        }
        blocking(move || sparse::dig(&base)).await
    }

    async fn create_snapshot(&self, kind: &str, ram_file: &str) -> io::Result<()> {
        let snapshot = json!({"snapshot_type": kind, "snapshot_path": format!("{OUT}/{STATE}"), "mem_file_path": ram_file});
        self.call("PUT", "/snapshot/create", snapshot).await?;
        Ok(())
    }

    /// Moves a file that Firecracker has written out of its reach.
    fn take(&self, vmm: &Launched, name: &str, into: &Path) -> io::Result<()> {
        let path = into.join(name);
        fs::rename(self.0.path(name), &path)?;
        if !fs::symlink_metadata(&path)?.is_file() {
            return Err(io::Error::other(format!(
                "Firecracker's `{name}` is not a plain file"
            )));
        }
        if vmm.record.jail.is_some() {
            std::os::unix::fs::chown(&path, Some(0), Some(0))?;
        }
        fs::set_permissions(&path, PermissionsExt::from_mode(0o644))
    }
}

fn mapping(vmm: &Launched) -> io::Result<Mapping> {
    Ok(serde_json::from_slice(&fs::read(
        vmm.folder.path(MAPPING),
    )?)?)
}

#[async_trait]
impl Control for Running {
    async fn connect(&self, _: &Launched, port: Port) -> io::Result<Box<dyn Pipe>> {
        let port = match port {
            Port::Link => dormouse_link::VSOCK_PORT,
            Port::Spare => SPARE_VSOCK_PORT,
        };
        let socket = self.0.path(VSOCK_SOCKET);
        Ok(Box::new(
            tokio::time::timeout(CONNECT_PATIENCE, api::connect_vsock(&socket, port)).await??,
        ))
    }

    fn discards(&self) -> bool {
        false
    }

    async fn pause(&self) -> io::Result<()> {
        self.call("PATCH", "/vm", json!({"state": "Paused"}))
            .await
            .map(drop)
    }

    async fn resume(&self) -> io::Result<()> {
        self.call("PATCH", "/vm", json!({"state": "Resumed"}))
            .await
            .map(drop)
    }

    async fn save(&self, vmm: &Launched, into: &Path, afterwards: Afterwards) -> io::Result<()> {
        self.pause().await?;
        self.snapshot(vmm, into, afterwards)
            .await
            .inspect_err(|_| self.discard_output())
    }
}
