//! Webhooks, which send a chat a message when a signed HTTP request arrives.
//!
//! The message's text is the owner's. The request's body goes along as a file, so that it is never
//! taken for a command.

use aws_lc_rs::hmac::{self, HMAC_SHA256, Key};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use dormouse_api::event::{File, Sender};
use dormouse_base::{TriggerId, now};
use dormouse_store::{Store, Trigger, TriggerSpec};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::error::Error;
use crate::files::Files;
use crate::message::{Message, check_message};
use crate::queue::Queue;
use crate::records::Chat;
use crate::triggers::Triggers;

const SECRET_PREFIX: &str = "whsec_";
/// How far a signed timestamp may be from the server's clock.
const TOLERANCE_SECONDS: u64 = 300;
const MAX_SIGNATURES: usize = 8;
/// How many bodies a webhook keeps. Years of deliveries would reach the limit on a chat's files.
const KEPT_BODIES: usize = 100;

/// A stored format: add fields with defaults, and change none.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Webhook {
    /// The message to send.
    pub text: String,
    /// The bodies that the chat still has, oldest first: the message's number, and the file's id.
    #[serde(default)]
    kept: Vec<(i64, String)>,
}

impl TriggerSpec for Webhook {
    const KIND: &str = "webhook";
}

/// A request to a webhook, not yet verified.
#[derive(Clone, Copy)]
pub struct Delivery<'a> {
    pub body: &'a [u8],
    /// The id, the timestamp and the signatures of Standard Webhooks.
    pub standard: Option<[&'a str; 3]>,
    /// The signature of GitHub, Gitea and Forgejo, which covers only the body.
    pub body_signature: Option<&'a str>,
}

impl Delivery<'_> {
    /// Checks the signature, and returns signed bytes that are the same in any replay.
    fn verify(&self, secret: &str, now_seconds: i64) -> Option<Vec<u8>> {
        match self.standard {
            Some(headers) => self.verify_standard(headers, secret, now_seconds),
            None => self.verify_body_signature(secret),
        }
    }

    fn verify_standard(
        &self,
        headers: [&str; 3],
        secret: &str,
        now_seconds: i64,
    ) -> Option<Vec<u8>> {
        let [id, time, signatures] = headers;
        // With a dot in the id, the same signed text could be split into a different id and time.
        if id.contains('.') {
            return None;
        }
        if time.parse::<i64>().ok()?.abs_diff(now_seconds) > TOLERANCE_SECONDS {
            return None;
        }

        let key = BASE64_STANDARD
            .decode(secret.strip_prefix(SECRET_PREFIX)?)
            .ok()?;
        let key = Key::new(HMAC_SHA256, &key);
        let signed = [format!("{id}.{time}.").as_bytes(), self.body].concat();
        for signature in signatures.split(' ').take(MAX_SIGNATURES) {
            if let Some(encoded) = signature.strip_prefix("v1,")
                && let Ok(tag) = BASE64_STANDARD.decode(encoded)
                && hmac::verify(&key, &signed, &tag).is_ok()
            {
                return Some(id.into());
            }
        }
        None
    }

    fn verify_body_signature(&self, secret: &str) -> Option<Vec<u8>> {
        let tag = hex::decode(self.body_signature?.strip_prefix("sha256=")?).ok()?;
        let key = Key::new(HMAC_SHA256, secret.as_bytes());
        hmac::verify(&key, self.body, &tag).ok()?;
        Some(tag)
    }
}

/// What a correctly signed request turned out to be.
pub enum AcceptedDelivery {
    /// A forge's test of the webhook, which sends no message.
    Ping,
    /// A repeat of the delivery that sent the message with this number.
    Replay(i64),
    New(Payload),
}

/// A verified delivery whose message has yet to be sent. Only [`Webhooks::accept`] makes one.
pub struct Payload {
    pub webhook: Trigger<Webhook>,
    /// The name to give the body's file.
    pub file_name: &'static str,
    key: String,
}

#[derive(Clone)]
pub struct Webhooks {
    store: Store,
    triggers: Triggers,
    files: Files,
    queue: Queue,
}

impl Webhooks {
    pub(crate) fn new(store: Store, triggers: Triggers, files: Files, queue: Queue) -> Self {
        Self {
            store,
            triggers,
            files,
            queue,
        }
    }

    pub async fn add(&self, chat: &Chat, text: String) -> Result<Trigger<Webhook>, Error> {
        check_message(&text, 0)?;
        let webhook = Webhook {
            text,
            kept: Vec::new(),
        };
        self.triggers.add(chat, webhook, None, None).await
    }

    /// The secret that senders sign with. It is derived from the master key, and stored nowhere.
    pub fn secret(&self, id: &TriggerId) -> String {
        let token = self.store.token(&format!("webhook {id}"));
        let bytes = hex::decode(token).expect("a token is hexadecimal");
        format!("{SECRET_PREFIX}{}", BASE64_STANDARD.encode(bytes))
    }

    /// Verifies a request, and finds out whether it needs a message.
    pub async fn accept(
        &self,
        id: &TriggerId,
        delivery: Delivery<'_>,
    ) -> Result<AcceptedDelivery, Error> {
        let Some(identity) = delivery.verify(&self.secret(id), now() / 1000) else {
            return Err(Error::Unsigned);
        };
        let Some(webhook) = self.store.trigger::<Webhook>(id).await? else {
            return Err(Error::Missing("this webhook has been removed".into()));
        };
        let json = serde_json::from_slice::<Value>(delivery.body).ok();
        if json.as_ref().is_some_and(is_ping) {
            return Ok(AcceptedDelivery::Ping);
        }
        let key = format!("webhook {id} {}", blake3::hash(&identity));
        if let Some(seq) = self.queue.message_with_key(&webhook.chat, &key).await? {
            return Ok(AcceptedDelivery::Replay(seq));
        }
        let file_name = if json.is_some() {
            "payload.json"
        } else {
            "payload"
        };
        Ok(AcceptedDelivery::New(Payload {
            webhook,
            file_name,
            key,
        }))
    }

    /// Queues a delivery's message with its stored `body`, and returns the message's number.
    pub async fn send(&self, payload: Payload, body: File) -> Result<i64, Error> {
        let Payload { webhook, key, .. } = payload;
        let message = Message {
            files: vec![body.clone()],
            ..Message::automatic(Sender::Webhook, key, webhook.spec.text)
        };
        let turn = self.queue.push(&webhook.chat, message).await?;
        tracing::info!(chat = %webhook.chat, trigger = %webhook.id, turn, "webhook delivered");
        self.keep_body(&webhook.id, turn, body.id).await?;
        Ok(turn)
    }

    /// Records a body, and removes the oldest ones past the limit once their turns have ended.
    async fn keep_body(&self, id: &TriggerId, seq: i64, file: String) -> Result<(), Error> {
        let mut tx = self.store.begin().await?;
        let Some(mut webhook) = self.store.trigger::<Webhook>(id).await? else {
            return Ok(());
        };
        let current = self.queue.current(&webhook.chat).await?;
        let first_waiting = current.map_or(i64::MAX, |message| message.seq);

        // Equal bodies are one file, which is needed until the last of their turns has ended.
        let kept = &mut webhook.spec.kept;
        let same_file = kept.extract_if(.., |(_, other)| *other == file);
        let last_use = same_file
            .map(|(other_seq, _)| other_seq)
            .fold(seq, i64::max);
        kept.push((last_use, file));

        while kept.len() > KEPT_BODIES && kept[0].0 < first_waiting {
            let (_, oldest) = kept.remove(0);
            self.files.remove(&webhook.chat, &oldest).await;
        }
        tx.update_trigger(&webhook).await?;
        Ok(tx.commit().await?)
    }
}

/// Recognises GitHub's ping by its body. The header that names the event is not signed.
fn is_ping(body: &Value) -> bool {
    body["zen"].is_string() && body["hook_id"].is_number()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The example in the tests of Standard Webhooks' libraries.
    const STANDARD: Delivery<'_> = Delivery {
        body: br#"{"test": 2432232314}"#,
        standard: Some([
            "msg_p5jXN8AQM9LWM0D4loKWxJek",
            "1614265330",
            "v1,AAAA v1,g0hM9SsE+OTPJTGt/tmIKtSyZlE3uFJELVlNIOLJ1OE=",
        ]),
        body_signature: None,
    };
    const STANDARD_SECRET: &str = "whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw";
    const SIGNED_AT: i64 = 1_614_265_330;

    /// The example in GitHub's documentation.
    const GITHUB: Delivery<'_> = Delivery {
        body: b"Hello, World!",
        standard: None,
        body_signature: Some(
            "sha256=757107ea0eb2509fc211221cce984b8a37570b6d7586c22c46f4379c8b043e17",
        ),
    };
    const GITHUB_SECRET: &str = "It's a Secret to Everybody";

    #[test]
    fn a_standard_signature_lasts_five_minutes() {
        assert!(STANDARD.verify(STANDARD_SECRET, SIGNED_AT + 300).is_some());
        assert!(STANDARD.verify(STANDARD_SECRET, SIGNED_AT + 301).is_none());
    }

    #[test]
    fn a_standard_signature_covers_the_body() {
        let altered = Delivery {
            body: b"{}",
            ..STANDARD
        };
        assert!(altered.verify(STANDARD_SECRET, SIGNED_AT).is_none());
    }

    #[test]
    fn a_github_signature_needs_its_secret() {
        assert!(GITHUB.verify(GITHUB_SECRET, 0).is_some());
        assert!(GITHUB.verify(STANDARD_SECRET, 0).is_none());
    }

    #[test]
    fn an_empty_github_signature_is_refused() {
        let unsigned = Delivery {
            body_signature: Some("sha256="),
            ..GITHUB
        };
        assert!(unsigned.verify(GITHUB_SECRET, 0).is_none());
    }
}
