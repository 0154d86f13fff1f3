//! A request to forget something, as it is stored and carried out.
//!
//! The request is stored first and removed last, so a crash or an outage only delays it.

use std::collections::BTreeSet;
use std::sync::Arc;

use fs_err as fs;
use serde::{Deserialize, Serialize};

use super::Memory;
use crate::erase::{FileVersion, Pass, Plan, rewrite_history};
use crate::error::Result;

/// What an owner asks to have forgotten. A stored format: add fields with defaults, and change
/// none.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Forget {
    /// The files and folders that go whole.
    pub paths: Vec<String>,
    /// The texts that are replaced wherever they stand.
    pub texts: Vec<String>,
}

/// A checked request, and how far it has been carried out. A stored format, like [`Forget`].
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Intent {
    #[serde(rename = "what")]
    pub request: Forget,
    /// The versions that the request's files had under earlier names.
    #[serde(rename = "earlier")]
    pub earlier_versions: BTreeSet<FileVersion>,
    #[serde(rename = "is_gone_here")]
    pub is_done_on_host: bool,
}

impl Intent {
    pub fn plan(&self) -> Plan {
        let Forget { paths, texts } = &self.request;
        Plan::new(texts, paths, &self.earlier_versions)
    }

    /// Adds what another request is to forget.
    pub fn absorb(&mut self, other: Self) {
        self.request.paths.extend(other.request.paths);
        self.request.texts.extend(other.request.texts);
        self.earlier_versions.extend(other.earlier_versions);
    }
}

impl Memory {
    pub(super) fn stored_intent(&self) -> Result<Option<Intent>> {
        if !self.is_forgetting() {
            return Ok(None);
        }
        let json = fs::read(self.intent_file())?;
        Ok(Some(serde_json::from_slice(&json)?))
    }

    pub(super) fn store_intent(&self, intent: &Intent) -> Result<()> {
        let json = serde_json::to_vec(intent)?;
        dormouse_base::write_private(&self.intent_file(), &json)?;
        Ok(())
    }

    /// Carries out the part of the stored request that is on this server, unless that is done.
    /// Returns the request's plan, if there is a request. The caller holds the storage lock.
    pub(super) async fn forget_on_host(&self) -> Result<Option<Arc<Plan>>> {
        let Some(mut intent) = self.stored_intent()? else {
            return Ok(None);
        };
        let plan = Arc::new(intent.plan());
        if intent.is_done_on_host {
            return Ok(Some(plan));
        }

        let _derive = self.derive_lock.lock().await;
        let in_history = rewrite_history(&self.repository, plan.clone()).await?;
        self.remove_index().await?;
        let in_unsaved = self.erase_in_unsaved(&plan, Pass::Apply).await?;
        let in_observations = self.erase_in_unsent(&plan, Pass::Apply).await?;
        intent.is_done_on_host = true;
        self.store_intent(&intent)?;

        tracing::info!(
            memory = %self.id,
            user = %self.owner,
            paths = intent.request.paths.len(),
            texts = intent.request.texts.len(),
            in_history = in_history.places(),
            in_unsaved = in_unsaved.places(),
            in_observations = in_observations.places(),
            "forgotten on this server"
        );
        Ok(Some(plan))
    }

    /// Forgets in the storage's observations, and removes the stored request. The mirror must have
    /// been replaced first.
    pub(super) async fn finish_forgetting(&self, plan: &Arc<Plan>) -> Result<()> {
        let in_observations = self.erase_in_sent(plan, Pass::Apply).await?;
        fs::remove_file(self.intent_file())?;
        tracing::info!(
            memory = %self.id,
            user = %self.owner,
            in_observations = in_observations.places(),
            "forgotten in the storage"
        );
        Ok(())
    }
}
