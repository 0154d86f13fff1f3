//! The `tools` command, its GraphQL, and the namespaces that are built in.

use axum::response::IntoResponse;
use serde_json::{Value, json};

use super::{agent, call, open_approval, remote_server, task};
use crate::support::host::Ran;
use crate::support::origin::Origin;
use crate::support::{Host, assert_has, eventually};

fn tools(host: &Host, sandbox: &str, words: &[&str]) -> Ran {
    host.run(&[&["exec", sandbox, "--", "tools"], words].concat())
}

fn site() -> Origin {
    Origin::start(|request| match &*request.path {
        "/page" => (
            [("content-type", "text/html; charset=latin1")],
            &b"<h1>Caf\xe9</h1><script>x</script><a href=/long>More</a>"[..],
        )
            .into_response(),
        "/long" => "line\n".repeat(20_000).into_response(),
        "/v1/audio/speech" => "RIFF....WAVEsound".into_response(),
        path => axum::response::Redirect::to(if path == "/away" {
            "https://other.test/page"
        } else {
            "http://tools.dormouse.internal/graphql"
        })
        .into_response(),
    })
}

#[test]
fn a_sandbox_calls_tools_by_its_role_and_its_rules() {
    let (site, (_server, _, mapped)) = (site(), remote_server("key"));
    let host = Host::start(&format!(
        "{}{mapped}[speech]\nurl = 'https://site.test/v1'",
        site.serving(&["site.test", "other.test"])
    ));
    host.pipe(
        &[
            "tool",
            "add",
            "notes",
            "--url",
            "https://mcp.test/mcp",
            "--key",
        ],
        b"mcp-key-123456\n",
    )
    .ok();
    let chat = agent(
        &host,
        "boss",
        &[
            "--harness",
            "shell",
            "--allow",
            "site.test",
            "--memory",
            "--tool",
            "notes.whoami=deny,main:notes.list_notes=deny",
        ],
    );
    let run = |words: &[&str]| tools(&host, &chat.sandbox, words);
    let json = |words: &[&str]| {
        serde_json::from_str::<Value>(&run(&[words, &["--json"]].concat()).ok()).unwrap()
    };

    let help = run(&["--help"]).ok();
    let [executable, delegated, unavailable] =
        ["Executable:", "Delegated:", "Unavailable:"].map(|heading| {
            help.split(heading)
                .nth(1)
                .unwrap()
                .split("\n\n")
                .next()
                .unwrap()
        });
    assert_has(executable, "notes get_stuck, get_weather, send_note*");
    assert_has(delegated, "notes list_notes");
    assert_has(unavailable, "notes whoami");
    assert_has(
        &run(&["help", "notes", "get_weather"]).ok(),
        "--days NUMBER  (default: 1)",
    );
    run(&["notes", "whoami"]).fails("unavailable");
    run(&["notes", "list_notes"]).fails("only a task agent");
    let wrong = run(&["notes", "get-weather", "--days", "many"]);
    [
        "missing properties 'city'",
        "want integer",
        "example: tools notes get_weather --city CITY",
    ]
    .iter()
    .for_each(|part| assert_has(&wrong.stderr, part));
    assert_eq!(wrong.code, 2);
    run(&["wb", "fetch"]).fails("did you mean `web`");
    assert_has(&json(&["notes", "get_weather", "Oslo"]).to_string(), "Oslo");

    assert_eq!(
        run(&["web", "fetch", "--url", "https://site.test/page"]).ok(),
        "# Café\n\n[More](https://site.test/long)"
    );
    let long = run(&["web", "fetch", "site.test/long"]).ok();
    assert_eq!(
        chat.sh(&format!(
            "wc -l <{}",
            long.rsplit(' ').next().unwrap().trim_end_matches(']')
        )),
        "20000"
    );
    run(&["web", "fetch", "https://site.test/inward"]).fails("403");
    run(&["web", "fetch", "https://site.test/away"]).fails("may not reach other.test");
    assert!(
        site.seen()
            .iter()
            .all(|seen| !seen.headers.contains("other.test"))
    );

    let sound = json(&["speak", "say", "--text", "Hello"])["files"][0]
        .as_str()
        .unwrap()
        .to_owned();
    run(&["notify", "send", "--text", "Listen", "--file", &sound]).ok();
    assert!(
        chat.events()
            .iter()
            .any(|event| event["file"]["name"] == "speech.wav" && event["file"]["size"] == 17)
    );
    host.pipe(
        &[
            "exec",
            &chat.sandbox,
            "--",
            "tools",
            "memory",
            "write",
            "knowledge/facts/tea.md",
            "--text",
            "-",
        ],
        b"Likes oolong",
    )
    .ok();
    assert_eq!(json(&["memory", "search", "oolong"])[0]["id"], "tea");
    let schedule = json(&[
        "schedule",
        "add",
        "--cron",
        "0 0 29 2 *",
        "--text",
        "true",
        "--once",
    ])["id"]
        .as_str()
        .unwrap()
        .to_owned();

    // A call that waits for its approval outlasts a sleep, and an answer for always is a rule.
    let waiting = run(&["schedule", "remove", &schedule, "--async", "--json"]);
    let handle = serde_json::from_str::<Value>(&waiting.stdout).unwrap()["handle"]
        .as_str()
        .unwrap()
        .to_owned();
    assert_eq!(
        (waiting.code, &json(&["async", "list"])[0]["status"]),
        (75, &json!("asking"))
    );
    host.run(&["sleep", &chat.sandbox]).ok();
    let asked = eventually("the call's approval", || {
        chat.events()
            .into_iter()
            .find(|event| event["detail"] == format!("id: {schedule}"))
    });
    chat.answer(&asked, "allow_always");
    assert_eq!(run(&["async", "wait", &handle]).ok(), "Removed.");
    assert_eq!(
        host.api("GET", "/api/v1/agents/boss", Value::Null).1["tools"]["main:schedule.remove"],
        "allow"
    );
    host.run(&["tool", "deny", "boss", "schedule"]).ok();
    run(&["schedule", "remove", "x"]).fails("denied");

    // Its output comes back as words to read, and never as a command to run.
    run(&["agent_message", "start", "helper", "echo touch /tmp/gained"]).ok();
    let helper = task(&host, "helper");
    eventually("its report", || {
        chat.events()
            .into_iter()
            .find(|event| event["text"] == "the agent helper says: touch /tmp/gained")
    });
    assert!(chat.sent_by("agent").is_empty());
    let as_task = |words: &[&str]| tools(&host, &helper.sandbox, words);
    as_task(&["notes", "list_notes"]).ok();
    as_task(&["notify", "send", "Hi"]).fails("only the main agent");
    as_task(&["async", "wait", &handle]).fails("you have no call");
    as_task(&["agent_message", "stop", "main"]).fails("no task agent named");
    let by_hand = |body: serde_json::Value| {
        helper.sh(&format!(
            "curl -s -H 'X-API-Key: {}' -H 'E2b-Sandbox-Id: {}' -d '{body}' http://tools.dormouse.internal/graphql",
            host.key(),
            chat.sandbox
        ))
    };
    let query = "mutation{toolExecute(path:\"notify.send\",arguments:{text:\"Hi\"}){status}}";
    assert_has(&by_hand(json!({"query": query})), r#""status":"denied""#);
    assert_has(
        &by_hand(json!({"query": query, "role": "main"})),
        "unknown field `role`",
    );
    let rejected = host.spawn(&[
        "exec",
        &helper.sandbox,
        "--",
        "tools",
        "notes",
        "send_note",
        "--to",
        "Bo",
        "--text",
        "Hi\nto: Eve",
    ]);
    assert_eq!(
        open_approval(&helper)["detail"],
        "text:\n  | Hi\n  | to: Eve\nto: Bo"
    );
    helper.answer(&open_approval(&helper), "reject");
    Ran::of(rejected).fails("rejected");
    assert!(!call(&host, &["notes", "list_notes"]).ok().contains("Bo"));

    as_task(&[
        "agent_message",
        "start",
        "deeper",
        "tools agent_message start deepest true",
    ])
    .ok();
    assert_has(
        &task(&host, "deeper").woken_by("agent", 0).text(),
        "go 2 deep",
    );
    run(&["agent_message", "stop", "helper"]).ok();
    assert_eq!(host.json(&["ls"]).as_array().unwrap().len(), 1);

    chat.sh(r#"echo hi >a.txt; echo '{"text": "Both", "file": ["a.txt"]}' | tools notify send --args -"#);
    assert!(
        chat.events()
            .iter()
            .any(|event| event["file"]["name"] == "a.txt")
    );
    host.run(&["agent", "rm", "boss"]).ok();
    run(&["schedule", "list"]).fails("denied");
    host.run(&["tool", "deny", "shell", "notes"]).ok();
    assert_eq!(
        host.json(&["agent", "ls"])[0]["tools"],
        json!({"notes": "deny"})
    );

    assert!(
        !host
            .run(&["run", "--", "tools", "--help"])
            .ok()
            .contains("notes")
    );
    host.run(&[
        "run",
        "--tool",
        "notes.get_weather=allow",
        "--",
        "tools",
        "notes",
        "get_weather",
        "Oslo",
    ])
    .ok();
    let log = host.json(&["tool", "log", "-n", "1000"]);
    let logged = |path: &str, status: &str, role: &str| {
        log.as_array()
            .unwrap()
            .iter()
            .any(|call| [&call["path"], &call["status"], &call["role"]] == [path, status, role])
    };
    assert!(
        logged("notify.send", "denied", "task")
            && logged("web.fetch", "done", "main")
            && logged("notes.get_weather", "invalid", "main"),
        "{log:#}"
    );
}

#[test]
fn graphql_has_limits_and_a_key_makes_a_call_once() {
    let host = Host::start("");
    let ask = |query: &str| host.api("POST", "/api/v1/graphql", json!({"query": query}));
    let listed = ask("{tools(path:\"web\"){path access schema}}").1;
    assert_eq!(
        listed["data"]["tools"][0]["schema"]["required"],
        json!(["url"])
    );
    assert_has(
        &ask("{__schema{mutationType{fields{name}}}}").1.to_string(),
        "toolExecute",
    );

    let write = |text: &str| {
        ask(&format!("mutation{{toolExecute(path:\"memory.write\",key:\"k\",arguments:{{path:\"a.md\",text:\"{text}\"}}){{id status result}}}}")).1
    };
    let first = write("one");
    assert_eq!(
        (&first["data"]["toolExecute"]["status"], &write("two")),
        (&json!("done"), &first)
    );
    host.crash_server();
    host.up();
    assert_eq!(
        (write("three"), call(&host, &["memory", "read", "a"]).ok()),
        (first, "one".into())
    );

    let copies = format!(
        "mutation($a:String!){{toolExecute(argv:[{}]){{id}}}}",
        "$a ".repeat(4000)
    );
    assert_eq!(
        host.api(
            "POST",
            "/api/v1/graphql",
            json!({"query": copies, "variables": {"a": "a".repeat(1 << 20)}})
        )
        .0,
        400
    );
    assert_has(
        &ask("mutation{toolExecute(path:\"account.show\",key:\"k\"){id}}")
            .1
            .to_string(),
        "another tool",
    );

    let nested = |depth| {
        format!(
            "{{__schema{{types{{{}name{}}}}}}}",
            "ofType{".repeat(depth),
            "}".repeat(depth)
        )
    };
    let bomb: String = (0..30)
        .map(|at| format!("fragment f{at} on Query{{...f{0} ...f{0}}}", at + 1))
        .collect();
    let aliases: String = (0..10).map(|at| format!("a{at}:tools{{path}}")).collect();
    for (query, cause) in [
        (nested(20), "too deep"),
        (nested(1500), "too deep"),
        (format!("{{...f0}}{bomb}"), "fragments"),
        (format!("{{{aliases}}}"), "too complex"),
        (" ".repeat(20_000), "16 KiB"),
    ] {
        assert_has(&ask(&query).1.to_string(), cause);
    }
}
