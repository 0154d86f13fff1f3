//! A gateway with one sandbox on one side, and a network that only records on the other.

use std::collections::HashSet;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::pin::Pin;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use dormouse_gateway::audit::{Entry, Log};
use dormouse_gateway::{
    Authority, EgressConfig, EgressConfigError, EgressGrant, Gateway, Io, Network, Permit, Policy,
    Rule, SandboxEgress, Secret, Settings, SystemNetwork, parse_roots,
};
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};
use tokio::sync::watch;
use tokio_rustls::client::TlsStream;
use tokio_rustls::{TlsAcceptor, TlsConnector};

/// The address that names resolve to. Nothing is ever sent there.
pub const PUBLIC: &str = "93.184.216.34";
/// The address that the network says is the host's own.
pub const OWN: &str = "93.184.216.1";
pub const KEY: &str = "the/real+key=4b1e0c7d9a";
pub const PLACEHOLDER: &str = "stand-in";

pub type Socket = Box<dyn Io>;
pub type Body = BoxBody<Bytes, io::Error>;
type Script =
    Arc<dyn Fn(Socket) -> Pin<Box<dyn Future<Output = io::Result<()>> + Send>> + Send + Sync>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Version {
    Http1,
    Http2,
}

/// Whether a guest's TLS hello names its server.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sni {
    Sent,
    Omitted,
}

static ORIGIN_CA: LazyLock<Authority> = LazyLock::new(authority);

fn authority() -> Authority {
    Authority::load(&Authority::generate().unwrap()).unwrap()
}

pub fn rules(text: &str) -> Vec<Rule> {
    text.split(',')
        .filter(|rule| !rule.is_empty())
        .map(|rule| rule.parse().unwrap())
        .collect()
}

pub fn allowing(text: &str) -> Policy {
    Policy {
        allow: rules(text),
        ..Policy::default()
    }
}

/// The policy of an agent: anything is allowed, and all TLS is inspected.
pub fn inspecting() -> Policy {
    Policy {
        inspect: true,
        ..Policy::open()
    }
}

pub fn full(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into())
        .map_err(|never| match never {})
        .boxed()
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "expected `{part}` in:\n{text}");
}

/// Asserts that `reply` is the origins' usual one.
#[track_caller]
pub fn assert_served(reply: &str) {
    assert!(reply.ends_with("origin"), "not served:\n{reply}");
}

pub async fn read_head(socket: &mut (impl tokio::io::AsyncRead + Unpin)) -> io::Result<String> {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        head.push(socket.read_u8().await?);
    }
    Ok(String::from_utf8(head).unwrap())
}

/// Accepts TLS as a server with a certificate for `api.test`.
pub async fn accept_tls(socket: Socket, protocols: &[&str]) -> io::Result<Socket> {
    let mut config = ORIGIN_CA.server_for(&"api.test".parse().unwrap()).unwrap();
    Arc::make_mut(&mut config).alpn_protocols =
        protocols.iter().map(|&protocol| protocol.into()).collect();
    Ok(Box::new(TlsAcceptor::from(config).accept(socket).await?))
}

/// A network that exists only in memory.
///
/// It resolves `a-b-c-d_e-f-g-h.at.test` to those addresses, and any other name to [`PUBLIC`]. An
/// origin has TLS if its port ends in 443, and never answers if its address ends in `.254`.
pub struct FakeNetwork {
    /// Every lookup and dial, in order.
    log: Mutex<Vec<String>>,
    script: Mutex<Script>,
    /// What the origin offers by ALPN.
    pub protocols: Mutex<Vec<&'static str>>,
    /// A name server of the test's own, to resolve names instead.
    pub name_server: Mutex<Option<SocketAddr>>,
}

#[async_trait]
impl Network for FakeNetwork {
    async fn resolve(&self, name: &str) -> io::Result<Vec<IpAddr>> {
        self.log.lock().push(format!("resolve {name}"));
        let name_server = *self.name_server.lock();
        if let Some(server) = name_server {
            let resolver = SystemNetwork {
                name_servers: vec![server],
            };
            return resolver.resolve(name).await;
        }
        let addresses = match name.strip_suffix(".at.test") {
            Some(spelt_out) => spelt_out.replace('-', "."),
            None => PUBLIC.to_owned(),
        };
        Ok(addresses
            .split('_')
            .map(|address| address.parse().unwrap())
            .collect())
    }

    async fn connect(&self, permit: &Permit) -> io::Result<Socket> {
        self.log.lock().push(format!("dial {}", permit.address()));
        if permit.address().ip().to_string().ends_with(".254") {
            return std::future::pending().await;
        }
        let (near, far) = duplex(16 * 1024);
        let script = self.script.lock().clone();
        let protocols = self.protocols.lock().clone();
        let port = permit.address().port();
        tokio::spawn(async move {
            let mut socket: Socket = Box::new(far);
            if has_tls(port) {
                socket = accept_tls(socket, &protocols).await?;
            }
            script(socket).await
        });
        Ok(Box::new(near))
    }

    fn is_own(&self, address: IpAddr) -> bool {
        address.to_string() == OWN
    }
}

fn has_tls(port: u16) -> bool {
    port % 1000 == 443
}

/// A sandbox with the secret `KEY` for `api.test` and `impostor.test`, and `QUERY` for `api.test`.
struct Sandbox {
    config: watch::Sender<Arc<EgressConfig>>,
    changed: watch::Sender<()>,
    /// All that the gateway has told the sandbox's owner.
    reports: Mutex<Vec<String>>,
}

#[async_trait]
impl EgressGrant for Sandbox {
    fn name(&self) -> &str {
        "box"
    }

    async fn egress_config(&self) -> Result<Arc<EgressConfig>, EgressConfigError> {
        Ok(self.config.borrow().clone())
    }

    fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    fn report(&self, trouble: String) {
        self.reports.lock().push(trouble);
    }

    async fn wants(&self, rule: Rule) {
        self.report(format!("wants {rule}"));
    }

    fn used_once(&self, rule: &Rule) {
        self.report(format!("used {rule}"));
    }
}

fn secrets() -> Vec<Secret> {
    let secret = |name: &str, hosts: &[&str], placeholder: &str, value: &str| Secret {
        fence: None,
        name: name.into(),
        hosts: hosts.iter().map(|host| host.parse().unwrap()).collect(),
        placeholder: placeholder.into(),
        value: value.into(),
        in_query: name == "QUERY",
    };
    vec![
        secret("KEY", &["api.test", "impostor.test"], PLACEHOLDER, KEY),
        secret("QUERY", &["api.test"], "for-query", "a&b c=1234"),
    ]
}

pub struct World {
    pub network: Arc<FakeNetwork>,
    sandbox: Arc<Sandbox>,
    pub gateway: Arc<Gateway>,
    egress: Arc<SandboxEgress>,
    log: Arc<Log>,
    heads: Arc<Mutex<Vec<String>>>,
    _folder: tempfile::TempDir,
}

impl World {
    pub async fn new(policy: Policy) -> Self {
        Self::with(policy, |_| {}).await
    }

    /// `mapped.test` is mapped to plain HTTP on loopback. Origins answer `origin` to every request.
    pub async fn with(policy: Policy, configure: impl FnOnce(&mut Settings)) -> Self {
        let network = Arc::new(FakeNetwork {
            log: Mutex::default(),
            script: Mutex::new(Arc::new(|_| Box::pin(async { Ok(()) }))),
            protocols: Mutex::new(vec!["http/1.1"]),
            name_server: Mutex::default(),
        });
        let mut settings = Settings::default();
        settings.routes.hosts.insert(
            "mapped.test".parse().unwrap(),
            "http://127.0.0.1:4000".parse().unwrap(),
        );
        settings.routes.extra_roots = parse_roots(ORIGIN_CA.certificate_pem().as_bytes()).unwrap();
        configure(&mut settings);
        let gateway = Arc::new(Gateway::new(settings, authority(), network.clone()).unwrap());
        let world = Self::around(gateway, network, policy).await;
        world.replying(|_| vec![b"HTTP/1.1 200 OK\r\ncontent-length: 6\r\n\r\norigin".into()]);
        world
    }

    /// Another sandbox of the same gateway.
    pub async fn neighbour(&self, policy: Policy) -> Self {
        Self::around(self.gateway.clone(), self.network.clone(), policy).await
    }

    async fn around(gateway: Arc<Gateway>, network: Arc<FakeNetwork>, policy: Policy) -> Self {
        let config = watch::Sender::new(gateway.compile_config(&policy, secrets()).await.into());
        let sandbox = Arc::new(Sandbox {
            config,
            changed: watch::Sender::new(()),
            reports: Mutex::default(),
        });
        let folder = tempfile::tempdir().unwrap();
        let log = Log::new(folder.path().into());
        let egress = SandboxEgress::new(gateway.clone(), sandbox.clone(), log.clone());
        Self {
            network,
            sandbox,
            gateway,
            egress,
            log,
            heads: Arc::default(),
            _folder: folder,
        }
    }

    pub async fn set_policy(&self, policy: Policy) {
        self.sandbox
            .config
            .send_replace(self.gateway.compile_config(&policy, secrets()).await.into());
        self.sandbox.changed.send_replace(());
    }

    /// Sets what origins do with a connection from now on.
    pub fn scripted<F: Future<Output = io::Result<()>> + Send + 'static>(
        &self,
        script: impl Fn(Socket) -> F + Send + Sync + 'static,
    ) {
        *self.network.script.lock() = Arc::new(move |socket| Box::pin(script(socket)));
    }

    /// Makes origins read one head, write the pieces of `reply` one by one, and close.
    pub fn replying(&self, reply: impl Fn(&str) -> Vec<Vec<u8>> + Send + Sync + 'static) {
        let heads = self.heads.clone();
        let reply = Arc::new(reply);
        self.scripted(move |mut socket| {
            let heads = heads.clone();
            let reply = reply.clone();
            async move {
                let head = read_head(&mut socket).await?;
                heads.lock().push(head.clone());
                for piece in reply(&head) {
                    socket.write_all(&piece).await?;
                    socket.flush().await?;
                    tokio::task::yield_now().await;
                }
                socket.shutdown().await
            }
        });
    }

    /// Makes origins HTTP servers of this one version.
    pub fn serving<F: Future<Output = Response<Body>> + Send + 'static>(
        &self,
        version: Version,
        answer: impl Fn(Request<Incoming>) -> F + Clone + Send + Sync + 'static,
    ) {
        let protocol = match version {
            Version::Http1 => "http/1.1",
            Version::Http2 => "h2",
        };
        *self.network.protocols.lock() = vec![protocol];
        self.scripted(move |socket| {
            let answer = answer.clone();
            let socket = TokioIo::new(socket);
            let service = hyper::service::service_fn(move |request| {
                let reply = answer(request);
                async { io::Result::Ok(reply.await) }
            });
            async move {
                let served = match version {
                    Version::Http2 => {
                        hyper::server::conn::http2::Builder::new(TokioExecutor::new())
                            .serve_connection(socket, service)
                            .await
                    }
                    Version::Http1 => {
                        hyper::server::conn::http1::Builder::new()
                            .serve_connection(socket, service)
                            .await
                    }
                };
                served.map_err(io::Error::other)
            }
        });
    }

    /// Opens a connection as the guest would.
    pub fn connect(&self, host: &str, port: u16) -> Socket {
        let (guest, far) = duplex(16 * 1024);
        let egress = self.egress.clone();
        let host = host.to_owned();
        tokio::spawn(async move { egress.serve(&host, port, far).await });
        Box::new(guest)
    }

    /// Starts TLS as a guest that trusts both the gateway's root and the origins'.
    pub async fn secure(
        &self,
        socket: Socket,
        name: &str,
        protocols: &[&str],
        sni: Sni,
    ) -> TlsStream<Socket> {
        let mut roots = rustls::RootCertStore::empty();
        let pem = [self.gateway.ca_pem(), ORIGIN_CA.certificate_pem()].concat();
        roots.add_parsable_certificates(parse_roots(pem.as_bytes()).unwrap());
        let mut config = rustls::ClientConfig::builder_with_provider(dormouse_gateway::crypto())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth();
        config.alpn_protocols = protocols.iter().map(|&protocol| protocol.into()).collect();
        config.enable_sni = sni == Sni::Sent;
        TlsConnector::from(Arc::new(config))
            .connect(name.to_owned().try_into().unwrap(), socket)
            .await
            .unwrap()
    }

    /// Opens a connection as the guest would, with TLS if the port ends in 443.
    pub async fn open(&self, host: &str, port: u16, protocols: &[&str]) -> Socket {
        let socket = self.connect(host, port);
        if has_tls(port) {
            Box::new(self.secure(socket, host, protocols, Sni::Sent).await)
        } else {
            socket
        }
    }

    pub async fn http1(&self, host: &str) -> http1::SendRequest<Body> {
        let (sender, connection) = http1::handshake(TokioIo::new(self.open(host, 443, &[]).await))
            .await
            .unwrap();
        tokio::spawn(connection);
        sender
    }

    pub async fn http2(&self, host: &str, port: u16) -> http2::SendRequest<Body> {
        let socket = TokioIo::new(self.open(host, port, &["h2"]).await);
        let (sender, connection) = http2::handshake(TokioExecutor::new(), socket)
            .await
            .unwrap();
        tokio::spawn(connection);
        sender
    }

    /// Sends `head` with a placeholder added, and returns all that comes back.
    pub async fn send(&self, host: &str, port: u16, head: &str) -> String {
        exchange(self.open(host, port, &[]).await, head).await
    }

    pub async fn get(&self, host: &str, port: u16) -> String {
        self.send(host, port, "GET / HTTP/1.1").await
    }

    pub fn network_log(&self) -> Vec<String> {
        self.network.log.lock().clone()
    }

    /// The addresses that have been dialed.
    pub fn dialed(&self) -> HashSet<String> {
        let log = self.network_log();
        log.iter()
            .filter_map(|line| line.strip_prefix("dial "))
            .map(str::to_owned)
            .collect()
    }

    pub fn dial_count(&self) -> usize {
        self.network_log()
            .iter()
            .filter(|line| line.starts_with("dial "))
            .count()
    }

    /// The heads that origins have read under [`World::replying`].
    pub fn origins_saw(&self) -> String {
        self.heads.lock().concat()
    }

    pub fn reports(&self) -> Vec<String> {
        self.sandbox.reports.lock().clone()
    }

    /// Waits for the audit log to have such an entry.
    pub async fn entry(&self, wanted: impl Fn(&Entry) -> bool) -> Entry {
        let mut grown = self.log.watch();
        loop {
            let entries = self.log.read(0).await.unwrap();
            if let Some((_, entry)) = entries.iter().find(|(_, entry)| wanted(entry)) {
                return entry.clone();
            }
            let waited = tokio::time::timeout(Duration::from_secs(60), grown.changed()).await;
            assert!(waited.is_ok(), "{entries:#?}");
        }
    }
}

/// Sends `head` with a placeholder added, and returns all that comes back.
pub async fn exchange(mut socket: Socket, head: &str) -> String {
    let request = format!("{head}\r\nX-Key: Bearer {PLACEHOLDER}\r\nConnection: close\r\n\r\n");
    // The gateway may close at any point, and a cut shows in what has come.
    let _ = socket.write_all(request.as_bytes()).await;
    let _ = socket.flush().await;
    let mut reply = Vec::new();
    let _ = socket.read_to_end(&mut reply).await;
    String::from_utf8_lossy(&reply).into_owned()
}
