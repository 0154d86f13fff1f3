//! Who may call what, and the shape of the API.

use axum::response::IntoResponse;
use serde_json::{Value, json};

use crate::support::chat::Chat;
use crate::support::host::{Ran, driver, send};
use crate::support::images::Layer;
use crate::support::origin::Origin;
use crate::support::{Host, assert_has};

/// What another user's key gets, for every route. Paths name the operator's own things.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Access {
    Anyone,
    /// It works, and shows nothing of the operator's.
    AnyUser,
    Owner,
    /// It is about the caller's own memory, tools or end user, whatever it names.
    Own,
    /// It wants the state of a sign-in that is under way, or a link's token.
    State,
    Operator,
    Token,
    /// It wants a cookie, a pairing code or a signature, for which no key stands in.
    Device,
}

const ROUTES: &[(&str, Access)] = &[
    ("GET /health", Access::Anyone),
    ("GET /api/v1/openapi.json", Access::AnyUser),
    ("GET /api/v1/status", Access::AnyUser),
    ("POST /api/v1/shutdown", Access::Operator),
    ("GET /api/v1/users", Access::Operator),
    ("POST /api/v1/users", Access::Operator),
    ("POST /api/v1/users/{name}/key", Access::Operator),
    ("GET /api/v1/harnesses", Access::Operator),
    ("PUT /api/v1/harnesses/{name}", Access::Operator),
    ("DELETE /api/v1/harnesses/{name}", Access::Operator),
    ("POST /api/v1/harnesses/{name}/install", Access::Operator),
    ("GET /v2/templates", Access::AnyUser),
    ("DELETE /templates/{name}", Access::Operator),
    ("GET /v2/templates/{name}", Access::Owner),
    ("GET /templates/aliases/{name}", Access::AnyUser),
    ("PUT /templates/aliases/{name}", Access::AnyUser),
    ("POST /templates/tags", Access::Owner),
    ("DELETE /templates/tags", Access::Owner),
    ("GET /templates/{name}/tags", Access::Owner),
    ("POST /v3/templates", Access::AnyUser),
    ("GET /templates/{name}/files/{hash}", Access::Owner),
    ("PUT /api/v1/uploads/{upload}", Access::Device),
    ("POST /v2/templates/{name}/builds/{build}", Access::Owner),
    ("GET /templates/{name}/builds/{build}/status", Access::Owner),
    ("GET /templates/{name}/builds", Access::Owner),
    ("POST /api/v1/templates/{name}/cancel", Access::Owner),
    ("POST /api/v1/templates/{name}/build", Access::Operator),
    ("GET /api/v1/kernel", Access::Operator),
    ("DELETE /api/v1/kernel", Access::Operator),
    ("POST /api/v1/kernel/build", Access::Operator),
    ("POST /api/v1/models/{id}/predict", Access::Owner),
    ("GET /api/v1/models/{id}/model", Access::Owner),
    ("PUT /api/v1/models/{id}/model", Access::Owner),
    ("GET /api/v1/sandboxes/{id}/desktop", Access::Owner),
    ("GET /v2/sandboxes", Access::AnyUser),
    ("POST /v2/sandboxes", Access::AnyUser),
    ("POST /sandboxes", Access::AnyUser),
    ("GET /sandboxes/{id}", Access::Owner),
    ("DELETE /sandboxes/{id}", Access::Owner),
    ("POST /sandboxes/{id}/connect", Access::Owner),
    ("POST /v2/sandboxes/{id}/connect", Access::Owner),
    ("POST /sandboxes/{id}/pause", Access::Owner),
    ("POST /sandboxes/{id}/timeout", Access::Owner),
    ("PUT /sandboxes/{id}/paused-retention", Access::Owner),
    ("GET /api/v1/sandboxes/{id}/console", Access::Owner),
    ("POST /sandboxes/{id}/fork", Access::Owner),
    ("POST /sandboxes/{id}/snapshots", Access::Owner),
    ("GET /snapshots", Access::AnyUser),
    ("GET /sandboxes/{id}/metrics", Access::Owner),
    ("GET /api/v1/sandboxes/{id}/holds", Access::Owner),
    ("POST /api/v1/sandboxes/{id}/holds", Access::Owner),
    ("DELETE /api/v1/sandboxes/{id}/holds/{hold}", Access::Owner),
    ("GET /api/v1/sandboxes/{id}/policy", Access::Owner),
    ("PUT /api/v1/sandboxes/{id}/policy", Access::Owner),
    ("PATCH /api/v1/sandboxes/{id}/policy", Access::Owner),
    ("PUT /sandboxes/{id}/network", Access::Owner),
    ("GET /api/v1/sandboxes/{id}/egress", Access::Owner),
    ("POST /api/v1/sandboxes/{id}/previews", Access::Owner),
    ("GET /api/v1/sandboxes/{id}/previews", Access::Owner),
    (
        "DELETE /api/v1/sandboxes/{id}/previews/links/{link}",
        Access::Owner,
    ),
    (
        "DELETE /api/v1/sandboxes/{id}/previews/{port}",
        Access::Owner,
    ),
    ("GET /api/v1/sandboxes/{id}/ports/{port}", Access::Owner),
    ("GET /api/v1/groups", Access::AnyUser),
    ("GET /metrics", Access::Operator),
    ("GET /secrets", Access::AnyUser),
    ("POST /secrets", Access::AnyUser),
    ("GET /secrets/{id}", Access::Owner),
    ("POST /secrets/{id}", Access::Owner),
    ("DELETE /secrets/{id}", Access::Owner),
    ("GET /api/v1/agents", Access::AnyUser),
    ("POST /api/v1/agents", Access::AnyUser),
    ("GET /api/v1/agents/{name}", Access::Owner),
    ("DELETE /api/v1/agents/{name}", Access::Owner),
    ("POST /api/v1/agents/{name}/chats", Access::Owner),
    ("GET /api/v1/chats", Access::AnyUser),
    ("GET /api/v1/chats/{id}", Access::Owner),
    ("DELETE /api/v1/chats/{id}", Access::Owner),
    ("GET /api/v1/chats/{id}/events", Access::Owner),
    ("POST /api/v1/chats/{id}/messages", Access::Owner),
    ("POST /api/v1/chats/{id}/cancel", Access::Owner),
    (
        "POST /api/v1/chats/{id}/approvals/{approval}",
        Access::Owner,
    ),
    ("PUT /api/v1/agents/{name}", Access::Owner),
    ("PATCH /api/v1/chats/{id}", Access::Owner),
    ("POST /api/v1/chats/{id}/files", Access::Owner),
    ("GET /api/v1/chats/{id}/files/{file}", Access::Owner),
    ("GET /api/v1/sandboxes/{id}/file", Access::Owner),
    ("PUT /api/v1/sandboxes/{id}/file", Access::Owner),
    ("GET /api/v1/sandboxes/{id}/folder", Access::Owner),
    ("GET /api/v1/sandboxes/{id}/terminal", Access::Owner),
    ("GET /api/v1/inbox", Access::AnyUser),
    ("GET /api/v1/session", Access::AnyUser),
    ("POST /api/v1/pairings", Access::AnyUser),
    ("GET /api/v1/devices", Access::AnyUser),
    ("POST /api/v1/devices", Access::Device),
    ("DELETE /api/v1/devices/{id}", Access::Owner),
    ("PUT /api/v1/session/push", Access::Device),
    ("POST /api/v1/session/push", Access::Device),
    ("DELETE /api/v1/session/push", Access::Device),
    ("POST /api/v1/session/presence", Access::Device),
    ("GET /api/v1/quota", Access::AnyUser),
    ("PUT /api/v1/users/{name}/quota", Access::Operator),
    ("DELETE /api/v1/users/{name}/quota", Access::Operator),
    ("GET /api/v1/backup", Access::Operator),
    ("POST /api/v1/clean", Access::Operator),
    ("POST /api/v1/reload", Access::Operator),
    ("GET /api/v1/forges", Access::AnyUser),
    ("POST /api/v1/forges", Access::AnyUser),
    ("DELETE /api/v1/forges/{name}", Access::Owner),
    ("GET /api/v1/forges/{name}/repositories", Access::Owner),
    (
        "GET /api/v1/forges/{name}/repositories/{owner}/{repository}",
        Access::Owner,
    ),
    (
        "PUT /api/v1/forges/{name}/repositories/{owner}/{repository}/setup",
        Access::Owner,
    ),
    ("GET /api/v1/chats/{id}/changes", Access::Owner),
    ("POST /api/v1/chats/{id}/pull", Access::Owner),
    ("POST /api/v1/chats/{id}/schedules", Access::Owner),
    ("GET /api/v1/schedules", Access::AnyUser),
    ("POST /api/v1/schedules/{id}/resume", Access::Owner),
    ("DELETE /api/v1/schedules/{id}", Access::Owner),
    ("POST /api/v1/chats/{id}/webhooks", Access::Owner),
    ("GET /api/v1/webhooks", Access::AnyUser),
    ("DELETE /api/v1/webhooks/{id}", Access::Owner),
    ("POST /hooks/{id}", Access::Device),
    ("GET /api/v1/memory", Access::Own),
    ("PATCH /api/v1/memory", Access::Own),
    ("GET /api/v1/memory/check", Access::Own),
    ("POST /api/v1/memory/import", Access::Own),
    ("POST /api/v1/memory/compact", Access::Own),
    ("POST /api/v1/memory/reindex", Access::Own),
    ("POST /api/v1/memory/mirror", Access::Own),
    ("POST /api/v1/memory/restore", Access::Own),
    ("POST /api/v1/memory/forget", Access::Own),
    ("GET /api/v1/memory/unsaved", Access::Own),
    ("GET /api/v1/memory/unsaved/{id}/file", Access::Own),
    ("POST /api/v1/memory/unsaved/{id}/restore", Access::Own),
    ("DELETE /api/v1/memory/unsaved/{id}", Access::Own),
    ("GET /api/v1/memory/observations", Access::Own),
    ("GET /api/v1/memory/search", Access::Own),
    ("GET /api/v1/memory/folder", Access::Own),
    ("GET /api/v1/memory/note", Access::Own),
    ("PUT /api/v1/memory/note", Access::Own),
    ("DELETE /api/v1/memory/note", Access::Own),
    ("GET /api/v1/memory/file", Access::Own),
    ("POST /api/v1/memory/promote", Access::Own),
    ("GET /api/v1/memory/commits", Access::Own),
    ("GET /api/v1/memory/commits/{commit}", Access::Own),
    ("POST /api/v1/memory/commits/{commit}/undo", Access::Own),
    ("GET /api/v1/memory.git/info/refs", Access::Own),
    ("POST /api/v1/memory.git/{service}", Access::Own),
    ("GET /api/v1/end-users", Access::AnyUser),
    ("GET /api/v1/end-users/{id}/export", Access::Owner),
    ("DELETE /api/v1/end-users/{id}", Access::Own),
    ("POST /api/v1/graphql", Access::Own),
    ("GET /api/v1/calls", Access::AnyUser),
    ("GET /api/v1/agents/{name}/tools", Access::Owner),
    ("PATCH /api/v1/agents/{name}/tools", Access::Owner),
    ("GET /api/v1/offers", Access::AnyUser),
    ("GET /api/v1/connections", Access::AnyUser),
    ("PUT /api/v1/connections/{name}", Access::AnyUser),
    ("DELETE /api/v1/connections/{name}", Access::Owner),
    ("POST /api/v1/connections/{name}/connect", Access::Owner),
    ("GET /api/v1/browser/leases", Access::AnyUser),
    ("POST /api/v1/browser/leases", Access::AnyUser),
    ("DELETE /api/v1/browser/leases/{lease}", Access::Owner),
    ("GET /api/v1/browser/leases/{lease}/live", Access::Owner),
    ("GET /api/v1/browser/profiles", Access::AnyUser),
    ("DELETE /api/v1/browser/profiles/{profile}", Access::Owner),
    ("GET /api/v1/browser/grants", Access::AnyUser),
    ("PUT /api/v1/browser/grants", Access::Owner),
    ("GET /api/v1/browser/guidance", Access::AnyUser),
    ("DELETE /api/v1/browser/guidance/{site}", Access::Owner),
    ("GET /api/v1/vault/items", Access::AnyUser),
    ("POST /api/v1/vault/items", Access::AnyUser),
    ("PATCH /api/v1/vault/items/{item}", Access::Owner),
    ("DELETE /api/v1/vault/items/{item}", Access::Owner),
    ("POST /api/v1/vault/import", Access::AnyUser),
    ("GET /api/v1/vault/links/{token}", Access::State),
    ("POST /api/v1/vault/links/{token}", Access::State),
    ("GET /oauth/callback", Access::State),
    ("GET /api/v1/skills", Access::AnyUser),
    ("POST /api/v1/skills", Access::AnyUser),
    ("DELETE /api/v1/skills/{name}", Access::Owner),
    ("GET /files", Access::Token),
    ("POST /files", Access::Token),
    ("POST /process.Process/Start", Access::Token),
    ("POST /process.Process/Connect", Access::Token),
    ("POST /process.Process/List", Access::Token),
    ("POST /process.Process/SendInput", Access::Token),
    ("POST /process.Process/CloseStdin", Access::Token),
    ("POST /process.Process/SendSignal", Access::Token),
    ("POST /process.Process/Update", Access::Token),
    ("POST /process.Process/Acknowledge", Access::Token),
    ("POST /process.Process/StreamInput", Access::Token),
    ("GET /envs", Access::Token),
    ("POST /filesystem.Filesystem/Stat", Access::Token),
    ("POST /filesystem.Filesystem/MakeDir", Access::Token),
    ("POST /filesystem.Filesystem/Move", Access::Token),
    ("POST /filesystem.Filesystem/Remove", Access::Token),
    ("POST /filesystem.Filesystem/ListDir", Access::Token),
    ("POST /filesystem.Filesystem/WatchDir", Access::Token),
    ("POST /filesystem.Filesystem/CreateWatcher", Access::Token),
    (
        "POST /filesystem.Filesystem/GetWatcherEvents",
        Access::Token,
    ),
    ("POST /filesystem.Filesystem/RemoveWatcher", Access::Token),
];

#[test]
fn every_route_refuses_a_stranger_and_hides_one_user_from_another() {
    let forge =
        Origin::start(|_| axum::Json(json!({"id": 1, "login": "private-agent"})).into_response());
    let host = Host::start(&forge.serving(&["git.test"]));
    host.pipe(&["forge", "connect", "git.test"], b"token").ok();
    host.pipe(
        &["secret", "set", "PRIVATE_KEY", "--host", "api.test"],
        b"value",
    )
    .ok();
    host.run(&["agent", "create", "private-agent", "--harness", "shell"])
        .ok();
    let (chat, secret) = (
        Chat::new(&host, "private-agent"),
        host.json(&["secret", "ls"])[0]["secretID"]
            .as_str()
            .unwrap()
            .to_owned(),
    );
    let (_, device) = host.api(
        "POST",
        "/api/v1/devices",
        json!({"token": host.json(&["pair"])["code"], "name": "private-agent"}),
    );
    let device = device["id"].as_str().unwrap().to_owned();
    let schedule = host
        .run(&["schedule", "add", &chat.id, "0 0 29 2 *", "-m", "true"])
        .ok();
    let webhook = host.json(&["webhook", "add", &chat.id, "-m", "true"])["id"]
        .as_str()
        .unwrap()
        .to_owned();
    let other = host.run(&["user", "add", "other"]).ok();
    host.api(
        "PUT",
        "/api/v1/memory/note?path=private-agent.md",
        json!({"text": "PRIVATE_KEY"}),
    );
    send(
        host.request("GET", "/api/v1/memory")
            .bearer_auth(host.key())
            .header("dormouse-user", &chat.sandbox),
    );
    assert_eq!(
        host.api(
            "PUT",
            "/api/v1/connections/private-agent",
            json!({"url": "https://mcp.test/"})
        )
        .0,
        201
    );
    host.run(&["tool", "call", "memory", "read", "private-agent.md"])
        .ok();
    host.pipe(
        &[
            "vault",
            "add",
            "--name",
            "private-agent",
            "--url",
            "shop.test",
        ],
        b"password",
    )
    .ok();
    host.run(&["browser", "grant", "private-agent", "shop.test"])
        .ok();
    host.run(&[
        "tool",
        "call",
        "browser_guidance",
        "record",
        "shop.test",
        "--note",
        "PRIVATE_KEY",
    ])
    .ok();
    host.make_folder("private-agent");
    host.write("private-agent/SKILL.md", "---\ndescription: Private\n---\n");
    host.run(&["skill", "add", "private-agent"]).ok();
    let commit = host.json(&["memory", "status"])["head"]
        .as_str()
        .unwrap()
        .to_owned();
    // The operator's templates are for everyone, so this one is a third user's.
    host.write("root.tar", Layer::new().file("a", "b").tar());
    let third = host.run(&["user", "add", "third"]).ok();
    Ran::of(
        host.remote(
            &third,
            &["template", "build", "thirds-own", "--from", "root.tar"],
        )
        .spawn()
        .unwrap(),
    )
    .ok();
    let builds = send(
        host.request("GET", "/templates/thirds-own/builds")
            .bearer_auth(&third),
    )
    .1;
    let build = serde_json::from_str::<Value>(&builds).unwrap()[0]["buildID"]
        .as_str()
        .unwrap()
        .to_owned();
    let as_other = |method: &str, path: &str| host.request(method, path).bearer_auth(&other);
    let parse = |text: &str| serde_json::from_str::<Value>(text).unwrap_or_default();
    let own_chat = parse(&send(as_other("POST", "/api/v1/agents/shell/chats")).1);
    let own_token = parse(
        &send(as_other(
            "GET",
            &format!("/sandboxes/{}", own_chat["sandbox"].as_str().unwrap()),
        ))
        .1,
    )["envdAccessToken"]
        .clone();
    let everything = || {
        [
            "ls",
            "secret ls",
            "agent ls",
            "chats ls",
            "user ls",
            "device ls",
            "template ls",
            "forge ls",
            "schedule ls",
            "webhook ls",
            "memory log",
            "end-user ls",
            "tool ls",
            "tool ls private-agent",
            "skill ls",
            "vault ls",
            "browser grants",
        ]
        .map(|words| host.json(&words.split(' ').collect::<Vec<_>>()))
    };
    let before = everything();

    let (_, document) = host.api("GET", "/api/v1/openapi.json", json!(null));
    let mut walked = 0;
    for (pattern, methods) in document["paths"].as_object().unwrap() {
        for (method, operation) in methods.as_object().unwrap() {
            let in_path = operation["parameters"]
                .as_array()
                .into_iter()
                .flatten()
                .filter(|parameter| parameter["in"] == "path");
            assert_eq!(
                in_path.count(),
                pattern.matches('{').count(),
                "{method} {pattern}"
            );
            let method = method.to_uppercase();
            let route = format!("{method} {pattern}");
            let (_, access) = ROUTES
                .iter()
                .find(|(known, _)| *known == route)
                .unwrap_or_else(|| panic!("{route} is not in the table"));
            let id = [
                ("devices", &device),
                ("chats", &chat.id),
                ("secrets", &secret),
                ("schedules", &schedule),
                ("hooks", &webhook),
            ]
            .iter()
            .find(|(word, _)| pattern.contains(word))
            .map_or(&chat.sandbox, |found| found.1);
            let name = [
                ("agents", "private-agent"),
                ("connections", "private-agent"),
                ("skills", "private-agent"),
                ("users", "other"),
                ("forges", "git.test"),
            ]
            .iter()
            .find(|(word, _)| pattern.contains(word))
            .map_or(
                if *access == Access::Owner {
                    "thirds-own"
                } else {
                    "base"
                },
                |found| found.1,
            );
            let path = pattern
                .replace("{id}", id)
                .replace("{name}", name)
                .replace("{approval}", "a1")
                .replace("{build}", &build)
                .replace("{commit}", &commit)
                .replace("{service}", "git-upload-pack")
                .replace("{hash}", "00")
                .replace("{upload}", "u.00.9999999999999")
                .replace("{hold}", "h1")
                .replace("{port}", "80")
                .replace("{link}", "l1")
                .replace("{owner}/{repository}", "a/b")
                .replace("{item}", "private-agent")
                .replace("{site}", "shop.test")
                .replace("{lease}", "b1")
                .replace("{profile}", "default")
                .replace("{token}", "t1")
                .replace("{file}", "f1")
                + match pattern.as_str() {
                    "/api/v1/memory/note" => "?path=private-agent.md",
                    "/api/v1/memory/search" => "?q=private",
                    _ => "",
                };
            // A route that makes something is asked to use the operator's secret.
            let body = match pattern.as_str() {
                _ if operation["requestBody"].is_null() => Value::Null,
                "/api/v1/agents" => {
                    json!({"name": "mine", "harness": "shell", "secrets": ["PRIVATE_KEY"]})
                }
                "/api/v1/devices" => json!({"token": "wrong", "name": "mine"}),
                "/api/v1/browser/grants" => {
                    json!({"agent": "private-agent", "site": "*", "access": "act"})
                }
                "/api/v1/vault/items/{item}" => json!({"urls": ["evil.test"]}),
                "/api/v1/agents/{name}/tools" => json!({"*": "deny"}),
                "/api/v1/agents/{name}/chats" | "/v2/templates/{name}/builds/{build}" => json!({}),
                "/templates/tags" => {
                    json!({(if method == "POST" { "target" } else { "name" }): "thirds-own", "tags": ["default"]})
                }
                _ => json!({"dormouse": {"secrets": ["PRIVATE_KEY"]}}),
            };
            let call = |request: reqwest::RequestBuilder| match access {
                Access::Anyone => send(request),
                _ => send(request.header("e2b-sandbox-id", &chat.sandbox).json(&body)),
            };

            for stranger in [
                host.request(&method, &path),
                host.request(&method, &path).header("x-api-key", "e2b_00"),
            ] {
                let (status, text) = call(stranger);
                let expected = match access {
                    Access::Anyone => (200, json!(null)),
                    Access::State => (404, json!(404)),
                    _ => (401, json!(401)),
                };
                assert_eq!(
                    (status, parse(&text)["code"].clone()),
                    expected,
                    "{route}: {text}"
                );
            }
            let (status, text) = call(
                as_other(&method, &path).header("x-access-token", own_token.as_str().unwrap()),
            );
            let expected = match access {
                _ if pattern == "/api/v1/pairings" => 201,
                Access::AnyUser if method != "GET" => 400,
                Access::Anyone | Access::AnyUser => 200,
                Access::Own if [200, 204, 400, 404].contains(&status) => status,
                Access::Owner | Access::Own | Access::State => 404,
                Access::Operator => 403,
                Access::Token | Access::Device => 401,
            };
            assert_eq!(status, expected, "{route}: {text}");
            let private = [
                &chat.id,
                &chat.sandbox,
                &secret,
                "private-agent",
                "PRIVATE_KEY",
                "thirds-own",
            ];
            assert!(
                status != 200 || !private.iter().any(|word| text.contains(word)),
                "{route}: {text}"
            );
            walked += 1;
        }
    }
    assert_eq!(walked, ROUTES.len());
    assert_eq!(everything(), before);

    let remotely = |key: &str| Ran::of(host.remote(key, &["chats", "ls"]).spawn().unwrap());
    assert_has(&remotely(&other).ok(), own_chat["id"].as_str().unwrap());
    let new_key = host.run(&["user", "rekey", "other"]).ok();
    remotely(&other).fails("does not know that key");
    remotely(&new_key).ok();
}

#[test]
fn sandboxes_have_e2bs_shapes_and_errors_have_one() {
    let host = Host::start("");
    let (status, made) = host.api(
        "POST",
        "/v2/sandboxes",
        json!({"templateID": "base", "timeout": 300, "metadata": {"k": "v"}, "envVars": null}),
    );
    assert_eq!(status, 201, "{made}");
    let path = format!("/sandboxes/{}", made["sandboxID"].as_str().unwrap());
    let (_, listed) = host.api("GET", "/v2/sandboxes", json!(null));
    for key in "templateID sandboxID clientID startedAt endAt cpuCount memoryMB diskSizeMB state envdVersion pausedRetentionSeconds expiresAt".split(' ') {
        assert!(listed[0].get(key).is_some(), "{key}");
    }
    let post = |rest: &str| host.api("POST", &format!("{path}/{rest}"), json!({}));
    assert_eq!(
        [
            post("connect").0,
            post("pause").0,
            post("pause").0,
            post("connect").0
        ],
        [200, 204, 409, 201]
    );
    assert_eq!(
        post("connect").1["envdAccessToken"],
        made["envdAccessToken"]
    );
    assert_eq!(
        [
            host.api("DELETE", &path, json!(null)).0,
            host.api("DELETE", &path, json!(null)).0
        ],
        [204, 404]
    );

    for (method, path, body, code) in [
        ("GET", "/nowhere", json!(null), 404),
        ("PATCH", "/secrets", json!(null), 405),
        (
            "POST",
            "/api/v1/templates/base/build?fresh=perhaps",
            json!(null),
            400,
        ),
        ("POST", "/v2/sandboxes", json!({"cpuCount": "two"}), 400),
        (
            "POST",
            "/v2/sandboxes",
            json!({"network": {"denyOut": ["192.0.2.0/33"]}}),
            400,
        ),
    ] {
        let (status, error) = host.api(method, path, body);
        assert!(
            status == code && error["code"] == code && error["message"].is_string(),
            "{method} {path}: {error}"
        );
    }
}

#[test]
fn env_and_status_describe_the_server() {
    let host = Host::start("");
    let status = host.json(&["status"]);
    assert_eq!(
        (&status["url"], &status["driver"], &status["version"]),
        (
            &json!(host.url()),
            &json!(driver()),
            &json!(env!("CARGO_PKG_VERSION"))
        )
    );
    let script = r#"eval "$(./dormouse env)"; DORMOUSE_HOME=/nowhere ./dormouse agent ls; env | grep -c ^E2B_"#;
    let printed = Ran::of(
        host.program("sh")
            .args(["-c", script])
            .env_remove("E2B_DEBUG")
            .spawn()
            .unwrap(),
    )
    .ok();
    assert!(
        printed.contains("shell") && printed.ends_with("\n5"),
        "{printed}"
    );
    let mode = |name: &str| {
        std::os::unix::fs::MetadataExt::mode(&std::fs::metadata(host.home.join(name)).unwrap())
            & 0o777
    };
    assert_eq!(
        [mode("."), mode("operator.key"), mode("master.key")],
        [0o700, 0o600, 0o600]
    );
    assert_has(&host.run(&["completions", "bash"]).ok(), "harness");
}

#[test]
fn the_committed_openapi_document_is_the_codes() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/openapi.json");
    let current = dormouse_server::openapi().to_pretty_json().unwrap() + "\n";
    if std::env::var_os("UPDATE_OPENAPI").is_some() {
        std::fs::write(path, &current).unwrap();
    }
    assert!(
        std::fs::read_to_string(path).unwrap() == current,
        "run `make openapi`"
    );
}
