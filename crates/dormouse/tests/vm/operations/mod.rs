//! Quotas, cleaning up and upgrading, as docs/operating/operations.md has them.

mod logs;

use std::fs;

use serde_json::{Value, json};

use crate::support::chat::{Chat, ChatIds};
use crate::support::host::Ran;
use crate::support::{Host, assert_has, copy_program, parse_json, resting_state, scenario};

/// The user `ada`, who may have one sandbox awake and 1 GiB of RAM.
struct Ada {
    host: Host,
    key: String,
}

impl Ada {
    fn add() -> Self {
        let host = Host::start("[quota]\nawake = 1\nram = '1G'");
        host.cli("template build base").ok();
        let key = host.cli("user add ada").ok();
        Self { host, key }
    }

    fn cli(&self, line: &str) -> Ran {
        self.host.cli_with_key(&self.key, line)
    }

    fn json(&self, line: &str) -> Value {
        parse_json(&self.cli(&format!("{line} --json")).ok())
    }
}

scenario!(a_users_quota: Ada::add =>
    limits_their_ram,
    limits_their_awake_sandboxes,
    is_shown_with_what_they_use,
    puts_an_idle_sandbox_to_sleep_to_make_room,
    does_not_bind_the_operator,
    is_changed_only_by_the_operator,
    keeps_a_change_through_a_crash,
    goes_back_to_the_default,
);

fn limits_their_ram(ada: &Ada) {
    ada.cli("create big")
        .fails("needs 2048 MiB of RAM, and 0 of your quota of 1024 are in use");
}

fn limits_their_awake_sandboxes(ada: &Ada) {
    ada.cli("create one --ram 256M").ok();
    ada.cli("hold one 1h").ok();
    ada.cli("create two --ram 256M")
        .fails("your quota of awake sandboxes is 1, and none can sleep now");
}

fn is_shown_with_what_they_use(ada: &Ada) {
    assert_has(&ada.cli("quota").ok(), "1 of 1  256.00 MiB of 1.00 GiB");
}

fn puts_an_idle_sandbox_to_sleep_to_make_room(ada: &Ada) {
    ada.cli("hold one --release").ok();
    ada.cli("create two --ram 256M").ok();
    let sandboxes = ada.json("ls");
    assert_eq!(sandboxes[0]["state"], resting_state());
    assert_eq!(sandboxes[1]["state"], "awake");
    ada.cli("rm one").ok();
}

fn does_not_bind_the_operator(ada: &Ada) {
    assert_eq!(ada.host.json(&["quota"])["limit"]["awake"], Value::Null);
}

fn is_changed_only_by_the_operator(ada: &Ada) {
    ada.cli("user quota ada --awake none")
        .fails("only the server's operator");
}

fn keeps_a_change_through_a_crash(ada: &Ada) {
    ada.host.cli("user quota ada --disk 1G --awake none").ok();
    ada.host.crash_and_restart();
    assert_eq!(
        ada.json("quota")["limit"],
        json!({"awake": null, "ram_mib": 1024, "disk_mib": 1024})
    );
}

fn goes_back_to_the_default(ada: &Ada) {
    ada.host.cli("user quota ada --default").ok();
    assert_eq!(
        ada.host.json(&["user", "ls"])[1]["quota"]["limit"],
        json!({"awake": 1, "ram_mib": 1024, "disk_mib": null})
    );
    ada.cli("rm two").ok();
}

const UNUSED_CACHE_FILE: &str = "cache/v1/old/entry/digest";

scenario!(cleaning: host_with_an_unused_cache_entry =>
    keeps_a_recent_cache_entry,
    takes_what_is_unused,
    keeps_all_that_sandboxes_need,
);

fn host_with_an_unused_cache_entry() -> Host {
    let mut host = Host::with_sandbox(&[]);
    host.sh("echo kept >file");
    host.cli("snapshot create box mine --cold").ok();
    host.cli("down").ok();

    // Other tests are using the usual cache.
    host.cache = host.make_folder("cache");
    for folder in ["cache/v1", "cache/v1/old", "cache/v1/old/entry"] {
        host.make_folder(folder);
    }
    host.write(UNUSED_CACHE_FILE, "");
    host.write("cache/v1/old/lock", "");
    host.up();
    host
}

fn keeps_a_recent_cache_entry(host: &Host) {
    assert_eq!(host.json(&["clean"])["cache_entries"], 0);
}

fn takes_what_is_unused(host: &Host) {
    let stray_disk = host.write("home/disks/left-by-a-crash", "");
    let cleaned = host.json(&["clean", "--unused-for", "0s"]);
    assert_eq!(cleaned["cache_entries"], 1);
    assert!(!host.folder.join(UNUSED_CACHE_FILE).exists());
    assert!(!stray_disk.exists());
}

fn keeps_all_that_sandboxes_need(host: &Host) {
    host.cli("create copy -t mine").ok();
    host.cli("create new").ok();
    assert_eq!(host.sh("cat file"), "kept");
    assert_eq!(host.sh_in("copy", "cat file"), "kept");
}

/// A server with a turn that waits for the file `go`.
struct MidTurn {
    host: Host,
    chat: ChatIds,
    turn: u64,
    server: u32,
    vmm: u32,
}

impl MidTurn {
    fn start() -> Self {
        let host = Host::start("");
        let chat = Chat::new(&host, "shell");
        let turn = chat.send("echo before; until [ -e go ]; do sleep 0.1; done; echo after");
        chat.wait_for(turn, "agent_text");
        Self {
            chat: chat.ids(),
            turn,
            server: host.server_pid(),
            vmm: host.vmm_pid(&chat.sandbox),
            host,
        }
    }
}

scenario!(a_reload: MidTurn::start =>
    refuses_a_bad_configuration,
    takes_up_a_new_configuration,
    keeps_every_process,
    takes_up_a_new_program,
    interrupts_no_turn,
);

fn refuses_a_bad_configuration(before: &MidTurn) {
    before.host.configure("[quota]\nawake = 'many'");
    before.host.cli("reload").fails("nothing was reloaded");
}

/// The program is replaced before this reload too, for the behaviours that follow.
fn takes_up_a_new_configuration(before: &MidTurn) {
    let host = &before.host;
    let newer = host.folder.join("newer");
    copy_program(&host.program, &newer);
    fs::rename(newer, &host.program).unwrap();

    host.configure("[storage]\nurl = 's3://bucket'");
    let reload = host.cli("reload");
    assert_has(&reload.stderr, "[storage] has no access_key_id");
}

fn keeps_every_process(before: &MidTurn) {
    assert_eq!(before.host.server_pid(), before.server);
    assert_eq!(before.host.vmm_pid(&before.chat.sandbox), before.vmm);
}

/// The path of a program that has been replaced would end in `(deleted)`.
fn takes_up_a_new_program(before: &MidTurn) {
    let running = fs::read_link(format!("/proc/{}/exe", before.server)).unwrap();
    assert_eq!(running, before.host.program);
}

fn interrupts_no_turn(before: &MidTurn) {
    let chat = before.chat.on(&before.host);
    chat.sh("touch go");
    assert_eq!(chat.finish(before.turn).answer(), "before\nafter");
}
