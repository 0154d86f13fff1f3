//! The lean kernel. `DORMOUSE_TEST_KERNEL=lean` runs any other test on it.

use crate::support::{Host, assert_has, only_in_vms};

#[test]
#[ignore = "slow: it compiles a kernel"]
fn sandboxes_move_to_the_lean_kernel_and_back_and_lose_nothing() {
    only_in_vms!("kernel of their own");
    let host = Host::with_sandbox(&[]);
    let debians = host.sh("echo kept >file; uname -r");
    host.run(&["kernel", "rm"]).fails("there is no lean kernel");
    host.run(&["sleep", "box"]).ok();

    host.run(&["kernel", "build"]).ok();
    assert_eq!(host.run(&["kernel", "show"]).ok(), "lean");
    assert_has(&host.run(&["run", "--", "uname", "-r"]).ok(), "-dormouse");
    assert_eq!(host.sh("uname -r"), debians, "it wakes with its RAM");
    host.run(&["sleep", "--cold", "box"]).ok();
    host.run(&["down"]).ok();
    host.up();
    assert_has(&host.sh("uname -r; echo more >>file"), "-dormouse");

    host.run(&["kernel", "rm"]).ok();
    host.run(&["sleep", "--cold", "box"]).ok();
    assert_eq!(
        host.sh("cat file; uname -r"),
        format!("kept\nmore\n{debians}")
    );
}

#[test]
#[ignore = "slow: it compiles a kernel"]
fn docker_works_on_it() {
    only_in_vms!("kernel of their own");
    super::docker::pulls_builds_and_runs(|host| drop(host.run(&["kernel", "build"]).ok()));
}
