//! What an agent can do with a page, where it may, and pages that misbehave.

use serde_json::json;

use super::agent::{Agent, SCHEDULER};
use super::sites::{posted, requests_for};
use super::{Browsing, browser_sandboxes, can_run_containers, reference};
use crate::support::host::Ran;
use crate::support::{args, assert_has, assert_lacks, scenario, wait_until};
use crate::tools::open_approval;

/// An agent that has a page open, and the snapshot from which it takes references.
struct OpenPage {
    browsing: Browsing,
    snapshot: String,
}

impl OpenPage {
    fn agent(&self) -> Agent<'_> {
        self.browsing.agent()
    }

    /// The reference of the element with this name.
    #[track_caller]
    fn at(&self, name: &str) -> String {
        reference(&self.snapshot, name)
    }

    fn browse(&self, words: &[&str]) -> Ran {
        self.agent().browse(words)
    }

    #[track_caller]
    fn click(&self, name: &str) -> Ran {
        self.browse(&["click", &self.at(name)])
    }

    /// Does an action, and waits until the page has added `logged` to its log of events.
    #[track_caller]
    fn assert_logs(&self, words: &[&str], logged: &str) {
        self.browse(words).ok();
        self.browse(&["wait", "--text", logged]).ok();
    }

    /// Adds to the policy of the agent's sandbox.
    fn change_policy(&self, option: &str, rule: &str) {
        let Browsing { host, chat, .. } = &self.browsing;
        host.run(&["policy", &chat.sandbox, option, rule]).ok();
    }

    fn requests_for(&self, path: &str) -> usize {
        requests_for(&self.browsing.sites, path)
    }
}

scenario!(
    a_page_of_widgets if can_run_containers: lease_for_widgets =>
    is_opened_with_its_title,
    is_read_as_markdown_into_frames_or_shadow_trees,
    has_a_snapshot_without_hidden_text,
    lists_its_frames,
    takes_clicks,
    takes_typing,
    takes_choices,
    takes_pointer_moves,
    takes_an_upload,
    scrolls,
    takes_actions_in_another_sites_frame,
    is_waited_for_until_several_conditions_hold,
    ends_a_vain_wait_at_its_timeout,
    explains_why_an_element_takes_no_action,
    has_its_dialogs_answered,
    keeps_its_references_between_snapshots,
    is_saved_as_a_pdf,
    is_saved_as_a_picture,
    cannot_download_a_huge_file,
    opens_a_second_tab,
    loses_its_references_when_it_is_left,
    is_returned_to_through_the_history,
    reports_a_missing_page_in_a_new_tab,
    cannot_be_left_for_another_scheme,
);

fn lease_for_widgets() -> OpenPage {
    OpenPage {
        browsing: Browsing::trusted(),
        snapshot: String::new(),
    }
}

fn is_opened_with_its_title(page: &OpenPage) {
    let opened = page.agent().open("shop.test/widgets");
    assert_has(&opened, r#"Tab 1: "Widgets" https://shop.test/widgets"#);
}

fn is_read_as_markdown_into_frames_or_shadow_trees(page: &OpenPage) {
    let text = page.browse(&["read"]).ok();
    for part in [
        "# Widgets _galore_",
        "- One [link](https://shop.test/second)",
        "| Tea | 4 |",
        "Shadowed",
        "Inside the frame",
    ] {
        assert_has(&text, part);
    }
    assert_lacks(&text, "Unseen");
}

fn has_a_snapshot_without_hidden_text(page: &mut OpenPage) {
    let snapshot = page.agent().snapshot();
    println!("{snapshot}");

    assert_lacks(&snapshot, "Unseen");
    assert_lacks(&page.browse(&["snapshot", "--interactive"]).ok(), "galore");
    page.snapshot = snapshot;
}

fn lists_its_frames(page: &OpenPage) {
    assert_has(&page.browse(&["frames"]).ok(), "https://pay.test/framed");
}

fn takes_clicks(page: &OpenPage) {
    // `Late` can be clicked only some time after `Prepare`, so that click has to wait for it.
    page.click("Prepare").ok();
    page.assert_logs(&["click", &page.at("Late")], "(late)");

    page.assert_logs(&["click", &page.at("Twice"), "--double"], "(double)");
    page.assert_logs(&["click", &page.at("Fetch")], "(fetched)");
    page.assert_logs(&["click", &page.at("Shadowed")], "(shadow)");
}

fn takes_typing(page: &OpenPage) {
    let name = page.at("Name");
    page.assert_logs(
        &["type", &name, "Zoë \"<b>\"", "--submit"],
        "(name Zoë \"<b>\")",
    );
    page.assert_logs(
        &["type", &name, "Ab 1", "--slowly", "--submit"],
        "(name Ab 1)",
    );
    page.assert_logs(&["press", "Enter"], "(name Ab 1)(name Ab 1)");
    page.assert_logs(&["type", &page.at("Day"), "2027-01-31"], "(day 2027-01-31)");
    page.assert_logs(&["type", &page.at("Letter"), "Dear"], "(letter Dear)");
}

fn takes_choices(page: &OpenPage) {
    page.assert_logs(&["select", &page.at("Size"), "large"], "(size l)");
    page.assert_logs(&["check", &page.at("Gift")], "(gift true)");
    page.assert_logs(&["check", &page.at("Gift"), "--off"], "(gift false)");
}

fn takes_pointer_moves(page: &OpenPage) {
    page.assert_logs(&["hover", &page.at("Hover here")], "(hovered)");
    page.assert_logs(
        &["drag", &page.at("Parcel"), &page.at("Van")],
        "(dropped parcel)",
    );
}

fn takes_an_upload(page: &OpenPage) {
    page.agent().chat.sh("echo hello >note.txt");
    page.assert_logs(
        &["upload", &page.at("Attach"), "note.txt"],
        "(file note.txt hello",
    );
}

fn scrolls(page: &OpenPage) {
    page.assert_logs(&["scroll"], "(scrolled)");
}

fn takes_actions_in_another_sites_frame(page: &OpenPage) {
    page.assert_logs(&["click", &page.at("Framed button")], "(framed click)");
    page.assert_logs(&["type", &page.at("Framed field"), "hi"], "(framed hi)");
}

fn is_waited_for_until_several_conditions_hold(page: &OpenPage) {
    page.click("Later").ok();
    page.browse(&args(
        "wait --text (eventually) --gone Unseen --url /widgets",
    ))
    .ok();
}

fn ends_a_vain_wait_at_its_timeout(page: &OpenPage) {
    let waited = page.browse(&["wait", "--text", "never ever", "--timeout", "1"]);
    waited.fails("has not happened in 1 s");
}

fn explains_why_an_element_takes_no_action(page: &OpenPage) {
    page.browse(&["click", &page.at("Never"), "--timeout", "3"])
        .fails("it is disabled");
    page.browse(&["type", &page.at("Twice"), "x"])
        .fails("takes no text");
}

fn has_its_dialogs_answered(page: &OpenPage) {
    let clicked = page.click("Ask").ok();
    assert_has(&clicked, "alert: \"Mind the gap\"");
    assert_has(&clicked, "A dialog is open: prompt \"Your name?\"");
    page.browse(&["read"]).fails("has opened a dialog");

    page.browse(&["dialog", "--accept", "--text", "Ada"]).ok();

    assert_has(&page.browse(&["read"]).ok(), "(prompt Ada)");
}

fn keeps_its_references_between_snapshots(page: &OpenPage) {
    assert_eq!(page.agent().find("Shadowed"), page.at("Shadowed"));
}

fn is_saved_as_a_pdf(page: &OpenPage) {
    assert!(page.agent().saved_file(&["pdf"]).starts_with(b"%PDF"));
}

fn png_height(png: &[u8]) -> u32 {
    u32::from_be_bytes(png[20..24].try_into().unwrap())
}

fn is_saved_as_a_picture(page: &OpenPage) {
    let window = page.agent().saved_file(&["screenshot"]);
    assert_eq!(png_height(&window), 800);

    let whole_page = page.agent().saved_file(&["screenshot", "--full"]);
    assert!(png_height(&whole_page) > 2000);
}

fn cannot_download_a_huge_file(page: &OpenPage) {
    page.browse(&args("download --url shop.test/large"))
        .fails("over 25 MiB");
}

/// Chromium reports a tab's title a moment after the page has loaded.
fn wait_for_title(page: &OpenPage, title: &str) {
    wait_until("the tab's title", || {
        page.browse(&["tabs"])
            .ok()
            .contains(&format!("\"{title}\""))
    });
}

fn opens_a_second_tab(page: &OpenPage) {
    let opened = page.click("New tab").ok();
    assert_has(&opened, "Tab 2: ");
    assert_has(&opened, "https://shop.test/second");
    wait_for_title(page, "Second");
    page.click("Twice").fails("is in tab 1");

    let closed = page.browse(&["tabs", "--close", "2"]).ok();
    assert_has(&closed, "There is no other tab");
}

fn loses_its_references_when_it_is_left(page: &OpenPage) {
    let followed = page.click("link").ok();
    assert_has(&followed, "Tab 1: ");
    assert_has(&followed, "https://shop.test/second");
    wait_for_title(page, "Second");
    page.click("Twice").fails("no longer on the page");
}

fn is_returned_to_through_the_history(page: &OpenPage) {
    page.browse(&["back"]).ok();
    wait_for_title(page, "Widgets");

    page.browse(&["forward"]).ok();
    wait_for_title(page, "Second");

    page.browse(&["reload"]).ok();
    wait_for_title(page, "Second");
}

fn reports_a_missing_page_in_a_new_tab(page: &OpenPage) {
    let opened = page.browse(&["tabs", "--new", "shop.test/lost"]).ok();
    assert_has(&opened, "(HTTP 404)");
}

fn cannot_be_left_for_another_scheme(page: &OpenPage) {
    for url in [
        "file:///etc/passwd",
        "javascript:alert(1)",
        "chrome://version",
        "data:text/html,x",
    ] {
        page.browse(&["navigate", url])
            .fails("is not http or https");
    }
}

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

scenario!(
    a_grant_to_read_one_site if can_run_containers: grant_reading_of_pay_test =>
    wins_over_a_grant_to_act_on_any,
    is_not_evaded_by_a_click_on_the_frames_place,
    is_not_evaded_by_typing_a_tab,
    makes_a_fill_there_ask_first,
);

fn grant_reading_of_pay_test() -> Browsing {
    let browsing = Browsing::trusted();
    browsing
        .host
        .run(&["browser", "grant", "*", "pay.test"])
        .ok();
    browsing
}

fn wins_over_a_grant_to_act_on_any(browsing: &Browsing) {
    let agent = browsing.agent();
    agent.open("shop.test/widgets");
    let button = agent.find("Framed button");

    let click = agent.run_answering(&["cloud_browser", "click", &button], "no");

    assert_eq!(click.question["title"], "Let trusted act on pay.test?");
    assert_eq!(click.ran.code, 1);
}

fn is_not_evaded_by_a_click_on_the_frames_place(browsing: &Browsing) {
    let agent = browsing.agent();
    let frames = agent.json(&["cloud_browser", "frames"]);
    let frame = frames["frames"][0]["ref"].as_str().unwrap();
    agent.browse(&["click", frame]).fails("it shows a frame");

    agent.open("shop.test/wrapped");
    agent
        .browse(&["click", &agent.find("Wrapper")])
        .fails("it shows a frame");
}

fn is_not_evaded_by_typing_a_tab(browsing: &Browsing) {
    let agent = browsing.agent();
    let typed = agent.browse(&["type", &agent.find("Note"), "\tpay", "--slowly"]);
    typed.fails("types no tab");
}

fn makes_a_fill_there_ask_first(browsing: &Browsing) {
    let Browsing { host, sites, .. } = browsing;
    let agent = browsing.agent();
    host.pipe(
        &args("vault add --url shop.test --set username=ada"),
        b"a-password\n",
    )
    .ok();
    host.run(&["browser", "grant", "trusted", "shop.test"]).ok();
    agent.open("shop.test/login");

    agent
        .run_answering(&["vault", "fill"], "no")
        .ran
        .fails("rejected");
    assert!(posted(sites).is_empty());

    agent.run_answering(&["vault", "fill"], "once").ran.ok();
    assert_eq!(
        posted(sites),
        ["shop.test/login email=ada&password=a-password"]
    );
}

scenario!(
    an_agent_with_no_grant if can_run_containers: lease_for_ada =>
    loads_nothing_when_it_is_rejected,
    is_granted_reading_by_an_answer,
    loads_a_pages_parts_from_any_host,
    asks_before_it_acts,
    asks_again_for_another_sites_frame,
    goes_to_no_host_outside_its_policy,
    asks_for_that_host_in_its_chat,
    downloads_from_another_site_only_if_approved,
    is_not_shown_a_site_that_it_may_not_read,
    has_its_question_withdrawn_when_its_lease_ends,
    loads_no_part_that_a_deny_rule_names,
    loses_a_grant_that_was_for_its_last_lease,
    loses_a_grant_that_is_revoked,
    has_a_browser_whose_sandbox_has_no_tools,
    shares_no_tool_with_a_plain_sandbox,
);

const OPEN_WIDGETS: [&str; 3] = ["cloud_browser", "navigate", "shop.test/widgets"];

/// The agent `ada` may reach only `shop.test`. That site's page of widgets has a frame from
/// `pay.test`, and loads `/pixel` from `other.test`.
fn lease_for_ada() -> OpenPage {
    let browsing = Browsing::with_agent("ada", &["shop.test"]);
    browsing.agent().acquire(&[]);
    OpenPage {
        browsing,
        snapshot: String::new(),
    }
}

/// Asserts that a call asks the user, and fails when they say no.
#[track_caller]
fn assert_asks_first(agent: &Agent, words: &[&str]) {
    agent.run_answering(words, "no").ran.fails("rejected");
}

fn loads_nothing_when_it_is_rejected(page: &OpenPage) {
    let refused = page.agent().run_answering(&OPEN_WIDGETS, "no");

    refused.ran.fails("the user has rejected this");
    assert!(page.browsing.sites.requests().is_empty());
}

fn is_granted_reading_by_an_answer(page: &mut OpenPage) {
    page.agent().run_answering(&OPEN_WIDGETS, "read").ran.ok();

    let grants = page.browsing.host.json(&["browser", "grants"]);
    assert_eq!(
        grants,
        json!([{"agent": "ada", "site": "shop.test", "access": "read"}])
    );
    let snapshot = page.agent().snapshot();
    page.snapshot = snapshot;
}

fn loads_a_pages_parts_from_any_host(page: &OpenPage) {
    assert!(page.requests_for("/pixel") > 0);
}

fn asks_before_it_acts(page: &OpenPage) {
    let words = ["cloud_browser", "click", &page.at("Shadowed")];

    let click = page.agent().run_answering(&words, "once");

    assert_eq!(click.question["title"], "Let ada act on shop.test?");
    assert_eq!(click.ran.code, 0);
}

fn asks_again_for_another_sites_frame(page: &OpenPage) {
    let words = ["cloud_browser", "click", &page.at("Framed button")];

    let click = page.agent().run_answering(&words, "no");

    assert_eq!(click.question["title"], "Let ada act on pay.test?");
    assert_eq!(click.ran.code, 1);
}

fn goes_to_no_host_outside_its_policy(page: &OpenPage) {
    page.browse(&["navigate", "other.test/second"])
        .fails("may not reach other.test");
    for link in ["Elsewhere", "Redirected"] {
        page.click(link).fails("may not reach other.test");
    }
    assert_eq!(page.requests_for("/second"), 0);
}

fn asks_for_that_host_in_its_chat(page: &OpenPage) {
    let chat = page.agent().chat;
    let request = open_approval(&chat);
    assert_eq!(request["rule"], "other.test");
    chat.answer(&request, "always");
}

fn downloads_from_another_site_only_if_approved(page: &OpenPage) {
    page.change_policy("--allow", "pay.test");

    page.browse(&args("download --url shop.test/export"))
        .fails("the file comes from pay.test");

    assert_asks_first(&page.agent(), &["cloud_browser", "download"]);
}

fn is_not_shown_a_site_that_it_may_not_read(page: &OpenPage) {
    let arrived = page.click("Elsewhere").ok();

    assert_has(&arrived, "a page of other.test");
    assert_lacks(&arrived, "Second");
}

fn has_its_question_withdrawn_when_its_lease_ends(page: &OpenPage) {
    let host = &page.browsing.host;
    let agent = page.agent();
    let reading = agent.spawn(&["cloud_browser", "read"]);
    let leases = host.json(&["browser", "ls"]);
    assert_eq!(
        open_approval(&agent.chat)["title"],
        "Let ada read other.test?"
    );

    host.run(&[
        "browser",
        "release",
        leases[0]["lease_id"].as_str().unwrap(),
    ])
    .ok();

    Ran::of(reading).fails("the user has ended it");
    wait_until("no question", || {
        agent.chat.describe()["approvals"] == json!([])
    });
}

fn loads_no_part_that_a_deny_rule_names(page: &OpenPage) {
    let agent = page.agent();

    // This rule comes before the lease.
    page.change_policy("--deny", "other.test");
    let pixels = page.requests_for("/pixel");
    let earlier_frames = page.requests_for("/framed");
    agent.acquire(&[]);
    agent.run(&OPEN_WIDGETS).ok();
    wait_until("the frame that is not denied", || {
        page.requests_for("/framed") > earlier_frames
    });

    // This rule comes during the lease.
    page.change_policy("--deny", "pay.test");
    let frames = page.requests_for("/framed");
    agent.run(&OPEN_WIDGETS).ok();

    assert_eq!(page.requests_for("/pixel"), pixels);
    assert_eq!(page.requests_for("/framed"), frames);
}

fn loses_a_grant_that_was_for_its_last_lease(page: &OpenPage) {
    assert_asks_first(&page.agent(), &["cloud_browser", "press", "Tab"]);
}

fn loses_a_grant_that_is_revoked(page: &OpenPage) {
    page.browsing
        .host
        .run(&["browser", "revoke", "ada", "shop.test"])
        .ok();
    assert_asks_first(&page.agent(), &["cloud_browser", "screenshot"]);
}

fn has_a_browser_whose_sandbox_has_no_tools(page: &OpenPage) {
    let host = &page.browsing.host;
    let call = r"exec 3<>/dev/tcp/tools.dormouse.internal/80
        printf 'POST /graphql HTTP/1.0\r\n\r\n' >&3
        cat <&3";
    let browser = &browser_sandboxes(host)[0];
    assert_has(&host.sh_in(browser, call), "has no tools");
}

fn shares_no_tool_with_a_plain_sandbox(page: &OpenPage) {
    let host = &page.browsing.host;
    host.run(&["create", "plain"]).ok();
    let listed = host.exec("plain", &["tools", "vault", "list"]);
    listed.fails("no rule of theirs gives it to you");
}
