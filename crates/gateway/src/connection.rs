//! One connection from a guest: refused with a reason, passed through, or handed to the relay.

use std::io;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use crate::audit::{Log, Record};
use crate::authority::HTTP_PROTOCOLS;
use crate::dial::Call;
use crate::limits::Quota;
use crate::policy::{Access, Denial};
use crate::refusal::Refusal;
use crate::relay::{self, Relay, Transport};
use crate::sniff::{HANDSHAKE, Hello, Speech, sniff};
use crate::tap::{Lenient, Meter, Peekable, Tap};
use crate::{Gateway, Grant, Host, Io, Terms, lock};

/// A connection that lasts this long is logged as open, so that it can be seen before its end.
const LONG: Duration = Duration::from_secs(1);
const COPY_BUFFER: usize = 32 * 1024;

/// A running sandbox's way out.
pub struct Outlet {
    pub(crate) gateway: Arc<Gateway>,
    pub(crate) grant: Arc<dyn Grant>,
    pub(crate) log: Arc<Log>,
    pub(crate) quota: Quota,
}

pub struct Connection {
    pub outlet: Arc<Outlet>,
    pub host: Host,
    pub port: u16,
    record: Arc<Record>,
    state: Mutex<State>,
}

/// What a change of policy is checked against.
#[derive(Default)]
struct State {
    is_tunnel: bool,
    addresses: Vec<IpAddr>,
}

impl Outlet {
    pub fn new(gateway: Arc<Gateway>, grant: Arc<dyn Grant>, log: Arc<Log>) -> Arc<Self> {
        Arc::new(Self {
            quota: Quota::new(gateway.limits),
            gateway,
            grant,
            log,
        })
    }

    /// Serves the connection to its end. `host` is the guest's word and is not trusted.
    pub async fn serve(self: Arc<Self>, host: &str, port: u16, guest: impl Io) -> io::Result<()> {
        let record = Record::new(&self.log, "connection", host, port);
        let guest: Box<dyn Io> = Box::new(Tap::new(guest, Meter(record.clone())));
        let (place, mut changes) = (self.quota.connection().await, self.grant.changes());
        if place.is_ok() && port == 80 && self.grant.has_service(host) {
            self.grant.serve(host, guest).await;
            return Ok(());
        }
        let host = match host.parse::<Host>() {
            Ok(host) => host,
            Err(error) => {
                let refusal = Refusal::forbidden(error.to_string());
                record.refuse(&refusal);
                return refuse_in_text(guest, &refusal).await;
            }
        };
        let connection = Arc::new(Connection {
            outlet: self,
            host,
            port,
            record,
            state: Mutex::default(),
        });
        let admitted = match &place {
            Ok(_) => connection.admit().await,
            Err(refusal) => Err(refusal.clone()),
        };
        let (terms, access) = match admitted {
            Ok(admitted) => admitted,
            Err(refusal) => return connection.refuse(Peekable::of(guest), refusal).await,
        };
        let revoked = async {
            while changes.changed().await.is_ok() && connection.is_still_allowed().await {}
            connection.record.end("cut", "the policy has changed");
        };
        let linger = async {
            tokio::time::sleep(LONG).await;
            connection.record.write(true);
            std::future::pending().await
        };
        tokio::select! {
            done = connection.carry(Peekable::of(guest), terms, access) => done,
            () = revoked => Ok(()),
            () = linger => Ok(()),
        }
    }
}

impl Connection {
    pub async fn terms(&self) -> Result<Arc<Terms>, Refusal> {
        self.outlet
            .grant
            .terms()
            .await
            .map_err(|error| Refusal::unreachable(&self.host, error))
    }

    pub async fn obey<T>(&self, judged: Result<T, Denial>) -> Result<T, Refusal> {
        match judged {
            Ok(allowed) => Ok(allowed),
            Err(denial) => Err(Refusal::by_policy(denial, &self.host, &*self.outlet.grant).await),
        }
    }

    pub fn note_use(&self, terms: &Terms) {
        terms
            .judge
            .once(&self.host, self.port)
            .for_each(|rule| self.outlet.grant.used_once(rule));
    }

    async fn admit(&self) -> Result<(Arc<Terms>, Access), Refusal> {
        self.outlet.gateway.dialer.check(&self.host, self.port)?;
        let terms = self.terms().await?;
        let access = self
            .obey(terms.judge.connection(&self.host, self.port))
            .await?;
        Ok((terms, access))
    }

    async fn is_still_allowed(&self) -> bool {
        let Ok(terms) = self.terms().await else {
            return false;
        };
        let (Self { host, port, .. }, state) = (self, lock(&self.state));
        terms
            .judge
            .connection(host, *port)
            .is_ok_and(|access| access == Access::Whole || !state.is_tunnel)
            && state
                .addresses
                .iter()
                .all(|&address| terms.judge.denies_address(host, address, *port).is_none())
    }

    pub async fn dial(&self) -> Result<Box<dyn Io>, Refusal> {
        let (
            Self {
                outlet, host, port, ..
            },
            terms,
        ) = (self, self.terms().await?);
        let denies = |address| terms.judge.denies_address(host, address, *port);
        let call = Call {
            host,
            port: *port,
            denies: &denies,
            look_ups: &outlet.quota.look_ups,
        };
        let line = outlet.gateway.dialer.tcp(&call).await?;
        let addresses = &mut lock(&self.state).addresses;
        if let Some(address) = line.address.filter(|address| !addresses.contains(address)) {
            addresses.push(address);
            self.record
                .note(|entry| entry.address = Some(address.to_string()));
        }
        Ok(line.socket)
    }

    async fn carry(
        self: &Arc<Self>,
        mut guest: Peekable<Box<dyn Io>>,
        terms: Arc<Terms>,
        access: Access,
    ) -> io::Result<()> {
        let Self { host, port, .. } = &**self;
        let only_http =
            access == Access::ByRequest || self.outlet.gateway.dialer.takes_only_http(host, *port);
        let inspect =
            only_http || terms.keys_for(host).next().is_some() || terms.judge.inspects(host, *port);
        let wide_open = terms.judge.is_wide_open(*port);
        let mut upstream = None;
        if !only_http {
            let mut dialled = match self.dial().await {
                Ok(socket) => Peekable::of(socket),
                Err(refusal) => return self.refuse(guest, refusal).await,
            };
            if (wide_open && !inspect) || !guest_speaks_first(&mut guest, &mut dialled).await? {
                return self.tunnel(guest, dialled, "tcp").await;
            }
            upstream = Some(Box::new(dialled) as Box<dyn Io>);
        }

        let speech = sniff(&mut guest, *port).await?;
        // On a server that many sites share, the name in the hello decides which of them is reached.
        let may_name = |name: &Host| match terms.judge.connection(name, *port) {
            _ if name == host => true,
            _ if inspect => false,
            Ok(access) => access == Access::Whole,
            Err(denial) => host.address().is_some() && matches!(denial, Denial::NotAllowed(_)),
        };
        let why = match (speech, upstream) {
            (
                Speech::Tls(Hello {
                    name: Some(name), ..
                }),
                _,
            ) if !may_name(&name) => {
                format!("this connection is to {host}, and its TLS names another host, {name}")
            }
            (Speech::Tls(hello), upstream) if inspect => {
                drop(terms);
                return self.inspect(guest, hello, upstream).await;
            }
            (Speech::Tls(_), Some(upstream)) => return self.tunnel(guest, upstream, "tls").await,
            (Speech::Other, Some(upstream)) => return self.tunnel(guest, upstream, "tcp").await,
            (speech @ (Speech::Http1 | Speech::Http2), upstream) => {
                drop(terms);
                return self
                    .relay(guest, Transport::Clear, speech == Speech::Http2, upstream)
                    .await;
            }
            (Speech::OddTls, _) => {
                "the gateway cannot read this TLS hello; it takes TLS 1.2 and 1.3".into()
            }
            _ => {
                format!("only HTTP may go to {host}, by the sandbox's rules or the operator's map")
            }
        };
        self.refuse(guest, Refusal::forbidden(why)).await
    }

    /// Ends the guest's TLS. `upstream` has been dialled unless only HTTP may pass.
    async fn inspect(
        self: &Arc<Self>,
        guest: Peekable<Box<dyn Io>>,
        hello: Hello,
        upstream: Option<Box<dyn Io>>,
    ) -> io::Result<()> {
        let Self { host, port, .. } = &**self;
        let is_named = hello.name.is_some() || host.address().is_some();
        let transport = if is_named {
            Transport::Tls
        } else {
            Transport::NamelessTls
        };
        let is_http = hello
            .protocols
            .iter()
            .any(|offered| HTTP_PROTOCOLS.contains(&&offered[..]))
            || (*port == 443 && hello.protocols.is_empty());
        let upstream = match upstream {
            Some(upstream) if !is_http => upstream,
            spare => {
                let guest = self.end_tls(guest, host, None).await?;
                let h2 = guest.get_ref().1.alpn_protocol() == Some(b"h2");
                return self.relay(guest, transport, h2, spare).await;
            }
        };

        // It may be mail or a database, so the server's choice of protocol is passed on, and either side may start.
        let upstream = match self
            .outlet
            .gateway
            .dialer
            .secure(upstream, host, hello.protocols)
            .await
        {
            Ok(upstream) => upstream,
            Err(error) => return self.refuse(guest, Refusal::unreachable(host, error)).await,
        };
        let chosen: Vec<_> = upstream
            .get_ref()
            .1
            .alpn_protocol()
            .map(Vec::from)
            .into_iter()
            .collect();
        let is_web = *port == 443 && chosen.is_empty();
        let mut guest = Peekable::of(self.end_tls(guest, host, Some(chosen)).await?);
        let mut upstream = Peekable::of(Tap::new(upstream, Lenient));
        let speech = match is_web {
            true => Speech::Http1,
            false if guest_speaks_first(&mut guest, &mut upstream).await? => {
                sniff(&mut guest, *port).await?
            }
            false => Speech::Other,
        };
        if !matches!(speech, Speech::Http1 | Speech::Http2) {
            return self.tunnel(guest, upstream, "tls").await;
        }
        drop(upstream);
        self.relay(guest, transport, speech == Speech::Http2, None)
            .await
    }

    async fn relay(
        self: &Arc<Self>,
        guest: impl Io,
        transport: Transport,
        h2: bool,
        spare: Option<Box<dyn Io>>,
    ) -> io::Result<()> {
        self.record.note(|entry| {
            (entry.inspected, entry.protocol) = (true, Some(relay::protocol(h2).into()))
        });
        let served = Relay::serve(self.clone(), Box::new(guest), transport, h2, spare).await;
        if let Some(refusal) = served.as_ref().err().and_then(relay::unreadable) {
            self.record.refuse(&refusal);
        }
        served.map_err(io::Error::other)
    }

    async fn tunnel(
        &self,
        mut guest: impl Io,
        mut upstream: impl Io,
        protocol: &str,
    ) -> io::Result<()> {
        lock(&self.state).is_tunnel = true;
        // The policy may have changed while it was not yet known to be a tunnel.
        if !self.is_still_allowed().await {
            self.record.end("cut", "the policy has changed");
            return Ok(());
        }
        self.terms()
            .await
            .iter()
            .for_each(|terms| self.note_use(terms));
        self.record
            .note(|entry| entry.protocol = Some(protocol.into()));
        tokio::io::copy_bidirectional_with_sizes(
            &mut guest,
            &mut upstream,
            COPY_BUFFER,
            COPY_BUFFER,
        )
        .await
        .map(drop)
    }

    /// With no `protocols` it offers HTTP's.
    async fn end_tls<T: Io>(
        &self,
        guest: T,
        name: &Host,
        protocols: Option<Vec<Vec<u8>>>,
    ) -> io::Result<TlsStream<T>> {
        let mut config = self
            .outlet
            .gateway
            .authority
            .server_for(name)
            .map_err(io::Error::other)?;
        if let Some(protocols) = protocols {
            Arc::make_mut(&mut config).alpn_protocols = protocols;
        }
        let accepted = timeout(HANDSHAKE, TlsAcceptor::from(config).accept(guest)).await?;
        accepted.inspect_err(|error| {
            let reason = format!(
                "the guest's program did not accept our TLS, so it may need `--exempt`: {error}"
            );
            self.record.end("failed", &reason);
        })
    }

    /// Says why in whatever the guest is speaking.
    async fn refuse(&self, mut guest: Peekable<Box<dyn Io>>, refusal: Refusal) -> io::Result<()> {
        self.record.refuse(&refusal);
        match sniff(&mut guest, self.port).await? {
            Speech::Tls(hello) => {
                let is_http = hello
                    .protocols
                    .iter()
                    .any(|offered| HTTP_PROTOCOLS.contains(&&offered[..]));
                let name = hello.name.as_ref().unwrap_or(&self.host);
                let guest = self.end_tls(guest, name, (!is_http).then(Vec::new)).await?;
                let h2 = guest.get_ref().1.alpn_protocol() == Some(b"h2");
                relay::refuse(Box::new(guest), h2, refusal).await
            }
            speech @ (Speech::Http1 | Speech::Http2) => {
                relay::refuse(Box::new(guest), speech == Speech::Http2, refusal).await
            }
            Speech::OddTls | Speech::Other => refuse_in_text(guest, &refusal).await,
        }
    }
}

async fn guest_speaks_first(
    guest: &mut Peekable<impl Io>,
    upstream: &mut Peekable<impl Io>,
) -> io::Result<bool> {
    tokio::select! {
        biased;
        read = guest.peek() => read.map(|length| length > 0),
        read = upstream.peek() => read.map(|_| false),
    }
}

async fn refuse_in_text(mut guest: impl Io, refusal: &Refusal) -> io::Result<()> {
    guest
        .write_all(format!("dormouse: {}\r\n", refusal.reason).as_bytes())
        .await?;
    guest.shutdown().await
}
