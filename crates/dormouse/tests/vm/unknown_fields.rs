//! Our own routes refuse what they do not know, by name.

use serde_json::{Value, json};

use crate::support::chat::Chat;
use crate::support::set_ups::default_server;
use crate::support::{Host, assert_has, items, scenario, string};

#[track_caller]
fn assert_refused((status, error): (u16, Value), name: &str) {
    assert_eq!(status, 400, "{error}");
    assert_has(&string(&error["message"]), &format!("`{name}`"));
}

struct Route {
    method: String,
    /// A path that matches the route's pattern.
    path: String,
    takes_a_body: bool,
}

/// Returns each route of the OpenAPI document that is not E2B's.
fn own_routes(host: &Host) -> Vec<Route> {
    let (_, document) = host.api("GET", "/api/v1/openapi.json", Value::Null);
    let mut routes = Vec::new();
    for (pattern, methods) in document["paths"].as_object().unwrap() {
        if !pattern.starts_with("/api/v1/") {
            continue;
        }
        for (method, operation) in methods.as_object().unwrap() {
            routes.push(Route {
                method: method.to_uppercase(),
                path: pattern.replace(['{', '}'], ""),
                takes_a_body: !operation["requestBody"].is_null(),
            });
        }
    }
    assert!(routes.len() > 100);
    routes
}

scenario!(an_unknown_name: default_server =>
    keeps_a_user_from_being_added,
    is_refused_in_every_kind_of_body,
    is_refused_in_the_query_of_every_own_route,
    is_refused_by_every_own_route_that_takes_no_body,
    is_still_accepted_by_e2bs_routes,
);

fn keeps_a_user_from_being_added(host: &Host) {
    let body = json!({"name": "ada", "scopes": ["read"], "expires_at": "2001-01-01T00:00:00Z"});
    let response = host.api("POST", "/api/v1/users", body);
    assert_refused(response.clone(), "scopes");
    assert_refused(response, "expires_at");
    assert_eq!(items(&host.json(&["user", "ls"])).len(), 1);
}

fn is_refused_in_every_kind_of_body(host: &Host) {
    let chat = Chat::new(host, "shell");
    let message = json!({"text": "true", "files": [{"id": "f", "name": "a", "mode": 1}]});
    assert_refused(chat.post("/messages", message), "files[0].mode");

    let agent = json!({"name": "a", "harness": "builtin", "builtin": {"steps": 1}});
    assert_refused(host.api("POST", "/api/v1/agents", agent), "steps");

    let item = json!({"name": "shop", "colour": "red"});
    assert_refused(host.api("POST", "/api/v1/vault/items", item), "colour");

    let query = json!({"query": "{ __typename }", "variable": {}});
    assert_refused(host.api("POST", "/api/v1/graphql", query), "variable");

    let sandbox = json!({"dormouse": {"idle": 1}});
    assert_refused(host.api("POST", "/v2/sandboxes", sandbox), "idle");
}

fn is_refused_in_the_query_of_every_own_route(host: &Host) {
    for route in own_routes(host) {
        let path = format!("{}?mystery=true", route.path);
        assert_refused(host.api(&route.method, &path, Value::Null), "mystery");
    }
}

fn is_refused_by_every_own_route_that_takes_no_body(host: &Host) {
    for route in own_routes(host) {
        if route.method == "GET" || route.takes_a_body {
            continue;
        }
        let response = host.api(&route.method, &route.path, json!({"mystery": true}));
        assert_refused(response, "mystery");
    }
}

fn is_still_accepted_by_e2bs_routes(host: &Host) {
    let secret =
        json!({"name": "TOKEN", "value": "not a real one", "hosts": ["api.test"], "teamID": "t"});
    assert_eq!(host.api("POST", "/secrets", secret).0, 201);
    let (status, _) = host.api("GET", "/v2/sandboxes?teamID=t", Value::Null);
    assert_eq!(status, 200);
}
