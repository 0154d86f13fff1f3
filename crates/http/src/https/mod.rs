//! HTTPS by the server itself, with a certificate from ACME or from the operator's files.
//!
//! Invariant: there is always a certificate to present. Until an order succeeds it is a self-signed
//! one, so that the app can be reached, past a browser's warning, and can say what is wrong.

mod acme;
mod own;
mod self_signed;
mod serve;

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use anyhow::anyhow;
use dormouse_api::units::timestamp;
use dormouse_http_common::NodeState;
use dormouse_node::config::https::{Certificate, PORT, Plan, Source};
use parking_lot::Mutex;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

pub use self::serve::{OverOwnTls, serve};

const ALPN_HTTP_2: &[u8] = b"h2";
const ALPN_HTTP_1: &[u8] = b"http/1.1";
/// The protocol by which a certificate authority asks for the answer to its challenge (RFC 8737).
const ALPN_CHALLENGE: &[u8] = b"acme-tls/1";

/// The server's TLS: its certificate, and where the next one comes from.
pub struct Https {
    pub domain: String,
    /// The address on which the server listens for HTTPS.
    pub address: SocketAddr,
    source: Source,
    resolver: Arc<Resolver>,
    acceptor: TlsAcceptor,
}

/// Chooses the certificate for each handshake.
#[derive(Debug)]
struct Resolver {
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    /// The certificate that clients get.
    presented: Arc<CertifiedKey>,
    /// When the presented certificate expires, unless it is the self-signed one.
    expires_at: Option<i64>,
    /// The certificate that answers the authority's challenge, while an order is under way.
    challenge_answer: Option<Arc<CertifiedKey>>,
    /// What is wrong with the certificate, and what the operator can do about it.
    problem: Option<String>,
}

impl ResolvesServerCert for Resolver {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let mut protocols = hello.alpn().into_iter().flatten();
        let is_challenge = protocols.any(|protocol| protocol == ALPN_CHALLENGE);

        let state = self.state.lock();
        if is_challenge {
            return state.challenge_answer.clone();
        }
        Some(state.presented.clone())
    }
}

impl Https {
    /// Binds the plan's address. Pass the listener to [`serve()`], and run [`Https::keep_current`].
    pub async fn listen(plan: Plan) -> anyhow::Result<(Arc<Self>, TcpListener)> {
        let expires_at = plan.first.as_ref().map(|first| first.expires_at);
        let presented = match plan.first {
            Some(first) => first.key,
            None => self_signed::placeholder(&plan.domain)?,
        };
        let resolver = Arc::new(Resolver {
            state: Mutex::new(State {
                presented,
                expires_at,
                challenge_answer: None,
                problem: None,
            }),
        });

        let mut tls = rustls::ServerConfig::builder_with_provider(dormouse_gateway::crypto())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_cert_resolver(resolver.clone());
        tls.alpn_protocols = vec![
            ALPN_HTTP_2.to_vec(),
            ALPN_HTTP_1.to_vec(),
            ALPN_CHALLENGE.to_vec(),
        ];

        let port = plan.address.port();
        let listener = bind(plan.address)
            .await
            .map_err(|error| explain_bind_error(port, &error))?;
        let https = Self {
            domain: plan.domain,
            address: listener.local_addr()?,
            source: plan.source,
            resolver,
            acceptor: TlsAcceptor::from(Arc::new(tls)),
        };
        Ok((Arc::new(https), listener))
    }

    /// The origin at which clients reach the server over HTTPS.
    pub fn url(&self) -> String {
        let port = self.address.port();
        // An authority checks on port 443, so with ACME that port must lead here, whichever one
        // the server listens on.
        if port == PORT || self.uses_acme() {
            return format!("https://{}", self.domain);
        }
        format!("https://{}:{port}", self.domain)
    }

    /// Whether the certificate is ordered by ACME, and so covers only the server's own name.
    pub fn uses_acme(&self) -> bool {
        matches!(self.source, Source::Acme { .. })
    }

    pub fn status(&self) -> dormouse_api::host::Https {
        let state = self.resolver.state.lock();
        dormouse_api::host::Https {
            listen: self.address.to_string(),
            expires_at: state.expires_at.map(timestamp),
            problem: state.problem.clone(),
        }
    }

    /// Renews the certificate, or reloads it from its files, for as long as the server runs.
    pub async fn keep_current(self: Arc<Self>, state: impl NodeState) {
        match &self.source {
            Source::Acme { directory } => acme::keep_renewing(&self, state.node(), directory).await,
            Source::Own(files) => own::keep_reloading(&self, files).await,
        }
    }

    /// Presents a certificate to clients from now on.
    fn present(&self, certificate: &Certificate) {
        let mut state = self.resolver.state.lock();
        state.presented = certificate.key.clone();
        state.expires_at = Some(certificate.expires_at);
    }

    fn set_challenge_answer(&self, answer: Option<Arc<CertifiedKey>>) {
        self.resolver.state.lock().challenge_answer = answer;
    }

    /// Shows a problem in the server's status, and logs it unless it is shown already.
    fn report_problem(&self, problem: String) {
        let previous = self.resolver.state.lock().problem.replace(problem.clone());
        if previous.as_ref() != Some(&problem) {
            tracing::warn!("{problem}");
        }
    }

    fn clear_problem(&self) {
        self.resolver.state.lock().problem = None;
    }
}

/// Binds an address. On a host that has no IPv6, "every address" falls back to IPv4.
async fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let error = match TcpListener::bind(address).await {
        Ok(listener) => return Ok(listener),
        Err(error) => error,
    };
    let is_about_port = matches!(
        error.kind(),
        ErrorKind::AddrInUse | ErrorKind::PermissionDenied
    );
    if is_about_port || !address.ip().is_unspecified() {
        return Err(error);
    }
    TcpListener::bind((Ipv4Addr::UNSPECIFIED, address.port())).await
}

fn explain_bind_error(port: u16, error: &io::Error) -> anyhow::Error {
    let advice = match error.kind() {
        ErrorKind::PermissionDenied => {
            "; use the package's service, or run \
             `sudo sysctl net.ipv4.ip_unprivileged_port_start=443`, or forward the port to one \
             that `--https-listen` names"
        }
        ErrorKind::AddrInUse => {
            "; if a proxy has the port, let it do HTTPS, and set server.public_url in place of a \
             domain"
        }
        _ => "",
    };
    anyhow!("cannot listen for HTTPS on port {port}: {error}{advice}")
}
