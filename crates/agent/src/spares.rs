//! Keeps a spare sandbox for each agent's next chat.
//!
//! A spare is asleep, with the harness started and an empty session open. A chat that gets none
//! starts its harness itself.

use std::sync::Arc;

use dormouse_base::UserId;
use dormouse_chat::{AgentSpec, Chat, Harness};
use dormouse_sandbox::{Sandbox, SpareRequest, Spec};

use crate::context::Context;
use crate::error::Error;
use crate::harness::acp;
use crate::recipes;
use crate::turn::Cursor;

/// Describes the spares that an agent needs. `None` if it gets no spares.
fn order_for(
    owner: &UserId,
    name: &str,
    agent: &AgentSpec,
    harness: &Harness,
    spec: &Spec,
) -> Option<SpareRequest> {
    let Harness::Acp(harness) = harness else {
        return None;
    };
    // Memory's credentials are in the environment, so each end user would need their own spare.
    if !harness.spec.may_start_ahead() || agent.memory_credentials {
        return None;
    }
    Some(SpareRequest {
        owner: owner.clone(),
        purpose: name.to_owned(),
        spec: spec.clone(),
        work: serde_json::json!([harness.spec, agent.model, agent.approve]).to_string(),
    })
}

/// Makes a new chat's sandbox, from a spare if there is one, and returns it with the chat's cursor.
pub(crate) async fn create_sandbox(
    context: &Context,
    chat: &mut Chat,
) -> Result<(Arc<Sandbox>, Cursor), Error> {
    let spec = recipes::sandbox_for_chat(context, chat).await?;
    let mut cursor = Cursor::default();
    if let Some(order) = order_for(
        &chat.owner,
        &chat.agent,
        &chat.spec.agent,
        &chat.spec.harness,
        &spec,
    ) && let Some((sandbox, process)) = context.sandboxes.create_from_spare(&order).await?
    {
        tracing::debug!(chat = %chat.id, sandbox = %sandbox.id, "chat takes a spare");
        cursor.process = Some(process);
        return Ok((sandbox, cursor));
    }
    let sandbox = context.sandboxes.create(&chat.owner, None, spec).await?;
    Ok((sandbox, cursor))
}

/// Replaces the spares that no longer fit: one user's after a new secret, or all after an upgrade.
pub fn renew(context: &Arc<Context>, user: Option<&UserId>) {
    for (owner, agent) in context.sandboxes.purposes_of_spares() {
        if user.is_none_or(|user| *user == owner) {
            restock(context, &owner, &agent);
        }
    }
}

/// Makes the agent's missing spares, in the background.
pub(crate) fn restock(context: &Arc<Context>, owner: &UserId, agent: &str) {
    tokio::spawn(restock_now(
        context.clone(),
        owner.clone(),
        agent.to_owned(),
    ));
}

/// Restocks during a turn, which may be long, as soon as its sandbox no longer needs the CPU.
pub(crate) fn restock_when_quiet(context: &Arc<Context>, chat: &Chat, sandbox: Arc<Sandbox>) {
    if chat.spec.checkout.is_some() {
        return;
    }
    let restocking = restock_now(context.clone(), chat.owner.clone(), chat.agent.clone());
    tokio::spawn(async move {
        sandbox.wait_until_quiet().await;
        restocking.await;
    });
}

async fn restock_now(context: Arc<Context>, owner: UserId, agent: String) {
    let mut stocked = stock(&context, &owner, &agent).await;
    // The agent or its key may have been changed or deleted while the spare was being made.
    if matches!(stocked, Ok(true)) {
        stocked = stock(&context, &owner, &agent).await;
    }
    match stocked {
        Ok(_) => {}
        Err(Error::Chat(dormouse_chat::Error::NoAgent(_))) => {
            context.sandboxes.remove_spares(&owner, &agent)
        }
        Err(error) => {
            tracing::info!(user = %owner, agent, error = error.chain(), "no spare sandbox was made")
        }
    }
}

/// Returns whether a spare was made.
async fn stock(context: &Context, owner: &UserId, name: &str) -> Result<bool, Error> {
    let agent = context.agents.get(owner, name).await?.spec;
    let harness = recipes::current_harness(context, &agent.harness).await?;
    let Harness::Acp(installed) = &harness else {
        return Ok(false);
    };
    // A template is built only for someone who is waiting, and can be shown the progress.
    if context
        .library
        .find(owner, &agent.template)
        .await?
        .is_none()
    {
        return Ok(false);
    }
    let (spec, _skills) = recipes::sandbox_for_agent(context, owner, &agent, &harness).await?;
    let Some(order) = order_for(owner, name, &agent, &harness, &spec) else {
        return Ok(false);
    };
    // A user with no key logs in inside the sandbox, which must happen before the harness starts.
    if installed.spec.api.is_some()
        && context
            .secrets
            .named(owner, &spec.secrets)
            .await?
            .is_empty()
    {
        return Ok(false);
    }
    let start = |lease| acp::start_ahead(lease, &agent, installed);
    context.sandboxes.stock_spares(&order, start).await
}
