//! Archives that a client lends to a server on the same machine, by a hard link and not an upload.

use std::collections::HashMap;
use std::fs;
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;
use std::process::{Child, Command};

use serde_json::{Value, json};

use super::{build, sh_in_template};
use crate::support::host::Ran;
use crate::support::images::Layer;
use crate::support::{Host, args, assert_has, eventually, scenario, skip, wait_until};

/// An archive whose file `/version` holds this text.
fn image(version: &str) -> Vec<u8> {
    Layer::of_busybox().file("version", version).tar()
}

scenario!(
    a_file_that_changes_before_its_build_runs: change_files_of_queued_builds =>
    fails_the_build_if_it_is_a_lent_archive_that_was_written_to,
    fails_the_build_if_it_is_lent_weights_that_were_written_to,
    is_still_built_if_it_was_only_removed,
    is_built_as_it_was_if_it_was_uploaded,
);

struct ChangedFiles {
    host: Host,
    /// How each build has ended, by its template's name.
    outcomes: HashMap<&'static str, Ran>,
}

impl ChangedFiles {
    fn take_outcome(&mut self, template: &str) -> Ran {
        self.outcomes.remove(template).unwrap()
    }

    fn version_of(&self, template: &str) -> String {
        sh_in_template(&self.host, template, "cat /version")
    }
}

/// Starts a build with this client, and returns once the server has its files and its recipe.
fn begin_build(host: &Host, mut client: Command, name: &str, options: &[&str]) -> Child {
    client.args(["template", "build", name]).args(options);
    let building = client.spawn().unwrap();

    let path = format!("/templates/{name}/builds?statuses=building");
    wait_until("the build to start", || host.get(&path).get(0).is_some());
    building
}

/// Starts a build from `NAME.tar`, and returns once the client's hard link to that is gone again.
fn begin_build_of_archive(host: &Host, client: Command, name: &str) -> Child {
    let archive = host.write(format!("{name}.tar"), image("second"));
    let building = begin_build(host, client, name, &["--from", archive.to_str().unwrap()]);
    wait_until("the link to go", || {
        archive.metadata().unwrap().nlink() == 1
    });
    building
}

/// A build that holds one of the server's two places for builds, by pulling from a registry that
/// never answers.
struct StuckBuild {
    name: &'static str,
    client: Child,
    _connection: TcpStream,
}

impl StuckBuild {
    fn start(host: &Host, name: &'static str, registry: &TcpListener) -> Self {
        let image = format!("{}/app", registry.local_addr().unwrap());
        let client = begin_build(host, host.command(&[]), name, &["--from", &image]);
        let (connection, _) = registry.accept().unwrap();
        Self {
            name,
            client,
            _connection: connection,
        }
    }

    fn cancel(self, host: &Host) {
        host.run(&["template", "cancel", self.name]).ok();
        Ran::of(self.client).fails("cancelled");
    }
}

fn change_files_of_queued_builds() -> ChangedFiles {
    let host = Host::start("");
    host.write("written.tar", image("first"));
    build(&host, &["written", "--from", "written.tar"]).ok();

    let silent_registry = TcpListener::bind("127.0.0.1:0").unwrap();
    let stuck = ["one", "two"].map(|name| StuckBuild::start(&host, name, &silent_registry));

    let written = begin_build_of_archive(&host, host.command(&[]), "written");
    let removed = begin_build_of_archive(&host, host.command(&[]), "removed");
    let uploaded = begin_build_of_archive(&host, host.remote(&host.key(), &[]), "uploaded");
    host.write("steady.tar", image("steady"));
    host.write("weights.gguf", "GGUF first");
    let options = args("--from steady.tar --weights weights.gguf");
    let weighted = begin_build(&host, host.command(&[]), "weighted", &options);

    // Each file that is written to is still well formed, and as long as before.
    host.write("weights.gguf", "GGUF later");
    host.write("written.tar", image("latest"));
    host.write("uploaded.tar", image("latest"));
    fs::remove_file(host.folder.join("removed.tar")).unwrap();
    for stuck_build in stuck {
        stuck_build.cancel(&host);
    }

    let outcomes = HashMap::from([
        ("written", Ran::of(written)),
        ("weighted", Ran::of(weighted)),
        ("removed", Ran::of(removed)),
        ("uploaded", Ran::of(uploaded)),
    ]);
    ChangedFiles { host, outcomes }
}

fn fails_the_build_if_it_is_a_lent_archive_that_was_written_to(files: &mut ChangedFiles) {
    files
        .take_outcome("written")
        .fails("written to during the build");
    assert_eq!(files.version_of("written"), "first");
}

fn fails_the_build_if_it_is_lent_weights_that_were_written_to(files: &mut ChangedFiles) {
    files
        .take_outcome("weighted")
        .fails("written to during the build");
}

fn is_still_built_if_it_was_only_removed(files: &mut ChangedFiles) {
    files.take_outcome("removed").ok();
    assert_eq!(files.version_of("removed"), "second");
}

fn is_built_as_it_was_if_it_was_uploaded(files: &mut ChangedFiles) {
    files.take_outcome("uploaded").ok();
    assert_eq!(files.version_of("uploaded"), "second");
}

#[test]
fn an_archive_that_the_server_may_not_read_is_uploaded() {
    let mut host = Host::start("");
    if host.user.is_none_or(|server| server == 0) {
        return skip("it takes root, and a server that is not root");
    }
    let archive = host.folder.join("roots.tar");
    fs::write(&archive, image("root's")).unwrap();
    fs::set_permissions(&archive, PermissionsExt::from_mode(0o600)).unwrap();

    // For this one command the client is root.
    let servers_user = host.user.take();
    build(&host, &["roots", "--from", "roots.tar"]).ok();
    host.user = servers_user;

    assert_eq!(sh_in_template(&host, "roots", "cat /version"), "root's");
    let metadata = archive.metadata().unwrap();
    assert_eq!(metadata.nlink(), 1);
    assert_eq!(metadata.uid(), 0);
    assert_eq!(metadata.mode() & 0o777, 0o600);
}

scenario!(
    a_link_to_a_lent_archive: lend_archive =>
    serves_no_other_build,
    cannot_be_named_by_a_path_that_climbs,
    serves_its_own_build,
    is_cleaned_up_only_once_it_is_old,
    leaves_the_archive_when_it_goes,
);

struct Loan {
    host: Host,
    archive: PathBuf,
    /// The build for which the archive is lent.
    own_build: String,
    other_build: String,
    /// A build that has a folder in the place of a link.
    climbing_build: String,
}

/// The name by which a build refers to the files that are lent to it.
fn loan_name(build_id: &str) -> String {
    build_id.replace('-', "")
}

impl Loan {
    fn link_of(&self, build_id: &str) -> PathBuf {
        self.host
            .home
            .join(format!("scratch/lent-{}", loan_name(build_id)))
    }

    /// Starts a build with the files of this name, and returns its status once it has ended.
    fn finish_build(&self, build_id: &str, files: &str) -> Value {
        let path = format!("/templates/app/builds/{build_id}");
        let recipe = json!({"dormouse": {"files": files}});
        assert_eq!(self.host.api("POST", &format!("/v2{path}"), recipe).0, 202);

        eventually("the build to end", || {
            let status = self.host.get(&format!("{path}/status"));
            if status["status"] == "building" {
                return None;
            }
            Some(status)
        })
    }
}

fn new_build_id(host: &Host) -> String {
    let (_, created) = host.api("POST", "/v3/templates", json!({"name": "app"}));
    created["buildID"].as_str().unwrap().to_owned()
}

fn lend_archive() -> Loan {
    let host = Host::start("");
    let loan = Loan {
        archive: host.write("private.tar", image("private")),
        own_build: new_build_id(&host),
        other_build: new_build_id(&host),
        climbing_build: new_build_id(&host),
        host,
    };
    fs::hard_link(&loan.archive, loan.link_of(&loan.own_build)).unwrap();
    loan.host.make_folder(loan.link_of(&loan.climbing_build));
    loan
}

fn serves_no_other_build(loan: &Loan) {
    let status = loan.finish_build(&loan.other_build, &loan_name(&loan.own_build));
    assert_has(&status["reason"].to_string(), "have not been uploaded");
}

fn cannot_be_named_by_a_path_that_climbs(loan: &Loan) {
    let files = format!("{}/../../../private.tar", loan_name(&loan.climbing_build));
    let status = loan.finish_build(&loan.climbing_build, &files);
    assert_has(&status["reason"].to_string(), "have not been uploaded");
}

fn serves_its_own_build(loan: &Loan) {
    let status = loan.finish_build(&loan.own_build, &loan_name(&loan.own_build));
    assert_eq!(status["status"], "ready");
}

fn is_cleaned_up_only_once_it_is_old(loan: &mut Loan) {
    let link = loan.link_of(&loan.own_build);
    let host = &mut loan.host;
    // Other tests are using the usual cache, which `clean` would empty.
    host.run(&["down"]).ok();
    host.cache = host.make_folder("cache");
    host.up();
    fs::hard_link(&loan.archive, &link).unwrap();

    host.run(&["clean"]).ok();
    assert!(link.exists());

    host.run(&["clean", "--unused-for", "0s"]).ok();
    assert!(!link.exists());
}

fn leaves_the_archive_when_it_goes(loan: &Loan) {
    assert_eq!(fs::read(&loan.archive).unwrap(), image("private"));
}
