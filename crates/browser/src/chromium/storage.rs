//! Ends Chromium, and collects the local storage and IndexedDB that `start.sh` then packs.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::json;
use tokio::time::timeout;

use super::Chromium;
use crate::{Error, Result, clip};

pub const MAX_STORAGE: usize = 32 << 20;
const MAX_LIST: usize = 1 << 20;
const MAX_NAMES: usize = 300;

pub struct Storage {
    /// A gzipped tar, as base64.
    pub archive: String,
    /// What it lacks, in words for the user.
    pub problem: Option<String>,
}

/// `part` is such as `IndexedDB/https_shop.test_0`. It is the guest's word, and goes into a chat.
fn site_of(part: &str) -> &str {
    let host = part
        .strip_prefix("IndexedDB/")
        .and_then(|name| name.split('_').nth(1));
    let is_plain = |host: &&str| {
        host.bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b".-".contains(&byte))
    };
    host.filter(is_plain).unwrap_or("an embedded site")
}

fn problem(reverted: &str, has_exited_well: bool) -> Option<String> {
    let mut problems = Vec::new();
    let sites: Vec<&str> = reverted.lines().map(site_of).collect();
    if !sites.is_empty() {
        problems.push(format!(
            "the profile's storage is over {} MiB, so the IndexedDB of {} stays as it was; all else is saved",
            MAX_STORAGE >> 20,
            clip(&sites.join(", "), MAX_NAMES)
        ));
    }
    if !has_exited_well {
        problems.push(
            "the browser has not closed cleanly, so the saved storage may lack its last changes"
                .to_owned(),
        );
    }
    (!problems.is_empty()).then(|| problems.join(", and "))
}

impl Chromium {
    pub async fn close(&self) -> Result<Storage> {
        self.send("", "Browser.close", json!({}));
        let late = |_| Error::Page("the browser has not closed in time".into());
        timeout(2 * self.patience(), self.collect_storage())
            .await
            .map_err(late)?
    }

    async fn collect_storage(&self) -> Result<Storage> {
        let has_exited_well = self
            .until(|state| state.ended.as_ref().map(|_| state.has_exited_well))
            .await?;
        let archive = self
            .download("/dev/shm/saved.tgz", MAX_STORAGE)
            .await
            .map_err(|error| {
                tracing::warn!(%error, "cannot fetch a browser's storage");
                Error::Page(format!(
                    "they cannot be packed into {} MiB, or cannot be read",
                    MAX_STORAGE >> 20
                ))
            })?;
        let reverted = self.download("/dev/shm/reverted", MAX_LIST).await?;
        let problem = problem(&String::from_utf8_lossy(&reverted), has_exited_well);
        Ok(Storage {
            archive: BASE64_STANDARD.encode(archive),
            problem,
        })
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::super::START;
    use super::problem;

    /// Runs three leases' worth of `start.sh`, with a limit of 50,000 bytes and shell commands in place of Chromium.
    const LEASES: &str = r#"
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
        write() { echo "for to in 'Local Storage' $big.leveldb $small; do mkdir -p \"\$to\"; echo $1 >\"\$to/log\"; done"; }

        lease "$(write old); exit 1"
        lease "$(write new); mkdir $big.blob; head -c 60000 /dev/urandom >$big.blob/1"
        cat "$folder/shm/reverted"
        lease "cat 'Local Storage/log' $small/log $big.*/* >&4"
    "#;

    #[test]
    fn an_unclean_exit_keeps_the_storage_and_an_origin_that_outgrows_it_costs_no_other() {
        let ran = Command::new("sh")
            .args(["-c", LEASES, "test", START])
            .output()
            .unwrap();
        let said = String::from_utf8_lossy(&ran.stdout);
        assert_eq!(
            said, "IndexedDB/https_big.test_0\nnew\nnew\nold\n",
            "{ran:?}"
        );
        assert!(
            problem("IndexedDB/https_big.test_0\n", true)
                .unwrap()
                .contains("IndexedDB of big.test stays")
        );
        assert_eq!(problem("", true), None);
    }
}
