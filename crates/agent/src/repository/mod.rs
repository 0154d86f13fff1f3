//! Repository chats: a clone in the sandbox, its changes, and its pull request.
//!
//! Git runs only in the sandbox, with a placeholder for the token. The host talks to the forge's API alone.

mod branches;
mod changes;
mod prepare;
mod pushes;
mod scripts;
mod step;
mod watch;

use std::collections::BTreeMap;

use dormouse_gateway::BRANCH_PREFIX;
use dormouse_link::message::{ByteBuf, Spawn};
use dormouse_store::{Table, Trigger};
use serde::{Deserialize, Serialize};

pub(crate) use self::branches::reserve_branches;
pub(crate) use self::changes::follow_current_branch;
pub use self::changes::{Change, Changes, changes, publish};
pub(crate) use self::prepare::prepare;
pub(crate) use self::pushes::Pushes;
pub(crate) use self::watch::check_pull_soon;
pub use self::watch::{Watch, set_wakes, watch, watch_pulls};
use crate::context::Context;
use crate::error::Error;
use crate::turn::Cursor;
use dormouse_chat::Chat;
use dormouse_chat::Checkout;
use dormouse_chat::HOME;

const MAX_SCRIPT: usize = 64 * 1024;

pub struct Wanted {
    pub forge: String,
    pub name: String,
    /// With none, the repository's default.
    pub branch: Option<String>,
}

/// What is kept for each repository. A stored format.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct Settings {
    setup: String,
}

/// Names a repository among all of a user's.
fn subject(forge: &str, repository: &str) -> String {
    format!("{forge}/{repository}")
}

/// One of our scripts. All that it is told is in variables, so no name is ever read as a command.
fn spawn_script(checkout: &Checkout, script: &str, more: &[(&str, &str)]) -> Spawn {
    let ours = [
        ("URL", &*checkout.url),
        ("FOLDER", &checkout.folder),
        ("BASE", &checkout.base),
        ("BRANCH", &checkout.branch),
    ];
    let named = ours
        .iter()
        .chain(more)
        .map(|(name, value)| (format!("DORMOUSE_{name}"), (*value).to_owned()));
    let env: BTreeMap<_, _> = named
        .chain([("GIT_TERMINAL_PROMPT".into(), "0".into())])
        .collect();
    let argv = ["/bin/bash", "-c", script].map(ByteBuf::from).into();
    Spawn {
        id: dormouse_base::new_id('p'),
        argv,
        env,
        ..Spawn::default()
    }
}

/// Asks the forge at once, so that a bad token or a missing branch is met before there is a chat.
pub(crate) async fn plan_checkout(
    context: &Context,
    chat: &mut Chat,
    wanted: Wanted,
) -> Result<Trigger<Watch>, Error> {
    let forge = context.forges.client(&chat.owner, &wanted.forge).await?;
    let repository = forge.repository(&wanted.name).await?;
    let (name, base) = (
        &repository.full_name,
        wanted
            .branch
            .as_ref()
            .unwrap_or(&repository.default_branch)
            .trim(),
    );
    forge.check_branch(name, base).await?;

    // A set-up script may have written it into a file, so it is the same in every chat.
    let stable = context
        .store
        .token(&format!("placeholder {} {}", chat.owner, forge.name));
    let checkout = Checkout {
        fence: forge.fence(&repository),
        base: base.into(),
        branch: format!("{BRANCH_PREFIX}{}", &chat.id[1..9]),
        // One whose name starts with a dot could be taken for a program's settings.
        folder: format!(
            "{HOME}/{}",
            name.replace("/.", "/_")
                .rsplit('/')
                .next()
                .unwrap_or_default()
        ),
        start: None,
        kind: forge.account.kind,
        url: format!("{}/{name}.git", forge.account.url()),
        api_url: format!("{}/repos/{name}", forge.account.api_url()),
        placeholder: format!("dormouse-placeholder-{}", &stable[..32]),
        forge: forge.name,
    };
    let watch = Watch::begin(chat, &checkout, true);
    chat.spec.checkout = Some(checkout);
    Ok(watch)
}

/// A chat that moves into a repository chat's sandbox works on the same clone, and is not told of its pull request.
pub(crate) async fn share_checkout(
    context: &Context,
    chat: &mut Chat,
) -> Result<Option<Trigger<Watch>>, Error> {
    let others = context
        .chats
        .list(&chat.owner)
        .await?
        .into_iter()
        .filter(|other| other.sandbox == chat.sandbox);
    let Some((id, checkout)) = others
        .filter_map(|other| Some((other.id, other.spec.checkout?)))
        .next_back()
    else {
        return Ok(None);
    };
    // What this chat did there would end up in the snapshot that others start from.
    if context
        .store
        .cursor::<Cursor>(&id)
        .await?
        .preparation
        .is_some_and(|preparation| !preparation.is_done())
    {
        return Err(Error::Conflict(
            "that sandbox's repository has not been set up yet".into(),
        ));
    }
    let watch = Watch::begin(chat, &checkout, false);
    chat.spec.checkout = Some(checkout);
    Ok(Some(watch))
}

/// Empty if there is none.
pub async fn setup_script(
    context: &Context,
    owner: &str,
    forge: &str,
    repository: &str,
) -> Result<String, Error> {
    let settings = context
        .store
        .get::<Settings>(Table::Repositories, owner, &subject(forge, repository))
        .await?;
    Ok(settings
        .map(|settings| settings.spec.setup)
        .unwrap_or_default())
}

/// The next new chat clones afresh and runs it, even if it is the same as before.
pub async fn set_setup_script(
    context: &Context,
    owner: &str,
    forge: &str,
    repository: &str,
    script: &str,
) -> Result<(), Error> {
    if script.len() > MAX_SCRIPT || script.contains('\0') {
        return Err(Error::Invalid(format!(
            "a set-up script is text of up to {} KiB",
            MAX_SCRIPT / 1024
        )));
    }
    let (subject, settings) = (
        subject(forge, repository),
        Settings {
            setup: script.trim().into(),
        },
    );
    context
        .store
        .upsert(Table::Repositories, owner, &subject, &settings)
        .await?;
    Ok(context
        .sandboxes
        .forget_seeds(owner, |seed| seed.subject == subject)
        .await?)
}
