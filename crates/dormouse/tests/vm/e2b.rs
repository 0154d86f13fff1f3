//! E2B's own SDKs and an MCP client, unchanged, against the server. What they check is in `fixtures/sdk`.

use axum::response::IntoResponse;

use crate::support::daemon::free_port;
use crate::support::images::{Layer, Shelf};
use crate::support::origin::Origin;
use crate::support::registry::{PASSWORD, PRIVATE, Registry, USER};
use crate::support::sdk::{NEWEST, NODE, OLDER, client, in_repository, passes, python_tests};
use crate::support::{Host, assert_has};

/// The first create would wait for the template for longer than the SDKs do.
fn ready(config: &str) -> Host {
    let host = Host::start(config);
    host.run(&["run", "--", "true"]).ok();
    host
}

fn example(host: &Host, name: &str) -> String {
    let program = if name.starts_with("python") {
        NEWEST
    } else {
        NODE
    };
    passes(client(host, program).arg(in_repository("examples").join(name)))
}

#[test]
fn python_drives_a_sandbox_through_its_life() {
    passes(&mut python_tests(&ready(""), NEWEST, "lives"));
}

#[test]
fn python_runs_commands_and_moves_files() {
    let host = ready("");
    passes(python_tests(&host, NEWEST, "inside").arg("asynchronous"));
    assert_eq!(example(&host, "python/hello.py"), "Hello from Linux\n");
}

#[test]
fn python_2_45_works_on_the_older_routes() {
    passes(&mut python_tests(&ready(""), OLDER, "older"));
}

#[test]
fn javascript_works() {
    let host = ready("");
    passes(client(&host, NODE).arg(in_repository("examples/typescript/test/sdk.js")));
    assert_eq!(example(&host, "typescript/hello.ts"), "Hello from Linux\n");
}

#[test]
fn python_changes_the_network_and_sends_a_secret_that_the_sandbox_never_has() {
    let origin = Origin::start(|seen| seen.headers.clone().into_response());
    passes(&mut python_tests(
        &ready(&origin.serving(&["api.test", "other.test"])),
        NEWEST,
        "network",
    ));
    let keys: Vec<_> = origin
        .seen()
        .iter()
        .filter_map(|seen| {
            seen.headers
                .lines()
                .find_map(|line| line.strip_prefix("x-key: "))
                .map(str::to_owned)
        })
        .collect();
    assert_eq!(keys, ["first-value-0123", "second-value-4567"]);
}

#[test]
fn the_sdks_find_a_sandbox_by_host_name_over_tls_and_http2() {
    let (host, port) = (Host::stopped(""), free_port());
    let (certificate, key) = crate::support::acme::self_signed(&["boxes.test", "*.boxes.test"]);
    let [root, _] = [("home/chain.pem", certificate), ("home/key.pem", key)]
        .map(|(name, text)| host.write(name, text));
    host.configure_server(
        &format!(
            "certificate = 'chain.pem'\nprivate_key = 'key.pem'\nhttps_listen = '127.0.0.1:{port}'"
        ),
        "",
    );
    host.up();
    host.run(&["run", "--", "true"]).ok();
    let mut python = python_tests(&host, NEWEST, "by_name");
    for name in ["E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL"] {
        python.env_remove(name);
    }
    passes(
        python
            .env("E2B_DOMAIN", "boxes.test")
            .env("SSL_CERT_FILE", root)
            .env("TLS_PORT", port.to_string())
            .env("NODE", crate::support::daemon::tool(NODE)),
    );
}

#[test]
fn pythons_builder_makes_templates() {
    let (registry, host, mut shelf) = (Registry::start(None), ready(""), Shelf::default());
    let image = shelf.image(
        "amd64",
        &serde_json::json!({}),
        &[Layer::of_busybox().tar()],
    );
    registry.push(PRIVATE, "1", &shelf, &image);
    let image = format!("{}/{PRIVATE}:1", registry.address);
    passes(python_tests(&host, NEWEST, "builder").envs([
        ("IMAGE", &*image),
        ("REGISTRY_USER", USER),
        ("REGISTRY_PASSWORD", PASSWORD),
    ]));
}

#[test]
#[ignore = "it reads the whole base template out of a VM"]
fn the_example_builds_a_template_on_base() {
    assert_has(
        &example(&ready(""), "python/template.py"),
        "Hello from a template\nIt is at http://8000-s",
    );
}

#[test]
fn an_mcp_client_creates_sandboxes_runs_commands_and_moves_files() {
    let host = Host::start("");
    host.run(&["create", "not-its-own"]).ok();
    passes(&mut python_tests(&host, NEWEST, "mcp_client"));
}

#[test]
#[ignore = "it builds a large template"]
fn the_code_interpreter_runs_three_languages() {
    let host = Host::start("");
    host.run(&["template", "build", "code-interpreter-v1"]).ok();
    passes(&mut python_tests(&host, NEWEST, "interpreter"));
    assert_eq!(
        example(&host, "python/interpreter.py"),
        "{'month': ['May', 'June'], 'sold': [3, 5]}\nSales\n"
    );
    assert_eq!(
        example(&host, "typescript/interpreter.ts"),
        "The sum is 12\n"
    );
}
