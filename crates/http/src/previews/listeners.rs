//! Previews that have a port of their own on the host, for servers that no wildcard name leads to.

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::response::Response;
use axum::serve::ListenerExt;
use axum::{Router, middleware};
use dormouse_base::SandboxId;
use dormouse_http_common::cutoff;
use dormouse_http_common::error::{Error, Result};
use dormouse_sandbox::{Ports, Sandbox};
use dormouse_store::PreviewRow;
use tokio::net::TcpListener;
use tokio::sync::Mutex;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::jar::CookieJar;
use super::proxy::Proxy;
use crate::https::{self, Https};

const MAX_PER_SANDBOX: usize = 16;

/// The host's ports that lead to sandboxes' ports.
pub struct Listeners {
    proxy: Proxy,
    /// A server that has HTTPS speaks only that on these ports.
    https: Option<Arc<Https>>,
    ip: IpAddr,
    /// The host's ports that may be used. If there is no range, the system chooses.
    allowed_ports: Option<Ports>,
    listening: Arc<Mutex<HashMap<Target, Listening>>>,
}

/// A port in a sandbox.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Target {
    sandbox: SandboxId,
    port: u16,
}

/// A listener that is being served. Dropping this value closes it.
struct Listening {
    host_port: u16,
    _close_on_drop: DropGuard,
}

impl Listeners {
    pub(crate) fn new(
        proxy: Proxy,
        https: Option<Arc<Https>>,
        ip: IpAddr,
        allowed_ports: Option<Ports>,
    ) -> Self {
        Self {
            proxy,
            https,
            ip,
            allowed_ports,
            listening: Arc::default(),
        }
    }

    /// Listens on the ports where an earlier server did.
    pub(crate) async fn reopen(&self) -> dormouse_store::Result<()> {
        let node = self.proxy.node();
        let mut listening = self.listening.lock().await;
        for row in node.store.all_previews().await? {
            let Ok(sandbox) = node.sandboxes.get(&row.sandbox) else {
                continue;
            };
            let host_port = row.listen;
            let target = Target {
                sandbox: row.sandbox,
                port: row.port,
            };
            match TcpListener::bind((self.ip, host_port)).await {
                Ok(listener) => {
                    let served = self.start(sandbox, &target, listener, host_port);
                    listening.insert(target, served);
                }
                Err(error) => {
                    tracing::warn!(
                        sandbox = %target.sandbox,
                        host_port,
                        %error,
                        "a preview stays closed, since its port cannot be bound"
                    );
                }
            }
        }
        Ok(())
    }

    /// Returns the host's port that leads to a sandbox's port, and opens one if there is none.
    pub(crate) async fn open(&self, sandbox: &Arc<Sandbox>, port: u16) -> Result<u16> {
        let target = Target {
            sandbox: sandbox.id.clone(),
            port,
        };
        let mut listening = self.listening.lock().await;
        if let Some(existing) = listening.get(&target) {
            return Ok(existing.host_port);
        }
        let already_open = listening
            .keys()
            .filter(|other| other.sandbox == sandbox.id)
            .count();
        if already_open >= MAX_PER_SANDBOX {
            let message = format!(
                "a sandbox may have {MAX_PER_SANDBOX} previews on ports of their own; close one"
            );
            return Err(Error::new(StatusCode::CONFLICT, message));
        }

        let listener = self.bind_free_port().await.map_err(no_free_port)?;
        let host_port = listener.local_addr().map_err(no_free_port)?.port();
        let row = PreviewRow {
            sandbox: sandbox.id.clone(),
            port,
            listen: host_port,
        };
        let store = &self.proxy.node().store;
        store.set_preview(&sandbox.owner, &row).await?;

        let served = self.start(sandbox.clone(), &target, listener, host_port);
        listening.insert(target, served);
        tracing::info!(sandbox = %sandbox.id, port, host_port, "preview port opened");
        Ok(host_port)
    }

    /// Closes the host's port that leads to a sandbox's port. Returns whether there was one.
    pub(crate) async fn close(&self, sandbox: &SandboxId, port: u16) -> Result<bool> {
        let mut listening = self.listening.lock().await;
        let store = &self.proxy.node().store;
        let was_stored = store.remove_preview(sandbox, port).await?;
        listening.remove(&Target {
            sandbox: sandbox.clone(),
            port,
        });
        if was_stored {
            tracing::info!(%sandbox, port, "preview port closed");
        }
        Ok(was_stored)
    }

    /// Tries the allowed ports from a random one on. A browser keeps what a page has stored by its
    /// port, so a port that has just been closed should not be the next one to be used.
    async fn bind_free_port(&self) -> io::Result<TcpListener> {
        let Ports { first, last } = self.allowed_ports.unwrap_or(Ports::only(0));
        let random = u16::from_ne_bytes(dormouse_base::random());
        let start = first + random % (last - first + 1);

        let mut last_error = io::Error::from(io::ErrorKind::AddrInUse);
        for port in (start..=last).chain(first..start) {
            match TcpListener::bind((self.ip, port)).await {
                Ok(listener) => return Ok(listener),
                Err(error) => last_error = error,
            }
        }
        Err(last_error)
    }

    /// Serves a listener in a task, until the result is dropped or the sandbox is deleted.
    fn start(
        &self,
        sandbox: Arc<Sandbox>,
        target: &Target,
        listener: TcpListener,
        host_port: u16,
    ) -> Listening {
        let preview = Preview {
            proxy: self.proxy.clone(),
            target: target.clone(),
        };
        let router = Router::new()
            .fallback(answer)
            .layer(middleware::from_fn(cutoff::enforce))
            .with_state(preview);

        let closed = CancellationToken::new();
        let close_on_drop = closed.clone().drop_guard();
        let listening = self.listening.clone();
        let target = target.clone();
        let shutdown = async move {
            let deleted = closed.run_until_cancelled(sandbox.deleted()).await;
            if deleted.is_some() {
                listening.lock().await.remove(&target);
            }
        };

        tokio::spawn(serve(self.https.clone(), listener, router, shutdown));
        Listening {
            host_port,
            _close_on_drop: close_on_drop,
        }
    }
}

fn no_free_port(error: io::Error) -> Error {
    let message = format!("no port is free for a preview (server.preview_ports): {error}");
    Error::new(StatusCode::SERVICE_UNAVAILABLE, message)
}

async fn serve(
    tls: Option<Arc<Https>>,
    listener: TcpListener,
    router: Router,
    shutdown: impl Future<Output = ()> + Send + 'static,
) {
    if let Some(tls) = tls {
        tokio::select! {
            () = https::serve(tls, listener, router) => {}
            () = shutdown => {}
        }
        return;
    }

    let listener = listener.tap_io(|socket| {
        // Without it the connection is only slower.
        let _ = socket.set_nodelay(true);
    });
    let serving =
        axum::serve(listener, router.into_make_service()).with_graceful_shutdown(shutdown);
    if let Err(error) = serving.await {
        tracing::warn!(%error, "a preview's listener failed");
    }
}

/// The state of one listener's router.
#[derive(Clone)]
struct Preview {
    proxy: Proxy,
    target: Target,
}

async fn answer(State(preview): State<Preview>, mut request: Request) -> Result<Response> {
    let Preview { proxy, target } = preview;
    let jar = CookieJar::of(&target.sandbox);

    jar.unpack(request.headers_mut());
    let mut response = proxy
        .serve_on_own_origin(&target.sandbox, target.port, request)
        .await?;
    jar.pack(response.headers_mut());
    Ok(response)
}
