//! What the release at commit 336464f stored opens whole under today's program.
//!
//! `fixtures/upgrade/fill.py` had that release write the home and the backup, and shows what is in
//! them.

mod chats;
mod records;
mod sandboxes;
mod saved_ram;

use std::fs;
use std::process::Command;
use std::sync::LazyLock;

use serde_json::Value;

use self::chats::{
    continues_its_chat, delivers_its_webhook_once, has_its_chat, has_its_other_chats,
};
use self::records::{
    accepts_its_old_credentials, has_its_memories, has_the_log_of_its_build,
    lists_every_kind_of_record, opens_its_sealed_records, reaches_its_outside_accounts,
    restores_from_its_old_mirror,
};
use self::sandboxes::{
    gives_a_new_chat_its_old_disks, has_its_disks, has_its_snapshot, keeps_its_previews_port,
};
use crate::support::daemon::{Daemon, free_port};
use crate::support::host::Ran;
use crate::support::{Host, args, assert_has, scenario};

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
