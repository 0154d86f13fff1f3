//! Hands a guest's outbound connections to the gateway, with the grant of the sandbox whose link they came by.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use dormouse_gateway::{Grant, Io, Outlet, PushGuard, Rule, Secret, Terms};
use dormouse_link::Link;
use dormouse_link::message::{self, Dial};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::{Error, ForgeGrant, HostService, Sandbox, services};

const MAX_DIAL: usize = 1024;
/// A program that retries meets the same trouble many times; its owner hears of it once in this long.
const REPEAT_AFTER: Duration = Duration::from_secs(20);
/// And of so many different ones.
const MAX_TOLD: usize = 8;

/// It lasts as long as the link, so a sleeping sandbox keeps no secret in memory.
struct SandboxGrant {
    sandbox: Arc<Sandbox>,
    terms: tokio::sync::Mutex<(watch::Receiver<()>, Option<Arc<Terms>>)>,
    has_services: bool,
    troubles: Told,
    wants: Told,
}

#[derive(Default)]
struct Told(Mutex<HashMap<String, Instant>>);

impl Told {
    fn lately(&self) -> MutexGuard<'_, HashMap<String, Instant>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn is_news(&self, text: String) -> bool {
        let mut lately = self.lately();
        lately.retain(|_, when| when.elapsed() < REPEAT_AFTER);
        lately.len() < MAX_TOLD
            && !lately.contains_key(&text)
            && lately.insert(text, Instant::now()).is_none()
    }
}

impl Sandbox {
    /// Its way out, for the host to use in its name. That wakes nothing, and leads to none of our own services.
    pub fn outlet(self: &Arc<Self>) -> Arc<Outlet> {
        self.outlet_with(false)
    }

    fn outlet_with(self: &Arc<Self>, has_services: bool) -> Arc<Outlet> {
        let (sandbox, terms) = (self.clone(), (self.rules.changed.subscribe(), None).into());
        let grant = SandboxGrant {
            sandbox,
            terms,
            has_services,
            troubles: Told::default(),
            wants: Told::default(),
        };
        Outlet::new(
            self.shared.gateway.clone(),
            Arc::new(grant),
            self.audit.clone(),
        )
    }
}

/// Returns only when the link has ended.
pub async fn serve(sandbox: Arc<Sandbox>, link: Link) -> String {
    carry(sandbox.outlet_with(!sandbox.spec.image.offline), link).await
}

pub async fn carry(outlet: Arc<Outlet>, link: Link) -> String {
    let mut connections = JoinSet::new();
    while let Some(mut stream) = link.accept().await {
        while connections.try_join_next().is_some() {}
        let outlet = outlet.clone();
        connections.spawn(async move {
            let Dial { host, port } = message::receive_within(&mut stream, MAX_DIAL).await?;
            outlet.serve(&host, port, stream).await
        });
    }
    "its link has ended".into()
}

impl SandboxGrant {
    async fn read_terms(&self) -> Result<Terms, Error> {
        let shared = &self.sandbox.shared;
        if self.sandbox.spec.image.offline {
            return Ok(shared.gateway.terms(&Default::default(), Vec::new()).await);
        }
        let mut secrets = Vec::new();
        for secret in self.sandbox.secrets().await? {
            secrets.push(shared.secrets.for_gateway(&secret)?);
        }
        if let Some(ForgeGrant {
            token: name,
            placeholder,
            fence,
        }) = self.sandbox.spec.forge.clone()
        {
            // With its forge disconnected, the fence still stands.
            let value = shared
                .store
                .sealed_value(&self.sandbox.owner, &name)
                .await?;
            let value = value.unwrap_or_else(|| placeholder.clone().into());
            secrets.push(Secret {
                name,
                hosts: fence.hosts(),
                placeholder,
                value,
                in_query: false,
                fence: Some(fence),
            });
        }
        let mut policy = self.sandbox.policy();
        let owner = &self.sandbox.owner;
        secrets.extend(
            shared
                .secrets
                .resolve_header_rules(owner, &mut policy.headers)
                .await?,
        );
        Ok(shared.gateway.terms(&policy, secrets).await)
    }
}

#[async_trait]
impl Grant for SandboxGrant {
    fn name(&self) -> &str {
        self.sandbox.name.as_deref().unwrap_or(&self.sandbox.id)
    }

    async fn terms(&self) -> Result<Arc<Terms>, String> {
        let (changes, terms) = &mut *self.terms.lock().await;
        if changes.borrow_and_update().has_changed() {
            *terms = None;
            self.wants.lately().clear();
        }
        match terms {
            Some(terms) => Ok(terms.clone()),
            None => Ok(terms
                .insert(
                    self.read_terms()
                        .await
                        .map_err(|error| error.to_string())?
                        .into(),
                )
                .clone()),
        }
    }

    fn changes(&self) -> watch::Receiver<()> {
        self.sandbox.rules.changed.subscribe()
    }

    fn report(&self, trouble: String) {
        if self.troubles.is_news(trouble.clone()) {
            let sandbox = self.sandbox.clone();
            tokio::spawn(async move { sandbox.shared.observer.notice(&sandbox.id, trouble).await });
        }
    }

    async fn wants(&self, rule: Rule) {
        if !self.sandbox.spec.image.offline && self.wants.is_news(rule.to_string()) {
            let sandbox = self.sandbox.clone();
            // The guest may hang up, and the question must be stored all the same.
            let _ =
                tokio::spawn(async move { sandbox.shared.observer.wants(&sandbox, rule).await })
                    .await;
        }
    }

    fn used_once(&self, rule: &Rule) {
        self.sandbox.rules.note_use(rule);
    }

    fn push_guard(&self) -> Option<Box<dyn PushGuard + '_>> {
        self.sandbox.shared.observer.push_guard(&self.sandbox)
    }

    fn has_service(&self, host: &str) -> bool {
        self.has_services && HostService::at(host, &self.sandbox.spec).is_some()
    }

    async fn serve(&self, host: &str, guest: Box<dyn Io>) {
        let Some(service) = HostService::at(host, &self.sandbox.spec) else {
            return;
        };
        if service != HostService::Tools {
            self.sandbox.settle_claim().await;
        }
        services::hand_over(&self.sandbox, service, guest).await;
    }
}
