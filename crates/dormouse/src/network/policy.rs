//! Shows and changes what a sandbox may reach: `policy` and `groups`.

use clap::Args;
use dormouse_api::network::{Group, Policy, PolicyChange};

use crate::client::{Client, sandbox_path};
use crate::output::{self, Format, line, notice};
use crate::values;

// The options that add network rules. The commands that make sandboxes and agents share them.
#[derive(Args, Default, PartialEq, Eq)]
pub struct Rules {
    /// A rule for what the sandbox may reach, as `[METHOD ]TARGET[:PORT][/PATH]`. The target is a
    /// host, `*.example.com`, `*`, an address range or a group. Repeat the option or use commas. A
    /// new sandbox that is given such rules reaches only what they allow.
    #[arg(long, value_name = "RULE", value_delimiter = ',')]
    pub allow: Vec<String>,
    /// A rule for what the sandbox may not reach, whatever is allowed. Repeat the option or use
    /// commas.
    #[arg(long, value_name = "RULE", value_delimiter = ',')]
    pub deny: Vec<String>,
    /// The ports that an allow rule opens if it names none [default: 443 for an agent, or else all]
    #[arg(long, value_name = "PORTS", value_delimiter = ',')]
    pub ports: Vec<String>,
    /// A host whose TLS is inspected only if a secret or a rule needs that.
    #[arg(long, value_name = "HOST", value_delimiter = ',')]
    pub exempt: Vec<String>,
}

#[derive(Args)]
pub struct PolicyArgs {
    /// The sandbox's id or name.
    sandbox: String,
    #[command(flatten)]
    rules: Rules,
    /// Take a rule out of the policy.
    #[arg(long, value_name = "RULE", value_delimiter = ',')]
    remove: Vec<String>,
    /// Inspect all of the sandbox's TLS, as is done for an agent. `--inspect=false` stops that.
    #[arg(long, value_name = "BOOL", require_equals = true)]
    #[arg(num_args = 0..=1, default_missing_value = "true")]
    inspect: Option<bool>,
    #[command(flatten)]
    format: Format,
}

pub async fn run(client: &Client, args: PolicyArgs) -> anyhow::Result<()> {
    let change = PolicyChange {
        remove: args.remove,
        allow: args.rules.allow,
        deny: args.rules.deny,
        exempt: args.rules.exempt,
        ports: values::if_given(args.rules.ports),
        inspect: args.inspect,
    };
    let path = format!("/api/v1{}/policy", sandbox_path(&args.sandbox));
    let policy: Policy = if change == PolicyChange::default() {
        client.get(&path).await?
    } else {
        client.patch(&path, &change).await?.json().await?
    };
    if args.format.json {
        output::json(&policy);
        return Ok(());
    }

    // Whoever allows particular hosts probably expects the others to be refused.
    let expects_narrowing = !change.allow.is_empty() && !has_wildcard(&change.allow);
    if expects_narrowing && has_wildcard(&policy.allow) {
        notice("`*` still allows any public host; `--remove '*'` takes it out");
    }
    print_policy(&policy);
    Ok(())
}

fn has_wildcard(rules: &[String]) -> bool {
    rules.iter().any(|rule| rule == "*")
}

fn print_policy(policy: &Policy) {
    print_settings("allow", &policy.allow);
    if policy.allow_secret_hosts {
        print_setting("allow", "(the hosts of its secrets)");
    } else if policy.allow.is_empty() {
        print_setting("allow", "(nothing)");
    }
    print_settings("once", &policy.once);
    print_settings("deny", &policy.deny);
    print_settings("except", &policy.exceptions);

    if policy.ports.is_empty() {
        print_setting("ports", "*");
    } else {
        print_setting("ports", &policy.ports.join(","));
    }

    if policy.inspect {
        print_setting("inspect", "all TLS");
    } else {
        print_setting("inspect", "what a secret or a rule needs");
    }
    print_settings("exempt", &policy.exempt);
}

fn print_settings(label: &str, values: &[String]) {
    for value in values {
        print_setting(label, value);
    }
}

fn print_setting(label: &str, value: &str) {
    line(format_args!("{label:8} {}", output::sanitize(value)));
}

pub async fn list_groups(client: &Client, format: Format) -> anyhow::Result<()> {
    let groups: Vec<Group> = client.get("/api/v1/groups").await?;
    output::list(format, &groups, ["NAME", "HOSTS"], |group| {
        [group.name.clone(), group.hosts.join(" ")]
    });
    Ok(())
}
