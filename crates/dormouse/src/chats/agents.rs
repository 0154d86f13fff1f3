//! `agent`: makes, lists and deletes agents.

use clap::{Args, Subcommand, ValueEnum};
use dormouse_api::chat::{Agent, Approve, Builtin};

use super::agent_path;
use crate::client::Client;
use crate::output::{self, Format, note};
use crate::sandboxes::options::SandboxOptions;
use crate::values;

const AGENTS: &str = "/api/v1/agents";

const CREATE_EXAMPLES: &str = "Examples:

    dormouse agent create coder --harness claude-code --allow github.com
    dormouse agent create helper --preset assistant";

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Make an agent.
    ///
    /// The agent may reach the hosts that its harness and secrets need, and what `--allow` adds.
    /// See docs/owner/assistant.md for `--preset assistant` and the `builtin` harness.
    #[command(after_long_help = CREATE_EXAMPLES)]
    Create(Box<CreateArgs>),
    /// List agents.
    Ls(Format),
    /// Delete an agent. Its chats stay.
    Rm {
        /// The agent's name.
        name: String,
    },
}

pub async fn run(client: &Client, command: Command) -> anyhow::Result<()> {
    match command {
        Command::Create(args) => create(client, *args).await,
        Command::Ls(format) => list(client, format).await,
        Command::Rm { name } => client.delete(&agent_path(&name)).await,
    }
}

#[derive(Args)]
pub struct CreateArgs {
    /// The agent's name.
    name: String,
    /// An installed harness, `builtin` (the agent loop that runs on the host) or `shell`.
    #[arg(long, required_unless_present = "preset")]
    harness: Option<String>,
    /// A ready-made agent. `assistant` uses the `builtin` harness, has memory, and acts in its
    /// sandbox without asking.
    #[arg(long, conflicts_with_all = ["harness", "approve"])]
    preset: Option<String>,
    /// What the model is told before the conversation.
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    instructions: Option<String>,
    /// The model to use [default: the harness's own choice]
    #[arg(long)]
    model: Option<String>,
    /// Whether the agent asks before it acts.
    #[arg(long, default_value = "ask")]
    approve: ApproveMode,
    #[command(flatten)]
    sandbox: SandboxOptions,
    #[command(flatten)]
    builtin: BuiltinOptions,
}

#[derive(Clone, Copy, ValueEnum)]
enum ApproveMode {
    Ask,
    Auto,
}

#[derive(Args)]
#[command(next_help_heading = "For the builtin harness")]
struct BuiltinOptions {
    /// The API that the model speaks [default: chosen by the model's name, its URL, or the key that
    /// you have]
    #[arg(long, value_name = "API", value_parser = ["anthropic", "openai"])]
    model_api: Option<String>,
    /// The API's base URL, including its `/v1` [default: Anthropic's or OpenAI's]
    #[arg(long, value_name = "URL")]
    model_url: Option<String>,
    /// Use the model in this sandbox of the `model` template, which needs no key.
    #[arg(long, value_name = "SANDBOX")]
    #[arg(conflicts_with_all = ["model_api", "model_url", "model_secret"])]
    model_sandbox: Option<String>,
    /// The secret that holds the API key [default: `ANTHROPIC_API_KEY` or `OPENAI_API_KEY`]
    #[arg(long, value_name = "NAME")]
    model_secret: Option<String>,
    /// The size of the model's context [default: 128000, or 8192 for a model in a sandbox]
    #[arg(long, value_name = "TOKENS")]
    context: Option<u64>,
    /// The most tokens that a turn may use, not counting those read from the cache
    /// [default: 500000]
    #[arg(long, value_name = "TOKENS")]
    budget: Option<u64>,
    /// The most requests to the model in a turn [default: 100]
    #[arg(long, value_name = "N")]
    max_steps: Option<u32>,
}

impl BuiltinOptions {
    /// The settings to send, or `None` if no option was given.
    fn into_settings(self) -> Option<Builtin> {
        let settings = Builtin {
            api: self.model_api,
            url: self.model_url,
            sandbox: self.model_sandbox,
            secret: self.model_secret,
            context_tokens: self.context,
            budget_tokens: self.budget,
            max_steps: self.max_steps,
        };
        if settings == Builtin::default() {
            return None;
        }
        Some(settings)
    }
}

async fn create(client: &Client, args: CreateArgs) -> anyhow::Result<()> {
    let sandbox = args.sandbox;
    let approve = match args.approve {
        ApproveMode::Ask => Approve::Ask,
        ApproveMode::Auto => Approve::Auto,
    };
    let agent = Agent {
        name: args.name,
        preset: args.preset,
        harness: args.harness.unwrap_or_default(),
        model: args.model,
        instructions: args.instructions,
        approve,
        builtin: args.builtin.into_settings(),
        template: Some(sandbox.template),
        cpus: sandbox.cpus,
        ram_mib: sandbox.ram,
        disk_mib: sandbox.disk,
        idle_seconds: sandbox.idle.map(|idle| idle.as_secs()),
        allow: sandbox.rules.allow,
        deny: sandbox.rules.deny,
        ports: sandbox.rules.ports,
        exempt: sandbox.rules.exempt,
        secrets: sandbox.secret,
        memory: sandbox.memory,
        memory_credentials: sandbox.memory_credentials,
        tools: values::if_given(sandbox.tool).map(|rules| rules.into_iter().collect()),
    };
    client.post(AGENTS, &agent).await?;
    note(format_args!("next: dormouse chat {}", agent.name));
    Ok(())
}

async fn list(client: &Client, format: Format) -> anyhow::Result<()> {
    let agents: Vec<Agent> = client.get(AGENTS).await?;
    let headings = ["NAME", "HARNESS", "MODEL", "APPROVE"];
    output::list(format, &agents, headings, |agent| {
        let approve = match agent.approve {
            Approve::Ask => "ask",
            Approve::Auto => "auto",
        };
        [
            agent.name.clone(),
            agent.harness.clone(),
            agent.model.clone().unwrap_or_default(),
            approve.into(),
        ]
    });
    Ok(())
}
