//! What the release at commit 336464f stored opens whole under today's program.
//!
//! `fixtures/upgrade/fill.py` had that release write the home and the backup, and shows what is in them.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use aws_lc_rs::hmac::{self, HMAC_SHA256, Key};
use serde_json::{Value, json};

use crate::support::chat::Chat;
use crate::support::daemon::{Daemon, free_port};
use crate::support::host::{Ran, driver, send};
use crate::support::{Host, assert_has, skip};

const OUTSIDE_HOSTS: [&str; 5] = [
    "api.anthropic.com",
    "crm.test",
    "git.test",
    "push.test",
    "shop.test",
];

/// The ids and dummy credentials that the old release handed out, and the events that it showed.
static FACTS: LazyLock<Value> =
    LazyLock::new(|| serde_json::from_str(include_str!("fixtures/upgrade/facts.json")).unwrap());

fn fact(name: &str) -> &'static str {
    FACTS[name].as_str().unwrap()
}

/// Today's server on the old release's data, with stand-ins for the outside services that the data names.
struct Upgraded {
    host: Host,
    preview_port: u16,
    _outside: Daemon,
}

impl Upgraded {
    fn from_home() -> Self {
        Self::start(|host| {
            host.write(
                "home.tar.gz",
                include_bytes!("fixtures/upgrade/home.tar.gz"),
            );
            let unpack = [
                "--extract",
                "--file",
                "home.tar.gz",
                "--no-same-owner",
                "--directory",
                "home",
            ];
            Ran::of(host.program("tar").args(unpack).spawn().unwrap()).ok();
        })
    }

    fn from_backup() -> Self {
        Self::start(|host| {
            host.write(
                "home.backup",
                include_bytes!("fixtures/upgrade/home.backup"),
            );
            host.run(&["restore", "home.backup"]).ok();
        })
    }

    fn start(fill_home: impl FnOnce(&Host)) -> Self {
        let outside_port = free_port();
        let mut stand_ins = Command::new("/usr/bin/python3");
        stand_ins.args([
            "-c",
            include_str!("fixtures/upgrade/outside.py"),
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
            include_str!("fixtures/upgrade/prepare.py"),
            "home/dormouse.db",
            &preview_port.to_string(),
        ]);
        Ran::of(prepare.spawn().unwrap()).ok();
        Self {
            host: host.started(),
            preview_port,
            _outside: outside,
        }
    }

    fn check_everything(&self) {
        check_lists(&self.host);
        check_credentials(&self.host);
        check_memories(&self.host);
        check_outside_accounts(&self.host);
        check_disks(&self.host);
        check_preview(&self.host, self.preview_port);
        check_chats(&self.host);
        check_webhook(&self.host);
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

/// Runs a command whose arguments have no spaces.
#[track_caller]
fn run(host: &Host, command: &str) -> String {
    host.run(&command.split(' ').collect::<Vec<_>>()).ok()
}

#[track_caller]
fn assert_lists(host: &Host, command: &str, expected: Value) {
    let printed = run(host, &format!("{command} --json"));
    assert_includes(&serde_json::from_str(&printed).unwrap(), &expected);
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
    run(host, &format!("cp {sandbox}:{path} copied.txt"));
    fs::read_to_string(host.folder.join("copied.txt")).unwrap()
}

fn check_lists(host: &Host) {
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

    // Each of these is one sealed record, so listing it opens all of it.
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
    assert_has(&run(host, "browser guidance"), "Orders are under Account.");

    let builds = get(host, "/templates/notes/builds");
    let build = get(
        host,
        &format!(
            "/templates/notes/builds/{}/status",
            builds[0]["buildID"].as_str().unwrap()
        ),
    );
    assert_includes(
        &build,
        &json!({"status": "ready", "logEntries": [{"message": "writing the disk"}]}),
    );
}

fn check_credentials(host: &Host) {
    let (status, session) = send(
        host.request("GET", "/api/v1/session")
            .bearer_auth(fact("user_key")),
    );
    assert_eq!(status, 200, "{session}");
    assert_includes(
        &serde_json::from_str(&session).unwrap(),
        &json!({"user": "ada", "push_key": fact("push_key")}),
    );

    let push = host
        .request("POST", "/api/v1/session/push")
        .header("cookie", fact("cookie"));
    let (status, refusal) = send(push.header("sec-fetch-site", "same-origin"));
    assert_eq!(status, 204, "{refusal}");
}

fn check_memories(host: &Host) {
    assert_eq!(
        run(host, "memory show house.md"),
        "The boiler is a Vaillant."
    );
    assert_eq!(
        run(host, "memory --end-user bo show house.md"),
        "The hive is in the orchard."
    );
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

    // The old mirror is read before it is replaced, and one that is damaged is never overwritten.
    let (status, refusal) = host.api(
        "PUT",
        "/api/v1/memory/note?path=car.md",
        json!({"text": "It is red.\n"}),
    );
    assert_eq!(status, 200, "{refusal}");
    run(host, "memory restore");
    run(host, "memory mirror");
    assert_eq!(run(host, "memory show car.md"), "It is red.");
    assert_lists(host, "memory status", json!({"time_zone": "Europe/Paris"}));
}

/// The stand-ins answer only to the secrets that were sealed.
fn check_outside_accounts(host: &Host) {
    assert_eq!(run(host, "tool call crm search"), "Found Grace.");
    assert_lists(
        host,
        "repo ls",
        json!([{"forge": "git.test", "name": "ada/app"}]),
    );
    assert_eq!(run(host, "repo setup ada/app"), "make deps");
}

fn check_disks(host: &Host) {
    assert_eq!(
        read_file(host, "box", "/home/user/note.txt"),
        "After the snapshot.\n"
    );
    assert_eq!(read_file(host, "box", "/etc/motd"), "From the template.\n");
    host.write("new.txt", "After the upgrade.\n");
    run(host, "cp new.txt box:/home/user/new.txt");
    assert_eq!(
        read_file(host, "box", "/home/user/new.txt"),
        "After the upgrade.\n"
    );

    run(host, "create copy --template before");
    assert_eq!(
        read_file(host, "copy", "/home/user/note.txt"),
        "Before the snapshot.\n"
    );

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

fn check_preview(host: &Host, port: u16) {
    assert_has(
        &run(host, "preview --own-port box 8000"),
        &format!(":{port}/"),
    );
}

fn check_chats(host: &Host) {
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

    // The model says this only if it is sent its old key, and the steps of the old turn.
    assert_eq!(
        chat.say("Is there a plan?").answer(),
        "The plan is written."
    );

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

fn check_webhook(host: &Host) {
    let deliver = |body: &'static str| {
        let signature = hmac::sign(
            &Key::new(HMAC_SHA256, fact("webhook_secret").as_bytes()),
            body.as_bytes(),
        );
        let request = host
            .request("POST", &format!("/hooks/{}", fact("webhook")))
            .body(body);
        let (status, accepted) = send(request.header(
            "x-hub-signature-256",
            format!("sha256={}", hex::encode(signature)),
        ));
        assert_eq!(status, 202, "{accepted}");
        serde_json::from_str::<Value>(&accepted).unwrap()["seq"]
            .as_u64()
            .unwrap()
    };
    assert_eq!(
        FACTS["first_delivery"],
        deliver("first"),
        "a replay of an old delivery must not run again"
    );

    let chat = Chat::find(host, fact("chat"));
    assert_eq!(
        chat.finish(deliver("second")).answer(),
        "The plan is written."
    );
    assert_eq!(chat.sent_by("webhook").len(), 2);
}

#[test]
fn an_old_home_opens_whole() {
    Upgraded::from_home().check_everything();
}

#[test]
fn an_old_backup_restores_whole() {
    Upgraded::from_backup().check_everything();
}

#[test]
#[ignore = "it runs a browser"]
fn an_old_browser_profile_is_still_signed_in() {
    let upgraded = Upgraded::from_home();
    let host = &upgraded.host;
    let tools = "cloud_browser=allow,cloud_browser_scheduler=allow";
    run(host, "template build browser");
    run(
        host,
        &format!("create driver --template jottings --allow shop.test --tool {tools}"),
    );

    run(
        host,
        "exec driver -- tools cloud_browser_scheduler acquire --profile shopping --wait 600",
    );
    run(
        host,
        "exec driver -- tools cloud_browser navigate https://shop.test/orders --wait 600",
    );
    assert_has(
        &run(host, "exec driver -- tools cloud_browser read --wait 600"),
        "Signed in.",
    );
    run(
        host,
        "exec driver -- tools cloud_browser_scheduler release --wait 600",
    );
}

/// Saved RAM is too large to keep as a fixture, so here the old release itself saves it.
#[test]
#[ignore = "it needs a build of the old release"]
fn sleeping_and_running_sandboxes_keep_their_processes_through_an_upgrade() {
    let released = std::env::var_os("DORMOUSE_TEST_RELEASED_PROGRAM").map(PathBuf::from);
    let Some(released) = released.filter(|path| path.exists()) else {
        return skip(
            "DORMOUSE_TEST_RELEASED_PROGRAM names no build of commit 336464f; `make test-full` makes one",
        );
    };
    if driver() != "qemu" {
        return skip("the old release's saved RAM is tested only on QEMU");
    }
    let host = Host::stopped("");
    let todays = host.folder.join("todays");
    fs::rename(&host.program, &todays).unwrap();
    assert!(
        Command::new("cp")
            .arg(released)
            .arg(&host.program)
            .status()
            .unwrap()
            .success()
    );

    host.up();
    for sandbox in ["sleeper", "runner"] {
        run(&host, &format!("create {sandbox} --ram 256M --idle 1h"));
        host.sh_in(
            sandbox,
            "echo kept >~/note; setsid sleep 1234567 >/dev/null 2>&1 &",
        );
    }
    run(&host, "snapshot create sleeper saved");
    run(&host, "sleep sleeper");
    let old_vmm = host.vmm_pid("runner");

    fs::rename(&todays, &host.program).unwrap();
    run(&host, "reload");

    assert_eq!(host.sandbox("sleeper")["state"], "asleep");
    assert_eq!(host.vmm_pid("runner"), old_vmm);
    run(&host, "create copy --template saved");
    let look = "cat ~/note; pgrep -cfx 'sleep 1234567'";
    for sandbox in ["sleeper", "runner", "copy"] {
        assert_eq!(host.sh_in(sandbox, look), "kept\n1", "{sandbox}");
        run(&host, &format!("sleep {sandbox}"));
        assert_eq!(
            host.sh_in(sandbox, look),
            "kept\n1",
            "{sandbox}, saved again by today's program"
        );
    }
}
