//! A connection that is refused in a chat becomes a request to the chat's owner.

use serde_json::{Value, json};

use super::outside::World;
use crate::support::chat::{Chat, ChatIds};
use crate::support::{Host, args, assert_has, scenario};

scenario!(
    a_refused_host: start_chat =>
    is_asked_about_once_for_repeated_requests,
    is_still_asked_about_after_a_crash,
    takes_only_the_first_answer,
    is_reached_for_one_turn_when_allowed_once,
    keeps_a_lasting_answer_in_the_chats_next_sandbox,
    is_not_asked_about_if_its_address_is_private,
    joins_the_agents_rules_when_always_allowed,
    is_explained_by_the_cli_for_a_single_message,
    is_not_granted_by_a_line_that_does_not_name_it,
    is_granted_by_a_line_that_names_it,
);

/// An agent may reach only port 443 of its hosts, so this is refused although it has `raw.test`.
const GREET_PORT_25: &str = "head -n 1 </dev/tcp/raw.test/25";

struct Worker {
    world: World,
    chat: ChatIds,
    /// The chat's first request for approval, once it has been made.
    first_request: Value,
}

impl Worker {
    fn host(&self) -> &Host {
        &self.world.host
    }

    fn chat(&self) -> Chat<'_> {
        self.chat.on(self.host())
    }

    /// Has the agent fetch a site twice and be refused, and returns the one request for approval.
    #[track_caller]
    fn be_refused(&self, site: &str) -> Value {
        let turn = self
            .chat()
            .say(&format!("curl -sS https://{site}/ https://{site}/"));
        assert_has(&turn.answer(), &format!("--allow {site}"));

        let requests = turn.events_of("approval_requested");
        assert_eq!(requests.len(), 1, "{requests:#?}");
        assert_eq!(requests[0]["rule"], site);
        requests[0].clone()
    }

    fn open_approvals(&self) -> usize {
        self.chat().describe()["approvals"]
            .as_array()
            .unwrap()
            .len()
    }
}

fn start_chat() -> Worker {
    let world = World::start();
    let create = args("agent create worker --harness shell --approve auto --allow raw.test");
    world.host.run(&create).ok();
    let chat = Chat::new(&world.host, "worker").ids();
    Worker {
        world,
        chat,
        first_request: Value::Null,
    }
}

fn is_asked_about_once_for_repeated_requests(worker: &mut Worker) {
    worker.first_request = worker.be_refused("other.test");
}

fn is_still_asked_about_after_a_crash(worker: &Worker) {
    worker.host().crash_server();
    worker.host().up();
    assert_eq!(worker.open_approvals(), 1);
}

fn takes_only_the_first_answer(worker: &Worker) {
    let chat = worker.chat();
    assert_eq!(chat.answer(&worker.first_request, "allow").0, 204);
    assert_eq!(chat.answer(&worker.first_request, "always").0, 409);
}

fn is_reached_for_one_turn_when_allowed_once(worker: &Worker) {
    let chat = worker.chat();
    // A turn that does not use the grant does not use it up.
    chat.say("true").answer();

    let turn = chat.say("curl -sS https://other.test/; curl -sS https://other.test/");
    assert_eq!(turn.answer(), "hellohello");
}

fn keeps_a_lasting_answer_in_the_chats_next_sandbox(worker: &Worker) {
    let host = worker.host();
    let chat = worker.chat();
    let request = worker.be_refused("other.test");
    assert_eq!(chat.answer(&request, "allow_always").0, 204);
    let request = worker.be_refused("denied.test");
    assert_eq!(chat.answer(&request, "reject_always").0, 204);

    for _sandbox in ["the first", "its replacement"] {
        let turn = chat.say("curl -sS https://other.test/ https://denied.test/");
        assert_has(&turn.answer(), "hellodormouse: the rule");

        let chats = host.json(&["chats", "ls"]);
        host.run(&["rm", chats[0]["sandbox"].as_str().unwrap()])
            .ok();
    }
}

fn is_not_asked_about_if_its_address_is_private(worker: &Worker) {
    let turn = worker.chat().say("curl -sS http://192.168.0.1/");
    assert_has(&turn.answer(), "private address");
    assert_eq!(worker.open_approvals(), 0);
}

fn joins_the_agents_rules_when_always_allowed(worker: &Worker) {
    let agent = worker.host().get("/api/v1/agents/worker");
    assert_eq!(agent["allow"], json!(["raw.test", "other.test"]));
}

fn is_explained_by_the_cli_for_a_single_message(worker: &Worker) {
    let ran = worker
        .host()
        .pipe(&["chat", "worker", "-m", GREET_PORT_25], b"y\n");

    let hint = "raw.test:25 was refused; to allow it, run: dormouse chats answer";
    assert_has(&ran.stderr, hint);
    assert_has(&ran.ok(), "may not reach raw.test:25");
}

fn is_not_granted_by_a_line_that_does_not_name_it(worker: &Worker) {
    let ran = worker.host().pipe(&["chat", "worker"], b"y\n1\n");

    assert_has(&ran.stderr, "`/once raw.test:25`");
    assert_eq!(worker.open_approvals(), 1);
}

fn is_granted_by_a_line_that_names_it(worker: &Worker) {
    let typed = format!("/once raw.test:25\n{GREET_PORT_25}\n");
    let ran = worker.host().pipe(&["chat", "worker"], typed.as_bytes());
    assert_eq!(ran.ok(), "hello");
}

#[test]
fn an_end_users_always_allow_stays_in_their_chat() {
    let world = World::start();
    let host = &world.host;
    host.run(&args("agent create worker --harness shell")).ok();
    let adas = Chat::of_end_user(host, "worker", "ada");
    let refused = adas.say("curl -sS https://other.test/");
    let request = refused.events_of("approval_requested")[0];

    assert_eq!(adas.answer(request, "always").0, 204);

    assert_eq!(adas.say("curl -sS https://other.test/").answer(), "hello");
    assert_eq!(host.get("/api/v1/agents/worker")["allow"], json!([]));
    let bos = Chat::of_end_user(host, "worker", "bo");
    let policy = host.get(&format!("/api/v1/sandboxes/{}/policy", bos.sandbox));
    assert_eq!(policy["allow"], json!([]));
}
