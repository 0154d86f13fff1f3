//! The mirror and sandboxes' credentials, against a real S3 server and the real git-remote-s3.

use serde_json::Value;

use super::{memory, note, person, put, status};
use crate::support::chat::Chat;
use crate::support::s3::{S3, SECRET};
use crate::support::sdk::passes;
use crate::support::{Host, assert_has, eventually, found_on_disk};

fn start_over(host: &Host, config: &str) {
    host.run(&["down"]).ok();
    std::fs::remove_dir_all(&host.home).unwrap();
    host.make_folder("home");
    host.configure(config);
    host.up();
}

#[test]
fn a_fact_outlives_its_sandbox_and_its_home_and_credentials_open_only_their_own() {
    let Some(s3) = S3::start() else { return };
    let host = Host::start(&s3.config());
    host.run(&["agent", "create", "noter", "--harness", "shell", "--memory"])
        .ok();
    let chat = Chat::new(&host, "noter");
    chat.say("echo 'The boiler is a Vaillant.' >/memory/knowledge/facts/boiler.md")
        .answer();
    host.run(&["chats", "rm", &chat.id]).ok();
    start_over(&host, &s3.config());
    memory(&host, &["restore"]).ok();
    host.run(&[
        "create",
        "box",
        "--memory-credentials",
        "--allow",
        "nothing.test",
    ])
    .ok();
    assert_eq!(
        host.sh("grep -rh Vaillant /memory/knowledge"),
        "The boiler is a Vaillant."
    );
    assert_has(
        &memory(&host, &["observations", "vaillant"]).ok(),
        "user_message",
    );

    let other = host.json(&["memory", "--end-user", "someone", "status"]);
    memory(&host, &["--end-user", "someone", "mirror"]).ok();
    let granted = || {
        serde_json::from_str::<Value>(
            &host.sh("sh -c \"$(sed -n 's/^credential_process = //p' $AWS_CONFIG_FILE)\""),
        )
        .unwrap()
    };
    let keys = granted();
    let [id, secret, token] =
        ["AccessKeyId", "SecretAccessKey", "SessionToken"].map(|name| keys[name].as_str().unwrap());
    let curl = r#"s3() { curl -so /tmp/said -w '%{http_code} ' --aws-sigv4 aws:amz:$AWS_REGION:s3 -u "$id" -H "x-amz-security-token: $token" -H 'x-amz-content-sha256: UNSIGNED-PAYLOAD' "${1/s3:\//$AWS_ENDPOINT_URL}" "${@:2}"; }"#;
    let requests = format!(
        "s3 $DORMOUSE_MIRROR/HEAD; s3 $DORMOUSE_OBSERVATIONS/a.jsonl -X PUT -d 'seen a heron'
        s3 $DORMOUSE_MIRROR/HEAD -X PUT -d x; s3 $DORMOUSE_MIRROR/HEAD -X DELETE; s3 $DORMOUSE_OBSERVATIONS/a.jsonl; s3 {0}/HEAD; s3 {1}/added/a -X PUT -d x",
        other["mirror"].as_str().unwrap(),
        other["observations"].as_str().unwrap()
    );
    assert_eq!(
        host.sh(&format!(
            "id='{id}:{secret}' token='{token}'; {curl}; {requests}"
        )),
        "200 200 403 403 403 403 403"
    );
    assert_has(
        &memory(&host, &["observations", "heron"]).ok(),
        "seen a heron",
    );
    let clone = |url: &str| {
        let folder = tempfile::tempdir().unwrap();
        let mut git = s3.client("git");
        git.envs([
            ("AWS_ACCESS_KEY_ID", id),
            ("AWS_SECRET_ACCESS_KEY", secret),
            ("AWS_SESSION_TOKEN", token),
        ]);
        git.args(["clone", url])
            .arg(folder.path())
            .output()
            .unwrap()
            .status
            .success()
            && folder.path().join("README.md").exists()
    };
    assert_eq!(
        [
            clone(&status(&host, "mirror")),
            clone(other["mirror"].as_str().unwrap())
        ],
        [true, false]
    );

    host.sh("env >/home/user/seen");
    host.run(&["sleep", "box"]).ok();
    assert_eq!(
        found_on_disk(
            &host.folder_of("box").join("disk.ext4"),
            ["DORMOUSE_MIRROR=", SECRET]
        ),
        [true, false]
    );
    assert_ne!(granted()["SessionToken"], keys["SessionToken"]);
}

#[test]
fn the_mirror_is_git_remote_s3s_and_outlasts_outages_and_crashes() {
    let Some(mut s3) = S3::start() else { return };
    let config = s3.config() + "[memory]\nmirror_after = '1s'";
    let host = Host::start(&config);
    put(&host, "first.md", "one\n");
    let (url, work) = (status(&host, "mirror"), tempfile::tempdir().unwrap());
    let settled = || {
        eventually("the mirror", || {
            (host.json(&["memory", "status"])["behind"] == false).then_some(())
        })
    };
    let only_bundle = || {
        [
            "HEAD".into(),
            format!("refs/heads/main/{}.bundle", status(&host, "head")),
        ]
    };
    let theirs = |s3: &S3, script: &str| {
        let identity =
            "git() { command git -c user.name=Ada -c user.email=ada@example.com \"$@\"; }";
        passes(
            s3.client("bash")
                .current_dir(&work)
                .env("URL", &url)
                .args(["-ec", &format!("{identity}; {script}")]),
        )
    };
    settled();
    assert_eq!(s3.keys(&url), only_bundle());
    theirs(
        &s3,
        "git clone -q $URL copy; cd copy; grep one first.md; echo two >pushed.md; git add .; git commit -m Pushed; git push",
    );

    s3.halt();
    put(&host, "during.md", "three\n");
    eventually("the problem", || {
        memory(&host, &["status"])
            .stderr
            .contains("the mirror is behind")
            .then_some(())
    });
    assert_has(
        &host.json(&["status"])["notices"].to_string(),
        "memories that are behind: 1",
    );
    s3.resume();
    settled();
    assert_eq!(
        (note(&host, "pushed"), s3.keys(&url)),
        ("two\n".into(), only_bundle().into())
    );

    host.configure(&s3.config());
    host.run(&["reload"]).ok();
    for step in ["mirror.locked", "mirror.uploaded", "mirror.replaced"] {
        put(&host, &format!("{step}.md"), step);
        host.write(format!("faults/{step}"), "crash");
        assert_ne!(memory(&host, &["mirror"]).code, 0);
        let elsewhere = Host::start(&s3.config());
        memory(&elsewhere, &["restore"]).ok();
        assert_eq!(
            [
                memory(&elsewhere, &["show", "during"]).code,
                memory(&elsewhere, &["show", step]).code
            ],
            [0, i32::from(step == "mirror.locked")]
        );
        elsewhere.crash_server();
        host.recover();
        memory(&host, &["mirror"]).ok();
        assert_eq!(s3.keys(&url), only_bundle());
    }

    // A repository that has nothing to do with ours is never overwritten, and is restored like one.
    host.run(&["down"]).ok();
    let prefix = url.strip_prefix("s3://bucket/").unwrap();
    s3.keys(&url).iter().for_each(|key| {
        drop(
            s3.try_python(&format!(
                "s3.delete_object(Bucket='bucket', Key='{prefix}/{key}')"
            ))
            .unwrap(),
        )
    });
    theirs(
        &s3,
        "git init -q -b main own; cd own; echo four >foreign.md; git add .; git commit -m Foreign; git push $URL main",
    );
    host.up();
    memory(&host, &["mirror"]).fails("memory restore");
    start_over(&host, &s3.config());
    memory(&host, &["restore"]).ok();
    assert_eq!(note(&host, "foreign"), "four\n");
}

#[test]
fn a_folder_serves_as_the_storage_and_a_damaged_mirror_is_named() {
    let config = "[storage]\nurl = '../elsewhere-disk'";
    let host = Host::start(config);
    memory(&host, &["restore"]).fails("there is no mirror");
    put(&host, "fact.md", "kept\n");
    start_over(&host, config);
    memory(&host, &["restore"]).ok();
    assert_eq!(note(&host, "fact"), "kept\n");
    // The repository alone is lost, and the records still say that it is mirrored.
    person(
        &host,
        "./dormouse down; rm -r home/memory; ./dormouse up; ./dormouse memory mirror",
    )
    .ok();
    assert_eq!(note(&host, "fact"), "kept\n");
    host.run(&["down"]).ok();
    person(
        &host,
        "truncate -s -30 elsewhere-disk/memory/*/refs/heads/main/*.bundle",
    )
    .ok();
    start_over(&host, config);
    memory(&host, &["restore"]).fails("is damaged");
    memory(&host, &["mirror"]).fails("is damaged");
    host.run(&["create", "--memory-credentials"])
        .fails("storage.role_arn");
}
