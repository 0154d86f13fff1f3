//! HTTPS by the server itself, with a certificate from ACME or from the operator's files.
//!
//! Invariant: there is always something to present. Until an order succeeds it is a self-signed certificate, so that
//! the app can be reached, past a browser's warning, and say what is wrong.

mod acme;
mod certificate;
mod own;
mod serve;

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, bail, ensure};
use dormouse_api::units::timestamp;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

use self::certificate::Certificate;
pub use self::serve::{Secure, serve};
use crate::{App, config};

const PORT: u16 = 443;
const LETS_ENCRYPT: &str = "https://acme-v02.api.letsencrypt.org/directory";
/// The protocol by which a CA asks for the answer to its challenge (RFC 8737).
const CHALLENGE: &[u8] = b"acme-tls/1";

pub struct Https {
    pub domain: String,
    pub address: SocketAddr,
    source: Source,
    state: Arc<Shared>,
    acceptor: TlsAcceptor,
}

enum Source {
    Acme { directory: String },
    Own(own::Files),
}

#[derive(Debug)]
struct Shared(Mutex<State>);

#[derive(Debug)]
struct State {
    presented: Arc<CertifiedKey>,
    /// Absent for the self-signed one.
    expires_at: Option<i64>,
    answer: Option<Arc<CertifiedKey>>,
    problem: Option<String>,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl ResolvesServerCert for Shared {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let is_challenge = hello
            .alpn()
            .into_iter()
            .flatten()
            .any(|protocol| protocol == CHALLENGE);
        if is_challenge {
            self.lock().answer.clone()
        } else {
            Some(self.lock().presented.clone())
        }
    }
}

pub struct Plan {
    source: Source,
    domain: String,
    first: Option<Certificate>,
    address: SocketAddr,
}

impl Plan {
    /// `None` if the settings do not ask for HTTPS.
    pub fn of(settings: &config::Server, home: &Path) -> anyhow::Result<Option<Self>> {
        let (source, domain, first) = match (
            &settings.certificate,
            &settings.private_key,
            &settings.domain,
        ) {
            (Some(chain), key, domain) => {
                // One file may hold both.
                let files = own::Files {
                    chain: home.join(chain),
                    key: home.join(key.as_ref().unwrap_or(chain)),
                };
                let first = files.read(domain.as_deref())?;
                let named = || {
                    first
                        .names
                        .iter()
                        .find(|name| !name.starts_with('*'))
                        .cloned()
                };
                let domain = domain.clone().or_else(named);
                (
                    Source::Own(files),
                    domain.context("server.certificate names no single host; set server.domain")?,
                    Some(first),
                )
            }
            (None, Some(_), _) => bail!("server.private_key needs server.certificate"),
            (None, None, Some(domain)) => {
                let directory = settings
                    .acme_directory
                    .as_deref()
                    .unwrap_or(LETS_ENCRYPT)
                    .trim()
                    .to_owned();
                ensure!(
                    directory.starts_with("https://"),
                    "server.acme_directory must be an https:// URL"
                );
                (Source::Acme { directory }, domain.clone(), None)
            }
            (None, None, None) => return Ok(None),
        };
        let address = settings
            .https_listen
            .unwrap_or((Ipv6Addr::UNSPECIFIED, PORT).into());
        Ok(Some(Self {
            source,
            domain,
            first,
            address,
        }))
    }
}

impl Https {
    pub async fn listen(
        Plan {
            source,
            domain,
            first,
            address,
        }: Plan,
    ) -> anyhow::Result<(Arc<Self>, TcpListener)> {
        let (presented, expires_at) = match first {
            Some(first) => (first.key, Some(first.expires_at)),
            None => (certificate::self_signed(&domain, None)?, None),
        };
        let state = Arc::new(Shared(Mutex::new(State {
            presented,
            expires_at,
            answer: None,
            problem: None,
        })));
        let mut tls = rustls::ServerConfig::builder_with_provider(dormouse_gateway::crypto())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_cert_resolver(state.clone());
        tls.alpn_protocols = vec![b"h2".into(), b"http/1.1".into(), CHALLENGE.into()];
        let listener = bind(address).await?;
        let https = Self {
            domain,
            address: listener.local_addr()?,
            source,
            state,
            acceptor: Arc::new(tls).into(),
        };
        Ok((Arc::new(https), listener))
    }

    /// A CA checks on port 443, so that one leads here whichever the server listens on.
    pub fn url(&self) -> String {
        match self.address.port() {
            port if port == PORT || self.is_ordered() => format!("https://{}", self.domain),
            port => format!("https://{}:{port}", self.domain),
        }
    }

    /// Whether the certificate is from ACME, and so is for the one name.
    pub fn is_ordered(&self) -> bool {
        matches!(self.source, Source::Acme { .. })
    }

    pub fn status(&self) -> dormouse_api::host::Https {
        let state = self.state.lock();
        let (expires_at, problem) = (state.expires_at.map(timestamp), state.problem.clone());
        dormouse_api::host::Https {
            listen: self.address.to_string(),
            expires_at,
            problem,
        }
    }

    /// Runs for as long as the server does.
    pub async fn keep_current(self: Arc<Self>, app: App) {
        match &self.source {
            Source::Acme { directory } => acme::keep_renewing(&self, &app, directory).await,
            Source::Own(files) => own::keep_reading(&self, files).await,
        }
    }

    fn present(&self, certificate: &Certificate) {
        let mut state = self.state.lock();
        (state.presented, state.expires_at) =
            (certificate.key.clone(), Some(certificate.expires_at));
    }

    fn set_problem(&self, problem: Option<String>) {
        if let Some(problem) = problem
            .as_ref()
            .filter(|_| self.state.lock().problem != problem)
        {
            tracing::warn!("{problem}");
        }
        self.state.lock().problem = problem;
    }
}

async fn bind(address: SocketAddr) -> anyhow::Result<TcpListener> {
    use std::io::ErrorKind::{AddrInUse, PermissionDenied};
    let bound = match TcpListener::bind(address).await {
        // The host has no IPv6.
        Err(error)
            if address.ip().is_unspecified()
                && ![AddrInUse, PermissionDenied].contains(&error.kind()) =>
        {
            TcpListener::bind((Ipv4Addr::UNSPECIFIED, address.port())).await
        }
        bound => bound,
    };
    bound.map_err(|error| {
        let advice = match error.kind() {
            PermissionDenied => {
                "; use the package's service, or run `sudo sysctl net.ipv4.ip_unprivileged_port_start=443`, or forward \
                 the port to one that `--https-listen` names"
            }
            AddrInUse => "; if a proxy has the port, let it do HTTPS, and set server.public_url in place of a domain",
            _ => "",
        };
        anyhow::anyhow!("cannot listen for HTTPS on port {}: {error}{advice}", address.port())
    })
}
