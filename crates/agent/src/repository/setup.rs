//! Stores each repository's set-up script, which runs in a fresh clone before any agent does.

use dormouse_base::UserId;
use dormouse_store::Table;
use serde::{Deserialize, Serialize};

use crate::context::Context;
use crate::error::Error;

const MAX_SCRIPT_BYTES: usize = 64 * 1024;
const BYTE_ORDER_MARK: char = '\u{FEFF}';

/// What is kept for each repository. This is a stored format.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct Settings {
    setup: String,
}

/// Names a repository among all of one user's. It is also the subject of the repository's seeds.
pub(super) fn qualified_name(forge: &str, repository: &str) -> String {
    format!("{forge}/{repository}")
}

/// The repository's set-up script, which is empty if it has none.
pub async fn setup_script(
    context: &Context,
    owner: &UserId,
    forge: &str,
    repository: &str,
) -> Result<String, Error> {
    let name = qualified_name(forge, repository);
    let stored = context
        .store
        .get::<Settings>(Table::Repositories, owner, &name)
        .await?;
    Ok(stored.map(|row| row.spec.setup).unwrap_or_default())
}

/// Replaces the repository's set-up script.
///
/// The next new chat clones afresh and runs the script, even if it is the same as before.
pub async fn set_setup_script(
    context: &Context,
    owner: &UserId,
    forge: &str,
    repository: &str,
    script: &str,
) -> Result<(), Error> {
    let script = normalize_script(script);
    if script.len() > MAX_SCRIPT_BYTES || script.contains('\0') {
        let kib = MAX_SCRIPT_BYTES / 1024;
        return Err(Error::Invalid(format!(
            "a set-up script is text of up to {kib} KiB"
        )));
    }

    let name = qualified_name(forge, repository);
    let settings = Settings {
        setup: script.trim().into(),
    };
    context
        .store
        .upsert(Table::Repositories, owner, &name, &settings)
        .await?;
    context
        .sandboxes
        .forget_seeds(owner, |seed| seed.subject == name)
        .await?;
    Ok(())
}

/// Removes what an editor adds and a shell trips over: a byte order mark, and CR line ends.
///
/// All else stays. A no-break space, for one, may be part of a file's name or of a string.
fn normalize_script(script: &str) -> String {
    let script = script.strip_prefix(BYTE_ORDER_MARK).unwrap_or(script);
    script.replace("\r\n", "\n").replace('\r', "\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_script_keeps_its_no_break_spaces() {
        let script = "touch 'a\u{A0}b'\n";
        assert_eq!(normalize_script(script), script);
    }

    #[test]
    fn a_script_loses_its_byte_order_mark() {
        assert_eq!(normalize_script("\u{FEFF}make\n"), "make\n");
    }

    #[test]
    fn a_scripts_cr_line_ends_become_line_feeds() {
        assert_eq!(normalize_script("one\r\ntwo\rthree\n"), "one\ntwo\nthree\n");
    }
}
