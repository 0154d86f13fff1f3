//! From no login to a receipt in the chat, with a model that is told nothing secret.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::json;

use super::sites::{CODE, COOKIE, HOSTS, PASSWORD, RECEIPT, posted, start_sites};
use super::{browser_sandboxes, can_run_containers, host_on_containers, reference, vault_link_in};
use crate::support::browser::MODEL_KEY;
use crate::support::chat::{Chat, ChatIds};
use crate::support::host::send;
use crate::support::origin::Origin;
use crate::support::{
    Host, args, assert_has, assert_lacks, contains_text, found_on_disk, scenario, script,
};
use crate::tools::mail::{MAIL_PASSWORD, MailServers, connect_mail};
use crate::tools::{agent, open_approval};

/// Declares a scenario that goes through the whole story.
macro_rules! story_scenario {
    ($(#[$attribute:meta])* $name:ident $(if $can_run:ident)?: $set_up:ident) => {
        scenario!(
            $(#[$attribute])*
            $name $(if $can_run)?: $set_up =>
            leases_a_browser,
            asks_to_visit_the_shop,
            asks_the_user_for_a_login_by_a_link_that_it_cannot_see,
            is_woken_when_the_user_has_entered_the_login,
            cannot_fill_the_login_on_a_lookalike_site,
            logs_in_with_a_password_then_a_mailed_code,
            saves_its_profile_by_releasing_its_browser,
            attaches_the_receipt_after_a_restart_with_no_new_login,
            has_been_told_no_secret,
            has_left_no_secret_on_any_disk,
        );
    };
}

story_scenario!(an_agent_fetching_a_receipt if can_run_containers: on_containers);
story_scenario!(
    #[ignore = "Chromium is slow under emulation"]
    an_agent_fetching_a_receipt_in_a_vm: on_the_suites_driver
);

struct Story {
    host: Host,
    sites: Origin,
    model: Origin,
    _mail: Arc<MailServers>,
    chat: ChatIds,
}

impl Story {
    fn start(start_host: fn(&str) -> Host) -> Self {
        let mail = Arc::new(MailServers::start());
        let model = script::start();
        let inbox = mail.clone();
        let sites = start_sites(move || mail_codes(&inbox));

        let config = [
            mail.ca_line(),
            sites.serving(&HOSTS),
            mail.host_lines(),
            model.host_lines(&script::HOSTS),
        ];
        let host = start_host(&config.concat());
        host.set_secret("ANTHROPIC_API_KEY", script::HOSTS[0], MODEL_KEY);
        connect_mail(&host, MAIL_PASSWORD).ok();

        // The agent may not read mail itself, though the vault takes a code from it.
        let options = args("--preset assistant --allow * --tool mail=deny");
        let chat = agent(&host, "ada", &options).ids();
        Self {
            host,
            sites,
            model,
            _mail: mail,
            chat,
        }
    }

    fn chat(&self) -> Chat<'_> {
        self.chat.on(&self.host)
    }

    /// Has the model run these calls of `tools`, and returns what they print.
    #[track_caller]
    fn run_tools(&self, calls: &[&str]) -> String {
        self.chat().say(&message_to_run(calls)).answer()
    }
}

/// Delivers the shop's code, and a later one from another sender.
fn mail_codes(inbox: &MailServers) {
    let shops =
        format!("From: no-reply@mail.shop.test\nSubject: Sign in\n\nYour code is {CODE}.\n");
    let banks = "From: no-reply@bank.test\nSubject: Sign in\n\nYour code is 666666.\n";
    inbox.deliver("1", &shops);
    inbox.deliver("2", banks);
}

/// The message that has the model run these calls of `tools`, all in one command.
fn message_to_run(calls: &[&str]) -> String {
    let commands: Vec<String> = calls
        .iter()
        .map(|call| format!("tools {call} --wait 3600"))
        .collect();
    script::commands(&[&commands.join("; ")])
}

fn on_containers() -> Story {
    Story::start(host_on_containers)
}

fn on_the_suites_driver() -> Story {
    Story::start(Host::start)
}

fn leases_a_browser(story: &Story) {
    let lease = story.run_tools(&["cloud_browser_scheduler acquire --json"]);
    assert_has(&lease, r#""writable":true"#);
}

fn asks_to_visit_the_shop(story: &Story) {
    let chat = story.chat();
    let turn = chat.send(&message_to_run(&[
        "cloud_browser navigate shop.test/account",
    ]));

    let question = open_approval(&chat);
    assert_eq!(question["title"], "Let ada read shop.test?");
    chat.answer(&question, "act");

    assert_has(&chat.finish(turn).answer(), "https://shop.test/login");
}

fn asks_the_user_for_a_login_by_a_link_that_it_cannot_see(story: &Story) {
    let printed = story.run_tools(&[
        "vault fill",
        "vault request --url https://shop.test/login --reason 'For the receipt'",
    ]);

    assert_has(&printed, "no login that you may use is for that origin");
    assert_has(&printed, "has been sent a link");
    assert_lacks(&printed, "#/vault");
}

fn is_woken_when_the_user_has_entered_the_login(story: &Story) {
    let host = &story.host;
    let chat = story.chat();
    let link = vault_link_in(&chat);
    let (_, form) = send(host.request("GET", &link));
    assert_has(&form, r#""origin":"https://shop.test""#);

    // The link works only once.
    let login = json!({"fields": {"username": "ada@mail.test", "password": PASSWORD}});
    assert_eq!(send(host.request("POST", &link).json(&login)).0, 204);
    assert_eq!(send(host.request("POST", &link).json(&login)).0, 404);

    assert_has(&chat.woken_by("tool", 0).answer(), "has entered the login");
}

fn cannot_fill_the_login_on_a_lookalike_site(story: &Story) {
    story
        .host
        .run(&args("browser grant ada evil.test --act"))
        .ok();

    let printed = story.run_tools(&[
        "cloud_browser navigate shop.test.evil.test/login",
        "vault fill",
        "vault fill --item shop.test",
    ]);

    let refusal = "the form is at https://shop.test.evil.test, and no login";
    assert_eq!(printed.matches(refusal).count(), 2, "{printed}");
}

fn logs_in_with_a_password_then_a_mailed_code(story: &Story) {
    let printed = story.run_tools(&[
        "cloud_browser navigate shop.test/login",
        "vault fill",
        "vault fill --kind code",
        "cloud_browser read",
    ]);

    assert_has(&printed, "# Hello, Ada");
    assert_has(&printed, "Session: [hidden]");
    let expected = [
        format!("shop.test/login email=ada%40mail.test&password={PASSWORD}"),
        format!("shop.test/code otp={CODE}"),
    ];
    assert_eq!(posted(&story.sites), expected);
}

fn saves_its_profile_by_releasing_its_browser(story: &Story) {
    let printed = story.run_tools(&["cloud_browser_scheduler release"]);

    assert_has(&printed, "its profile is saved");
    assert!(browser_sandboxes(&story.host).is_empty());
}

fn attaches_the_receipt_after_a_restart_with_no_new_login(story: &Story) {
    story.host.restart();
    let snapshot = story.run_tools(&[
        "cloud_browser_scheduler acquire",
        "cloud_browser navigate shop.test/account",
        "cloud_browser snapshot",
    ]);

    let link = reference(&snapshot, "Receipt of order 1042");
    let download = format!("cloud_browser download --ref {link} --attach");
    let printed = story.run_tools(&[&download, "cloud_browser_scheduler release"]);

    assert_has(&printed, "It is in the chat.");
    let chat = story.chat();
    let attached = chat
        .find_event(|event| event["type"] == "agent_file")
        .unwrap();
    let file = &attached["file"];
    assert_has(file["name"].as_str().unwrap(), "receipt.txt");
    let path = format!("/files/{}", file["id"].as_str().unwrap());
    assert_eq!(send(chat.request("GET", &path)).1, RECEIPT);
    assert_eq!(posted(&story.sites).len(), 2);
}

/// The texts that would give a secret away. The code is looked for only as a whole value, since any
/// six digits are in many a disk by chance.
fn secrets() -> [String; 5] {
    [
        PASSWORD.to_owned(),
        COOKIE.to_owned(),
        format!("={CODE}"),
        format!(" {CODE}\n"),
        format!("\"{CODE}\""),
    ]
}

fn has_been_told_no_secret(story: &Story) {
    let requests = story.model.requests();
    let told_to_model: String = requests.into_iter().map(|request| request.body).collect();
    let chat_log = json!(story.chat().events()).to_string();
    let call_log = story.host.get("/api/v1/calls").to_string();

    for text in [told_to_model, chat_log, call_log] {
        assert_has(&text, "shop.test");
        for secret in secrets() {
            assert_lacks(&text, &secret);
        }
        let mut words = text.split(|letter: char| !letter.is_ascii_alphanumeric());
        assert!(!words.any(|word| word == CODE), "{text}");
    }
}

/// The regular files below a folder of the home, but for templates and what boots a machine.
fn files_that_change(folder: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in std::fs::read_dir(folder).unwrap().flatten() {
        let path = entry.path();
        let kind = entry.file_type().unwrap();
        let is_skipped = ["disks", "shapes", "boot"]
            .iter()
            .any(|name| path.ends_with(name));
        if kind.is_file() {
            files.push(path);
        } else if kind.is_dir() && !is_skipped {
            files.extend(files_that_change(&path));
        }
    }
    files
}

fn has_left_no_secret_on_any_disk(story: &Story) {
    let host = &story.host;
    story.chat().go_cold();
    let agents_folder = host.folder_of(&story.chat.sandbox);
    let secrets = secrets();
    let secrets = secrets.each_ref().map(String::as_str);

    let mut has_found_receipt = false;
    for file in files_that_change(&host.home) {
        // The server is still running, and may have removed the file.
        if !file.exists() {
            continue;
        }
        assert_eq!(
            found_on_disk(&file, secrets),
            [false; 5],
            "{}",
            file.display()
        );
        if file.starts_with(&agents_folder) {
            has_found_receipt |= found_on_disk(&file, [RECEIPT]) == [true];
        }
    }

    assert!(has_found_receipt, "the search has missed the agent's disk");
    let log = std::fs::read(host.home.join("server.log")).unwrap();
    assert!(
        contains_text(&log, "sleep"),
        "the server's log is not where it was searched"
    );
}
