//! Everything that goes out of a sandbox: policy, the guarded dialer, TLS and secrets.
//!
//! A connection arrives with the name that the guest looked up and a [`Grant`], which is all that the gateway knows of
//! the sandbox. It is passed through untouched unless a secret or the operator's map applies to the host; then the
//! gateway ends the guest's TLS and relays each request. This crate knows no VMM and no agent.

mod authority;
mod connection;
mod dialer;
mod policy;
mod relay;

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use secrecy::SecretString;
use tokio::io::{AsyncRead, AsyncWrite};

pub use authority::Authority;
pub use dialer::{Network, Permit, SystemNetwork, Upstream};
pub use policy::{Host, HostPattern, Policy};

pub trait Io: AsyncRead + AsyncWrite + Send + Unpin + 'static {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Io for T {}

#[derive(Default)]
pub struct Settings {
    /// The operator's own upstreams, by the name that guests use.
    pub hosts: HashMap<Host, Upstream>,
    /// Look up and dial nothing but `hosts`.
    pub mapped_only: bool,
    /// Roots to trust upstream, beside the system's.
    pub extra_roots: Vec<CertificateDer<'static>>,
}

pub struct Secret {
    pub name: String,
    pub hosts: Vec<HostPattern>,
    pub placeholder: String,
    pub value: SecretString,
}

/// What one sandbox may do.
#[async_trait]
pub trait Grant: Send + Sync {
    fn policy(&self) -> &Policy;

    /// Asked for at each request, so that a secret's change or removal counts at once.
    async fn secrets(&self) -> Result<Vec<Secret>, String>;

    /// A request that carried a secret went wrong upstream. Programs often hide or blur that, so its owner is told.
    fn report(&self, trouble: String);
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
    dialer: dialer::Dialer,
}

impl Gateway {
    pub fn new(settings: Settings, authority: Authority, network: Arc<dyn Network>) -> Result<Self, Error> {
        Ok(Self { authority, dialer: dialer::Dialer::new(settings, network)? })
    }

    /// The root that guests must trust.
    pub fn ca_pem(&self) -> &str {
        self.authority.certificate_pem()
    }
}

pub fn parse_roots(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, Error> {
    let roots: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem).collect();
    roots.ok().filter(|roots| !roots.is_empty()).ok_or_else(|| Error::Invalid("it holds no PEM certificate".into()))
}

fn crypto() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}
