//! Both model clients against llama.cpp's own server, with a small real model.

use std::process::Command;

use crate::support::chat::Chat;
use crate::support::daemon::{Daemon, free_port, tool};
use crate::support::host::{http_client, send};
use crate::support::{Host, args, assert_has, scenario, skip, wait_until};

const PROGRAM: &str = "llama/bin/llama-server";

/// The condition of a test that runs a real model.
pub fn has_llama() -> bool {
    let is_installed = tool(PROGRAM).exists();
    if !is_installed {
        skip("llama.cpp comes from conda-forge, and there is no micromamba");
    }
    is_installed
}

scenario!(
    #[ignore = "slow: it runs a real model"]
    llama_cpp if has_llama: start_llama =>
    calls_a_tool_in_openais_api,
    refuses_an_overlong_message_in_openais_api,
    calls_a_tool_in_anthropics_api,
    refuses_an_overlong_message_in_anthropics_api,
);

/// A server with the agents `openai` and `anthropic`, which each speak that API to llama.cpp.
struct Llama {
    host: Host,
    _server: Daemon,
}

fn start_llama() -> Llama {
    let port = free_port();
    let mut command = Command::new(tool(PROGRAM));
    command
        .arg("-m")
        .arg(tool("gguf/model.gguf"))
        .args(["--host", "127.0.0.1", "--port", &port.to_string()])
        .args(args(
            "-c 4096 -np 1 -t 1 --temp 0 --jinja --no-webui --offline --cache-ram 0",
        ));
    let server = Daemon::start(&mut command, port);
    let url = format!("http://127.0.0.1:{port}");
    wait_until("the model to load", || {
        let (status, _) = send(http_client().get(format!("{url}/health")));
        status == 200
    });

    let host = Host::start(&format!("[gateway.hosts]\n'llama.test' = '{url}'"));
    for api in ["openai", "anthropic"] {
        let create = format!(
            "agent create {api} --harness builtin --approve auto --model small --model-api {api} \
             --model-url http://llama.test/v1 --context 4096 --max-steps 4"
        );
        host.run(&args(&create)).ok();
    }
    Llama {
        host,
        _server: server,
    }
}

fn assert_calls_a_tool(host: &Host, agent: &str) {
    let turn = Chat::new(host, agent).say("Use the run tool to run: expr 6 + 36");

    assert_eq!(turn.all("tool_result", "output"), ["42"], "{turn:#?}");
    assert_has(&turn.answer(), "42");
    let usage = turn.usage();
    assert!(usage["output_tokens"].as_u64().unwrap() > 10, "{usage}");
    assert!(
        usage["cache_read_tokens"].as_u64().unwrap() > 100,
        "{usage}"
    );
}

fn assert_refuses_an_overlong_message(host: &Host, agent: &str) {
    let turn = Chat::new(host, agent).say(&"word ".repeat(6000));
    assert_has(turn.error(), "does not fit in the model's context");
}

fn calls_a_tool_in_openais_api(llama: &Llama) {
    assert_calls_a_tool(&llama.host, "openai");
}

fn refuses_an_overlong_message_in_openais_api(llama: &Llama) {
    assert_refuses_an_overlong_message(&llama.host, "openai");
}

fn calls_a_tool_in_anthropics_api(llama: &Llama) {
    assert_calls_a_tool(&llama.host, "anthropic");
}

fn refuses_an_overlong_message_in_anthropics_api(llama: &Llama) {
    assert_refuses_an_overlong_message(&llama.host, "anthropic");
}
