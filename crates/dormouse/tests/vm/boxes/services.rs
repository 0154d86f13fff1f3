//! Services of a template that has no systemd.

use super::until;
use crate::support::{Host, assert_has};
use crate::templates::{build, build_tiny};

#[test]
fn a_service_starts_again_after_a_crash_and_a_cold_boot_but_not_once_it_is_stopped() {
    let host = Host::start("");
    build_tiny(&host);
    let services = [
        // It fails until the other is up.
        "client=wget -q -O /tmp/fetched http://127.0.0.1:8000/passwd",
        "web@root=id -un >>/tmp/starts; echo $$ >/tmp/pid; exec httpd -f -p 8000 -h /etc",
    ];
    build(
        &host,
        &[
            "app",
            "--from",
            "tiny",
            "--service",
            services[0],
            "--service",
            services[1],
            "--ready-port",
            "8000",
        ],
    )
    .ok();
    host.run(&["create", "box", "-t", "app"]).ok();
    let starts = || {
        until(
            &host,
            "wget -q -O /dev/null http://127.0.0.1:8000/passwd && cat /tmp/starts",
        )
        .lines()
        .count()
    };
    let signal = |name| {
        host.run(&["kill", "-s", name, "box", &until(&host, "cat /tmp/pid")])
            .ok()
    };
    assert_has(&until(&host, "cat /tmp/fetched"), "root:");
    assert_has(&host.run(&["ps", "box"]).ok(), "httpd");

    let first = starts();
    signal("KILL");
    assert_eq!(starts(), first + 1);
    signal("TERM");
    until(
        &host,
        "sleep 2; ! wget -q -O /dev/null http://127.0.0.1:8000/passwd",
    );
    host.run(&["sleep", "--cold", "box"]).ok();
    assert_eq!(starts(), first + 2);
    assert_eq!(until(&host, "sort -u /tmp/starts"), "root");

    // One that is built on it has them too.
    build(&host, &["later", "--from", "app"]).ok();
    host.run(&[
        "run",
        "-t",
        "later",
        "--",
        "wget",
        "-qO-",
        "http://127.0.0.1:8000/passwd",
    ])
    .ok();
}

#[test]
fn a_build_names_the_service_that_cannot_work() {
    let host = Host::start("");
    build_tiny(&host);
    for (options, cause) in [
        (&["--service", "web"][..], "NAME=COMMAND"),
        (&["--service", "web= "], "needs a command"),
        (
            &["--service", "a=true", "--service", "a=true"],
            "two services are named `a`",
        ),
        (
            &["--service", "web@nemo=true"],
            "lacks the user of the service `web`",
        ),
        (&["--systemd"], "the image has no systemd"),
        (
            &["--service", "web=echo no such port; exit 3"],
            "`web` keeps ending with exit status 3\nno such port",
        ),
        (&["--weights", "tiny.tar"], "not a GGUF file"),
    ] {
        build(&host, &[&["app", "--from", "tiny"], options].concat()).fails(cause);
    }
    host.run(&["create", "-t", "app"]).fails("no template");
}

#[test]
fn names_that_were_in_use_before_they_were_built_in_keep_their_meaning() {
    let host = Host::start("");
    build_tiny(&host);
    host.run(&["template", "alias", "desktop", "tiny"]).ok();
    build(&host, &["model", "--from", "tiny.tar"]).ok();
    host.write("a.gguf", "GGUF");
    host.run(&["run", "-t", "desktop", "--", "test", "-x", "/bin/busybox"])
        .ok();
    for words in [
        &["desktop"][..],
        &["model"],
        &["other", "--weights", "a.gguf"],
    ] {
        build(&host, words).fails("a template or alias of your own");
    }
    build(&host, &["other", "--from", "docker"]).fails("cannot pull `docker`");
    host.pipe(
        &[
            "template",
            "build",
            "other",
            "--from",
            "ghcr.io/a/b",
            "--weights",
            "a/b",
            "--login",
            "me",
        ],
        b"token",
    )
    .fails("whether the password is for");
}
