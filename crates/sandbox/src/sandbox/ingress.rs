//! Connections from the host to a port in a sandbox.

use dormouse_link::Stream;
use tokio::sync::OwnedSemaphorePermit;

use super::{Lease, Sandbox};
use crate::error::Error;

/// Keeps a sandbox awake for one connection. Hold it for as long as the stream is in use.
pub struct Visit {
    _lease: Lease,
    _permit: OwnedSemaphorePermit,
}

impl Sandbox {
    /// Connects to one of the guest's ports, and wakes the sandbox if need be.
    pub async fn visit(&self, port: u16) -> Result<(Stream, Visit), Error> {
        let Ok(permit) = self.visits.clone().try_acquire_owned() else {
            return Err(Error::Crowded);
        };
        let lease = self.wake().await?;
        let stream = lease.guest.connect(port).await?;
        let visit = Visit {
            _lease: lease,
            _permit: permit,
        };
        Ok((stream, visit))
    }
}
