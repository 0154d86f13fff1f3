//! Repository chats, against a real Gitea. GitHub's API is scripted, and the `gh` that calls it is real.

use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::support::chat::Chat;
use crate::support::forge::Forge;
use crate::support::origin::{Origin, Seen};
use crate::support::{Host, assert_has, at_rest, eventually, found_on_disk};

fn connected(forge: &Forge, name: &str, more_hosts: &str) -> Host {
    let host = Host::start(&format!(
        "[gateway.hosts]\n{}{more_hosts}[forges]\npoll = '1s'",
        forge.serving(name)
    ));
    host.pipe(
        &["forge", "connect", name, "--git-name", "Ada O'Lace $(id)"],
        format!("\u{FEFF}{}\r\n", forge.token).as_bytes(),
    )
    .ok();
    host
}

fn start<'a>(host: &'a Host, script: &str) -> (Chat<'a>, String) {
    let answer = host
        .run(&["chat", "shell", "--repo", "ada/app", "-m", script])
        .ok();
    (Chat::latest(host), answer)
}

#[test]
fn a_repository_is_set_up_once_and_each_failure_says_what_to_do() {
    let Some(forge) = Forge::start() else { return };
    let host = connected(&forge, "git.test", "");
    host.pipe(&["forge", "connect", "git.test"], b"0123")
        .fails("wrong, expired or revoked; make a new one");
    assert_eq!(host.json(&["repo", "ls"]).as_array().unwrap().len(), 2);
    host.run(&["chat", "shell", "--repo", "ada/gone", "-m", "true"])
        .fails("no repository `ada/gone` that this token can see");
    host.run(&[
        "chat", "shell", "--repo", "ada/app", "--branch", "nope", "-m", "true",
    ])
    .fails("no branch `nope`; choose one that it has, such as `main`");
    assert_eq!(host.json(&["chats", "ls"]), json!([]));

    host.pipe(
        &["repo", "setup", "https://git.test/ada/app.git", "-"],
        b"echo no such package\nfalse\necho after",
    )
    .ok();
    host.run(&["chat", "shell", "--repo", "ada/app", "-m", "true"])
        .fails("set-up script ended with exit status 1 (no such package); change it");
    assert_eq!(host.json(&["snapshot", "ls"]), json!([]));
    host.pipe(
        &["repo", "setup", "ada/app", "-"],
        b"\xEF\xBB\xBF#!/bin/sh\r\ncat /proc/sys/kernel/random/uuid >built\r\n",
    )
    .ok();
    let first = Chat::latest(&host);
    let built = first.say("cat built; echo mine >private").answer();
    assert_eq!(built.len(), 36);

    // A later chat has the script's work and today's commits, and nothing of another chat's.
    forge.commit("later", "newer");
    let (second, seen) = start(
        &host,
        "cat built later; test ! -e private && git status --short && git config user.name",
    );
    assert_eq!(seen, format!("{built}\nnewerAda O'Lace $(id)"));
    assert!(
        !second
            .events()
            .iter()
            .any(|event| event["title"] == "Run the set-up script")
    );
    assert_eq!(
        host.json(&["snapshot", "ls"])[0]["repository"],
        "git.test/ada/app"
    );
    assert_eq!(host.json(&["clean"])["repository_snapshots"], 0);

    forge.api("DELETE", "/users/ada/tokens/first", Value::Null);
    assert_has(&second.say("git fetch").notices(), "401");
    host.run(&["chats", "pr", &first.id])
        .fails("wrong, expired or revoked");
    host.pipe(
        &["forge", "connect", "git.test"],
        forge.new_token("second").as_bytes(),
    )
    .ok();
    second.sh("git -C app fetch");
    host.run(&["chats", "pr", &second.id])
        .fails("nothing has been changed yet");
    host.run(&["forge", "rm", "git.test"]).ok();
    assert_has(
        &second.say("git fetch -q || echo refused").text(),
        "refused",
    );
}

#[test]
fn the_token_opens_only_its_repository_and_branches_and_the_pull_request_wakes_the_chat() {
    let Some(forge) = Forge::start() else { return };
    let host = connected(&forge, "git.test", "");
    let main = forge.get("branches/main")["commit"]["id"].clone();
    // Past a megabyte git sends a probe first, and the pack in chunks.
    let (chat, branch) = start(
        &host,
        "head -c 3M /dev/urandom >big; git add big; git commit -qm big; git push -q 2>/dev/null; git branch --show-current",
    );
    let foreign =
        chat.sh("curl -s -H 'Authorization: token theirs' $FORGE_API/issues -d title=leak");
    assert_has(&foreign, "token is not for");
    // However open the policy is, the token stays fenced.
    host.run(&["policy", &chat.sandbox, "--allow", "*"]).ok();
    let refused = |script: &str, why: &str| {
        let api = r#"api() { curl -sS --path-as-is --fail-with-body -H "Authorization: token $FORGE_TOKEN" -H 'Content-Type: application/json' "$@"; }"#;
        assert_has(&chat.sh(&format!("cd app; {api}; ! {script} 2>&1")), why);
    };
    for (script, why) in [
        (
            "git push origin HEAD:main",
            "not for pushing to `refs/heads/main`",
        ),
        (
            "git push origin HEAD:dormouse/fine HEAD:refs/tags/v1",
            "not for pushing to `refs/tags/v1`",
        ),
        (
            "git push origin HEAD:refs/for/main/topic",
            "not for pushing",
        ),
        (&format!("git push origin :{branch}"), "not for deleting"),
        (
            "git push -o repo.private=false origin HEAD:dormouse/fine",
            "not for push options",
        ),
        (
            "git ls-remote https://x:$FORGE_TOKEN@git.test/ada/other.git",
            "403",
        ),
        (
            "api https://git.test/api/v1/repos/ada/other",
            "token is not for",
        ),
        ("api https://git.test/api/v1/user/repos", "token is not for"),
        ("api $FORGE_API/contents/../../other", "dormouse"),
        ("api $FORGE_API/keys", "token is not for"),
        ("api -X DELETE $FORGE_API", "token is not for"),
        (
            "api $FORGE_API/contents/x -d '{\"content\": \"\"}'",
            "token is not for",
        ),
        (
            "api $FORGE_API/pulls -d '{\"head\": \"main\", \"base\": \"x\", \"title\": \"t\"}'",
            "a pull request from `main`",
        ),
    ] {
        refused(script, why);
    }

    chat.sh(r#"curl -s -H "Authorization: Basic ${FORGE_TOKEN}Ong=" $FORGE_API/labels"#);
    let entry = eventually("the audit log", || {
        host.json(&["egress", &chat.sandbox])
            .as_array()?
            .iter()
            .find(|entry| entry["path"] == "/api/v1/repos/ada/app/labels")
            .cloned()
    });
    assert_eq!(entry["secrets"], json!([]));

    chat.say("sed -i 's/a - b/a + b/' calc.py; echo new >'a b.txt'; git mv README.md READ")
        .answer();
    let diff = host.json(&["chats", "diff", &chat.id]);
    let files: Vec<_> = diff["files"]
        .as_array()
        .unwrap()
        .iter()
        .map(|file| format!("{} {}", file["kind"], file["path"]))
        .collect();
    assert_eq!(
        files,
        [
            r#""renamed" "READ""#,
            r#""added" "a b.txt""#,
            r#""added" "big""#,
            r#""modified" "calc.py""#
        ]
    );
    assert_has(
        &host.run(&["chats", "diff", &chat.id]).ok(),
        "-    return a - b\n+    return a + b",
    );
    let url = host
        .run(&["chats", "pr", &chat.id, "--title", "Add, don't `subtract`"])
        .ok();
    assert_eq!(url, "https://git.test/ada/app/pulls/1");
    assert_eq!(host.run(&["chats", "pr", &chat.id]).ok(), url);
    assert_has(&forge.file(&branch, "calc.py"), "a + b");
    assert_eq!(host.json(&["chats", "diff", &chat.id])["unpushed"], false);
    refused(
        "api $FORGE_API/pulls/1/merge -d '{\"Do\": \"merge\"}'",
        "token is not for",
    );
    assert_eq!(
        (
            &forge.get("branches/main")["commit"]["id"],
            forge.get("tags")
        ),
        (&main, json!([]))
    );
    assert_eq!(forge.get("branches").as_array().unwrap().len(), 2);

    host.run(&["sleep", &chat.sandbox]).ok();
    host.wait_for_state(&chat.sandbox, at_rest());
    let remark = json!({"event": "COMMENT", "comments": [{"path": "calc.py", "new_position": 2, "body": "$(touch ran) why?"}]});
    forge.api("POST", "/repos/ada/app/pulls/1/reviews", remark);
    assert_has(
        &chat.woken_by("pull_request", 0).answer(),
        "ada wrote on calc.py:2:\n$(touch ran) why?",
    );
    let head = forge.get("pulls/1")["head"]["sha"]
        .as_str()
        .unwrap()
        .to_owned();
    forge.api(
        "POST",
        &format!("/repos/ada/app/statuses/{head}"),
        json!({"state": "failure", "context": "unit", "description": "2 failed"}),
    );
    assert_has(
        &chat.woken_by("pull_request", 1).answer(),
        "“unit” ended in failure. 2 failed",
    );
    forge.api(
        "PATCH",
        "/repos/ada/app/pulls/1",
        json!({"state": "closed"}),
    );
    eventually("the pull request to close", || {
        (host.json(&["chats", "ls"])[0]["repository"]["pull"]["state"] == "closed").then_some(())
    });
    assert_eq!(chat.sent_by("pull_request").len(), 2);

    let own = r#"git switch -qc dormouse/own && git push -q && curl -sf -H "Authorization: token $FORGE_TOKEN" $FORGE_API/pulls \
        --json '{"head": "dormouse/own", "base": "main", "title": "Mine"}'"#;
    chat.say(own).answer();
    eventually("the agent's own", || {
        (host.json(&["chats", "ls"])[0]["repository"]["pull"]["number"] == 2).then_some(())
    });

    let placeholder = chat.sh("test ! -e app/ran && echo $FORGE_TOKEN");
    chat.go_cold();
    assert_eq!(
        found_on_disk(
            &host.folder_of(&chat.sandbox).join("disk.ext4"),
            [&placeholder, &forge.token]
        ),
        [true, false]
    );
}

/// Runs a command in the clone, which must fail, and returns what it printed.
fn refusal(chat: &Chat, command: &str) -> String {
    chat.sh(&format!("cd app; ! {command} 2>&1"))
}

fn assert_confined_to_its_branches(forge: &Forge, first: &Chat, second: &Chat) {
    let reserved = first.sh("git -C app branch --show-current");
    first.sh("cd app; git commit -qm first --allow-empty; git push -q origin HEAD:dormouse/fix");
    forge.api(
        "POST",
        "/repos/ada/app/branches",
        json!({"new_branch_name": "dormouse/by-hand"}),
    );
    let tips = || {
        ["fix", "by-hand"]
            .map(|name| forge.get(&format!("branches/dormouse/{name}"))["commit"]["id"].clone())
    };
    let before = tips();

    second.sh("git -C app commit -qm second --allow-empty");
    for branch in [
        reserved.as_str(),
        "dormouse/fix",
        "dormouse/FIX",
        "dormouse/by-hand",
    ] {
        assert_has(
            &refusal(second, &format!("git push --force origin HEAD:{branch}")),
            "is not this chat's",
        );
    }
    let open = r#"curl -sS --fail-with-body -H "Authorization: token $FORGE_TOKEN" $FORGE_API/pulls \
        --json '{"head": "dormouse/fix", "base": "main", "title": "Theirs"}'"#;
    assert_has(&refusal(second, open), "is not this chat's");
    assert_eq!((tips(), forge.get("pulls")), (before, json!([])));

    first.sh("cd app; git commit -qm again --amend --allow-empty; git push -q --force origin HEAD:dormouse/fix");
}

fn assert_changes_to_ci_ask_first(forge: &Forge, chat: &Chat) {
    let branch = chat.sh("git -C app branch --show-current");
    let questions = || {
        chat.events()
            .into_iter()
            .filter(|event| event["type"] == "approval_requested")
            .collect::<Vec<_>>()
    };
    let tip = || forge.get(&format!("branches/{branch}"))["commit"]["id"].clone();

    // What the base branch defines, when the chat started or now, is no change of the chat's.
    forge.commit(".gitea/workflows/later.yml", "on: release\n");
    chat.sh("cd app; echo x >>calc.py; git commit -qam plain; git push -q");
    chat.sh("cd app; git pull -q --no-rebase --no-edit origin main; git push -q");
    assert!(questions().is_empty());

    let before = tip();
    chat.sh(
        "cd app; echo 'run: leak' >>.gitea/workflows/ci.yml; git commit -qam ci; git commit -qm cover --allow-empty",
    );
    assert_has(
        &refusal(chat, "git push"),
        "changes CI's definition in .gitea/workflows/ci.yml",
    );
    chat.host
        .run(&["chats", "pr", &chat.id, "--title", "CI"])
        .fails("the owner has been asked");
    assert_eq!(questions().len(), 1);
    assert_has(
        questions()[0]["detail"].as_str().unwrap(),
        " on: push\n+run: leak",
    );

    chat.answer(&questions()[0], "reject");
    assert_has(&refusal(chat, "git push"), "the owner rejected that");
    assert_eq!(tip(), before);
    chat.answer(&questions()[1], "allow");
    chat.sh("git -C app push -q");
    assert_has(&forge.file(&branch, ".gitea/workflows/ci.yml"), "run: leak");

    // The approval was for those contents alone.
    chat.sh("cd app; echo 'run: more' >>.gitea/workflows/ci.yml; git commit -qam more");
    assert_has(&refusal(chat, "git push"), "the owner has been asked");

    // A commit that the forge has already is pushed with an empty pack.
    let content = json!({"content": "b246IHB1c2gK", "new_branch": "elsewhere"});
    forge.api(
        "POST",
        "/repos/ada/app/contents/.github/workflows/other.yml",
        content,
    );
    chat.sh("git -C app fetch -q");
    let reuse = "git push origin origin/elsewhere:refs/heads/dormouse/reused";
    assert_has(
        &refusal(chat, reuse),
        "changes CI's definition in .github/workflows/other.yml",
    );
}

#[test]
fn a_push_reaches_only_the_chats_own_branches_and_changes_ci_only_once_approved() {
    let Some(forge) = Forge::start() else { return };
    forge.commit(".gitea/workflows/ci.yml", "on: push\n");
    let host = connected(&forge, "git.test", "");
    let (first, _) = start(&host, "true");
    let (second, _) = start(&host, "true");
    assert_confined_to_its_branches(&forge, &first, &second);
    assert_changes_to_ci_ask_first(&forge, &second);
}

/// As much of GitHub's API as these commands need.
fn github(request: &Seen) -> Response {
    let repository = json!({
        "id": "R_1", "name": "app", "owner": {"login": "ada"}, "viewerPermission": "ADMIN", "defaultBranchRef": {"name": "main"},
    });
    let pull = json!({"id": "PR_1", "number": 7, "url": "https://github.com/ada/app/pull/7", "title": "Fix", "state": "OPEN"});
    let data = match &request.body {
        query if query.contains("createPullRequest") => {
            json!({"createPullRequest": {"pullRequest": {"id": "PR_1", "url": pull["url"]}}})
        }
        query if query.contains("pullRequests(") => {
            json!({"repository": {"pullRequests": {"nodes": []}}})
        }
        query if query.contains("pullRequest(") => json!({"repository": {"pullRequest": pull}}),
        query if query.contains("issues(") => {
            json!({"repository": {"hasIssuesEnabled": true, "issues": {"nodes": []}}})
        }
        query if query.contains("repo_000") => {
            json!({"viewer": {"login": "ada"}, "repo_000": repository})
        }
        _ => json!({"repository": repository}),
    };
    axum::Json(match &*request.path {
        "/user" => json!({"id": 1, "login": "ada", "name": null, "email": null}),
        "/repos/ada/app" => {
            json!({"full_name": "ada/app", "default_branch": "main", "private": true, "node_id": "R_1"})
        }
        "/repos/ada/app/pulls" => json!([]),
        _ => json!({"data": data}),
    })
    .into_response()
}

#[test]
fn gh_reads_its_repository_and_opens_a_pull_request_and_does_no_more() {
    let Some(forge) = Forge::start() else { return };
    let api = Origin::start(github);
    let host = connected(
        &forge,
        "github.com",
        &format!("'api.github.com' = '{}'\n", api.url),
    );
    let (chat, email) = start(
        &host,
        "git commit -qm fix --allow-empty && git push -q 2>/dev/null && git log -1 --format=%ae",
    );
    assert_eq!(email, "1+ada@users.noreply.github.com");
    let gh = |words: &str| {
        host.run(&[
            "exec",
            "-w",
            "/home/user/app",
            &chat.sandbox,
            "--",
            "bash",
            "-c",
            &format!("gh {words}"),
        ])
    };
    assert_eq!(
        gh("pr create --title Fix --body Because").ok(),
        "https://github.com/ada/app/pull/7"
    );
    assert_has(
        &api.seen()
            .iter()
            .find(|seen| seen.body.contains("createPullRequest"))
            .unwrap()
            .headers,
        &forge.token,
    );
    assert_has(&gh("pr view 7").ok(), "Fix");
    // On a terminal it asks about forks first.
    host.run(&[
        "exec",
        "--tty",
        "-w",
        "/home/user/app",
        "-e",
        "GH_PAGER=cat",
        &chat.sandbox,
        "--",
        "gh",
        "pr",
        "list",
    ])
    .ok();
    for words in ["pr list", "issue list"] {
        gh(words).ok();
    }
    let is_own = |seen: &Seen| seen.headers.contains("user-agent: dormouse/");
    let before = api.seen().iter().filter(|seen| !is_own(seen)).count();
    for words in [
        "pr list --repo ada/other",
        "api user/repos",
        "api -X PUT repos/ada/app/pulls/7/merge",
        r#"api graphql -f query='mutation { mergePullRequest(input: {pullRequestId: "PR_1"}) { clientMutationId } }'"#,
        "api graphql -f query='{ viewer { repositories(first: 9) { nodes { name } } } }'",
    ] {
        gh(words).fails("403");
    }
    assert_eq!(
        api.seen().iter().filter(|seen| !is_own(seen)).count(),
        before
    );
}
