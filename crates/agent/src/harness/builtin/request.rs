//! One request to the model: streamed, retried after a transient failure, and dropped at a cancel.

use std::time::Duration;

use dormouse_base::random;
use dormouse_chat::{Ending, Event};
use dormouse_model::{Answer, Delta, Failure, Prompt};
use secrecy::ExposeSecret;
use tokio::time::{Instant, sleep, sleep_until};

use super::AgentLoop;
use crate::error::Error;
use crate::model_access::{self, Access};

const MAX_ATTEMPTS: u32 = 7;
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(500);
/// The turn fails if the model's API asks for a longer wait than this.
const MAX_RETRY_DELAY: Duration = Duration::from_secs(15 * 60);
/// Text that comes within this time of the last commit waits for the next one.
const COMMIT_INTERVAL: Duration = Duration::from_millis(60);
const MAX_OUTPUT_TOKENS: u64 = 16_384;

/// Whether an answer's text goes into the chat's log as it comes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Visibility {
    Logged,
    Hidden,
}

/// How a request ended, after any retries.
pub enum RequestOutcome {
    Answered(Answer),
    /// The prompt does not fit in the model's context. The text is the API's reason.
    TooLong(String),
    /// The request failed, and the turn ends in this way.
    Failed(Ending),
    Cancelled,
}

/// How one attempt at a request ended.
enum Attempt {
    Answered(Answer),
    Failed(Failure),
    Cancelled,
}

impl AgentLoop<'_, '_> {
    pub(super) fn max_output_tokens(&self) -> u64 {
        MAX_OUTPUT_TOKENS.min(model_access::context_tokens(self.settings()) / 4)
    }

    pub(super) async fn ask_model(
        &mut self,
        access: &Access,
        prompt: &Prompt<'_>,
        visibility: Visibility,
    ) -> Result<RequestOutcome, Error> {
        let mut attempts = 0;
        loop {
            let attempt = self.stream_answer(access, prompt, visibility).await?;
            attempts += 1;
            self.progress_mut().is_answering = false;

            let (reason, retry_after) = match attempt {
                Attempt::Cancelled => return Ok(RequestOutcome::Cancelled),
                Attempt::Answered(answer) => {
                    self.turn.keep_draft();
                    self.progress_mut().usage.add(answer.usage);
                    self.progress_mut().requests += 1;
                    return Ok(RequestOutcome::Answered(answer));
                }
                Attempt::Failed(Failure::TooLong(reason)) => {
                    self.turn.discard_draft();
                    return Ok(RequestOutcome::TooLong(reason));
                }
                Attempt::Failed(Failure::Permanent(reason)) => return Ok(failed(access, &reason)),
                Attempt::Failed(Failure::Transient {
                    reason,
                    retry_after,
                }) => (reason, retry_after),
            };
            if attempts == MAX_ATTEMPTS {
                return Ok(failed(access, &reason));
            }

            let delay = retry_after.unwrap_or_else(|| backoff(attempts));
            if delay > MAX_RETRY_DELAY {
                let minutes = delay.as_secs() / 60;
                let reason = format!("{reason}; it asks for a wait of {minutes} minutes");
                return Ok(failed(access, &reason));
            }
            tracing::info!(model = %access.model.name, attempts, ?delay, "asking the model again");
            self.announce_retry(delay, &reason).await?;
            if self.turn.unless_cancelled(sleep(delay)).await?.is_none() {
                return Ok(RequestOutcome::Cancelled);
            }
        }
    }

    /// Takes back the answer that broke off, and tells the user why they are waiting.
    async fn announce_retry(&mut self, delay: Duration, reason: &str) -> Result<(), Error> {
        let seconds = delay.as_secs_f64();
        self.turn.discard_draft();
        self.turn.notice(format!(
            "the model is asked again in {seconds:.1} s: {reason}"
        ));
        self.turn.commit().await
    }

    async fn stream_answer(
        &mut self,
        access: &Access,
        prompt: &Prompt<'_>,
        visibility: Visibility,
    ) -> Result<Attempt, Error> {
        let key = access.key.as_ref().map(ExposeSecret::expose_secret);
        let starting = access.model.stream(&*access.route, key, prompt);
        let mut reply = match self.turn.unless_cancelled(starting).await? {
            Some(Ok(reply)) => reply,
            Some(Err(failure)) => return Ok(Attempt::Failed(failure)),
            None => return Ok(Attempt::Cancelled),
        };

        let mut next_commit = Instant::now();
        loop {
            tokio::select! {
                biased;
                () = self.turn.signalled() => {
                    if self.turn.is_cancelled().await? {
                        return Ok(Attempt::Cancelled);
                    }
                }
                () = sleep_until(next_commit), if self.turn.has_unstored_events() => {
                    self.progress_mut().is_answering = true;
                    self.turn.commit().await?;
                    next_commit = Instant::now() + COMMIT_INTERVAL;
                }
                delta = reply.next() => match delta {
                    Ok(Some(_)) if visibility == Visibility::Hidden => {}
                    Ok(Some(Delta::Text(text))) => self.turn.emit(Event::AgentText { text }),
                    Ok(Some(Delta::Thought(text))) => self.turn.emit(Event::AgentThought { text }),
                    Ok(None) => return Ok(Attempt::Answered(reply.finish())),
                    Err(failure) => return Ok(Attempt::Failed(failure)),
                },
            }
        }
    }
}

/// The wait after `attempts` failures. It doubles each time, less up to a quarter for jitter.
fn backoff(attempts: u32) -> Duration {
    let [noise] = random::<1>();
    let jitter = 1.0 - f64::from(noise) / 1024.0;
    (FIRST_RETRY_DELAY * 2u32.pow(attempts - 1)).mul_f64(jitter)
}

fn failed(access: &Access, reason: &str) -> RequestOutcome {
    let model = &access.model.name;
    tracing::warn!(%model, "request to the model failed");
    RequestOutcome::Failed(Ending::error(format!("the model {model} failed: {reason}")))
}
