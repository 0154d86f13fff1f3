//! E2B's own SDKs and an MCP client, unchanged, against the server. What they check is in
//! `fixtures/sdk`.

use axum::response::IntoResponse;
use serde_json::json;

use crate::support::acme::self_signed;
use crate::support::daemon::{free_port, tool};
use crate::support::images::{BlobStore, Layer};
use crate::support::origin::Origin;
use crate::support::registry::{PASSWORD, PRIVATE, Registry, USER};
use crate::support::sdk::{
    NEWEST, NODE, OLDER, client, in_repository, python_tests, run_to_success,
};
use crate::support::{Host, assert_has, scenario};

/// Runs a sandbox once, since the first create waits for the template longer than the SDKs do.
fn warm_up(host: &Host) {
    host.cli("run -- true").ok();
}

fn warm_server() -> Host {
    let host = Host::start("");
    warm_up(&host);
    host
}

/// Runs a file of `examples`, and returns what it printed.
fn run_example(host: &Host, name: &str) -> String {
    let program = if name.starts_with("python") {
        NEWEST
    } else {
        NODE
    };
    run_to_success(client(host, program).arg(in_repository("examples").join(name)))
}

#[test]
fn python_drives_a_sandbox_through_its_life() {
    let host = warm_server();
    run_to_success(&mut python_tests(&host, NEWEST, "lives"));
}

scenario!(the_python_sdk: warm_server =>
    works_inside_a_sandbox,
    runs_the_python_example,
);

fn works_inside_a_sandbox(host: &Host) {
    run_to_success(python_tests(host, NEWEST, "inside").arg("asynchronous"));
}

fn runs_the_python_example(host: &Host) {
    assert_eq!(run_example(host, "python/hello.py"), "Hello from Linux\n");
}

#[test]
fn python_2_45_works_on_the_older_routes() {
    let host = warm_server();
    run_to_success(&mut python_tests(&host, OLDER, "older"));
}

scenario!(the_javascript_sdk: warm_server =>
    passes_its_tests,
    runs_the_typescript_example,
);

fn passes_its_tests(host: &Host) {
    run_to_success(client(host, NODE).arg(in_repository("examples/typescript/test/sdk.js")));
}

fn runs_the_typescript_example(host: &Host) {
    let printed = run_example(host, "typescript/hello.ts");
    assert_eq!(printed, "Hello from Linux\n");
}

/// A server whose sandboxes can reach a site that echoes a request's headers.
struct Network {
    host: Host,
    origin: Origin,
}

impl Network {
    fn start() -> Self {
        let origin = Origin::start(|seen| seen.headers.clone().into_response());
        let host = Host::start(&origin.serving(&["api.test", "other.test"]));
        warm_up(&host);
        Self { host, origin }
    }
}

scenario!(the_python_sdks_network: Network::start =>
    follows_its_settings,
    carries_secrets_that_the_sandbox_never_has,
);

fn follows_its_settings(network: &Network) {
    run_to_success(&mut python_tests(&network.host, NEWEST, "network"));
}

fn carries_secrets_that_the_sandbox_never_has(network: &Network) {
    let requests = network.origin.requests();
    let keys: Vec<_> = requests
        .iter()
        .flat_map(|seen| seen.headers.lines())
        .filter_map(|line| line.strip_prefix("x-key: "))
        .collect();
    assert_eq!(keys, ["first-value-0123", "second-value-4567"]);
}

#[test]
fn the_sdks_find_a_sandbox_by_host_name_over_https() {
    let host = Host::stopped("");
    let port = free_port();
    let (certificate, key) = self_signed(&["boxes.test", "*.boxes.test"]);
    let root = host.write("home/chain.pem", certificate);
    host.write("home/key.pem", key);
    let tls = format!(
        "certificate = 'chain.pem'\nprivate_key = 'key.pem'\nhttps_listen = '127.0.0.1:{port}'"
    );
    host.configure_server(&tls, "");
    host.up();
    warm_up(&host);

    let mut python = python_tests(&host, NEWEST, "by_name");
    for name in ["E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL"] {
        python.env_remove(name);
    }
    python
        .env("E2B_DOMAIN", "boxes.test")
        .env("SSL_CERT_FILE", root)
        .env("TLS_PORT", port.to_string())
        .env("NODE", tool(NODE));
    run_to_success(&mut python);
}

#[test]
fn pythons_builder_makes_templates() {
    let registry = Registry::start(None);
    let host = warm_server();
    let mut blobs = BlobStore::default();
    let image = blobs.image("amd64", &json!({}), &[Layer::of_busybox().tar()]);
    registry.push(PRIVATE, "1", &blobs, &image);

    let mut python = python_tests(&host, NEWEST, "builder");
    python
        .env("IMAGE", format!("{}/{PRIVATE}:1", registry.address))
        .env("REGISTRY_USER", USER)
        .env("REGISTRY_PASSWORD", PASSWORD);
    run_to_success(&mut python);
}

#[test]
#[ignore = "it reads the whole base template out of a VM"]
fn the_example_builds_a_template_on_base() {
    let printed = run_example(&warm_server(), "python/template.py");
    assert_has(&printed, "Hello from a template\nIt is at http://8000-s");
}

#[test]
fn an_mcp_client_creates_sandboxes_to_work_in() {
    let host = Host::start("");
    host.cli("create not-its-own").ok();
    run_to_success(&mut python_tests(&host, NEWEST, "mcp_client"));
}

scenario!(
    #[ignore = "it builds a large template"]
    the_code_interpreter: build_the_code_interpreter =>
    runs_three_languages,
    runs_its_example_in_python,
    runs_its_example_in_typescript,
);

fn build_the_code_interpreter() -> Host {
    let host = Host::start("");
    host.cli("template build code-interpreter-v1").ok();
    host
}

fn runs_three_languages(host: &Host) {
    run_to_success(&mut python_tests(host, NEWEST, "interpreter"));
}

fn runs_its_example_in_python(host: &Host) {
    assert_eq!(
        run_example(host, "python/interpreter.py"),
        "{'month': ['May', 'June'], 'sold': [3, 5]}\nSales\n"
    );
}

fn runs_its_example_in_typescript(host: &Host) {
    let printed = run_example(host, "typescript/interpreter.ts");
    assert_eq!(printed, "The sum is 12\n");
}
