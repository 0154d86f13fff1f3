//! The disk quota.

use std::fs::File;
use std::io::Read;

use reqwest::RequestBuilder;
use serde_json::{Value, json};

use crate::support::host::{Ran, send};
use crate::support::images::Layer;
use crate::support::{
    Host, args, assert_has, in_parallel, only_in_vms, parse_json, scenario, string, wait_until,
};

/// The user `ada`, who is not the operator.
struct Ada {
    host: Host,
    key: String,
}

impl Ada {
    fn new(config: &str) -> Self {
        let host = Host::start(config);
        let key = host.cli("user add ada").ok();
        Self { host, key }
    }

    /// Also builds the template `base`, which only the operator may do.
    fn with_template(config: &str) -> Self {
        let ada = Self::new(config);
        ada.host.cli("template build base").ok();
        ada
    }

    fn with_sandbox() -> Self {
        let ada = Self::with_template("");
        ada.cli("create box --ram 256M").ok();
        ada
    }

    fn run(&self, arguments: &[&str]) -> Ran {
        Ran::of_command(&mut self.host.remote(&self.key, arguments))
    }

    fn cli(&self, line: &str) -> Ran {
        self.run(&args(line))
    }

    fn json(&self, line: &str) -> Value {
        parse_json(&self.cli(&format!("{line} --json")).ok())
    }

    fn sh(&self, script: &str) -> Ran {
        self.run(&["exec", "box", "--", "bash", "-c", script])
    }

    fn request(&self, method: &str, path: &str) -> RequestBuilder {
        self.host.request(method, path).bearer_auth(&self.key)
    }

    /// Makes a request that must succeed.
    #[track_caller]
    fn call(&self, method: &str, path: &str, body: Value) -> Value {
        let (status, text) = send(self.request(method, path).json(&body));
        assert!(status < 300, "{path}: {text}");
        serde_json::from_str(&text).unwrap_or_default()
    }

    fn new_chat(&self) -> String {
        string(&self.call("POST", "/api/v1/agents/shell/chats", json!({}))["id"])
    }

    /// Returns the status and the body of the response.
    fn attach(&self, chat: &str, file: Vec<u8>) -> (u16, String) {
        let path = format!("/api/v1/chats/{chat}/files?name=photo");
        send(self.request("POST", &path).body(file))
    }

    /// Writes a file that does not compress, and shares nothing with any other.
    fn write_random_file(&self, name: &str, mib: usize) {
        let mut bytes = vec![0; mib << 20];
        let mut random = File::open("/dev/urandom").unwrap();
        random.read_exact(&mut bytes).unwrap();
        self.host.write(name, bytes);
    }

    fn set_quota(&self, size: &str) {
        self.host.cli(&format!("user quota ada --disk {size}")).ok();
    }

    fn used_mib(&self) -> u64 {
        self.json("quota")["used"]["disk_mib"].as_u64().unwrap()
    }

    #[track_caller]
    fn assert_uses_at_most(&self, mib: u64) {
        let used = self.used_mib();
        assert!(used <= mib, "{used} MiB are in use, not {mib} or less");
    }
}

scenario!(a_user_far_past_the_quota: lower_the_quota_below_a_cold_sandbox =>
    can_make_no_sandbox,
    can_make_no_snapshot,
    can_wake_a_sandbox_that_cannot_grow,
    gets_room_back_by_deleting,
    can_then_write_up_to_the_quota,
);

fn lower_the_quota_below_a_cold_sandbox() -> Ada {
    let ada = Ada::with_sandbox();
    let fill = "echo kept >file; head -c 100M /dev/zero >large; sync";
    ada.sh(fill).ok();
    ada.cli("sleep --cold box").ok();
    ada.set_quota("40M");
    ada
}

fn can_make_no_sandbox(ada: &Ada) {
    ada.cli("create other")
        .fails("your quota is 40 MiB; delete files");
}

fn can_make_no_snapshot(ada: &Ada) {
    ada.cli("snapshot create box --cold")
        .fails("your quota is 40 MiB");
}

/// Neither root nor another wake gains the sandbox more room.
fn can_wake_a_sandbox_that_cannot_grow(ada: &Ada) {
    let before = ada.used_mib();
    assert_eq!(ada.sh("cat file").ok(), "kept");
    ada.sh("sudo head -c 50M /dev/zero >>more")
        .fails("No space left");

    ada.cli("sleep box").ok();
    ada.sh("sudo sh -c 'head -c 50M /dev/zero >>more'")
        .fails("No space left");
    ada.sh("sync").ok();
    ada.assert_uses_at_most(before + 12);
}

fn gets_room_back_by_deleting(ada: &Ada) {
    ada.sh("rm large more; sync").ok();
    wait_until("the room to come back", || ada.used_mib() < 20);
}

fn can_then_write_up_to_the_quota(ada: &Ada) {
    let has_the_rest_of_the_quota =
        "free=$(df -m --output=avail / | tail -n 1); [ $free -gt 20 -a $free -le 40 ]";
    wait_until("the new limit", || {
        ada.sh(has_the_rest_of_the_quota).code == 0
    });
    ada.sh("head -c 15M /dev/zero >again").ok();
    ada.sh("head -c 50M /dev/zero >again")
        .fails("No space left");
}

#[test]
#[ignore = "slow: it writes hundreds of megabytes in a VM"]
fn a_vm_whose_root_lifts_the_limit_is_stopped() {
    only_in_vms!("setting that root can change");
    let ada = Ada::with_sandbox();
    ada.set_quota("20M");
    let lift = "for setting in /sys/fs/ext4/*/reserved_clusters; do echo 0 >$setting; done";
    let script = format!("while :; do {lift}; head -c 16M /dev/zero >>large; sync; done");
    ada.run(&["exec", "-d", "-u", "root", "box", "--", "sh", "-c", &script])
        .ok();

    wait_until("the writer to be stopped", || {
        ada.json("ls")[0]["state"] == "cold"
    });
    ada.cli("wake box")
        .fails("has written past its limit, and can wake again in");
}

/// A chat whose owner has room for six attachments of 3 MiB.
struct Attachments {
    ada: Ada,
    chat: String,
    /// How many attachments have been accepted.
    stored: usize,
}

impl Attachments {
    fn start() -> Self {
        let ada = Ada::with_template("[quota]\ndisk = '20M'");
        let chat = ada.new_chat();
        Self {
            ada,
            chat,
            stored: 0,
        }
    }

    fn upload(&self, byte: u8) -> (u16, String) {
        self.ada.attach(&self.chat, vec![byte; 3 << 20])
    }
}

scenario!(an_attachment: Attachments::start =>
    counts_even_among_many_at_once,
    takes_no_room_if_it_is_refused,
    frees_its_room_with_its_chat,
);

fn counts_even_among_many_at_once(attachments: &mut Attachments) {
    let responses = in_parallel(0..12, |byte| attachments.upload(byte));
    for (status, body) in responses {
        if status == 201 {
            attachments.stored += 1;
        } else {
            assert_eq!(status, 429, "{body}");
            assert_has(&body, "your quota is 20 MiB");
        }
    }
    assert!((1..=6).contains(&attachments.stored));
}

fn takes_no_room_if_it_is_refused(attachments: &mut Attachments) {
    for byte in 12..20 {
        if attachments.upload(byte).0 == 201 {
            attachments.stored += 1;
        }
    }
    assert_eq!(attachments.stored, 6);
    assert_eq!(attachments.ada.used_mib(), 18);
}

fn frees_its_room_with_its_chat(attachments: &Attachments) {
    let ada = &attachments.ada;
    ada.run(&["chats", "rm", &attachments.chat]).ok();
    assert_eq!(ada.used_mib(), 0);
}

#[test]
fn attachments_stay_out_of_the_hosts_reserve() {
    let ada = Ada::with_template("");
    let chat = ada.new_chat();
    ada.host.configure("[limits]\ndisk_reserve = '1000TiB'");
    ada.host.cli("reload").ok();
    assert_eq!(ada.attach(&chat, vec![1; 1 << 20]).0, 507);
}

scenario!(a_running_builds_upload: start_a_slow_build =>
    leaves_less_room_for_others,
    is_not_deleted_to_make_room,
);

fn describe_upload(ada: &Ada, hash: &str) -> Value {
    ada.call("GET", &format!("/templates/slow/files/{hash}"), Value::Null)
}

/// Uploads 60 MiB, and returns the status and the body of the response.
fn upload_for_build(ada: &Ada, hash: &str) -> (u16, String) {
    let link = string(&describe_upload(ada, hash)["url"]);
    let path = &link[link.find("/api/").unwrap()..];
    send(ada.host.request("PUT", path).body(vec![0; 60 << 20]))
}

fn start_a_slow_build() -> Ada {
    let ada = Ada::with_template("[quota]\ndisk = '100M'");
    let build = ada.call("POST", "/v3/templates", json!({"name": "slow"}));
    assert_eq!(upload_for_build(&ada, "aa").0, 200);

    let steps = json!([
        {"type": "RUN", "args": ["sleep 600"]},
        {"type": "COPY", "args": ["a", "/a"], "filesHash": "aa"},
        {"type": "COPY", "args": ["b", "/b"], "filesHash": "bb"},
    ]);
    let recipe = json!({"fromTemplate": "base", "steps": steps});
    let start = format!("/v2/templates/slow/builds/{}", string(&build["buildID"]));
    ada.call("POST", &start, recipe);
    ada
}

fn leaves_less_room_for_others(ada: &Ada) {
    for hash in ["bb", "cc"] {
        let (status, refusal) = upload_for_build(ada, hash);
        assert_eq!(status, 400, "{refusal}");
        assert_has(&refusal, "quota");
    }
}

fn is_not_deleted_to_make_room(ada: &Ada) {
    assert_eq!(describe_upload(ada, "aa")["present"], true);
}

scenario!(a_small_quota: user_with_ten_mib =>
    counts_memories,
    counts_skills,
    counts_rows_in_the_database,
    still_allows_deleting_when_exceeded,
);

fn user_with_ten_mib() -> Ada {
    Ada::new("[quota]\ndisk = '10M'")
}

fn counts_memories(ada: &Ada) {
    ada.host.make_folder("notes");
    ada.write_random_file("notes/scan.bin", 2);
    ada.cli("memory import notes").ok();
    assert!(ada.used_mib() >= 2);

    ada.write_random_file("notes/video.bin", 9);
    ada.cli("memory import notes").fails("your quota is 10 MiB");
}

fn counts_skills(ada: &Ada) {
    ada.host.make_folder("skill");
    let manifest = "---\nname: large\ndescription: Has a large file\n---\n";
    ada.host.write("skill/SKILL.md", manifest);
    ada.write_random_file("skill/data", 5);
    ada.cli("skill add skill").fails("your quota is 10 MiB");

    ada.write_random_file("skill/data", 2);
    ada.cli("skill add skill").ok();
    assert!(ada.used_mib() >= 6);
}

fn counts_rows_in_the_database(ada: &Ada) {
    let instructions = "x".repeat(30_000);
    let add_agent = |number: u32| {
        let name = format!("agent-{number}");
        let agent = json!({"name": name, "harness": "shell", "instructions": instructions});
        send(ada.request("POST", "/api/v1/agents").json(&agent))
    };
    ada.set_quota("1M");
    let mut responses = (0..300).map(add_agent);
    let (status, refusal) = responses.find(|(status, _)| *status != 201).unwrap();
    assert_eq!(status, 429, "{refusal}");
    ada.assert_uses_at_most(13);
}

fn still_allows_deleting_when_exceeded(ada: &Ada) {
    ada.cli("skill rm large").ok();
}

#[test]
fn a_turn_that_prints_past_the_quota_is_stopped() {
    let ada = Ada::with_template("");
    ada.host.add_scripted_harness();
    ada.set_quota("8M");
    ada.cli("agent create talker --harness scripted --ram 256M")
        .ok();
    let ran = ada.cli("chat talker -m ramble");
    assert_has(&ran.stderr, "this turn is stopped, since");
    ada.assert_uses_at_most(29);
}

#[test]
fn a_start_command_cannot_write_past_the_quota() {
    let ada = Ada::new("[quota]\ndisk = '30M'");
    ada.host.write("tiny.tar", Layer::of_busybox().tar());
    let mut build = args("template build greedy --from tiny.tar --ready false --start");
    build.push("head -c 200000000 /dev/zero >/large");
    ada.run(&build).fails("start command needs more disk");
}

#[test]
fn sandboxes_that_are_awake_together_share_the_quota() {
    let ada = Ada::with_sandbox();
    ada.set_quota("100M");
    ada.cli("create second --ram 256M").ok();
    ada.cli("create third --ram 256M").ok();

    for name in ["box", "second", "third"] {
        let sh = |script: &str| ada.run(&["exec", name, "--", "sh", "-c", script]);
        let has_its_share = "[ $(df -m --output=avail / | tail -n 1) -le 40 ]";
        wait_until("its limit", || sh(has_its_share).code == 0);
        sh("head -c 80M /dev/zero >large; sync");
    }
    ada.assert_uses_at_most(130);
}
