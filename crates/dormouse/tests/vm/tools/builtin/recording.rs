//! What is kept out of a chat's record: discarded answers, and secrets.

use super::Helper;
use crate::support::host::Ran;
use crate::support::{assert_has, column, eventually, scenario};
use crate::tools::{agent, with_model};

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
