//! Importing a vault, and its links, checks and searches. No VM is needed.

use serde_json::{Value, json};

use super::{column, found, memory, note, person, put};
use crate::support::{Host, assert_has};

const VAULT: [(&str, &[u8]); 12] = [
    ("Home.md", b"\xEF\xBB\xBF---\r\nup: \"[[my projects/PLAN]]\"\r\n---\r\n# Home\r\n[[Caf\xC3\xA9]] [[plan.md#Next steps|the plan]] ![[Photo 1.PNG]] [[plan#^b1]] [[#Home]]\r\n\r\n| a |\r\n|---|\r\n| [[Engine\\|it]] |\r\n\r\n[doc](My%20Projects/Plan.md) `[[code]]` [[\xE6\x9D\xB1\xE4\xBA\xAC]]\r\n[[nowhere]] [[plan#Absent]]\r\n"),
    ("Cafe\u{301}.md", "The cre\u{300}me bru\u{302}le\u{301}e is good.".as_bytes()),
    ("My Projects/Plan.md", b"---\naliases: [Engine]\n---\n## Next steps\nBuy gears, and then more gears ^b1\n"),
    ("東京.md", "明日は東京タワーに行きます。".as_bytes()),
    ("Broken.md", b"---\ntitle: [unclosed\n---\nThe walrus has gears.\n"),
    ("Latin.md", b"Na\xEFve marmalade\n"),
    ("Attachments/photo 1.png", b"\x89PNG\0\r\n\xFF"),
    (".obsidian/app.json", b"{}"),
    (".gitignore", b"*.png\n"),
    (".gitattributes", b"* text eol=lf\n"),
    ("workstreams/active/move.md", b"---\nid: house\ntype: workstream\naliases: []\nstatus: completed\n---\n"),
    ("entities/people/bo.md", b"No frontmatter.\n"),
];

#[test]
fn a_vault_as_people_have_it_is_kept_whole_and_found() {
    let host = Host::start("");
    for (path, content) in VAULT {
        std::fs::create_dir_all(host.folder.join("vault").join(path).parent().unwrap()).unwrap();
        host.write(format!("vault/{path}"), content);
    }
    memory(&host, &["import", "vault"]).ok();
    memory(&host, &["import", "vault/"]).ok();
    assert_eq!(
        column(&host.json(&["memory", "log"]), "subject")[..2],
        ["Import 12 files", "Describe the layout"]
    );
    person(
        &host,
        "./dormouse memory clone copy; diff -r -x .git -x README.md vault copy",
    )
    .ok();

    let report = host.json(&["memory", "check"]);
    let problem = |one: &Value| {
        format!(
            "{}:{} {}",
            one["path"].as_str().unwrap(),
            one["line"],
            one["kind"].as_str().unwrap()
        )
    };
    assert_eq!(
        (&report["notes"], &report["links"]),
        (&json!(9), &json!(11))
    );
    assert_eq!(
        report["problems"]
            .as_array()
            .unwrap()
            .iter()
            .map(problem)
            .collect::<Vec<_>>()
            .join(", "),
        "Broken.md:1 frontmatter, Home.md:12 broken_link, Home.md:12 broken_anchor, entities/people/bo.md:1 frontmatter, \
         workstreams/active/move.md:2 id, workstreams/active/move.md:5 status"
    );

    let searches = || {
        for (query, first) in [
            ("crème BRULEE", "Cafe\u{301}.md"),
            ("東京タワー", "東京.md"),
            ("タワー", "東京.md"),
            ("gear", "My Projects/Plan.md"),
            ("engine", "My Projects/Plan.md"),
            ("walrus unheardof", "Broken.md"),
            ("marmal", "Latin.md"),
            ("photo", "Attachments/photo 1.png"),
            ("\"walrus has\" OR * NEAR(", ""),
        ] {
            assert_eq!(
                found(&host, query).first().map_or("", |path| path),
                first,
                "{query}"
            );
        }
    };
    searches();
    assert_eq!(
        host.json(&["memory", "search", "walrus"])[0]["snippet"],
        "The walrus has gears."
    );
    let index = host
        .home
        .join("memory")
        .join(super::status(&host, "id"))
        .join("index-2.db");
    std::fs::write(
        index,
        "not a database, but long enough to be read as one".repeat(99),
    )
    .unwrap();
    searches();

    assert_eq!(
        memory(&host, &["promote", "engine"]).ok(),
        "My Projects/Plan/_index.md"
    );
    assert_eq!(
        host.json(&["memory", "backlinks", "plan"]),
        json!([{"path": "Home.md", "line": 2}])
    );
    assert_eq!(
        column(&host.json(&["memory", "check"])["problems"], "kind"),
        column(&report["problems"], "kind")
    );
    memory(&host, &["promote", "plan"]).fails("has a folder already");
    memory(&host, &["import", "absent"]).fails("absent");
    memory(&host, &["search", "?!"]).fails("needs a word");

    std::fs::create_dir(host.folder.join("more")).unwrap();
    host.write("more/Long.txt", " ".repeat(4 << 20) + "narwhal");
    memory(&host, &["import", "more"]).ok();
    assert_eq!(found(&host, "narwhal"), ["Long.txt"]);
}

#[test]
fn an_edit_is_merged_undone_or_refused_with_nothing_lost() {
    let host = Host::start("[memory]\nmax_size = '1MiB'");
    put(&host, "a/list.md", "one\n\n\n\ntwo\n");
    let base = super::status(&host, "head");
    let edit =
        |path: &str, body| host.api("PUT", &format!("/api/v1/memory/note?path={path}"), body);
    for text in ["uno\n\n\n\ntwo\n", "one\n\n\n\ndos\n"] {
        assert_eq!(
            edit("a/list.md", json!({"text": text, "base": base})).1,
            json!({"conflicts": []})
        );
    }
    assert_eq!(note(&host, "list"), "uno\n\n\n\ndos\n");
    let commits = host.json(&["memory", "log", "a"]);
    let undone = |commit: &Value| memory(&host, &["undo", &commit["id"].as_str().unwrap()[..8]]);
    undone(&commits[2]).fails("changed since");
    commits.as_array().unwrap()[..2]
        .iter()
        .for_each(|commit| drop(undone(commit).ok()));
    assert_eq!(note(&host, "list"), "one\n\n\n\ntwo\n");

    let head = super::status(&host, "head");
    for (path, cause) in [
        ("a/list.md", "exists already"),
        ("a", "is a folder"),
        ("a/list.md/b", "inside a file"),
        ("../x", "cannot be a path"),
        (".GIT/config", "cannot be a path"),
    ] {
        assert_has(
            edit(path, json!({"text": "x"})).1["message"]
                .as_str()
                .unwrap(),
            cause,
        );
    }
    host.make_folder("large");
    host.write("large/zeros", vec![0; 2 << 20]);
    memory(&host, &["import", "large"]).fails("1 MiB");
    let cut = crate::support::images::Layer::new().file("x.md", "x").tar()[..1024].to_vec();
    assert_eq!(
        crate::support::host::send(
            host.request("POST", "/api/v1/memory/import")
                .bearer_auth(host.key())
                .body(cut)
        )
        .0,
        400
    );
    assert_eq!(super::status(&host, "head"), head);
}
