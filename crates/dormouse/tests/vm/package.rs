//! The walk-through of docs/getting-started/walkthrough.md, from the installed package.

use std::path::Path;
use std::process::Command;

use crate::support::acme::Ca;
use crate::support::browser::run_playwright;
use crate::support::chat::Chat;
use crate::support::forge::{BUGGY, Forge, has_forge};
use crate::support::host::{Ran, is_root};
use crate::support::origin::Origin;
use crate::support::{
    Host, assert_has, found_in_ram, found_on_disk, in_containers, model, scenario, skip, string,
};

/// Packages the host's program, and returns the path of the `.deb`.
fn build_package(host: &Host) -> String {
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../scripts/package.sh");
    let output = Command::new(script)
        .arg(&host.program)
        .arg(&host.folder)
        .env("PACKAGE_LEVEL", "1")
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    let paths = String::from_utf8(output.stdout).unwrap();
    paths.lines().next().unwrap().to_owned()
}

/// Checks what was packaged, and installs the `.deb` in `$0` into the folder `root`. That starts
/// empty, so the host's own packages stand in for those that it depends on.
const INSTALL: &str = r#"sha256sum --quiet -c SHA256SUMS &&
    tar -tf dormouse-*.tar.gz | grep -q /dormouse$ &&
    mkdir -p root/var/lib/dpkg &&
    PATH=$PATH:/usr/sbin:/sbin dpkg --root "$PWD/root" --log dpkg.log \
        --force-not-root --force-script-chrootless --force-depends --install "$0""#;

/// A host with the package installed, and stand-ins for a model, a CA and a forge.
struct WalkThrough {
    model: Origin,
    ca: Ca,
    host: Host,
    forge: Forge,
}

impl WalkThrough {
    fn install() -> Self {
        let forge = Forge::start();
        let mut host = Host::stopped("");
        let deb = build_package(&host);
        Ran::of_command(host.program("sh").args(["-c", INSTALL, &deb])).ok();
        host.program = host.folder.join("root/usr/bin/dormouse");

        let ca = Ca::start(&host, 90 * 24 * 3600);
        let model = Origin::start(model::answer);
        let forge_site = forge.serving("git.test");
        let sites = format!("{forge_site}'api.openai.com' = '{}'", model.url);
        ca.serve(&host, &sites);
        Self {
            model,
            ca,
            host,
            forge,
        }
    }

    fn chat(&self) -> Chat<'_> {
        Chat::latest(&self.host)
    }

    /// Returns the branch of the pull request.
    fn branch(&self) -> String {
        string(&self.forge.get("pulls/1")["head"]["ref"])
    }

    fn model_was_sent(&self, text: &str) -> bool {
        let requests = self.model.requests();
        requests.iter().any(|request| request.body.contains(text))
    }
}

scenario!(the_walk_through if has_forge: WalkThrough::install =>
    can_be_followed_on_a_phone,
    opens_a_pull_request,
    commits_the_fix_as_the_owner,
    tells_the_model_of_the_repository,
    lets_no_push_reach_main,
    lets_no_request_reach_another_repository,
    keeps_the_token_out_of_the_sandbox,
    keeps_the_token_from_the_model,
);

fn can_be_followed_on_a_phone(walk: &WalkThrough) {
    let host = &walk.host;
    let port = walk.ca.checks_on.to_string();
    let root = host.write("root.pem", &walk.ca.root);
    let command = format!("up --domain app.test --https-listen 127.0.0.1:{port}");
    let up = host.cli(&command);
    let variables = [
        ("SECURE_URL", "https://app.test"),
        ("SECURE_PORT", port.as_str()),
        ("TRUSTED_ROOT", root.to_str().unwrap()),
        ("LINK", up.stderr.lines().last().unwrap()),
        ("FORGE_TOKEN", walk.forge.token.as_str()),
    ];
    run_playwright("repository", host, &variables);
}

fn opens_a_pull_request(walk: &WalkThrough) {
    let pull = walk.forge.get("pulls/1");
    assert_eq!(pull["title"], "Fix add");
    assert_eq!(pull["state"], "open");
    assert_eq!(pull["base"]["ref"], "main");
}

fn commits_the_fix_as_the_owner(walk: &WalkThrough) {
    let branch = walk.branch();
    let fixed = BUGGY.replace("a - b", "a + b");
    assert_eq!(walk.forge.file(&branch, "calc.py"), fixed);
    let tip = walk.forge.get(&format!("branches/{branch}"));
    assert_eq!(tip["commit"]["author"]["email"], "ada@example.com");
}

fn tells_the_model_of_the_repository(walk: &WalkThrough) {
    assert!(walk.model_was_sent("a clone of ada/app"));
}

fn lets_no_push_reach_main(walk: &WalkThrough) {
    let refusal = walk.chat().sh("cd app; ! git push origin HEAD:main 2>&1");
    assert_has(&refusal, "not for pushing to `refs/heads/main`");
    assert_eq!(walk.forge.file("main", "calc.py"), BUGGY);
}

fn lets_no_request_reach_another_repository(walk: &WalkThrough) {
    let request = r#"curl -s -w ' %{http_code}' -H "Authorization: token $FORGE_TOKEN" \
        https://git.test/api/v1/repos/ada/other"#;
    let response = walk.chat().sh(request);
    assert!(response.ends_with(" 403"), "{response}");
}

fn keeps_the_token_out_of_the_sandbox(walk: &WalkThrough) {
    let chat = walk.chat();
    let placeholder = chat.sh("echo $FORGE_TOKEN");
    let texts = [placeholder.as_str(), walk.forge.token.as_str()];
    if !in_containers() {
        let vmm = walk.host.vmm_pid(&chat.sandbox);
        assert_eq!(found_in_ram(vmm, texts), [true, false]);
    }
    chat.go_cold();
    let disk = walk.host.folder_of(&chat.sandbox).join("disk.ext4");
    assert_eq!(found_on_disk(&disk, texts), [true, false]);
}

fn keeps_the_token_from_the_model(walk: &WalkThrough) {
    assert!(!walk.model_was_sent(&walk.forge.token));
}

/// Boots a whole Debian under emulation, which has its own systemd and version 2 cgroups.
/// `fixtures/service.sh` then crashes and upgrades the packaged service in it.
fn assert_serves_under_systemd(suite: &str, driver: &str) {
    if !is_root() {
        return skip("making a Debian machine needs root");
    }
    let host = Host::start("[vmm]\ndriver = 'qemu'");
    host.cli("template build base").ok();
    let deb = build_package(&host);
    let payload = host.make_folder("check");
    std::fs::rename(deb, payload.join("dormouse.deb")).unwrap();
    host.write("check/driver", driver);
    host.write("check/service.sh", include_str!("fixtures/service.sh"));

    let copy_cache =
        r#"mkdir -p check/cache/v1; cp -r "$0"/v1/base-* "$0"/v1/kernel-* check/cache/v1"#;
    let script = format!("{copy_cache}; {}", include_str!("fixtures/machine.sh"));
    let output = Command::new("sh")
        .args(["-c", &script])
        .arg(&host.cache)
        .arg(suite)
        .current_dir(&host.folder)
        .output()
        .unwrap();
    let printed = [output.stdout, output.stderr].concat();
    assert_has(&String::from_utf8_lossy(&printed), "all of it holds: 42");
}

#[test]
#[ignore = "slow: run it with `make test-full`"]
fn vms_outlive_their_server_under_debian_12s_systemd() {
    assert_serves_under_systemd("bookworm", "qemu");
}

#[test]
#[ignore = "slow: run it with `make test-full`"]
fn containers_outlive_their_server_under_debian_13s_systemd() {
    assert_serves_under_systemd("trixie", "container");
}
