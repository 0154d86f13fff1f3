//! Today's program takes over the old release's sleeping and running sandboxes.

use std::fs;
use std::path::PathBuf;

use crate::support::host::driver;
use crate::support::{Host, copy_program, skip};

/// Saved RAM is too large to keep as a fixture, so here the old release itself saves it.
#[test]
#[ignore = "it needs a build of the old release"]
fn sandboxes_keep_their_processes_through_an_upgrade() {
    let released = std::env::var_os("DORMOUSE_TEST_RELEASED_PROGRAM").map(PathBuf::from);
    let Some(released) = released.filter(|path| path.exists()) else {
        return skip(
            "DORMOUSE_TEST_RELEASED_PROGRAM names no build of commit 336464f; \
             `make test-full` makes one",
        );
    };
    if driver() != "qemu" {
        return skip("the old release's saved RAM is tested only on QEMU");
    }
    let host = Host::stopped("");
    let todays = host.folder.join("todays");
    fs::rename(&host.program, &todays).unwrap();
    copy_program(&released, &host.program);

    host.up();
    for sandbox in ["sleeper", "runner"] {
        host.cli(&format!("create {sandbox} --ram 256M --idle 1h"))
            .ok();
        host.sh_in(
            sandbox,
            "echo kept >~/note; setsid sleep 1234567 >/dev/null 2>&1 &",
        );
    }
    host.cli("snapshot create sleeper saved").ok();
    host.cli("sleep sleeper").ok();
    let old_vmm = host.vmm_pid("runner");

    fs::rename(&todays, &host.program).unwrap();
    host.cli("reload").ok();

    assert_eq!(host.sandbox("sleeper")["state"], "asleep");
    assert_eq!(host.vmm_pid("runner"), old_vmm);
    host.cli("create copy --template saved").ok();
    let look = "cat ~/note; pgrep -cfx 'sleep 1234567'";
    for sandbox in ["sleeper", "runner", "copy"] {
        assert_eq!(host.sh_in(sandbox, look), "kept\n1", "{sandbox}");
        host.cli(&format!("sleep {sandbox}")).ok();
        assert_eq!(
            host.sh_in(sandbox, look),
            "kept\n1",
            "{sandbox}, saved again by today's program"
        );
    }
}
