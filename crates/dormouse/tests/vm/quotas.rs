//! The disk quota.

use serde_json::{Value, json};

use crate::support::host::{Ran, send};
use crate::support::{Host, assert_has, eventually, only_in_vms};

/// The user `ada`, who is not the operator.
struct Ada {
    host: Host,
    key: String,
}

impl Ada {
    fn new(config: &str) -> Self {
        let host = Host::start(config);
        let key = host.run(&["user", "add", "ada"]).ok();
        Self { host, key }
    }

    fn with_sandbox() -> Self {
        let ada = Self::new("");
        ada.host.run(&["template", "build", "base"]).ok();
        ada.run(&["create", "box", "--ram", "256M"]).ok();
        ada
    }

    fn run(&self, arguments: &[&str]) -> Ran {
        Ran::of(self.host.remote(&self.key, arguments).spawn().unwrap())
    }

    fn json(&self, arguments: &[&str]) -> Value {
        serde_json::from_str(&self.run(&[arguments, &["--json"]].concat()).ok()).unwrap()
    }

    fn sh(&self, script: &str) -> Ran {
        self.run(&["exec", "box", "--", "bash", "-c", script])
    }

    fn post(&self, path: &str) -> reqwest::RequestBuilder {
        self.host
            .request("POST", &format!("/api/v1{path}"))
            .bearer_auth(&self.key)
    }

    fn new_chat(&self) -> String {
        let (_, chat) = send(self.post("/agents/shell/chats").json(&json!({})));
        serde_json::from_str::<Value>(&chat).unwrap()["id"]
            .as_str()
            .unwrap()
            .to_owned()
    }

    /// Writes a file that does not compress, and returns its name.
    fn random_file(&self, name: &str, mib: u64) -> String {
        let mut random =
            std::io::Read::take(std::fs::File::open("/dev/urandom").unwrap(), mib << 20);
        let mut bytes = Vec::new();
        std::io::copy(&mut random, &mut bytes).unwrap();
        self.host.write(name, bytes);
        name.to_owned()
    }

    fn set_quota(&self, size: &str) {
        self.host
            .run(&["user", "quota", "ada", "--disk", size])
            .ok();
    }

    fn used_mib(&self) -> u64 {
        self.json(&["quota"])["used"]["disk_mib"].as_u64().unwrap()
    }
}

#[test]
fn far_past_the_quota_a_sandbox_wakes_cannot_grow_and_gives_room_back() {
    let ada = Ada::with_sandbox();
    ada.sh("echo kept >file; head -c 100M /dev/zero >large; sync")
        .ok();
    ada.run(&["sleep", "--cold", "box"]).ok();
    ada.set_quota("40M");
    ada.run(&["create", "other"])
        .fails("your quota is 40 MiB; delete files");
    ada.run(&["snapshot", "create", "box", "--cold"])
        .fails("your quota is 40 MiB");

    // Neither root nor another wake gains it more room.
    let before = ada.used_mib();
    assert_eq!(ada.sh("cat file").ok(), "kept");
    ada.sh("sudo head -c 50M /dev/zero >>more")
        .fails("No space left");
    ada.run(&["sleep", "box"]).ok();
    ada.sh("sudo sh -c 'head -c 50M /dev/zero >>more'")
        .fails("No space left");
    ada.sh("sync").ok();
    assert!(
        ada.used_mib() <= before + 12,
        "it grew from {before} to {} MiB",
        ada.used_mib()
    );

    ada.sh("rm large more; sync").ok();
    eventually("the room to come back", || {
        (ada.used_mib() < 20).then_some(())
    });
    let has_the_rest_of_the_quota =
        "free=$(df -m --output=avail / | tail -n 1); [ $free -gt 20 -a $free -le 40 ]";
    eventually("the new limit", || {
        (ada.sh(has_the_rest_of_the_quota).code == 0).then_some(())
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
    eventually("the writer to be stopped", || {
        (ada.json(&["ls"])[0]["state"] == "cold").then_some(())
    });
    ada.run(&["wake", "box"])
        .fails("has written past its limit, and can wake again in");
}

#[test]
fn attachments_count_even_when_they_arrive_all_at_once() {
    let ada = Ada::new("[quota]\ndisk = '20M'");
    ada.host.run(&["template", "build", "base"]).ok();
    let chat = ada.new_chat();
    let upload = |fill: u8| {
        send(
            ada.post(&format!("/chats/{chat}/files?name=photo"))
                .body(vec![fill; 3 << 20]),
        )
    };
    let answers: Vec<_> = std::thread::scope(|scope| {
        let uploads: Vec<_> = (0..12)
            .map(|fill| scope.spawn(move || upload(fill)))
            .collect();
        uploads
            .into_iter()
            .map(|upload| upload.join().unwrap())
            .collect()
    });
    let (stored, refused): (Vec<_>, Vec<_>) =
        answers.into_iter().partition(|(status, _)| *status == 201);
    assert!((1..=6).contains(&stored.len()));
    assert!(
        refused
            .iter()
            .all(|(status, why)| *status == 429 && why.contains("your quota is 20 MiB")),
        "{refused:?}"
    );
    assert_eq!(
        stored.len() + (12..20).filter(|&fill| upload(fill).0 == 201).count(),
        6
    );
    assert_eq!(ada.used_mib(), 18);

    ada.run(&["chats", "rm", &chat]).ok();
    assert_eq!(ada.used_mib(), 0);
}

#[test]
fn a_builds_uploads_stay_until_it_ends_and_leave_less_room_for_others() {
    let ada = Ada::new("[quota]\ndisk = '100M'");
    ada.host.run(&["template", "build", "base"]).ok();
    let call = |method: &str, path: &str, body: Value| {
        let (status, text) = send(
            ada.host
                .request(method, path)
                .bearer_auth(&ada.key)
                .json(&body),
        );
        assert!(status < 300, "{path}: {text}");
        serde_json::from_str::<Value>(&text).unwrap_or_default()
    };
    let about = |hash: &str| call("GET", &format!("/templates/slow/files/{hash}"), Value::Null);
    let upload = |hash: &str| {
        let link = about(hash)["url"].as_str().unwrap().to_owned();
        let path = &link[link.find("/api/").unwrap()..];
        send(ada.host.request("PUT", path).body(vec![0; 60 << 20]))
    };
    let build = call("POST", "/v3/templates", json!({"name": "slow"}));
    assert_eq!(upload("aa").0, 200);
    let steps = json!([
        {"type": "RUN", "args": ["sleep 600"]},
        {"type": "COPY", "args": ["a", "/a"], "filesHash": "aa"},
        {"type": "COPY", "args": ["b", "/b"], "filesHash": "bb"},
    ]);
    let start = format!(
        "/v2/templates/slow/builds/{}",
        build["buildID"].as_str().unwrap()
    );
    call(
        "POST",
        &start,
        json!({"fromTemplate": "base", "steps": steps}),
    );

    for hash in ["bb", "cc"] {
        let (status, why) = upload(hash);
        assert!(status == 400 && why.contains("quota"), "{status} {why}");
    }
    assert_eq!(about("aa")["present"], true);
}

#[test]
fn attachments_stay_out_of_the_hosts_reserve() {
    let ada = Ada::new("");
    ada.host.run(&["template", "build", "base"]).ok();
    let chat = ada.new_chat();
    ada.host.configure("[limits]\ndisk_reserve = '1000TiB'");
    ada.host.run(&["reload"]).ok();
    assert_eq!(
        send(
            ada.post(&format!("/chats/{chat}/files?name=photo"))
                .body(vec![1; 1 << 20])
        )
        .0,
        507
    );
}

#[test]
fn memories_skills_and_records_count() {
    let ada = Ada::new("[quota]\ndisk = '10M'");
    ["notes", "skill"]
        .iter()
        .for_each(|name| drop(ada.host.make_folder(name)));
    ada.random_file("notes/scan.bin", 2);
    ada.run(&["memory", "import", "notes"]).ok();
    assert!(ada.used_mib() >= 2);
    ada.random_file("notes/video.bin", 9);
    ada.run(&["memory", "import", "notes"])
        .fails("your quota is 10 MiB");

    ada.host.write(
        "skill/SKILL.md",
        "---\nname: large\ndescription: Has a large file\n---\n",
    );
    ada.random_file("skill/data", 5);
    ada.run(&["skill", "add", "skill"])
        .fails("your quota is 10 MiB");
    ada.random_file("skill/data", 2);
    ada.run(&["skill", "add", "skill"]).ok();
    assert!(ada.used_mib() >= 6);

    // Each of these is only a row in the database.
    let instructions = "x".repeat(30_000);
    let add_agent = |number| {
        let agent = json!({"name": format!("agent-{number}"), "harness": "shell", "instructions": instructions});
        send(ada.post("/agents").json(&agent))
    };
    ada.set_quota("1M");
    let (status, refusal) = (0..300)
        .map(add_agent)
        .find(|(status, _)| *status != 201)
        .unwrap();
    assert_eq!(status, 429, "{refusal}");
    assert!(ada.used_mib() <= 13);
    ada.run(&["skill", "rm", "large"]).ok();
}

#[test]
fn a_turn_that_prints_past_the_quota_is_stopped() {
    let ada = Ada::new("");
    ada.host.add_scripted_harness();
    ada.host.run(&["template", "build", "base"]).ok();
    ada.set_quota("8M");
    ada.run(&[
        "agent",
        "create",
        "talker",
        "--harness",
        "scripted",
        "--ram",
        "256M",
    ])
    .ok();
    let ran = ada.run(&["chat", "talker", "-m", "ramble"]);
    assert_has(&ran.stderr, "this turn is stopped, since");
    assert!(ada.used_mib() < 30, "{}", ada.used_mib());
}

#[test]
fn a_start_command_cannot_write_past_the_quota() {
    let ada = Ada::new("[quota]\ndisk = '30M'");
    ada.host.write(
        "tiny.tar",
        crate::support::images::Layer::of_busybox().tar(),
    );
    let start = "head -c 200000000 /dev/zero >/large";
    ada.run(&[
        "template", "build", "greedy", "--from", "tiny.tar", "--start", start, "--ready", "false",
    ])
    .fails("start command needs more disk");
}

#[test]
fn sandboxes_that_are_awake_together_share_the_quota() {
    let ada = Ada::with_sandbox();
    ada.set_quota("100M");
    for name in ["second", "third"] {
        ada.run(&["create", name, "--ram", "256M"]).ok();
    }
    let write = |name: &str| {
        let has_its_share = "[ $(df -m --output=avail / | tail -n 1) -le 40 ]";
        eventually("its limit", || {
            (ada.run(&["exec", name, "--", "sh", "-c", has_its_share])
                .code
                == 0)
                .then_some(())
        });
        ada.run(&[
            "exec",
            name,
            "--",
            "sh",
            "-c",
            "head -c 80M /dev/zero >large; sync",
        ]);
    };
    ["box", "second", "third"].into_iter().for_each(write);
    assert!(ada.used_mib() <= 130, "{}", ada.used_mib());
}
