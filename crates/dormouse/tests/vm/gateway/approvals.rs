//! A refusal in a chat, as a request to its owner.

use serde_json::{Value, json};

use super::outside::Outside;
use crate::support::assert_has;
use crate::support::chat::Chat;

#[test]
fn an_owner_grants_a_refused_host_once_or_for_good() {
    let outside = Outside::start();
    let host = outside.host("", "");
    host.run(&[
        "agent",
        "create",
        "worker",
        "--harness",
        "shell",
        "--approve",
        "auto",
        "--allow",
        "raw.test",
    ])
    .ok();
    let chat = Chat::new(&host, "worker");
    let refused = |site: &str| {
        let turn = chat.say(&format!("curl -sS https://{site}/ https://{site}/"));
        assert_has(&turn.answer(), &format!("--allow {site}"));
        let asked: Vec<_> = turn
            .0
            .into_iter()
            .filter(|event| event["type"] == "approval_requested")
            .collect();
        assert!(asked.len() == 1 && asked[0]["rule"] == site, "{asked:#?}");
        asked[0].clone()
    };
    let open = || {
        host.api("GET", &format!("/api/v1/chats/{}", chat.id), Value::Null)
            .1["approvals"]
            .as_array()
            .unwrap()
            .len()
    };

    let asked = refused("other.test");
    host.crash_server();
    host.up();
    assert_eq!(open(), 1);
    assert_eq!(
        [
            chat.answer(&asked, "allow").0,
            chat.answer(&asked, "always").0
        ],
        [204, 409]
    );
    chat.say("true").answer();
    assert_eq!(
        chat.say("curl -sS https://other.test/; curl -sS https://other.test/")
            .answer(),
        "hellohello"
    );

    assert_eq!(chat.answer(&refused("other.test"), "allow_always").0, 204);
    assert_eq!(chat.answer(&refused("denied.test"), "reject_always").0, 204);
    for _ in 0..2 {
        assert_has(
            &chat
                .say("curl -sS https://other.test/ https://denied.test/")
                .answer(),
            "hellodormouse: the rule",
        );
        host.run(&[
            "rm",
            host.json(&["chats", "ls"])[0]["sandbox"].as_str().unwrap(),
        ])
        .ok();
    }
    assert_has(
        &chat.say("curl -sS http://192.168.0.1/").answer(),
        "private address",
    );
    assert_eq!(open(), 0);
    assert_eq!(
        host.api("GET", "/api/v1/agents/worker", Value::Null).1["allow"],
        json!(["raw.test", "other.test"])
    );

    // An agent has port 443 alone, and only a line that names the host answers for it.
    let ran = host.pipe(
        &["chat", "worker", "-m", "head -n 1 </dev/tcp/raw.test/25"],
        b"y\n",
    );
    assert_has(
        &ran.stderr,
        "raw.test:25 was refused; to allow it, run: dormouse chats answer",
    );
    assert_has(&ran.ok(), "may not reach raw.test:25");
    assert_has(
        &host.pipe(&["chat", "worker"], b"y\n1\n").stderr,
        "`/once raw.test:25`",
    );
    assert_eq!(open(), 1);
    let typed = host.pipe(
        &["chat", "worker"],
        b"/once raw.test:25\nhead -n 1 </dev/tcp/raw.test/25\n",
    );
    assert_eq!(typed.ok(), "hello");
}

#[test]
fn an_end_users_always_allow_stays_in_their_chat() {
    let outside = Outside::start();
    let host = outside.host("", "");
    host.run(&["agent", "create", "worker", "--harness", "shell"])
        .ok();
    let adas = Chat::of_end_user(&host, "worker", "ada");
    let refused = adas.say("curl -sS https://other.test/");
    let asked = refused
        .0
        .iter()
        .find(|event| event["type"] == "approval_requested")
        .unwrap();

    assert_eq!(adas.answer(asked, "always").0, 204);

    assert_eq!(adas.say("curl -sS https://other.test/").answer(), "hello");
    assert_eq!(
        host.api("GET", "/api/v1/agents/worker", Value::Null).1["allow"],
        json!([])
    );
    let bos = Chat::of_end_user(&host, "worker", "bo");
    let (_, policy) = host.api(
        "GET",
        &format!("/api/v1/sandboxes/{}/policy", bos.sandbox),
        Value::Null,
    );
    assert_eq!(policy["allow"], json!([]));
}
