//! The disk quota.

use serde_json::Value;

use crate::support::host::Ran;
use crate::support::{Host, eventually, only_in_vms};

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

    fn set_quota(&self, size: &str) {
        self.host.run(&["user", "quota", "ada", "--disk", size]).ok();
    }

    fn used_mib(&self) -> u64 {
        self.json(&["quota"])["used"]["disk_mib"].as_u64().unwrap()
    }
}

#[test]
fn far_past_the_quota_a_sandbox_wakes_cannot_grow_and_gives_room_back() {
    let ada = Ada::with_sandbox();
    ada.sh("echo kept >file; head -c 100M /dev/zero >large; sync").ok();
    ada.run(&["sleep", "--cold", "box"]).ok();
    ada.set_quota("40M");
    ada.run(&["create", "other"]).fails("your quota is 40 MiB; delete files");
    ada.run(&["snapshot", "create", "box", "--cold"]).fails("your quota is 40 MiB");

    // Neither root nor another wake gains it more room.
    let before = ada.used_mib();
    assert_eq!(ada.sh("cat file").ok(), "kept");
    ada.sh("sudo head -c 50M /dev/zero >>more").fails("No space left");
    ada.run(&["sleep", "box"]).ok();
    ada.sh("sudo sh -c 'head -c 50M /dev/zero >>more'").fails("No space left");
    ada.sh("sync").ok();
    assert!(ada.used_mib() <= before + 12, "it grew from {before} to {} MiB", ada.used_mib());

    ada.sh("rm large more; sync").ok();
    eventually("the room to come back", || (ada.used_mib() < 20).then_some(()));
    let has_the_rest_of_the_quota = "free=$(df -m --output=avail / | tail -n 1); [ $free -gt 20 -a $free -le 40 ]";
    eventually("the new limit", || (ada.sh(has_the_rest_of_the_quota).code == 0).then_some(()));
    ada.sh("head -c 15M /dev/zero >again").ok();
    ada.sh("head -c 50M /dev/zero >again").fails("No space left");
}

#[test]
#[ignore = "slow: it writes hundreds of megabytes in a VM"]
fn a_vm_whose_root_lifts_the_limit_is_stopped() {
    only_in_vms!("setting that root can change");
    let ada = Ada::with_sandbox();
    ada.set_quota("20M");
    let lift = "for setting in /sys/fs/ext4/*/reserved_clusters; do echo 0 >$setting; done";
    let script = format!("while :; do {lift}; head -c 16M /dev/zero >>large; sync; done");
    ada.run(&["exec", "-d", "-u", "root", "box", "--", "sh", "-c", &script]).ok();
    eventually("the writer to be stopped", || (ada.json(&["ls"])[0]["state"] == "cold").then_some(()));
    ada.run(&["wake", "box"]).fails("has written past its limit, and can wake again in");
}
