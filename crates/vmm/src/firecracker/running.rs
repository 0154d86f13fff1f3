//! Pauses and saves a running Firecracker.
//!
//! It loads RAM from one whole file, and a diff holds what has changed since the last load or snapshot. So the
//! machine's folder keeps RAM as it was then, and a save has Firecracker write its diff over a clone of that.

use std::io;
use std::os::unix::fs::{PermissionsExt, fchown};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use fs_err as fs;
use serde_json::{Value, json};

use super::{API_SOCKET, VSOCK_SOCKET, api};
use crate::image::{BASE, STATE};
use crate::launch::{Launched, OUT};
use crate::machine::Control;
use crate::process::Folder;
use crate::{Pipe, Port, SPARE_VSOCK_PORT, SaveRam, blocking, sparse};

/// A request to connect that reaches a guest before its driver is up is never answered.
const CONNECT_PATIENCE: Duration = Duration::from_secs(1);

/// Holds Firecracker's folder for what it makes, open, so that it cannot swap that for a link to another.
#[derive(Clone)]
pub struct Running(pub Arc<Folder>);

impl Running {
    pub async fn call(&self, method: &str, path: &str, body: Value) -> io::Result<Value> {
        api::call(&self.0.path(API_SOCKET), method, path, body).await
    }

    pub async fn ready(&self) {
        while self.call("GET", "/", Value::Null).await.is_err() {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }

    /// Removes what a save that was cut short has left, which may be large.
    pub fn discard_output(&self) {
        let _ = fs::remove_file(self.0.path(BASE)); // There is seldom any.
    }

    async fn snapshot(&self, vmm: &Launched, into: &Path) -> io::Result<()> {
        let (last, next) = (vmm.folder.path(BASE), self.0.path(BASE));
        let diff = vmm.record.save == SaveRam::Changed && last.exists();
        self.discard_output();
        if diff {
            let (from, user) = (last.clone(), vmm.record.jail.as_ref().map(|&(_, user)| user));
            blocking(move || fchown(sparse::clone_file(&from, &next)?, user, user)).await?;
        }
        // Any snapshot starts the count of changes afresh. If we fail from here on, the next one must be a full one.
        let _ = fs::remove_file(&last);
        let snapshot = json!({
            "snapshot_type": if diff { "Diff" } else { "Full" },
            "snapshot_path": format!("{OUT}/{STATE}"),
            "mem_file_path": format!("{OUT}/{BASE}"),
        });
        self.call("PUT", "/snapshot/create", snapshot).await?;
        [BASE, STATE].iter().try_for_each(|name| self.take(name, into, vmm.record.jail.is_some()))?;
        let base = into.join(BASE);
        blocking(move || sparse::dig(&base).and_then(|()| fs::hard_link(base, last))).await
    }

    /// Moves a file that Firecracker has written out of its reach.
    fn take(&self, name: &str, into: &Path, jailed: bool) -> io::Result<()> {
        let path = into.join(name);
        fs::rename(self.0.path(name), &path)?;
        if !fs::symlink_metadata(&path)?.is_file() {
            return Err(io::Error::other(format!("Firecracker's `{name}` is not a plain file")));
        }
        if jailed {
            std::os::unix::fs::chown(&path, Some(0), Some(0))?;
        }
        fs::set_permissions(&path, PermissionsExt::from_mode(0o644))
    }
}

#[async_trait]
impl Control for Running {
    async fn connect(&self, _: &Launched, port: Port) -> io::Result<Box<dyn Pipe>> {
        let (socket, port) =
            (self.0.path(VSOCK_SOCKET), if port == Port::Link { dormouse_link::VSOCK_PORT } else { SPARE_VSOCK_PORT });
        Ok(Box::new(tokio::time::timeout(CONNECT_PATIENCE, api::connect_vsock(&socket, port)).await??))
    }

    async fn pause(&self) -> io::Result<()> {
        self.call("PATCH", "/vm", json!({"state": "Paused"})).await.map(drop)
    }

    async fn resume(&self) -> io::Result<()> {
        self.call("PATCH", "/vm", json!({"state": "Resumed"})).await.map(drop)
    }

    async fn save(&self, vmm: &Launched, into: &Path) -> io::Result<()> {
        self.pause().await?;
        self.snapshot(vmm, into).await.inspect_err(|_| self.discard_output())
    }
}
