//! The `model` template, with small real models.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use axum::response::{IntoResponse, Redirect};
use serde_json::{Value, json};

use super::provide;
use crate::support::daemon::tool;
use crate::support::host::{Ran, send};
use crate::support::images::sha256;
use crate::support::origin::Origin;
use crate::support::{Host, assert_has, at_rest, eventually, in_containers, skip};
use crate::templates::build;

const QUESTION: &str = "What is the capital of France?";

fn has_llama() -> bool {
    let has = tool("llama/bin/llama-server").exists();
    if !has {
        skip("llama.cpp comes from conda-forge, and there is no micromamba");
    }
    has
}

fn predict(host: &Host, prompt: &str, max_tokens: u32) -> (u16, Value) {
    host.api(
        "POST",
        "/api/v1/models/box/predict",
        json!({"prompt": prompt, "max_tokens": max_tokens, "temperature": 0}),
    )
}

/// As Hugging Face does, it sends downloads on to another host.
fn hub(weights: Vec<u8>) -> Origin {
    let file =
        |path| json!({"path": path, "size": weights.len(), "lfs": {"oid": sha256(&weights)[7..]}});
    let (listing, weights) = (
        json!([file("first-Q8_0.gguf"), file("first-F16.gguf")]),
        axum::body::Bytes::from(weights),
    );
    Origin::start(move |seen| match &*seen.path {
        "/api/models/small/one-GGUF/tree/main" => axum::Json(&listing).into_response(),
        "/small/one-GGUF/resolve/main/first-Q8_0.gguf" => {
            Redirect::temporary("https://cdn.test/blob").into_response()
        }
        "/blob" => weights.clone().into_response(),
        _ => axum::http::StatusCode::UNAUTHORIZED.into_response(),
    })
}

#[test]
#[ignore = "slow: it runs a real model"]
fn a_model_from_the_hub_answers_reaches_nothing_and_sleeps() {
    if !has_llama() {
        return;
    }
    let hub = hub(std::fs::read(tool("gguf/tiny.gguf")).unwrap());
    let host = Host::start(&hub.serving(&["huggingface.co", "cdn.test"]));
    build(&host, &["small", "--weights", "small/other"]).fails("check its name");
    build(&host, &["small", "--weights", "small/one-GGUF"])
        .fails("name one of its files: first-Q8_0.gguf, first-F16");
    host.pipe(
        &[
            "template",
            "build",
            "small",
            "--weights",
            "small/one-GGUF:q8_0",
            "--login",
            "me",
        ],
        b"hf_dummy",
    )
    .ok();
    let has_token = |path: &str| {
        hub.seen()
            .iter()
            .any(|seen| seen.path.contains(path) && seen.headers.contains("hf_dummy"))
    };
    assert!(has_token("/resolve/") && !has_token("/blob"));

    host.run(&["create", "box", "-t", "small", "--allow", "cdn.test"])
        .fails("reaches no host");
    host.run(&["create", "box", "-t", "small"]).ok();
    let (status, answer) = predict(&host, QUESTION, 8);
    assert_eq!(
        (status, &answer["model"]),
        (200, &json!("first-Q8_0")),
        "{answer}"
    );
    assert_has(answer["response"].as_str().unwrap(), "Paris");

    let asked = hub.seen().len();
    host.run(&["policy", "box", "--allow", "cdn.test"])
        .fails("reaches no host");
    host.run(&["exec", "box", "--", "curl", "-fsS", "https://cdn.test/blob"])
        .fails("403");
    host.run(&["exec", "box", "--", "tools", "account", "show"])
        .fails("has no tools");
    let copy = host.copy_of("box");
    host.run(&["exec", &copy, "--", "curl", "-fsS", "https://cdn.test/blob"])
        .fails("403");
    host.run(&["rm", &copy]).ok();
    host.run(&["create", "-t", "small", "--memory"])
        .fails("cannot have a memory");
    host.run(&[
        "agent",
        "create",
        "ada",
        "--harness",
        "shell",
        "-t",
        "small",
    ])
    .fails("--model-sandbox");
    host.run(&["exec", "-u", "root", "box", "--", "touch", "/models/file"])
        .fails("Read-only");
    assert_eq!(hub.seen().len(), asked);
    assert_eq!(
        host.api("POST", "/api/v1/models/box/predict", json!({"prompt": 1}))
            .0,
        400
    );

    host.run(&["sleep", "box"]).ok();
    host.wait_for_state("box", at_rest());
    let question = json!({"messages": [{"role": "user", "content": QUESTION}], "max_tokens": 8, "temperature": 0, "stream": true});
    let url = host.json(&["model", "show", "box"])["url"]
        .as_str()
        .unwrap()
        .replace(&host.url(), "");
    let (_, stream) = send(
        host.request("POST", &format!("{url}/chat/completions"))
            .bearer_auth(host.key())
            .json(&question),
    );
    assert!(
        stream.contains("Paris") && stream.ends_with("data: [DONE]\n\n"),
        "{stream}"
    );
    assert_eq!(
        host.api("GET", &format!("{url}/models"), Value::Null).1["data"][0]["id"],
        "first-Q8_0"
    );
}

#[test]
#[ignore = "slow: it runs a real model"]
fn a_swap_under_load_fails_no_request_and_a_bad_file_leaves_the_old_model() {
    if !has_llama() {
        return;
    }
    let host = Host::start("");
    let whole = std::fs::read(provide(&host, "gguf/tiny.gguf", "first.gguf")).unwrap();
    host.write("second one.gguf", &whole);
    host.write("cut.gguf", &whole[..whole.len() / 20]);
    build(&host, &["small", "--weights", "first.gguf"]).ok();
    host.run(&["create", "box", "-t", "small"]).ok();
    let boot = || host.sh("cat /proc/sys/kernel/random/boot_id");
    let (booted, answers, is_over) = (boot(), Mutex::new(Vec::new()), AtomicBool::new(false));
    let until_answered_by = |model: &str| {
        let before = answers.lock().unwrap().len();
        eventually(model, || {
            answers.lock().unwrap()[before..]
                .iter()
                .find(|(_, said): &&(u16, Value)| said["model"] == model)
                .map(drop)
        });
    };

    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                while !is_over.load(Ordering::Relaxed) {
                    let answer = predict(&host, QUESTION, 8);
                    answers.lock().unwrap().push(answer);
                }
            });
        }
        let swaps = scope.spawn(|| {
            until_answered_by("first");
            host.run(&["model", "swap", "box", "cut.gguf"])
                .fails("cut.gguf does not load");
            host.run(&["model", "swap", "box", "--inside", "/etc/passwd"])
                .fails("not a GGUF file");
            host.run(&["model", "swap", "box", "--inside", "missing"])
                .fails("No such file");
            until_answered_by("first");
            host.run(&["model", "swap", "box", "second one.gguf"]).ok();
            until_answered_by("second one");
        });
        let swapped = swaps.join();
        is_over.store(true, Ordering::Relaxed);
        swapped.unwrap();
    });
    let answers = answers.into_inner().unwrap();
    println!("{} requests were answered meanwhile", answers.len());
    for (status, said) in answers {
        assert!(
            status == 200 && said["response"].as_str().unwrap().contains("Paris"),
            "{status} {said}"
        );
    }
    assert_eq!(boot(), booted);
    super::until(&host, "[ $(pgrep -c llama-server) = 1 ]");

    host.run(&["sleep", "--cold", "box"]).ok();
    assert_eq!(host.json(&["model", "show", "box"])["model"], "second one");
    host.sh("pkill -KILL llama-server; sleep 1");
    assert_ne!(
        host.run(&["model", "ask", "box", QUESTION, "--max-tokens", "2"])
            .ok(),
        ""
    );
}

#[test]
#[ignore = "slow: it runs a real model"]
fn an_assistant_works_with_no_key() {
    if !has_llama() {
        return;
    }
    let host = Host::start("");
    if !in_containers() && host.json(&["status"])["accelerated"] != true {
        return skip(
            "an emulated CPU is too slow for an agent's prompt; `make test-full` runs this on containers",
        );
    }
    provide(&host, "gguf/model.gguf", "model.gguf");
    host.make_folder("greedy");
    host.write("greedy/Dockerfile", "FROM model\nENV LLAMA_ARG_TOP_K=1");
    let words = [
        "template",
        "build",
        "greedy",
        "-f",
        "greedy/Dockerfile",
        "--weights",
        "model.gguf",
    ];
    Ran::of(host.remote(&host.key(), &words).spawn().unwrap()).ok();
    let options = [
        "--harness",
        "builtin",
        "--approve",
        "auto",
        "--model-sandbox",
        "brain",
        "--max-steps",
        "4",
    ];
    host.run(&[&["agent", "create", "ada"], &options[..]].concat())
        .fails("no sandbox named `brain` serves a model");
    host.run(&["create", "brain", "-t", "greedy"]).ok();
    host.run(&["policy", "brain", "--allow", "api.test"])
        .fails("reaches no host");
    host.run(&["sleep", "brain"]).ok();

    let turn =
        crate::tools::agent(&host, "ada", &options).say("Use the run tool to run: expr 6 + 36");
    assert_eq!(turn.all("tool_result", "output"), ["42"], "{turn:#?}");
    assert_has(&turn.answer(), "42");
}
