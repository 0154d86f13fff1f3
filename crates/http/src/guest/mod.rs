//! Answers the connections that guests make to the host: for tools, for their memory's git remote,
//! and for their memory's bucket.
//!
//! A connection arrives over its sandbox's link, which says who is calling. No key is involved.

mod memory;
mod tools;

use dormouse_sandbox::{GuestConnection, GuestListener, HostService};
use tracing::Instrument;

use crate::state::App;

/// Serves guests for as long as the server runs.
pub async fn serve(app: App, mut listener: GuestListener) {
    while let Some(connection) = listener.recv().await {
        let span = tracing::info_span!("guest", sandbox = %connection.sandbox.id);
        tokio::spawn(serve_connection(app.clone(), connection).instrument(span));
    }
}

async fn serve_connection(app: App, connection: GuestConnection) {
    let sandbox = connection.sandbox.clone();
    match connection.service {
        HostService::Tools => {
            connection
                .serve(|stream| tools::serve(&app, &sandbox, stream))
                .await
        }
        HostService::Memory => {
            connection
                .serve(|stream| memory::serve(&app, &sandbox, stream))
                .await
        }
        HostService::Storage => {
            connection
                .serve(|stream| memory::serve_storage(&app, &sandbox, stream))
                .await
        }
    }
}
