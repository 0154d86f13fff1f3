//! The repository over git, as a person uses it and with hostile content. No VM is needed.

use super::{add_note, as_person, is_anywhere, memory, note, search, status};
use crate::support::host::Ran;
use crate::support::{Host, assert_has, assert_lacks, column, scenario};

scenario!(
    two_clones: start_server =>
    need_the_right_key,
    push_without_storing_the_key,
    push_with_the_key_in_the_url,
    cannot_rewrite_history,
    cannot_push_another_branch,
    are_merged_with_both_sides_of_a_conflict,
    keep_both_versions_of_a_binary_file,
    have_their_conflicts_reported_by_a_check,
    keep_all_their_commits,
);

fn start_server() -> Host {
    Host::start("")
}

fn url_with_key(host: &Host, key: &str) -> String {
    let server = host.url().replace("://", &format!("://me:{key}@"));
    format!("{server}/api/v1/memory.git")
}

fn need_the_right_key(host: &Host) {
    let clone = format!("git clone {} wrong", url_with_key(host, "e2b_00"));
    as_person(host, &clone).fails("Authentication failed");
}

fn push_without_storing_the_key(host: &Host) {
    let script = r"./dormouse memory clone a
        cd a
        echo tea >drink.md
        printf '\0a' >pic.bin
        git add .
        git commit -m First
        git push";
    as_person(host, script).ok();

    assert!(!is_anywhere(&host.folder.join("a"), &host.key()));
}

fn push_with_the_key_in_the_url(host: &Host) {
    let url = url_with_key(host, &host.key());
    let script = format!(
        r"git clone {url} b
        cd b
        echo coffee >drink.md
        printf '\0b' >pic.bin
        git commit -am Second
        git push"
    );
    as_person(host, &script).ok();
}

fn cannot_rewrite_history(host: &Host) {
    let diverge = r"cd a
        echo juice >drink.md
        printf '\0c' >pic.bin
        git commit -am Third
        git push";
    as_person(host, diverge).fails("fetch first");

    as_person(host, "cd a; git push --force").fails("cannot be rewritten");
    as_person(host, "cd a; git push origin :main").fails("delet");
}

fn cannot_push_another_branch(host: &Host) {
    as_person(host, "cd a; git push origin main:other").fails("only the branch `main`");
}

fn are_merged_with_both_sides_of_a_conflict(host: &Host) {
    let pushed = as_person(host, "cd a; git push origin HEAD:refs/for/main");

    assert_has(&pushed.stderr, "conflict in drink.md");
    let merged = note(host, "drink");
    assert_has(&merged, "coffee");
    assert_has(&merged, "juice");
}

fn keep_both_versions_of_a_binary_file(host: &Host) {
    let script = r"cd b; git pull -q --ff-only; cat pic* | tr -d '\0' | fold -w1 | sort";
    assert_eq!(as_person(host, script).ok(), "b\nc");
}

fn have_their_conflicts_reported_by_a_check(host: &Host) {
    let report = host.json(&["memory", "check"]);
    assert_eq!(
        column(&report["problems"], "kind"),
        ["conflict", "conflict"]
    );
}

fn keep_all_their_commits(host: &Host) {
    let log = memory(host, &["log"]).ok();
    for subject in ["First", "Second", "Third"] {
        assert_has(&log, subject);
    }
}

scenario!(
    a_hostile_push: push_odd_entries =>
    gives_a_clone_no_symbolic_link,
    reads_no_file_of_the_host,
    is_refused_for_a_name_that_git_reserves,
    is_refused_for_a_tree_that_expands_without_bound,
    is_refused_for_a_huge_file,
    is_refused_for_many_copies_of_a_large_file,
    runs_no_hook,
);

/// Pushes a link to a file of the host, a submodule, a hook, and attributes that name programs.
fn push_odd_entries() -> Host {
    let host = Host::start("[memory]\nmax_size = '80MiB'");
    host.write("elsewhere.md", "hostfile");
    let script = r#"./dormouse memory clone c
        cd c
        target=$(printf %s "$PWD/../elsewhere.md" | git hash-object -w --stdin)
        git update-index --add --cacheinfo 120000,$target,link.md
        git update-index --add --cacheinfo 160000,$(git rev-parse HEAD),module
        mkdir hooks
        printf '#!/bin/sh\ntouch "%s/../ran"\n' "$PWD" >hooks/post-receive
        chmod +x hooks/*
        echo '* merge=x filter=x diff=x' >.gitattributes
        git add hooks .gitattributes
        git commit -m Odd
        git push"#;
    as_person(&host, script).ok();
    host
}

/// Pushes a commit of the tree that the script `make_tree` leaves in `$tree`, and asserts that
/// `main` has not moved. The script may use the small blob `$blob`.
#[track_caller]
fn push_bad_tree(host: &Host, make_tree: &str) -> Ran {
    let head = status(host, "head");
    let script = format!(
        "cd c
        blob=$(echo x | git hash-object -w --stdin)
        {make_tree}
        git push origin $(git commit-tree -p HEAD -m Bad $tree):refs/heads/main"
    );
    let pushed = as_person(host, &script);
    assert_eq!(status(host, "head"), head);
    pushed
}

/// A script that makes a tree of so many copies of a file of zeros.
fn tree_of_zeros(mib: u32, copies: u32) -> String {
    format!(
        r#"blob=$(head -c {mib}M /dev/zero | git hash-object -w --stdin)
        tree=$(printf "100644 blob $blob\t%s\n" $(seq {copies}) | git mktree)"#
    )
}

fn gives_a_clone_no_symbolic_link(host: &Host) {
    as_person(host, "./dormouse memory clone d; test ! -L d/link.md").ok();
}

fn reads_no_file_of_the_host(host: &Host) {
    assert!(search(host, "hostfile").is_empty());
    assert_lacks(&note(host, "link.md"), "hostfile");
}

fn is_refused_for_a_name_that_git_reserves(host: &Host) {
    for name in [".git", "..", ".GIT"] {
        let make_tree = format!(r"tree=$(printf '100644 blob %s\t{name}\n' $blob | git mktree)");
        push_bad_tree(host, &make_tree).fails("git refuses");
    }
}

fn is_refused_for_a_tree_that_expands_without_bound(host: &Host) {
    let billion_files = r#"entry="100644 blob $blob"
        for level in $(seq 9); do
            tree=$(printf "$entry\t%s\n" $(seq 10) | git mktree)
            entry="040000 tree $tree"
        done"#;
    push_bad_tree(host, billion_files).fails("expands past");
}

fn is_refused_for_a_huge_file(host: &Host) {
    push_bad_tree(host, &tree_of_zeros(65, 1)).fails("limit of 64 MiB");
}

fn is_refused_for_many_copies_of_a_large_file(host: &Host) {
    push_bad_tree(host, &tree_of_zeros(9, 10)).fails("expands past");
}

fn runs_no_hook(host: &Host) {
    assert!(!host.folder.join("ran").exists());
}

scenario!(
    forgetting_a_name_with_a_note: remember_mallory =>
    refuses_a_path_that_never_existed,
    removes_them_from_every_git_object,
    keeps_the_rest_of_a_note,
    keeps_a_later_note_at_the_old_path,
    keeps_a_renamed_note_searchable,
    leaves_them_nowhere_in_the_home,
    stops_an_old_clone_from_bringing_them_back,
    leaves_a_repository_that_a_backup_restores,
);

fn remember_mallory() -> Host {
    let host = Host::start("");
    add_note(
        &host,
        "people/mallory-quux.md",
        "Mallory Quux owes money.\n",
    );
    add_note(
        &host,
        "kept.md",
        "Lunch with MALLORY QUUX on Friday. [[mallory-quux]]\n",
    );
    add_note(&host, "diary.md", "A private xylophone.\n");
    memory(&host, &["promote", "diary"]).ok();
    add_note(&host, "diary.md", "Another note of that name.\n");

    // Now a clone, the mirror and the search index have it all too.
    as_person(&host, "./dormouse memory clone old").ok();
    memory(&host, &["mirror"]).ok();
    memory(&host, &["search", "money"]).ok();
    host
}

fn refuses_a_path_that_never_existed(host: &Host) {
    memory(host, &["forget", "--path", "absent.md"]).fails("never had");
}

fn removes_them_from_every_git_object(host: &Host) {
    memory(
        host,
        &[
            "forget",
            "--text",
            "Mallory Quux",
            "--path",
            "diary/_index.md",
        ],
    )
    .ok();

    let print_every_object =
        "git clone -q -b main home/storage/memory/*/refs/heads/main/*.bundle mirror
        for repository in home/memory/*/repository.git mirror; do
            git -C $repository cat-file --batch-all-objects --batch
        done";
    let objects = as_person(host, print_every_object).ok().to_lowercase();
    for forgotten in ["quux", "xylophone", "diary/"] {
        assert_lacks(&objects, forgotten);
    }
    assert_has(&objects, "on friday");
}

fn keeps_the_rest_of_a_note(host: &Host) {
    assert!(note(host, "kept").starts_with("Lunch with [forgotten] on Friday."));
}

fn keeps_a_later_note_at_the_old_path(host: &Host) {
    assert_eq!(note(host, "diary"), "Another note of that name.\n");
}

fn keeps_a_renamed_note_searchable(host: &Host) {
    assert_eq!(search(host, "owes").len(), 1);
}

fn leaves_them_nowhere_in_the_home(host: &Host) {
    for word in ["quux", "xylophone"] {
        assert!(!is_anywhere(&host.home, word), "{word}");
    }
}

fn stops_an_old_clone_from_bringing_them_back(host: &Host) {
    as_person(host, "cd old; git push --force").fails("has forgotten");

    let merge = "cd old; git pull -q --allow-unrelated-histories -X ours --no-edit; git push";
    as_person(host, merge).fails("has forgotten");
}

fn leaves_a_repository_that_a_backup_restores(host: &Host) {
    let script = "./dormouse backup all.backup
        DORMOUSE_HOME=second ./dormouse restore all.backup
        git -C second/memory/*/repository.git fsck
        cmp {home,second}/memory/*/repository.git/refs/heads/main";
    as_person(host, script).ok();
}
