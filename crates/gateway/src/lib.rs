//! Everything that goes out of a sandbox: policy, the guarded dialer, TLS, secrets and the audit log.
//!
//! A running sandbox has an [`Outlet`], and its [`Grant`] is all that the gateway knows of it. Each connection arrives
//! with the name that the guest looked up, and is refused with a reason, passed through, or relayed request by
//! request. This crate knows no VMM and no agent.

pub mod audit;
mod authority;
mod connection;
mod dial;
mod fence;
mod host;
mod limits;
mod own;
mod policy;
mod refusal;
mod relay;
mod secrets;
mod sniff;
mod tap;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use async_trait::async_trait;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::watch;

pub use authority::Authority;
pub use connection::Outlet;
pub use dial::{Mapped, Network, Permit, Proxy, Routes, SystemNetwork, Upstream};
pub use fence::{BRANCH_PREFIX, Baseline, CiFile, Fence, Place, PushGuard, is_chat_branch};
pub use host::{Host, HostPattern};
pub use limits::Limits;
pub use own::ask;
pub use policy::{Groups, HeaderRule, Policy, Ports, Rule};
pub use secrets::{Redactor, Secret};

pub trait Io: AsyncRead + AsyncWrite + Send + Unpin + 'static {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Io for T {}

#[derive(Default)]
pub struct Settings {
    pub routes: Routes,
    pub groups: Groups,
    /// Hosts that [`Policy::inspect`] leaves alone in every sandbox.
    pub exempt: Vec<Rule>,
    pub limits: Limits,
}

/// One sandbox, as the gateway sees it.
#[async_trait]
pub trait Grant: Send + Sync {
    /// What its owner calls it in a command.
    fn name(&self) -> &str;

    /// Asked for at each request, so that a change counts at once.
    async fn terms(&self) -> Result<Arc<Terms>, String>;

    /// Changes when the terms may have.
    fn changes(&self) -> watch::Receiver<()>;

    /// A request that carried a secret went wrong upstream. Programs often hide or blur that, so its owner is told.
    fn report(&self, trouble: String);

    /// Something was refused that this rule would have allowed. The guest hears of the refusal afterwards.
    async fn wants(&self, rule: Rule);

    /// A connection is making use of this rule of [`Policy::once`].
    fn used_once(&self, rule: &Rule);

    /// Decides about its pushes and pull requests. With none, all are refused.
    fn push_guard(&self) -> Option<Box<dyn PushGuard + '_>> {
        None
    }

    /// Whether it has a service of the server's own under this name, which no policy applies to.
    fn has_service(&self, _host: &str) -> bool {
        false
    }

    /// Serves a connection to one, to its end.
    async fn serve(&self, _host: &str, _guest: Box<dyn Io>) {}
}

/// A sandbox's policy and secrets at one moment.
pub struct Terms {
    judge: policy::Judge,
    keys: Vec<secrets::Key>,
}

impl Terms {
    fn keys_for<'a>(&'a self, host: &'a Host) -> impl Iterator<Item = &'a secrets::Key> + Clone {
        self.keys
            .iter()
            .filter(|key| key.secret.hosts.iter().any(|pattern| pattern.matches(host)))
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot make a certificate")]
    Certificate(#[from] rcgen::Error),
    #[error("cannot set up TLS")]
    Tls(#[from] rustls::Error),
    #[error("{0}")]
    Invalid(String),
}

pub struct Gateway {
    authority: Authority,
    dialer: dial::Dialer,
    /// For requests that the server makes through a sandbox's own outlet.
    inward: tokio_rustls::TlsConnector,
    groups: Groups,
    exempt: Vec<Rule>,
    limits: Limits,
}

impl Gateway {
    pub fn new(
        settings: Settings,
        authority: Authority,
        network: Arc<dyn Network>,
    ) -> Result<Self, Error> {
        let Settings {
            routes,
            groups,
            exempt,
            limits,
        } = settings;
        let dialer = dial::Dialer::new(routes, network)?;
        let inward = dialer.also_trusting(parse_roots(authority.certificate_pem().as_bytes())?)?;
        Ok(Self {
            authority,
            dialer,
            inward,
            groups,
            exempt,
            limits,
        })
    }

    /// The root that guests must trust.
    pub fn ca_pem(&self) -> &str {
        self.authority.certificate_pem()
    }

    /// For a client that takes a key's hash more readily than a root.
    pub fn leaf_pin(&self) -> Vec<u8> {
        self.authority.leaf_pin()
    }

    pub fn groups(&self) -> &Groups {
        &self.groups
    }

    pub async fn terms(&self, policy: &Policy, secrets: Vec<Secret>) -> Terms {
        // A fenced one opens no host: the policy names the paths that it is for.
        let hosts: Vec<_> = secrets
            .iter()
            .filter(|secret| secret.fence.is_none())
            .flat_map(|secret| secret.hosts.clone())
            .collect();
        let judge = policy::Judge::new(policy, &hosts, &self.exempt, &self.groups).await;
        Terms {
            judge,
            keys: secrets.into_iter().map(secrets::Key::new).collect(),
        }
    }

    /// Whether a sandbox with no secret could meet our certificates on a connection that is allowed.
    pub fn may_inspect(&self, policy: &Policy) -> bool {
        policy.inspect
            || !policy.headers.is_empty()
            || policy.rules().any(Rule::is_for_requests)
            || self.dialer.maps_any_http()
    }
}

pub fn parse_roots(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, Error> {
    let roots: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem).collect();
    roots
        .ok()
        .filter(|roots| !roots.is_empty())
        .ok_or_else(|| Error::Invalid("it holds no PEM certificate".into()))
}

pub fn crypto() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}

fn random<const N: usize>() -> Result<[u8; N], rustls::Error> {
    let mut bytes = [0; N];
    crypto().secure_random.fill(&mut bytes)?;
    Ok(bytes)
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A user's or a guest's text, fit for a message.
fn quoted(text: &str) -> String {
    format!(
        "`{}`",
        text.chars()
            .take(80)
            .flat_map(char::escape_debug)
            .collect::<String>()
    )
}

/// Serde by way of `Display` and `FromStr`.
macro_rules! stored_as_text {
    ($type:ty) => {
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                <String as serde::Deserialize>::deserialize(deserializer)?
                    .parse()
                    .map_err(serde::de::Error::custom)
            }
        }
    };
}
use stored_as_text;
