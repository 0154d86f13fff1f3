//! The loop on the host, which is the harness `builtin`, against the scripted model.

use serde_json::{Value, json};

use super::{agent, call, open_approval, with_model};
use crate::support::browser::MODEL_KEY;
use crate::support::chat::{Chat, ChatIds, Turn};
use crate::support::host::{Ran, send};
use crate::support::origin::Origin;
use crate::support::script::{commands, steps};
use crate::support::{
    Host, args, assert_has, assert_lacks, between, column, eventually, kill, resting_state,
    scenario, wait_until,
};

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

/// A chat with one agent on the loop, named `helper`.
struct Helper {
    host: Host,
    model: Origin,
    chat: ChatIds,
}

impl Helper {
    fn start(options: &str) -> Self {
        let (host, model) = with_model("", "");
        let chat = agent(&host, "helper", &args(options)).ids();
        Self { host, model, chat }
    }

    fn chat(&self) -> Chat<'_> {
        self.chat.on(&self.host)
    }

    /// Deletes the chat, which waits until the memory has recorded it.
    fn delete_chat(&self) {
        self.host.run(&["chats", "rm", &self.chat.id]).ok();
    }

    /// Sends up to `most` long messages, and returns the first turn that has a notice.
    fn fill_context(&self, most: usize) -> Turn {
        let chat = self.chat();
        let filler = "words ".repeat(1000);
        for _ in 0..most {
            let turn = chat.say(&filler);
            if !turn.notices().is_empty() {
                return turn;
            }
        }
        panic!("{most} long messages have not filled the context");
    }
}

scenario!(
    half_an_answer_before_a_reload: start_assistant =>
    does_not_reach_a_pipe,
    does_not_reach_the_memory,
);

fn start_assistant() -> Helper {
    Helper::start("--preset assistant")
}

fn does_not_reach_a_pipe(helper: &Helper) {
    let client = helper.host.spawn(&["chat", "helper", "-m", "HANG heron"]);
    eventually("half an answer", || {
        helper
            .chat()
            .find_event(|event| event["type"] == "agent_text")
    });

    helper.host.run(&["reload"]).ok();

    assert_eq!(Ran::of(client).ok(), "Heard: HANG heron");
}

fn does_not_reach_the_memory(helper: &Helper) {
    helper.delete_chat();

    let observed = helper.host.json(&["memory", "observations", "agent_text"]);
    assert_eq!(column(&observed, "text"), ["Heard: HANG heron"]);
}

scenario!(
    a_long_chat: start_with_small_context =>
    is_summarised_into_the_memory_without_its_secret,
    goes_on_from_its_summary_alone,
    is_summarised_when_the_model_finds_it_too_long,
    leaves_its_sandbox_cold,
);

fn start_with_small_context() -> Helper {
    Helper::start("--preset assistant --context 8000")
}

fn is_summarised_into_the_memory_without_its_secret(helper: &Helper) {
    helper
        .chat()
        .say(&format!("The heron's key is {MODEL_KEY}"))
        .answer();

    let shortened = helper.fill_context(6);

    let path = format!("comms/chat/helper--summary--{}.md", helper.chat.id);
    assert_has(&shortened.notices(), &path);
    let summary = call(&helper.host, &["memory", "read", &path]).ok();
    assert_has(&summary, r"It began with: The heron's key is \[secret]");
}

fn goes_on_from_its_summary_alone(helper: &Helper) {
    let request: Value = serde_json::from_str(&helper.model.last().body).unwrap();

    assert_eq!(request["messages"].as_array().unwrap().len(), 1);
    assert_has(&request["messages"].to_string(), "<summary>");
}

fn is_summarised_when_the_model_finds_it_too_long(helper: &Helper) {
    let turn = helper.chat().say("FULL");

    assert_eq!(turn.answer(), "Heard: FULL");
    assert_has(&turn.notices(), "summary");
}

fn leaves_its_sandbox_cold(helper: &Helper) {
    assert_eq!(helper.host.sandbox(&helper.chat.sandbox)["state"], "cold");
}

#[test]
fn only_a_whole_summary_replaces_a_chats_history() {
    let (host, model) = with_model("", "");
    for name in ["claude-x", "gpt-x"] {
        let create = format!("agent create {name} --harness builtin --model {name}");
        host.run(&args(&create)).ok();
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

        // A model that thinks first writes a whole summary only if it is given enough tokens.
        let chat = Chat::new(&host, name);
        chat.say("SUMMARY-THINKS").answer();
        chat.say(&format!("FULL {}", chat.id)).answer();
        assert_has(&model.last().body, r"<summary>\nIt began with");
    }
}

#[test]
fn a_chat_that_still_fits_goes_on_when_its_summary_fails() {
    let helper = Helper::start("--harness builtin --context 16000");
    helper
        .chat()
        .say("The heron is called Ada. SUMMARY-CUT")
        .answer();

    let turn = helper.fill_context(12);

    assert_has(&turn.notices(), "not shortened yet");
    assert_has(&turn.answer(), "Heard: words");
    assert_has(&helper.model.last().body, "The heron is called Ada.");
}

scenario!(
    the_loops_sandbox: make_one_call_of_each_kind =>
    edits_a_file_in_its_own_line_endings,
    names_a_file_that_is_missing,
    keeps_the_skills_of_when_its_chat_began,
    has_no_way_to_a_model,
    reports_a_commands_exit_status,
    keeps_a_long_output_in_a_file,
    stops_a_command_at_its_timeout,
    shows_the_model_a_picture,
    records_a_diff_for_each_change,
    runs_a_command_once_through_a_crash_of_the_server,
    does_not_repeat_a_command_whose_machine_was_lost,
    cancels_a_running_command,
    stays_asleep_for_a_plain_reply,
);

const SKILL: &str =
    "\u{feff}---\r\nname: brew-tea\r\ndescription: Brews tea: any kind\r\n---\r\nBoil.";

/// Counts its own runs in the file `count`, and then waits for the file `go`.
const COUNT_THEN_WAIT: &str =
    "echo ran >>count; echo begun; until rm go; do sleep 0.2; done 2>/dev/null; wc -l <count";

struct Doer {
    host: Host,
    model: Origin,
    chat: ChatIds,
    /// The turn in which the calls were made.
    turn: Turn,
    results: CallResults,
}

/// What the model was told of the calls that the set-up has it make.
struct CallResults {
    read_edited_file: String,
    read_missing_file: String,
    look_around: String,
    long_output: String,
    slow_command: String,
}

impl Doer {
    fn chat(&self) -> Chat<'_> {
        self.chat.on(&self.host)
    }

    /// Has the model run [`COUNT_THEN_WAIT`], and returns the turn's number once that is waiting.
    fn begin_waiting_command(&self) -> u64 {
        let chat = self.chat();
        let turn = chat.send(&commands(&[COUNT_THEN_WAIT]));
        chat.wait_for(turn, "tool_output");
        turn
    }
}

fn make_one_call_of_each_kind() -> Doer {
    let (host, model) = with_model("", "");
    host.make_folder("skills");
    host.make_folder("skills/tea");
    host.write("skills/tea/SKILL.md", SKILL);
    assert_eq!(host.run(&["skill", "add", "skills"]).ok(), "brew-tea");
    let options = args("--harness builtin --approve auto --allow * --secret ANTHROPIC_API_KEY");
    let chat = agent(&host, "doer", &options);
    host.run(&["skill", "rm", "brew-tea"]).ok();

    let look_around = "tail -1 /mnt/skills/brew-tea/SKILL.md; \
                       env | grep -c -i -e placeholder -e _API_KEY; \
                       curl -s https://api.anthropic.com/v1/messages; \
                       exit 3";
    let turn = chat.say(&steps(json!([
        ["write", {"path": "new/a b.txt", "content": "one\r\ntwo\r\n"}],
        ["edit", {"path": "~/new/a b.txt", "old": "one\ntwo", "new": "uno\ndos"}],
        ["read", {"path": "new/a b.txt", "first_line": 2}],
        ["read", {"path": "missing"}],
        ["run", {"command": look_around}],
        ["run", {"command": "printf '\\x89PNG' >p.png; seq 100000"}],
        ["run", {"command": "sleep 60", "timeout_seconds": 1}],
        ["read", {"path": "p.png"}],
    ])));

    let outputs = turn.all("tool_result", "output");
    let results = CallResults {
        read_edited_file: outputs[2].to_owned(),
        read_missing_file: outputs[3].to_owned(),
        look_around: outputs[4].to_owned(),
        long_output: outputs[5].to_owned(),
        slow_command: outputs[6].to_owned(),
    };
    let chat = chat.ids();
    Doer {
        host,
        model,
        chat,
        turn,
        results,
    }
}

fn edits_a_file_in_its_own_line_endings(doer: &Doer) {
    assert_eq!(doer.results.read_edited_file, "dos\r\n");
}

fn names_a_file_that_is_missing(doer: &Doer) {
    assert_has(&doer.results.read_missing_file, "missing");
}

fn keeps_the_skills_of_when_its_chat_began(doer: &Doer) {
    assert_has(&doer.results.look_around, "Boil.");
    assert_has(&doer.model.last().body, "brew-tea: Brews tea: any kind");
}

fn has_no_way_to_a_model(doer: &Doer) {
    // The count of variables with a key follows the skill's last line, which has no line break.
    assert_has(&doer.results.look_around, "Boil.0\n");
    assert_has(&doer.results.look_around, "denies");
}

fn reports_a_commands_exit_status(doer: &Doer) {
    assert_has(&doer.results.look_around, "exit status 3");
}

fn keeps_a_long_output_in_a_file(doer: &Doer) {
    let shortened = &doer.results.long_output;
    assert!(shortened.starts_with("1\n2\n"));
    assert!(shortened.ends_with("\n100000"));
    assert!(shortened.len() < 40_000);

    let path = between(shortened, "are in ", "]");
    assert_eq!(doer.chat().sh(&format!("wc -l <{path}")), "100000");
}

fn stops_a_command_at_its_timeout(doer: &Doer) {
    assert_has(&doer.results.slow_command, "limit of 1 s");
}

fn shows_the_model_a_picture(doer: &Doer) {
    assert_has(&doer.model.last().body, "image/png");
}

fn records_a_diff_for_each_change(doer: &Doer) {
    assert_eq!(doer.turn.events_of("tool_diff").len(), 2);
}

fn runs_a_command_once_through_a_crash_of_the_server(doer: &Doer) {
    let chat = doer.chat();
    let turn = doer.begin_waiting_command();

    doer.host.crash_server();
    doer.host.up();
    chat.sh("touch go");

    assert_eq!(chat.finish(turn).answer(), "begun\n1");
}

fn does_not_repeat_a_command_whose_machine_was_lost(doer: &Doer) {
    let chat = doer.chat();
    let turn = doer.begin_waiting_command();
    chat.sh("sync");
    let vmm = doer.host.vmm_pid(&chat.sandbox);

    doer.host.crash_server();
    kill(vmm);
    doer.host.up();

    assert_has(&chat.finish(turn).answer(), "The outcome is unknown");
    assert_eq!(chat.sh("wc -l <count"), "2");
}

fn cancels_a_running_command(doer: &Doer) {
    let chat = doer.chat();
    let turn = doer.begin_waiting_command();

    chat.post("/cancel", json!({}));

    assert_eq!(chat.finish(turn).reason(), "cancelled");
}

fn stays_asleep_for_a_plain_reply(doer: &Doer) {
    let chat = doer.chat();
    wait_until("a sleep", || {
        doer.host.run(&["sleep", &chat.sandbox]).code == 0
    });

    assert_eq!(chat.say("Are you there?").answer(), "Heard: Are you there?");

    assert_eq!(doer.host.sandbox(&chat.sandbox)["state"], resting_state());
}

scenario!(
    a_secret_in_url_safe_base64: record_chat_with_encoded_secret =>
    stays_out_of_the_observations,
    stays_out_of_the_timeline,
);

fn record_chat_with_encoded_secret() -> Helper {
    let (host, model) = with_model("", "");
    host.set_secret("TOKEN", "api.test", "???>>>???>>>");
    let chat = agent(&host, "helper", &["--preset", "assistant"]).ids();
    let helper = Helper { host, model, chat };

    helper
        .chat()
        .say("The heron has Pz8_Pj4-Pz8_Pj4- now")
        .answer();
    helper.delete_chat();
    helper
}

fn stays_out_of_the_observations(Helper { host, .. }: &Helper) {
    let observed = host.json(&["memory", "observations", "heron", "user_message"]);
    assert_eq!(observed[0]["text"], "The heron has [secret] now");
}

fn stays_out_of_the_timeline(Helper { host, .. }: &Helper) {
    let hits = host.json(&["memory", "search", "heron"]);
    assert_has(&hits.to_string(), "timeline/raw/");
    for path in column(&hits, "path") {
        let note = host.json(&["memory", "show", &path]);
        assert_has(
            note["text"].as_str().unwrap(),
            r"The heron has \[secret] now",
        );
    }
}
