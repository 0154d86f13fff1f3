//! A main agent and its task agents, with an MCP server from npm, real mail servers, and a server
//! that crashes.

use std::process::Command;

use serde_json::{Value, json};

use super::mail::{MAIL_PASSWORD, MailServers, connect_mail};
use super::{agent, open_approval, task, with_model};
use crate::support::chat::{Chat, ChatIds, Turn};
use crate::support::daemon::tool;
use crate::support::origin::Origin;
use crate::support::script::commands;
use crate::support::sdk::NODE;
use crate::support::{Host, args, assert_has, column, eventually, scenario, wait_until};

/// Starts a chat with a main agent on the loop, whose commands need no approval.
fn start_main_agent(host: &Host) -> Chat<'_> {
    agent(host, "helper", &args("--harness builtin --approve auto"))
}

scenario!(
    a_team_of_agents: start_team =>
    reports_a_result_from_a_real_server,
    keeps_a_mail_waiting_for_approval_through_a_crash,
    sends_that_mail_once_it_is_approved,
    sends_a_mail_that_was_approved_just_before_a_crash,
    does_not_repeat_a_mail_that_was_under_way_at_a_crash,
    tells_the_owner_of_that_unknown_outcome,
    hears_of_an_async_calls_end_through_a_crash,
    has_sent_each_mail_once,
    is_deleted_with_its_main_chat,
);

/// A main agent that has started two task agents: `adder`, which calls the MCP server, and
/// `postie`, which answers a mail.
struct Team {
    host: Host,
    _model: Origin,
    mail: MailServers,
    main: ChatIds,
}

impl Team {
    fn main(&self) -> Chat<'_> {
        self.main.on(&self.host)
    }

    fn postie(&self) -> Chat<'_> {
        task(&self.host, "postie")
    }

    /// Has the main agent run a command, and returns its output.
    #[track_caller]
    fn main_runs(&self, command: &str) -> String {
        self.main().say(&commands(&[command])).answer()
    }

    /// Waits for a task agent's report to the main agent. `index` counts its reports from 0.
    fn report_from(&self, name: &str, index: usize) -> String {
        let heading = format!("From the agent `{name}`");
        eventually("a report", || {
            let messages = self.main().sent_by("agent");
            let mut reports = messages
                .iter()
                .filter_map(|message| message["text"].as_str())
                .filter(|text| text.starts_with(&heading));
            reports.nth(index).map(str::to_owned)
        })
    }

    /// Has `postie` send a mail, approves that, and lets the server crash at a fault step.
    fn approve_mail_into_a_crash(&self, body: &str, step: &str) {
        let job = commands(&[&reply_command(body, "--wait 600")]);
        self.main_runs(&format!("tools agent_message send postie '{job}'"));
        let postie = self.postie();
        let asked = open_approval(&postie);

        self.host.write(format!("faults/{step}"), "crash");
        let approval = asked["approval"].as_str().unwrap();
        // The crash may come before this command has its response, so its status says nothing.
        self.host
            .run(&["chats", "answer", &postie.id, approval, "allow"]);
        self.host.recover();
    }
}

/// The command that answers Bo's mail. `waiting` is the option that says how long it waits.
fn reply_command(body: &str, waiting: &str) -> String {
    format!(
        "tools mail send --to bo@mail.test --subject Re:Lunch --body {body} \
         --in-reply-to lunch@mail.test {waiting}"
    )
}

/// Adds MCP's reference server as the local server `everything`, with a Node.js to run it.
fn add_reference_server(host: &Host) {
    let mut copy = Command::new("cp");
    copy.arg("-r")
        .arg(tool("mcp-server/node_modules"))
        .arg(tool(NODE).canonicalize().unwrap())
        .arg(host.make_folder("everything"));
    assert!(copy.status().unwrap().success());

    let add = args(
        "tool add everything --dir everything -- server/node \
         server/node_modules/@modelcontextprotocol/server-everything/dist/index.js",
    );
    host.run(&add).ok();
}

fn start_team() -> Team {
    let mail = MailServers::start();
    let (host, model) = with_model(&mail.ca_line(), &mail.host_lines());
    connect_mail(&host, MAIL_PASSWORD).ok();
    let question =
        "From: bo@mail.test\nSubject: Lunch?\nMessage-ID: <lunch@mail.test>\n\nAt noon?\n";
    mail.deliver("1", question);
    add_reference_server(&host);

    let adders_job = commands(&["tools everything get-sum --a 19 --b 23"]);
    let posties_job = commands(&["tools mail read 1", &reply_command("First", "--wait 600")]);
    let start_both = commands(&[
        &format!("tools agent_message start --name adder --task '{adders_job}'"),
        &format!("tools agent_message start --name postie --task '{posties_job}'"),
    ]);
    let main = start_main_agent(&host);
    main.say(&start_both).answer();

    let main = main.ids();
    Team {
        host,
        _model: model,
        mail,
        main,
    }
}

fn reports_a_result_from_a_real_server(team: &Team) {
    assert_has(&team.report_from("adder", 0), "42");
}

fn keeps_a_mail_waiting_for_approval_through_a_crash(team: &Team) {
    let postie = team.postie();
    let asked = open_approval(&postie);
    let detail =
        "body: First\nin_reply_to: lunch@mail.test\nsubject: Re:Lunch\nto: [\"bo@mail.test\"]";
    assert_eq!(asked["detail"], detail);

    team.host.crash_server();
    team.host.up();

    assert_eq!(open_approval(&postie), asked);
    assert!(team.mail.sent().is_empty());
}

fn sends_that_mail_once_it_is_approved(team: &Team) {
    let postie = team.postie();
    postie.answer(&open_approval(&postie), "allow");

    let report = team.report_from("postie", 0);
    assert_has(&report, "At noon?");
    assert_has(&report, "Sent to bo@mail.test");
}

fn sends_a_mail_that_was_approved_just_before_a_crash(team: &Team) {
    team.approve_mail_into_a_crash("Second", "tool.approved");
    assert_has(&team.report_from("postie", 1), "Sent to");
}

fn does_not_repeat_a_mail_that_was_under_way_at_a_crash(team: &Team) {
    team.approve_mail_into_a_crash("Third", "tool.made");
    assert_has(&team.report_from("postie", 2), "the outcome is unknown");
}

fn tells_the_owner_of_that_unknown_outcome(team: &Team) {
    let notices = Turn(team.postie().events()).notices();
    assert_has(&notices, "mail.send is unknown");

    let log = team.host.json(&["tool", "log"]);
    let calls = log.as_array().unwrap();
    let latest_send = calls.iter().find(|call| call["path"] == "mail.send");
    assert_eq!(latest_send.unwrap()["status"], "unknown");
}

fn hears_of_an_async_calls_end_through_a_crash(team: &Team) {
    let main = team.main();
    let printed = team.main_runs(&reply_command("Fourth", "--async"));
    assert_has(&printed, "tools async wait");
    main.answer(&open_approval(&main), "allow");

    // The server stops after the call has ended, and before the agent has been told.
    wait_until("its end", || {
        team.host.json(&["tool", "log"])[0]["status"] == "done"
    });
    team.host.crash_server();
    team.host.up();

    let turn = main.woken_by("tool", 0);
    assert_has(&turn.answer(), "mail.send has ended as `done`");
}

fn has_sent_each_mail_once(team: &Team) {
    team.main_runs("tools agent_message stop postie");

    let sent = team.mail.sent();
    let bodies: Vec<&str> = sent
        .iter()
        .map(|mail| mail.trim_end().lines().last().unwrap())
        .collect();
    assert_eq!(bodies, ["First", "Second", "Third", "Fourth"]);
}

fn is_deleted_with_its_main_chat(team: &Team) {
    team.host.run(&["chats", "rm", &team.main.id]).ok();
    assert_eq!(
        column(&team.host.json(&["ls"]), "name"),
        ["tool-everything"]
    );
}

scenario!(
    a_stopped_chat: start_slow_task_agent =>
    cancels_every_turn_of_its_task_agent,
    is_not_woken_by_their_reports,
    can_use_its_task_agent_again,
);

/// A main agent whose task agent `slow` hangs in one turn, and has another queued.
struct SlowTask {
    host: Host,
    _model: Origin,
    main: ChatIds,
}

fn start_slow_task_agent() -> SlowTask {
    let (host, model) = with_model("", "");
    let main = start_main_agent(&host);
    let start_then_queue = commands(&[
        "tools agent_message start --name slow --task 'HANG first'",
        "tools agent_message send slow 'HANG second'",
    ]);
    main.say(&start_then_queue).answer();

    let slow = task(&host, "slow");
    eventually("its first words", || {
        slow.find_event(|event| event["type"] == "agent_text")
    });
    let main = main.ids();
    SlowTask {
        host,
        _model: model,
        main,
    }
}

fn cancels_every_turn_of_its_task_agent(SlowTask { host, main, .. }: &SlowTask) {
    let slow = task(host, "slow");

    assert_eq!(main.on(host).post("/cancel", json!({})).0, 202);

    for index in 0..2 {
        assert_eq!(slow.woken_by("agent", index).reason(), "cancelled");
    }
}

fn is_not_woken_by_their_reports(SlowTask { host, main, .. }: &SlowTask) {
    // A report would have been stored before the end of its turn.
    assert!(main.on(host).sent_by("agent").is_empty());
}

fn can_use_its_task_agent_again(SlowTask { host, main, .. }: &SlowTask) {
    let main = main.on(host);
    main.say(&commands(&["tools agent_message send slow Again"]))
        .answer();
    assert_has(&main.woken_by("agent", 0).answer(), "Heard: Again");
}

#[test]
fn a_notification_does_not_make_a_running_turn_look_finished() {
    let (host, _model) = with_model("", "");
    let chat = start_main_agent(&host);

    chat.send(&commands(&["tools notify send --text Halfway; sleep 600"]));

    let mut described = Value::Null;
    wait_until("the notification", || {
        described = chat.describe();
        described["latest"]["text"] == "Halfway"
    });
    assert_eq!(described["latest"]["kind"], "notified");
    assert_eq!(described["waiting"], 1);
    assert_eq!(described["unread"], true);
}
