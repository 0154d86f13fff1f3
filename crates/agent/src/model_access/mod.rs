//! Which model a builtin agent has and by which key, and keeping both from its sandbox.

use std::sync::Arc;

use dormouse_gateway::Host;
use dormouse_model::{Api, Model, Route};
use dormouse_sandbox::{Rule, Spec};
use dormouse_store::SecretRow;
use secrecy::SecretString;

mod in_sandbox;

use self::in_sandbox::access_in_sandbox;
use crate::context::Context;
use crate::error::Error;
use dormouse_base::UserId;
use dormouse_chat::AgentSpec;
use dormouse_chat::{HarnessName, LoopSpec};
use dormouse_secrets::SecretSpec;

pub struct Access {
    pub model: Model,
    pub key: Option<SecretString>,
    pub route: Arc<dyn Route>,
}

pub fn context_tokens(spec: &LoopSpec) -> u64 {
    spec.context_tokens.unwrap_or(if spec.sandbox.is_some() {
        dormouse_templates::model::CONTEXT
    } else {
        128_000
    })
}

pub fn budget_tokens(spec: &LoopSpec) -> u64 {
    spec.budget_tokens.unwrap_or(500_000)
}

pub fn max_steps(spec: &LoopSpec) -> u32 {
    spec.max_steps.unwrap_or(100)
}

fn host_of(spec: &LoopSpec) -> Option<Host> {
    let url = spec.url.as_ref()?.parse::<url::Url>().ok();
    url.filter(|url| {
        ["http", "https"].contains(&url.scheme())
            && url.username().is_empty()
            && url.password().is_none()
    })?
    .host_str()?
    .parse()
    .ok()
}

pub fn check_settings(context: &Context, owner: &UserId, agent: &AgentSpec) -> Result<(), Error> {
    check_fields(&agent.builtin, agent)?;
    if let Some(name) = &agent.builtin.sandbox {
        access_in_sandbox(context, owner, name)?;
    }
    Ok(())
}

fn check_fields(spec: &LoopSpec, agent: &AgentSpec) -> Result<(), Error> {
    let wrong = match () {
        () if agent.harness != HarnessName::Builtin && *spec != LoopSpec::default() => {
            "a model's API, URL, key and budget are for the `builtin` harness"
        }
        () if spec.sandbox.is_some()
            && (spec.url.is_some()
                || spec.secret.is_some()
                || spec.api == Some(Api::Anthropic)) =>
        {
            "a model in a sandbox has no URL, key or other API"
        }
        () if spec.url.is_some() && host_of(spec).is_none() => {
            "write the model's URL as https://api.example.com/v1, with no password in it"
        }
        () if spec.url.is_some() && agent.model.is_none() => {
            "a model at a URL of its own needs its name too"
        }
        () if !(2048..=10_000_000).contains(&context_tokens(spec)) => {
            "a context is from 2,048 to 10,000,000 tokens"
        }
        () if budget_tokens(spec) == 0 || max_steps(spec) == 0 => "a turn's budget cannot be 0",
        () => return Ok(()),
    };
    Err(Error::Invalid(wrong.into()))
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
        host_of(spec).map(|host| {
            if host.as_str() == Api::Anthropic.default_host() {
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
        |names: &dyn Fn(&str) -> bool| Api::ALL.into_iter().find(|api| names(api.key_name()));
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
        name: name.or(given).unwrap_or(api.default_model()).into(),
        url: spec.url.clone(),
    }
}

/// Looked up at each turn, so that a new key counts at once. A key goes only to the hosts that it names.
pub async fn access(context: &Context, owner: &UserId, agent: &AgentSpec) -> Result<Access, Error> {
    if let Some(name) = &agent.builtin.sandbox {
        return access_in_sandbox(context, owner, name);
    }
    let (secrets, route) = (context.secrets.list(owner).await?, context.gateway.clone());
    let (model, spec) = (model(agent, &secrets), &agent.builtin);
    let host = host_of(spec)
        .map_or_else(|| model.api.default_host().parse(), Ok)
        .map_err(|error| Error::Invalid(error.to_string()))?;
    let name = spec.secret.as_deref().unwrap_or(model.api.key_name());
    let fitting = || secrets.iter().filter(|secret| secret.spec.is_for(&host));
    let given =
        || fitting().find(|secret| spec.secret.is_none() && agent.secrets.contains(&secret.name));
    match fitting().find(|secret| secret.name == name).or_else(given) {
        Some(secret) => Ok(Access {
            model,
            route,
            key: Some(context.secrets.value(secret)?),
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
pub(crate) async fn withhold_from_sandbox(
    context: &Context,
    owner: &UserId,
    agent: &AgentSpec,
    spec: &mut Spec,
) -> Result<(), Error> {
    let hosts: Vec<Host> = Api::ALL
        .iter()
        .flat_map(|api| api.default_host().parse())
        .chain(host_of(&agent.builtin))
        .collect();
    let secrets = context.secrets.list(owner).await?;
    let is_models = |name: &str| {
        let by_host = |secret: &SecretRow<SecretSpec>| {
            secret.name == name && hosts.iter().any(|host| secret.spec.is_for(host))
        };
        agent.builtin.secret.as_deref() == Some(name)
            || Api::ALL.iter().any(|api| api.key_name() == name)
            || secrets.iter().any(by_host)
    };
    spec.secrets.retain(|name| !is_models(name));
    hosts
        .iter()
        .flat_map(|host| host.bracketed().parse::<Rule>())
        .for_each(|rule| rule.add_to(&mut spec.policy.deny));
    Ok(())
}
