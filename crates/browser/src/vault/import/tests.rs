//! Imports whole files, as password managers and spreadsheets write them.

use dormouse_api::vault::ImportedLogins;
use dormouse_store::NamedRecord;
use encoding_rs::{WINDOWS_1251, WINDOWS_1252};
use proptest::prelude::*;

use super::{ImportError, OnConflict, merge, read};
use crate::vault::item::{Item, MAX_ORIGINS};

const SEED: &str = "GEZDGNBVGY3TQOJQ";

/// Imports into an empty vault. The logins come back in the order of their names.
fn import(file: impl AsRef<[u8]>) -> (Vec<Item>, ImportedLogins) {
    let merged = merge(Vec::new(), read(file.as_ref()).unwrap(), OnConflict::Keep);
    let mut logins: Vec<Item> = merged.changes.into_values().collect();
    logins.sort_by_key(|login| login.name.clone());
    (logins, merged.report)
}

fn unused(report: &ImportedLogins) -> Vec<&str> {
    report
        .unused_columns
        .iter()
        .map(|column| column.name.as_str())
        .collect()
}

#[track_caller]
fn assert_problems(report: &ImportedLogins, expected: &[(usize, &str)]) {
    assert_eq!(report.problems.len(), expected.len(), "{report:?}");
    for (problem, (row, cause)) in report.problems.iter().zip(expected) {
        assert!(
            problem.row == *row && problem.cause.contains(*cause),
            "{problem:?}"
        );
    }
    assert!(!report.complete);
}

/// Checks a file that holds the login Shop, whose seed, if it has one, is written as `SEED`.
#[track_caller]
fn check_export(file: &str, unused_columns: &[&str]) {
    let (logins, report) = import(file.replace("SEED", SEED));
    assert!(report.problems.is_empty(), "{report:?}");
    assert_eq!(logins.len(), 1);
    let login = &logins[0];
    assert_eq!(login.origins, ["https://shop.test"]);
    assert_eq!(
        (login.get("username"), login.get("password")),
        ("ada", "secret")
    );
    let name = if file.contains("Shop") {
        "Shop"
    } else {
        "shop.test"
    };
    assert_eq!(login.name, name);
    assert_eq!(login.get("totp").contains(SEED), file.contains("SEED"));
    assert_eq!(unused(&report), unused_columns);
    assert_eq!(report.complete, unused_columns.is_empty());
}

#[test]
fn the_exports_of_browsers_are_known() {
    // Chrome and Edge, Firefox, and Safari.
    check_export(
        "name,url,username,password,note\nShop,https://shop.test/login,ada,secret,\n",
        &[],
    );
    check_export(
        "url,username,password,httpRealm,formActionOrigin,guid,timeCreated\n\
         https://shop.test,ada,secret,,,{4d},1600\n",
        &["guid", "timeCreated"],
    );
    check_export(
        "Title,URL,Username,Password,Notes,OTPAuth\n\
         Shop,https://shop.test/,ada,secret,PIN 1,otpauth://totp/a?secret=SEED\n",
        &["Notes"],
    );
}

#[test]
fn the_exports_of_password_managers_are_known() {
    // Bitwarden.
    check_export(
        "folder,favorite,type,name,notes,fields,reprompt,login_uri,login_username,login_password,\
         login_totp\n\
         ,,login,Shop,,pin: 1,0,https://shop.test,ada,secret,SEED\n",
        &["fields"],
    );
    // 1Password.
    check_export(
        "Title,Url,Username,Password,OTPAuth,Favorite,Archived,Tags,Notes\n\
         Shop,shop.test,ada,secret,SEED,false,false,,\n",
        &[],
    );
    // LastPass.
    check_export(
        "url,username,password,totp,extra,name,grouping,fav\n\
         https://shop.test,ada,secret,SEED,a note,Shop,Home,0\n",
        &["extra", "grouping"],
    );
    // KeePass.
    check_export(
        "Account,Login Name,Password,Web Site,Comments\nShop,ada,secret,shop.test,\n",
        &[],
    );
    // KeePassXC.
    check_export(
        "Group,Title,Username,Password,URL,Notes,TOTP,Icon,Created\n\
         Root,Shop,ada,secret,shop.test,,SEED,0,2024\n",
        &["Created", "Group"],
    );
    // Dashlane.
    check_export(
        "username,username2,username3,title,password,note,url,category,otpSecret\n\
         ada,bo,,Shop,secret,,shop.test,,SEED\n",
        &["username2"],
    );
    // Proton Pass.
    check_export(
        "type,name,url,email,username,password,note,totp\n\
         login,Shop,shop.test,a@mail.test,ada,secret,,SEED\n",
        &["email"],
    );
    // NordPass.
    check_export(
        "name,url,additional_urls,username,password,cardnumber,type,custom_fields\n\
         Shop,shop.test,[],ada,secret,,password,\n",
        &[],
    );
}

#[test]
fn exports_with_no_header_or_with_further_cells_are_known() {
    // RoboForm, new and old.
    check_export(
        "Name,Url,MatchUrl,Login,Pwd,Note,Folder,RfFieldsV2\n\
         Shop,shop.test,shop.test,ada,secret,,,\"User ID$,,,txt,ada\",\"Password$,,,pwd,secret\",\
         \"TOTP KEY$,,,txt,SEED\"\n",
        &[],
    );
    check_export(
        "Name,Url,Login,Pwd,Note,Folder,Rf_fields\n\
         Shop,shop.test,ada,secret,,,User ID$:txt:ada,pin:pwd:1\n",
        &["Rf_fields"],
    );
    // Keeper.
    check_export(
        "Home,Shop,ada,secret,https://shop.test,,,TFC:Keeper,SEED,PIN,1\n",
        &["Folder", "PIN"],
    );
    // Enpass, new and old.
    check_export(
        "Shop,Username,ada,E-mail,,*Password,secret,Website,shop.test,*PIN,1,a note\n",
        &["Note", "PIN"],
    );
    check_export(
        "Title,Field,Value,Field,Value,...,Note\nShop,Username,ada,Password,secret,URL,shop.test,\
         \n",
        &[],
    );
}

#[test]
fn logins_that_differ_only_by_email_are_both_kept() {
    let (logins, report) = import(
        "type,name,url,email,username,password\nlogin,Home,two.test,ada@mail.test,,one\n\
         login,Work,two.test,bo@mail.test,,two\n",
    );
    assert_eq!(
        logins.iter().map(Item::summary).collect::<Vec<_>>(),
        ["ada@mail.test", "bo@mail.test"]
    );
    assert!(report.complete);
}

#[test]
fn a_stored_login_that_lacks_its_user_name_is_completed() {
    let (stored, _) = import("url,password\na.test,one\n");
    let export =
        read(b"url,email,password\na.test,bo@mail.test,two\na.test,ada@mail.test,one\n").unwrap();
    let old = NamedRecord {
        name: "old".to_owned(),
        spec: stored[0].clone(),
        created_at: 0,
    };
    let merged = merge(vec![old], export, OnConflict::Keep);
    assert_eq!((merged.report.added, merged.report.replaced), (1, 1));
    assert_eq!(merged.changes["old"].get("username"), "ada@mail.test");
}

#[test]
fn roboform_escapes_are_undone_only_in_its_export() {
    let (logins, _) = import(
        "Name,Url,MatchUrl,Login,Pwd,Note,Folder,RfFieldsV2\nShop,shop.test,,'@ada,''x,,,\n",
    );
    assert_eq!(
        (logins[0].get("username"), logins[0].get("password")),
        ("@ada", "'x")
    );
    let (logins, _) = import("url,password\nshop.test,''x\n");
    assert_eq!(logins[0].get("password"), "''x");
}

#[test]
fn keepass_escapes_are_undone_only_in_a_file_that_has_them() {
    let header = r#""Account","Login Name","Password","Web Site","Comments""#;
    let password = |row: &str| {
        let (logins, _) = import(format!("{header}\r\n{row}\r\n"));
        logins[0].get("password").to_owned()
    };
    assert_eq!(
        password(r#""Shop","ada","a\"b\\","shop.test","""#),
        r#"a"b\"#
    );
    assert_eq!(password(r#""Shop","ada","a\b","shop.test","""#), r"a\b");
}

#[test]
fn a_keepass_export_that_was_saved_again_is_doubted() {
    let (_, saved_again) =
        import("Account,Login Name,Password,Web Site\nShop,ada,a\\\\b,shop.test\n");
    assert_problems(&saved_again, &[(2, "may be wrong")]);
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let clean = "name,url,username,password\nCafé,https://cafe.test/login?a=1,ada,\"p,\"\"; \"\n";
    let expected = import(clean);
    assert_eq!(
        (expected.0[0].name.as_str(), expected.0[0].get("password")),
        ("Café", "p,\"; ")
    );
    assert!(expected.1.complete);

    let with_mark = format!("\u{feff}{clean}");
    let variants: Vec<Vec<u8>> = vec![
        with_mark
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect(),
        with_mark
            .encode_utf16()
            .flat_map(u16::to_be_bytes)
            .collect(),
        with_mark.into_bytes(),
        WINDOWS_1252.encode(clean).0.into_owned(),
        clean.replace('\n', "\r\n").into_bytes(),
        clean.replace('\n', "\r").into_bytes(),
        format!("{clean}name,url,username,password").into_bytes(),
        "name, url, username, password\nCafé, cafe.test, ada, \"p,\"\"; \"".into(),
        "name\turl\tusername\tpassword\nCafé\tcafe.test\tada\t\"p,\"\"; \"\n".into(),
        "sep=;\n\nNAME; URL ;User Name;PASSWORD;\n;;;;\n\
         Café;HTTPS://Cafe.test; ada ;\"p,\"\"; \";\n\n"
            .into(),
    ];
    for variant in variants {
        assert_eq!(
            import(&variant),
            expected,
            "{}",
            String::from_utf8_lossy(&variant)
        );
    }
}

#[test]
fn a_password_in_a_guessed_encoding_is_named() {
    let (file, ..) = WINDOWS_1252.encode("url,password\na.test,café\nb.test,plain\n");
    let (_, report) = import(file);
    assert_problems(&report, &[(2, "Windows-1252")]);
}

#[test]
fn the_report_names_the_encoding_that_was_guessed() {
    let password = "очень длинный секретный пароль";
    let text = format!("url,password\na.test,{password}\n");
    let (file, ..) = WINDOWS_1251.encode(&text);
    let (logins, report) = import(file);
    assert_eq!(logins[0].get("password"), password);
    assert_problems(&report, &[(2, "Windows-1251")]);
}

#[test]
fn a_password_keeps_its_no_break_spaces() {
    let password = "\u{a0}a\u{a0}b\u{a0}";
    let (logins, _) = import(format!("url,password\na.test,{password}\n"));
    assert_eq!(logins[0].get("password"), password);
}

#[test]
fn a_password_that_a_spreadsheet_has_spoiled_is_named() {
    let (_, spoiled) = import("url,password\na.test,#NAME?\nb.test,1.23457E+15\n");
    assert_problems(&spoiled, &[(2, "a spreadsheet"), (3, "a spreadsheet")]);
}

#[test]
fn data_above_the_header_under_no_name_or_under_a_repeated_name_is_named() {
    let (logins, report) =
        import("My logins\nurl,password,Password,\na.test,one,two,x\nb.test,one,one,y\n");
    assert_eq!(logins.len(), 2);
    assert_eq!(
        unused(&report),
        ["Password", "column 4", "text above the header"]
    );
    assert_eq!(
        (
            report.unused_columns[1].rows,
            report.unused_columns[1].first_row
        ),
        (2, 3)
    );
    assert!(!report.complete);
}

#[test]
fn a_bad_row_is_named_with_its_cause() {
    let (logins, report) = import(
        "url,username,password,totp,note\na.test,ada,one,,\"x\ny\"\n\nandroid://x@app/,ada,two\n\
         b.test,ada,th,r,e,e\n\
         c.test,ada\nd.test,ada,four,steam://AAAA\nsep=,ada,five\n",
    );
    assert_eq!(logins.len(), 2);
    let expected = [
        (5, "no web login"),
        (6, "6 cells"),
        (7, "2 cells"),
        (8, "seed is left out"),
        (9, "no web login"),
    ];
    assert_problems(&report, &expected);
}

#[test]
fn rows_of_other_kinds_are_named() {
    let (logins, report) = import(
        "type,group,url,password,archived,cardnumber\ncredit_card,,a.test,x,,4242\n\
         ,,http://sn,x,,\n\
         login,,a.test,x,TRUE,\nlogin,Root/Recycle Bin,a.test,x,,\n",
    );
    assert!(logins.is_empty());
    assert_problems(
        &report,
        &[
            (2, "a card"),
            (3, "a note"),
            (4, "archived"),
            (5, "recycle bin"),
        ],
    );
    assert_eq!(unused(&report), ["cardnumber", "group"]);
}

#[test]
fn rows_that_collide_are_named() {
    let (logins, report) = import(
        "name,url,username,password\nHome,a.test,ada,one\nWork,a.test,ada,two\nOld,a.test,ada,one\n\
         Home,a.test/b,ada,one\n",
    );
    assert_eq!((logins.len(), logins[0].get("password")), (1, "one"));
    assert_problems(
        &report,
        &[
            (3, "row 2 has the same login with another password"),
            (4, "its name is left out"),
        ],
    );
}

#[test]
fn every_url_in_a_list_is_kept() {
    let (logins, report) = import(
        "url,additional_urls,password\n\
         \"a.test,b.test, https://c.test/x,y,https://d.test\",\"[\"\"e.test\"\"]\",x\n",
    );
    assert_eq!(
        logins[0].origins,
        ["a", "b", "c", "d", "e"].map(|host| format!("https://{host}.test"))
    );
    assert!(report.complete);
}

#[test]
fn a_row_that_loses_a_url_is_named() {
    let many: Vec<_> = (0..=MAX_ORIGINS)
        .map(|number| format!("s{number}.test"))
        .collect();
    let many = many.join(" ");
    let (_, report) = import(format!(
        "url,password\n\"androidapp://a,a.test\",x\n\"b.test/x,c.test\",x\n{many},x\n"
    ));
    assert_problems(
        &report,
        &[
            (2, "without 1 of its URLs"),
            (3, "without 1 of its URLs"),
            (4, "may have 50"),
        ],
    );
}

#[test]
fn a_file_that_cannot_be_trusted_is_refused() {
    let refusal = |file: &str| read(file.as_bytes()).err().unwrap();
    assert_eq!(
        refusal("url,password,note\na.test,one,\"oops\nb.test,two,\n"),
        ImportError::UnclosedQuote(2)
    );
    assert_eq!(refusal("PK\u{3}\u{4}\0\0"), ImportError::NotText);
    for file in [
        "",
        "{\"items\": []}",
        "a,b,c,d,Adresse,f,g\n,Shop,secret,ada,https://shop.test,,\n",
    ] {
        assert_eq!(refusal(file), ImportError::UnknownLayout, "{file}");
    }
}

fn delimiters() -> impl Strategy<Value = u8> {
    prop::sample::select(&b",;\t"[..])
}

/// Imports one login with a note, from a file that a CSV library has written.
fn import_written(password: &str, note: &str, delimiter: u8) -> (Vec<Item>, ImportedLogins) {
    let mut writer = csv::WriterBuilder::new()
        .delimiter(delimiter)
        .from_writer(Vec::new());
    writer.write_record(["notes", "url", "password"]).unwrap();
    writer.write_record([note, "a.test", password]).unwrap();
    import(writer.into_inner().unwrap())
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn any_password_comes_through(
        password in "[ -~é\t]{1,20}",
        note in "[a\n\",;]{0,8}",
        delimiter in delimiters(),
    ) {
        let (logins, _) = import_written(&password, &note, delimiter);
        prop_assert_eq!(logins[0].get("password"), password.as_str());
    }

    #[test]
    fn any_note_is_named(
        password in "[ -~é\t]{1,20}",
        note in "[a\n\",;]{0,8}",
        delimiter in delimiters(),
    ) {
        let (_, report) = import_written(&password, &note, delimiter);
        prop_assert_eq!(report.unused_columns.is_empty(), note.trim().is_empty());
    }

    #[test]
    fn no_text_makes_it_panic(rest in "[a.,\"\n\r é\u{feff}\u{1}]{0,40}") {
        let lines = rest.matches(['\n', '\r']).count() + 2;
        let export = read(format!("url,password\n{rest}").as_bytes()).unwrap_or_default();
        prop_assert!(export.problems.keys().all(|row| (2..=lines).contains(row)));
    }
}
