//! Images that boot systemd.

use axum::response::IntoResponse;

use super::{as_root, provide, retry_script};
use crate::support::origin::Origin;
use crate::support::{Host, args, assert_has, runs_in_vms, scenario, wait_until};
use crate::templates::build;

/// A unit that records each of its starts and stops in `/var/counter`.
const UNIT: &str = "[Service]
ExecStart=/bin/sh -c 'echo started >>/var/counter; echo hello from the unit; exec sleep infinity'
ExecStop=/bin/sh -c 'echo stopped >>/var/counter'
[Install]
WantedBy=multi-user.target";

/// Declares a scenario that checks all the behaviours of a system.
macro_rules! system_scenario {
    ($name:ident: $set_up:ident) => {
        scenario!(
            #[ignore = "slow: it imports a whole system"]
            $name if runs_in_vms: $set_up =>
            reaches_running,
            has_systemd_as_its_first_process,
            logs_a_unit_to_the_journal,
            lets_a_unit_reach_an_allowed_host,
            cannot_see_our_init,
            cannot_change_its_own_memory_limit,
            survives_a_reexec_of_systemd,
            forks_into_a_new_machine_with_its_units_running,
            stops_its_units_cleanly_when_it_goes_cold,
            comes_back_online_after_a_reboot,
        );
    };
}

system_scenario!(debian: boot_debian);
system_scenario!(a_system_laid_out_as_ubuntus_cloud_image: boot_cloud_image);

struct System {
    host: Host,
    _origin: Origin,
}

fn boot_debian() -> System {
    boot("systems/debian.tar")
}

/// `DORMOUSE_TEST_SYSTEM` may name another root, such as Ubuntu's own, which must have curl.
fn boot_cloud_image() -> System {
    let root = std::env::var("DORMOUSE_TEST_SYSTEM").unwrap_or("systems/cloud.tar".into());
    boot(&root)
}

fn boot(root: &str) -> System {
    let origin = Origin::start(|_| "from outside".into_response());
    let host = Host::start(&origin.serving(&["api.test"]));
    provide(&host, root, "root.tar");
    build(&host, &["system", "--from", "root.tar", "--systemd"]).ok();
    host.run(&args("create box -t system --allow api.test"))
        .ok();
    System {
        host,
        _origin: origin,
    }
}

fn reaches_running(System { host, .. }: &System) {
    let state = as_root(host, "systemctl is-system-running || systemctl --failed");
    assert_eq!(state.ok(), "running");
}

fn has_systemd_as_its_first_process(System { host, .. }: &System) {
    assert_eq!(as_root(host, "cat /proc/1/comm").ok(), "systemd");
}

fn logs_a_unit_to_the_journal(System { host, .. }: &System) {
    let mut install = args("exec -u root box -- sh -c");
    install.extend([r#"echo "$0" >/etc/systemd/system/count.service"#, UNIT]);
    host.run(&install).ok();

    as_root(host, "systemctl enable --now count").ok();

    wait_until("its line in the journal", || {
        let journal = as_root(host, "journalctl -b -u count").ok();
        journal.contains("hello from the unit")
    });
}

fn lets_a_unit_reach_an_allowed_host(System { host, .. }: &System) {
    let fetch = "systemd-run --quiet --pipe --wait curl -sS https://api.test/";
    assert_eq!(as_root(host, fetch).ok(), "from outside");
}

fn cannot_see_our_init(System { host, .. }: &System) {
    // A command's parent is outside the namespace, and no process inside has the link open.
    let script = "echo $PPID; ls -l /proc/[0-9]*/fd 2>&1 | grep -c vport; true";
    assert_eq!(as_root(host, script).ok(), "0\n0");
}

fn cannot_change_its_own_memory_limit(System { host, .. }: &System) {
    as_root(host, "/bin/echo 1 >/sys/fs/cgroup/memory.max").fails("not permitted");
}

fn survives_a_reexec_of_systemd(System { host, .. }: &System) {
    as_root(host, "systemctl daemon-reexec").ok();
}

fn forks_into_a_new_machine_with_its_units_running(System { host, .. }: &System) {
    host.run(&["sleep", "box"]).ok();

    let fork = host.run(&["fork", "box"]).ok();

    let unit = host.sh_in(&fork, "systemctl is-active count; cat /var/counter");
    assert_eq!(unit, "active\nstarted");
    let machine_id = "cat /etc/machine-id";
    assert_ne!(host.sh_in(&fork, machine_id), host.sh(machine_id));
    host.run(&["rm", &fork]).ok();
}

fn stops_its_units_cleanly_when_it_goes_cold(system: &System) {
    let host = &system.host;
    host.run(&["sleep", "--cold", "box"]).ok();

    reaches_running(system);
    assert_eq!(host.sh("cat /var/counter"), "started\nstopped\nstarted");
}

fn comes_back_online_after_a_reboot(System { host, .. }: &System) {
    // The reboot may cut this command off, so its status says nothing.
    as_root(host, "systemctl reboot");

    let is_back = "[ $(grep -c started /var/counter) = 3 ] && systemctl is-system-running";
    assert_has(&retry_script(host, is_back), "running");
    assert_eq!(host.sh("curl -sS https://api.test/"), "from outside");
}
