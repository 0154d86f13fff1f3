//! Both model clients against llama.cpp's own server, with a small real model.

use std::process::Command;

use super::agent;
use crate::support::daemon::{Daemon, free_port, tool};
use crate::support::host::send;
use crate::support::{Host, assert_has, eventually, skip};

#[test]
#[ignore = "slow: it runs a real model"]
fn llama_cpp_answers_and_calls_a_tool_in_both_apis() {
    if !tool("llama/bin/llama-server").exists() {
        return skip("llama.cpp comes from conda-forge, and there is no micromamba");
    }
    let (port, mut server) = (free_port(), Command::new(tool("llama/bin/llama-server")));
    server.arg("-m").arg(tool("gguf/model.gguf")).args([
        "--host",
        "127.0.0.1",
        "--port",
        &port.to_string(),
    ]);
    let _server = Daemon::start(
        server.args(
            "-c 4096 -np 1 -t 1 --temp 0 --jinja --no-webui --offline --cache-ram 0".split(' '),
        ),
        port,
    );
    let http = reqwest::Client::builder().no_proxy().build().unwrap();
    eventually("the model to load", || {
        (send(http.get(format!("http://127.0.0.1:{port}/health"))).0 == 200).then_some(())
    });

    let host = Host::start(&format!(
        "[gateway.hosts]\n'llama.test' = 'http://127.0.0.1:{port}'"
    ));
    for api in ["openai", "anthropic"] {
        let model = [
            "--model",
            "small",
            "--model-api",
            api,
            "--model-url",
            "http://llama.test/v1",
            "--context",
            "4096",
            "--max-steps",
            "4",
        ];
        let chat = agent(
            &host,
            api,
            &[&["--harness", "builtin", "--approve", "auto"], &model[..]].concat(),
        );
        let turn = chat.say("Use the run tool to run: expr 6 + 36");
        assert_eq!(turn.all("tool_result", "output"), ["42"], "{turn:#?}");
        assert_has(&turn.answer(), "42");
        let usage = &turn.0.last().unwrap()["usage"];
        assert!(
            usage["output_tokens"].as_u64() > Some(10)
                && usage["cache_read_tokens"].as_u64() > Some(100),
            "{usage}"
        );

        let other = crate::support::chat::Chat::new(&host, api);
        assert_has(
            other.say(&"word ".repeat(6000)).error(),
            "does not fit in the model's context",
        );
    }
}
