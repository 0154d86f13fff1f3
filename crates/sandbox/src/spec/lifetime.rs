//! The deadline of a sandbox that follows E2B's rules.

use dormouse_base::now;
use serde::{Deserialize, Serialize};

/// When a sandbox is deleted or paused. Times are in Unix milliseconds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lifetime {
    /// When this run began, or the last run if the sandbox is paused.
    pub started_at: i64,
    /// When that run ends, or ended.
    pub ends_at: i64,
    pub paused: bool,
    pub at_end: AtEnd,
    /// Whether traffic resumes the sandbox while it is paused.
    pub auto_resume: bool,
    /// The timeout that the sandbox was made with.
    pub usual_ms: i64,
    /// How long the sandbox is kept once it is paused. `None` means for ever.
    pub retention_ms: Option<i64>,
}

/// What happens to a sandbox at its deadline.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AtEnd {
    Delete,
    Pause,
    /// The sandbox is paused, and keeps only its disk.
    PauseCold,
}

impl Lifetime {
    /// When the sandbox is deleted, if it is paused and has a retention.
    pub fn expires_at(&self) -> Option<i64> {
        if !self.paused {
            return None;
        }
        Some(self.ends_at.saturating_add(self.retention_ms?))
    }

    /// When the sandbox is next paused or deleted, if ever.
    pub(crate) fn due_at(&self) -> Option<i64> {
        if self.paused {
            self.expires_at()
        } else {
            Some(self.ends_at)
        }
    }

    /// This lifetime with a new run, which starts now.
    pub fn running_for(self, millis: i64) -> Self {
        Self {
            started_at: now(),
            ends_at: now().saturating_add(millis),
            paused: false,
            ..self
        }
    }
}
