//! Wires a node's services together, each on top of those that it needs.
//!
//! Opening is also recovery: each service takes up what the previous server left, such as running
//! machines and unfinished turns. So the order of the steps matters.

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use anyhow::Context;
use dormouse_agent::memory::{AgentMemory, ModelSummariser};
use dormouse_agent::toolbox::Toolbox;
use dormouse_agent::{ChatObserver, Services};
use dormouse_api::home::Home;
use dormouse_base::{KeyedLock, UserId};
use dormouse_browser::Browsers;
use dormouse_chat::Conversations;
use dormouse_forge::Forges;
use dormouse_gateway::{Authority, Gateway};
use dormouse_image::{Cache, Disks};
use dormouse_memory::{Memories, Summariser};
use dormouse_sandbox::{GuestListener, Hooks, Platform, Sandboxes};
use dormouse_secrets::Secrets;
use dormouse_store::Store;
use dormouse_templates::{Builds, Library};
use dormouse_tools::{Connections, Speech, Tools};
use dormouse_vmm::Cgroups;
use secrecy::{ExposeSecret, SecretString};
use tokio::sync::{Notify, watch};

use crate::backup::Backups;
use crate::ballast::Ballast;
use crate::config::{Config, Driver, GatewaySetup};
use crate::credentials::Credentials;
use crate::machines::DriverCandidates;
use crate::push::Push;
use crate::push::web_push::Sender;
use crate::storage::StorageMeter;
use crate::{Node, quotas};

/// The names under which the server's own keys are sealed in the store.
const GATEWAY_CA: &str = "the gateway's CA";
const PUSH_KEY: &str = "the key for push";
/// A push message must name someone to contact, even if the operator has named nobody.
const NO_CONTACT: &str = "mailto:operator@example.com";

/// What the server has settled before it opens its node.
pub struct Startup {
    pub gateway: GatewaySetup,
    /// The program that is PID 1 in every guest.
    pub guest_init: &'static [u8],
    /// The driver from the command line, which overrides the configuration's.
    pub driver: Option<Driver>,
    /// The address on which the server listens for plain HTTP.
    pub address: SocketAddr,
    /// The server's origin over HTTPS, if it speaks HTTPS itself.
    pub https_url: Option<String>,
}

impl Node {
    /// Opens the services of a home that the caller has [locked](crate::home::lock).
    ///
    /// The caller must serve the returned listener, which yields guests' connections to the server.
    pub async fn open(
        home: Home,
        config: &Config,
        startup: Startup,
    ) -> anyhow::Result<(Arc<Self>, GuestListener)> {
        let ballast = Ballast::new(&home.root);
        let store = ballast.with_room(|| Store::open(&home.root)).await?;
        let operator = ensure_operator(&home, &store).await?;
        let credentials = Credentials::load(store.clone()).await?;
        let gateway = open_gateway(&store, &operator, startup.gateway).await?;

        let mut machines =
            DriverCandidates::gather(&home, config, startup.driver, &gateway).await?;
        let platform = machines.take_platform(&home, startup.guest_init);
        let platform = Arc::new(platform.limited_by(claim_cgroups()));

        let url = local_url(startup.address);
        let public_url = config.server.public_url.clone().or(startup.https_url);
        let contact = push_contact(config, public_url.as_deref());
        let push = open_push(&store, &operator, contact).await?;

        let mut notices = machines.notices;
        notices.extend(config.notices());
        notices.extend(plain_http_notice(startup.address));
        notices.extend(run_trials(&platform).await);

        let disks = Disks::open(home.root.join("disks"))?;
        let library = Arc::new(Library::new(
            store.clone(),
            Cache::new(&home.cache),
            disks.clone(),
            operator,
            home.root.join("skills"),
        ));
        let (conversations, work_signals) =
            Conversations::new(store.clone(), home.root.join("files"));
        let wiring = Wiring {
            home,
            config,
            secrets: Secrets::new(store.clone()),
            store,
            gateway,
            platform,
            library,
            conversations,
            meter: Arc::default(),
        };

        let memories = wiring.open_memories().await?;
        let agent_memory = Arc::new(AgentMemory::new(memories.clone(), wiring.store.clone()));
        let (sandboxes, guests) = wiring.open_sandboxes(disks, &agent_memory).await?;
        let builds = wiring.builds(&sandboxes);
        let forges = Arc::new(Forges::new(wiring.store.clone(), wiring.gateway.clone()));
        let agent = wiring.agent(&sandboxes, &forges, agent_memory);
        dormouse_agent::runner::start(&agent, work_signals).await?;
        let browsers = wiring.open_browsers(&sandboxes).await?;
        let toolbox = Toolbox {
            context: agent.clone(),
            browsers: browsers.clone(),
            connections: wiring.connections(&sandboxes),
            origin: public_url.as_ref().unwrap_or(&url).clone(),
        };
        let tools = wiring.open_tools(toolbox).await?;

        let node = Arc::new(Self {
            home: wiring.home,
            started_at: dormouse_base::now(),
            url,
            public_url,
            store: wiring.store,
            credentials,
            secrets: wiring.secrets,
            gateway: wiring.gateway,
            platform: wiring.platform,
            library: wiring.library,
            builds,
            sandboxes,
            memories,
            forges,
            agent,
            browsers,
            tools,
            push,
            backups: Backups::default(),
            ballast,
            usual_quota: config.quota.for_each_user(),
            keep_unused: config.sandbox.keep_unused(),
            forge_poll_interval: config.forges.poll_interval(),
            create_locks: KeyedLock::default(),
            no_kvm: machines.no_kvm,
            no_firecracker: machines.no_firecracker,
            notices,
            shutdown: Notify::new(),
            shutdown_report: watch::Sender::new(None),
            reload: Notify::new(),
        });
        wiring.meter.attach(&node);
        Ok((node, guests))
    }
}

/// The lower services, from which each of the upper ones is made.
struct Wiring<'a> {
    home: Home,
    config: &'a Config,
    store: Store,
    secrets: Secrets,
    gateway: Arc<Gateway>,
    platform: Arc<Platform>,
    library: Arc<Library>,
    conversations: Conversations,
    meter: Arc<StorageMeter>,
}

impl Wiring<'_> {
    async fn open_memories(&self) -> anyhow::Result<Arc<Memories>> {
        let allowance = self.meter.clone();
        let settings =
            self.config
                .memory_settings(&self.home.root, self.summariser(), allowance)?;
        let memories = Memories::open(self.store.clone(), settings).await?;
        Ok(Arc::new(memories))
    }

    /// The model that summarises chats for memories, if the operator has named one.
    fn summariser(&self) -> Option<Arc<dyn Summariser>> {
        let summariser = ModelSummariser {
            model: self.config.memory.model()?,
            secret: self.config.memory.model_secret.clone(),
            gateway: self.gateway.clone(),
            secrets: self.secrets.clone(),
        };
        Some(Arc::new(summariser))
    }

    async fn open_sandboxes(
        &self,
        disks: Disks,
        agent_memory: &Arc<AgentMemory>,
    ) -> anyhow::Result<(Arc<Sandboxes>, GuestListener)> {
        let settings = self.sandbox_settings().await?;
        let observer = ChatObserver::new(self.store.clone(), self.conversations.clone());
        let hooks = Hooks {
            observer: Arc::new(observer),
            memory_sync: agent_memory.clone(),
        };
        let (sandboxes, guests) = Sandboxes::open(
            settings,
            self.store.clone(),
            disks,
            self.platform.clone(),
            self.gateway.clone(),
            hooks,
        )
        .await?;
        Ok((Arc::new(sandboxes), guests))
    }

    async fn sandbox_settings(&self) -> anyhow::Result<dormouse_sandbox::Settings> {
        let usual_quota = self.config.quota.for_each_user();
        let mut quota_by_user = HashMap::new();
        for user in self.store.users().await? {
            let quota = quotas::of(&user, usual_quota);
            quota_by_user.insert(user.id, quota);
        }

        let sandbox = &self.config.sandbox;
        Ok(dormouse_sandbox::Settings {
            home: self.home.root.clone(),
            idle: sandbox.idle(),
            background: sandbox.background(),
            cold_after: sandbox.cold_after(),
            boot_timeout: sandbox.boot_timeout(),
            pool: sandbox.pool.try_into()?,
            spares: sandbox.spares().into(),
            limits: self.config.limits.for_host(),
            quotas: quota_by_user,
            meter: self.meter.clone(),
        })
    }

    fn builds(&self, sandboxes: &Arc<Sandboxes>) -> Arc<Builds> {
        Arc::new(Builds::new(
            self.library.clone(),
            sandboxes.clone(),
            self.gateway.clone(),
            self.home.clone(),
            self.config.templates.limits(&self.config.limits),
        ))
    }

    fn agent(
        &self,
        sandboxes: &Arc<Sandboxes>,
        forges: &Arc<Forges>,
        memory: Arc<AgentMemory>,
    ) -> Arc<dormouse_agent::Context> {
        dormouse_agent::Context::new(Services {
            store: self.store.clone(),
            conversations: self.conversations.clone(),
            sandboxes: sandboxes.clone(),
            library: self.library.clone(),
            gateway: self.gateway.clone(),
            forges: forges.clone(),
            secrets: self.secrets.clone(),
            memory,
        })
    }

    async fn open_browsers(&self, sandboxes: &Arc<Sandboxes>) -> anyhow::Result<Arc<Browsers>> {
        let browsers = Browsers::open(
            self.store.clone(),
            sandboxes.clone(),
            self.library.clone(),
            self.gateway.clone(),
        );
        Ok(browsers.await?)
    }

    fn connections(&self, sandboxes: &Arc<Sandboxes>) -> Arc<Connections> {
        Arc::new(Connections::new(
            self.store.clone(),
            self.gateway.clone(),
            sandboxes.clone(),
            self.library.clone(),
        ))
    }

    async fn open_tools(&self, toolbox: Toolbox) -> anyhow::Result<Arc<Tools>> {
        let settings = &self.config.speech;
        let speech = Speech {
            url: settings.url.clone(),
            model: settings.model().to_owned(),
            voice: settings.voice().to_owned(),
            secret: settings.secret.clone(),
            secrets: self.secrets.clone(),
            gateway: self.gateway.clone(),
        };
        let connections = toolbox.connections.clone();
        let tools = Tools::open(
            self.store.clone(),
            self.conversations.clone(),
            toolbox.namespaces(speech),
            connections,
        );
        Ok(tools.await?)
    }
}

/// Returns the operator's id, after making sure that the home's key file has a key of theirs.
async fn ensure_operator(home: &Home, store: &Store) -> anyhow::Result<UserId> {
    let operator = store.operator().await?.id;
    let saved_key = home.key().unwrap_or_default();
    let holder = store.user_with_key(&saved_key).await?;
    if holder.is_some_and(|user| user.operator) {
        return Ok(operator);
    }

    let key = store.replace_key(&operator).await?;
    dormouse_base::write_private(&home.key_file(), format!("{key}\n").as_bytes())
        .context("cannot save the operator's key")?;
    Ok(operator)
}

async fn open_gateway(
    store: &Store,
    operator: &UserId,
    setup: GatewaySetup,
) -> anyhow::Result<Arc<Gateway>> {
    let ca = load_or_generate(store, operator, GATEWAY_CA, Authority::generate).await?;
    let authority = Authority::load(&ca)?;
    let gateway = Gateway::new(setup.settings, authority, Arc::new(setup.network))?;
    Ok(Arc::new(gateway))
}

async fn open_push(store: &Store, operator: &UserId, contact: String) -> anyhow::Result<Push> {
    let generate = || Sender::generate().map(SecretString::from);
    let key = load_or_generate(store, operator, PUSH_KEY, generate).await?;
    let sender = Sender::new(key.expose_secret(), contact)?;
    Ok(Push::new(sender))
}

/// The address at which push services can reach the operator.
fn push_contact(config: &Config, public_url: Option<&str>) -> String {
    let configured = config.server.push_contact.as_deref();
    let secure_url = public_url.filter(|url| url.starts_with("https:"));
    configured.or(secure_url).unwrap_or(NO_CONTACT).to_owned()
}

/// Returns one of the server's own sealed values. The first start generates and stores it.
async fn load_or_generate<E: Into<anyhow::Error>>(
    store: &Store,
    operator: &UserId,
    name: &str,
    generate: impl FnOnce() -> Result<SecretString, E>,
) -> anyhow::Result<SecretString> {
    if let Some(value) = store.sealed_value(operator, name).await? {
        return Ok(value);
    }
    let value = generate().map_err(Into::into)?;
    store.set_sealed_value(operator, name, &value).await?;
    Ok(value)
}

fn claim_cgroups() -> Option<Cgroups> {
    match Cgroups::claim() {
        Ok(cgroups) => Some(cgroups),
        Err(reason) => {
            tracing::info!("VMMs get no cgroup from this server: {reason}");
            None
        }
    }
}

/// Boots a trial guest, since only that shows whether guests are accelerated. Returns a notice if
/// none can boot, as when the kernel cannot be fetched. The first use then tries again.
async fn run_trials(platform: &Platform) -> Option<String> {
    if !platform.has_candidates() {
        return None;
    }
    let error = platform.prepare().await.err()?;
    Some(format!("no guest can boot yet: {error}"))
}

/// The origin at which a client on this host reaches a server that listens on `address`.
fn local_url(mut address: SocketAddr) -> String {
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    format!("http://{address}")
}

fn plain_http_notice(address: SocketAddr) -> Option<String> {
    if address.ip().is_loopback() {
        return None;
    }
    Some(format!(
        "{address} is plain HTTP, so keys cross the network in the clear; \
         use `--domain`, or put TLS in front of it"
    ))
}
