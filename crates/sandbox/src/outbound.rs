//! Hands the connections that a guest opens over its link to the gateway.

use std::sync::Arc;

use dormouse_gateway::SandboxEgress;
use dormouse_link::Link;
use dormouse_link::message::{self, Dial};
use tokio::task::JoinSet;
use tracing::Instrument;

/// The most that the guest may send to say where it wants to connect.
const MAX_DIAL_BYTES: usize = 1024;

/// Serves connections until the link ends, and returns that as the reason to end the machine.
pub async fn forward(egress: Arc<SandboxEgress>, link: Link) -> String {
    let mut connections = JoinSet::new();
    while let Some(mut stream) = link.accept().await {
        // Finished tasks stay in the set until they are joined.
        while connections.try_join_next().is_some() {}

        let egress = egress.clone();
        let connection = async move {
            let Dial { host, port } = message::receive_within(&mut stream, MAX_DIAL_BYTES).await?;
            egress.serve(&host, port, stream).await
        };
        connections.spawn(connection.in_current_span());
    }
    "its link has ended".into()
}
