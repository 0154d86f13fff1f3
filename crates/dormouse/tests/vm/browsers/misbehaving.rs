//! Pages that misbehave, and the browser after them.

use super::agent::SCHEDULER;
use super::{Browsing, browser_sandboxes, can_run_containers};
use crate::support::{assert_has, scenario, wait_until};

scenario!(
    a_page_that_misbehaves if can_run_containers: Browsing::trusted =>
    can_be_reloaded_after_it_hangs,
    can_be_opened_again_after_its_tab_crashes,
    is_closed_for_endless_pop_ups,
    leaves_a_lease_that_saves_its_profile,
);

fn can_be_reloaded_after_it_hangs(browsing: &Browsing) {
    let agent = browsing.agent();
    agent.open("shop.test/trouble");

    let clicked = agent.browse(&["click", &agent.find("Hang"), "--timeout", "3"]);

    clicked.fails("the page hangs");
    assert_has(&agent.browse(&["reload"]).ok(), "\"Trouble\"");
}

fn can_be_opened_again_after_its_tab_crashes(browsing: &Browsing) {
    let kill_renderers = "for p in /proc/[0-9]*; do
            if grep -qs -- '--type=[r]enderer' $p/cmdline; then kill -9 ${p#/proc/}; fi
        done";
    let browser = &browser_sandboxes(&browsing.host)[0];
    browsing.host.sh_in(browser, kill_renderers);

    let agent = browsing.agent();
    agent.browse(&["read"]).fails("the tab has crashed");
    agent.open("shop.test/trouble");
}

fn is_closed_for_endless_pop_ups(browsing: &Browsing) {
    let agent = browsing.agent();

    // Whichever action is running when the limit is reached reports it.
    let mut errors = agent.browse(&["click", &agent.find("Pop-ups")]).stderr;
    wait_until("the opener's end", || {
        errors += &agent.browse(&["tabs"]).stderr;
        errors.contains("opens pop-ups without end, so it has been closed")
    });

    wait_until("a usable browser", || {
        agent.browse(&["read"]).stdout.contains("The second page")
    });
}

fn leaves_a_lease_that_saves_its_profile(browsing: &Browsing) {
    assert_has(&browsing.agent().run(&[SCHEDULER, "release"]).ok(), "saved");
}
