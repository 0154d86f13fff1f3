//! The guarded dialer. It resolves a name itself and dials only an address that it has checked, so a second DNS
//! answer cannot change the destination.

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
use rustls::pki_types::{CertificateDer, ServerName};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

pub use self::network::{Network, SystemNetwork};
pub use self::proxy::Proxy;
use self::upstream::Kind;
pub use self::upstream::{Mapped, Upstream};
use crate::refusal::Refusal;
use crate::{Error, Host, Io, Rule};

const PATIENCE: Duration = Duration::from_secs(10);
/// How long one address has to answer before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(250);
const MAX_ADDRESSES: usize = 4;

/// Where the host may dial, and how.
#[derive(Default)]
pub struct Routes {
    /// The operator's own upstreams, by the name that guests use.
    pub hosts: HashMap<Mapped, Upstream>,
    /// Look up and dial nothing but `hosts`.
    pub mapped_only: bool,
    /// Addresses that are not public and may be dialled all the same.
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

/// What a sandbox wants dialled.
pub struct Call<'a> {
    pub host: &'a Host,
    pub port: u16,
    /// The sandbox's rule against an address, if it has one.
    pub denies: &'a (dyn Fn(IpAddr) -> Option<Rule> + Sync),
    /// Its places for look-ups.
    pub look_ups: &'a Arc<Semaphore>,
}

pub struct Line {
    pub socket: Box<dyn Io>,
    /// Unknown if the operator chose it, or the proxy did.
    pub address: Option<IpAddr>,
}

pub struct Dialer {
    routes: Routes,
    network: Arc<dyn Network>,
    roots: rustls::RootCertStore,
    tls: TlsConnector,
}

fn connector(roots: rustls::RootCertStore) -> Result<TlsConnector, Error> {
    let config = rustls::ClientConfig::builder_with_provider(crate::crypto())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    Ok(Arc::new(config).into())
}

impl Dialer {
    pub fn new(mut routes: Routes, network: Arc<dyn Network>) -> Result<Self, Error> {
        let mut roots = rustls::RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        routes
            .extra_roots
            .drain(..)
            .try_for_each(|root| roots.add(root))?;
        Ok(Self {
            routes,
            network,
            tls: connector(roots.clone())?,
            roots,
        })
    }

    /// A client that trusts these too, as a guest does.
    pub fn also_trusting(&self, more: Vec<CertificateDer<'static>>) -> Result<TlsConnector, Error> {
        let mut roots = self.roots.clone();
        roots.add_parsable_certificates(more);
        connector(roots)
    }

    fn mapping(&self, host: &Host, port: u16) -> Option<&Upstream> {
        [Some(port), None].into_iter().find_map(|port| {
            self.routes.hosts.get(&Mapped {
                host: host.clone(),
                port,
            })
        })
    }

    /// Whether the operator has mapped it to an HTTP server, which nothing but requests can go to.
    pub fn takes_only_http(&self, host: &Host, port: u16) -> bool {
        self.mapping(host, port)
            .is_some_and(|upstream| upstream.kind != Kind::Tcp)
    }

    pub fn maps_any_http(&self) -> bool {
        self.routes
            .hosts
            .values()
            .any(|upstream| upstream.kind != Kind::Tcp)
    }

    /// The name to verify upstream, or `None` where requests go in the clear. `secure` is whether the guest used TLS.
    pub fn server_name<'a>(&'a self, host: &'a Host, port: u16, secure: bool) -> Option<&'a Host> {
        match self.mapping(host, port) {
            Some(Upstream {
                kind: Kind::Http, ..
            }) => None,
            Some(Upstream {
                kind: Kind::Https,
                host,
                ..
            }) => Some(host),
            _ => secure.then_some(host),
        }
    }

    /// Refuses an address that no policy could open.
    pub fn check(&self, host: &Host, port: u16) -> Result<(), Refusal> {
        let address = host
            .address()
            .filter(|_| self.mapping(host, port).is_none());
        let closed = address
            .and_then(|address| guard::closed_as(address, false, &self.routes.allow_private));
        closed.map_or(Ok(()), |kind| Err(not_public(host, kind)))
    }

    pub async fn tcp(&self, call: &Call<'_>) -> Result<Line, Refusal> {
        let Call { host, port, .. } = *call;
        let failed = |error| Refusal::unreachable(host, error);
        if let Some(upstream) = self.mapping(host, port) {
            let mut addresses = self.resolve(&upstream.host, call).await.map_err(failed)?;
            addresses.retain(|address| upstream.kind != Kind::Http || address.is_loopback());
            let dial = |address| self.direct(address, upstream.port.unwrap_or(port));
            return Ok(Line {
                address: None,
                ..first_to_answer(addresses, dial).await.map_err(failed)?
            });
        }
        if self.routes.mapped_only {
            let why =
                "is not in [gateway.hosts], and this server reaches nothing else (`mapped_only`)";
            return Err(Refusal::forbidden(format!("{host} {why}")));
        }
        let proxy = self
            .routes
            .proxy
            .as_ref()
            .filter(|proxy| proxy.is_for(host, port));
        if let Some(proxy) = proxy.filter(|proxy| proxy.resolves && host.address().is_none()) {
            let last = host.as_str().rsplit_once('.').map(|(_, last)| last);
            if matches!(last, None | Some("localhost" | "local" | "internal")) {
                return Err(not_public(host, "local"));
            }
            return Ok(Line {
                socket: self.through(proxy, host, call).await.map_err(failed)?,
                address: None,
            });
        }
        let dial = async |address: IpAddr| match proxy
            .filter(|proxy| proxy.is_for(&address.into(), port))
        {
            Some(proxy) => self.through(proxy, &address.into(), call).await,
            None => self.direct(address, port).await,
        };
        let found = self.resolve(host, call).await.map_err(failed)?;
        first_to_answer(self.sift(found, call)?, dial)
            .await
            .map_err(failed)
    }

    /// The addresses that may be dialled, or why none may.
    fn sift(&self, mut addresses: Vec<IpAddr>, call: &Call<'_>) -> Result<Vec<IpAddr>, Refusal> {
        let (host, mut refusal) = (call.host, None);
        addresses.retain(|&address| {
            let closed = guard::closed_as(
                address,
                self.network.is_own(address),
                &self.routes.allow_private,
            );
            let denied = |rule| {
                Refusal::forbidden(format!(
                    "{host} has an address that the rule `{rule}` denies"
                ))
            };
            let objection = closed
                .map(|kind| not_public(host, kind))
                .or_else(|| (call.denies)(address).map(denied));
            objection
                .map(|objection| refusal = Some(objection))
                .is_none()
        });
        refusal
            .filter(|_| addresses.is_empty())
            .map_or(Ok(addresses), Err)
    }

    /// Starts TLS, verified against `name`.
    pub async fn secure(
        &self,
        socket: Box<dyn Io>,
        name: &Host,
        protocols: Vec<Vec<u8>>,
    ) -> io::Result<TlsStream<Box<dyn Io>>> {
        let name = ServerName::try_from(name.to_string()).map_err(io::Error::other)?;
        timeout(
            PATIENCE,
            self.tls.with_alpn(protocols).connect(name, socket),
        )
        .await?
    }

    async fn direct(&self, address: IpAddr, port: u16) -> io::Result<Box<dyn Io>> {
        timeout(
            PATIENCE,
            self.network.connect(&Permit((address, port).into())),
        )
        .await?
    }

    async fn through(
        &self,
        proxy: &Proxy,
        host: &Host,
        call: &Call<'_>,
    ) -> io::Result<Box<dyn Io>> {
        let reach = async {
            let addresses = self.resolve(&proxy.host, call).await?;
            let socket = first_to_answer(addresses, |address| self.direct(address, proxy.port))
                .await?
                .socket;
            Ok(if proxy.tls {
                Box::new(self.secure(socket, &proxy.host, Vec::new()).await?)
            } else {
                socket
            })
        };
        let away = |error: io::Error| {
            io::Error::other(format!("the operator's proxy does not answer: {error}"))
        };
        timeout(
            PATIENCE,
            proxy.open(reach.await.map_err(away)?, host, call.port),
        )
        .await?
    }

    async fn resolve(&self, host: &Host, call: &Call<'_>) -> io::Result<Vec<IpAddr>> {
        if let Some(address) = host.address() {
            return Ok(vec![address]);
        }
        let (network, name) = (self.network.clone(), host.to_string());
        let look_up = async {
            // The place is held until the resolver is done, even if the guest has gone by then.
            let place = call.look_ups.clone().acquire_owned().await;
            tokio::spawn(async move { (network.resolve(&name).await, place).0 }).await?
        };
        Ok(timeout(PATIENCE, look_up)
            .await??
            .iter()
            .map(IpAddr::to_canonical)
            .collect())
    }
}

fn not_public(host: &Host, kind: &str) -> Refusal {
    let unless =
        "unless the operator maps it in [gateway.hosts] or lists it in gateway.allow_private";
    Refusal::forbidden(format!(
        "{host} is a {kind} address, which sandboxes may not reach {unless}"
    ))
}

/// Tries IPv4 and IPv6 by turns, since a host often has a route for only one of them.
async fn first_to_answer<F: Future<Output = io::Result<Box<dyn Io>>>>(
    addresses: Vec<IpAddr>,
    dial: impl Fn(IpAddr) -> F,
) -> io::Result<Line> {
    let (v4, v6): (Vec<_>, Vec<_>) = addresses.into_iter().partition(IpAddr::is_ipv4);
    let by_turns: Vec<_> = (0..MAX_ADDRESSES)
        .flat_map(|index| [v4.get(index), v6.get(index)])
        .flatten()
        .copied()
        .collect();
    let mut waiting = by_turns.into_iter().take(MAX_ADDRESSES);
    let (mut trying, mut last) = (
        FuturesUnordered::new(),
        io::Error::other("it has no address"),
    );
    loop {
        if let Some(address) = waiting.next() {
            let dialled = dial(address);
            trying.push(async move {
                dialled.await.map(|socket| Line {
                    socket,
                    address: Some(address),
                })
            });
        }
        match timeout(HEAD_START, trying.next()).await {
            Ok(Some(Ok(line))) => return Ok(line),
            Ok(Some(Err(error))) => last = error,
            Ok(None) => return Err(last),
            Err(_slow) => {}
        }
    }
}
