//! Copies: of a template's snapshot, from the pool, by fork, and by named snapshot.

use std::collections::HashSet;
use std::convert::Infallible;
use std::io::{Read, Write};
use std::process::Stdio;
use std::sync::Arc;

use axum::body::Body;
use axum::response::IntoResponse;
use futures_util::stream;
use serde_json::json;
use tokio::sync::{Mutex, mpsc};

use crate::sleep::{ask_server, start_server};
use crate::support::host::{Ran, send};
use crate::support::origin::Origin;
use crate::support::{
    Host, RUNTIME, assert_has, found_on_disk, kill, names_in, noise, only_in_vms, runs_in_vms,
    scenario, usual_cpus, wait_until,
};

/// Prints three lines that no two sandboxes may share.
const IDENTITY: &str = "hostname; cat /etc/machine-id /proc/sys/kernel/random/boot_id";

/// Records random bytes and the machine id the moment that it runs in a child, so it sees what
/// user code sees first.
const WATCHER: &str = "import os, socket, time
name = socket.gethostname()
open('/dev/shm/watching', 'w')
while True:
    now, random = socket.gethostname(), os.getrandom(16)
    if now != name: break
machine = open('/etc/machine-id').read()
print(random.hex(), machine, file=open('/dev/shm/first', 'w'), end='', flush=True)";

/// The sandbox `box`, which runs [`WATCHER`], and its forks.
struct Family {
    host: Host,
    children: Vec<String>,
}

impl Family {
    fn of_sixteen() -> Self {
        let host = Host::with_sandbox(usual_cpus());
        host.start_detached("python3", WATCHER);
        host.sh("until [ -e /dev/shm/watching ]; do sleep 0.1; done");
        let ids = host.cli("fork -n 16 box").ok();
        let children = ids.lines().map(String::from).collect();
        Self { host, children }
    }
}

scenario!(a_fork_into_many if runs_in_vms: Family::of_sixteen =>
    makes_as_many_as_were_asked_for,
    shares_nothing_that_must_be_unique,
    leaves_the_parent_who_it_was,
    needs_a_count_in_range,
);

fn makes_as_many_as_were_asked_for(family: &Family) {
    assert_eq!(family.children.len(), 16);
}

fn shares_nothing_that_must_be_unique(family: &Family) {
    let host = &family.host;
    let childs_identity = "until [ -s /dev/shm/first ]; do sleep 0.1; done
        cat /dev/shm/first; hostname; cat /proc/sys/kernel/random/boot_id";

    let mut values: Vec<_> = host.sh(IDENTITY).lines().map(String::from).collect();
    for child in &family.children {
        let identity = host.sh_in(child, childs_identity);
        values.extend(identity.split_whitespace().map(String::from));
        let (_, access_token) = host.access(child);
        values.push(access_token);
    }

    assert_eq!(values.len(), 3 + 16 * 5, "{values:#?}");
    let distinct: HashSet<_> = values.iter().collect();
    assert_eq!(distinct.len(), values.len(), "{values:#?}");
}

fn leaves_the_parent_who_it_was(family: &Family) {
    assert_eq!(family.host.sh("ls /dev/shm"), "watching");
}

fn needs_a_count_in_range(family: &Family) {
    family.host.cli("fork -n 0 box").fails("from 1 to 100");
}

/// Counts both in RAM and on disk, and stops for good if the two are ever out of step.
const COUNTER: &str = "import os, time
file, count = os.open('count', os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_SYNC), 0
while True:
    os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)
    assert os.pread(file, count + 9, 0) == b'x' * count
    count += os.write(file, b'x')
    time.sleep(0.05)";

/// Ends the script with a failure unless [`COUNTER`] goes on counting.
const COUNTS_ON: &str = "from=$(stat -c %s count)
while [ $(stat -c %s count) -lt $((from + 2)) ]; do pgrep -f '[f]advise' >/dev/null || exit; done";

/// The sandbox `box`, which runs [`COUNTER`] and a web server, and the copies that are made of it.
struct Copies {
    host: Host,
    /// The answer of the web server, which exists only in its RAM.
    secret: String,
    /// What [`IDENTITY`] printed in the parent.
    parents_identity: String,
    /// The id of the snapshot `warm`. The snapshot `plain` has no RAM.
    snapshot: String,
    /// The ids of the copies that have the parent's RAM.
    with_ram: Vec<String>,
}

impl Copies {
    fn of_a_running_sandbox() -> Self {
        let host = Host::with_sandbox(&["-e", "KEPT=yes", "--allow", "only.test"]);
        let secret = start_server(&host, "box");
        host.start_detached("python3", COUNTER);
        host.sh("until [ -s count ]; do sleep 0.1; done");

        let fork = host.cli("fork box").ok();
        let snapshot = host.cli("snapshot create box warm").ok();
        host.cli("snapshot create box plain --cold").ok();
        Self {
            parents_identity: host.sh(IDENTITY),
            host,
            secret,
            snapshot,
            with_ram: vec![fork],
        }
    }
}

scenario!(a_copy if runs_in_vms: Copies::of_a_running_sandbox =>
    leaves_a_running_parent_running,
    leaves_a_sleeping_parent_asleep,
    needs_a_free_name_as_a_snapshot,
    is_listed_with_whether_it_has_ram,
    is_hidden_from_other_users,
    keeps_the_size_of_its_ram,
    outlives_all_that_it_came_from,
    is_not_confused_with_a_template,
    has_its_parents_processes,
    has_the_disk_of_the_same_instant_as_its_ram,
    has_its_parents_settings,
    boots_as_a_new_machine_if_it_has_no_ram,
    leaves_nothing_when_deleted,
);

fn leaves_a_running_parent_running(copies: &Copies) {
    copies.host.sh(COUNTS_ON);
}

fn leaves_a_sleeping_parent_asleep(copies: &mut Copies) {
    let host = &copies.host;
    host.cli("sleep box").ok();
    copies.with_ram.push(host.cli("fork box").ok());
    assert_eq!(host.sandbox("box")["state"], "asleep");
}

fn needs_a_free_name_as_a_snapshot(copies: &Copies) {
    for (name, cause) in [
        ("warm", "exists already"),
        ("base", "name of a template"),
        ("a b", "cannot be a name"),
    ] {
        let ran = copies.host.run(&["snapshot", "create", "box", name]);
        ran.fails(cause);
    }
}

fn is_listed_with_whether_it_has_ram(copies: &Copies) {
    let listed = copies.host.json(&["snapshot", "ls"]);
    assert_eq!(listed[0]["id"], copies.snapshot);
    assert_eq!(listed[0]["ram"], true);
    assert_eq!(listed[1]["ram"], false);
}

fn is_hidden_from_other_users(copies: &Copies) {
    let key = copies.host.cli("user add other").ok();
    let as_other = |method: &str, path: &str| {
        let request = copies.host.request(method, path).bearer_auth(&key);
        send(request.json(&json!({"templateID": copies.snapshot})))
    };
    let template = format!("/templates/{}", copies.snapshot);
    assert_eq!(as_other("POST", "/v2/sandboxes").0, 404);
    assert_eq!(as_other("DELETE", &template).0, 404);
    assert_eq!(as_other("GET", "/snapshots").1, "[]");
}

fn keeps_the_size_of_its_ram(copies: &Copies) {
    copies
        .host
        .cli("create -t warm --ram 1GiB")
        .fails("cannot be changed");
}

/// The parent, its template and the snapshots are gone for all the behaviours that follow.
fn outlives_all_that_it_came_from(copies: &mut Copies) {
    let host = &copies.host;
    host.cli("rm box").ok();
    host.cli("template rm base").ok();
    copies.with_ram.push(host.cli("create -t warm").ok());
    host.cli("create disk-only -t plain").ok();
    host.run(&["snapshot", "rm", &copies.snapshot]).ok();
    host.cli("snapshot rm plain").ok();
}

fn is_not_confused_with_a_template(copies: &Copies) {
    copies.host.cli("snapshot rm base").fails("no snapshot");
}

fn has_its_parents_processes(copies: &Copies) {
    for child in &copies.with_ram {
        copies.host.run(&["sleep", child]).ok();
        assert_eq!(ask_server(&copies.host, child), copies.secret);
    }
}

fn has_the_disk_of_the_same_instant_as_its_ram(copies: &Copies) {
    for child in &copies.with_ram {
        copies.host.sh_in(child, COUNTS_ON);
    }
}

fn has_its_parents_settings(copies: &Copies) {
    // Output is trimmed, so the line break is there only if curl prints a refusal after it.
    let script = "echo $KEPT; curl -s http://other.test";
    for child in &copies.with_ram {
        assert_has(&copies.host.sh_in(child, script), "yes\n");
    }
}

fn boots_as_a_new_machine_if_it_has_no_ram(copies: &Copies) {
    let script = format!("test -s count && ! pgrep python3 && {IDENTITY}");
    let identity = copies.host.sh_in("disk-only", &script);
    for line in identity.lines() {
        assert!(!copies.parents_identity.contains(line), "{identity}");
    }
}

fn leaves_nothing_when_deleted(copies: &Copies) {
    let host = &copies.host;
    host.cli(&format!("rm {} disk-only", copies.with_ram.join(" ")))
        .ok();
    for folder in ["sandboxes", "snapshots", "shapes", "disks", "scratch"] {
        wait_until(folder, || names_in(&host.home.join(folder)).is_empty());
    }
}

/// Starts a site whose response is whatever is sent to the channel, until that closes.
fn streaming_origin() -> (Origin, mpsc::UnboundedSender<Vec<u8>>) {
    let (sender, receiver) = mpsc::unbounded_channel::<Vec<u8>>();
    let receiver = Arc::new(Mutex::new(receiver));
    let origin = Origin::start(move |_| {
        let pieces = stream::unfold(receiver.clone(), async |receiver| {
            let piece = receiver.lock().await.recv().await?;
            Some((Ok::<_, Infallible>(piece), receiver))
        });
        Body::from_stream(pieces).into_response()
    });
    (origin, sender)
}

/// Returns a request body that is whatever is sent to the channel, until that closes.
fn streaming_body() -> (reqwest::Body, mpsc::Sender<Vec<u8>>) {
    let (sender, receiver) = mpsc::channel::<Vec<u8>>(1);
    let pieces = stream::unfold(receiver, async |mut receiver| {
        let piece = receiver.recv().await?;
        Some((Ok::<_, Infallible>(piece), receiver))
    });
    (reqwest::Body::wrap_stream(pieces), sender)
}

fn assert_has_none_of_its_parents_connections(host: &Host, child: &str) {
    let status = host.sh_in(child, "until [ -s status ]; do sleep 0.1; done; cat status");
    assert_ne!(status, "0", "in a child the connection is reset");
    // The sleep is not refused, since nobody is waiting for the child's copies of the commands.
    host.run(&["sleep", child]).ok();
}

#[test]
fn twenty_forks_disturb_no_upload_download_or_stream_of_the_parents() {
    only_in_vms!("saved RAM");
    const FORKS: usize = 20;
    const PIECE: usize = 256 * 1024;
    let data = noise((FORKS + 1) * PIECE);
    let (origin, to_origin) = streaming_origin();
    let host = Host::start(&origin.serving(&["model.test"]));
    host.run(&[&["create", "box"], usual_cpus()].concat()).ok();
    host.write("data", &data);
    host.cli("cp data box:").ok();

    // The data goes five ways at once: from a site, to stdin, from stdout, and up and down.
    let fetch = "curl -sS https://model.test -o streamed; echo $? >status";
    let fetcher = host.spawn(&["exec", "box", "--", "sh", "-c", fetch]);
    let mut reader = host
        .command(&["exec", "box", "--", "sh", "-c", "cat >piped"])
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    let mut stdin = reader.stdin.take().unwrap();
    let mut printer = host.spawn(&["exec", "box", "--", "cat", "data"]);
    let (body, to_upload) = streaming_body();
    let upload = host.sandbox_request("box", "POST", "/files?path=uploaded");
    let upload = RUNTIME.spawn(async { upload.body(body).send().await.unwrap().status() });
    let download = host.sandbox_request("box", "GET", "/files?path=data");
    let mut download = RUNTIME.block_on(async { download.send().await.unwrap() });
    wait_until("the stream to begin", || !origin.requests().is_empty());

    let mut printed = Vec::new();
    let mut downloaded = Vec::new();
    let mut transfer = |piece: &[u8]| {
        to_origin.send(piece.to_vec()).unwrap();
        to_upload.blocking_send(piece.to_vec()).unwrap();
        stdin.write_all(piece).unwrap();
        let stdout = printer.stdout.as_mut().unwrap();
        stdout.take(PIECE as u64).read_to_end(&mut printed).unwrap();
        while downloaded.len() < printed.len() {
            let chunk = RUNTIME.block_on(download.chunk()).unwrap().unwrap();
            downloaded.extend_from_slice(&chunk);
        }
    };
    let (during_forks, afterwards) = data.split_at(FORKS * PIECE);
    for (round, piece) in during_forks.chunks(PIECE).enumerate() {
        let fork = host.spawn(&["fork", "box"]);
        transfer(piece);
        let child = Ran::of(fork).ok();
        if round == FORKS / 2 {
            assert_has_none_of_its_parents_connections(&host, &child);
        }
        host.run(&["rm", &child]).ok();
    }
    transfer(afterwards);

    drop(to_origin);
    drop(to_upload);
    drop(stdin);
    for command in [fetcher, reader, printer] {
        Ran::of(command).ok();
    }
    assert_eq!(RUNTIME.block_on(upload).unwrap(), 200);
    assert!(printed == data);
    assert!(downloaded == data);
    let compare = "cmp data streamed && cmp data piped && cmp data uploaded && cat status";
    assert_eq!(host.sh(compare), "0");
}

/// A server with a pool of one machine.
struct Pool {
    host: Host,
    /// The machine id of the sandbox whose creation made the template's snapshot.
    first_machine_id: String,
}

impl Pool {
    fn start() -> Self {
        let host = Host::start_empty("[sandbox]\npool = 1");
        host.cli("create a-private-name -e A=a-private-value").ok();
        let first_machine_id = host.sh_in("a-private-name", "cat /etc/machine-id");
        Self {
            host,
            first_machine_id,
        }
    }

    /// Waits for the pool to fill, and returns the process ids of its machines.
    fn machines(&self) -> Vec<u32> {
        wait_until("the pool to fill", || {
            self.host.metric("dormouse_pooled") == 1.0
        });
        self.host.machine_pids_in("scratch")
    }
}

scenario!(a_pooled_machine if runs_in_vms: Pool::start =>
    is_used_once,
    is_passed_over_if_it_has_died,
    sleeps_like_any_other,
    comes_from_a_snapshot_that_is_nobodys,
    is_ended_by_the_next_server,
);

fn is_used_once(pool: &Pool) {
    let host = &pool.host;
    let script = format!("test ! -e file && touch file && {IDENTITY}");
    let mut identities = HashSet::new();
    for name in ["first", "second"] {
        let waiting = pool.machines();
        host.run(&["create", name]).ok();
        assert_eq!(waiting, [host.vmm_pid(name)]);
        identities.extend(host.sh_in(name, &script).lines().map(String::from));
    }
    assert_eq!(identities.len(), 6);
}

fn is_passed_over_if_it_has_died(pool: &Pool) {
    kill(pool.machines()[0]);
    pool.host.cli("create third").ok();
}

fn sleeps_like_any_other(pool: &Pool) {
    pool.host.cli("sleep first").ok();
    assert_eq!(pool.host.sh_in("first", "ls"), "file");
}

fn comes_from_a_snapshot_that_is_nobodys(pool: &Pool) {
    let shapes = pool.host.home.join("shapes");
    let shape = shapes.join(&names_in(&shapes)[0]);
    let mut files = vec![shape.join("disk.ext4")];
    for name in names_in(&shape.join("ram")) {
        files.push(shape.join("ram").join(name));
    }

    // The first text is everybody's, and shows that the search works.
    let texts = [
        "127.0.1.1\tsandbox",
        "a-private-name",
        "a-private-value",
        &pool.first_machine_id,
    ];
    let mut search_works = false;
    for file in files {
        let [has_common_text, private @ ..] = found_on_disk(&file, texts);
        assert_eq!(private, [false; 3], "{}", file.display());
        search_works |= has_common_text;
    }
    assert!(search_works);
}

fn is_ended_by_the_next_server(pool: &Pool) {
    pool.machines();
    pool.host.crash_and_reconfigure("");
    assert_eq!(pool.host.machine_pids_in("scratch"), [0; 0]);
}
