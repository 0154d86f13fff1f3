//! Tells the gateway what a sandbox may reach, and with which secrets.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use dormouse_gateway::{
    EgressConfig, EgressConfigError, EgressGrant, Io, Policy, PushGuard, Rule, SandboxEgress,
    Secret,
};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::Sandbox;
use super::services::{GuestConnection, HostService};
use crate::error::Error;
use crate::spec::ForgeGrant;

/// A program that retries meets the same trouble many times. The owner hears of it once in this
/// long.
const REPORT_INTERVAL: Duration = Duration::from_secs(20);
/// How many different troubles the owner hears of in one [`REPORT_INTERVAL`].
const MAX_REPORTS: usize = 8;

impl Sandbox {
    /// The sandbox's way out, for the host to use in its name. Using it wakes nothing, and leads
    /// to none of the server's own services.
    pub fn egress(self: &Arc<Self>) -> Arc<SandboxEgress> {
        SandboxGrant::new(self.clone()).into_egress()
    }

    /// The way out for the guest's own connections.
    pub(crate) fn guest_egress(self: &Arc<Self>) -> Arc<SandboxEgress> {
        let mut grant = SandboxGrant::new(self.clone());
        grant.has_services = !self.spec.image.offline;
        grant.into_egress()
    }

    /// Reads the policy, and unseals the secrets that go with it.
    async fn read_config(&self) -> Result<EgressConfig, Error> {
        let shared = &self.shared;
        if self.spec.image.offline {
            return Ok(shared
                .gateway
                .compile_config(&Policy::default(), Vec::new())
                .await);
        }

        let mut secrets = Vec::new();
        for secret in self.secrets().await? {
            secrets.push(shared.secrets.for_gateway(&secret)?);
        }
        if let Some(grant) = &self.spec.forge {
            secrets.push(self.forge_secret(grant).await?);
        }
        let mut policy = self.policy();
        let in_headers = shared
            .secrets
            .resolve_header_rules(&self.owner, &mut policy.headers)
            .await?;
        secrets.extend(in_headers);
        Ok(shared.gateway.compile_config(&policy, secrets).await)
    }

    async fn forge_secret(&self, grant: &ForgeGrant) -> Result<Secret, Error> {
        let store = &self.shared.store;
        let token = store.sealed_value(&self.owner, &grant.token).await?;
        Ok(Secret {
            name: grant.token.clone(),
            hosts: grant.fence.hosts(),
            placeholder: grant.placeholder.clone(),
            // With the forge disconnected there is no token, and the fence must still stand.
            value: token.unwrap_or_else(|| grant.placeholder.clone().into()),
            in_query: false,
            fence: Some(grant.fence.clone()),
        })
    }
}

/// A guest's grant lasts as long as its link, so a sleeping sandbox keeps no secret in memory.
struct SandboxGrant {
    sandbox: Arc<Sandbox>,
    cache: tokio::sync::Mutex<ConfigCache>,
    /// Whether the grant leads to the server's own services.
    has_services: bool,
    reported_troubles: RecentReports,
    reported_rules: RecentReports,
}

struct ConfigCache {
    changes: watch::Receiver<()>,
    config: Option<Arc<EgressConfig>>,
}

/// What the owner has been told lately, and when.
#[derive(Default)]
struct RecentReports(Mutex<HashMap<String, Instant>>);

impl RecentReports {
    /// Records `text`, and returns whether the owner should be told of it.
    fn admit(&self, text: String) -> bool {
        let mut recent = self.0.lock();
        recent.retain(|_, reported_at| reported_at.elapsed() < REPORT_INTERVAL);
        if recent.len() >= MAX_REPORTS || recent.contains_key(&text) {
            return false;
        }
        recent.insert(text, Instant::now());
        true
    }

    fn clear(&self) {
        self.0.lock().clear();
    }
}

impl SandboxGrant {
    fn new(sandbox: Arc<Sandbox>) -> Self {
        let cache = ConfigCache {
            changes: sandbox.policy_changes(),
            config: None,
        };
        Self {
            sandbox,
            cache: tokio::sync::Mutex::new(cache),
            has_services: false,
            reported_troubles: RecentReports::default(),
            reported_rules: RecentReports::default(),
        }
    }

    fn into_egress(self) -> Arc<SandboxEgress> {
        let gateway = self.sandbox.shared.gateway.clone();
        let audit = self.sandbox.audit.clone();
        SandboxEgress::new(gateway, Arc::new(self), audit)
    }
}

#[async_trait]
impl EgressGrant for SandboxGrant {
    fn name(&self) -> &str {
        self.sandbox.name_or_id()
    }

    async fn egress_config(&self) -> Result<Arc<EgressConfig>, EgressConfigError> {
        let mut cache = self.cache.lock().await;
        let has_changed = cache.changes.borrow_and_update().has_changed();
        if has_changed {
            cache.config = None;
            self.reported_rules.clear();
        }
        if let Some(config) = &cache.config {
            return Ok(config.clone());
        }

        let config = match self.sandbox.read_config().await {
            Ok(config) => Arc::new(config),
            Err(error) => return Err(EgressConfigError(Box::new(error))),
        };
        cache.config = Some(config.clone());
        Ok(config)
    }

    fn changes(&self) -> watch::Receiver<()> {
        self.sandbox.policy_changes()
    }

    fn report(&self, trouble: String) {
        if self.reported_troubles.admit(trouble.clone()) {
            let sandbox = self.sandbox.clone();
            tokio::spawn(async move { sandbox.shared.observer.notice(&sandbox.id, trouble).await });
        }
    }

    async fn wants(&self, rule: Rule) {
        if self.sandbox.spec.image.offline || !self.reported_rules.admit(rule.to_string()) {
            return;
        }
        // This is a task because the guest may hang up, and the question must still be stored.
        let sandbox = self.sandbox.clone();
        let task = tokio::spawn(async move { sandbox.shared.observer.wants(&sandbox, rule).await });
        let _ = task.await;
    }

    fn used_once(&self, rule: &Rule) {
        self.sandbox.policy.mark_spent(rule);
    }

    fn push_guard(&self) -> Option<Box<dyn PushGuard + '_>> {
        self.sandbox.shared.observer.push_guard(&self.sandbox)
    }

    fn has_service(&self, host: &str) -> bool {
        self.has_services && HostService::at(host, &self.sandbox.spec).is_some()
    }

    async fn serve(&self, host: &str, guest: Box<dyn Io>) {
        let sandbox = &self.sandbox;
        let Some(service) = HostService::at(host, &sandbox.spec) else {
            return;
        };
        if service != HostService::Tools {
            sandbox.honour_backup_claim().await;
        }
        let (connection, served) = GuestConnection::new(sandbox.clone(), service, guest);
        // Without a listener the connection is dropped, and the guest tries again.
        let _ = sandbox.shared.guest_connections.send(connection);
        let _ = served.await;
    }
}
