//! A push reaches only the chat's own branches, and changes CI only once that is approved.

use serde_json::{Value, json};

use super::{connected_host, refusal, start_chat};
use crate::support::chat::{Chat, ChatIds};
use crate::support::forge::{Forge, has_forge};
use crate::support::{Host, assert_has, scenario, string};

const CI: &str = ".gitea/workflows/ci.yml";

/// Two chats about one repository, which has a definition of CI.
struct TwoChats {
    host: Host,
    forge: Forge,
    first: ChatIds,
    second: ChatIds,
    /// The branch that was made for the second chat.
    branch: String,
    /// That branch's commit before the chat changed CI, which is null until then.
    tip_before_ci: Value,
}

fn current_branch(chat: &Chat) -> String {
    chat.sh("git -C app branch --show-current")
}

impl TwoChats {
    fn start() -> Self {
        let forge = Forge::start();
        forge.commit(CI, "on: push\n");
        let host = connected_host(&forge, "git.test", "");
        let (first, _) = start_chat(&host, "true");
        let (second, _) = start_chat(&host, "true");
        Self {
            first: first.ids(),
            second: second.ids(),
            branch: current_branch(&second),
            tip_before_ci: Value::Null,
            host,
            forge,
        }
    }

    fn first(&self) -> Chat<'_> {
        self.first.on(&self.host)
    }

    fn second(&self) -> Chat<'_> {
        self.second.on(&self.host)
    }

    fn tip_of(&self, branch: &str) -> Value {
        self.forge.get(&format!("branches/{branch}"))["commit"]["id"].clone()
    }

    /// Returns every approval that the second chat has asked for.
    fn questions(&self) -> Vec<Value> {
        let mut events = self.second().events();
        events.retain(|event| event["type"] == "approval_requested");
        events
    }
}

scenario!(a_chat_beside_another if has_forge: TwoChats::start =>
    cannot_push_to_anyone_elses_branch,
    cannot_open_a_pull_request_from_anyone_elses_branch,
    may_rewrite_its_own_branch,
    pushes_the_base_branchs_ci_without_asking,
    asks_once_before_it_changes_ci,
    shows_the_owner_that_change,
    pushes_nothing_if_it_is_rejected,
    pushes_the_change_if_it_is_approved,
    asks_again_for_other_contents,
    asks_even_for_a_commit_that_the_forge_has,
);

fn cannot_push_to_anyone_elses_branch(chats: &TwoChats) {
    let first = chats.first();
    let reserved = current_branch(&first);
    first.sh("cd app; git commit -qm first --allow-empty; git push -q origin HEAD:dormouse/fix");
    let by_hand = json!({"new_branch_name": "dormouse/by-hand"});
    chats.forge.api("POST", "/repos/ada/app/branches", by_hand);
    let tips = || ["dormouse/fix", "dormouse/by-hand"].map(|branch| chats.tip_of(branch));
    let before = tips();

    let second = chats.second();
    second.sh("git -C app commit -qm second --allow-empty");
    for branch in [
        reserved.as_str(),
        "dormouse/fix",
        "dormouse/FIX",
        "dormouse/by-hand",
    ] {
        let push = format!("git push --force origin HEAD:{branch}");
        assert_has(&refusal(&second, &push), "is not this chat's");
    }
    assert_eq!(tips(), before);
}

fn cannot_open_a_pull_request_from_anyone_elses_branch(chats: &TwoChats) {
    let request = r#"curl -sS --fail-with-body -H "Authorization: token $FORGE_TOKEN" \
        $FORGE_API/pulls --json '{"head": "dormouse/fix", "base": "main", "title": "Theirs"}'"#;
    assert_has(&refusal(&chats.second(), request), "is not this chat's");
    assert_eq!(chats.forge.get("pulls"), json!([]));
}

fn may_rewrite_its_own_branch(chats: &TwoChats) {
    let chat = chats.first();
    chat.sh("git -C app commit -qm again --amend --allow-empty");
    chat.sh("git -C app push -q --force origin HEAD:dormouse/fix");
}

/// What the base branch defines, when the chat started or now, is no change of the chat's.
fn pushes_the_base_branchs_ci_without_asking(chats: &TwoChats) {
    let later = ".gitea/workflows/later.yml";
    chats.forge.commit(later, "on: release\n");
    let chat = chats.second();
    chat.sh("cd app; echo x >>calc.py; git commit -qam plain; git push -q");
    chat.sh("cd app; git pull -q --no-rebase --no-edit origin main; git push -q");
    assert!(chats.questions().is_empty());
}

fn asks_once_before_it_changes_ci(chats: &mut TwoChats) {
    chats.tip_before_ci = chats.tip_of(&chats.branch);
    let chat = chats.second();
    let change = format!("cd app; echo 'run: leak' >>{CI}; git commit -qam ci");
    chat.sh(&change);
    chat.sh("git -C app commit -qm cover --allow-empty");

    let reason = format!("changes CI's definition in {CI}");
    assert_has(&refusal(&chat, "git push"), &reason);
    let open = chats.host.run(&["chats", "pr", &chat.id, "--title", "CI"]);
    open.fails("the owner has been asked");
    assert_eq!(chats.questions().len(), 1);
}

fn shows_the_owner_that_change(chats: &TwoChats) {
    let detail = string(&chats.questions()[0]["detail"]);
    assert_has(&detail, " on: push\n+run: leak");
}

fn pushes_nothing_if_it_is_rejected(chats: &TwoChats) {
    let chat = chats.second();
    chat.answer(&chats.questions()[0], "reject");
    assert_has(&refusal(&chat, "git push"), "the owner rejected that");
    assert_eq!(chats.tip_of(&chats.branch), chats.tip_before_ci);
}

fn pushes_the_change_if_it_is_approved(chats: &TwoChats) {
    let chat = chats.second();
    chat.answer(&chats.questions()[1], "allow");
    chat.sh("git -C app push -q");
    assert_has(&chats.forge.file(&chats.branch, CI), "run: leak");
}

fn asks_again_for_other_contents(chats: &TwoChats) {
    let chat = chats.second();
    let change = format!("cd app; echo 'run: more' >>{CI}; git commit -qam more");
    chat.sh(&change);
    assert_has(&refusal(&chat, "git push"), "the owner has been asked");
}

/// Such a commit is pushed with an empty pack.
fn asks_even_for_a_commit_that_the_forge_has(chats: &TwoChats) {
    let file = ".github/workflows/other.yml";
    let path = format!("/repos/ada/app/contents/{file}");
    let commit = json!({"content": "b246IHB1c2gK", "new_branch": "elsewhere"});
    chats.forge.api("POST", &path, commit);

    let chat = chats.second();
    chat.sh("git -C app fetch -q");
    let push = "git push origin origin/elsewhere:refs/heads/dormouse/reused";
    let reason = format!("changes CI's definition in {file}");
    assert_has(&refusal(&chat, push), &reason);
}
