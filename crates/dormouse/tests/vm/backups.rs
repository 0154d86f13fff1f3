//! A backup of a server that is at work, and what comes back from it.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use axum::response::IntoResponse;
use serde_json::{Value, json};

use crate::support::chat::Chat;
use crate::support::host::{Ran, send};
use crate::support::origin::Origin;
use crate::support::{Host, assert_has, eventually, in_containers};

#[test]
fn a_backup_taken_under_load_restores_elsewhere_with_every_chat_and_file() {
    let origin = Origin::start(|_| "hello".into_response());
    let host = Host::start(&origin.serving(&["api.test"]));
    host.pipe(
        &["secret", "set", "KEY", "--host", "api.test"],
        b"the-real-value",
    )
    .ok();
    let key = host.run(&["user", "add", "ada"]).ok();
    host.add_scripted_harness();
    host.run(&["create", "box", "--secret", "KEY"]).ok();
    let sum = host.sh("head -c 20M /dev/urandom >data; sha256sum data");
    let job = host.run(&["exec", "-d", "box", "--", "sleep", "3600"]).ok();
    host.run(
        &[
            &["snapshot", "create", "box", "kept"][..],
            if in_containers() { &["--cold"] } else { &[] },
        ]
        .concat(),
    )
    .ok();
    let [busy, sleeping, unused] = [(); 3].map(|()| Chat::new(&host, "shell"));
    let file: Value = serde_json::from_str(
        &send(
            sleeping
                .request("POST", "/files?name=photo")
                .body("sent from a phone"),
        )
        .1,
    )
    .unwrap();
    sleeping.finish(
        sleeping
            .post(
                "/messages",
                json!({"text": "echo unsynced >note", "files": [file]}),
            )
            .1["seq"]
            .as_u64()
            .unwrap(),
    );
    host.run(&["sleep", &sleeping.sandbox]).ok();
    host.run(&[
        "exec",
        "-d",
        "box",
        "--",
        "sh",
        "-c",
        "while :; do head -c 1M /dev/urandom >a; mv a churn; sleep 0.1; done",
    ])
    .ok();

    let (done, turns) = (AtomicBool::new(false), AtomicU64::new(0));
    let (finished, log) = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Ordering::SeqCst) {
                let number = turns.load(Ordering::SeqCst) + 1;
                busy.say(&format!("echo {number} >>turns")).answer();
                turns.store(number, Ordering::SeqCst);
            }
        });
        scope.spawn(|| {
            while !done.load(Ordering::SeqCst) {
                host.run(&["rm", &host.run(&["create"]).ok()]).ok();
            }
        });
        let finished = eventually("some turns", || {
            Some(turns.load(Ordering::SeqCst)).filter(|&count| count > 2)
        });
        let (log, ran) = (busy.events(), host.run(&["backup", "backup"]));
        done.store(true, Ordering::SeqCst);
        ran.ok();
        (finished, log)
    });
    assert_eq!(host.sh("pgrep -fx 'sleep 3600'"), job);
    host.run(&["backup", "home/backup"])
        .fails("put it elsewhere");
    host.run(&["backup", "missing/backup"])
        .fails("No such file");
    eventually("the copies to go", || {
        std::fs::read_dir(host.home.join("scratch"))
            .unwrap()
            .next()
            .is_none()
            .then_some(())
    });

    let mut other = Host::stopped(&origin.serving(&["api.test"]));
    let (backup, names) = (host.folder.join("backup"), |host: &Host| {
        Ran::of(host.program("ls").args(["-A", "home"]).spawn().unwrap()).ok()
    });
    let (whole, path) = (std::fs::read(&backup).unwrap(), backup.to_str().unwrap());
    other
        .pipe(&["restore", "-"], &whole[..whole.len() - 1])
        .fails("cut short or damaged");
    other
        .pipe(&["restore", "--check", "-"], &whole[..whole.len() / 2])
        .fails("cut short or damaged");
    other
        .pipe(&["restore", "-"], b"a letter")
        .fails("not a backup");
    assert_eq!(names(&other), "config.toml\nserver.lock");
    host.run(&["restore", path])
        .fails("another server is already running");
    let restored = other.run(&["restore", path]);
    assert!(
        restored
            .stderr
            .contains("keys, devices and links are back as they were"),
        "{restored:#?}"
    );
    restored.ok();
    other.run(&["restore", path]).fails("is never overwritten");

    // It needs nothing from the first host, nor from its cache.
    other.cache = other.make_folder("cache");
    other.up();
    assert_eq!(other.key(), host.key());
    assert_has(
        &Ran::of(
            other
                .command(&["agent", "ls"])
                .env("DORMOUSE_KEY", key)
                .spawn()
                .unwrap(),
        )
        .ok(),
        "shell",
    );
    assert_eq!(
        other.json(&["harness", "ls"]),
        host.json(&["harness", "ls"])
    );
    let [busy, slept, unused] =
        [&busy, &sleeping, &unused].map(|chat| Chat::find(&other, &chat.id));
    assert_eq!(
        (slept.events(), &busy.events()[..log.len()]),
        (sleeping.events(), &log[..])
    );
    assert_eq!(
        send(slept.request("GET", &format!("/files/{}", file["id"].as_str().unwrap()))).1,
        "sent from a phone"
    );
    assert_eq!(slept.say("cat note").answer(), "unsynced");
    assert_eq!(unused.say("echo first").answer(), "first");
    let written = busy.say("cat turns").answer();
    assert!(
        (1..=finished)
            .map(|number| number.to_string())
            .eq(written.lines().take(finished.try_into().unwrap())),
        "{written}"
    );
    assert_eq!(
        other.sh(r#"sha256sum data; curl -sS -H "X-Key: $KEY" https://api.test"#),
        format!("{sum}\nhello")
    );
    assert_has(&origin.last().headers, "the-real-value");
    other.run(&["create", "copy", "-t", "kept"]).ok();
    assert_eq!(other.sh_in("copy", "sha256sum data"), sum);
    assert_eq!(
        other.sh_in("copy", "pgrep -fx 'sleep 3600' || true"),
        if in_containers() { "" } else { &job }
    );
    assert_eq!(std::fs::read_dir(&other.cache).unwrap().count(), 0);
}

#[test]
fn a_backup_that_fails_says_why_and_leaves_the_one_before() {
    let host = Host::start("");
    host.run(&["backup", "backup"]).ok();
    let first = std::fs::read(host.folder.join("backup")).unwrap();
    let closed = host.write("home/closed.pem", "");
    std::fs::set_permissions(&closed, std::os::unix::fs::PermissionsExt::from_mode(0o000)).unwrap();
    // Root reads it all the same.
    if host.user != Some(0) {
        host.run(&["backup", "backup"]).fails("closed.pem");
        assert_has(
            &host.json(&["status"])["notices"].to_string(),
            "the last backup failed",
        );
    }
    assert_eq!(std::fs::read(host.folder.join("backup")).unwrap(), first);
    host.run(&["restore", "--check", "backup"]).ok();

    let request = host
        .request("POST", "/api/v1/devices")
        .json(&json!({"token": host.json(&["pair"])["code"], "name": "Phone"}));
    let paired = crate::support::RUNTIME.block_on(request.send()).unwrap();
    let cookie = paired.headers()["set-cookie"]
        .to_str()
        .unwrap()
        .split(';')
        .next()
        .unwrap();
    assert_eq!(
        send(
            host.request("GET", "/api/v1/backup")
                .header("cookie", cookie)
        )
        .0,
        403
    );
}

#[test]
fn a_sandbox_that_wakes_while_its_disk_is_being_read_is_saved_as_it_was() {
    let host = Host::with_sandbox(&[]);
    let sum = host.sh("head -c 64M /dev/urandom >data; sha256sum data");
    host.run(&["sleep", "box"]).ok();
    let disk = host.folder_of("box").join("disk.ext4");
    let about = || std::fs::metadata(&disk).unwrap();
    // Nothing reads its output yet, so it stops in the middle of the disk.
    let mut backup = host.spawn(&["backup", "-"]);
    eventually("the disk to be lent", || {
        (std::os::unix::fs::MetadataExt::nlink(&about()) == 2).then_some(())
    });
    host.sh("head -c 64M /dev/urandom >new; mv new data; sync");
    let other = Host::stopped("");
    Ran::of(
        other
            .command(&["restore", "-"])
            .stdin(backup.stdout.take().unwrap())
            .spawn()
            .unwrap(),
    )
    .ok();
    Ran::of(backup).ok();
    other.up();
    assert_eq!(other.sh("sha256sum data"), sum);
}

#[test]
fn after_a_restore_no_message_has_run_twice_in_a_sandbox_or_in_its_memory() {
    const MESSAGES: usize = 8;
    let host = Host::start("");
    host.run(&[
        "agent",
        "create",
        "busy",
        "--harness",
        "shell",
        "--memory",
        "--ram",
        "256M",
    ])
    .ok();
    let chats = [(); 3].map(|()| Chat::new(&host, "busy"));
    // A large disk, taken first, leaves the others time to go on.
    chats[0].say("head -c 30M /dev/urandom >bulk").answer();
    let mut turns = Vec::new();
    for chat in &chats {
        let append = |number| {
            chat.send(&format!(
                "echo {number} | tee -a turns /memory/{}.md; sleep 0.2",
                chat.id
            ))
        };
        turns.push(Vec::from_iter((1..=MESSAGES).map(append)));
    }
    chats
        .iter()
        .zip(&turns)
        .for_each(|(chat, turns)| drop(chat.finish(turns[1])));

    // Nothing reads the backup until every message has run here.
    let mut backup = host.spawn(&["backup", "-"]);
    chats
        .iter()
        .zip(&turns)
        .for_each(|(chat, turns)| drop(chat.finish(turns[MESSAGES - 1])));
    host.run(&["memory", "mirror"]).ok();
    let other = Host::stopped("");
    Ran::of(
        other
            .command(&["restore", "-"])
            .stdin(backup.stdout.take().unwrap())
            .spawn()
            .unwrap(),
    )
    .ok();
    Ran::of(backup).ok();
    other.up();
    other.run(&["memory", "mirror"]).ok();

    for (chat, turns) in chats.iter().zip(&turns) {
        let chat = Chat::find(&other, &chat.id);
        // The turn that was under way at the backup's instant has ended with an error, and may or may not have written.
        let finished: Vec<_> = (1..)
            .zip(turns)
            .filter(|&(_, &turn)| chat.finish(turn).reason() == "end_turn")
            .collect();
        assert!(finished.len() >= MESSAGES - 1);
        let note = format!("{}.md", chat.id);
        for text in [
            chat.say("cat turns").answer(),
            other.run(&["memory", "show", &note]).ok(),
        ] {
            let numbers: Vec<usize> = text
                .lines()
                .map(|line| line.parse().expect(&text))
                .collect();
            assert!(numbers.is_sorted_by(|a, b| a < b), "{numbers:?}");
            assert!(
                finished.iter().all(|(number, _)| numbers.contains(number)),
                "{numbers:?}"
            );
        }
    }
}

#[test]
fn a_chat_that_is_deleted_during_a_backup_comes_back_with_its_disk() {
    let host = Host::start("");
    let [first, second] = [(); 2].map(|()| Chat::new(&host, "shell"));
    for chat in [&first, &second] {
        chat.say("echo kept >file; head -c 8M /dev/urandom >bulk")
            .answer();
    }
    // Its first byte comes after the backup's instant, and nothing reads the rest yet.
    let mut backup = host.spawn(&["backup", "-"]);
    let mut start = [0];
    std::io::Read::read_exact(backup.stdout.as_mut().unwrap(), &mut start).unwrap();
    for chat in [&first, &second] {
        host.run(&["chats", "rm", &chat.id]).ok();
    }
    let rest = backup.wait_with_output().unwrap();
    assert!(
        rest.status.success(),
        "{}",
        String::from_utf8_lossy(&rest.stderr)
    );

    let other = Host::stopped("");
    other
        .pipe(&["restore", "-"], &[&start[..], &rest.stdout].concat())
        .ok();
    other.up();
    for chat in [&first, &second] {
        assert_eq!(
            Chat::find(&other, &chat.id).say("cat file").answer(),
            "kept"
        );
    }
}
