//! Runs one step on a lease: attempts it, gets from the user whatever it turns out to need, and
//! attempts it again.

use std::time::Duration;

use dormouse_api::browser::Access;
use dormouse_base::now;

use crate::actions::{Action, Step};
use crate::attempt::{Answers, Attempt, OneTimeCode};
use crate::client::{Client, Outcome, require_approval};
use crate::grants::{GrantStore, Grants};
use crate::lease::Lease;
use crate::page::Tab;
use crate::prompt::{CodeSource, Prompt};
use crate::vault::Vault;
use crate::{Error, Result};

const MAX_ATTEMPTS: usize = 8;
const MAX_TIMEOUT_SECONDS: u64 = 300;
/// The greatest age of a mailed code.
const MAX_MAIL_AGE_MS: i64 = 600_000;
/// How far the mail server's clock may be behind ours.
const MAIL_CLOCK_SKEW_MS: i64 = 30_000;

pub struct StepRunner<'a> {
    pub lease: &'a Lease,
    pub client: &'a dyn Client,
    pub vault: &'a Vault,
    pub grants: &'a GrantStore,
}

impl StepRunner<'_> {
    pub async fn run(&self, step: &Step) -> Result<Outcome> {
        if let Action::HandOver { reason } = &step.action {
            return self.lease.request_takeover(self.client, reason).await;
        }

        let takeovers_before = self.lease.finished_takeovers();
        let mut answers = Answers::default();
        for _ in 0..MAX_ATTEMPTS {
            let mut attempt = self.begin_attempt(step, takeovers_before, &answers).await?;
            let prompt = match attempt.perform(step).await {
                Err(Error::NeedsUser(prompt)) => prompt,
                result => return attempt.report(result).await,
            };
            // The lease is unlocked while the user is asked.
            drop(attempt);

            tokio::select! {
                answered = self.ask_user(*prompt, &mut answers) => answered?,
                control = self.lease.wait_until(|control| control.released.is_some()) => {
                    control.check_running(&self.lease.id)?;
                }
            }
        }
        Err(Error::Page(
            "the page kept changing while the user was asked, so nothing was done".into(),
        ))
    }

    /// Locks the lease, and reads the grants and the current tab afresh.
    async fn begin_attempt<'a>(
        &'a self,
        step: &Step,
        takeovers_before: u64,
        answers: &'a Answers,
    ) -> Result<Attempt<'a>> {
        let context = self.lease.lock_for_step().await?;
        let has_user_intervened = self.lease.finished_takeovers() != takeovers_before;
        if has_user_intervened && step.action.access() == Access::Act {
            return Err(Error::Conflict(
                "that was not done, since the user had taken over; they are done, so look at the \
                 page again"
                    .into(),
            ));
        }

        let stored = self.grants.list(self.client.principal()).await?;
        let agent = self.client.agent();
        let grants = agent.map(|agent| Grants::new(&agent.name, stored, &context.grants));

        let chromium = &self.lease.chromium;
        let timeout = match step.timeout {
            Some(seconds) => Duration::from_secs(seconds.clamp(1, MAX_TIMEOUT_SECONDS)),
            None => chromium.default_timeout(),
        };
        let tab = Tab::current(chromium, timeout).await?;
        Ok(Attempt {
            client: self.client,
            vault: self.vault,
            answers,
            context,
            tab,
            grants,
        })
    }

    /// Gets what an attempt has asked for, and keeps it for the next attempt.
    async fn ask_user(&self, prompt: Prompt, answers: &mut Answers) -> Result<()> {
        match prompt {
            Prompt::Grant { url, access } => {
                let profile = &self.lease.profile;
                let for_lease = self
                    .grants
                    .request(self.client, profile, &url, access)
                    .await?;
                let mut context = self.lease.context.lock().await;
                context.grants.extend(for_lease);
            }
            Prompt::Consent {
                question,
                picture,
                terms,
            } => {
                let approval = require_approval(self.client, question, Some(picture)).await;
                tracing::info!(
                    approved = approval.is_ok(),
                    "the user was asked to fill a card"
                );
                approval?;
                answers.agreed_terms = Some(terms);
            }
            Prompt::Code { origin, source } => {
                let value = self.fetch_code(source, &origin).await?;
                answers.code = Some(OneTimeCode { origin, value });
            }
        }
        Ok(())
    }

    async fn fetch_code(&self, source: CodeSource, origin: &str) -> Result<String> {
        match source {
            CodeSource::Mail { sender } => self.mailed_code(&sender).await?.ok_or_else(|| {
                Error::Missing("the user has no mail account here; use `--from user`".into())
            }),
            CodeSource::MailOrUser { sender } => match self.mailed_code(&sender).await? {
                Some(code) => Ok(code),
                None => self.vault.code_from_user(self.client, origin).await,
            },
            CodeSource::User => self.vault.code_from_user(self.client, origin).await,
        }
    }

    /// Waits for a code that is recent, was sent since the lease signed in, and has not been used.
    ///
    /// Returns `None` if the user has no mail account.
    async fn mailed_code(&self, sender: &str) -> Result<Option<String>> {
        let context = self.lease.context.lock().await;
        let since_sign_in = context
            .signed_in_at
            .map_or(0, |time| time - MAIL_CLOCK_SKEW_MS);
        let used_mails = context.used_mails.clone();
        drop(context);

        let after = since_sign_in.max(now() - MAX_MAIL_AGE_MS);
        let Some((code, mail)) = self.client.mailed_code(sender, after, &used_mails).await? else {
            return Ok(None);
        };
        self.lease.context.lock().await.used_mails.push(mail);
        Ok(Some(code))
    }
}
