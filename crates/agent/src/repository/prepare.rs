//! Makes a repository chat's sandbox ready, as the first part of a turn.
//!
//! ```text
//! no seed ──▶ Clone ──▶ Setup ──▶ Snapshot ──▶ Branch ──▶ Done
//!               ▲                               ▲  │
//!               │                      a seed ──┘  │
//!               └─ the script's edits conflict ────┘
//! ```
//!
//! A seed is the snapshot of a sandbox in which the repository has been cloned and its set-up
//! script has run. No agent has run in the sandbox by then, so later chats can start from it.

use std::sync::Arc;

use dormouse_base::{KeyedGuard, UserId};
use dormouse_chat::{Checkout, Ending};
use dormouse_forge::Account;
use dormouse_link::message::{Spawn, Status};
use dormouse_sandbox::{Error as SandboxError, Lease, Sandbox, Seed, Spec};

use super::step::{self, Outcome};
use super::{scripts, setup, watch};
use crate::context::Context;
use crate::error::Error;
use crate::turn::{Preparation, Stage, Turn};
use crate::{CHAT_LABEL, recipes};

/// The version of the record that `leftovers.sh` keeps in a clone.
const RECORD_FORMAT: u32 = 2;

/// Sets up the chat's sandbox, if it has a repository and that has not been done.
///
/// Returns how the turn ends, if it cannot go on. If the sandbox is woken, its lease is left in
/// `held`.
pub(crate) async fn prepare(
    turn: &mut Turn<'_>,
    held: &mut Option<Lease>,
) -> Result<Option<Ending>, Error> {
    let context = turn.context;
    let Some(mut checkout) = turn.chat.spec.checkout.clone() else {
        return Ok(None);
    };
    let unfinished_sandbox = match progress(turn) {
        Progress::Ready => return Ok(None),
        Progress::UnderWay(sandbox) => Some(sandbox),
        Progress::NotStarted => None,
    };
    // A new sandbox goes on from the branch that the last one was on.
    if let Some(watch) = watch::watch(context, &turn.chat.id).await? {
        checkout.branch = watch.branch;
    }

    let owner = turn.chat.owner.clone();
    let forge = context.forges.client(&owner, &checkout.forge).await?;
    forge.repository(checkout.name()).await?;
    let base_commit = forge.check_branch(checkout.name(), &checkout.base).await?;

    let subject = setup::qualified_name(&checkout.forge, checkout.name());
    let locking = context.setup_locks.lock(format!("{owner} {subject}"));
    let Some(setup_lock) = turn.unless_cancelled(locking).await? else {
        return Ok(Some(Ending::cancelled()));
    };
    let script = setup::setup_script(context, &owner, &checkout.forge, checkout.name()).await?;
    let seed = Seed {
        subject,
        version: seed_version(&script),
    };

    let sandbox = match unfinished_sandbox {
        Some(sandbox) => sandbox,
        None => start_in_new_sandbox(turn, &seed, base_commit).await?,
    };
    let Some(lease) = turn.wake(&sandbox).await? else {
        return Ok(Some(Ending::cancelled()));
    };
    let stages = Stages {
        lease: held.insert(lease),
        checkout,
        account: forge.account,
        script,
        seed,
        setup_lock: Some(setup_lock),
    };
    stages.run(turn).await
}

/// How far the chat's sandbox has been set up.
enum Progress {
    /// The chat needs a new sandbox.
    NotStarted,
    UnderWay(Arc<Sandbox>),
    Ready,
}

fn progress(turn: &Turn<'_>) -> Progress {
    let Some(sandbox) = turn.context.sandbox_of(&turn.chat) else {
        return Progress::NotStarted;
    };
    if let Some(preparation) = &turn.cursor.preparation
        && preparation.sandbox == sandbox.id
    {
        if preparation.is_done() {
            return Progress::Ready;
        }
        return Progress::UnderWay(sandbox);
    }

    match sandbox.spec.labels.get(CHAT_LABEL) {
        Some(made_for) if turn.chat.id == *made_for => Progress::NotStarted,
        // The chat has moved into a sandbox that another chat has set up.
        _ => Progress::Ready,
    }
}

/// A seed holds the record of what the script left behind, so it is good only for the same script
/// and for the code that wrote that record.
fn seed_version(script: &str) -> String {
    format!("{RECORD_FORMAT}-{}", blake3::hash(script.as_bytes()))
}

/// Makes the chat's sandbox, and stores the stage at which its preparation starts.
///
/// `base_commit` is the newest commit of the base branch.
async fn start_in_new_sandbox(
    turn: &mut Turn<'_>,
    seed: &Seed,
    base_commit: Option<String>,
) -> Result<Arc<Sandbox>, Error> {
    let context = turn.context;
    if let Some(checkout) = &mut turn.chat.spec.checkout {
        checkout.start = base_commit;
    }
    let spec = recipes::sandbox_for_chat(context, &mut turn.chat).await?;
    let (sandbox, stage) = create_sandbox(context, &turn.chat.owner, seed, spec).await?;
    tracing::info!(sandbox = %sandbox.id, ?stage, "repository's set-up begins");

    if turn.chat.sandbox.is_some() {
        turn.notice(
            "this chat's sandbox had been deleted, so it has a new one, with what had been pushed",
        );
    }
    turn.chat.sandbox = Some(sandbox.id.clone());
    turn.cursor.preparation = Some(Preparation {
        sandbox: sandbox.id.clone(),
        stage,
        script: seed.version.clone(),
        step: None,
    });
    turn.commit().await?;
    context
        .store
        .set_chat_sandbox(&turn.chat.id, &sandbox.id, &turn.chat.spec)
        .await?;
    Ok(sandbox)
}

/// Creates a sandbox, from the seed if there is one. Returns it with the first stage that it needs.
async fn create_sandbox(
    context: &Context,
    owner: &UserId,
    seed: &Seed,
    spec: Spec,
) -> Result<(Arc<Sandbox>, Stage), Error> {
    let sandboxes = &context.sandboxes;
    if let Some(snapshot) = sandboxes.find_seed(owner, seed, &spec).await? {
        match sandboxes.create_from_seed(&snapshot, spec.clone()).await {
            Ok(sandbox) => return Ok((sandbox, Stage::Branch)),
            // The seed has just been removed, to make room in the owner's quota.
            Err(SandboxError::Missing(_)) => {}
            Err(error) => return Err(error.into()),
        }
    }
    let sandbox = sandboxes.create(owner, None, spec).await?;
    Ok((sandbox, Stage::Clone))
}

/// What the stages need, once the sandbox is awake.
struct Stages<'a> {
    lease: &'a Lease,
    checkout: Checkout,
    /// The owner's account at the forge, in whose name the commits are made.
    account: Account,
    /// The repository's set-up script, which may be empty.
    script: String,
    seed: Seed,
    /// Keeps other chats of this repository waiting, until there is a seed for them to start from.
    setup_lock: Option<KeyedGuard>,
}

/// The command that carries out a stage.
struct Step {
    title: String,
    command: Spawn,
    next: Stage,
}

impl Stages<'_> {
    /// Runs the stages that are left. Returns how the turn ends, if one fails or is cancelled.
    async fn run(mut self, turn: &mut Turn<'_>) -> Result<Option<Ending>, Error> {
        while let Some(preparation) = turn.cursor.preparation.clone() {
            let step = match preparation.stage {
                Stage::Clone => self.clone_step(),
                Stage::Setup if !self.script.is_empty() => self.setup_step(),
                Stage::Setup | Stage::Snapshot => {
                    // The owner may have changed the script since it ran.
                    if preparation.script == self.seed.version {
                        self.take_seed(turn).await?;
                    }
                    advance(turn, Stage::Branch).await?;
                    continue;
                }
                Stage::Branch => {
                    drop(self.setup_lock.take());
                    self.branch_step()
                }
                Stage::Done => break,
            };
            if let Some(ending) = self.run_step(turn, preparation.stage, step).await? {
                advance(turn, preparation.stage.retry_from()).await?;
                return Ok(Some(ending));
            }
        }
        Ok(None)
    }

    /// Runs a stage's command. Either moves on to another stage, or returns how the turn ends.
    async fn run_step(
        &self,
        turn: &mut Turn<'_>,
        stage: Stage,
        step: Step,
    ) -> Result<Option<Ending>, Error> {
        match step::run(turn, self.lease, &step.title, step.command).await? {
            Outcome::Done => {
                // A stage is stored as done only once it would outlast a crash of the machine.
                self.lease.guest.sync().await?;
                if stage == Stage::Clone
                    && let Some(preparation) = &mut turn.cursor.preparation
                {
                    preparation.script = self.seed.version.clone();
                }
                advance(turn, step.next).await?;
                Ok(None)
            }
            Outcome::Failed {
                status: Status::Code(scripts::OUTDATED),
                ..
            } if stage == Stage::Branch => {
                self.start_over(turn).await?;
                Ok(None)
            }
            Outcome::Failed { status, summary } => {
                tracing::info!(?stage, %status, "repository's set-up failed");
                Ok(Some(Ending::error(self.explain_failure(stage, &summary))))
            }
            Outcome::Cancelled => Ok(Some(Ending::cancelled())),
        }
    }

    fn clone_step(&self) -> Step {
        Step {
            title: format!("Clone {}", self.checkout.name()),
            command: self.git_command(scripts::CLONE),
            next: Stage::Setup,
        }
    }

    fn setup_step(&self) -> Step {
        let variables = [("SCRIPT", self.script.as_str())];
        Step {
            title: "Run the set-up script".into(),
            command: scripts::command(&self.checkout, scripts::SETUP, &variables),
            next: Stage::Snapshot,
        }
    }

    fn branch_step(&self) -> Step {
        let Checkout { branch, base, .. } = &self.checkout;
        Step {
            title: format!("Start {branch} from {base}"),
            command: self.git_command(scripts::BRANCH),
            next: Stage::Done,
        }
    }

    /// The command for a script that talks to the forge.
    fn git_command(&self, script: &str) -> Spawn {
        let outdated = scripts::OUTDATED.to_string();
        let variables = [
            ("NAME", self.account.name.as_str()),
            ("EMAIL", self.account.email.as_str()),
            ("PLACEHOLDER", self.checkout.placeholder.as_str()),
            ("OUTDATED", outdated.as_str()),
        ];
        scripts::command(&self.checkout, script, &variables)
    }

    /// Makes a seed of the sandbox, unless there is one. The chat can do without it.
    async fn take_seed(&self, turn: &mut Turn<'_>) -> Result<(), Error> {
        let context = turn.context;
        let sandbox = &self.lease.sandbox;
        let existing = context
            .sandboxes
            .find_seed(&turn.chat.owner, &self.seed, &sandbox.spec)
            .await?;
        if existing.is_some() {
            return Ok(());
        }

        let seed = self.seed.clone();
        if let Err(error) = context.sandboxes.take_seed(sandbox, seed).await {
            tracing::warn!(sandbox = %sandbox.id, %error, "cannot take a repository's seed");
            turn.notice(format!(
                "the next chat will be set up again, since no snapshot could be taken: {error}"
            ));
        }
        Ok(())
    }

    /// Drops the seed, whose edits conflict with newer commits, and goes back to the first stage.
    ///
    /// No agent has run in this sandbox yet, so it can make the next seed.
    async fn start_over(&self, turn: &mut Turn<'_>) -> Result<(), Error> {
        tracing::info!(sandbox = %self.lease.sandbox.id, "repository's seed is out of date");
        turn.context
            .sandboxes
            .forget_seeds(&turn.chat.owner, |seed| *seed == self.seed)
            .await?;
        advance(turn, Stage::Clone).await
    }

    fn explain_failure(&self, stage: Stage, summary: &str) -> String {
        let name = self.checkout.name();
        if stage == Stage::Setup {
            return format!(
                "the set-up script {summary}; change it on this chat's Changes page or with \
                 `dormouse repo setup {name}`, or allow what it was refused, \
                 and then send your message again"
            );
        }
        format!(
            "git {summary}; check that the token may read the code of {name}, \
             and then send your message again"
        )
    }
}

/// Stores that `stage` comes next, together with the events of the stage before.
async fn advance(turn: &mut Turn<'_>, stage: Stage) -> Result<(), Error> {
    if let Some(preparation) = &mut turn.cursor.preparation {
        preparation.stage = stage;
        preparation.step = None;
    }
    turn.commit().await
}
