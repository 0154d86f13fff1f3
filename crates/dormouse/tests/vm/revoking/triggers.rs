//! The webhooks and schedules that end with a key or a device.

use serde_json::json;

use super::Client;
use crate::support::chat::Chat;
use crate::support::host::{Ran, send};
use crate::support::{EVERY_LEAP_DAY, assert_has, items, scenario, string};

/// The user `ada`, whose key, phone and laptop have each added a webhook and a schedule. Her phone
/// has also paired a third device.
struct Ada {
    key: Client,
    phone: Client,
}

impl Ada {
    fn with_triggers() -> Self {
        let key = Client::operator().add_ada();
        let phone = key.pair_another();
        let laptop = key.pair_another();
        phone.pair_another();

        let chat = string(&key.post("/api/v1/agents/shell/chats", json!({}))["id"]);
        let webhooks = format!("/api/v1/chats/{chat}/webhooks");
        let schedules = format!("/api/v1/chats/{chat}/schedules");
        for client in [&key, &phone, &laptop] {
            client.post(&webhooks, json!({"text": "true"}));
            client.post(&schedules, json!({"cron": EVERY_LEAP_DAY, "text": "true"}));
        }
        Self { key, phone }
    }

    fn cli(&self, line: &str) -> Ran {
        self.key.host.cli_with_key(&self.key.secret, line)
    }
}

scenario!(the_cli: Ada::with_triggers =>
    counts_what_ends_with_a_device,
    counts_what_ends_with_a_key,
    says_why_each_schedule_is_paused,
    resumes_all_schedules_at_once,
);

fn counts_what_ends_with_a_device(ada: &Ada) {
    let removal = ada.cli(&format!("device rm {}", ada.phone.device_id()));
    assert_has(
        &removal.stderr,
        "devices signed out: 2; webhooks deleted: 1; schedules paused: 1",
    );
}

fn counts_what_ends_with_a_key(ada: &mut Ada) {
    let rekey = ada.key.host.cli("user rekey ada");
    assert_has(
        &rekey.stderr,
        "devices signed out: 1; webhooks deleted: 2; schedules paused: 2",
    );
    ada.key = ada.key.with_key(rekey.ok());
}

fn says_why_each_schedule_is_paused(ada: &Ada) {
    let notes = ada.cli("schedule ls").stderr;
    assert_eq!(notes.matches("is paused, because").count(), 3, "{notes}");
}

fn resumes_all_schedules_at_once(ada: &Ada) {
    let resume = ada.cli("schedule resume --all");
    assert_has(&resume.stderr, "schedules resumed: 3");
    assert!(!ada.cli("schedule ls").ok().contains("paused"));
}

/// Returns a command that adds a schedule from inside a sandbox.
fn add_schedule(text: &str) -> String {
    format!("tools schedule add --cron '{EVERY_LEAP_DAY}' --text {text}")
}

/// Runs a script through E2B's protocol, with an access token that `client` has fetched.
fn run_with_access_token(client: &Client, sandbox: &str, script: &str) {
    let about = client.get(&format!("/sandboxes/{sandbox}"));
    let start = json!({"process": {"cmd": "/bin/sh", "args": ["-c", script]}}).to_string();
    let length = u32::try_from(start.len()).unwrap();
    let mut frame = vec![0u8];
    frame.extend_from_slice(&length.to_be_bytes());
    frame.extend_from_slice(start.as_bytes());

    let request = client
        .host
        .request("POST", "/process.Process/Start")
        .header("content-type", "application/connect+json")
        .header("e2b-sandbox-id", sandbox)
        .header("x-access-token", string(&about["envdAccessToken"]));
    assert_eq!(send(request.body(frame)).0, 200);
}

scenario!(a_schedule_from_a_sandbox: add_four_schedules_then_sign_a_phone_out =>
    is_kept_whoever_added_it,
    is_paused_with_the_device_whose_command_added_it,
    is_paused_with_the_device_whose_message_added_it,
    goes_on_if_the_owner_added_it,
);

/// Returns a client with the owner's key.
fn add_four_schedules_then_sign_a_phone_out() -> Client {
    let key = Client::operator();
    let phone = key.pair_another();
    let chat = Chat::new(&key.host, "shell");
    chat.say(&add_schedule("before"));
    run_with_access_token(&phone, &chat.sandbox, &add_schedule("planted"));
    chat.say(&add_schedule("after"));

    // A command of the owner's during the phone's turn does not make the schedule the owner's.
    let wait = "until [ -e /tmp/go ]; do sleep 0.1; done";
    let message = json!({"text": format!("{wait}; {}", add_schedule("ordered"))});
    let accepted = phone.post(&format!("/api/v1/chats/{}/messages", chat.id), message);
    chat.sh("touch /tmp/go");
    chat.finish(accepted["seq"].as_u64().unwrap());

    key.sign_out(&phone);
    key
}

fn is_paused(owner: &Client, text: &str) -> bool {
    let schedules = owner.get("/api/v1/schedules");
    let schedule = items(&schedules).iter().find(|one| one["text"] == text);
    schedule.unwrap()["paused"].is_string()
}

fn is_kept_whoever_added_it(owner: &Client) {
    let schedules = owner.get("/api/v1/schedules");
    let texts: Vec<_> = items(&schedules)
        .iter()
        .map(|schedule| string(&schedule["text"]))
        .collect();
    assert_eq!(texts, ["before", "planted", "after", "ordered"]);
}

fn is_paused_with_the_device_whose_command_added_it(owner: &Client) {
    assert!(is_paused(owner, "planted"));
}

fn is_paused_with_the_device_whose_message_added_it(owner: &Client) {
    assert!(is_paused(owner, "ordered"));
}

fn goes_on_if_the_owner_added_it(owner: &Client) {
    assert!(!is_paused(owner, "before"));
    assert!(!is_paused(owner, "after"));
}
