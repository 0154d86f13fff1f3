//! MCP servers, remote and local.

use std::process::Child;

use serde_json::{Value, json};

use super::{NotesServer, agent, call, connect_with_key, open_approval, run_tools, spawn_tools};
use crate::support::chat::{Chat, ChatIds};
use crate::support::host::{Ran, send};
use crate::support::{
    Host, RUNTIME, args, assert_has, assert_lacks, contains_text, in_containers, scenario,
};

fn host_for(server: &NotesServer) -> Host {
    Host::start(&format!("[gateway.hosts]\n{}", server.host_line()))
}

scenario!(
    a_server_with_oauth: start_oauth_server =>
    is_connected_by_a_link_that_works_once,
    cannot_show_its_token_in_a_result,
    has_its_expired_token_renewed,
    is_given_up_on_at_its_timeout,
    gets_no_call_twice_after_a_crash,
    is_not_offered_to_another_user,
    is_not_offered_to_an_end_user,
    must_be_connected_again_once_its_token_is_revoked,
    loses_its_permissions_at_a_new_login,
    leaves_no_readable_key_if_it_cannot_be_reached,
    needs_https,
    cannot_take_the_name_of_a_built_in_namespace,
    may_take_the_name_desktop,
    needs_a_client_id_if_it_registers_none,
);

struct OauthServer {
    host: Host,
    server: NotesServer,
    /// Stands in for the user's browser, and follows no redirect.
    browser: reqwest::Client,
}

impl OauthServer {
    /// The address at which the test itself reaches a URL of `mcp.test`.
    fn on_loopback(&self, url: &str) -> String {
        url.replace(
            "https://mcp.test",
            &format!("http://127.0.0.1:{}", self.server.port),
        )
    }

    /// Runs a command that prints a link for logging in, and follows that link as the user would.
    #[track_caller]
    fn log_in_after(&self, command: &str) {
        let link = self.host.run(&args(command)).ok();
        let request = self
            .browser
            .get(self.on_loopback(&link))
            .header("host", "mcp.test");
        let redirect = RUNTIME.block_on(request.send()).unwrap();
        let callback = redirect.headers()["location"].to_str().unwrap();

        let (_, page) = send(self.browser.get(callback));
        assert_has(&page, " is connected");
        let (status_of_replay, _) = send(self.browser.get(callback));
        assert_eq!(status_of_replay, 404);
    }

    /// Has the server `expire` or `revoke` the tokens that it has issued.
    fn spoil_tokens(&self, how: &str) {
        let url = self.on_loopback(&format!("https://mcp.test/test/{how}"));
        send(self.browser.post(url));
    }
}

fn start_oauth_server() -> OauthServer {
    let server = NotesServer::with_oauth();
    let browser = reqwest::Client::builder()
        .no_proxy()
        .redirect(reqwest::redirect::Policy::none())
        .build()
        .unwrap();
    OauthServer {
        host: host_for(&server),
        server,
        browser,
    }
}

fn is_connected_by_a_link_that_works_once(oauth: &OauthServer) {
    oauth.log_in_after("tool add notes --url https://mcp.test/mcp --timeout 3s");
}

fn cannot_show_its_token_in_a_result(OauthServer { host, .. }: &OauthServer) {
    assert_has(&call(host, &["notes", "whoami"]).ok(), "[secret]");
}

fn has_its_expired_token_renewed(oauth: &OauthServer) {
    oauth.spoil_tokens("expire");
    call(&oauth.host, &args("notes send_note --to Ada --text once")).ok();
}

fn is_given_up_on_at_its_timeout(OauthServer { host, .. }: &OauthServer) {
    call(host, &["notes", "get_stuck"]).fails("no answer in 3 s");
}

fn gets_no_call_twice_after_a_crash(OauthServer { host, .. }: &OauthServer) {
    host.crash_server();
    host.up();

    let notes = call(host, &["notes", "list_notes"]).ok();
    assert_eq!(notes.matches("once").count(), 1);
}

fn is_not_offered_to_another_user(OauthServer { host, .. }: &OauthServer) {
    let key = host.run(&["user", "add", "other"]).ok();
    let mut as_other = host.command(&["tool", "call", "notes", "whoami"]);
    as_other.env("DORMOUSE_KEY", key);

    Ran::of_command(&mut as_other).fails("no namespace");
}

fn is_not_offered_to_an_end_user(OauthServer { host, .. }: &OauthServer) {
    let query = json!({"query": r#"mutation{toolExecute(path:"notes.whoami"){status}}"#});

    let (_, response) = host.api_for("ada", "POST", "/api/v1/graphql", query);

    assert_has(&response.to_string(), "no namespace");
}

fn must_be_connected_again_once_its_token_is_revoked(oauth: &OauthServer) {
    oauth.spoil_tokens("revoke");
    call(&oauth.host, &["notes", "whoami"]).fails("must connect `notes` again");
}

fn loses_its_permissions_at_a_new_login(oauth: &OauthServer) {
    let host = &oauth.host;
    host.run(&args("tool allow shell notes.send_note")).ok();

    oauth.log_in_after("tool connect notes");

    // The second login may have been to another account.
    let agents = host.json(&["agent", "ls"]);
    assert_eq!(agents[0]["tools"]["notes.send_note"], Value::Null);
    call(host, &["notes", "whoami"]).ok();
}

fn leaves_no_readable_key_if_it_cannot_be_reached(OauthServer { host, .. }: &OauthServer) {
    let key = "key-in-the-clear";
    let add = args("tool add keyed --url https://nowhere.test/mcp --key");
    host.pipe(&add, key.as_bytes()).fails("mapped_only");

    for file in ["dormouse.db", "dormouse.db-wal"] {
        let bytes = std::fs::read(host.home.join(file)).unwrap();
        assert!(!contains_text(&bytes, key), "{file}");
    }
}

fn needs_https(OauthServer { host, .. }: &OauthServer) {
    host.run(&args("tool add plain --url http://mcp.test/mcp"))
        .fails("not an https URL");
}

fn cannot_take_the_name_of_a_built_in_namespace(OauthServer { host, .. }: &OauthServer) {
    host.run(&args("tool add web --url https://mcp.test/mcp"))
        .fails("built in");
}

fn may_take_the_name_desktop(oauth: &OauthServer) {
    call(&oauth.host, &["desktop", "windows"]).fails("`desktop` template");

    oauth.log_in_after("tool add desktop --url https://mcp.test/mcp");

    call(&oauth.host, &["desktop", "whoami"]).ok();
}

fn needs_a_client_id_if_it_registers_none(OauthServer { host, .. }: &OauthServer) {
    host.run(&["tool", "add", "slack"])
        .fails("needs a client's id");
}

scenario!(
    a_connection: connect_notes =>
    is_called_by_a_rule_or_an_approval,
    takes_its_permissions_along_when_it_is_removed,
    closes_its_open_approvals_when_it_is_replaced,
    withholds_a_code_only_if_it_is_for_mail,
    serves_each_chat_of_a_shared_sandbox_by_the_stricter_rules,
);

/// The namespace `notes`, a chat with the agent `clerk`, and the sandbox `plain`, which has no
/// agent and may call all of `notes`.
struct Connection {
    host: Host,
    _server: NotesServer,
    chat: ChatIds,
}

impl Connection {
    fn chat(&self) -> Chat<'_> {
        self.chat.on(&self.host)
    }

    fn spawn_send_note(&self, sandbox: &str, text: &str) -> Child {
        let words = ["notes", "send_note", "--to", "Bo", "--text", text];
        spawn_tools(&self.host, sandbox, &words)
    }
}

fn connect_notes() -> Connection {
    let server = NotesServer::with_key();
    let host = host_for(&server);
    connect_with_key(&host, "notes");
    let chat = agent(
        &host,
        "clerk",
        &args("--harness shell --tool notes.whoami=deny"),
    )
    .ids();
    host.run(&["create", "plain", "--tool", "notes=allow"]).ok();
    Connection {
        host,
        _server: server,
        chat,
    }
}

fn is_called_by_a_rule_or_an_approval(connection: &Connection) {
    Ran::of(connection.spawn_send_note("plain", "by a rule")).ok();

    let chat = connection.chat();
    let calling = connection.spawn_send_note(&chat.sandbox, "approved");
    chat.answer(&open_approval(&chat), "allow_always");
    Ran::of(calling).ok();
}

fn takes_its_permissions_along_when_it_is_removed(connection: &Connection) {
    let host = &connection.host;
    host.run(&["tool", "rm", "notes"]).ok();
    connect_with_key(host, "notes");

    let clerk = host.get("/api/v1/agents/clerk");
    assert_eq!(clerk["tools"], json!({"notes.whoami": "deny"}));
    Ran::of(connection.spawn_send_note("plain", "unasked")).fails("no namespace");
}

fn closes_its_open_approvals_when_it_is_replaced(connection: &Connection) {
    let host = &connection.host;
    let chat = connection.chat();
    let calling = connection.spawn_send_note(&chat.sandbox, "unasked");
    let asked = open_approval(&chat);

    connect_with_key(host, "notes");

    assert_eq!(chat.answer(&asked, "allow_always").0, 409);
    Ran::of(calling).fails("disconnected or replaced");
    assert_lacks(&call(host, &["notes", "list_notes"]).ok(), "unasked");
}

fn withholds_a_code_only_if_it_is_for_mail(connection: &Connection) {
    let host = &connection.host;
    let chat = connection.chat();
    let text = "Your verification code is 902114";
    call(host, &["notes", "send_note", "--to", "Bo", "--text", text]).ok();
    connect_with_key(host, "gmail");

    // The agent gets the code from a server that is not for mail, and the owner from any.
    let from_notes = run_tools(host, &chat.sandbox, &["notes", "list_notes"]);
    assert_has(&from_notes.ok(), "902114");
    assert_has(&call(host, &["gmail", "list_notes"]).ok(), "902114");

    let from_mail = spawn_tools(host, &chat.sandbox, &["gmail", "list_notes"]);
    let withheld = open_approval(&chat);
    assert_has(withheld["detail"].as_str().unwrap(), "list_notes");
    chat.answer(&withheld, "reject");
    Ran::of(from_mail).fails("has not allowed");
}

fn serves_each_chat_of_a_shared_sandbox_by_the_stricter_rules(connection: &Connection) {
    let host = &connection.host;
    let clerk = connection.chat();
    host.run(&args(
        "agent create intern --harness shell --tool notes=deny",
    ))
    .ok();
    let move_in = json!({"sandbox": clerk.sandbox});
    let (_, created) = host.api("POST", "/api/v1/agents/intern/chats", move_in);
    let intern = Chat::find(host, created["id"].as_str().unwrap());

    // The files make the two turns overlap.
    let interns_turn =
        intern.send("until [ -e go ]; do sleep 0.1; done; tools account show; touch shown");
    let clerks_turn = clerk.say(
        "touch go; until [ -e shown ]; do sleep 0.1; done; \
         tools account show; tools notes list_notes",
    );

    assert_has(&intern.finish(interns_turn).text(), &intern.id);
    assert_has(&clerks_turn.text(), &clerk.id);
    assert_has(&clerks_turn.text(), "another chat that shares this sandbox");
}

scenario!(
    a_local_server: write_fragile_server =>
    is_reported_if_it_cannot_start,
    is_kept_as_a_snapshot_when_it_is_removed,
    keeps_its_state_between_calls,
    lives_through_a_sleep,
    is_replaced_when_it_crashes_or_hangs,
    keeps_its_data_though_its_successor_never_ran,
);

fn write_fragile_server() -> Host {
    let host = Host::start("");
    host.make_folder("files");
    host.write("files/main.py", include_str!("../fixtures/fragile_mcp.py"));
    host
}

/// Calls the action that says how often the server's process has had that call.
#[track_caller]
fn count(host: &Host) -> String {
    call(host, &["fragile", "count"]).ok()
}

fn is_reported_if_it_cannot_start(host: &Host) {
    host.run(&args("tool add broken -- no-such-program"))
        .fails("command not found");
}

fn is_kept_as_a_snapshot_when_it_is_removed(host: &Host) {
    let removed = host.run(&["tool", "rm", "broken"]);
    assert_has(&removed.stderr, "kept in the snapshot `tool-broken-");
    removed.ok();
}

fn keeps_its_state_between_calls(host: &Host) {
    host.run(&args(
        "tool add fragile --timeout 10s --dir files -- python3 server/main.py",
    ))
    .ok();

    assert_eq!(count(host), "1");
    assert_eq!(count(host), "2");
}

fn lives_through_a_sleep(host: &Host) {
    host.run(&["sleep", "tool-fragile"]).ok();

    // A container loses its processes when it sleeps, so there the server is started again.
    let expected = if in_containers() { "1" } else { "3" };
    assert_eq!(count(host), expected);
}

fn is_replaced_when_it_crashes_or_hangs(host: &Host) {
    for (action, cause) in [
        ("crash", "exit status 1: it fell over"),
        ("hang", "no answer in 10 s"),
    ] {
        let ran = call(host, &["fragile", action]);

        assert_eq!(ran.code, 70, "{ran:?}");
        assert_has(&ran.stderr, cause);
        assert_eq!(count(host), "1");
    }
    assert_eq!(host.sh_in("tool-fragile", "pgrep -c python3"), "1");
}

fn keeps_its_data_though_its_successor_never_ran(host: &Host) {
    host.sh_in("tool-fragile", "echo rows >server/data");
    let successor = json!({"command": ["true"]});
    assert_eq!(
        host.api("PUT", "/api/v1/connections/fragile", successor).0,
        201
    );

    host.run(&["tool", "rm", "fragile"]).ok();

    assert_eq!(host.json(&["ls"]), json!([]));
    let listed = host.json(&["snapshot", "ls"]);
    let snapshots = listed.as_array().unwrap();
    let kept = snapshots
        .iter()
        .filter_map(|snapshot| snapshot["name"].as_str())
        .find(|name| name.starts_with("tool-fragile-"))
        .unwrap();
    host.run(&["create", "old", "-t", kept]).ok();
    assert_eq!(host.sh_in("old", "cat server/data"), "rows");
}
