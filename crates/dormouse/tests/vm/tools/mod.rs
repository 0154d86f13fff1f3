//! The loop on the host, task agents, the `tools` command, and what tools come from.

mod bridge;
mod builtin;
mod llama;
pub mod mail;
mod servers;
mod team;

use std::process::Command;

use serde_json::Value;

use crate::support::browser::MODEL_KEY;
use crate::support::chat::Chat;
use crate::support::daemon::{Daemon, free_port, tool};
use crate::support::host::Ran;
use crate::support::origin::Origin;
use crate::support::sdk::{NEWEST, in_repository};
use crate::support::{Host, eventually, script};

fn python(fixture: &str) -> Command {
    let mut command = Command::new(tool(NEWEST));
    command
        .env("PYTHONDONTWRITEBYTECODE", "1")
        .arg(in_repository("crates/dormouse/tests/vm/fixtures").join(fixture));
    command
}

/// A server on MCP's own Python SDK, and the line of config.toml that makes it `mcp.test`.
fn remote_server(mode: &str) -> (Daemon, u16, String) {
    let port = free_port();
    (
        Daemon::start(
            python("remote_mcp.py").args([&port.to_string(), mode]),
            port,
        ),
        port,
        format!("'mcp.test' = 'http://127.0.0.1:{port}'\n"),
    )
}

/// A server with the scripted model and a key for it. `before` follows `[gateway]`, and `after` its hosts.
pub fn with_model(before: &str, after: &str) -> (Host, Origin) {
    let model = script::start();
    let host = Host::start(&format!("{before}{}{after}", model.serving(&script::HOSTS)));
    for (name, maker) in ["ANTHROPIC_API_KEY", "OPENAI_API_KEY"]
        .into_iter()
        .zip(script::HOSTS)
    {
        host.pipe(
            &["secret", "set", name, "--host", maker],
            MODEL_KEY.as_bytes(),
        )
        .ok();
    }
    (host, model)
}

pub fn agent<'a>(host: &'a Host, name: &str, options: &[&str]) -> Chat<'a> {
    host.run(&[&["agent", "create", name], options].concat())
        .ok();
    Chat::new(host, name)
}

/// As the owner.
pub fn call(host: &Host, words: &[&str]) -> Ran {
    host.run(&[&["tool", "call"], words].concat())
}

fn task<'a>(host: &'a Host, name: &str) -> Chat<'a> {
    let find = || {
        Some(
            host.json(&["chats", "ls"])
                .as_array()?
                .iter()
                .find(|chat| chat["task"] == name)?["id"]
                .as_str()?
                .to_owned(),
        )
    };
    Chat::find(host, &eventually(name, find))
}

pub fn open_approval(chat: &Chat) -> Value {
    eventually("an approval", || {
        chat.host
            .api("GET", &format!("/api/v1/chats/{}", chat.id), Value::Null)
            .1["approvals"]
            .get(0)
            .cloned()
    })
}

#[test]
fn the_app_makes_an_assistant_and_shows_its_tools_and_task_agents() {
    let ((_server, _, mapped), model) = (remote_server("key"), script::start());
    crate::support::browser::play(
        "assistant",
        &Host::start(&(model.serving(&script::HOSTS) + &mapped)),
        &[],
    );
}
