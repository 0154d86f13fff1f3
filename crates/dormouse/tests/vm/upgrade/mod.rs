//! What the release at commit 336464f stored opens whole under today's program.
//!
//! `fixtures/upgrade/fill.py` had that release write the home and the backup, and shows what is in
//! them.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use aws_lc_rs::hmac::{self, HMAC_SHA256, Key};
use serde_json::{Value, json};

use crate::support::chat::Chat;
use crate::support::daemon::{Daemon, free_port};
use crate::support::host::{Ran, driver, send};
use crate::support::{Host, args, assert_has, copy_program, parse_json, scenario, skip, string};

const OUTSIDE_HOSTS: [&str; 5] = [
    "api.anthropic.com",
    "crm.test",
    "git.test",
    "push.test",
    "shop.test",
];

/// The ids and dummy credentials that the old release handed out, and the events that it showed.
static FACTS: LazyLock<Value> =
    LazyLock::new(|| serde_json::from_str(include_str!("../fixtures/upgrade/facts.json")).unwrap());

fn fact(name: &str) -> &'static str {
    FACTS[name].as_str().unwrap()
}

/// Today's server on the old release's data, with stand-ins for the outside services that the data
/// names.
struct Upgraded {
    host: Host,
    preview_port: u16,
    _outside: Daemon,
}

impl Upgraded {
    fn from_home() -> Self {
        Self::start(|host| {
            let archive = include_bytes!("../fixtures/upgrade/home.tar.gz");
            host.write("home.tar.gz", archive);
            let unpack = args("--extract --file home.tar.gz --no-same-owner --directory home");
            Ran::of_command(host.program("tar").args(unpack)).ok();
        })
    }

    fn from_backup() -> Self {
        Self::start(|host| {
            let backup = include_bytes!("../fixtures/upgrade/home.backup");
            host.write("home.backup", backup);
            host.run(&["restore", "home.backup"]).ok();
        })
    }

    fn start(fill_home: impl FnOnce(&Host)) -> Self {
        let outside_port = free_port();
        let mut stand_ins = Command::new("/usr/bin/python3");
        stand_ins.args([
            "-c",
            include_str!("../fixtures/upgrade/outside.py"),
            &outside_port.to_string(),
        ]);
        let outside = Daemon::start(&mut stand_ins, outside_port);

        let mappings =
            OUTSIDE_HOSTS.map(|name| format!("'{name}' = 'http://127.0.0.1:{outside_port}'\n"));
        let host = Host::stopped(&format!("[gateway.hosts]\n{}", mappings.concat()));
        fill_home(&host);

        let preview_port = free_port();
        let mut prepare = host.program("/usr/bin/python3");
        prepare.args([
            "-c",
            include_str!("../fixtures/upgrade/prepare.py"),
            "home/dormouse.db",
            &preview_port.to_string(),
        ]);
        Ran::of_command(&mut prepare).ok();
        Self {
            host: host.started(),
            preview_port,
            _outside: outside,
        }
    }
}

/// Whether `actual` has all of `expected`. It may have more fields, and more items in any order.
fn includes(actual: &Value, expected: &Value) -> bool {
    match (actual, expected) {
        (Value::Object(_), Value::Object(fields)) => fields
            .iter()
            .all(|(name, field)| includes(&actual[name], field)),
        (Value::Array(items), Value::Array(wanted)) => wanted
            .iter()
            .all(|one| items.iter().any(|item| includes(item, one))),
        _ => actual == expected,
    }
}

#[track_caller]
fn assert_includes(actual: &Value, expected: &Value) {
    assert!(
        includes(actual, expected),
        "expected {expected:#} in {actual:#}"
    );
}

#[track_caller]
fn assert_lists(host: &Host, command: &str, expected: Value) {
    let printed = host.cli(&format!("{command} --json")).ok();
    assert_includes(&parse_json(&printed), &expected);
}

#[track_caller]
fn get(host: &Host, path: &str) -> Value {
    let (status, body) = host.api("GET", path, Value::Null);
    assert_eq!(status, 200, "{path}: {body}");
    body
}

/// The template has no shell, so the file is copied out.
#[track_caller]
fn read_file(host: &Host, sandbox: &str, path: &str) -> String {
    host.cli(&format!("cp {sandbox}:{path} copied.txt")).ok();
    fs::read_to_string(host.folder.join("copied.txt")).unwrap()
}

/// Declares a scenario that checks all that the old release stored.
macro_rules! opens_whole {
    ($name:ident: $set_up:path) => {
        scenario!($name: $set_up =>
            lists_every_kind_of_record,
            opens_its_sealed_records,
            has_the_log_of_its_build,
            accepts_its_old_credentials,
            has_its_memories,
            restores_from_its_old_mirror,
            reaches_its_outside_accounts,
            has_its_disks,
            has_its_snapshot,
            gives_a_new_chat_its_old_disks,
            keeps_its_previews_port,
            has_its_chat,
            continues_its_chat,
            has_its_other_chats,
            delivers_its_webhook_once,
        );
    };
}

opens_whole!(an_old_home: Upgraded::from_home);
opens_whole!(an_old_backup: Upgraded::from_backup);

fn lists_every_kind_of_record(Upgraded { host, .. }: &Upgraded) {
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
fn opens_its_sealed_records(Upgraded { host, .. }: &Upgraded) {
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

fn has_the_log_of_its_build(Upgraded { host, .. }: &Upgraded) {
    let id = string(&get(host, "/templates/notes/builds")[0]["buildID"]);
    let build = get(host, &format!("/templates/notes/builds/{id}/status"));
    assert_includes(
        &build,
        &json!({"status": "ready", "logEntries": [{"message": "writing the disk"}]}),
    );
}

fn accepts_its_old_credentials(Upgraded { host, .. }: &Upgraded) {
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

fn has_its_memories(Upgraded { host, .. }: &Upgraded) {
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
fn restores_from_its_old_mirror(Upgraded { host, .. }: &Upgraded) {
    let note = "/api/v1/memory/note?path=car.md";
    let (status, refusal) = host.api("PUT", note, json!({"text": "It is red.\n"}));
    assert_eq!(status, 200, "{refusal}");
    host.cli("memory restore").ok();
    host.cli("memory mirror").ok();
    assert_eq!(host.cli("memory show car.md").ok(), "It is red.");
    assert_lists(host, "memory status", json!({"time_zone": "Europe/Paris"}));
}

/// The stand-ins answer only to the secrets that were sealed.
fn reaches_its_outside_accounts(Upgraded { host, .. }: &Upgraded) {
    assert_eq!(host.cli("tool call crm search").ok(), "Found Grace.");
    assert_lists(
        host,
        "repo ls",
        json!([{"forge": "git.test", "name": "ada/app"}]),
    );
    assert_eq!(host.cli("repo setup ada/app").ok(), "make deps");
}

fn has_its_disks(Upgraded { host, .. }: &Upgraded) {
    assert_eq!(
        read_file(host, "box", "/home/user/note.txt"),
        "After the snapshot.\n"
    );
    assert_eq!(read_file(host, "box", "/etc/motd"), "From the template.\n");
    host.write("new.txt", "After the upgrade.\n");
    host.cli("cp new.txt box:/home/user/new.txt").ok();
    assert_eq!(
        read_file(host, "box", "/home/user/new.txt"),
        "After the upgrade.\n"
    );
}

fn has_its_snapshot(Upgraded { host, .. }: &Upgraded) {
    host.cli("create copy --template before").ok();
    assert_eq!(
        read_file(host, "copy", "/home/user/note.txt"),
        "Before the snapshot.\n"
    );
}

fn gives_a_new_chat_its_old_disks(Upgraded { host, .. }: &Upgraded) {
    let new_chat = Chat::new(host, "custom");
    assert_eq!(
        read_file(host, &new_chat.sandbox, "/opt/harness/main.txt"),
        "From the harness.\n"
    );
    assert_has(
        &read_file(host, &new_chat.sandbox, "/mnt/skills/baking/SKILL.md"),
        "Knead it.",
    );
}

fn keeps_its_previews_port(upgraded: &Upgraded) {
    let link = upgraded.host.cli("preview --own-port box 8000").ok();
    assert_has(&link, &format!(":{}/", upgraded.preview_port));
}

fn has_its_chat(Upgraded { host, .. }: &Upgraded) {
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
fn continues_its_chat(Upgraded { host, .. }: &Upgraded) {
    let chat = Chat::find(host, fact("chat"));
    assert_eq!(
        chat.say("Is there a plan?").answer(),
        "The plan is written."
    );
}

fn has_its_other_chats(Upgraded { host, .. }: &Upgraded) {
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

fn delivers_its_webhook_once(Upgraded { host, .. }: &Upgraded) {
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

#[test]
#[ignore = "it runs a browser"]
fn an_old_browser_profile_is_still_signed_in() {
    let upgraded = Upgraded::from_home();
    let host = &upgraded.host;
    let tools = "cloud_browser=allow,cloud_browser_scheduler=allow";
    host.cli("template build browser").ok();
    let create = format!("create driver --template jottings --allow shop.test --tool {tools}");
    host.cli(&create).ok();

    let call = |tool: &str| {
        host.cli(&format!("exec driver -- tools {tool} --wait 600"))
            .ok()
    };
    call("cloud_browser_scheduler acquire --profile shopping");
    call("cloud_browser navigate https://shop.test/orders");
    assert_has(&call("cloud_browser read"), "Signed in.");
    call("cloud_browser_scheduler release");
}

/// Saved RAM is too large to keep as a fixture, so here the old release itself saves it.
#[test]
#[ignore = "it needs a build of the old release"]
fn sandboxes_keep_their_processes_through_an_upgrade() {
    let released = std::env::var_os("DORMOUSE_TEST_RELEASED_PROGRAM").map(PathBuf::from);
    let Some(released) = released.filter(|path| path.exists()) else {
        return skip(
            "DORMOUSE_TEST_RELEASED_PROGRAM names no build of commit 336464f; \
             `make test-full` makes one",
        );
    };
    if driver() != "qemu" {
        return skip("the old release's saved RAM is tested only on QEMU");
    }
    let host = Host::stopped("");
    let todays = host.folder.join("todays");
    fs::rename(&host.program, &todays).unwrap();
    copy_program(&released, &host.program);

    host.up();
    for sandbox in ["sleeper", "runner"] {
        host.cli(&format!("create {sandbox} --ram 256M --idle 1h"))
            .ok();
        host.sh_in(
            sandbox,
            "echo kept >~/note; setsid sleep 1234567 >/dev/null 2>&1 &",
        );
    }
    host.cli("snapshot create sleeper saved").ok();
    host.cli("sleep sleeper").ok();
    let old_vmm = host.vmm_pid("runner");

    fs::rename(&todays, &host.program).unwrap();
    host.cli("reload").ok();

    assert_eq!(host.sandbox("sleeper")["state"], "asleep");
    assert_eq!(host.vmm_pid("runner"), old_vmm);
    host.cli("create copy --template saved").ok();
    let look = "cat ~/note; pgrep -cfx 'sleep 1234567'";
    for sandbox in ["sleeper", "runner", "copy"] {
        assert_eq!(host.sh_in(sandbox, look), "kept\n1", "{sandbox}");
        host.cli(&format!("sleep {sandbox}")).ok();
        assert_eq!(
            host.sh_in(sandbox, look),
            "kept\n1",
            "{sandbox}, saved again by today's program"
        );
    }
}
