//! Dockerfiles, their cache, and start commands.

use std::io::{BufRead, BufReader};
use std::process::Child;

use axum::response::IntoResponse;
use rustix::process::Signal;
use serde_json::json;

use super::{build, build_tiny, host_with_tiny, sh_in_template, template_names};
use crate::support::host::Ran;
use crate::support::origin::Origin;
use crate::support::{Host, args, assert_has, in_containers, scenario, signal, wait_until};

scenario!(
    a_multi_stage_dockerfile: write_build_folder =>
    builds_what_docker_would,
    is_cached_however_an_editor_saved_it,
    runs_only_a_changed_step_again,
    names_the_line_of_a_failing_step,
    keeps_its_last_good_build_after_failures,
    leaves_no_sandbox_behind,
);

const DOCKERFILE: &str = r#"ARG BASE=tiny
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
const DOCKERIGNORE: &str = ".dockerignore\n*.env\nlogs/*\n!logs/keep\n";

/// Prints what each step has left. The last line is a random id that the first step wrote.
const INSPECT: &str = "echo $(find . | sort)
    cat copied note /tmp/last
    stat -c %u main.sh
    stat -c %h /twin
    stat -c %N /run/app/link
    ls /bin/wget || cat /once";

struct Project {
    host: Host,
    /// What [`INSPECT`] printed after the first build.
    first_build: String,
}

impl Project {
    fn build(&self, dockerfile: &str, dockerignore: &str) -> Ran {
        self.host.write("Dockerfile", dockerfile);
        self.host.write("app/.dockerignore", dockerignore);
        build(
            &self.host,
            &args("app app -f Dockerfile --build-arg WORD=given"),
        )
    }
}

/// Asserts that a build has succeeded, and returns how many of its steps came from the cache.
#[track_caller]
fn cached_steps(built: Ran) -> usize {
    assert_eq!(built.code, 0, "{built:?}");
    built.stderr.matches("cached").count()
}

fn with_last_step_changed() -> String {
    DOCKERFILE.replace("RUN id -u", "RUN echo changed")
}

fn write_build_folder() -> Project {
    let host = host_with_tiny();
    host.make_folder("app");
    host.make_folder("app/logs");
    for name in ["main.sh", "secret.env", "logs/old", "logs/keep"] {
        host.write(format!("app/{name}"), name);
    }
    Project {
        host,
        first_build: String::new(),
    }
}

fn builds_what_docker_would(project: &mut Project) {
    assert_eq!(cached_steps(project.build(DOCKERFILE, DOCKERIGNORE)), 0);

    project.first_build = sh_in_template(&project.host, "app", INSPECT);
    let (found, _random_id) = project.first_build.rsplit_once('\n').unwrap();
    let expected = [
        ". ./copied ./logs ./logs/keep ./main.sh ./note",
        "given",
        "hello there",
        "1000",
        "1000",
        "2",
        "'/run/app/link' -> 'a//./b'",
    ];
    assert_eq!(found, expected.join("\n"));
}

fn is_cached_however_an_editor_saved_it(project: &Project) {
    let mut text = DOCKERFILE.replace("&& \\\n", "&& \\  \n  # a remark\n\n");
    text = text.replace(" AS ", " as ");
    for keyword in [
        "ARG ", "FROM ", "RUN ", "COPY ", "ENV ", "WORKDIR ", "USER ",
    ] {
        text = text.replace(keyword, &keyword.to_lowercase());
    }
    let dockerfile = format!("\u{FEFF}# syntax=docker/dockerfile:1\n{text}").replace('\n', "\r\n");
    let dockerignore = format!("\u{FEFF}# ours\r\n{}", DOCKERIGNORE.replace('\n', " \r\n"));

    // A step is found in the cache only if it is the same step, on the same files.
    assert_eq!(cached_steps(project.build(&dockerfile, &dockerignore)), 3);
}

fn runs_only_a_changed_step_again(project: &Project) {
    let built = project.build(&with_last_step_changed(), DOCKERIGNORE);
    assert_eq!(cached_steps(built), 2);
}

fn names_the_line_of_a_failing_step(project: &Project) {
    let line = format!("line {}", DOCKERFILE.lines().count() + 1);
    let doubling_argument = format!("ARG A=0123456789{}", " A=$A$A".repeat(40));
    for (step, cause) in [
        ("RUN echo the reason; exit 7", "the reason"),
        ("COPY secret.env /", ".dockerignore"),
        ("COPY ../Dockerfile /", "build's folder"),
        ("RUN --mount=type=ssh true", "ssh"),
        ("ONBUILD RUN true", "ONBUILD"),
        ("RUM true", "RUM"),
        (doubling_argument.as_str(), "128 KiB"),
    ] {
        let dockerfile = format!("{}{step}\n", with_last_step_changed());
        let failed = project.build(&dockerfile, DOCKERIGNORE);

        let last_error = failed.stderr.rsplit("error").next().unwrap();
        assert_has(last_error, &line);
        failed.fails(cause);
    }
}

fn keeps_its_last_good_build_after_failures(project: &Project) {
    let expected = project.first_build.replacen("1000", "changed", 1);
    assert_eq!(sh_in_template(&project.host, "app", INSPECT), expected);
}

fn leaves_no_sandbox_behind(project: &Project) {
    assert_eq!(project.host.json(&["ls"]), json!([]));
}

scenario!(
    a_templates_server: build_site =>
    is_up_when_create_returns,
    was_started_once_before_the_snapshot,
    is_started_again_by_a_cold_boot,
    is_not_replaced_by_one_that_fails_to_start,
);

/// The template `site` serves a page that its build has fetched, and at `/run` a random id that
/// each start of its server writes.
const SITE: &str = "FROM tiny
WORKDIR /site
RUN wget -q -O index.html http://files.test/
HEALTHCHECK CMD wget -q -O- 127.0.0.1:8000
CMD cat /proc/sys/kernel/random/uuid >run; sleep 1; exec httpd -f -p 8000
";

struct Site {
    host: Host,
    _origin: Origin,
}

impl Site {
    #[track_caller]
    fn fetch(&self, sandbox: &str, path: &str) -> String {
        let url = format!("127.0.0.1:8000{path}");
        self.host.exec(sandbox, &["wget", "-q", "-O-", &url]).ok()
    }
}

fn build_site() -> Site {
    let origin = Origin::start(|_| "from outside".into_response());
    let host = Host::start(&origin.serving(&["files.test"]));
    build_tiny(&host);
    host.write("Dockerfile", SITE);
    build(&host, &["site", "-f", "Dockerfile"]).ok();
    Site {
        host,
        _origin: origin,
    }
}

fn is_up_when_create_returns(site: &Site) {
    for sandbox in ["one", "two"] {
        site.host.run(&["create", sandbox, "-t", "site"]).ok();
        assert_eq!(site.fetch(sandbox, "/"), "from outside");
    }
}

fn was_started_once_before_the_snapshot(site: &Site) {
    let first = site.fetch("one", "/run");
    let second = site.fetch("two", "/run");
    if in_containers() {
        // A container has no snapshot, so each starts the server, as after a cold boot.
        assert_ne!(first, second);
    } else {
        assert_eq!(first, second);
    }
}

fn is_started_again_by_a_cold_boot(site: &Site) {
    let before = site.fetch("one", "/run");
    site.host.run(&["sleep", "--cold", "one"]).ok();
    assert_ne!(site.fetch("one", "/run"), before);
}

fn is_not_replaced_by_one_that_fails_to_start(Site { host, .. }: &Site) {
    let mut arguments = args("site --from tiny --ready-port 8000");
    arguments.extend(["--start", "echo no such luck; exit 3"]);

    build(host, &arguments).fails("no such luck");

    let page = sh_in_template(host, "site", "wget -q -O- 127.0.0.1:8000");
    assert_eq!(page, "from outside");
}

scenario!(
    an_unfinished_build: host_with_tiny =>
    is_cancelled_by_an_interrupt,
    gives_way_to_a_later_build_of_its_name,
    is_marked_as_failed_after_a_crash,
    leaves_its_finished_steps_in_the_cache,
    leaves_no_machine_running,
);

/// Starts a build, and returns once its second step is waiting for the file `/go`.
fn begin_build(host: &Host, name: &str) -> Child {
    let dockerfile = format!(
        "FROM tiny\n\
         RUN touch /done\n\
         RUN echo now waiting; until test -e /go; do sleep 1; done # {name}"
    );
    host.write("Dockerfile", dockerfile);

    let mut building = host.spawn(&["template", "build", name, "-f", "Dockerfile"]);
    let mut progress = BufReader::new(building.stderr.as_mut().unwrap()).lines();
    assert!(progress.any(|line| line.unwrap().trim() == "now waiting"));
    building
}

fn is_cancelled_by_an_interrupt(host: &Host) {
    let building = begin_build(host, "app");

    signal(building.id(), Signal::INT);

    Ran::of(building).fails("cancelled");
    assert_eq!(host.json(&["ls"]), json!([]));
}

fn gives_way_to_a_later_build_of_its_name(host: &Host) {
    let slow = begin_build(host, "twice");
    build(host, &["twice", "--from", "tiny.tar"]).ok();

    let sandboxes = host.json(&["ls"]);
    let waiting_step = sandboxes[0]["id"].as_str().unwrap();
    host.exec(waiting_step, &["sh", "-c", "(sleep 1; touch /go) &"])
        .ok();

    let progress = Ran::of(slow).stderr;
    assert_has(
        &progress,
        "`twice` stays with a build that was asked for later",
    );
    let winner = sh_in_template(host, "twice", "test -e /done || echo second");
    assert_eq!(winner, "second");
}

fn is_marked_as_failed_after_a_crash(host: &Host) {
    let mut building = begin_build(host, "app");

    host.crash_server();
    building.kill().unwrap();
    building.wait().unwrap();
    host.up();

    assert_eq!(template_names(host), ["tiny", "twice"]);
    let builds = host.get("/templates/app/builds");
    assert_eq!(builds[0]["status"], "error", "{builds}");
}

fn leaves_its_finished_steps_in_the_cache(host: &Host) {
    host.write("Dockerfile", "FROM tiny\nRUN touch /done\n");
    assert_has(&build(host, &["app", "-f", "Dockerfile"]).stderr, "cached");
}

fn leaves_no_machine_running(host: &Host) {
    wait_until("the step's sandbox to go", || {
        host.machine_pids_in("sandboxes").is_empty()
    });
}
