//! What an agent can do with a page, where it may, and pages that misbehave.

use serde_json::json;

use super::{Agent, browser_sandboxes, reference, start};
use crate::support::{assert_has, eventually};
use crate::tools::open_approval;

#[test]
fn every_action_works_in_frames_and_shadow_trees_and_waits_for_the_page() {
    let Some((host, _sites)) = start() else {
        return;
    };
    let agent = Agent::trusted(&host);
    let browse = |words: &[&str]| agent.browse(words).ok();
    assert_has(
        &browse(&["navigate", "shop.test/widgets"]),
        r#"Tab 1: "Widgets" https://shop.test/widgets"#,
    );
    let (read, page) = (browse(&["read"]), browse(&["snapshot"]));
    println!("{read}\n{page}");
    for part in [
        "# Widgets _galore_",
        "- One [link](https://shop.test/second)",
        "| Tea | 4 |",
        "Shadowed",
        "Inside the frame",
    ] {
        assert_has(&read, part);
    }
    assert!(!read.contains("Unseen") && !page.contains("Unseen"));
    assert!(!browse(&["snapshot", "--interactive"]).contains("galore"));
    assert_has(&browse(&["frames"]), "https://pay.test/framed");

    host.sh_in(&agent.0.sandbox, "echo hello >note.txt");
    let at = |name| reference(&page, name);
    browse(&["click", &at("Prepare")]);
    for (words, logged) in [
        (vec!["click", &at("Late")], "(late)"),
        (vec!["click", &at("Twice"), "--double"], "(double)"),
        (vec!["click", &at("Fetch")], "(fetched)"),
        (vec!["click", &at("Shadowed")], "(shadow)"),
        (
            vec!["type", &at("Name"), "Zoë \"<b>\"", "--submit"],
            "(name Zoë \"<b>\")",
        ),
        (
            vec!["type", &at("Name"), "Ab 1", "--slowly", "--submit"],
            "(name Ab 1)",
        ),
        (vec!["press", "Enter"], "(name Ab 1)(name Ab 1)"),
        (vec!["type", &at("Day"), "2027-01-31"], "(day 2027-01-31)"),
        (vec!["type", &at("Letter"), "Dear"], "(letter Dear)"),
        (vec!["select", &at("Size"), "large"], "(size l)"),
        (vec!["check", &at("Gift")], "(gift true)"),
        (vec!["check", &at("Gift"), "--off"], "(gift false)"),
        (vec!["hover", &at("Hover here")], "(hovered)"),
        (vec!["drag", &at("Parcel"), &at("Van")], "(dropped parcel)"),
        (
            vec!["upload", &at("Attach"), "note.txt"],
            "(file note.txt hello",
        ),
        (vec!["scroll"], "(scrolled)"),
        (vec!["click", &at("Framed button")], "(framed click)"),
        (vec!["type", &at("Framed field"), "hi"], "(framed hi)"),
    ] {
        browse(&words);
        browse(&["wait", "--text", logged]);
    }
    browse(&["click", &at("Later")]);
    browse(&[
        "wait",
        "--text",
        "(eventually)",
        "--gone",
        "Unseen",
        "--url",
        "/widgets",
    ]);
    agent
        .browse(&["wait", "--text", "never ever", "--timeout", "1"])
        .fails("has not happened in 1 s");
    agent
        .browse(&["click", &at("Never"), "--timeout", "3"])
        .fails("it is disabled");
    agent
        .browse(&["type", &at("Twice"), "x"])
        .fails("takes no text");
    let asked = browse(&["click", &at("Ask")]);
    [
        "alert: \"Mind the gap\"",
        "A dialog is open: prompt \"Your name?\"",
    ]
    .iter()
    .for_each(|part| assert_has(&asked, part));
    agent.browse(&["read"]).fails("has opened a dialog");
    browse(&["dialog", "--accept", "--text", "Ada"]);
    assert_has(&browse(&["read"]), "(prompt Ada)");
    assert_eq!(agent.find("Shadowed"), at("Shadowed"));

    assert!(agent.file(&["pdf"]).starts_with(b"%PDF"));
    let height = |png: Vec<u8>| u32::from_be_bytes(png[20..24].try_into().unwrap());
    assert!(
        height(agent.file(&["screenshot"])) == 800
            && height(agent.file(&["screenshot", "--full"])) > 2000
    );
    agent
        .browse(&["download", "--url", "shop.test/large"])
        .fails("over 25 MiB");

    assert_has(&browse(&["click", &at("New tab")]), r#"Tab 2: "Second""#);
    agent.browse(&["click", &at("Twice")]).fails("is in tab 1");
    assert_has(&browse(&["tabs", "--close", "2"]), "There is no other tab");
    assert_has(&browse(&["click", &at("link")]), r#"Tab 1: "Second""#);
    agent
        .browse(&["click", &at("Twice")])
        .fails("no longer on the page");
    assert_has(&browse(&["back"]), "\"Widgets\"");
    assert_has(&browse(&["forward"]), "\"Second\"");
    assert_has(&browse(&["reload"]), "\"Second\"");
    assert_has(&browse(&["tabs", "--new", "shop.test/lost"]), "(HTTP 404)");
    for url in [
        "file:///etc/passwd",
        "javascript:alert(1)",
        "chrome://version",
        "data:text/html,x",
    ] {
        agent
            .browse(&["navigate", url])
            .fails("is not http or https");
    }
}

#[test]
fn a_page_that_hangs_crashes_or_opens_endless_pop_ups_ends_in_an_error_and_the_lease_goes_on() {
    let Some((host, _sites)) = start() else {
        return;
    };
    let agent = Agent::trusted(&host);
    agent.browse(&["navigate", "shop.test/trouble"]).ok();
    agent
        .browse(&["click", &agent.find("Hang"), "--timeout", "3"])
        .fails("the page hangs");
    assert_has(&agent.browse(&["reload"]).ok(), "\"Trouble\"");

    let renderers = "for p in /proc/[0-9]*; do if grep -qs -- '--type=[r]enderer' $p/cmdline; then kill -9 ${p#/proc/}; fi; done";
    host.sh_in(&browser_sandboxes(&host)[0], renderers);
    agent.browse(&["read"]).fails("the tab has crashed");
    agent.browse(&["navigate", "shop.test/trouble"]).ok();

    let mut said = agent.browse(&["click", &agent.find("Pop-ups")]).stderr;
    eventually("the opener's end", || {
        said += &agent.browse(&["tabs"]).stderr;
        said.contains("opens pop-ups without end, so it has been closed")
            .then_some(())
    });
    eventually("a usable browser", || {
        Some(agent.browse(&["read"])).filter(|ran| ran.stdout.contains("The second page"))
    });
    assert_has(
        &agent.run(&["cloud_browser_scheduler", "release"]).ok(),
        "saved",
    );
}

#[test]
fn a_grant_to_read_one_site_wins_over_a_grant_to_act_on_any() {
    let Some((host, sites)) = start() else { return };
    let agent = Agent::trusted(&host);
    host.run(&["browser", "grant", "*", "pay.test"]).ok();
    agent.browse(&["navigate", "shop.test/widgets"]).ok();
    let (clicked, asked) = agent.answered(
        &["cloud_browser", "click", &agent.find("Framed button")],
        "no",
    );
    assert_eq!(
        (clicked.code, &asked["title"]),
        (1, &json!("Let trusted act on pay.test?"))
    );
    let frames = agent.json(&["cloud_browser", "frames"]);
    agent
        .browse(&["click", frames["frames"][0]["ref"].as_str().unwrap()])
        .fails("it shows a frame");
    agent.browse(&["navigate", "shop.test/wrapped"]).ok();
    agent
        .browse(&["click", &agent.find("Wrapper")])
        .fails("it shows a frame");
    agent
        .browse(&["type", &agent.find("Note"), "\tpay", "--slowly"])
        .fails("types no tab");

    let add = [
        "vault",
        "add",
        "--url",
        "shop.test",
        "--set",
        "username=ada",
    ];
    host.pipe(&add, b"a-password\n").ok();
    host.run(&["browser", "grant", "trusted", "shop.test"]).ok();
    agent.browse(&["navigate", "shop.test/login"]).ok();
    agent.answered(&["vault", "fill"], "no").0.fails("rejected");
    assert!(super::posted(&sites).is_empty());
    agent.answered(&["vault", "fill"], "once").0.ok();
    assert_eq!(
        super::posted(&sites),
        ["shop.test/login email=ada&password=a-password"]
    );
}

#[test]
fn an_agent_goes_only_where_its_policy_allows_and_does_only_what_it_is_granted() {
    let Some((host, sites)) = start() else { return };
    let agent = Agent::new(&host, "ada", &["shop.test"]);
    agent.acquire(&[]);
    let navigate = ["cloud_browser", "navigate", "shop.test/widgets"];
    agent
        .answered(&navigate, "no")
        .0
        .fails("the user has rejected this");
    assert!(sites.seen().is_empty());
    agent.answered(&navigate, "read").0.ok();
    assert_eq!(
        host.json(&["browser", "grants"]),
        json!([{"agent": "ada", "site": "shop.test", "access": "read"}])
    );
    let page = agent.browse(&["snapshot"]).ok();
    assert!(sites.seen().iter().any(|request| request.path == "/pixel"));

    let (clicked, asked) = agent.answered(
        &["cloud_browser", "click", &reference(&page, "Shadowed")],
        "once",
    );
    assert_eq!(
        (clicked.code, &asked["title"]),
        (0, &json!("Let ada act on shop.test?"))
    );
    let (clicked, asked) = agent.answered(
        &["cloud_browser", "click", &reference(&page, "Framed button")],
        "no",
    );
    assert_eq!(
        (clicked.code, &asked["title"]),
        (1, &json!("Let ada act on pay.test?"))
    );
    agent
        .browse(&["navigate", "other.test/second"])
        .fails("may not reach other.test");
    for link in ["Elsewhere", "Redirected"] {
        agent
            .browse(&["click", &reference(&page, link)])
            .fails("may not reach other.test");
    }
    assert!(sites.seen().iter().all(|request| request.path != "/second"));
    let reach = open_approval(&agent.0);
    assert_eq!(reach["rule"], "other.test");
    agent.0.answer(&reach, "always");
    host.run(&["policy", &agent.0.sandbox, "--allow", "pay.test"])
        .ok();
    agent
        .browse(&["download", "--url", "shop.test/export"])
        .fails("the file comes from pay.test");
    agent
        .answered(&["cloud_browser", "download"], "no")
        .0
        .fails("rejected");
    let arrived = agent
        .browse(&["click", &reference(&page, "Elsewhere")])
        .ok();
    assert!(
        arrived.contains("a page of other.test") && !arrived.contains("Second"),
        "{arrived}"
    );

    // A question that its lease outlives is taken back, and so is a grant that was for the lease.
    let (reading, lease) = (
        agent.spawn(&["cloud_browser", "read"]),
        host.json(&["browser", "ls"])[0]["lease_id"].clone(),
    );
    assert_eq!(open_approval(&agent.0)["title"], "Let ada read other.test?");
    host.run(&["browser", "release", lease.as_str().unwrap()])
        .ok();
    super::Ran::of(reading).fails("the user has ended it");
    eventually("no question", || {
        (host
            .api("GET", &format!("/api/v1/chats/{}", agent.0.id), json!(null))
            .1["approvals"]
            == json!([]))
        .then_some(())
    });
    // Deny rules hold for what a page loads, whether they come before the lease or during it.
    let loads = |path: &str| {
        sites
            .seen()
            .iter()
            .filter(|request| request.path == path)
            .count()
    };
    host.run(&["policy", &agent.0.sandbox, "--deny", "other.test"])
        .ok();
    let (pixels, earlier_frames) = (loads("/pixel"), loads("/framed"));
    agent.acquire(&[]);
    agent.run(&navigate).ok();
    eventually("the frame that is not denied", || {
        (loads("/framed") > earlier_frames).then_some(())
    });
    host.run(&["policy", &agent.0.sandbox, "--deny", "pay.test"])
        .ok();
    let frames = loads("/framed");
    agent.run(&navigate).ok();
    assert_eq!((loads("/pixel"), loads("/framed")), (pixels, frames));
    agent
        .answered(&["cloud_browser", "press", "Tab"], "no")
        .0
        .fails("rejected");
    host.run(&["browser", "revoke", "ada", "shop.test"]).ok();
    agent
        .answered(&["cloud_browser", "screenshot"], "no")
        .0
        .fails("rejected");

    let call = r#"exec 3<>/dev/tcp/tools.dormouse.internal/80; printf 'POST /graphql HTTP/1.0\r\n\r\n' >&3; cat <&3"#;
    assert_has(
        &host
            .run(&[
                "exec",
                &browser_sandboxes(&host)[0],
                "--",
                "bash",
                "-c",
                call,
            ])
            .ok(),
        "has no tools",
    );
    host.run(&["create", "plain"]).ok();
    host.run(&["exec", "plain", "--", "tools", "vault", "list"])
        .fails("no rule of theirs gives it to you");
}
