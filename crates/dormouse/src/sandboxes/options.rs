//! The options that say what a sandbox is made with. `run`, `create` and `agent create` share them.

use std::time::Duration;

use clap::Args;
use dormouse_api::network::Policy;
use dormouse_api::sandbox::{NewSandbox, NewSandboxExtras};
use dormouse_api::tools::Verdict;
use dormouse_api::units;

use crate::network::policy::Rules;
use crate::values::ExpectedForm;

#[derive(Args)]
pub struct SandboxOptions {
    /// The template to start from. `run` and `create` also take a snapshot.
    #[arg(short, long, default_value = "base")]
    pub template: String,
    /// The number of CPUs [default: 2, or 1 when emulated or if the server may use only one CPU]
    #[arg(long)]
    pub cpus: Option<u32>,
    /// The amount of RAM, at least `256M` [default: `2GiB`]
    #[arg(long, value_name = "SIZE", value_parser = units::mebibytes)]
    pub ram: Option<u64>,
    /// The size of the disk. It is sparse, so it takes only the room that is used
    /// [default: `256GiB`]
    #[arg(long, value_name = "SIZE", value_parser = units::mebibytes)]
    pub disk: Option<u64>,
    /// How long the sandbox may be idle before it sleeps [default: `sandbox.idle`, which is `5m`;
    /// for `run`, `30s`]
    #[arg(long, value_name = "DURATION", value_parser = units::duration)]
    pub idle: Option<Duration>,
    #[command(flatten)]
    pub rules: Rules,
    /// Give the sandbox a secret. The environment variable of that name holds a placeholder.
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pub secret: Vec<String>,
    /// Give the sandbox your memory, as `/memory`.
    #[arg(long)]
    pub memory: bool,
    /// Give the sandbox your memory, and short-lived S3 credentials that read the memory's mirror
    /// and add to its observations.
    #[arg(long)]
    pub memory_credentials: bool,
    /// Allow, ask about or deny tools, as in `mail.send=allow`, `github=deny` or `task:*=ask`.
    #[arg(long, value_name = "PATTERN=VERDICT", value_delimiter = ',', value_parser = tool_rule)]
    pub tool: Vec<(String, Verdict)>,
}

impl SandboxOptions {
    pub fn into_request(self) -> NewSandbox {
        NewSandbox {
            template: Some(self.template),
            cpu_count: self.cpus,
            ram_mib: self.ram,
            dormouse: NewSandboxExtras {
                disk_mib: self.disk,
                idle_seconds: self.idle.map(|idle| idle.as_secs()),
                secrets: self.secret,
                memory: self.memory,
                memory_credentials: self.memory_credentials,
                tools: self.tool.into_iter().collect(),
                policy: policy_of(self.rules),
                ..NewSandboxExtras::default()
            },
            ..NewSandbox::default()
        }
    }
}

/// The policy of a new sandbox, or `None` for the server's default if no rule was given.
fn policy_of(mut rules: Rules) -> Option<Policy> {
    if rules == Rules::default() {
        return None;
    }
    if rules.allow.is_empty() {
        rules.allow.push("*".into());
    }
    Some(Policy {
        allow: rules.allow,
        deny: rules.deny,
        ports: rules.ports,
        exempt: rules.exempt,
        ..Policy::default()
    })
}

/// Parses `PATTERN=VERDICT`.
fn tool_rule(text: &str) -> Result<(String, Verdict), ExpectedForm> {
    const EXPECTED: ExpectedForm = ExpectedForm("PATTERN=allow, PATTERN=ask or PATTERN=deny");
    let (pattern, verdict) = text.rsplit_once('=').ok_or(EXPECTED)?;
    let verdict = match verdict.trim() {
        "allow" => Verdict::Allow,
        "ask" => Verdict::Ask,
        "deny" => Verdict::Deny,
        _ => return Err(EXPECTED),
    };
    Ok((pattern.trim().to_owned(), verdict))
}
