//! What a VMM may reach and take, and what happens when the host runs short.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, Stdio};
use std::sync::Arc;

use dormouse_vmm::{Cgroups, Driver, MachineSpec, Qemu};
use serde_json::{Value, json};

use crate::support::host::{Ran, chown_to_product_user, is_root, is_slow, send};
use crate::support::{
    Host, RUNTIME, args, assert_has, in_containers, items, names_in, only_in_vms, resting_state,
    runs_in_vms, scenario, skip, string, wait_for_output, wait_until,
};

/// A host that runs short of something.
struct Shortage {
    /// The client of a command that one behaviour starts and a later one ends.
    command: Option<Child>,
    host: Host,
}

impl Shortage {
    /// There is RAM for two of the sandboxes `a`, `b` and `c`.
    fn of_ram() -> Self {
        Self {
            command: None,
            host: Host::start("[limits]\nram = '1GiB'"),
        }
    }

    /// The sandboxes `box` and `bystander` are awake, and the disk is below its reserve.
    fn of_disk() -> Self {
        let host = Host::with_sandbox(&[]);
        host.cli("create bystander").ok();
        host.crash_and_reconfigure("[limits]\ndisk_reserve = '1000TiB'");
        Self {
            command: None,
            host,
        }
    }

    fn states(&self) -> [String; 3] {
        ["a", "b", "c"].map(|name| string(&self.host.sandbox(name)["state"]))
    }

    /// Closes the command's stdin, and waits for it.
    fn finish_command(&mut self) -> Ran {
        Ran::of(self.command.take().unwrap())
    }
}

scenario!(a_shortage_of_ram: Shortage::of_ram =>
    puts_the_longest_idle_to_sleep,
    refuses_a_create_if_none_can_sleep,
    refuses_a_wake_if_none_can_sleep,
    refuses_a_sandbox_that_can_never_fit,
    leaves_nothing_of_what_it_refused,
    lets_a_sandbox_wake_once_another_is_idle,
    puts_all_that_can_to_sleep_below_the_reserve,
);

fn puts_the_longest_idle_to_sleep(shortage: &Shortage) {
    let host = &shortage.host;
    host.cli("create a --ram 512M").ok();
    host.cli("create b --ram 512M").ok();
    host.sh_in("a", "true");
    host.cli("create c --ram 512M").ok();
    assert_eq!(shortage.states(), ["awake", resting_state(), "awake"]);
}

fn refuses_a_create_if_none_can_sleep(shortage: &mut Shortage) {
    let host = &shortage.host;
    host.cli("hold a 1h").ok();
    let mut work = host.command(&["exec", "c", "--", "sh", "-c", "echo; cat"]);
    let mut work = work.stdin(Stdio::piped()).spawn().unwrap();
    wait_for_output(&mut work, 1);
    shortage.command = Some(work);

    let request = host
        .request("POST", "/v2/sandboxes")
        .bearer_auth(host.key())
        .json(&json!({"memoryMB": 512}));
    let refusal = RUNTIME.block_on(async { request.send().await.unwrap() });
    assert_eq!(refusal.status(), 503);
    assert_eq!(refusal.headers()["retry-after"], "5");
}

fn refuses_a_wake_if_none_can_sleep(shortage: &Shortage) {
    shortage
        .host
        .cli("wake b")
        .fails("the host is short of RAM");
}

fn refuses_a_sandbox_that_can_never_fit(shortage: &Shortage) {
    shortage
        .host
        .cli("create --ram 2GiB")
        .fails("more than `limits.ram`");
}

fn leaves_nothing_of_what_it_refused(shortage: &Shortage) {
    assert_eq!(items(&shortage.host.json(&["ls"])).len(), 3);
}

fn lets_a_sandbox_wake_once_another_is_idle(shortage: &mut Shortage) {
    shortage.finish_command().ok();
    wait_until("room", || shortage.host.cli("wake b").code == 0);
    assert_eq!(shortage.states(), ["awake", "awake", resting_state()]);
}

fn puts_all_that_can_to_sleep_below_the_reserve(shortage: &Shortage) {
    let host = &shortage.host;
    // No host has this much free.
    host.crash_and_reconfigure("[limits]\nram_reserve = '1000TiB'");
    host.wait_for_state("b", resting_state());
    host.cli("create d --ram 512M")
        .fails("the host is short of RAM");
    assert_eq!(
        shortage.states(),
        ["awake", resting_state(), resting_state()]
    );
}

scenario!(a_shortage_of_disk: Shortage::of_disk =>
    refuses_whatever_takes_room,
    pauses_a_sandbox_that_writes_much,
    lets_other_sandboxes_go_on,
    costs_the_paused_writer_nothing,
);

fn refuses_whatever_takes_room(shortage: &Shortage) {
    for command in ["create", "fork box", "snapshot create box"] {
        shortage.host.cli(command).fails("down to its reserve");
    }
    // A container has no RAM to save.
    if !in_containers() {
        shortage.host.cli("sleep box").fails("down to its reserve");
    }
}

fn pauses_a_sandbox_that_writes_much(shortage: &mut Shortage) {
    let host = &shortage.host;
    let script =
        "dd if=/dev/zero of=file bs=1M count=200 oflag=direct status=none && stat -c %s file";
    shortage.command = Some(host.spawn(&["exec", "box", "--", "sh", "-c", script]));
    wait_until("the writer to be paused", || {
        host.metric(r#"dormouse_troubles_total{kind="stalled"}"#) > 0.0
    });
    host.cli("exec box -- true")
        .fails("paused with nothing lost");
}

fn lets_other_sandboxes_go_on(shortage: &Shortage) {
    let script = "echo small >file; sync; cat file";
    assert_eq!(shortage.host.sh_in("bystander", script), "small");
}

fn costs_the_paused_writer_nothing(shortage: &mut Shortage) {
    shortage.host.crash_and_reconfigure("");
    assert_eq!(shortage.finish_command().ok(), (200 << 20).to_string());
}

scenario!(a_vmm if runs_in_vms: sandbox_with_one_gib =>
    is_confined,
    cannot_write_to_the_templates_ram,
    has_none_of_its_pages_merged,
    has_its_usage_sampled,
    has_its_cpu_time_in_the_metrics,
    has_its_sleep_in_the_metrics,
    has_its_metrics_end_as_openmetrics_requires,
);

fn sandbox_with_one_gib() -> Host {
    Host::with_sandbox(&["--ram", "1GiB"])
}

/// Reads a file in `/proc` that describes the VMM of the sandbox `box`.
fn read_proc_file(host: &Host, file: &str) -> String {
    fs::read_to_string(format!("/proc/{}/{file}", host.vmm_pid("box"))).unwrap()
}

fn is_confined(host: &Host) {
    assert!(!host.server_notices().contains("not confined"));
    let status = read_proc_file(host, "status");
    assert_has(&status, "NoNewPrivs:\t1\nSeccomp:\t2\n");
}

fn cannot_write_to_the_templates_ram(host: &Host) {
    let saves_in_full = std::env::var("DORMOUSE_TEST_SAVE_RAM").is_ok_and(|how| how == "full");
    if !saves_in_full {
        assert!(read_proc_file(host, "smaps").contains("/base.ram"));
    }

    let descriptors = fs::read_dir(format!("/proc/{}/fd", host.vmm_pid("box"))).unwrap();
    for descriptor in descriptors.flatten() {
        if fs::read_link(descriptor.path()).is_ok_and(|file| file.ends_with("base.ram")) {
            // The link's own mode shows how the file was opened.
            assert!(descriptor.metadata().unwrap().permissions().readonly());
        }
    }
}

fn has_none_of_its_pages_merged(host: &Host) {
    let mappings = read_proc_file(host, "smaps");
    for flags in mappings.lines().filter(|line| line.starts_with("VmFlags:")) {
        assert!(!flags.contains(" mg"), "{flags}");
    }
}

fn has_its_usage_sampled(host: &Host) {
    let latest = || items(&host.json(&["usage", "box"])).last().unwrap().clone();
    let before = latest();
    host.sh("head -c 100M /dev/zero >/dev/shm/file; yes | head -c 30M >file; sync");

    let has_grown = |field: &str, mib: u64| {
        let threshold = before[field].as_u64().map(|bytes| bytes + (mib << 20));
        latest()[field].as_u64() > threshold
    };
    wait_until("a sample", || {
        has_grown("memUsed", 100) && has_grown("diskUsed", 29)
    });
    assert_eq!(latest()["memTotal"], 1 << 30);
}

fn has_its_cpu_time_in_the_metrics(host: &Host) {
    let (id, _) = host.access("box");
    let metric = format!(r#"dormouse_sandbox_cpu_seconds_total{{sandbox="{id}"}}"#);
    assert!(host.metric(&metric) > 0.0);
}

fn has_its_sleep_in_the_metrics(host: &Host) {
    host.cli("sleep box").ok();
    for metric in [
        r#"dormouse_sandboxes{state="asleep"}"#,
        r#"dormouse_operation_seconds_count{operation="sleep"}"#,
    ] {
        assert_eq!(host.metric(metric), 1.0, "{metric}");
    }
}

fn has_its_metrics_end_as_openmetrics_requires(host: &Host) {
    let (_, metrics) = send(host.request("GET", "/metrics").bearer_auth(host.key()));
    assert!(metrics.ends_with("# EOF\n"), "{metrics}");
}

/// Few hosts that run tests delegate a version 2 cgroup, and a guest does. So this program runs
/// itself in one, where it selects this test by its name.
#[test]
#[ignore = "it needs a host whose programs run on Debian 12"]
fn a_delegated_cgroup_limits_a_vmm() {
    only_in_vms!("VMM");
    let is_in_a_guest = std::env::var_os("E2B_SANDBOX").is_some();
    if is_in_a_guest {
        assert_a_cgroup_ends_a_greedy_vmm();
    } else {
        run_the_cgroup_test_in_a_guest();
    }
}

/// A stand-in for a VMM, which takes all the RAM that it can once the file `go` exists.
const GREEDY_VMM: &str = r#"#!/bin/sh
[ "$1" = --version ] && exit
until [ -e go ]; do sleep 0.1; done
exec tail /dev/zero
"#;

fn run_the_cgroup_test_in_a_guest() {
    let host = Host::with_sandbox(&[]);
    fs::copy(std::env::current_exe().unwrap(), host.folder.join("tests")).unwrap();
    host.write_program("vmm", GREEDY_VMM);
    host.cli("cp tests box:").ok();
    host.cli("cp vmm box:").ok();

    let script = "echo +memory >/sys/fs/cgroup/cgroup.subtree_control
        exec ./tests --ignored a_delegated_cgroup";
    let mut exec = args("exec -u root -w /home/user box -- sh -c");
    exec.push(script);
    assert_has(&host.run(&exec).ok(), " 1 passed");
}

fn assert_a_cgroup_ends_a_greedy_vmm() {
    let folder = tempfile::tempdir().unwrap();
    let spec = MachineSpec {
        folder: folder.path().into(),
        cpus: 1,
        ram_mib: 8,
        cgroups: Some(Arc::new(Cgroups::claim().unwrap())),
        ..MachineSpec::default()
    };
    let driver = Qemu::find(Path::new("/home/user/vmm")).unwrap();
    let machine = RUNTIME.block_on(driver.start(&spec)).unwrap();

    let membership = fs::read_to_string(format!("/proc/{}/cgroup", machine.pid())).unwrap();
    let cgroup = Path::new("/sys/fs/cgroup").join(membership.trim().trim_start_matches("0::/"));
    let read = |name: &str| fs::read_to_string(cgroup.join(name)).unwrap();
    assert_eq!(read("cpu.max").trim(), "200000 100000");
    assert_eq!(read("memory.max").trim(), (520 << 20).to_string());
    assert_eq!(read("pids.max").trim(), "129");

    fs::write(folder.path().join("go"), "").unwrap();
    RUNTIME.block_on(machine.ended());
    assert_has(&read("memory.events"), "\noom 1\noom_kill 1");
    RUNTIME.block_on(machine.kill());
    assert!(!cgroup.exists());
}

/// Makes a cgroup for the product's user, as systemd does for a service.
fn delegate(cgroup: &Path) {
    let controllers = "+cpu +memory +pids";
    fs::write("/sys/fs/cgroup/cgroup.subtree_control", controllers).unwrap();
    fs::create_dir(cgroup).unwrap();
    chown_to_product_user(cgroup);
    for name in names_in(cgroup) {
        chown_to_product_user(&cgroup.join(name));
    }
}

/// Starts the server in a cgroup, and returns once it has printed its first line.
fn serve_in_cgroup(host: &Host, cgroup: &Path) -> Child {
    let mut server = host
        .program("sh")
        .args(["-c", "read -r go && exec ./dormouse serve"])
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    fs::write(cgroup.join("cgroup.procs"), server.id().to_string()).unwrap();
    writeln!(server.stdin.as_ref().unwrap()).unwrap();

    let mut lines = BufReader::new(server.stdout.take().unwrap()).lines();
    lines.next().unwrap().unwrap();
    server
}

#[test]
fn a_server_with_a_cgroup_of_its_own_starts_each_vmm_in_another() {
    if !(is_slow() && is_root()) {
        return skip(
            "this changes the host's cgroups, so it runs only in the emulated machine of \
             `make test-kvm`",
        );
    }
    let host = Host::stopped("");
    let servers_cgroup = Path::new("/sys/fs/cgroup/service");
    delegate(servers_cgroup);
    let mut server = serve_in_cgroup(&host, servers_cgroup);

    host.cli("create box --ram 512M").ok();
    let membership = read_proc_file(&host, "cgroup");
    let name = membership.trim().strip_prefix("0::/service/").unwrap();
    let vmms_cgroup = servers_cgroup.join(name);
    let limit = fs::read_to_string(vmms_cgroup.join("memory.max")).unwrap();
    assert_eq!(limit.trim(), (1024 << 20).to_string());

    host.cli("sleep box").ok();
    assert!(!vmms_cgroup.exists());
    drop(host);
    server.wait().unwrap();
}

/// A finished run of `dormouse bench`.
struct Benchmark {
    host: Host,
    report: Value,
}

impl Benchmark {
    fn quick() -> Self {
        let host = Host::stopped("");
        let report = host.json(&["bench", "--quick"]);
        Self { host, report }
    }
}

scenario!(
    #[ignore = "it takes five minutes"]
    the_benchmark: Benchmark::quick =>
    measures_every_row,
    leaves_nothing_in_the_home,
);

fn measures_every_row(benchmark: &Benchmark) {
    let rows = items(&benchmark.report["rows"]);
    assert_eq!(rows.len(), if in_containers() { 7 } else { 23 });
    for row in rows {
        assert!(row["median"].is_number(), "{row:#}");
        assert_eq!(row["baseline"].is_null(), row["ratio"].is_null(), "{row:#}");
    }
}

fn leaves_nothing_in_the_home(benchmark: &Benchmark) {
    assert_eq!(names_in(&benchmark.host.home), ["config.toml"]);
}
