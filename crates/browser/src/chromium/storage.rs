//! Moves a profile's local storage and IndexedDB into the sandbox and out of it.
//!
//! `start.sh` unpacks the archive before Chromium starts, and packs it again after Chromium exits.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use dormouse_base::clip;
use serde_json::json;
use tokio::time::timeout;

use super::Chromium;
use super::pipe::BROWSER_SESSION;
use super::state::Exit;
use crate::{Error, Result};

pub const MAX_STORAGE_BYTES: usize = 32 << 20;
const LOADED_ARCHIVE: &str = "/dev/shm/loaded.tgz";
const SAVED_ARCHIVE: &str = "/dev/shm/saved.tgz";
/// Lists the folders that had grown too large, and were packed as they had been loaded.
const REVERTED_LIST: &str = "/dev/shm/reverted";
const MAX_LIST_BYTES: usize = 1 << 20;
/// How much of the list of sites a message quotes.
const MAX_QUOTED_BYTES: usize = 300;

pub struct Storage {
    /// A gzipped tar, as base64.
    pub archive: String,
    /// What the archive lacks, in words for the user.
    pub problem: Option<String>,
}

impl Chromium {
    pub(super) async fn upload_storage(&self, archive: &str) -> Result<()> {
        let bytes = BASE64_STANDARD.decode(archive).unwrap_or_default();
        if bytes.is_empty() {
            return Ok(());
        }
        self.upload(LOADED_ARCHIVE, &bytes).await
    }

    /// Ends Chromium, and returns its storage.
    pub async fn close(&self) -> Result<Storage> {
        self.send(BROWSER_SESSION, "Browser.close", json!({}));
        match timeout(2 * self.default_timeout(), self.collect_storage()).await {
            Ok(storage) => storage,
            Err(_) => Err(Error::Page("the browser has not closed in time".into())),
        }
    }

    async fn collect_storage(&self) -> Result<Storage> {
        self.wait_until(|state| state.exit.is_some()).await?;
        let has_exited_cleanly = matches!(self.state.borrow().exit, Some(Exit::Clean));

        let archive = match self.download(SAVED_ARCHIVE, MAX_STORAGE_BYTES).await {
            Ok(archive) => archive,
            Err(error) => {
                tracing::warn!(%error, "cannot fetch a browser's storage");
                return Err(Error::Page(format!(
                    "they cannot be packed into {} MiB, or cannot be read",
                    MAX_STORAGE_BYTES >> 20
                )));
            }
        };
        let reverted = self.download(REVERTED_LIST, MAX_LIST_BYTES).await?;
        Ok(Storage {
            archive: BASE64_STANDARD.encode(archive),
            problem: describe_problem(&String::from_utf8_lossy(&reverted), has_exited_cleanly),
        })
    }
}

fn describe_problem(reverted: &str, has_exited_cleanly: bool) -> Option<String> {
    let mut problems = Vec::new();
    let sites: Vec<&str> = reverted.lines().map(site_of_folder).collect();
    if !sites.is_empty() {
        problems.push(format!(
            "the profile's storage is over {} MiB, so the IndexedDB of {} stays as it was; all \
             else is saved",
            MAX_STORAGE_BYTES >> 20,
            clip(&sites.join(", "), MAX_QUOTED_BYTES)
        ));
    }
    if !has_exited_cleanly {
        problems.push(
            "the browser has not closed cleanly, so the saved storage may lack its last changes"
                .to_owned(),
        );
    }
    if problems.is_empty() {
        return None;
    }
    Some(problems.join(", and "))
}

/// The host in a folder's name, such as `IndexedDB/https_shop.test_0`.
///
/// The name comes from the guest and goes into a chat, so only a plain host name is passed on.
fn site_of_folder(folder: &str) -> &str {
    let origin = folder.strip_prefix("IndexedDB/").unwrap_or_default();
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b".-".contains(&byte);
    match origin.split('_').nth(1) {
        Some(host) if host.bytes().all(is_plain) => host,
        _ => "an embedded site",
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::super::START_SCRIPT;
    use super::describe_problem;

    /// Defines `lease COMMANDS`, which runs `start.sh` with a limit of 50,000 bytes and with shell
    /// commands in place of Chromium, and `write TEXT`, which prints commands that fill the
    /// storage.
    const PRELUDE: &str = r#"
        set -eu
        folder=$(mktemp -d)
        trap 'rm -rf "$folder"' EXIT
        start=$(printf %s "$1" | sed "s|/dev/shm|$folder/shm|g")
        lease() {
            rm -rf "$folder/shm" && mkdir "$folder/shm"
            [ ! -e "$folder/kept" ] || cp "$folder/kept" "$folder/shm/loaded.tgz"
            sh -c "$start" browser 50000 sh -c "$1" || true
            cp "$folder/shm/saved.tgz" "$folder/kept"
        }
        big=IndexedDB/https_big.test_0.indexeddb
        small=IndexedDB/https_small.test_0.indexeddb.leveldb
        write() {
            echo "for to in 'Local Storage' $big.leveldb $small; do"
            echo "mkdir -p \"\$to\"; echo $1 >\"\$to/log\"; done"
        }
    "#;

    #[track_caller]
    fn assert_prints(script: &str, expected: &str) {
        let script = format!("{PRELUDE}{script}");
        let output = Command::new("sh")
            .args(["-c", &script, "test", START_SCRIPT])
            .output()
            .unwrap();
        assert_eq!(
            String::from_utf8_lossy(&output.stdout),
            expected,
            "{output:?}"
        );
    }

    #[test]
    fn an_unclean_exit_keeps_the_storage() {
        let script = r#"
            lease "$(write old); exit 1"
            lease "cat 'Local Storage/log' $small/log $big.*/* >&4"
        "#;
        assert_prints(script, "old\nold\nold\n");
    }

    #[test]
    fn an_origin_that_outgrows_the_storage_costs_no_other() {
        let script = r#"
            lease "$(write old)"
            lease "$(write new); mkdir $big.blob; head -c 60000 /dev/urandom >$big.blob/1"
            cat "$folder/shm/reverted"
            lease "cat 'Local Storage/log' $small/log $big.*/* >&4"
        "#;
        assert_prints(script, "IndexedDB/https_big.test_0\nnew\nnew\nold\n");
    }

    #[test]
    fn a_reverted_site_is_named() {
        let problem = describe_problem("IndexedDB/https_big.test_0\n", true).unwrap();
        assert!(problem.contains("IndexedDB of big.test stays"));
    }

    #[test]
    fn a_whole_save_has_no_problem() {
        assert_eq!(describe_problem("", true), None);
    }
}
