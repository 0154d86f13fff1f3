//! Takes something out of all history, the mirror, the observations and the unsaved work.
//!
//! Every commit gets a new id, the first too, and a push that brings another first commit is
//! refused. So no older clone can bring back what was forgotten.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Memory;
use super::history::LogFilter;
use super::intent::{Forget, Intent};
use super::mirror::UnrelatedHistory;
use crate::erase::{Eraser, FileVersion, Pass, Survey, is_at_or_below, survey_history};
use crate::error::{Error, Result};
use crate::repository::MAIN;
use crate::text;
use crate::unsaved::Unsaved;

/// How many bytes of the forgotten files' history are read for lines that chats may have quoted.
const MAX_QUOTED_HISTORY: u64 = 4 << 20;
/// A line with fewer words or bytes than these could stand anywhere.
const MIN_QUOTE_WORDS: usize = 3;
const MIN_QUOTE_BYTES: usize = 12;

impl Memory {
    /// Forgets paths and texts. They are gone from this server when this returns, and the status
    /// says if the storage is yet to follow.
    pub async fn forget(&self, request: Forget) -> Result<()> {
        let storage = self.storage_lock.lock().await;
        // The mirror may have what someone has pushed there, which must not come back later.
        if let Err(error) = self.merge_mirror(UnrelatedHistory::Refuse).await {
            tracing::warn!(memory = %self.id, %error, "cannot merge the mirror before forgetting");
        }
        let mut intent = self.make_intent(request).await?;
        if let Some(unfinished) = self.stored_intent()? {
            intent.absorb(unfinished);
        }
        self.store_intent(&intent)?;
        self.forget_on_host().await?;
        drop(storage);

        // A failure is logged, is shown in the status, and is tried again.
        let _ = self.flush().await;
        Ok(())
    }

    /// Lists what [`Memory::forget`] would change. It changes nothing.
    pub async fn survey(&self, request: Forget) -> Result<Survey> {
        let plan = Arc::new(self.make_intent(request).await?.plan());
        let _storage = self.storage_lock.lock().await;
        let mut survey = survey_history(&self.repository, plan.clone()).await?;

        let _derive = self.derive_lock.lock().await;
        survey.merge(self.erase_in_unsaved(&plan, Pass::DryRun).await?);
        survey.merge(self.erase_in_unsent(&plan, Pass::DryRun).await?);
        match self.erase_in_sent(&plan, Pass::DryRun).await {
            Ok(in_sent) => survey.merge(in_sent),
            Err(Error::Upstream(reason)) => {
                survey.beyond_reach.insert(format!(
                    "the mirror and the observations, until the storage answers: {reason}"
                ));
            }
            Err(error) => return Err(error),
        }
        Ok(survey)
    }

    /// An eraser for what is stored outside the memory, such as the logs of chats. Besides the
    /// texts, it erases the paths and the lines that those files have held.
    pub async fn eraser(&self, request: Forget) -> Result<Eraser> {
        let intent = self.make_intent(request).await?;
        let mut eraser = intent.plan().in_messages;
        if intent.request.paths.is_empty() {
            return Ok(eraser);
        }

        let paths: Vec<&str> = intent.request.paths.iter().map(String::as_str).collect();
        let git = self.repository.git(&[
            "log",
            "--patch",
            "--unified=0",
            "--no-renames",
            "--format=",
            MAIN,
            "--",
        ]);
        let output = git.args(&paths).output_up_to(MAX_QUOTED_HISTORY).await?;
        let patches = String::from_utf8_lossy(&output.stdout);
        for line in added_lines(&patches) {
            if is_distinctive(line) {
                eraser.add_quote(line);
            }
        }
        Ok(eraser)
    }

    /// Tidies a request, and refuses one that is malformed or names a path that never was.
    async fn make_intent(&self, mut request: Forget) -> Result<Intent> {
        check_request(&request)?;
        for wanted in &mut request.texts {
            *wanted = wanted.trim().to_owned();
        }
        for path in &mut request.paths {
            *path = path.trim_end_matches('/').to_owned();
        }

        let unsaved = self.unsaved()?;
        for path in &request.paths {
            if !is_in_unsaved(&unsaved, path) && !self.has_ever_had(path).await? {
                let path = text::printable(path);
                return Err(Error::Missing(format!("the memory has never had `{path}`")));
            }
        }

        let earlier_versions = self.earlier_versions(&request.paths).await?;
        Ok(Intent {
            request,
            earlier_versions,
            is_done_on_host: false,
        })
    }

    async fn has_ever_had(&self, path: &str) -> Result<bool> {
        let commits = self.log(Some(path), 0, 1, LogFilter::All).await?;
        Ok(!commits.is_empty())
    }

    /// The versions that the files at or below `paths` had under earlier names.
    async fn earlier_versions(&self, paths: &[String]) -> Result<BTreeSet<FileVersion>> {
        if paths.is_empty() {
            return Ok(BTreeSet::new());
        }
        let git = self.repository.git(&[
            "log",
            "--raw",
            "-z",
            "-M",
            "--no-abbrev",
            "--date-order",
            "--format=",
            &self.head(),
        ]);
        let log = git.text().await?;
        Ok(follow_renames(&log, paths))
    }
}

fn check_request(request: &Forget) -> Result<()> {
    let count = request.paths.len() + request.texts.len();
    if !(1..=100).contains(&count) {
        return Err(Error::Invalid(
            "name from 1 to 100 paths and texts to forget".into(),
        ));
    }
    for wanted in &request.texts {
        if !(3..=4096).contains(&wanted.trim().len()) || text::plain_words(wanted).is_empty() {
            return Err(Error::Invalid(
                "a text to forget is from 3 to 4096 bytes, and has a word in it".into(),
            ));
        }
    }
    Ok(())
}

fn is_in_unsaved(unsaved: &[Unsaved], path: &str) -> bool {
    let mut files = unsaved.iter().flat_map(|work| &work.files);
    files.any(|file| is_at_or_below(file.path.as_bytes(), path))
}

fn added_lines(patches: &str) -> BTreeSet<&str> {
    patches
        .lines()
        .filter(|line| !line.starts_with("+++ "))
        .filter_map(|line| line.strip_prefix('+'))
        .map(str::trim)
        .collect()
}

fn is_distinctive(line: &str) -> bool {
    line.len() >= MIN_QUOTE_BYTES && text::word_ranges(line).count() >= MIN_QUOTE_WORDS
}

/// One change to a file in `git log --raw -z -M`.
struct LoggedChange<'a> {
    /// `A` for an addition, `D` for a deletion, `R` and a score for a rename, and so on.
    status: &'a str,
    old_path: &'a str,
    old_blob: &'a str,
    new_path: &'a str,
    new_blob: &'a str,
}

impl<'a> LoggedChange<'a> {
    fn read(fields: &mut impl Iterator<Item = &'a str>) -> Option<Self> {
        let words: Vec<&'a str> = fields.next()?.split(' ').collect();
        let [_old_mode, _new_mode, old_blob, new_blob, status] = words[..] else {
            return None;
        };
        let old_path = fields.next().unwrap_or_default();
        let new_path = if status.starts_with('R') {
            fields.next().unwrap_or_default()
        } else {
            old_path
        };
        Some(Self {
            status,
            old_path,
            old_blob,
            new_path,
            new_blob,
        })
    }
}

/// Follows files back through a log that is newest first. It collects versions and not just names,
/// since another file may have had the same name before or since.
fn follow_renames(log: &str, paths: &[String]) -> BTreeSet<FileVersion> {
    let mut fields = log.split('\0');
    let mut followed_names: BTreeSet<&str> = BTreeSet::new();
    let mut versions = BTreeSet::new();
    while let Some(change) = LoggedChange::read(&mut fields) {
        let is_followed = change.status != "D" && followed_names.remove(change.new_path);
        if is_followed {
            versions.insert((change.new_path.to_owned(), change.new_blob.to_owned()));
        }

        let new_path = change.new_path.as_bytes();
        let is_renamed_into_paths = change.old_path != change.new_path
            && paths.iter().any(|path| is_at_or_below(new_path, path));
        if change.status != "A" && (is_followed || is_renamed_into_paths) {
            followed_names.insert(change.old_path);
            versions.insert((change.old_path.to_owned(), change.old_blob.to_owned()));
        }
    }
    versions
}
