//! Messages that no person sends.

use aws_lc_rs::hmac::{self, HMAC_SHA256, Key};
use base64::prelude::*;
use serde_json::{Value, json};

use crate::support::chat::Chat;
use crate::support::host::{Ran, send};
use crate::support::{Host, assert_has, eventually};

#[test]
fn a_schedule_catches_up_once_after_downtime_and_a_pause() {
    let host = Host::start("");
    let chat = Chat::new(&host, "shell");
    let add = |cron: &str, zone: &str| {
        host.run(&[
            "schedule",
            "add",
            &chat.id,
            cron,
            "--tz",
            zone,
            "-m",
            "echo tick",
        ])
    };
    add("61 * * * *", "UTC").fails("not a cron pattern");
    add("0 9 * * *", "Mars/Olympus").fails("not a time zone");
    let id = add("30 5 29 2 *", "Asia/Kolkata").ok();
    let next = || {
        host.json(&["schedule", "ls"])[0]["next_at"]
            .as_str()
            .unwrap()
            .to_owned()
    };
    let leap_day = next();
    assert!(leap_day.ends_with("-02-29T00:00:00.000Z"), "{leap_day}");

    // The server has been down for every leap day since 1970.
    host.run(&["down"]).ok();
    let script = "import sqlite3; d = sqlite3.connect('home/dormouse.db'); d.execute('UPDATE triggers SET due_at = 1'); d.commit()";
    Ran::of(
        host.program("/usr/bin/python3")
            .args(["-c", script])
            .spawn()
            .unwrap(),
    )
    .ok();
    // The operator's key is replaced meanwhile, which pauses the schedule before it can send anything.
    std::fs::remove_file(host.home.join("operator.key")).unwrap();
    host.up();
    let tells_of_pause = |event: &Value| {
        event["text"]
            .as_str()
            .is_some_and(|text| text.contains("schedule is paused"))
    };
    eventually("a notice", || {
        chat.events().iter().any(tells_of_pause).then_some(())
    });
    assert!(chat.sent_by("schedule").is_empty());
    host.run(&["schedule", "resume", &id]).ok();
    assert_eq!(chat.woken_by("schedule", 0).answer(), "tick");
    eventually("the next time", || (next() == leap_day).then_some(()));
    assert_eq!(chat.sent_by("schedule").len(), 1);
    host.run(&["schedule", "rm", &id]).ok();
    add("0 0 29 2 *", "UTC").ok();
    host.run(&["chats", "rm", &chat.id]).ok();
    assert_eq!(host.json(&["schedule", "ls"]), json!([]));
}

#[test]
fn a_webhook_wakes_its_chat_once_for_each_signed_request() {
    let host = Host::start("");
    host.run(&["user", "quota", "operator", "--awake", "0"])
        .ok();
    let chat = Chat::new(&host, "shell");
    let hook = host.json(&["webhook", "add", &chat.id, "-m", r#"cat "$1""#]);
    let [id, secret] = ["id", "secret"].map(|name| hook[name].as_str().unwrap());
    assert!(!host.json(&["webhook", "ls"]).to_string().contains(secret));
    let post = |body: &str, headers: &[(&str, String)]| {
        let request = host
            .request("POST", &format!("/hooks/{id}"))
            .body(body.to_owned());
        send(headers.iter().fold(request, |request, (name, value)| {
            request.header(*name, value)
        }))
    };
    let sign = |key: &[u8], text: &str| hmac::sign(&Key::new(HMAC_SHA256, key), text.as_bytes());
    let as_github = |body: &str| {
        [(
            "x-hub-signature-256",
            format!("sha256={}", hex::encode(sign(secret.as_bytes(), body))),
        )]
    };
    let as_standard = |body: &str, age: u64| {
        let time = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() - age;
        let signature = sign(
            &BASE64_STANDARD.decode(&secret[6..]).unwrap(),
            &format!("m1.{time}.{body}"),
        );
        [
            ("webhook-id", "m1".into()),
            ("webhook-timestamp", time.to_string()),
            (
                "webhook-signature",
                format!("v1,{}", BASE64_STANDARD.encode(signature)),
            ),
        ]
    };
    let (body, large) = ("$(echo text)", "x".repeat((1 << 20) + 1));
    assert_eq!(
        [
            post(body, &[]).0,
            post("other", &as_github(body)).0,
            post(body, &as_standard(body, 600)).0
        ],
        [401; 3]
    );
    assert_has(&post(&large, &as_github(&large)).1, "over 1 MiB");
    assert_eq!(
        (chat.events().len(), &host.sandbox(&chat.sandbox)["state"]),
        (0, &json!("cold"))
    );

    let ping = r#"{"zen": "Keep it simple.", "hook_id": 1}"#;
    assert_eq!(
        post(ping, &as_github(ping)),
        (202, r#"{"seq":null}"#.into())
    );
    // With no room it waits, since nobody is there to send it again.
    let first = post(body, &as_github(body));
    eventually("a refusal", || {
        std::fs::read_to_string(host.home.join("server.log"))
            .unwrap()
            .contains("quota of awake")
            .then_some(())
    });
    host.run(&["user", "quota", "operator", "--default"]).ok();
    assert_eq!(
        (first.0, chat.woken_by("webhook", 0).answer()),
        (202, body.into())
    );
    let second = post("two", &as_standard("two", 0));
    host.crash_server();
    host.up();
    assert_eq!(chat.woken_by("webhook", 1).answer(), "two");
    assert_eq!(
        [
            post(body, &as_github(body)),
            post("two", &as_standard("two", 9))
        ],
        [first, second]
    );
    assert_eq!(chat.sent_by("webhook").len(), 2);
    for number in (0..100).map(|number| number.to_string()) {
        post(&number, &as_github(&number));
    }
    assert_eq!(
        std::fs::read_dir(host.home.join("files").join(&chat.id))
            .unwrap()
            .count(),
        100
    );
    host.run(&["webhook", "rm", id]).ok();
    assert_eq!(post("three", &as_github("three")).0, 404);
}

/// Each kind of trigger, with a body that adds one which does not fire during a test.
fn triggers() -> [(&'static str, Value); 2] {
    [
        ("schedules", json!({"cron": "0 0 29 2 *", "text": "true"})),
        ("webhooks", json!({"text": "true"})),
    ]
}

#[test]
fn an_end_user_at_the_limit_of_triggers_takes_none_from_anyone_else() {
    let host = Host::start("");
    let [adas, adas_other, bos] =
        ["ada", "ada", "bo"].map(|end_user| Chat::of_end_user(&host, "shell", end_user));
    let own = Chat::new(&host, "shell");
    for (kind, body) in triggers() {
        let add = |chat: &Chat| chat.post(&format!("/{kind}"), body.clone()).0;
        for _ in 0..200 {
            assert_eq!(add(&adas), 201);
        }
        assert_eq!(
            [add(&adas_other), add(&bos), add(&own)],
            [409, 201, 201],
            "{kind}"
        );
    }
}

#[test]
fn an_end_user_lists_and_removes_only_their_own_triggers() {
    let host = Host::start("");
    let adas = Chat::of_end_user(&host, "shell", "ada");
    for (kind, body) in triggers() {
        let (_, added) = adas.post(&format!("/{kind}"), body);
        let all = format!("/api/v1/{kind}");
        let one = format!("{all}/{}", added["id"].as_str().unwrap());

        assert_eq!(
            host.api_for("bo", "GET", &all, Value::Null),
            (200, json!([]))
        );
        assert_eq!(host.api_for("bo", "DELETE", &one, Value::Null).0, 404);
        assert_eq!(
            host.api_for("ada", "GET", &all, Value::Null).1[0]["id"],
            added["id"]
        );
        assert_eq!(host.api_for("ada", "DELETE", &one, Value::Null).0, 204);
    }
}
