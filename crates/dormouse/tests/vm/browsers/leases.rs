//! Seats on a profile, and what a profile keeps through releases, crashes and restarts.

use serde_json::{Value, json};

use super::{Agent, Ran, browser_sandboxes, start};
use crate::support::{assert_has, eventually};

const SCHEDULER: &str = "cloud_browser_scheduler";

fn id(lease: &Value) -> &str {
    lease["lease_id"].as_str().unwrap()
}

/// Signs in as `name` unless that is empty, and checks that every kind of storage then has `expected`.
fn visit(agent: &Agent, lease: &Value, site: &str, name: &str, expected: &str) {
    let browse = |words: &[&str]| {
        agent
            .browse(&[words, &["--lease", id(lease)]].concat())
            .ok()
    };
    browse(&["navigate", &format!("{site}/second")]);
    browse(&["navigate", &format!("{site}/state#{name}")]);
    browse(&["wait", "--text", "Found:"]);
    let all = if expected.is_empty() {
        "undefined undefined undefined".into()
    } else {
        format!("who={expected} {expected} {expected} secret")
    };
    assert_has(&browse(&["read"]), &format!("Found: {all}."));
}

#[test]
fn five_leases_share_a_profile_one_writes_and_those_who_wait_go_in_order() {
    let Some((host, _sites)) = start() else {
        return;
    };
    let (agent, other) = (Agent::trusted(&host), Agent::new(&host, "other", &[]));
    let writer = agent.json(&[SCHEDULER, "list"])["leases"][0].clone();
    let readers = [(); 4].map(|()| agent.acquire(&["--profile", "Default"]));
    assert_eq!(
        (&writer["writable"], &readers[3]),
        (
            &json!(true),
            &json!({"lease_id": id(&readers[3]), "writable": false})
        )
    );
    assert_eq!(browser_sandboxes(&host).len(), 5);
    agent
        .run(&[SCHEDULER, "acquire", "--timeout", "0"])
        .fails("it takes 5 leases");
    agent.browse(&["read"]).fails("you have 5 leases");
    other
        .browse(&["read", "--lease", id(&writer)])
        .fails("you have no lease");
    other
        .run(&[SCHEDULER, "release", "--lease", id(&writer)])
        .fails("you have no lease");
    host.run(&["browser", "rm", "default"]).fails("is in use");
    agent
        .run(&[
            SCHEDULER,
            "extend",
            "--lease",
            id(&writer),
            "--minutes",
            "999",
        ])
        .fails("from 1 to 120 minutes");
    let extended = agent.json(&[
        SCHEDULER,
        "extend",
        "--lease",
        id(&writer),
        "--minutes",
        "60",
    ]);
    assert!(extended["expires_at"].as_str() > writer["expires_at"].as_str());

    ["shop.test", "id.test"]
        .iter()
        .for_each(|site| visit(&agent, &writer, site, "ada", "ada"));
    visit(&agent, &readers[0], "shop.test", "", "");
    visit(&agent, &readers[0], "shop.test", "mallory", "mallory");
    let queue = |mode| {
        let words = [
            "exec",
            &agent.0.sandbox,
            "--",
            "tools",
            SCHEDULER,
            "acquire",
            "--mode",
            mode,
            "--wait",
            "1",
            "--json",
        ];
        serde_json::from_str::<Value>(&host.run(&words).stdout).unwrap()["handle"]
            .as_str()
            .unwrap()
            .to_owned()
    };
    let [first, second, third] = ["write", "any", "any"].map(queue);
    let release =
        |lease: &Value| agent.json(&[SCHEDULER, "release", "--lease", id(lease)])["saved"].clone();
    assert_eq!(release(&readers[0]), false);
    assert_eq!(agent.json(&["async", "wait", &second])["writable"], false);
    assert_eq!(release(&writer), true);
    let next = agent.json(&["async", "wait", &first]);
    assert_eq!(next["writable"], true);
    assert_eq!(
        agent.run(&["async", "wait", &third, "--timeout", "0"]).code,
        75
    );
    ["shop.test", "id.test"]
        .iter()
        .for_each(|site| visit(&agent, &next, site, "", "ada"));
    agent
        .browse(&["read", "--lease", id(&writer)])
        .fails("it was released, and its profile is saved");
    assert_eq!(
        host.json(&["browser", "profiles"])[0]["sites"],
        json!(["id.test", "shop.test"])
    );

    release(&readers[1]);
    agent.json(&["async", "wait", &third]);
    host.run(&["chats", "rm", &agent.0.id]).ok();
    eventually("the leases' end", || {
        (host.json(&["browser", "ls"]) == json!([])).then_some(())
    });
    assert_eq!(browser_sandboxes(&host), [""; 0]);
    host.run(&["browser", "rm", "default"]).ok();
    assert_eq!(host.json(&["browser", "profiles"]), json!([]));
}

#[test]
fn a_stop_saves_the_profile_and_a_crash_keeps_the_last_good_one() {
    let Some((host, _sites)) = start() else {
        return;
    };
    let agent = Agent::trusted(&host);
    visit(
        &agent,
        &host.json(&["browser", "ls"])[0],
        "shop.test",
        "ada",
        "ada",
    );
    host.run(&["down"]).ok();
    host.up();
    let sign_in_again = || {
        let lease = agent.acquire(&[]);
        visit(&agent, &lease, "shop.test", "", "ada");
        visit(&agent, &lease, "shop.test", "bob", "bob");
        lease
    };

    let lease = sign_in_again();
    host.run(&["rm", &browser_sandboxes(&host)[0]]).ok();
    eventually("the lease's end", || {
        (host.json(&["browser", "ls"]) == json!([])).then_some(())
    });
    agent
        .browse(&["read", "--lease", id(&lease)])
        .fails("the profile stays as it was before this lease");
    assert_has(
        &json!(agent.0.events()).to_string(),
        "on `default` has ended, and the profile stays as it was",
    );

    sign_in_again();
    host.write("faults/browser.saving", "crash");
    assert_ne!(
        Ran::of(host.spawn(&["tool", "call", SCHEDULER, "release"])).code,
        0
    );
    host.recover();
    eventually("the sandbox's end", || {
        browser_sandboxes(&host).is_empty().then_some(())
    });
    sign_in_again();
    visit(
        &agent,
        &agent.acquire(&["--profile", "work"]),
        "shop.test",
        "",
        "",
    );
}

#[test]
#[ignore = "it waits a minute"]
fn a_lease_that_expires_saves_its_profile_for_the_next_in_line() {
    let Some((host, _sites)) = start() else {
        return;
    };
    let agent = Agent::trusted(&host);
    visit(
        &agent,
        &host.json(&["browser", "ls"])[0],
        "shop.test",
        "ada",
        "ada",
    );
    let lease = agent.json(&[SCHEDULER, "extend", "--minutes", "1"]);
    visit(
        &agent,
        &agent.acquire(&["--mode", "write"]),
        "shop.test",
        "",
        "ada",
    );
    agent
        .browse(&["read", "--lease", id(&lease)])
        .fails("it has expired, and its profile is saved");
}
