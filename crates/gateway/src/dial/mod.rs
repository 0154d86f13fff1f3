//! The guarded dialer, through which every outbound connection is made.
//!
//! It resolves a name itself and dials only an address that it has checked, so a second DNS answer
//! cannot change the destination.

mod dns;
mod guard;
mod network;
mod proxy;
mod upstream;

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use ipnet::IpNet;
use rustls::RootCertStore;
use rustls::pki_types::{CertificateDer, ServerName};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use self::guard::AddressKind;
pub use self::network::{Network, SystemNetwork};
pub use self::proxy::Proxy;
use self::upstream::Scheme;
pub use self::upstream::{Upstream, UpstreamKey};
use crate::refusal::Refusal;
use crate::{Error, Host, Io, Rule, tls};

/// The limit for each step: a lookup, a connection or a handshake.
const STEP_TIMEOUT: Duration = Duration::from_secs(10);
/// How long one address has to answer before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(250);
const MAX_ADDRESSES: usize = 4;

/// Where the host may dial, and how.
#[derive(Default)]
pub struct Routes {
    /// The operator's own upstreams, by the name that guests use.
    pub hosts: HashMap<UpstreamKey, Upstream>,
    /// Whether nothing but `hosts` is looked up and dialed.
    pub mapped_only: bool,
    /// Addresses that are not public and may be dialed all the same.
    pub allow_private: Vec<IpNet>,
    pub proxy: Option<Proxy>,
    /// Roots to trust upstream, beside the system's.
    pub extra_roots: Vec<CertificateDer<'static>>,
}

/// An address that has passed the guard, or is the operator's own. Only this module can make one.
#[derive(Debug)]
pub struct Permit(SocketAddr);

impl Permit {
    pub fn address(&self) -> SocketAddr {
        self.0
    }
}

/// What a caller wants dialed.
pub struct DialRequest<'a> {
    pub host: &'a Host,
    pub port: u16,
    /// Returns the caller's rule against an address, if it has one.
    pub denying_rule: &'a (dyn Fn(IpAddr) -> Option<Rule> + Sync),
    /// The caller's permits for DNS lookups.
    pub lookups: &'a Arc<Semaphore>,
}

pub struct Dialed {
    pub socket: Box<dyn Io>,
    /// The address that answered, unless the operator or the proxy chose it.
    pub address: Option<IpAddr>,
}

pub struct Dialer {
    routes: Routes,
    network: Arc<dyn Network>,
    roots: RootCertStore,
    tls: TlsConnector,
}

impl Dialer {
    pub fn new(mut routes: Routes, network: Arc<dyn Network>) -> Result<Self, Error> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        for root in routes.extra_roots.drain(..) {
            roots.add(root)?;
        }
        let tls = tls::connector(roots.clone())?;
        Ok(Self {
            routes,
            network,
            roots,
            tls,
        })
    }

    /// A TLS client that trusts `more_roots` beside the dialer's own.
    pub fn connector_also_trusting(
        &self,
        more_roots: Vec<CertificateDer<'static>>,
    ) -> Result<TlsConnector, Error> {
        let mut roots = self.roots.clone();
        roots.add_parsable_certificates(more_roots);
        tls::connector(roots)
    }

    /// Where the operator has mapped this host and port. An entry with the port beats one without.
    fn mapping(&self, host: &Host, port: u16) -> Option<&Upstream> {
        let mut key = UpstreamKey {
            host: host.clone(),
            port: Some(port),
        };
        if let Some(upstream) = self.routes.hosts.get(&key) {
            return Some(upstream);
        }
        key.port = None;
        self.routes.hosts.get(&key)
    }

    fn mapped_scheme(&self, host: &Host, port: u16) -> Option<Scheme> {
        self.mapping(host, port).map(|upstream| upstream.scheme)
    }

    /// Whether the host is mapped to an HTTP or HTTPS server, which can take only requests.
    pub fn takes_only_http(&self, host: &Host, port: u16) -> bool {
        matches!(
            self.mapped_scheme(host, port),
            Some(Scheme::Http | Scheme::Https)
        )
    }

    /// Whether requests to the host go in the clear, however they were made.
    pub fn maps_to_plain_http(&self, host: &Host, port: u16) -> bool {
        self.mapped_scheme(host, port) == Some(Scheme::Http)
    }

    /// Whether requests to the host go over TLS, however they were made.
    pub fn maps_to_https(&self, host: &Host, port: u16) -> bool {
        self.mapped_scheme(host, port) == Some(Scheme::Https)
    }

    /// Whether any host is mapped to an HTTP or HTTPS server.
    pub fn maps_any_http(&self) -> bool {
        self.routes
            .hosts
            .values()
            .any(|upstream| upstream.scheme != Scheme::Tcp)
    }

    /// The name that the upstream's certificate must have, when requests for `host` go over TLS.
    pub fn tls_name<'a>(&'a self, host: &'a Host, port: u16) -> &'a Host {
        match self.mapping(host, port) {
            Some(upstream) if upstream.scheme == Scheme::Https => &upstream.host,
            _ => host,
        }
    }

    /// Refuses a host that is an address which no policy could open. It does no I/O.
    pub fn check_literal_address(&self, host: &Host, port: u16) -> Result<(), Refusal> {
        let Some(address) = host.address() else {
            return Ok(());
        };
        if self.mapping(host, port).is_some() {
            return Ok(());
        }
        match guard::non_public_kind(address) {
            Some(kind) => self.check_opened(host, address, kind),
            None => Ok(()),
        }
    }

    /// Refuses an address that is not public, unless the operator has opened it.
    fn check_opened(&self, host: &Host, address: IpAddr, kind: AddressKind) -> Result<(), Refusal> {
        if guard::is_opened(address, kind, &self.routes.allow_private) {
            return Ok(());
        }
        Err(not_public(host, kind))
    }

    /// Opens a TCP connection, by the operator's map, through the proxy, or directly.
    pub async fn connect(&self, request: &DialRequest<'_>) -> Result<Dialed, Refusal> {
        let DialRequest { host, port, .. } = *request;
        let unreachable = |error: io::Error| Refusal::unreachable(host, error);

        if let Some(upstream) = self.mapping(host, port) {
            let socket = self
                .connect_mapped(upstream, request)
                .await
                .map_err(unreachable)?;
            return Ok(Dialed {
                socket,
                address: None,
            });
        }
        if self.routes.mapped_only {
            return Err(Refusal::forbidden(format!(
                "{host} is not in [gateway.hosts], \
                 and this server reaches nothing else (`mapped_only`)"
            )));
        }

        let proxy = self
            .routes
            .proxy
            .as_ref()
            .filter(|proxy| proxy.is_for(host, port));
        if let Some(proxy) = proxy
            && proxy.resolves
            && host.address().is_none()
        {
            if guard::is_local_name(host.as_str()) {
                return Err(not_public(host, AddressKind::Local));
            }
            let socket = self
                .connect_by_proxy(proxy, host, request)
                .await
                .map_err(unreachable)?;
            return Ok(Dialed {
                socket,
                address: None,
            });
        }

        let resolved = self.resolve(host, request).await.map_err(unreachable)?;
        let allowed = self.allowed_addresses(resolved, request)?;
        let connect = |address| self.connect_to_address(address, proxy, request);
        first_to_answer(allowed, connect).await.map_err(unreachable)
    }

    /// The `addresses` that may be dialed. If all are refused, it returns the last refusal.
    fn allowed_addresses(
        &self,
        addresses: Vec<IpAddr>,
        request: &DialRequest<'_>,
    ) -> Result<Vec<IpAddr>, Refusal> {
        let mut allowed = Vec::new();
        let mut last_refusal = None;
        for address in addresses {
            match self.check_address(address, request) {
                Ok(()) => allowed.push(address),
                Err(refusal) => last_refusal = Some(refusal),
            }
        }
        match last_refusal {
            Some(refusal) if allowed.is_empty() => Err(refusal),
            _ => Ok(allowed),
        }
    }

    fn check_address(&self, address: IpAddr, request: &DialRequest<'_>) -> Result<(), Refusal> {
        let host = request.host;
        if let Some(kind) = guard::non_public_kind(address) {
            self.check_opened(host, address, kind)?;
        } else if self.network.is_own(address) {
            self.check_opened(host, address, AddressKind::Local)?;
        }
        if let Some(rule) = (request.denying_rule)(address) {
            let reason = format!("{host} has an address that the rule `{rule}` denies");
            return Err(Refusal::forbidden(reason));
        }
        Ok(())
    }

    /// Starts TLS, verified against `name`, and offers `protocols` by ALPN.
    pub async fn secure(
        &self,
        socket: Box<dyn Io>,
        name: &Host,
        protocols: Vec<Vec<u8>>,
    ) -> io::Result<TlsStream<Box<dyn Io>>> {
        let name = ServerName::try_from(name.to_string()).map_err(io::Error::other)?;
        timeout(
            STEP_TIMEOUT,
            self.tls.with_alpn(protocols).connect(name, socket),
        )
        .await?
    }

    /// The operator has chosen `upstream`, so the guard does not apply to it.
    async fn connect_mapped(
        &self,
        upstream: &Upstream,
        request: &DialRequest<'_>,
    ) -> io::Result<Box<dyn Io>> {
        let mut addresses = self.resolve(&upstream.host, request).await?;
        if upstream.scheme == Scheme::Http {
            addresses.retain(IpAddr::is_loopback);
        }
        let port = upstream.port.unwrap_or(request.port);
        let connect = |address| self.connect_directly(address, port);
        Ok(first_to_answer(addresses, connect).await?.socket)
    }

    /// Connects to an address that has passed the guard.
    async fn connect_to_address(
        &self,
        address: IpAddr,
        proxy: Option<&Proxy>,
        request: &DialRequest<'_>,
    ) -> io::Result<Box<dyn Io>> {
        if let Some(proxy) = proxy {
            let target = Host::from(address);
            if proxy.is_for(&target, request.port) {
                return self.connect_by_proxy(proxy, &target, request).await;
            }
        }
        self.connect_directly(address, request.port).await
    }

    async fn connect_directly(&self, address: IpAddr, port: u16) -> io::Result<Box<dyn Io>> {
        let permit = Permit(SocketAddr::new(address, port));
        timeout(STEP_TIMEOUT, self.network.connect(&permit)).await?
    }

    async fn connect_by_proxy(
        &self,
        proxy: &Proxy,
        target: &Host,
        request: &DialRequest<'_>,
    ) -> io::Result<Box<dyn Io>> {
        let socket = self.reach_proxy(proxy, request).await.map_err(|error| {
            io::Error::other(format!("the operator's proxy does not answer: {error}"))
        })?;
        timeout(STEP_TIMEOUT, proxy.tunnel(socket, target, request.port)).await?
    }

    async fn reach_proxy(
        &self,
        proxy: &Proxy,
        request: &DialRequest<'_>,
    ) -> io::Result<Box<dyn Io>> {
        let addresses = self.resolve(&proxy.host, request).await?;
        let connect = |address| self.connect_directly(address, proxy.port);
        let socket = first_to_answer(addresses, connect).await?.socket;
        if !proxy.uses_tls() {
            return Ok(socket);
        }
        let secured = self.secure(socket, &proxy.host, Vec::new()).await?;
        Ok(Box::new(secured))
    }

    async fn resolve(&self, host: &Host, request: &DialRequest<'_>) -> io::Result<Vec<IpAddr>> {
        if let Some(address) = host.address() {
            return Ok(vec![address]);
        }
        let lookup = look_up(
            self.network.clone(),
            host.to_string(),
            request.lookups.clone(),
        );
        let addresses = timeout(STEP_TIMEOUT, lookup).await??;
        Ok(addresses.iter().map(IpAddr::to_canonical).collect())
    }
}

/// Holds one of `permits` until the resolver is done, even if the caller has gone by then.
async fn look_up(
    network: Arc<dyn Network>,
    name: String,
    permits: Arc<Semaphore>,
) -> io::Result<Vec<IpAddr>> {
    let permit = permits.acquire_owned().await;
    let task = tokio::spawn(async move {
        let addresses = network.resolve(&name).await;
        drop(permit);
        addresses
    });
    task.await?
}

fn not_public(host: &Host, kind: AddressKind) -> Refusal {
    Refusal::forbidden(format!(
        "{host} is a {kind} address, which sandboxes may not reach \
         unless the operator maps it in [gateway.hosts] or lists it in gateway.allow_private"
    ))
}

/// Connects to `addresses` with staggered starts, and keeps the first connection that is made.
async fn first_to_answer<F>(
    addresses: Vec<IpAddr>,
    connect: impl Fn(IpAddr) -> F,
) -> io::Result<Dialed>
where
    F: Future<Output = io::Result<Box<dyn Io>>>,
{
    let mut waiting = alternate_families(addresses).into_iter();
    let mut attempts = FuturesUnordered::new();
    let mut last_error = io::Error::other("it has no address");
    loop {
        if let Some(address) = waiting.next() {
            let connecting = connect(address);
            attempts.push(async move { (address, connecting.await) });
        }
        match timeout(HEAD_START, attempts.next()).await {
            Ok(Some((address, Ok(socket)))) => {
                return Ok(Dialed {
                    socket,
                    address: Some(address),
                });
            }
            Ok(Some((_, Err(error)))) => last_error = error,
            Ok(None) => return Err(last_error),
            Err(_still_connecting) => {}
        }
    }
}

/// Picks the addresses to try. IPv4 and IPv6 alternate, since a host often has a route for only
/// one of them.
fn alternate_families(addresses: Vec<IpAddr>) -> Vec<IpAddr> {
    let (v4, v6): (Vec<_>, Vec<_>) = addresses.into_iter().partition(IpAddr::is_ipv4);
    let mut ordered: Vec<IpAddr> = Vec::new();
    for index in 0..MAX_ADDRESSES {
        ordered.extend(v4.get(index));
        ordered.extend(v6.get(index));
    }
    ordered.truncate(MAX_ADDRESSES);
    ordered
}
