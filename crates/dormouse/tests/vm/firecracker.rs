//! What is particular to Firecracker: which releases are used, fetching one, and its own ways of
//! saving and failing.
//!
//! The tests that need it running are for `make test-kvm`, which also runs the other groups on it.

use std::fs;
use std::os::unix::fs::MetadataExt;

use axum::http::StatusCode;
use axum::response::{IntoResponse, Redirect, Response};
use rustix::process::Signal;

use crate::support::host::{Ran, driver, is_root, is_slow, under_the_jailer};
use crate::support::images::{Layer, gzip, sha256};
use crate::support::origin::{Origin, ReceivedRequest};
use crate::support::set_ups::default_sandbox;
use crate::support::{Host, assert_has, names_in, scenario, signal, skip, wait_until};

const DOWNLOADS: &str = "/firecracker-microvm/firecracker/releases/download";
/// The host that GitHub redirects a download to.
const ASSETS: &str = "release-assets.githubusercontent.com";
/// Puts random bytes in RAM, with their checksum.
const REMEMBER: &str = "cd /dev/shm && head -c 1M /dev/urandom >>data && md5sum data >sum";
/// Succeeds if what [`REMEMBER`] put in RAM is intact.
const RECALL: &str = "cd /dev/shm && md5sum --quiet -c sum";

fn runs_on_firecracker() -> bool {
    let is_firecracker = driver() == "firecracker";
    if !is_firecracker {
        skip("this needs Firecracker on KVM, which `make test-kvm` runs");
    }
    is_firecracker
}

scenario!(an_unusable_release: host_with_a_release_of_its_own =>
    is_reported_if_it_is_missing,
    is_refused_with_its_fault,
    is_explained_by_the_doctor,
);

fn host_with_a_release_of_its_own() -> Host {
    Host::stopped("[vmm]\ndriver = 'firecracker'\nfirecracker = '../firecracker'")
}

fn is_reported_if_it_is_missing(host: &Host) {
    host.cli("up").fails("Firecracker is not installed");
}

fn is_refused_with_its_fault(host: &Host) {
    for (version, fault) in [
        ("1.13.1", "over 3 GiB"),
        ("1.15.0", "clock jump"),
        ("1.16.1", "lose the link"),
    ] {
        let program = format!("#!/bin/sh\necho Firecracker v{version}\n");
        host.write_program("firecracker", &program);
        host.cli("up").fails(fault);
    }
}

fn is_explained_by_the_doctor(host: &Host) {
    let doctor = host.cli("doctor");
    assert_eq!(doctor.code, 1);
    assert_has(
        &doctor.stdout,
        "is Firecracker v1.16.1, which can lose the link",
    );
}

/// Returns the archive of a release whose programs only print its version.
fn release_archive(tag: &str, suffix: &str) -> Vec<u8> {
    let path_of = |name: &str| format!("release-{suffix}/{name}-{suffix}");
    let program = format!("#!/bin/sh\necho Firecracker {tag}\n");
    let archive = Layer::new()
        .file(&format!("{}.debug", path_of("firecracker")), "symbols")
        .file(&path_of("firecracker"), &program)
        .file(&path_of("jailer"), &program);
    gzip(&archive.tar())
}

/// Answers as GitHub, with a release of every version. Only 1.17.1 has a wrong checksum file.
fn github(request: &ReceivedRequest) -> Response {
    if request.headers.contains("host: github.com") {
        return match request.path.strip_prefix(DOWNLOADS) {
            Some(asset) => Redirect::temporary(&format!("https://{ASSETS}{asset}")).into_response(),
            None => StatusCode::NOT_FOUND.into_response(),
        };
    }

    let (tag, file) = request.path[1..].split_once('/').unwrap();
    let suffix = format!("{tag}-{}", std::env::consts::ARCH);
    let archive_name = format!("firecracker-{suffix}.tgz");
    let archive = release_archive(tag, &suffix);
    let digest = match tag {
        "v1.17.1" => sha256(b"another"),
        _ => sha256(&archive),
    };
    let checksum = digest.replace("sha256:", "");
    match file.strip_prefix(&archive_name) {
        Some("") => archive.into_response(),
        Some(".sha256.txt") => format!("{checksum}  {archive_name}\n").into_response(),
        _ => StatusCode::NOT_FOUND.into_response(),
    }
}

/// A host that has KVM and no Firecracker, and a stand-in for GitHub.
struct Fetching {
    host: Host,
    github: Origin,
}

impl Fetching {
    fn start() -> Self {
        let github = Origin::start(github);
        let mut host = Host::stopped("");
        host.user = None;
        Self { host, github }
    }

    /// Starts the server anew, with these further lines of `[vmm]`.
    fn up_with(&self, settings: &str) -> Ran {
        self.host.cli("down").ok();
        let sites = self.github.serving(&["github.com", ASSETS]);
        let config = format!("{sites}[vmm]\nacceleration = 'kvm'\n{settings}");
        self.host.configure(&config);
        // This path leaves out any Firecracker that the host has.
        Ran::of_command(self.host.command(&["up"]).env("PATH", "/usr/bin"))
    }

    fn up_with_release(&self, release: &str) -> Ran {
        let settings = format!("driver = 'firecracker'\nfirecracker_release = '{release}'");
        self.up_with(&settings)
    }

    fn fetched(&self) -> Vec<String> {
        let folder = self.host.home.join("boot");
        if !folder.exists() {
            return Vec::new();
        }
        names_in(&folder)
    }
}

fn can_open_kvm() -> bool {
    let opens = dormouse_vmm::open_kvm().is_ok();
    if !opens {
        skip("fetching Firecracker needs a /dev/kvm that opens");
    }
    opens
}

scenario!(a_host_with_kvm if can_open_kvm: Fetching::start =>
    refuses_a_forgery_of_the_pinned_release,
    refuses_a_release_that_fails_its_checksum,
    says_what_it_loses_without_a_release,
    fetches_a_release_that_is_sound,
    fetches_nothing_that_it_does_not_need,
);

/// The forgery's checksum file agrees with it, which must not help.
fn refuses_a_forgery_of_the_pinned_release(fetching: &Fetching) {
    let up = fetching.up_with("driver = 'firecracker'");
    up.fails("cannot fetch Firecracker 1.15.1: its archive has the SHA-256");
}

fn refuses_a_release_that_fails_its_checksum(fetching: &Fetching) {
    let up = fetching.up_with_release("1.17.1");
    up.fails("its archive has the SHA-256");
}

fn says_what_it_loses_without_a_release(fetching: &Fetching) {
    let up = fetching.up_with("driver = 'auto'");
    let warnings = up.stderr.matches("Firecracker is not used (cannot fetch");
    assert_eq!(warnings.count(), 1, "{up:?}");
    assert_has(&up.stderr, "so sandboxes run on QEMU, which is slower");
    assert_eq!(fetching.host.json(&["status"])["driver"], "qemu");
    assert!(fetching.fetched().is_empty());
}

fn fetches_a_release_that_is_sound(fetching: &Fetching) {
    let host = &fetching.host;
    fetching.up_with_release("v1.17.0").ok();
    assert_eq!(host.json(&["status"])["driver"], "firecracker");
    assert_eq!(fetching.fetched(), ["firecracker-1.17.0"]);
    assert!(host.home.join("boot/firecracker-1.17.0/jailer").exists());
}

fn fetches_nothing_that_it_does_not_need(fetching: &Fetching) {
    let requests = fetching.github.requests().len();
    fetching.up_with_release("1.17.0").ok();
    let on_qemu = fetching.up_with("driver = 'qemu'");
    assert!(!on_qemu.stderr.contains("Firecracker"));
    assert_eq!(fetching.github.requests().len(), requests);
}

#[test]
fn a_user_who_may_not_open_kvm_is_told_to_join_its_group() {
    let host = Host::stopped("[vmm]\ndriver = 'auto'\nacceleration = 'auto'");
    let may_open = Ran::of_command(host.program("test").args(["-w", "/dev/kvm"])).code == 0;
    if may_open || !fs::exists("/dev/kvm").unwrap() {
        return skip("this needs a /dev/kvm that the product's user may not open");
    }
    for advice in [host.cli("up").stderr, host.cli("doctor").stdout] {
        assert_has(&advice, "sudo usermod --append --groups kvm");
        assert!(!advice.contains("--driver container"), "{advice}");
    }
}

scenario!(its_vmm if runs_on_firecracker: default_sandbox =>
    is_limited_to_32_cpus,
    is_confined_by_the_jailer,
    names_the_signal_that_ends_it,
    keeps_its_own_errors_out_of_the_console,
);

fn is_limited_to_32_cpus(host: &Host) {
    host.cli("create large --cpus 33")
        .fails("from 1 to 32 CPUs, not 33");
    host.cli("agent create large --harness shell --cpus 33")
        .fails("from 1 to 32 CPUs");
}

fn is_confined_by_the_jailer(host: &Host) {
    if !under_the_jailer() {
        return;
    }
    let vmm = host.vmm_pid("box");
    assert!(fs::metadata(format!("/proc/{vmm}")).unwrap().uid() >= 1 << 30);
    assert!(!fs::exists(format!("/proc/{vmm}/root/etc")).unwrap());
}

fn names_the_signal_that_ends_it(host: &Host) {
    let vmm = host.vmm_pid("box");
    host.cli("fork box").ok();
    host.crash_and_restart();

    // This is the signal that its seccomp filter sends.
    signal(vmm, Signal::SYS);
    host.wait_for_state("box", "failed");
    let failure = host.sandbox("box")["failure"].to_string();
    assert_has(&failure, "(Shutting down VM after intercepting signal 31");
}

fn keeps_its_own_errors_out_of_the_console(host: &Host) {
    let console = host.cli("logs box").ok();
    assert!(!console.contains("memory backing file"), "{console}");
}

#[test]
fn ram_on_both_sides_of_the_hole_for_devices_is_saved() {
    if !runs_on_firecracker() {
        return;
    }
    // A guest takes its RAM from the top, so it uses the part above the hole first, and init lies
    // in the part below.
    let host = Host::with_sandbox(&["--ram", "4GiB"]);
    for _ in 0..2 {
        host.sh(REMEMBER);
        host.cli("sleep box").ok();
        assert!(host.folder_of("box").join("ram/pages").exists());
        host.sh(RECALL);
    }
}

/// Uses 200 MiB of RAM. It writes over the same pages if the file is there.
const FILL_RAM: &str = "head -c 200M /dev/zero | tr '\\0' x 1<>/dev/shm/large";

scenario!(ram_that_a_guest_has_freed if runs_on_firecracker: small_sandbox =>
    goes_back_to_the_host,
    is_not_saved_by_a_later_server,
    is_not_saved_after_a_boot,
    leaves_the_base_at_the_next_sleep,
);

fn small_sandbox() -> Host {
    Host::with_sandbox(&["--ram", "512M"])
}

fn saved_mib(host: &Host, file: &str) -> u64 {
    let metadata = fs::metadata(host.folder_of("box").join(file)).unwrap();
    (metadata.blocks() * 512) >> 20
}

/// Has the guest use RAM and free it, and waits until the host has it back.
fn use_and_free_ram(host: &Host) {
    let own_mib = || dormouse_vmm::usage_of(host.vmm_pid("box")).unwrap().own_ram >> 20;
    host.cli("hold box 1h").ok();
    let before = own_mib();
    host.sh(FILL_RAM);
    assert!(own_mib() > 200);
    host.sh("rm /dev/shm/large");
    wait_until("the RAM to go back", || own_mib() < before + 30);
}

fn goes_back_to_the_host(host: &Host) {
    use_and_free_ram(host);
}

/// That server must find the guest's RAM, though much of it is no longer a mapping of the base.
fn is_not_saved_by_a_later_server(host: &Host) {
    // This is too large for the free RAM that the guest has kept, so it goes into some that has
    // been given back.
    host.sh("head -c 16M /dev/urandom >/dev/shm/data");
    host.sh(REMEMBER);
    host.crash_and_restart();
    host.cli("sleep box").ok();
    assert!(saved_mib(host, "ram/pages") < 64);
    host.sh(RECALL);
}

/// After a boot it is Firecracker that writes the RAM.
fn is_not_saved_after_a_boot(host: &Host) {
    host.cli("sleep --cold box").ok();
    host.sh(REMEMBER);
    use_and_free_ram(host);
    host.cli("sleep box").ok();
    assert!(saved_mib(host, "ram/base.ram") < 200);
    host.sh(RECALL);
}

fn leaves_the_base_at_the_next_sleep(host: &Host) {
    host.sh(FILL_RAM);
    host.cli("sleep box").ok();
    assert!(saved_mib(host, "ram/base.ram") > 200);

    use_and_free_ram(host);
    host.cli("sleep box").ok();
    assert!(saved_mib(host, "ram/base.ram") < 200);
    host.sh(RECALL);
}

scenario!(a_sandbox_from_qemu if runs_on_firecracker: sleep_on_qemu_then_switch =>
    wakes_on_qemu_with_its_ram,
    moves_to_firecracker_at_its_next_boot,
);

fn sleep_on_qemu_then_switch() -> Host {
    let host = Host::start("[vmm]\ndriver = 'qemu'");
    host.cli("create box").ok();
    host.sh(REMEMBER);
    host.cli("down").ok();

    host.configure("[vmm]\ndriver = 'auto'");
    host.up();
    assert_eq!(host.json(&["status"])["driver"], "firecracker");
    host
}

fn name_of_vmm(host: &Host) -> String {
    fs::read_to_string(format!("/proc/{}/comm", host.vmm_pid("box"))).unwrap()
}

fn wakes_on_qemu_with_its_ram(host: &Host) {
    host.sh(RECALL);
    assert_has(&name_of_vmm(host), "qemu");
}

fn moves_to_firecracker_at_its_next_boot(host: &Host) {
    host.cli("sleep --cold box").ok();
    host.cli("wake box").ok();
    assert_has(&name_of_vmm(host), "firecracker");
}

/// Bars ptrace on the whole host until it is dropped.
struct PtraceBan {
    earlier_scope: String,
}

impl PtraceBan {
    const SETTING: &'static str = "/proc/sys/kernel/yama/ptrace_scope";

    fn impose() -> Self {
        let earlier_scope = fs::read_to_string(Self::SETTING).unwrap();
        fs::write(Self::SETTING, "2").unwrap();
        Self { earlier_scope }
    }
}

impl Drop for PtraceBan {
    fn drop(&mut self) {
        fs::write(Self::SETTING, &self.earlier_scope).unwrap();
    }
}

#[test]
fn a_host_that_comes_to_bar_ptrace_loses_no_ram() {
    if !runs_on_firecracker() {
        return;
    }
    if !is_slow() || !is_root() || under_the_jailer() {
        return skip(
            "this changes a setting of the host's kernel, so it runs only in the emulated \
             machine, with no jailer",
        );
    }
    let host = small_sandbox();
    host.sh(REMEMBER);
    host.cli("sleep box").ok();

    let _ban = PtraceBan::impose();
    for _ in 0..2 {
        host.sh(&format!("{RECALL} && {REMEMBER}"));
        let child = host.cli("fork box").ok();
        host.sh_in(&child, RECALL);
        host.cli("sleep box").ok();
        assert!(!host.folder_of("box").join("ram/pages").exists());
    }
}
