//! The loop on the host.

use serde_json::{Value, json};

use super::{agent, open_approval, with_model};
use crate::support::browser::MODEL_KEY;
use crate::support::chat::Chat;
use crate::support::host::{Ran, send};
use crate::support::script::{commands, steps};
use crate::support::{assert_has, at_rest, eventually};

const PICTURE: &[u8] = b"\x89PNG\r\n\x1a\n";

#[test]
fn a_reply_wakes_nothing_and_each_failure_of_the_model_ends_in_a_clear_event() {
    let (host, model) = with_model("", "");
    for (name, model_name, marks) in [
        ("first", "claude-x", ["cache_control", "media_type"]),
        ("second", "gpt-x", ["include_usage", "data:image/png"]),
    ] {
        let chat = agent(
            &host,
            name,
            &[
                "--harness",
                "builtin",
                "--model",
                model_name,
                "--instructions",
                "Rhyme.",
                "--max-steps",
                "3",
            ],
        );
        let file: Value =
            serde_json::from_str(&send(chat.request("POST", "/files?name=a.png").body(PICTURE)).1)
                .unwrap();
        let turn = chat.finish(
            chat.post("/messages", json!({"text": "é hello", "files": [file]}))
                .1["seq"]
                .as_u64()
                .unwrap(),
        );
        assert_has(&turn.answer(), "Heard: é hello");
        let usage = &turn.0.last().unwrap()["usage"];
        assert_eq!(
            [&usage["output_tokens"], &usage["cache_read_tokens"]],
            [7, 100]
        );
        marks
            .iter()
            .chain(&["Rhyme.", "tools --help"])
            .for_each(|mark| assert_has(&model.last().body, mark));
        assert_has(&model.last().headers, MODEL_KEY);

        let busy = chat.say(&format!("BUSY {name}"));
        assert_eq!(
            (busy.reason(), &*busy.notices()),
            (
                "end_turn",
                "the model is asked again in 2.0 s: it answered 429: slow down"
            )
        );
        let cut = chat.say(&format!("CUT {name}"));
        assert_has(&cut.notices(), "broke off midway");
        assert_eq!(cut.answer(), format!("Heard: CUT {name}"));
        let wrong = chat.say("WRONG");
        assert!(
            wrong.error().contains("it answered 401") && !wrong.error().contains(MODEL_KEY),
            "{wrong:?}"
        );

        let malformed = chat
            .say(&steps(json!([["run", "{\"command\": \"l"], ["fly", {}]])))
            .answer();
        ["malformed, so nothing was done", "no tool `fly`"]
            .iter()
            .for_each(|part| assert_has(&malformed, part));
        assert_eq!(
            chat.say(&steps(json!([["a", {}], ["b", {}], ["c", {}], ["d", {}]])))
                .reason(),
            "max_turn_requests"
        );

        let hung = chat.send(&format!("HANG {name}"));
        chat.wait_for(hung, "agent_text");
        chat.post("/cancel", json!({}));
        assert_eq!(chat.finish(hung).reason(), "cancelled");
        let crashed = chat.send(&format!("HANG again {name}"));
        chat.wait_for(crashed, "agent_text");
        host.crash_server();
        host.up();
        let crashed = chat.finish(crashed);
        assert_has(&crashed.notices(), "asked again");
        assert_eq!(crashed.answer(), format!("Heard: HANG again {name}"));

        let asked = chat.send(&commands(&["rm -rf ~"]));
        assert_eq!(open_approval(&chat)["detail"], "rm -rf ~");
        chat.answer(&open_approval(&chat), "reject");
        assert_has(&chat.finish(asked).answer(), "did not allow");
        assert!(
            chat.events()
                .iter()
                .all(|event| event["type"] != "sandbox_state")
        );
    }
    let thrifty = agent(
        &host,
        "thrifty",
        &["--harness", "builtin", "--budget", "10"],
    );
    assert_has(
        thrifty
            .say(&steps(json!([["a", {}]])))
            .all("turn_ended", "message")[0],
        "budget of 10 tokens",
    );
    host.run(&["secret", "rm", "ANTHROPIC_API_KEY"]).ok();
    assert_has(
        agent(
            &host,
            "keyless",
            &["--harness", "builtin", "--model", "claude-x"],
        )
        .say("Hi")
        .error(),
        "dormouse secret set ANTHROPIC_API_KEY",
    );
    let elsewhere = agent(
        &host,
        "elsewhere",
        &[
            "--harness",
            "builtin",
            "--model",
            "m",
            "--model-url",
            "https://evil.test/v1",
            "--model-secret",
            "OPENAI_API_KEY",
        ],
    );
    assert_has(elsewhere.say("Hi").error(), "no API key for evil.test");
}

#[test]
fn half_an_answer_before_a_reload_reaches_neither_a_pipe_nor_the_memory() {
    let (host, _model) = with_model("", "");
    let chat = agent(&host, "helper", &["--preset", "assistant"]);
    let client = host.spawn(&["chat", "helper", "-m", "HANG heron"]);
    eventually("half an answer", || {
        chat.events()
            .into_iter()
            .find(|event| event["type"] == "agent_text")
    });
    host.run(&["reload"]).ok();
    assert_eq!(Ran::of(client).ok(), "Heard: HANG heron");

    host.run(&["chats", "rm", &chat.id]).ok(); // Deleting a chat waits until it is recorded.
    let observed = host.json(&["memory", "observations", "agent_text"]);
    let texts: Vec<_> = observed
        .as_array()
        .unwrap()
        .iter()
        .map(|event| event["text"].as_str().unwrap())
        .collect();
    assert_eq!(texts, ["Heard: HANG heron"]);
}

#[test]
fn a_long_chat_is_saved_to_memory_and_then_shortened() {
    let (host, model) = with_model("", "");
    let chat = agent(
        &host,
        "helper",
        &["--preset", "assistant", "--context", "8000"],
    );
    chat.say(&format!("The heron's key is {MODEL_KEY}"))
        .answer();
    let filler = "words ".repeat(1000);
    let shortened = (0..6)
        .map(|_| chat.say(&filler))
        .find(|turn| !turn.notices().is_empty())
        .unwrap();
    let path = format!("comms/chat/helper--summary--{}.md", chat.id);
    assert_has(&shortened.notices(), &path);
    assert_has(
        &super::call(&host, &["memory", "read", &path]).ok(),
        "It began with: The heron's key is \\[secret]",
    );
    let sent: Value = serde_json::from_str(&model.last().body).unwrap();
    assert_eq!(sent["messages"].as_array().unwrap().len(), 1);
    assert_has(&sent["messages"].to_string(), "<summary>");

    let refused = chat.say("FULL");
    assert!(
        refused.answer() == "Heard: FULL" && refused.notices().contains("summary"),
        "{refused:?}"
    );
    assert_eq!(host.sandbox(&chat.sandbox)["state"], "cold");
}

#[test]
fn only_a_whole_summary_replaces_a_chats_history() {
    let (host, model) = with_model("", "");
    for name in ["claude-x", "gpt-x"] {
        host.run(&[
            "agent",
            "create",
            name,
            "--harness",
            "builtin",
            "--model",
            name,
        ])
        .ok();
        for (cue, cause) in [
            ("SUMMARY-CUT", "cut off"),
            ("SUMMARY-REFUSED", "refused"),
            ("SUMMARY-EMPTY", "empty"),
        ] {
            let chat = Chat::new(&host, name);
            chat.say(&format!("The heron is called Ada. {cue}"))
                .answer();
            assert_has(chat.say(&format!("FULL {}", chat.id)).error(), cause);
            chat.say("Who is she?").answer();
            assert_has(&model.last().body, "The heron is called Ada.");
        }

        let chat = Chat::new(&host, name);
        chat.say("SUMMARY-THINKS").answer();
        chat.say(&format!("FULL {}", chat.id)).answer();
        assert_has(&model.last().body, r"<summary>\nIt began with");
    }
}

#[test]
fn a_chat_that_still_fits_goes_on_when_its_summary_fails() {
    let (host, model) = with_model("", "");
    let chat = agent(
        &host,
        "helper",
        &["--harness", "builtin", "--context", "16000"],
    );
    chat.say("The heron is called Ada. SUMMARY-CUT").answer();
    let filler = "words ".repeat(1000);
    let turn = (0..12)
        .map(|_| chat.say(&filler))
        .find(|turn| !turn.notices().is_empty())
        .unwrap();
    assert_has(&turn.notices(), "not shortened yet");
    assert_has(&turn.answer(), "Heard: words");
    assert_has(&model.last().body, "The heron is called Ada.");
}

#[test]
fn its_sandbox_runs_each_call_once_and_has_no_way_to_a_model() {
    let (host, model) = with_model("", "");
    host.make_folder("skills");
    host.make_folder("skills/tea");
    host.write(
        "skills/tea/SKILL.md",
        "\u{feff}---\r\nname: brew-tea\r\ndescription: Brews tea: any kind\r\n---\r\nBoil.",
    );
    assert_eq!(host.run(&["skill", "add", "skills"]).ok(), "brew-tea");
    let chat = agent(
        &host,
        "doer",
        &[
            "--harness",
            "builtin",
            "--approve",
            "auto",
            "--allow",
            "*",
            "--secret",
            "ANTHROPIC_API_KEY",
        ],
    );
    host.run(&["skill", "rm", "brew-tea"]).ok();
    let turn = chat.say(&steps(json!([
        ["write", {"path": "new/a b.txt", "content": "one\r\ntwo\r\n"}],
        ["edit", {"path": "~/new/a b.txt", "old": "one\ntwo", "new": "uno\ndos"}],
        ["read", {"path": "new/a b.txt", "first_line": 2}],
        ["read", {"path": "missing"}],
        ["run", {"command": "tail -1 /mnt/skills/brew-tea/SKILL.md; env | grep -c -i -e placeholder -e _API_KEY; curl -s https://api.anthropic.com/v1/messages; exit 3"}],
        ["run", {"command": "printf '\\x89PNG' >p.png; seq 100000"}],
        ["run", {"command": "sleep 60", "timeout_seconds": 1}],
        ["read", {"path": "p.png"}],
    ])));
    let results = turn.all("tool_result", "output");
    assert_eq!(results[2], "dos\r\n");
    assert_has(results[3], "missing");
    ["Boil.0\n", "denies", "exit status 3"]
        .iter()
        .for_each(|part| assert_has(results[4], part));
    assert!(
        results[5].starts_with("1\n2\n")
            && results[5].ends_with("\n100000")
            && results[5].len() < 40_000
    );
    let kept = results[5]
        .split("are in ")
        .nth(1)
        .unwrap()
        .split(']')
        .next()
        .unwrap();
    assert_eq!(chat.sh(&format!("wc -l <{kept}")), "100000");
    assert_has(results[6], "limit of 1 s");
    ["image/png", "brew-tea: Brews tea: any kind"]
        .iter()
        .for_each(|part| assert_has(&model.last().body, part));
    assert_eq!(turn.all("tool_diff", "id").len(), 2);

    let waits = commands(&[
        "echo ran >>count; echo begun; until rm go; do sleep 0.2; done 2>/dev/null; wc -l <count",
    ]);
    let turn = chat.send(&waits);
    chat.wait_for(turn, "tool_output");
    host.crash_server();
    host.up();
    chat.sh("touch go");
    assert_eq!(chat.finish(turn).answer(), "begun\n1");

    let turn = chat.send(&waits);
    chat.wait_for(turn, "tool_output");
    chat.sh("sync");
    let vmm = host.vmm_pid(&chat.sandbox);
    host.crash_server();
    crate::support::kill(vmm);
    host.up();
    assert_has(&chat.finish(turn).answer(), "The outcome is unknown");
    assert_eq!(chat.sh("wc -l <count"), "2");

    let turn = chat.send(&waits);
    chat.wait_for(turn, "tool_output");
    chat.post("/cancel", json!({}));
    assert_eq!(chat.finish(turn).reason(), "cancelled");

    eventually("a sleep", || {
        (host.run(&["sleep", &chat.sandbox]).code == 0).then_some(())
    });
    assert_eq!(chat.say("Are you there?").answer(), "Heard: Are you there?");
    assert_eq!(host.sandbox(&chat.sandbox)["state"], at_rest());
}

#[test]
fn a_secret_in_url_safe_base64_stays_out_of_the_timeline_and_the_observations() {
    let (host, _model) = with_model("", "");
    host.pipe(
        &["secret", "set", "TOKEN", "--host", "api.test"],
        b"???>>>???>>>",
    )
    .ok();
    let chat = agent(&host, "helper", &["--preset", "assistant"]);
    chat.say("The heron has Pz8_Pj4-Pz8_Pj4- now").answer();
    host.run(&["chats", "rm", &chat.id]).ok(); // Deleting a chat waits until it is recorded.

    let observed = host.json(&["memory", "observations", "heron", "user_message"]);
    assert_eq!(observed[0]["text"], "The heron has [secret] now");
    let found = host.json(&["memory", "search", "heron"]);
    assert_has(&found.to_string(), "timeline/raw/");
    for hit in found.as_array().unwrap() {
        let note = host.json(&["memory", "show", hit["path"].as_str().unwrap()]);
        assert_has(
            note["text"].as_str().unwrap(),
            r"The heron has \[secret] now",
        );
    }
}
