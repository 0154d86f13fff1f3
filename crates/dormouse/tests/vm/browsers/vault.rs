//! The vault and guidance, which need no browser.

use serde_json::{Value, json};

use crate::support::host::{Ran, send};
use crate::support::{
    Host, args, assert_has, assert_lacks, between, column, found_on_disk, scenario,
};
use crate::tools::call;

fn start_server() -> Host {
    Host::start("")
}

/// Imports a password manager's export with this text.
fn import(host: &Host, csv: &str, options: &[&str]) -> Ran {
    host.write("export.csv", csv);
    host.run(&[&["vault", "import", "export.csv"], options].concat())
}

scenario!(
    the_vault: start_server =>
    advises_deleting_an_export_that_it_has_imported_whole,
    names_the_bad_rows_of_an_import,
    replaces_a_password_only_when_told_to,
    imports_nothing_from_a_malformed_file,
    imports_nothing_from_a_huge_file,
    takes_no_password_as_an_argument,
    refuses_a_mistyped_card,
    is_sealed_in_the_database,
    lists_a_sites_logins_without_their_passwords,
    deletes_an_item,
);

const CLEAN_EXPORT: &str = "name,url,username,password,note
Shop,https://shop.test/a,ada,first-secret,
Bank,https://bank.test,ada,b,
";

/// An export that has been through a spreadsheet. It has an empty row, a login that is there
/// already, one whose password has changed, and one with no URL.
const MESSY_EXPORT: &str = "\u{feff}Title;URL;Username;Password;Notes\r\n\
    ;;;;\r\n\
    Shop;shop.test;ada;first-secret;\"a\r\nb\"\r\n\
    Bank;bank.test;ada;new;\r\n\
    Wi-Fi;;;x;\r\n";

fn advises_deleting_an_export_that_it_has_imported_whole(host: &Host) {
    let imported = import(host, CLEAN_EXPORT, &[]);

    assert_has(&imported.stderr, "delete it");
    assert_has(&imported.ok(), "2 added");
}

fn names_the_bad_rows_of_an_import(host: &Host) {
    let imported = import(host, MESSY_EXPORT, &[]);

    assert_has(
        &imported.stderr,
        "row 5: the vault has this login with another password",
    );
    assert_has(&imported.stderr, "row 6: it has no http");
    let summary = "0 added, 0 changed, 1 there already, 2 with a problem; 1 column left out";
    assert_eq!(imported.ok(), summary);
}

fn replaces_a_password_only_when_told_to(host: &Host) {
    let summary = import(host, MESSY_EXPORT, &["--replace"]).ok();
    assert_has(&summary, "0 added, 1 changed, 1 there already");
}

fn imports_nothing_from_a_malformed_file(host: &Host) {
    let csv = "url,password\nnew.test,a\nb.test,\"open\n";
    import(host, csv, &[]).fails("nothing is imported: row 3 opens a quote");
}

fn imports_nothing_from_a_huge_file(host: &Host) {
    let csv = format!("url,password\n{}", "a.test,b\n".repeat(10_001));
    import(host, &csv, &[]).fails("over 10000 rows");
}

fn takes_no_password_as_an_argument(host: &Host) {
    let added = host.run(&args("vault add --url a.test --set password=seen"));
    added.fails("give the password on stdin");
}

fn refuses_a_mistyped_card(host: &Host) {
    let add = args("vault add card --set expiry=01/30");
    host.pipe(&add, b"4242424242424241\n123\n")
        .fails("check its digits");
}

fn is_sealed_in_the_database(host: &Host) {
    host.run(&["down"]).ok();
    let texts = ["first-secret", "shop.test", "vault item"];
    let [has_password, has_site, has_items] = found_on_disk(&host.home.join("dormouse.db"), texts);
    host.up();

    assert!(has_items);
    assert!(!has_password);
    assert!(!has_site);
}

fn lists_a_sites_logins_without_their_passwords(host: &Host) {
    let listed = call(
        host,
        &args("vault list --search https://www.shop.test/login"),
    )
    .ok();

    assert_has(&listed, "\"summary\":\"ada\"");
    assert_lacks(&listed, "first-secret");
    assert_lacks(&listed, "Bank");
}

fn deletes_an_item(host: &Host) {
    call(host, &["vault", "delete", "bank"]).ok();
    assert_eq!(host.json(&["vault", "ls"]).as_array().unwrap().len(), 1);
}

scenario!(
    an_import_that_leaves_a_column_behind: import_with_notes =>
    names_the_column_but_not_its_data,
    does_not_advise_deleting_the_file,
    adds_the_logins_under_their_addresses,
);

const EXPORT_WITH_NOTES: &str = "type,name,url,email,username,password,note
login,Home,https://two.test,ada@mail.test,,one,
login,Work,https://two.test,bo@mail.test,,two,recovery code 4711
";

struct Imported {
    host: Host,
    warnings: String,
    summary: String,
}

fn import_with_notes() -> Imported {
    let host = Host::start("");
    let ran = import(&host, EXPORT_WITH_NOTES, &[]);
    Imported {
        host,
        warnings: ran.stderr.clone(),
        summary: ran.ok(),
    }
}

fn names_the_column_but_not_its_data(imported: &Imported) {
    assert_has(
        &imported.warnings,
        "not imported: `note`, which has data in row 3",
    );
    assert_lacks(&imported.warnings, "4711");
}

fn does_not_advise_deleting_the_file(imported: &Imported) {
    assert_lacks(&imported.warnings, "delete");
}

fn adds_the_logins_under_their_addresses(imported: &Imported) {
    let summary = "2 added, 0 changed, 0 there already, 0 with a problem; 1 column left out";
    assert_eq!(imported.summary, summary);

    let items = imported.host.json(&["vault", "ls"]);
    assert_eq!(column(&items, "summary"), ["ada@mail.test", "bo@mail.test"]);
}

scenario!(
    an_end_users_card: request_card_then_restart =>
    is_not_repeated_in_an_error,
    is_entered_once_through_a_link_that_outlasts_mistakes,
    is_only_in_their_own_vault,
    is_exported_without_its_number,
    is_erased_with_them,
);

/// A link at which the end user `zoe` is to enter a card. The server has restarted since making it.
struct CardRequest {
    host: Host,
    link: String,
}

impl CardRequest {
    fn enter(&self, number: Value) -> (u16, String) {
        let card = json!({"fields": {"number": number, "expiry": "1/30"}});
        send(self.host.request("POST", &self.link).json(&card))
    }

    fn zoes_vault(&self) -> Value {
        self.host.json(&["vault", "ls", "--end-user", "zoe"])
    }
}

fn request_card_then_restart() -> CardRequest {
    let host = Host::start("");
    let query = r#"mutation{toolExecute(argv:["vault","request","--kind","card"]){stdout}}"#;
    let (_, response) = host.api_for("zoe", "POST", "/api/v1/graphql", json!({"query": query}));
    let printed = response["data"]["toolExecute"]["stdout"].as_str().unwrap();
    let link = format!(
        "/api/v1/vault/links/{}",
        between(printed, "/#/vault/", "\n")
    );

    host.restart();
    CardRequest { host, link }
}

fn is_not_repeated_in_an_error(request: &CardRequest) {
    // The number must be a string.
    let (status, error) = request.enter(json!(4242424242424242u64));

    assert_eq!(status, 400, "{error}");
    assert_lacks(&error, "4242");
}

fn is_entered_once_through_a_link_that_outlasts_mistakes(request: &CardRequest) {
    assert_eq!(request.enter(json!("42")).0, 400);
    assert_eq!(request.enter(json!("4242424242424242")).0, 204);
    assert_eq!(request.enter(json!("4242424242424242")).0, 404);
}

fn is_only_in_their_own_vault(request: &CardRequest) {
    assert_eq!(request.host.json(&["vault", "ls"]), json!([]));
    assert_eq!(request.zoes_vault()[0]["summary"], "ending in 4242");
}

fn is_exported_without_its_number(CardRequest { host, .. }: &CardRequest) {
    let (_, export) = send(host.operator_request("GET", "/api/v1/end-users/zoe/export"));

    assert_has(&export, "ending in 4242");
    assert_lacks(&export, "4242424242");
}

fn is_erased_with_them(request: &CardRequest) {
    let (status, _) = request
        .host
        .api("DELETE", "/api/v1/end-users/zoe", Value::Null);

    assert_eq!(status, 204);
    assert_eq!(request.zoes_vault(), json!([]));
    assert_eq!(request.host.json(&["end-user", "ls"]), json!([]));
}

scenario!(
    guidance_for_a_site: start_server =>
    is_unknown_at_first,
    is_not_recorded_empty,
    is_shared_by_the_sites_hosts,
    has_outcomes_only_for_their_own_profile,
    is_found_by_the_words_of_a_note,
    is_not_given_for_a_lookalike_site,
    can_be_forgotten,
);

fn guidance(host: &Host, words: &[&str]) -> Ran {
    call(host, &[&["browser_guidance"], words].concat())
}

fn is_unknown_at_first(host: &Host) {
    assert_has(&guidance(host, &["search", "shop.test"]).ok(), "Unknown");
}

fn is_not_recorded_empty(host: &Host) {
    guidance(host, &["record", "shop.test"]).fails("give a note or an outcome");
}

fn is_shared_by_the_sites_hosts(host: &Host) {
    let note = "Receipts are under Orders";
    guidance(host, &["record", "https://www.shop.test/a", "--note", note]).ok();
    let mut record_outcome = args("record shop.test --outcome blocked --profile work");
    record_outcome.extend(["--task", "A CAPTCHA at sign-in"]);
    guidance(host, &record_outcome).ok();

    let found = guidance(host, &["search", "https://m.shop.test/x"]).ok();

    assert_has(&found, note);
    assert_has(&found, "in the profile work: blocked: A CAPTCHA");
}

fn has_outcomes_only_for_their_own_profile(host: &Host) {
    let found = guidance(host, &args("search shop.test --profile default")).ok();
    assert_lacks(&found, "CAPTCHA");
}

fn is_found_by_the_words_of_a_note(host: &Host) {
    assert_has(
        &guidance(host, &["search", "orders receipts"]).ok(),
        "shop.test",
    );
}

fn is_not_given_for_a_lookalike_site(host: &Host) {
    let found = guidance(host, &["search", "evilshop.test", "--json"]).ok();
    assert_eq!(found, r#"{"known":false,"sites":[]}"#);
}

fn can_be_forgotten(host: &Host) {
    host.run(&args("browser guidance --forget shop.test")).ok();
    assert_has(&guidance(host, &["search", "shop.test"]).ok(), "Unknown");
}
