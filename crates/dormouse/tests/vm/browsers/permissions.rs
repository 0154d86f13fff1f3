//! Where an agent may read and act, and when it has to ask.

use serde_json::json;

use super::actions::OpenPage;
use super::agent::Agent;
use super::sites::posted;
use super::{Browsing, browser_sandboxes, can_run_containers};
use crate::support::host::Ran;
use crate::support::{args, assert_has, assert_lacks, scenario, wait_until};
use crate::tools::open_approval;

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
