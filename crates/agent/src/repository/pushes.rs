//! Answers the gateway's questions about a push, and asks the owner about changes to CI's definition.
//!
//! The push has been refused by the time that the owner sees the question, so the question holds up no turn and
//! outlives its own. An approval is for exact contents. No setting answers it, and there is no "always".

use std::time::Duration;

use async_trait::async_trait;
use dormouse_base::ApprovalId;
use dormouse_chat::{Approvals, Conversations};
use dormouse_chat::{Choice, Outcome, Question, Topic};
use dormouse_gateway::{Baseline, CiFile, Fence, PushGuard};
use dormouse_sandbox::Sandbox;
use dormouse_store::Store;
use similar::TextDiff;

use super::branches;
use crate::error::Error;
use dormouse_chat::{ChatSpec, Event};

/// A guest decides what is asked, and a person has to read it.
const MAX_OPEN: usize = 5;
/// How often the owner is asked about one change. A rejection may have been a slip.
const MAX_ASKS: usize = 3;
const MAX_PATCHES: usize = 64 * 1024;
const DIFF_PATIENCE: Duration = Duration::from_millis(20);
const ALLOW: &str = "allow";

/// The guard of one sandbox's pushes.
pub struct Pushes<'a> {
    pub store: &'a Store,
    pub conversations: &'a Conversations,
    pub sandbox: &'a Sandbox,
    pub fence: &'a Fence,
}

#[async_trait]
impl PushGuard for Pushes<'_> {
    async fn baseline(&self) -> Result<Baseline, dormouse_gateway::PushRefusal> {
        self.read_baseline()
            .await
            .map_err(|error| dormouse_gateway::PushRefusal(error.chain()))
    }

    async fn check_owns(&self, branch: &str) -> Result<(), dormouse_gateway::PushRefusal> {
        branches::check_owns(self.store, self.fence, &self.sandbox.id, branch)
            .await
            .map_err(|error| dormouse_gateway::PushRefusal(error.chain()))
    }

    async fn claim(&self, branch: &str) -> Result<(), dormouse_gateway::PushRefusal> {
        branches::claim(self.store, self.fence, &self.sandbox.id, branch)
            .await
            .map_err(|error| dormouse_gateway::PushRefusal(error.chain()))
    }

    async fn review(
        &self,
        branch: &str,
        files: &[CiFile],
    ) -> Result<(), dormouse_gateway::PushRefusal> {
        let status = match self
            .find_or_ask(branch, files)
            .await
            .map_err(|error| dormouse_gateway::PushRefusal(error.chain()))?
        {
            Review::Approved => return Ok(()),
            Review::Waiting => {
                "the owner has been asked in the chat; push again once they have allowed it"
            }
            Review::AskedAgain => {
                "the owner rejected that and has been asked again; undo it unless they allow it"
            }
            Review::Rejected => "the owner has rejected that; undo it",
            Review::TooManyOpen => {
                "the owner has yet to answer about earlier changes; push again once they have"
            }
        };
        Err(dormouse_gateway::PushRefusal(format!(
            "this push changes CI's definition in {}, and {status}",
            summary(files)
        )))
    }
}

enum Review {
    Approved,
    Waiting,
    AskedAgain,
    Rejected,
    TooManyOpen,
}

impl Pushes<'_> {
    async fn read_baseline(&self) -> Result<Baseline, Error> {
        for id in self.store.chats_of_sandbox(&self.sandbox.id).await? {
            let chat = self.store.chat::<ChatSpec>(&id).await?;
            if let Some(checkout) = chat.and_then(|chat| chat.spec.checkout) {
                return Ok(Baseline {
                    branch: Some(checkout.base),
                    commit: checkout.start,
                });
            }
        }
        Ok(Baseline::default())
    }

    async fn find_or_ask(&self, branch: &str, files: &[CiFile]) -> Result<Review, Error> {
        let store = self.store;
        let question = question(branch, files);
        // The approvals are read under the transaction, so that two pushes ask one question.
        let mut tx = store.begin().await?;
        let chats = store.chats_of_sandbox(&self.sandbox.id).await?;
        let Some(chat) = chats.first() else {
            return Ok(Review::Rejected);
        };
        for attempt in 0..MAX_ASKS {
            let id = approval_id(&self.sandbox.id, files, attempt);
            let mut asked = None;
            for other in &chats {
                asked = asked.or(self
                    .conversations
                    .approvals
                    .find(other, Topic::Push, &id)
                    .await?);
            }
            match asked.map(|asked| asked.outcome) {
                Some(Some(Outcome::Selected { option })) if option == ALLOW => {
                    return Ok(Review::Approved);
                }
                Some(Some(_)) => continue,
                Some(None) => return Ok(Review::Waiting),
                None => {}
            }

            if self
                .conversations
                .approvals
                .open(chat, Topic::Push)
                .await?
                .len()
                >= MAX_OPEN
            {
                return Ok(Review::TooManyOpen);
            }

            let text = "a push was held back; if you allow it, have the agent push again, or open the pull request";
            tx.append_event(chat, &Event::Notice { text: text.into() })
                .await?;
            Approvals::request(
                &mut tx,
                &self.sandbox.owner,
                chat,
                Topic::Push,
                &id,
                question,
            )
            .await?;
            self.conversations.log.commit_news(tx, chat).await?;
            return Ok(if attempt == 0 {
                Review::Waiting
            } else {
                Review::AskedAgain
            });
        }
        Ok(Review::Rejected)
    }
}

/// The id is made from what is approved, which is how a later push finds the answer.
fn approval_id(sandbox: &str, files: &[CiFile], attempt: usize) -> ApprovalId {
    let versions: Vec<_> = files
        .iter()
        .map(|file| (&file.path, &file.version))
        .collect();
    let hash = blake3::hash(
        serde_json::json!([sandbox, versions, attempt])
            .to_string()
            .as_bytes(),
    );
    format!("a{}", hex::encode(&hash.as_bytes()[..20])).into()
}

/// Names the first file, and counts the others.
fn summary(files: &[CiFile]) -> String {
    let first = files
        .first()
        .map(|file| dormouse_base::clip(&file.path.escape_debug().to_string(), 200))
        .unwrap_or_default();
    match files.len() {
        0 | 1 => first,
        count => format!("{first} and {} more", count - 1),
    }
}

fn question(branch: &str, files: &[CiFile]) -> Question {
    let options = [
        (ALLOW, "Allow this change", "allow_once"),
        ("reject", "Reject", "reject_once"),
    ];
    Question {
        title: format!(
            "Let a push to {branch} change CI's definition in {}?",
            summary(files)
        ),
        detail: Some(patch(files)),
        options: options
            .map(|(id, name, kind)| Choice {
                id: id.into(),
                name: name.into(),
                kind: kind.into(),
            })
            .into(),
        rule: None,
        image: None,
    }
}

/// A unified diff. Every file is named in it, and a file's changes are shown whole or not at all.
fn patch(files: &[CiFile]) -> String {
    let mut patch = String::new();
    for file in files {
        let path = file.path.escape_debug().to_string();
        let new_path = if file.version.is_some() {
            path.as_str()
        } else {
            "/dev/null"
        };
        patch += &format!("--- {path}\n+++ {new_path}\n");
        let hunks = file.texts.as_ref().map(|(old, new)| {
            let diff = TextDiff::configure()
                .timeout(DIFF_PATIENCE)
                .diff_lines(old.as_str(), new.as_str());
            diff.unified_diff().to_string()
        });
        match hunks {
            Some(hunks) if patch.len() + hunks.len() <= MAX_PATCHES => patch += &hunks,
            _ => {
                patch += "@@ This change is NOT SHOWN: it is too long, is not text, or could not be read. @@\n"
            }
        }
    }
    patch
}
