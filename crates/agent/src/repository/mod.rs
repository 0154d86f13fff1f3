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

use dormouse_forge::{Kind, token_name};
use dormouse_gateway::{BRANCH_PREFIX, Fence};
use dormouse_link::message::{ByteBuf, Spawn};
use dormouse_sandbox::{ForgeGrant, Spec};
use dormouse_store::{Table, Trigger};
use serde::{Deserialize, Serialize};

pub use self::branches::reserve_branches;
pub use self::changes::{Change, Changes};
pub use self::prepare::{Locks, Preparation};
pub use self::pushes::{Pushes, push_subject};
pub use self::watch::Watch;
use crate::chats::HOME;
use crate::turn::Cursor;
use crate::{Chat, Chats, Error};

const MAX_SCRIPT: usize = 64 * 1024;

pub struct Wanted {
    pub forge: String,
    pub name: String,
    /// With none, the repository's default.
    pub branch: Option<String>,
}

/// A stored format: add fields with defaults, and change none.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Checkout {
    pub forge: String,
    pub fence: Fence,
    /// The branch that it started from, and its own.
    pub base: String,
    pub branch: String,
    pub folder: String,
    /// The commit that `base` was at when the chat's sandbox was made, as the forge told the host.
    #[serde(default)]
    start: Option<String>,
    kind: Kind,
    url: String,
    api_url: String,
    placeholder: String,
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

impl Checkout {
    pub fn name(&self) -> &str {
        &self.fence.repository
    }

    /// Gives a new sandbox the repository's paths, and the token's placeholder.
    pub(crate) fn grant(&self, spec: &mut Spec) -> Result<(), Error> {
        spec.policy.allow.extend(
            self.fence
                .rules()
                .map_err(|error| Error::Invalid(error.to_string()))?,
        );
        let mut variables = vec![
            ("FORGE_TOKEN", &*self.placeholder),
            ("FORGE_API", &self.api_url),
        ];
        if self.kind == Kind::GitHub {
            let token = if self.forge == "github.com" {
                "GH_TOKEN"
            } else {
                "GH_ENTERPRISE_TOKEN"
            };
            variables.extend([
                (token, &*self.placeholder),
                ("GH_HOST", &self.forge),
                ("GH_NO_UPDATE_NOTIFIER", "1"),
            ]);
        }
        spec.env.extend(
            variables
                .into_iter()
                .map(|(name, value)| (name.into(), value.into())),
        );
        let (token, placeholder) = (token_name(&self.forge), self.placeholder.clone());
        spec.forge = Some(ForgeGrant {
            token,
            placeholder,
            fence: self.fence.clone(),
        });
        Ok(())
    }

    /// What a harness is told before its first message.
    pub(crate) fn briefing(&self) -> String {
        let (
            Self {
                base,
                branch,
                folder,
                ..
            },
            name,
        ) = (self, self.name());
        let api = match self.kind {
            Kind::GitHub => {
                "`gh` can read this repository and open a pull request. `gh auth status`, `gh pr status`, `gh pr checks` \
                 and searches are refused; for checks use `gh pr view --json statusCheckRollup` and `gh run view`"
            }
            Kind::Gitea => {
                "its Gitea API is at $FORGE_API, with `Authorization: token $FORGE_TOKEN`"
            }
        };
        format!(
            "You are working in {folder}, a clone of {name}, on the branch {branch}, which starts from {base}. Git is \
             signed in, and {api}. You can push only to that branch and to new ones that you create under \
             {BRANCH_PREFIX}, and cannot merge or comment. A push that changes CI's definition, such as a workflow, is \
             refused until the user has approved it; they are asked at once, and you then push again. \
             The user sees your changes as a diff and can open the pull request themselves. Once one is open, commit \
             and push to update it."
        )
    }

    /// One of our scripts. All that it is told is in variables, so no name is ever read as a command.
    fn spawn(&self, script: &str, more: &[(&str, &str)]) -> Spawn {
        let ours = [
            ("URL", &*self.url),
            ("FOLDER", &self.folder),
            ("BASE", &self.base),
            ("BRANCH", &self.branch),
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
}

impl Chats {
    /// Asks the forge at once, so that a bad token or a missing branch is met before there is a chat.
    pub(crate) async fn plan_checkout(
        &self,
        chat: &mut Chat,
        wanted: Wanted,
    ) -> Result<Trigger<Watch>, Error> {
        let forge = self.forges.client(&chat.owner, &wanted.forge).await?;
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
        chat.spec.harness = self.harness_of(&chat.spec.agent).await?;
        // A set-up script may have written it into a file, so it is the same in every chat.
        let stable = self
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
        &self,
        chat: &mut Chat,
    ) -> Result<Option<Trigger<Watch>>, Error> {
        let others = self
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
        if self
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
        &self,
        owner: &str,
        forge: &str,
        repository: &str,
    ) -> Result<String, Error> {
        let settings = self
            .store
            .get::<Settings>(Table::Repositories, owner, &subject(forge, repository))
            .await?;
        Ok(settings
            .map(|settings| settings.spec.setup)
            .unwrap_or_default())
    }

    /// The next new chat clones afresh and runs it, even if it is the same as before.
    pub async fn set_setup_script(
        &self,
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
        self.store
            .put(Table::Repositories, owner, &subject, &settings, true)
            .await?;
        Ok(self
            .sandboxes
            .forget_seeds(owner, |seed| seed.subject == subject)
            .await?)
    }
}
