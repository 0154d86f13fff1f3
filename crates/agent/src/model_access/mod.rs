//! Decides which model a `builtin` agent uses and with which key, and keeps both from its sandbox.

mod in_sandbox;

use std::ops::RangeInclusive;
use std::sync::Arc;

use dormouse_base::UserId;
use dormouse_chat::{AgentSpec, HarnessName, LoopSpec};
use dormouse_gateway::Host;
use dormouse_model::{Api, Model, Route};
use dormouse_sandbox::{Rule, Spec};
use dormouse_secrets::Secret;
use dormouse_templates::model::CONTEXT as SANDBOX_CONTEXT_TOKENS;
use secrecy::SecretString;
use url::Url;

use crate::context::Context;
use crate::error::Error;

const DEFAULT_CONTEXT_TOKENS: u64 = 128_000;
const DEFAULT_BUDGET_TOKENS: u64 = 500_000;
const DEFAULT_MAX_STEPS: u32 = 100;
const VALID_CONTEXT_TOKENS: RangeInclusive<u64> = 2048..=10_000_000;

/// All that is needed to make requests of a model.
pub struct Access {
    pub model: Model,
    pub key: Option<SecretString>,
    pub route: Arc<dyn Route>,
}

/// The size of the model's context.
pub fn context_tokens(settings: &LoopSpec) -> u64 {
    match settings.context_tokens {
        Some(tokens) => tokens,
        None if settings.sandbox.is_some() => SANDBOX_CONTEXT_TOKENS,
        None => DEFAULT_CONTEXT_TOKENS,
    }
}

/// The most fresh tokens that one turn may use.
pub fn budget_tokens(settings: &LoopSpec) -> u64 {
    settings.budget_tokens.unwrap_or(DEFAULT_BUDGET_TOKENS)
}

/// The most requests that one turn may make of the model.
pub fn max_steps(settings: &LoopSpec) -> u32 {
    settings.max_steps.unwrap_or(DEFAULT_MAX_STEPS)
}

/// Checks the settings of an agent's model, before the agent is saved.
pub fn check_settings(context: &Context, owner: &UserId, agent: &AgentSpec) -> Result<(), Error> {
    if let Some(mistake) = find_mistake(agent) {
        return Err(Error::Invalid(mistake.into()));
    }
    if let Some(name) = &agent.builtin.sandbox {
        in_sandbox::access(context, owner, name)?;
    }
    Ok(())
}

/// Finds an agent's model and key. Each turn does so anew, so that a new key counts at once.
pub async fn access(context: &Context, owner: &UserId, agent: &AgentSpec) -> Result<Access, Error> {
    let settings = &agent.builtin;
    if let Some(name) = &settings.sandbox {
        return in_sandbox::access(context, owner, name);
    }

    let secrets = context.secrets.list(owner).await?;
    let model = choose_model(agent, &secrets);
    let host = match custom_host(settings) {
        Some(host) => host,
        None => default_host(model.api)?,
    };

    let key_name = settings.secret.as_deref().unwrap_or(model.api.key_name());
    let may_go_without_key = settings.url.is_some() && settings.secret.is_none();
    let key = match choose_key(agent, &secrets, key_name, &host) {
        Some(secret) => Some(context.secrets.value(secret)?),
        None if may_go_without_key => None,
        None => {
            return Err(Error::Invalid(format!(
                "this agent has no API key for {host}; give it one with \
                 `dormouse secret set {key_name} --host {host}`"
            )));
        }
    };
    let route = context.gateway.clone();
    Ok(Access { model, key, route })
}

/// Changes a sandbox's spec so that it gets no model's key and reaches no model's host, whatever
/// else it is allowed.
pub(crate) async fn withhold_from_sandbox(
    context: &Context,
    owner: &UserId,
    agent: &AgentSpec,
    spec: &mut Spec,
) -> Result<(), Error> {
    let mut hosts = Vec::new();
    for api in Api::ALL {
        hosts.push(default_host(api)?);
    }
    hosts.extend(custom_host(&agent.builtin));

    let secrets = context.secrets.list(owner).await?;
    spec.secrets
        .retain(|name| !is_model_key(name, agent, &secrets, &hosts));

    for host in &hosts {
        if let Ok(rule) = host.bracketed().parse::<Rule>() {
            rule.add_to(&mut spec.policy.deny);
        }
    }
    Ok(())
}

/// Whether the secret `name` is named as a model's key, or may be sent to one of `model_hosts`.
fn is_model_key(name: &str, agent: &AgentSpec, secrets: &[Secret], model_hosts: &[Host]) -> bool {
    let is_agents_key = agent.builtin.secret.as_deref() == Some(name);
    let is_usual_key = Api::ALL.iter().any(|api| api.key_name() == name);
    let is_for_model_host = secrets
        .iter()
        .filter(|secret| secret.name == name)
        .any(|secret| model_hosts.iter().any(|host| secret.spec.is_for(host)));
    is_agents_key || is_usual_key || is_for_model_host
}

/// Says what is wrong with the settings of an agent's model, if anything is.
fn find_mistake(agent: &AgentSpec) -> Option<&'static str> {
    let settings = &agent.builtin;
    let has_url = settings.url.is_some();
    let names_outside_model =
        has_url || settings.secret.is_some() || settings.api == Some(Api::Anthropic);

    if agent.harness != HarnessName::Builtin && *settings != LoopSpec::default() {
        return Some("a model's API, URL, key and budget are for the `builtin` harness");
    }
    if settings.sandbox.is_some() && names_outside_model {
        return Some("a model in a sandbox has no URL, key or other API");
    }
    if has_url && custom_host(settings).is_none() {
        return Some("write the model's URL as https://api.example.com/v1, with no password in it");
    }
    if has_url && agent.model.is_none() {
        return Some("a model at a URL of its own needs its name too");
    }
    if !VALID_CONTEXT_TOKENS.contains(&context_tokens(settings)) {
        return Some("a context is from 2,048 to 10,000,000 tokens");
    }
    if budget_tokens(settings) == 0 || max_steps(settings) == 0 {
        return Some("a turn's budget cannot be 0");
    }
    None
}

fn default_host(api: Api) -> Result<Host, Error> {
    let host = api.default_host().parse::<Host>();
    host.map_err(|error| Error::Invalid(error.to_string()))
}

/// The host of the model's own URL, if it has a valid one: HTTP or HTTPS, with no credentials.
fn custom_host(settings: &LoopSpec) -> Option<Host> {
    let url = Url::parse(settings.url.as_deref()?).ok()?;
    let is_http = matches!(url.scheme(), "http" | "https");
    let has_credentials = !url.username().is_empty() || url.password().is_some();
    if !is_http || has_credentials {
        return None;
    }
    url.host_str()?.parse().ok()
}

/// The API is the one that is named, or else the one that the model or the secrets point to.
fn choose_model(agent: &AgentSpec, secrets: &[Secret]) -> Model {
    let settings = &agent.builtin;
    let mut api = settings.api;
    let mut name = agent.model.as_deref();

    // A server at a URL of its own may have a vendor's prefix in its models' names.
    if settings.url.is_none()
        && let Some((vendor, bare_name)) = name.and_then(split_vendor_prefix)
    {
        api = api.or(Some(vendor));
        name = Some(bare_name);
    }

    let api = api
        .or_else(|| api_of_url(settings))
        .or_else(|| name.and_then(api_of_model))
        .or_else(|| api_of_agents_secrets(agent))
        .or_else(|| api_of_owners_secrets(secrets))
        .unwrap_or_default();
    Model {
        api,
        name: name.unwrap_or(api.default_model()).into(),
        url: settings.url.clone(),
    }
}

/// Splits a name such as `openai/gpt-5` into the vendor's API and the model's own name.
fn split_vendor_prefix(model: &str) -> Option<(Api, &str)> {
    match model.split_once('/')? {
        ("anthropic", name) => Some((Api::Anthropic, name)),
        ("openai", name) => Some((Api::OpenAi, name)),
        _ => None,
    }
}

/// Any host but Anthropic's is taken to speak OpenAI's API.
fn api_of_url(settings: &LoopSpec) -> Option<Api> {
    let host = custom_host(settings)?;
    if host.as_str() == Api::Anthropic.default_host() {
        Some(Api::Anthropic)
    } else {
        Some(Api::OpenAi)
    }
}

fn api_of_model(name: &str) -> Option<Api> {
    if name.starts_with("claude") {
        Some(Api::Anthropic)
    } else if name.starts_with("gpt") {
        Some(Api::OpenAi)
    } else {
        None
    }
}

fn api_of_agents_secrets(agent: &AgentSpec) -> Option<Api> {
    Api::ALL.into_iter().find(|api| {
        let mut names = agent.secrets.iter().chain(&agent.builtin.secret);
        names.any(|name| name == api.key_name())
    })
}

fn api_of_owners_secrets(secrets: &[Secret]) -> Option<Api> {
    Api::ALL
        .into_iter()
        .find(|api| secrets.iter().any(|secret| secret.name == api.key_name()))
}

/// Finds the secret `key_name`, or else one of the agent's own if its settings name no key.
///
/// A key goes only to the hosts that it names, so secrets for other hosts are passed over.
fn choose_key<'a>(
    agent: &AgentSpec,
    secrets: &'a [Secret],
    key_name: &str,
    host: &Host,
) -> Option<&'a Secret> {
    let mut for_host = secrets.iter().filter(|secret| secret.spec.is_for(host));
    let named = for_host.clone().find(|secret| secret.name == key_name);
    if named.is_some() || agent.builtin.secret.is_some() {
        return named;
    }
    for_host.find(|secret| agent.secrets.contains(&secret.name))
}
