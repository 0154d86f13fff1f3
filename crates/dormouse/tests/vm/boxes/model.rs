//! The `model` template, with small real models.

use std::sync::atomic::{AtomicBool, Ordering};

use axum::body::Bytes;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Redirect};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{provide, retry_script};
use crate::support::daemon::tool;
use crate::support::host::{Ran, send};
use crate::support::images::sha256;
use crate::support::origin::Origin;
use crate::support::{
    Host, args, assert_has, in_containers, resting_state, scenario, skip, wait_until,
};
use crate::templates::build;
use crate::tools::agent;
use crate::tools::llama::has_llama;

const QUESTION: &str = "What is the capital of France?";
const PREDICT: &str = "/api/v1/models/box/predict";
const HUB_TOKEN: &str = "hf_dummy";

/// Asks the model in `box` the question, and returns the status and the answer.
fn predict(host: &Host) -> (u16, Value) {
    let request = json!({"prompt": QUESTION, "max_tokens": 8, "temperature": 0});
    host.api("POST", PREDICT, request)
}

scenario!(
    #[ignore = "slow: it runs a real model"]
    a_model_from_the_hub if has_llama: start_hub =>
    must_be_named_exactly,
    is_downloaded_with_a_token_that_only_the_hub_sees,
    cannot_be_created_with_an_allowed_host,
    answers_a_prompt,
    reaches_no_host,
    has_no_tools,
    reaches_no_host_from_a_copy,
    cannot_have_a_memory,
    cannot_be_an_agents_sandbox,
    has_read_only_weights,
    has_sent_the_hub_nothing_since_its_build,
    refuses_a_malformed_prompt,
    wakes_to_stream_a_chat_completion,
    is_listed_in_the_openai_api,
);

struct Hub {
    host: Host,
    origin: Origin,
    /// How many requests the hub had had when the template was built.
    requests_of_the_build: usize,
}

/// Stands in for Hugging Face. As that does, it sends downloads on to another host.
fn serve_weights(weights: Vec<u8>) -> Origin {
    let digest = sha256(&weights);
    let oid = digest.strip_prefix("sha256:").unwrap();
    let listing = ["first-Q8_0.gguf", "first-F16.gguf"]
        .map(|path| json!({"path": path, "size": weights.len(), "lfs": {"oid": oid}}));
    let weights = Bytes::from(weights);

    Origin::start(move |seen| match seen.path.as_str() {
        "/api/models/small/one-GGUF/tree/main" => axum::Json(&listing).into_response(),
        "/small/one-GGUF/resolve/main/first-Q8_0.gguf" => {
            Redirect::temporary("https://cdn.test/blob").into_response()
        }
        "/blob" => weights.clone().into_response(),
        _ => StatusCode::UNAUTHORIZED.into_response(),
    })
}

fn start_hub() -> Hub {
    let origin = serve_weights(std::fs::read(tool("gguf/tiny.gguf")).unwrap());
    Hub {
        host: Host::start(&origin.serving(&["huggingface.co", "cdn.test"])),
        origin,
        requests_of_the_build: 0,
    }
}

fn must_be_named_exactly(Hub { host, .. }: &Hub) {
    build(host, &["small", "--weights", "small/other"]).fails("check its name");
    build(host, &["small", "--weights", "small/one-GGUF"])
        .fails("name one of its files: first-Q8_0.gguf, first-F16");
}

fn is_downloaded_with_a_token_that_only_the_hub_sees(hub: &mut Hub) {
    let command = args("template build small --weights small/one-GGUF:q8_0 --login me");
    hub.host.pipe(&command, HUB_TOKEN.as_bytes()).ok();

    let requests = hub.origin.requests();
    let got_token = |path: &str| {
        requests
            .iter()
            .any(|seen| seen.path.contains(path) && seen.headers.contains(HUB_TOKEN))
    };
    assert!(got_token("/resolve/"));
    assert!(!got_token("/blob"));
    hub.requests_of_the_build = requests.len();
}

fn cannot_be_created_with_an_allowed_host(Hub { host, .. }: &Hub) {
    host.run(&args("create box -t small --allow cdn.test"))
        .fails("reaches no host");
}

fn answers_a_prompt(Hub { host, .. }: &Hub) {
    host.run(&["create", "box", "-t", "small"]).ok();

    let (status, answer) = predict(host);

    assert_eq!(status, 200, "{answer}");
    assert_eq!(answer["model"], "first-Q8_0");
    assert_has(answer["response"].as_str().unwrap(), "Paris");
}

fn reaches_no_host(Hub { host, .. }: &Hub) {
    host.run(&args("policy box --allow cdn.test"))
        .fails("reaches no host");
    host.exec("box", &args("curl -fsS https://cdn.test/blob"))
        .fails("403");
}

fn has_no_tools(Hub { host, .. }: &Hub) {
    host.exec("box", &args("tools account show"))
        .fails("has no tools");
}

fn reaches_no_host_from_a_copy(Hub { host, .. }: &Hub) {
    let copy = host.copy_of("box");
    host.exec(&copy, &args("curl -fsS https://cdn.test/blob"))
        .fails("403");
    host.run(&["rm", &copy]).ok();
}

fn cannot_have_a_memory(Hub { host, .. }: &Hub) {
    host.run(&args("create -t small --memory"))
        .fails("cannot have a memory");
}

fn cannot_be_an_agents_sandbox(Hub { host, .. }: &Hub) {
    host.run(&args("agent create ada --harness shell -t small"))
        .fails("--model-sandbox");
}

fn has_read_only_weights(Hub { host, .. }: &Hub) {
    host.run(&args("exec -u root box -- touch /models/file"))
        .fails("Read-only");
}

fn has_sent_the_hub_nothing_since_its_build(hub: &Hub) {
    assert_eq!(hub.origin.requests().len(), hub.requests_of_the_build);
}

fn refuses_a_malformed_prompt(Hub { host, .. }: &Hub) {
    let (status, _) = host.api("POST", PREDICT, json!({"prompt": 1}));
    assert_eq!(status, 400);
}

/// The path at which the server offers the model of `box` in OpenAI's API.
fn openai_path(host: &Host) -> String {
    let model = host.json(&["model", "show", "box"]);
    model["url"].as_str().unwrap().replace(&host.url(), "")
}

fn wakes_to_stream_a_chat_completion(Hub { host, .. }: &Hub) {
    host.run(&["sleep", "box"]).ok();
    host.wait_for_state("box", resting_state());
    let question = json!({
        "messages": [{"role": "user", "content": QUESTION}],
        "max_tokens": 8,
        "temperature": 0,
        "stream": true,
    });

    let path = format!("{}/chat/completions", openai_path(host));
    let (_, stream) = send(host.operator_request("POST", &path).json(&question));

    assert_has(&stream, "Paris");
    assert!(stream.ends_with("data: [DONE]\n\n"), "{stream}");
}

fn is_listed_in_the_openai_api(Hub { host, .. }: &Hub) {
    let models = host.get(&format!("{}/models", openai_path(host)));
    assert_eq!(models["data"][0]["id"], "first-Q8_0");
}

scenario!(
    #[ignore = "slow: it runs a real model"]
    a_model_under_load if has_llama: serve_first_model =>
    is_swapped_only_for_a_file_that_loads,
    has_failed_no_request_during_the_swaps,
    has_not_rebooted_for_the_swap,
    leaves_one_server_process_after_the_swap,
    stays_swapped_after_a_cold_boot,
    answers_again_after_its_server_is_killed,
);

struct LoadedModel {
    host: Host,
    first_boot_id: String,
    /// The status and the body of each response to the clients that make the load.
    responses: Mutex<Vec<(u16, Value)>>,
}

impl LoadedModel {
    /// Runs `work` while three clients keep asking the model.
    fn under_load(&self, work: impl FnOnce() + Send) {
        let is_over = AtomicBool::new(false);
        std::thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| {
                    while !is_over.load(Ordering::Relaxed) {
                        let response = predict(&self.host);
                        self.responses.lock().push(response);
                    }
                });
            }
            // The work has a thread of its own, so that the clients are stopped even if it panics.
            let outcome = scope.spawn(work).join();
            is_over.store(true, Ordering::Relaxed);
            if let Err(panic) = outcome {
                std::panic::resume_unwind(panic);
            }
        });
    }

    fn wait_for_new_answer_from(&self, model: &str) {
        let earlier = self.responses.lock().len();
        wait_until(model, || {
            let responses = self.responses.lock();
            responses[earlier..]
                .iter()
                .any(|(_, answer)| answer["model"] == model)
        });
    }

    fn swap(&self, source: &[&str]) -> Ran {
        self.host.run(&[&["model", "swap", "box"], source].concat())
    }
}

fn boot_id(host: &Host) -> String {
    host.sh("cat /proc/sys/kernel/random/boot_id")
}

fn serve_first_model() -> LoadedModel {
    let host = Host::start("");
    let weights = std::fs::read(provide(&host, "gguf/tiny.gguf", "first.gguf")).unwrap();
    host.write("second one.gguf", &weights);
    host.write("cut.gguf", &weights[..weights.len() / 20]);

    build(&host, &["small", "--weights", "first.gguf"]).ok();
    host.run(&["create", "box", "-t", "small"]).ok();
    LoadedModel {
        first_boot_id: boot_id(&host),
        host,
        responses: Mutex::default(),
    }
}

fn is_swapped_only_for_a_file_that_loads(model: &LoadedModel) {
    model.under_load(|| {
        model.wait_for_new_answer_from("first");
        model.swap(&["cut.gguf"]).fails("cut.gguf does not load");
        model
            .swap(&["--inside", "/etc/passwd"])
            .fails("not a GGUF file");
        model.swap(&["--inside", "missing"]).fails("No such file");
        model.wait_for_new_answer_from("first");

        model.swap(&["second one.gguf"]).ok();
        model.wait_for_new_answer_from("second one");
    });
}

fn has_failed_no_request_during_the_swaps(model: &LoadedModel) {
    let responses = model.responses.lock();
    println!("{} requests were answered meanwhile", responses.len());
    for (status, answer) in responses.iter() {
        assert_eq!(*status, 200, "{answer}");
        assert_has(answer["response"].as_str().unwrap(), "Paris");
    }
}

fn has_not_rebooted_for_the_swap(model: &LoadedModel) {
    assert_eq!(boot_id(&model.host), model.first_boot_id);
}

fn leaves_one_server_process_after_the_swap(model: &LoadedModel) {
    retry_script(&model.host, "[ $(pgrep -c llama-server) = 1 ]");
}

fn stays_swapped_after_a_cold_boot(LoadedModel { host, .. }: &LoadedModel) {
    host.run(&["sleep", "--cold", "box"]).ok();
    assert_eq!(host.json(&["model", "show", "box"])["model"], "second one");
}

fn answers_again_after_its_server_is_killed(LoadedModel { host, .. }: &LoadedModel) {
    host.sh("pkill -KILL llama-server; sleep 1");

    let answer = host.run(&["model", "ask", "box", QUESTION, "--max-tokens", "2"]);
    assert_ne!(answer.ok(), "");
}

// Only a running server knows whether its guests are emulated, so this is a plain test: the
// condition of a scenario is asked before there is a server.
#[test]
#[ignore = "slow: it runs a real model"]
fn an_assistant_works_with_no_key() {
    if !has_llama() {
        return;
    }
    let host = Host::start("");
    if !in_containers() && host.json(&["status"])["accelerated"] != true {
        return skip(
            "an emulated CPU is too slow for an agent's prompt; `make test-full` runs this on \
             containers",
        );
    }
    provide(&host, "gguf/model.gguf", "model.gguf");
    host.make_folder("greedy");
    host.write("greedy/Dockerfile", "FROM model\nENV LLAMA_ARG_TOP_K=1");
    let build_greedy = args("template build greedy -f greedy/Dockerfile --weights model.gguf");
    Ran::of_command(&mut host.remote(&host.key(), &build_greedy)).ok();

    let options = args("--harness builtin --approve auto --model-sandbox brain --max-steps 4");
    let too_early = host.run(&[&["agent", "create", "ada"], &options[..]].concat());
    too_early.fails("no sandbox named `brain` serves a model");

    host.run(&["create", "brain", "-t", "greedy"]).ok();
    host.run(&args("policy brain --allow api.test"))
        .fails("reaches no host");
    host.run(&["sleep", "brain"]).ok();

    let turn = agent(&host, "ada", &options).say("Use the run tool to run: expr 6 + 36");
    assert_eq!(turn.all("tool_result", "output"), ["42"], "{turn:#?}");
    assert_has(&turn.answer(), "42");
}
