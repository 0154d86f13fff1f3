//! The `desktop` template, through E2B's SDK, `tools desktop` and the app.

use serde_json::Value;

use super::until;
use crate::support::browser::play;
use crate::support::sdk::{NEWEST, passes, python_tests};
use crate::support::{Host, assert_has, eventually, in_containers};

fn with_desktop() -> Host {
    Host::with_sandbox(&["-t", "desktop"])
}

#[test]
#[ignore = "slow: it builds the template"]
fn e2bs_sdk_opens_a_terminal_and_types_a_command() {
    let host = with_desktop();
    host.run(&["rm", "box"]).ok();
    let folder =
        std::env::var("DORMOUSE_SCREENSHOTS").map(|folder| ("DORMOUSE_SCREENSHOTS", folder));
    passes(python_tests(&host, NEWEST, "desktop").envs(folder));
}

#[test]
#[ignore = "slow: it builds the template"]
fn an_agent_works_it_with_tools_and_finds_it_again_after_a_cold_boot() {
    let host = with_desktop();
    let tools =
        |words: &[&str]| host.run(&[&["exec", "box", "--", "tools", "desktop"], words].concat());
    if !in_containers() {
        assert_eq!(
            host.sh("systemctl is-system-running || systemctl --failed"),
            "running"
        );
    }
    assert_has(&tools(&["windows"]).ok(), "No window");
    tools(&["launch", "xfce4-terminal --title 'a shell'"]).ok();
    let window = eventually("the terminal", || {
        serde_json::from_str::<Value>(&tools(&["windows", "--json"]).ok())
            .unwrap()
            .get(0)
            .cloned()
    });
    assert_eq!(window["title"], "a shell");
    let inside = |side: &str| (window[side].as_u64().unwrap() + 100).to_string();
    tools(&["click", &inside("x"), &inside("y")]).ok();
    tools(&["type", "--submit", "echo \"--é '$USER'\" >typed; sleep 600"]).ok();
    assert_eq!(
        until(&host, "pgrep -fx 'sleep 600' >/dev/null && cat typed"),
        "--é 'user'"
    );
    tools(&["press", "Control+C"]).ok();
    until(&host, "! pgrep -fx 'sleep 600'");
    host.sh("xdotool type 'echo ' ; xdotool keydown a sleep 2 keyup a type ' >held\n'");
    assert_eq!(until(&host, "grep . held"), "a");
    // These letters have no keys, and the terminal gets to them only after all have been typed.
    host.sh("pkill -STOP -x xfce4-terminal");
    tools(&["type", "--submit", "echo Éñßж日本語😀 >late"]).ok();
    host.sh("pkill -CONT -x xfce4-terminal");
    assert_eq!(until(&host, "grep . late"), "Éñßж日本語😀");
    let many: String = ('一'..).take(50).collect();
    tools(&["type", &format!("echo {many}")]).ok();
    tools(&["press", "ü"]).ok();
    tools(&["type", "--submit", " >many"]).ok();
    assert_eq!(until(&host, "grep . many"), many + "ü");
    tools(&["scroll", &inside("x"), &inside("y"), "--direction", "up"]).ok();
    tools(&["drag", "10", "300", "20", "400"]).ok();
    assert_has(&host.sh("xdotool getmouselocation"), "x:20 y:400");

    tools(&["click", "1024", "5"]).fails("off the screen, which is 1024 by 768");
    tools(&["press", "Nonsense"]).fails("no such key");
    tools(&["launch", "nonsense"]).fails("no such program");

    host.run(&["sleep", "--cold", "box"]).ok();
    assert_has(&tools(&["screenshot"]).ok(), "1024 by 768");
    assert_has(&host.sh("wmctrl -lx"), "xfce4-panel");
    if !in_containers() {
        host.run(&[
            "exec",
            "-u",
            "root",
            "box",
            "--",
            "sh",
            "-c",
            "touch /run/before; systemctl reboot",
        ]);
        until(
            &host,
            "! test -e /run/before && wmctrl -lx | grep xfce4-panel && test -s /run/dormouse/environment.json",
        );
    }
    host.run(&["run", "--", "tools", "desktop", "screenshot"])
        .fails("`desktop` template");
}

#[test]
#[ignore = "slow: it builds the template"]
fn the_app_shows_it_live_and_types_into_it() {
    let host = with_desktop();
    host.run(&["rm", "box"]).ok();
    play("desktop", &host, &[]);
}
