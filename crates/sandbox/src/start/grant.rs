//! What a start command may reach while its template's snapshot is being made.

use std::sync::Arc;

use async_trait::async_trait;
use dormouse_gateway::{EgressConfig, EgressConfigError, EgressGrant, Gateway, Policy, Rule};
use tokio::sync::watch;

use crate::spec::Image;

/// Allows any public host, as the template's build did, and gives no secret. There is no sandbox
/// yet, and so no owner to ask or to tell.
pub struct TemplateGrant {
    config: Arc<EgressConfig>,
    /// Nothing is ever sent on this channel, since the policy does not change.
    changes: watch::Sender<()>,
}

impl TemplateGrant {
    pub async fn new(gateway: &Gateway, image: &Image) -> Self {
        let policy = if image.offline {
            Policy::default()
        } else {
            Policy::open()
        };
        Self {
            config: Arc::new(gateway.compile_config(&policy, Vec::new()).await),
            changes: watch::Sender::new(()),
        }
    }
}

#[async_trait]
impl EgressGrant for TemplateGrant {
    fn name(&self) -> &str {
        "template"
    }

    async fn egress_config(&self) -> Result<Arc<EgressConfig>, EgressConfigError> {
        Ok(self.config.clone())
    }

    fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    fn report(&self, _: String) {}

    async fn wants(&self, _: Rule) {}

    fn used_once(&self, _: &Rule) {}
}
