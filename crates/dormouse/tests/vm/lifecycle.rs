//! Going cold and booting again.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Child;

use serde_json::Value;

use crate::support::host::{Ran, is_slow};
use crate::support::{
    Host, assert_has, in_containers, is_running, kill, names_in, resting_state, scenario, skip,
    wait_for_output, wake_notice,
};

const BOOT_ID: &str = "cat /proc/sys/kernel/random/boot_id";

scenario!(a_sandbox_that_goes_cold: sandbox_that_cools_quickly =>
    on_request_keeps_an_unsynced_file,
    from_idleness_keeps_an_unsynced_file,
    after_down_keeps_an_unsynced_file,
    still_has_the_earlier_files,
    has_a_sparse_disk,
);

fn sandbox_that_cools_quickly() -> Host {
    let host = Host::start("[sandbox]\ncold_after = '1s'");
    host.cli("create box --idle 3s").ok();
    host
}

/// Writes `file` without syncing it, and checks every file so far after `go_cold` and a new boot.
fn assert_file_survives(host: &Host, file: &str, go_cold: impl FnOnce()) {
    let write = format!("head -c 3000000 /dev/urandom >{file}; md5sum {file} >>sums");
    let first_boot = host.sh(&format!("{write}; {BOOT_ID}"));
    // The sandbox may have idled already, and then has no VMM.
    let vmm = host.sandbox("box")["vmm_pid"].as_u64();

    go_cold();

    let sandbox = host.sandbox("box");
    assert_eq!(sandbox["state"], "cold");
    assert_eq!(sandbox["vmm_pid"], Value::Null);
    if let Some(pid) = vmm {
        assert!(!is_running(pid.try_into().unwrap()));
    }
    let second_boot = host.sh(&format!("md5sum --quiet -c sums && {BOOT_ID}"));
    assert_ne!(second_boot, first_boot);
}

fn on_request_keeps_an_unsynced_file(host: &Host) {
    assert_file_survives(host, "request", || {
        host.cli("sleep --cold box").ok();
    });
}

fn from_idleness_keeps_an_unsynced_file(host: &Host) {
    assert_file_survives(host, "idleness", || host.wait_for_state("box", "cold"));
}

fn after_down_keeps_an_unsynced_file(host: &Host) {
    assert_file_survives(host, "down", || {
        host.restart();
        host.wait_for_state("box", "cold");
    });
}

fn still_has_the_earlier_files(host: &Host) {
    assert_eq!(host.sh("wc -l <sums"), "3");
}

fn has_a_sparse_disk(host: &Host) {
    let disk = host.folder_of("box").join("disk.ext4");
    let allocated = fs::metadata(disk).unwrap().blocks() * 512;
    assert!(allocated < 64 << 20, "{allocated} bytes");
}

scenario!(a_sandbox_whose_sources_go: sandbox_with_a_file =>
    outlives_the_cache,
    outlives_its_template,
);

fn sandbox_with_a_file() -> Host {
    let host = Host::with_sandbox(&[]);
    host.sh("echo kept >file");
    host
}

fn outlives_the_cache(host: &mut Host) {
    host.cli("down").ok();
    // An empty cache is as good as a deleted one, and spares the other tests.
    host.cache = host.folder.join("new cache");
    host.up();
    assert_eq!(host.sh("cat file; echo more >>file"), "kept");
}

fn outlives_its_template(host: &Host) {
    if is_slow() {
        return skip("building `base` afresh, since the emulated machine has no network");
    }
    let digest = || host.json(&["template", "ls"])[0]["digest"].clone();
    let old_digest = digest();
    host.cli("template build base").ok();
    assert_ne!(digest(), old_digest);
    let disks = names_in(&host.home.join("disks"));
    assert_eq!(disks.len(), 1, "the old disk has no name, so it goes");

    host.cli("template rm base").ok();
    host.cli("sleep --cold box").ok();
    assert_eq!(host.sh("cat file; python3 -c 'print(1)'"), "kept\nmore\n1");
}

scenario!(a_sandbox_that_idles_quickly: sandbox_with_short_idle_time =>
    stays_awake_for_silent_work,
    sleeps_though_it_is_polled,
    stays_awake_for_a_command_whose_client_has_gone,
);

fn sandbox_with_short_idle_time() -> Host {
    Host::with_sandbox(&["--idle", "2s"])
}

fn stays_awake_for_silent_work(host: &Host) {
    assert_eq!(host.sh("sleep 10; echo finished"), "finished");
}

fn sleeps_though_it_is_polled(host: &Host) {
    host.cli("exec -d box -- sleep 6000").ok();
    host.wait_for_state("box", resting_state());
}

fn stays_awake_for_a_command_whose_client_has_gone(host: &Host) {
    let script = "echo; sleep 7; touch finished";
    let mut client = host.spawn(&["exec", "box", "--", "sh", "-c", script]);
    wait_for_output(&mut client, 1);
    client.kill().unwrap();
    client.wait().unwrap();

    host.wait_for_state("box", resting_state());
    host.cli("exec box -- test -e finished").ok();
}

/// The sandbox `box`, with a command that does not end by itself.
struct Working {
    /// The command's client, until its end has been checked.
    client: Option<Child>,
    host: Host,
}

impl Working {
    /// Returns once the script has made the file `started`.
    fn on(script: &str) -> Self {
        let host = Host::with_sandbox(&[]);
        let client = Some(host.spawn(&["exec", "box", "--", "bash", "-c", script]));
        host.sh("until [ -e started ]; do sleep 0.1; done");
        Self { client, host }
    }

    fn with_a_trap() -> Self {
        Self::on("trap 'echo tidy >ended; exit 1' TERM; touch started; sleep 6000 & wait")
    }

    fn with_a_synced_file() -> Self {
        Self::on("echo synced >file; sync file .; touch started; sleep 6000")
    }

    fn wait_for_client(&mut self) -> Ran {
        Ran::of(self.client.take().unwrap())
    }
}

scenario!(a_sandbox_at_work: Working::with_a_trap =>
    refuses_to_sleep,
    sleeps_by_force,
    may_be_told_to_sleep_twice,
    says_how_it_woke,
    has_let_its_command_tidy_up,
);

fn refuses_to_sleep(working: &Working) {
    working.host.cli("sleep box").fails("work in progress");
}

fn sleeps_by_force(working: &mut Working) {
    working.host.cli("sleep --force box").ok();
    assert_ne!(working.wait_for_client().code, 0);
}

fn may_be_told_to_sleep_twice(working: &Working) {
    working.host.cli("sleep box").ok();
}

fn says_how_it_woke(working: &Working) {
    assert_has(&working.host.cli("wake box").stderr, wake_notice());
}

fn has_let_its_command_tidy_up(working: &Working) {
    assert_eq!(working.host.sh("cat ended; pgrep sleep || true"), "tidy");
}

scenario!(a_killed_vm: Working::with_a_synced_file =>
    is_reported,
    boots_again_with_what_it_had_synced,
    is_cold_if_its_server_died_with_it,
);

fn is_reported(working: &mut Working) {
    kill(working.host.vmm_pid("box"));
    working.wait_for_client().fails("its VM ended unexpectedly");
    assert_eq!(working.host.sandbox("box")["state"], "failed");
}

fn boots_again_with_what_it_had_synced(working: &Working) {
    assert_eq!(working.host.sh("cat file"), "synced");
}

/// The host's own crash takes the server and its VMs together.
fn is_cold_if_its_server_died_with_it(working: &Working) {
    let host = &working.host;
    let vmm = host.vmm_pid("box");
    host.crash_server();
    kill(vmm);
    host.up();
    assert_eq!(host.sandbox("box")["state"], "cold");
    assert_eq!(host.sh("cat file"), "synced");
}

scenario!(a_new_sandbox: sandbox_with_two_cpus =>
    has_the_cpus_that_were_asked_for,
    needs_a_name_that_is_free,
    needs_options_that_can_be_met,
    needs_a_name_that_is_no_path,
    loses_its_vm_when_deleted,
    frees_its_disk_when_deleted,
    frees_its_name_when_deleted,
);

fn sandbox_with_two_cpus() -> Host {
    Host::with_sandbox(&["--cpus", "2", "--ram", "1GiB"])
}

fn has_the_cpus_that_were_asked_for(host: &Host) {
    if !in_containers() {
        assert_eq!(host.sh("nproc"), "2");
    }
}

fn needs_a_name_that_is_free(host: &Host) {
    host.cli("create box").fails("exists already");
}

fn needs_options_that_can_be_met(host: &Host) {
    host.cli("create --ram=1M").fails("MiB of RAM");
    host.cli("create --cpus=0").fails("CPUs");
    host.cli("create --template=nope").fails("no template");
    host.cli("create --secret=NOPE").fails("no secret");
}

fn needs_a_name_that_is_no_path(host: &Host) {
    host.cli("create ../up").fails("cannot be a name");
}

fn loses_its_vm_when_deleted(host: &Host) {
    let vmm = host.vmm_pid("box");
    // A name that is not found does not stop the others from being deleted.
    host.cli("rm missing box").fails("`missing` was not found");
    assert!(!is_running(vmm));
}

fn frees_its_disk_when_deleted(host: &Host) {
    assert_eq!(names_in(&host.home.join("sandboxes")).len(), 0);
}

fn frees_its_name_when_deleted(host: &Host) {
    host.cli("create box").ok();
}
