//! A main agent and two task agents, with an MCP server from npm, real mail servers, and a server that crashes.

use std::process::Command;

use serde_json::{Value, json};

use super::mail::{ADD, Post};
use super::{agent, open_approval, task, with_model};
use crate::support::chat::Chat;
use crate::support::daemon::tool;
use crate::support::script::commands;
use crate::support::sdk::NODE;
use crate::support::{assert_has, eventually};

#[test]
fn task_agents_use_a_real_server_and_real_mail_and_no_crash_sends_a_mail_twice() {
    let post = Post::start();
    let [roots, hosts] = post.config();
    let (host, _model) = with_model(&roots, &hosts);
    host.pipe(&ADD, b"app-password-1").ok();
    post.deliver(
        "1",
        "From: bo@mail.test\nSubject: Lunch?\nMessage-ID: <lunch@mail.test>\n\nAt noon?\n",
    );
    let files = host.make_folder("everything");
    assert!(
        Command::new("cp")
            .arg("-r")
            .arg(tool("mcp-server/node_modules"))
            .arg(tool(NODE).canonicalize().unwrap())
            .arg(&files)
            .status()
            .unwrap()
            .success()
    );
    let server = [
        "server/node",
        "server/node_modules/@modelcontextprotocol/server-everything/dist/index.js",
    ];
    host.run(
        &[
            &["tool", "add", "everything", "--dir", "everything", "--"],
            &server[..],
        ]
        .concat(),
    )
    .ok();

    let main = agent(
        &host,
        "helper",
        &["--harness", "builtin", "--approve", "auto"],
    );
    let reply = |body: &str| {
        format!(
            "tools mail send --to bo@mail.test --subject Re:Lunch --body {body} --in-reply-to lunch@mail.test --wait 600"
        )
    };
    let jobs = [
        (
            "adder",
            commands(&["tools everything get-sum --a 19 --b 23"]),
        ),
        ("postie", commands(&["tools mail read 1", &reply("First")])),
    ];
    let [first, second] =
        jobs.map(|(name, job)| format!("tools agent_message start --name {name} --task '{job}'"));
    main.say(&commands(&[&first, &second])).answer();
    let report = |from: &str, index: usize| {
        let of = |event: Value| {
            event["text"]
                .as_str()
                .filter(|text| text.starts_with(&format!("From the agent `{from}`")))
                .map(str::to_owned)
        };
        eventually("a report", || {
            main.sent_by("agent").into_iter().filter_map(of).nth(index)
        })
    };
    assert_has(&report("adder", 0), "42");

    let postie = task(&host, "postie");
    let asked = open_approval(&postie);
    assert_eq!(
        asked["detail"],
        "body: First\nin_reply_to: lunch@mail.test\nsubject: Re:Lunch\nto: [\"bo@mail.test\"]"
    );
    host.crash_server();
    host.up();
    assert_eq!(
        (open_approval(&postie), post.sent().len()),
        (asked.clone(), 0)
    );
    postie.answer(&asked, "allow");
    ["At noon?", "Sent to bo@mail.test"]
        .iter()
        .for_each(|part| assert_has(&report("postie", 0), part));

    for (round, (step, body, outcome)) in (1..).zip([
        ("tool.approved", "Second", "Sent to"),
        ("tool.made", "Third", "the outcome is unknown"),
    ]) {
        main.say(&commands(&[&format!(
            "tools agent_message send postie '{}'",
            commands(&[&reply(body)])
        )]))
        .answer();
        let asked = open_approval(&postie);
        host.write(format!("faults/{step}"), "crash");
        host.run(&[
            "chats",
            "answer",
            &postie.id,
            asked["approval"].as_str().unwrap(),
            "allow",
        ]);
        host.recover();
        assert_has(&report("postie", round), outcome);
    }
    assert!(postie.events().iter().any(|event| {
        event["type"] == "notice"
            && event["text"]
                .as_str()
                .unwrap()
                .contains("mail.send is unknown")
    }));
    assert_eq!(
        host.json(&["tool", "log"])
            .as_array()
            .unwrap()
            .iter()
            .find(|call| call["path"] == "mail.send")
            .unwrap()["status"],
        "unknown"
    );

    // An agent that has not waited is told, though the server stops between the call's end and the telling.
    assert_has(
        &main
            .say(&commands(&[
                &reply("Fourth").replace("--wait 600", "--async")
            ]))
            .answer(),
        "tools async wait",
    );
    main.answer(&open_approval(&main), "allow");
    eventually("its end", || {
        (host.json(&["tool", "log"])[0]["status"] == "done").then_some(())
    });
    host.crash_server();
    host.up();
    assert_has(
        &main.woken_by("tool", 0).answer(),
        "mail.send has ended as `done`",
    );

    main.say(&commands(&["tools agent_message stop postie"]))
        .answer();
    let bodies: Vec<_> = post
        .sent()
        .iter()
        .map(|mail| mail.trim_end().lines().last().unwrap().to_owned())
        .collect();
    assert_eq!(bodies, ["First", "Second", "Third", "Fourth"]);
    host.run(&["chats", "rm", &main.id]).ok();
    assert_eq!(
        host.json(&["ls"])
            .as_array()
            .unwrap()
            .iter()
            .map(|sandbox| &sandbox["name"])
            .collect::<Vec<_>>(),
        ["tool-everything"]
    );
}

fn describe(chat: &Chat) -> Value {
    chat.host
        .api("GET", &format!("/api/v1/chats/{}", chat.id), Value::Null)
        .1
}

#[test]
fn stopping_a_chat_stops_its_task_agents_and_nothing_wakes_it_again() {
    let (host, _model) = with_model("", "");
    let main = agent(
        &host,
        "helper",
        &["--harness", "builtin", "--approve", "auto"],
    );
    let start = "tools agent_message start --name slow --task 'HANG first'";
    main.say(&commands(&[
        start,
        "tools agent_message send slow 'HANG second'",
    ]))
    .answer();
    let slow = task(&host, "slow");
    eventually("its first words", || {
        slow.events()
            .into_iter()
            .find(|event| event["type"] == "agent_text")
    });

    assert_eq!(main.post("/cancel", json!({})).0, 202);
    for index in 0..2 {
        assert_eq!(slow.woken_by("agent", index).reason(), "cancelled");
    }
    // A report would have been stored before the end of its turn.
    assert!(main.sent_by("agent").is_empty());

    main.say(&commands(&["tools agent_message send slow Again"]))
        .answer();
    assert_has(&main.woken_by("agent", 0).answer(), "Heard: Again");
}

#[test]
fn a_notification_does_not_make_a_running_turn_look_finished() {
    let (host, _model) = with_model("", "");
    let chat = agent(
        &host,
        "helper",
        &["--harness", "builtin", "--approve", "auto"],
    );
    chat.send(&commands(&["tools notify send --text Halfway; sleep 600"]));
    let notified = eventually("the news", || {
        Some(describe(&chat)).filter(|now| now["latest"]["text"] == "Halfway")
    });
    assert_eq!(notified["latest"]["kind"], "notified");
    assert_eq!(
        (&notified["waiting"], &notified["unread"]),
        (&json!(1), &json!(true))
    );
}
