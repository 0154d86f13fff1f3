//! Makes a repository chat's sandbox ready, as the first part of a turn: from the repository's snapshot if it has one,
//! and else by a clone and the set-up script, of which a snapshot is then taken. No agent has run in it by then.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use dormouse_link::message::Status;
use dormouse_sandbox::{Lease, Sandbox, Seed};
use serde::{Deserialize, Serialize};
use tokio::sync::OwnedMutexGuard;

use super::scripts::{BRANCH, CLONE, OUTDATED, SETUP};
use super::step::{self, Outcome};
use super::{Checkout, subject};
use crate::runner::wake;
use crate::turn::{ProcessCursor, Turn};
use crate::{CHAT_LABEL, Chats, Ending, Error};

/// A stored format: add fields with defaults, and change none.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Preparation {
    /// The one that this is about. A chat gets another if that is deleted.
    sandbox: String,
    stage: Stage,
    /// The version of the script that has been run, or is running.
    script: String,
    pub(super) step: Option<ProcessCursor>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Stage {
    Clone,
    Setup,
    Snapshot,
    Branch,
    Done,
}

impl Stage {
    /// Where the next try starts if this stage does not finish. It fetches again, since the cure may be a commit.
    fn retry_from(self) -> Self {
        if self == Self::Branch {
            self
        } else {
            Self::Clone
        }
    }
}

impl Preparation {
    pub fn is_done(&self) -> bool {
        self.stage == Stage::Done
    }

    /// Gives up the step that is under way, and returns its process.
    pub fn abandon_step(&mut self) -> Option<ProcessCursor> {
        let process = self.step.take()?;
        self.stage = self.stage.retry_from();
        Some(process)
    }
}

/// One for each name in use: a repository that is being set up, so that chats which start together share the work, say.
#[derive(Default)]
pub struct Locks(Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>);

impl Locks {
    pub fn of(&self, name: String) -> Arc<tokio::sync::Mutex<()>> {
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        all.retain(|_, lock| lock.strong_count() > 0);
        let lock = all.get(&name).and_then(Weak::upgrade).unwrap_or_default();
        all.insert(name, Arc::downgrade(&lock));
        lock
    }
}

/// A snapshot holds the record of what the script left, so it is good only for the code that wrote that record.
fn version(script: &str) -> String {
    const RECORD_FORMAT: u32 = 2;
    format!("{RECORD_FORMAT}-{}", blake3::hash(script.as_bytes()))
}

impl Chats {
    /// Returns how the turn ends, if it cannot go on.
    pub(crate) async fn prepare_checkout(
        &self,
        turn: &mut Turn<'_>,
        held: &mut Option<Lease>,
    ) -> Result<Option<Ending>, Error> {
        let Some(mut checkout) = turn.chat.spec.checkout.clone() else {
            return Ok(None);
        };
        let known = self.sandboxes.get(&turn.chat.sandbox).ok();
        let preparation = turn
            .cursor
            .preparation
            .as_ref()
            .filter(|preparation| preparation.sandbox == turn.chat.sandbox);
        let is_borrowed =
            |sandbox: &Sandbox| sandbox.spec.labels.get(CHAT_LABEL) != Some(&turn.chat.id);
        if known
            .as_ref()
            .is_some_and(|sandbox| preparation.map_or(is_borrowed(sandbox), Preparation::is_done))
        {
            return Ok(None);
        }
        let is_under_way = preparation.is_some();
        // A new sandbox goes on from the branch that the last one was on.
        checkout.branch = self
            .watch(&turn.chat.id)
            .await?
            .map_or(checkout.branch, |watch| watch.branch);

        let owner = turn.chat.owner.clone();
        let forge = self.forges.client(&owner, &checkout.forge).await?;
        forge.repository(checkout.name()).await?;
        let start = forge.check_branch(checkout.name(), &checkout.base).await?;
        let subject = subject(&checkout.forge, checkout.name());
        let Some(alone) = self.wait_for_others(turn, &subject).await? else {
            return Ok(Some(Ending::cancelled()));
        };
        let script = self
            .setup_script(&owner, &checkout.forge, checkout.name())
            .await?;
        let seed = Seed {
            subject,
            version: version(&script),
        };
        let sandbox = match known {
            Some(sandbox) if is_under_way => sandbox,
            _ => self.begin(turn, &seed, start).await?,
        };
        let Some(lease) = wake(&sandbox, turn).await? else {
            return Ok(Some(Ending::cancelled()));
        };
        let (lease, mut alone) = (&*held.insert(lease), Some(alone));

        let outdated = OUTDATED.to_string();
        let variables = [
            ("NAME", forge.account.name.as_str()),
            ("EMAIL", forge.account.email.as_str()),
            ("PLACEHOLDER", checkout.placeholder.as_str()),
            ("OUTDATED", outdated.as_str()),
        ];
        while let Some(Preparation {
            stage, script: ran, ..
        }) = turn.cursor.preparation.clone()
        {
            let (title, spawn, next) = match stage {
                Stage::Clone => (
                    format!("Clone {}", checkout.name()),
                    checkout.spawn(CLONE, &variables),
                    Stage::Setup,
                ),
                Stage::Setup if !script.is_empty() => (
                    "Run the set-up script".into(),
                    checkout.spawn(SETUP, &[("SCRIPT", &script)]),
                    Stage::Snapshot,
                ),
                Stage::Setup | Stage::Snapshot => {
                    if ran == seed.version
                        && self
                            .sandboxes
                            .find_seed(&owner, &seed, &sandbox.spec)
                            .await?
                            .is_none()
                        && let Err(error) = self.sandboxes.take_seed(&sandbox, seed.clone()).await
                    {
                        turn.notice(format!(
                            "the next chat will be set up again, since no snapshot could be taken: {error}"
                        ));
                    }
                    advance(turn, Stage::Branch, &ran).await?;
                    continue;
                }
                Stage::Branch => {
                    drop(alone.take());
                    (
                        format!("Start {} from {}", checkout.branch, checkout.base),
                        checkout.spawn(BRANCH, &variables),
                        Stage::Done,
                    )
                }
                Stage::Done => break,
            };
            let ending = match step::run(turn, lease, &title, spawn).await? {
                Outcome::Done => {
                    // A stage is stored as done only once it would outlast a crash of the machine.
                    lease.guest.sync().await?;
                    advance(
                        turn,
                        next,
                        if stage == Stage::Clone {
                            &seed.version
                        } else {
                            &ran
                        },
                    )
                    .await?;
                    continue;
                }
                Outcome::Cancelled => Ending::cancelled(),
                Outcome::Failed {
                    status: Status::Code(OUTDATED),
                    ..
                } if stage == Stage::Branch => {
                    // No agent has run here yet, so this sandbox can make the next snapshot.
                    self.sandboxes
                        .forget_seeds(&owner, |other| *other == seed)
                        .await?;
                    advance(turn, Stage::Clone, &ran).await?;
                    continue;
                }
                Outcome::Failed { how, .. } => Ending::error(complaint(&checkout, stage, &how)),
            };
            advance(turn, stage.retry_from(), &ran).await?;
            return Ok(Some(ending));
        }
        Ok(None)
    }

    /// `None` if the turn is cancelled first.
    async fn wait_for_others(
        &self,
        turn: &mut Turn<'_>,
        subject: &str,
    ) -> Result<Option<OwnedMutexGuard<()>>, Error> {
        let mut alone = std::pin::pin!(
            self.setting_up
                .of(format!("{} {subject}", turn.chat.owner))
                .lock_owned()
        );
        while !turn.is_cancelled().await? {
            tokio::select! {
                alone = &mut alone => return Ok(Some(alone)),
                () = turn.poked() => {}
            }
        }
        Ok(None)
    }

    /// Makes the chat's sandbox. `start` is the newest commit of the base branch.
    async fn begin(
        &self,
        turn: &mut Turn<'_>,
        seed: &Seed,
        start: Option<String>,
    ) -> Result<Arc<Sandbox>, Error> {
        if let Some(checkout) = &mut turn.chat.spec.checkout {
            checkout.start = start;
        }
        let (spec, owner) = (self.recipe(&mut turn.chat).await?, turn.chat.owner.clone());
        let (sandbox, stage) = match self.sandboxes.find_seed(&owner, seed, &spec).await? {
            Some(snapshot) => match self
                .sandboxes
                .create_from_seed(&snapshot, spec.clone())
                .await
            {
                // The seed has just been removed, to make room in the owner's quota.
                Err(dormouse_sandbox::Error::Missing(_)) => (
                    self.sandboxes.create(&owner, None, spec).await?,
                    Stage::Clone,
                ),
                created => (created?, Stage::Branch),
            },
            None => (
                self.sandboxes.create(&owner, None, spec).await?,
                Stage::Clone,
            ),
        };
        if !std::mem::replace(&mut turn.chat.sandbox, sandbox.id.clone()).is_empty() {
            turn.notice("this chat's sandbox had been deleted, so it has a new one, with what had been pushed");
        }
        turn.cursor.preparation = Some(Preparation {
            sandbox: sandbox.id.clone(),
            stage,
            script: seed.version.clone(),
            step: None,
        });
        turn.commit().await?;
        self.store
            .set_chat_sandbox(&turn.chat.id, &sandbox.id, &turn.chat.spec)
            .await?;
        Ok(sandbox)
    }
}

async fn advance(turn: &mut Turn<'_>, stage: Stage, script: &str) -> Result<(), Error> {
    if let Some(preparation) = &mut turn.cursor.preparation {
        (preparation.stage, preparation.script, preparation.step) = (stage, script.into(), None);
    }
    turn.commit().await
}

fn complaint(checkout: &Checkout, stage: Stage, how: &str) -> String {
    let name = checkout.name();
    match stage {
        Stage::Setup => format!(
            "the set-up script {how}; change it on this chat's Changes page or with `dormouse repo setup {name}`, or \
             allow what it was refused, and then send your message again"
        ),
        _ => format!(
            "git {how}; check that the token may read the code of {name}, and then send your message again"
        ),
    }
}
