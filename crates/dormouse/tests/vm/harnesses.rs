//! The main job, with real agent programs in the VM and a scripted model on loopback.

use std::path::Path;
use std::process::Command;

use crate::support::chat::Chat;
use crate::support::origin::Origin;
use crate::support::{
    Host, assert_has, at_rest, found_in_ram, found_on_disk, in_containers, model, only_in_vms,
    usual_cpus,
};

const KEY: &str = "sk-dummy-7f3a91c2e5d84b06";

struct Harness {
    name: &'static str,
    api: &'static str,
    secret: &'static str,
    model: &'static str,
    /// The command that docs/owner/app.md gives, and a word of its help.
    sign_in: (&'static str, &'static str),
}

const CODEX: Harness = Harness {
    name: "codex",
    api: "api.openai.com",
    secret: "OPENAI_API_KEY",
    model: "gpt-5.5",
    sign_in: ("login", "--device-auth"),
};
const CLAUDE_CODE: Harness = Harness {
    name: "claude-code",
    api: "api.anthropic.com",
    secret: "ANTHROPIC_API_KEY",
    model: "claude-sonnet-4-6",
    sign_in: ("auth login", "auth login"),
};
const OPENCODE: Harness = Harness {
    name: "opencode",
    ..CLAUDE_CODE
};

impl Harness {
    fn set_up(&self, host: &Host, spares: u8) -> Origin {
        let origin = Origin::start(model::stalling_once());
        host.configure(&format!(
            "{}[sandbox]\nspares = {spares}\n",
            origin.serving(&[self.api])
        ));
        host.up();
        host.run(&["template", "build", "base"]).ok();
        host.run(&["harness", "install", self.name]).ok();
        host.pipe(
            &["secret", "set", self.secret, "--host", self.api],
            KEY.as_bytes(),
        )
        .ok();
        let create = [
            "agent",
            "create",
            "agent",
            "--harness",
            self.name,
            "--model",
            self.model,
            "--idle",
            "5s",
        ];
        host.run(&[&create, usual_cpus()].concat()).ok();
        origin
    }

    fn is_started_ahead(&self) {
        only_in_vms!("saved RAM");
        let host = Host::stopped("");
        let origin = self.set_up(&host, 1);
        let talk = |cue: &str| {
            host.wait_for_spare();
            let chat = Chat::new(&host, "agent");
            assert_eq!(host.sandbox(&chat.sandbox)["state"], "asleep");
            let turn = chat.say(cue);
            assert_eq!(
                (turn.answer(), turn.notices()),
                ("Still here.".into(), String::new())
            );
            chat
        };
        let first = talk("CUE-again, first");
        talk("CUE-again, second");

        let requests_with = |cue| {
            origin
                .seen()
                .into_iter()
                .filter(move |seen| seen.body.contains(cue))
        };
        assert!(
            requests_with("CUE-again, second").all(|seen| !seen.body.contains("CUE-again, first"))
        );
        let session_in = |cue| {
            let headers: String = requests_with(cue).map(|seen| seen.headers).collect();
            let is_session = |line: &&str| line.split(':').next().unwrap().contains("session");
            headers
                .lines()
                .find(is_session)
                .expect("a header names the session")
                .to_owned()
        };
        assert_ne!(
            session_in("CUE-again, first"),
            session_in("CUE-again, second")
        );

        // The spare's session asks before it writes, as any other does.
        let turn = first.send("CUE-write a note, with a file tool");
        let asked = first.wait_for(turn, "approval_requested");
        first.sh("test ! -e note.txt");
        assert_eq!(first.answer(&asked, "allow_once").0, 204);
        assert_eq!(first.finish(turn).answer(), "The note is written.");
        assert_eq!(first.sh("cat note.txt"), "from-the-agent");

        host.wait_for_state(&first.sandbox, "asleep");
        assert_eq!(first.say("CUE-again after a sleep").answer(), "Still here.");
        self.assert_remembers(&origin, "CUE-again after a sleep");

        first.go_cold();
        assert_eq!(first.say("CUE-again, cold").notices(), "");
        assert!(
            requests_with("CUE-again, cold").any(|seen| seen.body.contains("CUE-again, first"))
        );
    }

    fn does_the_main_job(&self, host: &Host) {
        let origin = self.set_up(host, 0);
        let chat = Chat::new(host, "agent");
        let turn = chat.send("CUE-write a note");
        let asked = chat.wait_for(turn, "approval_requested");
        assert_has(&asked.to_string(), "note.txt");
        let boot = chat.sh("test ! -e note.txt && cat /proc/sys/kernel/random/boot_id");

        // The harness has used its key by now, and is waiting.
        let placeholder = chat.sh(&format!("echo ${}", self.secret));
        if !in_containers() {
            host.run(&["hold", &chat.sandbox, "1h"]).ok();
            assert_eq!(
                found_in_ram(host.vmm_pid(&chat.sandbox), [&placeholder, KEY]),
                [true, false]
            );
            host.run(&["sleep", &chat.sandbox]).ok();
        }
        assert_eq!(chat.answer(&asked, "allow_once").0, 204);
        assert_eq!(chat.finish(turn).answer(), "The note is written.");

        host.wait_for_state(&chat.sandbox, at_rest());
        assert_eq!(host.machines_in("sandboxes"), [0; 0]);
        assert_eq!(chat.say("CUE-again after a sleep").answer(), "Still here.");
        self.assert_remembers(&origin, "CUE-again after a sleep");
        assert_eq!(
            chat.sh("cat /proc/sys/kernel/random/boot_id") == boot,
            !in_containers()
        );
        assert_has(
            &chat.sh(&format!(
                "/opt/harness/launch {} --help 2>&1",
                self.sign_in.0
            )),
            self.sign_in.1,
        );
        chat.go_cold();
        let disk = host
            .home
            .join("sandboxes")
            .join(&chat.sandbox)
            .join("disk.ext4");
        assert_eq!(found_on_disk(&disk, ["from-the-agent", KEY]), [true, false]);

        let second = chat.say("CUE-again please");
        assert_eq!(second.answer(), "Still here.");
        assert!(
            !second.notices().contains("could not resume"),
            "{second:#?}"
        );
        let now = chat.sh("cat note.txt /proc/sys/kernel/random/boot_id");
        assert!(
            now.starts_with("from-the-agent\n") && !now.ends_with(&boot),
            "{now}"
        );

        self.assert_remembers(&origin, "CUE-again please");
        assert!(
            !origin
                .seen()
                .iter()
                .any(|seen| seen.headers.contains(&placeholder))
        );

        // The user pays for each request: one for each message, and one after the tool.
        assert_eq!(
            origin
                .seen()
                .iter()
                .filter(|seen| seen.body.contains("CUE-"))
                .count(),
            4
        );
    }

    fn answers_once_across_a_reload(&self) {
        let host = Host::stopped("");
        let _origin = self.set_up(&host, 0);
        assert_answers_once_across_a_reload(&Chat::new(&host, "agent"));
    }

    /// The model was given the first turn along with `message`.
    fn assert_remembers(&self, origin: &Origin, message: &str) {
        let seen = origin.seen();
        let request = seen
            .iter()
            .find(|seen| seen.body.contains(message) && seen.body.contains("call_write"))
            .unwrap();
        for earlier in ["CUE-write a note", "The note is written.", self.model] {
            assert_has(&request.body, earlier);
        }
        assert_has(&request.headers, KEY);
    }
}

fn assert_answers_once_across_a_reload(chat: &Chat) {
    let turn = chat.send("CUE-again, CUE-stall");
    chat.wait_for(turn, "agent_text");
    chat.host.run(&["reload"]).ok();
    assert_eq!(chat.finish(turn).answer(), "Still here.");
}

#[test]
fn codex_works_sleeps_and_remembers() {
    CODEX.does_the_main_job(&Host::stopped(""));
}

#[test]
fn claude_code_works_sleeps_and_remembers() {
    CLAUDE_CODE.does_the_main_job(&Host::stopped(""));
}

#[test]
fn no_disk_names_the_folder_that_it_was_built_in() {
    let host = Host::start("");
    host.run(&["harness", "install", "codex"]).ok();
    host.run(&["agent", "create", "agent", "--harness", "codex"])
        .ok();
    let sandbox = Chat::new(&host, "agent").sandbox;
    let search =
        r#"cd / && find etc opt usr var -lname "*$0*" && ! grep -rlF "$0" etc opt usr var"#;
    let cache = host.cache.to_str().unwrap();
    assert_eq!(
        host.run(&[
            "exec", "-u", "root", &sandbox, "--", "sh", "-c", search, cache
        ])
        .ok(),
        ""
    );
}

#[test]
#[ignore = "slow: run it with `make test-full`"]
fn claude_code_is_started_ahead_with_a_session_for_each_chat() {
    CLAUDE_CODE.is_started_ahead();
}

#[test]
#[ignore = "slow: run it with `make test-full`"]
fn codex_is_started_ahead_with_a_session_for_each_chat() {
    CODEX.is_started_ahead();
}

#[test]
#[ignore = "slow: run it with `make test-full`"]
fn opencode_is_started_ahead_with_a_session_for_each_chat() {
    OPENCODE.is_started_ahead();
}

#[test]
#[ignore = "slow: run it with `make test-full`"]
fn opencode_works_sleeps_and_remembers() {
    OPENCODE.does_the_main_job(&Host::stopped(""));
}

#[test]
fn a_failing_model_api_is_named_and_the_chat_goes_on() {
    let host = Host::stopped("");
    let _origin = CODEX.set_up(&host, 0);
    let chat = Chat::new(&host, "agent");
    for (cue, cause) in [
        (
            "CUE-401",
            "api.openai.com answered 401 Unauthorized: it does not accept the secret OPENAI_API_KEY",
        ),
        ("CUE-429", "api.openai.com answered 429 Too Many Requests"),
        ("CUE-cut", "the reply from api.openai.com was cut off"),
    ] {
        let turn = chat.say(cue);
        assert_has(&turn.notices(), cause);
        assert_has(turn.error(), "codex reports");
        assert_eq!(turn.text(), "");
    }
    assert_answers_once_across_a_reload(&chat);
}

#[test]
#[ignore = "slow: run it with `make test-full`"]
fn claude_codes_half_answer_is_discarded_after_a_reload() {
    CLAUDE_CODE.answers_once_across_a_reload();
}

#[test]
#[ignore = "slow: run it with `make test-full`"]
fn claude_codes_half_answer_is_discarded_when_it_asks_again_without_a_signal() {
    let host = Host::stopped("");
    let _origin = CLAUDE_CODE.set_up(&host, 0);
    let chat = Chat::new(&host, "agent");
    assert_eq!(chat.say("CUE-overload").answer(), "Not streamed.");
    assert_eq!(
        chat.say("CUE-repeat").answer(),
        "Half of an answer, and the rest."
    );
    assert_eq!(chat.say("CUE-think").answer(), "Still here.");
}

#[test]
#[ignore = "slow: run it with `make test-full`"]
fn opencodes_half_answer_is_discarded_after_a_reload() {
    OPENCODE.answers_once_across_a_reload();
}

/// It installs what is committed, not the working tree.
#[test]
#[ignore = "slow: run it with `make test-full`"]
fn a_binary_installed_from_git_does_the_main_job() {
    let mut host = Host::stopped("");
    let repository = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../..")
        .canonicalize()
        .unwrap();
    let mut install = Command::new(env!("CARGO"));
    install.args([
        "install",
        "--locked",
        "--quiet",
        "--git",
        &format!("file://{}", repository.display()),
        "--root",
    ]);
    assert!(
        install
            .arg(&host.folder)
            .env_remove("CARGO_TARGET_DIR")
            .current_dir(&host.folder)
            .status()
            .unwrap()
            .success()
    );
    host.program = host.folder.join("bin/dormouse");
    CODEX.does_the_main_job(&host);
}
