//! Checks that the old release's chats can be read and continued, also by a webhook.

use aws_lc_rs::hmac::{self, HMAC_SHA256, Key};
use serde_json::{Value, json};

use super::{FACTS, Upgraded, assert_includes, fact, get, read_file};
use crate::support::chat::Chat;
use crate::support::host::send;
use crate::support::{Host, parse_json};

pub(super) fn has_its_chat(Upgraded { host, .. }: &Upgraded) {
    let chat = Chat::find(host, fact("chat"));
    assert_includes(&Value::Array(chat.events()), &FACTS["events"]);
    assert_eq!(
        get(host, &format!("/api/v1/chats/{}", chat.id))["title"],
        "Groceries"
    );
    assert_eq!(
        send(chat.request("GET", &format!("/files/{}", fact("file")))),
        (200, "Milk and eggs.\n".into())
    );
    assert_eq!(
        read_file(host, &chat.sandbox, "/home/user/plan.txt"),
        "Buy milk.\n"
    );
}

/// The model answers so only if it is sent its old key, and the steps of the old turn.
pub(super) fn continues_its_chat(Upgraded { host, .. }: &Upgraded) {
    let chat = Chat::find(host, fact("chat"));
    assert_eq!(
        chat.say("Is there a plan?").answer(),
        "The plan is written."
    );
}

pub(super) fn has_its_other_chats(Upgraded { host, .. }: &Upgraded) {
    let end_users_chat = Chat::find(host, fact("end_users_chat"));
    assert_includes(
        &Value::Array(end_users_chat.events()),
        &json!([{"text": "I keep bees."}]),
    );

    let repository_chat = get(host, &format!("/api/v1/chats/{}", fact("repository_chat")));
    assert_includes(
        &repository_chat["repository"],
        &json!({"name": "ada/app", "base": "main", "watch": true}),
    );
}

/// Posts `body` to the webhook as GitHub would, and returns the number of its turn.
fn deliver(host: &Host, body: &'static str) -> u64 {
    let key = Key::new(HMAC_SHA256, fact("webhook_secret").as_bytes());
    let signature = hex::encode(hmac::sign(&key, body.as_bytes()));
    let request = host
        .request("POST", &format!("/hooks/{}", fact("webhook")))
        .header("x-hub-signature-256", format!("sha256={signature}"))
        .body(body);
    let (status, accepted) = send(request);
    assert_eq!(status, 202, "{accepted}");
    parse_json(&accepted)["seq"].as_u64().unwrap()
}

pub(super) fn delivers_its_webhook_once(Upgraded { host, .. }: &Upgraded) {
    assert_eq!(
        FACTS["first_delivery"],
        deliver(host, "first"),
        "a replay of an old delivery must not run again"
    );

    let chat = Chat::find(host, fact("chat"));
    let turn = chat.finish(deliver(host, "second"));
    assert_eq!(turn.answer(), "The plan is written.");
    assert_eq!(chat.sent_by("webhook").len(), 2);
}
