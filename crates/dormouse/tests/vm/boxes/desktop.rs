//! The `desktop` template, through E2B's SDK, `tools desktop` and the app.

use serde_json::Value;

use super::{as_root, retry_script};
use crate::support::browser::run_playwright;
use crate::support::host::Ran;
use crate::support::sdk::{NEWEST, python_tests, run_to_success};
use crate::support::{Host, args, assert_has, eventually, in_containers, scenario};

/// A server that has built the template, and has no sandbox.
fn host_with_template() -> Host {
    let host = Host::with_sandbox(&["-t", "desktop"]);
    host.run(&["rm", "box"]).ok();
    host
}

#[test]
#[ignore = "slow: it builds the template"]
fn e2bs_sdk_types_a_command_into_a_terminal() {
    let host = host_with_template();
    let mut tests = python_tests(&host, NEWEST, "desktop");
    if let Ok(folder) = std::env::var("DORMOUSE_SCREENSHOTS") {
        tests.env("DORMOUSE_SCREENSHOTS", folder);
    }
    run_to_success(&mut tests);
}

#[test]
#[ignore = "slow: it builds the template"]
fn the_app_types_into_a_live_desktop() {
    run_playwright("desktop", &host_with_template(), &[]);
}

scenario!(
    #[ignore = "slow: it builds the template"]
    a_desktop_that_an_agent_drives: boot_desktop =>
    boots_with_no_failed_unit,
    starts_with_no_window,
    launches_a_terminal,
    types_into_the_clicked_window,
    presses_a_key_combination,
    does_not_repeat_a_held_key,
    types_letters_without_keys_into_a_stalled_window,
    types_many_different_letters_without_keys,
    scrolls_at_a_point,
    drags_the_pointer,
    explains_an_action_that_cannot_work,
    is_back_after_a_cold_boot,
    is_back_after_a_reboot,
    is_missing_from_other_sandboxes,
);

struct Desktop {
    host: Host,
    /// The terminal's entry in the list of windows, once it has been launched.
    terminal: Value,
}

impl Desktop {
    fn act(&self, words: &[&str]) -> Ran {
        self.host
            .exec("box", &[&["tools", "desktop"], words].concat())
    }

    /// The `x` or `y` of a point inside the terminal.
    fn in_terminal(&self, axis: &str) -> String {
        let edge = self.terminal[axis].as_u64().unwrap();
        (edge + 100).to_string()
    }
}

fn boot_desktop() -> Desktop {
    Desktop {
        host: Host::with_sandbox(&["-t", "desktop"]),
        terminal: Value::Null,
    }
}

fn boots_with_no_failed_unit(desktop: &Desktop) {
    // A container has no systemd.
    if in_containers() {
        return;
    }
    let state = desktop
        .host
        .sh("systemctl is-system-running || systemctl --failed");
    assert_eq!(state, "running");
}

fn starts_with_no_window(desktop: &Desktop) {
    assert_has(&desktop.act(&["windows"]).ok(), "No window");
}

fn launches_a_terminal(desktop: &mut Desktop) {
    desktop
        .act(&["launch", "xfce4-terminal --title 'a shell'"])
        .ok();

    let terminal = eventually("the terminal", || {
        let listed = desktop.act(&["windows", "--json"]).ok();
        let windows: Value = serde_json::from_str(&listed).unwrap();
        windows.get(0).cloned()
    });
    assert_eq!(terminal["title"], "a shell");
    desktop.terminal = terminal;
}

fn types_into_the_clicked_window(desktop: &Desktop) {
    let x = desktop.in_terminal("x");
    let y = desktop.in_terminal("y");
    desktop.act(&["click", &x, &y]).ok();

    let command = "echo \"--é '$USER'\" >typed; sleep 600";
    desktop.act(&["type", "--submit", command]).ok();

    let typed = retry_script(
        &desktop.host,
        "pgrep -fx 'sleep 600' >/dev/null && cat typed",
    );
    assert_eq!(typed, "--é 'user'");
}

fn presses_a_key_combination(desktop: &Desktop) {
    desktop.act(&["press", "Control+C"]).ok();
    retry_script(&desktop.host, "! pgrep -fx 'sleep 600'");
}

fn does_not_repeat_a_held_key(desktop: &Desktop) {
    let host = &desktop.host;
    host.sh("xdotool type 'echo ' ; xdotool keydown a sleep 2 keyup a type ' >held\n'");
    assert_eq!(retry_script(host, "grep . held"), "a");
}

fn types_letters_without_keys_into_a_stalled_window(desktop: &Desktop) {
    let host = &desktop.host;
    // The stopped terminal gets to the letters only after all have been typed.
    host.sh("pkill -STOP -x xfce4-terminal");
    desktop
        .act(&["type", "--submit", "echo Éñßж日本語😀 >late"])
        .ok();
    host.sh("pkill -CONT -x xfce4-terminal");

    assert_eq!(retry_script(host, "grep . late"), "Éñßж日本語😀");
}

fn types_many_different_letters_without_keys(desktop: &Desktop) {
    let letters: String = ('一'..).take(50).collect();
    desktop.act(&["type", &format!("echo {letters}")]).ok();
    desktop.act(&["press", "ü"]).ok();
    desktop.act(&["type", "--submit", " >many"]).ok();

    assert_eq!(retry_script(&desktop.host, "grep . many"), letters + "ü");
}

fn scrolls_at_a_point(desktop: &Desktop) {
    let x = desktop.in_terminal("x");
    let y = desktop.in_terminal("y");
    desktop.act(&["scroll", &x, &y, "--direction", "up"]).ok();
}

fn drags_the_pointer(desktop: &Desktop) {
    desktop.act(&["drag", "10", "300", "20", "400"]).ok();
    assert_has(&desktop.host.sh("xdotool getmouselocation"), "x:20 y:400");
}

fn explains_an_action_that_cannot_work(desktop: &Desktop) {
    for (action, cause) in [
        ("click 1024 5", "off the screen, which is 1024 by 768"),
        ("press Nonsense", "no such key"),
        ("launch nonsense", "no such program"),
    ] {
        desktop.act(&args(action)).fails(cause);
    }
}

fn is_back_after_a_cold_boot(desktop: &Desktop) {
    desktop.host.run(&["sleep", "--cold", "box"]).ok();

    assert_has(&desktop.act(&["screenshot"]).ok(), "1024 by 768");
    assert_has(&desktop.host.sh("wmctrl -lx"), "xfce4-panel");
}

fn is_back_after_a_reboot(desktop: &Desktop) {
    // A container has no systemd.
    if in_containers() {
        return;
    }
    // The reboot may cut this command off, so its status says nothing.
    as_root(&desktop.host, "touch /run/before; systemctl reboot");

    let is_back = "! test -e /run/before && wmctrl -lx | grep xfce4-panel && \
                   test -s /run/dormouse/environment.json";
    retry_script(&desktop.host, is_back);
}

fn is_missing_from_other_sandboxes(desktop: &Desktop) {
    let ran = desktop.host.run(&args("run -- tools desktop screenshot"));
    ran.fails("`desktop` template");
}
