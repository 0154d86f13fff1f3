//! What an agent can do with a page.

use super::agent::Agent;
use super::sites::requests_for;
use super::{Browsing, can_run_containers, reference};
use crate::support::host::Ran;
use crate::support::{args, assert_has, assert_lacks, scenario, wait_until};

/// An agent that has a page open, and the snapshot from which it takes references.
pub struct OpenPage {
    pub browsing: Browsing,
    pub snapshot: String,
}

impl OpenPage {
    pub fn agent(&self) -> Agent<'_> {
        self.browsing.agent()
    }

    /// The reference of the element with this name.
    #[track_caller]
    pub fn at(&self, name: &str) -> String {
        reference(&self.snapshot, name)
    }

    pub fn browse(&self, words: &[&str]) -> Ran {
        self.agent().browse(words)
    }

    #[track_caller]
    pub fn click(&self, name: &str) -> Ran {
        self.browse(&["click", &self.at(name)])
    }

    /// Does an action, and waits until the page has added `logged` to its log of events.
    #[track_caller]
    pub fn assert_logs(&self, words: &[&str], logged: &str) {
        self.browse(words).ok();
        self.browse(&["wait", "--text", logged]).ok();
    }

    /// Adds to the policy of the agent's sandbox.
    pub fn change_policy(&self, option: &str, rule: &str) {
        let Browsing { host, chat, .. } = &self.browsing;
        host.run(&["policy", &chat.sandbox, option, rule]).ok();
    }

    pub fn requests_for(&self, path: &str) -> usize {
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
