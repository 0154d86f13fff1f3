//! Reads the CSV that a password manager exports. Pure. Columns are found by their names, and notes are left out.

use dormouse_api::vault::{RowProblem, VaultEntry};
use encoding_rs::{Encoding, UTF_8, WINDOWS_1252};

use super::item::{self, Item, MAX_ORIGINS};
use crate::site;

pub const MAX_ROWS: usize = 10_000;
/// The header is looked for in so many, since a spreadsheet may have a title above it.
const MAX_ABOVE: usize = 10;
/// Put after the file, where a quote that is never closed swallows it.
const LAST_ROW: &str = "\u{1}end";

/// What Chrome, Bitwarden and 1Password call each column, in small letters and with nothing between words.
const NAME: &[&str] = &["name", "title"];
const URL: &[&str] = &["url", "loginuri", "website", "urls", "loginurl"];
const USERNAME: &[&str] = &["username", "loginusername"];
const PASSWORD: &[&str] = &["password", "loginpassword"];
const TOTP: &[&str] = &["otpauth", "logintotp", "totp", "onetimepassword"];
const ARCHIVED: &[&str] = &["archived"];

#[derive(Default)]
pub struct Export {
    /// Each with its row.
    pub logins: Vec<(usize, Item)>,
    pub problems: Vec<RowProblem>,
}

fn decode(bytes: &[u8]) -> String {
    let plain = if str::from_utf8(bytes).is_ok() { UTF_8 } else { WINDOWS_1252 };
    let encoding = Encoding::for_bom(bytes).map_or(plain, |(encoding, _)| encoding);
    encoding.decode(bytes).0.replace("\r\n", "\n").replace('\r', "\n")
}

/// Those that are not blank, each with its line.
fn rows(text: &str, delimiter: u8) -> impl Iterator<Item = (usize, csv::StringRecord)> {
    let reader =
        csv::ReaderBuilder::new().has_headers(false).flexible(true).delimiter(delimiter).from_reader(text.as_bytes());
    let rows = reader.into_records().flatten().filter(|row| row.iter().any(|cell| !cell.trim().is_empty()));
    rows.filter(|row| !row[0].starts_with("sep=")).filter_map(|row| {
        // Its position is before the empty lines that lead up to it.
        let (byte, line) =
            (usize::try_from(row.position()?.byte()).ok()?, usize::try_from(row.position()?.line()).ok()?);
        Some((line + text.as_bytes().get(byte..)?.iter().take_while(|&&byte| byte == b'\n').count(), row))
    })
}

fn unpadded(text: &str, delimiter: char) -> String {
    let outside_quotes = |(at, part): (usize, &str)| match at % 2 {
        0 => part.replace(&format!("{delimiter} "), &delimiter.to_string()),
        _ => part.into(),
    };
    text.split('"').enumerate().map(outside_quotes).collect::<Vec<_>>().join("\"")
}

fn column(header: &csv::StringRecord, names: &[&str]) -> Option<usize> {
    header
        .iter()
        .position(|cell| names.contains(&&*cell.to_lowercase().replace(|letter: char| !letter.is_alphabetic(), "")))
}

/// Bitwarden puts several in one cell.
fn origins(cell: &str) -> Vec<String> {
    let is_likely = |url: &&str| url.contains("://") || url.split('/').next().is_some_and(|host| host.contains('.'));
    let urls = cell.split('\n').flat_map(|line| line.split(',').enumerate());
    // A comma may also be a part of one URL.
    let urls = urls.filter(|(place, url)| *place == 0 || url.trim().starts_with("http")).map(|(_, url)| url);
    urls.filter(is_likely)
        .filter_map(|url| site::web_url(url).ok())
        .map(|url| site::origin(&url))
        .take(MAX_ORIGINS)
        .collect()
}

/// An error means that no row can be trusted.
pub fn read(bytes: &[u8]) -> Result<Export, String> {
    let text = format!("{}\n{LAST_ROW}", decode(bytes));
    let with_header = |delimiter| {
        rows(&text, delimiter).take(MAX_ABOVE).find_map(|(row, header)| {
            Some((delimiter, row, column(&header, URL)?.max(column(&header, PASSWORD)?), header))
        })
    };
    let (delimiter, first_row, last_needed, header) = b",;\t|".iter().copied().find_map(with_header).ok_or(
        "its first row must name a URL column and a password column, as the CSV exports of Chrome, Bitwarden and 1Password do",
    )?;
    // Only the header can tell a space after each separator from one that starts a password.
    let is_padded = header.iter().skip(1).all(|cell| cell.starts_with(' '));
    let text = if is_padded { unpadded(&text, delimiter.into()) } else { text };
    let mut rows = rows(&text, delimiter).skip_while(|(row, _)| *row <= first_row).peekable();
    let (columns, mut export) =
        ([NAME, URL, USERNAME, PASSWORD, TOTP, ARCHIVED].map(|names| column(&header, names)), Export::default());
    while let Some((row, cells)) = rows.next() {
        match rows.peek() {
            None if &cells[0] == LAST_ROW => break,
            None => return Err(format!("row {row} opens a quote that is never closed")),
            Some(_) if export.logins.len() + export.problems.len() >= MAX_ROWS => {
                return Err(format!("it has over {MAX_ROWS} rows"));
            }
            Some(_) => {}
        }
        let [name, urls, username, password, totp, archived] =
            columns.map(|column| column.and_then(|column| cells.get(column)).unwrap_or_default());
        let (urls, seed) = (origins(urls), item::checked("totp", totp));
        let fields = [("username", username), ("password", password), ("totp", seed.as_deref().unwrap_or_default())];
        let login = if cells.len() <= last_needed || cells.iter().skip(header.len()).any(|cell| !cell.is_empty()) {
            Err(format!("it has {} cells, and the first row has {}; a quote may be missing", cells.len(), header.len()))
        } else if archived.trim().eq_ignore_ascii_case("true") {
            Err("it is archived".into())
        } else if urls.is_empty() {
            Err("it has no http or https address, so it is no web login".into())
        } else {
            let fields = fields.map(|(field, value)| (field.into(), value.into())).into();
            Item::default().changed(VaultEntry { kind: None, name: Some(name.into()), urls: Some(urls), fields })
        };
        let cause = login.as_ref().err().cloned().or(seed.err().map(|why| format!("its seed is left out: {why}")));
        export.problems.extend(cause.map(|cause| RowProblem { row, cause }));
        export.logins.extend(login.map(|login| (row, login)));
    }
    Ok(export)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn logins(bytes: impl AsRef<[u8]>) -> Vec<Item> {
        let export = read(bytes.as_ref()).unwrap();
        assert_eq!(export.problems, []);
        export.logins.into_iter().map(|(_, login)| login).collect()
    }

    #[test]
    fn each_makers_export_reads_the_same_however_it_was_saved() {
        let chrome =
            "name,url,username,password,note\nCafé,https://cafe.test/login?a=1,ada,\"p,\"\"é; \",\"two\nlines\"\n";
        let clean = logins(chrome);
        assert_eq!(
            (&*clean[0].name, &*clean[0].origins[0], clean[0].get("password")),
            ("Café", "https://cafe.test", "p,\"é; ")
        );
        for other in [
            "folder,favorite,type,name,notes,fields,reprompt,login_uri,login_username,login_password,login_totp\n\
             ,1,login,Café,,,0,\"androidapp://test.cafe,https://cafe.test/a,b\",ada,\"p,\"\"é; \",",
            "My passwords\n\nname, url, username, password\nCafé, cafe.test, ada, \"p,\"\"é; \"",
            "Title,Url,Username,Password,OTPAuth,Favorite,Archived,Tags,Notes\rCafé,cafe.test,ada,\"p,\"\"é; \",,false,false,,\r",
            "\u{feff}sep=;\r\n\r\nNAME; URL ;User Name;PASSWORD;\r\n;;;;\r\nCafé;HTTPS://Cafe.test; ada ;\"p,\"\"é; \";\r\n\r\n",
        ] {
            assert_eq!(logins(other), clean, "{other}");
        }
        assert_eq!(logins(WINDOWS_1252.encode(chrome).0), clean);
        assert_eq!(
            logins(format!("\u{feff}{chrome}").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()),
            clean
        );
    }

    #[test]
    fn a_bad_row_is_named_with_its_cause() {
        let text = "url,username,password,totp,note\na.test,ada,one,,\"x\ny\"\n\nandroid://x@app/,ada,two\nb.test,ada,th,r,e,e\n\
                    c.test,ada\nd.test,ada,four,steam://AAAA\n";
        let export = read(text.as_bytes()).unwrap();
        assert_eq!(export.logins.iter().map(|login| login.0).collect::<Vec<_>>(), [2, 8]);
        let expected = [(5, "no web login"), (6, "6 cells"), (7, "2 cells"), (8, "seed is left out")];
        assert_eq!(export.problems.len(), expected.len());
        for (problem, (row, cause)) in export.problems.iter().zip(expected) {
            assert!(problem.row == row && problem.cause.contains(cause), "{problem:?}");
        }
        let refusal = |text: &str| read(text.as_bytes()).err().unwrap();
        assert_eq!(
            refusal("url,password,note\na.test,one,\"oops\nb.test,two,\n"),
            "row 2 opens a quote that is never closed"
        );
        assert!(refusal("").contains("first row") && refusal("{\"items\": []}").contains("first row"));
    }

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn any_password_comes_through(password in "[ -~é\t]{1,20}", note in "[a\n\",;]{0,8}", delimiter in prop::sample::select(&b",;\t"[..])) {
            let mut writer = csv::WriterBuilder::new().delimiter(delimiter).from_writer(Vec::new());
            writer.write_record(["notes", "url", "password"]).unwrap();
            writer.write_record([&note, "a.test", &password]).unwrap();
            let read = logins(writer.into_inner().unwrap());
            prop_assert_eq!(read[0].get("password"), password);
        }

        #[test]
        fn no_text_makes_it_panic(rest in "[a.,\"\n\r é\u{feff}\u{1}]{0,40}") {
            let lines = rest.matches(['\n', '\r']).count() + 2;
            let problems = read(format!("url,password\n{rest}").as_bytes()).unwrap_or_default().problems;
            prop_assert!(problems.iter().all(|problem| (2..=lines).contains(&problem.row)));
        }
    }
}
