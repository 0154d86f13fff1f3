//! The walk-through of docs/getting-started/walkthrough.md, from the installed package.

use std::path::Path;
use std::process::Command;

use serde_json::json;

use crate::support::acme::Ca;
use crate::support::browser::play;
use crate::support::chat::Chat;
use crate::support::forge::{BUGGY, Forge};
use crate::support::host::{Ran, is_root};
use crate::support::origin::Origin;
use crate::support::{Host, assert_has, found_in_ram, found_on_disk, in_containers, model, skip};

/// Returns the `.deb`.
pub fn build(host: &Host) -> String {
    let mut script =
        Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../scripts/package.sh"));
    let made = script
        .arg(&host.program)
        .arg(&host.folder)
        .env("PACKAGE_LEVEL", "1")
        .output()
        .unwrap();
    assert!(made.status.success(), "{made:?}");
    String::from_utf8(made.stdout)
        .unwrap()
        .lines()
        .next()
        .unwrap()
        .into()
}

#[test]
fn from_the_package_to_a_pull_request_on_a_phone() {
    let Some(forge) = Forge::start() else { return };
    let mut host = Host::stopped("");
    let deb = build(&host);
    // The root is an empty folder, so the host's own packages stand in for those that it depends on.
    let install = r#"sha256sum --quiet -c SHA256SUMS && tar -tf dormouse-*.tar.gz | grep -q /dormouse$ &&
        mkdir -p root/var/lib/dpkg && PATH=$PATH:/usr/sbin:/sbin dpkg --root "$PWD/root" --log dpkg.log \
        --force-not-root --force-script-chrootless --force-depends --install "$0""#;
    Ran::of(
        host.program("sh")
            .args(["-c", install, &deb])
            .spawn()
            .unwrap(),
    )
    .ok();
    host.program = host.folder.join("root/usr/bin/dormouse");

    let (ca, origin) = (
        Ca::start(&host, 90 * 24 * 3600),
        Origin::start(model::answer),
    );
    ca.serve(
        &host,
        &format!(
            "{}'api.openai.com' = '{}'",
            forge.serving("git.test"),
            origin.url
        ),
    );
    let (port, root) = (ca.checks_on.to_string(), host.write("root.pem", &ca.root));
    let up = host.run(&[
        "up",
        "--domain",
        "app.test",
        "--https-listen",
        &format!("127.0.0.1:{port}"),
    ]);
    let link = up.stderr.lines().last().unwrap();
    let secure = [
        ("SECURE_URL", "https://app.test"),
        ("SECURE_PORT", &port),
        ("TRUSTED_ROOT", root.to_str().unwrap()),
    ];
    play(
        "repository",
        &host,
        &[
            &secure[..],
            &[("LINK", link), ("FORGE_TOKEN", &forge.token)],
        ]
        .concat(),
    );

    let (chat, pull) = (Chat::latest(&host), forge.get("pulls/1"));
    let branch = pull["head"]["ref"].as_str().unwrap();
    assert_eq!(
        [&pull["title"], &pull["state"], &pull["base"]["ref"]],
        ["Fix add", "open", "main"]
    );
    assert_eq!(
        forge.file(branch, "calc.py"),
        BUGGY.replace("a - b", "a + b")
    );
    assert_eq!(
        forge.get(&format!("branches/{branch}"))["commit"]["author"]["email"],
        json!("ada@example.com")
    );
    assert!(
        origin
            .seen()
            .iter()
            .any(|seen| seen.body.contains("a clone of ada/app"))
    );

    assert_has(
        &chat.sh("cd app; ! git push origin HEAD:main 2>&1"),
        "not for pushing to `refs/heads/main`",
    );
    let other = r#"curl -s -w ' %{http_code}' -H "Authorization: token $FORGE_TOKEN" https://git.test/api/v1/repos/ada/other"#;
    assert!(chat.sh(other).ends_with(" 403"));
    assert_eq!(forge.file("main", "calc.py"), BUGGY);
    let placeholder = chat.sh("echo $FORGE_TOKEN");
    let texts = [&*placeholder, &forge.token];
    if !in_containers() {
        assert_eq!(
            found_in_ram(host.vmm_pid(&chat.sandbox), texts),
            [true, false]
        );
    }
    chat.go_cold();
    assert_eq!(
        found_on_disk(&host.folder_of(&chat.sandbox).join("disk.ext4"), texts),
        [true, false]
    );
    assert!(
        !origin
            .seen()
            .iter()
            .any(|seen| seen.body.contains(&forge.token))
    );
}

/// Boots a whole Debian under emulation, which has its own systemd and version 2 cgroups.
fn serves_under_systemd(suite: &str, driver: &str) {
    if !is_root() {
        return skip("making a Debian machine needs root");
    }
    let host = Host::start("[vmm]\ndriver = 'qemu'");
    host.run(&["template", "build", "base"]).ok();
    let (deb, check) = (build(&host), host.make_folder("check"));
    std::fs::rename(deb, check.join("dormouse.deb")).unwrap();
    host.write("check/driver", driver);
    host.write("check/service.sh", include_str!("fixtures/service.sh"));
    let script = format!(
        r#"mkdir -p check/cache/v1; cp -r "$0"/v1/base-* "$0"/v1/kernel-* check/cache/v1; {}"#,
        include_str!("fixtures/machine.sh")
    );
    let ran = Command::new("sh")
        .args(["-c", &script])
        .arg(&host.cache)
        .arg(suite)
        .current_dir(&host.folder)
        .output()
        .unwrap();
    assert_has(
        &String::from_utf8_lossy(&[ran.stdout, ran.stderr].concat()),
        "all of it holds: 42",
    );
}

#[test]
#[ignore = "slow: run it with `make test-full`"]
fn vms_outlive_a_crash_and_an_upgrade_under_debian_12s_systemd() {
    serves_under_systemd("bookworm", "qemu");
}

#[test]
#[ignore = "slow: run it with `make test-full`"]
fn containers_outlive_a_crash_and_an_upgrade_under_debian_13s_systemd() {
    serves_under_systemd("trixie", "container");
}
