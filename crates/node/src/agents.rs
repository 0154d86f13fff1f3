//! Agents' presets and rules for tools, and removing an agent from everywhere that names it.

use std::collections::BTreeMap;

use dormouse_api::chat::{self as api, Approve};
use dormouse_api::tools::{ToolRules, Verdict};
use dormouse_base::UserId;
use dormouse_tools::ToolWithPermission;

use crate::{Error, Node, Result, tool_calls};

const BUILTIN_HARNESS: &str = "builtin";
const ASSISTANT_PRESET: &str = "assistant";
const ASSISTANT_INSTRUCTIONS: &str = "\
    You are the user's personal assistant. Remember what you learn of them, with `tools memory`. \
    Give a long or many-sided job to task agents, so that you stay free to answer, and stop each \
    one when you have its report. For anything that is to happen later, use `tools schedule`.";

/// The namespace of the commands that follow up a call. They are left out of an agent's tools.
const ASYNC_NAMESPACE: &str = "async";

/// The tools that an agent's owner has, and the agent's rules for calling them.
pub struct AgentTools {
    pub tools: Vec<ToolWithPermission>,
    pub rules: ToolRules,
}

/// Fills in the settings that an agent's preset stands for. An agent with no preset must name a
/// harness.
pub fn apply_preset(agent: &mut api::Agent) -> Result<()> {
    let Some(preset) = &agent.preset else {
        if agent.harness.is_empty() {
            return Err(Error::invalid("an agent needs a `harness` or a `preset`"));
        }
        return Ok(());
    };
    let harness_fits = agent.harness.is_empty() || agent.harness == BUILTIN_HARNESS;
    if preset != ASSISTANT_PRESET || !harness_fits {
        return Err(Error::invalid(
            "the only preset is `assistant`, whose harness is `builtin`",
        ));
    }

    let own_instructions = agent.instructions.take().unwrap_or_default();
    let instructions = format!("{ASSISTANT_INSTRUCTIONS}\n\n{own_instructions}");
    agent.instructions = Some(instructions.trim_end().to_owned());
    agent.harness = BUILTIN_HARNESS.to_owned();
    agent.memory = true;
    agent.approve = Approve::Auto;
    Ok(())
}

/// Removes an agent and its grants for sites. Its chats stay.
pub async fn remove(node: &Node, owner: &UserId, name: &str) -> Result<()> {
    dormouse_agent::agents::remove(&node.agent, owner, name).await?;
    node.browsers.forget_agent(owner, name).await?;
    Ok(())
}

/// Lists every tool that an agent could be allowed, with the agent's rules.
pub async fn tools(node: &Node, owner: &UserId, name: &str) -> Result<AgentTools> {
    let agent = node.agent.agents.get(owner, name).await?;

    let caller = tool_calls::owner_as_caller(owner.clone());
    let mut tools = node.tools.list(&caller, None).await?;
    tools.retain(|tool| tool.namespace != ASYNC_NAMESPACE);

    Ok(AgentTools {
        tools,
        rules: agent.spec.tools,
    })
}

/// Gives each pattern in `changes` its verdict, or the default one for `None`. Returns the agent's
/// tools as they then are.
pub async fn change_tool_rules(
    node: &Node,
    owner: &UserId,
    name: &str,
    changes: BTreeMap<String, Option<Verdict>>,
) -> Result<AgentTools> {
    let apply = |rules: &mut ToolRules| dormouse_tools::change_rules(rules, changes);
    node.agent
        .agents
        .change_tool_rules(owner, name, apply)
        .await?;
    tracing::info!(user = %owner, agent = name, "rules for tools changed");

    tools(node, owner, name).await
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assistant() -> api::Agent {
        api::Agent {
            preset: Some("assistant".into()),
            ..api::Agent::default()
        }
    }

    #[test]
    fn own_instructions_follow_those_of_the_preset() {
        let mut agent = assistant();
        agent.instructions = Some("Be brief.".into());

        apply_preset(&mut agent).unwrap();

        let expected = format!("{ASSISTANT_INSTRUCTIONS}\n\nBe brief.");
        assert_eq!(agent.instructions, Some(expected));
    }

    #[test]
    fn the_assistant_cannot_have_another_harness() {
        let mut agent = assistant();
        agent.harness = "codex".into();

        assert!(apply_preset(&mut agent).is_err());
    }

    #[test]
    fn an_agent_with_no_preset_needs_a_harness() {
        assert!(apply_preset(&mut api::Agent::default()).is_err());
    }
}
