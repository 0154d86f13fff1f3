//! Messages that no person sends: those of schedules and of webhooks.

use std::fs;
use std::time::UNIX_EPOCH;

use aws_lc_rs::hmac::{self, HMAC_SHA256, Key, Tag};
use base64::prelude::*;
use serde_json::{Value, json};

use crate::support::chat::{Chat, ChatIds};
use crate::support::host::{Ran, send};
use crate::support::{EVERY_LEAP_DAY, Host, assert_has, names_in, scenario, string, wait_until};

/// A chat, and the schedule that the scenario adds to it.
struct Schedule {
    host: Host,
    chat: ChatIds,
    /// The schedule's id, which is empty until it has been added.
    id: String,
    /// When the schedule was due as it was added.
    leap_day: String,
}

impl Schedule {
    fn start() -> Self {
        let host = Host::start("");
        let chat = Chat::new(&host, "shell").ids();
        Self {
            host,
            chat,
            id: String::new(),
            leap_day: String::new(),
        }
    }

    fn chat(&self) -> Chat<'_> {
        self.chat.on(&self.host)
    }

    fn add(&self, cron: &str, zone: &str) -> Ran {
        let add = ["schedule", "add", &self.chat.id, cron];
        let options = ["--tz", zone, "-m", "echo tick"];
        self.host.run(&[add, options].concat())
    }

    fn next_time(&self) -> String {
        string(&self.host.json(&["schedule", "ls"])[0]["next_at"])
    }
}

scenario!(a_schedule: Schedule::start =>
    needs_a_valid_cron_pattern,
    needs_a_known_time_zone,
    is_due_by_its_own_time_zone,
    is_paused_when_its_key_is_replaced,
    catches_up_once_when_resumed,
    can_be_removed,
    is_deleted_with_its_chat,
);

fn needs_a_valid_cron_pattern(schedule: &Schedule) {
    schedule
        .add("61 * * * *", "UTC")
        .fails("not a cron pattern");
}

fn needs_a_known_time_zone(schedule: &Schedule) {
    schedule
        .add("0 9 * * *", "Mars/Olympus")
        .fails("not a time zone");
}

fn is_due_by_its_own_time_zone(schedule: &mut Schedule) {
    schedule.id = schedule.add("30 5 29 2 *", "Asia/Kolkata").ok();
    let next = schedule.next_time();
    assert!(next.ends_with("-02-29T00:00:00.000Z"), "{next}");
    schedule.leap_day = next;
}

/// Makes a stopped server look as if it had been down for every leap day since 1970.
fn make_overdue(host: &Host) {
    let script = "import sqlite3
database = sqlite3.connect('home/dormouse.db')
database.execute('UPDATE triggers SET due_at = 1')
database.commit()";
    Ran::of_command(host.program("/usr/bin/python3").args(["-c", script])).ok();
}

fn is_paused_when_its_key_is_replaced(schedule: &Schedule) {
    let host = &schedule.host;
    host.run(&["down"]).ok();
    make_overdue(host);
    fs::remove_file(host.home.join("operator.key")).unwrap();
    host.up();

    let chat = schedule.chat();
    let tells_of_pause = |event: &Value| {
        let text = event["text"].as_str().unwrap_or_default();
        text.contains("schedule is paused")
    };
    wait_until("a notice", || chat.events().iter().any(tells_of_pause));
    assert!(chat.sent_by("schedule").is_empty());
}

fn catches_up_once_when_resumed(schedule: &Schedule) {
    let host = &schedule.host;
    let chat = schedule.chat();
    host.run(&["schedule", "resume", &schedule.id]).ok();
    assert_eq!(chat.woken_by("schedule", 0).answer(), "tick");
    wait_until("the next time", || {
        schedule.next_time() == schedule.leap_day
    });
    assert_eq!(chat.sent_by("schedule").len(), 1);
}

fn can_be_removed(schedule: &Schedule) {
    schedule.host.run(&["schedule", "rm", &schedule.id]).ok();
}

fn is_deleted_with_its_chat(schedule: &Schedule) {
    schedule.add(EVERY_LEAP_DAY, "UTC").ok();
    schedule.host.run(&["chats", "rm", &schedule.chat.id]).ok();
    assert_eq!(schedule.host.json(&["schedule", "ls"]), json!([]));
}

/// The status and the body of a response.
type Response = (u16, String);

/// A body that would change if a shell expanded it.
const FIRST_BODY: &str = "$(echo text)";

/// A webhook whose message prints the request's body. At first its owner may wake no sandbox.
struct Webhook {
    host: Host,
    chat: ChatIds,
    id: String,
    secret: String,
    /// The response to each request that has started a turn.
    accepted: Vec<Response>,
}

fn sign(key: &[u8], text: &str) -> Tag {
    hmac::sign(&Key::new(HMAC_SHA256, key), text.as_bytes())
}

impl Webhook {
    fn add() -> Self {
        let host = Host::start("");
        host.cli("user quota operator --awake 0").ok();
        let chat = Chat::new(&host, "shell").ids();
        let added = host.json(&["webhook", "add", &chat.id, "-m", r#"cat "$1""#]);
        Self {
            host,
            chat,
            id: string(&added["id"]),
            secret: string(&added["secret"]),
            accepted: Vec::new(),
        }
    }

    fn chat(&self) -> Chat<'_> {
        self.chat.on(&self.host)
    }

    fn unsigned(&self, body: &str) -> reqwest::RequestBuilder {
        let path = format!("/hooks/{}", self.id);
        self.host.request("POST", &path).body(body.to_owned())
    }

    fn github_signature(&self, body: &str) -> String {
        format!("sha256={}", hex::encode(sign(self.secret.as_bytes(), body)))
    }

    fn post_as_github(&self, body: &str) -> Response {
        let signature = self.github_signature(body);
        send(self.unsigned(body).header("x-hub-signature-256", signature))
    }

    /// Signs as Standard Webhooks does, always with the same message id.
    fn post_as_standard(&self, body: &str, age_seconds: u64) -> Response {
        let time = UNIX_EPOCH.elapsed().unwrap().as_secs() - age_seconds;
        let key = BASE64_STANDARD.decode(&self.secret[6..]).unwrap();
        let signature = BASE64_STANDARD.encode(sign(&key, &format!("m1.{time}.{body}")));
        let request = self
            .unsigned(body)
            .header("webhook-id", "m1")
            .header("webhook-timestamp", time.to_string())
            .header("webhook-signature", format!("v1,{signature}"));
        send(request)
    }
}

scenario!(a_webhook: Webhook::add =>
    is_listed_without_its_secret,
    refuses_an_unsigned_request,
    refuses_the_signature_of_another_body,
    refuses_an_old_signature,
    refuses_a_large_body,
    wakes_nothing_for_a_refused_request,
    starts_no_turn_for_githubs_ping,
    waits_for_room_to_wake_its_chat,
    delivers_through_a_crash,
    delivers_a_repeated_request_once,
    keeps_only_a_hundred_bodies,
    is_not_found_once_removed,
);

fn is_listed_without_its_secret(webhook: &Webhook) {
    let listed = webhook.host.json(&["webhook", "ls"]).to_string();
    assert!(!listed.contains(&webhook.secret));
}

fn refuses_an_unsigned_request(webhook: &Webhook) {
    assert_eq!(send(webhook.unsigned(FIRST_BODY)).0, 401);
}

fn refuses_the_signature_of_another_body(webhook: &Webhook) {
    let request = webhook
        .unsigned("other")
        .header("x-hub-signature-256", webhook.github_signature(FIRST_BODY));
    assert_eq!(send(request).0, 401);
}

fn refuses_an_old_signature(webhook: &Webhook) {
    assert_eq!(webhook.post_as_standard(FIRST_BODY, 600).0, 401);
}

fn refuses_a_large_body(webhook: &Webhook) {
    let large = "x".repeat((1 << 20) + 1);
    assert_has(&webhook.post_as_github(&large).1, "over 1 MiB");
}

fn wakes_nothing_for_a_refused_request(webhook: &Webhook) {
    assert_eq!(webhook.chat().events().len(), 0);
    assert_eq!(webhook.host.sandbox(&webhook.chat.sandbox)["state"], "cold");
}

fn starts_no_turn_for_githubs_ping(webhook: &Webhook) {
    let (status, body) = webhook.post_as_github(r#"{"zen": "Keep it simple.", "hook_id": 1}"#);
    assert_eq!(status, 202);
    assert_eq!(body, r#"{"seq":null}"#);
}

/// The message waits, since nobody is there to send it again.
fn waits_for_room_to_wake_its_chat(webhook: &mut Webhook) {
    let response = webhook.post_as_github(FIRST_BODY);
    assert_eq!(response.0, 202);
    webhook.accepted.push(response);
    wait_until("a refusal", || {
        webhook.host.server_log().contains("quota of awake")
    });

    webhook.host.cli("user quota operator --default").ok();
    assert_eq!(webhook.chat().woken_by("webhook", 0).answer(), FIRST_BODY);
}

fn delivers_through_a_crash(webhook: &mut Webhook) {
    let response = webhook.post_as_standard("two", 0);
    webhook.accepted.push(response);
    webhook.host.crash_and_restart();
    assert_eq!(webhook.chat().woken_by("webhook", 1).answer(), "two");
}

fn delivers_a_repeated_request_once(webhook: &Webhook) {
    assert_eq!(webhook.post_as_github(FIRST_BODY), webhook.accepted[0]);
    assert_eq!(webhook.post_as_standard("two", 9), webhook.accepted[1]);
    assert_eq!(webhook.chat().sent_by("webhook").len(), 2);
}

fn keeps_only_a_hundred_bodies(webhook: &Webhook) {
    for number in 0..100 {
        webhook.post_as_github(&number.to_string());
    }
    let files = webhook.host.home.join("files").join(&webhook.chat.id);
    assert_eq!(names_in(&files).len(), 100);
}

fn is_not_found_once_removed(webhook: &Webhook) {
    webhook.host.run(&["webhook", "rm", &webhook.id]).ok();
    assert_eq!(webhook.post_as_github("three").0, 404);
}

/// Each kind of trigger, with a body that adds one which does not fire during a test.
fn triggers() -> [(&'static str, Value); 2] {
    [
        ("schedules", json!({"cron": EVERY_LEAP_DAY, "text": "true"})),
        ("webhooks", json!({"text": "true"})),
    ]
}

#[test]
fn an_end_user_at_the_limit_of_triggers_takes_none_from_anyone_else() {
    let host = Host::start("");
    let adas = Chat::of_end_user(&host, "shell", "ada");
    let adas_other = Chat::of_end_user(&host, "shell", "ada");
    let bos = Chat::of_end_user(&host, "shell", "bo");
    let own = Chat::new(&host, "shell");
    for (kind, body) in triggers() {
        let add_to = |chat: &Chat| chat.post(&format!("/{kind}"), body.clone()).0;
        for _ in 0..200 {
            assert_eq!(add_to(&adas), 201);
        }
        assert_eq!(add_to(&adas_other), 409, "{kind}");
        assert_eq!(add_to(&bos), 201, "{kind}");
        assert_eq!(add_to(&own), 201, "{kind}");
    }
}

#[test]
fn an_end_user_reaches_only_their_own_triggers() {
    let host = Host::start("");
    let adas = Chat::of_end_user(&host, "shell", "ada");
    for (kind, body) in triggers() {
        let (_, added) = adas.post(&format!("/{kind}"), body);
        let all = format!("/api/v1/{kind}");
        let one = format!("{all}/{}", string(&added["id"]));

        let bos_list = host.api_for("bo", "GET", &all, Value::Null);
        assert_eq!(bos_list, (200, json!([])));
        assert_eq!(host.api_for("bo", "DELETE", &one, Value::Null).0, 404);

        let (_, adas_list) = host.api_for("ada", "GET", &all, Value::Null);
        assert_eq!(adas_list[0]["id"], added["id"]);
        assert_eq!(host.api_for("ada", "DELETE", &one, Value::Null).0, 204);
    }
}
