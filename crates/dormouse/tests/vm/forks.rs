//! Copies: of a template's snapshot, from the pool, by fork, and by named snapshot.

use std::collections::HashSet;
use std::convert::Infallible;
use std::fs;
use std::io::{Read, Write};
use std::process::Stdio;
use std::sync::Arc;

use axum::body::Body;
use axum::response::IntoResponse;
use futures_util::stream;
use serde_json::json;

use crate::sleep::{ask_server, start_server};
use crate::support::host::Ran;
use crate::support::origin::Origin;
use crate::support::{Host, assert_has, eventually, found_on_disk, only_in_vms, usual_cpus};

const IDENTITY: &str = "hostname; cat /etc/machine-id /proc/sys/kernel/random/boot_id";

#[test]
fn sixteen_forks_share_their_past_and_nothing_that_must_be_unique() {
    only_in_vms!("saved RAM");
    let host = Host::with_sandbox(usual_cpus());
    // It runs the moment that a child does, so it sees what user code sees first.
    let watcher = "import os, socket, time
name = socket.gethostname()
open('/dev/shm/watching', 'w')
while True:
    now, random = socket.gethostname(), os.getrandom(16)
    if now != name: break
print(random.hex(), open('/etc/machine-id').read(), file=open('/dev/shm/first', 'w'), end='', flush=True)";
    host.run(&["exec", "-d", "box", "--", "python3", "-c", watcher])
        .ok();
    host.sh("until [ -e /dev/shm/watching ]; do sleep 0.1; done");
    let children = host.run(&["fork", "-n", "16", "box"]).ok();
    assert_eq!(children.lines().count(), 16);

    let mut seen: Vec<String> = host.sh(IDENTITY).lines().map(Into::into).collect();
    for child in children.lines() {
        let script = "until [ -s /dev/shm/first ]; do sleep 0.1; done; cat /dev/shm/first; hostname; cat /proc/sys/kernel/random/boot_id";
        seen.extend(host.sh_in(child, script).split_whitespace().map(Into::into));
        seen.push(host.access(child).1);
    }
    assert_eq!(
        (seen.len(), seen.iter().collect::<HashSet<_>>().len()),
        (83, 83),
        "{seen:#?}"
    );
    assert_eq!(
        host.sh("ls /dev/shm"),
        "watching",
        "the parent is who it was"
    );
    host.run(&["fork", "-n", "0", "box"]).fails("from 1 to 100");
}

#[test]
fn a_copy_has_disk_and_ram_of_one_instant_and_outlives_its_parent_and_its_template() {
    only_in_vms!("saved RAM");
    let host = Host::with_sandbox(&["-e", "KEPT=yes", "--allow", "only.test"]);
    let secret = start_server(&host, "box");
    // It stops for good if the disk is ever out of step with its count.
    let counter = "import os, time
file, count = os.open('count', os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_SYNC), 0
while True:
    os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)
    assert os.pread(file, count + 9, 0) == b'x' * count
    count += os.write(file, b'x')
    time.sleep(0.05)";
    host.run(&["exec", "-d", "box", "--", "python3", "-c", counter])
        .ok();
    let counts_on = "from=$(stat -c %s count); while [ $(stat -c %s count) -lt $((from + 2)) ]; do pgrep -f '[f]advise' >/dev/null || exit; done";
    host.sh("until [ -s count ]; do sleep 0.1; done");

    let of_running = host.run(&["fork", "box"]).ok();
    let id = host.run(&["snapshot", "create", "box", "warm"]).ok();
    host.run(&["snapshot", "create", "box", "plain", "--cold"])
        .ok();
    host.sh(counts_on);
    host.run(&["sleep", "box"]).ok();
    let of_sleeping = host.run(&["fork", "box"]).ok();
    assert_eq!(host.sandbox("box")["state"], "asleep");
    for (name, cause) in [
        ("warm", "exists already"),
        ("base", "name of a template"),
        ("a b", "cannot be a name"),
    ] {
        host.run(&["snapshot", "create", "box", name]).fails(cause);
    }
    let listed = host.json(&["snapshot", "ls"]);
    assert_eq!(
        (&listed[0]["id"], &listed[0]["ram"], &listed[1]["ram"]),
        (&json!(id), &json!(true), &json!(false))
    );
    let other = host.run(&["user", "add", "other"]).ok();
    let as_other = |method, path: &str| {
        crate::support::host::send(
            host.request(method, path)
                .bearer_auth(&other)
                .json(&json!({"templateID": id})),
        )
    };
    assert_eq!(
        [
            as_other("POST", "/v2/sandboxes").0,
            as_other("DELETE", &format!("/templates/{id}")).0
        ],
        [404, 404]
    );
    assert_eq!(as_other("GET", "/snapshots").1, "[]");

    let parents = host.sh(IDENTITY);
    host.run(&["rm", "box"]).ok();
    host.run(&["template", "rm", "base"]).ok();
    host.run(&["create", "-t", "warm", "--ram", "1GiB"])
        .fails("cannot be changed");
    let (of_snapshot, of_disk) = (
        host.run(&["create", "-t", "warm"]).ok(),
        host.run(&["create", "-t", "plain"]).ok(),
    );
    for snapshot in [&id, "plain"] {
        host.run(&["snapshot", "rm", snapshot]).ok();
    }
    host.run(&["snapshot", "rm", "base"]).fails("no snapshot");
    for child in [&of_running, &of_sleeping, &of_snapshot] {
        host.run(&["sleep", child]).ok();
        assert_eq!(ask_server(&host, child), secret);
        assert_has(
            &host.sh_in(
                child,
                &format!("{counts_on}; echo $KEPT; curl -s http://other.test"),
            ),
            "yes\n",
        );
    }
    let identity = host.sh_in(
        &of_disk,
        &format!("test -s count && ! pgrep python3 && {IDENTITY}"),
    );
    assert!(
        identity.lines().all(|line| !parents.contains(line)),
        "{identity}"
    );

    host.run(&["rm", &of_running, &of_sleeping, &of_snapshot, &of_disk])
        .ok();
    for folder in ["sandboxes", "snapshots", "shapes", "disks", "scratch"] {
        eventually(folder, || {
            fs::read_dir(host.home.join(folder))
                .unwrap()
                .next()
                .is_none()
                .then_some(())
        });
    }
}

#[test]
fn twenty_forks_disturb_no_upload_download_or_stream_of_the_parents() {
    only_in_vms!("saved RAM");
    const PIECE: usize = 256 * 1024;
    let mut data = vec![0; 21 * PIECE];
    blake3::Hasher::new().finalize_xof().fill(&mut data);
    let (feed, fed) = tokio::sync::mpsc::unbounded_channel::<Vec<u8>>();
    let fed = Arc::new(tokio::sync::Mutex::new(fed));
    let origin = Origin::start(move |_| {
        let pieces = stream::unfold(fed.clone(), async |fed| {
            let piece = fed.lock().await.recv().await?;
            Some((Ok::<_, Infallible>(piece), fed))
        });
        Body::from_stream(pieces).into_response()
    });
    let host = Host::start(&origin.serving(&["model.test"]));
    host.run(&[&["create", "box"], usual_cpus()].concat()).ok();
    host.write("data", &data);
    host.run(&["cp", "data", "box:"]).ok();

    let stream = host.spawn(&[
        "exec",
        "box",
        "--",
        "sh",
        "-c",
        "curl -sS https://model.test -o streamed; echo $? >status",
    ]);
    let mut input = host
        .command(&["exec", "box", "--", "sh", "-c", "cat >piped"])
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    let mut output = host.spawn(&["exec", "box", "--", "cat", "data"]);
    let (send_piece, pieces) = tokio::sync::mpsc::channel::<Vec<u8>>(1);
    let body = stream::unfold(pieces, async |mut pieces| {
        Some((Ok::<_, Infallible>(pieces.recv().await?), pieces))
    });
    let upload = host
        .inside("box", "POST", "/files?path=uploaded")
        .body(reqwest::Body::wrap_stream(body));
    let upload = crate::support::RUNTIME.spawn(async { upload.send().await.unwrap().status() });
    let download = host.inside("box", "GET", "/files?path=data");
    let mut download = crate::support::RUNTIME.block_on(async { download.send().await.unwrap() });
    eventually("the stream to begin", || origin.seen().pop());

    let (mut printed, mut downloaded) = (Vec::new(), Vec::new());
    for (round, piece) in data.chunks(PIECE).enumerate() {
        let fork = (round < 20).then(|| host.spawn(&["fork", "box"]));
        feed.send(piece.into()).unwrap();
        send_piece.blocking_send(piece.into()).unwrap();
        input.stdin.as_mut().unwrap().write_all(piece).unwrap();
        output
            .stdout
            .as_mut()
            .unwrap()
            .take(PIECE as u64)
            .read_to_end(&mut printed)
            .unwrap();
        while downloaded.len() < printed.len() {
            downloaded.extend(
                crate::support::RUNTIME
                    .block_on(download.chunk())
                    .unwrap()
                    .unwrap(),
            );
        }
        let Some(child) = fork.map(|fork| Ran::of(fork).ok()) else {
            continue;
        };
        if round == 10 {
            let status = host.sh_in(
                &child,
                "until [ -s status ]; do sleep 0.1; done; cat status",
            );
            assert_ne!(status, "0", "in a child the connection is reset");
            host.run(&["sleep", &child]).ok(); // Nobody is waiting for its copies of the commands.
        }
        host.run(&["rm", &child]).ok();
    }
    drop((feed, send_piece, input.stdin.take()));
    [stream, input, output]
        .into_iter()
        .for_each(|child| drop(Ran::of(child).ok()));
    assert_eq!(crate::support::RUNTIME.block_on(upload).unwrap(), 200);
    assert!(printed == data && downloaded == data);
    assert_eq!(
        host.sh("cmp data streamed && cmp data piped && cmp data uploaded && cat status"),
        "0"
    );
}

#[test]
fn a_pooled_machine_is_used_once_and_a_templates_snapshot_is_nobodys() {
    only_in_vms!("saved RAM");
    let host = Host::start("[sandbox]\npool = 1");
    host.run(&["create", "a-private-name", "-e", "A=a-private-value"])
        .ok();
    let machine_id = host.sh_in("a-private-name", "cat /etc/machine-id");
    let pooled = || {
        eventually("the pool to fill", || {
            (host.metric("dormouse_pooled") == 1.0).then(|| host.machines_in("scratch"))
        })
    };

    let mut identities = HashSet::new();
    for name in ["first", "second"] {
        let waiting = pooled();
        host.run(&["create", name]).ok();
        assert_eq!(waiting, [host.vmm_pid(name)]);
        identities.extend(
            host.sh_in(name, &format!("test ! -e file && touch file && {IDENTITY}"))
                .lines()
                .map(String::from),
        );
    }
    assert_eq!(identities.len(), 6);
    crate::support::kill(pooled()[0]);
    host.run(&["create", "third"]).ok();
    host.run(&["sleep", "first"]).ok();
    assert_eq!(host.sh_in("first", "ls"), "file");

    let shape = fs::read_dir(host.home.join("shapes"))
        .unwrap()
        .next()
        .unwrap()
        .unwrap()
        .path();
    let files = fs::read_dir(shape.join("ram"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let texts = [
        "127.0.1.1\tsandbox",
        "a-private-name",
        "a-private-value",
        &machine_id,
    ];
    let found: Vec<_> = files
        .chain([shape.join("disk.ext4")])
        .map(|path| found_on_disk(&path, texts))
        .collect();
    assert_eq!(
        [0, 1, 2, 3].map(|text| found.iter().any(|file| file[text])),
        [true, false, false, false]
    );

    pooled();
    host.crash_server();
    host.configure("");
    host.up();
    assert_eq!(host.machines_in("scratch"), [0; 0]);
}
