//! The lean kernel. `DORMOUSE_TEST_KERNEL=lean` runs any other test on it.

use crate::support::{Host, assert_has, runs_in_vms, scenario};

scenario!(
    #[ignore = "slow: it compiles a kernel"]
    the_lean_kernel if runs_in_vms: boot_on_debians_kernel =>
    cannot_be_removed_before_it_is_built,
    boots_new_sandboxes_once_it_is_built,
    leaves_a_sleeping_sandbox_on_its_old_kernel,
    takes_over_a_sandbox_at_its_next_cold_boot,
    gives_a_sandbox_back_with_its_files_when_removed,
);

struct Kernels {
    host: Host,
    /// What `uname -r` prints on Debian's kernel.
    debian_release: String,
}

fn boot_on_debians_kernel() -> Kernels {
    let host = Host::with_sandbox(&[]);
    let debian_release = host.sh("echo kept >file; uname -r");
    Kernels {
        host,
        debian_release,
    }
}

fn cannot_be_removed_before_it_is_built(Kernels { host, .. }: &Kernels) {
    host.run(&["kernel", "rm"]).fails("there is no lean kernel");
}

fn boots_new_sandboxes_once_it_is_built(Kernels { host, .. }: &Kernels) {
    host.run(&["sleep", "box"]).ok();

    host.run(&["kernel", "build"]).ok();

    assert_eq!(host.run(&["kernel", "show"]).ok(), "lean");
    assert_has(&host.run(&["run", "--", "uname", "-r"]).ok(), "-dormouse");
}

fn leaves_a_sleeping_sandbox_on_its_old_kernel(kernels: &Kernels) {
    let release = kernels.host.sh("uname -r");
    assert_eq!(release, kernels.debian_release, "it wakes with its RAM");
}

fn takes_over_a_sandbox_at_its_next_cold_boot(Kernels { host, .. }: &Kernels) {
    host.run(&["sleep", "--cold", "box"]).ok();
    host.restart();

    assert_has(&host.sh("uname -r; echo more >>file"), "-dormouse");
}

fn gives_a_sandbox_back_with_its_files_when_removed(kernels: &Kernels) {
    let host = &kernels.host;
    host.run(&["kernel", "rm"]).ok();
    host.run(&["sleep", "--cold", "box"]).ok();

    let expected = format!("kept\nmore\n{}", kernels.debian_release);
    assert_eq!(host.sh("cat file; uname -r"), expected);
}
