//! Images that boot systemd.

use axum::response::IntoResponse;

use super::{provide, until};
use crate::support::origin::Origin;
use crate::support::{Host, assert_has, only_in_vms};
use crate::templates::build;

const UNIT: &str = "[Service]
ExecStart=/bin/sh -c 'echo started >>/var/counter; echo hello from the unit; exec sleep infinity'
ExecStop=/bin/sh -c 'echo stopped >>/var/counter'
[Install]
WantedBy=multi-user.target";

fn boots_and_stays_sealed(root: &str) {
    only_in_vms!("systemd");
    let origin = Origin::start(|_| "from outside".into_response());
    let host = Host::start(&origin.serving(&["api.test"]));
    provide(&host, root, "root.tar");
    build(&host, &["system", "--from", "root.tar", "--systemd"]).ok();
    host.run(&["create", "box", "-t", "system", "--allow", "api.test"])
        .ok();
    let root = |script: &str| host.run(&["exec", "-u", "root", "box", "--", "sh", "-c", script]);
    let is_running = || {
        assert_eq!(
            root("systemctl is-system-running || systemctl --failed").ok(),
            "running"
        )
    };
    is_running();
    assert_eq!(root("cat /proc/1/comm").ok(), "systemd");

    host.run(&[
        "exec",
        "-u",
        "root",
        "box",
        "--",
        "sh",
        "-c",
        r#"echo "$0" >/etc/systemd/system/count.service"#,
        UNIT,
    ])
    .ok();
    root("systemctl enable --now count").ok();
    crate::support::eventually("its line in the journal", || {
        root("journalctl -b -u count")
            .ok()
            .contains("hello from the unit")
            .then_some(())
    });
    assert_eq!(
        root("systemd-run --quiet --pipe --wait curl -sS https://api.test/").ok(),
        "from outside"
    );

    // Init is out of systemd's sight, and outlasts it.
    assert_eq!(
        root("echo $PPID; ls -l /proc/[0-9]*/fd 2>&1 | grep -c vport; true").ok(),
        "0\n0"
    );
    root("/bin/echo 1 >/sys/fs/cgroup/memory.max").fails("not permitted");
    root("systemctl daemon-reexec").ok();

    host.run(&["sleep", "box"]).ok();
    let fork = host.run(&["fork", "box"]).ok();
    assert_eq!(
        host.sh_in(&fork, "systemctl is-active count; cat /var/counter"),
        "active\nstarted"
    );
    let id = "cat /etc/machine-id";
    assert_ne!(host.sh_in(&fork, id), host.sh(id));
    host.run(&["rm", &fork]).ok();

    host.run(&["sleep", "--cold", "box"]).ok();
    is_running();
    assert_eq!(host.sh("cat /var/counter"), "started\nstopped\nstarted");
    root("systemctl reboot");
    assert_has(
        &until(
            &host,
            "[ $(grep -c started /var/counter) = 3 ] && systemctl is-system-running",
        ),
        "running",
    );
    assert_eq!(host.sh("curl -sS https://api.test/"), "from outside");
}

#[test]
#[ignore = "slow: it imports a whole system"]
fn debian_reaches_running() {
    boots_and_stays_sealed("systems/debian.tar");
}

/// `DORMOUSE_TEST_SYSTEM` is the path of another, such as Ubuntu's own, which must have curl.
#[test]
#[ignore = "slow: it imports a whole system"]
fn a_system_laid_out_as_ubuntus_cloud_image_reaches_running() {
    boots_and_stays_sealed(
        &std::env::var("DORMOUSE_TEST_SYSTEM").unwrap_or("systems/cloud.tar".into()),
    );
}
