//! A backup of a server that is at work, and what comes back from it.

use std::fs::{self, Permissions};
use std::io::Read;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::process::Child;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use axum::response::IntoResponse;
use serde_json::{Value, json};

use crate::support::chat::{Chat, ChatIds};
use crate::support::host::{Ran, send};
use crate::support::origin::Origin;
use crate::support::set_ups::default_server;
use crate::support::{
    Host, RUNTIME, assert_has, in_containers, names_in, numbered_lines, parse_json, scenario,
    string, wait_until,
};

const FIND_JOB: &str = "pgrep -fx 'sleep 3600'";

/// How far a busy chat had come before a backup began.
struct Progress {
    finished_turns: u32,
    events: Vec<Value>,
}

/// A server that was backed up while it worked, and an empty home to restore that into.
struct BackedUp {
    target: Host,
    source: Host,
    origin: Origin,
    adas_key: String,
    /// What `sha256sum data` printed in the sandbox `box`.
    checksum: String,
    /// The process id of a job in `box`.
    job: String,
    busy: ChatIds,
    progress: Progress,
    sleeping: ChatIds,
    /// The id of a file that was sent to the sleeping chat.
    attachment: String,
    unused: ChatIds,
}

impl BackedUp {
    fn under_load() -> Self {
        let origin = Origin::start(|_| "hello".into_response());
        let config = origin.serving(&["api.test"]);
        let source = Host::start(&config);
        source.set_secret("KEY", "api.test", "the-real-value");
        let adas_key = source.cli("user add ada").ok();
        source.add_scripted_harness();

        source.cli("create box --secret KEY").ok();
        let checksum = source.sh("head -c 20M /dev/urandom >data; sha256sum data");
        let job = source.cli("exec -d box -- sleep 3600").ok();
        if in_containers() {
            source.cli("snapshot create box kept --cold").ok();
        } else {
            source.cli("snapshot create box kept").ok();
        }

        let busy = Chat::new(&source, "shell").ids();
        let sleeping = Chat::new(&source, "shell").ids();
        let unused = Chat::new(&source, "shell").ids();
        let attachment = say_with_attachment(&sleeping.on(&source), "echo unsynced >note");
        source.run(&["sleep", &sleeping.sandbox]).ok();

        let churn = "while :; do head -c 1M /dev/urandom >a; mv a churn; sleep 0.1; done";
        source.start_detached("sh", churn);
        let progress = back_up_while_busy(&busy.on(&source));

        Self {
            target: Host::stopped(&config),
            source,
            origin,
            adas_key,
            checksum,
            job,
            busy,
            progress,
            sleeping,
            attachment,
            unused,
        }
    }

    fn bytes(&self) -> Vec<u8> {
        fs::read(self.source.folder.join("backup")).unwrap()
    }

    fn restore_on(&self, host: &Host) -> Ran {
        let backup = self.source.folder.join("backup");
        host.run(&["restore", backup.to_str().unwrap()])
    }

    fn restored(&self, chat: &ChatIds) -> Chat<'_> {
        Chat::find(&self.target, &chat.id)
    }
}

/// Runs a turn whose message has a file attached, and returns the file's id.
fn say_with_attachment(chat: &Chat, text: &str) -> String {
    let upload = chat.request("POST", "/files?name=photo");
    let file = parse_json(&send(upload.body("sent from a phone")).1);
    let id = string(&file["id"]);
    let (_, accepted) = chat.post("/messages", json!({"text": text, "files": [file]}));
    chat.finish(accepted["seq"].as_u64().unwrap());
    id
}

/// Writes the file `backup` while `chat` runs turn after turn, and sandboxes come and go.
fn back_up_while_busy(chat: &Chat) -> Progress {
    let host = chat.host;
    let is_done = AtomicBool::new(false);
    let turns = AtomicU32::new(0);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::SeqCst) {
                let number = turns.load(Ordering::SeqCst) + 1;
                chat.say(&format!("echo {number} >>turns")).answer();
                turns.store(number, Ordering::SeqCst);
            }
        });
        scope.spawn(|| {
            while !is_done.load(Ordering::SeqCst) {
                let sandbox = host.run(&["create"]).ok();
                host.run(&["rm", &sandbox]).ok();
            }
        });

        wait_until("some turns", || turns.load(Ordering::SeqCst) > 2);
        let finished_turns = turns.load(Ordering::SeqCst);
        let events = chat.events();
        let backup = host.run(&["backup", "backup"]);
        // The threads are stopped first, since a panic would wait for them.
        is_done.store(true, Ordering::SeqCst);
        backup.ok();
        Progress {
            finished_turns,
            events,
        }
    })
}

scenario!(a_backup_under_load: BackedUp::under_load =>
    leaves_processes_running,
    cannot_be_written_into_the_home,
    cannot_be_written_into_a_missing_folder,
    leaves_no_copies_behind,
    is_refused_if_cut_short,
    is_told_from_another_kind_of_file,
    restores_nothing_if_refused,
    is_not_restored_under_a_running_server,
    restores_into_an_empty_home,
    never_overwrites_a_home,
    starts_with_an_empty_cache,
    has_every_key,
    has_every_harness,
    has_every_chats_log,
    has_the_attachments,
    has_a_sleeping_sandboxs_unsynced_file,
    has_a_chat_that_was_never_used,
    has_the_work_of_every_finished_turn,
    has_a_running_sandboxs_disk,
    has_the_secrets,
    has_the_snapshots,
    needs_nothing_in_the_cache,
);

fn leaves_processes_running(backup: &BackedUp) {
    assert_eq!(backup.source.sh(FIND_JOB), backup.job);
}

fn cannot_be_written_into_the_home(backup: &BackedUp) {
    backup
        .source
        .cli("backup home/backup")
        .fails("put it elsewhere");
}

fn cannot_be_written_into_a_missing_folder(backup: &BackedUp) {
    backup
        .source
        .cli("backup missing/backup")
        .fails("No such file");
}

fn leaves_no_copies_behind(backup: &BackedUp) {
    let scratch = backup.source.home.join("scratch");
    wait_until("the copies to go", || names_in(&scratch).is_empty());
}

fn is_refused_if_cut_short(backup: &BackedUp) {
    let whole = backup.bytes();
    let target = &backup.target;
    target
        .pipe(&["restore", "-"], &whole[..whole.len() - 1])
        .fails("cut short or damaged");
    target
        .pipe(&["restore", "--check", "-"], &whole[..whole.len() / 2])
        .fails("cut short or damaged");
}

fn is_told_from_another_kind_of_file(backup: &BackedUp) {
    let ran = backup.target.pipe(&["restore", "-"], b"a letter");
    ran.fails("not a backup");
}

fn restores_nothing_if_refused(backup: &BackedUp) {
    let mut names = names_in(&backup.target.home);
    names.sort();
    assert_eq!(names, ["config.toml", "server.lock"]);
}

fn is_not_restored_under_a_running_server(backup: &BackedUp) {
    let ran = backup.restore_on(&backup.source);
    ran.fails("another server is already running");
}

fn restores_into_an_empty_home(backup: &BackedUp) {
    let ran = backup.restore_on(&backup.target);
    assert_has(&ran.stderr, "keys, devices and links are back as they were");
    ran.ok();
}

fn never_overwrites_a_home(backup: &BackedUp) {
    let ran = backup.restore_on(&backup.target);
    ran.fails("is never overwritten");
}

fn starts_with_an_empty_cache(backup: &mut BackedUp) {
    backup.target.cache = backup.target.make_folder("cache");
    backup.target.up();
}

fn has_every_key(backup: &BackedUp) {
    assert_eq!(backup.target.key(), backup.source.key());
    let agents = backup
        .target
        .cli_with_key(&backup.adas_key, "agent ls")
        .ok();
    assert_has(&agents, "shell");
}

fn has_every_harness(backup: &BackedUp) {
    let list = ["harness", "ls"];
    assert_eq!(backup.target.json(&list), backup.source.json(&list));
}

fn has_every_chats_log(backup: &BackedUp) {
    let original = backup.sleeping.on(&backup.source).events();
    assert_eq!(backup.restored(&backup.sleeping).events(), original);

    let before_the_backup = backup.progress.events.as_slice();
    let restored = backup.restored(&backup.busy).events();
    assert_eq!(&restored[..before_the_backup.len()], before_the_backup);
}

fn has_the_attachments(backup: &BackedUp) {
    let chat = backup.restored(&backup.sleeping);
    let download = chat.request("GET", &format!("/files/{}", backup.attachment));
    assert_eq!(send(download).1, "sent from a phone");
}

fn has_a_sleeping_sandboxs_unsynced_file(backup: &BackedUp) {
    let chat = backup.restored(&backup.sleeping);
    assert_eq!(chat.say("cat note").answer(), "unsynced");
}

fn has_a_chat_that_was_never_used(backup: &BackedUp) {
    let chat = backup.restored(&backup.unused);
    assert_eq!(chat.say("echo first").answer(), "first");
}

fn has_the_work_of_every_finished_turn(backup: &BackedUp) {
    let written = backup.restored(&backup.busy).say("cat turns").answer() + "\n";
    let expected = numbered_lines(backup.progress.finished_turns);
    assert!(written.starts_with(&expected), "{written}");
}

fn has_a_running_sandboxs_disk(backup: &BackedUp) {
    assert_eq!(backup.target.sh("sha256sum data"), backup.checksum);
}

fn has_the_secrets(backup: &BackedUp) {
    let use_secret = r#"curl -sS -H "X-Key: $KEY" https://api.test"#;
    assert_eq!(backup.target.sh(use_secret), "hello");
    assert_has(&backup.origin.last().headers, "the-real-value");
}

fn has_the_snapshots(backup: &BackedUp) {
    let target = &backup.target;
    target.cli("create copy -t kept").ok();
    assert_eq!(target.sh_in("copy", "sha256sum data"), backup.checksum);

    let job = target.sh_in("copy", &format!("{FIND_JOB} || true"));
    if in_containers() {
        assert_eq!(job, "");
    } else {
        assert_eq!(job, backup.job);
    }
}

fn needs_nothing_in_the_cache(backup: &BackedUp) {
    assert_eq!(names_in(&backup.target.cache).len(), 0);
}

scenario!(a_backup: default_server =>
    leaves_the_one_before_if_it_fails,
    is_among_the_servers_notices_if_it_fails,
    is_refused_to_a_paired_device,
);

/// Root reads a file whatever its mode, so no backup fails for that.
fn can_be_denied_a_file(host: &Host) -> bool {
    host.user != Some(0)
}

fn leaves_the_one_before_if_it_fails(host: &Host) {
    host.cli("backup backup").ok();
    let first = fs::read(host.folder.join("backup")).unwrap();

    let closed = host.write("home/closed.pem", "");
    fs::set_permissions(&closed, Permissions::from_mode(0o000)).unwrap();
    if can_be_denied_a_file(host) {
        host.cli("backup backup").fails("closed.pem");
    }

    assert_eq!(fs::read(host.folder.join("backup")).unwrap(), first);
    host.cli("restore --check backup").ok();
}

fn is_among_the_servers_notices_if_it_fails(host: &Host) {
    if can_be_denied_a_file(host) {
        assert_has(&host.server_notices(), "the last backup failed");
    }
}

fn is_refused_to_a_paired_device(host: &Host) {
    let pairing = json!({"token": host.json(&["pair"])["code"], "name": "Phone"});
    let request = host.request("POST", "/api/v1/devices").json(&pairing);
    let paired = RUNTIME.block_on(request.send()).unwrap();
    let header = paired.headers()["set-cookie"].to_str().unwrap();
    let cookie = header.split(';').next().unwrap();

    let request = host.request("GET", "/api/v1/backup");
    assert_eq!(send(request.header("cookie", cookie)).0, 403);
}

/// Restores what a running `backup -` prints into a new home, and starts a server there.
fn restore_elsewhere(mut backup: Child) -> Host {
    let target = Host::stopped("");
    let stream = backup.stdout.take().unwrap();
    Ran::of_command(target.command(&["restore", "-"]).stdin(stream)).ok();
    Ran::of(backup).ok();
    target.up();
    target
}

#[test]
fn a_sandbox_that_wakes_while_its_disk_is_being_read_is_saved_as_it_was() {
    let host = Host::with_sandbox(&[]);
    let checksum = host.sh("head -c 64M /dev/urandom >data; sha256sum data");
    host.run(&["sleep", "box"]).ok();
    let disk = host.folder_of("box").join("disk.ext4");

    // Nothing reads the backup yet, so it stops in the middle of the disk.
    let backup = host.spawn(&["backup", "-"]);
    wait_until("the backup to link the disk", || {
        fs::metadata(&disk).unwrap().nlink() == 2
    });
    host.sh("head -c 64M /dev/urandom >new; mv new data; sync");

    let target = restore_elsewhere(backup);
    assert_eq!(target.sh("sha256sum data"), checksum);
}

const MESSAGES: usize = 8;

/// Queues messages that each append their number to a file and to a note, and returns their turns.
fn queue_numbered_messages(chat: &Chat) -> Vec<u64> {
    let note = format!("/memory/{}.md", chat.id);
    (1..=MESSAGES)
        .map(|number| chat.send(&format!("echo {number} | tee -a turns {note}; sleep 0.2")))
        .collect()
}

/// Checks the file and the note that [`queue_numbered_messages`] has a chat write.
fn assert_each_message_ran_once(chat: &Chat, turns: &[u64]) {
    // The turn that was under way at the backup's instant has ended with an error, and may or may
    // not have written.
    let mut finished = Vec::new();
    for (index, &turn) in turns.iter().enumerate() {
        if chat.finish(turn).reason() == "end_turn" {
            finished.push(index + 1);
        }
    }
    assert!(finished.len() >= MESSAGES - 1);

    let file = chat.say("cat turns").answer();
    let note = chat.host.cli(&format!("memory show {}.md", chat.id)).ok();
    for text in [file, note] {
        let numbers: Vec<usize> = text
            .lines()
            .map(|line| line.parse().expect(&text))
            .collect();
        assert!(numbers.is_sorted_by(|a, b| a < b), "{numbers:?}");
        for number in &finished {
            assert!(numbers.contains(number), "{number} is not in {numbers:?}");
        }
    }
}

#[test]
fn after_a_restore_no_message_has_run_twice_in_a_sandbox_or_in_its_memory() {
    let host = Host::start("");
    let create = "agent create busy --harness shell --memory --ram 256M";
    host.cli(create).ok();
    let chats: Vec<_> = (0..3).map(|_| Chat::new(&host, "busy")).collect();
    // A large disk, taken first, leaves the others time to go on.
    chats[0].say("head -c 30M /dev/urandom >bulk").answer();
    let queues: Vec<_> = chats.iter().map(queue_numbered_messages).collect();
    for (chat, turns) in chats.iter().zip(&queues) {
        chat.finish(turns[1]);
    }

    // Nothing reads the backup until every message has run here.
    let backup = host.spawn(&["backup", "-"]);
    for (chat, turns) in chats.iter().zip(&queues) {
        chat.finish(turns[MESSAGES - 1]);
    }
    host.cli("memory mirror").ok();

    let target = restore_elsewhere(backup);
    target.cli("memory mirror").ok();
    for (chat, turns) in chats.iter().zip(&queues) {
        assert_each_message_ran_once(&Chat::find(&target, &chat.id), turns);
    }
}

#[test]
fn a_chat_that_is_deleted_during_a_backup_comes_back_with_its_disk() {
    let host = Host::start("");
    let chats = [Chat::new(&host, "shell"), Chat::new(&host, "shell")];
    for chat in &chats {
        let write = "echo kept >file; head -c 8M /dev/urandom >bulk";
        chat.say(write).answer();
    }

    // The first byte comes after the backup's instant, and nothing reads the rest yet.
    let mut backup = host.spawn(&["backup", "-"]);
    let mut bytes = vec![0];
    let stream = backup.stdout.as_mut().unwrap();
    stream.read_exact(&mut bytes).unwrap();
    for chat in &chats {
        host.run(&["chats", "rm", &chat.id]).ok();
    }
    stream.read_to_end(&mut bytes).unwrap();
    Ran::of(backup).ok();

    let target = Host::stopped("");
    target.pipe(&["restore", "-"], &bytes).ok();
    target.up();
    for chat in &chats {
        let restored = Chat::find(&target, &chat.id);
        assert_eq!(restored.say("cat file").answer(), "kept");
    }
}
