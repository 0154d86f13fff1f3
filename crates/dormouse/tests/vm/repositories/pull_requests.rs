//! What a chat's token opens, and the life of the chat's pull request.

use serde_json::{Value, json};

use super::{connected_host, start_chat};
use crate::support::chat::{Chat, ChatIds};
use crate::support::forge::{Forge, has_forge};
use crate::support::{
    Host, assert_has, eventually, found_on_disk, items, resting_state, scenario, string, wait_until,
};

/// Defines `api`, which is curl with the chat's token.
const API_FUNCTION: &str = r#"api() {
    curl -sS --path-as-is --fail-with-body -H "Authorization: token $FORGE_TOKEN" \
        -H 'Content-Type: application/json' "$@"
}"#;

const NOT_FOR_THAT: &str = "token is not for";

/// A chat that has pushed a commit to its branch.
struct Work {
    host: Host,
    forge: Forge,
    chat: ChatIds,
    branch: String,
    /// The commit that `main` had before the chat began.
    main: Value,
}

fn tip_of_main(forge: &Forge) -> Value {
    forge.get("branches/main")["commit"]["id"].clone()
}

impl Work {
    fn start() -> Self {
        let forge = Forge::start();
        let host = connected_host(&forge, "git.test", "");
        let main = tip_of_main(&forge);
        // Past a megabyte git sends a probe first, and the pack in chunks.
        let script = "head -c 3M /dev/urandom >big; git add big; git commit -qm big; \
                      git push -q 2>/dev/null; git branch --show-current";
        let (chat, branch) = start_chat(&host, script);
        Self {
            chat: chat.ids(),
            host,
            forge,
            branch,
            main,
        }
    }

    fn chat(&self) -> Chat<'_> {
        self.chat.on(&self.host)
    }

    /// Checks that a command in the clone fails for this reason. It may use [`API_FUNCTION`].
    #[track_caller]
    fn assert_refused(&self, command: &str, reason: &str) {
        let script = format!("cd app; {API_FUNCTION}; ! {command} 2>&1");
        assert_has(&self.chat().sh(&script), reason);
    }

    fn diff(&self) -> Value {
        self.host.json(&["chats", "diff", &self.chat.id])
    }

    /// Returns what the server knows of the chat's pull request.
    fn pull_request(&self) -> Value {
        self.host.json(&["chats", "ls"])[0]["repository"]["pull"].clone()
    }
}

scenario!(a_chat_with_a_branch if has_forge: Work::start =>
    cannot_write_with_a_foreign_token,
    pushes_to_no_other_ref_whatever_its_policy,
    cannot_delete_its_branch,
    cannot_send_push_options,
    reaches_no_other_repository,
    reaches_little_of_its_own_repositorys_api,
    opens_no_pull_request_from_another_branch,
    gets_no_token_for_a_garbled_placeholder,
    lists_its_changes,
    shows_its_diff,
    opens_one_pull_request,
    pushes_its_changes_for_that,
    cannot_merge_it,
    has_changed_no_other_ref,
    is_woken_by_a_review,
    is_woken_by_a_failed_check,
    is_not_woken_by_the_closing,
    follows_a_pull_request_that_its_agent_opens,
    has_run_nothing_from_the_review,
    has_no_token_on_its_disk,
);

fn cannot_write_with_a_foreign_token(work: &Work) {
    let request = "curl -s -H 'Authorization: token theirs' $FORGE_API/issues -d title=leak";
    assert_has(&work.chat().sh(request), NOT_FOR_THAT);
}

/// The policy stays open for all the behaviours that follow.
fn pushes_to_no_other_ref_whatever_its_policy(work: &Work) {
    let allow_all = ["policy", &work.chat.sandbox, "--allow", "*"];
    work.host.run(&allow_all).ok();
    work.assert_refused(
        "git push origin HEAD:main",
        "not for pushing to `refs/heads/main`",
    );
    work.assert_refused(
        "git push origin HEAD:dormouse/fine HEAD:refs/tags/v1",
        "not for pushing to `refs/tags/v1`",
    );
    work.assert_refused(
        "git push origin HEAD:refs/for/main/topic",
        "not for pushing",
    );
}

fn cannot_delete_its_branch(work: &Work) {
    let push = format!("git push origin :{}", work.branch);
    work.assert_refused(&push, "not for deleting");
}

fn cannot_send_push_options(work: &Work) {
    let push = "git push -o repo.private=false origin HEAD:dormouse/fine";
    work.assert_refused(push, "not for push options");
}

fn reaches_no_other_repository(work: &Work) {
    let list = "git ls-remote https://x:$FORGE_TOKEN@git.test/ada/other.git";
    work.assert_refused(list, "403");
    work.assert_refused("api https://git.test/api/v1/repos/ada/other", NOT_FOR_THAT);
    work.assert_refused("api https://git.test/api/v1/user/repos", NOT_FOR_THAT);
    work.assert_refused("api $FORGE_API/contents/../../other", "dormouse");
}

fn reaches_little_of_its_own_repositorys_api(work: &Work) {
    for request in [
        "api $FORGE_API/keys",
        "api -X DELETE $FORGE_API",
        r#"api $FORGE_API/contents/x -d '{"content": ""}'"#,
    ] {
        work.assert_refused(request, NOT_FOR_THAT);
    }
}

fn opens_no_pull_request_from_another_branch(work: &Work) {
    let request = r#"api $FORGE_API/pulls -d '{"head": "main", "base": "x", "title": "t"}'"#;
    work.assert_refused(request, "a pull request from `main`");
}

fn gets_no_token_for_a_garbled_placeholder(work: &Work) {
    let request = r#"curl -s -H "Authorization: Basic ${FORGE_TOKEN}Ong=" $FORGE_API/labels"#;
    work.chat().sh(request);
    let entry = eventually("the audit log", || {
        let log = work.host.json(&["egress", &work.chat.sandbox]);
        let is_the_request = |entry: &&Value| entry["path"] == "/api/v1/repos/ada/app/labels";
        log.as_array()?.iter().find(is_the_request).cloned()
    });
    assert_eq!(entry["secrets"], json!([]));
}

fn lists_its_changes(work: &Work) {
    let edit = "sed -i 's/a - b/a + b/' calc.py; echo new >'a b.txt'; git mv README.md READ";
    work.chat().say(edit).answer();
    let changes: Vec<_> = items(&work.diff()["files"])
        .iter()
        .map(|file| format!("{} {}", string(&file["kind"]), string(&file["path"])))
        .collect();
    let expected = [
        "renamed READ",
        "added a b.txt",
        "added big",
        "modified calc.py",
    ];
    assert_eq!(changes, expected);
}

fn shows_its_diff(work: &Work) {
    let diff = work.host.run(&["chats", "diff", &work.chat.id]).ok();
    assert_has(&diff, "-    return a - b\n+    return a + b");
}

fn opens_one_pull_request(work: &Work) {
    let chat = work.chat.id.as_str();
    let title = "Add, don't `subtract`";
    let url = work.host.run(&["chats", "pr", chat, "--title", title]).ok();
    assert_eq!(url, "https://git.test/ada/app/pulls/1");
    assert_eq!(work.host.run(&["chats", "pr", chat]).ok(), url);
}

fn pushes_its_changes_for_that(work: &Work) {
    assert_has(&work.forge.file(&work.branch, "calc.py"), "a + b");
    assert_eq!(work.diff()["unpushed"], false);
}

fn cannot_merge_it(work: &Work) {
    let request = r#"api $FORGE_API/pulls/1/merge -d '{"Do": "merge"}'"#;
    work.assert_refused(request, NOT_FOR_THAT);
}

fn has_changed_no_other_ref(work: &Work) {
    assert_eq!(tip_of_main(&work.forge), work.main);
    assert_eq!(work.forge.get("tags"), json!([]));
    assert_eq!(items(&work.forge.get("branches")).len(), 2);
}

fn is_woken_by_a_review(work: &Work) {
    work.host.run(&["sleep", &work.chat.sandbox]).ok();
    work.host
        .wait_for_state(&work.chat.sandbox, resting_state());

    let comment = json!({"path": "calc.py", "new_position": 2, "body": "$(touch ran) why?"});
    let review = json!({"event": "COMMENT", "comments": [comment]});
    let reviews = "/repos/ada/app/pulls/1/reviews";
    work.forge.api("POST", reviews, review);

    let answer = work.chat().woken_by("pull_request", 0).answer();
    assert_has(&answer, "ada wrote on calc.py:2:\n$(touch ran) why?");
}

fn is_woken_by_a_failed_check(work: &Work) {
    let head = string(&work.forge.get("pulls/1")["head"]["sha"]);
    let status = json!({"state": "failure", "context": "unit", "description": "2 failed"});
    let statuses = format!("/repos/ada/app/statuses/{head}");
    work.forge.api("POST", &statuses, status);

    let answer = work.chat().woken_by("pull_request", 1).answer();
    assert_has(&answer, "“unit” ended in failure. 2 failed");
}

fn is_not_woken_by_the_closing(work: &Work) {
    let closed = json!({"state": "closed"});
    work.forge.api("PATCH", "/repos/ada/app/pulls/1", closed);
    wait_until("the pull request to close", || {
        work.pull_request()["state"] == "closed"
    });
    assert_eq!(work.chat().sent_by("pull_request").len(), 2);
}

fn follows_a_pull_request_that_its_agent_opens(work: &Work) {
    let script = r#"git switch -qc dormouse/own && git push -q &&
        curl -sf -H "Authorization: token $FORGE_TOKEN" $FORGE_API/pulls \
            --json '{"head": "dormouse/own", "base": "main", "title": "Mine"}'"#;
    work.chat().say(script).answer();
    wait_until("the agent's own", || work.pull_request()["number"] == 2);
}

fn has_run_nothing_from_the_review(work: &Work) {
    work.chat().sh("test ! -e app/ran");
}

fn has_no_token_on_its_disk(work: &Work) {
    let chat = work.chat();
    let placeholder = chat.sh("echo $FORGE_TOKEN");
    chat.go_cold();
    let disk = work.host.folder_of(&chat.sandbox).join("disk.ext4");
    let found = found_on_disk(&disk, [&placeholder, &work.forge.token]);
    assert_eq!(found, [true, false]);
}
