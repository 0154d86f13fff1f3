//! The `tools` command. It sends its words to the host, which knows the schemas, and prints what comes back.
//!
//! A sleep or a server's restart cuts its connection. It then asks again under the same key, for which the host runs
//! nothing twice.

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

pub const NAME: &str = "tools";
const PROGRAM: &str = "/run/dormouse/tools";
const QUERY: &str = "mutation($argv:[String!],$key:String,$files:JSON){toolExecute(argv:$argv,key:$key,files:$files){stdout stderr exitCode needs files{path data}}}";
/// The host's own limit.
const MAX_FILES: u64 = 10 << 20;
const UNKNOWN: i32 = 70;
const PATIENCE: Duration = Duration::from_secs(120);

pub fn address() -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(TOOLS_HOST)
}

/// For the stub. A program of the workload's own that has this name keeps its place.
pub fn install(program: OwnedFd) -> anyhow::Result<()> {
    fs::create_dir_all("/run/dormouse").and_then(|()| File::create(PROGRAM))?;
    crate::container::attach_over(program, PROGRAM)?;
    if !crate::container::is_one() {
        rustix::mount::mount_remount(PROGRAM, MountFlags::BIND | MountFlags::RDONLY, "")?;
    }
    if !["/usr/local/bin", "/usr/bin", "/bin"]
        .iter()
        .any(|folder| Path::new(folder).join(NAME).exists())
    {
        fs::create_dir_all("/usr/local/bin")
            .and_then(|()| std::os::unix::fs::symlink(PROGRAM, "/usr/local/bin/tools"))?;
    }
    Ok(())
}

/// Returns the status to exit with.
pub fn main() -> i32 {
    run().unwrap_or_else(|error| {
        let _ = writeln!(io::stderr(), "error: {error:#}");
        1
    })
}

fn run() -> anyhow::Result<i32> {
    let words = std::env::args_os()
        .skip(1)
        .map(|word| word.into_string().ok().context("its words must be UTF-8"));
    let mut key = [0; 16];
    rustix::rand::getrandom(&mut key, rustix::rand::GetRandomFlags::INSECURE)?;
    let (argv, key) = (
        words.collect::<Result<Vec<_>, _>>()?,
        format!("{:032x}", u128::from_ne_bytes(key)),
    );
    let mut request = json!({"query": QUERY, "variables": {"argv": argv, "key": key, "files": {}}});
    let (mut call, mut room) = (persist(&request)?, MAX_FILES);
    // What stdin has may name files in turn.
    while let Some(needs) = call["needs"].as_array().filter(|needs| !needs.is_empty()) {
        for path in needs.iter().filter_map(Value::as_str) {
            request["variables"]["files"][path] = read(path, &mut room)
                .with_context(|| format!("cannot read {path}"))?
                .into();
        }
        call = persist(&request)?;
    }
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let status = call["exitCode"]
        .as_i64()
        .and_then(|code| code.try_into().ok())
        .unwrap_or(1);
    for file in call["files"].as_array().into_iter().flatten() {
        let (path, content) = (
            text(&file["path"]),
            BASE64_STANDARD.decode(text(&file["data"]))?,
        );
        // The call has been made, so what it said is still printed.
        if let Err(error) = fs::create_dir_all(Path::new(&path).with_file_name(""))
            .and_then(|()| fs::write(&path, content))
        {
            let _ = writeln!(
                io::stderr(),
                "error: the call was made, but {path} cannot be written: {error}"
            );
        }
    }
    let _ = io::stdout()
        .write_all(text(&call["stdout"]).as_bytes())
        .and_then(|()| io::stdout().flush()); // `head` may have gone.
    let _ = io::stderr().write_all(text(&call["stderr"]).as_bytes());
    Ok(status)
}

/// As base64. `-` is stdin.
fn read(path: &str, room: &mut u64) -> anyhow::Result<String> {
    let (source, mut bytes): (Box<dyn Read>, _) = (
        if path == "-" {
            Box::new(io::stdin())
        } else {
            Box::new(File::open(path)?)
        },
        Vec::new(),
    );
    let size = source.take(*room + 1).read_to_end(&mut bytes)? as u64;
    ensure!(
        size <= *room,
        "a call may have {} MiB of files",
        MAX_FILES >> 20
    );
    *room -= size;
    Ok(BASE64_STANDARD.encode(bytes))
}

fn persist(request: &Value) -> anyhow::Result<Value> {
    let body = request.to_string();
    let mut caller = std::env::var(CALLER_VARIABLE).unwrap_or_default();
    caller.retain(|letter| letter.is_ascii_alphanumeric());
    let request = format!(
        "POST /graphql HTTP/1.0\r\n{CALLER_HEADER}: {caller}\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    );
    let mut failing_since = None;
    loop {
        let (asked, mut reply) = (Instant::now(), Vec::new());
        let mut socket = UnixStream::connect_addr(&address()?).context(
            "it works only inside a dormouse sandbox, and a harness's own sandbox may bar it",
        )?;
        let _ = socket.write_all(request.as_bytes()); // The reply may say why.
        let _ = socket.read_to_end(&mut reply); // One that is cut short is no JSON.
        let reply = String::from_utf8_lossy(&reply);
        if let Some(Ok(mut answer)) = reply
            .split_once("\r\n\r\n")
            .map(|(_, body)| serde_json::from_str::<Value>(body))
        {
            match answer["errors"][0]["message"]
                .as_str()
                .or(answer["message"].as_str())
            {
                Some(why) => bail!("{why}"),
                None => return Ok(answer["data"]["toolExecute"].take()),
            }
        }
        // The gateway's own refusals.
        ensure!(
            reply.split(' ').nth(1) != Some("403"),
            "this sandbox has no tools"
        );
        ensure!(
            !reply.starts_with("dormouse:") && !reply.contains("Too Many Requests"),
            "{}",
            reply.trim().lines().last().unwrap_or_default()
        );
        failing_since.take_if(|_| asked.elapsed() > Duration::from_secs(5));
        let waited = failing_since.get_or_insert_with(Instant::now).elapsed();
        if waited > PATIENCE {
            let why = "error: the outcome is unknown: the host does not answer; see `tools async list` before you repeat it\n";
            return Ok(json!({"stderr": why, "exitCode": UNKNOWN}));
        }
        std::thread::sleep(Duration::from_millis(200));
    }
}
