//! One connection from a guest: refused with a reason, passed through, or relayed request by request.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use crate::dialer::Refusal;
use crate::relay::{self, Relay};
use crate::{Gateway, Grant, Host, Io};

const HANDSHAKE: Duration = Duration::from_secs(60);
/// On other ports than the web's, the guest may be waiting for the server to speak first.
const FIRST_BYTES: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Protocol {
    Tls,
    Http,
    Other,
}

impl Gateway {
    /// Serves the connection to its end. `host` is the guest's word and is not trusted.
    pub async fn serve(
        self: Arc<Self>,
        grant: Arc<dyn Grant>,
        host: &str,
        port: u16,
        guest: impl Io,
    ) -> io::Result<()> {
        let mut guest = BufReader::new(guest);
        let host = match host.parse::<Host>() {
            Ok(host) => host,
            Err(error) => return refuse_in_text(guest, &Refusal::forbidden(error.to_string())).await,
        };
        let has_secret = match grant.secrets().await {
            Ok(secrets) => secrets.iter().flat_map(|secret| &secret.hosts).any(|pattern| pattern.matches(&host)),
            Err(error) => return self.refuse(guest, &host, port, Refusal::unreachable(&host, error)).await,
        };
        if !grant.policy().allows(&host, has_secret) {
            let reason =
                format!("this sandbox may not reach {host}; to let it, create it or its agent with `--allow {host}`");
            return self.refuse(guest, &host, port, Refusal::forbidden(reason)).await;
        }

        let mapped = self.dialer.is_mapped(&host);
        if mapped || has_secret {
            let relay = |secure| Relay::new(self.clone(), grant, host.clone(), port, secure);
            match sniff(&mut guest, port).await? {
                Protocol::Tls => return relay(true).serve(self.end_tls(guest, &host).await?).await,
                Protocol::Http if mapped => return relay(false).serve(guest).await,
                Protocol::Other if mapped => {
                    let reason = format!("the operator has mapped {host} to an HTTP server, and this is not HTTP");
                    return refuse_in_text(guest, &Refusal::forbidden(reason)).await;
                }
                Protocol::Http | Protocol::Other => {}
            }
        }
        match self.dialer.tcp(&host, port).await {
            Ok(mut upstream) => tokio::io::copy_bidirectional(&mut guest, &mut upstream).await.map(drop),
            Err(refusal) => self.refuse(guest, &host, port, refusal).await,
        }
    }

    async fn end_tls<T: Io>(&self, guest: T, host: &Host) -> io::Result<tokio_rustls::server::TlsStream<T>> {
        let acceptor = TlsAcceptor::from(self.authority.server_for(host).map_err(io::Error::other)?);
        timeout(HANDSHAKE, acceptor.accept(guest)).await?
    }

    /// Says why in whatever the guest is speaking.
    async fn refuse(&self, mut guest: BufReader<impl Io>, host: &Host, port: u16, refusal: Refusal) -> io::Result<()> {
        match sniff(&mut guest, port).await? {
            Protocol::Tls => relay::refuse(self.end_tls(guest, host).await?, refusal).await,
            Protocol::Http => relay::refuse(guest, refusal).await,
            Protocol::Other => refuse_in_text(guest, &refusal).await,
        }
    }
}

async fn refuse_in_text(mut guest: impl Io, refusal: &Refusal) -> io::Result<()> {
    guest.write_all(format!("dormouse: {}\r\n", refusal.reason).as_bytes()).await?;
    guest.shutdown().await
}

async fn sniff(guest: &mut BufReader<impl Io>, port: u16) -> io::Result<Protocol> {
    const METHODS: [&str; 9] =
        ["GET ", "POST ", "PUT ", "HEAD ", "DELETE ", "PATCH ", "OPTIONS ", "CONNECT ", "TRACE "];
    let patience = if matches!(port, 80 | 443) { HANDSHAKE } else { FIRST_BYTES };
    let Ok(first) = timeout(patience, guest.fill_buf()).await else { return Ok(Protocol::Other) };
    Ok(match first? {
        [0x16, ..] => Protocol::Tls,
        first if port == 80 || METHODS.iter().any(|method| first.starts_with(method.as_bytes())) => Protocol::Http,
        _ => Protocol::Other,
    })
}
