//! A gateway with one sandbox on one side, and a network that only records on the other.

use std::collections::HashSet;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::pin::Pin;
use std::sync::{Arc, LazyLock, Mutex};

use async_trait::async_trait;
use bytes::Bytes;
use dormouse_gateway::audit::{Entry, Log};
use dormouse_gateway::{
    Authority, Gateway, Grant, Io, Network, Outlet, Permit, Policy, Rule, Secret, Settings,
    SystemNetwork, Terms, parse_roots,
};
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};
use tokio::sync::watch;
use tokio_rustls::client::TlsStream;
use tokio_rustls::{TlsAcceptor, TlsConnector};

pub const PUBLIC: &str = "93.184.216.34";
pub const OWN: &str = "93.184.216.1";
pub const KEY: &str = "the/real+key=4b1e0c7d9a";
pub const STAND_IN: &str = "stand-in";

pub type Socket = Box<dyn Io>;
pub type Body = BoxBody<Bytes, io::Error>;
type Script =
    Arc<dyn Fn(Socket) -> Pin<Box<dyn Future<Output = io::Result<()>> + Send>> + Send + Sync>;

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

pub fn full(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into())
        .map_err(|never| match never {})
        .boxed()
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "expected `{part}` in:\n{text}");
}

pub async fn read_head(socket: &mut (impl tokio::io::AsyncRead + Unpin)) -> io::Result<String> {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        head.push(socket.read_u8().await?);
    }
    Ok(String::from_utf8(head).unwrap())
}

/// As a server with a certificate for `api.test`.
pub async fn accept_tls(socket: Socket, protocols: &[&str]) -> io::Result<Socket> {
    let mut config = ORIGIN_CA.server_for(&"api.test".parse().unwrap()).unwrap();
    Arc::make_mut(&mut config).alpn_protocols =
        protocols.iter().map(|&protocol| protocol.into()).collect();
    Ok(Box::new(TlsAcceptor::from(config).accept(socket).await?))
}

/// Resolves `a-b-c-d_e-f-g-h.at.test` to those addresses and any other name to a public one. A port that ends in 443
/// has TLS.
pub struct Net {
    pub log: Mutex<Vec<String>>,
    script: Mutex<Script>,
    /// What the origin offers by ALPN.
    pub protocols: Mutex<Vec<&'static str>>,
    pub name_server: Mutex<Option<SocketAddr>>,
}

#[async_trait]
impl Network for Net {
    async fn resolve(&self, name: &str) -> io::Result<Vec<IpAddr>> {
        self.log.lock().unwrap().push(format!("resolve {name}"));
        if let Some(server) = { *self.name_server.lock().unwrap() } {
            return SystemNetwork {
                name_servers: vec![server],
            }
            .resolve(name)
            .await;
        }
        let addresses = name
            .strip_suffix(".at.test")
            .map_or(PUBLIC.into(), |rest| rest.replace('-', "."));
        Ok(addresses
            .split('_')
            .map(|address| address.parse().unwrap())
            .collect())
    }

    async fn connect(&self, permit: &Permit) -> io::Result<Socket> {
        self.log
            .lock()
            .unwrap()
            .push(format!("dial {}", permit.address()));
        if permit.address().ip().to_string().ends_with(".254") {
            return std::future::pending().await;
        }
        let (near, far) = duplex(16 * 1024);
        let (script, protocols) = (
            self.script.lock().unwrap().clone(),
            self.protocols.lock().unwrap().clone(),
        );
        let secure = permit.address().port() % 1000 == 443;
        tokio::spawn(async move {
            script(if secure {
                accept_tls(Box::new(far), &protocols).await?
            } else {
                Box::new(far)
            })
            .await
        });
        Ok(Box::new(near))
    }

    fn is_own(&self, address: IpAddr) -> bool {
        address.to_string() == OWN
    }
}

/// It has the secret `KEY` for `api.test` and `impostor.test`, and `QUERY` for `api.test`.
pub struct Sandbox {
    terms: watch::Sender<Arc<Terms>>,
    changed: watch::Sender<()>,
    pub told: Mutex<Vec<String>>,
}

#[async_trait]
impl Grant for Sandbox {
    fn name(&self) -> &str {
        "box"
    }

    async fn terms(&self) -> Result<Arc<Terms>, String> {
        Ok(self.terms.borrow().clone())
    }

    fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    fn report(&self, trouble: String) {
        self.told.lock().unwrap().push(trouble);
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
        secret("KEY", &["api.test", "impostor.test"], STAND_IN, KEY),
        secret("QUERY", &["api.test"], "for-query", "a&b c=1234"),
    ]
}

pub struct World {
    pub net: Arc<Net>,
    pub sandbox: Arc<Sandbox>,
    gateway: Arc<Gateway>,
    outlet: Arc<Outlet>,
    log: Arc<Log>,
    heads: Arc<Mutex<Vec<String>>>,
    _folder: Arc<tempfile::TempDir>,
}

impl World {
    pub async fn new(policy: Policy) -> Self {
        Self::with(policy, |_| {}).await
    }

    /// `mapped.test` is mapped to plain HTTP on loopback. Origins answer `origin` to every request.
    pub async fn with(policy: Policy, configure: impl FnOnce(&mut Settings)) -> Self {
        let net = Arc::new(Net {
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
        let gateway = Arc::new(Gateway::new(settings, authority(), net.clone()).unwrap());
        let world = Self::around(gateway, net, policy).await;
        world.replying(|_| vec![b"HTTP/1.1 200 OK\r\ncontent-length: 6\r\n\r\norigin".into()]);
        world
    }

    /// Another sandbox of the same gateway.
    pub async fn neighbour(&self, policy: Policy) -> Self {
        Self::around(self.gateway.clone(), self.net.clone(), policy).await
    }

    async fn around(gateway: Arc<Gateway>, net: Arc<Net>, policy: Policy) -> Self {
        let terms = watch::Sender::new(gateway.terms(&policy, secrets()).await.into());
        let sandbox = Arc::new(Sandbox {
            terms,
            changed: watch::Sender::new(()),
            told: Mutex::default(),
        });
        let folder = Arc::new(tempfile::tempdir().unwrap());
        let log = Log::new(folder.path().into());
        let outlet = Outlet::new(gateway.clone(), sandbox.clone(), log.clone());
        Self {
            net,
            sandbox,
            gateway,
            outlet,
            log,
            heads: Arc::default(),
            _folder: folder,
        }
    }

    pub async fn set_policy(&self, policy: Policy) {
        self.sandbox
            .terms
            .send_replace(self.gateway.terms(&policy, secrets()).await.into());
        self.sandbox.changed.send_replace(());
    }

    /// What origins do with a connection from now on.
    pub fn scripted<F: Future<Output = io::Result<()>> + Send + 'static>(
        &self,
        script: impl Fn(Socket) -> F + Send + Sync + 'static,
    ) {
        *self.net.script.lock().unwrap() = Arc::new(move |socket| Box::pin(script(socket)));
    }

    /// Origins read one head, write these pieces one by one, and close.
    pub fn replying(&self, reply: impl Fn(&str) -> Vec<Vec<u8>> + Send + Sync + 'static) {
        let (heads, reply) = (self.heads.clone(), Arc::new(reply));
        self.scripted(move |mut socket| {
            let (heads, reply) = (heads.clone(), reply.clone());
            async move {
                let head = read_head(&mut socket).await?;
                heads.lock().unwrap().push(head.clone());
                for piece in reply(&head) {
                    socket.write_all(&piece).await?;
                    socket.flush().await?;
                    tokio::task::yield_now().await;
                }
                socket.shutdown().await
            }
        });
    }

    /// Origins are HTTP servers of this one version.
    pub fn serving<F: Future<Output = Response<Body>> + Send + 'static>(
        &self,
        h2: bool,
        answer: impl Fn(Request<Incoming>) -> F + Clone + Send + Sync + 'static,
    ) {
        *self.net.protocols.lock().unwrap() = vec![if h2 { "h2" } else { "http/1.1" }];
        self.scripted(move |socket| {
            let (answer, socket) = (answer.clone(), TokioIo::new(socket));
            let service = hyper::service::service_fn(move |request| {
                let reply = answer(request);
                async { io::Result::Ok(reply.await) }
            });
            async move {
                match h2 {
                    true => {
                        hyper::server::conn::http2::Builder::new(TokioExecutor::new())
                            .serve_connection(socket, service)
                            .await
                    }
                    false => {
                        hyper::server::conn::http1::Builder::new()
                            .serve_connection(socket, service)
                            .await
                    }
                }
                .map_err(io::Error::other)
            }
        });
    }

    pub fn connect(&self, host: &str, port: u16) -> Socket {
        let ((guest, far), outlet, host) =
            (duplex(16 * 1024), self.outlet.clone(), host.to_owned());
        tokio::spawn(async move { outlet.serve(&host, port, far).await });
        Box::new(guest)
    }

    /// Trusts both our CA and the origins'. An address as `name` sends no server name.
    pub async fn secure(
        &self,
        socket: Socket,
        name: &str,
        protocols: &[&str],
        names_server: bool,
    ) -> TlsStream<Socket> {
        let mut roots = rustls::RootCertStore::empty();
        let pem = [self.gateway.ca_pem(), ORIGIN_CA.certificate_pem()].concat();
        roots.add_parsable_certificates(parse_roots(pem.as_bytes()).unwrap());
        let config = rustls::ClientConfig::builder_with_provider(
            rustls::crypto::aws_lc_rs::default_provider().into(),
        );
        let mut config = config
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth();
        (config.alpn_protocols, config.enable_sni) = (
            protocols.iter().map(|&protocol| protocol.into()).collect(),
            names_server,
        );
        TlsConnector::from(Arc::new(config))
            .connect(name.to_owned().try_into().unwrap(), socket)
            .await
            .unwrap()
    }

    /// With TLS if the port ends in 443.
    pub async fn open(&self, host: &str, port: u16, protocols: &[&str]) -> Socket {
        let socket = self.connect(host, port);
        if port % 1000 == 443 {
            Box::new(self.secure(socket, host, protocols, true).await)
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

    pub fn log(&self) -> Vec<String> {
        self.net.log.lock().unwrap().clone()
    }

    pub fn dialled(&self) -> HashSet<String> {
        self.log()
            .iter()
            .filter_map(|line| Some(line.strip_prefix("dial ")?.to_owned()))
            .collect()
    }

    pub fn origins_saw(&self) -> String {
        self.heads.lock().unwrap().concat()
    }

    pub fn told(&self) -> Vec<String> {
        self.sandbox.told.lock().unwrap().clone()
    }

    /// Waits for the audit log to have such an entry.
    pub async fn entry(&self, wanted: impl Fn(&Entry) -> bool) -> Entry {
        let mut grown = self.log.watch();
        loop {
            let entries = self.log.read(0).await.unwrap();
            if let Some((_, entry)) = entries.iter().find(|(_, entry)| wanted(entry)) {
                return entry.clone();
            }
            let waited =
                tokio::time::timeout(std::time::Duration::from_secs(60), grown.changed()).await;
            assert!(waited.is_ok(), "{entries:#?}");
        }
    }
}

pub async fn exchange(mut socket: Socket, head: &str) -> String {
    let request = format!("{head}\r\nX-Key: Bearer {STAND_IN}\r\nConnection: close\r\n\r\n");
    let (_, mut reply) = (socket.write_all(request.as_bytes()).await, Vec::new());
    let _ = socket.flush().await;
    let _ = socket.read_to_end(&mut reply).await; // A cut shows in what has come.
    String::from_utf8_lossy(&reply).into_owned()
}
