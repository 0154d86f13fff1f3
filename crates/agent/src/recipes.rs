//! Turns an agent's recipe into the spec of a sandbox.

use dormouse_base::UserId;
use dormouse_chat::{AgentSpec, Chat, Checkout, Harness, HarnessName};
use dormouse_forge::{Kind, token_name};
use dormouse_gateway::Rule;
use dormouse_sandbox::{END_USER, ExtraDisk, ForgeGrant, Spec};
use dormouse_store::specs::{HarnessSpec, Skill};
use dormouse_templates::{HARNESS_MOUNT, SKILLS_MOUNT, Version};

use crate::context::Context;
use crate::error::Error;
use crate::{AGENT_LABEL, CHAT_LABEL, model_access};

/// Looks up the version of a harness that is installed now.
pub async fn current_harness(context: &Context, name: &HarnessName) -> Result<Harness, Error> {
    match name {
        HarnessName::Shell => Ok(Harness::Shell),
        HarnessName::Builtin => Ok(Harness::Builtin),
        HarnessName::Acp(name) => {
            let installed = context.library.harness(name).await?;
            Ok(Harness::acp(name.clone(), installed.spec))
        }
    }
}

/// Refuses a template in which no agent could work.
pub fn check_template(template: &Version) -> Result<(), Error> {
    if template.spec.image.offline {
        let reason = "an agent cannot live in a model's sandbox, which reaches nothing; \
                      give it one with `--model-sandbox`";
        return Err(Error::Invalid(reason.into()));
    }
    Ok(())
}

/// The spec of a sandbox for any chat of an agent, and the owner's skills that it has on a disk.
///
/// The sandbox may reach what the agent allows, and what its harness and its secrets need.
pub async fn sandbox_for_agent(
    context: &Context,
    owner: &UserId,
    agent: &AgentSpec,
    harness: &Harness,
) -> Result<(Spec, Vec<Skill>), Error> {
    let template = context.library.template(owner, &agent.template).await?;
    check_template(&template)?;
    let mut spec = template.machine(&agent.sizes, context.sandboxes.accelerated());
    spec.policy = agent.policy();
    spec.secrets.clone_from(&agent.secrets);
    match harness {
        Harness::Shell => {}
        Harness::Builtin => {
            model_access::withhold_from_sandbox(context, owner, agent, &mut spec).await?
        }
        Harness::Acp(harness) => add_harness(&mut spec, &harness.spec),
    }

    let skills = context.library.skills(owner).await?;
    if let Some(digest) = skills.digest {
        let mount = SKILLS_MOUNT.into();
        spec.extra_disks.push(ExtraDisk { digest, mount });
    }
    Ok((spec, skills.all))
}

/// The spec of a new sandbox for `chat`, with the template and the harness that are current.
///
/// This updates the chat's record to match. The caller stores it.
pub async fn sandbox_for_chat(context: &Context, chat: &mut Chat) -> Result<Spec, Error> {
    chat.spec.harness = current_harness(context, &chat.spec.agent.harness).await?;
    let (mut spec, skills) =
        sandbox_for_agent(context, &chat.owner, &chat.spec.agent, &chat.spec.harness).await?;
    chat.spec.skills = skills;
    spec.labels = [
        (CHAT_LABEL.to_owned(), chat.id.to_string()),
        (AGENT_LABEL.to_owned(), chat.agent.clone()),
    ]
    .into();
    if let Some(checkout) = &chat.spec.checkout {
        add_repository(&mut spec, checkout)?;
    }
    if let Some(end_user) = &chat.spec.end_user {
        spec.metadata
            .insert(END_USER.to_owned(), end_user.to_string());
    }

    let agent = &chat.spec.agent;
    if agent.memory || agent.memory_credentials || chat.spec.memory.is_some() {
        let attached = context
            .memory
            .attach(&chat.owner, agent.memory_credentials, &mut spec)
            .await;
        attached.map_err(|error| Error::Invalid(error.chain()))?;
    }
    chat.spec.memory = spec.memory.as_ref().map(|grant| grant.id.clone());
    Ok(spec)
}

/// Gives a sandbox the harness's disk, and access to the model API that the harness uses.
fn add_harness(spec: &mut Spec, harness: &HarnessSpec) {
    spec.extra_disks.push(ExtraDisk {
        digest: harness.digest.clone(),
        mount: HARNESS_MOUNT.into(),
    });
    let Some(api) = &harness.api else {
        return;
    };
    if let Ok(rule) = format!("{}:443", api.host).parse::<Rule>() {
        spec.policy.allow.push(rule);
    }
    spec.secrets.push(api.secret.clone());
}

/// Gives a sandbox access to the repository's paths, and a placeholder for the forge's token.
fn add_repository(spec: &mut Spec, checkout: &Checkout) -> Result<(), Error> {
    let rules = checkout
        .fence
        .rules()
        .map_err(|error| Error::Invalid(error.to_string()))?;
    spec.policy.allow.extend(rules);

    let mut set = |name: &str, value: &str| spec.env.insert(name.to_owned(), value.to_owned());
    set("FORGE_TOKEN", &checkout.placeholder);
    set("FORGE_API", &checkout.api_url);
    if checkout.kind == Kind::GitHub {
        let token_variable = match checkout.forge.as_str() {
            "github.com" => "GH_TOKEN",
            _ => "GH_ENTERPRISE_TOKEN",
        };
        set(token_variable, &checkout.placeholder);
        set("GH_HOST", &checkout.forge);
        set("GH_NO_UPDATE_NOTIFIER", "1");
    }

    spec.forge = Some(ForgeGrant {
        token: token_name(&checkout.forge),
        placeholder: checkout.placeholder.clone(),
        fence: checkout.fence.clone(),
    });
    Ok(())
}
