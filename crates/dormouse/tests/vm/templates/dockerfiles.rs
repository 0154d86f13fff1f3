//! Dockerfiles, their cache, and start commands.

use std::io::{BufRead, BufReader};

use rustix::process::Signal;

use super::{build, build_tiny, names, sh};
use crate::support::host::Ran;
use crate::support::origin::Origin;
use crate::support::{Host, assert_has, eventually, in_containers, signal};

const CLEAN: &str = r#"ARG BASE=tiny
FROM ${BASE} AS maker
ARG WORD=default
RUN echo "$WORD" >/made && \
    cat /proc/sys/kernel/random/uuid >/once
RUN <<END
rm /bin/wget && rm -r /root && mkdir /root
ln /made /twin && mkdir -p /run/app && ln -s a//./b /run/app/link
END

FROM maker AS unused
RUN false

FROM maker
ENV GREETING="hello there" \
    PLACE=/app
WORKDIR $PLACE
COPY --chown=1000:1000 . .
COPY --from=maker /made copied
COPY <<END note
$GREETING
END
USER 1000
RUN id -u >/tmp/last
"#;

fn as_people_save_it() -> String {
    let text = CLEAN
        .replace("&& \\\n", "&& \\  \n  # a remark\n\n")
        .replace(" AS ", " as ");
    let lower = ["ARG", "FROM", "RUN", "COPY", "ENV", "WORKDIR", "USER"];
    let text = lower.iter().fold(text, |text, word| {
        text.replace(&format!("{word} "), &format!("{} ", word.to_lowercase()))
    });
    format!("\u{FEFF}# syntax=docker/dockerfile:1\n{text}").replace('\n', "\r\n")
}

#[test]
fn a_dockerfile_builds_however_it_was_saved_and_only_a_changed_step_runs_again() {
    let host = Host::start("");
    build_tiny(&host);
    ["app", "app/logs"]
        .iter()
        .for_each(|folder| drop(host.make_folder(folder)));
    for name in ["main.sh", "secret.env", "logs/old", "logs/keep"] {
        host.write(format!("app/{name}"), name);
    }
    let build_from = |text: &str, ignored: &str| {
        host.write("Dockerfile", text);
        host.write("app/.dockerignore", ignored);
        build(
            &host,
            &[
                "app",
                "app",
                "-f",
                "Dockerfile",
                "--build-arg",
                "WORD=given",
            ],
        )
    };
    let cached = |text: &str, ignored: &str| {
        let built = build_from(text, ignored);
        assert_eq!(built.code, 0, "{built:?}");
        built.stderr.matches("cached").count()
    };
    let ignored = ".dockerignore\n*.env\nlogs/*\n!logs/keep\n";
    let look = "echo $(find . | sort); cat copied note /tmp/last; stat -c %u main.sh; stat -c %h /twin; stat -c %N /run/app/link; ls /bin/wget || cat /once";

    assert_eq!(cached(CLEAN, ignored), 0);
    let first = sh(&host, "app", look);
    assert_eq!(
        first.rsplit_once('\n').unwrap().0,
        ". ./copied ./logs ./logs/keep ./main.sh ./note\ngiven\nhello there\n1000\n1000\n2\n'/run/app/link' -> 'a//./b'"
    );
    // Every step is found in the cache only if it is the same step, on the same files.
    assert_eq!(
        cached(
            &as_people_save_it(),
            &format!("\u{FEFF}# ours\r\n{}", ignored.replace('\n', " \r\n"))
        ),
        3
    );
    let changed = CLEAN.replace("RUN id -u", "RUN echo changed");
    assert_eq!(cached(&changed, ignored), 2);

    for (step, cause) in [
        ("RUN echo the reason; exit 7", "the reason"),
        ("COPY secret.env /", ".dockerignore"),
        ("COPY ../Dockerfile /", "build's folder"),
        ("RUN --mount=type=ssh true", "ssh"),
        ("ONBUILD RUN true", "ONBUILD"),
        ("RUM true", "RUM"),
        (
            &format!("ARG A=0123456789{}", " A=$A$A".repeat(40)),
            "128 KiB",
        ),
    ] {
        let failed = build_from(&format!("{changed}{step}\n"), ignored);
        assert_has(
            failed.stderr.rsplit("error").next().unwrap(),
            &format!("line {}", CLEAN.lines().count() + 1),
        );
        failed.fails(cause);
    }
    assert_eq!(sh(&host, "app", look), first.replacen("1000", "changed", 1));
    assert_eq!(host.json(&["ls"]), serde_json::json!([]));
}

#[test]
fn a_templates_server_is_up_when_create_returns() {
    let origin = Origin::start(|_| axum::response::IntoResponse::into_response("from outside"));
    let host = Host::start(&origin.serving(&["files.test"]));
    build_tiny(&host);
    let steps = "FROM tiny\nWORKDIR /site\nRUN wget -q -O index.html http://files.test/\n";
    let serve = "cat /proc/sys/kernel/random/uuid >run; sleep 1; exec httpd -f -p 8000";
    host.write(
        "Dockerfile",
        format!("{steps}HEALTHCHECK CMD wget -q -O- 127.0.0.1:8000\nCMD {serve}\n"),
    );
    build(&host, &["site", "-f", "Dockerfile"]).ok();
    let ask = |sandbox, path| {
        host.run(&[
            "exec",
            sandbox,
            "--",
            "wget",
            "-q",
            "-O-",
            &format!("127.0.0.1:8000/{path}"),
        ])
        .ok()
    };
    for sandbox in ["one", "two"] {
        host.run(&["create", sandbox, "-t", "site"]).ok();
        assert_eq!(ask(sandbox, ""), "from outside");
    }
    // It ran once, before the snapshot. A container has none, so there it runs at each start, as after a cold boot.
    let before = ask("one", "run");
    assert_eq!(before == ask("two", "run"), !in_containers());
    host.run(&["sleep", "--cold", "one"]).ok();
    assert_ne!(ask("one", "run"), before);

    build(
        &host,
        &[
            "site",
            "--from",
            "tiny",
            "--start",
            "echo no such luck; exit 3",
            "--ready-port",
            "8000",
        ],
    )
    .fails("no such luck");
    assert_eq!(
        sh(&host, "site", "wget -q -O- 127.0.0.1:8000"),
        "from outside"
    );
}

#[test]
fn a_build_that_is_cancelled_overtaken_or_crashed_in_goes_on_from_its_cache() {
    let host = Host::start("");
    build_tiny(&host);
    let begin = |name| {
        host.write(
            "Dockerfile",
            format!("FROM tiny\nRUN touch /done\nRUN echo now waiting; until test -e /go; do sleep 1; done # {name}"),
        );
        let mut building = host.spawn(&["template", "build", name, "-f", "Dockerfile"]);
        let mut lines = BufReader::new(building.stderr.as_mut().unwrap())
            .lines()
            .map(Result::unwrap);
        assert!(lines.any(|line| line.trim() == "now waiting"));
        building
    };
    let interrupted = begin("app");
    signal(interrupted.id(), Signal::INT);
    Ran::of(interrupted).fails("cancelled");
    assert_eq!(host.json(&["ls"]), serde_json::json!([]));

    let slow = begin("twice");
    build(&host, &["twice", "--from", "tiny.tar"]).ok();
    host.run(&[
        "exec",
        host.json(&["ls"])[0]["id"].as_str().unwrap(),
        "--",
        "sh",
        "-c",
        "(sleep 1; touch /go) &",
    ])
    .ok();
    assert_has(
        &Ran::of(slow).stderr,
        "`twice` stays with a build that was asked for later",
    );
    assert_eq!(sh(&host, "twice", "test -e /done || echo second"), "second");

    let mut building = begin("app");
    host.crash_server();
    building.kill().and_then(|()| building.wait()).unwrap();
    host.up();
    assert_eq!(names(&host), ["tiny", "twice"]);
    let (_, builds) = host.api("GET", "/templates/app/builds", serde_json::Value::Null);
    assert_eq!(builds[0]["status"], "error", "{builds}");

    host.write("Dockerfile", "FROM tiny\nRUN touch /done\n");
    assert_has(&build(&host, &["app", "-f", "Dockerfile"]).stderr, "cached");
    eventually("the step's sandbox to go", || {
        host.machines_in("sandboxes").is_empty().then_some(())
    });
}
