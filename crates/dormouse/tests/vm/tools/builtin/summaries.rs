//! How the loop replaces the history of a long chat with a summary.

use serde_json::Value;

use super::Helper;
use crate::support::browser::MODEL_KEY;
use crate::support::chat::Chat;
use crate::support::{args, assert_has, scenario};
use crate::tools::{call, with_model};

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
