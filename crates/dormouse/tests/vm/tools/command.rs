//! The `tools` command, its GraphQL, and the namespaces that are built in.

use axum::response::{IntoResponse, Redirect, Response};
use serde_json::{Value, json};

use super::{
    NotesServer, agent, call, connect_with_key, open_approval, run_tools, spawn_tools, task,
};
use crate::support::chat::{Chat, ChatIds};
use crate::support::host::Ran;
use crate::support::origin::{Origin, ReceivedRequest};
use crate::support::{Host, args, assert_has, assert_lacks, between, eventually, scenario};

scenario!(
    an_agent_with_tool_rules: start_boss =>
    is_shown_its_tools_by_who_may_run_them,
    is_shown_an_actions_options,
    cannot_call_a_denied_action,
    cannot_call_an_action_that_it_must_delegate,
    is_told_what_is_wrong_with_its_arguments,
    is_offered_the_name_that_it_misspelt,
    calls_a_remote_server,
    fetches_a_page_as_markdown,
    gets_a_long_page_in_a_file,
    is_not_redirected_to_where_it_may_not_go,
    sends_synthesised_speech_to_its_chat,
    writes_a_note_from_stdin,
    gets_the_result_of_a_call_approved_while_it_slept,
    gains_a_rule_from_an_answer_for_always,
    loses_that_rule_to_a_wider_denial,
    gets_a_task_agents_output_as_words_to_read,
    has_a_task_agent_that_may_call_what_it_delegates,
    has_a_task_agent_without_its_own_rights,
    cannot_be_impersonated_by_its_task_agent,
    has_a_task_agent_whose_rejected_call_is_not_made,
    has_task_agents_only_two_deep,
    stops_its_task_agents_with_their_sandboxes,
    passes_arguments_as_json,
    keeps_its_rules_in_its_chat_once_it_is_removed,
    is_not_needed_for_rules_on_the_shell_agent,
    is_not_needed_for_rules_on_a_plain_sandbox,
    has_every_call_in_the_log,
);

/// A chat with the agent `boss`, which may reach `site.test` and has the namespace `notes`.
struct Boss {
    host: Host,
    site: Origin,
    _notes: NotesServer,
    chat: ChatIds,
    /// The handle of the call that it has made without waiting.
    async_handle: String,
    /// The chat of its task agent, once that has been started.
    helper: Option<ChatIds>,
}

impl Boss {
    fn chat(&self) -> Chat<'_> {
        self.chat.on(&self.host)
    }

    fn helper(&self) -> Chat<'_> {
        self.helper.as_ref().unwrap().on(&self.host)
    }

    fn tools(&self, words: &[&str]) -> Ran {
        run_tools(&self.host, &self.chat.sandbox, words)
    }

    fn tools_json(&self, words: &[&str]) -> Value {
        let printed = self.tools(&[words, &["--json"]].concat()).ok();
        serde_json::from_str(&printed).unwrap()
    }

    fn helpers_tools(&self, words: &[&str]) -> Ran {
        run_tools(&self.host, &self.helper().sandbox, words)
    }

    /// The file of this name that has been sent to the chat.
    #[track_caller]
    fn file_in_chat(&self, name: &str) -> Value {
        let event = self
            .chat()
            .find_event(|event| event["file"]["name"] == name);
        event.expect("the file is in the chat")["file"].clone()
    }
}

/// Serves pages, redirects, and an API for speech.
fn serve_site(request: &ReceivedRequest) -> Response {
    match request.path.as_str() {
        "/page" => {
            let html: &[u8] = b"<h1>Caf\xe9</h1><script>x</script><a href=/long>More</a>";
            ([("content-type", "text/html; charset=latin1")], html).into_response()
        }
        "/long" => "line\n".repeat(20_000).into_response(),
        "/v1/audio/speech" => "RIFF....WAVEsound".into_response(),
        "/away" => Redirect::to("https://other.test/page").into_response(),
        _ => Redirect::to("http://tools.dormouse.internal/graphql").into_response(),
    }
}

fn start_boss() -> Boss {
    let site = Origin::start(serve_site);
    let notes = NotesServer::with_key();
    let hosts = site.serving(&["site.test", "other.test"]) + &notes.host_line();
    let host = Host::start(&format!("{hosts}[speech]\nurl = 'https://site.test/v1'"));
    connect_with_key(&host, "notes");

    let options = args(
        "--harness shell --allow site.test --memory \
         --tool notes.whoami=deny,main:notes.list_notes=deny",
    );
    let chat = agent(&host, "boss", &options).ids();
    Boss {
        host,
        site,
        _notes: notes,
        chat,
        async_handle: String::new(),
        helper: None,
    }
}

fn is_shown_its_tools_by_who_may_run_them(boss: &Boss) {
    let help = boss.tools(&["--help"]).ok();
    for (heading, actions) in [
        ("Executable:", "notes get_stuck, get_weather, send_note*"),
        ("Delegated:", "notes list_notes"),
        ("Unavailable:", "notes whoami"),
    ] {
        assert_has(between(&help, heading, "\n\n"), actions);
    }
}

fn is_shown_an_actions_options(boss: &Boss) {
    let help = boss.tools(&["help", "notes", "get_weather"]).ok();
    assert_has(&help, "--days NUMBER  (default: 1)");
}

fn cannot_call_a_denied_action(boss: &Boss) {
    boss.tools(&["notes", "whoami"]).fails("unavailable");
}

fn cannot_call_an_action_that_it_must_delegate(boss: &Boss) {
    boss.tools(&["notes", "list_notes"])
        .fails("only a task agent");
}

fn is_told_what_is_wrong_with_its_arguments(boss: &Boss) {
    let wrong = boss.tools(&["notes", "get-weather", "--days", "many"]);

    assert_has(&wrong.stderr, "missing properties 'city'");
    assert_has(&wrong.stderr, "want integer");
    assert_has(
        &wrong.stderr,
        "example: tools notes get_weather --city CITY",
    );
    assert_eq!(wrong.code, 2);
}

fn is_offered_the_name_that_it_misspelt(boss: &Boss) {
    boss.tools(&["wb", "fetch"]).fails("did you mean `web`");
}

fn calls_a_remote_server(boss: &Boss) {
    let weather = boss.tools_json(&["notes", "get_weather", "Oslo"]);
    assert_has(&weather.to_string(), "Oslo");
}

fn fetches_a_page_as_markdown(boss: &Boss) {
    let page = boss
        .tools(&args("web fetch --url https://site.test/page"))
        .ok();
    assert_eq!(page, "# Café\n\n[More](https://site.test/long)");
}

fn gets_a_long_page_in_a_file(boss: &Boss) {
    let shortened = boss.tools(&["web", "fetch", "site.test/long"]).ok();

    // The output ends with a note in brackets, whose last word is the file's path.
    let last_word = shortened.rsplit(' ').next().unwrap();
    let path = last_word.trim_end_matches(']');
    assert_eq!(boss.chat().sh(&format!("wc -l <{path}")), "20000");
}

fn is_not_redirected_to_where_it_may_not_go(boss: &Boss) {
    boss.tools(&args("web fetch https://site.test/inward"))
        .fails("403");
    boss.tools(&args("web fetch https://site.test/away"))
        .fails("may not reach other.test");

    for request in boss.site.requests() {
        assert_lacks(&request.headers, "other.test");
    }
}

fn sends_synthesised_speech_to_its_chat(boss: &Boss) {
    let speech = boss.tools_json(&["speak", "say", "--text", "Hello"]);
    let path = speech["files"][0].as_str().unwrap();

    boss.tools(&["notify", "send", "--text", "Listen", "--file", path])
        .ok();

    assert_eq!(boss.file_in_chat("speech.wav")["size"], 17);
}

fn writes_a_note_from_stdin(boss: &Boss) {
    let sandbox = &boss.chat.sandbox;
    let write = format!("exec {sandbox} -- tools memory write knowledge/facts/tea.md --text -");
    boss.host.pipe(&args(&write), b"Likes oolong").ok();

    assert_eq!(
        boss.tools_json(&["memory", "search", "oolong"])[0]["id"],
        "tea"
    );
}

fn gets_the_result_of_a_call_approved_while_it_slept(boss: &mut Boss) {
    let add = [
        "schedule",
        "add",
        "--cron",
        "0 0 29 2 *",
        "--text",
        "true",
        "--once",
    ];
    let schedule = boss.tools_json(&add);
    let schedule_id = schedule["id"].as_str().unwrap();

    let waiting = boss.tools(&["schedule", "remove", schedule_id, "--async", "--json"]);
    assert_eq!(waiting.code, 75);
    assert_eq!(boss.tools_json(&["async", "list"])[0]["status"], "asking");
    let pending: Value = serde_json::from_str(&waiting.stdout).unwrap();
    boss.async_handle = pending["handle"].as_str().unwrap().to_owned();

    let chat = boss.chat();
    boss.host.run(&["sleep", &chat.sandbox]).ok();
    let detail = format!("id: {schedule_id}");
    let asked = eventually("the call's approval", || {
        chat.find_event(|event| event["detail"] == detail)
    });
    chat.answer(&asked, "allow_always");

    assert_eq!(
        boss.tools(&["async", "wait", &boss.async_handle]).ok(),
        "Removed."
    );
}

fn gains_a_rule_from_an_answer_for_always(boss: &Boss) {
    let agent = boss.host.get("/api/v1/agents/boss");
    assert_eq!(agent["tools"]["main:schedule.remove"], "allow");
}

fn loses_that_rule_to_a_wider_denial(boss: &Boss) {
    boss.host.run(&["tool", "deny", "boss", "schedule"]).ok();
    boss.tools(&["schedule", "remove", "x"]).fails("denied");
}

fn gets_a_task_agents_output_as_words_to_read(boss: &mut Boss) {
    boss.tools(&["agent_message", "start", "helper", "echo touch /tmp/gained"])
        .ok();
    boss.helper = Some(task(&boss.host, "helper").ids());

    let chat = boss.chat();
    eventually("its report", || {
        chat.find_event(|event| event["text"] == "the agent helper says: touch /tmp/gained")
    });
    // As a message, the report would have been run by the shell.
    assert!(chat.sent_by("agent").is_empty());
}

fn has_a_task_agent_that_may_call_what_it_delegates(boss: &Boss) {
    boss.helpers_tools(&["notes", "list_notes"]).ok();
}

fn has_a_task_agent_without_its_own_rights(boss: &Boss) {
    boss.helpers_tools(&["notify", "send", "Hi"])
        .fails("only the main agent");
    boss.helpers_tools(&["async", "wait", &boss.async_handle])
        .fails("you have no call");
    boss.helpers_tools(&["agent_message", "stop", "main"])
        .fails("no task agent named");
}

fn cannot_be_impersonated_by_its_task_agent(boss: &Boss) {
    let key = boss.host.key();
    let main_sandbox = &boss.chat.sandbox;
    let post_as_main = |body: Value| {
        boss.helper().sh(&format!(
            "curl -s -H 'X-API-Key: {key}' -H 'E2b-Sandbox-Id: {main_sandbox}' -d '{body}' \
             http://tools.dormouse.internal/graphql"
        ))
    };
    let query = r#"mutation{toolExecute(path:"notify.send",arguments:{text:"Hi"}){status}}"#;

    let by_headers = post_as_main(json!({"query": query}));
    assert_has(&by_headers, r#""status":"denied""#);
    let by_role = post_as_main(json!({"query": query, "role": "main"}));
    assert_has(&by_role, "unknown field `role`");
}

fn has_a_task_agent_whose_rejected_call_is_not_made(boss: &Boss) {
    let helper = boss.helper();
    let send_note = ["notes", "send_note", "--to", "Bo", "--text", "Hi\nto: Eve"];
    let calling = spawn_tools(&boss.host, &helper.sandbox, &send_note);

    // A line of the text cannot pass for another argument.
    let asked = open_approval(&helper);
    assert_eq!(asked["detail"], "text:\n  | Hi\n  | to: Eve\nto: Bo");
    helper.answer(&asked, "reject");

    Ran::of(calling).fails("rejected");
    assert_lacks(&call(&boss.host, &["notes", "list_notes"]).ok(), "Bo");
}

fn has_task_agents_only_two_deep(boss: &Boss) {
    let start_a_third = "tools agent_message start deepest true";
    boss.helpers_tools(&["agent_message", "start", "deeper", start_a_third])
        .ok();

    let turn = task(&boss.host, "deeper").woken_by("agent", 0);
    assert_has(&turn.text(), "go 2 deep");
}

fn stops_its_task_agents_with_their_sandboxes(boss: &Boss) {
    boss.tools(&["agent_message", "stop", "helper"]).ok();
    assert_eq!(boss.host.json(&["ls"]).as_array().unwrap().len(), 1);
}

fn passes_arguments_as_json(boss: &Boss) {
    let script = r#"echo hi >a.txt
        echo '{"text": "Both", "file": ["a.txt"]}' | tools notify send --args -"#;
    boss.chat().sh(script);

    boss.file_in_chat("a.txt");
}

fn keeps_its_rules_in_its_chat_once_it_is_removed(boss: &Boss) {
    boss.host.run(&["agent", "rm", "boss"]).ok();
    boss.tools(&["schedule", "list"]).fails("denied");
}

fn is_not_needed_for_rules_on_the_shell_agent(Boss { host, .. }: &Boss) {
    host.run(&["tool", "deny", "shell", "notes"]).ok();
    assert_eq!(
        host.json(&["agent", "ls"])[0]["tools"],
        json!({"notes": "deny"})
    );
}

fn is_not_needed_for_rules_on_a_plain_sandbox(Boss { host, .. }: &Boss) {
    assert_lacks(&host.run(&args("run -- tools --help")).ok(), "notes");

    let with_rule = args("run --tool notes.get_weather=allow -- tools notes get_weather Oslo");
    host.run(&with_rule).ok();
}

fn has_every_call_in_the_log(boss: &Boss) {
    let log = boss.host.json(&["tool", "log", "-n", "1000"]);
    let calls = log.as_array().unwrap();
    for (path, status, role) in [
        ("notify.send", "denied", "task"),
        ("web.fetch", "done", "main"),
        ("notes.get_weather", "invalid", "main"),
    ] {
        let is_logged = calls
            .iter()
            .any(|call| call["path"] == path && call["status"] == status && call["role"] == role);
        assert!(is_logged, "{path} in {log:#}");
    }
}

scenario!(
    the_graphql_endpoint: start_server =>
    lists_tools_with_their_schemas,
    answers_introspection,
    makes_a_call_with_a_key_only_once,
    remembers_that_key_through_a_crash,
    refuses_a_variable_that_is_copied_without_bound,
    refuses_that_key_for_another_tool,
    refuses_a_query_past_its_limits,
);

const GRAPHQL: &str = "/api/v1/graphql";

struct Endpoint {
    host: Host,
    /// The response to the first call with the idempotency key `k`.
    first_write: Value,
}

impl Endpoint {
    fn ask(&self, query: &str) -> Value {
        let (_, response) = self.host.api("POST", GRAPHQL, json!({"query": query}));
        response
    }

    /// Writes the note `a.md`, always with the idempotency key `k`.
    fn write_note(&self, text: &str) -> Value {
        let call =
            format!(r#"path:"memory.write",key:"k",arguments:{{path:"a.md",text:"{text}"}}"#);
        self.ask(&format!(
            "mutation{{toolExecute({call}){{id status result}}}}"
        ))
    }
}

fn start_server() -> Endpoint {
    Endpoint {
        host: Host::start(""),
        first_write: Value::Null,
    }
}

fn lists_tools_with_their_schemas(endpoint: &Endpoint) {
    let listed = endpoint.ask(r#"{tools(path:"web"){path access schema}}"#);
    assert_eq!(
        listed["data"]["tools"][0]["schema"]["required"],
        json!(["url"])
    );
}

fn answers_introspection(endpoint: &Endpoint) {
    let schema = endpoint.ask("{__schema{mutationType{fields{name}}}}");
    assert_has(&schema.to_string(), "toolExecute");
}

fn makes_a_call_with_a_key_only_once(endpoint: &mut Endpoint) {
    let first = endpoint.write_note("one");

    assert_eq!(first["data"]["toolExecute"]["status"], "done");
    assert_eq!(endpoint.write_note("two"), first);
    endpoint.first_write = first;
}

fn remembers_that_key_through_a_crash(endpoint: &Endpoint) {
    endpoint.host.crash_server();
    endpoint.host.up();

    assert_eq!(endpoint.write_note("three"), endpoint.first_write);
    assert_eq!(call(&endpoint.host, &["memory", "read", "a"]).ok(), "one");
}

fn refuses_a_variable_that_is_copied_without_bound(endpoint: &Endpoint) {
    let copies = "$a ".repeat(4000);
    let request = json!({
        "query": format!("mutation($a:String!){{toolExecute(argv:[{copies}]){{id}}}}"),
        "variables": {"a": "a".repeat(1 << 20)},
    });
    assert_eq!(endpoint.host.api("POST", GRAPHQL, request).0, 400);
}

fn refuses_that_key_for_another_tool(endpoint: &Endpoint) {
    let response = endpoint.ask(r#"mutation{toolExecute(path:"account.show",key:"k"){id}}"#);
    assert_has(&response.to_string(), "another tool");
}

fn nested_query(depth: usize) -> String {
    let opening = "ofType{".repeat(depth);
    let closing = "}".repeat(depth);
    format!("{{__schema{{types{{{opening}name{closing}}}}}}}")
}

/// A query in which each of 30 fragments uses the next one twice.
fn doubling_fragments() -> String {
    let mut query = String::from("{...f0}");
    for this in 0..30 {
        let next = this + 1;
        query += &format!("fragment f{this} on Query{{...f{next} ...f{next}}}");
    }
    query
}

fn refuses_a_query_past_its_limits(endpoint: &Endpoint) {
    let aliases: String = (0..10)
        .map(|number| format!("a{number}:tools{{path}}"))
        .collect();
    for (query, cause) in [
        (nested_query(20), "too deep"),
        (nested_query(1500), "too deep"),
        (doubling_fragments(), "fragments"),
        (format!("{{{aliases}}}"), "too complex"),
        (" ".repeat(20_000), "16 KiB"),
    ] {
        assert_has(&endpoint.ask(&query).to_string(), cause);
    }
}
