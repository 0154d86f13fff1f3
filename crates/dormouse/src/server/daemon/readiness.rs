//! What a server in the background tells the `up` that started it: one line of JSON on stdout.

use std::io::{self, Write};

use dormouse_api::host::ServerStatus;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub enum Readiness {
    #[serde(rename = "Ok")]
    Ready(Box<ServerStatus>),
    /// The server could not start, for this reason.
    #[serde(rename = "Err")]
    Failed(String),
}

impl Readiness {
    pub fn report(&self) {
        let line = format!("{}\n", serde_json::json!(self));
        // The `up` that was waiting may have gone, and that is no reason to stop.
        let _ = io::stdout().write_all(line.as_bytes());
    }
}
