//! What is particular to the `container` driver. `make test-full` also runs the whole suite on it.

use std::fs;
use std::time::Duration;

use axum::response::IntoResponse;

use crate::support::chat::Chat;
use crate::support::host::{Ran, in_containers};
use crate::support::origin::Origin;
use crate::support::{Host, assert_has, can_run_containers, kill, scenario, skip};

const CONTAINERS: &str = "[vmm]\ndriver = 'container'";

/// Starts a server that root runs, or says why it cannot. The templates are built by the usual
/// user, whose cache it is.
pub fn contained_with(templates: &[&str], config: &str) -> Option<Host> {
    if !can_run_containers() {
        return None;
    }
    let mut host = Host::start("[vmm]\ndriver = 'qemu'\nacceleration = 'emulation'");
    for name in templates {
        host.run(&["template", "build", name]).ok();
    }
    assert_has(
        &host.server_notices(),
        "`--driver container` runs at the host's own speed",
    );
    host.run(&["down"]).ok();

    host.user = Some(0);
    host.configure(&format!("{config}\n{CONTAINERS}"));
    assert_has(&host.run(&["up"]).stderr, "share this host's kernel");
    Some(host)
}

fn container_host(config: &str) -> Host {
    contained_with(&["base"], config).expect("the scenario runs only as root")
}

/// Two small containers, named `box` and `other`.
struct Containers {
    host: Host,
    _origin: Origin,
}

impl Containers {
    fn start() -> Self {
        let origin = Origin::start(|_| "hello".into_response());
        let host = container_host(&origin.serving(&["api.test"]));
        host.cli("create box --ram 256M --cpus 1").ok();
        host.cli("create other --ram 256M --cpus 1").ok();
        Self {
            host,
            _origin: origin,
        }
    }

    /// Returns the path of a file in `/proc` that describes a container's init.
    fn proc_file(&self, sandbox: &str, file: &str) -> String {
        format!("/proc/{}/{file}", self.host.vmm_pid(sandbox))
    }
}

scenario!(a_container if can_run_containers: Containers::start =>
    has_namespaces_of_its_own,
    has_unprivileged_ids_of_its_own,
    reaches_out_through_the_gateway,
    sees_the_usual_owners_of_its_files,
    has_few_capabilities_under_a_filter,
    refuses_root_what_would_reach_the_host,
    is_limited_in_ram,
    is_limited_in_cpu,
    leaves_no_cgroup_when_killed,
    leaves_no_loop_device_when_killed,
    leaves_a_sound_disk_when_killed,
);

fn has_namespaces_of_its_own(containers: &Containers) {
    for kind in ["user", "pid", "mnt", "net", "ipc", "uts", "cgroup"] {
        let inner = fs::read_link(containers.proc_file("box", &format!("ns/{kind}"))).unwrap();
        let outer = fs::read_link(format!("/proc/self/ns/{kind}")).unwrap();
        assert_ne!(inner, outer, "{kind}");
    }
}

fn has_unprivileged_ids_of_its_own(containers: &Containers) {
    let id_map = |name| fs::read_to_string(containers.proc_file(name, "uid_map")).unwrap();
    let maps = [id_map("box"), id_map("other")];
    assert_ne!(maps[0], maps[1]);
    for map in maps {
        let first_id_on_the_host = map.split_whitespace().nth(1);
        assert_ne!(first_id_on_the_host, Some("0"), "{map}");
    }
}

fn reaches_out_through_the_gateway(containers: &Containers) {
    assert_eq!(containers.host.sh("curl -sS https://api.test"), "hello");
}

fn sees_the_usual_owners_of_its_files(containers: &Containers) {
    let owners = containers.host.sh("sudo stat -c %U /etc/shadow .");
    assert_eq!(owners, "root\nuser");
}

fn has_few_capabilities_under_a_filter(containers: &Containers) {
    let script = "sudo grep -e Seccomp: -e CapEff /proc/self/status";
    let status = containers.host.sh(script);
    assert_has(&status, "CapEff:\t00000000a00405fb\nSeccomp:\t2");
}

fn refuses_root_what_would_reach_the_host(containers: &Containers) {
    for (script, refusal) in [
        ("unshare --user true", "not implemented"),
        ("mount -t tmpfs none /mnt", "denied"),
        ("ip link add x type veth", "not permitted"),
        (
            "python3 -c 'from socket import *; socket(AF_ALG, SOCK_SEQPACKET)'",
            "not implemented",
        ),
        ("mknod /tmp/disk b 7 0", "not permitted"),
        ("echo 1 >/proc/sys/net/ipv4/ip_forward", "Read-only"),
        ("cd /sys/fs/cgroup; cd pids; mkdir mine", "Read-only"),
        (
            "ls /disk /proc/1/root/disk /proc/1/root/../disk 2>&1 | grep -c 'No such' >&2; false",
            "3",
        ),
        ("ls /sys/block/loop0/", "No such file"),
    ] {
        containers.host.sh_as_root(script).fails(refusal);
    }
}

fn is_limited_in_ram(containers: &Containers) {
    let hog = "exec python3 -c 'x = []\nwhile True: x.append(b\"x\" * 10**7)'";
    assert_eq!(containers.host.sh_as_root(hog).code, 137);
}

fn is_limited_in_cpu(containers: &Containers) {
    let show_quota = "cd /sys/fs/cgroup
        cat cpu.max 2>/dev/null || echo $(cat cpu/cpu.cfs_quota_us cpu/cpu.cfs_period_us)";
    assert_eq!(containers.host.sh(show_quota), "100000 100000");
}

fn leaves_no_cgroup_when_killed(containers: &Containers) {
    let host = &containers.host;
    let membership = fs::read_to_string(containers.proc_file("box", "cgroup")).unwrap();
    let cgroup = membership.trim().rsplit('/').next().unwrap();

    kill(host.vmm_pid("box"));
    host.wait_for_state("box", "failed");

    let search = ["/sys/fs/cgroup", "-name", cgroup];
    assert_eq!(
        Ran::of_command(host.program("find").args(search)).stdout,
        ""
    );
}

fn leaves_no_loop_device_when_killed(containers: &Containers) {
    let host = &containers.host;
    let disk = host.folder_of("box").join("disk.ext4");
    let devices = Ran::of_command(host.program("losetup").arg("-j").arg(disk)).ok();
    assert_eq!(devices, "");
}

fn leaves_a_sound_disk_when_killed(containers: &Containers) {
    let host = &containers.host;
    let disk = host.folder_of("box").join("disk.ext4");
    Ran::of_command(host.program("e2fsck").arg("-fn").arg(disk)).ok();
}

/// The container `box`, with a job that keeps writing.
struct BusyContainer {
    host: Host,
    job: String,
}

impl BusyContainer {
    fn start() -> Self {
        let host = container_host("");
        host.add_scripted_harness();
        host.cli("agent create coder --harness scripted --idle 1s")
            .ok();
        host.cli("create box").ok();
        let job = host.start_detached("sh", "while date >>log; do :; done");
        Self { host, job }
    }
}

scenario!(a_busy_container if can_run_containers: BusyContainer::start =>
    outlives_its_server,
    cannot_be_copied_with_its_ram,
    is_copied_by_its_disk_while_it_runs,
    goes_cold_when_it_sleeps,
    stays_awake_for_an_open_approval,
);

fn outlives_its_server(container: &BusyContainer) {
    container.host.crash_and_restart();
    assert_eq!(container.host.sh("pgrep -ox sh"), container.job);
}

fn cannot_be_copied_with_its_ram(container: &BusyContainer) {
    for command in ["fork box", "snapshot create box"] {
        container
            .host
            .cli(command)
            .fails("the `container` driver has no RAM snapshots");
    }
}

fn is_copied_by_its_disk_while_it_runs(container: &BusyContainer) {
    let host = &container.host;
    host.sh("echo unsynced >file");
    host.cli("snapshot create box still --cold").ok();
    host.cli("create copy -t still").ok();
    assert_eq!(host.sh_in("copy", "cat file; hostname"), "unsynced\ncopy");
    assert_eq!(host.sh("pgrep -ox sh"), container.job);
}

fn goes_cold_when_it_sleeps(container: &BusyContainer) {
    let host = &container.host;
    host.cli("sleep box").ok();
    assert_eq!(host.sandbox("box")["state"], "cold");
    assert_eq!(host.sh("cat file; ! pgrep -x sh"), "unsynced");
}

/// Going cold would end the turn, so the container stays awake past its idle time.
fn stays_awake_for_an_open_approval(container: &BusyContainer) {
    let host = &container.host;
    let chat = Chat::new(host, "coder");
    let turn = chat.send("ask");
    let asked = chat.wait_for(turn, "approval_requested");
    std::thread::sleep(Duration::from_secs(3));
    assert_eq!(host.sandbox(&chat.sandbox)["state"], "awake");

    chat.answer(&asked, "allow");
    chat.finish(turn).answer();
    host.wait_for_state(&chat.sandbox, "cold");
}

scenario!(a_containers_disk if can_run_both_drivers: write_a_disk_in_a_container =>
    boots_in_a_vm,
    is_mounted_by_no_container_afterwards,
    keeps_its_ram_for_a_vm,
);

fn can_run_both_drivers() -> bool {
    if in_containers() {
        skip("the usual suite tests this");
        return false;
    }
    can_run_containers()
}

/// Returns a host whose server has stopped.
fn write_a_disk_in_a_container() -> Host {
    let host = container_host("");
    host.cli("create box").ok();
    host.sh("echo kept >file; sudo rm -r /etc/apt && sudo mv /etc/ssh /etc/moved");
    host.cli("down").ok();
    host
}

fn boots_in_a_vm(host: &mut Host) {
    Ran::of_command(host.program("chown").args(["-R", "--reference=.", "home"])).ok();
    let usual_user = Host::stopped("").user;
    host.user = usual_user;
    host.configure("");
    host.up();

    host.sh("test ! -e /etc/apt -a -e /etc/moved/ssh_config");
    assert_eq!(host.sh("cat file && stat -c %U file"), "kept\nuser");
}

fn is_mounted_by_no_container_afterwards(host: &mut Host) {
    host.cli("snapshot create box touched --cold").ok();
    host.cli("down").ok();
    host.user = Some(0);
    host.configure(CONTAINERS);
    host.up();

    for command in ["wake box", "create -t touched"] {
        host.cli(command)
            .fails("a VM has written this sandbox's disk");
    }
}

fn keeps_its_ram_for_a_vm(host: &Host) {
    assert_eq!(host.sandbox("box")["state"], "asleep");
}
