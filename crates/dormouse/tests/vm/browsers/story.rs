//! From no login to a receipt in the chat, with a model that is told nothing secret.

use std::sync::Arc;

use serde_json::json;

use super::{
    CODE, COOKIE, HOSTS, PASSWORD, RECEIPT, browser_sandboxes, link_in, posted, reference, sites,
};
use crate::containers::contained_with;
use crate::support::browser::MODEL_KEY;
use crate::support::chat::Chat;
use crate::support::host::send;
use crate::support::{Host, assert_has, found_on_disk, holds, script};
use crate::tools::mail::{ADD, Post};
use crate::tools::{agent, open_approval};

fn say(chat: &Chat, commands: &[&str]) -> String {
    let commands: Vec<_> = commands
        .iter()
        .map(|command| format!("tools {command} --wait 3600"))
        .collect();
    chat.say(&script::commands(&[&commands.join("; ")]))
        .answer()
}

fn story(start: impl FnOnce(&str) -> Option<Host>) {
    let (post, model) = (Arc::new(Post::start()), script::start());
    let mailer = post.clone();
    let sites = sites(move || {
        mailer.deliver(
            "1",
            &format!("From: no-reply@mail.shop.test\nSubject: Sign in\n\nYour code is {CODE}.\n"),
        );
        mailer.deliver(
            "2",
            "From: no-reply@bank.test\nSubject: Sign in\n\nYour code is 666666.\n",
        );
    });
    let ([roots, mail], models) = (
        post.config(),
        model.serving(&script::HOSTS).replace("[gateway.hosts]", ""),
    );
    let Some(host) = start(&format!("{roots}{}{mail}{models}", sites.serving(&HOSTS))) else {
        return;
    };
    host.pipe(
        &[
            "secret",
            "set",
            "ANTHROPIC_API_KEY",
            "--host",
            script::HOSTS[0],
        ],
        MODEL_KEY.as_bytes(),
    )
    .ok();
    host.pipe(&ADD, b"app-password-1").ok();
    let chat = agent(
        &host,
        "ada",
        &[
            "--preset",
            "assistant",
            "--allow",
            "*",
            "--tool",
            "mail=deny",
        ],
    );

    assert_has(
        &say(&chat, &["cloud_browser_scheduler acquire --json"]),
        r#""writable":true"#,
    );
    let turn = chat.send(&script::commands(&[
        "tools cloud_browser navigate shop.test/account --wait 3600",
    ]));
    let asked = open_approval(&chat);
    assert_eq!(asked["title"], "Let ada read shop.test?");
    chat.answer(&asked, "act");
    assert_has(&chat.finish(turn).answer(), "https://shop.test/login");
    let said = say(
        &chat,
        &[
            "vault fill",
            "vault request --url https://shop.test/login --reason 'For the receipt'",
        ],
    );
    assert_has(&said, "no login that you may use is for that origin");
    assert!(
        said.contains("has been sent a link") && !said.contains("#/vault"),
        "{said}"
    );

    let (link, login) = (
        link_in(&chat, 0),
        json!({"fields": {"username": "ada@mail.test", "password": PASSWORD}}),
    );
    assert_has(
        &send(host.request("GET", &link)).1,
        r#""origin":"https://shop.test""#,
    );
    assert_eq!(
        [(); 2].map(|()| send(host.request("POST", &link).json(&login)).0),
        [204, 404]
    );
    assert_has(&chat.woken_by("tool", 0).answer(), "has entered the login");

    host.run(&["browser", "grant", "ada", "evil.test", "--act"])
        .ok();
    let said = say(
        &chat,
        &[
            "cloud_browser navigate shop.test.evil.test/login",
            "vault fill",
            "vault fill --item shop.test",
        ],
    );
    assert_eq!(
        said.matches("the form is at https://shop.test.evil.test, and no login")
            .count(),
        2,
        "{said}"
    );
    let said = say(
        &chat,
        &[
            "cloud_browser navigate shop.test/login",
            "vault fill",
            "vault fill --kind code",
            "cloud_browser read",
        ],
    );
    ["# Hello, Ada", "Session: [hidden]"]
        .iter()
        .for_each(|part| assert_has(&said, part));
    assert_eq!(
        posted(&sites),
        [
            format!("shop.test/login email=ada%40mail.test&password={PASSWORD}"),
            format!("shop.test/code otp={CODE}")
        ]
    );
    assert_has(
        &say(&chat, &["cloud_browser_scheduler release"]),
        "its profile is saved",
    );
    assert_eq!(browser_sandboxes(&host), [""; 0]);

    host.run(&["down"]).ok();
    host.up();
    let page = say(
        &chat,
        &[
            "cloud_browser_scheduler acquire",
            "cloud_browser navigate shop.test/account",
            "cloud_browser snapshot",
        ],
    );
    let download = format!(
        "cloud_browser download --ref {} --attach",
        reference(&page, "Receipt of order 1042")
    );
    assert_has(
        &say(&chat, &[&download, "cloud_browser_scheduler release"]),
        "It is in the chat.",
    );
    let events = chat.events();
    let file = &events
        .iter()
        .find(|event| event["type"] == "agent_file")
        .unwrap()["file"];
    assert_has(file["name"].as_str().unwrap(), "receipt.txt");
    assert_eq!(
        send(chat.request("GET", &format!("/files/{}", file["id"].as_str().unwrap()))).1,
        RECEIPT
    );
    assert_eq!(posted(&sites).len(), 2);

    // The code is looked for as a word, since six digits are in many a disk by chance.
    let secrets = [
        PASSWORD,
        COOKIE,
        &format!("={CODE}"),
        &format!(" {CODE}\n"),
        &format!("\"{CODE}\""),
    ];
    let told: String = model
        .seen()
        .into_iter()
        .map(|request| request.body)
        .collect();
    let calls = host.api("GET", "/api/v1/calls", json!(null)).1;
    for text in [told, json!(events).to_string(), calls.to_string()] {
        let has_code = text
            .split(|letter: char| !letter.is_ascii_alphanumeric())
            .any(|word| word == CODE);
        assert!(
            text.contains("shop.test")
                && !has_code
                && !secrets.iter().any(|secret| text.contains(secret)),
            "{text}"
        );
    }
    host.run(&["sleep", "--cold", &chat.sandbox]).ok();
    let (mut folders, mut receipts) = (vec![host.home.clone()], 0);
    while let Some(folder) = folders.pop() {
        for entry in std::fs::read_dir(folder).unwrap().flatten() {
            let (path, kind) = (entry.path(), entry.file_type().unwrap());
            folders.extend(
                (kind.is_dir()
                    && !["disks", "shapes", "boot"]
                        .iter()
                        .any(|name| path.ends_with(name)))
                .then(|| path.clone()),
            );
            if kind.is_file() && path.exists() {
                assert_eq!(
                    found_on_disk(&path, secrets),
                    [false; 5],
                    "{}",
                    path.display()
                );
                receipts += usize::from(
                    path.starts_with(host.folder_of(&chat.sandbox))
                        && found_on_disk(&path, [RECEIPT])[0],
                );
            }
        }
    }
    assert!(
        receipts > 0
            && holds(
                &std::fs::read(host.home.join("server.log")).unwrap(),
                "sleep"
            ),
        "the search has not looked where it should"
    );
}

#[test]
fn an_agent_signs_in_with_a_password_and_a_code_that_it_never_sees_and_fetches_a_receipt() {
    story(|config| contained_with(&["base", "browser"], config));
}

#[test]
#[ignore = "Chromium is slow under emulation"]
fn the_same_with_the_browser_in_a_vm() {
    story(|config| Some(Host::start(config)));
}
