//! Connections from the host to a port in a sandbox.

use dormouse_link::Stream;
use tokio::sync::OwnedSemaphorePermit;

use crate::{Error, Lease, Sandbox};

/// Each may have a window of the link buffered on the host.
pub const MAX_VISITS: usize = 128;

/// Keep it for as long as its stream is in use. The sandbox stays awake meanwhile.
pub struct Visit {
    _lease: Lease,
    _place: OwnedSemaphorePermit,
}

impl Sandbox {
    /// Wakes it if need be.
    pub async fn visit(&self, port: u16) -> Result<(Stream, Visit), Error> {
        let _place = self
            .visits
            .clone()
            .try_acquire_owned()
            .map_err(|_| Error::Crowded)?;
        let _lease = self.wake().await?;
        Ok((_lease.guest.connect(port).await?, Visit { _lease, _place }))
    }
}
