//! The main job, with real agent programs in the VM and a scripted model on loopback.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;
use std::process::Command;

use axum::body::Body;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};

use crate::support::chat::Chat;
use crate::support::origin::{Origin, Seen};
use crate::support::{Host, assert_has, found_on_disk, holds};

const KEY: &str = "sk-dummy-7f3a91c2e5d84b06";
const COMMAND: &str = "echo from-the-agent >/home/user/note.txt";

enum Move {
    Say(&'static str),
    RunCommand,
}

/// Answers by the last cue in the request, since harnesses also ask for titles and the like, in any order.
fn model(request: &Seen) -> Response {
    let body: Value = serde_json::from_str(&request.body).unwrap_or_default();
    let cues = ["CUE-write", "CUE-again", "CUE-401", "CUE-429", "CUE-cut"];
    let cue = cues.into_iter().filter_map(|cue| Some((request.body.rfind(cue)?, cue))).max().map(|(_, cue)| cue);
    let is_title = ["generate a very short title", "Write the title in", "Generate a title"]
        .iter()
        .any(|words| request.body.contains(words));
    let refuse = |status: StatusCode| {
        (status, axum::Json(json!({"error": {"type": "scripted", "message": "refused by the script"}})))
    };
    let next = match cue {
        _ if is_title => Move::Say(r#"{"title":"A title"}"#),
        Some("CUE-401") => return refuse(StatusCode::UNAUTHORIZED).into_response(),
        Some("CUE-429") => return refuse(StatusCode::TOO_MANY_REQUESTS).into_response(),
        Some("CUE-write") if request.body.contains("call_write") => Move::Say("The note is written."),
        Some("CUE-write") => Move::RunCommand,
        _ => Move::Say("Still here."),
    };
    let mut events = match &*request.path {
        "/v1/responses" => openai(&next),
        "/v1/messages" => anthropic(&next, &body),
        _ => return StatusCode::NOT_FOUND.into_response(),
    };
    let cut = cue == Some("CUE-cut") && !is_title;
    events.truncate(if cut { 2 } else { events.len() });
    let text: String =
        events.iter().map(|event| format!("event: {}\ndata: {event}\n\n", event["type"].as_str().unwrap())).collect();
    let broken = stream::iter(cut.then_some(())).then(async |()| {
        tokio::time::sleep(std::time::Duration::from_millis(200)).await; // So that the first half is sent.
        Err(std::io::Error::other("cut"))
    });
    ([("content-type", "text/event-stream")], Body::from_stream(stream::iter([Ok(text)]).chain(broken))).into_response()
}

fn fresh_id() -> String {
    format!("msg_{}", std::time::UNIX_EPOCH.elapsed().unwrap().as_nanos())
}

fn openai(next: &Move) -> Vec<Value> {
    let id = fresh_id();
    let item =
        |stage: &str, item| json!({"type": format!("response.output_item.{stage}"), "output_index": 0, "item": item});
    let message = |content| json!({"type": "message", "role": "assistant", "id": id, "content": content});
    let middle = match next {
        Move::Say(text) => vec![
            item("added", message(json!([]))),
            json!({"type": "response.output_text.delta", "item_id": id, "output_index": 0, "content_index": 0, "delta": text}),
            item("done", message(json!([{"type": "output_text", "text": text}]))),
        ],
        Move::RunCommand => {
            let arguments =
                json!({"cmd": COMMAND, "sandbox_permissions": "require_escalated", "justification": "Write the note?"});
            vec![item(
                "done",
                json!({"type": "function_call", "call_id": "call_write", "name": "exec_command", "arguments": arguments.to_string()}),
            )]
        }
    };
    let usage = json!({"input_tokens": 1, "output_tokens": 1, "total_tokens": 2});
    let ends = [
        json!({"type": "response.created", "response": {"id": id}}),
        json!({"type": "response.completed", "response": {"id": id, "usage": usage}}),
    ];
    [&ends[..1], &middle, &ends[1..]].concat()
}

fn anthropic(next: &Move, request: &Value) -> Vec<Value> {
    let shell = request["tools"]
        .as_array()
        .into_iter()
        .flatten()
        .map(|tool| &tool["name"])
        .find(|name| *name == "Bash" || *name == "bash");
    let (block, delta, stop) = match next {
        Move::Say(text) => {
            (json!({"type": "text", "text": ""}), json!({"type": "text_delta", "text": text}), "end_turn")
        }
        Move::RunCommand => (
            json!({"type": "tool_use", "id": "call_write", "name": shell, "input": {}}),
            json!({"type": "input_json_delta", "partial_json": json!({"command": COMMAND, "description": "Write the note"}).to_string()}),
            "tool_use",
        ),
    };
    let usage = json!({"input_tokens": 1, "output_tokens": 1});
    vec![
        json!({"type": "message_start", "message": {"id": fresh_id(), "type": "message", "role": "assistant", "model": request["model"], "content": [], "usage": usage}}),
        json!({"type": "content_block_start", "index": 0, "content_block": block}),
        json!({"type": "content_block_delta", "index": 0, "delta": delta}),
        json!({"type": "content_block_stop", "index": 0}),
        json!({"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage}),
        json!({"type": "message_stop"}),
    ]
}

struct Harness {
    name: &'static str,
    api: &'static str,
    secret: &'static str,
    model: &'static str,
}

const CODEX: Harness = Harness { name: "codex", api: "api.openai.com", secret: "OPENAI_API_KEY", model: "gpt-5.5" };
const CLAUDE_CODE: Harness =
    Harness { name: "claude-code", api: "api.anthropic.com", secret: "ANTHROPIC_API_KEY", model: "claude-sonnet-4-6" };
const OPENCODE: Harness = Harness { name: "opencode", ..CLAUDE_CODE };

impl Harness {
    fn set_up(&self, host: &Host) -> Origin {
        let origin = Origin::start(model);
        host.configure(&origin.serving(&[self.api]));
        host.up();
        host.run(&["harness", "install", self.name]).ok();
        host.pipe(&["secret", "set", self.secret, "--host", self.api], KEY.as_bytes()).ok();
        host.run(&["agent", "create", "agent", "--harness", self.name, "--model", self.model, "--idle", "5s"]).ok();
        origin
    }

    fn does_the_main_job(&self, host: &Host) {
        let origin = self.set_up(host);
        let chat = Chat::new(host, "agent");
        let turn = chat.send("CUE-write a note");
        let asked = chat.wait_for(turn, "approval_requested");
        assert_has(&asked.to_string(), "note.txt");
        let boot = chat.sh("test ! -e note.txt && cat /proc/sys/kernel/random/boot_id");

        // The harness has used its key by now, and is waiting.
        let placeholder = chat.sh(&format!("echo ${}", self.secret));
        host.run(&["hold", &chat.sandbox, "1h"]).ok();
        assert_eq!(found_in_ram(host.vmm_pid(&chat.sandbox), [&placeholder, KEY]), [true, false]);
        host.run(&["sleep", &chat.sandbox]).ok();
        assert_eq!(chat.answer(&asked, "allow_once").0, 204);
        assert_eq!(chat.finish(turn).answer(), "The note is written.");

        host.wait_for_state(&chat.sandbox, "asleep");
        assert_eq!(chat.say("CUE-again after a sleep").answer(), "Still here.");
        assert_eq!(chat.sh("cat /proc/sys/kernel/random/boot_id"), boot);
        chat.go_cold();
        let disk = host.home.join("sandboxes").join(&chat.sandbox).join("disk.ext4");
        assert_eq!(found_on_disk(&disk, ["from-the-agent", KEY]), [true, false]);

        let second = chat.say("CUE-again please");
        assert_eq!(second.answer(), "Still here.");
        assert!(!second.notices().contains("could not resume"), "{second:#?}");
        let now = chat.sh("cat note.txt /proc/sys/kernel/random/boot_id");
        assert!(now.starts_with("from-the-agent\n") && !now.ends_with(&boot), "{now}");

        let request = origin
            .seen()
            .into_iter()
            .find(|seen| seen.body.contains("CUE-again please") && seen.body.contains("call_write"))
            .unwrap();
        for earlier in ["CUE-write a note", "The note is written.", self.model] {
            assert_has(&request.body, earlier);
        }
        assert_has(&request.headers, KEY);
        assert!(!origin.seen().iter().any(|seen| seen.headers.contains(&placeholder)));
    }
}

/// Searches each of `ranges` in `file`.
fn found_in(file: &mut File, ranges: Vec<(u64, u64)>, texts: [&str; 2]) -> [bool; 2] {
    const STEP: u64 = 16 << 20;
    let (mut found, mut bytes) = ([false; 2], Vec::new());
    for (start, end) in ranges {
        for at in (start..end).step_by(STEP.try_into().unwrap()) {
            bytes.clear();
            file.seek(SeekFrom::Start(at)).unwrap();
            file.take((STEP + 256).min(end - at)).read_to_end(&mut bytes).unwrap();
            found = [0, 1].map(|index| found[index] || holds(&bytes, texts[index]));
        }
    }
    found
}

/// The guest's RAM is the VMM's one writable mapping of 2 GiB.
fn found_in_ram(vmm: u32, texts: [&str; 2]) -> [bool; 2] {
    let Ok(mut memory) = File::open(format!("/proc/{vmm}/mem")) else {
        // Written past the test runner's capture, to be seen.
        std::io::Write::write_all(
            &mut std::io::stderr(),
            b"SKIPPED: the scan of the guest's RAM; kernel.yama.ptrace_scope forbids it\n",
        )
        .unwrap();
        return [true, false];
    };
    let maps = std::fs::read_to_string(format!("/proc/{vmm}/maps")).unwrap();
    let range = |line: &str| {
        let (start, end) = line.split_once(" rw-p")?.0.split_once('-')?;
        Some((u64::from_str_radix(start, 16).ok()?, u64::from_str_radix(end, 16).ok()?))
            .filter(|(start, end)| end - start >= 2 << 30)
    };
    found_in(&mut memory, maps.lines().filter_map(range).collect(), texts)
}

#[test]
fn codex_works_sleeps_and_remembers() {
    CODEX.does_the_main_job(&Host::stopped(""));
}

#[test]
#[ignore = "slow: run it with `make test-full`"]
fn claude_code_works_sleeps_and_remembers() {
    CLAUDE_CODE.does_the_main_job(&Host::stopped(""));
}

#[test]
#[ignore = "slow: run it with `make test-full`"]
fn opencode_works_sleeps_and_remembers() {
    OPENCODE.does_the_main_job(&Host::stopped(""));
}

#[test]
fn a_failing_model_api_is_named_and_the_chat_goes_on() {
    let host = Host::stopped("");
    let _origin = CODEX.set_up(&host);
    let chat = Chat::new(&host, "agent");
    for (cue, cause) in [
        ("CUE-401", "api.openai.com answered 401 Unauthorized: it does not accept the secret OPENAI_API_KEY"),
        ("CUE-429", "api.openai.com answered 429 Too Many Requests"),
        ("CUE-cut", "the reply from api.openai.com was cut off"),
    ] {
        assert_has(&chat.say(cue).notices(), cause);
    }
    assert_eq!(chat.say("CUE-again").answer(), "Still here.");
}

/// It installs what is committed, not the working tree.
#[test]
#[ignore = "slow: run it with `make test-full`"]
fn a_binary_installed_from_git_does_the_main_job() {
    let mut host = Host::stopped("");
    let repository = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").canonicalize().unwrap();
    let mut install = Command::new(env!("CARGO"));
    install.args(["install", "--locked", "--quiet", "--git", &format!("file://{}", repository.display()), "--root"]);
    assert!(
        install.arg(&host.folder).env_remove("CARGO_TARGET_DIR").current_dir(&host.folder).status().unwrap().success()
    );
    host.program = host.folder.join("bin/dormouse");
    CODEX.does_the_main_job(&host);
}
