//! The main job, with real agent programs in the VM and a scripted model on loopback.

use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::support::chat::{Chat, ChatIds};
use crate::support::origin::{Origin, ReceivedRequest};
use crate::support::{
    Host, args, assert_has, found_in_ram, found_on_disk, in_containers, model, resting_state,
    runs_in_vms, scenario, usual_cpus,
};

const KEY: &str = "sk-dummy-7f3a91c2e5d84b06";
const BOOT_ID: &str = "cat /proc/sys/kernel/random/boot_id";

struct Harness {
    name: &'static str,
    api: &'static str,
    secret: &'static str,
    model: &'static str,
    /// The command for logging in that docs/owner/app.md gives.
    login_command: &'static str,
    /// A part of that command's help.
    login_help: &'static str,
}

const CODEX: Harness = Harness {
    name: "codex",
    api: "api.openai.com",
    secret: "OPENAI_API_KEY",
    model: "gpt-5.5",
    login_command: "login",
    login_help: "--device-auth",
};
const CLAUDE_CODE: Harness = Harness {
    name: "claude-code",
    api: "api.anthropic.com",
    secret: "ANTHROPIC_API_KEY",
    model: "claude-sonnet-4-6",
    login_command: "auth login",
    login_help: "auth login",
};
const OPENCODE: Harness = Harness {
    name: "opencode",
    ..CLAUDE_CODE
};

/// A chat with a real harness, and the scripted model that it talks to.
struct Agent {
    model: Origin,
    host: Host,
    harness: Harness,
    chat: ChatIds,
}

impl Agent {
    fn start(harness: Harness) -> Self {
        Self::start_on(Host::stopped(""), harness, 0)
    }

    /// Starts the host's server, and opens a chat once any spare is ready for it.
    fn start_on(host: Host, harness: Harness, spares: u8) -> Self {
        let model = Origin::start(model::stalling_once());
        let sites = model.serving(&[harness.api]);
        host.configure(&format!("{sites}[sandbox]\nspares = {spares}\n"));
        host.up();

        host.cli("template build base").ok();
        host.run(&["harness", "install", harness.name]).ok();
        host.set_secret(harness.secret, harness.api, KEY);
        let create = format!(
            "agent create agent --harness {} --model {} --idle 5s",
            harness.name, harness.model
        );
        let mut arguments = args(&create);
        arguments.extend_from_slice(usual_cpus());
        host.run(&arguments).ok();

        if spares > 0 {
            host.wait_for_spare();
        }
        let chat = Chat::new(&host, "agent").ids();
        Self {
            model,
            host,
            harness,
            chat,
        }
    }

    fn chat(&self) -> Chat<'_> {
        self.chat.on(&self.host)
    }

    /// Returns the requests to the model that contain `text`.
    fn requests_with(&self, text: &str) -> Vec<ReceivedRequest> {
        let mut requests = self.model.requests();
        requests.retain(|request| request.body.contains(text));
        requests
    }

    /// Checks that the model was given the turn that wrote the note, along with `message`.
    fn assert_remembers_the_note(&self, message: &str) {
        let requests = self.requests_with(message);
        let request = requests
            .iter()
            .find(|request| request.body.contains("call_write"))
            .unwrap();
        assert_has(&request.body, "CUE-write a note");
        assert_has(&request.body, "The note is written.");
        assert_has(&request.body, self.harness.model);
        assert_has(&request.headers, KEY);
    }

    fn assert_remembers_the_note_after_a_sleep(&self) {
        let message = "CUE-again after a sleep";
        assert_eq!(self.chat().say(message).answer(), "Still here.");
        self.assert_remembers_the_note(message);
    }
}

/// An agent that has been told to write a note, and is waiting for approval.
struct MainJob {
    agent: Agent,
    turn: u64,
    approval: Value,
    first_boot: String,
    /// What the sandbox has in the place of the model's key.
    placeholder: String,
}

impl MainJob {
    fn of_codex() -> Self {
        Self::begin(Agent::start(CODEX))
    }

    fn of_claude_code() -> Self {
        Self::begin(Agent::start(CLAUDE_CODE))
    }

    fn of_opencode() -> Self {
        Self::begin(Agent::start(OPENCODE))
    }

    /// Installs what is committed, not the working tree.
    fn with_a_binary_from_git() -> Self {
        let mut host = Host::stopped("");
        let repository = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
        let url = format!("file://{}", repository.canonicalize().unwrap().display());
        let status = Command::new(env!("CARGO"))
            .args(["install", "--locked", "--quiet", "--git", &url, "--root"])
            .arg(&host.folder)
            .env_remove("CARGO_TARGET_DIR")
            .current_dir(&host.folder)
            .status()
            .unwrap();
        assert!(status.success());
        host.program = host.folder.join("bin/dormouse");
        Self::begin(Agent::start_on(host, CODEX, 0))
    }

    fn begin(agent: Agent) -> Self {
        let chat = agent.chat();
        let turn = chat.send("CUE-write a note");
        let approval = chat.wait_for(turn, "approval_requested");
        let first_boot = chat.sh(BOOT_ID);
        let placeholder = chat.sh(&format!("echo ${}", agent.harness.secret));
        Self {
            agent,
            turn,
            approval,
            first_boot,
            placeholder,
        }
    }
}

/// Declares a scenario that takes a harness through the main job.
macro_rules! main_job {
    ($(#[$attribute:meta])* $name:ident: $set_up:path) => {
        scenario!($(#[$attribute])* $name: $set_up =>
            asks_before_it_writes,
            has_no_key_in_its_ram,
            writes_once_approved,
            has_no_machine_while_it_rests,
            remembers_after_a_sleep,
            has_the_documented_login_command,
            has_no_key_on_its_disk,
            remembers_after_a_cold_boot,
            sends_the_model_no_placeholder,
            makes_no_needless_request,
        );
    };
}

main_job!(codex_at_work: MainJob::of_codex);
main_job!(claude_code_at_work: MainJob::of_claude_code);
main_job!(
    #[ignore = "slow: run it with `make test-full`"]
    opencode_at_work: MainJob::of_opencode
);
main_job!(
    #[ignore = "slow: run it with `make test-full`"]
    codex_under_a_binary_from_git: MainJob::with_a_binary_from_git
);

fn asks_before_it_writes(job: &MainJob) {
    assert_has(&job.approval.to_string(), "note.txt");
    job.agent.chat().sh("test ! -e note.txt");
}

/// The harness has used its key by now, and is waiting.
fn has_no_key_in_its_ram(job: &MainJob) {
    if in_containers() {
        return;
    }
    let host = &job.agent.host;
    let sandbox = &job.agent.chat.sandbox;
    host.run(&["hold", sandbox, "1h"]).ok();
    let found = found_in_ram(host.vmm_pid(sandbox), [&job.placeholder, KEY]);
    assert_eq!(found, [true, false]);
    host.run(&["sleep", sandbox]).ok();
}

fn writes_once_approved(job: &MainJob) {
    let chat = job.agent.chat();
    assert_eq!(chat.answer(&job.approval, "allow_once").0, 204);
    assert_eq!(chat.finish(job.turn).answer(), "The note is written.");
}

fn has_no_machine_while_it_rests(job: &MainJob) {
    let host = &job.agent.host;
    host.wait_for_state(&job.agent.chat.sandbox, resting_state());
    assert_eq!(host.machine_pids_in("sandboxes"), [0; 0]);
}

fn remembers_after_a_sleep(job: &MainJob) {
    job.agent.assert_remembers_the_note_after_a_sleep();
    let has_booted_again = job.agent.chat().sh(BOOT_ID) != job.first_boot;
    assert_eq!(has_booted_again, in_containers());
}

fn has_the_documented_login_command(job: &MainJob) {
    let harness = &job.agent.harness;
    let help = format!("/opt/harness/launch {} --help 2>&1", harness.login_command);
    assert_has(&job.agent.chat().sh(&help), harness.login_help);
}

fn has_no_key_on_its_disk(job: &MainJob) {
    let chat = job.agent.chat();
    chat.go_cold();
    let disk = chat.host.folder_of(&chat.sandbox).join("disk.ext4");
    assert_eq!(found_on_disk(&disk, ["from-the-agent", KEY]), [true, false]);
}

fn remembers_after_a_cold_boot(job: &MainJob) {
    let chat = job.agent.chat();
    let turn = chat.say("CUE-again please");
    assert_eq!(turn.answer(), "Still here.");
    assert!(!turn.notices().contains("could not resume"), "{turn:#?}");
    assert_eq!(chat.sh("cat note.txt"), "from-the-agent");
    assert_ne!(chat.sh(BOOT_ID), job.first_boot);
    job.agent.assert_remembers_the_note("CUE-again please");
}

fn sends_the_model_no_placeholder(job: &MainJob) {
    for request in job.agent.model.requests() {
        assert!(!request.headers.contains(&job.placeholder));
    }
}

/// The user pays for each request: one for each of three messages, and one after the tool.
fn makes_no_needless_request(job: &MainJob) {
    assert_eq!(job.agent.requests_with("CUE-").len(), 4);
}

#[test]
fn no_disk_names_the_folder_that_it_was_built_in() {
    let host = Host::start("");
    host.cli("harness install codex").ok();
    host.cli("agent create agent --harness codex").ok();
    let sandbox = Chat::new(&host, "agent").sandbox;

    let script =
        r#"cd / && find etc opt usr var -lname "*$0*" && ! grep -rlF "$0" etc opt usr var"#;
    let cache = host.cache.to_str().unwrap();
    let search = [
        "exec", "-u", "root", &sandbox, "--", "sh", "-c", script, cache,
    ];
    assert_eq!(host.run(&search).ok(), "");
}

const FIRST_MESSAGE: &str = "CUE-again, first";
const SECOND_MESSAGE: &str = "CUE-again, second";

/// Declares a scenario in which a harness is started ahead, in spares.
macro_rules! started_ahead {
    ($name:ident: $set_up:path) => {
        scenario!(
            #[ignore = "slow: run it with `make test-full`"]
            $name if runs_in_vms: $set_up =>
            answers_the_first_chat_from_a_spare,
            answers_the_next_chat_from_another,
            tells_one_chat_nothing_of_the_other,
            has_a_session_for_each_chat,
            asks_before_it_writes_as_any_other_does,
            keeps_the_spares_session_through_a_sleep,
            keeps_the_spares_session_through_a_cold_boot,
        );
    };
}

started_ahead!(claude_code_that_is_started_ahead: claude_code_with_a_spare);
started_ahead!(codex_that_is_started_ahead: codex_with_a_spare);
started_ahead!(opencode_that_is_started_ahead: opencode_with_a_spare);

fn claude_code_with_a_spare() -> Agent {
    Agent::start_on(Host::stopped(""), CLAUDE_CODE, 1)
}

fn codex_with_a_spare() -> Agent {
    Agent::start_on(Host::stopped(""), CODEX, 1)
}

fn opencode_with_a_spare() -> Agent {
    Agent::start_on(Host::stopped(""), OPENCODE, 1)
}

fn assert_answers_from_a_spare(chat: &Chat, message: &str) {
    assert_eq!(chat.host.sandbox(&chat.sandbox)["state"], "asleep");
    let turn = chat.say(message);
    assert_eq!(turn.answer(), "Still here.");
    assert_eq!(turn.notices(), "");
}

fn answers_the_first_chat_from_a_spare(agent: &Agent) {
    assert_answers_from_a_spare(&agent.chat(), FIRST_MESSAGE);
}

fn answers_the_next_chat_from_another(agent: &Agent) {
    agent.host.wait_for_spare();
    assert_answers_from_a_spare(&Chat::new(&agent.host, "agent"), SECOND_MESSAGE);
}

fn tells_one_chat_nothing_of_the_other(agent: &Agent) {
    for request in agent.requests_with(SECOND_MESSAGE) {
        assert!(!request.body.contains(FIRST_MESSAGE));
    }
}

/// Returns the header that names the session in which `message` went to the model.
fn session_header(agent: &Agent, message: &str) -> String {
    for request in agent.requests_with(message) {
        for header in request.headers.lines() {
            let (name, _) = header.split_once(':').unwrap();
            if name.contains("session") {
                return header.to_owned();
            }
        }
    }
    panic!("no header names the session");
}

fn has_a_session_for_each_chat(agent: &Agent) {
    assert_ne!(
        session_header(agent, FIRST_MESSAGE),
        session_header(agent, SECOND_MESSAGE)
    );
}

fn asks_before_it_writes_as_any_other_does(agent: &Agent) {
    let chat = agent.chat();
    let turn = chat.send("CUE-write a note, with a file tool");
    let approval = chat.wait_for(turn, "approval_requested");
    chat.sh("test ! -e note.txt");

    assert_eq!(chat.answer(&approval, "allow_once").0, 204);
    assert_eq!(chat.finish(turn).answer(), "The note is written.");
    assert_eq!(chat.sh("cat note.txt"), "from-the-agent");
}

fn keeps_the_spares_session_through_a_sleep(agent: &Agent) {
    agent.host.wait_for_state(&agent.chat.sandbox, "asleep");
    agent.assert_remembers_the_note_after_a_sleep();
}

fn keeps_the_spares_session_through_a_cold_boot(agent: &Agent) {
    let chat = agent.chat();
    chat.go_cold();
    assert_eq!(chat.say("CUE-again, cold").notices(), "");
    let requests = agent.requests_with("CUE-again, cold");
    assert!(
        requests
            .iter()
            .any(|seen| seen.body.contains(FIRST_MESSAGE))
    );
}

scenario!(codex_with_a_failing_model: codex =>
    names_a_key_that_is_refused,
    names_a_rate_limit,
    names_a_reply_that_is_cut_off,
    discards_half_an_answer_after_a_reload,
);

fn codex() -> Agent {
    Agent::start(CODEX)
}

#[track_caller]
fn assert_fails_with(agent: &Agent, cue: &str, cause: &str) {
    let turn = agent.chat().say(cue);
    assert_has(&turn.notices(), cause);
    assert_has(turn.error(), "codex reports");
    assert_eq!(turn.text(), "");
}

fn names_a_key_that_is_refused(agent: &Agent) {
    let cause =
        "api.openai.com answered 401 Unauthorized: it does not accept the secret OPENAI_API_KEY";
    assert_fails_with(agent, "CUE-401", cause);
}

fn names_a_rate_limit(agent: &Agent) {
    let cause = "api.openai.com answered 429 Too Many Requests";
    assert_fails_with(agent, "CUE-429", cause);
}

fn names_a_reply_that_is_cut_off(agent: &Agent) {
    let cause = "the reply from api.openai.com was cut off";
    assert_fails_with(agent, "CUE-cut", cause);
}

fn discards_half_an_answer_after_a_reload(agent: &Agent) {
    let chat = agent.chat();
    let turn = chat.send("CUE-again, CUE-stall");
    chat.wait_for(turn, "agent_text");
    agent.host.cli("reload").ok();
    assert_eq!(chat.finish(turn).answer(), "Still here.");
}

#[test]
#[ignore = "slow: run it with `make test-full`"]
fn claude_codes_half_answer_is_discarded_after_a_reload() {
    discards_half_an_answer_after_a_reload(&claude_code());
}

#[test]
#[ignore = "slow: run it with `make test-full`"]
fn opencodes_half_answer_is_discarded_after_a_reload() {
    discards_half_an_answer_after_a_reload(&Agent::start(OPENCODE));
}

// Claude Code gives no signal when it asks an overloaded model again.
scenario!(
    #[ignore = "slow: run it with `make test-full`"]
    claude_code_with_an_overloaded_model: claude_code =>
    discards_the_half_before_another_answer,
    discards_the_half_that_the_answer_repeats,
    discards_the_half_that_follows_a_thought,
);

fn claude_code() -> Agent {
    Agent::start(CLAUDE_CODE)
}

fn discards_the_half_before_another_answer(agent: &Agent) {
    assert_eq!(agent.chat().say("CUE-overload").answer(), "Not streamed.");
}

fn discards_the_half_that_the_answer_repeats(agent: &Agent) {
    let turn = agent.chat().say("CUE-repeat");
    assert_eq!(turn.answer(), "Half of an answer, and the rest.");
}

fn discards_the_half_that_follows_a_thought(agent: &Agent) {
    assert_eq!(agent.chat().say("CUE-think").answer(), "Still here.");
}
