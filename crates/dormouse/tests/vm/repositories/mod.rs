//! Repository chats, against a real Gitea that has the repositories `ada/app` and `ada/other`.

mod github;
mod pull_requests;
mod pushes;
mod set_up;

use crate::support::Host;
use crate::support::chat::Chat;
use crate::support::forge::Forge;

/// The owner's name in commits, which would change if a shell read it.
const GIT_NAME: &str = "Ada O'Lace $(id)";

/// Starts a server that is connected to `forge` under the host name `name`. `more_hosts` are
/// further lines of `[gateway.hosts]`.
fn connected_host(forge: &Forge, name: &str, more_hosts: &str) -> Host {
    let forge_host = forge.serving(name);
    let config = format!("[gateway.hosts]\n{forge_host}{more_hosts}[forges]\npoll = '1s'");
    let host = Host::start(&config);

    // The token comes as from a file that was saved on Windows.
    let token = format!("\u{FEFF}{}\r\n", forge.token);
    let connect = ["forge", "connect", name, "--git-name", GIT_NAME];
    host.pipe(&connect, token.as_bytes()).ok();
    host
}

/// Starts a chat about `ada/app` whose first message is `script`. Returns it with its answer.
fn start_chat<'a>(host: &'a Host, script: &str) -> (Chat<'a>, String) {
    let command = ["chat", "shell", "--repo", "ada/app", "-m", script];
    let answer = host.run(&command).ok();
    (Chat::latest(host), answer)
}

/// Runs a command in the clone, which must fail, and returns what it printed.
#[track_caller]
fn refusal(chat: &Chat, command: &str) -> String {
    chat.sh(&format!("cd app; ! {command} 2>&1"))
}
