//! Which model a builtin agent has and by which key, and keeping both from its sandbox.

use std::sync::Arc;

use dormouse_gateway::Host;
use dormouse_model::{Api, Model, Route};
use dormouse_sandbox::{Rule, SecretSpec, Spec};
use dormouse_store::SecretRow;
use secrecy::SecretString;
use serde::{Deserialize, Serialize};

use super::BUILTIN;
use crate::{AgentSpec, Chats, Error};

/// A stored format: add fields with defaults, and change none.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct LoopSpec {
    pub api: Option<Api>,
    pub url: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sandbox: Option<String>,
    pub secret: Option<String>,
    pub context_tokens: Option<u64>,
    pub budget_tokens: Option<u64>,
    pub max_steps: Option<u32>,
}

pub struct Access {
    pub model: Model,
    pub key: Option<SecretString>,
    pub route: Arc<dyn Route>,
}

impl LoopSpec {
    pub(super) fn context_tokens(&self) -> u64 {
        self.context_tokens.unwrap_or(if self.sandbox.is_some() {
            dormouse_templates::model::CONTEXT
        } else {
            128_000
        })
    }

    pub(super) fn budget_tokens(&self) -> u64 {
        self.budget_tokens.unwrap_or(500_000)
    }

    pub(super) fn max_steps(&self) -> u32 {
        self.max_steps.unwrap_or(100)
    }

    fn host(&self) -> Option<Host> {
        let url = self.url.as_ref()?.parse::<url::Url>().ok();
        url.filter(|url| {
            ["http", "https"].contains(&url.scheme())
                && url.username().is_empty()
                && url.password().is_none()
        })?
        .host_str()?
        .parse()
        .ok()
    }

    pub(crate) fn check(&self, agent: &AgentSpec) -> Result<(), Error> {
        let wrong = match () {
            () if agent.harness != BUILTIN && *self != Self::default() => {
                "a model's API, URL, key and budget are for the `builtin` harness"
            }
            () if self.sandbox.is_some()
                && (self.url.is_some()
                    || self.secret.is_some()
                    || self.api == Some(Api::Anthropic)) =>
            {
                "a model in a sandbox has no URL, key or other API"
            }
            () if self.url.is_some() && self.host().is_none() => {
                "write the model's URL as https://api.example.com/v1, with no password in it"
            }
            () if self.url.is_some() && agent.model.is_none() => {
                "a model at a URL of its own needs its name too"
            }
            () if !(2048..=10_000_000).contains(&self.context_tokens()) => {
                "a context is from 2,048 to 10,000,000 tokens"
            }
            () if self.budget_tokens() == 0 || self.max_steps() == 0 => {
                "a turn's budget cannot be 0"
            }
            () => return Ok(()),
        };
        Err(Error::Invalid(wrong.into()))
    }
}

/// The API is the one that is named, or else the one that the URL, the model's name or the owner's secrets point to.
fn model(agent: &AgentSpec, secrets: &[SecretRow<SecretSpec>]) -> Model {
    let (spec, given) = (&agent.builtin, agent.model.as_deref());
    let prefixed = |(prefix, api)| {
        Some((
            api,
            given.filter(|_| spec.url.is_none())?.strip_prefix(prefix)?,
        ))
    };
    let (by_prefix, name) = [("anthropic/", Api::Anthropic), ("openai/", Api::OpenAi)]
        .into_iter()
        .find_map(prefixed)
        .unzip();
    let by_url = || {
        spec.host().map(|host| {
            if host.as_str() == Api::Anthropic.maker() {
                Api::Anthropic
            } else {
                Api::OpenAi
            }
        })
    };
    let by_name = || {
        [("claude", Api::Anthropic), ("gpt", Api::OpenAi)]
            .into_iter()
            .find_map(|(start, api)| given?.starts_with(start).then_some(api))
    };
    let by_secret =
        |names: &dyn Fn(&str) -> bool| Api::ALL.into_iter().find(|api| names(api.secret()));
    let api = spec.api.or(by_prefix).or_else(by_url).or_else(by_name);
    let api = api.or_else(|| {
        by_secret(&|name| {
            agent
                .secrets
                .iter()
                .chain(&spec.secret)
                .any(|given| given == name)
        })
    });
    let api = api
        .or_else(|| by_secret(&|name| secrets.iter().any(|secret| secret.name == name)))
        .unwrap_or_default();
    Model {
        api,
        name: name.or(given).unwrap_or(api.usual_model()).into(),
        url: spec.url.clone(),
    }
}

fn is_for(secret: &SecretRow<SecretSpec>, host: &Host) -> bool {
    secret
        .spec
        .hosts
        .iter()
        .any(|pattern| pattern.matches(host))
}

impl Chats {
    /// Looked up at each turn, so that a new key counts at once. A key goes only to the hosts that it names.
    pub(super) async fn access(&self, owner: &str, agent: &AgentSpec) -> Result<Access, Error> {
        if let Some(name) = &agent.builtin.sandbox {
            return self.access_in_sandbox(owner, name);
        }
        let (secrets, route) = (
            self.store.secrets::<SecretSpec>(owner).await?,
            self.gateway.clone(),
        );
        let (model, spec) = (model(agent, &secrets), &agent.builtin);
        let host = spec
            .host()
            .map_or_else(|| model.api.maker().parse(), Ok)
            .map_err(|error| Error::Invalid(error.to_string()))?;
        let name = spec.secret.as_deref().unwrap_or(model.api.secret());
        let fitting = || secrets.iter().filter(|secret| is_for(secret, &host));
        let given = || {
            fitting().find(|secret| spec.secret.is_none() && agent.secrets.contains(&secret.name))
        };
        match fitting().find(|secret| secret.name == name).or_else(given) {
            Some(secret) => Ok(Access {
                model,
                route,
                key: Some(self.store.unseal(secret)?),
            }),
            None if spec.url.is_some() && spec.secret.is_none() => Ok(Access {
                model,
                route,
                key: None,
            }),
            None => Err(Error::Invalid(format!(
                "this agent has no API key for {host}; give it one with `dormouse secret set {name} --host {host}`"
            ))),
        }
    }

    /// Whatever else the sandbox is allowed, it gets no model's key and reaches no model's host.
    pub(crate) async fn withhold_model(
        &self,
        owner: &str,
        agent: &AgentSpec,
        spec: &mut Spec,
    ) -> Result<(), Error> {
        let hosts: Vec<Host> = Api::ALL
            .iter()
            .flat_map(|api| api.maker().parse())
            .chain(agent.builtin.host())
            .collect();
        let secrets = self.store.secrets::<SecretSpec>(owner).await?;
        let is_models = |name: &str| {
            let by_host = |secret: &SecretRow<_>| {
                secret.name == name && hosts.iter().any(|host| is_for(secret, host))
            };
            agent.builtin.secret.as_deref() == Some(name)
                || Api::ALL.iter().any(|api| api.secret() == name)
                || secrets.iter().any(by_host)
        };
        spec.secrets.retain(|name| !is_models(name));
        hosts
            .iter()
            .flat_map(|host| host.bracketed().parse::<Rule>())
            .for_each(|rule| rule.add_to(&mut spec.policy.deny));
        Ok(())
    }
}
