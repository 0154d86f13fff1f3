//! Cancelling a turn whose sandbox cannot run, because the host's disk is full.

use serde_json::{Value, json};

use crate::full_disk::{DISK_MIB, while_the_disk_stays_full};
use crate::support::browser::MODEL_KEY;
use crate::support::chat::Chat;
use crate::support::forge::Forge;
use crate::support::script::{self, commands};
use crate::support::{Host, assert_has, only_in_vms, wait_until};

/// Writes for ever, and ignores SIGTERM.
const WRITER: &str = "trap '' TERM; echo $$ >/dev/shm/pid; echo started; while :; do date >>~/log; sync ~/log; sleep 0.1; done";

/// Waits until the process whose id is in `/dev/shm/pid` is gone.
fn wait_for_its_end(host: &Host, sandbox: &str) {
    let is_gone = "pid=$(cat /dev/shm/pid) && test ! -e /proc/$pid";
    let check = ["exec", sandbox, "--", "sh", "-c", is_gone];
    wait_until("the cancelled process to end", || {
        host.run(&check).code == 0
    });
}

fn cancel(chat: &Chat, turn: u64) {
    assert_eq!(chat.post("/cancel", json!({})).0, 202);
    assert_eq!(chat.finish(turn).reason(), "cancelled");
}

/// Returns a chat whose repository's set-up script is [`WRITER`], and the turn that waits for it.
fn stuck_in_set_up<'a>(host: &'a Host, forge: &Forge) -> (Chat<'a>, u64) {
    host.pipe(&["forge", "connect", "git.test"], forge.token.as_bytes())
        .ok();
    host.pipe(&["repo", "setup", "ada/app", "-"], WRITER.as_bytes())
        .ok();
    let repository = json!({"repository": {"forge": "git.test", "name": "ada/app"}});
    let (_, created) = host.api("POST", "/api/v1/agents/shell/chats", repository);
    let chat = Chat::find(host, created["id"].as_str().unwrap());
    let turn = chat.send("true");
    let has_started = |event: &Value| {
        event["text"]
            .as_str()
            .is_some_and(|text| text.contains("started\n"))
    };
    wait_until("the script to start", || {
        chat.events().iter().any(has_started)
    });
    // It has a sandbox by now.
    (Chat::find(host, &chat.id), turn)
}

#[test]
fn each_kind_of_turn_ends_at_once_and_its_process_is_killed_later() {
    let Some(forge) = Forge::start() else { return };
    let model = script::start();
    let config = model.serving(&script::HOSTS) + &forge.serving("git.test");
    let Some(host) = Host::stopped(&config).on_small_disk(DISK_MIB) else {
        return;
    };
    host.up();
    host.pipe(
        &[
            "secret",
            "set",
            "ANTHROPIC_API_KEY",
            "--host",
            script::HOSTS[0],
        ],
        MODEL_KEY.as_bytes(),
    )
    .ok();
    host.add_scripted_harness();
    host.run(&["agent", "create", "acp", "--harness", "scripted"])
        .ok();
    host.run(&[
        "agent",
        "create",
        "builtin",
        "--harness",
        "builtin",
        "--approve",
        "auto",
    ])
    .ok();

    let (repository, repository_turn) = stuck_in_set_up(&host, &forge);

    let shell = Chat::new(&host, "shell");
    shell.say("echo kept >note").answer();
    let shell_turn = shell.send(WRITER);
    shell.wait_for(shell_turn, "agent_text");

    let builtin = Chat::new(&host, "builtin");
    let builtin_turn = builtin.send(&commands(&[WRITER]));
    builtin.wait_for(builtin_turn, "tool_output");

    // This harness writes nothing, so another process gets its sandbox paused.
    let acp = Chat::new(&host, "acp");
    let acp_turn = acp.send("hang");
    acp.wait_for(acp_turn, "agent_text");
    acp.sh("pgrep -o python3 >/dev/shm/pid");
    acp.sh("(while sleep 0.1; do date >>~/log; sync ~/log; done) >/dev/null 2>&1 &");

    let turns = [
        (&repository, repository_turn),
        (&shell, shell_turn),
        (&builtin, builtin_turn),
        (&acp, acp_turn),
    ];
    while_the_disk_stays_full(&host, || {
        let pauses = || host.metric("dormouse_troubles_total{kind=\"stalled\"}");
        wait_until("the four sandboxes to be paused", || pauses() >= 4.0);
        for (chat, turn) in turns {
            cancel(chat, turn);
        }
        host.crash_server();
        host.up();
    });

    host.free_disk();
    for (chat, _) in turns {
        wait_for_its_end(&host, &chat.sandbox);
    }
    assert_eq!(shell.say("cat note").answer(), "kept");
    assert_eq!(builtin.say(&commands(&["echo again"])).answer(), "again");
    assert_has(&acp.say("hello").answer(), "remembers");
    host.pipe(&["repo", "setup", "ada/app", "-"], b"echo built >made")
        .ok();
    assert_eq!(repository.say("cat made").answer(), "built");
}

#[test]
#[ignore = "it needs VMs, and `make test` runs this group on containers"]
fn a_process_that_was_cancelled_in_its_sleep_is_not_in_a_fork() {
    only_in_vms!("saved RAM");
    let Some(host) = Host::stopped("").on_small_disk(DISK_MIB) else {
        return;
    };
    host.up();
    host.add_scripted_harness();
    host.run(&[
        "agent",
        "create",
        "acp",
        "--harness",
        "scripted",
        "--ram",
        "256M",
    ])
    .ok();
    let chat = Chat::new(&host, "acp");
    let turn = chat.send("ask");
    chat.wait_for(turn, "approval_requested");
    chat.sh("pgrep -o python3 >/dev/shm/pid");
    host.run(&["sleep", &chat.sandbox]).ok();

    while_the_disk_stays_full(&host, || cancel(&chat, turn));

    host.free_disk();
    let fork = host.run(&["fork", &chat.sandbox]).ok();
    wait_for_its_end(&host, &fork);
}
