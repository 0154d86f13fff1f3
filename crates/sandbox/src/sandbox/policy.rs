//! A sandbox's policy, which can change at any time. A change is stored before it counts.

use std::sync::{Mutex, MutexGuard, PoisonError};

use dormouse_gateway::{Policy, Rule};
use dormouse_store::Transaction;
use tokio::sync::watch;

use crate::{Error, Sandbox, Sandboxes, Spec};

pub(crate) struct Rules {
    current: Mutex<Current>,
    drafting: tokio::sync::Mutex<()>,
    /// Changes with the policy, and with the owner's secrets.
    pub changed: watch::Sender<()>,
}

struct Current {
    policy: Policy,
    /// Those of its one-time rules that have been used.
    spent: Vec<Rule>,
}

impl Rules {
    pub fn new(policy: Policy) -> Self {
        let current = Mutex::new(Current {
            policy,
            spent: Vec::new(),
        });
        Self {
            current,
            drafting: Default::default(),
            changed: watch::Sender::new(()),
        }
    }

    fn current(&self) -> MutexGuard<'_, Current> {
        self.current.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn note_use(&self, rule: &Rule) {
        let Current { policy, spent } = &mut *self.current();
        if policy.once.contains(rule) && !spent.contains(rule) {
            spent.push(rule.clone());
        }
    }
}

/// A copy of the policy to change. There is one at a time; take it before any transaction.
pub struct Draft<'a> {
    pub policy: Policy,
    sandbox: &'a Sandbox,
    _alone: tokio::sync::MutexGuard<'a, ()>,
}

impl Draft<'_> {
    pub async fn save(self) -> Result<Policy, Error> {
        let tx = self.sandbox.shared.store.begin().await?;
        self.save_with(tx).await
    }

    /// Commits `tx`, so that the caller's own records change with the policy or not at all.
    pub async fn save_with(self, mut tx: Transaction) -> Result<Policy, Error> {
        let Self {
            policy,
            sandbox,
            _alone,
        } = self;
        Spec::check_policy(&policy).and_then(|()| sandbox.spec.image.check_reach(&policy))?;
        tx.set_sandbox_spec(
            &sandbox.id,
            &Spec {
                policy: policy.clone(),
                lifetime: sandbox.lifetime(),
                ..sandbox.spec.clone()
            },
        )
        .await?;
        tx.commit().await?;
        let mut current = sandbox.rules.current();
        current.spent.retain(|rule| policy.once.contains(rule));
        current.policy = policy.clone();
        sandbox.rules.changed.send_replace(());
        Ok(policy)
    }
}

impl Sandbox {
    pub fn policy(&self) -> Policy {
        self.rules.current().policy.clone()
    }

    /// Changes whenever the policy may have.
    pub fn policy_changes(&self) -> watch::Receiver<()> {
        self.rules.changed.subscribe()
    }

    pub async fn draft_policy(&self) -> Draft<'_> {
        let _alone = self.rules.drafting.lock().await;
        Draft {
            policy: self.policy(),
            sandbox: self,
            _alone,
        }
    }

    /// Takes back the one-time rules that have been used.
    pub async fn end_spent_grants(&self) -> Result<(), Error> {
        let spent = self.rules.current().spent.clone();
        if spent.is_empty() {
            return Ok(());
        }
        let mut draft = self.draft_policy().await;
        draft.policy.once.retain(|rule| !spent.contains(rule));
        draft.save().await.map(drop)
    }

    pub(crate) fn may_be_inspected(&self) -> bool {
        !self.spec.secrets.is_empty()
            || self
                .shared
                .gateway
                .may_inspect(&self.rules.current().policy)
    }
}

impl Sandboxes {
    /// Call it after a change of one of the owner's secrets. Their next requests then have it.
    pub fn secrets_changed(&self, owner: &str) {
        self.list(owner)
            .iter()
            .for_each(|sandbox| sandbox.rules.changed.send_replace(()));
    }
}
