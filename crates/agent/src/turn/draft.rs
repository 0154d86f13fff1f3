//! The answer that the model is giving now, which must be discarded if the model starts again.

use serde::{Deserialize, Serialize};

/// Keeps the cursor small. An answer scattered over more runs than this loses track of the oldest.
const MAX_RUNS: usize = 256;

/// The part of that answer which is already in the log. This is a stored format.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Draft {
    /// The numbers of the first and last event of each unbroken run of its text and thoughts.
    pub runs: Vec<(i64, i64)>,
    /// The harness's id for the message that the text belongs to.
    pub message: Option<String>,
}

impl Draft {
    /// Adds the event numbered `seq`.
    pub fn add(&mut self, seq: i64) {
        match self.runs.last_mut() {
            Some((_, last)) if *last + 1 == seq => *last = seq,
            _ => self.runs.push((seq, seq)),
        }
        if self.runs.len() > MAX_RUNS {
            self.runs.remove(0);
        }
    }
}
