//! Agents: named recipes from which chats are made.

use std::sync::Arc;

use dormouse_api::tools::ToolRules;
use dormouse_sandbox::{ExtraDisk, Policy, Ports, Rule, Sizes, Spec, check_name};
use dormouse_store::{Named, Table};
use dormouse_templates::{BASE, HARNESS_MOUNT, HarnessSpec, SKILLS_MOUNT, Skill};
use serde::{Deserialize, Serialize};

use crate::{BUILTIN, Chats, Error, LoopSpec};

/// The harness that runs each message as a command, and the agent with that harness which every user has.
pub const SHELL: &str = "shell";
const MAX_INSTRUCTIONS: usize = 32 * 1024;

pub type Agent = Named<AgentSpec>;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct AgentSpec {
    pub harness: String,
    pub model: Option<String>,
    pub approve: Approve,
    pub template: String,
    pub sizes: Sizes,
    /// Beside the hosts of its harness and its secrets.
    pub allow: Vec<Rule>,
    #[serde(default)]
    pub deny: Vec<Rule>,
    /// None means 443.
    #[serde(default)]
    pub ports: Vec<Ports>,
    /// Hosts whose TLS is inspected only if a secret or a rule needs it.
    #[serde(default)]
    pub exempt: Vec<Rule>,
    pub secrets: Vec<String>,
    #[serde(default)]
    pub memory: bool,
    #[serde(default)]
    pub memory_credentials: bool,
    #[serde(default)]
    pub instructions: Option<String>,
    #[serde(default)]
    pub tools: ToolRules,
    /// Only for [`BUILTIN`].
    #[serde(default)]
    pub builtin: LoopSpec,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Approve {
    #[default]
    Ask,
    Auto,
}

impl AgentSpec {
    fn policy(&self) -> Policy {
        let Self {
            allow,
            deny,
            ports,
            exempt,
            ..
        } = self.clone();
        let ports = if ports.is_empty() {
            vec![Ports::only(443)]
        } else {
            ports
        };
        Policy {
            allow,
            deny,
            ports,
            exempt,
            allow_secret_hosts: true,
            inspect: true,
            ..Policy::default()
        }
    }
}

/// Only its rules for tools can change, and are stored.
fn shell(stored: Option<Agent>) -> Agent {
    let tools = stored.map(|agent| agent.spec.tools).unwrap_or_default();
    let spec = AgentSpec {
        tools,
        harness: SHELL.into(),
        template: BASE.into(),
        ..AgentSpec::default()
    };
    Named {
        name: SHELL.into(),
        spec,
        created_at: 0,
    }
}

fn check_home(template: &dormouse_templates::Version) -> Result<(), Error> {
    let advice = "an agent cannot live in a model's sandbox, which reaches nothing; give it one with `--model-sandbox`";
    if template.spec.image.offline {
        Err(Error::Invalid(advice.into()))
    } else {
        Ok(())
    }
}

impl Chats {
    async fn check_agent(&self, owner: &str, name: &str, spec: &AgentSpec) -> Result<(), Error> {
        check_name(name)?;
        // Launchers put it into JSON.
        let is_model = |model: &String| {
            (1..=200).contains(&model.len())
                && model
                    .bytes()
                    .all(|byte| byte.is_ascii_alphanumeric() || b"._:/@[]-".contains(&byte))
        };
        if !spec.model.iter().all(is_model) {
            return Err(Error::Invalid(
                "a model's name is up to 200 letters, digits and `._:/@[]-`".into(),
            ));
        }
        if spec
            .instructions
            .as_ref()
            .is_some_and(|text| text.len() > MAX_INSTRUCTIONS)
        {
            return Err(Error::TooLarge(format!(
                "instructions may be {} KiB at most",
                MAX_INSTRUCTIONS >> 10
            )));
        }
        spec.builtin.check(spec)?;
        spec.builtin
            .sandbox
            .iter()
            .try_for_each(|name| self.access_in_sandbox(owner, name).map(drop))?;
        self.harness_of(spec).await?;
        self.library.check_template(owner, &spec.template).await?;
        self.library
            .find(owner, &spec.template)
            .await?
            .iter()
            .try_for_each(check_home)?;
        self.sandboxes.check_secrets(owner, &spec.secrets).await?;
        self.sandboxes.check(&Spec {
            policy: spec.policy(),
            ..Spec::new("", "", "", &spec.sizes, false)
        })?;
        Ok(())
    }

    /// Its chats keep the recipe that they started with.
    pub async fn update_agent(
        self: &Arc<Self>,
        owner: &str,
        name: &str,
        spec: AgentSpec,
    ) -> Result<Agent, Error> {
        if self.agent(owner, name).await?.name == SHELL {
            return Err(Error::Conflict(
                "the `shell` agent is built in, and cannot be changed".into(),
            ));
        }
        self.check_agent(owner, name, &spec).await?;
        let mut tx = self.store.begin().await?;
        tx.update(Table::Agents, owner, name, &spec).await?;
        tx.commit().await?;
        self.restock(owner, name);
        self.agent(owner, name).await
    }

    pub async fn create_agent(
        self: &Arc<Self>,
        owner: &str,
        name: &str,
        spec: AgentSpec,
    ) -> Result<Agent, Error> {
        self.check_agent(owner, name, &spec).await?;
        let stored = match name {
            SHELL => Err(dormouse_store::Error::Taken),
            _ => {
                self.store
                    .put(Table::Agents, owner, name, &spec, false)
                    .await
            }
        };
        match stored {
            Err(dormouse_store::Error::Taken) => Err(Error::Conflict(format!(
                "an agent named `{name}` exists already"
            ))),
            Err(error) => Err(error.into()),
            Ok(()) => {
                self.restock(owner, name);
                self.agent(owner, name).await
            }
        }
    }

    pub async fn agent(&self, owner: &str, name: &str) -> Result<Agent, Error> {
        match name {
            SHELL => Ok(shell(self.store.get(Table::Agents, owner, name).await?)),
            _ => self
                .store
                .get(Table::Agents, owner, name)
                .await?
                .ok_or_else(|| Error::NoAgent(name.to_owned())),
        }
    }

    pub async fn agents(&self, owner: &str) -> Result<Vec<Agent>, Error> {
        let mut all: Vec<Agent> = self.store.list(Table::Agents, owner).await?;
        let shell = shell(all.extract_if(.., |agent| agent.name == SHELL).next());
        Ok(std::iter::once(shell).chain(all).collect())
    }

    /// Its chats stay, each with its own copy of the recipe.
    pub async fn remove_agent(&self, owner: &str, name: &str) -> Result<(), Error> {
        if name == SHELL {
            return Err(Error::Conflict(
                "the `shell` agent is built in, and cannot be removed".into(),
            ));
        }
        // What it has been denied since they began stays denied.
        for mut chat in self
            .list(owner)
            .await?
            .into_iter()
            .filter(|chat| chat.agent == name)
        {
            let mut tx = self.store.begin().await?;
            chat = self.store.chat(&chat.id).await?.unwrap_or(chat);
            chat.spec.agent.tools = self.tool_rules(&chat).await?;
            tx.set_chat_spec(&chat.id, &chat.spec).await?;
            tx.commit().await?;
        }
        self.sandboxes.remove_spares(owner, name);
        self.store
            .remove(Table::Agents, owner, name)
            .await?
            .then_some(())
            .ok_or_else(|| Error::NoAgent(name.to_owned()))
    }

    /// `None` for the shell and the loop on the host, which need no disk.
    pub(crate) async fn harness_of(&self, agent: &AgentSpec) -> Result<Option<HarnessSpec>, Error> {
        Ok(match agent.harness.as_str() {
            SHELL | BUILTIN => None,
            name => Some(self.library.harness(name).await?.spec),
        })
    }

    /// The agent may reach what its harness and its secrets need, and what it was allowed. It has its owner's skills.
    pub(crate) async fn sandbox_for(
        &self,
        owner: &str,
        agent: &AgentSpec,
        harness: Option<&HarnessSpec>,
    ) -> Result<(Spec, Vec<Skill>), Error> {
        let template = self.library.template(owner, &agent.template).await?;
        check_home(&template)?;
        let mut spec = template.machine(&agent.sizes, self.sandboxes.accelerated());
        spec.policy = agent.policy();
        spec.secrets.clone_from(&agent.secrets);
        spec.extra_disks.extend(harness.map(|harness| ExtraDisk {
            digest: harness.digest.clone(),
            mount: HARNESS_MOUNT.into(),
        }));
        if let Some(api) = harness.and_then(|harness| harness.api.as_ref()) {
            spec.policy
                .allow
                .extend(format!("{}:443", api.host).parse::<Rule>());
            spec.secrets.push(api.secret.clone());
        }
        if agent.harness == BUILTIN {
            self.withhold_model(owner, agent, &mut spec).await?;
        }
        let skills = self.library.skills(owner).await?;
        spec.extra_disks
            .extend(skills.digest.map(|digest| ExtraDisk {
                digest,
                mount: SKILLS_MOUNT.into(),
            }));
        Ok((spec, skills.all))
    }
}
