//! Cancelling a turn whose sandbox cannot run, because the host's disk is full.

use serde_json::{Value, json};

use crate::full_disk::{
    DISK_MIB, can_mount_a_small_disk, start_on_a_small_disk, while_the_disk_stays_full,
};
use crate::support::browser::MODEL_KEY;
use crate::support::chat::{Chat, ChatIds};
use crate::support::forge::{Forge, has_forge};
use crate::support::origin::Origin;
use crate::support::script::{self, commands};
use crate::support::{Host, assert_has, only_in_vms, scenario, string, wait_until};

/// Writes for ever, and ignores SIGTERM.
const WRITER: &str = "trap '' TERM; echo $$ >/dev/shm/pid; echo started; \
                      while :; do date >>~/log; sync ~/log; sleep 0.1; done";

/// Waits until the process whose id is in `/dev/shm/pid` is gone.
fn wait_for_the_process_to_end(host: &Host, sandbox: &str) {
    let is_gone = "pid=$(cat /dev/shm/pid) && test ! -e /proc/$pid";
    let check = ["exec", sandbox, "--", "sh", "-c", is_gone];
    wait_until("the cancelled process to end", || {
        host.run(&check).code == 0
    });
}

fn cancel_on_a_full_disk(chat: &Chat, turn: u64) {
    while_the_disk_stays_full(chat.host, || {
        assert_eq!(chat.post("/cancel", json!({})).0, 202);
        assert_eq!(chat.finish(turn).reason(), "cancelled");
    });
}

fn store_set_up_script(host: &Host, script: &str) {
    let command = ["repo", "setup", "ada/app", "-"];
    host.pipe(&command, script.as_bytes()).ok();
}

/// A turn that never ends, in a sandbox that keeps writing.
struct EndlessTurn {
    chat: ChatIds,
    turn: u64,
}

impl EndlessTurn {
    /// Sends `message`, and returns at the turn's first event of this kind.
    fn start(chat: &Chat, message: &str, kind: &str) -> Self {
        let turn = chat.send(message);
        chat.wait_for(turn, kind);
        Self {
            chat: chat.ids(),
            turn,
        }
    }

    fn in_a_set_up_script(host: &Host, forge: &Forge) -> Self {
        let token = forge.token.as_bytes();
        host.pipe(&["forge", "connect", "git.test"], token).ok();
        store_set_up_script(host, WRITER);
        let options = json!({"repository": {"forge": "git.test", "name": "ada/app"}});
        let (_, created) = host.api("POST", "/api/v1/agents/shell/chats", options);
        let chat = Chat::find(host, &string(&created["id"]));

        let turn = chat.send("true");
        let has_started = |event: &Value| {
            let text = event["text"].as_str().unwrap_or_default();
            text.contains("started\n")
        };
        wait_until("the script to start", || {
            chat.events().iter().any(has_started)
        });
        // The chat is read again, since it has a sandbox by now.
        Self {
            chat: Chat::find(host, &chat.id).ids(),
            turn,
        }
    }

    fn in_a_shell(host: &Host) -> Self {
        let chat = Chat::new(host, "shell");
        chat.say("echo kept >note").answer();
        Self::start(&chat, WRITER, "agent_text")
    }

    fn in_the_builtin_loop(host: &Host) -> Self {
        let chat = Chat::new(host, "builtin");
        Self::start(&chat, &commands(&[WRITER]), "tool_output")
    }

    fn in_an_acp_harness(host: &Host) -> Self {
        let chat = Chat::new(host, "acp");
        let turn = Self::start(&chat, "hang", "agent_text");
        chat.sh("pgrep -o python3 >/dev/shm/pid");
        // This harness writes nothing, so another process gets its sandbox paused.
        chat.sh("(while sleep 0.1; do date >>~/log; sync ~/log; done) >/dev/null 2>&1 &");
        turn
    }

    fn cancel(&self, host: &Host) {
        cancel_on_a_full_disk(&self.chat.on(host), self.turn);
    }
}

/// One turn of each kind, each in a sandbox that has been paused.
struct PausedTurns {
    host: Host,
    set_up: EndlessTurn,
    shell: EndlessTurn,
    builtin: EndlessTurn,
    acp: EndlessTurn,
    _model: Origin,
    _forge: Forge,
}

impl PausedTurns {
    fn start() -> Self {
        let forge = Forge::start();
        let model = script::start();
        let config = model.serving(&script::HOSTS) + &forge.serving("git.test");
        let host = start_on_a_small_disk(Host::stopped(&config));
        host.set_secret("ANTHROPIC_API_KEY", script::HOSTS[0], MODEL_KEY);
        host.add_scripted_harness();
        host.cli("agent create acp --harness scripted").ok();
        let create_builtin = "agent create builtin --harness builtin --approve auto";
        host.cli(create_builtin).ok();

        let set_up = EndlessTurn::in_a_set_up_script(&host, &forge);
        let shell = EndlessTurn::in_a_shell(&host);
        let builtin = EndlessTurn::in_the_builtin_loop(&host);
        let acp = EndlessTurn::in_an_acp_harness(&host);
        while_the_disk_stays_full(&host, || {
            wait_until("the four sandboxes to be paused", || {
                host.metric(r#"dormouse_troubles_total{kind="stalled"}"#) >= 4.0
            });
        });
        Self {
            host,
            set_up,
            shell,
            builtin,
            acp,
            _model: model,
            _forge: forge,
        }
    }

    /// Runs another turn in the chat of `earlier`, and returns its answer.
    #[track_caller]
    fn say_after(&self, earlier: &EndlessTurn, message: &str) -> String {
        earlier.chat.on(&self.host).say(message).answer()
    }
}

fn can_pause_every_kind() -> bool {
    has_forge() && can_mount_a_small_disk()
}

scenario!(a_cancel if can_pause_every_kind: PausedTurns::start =>
    ends_a_set_up_script_at_once,
    ends_a_shell_turn_at_once,
    ends_a_builtin_turn_at_once,
    ends_an_acp_turn_at_once,
    kills_each_process_later_despite_a_crash,
    leaves_a_shell_chat_usable,
    leaves_a_builtin_chat_usable,
    leaves_an_acp_chat_usable,
    leaves_a_repository_to_be_set_up_again,
);

fn ends_a_set_up_script_at_once(turns: &PausedTurns) {
    turns.set_up.cancel(&turns.host);
}

fn ends_a_shell_turn_at_once(turns: &PausedTurns) {
    turns.shell.cancel(&turns.host);
}

fn ends_a_builtin_turn_at_once(turns: &PausedTurns) {
    turns.builtin.cancel(&turns.host);
}

fn ends_an_acp_turn_at_once(turns: &PausedTurns) {
    turns.acp.cancel(&turns.host);
}

fn kills_each_process_later_despite_a_crash(turns: &PausedTurns) {
    let host = &turns.host;
    while_the_disk_stays_full(host, || host.crash_and_restart());
    host.free_disk();
    for turn in [&turns.set_up, &turns.shell, &turns.builtin, &turns.acp] {
        wait_for_the_process_to_end(host, &turn.chat.sandbox);
    }
}

fn leaves_a_shell_chat_usable(turns: &PausedTurns) {
    assert_eq!(turns.say_after(&turns.shell, "cat note"), "kept");
}

fn leaves_a_builtin_chat_usable(turns: &PausedTurns) {
    let message = commands(&["echo again"]);
    assert_eq!(turns.say_after(&turns.builtin, &message), "again");
}

fn leaves_an_acp_chat_usable(turns: &PausedTurns) {
    assert_has(&turns.say_after(&turns.acp, "hello"), "remembers");
}

fn leaves_a_repository_to_be_set_up_again(turns: &PausedTurns) {
    store_set_up_script(&turns.host, "echo built >made");
    assert_eq!(turns.say_after(&turns.set_up, "cat made"), "built");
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
    host.cli("agent create acp --harness scripted --ram 256M")
        .ok();
    let chat = Chat::new(&host, "acp");
    let turn = chat.send("ask");
    chat.wait_for(turn, "approval_requested");
    chat.sh("pgrep -o python3 >/dev/shm/pid");
    host.run(&["sleep", &chat.sandbox]).ok();

    cancel_on_a_full_disk(&chat, turn);

    host.free_disk();
    let fork = host.run(&["fork", &chat.sandbox]).ok();
    wait_for_the_process_to_end(&host, &fork);
}
