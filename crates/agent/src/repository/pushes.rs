//! Answers the gateway's questions about a push, and asks the owner about changes to CI's
//! definition.
//!
//! The push has been refused by the time that the owner sees the question, so the question holds up
//! no turn, and stays open after its turn has ended. An approval is for exact contents. No setting
//! answers it, and there is no "always".

use std::time::Duration;

use async_trait::async_trait;
use dormouse_base::{ApprovalId, ChatId, SandboxId, canonical_json, clip};
use dormouse_chat::{
    Approval, ApprovalTopic, Approvals, ChatSpec, Choice, Conversations, Event, Outcome, Question,
};
use dormouse_gateway::{Baseline, CiFile, Fence, PushGuard, PushRefusal};
use dormouse_sandbox::Sandbox;
use dormouse_store::{Store, Transaction};
use similar::TextDiff;

use super::branches;
use crate::error::Error;

/// The most questions that may be open at once. A guest decides what is asked, and a person has to
/// read it.
const MAX_OPEN_QUESTIONS: usize = 5;
/// How many times the owner is asked about one change. A rejection may have been a slip.
const MAX_ATTEMPTS: usize = 3;
const MAX_PATCH_BYTES: usize = 64 * 1024;
const MAX_PATH_BYTES: usize = 200;
/// How long to look for the shortest diff of one file, before settling for a longer one.
const DIFF_TIMEOUT: Duration = Duration::from_millis(20);
/// The id of the option that approves a change.
const ALLOW: &str = "allow";
const NOT_SHOWN: &str =
    "@@ This change is NOT SHOWN: it is too long, is not text, or could not be read. @@\n";

/// The guard of one sandbox's pushes.
pub struct SandboxPushGuard<'a> {
    pub store: &'a Store,
    pub conversations: &'a Conversations,
    pub sandbox: &'a Sandbox,
    pub fence: &'a Fence,
}

/// Where a change to CI's definition stands with the owner.
#[derive(Debug)]
enum Review {
    Approved,
    Waiting,
    AskedAgain,
    Rejected,
    TooManyOpen,
}

fn refusal(error: Error) -> PushRefusal {
    PushRefusal(error.chain())
}

#[async_trait]
impl PushGuard for SandboxPushGuard<'_> {
    async fn baseline(&self) -> Result<Baseline, PushRefusal> {
        self.read_baseline().await.map_err(refusal)
    }

    async fn check_owns(&self, branch: &str) -> Result<(), PushRefusal> {
        branches::check_owns(self.store, self.fence, &self.sandbox.id, branch)
            .await
            .map_err(refusal)
    }

    async fn claim(&self, branch: &str) -> Result<(), PushRefusal> {
        branches::claim(self.store, self.fence, &self.sandbox.id, branch)
            .await
            .map_err(refusal)
    }

    async fn review(&self, branch: &str, files: &[CiFile]) -> Result<(), PushRefusal> {
        let review = self.find_or_ask(branch, files).await.map_err(refusal)?;
        tracing::info!(sandbox = %self.sandbox.id, ?review, "push changes CI's definition");
        let status = match review {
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
        Err(PushRefusal(format!(
            "this push changes CI's definition in {}, and {status}",
            name_files(files)
        )))
    }
}

impl SandboxPushGuard<'_> {
    async fn read_baseline(&self) -> Result<Baseline, Error> {
        for id in self.store.chats_of_sandbox(&self.sandbox.id).await? {
            if let Some(chat) = self.store.chat::<ChatSpec>(&id).await?
                && let Some(checkout) = chat.spec.checkout
            {
                return Ok(Baseline {
                    branch: Some(checkout.base),
                    commit: checkout.start,
                });
            }
        }
        Ok(Baseline::default())
    }

    /// Finds the owner's answer about exactly these changes, or asks for one.
    async fn find_or_ask(&self, branch: &str, files: &[CiFile]) -> Result<Review, Error> {
        let question = question(branch, files);
        // The approvals are read under the transaction, so that two pushes ask one question.
        let tx = self.store.begin().await?;
        let chats = self.store.chats_of_sandbox(&self.sandbox.id).await?;
        let Some(chat) = chats.first() else {
            return Ok(Review::Rejected);
        };

        for attempt in 0..MAX_ATTEMPTS {
            let id = approval_id(&self.sandbox.id, files, attempt);
            if let Some(approval) = self.find_approval(&chats, &id).await? {
                match approval.outcome {
                    None => return Ok(Review::Waiting),
                    Some(Outcome::Selected { option }) if option == ALLOW => {
                        return Ok(Review::Approved);
                    }
                    Some(_) => continue,
                }
            }

            let open = self
                .conversations
                .approvals
                .open(chat, ApprovalTopic::Push)
                .await?;
            if open.len() >= MAX_OPEN_QUESTIONS {
                return Ok(Review::TooManyOpen);
            }
            self.ask(tx, chat, &id, question).await?;
            return Ok(match attempt {
                0 => Review::Waiting,
                _ => Review::AskedAgain,
            });
        }
        Ok(Review::Rejected)
    }

    /// Looks for an approval in each of the chats that share the sandbox.
    async fn find_approval(
        &self,
        chats: &[ChatId],
        id: &ApprovalId,
    ) -> Result<Option<Approval>, Error> {
        let approvals = &self.conversations.approvals;
        for chat in chats {
            if let Some(approval) = approvals.find(chat, ApprovalTopic::Push, id).await? {
                return Ok(Some(approval));
            }
        }
        Ok(None)
    }

    /// Puts the question to the owner, and commits `tx`.
    async fn ask(
        &self,
        mut tx: Transaction,
        chat: &ChatId,
        id: &ApprovalId,
        question: Question,
    ) -> Result<(), Error> {
        let text = "a push was held back; \
                    if you allow it, have the agent push again, or open the pull request";
        let notice = Event::Notice { text: text.into() };
        tx.append_event(chat, &notice).await?;

        let owner = &self.sandbox.owner;
        Approvals::request(&mut tx, owner, chat, ApprovalTopic::Push, id, question).await?;
        Ok(self.conversations.log.commit_and_notify(tx, chat).await?)
    }
}

/// Derives an approval's id from what is approved, which is how a later push finds the answer.
fn approval_id(sandbox: &SandboxId, files: &[CiFile], attempt: usize) -> ApprovalId {
    let versions: Vec<_> = files
        .iter()
        .map(|file| (&file.path, &file.version))
        .collect();
    let subject = canonical_json(&(sandbox, versions, attempt));
    let hash = blake3::hash(subject.as_bytes());
    format!("a{}", hex::encode(&hash.as_bytes()[..20])).into()
}

/// Names the first file, and counts the others.
fn name_files(files: &[CiFile]) -> String {
    let Some((first, others)) = files.split_first() else {
        return String::new();
    };
    let path = clip(&first.path.escape_debug().to_string(), MAX_PATH_BYTES);
    if others.is_empty() {
        return path;
    }
    format!("{path} and {} more", others.len())
}

fn question(branch: &str, files: &[CiFile]) -> Question {
    let names = name_files(files);
    Question {
        title: format!("Let a push to {branch} change CI's definition in {names}?"),
        detail: Some(patch(files)),
        options: vec![
            Choice::allow_once(ALLOW, "Allow this change"),
            Choice::reject_once("reject", "Reject"),
        ],
        rule: None,
        image: None,
    }
}

/// A unified diff that names every file. A file's changes are shown whole or not at all.
fn patch(files: &[CiFile]) -> String {
    let mut patch = String::new();
    for file in files {
        let path = file.path.escape_debug().to_string();
        let new_path = match file.version {
            Some(_) => path.as_str(),
            None => "/dev/null",
        };
        patch += &format!("--- {path}\n+++ {new_path}\n");

        match hunks(file) {
            Some(hunks) if patch.len() + hunks.len() <= MAX_PATCH_BYTES => patch += &hunks,
            _ => patch += NOT_SHOWN,
        }
    }
    patch
}

/// The hunks of a file's change, if the gateway could read both of its versions as text.
fn hunks(file: &CiFile) -> Option<String> {
    let (old, new) = file.texts.as_ref()?;
    let diff = TextDiff::configure()
        .timeout(DIFF_TIMEOUT)
        .diff_lines(old.as_str(), new.as_str());
    Some(diff.unified_diff().to_string())
}
