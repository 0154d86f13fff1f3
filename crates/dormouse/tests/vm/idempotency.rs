//! A `POST` that is repeated with one `Idempotency-Key` creates one thing.

use std::collections::HashSet;
use std::fs;

use reqwest::RequestBuilder;
use serde_json::{Value, json};

use crate::support::chat::Chat;
use crate::support::host::send;
use crate::support::{
    EVERY_LEAP_DAY, Host, RUNTIME, assert_has, contains_text, in_parallel, items, parse_json,
    scenario, string,
};

const NEW_CHAT: &str = "/api/v1/agents/shell/chats";
const NEW_USER: &str = "/api/v1/users";
const IDEMPOTENCY_KEY: &str = "the-one-key";

/// Builds a request of the operator's. All have the same idempotency key.
fn post(host: &Host, path: &str, body: Value) -> RequestBuilder {
    host.request("POST", path)
        .bearer_auth(host.key())
        .header("idempotency-key", IDEMPOTENCY_KEY)
        .json(&body)
}

/// Sends a request that must create something, and returns the response's body.
#[track_caller]
fn create(request: RequestBuilder) -> Value {
    let (status, text) = send(request);
    assert_eq!(status, 201, "{text}");
    parse_json(&text)
}

fn count(host: &Host, noun: &str) -> usize {
    items(&host.json(&[noun, "ls"])).len()
}

#[test]
fn concurrent_posts_with_one_key_make_one_chat() {
    let host = Host::start("");
    let requests: Vec<_> = (0..8).map(|_| post(&host, NEW_CHAT, json!({}))).collect();
    let chats = in_parallel(requests, create);
    assert!(chats.iter().all(|chat| *chat == chats[0]), "{chats:#?}");
    assert_eq!(count(&host, "chats"), 1);
}

/// Creates one thing of each kind, and returns the responses.
fn create_one_of_each(host: &Host, chat: &str) -> Vec<Value> {
    let schedules = format!("/api/v1/chats/{chat}/schedules");
    let webhooks = format!("/api/v1/chats/{chat}/webhooks");
    let agent = json!({"name": "worker", "harness": "shell"});
    let login = json!({"name": "shop", "urls": ["shop.test"], "fields": {"password": "hunter2"}});
    let secret = json!({"name": "TOKEN", "value": "not a real one", "hosts": ["api.test"]});
    let schedule = json!({"cron": EVERY_LEAP_DAY, "text": "true"});
    vec![
        create(post(host, NEW_CHAT, json!({}))),
        create(post(host, &schedules, schedule)),
        create(post(host, &webhooks, json!({"text": "true"}))),
        create(post(host, "/api/v1/agents", agent)),
        create(post(host, NEW_USER, json!({"name": "ada"}))),
        create(post(host, "/api/v1/vault/items", login)),
        create(post(host, "/secrets", secret)),
    ]
}

#[test]
fn a_repeat_after_a_restart_gets_the_first_response() {
    let host = Host::start("");
    let chat = Chat::new(&host, "shell");
    let first = create_one_of_each(&host, &chat.id);
    host.crash_and_restart();

    assert_eq!(create_one_of_each(&host, &chat.id), first);
    assert_eq!(count(&host, "chats"), 2);
    for noun in ["schedule", "webhook", "vault"] {
        assert_eq!(count(&host, noun), 1, "{noun}");
    }
}

#[test]
fn no_user_or_end_user_shares_a_key_with_another() {
    let host = Host::start("");
    let rivals_key = host.cli("user add rival").ok();
    let request = || post(&host, NEW_CHAT, json!({}));
    let requests = [
        request(),
        request().header("dormouse-user", "ada"),
        request().header("dormouse-user", "bo"),
        request().header("x-api-key", rivals_key),
    ];
    let ids: HashSet<_> = requests
        .into_iter()
        .map(|request| string(&create(request)["id"]))
        .collect();
    assert_eq!(ids.len(), 4);
}

/// The use of one key to add a user.
struct NewUser {
    host: Host,
    /// The first successful response, which is null until there has been one.
    response: Value,
}

impl NewUser {
    fn start() -> Self {
        Self {
            host: Host::start(""),
            response: Value::Null,
        }
    }

    fn request(&self, name: Value) -> RequestBuilder {
        post(&self.host, NEW_USER, json!({"name": name}))
    }
}

scenario!(a_key: NewUser::start =>
    is_not_taken_by_an_error,
    is_taken_by_a_success,
    gets_the_recorded_response_again,
    has_nothing_stored_in_the_clear,
);

fn is_not_taken_by_an_error(user: &mut NewUser) {
    assert_eq!(send(user.request(json!(1))).0, 400);
    user.response = create(user.request(json!("ada")));
}

fn is_taken_by_a_success(user: &NewUser) {
    let (status, refusal) = send(user.request(json!("bo")));
    assert_eq!(status, 422);
    assert_has(&refusal, "another body");
}

fn gets_the_recorded_response_again(user: &NewUser) {
    assert_eq!(create(user.request(json!("ada"))), user.response);
}

fn has_nothing_stored_in_the_clear(user: &NewUser) {
    let host = &user.host;
    host.cli("down").ok();
    let mut database = Vec::new();
    for name in ["dormouse.db", "dormouse.db-wal"] {
        database.extend(fs::read(host.home.join(name)).unwrap_or_default());
    }
    assert!(contains_text(&database, &string(&user.response["id"])));
    assert!(!contains_text(&database, &string(&user.response["key"])));
    assert!(!contains_text(&database, IDEMPOTENCY_KEY));
}

scenario!(a_request_that_a_crash_cut_short: server_that_takes_faults =>
    gets_the_chat_that_it_made,
    does_not_make_a_second_webhook,
);

fn server_that_takes_faults() -> Host {
    Host::stopped_for_faults("").started()
}

/// Kills the server after the request's handler has run and before its response is recorded, and
/// starts another.
fn crash_during(host: &Host, request: RequestBuilder) {
    host.write("faults/idempotency.handled", "crash");
    // Whether the connection is cut or an error gets out first, the client hears of no success.
    let response = RUNTIME.block_on(async { request.send().await });
    assert!(!response.is_ok_and(|response| response.status().is_success()));
    host.recover();
}

fn gets_the_chat_that_it_made(host: &Host) {
    crash_during(host, post(host, NEW_CHAT, json!({})));
    let chat = create(post(host, NEW_CHAT, json!({})));
    assert_eq!(count(host, "chats"), 1);
    assert_eq!(chat["id"], Chat::latest(host).id);
}

fn does_not_make_a_second_webhook(host: &Host) {
    let webhooks = format!("/api/v1/chats/{}/webhooks", Chat::latest(host).id);
    let request = || post(host, &webhooks, json!({"text": "true"}));
    crash_during(host, request());

    let (status, refusal) = send(request());
    assert_eq!(status, 409);
    assert_has(&refusal, "may have taken effect");
    assert_eq!(count(host, "webhook"), 1);
}
