//! The `docker` template, with a real registry.

use axum::response::IntoResponse;
use serde_json::json;

use crate::support::images::{Layer, Shelf};
use crate::support::origin::Origin;
use crate::support::registry::{PUBLIC, Registry};
use crate::support::{Host, assert_has, only_in_vms};

const DOCKERFILE: &str =
    "FROM tiny\nRUN wget -q -O /index.html http://api.test/\nCMD [\"httpd\", \"-f\"]";
const COMPOSE: &str =
    "{version: '3', services: {web: {image: app, ports: ['8000:80']}, client: {image: tiny}}}";

/// `prepare` is given the server before it has a sandbox.
pub fn pulls_builds_and_runs(prepare: impl FnOnce(&Host)) {
    let (registry, mut shelf) = (
        Registry::start(Some("https://auth.test/token")),
        Shelf::default(),
    );
    let image = shelf.image(
        dormouse_arch::Arch::HOST.debian(),
        &json!({}),
        &[Layer::of_busybox().tar()],
    );
    registry.push(PUBLIC, "latest", &shelf, &image);
    let origin = Origin::start(|_| "from outside".into_response());
    let host = Host::start(&format!(
        "{}'auth.test' = '{}'\n'registry-1.docker.io' = 'http://{}'",
        origin.serving(&["api.test", "denied.test"]),
        registry.tokens.url,
        registry.address
    ));
    prepare(&host);
    host.run(&["create", "box", "-t", "docker", "--allow", "api.test"])
        .ok();
    let sh = |script: &str| host.run(&["exec", "box", "--", "bash", "-c", script]);
    sh("docker pull tiny").fails("--allow registry-1.docker.io");
    host.run(&["policy", "box", "--allow", "registry-1.docker.io,auth.test"])
        .ok();
    host.sh("docker pull tiny");
    assert_has(&host.sh("docker info"), "Storage Driver: overlay2");

    host.pipe(
        &["exec", "box", "--", "docker", "build", "-t", "app", "-"],
        DOCKERFILE.as_bytes(),
    )
    .ok();
    assert_eq!(
        host.sh("docker run --rm app cat /index.html"),
        "from outside"
    );
    assert!(
        !host
            .sh("docker image inspect app")
            .contains("SSL_CERT_FILE")
    );

    host.sh("curl -sS http://tools.dormouse.internal/");
    sh("docker run --rm tiny wget -qO- http://tools.dormouse.internal/")
        .fails("error getting response");
    sh("docker run --rm tiny wget -qO- http://denied.test/").fails("403");
    assert!(
        origin
            .seen()
            .iter()
            .all(|seen| !seen.headers.contains("denied.test"))
    );
    assert_has(&host.run(&["egress", "box"]).ok(), "denied.test");
    // The sandbox's own curl, in a container that has no roots but those that it is given.
    let curl = "docker run --rm -v /usr:/usr:ro -v /lib:/lib:ro -v /lib64:/lib64:ro tiny /usr/bin/curl -sS";
    assert_eq!(
        host.sh(&format!("{curl} https://api.test/")),
        "from outside"
    );

    // An internal network stays closed, even to a container that knows the address that a name has been given.
    let address = host.sh("getent ahostsv4 api.test | head -n 1 | cut -d ' ' -f 1");
    host.sh("docker network create --internal inner");
    let fetch =
        format!("--add-host api.test:{address} tiny busybox timeout 5 wget -qO- http://api.test/");
    assert_eq!(host.sh(&format!("docker run --rm {fetch}")), "from outside");
    let requests = origin.seen().len();
    assert_ne!(
        sh(&format!("docker run --rm --network inner {fetch}")).code,
        0
    );
    assert_eq!(origin.seen().len(), requests);

    host.pipe(
        &["exec", "box", "--", "tee", "docker-compose.yml"],
        COMPOSE.as_bytes(),
    )
    .ok();
    host.sh("docker-compose up -d web");
    assert_eq!(
        super::until(&host, "curl -sS localhost:8000"),
        "from outside"
    );
    assert_eq!(
        host.sh("docker-compose run --rm -T client wget -qO- http://web/"),
        "from outside"
    );

    host.run(&["sleep", "box"]).ok();
    assert_eq!(host.sh("curl -sS localhost:8000"), "from outside");
    host.run(&["sleep", "--cold", "box"]).ok();
    assert_eq!(
        host.sh("docker run --rm --memory 64m app wget -qO- http://api.test/"),
        "from outside"
    );
}

#[test]
#[ignore = "slow: it builds the template"]
fn docker_pulls_builds_and_runs_under_the_sandboxs_policy() {
    only_in_vms!("containers of their own");
    pulls_builds_and_runs(|_| {});
}
