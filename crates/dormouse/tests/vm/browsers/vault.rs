//! The vault and guidance, which need no browser.

use serde_json::{Value, json};

use crate::support::host::send;
use crate::support::{Host, assert_has};
use crate::tools::call;

#[test]
fn an_import_names_its_bad_rows_and_overwrites_nothing_unless_it_is_told_to() {
    let host = Host::start("");
    let import = |text: &str, options: &[&str]| {
        host.write("export.csv", text);
        host.run(&[&["vault", "import", "export.csv"], options].concat())
    };
    let clean = "name,url,username,password,note\nShop,https://shop.test/a,ada,first-secret,\nBank,https://bank.test,ada,b,\n";
    let first = import(clean, &[]);
    assert_has(&first.stderr, "delete it");
    assert_has(&first.ok(), "2 added");
    let messy = "\u{feff}Title;URL;Username;Password;Notes\r\n;;;;\r\nShop;shop.test;ada;first-secret;\"a\r\nb\"\r\nBank;bank.test;ada;new;\r\nWi-Fi;;;x;\r\n";
    let again = import(messy, &[]);
    [
        "row 5: the vault has this login with another password",
        "row 6: it has no http",
    ]
    .iter()
    .for_each(|part| assert_has(&again.stderr, part));
    assert_eq!(
        again.ok(),
        "0 added, 0 changed, 1 there already, 2 with a problem; 1 column left out"
    );
    assert_has(
        &import(messy, &["--replace"]).ok(),
        "0 added, 1 changed, 1 there already",
    );
    import("url,password\nnew.test,a\nb.test,\"open\n", &[])
        .fails("nothing is imported: row 3 opens a quote");
    import(
        &format!("url,password\n{}", "a.test,b\n".repeat(10_001)),
        &[],
    )
    .fails("over 10000 rows");
    host.run(&["vault", "add", "--url", "a.test", "--set", "password=seen"])
        .fails("give the password on stdin");
    host.pipe(
        &["vault", "add", "card", "--set", "expiry=01/30"],
        b"4242424242424241\n123\n",
    )
    .fails("check its digits");

    host.run(&["down"]).ok();
    assert_eq!(
        crate::support::found_on_disk(
            &host.home.join("dormouse.db"),
            ["first-secret", "shop.test", "vault item"]
        ),
        [false, false, true]
    );
    host.up();
    let listed = call(
        &host,
        &["vault", "list", "--search", "https://www.shop.test/login"],
    )
    .ok();
    assert!(
        listed.contains("\"summary\":\"ada\"")
            && !listed.contains("first-secret")
            && !listed.contains("Bank"),
        "{listed}"
    );
    call(&host, &["vault", "delete", "bank"]).ok();
    assert_eq!(host.json(&["vault", "ls"]).as_array().unwrap().len(), 1);
}

#[test]
fn an_import_that_leaves_a_column_behind_names_it_and_does_not_advise_deleting_the_file() {
    let host = Host::start("");
    host.write(
        "export.csv",
        "type,name,url,email,username,password,note\n\
         login,Home,https://two.test,ada@mail.test,,one,\n\
         login,Work,https://two.test,bo@mail.test,,two,recovery code 4711\n",
    );
    let ran = host.run(&["vault", "import", "export.csv"]);
    assert_has(&ran.stderr, "not imported: `note`, which has data in row 3");
    assert!(
        !ran.stderr.contains("delete") && !ran.stderr.contains("4711"),
        "{ran:?}"
    );
    assert_eq!(
        ran.ok(),
        "2 added, 0 changed, 0 there already, 0 with a problem; 1 column left out"
    );
    let items = host.json(&["vault", "ls"]);
    assert_eq!(items[0]["summary"], "ada@mail.test");
    assert_eq!(items[1]["summary"], "bo@mail.test");
}

#[test]
fn a_link_outlasts_a_restart_and_a_mistake_and_each_end_user_has_their_own_vault() {
    let host = Host::start("");
    let for_zoe = |method, path: &str| {
        host.request(method, path)
            .bearer_auth(host.key())
            .header("dormouse-user", "zoe")
    };
    let query = json!({"query": r#"mutation{toolExecute(argv:["vault","request","--kind","card"]){stdout}}"#});
    let said = send(for_zoe("POST", "/api/v1/graphql").json(&query)).1;
    let link = format!(
        "/api/v1/vault/links/{}",
        said.split_once("/#/vault/")
            .unwrap()
            .1
            .split('\\')
            .next()
            .unwrap()
    );
    host.run(&["down"]).ok();
    host.up();
    let enter = |number: Value| {
        send(
            host.request("POST", &link)
                .json(&json!({"fields": {"number": number, "expiry": "1/30"}})),
        )
    };
    let (status, said) = enter(json!(4242424242424242u64));
    assert!(status == 400 && !said.contains("4242"), "{said}");
    assert_eq!(
        [
            enter(json!("42")).0,
            enter(json!("4242424242424242")).0,
            enter(json!("4242424242424242")).0
        ],
        [400, 204, 404]
    );
    assert_eq!(
        (
            host.json(&["vault", "ls"]),
            &host.json(&["vault", "ls", "--end-user", "zoe"])[0]["summary"]
        ),
        (json!([]), &json!("ending in 4242"))
    );

    let export = send(
        host.request("GET", "/api/v1/end-users/zoe/export")
            .bearer_auth(host.key()),
    )
    .1;
    assert!(
        export.contains("ending in 4242") && !export.contains("4242424242"),
        "{export}"
    );
    assert_eq!(
        host.api("DELETE", "/api/v1/end-users/zoe", json!(null)).0,
        204
    );
    assert_eq!(
        (
            host.json(&["vault", "ls", "--end-user", "zoe"]),
            host.json(&["end-user", "ls"])
        ),
        (json!([]), json!([]))
    );
}

#[test]
fn guidance_has_notes_for_a_site_and_outcomes_for_a_profile_and_else_says_unknown() {
    let host = Host::start("");
    let guidance = |words: &[&str]| call(&host, &[&["browser_guidance"], words].concat());
    assert_has(&guidance(&["search", "shop.test"]).ok(), "Unknown");
    guidance(&["record", "shop.test"]).fails("give a note or an outcome");
    guidance(&[
        "record",
        "https://www.shop.test/a",
        "--note",
        "Receipts are under Orders",
    ])
    .ok();
    guidance(&[
        "record",
        "shop.test",
        "--outcome",
        "blocked",
        "--task",
        "A CAPTCHA at sign-in",
        "--profile",
        "work",
    ])
    .ok();
    let found = guidance(&["search", "https://m.shop.test/x"]).ok();
    [
        "Receipts are under Orders",
        "in the profile work: blocked: A CAPTCHA",
    ]
    .iter()
    .for_each(|part| assert_has(&found, part));
    assert!(
        !guidance(&["search", "shop.test", "--profile", "default"])
            .ok()
            .contains("CAPTCHA")
    );
    assert_has(&guidance(&["search", "orders receipts"]).ok(), "shop.test");
    assert_eq!(
        guidance(&["search", "evilshop.test", "--json"]).ok(),
        r#"{"known":false,"sites":[]}"#
    );
    host.run(&["browser", "guidance", "--forget", "shop.test"])
        .ok();
    assert_has(&guidance(&["search", "shop.test"]).ok(), "Unknown");
}
