//! Short steps and fixtures that many groups of tests share. The benchmarks do not use them.

use std::fs;
use std::io::Read;
use std::net::TcpStream;
use std::path::Path;
use std::process::{Child, Command};

use serde_json::Value;

use crate::support::chat::Chat;
use crate::support::daemon::tool;
use crate::support::host::Ran;
use crate::support::{Host, PATIENCE, in_containers, skip};

/// A cron pattern that does not fire during a test.
pub const EVERY_LEAP_DAY: &str = "0 0 29 2 *";

/// Identifies a chat in a fixture. A [`Chat`] borrows its host, so it cannot be kept beside it.
pub struct ChatIds {
    pub id: String,
    pub sandbox: String,
}

impl ChatIds {
    pub fn of(chat: &Chat) -> Self {
        Self {
            id: chat.id.clone(),
            sandbox: chat.sandbox.clone(),
        }
    }

    pub fn on<'a>(&self, host: &'a Host) -> Chat<'a> {
        Chat {
            host,
            id: self.id.clone(),
            sandbox: self.sandbox.clone(),
        }
    }
}

/// The fixture of a scenario that needs only a server and one chat.
pub struct OneChat {
    pub host: Host,
    chat: ChatIds,
}

impl OneChat {
    pub fn new(host: Host, agent: &str) -> Self {
        let chat = ChatIds::of(&Chat::new(&host, agent));
        Self { host, chat }
    }

    /// Starts a server, and opens a chat with the agent `shell`.
    pub fn with_shell() -> Self {
        Self::new(Host::start(""), "shell")
    }

    pub fn chat(&self) -> Chat<'_> {
        self.chat.on(&self.host)
    }
}

/// The set-up of a scenario that needs only a server.
pub fn default_server() -> Host {
    Host::start("")
}

/// The set-up of a scenario that needs only the sandbox `box`.
pub fn default_sandbox() -> Host {
    Host::with_sandbox(&[])
}

/// The condition of a scenario that starts a forge.
pub fn has_forge() -> bool {
    let is_installed = tool("gitea/bin/gitea").exists();
    if !is_installed {
        skip("there is no Gitea; `make test` installs it if micromamba is on PATH");
    }
    is_installed
}

/// Splits a command line whose arguments contain no spaces.
pub fn words(line: &str) -> Vec<&str> {
    line.split(' ').collect()
}

/// Runs the CLI with a command line whose arguments contain no spaces.
pub fn cli(host: &Host, line: &str) -> Ran {
    host.run(&words(line))
}

/// Runs the CLI on the server's own machine, with another key than the operator's.
pub fn cli_with_key(host: &Host, key: &str, line: &str) -> Ran {
    run_to_end(host.command(&words(line)).env("DORMOUSE_KEY", key))
}

pub fn run_to_end(command: &mut Command) -> Ran {
    Ran::of(command.spawn().unwrap())
}

/// Runs a Bash script as root in the sandbox `box`.
pub fn sh_as_root(host: &Host, script: &str) -> Ran {
    host.run(&["exec", "-u", "root", "box", "--", "bash", "-c", script])
}

/// Starts a script in the background of the sandbox `box`, and returns its process id.
#[track_caller]
pub fn start_detached(host: &Host, interpreter: &str, script: &str) -> String {
    let exec = ["exec", "-d", "box", "--", interpreter, "-c", script];
    host.run(&exec).ok()
}

/// Blocks until a child has printed `count` bytes, and discards them.
pub fn wait_for_output(child: &mut Child, count: usize) {
    let stdout = child.stdout.as_mut().unwrap();
    stdout.read_exact(&mut vec![0; count]).unwrap();
}

#[track_caller]
pub fn set_secret(host: &Host, name: &str, site: &str, value: &str) {
    let set = ["secret", "set", name, "--host", site];
    host.pipe(&set, value.as_bytes()).ok();
}

#[track_caller]
pub fn restart(host: &Host) {
    host.run(&["down"]).ok();
    host.up();
}

pub fn crash_and_restart(host: &Host) {
    host.crash_server();
    host.up();
}

/// Kills the server, which leaves its sandboxes running, and starts one with `config`.
pub fn crash_and_reconfigure(host: &Host, config: &str) {
    host.crash_server();
    host.configure(config);
    host.up();
}

pub fn server_log(host: &Host) -> String {
    fs::read_to_string(host.home.join("server.log")).unwrap()
}

/// Returns the server's notices for its operator, as one text.
pub fn server_notices(host: &Host) -> String {
    host.json(&["status"])["notices"].to_string()
}

/// What the CLI says when it has brought a resting sandbox back.
pub fn wake_notice() -> &'static str {
    if in_containers() {
        "booted in"
    } else {
        "woke in"
    }
}

/// Connects to the server, for a test that writes HTTP itself.
pub fn connect(host: &Host) -> TcpStream {
    let socket = TcpStream::connect(host.url().trim_start_matches("http://")).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}

/// Reads a response as far as its status, such as `HTTP/1.1 200`.
pub fn read_status(socket: &mut TcpStream) -> String {
    let mut start = [0; 12];
    socket.read_exact(&mut start).unwrap();
    String::from_utf8_lossy(&start).into_owned()
}

#[track_caller]
pub fn parse_json(text: &str) -> Value {
    serde_json::from_str(text).expect(text)
}

#[track_caller]
pub fn string(value: &Value) -> String {
    value.as_str().unwrap().to_owned()
}

#[track_caller]
pub fn items(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

/// Returns the names of a folder's entries, in no particular order.
#[track_caller]
pub fn names_in(folder: &Path) -> Vec<String> {
    fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect()
}

/// Copies a program in a child process. If this process had the copy open for writing while
/// another thread forked, the copy could not be run.
#[track_caller]
pub fn copy_program(from: &Path, to: &Path) {
    let status = Command::new("cp").arg(from).arg(to).status().unwrap();
    assert!(status.success());
}

/// Returns bytes that do not compress, and are the same on every run.
pub fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    blake3::Hasher::new().finalize_xof().fill(&mut bytes);
    bytes
}

/// Returns what `seq LAST` prints.
pub fn numbered_lines(last: u32) -> String {
    (1..=last).map(|number| format!("{number}\n")).collect()
}

/// Runs `work` on each input in a thread of its own, and returns the results in order.
pub fn in_parallel<I: Send, O: Send>(
    inputs: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> O + Sync,
) -> Vec<O> {
    let work = &work;
    std::thread::scope(|scope| {
        let threads: Vec<_> = inputs
            .into_iter()
            .map(|input| scope.spawn(move || work(input)))
            .collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .collect()
    })
}
