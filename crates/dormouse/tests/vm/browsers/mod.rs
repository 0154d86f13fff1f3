//! Leased browsers and the vault, with real Chromium against the pages in `fixtures/sites`.

mod actions;
mod agent;
mod filling;
mod leases;
mod misbehaving;
mod permissions;
mod sites;
mod story;
mod vault;

use self::agent::Agent;
use self::sites::{HOSTS, PASSWORD, posted, start_sites};
use crate::containers::contained_with;
use crate::support::browser::run_playwright;
use crate::support::chat::{Chat, ChatIds, Turn};
use crate::support::origin::Origin;
use crate::support::{Host, args, between, can_run_containers, eventually, scenario};

/// Starts a server on containers that has the browser's template, since Chromium is too slow in an
/// emulated VM. Ask [`can_run_containers`] first.
fn host_on_containers(config: &str) -> Host {
    contained_with(&["base", "browser"], config).expect("root can run containers")
}

/// The fixture of most of the browser's tests: a server, the sites, and a chat with one agent.
struct Browsing {
    host: Host,
    sites: Origin,
    chat: ChatIds,
}

impl Browsing {
    /// Creates an agent that may reach these hosts. It has no grant and no lease yet.
    fn with_agent(name: &str, allowed_hosts: &[&str]) -> Self {
        let sites = start_sites(|| ());
        let host = host_on_containers(&sites.serving(&HOSTS));
        let chat = Agent::create(&host, name, allowed_hosts).chat.ids();
        Self { host, sites, chat }
    }

    /// Creates the agent `trusted`, which may do anything anywhere and has a lease.
    fn trusted() -> Self {
        let browsing = Self::with_agent("trusted", &["*", "shop.test:80"]);
        browsing
            .host
            .run(&args("browser grant trusted * --act"))
            .ok();
        browsing.agent().acquire(&[]);
        browsing
    }

    fn agent(&self) -> Agent<'_> {
        Agent {
            chat: self.chat.on(&self.host),
        }
    }
}

/// The reference of the last element with this name in a page's snapshot.
#[track_caller]
fn reference(snapshot: &str, name: &str) -> String {
    let Some((_, rest)) = snapshot.rsplit_once(&format!("\"{name}\" [")) else {
        panic!("no {name} in {snapshot}");
    };
    rest.split(']').next().unwrap().into()
}

/// Waits until the chat is sent a link for entering a secret, and returns the API's path for it.
fn vault_link_in(chat: &Chat) -> String {
    eventually("a link", || {
        let notices = Turn(chat.events()).notices();
        if !notices.contains("/#/vault/") {
            return None;
        }
        let token = between(&notices, "/#/vault/", ")");
        Some(format!("/api/v1/vault/links/{token}"))
    })
}

/// The ids of the sandboxes in which browsers run.
fn browser_sandboxes(host: &Host) -> Vec<String> {
    let listed = host.json(&["ls"]);
    let sandboxes = listed.as_array().unwrap();
    sandboxes
        .iter()
        .filter(|sandbox| sandbox["template"] == "browser")
        .map(|sandbox| sandbox["id"].as_str().unwrap().into())
        .collect()
}

scenario!(
    the_app_with_a_browser if can_run_containers: play_browser_spec =>
    takes_a_login_for_the_agent_to_fill,
    lets_its_user_take_over_the_page,
    has_a_card_filled_once_it_is_approved,
);

/// Runs the app's tests of the browser, and returns the forms that the sites have been sent.
fn play_browser_spec() -> Forms {
    let sites = start_sites(|| ());
    let host = host_on_containers(&sites.serving(&HOSTS));
    run_playwright("browser", &host, &[("PASSWORD", PASSWORD)]);
    Forms {
        posted: posted(&sites),
        _host: host,
    }
}

struct Forms {
    posted: Vec<String>,
    /// The host is kept so that it prints its server's log if a check fails.
    _host: Host,
}

fn takes_a_login_for_the_agent_to_fill(forms: &Forms) {
    let login = format!("shop.test/login email=ada%40mail.test&password={PASSWORD}");
    assert_eq!(forms.posted[0], login);
}

fn lets_its_user_take_over_the_page(forms: &Forms) {
    let solved = "shop.test/seen answer=a+sleepy+m%C3%BCs&did=scroll&slider=9";
    assert!(forms.posted[1].starts_with(solved), "{:?}", forms.posted);
}

fn has_a_card_filled_once_it_is_approved(forms: &Forms) {
    let card = "pay.test/seen a=4242424242424242&expMonth=3&y=29&cvv=737";
    assert_eq!(forms.posted[2], card);
}
