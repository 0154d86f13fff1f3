//! Services of a template that has no systemd.

use super::retry_script;
use crate::support::{Host, args, assert_has, scenario};
use crate::templates::{build, host_with_tiny};

/// A page of the service `web`.
const URL: &str = "http://127.0.0.1:8000/passwd";

scenario!(
    a_service: start_two_services =>
    is_retried_until_what_it_needs_is_up,
    is_listed_among_the_processes,
    starts_again_after_a_crash,
    stays_stopped_until_the_next_cold_boot,
    runs_as_its_own_user,
    is_inherited_by_a_derived_template,
);

fn start_two_services() -> Host {
    let host = host_with_tiny();
    // The client fails until the web server is up.
    let client = format!("client=wget -q -O /tmp/fetched {URL}");
    let web = "web@root=id -un >>/tmp/starts; echo $$ >/tmp/pid; exec httpd -f -p 8000 -h /etc";

    let mut arguments = args("app --from tiny --ready-port 8000");
    arguments.extend(["--service", client.as_str(), "--service", web]);
    build(&host, &arguments).ok();
    host.run(&["create", "box", "-t", "app"]).ok();
    host
}

/// Waits until the web server answers, and returns how often it has been started.
fn web_starts(host: &Host) -> usize {
    let script = format!("wget -q -O /dev/null {URL} && cat /tmp/starts");
    retry_script(host, &script).lines().count()
}

fn signal_web(host: &Host, signal: &str) {
    let pid = retry_script(host, "cat /tmp/pid");
    host.run(&["kill", "-s", signal, "box", &pid]).ok();
}

fn is_retried_until_what_it_needs_is_up(host: &Host) {
    assert_has(&retry_script(host, "cat /tmp/fetched"), "root:");
}

fn is_listed_among_the_processes(host: &Host) {
    assert_has(&host.run(&["ps", "box"]).ok(), "httpd");
}

fn starts_again_after_a_crash(host: &Host) {
    let before = web_starts(host);
    signal_web(host, "KILL");
    assert_eq!(web_starts(host), before + 1);
}

fn stays_stopped_until_the_next_cold_boot(host: &Host) {
    let before = web_starts(host);
    signal_web(host, "TERM");
    retry_script(host, &format!("sleep 2; ! wget -q -O /dev/null {URL}"));

    host.run(&["sleep", "--cold", "box"]).ok();

    assert_eq!(web_starts(host), before + 1);
}

fn runs_as_its_own_user(host: &Host) {
    assert_eq!(retry_script(host, "sort -u /tmp/starts"), "root");
}

fn is_inherited_by_a_derived_template(host: &Host) {
    build(host, &["later", "--from", "app"]).ok();
    host.run(&["run", "-t", "later", "--", "wget", "-qO-", URL])
        .ok();
}

#[test]
fn a_build_names_the_service_that_cannot_work() {
    let host = host_with_tiny();
    let cases: [(&[&str], &str); 7] = [
        (&["--service", "web"], "NAME=COMMAND"),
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
    ];
    for (options, cause) in cases {
        build(&host, &[&["app", "--from", "tiny"], options].concat()).fails(cause);
    }
    host.run(&["create", "-t", "app"]).fails("no template");
}

scenario!(
    a_name_in_use_before_it_was_built_in: take_built_in_names =>
    still_names_the_users_template,
    is_not_replaced_by_the_built_in_recipe,
    still_names_an_image_after_from,
    needs_a_login_that_is_for_one_source,
);

fn take_built_in_names() -> Host {
    let host = host_with_tiny();
    host.run(&["template", "alias", "desktop", "tiny"]).ok();
    build(&host, &["model", "--from", "tiny.tar"]).ok();
    host
}

fn still_names_the_users_template(host: &Host) {
    host.run(&args("run -t desktop -- test -x /bin/busybox"))
        .ok();
}

fn is_not_replaced_by_the_built_in_recipe(host: &Host) {
    host.write("a.gguf", "GGUF");
    for arguments in ["desktop", "model", "other --weights a.gguf"] {
        build(host, &args(arguments)).fails("a template or alias of your own");
    }
}

fn still_names_an_image_after_from(host: &Host) {
    build(host, &["other", "--from", "docker"]).fails("cannot pull `docker`");
}

fn needs_a_login_that_is_for_one_source(host: &Host) {
    let command = args("template build other --from ghcr.io/a/b --weights a/b --login me");
    host.pipe(&command, b"token")
        .fails("whether the password is for");
}
