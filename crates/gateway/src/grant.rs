//! What the gateway knows of a sandbox. The crate that owns sandboxes implements [`EgressGrant`].

use std::sync::Arc;

use async_trait::async_trait;
use tokio::sync::watch;

use crate::policy::CompiledPolicy;
use crate::secrets::ActiveSecret;
use crate::{Host, Io, PushGuard, Rule};

/// One sandbox, as the gateway sees it.
#[async_trait]
pub trait EgressGrant: Send + Sync {
    /// The name by which the sandbox's owner refers to it in a command.
    fn name(&self) -> &str;

    /// The sandbox's current policy and secrets. They are read at each request, so a change counts
    /// at once.
    async fn egress_config(&self) -> Result<Arc<EgressConfig>, EgressConfigError>;

    /// A channel that changes whenever the policy or the secrets may have changed.
    fn changes(&self) -> watch::Receiver<()>;

    /// Tells the owner that a request with a secret went wrong upstream. Programs often hide that.
    fn report(&self, trouble: String);

    /// Says that something was refused which `rule` would have allowed. The guest hears of the
    /// refusal once this has returned.
    async fn wants(&self, rule: Rule);

    /// Says that a connection is making use of `rule`, which is one of [`crate::Policy::once`].
    fn used_once(&self, rule: &Rule);

    /// The guard that decides about pushes and pull requests. Without one, all are refused.
    fn push_guard(&self) -> Option<Box<dyn PushGuard + '_>> {
        None
    }

    /// Whether `host` names one of the server's own services, to which no policy applies.
    fn has_service(&self, _host: &str) -> bool {
        false
    }

    /// Serves a connection to one of the server's own services, until the connection ends.
    async fn serve(&self, _host: &str, _guest: Box<dyn Io>) {}
}

/// A sandbox's policy or secrets cannot be read. This holds the [`EgressGrant`]'s own error, whose
/// text the guest is shown.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct EgressConfigError(pub Box<dyn std::error::Error + Send + Sync>);

/// A sandbox's policy and secrets at one moment. [`crate::Gateway::compile_config`] makes it.
pub struct EgressConfig {
    pub(crate) policy: CompiledPolicy,
    pub(crate) secrets: Vec<ActiveSecret>,
}

impl EgressConfig {
    /// The secrets that may be sent to `host`.
    pub(crate) fn secrets_for<'a>(
        &'a self,
        host: &'a Host,
    ) -> impl Iterator<Item = &'a ActiveSecret> {
        self.secrets.iter().filter(|secret| secret.is_for(host))
    }
}
