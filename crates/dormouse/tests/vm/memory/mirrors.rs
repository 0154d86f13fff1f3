//! The mirror and sandboxes' credentials, against a real S3 server and the real git-remote-s3.

use serde_json::Value;
use tempfile::TempDir;

use super::{add_note, as_person, end_user_status, memory, note, status};
use crate::support::s3::{S3, SECRET, has_s3};
use crate::support::sdk::run_to_success;
use crate::support::{Host, args, assert_has, found_on_disk, scenario, wait_until};
use crate::tools::agent;

/// Stops the server, and starts one in an empty home.
fn lose_home(host: &Host, config: &str) {
    host.run(&["down"]).ok();
    std::fs::remove_dir_all(&host.home).unwrap();
    host.make_folder("home");
    host.configure(config);
    host.up();
}

scenario!(
    a_memory_in_s3 if has_s3: restore_into_a_new_home =>
    has_a_fact_that_outlived_its_home,
    has_observations_that_outlived_their_home,
    grants_a_sandbox_only_its_own_paths,
    finds_an_observation_that_a_sandbox_has_added,
    lets_a_sandbox_clone_only_its_own_mirror,
    keeps_the_operators_key_off_the_sandboxs_disk,
    renews_a_sandboxs_credentials_when_it_wakes,
);

struct Restored {
    host: Host,
    s3: S3,
    /// The credentials that `box` was first given.
    credentials: Credentials,
}

/// Temporary credentials for S3.
struct Credentials {
    id: String,
    secret: String,
    token: String,
}

impl Credentials {
    /// Gets the credentials of `box` as an AWS SDK in it would.
    fn of_box(host: &Host) -> Self {
        let ask = "sh -c \"$(sed -n 's/^credential_process = //p' $AWS_CONFIG_FILE)\"";
        let granted: Value = serde_json::from_str(&host.sh(ask)).unwrap();
        let field = |name: &str| granted[name].as_str().unwrap().to_owned();
        Self {
            id: field("AccessKeyId"),
            secret: field("SecretAccessKey"),
            token: field("SessionToken"),
        }
    }
}

impl Restored {
    /// Makes a signed request from `box`, and returns its status. `url` starts with `s3://`, and
    /// may use the sandbox's variables.
    fn request(&self, url: &str, options: &str) -> String {
        let Credentials { id, secret, token } = &self.credentials;
        let script = format!(
            r#"url={url}
            curl -so /tmp/said -w '%{{http_code}}' --aws-sigv4 aws:amz:$AWS_REGION:s3 \
                -u '{id}:{secret}' -H 'x-amz-security-token: {token}' \
                -H 'x-amz-content-sha256: UNSIGNED-PAYLOAD' \
                "${{url/s3:\//$AWS_ENDPOINT_URL}}" {options}"#
        );
        self.host.sh(&script)
    }

    /// Whether git-remote-s3 can clone a mirror with the credentials of `box`.
    fn can_clone(&self, url: &str) -> bool {
        let folder = tempfile::tempdir().unwrap();
        let mut git = self.s3.client("git");
        git.env("AWS_ACCESS_KEY_ID", &self.credentials.id)
            .env("AWS_SECRET_ACCESS_KEY", &self.credentials.secret)
            .env("AWS_SESSION_TOKEN", &self.credentials.token)
            .args(["clone", url])
            .arg(folder.path());
        let cloned = git.output().unwrap();
        cloned.status.success() && folder.path().join("README.md").exists()
    }
}

/// Has a chat note a fact, loses the chat and the home, and restores the memory from S3.
fn restore_into_a_new_home() -> Restored {
    let s3 = S3::start();
    let host = Host::start(&s3.config());
    let chat = agent(&host, "noter", &["--harness", "shell", "--memory"]);
    chat.say("echo 'The boiler is a Vaillant.' >/memory/knowledge/facts/boiler.md")
        .answer();
    host.run(&["chats", "rm", &chat.id]).ok();

    lose_home(&host, &s3.config());
    memory(&host, &["restore"]).ok();
    host.run(&args(
        "create box --memory-credentials --allow nothing.test",
    ))
    .ok();
    let credentials = Credentials::of_box(&host);
    Restored {
        host,
        s3,
        credentials,
    }
}

fn has_a_fact_that_outlived_its_home(restored: &Restored) {
    let found = restored.host.sh("grep -rh Vaillant /memory/knowledge");
    assert_eq!(found, "The boiler is a Vaillant.");
}

fn has_observations_that_outlived_their_home(restored: &Restored) {
    let found = memory(&restored.host, &["observations", "vaillant"]).ok();
    assert_has(&found, "user_message");
}

fn grants_a_sandbox_only_its_own_paths(restored: &Restored) {
    let host = &restored.host;
    let others_head = end_user_status(host, "someone", "mirror") + "/HEAD";
    let others_observation = end_user_status(host, "someone", "observations") + "/added/a";
    memory(host, &["--end-user", "someone", "mirror"]).ok();

    // A sandbox may read its mirror and add observations, and nothing else.
    for (url, options, expected) in [
        ("$DORMOUSE_MIRROR/HEAD", "", "200"),
        (
            "$DORMOUSE_OBSERVATIONS/a.jsonl",
            "-X PUT -d 'seen a heron'",
            "200",
        ),
        ("$DORMOUSE_MIRROR/HEAD", "-X PUT -d x", "403"),
        ("$DORMOUSE_MIRROR/HEAD", "-X DELETE", "403"),
        ("$DORMOUSE_OBSERVATIONS/a.jsonl", "", "403"),
        (others_head.as_str(), "", "403"),
        (others_observation.as_str(), "-X PUT -d x", "403"),
    ] {
        assert_eq!(restored.request(url, options), expected, "{url} {options}");
    }
}

fn finds_an_observation_that_a_sandbox_has_added(restored: &Restored) {
    let found = memory(&restored.host, &["observations", "heron"]).ok();
    assert_has(&found, "seen a heron");
}

fn lets_a_sandbox_clone_only_its_own_mirror(restored: &Restored) {
    let host = &restored.host;
    assert!(restored.can_clone(&status(host, "mirror")));
    assert!(!restored.can_clone(&end_user_status(host, "someone", "mirror")));
}

fn keeps_the_operators_key_off_the_sandboxs_disk(Restored { host, .. }: &Restored) {
    host.sh("env >/home/user/seen");
    host.run(&["sleep", "box"]).ok();

    let disk = host.folder_of("box").join("disk.ext4");
    let [has_environment, has_key] = found_on_disk(&disk, ["DORMOUSE_MIRROR=", SECRET]);
    assert!(has_environment);
    assert!(!has_key);
}

fn renews_a_sandboxs_credentials_when_it_wakes(restored: &Restored) {
    let renewed = Credentials::of_box(&restored.host);
    assert_ne!(renewed.token, restored.credentials.token);
}

scenario!(
    the_mirror if has_s3: mirror_one_note =>
    is_one_bundle_beside_its_head,
    takes_a_push_from_git_remote_s3,
    is_reported_as_behind_during_an_outage,
    catches_up_with_that_push_merged_after_the_outage,
    stays_restorable_through_a_crash_at_any_step,
    never_overwrites_an_unrelated_repository,
    restores_an_unrelated_repository,
);

struct Mirror {
    host: Host,
    s3: S3,
    url: String,
    /// The folder in which a person works with git-remote-s3.
    work: TempDir,
}

impl Mirror {
    fn wait_until_current(&self) {
        wait_until("the mirror", || {
            self.host.json(&["memory", "status"])["behind"] == false
        });
    }

    #[track_caller]
    fn assert_is_one_current_bundle(&self) {
        let bundle = format!("refs/heads/main/{}.bundle", status(&self.host, "head"));
        assert_eq!(self.s3.keys(&self.url), ["HEAD", bundle.as_str()]);
    }

    /// Runs a script whose git reaches S3 directly, with the mirror's URL in `$URL`.
    #[track_caller]
    fn with_git_remote_s3(&self, script: &str) {
        let identity =
            "git() { command git -c user.name=Ada -c user.email=ada@example.com \"$@\"; }";
        let mut shell = self.s3.client("bash");
        shell
            .current_dir(&self.work)
            .env("URL", &self.url)
            .args(["-ec", &format!("{identity}; {script}")]);
        run_to_success(&mut shell);
    }
}

fn mirror_one_note() -> Mirror {
    let s3 = S3::start();
    let host = Host::start(&(s3.config() + "[memory]\nmirror_after = '1s'"));
    add_note(&host, "first.md", "one\n");
    let url = status(&host, "mirror");
    Mirror {
        host,
        s3,
        url,
        work: tempfile::tempdir().unwrap(),
    }
}

fn is_one_bundle_beside_its_head(mirror: &Mirror) {
    mirror.wait_until_current();
    mirror.assert_is_one_current_bundle();
}

fn takes_a_push_from_git_remote_s3(mirror: &Mirror) {
    let script = "git clone -q $URL copy
        cd copy
        grep one first.md
        echo two >pushed.md
        git add .
        git commit -m Pushed
        git push";
    mirror.with_git_remote_s3(script);
}

fn is_reported_as_behind_during_an_outage(mirror: &mut Mirror) {
    mirror.s3.stop();
    let host = &mirror.host;
    add_note(host, "during.md", "three\n");

    wait_until("the problem", || {
        memory(host, &["status"])
            .stderr
            .contains("the mirror is behind")
    });
    let notices = host.json(&["status"])["notices"].to_string();
    assert_has(&notices, "memories that are behind: 1");
}

fn catches_up_with_that_push_merged_after_the_outage(mirror: &mut Mirror) {
    mirror.s3.resume();
    mirror.wait_until_current();

    assert_eq!(note(&mirror.host, "pushed"), "two\n");
    mirror.assert_is_one_current_bundle();
}

fn stays_restorable_through_a_crash_at_any_step(mirror: &Mirror) {
    let Mirror { host, s3, .. } = mirror;
    // Without the short delay, the server mirrors only when it is told to.
    host.configure(&s3.config());
    host.run(&["reload"]).ok();

    for step in ["mirror.locked", "mirror.uploaded", "mirror.replaced"] {
        add_note(host, &format!("{step}.md"), step);
        host.write(format!("faults/{step}"), "crash");
        assert_ne!(memory(host, &["mirror"]).code, 0);

        let elsewhere = Host::start(&s3.config());
        memory(&elsewhere, &["restore"]).ok();
        memory(&elsewhere, &["show", "during"]).ok();
        // The newest note is there once its bundle has been uploaded.
        let expected_code = if step == "mirror.locked" { 1 } else { 0 };
        assert_eq!(
            memory(&elsewhere, &["show", step]).code,
            expected_code,
            "{step}"
        );
        elsewhere.crash_server();

        host.recover();
        memory(host, &["mirror"]).ok();
        mirror.assert_is_one_current_bundle();
    }
}

fn never_overwrites_an_unrelated_repository(mirror: &Mirror) {
    mirror.host.run(&["down"]).ok();
    mirror.s3.delete_below(&mirror.url);
    let script = "git init -q -b main own
        cd own
        echo four >foreign.md
        git add .
        git commit -m Foreign
        git push $URL main";
    mirror.with_git_remote_s3(script);
    mirror.host.up();

    memory(&mirror.host, &["mirror"]).fails("memory restore");
}

fn restores_an_unrelated_repository(Mirror { host, s3, .. }: &Mirror) {
    lose_home(host, &s3.config());
    memory(host, &["restore"]).ok();
    assert_eq!(note(host, "foreign"), "four\n");
}

scenario!(
    a_folder_as_the_storage: start_with_folder =>
    has_nothing_to_restore_at_first,
    restores_a_lost_home,
    restores_a_lost_repository,
    names_a_damaged_mirror,
    grants_no_credentials,
);

const FOLDER_STORAGE: &str = "[storage]\nurl = '../elsewhere-disk'";

fn start_with_folder() -> Host {
    Host::start(FOLDER_STORAGE)
}

fn has_nothing_to_restore_at_first(host: &Host) {
    memory(host, &["restore"]).fails("there is no mirror");
}

fn restores_a_lost_home(host: &Host) {
    add_note(host, "fact.md", "kept\n");
    lose_home(host, FOLDER_STORAGE);

    memory(host, &["restore"]).ok();

    assert_eq!(note(host, "fact"), "kept\n");
}

fn restores_a_lost_repository(host: &Host) {
    // The database survives, and still says that the repository is mirrored.
    host.run(&["down"]).ok();
    std::fs::remove_dir_all(host.home.join("memory")).unwrap();
    host.up();

    memory(host, &["mirror"]).ok();

    assert_eq!(note(host, "fact"), "kept\n");
}

fn names_a_damaged_mirror(host: &Host) {
    host.run(&["down"]).ok();
    as_person(
        host,
        "truncate -s -30 elsewhere-disk/memory/*/refs/heads/main/*.bundle",
    )
    .ok();
    lose_home(host, FOLDER_STORAGE);

    memory(host, &["restore"]).fails("is damaged");
    memory(host, &["mirror"]).fails("is damaged");
}

fn grants_no_credentials(host: &Host) {
    host.run(&["create", "--memory-credentials"])
        .fails("storage.role_arn");
}
