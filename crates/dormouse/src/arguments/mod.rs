//! The command line. The comments here are its help.

mod browser;
mod chats;
mod memory;
#[cfg(feature = "server")]
mod server;
mod templates;
mod tools;

use std::ffi::OsString;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueEnum};
use dormouse_api::units;

pub use self::browser::*;
pub use self::chats::*;
pub use self::memory::*;
#[cfg(feature = "server")]
pub use self::server::*;
pub use self::templates::*;
pub use self::tools::*;

/// Gives every AI agent its own computer: a microVM that wakes on a message, works, and sleeps at no cost
#[derive(Parser)]
#[command(name = "dormouse", version)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    #[cfg(feature = "server")]
    #[command(flatten)]
    Server(ServerCommand),
    /// Put every sandbox to sleep and stop the server
    Down,
    /// Have the server read its configuration and its program again, with sandboxes left running
    Reload,
    /// Save the whole home while the server runs. The file opens every secret
    Backup {
        /// `-` is stdout
        file: PathBuf,
    },
    /// Remove now the disks, snapshots and downloads that nothing uses and that can be made again
    Clean {
        /// [default: sandbox.keep_unused, which is 30d]
        #[arg(long, value_name = "DURATION", value_parser = units::duration)]
        unused_for: Option<Duration>,
        #[command(flatten)]
        format: Format,
    },
    /// Show your limits, and how much of them you use
    Quota(Format),
    /// Show the running server
    Status(Format),
    /// Print `export` lines that point clients at this server
    Env,
    /// Print a one-time link, QR code and short code with which a phone or browser signs in to the app
    Pair(Format),
    /// Manage the devices that are signed in to the app
    #[command(subcommand)]
    Device(DeviceCommand),
    /// Run one command in a throwaway sandbox, starting the server if need be
    Run {
        #[command(flatten)]
        machine: Machine,
        #[command(flatten)]
        process: Process,
    },
    /// Make a sandbox and print its id. Without --allow it may reach any public host
    Create {
        name: Option<String>,
        #[command(flatten)]
        machine: Machine,
        /// Set a variable for all of its commands
        #[arg(short, long, value_name = "NAME=VALUE", value_parser = variable)]
        env: Vec<(String, String)>,
    },
    /// Run a command in a sandbox, waking it if need be
    Exec {
        sandbox: String,
        /// Print its pid and return. It then sleeps and wakes with the sandbox
        #[arg(short, long)]
        detach: bool,
        /// Keep the sandbox awake until the detached command ends, for at most this long
        #[arg(long, requires = "detach", value_name = "DURATION", value_parser = units::duration)]
        hold: Option<Duration>,
        #[command(flatten)]
        process: Process,
    },
    /// Open a login shell in a sandbox
    Shell {
        sandbox: String,
        #[arg(short, long)]
        user: Option<String>,
    },
    /// Follow a command that is running or has lately ended, and exit with its status
    Attach {
        sandbox: String,
        pid: u32,
        /// Skip this many bytes of its output, counting stdout and stderr together
        #[arg(long, value_name = "OFFSET", default_value_t = 0)]
        from: u64,
    },
    /// List the commands running in a sandbox
    Ps {
        sandbox: String,
        #[command(flatten)]
        format: Format,
    },
    /// Send a signal to a command and its children
    Kill {
        sandbox: String,
        pid: u32,
        #[arg(short, long, default_value = "TERM")]
        signal: String,
    },
    /// Copy a file or folder in or out; one side is SANDBOX:PATH
    Cp {
        source: OsString,
        destination: OsString,
        /// Who owns what is created in the sandbox
        #[arg(short, long)]
        user: Option<String>,
    },
    /// List sandboxes
    Ls(Format),
    /// Save a sandbox's RAM and end its VM
    Sleep {
        sandbox: String,
        /// Keep only the disk, which ends its processes
        #[arg(long)]
        cold: bool,
        /// Cut work in progress short
        #[arg(long)]
        force: bool,
    },
    /// Wake a sandbox that is asleep, or boot one that is cold
    Wake { sandbox: String },
    /// Keep a sandbox awake for a while, and print the hold's id. With no duration, list its holds
    Hold {
        sandbox: String,
        #[arg(value_parser = units::duration)]
        duration: Option<Duration>,
        /// End all of its holds
        #[arg(long, conflicts_with = "duration")]
        release: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Copy a sandbox with its running processes, and print one new id a line
    Fork {
        /// How many copies
        #[arg(short = 'n', long, value_name = "N", default_value_t = 1)]
        count: u32,
        sandbox: String,
    },
    /// Manage named snapshots, which `create -t` starts from
    #[command(subcommand)]
    Snapshot(SnapshotCommand),
    /// Show what a sandbox takes of the host
    Usage {
        sandbox: String,
        #[command(flatten)]
        format: Format,
    },
    /// Delete sandboxes and their disks
    Rm {
        #[arg(required = true, value_name = "SANDBOX")]
        sandboxes: Vec<String>,
    },
    /// Show a sandbox's console
    Logs { sandbox: String },
    /// Show or change what a sandbox may reach. A change counts at once
    Policy(PolicyOptions),
    /// List the groups of hosts that a rule can name
    Groups(Format),
    /// Show the connections and requests that a sandbox has made, with their verdicts
    Egress {
        sandbox: String,
        /// Go on showing new ones. With --json, each is an object on a line
        #[arg(short, long)]
        follow: bool,
        /// Show only those that were not allowed, or failed
        #[arg(long)]
        refused: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Print a link to a web server in a sandbox. Following it wakes the sandbox
    Preview(PreviewOptions),
    /// Carry TCP connections from this machine to ports in a sandbox, until interrupted
    Forward {
        sandbox: String,
        /// With no LOCAL it is the same number, and 0 picks a free one
        #[arg(required = true, value_name = "[LOCAL:]PORT", value_parser = port_pair)]
        ports: Vec<(u16, u16)>,
        /// The address to listen on. Whoever can reach it needs no key
        #[arg(long, value_name = "ADDR", default_value = "127.0.0.1")]
        bind: IpAddr,
    },
    /// Manage secrets, of which sandboxes see only placeholders
    #[command(subcommand)]
    Secret(SecretCommand),
    /// Manage templates, the root disks that sandboxes start from
    #[command(subcommand)]
    Template(TemplateCommand),
    /// Use the model in a sandbox of the `model` template
    #[command(subcommand)]
    Model(ModelCommand),
    /// The guests' kernel
    #[command(subcommand)]
    Kernel(KernelCommand),
    /// Serve sandboxes to an MCP client, on stdin and stdout
    Mcp {
        /// Let it copy files from and to this local folder
        #[arg(long, value_name = "FOLDER")]
        dir: Option<PathBuf>,
        /// Let it use all your sandboxes, and not only those made through MCP
        #[arg(long)]
        all: bool,
    },
    /// Manage harnesses, the programs that drive a model
    #[command(subcommand)]
    Harness(HarnessCommand),
    /// Manage agents
    #[command(subcommand)]
    Agent(AgentCommand),
    /// Connect MCP servers and mail, say which agent may call what, and see what they have called
    #[command(subcommand)]
    Tool(ToolCommand),
    /// Manage the browsers that agents lease: their profiles, and which sites each agent may use
    Browser {
        /// Those of this one of your end users
        #[arg(long, global = true, value_name = "ID")]
        end_user: Option<String>,
        #[command(subcommand)]
        command: BrowserCommand,
    },
    /// Manage the logins, cards and addresses that are filled into pages for agents, who never see them
    Vault {
        /// The vault of this one of your end users
        #[arg(long, global = true, value_name = "ID")]
        end_user: Option<String>,
        #[command(subcommand)]
        command: VaultCommand,
    },
    /// Manage skills: folders with a SKILL.md, which new chats get at /mnt/skills
    #[command(subcommand)]
    Skill(SkillCommand),
    /// Talk to an agent, continuing its latest chat
    Chat(ChatOptions),
    /// Manage chats
    #[command(subcommand)]
    Chats(ChatsCommand),
    /// Read and manage what agents remember: a git repository of Markdown notes
    Memory {
        /// The memory of this one of your end users
        #[arg(long, global = true, value_name = "ID")]
        end_user: Option<String>,
        #[command(subcommand)]
        command: MemoryCommand,
    },
    /// List your end users, and export or erase all that is held on one
    #[command(subcommand)]
    EndUser(EndUserCommand),
    /// Manage accounts at GitHub, Gitea and Forgejo
    #[command(subcommand)]
    Forge(ForgeCommand),
    /// List repositories, and set their set-up scripts
    #[command(subcommand)]
    Repo(RepoCommand),
    /// Send a chat messages at set times
    #[command(subcommand)]
    Schedule(ScheduleCommand),
    /// Let signed HTTP requests send a chat messages
    #[command(subcommand)]
    Webhook(WebhookCommand),
    /// Manage users
    #[command(subcommand)]
    User(UserCommand),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

#[derive(Args, Clone, Copy)]
pub struct Format {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Machine {
    /// A template, or for a sandbox a snapshot too
    #[arg(short, long, default_value = "base")]
    pub template: String,
    /// [default: 2, or 1 when emulated]
    #[arg(long)]
    pub cpus: Option<u32>,
    /// [default: 2GiB]
    #[arg(long, value_name = "SIZE", value_parser = units::mebibytes)]
    pub ram: Option<u64>,
    /// It takes only the room that is used [default: 256GiB]
    #[arg(long, value_name = "SIZE", value_parser = units::mebibytes)]
    pub disk: Option<u64>,
    /// How long it may be idle before it sleeps [default: 5m]
    #[arg(long, value_name = "DURATION", value_parser = units::duration)]
    pub idle: Option<Duration>,
    #[command(flatten)]
    pub rules: Rules,
    /// A secret to give it. The variable of that name holds a placeholder
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pub secret: Vec<String>,
    /// Give it your memory, as /memory
    #[arg(long)]
    pub memory: bool,
    /// The same, with short-lived S3 credentials that read the memory's mirror and add to its observations
    #[arg(long)]
    pub memory_credentials: bool,
    /// Allow, ask about or deny tools, as in `mail.send=allow`, `github=deny` or `task:*=ask`
    #[arg(long, value_name = "PATTERN=VERDICT", value_delimiter = ',', value_parser = tool_rule)]
    pub tool: Vec<(String, dormouse_api::tools::Verdict)>,
}

#[derive(Args, Default, PartialEq, Eq)]
pub struct Rules {
    /// What it may reach: a host, `*.example.com`, `*`, a range or a group, as `[METHOD ]TARGET[:PORT][/PATH]`
    #[arg(long, value_name = "RULE", value_delimiter = ',')]
    pub allow: Vec<String>,
    /// What it may not reach, whatever is allowed
    #[arg(long, value_name = "RULE", value_delimiter = ',')]
    pub deny: Vec<String>,
    /// The ports of the rules that allow and name none [default: 443 for an agent, else `*`]
    #[arg(long, value_name = "PORTS", value_delimiter = ',')]
    pub ports: Vec<String>,
    /// A host whose TLS is inspected only if a secret or a rule needs it
    #[arg(long, value_name = "HOST", value_delimiter = ',')]
    pub exempt: Vec<String>,
}

#[derive(Args)]
pub struct PolicyOptions {
    pub sandbox: String,
    #[command(flatten)]
    pub rules: Rules,
    /// Take a rule out of the policy
    #[arg(long, value_name = "RULE", value_delimiter = ',')]
    pub remove: Vec<String>,
    /// Inspect all of its TLS, as an agent's is
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true", require_equals = true)]
    pub inspect: Option<bool>,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Args)]
pub struct PreviewOptions {
    pub sandbox: String,
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    pub port: u16,
    /// Serve it on a port of the host's own. That is the default where no name would lead to the server
    #[arg(long)]
    pub own_port: bool,
    /// How long the link works [default: 24h]
    #[arg(long = "for", value_name = "DURATION", value_parser = units::duration)]
    pub life: Option<Duration>,
    /// Close its port on the host
    #[arg(long, conflicts_with_all = ["own_port", "life"])]
    pub close: bool,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Args, Default)]
pub struct Process {
    /// Who to run as [default: the template's user]
    #[arg(short, long)]
    pub user: Option<String>,
    /// The working folder [default: the user's home]
    #[arg(short = 'w', long, value_name = "DIR")]
    pub cwd: Option<String>,
    /// Set a variable
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = variable)]
    pub env: Vec<(String, String)>,
    /// Give it a terminal
    #[arg(long)]
    pub tty: bool,
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    pub command: Vec<OsString>,
}

#[derive(Subcommand)]
pub enum SecretCommand {
    /// Make a secret or change it. The value comes from stdin
    Set {
        name: String,
        /// The only hosts that are ever sent the value. Leave it out to keep an existing secret's
        #[arg(long, value_name = "HOST", num_args = 1.., value_delimiter = ',')]
        host: Vec<String>,
        /// Swap it in URLs' queries too, which servers tend to log
        #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true", require_equals = true)]
        query: Option<bool>,
    },
    /// List secrets, without their values
    Ls(Format),
    /// Delete a secret
    Rm { name: String },
}

#[derive(Subcommand)]
pub enum SnapshotCommand {
    /// Keep a sandbox's disk and RAM as they are now, and print the snapshot's id
    Create {
        sandbox: String,
        name: Option<String>,
        /// Keep only the disk
        #[arg(long)]
        cold: bool,
    },
    /// List snapshots
    Ls(Format),
    /// Delete a snapshot. Sandboxes made from it are not affected
    Rm { snapshot: String },
}

#[derive(Subcommand)]
pub enum HarnessCommand {
    /// Install claude-code, codex or opencode from its makers' package
    Install { name: String },
    /// Make a harness of any program that speaks ACP on stdin and stdout
    Add {
        name: String,
        /// Its files. Sandboxes see them at /opt/harness, and words of CMD that name one are changed to match
        #[arg(long)]
        dir: PathBuf,
        /// How long it may take over each step of starting or resuming [default: 30s]
        #[arg(long, value_name = "DURATION", value_parser = units::duration)]
        timeout: Option<Duration>,
        #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
        command: Vec<String>,
    },
    /// List harnesses
    Ls(Format),
    /// Delete a harness
    Rm { name: String },
}

#[derive(Subcommand)]
pub enum AgentCommand {
    /// Make an agent. It may reach what its harness and secrets need, and what --allow adds
    Create {
        name: String,
        /// An installed harness, `builtin` (the loop on the host) or `shell`
        #[arg(long, required_unless_present = "preset")]
        harness: Option<String>,
        /// `assistant`: builtin, with memory, and acting in its sandbox without asking
        #[arg(long, conflicts_with_all = ["harness", "approve"])]
        preset: Option<String>,
        /// What its model is told before the conversation
        #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
        instructions: Option<String>,
        /// [default: the harness's own]
        #[arg(long)]
        model: Option<String>,
        /// Whether it asks before it acts
        #[arg(long, default_value = "ask")]
        approve: Approve,
        #[command(flatten)]
        machine: Box<Machine>,
        #[command(flatten)]
        builtin: Box<BuiltinOptions>,
    },
    /// List agents
    Ls(Format),
    /// Delete an agent. Its chats stay
    Rm { name: String },
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Approve {
    Ask,
    Auto,
}

#[derive(Subcommand)]
pub enum DeviceCommand {
    /// List devices
    Ls(Format),
    /// Sign a device out
    Rm { id: String },
}

#[derive(Subcommand)]
pub enum UserCommand {
    /// Add a user and print their key, which cannot be shown again
    Add { name: String },
    /// Print a new key for a user, and revoke the old one
    Rekey { name: String },
    /// List users, with what they use of their quotas
    Ls(Format),
    /// Give a user limits of their own. `none` is no limit, and what is left out stays as it is
    Quota(QuotaOptions),
}

#[derive(Args)]
#[command(group = clap::ArgGroup::new("change").required(true).multiple(true))]
pub struct QuotaOptions {
    pub name: String,
    /// How many of their sandboxes may be awake
    #[arg(long, group = "change", value_name = "N", value_parser = |text: &str| limit(text, count))]
    pub awake: Option<Limit>,
    /// The RAM of those together
    #[arg(long, group = "change", value_name = "SIZE", value_parser = |text: &str| limit(text, units::mebibytes))]
    pub ram: Option<Limit>,
    /// What their sandboxes and snapshots may take of the host's disk
    #[arg(long, group = "change", value_name = "SIZE", value_parser = |text: &str| limit(text, units::mebibytes))]
    pub disk: Option<Limit>,
    /// Give them the configuration's limits again
    #[arg(long, group = "change", conflicts_with_all = ["awake", "ram", "disk"])]
    pub default: bool,
}

#[derive(Clone, Copy)]
pub struct Limit(pub Option<u64>);

fn limit(text: &str, read: fn(&str) -> Result<u64, String>) -> Result<Limit, String> {
    (!text.trim().eq_ignore_ascii_case("none")).then(|| read(text)).transpose().map(Limit)
}

fn count(text: &str) -> Result<u64, String> {
    text.trim().parse().map_err(|_| "write a whole number, or `none`".into())
}

fn variable(text: &str) -> Result<(String, String), String> {
    let pair = text.split_once('=').filter(|(name, _)| !name.is_empty());
    pair.map(|(name, value)| (name.into(), value.into())).ok_or_else(|| "write it as NAME=VALUE".into())
}

fn port_pair(text: &str) -> Result<(u16, u16), &'static str> {
    let (local, inner) = text.split_once(':').unwrap_or((text, text));
    let pair = local.parse().ok().zip(inner.parse().ok().filter(|&port| port > 0));
    pair.ok_or("write it as 5432 or 15432:5432")
}
