//! Pulls from a real registry.

use std::io::{self, Read};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::json;

use super::{build, sh_in_template, template_names};
use crate::support::host::Ran;
use crate::support::images::{BlobStore, Layer};
use crate::support::registry::{PASSWORD, PRIVATE, PUBLIC, Registry, USER};
use crate::support::{Host, args, assert_has, contains_text, scenario};

/// What [`push`] has put in a registry.
struct Pushed {
    blobs: BlobStore,
    index_digest: String,
}

/// Pushes as `latest` an image whose file `/says` holds `text`. Its index lists another platform
/// before ours.
fn push(registry: &Registry, repository: &str, text: &str) -> Pushed {
    let mut blobs = BlobStore::default();
    let mut images = Vec::new();
    for (architecture, says) in [("arm64", "the wrong one"), ("amd64", text)] {
        let layers = [
            Layer::of_busybox().tar(),
            Layer::new().file("says", says).tar(),
        ];
        images.push(blobs.image(architecture, &json!({}), &layers));
    }
    let index = blobs.index(&images);

    registry.push(repository, "latest", &blobs, &index);
    Pushed {
        blobs,
        index_digest: index["digest"].as_str().unwrap().to_owned(),
    }
}

#[track_caller]
fn what_it_says(host: &Host, template: &str) -> String {
    sh_in_template(host, template, "cat /says")
}

scenario!(
    an_image_in_a_registry: start_registry =>
    is_pulled_by_its_short_name,
    downloads_only_its_new_layer_when_its_tag_moves,
    is_pulled_by_its_digest,
    is_reported_when_its_tag_is_missing,
    needs_the_right_password_if_it_is_private,
    leaves_that_password_nowhere_in_the_home,
    stays_private_though_another_user_has_pulled_it,
    is_not_pulled_from_the_hosts_own_ports_for_another_user,
);

/// A registry that stands in as both Docker Hub and `registry.test`.
struct Hub {
    host: Host,
    registry: Registry,
    /// The digest of the public image as it was first pushed.
    first_digest: String,
    /// The API key of a user who is not the operator.
    other_key: String,
}

impl Hub {
    fn pull_as_other_user(&self, image: &str) -> Ran {
        let arguments = ["template", "build", "theirs", "--from", image];
        Ran::of_command(&mut self.host.remote(&self.other_key, &arguments))
    }
}

fn private_image() -> String {
    format!("registry.test/{PRIVATE}")
}

fn start_registry() -> Hub {
    let registry = Registry::start(Some("https://auth.test/token"));
    let first = push(&registry, PUBLIC, "first");
    push(&registry, PRIVATE, "private");

    let mut config = registry.tokens.serving(&["auth.test"]);
    for name in ["registry-1.docker.io", "registry.test"] {
        config += &format!("'{name}' = 'http://{}'\n", registry.address);
    }
    let host = Host::start(&config);
    let other_key = host.run(&["user", "add", "other"]).ok();
    Hub {
        host,
        registry,
        first_digest: first.index_digest,
        other_key,
    }
}

fn is_pulled_by_its_short_name(Hub { host, .. }: &Hub) {
    let progress = build(host, &["app", "--from", "tiny"]).stderr;

    assert_has(&progress, "downloading");
    assert_eq!(what_it_says(host, "app"), "first");
}

fn downloads_only_its_new_layer_when_its_tag_moves(Hub { host, registry, .. }: &Hub) {
    push(registry, PUBLIC, "second");

    let progress = build(host, &["app", "--from", "docker.io/library/tiny:latest"]).stderr;

    assert_eq!(progress.matches("cached").count(), 1, "{progress}");
    assert_eq!(progress.matches("downloading").count(), 1, "{progress}");
    assert_eq!(what_it_says(host, "app"), "second");
}

fn is_pulled_by_its_digest(hub: &Hub) {
    let image = format!("tiny@{}", hub.first_digest);
    build(&hub.host, &["app:old", "--from", &image]).ok();
    assert_eq!(what_it_says(&hub.host, "app:old"), "first");
}

fn is_reported_when_its_tag_is_missing(Hub { host, .. }: &Hub) {
    build(host, &["own", "--from", "tiny:absent"]).fails("check the image's name and tag");
}

fn needs_the_right_password_if_it_is_private(Hub { host, .. }: &Hub) {
    let image = private_image();
    build(host, &["own", "--from", &image]).fails("give a user and password");

    let line = format!("template build own --from {image} --login {USER}");
    let with_login = args(&line);
    host.pipe(&with_login, b"wrong")
        .fails("check the user and password");
    host.pipe(&with_login, format!("{PASSWORD}\r\n").as_bytes())
        .ok();

    assert_eq!(what_it_says(host, "own"), "private");
}

fn leaves_that_password_nowhere_in_the_home(Hub { host, .. }: &Hub) {
    for file in ["dormouse.db", "dormouse.db-wal", "server.log"] {
        let bytes = std::fs::read(host.home.join(file)).unwrap();
        assert!(!contains_text(&bytes, PASSWORD), "{file}");
    }
}

fn stays_private_though_another_user_has_pulled_it(hub: &Hub) {
    hub.pull_as_other_user(&private_image())
        .fails("give a user and password");
}

fn is_not_pulled_from_the_hosts_own_ports_for_another_user(hub: &Hub) {
    let image = format!("{}/{PUBLIC}", hub.registry.address);
    hub.pull_as_other_user(&image)
        .fails("cannot reach 127.0.0.1");
}

scenario!(
    a_pull_over_a_flaky_connection: push_behind_flaky_relay =>
    never_uses_a_layer_with_a_wrong_digest,
    gives_up_on_a_layer_that_is_cut_short,
    resumes_where_each_connection_broke,
);

/// How much of each connection's response the relay passes on before it closes the connection.
const BYTES_PER_CONNECTION: usize = 400_000;

/// Starts a relay to the address `upstream`, and returns its own. `cuts` counts the connections
/// that it has closed early.
fn start_flaky_relay(upstream: String, cuts: Arc<AtomicUsize>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let server = TcpStream::connect(&upstream).unwrap();
            let from_client = client.try_clone().unwrap();
            let to_server = server.try_clone().unwrap();
            let cuts = cuts.clone();
            std::thread::spawn(move || relay_requests(from_client, to_server));
            std::thread::spawn(move || relay_responses(server, client, &cuts));
        }
    });
    address
}

fn relay_requests(mut client: TcpStream, mut server: TcpStream) -> io::Result<()> {
    io::copy(&mut client, &mut server)?;
    server.shutdown(Shutdown::Write)
}

fn relay_responses(server: TcpStream, mut client: TcpStream, cuts: &AtomicUsize) -> io::Result<()> {
    let limit = BYTES_PER_CONNECTION as u64;
    let mut start = server.take(limit);
    let passed = io::copy(&mut start, &mut client).unwrap_or_default();
    if passed == limit {
        cuts.fetch_add(1, Ordering::SeqCst);
    }
    client.shutdown(Shutdown::Both)
}

struct FlakyPull {
    host: Host,
    registry: Registry,
    /// The image's name, with the relay as its registry.
    image: String,
    /// The image's largest layer, which takes several connections.
    layer: Vec<u8>,
    layer_digest: String,
    cuts: Arc<AtomicUsize>,
}

impl FlakyPull {
    /// Has the registry serve these bytes as the layer, and builds from the image.
    fn pull_with_layer(&self, bytes: &[u8]) -> Ran {
        std::fs::write(self.registry.file_of(&self.layer_digest), bytes).unwrap();
        build(&self.host, &["app", "--from", &self.image])
    }
}

fn push_behind_flaky_relay() -> FlakyPull {
    let registry = Registry::start(None);
    let host = Host::start("");
    let blobs = push(&registry, PUBLIC, "whole").blobs.0;
    let largest = blobs.into_iter().max_by_key(|(_, bytes)| bytes.len());
    let (layer_digest, layer) = largest.unwrap();

    let cuts = Arc::new(AtomicUsize::new(0));
    let relay = start_flaky_relay(registry.address.clone(), cuts.clone());
    FlakyPull {
        host,
        registry,
        image: format!("{relay}/{PUBLIC}"),
        layer,
        layer_digest,
        cuts,
    }
}

fn never_uses_a_layer_with_a_wrong_digest(pull: &FlakyPull) {
    let mut damaged = pull.layer.clone();
    damaged[pull.layer.len() / 2] ^= 1;

    pull.pull_with_layer(&damaged).fails("its digest should be");

    assert!(template_names(&pull.host).is_empty());
}

fn gives_up_on_a_layer_that_is_cut_short(pull: &FlakyPull) {
    let half = &pull.layer[..pull.layer.len() / 2];

    pull.pull_with_layer(half).fails("its download stopped at");

    assert!(template_names(&pull.host).is_empty());
}

fn resumes_where_each_connection_broke(pull: &FlakyPull) {
    pull.cuts.store(0, Ordering::SeqCst);

    pull.pull_with_layer(&pull.layer).ok();

    let cuts = pull.cuts.load(Ordering::SeqCst);
    assert_eq!(cuts, pull.layer.len() / BYTES_PER_CONNECTION);
    assert_eq!(what_it_says(&pull.host, "app"), "whole");
}
