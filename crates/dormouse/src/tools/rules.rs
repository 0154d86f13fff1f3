//! Shows and changes which tools an agent may call.

use std::collections::BTreeMap;

use clap::Args;
use dormouse_api::tools::{AgentTool, Verdict};
use serde::Serialize;
use serde_json::json;

use crate::client::{Client, encode};
use crate::output::{self, Format, notice};

#[derive(Args)]
pub struct RuleArgs {
    /// The agent's name.
    agent: String,
    /// Which tools: one, as in `mail.send`, a namespace, as in `mail`, or `*`. To narrow the rule,
    /// start with `main:` for the agent itself, `task:` for its task agents, or `user:` for end
    /// users.
    #[arg(required = true, value_name = "PATTERN")]
    patterns: Vec<String>,
}

fn rules_path(agent: &str) -> String {
    format!("/api/v1/agents/{}/tools", encode(agent))
}

/// Gives each pattern this verdict. `None` removes the pattern's rule.
pub async fn set(client: &Client, args: RuleArgs, verdict: Option<Verdict>) -> anyhow::Result<()> {
    let RuleArgs { agent, patterns } = args;
    let changes: BTreeMap<_, _> = patterns.iter().map(|pattern| (pattern, verdict)).collect();
    let response = client.patch(&rules_path(&agent), &changes).await?;
    let tools: Vec<AgentTool> = response.json().await?;

    // A pattern that matches nothing is kept, but it may well be a typing mistake.
    for pattern in &patterns {
        let name = without_role(pattern);
        if name != "*" && !tools.iter().any(|tool| is_named_by(tool, name)) {
            notice(format_args!(
                "no tool matches `{name}` now; `dormouse tool ls {agent}` lists them"
            ));
        }
    }
    Ok(())
}

fn without_role(pattern: &str) -> &str {
    pattern
        .rsplit_once(':')
        .map_or(pattern, |(_role, name)| name)
}

/// Whether `name` is the tool's own path, or its namespace.
fn is_named_by(tool: &AgentTool, name: &str) -> bool {
    tool.path == name || tool.path.starts_with(&format!("{name}."))
}

pub async fn list(client: &Client, agent: &str, format: Format) -> anyhow::Result<()> {
    let tools: Vec<AgentTool> = client.get(&rules_path(agent)).await?;
    output::list(format, &tools, ["TOOL", "EFFECT", "MAIN", "TASK"], |tool| {
        [
            tool.path.clone(),
            api_name(tool.effect),
            api_name(tool.main),
            api_name(tool.task),
        ]
    });
    Ok(())
}

/// The word that the API uses for an enum's value, or nothing for `None`.
fn api_name(value: impl Serialize) -> String {
    json!(value).as_str().unwrap_or_default().to_owned()
}
