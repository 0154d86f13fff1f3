//! Quotas, cleaning up and upgrading, as docs/operating/operations.md has them.

use serde_json::{Value, json};

use crate::support::chat::Chat;
use crate::support::host::Ran;
use crate::support::{Host, assert_has, at_rest};

#[test]
fn a_user_is_kept_to_their_quota_and_sees_what_they_use() {
    let host = Host::start("[quota]\nawake = 1\nram = '1G'");
    host.run(&["template", "build", "base"]).ok();
    let key = host.run(&["user", "add", "ada"]).ok();
    let ada = |words: &[&str]| {
        Ran::of(
            host.command(words)
                .env("DORMOUSE_KEY", &key)
                .spawn()
                .unwrap(),
        )
    };
    let json = |word| serde_json::from_str::<Value>(&ada(&[word, "--json"]).ok()).unwrap();
    ada(&["create", "big"]).fails("needs 2048 MiB of RAM, and 0 of your quota of 1024 are in use");
    ada(&["create", "one", "--ram", "256M"]).ok();
    ada(&["hold", "one", "1h"]).ok();
    ada(&["create", "two", "--ram", "256M"])
        .fails("your quota of awake sandboxes is 1, and none can sleep now");
    assert_has(&ada(&["quota"]).ok(), "1 of 1  256.00 MiB of 1.00 GiB");
    ada(&["hold", "one", "--release"]).ok();
    ada(&["create", "two", "--ram", "256M"]).ok();
    assert_eq!(
        [&json("ls")[0]["state"], &json("ls")[1]["state"]],
        [at_rest(), "awake"]
    );
    assert_eq!(host.json(&["quota"])["limit"]["awake"], Value::Null);
    ada(&["rm", "one"]).ok();

    ada(&["user", "quota", "ada", "--awake", "none"]).fails("only the server's operator");
    host.run(&["user", "quota", "ada", "--disk", "1G", "--awake", "none"])
        .ok();
    host.crash_server();
    host.up();
    assert_eq!(
        json("quota")["limit"],
        json!({"awake": null, "ram_mib": 1024, "disk_mib": 1024})
    );
    host.run(&["user", "quota", "ada", "--default"]).ok();
    assert_eq!(
        host.json(&["user", "ls"])[1]["quota"]["limit"],
        json!({"awake": 1, "ram_mib": 1024, "disk_mib": null})
    );
    ada(&["rm", "two"]).ok();
}

#[test]
fn cleaning_takes_only_what_can_be_made_again() {
    let mut host = Host::with_sandbox(&[]);
    host.sh("echo kept >file");
    host.run(&["snapshot", "create", "box", "mine", "--cold"])
        .ok();
    host.run(&["down"]).ok();
    // Other tests are using the usual cache.
    host.cache = host.make_folder("cache");
    ["cache/v1", "cache/v1/old", "cache/v1/old/entry"]
        .iter()
        .for_each(|name| drop(host.make_folder(name)));
    let [old, _] =
        ["cache/v1/old/entry/digest", "cache/v1/old/lock"].map(|name| host.write(name, ""));
    host.up();
    assert_eq!(host.json(&["clean"])["cache_entries"], 0);
    let stray = host.write("home/disks/left-by-a-crash", "");
    assert_eq!(
        host.json(&["clean", "--unused-for", "0s"])["cache_entries"],
        1
    );
    assert!(!old.exists() && !stray.exists());
    host.run(&["create", "copy", "-t", "mine"]).ok();
    host.run(&["create", "new"]).ok();
    assert_eq!(
        [host.sh("cat file"), host.sh_in("copy", "cat file")],
        ["kept"; 2]
    );
}

#[test]
fn a_reload_takes_up_a_new_program_and_configuration_and_interrupts_no_turn() {
    let host = Host::start("");
    let chat = Chat::new(&host, "shell");
    let turn = chat.send("echo before; until [ -e go ]; do sleep 0.1; done; echo after");
    chat.wait_for(turn, "agent_text");
    let pids = || (host.server_pid(), host.vmm_pid(&chat.sandbox));
    let before = pids();
    host.configure("[quota]\nawake = 'many'");
    host.run(&["reload"]).fails("nothing was reloaded");

    host.configure("[storage]\nurl = 's3://bucket'");
    let newer = host.folder.join("newer");
    assert!(
        std::process::Command::new("cp")
            .arg(&host.program)
            .arg(&newer)
            .status()
            .unwrap()
            .success()
    );
    std::fs::rename(newer, &host.program).unwrap();
    assert_has(
        &host.run(&["reload"]).stderr,
        "[storage] has no access_key_id",
    );
    assert_eq!(pids(), before);
    assert_eq!(
        std::fs::read_link(format!("/proc/{}/exe", before.0)).unwrap(),
        host.program
    );
    chat.sh("touch go");
    assert_eq!(chat.finish(turn).answer(), "before\nafter");
}
