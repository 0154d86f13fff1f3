//! Checks the old release's records, credentials, memories and outside accounts.

use serde_json::{Value, json};

use super::{Upgraded, assert_includes, fact, get};
use crate::support::host::send;
use crate::support::{Host, assert_has, parse_json, string};

#[track_caller]
fn assert_lists(host: &Host, command: &str, expected: Value) {
    let printed = host.cli(&format!("{command} --json")).ok();
    assert_includes(&parse_json(&printed), &expected);
}

pub(super) fn lists_every_kind_of_record(Upgraded { host, .. }: &Upgraded) {
    assert_lists(
        host,
        "user ls",
        json!([{"name": "ada", "quota": {"limit": {"awake": 3, "disk_mib": 5120}}}]),
    );
    assert_lists(
        host,
        "device ls",
        json!([{"name": "Old phone", "push": true}]),
    );
    assert_lists(
        host,
        "secret ls",
        json!([{"name": "SHOP_KEY", "hosts": ["shop.test"]}]),
    );
    assert_lists(
        host,
        "template ls",
        json!([{"templateID": "notes", "aliases": ["jottings"], "memoryMB": 256}]),
    );
    assert_lists(
        host,
        "harness ls",
        json!([{"name": "mine", "command": ["cat", "/opt/harness/main.txt"]}]),
    );
    assert_lists(
        host,
        "agent ls",
        json!([{"instructions": "Be brief.", "tools": {"main:crm.send": "allow"}}]),
    );
    assert_lists(
        host,
        "skill ls",
        json!([{"name": "baking", "description": "Bakes bread."}]),
    );
    assert_lists(
        host,
        "ls",
        json!([{"name": "box", "state": "cold"}, {"agent": "helper", "end_user": "bo"}]),
    );
    assert_lists(host, "policy box", json!({"allow": ["shop.test"]}));
    assert_lists(host, "hold box", json!([{"id": fact("hold")}]));
    assert_lists(
        host,
        "egress box",
        json!([{"host": "shop.test", "method": "GET", "status": 200}]),
    );
    assert_lists(
        host,
        "schedule ls",
        json!([{"cron": "30 5 29 2 *", "time_zone": "Europe/Paris"}]),
    );
    assert_lists(
        host,
        "tool log",
        json!([{"path": "web.fetch", "arguments": {"url": "https://shop.test/"}}]),
    );
    assert_lists(
        host,
        "end-user ls",
        json!([{"id": "bo", "chats": 1, "sandboxes": 1}]),
    );
}

/// Each of these is one sealed record, so listing it opens all of it.
pub(super) fn opens_its_sealed_records(Upgraded { host, .. }: &Upgraded) {
    assert_lists(
        host,
        "vault ls",
        json!([{"summary": "ada", "fields": ["password", "username"]}]),
    );
    assert_lists(
        host,
        "vault ls --end-user bo",
        json!([{"summary": "bo", "origins": ["https://shop.test"]}]),
    );
    assert_lists(
        host,
        "browser profiles",
        json!([{"name": "shopping", "sites": ["shop.test"]}]),
    );
    assert_lists(
        host,
        "browser grants",
        json!([{"agent": "*", "site": "shop.test", "access": "act"}]),
    );
    assert_has(
        &host.cli("browser guidance").ok(),
        "Orders are under Account.",
    );
}

pub(super) fn has_the_log_of_its_build(Upgraded { host, .. }: &Upgraded) {
    let id = string(&get(host, "/templates/notes/builds")[0]["buildID"]);
    let build = get(host, &format!("/templates/notes/builds/{id}/status"));
    assert_includes(
        &build,
        &json!({"status": "ready", "logEntries": [{"message": "writing the disk"}]}),
    );
}

pub(super) fn accepts_its_old_credentials(Upgraded { host, .. }: &Upgraded) {
    let (status, session) = send(
        host.request("GET", "/api/v1/session")
            .bearer_auth(fact("user_key")),
    );
    assert_eq!(status, 200, "{session}");
    assert_includes(
        &parse_json(&session),
        &json!({"user": "ada", "push_key": fact("push_key")}),
    );

    let push = host
        .request("POST", "/api/v1/session/push")
        .header("cookie", fact("cookie"));
    let (status, refusal) = send(push.header("sec-fetch-site", "same-origin"));
    assert_eq!(status, 204, "{refusal}");
}

pub(super) fn has_its_memories(Upgraded { host, .. }: &Upgraded) {
    let own_note = host.cli("memory show house.md").ok();
    assert_eq!(own_note, "The boiler is a Vaillant.");
    let end_users_note = host.cli("memory --end-user bo show house.md").ok();
    assert_eq!(end_users_note, "The hive is in the orchard.");
    assert_lists(
        host,
        "memory search Vaillant",
        json!([{"path": "house.md"}]),
    );
    assert_lists(
        host,
        "memory --end-user bo search orchard",
        json!([{"path": "house.md"}]),
    );
    assert_lists(
        host,
        "memory log",
        json!([{"subject": "Add house.md"}, {"subject": "Record a chat with helper"}]),
    );
    assert_lists(
        host,
        "memory observations parcel",
        json!([{"text": "A parcel has come."}]),
    );
    assert_lists(
        host,
        "memory --end-user bo observations bees",
        json!([{"text": "I keep bees."}]),
    );
}

/// The old mirror is read before it is replaced, and one that is damaged is never overwritten.
pub(super) fn restores_from_its_old_mirror(Upgraded { host, .. }: &Upgraded) {
    let note = "/api/v1/memory/note?path=car.md";
    let (status, refusal) = host.api("PUT", note, json!({"text": "It is red.\n"}));
    assert_eq!(status, 200, "{refusal}");
    host.cli("memory restore").ok();
    host.cli("memory mirror").ok();
    assert_eq!(host.cli("memory show car.md").ok(), "It is red.");
    assert_lists(host, "memory status", json!({"time_zone": "Europe/Paris"}));
}

/// The stand-ins answer only to the secrets that were sealed.
pub(super) fn reaches_its_outside_accounts(Upgraded { host, .. }: &Upgraded) {
    assert_eq!(host.cli("tool call crm search").ok(), "Found Grace.");
    assert_lists(
        host,
        "repo ls",
        json!([{"forge": "git.test", "name": "ada/app"}]),
    );
    assert_eq!(host.cli("repo setup ada/app").ok(), "make deps");
}
