//! The `docker` template, with a real registry, on Debian's kernel and on the lean one.

use axum::response::IntoResponse;
use serde_json::json;

use super::retry_script;
use crate::support::host::Ran;
use crate::support::images::{BlobStore, Layer};
use crate::support::origin::Origin;
use crate::support::registry::{PUBLIC, Registry};
use crate::support::{Host, args, assert_has, assert_lacks, runs_in_vms, scenario};

const DOCKERFILE: &str =
    "FROM tiny\nRUN wget -q -O /index.html http://api.test/\nCMD [\"httpd\", \"-f\"]";
const COMPOSE: &str =
    "{version: '3', services: {web: {image: app, ports: ['8000:80']}, client: {image: tiny}}}";
const PAGE: &str = "from outside";

/// Declares a scenario that checks all of Docker's behaviours.
macro_rules! docker_scenario {
    (#[$attribute:meta] $name:ident: $set_up:ident) => {
        scenario!(
            #[$attribute]
            $name if runs_in_vms: $set_up =>
            pulls_only_from_an_allowed_registry,
            stores_images_with_overlay2,
            builds_with_access_to_allowed_hosts,
            leaves_our_certificate_settings_out_of_an_image,
            keeps_containers_from_the_sandboxs_tools,
            keeps_containers_from_a_denied_host,
            gives_containers_our_root_certificate,
            keeps_an_internal_network_closed,
            publishes_a_port_with_compose,
            lets_composed_containers_reach_each_other,
            keeps_containers_running_through_a_sleep,
            runs_a_container_after_a_cold_boot,
        );
    };
}

docker_scenario!(
    #[ignore = "slow: it builds the template"]
    docker_in_a_sandbox: on_the_usual_kernel
);
docker_scenario!(
    #[ignore = "slow: it compiles a kernel"]
    docker_on_the_lean_kernel: on_the_lean_kernel
);

struct Docker {
    host: Host,
    /// Serves both `api.test` and `denied.test`.
    origin: Origin,
    _registry: Registry,
}

impl Docker {
    /// Starts a server with no sandbox. A registry with one image stands in as Docker Hub.
    fn start() -> Self {
        let registry = Registry::start(Some("https://auth.test/token"));
        let mut blobs = BlobStore::default();
        let architecture = dormouse_arch::Arch::HOST.debian();
        let image = blobs.image(architecture, &json!({}), &[Layer::of_busybox().tar()]);
        registry.push(PUBLIC, "latest", &blobs, &image);

        let origin = Origin::start(|_| PAGE.into_response());
        let config = [
            origin.serving(&["api.test", "denied.test"]),
            registry.tokens.host_lines(&["auth.test"]),
            format!("'registry-1.docker.io' = 'http://{}'", registry.address),
        ];
        Self {
            host: Host::start(&config.concat()),
            origin,
            _registry: registry,
        }
    }

    fn create_sandbox(&self) {
        self.host
            .run(&args("create box -t docker --allow api.test"))
            .ok();
    }

    fn sh(&self, script: &str) -> Ran {
        self.host.exec("box", &["bash", "-c", script])
    }
}

fn on_the_usual_kernel() -> Docker {
    let docker = Docker::start();
    docker.create_sandbox();
    docker
}

fn on_the_lean_kernel() -> Docker {
    let docker = Docker::start();
    docker.host.run(&["kernel", "build"]).ok();
    docker.create_sandbox();
    docker
}

fn pulls_only_from_an_allowed_registry(docker: &Docker) {
    docker
        .sh("docker pull tiny")
        .fails("--allow registry-1.docker.io");

    let allow = args("policy box --allow registry-1.docker.io,auth.test");
    docker.host.run(&allow).ok();
    docker.sh("docker pull tiny").ok();
}

fn stores_images_with_overlay2(docker: &Docker) {
    assert_has(&docker.sh("docker info").ok(), "Storage Driver: overlay2");
}

fn builds_with_access_to_allowed_hosts(docker: &Docker) {
    let build = args("exec box -- docker build -t app -");
    docker.host.pipe(&build, DOCKERFILE.as_bytes()).ok();

    assert_eq!(docker.sh("docker run --rm app cat /index.html").ok(), PAGE);
}

fn leaves_our_certificate_settings_out_of_an_image(docker: &Docker) {
    assert_lacks(&docker.sh("docker image inspect app").ok(), "SSL_CERT_FILE");
}

fn keeps_containers_from_the_sandboxs_tools(docker: &Docker) {
    docker.sh("curl -sS http://tools.dormouse.internal/").ok();

    let from_container =
        docker.sh("docker run --rm tiny wget -qO- http://tools.dormouse.internal/");
    from_container.fails("error getting response");
}

fn keeps_containers_from_a_denied_host(docker: &Docker) {
    docker
        .sh("docker run --rm tiny wget -qO- http://denied.test/")
        .fails("403");

    for request in docker.origin.requests() {
        assert_lacks(&request.headers, "denied.test");
    }
    assert_has(&docker.host.run(&["egress", "box"]).ok(), "denied.test");
}

fn gives_containers_our_root_certificate(docker: &Docker) {
    // This is the sandbox's own curl, in a container that has no roots but those that it is given.
    let curl = "docker run --rm -v /usr:/usr:ro -v /lib:/lib:ro -v /lib64:/lib64:ro tiny \
                /usr/bin/curl -sS https://api.test/";
    assert_eq!(docker.sh(curl).ok(), PAGE);
}

fn keeps_an_internal_network_closed(docker: &Docker) {
    // The container needs no DNS, since it is told the address that the name has been given.
    let address = docker
        .sh("getent ahostsv4 api.test | head -n 1 | cut -d ' ' -f 1")
        .ok();
    let fetch =
        format!("--add-host api.test:{address} tiny busybox timeout 5 wget -qO- http://api.test/");
    docker.sh("docker network create --internal inner").ok();
    assert_eq!(docker.sh(&format!("docker run --rm {fetch}")).ok(), PAGE);
    let requests_before = docker.origin.requests().len();

    let from_inside = docker.sh(&format!("docker run --rm --network inner {fetch}"));

    assert_ne!(from_inside.code, 0);
    assert_eq!(docker.origin.requests().len(), requests_before);
}

fn publishes_a_port_with_compose(docker: &Docker) {
    let write = args("exec box -- tee docker-compose.yml");
    docker.host.pipe(&write, COMPOSE.as_bytes()).ok();

    docker.sh("docker-compose up -d web").ok();

    assert_eq!(retry_script(&docker.host, "curl -sS localhost:8000"), PAGE);
}

fn lets_composed_containers_reach_each_other(docker: &Docker) {
    let fetched = docker.sh("docker-compose run --rm -T client wget -qO- http://web/");
    assert_eq!(fetched.ok(), PAGE);
}

fn keeps_containers_running_through_a_sleep(docker: &Docker) {
    docker.host.run(&["sleep", "box"]).ok();
    assert_eq!(docker.sh("curl -sS localhost:8000").ok(), PAGE);
}

fn runs_a_container_after_a_cold_boot(docker: &Docker) {
    docker.host.run(&["sleep", "--cold", "box"]).ok();

    let fetched = docker.sh("docker run --rm --memory 64m app wget -qO- http://api.test/");
    assert_eq!(fetched.ok(), PAGE);
}
