//! Starts a server on a home, serves, and stops or reloads it.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use axum::Router;
use axum::serve::ListenerExt;
use dormouse_api::home::Home;
use dormouse_api::host::ServerStatus;
use dormouse_http::App;
use dormouse_http::assets::Asset;
use dormouse_http::https::{self, Https};
use dormouse_node::Node;
use dormouse_node::config::https::Plan;
use dormouse_node::config::{Config, Driver};
use dormouse_node::open::Startup;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::TcpListener;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use crate::router::router;

const DEFAULT_PORT: u16 = 7420;
/// How long requests have to finish when the server stops. Event streams never do.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(500);
const WANTED_FILE_LIMIT: u64 = 65_536;

/// Settings from the command line. They override `config.toml`.
#[derive(Debug, Clone, Default)]
pub struct Options {
    pub listen: Option<SocketAddr>,
    pub driver: Option<Driver>,
    pub domain: Option<String>,
    pub https_listen: Option<SocketAddr>,
    /// Whether to take a free port if no address is set and the default one is in use.
    pub any_port: bool,
}

/// What the binary embeds, and hands down.
pub struct Embedded {
    /// The program that is PID 1 in every guest.
    pub guest_init: &'static [u8],
    /// The app's files.
    pub app: Vec<Asset>,
}

/// Why [`Server::run`] has returned.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    /// Every sandbox is asleep, and the home is free.
    Stopped,
    /// The machines are still running. The caller is to start the next server, which adopts them.
    Reload,
}

/// A server that holds its home and its ports, and is ready to [run](Server::run).
pub struct Server {
    node: Arc<Node>,
    app: App,
    listener: TcpListener,
    secure: Option<SecureListener>,
    signals: StopSignals,
    home_lock: fs_err::File,
}

impl Server {
    /// Opens the home and binds the ports. When this returns, clients can find the server. They
    /// are answered once [`Server::run`] is called.
    pub async fn start(home: Home, options: Options, embedded: Embedded) -> anyhow::Result<Self> {
        let home_lock = dormouse_node::home::lock(&home).await?;
        dormouse_backup::finish_restore(&home.root)
            .context("cannot finish the restore that was cut off")?;
        let config = load_config(&home, &options)?;
        let gateway = config.gateway.resolve(&home.root)?;

        let listener = listen(&config, &options).await?;
        let address = listener.local_addr()?;
        let secure = SecureListener::bind(&home, &config, &options).await?;
        let https = secure.as_ref().map(|secure| secure.https.clone());
        raise_file_limit();

        let startup = Startup {
            gateway,
            guest_init: embedded.guest_init,
            driver: options.driver,
            address,
            https_url: https.as_ref().map(|https| https.url()),
        };
        let (node, guests) = Node::open(home, &config, startup).await?;

        let previews_ip = https.as_ref().map_or(address, |https| https.address).ip();
        let app = App::new(
            node.clone(),
            https,
            previews_ip,
            &config.server,
            embedded.app,
        );
        app.reopen_previews().await?;
        tokio::spawn(dormouse_http::guest::serve(app.clone(), guests));
        node.renew_spares();

        // Whoever finds the server may signal it at once, so the handlers come before the address.
        let signals = StopSignals::install()?;
        node.publish_address().await?;
        Ok(Self {
            node,
            app,
            listener,
            secure,
            signals,
            home_lock,
        })
    }

    pub fn status(&self) -> ServerStatus {
        dormouse_http::status(&self.app)
    }

    /// Serves until the server is asked to stop or gets SIGTERM or SIGINT, and then puts every
    /// sandbox to sleep. If it is asked to reload, it leaves them running.
    pub async fn run(self) -> anyhow::Result<Ending> {
        let Self {
            node,
            app,
            listener,
            secure,
            mut signals,
            home_lock,
        } = self;

        let router = router(&app);
        let http = HttpServer::spawn(listener, router.clone());
        tokio::spawn(dormouse_node::push::send_notifications(node.clone()));
        if let Some(SecureListener { https, listener }) = secure {
            tokio::spawn(https::serve(https.clone(), listener, router));
            tokio::spawn(https.keep_current(app));
        }
        let background_jobs = node.spawn_background_jobs();

        let ending = tokio::select! {
            () = node.shutdown.notified() => Ending::Stopped,
            () = signals.received() => Ending::Stopped,
            () = node.reload.notified() => Ending::Reload,
        };
        drop(background_jobs);

        match ending {
            Ending::Stopped => {
                // Requests are still answered, since work in progress needs them to finish.
                node.stop_work().await;
                http.stop().await;
                node.close().await?;
            }
            Ending::Reload => {
                node.browsers.shut_down().await;
                tracing::info!("reloading, with every sandbox left as it is");
                http.stop().await;
                // The store stays open. To the work under way a reload is a crash, from which the
                // next server recovers.
                node.sandboxes.flush_audit().await;
                // The lock must last until the program is replaced.
                std::mem::forget(home_lock);
            }
        }
        Ok(ending)
    }
}

/// The bound HTTPS port, and the certificates that are presented on it.
struct SecureListener {
    https: Arc<Https>,
    listener: TcpListener,
}

impl SecureListener {
    /// Returns `None` if the configuration does not ask for HTTPS.
    async fn bind(home: &Home, config: &Config, options: &Options) -> anyhow::Result<Option<Self>> {
        let Some(plan) = Plan::of(&config.server, &home.root)? else {
            if options.https_listen.is_some() {
                bail!("`--https-listen` needs `--domain`, or server.certificate");
            }
            return Ok(None);
        };
        let (https, listener) = Https::listen(plan).await?;
        Ok(Some(Self { https, listener }))
    }
}

/// The task that serves plain HTTP.
struct HttpServer {
    /// Dropping this starts a graceful shutdown.
    keep_serving: oneshot::Sender<()>,
    task: JoinHandle<io::Result<()>>,
}

impl HttpServer {
    fn spawn(listener: TcpListener, router: Router) -> Self {
        let listener = listener.tap_io(|socket| {
            // A connection on which this fails is only slower.
            let _ = socket.set_nodelay(true);
        });
        let (keep_serving, stopped) = oneshot::channel();
        // Given the router itself, axum would copy all its routes for each connection.
        let service = router.into_make_service();
        let serving = axum::serve(listener, service).with_graceful_shutdown(async move {
            let _ = stopped.await;
        });
        let task = tokio::spawn(serving.into_future());
        Self { keep_serving, task }
    }

    /// Stops accepting connections, and gives the requests under way a moment to finish.
    async fn stop(self) {
        drop(self.keep_serving);
        let _ = tokio::time::timeout(DRAIN_TIMEOUT, self.task).await;
    }
}

struct StopSignals {
    terminate: Signal,
    interrupt: Signal,
}

impl StopSignals {
    fn install() -> io::Result<Self> {
        Ok(Self {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
        })
    }

    async fn received(&mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
        }
    }
}

/// Reads `config.toml`, and overrides its `[server]` section with the command line's options.
fn load_config(home: &Home, options: &Options) -> anyhow::Result<Config> {
    let mut config = Config::load(&home.config_file())?;
    let server = &mut config.server;
    server.listen = options.listen.or(server.listen);
    server.https_listen = options.https_listen.or(server.https_listen);
    if let Some(domain) = &options.domain {
        server.domain = Some(domain.clone());
    }
    Ok(config)
}

async fn listen(config: &Config, options: &Options) -> anyhow::Result<TcpListener> {
    let default = SocketAddr::from((Ipv4Addr::LOCALHOST, DEFAULT_PORT));
    let wanted = config.server.listen.unwrap_or(default);
    let error = match TcpListener::bind(wanted).await {
        Ok(listener) => return Ok(listener),
        Err(error) => error,
    };

    if error.kind() != io::ErrorKind::AddrInUse {
        return Err(error).context(format!("cannot listen on {wanted}"));
    }
    if options.any_port && config.server.listen.is_none() {
        return Ok(TcpListener::bind((wanted.ip(), 0)).await?);
    }
    bail!(
        "cannot listen on {wanted}: the port is already in use; \
         choose another with `--listen`, or port 0 for any"
    )
}

/// Each connection of each guest takes a descriptor, and the usual soft limit is 1024.
fn raise_file_limit() {
    let limit = getrlimit(Resource::Nofile);
    let wanted = limit.maximum.unwrap_or(u64::MAX).min(WANTED_FILE_LIMIT);
    let raised = Rlimit {
        current: limit.current.max(Some(wanted)),
        ..limit
    };
    // The old limit is enough for a few sandboxes.
    if let Err(error) = setrlimit(Resource::Nofile, raised) {
        tracing::warn!(%error, "cannot raise the limit on open files");
    }
}
