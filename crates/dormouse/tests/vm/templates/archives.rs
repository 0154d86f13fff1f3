//! Templates from archives: how layers are applied, what is refused, and whose quota they use.

use std::io::Read;

use serde_json::json;
use tar::EntryType;

use super::{build, host_with_tiny, sh_in_template, template_names};
use crate::support::host::{Ran, chown_to_product_user};
use crate::support::images::{BlobStore, Layer, busybox, docker_archive, gzip};
use crate::support::{Host, args, assert_has, in_containers, scenario, wait_until};

scenario!(
    an_image_with_two_layers: import_in_both_formats =>
    has_the_tree_that_docker_would_give,
    has_the_upper_layers_contents,
    has_its_configured_environment,
    keeps_every_owner_with_its_mode,
    keeps_its_folders_in_a_fresh_run_tmpfs,
    keeps_a_programs_capabilities,
);

/// The names of the templates, and of their sandboxes, that are made from an OCI archive and from
/// the output of `docker save`.
const FORMATS: [&str; 2] = ["oci", "saved"];

/// Version 2 of the attribute, with three capabilities permitted and effective. One byte of it is
/// a line break.
const CAPABILITIES: [u8; 20] = [
    1, 0, 0, 2, 0x0A, 0x04, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0,
];

fn lower_layer() -> Layer {
    Layer::of_busybox()
        .file("t/gone", "1")
        .file("t/opaque/old", "1")
        .file("t/folder/inside", "1")
        .file("t/linked", "old")
        .file("t/file", "1")
        .entry(EntryType::Directory, "run/postgresql", 0o2775, 999, "")
        .folder("real")
        .link(EntryType::Symlink, "via", "real")
        .entry(EntryType::Directory, "odd/closed", 0, 4321, "")
        .entry(EntryType::Regular, "odd/closed/none", 0, 70_000, "secret")
        .entry(EntryType::Regular, "odd/setuid", 0o4755, 1234, "")
        .entry(EntryType::Fifo, "odd/pipe", 0o600, 0, "")
        .attribute("security.capability", &CAPABILITIES)
        .entry(EntryType::Regular, "odd/cat", 0o755, 0, busybox())
}

/// Deletes, hides and replaces entries of the lower layer, and writes through one of its links.
fn upper_layer() -> Layer {
    Layer::new()
        .file("t/.wh.gone", "")
        .file("t/opaque/new", "2")
        .file("t/opaque/.wh..wh..opq", "")
        .file("t/folder", "now a file")
        .file("t/target", "new")
        .link(EntryType::Link, "t/linked", "t/target")
        .folder("t/file")
        .file("t/file/inside", "2")
        .file("via/through", "2")
}

fn import_in_both_formats() -> Host {
    let layers = [lower_layer().tar(), upper_layer().tar()];
    let config = json!({"Env": ["GREETING=hello there"], "WorkingDir": "/t"});
    let mut blobs = BlobStore::default();
    let image = blobs.image("amd64", &config, &layers);

    let host = Host::start("");
    host.write("oci.tar", blobs.oci_archive(&image));
    host.write("saved.tar.gz", gzip(&docker_archive(&config, &layers)));
    for (name, file) in FORMATS.into_iter().zip(["oci.tar", "saved.tar.gz"]) {
        build(&host, &[name, "--from", file]).ok();
        host.run(&["create", name, "-t", name]).ok();
    }
    host
}

#[track_caller]
fn assert_both_print(host: &Host, script: &str, expected: &str) {
    for sandbox in FORMATS {
        let printed = host.exec(sandbox, &["sh", "-c", script]).ok();
        assert_eq!(printed, expected, "{sandbox}");
    }
}

fn has_the_tree_that_docker_would_give(host: &Host) {
    let expected = ". ./file ./file/inside ./folder ./linked ./opaque ./opaque/new ./target \
                    /real /real/through";
    assert_both_print(host, "echo $(find . /real | sort)", expected);
}

fn has_the_upper_layers_contents(host: &Host) {
    let script = "cat folder linked; stat -c ' %h' linked";
    assert_both_print(host, script, "now a filenew 2");
}

fn has_its_configured_environment(host: &Host) {
    assert_both_print(host, "echo $GREETING", "hello there");
}

fn keeps_every_owner_with_its_mode(host: &Host) {
    // A container has only 65,536 ids.
    let high = if in_containers() { 65_534 } else { 70_000 };
    let expected = format!(
        "d---------:4321:4321 ----------:{high}:{high} -rwsr-xr-x:1234:1234 prw-------:0:0"
    );
    let script = "cd /odd; echo $(stat -c %A:%u:%g closed closed/none setuid pipe)";
    assert_both_print(host, script, &expected);
}

fn keeps_its_folders_in_a_fresh_run_tmpfs(host: &Host) {
    let script = "stat -c %a:%u /run/postgresql; stat -fc %T /run";
    assert_both_print(host, script, "2775:999\ntmpfs");
}

fn keeps_a_programs_capabilities(host: &Host) {
    for sandbox in FORMATS {
        let command = format!("exec -u 1234 {sandbox} -- /odd/cat /proc/self/status");
        assert_has(&host.run(&args(&command)).ok(), "CapEff:\t000000000000040a");
    }
}

scenario!(
    an_image_of_one_program: boot_bare_image =>
    runs_that_program,
    reports_that_it_has_no_shell,
    keeps_a_copied_file_through_a_sleep,
);

/// Boots an image that has no shell and no users.
fn boot_bare_image() -> Host {
    let root = Layer::new().entry(EntryType::Regular, "./echo", 0o755, 0, busybox());
    let archive = zstd::encode_all(root.tar().as_slice(), 1).unwrap();

    let host = Host::start("");
    host.write("root.tar.zst", archive);
    build(&host, &["bare", "--from", "root.tar.zst"]).ok();
    host.run(&["create", "box", "-t", "bare"]).ok();
    host
}

fn runs_that_program(host: &Host) {
    assert_eq!(host.exec("box", &["/echo", "alone"]).ok(), "alone");
}

fn reports_that_it_has_no_shell(host: &Host) {
    assert_eq!(host.exec("box", &["sh"]).code, 127);
}

fn keeps_a_copied_file_through_a_sleep(host: &Host) {
    host.write("note", "kept");
    host.run(&["cp", "note", "box:/tmp/note"]).ok();
    host.run(&["sleep", "box"]).ok();

    host.run(&["cp", "box:/tmp/note", "back"]).ok();

    assert_eq!(std::fs::read(host.folder.join("back")).unwrap(), b"kept");
}

scenario!(
    a_bad_archive: build_a_good_version =>
    is_refused_for_a_path_outside_its_root,
    is_refused_for_unpacking_past_the_size_limit,
    is_refused_for_a_wrong_digest,
    is_refused_for_another_architecture,
    is_refused_when_it_is_no_whole_tar,
    is_named_when_it_is_missing,
    makes_no_new_template,
    leaves_the_earlier_version,
    cannot_write_on_the_host_through_a_link,
);

const ALIAS: &str = "rki5dems9wqfm4r03t7g";

fn build_a_good_version() -> Host {
    let host = Host::start("[templates]\nmax_size = '64MiB'");
    host.write(
        "good.tar",
        Layer::of_busybox().file("version", "first").tar(),
    );
    build(&host, &["app", "--from", "good.tar", "--alias", ALIAS]).ok();
    host
}

#[track_caller]
fn assert_refused(host: &Host, archive: &[u8], cause: &str) {
    host.write("bad.tar", archive);
    build(host, &["app", "--from", "bad.tar"]).fails(cause);
}

/// Wraps one layer in an OCI archive.
fn as_image(layer: Vec<u8>, architecture: &str) -> Vec<u8> {
    let mut blobs = BlobStore::default();
    let image = blobs.image(architecture, &json!({}), &[layer]);
    blobs.oci_archive(&image)
}

fn plain_layer() -> Vec<u8> {
    Layer::new().file("a", "b".repeat(2000)).tar()
}

fn layer_of_65_mib() -> Vec<u8> {
    Layer::new().file("zeros", vec![0; 65 << 20]).tar()
}

fn is_refused_for_a_path_outside_its_root(host: &Host) {
    let root = Layer::new().file("a/../../outside", "x").tar();
    assert_refused(host, &root, "outside");

    let layer = Layer::new().file("../outside", "x").tar();
    assert_refused(host, &as_image(layer, "amd64"), "outside");

    let hard_link = Layer::new().link(EntryType::Link, "shadow", "../../etc/shadow");
    assert_refused(host, &hard_link.tar(), "shadow");
}

fn is_refused_for_unpacking_past_the_size_limit(host: &Host) {
    let huge = layer_of_65_mib();
    assert_refused(host, &gzip(&huge), "past the limit of 64 MiB");
    assert_refused(host, &as_image(huge, "amd64"), "past the limit of 64 MiB");
}

fn is_refused_for_a_wrong_digest(host: &Host) {
    const GZIP_MAGIC: [u8; 2] = [0x1F, 0x8B];
    let mut blobs = BlobStore::default();
    let image = blobs.image("amd64", &json!({}), &[plain_layer()]);
    for blob in blobs.0.values_mut() {
        // This byte is part of gzip's timestamp, so the layer still unpacks.
        if blob.starts_with(&GZIP_MAGIC) {
            blob[4] ^= 1;
        }
    }
    assert_refused(host, &blobs.oci_archive(&image), "its digest should be");
}

fn is_refused_for_another_architecture(host: &Host) {
    assert_refused(host, &as_image(plain_layer(), "arm64"), "arm64");
}

fn is_refused_when_it_is_no_whole_tar(host: &Host) {
    assert_refused(host, &plain_layer()[..1500], "cut");
    assert_refused(host, &b"<html>Not found</html>".repeat(100), "tar");
    assert_refused(host, &Layer::new().tar(), "empty");
}

fn is_named_when_it_is_missing(host: &Host) {
    build(host, &["app", "--from", "absent.tar"]).fails("absent.tar");
}

fn makes_no_new_template(host: &Host) {
    host.write("bad.tar", Layer::new().tar());
    build(host, &["new", "--from", "bad.tar"]).fails("empty");
    assert_eq!(template_names(host), ["app"]);
}

fn leaves_the_earlier_version(host: &Host) {
    assert_eq!(sh_in_template(host, ALIAS, "cat /version"), "first");
}

fn cannot_write_on_the_host_through_a_link(host: &Host) {
    // A link to an absolute path leads to that path in the image's own root.
    let outside = host.folder.join("elsewhere");
    let root = Layer::new()
        .link(EntryType::Symlink, "out", outside.to_str().unwrap())
        .file("out/file", "x");
    host.write("link.tar", root.tar());

    build(host, &["link", "--from", "link.tar"]).ok();

    assert!(!outside.join("file").exists());
}

scenario!(
    a_second_user: add_second_user =>
    hides_no_other_tag_with_their_own,
    keeps_their_tag_to_themselves,
    removes_only_their_own_template,
    cannot_build_past_their_quota,
    caches_layers_only_in_the_room_that_their_quota_leaves,
);

/// The user `other`, on a server whose operator has the template `tiny`.
struct SecondUser {
    host: Host,
    key: String,
}

impl SecondUser {
    fn cli(&self, line: &str) -> Ran {
        Ran::of_command(&mut self.host.remote(&self.key, &args(line)))
    }

    fn set_disk_quota(&self, size: &str) {
        self.host
            .run(&["user", "quota", "other", "--disk", size])
            .ok();
    }
}

fn add_second_user() -> SecondUser {
    let host = host_with_tiny();
    let key = host.run(&["user", "add", "other"]).ok();
    SecondUser { host, key }
}

fn hides_no_other_tag_with_their_own(user: &SecondUser) {
    user.host
        .write("own.tar", Layer::of_busybox().file("own", "").tar());
    user.cli("template build tiny:dev --from own.tar").ok();

    assert_eq!(user.cli("run -t tiny -- test -e /own").code, 1);
    assert_eq!(user.cli("run -t tiny:dev -- test -e /own").code, 0);
}

fn keeps_their_tag_to_themselves(user: &SecondUser) {
    user.host
        .run(&["create", "-t", "tiny:dev"])
        .fails("no template");
}

fn removes_only_their_own_template(user: &SecondUser) {
    user.cli("template rm acme/tiny").fails("cannot have a `/`");
    user.cli("template rm tiny").ok();
    user.cli("template rm tiny").fails("the operator's");
}

fn cannot_build_past_their_quota(user: &SecondUser) {
    user.set_disk_quota("64M");
    user.host.write("large.tar.gz", gzip(&layer_of_65_mib()));

    user.cli("template build large --from large.tar.gz")
        .fails("quota");
}

fn random_bytes(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    let mut source = std::fs::File::open("/dev/urandom").unwrap();
    source.read_exact(&mut bytes).unwrap();
    bytes
}

fn caches_layers_only_in_the_room_that_their_quota_leaves(user: &SecondUser) {
    let host = &user.host;
    let incompressible = Layer::new().file("noise", random_bytes(5 << 20));
    host.write("dense.tar", incompressible.tar());
    user.cli("template build dense --from dense.tar").ok();

    let users = host.json(&["user", "ls"]);
    let all_layers = host.cache.join("layers");
    let own_layers = all_layers.join(users[1]["id"].as_str().unwrap());
    std::fs::create_dir_all(&own_layers).unwrap();
    chown_to_product_user(&all_layers);
    chown_to_product_user(&own_layers);
    let large = host.write(own_layers.join("large"), vec![1u8; 5 << 20]);
    let small = host.write(own_layers.join("small"), vec![1u8; 1 << 20]);

    // The template takes 5 MiB, which leaves 4 for the cache.
    user.set_disk_quota("9M");

    wait_until("the layer that does not fit to go", || !large.exists());
    assert!(small.exists());
    let users = host.json(&["user", "ls"]);
    assert_eq!(users[1]["quota"]["used"]["disk_mib"], 5);
}
