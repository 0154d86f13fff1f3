//! The shape of the API, and who may call what.

mod access;
mod routes;

use std::fs;
use std::os::unix::fs::MetadataExt;

use serde_json::{Value, json};

use crate::support::host::{Ran, driver};
use crate::support::set_ups::default_server;
use crate::support::{Host, assert_has, scenario, string};

/// A sandbox that was made through E2B's route.
struct E2bSandbox {
    host: Host,
    /// The response to its creation.
    created: Value,
}

impl E2bSandbox {
    fn create() -> Self {
        let host = Host::start("");
        let options =
            json!({"templateID": "base", "timeout": 300, "metadata": {"k": "v"}, "envVars": null});
        let (status, created) = host.api("POST", "/v2/sandboxes", options);
        assert_eq!(status, 201, "{created}");
        Self { host, created }
    }

    fn path(&self) -> String {
        format!("/sandboxes/{}", string(&self.created["sandboxID"]))
    }

    fn post(&self, action: &str) -> (u16, Value) {
        let path = format!("{}/{action}", self.path());
        self.host.api("POST", &path, json!({}))
    }
}

scenario!(an_e2b_sandbox: E2bSandbox::create =>
    is_listed_with_e2bs_fields,
    connects_with_200_while_it_runs,
    pauses_only_once,
    connects_with_201_when_that_wakes_it,
    keeps_its_access_token,
    is_deleted_only_once,
);

fn is_listed_with_e2bs_fields(sandbox: &E2bSandbox) {
    let fields = "templateID sandboxID clientID startedAt endAt cpuCount memoryMB diskSizeMB \
                  state envdVersion pausedRetentionSeconds expiresAt";
    let (_, listed) = sandbox.host.api("GET", "/v2/sandboxes", Value::Null);
    for field in fields.split(' ') {
        assert!(listed[0].get(field).is_some(), "{field}");
    }
}

fn connects_with_200_while_it_runs(sandbox: &E2bSandbox) {
    assert_eq!(sandbox.post("connect").0, 200);
}

fn pauses_only_once(sandbox: &E2bSandbox) {
    assert_eq!(sandbox.post("pause").0, 204);
    assert_eq!(sandbox.post("pause").0, 409);
}

fn connects_with_201_when_that_wakes_it(sandbox: &E2bSandbox) {
    assert_eq!(sandbox.post("connect").0, 201);
}

fn keeps_its_access_token(sandbox: &E2bSandbox) {
    let (_, connected) = sandbox.post("connect");
    let first_token = &sandbox.created["envdAccessToken"];
    assert_eq!(&connected["envdAccessToken"], first_token);
}

fn is_deleted_only_once(sandbox: &E2bSandbox) {
    let path = sandbox.path();
    assert_eq!(sandbox.host.api("DELETE", &path, Value::Null).0, 204);
    assert_eq!(sandbox.host.api("DELETE", &path, Value::Null).0, 404);
}

scenario!(a_new_server: default_server =>
    describes_itself_in_status,
    prints_an_environment_that_reaches_it,
    keeps_its_home_private,
    has_shell_completions,
    gives_every_error_one_shape,
);

fn describes_itself_in_status(host: &Host) {
    let status = host.json(&["status"]);
    assert_eq!(status["url"], host.url());
    assert_eq!(status["driver"], driver());
    assert_eq!(status["version"], env!("CARGO_PKG_VERSION"));
}

fn prints_an_environment_that_reaches_it(host: &Host) {
    let script = r#"
        eval "$(./dormouse env)"
        DORMOUSE_HOME=/nowhere ./dormouse agent ls
        env | grep -c ^E2B_"#;
    let mut shell = host.program("sh");
    shell.args(["-c", script]).env_remove("E2B_DEBUG");
    let printed = Ran::of_command(&mut shell).ok();
    assert_has(&printed, "shell");
    assert!(printed.ends_with("\n5"), "{printed}");
}

fn keeps_its_home_private(host: &Host) {
    let mode_of = |name: &str| fs::metadata(host.home.join(name)).unwrap().mode() & 0o777;
    assert_eq!(mode_of("."), 0o700);
    assert_eq!(mode_of("operator.key"), 0o600);
    assert_eq!(mode_of("master.key"), 0o600);
}

fn has_shell_completions(host: &Host) {
    assert_has(&host.run(&["completions", "bash"]).ok(), "harness");
}

fn gives_every_error_one_shape(host: &Host) {
    let bad_query = "/api/v1/templates/base/build?fresh=perhaps";
    let bad_network = json!({"network": {"denyOut": ["192.0.2.0/33"]}});
    for (method, path, body, code) in [
        ("GET", "/nowhere", Value::Null, 404),
        ("PATCH", "/secrets", Value::Null, 405),
        ("POST", bad_query, Value::Null, 400),
        ("POST", "/v2/sandboxes", json!({"cpuCount": "two"}), 400),
        ("POST", "/v2/sandboxes", bad_network, 400),
    ] {
        let (status, error) = host.api(method, path, body);
        assert_eq!(status, code, "{method} {path}: {error}");
        assert_eq!(error["code"], code, "{method} {path}: {error}");
        assert!(error["message"].is_string(), "{method} {path}: {error}");
    }
}

#[test]
fn the_committed_openapi_document_is_the_codes() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/openapi.json");
    let current = dormouse_server::openapi().to_pretty_json().unwrap() + "\n";
    if std::env::var_os("UPDATE_OPENAPI").is_some() {
        fs::write(path, &current).unwrap();
    }
    let committed = fs::read_to_string(path).unwrap();
    assert!(committed == current, "run `make openapi`");
}
