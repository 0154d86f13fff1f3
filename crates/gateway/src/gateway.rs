//! What all sandboxes share: the certificate authority, the dialer and the operator's settings.
//!
//! The server also makes its own requests here, to addresses that users have supplied. They pass
//! the same address guard as a guest's.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::{Request, Response};
use tokio_rustls::TlsConnector;

use crate::client::{self, Client, MAX_REPLY, PlainHttp};
use crate::dial::Dialer;
use crate::policy::CompiledPolicy;
use crate::secrets::ActiveSecret;
use crate::{
    Authority, EgressConfig, Error, Groups, Host, Io, Limits, Network, Policy, RequestError,
    Routes, Rule, Secret, parse_roots,
};

const SEND_TIMEOUT: Duration = Duration::from_secs(30);

/// The operator's settings.
#[derive(Default)]
pub struct Settings {
    pub routes: Routes,
    pub groups: Groups,
    /// Hosts that [`Policy::inspect`] leaves alone in every sandbox.
    pub exempt: Vec<Rule>,
    pub limits: Limits,
}

pub struct Gateway {
    pub(crate) authority: Authority,
    pub(crate) dialer: Arc<Dialer>,
    /// A TLS client that trusts the gateway's root too, for requests through a sandbox's egress.
    pub(crate) guest_tls: TlsConnector,
    pub(crate) limits: Limits,
    client: Client,
    groups: Groups,
    exempt: Vec<Rule>,
}

impl Gateway {
    pub fn new(
        settings: Settings,
        authority: Authority,
        network: Arc<dyn Network>,
    ) -> Result<Self, Error> {
        let dialer = Arc::new(Dialer::new(settings.routes, network)?);
        let own_roots = parse_roots(authority.certificate_pem().as_bytes())?;
        Ok(Self {
            authority,
            guest_tls: dialer.connector_also_trusting(own_roots)?,
            client: Client::new(dialer.clone()),
            dialer,
            limits: settings.limits,
            groups: settings.groups,
            exempt: settings.exempt,
        })
    }

    /// The root certificate that guests must trust.
    pub fn ca_pem(&self) -> &str {
        self.authority.certificate_pem()
    }

    /// The hash of the leaves' key, for a client that takes a hash more readily than a root.
    pub fn leaf_pin(&self) -> Vec<u8> {
        self.authority.leaf_pin()
    }

    pub fn groups(&self) -> &Groups {
        &self.groups
    }

    /// Prepares a sandbox's policy and secrets for use on its connections.
    pub async fn compile_config(&self, policy: &Policy, secrets: Vec<Secret>) -> EgressConfig {
        let mut secret_hosts = Vec::new();
        for secret in &secrets {
            // A fenced secret opens no host: the policy names the paths that it is for.
            if secret.fence.is_none() {
                secret_hosts.extend_from_slice(&secret.hosts);
            }
        }
        let policy = CompiledPolicy::new(policy, &secret_hosts, &self.exempt, &self.groups).await;
        let secrets = secrets.into_iter().map(ActiveSecret::new).collect();
        EgressConfig { policy, secrets }
    }

    /// Whether a sandbox with no secret could meet the gateway's certificates on a connection that
    /// is allowed.
    pub fn may_inspect(&self, policy: &Policy) -> bool {
        policy.inspect
            || !policy.headers.is_empty()
            || policy.rules().any(Rule::is_for_requests)
            || self.dialer.maps_any_http()
    }

    /// Sends a request as [`Gateway::open`] does, and reads the whole reply. The reply may have up
    /// to 8 MiB, and take up to 30 seconds.
    pub async fn send(&self, request: Request<Vec<u8>>) -> Result<Response<Bytes>, RequestError> {
        let sent = tokio::time::timeout(SEND_TIMEOUT, self.send_and_read(request)).await;
        sent.unwrap_or(Err(RequestError::TimedOut))
    }

    async fn send_and_read(
        &self,
        request: Request<Vec<u8>>,
    ) -> Result<Response<Bytes>, RequestError> {
        let (head, body) = self.open(request).await?.into_parts();
        let body = Limited::new(body, MAX_REPLY).collect().await;
        let body = body.map_err(|_| RequestError::Truncated)?;
        Ok(Response::from_parts(head, body.to_bytes()))
    }

    /// Sends a request over verified TLS, and returns the reply as a stream. It has no time limit,
    /// and follows no redirect.
    ///
    /// Even an `http` URL gets TLS, unless the operator has mapped its host to plain HTTP.
    pub async fn open(
        &self,
        request: Request<Vec<u8>>,
    ) -> Result<Response<Incoming>, RequestError> {
        self.client.request(request, PlainHttp::OnlyIfMapped).await
    }

    /// Sends a request as [`Gateway::open`] does, except that an `http` URL is sent in the clear.
    /// The request must hold no secret.
    pub async fn open_allowing_http(
        &self,
        request: Request<Vec<u8>>,
    ) -> Result<Response<Incoming>, RequestError> {
        self.client.request(request, PlainHttp::Allowed).await
    }

    /// Opens a connection for a protocol that is not HTTP.
    pub async fn dial(&self, host: &Host, port: u16) -> Result<Box<dyn Io>, RequestError> {
        client::dial(&self.dialer, host, port).await
    }

    /// Starts TLS on a connection from [`Gateway::dial`], verified against `host`.
    pub async fn secure(
        &self,
        socket: Box<dyn Io>,
        host: &Host,
    ) -> Result<Box<dyn Io>, RequestError> {
        match self.dialer.secure(socket, host, Vec::new()).await {
            Ok(socket) => Ok(Box::new(socket)),
            Err(error) => Err(RequestError::Tls(format!(
                "TLS with {host} failed: {error}"
            ))),
        }
    }
}
