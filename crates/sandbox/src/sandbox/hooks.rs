//! The two traits through which a sandbox's task calls the layers above it.
//!
//! They are traits, and not channels, because the task must wait for them. A step may go on only
//! once its event is in a chat's log, or once the memory's clone has been synced, and the code
//! that does those things depends on this crate.

use std::sync::Arc;

use async_trait::async_trait;
use dormouse_base::{SandboxId, UserId};
use dormouse_gateway::{PushGuard, Rule};

use super::{Lease, Sandbox};
use crate::status::Status;

/// What a sandbox's task calls, and waits for, as the sandbox starts and stops.
pub struct Hooks {
    pub observer: Arc<dyn Observer>,
    pub memory_sync: Arc<dyn MemorySync>,
}

/// Hears what happens to sandboxes.
///
/// A sandbox's task waits for its observer, so changes arrive in order and before their effects:
/// a chat's log says that its sandbox woke before it has any output from that sandbox.
#[async_trait]
pub trait Observer: Send + Sync {
    /// The sandbox is about to show a new state.
    async fn changed(&self, id: &SandboxId, status: &Status);

    /// Something has happened that the sandbox's owner should know.
    async fn notice(&self, id: &SandboxId, text: String);

    /// The sandbox was refused something that `rule` would allow.
    async fn wants(&self, sandbox: &Sandbox, rule: Rule);

    /// The guard that decides about the sandbox's pushes to its repository, if it has one.
    fn push_guard<'a>(&'a self, sandbox: &'a Sandbox) -> Option<Box<dyn PushGuard + 'a>>;
}

/// A hook's own error, of which this crate only shows the text, to the sandbox's owner or in a log.
pub type HookError = Box<dyn std::error::Error + Send + Sync>;

/// Syncs a sandbox's clone of its memory. It is called only for sandboxes that have a memory.
///
/// A sandbox's task waits for each call, since the work needs the running guest: nobody is let in
/// until the clone is up to date, and the machine does not stop until the clone is saved.
#[async_trait]
pub trait MemorySync: Send + Sync {
    /// Brings the clone up to date after a boot or a wake, before any other caller is let in.
    /// With `is_saved`, the clone is known to have nothing new.
    async fn arrive(&self, lease: &Lease, is_saved: bool) -> Result<(), HookError>;

    /// Saves the clone before the sandbox stops running. Returns false if the clone has further
    /// work that a save does not take.
    async fn save(&self, lease: &Lease) -> Result<bool, HookError>;

    /// Saves the clone before the sandbox is deleted. What cannot be saved is kept on the host,
    /// and then a notice that says so is returned.
    async fn save_or_keep(&self, lease: &Lease) -> Result<Option<String>, HookError>;

    /// A sandbox's disk has been kept, since its memory could be neither saved nor copied out.
    fn disk_is_kept(&self, owner: &UserId, notice: String);
}
