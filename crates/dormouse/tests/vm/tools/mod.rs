//! The loop on the host, task agents, the `tools` command, and the servers that tools come from.

mod builtin;
mod command;
pub mod llama;
pub mod mail;
mod servers;
mod team;

use std::process::{Child, Command};

use serde_json::Value;

use crate::support::browser::{MODEL_KEY, run_playwright};
use crate::support::chat::Chat;
use crate::support::daemon::{Daemon, free_port, tool};
use crate::support::host::Ran;
use crate::support::origin::Origin;
use crate::support::sdk::{NEWEST, in_repository};
use crate::support::{Host, eventually, script};

/// A command that runs one of the Python programs in `fixtures`.
fn python(fixture: &str) -> Command {
    let script = in_repository("crates/dormouse/tests/vm/fixtures").join(fixture);
    let mut command = Command::new(tool(NEWEST));
    command.env("PYTHONDONTWRITEBYTECODE", "1").arg(script);
    command
}

/// A remote MCP server that keeps notes, on MCP's own Python SDK.
struct NotesServer {
    port: u16,
    _running: Daemon,
}

impl NotesServer {
    /// The server's URL, as the product knows it.
    const URL: &str = "https://mcp.test/mcp";

    /// Starts a server that takes an API key.
    fn with_key() -> Self {
        Self::start("key")
    }

    /// Starts a server that has its users log in by OAuth.
    fn with_oauth() -> Self {
        Self::start("oauth")
    }

    fn start(mode: &str) -> Self {
        let port = free_port();
        let mut command = python("remote_mcp.py");
        command.arg(port.to_string()).arg(mode);
        Self {
            port,
            _running: Daemon::start(&mut command, port),
        }
    }

    /// The line of `[gateway.hosts]` that makes this server `mcp.test`.
    fn host_line(&self) -> String {
        format!("'mcp.test' = 'http://127.0.0.1:{}'\n", self.port)
    }
}

/// Connects a [`NotesServer`] that takes a key, under this namespace.
#[track_caller]
fn connect_with_key(host: &Host, namespace: &str) {
    let add = ["tool", "add", namespace, "--url", NotesServer::URL, "--key"];
    host.pipe(&add, b"mcp-key-123456\n").ok();
}

/// Starts the scripted model, and a server that has a key for each of its APIs. `settings` are
/// further lines of `[gateway]`, and `hosts` of `[gateway.hosts]`.
pub fn with_model(settings: &str, hosts: &str) -> (Host, Origin) {
    let model = script::start();
    let host = Host::start(&format!(
        "{settings}{}{hosts}",
        model.serving(&script::HOSTS)
    ));
    let [anthropic, openai] = script::HOSTS;
    host.set_secret("ANTHROPIC_API_KEY", anthropic, MODEL_KEY);
    host.set_secret("OPENAI_API_KEY", openai, MODEL_KEY);
    (host, model)
}

/// Creates an agent, and starts a chat with it.
pub fn agent<'a>(host: &'a Host, name: &str, options: &[&str]) -> Chat<'a> {
    host.run(&[&["agent", "create", name], options].concat())
        .ok();
    Chat::new(host, name)
}

/// Calls a tool as the owner.
pub fn call(host: &Host, words: &[&str]) -> Ran {
    host.run(&[&["tool", "call"], words].concat())
}

/// Starts the `tools` command in a sandbox, as its agent would, and does not wait for it.
pub fn spawn_tools(host: &Host, sandbox: &str, words: &[&str]) -> Child {
    host.spawn(&[&["exec", sandbox, "--", "tools"], words].concat())
}

/// Runs the `tools` command in a sandbox, as its agent would.
fn run_tools(host: &Host, sandbox: &str, words: &[&str]) -> Ran {
    Ran::of(spawn_tools(host, sandbox, words))
}

/// Waits for the chat of the task agent with this name.
fn task<'a>(host: &'a Host, name: &str) -> Chat<'a> {
    let row = eventually(name, || {
        let chats = host.json(&["chats", "ls"]);
        let rows = chats.as_array()?;
        rows.iter().find(|chat| chat["task"] == name).cloned()
    });
    Chat::find(host, row["id"].as_str().unwrap())
}

/// Waits until a chat has an open request for approval, and returns the first.
pub fn open_approval(chat: &Chat) -> Value {
    eventually("an approval", || {
        chat.describe()["approvals"].get(0).cloned()
    })
}

#[test]
fn the_app_shows_an_assistant_at_work() {
    let notes = NotesServer::with_key();
    let model = script::start();
    let host = Host::start(&(model.serving(&script::HOSTS) + &notes.host_line()));
    run_playwright("assistant", &host, &[]);
}
