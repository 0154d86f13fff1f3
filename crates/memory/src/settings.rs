//! What the server gives to its memories: limits, a storage, a model and a disk quota.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use dormouse_base::UserId;
use jiff::tz::TimeZone;

use crate::error::Result;
use crate::storage::Storage;

pub struct Settings {
    /// The folder that holds a folder for each memory.
    pub folder: PathBuf,
    pub storage: Storage,
    /// The size limit of each repository, in bytes.
    pub max_size: u64,
    /// How long changes gather before they are mirrored.
    pub mirror_after: Duration,
    /// The time zone of a memory that has none of its own.
    pub zone: TimeZone,
    /// The model that summarises the timeline. Without one, old entries are thinned out instead.
    pub summariser: Option<Arc<dyn Summariser>>,
    pub allowance: Arc<dyn Allowance>,
}

/// A model that summarises old entries of the timeline.
#[async_trait]
pub trait Summariser: Send + Sync {
    /// The model's name, which is recorded in each summary.
    fn name(&self) -> &str;

    /// Must fail rather than return an answer that is cut off, empty or a refusal.
    async fn summarise(&self, instructions: &str, text: &str) -> anyhow::Result<String>;
}

/// Keeps disk space set aside until it is dropped.
pub type Reservation = Box<dyn Send + Sync>;

/// The space on the host's disk that a memory shares with all else that its owner stores.
#[async_trait]
pub trait Allowance: Send + Sync {
    /// Sets space aside, or fails with [`OverQuota`](crate::Error::OverQuota) or
    /// [`DiskFull`](crate::Error::DiskFull).
    async fn reserve(&self, owner: &UserId, bytes: u64) -> Result<Reservation>;
}
