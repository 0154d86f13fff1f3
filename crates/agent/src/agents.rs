//! Creates, changes and removes agents, after checking that their recipes can work.

use std::sync::Arc;

use dormouse_base::{UserId, check_name};
use dormouse_chat::{Agent, AgentSpec};
use dormouse_sandbox::Spec;

use crate::context::Context;
use crate::error::Error;
use crate::{model_access, recipes, spares};

const MAX_INSTRUCTIONS: usize = 32 * 1024;
const MAX_MODEL_NAME: usize = 200;

pub async fn create(
    context: &Arc<Context>,
    owner: &UserId,
    name: &str,
    spec: AgentSpec,
) -> Result<Agent, Error> {
    check(context, owner, name, &spec).await?;
    context.agents.insert(owner, name, &spec).await?;
    tracing::info!(user = %owner, agent = name, harness = %spec.harness, "agent created");
    spares::restock(context, owner, name);
    Ok(context.agents.get(owner, name).await?)
}

/// Replaces an agent's recipe. Its existing chats keep the one that they started with.
pub async fn update(
    context: &Arc<Context>,
    owner: &UserId,
    name: &str,
    spec: AgentSpec,
) -> Result<Agent, Error> {
    context.agents.check_changeable(owner, name).await?;
    check(context, owner, name, &spec).await?;
    context.agents.update(owner, name, &spec).await?;
    spares::restock(context, owner, name);
    Ok(context.agents.get(owner, name).await?)
}

/// Removes an agent and its spares. Its chats stay, each with its own copy of the recipe.
pub async fn remove(context: &Context, owner: &UserId, name: &str) -> Result<(), Error> {
    context.agents.remove(owner, name).await?;
    context.sandboxes.remove_spares(owner, name);
    tracing::info!(user = %owner, agent = name, "agent removed");
    Ok(())
}

async fn check(
    context: &Context,
    owner: &UserId,
    name: &str,
    spec: &AgentSpec,
) -> Result<(), Error> {
    check_name(name)?;
    if let Some(model) = &spec.model {
        check_model_name(model)?;
    }
    if let Some(instructions) = &spec.instructions
        && instructions.len() > MAX_INSTRUCTIONS
    {
        let kib = MAX_INSTRUCTIONS >> 10;
        return Err(Error::TooLarge(format!(
            "instructions may be {kib} KiB at most"
        )));
    }
    model_access::check_settings(context, owner, spec)?;
    recipes::current_harness(context, &spec.harness).await?;

    context
        .library
        .check_template(owner, &spec.template)
        .await?;
    if let Some(template) = context.library.find(owner, &spec.template).await? {
        recipes::check_template(&template)?;
    }
    context.secrets.check_exist(owner, &spec.secrets).await?;

    // Only the sizes and the policy are checked, so this spec needs no template.
    let sandbox = Spec {
        policy: spec.policy(),
        ..Spec::new("", "", "", &spec.sizes, false)
    };
    Ok(context.sandboxes.check(&sandbox)?)
}

/// Harnesses' launchers put the name into JSON without escaping it.
fn check_model_name(model: &str) -> Result<(), Error> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._:/@[]-".contains(&byte);
    if (1..=MAX_MODEL_NAME).contains(&model.len()) && model.bytes().all(is_allowed) {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "a model's name is up to {MAX_MODEL_NAME} letters, digits and `._:/@[]-`"
    )))
}
