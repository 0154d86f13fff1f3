//! A sandbox's network policy, which can change at any time. A change is stored before it counts.

use dormouse_gateway::{Policy, Rule};
use dormouse_store::Transaction;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::Sandbox;
use crate::error::Error;
use crate::spec::Spec;

pub struct PolicyState {
    current: Mutex<Current>,
    /// Held by the one [`PolicyDraft`].
    drafting: tokio::sync::Mutex<()>,
    /// Signalled when the policy changes, and when one of the owner's secrets does.
    changes: watch::Sender<()>,
}

struct Current {
    policy: Policy,
    /// Those of the policy's one-time rules that have been used.
    spent: Vec<Rule>,
}

impl PolicyState {
    pub fn new(policy: Policy) -> Self {
        let current = Current {
            policy,
            spent: Vec::new(),
        };
        Self {
            current: Mutex::new(current),
            drafting: tokio::sync::Mutex::default(),
            changes: watch::Sender::new(()),
        }
    }

    /// Records that a connection has used a one-time rule.
    pub fn mark_spent(&self, rule: &Rule) {
        let mut current = self.current.lock();
        if current.policy.once.contains(rule) && !current.spent.contains(rule) {
            current.spent.push(rule.clone());
        }
    }

    fn replace(&self, policy: Policy) {
        let mut current = self.current.lock();
        current.spent.retain(|rule| policy.once.contains(rule));
        current.policy = policy;
        self.changes.send_replace(());
    }
}

/// A copy of a sandbox's policy, to be changed and saved. A sandbox has one draft at a time, so
/// take it before beginning a transaction.
pub struct PolicyDraft<'a> {
    pub policy: Policy,
    sandbox: &'a Sandbox,
    _drafting: tokio::sync::MutexGuard<'a, ()>,
}

impl PolicyDraft<'_> {
    /// Stores the policy, and puts it into force.
    pub async fn save(self) -> Result<Policy, Error> {
        let tx = self.sandbox.shared.store.begin().await?;
        self.save_with(tx).await
    }

    /// Saves the policy in `tx` and commits that, so that the caller's own records change with
    /// the policy or not at all.
    pub async fn save_with(self, mut tx: Transaction) -> Result<Policy, Error> {
        let Self {
            policy,
            sandbox,
            _drafting,
        } = self;
        Spec::check_policy(&policy)?;
        sandbox.spec.image.check_reach(&policy)?;

        let spec = Spec {
            policy: policy.clone(),
            lifetime: sandbox.lifetime(),
            ..sandbox.spec.clone()
        };
        tx.set_sandbox_spec(&sandbox.id, &spec).await?;
        tx.commit().await?;
        sandbox.policy.replace(spec.policy);
        Ok(policy)
    }
}

impl Sandbox {
    pub fn policy(&self) -> Policy {
        self.policy.current.lock().policy.clone()
    }

    /// A channel that changes whenever the policy may have.
    pub fn policy_changes(&self) -> watch::Receiver<()> {
        self.policy.changes.subscribe()
    }

    /// Makes the gateway read the sandbox's secrets again before its next request.
    pub(crate) fn reload_secrets(&self) {
        self.policy.changes.send_replace(());
    }

    /// Waits until there is no other draft, and begins one.
    pub async fn draft_policy(&self) -> PolicyDraft<'_> {
        let drafting = self.policy.drafting.lock().await;
        PolicyDraft {
            policy: self.policy(),
            sandbox: self,
            _drafting: drafting,
        }
    }

    /// Takes back the one-time rules that have been used.
    pub async fn end_spent_grants(&self) -> Result<(), Error> {
        let spent = self.policy.current.lock().spent.clone();
        if spent.is_empty() {
            return Ok(());
        }
        let mut draft = self.draft_policy().await;
        draft.policy.once.retain(|rule| !spent.contains(rule));
        draft.save().await?;
        Ok(())
    }

    /// Whether the gateway may end the TLS of some of the sandbox's connections.
    pub(super) fn may_be_inspected(&self) -> bool {
        if !self.spec.secrets.is_empty() {
            return true;
        }
        let current = self.policy.current.lock();
        self.shared.gateway.may_inspect(&current.policy)
    }
}
