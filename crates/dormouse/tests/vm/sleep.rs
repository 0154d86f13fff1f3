//! Sleeping with RAM saved, and waking with processes running.

use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

use crate::support::chat::{Chat, ChatIds};
use crate::support::host::send;
use crate::support::set_ups::default_sandbox;
use crate::support::{
    Host, args, assert_has, in_containers, is_running, names_in, only_in_vms, resting_state,
    runs_in_vms, scenario, usual_cpus,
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

/// Starts [`SERVER`] in a sandbox, and returns its secret.
pub fn start_server(host: &Host, sandbox: &str) -> String {
    let exec = ["exec", "-d", sandbox, "--", "python3", "-c", SERVER];
    host.run(&exec).ok();
    host.sh_in(sandbox, "until curl -s localhost:8000; do sleep 0.2; done")
}

/// Asks [`SERVER`] for its secret, from outside the sandbox.
pub fn ask_server(host: &Host, sandbox: &str) -> String {
    let request = host.sandbox_request(sandbox, "GET", "/");
    let (status, text) = send(request.header("e2b-sandbox-port", 8000));
    assert_eq!(status, 200, "{text}");
    text
}

/// Reads every file in `sums` from the disk, checks it, and prints how many there are.
const CHECK_FILES: &str =
    "sudo sh -c 'echo 3 >/proc/sys/vm/drop_caches' && md5sum --quiet -c sums && wc -l <sums";

/// A chat whose sandbox runs [`SERVER`], and idles quickly.
struct Sleeper {
    host: Host,
    chat: ChatIds,
    secret: String,
    /// How often it is to sleep and wake.
    rounds: usize,
}

impl Sleeper {
    fn for_every_trigger() -> Self {
        Self::for_rounds(7)
    }

    fn for_twenty_rounds() -> Self {
        Self::for_rounds(20)
    }

    fn for_rounds(rounds: usize) -> Self {
        let host = Host::start("");
        let mut create = args("agent create drowsy --harness shell --idle 3s");
        create.extend_from_slice(usual_cpus());
        host.run(&create).ok();
        let chat = Chat::new(&host, "drowsy").ids();
        let secret = start_server(&host, &chat.sandbox);
        host.write("letter", "text");
        Self {
            host,
            chat,
            secret,
            rounds,
        }
    }

    fn chat(&self) -> Chat<'_> {
        self.chat.on(&self.host)
    }

    /// Puts the sandbox to sleep by each of four triggers in turn.
    fn sleep(&self, round: usize) {
        let host = &self.host;
        let id = self.chat.sandbox.as_str();
        match round % 4 {
            0 => {
                host.run(&["sleep", id]).ok();
            }
            1 => host.wait_for_state(id, "asleep"),
            2 => {
                host.api("POST", &format!("/sandboxes/{id}/pause"), json!({}));
            }
            _ => host.restart(),
        }
    }

    /// Wakes the sandbox by each of seven triggers in turn.
    fn wake(&self, round: usize) {
        let host = &self.host;
        let id = self.chat.sandbox.as_str();
        match round % 7 {
            0 => {
                self.chat().sh("true");
            }
            1 => {
                host.cli(&format!("cp letter {id}:")).ok();
            }
            2 => {
                host.cli(&format!("cp {id}:sums sums")).ok();
            }
            3 => assert_eq!(self.chat().say("echo up").answer(), "up"),
            4 => assert_eq!(ask_server(host, id), self.secret),
            5 => assert_has(&host.run(&["ps", id]).ok(), "python3"),
            _ => assert_has(&host.run(&["wake", id]).stderr, "woke in"),
        }
    }
}

scenario!(a_sleeping_sandbox if runs_in_vms: Sleeper::for_every_trigger =>
    loses_no_file_by_any_trigger,
    keeps_its_processes,
    boots_from_its_disk_if_its_ram_is_missing,
);

scenario!(
    #[ignore = "slow: a soak"]
    a_sandbox_that_sleeps_twenty_times if runs_in_vms: Sleeper::for_twenty_rounds =>
    loses_no_file_by_any_trigger,
    keeps_its_processes,
    boots_from_its_disk_if_its_ram_is_missing,
);

fn loses_no_file_by_any_trigger(sleeper: &Sleeper) {
    let chat = sleeper.chat();
    for round in 0..sleeper.rounds {
        let write = format!("head -c 200000 /dev/urandom >{round}; md5sum {round} >>sums");
        chat.sh(&write);
        // The sandbox may have idled already, and then has no VMM.
        let vmm = sleeper.host.sandbox(&chat.sandbox)["vmm_pid"].as_u64();

        sleeper.sleep(round);
        let sandbox = sleeper.host.sandbox(&chat.sandbox);
        assert_eq!(sandbox["state"], "asleep", "round {round}");
        assert_eq!(sandbox["vmm_pid"], Value::Null, "round {round}");
        if let Some(pid) = vmm {
            assert!(!is_running(pid.try_into().unwrap()), "round {round}");
        }

        sleeper.wake(round);
        if round % 5 == 4 {
            assert_eq!(chat.sh(CHECK_FILES), (round + 1).to_string());
        }
    }
}

fn keeps_its_processes(sleeper: &Sleeper) {
    let secret = ask_server(&sleeper.host, &sleeper.chat.sandbox);
    assert_eq!(secret, sleeper.secret);
}

fn boots_from_its_disk_if_its_ram_is_missing(sleeper: &Sleeper) {
    let chat = sleeper.chat();
    sleeper.host.run(&["sleep", &chat.sandbox]).ok();
    fs::remove_dir_all(sleeper.host.folder_of(&chat.sandbox).join("ram")).unwrap();

    let turn = chat.say(CHECK_FILES);
    assert_eq!(turn.answer(), sleeper.rounds.to_string());
    assert_has(
        &turn.notices(),
        "the saved RAM is missing, so it boots from its disk",
    );
}

scenario!(saved_ram if runs_in_vms: default_sandbox =>
    that_is_damaged_costs_no_file,
    that_is_foreign_costs_no_file,
    of_a_template_is_made_again_after_damage,
    that_is_old_is_deleted,
    is_deleted_on_request,
);

fn ram_of_box(host: &Host) -> PathBuf {
    host.folder_of("box").join("ram")
}

fn flip_a_bit(path: &Path) {
    let mut options = fs::File::options();
    let file = options.read(true).write(true).open(path).unwrap();
    let middle = file.metadata().unwrap().len() / 2;
    let mut byte = [0];
    file.read_exact_at(&mut byte, middle).unwrap();
    file.write_all_at(&[byte[0] ^ 1], middle).unwrap();
}

/// Applies `damage` to the folder of the saved RAM. The wake must then name `cause`, and have lost
/// what was in RAM but nothing that was written to a file.
fn assert_boots_after(host: &Host, cause: &str, damage: impl FnOnce(&Path)) {
    host.sh(&format!("echo '{cause}' >>file; touch /dev/shm/ram"));
    host.cli("sleep box").ok();
    damage(&ram_of_box(host));

    let script = "tail -n 1 file; ls /dev/shm";
    let woken = host.run(&["exec", "box", "--", "sh", "-c", script]);
    assert_has(&woken.stderr, cause);
    assert_eq!(woken.ok(), cause);
}

fn that_is_damaged_costs_no_file(host: &Host) {
    assert_boots_after(host, "wrong checksum", |ram| {
        // The largest file is the template's own RAM, which the sandbox shares.
        let files = names_in(ram).into_iter().map(|name| ram.join(name));
        let largest = files.max_by_key(|path| fs::metadata(path).unwrap().len());
        flip_a_bit(&largest.unwrap());
    });
}

fn that_is_foreign_costs_no_file(host: &Host) {
    assert_boots_after(host, "link 0", |ram| {
        let path = ram.join("manifest.json");
        let manifest = fs::read_to_string(&path).unwrap();
        fs::write(&path, manifest.replace("link 1", "link 0")).unwrap();
    });
}

fn of_a_template_is_made_again_after_damage(host: &Host) {
    assert_eq!(host.cli("create later").stderr, "");
}

fn that_is_old_is_deleted(host: &Host) {
    host.sh("echo last >>file");
    host.cli("down").ok();
    host.configure("[sandbox]\ncold_after = '2s'");
    host.up();
    host.wait_for_state("box", "cold");
    assert!(!ram_of_box(host).exists());
    assert_eq!(host.sh("wc -l <file"), "3");
}

fn is_deleted_on_request(host: &Host) {
    host.sh("touch /dev/shm/ram");
    host.cli("sleep box").ok();
    host.cli("sleep --cold box").ok();
    assert_eq!(host.sandbox("box")["state"], "cold");
    assert!(!ram_of_box(host).exists());
}

scenario!(saving_only_changed_ram if runs_in_vms: sandbox_that_saves_changes =>
    gives_a_template_pages_to_prefetch_only_on_kvm,
    keeps_only_a_sleepers_own_pages,
    works_as_well_for_a_later_server,
);

fn sandbox_that_saves_changes() -> Host {
    let host = Host::start_empty("[vmm]\nsave_ram = 'changed'");
    host.cli("create box").ok();
    host
}

/// Returns the folder of the template's saved RAM.
fn ram_of_template(host: &Host) -> PathBuf {
    let shapes = host.home.join("shapes");
    shapes.join(&names_in(&shapes)[0]).join("ram")
}

fn assert_sleeps_on_the_templates_ram(host: &Host, sandbox: &str) {
    host.run(&["sleep", sandbox]).ok();
    let ram = host.folder_of(sandbox).join("ram");
    let inode_of_base = |folder: &Path| fs::metadata(folder.join("base.ram")).unwrap().ino();
    assert_eq!(inode_of_base(&ram), inode_of_base(&ram_of_template(host)));
    assert!(fs::metadata(ram.join("pages")).unwrap().len() < 30 << 20);
}

fn gives_a_template_pages_to_prefetch_only_on_kvm(host: &Host) {
    let is_on_kvm = host.json(&["status"])["accelerated"] == true;
    assert_eq!(ram_of_template(host).join("pages").exists(), is_on_kvm);
}

fn keeps_only_a_sleepers_own_pages(host: &Host) {
    host.sh("echo kept >/dev/shm/file");
    assert_sleeps_on_the_templates_ram(host, "box");
}

fn works_as_well_for_a_later_server(host: &Host) {
    host.cli("wake box").ok();
    host.crash_and_restart();
    let child = host.cli("fork box").ok();
    for sandbox in ["box", &child] {
        assert_sleeps_on_the_templates_ram(host, sandbox);
        assert_eq!(host.sh_in(sandbox, "cat /dev/shm/file"), "kept");
    }
}

scenario!(much_changed_ram if runs_in_vms: change_much_ram =>
    is_folded_into_a_base_of_its_own,
    is_saved_whole_in_the_portable_way,
    is_forked_whole_in_the_portable_way,
);

/// Runs a script in `/dev/shm`, and checks the files that `sum` lists there.
fn change_ram(host: &Host, script: &str) {
    host.sh(&format!("cd /dev/shm && {script} && md5sum --quiet -c sum"));
}

fn change_much_ram() -> Host {
    let host = Host::with_sandbox(&["--ram", "512M", "--cpus", "2"]);
    let script = "head -c 1M /dev/urandom >seed
        for n in $(seq 80); do cat seed; done >large
        md5sum large >sum";
    change_ram(&host, script);
    host
}

fn is_folded_into_a_base_of_its_own(host: &Host) {
    host.cli("sleep box").ok();
    assert!(!ram_of_box(host).join("pages").exists());
    change_ram(host, "echo more >small; md5sum small >>sum");
}

fn is_saved_whole_in_the_portable_way(host: &Host) {
    host.crash_and_reconfigure("[vmm]\nsave_ram = 'full'");
    for _ in 0..2 {
        host.cli("sleep box").ok();
        change_ram(host, "date >>small; md5sum large small >sum");
        assert_eq!(host.sh("nproc"), "2");
    }
}

fn is_forked_whole_in_the_portable_way(host: &Host) {
    let child = host.cli("fork box").ok();
    let check = "cd /dev/shm && md5sum --quiet -c sum && echo whole";
    assert_eq!(host.sh_in(&child, check), "whole");
}

fn assert_the_clock_is_right_after(sleep: Duration) {
    let host = Host::with_sandbox(usual_cpus());
    host.cli("sleep box").ok();
    std::thread::sleep(sleep);

    let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    let before = now();
    let seen: f64 = host.cli("exec box -- date +%s.%N").ok().parse().unwrap();
    let after = now();
    let plausible = before - 1.0..after + 1.0;
    assert!(plausible.contains(&seen), "{seen} is not in {plausible:?}");
}

#[test]
fn the_first_command_after_a_wake_has_the_right_time() {
    assert_the_clock_is_right_after(Duration::from_secs(4));
}

#[test]
#[ignore = "it waits a minute"]
fn the_first_command_after_a_minute_asleep_has_the_right_time() {
    assert_the_clock_is_right_after(Duration::from_secs(60));
}

scenario!(a_hold: sandbox_that_idles_quickly =>
    keeps_a_detached_job_going_through_a_crash,
    ends_with_its_job,
    lasts_as_long_as_was_asked,
    outlives_a_restart,
    can_be_released,
    lasts_a_week_at_most,
);

fn sandbox_that_idles_quickly() -> Host {
    Host::with_sandbox(&["--idle", "1s"])
}

fn keeps_a_detached_job_going_through_a_crash(host: &Host) {
    let mut exec = args("exec -d --hold 1h box -- sh -c");
    exec.push("sleep 6; touch finished");
    host.run(&exec).ok();
    host.crash_and_restart();
    host.wait_for_state("box", resting_state());
    assert_eq!(host.cli("exec box -- ls").ok(), "finished");
}

fn ends_with_its_job(host: &Host) {
    assert_eq!(host.json(&["hold", "box"]), json!([]));
}

fn lasts_as_long_as_was_asked(host: &Host) {
    let asked = SystemTime::now();
    host.cli("hold box 5s").ok();
    host.wait_for_state("box", resting_state());
    assert!(asked.elapsed().unwrap() >= Duration::from_secs(5));
}

fn outlives_a_restart(host: &Host) {
    let id = host.cli("hold box 1h").ok();
    // A container's job would not outlive `down`, so nothing wakes it afterwards.
    if !in_containers() {
        host.restart();
    }
    host.wait_for_state("box", "awake");
    assert_eq!(host.json(&["hold", "box"])[0]["id"], id);
}

fn can_be_released(host: &Host) {
    host.cli("hold box --release").ok();
    host.wait_for_state("box", resting_state());
}

fn lasts_a_week_at_most(host: &Host) {
    host.cli("hold box 8d").fails("to 7 days");
}

#[test]
fn a_turn_goes_on_after_a_restart_of_the_server() {
    only_in_vms!("saved RAM");
    let host = Host::start("");
    let chat = Chat::new(&host, "shell");
    let script = "echo run >>runs; echo before; until [ -e go ]; do sleep 0.1; done; cat runs";
    let turn = chat.send(script);
    chat.wait_for(turn, "agent_text");
    host.restart();
    chat.sh("touch go");
    assert_eq!(chat.finish(turn).answer(), "before\nrun");
}
