//! The repository over git, as a person uses it and as an attacker would. No VM is needed.

use super::{column, found, is_anywhere, memory, note, person, put, status};
use crate::support::{Host, assert_has};

#[test]
fn pushes_are_merged_and_history_is_never_rewritten() {
    let host = Host::start("");
    let url =
        |key: &str| host.url().replace("://", &format!("://me:{key}@")) + "/api/v1/memory.git";
    person(&host, &format!("git clone {} wrong", url("e2b_00"))).fails("Authentication failed");
    person(&host, "./dormouse memory clone a; cd a; echo tea >drink.md; printf '\\0a' >pic.bin; git add .; git commit -m First; git push").ok();
    assert!(!is_anywhere(&host.folder.join("a"), &host.key()));
    person(
        &host,
        &format!(
            "git clone {} b; cd b; echo coffee >drink.md; printf '\\0b' >pic.bin; git commit -am Second; git push",
            url(&host.key())
        ),
    )
    .ok();

    person(
        &host,
        "cd a; echo juice >drink.md; printf '\\0c' >pic.bin; git commit -am Third; git push",
    )
    .fails("fetch first");
    person(&host, "cd a; git push --force").fails("cannot be rewritten");
    person(&host, "cd a; git push origin :main").fails("delet");
    person(&host, "cd a; git push origin main:other").fails("only the branch `main`");
    assert_has(
        &person(&host, "cd a; git push origin HEAD:refs/for/main").stderr,
        "conflict in drink.md",
    );
    assert!(
        ["coffee", "juice"]
            .iter()
            .all(|side| note(&host, "drink").contains(side))
    );
    assert_eq!(
        person(
            &host,
            "cd b; git pull -q --ff-only; cat pic* | tr -d '\\0' | fold -w1 | sort"
        )
        .ok(),
        "b\nc"
    );
    assert_eq!(
        column(&host.json(&["memory", "check"])["problems"], "kind"),
        ["conflict", "conflict"]
    );
    assert!(
        ["First", "Second", "Third"]
            .iter()
            .all(|subject| memory(&host, &["log"]).ok().contains(subject))
    );
}

#[test]
fn nothing_in_a_repository_acts_on_the_host() {
    let host = Host::start("[memory]\nmax_size = '80MiB'");
    host.write("elsewhere.md", "hostfile");
    let hostile = r#"./dormouse memory clone c; cd c
        git update-index --add --cacheinfo 120000,$(printf %s "$PWD/../elsewhere.md" | git hash-object -w --stdin),link.md
        git update-index --add --cacheinfo 160000,$(git rev-parse HEAD),module
        mkdir hooks; printf '#!/bin/sh\ntouch "%s/../ran"\n' "$PWD" >hooks/post-receive; chmod +x hooks/*
        echo '* merge=x filter=x diff=x' >.gitattributes; git add hooks .gitattributes; git commit -m Odd; git push
        cd ..; ./dormouse memory clone d; test ! -L d/link.md"#;
    person(&host, hostile).ok();
    assert!(found(&host, "hostfile").is_empty() && !note(&host, "link.md").contains("hostfile"));

    let head = status(&host, "head");
    let push = |make_tree: &str| {
        person(
            &host,
            &format!(
                "cd c; blob=$(echo x | git hash-object -w --stdin); {make_tree}; git push origin $(git commit-tree -p HEAD -m Bad $tree):refs/heads/main"
            ),
        )
    };
    for name in [".git", "..", ".GIT"] {
        push(&format!(
            r"tree=$(printf '100644 blob %s\t{name}\n' $blob | git mktree)"
        ))
        .fails("git refuses");
    }
    let nested = r#"entry="100644 blob $blob"; for level in $(seq 9); do tree=$(printf "$entry\t%s\n" $(seq 10) | git mktree); entry="040000 tree $tree"; done"#;
    push(nested).fails("expands past");
    let zeros = |mib, copies| {
        format!(
            r#"blob=$(head -c {mib}M /dev/zero | git hash-object -w --stdin); tree=$(printf "100644 blob $blob\t%s\n" $(seq {copies}) | git mktree)"#
        )
    };
    push(&zeros(65, 1)).fails("limit of 64 MiB");
    push(&zeros(9, 10)).fails("expands past");
    assert_eq!(status(&host, "head"), head);
    assert!(!host.folder.join("ran").exists());
}

#[test]
fn what_is_forgotten_is_nowhere_and_an_old_clone_cannot_bring_it_back() {
    let host = Host::start("");
    put(
        &host,
        "people/mallory-quux.md",
        "Mallory Quux owes money.\n",
    );
    put(
        &host,
        "kept.md",
        "Lunch with MALLORY QUUX on Friday. [[mallory-quux]]\n",
    );
    put(&host, "diary.md", "A private xylophone.\n");
    memory(&host, &["promote", "diary"]).ok();
    put(&host, "diary.md", "Another note of that name.\n");
    person(
        &host,
        "./dormouse memory clone old; ./dormouse memory mirror; ./dormouse memory search money",
    )
    .ok();
    memory(&host, &["forget", "--path", "absent.md"]).fails("never had");
    memory(
        &host,
        &[
            "forget",
            "--text",
            "Mallory Quux",
            "--path",
            "diary/_index.md",
        ],
    )
    .ok();

    let everything = "for repository in home/memory/*/repository.git mirror; do git -C $repository cat-file --batch-all-objects --batch; done";
    let objects = person(
        &host,
        &format!("git clone -q -b main home/storage/memory/*/refs/heads/main/*.bundle mirror; {everything}"),
    )
    .ok()
    .to_lowercase();
    assert_eq!(
        ["quux", "xylophone", "diary/", "on friday"].map(|word| objects.contains(word)),
        [false, false, false, true]
    );
    assert!(note(&host, "kept").starts_with("Lunch with [forgotten] on Friday."));
    assert_eq!(note(&host, "diary"), "Another note of that name.\n");
    assert_eq!(found(&host, "owes").len(), 1);
    assert!(
        ["quux", "xylophone"]
            .iter()
            .all(|word| !is_anywhere(&host.home, word))
    );

    person(&host, "cd old; git push --force").fails("has forgotten");
    person(
        &host,
        "cd old; git pull -q --allow-unrelated-histories -X ours --no-edit; git push",
    )
    .fails("has forgotten");
    person(&host, "./dormouse backup all.backup; DORMOUSE_HOME=second ./dormouse restore all.backup; git -C second/memory/*/repository.git fsck; cmp {home,second}/memory/*/repository.git/refs/heads/main").ok();
}
