//! Chooses the best driver that passes its trial, and remembers which have passed.

use std::sync::Arc;
use std::time::Duration;

use dormouse_vmm::{Driver, SaveRam};

use super::trial::{self, Verdict};
use super::{BootFiles, Candidate, Platform};
use crate::error::Error;
use crate::scratch::Scratch;

/// The least timeout for a driver that has passed before, in another version. A busy host must
/// not cost such a driver its place.
const PROVEN_DRIVER_TIMEOUT: Duration = Duration::from_secs(120);
/// The kind of the cache's notes of trials that were passed.
const PASSED: &str = "passed-trial";

impl Platform {
    /// Returns the first candidate that works, or else the fallback. Each failed trial adds a
    /// line to `rejected`.
    pub(super) async fn choose_driver(
        &self,
        boot_files: &BootFiles,
        rejected: &mut Vec<String>,
    ) -> Result<Arc<dyn Driver>, Error> {
        let scratch = self.open_trial_scratch().await?;
        for candidate in &self.candidates {
            let mut driver = candidate.driver.clone();
            loop {
                let name = driver.name();
                let verdict = self
                    .try_driver(candidate, &*driver, boot_files, &scratch)
                    .await?;
                match verdict {
                    Verdict::Works => return Ok(driver),
                    // The driver gets a second trial, in which it saves all RAM.
                    Verdict::CannotSnapshot(reason) if driver.saves() == SaveRam::Changed => {
                        rejected.push(format!(
                            "{name} on KVM failed its trial of saving only changed RAM: {reason}"
                        ));
                        driver = driver.saving(SaveRam::Full);
                    }
                    Verdict::CannotBoot(reason) | Verdict::CannotSnapshot(reason) => {
                        rejected.push(format!("{name} on KVM failed its trial: {reason}"));
                        break;
                    }
                }
            }
        }
        Ok(self.fallback.clone())
    }

    /// Runs a driver's trial, unless the cache says that it has passed the same one before.
    async fn try_driver(
        &self,
        candidate: &Candidate,
        driver: &dyn Driver,
        boot_files: &BootFiles,
        scratch: &Scratch,
    ) -> Result<Verdict, Error> {
        let mut key = format!("{} saving {:?}", candidate.version, driver.saves());
        if self.has_lean_kernel() {
            key.push_str(" on the lean kernel");
        }
        if self.has_passed(&key) {
            return Ok(Verdict::Works);
        }

        let timeout = if self.has_passed(driver.name()) {
            candidate.timeout.max(PROVEN_DRIVER_TIMEOUT)
        } else {
            candidate.timeout
        };
        let machine = self.minimal_machine(boot_files);
        let verdict = trial::run(driver, &machine, scratch, timeout).await?;

        // A failure is never remembered, since its cause may be gone by the next start.
        if verdict == Verdict::Works {
            self.remember_pass(&key);
            self.remember_pass(driver.name());
        }
        Ok(verdict)
    }

    fn has_passed(&self, key: &str) -> bool {
        self.cache.recall(PASSED, key).is_some()
    }

    fn remember_pass(&self, key: &str) {
        if let Err(error) = self.cache.remember(PASSED, key, "") {
            tracing::warn!(%error, "a passed trial cannot be noted, and will be run again");
        }
    }
}
