//! The real services, wired as a node wires them, on top of the simulated driver.

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use dormouse_agent::chats::{self, NewChat, Start};
use dormouse_agent::memory::AgentMemory;
use dormouse_agent::{ChatObserver, Context, Services, runner};
use dormouse_base::UserId;
use dormouse_chat::{AgentSpec, Chat, Conversations, Ending, Entry, Event, HarnessName};
use dormouse_forge::Forges;
use dormouse_gateway::{Authority, Gateway, Io, Network, Permit};
use dormouse_image::{Cache, Disks};
use dormouse_memory::{Allowance, Memories, Reservation, Storage};
use dormouse_sandbox::{Hooks, Limits, Meter, Platform, Sandboxes, Sizes, State, StoredUsage};
use dormouse_secrets::Secrets;
use dormouse_store::{Store, Table};
use dormouse_templates::{Library, TemplateSpec};
use jiff::tz::TimeZone;
use tempfile::TempDir;

use crate::clock::{Clock, Hold};
use crate::driver::SimulatedDriver;

/// How long an unused sandbox stays awake.
pub const IDLE_TIME: Duration = Duration::from_secs(120);
/// A time that no test reaches.
const NEVER: Duration = Duration::from_secs(30 * 24 * 3600);
const AGENT: &str = "tester";
const TEMPLATE: &str = "simulated";

/// One test's server. It needs a current-thread runtime whose clock is paused.
pub struct World {
    pub context: Arc<Context>,
    pub clock: Clock,
    pub driver: SimulatedDriver,
    owner: UserId,
    _home: TempDir,
}

impl World {
    /// Opens the services in a new home, and starts the runner. Schedules are not polled yet.
    pub async fn start() -> Self {
        let hold = Hold::take();
        let home = tempfile::tempdir().unwrap();
        let store = Store::open(home.path()).await.unwrap();
        let clock = Clock::new(hold, store.clone()).await;
        let owner = store.operator().await.unwrap().id;

        let driver = SimulatedDriver::default();
        let context = start_services(home.path(), store, &owner, &driver).await;
        add_agent(&context, &owner).await;
        Self {
            context,
            clock,
            driver,
            owner,
            _home: home,
        }
    }

    /// Makes a chat that runs each message as a command, in a sandbox of its own.
    pub async fn new_chat(&self) -> Chat {
        let new = NewChat {
            owner: &self.owner,
            end_user: None,
            agent: AGENT,
            start: Start::Empty,
            request_id: None,
        };
        chats::create(&self.context, new).await.unwrap()
    }

    /// Sends a message, and returns the number of its turn.
    pub async fn send(&self, chat: &Chat, text: &str) -> i64 {
        let queue = &self.context.queue;
        queue.send(&chat.id, text.into(), &[], None).await.unwrap()
    }

    /// Sends a message, and waits for the end of its turn.
    pub async fn run(&self, chat: &Chat, text: &str) -> Ending {
        let turn = self.send(chat, text).await;
        self.wait_for_ending(chat, turn).await
    }

    /// Waits until a guest has started `command`.
    pub async fn wait_for_command(&self, command: &str) {
        let has_started = async || self.commands().iter().any(|started| started == command);
        self.clock
            .wait_until("the command starts", has_started)
            .await;
    }

    /// Waits for the end of a turn, while the clock stands still.
    pub async fn wait_for_ending(&self, chat: &Chat, turn: i64) -> Ending {
        let has_ended = async || self.ending(chat, turn).await.is_some();
        self.clock.wait_until("the turn ends", has_ended).await;
        self.ending(chat, turn).await.unwrap()
    }

    /// How a turn has ended, if it has.
    pub async fn ending(&self, chat: &Chat, wanted: i64) -> Option<Ending> {
        for entry in self.log(chat).await {
            if let Event::TurnEnded { turn, ending } = entry.body
                && turn == wanted
            {
                return Some(ending);
            }
        }
        None
    }

    /// The chat's whole log.
    pub async fn log(&self, chat: &Chat) -> Vec<Entry> {
        let mut entries: Vec<Entry> = Vec::new();
        loop {
            let after = entries.last().map_or(0, |entry| entry.seq);
            let page = self.context.log.read(&chat.id, after).await.unwrap();
            if page.is_empty() {
                return entries;
            }
            entries.extend(page);
        }
    }

    /// The commands that guests have started, in order.
    pub fn commands(&self) -> Vec<String> {
        self.driver.history().commands
    }

    pub fn sandbox_state(&self, chat: &Chat) -> State {
        self.context.sandbox_of(chat).unwrap().status().state
    }
}

impl Drop for World {
    fn drop(&mut self) {
        self.driver.crash_machines();
        if !std::thread::panicking() {
            let refusals = self.driver.history().refusals;
            assert!(refusals.is_empty(), "a guest has refused {refusals:#?}");
        }
    }
}

async fn start_services(
    home: &Path,
    store: Store,
    owner: &UserId,
    driver: &SimulatedDriver,
) -> Arc<Context> {
    let gateway = offline_gateway();
    let cache = Cache::new(&home.join("cache"));
    let disks = Disks::open(home.join("disks")).unwrap();
    add_template(&store, &disks, owner).await;
    let library = Library::new(
        store.clone(),
        cache.clone(),
        disks.clone(),
        owner.clone(),
        home.join("skills"),
    );
    let (conversations, work_signals) = Conversations::new(store.clone(), home.join("files"));
    let memory = open_memory(home, &store).await;

    let driver = Arc::new(driver.clone());
    let platform = Platform::new(home.join("boot"), cache, Vec::new(), driver, b"no init");
    let hooks = Hooks {
        observer: Arc::new(ChatObserver::new(store.clone(), conversations.clone())),
        memory_sync: memory.clone(),
    };
    let opening = Sandboxes::open(
        sandbox_settings(home),
        store.clone(),
        disks,
        Arc::new(platform),
        gateway.clone(),
        hooks,
    );
    let (sandboxes, _guest_connections) = opening.await.unwrap();

    let context = Context::new(Services {
        forges: Arc::new(Forges::new(store.clone(), gateway.clone())),
        secrets: Secrets::new(store.clone()),
        store,
        conversations,
        sandboxes: Arc::new(sandboxes),
        library: Arc::new(library),
        gateway,
        memory,
    });
    runner::start(&context, work_signals).await.unwrap();
    context
}

fn sandbox_settings(home: &Path) -> dormouse_sandbox::Settings {
    dormouse_sandbox::Settings {
        home: home.to_owned(),
        idle: IDLE_TIME,
        background: NEVER,
        cold_after: NEVER,
        boot_timeout: NEVER,
        pool: 0,
        spares: 0,
        // With reserves, a host that is short of RAM or disk would evict or pause the machines.
        limits: Limits {
            ram_mib: None,
            ram_reserve_mib: Some(0),
            disk_reserve_mib: Some(0),
        },
        quotas: HashMap::new(),
        meter: Arc::new(Unlimited),
    }
}

async fn open_memory(home: &Path, store: &Store) -> Arc<AgentMemory> {
    let settings = dormouse_memory::Settings {
        folder: home.join("memory"),
        storage: Storage::in_folder(home.join("storage")).unwrap(),
        max_size: 1 << 20,
        mirror_after: NEVER,
        zone: TimeZone::UTC,
        summariser: None,
        allowance: Arc::new(Unlimited),
    };
    let memories = Memories::open(store.clone(), settings).await.unwrap();
    Arc::new(AgentMemory::new(Arc::new(memories), store.clone()))
}

fn offline_gateway() -> Arc<Gateway> {
    let authority = Authority::load(&Authority::generate().unwrap()).unwrap();
    let settings = dormouse_gateway::Settings::default();
    Arc::new(Gateway::new(settings, authority, Arc::new(NoNetwork)).unwrap())
}

/// Stores a template whose disk is empty, since no guest reads it.
async fn add_template(store: &Store, disks: &Disks, owner: &UserId) {
    let template = TemplateSpec {
        digest: "0".repeat(64),
        user: "user".into(),
        ..TemplateSpec::default()
    };
    fs_err::write(disks.path(&template.digest), "").unwrap();
    store
        .insert(Table::Templates, owner, TEMPLATE, &template)
        .await
        .unwrap();
}

/// Stores a shell agent whose sandboxes have the smallest sizes that are allowed.
async fn add_agent(context: &Context, owner: &UserId) {
    let agent = AgentSpec {
        harness: HarnessName::Shell,
        template: TEMPLATE.into(),
        sizes: Sizes {
            cpus: Some(1),
            ram_mib: Some(256),
            disk_mib: Some(64),
            idle_ms: None,
        },
        ..AgentSpec::default()
    };
    context.agents.insert(owner, AGENT, &agent).await.unwrap();
}

/// Storage without a quota.
struct Unlimited;

#[async_trait]
impl Meter for Unlimited {
    async fn measure(&self, _owner: &UserId) -> Result<StoredUsage, dormouse_sandbox::Error> {
        Ok(StoredUsage::default())
    }
}

#[async_trait]
impl Allowance for Unlimited {
    async fn reserve(&self, _owner: &UserId, _bytes: u64) -> dormouse_memory::Result<Reservation> {
        Ok(Box::new(()))
    }
}

/// A network on which nothing can be looked up or reached.
struct NoNetwork;

#[async_trait]
impl Network for NoNetwork {
    async fn resolve(&self, _name: &str) -> io::Result<Vec<IpAddr>> {
        Err(io::ErrorKind::NetworkUnreachable.into())
    }

    async fn connect(&self, _permit: &Permit) -> io::Result<Box<dyn Io>> {
        Err(io::ErrorKind::NetworkUnreachable.into())
    }

    fn is_own(&self, _address: IpAddr) -> bool {
        false
    }
}
