//! What a VMM may reach and take, and what happens when the host runs short.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;

use dormouse_vmm::{Cgroups, Driver, MachineSpec, Qemu};
use serde_json::json;

use crate::support::host::{Ran, give, is_root, is_slow, send};
use crate::support::{
    Host, RUNTIME, assert_has, at_rest, eventually, in_containers, only_in_vms, skip,
};

#[test]
fn when_ram_is_short_the_longest_idle_sleeps_and_only_then_is_a_create_refused() {
    let host = Host::start("[limits]\nram = '1GiB'");
    let create = |name: &str| host.run(&["create", name, "--ram", "512M"]);
    let states =
        || ["a", "b", "c"].map(|name| host.sandbox(name)["state"].as_str().unwrap().to_owned());
    create("a").ok();
    create("b").ok();
    host.sh_in("a", "true");
    create("c").ok();
    assert_eq!(states(), ["awake", at_rest(), "awake"]);

    host.run(&["hold", "a", "1h"]).ok();
    let mut work = host
        .command(&["exec", "c", "--", "sh", "-c", "echo; cat"])
        .stdin(std::process::Stdio::piped())
        .spawn()
        .unwrap();
    std::io::Read::read_exact(work.stdout.as_mut().unwrap(), &mut [0]).unwrap();
    let request = host
        .request("POST", "/v2/sandboxes")
        .bearer_auth(host.key())
        .json(&json!({"memoryMB": 512}));
    let refusal = RUNTIME.block_on(async { request.send().await.unwrap() });
    assert_eq!(
        (
            refusal.status().as_u16(),
            refusal.headers()["retry-after"].as_bytes()
        ),
        (503, &b"5"[..])
    );
    host.run(&["wake", "b"]).fails("the host is short of RAM");
    host.run(&["create", "--ram", "2GiB"])
        .fails("more than `limits.ram`");
    assert_eq!(host.json(&["ls"]).as_array().unwrap().len(), 3);

    Ran::of(work).ok();
    eventually("room", || {
        (host.run(&["wake", "b"]).code == 0).then_some(())
    });
    assert_eq!(states(), ["awake", "awake", at_rest()]);

    // No host has this much free, so whatever can sleep does, unasked.
    host.crash_server();
    host.configure("[limits]\nram_reserve = '1000TiB'");
    host.up();
    host.wait_for_state("b", at_rest());
    create("d").fails("the host is short of RAM");
    assert_eq!(states(), ["awake", at_rest(), at_rest()]);
}

#[test]
fn a_sandbox_that_writes_into_the_reserve_is_paused_and_others_go_on() {
    let host = Host::with_sandbox(&[]);
    host.run(&["create", "bystander"]).ok();
    host.crash_server();
    host.configure("[limits]\ndisk_reserve = '1000TiB'");
    host.up();
    let commands = [
        &["create"][..],
        &["fork", "box"],
        &["snapshot", "create", "box"],
        &["sleep", "box"],
    ];
    for command in &commands[..if in_containers() { 3 } else { 4 }] {
        host.run(command).fails("down to its reserve");
    }
    let script =
        "dd if=/dev/zero of=file bs=1M count=200 oflag=direct status=none && stat -c %s file";
    let writer = host.spawn(&["exec", "box", "--", "sh", "-c", script]);
    eventually("the writer to be paused", || {
        (host.metric("dormouse_troubles_total{kind=\"stalled\"}") > 0.0).then_some(())
    });
    host.run(&["exec", "box", "--", "true"])
        .fails("paused with nothing lost");
    assert_eq!(
        host.sh_in("bystander", "echo small >file; sync; cat file"),
        "small"
    );

    host.crash_server();
    host.configure("");
    host.up();
    assert_eq!(Ran::of(writer).ok(), (200 << 20).to_string());
}

#[test]
fn a_vmm_is_confined_and_its_usage_is_measured() {
    only_in_vms!("VMM");
    let host = Host::with_sandbox(&["--ram", "1GiB"]);
    assert!(
        !host.json(&["status"])["notices"]
            .to_string()
            .contains("not confined")
    );
    let status = fs::read_to_string(format!("/proc/{}/status", host.vmm_pid("box"))).unwrap();
    assert_has(&status, "NoNewPrivs:\t1\nSeccomp:\t2\n");
    check_that_shared_ram_is_safe(host.vmm_pid("box"));

    let latest = || {
        host.json(&["usage", "box"])
            .as_array()
            .unwrap()
            .last()
            .unwrap()
            .clone()
    };
    let before = latest();
    host.sh("head -c 100M /dev/zero >/dev/shm/file; yes | head -c 30M >file; sync");
    let grown = |field: &str, mib: u64| {
        latest()[field].as_u64() > before[field].as_u64().map(|bytes| bytes + (mib << 20))
    };
    eventually("a sample", || {
        (grown("memUsed", 100) && grown("diskUsed", 29)).then_some(())
    });
    assert_eq!(latest()["memTotal"], 1 << 30);

    let id = host.access("box").0;
    assert!(
        host.metric(&format!(
            "dormouse_sandbox_cpu_seconds_total{{sandbox=\"{id}\"}}"
        )) > 0.0
    );
    host.run(&["sleep", "box"]).ok();
    for name in [
        "sandboxes{state=\"asleep\"}",
        "operation_seconds_count{operation=\"sleep\"}",
    ] {
        assert_eq!(host.metric(&format!("dormouse_{name}")), 1.0, "{name}");
    }
    assert!(
        send(host.request("GET", "/metrics").bearer_auth(host.key()))
            .1
            .ends_with("# EOF\n")
    );
}

/// The VMM has the template's RAM open for reading at most, and lets the host merge none of its pages.
fn check_that_shared_ram_is_safe(vmm: u32) {
    let mappings = fs::read_to_string(format!("/proc/{vmm}/smaps")).unwrap();
    assert!(
        mappings.contains("/base.ram")
            || std::env::var("DORMOUSE_TEST_SAVE_RAM").is_ok_and(|how| how == "full")
    );
    for descriptor in fs::read_dir(format!("/proc/{vmm}/fd")).unwrap().flatten() {
        if fs::read_link(descriptor.path()).is_ok_and(|file| file.ends_with("base.ram")) {
            // The link's own mode shows how the file was opened.
            assert!(
                descriptor.metadata().unwrap().permissions().readonly(),
                "it can write to the template's RAM"
            );
        }
    }
    assert!(
        !mappings
            .lines()
            .any(|line| line.starts_with("VmFlags:") && line.contains(" mg"))
    );
}

/// Few hosts that run tests delegate a version 2 cgroup, and a guest does. So this program runs itself in one.
#[test]
#[ignore = "it needs a host whose programs run on Debian 12"]
fn a_delegated_cgroup_limits_a_vmm() {
    only_in_vms!("VMM");
    const HOG: &str = "#!/bin/sh\n[ \"$1\" = --version ] && exit\nuntil [ -e go ]; do sleep 0.1; done\nexec tail /dev/zero\n";
    if std::env::var_os("E2B_SANDBOX").is_none() {
        let host = Host::with_sandbox(&[]);
        fs::copy(std::env::current_exe().unwrap(), host.folder.join("tests")).unwrap();
        host.write_program("vmm", HOG);
        ["tests", "vmm"]
            .iter()
            .for_each(|file| drop(host.run(&["cp", file, "box:"]).ok()));
        let script = "echo +memory >/sys/fs/cgroup/cgroup.subtree_control; exec ./tests --ignored a_delegated_cgroup";
        let inside = host.run(&[
            "exec",
            "-u",
            "root",
            "-w",
            "/home/user",
            "box",
            "--",
            "sh",
            "-c",
            script,
        ]);
        return assert_has(&inside.ok(), " 1 passed");
    }
    let (folder, cgroups) = (
        tempfile::tempdir().unwrap(),
        Some(Arc::new(Cgroups::claim().unwrap())),
    );
    let spec = MachineSpec {
        folder: folder.path().into(),
        cpus: 1,
        ram_mib: 8,
        cgroups,
        ..MachineSpec::default()
    };
    let machine = RUNTIME
        .block_on(
            Qemu::find(Path::new("/home/user/vmm"))
                .unwrap()
                .start(&spec),
        )
        .unwrap();
    let joined = fs::read_to_string(format!("/proc/{}/cgroup", machine.pid())).unwrap();
    let cgroup = Path::new("/sys/fs/cgroup").join(joined.trim().trim_start_matches("0::/"));
    let read = |name| {
        fs::read_to_string(cgroup.join(name))
            .unwrap()
            .trim()
            .to_owned()
    };
    assert_eq!(
        ["cpu.max", "memory.max", "pids.max"].map(read),
        ["200000 100000", &(520 << 20).to_string(), "129"]
    );

    fs::write(folder.path().join("go"), "").unwrap();
    RUNTIME.block_on(machine.ended());
    assert_has(&read("memory.events"), "\noom 1\noom_kill 1");
    RUNTIME.block_on(machine.kill());
    assert!(!cgroup.exists());
}

#[test]
fn a_server_with_a_cgroup_of_its_own_starts_each_vmm_in_another() {
    if !(is_slow() && is_root()) {
        return skip(
            "this changes the host's cgroups, so it runs only in the emulated machine of `make test-kvm`",
        );
    }
    let host = Host::stopped("");
    let cgroup = Path::new("/sys/fs/cgroup/service");
    fs::write(
        "/sys/fs/cgroup/cgroup.subtree_control",
        "+cpu +memory +pids",
    )
    .unwrap();
    fs::create_dir(cgroup).unwrap();
    give(cgroup);
    fs::read_dir(cgroup)
        .unwrap()
        .for_each(|file| give(&file.unwrap().path()));
    let mut serve = host.program("sh");
    serve
        .args(["-c", "read -r go && exec ./dormouse serve"])
        .stdin(Stdio::piped());
    let mut server = serve.spawn().unwrap();
    fs::write(cgroup.join("cgroup.procs"), server.id().to_string()).unwrap();
    writeln!(server.stdin.as_ref().unwrap()).unwrap();
    BufReader::new(server.stdout.take().unwrap())
        .lines()
        .next()
        .unwrap()
        .unwrap();

    host.run(&["create", "box", "--ram", "512M"]).ok();
    let joined = fs::read_to_string(format!("/proc/{}/cgroup", host.vmm_pid("box"))).unwrap();
    let its_own = cgroup.join(joined.trim().strip_prefix("0::/service/").unwrap());
    assert_eq!(
        fs::read_to_string(its_own.join("memory.max"))
            .unwrap()
            .trim(),
        (1024 << 20).to_string()
    );
    host.run(&["sleep", "box"]).ok();
    assert!(!its_own.exists());
    drop(host);
    server.wait().unwrap();
}

#[test]
#[ignore = "it takes five minutes"]
fn the_benchmark_measures_every_row_and_leaves_nothing() {
    let host = Host::stopped("");
    let report = host.json(&["bench", "--quick"]);
    let rows = report["rows"].as_array().unwrap();
    assert_eq!(rows.len(), if in_containers() { 7 } else { 23 });
    assert!(
        rows.iter()
            .all(|row| row["median"].is_number()
                && row["baseline"].is_null() == row["ratio"].is_null()),
        "{report:#}"
    );
    assert_eq!(
        fs::read_dir(&host.home).unwrap().count(),
        1,
        "only config.toml"
    );
}
