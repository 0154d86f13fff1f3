//! Importing a vault of notes, and its links, checks, searches and edits. No VM is needed.

use serde_json::json;

use super::{add_note, as_person, memory, note, put_note, search, status};
use crate::support::host::send;
use crate::support::images::Layer;
use crate::support::{Host, assert_has, column, scenario};

scenario!(
    an_imported_vault: import_vault =>
    is_not_committed_again_by_a_second_import,
    is_kept_byte_for_byte,
    has_its_links_counted,
    has_each_problem_reported_at_its_line,
    is_searched_in_any_script_or_spelling,
    has_snippets_without_frontmatter,
    is_searched_again_after_its_index_is_damaged,
    keeps_its_links_when_a_note_is_promoted,
    explains_a_command_that_cannot_work,
    is_searched_to_the_end_of_a_long_file,
);

/// A note with a byte order mark, CRLF and every kind of link. The two on line 12 are broken.
const HOME_NOTE: &str = "\u{FEFF}---\r\n\
    up: \"[[my projects/PLAN]]\"\r\n\
    ---\r\n\
    # Home\r\n\
    [[Caf\u{E9}]] [[plan.md#Next steps|the plan]] ![[Photo 1.PNG]] [[plan#^b1]] [[#Home]]\r\n\
    \r\n\
    | a |\r\n\
    |---|\r\n\
    | [[Engine\\|it]] |\r\n\
    \r\n\
    [doc](My%20Projects/Plan.md) `[[code]]` [[東京]]\r\n\
    [[nowhere]] [[plan#Absent]]\r\n";

/// The files of a vault as people have it: with odd encodings, attachments and mistakes.
const VAULT: [(&str, &[u8]); 12] = [
    ("Home.md", HOME_NOTE.as_bytes()),
    (
        "Cafe\u{301}.md",
        "The cre\u{300}me bru\u{302}le\u{301}e is good.".as_bytes(),
    ),
    (
        "My Projects/Plan.md",
        b"---\naliases: [Engine]\n---\n## Next steps\nBuy gears, and then more gears ^b1\n",
    ),
    ("東京.md", "明日は東京タワーに行きます。".as_bytes()),
    (
        "Broken.md",
        b"---\ntitle: [unclosed\n---\nThe walrus has gears.\n",
    ),
    ("Latin.md", b"Na\xEFve marmalade\n"),
    ("Attachments/photo 1.png", b"\x89PNG\0\r\n\xFF"),
    (".obsidian/app.json", b"{}"),
    (".gitignore", b"*.png\n"),
    (".gitattributes", b"* text eol=lf\n"),
    (
        "workstreams/active/move.md",
        b"---\nid: house\ntype: workstream\naliases: []\nstatus: completed\n---\n",
    ),
    ("entities/people/bo.md", b"No frontmatter.\n"),
];

fn import_vault() -> Host {
    let host = Host::start("");
    for (name, content) in VAULT {
        let path = host.folder.join("vault").join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        host.write(path, content);
    }
    memory(&host, &["import", "vault"]).ok();
    host
}

fn is_not_committed_again_by_a_second_import(host: &Host) {
    memory(host, &["import", "vault/"]).ok();

    let subjects = column(&host.json(&["memory", "log"]), "subject");
    assert_eq!(subjects[..2], ["Import 12 files", "Describe the layout"]);
}

fn is_kept_byte_for_byte(host: &Host) {
    let compare = "./dormouse memory clone copy; diff -r -x .git -x README.md vault copy";
    as_person(host, compare).ok();
}

fn has_its_links_counted(host: &Host) {
    let report = host.json(&["memory", "check"]);
    assert_eq!(report["notes"], 9);
    assert_eq!(report["links"], 11);
}

fn has_each_problem_reported_at_its_line(host: &Host) {
    let report = host.json(&["memory", "check"]);
    let mut problems = Vec::new();
    for problem in report["problems"].as_array().unwrap() {
        let path = problem["path"].as_str().unwrap();
        let kind = problem["kind"].as_str().unwrap();
        problems.push(format!("{path}:{} {kind}", problem["line"]));
    }

    let expected = [
        "Broken.md:1 frontmatter",
        "Home.md:12 broken_link",
        "Home.md:12 broken_anchor",
        "entities/people/bo.md:1 frontmatter",
        "workstreams/active/move.md:2 id",
        "workstreams/active/move.md:5 status",
    ];
    assert_eq!(problems, expected);
}

fn is_searched_in_any_script_or_spelling(host: &Host) {
    for (query, best) in [
        ("crème BRULEE", Some("Cafe\u{301}.md")),
        ("東京タワー", Some("東京.md")),
        ("タワー", Some("東京.md")),
        ("gear", Some("My Projects/Plan.md")),
        ("engine", Some("My Projects/Plan.md")),
        ("walrus unheardof", Some("Broken.md")),
        ("marmal", Some("Latin.md")),
        ("photo", Some("Attachments/photo 1.png")),
        ("\"walrus has\" OR * NEAR(", None),
    ] {
        let paths = search(host, query);
        assert_eq!(paths.first().map(String::as_str), best, "{query}");
    }
}

fn has_snippets_without_frontmatter(host: &Host) {
    let hits = host.json(&["memory", "search", "walrus"]);
    assert_eq!(hits[0]["snippet"], "The walrus has gears.");
}

fn is_searched_again_after_its_index_is_damaged(host: &Host) {
    let folder = host.home.join("memory").join(status(host, "id"));
    let rubbish = "not a database, but long enough to be read as one".repeat(99);
    std::fs::write(folder.join("index-2.db"), rubbish).unwrap();

    is_searched_in_any_script_or_spelling(host);
}

fn kinds_of_problems(host: &Host) -> Vec<String> {
    column(&host.json(&["memory", "check"])["problems"], "kind")
}

fn keeps_its_links_when_a_note_is_promoted(host: &Host) {
    let problems_before = kinds_of_problems(host);

    let new_path = memory(host, &["promote", "engine"]).ok();

    assert_eq!(new_path, "My Projects/Plan/_index.md");
    let backlinks = host.json(&["memory", "backlinks", "plan"]);
    assert_eq!(backlinks, json!([{"path": "Home.md", "line": 2}]));
    assert_eq!(kinds_of_problems(host), problems_before);
}

fn explains_a_command_that_cannot_work(host: &Host) {
    memory(host, &["promote", "plan"]).fails("has a folder already");
    memory(host, &["import", "absent"]).fails("absent");
    memory(host, &["search", "?!"]).fails("needs a word");
}

fn is_searched_to_the_end_of_a_long_file(host: &Host) {
    host.make_folder("more");
    host.write("more/Long.txt", " ".repeat(4 << 20) + "narwhal");

    memory(host, &["import", "more"]).ok();

    assert_eq!(search(host, "narwhal"), ["Long.txt"]);
}

scenario!(
    an_edit: add_list =>
    is_merged_with_another_of_the_same_base,
    cannot_be_undone_beneath_later_ones,
    is_undone_from_the_newest_back,
    is_refused_for_a_bad_path,
    is_refused_past_the_size_limit,
    is_refused_if_its_archive_is_cut_short,
);

const LIST: &str = "one\n\n\n\ntwo\n";

fn add_list() -> Host {
    let host = Host::start("[memory]\nmax_size = '1MiB'");
    add_note(&host, "a/list.md", LIST);
    host
}

/// The short ids of the commits that have changed the list, the newest first.
fn commits_of_list(host: &Host) -> Vec<String> {
    let ids = column(&host.json(&["memory", "log", "a"]), "id");
    ids.iter().map(|id| id[..8].to_owned()).collect()
}

/// Runs `attempt`, and asserts that it has made no commit.
#[track_caller]
fn assert_changes_nothing(host: &Host, attempt: impl FnOnce()) {
    let head = status(host, "head");
    attempt();
    assert_eq!(status(host, "head"), head);
}

fn is_merged_with_another_of_the_same_base(host: &Host) {
    let base = status(host, "head");
    for text in ["uno\n\n\n\ntwo\n", "one\n\n\n\ndos\n"] {
        let (_, outcome) = put_note(host, "a/list.md", json!({"text": text, "base": base}));
        assert_eq!(outcome, json!({"conflicts": []}));
    }
    assert_eq!(note(host, "list"), "uno\n\n\n\ndos\n");
}

fn cannot_be_undone_beneath_later_ones(host: &Host) {
    let commits = commits_of_list(host);
    memory(host, &["undo", &commits[2]]).fails("changed since");
}

fn is_undone_from_the_newest_back(host: &Host) {
    let commits = commits_of_list(host);
    for commit in &commits[..2] {
        memory(host, &["undo", commit]).ok();
    }
    assert_eq!(note(host, "list"), LIST);
}

fn is_refused_for_a_bad_path(host: &Host) {
    assert_changes_nothing(host, || {
        for (path, cause) in [
            ("a/list.md", "exists already"),
            ("a", "is a folder"),
            ("a/list.md/b", "inside a file"),
            ("../x", "cannot be a path"),
            (".GIT/config", "cannot be a path"),
        ] {
            let (_, error) = put_note(host, path, json!({"text": "x"}));
            assert_has(error["message"].as_str().unwrap(), cause);
        }
    });
}

fn is_refused_past_the_size_limit(host: &Host) {
    host.make_folder("large");
    host.write("large/zeros", vec![0; 2 << 20]);

    assert_changes_nothing(host, || memory(host, &["import", "large"]).fails("1 MiB"));
}

fn is_refused_if_its_archive_is_cut_short(host: &Host) {
    let mut archive = Layer::new().file("x.md", "x").tar();
    archive.truncate(1024);
    let import = host
        .operator_request("POST", "/api/v1/memory/import")
        .body(archive);

    assert_changes_nothing(host, || assert_eq!(send(import).0, 400));
}
