//! A `POST` that is repeated with one `Idempotency-Key` creates one thing.

use reqwest::RequestBuilder;
use serde_json::{Value, json};

use crate::support::chat::Chat;
use crate::support::host::send;
use crate::support::{Host, RUNTIME, assert_has, holds};

const NEW_CHAT: &str = "/api/v1/agents/shell/chats";

/// A request of the operator's. All have the same idempotency key.
fn post(host: &Host, path: &str, body: Value) -> RequestBuilder {
    host.request("POST", path)
        .bearer_auth(host.key())
        .header("idempotency-key", "the-one-key")
        .json(&body)
}

#[track_caller]
fn created(request: RequestBuilder) -> Value {
    let (status, text) = send(request);
    assert_eq!(status, 201, "{text}");
    serde_json::from_str(&text).unwrap()
}

fn count(host: &Host, noun: &str) -> usize {
    host.json(&[noun, "ls"]).as_array().unwrap().len()
}

/// Kills the server after the request's handler has run and before its response is recorded, and starts another.
fn crash_during(host: &Host, request: RequestBuilder) {
    host.write("faults/idempotency.handled", "crash");
    // Whether the connection is cut or an error gets out first, the client does not hear of a success.
    let response = RUNTIME.block_on(async { request.send().await });
    assert!(!response.is_ok_and(|response| response.status().is_success()));
    host.recover();
}

#[test]
fn concurrent_posts_with_one_key_make_one_chat() {
    let host = Host::start("");
    let requests: Vec<_> = (0..8).map(|_| post(&host, NEW_CHAT, json!({}))).collect();
    let chats: Vec<Value> = std::thread::scope(|scope| {
        let threads: Vec<_> = requests
            .into_iter()
            .map(|request| scope.spawn(move || created(request)))
            .collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .collect()
    });
    assert!(chats.iter().all(|chat| *chat == chats[0]), "{chats:#?}");
    assert_eq!(count(&host, "chats"), 1);
}

#[test]
fn a_repeat_after_a_restart_gets_the_first_response() {
    let host = Host::start("");
    let chat = format!("/api/v1/chats/{}", Chat::new(&host, "shell").id);
    let requests = [
        (NEW_CHAT.to_owned(), json!({})),
        (
            format!("{chat}/schedules"),
            json!({"cron": "0 0 29 2 *", "text": "true"}),
        ),
        (format!("{chat}/webhooks"), json!({"text": "true"})),
        (
            "/api/v1/agents".to_owned(),
            json!({"name": "worker", "harness": "shell"}),
        ),
        ("/api/v1/users".to_owned(), json!({"name": "ada"})),
        (
            "/api/v1/vault/items".to_owned(),
            json!({"name": "shop", "urls": ["shop.test"], "fields": {"password": "hunter2"}}),
        ),
        (
            "/secrets".to_owned(),
            json!({"name": "TOKEN", "value": "not a real one", "hosts": ["api.test"]}),
        ),
    ];
    let post_all = || {
        requests
            .each_ref()
            .map(|(path, body)| created(post(&host, path, body.clone())))
    };

    let first = post_all();
    host.crash_server();
    host.up();

    assert_eq!(post_all(), first);
    assert_eq!(
        ["chats", "schedule", "webhook", "vault"].map(|noun| count(&host, noun)),
        [2, 1, 1, 1]
    );
}

#[test]
fn each_user_and_end_user_has_keys_of_their_own() {
    let host = Host::start("");
    let rivals_key = host.run(&["user", "add", "rival"]).ok();
    let request = || post(&host, NEW_CHAT, json!({}));
    let requests = [
        request(),
        request().header("dormouse-user", "ada"),
        request().header("dormouse-user", "bo"),
        request().header("x-api-key", rivals_key),
    ];
    let ids: std::collections::HashSet<_> = requests
        .map(|request| created(request)["id"].to_string())
        .into();
    assert_eq!(ids.len(), 4);
}

#[test]
fn a_key_is_taken_by_a_success_and_not_by_an_error() {
    let host = Host::start("");
    let add_user = |body| send(post(&host, "/api/v1/users", body));
    assert_eq!(add_user(json!({"name": 1})).0, 400);
    assert_eq!(add_user(json!({"name": "ada"})).0, 201);
    let (status, refusal) = add_user(json!({"name": "bo"}));
    assert_eq!(status, 422);
    assert_has(&refusal, "another body");
}

#[test]
fn a_recorded_response_is_not_stored_in_the_clear() {
    let host = Host::start("");
    let add_user = || created(post(&host, "/api/v1/users", json!({"name": "ada"})));
    let user = add_user();
    assert_eq!(add_user(), user);
    host.run(&["down"]).ok();
    let files = ["dormouse.db", "dormouse.db-wal"]
        .map(|name| std::fs::read(host.home.join(name)).unwrap_or_default());
    let database = files.concat();
    assert!(holds(&database, user["id"].as_str().unwrap()));
    assert!(!holds(&database, user["key"].as_str().unwrap()));
    assert!(!holds(&database, "the-one-key"));
}

#[test]
fn a_request_that_a_crash_cut_short_is_not_run_twice() {
    let host = Host::stopped_for_faults("").started();
    crash_during(&host, post(&host, NEW_CHAT, json!({})));
    let chat = created(post(&host, NEW_CHAT, json!({})));
    assert_eq!(count(&host, "chats"), 1);

    let webhooks = format!("/api/v1/chats/{}/webhooks", chat["id"].as_str().unwrap());
    crash_during(&host, post(&host, &webhooks, json!({"text": "true"})));
    let (status, refusal) = send(post(&host, &webhooks, json!({"text": "true"})));
    assert_eq!(status, 409);
    assert_has(&refusal, "may have taken effect");
    assert_eq!(count(&host, "webhook"), 1);
}
