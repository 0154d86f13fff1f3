//! Finds out what a guest speaks on a connection, and picks one of three outcomes: its bytes are
//! tunnelled, its HTTP goes to the relay, or it is refused in its own protocol.

use std::io;
use std::sync::Arc;

use tokio::io::{AsyncWriteExt, copy_bidirectional_with_sizes};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use crate::audit::Verdict;
use crate::connection::Connection;
use crate::policy::{Access, Denial};
use crate::refusal::Refusal;
use crate::relay::{self, Relay, Transport};
use crate::sniff::{ClientHello, HANDSHAKE_TIMEOUT, HttpVersion, Protocol, sniff};
use crate::tap::{IgnoreUncleanEof, Peekable, Tap};
use crate::{EgressConfig, Host, Io};

const COPY_BUFFER: usize = 32 * 1024;

type Guest = Peekable<Box<dyn Io>>;

/// The ALPN protocols that a guest is offered when the gateway terminates its TLS.
enum Alpn {
    Http,
    Exactly(Vec<Vec<u8>>),
}

/// Carries an admitted connection until it ends.
pub async fn carry(
    connection: &Arc<Connection>,
    mut guest: Guest,
    config: Arc<EgressConfig>,
    access: Access,
) -> io::Result<()> {
    let host = &connection.host;
    let port = connection.port;
    let only_http = access == Access::ByRequest || connection.dialer().takes_only_http(host, port);
    let has_secrets = config.secrets_for(host).next().is_some();
    let must_inspect = only_http || has_secrets || config.policy.inspects(host, port);

    // Dialing comes first, so that a server may speak first. But where only HTTP may pass, it
    // waits for a request that is allowed.
    let mut upstream: Option<Box<dyn Io>> = None;
    if !only_http {
        let mut dialed = match connection.dial().await {
            Ok(socket) => Peekable::wrap(socket),
            Err(refusal) => return refuse(connection, guest, refusal).await,
        };
        let needs_no_check = !must_inspect && config.policy.is_wide_open(port);
        if needs_no_check || !guest_speaks_first(&mut guest, &mut dialed).await? {
            return tunnel(connection, guest, dialed, "tcp").await;
        }
        upstream = Some(Box::new(dialed));
    }

    let protocol = sniff(&mut guest, port).await?;
    // On a server that many sites share, the name in the hello decides which of them is reached.
    if let Protocol::Tls(hello) = &protocol
        && let Some(name) = &hello.server_name
        && name != host
        && (must_inspect || !may_tunnel_to(connection, &config, name))
    {
        drop(upstream);
        let reason =
            format!("this connection is to {host}, and its TLS names another host, {name}");
        return refuse(connection, guest, Refusal::forbidden(reason)).await;
    }
    // The connection may last long, and must not keep replaced secrets in memory.
    drop(config);

    let reason = match (protocol, upstream) {
        (Protocol::Tls(hello), upstream) if must_inspect => {
            return inspect_tls(connection, guest, hello, upstream).await;
        }
        (Protocol::Http(version), upstream) => {
            return relay_http(connection, guest, Transport::Clear, version, upstream).await;
        }
        (Protocol::Tls(_), Some(upstream)) => {
            return tunnel(connection, guest, upstream, "tls").await;
        }
        (Protocol::Other, Some(upstream)) => {
            return tunnel(connection, guest, upstream, "tcp").await;
        }
        (Protocol::UnreadableTls, _) => {
            "the gateway cannot read this TLS hello; it takes TLS 1.2 and 1.3".to_owned()
        }
        (Protocol::Tls(_) | Protocol::Other, None) => {
            format!("only HTTP may go to {host}, by the sandbox's rules or the operator's map")
        }
    };
    refuse(connection, guest, Refusal::forbidden(reason)).await
}

/// Whether TLS that is not inspected may name `server_name`, which is not the connection's host.
fn may_tunnel_to(connection: &Connection, config: &EgressConfig, server_name: &Host) -> bool {
    match config.policy.check_connection(server_name, connection.port) {
        Ok(access) => access == Access::Whole,
        // An allowed address is allowed under any name that is not denied.
        Err(Denial::NotAllowed(_)) => connection.host.address().is_some(),
        Err(Denial::Denied(_) | Denial::MissingGroup(_)) => false,
    }
}

async fn guest_speaks_first(
    guest: &mut Peekable<impl Io>,
    upstream: &mut Peekable<impl Io>,
) -> io::Result<bool> {
    tokio::select! {
        biased;
        read = guest.peek() => Ok(read? > 0),
        read = upstream.peek() => read.map(|_| false),
    }
}

/// Terminates the guest's TLS. `upstream` has been dialed unless only HTTP may pass.
async fn inspect_tls(
    connection: &Arc<Connection>,
    guest: Guest,
    hello: ClientHello,
    upstream: Option<Box<dyn Io>>,
) -> io::Result<()> {
    let host = &connection.host;
    let names_server = hello.server_name.is_some() || host.address().is_some();
    let transport = if names_server {
        Transport::Tls
    } else {
        Transport::NamelessTls
    };
    let is_http = hello.offers_http() || (connection.port == 443 && hello.protocols.is_empty());

    match upstream {
        Some(upstream) if !is_http => {
            inspect_unknown_protocol(connection, guest, hello, upstream, transport).await
        }
        spare => {
            let guest = accept_tls(connection, guest, host, Alpn::Http).await?;
            let version = negotiated_version(&guest);
            relay_http(connection, guest, transport, version, spare).await
        }
    }
}

/// Terminates TLS that may carry mail or a database's protocol as well as HTTP. The server's choice
/// of ALPN protocol is passed on, and either side may speak first.
async fn inspect_unknown_protocol(
    connection: &Arc<Connection>,
    guest: Guest,
    hello: ClientHello,
    upstream: Box<dyn Io>,
    transport: Transport,
) -> io::Result<()> {
    let host = &connection.host;
    let upstream = match connection
        .dialer()
        .secure(upstream, host, hello.protocols)
        .await
    {
        Ok(upstream) => upstream,
        Err(error) => return refuse(connection, guest, Refusal::unreachable(host, error)).await,
    };
    let chosen = upstream.get_ref().1.alpn_protocol().map(Vec::from);
    let is_web = connection.port == 443 && chosen.is_none();

    let alpn = Alpn::Exactly(chosen.into_iter().collect());
    let mut guest = Peekable::wrap(accept_tls(connection, guest, host, alpn).await?);
    let mut upstream = Peekable::wrap(Tap::new(upstream, IgnoreUncleanEof));
    let protocol = if is_web {
        Protocol::Http(HttpVersion::Http1)
    } else if guest_speaks_first(&mut guest, &mut upstream).await? {
        sniff(&mut guest, connection.port).await?
    } else {
        Protocol::Other
    };

    let Protocol::Http(version) = protocol else {
        return tunnel(connection, guest, upstream, "tls").await;
    };
    drop(upstream);
    relay_http(connection, guest, transport, version, None).await
}

/// `spare` is a connection upstream on which nothing has been sent yet.
async fn relay_http(
    connection: &Arc<Connection>,
    guest: impl Io,
    transport: Transport,
    version: HttpVersion,
    spare: Option<Box<dyn Io>>,
) -> io::Result<()> {
    connection.record.update(|entry| {
        entry.inspected = true;
        entry.protocol = Some(version.name().into());
    });
    let served = Relay::serve(
        connection.clone(),
        Box::new(guest),
        transport,
        version,
        spare,
    )
    .await;
    if let Err(error) = &served
        && let Some(refusal) = relay::refusal_of_unreadable(error)
    {
        connection.record_refusal(&refusal);
    }
    served.map_err(io::Error::other)
}

/// Copies bytes both ways without reading them. `protocol` is for the audit log.
async fn tunnel(
    connection: &Connection,
    mut guest: impl Io,
    mut upstream: impl Io,
    protocol: &str,
) -> io::Result<()> {
    connection.mark_as_tunnel();
    // The policy may have changed while the connection was not yet known to be a tunnel.
    if !connection.is_still_allowed().await {
        connection.record_cut();
        return Ok(());
    }
    if let Ok(config) = connection.egress_config().await {
        connection.use_one_time_rules(&config);
    }
    connection
        .record
        .update(|entry| entry.protocol = Some(protocol.into()));
    copy_bidirectional_with_sizes(&mut guest, &mut upstream, COPY_BUFFER, COPY_BUFFER).await?;
    Ok(())
}

/// Completes the guest's TLS handshake, posing as `name`.
async fn accept_tls(
    connection: &Connection,
    guest: Guest,
    name: &Host,
    alpn: Alpn,
) -> io::Result<TlsStream<Guest>> {
    let authority = &connection.sandbox.gateway.authority;
    let mut config = authority.server_for(name).map_err(io::Error::other)?;
    if let Alpn::Exactly(protocols) = alpn {
        Arc::make_mut(&mut config).alpn_protocols = protocols;
    }

    let accepted = timeout(HANDSHAKE_TIMEOUT, TlsAcceptor::from(config).accept(guest)).await?;
    if let Err(error) = &accepted {
        let reason = format!(
            "the guest's program did not accept our TLS, so it may need `--exempt`: {error}"
        );
        connection.record.end(Verdict::Failed, &reason);
    }
    accepted
}

fn negotiated_version(guest: &TlsStream<Guest>) -> HttpVersion {
    HttpVersion::from_alpn(guest.get_ref().1.alpn_protocol())
}

/// Records `refusal`, and explains it in whatever protocol the guest speaks.
pub async fn refuse(connection: &Connection, mut guest: Guest, refusal: Refusal) -> io::Result<()> {
    connection.record_refusal(&refusal);
    match sniff(&mut guest, connection.port).await? {
        Protocol::Tls(hello) => {
            let alpn = if hello.offers_http() {
                Alpn::Http
            } else {
                Alpn::Exactly(Vec::new())
            };
            let name = hello.server_name.as_ref().unwrap_or(&connection.host);
            let guest = accept_tls(connection, guest, name, alpn).await?;
            let version = negotiated_version(&guest);
            relay::refuse(Box::new(guest), version, refusal).await
        }
        Protocol::Http(version) => relay::refuse(Box::new(guest), version, refusal).await,
        Protocol::UnreadableTls | Protocol::Other => refuse_in_text(guest, &refusal).await,
    }
}

pub async fn refuse_in_text(mut guest: impl Io, refusal: &Refusal) -> io::Result<()> {
    let line = format!("dormouse: {}\r\n", refusal.reason);
    guest.write_all(line.as_bytes()).await?;
    guest.shutdown().await
}
