//! The guarded dialer. It resolves a name itself and dials only an address that it has checked, so a second DNS
//! answer cannot change the destination.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use hyper::StatusCode;
use rustls::pki_types::ServerName;
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use crate::policy::forbidden_kind;
use crate::{Error, Host, Io, Settings};

const PATIENCE: Duration = Duration::from_secs(10);
const MAX_ADDRESSES: usize = 4;

/// An address that has passed the guard. Only this module can make one.
#[derive(Debug)]
pub struct Permit(SocketAddr);

impl Permit {
    pub fn address(&self) -> SocketAddr {
        self.0
    }
}

#[async_trait]
pub trait Network: Send + Sync {
    async fn resolve(&self, name: &str) -> io::Result<Vec<IpAddr>>;
    async fn connect(&self, permit: &Permit) -> io::Result<Box<dyn Io>>;
}

pub struct SystemNetwork;

#[async_trait]
impl Network for SystemNetwork {
    async fn resolve(&self, name: &str) -> io::Result<Vec<IpAddr>> {
        // A look-up cannot be cancelled, and holds a thread that the rest of the server may need.
        static LOOK_UPS: Semaphore = Semaphore::const_new(128);
        let (place, name) = (LOOK_UPS.acquire().await, name.to_owned());
        let look_up = move || {
            let _held = place;
            Ok((name, 0).to_socket_addrs()?.map(|found| found.ip()).collect())
        };
        tokio::task::spawn_blocking(look_up).await?
    }

    async fn connect(&self, permit: &Permit) -> io::Result<Box<dyn Io>> {
        let socket = tokio::net::TcpStream::connect(permit.0).await?;
        socket.set_nodelay(true)?;
        Ok(Box::new(socket))
    }
}

/// Where the operator sends a host's HTTP requests.
#[derive(Debug, Clone)]
pub struct Upstream {
    host: Host,
    port: u16,
    tls: bool,
}

impl FromStr for Upstream {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let invalid = |why: &str| Error::Invalid(format!("`{text}` {why}"));
        let uri = text.parse::<hyper::Uri>().ok().filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")));
        let uri = uri.filter(|uri| uri.path_and_query().is_none_or(|path| path == "/") && !text.contains('@'));
        let uri = uri.ok_or_else(|| invalid("is not of the form http(s)://HOST[:PORT]"))?;
        let (host, tls) = (uri.host().unwrap_or_default().parse::<Host>()?, uri.scheme_str() == Some("https"));
        let loopback =
            host.as_str() == "localhost" || host.as_str().parse().is_ok_and(|address: IpAddr| address.is_loopback());
        if !tls && !loopback {
            return Err(invalid("would carry secrets in the clear: plain HTTP may go only to loopback"));
        }
        Ok(Self { host, port: uri.port_u16().unwrap_or(if tls { 443 } else { 80 }), tls })
    }
}

/// Why a connection or a request goes no further, in words for the guest.
#[derive(Debug, Clone)]
pub struct Refusal {
    pub status: StatusCode,
    pub reason: String,
}

impl Refusal {
    pub fn forbidden(reason: String) -> Self {
        Self { status: StatusCode::FORBIDDEN, reason }
    }

    pub fn unreachable(host: &Host, cause: impl std::fmt::Display) -> Self {
        Self { status: StatusCode::BAD_GATEWAY, reason: format!("cannot reach {host}: {cause}") }
    }
}

pub struct Dialer {
    hosts: HashMap<Host, Upstream>,
    mapped_only: bool,
    network: Arc<dyn Network>,
    tls: TlsConnector,
}

impl Dialer {
    pub fn new(settings: Settings, network: Arc<dyn Network>) -> Result<Self, Error> {
        let mut roots = rustls::RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        settings.extra_roots.into_iter().try_for_each(|root| roots.add(root))?;
        let mut config = rustls::ClientConfig::builder_with_provider(crate::crypto())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth();
        config.alpn_protocols = vec![b"http/1.1".to_vec()];
        Ok(Self { hosts: settings.hosts, mapped_only: settings.mapped_only, network, tls: Arc::new(config).into() })
    }

    pub fn is_mapped(&self, host: &Host) -> bool {
        self.hosts.contains_key(host)
    }

    /// A TCP connection to a public host.
    pub async fn tcp(&self, host: &Host, port: u16) -> Result<Box<dyn Io>, Refusal> {
        let literal = host.as_str().parse().ok().and_then(forbidden_kind);
        if self.mapped_only && literal.is_none() {
            let reason =
                format!("{host} is not in [gateway.hosts], and this server reaches nothing else (`mapped_only`)");
            return Err(Refusal::forbidden(reason));
        }
        let addresses = self.resolve(host).await?;
        let permits: Vec<_> = addresses.iter().filter(|&&address| forbidden_kind(address).is_none()).copied().collect();
        match addresses.iter().find_map(|&address| forbidden_kind(address)) {
            Some(kind) if permits.is_empty() => Err(Refusal::forbidden(format!(
                "{host} is a {kind} address, which sandboxes may not reach unless the operator maps it in [gateway.hosts]"
            ))),
            _ => self.first_to_answer(host, permits, port).await,
        }
    }

    /// A connection for HTTP requests that may carry secrets: verified TLS, or loopback if the operator has said so.
    pub async fn http(&self, host: &Host, port: u16) -> Result<Box<dyn Io>, Refusal> {
        let (socket, name) = match self.hosts.get(host) {
            None => (self.tcp(host, port).await?, host),
            Some(upstream) => {
                let mut addresses = self.resolve(&upstream.host).await?;
                addresses.retain(|address| upstream.tls || address.is_loopback());
                let socket = self.first_to_answer(host, addresses, upstream.port).await?;
                if !upstream.tls {
                    return Ok(socket);
                }
                (socket, &upstream.host)
            }
        };
        let name = ServerName::try_from(name.to_string()).map_err(|error| Refusal::unreachable(host, error))?;
        Ok(Box::new(patiently(host, self.tls.connect(name, socket)).await?))
    }

    async fn resolve(&self, host: &Host) -> Result<Vec<IpAddr>, Refusal> {
        match host.as_str().parse() {
            Ok(address) => Ok(vec![address]),
            Err(_) => patiently(host, self.network.resolve(host.as_str())).await,
        }
    }

    async fn first_to_answer(&self, host: &Host, mut checked: Vec<IpAddr>, port: u16) -> Result<Box<dyn Io>, Refusal> {
        // A host whose IPv6 leads nowhere would otherwise cost every connection a time-out.
        checked.sort_by_key(IpAddr::is_ipv6);
        let mut last = Refusal::unreachable(host, "it has no address");
        for address in checked.into_iter().take(MAX_ADDRESSES) {
            match patiently(host, self.network.connect(&Permit((address, port).into()))).await {
                Ok(socket) => return Ok(socket),
                Err(refusal) => last = refusal,
            }
        }
        Err(last)
    }
}

async fn patiently<T>(host: &Host, step: impl Future<Output = io::Result<T>>) -> Result<T, Refusal> {
    let done = timeout(PATIENCE, step).await.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()));
    done.map_err(|error| Refusal::unreachable(host, error))
}
