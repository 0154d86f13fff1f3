//! Previews on ports of the host's own, for servers that no wildcard name leads to.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::Request;
use axum::http::StatusCode;
use axum::response::Response;
use axum::serve::ListenerExt;
use dormouse_base::SandboxId;
use dormouse_sandbox::{Ports, Sandbox};
use dormouse_store::PreviewRow;
use tokio::net::TcpListener;
use tokio::sync::Mutex;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::jar::Jar;
use crate::App;
use crate::error::{Error, Result};

const MAX_EACH: usize = 16;

pub struct Listeners {
    address: IpAddr,
    /// With none, the system chooses.
    ports: Option<Ports>,
    /// The host's port, by sandbox and its port.
    open: Mutex<HashMap<(SandboxId, u16), (u16, DropGuard)>>,
}

impl Listeners {
    pub fn new(address: IpAddr, ports: Option<Ports>) -> Self {
        Self {
            address,
            ports,
            open: Mutex::default(),
        }
    }

    /// Listens where an earlier server did.
    pub async fn reopen(&self, app: &App) -> dormouse_store::Result<()> {
        let mut open = self.open.lock().await;
        for PreviewRow {
            sandbox,
            port,
            listen,
        } in app.store.all_previews().await?
        {
            let Ok(sandbox) = app.sandboxes.get(&sandbox) else {
                continue;
            };
            match TcpListener::bind((self.address, listen)).await {
                Ok(listener) => drop(open.insert(
                    (sandbox.id.clone(), port),
                    (listen, serve(app, sandbox, port, listener)),
                )),
                Err(error) => tracing::warn!(
                    "the preview of {} on port {listen} is closed: {error}",
                    sandbox.id
                ),
            }
        }
        Ok(())
    }

    /// Returns the host's port, which is the same each time.
    pub async fn open(&self, app: &App, sandbox: &Arc<Sandbox>, port: u16) -> Result<u16> {
        let (mut open, key) = (self.open.lock().await, (sandbox.id.clone(), port));
        if let Some((listen, _)) = open.get(&key) {
            return Ok(*listen);
        }
        if open.keys().filter(|(id, _)| *id == sandbox.id).count() >= MAX_EACH {
            let message =
                format!("a sandbox may have {MAX_EACH} previews on ports of their own; close one");
            return Err(Error::new(StatusCode::CONFLICT, message));
        }
        let (listener, listen) = self.bind().await.map_err(|error| {
            Error::new(
                StatusCode::SERVICE_UNAVAILABLE,
                format!("no port is free for a preview (server.preview_ports): {error}"),
            )
        })?;
        app.store
            .set_preview(
                &sandbox.owner,
                &PreviewRow {
                    sandbox: sandbox.id.clone(),
                    port,
                    listen,
                },
            )
            .await?;
        open.insert(key, (listen, serve(app, sandbox.clone(), port, listener)));
        Ok(listen)
    }

    /// Whether there was one.
    pub async fn close(&self, app: &App, id: &str, port: u16) -> Result<bool> {
        let mut open = self.open.lock().await;
        let was_stored = app.store.remove_preview(id, port).await?;
        open.remove(&(id.into(), port));
        Ok(was_stored)
    }

    /// A browser keeps what a page has stored by its port, so one that has just been closed should not come next.
    async fn bind(&self) -> std::io::Result<(TcpListener, u16)> {
        let Ports { first, last } = self.ports.unwrap_or(Ports::only(0));
        let start = first + u16::from_ne_bytes(dormouse_base::random()) % (last - first + 1);
        let mut bound = Err(std::io::ErrorKind::AddrInUse.into());
        for next in (start..=last).chain(first..start) {
            bound = TcpListener::bind((self.address, next)).await;
            if bound.is_ok() {
                break;
            }
        }
        bound.and_then(|listener| {
            listener
                .local_addr()
                .map(|address| (listener, address.port()))
        })
    }
}

async fn answer(app: &App, id: &str, port: u16, mut request: Request) -> Result<Response> {
    let jar = Jar::of(id);
    jar.unpack(request.headers_mut());
    let mut response = super::serve(app, id, port, request).await?;
    jar.pack(response.headers_mut());
    Ok(response)
}

/// Until the guard is dropped, or the sandbox is deleted. A server that has HTTPS speaks only that here.
fn serve(app: &App, sandbox: Arc<Sandbox>, port: u16, listener: TcpListener) -> DropGuard {
    let (closed, app, id) = (CancellationToken::new(), app.clone(), sandbox.id.clone());
    let (guard, serving, https) = (closed.clone().drop_guard(), app.clone(), app.https.clone());
    let router = axum::Router::new()
        .fallback(move |request: Request| async move { answer(&serving, &id, port, request).await })
        .layer(axum::middleware::from_fn(crate::cutoff::enforce));
    let ended = async move {
        if closed
            .run_until_cancelled(sandbox.deleted())
            .await
            .is_some()
        {
            app.previews
                .open
                .lock()
                .await
                .remove(&(sandbox.id.clone(), port));
        }
    };
    tokio::spawn(async move {
        let Some(https) = https else {
            let listener = listener.tap_io(|socket| drop(socket.set_nodelay(true)));
            return drop(
                axum::serve(listener, router)
                    .with_graceful_shutdown(ended)
                    .await,
            );
        };
        tokio::select! {
            () = crate::https::serve(https, listener, router) => {}
            () = ended => {}
        }
    });
    guard
}
