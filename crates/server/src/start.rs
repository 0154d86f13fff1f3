//! Starts and stops a server on a home.

use std::fs::TryLockError;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::time::Duration;

use crate::devices::web_push::Sender;
use anyhow::{Context, bail};
use axum::serve::ListenerExt;
use dormouse_agent::memory::{AgentMemory, ModelSummariser};
use dormouse_agent::toolbox::Toolbox;
use dormouse_agent::{ChatObserver, Services};
use dormouse_api::home::{Address, Home};
use dormouse_api::host::ServerStatus;
use dormouse_browser::Browsers;
use dormouse_chat::Conversations;
use dormouse_forge::Forges;
use dormouse_gateway::{Authority, Gateway};
use dormouse_image::{Cache, Disks};
use dormouse_memory::Memories;
use dormouse_sandbox::{Limits, Quota, Sandboxes};
use dormouse_secrets::Secrets;
use dormouse_store::Store;
use dormouse_templates::{Builds, Library};
use dormouse_tools::Connections;
use dormouse_vmm::Cgroups;
use fs_err as fs;
use secrecy::{ExposeSecret, SecretString};
use tokio::net::TcpListener;
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::ballast::{self, Ballast};
use crate::config::{Config, Driver};
use crate::credentials::Credentials;
use crate::devices::{self, Devices};
use crate::https::{self, Https};
use crate::machines::Machines;

use crate::previews::Listeners;
use crate::storage::Storage;
use crate::{App, Parts, caches, cleanup, quotas, routes};

const DEFAULT_PORT: u16 = 7420;
/// A push must name someone to contact.
const NO_CONTACT: &str = "mailto:operator@example.com";
const DEFAULT_BACKGROUND: Duration = Duration::from_secs(4 * 3600);
const DEFAULT_COLD_AFTER: Duration = Duration::from_secs(7 * 24 * 3600);
const DEFAULT_IDLE: Duration = Duration::from_secs(300);
const DEFAULT_KEEP_UNUSED: Duration = Duration::from_secs(30 * 24 * 3600);
const DEFAULT_SPARES: u8 = 1;
const DEFAULT_POLL: Duration = Duration::from_secs(60);
const DEFAULT_TEMPLATE_MIB: u64 = 32 * 1024;
const DEFAULT_CACHE_RESERVE_MIB: u64 = 1024;
/// How long requests have to finish. Event streams never do.
const LAST_ANSWERS: Duration = Duration::from_millis(500);
const LAST_MIRRORS: Duration = Duration::from_secs(20);
const DEFAULT_BOOT_TIMEOUT: Duration = Duration::from_secs(90);

/// From the command line. They win over `config.toml`.
#[derive(Debug, Clone, Default)]
pub struct Options {
    pub listen: Option<SocketAddr>,
    pub driver: Option<Driver>,
    pub domain: Option<String>,
    pub https_listen: Option<SocketAddr>,
    /// Take a free port if no address is set and the default one is in use.
    pub any_port: bool,
}

pub struct Server {
    app: App,
    listener: TcpListener,
    secure_listener: Option<TcpListener>,
    poll: Duration,
    signals: [Signal; 2],
    _lock: fs::File,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Stopped,
    /// Its machines are still running, and the caller is to start the next server, which adopts them.
    Reload,
}

impl Server {
    /// When this returns, clients can find the server; they are answered once [`Server::run`] is called.
    pub async fn start(home: Home, options: Options) -> anyhow::Result<Self> {
        let lock = lock(&home).await?;
        dormouse_backup::finish_restore(&home.root)
            .context("cannot finish the restore that was cut off")?;
        let mut config = Config::load(&home.config_file())?;
        config.server.domain = options.domain.or(config.server.domain);
        config.server.https_listen = options.https_listen.or(config.server.https_listen);
        let (gateway_settings, network) = (
            config.gateway.settings(&home.root)?,
            config.gateway.network()?,
        );
        let cache = Cache::new(&home.cache);
        let listener = listen(options.listen.or(config.server.listen), options.any_port).await?;
        let (https, secure_listener) = match https::Plan::of(&config.server, &home.root)? {
            Some(plan) => Some(Https::listen(plan).await?).unzip(),
            None if options.https_listen.is_some() => {
                bail!("`--https-listen` needs `--domain`, or server.certificate")
            }
            None => (None, None),
        };
        raise_file_limit();

        let ballast = Ballast::new(&home.root);
        let store = ballast.with_room(|| Store::open(&home.root)).await?;
        let operator = store.operator().await?.id;
        if store
            .user_with_key(&home.key().unwrap_or_default())
            .await?
            .is_none_or(|user| !user.operator)
        {
            let key = store.replace_key(&operator).await?;
            dormouse_base::write_private(&home.key_file(), format!("{key}\n").as_bytes())
                .context("cannot save the operator's key")?;
        }
        let credentials = Credentials::load(store.clone()).await?;
        let gateway = Arc::new(Gateway::new(
            gateway_settings,
            Authority::load(
                &lasting(&store, &operator, "the gateway's CA", Authority::generate).await?,
            )?,
            Arc::new(network),
        )?);

        let Machines {
            platform,
            no_kvm,
            no_firecracker,
            mut notices,
        } = Machines::gather(&home, &config, options.driver, &gateway).await?;
        let cgroups = Cgroups::claim()
            .inspect_err(|why| tracing::info!("VMMs get no cgroup from this server: {why}"));
        let platform = Arc::new(platform.limited_by(cgroups.ok()));

        let public_url = config
            .server
            .public_url
            .clone()
            .or(https.as_ref().map(|https| https.url()));
        let contact = config
            .server
            .push_contact
            .clone()
            .or(public_url.clone().filter(|url| url.starts_with("https:")));
        let push_key = lasting(&store, &operator, "the key for push", || {
            Sender::generate().map(Into::into)
        })
        .await?;
        let devices = Devices::new(Sender::new(
            push_key.expose_secret(),
            contact.unwrap_or(NO_CONTACT.into()),
        )?);

        notices.extend(config.notices());
        let mut address = listener.local_addr()?;
        let previews = Listeners::new(
            https.as_ref().map_or(address, |https| https.address).ip(),
            config.server.preview_ports,
        );
        if !address.ip().is_loopback() {
            notices.push(format!(
                "{address} is plain HTTP, so keys cross the network in the clear; use `--domain`, or put TLS in front of it"
            ));
        }
        if address.ip().is_unspecified() {
            address.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        // Whether guests are accelerated shows only by trial, and a trial needs the kernel. A first use tries again.
        if platform.has_candidates()
            && let Err(error) = platform.prepare().await
        {
            notices.push(format!("no guest can boot yet: {error}"));
        }

        let disks = Disks::open(home.root.join("disks"))?;
        let library = Arc::new(Library::new(
            store.clone(),
            cache,
            disks.clone(),
            operator.into(),
            home.root.join("skills"),
        ));
        let (conversations, work_signals) =
            Conversations::new(store.clone(), home.root.join("files"));
        let secrets = Secrets::new(store.clone());
        let usual_quota = Quota {
            awake: config.quota.awake,
            ram_mib: config.quota.ram,
            disk_mib: config.quota.disk,
        };
        let storage = Arc::new(Storage::default());
        let settings = dormouse_sandbox::Settings {
            meter: storage.clone(),
            home: home.root.clone(),
            pool: config.sandbox.pool.try_into()?,
            spares: config.sandbox.spares.unwrap_or(DEFAULT_SPARES).into(),
            limits: Limits {
                ram_mib: config.limits.ram,
                ram_reserve_mib: config.limits.ram_reserve,
                disk_reserve_mib: config.limits.disk_reserve,
            },
            cold_after: config.sandbox.cold_after.unwrap_or(DEFAULT_COLD_AFTER),
            idle: config.sandbox.idle.unwrap_or(DEFAULT_IDLE),
            background: config.sandbox.background.unwrap_or(DEFAULT_BACKGROUND),
            boot_timeout: config.sandbox.boot_timeout.unwrap_or(DEFAULT_BOOT_TIMEOUT),
            quotas: store
                .users()
                .await?
                .iter()
                .map(|user| (user.id.to_string(), quotas::of(user, usual_quota)))
                .collect(),
        };
        let summariser = config.memory.model().map(|model| {
            Arc::new(ModelSummariser {
                model,
                secret: config.memory.model_secret.clone(),
                gateway: gateway.clone(),
                secrets: secrets.clone(),
            }) as _
        });
        let memories = Memories::open(
            store.clone(),
            config.memory_settings(&home.root, summariser, storage.clone())?,
        )
        .await?;
        let memories = Arc::new(memories);
        let agent_memory = Arc::new(AgentMemory::new(memories.clone(), store.clone()));
        let hooks = dormouse_sandbox::Hooks {
            observer: Arc::new(ChatObserver::new(store.clone(), conversations.clone())),
            memory_sync: agent_memory.clone(),
        };
        let (sandboxes, guests) = Sandboxes::open(
            settings,
            store.clone(),
            disks,
            platform.clone(),
            gateway.clone(),
            hooks,
        )
        .await?;
        let sandboxes = Arc::new(sandboxes);
        let limits = dormouse_templates::Limits {
            size: config.templates.max_size.unwrap_or(DEFAULT_TEMPLATE_MIB) << 20,
            reserve: config
                .limits
                .disk_reserve
                .unwrap_or(DEFAULT_CACHE_RESERVE_MIB)
                << 20,
        };
        let builds = Arc::new(Builds::new(
            library.clone(),
            sandboxes.clone(),
            gateway.clone(),
            home.clone(),
            limits,
        ));
        let forges = Arc::new(Forges::new(store.clone(), gateway.clone()));
        let agent = dormouse_agent::Context::new(Services {
            store: store.clone(),
            conversations: conversations.clone(),
            sandboxes: sandboxes.clone(),
            library: library.clone(),
            gateway: gateway.clone(),
            forges: forges.clone(),
            secrets: secrets.clone(),
            memory: agent_memory,
        });
        dormouse_agent::runner::start(&agent, work_signals).await?;
        let browsers = Browsers::open(
            store.clone(),
            sandboxes.clone(),
            library.clone(),
            gateway.clone(),
        )
        .await?;
        let url = format!("http://{address}");
        let connections = Arc::new(Connections::new(
            store.clone(),
            gateway.clone(),
            sandboxes.clone(),
            library.clone(),
        ));
        let toolbox = Toolbox {
            context: agent.clone(),
            browsers: browsers.clone(),
            connections: connections.clone(),
            origin: public_url.clone().unwrap_or_else(|| url.clone()),
        };
        let speech = dormouse_tools::Speech {
            url: config.speech.url,
            model: config.speech.model.unwrap_or("gpt-4o-mini-tts".into()),
            voice: config.speech.voice.unwrap_or("alloy".into()),
            secret: config.speech.secret,
            secrets: secrets.clone(),
            gateway: gateway.clone(),
        };
        let tools = dormouse_tools::Tools::open(
            store.clone(),
            conversations,
            toolbox.namespaces(speech),
            connections,
        )
        .await?;
        let graphql = crate::guest::tools::Graphql::new(tools.clone());

        let found = serde_json::to_vec(&Address {
            url: url.clone(),
            pid: std::process::id(),
        })?;
        let app = Arc::new(Parts {
            home,
            started_at: dormouse_base::now(),
            url,
            https,
            public_url,
            credentials,
            devices,
            store,
            platform,
            library,
            builds,
            sandboxes,
            agent,
            secrets,
            gateway,
            previews,
            preview_links: Default::default(),
            preview_domain: config.server.preview_domain,
            forges,
            memories,
            tools,
            browsers,
            graphql,
            usual_quota,
            keep_unused: config.sandbox.keep_unused.unwrap_or(DEFAULT_KEEP_UNUSED),
            backups: Default::default(),
            ballast,
            creating: Default::default(),
            no_kvm,
            no_firecracker,
            notices,
            shutdown: Default::default(),
            shutdown_report: tokio::sync::watch::Sender::new(None),
            reload: Default::default(),
        });
        app.preview_links.load(&app).await?;
        storage.attach(&app);
        tokio::spawn(crate::guest::serve(app.clone(), guests));
        app.previews.reopen(&app).await?;
        dormouse_agent::spares::renew(&app.agent, None);
        // Whoever finds the server may signal it at once.
        let signals = [
            signal(SignalKind::terminate())?,
            signal(SignalKind::interrupt())?,
        ];
        let save_address = async || dormouse_base::write_private(&app.home.address_file(), &found);
        app.ballast
            .with_room(save_address)
            .await
            .context("cannot save the server's address")?;
        Ok(Self {
            app,
            listener,
            secure_listener,
            poll: config.forges.poll.unwrap_or(DEFAULT_POLL),
            signals,
            _lock: lock,
        })
    }

    pub fn status(&self) -> ServerStatus {
        routes::status(&self.app)
    }

    /// Serves until it is asked to stop or gets SIGTERM or SIGINT, and then puts every sandbox to sleep. Asked to reload,
    /// it leaves them running.
    pub async fn run(self) -> anyhow::Result<Ending> {
        let Self {
            app,
            listener,
            secure_listener,
            poll,
            signals: [mut terminate, mut interrupt],
            _lock,
        } = self;
        let listener = listener.tap_io(|socket| drop(socket.set_nodelay(true)));
        let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
        let serving = axum::serve(listener, routes::router(app.clone()))
            .with_graceful_shutdown(async { drop(stopped.await) });
        let serving = tokio::spawn(serving.into_future());
        tokio::spawn(devices::keep_telling(app.clone()));
        if let Some((https, listener)) = app.https.clone().zip(secure_listener) {
            tokio::spawn(https::serve(
                https.clone(),
                listener,
                routes::router(app.clone()),
            ));
            tokio::spawn(https.keep_current(app.clone()));
        }
        let mut chores = tokio::task::JoinSet::new();
        chores.spawn(dormouse_agent::triggers::run_schedules(app.agent.clone()));
        chores.spawn(dormouse_agent::repository::watch_pulls(
            app.agent.clone(),
            poll,
        ));
        chores.spawn(app.memories.clone().run_maintenance());
        chores.spawn(app.agent.memory.clone().catch_up());
        chores.spawn(crate::unsaved::tend(app.clone()));
        chores.spawn(ballast::keep_ballast(app.clone()));
        chores.spawn(cleanup::keep_clean(app.clone()));
        chores.spawn(caches::keep_within_quotas(app.clone()));
        let ending = tokio::select! {
            () = app.shutdown.notified() => Ending::Stopped,
            _ = terminate.recv() => Ending::Stopped,
            _ = interrupt.recv() => Ending::Stopped,
            () = app.reload.notified() => Ending::Reload,
        };
        drop(chores);
        if ending == Ending::Stopped {
            app.ballast.provide_for_shutdown();
        }
        app.browsers.shut_down().await;
        if ending == Ending::Reload {
            tracing::info!("reloading, with every sandbox left as it is");
            drop(stop);
            let _ = tokio::time::timeout(LAST_ANSWERS, serving).await;
            app.sandboxes.flush_audit().await;
            // The store stays open: to the work under way this is a crash, which the next server takes it up from.
            std::mem::forget(_lock); // It lasts until the program is replaced.
            return Ok(ending);
        }
        tracing::info!("putting every sandbox to sleep");
        // Requests are still answered, since work in progress needs them in order to finish.
        let report = app.sandboxes.shut_down().await;
        app.shutdown_report.send_replace(Some(report));
        dormouse_agent::runner::shut_down(&app.agent).await;
        let _ = tokio::time::timeout(LAST_MIRRORS, app.memories.flush()).await; // The next start does the rest.
        drop(stop);
        let _ = tokio::time::timeout(LAST_ANSWERS, serving).await;
        app.store.close().await;
        Ok(fs::remove_file(app.home.address_file()).map(|()| ending)?)
    }
}

/// Makes the home if need be. No server starts on it while the file is open.
pub async fn lock(home: &Home) -> anyhow::Result<fs::File> {
    fs::create_dir_all(&home.root).context("cannot use the home folder (DORMOUSE_HOME)")?;
    // Disks and the database are nobody else's to read. A folder of another's that we may write in stays as it is.
    let _ = fs::set_permissions(&home.root, PermissionsExt::from_mode(0o700));
    let lock = fs::OpenOptions::new()
        .create(true)
        .append(true)
        .open(home.lock_file());
    let lock = lock.context("cannot use the home folder (DORMOUSE_HOME)")?;
    // A client that looks for a server holds the lock for an instant.
    for _ in 0..25 {
        match lock.file().try_lock() {
            Ok(()) => {
                let _ = fs::remove_file(home.address_file()); // A server that crashed leaves one.
                return Ok(lock);
            }
            Err(TryLockError::WouldBlock) => tokio::time::sleep(Duration::from_millis(20)).await,
            Err(TryLockError::Error(error)) => {
                return Err(error).context("cannot lock the home folder");
            }
        }
    }
    let which = home.address()?.map_or(String::new(), |address| {
        format!(" (pid {}, {})", address.pid, address.url)
    });
    bail!(
        "another server is already running on {}{which}; stop it with `dormouse down`, or set DORMOUSE_HOME",
        home.root.display()
    )
}

async fn listen(address: Option<SocketAddr>, any_port: bool) -> anyhow::Result<TcpListener> {
    let wanted = address.unwrap_or((Ipv4Addr::LOCALHOST, DEFAULT_PORT).into());
    match TcpListener::bind(wanted).await {
        Err(error) if error.kind() != std::io::ErrorKind::AddrInUse => {
            Err(error).context(format!("cannot listen on {wanted}"))
        }
        Err(_) if any_port && address.is_none() => Ok(TcpListener::bind((wanted.ip(), 0)).await?),
        Err(_) => bail!(
            "cannot listen on {wanted}: the port is already in use; choose another with `--listen`, or port 0 for any"
        ),
        Ok(listener) => Ok(listener),
    }
}

/// A sealed value that is made at the first start.
async fn lasting<E: Into<anyhow::Error>>(
    store: &Store,
    operator: &str,
    name: &str,
    make: impl FnOnce() -> Result<SecretString, E>,
) -> anyhow::Result<SecretString> {
    if let Some(value) = store.sealed_value(operator, name).await? {
        return Ok(value);
    }
    let value = make().map_err(Into::into)?;
    store.set_sealed_value(operator, name, &value).await?;
    Ok(value)
}

/// Each connection of each guest takes a descriptor, and the usual soft limit is 1024.
fn raise_file_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let limit = getrlimit(Resource::Nofile);
    let current = limit
        .current
        .max(Some(limit.maximum.unwrap_or(u64::MAX).min(65_536)));
    let _ = setrlimit(Resource::Nofile, Rlimit { current, ..limit }); // The old limit is enough for a few sandboxes.
}
