//! Connections that a guest makes to the host's own services, under `.dormouse.internal`.
//!
//! This crate only accepts them, as a socket would. Whoever holds the [`GuestListener`] answers.
//! A caller is known by the link that its connection came over, never by what the guest says.

use std::sync::Arc;

use dormouse_gateway::Io;
use dormouse_link::message::TOOLS_HOST;
use tokio::sync::{mpsc, oneshot};

use super::Sandbox;
use crate::spec::Spec;

/// The host name under which a guest's git reaches its memory.
pub const MEMORY_HOST: &str = "memory.dormouse.internal";
/// The host name that stands for the memory's bucket, if that speaks plain HTTP.
pub const STORAGE_HOST: &str = "storage.dormouse.internal";

/// Yields every guest's connections. The gateway bounds how many each guest may have open.
pub type GuestListener = mpsc::UnboundedReceiver<GuestConnection>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum HostService {
    /// The `tools` command.
    Tools,
    /// The sandbox's memory, as a git remote.
    Memory,
    /// The bucket that holds the memory's mirror.
    Storage,
}

impl HostService {
    /// The service at `host`, if a sandbox with `spec` may use it.
    pub(super) fn at(host: &str, spec: &Spec) -> Option<Self> {
        match (host, &spec.memory) {
            (TOOLS_HOST, _) => Some(Self::Tools),
            (MEMORY_HOST, Some(_)) => Some(Self::Memory),
            (STORAGE_HOST, Some(grant)) if grant.credentials => Some(Self::Storage),
            _ => None,
        }
    }
}

pub struct GuestConnection {
    pub sandbox: Arc<Sandbox>,
    pub service: HostService,
    stream: Box<dyn Io>,
    /// Dropped when the connection has been served, and closed when the guest's link ends.
    served: oneshot::Sender<()>,
}

impl GuestConnection {
    /// Also returns a receiver that completes once the connection has been served. Dropping the
    /// receiver cuts the connection short.
    pub(super) fn new(
        sandbox: Arc<Sandbox>,
        service: HostService,
        stream: Box<dyn Io>,
    ) -> (Self, oneshot::Receiver<()>) {
        let (served, receiver) = oneshot::channel();
        let connection = Self {
            sandbox,
            service,
            stream,
            served,
        };
        (connection, receiver)
    }

    /// Runs `handler` on the stream, and drops it if the guest's link ends first.
    pub async fn serve<F: Future<Output = ()>>(mut self, handler: impl FnOnce(Box<dyn Io>) -> F) {
        tokio::select! {
            () = handler(self.stream) => {}
            () = self.served.closed() => {}
        }
    }
}
