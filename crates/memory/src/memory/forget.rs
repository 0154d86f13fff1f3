//! Takes something out of all history, the mirror, the observations and the unsaved work.
//!
//! What is to be forgotten is stored first and removed last, so a crash or an outage only delays it. Every commit gets
//! a new id, the first too, and a push that brings another first commit is refused: so no older clone can bring it back.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use fs_err as fs;
use serde::{Deserialize, Serialize};

use crate::repository::MAIN;
use crate::{Eraser, Error, Memory, Pass, Result, Survey, Unsaved, text};

/// How much of the forgotten files' history is read for lines that chats may have quoted, in bytes.
const MAX_QUOTED: u64 = 4 << 20;
/// A line with fewer words or bytes than these could stand anywhere.
const QUOTE_WORDS: usize = 3;
const QUOTE_BYTES: usize = 12;

/// A stored format: add fields with defaults, and change none.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Forget {
    /// Files and folders.
    pub paths: Vec<String>,
    pub texts: Vec<String>,
}

impl Forget {
    /// Refuses a request that is malformed.
    fn check(&self) -> Result<()> {
        if !(1..=100).contains(&(self.paths.len() + self.texts.len())) {
            return Err(Error::Invalid(
                "name from 1 to 100 paths and texts to forget".into(),
            ));
        }
        for wanted in &self.texts {
            if !(3..=4096).contains(&wanted.trim().len()) || text::words(wanted).is_empty() {
                return Err(Error::Invalid(
                    "a text to forget is from 3 to 4096 bytes, and has a word in it".into(),
                ));
            }
        }
        Ok(())
    }
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Intent {
    what: Forget,
    /// The versions that those files had under earlier names, each a path and a blob.
    earlier: BTreeSet<(String, String)>,
    is_gone_here: bool,
}

impl Intent {
    /// An eraser for the texts, and for mentions of the paths under any name that they have had.
    fn eraser_with_paths(&self) -> Eraser {
        let earlier = self.earlier.iter().map(|(path, _)| path);
        let paths: BTreeSet<&String> = self.what.paths.iter().chain(earlier).collect();
        Eraser::new(&self.what.texts).with_paths(paths.into_iter().cloned().collect())
    }
}

/// What is done to each file, commit and observation.
pub(crate) struct Plan {
    pub in_notes: Eraser,
    /// For commit messages and observations, where the mention of a forgotten path goes too.
    pub in_messages: Eraser,
    paths: Vec<String>,
    earlier: BTreeSet<(String, String)>,
}

fn is_within(path: &[u8], paths: &[String]) -> bool {
    paths.iter().any(|top| {
        path.strip_prefix(top.as_bytes())
            .is_some_and(|rest| rest.is_empty() || rest.starts_with(b"/"))
    })
}

fn is_among(unsaved: &[Unsaved], path: &str) -> bool {
    let paths = [path.to_owned()];
    unsaved
        .iter()
        .flat_map(|work| &work.files)
        .any(|file| is_within(file.path.as_bytes(), &paths))
}

impl Plan {
    fn new(intent: &Intent) -> Arc<Self> {
        Arc::new(Self {
            in_notes: Eraser::new(&intent.what.texts),
            in_messages: intent.eraser_with_paths(),
            paths: intent.what.paths.clone(),
            earlier: intent.earlier.clone(),
        })
    }

    /// Whether this version of a file goes whole.
    pub fn removes(&self, path: &[u8], blob: &str) -> bool {
        let version = (String::from_utf8_lossy(path).into_owned(), blob.to_owned());
        is_within(path, &self.paths) || self.earlier.contains(&version)
    }
}

impl Memory {
    fn intent_file(&self) -> PathBuf {
        self.folder.join("forgetting.json")
    }

    pub(crate) fn is_forgetting(&self) -> bool {
        self.intent_file().exists()
    }

    fn intent(&self) -> Result<Option<Intent>> {
        Ok(self
            .is_forgetting()
            .then(|| fs::read(self.intent_file()))
            .transpose()?
            .map(|json| serde_json::from_slice(&json))
            .transpose()?)
    }

    fn store_intent(&self, intent: &Intent) -> Result<()> {
        Ok(dormouse_base::write_private(
            &self.intent_file(),
            &serde_json::to_vec(intent)?,
        )?)
    }

    /// Tidies a request, and refuses one that is malformed or names a path that never was.
    async fn checked(&self, mut what: Forget) -> Result<Intent> {
        what.check()?;
        for wanted in &mut what.texts {
            *wanted = wanted.trim().into();
        }
        let unsaved = self.unsaved()?;
        for path in &mut what.paths {
            *path = path.trim_end_matches('/').into();
            if !is_among(&unsaved, path)
                && self.log(Some(path.as_str()), 0, 1, false).await?.is_empty()
            {
                return Err(Error::Missing(format!(
                    "the memory has never had `{}`",
                    text::shown(&*path)
                )));
            }
        }
        let earlier = self
            .earlier_versions(&what.paths)
            .await?
            .into_iter()
            .collect();
        Ok(Intent {
            what,
            earlier,
            is_gone_here: false,
        })
    }

    /// An eraser for what is stored outside the memory, such as the logs of chats. Besides the texts, it erases the
    /// paths and the lines that those files have held.
    pub async fn eraser(&self, what: Forget) -> Result<Eraser> {
        let intent = self.checked(what).await?;
        let mut eraser = intent.eraser_with_paths();
        if intent.what.paths.is_empty() {
            return Ok(eraser);
        }
        let mut arguments = vec![
            "log",
            "--patch",
            "--unified=0",
            "--no-renames",
            "--format=",
            MAIN,
            "--",
        ];
        arguments.extend(intent.what.paths.iter().map(String::as_str));
        let patches = self.repository.git(&arguments).up_to(MAX_QUOTED).await?;
        let patches = String::from_utf8_lossy(&patches.output);
        let added = patches
            .lines()
            .filter(|line| !line.starts_with("+++ "))
            .filter_map(|line| line.strip_prefix('+'));
        for line in added.map(str::trim).collect::<BTreeSet<_>>() {
            if line.len() >= QUOTE_BYTES && text::word_places(line).count() >= QUOTE_WORDS {
                eraser.add_quote(line);
            }
        }
        Ok(eraser)
    }

    /// What [`Memory::forget`] would change. It changes nothing.
    pub async fn survey(&self, what: Forget) -> Result<Survey> {
        let plan = Plan::new(&self.checked(what).await?);
        let _storing = self.storing.lock().await;
        let mut survey = self.repository.survey(plan.clone()).await?;
        let _deriving = self.deriving.lock().await;
        survey.merge(self.erase_in_unsaved(&plan, Pass::Look).await?);
        survey.merge(self.erase_in_unsent(&plan, Pass::Look).await?);
        match self.erase_in_sent(&plan, Pass::Look).await {
            Ok(sent) => survey.merge(sent),
            Err(Error::Outside(why)) => {
                survey.beyond_reach.insert(format!(
                    "the mirror and the observations, until the storage answers: {why}"
                ));
            }
            Err(error) => return Err(error),
        }
        Ok(survey)
    }

    /// It is gone from this server when this returns. The status says if the storage is yet to follow.
    pub async fn forget(&self, what: Forget) -> Result<()> {
        {
            let _storing = self.storing.lock().await;
            // The mirror may have what someone has pushed there, which must not come back later.
            let _ = self.take_mirror(false).await;
            let mut intent = self.checked(what).await?;
            if let Some(unfinished) = self.intent()? {
                intent.what.paths.extend(unfinished.what.paths);
                intent.what.texts.extend(unfinished.what.texts);
                intent.earlier.extend(unfinished.earlier);
            }
            self.store_intent(&intent)?;
            self.forget_here().await?;
        }
        let _ = self.flush().await; // It is in the status, and is tried again.
        Ok(())
    }

    /// Follows files back through their renames. Another file may have had the same name before or since.
    async fn earlier_versions(&self, paths: &[String]) -> Result<Vec<(String, String)>> {
        if paths.is_empty() {
            return Ok(Vec::new());
        }
        let listed = self
            .repository
            .git(&[
                "log",
                "--raw",
                "-z",
                "-M",
                "--no-abbrev",
                "--date-order",
                "--format=",
                &self.head(),
            ])
            .text()
            .await?;
        let (mut fields, mut followed, mut found) =
            (listed.split('\0'), BTreeSet::new(), Vec::new());
        while let Some([_, _, old, new, how]) = fields
            .next()
            .and_then(|about| <[_; 5]>::try_from(about.split(' ').collect::<Vec<_>>()).ok())
        {
            let from = fields.next().unwrap_or_default();
            let to = if how.starts_with('R') {
                fields.next().unwrap_or_default()
            } else {
                from
            };
            let is_followed = how != "D" && followed.remove(to);
            found.extend(is_followed.then(|| (to.into(), new.into())));
            if how != "A" && (is_followed || (from != to && is_within(to.as_bytes(), paths))) {
                followed.insert(from);
                found.push((from.into(), old.into()));
            }
        }
        Ok(found)
    }

    /// Does the part that is on this server, if there is any to do.
    pub(crate) async fn forget_here(&self) -> Result<Option<Arc<Plan>>> {
        let Some(intent) = self.intent()? else {
            return Ok(None);
        };
        let plan = Plan::new(&intent);
        if !intent.is_gone_here {
            let _deriving = self.deriving.lock().await;
            self.repository.rewrite(plan.clone()).await?;
            self.drop_index().await?;
            self.erase_in_unsaved(&plan, Pass::Change).await?;
            self.erase_in_unsent(&plan, Pass::Change).await?;
            self.store_intent(&Intent {
                is_gone_here: true,
                ..intent
            })?;
        }
        Ok(Some(plan))
    }

    /// For after the mirror has been replaced.
    pub(crate) async fn forget_there(&self, plan: Option<Arc<Plan>>) -> Result<()> {
        let Some(plan) = plan else { return Ok(()) };
        self.erase_in_sent(&plan, Pass::Change).await?;
        Ok(fs::remove_file(self.intent_file())?)
    }
}
