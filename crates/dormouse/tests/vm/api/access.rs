//! Calls every route of the OpenAPI document as a stranger and as another user, with paths that
//! name the operator's things.

use axum::response::IntoResponse;
use reqwest::RequestBuilder;
use serde_json::{Value, json};

use super::routes::{Access, ROUTES};
use crate::support::chat::{Chat, ChatIds};
use crate::support::host::{Ran, send};
use crate::support::images::Layer;
use crate::support::origin::Origin;
use crate::support::{EVERY_LEAP_DAY, Host, args, assert_has, parse_json, scenario, string};

/// The ids of one thing of each kind, none of which the user `other` may see.
struct PrivateThings {
    chat: ChatIds,
    secret: String,
    device: String,
    schedule: String,
    webhook: String,
    commit: String,
    build: String,
}

impl PrivateThings {
    fn create(host: &Host) -> Self {
        host.pipe(&["forge", "connect", "git.test"], b"token").ok();
        host.set_secret("PRIVATE_KEY", "api.test", "value");
        let secret = string(&host.json(&["secret", "ls"])[0]["secretID"]);

        host.cli("agent create private-agent --harness shell").ok();
        let chat = Chat::new(host, "private-agent").ids();

        let pairing = json!({"token": host.json(&["pair"])["code"], "name": "private-agent"});
        let (_, device) = host.api("POST", "/api/v1/devices", pairing);

        let add_schedule = ["schedule", "add", &chat.id, EVERY_LEAP_DAY, "-m", "true"];
        let schedule = host.run(&add_schedule).ok();
        let webhook = host.json(&["webhook", "add", &chat.id, "-m", "true"]);

        add_private_memories(host, &chat.sandbox);
        add_private_tools(host);
        let commit = string(&host.json(&["memory", "status"])["head"]);

        Self {
            chat,
            secret,
            device: string(&device["id"]),
            schedule,
            webhook: string(&webhook["id"]),
            commit,
            build: build_private_template(host),
        }
    }

    /// Returns what stands for `{id}` in this pattern.
    fn id_for(&self, pattern: &str) -> &str {
        let ids = [
            ("devices", &self.device),
            ("chats", &self.chat.id),
            ("secrets", &self.secret),
            ("schedules", &self.schedule),
            ("hooks", &self.webhook),
        ];
        for (kind, id) in ids {
            if pattern.contains(kind) {
                return id;
            }
        }
        &self.chat.sandbox
    }

    fn path_for(&self, route: &Route) -> String {
        let values = [
            ("{id}", self.id_for(&route.pattern)),
            ("{name}", route.private_name()),
            ("{approval}", "a1"),
            ("{build}", self.build.as_str()),
            ("{commit}", self.commit.as_str()),
            ("{service}", "git-upload-pack"),
            ("{hash}", "00"),
            ("{upload}", "u.00.9999999999999"),
            ("{hold}", "h1"),
            ("{port}", "80"),
            ("{link}", "l1"),
            ("{owner}/{repository}", "a/b"),
            ("{item}", "private-agent"),
            ("{site}", "shop.test"),
            ("{lease}", "b1"),
            ("{profile}", "default"),
            ("{token}", "t1"),
            ("{file}", "f1"),
        ];
        let mut path = route.pattern.clone();
        for (parameter, value) in values {
            path = path.replace(parameter, value);
        }

        let query = match route.pattern.as_str() {
            "/api/v1/memory/note" => "?path=private-agent.md",
            "/api/v1/memory/search" => "?q=private",
            _ => "",
        };
        path + query
    }

    fn are_named_in(&self, text: &str) -> bool {
        let names = [
            self.chat.id.as_str(),
            self.chat.sandbox.as_str(),
            self.secret.as_str(),
            "private-agent",
            "PRIVATE_KEY",
            "thirds-own",
        ];
        names.iter().any(|name| text.contains(name))
    }
}

/// Writes a note in the operator's memory, and gives an end user of theirs a memory too.
fn add_private_memories(host: &Host, end_user: &str) {
    let note = "/api/v1/memory/note?path=private-agent.md";
    host.api("PUT", note, json!({"text": "PRIVATE_KEY"}));

    let request = host
        .request("GET", "/api/v1/memory")
        .bearer_auth(host.key())
        .header("dormouse-user", end_user);
    send(request);
}

/// Adds a connection, a logged call, a vault item, a grant, guidance for a site, and a skill.
fn add_private_tools(host: &Host) {
    let connection = json!({"url": "https://mcp.test/"});
    let (status, _) = host.api("PUT", "/api/v1/connections/private-agent", connection);
    assert_eq!(status, 201);
    host.cli("tool call memory read private-agent.md").ok();

    let add_login = args("vault add --name private-agent --url shop.test");
    host.pipe(&add_login, b"password").ok();
    host.cli("browser grant private-agent shop.test").ok();
    let record = "tool call browser_guidance record shop.test --note PRIVATE_KEY";
    host.cli(record).ok();

    host.make_folder("private-agent");
    host.write("private-agent/SKILL.md", "---\ndescription: Private\n---\n");
    host.cli("skill add private-agent").ok();
}

/// Returns the build's id. The operator's templates are for everyone, so this is a third user's.
fn build_private_template(host: &Host) -> String {
    host.write("root.tar", Layer::new().file("a", "b").tar());
    let key = host.cli("user add third").ok();
    let build = args("template build thirds-own --from root.tar");
    Ran::of_command(&mut host.remote(&key, &build)).ok();

    let request = host.request("GET", "/templates/thirds-own/builds");
    let builds = parse_json(&send(request.bearer_auth(&key)).1);
    string(&builds[0]["buildID"])
}

/// A user who is not the operator, and has a chat of their own.
struct OtherUser {
    key: String,
    chat: String,
    /// The access token of that chat's sandbox.
    access_token: String,
}

impl OtherUser {
    fn with_chat(host: &Host, key: String) -> Self {
        let new_chat = host.request("POST", "/api/v1/agents/shell/chats");
        let chat = parse_json(&send(new_chat.bearer_auth(&key)).1);
        let about = host.request("GET", &format!("/sandboxes/{}", string(&chat["sandbox"])));
        let sandbox = parse_json(&send(about.bearer_auth(&key)).1);
        Self {
            key,
            chat: string(&chat["id"]),
            access_token: string(&sandbox["envdAccessToken"]),
        }
    }
}

/// One operation of the OpenAPI document.
struct Route {
    method: String,
    pattern: String,
    operation: Value,
}

impl Route {
    fn all(host: &Host) -> Vec<Self> {
        let (_, document) = host.api("GET", "/api/v1/openapi.json", Value::Null);
        let mut routes = Vec::new();
        for (pattern, methods) in document["paths"].as_object().unwrap() {
            for (method, operation) in methods.as_object().unwrap() {
                routes.push(Self {
                    method: method.to_uppercase(),
                    pattern: pattern.clone(),
                    operation: operation.clone(),
                });
            }
        }
        routes
    }

    fn title(&self) -> String {
        format!("{} {}", self.method, self.pattern)
    }

    fn access(&self) -> Access {
        let title = self.title();
        let Some((_, access)) = ROUTES.iter().find(|(known, _)| *known == title) else {
            panic!("{title} is not in the table");
        };
        *access
    }

    /// Returns what stands for `{name}` in the pattern.
    fn private_name(&self) -> &'static str {
        let names = [
            ("agents", "private-agent"),
            ("connections", "private-agent"),
            ("skills", "private-agent"),
            ("users", "other"),
            ("forges", "git.test"),
        ];
        for (kind, name) in names {
            if self.pattern.contains(kind) {
                return name;
            }
        }
        match self.access() {
            Access::Owner => "thirds-own",
            _ => "base",
        }
    }

    /// A route that makes something is asked to use the operator's secret.
    fn body(&self) -> Value {
        if self.operation["requestBody"].is_null() {
            return Value::Null;
        }
        match self.pattern.as_str() {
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
            "/templates/tags" if self.method == "POST" => {
                json!({"target": "thirds-own", "tags": ["default"]})
            }
            "/templates/tags" => json!({"name": "thirds-own", "tags": ["default"]}),
            _ => json!({"dormouse": {"secrets": ["PRIVATE_KEY"]}}),
        }
    }

    fn statuses_for_another_user(&self) -> &'static [u16] {
        if self.pattern == "/api/v1/pairings" {
            return &[201];
        }
        match self.access() {
            Access::AnyUser if self.method != "GET" => &[400],
            Access::Anyone | Access::AnyUser => &[200],
            Access::Own => &[200, 204, 400, 404],
            Access::Owner | Access::State => &[404],
            Access::Operator => &[403],
            Access::Token | Access::Device => &[401],
        }
    }
}

/// Returns what each of the operator's lists shows.
fn list_everything(host: &Host) -> Vec<Value> {
    let lists = [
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
    ];
    lists.iter().map(|list| host.json(&args(list))).collect()
}

struct SharedServer {
    host: Host,
    private: PrivateThings,
    other: OtherUser,
    routes: Vec<Route>,
    /// The operator's lists before any route was tried.
    lists: Vec<Value>,
    _forge: Origin,
}

impl SharedServer {
    fn start() -> Self {
        let forge = Origin::start(|_| {
            axum::Json(json!({"id": 1, "login": "private-agent"})).into_response()
        });
        let host = Host::start(&forge.serving(&["git.test"]));
        let others_key = host.cli("user add other").ok();
        let private = PrivateThings::create(&host);
        let other = OtherUser::with_chat(&host, others_key);
        let lists = list_everything(&host);
        let routes = Route::all(&host);
        Self {
            host,
            private,
            other,
            routes,
            lists,
            _forge: forge,
        }
    }

    /// Returns a request for the operator's things, with no credentials.
    fn request(&self, route: &Route) -> RequestBuilder {
        let path = self.private.path_for(route);
        let request = self.host.request(&route.method, &path);
        if route.access() == Access::Anyone {
            return request;
        }
        request
            .header("e2b-sandbox-id", &self.private.chat.sandbox)
            .json(&route.body())
    }

    fn list_chats_remotely(&self, key: &str) -> Ran {
        Ran::of_command(&mut self.host.remote(key, &["chats", "ls"]))
    }
}

scenario!(a_server_with_several_users: SharedServer::start =>
    has_every_route_in_the_table,
    documents_every_parameter_of_a_path,
    refuses_a_stranger_on_every_route,
    hides_one_user_from_another_on_every_route,
    lets_neither_change_anything,
    serves_a_user_on_another_machine,
    forgets_a_key_that_was_replaced,
);

fn has_every_route_in_the_table(server: &SharedServer) {
    for route in &server.routes {
        // This panics if the route is missing.
        route.access();
    }
    assert_eq!(server.routes.len(), ROUTES.len());
}

fn documents_every_parameter_of_a_path(server: &SharedServer) {
    for route in &server.routes {
        let parameters = route.operation["parameters"].as_array();
        let documented = parameters
            .into_iter()
            .flatten()
            .filter(|parameter| parameter["in"] == "path")
            .count();
        let in_pattern = route.pattern.matches('{').count();
        assert_eq!(documented, in_pattern, "{}", route.title());
    }
}

fn refuses_a_stranger_on_every_route(server: &SharedServer) {
    for route in &server.routes {
        let (expected_status, expected_code) = match route.access() {
            Access::Anyone => (200, Value::Null),
            Access::State => (404, json!(404)),
            _ => (401, json!(401)),
        };
        let without_key = server.request(route);
        let with_wrong_key = server.request(route).header("x-api-key", "e2b_00");
        for request in [without_key, with_wrong_key] {
            let (status, text) = send(request);
            let body: Value = serde_json::from_str(&text).unwrap_or_default();
            assert_eq!(status, expected_status, "{}: {text}", route.title());
            assert_eq!(body["code"], expected_code, "{}: {text}", route.title());
        }
    }
}

fn hides_one_user_from_another_on_every_route(server: &SharedServer) {
    for route in &server.routes {
        let request = server
            .request(route)
            .bearer_auth(&server.other.key)
            .header("x-access-token", &server.other.access_token);
        let (status, text) = send(request);

        let title = route.title();
        let expected = route.statuses_for_another_user();
        assert!(expected.contains(&status), "{title}: {status} {text}");
        if status == 200 {
            assert!(!server.private.are_named_in(&text), "{title}: {text}");
        }
    }
}

fn lets_neither_change_anything(server: &SharedServer) {
    assert_eq!(list_everything(&server.host), server.lists);
}

fn serves_a_user_on_another_machine(server: &SharedServer) {
    let chats = server.list_chats_remotely(&server.other.key).ok();
    assert_has(&chats, &server.other.chat);
}

fn forgets_a_key_that_was_replaced(server: &SharedServer) {
    let new_key = server.host.cli("user rekey other").ok();
    let with_old_key = server.list_chats_remotely(&server.other.key);
    with_old_key.fails("does not know that key");
    server.list_chats_remotely(&new_key).ok();
}
