//! Messages that a signed HTTP request sends. The message's text is its owner's; the request's body goes along as a
//! file, so that it is never taken for a command.

use std::sync::Arc;

use aws_lc_rs::hmac::{self, HMAC_SHA256, Key};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use dormouse_store::{Trigger, TriggerSpec};
use serde::{Deserialize, Serialize};

use crate::chats::{Message, check_message};
use crate::{Chat, Chats, Error};

const SECRET_PREFIX: &str = "whsec_";
const TOLERANCE_SECONDS: u64 = 300;
/// A chat's files have a limit, which years of deliveries would reach.
const KEPT_BODIES: usize = 100;

/// A stored format: add fields with defaults, and change none.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Webhook {
    pub text: String,
    /// The bodies that the chat still has, oldest first: the message's number, and the file's id.
    #[serde(default)]
    kept: Vec<(i64, String)>,
}

impl TriggerSpec for Webhook {
    const KIND: &str = "webhook";
}

pub struct Delivery<'a> {
    pub body: &'a [u8],
    /// Standard Webhooks' id, timestamp and signatures.
    pub standard: Option<[&'a str; 3]>,
    /// The signature of GitHub, Gitea and Forgejo, which covers only the body.
    pub of_body: Option<&'a str>,
}

impl Delivery<'_> {
    /// What the signature proves, and so what is the same in any replay. `None` if it proves nothing.
    fn identity(&self, secret: &str, now_seconds: i64) -> Option<Vec<u8>> {
        if let Some([id, time, signatures]) = self.standard {
            let key = Key::new(
                HMAC_SHA256,
                &BASE64_STANDARD
                    .decode(secret.strip_prefix(SECRET_PREFIX)?)
                    .ok()?,
            );
            let signed = [format!("{id}.{time}.").as_bytes(), self.body].concat();
            let mut given = signatures
                .split(' ')
                .take(8)
                .filter_map(|one| BASE64_STANDARD.decode(one.strip_prefix("v1,")?).ok());
            // With a dot in the id, the same signed text could be cut into other parts.
            let is_fresh = !id.contains('.')
                && time.parse::<i64>().ok()?.abs_diff(now_seconds) <= TOLERANCE_SECONDS;
            return (is_fresh && given.any(|given| hmac::verify(&key, &signed, &given).is_ok()))
                .then(|| id.into());
        }
        let given = hex::decode(self.of_body?.strip_prefix("sha256=")?).ok()?;
        hmac::verify(&Key::new(HMAC_SHA256, secret.as_bytes()), self.body, &given)
            .ok()
            .map(|()| given)
    }
}

impl Chats {
    pub async fn add_webhook(&self, chat: &Chat, text: String) -> Result<Trigger<Webhook>, Error> {
        check_message(&text, 0)?;
        self.add_trigger(
            chat,
            None,
            Webhook {
                text,
                kept: Vec::new(),
            },
        )
        .await
    }

    /// It is made from the master key, and stored nowhere.
    pub fn webhook_secret(&self, id: &str) -> String {
        let bytes = hex::decode(self.store.token(&format!("webhook {id}")))
            .expect("a token is hexadecimal");
        format!("{SECRET_PREFIX}{}", BASE64_STANDARD.encode(bytes))
    }

    /// Returns the message's number, which for a replay is the first delivery's. A ping sends none.
    pub async fn deliver(
        self: &Arc<Self>,
        id: &str,
        delivery: Delivery<'_>,
    ) -> Result<Option<i64>, Error> {
        let identity = delivery
            .identity(&self.webhook_secret(id), dormouse_base::now() / 1000)
            .ok_or(Error::Unsigned)?;
        let row = self
            .store
            .trigger::<Webhook>(id)
            .await?
            .ok_or_else(|| Error::Missing("this webhook has been removed".into()))?;
        let json = serde_json::from_slice::<serde_json::Value>(delivery.body).ok();
        // GitHub also names it in a header, which is not signed.
        if json
            .as_ref()
            .is_some_and(|json| json["zen"].is_string() && json["hook_id"].is_number())
        {
            return Ok(None);
        }
        let key = format!("webhook {id} {}", blake3::hash(&identity));
        let earlier = self
            .store
            .begin()
            .await?
            .message_with_key(&row.chat, &key)
            .await?;
        if earlier.is_some() {
            return Ok(earlier);
        }
        let name = if json.is_some() {
            "payload.json"
        } else {
            "payload"
        };
        let file = self.add_file(&row.chat, name, delivery.body.into()).await?;
        let message = Message {
            text: row.spec.text,
            files: vec![file.clone()],
            key: Some(&key),
            from: Some(Webhook::KIND),
        };
        let seq = self.enqueue(&row.chat, message).await?;
        self.keep_body(id, seq, file.id).await.map(|()| Some(seq))
    }

    /// Removes the oldest ones past the limit, once their turns have ended.
    async fn keep_body(&self, id: &str, seq: i64, file: String) -> Result<(), Error> {
        let mut tx = self.store.begin().await?;
        let Some(mut row) = self.store.trigger::<Webhook>(id).await? else {
            return Ok(());
        };
        let waiting = self
            .store
            .waiting_messages(&row.chat)
            .await?
            .first()
            .map_or(i64::MAX, |message| message.seq);
        let kept = &mut row.spec.kept;
        let latest = kept
            .extract_if(.., |(_, known)| *known == file)
            .fold(seq, |latest, (other, _)| latest.max(other));
        kept.push((latest, file));
        while kept.len() > KEPT_BODIES && kept[0].0 < waiting {
            let _ = tokio::fs::remove_file(self.files.join(&row.chat).join(kept.remove(0).1)).await; // It may be gone.
        }
        tx.update_trigger(&row).await?;
        Ok(tx.commit().await?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The examples in the tests of Standard Webhooks' libraries, and in GitHub's documentation.
    #[test]
    fn published_examples_verify_and_nothing_near_them_does() {
        let (secret, time) = ("whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw", 1_614_265_330);
        let standard = Some([
            "msg_p5jXN8AQM9LWM0D4loKWxJek",
            "1614265330",
            "v1,AAAA v1,g0hM9SsE+OTPJTGt/tmIKtSyZlE3uFJELVlNIOLJ1OE=",
        ]);
        let good = Delivery {
            body: br#"{"test": 2432232314}"#,
            standard,
            of_body: None,
        };
        assert!(
            good.identity(secret, time + 300).is_some()
                && good.identity(secret, time + 301).is_none()
        );
        assert!(
            Delivery {
                body: b"{}",
                ..good
            }
            .identity(secret, time)
            .is_none()
        );

        let of_body =
            Some("sha256=757107ea0eb2509fc211221cce984b8a37570b6d7586c22c46f4379c8b043e17");
        let good = Delivery {
            body: b"Hello, World!",
            standard: None,
            of_body,
        };
        assert!(
            good.identity("It's a Secret to Everybody", 0).is_some()
                && good.identity(secret, 0).is_none()
        );
        assert!(
            Delivery {
                of_body: Some("sha256="),
                ..good
            }
            .identity("It's a Secret to Everybody", 0)
            .is_none()
        );
    }
}
