//! Leased browsers and the vault, with real Chromium against the pages in `fixtures/sites`.

mod actions;
mod filling;
mod leases;
mod story;
mod vault;

use std::sync::Arc;

use axum::http::StatusCode;
use axum::response::{Html, IntoResponse, Response};
use serde_json::Value;

use crate::containers::contained_with;
use crate::support::chat::Chat;
use crate::support::host::Ran;
use crate::support::origin::{Origin, Seen};
use crate::support::sdk::in_repository;
use crate::support::{Host, eventually};

const HOSTS: [&str; 5] = [
    "shop.test",
    "pay.test",
    "other.test",
    "shop.test.evil.test",
    "id.test",
];
const PASSWORD: &str = "Tr0ub4dor-horse";
const CODE: &str = "902114";
const COOKIE: &str = "a1f09c7e55d24b3c";
const RECEIPT: &str = "Order 1042: one teapot, 12.50\n";

/// `shop.test` has one account. `mail` is called when its code is due.
fn sites(mail: impl Fn() + Send + Sync + 'static) -> Origin {
    let mail = Arc::new(mail);
    let page = |name: &str| match std::fs::read_to_string(in_repository(&format!(
        "crates/dormouse/tests/vm/fixtures/sites{name}.html"
    ))) {
        Ok(html) => {
            Html(format!("<!doctype html>{}", html.replace("COOKIE", COOKIE))).into_response()
        }
        Err(_) => (StatusCode::NOT_FOUND, Html("No such page")).into_response(),
    };
    let to = |place: &'static str| (StatusCode::SEE_OTHER, [("location", place)]);
    Origin::start(move |request| -> Response {
        match (
            &*request.path,
            request.headers.contains(&format!("session={COOKIE}")),
        ) {
            ("/login", _)
                if request.body == format!("email=ada%40mail.test&password={PASSWORD}") =>
            {
                mail();
                to("/code").into_response()
            }
            ("/code", _) if request.body == format!("otp={CODE}") => (
                [("set-cookie", format!("session={COOKIE}; HttpOnly; Secure"))],
                to("/account"),
            )
                .into_response(),
            ("/account" | "/receipt", false) => to("/login").into_response(),
            ("/receipt", true) => (
                [(
                    "content-disposition",
                    "attachment; filename=\"../receipt.txt\"",
                )],
                RECEIPT,
            )
                .into_response(),
            ("/large", _) => {
                ([("content-disposition", "attachment")], vec![0; 26 << 20]).into_response()
            }
            ("/away", _) => to("https://other.test/second").into_response(),
            ("/captcha", _) => ([("set-cookie", "visited=yes")], page("/captcha")).into_response(),
            ("/export", _) => to("https://pay.test/statement").into_response(),
            ("/statement", _) => {
                ([("content-disposition", "attachment")], "Balance").into_response()
            }
            ("/seen", _) if request.body.starts_with("answer") => {
                Html("Thank you for a sleepy m&uuml;s").into_response()
            }
            ("/seen", _) => Html("Thank you").into_response(),
            (path, _) => page(path),
        }
    })
}

/// What has been posted, each after its host and path.
fn posted(sites: &Origin) -> Vec<String> {
    let line = |request: Seen| {
        let host = request
            .headers
            .lines()
            .find_map(|line| line.strip_prefix("host: "))?;
        (!request.body.is_empty()).then(|| format!("{host}{} {}", request.path, request.body))
    };
    sites.seen().into_iter().filter_map(line).collect()
}

fn start() -> Option<(Host, Origin)> {
    let sites = sites(|| ());
    Some((
        contained_with(&["base", "browser"], &sites.serving(&HOSTS))?,
        sites,
    ))
}

/// A chat's sandbox, in which `tools` is run as its agent would.
struct Agent<'a>(Chat<'a>);

impl<'a> Agent<'a> {
    fn new(host: &'a Host, name: &str, allow: &[&str]) -> Self {
        let allow = allow.iter().flat_map(|host| ["--allow", host]);
        Self(crate::tools::agent(
            host,
            name,
            &["--harness", "shell"]
                .into_iter()
                .chain(allow)
                .collect::<Vec<_>>(),
        ))
    }

    /// It may do anything anywhere, and has a lease.
    fn trusted(host: &'a Host) -> Self {
        let agent = Self::new(host, "trusted", &["*", "shop.test:80"]);
        host.run(&["browser", "grant", "trusted", "*", "--act"])
            .ok();
        agent.acquire(&[]);
        agent
    }

    fn spawn(&self, words: &[&str]) -> std::process::Child {
        self.0.host.spawn(
            &[
                &["exec", &self.0.sandbox, "--", "tools"],
                words,
                &["--wait", "600"],
            ]
            .concat(),
        )
    }

    fn run(&self, words: &[&str]) -> Ran {
        Ran::of(self.spawn(words))
    }

    /// Runs it while the user answers one question, which is returned too.
    fn answered(&self, words: &[&str], option: &str) -> (Ran, Value) {
        let mut running = self.spawn(words);
        let ask = || {
            self.0
                .host
                .api("GET", &format!("/api/v1/chats/{}", self.0.id), Value::Null)
                .1["approvals"]
                .get(0)
                .cloned()
        };
        let asked = eventually("a question", || {
            ask()
                .map(Some)
                .or(running.try_wait().unwrap().map(|_| None))
        });
        let Some(asked) = asked else {
            panic!("{words:?} has asked nothing: {:?}", Ran::of(running))
        };
        assert_eq!(self.0.answer(&asked, option).0 / 100, 2);
        (Ran::of(running), asked)
    }

    fn json(&self, words: &[&str]) -> Value {
        serde_json::from_str(&self.run(&[words, &["--json"]].concat()).ok()).unwrap()
    }

    fn acquire(&self, options: &[&str]) -> Value {
        self.json(&[&["cloud_browser_scheduler", "acquire"], options].concat())
    }

    fn browse(&self, words: &[&str]) -> Ran {
        self.run(&[&["cloud_browser"], words].concat())
    }

    fn fill(&self, options: &[&str]) -> Ran {
        self.run(&[&["vault", "fill"], options].concat())
    }

    fn find(&self, name: &str) -> String {
        reference(&self.browse(&["snapshot"]).ok(), name)
    }

    /// The file that an action saves.
    fn file(&self, words: &[&str]) -> Vec<u8> {
        let saved = self.json(&[&["cloud_browser"], words].concat())["files"][0]
            .as_str()
            .unwrap()
            .to_owned();
        self.0
            .host
            .run(&["cp", &format!("{}:{saved}", self.0.sandbox), "saved"])
            .ok();
        std::fs::read(self.0.host.folder.join("saved")).unwrap()
    }
}

/// That of the last line with this name.
fn reference(snapshot: &str, name: &str) -> String {
    let (_, rest) = snapshot
        .rsplit_once(&format!("\"{name}\" ["))
        .unwrap_or_else(|| panic!("no {name} in {snapshot}"));
    rest.split(']').next().unwrap().into()
}

/// The route of the link that the chat is sent after its first `earlier` ones.
fn link_in(chat: &Chat, earlier: usize) -> String {
    eventually("a link", || {
        let events = chat.events();
        let mut texts = events
            .iter()
            .filter(|event| event["type"] == "notice")
            .filter_map(|event| event["text"].as_str()?.split_once("/#/vault/"));
        Some(format!(
            "/api/v1/vault/links/{}",
            texts.nth(earlier)?.1.split(')').next()?
        ))
    })
}

fn browser_sandboxes(host: &Host) -> Vec<String> {
    let all = host.json(&["ls"]);
    let browsers = all
        .as_array()
        .unwrap()
        .iter()
        .filter(|sandbox| sandbox["template"] == "browser");
    browsers
        .map(|sandbox| sandbox["id"].as_str().unwrap().into())
        .collect()
}

#[test]
fn the_app_takes_a_login_shows_a_card_and_takes_over_a_browser() {
    let Some((host, sites)) = start() else { return };
    crate::support::browser::play("browser", &host, &[("PASSWORD", PASSWORD)]);
    let posted = posted(&sites);
    assert_eq!(
        posted[0],
        format!("shop.test/login email=ada%40mail.test&password={PASSWORD}")
    );
    assert!(
        posted[1].starts_with("shop.test/seen answer=a+sleepy+m%C3%BCs&did=scroll&slider=9"),
        "{posted:?}"
    );
    assert_eq!(
        posted[2],
        "pay.test/seen a=4242424242424242&expMonth=3&y=29&cvv=737"
    );
}
