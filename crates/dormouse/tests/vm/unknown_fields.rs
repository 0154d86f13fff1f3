//! Our own routes refuse what they do not know, by name.

use serde_json::{Value, json};

use crate::support::chat::Chat;
use crate::support::{Host, assert_has};

#[track_caller]
fn assert_refused((status, error): (u16, Value), name: &str) {
    assert_eq!(status, 400, "{error}");
    assert_has(error["message"].as_str().unwrap(), &format!("`{name}`"));
}

/// Each of our own routes: its method, a path that matches it, and what the OpenAPI document says of it.
fn own_routes(host: &Host) -> Vec<(String, String, Value)> {
    let (_, document) = host.api("GET", "/api/v1/openapi.json", Value::Null);
    let mut routes = Vec::new();
    for (pattern, methods) in document["paths"].as_object().unwrap() {
        if !pattern.starts_with("/api/v1/") {
            continue;
        }
        for (method, operation) in methods.as_object().unwrap() {
            routes.push((
                method.to_uppercase(),
                pattern.replace(['{', '}'], ""),
                operation.clone(),
            ));
        }
    }
    assert!(routes.len() > 100);
    routes
}

#[test]
fn a_user_is_not_added_with_fields_that_would_be_ignored() {
    let host = Host::start("");
    let body = json!({"name": "ada", "scopes": ["read"], "expires_at": "2001-01-01T00:00:00Z"});
    let refused = host.api("POST", "/api/v1/users", body);
    assert_refused(refused.clone(), "scopes");
    assert_refused(refused, "expires_at");
    assert_eq!(host.json(&["user", "ls"]).as_array().unwrap().len(), 1);
}

#[test]
fn unknown_fields_are_refused_in_every_kind_of_body() {
    let host = Host::start("");
    let messages = format!("/api/v1/chats/{}/messages", Chat::new(&host, "shell").id);
    for (path, body, name) in [
        (
            messages.as_str(),
            json!({"text": "true", "files": [{"id": "f", "name": "a", "mode": 1}]}),
            "files[0].mode",
        ),
        (
            "/api/v1/agents",
            json!({"name": "a", "harness": "builtin", "builtin": {"steps": 1}}),
            "steps",
        ),
        (
            "/api/v1/vault/items",
            json!({"name": "shop", "colour": "red"}),
            "colour",
        ),
        (
            "/api/v1/graphql",
            json!({"query": "{ __typename }", "variable": {}}),
            "variable",
        ),
        ("/v2/sandboxes", json!({"dormouse": {"idle": 1}}), "idle"),
    ] {
        assert_refused(host.api("POST", path, body), name);
    }
}

#[test]
fn every_own_route_refuses_an_unknown_query_parameter() {
    let host = Host::start("");
    for (method, path, _) in own_routes(&host) {
        assert_refused(
            host.api(&method, &format!("{path}?mystery=true"), Value::Null),
            "mystery",
        );
    }
}

#[test]
fn every_own_route_that_takes_no_body_refuses_a_field() {
    let host = Host::start("");
    for (method, path, operation) in own_routes(&host) {
        if method != "GET" && operation["requestBody"].is_null() {
            assert_refused(
                host.api(&method, &path, json!({"mystery": true})),
                "mystery",
            );
        }
    }
}

#[test]
fn e2bs_routes_still_accept_what_they_do_not_know() {
    let host = Host::start("");
    let secret =
        json!({"name": "TOKEN", "value": "not a real one", "hosts": ["api.test"], "teamID": "t"});
    assert_eq!(host.api("POST", "/secrets", secret).0, 201);
    assert_eq!(
        host.api("GET", "/v2/sandboxes?teamID=t", Value::Null).0,
        200
    );
}
