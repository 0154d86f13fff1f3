//! Coarsening, with and without a model. No VM is needed.

use axum::http::StatusCode;
use axum::response::IntoResponse;
use jiff::{Timestamp, ToSpan};
use serde_json::json;

use super::{found, memory, note, person, put, status};
use crate::support::origin::Origin;
use crate::support::{Host, assert_has};

const ZONE: &str = "Pacific/Kiritimati";

fn add_entry(host: &Host, hours_ago: i64, text: &str) {
    let time = Timestamp::now().in_tz(ZONE).unwrap() - hours_ago.hours();
    put(
        host,
        &format!(
            "timeline/raw/{}-{text}.md",
            time.strftime("%Y-%m-%dT%H%M%S")
        ),
        &format!("- {text}\n"),
    );
}

#[test]
fn entries_coarsen_with_age_in_the_users_zone_and_only_once() {
    let host = Host::start("[memory]\ntime_zone = 'Pacific/Pago_Pago'");
    memory(&host, &["zone", "Mars/Olympus"]).fails("no time zone");
    memory(&host, &["zone", ZONE]).ok();
    let entries = [
        (1, "apple", "raw"),
        (9, "berry", "hourly"),
        (24 * 5, "cherry", "daily"),
        (24 * 30, "damson", "weekly"),
        (24 * 200, "elder", "monthly"),
    ];
    entries
        .iter()
        .for_each(|(hours, text, _)| add_entry(&host, *hours, text));
    put(
        &host,
        "timeline/daily/2020-02-03.md",
        "---\ntype: timeline\n---\n- fig\n",
    );
    put(&host, "timeline/daily/2020-02-04.md", "Imported.");
    put(&host, "timeline/raw/ideas.md", "See [[2020-02-03]].\n");
    assert_has(&memory(&host, &["compact"]).stderr, "written: 5");
    for (_, text, level) in entries {
        assert_eq!(
            found(&host, text)
                .iter()
                .map(|path| path.split('/').nth(1).unwrap())
                .collect::<Vec<_>>(),
            [level]
        );
    }
    assert_has(
        &note(&host, "2020-02-03"),
        "summary: \"digest\"\n---\n# 2020-02\n\n_A plain digest",
    );

    assert_eq!(note(&host, "2020-02-04"), "Imported.");
    let head = status(&host, "head");
    memory(&host, &["compact"]).ok();
    assert_eq!(status(&host, "head"), head);
    add_entry(&host, 24 * 200, "late");
    memory(&host, &["compact"]).ok();
    assert_eq!(found(&host, "elder late").len(), 1);
    assert_has(
        &person(
            &host,
            "./dormouse memory clone copy; git -C copy log -p -- timeline/raw",
        )
        .ok(),
        "+- cherry",
    );
}

#[test]
fn a_model_writes_the_summary_and_its_failure_keeps_the_detail() {
    let origin = Origin::start(
        |seen| match (seen.headers.contains("right-key"), &*seen.path) {
            (false, _) => StatusCode::UNAUTHORIZED.into_response(),
            (_, "/v1/messages") => {
                axum::Json(json!({"content": [{"type": "text", "text": "- Fruit, says one."}]}))
                    .into_response()
            }
            _ => axum::Json(
                json!({"choices": [{"message": {"content": "- Fruit, says the other."}}]}),
            )
            .into_response(),
        },
    );
    let config = |more| {
        format!(
            "{}[memory]\ntime_zone = '{ZONE}'\nmodel = 'small'\nmodel_secret = 'KEY'\n{more}",
            origin.serving(&["api.anthropic.com", "llm.test"])
        )
    };
    let host = Host::start(&config(""));
    add_entry(&host, 24 * 5, "cherry");
    memory(&host, &["compact"]).fails("no secret `KEY`");
    host.pipe(
        &["secret", "set", "KEY", "--host", "api.anthropic.com"],
        b"wrong-key",
    )
    .ok();
    memory(&host, &["compact"]).fails("401");
    assert_has(&memory(&host, &["status"]).stderr, "not being coarsened");
    host.pipe(&["secret", "set", "KEY"], b"right-key").ok();
    memory(&host, &["compact"]).ok();
    assert_has(&origin.last().body, "- cherry");
    assert_has(
        &note(&host, &found(&host, "fruit")[0]),
        "summary: \"small\"",
    );

    host.configure(&config(
        "model_api = 'openai'\nmodel_url = 'https://llm.test/v1'",
    ));
    host.run(&["reload"]).ok();
    add_entry(&host, 24 * 200, "elder");
    memory(&host, &["compact"]).ok();
    assert_eq!(
        (
            found(&host, "\"says the other\"").len(),
            &*origin.last().path
        ),
        (1, "/v1/chat/completions")
    );
}

#[test]
fn a_summary_that_is_not_whole_keeps_its_detail_and_holds_up_no_other() {
    let origin = Origin::start(|seen| {
        let cues = [("- cut", "max_tokens"), ("- refused", "refusal")];
        let reason = cues
            .into_iter()
            .find(|(cue, _)| seen.body.contains(cue))
            .map_or("end_turn", |(_, reason)| reason);
        axum::Json(json!({"content": [{"type": "text", "text": "- Fruit"}], "stop_reason": reason}))
            .into_response()
    });
    let model = format!(
        "[memory]\ntime_zone = '{ZONE}'\nmodel = 'small'\nmodel_url = 'https://llm.test/v1'"
    );
    let host = Host::start(&(origin.serving(&["llm.test"]) + &model));
    for (days, text) in [(7, "cut"), (6, "refused"), (5, "cherry")] {
        add_entry(&host, 24 * days, text);
    }
    memory(&host, &["compact"]).fails("cut off");

    let count = |query, folder: &str| {
        found(&host, query)
            .iter()
            .filter(|path| path.starts_with(folder))
            .count()
    };
    assert_eq!(
        [
            count("cut", "timeline/raw/"),
            count("refused", "timeline/raw/")
        ],
        [1, 1]
    );
    assert_eq!(count("fruit", "timeline/daily/"), 1);
}
