//! How the loop asks its model in each of the two APIs, and what it does when that goes wrong.

use serde_json::{Value, json};

use crate::support::browser::MODEL_KEY;
use crate::support::chat::{Chat, ChatIds, Turn};
use crate::support::host::send;
use crate::support::origin::Origin;
use crate::support::script::{commands, steps};
use crate::support::{Host, args, assert_has, assert_lacks, scenario};
use crate::tools::{agent, open_approval, with_model};

scenario!(
    the_loop_in_both_apis: start_an_agent_for_each_api =>
    answers_a_message_with_a_picture,
    asks_a_busy_model_again,
    asks_again_for_an_answer_that_broke_off,
    reports_a_refused_key_without_showing_it,
    tells_the_model_of_a_malformed_call,
    stops_at_its_limit_of_steps,
    cancels_an_answer_that_hangs,
    asks_again_after_a_crash,
    tells_the_model_of_a_rejected_command,
    has_woken_no_sandbox_for_any_of_that,
    stops_at_its_budget,
    says_how_to_set_a_missing_key,
    sends_a_key_to_no_other_host,
);

const PICTURE: &[u8] = b"\x89PNG\r\n\x1a\n";

/// An agent whose model is in one of the two APIs.
struct Client {
    name: &'static str,
    chat: ChatIds,
    /// Texts that a request with a picture has only in this API.
    marks: [&'static str; 2],
}

struct BothApis {
    host: Host,
    model: Origin,
    clients: [Client; 2],
}

impl BothApis {
    /// Each agent's name and its chat. The model acts on a cue once for each message, so the name
    /// serves to make messages differ.
    fn chats(&self) -> [(&'static str, Chat<'_>); 2] {
        let clients = self.clients.each_ref();
        clients.map(|client| (client.name, client.chat.on(&self.host)))
    }
}

fn start_rhymer(host: &Host, name: &str, model: &str) -> ChatIds {
    let options = format!("--harness builtin --model {model} --instructions Rhyme. --max-steps 3");
    agent(host, name, &args(&options)).ids()
}

fn start_an_agent_for_each_api() -> BothApis {
    let (host, model) = with_model("", "");
    let anthropic = Client {
        name: "first",
        chat: start_rhymer(&host, "first", "claude-x"),
        marks: ["cache_control", "media_type"],
    };
    let openai = Client {
        name: "second",
        chat: start_rhymer(&host, "second", "gpt-x"),
        marks: ["include_usage", "data:image/png"],
    };
    BothApis {
        host,
        model,
        clients: [anthropic, openai],
    }
}

fn say_with_picture(chat: &Chat, text: &str) -> Turn {
    let (_, uploaded) = send(chat.request("POST", "/files?name=a.png").body(PICTURE));
    let file: Value = serde_json::from_str(&uploaded).unwrap();
    let (_, accepted) = chat.post("/messages", json!({"text": text, "files": [file]}));
    chat.finish(accepted["seq"].as_u64().unwrap())
}

fn answers_a_message_with_a_picture(apis: &BothApis) {
    for client in &apis.clients {
        let turn = say_with_picture(&client.chat.on(&apis.host), "é hello");

        assert_has(&turn.answer(), "Heard: é hello");
        assert_eq!(turn.usage()["output_tokens"], 7);
        assert_eq!(turn.usage()["cache_read_tokens"], 100);
        let request = apis.model.last();
        for mark in client.marks {
            assert_has(&request.body, mark);
        }
        assert_has(&request.body, "Rhyme.");
        assert_has(&request.body, "tools --help");
        assert_has(&request.headers, MODEL_KEY);
    }
}

fn asks_a_busy_model_again(apis: &BothApis) {
    for (name, chat) in apis.chats() {
        let turn = chat.say(&format!("BUSY {name}"));

        assert_eq!(turn.reason(), "end_turn");
        let notice = "the model is asked again in 2.0 s: it answered 429: slow down";
        assert_eq!(turn.notices(), notice);
    }
}

fn asks_again_for_an_answer_that_broke_off(apis: &BothApis) {
    for (name, chat) in apis.chats() {
        let turn = chat.say(&format!("CUT {name}"));

        assert_has(&turn.notices(), "broke off midway");
        assert_eq!(turn.answer(), format!("Heard: CUT {name}"));
    }
}

fn reports_a_refused_key_without_showing_it(apis: &BothApis) {
    for (_, chat) in apis.chats() {
        let turn = chat.say("WRONG");

        assert_has(turn.error(), "it answered 401");
        assert_lacks(turn.error(), MODEL_KEY);
    }
}

fn tells_the_model_of_a_malformed_call(apis: &BothApis) {
    let calls = steps(json!([["run", "{\"command\": \"l"], ["fly", {}]]));
    for (_, chat) in apis.chats() {
        let results = chat.say(&calls).answer();

        assert_has(&results, "malformed, so nothing was done");
        assert_has(&results, "no tool `fly`");
    }
}

fn stops_at_its_limit_of_steps(apis: &BothApis) {
    let four_calls = steps(json!([["a", {}], ["b", {}], ["c", {}], ["d", {}]]));
    for (_, chat) in apis.chats() {
        assert_eq!(chat.say(&four_calls).reason(), "max_turn_requests");
    }
}

fn cancels_an_answer_that_hangs(apis: &BothApis) {
    for (name, chat) in apis.chats() {
        let turn = chat.send(&format!("HANG {name}"));
        chat.wait_for(turn, "agent_text");

        chat.post("/cancel", json!({}));

        assert_eq!(chat.finish(turn).reason(), "cancelled");
    }
}

fn asks_again_after_a_crash(apis: &BothApis) {
    for (name, chat) in apis.chats() {
        let number = chat.send(&format!("HANG again {name}"));
        chat.wait_for(number, "agent_text");

        apis.host.crash_server();
        apis.host.up();

        let turn = chat.finish(number);
        assert_has(&turn.notices(), "asked again");
        assert_eq!(turn.answer(), format!("Heard: HANG again {name}"));
    }
}

fn tells_the_model_of_a_rejected_command(apis: &BothApis) {
    for (_, chat) in apis.chats() {
        let turn = chat.send(&commands(&["rm -rf ~"]));
        let asked = open_approval(&chat);
        assert_eq!(asked["detail"], "rm -rf ~");

        chat.answer(&asked, "reject");

        assert_has(&chat.finish(turn).answer(), "did not allow");
    }
}

fn has_woken_no_sandbox_for_any_of_that(apis: &BothApis) {
    for (_, chat) in apis.chats() {
        assert_eq!(
            chat.find_event(|event| event["type"] == "sandbox_state"),
            None
        );
    }
}

fn stops_at_its_budget(BothApis { host, .. }: &BothApis) {
    let chat = agent(host, "thrifty", &args("--harness builtin --budget 10"));

    let turn = chat.say(&steps(json!([["a", {}]])));

    assert_has(turn.all("turn_ended", "message")[0], "budget of 10 tokens");
}

fn says_how_to_set_a_missing_key(BothApis { host, .. }: &BothApis) {
    host.run(&["secret", "rm", "ANTHROPIC_API_KEY"]).ok();
    let chat = agent(host, "keyless", &args("--harness builtin --model claude-x"));

    assert_has(
        chat.say("Hi").error(),
        "dormouse secret set ANTHROPIC_API_KEY",
    );
}

fn sends_a_key_to_no_other_host(BothApis { host, .. }: &BothApis) {
    let options = args(
        "--harness builtin --model m --model-url https://evil.test/v1 \
         --model-secret OPENAI_API_KEY",
    );
    let chat = agent(host, "elsewhere", &options);

    assert_has(chat.say("Hi").error(), "no API key for evil.test");
}
