//! Sleeping with RAM saved, and waking with processes running.

use std::fs;
use std::os::unix::fs::FileExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use serde_json::json;

use crate::support::chat::Chat;
use crate::support::host::send;
use crate::support::{
    Host, assert_has, at_rest, in_containers, is_running, only_in_vms, usual_cpus,
};

/// A web server whose answer is a secret that exists only in its RAM.
const SERVER: &str = r#"
import http.server, secrets
secret = secrets.token_hex().encode()
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(101 if "upgrade" in self.headers else 200)
        self.send_header("saw", str(sorted(self.headers)))
        self.end_headers()
        self.wfile.write(self.rfile.readline().upper() if "upgrade" in self.headers else secret)
http.server.HTTPServer(("127.0.0.1", 8000), Handler).serve_forever()
"#;

/// Returns the secret.
pub fn start_server(host: &Host, sandbox: &str) -> String {
    host.run(&["exec", "-d", sandbox, "--", "python3", "-c", SERVER])
        .ok();
    host.sh_in(sandbox, "until curl -s localhost:8000; do sleep 0.2; done")
}

pub fn ask_server(host: &Host, sandbox: &str) -> String {
    let (status, text) = send(
        host.inside(sandbox, "GET", "/")
            .header("e2b-sandbox-port", 8000),
    );
    assert_eq!(status, 200, "{text}");
    text
}

fn flip_a_bit(path: &Path) {
    let file = fs::File::options()
        .read(true)
        .write(true)
        .open(path)
        .unwrap();
    let (mut byte, middle) = ([0], file.metadata().unwrap().len() / 2);
    file.read_exact_at(&mut byte, middle).unwrap();
    file.write_all_at(&[byte[0] ^ 1], middle).unwrap();
}

#[test]
fn sleeping_and_waking_by_every_trigger_loses_nothing() {
    sleep_and_wake(7);
}

#[test]
#[ignore = "slow: a soak"]
fn twenty_rounds_of_sleep_and_wake_by_every_trigger_lose_nothing() {
    sleep_and_wake(20);
}

fn sleep_and_wake(rounds: usize) {
    only_in_vms!("saved RAM");
    let host = Host::start("");
    host.run(
        &[
            &[
                "agent",
                "create",
                "drowsy",
                "--harness",
                "shell",
                "--idle",
                "3s",
            ],
            usual_cpus(),
        ]
        .concat(),
    )
    .ok();
    let chat = Chat::new(&host, "drowsy");
    let id = chat.sandbox.as_str();
    let secret = start_server(&host, id);
    host.write("letter", "text");
    let sleeps: [&dyn Fn(); 4] = [
        &|| drop(host.run(&["sleep", id]).ok()),
        &|| host.wait_for_state(id, "asleep"),
        &|| drop(host.api("POST", &format!("/sandboxes/{id}/pause"), json!({}))),
        &|| {
            host.run(&["down"]).ok();
            host.up();
        },
    ];
    let wakes: [&dyn Fn(); 7] = [
        &|| drop(chat.sh("true")),
        &|| drop(host.run(&["cp", "letter", &format!("{id}:")]).ok()),
        &|| drop(host.run(&["cp", &format!("{id}:sums"), "sums"]).ok()),
        &|| assert_eq!(chat.say("echo up").answer(), "up"),
        &|| assert_eq!(ask_server(&host, id), secret),
        &|| assert_has(&host.run(&["ps", id]).ok(), "python3"),
        &|| assert_has(&host.run(&["wake", id]).stderr, "woke in"),
    ];
    let check =
        "sudo sh -c 'echo 3 >/proc/sys/vm/drop_caches' && md5sum --quiet -c sums && wc -l <sums";
    for (round, (sleep, wake)) in sleeps
        .iter()
        .cycle()
        .zip(wakes.iter().cycle())
        .take(rounds)
        .enumerate()
    {
        chat.sh(&format!(
            "head -c 200000 /dev/urandom >{round}; md5sum {round} >>sums"
        ));
        let vmm = host.sandbox(id)["vmm_pid"].as_u64();
        sleep();
        assert_eq!(
            (&host.sandbox(id)["state"], &host.sandbox(id)["vmm_pid"]),
            (&json!("asleep"), &json!(null))
        );
        assert!(
            !vmm.is_some_and(|pid| is_running(pid.try_into().unwrap())),
            "round {round}"
        );
        wake();
        if round % 5 == 4 {
            assert_eq!(chat.sh(check), (round + 1).to_string());
        }
    }
    assert_eq!(ask_server(&host, id), secret);

    host.run(&["sleep", id]).ok();
    fs::remove_dir_all(host.folder_of(id).join("ram")).unwrap();
    let turn = chat.say(check);
    assert_eq!(turn.answer(), rounds.to_string());
    assert_has(
        &turn.notices(),
        "the saved RAM is missing, so it boots from its disk",
    );
}

#[test]
fn ram_that_is_damaged_foreign_or_old_costs_the_processes_and_no_file() {
    only_in_vms!("saved RAM");
    let host = Host::with_sandbox(&[]);
    let ram = host.folder_of("box").join("ram");
    let largest = || {
        let files = fs::read_dir(&ram)
            .unwrap()
            .map(|entry| entry.unwrap().path());
        files
            .max_by_key(|path| fs::metadata(path).unwrap().len())
            .unwrap()
    };
    let make_foreign = || {
        let manifest = fs::read_to_string(ram.join("manifest.json")).unwrap();
        fs::write(
            ram.join("manifest.json"),
            manifest.replace("link 1", "link 0"),
        )
        .unwrap();
    };
    // The first of these is to the template's own RAM, which the sandbox shares.
    let damages: [(&dyn Fn(), &str); 2] = [
        (&|| flip_a_bit(&largest()), "wrong checksum"),
        (&make_foreign, "link 0"),
    ];
    for (damage, cause) in damages {
        host.sh(&format!("echo '{cause}' >>file; touch /dev/shm/ram"));
        host.run(&["sleep", "box"]).ok();
        damage();
        let woken = host.run(&[
            "exec",
            "box",
            "--",
            "sh",
            "-c",
            "tail -n 1 file; ls /dev/shm",
        ]);
        assert_has(&woken.stderr, cause);
        assert_eq!(woken.ok(), cause);
    }
    assert_eq!(
        host.run(&["create", "later"]).stderr,
        "",
        "the template's snapshot is made again"
    );

    host.sh("echo last >>file");
    host.run(&["down"]).ok();
    host.configure("[sandbox]\ncold_after = '2s'");
    host.up();
    host.wait_for_state("box", "cold");
    assert!(!ram.exists());
    assert_eq!(host.sh("wc -l <file; touch /dev/shm/ram"), "3");
    host.run(&["sleep", "box"]).ok();
    host.run(&["sleep", "--cold", "box"]).ok();
    assert!(host.sandbox("box")["state"] == "cold" && !ram.exists());
}

#[test]
fn a_sleeper_keeps_only_its_own_pages_whichever_server_saves_it() {
    only_in_vms!("saved RAM");
    let host = Host::start("[vmm]\nsave_ram = 'changed'");
    host.run(&["create", "box"]).ok();
    let shape = fs::read_dir(host.home.join("shapes"))
        .unwrap()
        .next()
        .unwrap()
        .unwrap()
        .path();
    let is_on_kvm = host.json(&["status"])["accelerated"] == true;
    assert_eq!(
        shape.join("ram/pages").exists(),
        is_on_kvm,
        "only on KVM has it pages to prefetch"
    );
    let inode = |folder: &std::path::Path| fs::metadata(folder.join("ram/base.ram")).unwrap().ino();
    let sleep = |sandbox: &str| {
        host.run(&["sleep", sandbox]).ok();
        let folder = host.folder_of(sandbox);
        assert_eq!(inode(&folder), inode(&shape));
        assert!(fs::metadata(folder.join("ram/pages")).unwrap().len() < 30 << 20);
    };
    host.sh("echo kept >/dev/shm/file");
    sleep("box");
    host.run(&["wake", "box"]).ok();
    host.crash_server();
    host.up();
    let child = host.run(&["fork", "box"]).ok();
    for sandbox in ["box", &child] {
        sleep(sandbox);
        assert_eq!(host.sh_in(sandbox, "cat /dev/shm/file"), "kept");
    }
}

#[test]
fn much_changed_ram_and_the_portable_way_of_saving_it_both_keep_every_byte() {
    only_in_vms!("saved RAM");
    let host = Host::with_sandbox(&["--ram", "512M", "--cpus", "2"]);
    let check = |script: &str| {
        host.sh(&format!(
            "cd /dev/shm && {script} && md5sum --quiet -c sum && nproc"
        ))
    };
    check(
        "head -c 1M /dev/urandom >seed; for n in $(seq 80); do cat seed; done >large; md5sum large >sum",
    );
    host.run(&["sleep", "box"]).ok();
    assert!(
        !host.folder_of("box").join("ram/pages").exists(),
        "that much is folded into a base of its own"
    );
    check("echo more >small; md5sum small >>sum");

    host.crash_server();
    host.configure("[vmm]\nsave_ram = 'full'");
    host.up();
    for _ in 0..2 {
        host.run(&["sleep", "box"]).ok();
        assert_eq!(check("date >>small; md5sum large small >sum"), "2");
    }
    let child = host.run(&["fork", "box"]).ok();
    assert_eq!(
        host.sh_in(&child, "cd /dev/shm && md5sum --quiet -c sum && echo whole"),
        "whole"
    );
}

fn the_clock_is_right_after(seconds: u64) {
    let host = Host::with_sandbox(usual_cpus());
    host.run(&["sleep", "box"]).ok();
    std::thread::sleep(Duration::from_secs(seconds));
    let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    let (before, seen, after) = (
        now(),
        host.run(&["exec", "box", "--", "date", "+%s.%N"]).ok(),
        now(),
    );
    assert!(
        (before - 1.0..after + 1.0).contains(&seen.parse().unwrap()),
        "{before} {seen} {after}"
    );
}

#[test]
fn the_first_command_after_a_wake_has_the_right_time() {
    the_clock_is_right_after(4);
}

#[test]
#[ignore = "it waits a minute"]
fn the_first_command_after_a_minute_asleep_has_the_right_time() {
    the_clock_is_right_after(60);
}

#[test]
fn a_hold_keeps_a_detached_job_going_until_it_ends_or_the_hold_does() {
    let host = Host::with_sandbox(&["--idle", "1s"]);
    host.run(&[
        "exec",
        "-d",
        "--hold",
        "1h",
        "box",
        "--",
        "sh",
        "-c",
        "sleep 6; touch finished",
    ])
    .ok();
    host.crash_server();
    host.up();
    host.wait_for_state("box", at_rest());
    assert_eq!(host.run(&["exec", "box", "--", "ls"]).ok(), "finished");
    assert_eq!(host.json(&["hold", "box"]), json!([]));

    let asked = SystemTime::now();
    host.run(&["hold", "box", "5s"]).ok();
    host.wait_for_state("box", at_rest());
    assert!(asked.elapsed().unwrap() >= Duration::from_secs(5));

    let id = host.run(&["hold", "box", "1h"]).ok();
    // A container's job would not outlive `down`, so nothing wakes it afterwards.
    if !in_containers() {
        host.run(&["down"]).ok();
        host.up();
    }
    host.wait_for_state("box", "awake");
    assert_eq!(host.json(&["hold", "box"])[0]["id"], id);
    host.run(&["hold", "box", "--release"]).ok();
    host.wait_for_state("box", at_rest());
    host.run(&["hold", "box", "8d"]).fails("to 7 days");
}

#[test]
fn a_turn_goes_on_after_the_server_has_been_stopped_and_started() {
    only_in_vms!("saved RAM");
    let host = Host::start("");
    let chat = Chat::new(&host, "shell");
    let turn =
        chat.send("echo run >>runs; echo before; until [ -e go ]; do sleep 0.1; done; cat runs");
    chat.wait_for(turn, "agent_text");
    host.run(&["down"]).ok();
    host.up();
    chat.sh("touch go");
    assert_eq!(chat.finish(turn).answer(), "before\nrun");
}

#[test]
fn a_port_needs_the_token_and_carries_upgrades() {
    use std::io::{Read, Write};

    let host = Host::with_sandbox(&[]);
    start_server(&host, "box");
    let (id, token) = host.access("box");
    assert_eq!(
        send(
            host.request("GET", "/")
                .header("e2b-sandbox-id", &id)
                .header("e2b-sandbox-port", 8000)
        )
        .0,
        401
    );
    let at = |port: &str| {
        send(
            host.inside("box", "GET", "/health")
                .header("e2b-sandbox-port", port),
        )
    };
    assert_eq!(
        [at("8001").0, at("0").0, at("web").0, at("49983").0],
        [502, 400, 400, 200]
    );
    assert_has(&at("8001").1, "port is not open");

    let mut socket =
        std::net::TcpStream::connect(host.url().trim_start_matches("http://")).unwrap();
    let key = host.key();
    let ours = format!(
        "authorization: Bearer {key}\r\ne2b-sandbox-id: {id}\r\nx-access-token: {token}\r\ne2b-sandbox-port: 8000"
    );
    write!(
        socket,
        "GET / HTTP/1.1\r\nhost: box\r\nconnection: upgrade\r\nupgrade: shout\r\n{ours}\r\n\r\n"
    )
    .unwrap();
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        let mut byte = [0];
        socket.read_exact(&mut byte).unwrap();
        head.extend(byte);
    }
    assert_has(
        &String::from_utf8(head).unwrap(),
        "['connection', 'host', 'upgrade']",
    );
    socket.write_all(b"hello\n").unwrap();
    assert_eq!(std::io::read_to_string(socket).unwrap(), "HELLO\n");
}
