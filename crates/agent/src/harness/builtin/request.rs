//! One request to the model: streamed into the log, asked again after a failure that may pass, and given up at a cancel.

use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use dormouse_model::{Answer, Delta, Failure, Message, Part, Prompt};
use secrecy::ExposeSecret;
use tokio::io::AsyncReadExt;
use tokio::time::{Instant, sleep_until};

use super::Loop;
use crate::error::Error;
use crate::model_access::Access;
use dormouse_chat::{Ending, Event, image_type};

const TRIES: u32 = 7;
const FIRST_WAIT: Duration = Duration::from_millis(500);
const LONGEST_WAIT: Duration = Duration::from_secs(15 * 60);
/// Text that comes within this of the last commit waits for the next.
const GATHER: Duration = Duration::from_millis(60);
const MAX_OUTPUT_TOKENS: u64 = 16_384;
/// As base64 this is 5 MB, which every API takes.
pub const MAX_PICTURE: u64 = 3_700_000;
/// Only the latest pictures are sent, within both of these.
const MAX_PICTURES: usize = 20;
const MAX_PICTURES_BYTES: usize = 20 << 20;

pub enum Stopped {
    TooLong(String),
    Ended(Ending),
}

impl Loop<'_, '_> {
    pub(super) async fn with_pictures(&self) -> Vec<Message> {
        let (mut messages, mut room) = (self.messages.clone(), MAX_PICTURES_BYTES);
        let mut pictures = Vec::new();
        for part in messages.iter_mut().flat_map(|message| &mut message.parts) {
            if let Part::Image { id, content } = part {
                pictures.push((id, content));
            }
        }
        for (id, content) in pictures.into_iter().rev().take(MAX_PICTURES) {
            let (Ok(file), mut bytes) = (
                self.turn.context.files.open(&self.turn.chat.id, id).await,
                Vec::new(),
            ) else {
                continue;
            };
            if file
                .take(MAX_PICTURE + 1)
                .read_to_end(&mut bytes)
                .await
                .is_ok_and(|size| size as u64 <= MAX_PICTURE && size * 4 / 3 < room)
            {
                room -= bytes.len() * 4 / 3;
                *content = image_type(&bytes).map(|kind| (kind, BASE64_STANDARD.encode(&bytes)));
            }
        }
        messages
    }

    pub(super) fn max_output_tokens(&self) -> u64 {
        MAX_OUTPUT_TOKENS
            .min(crate::model_access::context_tokens(&self.turn.chat.spec.agent.builtin) / 4)
    }

    /// With `is_shown`, the answer's text goes into the log as it comes.
    pub(super) async fn ask(
        &mut self,
        access: &Access,
        prompt: &Prompt<'_>,
        is_shown: bool,
    ) -> Result<Result<Answer, Stopped>, Error> {
        let failed = |why| {
            Ok(Err(Stopped::Ended(Ending::error(format!(
                "the model {} failed: {why}",
                access.model.name
            )))))
        };
        let mut tries = 0;
        loop {
            let streamed = self.stream(access, prompt, is_shown).await?;
            (tries, self.progress().is_answering) = (tries + 1, false);
            let (why, wait) = match streamed {
                None => break,
                Some(Ok(answer)) => {
                    self.turn.keep_draft();
                    self.progress().usage.add(answer.usage);
                    self.progress().requests += 1;
                    return Ok(Ok(answer));
                }
                Some(Err(Failure::TooLong(why))) => {
                    self.turn.discard_draft();
                    return Ok(Err(Stopped::TooLong(why)));
                }
                Some(Err(Failure::Permanent(why))) => return failed(why),
                Some(Err(Failure::Passing { why, .. })) if tries == TRIES => return failed(why),
                Some(Err(Failure::Passing { why, wait })) => (why, wait),
            };
            let jitter = 1.0 - f64::from(dormouse_base::random::<1>()[0]) / 1024.0;
            let wait = wait.unwrap_or_else(|| (FIRST_WAIT * 2u32.pow(tries - 1)).mul_f64(jitter));
            if wait > LONGEST_WAIT {
                return failed(format!(
                    "{why}; it asks for a wait of {} minutes",
                    wait.as_secs() / 60
                ));
            }
            self.turn.discard_draft();
            self.turn.notice(format!(
                "the model is asked again in {:.1} s: {why}",
                wait.as_secs_f64()
            ));
            self.turn.commit().await?;
            if self
                .turn
                .unless_cancelled(tokio::time::sleep(wait))
                .await?
                .is_none()
            {
                break;
            }
        }
        Ok(Err(Stopped::Ended(Ending::cancelled())))
    }

    /// `None` if the turn is cancelled.
    async fn stream(
        &mut self,
        access: &Access,
        prompt: &Prompt<'_>,
        is_shown: bool,
    ) -> Result<Option<Result<Answer, Failure>>, Error> {
        let key = access.key.as_ref().map(ExposeSecret::expose_secret);
        let mut reply = match self
            .turn
            .unless_cancelled(access.model.stream(&*access.route, key, prompt))
            .await?
        {
            Some(Ok(reply)) => reply,
            other => return Ok(other.and_then(Result::err).map(Err)),
        };
        let mut due = Instant::now();
        loop {
            tokio::select! {
                biased;
                () = self.turn.signalled() => if self.turn.is_cancelled().await? { return Ok(None) },
                () = sleep_until(due), if self.turn.has_unstored_events() => {
                    self.progress().is_answering = true;
                    self.turn.commit().await?;
                    due = Instant::now() + GATHER;
                }
                next = reply.next() => match next {
                    Ok(Some(_)) if !is_shown => {}
                    Ok(Some(Delta::Text(text))) => self.turn.emit(Event::AgentText { text }),
                    Ok(Some(Delta::Thought(text))) => self.turn.emit(Event::AgentThought { text }),
                    Ok(None) => return Ok(Some(Ok(reply.finish()))),
                    Err(failure) => return Ok(Some(Err(failure))),
                },
            }
        }
    }
}
