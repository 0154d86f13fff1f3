//! A caller's use of a running guest.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use dormouse_link::message::{Process, Spawn};

use super::Sandbox;
use crate::error::Error;
use crate::guest::{Attachment, Guest};

/// A running guest, whose sandbox does not fall idle while this exists.
pub struct Lease {
    pub guest: Guest,
    pub sandbox: Arc<Sandbox>,
    /// For the caller whose request woke the sandbox: what went wrong, such as why its processes
    /// are gone.
    pub notice: Option<String>,
    /// Whether this lease is counted in [`Sandbox::leases`]. While it is not, it keeps nothing
    /// awake, and its guest may be suspended at any time.
    is_counted: AtomicBool,
}

impl Lease {
    pub(crate) fn new(sandbox: Arc<Sandbox>, guest: Guest) -> Self {
        sandbox.leases.send_modify(|count| *count += 1);
        Self {
            guest,
            sandbox,
            notice: None,
            is_counted: AtomicBool::new(true),
        }
    }

    /// Lets the sandbox sleep while the lease's holder waits for a person, provided that the
    /// guest's work would survive a sleep.
    pub fn set_waiting(&self, waiting: bool) {
        let may_sleep = waiting && self.guest.keeps_ram;
        self.set_counted(!may_sleep);
    }

    fn set_counted(&self, is_counted: bool) {
        let was_counted = self.is_counted.swap(is_counted, Ordering::SeqCst);
        if was_counted == is_counted {
            return;
        }
        if is_counted {
            self.sandbox.leases.send_modify(|count| *count += 1);
        } else {
            self.sandbox.leases.send_modify(|count| *count -= 1);
        }
    }

    /// Starts a process. Its own variables override the sandbox's, and an empty `user` means the
    /// template's user.
    pub async fn spawn(&self, spawn: Spawn) -> Result<Process, Error> {
        let spawn = self.with_defaults(spawn).await?;
        self.guest.spawn(spawn).await
    }

    /// Starts a process as [`Lease::spawn`] does, and follows its output from the start.
    pub async fn spawn_attached(&self, spawn: Spawn) -> Result<Attachment, Error> {
        let spawn = self.with_defaults(spawn).await?;
        self.guest.spawn_attached(spawn).await
    }

    async fn with_defaults(&self, mut spawn: Spawn) -> Result<Spawn, Error> {
        let mut env = self.sandbox.environment().await?;
        env.append(&mut spawn.env);
        spawn.env = env;

        let spec = &self.sandbox.spec;
        if spawn.cwd.is_none() {
            spawn.cwd.clone_from(&spec.image.workdir);
        }
        if spawn.user.is_empty() {
            spawn.user.clone_from(&spec.user);
        }
        Ok(spawn)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.set_counted(false);
    }
}
