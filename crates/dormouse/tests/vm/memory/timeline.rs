//! Coarsening the timeline, with and without a model. No VM is needed.

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use jiff::{Timestamp, ToSpan};
use serde_json::json;

use super::{add_note, as_person, memory, note, search, status};
use crate::support::origin::{Origin, ReceivedRequest};
use crate::support::{Host, assert_has, scenario};

const ZONE: &str = "Pacific/Kiritimati";
const DAY: i64 = 24;

/// Adds a raw entry that consists of one word.
fn add_entry(host: &Host, hours_ago: i64, word: &str) {
    let time = Timestamp::now().in_tz(ZONE).unwrap() - hours_ago.hours();
    let path = format!(
        "timeline/raw/{}-{word}.md",
        time.strftime("%Y-%m-%dT%H%M%S")
    );
    add_note(host, &path, &format!("- {word}\n"));
}

/// The level, such as `raw` or `daily`, of each note of the timeline that has a word.
fn levels_with(host: &Host, word: &str) -> Vec<String> {
    let paths = search(host, word);
    paths
        .iter()
        .map(|path| path.split('/').nth(1).unwrap().to_owned())
        .collect()
}

scenario!(
    a_timeline_without_a_model: start_in_another_zone =>
    refuses_an_unknown_time_zone,
    coarsens_with_age_in_the_users_zone,
    sends_an_old_link_to_the_digest,
    leaves_an_imported_note_alone,
    is_not_changed_by_a_second_compaction,
    merges_a_late_entry_into_its_digest,
    keeps_the_detail_in_its_history,
);

/// The server's time zone is 25 hours behind the one that the user is going to choose.
fn start_in_another_zone() -> Host {
    Host::start("[memory]\ntime_zone = 'Pacific/Pago_Pago'")
}

fn refuses_an_unknown_time_zone(host: &Host) {
    memory(host, &["zone", "Mars/Olympus"]).fails("no time zone");
}

fn coarsens_with_age_in_the_users_zone(host: &Host) {
    memory(host, &["zone", ZONE]).ok();
    let entries = [
        (1, "apple", "raw"),
        (9, "berry", "hourly"),
        (5 * DAY, "cherry", "daily"),
        (30 * DAY, "damson", "weekly"),
        (200 * DAY, "elder", "monthly"),
    ];
    for (hours_ago, word, _) in entries {
        add_entry(host, hours_ago, word);
    }
    add_note(
        host,
        "timeline/daily/2020-02-03.md",
        "---\ntype: timeline\n---\n- fig\n",
    );
    add_note(host, "timeline/daily/2020-02-04.md", "Imported.");
    add_note(host, "timeline/raw/ideas.md", "See [[2020-02-03]].\n");

    let compacted = memory(host, &["compact"]);

    assert_has(&compacted.stderr, "written: 5");
    for (_, word, level) in entries {
        assert_eq!(levels_with(host, word), [level], "{word}");
    }
}

fn sends_an_old_link_to_the_digest(host: &Host) {
    let digest = "summary: \"digest\"\n---\n# 2020-02\n\n_A plain digest";
    assert_has(&note(host, "2020-02-03"), digest);
}

fn leaves_an_imported_note_alone(host: &Host) {
    assert_eq!(note(host, "2020-02-04"), "Imported.");
}

fn is_not_changed_by_a_second_compaction(host: &Host) {
    let head = status(host, "head");
    memory(host, &["compact"]).ok();
    assert_eq!(status(host, "head"), head);
}

fn merges_a_late_entry_into_its_digest(host: &Host) {
    add_entry(host, 200 * DAY, "late");
    memory(host, &["compact"]).ok();
    assert_eq!(search(host, "elder late").len(), 1);
}

fn keeps_the_detail_in_its_history(host: &Host) {
    let history = "./dormouse memory clone copy; git -C copy log -p -- timeline/raw";
    assert_has(&as_person(host, history).ok(), "+- cherry");
}

scenario!(
    a_timeline_with_a_model: start_with_model =>
    names_the_secret_that_is_missing,
    reports_a_key_that_is_refused,
    is_summarised_in_anthropics_api,
    is_summarised_in_openais_api,
);

struct WithModel {
    host: Host,
    model: Origin,
}

/// Answers in either API, to a client that has the right key.
fn summarise(request: &ReceivedRequest) -> Response {
    if !request.headers.contains("right-key") {
        return StatusCode::UNAUTHORIZED.into_response();
    }
    let body = if request.path == "/v1/messages" {
        json!({"content": [{"type": "text", "text": "- Fruit, says one."}]})
    } else {
        json!({"choices": [{"message": {"content": "- Fruit, says the other."}}]})
    };
    axum::Json(body).into_response()
}

/// A configuration that ends in its `[memory]` section.
fn config_for(model: &Origin) -> String {
    let hosts = model.serving(&["api.anthropic.com", "llm.test"]);
    format!("{hosts}[memory]\ntime_zone = '{ZONE}'\nmodel = 'small'\nmodel_secret = 'KEY'\n")
}

fn start_with_model() -> WithModel {
    let model = Origin::start(summarise);
    let host = Host::start(&config_for(&model));
    add_entry(&host, 5 * DAY, "cherry");
    WithModel { host, model }
}

fn names_the_secret_that_is_missing(WithModel { host, .. }: &WithModel) {
    memory(host, &["compact"]).fails("no secret `KEY`");
}

fn reports_a_key_that_is_refused(WithModel { host, .. }: &WithModel) {
    host.set_secret("KEY", "api.anthropic.com", "wrong-key");

    memory(host, &["compact"]).fails("401");

    assert_has(&memory(host, &["status"]).stderr, "not being coarsened");
}

fn is_summarised_in_anthropics_api(WithModel { host, model }: &WithModel) {
    host.pipe(&["secret", "set", "KEY"], b"right-key").ok();

    memory(host, &["compact"]).ok();

    // The failures before this have kept the detail.
    assert_has(&model.last().body, "- cherry");
    let summary = note(host, &search(host, "fruit")[0]);
    assert_has(&summary, "summary: \"small\"");
}

fn is_summarised_in_openais_api(WithModel { host, model }: &WithModel) {
    let config = config_for(model) + "model_api = 'openai'\nmodel_url = 'https://llm.test/v1'";
    host.configure(&config);
    host.run(&["reload"]).ok();
    add_entry(host, 200 * DAY, "elder");

    memory(host, &["compact"]).ok();

    assert_eq!(search(host, "\"says the other\"").len(), 1);
    assert_eq!(model.last().path, "/v1/chat/completions");
}

scenario!(
    a_summary_that_is_not_whole: add_entries_that_spoil_summaries =>
    fails_the_compaction,
    keeps_its_detail,
    holds_up_no_other,
);

/// Stops early, with a reason, when it is asked about the entry `cut` or `refused`.
fn summarise_badly(request: &ReceivedRequest) -> Response {
    let stop_reason = if request.body.contains("- cut") {
        "max_tokens"
    } else if request.body.contains("- refused") {
        "refusal"
    } else {
        "end_turn"
    };
    let content = json!([{"type": "text", "text": "- Fruit"}]);
    axum::Json(json!({"content": content, "stop_reason": stop_reason})).into_response()
}

fn add_entries_that_spoil_summaries() -> WithModel {
    let model = Origin::start(summarise_badly);
    let hosts = model.serving(&["llm.test"]);
    let host = Host::start(&format!(
        "{hosts}[memory]\ntime_zone = '{ZONE}'\nmodel = 'small'\nmodel_url = 'https://llm.test/v1'"
    ));
    add_entry(&host, 7 * DAY, "cut");
    add_entry(&host, 6 * DAY, "refused");
    add_entry(&host, 5 * DAY, "cherry");
    WithModel { host, model }
}

/// How many notes at one level of the timeline have a word.
fn count_at(host: &Host, level: &str, word: &str) -> usize {
    let folder = format!("timeline/{level}/");
    let paths = search(host, word);
    paths
        .iter()
        .filter(|path| path.starts_with(&folder))
        .count()
}

fn fails_the_compaction(WithModel { host, .. }: &WithModel) {
    memory(host, &["compact"]).fails("cut off");
}

fn keeps_its_detail(WithModel { host, .. }: &WithModel) {
    assert_eq!(count_at(host, "raw", "cut"), 1);
    assert_eq!(count_at(host, "raw", "refused"), 1);
}

fn holds_up_no_other(WithModel { host, .. }: &WithModel) {
    assert_eq!(count_at(host, "daily", "fruit"), 1);
}
