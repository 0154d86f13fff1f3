//! The `tools` command. It sends its words to the host, which knows the schemas, and prints what
//! comes back.
//!
//! A sleep or a server's restart cuts its connection. It then asks again under the same key, for
//! which the host runs nothing twice.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use dormouse_link::message::{CALLER_HEADER, CALLER_VARIABLE, TOOLS_HOST};
use rustix::mount::MountFlags;
use serde_json::{Value, json};

use crate::{mounts, random};

pub const NAME: &str = "tools";
const PROGRAM: &str = "/run/dormouse/tools";
const QUERY: &str = "mutation($argv:[String!],$key:String,$files:JSON)\
    {toolExecute(argv:$argv,key:$key,files:$files)\
    {stdout stderr exitCode needs files{path data}}}";
/// The most bytes of files that one call may have. It is the host's own limit.
const MAX_FILE_BYTES: u64 = 10 << 20;

/// The exit status for a call that may or may not have been made.
const EXIT_OUTCOME_UNKNOWN: i32 = 70;
const OUTCOME_UNKNOWN: &str = "error: the outcome is unknown: the host does not answer; \
    see `tools async list` before you repeat it\n";
/// The command gives up once its attempts have failed for this long.
const RETRY_TIMEOUT: Duration = Duration::from_secs(120);
const RETRY_DELAY: Duration = Duration::from_millis(200);
/// An attempt that has lasted this long did reach the host, so the timeout starts afresh.
const HEALTHY_ATTEMPT: Duration = Duration::from_secs(5);

/// The socket on which init takes calls.
pub fn address() -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(TOOLS_HOST)
}

/// Puts the command into the workload, given a detached mount of this program. The stub calls this.
///
/// A program of the workload's own that has this name keeps its place.
pub fn install(program: OwnedFd) -> anyhow::Result<()> {
    fs::create_dir_all("/run/dormouse")?;
    File::create(PROGRAM)?;
    mounts::attach_over(program, PROGRAM)?;
    // In a container the kernel refuses to clear a flag that the host has set. The host mounts this
    // program with exactly these flags, so there the remount changes nothing.
    rustix::mount::mount_remount(PROGRAM, MountFlags::BIND | MountFlags::RDONLY, "")?;

    let is_on_path = ["/usr/local/bin", "/usr/bin", "/bin"]
        .iter()
        .any(|folder| Path::new(folder).join(NAME).exists());
    if !is_on_path {
        fs::create_dir_all("/usr/local/bin")?;
        std::os::unix::fs::symlink(PROGRAM, "/usr/local/bin/tools")?;
    }
    Ok(())
}

/// Runs the command, and returns the status to exit with.
pub fn main() -> i32 {
    match run() {
        Ok(status) => status,
        Err(error) => {
            let _ = writeln!(io::stderr(), "error: {error:#}");
            1
        }
    }
}

fn run() -> anyhow::Result<i32> {
    let result = execute(&arguments()?)?;
    save_files(&result)?;

    // A reader such as `head` may have gone.
    let _ = write_stdout(text_of(&result["stdout"]));
    let _ = io::stderr().write_all(text_of(&result["stderr"]).as_bytes());

    let status = result["exitCode"].as_i64().unwrap_or(1);
    Ok(i32::try_from(status).unwrap_or(1))
}

fn arguments() -> anyhow::Result<Vec<String>> {
    std::env::args_os()
        .skip(1)
        .map(|word| word.into_string().ok().context("its words must be UTF-8"))
        .collect()
}

fn text_of(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn write_stdout(text: &str) -> io::Result<()> {
    io::stdout().write_all(text.as_bytes())?;
    io::stdout().flush()
}

/// Has the host run the command, and sends it the files that it asks for.
fn execute(argv: &[String]) -> anyhow::Result<Value> {
    let key = random::hex()?;
    let mut request = json!({"query": QUERY, "variables": {"argv": argv, "key": key, "files": {}}});
    let mut bytes_left = MAX_FILE_BYTES;
    // There may be several rounds, since what stdin has may name further files.
    loop {
        let result = send_with_retries(&request)?;
        let needs = result["needs"].as_array().cloned().unwrap_or_default();
        if needs.is_empty() {
            return Ok(result);
        }
        for path in needs.iter().filter_map(Value::as_str) {
            let content = read_as_base64(path, &mut bytes_left)
                .with_context(|| format!("cannot read {path}"))?;
            request["variables"]["files"][path] = content.into();
        }
    }
}

/// Reads a file, or stdin for `-`, and takes its size off `bytes_left`.
fn read_as_base64(path: &str, bytes_left: &mut u64) -> anyhow::Result<String> {
    let source: Box<dyn Read> = if path == "-" {
        Box::new(io::stdin())
    } else {
        Box::new(File::open(path)?)
    };
    let mut bytes = Vec::new();
    let size = source.take(*bytes_left + 1).read_to_end(&mut bytes)? as u64;
    ensure!(
        size <= *bytes_left,
        "a call may have {} MiB of files",
        MAX_FILE_BYTES >> 20
    );
    *bytes_left -= size;
    Ok(BASE64_STANDARD.encode(bytes))
}

/// Writes the files that the call has returned.
fn save_files(result: &Value) -> anyhow::Result<()> {
    let Some(files) = result["files"].as_array() else {
        return Ok(());
    };
    for file in files {
        let path = text_of(&file["path"]);
        let content = BASE64_STANDARD.decode(text_of(&file["data"]))?;
        // The call has been made, so its output is still printed.
        if let Err(error) = save_file(Path::new(path), &content) {
            let _ = writeln!(
                io::stderr(),
                "error: the call was made, but {path} cannot be written: {error}"
            );
        }
    }
    Ok(())
}

fn save_file(path: &Path, content: &[u8]) -> io::Result<()> {
    fs::create_dir_all(path.with_file_name(""))?;
    fs::write(path, content)
}

/// Sends a GraphQL request until the host has answered it, and returns the result of `toolExecute`.
fn send_with_retries(request: &Value) -> anyhow::Result<Value> {
    let request = http_request(&request.to_string());
    let mut failing_since = None;
    loop {
        let started = Instant::now();
        let response = exchange(&request)?;
        if let Some(result) = parse_response(&String::from_utf8_lossy(&response))? {
            return Ok(result);
        }

        if started.elapsed() > HEALTHY_ATTEMPT {
            failing_since = None;
        }
        let since = failing_since.get_or_insert_with(Instant::now);
        if since.elapsed() > RETRY_TIMEOUT {
            return Ok(json!({"stderr": OUTCOME_UNKNOWN, "exitCode": EXIT_OUTCOME_UNKNOWN}));
        }
        std::thread::sleep(RETRY_DELAY);
    }
}

fn http_request(body: &str) -> String {
    let mut caller = std::env::var(CALLER_VARIABLE).unwrap_or_default();
    caller.retain(|letter| letter.is_ascii_alphanumeric());
    let length = body.len();
    format!(
        "POST /graphql HTTP/1.0\r\n\
         {CALLER_HEADER}: {caller}\r\n\
         Content-Length: {length}\r\n\
         \r\n\
         {body}"
    )
}

/// Sends `request` on a new connection, and returns whatever comes back.
fn exchange(request: &str) -> anyhow::Result<Vec<u8>> {
    let mut socket = UnixStream::connect_addr(&address()?).context(
        "it works only inside a dormouse sandbox, and a harness's own sandbox may bar it",
    )?;
    let mut response = Vec::new();
    let _ = socket.write_all(request.as_bytes()); // The response may say why this has failed.
    let _ = socket.read_to_end(&mut response); // A response that is cut short is no JSON.
    Ok(response)
}

/// The call's result, or `None` if the connection was cut. A refusal is an error.
fn parse_response(response: &str) -> anyhow::Result<Option<Value>> {
    if let Some((_, body)) = response.split_once("\r\n\r\n")
        && let Ok(mut answer) = serde_json::from_str::<Value>(body)
    {
        let graphql_error = answer["errors"][0]["message"].as_str();
        if let Some(reason) = graphql_error.or(answer["message"].as_str()) {
            bail!("{reason}");
        }
        return Ok(Some(answer["data"]["toolExecute"].take()));
    }

    // The gateway's own refusals are not JSON.
    let status = response.split(' ').nth(1);
    if status == Some("403") {
        bail!("this sandbox has no tools");
    }
    if response.starts_with("dormouse:") || response.contains("Too Many Requests") {
        let last_line = response.trim().lines().last().unwrap_or_default();
        bail!("{last_line}");
    }
    Ok(None)
}
