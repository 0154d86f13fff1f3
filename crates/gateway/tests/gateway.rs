//! The gateway between a TLS client and scripted origins, all in memory. The network records what it is asked and
//! dials nothing.
#![allow(clippy::unwrap_used)]

use std::io;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use dormouse_gateway::{
    Authority, Gateway, Grant, Io, Network, Permit, Policy, Secret, Settings, Upstream, parse_roots,
};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, duplex};
use tokio_rustls::{TlsAcceptor, TlsConnector};

const PUBLIC: &str = "93.184.216.34";

/// Resolves `a-b-c-d.at.test` to that address and any other name to a public one. On port 443 it answers with a
/// certificate for `api.test`.
struct World {
    origin_ca: Authority,
    log: Mutex<Vec<String>>,
    heads: Arc<Mutex<Vec<String>>>,
}

#[async_trait]
impl Network for World {
    async fn resolve(&self, name: &str) -> io::Result<Vec<IpAddr>> {
        self.log.lock().unwrap().push(format!("resolve {name}"));
        let addresses = name.strip_suffix(".at.test").map_or(PUBLIC.into(), |rest| rest.replace('-', "."));
        Ok(addresses.split('_').map(|address| address.parse().unwrap()).collect())
    }

    async fn connect(&self, permit: &Permit) -> io::Result<Box<dyn Io>> {
        self.log.lock().unwrap().push(format!("dial {}", permit.address()));
        let (near, far) = duplex(4096);
        let tls = TlsAcceptor::from(self.origin_ca.server_for(&"api.test".parse().unwrap()).unwrap());
        let (heads, secure) = (self.heads.clone(), permit.address().port() == 443);
        tokio::spawn(async move {
            let socket: Box<dyn Io> = if secure { Box::new(tls.accept(far).await?) } else { Box::new(far) };
            let (mut socket, mut head) = (BufReader::new(socket), String::new());
            while !head.ends_with("\r\n\r\n") && socket.read_line(&mut head).await? > 0 {}
            let status = if head.starts_with("GET /401") { "401 Unauthorized" } else { "200 OK" };
            heads.lock().unwrap().push(head);
            socket.write_all(format!("HTTP/1.1 {status}\r\ncontent-length: 6\r\n\r\norigin").as_bytes()).await?;
            socket.shutdown().await
        });
        Ok(Box::new(near))
    }
}

struct Sandbox {
    policy: Policy,
    reports: Mutex<Vec<String>>,
}

#[async_trait]
impl Grant for Sandbox {
    fn policy(&self) -> &Policy {
        &self.policy
    }

    async fn secrets(&self) -> Result<Vec<Secret>, String> {
        let hosts = ["api.test", "impostor.test"].map(|host| host.parse().unwrap()).into();
        Ok(vec![Secret { name: "KEY".into(), hosts, placeholder: "stand-in".into(), value: "the-real-key".into() }])
    }

    fn report(&self, trouble: String) {
        self.reports.lock().unwrap().push(trouble);
    }
}

struct Bench {
    world: Arc<World>,
    gateway: Arc<Gateway>,
    sandbox: Arc<Sandbox>,
}

fn authority() -> Authority {
    Authority::load(&Authority::generate().unwrap()).unwrap()
}

impl Bench {
    fn new(allow: &str, mapped_only: bool) -> Self {
        let world = Arc::new(World { origin_ca: authority(), log: Mutex::default(), heads: Arc::default() });
        let settings = Settings {
            hosts: [("mapped.test".parse().unwrap(), "http://127.0.0.1:4000".parse().unwrap())].into(),
            mapped_only,
            extra_roots: parse_roots(world.origin_ca.certificate_pem().as_bytes()).unwrap(),
        };
        let gateway = Arc::new(Gateway::new(settings, authority(), world.clone()).unwrap());
        let policy = Policy { allow: vec![allow.parse().unwrap()], allow_secret_hosts: false };
        Self { world, gateway, sandbox: Arc::new(Sandbox { policy, reports: Mutex::default() }) }
    }

    /// Sends `head` as a guest would, over TLS if the port is 443, and returns all that comes back.
    async fn send(&self, host: &'static str, port: u16, head: &str) -> String {
        let (guest, far) = duplex(4096);
        tokio::spawn(self.gateway.clone().serve(self.sandbox.clone(), host, port, far));
        let mut guest: Box<dyn Io> = Box::new(guest);
        if port == 443 {
            let mut roots = rustls::RootCertStore::empty();
            roots.add_parsable_certificates(parse_roots(self.gateway.ca_pem().as_bytes()).unwrap());
            let config =
                rustls::ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
            let config = config
                .with_safe_default_protocol_versions()
                .unwrap()
                .with_root_certificates(roots)
                .with_no_client_auth();
            guest =
                Box::new(TlsConnector::from(Arc::new(config)).connect(host.try_into().unwrap(), guest).await.unwrap());
        }
        guest
            .write_all(format!("{head}\r\nX-Key: Bearer stand-in\r\nConnection: close\r\n\r\n").as_bytes())
            .await
            .unwrap();
        let mut reply = String::new();
        guest.read_to_string(&mut reply).await.unwrap();
        reply
    }

    async fn get(&self, host: &'static str, port: u16) -> String {
        self.send(host, port, &format!("GET / HTTP/1.1\r\nHost: {host}")).await
    }

    fn log(&self) -> Vec<String> {
        self.world.log.lock().unwrap().clone()
    }

    fn origins_saw(&self) -> String {
        self.world.heads.lock().unwrap().concat()
    }
}

#[tokio::test]
async fn no_forbidden_address_reaches_the_dialer() {
    let bench = Bench::new("*", false);
    for (host, kind) in [
        ("127.0.0.1", "loopback"),
        ("::1", "loopback"),
        ("::ffff:127.0.0.1", "loopback"),
        ("127-8-8-8.at.test", "loopback"),
        ("10.0.0.1", "private"),
        ("172.31.255.255", "private"),
        ("192-168-1-1.at.test", "private"),
        ("100.64.0.1", "private"),
        ("fd00:ec2::254", "private"),
        ("169.254.1.1", "link-local"),
        ("fe80::1", "link-local"),
        ("169.254.169.254", "metadata"),
        ("168-63-129-16.at.test", "metadata"),
        ("0.0.0.0", "reserved"),
        ("255.255.255.255", "reserved"),
        ("64:ff9b::a00:1", "reserved"),
        ("2002:7f00:1::", "reserved"),
    ] {
        let reply = bench.get(host, 80).await;
        assert!(reply.starts_with("HTTP/1.1 403") && reply.contains(kind), "{host}: {reply}");
    }
    assert!(bench.log().iter().all(|line| line.starts_with("resolve")), "{:?}", bench.log());
}

#[tokio::test]
async fn of_several_addresses_only_a_public_one_is_dialled() {
    let bench = Bench::new("*", false);
    assert!(bench.get("10-0-0-1_93-184-216-34.at.test", 80).await.ends_with("origin"));
    assert_eq!(bench.log()[1..], [format!("dial {PUBLIC}:80")]);
}

#[tokio::test]
async fn a_host_that_is_not_allowed_gets_a_reason_and_no_look_up() {
    let bench = Bench::new("allowed.test", false);
    for (host, port) in [("denied.test", 80), ("denied.test", 443), ("mapped.test", 443), ("api.test", 443)] {
        let reply = bench.get(host, port).await;
        assert!(reply.starts_with("HTTP/1.1 403") && reply.contains(&format!("--allow {host}")), "{reply}");
    }
    assert!(bench.send("denied.test", 22, "SSH-2.0-client").await.starts_with("dormouse: this sandbox may not reach"));
    assert!(bench.log().is_empty());
}

#[tokio::test]
async fn mapped_only_dials_nothing_but_the_map() {
    let bench = Bench::new("*", true);
    for host in ["public.test", "api.test", PUBLIC] {
        assert!(bench.get(host, 443).await.contains("mapped_only"));
    }
    assert!(bench.get("mapped.test", 443).await.ends_with("origin"));
    assert_eq!(bench.log(), ["dial 127.0.0.1:4000"]);
}

#[tokio::test]
async fn a_secret_goes_to_its_own_verified_host_and_nowhere_else() {
    let bench = Bench::new("*", false);
    assert!(bench.get("mapped.test", 443).await.ends_with("origin"));
    assert!(bench.get("api.test", 80).await.ends_with("origin"));
    assert!(bench.get("impostor.test", 443).await.contains("certificate"));
    for head in [
        "GET / HTTP/1.1\r\nHost: other.test",
        "GET / HTTP/1.1\r\nHost: api.test\r\nHost: other.test",
        "GET https://other.test/ HTTP/1.1\r\nHost: api.test",
        "TRACE / HTTP/1.1\r\nHost: api.test",
    ] {
        assert!(bench.send("api.test", 443, head).await.starts_with("HTTP/1.1 40"), "{head}");
    }
    assert_eq!(bench.origins_saw().matches("Bearer stand-in").count(), 2);
    assert!(!bench.origins_saw().contains("the-real-key"));

    assert!(bench.get("api.test", 443).await.ends_with("origin"));
    assert!(bench.origins_saw().contains("X-Key: Bearer the-real-key"));
}

#[tokio::test]
async fn a_rejected_secret_is_reported_by_name() {
    let bench = Bench::new("*", false);
    assert!(bench.send("api.test", 443, "GET /401 HTTP/1.1\r\nHost: api.test").await.starts_with("HTTP/1.1 401"));
    let expected = "api.test answered 401 Unauthorized: it does not accept the secret KEY";
    assert_eq!(*bench.sandbox.reports.lock().unwrap(), [expected]);
}

#[test]
fn plain_http_may_be_mapped_only_to_loopback() {
    for good in ["http://127.0.0.1:4000", "http://localhost:1/", "http://[::1]:2", "https://proxy.corp"] {
        assert!(good.parse::<Upstream>().is_ok(), "{good}");
    }
    for bad in ["http://10.0.0.1", "127.0.0.1:4000", "https://proxy.corp/v1", "ftp://localhost"] {
        assert!(bad.parse::<Upstream>().is_err(), "{bad}");
    }
}
